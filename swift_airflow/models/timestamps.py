"""Recognize timestamps among the raw columns, and generate others in the same representation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from swift_airflow.core.trees.buckets import BucketSet, TimePart, TimePartName
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError
from swift_airflow.models.prediction import suppress_warnings
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.time_parts import parse_formatted_times
from swift_airflow.parsing.timestamps import TICKS_PER_SECOND, to_epoch_seconds

# A number is taken for a timestamp only between the years 2001 and 2096.
_EPOCH_RANGE = (1e9, 4e9)
_COMPACT_DATE_RANGE = (19000101, 21001231)
_OFFSET_PATTERN = r":\d\d(?:\.\d+)? ?[+-](?!00:?00$)\d\d(?::?\d\d)?$"


@dataclass(frozen=True)
class TimestampColumn:
    """A raw column of timestamps: typed, as text, or as numbers."""

    name: str
    seconds: np.ndarray  # (rows,): since the epoch, with NaN for null.
    format_times: Callable[[pd.Series], pd.Series]  # From UTC to the column's representation.
    timezone: str | None = None  # That of its type.
    is_instant: bool = True  # False for times without a zone, which are never converted.
    text_format: str | None = None  # None for ISO 8601.

    def build_values(self, seconds: np.ndarray) -> pd.Series:
        """Represent whole seconds since the epoch, or NaN, as the column does."""
        return self.format_times(to_datetimes(np.floor(seconds)))

    def list_timezones(self, configured: str | None) -> list[str | None]:
        """List the time zones in which a model may read the clock, the most likely first."""
        zones = [self.timezone, configured, None] if self.is_instant else [None]
        return list(dict.fromkeys(zones))

    def build_bucket_set(self, part: TimePartName, timezone: str | None) -> BucketSet:
        """Build the feature of one part, without edges. The time itself keeps the column's name."""
        is_epoch = part == "epoch"
        time_part = TimePart(self.name, part, None if is_epoch else timezone, self.text_format)
        name = self.name if is_epoch else f"{self.name}.{part}"
        return BucketSet(name, np.empty(0), time_part=time_part)


def detect_timestamps(column: pd.Series) -> TimestampColumn | None:
    """Return None unless every value of the column is a timestamp, a date or null."""
    values = column.dropna()
    if not len(values) or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    first = values.iloc[0]
    timezone = None
    text_format = None
    is_instant = False
    format_times: Callable[[pd.Series], pd.Series]
    if column.dtype.kind == "M":
        timezone = to_arrow(values[:1]).type.tz
        is_instant = timezone is not None
        format_times = partial(_format_as_dtype, column.dtype, is_instant)
    elif isinstance(first, date):
        format_times = _format_as_dates
    elif isinstance(first, str) and (pattern := _infer_text_format(values)):
        text_format = None if pattern.startswith("%Y-%m-%d") else pattern
        is_instant = "%z" in pattern.lower()
        format_times = partial(_format_as_text, pattern)
    elif column.dtype.kind in "iuf" and values.between(*_COMPACT_DATE_RANGE).all():
        format_times = _format_as_compact_dates
    elif column.dtype.kind in "iuf" and (scale := infer_epoch_scale(values.to_numpy())):
        is_instant = True
        format_times = partial(_format_as_numbers, scale)
    else:
        return None
    with suppress(InputError, pa.ArrowInvalid):
        seconds = to_epoch_seconds(parse_formatted_times(to_arrow(column), text_format))
        if np.isfinite(seconds).sum() == len(values):
            return TimestampColumn(
                str(column.name), seconds, format_times, timezone, is_instant, text_format
            )
    return None


def infer_epoch_scale(values: np.ndarray) -> int | None:
    """Return the ticks per second of numbers that are all recent epoch times, or else None."""
    for scale in TICKS_PER_SECOND.values():
        if _EPOCH_RANGE[0] <= values.min() / scale and values.max() / scale <= _EPOCH_RANGE[1]:
            return scale
    return None


def bind_epoch_features(model: Model, head: pa.Table) -> tuple[Model, dict[str, int]]:
    """Read timestamps for the features that were trained on epoch numbers, as their edges show.

    :return: The model, and the ticks per second in which each such feature was trained.
    """
    scales = {}
    bucket_sets = model.columns.bucket_sets.copy()
    stored_names = match_names(model.columns.used_names, head.column_names)
    for index, bucket_set in enumerate(bucket_sets):
        edges = bucket_set.edges[np.abs(bucket_set.edges) > 1]  # LightGBM also splits at 0.
        scale = infer_epoch_scale(edges) if len(edges) else None
        if scale is None or bucket_set.name not in stored_names:
            continue
        column = head[stored_names[bucket_set.name]].to_pandas().rename(bucket_set.name)
        if column.dtype.kind not in "iuf" and (timestamps := detect_timestamps(column)):
            epoch_set = timestamps.build_bucket_set("epoch", None)
            bucket_sets[index] = replace(epoch_set, edges=bucket_set.edges / scale)
            scales[bucket_set.name] = scale
    return replace(model, columns=replace(model.columns, bucket_sets=bucket_sets)), scales


def parse_timestamps(
    column: pd.Series, timestamps: TimestampColumn, timezone: str | None
) -> pd.Series:
    """Convert text, dates or numbers to the datetime type that a model requires.

    :param timezone: The `timezone` setting. A file's UTC offsets do not name the training zone.
    """
    times = to_datetimes(timestamps.seconds).set_axis(column.index)
    if timestamps.is_instant and timezone:
        return times.dt.tz_convert(timezone)
    if not timestamps.is_instant:
        return times.dt.tz_localize(None)
    if column.astype(str).str.contains(_OFFSET_PATTERN).any():
        raise InputError(
            f"The model takes {column.name!r} as timestamps, and the reference has them as text "
            "with UTC offsets. Pass timezone with the zone in which the model receives them, such "
            'as timezone="Europe/Paris" or "UTC".',
            code="timezone_required",
        )
    return times


def to_datetimes(seconds: np.ndarray) -> pd.Series:
    return pd.Series(np.rint(seconds * 1e6).astype("datetime64[us]")).dt.tz_localize("UTC")


def _infer_text_format(texts: pd.Series) -> str | None:
    """Return the only format that parses all texts, or None if the day's position is open."""
    with suppress_warnings():
        guesses = [guess_datetime_format(texts.iloc[0], dayfirst) for dayfirst in (False, True)]
    if guesses[0] and guesses[0].startswith("%Y"):  # After a year, the month always comes first.
        return guesses[0] if "%d" in guesses[0] else None
    patterns = [
        pattern
        for pattern in set(filter(None, guesses))
        if "%z" not in pattern.lower()
        and pd.to_datetime(texts, format=pattern, errors="coerce").notna().all()
    ]
    return patterns[0] if len(patterns) == 1 and "%d" in patterns[0] else None


def _format_as_dtype(dtype: object, has_timezone: bool, times: pd.Series) -> pd.Series:
    return (times if has_timezone else times.dt.tz_localize(None)).astype(dtype)


def _format_as_dates(times: pd.Series) -> pd.Series:
    return times.dt.date.astype(object).where(times.notna(), None)


def _format_as_text(pattern: str, times: pd.Series) -> pd.Series:
    return times.dt.strftime(pattern).astype(object)


def _format_as_compact_dates(times: pd.Series) -> pd.Series:
    return 10_000 * times.dt.year + 100 * times.dt.month + times.dt.day


def _format_as_numbers(scale: int, times: pd.Series) -> pd.Series:
    return (times - pd.Timestamp(0, tz="UTC")) // pd.Timedelta(seconds=1) * scale
