"""List the live files of lake tables, importing each library on first use."""

import threading
from collections.abc import Callable
from copy import replace

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import natural_sort_key
from swift_airflow.sources.lakes.discovery import (
    DELTA,
    ICEBERG,
    LakeTable,
    build_unsupported_table_error,
    translate_log_errors,
)
from swift_airflow.sources.lakes.selection import LiveFile, Selection, Snapshot
from swift_airflow.sources.slices import format_partition_directories
from swift_airflow.storage.filesystem import FileSystem

_PACKAGE_AND_EXTRA = {DELTA: ("deltalake", "delta"), ICEBERG: ("pyiceberg", "iceberg")}


class SnapshotCache:
    """Loads each table once, so that all paths that are listed through it share one version."""

    def __init__(self, filesystem: FileSystem) -> None:
        self._filesystem = filesystem
        self._snapshots: dict[LakeTable, Snapshot | None] = {}
        self._lock = threading.Lock()

    def list_live_files(
        self, table: LakeTable, path_parts: list[str], timezone: str | None
    ) -> list[LiveFile]:
        """List the files that can have matching rows, sorted by partition and then by write order.

        :param path_parts: The components of the data path below the table's root.
        """
        with self._lock:
            if table not in self._snapshots:
                self._snapshots[table] = _load_snapshot(self._filesystem, table)
        snapshot = self._snapshots[table]
        if snapshot is None:
            return []
        selection = Selection(snapshot, path_parts, timezone)
        with translate_log_errors(table):
            planned_files = snapshot.plan_files(selection)
        period_column = selection.find_period_column(planned_files)
        files = []
        for file in sorted(planned_files, key=_get_sort_key):
            row_filters = selection.list_row_filters(file.metadata.partition)
            metadata = replace(file.metadata, row_filters=row_filters, period_column=period_column)
            files.append(replace(file, metadata=metadata))
        return files


def _load_snapshot(filesystem: FileSystem, table: LakeTable) -> Snapshot | None:
    """Load the current version, or return None if nothing has been committed."""
    load: Callable[[FileSystem, LakeTable], Snapshot | None]
    try:
        if table.format == DELTA:
            from swift_airflow.sources.lakes.delta import load_delta_snapshot as load
        elif table.format == ICEBERG:
            from swift_airflow.sources.lakes.iceberg import load_iceberg_snapshot as load
        else:
            raise build_unsupported_table_error(table.format, table.root)
    except ImportError as error:
        package, extra = _PACKAGE_AND_EXTRA[table.format]
        message = f"Reading {table} requires {package}: pip install 'swift-airflow[{extra}]'."
        raise InputError(message, code="missing_package") from error
    with translate_log_errors(table):
        return load(filesystem, table)


def _get_sort_key(file: LiveFile) -> tuple[object, ...]:
    partition = "/".join(format_partition_directories(file.metadata.partition))
    return natural_sort_key(partition), file.write_order, file.entry.path
