"""Convert timestamps, dates, ISO 8601 text and epoch numbers to seconds since the Unix epoch."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import CellParseError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    combine_chunks,
    decode_column,
    from_numpy,
    is_text_type,
    mask_values,
    to_mask,
    to_numpy,
)
from swift_airflow.parsing.numbers import NULL_LITERALS, parse_numbers, to_floats
from swift_airflow.parsing.redaction import redact_cell

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_MAX_EPOCH_SECONDS = 10**11  # The year 5138. A larger number is in a finer unit.
_COMPACT_DATES = (19000101, 29991231)  # As seconds, these are all in 1970.
_CLOCK = r"[T ]([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d+)?)?)?"
# Arrow's cast fails for the whole column on one impossible date.
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_NAIVE_TEXT = rf"^{_DATE}({_CLOCK})?$"
_AWARE_TEXT = rf"^{_DATE}{_CLOCK}(Z|[+-][01]\d(:?[0-5]\d)?)$"
_NUMBER_TEXT = r"^\d+(\.\d*)?([eE]\+?\d+)?$"
# Rewrites what Arrow rejects.
_NORMALIZATIONS = {
    r"\[[\w/+-]+\]$": "",  # Java's zone name, which follows an offset.
    r" ?UTC$": "Z",
    r" ([+-][\d:]+)$": r"\1",
    r"([T ])(\d:)": r"\10\2",
    r"(:\d\d)[.,](\d{1,6})\d*": r"\1.\2",
}


def to_epoch_seconds(
    column: ArrowColumn, timezone: str | None = None, strict: bool = True
) -> np.ndarray:
    """Return float64 of shape (rows,), with NaN for null.

    A number is YYYYMMDD, or counts seconds, milliseconds, microseconds or nanoseconds since the
    epoch. Its magnitude determines which.

    :param timezone: The time zone of dates and of times without an offset. None is UTC.
    :param strict: With False, text in another format is NaN instead of an error.
    """
    column = combine_chunks(decode_column(column))
    if is_text_type(column.type):
        return _parse_text(column.cast(pa.string()), timezone, strict)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if not pa.types.is_timestamp(column.type):
        return _convert_numbers(parse_numbers(column), timezone)
    if timezone and not column.type.tz:
        column = pc.assume_timezone(column, timezone, ambiguous="earliest", nonexistent="latest")
    return _divide_ticks(column.cast(pa.int64()), TICKS_PER_SECOND[column.type.unit])


def to_wall_clock_seconds(column: ArrowColumn, timezone: str | None = None) -> np.ndarray:
    """Like `to_epoch_seconds`, but count from 1970-01-01T00:00 on the clocks of `timezone`."""
    seconds = to_epoch_seconds(column, timezone)
    if timezone is None:
        return seconds
    ticks = np.floor(np.nan_to_num(seconds)).astype(np.int64)
    local_times = pc.local_timestamp(from_numpy(ticks).cast(pa.timestamp("s", timezone)))
    return seconds + (to_numpy(local_times.cast(pa.int64()), fill_value=0) - ticks)


def _divide_ticks(ticks: pa.Array, ticks_per_second: int | np.ndarray) -> np.ndarray:
    """Divide without rounding the last nanoseconds of a period up into the next period."""
    seconds, remainder = np.divmod(to_numpy(ticks, fill_value=0), ticks_per_second)
    fraction = np.minimum(remainder / ticks_per_second, 1 - 1e-6)
    return np.where(to_mask(ticks.is_null()), np.nan, seconds + fraction)


def _convert_numbers(numbers: pa.Array, timezone: str | None) -> np.ndarray:
    values = to_floats(numbers)
    unit_indices = sum(np.abs(values) >= _MAX_EPOCH_SECONDS * 1000**power for power in range(3))
    ticks = numbers.cast(pa.int64() if pa.types.is_integer(numbers.type) else pa.float64())
    with np.errstate(invalid="ignore"):  # Infinity becomes NaN.
        seconds = _divide_ticks(ticks, 1000**unit_indices)
    is_date = (values >= _COMPACT_DATES[0]) & (values <= _COMPACT_DATES[1])
    if is_date.any():
        texts = from_numpy(values[is_date].astype(np.int64)).cast(pa.string())
        dates = pc.strptime(texts, "%Y%m%d", "s", error_is_null=True)
        seconds[is_date] = to_epoch_seconds(dates, timezone)
    return seconds


def _parse_text(texts: pa.Array, timezone: str | None, strict: bool) -> np.ndarray:
    texts = pc.utf8_trim_whitespace(texts)
    normalized = pc.ascii_upper(texts)
    for pattern, replacement in _NORMALIZATIONS.items():
        normalized = pc.replace_substring_regex(normalized, pattern, replacement)
    seconds = np.full(len(texts), np.nan)
    for pattern, data_type in (
        (_NAIVE_TEXT, pa.timestamp("us")),
        (_AWARE_TEXT, pa.timestamp("us", "UTC")),
        (_NUMBER_TEXT, pa.float64()),
    ):
        is_match = pc.match_substring_regex(normalized, pattern)
        values = normalized.filter(is_match).cast(data_type)
        seconds[to_mask(is_match)] = to_epoch_seconds(values, timezone)
    is_null = pc.is_in(pc.utf8_lower(texts), build_string_array(NULL_LITERALS))
    is_invalid = np.isnan(seconds) & to_mask(mask_values(texts, is_null).is_valid())
    if strict and is_invalid.any():
        index = int(is_invalid.argmax())
        value = redact_cell(texts[index].as_py())
        raise CellParseError(f"values must be ISO 8601 times or epoch numbers; got {value}", index)
    return seconds
