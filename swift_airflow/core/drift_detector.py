"""Evaluate a batch for drift, given its period and its history."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift.alignment import align_statistics, restore_absent_failures
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.comparison import Comparison, Histograms, build_histograms
from swift_airflow.core.drift.evaluation import (
    DriftEvaluation,
    DriftRecord,
    PeriodChecks,
    QuietHour,
    SegmentEvaluation,
)
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import PARTITION_CHECKS, check_serving
from swift_airflow.core.drift.quiet_hours import is_usually_quiet, pool_quiet_hours
from swift_airflow.core.drift.rule import DriftRule, reapply_acceptance
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.drift.window import (
    POOLED_LABEL,
    FailureFlags,
    HistoryEntry,
    find_missing_segments,
    find_new_segments,
    merge_reference_periods,
    order_by_relevance,
)
from swift_airflow.core.history import (
    AcceptedChanges,
    HistoryWindow,
    PeriodRecord,
    StoredPeriod,
    replay_history,
)
from swift_airflow.core.periods import Period
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.stats.thresholds import MAX_RATIO, NOISE_SIGMAS, CheckResult


@dataclass(frozen=True)
class EvaluationContext:
    """A batch's period, history and acceptance."""

    label: str | None = None
    period: Period | None = None
    partition_count: int = 1  # The number of partitions whose rows were pooled.
    history: Sequence[StoredPeriod[PeriodStatistics, FailureFlags]] | None = None  # Oldest first.
    seeds: Sequence[DriftRecord] = ()  # The periods that earlier references contributed.
    accepted: AcceptedChanges = AcceptedChanges()


@dataclass(frozen=True, eq=False)
class DriftDetector:
    """Evaluates any number of batches with one reference and one set of settings."""

    reference: Reference
    settings: EvaluationSettings

    def evaluate(
        self, batch: Batch, context: EvaluationContext, against: Batch | None = None
    ) -> DriftEvaluation:
        """Evaluate a batch that has at least `min_rows` rows.

        :param against: A batch to compare with, instead of the reference's rows.
        """
        summarizer = self.reference.summarizer
        period = summarizer.compute_statistics(batch, context.period, context.partition_count)
        window = self._replay_history(context, period)
        accepted = context.accepted | window.accepted
        entries, seeds = self._merge_entries(period, window.records, context.seeds)
        has_history = against is None and context.history is not None
        if against is not None:
            pooled = replace(summarizer.compute_statistics(against, None), fingerprint=None)
            entries = [HistoryEntry(POOLED_LABEL, pooled, FailureFlags(), is_reference=True)]
        is_periodic = has_history or (against is None and bool(context.label))
        checks = self._rule.evaluate(context.label, period, entries, accepted, is_periodic)
        comparison = self.compare_batch(batch, against)
        thresholds = self._compute_score_thresholds(comparison, checks, against is None)
        score_ratios = np.minimum(comparison.scores / np.maximum(thresholds, 1e-300), MAX_RATIO)
        score_ratios[checks.overall.is_constant] = 0
        # Without a history, a gradual change cannot be told from an abrupt one.
        must_stay_near = (
            self._has_custom_threshold | self.settings.fail_on_moved | (not has_history)
        )
        is_far = score_ratios > 1
        is_broken = checks.overall.failed
        has_fixed_thresholds = not len(self.reference.drift.period_row_counts)
        if is_far.any() and (has_fixed_thresholds or (is_far & must_stay_near).any()):
            # The test is the slow part of an evaluation, so it runs only where it decides.
            needs_test = (must_stay_near | has_fixed_thresholds) & ~self._is_ignored
            score_ratios[is_far & needs_test & ~comparison.is_significant] = 1
            is_far = score_ratios > 1
        is_excused = self._is_ignored | self._build_acceptance_mask(accepted)
        ratios = np.maximum(checks.overall.ratios, score_ratios * must_stay_near)
        serving = check_serving(self.reference.model, batch.sample)
        periods = [entry for entry in entries if entry.superseded_by is None]
        return DriftEvaluation(
            record=window.build_record(
                context.label, period, accepted, checks.failures, self.settings.ignore
            ),
            seeds=seeds,
            checks=checks,
            comparison=comparison,
            score_thresholds=thresholds,
            drifted=(ratios > 1) & ~is_excused,
            moved=is_far & ~(is_broken & ~is_excused) & ~self._is_ignored,
            ratios=np.minimum(ratios, MAX_RATIO),
            segments=_select_failed_segments(checks, is_excused),
            new_segments=find_new_segments(period, periods),
            missing_segments=find_missing_segments(period, periods),
            partition_results=self._excuse_checks([*checks.partition_results, serving], accepted),
            failed_reference_periods=self._find_failed_reference_periods(window.records),
        )

    def evaluate_quiet_hour(self, batch: Batch, context: EvaluationContext) -> QuietHour | None:
        """Evaluate a batch with too few rows. Return None unless that is usual for its hour."""
        if context.period is None or context.period.frequency != "hourly":
            return None
        period = self.reference.summarizer.compute_statistics(batch, context.period)
        window = self._replay_history(context, period)
        entries, seeds = self._merge_entries(period, window.records, context.seeds)
        if not is_usually_quiet(period, entries, self.settings.min_rows):
            return None
        record = window.build_record(context.label, period, AcceptedChanges(), FailureFlags())
        pooled = pool_quiet_hours(period, entries, self.settings.min_rows)
        changed = []
        if pooled.row_count >= self.settings.min_rows:
            checks = self._rule.evaluate(context.label, pooled, entries, AcceptedChanges())
            changed = checks.failures.exclude([*self.settings.ignore, PREDICTION]).columns
        return QuietHour(record, seeds, pooled, changed)

    def compute_failures(
        self, seeds: Sequence[DriftRecord], record: DriftRecord, records: Sequence[DriftRecord]
    ) -> FailureFlags:
        """Evaluate a stale record again, given the records before it."""
        if record.statistics.row_count < self.settings.min_rows:
            return record.failures
        entries, _ = self._merge_entries(record.statistics, records, seeds)
        label, accepted = record.label, record.accepted
        layout = self.reference.summarizer.layout
        if record.statistics.is_sampled and record.statistics.layout is layout:
            return self._rule.evaluate(label, record.statistics, entries, accepted).failures
        former = reapply_acceptance(record.failures, entries, accepted, label or "")
        if not record.statistics.is_sampled:
            return former
        period = align_statistics(record.statistics, layout, self.reference.drift.feature_count)
        # The failures of its own model need no effect on this one, which may be trained on them.
        known_faults = record.failures.columns
        checks = self._rule.evaluate(label, period, entries, accepted, known_faults=known_faults)
        return restore_absent_failures(checks.failures, former, layout)

    def compare_batch(self, batch: Batch, against: Batch | None = None) -> Comparison:
        """Compare `batch` with `against`, or with the reference if that is None."""
        model = self.reference.model
        baseline = self.reference.drift
        return Comparison(
            reference=build_histograms(model, baseline, against) if against else self._histograms,
            current=build_histograms(model, baseline, batch),
            distances=self._distances,
            is_monitored=~self._is_ignored,
            settings=self.settings,
        )

    @cached_property
    def _rule(self) -> DriftRule:
        return DriftRule(self.reference.effects, self.settings)

    @cached_property
    def _histograms(self) -> Histograms:
        return build_histograms(self.reference.model, self.reference.drift)

    @cached_property
    def _distances(self) -> list[WassersteinDistance]:
        return self.reference.build_distances(self.settings.order)

    @cached_property
    def _names(self) -> list[str]:
        model = self.reference.model
        return model.columns.used_names + [PREDICTION] * model.output_count

    @cached_property
    def _is_ignored(self) -> np.ndarray:
        return np.isin(self._names, self.settings.ignore)

    @cached_property
    def _has_custom_threshold(self) -> np.ndarray:
        return np.isin(self._names, list(self.settings.limits))

    def _build_acceptance_mask(self, accepted: AcceptedChanges) -> np.ndarray:
        """Select the accepted features, and the outputs, which any of them moves."""
        names = [*accepted.features, PREDICTION] if accepted else []
        return np.isin(self._names, names) | accepted.everything

    def _replay_history(
        self, context: EvaluationContext, period: PeriodStatistics
    ) -> HistoryWindow[PeriodStatistics, FailureFlags]:
        def compute_failures(record: DriftRecord, records: Sequence[DriftRecord]) -> FailureFlags:
            return self.compute_failures(context.seeds, record, records)

        return replay_history(
            context.history or [], compute_failures, current=(context.label, period)
        )

    def _merge_entries(
        self, period: PeriodStatistics, records: Sequence[DriftRecord], seeds: Sequence[DriftRecord]
    ) -> tuple[list[HistoryEntry], list[DriftRecord]]:
        """Return all the earlier periods, and the records of those that come from references."""
        history = [HistoryEntry(item.label, item.statistics, item.failures) for item in records]
        seed_entries = [
            HistoryEntry(item.label, item.statistics, item.failures, True) for item in seeds
        ]
        reference_entries = list(self._reference_seeds)
        entries, admitted = merge_reference_periods(history, seed_entries, reference_entries)
        new_seeds = [
            self._reference_seeds[item] for item in admitted if item in self._reference_seeds
        ]
        return order_by_relevance(entries, period), [*seeds, *new_seeds]

    @cached_property
    def _reference_seeds(self) -> dict[HistoryEntry, DriftRecord]:
        baseline = self.reference.drift
        failed_names = {item.label: item.features for item in baseline.excluded_periods}
        seeds = {}
        for key, statistics in (baseline.periods or {POOLED_LABEL: baseline.pooled}).items():
            names = failed_names.get(key, [])
            flags = FailureFlags(
                columns=[name for name in names if name not in PARTITION_CHECKS],
                checks=[name for name in names if name in PARTITION_CHECKS],
            )
            entry = HistoryEntry(key, statistics, flags, is_reference=True)
            seeds[entry] = PeriodRecord(key, statistics, "", AcceptedChanges(), flags, "")
        return seeds

    def _find_failed_reference_periods(
        self, records: Sequence[DriftRecord]
    ) -> dict[str, list[str]]:
        """Map each feature to the reference's periods in which it failed under another model."""
        layout = self.reference.summarizer.layout
        labels_by_name: dict[str, list[str]] = {}
        for record in records:
            is_other_model = record.statistics.names[-1] != layout.names[-1]
            if record.label in self.reference.drift.periods and is_other_model:
                for name in record.failures.exclude(self.settings.ignore).columns:
                    if name in layout.positions:
                        labels_by_name.setdefault(name, []).append(record.label)
        return labels_by_name

    def _excuse_checks(
        self, results: list[CheckResult | None], accepted: AcceptedChanges
    ) -> list[CheckResult]:
        """Keep the checks above their thresholds. An ignored or accepted one does not fail."""
        exceeded = [result for result in results if result and result.distance > result.limit]
        return [
            replace(result, failed=False)
            if result.kind in self.settings.ignore or accepted.includes(result.kind)
            else result
            for result in exceeded
        ]

    def _compute_score_thresholds(
        self, comparison: Comparison, checks: PeriodChecks, is_against_reference: bool
    ) -> np.ndarray:
        """Compute the thresholds on `comparison.scores`, (columns,)."""
        baseline = self.reference.drift
        order_index = self.settings.order - 1
        thresholds = baseline.score_thresholds[order_index] + self._compute_excess_noise(comparison)
        if is_against_reference:
            thresholds += baseline.in_sample_bias[order_index]
        thresholds /= self.settings.sensitivity
        # A feature that may move must not fail the period through the outputs that it moves.
        features = slice(baseline.feature_count)
        may_move = self._is_ignored | self._has_custom_threshold | checks.overall.is_constant
        margin_shift = comparison.scores[features][may_move[features]].sum()
        margin_shift *= policy.INTERACTION_MULTIPLIER * min(self.reference.model.output_count, 2)
        output_shift = margin_shift * baseline.outputs.std / max(baseline.margin_std, 1e-300)
        thresholds[features.stop :] += output_shift
        custom = [self.settings.limits.get(name, np.nan) for name in self._names]
        return np.where(self._has_custom_threshold, custom, thresholds)

    def _compute_excess_noise(self, comparison: Comparison) -> np.ndarray:
        """Compute by how much each score's sampling noise exceeds that of a reference period."""
        median_row_count = self.reference.drift.median_row_count
        row_count = min(comparison.reference.row_count, comparison.current.row_count)
        excess = np.zeros(len(self._distances))
        if row_count < median_row_count < np.inf:
            for column, counts in enumerate(comparison.reference.columns):
                distance = self._distances[column]
                noise = distance.compute_sampling_noise(counts, row_count, NOISE_SIGMAS)
                expected = distance.compute_sampling_noise(counts, median_row_count, NOISE_SIGMAS)
                excess[column] = max(noise - expected, 0)
        return excess


def _select_failed_segments(
    checks: PeriodChecks, is_excused: np.ndarray
) -> list[SegmentEvaluation]:
    """List the segments that fail the period, worst first."""
    segments = []
    for group in checks.segments:
        features = np.flatnonzero(group.failed & ~is_excused)
        if len(features):
            worst_first = features[np.argsort(-group.ratios[features], kind="stable")]
            segments.append(SegmentEvaluation(group, worst_first.tolist()))
    return sorted(segments, key=lambda segment: -segment.checks.ratios[segment.drifted[0]])
