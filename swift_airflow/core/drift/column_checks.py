"""Decide which columns of one group of rows are faulty, given each other."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from swift_airflow.core.drift import neighbours, policy
from swift_airflow.core.drift.dependence import MAX_COLUMNS, DependenceModel, fit_dependence_model
from swift_airflow.core.drift.deviations import (
    AGREEMENT,
    CONDITIONAL,
    DEPENDENCE,
    JOINS,
    SHIFTS,
    WEIGHTS,
    Series,
    combine_scores,
    compute_masked_mean,
    score_given_others,
    select_recent,
)
from swift_airflow.core.drift.marginal_checks import MarginalScorer
from swift_airflow.core.drift.swaps import find_swapped_pairs
from swift_airflow.core.stats.thresholds import MIN_PERIODS

_MAX_NAMED_JOINS = 3  # Each one costs a regression,
_MAX_SUSPECTS = 3  # and so does each column that may be its cause.
_FITTING_STRIDES = (28, 7)  # In days. The longer one applies once there are as many periods.


@dataclass(frozen=True, eq=False)
class ColumnScorer(MarginalScorer):
    """Adds the scores given the other columns, and compares all with the thresholds."""

    thresholds: np.ndarray  # (columns,)
    min_effects: np.ndarray  # (columns,)

    def score_columns(self) -> tuple[np.ndarray, np.ndarray, dict[int, list[int]]]:
        """Return the scores, (columns, statistics); the ratios; and each wrong join's partners.

        A faulty column disturbs the prediction of its partners. So the columns that fail alone are
        removed first, and then the worst of the others, until no column fails.
        """
        scores = self._marginal_scores[0].copy()
        removed = np.zeros(len(scores), bool)
        model = self._fit_dependence(removed)
        if model is not None:
            _, unexplained = self._score_conditional(model)
            scores[:, SHIFTS] *= np.maximum(unexplained, 1 - policy.MAX_EXCUSED_FRACTION)[:, None]
        removed |= combine_scores(scores) > self.thresholds
        # A column without a settled baseline would disturb its partners in the same way.
        removed |= self.is_baseline.sum(axis=0) < MIN_PERIODS
        ratios = self._compute_ratios(scores)
        partners: dict[int, list[int]] = {}
        for _ in range(_MAX_NAMED_JOINS):
            if (model := self._fit_dependence(removed)) is None:
                break
            joint_scores, strengths = self._score_jointly(scores, model)
            is_named = self._select_causes(scores, strengths, removed)
            # The evidence against a column includes the disturbance of its partners.
            joint_scores[is_named] *= strengths.max() / strengths[is_named, None]
            is_final = is_named if is_named.any() else ~removed
            scores[is_final] = joint_scores[is_final]
            ratios[is_final] = self._compute_ratios(scores)[is_final]
            if not is_named.any():
                break
            is_join = is_named & np.isin(scores.argmax(axis=1), JOINS)
            partners |= {
                index: model.find_partners(index) for index in np.flatnonzero(is_join).tolist()
            }
            removed |= is_named
        for pair in self._find_swaps(scores):
            # Each column's change is evidence against both.
            strengths = combine_scores(scores[pair])
            scores[pair] *= np.linalg.norm(strengths) / strengths[:, None]
            ratios[pair] = self._compute_ratios(scores)[pair].max()
        return scores, ratios, partners

    def _find_swaps(self, scores: np.ndarray) -> list[np.ndarray]:
        """Find the pairs of features that both changed, each to the other's distribution."""
        is_changed = combine_scores(scores) > policy.SUSPECT_SCORE_FRACTION * self.thresholds
        is_changed &= ~self.window.layout.is_categorical & self.is_baseline.any(axis=0)
        columns = np.flatnonzero(is_changed[: -self.window.output_count])[:MAX_COLUMNS]
        if len(columns) < 2:
            return []
        is_recent = select_recent(self.is_baseline[:, columns])[..., None]
        usual = compute_masked_mean(self.window.profiles[:, columns], is_recent)
        current = self.period.profiles[self.group, columns]
        return [columns[list(pair)] for pair in find_swapped_pairs(current, usual)]

    def _score_jointly(
        self, scores: np.ndarray, model: DependenceModel
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the scores given the others. Return all scores, and each column's ratio by them."""
        joint_scores = scores.copy()
        joint_scores[:, CONDITIONAL] = self._score_conditional(model)[0]
        joint_scores[:, DEPENDENCE] = self._score_dependence(model)
        # The nearest rows cannot be found again without a faulty column.
        if not (model.is_excluded & self.window.layout.build_mask(self.period.agreements[0])).any():
            joint_scores[:, AGREEMENT] = self._score_agreement(model)
        ratios = combine_scores(joint_scores) / self.thresholds
        ratios[model.is_excluded] = 0
        ratios[-self.window.output_count :] = 0
        return joint_scores, ratios

    def _select_causes(
        self, scores: np.ndarray, strengths: np.ndarray, removed: np.ndarray
    ) -> np.ndarray:
        """Select the column without which the others agree best, or those that tie for that."""
        if strengths.max() <= 1:
            return np.zeros(len(strengths), bool)
        suspects = np.argsort(-strengths, kind="stable")[:_MAX_SUSPECTS]
        suspects = suspects[strengths[suspects] > policy.SUSPECT_SCORE_FRACTION * strengths.max()]
        residuals = np.full(len(strengths), np.inf)
        residuals[suspects] = 0
        for column in suspects if len(suspects) > 1 else ():
            if model := self._fit_dependence(removed | (np.arange(len(removed)) == column)):
                residuals[column] = self._score_jointly(scores, model)[1][suspects].max()
        candidates = np.where(residuals <= residuals.min() + policy.AMBIGUOUS_RATIO, strengths, 0)
        return candidates > policy.AMBIGUOUS_SCORE_FRACTION * candidates.max()

    def _compute_ratios(self, scores: np.ndarray) -> np.ndarray:
        """Divide by the thresholds. The effect on the model caps the ratio."""
        ratios = combine_scores(scores) / self.thresholds
        for column in np.flatnonzero((ratios > 1) & (self.min_effects > 0)).tolist():
            effect = self.compute_effect(column)
            if scores[column].argmax() in JOINS:
                effect = max(effect, self.effects.importances[column])
            ratios[column] = min(ratios[column], effect / self.min_effects[column])
        return ratios

    def _select_training_periods(self, removed: np.ndarray) -> np.ndarray:
        """Return the indices of the periods in which every remaining feature is in the baseline."""
        is_used = ~removed & self.is_baseline.any(axis=0)
        is_used[-self.window.output_count :] = False
        has_covariance = [entry.statistics.covariance is not None for entry in self.window.entries]
        return np.flatnonzero(self.is_baseline[:, is_used].all(axis=1) & has_covariance)

    def _fit_dependence(self, removed: np.ndarray) -> DependenceModel | None:
        if self.group or self.period.covariance is None:
            return None
        indices = self._select_training_periods(removed)
        periods = [self.window.entries[index].statistics for index in indices]
        # Fitting at fixed dates lets consecutive periods share the regression.
        day = self.period.start.toordinal() if self.period.start else 0
        for stride in _FITTING_STRIDES if day else ():
            cutoff = datetime.fromordinal(day - (day - 1) % stride)
            earlier = [item for item in periods if not item.start or item.start < cutoff]
            if len(earlier) >= stride:
                periods = earlier
                break
        if not periods:
            return None
        excluded = np.flatnonzero(removed[: -self.window.output_count]).tolist()
        recent = tuple(periods[-2 * policy.RECENT_PERIODS :])
        return fit_dependence_model(self.window.layout, recent, tuple(excluded))

    def _score_dependence(self, model: DependenceModel) -> np.ndarray:
        """Score each column's loss of correlation with its prediction from the others."""
        indices = self._select_training_periods(model.is_excluded)[-2 * policy.RECENT_PERIODS :]
        values = np.full((len(self.is_baseline) + 1, len(self.thresholds), 1), np.nan)
        for index in indices:
            values[index, :, 0] = model.score_period(self.window.entries[index].statistics)
        values[-1, :, 0] = model.score_period(self.period)
        return self._score_losses(values, DEPENDENCE, self._series)

    def _score_agreement(self, model: DependenceModel) -> np.ndarray:
        """Score each column's loss of agreement with the nearest rows."""
        names, current = self.period.agreements
        columns = np.array([self.window.layout.positions[name] for name in names])
        values = np.full((len(self.is_baseline) + 1, len(self.thresholds), 1), np.nan)
        for index in self._select_training_periods(model.is_excluded)[-2 * policy.RECENT_PERIODS :]:
            earlier_names, earlier = self.window.entries[index].statistics.agreements
            if earlier_names == names:  # Other columns would give other neighbours.
                values[index, columns, 0] = earlier
        values[-1, columns, 0] = current
        sizes = np.minimum(self._series.sample_sizes, neighbours.MAX_ROWS)
        scores = self._score_losses(values, AGREEMENT, replace(self._series, sample_sizes=sizes))
        # A faulty column misleads its partners' search too, but loses the largest fraction itself.
        is_suspect = scores > policy.SUSPECT_SCORE_FRACTION * scores.max()
        if is_suspect.sum() > 1:
            agreements = np.tanh(values[:, is_suspect, 0])
            usual = np.nanmean(agreements[:-1], axis=0)
            losses = (1 - agreements[-1] / np.maximum(usual, 1e-9)).clip(1e-9, 1)
            scores[is_suspect] = scores.max() * losses / losses.max()
        return scores

    def _score_losses(self, values: np.ndarray, statistic: int, series: Series) -> np.ndarray:
        """Score the decrease of one statistic, (periods + 1, columns, 1)."""
        series = replace(series, is_baseline=self.is_baseline & ~np.isnan(values[:-1, :, 0]))
        increases, _ = series.score(values, [statistic], slice(None))
        return (-increases[:, 0]).clip(0) * WEIGHTS[statistic] * self.multipliers[:, statistic]

    def _score_conditional(self, model: DependenceModel) -> tuple[np.ndarray, np.ndarray]:
        """Return each mean's score given the other means, and its unexplained fraction."""
        scores = np.zeros(len(self.thresholds))
        unexplained = np.ones(len(self.thresholds))
        columns, correlations = model.get_rank_correlations()
        is_used = self.multipliers[columns, CONDITIONAL] > 0
        columns = columns[is_used]
        errors = self._marginal_scores[1][:, columns]
        is_known = self.is_baseline[:, columns].all(axis=1) & errors[:-1].any(axis=1)
        errors = errors[np.append(is_known, True)]
        if len(columns) > 1 and len(errors) > MIN_PERIODS:
            correlations = correlations[np.ix_(is_used, is_used)]
            size_ratio = self.period.row_count / np.median(self.window.row_counts)
            scores[columns], unexplained[columns] = score_given_others(
                errors, correlations, size_ratio
            )
        return np.abs(scores) * WEIGHTS[CONDITIONAL] * self.multipliers[:, CONDITIONAL], unexplained
