"""Counts by group, compared with NumPy on each group separately."""

import numpy as np
import pytest

from swift_airflow.core.stats.count_accumulator import CountAccumulator


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("groups", [[0], [2], [0, 1, 3]])
@pytest.mark.parametrize("bins", [None, np.array([0, 0, 2, 1], np.int32)])
def test_counts_match_numpy_for_each_group(groups, bins, is_sorted):
    rng = np.random.default_rng(0)
    values = rng.normal(size=500)
    values[:60] = rng.choice([np.nan, np.inf, -np.inf], 60)
    values[60:120] = values[60:120].round()
    values = rng.permutation(values)
    buckets = rng.integers(4, size=500).astype(np.int32)
    row_groups = rng.choice(groups, 500)
    if is_sorted:
        row_groups.sort()
    accumulator = CountAccumulator(
        np.array([0, 4]), np.array([[-1.0, 2.0]]), np.ones(1), None if bins is None else [bins]
    )
    for chunk in (slice(0), slice(200), slice(200, None)):
        chunk_groups = None if groups == [0] else row_groups[chunk]
        accumulator.start_chunk(len(values[chunk]), chunk_groups)(0, values[chunk], buckets[chunk])
    counts = accumulator.get_counts(4)
    bin_indices = buckets if bins is None else bins[buckets]
    for group in range(4):
        group_values = values[row_groups == group]
        assert counts.row_counts[group] == len(group_values)
        expected = np.bincount(bin_indices[row_groups == group], minlength=4)
        np.testing.assert_array_equal(counts.bucket_counts[group], expected)
        out_of_range = [
            (group_values < -1).sum(),
            (group_values > 2).sum(),
            np.isinf(group_values).sum(),
        ]
        np.testing.assert_array_equal(counts.out_of_range_counts[group, 0], out_of_range)
        assert counts.minimum[group, 0] == np.nanmin(group_values, initial=np.inf)
        assert counts.maximum[group, 0] == np.nanmax(group_values, initial=-np.inf)
        assert counts.sums[group, 0] == pytest.approx(group_values[np.isfinite(group_values)].sum())
        assert counts.excess_decimal_counts[group, 0] == np.count_nonzero(
            group_values[np.isfinite(group_values)] % 1
        )
