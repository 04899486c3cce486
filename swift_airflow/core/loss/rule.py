"""The loss rule: decide which attributions and metrics fail, given the periods before."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.loss import policy
from swift_airflow.core.loss.comparison import LossComparator, LossComparison
from swift_airflow.core.loss.diagnosis import LabelFault, find_label_fault
from swift_airflow.core.loss.label_coverage import find_skip_reason, has_delayed_labels
from swift_airflow.core.loss.statistics import DEPENDS_ON_LABEL_MIX, LOSS_METRIC, METRIC_RULES
from swift_airflow.core.loss.window import LossFailureFlags, LossWindow


@dataclass(frozen=True, eq=False)
class LossDetection:
    """A period against its baseline. Arrays have the shape of `LossStatistics.values`."""

    comparison: LossComparison  # For each value, the one that decides.
    failed: np.ndarray
    is_new: np.ndarray  # Whether it did not fail in the previous period.
    is_broken: np.ndarray  # (used features,): whether it newly fails the drift checks
    has_delayed_labels: bool  # If so, the metrics that depend on the label mix were skipped.
    has_periods: bool  # False if the thresholds come from random folds.
    window: LossWindow
    flags: LossFailureFlags


class LossRule:
    """Evaluates the last period of one window."""

    def __init__(self, comparator: LossComparator, accepted: AcceptedChanges) -> None:
        self._comparator = comparator
        self._window = comparator.window
        self._current = comparator.window.current
        self._settings = comparator.settings
        self._accepted = accepted
        self._features = slice(self._current.feature_count)
        self._metrics = slice(self._current.feature_count, None)
        self._loss = self._current.get_column(LOSS_METRIC)
        self._is_open = self._window.build_mask(self._window.previous_failures)
        self._is_ignored = self._build_mask(self._settings.ignore)

    def detect_degradation(self) -> LossDetection:
        comparator, window = self._comparator, self._window
        is_evaluated = np.ones(self._current.values.shape, bool)
        periods = comparator.recent_periods
        is_delayed = not window.has_like_ages or has_delayed_labels(self._current, periods)
        if is_delayed:
            is_evaluated[:, self._metrics] = ~DEPENDS_ON_LABEL_MIX
        failed, comparison, is_gradual = self._find_failures(is_evaluated)

        is_accepted = self._build_mask(self._accepted.features) | self._accepted.everything
        accepted = failed & is_accepted
        if accepted.any():
            failed &= ~self._find_excused_values(comparison, self._is_ignored | is_accepted)
        pooled = [window.periods[index] for index in comparator.pooled_indices]
        skip_reason = find_skip_reason(pooled, periods, window.has_like_ages)
        accepts_skip = skip_reason is not None and self._accepted.everything
        failed &= skip_reason is None

        label_fault = None
        if failed[0].any() and not is_gradual and not self._is_ignored[self._loss]:
            label_fault = self._find_label_fault(failed, comparison)
        if label_fault:  # The features only reflect it.
            failed[:, self._features] = failed[1:] = False
            failed[0, self._loss] |= not failed.any()
        self._locate_failures(failed, comparison)
        flags = replace(
            self._build_flags(failed, accepted, comparison),
            skip_reason=None if accepts_skip else skip_reason,
            starts_regime=accepts_skip or bool(accepted.any()),
            is_gradual=is_gradual and bool(failed.any()),
            label_fault=label_fault,
        )
        return LossDetection(
            comparison=comparison,
            failed=failed,
            is_new=failed & ~self._is_open,
            is_broken=comparator.is_broken,
            has_delayed_labels=is_delayed,
            has_periods=comparator.has_periods,
            window=window,
            flags=flags,
        )

    def _find_failures(self, is_evaluated: np.ndarray) -> tuple[np.ndarray, LossComparison, bool]:
        """Return the failures, the comparison that shows them, and whether they began gradually."""
        comparator = self._comparator
        latest = comparator.compare_latest()
        is_abrupt = self._select_failures(latest, is_evaluated, is_trend=False)
        is_abrupt[0] |= self._check_metric_limits(latest) & is_evaluated[0]
        previous = self._window.previous_failures
        is_gradual = (
            previous.is_gradual and not (is_abrupt & ~self._is_open)[:, self._features].any()
        )
        trend = comparator.compare_trend()
        if trend is None:
            return is_abrupt, latest, is_gradual
        # A repair passes at once, and failed periods are no evidence of another failure.
        is_ongoing = latest.get_damages_like(trend) > policy.MIN_ONGOING_FRACTION * trend.damages
        is_ongoing &= self._is_open | (not comparator.follows_failure)
        is_lasting = self._select_failures(trend, is_evaluated & is_ongoing, is_trend=True)
        if is_lasting.any() and not is_abrupt.any():
            return is_lasting, trend, is_gradual or not previous
        comparison = latest.replace_values(is_lasting & ~is_abrupt, trend)
        return is_abrupt | is_lasting, comparison, is_gradual

    def _build_mask(self, names: Collection[str]) -> np.ndarray:
        """A feature's name shadows a metric's, such as "bias" or "loss"."""
        return self._current.build_mask(names, set(names) - set(self._current.feature_names))

    def _select_failures(
        self, comparison: LossComparison, is_evaluated: np.ndarray, is_trend: bool
    ) -> np.ndarray:
        """Mask the metrics above their thresholds, and the features that cause damage."""
        features = self._features
        exceeds = (comparison.damages > comparison.thresholds) & is_evaluated
        has_limit = self._build_mask(self._settings.loss_limits)
        failed = exceeds & ~self._find_excused_values(comparison, self._is_ignored | has_limit)
        has_failed_metric = failed[:, self._metrics].any(axis=1, keepdims=True)
        is_broken = np.zeros(failed[:, features].shape, bool)
        is_broken[0] = self._comparator.is_broken

        is_harmful = self._find_harmful_features(comparison, is_trend) | is_broken
        is_cause = exceeds[:, features] & (is_harmful | has_failed_metric)
        # Once a failure is established, less evidence names the features with most of the damage.
        damages = np.nan_to_num(comparison.damages[:, features])
        largest = damages.max(axis=1, keepdims=True, initial=0)
        bounds = policy.SUSPECT_FRACTION * np.maximum(comparison.thresholds[:, features], largest)
        is_failing = has_failed_metric | (is_cause & failed[:, features]).any(axis=1, keepdims=True)
        is_cause |= is_failing & (damages > bounds) & is_evaluated[:, features]
        is_cause &= ~self._find_side_effects(comparison, is_cause, is_broken)
        # A model that was trained with class weights can get worse while its loss decreases.
        has_changed = np.abs(damages) > comparison.min_thresholds[:, features]
        is_cause |= is_broken & has_failed_metric & has_changed
        failed[:, features] = np.where(has_limit[features], exceeds[:, features], is_cause)
        return failed & ~self._is_ignored

    def _find_harmful_features(self, comparison: LossComparison, is_trend: bool) -> np.ndarray:
        """Seasons and retrains move attribution between features, which alone harms nothing."""
        damages = np.nan_to_num(comparison.damages[:, self._features])
        net_damages = damages.sum(axis=1, keepdims=True)
        loss_damages = np.nan_to_num(comparison.damages[:, [self._loss]], nan=np.inf)
        if is_trend:
            return np.minimum(net_damages, loss_damages) > policy.MIN_NET_FRACTION * damages
        is_carried = self._window.is_carried[:, self._features]
        # Easier labels can hide a fault in the loss, but not in the attributions.
        is_hidden = ~is_carried & (net_damages > comparison.thresholds[:, self._features])
        min_damages = np.where(is_carried, policy.MIN_NET_FRACTION * damages, 0)
        return is_hidden | ((net_damages > min_damages) & (loss_damages > 0))

    def _find_side_effects(
        self, comparison: LossComparison, is_cause: np.ndarray, is_broken: np.ndarray
    ) -> np.ndarray:
        """Mask the features whose damage follows from that of another.

        While a failure is open, only the damage since its earlier periods counts for the others.
        """
        features = self._features
        is_open = self._is_open[:, features]
        damages = np.nan_to_num(comparison.damages[:, features])
        open_damages = np.nan_to_num(self._comparator.compute_open_damages(comparison))[:, features]
        new_damages = damages - np.maximum(open_damages, 0)
        reductions = np.maximum(-comparison.forecasts, comparison.min_thresholds)[:, features]
        lost_fractions = np.minimum(np.nan_to_num(damages / reductions), 1)

        def find_maximum(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
            return np.where(mask, values, 0).max(axis=1, keepdims=True, initial=0)

        is_cause = is_cause | is_cause[0]  # A fault in all rows has side effects in each segment.
        is_largest = is_cause & (damages == find_maximum(damages, is_cause))
        largest_new = find_maximum(new_damages, is_cause)
        largest_lost = find_maximum(lost_fractions, is_largest)
        is_side_effect = new_damages < policy.MIN_DAMAGE_FRACTION * largest_new
        is_side_effect |= lost_fractions < policy.MIN_RELATIVE_LOSS * largest_lost
        is_side_effect |= new_damages < policy.SUSPECT_FRACTION * find_maximum(
            new_damages, is_cause & is_broken[0]
        )
        is_unchanged = new_damages < comparison.thresholds[:, features]
        is_unchanged &= ~is_largest | self._window.is_carried[:, features]
        is_side_effect |= is_unchanged & is_open.any(axis=1, keepdims=True)
        return is_side_effect & ~is_broken & ~is_open

    def _find_excused_values(self, comparison: LossComparison, is_exempt: np.ndarray) -> np.ndarray:
        """Mask the exempt values, and the metrics if exempt features have most of the change."""
        changes = np.abs(np.nan_to_num(comparison.damages))
        changes = np.where(changes > comparison.min_thresholds, changes, 0)[:, self._features]
        is_explained = changes[:, is_exempt[self._features]].sum(axis=1) > changes.sum(axis=1) / 2
        is_excused = np.tile(is_exempt, (len(changes), 1))
        is_excused[is_explained, self._metrics] = True
        return is_excused

    def _find_label_fault(
        self, failed: np.ndarray, comparison: LossComparison
    ) -> LabelFault | None:
        failed_features = failed[0, self._features]
        damages = np.nan_to_num(comparison.damages[0, self._features])
        is_leader = failed_features & (damages == damages.max(where=failed_features, initial=0))
        # A feature can drift by coincidence, so it is the cause only if it leads the damage.
        if (is_leader & self._comparator.is_broken).any():
            return None
        has_bias = failed[0, self._current.get_column("bias")] or not failed_features.any()
        periods = self._comparator.recent_periods
        fault = find_label_fault(self._current, periods, comparison, bool(has_bias))
        # A retrain on a broken feature's periods weakens the others too.
        is_open = (is_leader & self._is_open[0, self._features]).any()
        return None if fault == "unrelated_labels" and is_open else fault

    def _check_metric_limits(self, latest: LossComparison) -> np.ndarray:
        """Mask the overall values that are worse than `metric_limits`."""
        bounds = np.full(latest.values.shape[1], np.nan)
        bounds[self._metrics] = [
            self._settings.metric_limits.get(name, np.nan) for name in METRIC_RULES
        ]
        values = latest.values[0]
        get_signs = self._current.get_worse_signs
        return values * get_signs(values) > bounds * get_signs(bounds)

    def _locate_failures(self, failed: np.ndarray, comparison: LossComparison) -> None:
        """Keep an overall failure in its segments only if the other segments differ from them."""
        columns = np.array([None, *(segment.column for segment in self._current.segments)])
        row_counts = self._current.effective_sizes[:, [1]]
        damages = np.nan_to_num(comparison.damages) * row_counts
        for column in set(columns[1:]):
            is_sibling = (columns == column)[:, None]
            inside, outside = (
                (damages * mask).sum(axis=0) / np.maximum((row_counts * mask).sum(axis=0), 1)
                for mask in (is_sibling & failed, is_sibling & ~failed)
            )
            is_local = (is_sibling & ~failed).any(axis=0)
            is_local &= inside > policy.SEGMENT_CONTRAST * outside
            failed &= ~(is_sibling & failed[0] & ~is_local)
        if failed[0, self._features].any():  # Those features explain the loss of any segment.
            # A segment's own column is constant in it, so its attribution follows any bias.
            failed[1:, self._features] &= columns[1:, None] != np.array(self._current.feature_names)
            failed[1:] &= failed[1:, self._features].any(axis=1, keepdims=True)

    def _build_flags(
        self, failed: np.ndarray, accepted: np.ndarray, comparison: LossComparison
    ) -> LossFailureFlags:
        """Name the failures: new ones first, then by damage, doubled for a broken input."""
        current = self._current
        names = current.feature_names
        damages = np.nan_to_num(comparison.damages[:, self._features])
        damages[0] *= 1 + self._comparator.is_broken

        def list_features(group: int) -> list[str]:
            order = np.lexsort((-damages[group], self._is_open[group, self._features]))
            return [names[index] for index in order if failed[group, index]]

        accepted_names = compress([*names, *METRIC_RULES], accepted.any(axis=0))
        return LossFailureFlags(
            columns=list_features(0),
            segments={
                segment.name: list_features(group)
                for group, segment in enumerate(current.segments, 1)
                if failed[group].any()
            },
            checks=list(compress(METRIC_RULES, failed[0, self._metrics])),
            regimes=self._window.previous_failures.regimes
            | dict.fromkeys(accepted_names, current.label or ""),
            is_special=self._comparator.is_special,
            pooled_count=int(comparison.period_counts[failed].min()) if failed.any() else 1,
        )
