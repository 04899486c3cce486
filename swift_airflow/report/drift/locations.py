"""Name the files, runs of rows, spans of time and values in which the affected rows concentrate."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.diagnosis.concentration import (
    Concentration,
    find_concentration,
    find_key_concentration,
)
from swift_airflow.core.diagnosis.selection import Condition
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.redaction import MIN_SHARED_ROWS
from swift_airflow.core.rows import ROW_INDEX_BITS
from swift_airflow.core.trees.buckets import Columns
from swift_airflow.parsing.arrays import ArrowColumn, decode_column, is_text_type
from swift_airflow.results.formatting import format_percent, format_value

_TIME_NAME = re.compile(r"hour|minute|time|(^|_)(ts|hr)($|_)", re.IGNORECASE)
_MAX_LOCATION_COLUMNS = 16
_MIN_GROUP_ROWS = 10  # On average. A column with more distinct values is an id or free text.


class Location(NamedTuple):
    name: str
    concentration: Concentration
    condition: Condition | None = None  # If it is one segment or category.


class SampleMasks(NamedTuple):
    """The affected rows of a batch's `sample`, and of its `segment_sample`."""

    overall: np.ndarray
    by_segment: np.ndarray


@dataclass(frozen=True, eq=False)
class SampleLocator:
    """Finds concentrations in the columns that a redacted batch has, except the `failing` ones."""

    batch: Batch
    columns: Columns
    failing: frozenset[str]

    def iter_value_locations(self, masks: SampleMasks) -> Iterator[Location]:
        """Yield the concentrations in segments, and in categories."""
        if masks.by_segment.sum() >= MIN_SHARED_ROWS:
            yield from self._iter_segment_locations(masks.by_segment)
        for index, buckets in enumerate(self.columns.used_bucket_sets):
            if buckets.categories is None or buckets.name in self.failing:
                continue
            codes = buckets.find_buckets(self.batch.sample.values[:, index])
            if found := find_concentration(np.bincount(codes), np.bincount(codes, masks.overall)):
                labels = [*buckets.categories, "an unseen category", "null"]
                name = " or ".join(
                    f"{buckets.name} = {labels[code]!s:.60}" for code in found.groups
                )
                condition = Condition(buckets.name, "categories", values=[labels[found.groups[0]]])
                is_one = len(found.groups) == 1 and found.groups[0] < len(buckets.categories)
                yield Location(name, found, condition if is_one else None)

    def iter_time_locations(self, masks: SampleMasks) -> Iterator[Location]:
        """Yield the concentrations in a span of a numeric feature that is named as a time."""
        for index, buckets in enumerate(self.columns.used_bucket_sets):
            values = self.batch.sample.values[:, index]
            is_time = buckets.categories is None and _TIME_NAME.search(buckets.name)
            if not is_time or buckets.name in self.failing or not np.isfinite(values).all():
                continue
            if found := find_key_concentration(values, masks.overall, True):
                bounds = dict.fromkeys(format_value(bound, 4) for bound in found[0])
                yield Location(f"{buckets.name} = {' to '.join(bounds)}", found[1])

    def _iter_segment_locations(self, is_affected: np.ndarray) -> Iterator[Location]:
        segments = self.batch.segments
        indices = self.batch.segment_sample.segments
        sample_sizes = np.maximum(np.bincount(indices, minlength=len(segments)), 1)
        fractions = np.bincount(indices, is_affected, len(segments)) / sample_sizes
        for column in sorted({segment.column for segment in segments} - self.failing):
            is_own = [segment.column == column for segment in segments]
            row_counts = self.batch.segment_counts.row_counts * is_own
            if found := find_concentration(row_counts, row_counts * fractions):
                first, *others = members = [segments[group] for group in found.groups]
                name = " or ".join(dict.fromkeys(segment.name for segment in members))
                condition = Condition(column, "segments", values=[first.value])
                yield Location(name, found, None if others or first.is_pool else condition)


def format_location(location: Location) -> str:
    """Format as in "region = north (95% of the affected rows, 30% of all)"."""
    affected = format_percent(location.concentration.affected_fraction)
    overall = format_percent(location.concentration.row_fraction)
    return f"{location.name} ({affected} of the affected rows, {overall} of all)"


def get_file_names(file_paths: Mapping[int, str]) -> dict[int, str]:
    """Return the paths relative to their common directory."""
    directory = os.path.commonprefix(list(file_paths.values())).rpartition("/")[0]
    return {index: path.removeprefix(f"{directory}/") for index, path in file_paths.items()}


def locate_in_files(
    positions: np.ndarray, is_affected: np.ndarray, file_paths: Mapping[int, str]
) -> list[Location]:
    """Find a few files, consecutive files, or consecutive rows of the only file or frame."""
    file_indices = positions >> ROW_INDEX_BITS
    names = get_file_names(file_paths)
    if not len(positions):
        return []
    if np.ptp(file_indices) == 0:
        found = find_key_concentration(positions % (1 << ROW_INDEX_BITS), is_affected, True)
        return (
            [Location(f"rows {found[0][0] + 1:,} to {found[0][1] + 1:,}", found[1])]
            if found
            else []
        )
    locations = []
    for is_ordered, separator in ((False, " and "), (True, " to ")):
        if names and (found := find_key_concentration(file_indices, is_affected, is_ordered)):
            files = list(dict.fromkeys(names[index] for index in found[0].tolist()))
            noun = "the file" if len(files) == 1 else "the files"
            locations.append(Location(f"{noun} {separator.join(files)}", found[1]))
    return sorted(locations, key=get_contrast, reverse=True)[:1]


def select_location_columns(head: pa.Table) -> list[str]:
    """Select the columns of times, and those with few distinct values, from the first rows."""
    times, groups = [], []
    for name, column in zip(head.column_names, map(decode_column, head.columns), strict=True):
        if _parse_times(column) is not None:
            times.append(name)
        elif is_text_type(column.type) or pa.types.is_boolean(column.type):
            is_grouping = pc.count_distinct(column).as_py() <= len(column) / _MIN_GROUP_ROWS
            groups += [name] * is_grouping
    return times[:_MAX_LOCATION_COLUMNS] + groups[:_MAX_LOCATION_COLUMNS]


def locate_in_columns(table: pa.Table, is_affected: np.ndarray) -> list[Location]:
    """Find the best span of time, and the best few values of one column."""
    spans, groups = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if (times := _parse_times(column)) is not None:
            is_known = ~np.isnat(times)
            if found := find_key_concentration(times[is_known], is_affected[is_known], True):
                start, stop = (str(time).replace("T", " ") for time in found[0])
                zone = " UTC" if getattr(column.type, "tz", None) else ""
                spans.append(Location(f"{name} from {start} to {stop}{zone}", found[1]))
        elif found := find_key_concentration(
            np.array([str(value)[:60] for value in column.to_pylist()]), is_affected
        ):
            groups.append(
                Location(" or ".join(f"{name} = {value}" for value in found[0]), found[1])
            )
    return [max(locations, key=get_contrast) for locations in (groups, spans) if locations]


def get_contrast(location: Location) -> float:
    return location.concentration.contrast


def _parse_times(column: ArrowColumn) -> np.ndarray | None:
    """Return timestamps, dates or ISO text as datetime64 in seconds, or None for other values."""
    is_time = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    if column.null_count == len(column) or not (is_time or is_text_type(column.type)):
        return None
    for timezone in (None, "UTC"):
        with suppress(pa.ArrowException):
            times = column if is_time else column.cast(pa.timestamp("ns", timezone))
            return np.asarray(times).astype("datetime64[s]")
    return None
