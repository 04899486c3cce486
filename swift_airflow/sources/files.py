"""Stream file slices as chunks of the requested columns, with prefetching and resumable reads."""

import itertools
import logging
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import replace

import msgspec
import numpy as np
import pyarrow as pa

from swift_airflow.concurrency import get_thread_count, prefetch_items, split_range, thread_imap
from swift_airflow.core.periods import Frequency
from swift_airflow.core.rows import ROW_INDEX_BITS
from swift_airflow.exceptions import FileChangedError, InputError, StorageError
from swift_airflow.parsing.dates import infer_path_periods
from swift_airflow.parsing.names import match_names, normalize_name
from swift_airflow.sources.auxiliary_files import SKIP_REASON_MARKER
from swift_airflow.sources.base import (
    HEAD_ROW_COUNT,
    PERIOD_COLUMN,
    FileChunk,
    RawChunk,
    ReadRequest,
    build_constant_array,
    build_missing_columns_error,
    translate_read_errors,
)
from swift_airflow.sources.formats.columnar import compute_row_group_offsets
from swift_airflow.sources.formats.detection import read_file, read_parquet_footer
from swift_airflow.sources.formats.jsonlines import OmittedKeyTracker
from swift_airflow.sources.lakes.reader import (
    TableReader,
    find_skipped_row_groups,
    get_table_filesystem,
)
from swift_airflow.sources.listing import list_data_files
from swift_airflow.sources.slices import FileSlice, restore_table_columns
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import (
    SMALL_FILE_BYTES,
    get_parent_directory,
    is_remote,
    parse_hive_partitions,
)

_MEDIUM_FILE_BYTES = 64 << 20
_MEDIUM_FILE_PREFETCH_COUNT = 3  # With the current file, as much memory as one large file may use.
_MAX_REPORTED_FILES = 100  # Per skip reason. Further files are only counted.
_MAX_REPORTED_MARKERS = 5  # Hadoop writes a checksum file for every part.

log = logging.getLogger(__name__)

type ProgressCallback = Callable[[int], None]  # Receives the row count of each chunk.


class FileSource:
    """The rows of a data path, or of one shard of it.

    :param slices: From the listing of a data path, or from a shard plan.
    """

    def __init__(
        self,
        filesystem: FileSystem,
        slices: list[FileSlice],
        progress_callback: ProgressCallback | None = None,
    ) -> None:
        self._filesystem = filesystem
        self._table_reader = TableReader(filesystem)
        self._progress_callback = progress_callback
        self._sharded_data_path = slices[0].data_path if slices else None
        self._skipped_slices = [file_slice for file_slice in slices if file_slice.skip_reason]
        # By (file_index, first_row), so that a second pass does not count the rows again.
        self._skipped_row_counts: dict[tuple[int, int], int] = {}
        self._paths_by_note: dict[str, set[str]] = defaultdict(set)
        self.slices = [
            file_slice
            for file_slice in restore_table_columns(slices)
            if file_slice.entry.size and not file_slice.skip_reason
        ]
        self.period_by_path: dict[
            str, str
        ] = {}  # By `FileSlice.name`; see `resolve_period_column`.

    @property
    def fingerprint(self) -> str:
        """A digest of the files that are read. Skipped files do not affect it."""
        return compute_digest(msgspec.json.encode(list(map(_build_fingerprint_key, self.slices))))

    @property
    def notes(self) -> list[str]:
        """Notes for the user on the rows and files skipped so far, and on inferred encodings."""
        notes = []
        if row_count := sum(self._skipped_row_counts.values()):
            notes.append(f"Rows that are empty in every column were skipped: {row_count:,}.")
        for note, paths in sorted(self._paths_by_note.items()):
            suffix = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            notes.append(f"{min(paths)}{suffix}: {note}")
        return notes + _format_skip_notes(self._skipped_slices)

    def resolve_period_column(
        self, period_column: str | None, frequency: Frequency | None = None
    ) -> str | None:
        """Return `period_column` if it is set, or the column that the path implies.

        That is a table's column by which it selects several periods, or PERIOD_COLUMN if the
        files' paths have periods.
        """
        if period_column:
            return period_column
        table_metadata = self.slices[0].table_metadata if self.slices else None
        if table_metadata and table_metadata.period_column:
            return table_metadata.period_column
        partition_paths = [file_slice.partition_path for file_slice in self.slices]
        labels = infer_path_periods(partition_paths, frequency) or []
        names = [file_slice.name for file_slice in self.slices]
        self.period_by_path = dict(zip(names, labels, strict=False))
        return PERIOD_COLUMN if labels else None

    def read_head(self, names: list[str]) -> pa.Table:
        """Read the first rows with all columns. The expected `names` help to detect a header."""
        request = ReadRequest([], names, all_columns=True)
        for file_slice in self.slices:
            tables = []
            for chunk in self._iter_file_chunks(file_slice, request):
                table, _ = chunk.select_rows()
                tables += [table] if len(table) else []
                # A row filter can leave a few rows of each chunk.
                if sum(map(len, tables)) >= (1 if chunk.row_mask is None else HEAD_ROW_COUNT):
                    break
            if tables:
                is_data = [_is_data_column(name) for name in tables[0].column_names]
                head = pa.concat_tables(tables)[:HEAD_ROW_COUNT]
                return head.select(np.flatnonzero(is_data).tolist())
        raise InputError("The data has no rows.", code="no_rows")

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        """Yield all rows in order, under the requested column names."""
        for chunk in prefetch_items(self._iter_all_slices(request)):
            yield chunk
            if self._progress_callback:
                self._progress_callback(len(chunk.positions))

    def _iter_all_slices(self, request: ReadRequest) -> Iterator[RawChunk]:
        tracker = OmittedKeyTracker(request.columns)

        def start_slice(file_slice: FileSlice) -> Iterator[RawChunk]:
            chunks = self._iter_raw_chunks(file_slice, request, tracker)
            return _preload_first_chunk(chunks, request.chunk_size)

        for prefetch_count, slices in itertools.groupby(self.slices, key=_get_prefetch_count):
            if prefetch_count:
                started_slices = thread_imap(start_slice, slices, prefetch_count)
            else:
                started_slices = map(start_slice, slices)
            yield from itertools.chain.from_iterable(started_slices)
        if self._sharded_data_path and tracker.find_error():
            self._scan_other_shards(self._sharded_data_path, request, tracker)
        if error := tracker.find_error():
            raise error

    def _scan_other_shards(
        self, data_path: str, request: ReadRequest, tracker: OmittedKeyTracker
    ) -> None:
        """Read the rest of the partition, only until it shows the keys that this shard omits."""
        shard_paths = {file_slice.entry.path for file_slice in self.slices}
        listing = list_data_files(self._filesystem, data_path)
        for file_slice in FileSource(self._filesystem, listing.to_slices()).slices:
            path = file_slice.entry.path
            if path in shard_paths:
                continue
            for chunk in self._read_slice(file_slice, request):
                matched_names = match_names(request.columns, chunk.column_names)
                missing = set(request.columns) - set(matched_names)
                tracker.add(path, missing, set(chunk.column_names), in_shard=False)
                if not tracker.find_error():
                    return

    def _iter_raw_chunks(
        self, file_slice: FileSlice, request: ReadRequest, tracker: OmittedKeyTracker
    ) -> Iterator[RawChunk]:
        path = file_slice.name
        columns = request.columns
        partition = {} if file_slice.table_metadata else parse_hive_partitions(path)
        partition[PERIOD_COLUMN] = self.period_by_path.get(path)
        partition_keys = match_names(columns, list(partition))
        constants = {name: partition[key] for name, key in partition_keys.items()}
        missing = [name for name in columns if name not in constants]
        file_columns: set[str] = set()
        has_rows = False
        for chunk in self._iter_file_chunks(file_slice, request):
            with translate_read_errors(path):
                table, matched_names = _select_columns(chunk, columns, constants)
            if not len(chunk.table):
                # An error page that was saved as a part file looks like a header without rows.
                has_header = any(map(_is_data_column, chunk.column_names))
                if missing and has_header and not matched_names and not has_rows:
                    raise build_missing_columns_error(path, missing, chunk.column_names)
                continue
            has_rows = True
            file_columns.update(chunk.column_names)
            missing = [name for name in missing if name not in matched_names]
            if missing and not chunk.is_sparse:
                raise build_missing_columns_error(path, missing, chunk.column_names)
            table, positions = chunk.select_rows(table)
            positions += file_slice.file_index << ROW_INDEX_BITS
            source_paths = {
                name: chunk.field_paths.get(file_name, (file_name,))
                for name, file_name in matched_names.items()
            }
            for start, stop in split_range(len(positions), request.chunk_size):
                rows = slice(start, stop)
                yield RawChunk(table[rows], positions[rows], path, chunk.decimal_mark, source_paths)
        if has_rows:
            tracker.add(path, set(missing), file_columns)

    def _iter_file_chunks(self, file_slice: FileSlice, request: ReadRequest) -> Iterator[FileChunk]:
        """Yield the chunks of `_read_slice`, and record their notes."""
        for chunk in self._read_slice(file_slice, request):
            if row_count := chunk.skipped_row_count:
                self._skipped_row_counts[file_slice.file_index, chunk.first_row] = row_count
            for note in chunk.notes:
                self._paths_by_note[note].add(file_slice.entry.path)
            yield chunk

    def _read_slice(self, file_slice: FileSlice, request: ReadRequest) -> Iterator[FileChunk]:
        """Yield the slice's rows. If S3 fails partway, reopen the file and resume at the next row.

        The storage layer has already retried the request, so an attempt without a new row is final.
        """
        next_row = file_slice.first_row
        while True:
            request = replace(request, first_row=next_row, stop_row=file_slice.stop_row)
            try:
                for chunk in self._read_slice_once(file_slice, request):
                    overlap = next_row - chunk.first_row
                    if overlap > 0:
                        row_mask = None if chunk.row_mask is None else chunk.row_mask[overlap:]
                        table = chunk.table[overlap:]
                        chunk = replace(chunk, table=table, first_row=next_row, row_mask=row_mask)
                    if len(chunk.table):
                        next_row = chunk.first_row + len(chunk.table)
                    yield chunk
                return
            except FileChangedError:
                raise
            except StorageError as error:
                if next_row == request.first_row or not is_remote(file_slice.entry.path):
                    raise
                log.warning("Resuming the read at row %s. %s", next_row, error)

    def _read_slice_once(self, file_slice: FileSlice, request: ReadRequest) -> Iterator[FileChunk]:
        entry = file_slice.entry
        path = entry.path
        is_small = entry.size <= SMALL_FILE_BYTES
        # S3 checks the version on each request. A local file is checked on each chunk: otherwise
        # new bytes could be rejected as invalid input before closing it reveals the change.
        check_version = entry.version and not is_small and not is_remote(path)
        with _open_file(self._filesystem, file_slice, preload=is_small) as file:
            if metadata := file_slice.table_metadata:
                chunks = self._table_reader.read_file(file, path, metadata, request)
            else:
                chunks = read_file(file, path, request)
            for chunk in chunks:
                if check_version and self._filesystem.get_backend(path).stat_file(path) != entry:
                    raise FileChangedError(f"{path} changed while it was being read.")
                yield chunk


def split_by_row_group(filesystem: FileSystem, file_slice: FileSlice) -> list[FileSlice]:
    """Split a whole Parquet file into the row groups to read. Any other format stays one slice."""
    with _open_file(filesystem, file_slice, preload=False) as file:
        footer = read_parquet_footer(file)
    if footer is None:
        return [file_slice]
    metadata = file_slice.table_metadata
    skipped = find_skipped_row_groups(footer, metadata) if metadata else frozenset()
    row_groups = [
        replace(file_slice, first_row=start, stop_row=stop)
        for index, (start, stop) in enumerate(itertools.pairwise(compute_row_group_offsets(footer)))
        if start < stop and index not in skipped
    ]
    return row_groups or [file_slice]


@contextmanager
def _open_file(
    filesystem: FileSystem, file_slice: FileSlice, preload: bool
) -> Iterator[pa.NativeFile]:
    entry = file_slice.entry
    backend = get_table_filesystem(filesystem, file_slice.table_metadata).get_backend(entry.path)
    # Leaving the backend's context detects a local file that was overwritten during the read.
    with translate_read_errors(entry.path), backend.open(entry) as file:
        if not preload:
            yield file
            return
        content = file.read_buffer()
    with translate_read_errors(entry.path):
        yield pa.BufferReader(content)


def _get_prefetch_count(file_slice: FileSlice) -> int:
    """Return how many files of this size to start on other threads, within the memory budget."""
    entry = file_slice.entry
    is_small = entry.size <= SMALL_FILE_BYTES
    if not is_remote(entry.path):
        return get_thread_count() if is_small else 0
    if is_small:
        return max(MAX_CONCURRENT_REQUESTS, get_thread_count())
    # Formats other than Parquet may decode a whole stripe or batch at a time.
    is_medium = entry.size <= _MEDIUM_FILE_BYTES and entry.path.endswith(".parquet")
    return _MEDIUM_FILE_PREFETCH_COUNT if is_medium else 0


def _preload_first_chunk(chunks: Iterator[RawChunk], chunk_size: int) -> Iterator[RawChunk]:
    """Read the first chunk now, and return an iterator that does not retain yielded chunks."""
    buffer = deque(itertools.islice(chunks, 1))
    if buffer and len(buffer[0].positions) < chunk_size:
        buffer.extend(itertools.islice(chunks, 1))  # This closes the file if it had one chunk.
    return itertools.chain((buffer.popleft() for _ in range(len(buffer))), chunks)


def _is_data_column(name: str) -> bool:
    """Return False for an index column that pandas wrote."""
    return bool(name) and not name.startswith("__index_level_")


def _build_fingerprint_key(file_slice: FileSlice) -> tuple[object, ...]:
    entry = file_slice.entry
    key = (file_slice.name, entry.size, entry.version, file_slice.first_row, file_slice.stop_row)
    if not (metadata := file_slice.table_metadata):
        return key
    # Renaming a column changes what is read from the same files. Adding one does not.
    renamed = [column.name for column in metadata.columns if column.name != column.physical_name]
    delete_files = [*metadata.delete_files, *(item.file for item in metadata.equality_deletes)]
    deletes: list[object] = [file.path for file in delete_files]
    deletes += filter(None, [metadata.deletion_vector])
    return (*key, deletes, renamed)


def _format_skip_notes(slices: list[FileSlice]) -> list[str]:
    paths_by_reason = defaultdict(list)
    for file_slice in slices:
        paths_by_reason[file_slice.skip_reason].append(file_slice.entry.path)
    notes = []
    for reason, paths in paths_by_reason.items():
        directory = get_parent_directory(os.path.commonprefix(paths))
        max_count = _MAX_REPORTED_MARKERS if reason == SKIP_REASON_MARKER else _MAX_REPORTED_FILES
        names = ", ".join(path.removeprefix(f"{directory}/") for path in paths[:max_count])
        suffix = f" and {len(paths) - max_count:,} more" if len(paths) > max_count else ""
        notes.append(f"Skipped in {directory}, as {reason}: {names}{suffix}.")
    return notes


def _select_columns(
    chunk: FileChunk, columns: list[str], constants: dict[str, str | None]
) -> tuple[pa.Table, dict[str, str]]:
    """Return the chunk under the requested names, and the file's name for those that it has."""
    table = chunk.table
    if not columns:
        return table.select([]), {}
    if table.column_names == columns:
        return table, {name: name for name in columns}
    file_names = match_names(columns, chunk.column_names)
    if not len(table):
        return table, file_names
    if chunk.is_sparse:
        matched_names = {normalize_name(name): name for name in file_names.values()}
        for name in set(chunk.column_names) - set(file_names.values()):
            if duplicate := matched_names.get(normalize_name(name)):
                message = f"its rows have both {name!r} and {duplicate!r}"
                raise InputError(message, code="ambiguous_column")
    arrays = [
        table[file_names[name]]
        if name in file_names
        else build_constant_array(constants.get(name), len(table))
        for name in columns
    ]
    return pa.Table.from_arrays(arrays, columns), file_names
