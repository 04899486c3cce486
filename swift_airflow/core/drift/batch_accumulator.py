"""Accumulate a stream of rows into mergeable batches, one for each period."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import call

import numpy as np

from swift_airflow.concurrency import thread_map
from swift_airflow.core.drift.batch import (
    MIN_SEGMENT_ROWS,
    SAMPLE_ROW_COUNT,
    SEGMENT_SAMPLE_FRACTION,
    Batch,
    SampledRows,
    SampledSegmentRows,
    UnseenCounts,
    compute_sample_size,
    merge_logged_summaries,
    merge_source_columns,
    merge_unseen_categories,
    pool_by_segment,
)
from swift_airflow.core.drift.bins import BIN_COUNT, NULL_BIN, Binning
from swift_airflow.core.drift.quantization import HASH_COUNT, Quantizer, hash_category
from swift_airflow.core.drift.redaction import (
    MIN_SHARED_ROWS,
    redact_counts,
    redact_predictions,
)
from swift_airflow.core.rows import Grouping, RowChunk, Segment, SourceColumn
from swift_airflow.core.stats.count_accumulator import CountAccumulator
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.stats.entity_sketch import EntitySketch
from swift_airflow.core.stats.row_sketch import RowSketchAccumulator
from swift_airflow.core.stats.sampling import BottomKSample
from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError

_MAX_COUNTS = 250_000_000  # Periods * buckets, plus the bins of their segments.
_MAX_SAMPLE_CELLS = 40_000_000  # Over all periods. Above it, each period's sample shrinks.
_MIN_SAMPLE_ROWS = 200
_SKETCH_FEATURE_COUNT = 12  # Hashing more features costs time, and separates few more rows.


class BatchAccumulator:
    """Counts chunks of rows by period. Rows without periods form a single one.

    :param logged_output_count: The number of logged predictions in a row.
    :param total_sample_size: Divided among the periods, but each may sample `SAMPLE_ROW_COUNT`.
    :param known_segments: By column, the values that keep their names however few rows have them.
    :param samples_values: Whether the samples have the `values` that causes need.
    """

    def __init__(
        self,
        model: Model,
        binning: Binning,
        logged_output_count: int,
        seed: int,
        total_sample_size: int = SAMPLE_ROW_COUNT,
        known_segments: Mapping[str, Sequence[Category]] | None = None,
        samples_values: bool = False,
    ) -> None:
        bucket_offsets = model.columns.bucket_offsets
        bucket_counts = np.diff(bucket_offsets)
        bin_offsets = BIN_COUNT * np.arange(len(bucket_offsets))
        self._model = model
        self._quantizer = binning.quantizer
        self._sample_size = compute_sample_size(len(bucket_counts))
        self._total_sample_size = total_sample_size
        self._bucket_bins = model.columns.split_by_feature(binning.bucket_bins.astype(np.int32))
        self._period_labels: Sequence[str] = [""]
        self._by_period = CountAccumulator(bucket_offsets, binning.ranges, binning.decimal_scales)
        self._by_segment = CountAccumulator(
            bin_offsets, binning.ranges, binning.decimal_scales, self._bucket_bins
        )
        self._segment_groups: dict[tuple[int, Segment], int] = {}
        self._sketches = RowSketchAccumulator()
        self._sketch_features = np.argsort(-bucket_counts, kind="stable")[:_SKETCH_FEATURE_COUNT]
        self._unseen_by_period: dict[int, UnseenCounts] = {}
        self._entities: dict[int, EntitySketch] = {}
        self._known_segments = known_segments or {}
        self._source_columns: dict[str, SourceColumn] = {}
        self._samples_values = samples_values
        self._index_dtype = np.min_scalar_type(bucket_counts.max(initial=0))
        self._sample = BottomKSample(self._sample_size, seed)
        no_indices = np.empty((0, len(bucket_counts)), self._index_dtype)
        no_predictions = np.empty((0, logged_output_count))
        no_cells = np.empty(no_indices.shape, float if samples_values else np.int32)
        no_positions = np.empty(0, int)
        self._sample.add(no_positions, no_indices, np.empty(0), no_predictions, no_cells)
        self._segment_sample = BottomKSample(int(self._sample_size * SEGMENT_SAMPLE_FRACTION), seed)
        self._segment_sample.add(no_positions, no_cells)
        self._logged_summaries: dict[int, np.ndarray] = {}

    def add(self, rows: RowChunk) -> np.ndarray:
        """Count the rows, and return their bucket indices, (used features, rows)."""
        periods = None
        if rows.periods:
            self._period_labels = rows.periods.keys
            periods = rows.periods.indices
        self._validate_size()
        adders = [self._by_period.start_chunk(len(rows), periods)]
        for segments in rows.segments:
            groups = self._assign_segment_groups(periods, segments)
            adders.append(self._by_segment.start_chunk(len(rows), groups))
            self._add_to_segment_sample(rows, groups)
        bucket_sets = self._model.columns.used_bucket_sets
        bucket_indices = np.empty((len(bucket_sets), len(rows)), np.int32)

        # One task does all of a column's work, so its values are loaded from memory once.
        def count_feature(feature: int) -> None:
            bucket_sets[feature].find_buckets(rows.values[feature], bucket_indices[feature])
            for add_column in adders:
                add_column(feature, rows.values[feature], bucket_indices[feature])

        sketch_columns = [rows.values[feature] for feature in self._sketch_features]
        tasks = [partial(self._sketches.add, len(rows), sketch_columns, periods)]
        tasks += [partial(count_feature, feature) for feature in range(len(bucket_sets))]
        list((thread_map if rows.use_threads else map)(call, tasks))
        self._add_to_sample(rows, bucket_indices, periods)
        self._record_unseen_categories(rows, periods)
        self._source_columns = merge_source_columns([self._source_columns, rows.source_columns])
        if rows.logged_predictions is not None:
            self._summarize_logged(rows.logged_predictions, rows.periods)
        if rows.id_keys is not None and len(rows):
            self._sketch_entities(rows.id_keys, rows)
        return bucket_indices

    def build_batch(self) -> Batch:
        """Build the batch of rows that have no periods."""
        (batch,) = self.build_batches().values()
        return batch

    def build_batches(self) -> dict[str, Batch]:
        """Build each period's batch, keyed by its label."""
        period_count = len(self._period_labels)
        counts = self._by_period.get_counts(period_count)
        group_counts = self._by_segment.get_counts(len(self._segment_groups))
        segment_names = self._name_segments(group_counts)
        null_buckets = self._model.columns.bucket_offsets[1:] - 1
        counts = _redact_counts(counts, null_buckets, self._quantizer)
        null_bins = BIN_COUNT * np.arange(len(null_buckets)) + NULL_BIN
        group_counts = _redact_counts(group_counts, null_bins, self._quantizer)
        groups_by_period: list[dict[Segment, int]] = [{} for _ in range(period_count)]
        for (period, segment), group in self._segment_groups.items():
            groups_by_period[period][segment_names[segment]] = group
        sketches = self._sketches.build_sketches(period_count)
        sample_columns = self._sample.split_by_group(period_count)
        samples = thread_map(lambda columns: self._build_sample(*columns), sample_columns)
        group_samples = self._segment_sample.split_by_group(len(self._segment_groups))
        no_rows = [column[:0] for column in self._segment_sample.get_columns()]
        batches = {}
        for period, groups in enumerate(groups_by_period):
            segments, segment_counts = pool_by_segment(
                list(groups), group_counts.select_groups(list(groups.values()))
            )
            parts = [group_samples[groups[segment]] for segment in segments]
            indices = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
            positions, cells = map(np.concatenate, zip(no_rows, *parts, strict=True))
            sample, logged_summary = self._redact_logged(period, samples[period])
            batches[self._period_labels[period]] = Batch(
                counts=counts.select_groups(slice(period, period + 1)),
                segments=segments,
                segment_counts=segment_counts,
                sample=sample,
                segment_sample=SampledSegmentRows(indices, positions, *self._split_cells(cells)),
                logged_summary=logged_summary,
                identity=sketches[period],
                unseen_categories=self._unseen_by_period.get(period, {}),
                source_columns=self._source_columns,
                entities=self._entities.get(period),
            )
        return batches

    def _redact_logged(self, period: int, sample: SampledRows) -> tuple[SampledRows, np.ndarray]:
        """Return the sample and the period's `logged_summary`, without raw impossible values."""
        if period not in self._logged_summaries:
            return sample, np.empty((3, 0))
        predictions = self._model.objective.predict(sample.margins)
        *extremes, invalid_counts = self._logged_summaries[period]
        summary = np.vstack([redact_predictions(np.array(extremes), predictions), invalid_counts])
        return replace(sample, logged=redact_predictions(sample.logged, predictions)), summary

    def _assign_segment_groups(
        self, periods: np.ndarray | None, segments: Grouping[Segment]
    ) -> np.ndarray:
        """Return each row's group index. A group is a (period, segment) pair that occurs."""
        cells = segments.indices
        if periods is not None:
            cells = periods * len(segments.keys) + cells
        group_by_cell = np.bincount(cells)
        for cell in np.flatnonzero(group_by_cell).tolist():
            period, segment = divmod(cell, len(segments.keys))
            key = (period, segments.keys[segment])
            group_by_cell[cell] = self._segment_groups.setdefault(key, len(self._segment_groups))
        self._validate_size()
        return group_by_cell[cells]

    def _add_to_sample(
        self, rows: RowChunk, bucket_indices: np.ndarray, periods: np.ndarray | None
    ) -> None:
        period_count = len(self._period_labels)
        max_size = _MAX_SAMPLE_CELLS // (period_count * max(len(bucket_indices), 1))
        total_size = self._total_sample_size * self._sample_size // SAMPLE_ROW_COUNT
        requested_size = max(total_size // period_count, self._sample_size)
        self._sample.size = min(max(max_size, _MIN_SAMPLE_ROWS), requested_size)
        indices = self._sample.find_candidates(rows.positions, periods)
        logged = rows.logged_predictions
        self._sample.add(
            rows.positions[indices],
            bucket_indices.take(indices, axis=1).astype(self._index_dtype).T,
            np.zeros(len(indices)) if rows.offsets is None else rows.offsets[indices],
            np.empty((len(indices), 0)) if logged is None else logged[indices],
            self._select_cells(rows, indices),
            groups=None if periods is None else periods[indices],
        )

    def _add_to_segment_sample(self, rows: RowChunk, groups: np.ndarray) -> None:
        indices = self._segment_sample.find_candidates(rows.positions, groups)
        cells = self._select_cells(rows, indices)
        self._segment_sample.add(rows.positions[indices], cells, groups=groups[indices])

    def _select_cells(self, rows: RowChunk, indices: np.ndarray) -> np.ndarray:
        """Return the rows' values if they are sampled, or else their codes, which are smaller."""
        values = np.empty((len(rows.values), len(indices)))
        for column, selected in zip(rows.values, values, strict=True):
            selected[:] = column[indices]
        return values.T if self._samples_values else self._quantizer.encode(values.T)

    def _split_cells(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a sample's `codes` and `values`. Only the rows that stayed in it are encoded."""
        if self._samples_values:
            return self._quantizer.encode(cells), cells
        return cells, np.empty((len(cells), 0))

    def _sketch_entities(self, id_keys: np.ndarray, rows: RowChunk) -> None:
        for period, indices in _split_by_period(rows.periods):
            values = [column[indices] for column in rows.values]
            sketch = EntitySketch.from_rows(id_keys[indices], values)
            earlier = self._entities.get(period)
            self._entities[period] = (
                EntitySketch.merge_sketches([earlier, sketch]) if earlier else sketch
            )

    def _summarize_logged(self, logged: np.ndarray, periods: Grouping[str] | None) -> None:
        for period, indices in _split_by_period(periods):
            values = np.ascontiguousarray(logged[indices].T)
            is_finite = np.isfinite(values)
            minimum = values.min(axis=1, where=is_finite, initial=np.inf)
            maximum = values.max(axis=1, where=is_finite, initial=-np.inf)
            summary = np.array([minimum, maximum, np.count_nonzero(~is_finite, axis=1)])
            earlier = self._logged_summaries.get(period)
            parts = [summary] if earlier is None else [earlier, summary]
            self._logged_summaries[period] = merge_logged_summaries(parts)

    def _build_sample(
        self,
        positions: np.ndarray,
        buckets: np.ndarray,
        offsets: np.ndarray,
        logged: np.ndarray,
        cells: np.ndarray,
    ) -> SampledRows:
        margins = self._model.forest.compute_margins(buckets.T.astype(np.int32, order="C"))
        return SampledRows(positions, margins + offsets[:, None], logged, *self._split_cells(cells))

    def _record_unseen_categories(self, rows: RowChunk, periods: np.ndarray | None) -> None:
        """Count the unseen categories that many of the chunk's rows have, by period."""
        for feature, counts in rows.unseen_categories.items():
            shared = {name: count for name, count in counts.items() if count >= MIN_SHARED_ROWS}
            shared = merge_unseen_categories([{feature: shared}])[feature]
            counts_by_period = {0: shared}
            if periods is not None:
                counts_by_period = self._split_unseen_counts(shared, rows, feature, periods)
            for period, period_counts in counts_by_period.items():
                parts = [self._unseen_by_period.get(period, {}), {feature: period_counts}]
                self._unseen_by_period[period] = merge_unseen_categories(parts)

    def _split_unseen_counts(
        self, counts: dict[str, int], rows: RowChunk, feature: int, periods: np.ndarray
    ) -> dict[int, dict[str, int]]:
        """Find each category's periods by its hash, which is the fractional part of its value."""
        hashes = np.rint((rows.values[feature] - self._quantizer.centres[feature]) * HASH_COUNT)
        counts_by_period: dict[int, dict[str, int]] = {}
        for name, count in counts.items():
            period_counts = np.bincount(periods[hashes == hash_category(name)])
            for period in np.flatnonzero(period_counts).tolist():
                counts_by_period.setdefault(period, {})[name] = min(
                    int(period_counts[period]), count
                )
        return counts_by_period

    def _name_segments(self, group_counts: Counts) -> dict[Segment, Segment]:
        """Map each segment to itself, or to a numbered member of its pool if its value is rare."""
        row_counts: Counter[Segment] = Counter()
        for (_, segment), group in self._segment_groups.items():
            row_counts[segment] += int(group_counts.row_counts[group])
        known = {name: set(values) for name, values in self._known_segments.items()}
        names = {}
        for index, (segment, row_count) in enumerate(row_counts.items()):
            is_known = segment.value is None or segment.value in known.get(segment.column, ())
            is_rare = row_count < MIN_SEGMENT_ROWS and not is_known
            names[segment] = Segment(segment.column, index, is_pool=True) if is_rare else segment
        return names

    def _validate_size(self) -> None:
        columns = self._model.columns
        size = len(self._period_labels) * int(columns.bucket_offsets[-1])
        size += len(self._segment_groups) * len(columns.used_indices) * BIN_COUNT
        if size > _MAX_COUNTS:
            raise InputError(
                f"The periods and segments must fit in {_MAX_COUNTS:,} counts; they need {size:,}. "
                "Use fewer periods, or segment_by columns with fewer values.",
                code="too_many_counts",
            )


def _split_by_period(periods: Grouping[str] | None) -> list[tuple[int, np.ndarray | slice]]:
    """Return each period's index, with the indices of its rows."""
    if periods is None:
        return [(0, slice(None))]
    return [(int(periods.indices[indices[0]]), indices) for _, indices in periods.iter_groups()]


def _redact_counts(counts: Counts, null_indices: np.ndarray, quantizer: Quantizer) -> Counts:
    value_counts = counts.row_counts[:, None] - counts.bucket_counts[:, null_indices]
    return redact_counts(counts, value_counts, quantizer)
