"""Compare the latest periods with their forecast, and compute the thresholds."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from swift_airflow.core.drift import policy as drift_policy
from swift_airflow.core.drift.deviations import compute_masked_mean
from swift_airflow.core.drift.window import compute_segment_multiplier
from swift_airflow.core.loss import policy
from swift_airflow.core.loss.label_coverage import compute_class_fractions
from swift_airflow.core.loss.scoring import LossScorer, PooledScores
from swift_airflow.core.loss.statistics import (
    LOSS_METRIC,
    METRIC_RULES,
    MINORITY_FRACTION,
    LossStatistics,
)
from swift_airflow.core.loss.window import LossWindow
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.thresholds import MIN_PERIODS


@dataclass(frozen=True, eq=False)
class LossComparison:
    """Arrays have the shape of `LossStatistics.values`."""

    values: np.ndarray  # The mean of the last `period_counts` periods.
    period_counts: np.ndarray
    forecasts: np.ndarray  # NaN where unknown.
    damages: np.ndarray  # The distance from the forecast; positive is worse.
    thresholds: np.ndarray
    min_thresholds: np.ndarray

    def replace_values(self, mask: np.ndarray, other: LossComparison) -> LossComparison:
        """Return this comparison, with the entries of `other` where `mask` is set."""
        names = [field.name for field in fields(self)]
        return LossComparison(
            *(np.where(mask, getattr(other, name), getattr(self, name)) for name in names)
        )

    def get_damages_like(self, other: LossComparison) -> np.ndarray:
        """Return the damages of `values` against the forecasts of `other`, in its directions."""
        signs = np.sign(other.damages * (other.values - other.forecasts))
        return (self.values - other.forecasts) * signs


@dataclass(frozen=True, eq=False)
class LossComparator:
    """Compares the last period of `window`.

    :param pooled_reference: The statistics of all the reference's rows.
    :param is_provisional: Whether the window's levels are those of training rows.
    """

    window: LossWindow
    settings: EvaluationSettings
    pooled_reference: LossStatistics | None = None
    is_provisional: bool = False

    @cached_property
    def recent_periods(self) -> list[LossStatistics]:
        return self.window.list_recent_periods()

    @cached_property
    def has_periods(self) -> bool:
        """False if the thresholds come from random folds."""
        return sum(not period.is_fold for period in self.window.periods[:-1]) >= MIN_PERIODS

    @cached_property
    def is_special(self) -> bool:
        current = self.window.current
        day = current.start.date().isoformat() if current.start else None
        return not {current.label, day}.isdisjoint(self.settings.special_periods)

    @cached_property
    def is_broken(self) -> np.ndarray:
        """Mask the used features that fail the drift checks, by far more than in recent periods."""
        current = self.window.current
        ratios = np.array(current.drift_ratios or [0] * current.feature_count)
        recent_ratios = [
            period.drift_ratios
            for period in self.recent_periods[
                -policy.RECENT_DRIFT_PERIODS * current.periods_per_day :
            ]
            if period.drift_ratios and period.reference_fingerprint == current.reference_fingerprint
        ]
        usual_ratios = np.max(recent_ratios, axis=0) if recent_ratios else 0
        return ratios > np.maximum(policy.NEW_DRIFT_MULTIPLIER * usual_ratios, 1)

    @cached_property
    def pooled_indices(self) -> list[int]:
        """The latest periods that together have `min_rows` labels and enough positives."""
        window = self.window
        indices = self._poolable_indices
        label_counts = np.cumsum(
            [window.periods[index].labelled_row_count for index in indices[::-1]]
        )
        min_count = float(self.settings.min_rows)
        if self._minority_fraction and not window.current.is_regression:
            min_count = max(min_count, policy.MIN_POOLED_POSITIVES / self._minority_fraction)
        return indices[-1 - int(np.searchsorted(label_counts, min_count)) :]

    @cached_property
    def follows_failure(self) -> bool:
        """Whether any of the trend's earlier periods failed."""
        return any(self.window.entries[index].failures for index in self._trend_indices[:-1])

    def compare_latest(self) -> LossComparison:
        """Compare the period, pooled with the earlier ones if it has too few labels of its own."""
        scores = self._add_fallback_levels(self._scorer.score_periods(self.pooled_indices))
        return self._compare_scores(scores, False)

    def compare_trend(self) -> LossComparison | None:
        """Compare the mean of several more periods, which exposes a small but lasting change."""
        indices = self._trend_indices
        if len(indices) <= len(self.pooled_indices) or self.is_provisional:
            return None
        return self._compare_scores(self._scorer.score_periods(indices), True)

    def compute_open_damages(self, comparison: LossComparison) -> np.ndarray:
        """Compute the mean change of each value in the earlier periods of an open failure.

        Only the current model's values show it. Before it has any, all of the change counts.
        """
        window = self.window
        if not window.previous_failures:
            return np.zeros(comparison.values.shape)
        entries = window.entries
        indices = [index for index, entry in enumerate(entries) if not entry.failures.skip_reason]
        streak = takewhile(lambda index: entries[index].failures, reversed(indices))
        own = [index for index in streak if window.is_current_model[index]]
        values = window.values[own[: policy.TREND_PERIODS]] if own else comparison.values[None]
        return compute_masked_mean(values, np.ones(values.shape, bool)) - comparison.forecasts

    @cached_property
    def _scorer(self) -> LossScorer:
        return LossScorer(self.window)

    @cached_property
    def _poolable_indices(self) -> list[int]:
        count = drift_policy.RECENT_PERIODS * self.window.current.periods_per_day
        return self.window.list_poolable_indices()[-count:]

    @cached_property
    def _trend_indices(self) -> list[int]:
        """The latest periods since a failure last ended."""
        indices = self._poolable_indices[-policy.TREND_PERIODS * len(self.pooled_indices) :]
        has_failed = [bool(self.window.entries[index].failures) for index in indices[:-1]]
        recoveries = np.flatnonzero(np.diff(np.array(has_failed, int)) < 0)
        return indices[recoveries[-1] + 1 :] if len(recoveries) else indices

    @cached_property
    def _minority_fraction(self) -> float:
        """The fraction of the baseline's rows outside the most frequent class."""
        periods = self.recent_periods
        return float(1 - compute_class_fractions(periods).mean(axis=0).max()) if periods else 0.0

    def _add_fallback_levels(self, scores: PooledScores) -> PooledScores:
        """Where no periods give a level, use the reference's, or a bound for a valid feature."""
        current = self.window.current
        features = slice(current.feature_count)
        forecasts, scales = scores.forecasts.copy(), scores.scales.copy()
        is_new = np.isnan(forecasts).all(axis=1)
        if is_new[1:].any():
            sizes = self.window.sizes[-1]
            scales[is_new] = (scales[0] * np.sqrt(np.maximum(sizes[0] / sizes, 1)))[is_new]
            levels = np.full(forecasts.shape, np.nan)
            if self.pooled_reference:
                levels = current.align_periods([self.pooled_reference])[0][0]
            # In a segment that the reference lacks, a feature fails only if it raises the loss.
            levels[:, features] = np.nan_to_num(levels[:, features])
            forecasts[is_new] = levels[is_new]
        if self.is_provisional:
            # A strong feature retains much of its loss reduction. A weak one's may be overfitting.
            reductions = np.minimum(np.nan_to_num(forecasts[:, features]), 0)
            totals = reductions.sum(axis=1, keepdims=True)
            is_strong = reductions < policy.STRONG_FEATURE_FRACTION * totals
            is_strong[0] |= self.is_broken
            forecasts[:] = np.nan
            forecasts[:, features] = np.where(
                is_strong, policy.MIN_RETAINED_FRACTION * reductions, 0
            )
        return replace(scores, forecasts=forecasts, scales=scales)

    def _compare_scores(self, scores: PooledScores, is_trend: bool) -> LossComparison:
        current, settings = self.window.current, self.settings
        changes = scores.values - scores.forecasts
        damages = changes * current.get_worse_signs(changes)
        # An attribution below a mere bound is no improvement, so it must not offset an increase.
        is_bound = np.isnan(scores.forecasts[:, [current.get_column(LOSS_METRIC)]])
        damages = np.where(is_bound, np.maximum(damages, 0), damages)

        multipliers = np.full(changes.shape, policy.METRIC_THRESHOLD)
        multipliers[:, : current.feature_count] = policy.FEATURE_THRESHOLD
        multipliers[:, current.get_column("auc")] = policy.AUC_THRESHOLD
        if not is_trend:
            multipliers[0, np.flatnonzero(self.is_broken)] = policy.BROKEN_FEATURE_THRESHOLD
        multipliers[1:] *= compute_segment_multiplier(len(current.segments))
        multipliers[self.window.build_mask(self.window.previous_failures)] *= (
            drift_policy.ONGOING_MULTIPLIER
        )
        multipliers *= drift_policy.HOURLY_MULTIPLIER if current.frequency == "hourly" else 1
        minima = self._compute_min_thresholds(np.where(is_bound, scores.values, scores.forecasts))
        if is_trend:
            minima[:, current.feature_count :] *= policy.TREND_METRIC_MULTIPLIER
            minima[:, : current.feature_count] *= policy.TREND_DAMAGE_MULTIPLIER
        thresholds = np.maximum(multipliers * scores.scales, minima) / settings.sensitivity
        thresholds *= drift_policy.SPECIAL_PERIOD_MULTIPLIER if self.is_special else 1
        for column, name in enumerate(current.feature_names):
            if (limit := settings.loss_limits.get(name)) is not None:
                thresholds[1:, column] = np.maximum(thresholds[1:, column], limit)
                thresholds[0, column] = limit
        counts = np.full(changes.shape, scores.period_count)
        return LossComparison(scores.values, counts, scores.forecasts, damages, thresholds, minima)

    def _compute_min_thresholds(self, levels: np.ndarray) -> np.ndarray:
        current = self.window.current
        metrics = np.abs(levels[:, current.feature_count :].T)
        units: dict[str | None, np.ndarray] = dict(zip(METRIC_RULES, metrics, strict=True))
        units[None] = np.ones(len(levels))
        units[MINORITY_FRACTION] = np.full(len(levels), self._minority_fraction)
        columns = [policy.MIN_DAMAGE * units[LOSS_METRIC]] * current.feature_count
        columns += [rule.min_change * units[rule.min_change_unit] for rule in METRIC_RULES.values()]
        minima = np.nan_to_num(np.column_stack(columns))
        if not current.is_regression:
            minima[:, current.get_column("bias")] = minima[
                :, current.get_column("calibration_error")
            ]
        return minima * (
            1 if self.has_periods and not self.is_provisional else policy.FOLD_MULTIPLIER
        )
