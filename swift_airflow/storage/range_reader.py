"""Read a remote object as an Arrow file, with parallel range requests and prefetching."""

import atexit
import itertools
import math
import os
import threading
import time
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

_MAX_REQUEST_BYTES = 8 << 20  # Longer ranges are split: one connection cannot saturate the network.
_THREAD_COUNT = 8
_MAX_READAHEAD_BYTES = 32 << 20  # For sequential reads without a `prefetch` call.
# Two of Spark's row groups. Larger prefetches use a sliding window for each range, and so more
# requests.
_MAX_PREFETCH_BYTES = 256 << 20
_MAX_GAP_BYTES = 64 << 10  # Fetching a gap of this size costs less than another request.
_ROW_GROUP_BATCH_BYTES = 32 << 20  # Enough for several concurrent full-size requests.
_EXIT_GRACE_SECONDS = 0.1

type ByteRange = tuple[int, int]  # [start, stop)
type RangeFetcher = Callable[[int, memoryview], None]  # Fills the buffer from a file offset.

_active_readers: weakref.WeakSet[_RangeReader] = weakref.WeakSet()


class RangedFile(pa.PythonFile):
    """A remote file. Use it as a context manager: its exit releases the prefetched buffers."""

    _reader: _RangeReader

    @classmethod
    def from_fetcher(cls, size: int, fetch: RangeFetcher) -> Self:
        """Open a file of `size` bytes lazily. `fetch` must be thread-safe."""
        reader = _RangeReader(size, fetch)
        file = cls(reader, mode="r")
        file._reader = reader
        return file

    def prefetch(self, ranges: Iterable[ByteRange], next_ranges: Iterable[ByteRange] = ()) -> None:
        """Start fetching the ranges that are about to be read, and discard earlier ones.

        Arrow reads a Python file one range at a time, so the columns of a Parquet row group would
        otherwise be fetched serially.

        :param ranges: Each is read sequentially; reads of different ranges can interleave.
        :param next_ranges: The next call's `ranges`. They are fetched too if the total is at most
            `_MAX_PREFETCH_BYTES`.
        """
        self._reader.prefetch(ranges, next_ranges)

    def read_buffer(self, nbytes: int | None = None) -> pa.Buffer:
        """Read like Arrow's method, but into a buffer that can be freed without the GIL."""
        return self._reader.read(-1 if nbytes is None else nbytes)

    def __exit__(self, *_: object) -> None:
        self._reader.close()


@dataclass
class _RowGroupBatch:
    """Row groups that are fetched together, and the byte ranges of their requested columns."""

    groups: list[int] = field(default_factory=list)
    ranges: list[ByteRange] = field(default_factory=list)


class _Download:
    """A byte range that concurrent requests write into one buffer."""

    def __init__(
        self, start: int, stop: int, fetch: RangeFetcher, pool: ThreadPoolExecutor
    ) -> None:
        self.start = start
        self.stop = stop
        self._buffer = pa.allocate_buffer(stop - start)
        self._requests: dict[int, Future[None]] = {}
        view = memoryview(self._buffer).cast("B")
        for offset in range(0, stop - start, _MAX_REQUEST_BYTES):
            target = view[offset : offset + _MAX_REQUEST_BYTES]
            self._requests[start + offset] = pool.submit(fetch, start + offset, target)

    def read(self, start: int, stop: int) -> pa.Buffer:
        """Wait for the bytes that overlap [start, stop), and return them."""
        for request_start, request in self._requests.items():
            if request_start < stop and start < request_start + _MAX_REQUEST_BYTES:
                request.result()
        return self._buffer[max(start - self.start, 0) : stop - self.start]


class _RangeReader:
    """The Python file object behind a `RangedFile`."""

    def __init__(self, size: int, fetch: RangeFetcher) -> None:
        self.closed = False
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._downloads: list[_Download] = []  # Sorted and disjoint.
        self._prefetch_ranges: list[ByteRange] = []  # Sorted and disjoint.
        self._window_bytes = 0  # 0 if the prefetch ranges are buffered whole.
        self._sequential_range = (0, 0)  # The union of the latest contiguous reads.
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_THREAD_COUNT, "s3-range")

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, byte_count: int = -1) -> pa.Buffer:
        start = self._position
        stop = self._size if byte_count < 0 else min(start + byte_count, self._size)
        if start >= stop:
            return pa.allocate_buffer(0)
        self._position = stop
        if stop - start == self._size <= _MAX_REQUEST_BYTES:  # A whole small file needs no thread.
            buffer = pa.allocate_buffer(self._size)
            self._fetch(0, memoryview(buffer).cast("B"))
            return buffer

        with self._lock:
            if self.closed:
                raise ValueError("I/O operation on closed file.")
            _active_readers.add(self)
            self._start_downloads(start, stop)
            overlap = self._find_overlap(start, stop)
            downloads = self._downloads[overlap]
            prefetch_range = self._find_prefetch_range(start)
            if self._window_bytes or not prefetch_range:
                # Only a download that extends past this read can serve the next one.
                self._downloads[overlap] = [item for item in downloads if item.stop > stop]
            if not self._prefetch_ranges:
                self._read_ahead(start, stop)
            elif prefetch_range and self._window_bytes:
                self._slide_window(prefetch_range, stop)
        return _concatenate_buffers([download.read(start, stop) for download in downloads])

    def prefetch(self, ranges: Iterable[ByteRange], next_ranges: Iterable[ByteRange]) -> None:
        ranges = self._clip_ranges(ranges)
        merged = _merge_ranges(ranges)
        with self._lock:
            if _sum_range_lengths(merged) > _MAX_PREFETCH_BYTES:
                self._prefetch_windows(ranges)
                return
            self._prefetch_ranges = merged
            self._window_bytes = 0
            self._downloads = [
                item for item in self._downloads if self._find_prefetch_range(item.start)
            ]
            extended = merged + _merge_ranges(self._clip_ranges(next_ranges))
            is_within_limit = _sum_range_lengths(extended) <= _MAX_PREFETCH_BYTES
            for start, stop in extended if is_within_limit else merged:
                self._start_downloads(start, stop)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._downloads = []
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _clip_ranges(self, ranges: Iterable[ByteRange]) -> list[ByteRange]:
        return sorted((max(start, 0), min(stop, self._size)) for start, stop in ranges)

    def _prefetch_windows(self, ranges: list[ByteRange]) -> None:
        self._downloads = []
        self._prefetch_ranges = ranges
        # Up to two windows of each range are in memory at a time.
        self._window_bytes = max(_MAX_PREFETCH_BYTES // (2 * len(ranges)), _MAX_GAP_BYTES)
        for byte_range in ranges:
            self._slide_window(byte_range, byte_range[0])

    def _find_prefetch_range(self, position: int) -> ByteRange | None:
        index = bisect_right(self._prefetch_ranges, position, key=itemgetter(0)) - 1
        if index >= 0 and position < self._prefetch_ranges[index][1]:
            return self._prefetch_ranges[index]
        return None

    def _slide_window(self, byte_range: ByteRange, position: int) -> None:
        """Request the window after the one that contains `position`."""
        start, stop = byte_range
        window_count = math.ceil((position - start) / self._window_bytes) + 1
        self._start_downloads(position, min(start + window_count * self._window_bytes, stop))

    def _read_ahead(self, start: int, stop: int) -> None:
        """After contiguous reads of n bytes, request the next min(n, _MAX_READAHEAD_BYTES)."""
        sequence_start, sequence_stop = self._sequential_range
        if start != sequence_stop or start == sequence_start:
            self._sequential_range = (start, stop)
            return
        self._sequential_range = (sequence_start, stop)
        byte_count = min(stop - sequence_start, _MAX_READAHEAD_BYTES)
        self._downloads = self._downloads[self._find_overlap(stop, stop + _MAX_READAHEAD_BYTES)]
        requested_stop = self._downloads[-1].stop if self._downloads else stop
        # Deferring a small increment keeps the requests large.
        if stop + byte_count - requested_stop >= min(byte_count // 2, _MAX_REQUEST_BYTES):
            self._start_downloads(stop, min(stop + byte_count, self._size))

    def _find_overlap(self, start: int, stop: int) -> slice:
        first = bisect_right(self._downloads, start, key=attrgetter("stop"))
        return slice(first, bisect_left(self._downloads, stop, key=attrgetter("start")))

    def _start_downloads(self, start: int, stop: int) -> None:
        """Request the parts of [start, stop) that no download covers."""
        gaps = []
        for download in self._downloads[self._find_overlap(start, stop)]:
            gaps.append((start, download.start))
            start = download.stop
        gaps.append((start, stop))
        for gap_start, gap_stop in gaps:
            if gap_start < gap_stop:
                download = _Download(gap_start, gap_stop, self._fetch, self._pool)
                insort(self._downloads, download, key=attrgetter("start"))


def prefetch_row_groups(
    file: pa.NativeFile, metadata: pq.FileMetaData, groups: list[int], columns: Iterable[str]
) -> Iterator[int]:
    """Yield each index of `groups` after requesting its columns and those of the next batch.

    This hides S3's latency. Nothing is prefetched for a local file.

    :param columns: As for Arrow's reader: the name of a struct selects all its fields.
    """
    if not isinstance(file, RangedFile):
        yield from groups
        return
    batches = _batch_row_groups(metadata, groups, _find_leaf_columns(metadata.schema, set(columns)))
    for batch, next_batch in itertools.pairwise(itertools.chain(batches, [_RowGroupBatch()])):
        file.prefetch(batch.ranges, next_ranges=next_batch.ranges)
        yield from batch.groups


def _find_leaf_columns(schema: pq.ParquetSchema, columns: set[str]) -> list[int]:
    leaves = []
    for leaf in range(len(schema)):
        names = schema.column(leaf).path.split(".")
        if any(".".join(names[: depth + 1]) in columns for depth in range(len(names))):
            leaves.append(leaf)
    return leaves


def _batch_row_groups(
    metadata: pq.FileMetaData, groups: list[int], leaves: list[int]
) -> Iterator[_RowGroupBatch]:
    batch = _RowGroupBatch()
    batch_bytes = 0
    for index in groups:
        group = metadata.row_group(index)
        ranges = [_get_byte_range(group.column(leaf)) for leaf in leaves]
        group_bytes = _sum_range_lengths(ranges)
        if batch.groups and batch_bytes + group_bytes > _ROW_GROUP_BATCH_BYTES:
            yield batch
            batch = _RowGroupBatch()
            batch_bytes = 0
        batch.groups.append(index)
        batch.ranges += ranges
        batch_bytes += group_bytes
    yield batch


def _get_byte_range(chunk: pq.ColumnChunkMetaData) -> ByteRange:
    start = chunk.data_page_offset
    if chunk.dictionary_page_offset:
        start = min(start, chunk.dictionary_page_offset)
    return start, start + chunk.total_compressed_size


def _sum_range_lengths(ranges: Iterable[ByteRange]) -> int:
    return sum(stop - start for start, stop in ranges)


def _merge_ranges(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    merged: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] <= _MAX_GAP_BYTES:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def _concatenate_buffers(buffers: list[pa.Buffer]) -> pa.Buffer:
    if len(buffers) == 1:
        return buffers[0]
    result = pa.allocate_buffer(sum(buffer.size for buffer in buffers))
    writer = pa.FixedSizeBufferWriter(result)
    for buffer in buffers:
        writer.write(buffer)
    return result


@atexit.register
def _close_active_readers() -> None:
    """Stop Arrow's threads: one that calls Python during interpreter shutdown aborts the process.

    The request threads have been joined by now, so Arrow's soon see that the file is closed.
    """
    readers = list(_active_readers)
    for reader in readers:
        reader.close()
    if readers:
        time.sleep(_EXIT_GRACE_SECONDS)
