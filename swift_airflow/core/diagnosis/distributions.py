"""Compare sampled numbers with the quantiles of a column's baseline periods."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swift_airflow.core.drift.quantization import Quantizer

_KS_CRITICAL_VALUE = 1.6  # Times 1 / sqrt(sample size), at a significance of about 1%.
_MIN_OUTSIDE_ROWS = 3  # Any period can have a new extreme.
_MIN_TOLERANCE = 0.05
_PERIOD_MULTIPLIER = 1.25  # On the distance of the least typical baseline periods.
_STEP_FRACTION = 0.6  # A quantile is within half a step of the value that it stands for.


@dataclass(frozen=True, eq=False)
class NumericBaseline:
    """A numeric column in its baseline periods.

    :param profiles: (periods, quantiles), without NaN.
    :param quantizer: The column's own grid, which limits the precision of `profiles`.
    """

    profiles: np.ndarray
    minimum: float
    maximum: float
    quantizer: Quantizer

    @cached_property
    def values(self) -> np.ndarray:
        """The quantiles of all periods, sorted."""
        return np.sort(self.profiles.ravel())

    @cached_property
    def period_distance(self) -> float:
        """The distance from the baseline that its own periods stay within."""
        distances = [self.compute_distance(profile) for profile in self.profiles]
        return max(_PERIOD_MULTIPLIER * float(np.quantile(distances, 0.9)), _MIN_TOLERANCE)

    @cached_property
    def period_spike(self) -> float:
        """The excess of one value that its own periods stay within. Bulk entries raise it."""
        masses = (self.profiles[:, :, None] == self.profiles[:, None, :]).mean(axis=2)
        pooled = np.searchsorted(self.values, self.profiles, side="right")
        pooled -= np.searchsorted(self.values, self.profiles, side="left")
        spikes = (masses - pooled / len(self.values)).max(axis=1)
        return _PERIOD_MULTIPLIER * float(np.quantile(spikes, 0.9))

    def compute_errors(self, values: np.ndarray) -> np.ndarray:
        """Return how far a quantile can be from each of `values`, and still stand for it."""
        return _STEP_FRACTION * self.quantizer.compute_steps(values)

    def compute_masses(self, value: float) -> np.ndarray:
        """Compute the fraction of each period's rows that have about `value`."""
        error = self.compute_errors(np.array([value]))
        return (np.abs(self.profiles - value) <= error).mean(axis=1)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.values, values, side="right") / len(self.values)

    def is_outside(self, values: np.ndarray) -> bool:
        """Return whether `values` are several, and mostly beyond the baseline's range."""
        outside_count = np.count_nonzero((values < self.minimum) | (values > self.maximum))
        return bool(outside_count >= max(len(values) / 2, _MIN_OUTSIDE_ROWS))

    def compute_distance(self, values: np.ndarray, relative_error: float = 0.0) -> float:
        """Compute the Kolmogorov-Smirnov distance of `values`, beyond what rounding explains."""
        errors = self.compute_errors(values) + relative_error * np.abs(values)
        return compute_ks_distance(values, self.values, errors)

    def matches(self, values: np.ndarray, relative_error: float = 0.0) -> bool:
        """Return whether `values` could be a sample of a baseline period."""
        if not len(values):
            return True
        tolerance = np.hypot(self.period_distance, compute_ks_tolerance(len(values)))
        return bool(self.compute_distance(values, relative_error) <= tolerance)


def compute_ks_distance(values: np.ndarray, expected: np.ndarray, errors: np.ndarray) -> float:
    """Compute the least distance from the sorted `expected` if each value may move by its error."""
    ranks = np.arange(len(values))
    upper_cdf = np.searchsorted(expected, np.sort(values + errors), side="right") / len(expected)
    lower_cdf = np.searchsorted(expected, np.sort(values - errors), side="left") / len(expected)
    gaps = np.maximum((ranks + 1) / len(values) - upper_cdf, lower_cdf - ranks / len(values))
    return float(gaps.max(initial=0))


def compute_ks_tolerance(*sample_sizes: int) -> float:
    """Compute the distance that sampling alone can give."""
    return _KS_CRITICAL_VALUE * float(np.sqrt(sum(1 / size for size in sample_sizes)))


def compute_spread(values: np.ndarray) -> float:
    """Compute the mean absolute deviation from the median, with the outer 2% clipped."""
    lower, median, upper = np.quantile(values, [0.02, 0.5, 0.98])
    return float(np.abs(values.clip(lower, upper) - median).mean())


def find_round_number(lower: float, upper: float) -> float:
    """Find a number with few digits near the middle of an interval, and strictly inside it."""
    fractions = np.array([0.2, 0.5, 0.8])
    if np.sign(lower) * np.sign(upper) > 0:
        start, middle, stop = (
            np.sign(lower) * abs(lower) ** (1 - fractions) * abs(upper) ** fractions
        )
    else:
        start, middle, stop = lower * (1 - fractions) + upper * fractions
    candidates = [0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 16))]
    return next((number for number in candidates if start < number < stop), float(middle))
