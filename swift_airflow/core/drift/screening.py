"""Find the reference's faulty periods, which would make the same fault pass later."""

from dataclasses import replace

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift.baseline import ExcludedPeriod
from swift_airflow.core.drift.evaluation import PeriodChecks
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import REPEATED_ROWS
from swift_airflow.core.drift.rule import DriftRule
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.drift.window import FailureFlags, HistoryEntry
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.stats.thresholds import MIN_PERIODS

# Weather or a sale can move a distribution repeatedly, but cannot fail these checks.
_OUTAGE_KINDS = {"null", "unseen", "decimals", "calendar", "join", "extreme", "stale"}


def find_invalid_periods(rule: DriftRule) -> list[ExcludedPeriod]:
    """Apply the rule to the reference's periods, forwards and then backwards.

    A pass cannot check its first periods, so an outage there is found by the other pass. A pass in
    which a column fails half of the time started from that column's outage, and is disregarded.
    """
    sensitivity = 1 / policy.SCREENING_MULTIPLIER
    settings = replace(rule.settings, sensitivity=sensitivity, limits={}, ignore=[])
    rule = replace(rule, settings=settings)
    periods = {
        label: replace(period, segments=[])
        for label, period in rule.effects.baseline.periods.items()
        if period.row_count >= settings.min_rows
    }
    labels = list(periods)
    suspects: dict[str, set[str]] = {label: set() for label in labels}
    # The backward pass only has to reach the periods that the forward pass could not check.
    for order in (labels, labels[: 2 * policy.RECENT_PERIODS][::-1]):
        failures = _replay_periods(rule, {label: periods[label] for label in order})
        for name in {name for names in failures.values() for name in names}:
            failed = [label for label in order if name in failures[label]]
            episode_count = _count_episodes([name in failures[label] for label in order])
            max_episode_count = policy.MAX_OUTAGES + policy.MAX_OUTAGE_RATE * len(order)
            if 2 * len(failed) < len(order) and episode_count <= max_episode_count:
                for label in failed:
                    suspects[label].add(name)
    names_by_label = {label: _confirm_failures(rule, periods, suspects, label) for label in labels}
    for name in {name for names in names_by_label.values() for name in names}:
        if _count_episodes([name in names_by_label[label] for label in labels]) > 1:
            for names in names_by_label.values():
                if not names.get(name, True):
                    del names[name]
    excluded = [
        ExcludedPeriod(label, list(names)) for label, names in names_by_label.items() if names
    ]
    return excluded if len(labels) - len(excluded) >= MIN_PERIODS else []


def _replay_periods(rule: DriftRule, periods: dict[str, PeriodStatistics]) -> dict[str, set[str]]:
    """Return the features and checks that fail in each period, given the periods before it."""
    history: list[HistoryEntry] = []
    for label, period in periods.items():
        flags = FailureFlags()
        if len(history) >= MIN_PERIODS:
            flags = rule.evaluate(label, period, history, AcceptedChanges()).failures
        history.append(HistoryEntry(label, period, flags, is_reference=True))
    pairs = zip(periods, history, strict=True)
    return {label: _select_faults(entry.failures) for label, entry in pairs}


def _confirm_failures(
    rule: DriftRule, periods: dict[str, PeriodStatistics], suspects: dict[str, set[str]], label: str
) -> dict[str, bool]:
    """Check a suspected period against all the others, of which a pass knows only some.

    :return: For each failure that remains, whether only an outage explains it.
    """
    if not suspects[label]:
        return {}
    labels = list(periods)
    distances = np.abs(np.arange(len(labels)) - labels.index(label))
    history = []
    for index in np.argsort(-distances, kind="stable")[:-1]:  # The nearest set the level.
        names = sorted(suspects[labels[index]])
        flags = FailureFlags(columns=names, checks=names)
        history.append(
            HistoryEntry(labels[index], periods[labels[index]], flags, is_reference=True)
        )
    checks = rule.evaluate(label, periods[label], history, AcceptedChanges())
    confirmed = sorted(_select_faults(checks.failures) & suspects[label])
    return {name: name == REPEATED_ROWS or _is_outage(checks, name) for name in confirmed}


def _count_episodes(is_failed: list[bool]) -> int:
    return int(np.count_nonzero(np.diff(np.array(is_failed, int), prepend=0) > 0))


def _select_faults(flags: FailureFlags) -> set[str]:
    return set(flags.columns) - {PREDICTION} | set(flags.checks) & {REPEATED_ROWS}


def _is_outage(checks: PeriodChecks, name: str) -> bool:
    column = checks.overall.window.layout.positions[name]
    results = checks.overall.list_exceeded_checks(column, failed=True)
    kinds = {result.kind for result in results}
    return bool(kinds & _OUTAGE_KINDS) or checks.overall.ratios[column] > policy.OUTAGE_RATIO
