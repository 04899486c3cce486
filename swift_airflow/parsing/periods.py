"""Parse periods from labels, dates, timestamps and paths, and infer their frequency.

Airflow imports this module whenever it parses a DAG file, so it must load no numerical library.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from statistics import median_low

from swift_airflow.core.periods import MEAN_DURATIONS, UNIT_NAMES, Frequency, Period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.dates import (
    find_partition_time,
    parse_unambiguous_date,
    sort_period_labels,
)
from swift_airflow.parsing.names import natural_sort_key

_HOUR_LABEL = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d)(b|Z|[+-]\d\d(?::?\d\d)?)?")
_WEEK_LABEL = re.compile(r"(\d{4})-?W(\d\d?)")
_MONTH_LABEL = re.compile(r"((?:19|20)\d\d)-(\d\d)")
_TIMESTAMP = re.compile(r"(.{6,20}?)[T ]+(\d\d?):(\d\d[\d:.,]*) ?([AP]M)? ?(Z|UTC|[+-][\d:]+)?")
# Labels outside this range, such as the placeholder 9999-12-31, would overflow `datetime`.
_YEARS = range(2, 9999)
# By the median number of days between dates. Weekdays only, or every other day, are daily too.
_FREQUENCY_BY_SPACING: dict[int, Frequency] = {
    **dict.fromkeys([1, 2, 3], "daily"),
    7: "weekly",
    **dict.fromkeys([28, 29, 30, 31], "monthly"),
}
_LABEL_CACHE_SIZE = 1 << 15

# A value with the frequency that its form states. A date or a timestamp states none.
type ParsedTime = tuple[date | datetime, Frequency | None]


def parse_period(
    value: object, frequency: Frequency | None = None, timezone: str | None = None
) -> Period | None:
    """Parse a label, a date or a timestamp. Return None if `value` is not a time.

    - 2027-01-02T14, 2027-W01 and 2027-01 are an hour, a week and a month, whatever `frequency` is.
    - A date is a day. At a weekly or monthly `frequency`, it is the period that starts on it.
    - A timestamp is floored to `frequency`, by default "daily". At midnight it is a date.

    :param timezone: The time zone of the period and of a naive `value`. With None it is UTC, except
        that an aware timestamp keeps its own date if `frequency` is not "hourly".
    :raises InputError: If `value` is the label of an hour that does not exist in `timezone`.
    """
    if isinstance(value, Period):
        return value
    parsed = parse_time(str(value))
    if parsed is None:
        return None
    time, stated_frequency = parsed
    if not isinstance(time, datetime):
        date_frequency = frequency if frequency in ("weekly", "monthly") else "daily"
        return Period.from_day(time, stated_frequency or date_frequency, timezone)
    if stated_frequency:
        return _build_hour(time, timezone)
    if frequency == "hourly":
        return Period.containing(time, frequency, timezone)
    time = time if timezone else time.replace(tzinfo=None)
    day = Period.containing(time, "daily", timezone)
    if time == (day.start if time.tzinfo else day.start.replace(tzinfo=None)):
        return Period(day.start, frequency or "daily")
    return Period.containing(day.start, frequency or "daily", timezone)


@lru_cache(maxsize=_LABEL_CACHE_SIZE)
def parse_time(text: str) -> ParsedTime | None:
    """Parse text without a time zone or a frequency. Return None if it is not a time."""
    text = text.strip()
    parsed: ParsedTime | None = None
    with suppress(ValueError):
        if match := _HOUR_LABEL.fullmatch(text):
            is_repeated = match[2] == "b"
            hour = datetime.fromisoformat(match[1] if is_repeated else text)
            parsed = hour.replace(fold=int(is_repeated)), "hourly"
        elif match := _WEEK_LABEL.fullmatch(text):
            parsed = date.fromisocalendar(int(match[1]), int(match[2]), 1), "weekly"
        elif match := _MONTH_LABEL.fullmatch(text):
            parsed = date(int(match[1]), int(match[2]), 1), "monthly"
        elif time := _parse_timestamp(text) or parse_unambiguous_date(text):
            parsed = time, None
    return parsed if parsed and parsed[0].year in _YEARS else None


def normalize_label(
    value: object, frequency: Frequency | None = None, timezone: str | None = None
) -> str | None:
    """Return the label of `value`'s period, or its own text if it is not a time."""
    if value is None or value == "":
        return None
    period = parse_period(value, frequency, timezone)
    return period.label if period else str(value).strip()


@lru_cache(maxsize=_LABEL_CACHE_SIZE)
def parse_label(label: str | None) -> Period | None:
    """Parse a result's label without its time zone, as an hour or a day of wall-clock time.

    The two occurrences of a repeated hour give the same period.
    """
    parsed = parse_time(label or "")
    if parsed is None:
        return None
    time = parsed[0]
    if isinstance(time, datetime):
        return Period.containing(time.replace(tzinfo=None), "hourly")
    return Period.from_day(time)


def get_label_day(label: str | None) -> str | None:
    """Return the date of an hour's label, or any other label unchanged."""
    return label[:10] if label and _HOUR_LABEL.fullmatch(label) else label


def is_hour_label(label: str | None) -> bool:
    return get_label_day(label) != label


def get_unit_name(label: str | None, frequency: Frequency | None) -> str:
    """Return "hour", "day", "week" or "month". Without a frequency, the label decides."""
    return UNIT_NAMES[frequency or ("hourly" if is_hour_label(label) else "daily")]


@lru_cache(maxsize=_LABEL_CACHE_SIZE)
def get_label_sort_key(label: str) -> tuple[tuple[int, str], ...]:
    """Return a key that sorts times chronologically, and other labels in natural sort order."""
    parsed = parse_time(label)
    if parsed and not isinstance(parsed[0], datetime):
        label = parsed[0].isoformat()
    return tuple(natural_sort_key(label))


def find_partition_period(
    path: str, frequency: Frequency | None = None, timezone: str | None = None
) -> Period | None:
    """Return the period of the partition at `path`. Its frequency is as for `parse_period`."""
    time = find_partition_time(path, frequency)
    period = parse_period(time, "hourly" if frequency == "hourly" else None, timezone)
    if period and period.frequency == "daily":  # A weekly or monthly partition keeps its date.
        return parse_period(period.day, frequency, timezone)
    return period


def find_batch_period(
    paths: Sequence[str], frequency: Frequency | None = None, timezone: str | None = None
) -> Period | None:
    """Return the period of a batch, which for pooled partitions is that of the latest.

    Pooled partitions that are shorter than `frequency` give the period that contains the latest.
    """
    periods = {find_partition_period(path, frequency, timezone) for path in paths}
    latest = max(filter(None, periods), default=None)
    if latest and frequency and len(periods) > 1 and is_shorter(latest.frequency, frequency):
        return Period.containing(latest.start, frequency, timezone)
    return latest


def resolve_periods(
    labels: Iterable[str], frequency: Frequency | None, timezone: str | None
) -> dict[str, Period | None]:
    """Map each label to its period, in chronological order; to None unless all labels are times.

    :raises InputError: If the order of the labels is ambiguous.
    """
    days = sort_period_labels(labels)
    periods = {label: parse_period(day, frequency, timezone) for label, day in days.items()}
    return periods if all(periods.values()) else dict.fromkeys(periods)


def infer_frequency(labels: Collection[str]) -> Frequency | None:
    """Infer the frequency that distinct labels state, or else that their spacing shows.

    Timestamps are hourly only if they are whole hours apart, and usually one; others count as
    their days. Return None for labels that are not times, and for any other spacing.
    """
    parsed = [time for label in labels if (time := parse_time(label))]
    if not parsed or len(parsed) < len(labels):
        return None
    times, stated_frequencies = zip(*parsed, strict=True)
    if len(set(stated_frequencies)) == 1 and stated_frequencies[0]:
        return stated_frequencies[0]
    if all(isinstance(time, datetime) for time in times):
        seconds = {time.replace(tzinfo=time.tzinfo or UTC).timestamp() for time in times}
        is_aligned = len({second % 3600 for second in seconds}) == 1
        if is_aligned and compute_median_spacing(seconds) == MEAN_DURATIONS["hourly"]:
            return "hourly"
    spacing = compute_median_spacing({time.toordinal() * 86_400 for time in times})
    return _FREQUENCY_BY_SPACING.get(spacing.days) if spacing else None


def compute_median_spacing(timestamps: Iterable[float]) -> timedelta | None:
    """Return the median interval between distinct times in seconds, or None for a single time."""
    intervals = [later - earlier for earlier, later in pairwise(sorted(set(timestamps)))]
    return timedelta(seconds=median_low(intervals)) if intervals else None


def is_shorter(frequency: Frequency, other: Frequency) -> bool:
    """Return whether the periods of `frequency` are shorter than those of `other`."""
    return MEAN_DURATIONS[frequency] < MEAN_DURATIONS[other]


def validate_frequency(period: Period | None, frequency: Frequency | None, subject: str) -> None:
    """Raise an error if `period` has another frequency than its reference.

    :param subject: The path or the argument that `period` was parsed from.
    """
    if period is None or frequency in (None, period.frequency):
        return
    assert frequency is not None
    actual, expected = UNIT_NAMES[period.frequency], UNIT_NAMES[frequency]
    remedy = f"Pass one {expected} at a time"
    if is_shorter(period.frequency, frequency):
        remedy = f"Pass a whole {expected}, or pool the batches of its {actual}s"
    raise InputError(
        f"{subject} is one {actual}, but the reference's frequency is {frequency!r}. {remedy}; or "
        f"fit the reference with frequency={period.frequency!r} (--frequency {period.frequency}).",
        code="frequency_mismatch",
    )


def _build_hour(time: datetime, timezone: str | None) -> Period:
    if timezone is None and time.fold:  # A result's label can be parsed without its time zone.
        return Period(time.replace(tzinfo=UTC), "hourly")
    period = Period.containing(time, "hourly", timezone)
    if time.tzinfo is None and (period.start.hour, period.start.fold) != (time.hour, time.fold):
        reason = "the clocks do not repeat it" if time.fold else "a clock change skips it"
        raise InputError(
            f"The hour {time:%Y-%m-%dT%H}{'b' * time.fold} does not exist in {timezone or 'UTC'}: "
            f"{reason}. timezone must be the time zone of the labels and paths.",
            code="nonexistent_hour",
        )
    return period


def _parse_timestamp(text: str) -> datetime | None:
    match = _TIMESTAMP.fullmatch(text)
    day = match and parse_unambiguous_date(match[1])
    if not (match and day):
        return None
    hour = int(match[2]) % 12 + 12 * (match[4] == "PM") if match[4] else int(match[2])
    offset = "Z" if match[5] == "UTC" else match[5] or ""
    return datetime.fromisoformat(f"{day}T{hour:02}:{match[3]}{offset}")
