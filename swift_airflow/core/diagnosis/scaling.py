"""Detect that all or some of a column's values were multiplied by one factor.

A factor shifts the logarithms of the magnitudes. So those are fitted with a mixture of the baseline
density and a shifted copy, and the rows of the copy, once divided, must look like intact rows.
"""

from dataclasses import dataclass

import numpy as np

from swift_airflow.core.diagnosis.distributions import (
    NumericBaseline,
    compute_ks_distance,
    compute_ks_tolerance,
    compute_spread,
    find_round_number,
)

_ROUND_FACTORS = np.array([10, 60, 3600, 86_400, *10.0 ** np.arange(2, 13)])
_MIN_FACTOR = 1.4  # A smaller one can be daily variation.
_MIN_SEPARATE_FACTOR = 8
_MAX_LOG_ERROR = 0.15  # The standard error up to which a factor that is not round is stated.
_MIN_LOG_ERROR = 0.02
_MIN_SCALED_ROWS = 5
_MIN_INTACT_ROWS = 30  # With fewer, the scaled rows are compared with the baseline.
_MIN_FULL_FRACTION = 0.93  # Above it, the other rows are the tail of the scaled ones.
_MIN_EXPECTED_F1 = 0.75  # Components that overlap more cannot be told from a change of shape.
_MIN_EXCESS_RATIO = 3  # Of the rows beyond the threshold, to the baseline's.
_TAIL_FRACTION = 0.015  # The baseline's quantiles do not resolve a smaller one.
_MAX_SPREAD_ERROR = 2.5
_RELATIVE_ERROR = 0.03  # Of a rounded value that is divided by an estimated factor.
_OUTSIDE_COST = 4
_GRID_SIZE = 300
_EM_ROUNDS = 25


@dataclass(frozen=True)
class Scaling:
    """Values that were multiplied by `factor`.

    :param threshold: The magnitude that separates them from the intact ones. None if there are no
        intact values but zeros.
    :param is_verified: Whether `factor` is precise, and explains their distribution.
    :param is_separate: Whether they are far from the intact ones, which match the baseline.
    """

    factor: float
    threshold: float | None
    is_verified: bool
    is_separate: bool


def detect_scaling(values: np.ndarray, baseline: NumericBaseline) -> Scaling | None:
    """Fit a factor to finite `values`. Return None unless it separates some of them clearly."""
    values = values[values != 0]
    is_nonzero = np.abs(baseline.profiles) > baseline.compute_errors(np.zeros(1))
    if len(values) < _MIN_SCALED_ROWS or is_nonzero.sum() < _MIN_SCALED_ROWS:
        return None
    logs = np.log(np.abs(values))
    baseline_logs = np.log(np.abs(np.where(is_nonzero, baseline.profiles, np.nan)))
    shift, posteriors = _fit_mixture(logs, baseline_logs[is_nonzero])
    threshold = None
    is_scaled = np.ones(len(values), bool)
    if posteriors.mean() < _MIN_FULL_FRACTION:
        if (threshold := _find_threshold(np.abs(values), posteriors, shift)) is None:
            return None
        is_scaled = (np.abs(values) > threshold) == (shift > 0)
        baseline_fraction = np.mean((baseline_logs[is_nonzero] > np.log(threshold)) == (shift > 0))
        is_excess = is_scaled.mean() > _MIN_EXCESS_RATIO * max(baseline_fraction, _TAIL_FRACTION)
        if not is_excess and not baseline.is_outside(values[is_scaled]):
            return None
    else:
        posteriors = np.ones(len(values))
    scaled, intact = values[is_scaled], values[~is_scaled]
    variance = logs[is_scaled].var() / len(scaled) if len(scaled) else np.inf
    if len(intact) >= _MIN_INTACT_ROWS:  # They share this period's season.
        expected = intact
        centre = np.average(logs, weights=1 - posteriors)
        variance += logs[~is_scaled].var() / len(intact)
    else:
        expected = baseline.profiles[is_nonzero]
        centres = np.nanmean(baseline_logs[is_nonzero.any(axis=1)], axis=1)
        centre = centres.mean()
        variance += centres.var()
    if threshold is not None:  # A few scaled rows can be alike by chance.
        variance = max(variance, np.log(np.abs(expected)).var() / max(len(scaled), 1))
    shift = float(np.average(logs, weights=posteriors) - centre)
    error = max(float(np.sqrt(variance)), _MIN_LOG_ERROR)
    if abs(shift) < max(np.log(_MIN_FACTOR), 3 * error):
        return None
    factor = _select_factor(shift, error, scaled, baseline)
    is_intact = baseline.matches(_restore_zeros(intact, is_nonzero))
    is_verified = (
        factor is not None
        and len(scaled) >= _MIN_SCALED_ROWS
        and _has_same_shape(scaled / factor, expected, shift, baseline)
        and is_intact
    )
    is_separate = is_intact and abs(shift) > np.log(_MIN_SEPARATE_FACTOR)
    return Scaling(factor or float(np.exp(shift)), threshold, bool(is_verified), bool(is_separate))


def _fit_mixture(logs: np.ndarray, baseline_logs: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the likeliest shift, and each row's probability of being shifted."""
    centres = np.quantile(baseline_logs, (np.arange(100) + 0.5) / 100)
    bandwidth = max(0.2 * centres.std(), 0.03)
    max_offset = max(logs.max() - centres[0], centres[-1] - logs.min())
    offsets = bandwidth * np.sinh(
        np.linspace(-1, 1, 800) * np.arcsinh(2 * max_offset / bandwidth + 1)
    )
    grid = centres.mean() + offsets
    # A kernel with heavy tails gives a valid outlier a density above 0.
    densities = ((1 + ((grid[:, None] - centres) / bandwidth) ** 2 / 5) ** -3).mean(axis=1)
    step = max(bandwidth / 2, np.ptp(logs) / _GRID_SIZE)
    cells, indices, counts = np.unique(np.rint(logs / step), False, True, True)
    points = cells * step
    shifts = points - np.median(centres)
    shifts = np.append(shifts[np.abs(shifts) > np.log(_MIN_FACTOR)], np.log(_MIN_FACTOR))
    intact = np.interp(points, grid, densities)
    shifted = np.interp(points - shifts[:, None], grid, densities)
    fractions = np.full((len(shifts), 1), 0.3)
    for _ in range(_EM_ROUNDS):
        mixture = fractions * shifted + (1 - fractions) * intact
        posteriors = fractions * shifted / mixture
        fractions = posteriors @ counts[:, None] / len(logs)
    best = int((np.log(mixture) @ counts).argmax())
    return float(shifts[best]), posteriors[best, indices]


def _find_threshold(magnitudes: np.ndarray, posteriors: np.ndarray, shift: float) -> float | None:
    """Find the magnitude that maximizes the expected F1 of the rows beyond it."""
    order = np.argsort(-np.sign(shift) * magnitudes, kind="stable")
    ordered = magnitudes[order]
    scores = 2 * np.cumsum(posteriors[order]) / (posteriors.sum() + np.arange(1, len(order) + 1))
    gaps = np.abs(np.diff(np.log(ordered)))
    scores = np.where(gaps > 0, scores[:-1], 0)
    if scores.max() < _MIN_EXPECTED_F1:
        return None
    # The widest gap among equally good thresholds is the safest for the rows outside the sample.
    index = int(np.where(scores >= scores.max() - 0.01, gaps, 0).argmax())
    return find_round_number(*sorted(ordered[index : index + 2]))


def _select_factor(
    shift: float, error: float, scaled: np.ndarray, baseline: NumericBaseline
) -> float | None:
    """Return the only round factor that fits, or else the estimate if it is precise."""
    factors = _ROUND_FACTORS ** np.sign(shift)
    deviations = np.abs(np.log(factors) - shift) / error
    restored = scaled / factors[:, None]
    margin = _RELATIVE_ERROR * np.abs(restored)
    is_outside = (restored + margin < baseline.minimum) | (restored - margin > baseline.maximum)
    # Twice the negative log-likelihood, in which a value outside the baseline range is unlikely.
    costs = deviations**2 + _OUTSIDE_COST * np.minimum(is_outside.sum(axis=1), 3)
    best, second = np.argsort(costs)[:2]
    if deviations[best] < 3.5 and costs[second] - costs[best] > 3:
        return float(factors[best])
    return float(np.exp(shift)) if error <= _MAX_LOG_ERROR else None


def _has_same_shape(
    restored: np.ndarray, expected: np.ndarray, shift: float, baseline: NumericBaseline
) -> bool:
    """Compare the values that were divided by the factor with intact ones."""
    # An offset leaves the spread unchanged, and a default value has none.
    spread_ratio = max(compute_spread(restored), 1e-300) / max(compute_spread(expected), 1e-300)
    max_log_ratio = min(0.45 * abs(shift), np.log(_MAX_SPREAD_ERROR) + 2 / np.sqrt(len(restored)))
    is_resolved = compute_spread(expected) > _RELATIVE_ERROR * abs(np.median(expected))
    if is_resolved and (abs(np.log(spread_ratio)) > max_log_ratio or np.ptp(restored) == 0):
        return False
    errors = baseline.compute_errors(restored) + _RELATIVE_ERROR * np.abs(restored)
    tolerance = np.hypot(
        baseline.period_distance, compute_ks_tolerance(len(restored), len(expected))
    )
    return bool(compute_ks_distance(restored, np.sort(expected), errors) <= tolerance)


def _restore_zeros(intact: np.ndarray, is_nonzero: np.ndarray) -> np.ndarray:
    """Add the baseline's fraction of zeros, of which no factor shows whether they are intact."""
    return np.append(intact, np.zeros(round(len(intact) * (1 / is_nonzero.mean() - 1))))
