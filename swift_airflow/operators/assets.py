"""Emit an asset event for each result."""

from typing import Any, Literal

from airflow.sdk import Asset, BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

from swift_airflow.config import MonitorConfig
from swift_airflow.operators.links import SUMMARY_XCOM_KEY

_EVENT_KEYS = (
    "model", "model_version", "period", "day", "status", "state", "since", "reason_code",
    "moved_features", "moved_since", "report_path", "report_url", "silenced_until",
    "is_dismissed", "resolution", "is_latest", "replaced_status",
)  # fmt: skip


def build_result_asset(
    monitor: MonitorConfig | str, kind: Literal["drift", "loss"] = "drift"
) -> Asset:
    """Build the asset `swift.<name>.<kind>`, which gets an event for each result of a monitor.

    :param monitor: The monitor's config or name.
    :param kind: The kind of result.
    """
    name = monitor if isinstance(monitor, str) else monitor.name
    return Asset(f"swift.{name}.{kind}")


class EmitResultOperator(BaseOperator):
    """Emits a score task's result as an event of each asset in `outlets`, whatever its status.

    A failed task emits no event, so this task is a teardown: it runs after the score task has
    failed too, and neither the run's state nor the downstream tasks of its group depend on it.

    :param score_task_id: The ID of the score task, which must be upstream.
    """

    ui_color = "#e3edfb"

    def __init__(self, *, score_task_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.score_task_id = score_task_id
        self.as_teardown()

    def execute(self, context: Context) -> None:
        alert = context["ti"].xcom_pull(task_ids=self.score_task_id, key=SUMMARY_XCOM_KEY)
        if not alert:
            raise AirflowSkipException(f"The task {self.score_task_id} has no result.")
        extra = {key: alert[key] for key in _EVENT_KEYS if key in alert}
        extra["features"] = [feature["name"] for feature in alert["features"]]
        extra["is_backfill"] = context["dag_run"].run_type == "backfill"
        for outlet in self.outlets:
            context["outlet_events"][outlet].extra = extra
