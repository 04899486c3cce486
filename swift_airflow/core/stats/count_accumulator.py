"""Accumulates chunks of rows into `Counts`, one column at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from swift_airflow.core.kernels import as_read_only, inline_kernel, kernel
from swift_airflow.core.stats.counts import ABOVE_RANGE, BELOW_RANGE, INFINITE, Counts
from swift_airflow.core.stats.sampling import argsort_by_group

_FLOAT32_EPSILON = 1.2e-7
# A single running minimum or sum is a serial dependency. Independent lanes can be vectorized.
_LANE_COUNT = 128
_MINIMUM, _MAXIMUM, _SUM = range(3)

# Takes a column's index, its numbers or category codes, and its int32 bucket indices.
type ColumnAdder = Callable[[int, np.ndarray, np.ndarray], None]


class CountAccumulator:
    """Accumulates counts by group. The number of groups grows as needed.

    :param bucket_offsets: The index of each column's first bucket, then the total bucket count.
    :param ranges: (columns, 2): each column's expected range.
    :param decimal_scales: (columns,): the power of ten that makes the expected values integers.
    :param bins: For each column, the bin of each bucket. If given, bins are counted, not buckets.
    """

    def __init__(
        self,
        bucket_offsets: np.ndarray,
        ranges: np.ndarray,
        decimal_scales: np.ndarray,
        bins: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._bins = bins
        self._bucket_offsets = bucket_offsets
        self._ranges = ranges
        self._decimal_scales = decimal_scales
        self._counts = Counts.zeros(0, len(ranges), bucket_offsets[-1])

    def start_chunk(self, row_count: int, groups: np.ndarray | None = None) -> ColumnAdder:
        """Count a chunk's rows, and return a function to call with each column, on any thread.

        :param groups: (rows,): each row's group index. By default, all rows are in group 0.
        """
        sizes = np.array([row_count]) if groups is None else np.bincount(groups)
        self._reserve_groups(len(sizes))
        self._counts.row_counts[: len(sizes)] += sizes
        group_starts = np.append(0, np.cumsum(sizes))
        sorted_indices = None if groups is None else _compute_sorted_indices(groups)

        def add_column(column: int, values: np.ndarray, buckets: np.ndarray) -> None:
            counts = self._counts
            bins = None if self._bins is None else self._bins[column]
            _count_buckets(
                buckets, bins, groups, self._bucket_offsets[column], counts.bucket_counts
            )
            if sorted_indices is not None:
                sorted_values = np.empty(row_count)
                _scatter_values(as_read_only(values), sorted_indices, sorted_values)
                values = sorted_values
            _add_values(
                as_read_only(values), group_starts, column, self._ranges,
                self._decimal_scales[column], np.empty((3, _LANE_COUNT)),
                counts.out_of_range_counts, counts.minimum, counts.maximum, counts.sums,
                counts.excess_decimal_counts,
            )  # fmt: skip

        return add_column

    def get_counts(self, group_count: int) -> Counts:
        """Return the counts of the first `group_count` groups."""
        self._reserve_groups(group_count)
        return self._counts.select_groups(slice(group_count))

    def _reserve_groups(self, group_count: int) -> None:
        capacity = len(self._counts)
        if group_count > capacity:
            # Geometric growth keeps the total copying linear in the final size.
            added_count = max(group_count - capacity, capacity // 2)
            added = Counts.zeros(added_count, len(self._ranges), self._bucket_offsets[-1])
            self._counts = Counts.concatenate_groups([self._counts, added]) if capacity else added


@inline_kernel
def has_excess_decimals(scaled: np.ndarray) -> np.ndarray:
    """Test whether a scalar or an array differs from an integer by more than float32 rounding."""
    return np.abs(scaled - np.rint(scaled)) > np.abs(scaled) * _FLOAT32_EPSILON


def _compute_sorted_indices(groups: np.ndarray) -> np.ndarray | None:
    """Compute each row's index after a stable sort by group. Return None if already sorted."""
    if (groups[:-1] <= groups[1:]).all():
        return None
    indices = np.empty(len(groups), np.uint32)
    indices[argsort_by_group(groups)] = np.arange(len(groups))
    return indices


@kernel
def _scatter_values(values: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(values)):
        out[indices[row]] = values[row]


@kernel
def _count_buckets(
    buckets: np.ndarray,
    bins: np.ndarray | None,
    groups: np.ndarray | None,
    offset: int,
    out: np.ndarray,
) -> None:
    for row in range(len(buckets)):
        # Unsigned indices avoid numba's check for a negative index.
        group = np.uint64(0 if groups is None else groups[row])
        index = buckets[row] if bins is None else bins[np.uint32(buckets[row])]
        out[group, np.uint64(offset + index)] += 1


@kernel
def _add_values(
    sorted_values: np.ndarray,
    group_starts: np.ndarray,
    column: int,
    ranges: np.ndarray,
    decimal_scale: float,
    lanes: np.ndarray,
    out_of_range_counts: np.ndarray,
    minima: np.ndarray,
    maxima: np.ndarray,
    sums: np.ndarray,
    excess_decimal_counts: np.ndarray,
) -> None:
    """Accumulate one column's values, which are sorted by group. The row loops are branchless."""
    lower = ranges[column, 0]
    upper = ranges[column, 1]
    for group in range(len(group_starts) - 1):
        values = sorted_values[group_starts[group] : group_starts[group + 1]]
        below_count = above_count = infinite_count = excess_decimal_count = 0
        for row in range(len(values)):
            below_count += values[row] < lower
            above_count += values[row] > upper
            infinite_count += abs(values[row]) == np.inf
            excess_decimal_count += has_excess_decimals(values[row] * decimal_scale)
        out_of_range_counts[group, column, BELOW_RANGE] += below_count
        out_of_range_counts[group, column, ABOVE_RANGE] += above_count
        out_of_range_counts[group, column, INFINITE] += infinite_count
        excess_decimal_counts[group, column] += excess_decimal_count

        minimum, maximum, total = _reduce_values(values, lanes)
        if minimum < minima[group, column]:
            minima[group, column] = minimum
        if maximum > maxima[group, column]:
            maxima[group, column] = maximum
        sums[group, column] += total


@inline_kernel
def _reduce_values(values: np.ndarray, lanes: np.ndarray) -> tuple[float, float, float]:
    """Return the minimum and maximum of the values other than NaN, and the sum of finite values."""
    lane_count = min(len(values), _LANE_COUNT)
    for lane in range(lane_count):
        lanes[_MINIMUM, lane] = np.inf
        lanes[_MAXIMUM, lane] = -np.inf
        lanes[_SUM, lane] = 0
    for start in range(0, len(values), _LANE_COUNT):
        block = values[start : start + _LANE_COUNT]
        for lane in range(len(block)):
            value = block[lane]
            minimum = lanes[_MINIMUM, lane]
            maximum = lanes[_MAXIMUM, lane]
            lanes[_MINIMUM, lane] = value if value < minimum else minimum
            lanes[_MAXIMUM, lane] = value if value > maximum else maximum
            lanes[_SUM, lane] += value if abs(value) < np.inf else 0.0
    minimum = np.inf
    maximum = -np.inf
    total = 0.0
    for lane in range(lane_count):
        minimum = lanes[_MINIMUM, lane] if lanes[_MINIMUM, lane] < minimum else minimum
        maximum = lanes[_MAXIMUM, lane] if lanes[_MAXIMUM, lane] > maximum else maximum
        total += lanes[_SUM, lane]
    return minimum, maximum, total
