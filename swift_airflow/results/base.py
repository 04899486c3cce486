"""The data types that all results share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import pyarrow as pa

from swift_airflow.core.history import AcceptedChanges, PeriodRecord
from swift_airflow.core.periods import Frequency, Period
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.parsing.arrays import build_typed_array
from swift_airflow.parsing.periods import get_unit_name, parse_period
from swift_airflow.results.actions import Action, Incident
from swift_airflow.results.summary import ResultSummary, find_start_days, set_period_and_day

if TYPE_CHECKING:
    import pandas as pd

_UNSTORED_FIELDS = ("record", "seeds", "ended_incident", "is_latest", "replaced_status")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The provenance of a period's data, which is known before the evaluation."""

    period: str | None = None  # The label.
    day: str | None = None  # The date of an hour; otherwise equal to `period`.
    frequency: Frequency | None = None
    timezone: str | None = None
    reference_id: str | None = None
    data_paths: list[str] = field(default_factory=list)
    empty_paths: list[str] = field(default_factory=list)  # The `data_paths` that have no rows.
    history_path: str | None = None
    command: str | None = None
    notes: list[str] = field(default_factory=list)  # About how the data was read.

    def __post_init__(self) -> None:
        set_period_and_day(self)

    def to_period(self) -> Period | None:
        """Return the period, or None if its label is not a time."""
        return parse_period(self.period, self.frequency, self.timezone)


@dataclass(frozen=True, kw_only=True)
class ResultData(ABC):
    """The status and provenance of an evaluation.

    :param status: "ok", "drift", "degraded" or "insufficient_data".
    :param model: The model's name.
    :param model_version: The model's version, if it came from MLflow.
    :param fidelity: 1.0 for a model that is read exactly, or else its surrogate's held-out R².
    :param reference_id: The id of the stored reference. None in Python.
    :param command: The command line that reproduces this result.
    :param report_path: The path of this run's report, if one was written.
    :param notes: Remarks about the reference and about how the data was read.
    """

    kind: ClassVar[str]  # The `format` key of result.json.

    status: str
    model: str
    model_version: str | None = None
    fidelity: float = 1.0
    reference_id: str | None = None
    command: str | None = None
    report_path: str | None = None
    notes: list[str] = field(default_factory=list)
    # The statistics that later days are compared with. result.json stores them in packed form.
    record: PeriodRecord[Any, Any] | None = field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of result.json."""
        names = [stored.name for stored in fields(self) if stored.name not in _UNSTORED_FIELDS]
        return msgspec.to_builtins({name: getattr(self, name) for name in names})

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each feature, worst first; for a backtest, one for each day."""
        return self.to_table().to_pandas()

    @abstractmethod
    def to_table(self) -> pa.Table:
        """Return the content of scores.parquet."""


@dataclass(frozen=True, kw_only=True)
class DailyResultData(ResultData):
    """The result of evaluating one period.

    :param reason: The reason for the status, in English.
    :param reason_code: A stable identifier of the reason, such as "broken_features".
    :param day: The period's calendar date, or its label if that is not a time.
    :param period: The period's label: "2027-01-02T14" for an hour, and otherwise equal to `day`.
    :param frequency: "hourly", "daily", "weekly" or "monthly". None if the reference has none.
    :param timezone: The time zone of `period`. None is UTC.
    :param rows: The row count.
    :param data_paths: The paths that the rows were read from.
    :param limits_from: "periods" if the thresholds were learned, or else "fixed".
    :param settings: The evaluation settings that were applied.
    :param history_path: The directory of the earlier days' results.
    :param accepted: The changes that were accepted on this day: `everything`, or some `features`.
    :param incident: The incident that this failure belongs to. None without a history.
    :param ended_incident: The incident that this result ends, if it passed as the latest period.
    :param silence: The silence that expires first, if silences cover every failure.
    :param silenced_names: The failing features and checks that a silence covers.
    :param dismissal: The dismissal of this period, if it was run again with the same rows.
    :param history: The latest earlier days, oldest first. None if there was no history.
    :param expected_metrics: The metrics estimated from the predictions, without labels. Empty if
        a feature is broken, or the reference has no labels.
    :param expected_bands: The lower and upper bound of each expected metric.
    """

    is_loss: ClassVar[bool] = False
    record_type: ClassVar[type]  # The concrete type of `record`.

    reason: str
    reason_code: str | None = None
    day: str | None = None
    period: str | None = None
    frequency: Frequency | None = None
    timezone: str | None = None
    rows: int
    data_paths: list[str] = field(default_factory=list)
    limits_from: str
    settings: EvaluationSettings
    history_path: str | None = None
    accepted: AcceptedChanges = field(default_factory=AcceptedChanges)
    incident: Incident | None = None
    silence: Action | None = None
    silenced_names: list[str] = field(default_factory=list)
    dismissal: Action | None = None
    history: list[ResultSummary] | None = None
    expected_metrics: dict[str, float] = field(default_factory=dict)
    expected_bands: dict[str, tuple[float, float]] = field(default_factory=dict)
    # The reference's periods that seed a history. They are stored outside result.json.
    seeds: list[PeriodRecord[Any, Any]] = field(default_factory=list, compare=False, repr=False)
    # These describe the run and not the period, so result.json omits them.
    ended_incident: Incident | None = field(default=None, compare=False)
    is_latest: bool = field(default=True, compare=False)  # No later period has a verdict.
    replaced_status: str | None = field(default=None, compare=False)  # Of the previous run.

    def __post_init__(self) -> None:
        set_period_and_day(self)

    @property
    def unit(self) -> str:
        """The noun for its period in messages: "hour", "day", "week" or "month"."""
        return get_unit_name(self.period, self.frequency)

    @cached_property
    def start_days(self) -> dict[str, str | None]:
        """The label of each failure's first period, by name; None without a history."""
        return find_start_days(self.history, self.period, self.to_summary().failure_names)

    def to_summary(self) -> ResultSummary:
        """Return the summary that histories and timelines keep of this result."""
        return self._summary

    @abstractmethod
    def get_gauges(self) -> dict[str, dict[str, float]]:
        """Return the values for Airflow's metrics, by gauge and feature name."""

    @cached_property
    def _summary(self) -> ResultSummary:
        # Cached, because a result in memory is in the history of many later days.
        return self._build_summary()

    def _build_summary(self) -> ResultSummary:
        """Build a summary with the common fields, to which a subclass adds its own."""
        return ResultSummary(
            day=self.day or "",
            period=self.period,
            frequency=self.frequency,
            timezone=self.timezone,
            is_quiet=self.reason_code == "quiet_hour",
            status=self.status,
            rows=self.rows,
            value=None,
            limit=None,
            drifted_features=[],
            reason="" if self.status == "ok" else self.reason,
            expected_metrics=self.expected_metrics,
            expected_bands=self.expected_bands,
            accepted=self.accepted,
            is_silenced=self.silence is not None,
            is_dismissed=self.dismissal is not None,
            model_version=self.model_version,
            reference_id=self.reference_id,
            report_path=self.report_path,
        )

    def _build_feature_table(
        self, features: Sequence[Any], column_types: Mapping[str, pa.DataType]
    ) -> pa.Table:
        """Build a table of the features' attributes and of columns that identify the period."""
        constants = {
            "model": (self.model, pa.string()),
            "data_day": (self.day, pa.string()),  # "day" or "dt" could be a partition key.
            "data_period": (self.period, pa.string()),
            "status": (self.status, pa.string()),
            "row_count": (self.rows, pa.int64()),
            "reference_id": (self.reference_id, pa.string()),
        }
        columns = {"feature": build_typed_array([item.name for item in features], pa.string())}
        columns |= build_columns(features, column_types)
        for name, (value, data_type) in constants.items():
            columns[name] = pa.repeat(build_typed_array([value], data_type)[0], len(features))
        return pa.table(columns)


def build_columns(
    records: Sequence[object], column_types: Mapping[str, pa.DataType]
) -> dict[str, pa.Array]:
    """Build a column for each named attribute. Fixed types give all days the same schema."""
    return {
        name: build_typed_array([getattr(record, name) for record in records], data_type)
        for name, data_type in column_types.items()
    }
