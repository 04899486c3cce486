"""Read a table's data file under the table's column names, and mark the rows that are selected."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import ArrowColumn, combine_chunks
from swift_airflow.parsing.names import match_names
from swift_airflow.sources.base import (
    FileChunk,
    ReadRequest,
    build_constant_array,
    translate_read_errors,
)
from swift_airflow.sources.formats.columnar import read_parquet
from swift_airflow.sources.lakes import filters
from swift_airflow.sources.lakes.deletes import KeySet, read_deleted_row_indices
from swift_airflow.sources.slices import EqualityDelete, TableColumn, TableFileMetadata
from swift_airflow.sources.structs import filter_nested_fields, find_fields
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import FileEntry, is_remote

_FIELD_ID_KEY = b"PARQUET:field_id"
_TIME_ZONES = {"timestamp": None, "timestamptz": "UTC"}
_KEY_SET_CACHE_SIZE = 2


def get_table_filesystem(filesystem: FileSystem, metadata: TableFileMetadata | None) -> FileSystem:
    """Return the filesystem of a file. A shard asks the catalog, as a plan has no credentials."""
    if not metadata or not metadata.uses_catalog_storage:
        return filesystem
    if metadata.root not in filesystem.table_filesystems:
        from swift_airflow.sources.lakes.iceberg_catalog import load_catalog_table

        _, table_filesystem = load_catalog_table(filesystem, metadata.root)
        filesystem.table_filesystems[metadata.root] = table_filesystem
    return filesystem.table_filesystems[metadata.root]


class TableReader:
    """Reads data files, and caches the equality deletes that they share."""

    def __init__(self, filesystem: FileSystem) -> None:
        self._filesystem = filesystem
        self._read_keys = cache(_read_delete_keys)
        self._get_key_sets = lru_cache(_KEY_SET_CACHE_SIZE)(self._build_key_sets)

    def has_selected_rows(self, entry: FileEntry, metadata: TableFileMetadata) -> bool:
        """Read the filters' columns up to the first live row that matches."""
        backend = get_table_filesystem(self._filesystem, metadata).get_backend(entry.path)
        with translate_read_errors(entry.path), backend.open(entry) as file:
            chunks = self.read_file(file, entry.path, metadata, ReadRequest([]))
            return any(len(chunk.select_rows()[1]) for chunk in chunks)

    def read_file(
        self, file: pa.NativeFile, path: str, metadata: TableFileMetadata, request: ReadRequest
    ) -> Iterator[FileChunk]:
        """Read like `read_parquet`, with partition values and columns that the file predates."""
        filesystem = get_table_filesystem(self._filesystem, metadata)
        deleted_rows = read_deleted_row_indices(filesystem, metadata)
        key_sets = self._get_key_sets(filesystem, metadata.equality_deletes)
        mask_columns = [row_filter.column for row_filter in metadata.row_filters]
        mask_columns += [column for key_columns in key_sets for column in key_columns]
        projection = _TableProjection(metadata, request)
        footer = pq.read_metadata(file)
        physical_names = _resolve_physical_names(footer, [*metadata.columns, *mask_columns])

        def to_physical_names(columns: Iterable[TableColumn]) -> list[str]:
            return [physical_names[column] for column in columns if column in physical_names]

        def get_values(column: TableColumn, table: pa.Table) -> ArrowColumn:
            if column in physical_names:
                return _apply_time_zone(table[physical_names[column]], column)
            value = metadata.partition.get(column.name, column.default)
            return build_constant_array(value, len(table), encoded=not request.all_columns)

        file_request = replace(
            request,
            numeric_columns=to_physical_names(projection.list_columns(projection.sources)),
            text_columns=to_physical_names(
                [*projection.list_columns(request.text_columns), *mask_columns]
            ),
            is_table_file=True,
            skipped_row_groups=find_skipped_row_groups(footer, metadata),
        )
        for chunk in read_parquet(file, file_request, is_remote(path)):
            masks = [
                filters.compute_row_mask(row_filter, get_values(row_filter.column, chunk.table))
                for row_filter in metadata.row_filters
            ]
            for columns, keys in key_sets.items():
                masks.append(
                    ~keys.contains([get_values(column, chunk.table) for column in columns])
                )
            if len(deleted_rows):
                masks.append(_find_live_rows(deleted_rows, chunk.first_row, len(chunk.table)))
            table = chunk.table.select([])  # This preserves the row count.
            arrays = [
                _combine_fields({column: get_values(column, chunk.table) for column in columns})
                for columns in projection.sources.values()
            ]
            yield FileChunk(
                pa.Table.from_arrays(arrays, list(projection.sources)) if arrays else table,
                projection.column_names,
                chunk.first_row,
                field_paths=projection.nested_paths,
                row_mask=np.logical_and.reduce(masks) if masks else None,
            )

    def _build_key_sets(
        self, filesystem: FileSystem, deletes: tuple[EqualityDelete, ...]
    ) -> dict[tuple[TableColumn, ...], KeySet]:
        tables = defaultdict(list)
        for delete in deletes:
            tables[delete.columns].append(self._read_keys(filesystem, delete))
        return {
            columns: KeySet(pa.concat_tables(keys, promote_options="permissive").columns)
            for columns, keys in tables.items()
        }


class _TableProjection:
    """The table's columns behind each requested name: one, or the fields of a struct."""

    def __init__(self, metadata: TableFileMetadata, request: ReadRequest) -> None:
        columns = {name: TableColumn(name, name) for name in metadata.partition}
        columns |= {column.name: column for column in metadata.columns}
        leaves = [tuple(name.split(".")) for name in columns]
        paths = dict.fromkeys(path[: depth + 1] for path in leaves for depth in range(len(path)))
        field_paths = find_fields(request.columns, paths)
        self.nested_paths = filter_nested_fields(field_paths)
        self.sources: dict[str, list[TableColumn]] = {}
        self._output_names = {}
        for name, path in field_paths.items():
            dotted_name = ".".join(path)
            self._output_names[name] = name if name in self.nested_paths else dotted_name
            self.sources[self._output_names[name]] = (
                [columns[dotted_name]]
                if dotted_name in columns
                else [columns[other] for other in columns if other.startswith(f"{dotted_name}.")]
            )
        self.column_names = list(dict.fromkeys([*columns, *self.sources]))
        if request.all_columns:
            # As with Hive partitions, a partition key is a column only if it is requested by name.
            outputs = {column: name for name, source in self.sources.items() for column in source}
            self.sources = {
                outputs.get(column, name): self.sources.get(outputs.get(column, name), [column])
                for name, column in columns.items()
                if column in outputs or name not in metadata.partition
            }

    def list_columns(self, names: Iterable[str]) -> list[TableColumn]:
        outputs = (self._output_names.get(name, name) for name in names)
        return [column for name in outputs for column in self.sources.get(name, [])]


def find_skipped_row_groups(footer: pq.FileMetaData, metadata: TableFileMetadata) -> frozenset[int]:
    """Return the indices of the row groups whose statistics exclude a row filter."""
    if not metadata.row_filters:
        return frozenset()
    physical_names = _resolve_physical_names(footer, metadata.columns)
    leaves = {footer.schema.column(index).path: index for index in range(footer.num_columns)}
    skipped = set()
    for row_filter in metadata.row_filters:
        leaf = leaves.get(physical_names.get(row_filter.column))
        ranges = filters.list_value_ranges(row_filter)
        for index in range(footer.num_row_groups) if ranges and leaf is not None else []:
            statistics = footer.row_group(index).column(leaf).statistics
            if statistics and not filters.may_overlap(ranges, statistics.min, statistics.max):
                skipped.add(index)
    return frozenset(skipped)


def _find_live_rows(deleted_rows: np.ndarray, first_row: int, row_count: int) -> np.ndarray:
    start, stop = np.searchsorted(deleted_rows, [first_row, first_row + row_count])
    is_live = np.ones(row_count, bool)
    is_live[deleted_rows[start:stop] - first_row] = False
    return is_live


def _combine_fields(fields: dict[TableColumn, ArrowColumn]) -> ArrowColumn:
    """Return the only column, or else a struct of the fields, such as a Spark vector."""
    if len(fields) == 1:
        return next(iter(fields.values()))
    names = [column.name.rpartition(".")[2] for column in fields]
    return pa.StructArray.from_arrays(list(map(combine_chunks, fields.values())), names)


def _apply_time_zone(values: ArrowColumn, column: TableColumn) -> ArrowColumn:
    """Follow the table's type: Spark's INT96 timestamps are instants, but do not say so."""
    if pa.types.is_timestamp(values.type) and column.type in _TIME_ZONES:
        return values.cast(pa.timestamp(values.type.unit, _TIME_ZONES[column.type]))
    return values


def _read_delete_keys(filesystem: FileSystem, delete: EqualityDelete) -> pa.Table:
    path = delete.file.path
    with translate_read_errors(path), filesystem.get_backend(path).open(delete.file) as file:
        physical_names = _resolve_physical_names(pq.read_metadata(file), delete.columns)
        if len(physical_names) < len(delete.columns):
            raise InputError("it lacks a column of its equality_ids", code="corrupt_file")
        names = [physical_names[column] for column in delete.columns]
        chunks = read_parquet(file, ReadRequest(names, is_table_file=True), is_remote(path))
        tables = [chunk.table.select(names) for chunk in chunks]
    keys = [str(column.field_id) for column in delete.columns]
    if not tables:
        return pa.table({key: pa.nulls(0) for key in keys})
    return pa.concat_tables(tables).rename_columns(keys)


def _resolve_physical_names(
    footer: pq.FileMetaData, columns: Sequence[TableColumn]
) -> dict[TableColumn, str]:
    """Map the table's columns to the file's names, omitting those that the file lacks."""
    field_ids = dict(_iter_field_ids(footer.schema.to_arrow_schema(), ""))
    names = {field_id: name for name, field_id in field_ids.items() if field_id is not None}
    if names and columns[0].field_id is not None:
        return {column: names[column.field_id] for column in columns if column.field_id in names}
    if columns[0].mapped_names is not None:
        return {
            column: name
            for column in columns
            for name in column.mapped_names or ()
            if name in field_ids
        }
    # Without ids or a name mapping, a file was written either before or after a rename.
    original_names = match_names([column.physical_name for column in columns], list(field_ids))
    unmatched_names = field_ids.keys() - original_names.values()
    return {
        column: original_names.get(column.physical_name, column.name)
        for column in columns
        if column.physical_name in original_names
        or (column.field_id is not None and column.name in unmatched_names)
    }


def _iter_field_ids(fields: Iterable[pa.Field], prefix: str) -> Iterator[tuple[str, int | None]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _iter_field_ids(field.type, f"{prefix}{field.name}.")
        else:
            field_id = (field.metadata or {}).get(_FIELD_ID_KEY)
            yield prefix + field.name, int(field_id) if field_id else None
