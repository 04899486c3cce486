"""Forecast each statistic from its baseline periods, and standardize the error."""

import numpy as np

from swift_airflow.core.drift.policy import (
    MIN_ONSET_SCALE,
    MIN_PHASE_PERIODS,
    RECURRING_SCORE,
    SMALL_SAMPLE_CORRECTION,
    SMOOTHING_RATE,
)
from swift_airflow.core.kernels import inline_kernel, kernel

_MAX_UNKNOWN_PERIODS = 3
_PHASE_COUNT = 12
_NO_SMOOTHING = 1e-9  # The rate at which the level remains the mean of all periods.


@kernel
def score_forecast_errors(
    values: np.ndarray,
    is_baseline: np.ndarray,
    phases: np.ndarray,
    runs: np.ndarray,
    min_scales: np.ndarray,
    excess_variances: np.ndarray,
    prior_variances: np.ndarray,
    max_jump_scores: np.ndarray,
    onset_periods: int,
    scores: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Write `scores` and `errors` for `values`, (columns, statistics, periods + 1).

    `deviations.Series` describes the arguments.
    """
    last = len(is_baseline)
    index_buffer = np.empty(last, np.int64)
    residual_buffer = np.empty(last)
    effects = np.empty((2, _PHASE_COUNT))
    for column in range(values.shape[0]):
        for statistic in range(values.shape[1]):
            series = values[column, statistic]
            count, tie_count = _select_periods(series, is_baseline[:, column], index_buffer)
            if count == 0 or np.isnan(series[last]):
                continue
            indices = index_buffer[:count]
            residuals = residual_buffer[:count]
            effect_inflation = _fit_phase_effects(series, indices, phases, effects)
            follows_gap = runs[last] != runs[indices[-1]]
            rate = _NO_SMOOTHING if follows_gap else SMOOTHING_RATE
            max_onset = 0 if follows_gap else onset_periods
            best_variance = np.inf
            # The effects of the phases are used only if they reduce the errors.
            for has_effects in range(2 if effect_inflation else 1):
                inflation = effect_inflation if has_effects else 1.0
                deviation, level_age = _smooth_series(
                    series, indices, phases, effects[has_effects], runs, rate, residuals
                )
                settled = residuals[: count - _measure_onset(residuals, deviation, max_onset)]
                variance, scale = _compute_scale(settled, deviation, inflation)
                if variance >= best_variance:
                    continue
                best_variance = variance
                if len(settled) < count:
                    full_scale = _compute_scale(residuals, deviation, inflation)[1]
                    scale = max(scale, min(full_scale, MIN_ONSET_SCALE))
                scale *= 1 + SMALL_SAMPLE_CORRECTION / count
                scale = max(scale, min_scales[column, statistic]) * np.sqrt(1 + 1 / level_age)
                variance = scale**2 + excess_variances[column, statistic]
                scale = np.sqrt(variance + prior_variances[statistic] / count)
                if 2 * tie_count > count:
                    scale = max(scale, abs(deviation) / max_jump_scores[statistic])
                scores[column, statistic] = deviation / scale
                if statistic == 0:
                    errors[last, column] = deviation / scale
                    for index in range(count):
                        errors[indices[index], column] = residuals[index] / scale


@inline_kernel
def _select_periods(
    series: np.ndarray, is_baseline: np.ndarray, out: np.ndarray
) -> tuple[int, int]:
    """Write the indices of the known baseline values. Return their count, and that of repeats."""
    count = tie_count = unknown_count = 0
    for period in range(len(is_baseline)):
        if not is_baseline[period]:
            continue
        unknown_count += 1
        if not np.isnan(series[period]):
            if count and series[period] == series[out[count - 1]]:
                tie_count += 1
            out[count] = period
            count += 1
            unknown_count = 0
    # A statistic that the latest periods lack, as those of format 2 do, is out of date.
    return (count if unknown_count <= _MAX_UNKNOWN_PERIODS else 0), tie_count


@inline_kernel
def _fit_phase_effects(
    series: np.ndarray, indices: np.ndarray, phases: np.ndarray, out: np.ndarray
) -> float:
    """Write zeros to `out[0]`, and each phase's mean deviation to `out[1]`.

    :return: The factor by which fitting the effects shrinks the variance; 0 with too few periods.
    """
    out[:] = 0
    mean = 0.0
    for period in indices:
        mean += series[period] / len(indices)
        out[0, phases[period]] += 1
    for period in indices:
        out[1, phases[period]] += (series[period] - mean) / out[0, phases[period]]
    own_count = out[0, phases[-1]]
    out[0] = 0
    if own_count < MIN_PHASE_PERIODS or own_count == len(indices):
        return 0.0
    return float(1.2 * (own_count + 1) / (own_count - 1))


@inline_kernel
def _smooth_series(
    series: np.ndarray,
    indices: np.ndarray,
    phases: np.ndarray,
    effects: np.ndarray,
    runs: np.ndarray,
    rate: float,
    out: np.ndarray,
) -> tuple[float, float]:
    """Write the baseline's forecast errors. Return the last error, and the periods since a gap."""
    start_count = min(len(indices), int(1 / rate))
    level = 0.0
    for period in indices[:start_count]:
        level += (series[period] - effects[phases[period]]) / start_count
    level_age = np.inf
    for index in range(len(indices)):
        period = indices[index]
        value = series[period] - effects[phases[period]]
        if index and runs[period] != runs[indices[index - 1]] and rate > _NO_SMOOTHING:
            level = value
            level_age = 0.0
        level_age += 1
        out[index] = value - level
        level += max(rate, 1 / level_age) * out[index]
    return series[-1] - effects[phases[-1]] - level, level_age


@inline_kernel
def _measure_onset(residuals: np.ndarray, deviation: float, max_length: int) -> int:
    """Count the latest errors on the side of `deviation`, which may be a growing fault's."""
    length = 0
    while length < min(max_length, len(residuals) // 3) and residuals[-1 - length] * deviation > 0:
        length += 1
    return length


@inline_kernel
def _compute_scale(
    residuals: np.ndarray, deviation: float, inflation: float
) -> tuple[float, float]:
    """Return the errors' variance, and a scale that also covers events that recur on one side."""
    variance = largest = second_largest = 0.0
    for residual in residuals:
        variance += residual**2 * inflation / len(residuals)
        size = residual if deviation > 0 else -residual
        second_largest = max(second_largest, min(size, largest))
        largest = max(largest, size)
    return variance, max(np.sqrt(variance), second_largest / RECURRING_SCORE)
