"""The permutation test and the bootstrap on bucket counts, and multiple-testing corrections."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from swift_airflow.concurrency import split_range, thread_map
from swift_airflow.core.stats.distance import WassersteinDistance

# Besag and Clifford's sequential test stops once this many permutations reach the observed score.
_STOPPING_EXCEEDANCES = 20
_FIRST_ROUND_SIZE = 48
_MAX_CELLS = 1_000_000  # Draws times buckets in memory at once.
_MAX_TASKS_PER_ROUND = 4
_MIN_CELLS_PER_TASK = 20_000
_TIE_TOLERANCE = 1e-9
_HYPERGEOMETRIC_LIMIT = 10**9  # NumPy's sampler requires a smaller total.


def compute_permutation_count(n_permutations: int, test_count: int, alpha: float) -> int:
    """Raise `n_permutations` so that a single drifted feature can pass the correction."""
    return max(n_permutations, math.ceil(2 * test_count / alpha))


def compute_p_values(
    distances: Sequence[WassersteinDistance],
    first: Sequence[np.ndarray],
    second: Sequence[np.ndarray],
    max_permutations: int,
    seed: int,
) -> np.ndarray:
    """Compute a permutation p-value for each feature's pair of bucket counts.

    All arrays in `first` have the same total, as do all arrays in `second`.
    """
    p_values = np.ones(len(distances))
    if not distances:
        return p_values
    # The data is part of the seed, so that different batches get different permutations.
    rng = np.random.default_rng([seed, zlib.crc32(np.concatenate(second).tobytes())])
    subset_size = int(min(first[0].sum(), second[0].sum()))
    pending = {}
    for index, (distance, one, other) in enumerate(zip(distances, first, second, strict=True)):
        # Shuffling the buckets decorrelates the draws that similar features get from one subset.
        buckets = rng.permutation(np.flatnonzero(one + other))
        distance = WassersteinDistance(distance.mean_shap[buckets], distance.order)
        pooled = (one + other)[buckets]
        score = distance.compute_distance(one[buckets], other[buckets])
        if score > distance.compute_permutation_bound(pooled, subset_size, 1e-3 / max_permutations):
            p_values[index] = 1 / (1 + max_permutations)
        elif score > 0:
            pending[index] = (distance, pooled, score * (1 - _TIE_TOLERANCE))

    exceedance_counts = dict.fromkeys(pending, 0)
    draw_count = 0
    while pending and draw_count < max_permutations:
        pools = [pooled for _, pooled, _ in pending.values()]
        max_size = min(max_permutations - draw_count, 1 + _MAX_CELLS // sum(map(len, pools)))
        round_size = min(max(draw_count, _FIRST_ROUND_SIZE), max_size)
        subsets = _draw_subsets(rng, pools, subset_size, round_size)
        for index, subset in zip(list(pending), subsets, strict=True):
            distance, pooled, score = pending[index]
            exceedances = np.flatnonzero(
                distance.compute_distance(subset, pooled - subset) >= score
            )
            if exceedance_counts[index] + len(exceedances) >= _STOPPING_EXCEEDANCES:
                last = exceedances[_STOPPING_EXCEEDANCES - exceedance_counts[index] - 1]
                p_values[index] = _STOPPING_EXCEEDANCES / (draw_count + last + 1)
                del pending[index]
            exceedance_counts[index] += len(exceedances)
        draw_count += round_size
    for index in pending:
        p_values[index] = (1 + exceedance_counts[index]) / (1 + max_permutations)
    return p_values


def compute_bootstrap_threshold(
    distance: WassersteinDistance,
    counts: np.ndarray,
    row_count: int,
    alpha: float,
    resample_count: int,
    seed: int,
) -> float:
    """Compute the 1 - alpha quantile of the distance to resamples of `row_count` rows."""
    rng = np.random.default_rng(seed)
    scores = []
    for start, stop in split_range(resample_count, _MAX_CELLS // len(counts)):
        resamples = rng.multinomial(row_count, counts / counts.sum(), stop - start)
        originals = np.broadcast_to(counts, resamples.shape)
        scores.append(distance.compute_distance(originals, resamples))
    return float(np.quantile(np.concatenate(scores), 1 - alpha))


def find_significant(p_values: np.ndarray, alpha: float, correction: str) -> np.ndarray:
    """Return whether each test rejects, after the Benjamini-Hochberg or Bonferroni correction."""
    if correction == "bonferroni":
        return p_values * len(p_values) <= alpha
    ascending = np.sort(p_values)
    rejected = ascending[ascending * len(p_values) <= alpha * np.arange(1, len(p_values) + 1)]
    return p_values <= rejected.max(initial=-1)


def _draw_subsets(
    rng: np.random.Generator, pools: list[np.ndarray], subset_size: int, draw_count: int
) -> list[np.ndarray]:
    """Draw each feature's bucket counts of random subsets of the pooled rows, (draws, buckets).

    With each feature's rows sorted by bucket, one subset of row indices serves all features.
    """
    bucket_stops = [np.cumsum(pooled) for pooled in pools]
    all_stops = np.unique(np.concatenate(bucket_stops))
    interval_sizes = np.diff(all_stops, prepend=0)
    # The tasks do not depend on the thread count, so neither do the draws.
    min_task_size = _MIN_CELLS_PER_TASK // len(all_stops)
    task_size = max(min_task_size, math.ceil(draw_count / _MAX_TASKS_PER_ROUND))
    sizes = [stop - start for start, stop in split_range(draw_count, task_size)]
    tasks = zip(rng.spawn(len(sizes)), sizes, strict=True)
    draws = thread_map(lambda task: _draw_hypergeometric(*task, interval_sizes, subset_size), tasks)
    cumulative = np.cumsum(np.concatenate(draws), axis=1)
    return [
        np.diff(cumulative[:, np.searchsorted(all_stops, stops)], axis=1, prepend=0)
        for stops in bucket_stops
    ]


def _draw_hypergeometric(
    rng: np.random.Generator, draw_count: int, counts: np.ndarray, subset_size: int
) -> np.ndarray:
    """Draw `subset_size` items from `counts` without replacement, (draws, len(counts))."""
    total = int(counts.sum())
    if total >= _HYPERGEOMETRIC_LIMIT:
        # A multinomial draw, scaled to the hypergeometric covariance.
        expected = subset_size * (counts / total)
        noise = rng.multinomial(subset_size, counts / total, draw_count) - expected
        return expected + noise * math.sqrt((total - subset_size) / (total - 1))
    if subset_size + total / draw_count < 15 * len(counts):
        return rng.multivariate_hypergeometric(counts, subset_size, draw_count, method="count")
    return rng.multivariate_hypergeometric(counts, subset_size, draw_count, method="marginals")
