"""Checks of a whole partition: row count, duplicate rows, copies and serving skew."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift.batch import SampledRows
from swift_airflow.core.drift.invariants import precedes
from swift_airflow.core.drift.statistics import PeriodStatistics, compute_arcsine_sqrt
from swift_airflow.core.drift.window import ROW_COUNT, HistoryEntry
from swift_airflow.core.periods import Frequency
from swift_airflow.core.stats.thresholds import (
    MIN_PERIODS,
    NOISE_SIGMAS,
    CheckResult,
    compute_threshold,
)
from swift_airflow.core.trees.model import Model

REPEATED_ROWS = "repeated_rows"
COPY = "copy"
SERVING = "serving"
PARTITION_CHECKS = (ROW_COUNT, REPEATED_ROWS, COPY, SERVING)

# A value that was logged with few digits can fall on the other side of a split in a few rows.
MAX_MISMATCH_FRACTION = 0.01

_ONE_DAY = timedelta(1)


@dataclass(frozen=True)
class RowCountResult:
    """A period's row count against the baseline for its weekday and hour."""

    baseline_value: float
    lower_bound: float
    upper_bound: float
    minimum: float  # Fewer rows fail the period.
    is_out_of_range: bool  # Whether the count is outside [lower_bound, upper_bound].
    failed: bool
    ratio: float = 0.0  # Distance / threshold.


def check_row_count(
    period: PeriodStatistics,
    history: Sequence[HistoryEntry],
    is_periodic: bool,
    sensitivity: float,
) -> RowCountResult | None:
    """Check the row count. Return None with fewer than `MIN_PERIODS` baseline periods.

    :param is_periodic: Whether the batch has a period or a history. If not, it may be any sample.
    """
    frequency = period.frequency
    periods = [entry for entry in history if entry.is_period]
    regime = periods[-1].failures.regimes.get(ROW_COUNT) if periods else None
    if frequency == "hourly" and (start := period.start):
        periods = [item for item in periods if (item.statistics.start or start).hour == start.hour]
    entries = [
        entry
        for entry in periods
        if ROW_COUNT not in entry.failures.checks and not entry.failures.is_special
    ]
    if len(entries) < MIN_PERIODS:
        return None
    entries.sort(key=lambda entry: not entry.is_reference)
    weekdays = _group_by_weekday([entry.statistics for entry in entries] + [period], frequency)
    raw_counts = np.array([_get_log_count(entry.statistics) for entry in entries])
    log_counts, pending_shift = _apply_level_shifts(raw_counts, weekdays, entries)
    means = np.bincount(weekdays[:-1], log_counts) / np.maximum(np.bincount(weekdays[:-1]), 1)
    deviations = np.abs(log_counts - means[weekdays[:-1]])
    peers = _select_peers(log_counts, weekdays, len(log_counts))
    expected = median(peers[-MIN_PERIODS:].tolist())
    min_threshold, max_threshold = policy.VOLUME_THRESHOLD_BOUNDS
    mask = np.ones(len(deviations), bool)
    learned = float(compute_threshold(deviations, mask, min_threshold, policy.VOLUME_MULTIPLIER))
    seen = {start.weekday() if (start := entry.statistics.start) else None for entry in entries}
    is_new_weekday = period.start and not seen & {period.start.weekday(), None}
    if is_new_weekday and frequency in ("hourly", "daily"):
        learned = np.inf  # A first weekend can only fail for a collapse.
    threshold = min(learned, max_threshold) + NOISE_SIGMAS / 2 / np.exp(expected / 2)
    if is_periodic and _has_fixed_entities(entries):
        threshold = policy.FIXED_VOLUME_THRESHOLD
    threshold /= sensitivity
    # The second most extreme period counts, as one may be an outlier.
    bounds = np.sort(peers)[[1, -2]].tolist()
    weekday_effects = {day: means[day] - expected for day in np.unique(weekdays[:-1]).tolist()}
    bounds += _select_calendar_peers(period, periods, weekday_effects)
    lower = min(bounds) - threshold - max(pending_shift, 0)
    upper = max(bounds) + threshold - min(pending_shift, 0)
    minimum = lower if is_periodic else min(lower, expected - max_threshold / sensitivity)
    log_count = _get_log_count(period)
    excess = max(lower - log_count, log_count - upper)
    # A reference is often a sample of each period, so only a monitored one bounds the count above.
    failed = log_count < minimum or (log_count > upper and not entries[-1].is_reference)
    # Each hour of the day learns an accepted volume from its own first period.
    is_current = entries[-1].failures.regimes.get(ROW_COUNT) == regime
    counts = np.expm1(np.minimum([expected, lower, upper, minimum], 100)).clip(0)
    usual, lower_bound, upper_bound, minimum_count = (counts * period.partition_count).tolist()
    return RowCountResult(
        baseline_value=usual,
        lower_bound=lower_bound,
        upper_bound=upper_bound,
        minimum=minimum_count,
        is_out_of_range=bool(excess > 0),
        failed=bool(failed and is_current),
        ratio=max(float(1 + excess / threshold), 0.0),
    )


def check_duplicates(
    period: PeriodStatistics, history: Sequence[HistoryEntry], sensitivity: float
) -> CheckResult | None:
    """Check the fraction of duplicate rows. Return None if it or its baseline is unknown."""
    entries = [
        entry
        for entry in history[-policy.WINDOW_PERIODS :]
        if entry.statistics.duplicate_fraction is not None and entry.statistics.row_count
        if REPEATED_ROWS not in entry.failures.checks and not entry.failures.columns
    ]
    # Periods of a similar size are better evidence than the extrapolation from smaller ones.
    similar = [entry for entry in entries if 2 * entry.statistics.row_count >= period.row_count]
    entries = similar if len(similar) > 1 else entries
    value = period.duplicate_fraction
    if value is None or not entries:
        return None
    row_counts = np.array([entry.statistics.row_count for entry in entries])
    fractions = np.array([entry.statistics.duplicate_fraction for entry in entries])
    angles = compute_arcsine_sqrt(fractions)
    deviations = np.abs(angles - np.median(angles))
    learned = compute_threshold(
        deviations, np.ones(len(angles), bool), policy.MIN_DUPLICATE_THRESHOLD
    )
    threshold = float(learned + NOISE_SIGMAS / 2 / np.sqrt(period.row_count)) / sensitivity
    # The fraction of chance duplicates grows at most linearly with the row count.
    growth = np.maximum(period.row_count / row_counts, 1)
    bounds = fractions * growth + policy.RULE_OF_THREE / row_counts * (growth - 1)
    # The second-highest bound applies, and an accepted period counts twice.
    is_accepted = [REPEATED_ROWS in entry.failures.regimes for entry in entries]
    bound = np.sort(np.append(bounds, bounds[is_accepted]))[-2:][0]
    distance = max(float(compute_arcsine_sqrt(value) - compute_arcsine_sqrt(bound)), 0.0)
    expected = float(np.median(fractions))
    return CheckResult(REPEATED_ROWS, expected, value, threshold, distance > threshold, distance)


def find_identical_period(
    period: PeriodStatistics, history: Sequence[HistoryEntry]
) -> HistoryEntry | None:
    """Find the first earlier period with exactly the same rows."""
    for entry in history:
        is_identical = period.fingerprint and entry.statistics.fingerprint == period.fingerprint
        if is_identical and precedes(entry, period):
            return entry
    return None


def check_serving(model: Model, sample: SampledRows) -> CheckResult | None:
    """Check the fraction of logged predictions that differ from the model's.

    Return None without logged predictions, or for a surrogate model.
    """
    if not model.is_exact or not sample.logged.shape[1]:
        return None
    was_served = np.isfinite(sample.logged).all(axis=1)
    mismatches = model.find_mismatches(sample.logged[was_served], sample.margins[was_served])
    fraction = float(mismatches.sum() / max(len(mismatches), 1))
    failed = fraction > MAX_MISMATCH_FRACTION
    return CheckResult(SERVING, 0.0, fraction, MAX_MISMATCH_FRACTION, failed, fraction)


def _get_log_count(period: PeriodStatistics) -> float:
    return math.log1p(period.row_count / period.partition_count)


def _has_fixed_entities(entries: Sequence[HistoryEntry]) -> bool:
    """Return whether the recent periods have one row count, and the same categories in a column."""
    periods = [entry.statistics for entry in entries[-policy.MIN_INVARIANT_PERIODS :]]
    latest = periods[-1]
    if len(periods) < policy.MIN_INVARIANT_PERIODS or len({item.row_count for item in periods}) > 1:
        return False
    profiles = np.array([latest.layout.align(item.profiles[0], item.layout) for item in periods])
    is_fixed = (profiles == profiles[-1]).all(axis=(0, 2)) & (profiles[-1].max(axis=1) < 0.5)
    return bool((is_fixed & latest.is_categorical).any())


def _select_calendar_peers(
    period: PeriodStatistics, entries: Sequence[HistoryEntry], weekday_effects: dict[int, float]
) -> list[float]:
    """Return the log counts of the same date in earlier years, and of this day in recent months.

    Failed periods count too, because an outage does not recur on a date.

    :param weekday_effects: By ISO weekday, its mean log count minus the one expected of `period`.
    """
    start, frequency = period.start, period.frequency
    if start is None or frequency == "weekly":
        return []
    is_month_end = (start + _ONE_DAY).day == 1
    anniversaries = []
    same_days = []
    for entry in entries:
        if (other := entry.statistics.start) is None or other >= start:
            continue
        if (other.month, other.day) == (start.month, start.day):
            anniversaries.append(_get_log_count(entry.statistics))
        if (other + _ONE_DAY).day == 1 if is_month_end else other.day == start.day:
            effect = weekday_effects.get(other.isoweekday(), 0.0)
            same_days.append(_get_log_count(entry.statistics) - effect)
    # One month may have had an outage, so the last two must agree.
    difference = abs(same_days[-1] - same_days[-2]) if len(same_days) > 1 else np.inf
    if frequency != "monthly" and difference < policy.VOLUME_THRESHOLD_BOUNDS[0]:
        anniversaries.append(same_days[-1])
    return anniversaries


def _group_by_weekday(periods: list[PeriodStatistics], frequency: Frequency | None) -> np.ndarray:
    """Return each period's ISO weekday; 0 if it has none, or its weekday is too rare."""
    has_weekdays = frequency not in ("weekly", "monthly")
    starts = [period.start if has_weekdays else None for period in periods]
    weekdays = np.array([start.isoweekday() if start else 0 for start in starts])
    return np.where(np.bincount(weekdays)[weekdays] > policy.MIN_PHASE_PERIODS, weekdays, 0)


def _select_peers(log_counts: np.ndarray, weekdays: np.ndarray, index: int) -> np.ndarray:
    """Select the latest of `log_counts` that have the weekday of `index`, if there are enough."""
    same_weekday = log_counts[weekdays[: len(log_counts)] == weekdays[index]]
    if weekdays[index] == 0 or len(same_weekday) < policy.MIN_PHASE_PERIODS:
        return log_counts[-7 * policy.VOLUME_WEEKS :]
    return same_weekday[-policy.VOLUME_WEEKS :]


def _apply_level_shifts(
    log_counts: np.ndarray, weekdays: np.ndarray, entries: Sequence[HistoryEntry]
) -> tuple[np.ndarray, float]:
    """Add each level shift to the counts before it, which preserves the weekly pattern.

    A level starts with the monitored periods, and with each accepted volume. Its first periods
    measure it.

    :return: The counts; and the latest shift if it may still be a spike, or else 0.
    """
    log_counts = log_counts.copy()
    levels = [(entry.is_reference, entry.failures.regimes.get(ROW_COUNT)) for entry in entries]
    starts = [index for index in range(1, len(levels)) if levels[index] != levels[index - 1]]
    pending_shift = 0.0
    for start, stop in zip(starts, [*starts[1:], len(levels)], strict=False):
        indices = range(start, min(stop, start + MIN_PERIODS))
        peers = [median(_select_peers(log_counts[:start], weekdays, index)) for index in indices]
        shift = float(median(log_counts[indices] - peers))
        is_accepted = levels[start][1] != levels[start - 1][1]
        if is_accepted or abs(shift) > policy.VOLUME_THRESHOLD_BOUNDS[0]:
            log_counts[:start] += shift
            pending_shift = shift if len(levels) - start < MIN_PERIODS else 0.0
    return log_counts, pending_shift
