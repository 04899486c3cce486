"""Check properties that held in every baseline period. A few rows suffice to break one."""

from collections.abc import Iterator

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.statistics import PeriodStatistics, compute_arcsine_sqrt
from swift_airflow.core.drift.window import BaselineWindow, HistoryEntry
from swift_airflow.core.stats.thresholds import CheckResult

STALE = "stale"

_VIOLATION_RATIO = 2.0  # An invariant has no degrees, so this only positions it on a chart.

type Violations = Iterator[tuple[int, CheckResult]]  # With the index of each one's column.


def build_violation(kind: str, usual: float, value: float) -> CheckResult:
    return CheckResult(kind, float(usual), float(value), 1.0, True, _VIOLATION_RATIO)


def check_nulls(
    window: BaselineWindow, is_baseline: np.ndarray, summary: np.ndarray, row_count: int
) -> Violations:
    """Find null or infinite values in a column that never had any, and a slow growth of nulls."""
    baseline_rows = np.maximum(window.row_counts @ is_baseline, 1)
    is_established = is_baseline.sum(axis=0) >= policy.MIN_INVARIANT_PERIODS
    tolerances = policy.RULE_OF_THREE * (1 + policy.RULE_OF_THREE * row_count / baseline_rows)
    # A prediction is served, so a single invalid one counts, however short the baseline.
    tolerances[-window.output_count :] = 0
    is_established[-window.output_count :] = True
    has_ended = np.logical_or.accumulate(is_baseline[::-1])[::-1]
    has_ended[:, -window.output_count :] = False
    for kind, index in (("null", field.NULL_FRACTION), ("range", field.INFINITE_FRACTION)):
        earlier = window.summaries[..., index]
        is_usual = is_baseline | (has_ended & (earlier <= policy.MAX_USUAL_GAP))
        never_occurred = ~((earlier > 0) & is_usual).any(axis=0)
        is_violated = is_established & never_occurred & (summary[:, index] * row_count > tolerances)
        for column in np.flatnonzero(is_violated).tolist():
            yield column, build_violation(kind, 0, summary[column, index])
    is_anchor = is_baseline & np.array([entry.is_reference for entry in window.entries])[:, None]
    highest = np.where(is_anchor, window.summaries[..., field.NULL_FRACTION], 0).max(axis=0)
    fractions = summary[:, field.NULL_FRACTION]
    growth = compute_arcsine_sqrt(fractions) - compute_arcsine_sqrt(highest)
    has_grown = growth > policy.MAX_NULL_GROWTH + 1 / np.sqrt(row_count)
    for column in np.flatnonzero(has_grown & is_anchor.any(axis=0) & is_established).tolist():
        yield column, build_violation("null", highest[column], fractions[column])


def check_range(
    window: BaselineWindow, is_baseline: np.ndarray, summary: np.ndarray, split_ranges: np.ndarray
) -> Violations:
    """Find values far outside any range, and negative or tiny values in a positive column.

    :param split_ranges: (columns, 2): the model's lowest and highest split, or NaN.
    """
    extremes = window.summaries[..., [field.MINIMUM, field.MAXIMUM]]
    extremes = np.where(is_baseline[..., None] & np.isfinite(extremes), extremes, np.nan)
    minima = extremes[..., 0]
    lowest = np.fmin.reduce(minima, axis=0)
    lower = np.fmin(lowest, split_ranges[:, 0])
    upper = np.fmax(np.fmax.reduce(extremes[..., 1], axis=0), split_ranges[:, 1])
    factor = policy.IMPOSSIBLE_VALUE_FACTOR
    minimum = summary[:, field.MINIMUM]
    maximum = summary[:, field.MAXIMUM]
    with np.errstate(all="ignore"):
        margins = factor * np.maximum(upper - lower, 1)
        # One value in every row is a default, if the column varies and never came near it.
        is_varying = 2 * (minima < extremes[..., 1]).sum(axis=0) > is_baseline.sum(axis=0)
        near_margins = policy.NEAR_MARGIN * (upper - lower)
        near_margins[-window.output_count :] = np.inf  # A forest's outputs recur by nature.
        margins = np.where(
            is_varying & (minimum == maximum), np.fmin(near_margins, margins), margins
        )
        is_below = minimum < lower - margins
        is_above = maximum > upper + margins
        # A maximum that recurs, such as 100%, may be chance. So many rows must exceed it.
        is_capped = (extremes[..., 1] >= upper).sum(axis=0) >= policy.RULE_OF_THREE
        is_above |= is_varying & is_capped & (summary[:, field.UPPER_TAIL] > upper + near_margins)
        # Zero is a bound only if the minima sit on it, or their own variation does not reach it.
        variation = np.fmax.reduce(minima, axis=0) - lowest
        is_bounded = ((minima == 0).sum(axis=0) > 1) | (minimum < lowest - variation)
        is_positive = (lower >= 0) & is_bounded
        is_near_zero = (minimum < lowest / factor) & (lower > 0) & (minimum < lower / factor)
        is_below |= is_positive & ((minimum < 0) | is_near_zero)
    is_checked = ~window.layout.is_categorical
    is_checked &= is_baseline.sum(axis=0) >= policy.MIN_INVARIANT_PERIODS
    for column in np.flatnonzero(is_checked & is_below & np.isfinite(minimum)).tolist():
        yield column, build_violation("extreme", lowest[column], minimum[column])
    for column in np.flatnonzero(is_checked & is_above & np.isfinite(maximum)).tolist():
        yield column, build_violation("extreme", upper[column], maximum[column])


def precedes(entry: HistoryEntry, period: PeriodStatistics) -> bool:
    """Return whether an entry is certainly another, earlier period than the evaluated one."""
    start = entry.statistics.start
    if start and period.start:
        return start < period.start
    return not entry.is_reference
