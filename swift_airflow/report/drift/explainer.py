"""Explain each feature of an evaluated period, over all rows or in a segment."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from swift_airflow.core.diagnosis.ranking import estimate_unrelated_fraction
from swift_airflow.core.diagnosis.selection import Condition
from swift_airflow.core.drift.batch import Batch, redact_batch, restore_batch
from swift_airflow.core.drift.calendar import CALENDAR
from swift_airflow.core.drift.deviations import combine_scores
from swift_airflow.core.drift.evaluation import DriftEvaluation, GroupChecks
from swift_airflow.core.drift.invariants import STALE
from swift_airflow.core.drift.window import ROW_COUNT
from swift_airflow.core.impact import Fault
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.report.drift.causes import (
    Explanation,
    describe_shift,
    explain_change,
    explain_disagreement,
    explain_swap,
)
from swift_airflow.report.drift.changes import Distribution, FeatureChange
from swift_airflow.report.formatting import format_list
from swift_airflow.results.codes import Cause
from swift_airflow.results.formatting import format_percent, format_value

_MAX_SWAP_CANDIDATES = 12  # Every pair of them is compared.
_MAX_CALENDAR_OFFSET = 2
_MIN_SPREAD_FRACTION = 0.15  # Of the failing segments' affected rows, in the other segments.
# Causes that a different mix of intact rows does not produce.
_CELL_CAUSES = ("nulls", "unseen_categories", "respelled_categories", "infinite_values")


@dataclass(frozen=True, eq=False)
class Failure:
    """A feature that has wrong values, in all rows or in `segment`."""

    change: FeatureChange
    explanation: Explanation
    segment: Segment | None
    row_fraction: float  # The segment's.

    def to_fault(self) -> Fault:
        return Fault(
            feature=self.change.feature_index,
            baseline_fractions=self.change.baseline.fractions,
            current_fractions=self.change.current.fractions,
            fill_bin=self.explanation.fill_bin,
            is_wrong_join=self.explanation.cause.code == "wrong_join",
            segment=self.segment,
            row_fraction=self.row_fraction,
        )


@dataclass(frozen=True, eq=False)
class FailureExplainer:
    """Explains features lazily. An `index` is a position among the used features."""

    reference: Reference
    evaluation: DriftEvaluation
    raw_batch: Batch
    has_history: bool
    # By group and feature index.
    _changes: dict[tuple[int, int], FeatureChange] = field(default_factory=dict)
    _explanations: dict[tuple[int, int], Explanation] = field(default_factory=dict)

    @cached_property
    def batch(self) -> Batch:
        """The batch as it would be stored, so that no cause or predicate has a rare value."""
        binning = self.reference.drift.binning
        return restore_batch(redact_batch(self.raw_batch, binning.quantizer), binning)

    @cached_property
    def failures(self) -> list[Failure]:
        """The failing features, without those that only reflect missing rows."""
        # Segments of different columns overlap, so each feature counts only in its worst column.
        groups: dict[int, list[GroupChecks]] = {}
        for evaluation in self.evaluation.segments:
            for index in evaluation.drifted:
                worst = groups.setdefault(index, [])
                if not worst or _get_column(worst[0]) == _get_column(evaluation.checks):
                    worst.append(evaluation.checks)
        groups |= {index: [self._overall] for index in self._drifted if index not in groups}
        failures = []
        for index, failed in groups.items():
            general = failed[0].segment and self._find_general_failure(index, failed)
            failures += (
                [general] if general else [self._build_failure(index, item) for item in failed]
            )
        return [item for item in failures if item.explanation.cause.code != "missing_rows"]

    def list_exceeded_checks(self, index: int) -> list[CheckResult]:
        failed = bool(self.evaluation.drifted[index] and self._overall.failed[index])
        return self._overall.list_exceeded_checks(index, failed)

    def explain_feature(self, index: int, checks: GroupChecks | None = None) -> Explanation:
        """Explain a feature in the segment of `checks`, or else over all rows."""
        checks = checks or self._overall
        key = checks.group, index
        if key not in self._explanations:
            if checks.segment:
                change = self._get_change(index, checks)
                # Only the check of all rows finds impossible values, in whichever segment.
                extremes = change.current.minimum, change.current.maximum
                violations = self._overall.violations.get(index, [])
                results = [
                    item for item in violations if item.kind == "extreme" and item.value in extremes
                ]
                results += checks.list_exceeded_checks(index, True)
                explanation = explain_change(change, results, True)
            else:
                explanation = self._explain_overall(index)
            self._explanations[key] = explanation
        return self._explanations[key]

    @property
    def _overall(self) -> GroupChecks:
        return self.evaluation.checks.overall

    @cached_property
    def _drifted(self) -> list[int]:
        """The features that fail over all rows, worst first."""
        order = np.argsort(
            -self.evaluation.ratios[: self.reference.drift.feature_count], kind="stable"
        )
        return order[self.evaluation.drifted[order]].tolist()

    @cached_property
    def _group_counts(self) -> Counts:
        """The counts by bin of all rows, and then of each segment."""
        return self.reference.summarizer.count_by_group(self.raw_batch)[1]

    def _build_failure(self, index: int, checks: GroupChecks) -> Failure:
        row_fraction = float(checks.period.row_counts[checks.group] / self.raw_batch.row_count)
        explanation = self.explain_feature(index, checks)
        return Failure(self._get_change(index, checks), explanation, checks.segment, row_fraction)

    def _explain_overall(self, index: int) -> Explanation:
        results = self.list_exceeded_checks(index)
        by_kind = {check.kind: check for check in results}
        has_failed = bool(self._overall.failed[index])
        if CALENDAR in by_kind and "null" not in by_kind:
            return self._explain_calendar(self._get_change(index, self._overall), by_kind[CALENDAR])
        if STALE in by_kind and has_failed:
            text = "has the values of an earlier period: no longer updated?"
            return Explanation(Cause("stale_values", text))
        change = self._get_change(index, self._overall)
        # Without earlier periods, an abrupt change is indistinguishable from a gradual one.
        is_fault = index in self._drifted and (has_failed or not self.has_history)
        if is_fault and (swap := self._find_swap(index)):
            return swap
        explanation = explain_change(change, results, is_fault)
        may_be_mix = is_fault and explanation.cause.code not in _CELL_CAUSES
        if may_be_mix and (missing := self._describe_missing_rows(change)):
            return Explanation(
                Cause("missing_rows", f"{describe_shift(change).text}, as {missing}")
            )
        if has_failed and index in self._overall.partners and not explanation.is_specific:
            return self._explain_disagreement(change)
        return explanation

    def _explain_calendar(self, change: FeatureChange, check: CheckResult) -> Explanation:
        expected = f"the date gives {format_value(check.usual, 4)}"
        # A source can number its weeks or days from another origin.
        values = change.finite_values
        near = values[np.abs(values - check.usual) <= _MAX_CALENDAR_OFFSET]
        if len(near) and np.ptp(values):
            value = check.usual if check.usual in near else float(np.sort(near)[len(near) // 2])
            fraction = float(np.mean(change.values != value))
            text = f"about {format_percent(fraction)} of rows are wrong, as {expected}"
            is_wrong = Condition(change.buckets.name, "range", value, value, is_negated=True)
            return Explanation(Cause("calendar_mismatch", text), (is_wrong,))
        mismatch = f"where {expected}"
        if self.evaluation.record.statistics.start is None:
            mismatch = "which fits no date"
        return Explanation(
            Cause("calendar_mismatch", f"about {format_value(check.value, 4)}, {mismatch}")
        )

    def _find_general_failure(self, index: int, failed: list[GroupChecks]) -> Failure | None:
        """Explain a feature over all rows, if the segments that pass have its fault too."""
        change = self._build_change(index, self._overall, is_broken=True)
        violations = self._overall.violations.get(index, [])
        explanation = explain_change(change, violations, True)
        if explanation.cause.code == "out_of_range" and violations:  # A row suffices to fail.
            return Failure(change, explanation, None, 1.0)
        if not explanation.is_specific or not explanation.conditions:
            return None
        excess_counts = {True: 0.0, False: 0.0}
        variance = 0.0
        for checks in self.evaluation.checks.segments:
            if _get_column(checks) == _get_column(failed[0]):
                own = self._get_change(index, checks)
                current, expected = own.compute_matching_fractions(explanation.conditions)
                excess_counts[checks in failed] += (current - expected) * own.row_count
                if checks not in failed:
                    variance += expected * own.row_count**2 / max(len(own.values), 1)
        threshold = max(_MIN_SPREAD_FRACTION * excess_counts[True], 3 * np.sqrt(variance), 2)
        return Failure(change, explanation, None, 1.0) if excess_counts[False] > threshold else None

    def _find_swap(self, index: int) -> Explanation | None:
        candidates = self._drifted[:_MAX_SWAP_CANDIDATES]
        change = self._get_change(index, self._overall)
        others = [other for other in candidates if other != index] if index in candidates else []
        swaps = (explain_swap(change, self._get_change(other, self._overall)) for other in others)
        return next(filter(None, swaps), None)

    def _describe_missing_rows(self, change: FeatureChange) -> str | None:
        """Describe the missing rows, if the remaining ones may be intact."""
        if not change.is_within_baseline_range and change.buckets.categories is None:
            return None
        missing = self.evaluation.missing_segments
        columns = {segment.column for segment in missing}
        others = [
            checks for checks in self.evaluation.checks.segments if _get_column(checks) in columns
        ]
        index = change.feature_index
        if others and all(
            combine_scores(checks.scores)[index] <= checks.thresholds[index] for checks in others
        ):
            return f"{format_list([segment.name for segment in missing])} has no rows"
        for check in self.evaluation.partition_results:
            if check.kind == ROW_COUNT and check.failed and check.value < check.usual:
                return "rows are missing"
        return None

    def _explain_disagreement(self, change: FeatureChange) -> Explanation:
        index = change.feature_index
        names = self.reference.model.columns.used_names
        entries = zip(
            self._overall.window.entries, self._overall.is_baseline[:, index], strict=True
        )
        periods = [entry.statistics for entry, is_baseline in entries if is_baseline]
        fraction = estimate_unrelated_fraction(self._overall.period, periods, index)
        partners = [names[partner] for partner in self._overall.partners[index]]
        return explain_disagreement(change, partners or ["the other features"], fraction)

    def _get_change(self, index: int, checks: GroupChecks) -> FeatureChange:
        if (checks.group, index) not in self._changes:
            self._changes[checks.group, index] = self._build_change(index, checks)
        return self._changes[checks.group, index]

    def _build_change(
        self, index: int, checks: GroupChecks, is_broken: bool = False
    ) -> FeatureChange:
        summarizer = self.reference.summarizer
        summaries, profiles = checks.select_baseline(index)
        # A feature that did not break is described relative to the reference, not to recent days.
        if not len(summaries) or not (is_broken or checks.segment or checks.failed[index]):
            counts = summarizer.merge_buckets(self.evaluation.comparison.reference.counts)
            baseline = Distribution.from_counts(counts, index)
        else:
            baseline = Distribution.from_statistics(self.reference, index, summaries, profiles)
        values, shared_values = np.empty(0), []
        is_failing = is_broken or checks.segment or self.evaluation.drifted[index]
        if is_failing and self.batch.shared_values:
            values = self.batch.sample.values[:, index]
            shared_values = self.batch.shared_values[index]
            if checks.segment:
                rows = summarizer.select_segment_rows(self.batch, checks.segment)
                values = self.batch.segment_sample.values[rows, index]
        counts = self._group_counts.select_groups([checks.group])
        return FeatureChange(
            reference=self.reference,
            feature_index=index,
            baseline=baseline,
            current=Distribution.from_counts(counts, index),
            out_of_range_fractions=counts.out_of_range_counts[0, index] / counts.row_counts[0],
            row_count=int(counts.row_counts[0]),
            unseen_counts=self.raw_batch.shared_categories.get(index, {}),
            values=values,
            shared_values=shared_values,
            baseline_profiles=profiles,
        )


def _get_column(checks: GroupChecks) -> str | None:
    return checks.segment.column if checks.segment else None
