"""Evaluate periods' loss statistics with one reference, given their history."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.loss.baseline import LossBaseline
from swift_airflow.core.loss.comparison import LossComparator
from swift_airflow.core.loss.rule import LossDetection, LossRule
from swift_airflow.core.loss.statistics import LossStatistics
from swift_airflow.core.loss.window import LossFailureFlags, LossRecord, LossWindow, merge_entries
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.thresholds import MIN_PERIODS


@dataclass(frozen=True, eq=False)
class LossDetector:
    """Evaluates any number of periods with one baseline and one set of settings.

    :param baseline: At `settings.decision_threshold`.
    :param feature_names: Of the used features.
    :param reference_fingerprint: Identifies the statistics whose level is that of `baseline`.
    """

    baseline: LossBaseline
    feature_names: list[str]
    reference_fingerprint: str
    settings: EvaluationSettings

    def detect_degradation(
        self,
        current: LossStatistics,
        accepted: AcceptedChanges,
        records: Sequence[LossRecord],
        seeds: Sequence[LossRecord] = (),
    ) -> LossDetection:
        """Evaluate the `current` period.

        :param records: The earlier periods, oldest first.
        :param seeds: The periods that references have contributed.
        """
        periods = [seed.statistics for seed in seeds]
        pooled = None
        is_provisional = False
        if current.reference_fingerprint == self.reference_fingerprint:
            current = self.mark_statistics(current)
            periods = [period for period in periods if not self._is_own(period)]
            if self.baseline.is_training_data:
                entries = merge_entries(records, periods)
                is_provisional = sum(entry.failures.is_valid for entry in entries) < MIN_PERIODS
            if is_provisional or not self.baseline.is_training_data:
                periods += [seed.statistics for seed in self._seeds]
                pooled = self.baseline.pooled and self.mark_statistics(self.baseline.pooled)
        window = LossWindow(merge_entries(records, periods), current)
        comparator = LossComparator(window, self.settings, pooled, is_provisional)
        return LossRule(comparator, accepted).detect_degradation()

    def compute_failures(
        self, seeds: Sequence[LossRecord], record: LossRecord, records: Sequence[LossRecord]
    ) -> LossFailureFlags:
        """Evaluate a stale record again, given the records before it."""
        statistics, failures = record.statistics, record.failures
        if not self._is_own(statistics):
            # Its own reference is not at hand, so only an acceptance changes its verdict.
            regimes = records[-1].failures.regimes if records else {}
            if not record.accepted and failures.regimes == regimes:
                return failures
            if not statistics.feature_names:  # Format 2 did not store them.
                return replace(failures.exclude_accepted(record.accepted), regimes=regimes)
        return self.detect_degradation(statistics, record.accepted, records, seeds).flags

    def select_seeds(
        self, records: Sequence[LossRecord], seeds: Sequence[LossRecord]
    ) -> list[LossRecord]:
        """Select the reference's periods that a monitor must keep for after the next refit."""
        if self.baseline.is_training_data:
            return []
        monitored_labels = {record.label for record in records}
        # A later reference's undated periods cannot be told from those that have failed.
        is_first = all(self._is_own(seed.statistics) for seed in seeds)
        return [
            seed
            for seed in self._seeds
            if (seed.label not in monitored_labels if seed.statistics.start else is_first)
        ]

    def mark_statistics(self, statistics: LossStatistics) -> LossStatistics:
        """Mark statistics as those of this detector's model."""
        fingerprint = self.reference_fingerprint
        return replace(
            statistics, feature_names=self.feature_names, reference_fingerprint=fingerprint
        )

    def _is_own(self, statistics: LossStatistics) -> bool:
        return statistics.reference_fingerprint == self.reference_fingerprint

    @cached_property
    def _seeds(self) -> list[LossRecord]:
        is_fold = not self.baseline.has_periods
        return [
            LossRecord(
                label=period.label or f"period {index}",
                statistics=replace(self.mark_statistics(period), is_fold=is_fold),
                statistics_hash="",
                accepted=AcceptedChanges(),
                failures=LossFailureFlags(),
                history_hash="",
            )
            for index, period in enumerate(self.baseline.periods)
        ]
