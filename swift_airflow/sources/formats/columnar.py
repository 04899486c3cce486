"""Read the requested columns of Parquet, Arrow IPC and ORC files in bounded memory.

Arrow reads an IPC batch only as a whole. So files with large batches are memory-mapped, and the
pages of each chunk are released after it is consumed.
"""

import itertools
import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from swift_airflow.concurrency import split_range
from swift_airflow.exceptions import InputError
from swift_airflow.sources.base import FileChunk, ReadRequest
from swift_airflow.sources.slices import ICEBERG_PATH_ADVICE
from swift_airflow.sources.structs import (
    filter_nested_fields,
    find_fields,
    flatten_fields,
    iter_field_paths,
)
from swift_airflow.storage.local import VersionedFile
from swift_airflow.storage.range_reader import prefetch_row_groups

_LARGE_BATCH_BYTES = 16 << 20  # The stored size, after any compression.
_COPY_BUFFER_BYTES = 8 << 20
_IPC_HEADER_BYTES = 128  # In the IPC file format, magic and padding precede the first message.
_IPC_MESSAGE_MARKER = b"\xff\xff\xff\xff"
# A compressed IPC buffer is an 8-byte length, followed by an LZ4 or zstd frame.
_COMPRESSED_FRAME_MAGICS = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")

# Each column of a Parquet row group is streamed through its own buffer.
_SMALL_BUFFER_BYTES = 1 << 16
_LARGE_BUFFER_BYTES = 1 << 20
_MAX_LARGE_BUFFER_COUNT = 96
# Dictionary indices take fewer bytes per row than this. A larger column has mostly distinct
# values, such as ids, and its dictionary would grow with the row group.
_MAX_DICTIONARY_INDEX_BYTES = 3


class _Projection:
    """The columns and struct fields of one schema that a request selects."""

    def __init__(self, schema: pa.Schema, request: ReadRequest) -> None:
        self.field_paths = find_fields(request.columns, iter_field_paths(schema))
        self._nested_fields = filter_nested_fields(self.field_paths)
        self._all_names = schema.names + list(self._nested_fields)
        top_level_paths = [(name,) for name in schema.names]
        paths = top_level_paths if request.all_columns else self.field_paths.values()
        self.dotted_paths = [".".join(path) for path in paths]
        self.column_names = list(dict.fromkeys(path[0] for path in paths))

    def build_chunk(self, batch: pa.Table | pa.RecordBatch, first_row: int) -> FileChunk:
        table = pa.Table.from_batches([batch]) if isinstance(batch, pa.RecordBatch) else batch
        table = flatten_fields(table, self._nested_fields)
        return FileChunk(table, self._all_names, first_row, field_paths=self._nested_fields)


def read_parquet(file: pa.NativeFile, request: ReadRequest, is_remote: bool) -> Iterator[FileChunk]:
    """Yield the rows of the row groups that overlap the request's row range.

    :param is_remote: Whether each read costs a network round trip.
    """
    open_reader = partial(
        pq.ParquetFile,
        file,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # In nanoseconds, Spark's 9999-12-31 overflows.
    )
    parquet = open_reader()
    metadata = parquet.metadata
    # pyarrow copies the key to a file that it exports, but then adds its own.
    keys = (metadata.metadata or {}).keys()
    if b"iceberg.schema" in keys and b"ARROW:schema" not in keys and not request.is_table_file:
        raise InputError(
            "it is a data file of an Iceberg table, whose directory also holds replaced and "
            f"uncommitted rows. {ICEBERG_PATH_ADVICE.removesuffix('.')}",
            code="table_data_file",
        )
    projection = _Projection(parquet.schema_arrow, request)
    columns = projection.dotted_paths
    is_in_memory = isinstance(file, pa.BufferReader)
    if is_in_memory and metadata.num_rows <= request.chunk_size and not request.stop_row:
        yield projection.build_chunk(parquet.read(columns, use_threads=False), 0)
        return
    offsets = compute_row_group_offsets(metadata)
    group_indices: Iterable[int] = [
        index
        for index, (start, stop) in enumerate(itertools.pairwise(offsets))
        if stop > request.first_row
        and not (request.stop_row and start >= request.stop_row)
        and index not in request.skipped_row_groups
    ]
    text_leaves = []
    if not request.all_columns:  # A request for all columns reads only the first rows.
        group_indices = prefetch_row_groups(file, metadata, list(group_indices), columns)
        text_leaves = _find_leaf_indices(metadata, projection, request.text_columns)
    has_large_buffers = is_remote and len(columns) <= _MAX_LARGE_BUFFER_COUNT
    for index in group_indices:
        group = metadata.row_group(index)
        start, stop = offsets[index : index + 2]
        reader = open_reader(
            metadata=metadata,
            # Categories stay dictionary-encoded, so each distinct value is looked up once.
            read_dictionary=[leaf for leaf in text_leaves if _is_low_cardinality(group, leaf)],
            buffer_size=_LARGE_BUFFER_BYTES if has_large_buffers else _SMALL_BUFFER_BYTES,
        )
        row_index = start
        for batch in reader.iter_batches(request.chunk_size, [index], columns):
            yield projection.build_chunk(batch, row_index)
            row_index += batch.num_rows
        _validate_row_count(f"row group {index}", row_index - start, stop - start)


def compute_row_group_offsets(metadata: pq.FileMetaData) -> list[int]:
    """Return the index of the first row of each row group, followed by the row count."""
    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    return list(itertools.accumulate(row_counts, initial=0))


def read_arrow(file: pa.NativeFile, request: ReadRequest, is_stream: bool) -> Iterator[FileChunk]:
    """Yield the rows of an Arrow IPC file, or of an IPC stream, which has no footer."""
    schema = _open_ipc(file, is_stream).schema
    projection = _Projection(schema, request)
    selected_names = set(projection.column_names)
    indices = [index for index, name in enumerate(schema.names) if name in selected_names]
    row_index = 0
    for batch, memory_map in _iter_projected_batches(file, is_stream, indices):
        batch.validate()
        for start, stop in split_range(batch.num_rows, request.chunk_size):
            chunk = batch[start:stop]
            chunk.validate(full=True)
            yield projection.build_chunk(chunk, row_index + start)
            if memory_map:
                _release_pages(memory_map)
        row_index += batch.num_rows


def read_orc(file: pa.NativeFile, request: ReadRequest) -> Iterator[FileChunk]:
    """Yield the rows of an ORC file, one stripe at a time."""
    from pyarrow.orc import ORCFile

    orc = ORCFile(file)
    projection = _Projection(orc.schema, request)
    names = projection.column_names
    # The ORC reader interprets a name with a dot as a field path, so all columns are read then.
    columns = names if names and not any("." in name for name in names) else None
    row_count = 0
    for index in range(orc.nstripes):
        stripe = orc.read_stripe(index, columns)
        stripe.validate(full=True)
        yield projection.build_chunk(stripe, row_count)
        row_count += stripe.num_rows
    _validate_row_count("the file", row_count, orc.nrows)


def _validate_row_count(description: str, row_count: int, expected_count: int) -> None:
    if row_count != expected_count:
        raise InputError(
            f"{description} has {row_count:,} rows, but the footer declares {expected_count:,}",
            code="corrupt_file",
        )


def _find_leaf_indices(
    metadata: pq.FileMetaData, projection: _Projection, names: list[str]
) -> list[int]:
    """Return the Parquet leaf column indices of the requested `names` that are leaves."""
    leaves = {metadata.schema.column(index).path: index for index in range(metadata.num_columns)}
    paths = (".".join(path) for name, path in projection.field_paths.items() if name in names)
    return [leaves[path] for path in paths if path in leaves]


def _is_low_cardinality(group: pq.RowGroupMetaData, leaf_index: int) -> bool:
    column = group.column(leaf_index)
    return bool(column.total_uncompressed_size < _MAX_DICTIONARY_INDEX_BYTES * column.num_values)


def _open_ipc(
    file: pa.NativeFile, is_stream: bool, column_indices: list[int] | None = None
) -> pa.RecordBatchStreamReader | pa.RecordBatchFileReader:
    """Open a reader at the start of the file. Without `column_indices`, it reads all columns."""
    file.seek(0)
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    return open_reader(file, options=pa.ipc.IpcReadOptions(included_fields=column_indices or []))


def _iter_batches(
    file: pa.NativeFile, is_stream: bool, column_indices: list[int] | None = None
) -> Iterator[pa.RecordBatch]:
    reader = _open_ipc(file, is_stream, column_indices)
    return iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _iter_projected_batches(
    file: pa.NativeFile, is_stream: bool, column_indices: list[int]
) -> Iterator[tuple[pa.RecordBatch, mmap.mmap | None]]:
    """Yield the selected columns of each batch, with the memory map that backs them, if any."""
    if not column_indices or not _has_large_batches(file, is_stream):
        for batch in _iter_batches(file, is_stream, column_indices):
            yield batch if column_indices else batch.select([]), None
        return
    memory_map = _map_file(file)
    content = pa.py_buffer(memory_map)
    body = _read_first_batch_body(content, is_stream)
    if body.size > _LARGE_BATCH_BYTES and body[8:12].to_pybytes() in _COMPRESSED_FRAME_MAGICS:
        yield from _iter_decompressed_batches(memory_map, is_stream, column_indices)
        return
    # Arrow copies a subset of the columns, but reads all of them without a copy.
    for batch in _iter_batches(pa.BufferReader(content), is_stream):
        yield batch.select(column_indices), memory_map


def _has_large_batches(file: pa.NativeFile, is_stream: bool) -> bool:
    if file.size() <= _LARGE_BATCH_BYTES:
        return False
    if is_stream:  # A stream does not declare its batch count.
        file.seek(0)
        return not _read_first_batch_body(file.read_buffer(_LARGE_BATCH_BYTES), is_stream).size
    batch_count = _open_ipc(file, is_stream).num_record_batches
    return bool(file.size() > _LARGE_BATCH_BYTES * max(batch_count, 1))


def _read_first_batch_body(content: pa.Buffer, is_stream: bool) -> pa.Buffer:
    """Return the stored bytes of the first batch; empty unless `content` has all of them."""
    offset = 0 if is_stream else content[:_IPC_HEADER_BYTES].to_pybytes().find(_IPC_MESSAGE_MARKER)
    # Some writers of the file format leave the start of its embedded stream incomplete.
    with suppress(pa.ArrowException, OSError):
        for message in pa.MessageReader.open_stream(content[max(offset, 0) :]):
            if message.type == "record batch":
                return message.body
    return pa.py_buffer(b"")


def _iter_decompressed_batches(
    memory_map: mmap.mmap, is_stream: bool, column_indices: list[int]
) -> Iterator[tuple[pa.RecordBatch, mmap.mmap]]:
    """Decompress each batch to a temporary file, one column at a time, and memory-map that."""
    content = pa.py_buffer(memory_map)
    columns = [_iter_batches(pa.BufferReader(content), is_stream, [i]) for i in column_indices]
    while True:
        with tempfile.TemporaryFile() as spill_file:
            offsets = []
            for batches in columns:
                offsets.append(spill_file.tell())
                if not _write_next_batch(batches, spill_file):
                    return
                _release_pages(memory_map)
            spill_file.flush()
            spill_map = mmap.mmap(spill_file.fileno(), 0, access=mmap.ACCESS_READ)
        readers = [pa.ipc.open_stream(pa.py_buffer(spill_map)[offset:]) for offset in offsets]
        schema = pa.schema([reader.schema[0] for reader in readers])
        arrays = [reader.read_next_batch()[0] for reader in readers]
        yield pa.RecordBatch.from_arrays(arrays, schema=schema), spill_map


def _write_next_batch(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> bool:
    """Write the next batch as an IPC stream. Return False if there is none."""
    batch = next(batches, None)
    if batch is None:
        return False
    batch.validate()
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return True


def _map_file(file: pa.NativeFile) -> mmap.mmap:
    """Memory-map a local file, or a temporary copy of a remote one."""
    if isinstance(file, VersionedFile):
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with tempfile.TemporaryFile() as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy, _COPY_BUFFER_BYTES)
        copy.flush()
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


def _release_pages(memory_map: mmap.mmap) -> None:
    """Remove the map's pages from the resident set. They are reloaded on the next access."""
    memory_map.madvise(mmap.MADV_DONTNEED)
