"""Estimates each bucket's SHAP statistics from a reference that may be too large to explain fully.

Every row is counted. In a large reference, each bucket's first rows (its head) are explained, so
that a rare bucket is exact, and a uniform sample represents its remaining rows (its tail).
"""

from dataclasses import dataclass

import numpy as np

from swift_airflow.concurrency import split_range, split_range_by_thread, thread_map
from swift_airflow.core.kernels import kernel
from swift_airflow.core.stats.sampling import BernoulliSample
from swift_airflow.core.trees.treeshap import TreeShap

MAX_EXPLAINED_ROWS = 1 << 20  # A reference of up to a million rows is explained fully.

# The head size shrinks as the bucket count grows, or nearly every row would be in some head.
_MIN_HEAD_SIZE = 10
_MAX_HEAD_SIZE = 1000
_HEAD_FRACTION = 1 / 8  # Of the sample size, over all buckets of the feature with the most buckets.
# A change of unit moves most rows to a feature's outermost buckets, so those get larger heads in
# the features with the widest range of mean SHAP values.
_TOP_FEATURE_COUNT = 4
_OUTERMOST_HEAD_FRACTION = 1 / 8  # Of the sample size, for each outermost bucket.
_MAX_BLOCK_VALUES = 4_000_000  # SHAP values in memory at once.
_HEAD, _TAIL = range(2)
_VALUE, _SQUARE, _ABSOLUTE = range(3)


@dataclass(frozen=True, eq=False)
class BucketShapStatistics:
    """The moments of the SHAP values in each bucket. The features' buckets are concatenated."""

    bucket_offsets: np.ndarray  # The index of each feature's first bucket, then the total count.
    row_counts: np.ndarray  # (all buckets,)
    means: np.ndarray  # (all buckets, outputs, 3): of _VALUE, _SQUARE and _ABSOLUTE

    def compute_mean_shap(self, fill_values: np.ndarray) -> np.ndarray:
        """Compute the means, (all buckets, outputs). Empty buckets take `fill_values`."""
        return np.where(self.row_counts[:, None] > 0, self.means[..., _VALUE], fill_values)

    def compute_shap_std(self) -> np.ndarray:
        """Compute the standard deviations, (all buckets, outputs)."""
        variances = self.means[..., _SQUARE] - self.means[..., _VALUE] ** 2
        return np.sqrt(np.maximum(variances, 0))

    def compute_mean_abs_shap(self) -> np.ndarray:
        """Compute each feature's mean |SHAP|, (features,)."""
        totals = self.means[..., _ABSOLUTE].mean(axis=1) * self.row_counts
        starts = self.bucket_offsets[:-1]
        return np.add.reduceat(totals, starts) / np.add.reduceat(self.row_counts, starts)


class BucketShapAccumulator:
    """Accumulates sums of SHAP values over each bucket's head, and over a sample of its tail.

    :param bucket_offsets: The index of each feature's first bucket, then the total bucket count.
    :param head_sizes: A scalar, or (all buckets,).
    """

    def __init__(
        self, bucket_offsets: np.ndarray, output_count: int, head_sizes: np.ndarray | int = 0
    ) -> None:
        bucket_count = bucket_offsets[-1]
        self._offsets = bucket_offsets
        self._head_sizes = np.full(bucket_count, head_sizes, np.int64)
        self._row_counts = np.zeros(bucket_count, np.int64)
        self._summed_counts = np.zeros((bucket_count, 2), np.int64)
        self._sums = np.zeros((bucket_count, 2, output_count, 3))

    def count_rows(self, buckets: np.ndarray) -> np.ndarray:
        """Count rows by bucket, and return whether each row is in any bucket's head, (rows,).

        :param buckets: Bucket indices, (features, rows).
        """
        is_head = np.zeros(buckets.shape[1], bool)

        def count_features(bounds: tuple[int, int]) -> None:
            _count_rows(
                *bounds, buckets, self._offsets, self._head_sizes, self._row_counts, is_head
            )

        thread_map(count_features, split_range_by_thread(len(buckets)))
        return is_head

    def add(self, buckets: np.ndarray, shap_values: np.ndarray, is_sampled: np.ndarray) -> None:
        """Add the counted rows that are in a head or in the sample, in the order of counting.

        :param buckets: Bucket indices, (features, rows).
        :param shap_values: (outputs, features, rows).
        :param is_sampled: (rows,): whether each row is in the uniform sample.
        """
        buckets = np.ascontiguousarray(buckets)
        shap_values = np.ascontiguousarray(shap_values)

        def add_features(bounds: tuple[int, int]) -> None:
            _add_sums(
                *bounds, buckets, shap_values, is_sampled, self._offsets, self._head_sizes,
                self._summed_counts, self._sums,
            )  # fmt: skip

        thread_map(add_features, split_range_by_thread(len(buckets)))

    def compute_statistics(self) -> BucketShapStatistics:
        """Estimate the statistics of all counted rows."""
        counts = self._summed_counts[:, :, None, None]
        means = self._sums / np.maximum(counts, 1)
        tail_means = np.where(counts[:, _TAIL] > 0, means[:, _TAIL], means[:, _HEAD])
        head_fraction = counts[:, _HEAD] / np.maximum(self._row_counts[:, None, None], 1)
        combined = head_fraction * means[:, _HEAD] + (1 - head_fraction) * tail_means
        return BucketShapStatistics(self._offsets, self._row_counts, combined)


class BucketShapEstimator:
    """Counts all rows of a reference, and explains those in a head or in `sample`.

    :param approximate_shap: An estimate of each used feature's mean SHAP, (buckets, outputs).
    """

    def __init__(
        self, explainer: TreeShap, approximate_shap: list[np.ndarray], sample: BernoulliSample
    ) -> None:
        self._explainer = explainer
        self._sample = sample
        output_count = explainer.forest.output_count
        offsets = np.cumsum([0, *map(len, approximate_shap)])
        head_sizes = _compute_head_sizes(offsets, approximate_shap, sample.size)
        self._accumulator = BucketShapAccumulator(offsets, output_count, head_sizes)
        self._block_rows = _MAX_BLOCK_VALUES // (output_count * max(len(approximate_shap), 1))

    def add(self, buckets: np.ndarray, positions: np.ndarray) -> None:
        """Add the next chunk of rows.

        :param buckets: Bucket indices, (used features, rows).
        :param positions: The rows' positions in the source, (rows,).
        """
        is_sampled = self._sample.is_sampled(positions)
        is_needed = self._accumulator.count_rows(buckets) | is_sampled
        if not is_needed.all():
            buckets = buckets.compress(is_needed, axis=1)
            is_sampled = is_sampled[is_needed]
        for start, stop in split_range(len(is_sampled), self._block_rows):
            block = buckets[:, start:stop]
            self._accumulator.add(
                block, self._explainer.compute_shap(block), is_sampled[start:stop]
            )

    def compute_statistics(self) -> BucketShapStatistics:
        return self._accumulator.compute_statistics()


def _compute_head_sizes(
    offsets: np.ndarray, approximate_shap: list[np.ndarray], sample_size: int
) -> np.ndarray:
    """Compute how many rows of each bucket are always explained, (all buckets,)."""
    fraction = _HEAD_FRACTION / np.diff(offsets).max(initial=1)
    default_size = int(np.clip(fraction * sample_size, _MIN_HEAD_SIZE, _MAX_HEAD_SIZE))
    head_sizes = np.full(offsets[-1], default_size)
    shap_ranges = [np.ptp(values) for values in approximate_shap]
    top_features = np.argsort(shap_ranges, kind="stable")[-_TOP_FEATURE_COUNT:]
    # A feature's last bucket holds missing values, so its upper end is the bucket before that.
    outermost = np.concatenate([offsets[top_features], offsets[top_features + 1] - 2])
    head_sizes[outermost] = max(int(_OUTERMOST_HEAD_FRACTION * sample_size), default_size)
    return head_sizes


@kernel
def _count_rows(
    start: int,
    stop: int,
    buckets: np.ndarray,
    offsets: np.ndarray,
    head_sizes: np.ndarray,
    row_counts: np.ndarray,
    is_head: np.ndarray,
) -> None:
    for feature in range(start, stop):
        offset = offsets[feature]
        for row in range(buckets.shape[1]):
            bucket = np.uint64(offset + buckets[feature, row])
            if row_counts[bucket] < head_sizes[bucket]:
                is_head[row] = True
            row_counts[bucket] += 1


@kernel
def _add_sums(
    start: int,
    stop: int,
    buckets: np.ndarray,
    shap_values: np.ndarray,
    is_sampled: np.ndarray,
    offsets: np.ndarray,
    head_sizes: np.ndarray,
    summed_counts: np.ndarray,
    sums: np.ndarray,
) -> None:
    for feature in range(start, stop):
        offset = offsets[feature]
        for row in range(buckets.shape[1]):
            bucket = np.uint64(offset + buckets[feature, row])
            is_head = summed_counts[bucket, _HEAD] < head_sizes[bucket]
            if not (is_head or is_sampled[row]):
                continue  # It is in the head of another feature only, and would bias this one.
            stratum = np.uint64(_HEAD if is_head else _TAIL)
            summed_counts[bucket, stratum] += 1
            for output in range(len(shap_values)):
                value = shap_values[output, feature, row]
                sums[bucket, stratum, output, _VALUE] += value
                sums[bucket, stratum, output, _SQUARE] += value * value
                sums[bucket, stratum, output, _ABSOLUTE] += abs(value)
