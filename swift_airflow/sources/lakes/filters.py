"""Evaluate a path's `column=pattern` on partition values, on statistics and on rows."""

import re
from datetime import UTC, date, datetime, timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, unquote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.periods import Period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    factorize_column,
    is_text_type,
    to_mask,
)
from swift_airflow.parsing.periods import parse_period
from swift_airflow.parsing.timestamps import TICKS_PER_SECOND, to_epoch_seconds
from swift_airflow.sources.slices import (
    PartitionValue,
    RowFilter,
    format_partition_value,
    to_partition_value,
)
from swift_airflow.storage.paths import get_glob_prefix

type Bound = date | datetime | int | str
# lower <= value < upper; or value == lower, if upper is None.
type ValueRange = tuple[Bound, Bound | None]

TEMPORAL_TYPES = ("date", "timestamp", "timestamptz")

_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_PERIOD = re.compile(r"\d{4}-(W\d\d?|\d\d(-\d\d([T ]\d\d(b|Z|[+-][\d:]+)?)?)?)")
_DATE_ONLY = r"^\d{4}-?\d\d-?\d\d$"
_ICEBERG_HOUR = re.compile(r"^(\d{4}-\d\d-\d\d)-(\d\d)$")
# In other columns, these digits are a number or a name.
_COMPACT_TIMES = {
    r"^(\d{4})$": r"\1-*",
    r"^(\d{4})(\d\d)$": r"\1-\2",
    r"^(\d{4})(\d\d)(\d\d)$": r"\1-\2-\3",
    r"^(\d{4})(\d\d)(\d\d)(\d\d)$": r"\1-\2-\3T\4",
}
_INTEGER_LIMITS = {"integer": 1 << 31, "long": 1 << 63, "double": 1 << 63}
_LAST_CHARACTER = "\U0010ffff"
_DAY = timedelta(days=1)


@lru_cache(maxsize=1024)
def list_periods(row_filter: RowFilter) -> tuple[Period, ...]:
    """List the hour, day, week or month that the pattern names, or the days of a glob."""
    pattern = _ICEBERG_HOUR.sub(r"\1T\2", unquote(row_filter.pattern))
    if row_filter.column.type in TEMPORAL_TYPES:
        for compact, expanded in _COMPACT_TIMES.items():
            pattern = re.sub(compact, expanded, pattern)
    if not _is_glob(pattern):
        period = _PERIOD.fullmatch(pattern) and parse_period(pattern, None, row_filter.timezone)
        return (period,) if period else ()
    if row_filter.column.type == "text" or not re.match(r"[12]\d{3}", pattern):
        return ()
    days = (date(int(pattern[:4]), 1, 1) + offset * _DAY for offset in range(366))
    matches = (day for day in days if fnmatchcase(day.isoformat(), pattern))
    return tuple(Period.from_day(day, "daily", row_filter.timezone) for day in matches)


def validate_filter(row_filter: RowFilter) -> None:
    """Raise an error if the pattern cannot select rows of a date or timestamp column."""
    column = row_filter.column
    if column.type not in TEMPORAL_TYPES or _matches_literal(None, row_filter.pattern):
        return
    periods = list_periods(row_filter)
    if not periods or (column.type == "date" and periods[0].frequency == "hourly"):
        hour = "" if column.type == "date" else "an hour (2027-01-02T14), "
        raise InputError(
            f"The path must give the {column.type} column {column.name!r} {hour}a day "
            f"(2027-01-02), a week (2027-W01), a month (2027-01) or a glob of days "
            f"(2027-0[1-3]-*); got {row_filter.pattern!r:.60}.",
            code="invalid_table_filter",
        )


def matches_partition_value(row_filter: RowFilter, value: PartitionValue) -> bool:
    if _matches_literal(value, row_filter.pattern):
        return True
    periods = list_periods(row_filter)
    return bool(periods) and _is_in_periods(build_string_array([str(value)]), row_filter)[0]


def compute_row_mask(row_filter: RowFilter, column: ArrowColumn) -> np.ndarray:
    """Return whether each row matches, with shape (rows,)."""
    has_periods = bool(list_periods(row_filter))
    if has_periods and row_filter.column.type != "text":
        return _is_in_periods(column, row_filter)
    values, indices = factorize_column(column)
    if has_periods:
        literals = build_string_array(_decode_pattern(row_filter.pattern))
        is_match = _is_in_periods(values, row_filter) | to_mask(pc.is_in(values, literals))
    else:
        converted = map(to_partition_value, values.to_pylist())
        is_match = np.array(
            [_matches_literal(value, row_filter.pattern) for value in converted], bool
        )
    return np.append(is_match, _matches_literal(None, row_filter.pattern))[indices]


def list_value_ranges(row_filter: RowFilter) -> list[ValueRange]:
    """List ranges of the column's type that contain all matching values; [] if they are unknown."""
    column_type = row_filter.column.type
    limit = _INTEGER_LIMITS.get(column_type or "", 0)
    pattern = row_filter.pattern
    periods = list_periods(row_filter)
    if _matches_literal(None, pattern):
        return []
    if column_type == "text":
        return _list_text_ranges(pattern, periods)
    if not periods:
        number = _parse_number(pattern)
        return [(number, None)] if isinstance(number, int) and abs(number) < limit else []
    start, end = periods[0].start, periods[-1].end
    if column_type == "date":
        return [(start.date(), end.date())]
    if column_type == "timestamptz":
        return [(start.astimezone(UTC), end.astimezone(UTC))]
    if column_type == "timestamp":  # The first of two repeated hours ends at its own clock time.
        start = start.replace(tzinfo=None)
        return [(start, max(end.replace(tzinfo=None), start + timedelta(hours=1)))]
    ranges = [(int(f"{start:%Y%m%d}"), int(f"{end:%Y%m%d}") + (end.date() == start.date()))]
    for scale in TICKS_PER_SECOND.values():
        ranges.append((int(start.timestamp()) * scale, int(end.timestamp()) * scale))
    return [bounds for bounds in ranges if bounds[1] < limit]


def may_overlap(ranges: list[ValueRange], minimum: object, maximum: object) -> bool:
    """Return False only if no value in [minimum, maximum] is in one of `ranges`."""
    minimum, maximum = _to_comparable(minimum), _to_comparable(maximum)
    try:
        return any(
            _to_comparable(lower) <= maximum
            and (
                minimum <= _to_comparable(lower)
                if upper is None
                else minimum < _to_comparable(upper)
            )
            for lower, upper in ranges
        )
    except TypeError:  # The file has no statistics, or stores another type.
        return True


def _to_comparable(value: object) -> Any:
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC)
    return None if isinstance(value, float) and value != value else value


def _list_text_ranges(pattern: str, periods: tuple[Period, ...]) -> list[ValueRange]:
    prefixes = sorted({get_glob_prefix(text) for text in _decode_pattern(pattern)})
    if not all(prefixes) or _TIMESTAMP.match(unquote(pattern)):
        return []
    is_glob = any(map(_is_glob, _decode_pattern(pattern)))
    ranges: list[ValueRange] = [
        (prefix, prefix + _LAST_CHARACTER if is_glob else None) for prefix in prefixes
    ]
    for period in periods:
        first_day = period.day
        next_day = max(period.end.date(), first_day + _DAY)
        ranges.append((str(first_day), str(next_day)))
        # A time with an offset can have a neighboring date. A date without a time cannot.
        ranges += [(f"{day} ", f"{day}U") for day in (first_day - _DAY, next_day)]
        ranges.append((f"{first_day:%Y%m%d}", f"{next_day:%Y%m%d}"))
        ranges.append((f"{period.timestamp:.0f}", f"{period.end.timestamp():.0f}"))
    return ranges


def _is_in_periods(column: ArrowColumn, row_filter: RowFilter) -> np.ndarray:
    periods = list_periods(row_filter)
    edges = [time.timestamp() for period in periods for time in (period.start, period.end)]
    seconds = to_epoch_seconds(column, row_filter.timezone, strict=False)
    is_match = np.searchsorted(edges, seconds, side="right") % 2 == 1  # NaN sorts last.
    if is_text_type(column.type):
        day_count = max((periods[-1].end.date() - periods[0].day).days, 1)
        days = "|".join(str(periods[0].day + offset * _DAY) for offset in range(day_count))
        if _has_text(column.cast(pa.string()), np.isnan(seconds), rf"^({days})[T ]\d"):
            raise _build_value_error(row_filter, "times that are not valid ISO 8601")
    # A date counts as midnight, so the first hour would get the rows of the whole day.
    is_first_hour = periods[0].frequency == "hourly" and periods[0].start.hour == 0
    if is_first_hour and _has_text(column.cast(pa.string()), is_match, _DATE_ONLY):
        raise _build_value_error(row_filter, "dates without an hour")
    return is_match


def _has_text(texts: ArrowColumn, mask: np.ndarray, pattern: str) -> bool:
    """Return whether a value in the rows of `mask` matches a regular expression."""
    return bool((mask & to_mask(pc.match_substring_regex(texts, pattern))).any())


def _build_value_error(row_filter: RowFilter, problem: str) -> InputError:
    name = row_filter.column.name
    return InputError(
        f"Cannot select {name}={row_filter.pattern}: the column {name!r} has {problem}.",
        code="invalid_table_filter",
    )


def _matches_literal(value: PartitionValue, pattern: str) -> bool:
    text = format_partition_value(value)
    for decoded in _decode_pattern(pattern):
        if text == decoded or (_is_glob(pattern) and fnmatchcase(text, decoded)):
            return True
        if value is None:
            is_equal = decoded == "null"
        elif isinstance(value, bool):
            is_equal = decoded.lower() == text
        elif isinstance(value, int | float):
            is_equal = _parse_number(decoded) == value  # month=01 is month=1.
        else:
            is_equal = bool(_TIMESTAMP.match(value)) and _is_same_instant(value, decoded)
        if is_equal:
            return True
    return False


@lru_cache(maxsize=1024)
def _decode_pattern(pattern: str) -> frozenset[str]:
    """Return the pattern as it is, percent-decoded as by Hive, and form-decoded as by Iceberg."""
    return frozenset({pattern, unquote(pattern), unquote_plus(pattern)})


def _is_glob(pattern: str) -> bool:
    return get_glob_prefix(pattern) != pattern


def _is_same_instant(value: str, pattern: str) -> bool:
    try:
        times = [datetime.fromisoformat(text) for text in (value, pattern)]
    except ValueError:
        return False
    return bool(_TIMESTAMP.match(pattern)) and len(set(map(_to_comparable, times))) == 1


def _parse_number(text: str) -> int | float | None:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        return None
