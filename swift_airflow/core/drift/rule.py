"""The drift rule: decide what failed in a period, given the periods before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count

import numpy as np

from swift_airflow.core.drift import invariants, policy, staleness
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.calendar import check_calendar_features, matches_any_date_part
from swift_airflow.core.drift.column_checks import ColumnScorer
from swift_airflow.core.drift.deviations import (
    CAP,
    CONDITIONAL,
    JOINS,
    MODE,
    NOVELTY,
    NULLS,
    SHIFTS,
    SLOTS,
    STATISTICS,
    UNSEEN,
    select_recent,
)
from swift_airflow.core.drift.effects import EffectEstimator
from swift_airflow.core.drift.evaluation import GroupChecks, PeriodChecks
from swift_airflow.core.drift.novelty import NoveltyEstimator
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import (
    COPY,
    PARTITION_CHECKS,
    check_duplicates,
    check_row_count,
    find_identical_period,
)
from swift_airflow.core.drift.segment_attribution import attribute_failure
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.drift.window import (
    ROW_COUNT,
    BaselineWindow,
    FailureFlags,
    HistoryEntry,
    build_segment_window,
    compute_segment_multiplier,
    select_like_periods,
)
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.thresholds import CheckResult


@dataclass(frozen=True, eq=False)
class DriftRule:
    """Evaluates statistics with one model and one set of settings."""

    effects: EffectEstimator
    settings: EvaluationSettings

    def evaluate(
        self,
        label: str | None,
        period: PeriodStatistics,
        history: Sequence[HistoryEntry],
        accepted: AcceptedChanges,
        is_periodic: bool = True,
        known_faults: Sequence[str] = (),
    ) -> PeriodChecks:
        """Run all checks.

        :param history: Oldest first, with the reference's periods.
        :param is_periodic: Whether the batch has a period or a history. If not, it is any sample.
        :param known_faults: The features that fail without an effect on the model, if unusual.
        """
        settings = self.settings
        is_special = self._is_special(label, period)
        sensitivity = settings.sensitivity
        volume_sensitivity = sensitivity / (policy.SPECIAL_PERIOD_MULTIPLIER if is_special else 1)
        row_count = check_row_count(period, history, is_periodic, volume_sensitivity)
        original = find_identical_period(period, history)
        entries = [entry for entry in history if self._has_column_baseline(entry)]
        like_entries = select_like_periods(entries, period)
        window = self._build_window(like_entries or [HistoryEntry(label, period, FailureFlags())])
        previous = next((entry.failures for entry in reversed(entries)), FailureFlags())
        context = _Context(period, previous, is_special, known_faults)
        overall = self._check_group(context, 0, window, 1.0)
        if entries and original is None:
            self._check_staleness(overall, entries)
        segments = self._check_segments(context, overall)
        if row_count and row_count.failed and period.row_count < row_count.minimum:
            # The remainder of a partition, such as its first hour, has correlations of its own.
            overall.ratios[list(overall.partners)] = 0
            overall.partners.clear()

        if (
            period.frequency == "hourly"
            and row_count
            and row_count.baseline_value < settings.min_rows
        ):
            for checks in (overall, *segments):
                checks.ratios[checks.failed] = 0
            return PeriodChecks(
                overall, segments, row_count, [], None, FailureFlags(regimes=previous.regimes)
            )

        results = [invariants.build_violation(COPY, 0, 1)] if original else []
        # Rows are bound to be equal once a column is constant or null.
        if not overall.failed[: self._feature_count].any():
            results += filter(None, [check_duplicates(period, history, sensitivity)])
        if row_count:
            usual = row_count.baseline_value
            results.append(
                CheckResult(
                    ROW_COUNT, usual, period.row_count, 1, row_count.failed, row_count.ratio
                )
            )
        results = [result for result in results if result.distance > result.limit]
        flags = self._collect_failures(overall, segments, results)
        flags = replace(flags, is_special=is_special)
        flags = _apply_acceptance(flags, history, accepted, label or f"#{len(history)}")
        copy_of = (original.label or "an earlier batch") if original else None
        return PeriodChecks(overall, segments, row_count, results, copy_of, flags)

    @property
    def _feature_count(self) -> int:
        return len(self.effects.mean_abs_shap)

    @cached_property
    def _novelty(self) -> NoveltyEstimator:
        return NoveltyEstimator(self.effects.summarizer)

    @cached_property
    def _has_custom_threshold(self) -> np.ndarray:
        mask = self.effects.summarizer.layout.build_mask(list(self.settings.limits))
        mask[self._feature_count :] = PREDICTION in self.settings.limits
        return mask

    def _is_special(self, label: str | None, period: PeriodStatistics) -> bool:
        day = period.start.date().isoformat() if period.start else None
        return label in self.settings.special_periods or day in self.settings.special_periods

    def _has_column_baseline(self, entry: HistoryEntry) -> bool:
        is_large = entry.statistics.row_count >= self.settings.min_rows
        return is_large and not entry.failures.is_special and COPY not in entry.failures.checks

    def _build_window(self, entries: list[HistoryEntry]) -> BaselineWindow:
        layout = self.effects.summarizer.layout
        output_count = len(layout.names) - self._feature_count
        return BaselineWindow(layout, output_count, entries, [0] * len(entries))

    def _check_group(
        self, context: _Context, group: int, window: BaselineWindow, multiplier: float
    ) -> GroupChecks:
        """Check a group against each column's current regime, and if that fails, the earlier."""
        checks = self._check_regime(context, group, window, multiplier, *window.select_regime(0))
        for rank in count(1):
            labels, is_baseline = window.select_regime(rank)
            is_retried = checks.failed & is_baseline.any(axis=0)
            if not is_retried.any():
                break
            labels = np.where(is_retried, labels, checks.regimes)
            is_baseline = np.where(is_retried, is_baseline, checks.is_baseline)
            retry = self._check_regime(context, group, window, multiplier, labels, is_baseline)
            if (is_retried & ~retry.failed).any():
                checks = retry
        return checks

    def _check_regime(
        self,
        context: _Context,
        group: int,
        window: BaselineWindow,
        multiplier: float,
        regimes: np.ndarray,
        is_baseline: np.ndarray,
    ) -> GroupChecks:
        period = context.period
        segment = period.segments[group - 1] if group else None
        summary = period.summaries[group]
        runs = window.number_runs(period)
        # After a gap, every season of the reference is as relevant as the latest.
        is_recent = select_recent(is_baseline, policy.WINDOW_PERIODS)
        is_recent |= is_baseline & (runs[-1] != runs[-2])
        calendar = check_calendar_features(self.effects.baseline.calendars, period, group, window)
        is_constant = self._find_constant_columns(period, group, window, is_recent)
        is_constant[list(calendar)] = True

        multipliers = np.ones((len(summary), len(STATISTICS)))
        distribution = [*range(SHIFTS.stop), CAP, SLOTS, SLOTS + 1, NOVELTY, CONDITIONAL]
        if context.is_special:
            multipliers[:, [*distribution, MODE, *JOINS]] /= policy.SPECIAL_PERIOD_MULTIPLIER
        multipliers[np.ix_(self._has_custom_threshold, distribution)] = 0
        multipliers[is_constant] *= np.isin(np.arange(len(STATISTICS)), [NULLS, UNSEEN])
        failing = context.previous.columns
        if segment:
            multipliers[window.layout.build_mask([segment.column])] = 0
            failing = context.previous.segments.get(segment.name, [])
        is_open = window.layout.build_mask(failing)
        thresholds = np.where(is_open, policy.ONGOING_MULTIPLIER, 1)
        thresholds *= policy.THRESHOLD * multiplier / self.settings.sensitivity
        thresholds *= policy.HOURLY_MULTIPLIER if period.frequency == "hourly" else 1
        # A model that was trained on a fault disregards its column, which does not repair it.
        is_known = is_open | window.layout.build_mask(context.known_faults)
        min_effects = np.where(is_known, 0, policy.MIN_EFFECT / self.settings.sensitivity)
        scorer = ColumnScorer(
            period,
            group,
            window,
            is_recent,
            runs,
            self.effects,
            self._novelty,
            multipliers,
            thresholds,
            min_effects,
        )
        scores, ratios, partners = scorer.score_columns()
        checks = GroupChecks(
            segment,
            group,
            period,
            window,
            is_recent,
            regimes,
            scores,
            thresholds,
            ratios,
            is_constant,
            {},
            partners,
        )
        self._excuse_outputs(checks, scorer)
        mismatches = ((column, result) for column, result in calendar.items() if result)
        self._add_violations(checks, mismatches)
        if not group:
            nulls = invariants.check_nulls(window, is_baseline, summary, period.row_count)
            ranges = invariants.check_range(window, is_baseline, summary, self._split_ranges)
            ranges = (item for item in ranges if item[0] not in calendar)
            self._add_violations(checks, chain(nulls, ranges))
        return checks

    def _add_violations(self, checks: GroupChecks, violations: invariants.Violations) -> None:
        """Fail the columns that break an invariant, unless they hardly affect the model."""
        for column, violation in violations:
            checks.violations.setdefault(column, []).append(violation)
            weight = (
                self.effects.importances[column] * self.settings.sensitivity / policy.MIN_EFFECT
            )
            # A column that is constant in the reference has no importance there.
            if weight > 1 or checks.is_constant[column] or violation.kind == "extreme":
                checks.ratios[column] = max(checks.ratios[column], violation.ratio)

    def _excuse_outputs(self, checks: GroupChecks, scorer: ColumnScorer) -> None:
        """Keep a feature that may move from failing the period through the outputs."""
        outputs = np.arange(self._feature_count, len(checks.ratios))
        failed_outputs = outputs[checks.failed[outputs]]
        is_ignored = checks.window.layout.build_mask(self.settings.ignore)
        if not len(failed_outputs) or (checks.failed & ~is_ignored)[: self._feature_count].any():
            return
        may_move = (is_ignored | self._has_custom_threshold | checks.is_constant)[: outputs[0]]
        effects = [scorer.compute_effect(column) for column in np.flatnonzero(may_move).tolist()]
        tolerance = policy.INTERACTION_MULTIPLIER * min(len(outputs), 2) * sum(effects)
        for column in failed_outputs.tolist():
            limit = tolerance + policy.MIN_EFFECT / self.settings.sensitivity
            checks.ratios[column] = min(
                checks.ratios[column], scorer.compute_effect(column) / limit
            )

    @cached_property
    def _split_ranges(self) -> np.ndarray:
        """(columns, 2): the model's lowest and highest split, which span its training data."""
        ranges = np.full((len(self.effects.importances), 2), np.nan)
        for column, buckets in enumerate(self.effects.summarizer.model.columns.used_bucket_sets):
            if len(edges := buckets.edges[np.abs(buckets.edges) < 1e30]):
                ranges[column] = np.where(np.abs(edges[[0, -1]]) < 1e-20, 0, edges[[0, -1]])
        return ranges

    def _find_constant_columns(
        self, period: PeriodStatistics, group: int, window: BaselineWindow, is_baseline: np.ndarray
    ) -> np.ndarray:
        """Find the features that have one plausible value in each period, as a holiday flag has."""
        values = period.summaries[group, :, field.MINIMUM]
        minima = window.summaries[..., field.MINIMUM]
        maxima = window.summaries[..., field.MAXIMUM]
        lower = np.fmin(
            np.fmin.reduce(np.where(is_baseline, minima, np.nan)), self._split_ranges[:, 0]
        )
        upper = np.fmax(
            np.fmax.reduce(np.where(is_baseline, maxima, np.nan)), self._split_ranges[:, 1]
        )
        with np.errstate(invalid="ignore"):
            padding = np.maximum((upper - lower) / 2, 1)
            is_plausible = (lower - padding <= values) & (values <= upper + padding)
        is_plausible |= window.layout.is_categorical
        is_plausible &= values == period.summaries[group, :, field.MAXIMUM]
        is_plausible[self._feature_count :] = False
        is_observed = is_baseline & window.is_period[:, None] & ~np.isnan(minima)
        observed_counts = is_observed.sum(axis=0)
        constant_counts = (is_observed & (minima == maxima)).sum(axis=0)
        is_constant = constant_counts > policy.MIN_CONSTANT_FRACTION * observed_counts
        # Pooled rows do not show it. The date may, or else a value that changes between periods.
        for column in np.flatnonzero(is_plausible & (observed_counts == 0)):
            bounds = lower[column], upper[column]
            has_changed = (minima[:, column] == maxima[:, column]) & (
                minima[:, column] != values[column]
            )
            is_date_part = matches_any_date_part(period.start, values[column], *bounds)
            is_constant[column] = is_date_part or has_changed.any()
        return is_constant & is_plausible

    def _check_staleness(self, checks: GroupChecks, entries: list[HistoryEntry]) -> None:
        """Check against consecutive periods, whatever their hour or regime."""
        entries = entries[-policy.STALENESS_PERIODS :]
        window = checks.window if entries == checks.window.entries else self._build_window(entries)
        self._add_violations(checks, staleness.check_repeated_values(window, checks.period))
        self._add_violations(checks, staleness.check_entity_updates(window, checks.period))
        calendar_features = {rule.feature for rule in self.effects.baseline.calendars}
        columns = sorted(set(np.flatnonzero(checks.is_constant).tolist()) - calendar_features)
        summary = checks.period.summaries[0]
        self._add_violations(checks, staleness.check_constant_runs(window, summary, columns))

    def _check_segments(self, context: _Context, overall: GroupChecks) -> list[GroupChecks]:
        """Check each segment. A failure that the other rows share is moved to `overall`."""
        period = context.period
        multiplier = compute_segment_multiplier(len(period.segments))
        segments = []
        for group, segment in enumerate(period.segments, 1):
            window = build_segment_window(overall.window, period, segment)
            if window.entries:
                segments.append(self._check_group(context, group, window, multiplier))
        for column in {
            column for checks in segments for column in np.flatnonzero(checks.failed).tolist()
        }:
            for segment_column in {segment.column for segment in period.segments}:
                siblings = [
                    checks
                    for checks in segments
                    if checks.segment and checks.segment.column == segment_column
                ]
                attribute_failure(self.effects, column, siblings, overall)
        return segments

    def _collect_failures(
        self, overall: GroupChecks, segments: list[GroupChecks], results: list[CheckResult]
    ) -> FailureFlags:
        names = np.array(overall.window.layout.names, object)
        names[self._feature_count :] = PREDICTION
        features = slice(self._feature_count)
        failed_results = [result for result in results if result.failed]
        order = np.argsort(-overall.ratios, kind="stable")
        return FailureFlags(
            columns=list(dict.fromkeys(names[order][overall.failed[order]])),
            segments={
                checks.segment.name: names[checks.failed].tolist()
                for checks in segments
                if checks.segment and checks.failed.any()
            },
            checks=[result.kind for result in failed_results],
            regimes={
                name: label
                for name, label in zip(names[features], overall.regimes[features], strict=True)
                if label
            },
            is_short=any(
                item.kind == ROW_COUNT and item.value < item.usual for item in failed_results
            ),
        )


@dataclass(frozen=True, eq=False)
class _Context:
    period: PeriodStatistics
    previous: FailureFlags  # Of the latest earlier period.
    is_special: bool
    known_faults: Sequence[str]


def reapply_acceptance(
    flags: FailureFlags, history: Sequence[HistoryEntry], accepted: AcceptedChanges, label: str
) -> FailureFlags:
    """Update the flags of a period whose statistics do not suffice to evaluate it again."""
    formerly_accepted = [name for name, regime in flags.regimes.items() if regime == label]
    restored = replace(
        flags,
        columns=[
            *flags.columns,
            *(name for name in formerly_accepted if name not in PARTITION_CHECKS),
        ],
        checks=[*flags.checks, *(name for name in formerly_accepted if name in PARTITION_CHECKS)],
        regimes=history[-1].failures.regimes if history else {},
    )
    return _apply_acceptance(restored, history, accepted, label)


def _apply_acceptance(
    flags: FailureFlags, history: Sequence[HistoryEntry], accepted: AcceptedChanges, label: str
) -> FailureFlags:
    """Start a new regime for each accepted failure. What passed keeps its baseline."""
    previous = history[-1].failures.regimes if history else {}
    regimes = {kind: previous[kind] for kind in PARTITION_CHECKS if kind in previous}
    regimes |= flags.regimes
    failed = {*flags.columns, *flags.checks, *chain(*flags.segments.values())}
    names = {name for name in failed if accepted.includes(name)}
    if names - set(flags.checks):
        names.add(PREDICTION)  # An accepted feature moves the outputs too.
    regimes |= dict.fromkeys(sorted(names & failed), label)
    return replace(flags.exclude(names), regimes=regimes)
