"""The data types of a backtest result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypedDict

import pyarrow as pa

from swift_airflow.results.alert import Alert, Finding
from swift_airflow.results.base import ResultData, build_columns
from swift_airflow.results.drift import Profile
from swift_airflow.results.summary import ResultSummary

_MAX_FINDINGS = 20
_MAX_PROFILES = 2
_COLUMN_TYPES = {
    "day": pa.string(),
    "period": pa.string(),
    "status": pa.string(),
    "rows": pa.int64(),
    "value": pa.float64(),
    "reason": pa.string(),
    "drifted_features": pa.list_(pa.string()),
}


class AlertSource(Protocol):
    """A result that can build its alert, as `DriftResult` and `LossResult` can."""

    @property
    def start_days(self) -> dict[str, str | None]: ...

    def alert(self) -> Alert: ...

    def build_findings(self) -> list[Finding]: ...


@dataclass(frozen=True)
class AlertDetails:
    """The part of a failing period's alert that a backtest stores."""

    reason: str
    findings: list[Finding]
    finding_count: int
    answers: dict[str, str]
    profiles: list[Profile]  # Only of features whose failure starts in this period.
    reason_code: str | None = None

    @classmethod
    def from_result(cls, result: AlertSource, profiles: Sequence[Profile] = ()) -> Self:
        alert = result.alert()
        new_names = {name for name, start in result.start_days.items() if start == alert["period"]}
        return cls(
            reason=alert["reason"],
            reason_code=alert["reason_code"],
            findings=result.build_findings()[:_MAX_FINDINGS],
            finding_count=alert["feature_count"],
            answers={key: text for key, text in alert["answers"].items() if key != "What to do"},
            profiles=[profile for profile in profiles if profile.name in new_names][:_MAX_PROFILES],
        )


@dataclass(frozen=True, kw_only=True)
class BacktestResultData(ResultData):
    """The result of each past period. Its status is "ok" if no period would have alerted.

    :param alerts: The number of periods that would have alerted.
    :param alert_share: Their fraction of all periods.
    :param days: Each period, oldest first. With labels, its drift and loss results are merged.
    :param drift_days: With labels, the drift results alone.
    :param loss_days: With labels, the loss results alone.
    :param drift_details: The alert of each period that drifted, by label.
    :param loss_details: The alert of each period that was degraded, by label.
    """

    kind = "backtest"

    alerts: int
    alert_share: float
    days: list[ResultSummary]
    drift_days: list[ResultSummary] = field(default_factory=list)
    loss_days: list[ResultSummary] = field(default_factory=list)
    drift_details: dict[str, AlertDetails] = field(default_factory=dict)
    loss_details: dict[str, AlertDetails] = field(default_factory=dict)

    def to_table(self) -> pa.Table:
        return pa.table(build_columns(self.days, _COLUMN_TYPES))


class BacktestTotals(TypedDict):
    """The fields of a backtest result that are derived from its days."""

    status: str
    alerts: int
    alert_share: float
    days: list[ResultSummary]


def compute_totals(days: list[ResultSummary]) -> BacktestTotals:
    statuses = [summary.status for summary in days if summary.status != "ok"]
    return BacktestTotals(
        # Alphabetical order is also the severity order: degraded, drift, insufficient_data.
        status=min(statuses, default="ok"),
        alerts=len(statuses),
        alert_share=len(statuses) / len(days),
        days=days,
    )
