"""Build the batch that a period would have had with an incident."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.incidents import ColumnSummary, inject_incident
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import Grouping, RowChunk
from swift_airflow.core.stats.counts import Counts
from swift_airflow.sources.stream import RowStream


class PeriodInjector:
    """Injects incidents into one period. The cost is bounded by the size of its batch's sample.

    :param batch: The batch of all the period's clean rows.
    :param rows: The rows of `batch.sample`.
    """

    def __init__(self, reference: Reference, batch: Batch, rows: RowChunk) -> None:
        self._reference = reference
        self._batch = batch
        self._is_sampled = len(rows) < batch.row_count
        self._rows = replace(rows, segments=[]) if self._is_sampled else rows
        self._clean_sample_batch = self._count_rows(self._rows)

    def build_batch(
        self, index: int, incident: str, summary: ColumnSummary, rng: np.random.Generator
    ) -> Batch | None:
        """Inject an incident into the used feature `index`. Return None if no value changes."""
        bucket_sets = self._reference.model.columns.used_bucket_sets
        clean_values = self._rows.values
        values = list(clean_values)
        for key, column in inject_incident(clean_values, index, incident, summary, rng).items():
            values[key] = bucket_sets[key].mask_sentinel(column)
        if np.array_equal(values[index], clean_values[index], equal_nan=True):
            return None
        rows = replace(self._rows, values=values)
        injected = self._count_rows(replace(rows, logged_predictions=self._predict_logged(rows)))
        if not self._is_sampled:
            return injected
        counts = self._extrapolate_counts(injected.counts)
        return replace(self._batch, counts=counts, sample=injected.sample)

    def compute_impact(self, batch: Batch) -> float:
        """Compute the mean absolute margin change, as a fraction of the reference's margin std."""
        changes = np.abs(batch.sample.margins - self._clean_sample_batch.sample.margins)
        margin_std = self._reference.drift.margin_std
        return float(changes.mean() / margin_std) if margin_std > 0 else 0.0

    def _count_rows(self, rows: RowChunk) -> Batch:
        accumulator = self._reference.create_accumulator()
        accumulator.add(rows)
        return accumulator.build_batch()

    def _predict_logged(self, rows: RowChunk) -> np.ndarray | None:
        """Return the predictions that would have been logged, as an incident precedes serving."""
        logged = rows.logged_predictions
        if logged is None:
            return None
        model = self._reference.model
        clean = model.objective.predict(self._clean_sample_batch.sample.margins)
        changed = model.objective.predict(rows.compute_margins(model, rows.find_buckets(model)))
        is_logged = np.isfinite(logged)
        if not model.is_exact:  # A surrogate's residuals are kept, within the logged range.
            minimum = logged.min(where=is_logged, initial=changed.min())
            maximum = logged.max(where=is_logged, initial=changed.max())
            return np.where(is_logged, (logged + (changed - clean)).clip(minimum, maximum), logged)
        return np.where(is_logged & (changed != clean), changed, logged)

    def _extrapolate_counts(self, injected: Counts) -> Counts:
        """Scale the sample's counts to all rows. Unchanged counts keep their exact value."""
        exact, clean = self._batch.counts, self._clean_sample_batch.counts
        scale = self._batch.row_count / len(self._rows)

        def extrapolate_field(name: str, factor: float) -> np.ndarray:
            values, exact_values = getattr(injected, name), getattr(exact, name)
            is_unchanged = np.isclose(values, getattr(clean, name), rtol=1e-12, atol=0)
            return np.where(is_unchanged, exact_values, values * factor).astype(exact_values.dtype)

        offsets = self._reference.model.columns.bucket_offsets
        is_changed = np.logical_or.reduceat(
            injected.bucket_counts[0] != clean.bucket_counts[0], offsets[:-1]
        )
        # Rounding the cumulative counts keeps each column's total equal to the row count.
        scaled_counts = np.diff(np.rint(injected.bucket_counts.cumsum() * scale), prepend=0)
        return replace(
            exact,
            bucket_counts=np.where(
                is_changed.repeat(np.diff(offsets)), scaled_counts.astype(int), exact.bucket_counts
            ),
            out_of_range_counts=extrapolate_field("out_of_range_counts", scale),
            minimum=extrapolate_field("minimum", 1),
            maximum=extrapolate_field("maximum", 1),
            sums=extrapolate_field("sums", scale),
            excess_decimal_counts=extrapolate_field("excess_decimal_counts", scale),
        )


def read_rows(stream: RowStream, position_sets: Sequence[np.ndarray]) -> list[RowChunk]:
    """Read the rows at each set of positions, in one pass. The rows have no periods or labels."""
    requested = np.unique(np.concatenate(position_sets))
    chunks = [chunk.take(np.flatnonzero(np.isin(chunk.positions, requested))) for chunk in stream]
    rows = _concatenate_chunks(chunks)
    order = np.argsort(rows.positions)
    return [
        rows.take(order[np.searchsorted(rows.positions, positions, sorter=order)])
        for positions in position_sets
    ]


def _concatenate_chunks(chunks: Sequence[RowChunk]) -> RowChunk:
    def concatenate_optional(arrays: list[np.ndarray | None]) -> np.ndarray | None:
        present = [array for array in arrays if array is not None]
        return np.concatenate(present) if present else None

    return RowChunk(
        values=list(map(np.concatenate, zip(*(chunk.values for chunk in chunks), strict=True))),
        positions=np.concatenate([chunk.positions for chunk in chunks]),
        segments=[
            Grouping(parts[-1].keys, np.concatenate([part.indices for part in parts]))
            for parts in zip(*(chunk.segments for chunk in chunks), strict=True)
        ],
        logged_predictions=concatenate_optional([chunk.logged_predictions for chunk in chunks]),
        offsets=concatenate_optional([chunk.offsets for chunk in chunks]),
    )
