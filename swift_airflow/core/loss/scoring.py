"""Forecast a period's attributions and metrics as drift does, and measure the errors."""

from dataclasses import dataclass

import numpy as np

from swift_airflow.core.drift import policy as drift_policy
from swift_airflow.core.drift.deviations import compute_masked_mean, select_recent
from swift_airflow.core.drift.forecast import score_forecast_errors
from swift_airflow.core.loss import policy
from swift_airflow.core.loss.window import LossWindow
from swift_airflow.core.stats.thresholds import MIN_PERIODS

_HOURS_PER_DAY = 24
_EPSILON = 1e-150  # Keeps a constant series from dividing by 0.


@dataclass(frozen=True, eq=False)
class PooledScores:
    """The mean of the latest periods against its forecast. Arrays are (groups, columns)."""

    period_count: int
    values: np.ndarray
    forecasts: np.ndarray  # NaN with too few baseline periods.
    scales: np.ndarray  # Of the forecast error.


class LossScorer:
    """Scores the periods at the end of one window."""

    def __init__(self, window: LossWindow) -> None:
        self._window = window
        shape = (len(window.values), -1)
        self._values = window.values.reshape(shape)
        self._sizes = window.sizes.reshape(shape)
        self._is_baseline = window.is_baseline.reshape(shape)
        self._runs = window.runs.reshape(shape)
        self._in_run = self._runs == self._runs[-1]
        self._is_fold = np.array([period.is_fold for period in window.periods])[:, None]
        self._phases = np.array([period.phase for period in window.periods])
        if window.current.periods_per_day > 1:
            self._remove_hour_effects()

    def score_periods(self, indices: list[int]) -> PooledScores:
        """Score the mean of the window's periods `indices`, weighted by their sample sizes."""
        current = self._window.current
        shape = current.values.shape
        values, sizes = self._pool_periods(indices)
        is_baseline = self._select_baseline(indices)
        baseline, usual_sizes = self._standardize_baseline(is_baseline, sizes)
        changes = values - compute_masked_mean(baseline, is_baseline)
        signs = current.get_worse_signs(changes.reshape(shape)).ravel()
        phases = self._phases if len(indices) == 1 else np.zeros_like(self._phases)
        forecasts, scales, errors = _forecast_values(baseline * signs, is_baseline, phases)
        forecasts = np.where(is_baseline.sum(axis=0) < MIN_PERIODS, np.nan, forecasts * signs)

        features = slice(current.feature_count)
        residuals = np.nan_to_num(errors * scales).reshape(-1, *shape)[..., features]
        changes = np.nan_to_num(values - forecasts).reshape(shape)[:, features]
        # Sampling noise shrinks with more rows, but real variation only with more periods.
        size_variances = usual_sizes / np.maximum(sizes, 1)
        variances = np.fmax(size_variances, _compute_mean_variances(errors, len(indices)))
        # After an acceptance or a retrain, the level comes from fewer periods than the scale.
        level_counts = np.maximum((is_baseline & self._in_run).sum(axis=0), 1)
        variances += (is_baseline & ~self._in_run).any(axis=0) / level_counts
        scales = (scales * np.sqrt(variances)).reshape(shape)
        scales[:, features] *= _compute_common_factors(residuals, changes)
        return PooledScores(len(indices), values.reshape(shape), forecasts.reshape(shape), scales)

    def _pool_periods(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's weighted mean, and its total sample size."""
        sizes = np.where(np.isnan(self._values[indices]), 0, self._sizes[indices])
        totals = sizes.sum(axis=0)
        sums = (np.nan_to_num(self._values[indices]) * sizes).sum(axis=0)
        return sums / np.where(totals > 0, totals, np.nan), totals

    def _select_baseline(self, indices: list[int]) -> np.ndarray:
        """Exclude the scored periods, unless they are the only ones that give the current level."""
        is_baseline = self._is_baseline.copy()
        is_baseline[indices] = False
        is_baseline |= self._is_baseline & ~(is_baseline & self._in_run).any(axis=0)
        count = drift_policy.WINDOW_PERIODS * self._window.current.periods_per_day
        return select_recent(is_baseline, count)

    def _compute_run_deviations(self, is_baseline: np.ndarray) -> np.ndarray:
        """Subtract from each value the mean of its run's baseline periods."""
        means = np.zeros(self._values.shape)
        for run in np.unique(self._runs[is_baseline]):
            in_run = self._runs == run
            means = np.where(in_run, compute_masked_mean(self._values, is_baseline & in_run), means)
        return self._values - means

    def _standardize_baseline(
        self, is_baseline: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Move each run to the current level, and scale the deviations to one sample size.

        :param sizes: The scored sample sizes. Folds show only sampling noise, so they take those.
        :return: The values, and that sample size.
        """
        period_sizes = compute_masked_mean(self._sizes, is_baseline & ~self._is_fold)
        fold_totals = np.where(is_baseline & self._is_fold, self._sizes, 0).sum(axis=0)
        fold_sizes = np.minimum(sizes, fold_totals / 2)
        usual_sizes = np.where(np.isnan(period_sizes), fold_sizes, period_sizes)
        ratios = self._sizes / np.maximum(usual_sizes, 1)
        ratios = np.where(self._is_fold, ratios, np.minimum(ratios, 1))
        levels = compute_masked_mean(self._values, is_baseline & self._in_run)
        return levels + self._compute_run_deviations(is_baseline) * np.sqrt(ratios), usual_sizes

    def _remove_hour_effects(self) -> None:
        """Express each hour at the current hour of the day, by that hour's mean on other days."""
        starts = [period.start for period in self._window.periods]
        hours = np.array([start.hour if start else -1 for start in starts])
        weights = np.where(self._is_baseline, self._sizes, 0)
        weighted = np.nan_to_num(self._compute_run_deviations(self._is_baseline)) * weights
        effects = np.zeros(self._values.shape)
        for hour in range(_HOURS_PER_DAY):
            is_hour = hours == hour
            other_weights = weights[is_hour].sum(axis=0) - weights[is_hour]
            other_sums = weighted[is_hour].sum(axis=0) - weighted[is_hour]
            effects[is_hour] = other_sums / np.maximum(other_weights, 1)
        self._values = self._values - effects + effects[-1]


def _compute_mean_variances(errors: np.ndarray, count: int) -> np.ndarray:
    """Compute the variance of the mean of `count` consecutive errors, relative to that of one."""
    correlations = (errors[1:] * errors[:-1]).sum(axis=0) / ((errors**2).sum(axis=0) + _EPSILON)
    correlations = correlations.clip(policy.MIN_AUTOCORRELATION, 1)
    return correlations + (1 - correlations) / count


def _compute_common_factors(residuals: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Compute the factor on each feature's scale that removes noise which all features share.

    Hard labels raise every attribution. If the other features show none of that, only a feature's
    own noise remains.

    :param residuals: The baseline's forecast errors, (periods, groups, used features).
    :param changes: The current errors, (groups, used features).
    """
    others = residuals.sum(axis=-1, keepdims=True) - residuals
    own_norms = np.linalg.norm(residuals, axis=0) + _EPSILON
    other_norms = np.linalg.norm(others, axis=0) + _EPSILON
    correlations = (residuals * others).sum(axis=0) / own_norms / other_norms
    correlations = correlations.clip(0, policy.MAX_COMMON_CORRELATION)
    other_changes = changes.sum(axis=-1, keepdims=True) - changes
    other_scores = other_changes / other_norms * np.sqrt(np.count_nonzero(residuals, axis=0))
    shared = correlations * np.maximum(other_scores, 0) / policy.FEATURE_THRESHOLD
    return np.minimum(np.sqrt(1 - correlations**2) + shared, 1)


def _forecast_values(
    baseline: np.ndarray, is_baseline: np.ndarray, phases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the forecasts, the scales of higher values, and the baseline's forecast errors.

    The kernel returns (value - forecast) / scale, so two values above the baseline give both.
    """
    centres = compute_masked_mean(baseline, is_baseline)
    variances = compute_masked_mean((baseline - centres) ** 2, is_baseline)
    units = np.sqrt(variances) + 1e-9 * np.abs(centres) + _EPSILON
    series = np.repeat(((baseline - centres) / units).T[:, None], 2, axis=1)
    probe = float(len(baseline))  # No standardized value exceeds the square root of their count.
    series[:, :, -1] = probe, 2 * probe
    scores = np.zeros(series.shape[:2])
    errors = np.zeros(baseline.shape)
    score_forecast_errors(
        np.ascontiguousarray(series),
        np.ascontiguousarray(is_baseline[:-1]),
        phases,
        np.zeros(len(baseline), np.int64),
        np.full(series.shape[:2], 1e-3),
        np.zeros(series.shape[:2]),
        np.zeros(2),
        np.full(2, np.inf),
        0,
        scores,
        errors,
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = probe / (scores[:, 1] - scores[:, 0])
        forecasts = probe - scores[:, 0] * scales
    return centres + forecasts * units, scales * units, errors[:-1]
