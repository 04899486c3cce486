"""Group the values of a period column into hours, days, weeks or months."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.periods import Frequency, Period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    combine_chunks,
    decode_column,
    factorize_column,
    from_numpy,
    is_numeric_type,
    is_text_type,
    to_numpy,
)
from swift_airflow.parsing.numbers import NULL_LITERALS
from swift_airflow.parsing.periods import (
    infer_frequency,
    normalize_label,
    parse_time,
    resolve_periods,
)
from swift_airflow.parsing.timestamps import TICKS_PER_SECOND, to_epoch_seconds

MAX_PERIODS = 10_000

_CLOCK_PATTERN = r"[T ]+\d{1,2}:\d{2}"
# From 2001 to 2096, in seconds or a finer unit.
_EPOCH_NUMBER = r"^\s*[1-3]\d{9}(\d{3}){0,3}(\.\d*)?\s*$|^[1-3](\.\d+)?e\+0?(9|12|15|18)$"
_COMPACT_HOUR = r"^20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d$"  # YYYYMMDDHH is a label.
_EPOCH_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class PeriodScheme:
    """How the values of a period column are grouped.

    :param frequency: With None, timestamps are grouped by day, and labels of hours are kept.
    :param merged_labels: The label of each day's week or month, if days are merged into those.
    """

    frequency: Frequency | None = None
    timezone: str | None = None
    merged_labels: Mapping[str, str] = field(default_factory=dict)

    def get_label(self, text: str) -> str:
        """Return the label of the period that contains one value."""
        time, _ = parse_time(text) or (None, None)
        # Dates are kept as they are written, because only all of them together show their format.
        if isinstance(time, datetime):
            if self.frequency in (None, "hourly"):
                text = str(normalize_label(text, self.frequency, self.timezone))
            else:
                text = str(normalize_label(time.isoformat(), "daily", self.timezone))
        elif self.frequency == "hourly" and time is None and ":" in text:
            raise InputError(
                "its timestamps are invalid, or could be day first or month first. Use ISO 8601",
                code="ambiguous_date_order",
            )
        return self.merged_labels.get(text, text)


class PeriodEncoder:
    """Assign indices to period labels in order of first appearance."""

    def __init__(self, scheme: PeriodScheme | None = None) -> None:
        self._scheme = scheme or PeriodScheme()
        self._indices: dict[str, int] = {}
        self._index_by_value: dict[str, int] = {}

    @property
    def periods(self) -> list[str]:
        """The labels seen so far, by index."""
        return list(self._indices)

    def encode(self, column: ArrowColumn) -> np.ndarray:
        """Return each row's period index, (rows,)."""
        column = _convert_epoch_numbers(column)
        if pa.types.is_timestamp(column.type):
            texts, row_indices = self._factorize_timestamps(column)
        else:
            values, value_indices = _factorize_without_nulls(column)
            texts, text_indices = self._factorize_values(values)
            row_indices = text_indices[value_indices]
        return np.array([self._get_index(text) for text in texts], np.int64)[row_indices]

    def _get_index(self, text: str) -> int:
        if text not in self._index_by_value:
            if text.lower() in NULL_LITERALS:
                raise _build_missing_period_error()
            label = self._scheme.get_label(text)
            self._index_by_value[text] = self._indices.setdefault(label, len(self._indices))
            if len(self._indices) > MAX_PERIODS:
                raise InputError(
                    f"it has more than the maximum of {MAX_PERIODS:,} periods. Use dates or "
                    "timestamps, a shorter range or a longer frequency",
                    code="too_many_periods",
                )
        return self._index_by_value[text]

    def _factorize_values(self, values: pa.Array) -> tuple[list[str], np.ndarray]:
        """Return texts that stand for groups of `values`, and each value's index into them."""
        if is_text_type(values.type):
            values = self._simplify_text(pc.utf8_trim_whitespace(values.cast(pa.string())))
        if pa.types.is_timestamp(values.type):
            return self._factorize_timestamps(values)
        values, indices = _factorize_without_nulls(values)
        return [_format_value(value) for value in values.to_pylist()], indices

    def _simplify_text(self, texts: pa.Array) -> pa.Array:
        """Parse ISO timestamps, or else remove what cannot affect a period, such as seconds."""
        is_hourly = self._scheme.frequency == "hourly"
        if not is_hourly and self._scheme.timezone is None:
            return pc.replace_substring_regex(texts, f"{_CLOCK_PATTERN}.*$", "")
        texts = pc.replace_substring_regex(texts, " ?UTC$", "Z")
        if pc.all(pc.match_substring_regex(texts, _CLOCK_PATTERN)).as_py():
            for timezone in (None, "UTC"):
                with suppress(pa.ArrowInvalid):
                    return texts.cast(pa.timestamp("ns", timezone))
        if not is_hourly:  # A time without an offset is already in the time zone.
            texts = pc.replace_substring_regex(texts, rf"{_CLOCK_PATTERN}[^-+Z]*$", "")
        return pc.replace_substring_regex(texts, rf"({_CLOCK_PATTERN}):[\d.]+", r"\1")

    def _factorize_timestamps(self, column: ArrowColumn) -> tuple[list[str], np.ndarray]:
        """Return the text of each hour or day that has rows, and each row's index into them."""
        if column.null_count:
            raise _build_missing_period_error()
        is_hourly = self._scheme.frequency == "hourly"
        timezone = self._scheme.timezone or ("UTC" if is_hourly else column.type.tz)
        seconds = local_seconds = _to_seconds(column)
        if column.type.tz and timezone != "UTC":
            zoned = column.cast(pa.timestamp(column.type.unit, timezone))
            local_seconds = _to_seconds(pc.local_timestamp(zoned))
        if not is_hourly:
            days, indices = factorize_column(from_numpy(local_seconds // 86_400))
            return np.array(days.to_pylist(), "datetime64[D]").astype(str).tolist(), indices
        # An hour is identified by its start in UTC, which distinguishes a repeated hour.
        hours, indices = factorize_column(from_numpy(seconds - local_seconds % 3600))
        examples = np.zeros(len(hours), np.int64)
        examples[indices] = seconds - seconds % 900  # Offsets are multiples of 15 minutes.
        texts = examples.astype("datetime64[s]").astype(str).tolist()
        return [f"{text}Z" for text in texts] if column.type.tz else texts, indices


class PeriodScanner:
    """Collect the distinct values of a period column, to choose their `PeriodScheme`."""

    def __init__(self, timezone: str | None) -> None:
        self._timezone = timezone
        self._days = PeriodEncoder(PeriodScheme("daily", timezone))
        self._values: set[str] = set()  # Complete only up to MAX_PERIODS.

    def add(self, column: ArrowColumn) -> None:
        column = _convert_epoch_numbers(column)
        self._days.encode(column)
        if len(self._values) <= MAX_PERIODS:
            values = _factorize_without_nulls(column)[0][: MAX_PERIODS + 1]
            if pa.types.is_timestamp(values.type):
                values = from_numpy(_to_seconds(values)).cast(pa.timestamp("s"))
            self._values.update(map(_format_value, values.to_pylist()))

    def build_scheme(self, frequency: Frequency | None) -> PeriodScheme:
        """Build the scheme of weeks or months, or of the inferred frequency for None."""
        periods = resolve_periods_or_none(self._days.periods, None, self._timezone)
        days = {
            label: period
            for label, period in periods.items()
            if period and period.frequency == "daily"
        }
        own_frequency = infer_frequency([period.label for period in days.values()] or periods)
        if len(self._values) <= MAX_PERIODS and infer_frequency(self._values) == "hourly":
            own_frequency = "hourly"
        if frequency is None or frequency == own_frequency:
            return PeriodScheme(own_frequency, self._timezone)
        merged = {
            label: Period.containing(period.start, frequency, self._timezone).label
            for label, period in days.items()
        }
        # A week or a month that is labelled by one date keeps that date.
        has_several_days = len(set(merged.values())) < len(merged)
        return PeriodScheme(frequency, self._timezone, merged if has_several_days else {})


def resolve_periods_or_none(
    labels: Iterable[str], frequency: Frequency | None, timezone: str | None
) -> dict[str, Period | None]:
    """Like `resolve_periods`, but labels in an ambiguous order are kept, and are not times."""
    labels = list(labels)
    try:
        return resolve_periods(labels, frequency, timezone)
    except InputError:
        return dict.fromkeys(labels)


def _convert_epoch_numbers(column: ArrowColumn) -> ArrowColumn:
    """Convert epoch numbers, also in text, to UTC timestamps. Return other columns unchanged."""
    sample = decode_column(column[:_EPOCH_SAMPLE_SIZE])
    if not (is_numeric_type(sample.type) or is_text_type(sample.type)):
        return column
    texts = sample.cast(pa.string())
    is_epoch = pc.all(pc.match_substring_regex(texts, _EPOCH_NUMBER)).as_py()
    if not is_epoch or pc.all(pc.match_substring_regex(texts, _COMPACT_HOUR)).as_py():
        return column
    seconds = to_epoch_seconds(column)
    if np.isnan(seconds).any():
        raise _build_missing_period_error()
    return from_numpy(seconds.astype(np.int64)).cast(pa.timestamp("s", "UTC"))


def _factorize_without_nulls(column: ArrowColumn) -> tuple[pa.Array, np.ndarray]:
    values, indices = factorize_column(column)
    counts = np.bincount(indices, minlength=len(values) + 1)
    if counts[-1]:
        raise _build_missing_period_error()
    if not counts[:-1].all():  # A dictionary array can hold values that no row references.
        values, indices = factorize_column(decode_column(column))
    if values.null_count:
        raise _build_missing_period_error()
    return values, indices


def _to_seconds(timestamps: ArrowColumn) -> np.ndarray:
    ticks = to_numpy(combine_chunks(timestamps.cast(pa.int64())), fill_value=0)
    return ticks // TICKS_PER_SECOND[timestamps.type.unit]


def _format_value(value: object) -> str:
    return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value)


def _build_missing_period_error() -> InputError:
    return InputError("some rows have no period", code="missing_period")
