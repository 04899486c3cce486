"""Detect features that are functions of the date. They drift by design, so the date checks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from statistics import median_low

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift.invariants import build_violation
from swift_airflow.core.drift.statistics import (
    MAXIMUM,
    MEAN,
    MINIMUM,
    PROFILE_SIZE,
    PeriodStatistics,
)
from swift_airflow.core.drift.window import BaselineWindow
from swift_airflow.core.stats.thresholds import MIN_PERIODS, CheckResult

CALENDAR = "calendar"
CLOCK = "clock"  # A timestamp or a count of days.
BY_MONTH = "by month"  # A month's name or code: any value that is constant within a month.

_END_OF_LONG_YEAR = date(2020, 12, 31)  # That year has 366 days and 53 ISO weeks.
_CLOCK_TOLERANCE_PERIODS = 3
_INNER_QUANTILES = [PROFILE_SIZE // 5, -1 - PROFILE_SIZE // 5]


@dataclass(frozen=True)
class _DatePart:
    extract: Callable[[date], int]
    max_value: int
    cycle_days: int
    day_tolerance: int = 0  # Conventions differ by this many days on when a cycle starts.
    value_tolerance: int = 0  # Their values differ by this much.


_DATE_PARTS = {
    "day of the year": _DatePart(lambda day: day.timetuple().tm_yday, 366, 365),
    "week": _DatePart(lambda day: day.isocalendar().week, 53, 365, 7, value_tolerance=1),
    "day of the month": _DatePart(lambda day: day.day, 31, 28),
    "weekday": _DatePart(lambda day: day.isoweekday(), 7, 7),
    "weekday from Sunday": _DatePart(lambda day: day.isoweekday() % 7 + 1, 7, 7),
    "month": _DatePart(lambda day: day.month, 12, 365),
    "quarter": _DatePart(lambda day: (day.month + 2) // 3, 4, 365),
    "year": _DatePart(lambda day: day.year, 9999, 10**6),
}


@dataclass(frozen=True)
class CalendarRule:
    """value = start + rate * x, where x is a date part or, for CLOCK, the ordinal of the date."""

    feature: int
    part: str  # CLOCK, BY_MONTH or a key of `_DATE_PARTS`.
    start: float = 0.0
    rate: float = 1.0
    span: tuple[int, int] = (0, 0)  # A period's first and last day, as offsets from its date.
    # False if the feature is constant in the reference, so that it may match by chance.
    is_confirmed: bool = True

    def compute_value(self, day: date) -> float:
        number = day.toordinal() if self.part == CLOCK else _DATE_PARTS[self.part].extract(day)
        return self.start + self.rate * number

    def compute_expected_range(self, day: date, period_count: int = 1) -> tuple[float, float]:
        """Compute the minimum and maximum over the `period_count` periods that end with `day`."""
        first, last = self.span
        first -= min((period_count - 1) * (last - first + 1), 366)
        values = [self.compute_value(day + timedelta(offset)) for offset in range(first, last + 1)]
        tolerance = 0 if self.part == CLOCK else _DATE_PARTS[self.part].value_tolerance
        return min(values) - tolerance, max(values) + tolerance

    def matches_date(self, period: PeriodStatistics, group: int) -> bool | None:
        """Return whether a group's values match the period's date; None if that is undecidable."""
        # Unlike the extremes, the mean and the inner quantiles tolerate some late rows.
        mean = period.summaries[group, self.feature, MEAN]
        if np.isnan(mean):
            return None  # All values are null, which the null check covers.
        if period.start is not None:
            day = period.start.date()
            minimum, maximum = self.compute_expected_range(day, period.partition_count)
        elif self.part in (CLOCK, "year"):
            minimum, maximum = 1, np.inf
        else:
            minimum, maximum = self.compute_expected_range(_END_OF_LONG_YEAR, period_count=366)
        values = np.append(period.profiles[group, self.feature, _INNER_QUANTILES], mean)
        tolerance = self.rate / 2
        if minimum - tolerance < np.nanmin(values) and np.nanmax(values) < maximum + tolerance:
            return True
        return False if self.is_confirmed else None

    def matches_month(self, period: PeriodStatistics, group: int, window: BaselineWindow) -> bool:
        """Return whether a group has the value seen earlier in its month, or the month is new."""
        extremes = set(period.summaries[group, self.feature, [MINIMUM, MAXIMUM]])
        is_single_day = self.span == (0, 0) and period.partition_count == 1
        if period.start is None or (is_single_day and len(extremes) > 1):
            return False
        seen: set[float] = set()
        for index in np.flatnonzero(window.is_valid[:, self.feature]):
            start = window.entries[index].statistics.start
            if start and (start.year, start.month) == (period.start.year, period.start.month):
                seen.update(window.summaries[index, self.feature, [MINIMUM, MAXIMUM]])
        return not seen or bool(seen & extremes)

    def matches_baseline(self, window: BaselineWindow) -> bool:
        """Check the latest valid period, as a faulty reference can suggest a rule by chance."""
        indices = np.flatnonzero(window.is_valid[:, self.feature] & window.is_period)
        if self.is_confirmed or not len(indices):
            return True
        period = window.entries[indices[-1]].statistics
        minimum, maximum = window.summaries[indices[-1], self.feature, [MINIMUM, MAXIMUM]]
        if self.part == BY_MONTH:
            return bool(minimum == maximum) or self.span != (0, 0) or period.partition_count > 1
        if period.start is None:
            return True
        lower, upper = self.compute_expected_range(period.start.date(), period.partition_count)
        return bool(lower <= (minimum + maximum) / 2 <= upper)

    def build_mismatch(self, period: PeriodStatistics, group: int) -> CheckResult:
        expected = self.compute_value(period.start.date()) if period.start else self.start + 1
        return build_violation(CALENDAR, expected, period.summaries[group, self.feature, MEAN])


def check_calendar_features(
    rules: list[CalendarRule], period: PeriodStatistics, group: int, window: BaselineWindow
) -> dict[int, CheckResult | None]:
    """Return a mismatch, or None for a match, for each feature that the date can check."""
    results: dict[int, CheckResult | None] = {}
    for rule in [*rules, *infer_open_rules(rules, window)]:
        if not rule.matches_baseline(window):
            continue
        if rule.part == BY_MONTH:
            if rule.matches_month(period, group, window):
                results[rule.feature] = None
        elif (matches := rule.matches_date(period, group)) is not None:
            results[rule.feature] = None if matches else rule.build_mismatch(period, group)
    return results


def matches_any_date_part(start: datetime | None, value: float, lower: float, upper: float) -> bool:
    """Return whether `value` is a part of the date that can span the range [lower, upper]."""
    if start is None:
        return False
    parts = [(start.hour + 1, 24)]
    for part in _DATE_PARTS.values():
        parts.append((part.extract(start.date()), part.max_value))
    return any(number - value in (0, 1) and 0 <= lower <= upper <= size for number, size in parts)


def infer_calendar_rules(
    periods: Sequence[PeriodStatistics], is_numeric: Sequence[bool]
) -> list[CalendarRule]:
    """Infer which used features are functions of the dates of `periods`, given oldest first.

    A feature that is constant in the reference gets every rule that it matches.
    """
    dates = [period.start.date() for period in periods if period.start]
    if len(dates) < max(len(periods), MIN_PERIODS):
        return []
    period_days = _compute_period_days(dates)
    minima = np.array([period.summaries[0, : len(is_numeric), MINIMUM] for period in periods])
    maxima = np.array([period.summaries[0, : len(is_numeric), MAXIMUM] for period in periods])
    # Within a period, a date part has few values. This tells it from a small count.
    is_narrow = np.median(maxima - minima, axis=0) <= period_days
    rules = []
    for feature, numeric in enumerate(is_numeric):
        series = _DatedSeries(feature, dates, period_days, minima[:, feature], maxima[:, feature])
        matches = series.match_date_parts() if numeric and is_narrow[feature] else []
        rules += matches or series.match_month() or (series.match_clock() if numeric else [])
    return rules


def infer_open_rules(rules: list[CalendarRule], window: BaselineWindow) -> list[CalendarRule]:
    """Infer rules from the baseline for the features that failed recently, and that `rules` lack.

    A reference that was fitted during a feature's fault does not show that it follows the date.
    """
    recent = window.entries[-policy.RECENT_PERIODS :]
    has_failed = window.layout.build_mask(
        [name for item in recent for name in item.failures.columns]
    )
    has_failed[[rule.feature for rule in rules if rule.is_confirmed]] = False
    features = np.flatnonzero(has_failed & ~window.layout.is_categorical).tolist()
    if not features:
        return []
    _, is_baseline = window.select_regime(0)
    inferred = []
    for feature in features:
        index_by_date = {
            start.date(): index
            for index in np.flatnonzero(is_baseline[:, feature] & window.is_period)
            if (start := window.entries[index].statistics.start)
        }
        dates = sorted(index_by_date)[-2 * policy.RECENT_PERIODS :]
        if len(dates) < MIN_PERIODS:
            continue
        summaries = window.summaries[[index_by_date[day] for day in dates], feature]
        minima, maxima = summaries[:, MINIMUM], summaries[:, MAXIMUM]
        period_days = _compute_period_days(dates)
        if np.median(maxima - minima) < period_days:
            series = _DatedSeries(feature, dates, period_days, minima, maxima)
            inferred += [rule for rule in series.match_date_parts() if rule.is_confirmed]
    return inferred


def _compute_period_days(dates: Sequence[date]) -> int:
    return max(median_low((later - earlier).days for earlier, later in pairwise(dates)), 1)


@dataclass(frozen=True, eq=False)
class _DatedSeries:
    """One feature's extremes in each reference period."""

    feature: int
    dates: list[date]
    period_days: int
    minima: np.ndarray
    maxima: np.ndarray

    def match_date_parts(self) -> list[CalendarRule]:
        minima = self.minima
        maxima = self.maxima
        is_integer = (minima == np.rint(minima)) & (maxima == np.rint(maxima))
        match_counts = {}
        for rule, (lower, upper) in _list_candidates(tuple(self.dates), self.period_days).items():
            is_within = is_integer & (lower <= minima) & (minima <= maxima) & (maxima <= upper)
            is_part_constant = len(np.unique(lower)) == 1
            # The feature must vary if, and only if, the date part does.
            if is_part_constant == (len(np.unique(minima[is_within])) == 1):
                rule = replace(rule, feature=self.feature, is_confirmed=not is_part_constant)
                match_counts[rule] = is_within.sum()
        best_count = max(match_counts.values(), default=0)
        total = len(self.dates)
        # Even a short reference may have up to 3 faulty periods, or a quarter of them.
        min_count = min(policy.MIN_CALENDAR_MATCH_FRACTION * total, max(total - 3, 0.75 * total))
        if best_count < min_count:
            return []
        best = [rule for rule, count in match_counts.items() if count == best_count]
        return best if len(np.unique(minima)) == 1 else best[:1]

    def match_month(self) -> list[CalendarRule]:
        if len(np.unique(self.minima)) == 1:  # It would accept any value in a new month.
            return []
        is_constant = self.minima == self.maxima
        months = np.array([day.month for day in self.dates])[is_constant]
        pairs = set(zip(months, self.minima[is_constant], strict=True))
        # One week in four spans two months.
        min_fraction = policy.MIN_CALENDAR_MATCH_FRACTION if self.period_days == 1 else 2 / 3
        if is_constant.mean() < min_fraction or len(pairs) != len(set(months)):
            return []
        span = (0, self.period_days - 1)
        return [CalendarRule(self.feature, BY_MONTH, span=span, is_confirmed=False)]

    def match_clock(self) -> list[CalendarRule]:
        """Match values that grow linearly with the date, and do not overlap between periods."""
        is_disjoint = self.maxima[:-1] <= self.minima[1:]
        is_finite = np.isfinite([self.minima, self.maxima]).all()
        if not is_finite or is_disjoint.mean() < policy.MIN_CALENDAR_MATCH_FRACTION:
            return []
        days = np.array([day.toordinal() for day in self.dates])
        rate, intercept = np.polyfit(days - days[0], self.minima, 1).tolist()
        residuals = intercept + rate * (days - days[0]) - self.minima
        if not np.abs(residuals).max() < rate * self.period_days / 2:
            return []
        start = intercept - rate * int(days[0])
        tolerance = _CLOCK_TOLERANCE_PERIODS * self.period_days
        return [CalendarRule(self.feature, CLOCK, start, rate, (-tolerance, tolerance))]


@lru_cache(maxsize=1)
def _list_candidates(dates: tuple[date, ...], period_days: int) -> dict[CalendarRule, np.ndarray]:
    """Return the date part rules, strictest first, each with its expected ranges, (2, dates)."""
    # A period's date may be its first day, its last day, or in another time zone.
    spans = [(0, period_days - 1), (1 - period_days, 0), (-1, period_days)]
    rules = [
        CalendarRule(0, name, start, span=(first - part.day_tolerance, last + part.day_tolerance))
        for first, last in spans
        for name, part in _DATE_PARTS.items()
        for start in (0.0, -1.0)
        if 2 * period_days <= part.cycle_days
    ]
    return {rule: np.array([rule.compute_expected_range(day) for day in dates]).T for rule in rules}
