"""Convert the raw chunks of a source to the numeric row chunks that `core` works on."""

from collections.abc import Callable, Iterable, Iterator
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Protocol

import numpy as np
import pyarrow as pa

from swift_airflow.concurrency import thread_map
from swift_airflow.core.periods import Frequency
from swift_airflow.core.rows import (
    ROW_INDEX_BITS,
    AuxiliaryColumns,
    Grouping,
    RowChunk,
    Segment,
    SourceColumn,
)
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import CellParseError, InputError
from swift_airflow.parsing.arrays import ArrowColumn, build_string_array, is_numeric_type
from swift_airflow.parsing.features import encode_feature
from swift_airflow.parsing.numbers import parse_numbers, to_floats
from swift_airflow.parsing.vectors import expand_vectors
from swift_airflow.sources.base import LABEL_COLUMN, PERIOD_COLUMN, RawChunk, ReadRequest, Source
from swift_airflow.sources.encoders import SegmentEncoder, encode_labels
from swift_airflow.sources.files import FileSource
from swift_airflow.sources.ids import MISSING_ID, compute_id_keys
from swift_airflow.sources.periods import PeriodEncoder, PeriodScanner, PeriodScheme

# Maps a column and its file's decimal mark to one number per row.
type ColumnParser = Callable[[ArrowColumn, str | None], np.ndarray]


class LabelLookup(Protocol):
    """A mapping from row ids to labels."""

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how the labels were read."""

    def __call__(self, ids: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
        """Return the label of each id, or NaN, (rows,)."""

    def validate_join(self) -> None:
        """Check, after a pass, that rows matched labels and that the ids identify rows."""


@dataclass(frozen=True)
class JoinedLabels:
    """Labels from separate files, joined by `id_column`."""

    id_column: str
    lookup: LabelLookup


@dataclass(frozen=True)
class RowStream:
    """An iterable of row chunks. Each iteration reads the source again."""

    source: Source
    model: Model
    period_column: str | None = None
    label_column: str | None = None  # For labels in the source; otherwise see `joined_labels`.
    auxiliary_columns: AuxiliaryColumns = field(default_factory=AuxiliaryColumns)
    joined_labels: JoinedLabels | None = None
    extra_columns: list[str] = field(default_factory=list)  # For `iter_with_raw_chunks`.
    period_scheme: PeriodScheme = field(default_factory=PeriodScheme)
    default_label: float | None = None  # The encoded label of a row that has none.

    def __iter__(self) -> Iterator[RowChunk]:
        return (rows for rows, _ in self.iter_with_raw_chunks())

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how the rows and labels were read. Complete after a pass."""
        return self.source.notes + (self.joined_labels.lookup.notes if self.joined_labels else [])

    def iter_with_raw_chunks(self) -> Iterator[tuple[RowChunk, RawChunk]]:
        """Yield each row chunk with the raw chunk that it was encoded from."""
        request = self._build_request()
        periods = PeriodEncoder(self.period_scheme)
        segments = {
            name: SegmentEncoder(name, values)
            for name, values in self.auxiliary_columns.segments.items()
        }
        for chunks in _group_chunks(self.source.iter_chunks(request), request.chunk_size):
            table = pa.concat_tables(chunk.table for chunk in chunks)
            positions = np.concatenate([chunk.positions for chunk in chunks])
            merged_chunk = replace(chunks[0], table=table, positions=positions)
            try:
                rows = self._encode_chunk(merged_chunk, periods, segments)
            except InputError:
                for chunk in chunks:  # Raise the error again, with the origin of the invalid row.
                    self._encode_chunk(chunk, periods, segments)
                raise
            yield rows, merged_chunk
        if self.joined_labels:
            self.joined_labels.lookup.validate_join()

    def with_period_scheme(self, frequency: Frequency | None, timezone: str | None) -> RowStream:
        """Return a stream that groups its rows at `frequency`, which is inferred if it is None.

        Inference, weeks and months take one pass over the period column.
        """
        if self.period_column is None or frequency in ("hourly", "daily"):
            return replace(self, period_scheme=PeriodScheme(frequency, timezone))
        scanner = PeriodScanner(timezone)
        for chunk in self._iter_period_chunks(self.period_column):
            parse_column(chunk, self.period_column, lambda column, _: scanner.add(column))
        return replace(self, period_scheme=scanner.build_scheme(frequency))

    def _iter_period_chunks(self, name: str) -> Iterable[RawChunk]:
        if isinstance(self.source, FileSource) and name == PERIOD_COLUMN:
            labels = build_string_array(sorted(set(self.source.period_by_path.values())))
            return [RawChunk(pa.table({name: labels}), np.arange(len(labels)), "The paths")]
        request = self._build_request()
        # The period can be a partition key, so a feature is read too, for the file's row count.
        features = [column for column in request.columns[:1] if column != name]
        return self.source.iter_chunks(
            replace(request, numeric_columns=[], text_columns=[*features, name])
        )

    def _build_request(self) -> ReadRequest:
        bucket_sets = self.model.columns.used_bucket_sets
        numeric = [buckets.name for buckets in bucket_sets if buckets.is_numeric_column]
        numeric += filter(
            None, [*self.auxiliary_columns.predictions, self.auxiliary_columns.offset]
        )
        text = [buckets.column_name for buckets in bucket_sets if not buckets.is_numeric_column]
        id_column = self.joined_labels.id_column if self.joined_labels else None
        text += filter(
            None, [self.period_column, self.label_column, id_column, self.auxiliary_columns.id]
        )
        text += [*self.auxiliary_columns.segments, *self.extra_columns]
        return ReadRequest(numeric, text, headerless_names=self.auxiliary_columns.headerless_names)

    def _encode_chunk(
        self, chunk: RawChunk, periods: PeriodEncoder, segments: dict[str, SegmentEncoder]
    ) -> RowChunk:
        def parse_feature(buckets: BucketSet) -> tuple[np.ndarray, dict[str, int]]:
            return parse_column(chunk, buckets.column_name, partial(_parse_feature, buckets))

        def parse_segments(name: str) -> Grouping[Segment]:
            return parse_column(chunk, name, lambda column, _: segments[name].encode(column))

        needs_parsing = not all(map(is_numeric_type, chunk.table.schema.types))
        use_threads = needs_parsing and RowChunk([], chunk.positions).use_threads
        map_function = thread_map if use_threads else map
        features = list(map_function(parse_feature, self.model.columns.used_bucket_sets))
        offset_column = self.auxiliary_columns.offset
        id_column = self.auxiliary_columns.id
        values = [values for values, _ in features]
        labels = self._parse_labels(chunk)
        if labels is not None and self.default_label is not None:
            labels = np.where(np.isnan(labels), self.default_label, labels)
        return RowChunk(
            values=values,
            positions=chunk.positions,
            periods=self._parse_periods(chunk, periods),
            labels=labels,
            segments=[parse_segments(name) for name in segments],
            logged_predictions=self._parse_predictions(chunk),
            offsets=parse_column(chunk, offset_column, _parse_offsets) if offset_column else None,
            id_keys=parse_column(chunk, id_column, _parse_id_keys) if id_column else None,
            unseen_categories={
                index: unseen for index, (_, unseen) in enumerate(features) if unseen
            },
            source_columns=self._describe_columns(chunk, values),
        )

    def _describe_columns(
        self, chunk: RawChunk, values: list[np.ndarray]
    ) -> dict[str, SourceColumn]:
        """Describe the columns that the source stores as text or under another name."""
        text_names = set()
        for buckets, encoded in zip(self.model.columns.used_bucket_sets, values, strict=True):
            if buckets.time_part:
                continue
            column = chunk.table[buckets.name]
            if buckets.categories is None:
                is_text = not is_numeric_type(column.type)
            else:
                is_text = np.count_nonzero(np.isnan(encoded)) > column.null_count
            if is_text:
                text_names.add(buckets.name)
        renamed = {name: path for name, path in chunk.source_paths.items() if path != (name,)}
        return {
            name: SourceColumn(
                renamed.get(name, (name,)),
                name in text_names,
                has_decimal_comma=chunk.decimal_mark == ",",
            )
            for name in text_names | renamed.keys()
        }

    def _parse_periods(self, chunk: RawChunk, encoder: PeriodEncoder) -> Grouping[str] | None:
        if self.period_column is None:
            return None
        indices = parse_column(chunk, self.period_column, lambda column, _: encoder.encode(column))
        return Grouping(encoder.periods, indices)

    def _parse_labels(self, chunk: RawChunk) -> np.ndarray | None:
        if self.joined_labels:
            return parse_column(chunk, self.joined_labels.id_column, self.joined_labels.lookup)
        if self.label_column is None:
            return None
        return parse_column(chunk, self.label_column, build_label_parser(self.model))

    def _parse_predictions(self, chunk: RawChunk) -> np.ndarray | None:
        names = self.auxiliary_columns.predictions
        output_count = self.model.output_count
        parser = partial(_parse_vectors, self.model) if len(names) == 1 else _parse_floats
        columns = [parse_column(chunk, name, parser) for name in names]
        # Of a binary model's two probabilities, the last is that of the positive class.
        return np.column_stack(columns)[:, -output_count:] if columns else None


def build_label_parser(model: Model) -> ColumnParser:
    return partial(encode_labels, model.objective, model.output_count)


def parse_column[Value](
    chunk: RawChunk, name: str, parser: Callable[[ArrowColumn, str | None], Value]
) -> Value:
    """Apply `parser` to a column, and add the origin, the column and the row to any error."""
    try:
        return parser(chunk.table[name], chunk.decimal_mark)
    except (InputError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        subject = {LABEL_COLUMN: "y", PERIOD_COLUMN: "periods"}.get(name, f"column {name!r}")
        reason = str(error)
        code = error.code if isinstance(error, InputError) else "unsupported_column_type"
        if "UTF8" in reason:
            reason = "it is not UTF-8 text. Save the file as UTF-8"
            code = "invalid_encoding"
        if isinstance(error, CellParseError):
            reason += f" (row {chunk.positions[error.index] % (1 << ROW_INDEX_BITS) + 1:,})"
        raise InputError(f"{chunk.origin}, {subject}: {reason}.", code=code) from None


def _parse_floats(column: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
    return to_floats(parse_numbers(column, decimal_mark))


def _parse_vectors(model: Model, column: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
    """Parse the only prediction column, which holds a number or a vector in each row."""
    elements = expand_vectors(column) or [parse_numbers(column, decimal_mark)]
    predictions = np.column_stack([to_floats(element) for element in elements])
    is_binary = model.objective.is_classifier and model.output_count == 1
    if len(elements) == model.output_count or (is_binary and len(elements) == 2):
        return predictions
    if np.isnan(predictions).all():
        return np.full((len(column), model.output_count), np.nan)
    raise InputError(
        f"a prediction must have a value for each of the model's {model.output_count} outputs; "
        f"got {len(elements)}",
        code="invalid_vector",
    )


def _parse_id_keys(column: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
    ids = compute_id_keys(column, decimal_mark)
    return np.where(ids.format_codes == MISSING_ID, np.uint64(0), ids.keys)


def _parse_offsets(column: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
    offsets = _parse_floats(column, decimal_mark)
    if not np.isfinite(offsets).all():
        raise InputError("the offset must be a finite number in every row", code="invalid_offset")
    return offsets


def _parse_feature(
    buckets: BucketSet, column: ArrowColumn, decimal_mark: str | None
) -> tuple[np.ndarray, dict[str, int]]:
    if buckets.is_numeric_column:
        column = parse_numbers(column, decimal_mark)
    return encode_feature(buckets, column)


def _group_chunks(chunks: Iterable[RawChunk], chunk_size: int) -> Iterator[list[RawChunk]]:
    """Group consecutive chunks of the same schema, to amortize the overhead of small files."""
    for _, compatible_chunks in groupby(chunks, attrgetter("decimal_mark", "table.schema")):
        group: list[RawChunk] = []
        row_count = 0
        for chunk in compatible_chunks:
            group.append(chunk)
            row_count += len(chunk.positions)
            if 2 * row_count >= chunk_size:
                yield group
                group = []
                row_count = 0
        if group:
            yield group
