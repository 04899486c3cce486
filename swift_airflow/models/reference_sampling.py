"""Draw a uniform sample of the reference, with its values as stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from swift_airflow.core.rows import AuxiliaryColumns, RowChunk
from swift_airflow.core.settings import FitSettings
from swift_airflow.core.stats.sampling import BottomKSample
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError
from swift_airflow.models.mlflow import InputSignature
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import parse_numbers, to_floats
from swift_airflow.parsing.vectors import expand_vectors
from swift_airflow.sources.base import RawChunk, ReadRequest, Source
from swift_airflow.sources.stream import RowStream, parse_column

SAMPLE_ROW_COUNT = 10_000
# Arrow's `take` does not support view types.
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class SampledSource:
    """A sample that implements `Source`, so that it is parsed like the whole reference."""

    raw_chunks: list[RawChunk]
    first_rows: pa.Table  # The reference's head, with every column.
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(len(chunk.positions) for chunk in self.raw_chunks)

    @property
    def column_names(self) -> list[str]:
        return self.raw_chunks[0].table.column_names

    def read_floats(self, name: str) -> np.ndarray:
        """Read a column as floats, with NaN for null."""
        columns = [parse_column(chunk, name, parse_numbers) for chunk in self.raw_chunks]
        return np.concatenate([to_floats(column) for column in columns])

    def read_vectors(self, name: str) -> np.ndarray:
        """Read a column of numbers or of vectors, (rows, elements)."""
        parts = [parse_column(chunk, name, _parse_vectors) for chunk in self.raw_chunks]
        length = max(part.shape[1] for part in parts)
        if any(part.shape[1] < length and not np.isnan(part).all() for part in parts):
            raise InputError(
                f"The reference's column {name!r} has vectors of different lengths.",
                code="invalid_vector",
            )
        return np.concatenate([np.resize(part, (len(part), length)) for part in parts])

    def read_head(self, names: list[str]) -> pa.Table:
        return self.first_rows

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        for chunk in self.raw_chunks:
            yield replace(chunk, table=chunk.table.select(request.columns))


@dataclass(frozen=True)
class ReferenceData:
    """The reference's source, and the roles of its columns."""

    source: Source
    period_column: str | None
    label_column: str | None
    settings: FitSettings
    signature: InputSignature = field(default_factory=InputSignature)

    def read_head(self, features: list[str]) -> pa.Table:
        """Read the first rows.

        :param features: The model's feature names. If empty, the label, period, id, prediction
            and offset columns are dropped, so that only candidate features remain.
        """
        for name in features:
            if name == self.label_column or name in self.settings.prediction_columns:
                role = "label" if name == self.label_column else "prediction"
                raise InputError(
                    f"The {role} column {name!r} must not be one of the model's features.",
                    code="column_role_conflict",
                )
        head = self.source.read_head(features)
        if features:
            return head
        non_features = [self.label_column, self.period_column, self.settings.id_column]
        non_features += self._auxiliary_names
        matched = match_names(filter(None, non_features), head.column_names)
        return head.drop_columns(list(matched.values()))

    def sample_source(
        self, head: pa.Table, numeric_names: list[str], raw_names: list[str], max_rows: int
    ) -> SampledSource:
        """Sample features, labels, predictions and offsets in one pass over the reference.

        :param numeric_names: The features that are known to be numeric.
        :param raw_names: The features to read unparsed.
        """
        request = ReadRequest(
            [*numeric_names, *self._auxiliary_names],
            [*raw_names, *filter(None, [self.label_column])],
            headerless_names=self.settings.features or [],
        )
        sample = BottomKSample(max_rows, self.settings.random_state)
        chunks = []
        for chunk in self.source.iter_chunks(request):
            chunks.append(_take_rows(chunk, sample.find_candidates(chunk.positions)))
            sample.add(chunks[-1].positions)
        positions = sample.get_columns()[0] if chunks else np.empty(0)
        if len(positions) < 2:
            raise InputError(
                f"The reference must have at least 2 rows; got {len(positions)}.",
                code="too_few_rows",
            )
        chunks = [_take_rows(chunk, _find_members(chunk.positions, positions)) for chunk in chunks]
        return SampledSource([chunk for chunk in chunks if len(chunk.positions)], head)

    def read_logged_predictions(self, source: SampledSource) -> np.ndarray | None:
        """Read a sample's logged predictions, (rows, outputs), if there are any."""
        names = self.settings.prediction_columns
        if not names:
            return None
        predictions = np.column_stack([source.read_vectors(name) for name in names])
        return predictions[:, 1:] if predictions.shape[1] == 2 else predictions

    def parse_rows(self, source: SampledSource, model: Model) -> RowChunk:
        """Parse a sample into the model's feature values, labels, predictions and offsets."""
        settings = self.settings
        _validate_prediction_column_count(len(settings.prediction_columns), model)
        label_column = self.label_column if model.objective.loss else None
        auxiliary = AuxiliaryColumns(settings.prediction_columns, settings.offset_column)
        stream = RowStream(source, model, None, label_column, auxiliary)
        return sample_rows(stream, settings.random_state, len(source))

    @property
    def _auxiliary_names(self) -> list[str]:
        return [*self.settings.prediction_columns, *filter(None, [self.settings.offset_column])]


def sample_rows(
    stream: Iterable[RowChunk], seed: int, max_rows: int = SAMPLE_ROW_COUNT
) -> RowChunk:
    """Draw a uniform sample of a non-empty stream, without its periods and segments."""
    sample = BottomKSample(max_rows, seed)
    for chunk in stream:
        candidates = sample.find_candidates(chunk.positions)
        rows = chunk if len(candidates) == len(chunk) else chunk.take(candidates)
        optional = {
            "labels": rows.labels,
            "logged_predictions": rows.logged_predictions,
            "offsets": rows.offsets,
        }
        present = {name: column for name, column in optional.items() if column is not None}
        sample.add(rows.positions, *present.values(), *rows.values)
    positions, *columns = sample.get_columns()
    sampled = dict(zip(present, columns, strict=False))
    return RowChunk(
        values=columns[len(sampled) :],
        positions=positions,
        labels=sampled.get("labels"),
        logged_predictions=sampled.get("logged_predictions"),
        offsets=sampled.get("offsets"),
    )


def build_strided_slice(row_count: int, target_count: int) -> slice:
    """Select evenly spaced rows: all of them, or from `target_count` to twice as many."""
    return slice(None, None, max(row_count // target_count, 1))


def _validate_prediction_column_count(column_count: int, model: Model) -> None:
    output_count = model.output_count
    # A binary classifier may log both probabilities, and one column may hold vectors.
    is_binary = output_count == 1 and model.objective.is_classifier
    if column_count not in (0, 1, output_count) and not (is_binary and column_count == 2):
        expected = "one column" if output_count == 1 else f"{output_count} columns, one per class"
        raise InputError(
            f"prediction_column must name {expected}; got {column_count}.",
            code="prediction_column_count_mismatch",
        )


def _parse_vectors(column: pa.ChunkedArray, decimal_mark: str | None) -> np.ndarray:
    elements = expand_vectors(column) or [parse_numbers(column, decimal_mark)]
    return np.column_stack([to_floats(element) for element in elements])


def _take_rows(chunk: RawChunk, indices: np.ndarray) -> RawChunk:
    if len(indices) == len(chunk.positions):
        return chunk
    columns = {
        name: column.cast(_VIEW_REPLACEMENTS.get(column.type, column.type)).take(indices)
        for name, column in zip(chunk.table.column_names, chunk.table.columns, strict=True)
    }
    return replace(chunk, table=pa.table(columns), positions=chunk.positions[indices])


def _find_members(positions: np.ndarray, sorted_positions: np.ndarray) -> np.ndarray:
    """Return `flatnonzero(isin(positions, sorted_positions))`, without a sort for each chunk."""
    indices = np.searchsorted(sorted_positions, positions).clip(max=len(sorted_positions) - 1)
    return np.flatnonzero(sorted_positions[indices] == positions)
