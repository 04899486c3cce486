"""Read several periods of a path template as one source, with each period's labels joined."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from swift_airflow.concurrency import thread_imap
from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import Period
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import DataNotFoundError, IncompleteWriteError, InputError
from swift_airflow.parsing.arrays import ArrowColumn, factorize_column, is_numeric_type
from swift_airflow.parsing.numbers import parse_numbers, to_floats
from swift_airflow.parsing.path_templates import fill_path, has_placeholder
from swift_airflow.sources.base import RawChunk, ReadRequest, Source
from swift_airflow.sources.files import FileSource
from swift_airflow.sources.label_join import LabelHashTable
from swift_airflow.sources.slices import FileSlice
from swift_airflow.sources.stream import parse_column
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS
from swift_airflow.workflows.workspace import Workspace


def find_files(workspace: Workspace, path: str, timezone: str | None = None) -> FileSource | None:
    """Open a path, or return None if it has no data files or is still being written."""
    with suppress(DataNotFoundError, IncompleteWriteError):
        files = workspace.open_files(path, timezone)
        return files if files.slices else None
    return None


def find_partitions(
    workspace: Workspace, template: str, periods: Sequence[Period]
) -> dict[Period, FileSource]:
    """Open the partitions of those `periods` that have data. Each distinct path is listed once."""
    path_by_period = {period: fill_path(template, period) for period in periods}
    paths = list(dict.fromkeys(path_by_period.values()))
    timezone = str(periods[0].start.tzinfo) if periods else None
    pinned = workspace.pin_tables()
    sources = thread_imap(
        lambda path: find_files(pinned, path, timezone), paths, MAX_CONCURRENT_REQUESTS
    )
    files_by_path = dict(zip(paths, sources, strict=True))
    return {
        period: files for period, path in path_by_period.items() if (files := files_by_path[path])
    }


def merge_partitions(workspace: Workspace, partitions: Mapping[Period, FileSource]) -> FileSource:
    """Concatenate partitions in order of time. Each file's period is that of its partition."""
    slices: list[FileSlice] = []
    label_by_path: dict[str, str] = {}
    for period, files in sorted(partitions.items()):
        for file_slice in files.slices:
            # Both occurrences of a repeated hour can have the same partition.
            if file_slice.name not in label_by_path:
                label_by_path[file_slice.name] = period.label
                slices.append(replace(file_slice, file_index=len(slices)))
    merged = workspace.open_files(slices)
    merged.period_by_path = label_by_path
    return merged


def find_label_files(
    workspace: Workspace, config: MonitorConfig, files: FileSource
) -> dict[str, FileSource]:
    """Map the path of each data file to its period's label files, if those exist."""
    assert config.labels_path is not None
    paths = [file_slice.name for file_slice in files.slices]
    if not has_placeholder(config.labels_path):
        label_files = find_files(workspace, config.labels_path, config.timezone)
        return dict.fromkeys(paths, label_files) if label_files else {}
    periods = {path: config.parse_period(label) for path, label in files.period_by_path.items()}
    partitions = find_partitions(workspace, config.labels_path, list(periods.values()))
    return {path: partitions[period] for path, period in periods.items() if period in partitions}


@dataclass(frozen=True)
class LabelledSource:
    """A source with a label column that is joined from separate files.

    Each period is joined on its own, because an id can recur in later periods with another label.

    :param label_files: By the path of a data file. The rows of other files have null labels.
    """

    files: FileSource
    label_files: Mapping[str, FileSource]
    id_column: str
    label_column: str
    settings: EvaluationSettings

    @property
    def notes(self) -> list[str]:
        return self.files.notes

    def read_head(self, names: list[str]) -> pa.Table:
        """Read the first rows. The id column is kept only if it is among the feature `names`."""
        head = self.files.read_head(names)
        is_key_only = self.id_column in head.column_names and self.id_column not in names
        return head.drop_columns(self.id_column) if is_key_only else head

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        if self.label_column not in request.columns:
            yield from self.files.iter_chunks(request)
            return
        text_columns = [name for name in request.text_columns if name != self.label_column]
        data_request = replace(request, text_columns=[*text_columns, self.id_column])
        lookup = None
        for chunk in self.files.iter_chunks(data_request):
            source = self.label_files.get(chunk.origin)
            if lookup and lookup.source is not source:
                lookup.validate_join()
                lookup = None
            if source and not lookup:
                lookup = _RawLabelLookup(source, self.id_column, self.label_column, self.settings)
            labels = (
                lookup.get_labels(chunk) if lookup else pa.nulls(len(chunk.table), pa.float64())
            )
            table = chunk.table.append_column(self.label_column, labels)
            yield replace(chunk, table=table.select(request.columns))
        if lookup:
            lookup.validate_join()


class _RawLabelLookup:
    """Looks up labels as numbers or as class names, because a fit has no parsed model yet."""

    def __init__(
        self, source: Source, id_column: str, label_column: str, settings: EvaluationSettings
    ) -> None:
        self.source = source
        self._default_label = settings.default_label
        if settings.default_label is None and settings.label_maturity_days is not None:
            self._default_label = 0
        self._id_column = id_column
        self._codes: dict[str, int] = {}
        self._has_numbers: bool | None = None
        self._table = LabelHashTable(source, id_column, label_column, self._encode_labels, settings)

    def get_labels(self, chunk: RawChunk) -> pa.Array:
        values = parse_column(chunk, self._id_column, self._table)
        labels = pa.array(values, from_pandas=True)
        if self._codes:
            labels = pa.array(list(self._codes), pa.string()).take(labels.cast(pa.int64()))
        if self._default_label is None:
            return labels
        default = pa.scalar(self._default_label)
        data_type = pa.string() if pa.string() in (default.type, labels.type) else labels.type
        return labels.cast(data_type).fill_null(default.cast(data_type))

    def validate_join(self) -> None:
        with suppress(DataNotFoundError):  # This period's labels have not arrived yet.
            self._table.validate_join()

    def _encode_labels(self, column: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
        if self._has_numbers is None and column.null_count < len(column):
            self._has_numbers = is_numeric_type(column.type)
        if self._has_numbers is not False:
            return to_floats(parse_numbers(column, decimal_mark))
        values, indices = factorize_column(column)
        if decimal_mark == ",":  # The data files can have another decimal mark.
            with suppress(InputError):
                values = parse_numbers(values, decimal_mark)
        codes = [
            self._codes.setdefault(text, len(self._codes)) if text else np.nan
            for text in values.cast(pa.string()).to_pylist()
        ]
        return np.array([*codes, np.nan])[indices]
