"""Watch models in production, from Airflow, the command line or Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swift_airflow.exceptions import InputError, StorageError, SwiftError
from swift_airflow.version import __version__ as __version__

if TYPE_CHECKING:
    from swift_airflow.config import MonitorConfig
    from swift_airflow.monitor import SWIFTMonitor
    from swift_airflow.report.drift.result import DriftResult
    from swift_airflow.report.loss.comparison import ComparisonResult
    from swift_airflow.report.loss.result import LossResult

__all__ = [
    "ComparisonResult",
    "DriftResult",
    "InputError",
    "LossResult",
    "MonitorConfig",
    "SWIFTMonitor",
    "StorageError",
    "SwiftError",
]

# Imported on first use, because Airflow imports this package whenever it parses a DAG file.
_LAZY_MODULES = {
    "MonitorConfig": "swift_airflow.config",
    "SWIFTMonitor": "swift_airflow.monitor",
    "DriftResult": "swift_airflow.report.drift.result",
    "ComparisonResult": "swift_airflow.report.loss.comparison",
    "LossResult": "swift_airflow.report.loss.result",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
