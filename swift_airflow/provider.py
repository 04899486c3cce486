"""Provider metadata, which Airflow loads through the `apache_airflow_provider` entry point."""

from typing import Any

from swift_airflow.version import __version__

_INTEGRATION_NAME = "SWIFT"


def get_provider_info() -> dict[str, Any]:
    """Return the provider's components and configuration options, in Airflow's schema."""
    string_option = {"version_added": "0.1.0", "type": "string"}
    return {
        "package-name": "swift-airflow",
        "name": "SWIFT",
        "description": "Monitors models for drift and loss.",
        "versions": [__version__],
        "integrations": [{"integration-name": _INTEGRATION_NAME, "tags": ["software"]}],
        "operators": _list_modules(
            "fit", "transform", "score", "compare", "monitor_tasks", "assets"
        ),
        "sensors": _list_modules("sensor", "monitor_alerts"),
        "notifications": ["swift_airflow.operators.notifications.AlertNotifier"],
        "triggers": _list_modules("triggers"),
        "plugins": [{"name": "swift_airflow", "plugin-class": "swift_airflow.plugin.SwiftPlugin"}],
        "extra-links": ["swift_airflow.operators.links.ReportLink"],
        "config": {
            "swift_airflow": {
                "description": "Options of the plugin's model and report pages.",
                "options": {
                    "report_root": {
                        **string_option,
                        "description": "The directory or s3:// prefix to serve reports from.",
                        "example": "s3://ml-data/monitor",
                        "default": None,
                    },
                    "report_conn_id": {
                        **string_option,
                        "description": "The AWS connection that the API server reads reports with.",
                        "example": None,
                        "default": "aws_default",
                    },
                    "late_after_hours": {
                        "version_added": "0.2.0",
                        "type": "float",
                        "description": "Hours after which a run without a result is shown as late.",
                        "example": None,
                        "default": "6",
                    },
                },
            }
        },
    }


def _list_modules(*names: str) -> list[dict[str, Any]]:
    modules = [f"swift_airflow.operators.{name}" for name in names]
    return [{"integration-name": _INTEGRATION_NAME, "python-modules": modules}]
