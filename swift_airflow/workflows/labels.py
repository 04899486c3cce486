"""Attach labels to a stream of rows, and compute how mature a period's labels are."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from swift_airflow.core.periods import Period
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.metrics import get_task_type
from swift_airflow.exceptions import InputError
from swift_airflow.sources.files import FileSource
from swift_airflow.sources.label_join import LabelHashTable
from swift_airflow.sources.stream import JoinedLabels, RowStream, build_label_parser
from swift_airflow.storage.paths import normalize_path
from swift_airflow.workflows.workspace import Workspace, build_row_stream


@dataclass
class LabelConfig:
    """The label column: in the data, or in the files at `path`, joined by `id_column`."""

    column: str
    path: str | None = None
    id_column: str | None = None

    def __post_init__(self) -> None:
        self.path = normalize_path(self.path) if self.path else None
        if self.path and not self.id_column:
            raise InputError(
                "labels_path (--labels) requires id_column (--id-column), to join the labels.",
                code="invalid_argument",
            )

    @property
    def command_flags(self) -> list[tuple[str, str | None]]:
        return [("label-column", self.column), ("labels", self.path), ("id-column", self.id_column)]


def build_labelled_stream(
    workspace: Workspace,
    reference: Reference,
    files: FileSource,
    period_column: str | None,
    labels: LabelConfig,
    settings: EvaluationSettings,
    cutoff: datetime | None = None,
) -> RowStream:
    """Stream the rows with their labels.

    :param cutoff: Labels whose `label_time_column` is at or after it are left out.
    """
    period_column = files.resolve_period_column(period_column, reference.frequency)
    stream = build_row_stream(reference, files, period_column, labels.column)
    stream = with_default_label(stream, settings)
    if not (labels.path and labels.id_column):
        return stream
    table = LabelHashTable(
        workspace.open_files(labels.path, reference.timezone),
        labels.id_column,
        labels.column,
        build_label_parser(reference.model),
        settings,
        cutoff,
        allow_no_match=stream.default_label is not None,
    )
    return replace(stream, label_column=None, joined_labels=JoinedLabels(labels.id_column, table))


def with_default_label(stream: RowStream, settings: EvaluationSettings) -> RowStream:
    """Give unlabelled rows `default_label` or, with `label_maturity_days`, the negative class."""
    model = stream.model
    label = settings.default_label
    if label is None:
        is_binary = get_task_type(model.objective, model.output_count) == "binary"
        if settings.label_maturity_days is None or not is_binary:
            return stream
        classes = model.objective.classes
        label = classes[0] if classes and not isinstance(classes[0], str) else 0
    try:
        (encoded,) = build_label_parser(model)(pa.array([label]), None)
    except InputError as error:
        message = f"default_label must be the label of a row that has none: {error}."
        raise InputError(message, code="invalid_setting") from None
    return replace(stream, default_label=float(encoded))


def compute_label_age(period: Period, run_period: Period | None = None) -> int:
    """Count the days from the last day of `period` to that of `run_period`, or to today."""
    if period.frequency == "hourly":
        now = run_period.timestamp if run_period else datetime.now(UTC).timestamp()
        return max(timedelta(seconds=now - period.timestamp).days, 0)
    # Calendar days, because a day with a clock change does not have 24 hours.
    end = run_period.end if run_period else datetime.now(period.start.tzinfo) + timedelta(days=1)
    return max((end.date() - period.end.date()).days, 0)


def get_immature_age(label_age_days: int | None, settings: EvaluationSettings) -> int | None:
    """Return the age if it is below `label_maturity_days`, and otherwise None."""
    is_mature = label_age_days is None or label_age_days >= (settings.label_maturity_days or 0)
    return None if is_mature else label_age_days


def compute_label_cutoff(period: Period | None, immature_age: int | None) -> datetime | None:
    """Return the time up to which labels of `immature_age` have been recorded."""
    if period is None or immature_age is None:
        return None
    return period.end + timedelta(days=immature_age)
