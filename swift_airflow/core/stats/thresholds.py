"""The threshold rule shared by drift, data and loss checks, and the result type of a check."""

from dataclasses import dataclass

import numpy as np

MIN_PERIODS = 5
# Fractions of the margin's standard deviation, or of the reference's loss: the minimum learned
# threshold, and the threshold when there are no periods to learn from.
MIN_THRESHOLD_FRACTION = 0.03
DEFAULT_THRESHOLD_FRACTION = 0.05
# The standard errors of extra sampling noise that a batch smaller than the baseline's is allowed.
NOISE_SIGMAS = 2.5
# The distance between two periods is about 1.4 times the distance of either from the mean.
THRESHOLD_MULTIPLIER = 1.5
BASELINE_QUANTILE = 0.9

MAX_RATIO = 1e6  # JSON cannot represent infinity.


@dataclass(frozen=True)
class CheckResult:
    """One check's deviation from the baseline, and its threshold.

    :param kind: The name of the check.
    :param usual: The baseline value, in a readable unit such as a fraction of rows.
    :param value: The current period's value, in the same unit.
    :param limit: The threshold of `distance`.
    :param failed: Whether it fails the period. A harmless deviation can exceed `limit` and pass.
    :param distance: The deviation from the baseline periods, on the scale of the check.
    """

    kind: str
    usual: float
    value: float
    limit: float
    failed: bool
    distance: float = 0.0

    @property
    def ratio(self) -> float:
        """`distance` as a multiple of `limit`."""
        return compute_threshold_ratio(self.distance, self.limit)


def compute_threshold(
    deviations: np.ndarray,
    is_baseline: np.ndarray,
    minimum: np.ndarray | float,
    multiplier: np.ndarray | float = THRESHOLD_MULTIPLIER,
    quantile: float = BASELINE_QUANTILE,
    small_sample_correction: float = 3,
) -> np.ndarray:
    """Compute `multiplier` times the `quantile` of each column's baseline deviations.

    :param deviations: (periods, columns).
    :param is_baseline: (periods, columns): which periods each column includes.
    :param minimum: The minimum threshold, below which a change is negligible.
    :param small_sample_correction: Few periods underestimate the quantile, so it is multiplied by
        `1 + small_sample_correction / period_count`.
    :return: (columns,); infinite for a column without baseline periods.
    """
    correction = 1 + small_sample_correction / np.maximum(is_baseline.sum(axis=0), 1)
    baseline_deviation = compute_masked_quantile(deviations, is_baseline, quantile)
    return np.maximum(multiplier * correction * baseline_deviation, minimum)


def compute_threshold_ratio(distance: float, threshold: float) -> float:
    """Compute distance / threshold, capped at MAX_RATIO. 0 / 0 is 0."""
    if distance >= threshold * MAX_RATIO:
        return MAX_RATIO if distance > 0 else 0.0
    return distance / threshold


def compute_masked_quantile(values: np.ndarray, mask: np.ndarray, quantile: float) -> np.ndarray:
    """Compute the nearest-rank quantile along the first axis, of the values where `mask` is set."""
    ranks = np.round(quantile * (mask.sum(axis=0) - 1)).astype(int)
    return select_by_rank(values, mask, ranks)


def select_by_rank(values: np.ndarray, mask: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Select each column's value of a zero-based rank where `mask` is set, or else infinity."""
    if not len(values):
        return np.full(values.shape[1:], np.inf)
    sorted_values = np.where(mask, values, np.inf)
    sorted_values.sort(axis=0)
    indices = np.broadcast_to(np.maximum(ranks, 0), sorted_values.shape[1:])
    return np.take_along_axis(sorted_values, indices[None], axis=0)[0]
