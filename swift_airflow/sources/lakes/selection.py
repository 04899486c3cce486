"""Select a table's files and rows by the part of a data path below the table's root."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal, Protocol
from urllib.parse import unquote

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.dates import parse_iso_date
from swift_airflow.parsing.names import format_name_suggestion, match_names
from swift_airflow.sources.lakes import filters
from swift_airflow.sources.lakes.discovery import ICEBERG, LakeTable
from swift_airflow.sources.slices import (
    PartitionValue,
    RowFilter,
    TableColumn,
    TableFileMetadata,
    format_partition_directories,
)
from swift_airflow.storage import paths

_YEAR = re.compile(r"\d{4}-")


@dataclass(frozen=True)
class PartitionKey:
    """A partition field, such as day(ts) under the name ts_day."""

    name: str  # As used in a data path.
    source: TableColumn
    transform: Literal["identity", "time", "other"] = "identity"


@dataclass(frozen=True)
class LiveFile:
    """A data file of a snapshot."""

    entry: paths.FileEntry
    metadata: TableFileMetadata
    write_order: int  # Sorts the files of a partition from oldest to newest.


class Snapshot(Protocol):
    """One version of a table."""

    table: LakeTable
    directory: str  # Where a path's file names and globs start.
    columns: tuple[TableColumn, ...]
    keys: list[PartitionKey]

    def plan_files(self, selection: Selection) -> list[LiveFile]:
        """List the files that the library cannot exclude by the selection's `predicates`."""


class Selection:
    """Match key=value components against partition values or rows, and others against paths.

    So `table/dt=2027-01-01` works whatever the table's directories and partitions are.

    :param path_parts: The components of the data path below the table's root, with any wildcards.
    :param timezone: That of the periods in the path. None is UTC.
    """

    def __init__(self, snapshot: Snapshot, path_parts: list[str], timezone: str | None) -> None:
        self._snapshot = snapshot
        self._relative_path = "/".join(path_parts)
        if snapshot.table.format == ICEBERG and path_parts[:1] == ["data"]:
            path_parts = path_parts[1:]
        parts = [part for part in path_parts if part not in ("*", "**")]
        self._name_pattern = parts.pop() if parts and "=" not in parts[-1] else "*"
        self._matches_by_path = any("=" not in part for part in parts)
        self._filters: list[tuple[PartitionKey, RowFilter]] = []
        for part in [] if self._matches_by_path else parts:
            name, _, pattern = part.partition("=")
            key = self._resolve_key(unquote(name))
            # Iceberg's time transforms are in UTC.
            zone = timezone if key.transform == "identity" else None
            row_filter = RowFilter(key.source, pattern, zone)
            self._filters.append((key, row_filter))
            # A partition's value can also be matched as text, such as an exact timestamp.
            if pattern != "*" and (key not in snapshot.keys or filters.list_periods(row_filter)):
                filters.validate_filter(row_filter)
        self._matches_value = cache(filters.matches_partition_value)

    @property
    def predicates(self) -> list[tuple[TableColumn, list[filters.ValueRange]]]:
        """For some columns, ranges that contain the values of all selected rows."""
        return [
            (row_filter.column, ranges)
            for key, row_filter in self._filters
            if key.transform != "other" and (ranges := filters.list_value_ranges(row_filter))
        ]

    def matches_file(self, path: str, partition: dict[str, PartitionValue]) -> bool:
        """Return whether the data path matches a file's path and the partition values it has."""
        for key, row_filter in self._filters:
            if key.name in partition and not self._matches_value(row_filter, partition[key.name]):
                return False
        if not self._matches_by_path:
            if self._name_pattern == "*":
                return True
            names = [paths.get_basename(path), *format_partition_directories(partition)]
            if any(fnmatchcase(name, self._name_pattern) for name in names):
                return True
        file_path = path.removeprefix(f"{self._snapshot.directory}/")
        pattern = self._relative_path
        return paths.is_within(file_path, pattern) or paths.matches_glob(pattern, file_path)

    def list_row_filters(self, partition: dict[str, PartitionValue]) -> tuple[RowFilter, ...]:
        """List the filters that a file's partition values do not decide."""
        row_filters = []
        for key, row_filter in self._filters:
            if key.name in partition or row_filter.pattern == "*":
                continue
            if key.transform == "other":
                raise InputError(
                    f"Some files of {self._snapshot.table} predate its partition key {key.name!r}. "
                    f"Select by the column {key.source.name!r} instead.",
                    code="invalid_table_filter",
                )
            filters.validate_filter(row_filter)
            row_filters.append(row_filter)
        return tuple(row_filters)

    def find_period_column(self, files: list[LiveFile]) -> str | None:
        """Return the column that has the rows' periods, if the partition values do not."""
        partitions = [file.metadata.partition for file in files]
        has_several_partitions = any(partition != partitions[0] for partition in partitions)
        for key, row_filter in self._filters:
            periods = filters.list_periods(row_filter)
            is_time = key.source.type in filters.TEMPORAL_TYPES or _YEAR.match(row_filter.pattern)
            is_one_day = len(periods) == 1 and periods[0].frequency in ("hourly", "daily")
            is_partitioned = all(key.name in partition for partition in partitions)
            # One day can span partitions, such as two UTC days, which are then not its periods.
            if is_time and not is_partitioned and (not is_one_day or has_several_partitions):
                return key.source.name
        # Files that predate a partition key have no value of it.
        for key in self._snapshot.keys:
            values = [str(partition[key.name]) for partition in partitions if key.name in partition]
            is_date = key.transform == "time" or any(parse_iso_date(value) for value in values[:1])
            if is_date and len(values) < len(partitions) and not self._filters:
                return key.source.name
        return None

    def _resolve_key(self, name: str) -> PartitionKey:
        snapshot = self._snapshot
        keys = {column.name: PartitionKey(column.name, column) for column in snapshot.columns}
        keys |= {key.name: key for key in snapshot.keys}
        if matched_names := match_names([name], list(keys)):
            return keys[matched_names[name]]
        names = ", ".join(key.name for key in snapshot.keys)
        raise InputError(
            f"The path filters by {name!r}, but {snapshot.table} has no such column or partition "
            f"key.{format_name_suggestion(name, keys)}"
            + (f" It is partitioned by {names}." if names else ""),
            code="unknown_partition_key",
        )
