"""Reduce a batch to its `PeriodStatistics`."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.batch import MIN_SEGMENT_ROWS, Batch, pool_by_segment
from swift_airflow.core.drift.bins import BIN_COUNT, NULL_BIN, UNSEEN_BIN, Binning, sum_by_bin
from swift_airflow.core.drift.dependence import compute_covariance
from swift_airflow.core.drift.outputs import PREDICTION, get_monitored_outputs
from swift_airflow.core.drift.quantization import HASH_COUNT, NULL_CODE, get_slots, hash_category
from swift_airflow.core.drift.statistics import (
    FIELD_COUNT,
    PROFILE_SIZE,
    ColumnLayout,
    PeriodStatistics,
    get_layout,
)
from swift_airflow.core.periods import Period
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.counts import INFINITE, Counts
from swift_airflow.core.trees.model import Model

_QUANTILES = (np.arange(PROFILE_SIZE) + 0.5) / PROFILE_SIZE
_MIN_CODE_COUNT = 4  # Within a column's range. With fewer, its quantiles are unknown.
# All but the largest clip(_SEGMENT_CELL_BUDGET / features, *_SEGMENT_COUNT_BOUNDS) are pooled.
_SEGMENT_CELL_BUDGET = 6000
_SEGMENT_COUNT_BOUNDS = (10, 100)
_MIN_FINGERPRINT_ROWS = 20  # With fewer distinct rows, two periods can be identical by chance.


@dataclass(frozen=True, eq=False)
class BatchSummarizer:
    """Summarizes the batches of one reference. The columns are the used features, then outputs."""

    model: Model
    binning: Binning

    @cached_property
    def layout(self) -> ColumnLayout:
        # Two models' outputs are not comparable, so the outputs' names identify the model.
        model_hash = f"{zlib.crc32(self.model.forest.leaf_values.tobytes()):x}"
        outputs = [f"{PREDICTION} {index} {model_hash}" for index in range(self.model.output_count)]
        bucket_sets = self.model.columns.used_bucket_sets
        is_categorical = [buckets.categories is not None for buckets in bucket_sets]
        names = (*self.model.columns.used_names, *outputs)
        return get_layout(names, (*is_categorical, *[False] * len(outputs)))

    @cached_property
    def category_hashes(self) -> dict[int, np.ndarray]:
        """For each categorical feature, the hash of each code: the known, then the unseen."""
        return {
            feature: np.array([*map(hash_category, buckets.categories), *range(HASH_COUNT)])
            for feature, buckets in enumerate(self.model.columns.used_bucket_sets)
            if buckets.categories is not None
        }

    def compute_statistics(
        self, batch: Batch, period: Period | None, partition_count: int = 1
    ) -> PeriodStatistics:
        """Summarize all rows, and each segment that is large enough."""
        targets = _assign_pools(batch)
        segments, counts = self.count_by_group(batch)
        summaries = np.full((len(counts), len(self.layout.names), FIELD_COUNT), np.nan)
        profiles = np.full((*summaries.shape[:2], PROFILE_SIZE), np.nan, np.float32)
        features = slice(len(self.binning.ranges))
        summaries[:, features] = summarize_bin_counts(counts)
        self.complete_summaries(summaries[:, features])
        covariance = None
        if batch.sample.codes.size:  # Formats 1 and 2 sampled no values.
            samples = [batch.sample.codes]
            for segment in segments:
                members = [index for index, target in enumerate(targets) if target == segment]
                is_member = np.isin(batch.segment_sample.segments, members)
                samples.append(batch.segment_sample.codes[is_member])
            for group, codes in enumerate(samples):
                self._summarize_codes(codes, summaries[group, features], profiles[group, features])
            columns = self.binning.dependence_features
            covariance = compute_covariance(batch.sample.codes, columns, self.category_hashes)
        outputs = slice(features.stop, None)
        _summarize_outputs(batch, summaries[0, outputs], profiles[0, outputs])
        _summarize_profiles(summaries, profiles, ~self.layout.is_categorical)
        sketch = batch.identity
        is_distinctive = sketch is not None and len(sketch.hashes) >= _MIN_FINGERPRINT_ROWS
        pairs = zip(batch.segments, targets, strict=True)
        return PeriodStatistics(
            start=period.start.replace(tzinfo=None) if period else None,
            frequency=period.frequency if period else None,
            names=list(self.layout.names),
            is_categorical=self.layout.is_categorical,
            row_counts=counts.row_counts,
            summaries=summaries,
            profiles=profiles,
            segments=segments,
            pooled_segments=[segment for segment, target in pairs if segment != target],
            covariance=covariance,
            fingerprint=f"{sketch.fingerprint:x}" if sketch and is_distinctive else None,
            duplicate_fraction=sketch.duplicate_fraction if sketch else None,
            partition_count=partition_count,
            entities=batch.entities,
        )

    def count_by_group(self, batch: Batch) -> tuple[list[Segment], Counts]:
        """Return the segments to evaluate, and the counts by bin of all rows and then of each."""
        overall = self.merge_buckets(batch.counts)
        if not batch.segments:
            return [], overall
        segments, counts = pool_by_segment(_assign_pools(batch), batch.segment_counts)
        large = np.flatnonzero(counts.row_counts >= MIN_SEGMENT_ROWS)
        counts = Counts.concatenate_groups([overall, counts.select_groups(large)])
        return [segments[group] for group in large], counts

    def select_segment_rows(self, batch: Batch, segment: Segment) -> np.ndarray:
        """Return a mask of the rows in `batch.segment_sample` that are evaluated in `segment`."""
        members = [index for index, target in enumerate(_assign_pools(batch)) if target == segment]
        return np.isin(batch.segment_sample.segments, members)

    def merge_buckets(self, counts: Counts) -> Counts:
        """Convert one group's counts by bucket to counts by bin."""
        offsets = self.model.columns.bucket_offsets
        by_bin = sum_by_bin(counts.bucket_counts[0], self.binning.bucket_bins, offsets)
        return replace(counts, bucket_counts=by_bin.astype(np.int64).reshape(1, -1))

    def complete_summaries(self, summaries: np.ndarray) -> None:
        """Apply the column types to `summarize_bin_counts`, (groups, used features, fields)."""
        summaries[..., field.DECIMAL_SCALE] = self.binning.decimal_scales
        for feature, hashes in self.category_hashes.items():
            summaries[:, feature, [field.MEAN, field.DECIMAL_FRACTION]] = np.nan
            extremes = summaries[:, feature, field.MINIMUM : field.MAXIMUM + 1]
            codes = np.nan_to_num(extremes).astype(int)
            # Only whether the column is constant is meaningful, and then its value.
            is_constant = extremes[:, :1] == extremes[:, 1:]
            extremes[:] = np.where(is_constant, hashes[codes], [0, HASH_COUNT]) + 0 * extremes

    def _summarize_codes(
        self, codes: np.ndarray, summaries: np.ndarray, profiles: np.ndarray
    ) -> None:
        """Fill in one group's `summaries` and `profiles` from its sample, (rows, features)."""
        ordered = np.sort(codes.T, axis=1)
        quantile_codes = _summarize_sorted(ordered, ordered != NULL_CODE, summaries)
        quantiles = self.binning.quantizer.decode(quantile_codes.T).T
        # Rounding to the column's decimals restores discrete values exactly.
        scales = self.binning.decimal_scales[:, None]
        is_rounded = summaries[:, [field.DECIMAL_FRACTION]] == 0
        quantiles = np.where(is_rounded, np.rint(quantiles * scales) / scales, quantiles)
        quantiles = quantiles.clip(summaries[:, [field.MINIMUM]], summaries[:, [field.MAXIMUM]])
        profiles[:] = quantiles.clip(-1e38, 1e38)
        # Far from the grid's centre, as after a change of unit, a few codes hold all the values.
        with np.errstate(invalid="ignore", over="ignore"):  # The extremes can be infinite.
            widths = summaries[:, field.MAXIMUM] - summaries[:, field.MINIMUM]
        steps = self.binning.quantizer.compute_steps(profiles[:, PROFILE_SIZE // 2])
        is_coarse = (widths > 0) & (widths < _MIN_CODE_COUNT * steps)
        is_coarse &= self.binning.quantizer.scales > 0
        profiles[is_coarse] = np.nan
        summaries[is_coarse, field.MODE_FRACTION : field.MAXIMUM_FRACTION + 1] = np.nan
        for feature, hashes in self.category_hashes.items():
            size = int(summaries[feature, field.SAMPLE_SIZE])
            slots = get_slots(hashes[ordered[feature, :size]])
            profiles[feature] = np.bincount(slots.ravel(), minlength=PROFILE_SIZE) / (
                size or np.nan
            )
            summaries[feature, field.MAXIMUM_FRACTION] = np.nan


def summarize_bin_counts(counts: Counts) -> np.ndarray:
    """Compute the fields that counts by bin give, (groups, columns, fields)."""
    by_bin = counts.bucket_counts.reshape(len(counts), -1, BIN_COUNT)
    row_counts = np.maximum(counts.row_counts, 1)[:, None]
    infinite_counts = counts.out_of_range_counts[..., INFINITE]
    finite_counts = by_bin.sum(axis=-1) - by_bin[..., NULL_BIN] - infinite_counts
    finite_counts = np.where(finite_counts > 0, finite_counts, np.nan)
    has_values = counts.minimum <= counts.maximum
    summaries = np.full((*counts.sums.shape, FIELD_COUNT), np.nan)
    summaries[..., field.NULL_FRACTION] = by_bin[..., NULL_BIN] / row_counts
    summaries[..., field.INFINITE_FRACTION] = infinite_counts / row_counts
    summaries[..., field.UNSEEN_FRACTION] = by_bin[..., UNSEEN_BIN] / row_counts
    summaries[..., field.DECIMAL_FRACTION] = counts.excess_decimal_counts / finite_counts
    summaries[..., field.MINIMUM] = np.where(has_values, counts.minimum, np.nan)
    summaries[..., field.MAXIMUM] = np.where(has_values, counts.maximum, np.nan)
    # Rounding hides the order of summation, so that shards and reruns give equal statistics.
    mantissas, exponents = np.frexp(counts.sums / finite_counts)
    summaries[..., field.MEAN] = np.ldexp(np.rint(mantissas * 2**30), exponents - 30)
    return summaries


def _summarize_sorted(ordered: np.ndarray, is_valid: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the sample size and the point masses to `out`, and return the quantiles.

    :param ordered: (columns, rows), each sorted with its nulls last.
    """
    sizes = is_valid.sum(axis=1)
    indices = np.arange(ordered.shape[1])
    is_run_start = np.ones(ordered.shape, bool)
    is_run_start[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run_lengths = (indices + 1 - np.maximum.accumulate(indices * is_run_start, axis=1)) * is_valid
    columns = np.arange(len(ordered))
    divisors = np.where(sizes > 0, sizes, np.nan)
    out[:, field.SAMPLE_SIZE] = sizes
    out[:, field.MODE_FRACTION] = run_lengths.max(axis=1) / divisors
    out[:, field.MAXIMUM_FRACTION] = run_lengths[columns, sizes - 1] / divisors
    return ordered[columns[:, None], (_QUANTILES * sizes[:, None]).astype(int)]


def _summarize_outputs(batch: Batch, summaries: np.ndarray, profiles: np.ndarray) -> None:
    values = get_monitored_outputs(batch.sample).T
    if not values.size:
        return
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=1)
    profiles[:] = _summarize_sorted(ordered, ~np.isnan(ordered), summaries).clip(-1e38, 1e38)
    # A forest has few distinct outputs, whose point masses vary by chance.
    summaries[:, [field.MODE_FRACTION, field.MAXIMUM_FRACTION]] = np.nan
    summaries[:, field.NULL_FRACTION] = np.isnan(ordered).mean(axis=1)
    finite_counts = summaries[:, field.SAMPLE_SIZE]
    summaries[:, field.MEAN] = np.nansum(ordered, axis=1) / np.where(
        finite_counts, finite_counts, np.nan
    )
    summaries[:, field.MINIMUM] = ordered[:, 0]
    summaries[:, field.MAXIMUM] = np.fmax.reduce(ordered, axis=1)
    if batch.logged_summary.size:  # Logged predictions are checked in every row.
        minimum, maximum, invalid_counts = batch.logged_summary
        summaries[:, field.NULL_FRACTION] = invalid_counts / batch.row_count
        summaries[:, field.MINIMUM] = np.where(minimum <= maximum, minimum, np.nan)
        summaries[:, field.MAXIMUM] = np.where(minimum <= maximum, maximum, np.nan)


def _summarize_profiles(summaries: np.ndarray, profiles: np.ndarray, mask: np.ndarray) -> None:
    """Fill in the location and spread of the numeric columns, which `mask` selects."""
    quantiles = profiles[:, mask].astype(float)
    summaries[:, mask, field.TRIMMED_MEAN] = quantiles.mean(axis=-1)
    summaries[:, mask, field.LOWER_TAIL] = quantiles[..., 1:5].mean(axis=-1)
    summaries[:, mask, field.MIDDLE] = quantiles[..., 18:30].mean(axis=-1)
    summaries[:, mask, field.UPPER_TAIL] = quantiles[..., -7:-1].mean(axis=-1)
    summaries[:, mask, field.STD] = quantiles.std(axis=-1)


def _assign_pools(batch: Batch) -> list[Segment]:
    """Return the segment that each of the batch's is evaluated in: itself, or its column's pool."""
    counts = batch.segment_counts
    max_rank = np.clip(_SEGMENT_CELL_BUDGET // max(counts.sums.shape[1], 1), *_SEGMENT_COUNT_BOUNDS)
    ranks: Counter[str] = Counter()
    targets = list(batch.segments)
    for group in np.argsort(-counts.row_counts, kind="stable"):
        segment = batch.segments[group]
        ranks[segment.column] += 1
        is_small = segment.is_pool or counts.row_counts[group] < MIN_SEGMENT_ROWS
        if is_small or ranks[segment.column] > max_rank:
            targets[group] = Segment(segment.column, None, is_pool=True)
    return targets
