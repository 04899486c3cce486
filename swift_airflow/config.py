"""The configuration of a monitor.

Airflow imports this module whenever it parses a DAG file, so it must load no numerical library.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import msgspec

from swift_airflow.core.periods import UNIT_NAMES, Frequency, Period
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.path_templates import has_placeholder, validate_template
from swift_airflow.parsing.periods import parse_period
from swift_airflow.parsing.recipients import list_recipients
from swift_airflow.parsing.settings import get_setting_values, validate_settings
from swift_airflow.storage.paths import normalize_path

PATH_FIELDS = (
    "model_path",
    "data_path",
    "output_path",
    "reference_data_path",
    "labels_path",
    "alert_group_path",
)
MODEL_URI_SCHEMES = ("models:/", "runs:/")
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]
_Recipients = _NonEmptyText | list[_NonEmptyText]
# The type and the constraint of each field that is neither a path nor a setting.
_FIELD_TYPES: dict[str, tuple[object, str]] = {
    "period_column": (_NonEmptyText | None, "a column name"),
    "label_column": (_NonEmptyText | None, "a column name"),
    "id_column": (_NonEmptyText | None, "a column name"),
    "alert_email": (_Recipients | None, "an address or a list of them"),
    "alert_channels": (_Recipients | None, "a channel or a list of them"),
    "column_owners": (dict[str, _Recipients] | None, "a dict from a column name to recipients"),
    "alert_group_seconds": (
        Annotated[int, msgspec.Meta(ge=0, le=86400)],
        "an integer in [0, 86400]",
    ),
    "aws_conn_id": (str | None, "a connection ID"),
    "fail_on_drift": (bool, "a boolean"),
    "fail_on_degradation": (bool, "a boolean"),
    "write_rows": (bool, "a boolean"),
    "keep_columns": (list[str], "a list of column names"),
}


@dataclass(frozen=True, kw_only=True)
class MonitorConfig:
    """Everything that defines a monitor. Invalid values raise `InputError` on construction.

    Paths can hold Jinja expressions. The fields from `features` on are the settings.

    :param name: The monitor's name in alerts and IDs, and its directory under `output_path`.
    :param model_path: The model's file or directory, or an MLflow URI. Omit it to monitor a model
        by its `prediction_column` only.
    :param data_path: One period's partition. `{period:%Y-%m-%d}` is the period's start in that
        `strftime` format, and `{period}` is its label.
    :param output_path: The parent of the monitor's directory. Monitors can share it.
    :param frequency: "hourly", "daily", "weekly" (from Monday) or "monthly".
    :param timezone: The IANA time zone of the periods and paths. Defaults to UTC.
    :param reference_data_path: The reference data. Defaults to the latest valid periods of
        `data_path` before the model went live.
    :param period_column: The column of each row's period in `reference_data_path`. Defaults to the
        dates in its file paths.
    :param labels_path: Separate label files, with or without `{period}`. By default, the labels
        are read from `data_path`.
    :param label_column: The column of the labels. With it, the loss is monitored too.
    :param id_column: The column that identifies each row's entity. It shows stale features, and is
        the join key of `labels_path`.
    :param alert_email: The addresses that get failures and missed deadlines.
    :param alert_channels: Further recipients: ``slack:<webhook connection ID>`` and
        ``pagerduty:<events connection ID>``.
    :param column_owners: Addresses or channels by column name. They get that column's faults
        instead of the other recipients.
    :param alert_group_path: A directory. Monitors that share it send one message for one cause.
        By default, those with the same `output_path` and table do.
    :param alert_group_seconds: For how long an alert waits for the group's running monitors.
    :param aws_conn_id: The ID of the AWS connection for S3 paths.
    :param fail_on_drift: If False, the score task succeeds on drift.
    :param fail_on_degradation: If False, the loss task succeeds on degradation.
    :param write_rows: Whether to write each period's transformed rows to rows.parquet.
    :param keep_columns: Columns to copy to rows.parquet.
    """

    name: str
    model_path: str | None = None
    data_path: str
    output_path: str
    frequency: Frequency = "daily"
    timezone: str | None = None
    reference_data_path: str | None = None
    period_column: str | None = None
    labels_path: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    alert_email: str | Sequence[str] | None = None
    alert_channels: str | Sequence[str] | None = None
    column_owners: Mapping[str, str | Sequence[str]] | None = None
    alert_group_path: str | None = None
    alert_group_seconds: int = 600
    aws_conn_id: str | None = "aws_default"
    fail_on_drift: bool = True
    fail_on_degradation: bool = True
    write_rows: bool = False
    keep_columns: Sequence[str] = ()

    features: Sequence[str] | None = None
    categories: Mapping[str, Sequence[str | int | float | bool]] | None = None
    missing: float | None = None
    prediction_column: str | Sequence[str] | None = None
    offset_column: str | None = None
    served_without_offset: bool = FitSettings.served_without_offset
    input_dtype: str | None = None
    segment_by: str | Sequence[str] | None = None
    n_synthetic: int = FitSettings.n_synthetic
    background_size: int = FitSettings.background_size
    random_state: int = FitSettings.random_state
    allow_pickle: bool = FitSettings.allow_pickle
    order: int = EvaluationSettings.order
    n_permutations: int = EvaluationSettings.n_permutations
    alpha: float = EvaluationSettings.alpha
    correction: str = EvaluationSettings.correction
    sensitivity: float = EvaluationSettings.sensitivity
    limits: Mapping[str, float] | None = None
    ignore: str | Sequence[str] | None = None
    fail_on_moved: bool = EvaluationSettings.fail_on_moved
    special_periods: Mapping[str, str] | None = None
    min_rows: int = EvaluationSettings.min_rows
    min_label_share: float = EvaluationSettings.min_label_share
    decision_threshold: float | None = None
    metric_limits: Mapping[str, float] | None = None
    loss_limits: Mapping[str, float] | None = None
    labels_due_days: int = EvaluationSettings.labels_due_days
    label_maturity_days: int | None = None
    default_label: str | int | float | bool | None = None
    label_time_column: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME_PATTERN.fullmatch(self.name):
            _raise_invalid("name", "1 to 100 ASCII letters, digits, '_' and '-'", self.name)
        if self.frequency is None:
            _raise_invalid("frequency", f"one of {list(UNIT_NAMES)}", None)
        # The validated values are built-in types, which can be stored and serialized in a DAG.
        for settings in (self.fit_settings, self.evaluation_settings):
            for name, value in get_setting_values(settings, type(settings)).items():
                if getattr(self, name) is not None:
                    object.__setattr__(self, name, value)
        for name, (annotation, constraint) in _FIELD_TYPES.items():
            try:
                object.__setattr__(self, name, msgspec.convert(getattr(self, name), annotation))
            except msgspec.ValidationError:
                _raise_invalid(name, constraint, getattr(self, name))
        for name in PATH_FIELDS:
            object.__setattr__(self, name, self._validate_path(name))
        for recipients in (self.column_owners or {}).values():
            list_recipients("column_owners", recipients)
        if not self.alert_recipients and self.column_owners:
            message = "column_owners requires alert_email or alert_channels, for the other alerts."
            raise InputError(message, code="invalid_config")
        self._validate_dependencies()

    @property
    def directory(self) -> str:
        """The directory of all the monitor's files, which `--monitor` takes."""
        return f"{self.output_path.rstrip('/')}/{self.name}"

    @property
    def reference_directory(self) -> str:
        return f"{self.directory}/reference"

    @property
    def alert_recipients(self) -> list[str]:
        """The addresses and the channels."""
        addresses = list_recipients("alert_email", self.alert_email)
        return addresses + list_recipients("alert_channels", self.alert_channels)

    @property
    def fit_settings(self) -> FitSettings:
        return validate_settings(FitSettings(), get_setting_values(self, FitSettings))

    @property
    def evaluation_settings(self) -> EvaluationSettings:
        return validate_settings(EvaluationSettings(), get_setting_values(self, EvaluationSettings))

    def get_history_path(self, kind: str) -> str:
        """Return the directory of all periods' "drift" results, "loss" results or "batches"."""
        return f"{self.directory}/{kind}"

    def get_output_template(self, kind: str) -> str:
        """Return the template of one period's directory under `get_history_path(kind)`."""
        return f"{self.get_history_path(kind)}/dt={{period}}"

    def parse_period(self, value: object) -> Period:
        """Return the monitor's period that contains a label, a date or a timestamp."""
        return parse_containing_period(value, self.frequency, self.timezone)

    def _validate_path(self, name: str) -> str | None:
        value = getattr(self, name)
        if value is None and name not in ("data_path", "output_path"):
            return None
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(path, str) or not path.strip():
            _raise_invalid(name, "a non-empty path", value)
        if "{{" not in path and not path.startswith(MODEL_URI_SCHEMES):
            try:
                normalize_path(path)
            except InputError as error:
                raise InputError(f"{name}: {error}", code=error.code) from None
        if name == "data_path" or (name == "labels_path" and has_placeholder(path)):
            validate_template(name, path, self.frequency)
        elif has_placeholder(path):
            message = f"{name} is the same for all periods, so it must have no placeholder."
            raise InputError(message, code="invalid_path_template")
        return path

    def _validate_dependencies(self) -> None:
        if not self.model_path and not self.prediction_column:
            raise InputError("Set model_path or prediction_column.", code="invalid_config")
        for name, required in (
            ("labels_path", "label_column"),
            ("labels_path", "id_column"),
            ("period_column", "reference_data_path"),
            ("keep_columns", "write_rows"),
        ):
            if getattr(self, name) and not getattr(self, required):
                raise InputError(f"{name} requires {required}.", code="invalid_config")


def parse_containing_period(value: object, frequency: Frequency, timezone: Any) -> Period:
    """Return the period of `frequency` that contains all of `value`, or raise an error.

    :param timezone: An IANA name, a `tzinfo`, or None for UTC.
    """
    period = parse_period(value, "hourly" if frequency == "hourly" else None, timezone)
    containing = period and Period.containing(period.start, frequency, timezone)
    if not (period and containing) or period.end.timestamp() > containing.end.timestamp():
        example = "2027-01-02T14" if frequency == "hourly" else "2027-02-01"
        raise InputError(
            f"period must identify one {UNIT_NAMES[frequency]}, as {example} does; "
            f"got {value!r:.40}.",
            code="invalid_period",
        )
    return containing


def _raise_invalid(name: str, constraint: str, value: object) -> NoReturn:
    raise InputError(f"{name} must be {constraint}; got {value!r:.100}.", code="invalid_config")
