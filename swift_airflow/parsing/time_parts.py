"""Derive calendar and clock values from a column of timestamps."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.trees.buckets import TimePart, TimePartName
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    decode_column,
    from_numpy,
    is_text_type,
    to_numpy,
)
from swift_airflow.parsing.timestamps import to_wall_clock_seconds


def extract_time_part(time_part: TimePart, column: ArrowColumn) -> np.ndarray:
    """Return float64 of shape (rows,), with NaN for null."""
    times = parse_formatted_times(column, time_part.text_format)
    return compute_time_part(time_part.part, to_wall_clock_seconds(times, time_part.timezone))


def parse_formatted_times(column: ArrowColumn, text_format: str | None) -> ArrowColumn:
    """Rewrite text of this format as ISO 8601. Other values stay as they are."""
    column = decode_column(column)
    if text_format is None or not is_text_type(column.type):
        return column
    texts = column.cast(pa.string())
    times = pc.strptime(texts, text_format, "s", error_is_null=True)
    return pc.coalesce(times.cast(pa.string()), texts)


def compute_time_part(part: TimePartName, seconds: np.ndarray) -> np.ndarray:
    """Compute a part of wall-clock seconds since 1970, numbered as in pandas."""
    is_valid = np.isfinite(seconds)
    whole_seconds = np.floor(np.where(is_valid, seconds, 0)).astype(np.int64)
    parts = _PARTS[part](from_numpy(whole_seconds).cast(pa.timestamp("s")))
    return np.where(is_valid, to_numpy(parts.cast(pa.int64()), fill_value=0), np.nan)


def _combine_parts(major: pa.Array, minor: pa.Array, minor_count: int) -> pa.Array:
    return from_numpy(minor_count * to_numpy(major, fill_value=0) + to_numpy(minor, fill_value=0))


_PARTS: dict[TimePartName, Callable[[pa.Array], pa.Array]] = {
    "hour": pc.hour,
    "weekday": pc.day_of_week,
    "month": pc.month,
    "day": pc.day,
    "year": pc.year,
    "minute": pc.minute,
    "week": pc.iso_week,
    "hour_of_week": lambda times: _combine_parts(pc.day_of_week(times), pc.hour(times), 24),
    "day_of_year": pc.day_of_year,
    "minute_of_day": lambda times: _combine_parts(pc.hour(times), pc.minute(times), 60),
    "epoch": lambda times: times,
}
