"""An open file returns the bytes of one version, for any pattern of reads and prefetches."""

import io
import os
import random
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_airflow.exceptions import FileChangedError
from swift_airflow.storage import range_reader
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.range_reader import RangedFile, prefetch_row_groups
from tests.storage.faulty_s3 import faulty_s3
from tests.support import make_normal_frame

CONTENT = random.Random(0).randbytes(1000)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.integration)])
def writable_file(request, tmp_path):
    """A path, and a function that overwrites it in place."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return bucket / "part", lambda content: bucket.put_object("part", content)

    def write_file(content):
        (tmp_path / "part").write_bytes(content)
        os.utime(tmp_path / "part", ns=(0, time.time_ns()))  # File system timestamps are coarse.

    return str(tmp_path / "part"), write_file


def test_replacement_after_listing_is_detected(writable_file):
    path, write_file = writable_file
    write_file(CONTENT)
    backend = FileSystem().get_backend(path)
    entry = backend.stat_file(path)
    assert entry.modified_time == pytest.approx(time.time(), abs=60)
    write_file(CONTENT[::-1])
    with pytest.raises(FileChangedError), backend.open(entry) as file:
        file.read()


@pytest.mark.parametrize("is_versioned", [True, False])
def test_replacement_during_read_is_detected(writable_file, is_versioned, monkeypatch):
    # An object that is fetched whole cannot change during its read.
    monkeypatch.setattr("swift_airflow.storage.s3.SMALL_FILE_BYTES", 10)
    monkeypatch.setattr("swift_airflow.storage.s3._FOOTER_BYTES", 10)
    path, write_file = writable_file
    write_file(CONTENT)
    backend = FileSystem().get_backend(path)
    entry = (
        backend.stat_file(path) if is_versioned else replace(backend.stat_file(path), version="")
    )
    with pytest.raises(FileChangedError), backend.open(entry) as file:  # noqa: PT012
        assert file.read_at(10, 0) == CONTENT[:10]
        write_file(CONTENT[::-1])
        file.read_at(10, 500)


def test_unversioned_entry_has_the_size_of_the_file(writable_file):
    path, write_file = writable_file
    write_file(CONTENT)
    backend = FileSystem().get_backend(path)
    entry = replace(backend.stat_file(path), version="")
    assert backend.open(entry).read() == CONTENT
    for size in (1, 999, 1 << 30):
        assert backend.open(replace(entry, size=size)).read() == CONTENT


def test_deletion_is_detected(writable_file):
    path, write_file = writable_file
    write_file(CONTENT)
    backend = FileSystem().get_backend(path)
    entry = backend.stat_file(path)
    backend.delete(path)
    with pytest.raises(FileChangedError):
        backend.open(entry).read()


def test_concurrent_create_if_absent_succeeds_once(tmp_path):
    path = str(tmp_path / "directory/owner")
    winners = []

    def create_file(name):
        if FileSystem().get_backend(path).create_if_absent(path, name):
            winners.append(name)

    threads = [threading.Thread(target=create_file, args=(bytes([n]),)) for n in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert winners == [Path(path).read_bytes()]
    assert os.listdir(tmp_path / "directory") == ["owner"]


def test_replacement_is_detected_if_server_ignores_if_match(bucket, s3_endpoint, monkeypatch):
    path = bucket.put_object("part", make_normal_frame(20_000, 2).to_parquet(compression=None))
    conditions = []

    def ignore_condition(request):
        if request.headers["Range"]:
            conditions.append(request.headers["If-Match"])
        del request.headers["If-Match"]

    with faulty_s3(s3_endpoint, ignore_condition) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        backend = FileSystem().get_backend(path)
        entry = backend.stat_file(path)
        parquet = pq.ParquetFile(backend.open(entry), pre_buffer=True)
        bucket.put_object("part", make_normal_frame(20_000, 2, seed=1).to_parquet(compression=None))
        with pytest.raises(FileChangedError):
            parquet.read()
    assert set(conditions) == {entry.version}


def open_in_memory(requests):
    def fetch_range(start, target):
        requests.append((start, len(target)))
        target[:] = CONTENT[start : start + len(target)]

    return RangedFile.from_fetcher(len(CONTENT), fetch_range)


@pytest.fixture(scope="class")
def small_ranges():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(range_reader, "_MAX_REQUEST_BYTES", 64)
        patch.setattr(range_reader, "_MAX_READAHEAD_BYTES", 256)
        patch.setattr(range_reader, "_MAX_PREFETCH_BYTES", 200)
        patch.setattr(range_reader, "_MAX_GAP_BYTES", 4)
        yield


@pytest.mark.usefixtures("small_ranges")
class TestRanges:
    offsets = st.integers(0, len(CONTENT))

    @given(
        st.lists(st.tuples(st.sampled_from(["read", "read", "seek", "prefetch"]), offsets, offsets))
    )
    def test_arbitrary_reads_return_file_bytes(self, steps):
        with open_in_memory([]) as file:
            for action, start, count in steps:
                if action == "prefetch":
                    file.prefetch([(start, start + count), (count, count + 9)], [(count, start)])
                    continue
                if action == "seek":
                    file.seek(start)
                position = file.tell()
                assert file.read(count // 4) == CONTENT[position : position + count // 4]

    def test_sequential_reads_are_coalesced(self):
        requests = []
        with open_in_memory(requests) as file:
            assert b"".join(iter(lambda: file.read(10), b"")) == CONTENT
        assert sum(length for _, length in requests) == len(CONTENT)
        assert len(requests) < 30

    def test_large_prefetch_uses_sliding_windows(self):
        requests = []
        with open_in_memory(requests) as file:
            file.prefetch([(0, 400), (600, 1000)])
            for offset in range(0, 400, 10):
                for start in (600 + offset, offset):
                    assert file.read_at(10, start) == CONTENT[start : start + 10]
                assert sum(length for _, length in requests) <= 2 * offset + 220
        assert sorted(requests) == [
            (start, 50) for start in [*range(0, 400, 50), *range(600, 1000, 50)]
        ]

    @pytest.mark.parametrize(("stop", "fetched_bytes"), [(700, 200), (701, 100)])
    def test_next_ranges_respect_prefetch_limit(self, stop, fetched_bytes):
        requests = []
        with open_in_memory(requests) as file:
            file.prefetch([(0, 100)], next_ranges=[(600, stop)])
            file._reader._pool.shutdown()  # Waits for all submitted requests.
        assert sum(length for _, length in requests) == fetched_bytes

    def test_only_prefetch_ranges_are_fetched_concurrently(self):
        barrier = threading.Barrier(3, timeout=30)
        starts = []

        def fetch_range(start, target):
            starts.append(start)
            barrier.wait()
            target[:] = CONTENT[start : start + len(target)]

        with RangedFile.from_fetcher(len(CONTENT), fetch_range) as file:
            file.prefetch([(0, 10), (12, 20), (100, 110), (500, 510)])
            for start in (10, 0, 500, 100):
                assert file.read_at(10, start) == CONTENT[start : start + 10]
        assert sorted(starts) == [0, 100, 500]


def test_requested_columns_are_prefetched():
    frame = make_normal_frame(20_000, 5)
    table = pa.Table.from_pandas(frame).append_column("nested", [[{"a": x} for x in frame["x0"]]])
    pq.write_table(table, buffer := io.BytesIO())
    content = buffer.getvalue()
    lengths = []

    def fetch_range(start, target):
        lengths.append(len(target))
        target[:] = content[start : start + len(target)]

    columns = ["nested", "x0", "x1", "x3"]
    with RangedFile.from_fetcher(len(content), fetch_range) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        lengths.clear()
        next(prefetch_row_groups(file, parquet.metadata, [0], columns))
        assert parquet.read(columns) == table.select(columns)
    assert len(lengths) == 3  # x0 and x1 are adjacent.
    assert sum(lengths) == pytest.approx(len(content) * 4 / 6, rel=0.01)


def test_small_row_groups_are_prefetched_in_batches(monkeypatch):
    table = pa.Table.from_pandas(make_normal_frame(20_000, 2))
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=1000)
    content = buffer.getvalue()
    monkeypatch.setattr(range_reader, "_ROW_GROUP_BATCH_BYTES", len(content) // 4)
    request_semaphore = threading.Semaphore(0)
    lengths = []

    def fetch_range(start, target):
        lengths.append(len(target))
        request_semaphore.release()
        target[:] = content[start : start + len(target)]

    metadata = pq.read_metadata(buffer)
    with RangedFile.from_fetcher(len(content), fetch_range) as file:
        parquet = pq.ParquetFile(file, metadata=metadata, pre_buffer=False)
        groups = prefetch_row_groups(file, metadata, list(range(20)), ["x0", "x1"])
        first = next(groups)
        assert all(request_semaphore.acquire(timeout=30) for _ in range(2))
        assert len(lengths) == 2
        tables = [parquet.read_row_group(first), *map(parquet.read_row_group, groups)]
    assert pa.concat_tables(tables) == table
    assert len(lengths) == 4
    assert sum(lengths) < len(content)


UNFINISHED_READ_SCRIPT = """
import time, pyarrow.csv
from swift_airflow.storage.range_reader import RangedFile

def fetch_range(start, target):
    time.sleep(0.05)
    target[:] = b"1\\n" * (len(target) // 2)

file = RangedFile.from_fetcher(1 << 30, fetch_range)
reader = pyarrow.csv.open_csv(file.get_stream(0, file.size()))
reader.read_next_batch()
"""


@pytest.mark.integration
def test_process_exits_cleanly_during_arrow_readahead():
    process = subprocess.run(
        [sys.executable, "-c", UNFINISHED_READ_SCRIPT], capture_output=True, timeout=60
    )
    assert (process.returncode, process.stderr) == (0, b"")
