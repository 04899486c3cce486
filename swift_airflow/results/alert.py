"""The data types of an alert. DAG files import this module, so it must stay cheap to import."""

from typing import NotRequired, TypedDict

MAX_ALERT_FAILURES = 50


class Finding(TypedDict):
    """A failing feature."""

    name: str
    score: float
    limit: float
    cause: str
    cause_code: NotRequired[str | None]
    since: NotRequired[str | None]  # The first period of its failure; None without a history.


class AlertExtraFields(TypedDict, total=False):
    """The keys that only a drift alert or only a loss alert has."""

    moved_features: list[str]
    moved_since: str | None
    segments: list[str]
    changed_decisions: float | None
    prediction_change: float | None
    relative_prediction_change: float | None
    affected_fraction: float | None
    affected_rows_sql: str | None
    data_paths: list[str]
    rows_command: str | None
    mean_prediction: float | None
    reference_mean_prediction: float | None
    diagnosis: str | None
    loss: float | None
    reference_loss: float
    labelled_share: float
    started: str | None


class Alert(AlertExtraFields):
    """A result in a bounded size, for XCom and notifiers. See docs/reference/alerts.md."""

    kind: str
    status: str
    headline: str
    reason: str
    reason_code: str | None
    message: str
    model: str
    model_version: str | None
    day: str | None
    period: str | None
    state: str | None
    since: str | None
    rows: int
    features: list[Finding]
    feature_count: int
    answers: dict[str, str]
    failures: list[str]
    silenced: list[str]
    silenced_until: str | None
    is_dismissed: bool
    resolution: str | None
    is_latest: bool
    replaced_status: str | None
    dismiss_command: str | None
    silence_command: str | None
    accept_command: str | None
    history_path: str | None
    report_path: str | None
    report_url: str | None
