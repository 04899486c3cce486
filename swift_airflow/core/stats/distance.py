"""Wasserstein distances from bucket counts, and the selection of nearest-neighbor distances."""

from collections.abc import Iterator

import numpy as np

from swift_airflow.core.kernels import kernel


class WassersteinDistance:
    """The distance between distributions of one feature's mean SHAP values, averaged over outputs.

    :param mean_shap: (buckets, outputs).
    :param order: 1 or 2.
    """

    def __init__(self, mean_shap: np.ndarray, order: int) -> None:
        self.mean_shap = mean_shap
        self.order = order
        self._sort_indices = np.argsort(mean_shap, axis=0, kind="stable").T.copy()
        self._supports = np.sort(mean_shap, axis=0).T.astype(float, order="C")

    def compute_distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the distances between two arrays of counts of the same shape, (..., buckets)."""
        if self.order == 1:
            distances = np.empty(first.shape[:-1])
            first, second = _to_matrix(first), _to_matrix(second)
            _compute_w1(first, second, self._sort_indices, self._supports, distances.ravel())
            return distances
        by_output = zip(
            self._supports, self._iter_cdfs(first), self._iter_cdfs(second), strict=True
        )
        return np.mean([_compute_w2(*arguments) for arguments in by_output], axis=0)

    def compute_sampling_noise(self, counts: np.ndarray, row_count: float, sigmas: float) -> float:
        """Compute the distance that results from shifting the CDF by `sigmas` standard errors."""
        total = 0.0
        for support, cdf in zip(self._supports, self._iter_cdfs(counts), strict=True):
            error = sigmas * np.sqrt(cdf * (1 - cdf) / row_count)
            shifts = np.array([-np.minimum(error, cdf), np.minimum(error, 1 - cdf)])
            if self.order == 1:
                distances = np.abs(shifts[:, :-1]) @ (support[1:] - support[:-1])
            else:
                distances = _compute_w2(support, np.array([cdf, cdf]), cdf + shifts)
            total += distances.max()
        return total / len(self._supports)

    def compute_permutation_bound(
        self, pooled: np.ndarray, subset_size: int, tail_probability: float
    ) -> float:
        """Compute a distance that a random split exceeds with less than `tail_probability`.

        Bernstein's inequality, which also holds without replacement, bounds each value of the CDF.

        :param pooled: The bucket counts of both samples together.
        :param subset_size: The row count of the smaller sample.
        """
        log_term = np.log(2 * self.mean_shap.size / tail_probability)
        scale = pooled.sum() / (pooled.sum() - subset_size)
        total = 0.0
        for support, cdf in zip(self._supports, self._iter_cdfs(pooled), strict=True):
            radius = np.sqrt(2 * cdf * (1 - cdf) * log_term / subset_size) + log_term / subset_size
            w1_bound = scale * (radius[:-1] * np.diff(support)).sum()
            total += w1_bound if self.order == 1 else np.sqrt(w1_bound * np.ptp(support))
        return total / len(self._supports)

    def _iter_cdfs(self, counts: np.ndarray) -> Iterator[np.ndarray]:
        for indices in self._sort_indices:
            cumulative = np.cumsum(counts[..., indices], axis=-1)
            yield cumulative / cumulative[..., -1:]


def _to_matrix(counts: np.ndarray) -> np.ndarray:
    """Convert to a float64 array (samples, buckets), so that the kernel has one signature."""
    return np.array(counts, float, order="C").reshape(-1, counts.shape[-1])


def _compute_w2(support: np.ndarray, first_cdf: np.ndarray, second_cdf: np.ndarray) -> np.ndarray:
    """Compute the 2-Wasserstein distance between two CDFs on the same sorted support."""
    # Both quantile functions are constant between their merged breakpoints.
    breakpoints = np.concatenate([first_cdf, second_cdf], axis=-1)
    order = np.argsort(breakpoints, axis=-1, kind="stable")
    widths = np.diff(np.take_along_axis(breakpoints, order, axis=-1), axis=-1, prepend=0)
    is_first = order < len(support)
    first_indices: np.ndarray = np.cumsum(is_first, axis=-1) - is_first
    second_indices = np.arange(2 * len(support)) - first_indices
    deltas = support.take(first_indices, mode="clip") - support.take(second_indices, mode="clip")
    return np.sqrt((widths * deltas**2).sum(axis=-1))


@kernel
def _compute_w1(
    first: np.ndarray,
    second: np.ndarray,
    sort_indices: np.ndarray,
    supports: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute the area between the CDFs of each pair of samples."""
    for sample in range(len(first)):
        first_total = 0.0
        second_total = 0.0
        for bucket in range(first.shape[1]):
            first_total += first[sample, bucket]
            second_total += second[sample, bucket]
        area = 0.0
        for output in range(len(supports)):
            # Scaled by both totals, so that equal fractions cancel exactly.
            delta = 0.0
            for rank in range(supports.shape[1] - 1):
                bucket = sort_indices[output, rank]
                delta += first[sample, bucket] * second_total - second[sample, bucket] * first_total
                area += abs(delta) * (supports[output, rank + 1] - supports[output, rank])
        out[sample] = area / max(first_total * second_total * len(supports), 1.0)
