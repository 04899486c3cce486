"""Score each column of one group of rows against its own baseline."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.deviations import (
    DECIMALS,
    EXHAUSTIVE,
    MEAN,
    NOVELTY,
    SHIFTS,
    SLOTS,
    STATISTICS,
    TRIMMED_MEAN,
    UNSEEN,
    WEIGHTS,
    Series,
    select_recent,
    transform_summaries,
)
from swift_airflow.core.drift.effects import EffectEstimator
from swift_airflow.core.drift.novelty import NoveltyEstimator
from swift_airflow.core.drift.statistics import PeriodStatistics, compute_arcsine_sqrt
from swift_airflow.core.drift.window import BaselineWindow


@dataclass(frozen=True, eq=False)
class MarginalScorer:
    """Scores one group of a period against the baseline periods of a window.

    :param multipliers: (columns, statistics): a factor on each score. 0 disables the statistic.
    """

    period: PeriodStatistics
    group: int
    window: BaselineWindow
    is_baseline: np.ndarray  # (periods, columns)
    runs: np.ndarray  # From `BaselineWindow.number_runs`.
    effects: EffectEstimator
    novelty: NoveltyEstimator
    multipliers: np.ndarray

    def compute_effect(self, column: int) -> float:
        """Compute a column's SWIFT score against its recent baseline periods."""
        is_recent = np.append(select_recent(self.is_baseline[:, column]), True)
        if is_recent.sum() < 2:
            return 0.0
        profiles = self.window.profiles[is_recent[:-1], column]
        profiles = np.vstack([profiles, self.period.profiles[self.group, column]])
        return self.effects.compute_effect(column, self._summaries[is_recent, column], profiles)

    @cached_property
    def _summaries(self) -> np.ndarray:
        """(periods + 1, columns, fields)"""
        return np.append(self.window.summaries, self.period.summaries[None, self.group], axis=0)

    @cached_property
    def _series(self) -> Series:
        starts = [entry.statistics.start for entry in self.window.entries] + [self.period.start]
        phases = np.zeros(len(starts), np.int64)
        if self.period.frequency in ("hourly", "daily"):
            phases[:] = [start.weekday() if start else 7 for start in starts]
        elif self.period.frequency == "monthly":
            phases[:] = [start.month - 1 if start else 0 for start in starts]
        row_counts = np.append(self.window.row_counts, self.period.row_counts[self.group])
        sizes = self._summaries[..., field.SAMPLE_SIZE]
        # Where few values are not null, the fraction of nulls must remain precise.
        sizes = np.where(sizes > 0, sizes, row_counts[:, None])
        return Series(self.is_baseline, phases, self.runs, sizes)

    @cached_property
    def _marginal_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's own scores, and the standardized forecast errors of its mean."""
        values = transform_summaries(self._summaries, self.is_baseline)
        is_categorical = self.window.layout.is_categorical
        values[:, is_categorical, SHIFTS] = np.nan
        scores = np.zeros((len(is_categorical), len(STATISTICS)))
        scores[:, :SLOTS], errors = self._series.score(values, slice(SLOTS), slice(None))
        # A new model knows more categories, and rounding shows in other statistics if it matters.
        scores[:, [UNSEEN, DECIMALS]] = scores[:, [UNSEEN, DECIMALS]].clip(0)
        row_counts = np.append(self.window.row_counts, self.period.row_counts[self.group])
        if (self._series.sample_sizes != row_counts[:, None]).any():
            all_rows = np.broadcast_to(row_counts[:, None], errors.shape)
            series = replace(self._series, sample_sizes=all_rows)
            scores[:, EXHAUSTIVE], _ = series.score(
                values[..., EXHAUSTIVE], EXHAUSTIVE, slice(None)
            )
        scores = np.abs(scores)
        # Without quantiles, as in format 2, the mean is the only evidence of a shift.
        has_no_quantiles = scores[:, TRIMMED_MEAN] == 0
        scores[has_no_quantiles, TRIMMED_MEAN] = scores[has_no_quantiles, MEAN]
        if is_categorical.any():
            current = self.period.profiles[None, self.group, is_categorical]
            fractions = np.append(self.window.profiles[:, is_categorical], current, axis=0)
            statistics = [SLOTS] * fractions.shape[-1]
            by_slot, _ = self._series.score(
                compute_arcsine_sqrt(fractions), statistics, is_categorical
            )
            by_table = np.abs(by_slot).reshape(len(by_slot), 2, -1).max(axis=-1)
            scores[is_categorical, SLOTS:NOVELTY] = by_table
        if not self.group:
            scores[self.novelty.columns, NOVELTY] = self._score_novelty()
        return scores * WEIGHTS * self.multipliers, errors

    def _score_novelty(self) -> np.ndarray:
        """Score the increase in the novelty of `self.novelty.columns`."""
        periods = [*(entry.statistics for entry in self.window.entries), self.period]
        novelties = self.novelty.compute_novelties(periods, self.is_baseline)
        increases, _ = self._series.score(novelties[..., None], [NOVELTY], self.novelty.columns)
        return increases[:, 0].clip(0)
