"""Columnar files and frames: types, structs, corruption and memory use."""

import errno
import os
import random
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import xgboost as xgb

from swift_airflow import InputError, SWIFTMonitor
from swift_airflow.artifacts.transformed_rows import (
    RowWriter,
    infer_passthrough_schema,
    open_temporary_rows_file,
)
from swift_airflow.exceptions import StorageError
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import Vocabulary
from swift_airflow.parsing.numbers import to_floats
from swift_airflow.sources.base import RawChunk, ReadRequest
from swift_airflow.sources.frames import FrameSource
from swift_airflow.sources.periods import PeriodEncoder
from swift_airflow.workflows.workspace import Workspace
from tests.sources.directories import read_rows
from tests.sources.readers import format_error_chain, read_columns
from tests.support import make_customers, raises_code, summarize_result

TEXT = pa.array(["00", "20", "20", None, "10"])
TEXT_ARRAYS = {
    **{
        str(data_type): TEXT.cast(data_type)
        for data_type in (pa.large_string(), pa.binary(), pa.large_binary())
    },
    "string view": pa.array(TEXT.to_pylist(), pa.string_view()),
    "binary view": pa.array(TEXT.to_pylist(), pa.binary_view()),
    "fixed size": TEXT.cast(pa.binary(2)),
    "run-end encoded": pc.run_end_encode(TEXT),
    "dictionary of views": pa.DictionaryArray.from_arrays(
        pa.array([0, 1, 1, None, 2], pa.uint8()), pa.array(["00", "20", "10"], pa.string_view())
    ),
    "extension": pa.ExtensionArray.from_storage(pa.opaque(pa.string(), "name", "vendor"), TEXT),
}


def serialize_table(write, table, **options):
    sink = pa.BufferOutputStream()
    write(table, sink, **options)
    return sink.getvalue().to_pybytes()


def write_arrow(table, sink, open_writer=pa.ipc.new_file):
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table)


def write_stream(table, sink):
    write_arrow(table, sink, pa.ipc.new_stream)


WRITERS = [pq.write_table, write_arrow, write_stream, pyarrow.orc.write_table]


@pytest.mark.parametrize("type_name", TEXT_ARRAYS)
def test_every_text_type_is_decoded(type_name):
    array = TEXT_ARRAYS[type_name]
    for column in (array[1:], pa.chunked_array([array[1:2], array[2:]])):
        codes, unknown_values = Vocabulary(["10", "20"]).encode(column)
        np.testing.assert_array_equal(codes, [1, 1, np.nan, 0])
        assert not unknown_values
        np.testing.assert_array_equal(to_floats(column), [20, 20, np.nan, 10])
        assert PeriodEncoder().encode(column[:2]).tolist() == [0, 0]


@pytest.mark.parametrize("write", WRITERS)
def test_struct_field_is_read_as_column(write):
    rows = [{"a": 1, "b": 9, "deep": {"city": "Bern"}}, None, {"a": 3, "b": 9, "deep": None}]
    table = pa.table({"b": [4, 5, 6], "features": rows, "other": [{"a": 7}] * 3})
    content = serialize_table(write, table)
    assert read_columns(content, ["features.a", "b"], ["city"]) == {
        "features.a": [1, None, 3],
        "b": [4, 5, 6],
        "city": ["Bern", None, None],
    }
    with raises_code("ambiguous_column", mentions=["'a'"]):
        read_columns(content, ["a"])


def test_frame_features_can_be_struct_fields(fitted):
    frame = make_customers(500, 1)[0]
    nested = pa.table({"features": pa.Table.from_pandas(frame).to_struct_array()})
    expected = summarize_result(fitted.monitor.test(frame))
    assert summarize_result(fitted.monitor.test(nested)) == expected


def test_multiindex_levels_are_joined_like_xgboost():
    columns = pd.MultiIndex.from_tuples([("spend", "sum"), ("spend", "max"), ("age", "")])
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=columns)
    model = xgb.XGBRegressor(n_estimators=5, n_jobs=1).fit(X, X.sum(axis=1))
    shifted = X.copy()
    shifted["spend", "max"] += 3
    assert SWIFTMonitor(model).fit(X).test(shifted.iloc[:, ::-1]).drifted_features == ["spend max"]
    names = ["('spend', 'max')"]
    chunk = next(FrameSource(X, names=names).iter_chunks(ReadRequest(names)))
    assert chunk.table.column(0).to_pylist() == X["spend", "max"].tolist()


def test_interval_text_is_unaffected_by_missing_rows():
    column = to_arrow(pd.cut(pd.Series([40, 200, 10]), [0, 30, 50, 99]))
    assert column.to_pylist() == ["(30, 50]", None, "(0, 30]"]
    assert column.dictionary.to_pylist() == ["(0, 30]", "(30, 50]", "(50, 99]"]


def test_passthrough_id_in_semicolon_csv_stays_string(tmp_path):
    (tmp_path / "day.csv").write_text("id;x\n1.234;5\n")
    source = Workspace().open_files(str(tmp_path))
    assert infer_passthrough_schema(source, ["id"], []).types == [pa.string()]


def test_full_temporary_directory_raises_storage_error(fitted, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    model = fitted.monitor.reference_.model
    codes = np.zeros((len(model.columns.used_indices), 5000), np.int32)
    with (
        raises_code("temporary_file_failure", StorageError, [os.strerror(errno.ENOSPC), "TMPDIR"]),
        open_temporary_rows_file() as file,
        RowWriter(file, model, pa.schema([])) as writer,
    ):
        writer.write(codes, RawChunk(pa.table({}), np.arange(5000), "day"))


def write_json_lines(table, sink):
    sink.write(table.to_pandas().to_json(orient="records", lines=True).encode())


def write_csv(table, sink):
    sink.write(table.to_pandas().to_csv(index=False).encode())


@pytest.mark.parametrize("write", [*WRITERS, write_json_lines, write_csv])
def test_corrupt_file_gives_rows_or_redacted_error(write):
    table = pa.table({"x": range(60), "city": ["Bern", "Oslo"] * 30, "mail": ["jane.doe"] * 60})
    original = serialize_table(write, table)
    rng = random.Random(0)
    for _ in range(100):
        content = bytearray(original)
        start = rng.randrange(len(content))
        stop = start + rng.choice([0, 1, 1, 4, 9999])
        content[start:stop] = rng.randbytes(rng.choice([0, 1, 4]))
        try:
            read_columns(bytes(content), ["x"], ["city"])
        except InputError as error:
            assert "jane" not in format_error_chain(error)


PEAK_MEMORY_SCRIPT = """
import re, sys
from swift_airflow.sources.base import ReadRequest
from swift_airflow.sources.formats.detection import read_file
from swift_airflow.storage.filesystem import FileSystem
def get_peak_megabytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
path, *columns = sys.argv[1:]
backend = FileSystem().get_backend(path)
initial_peak = get_peak_megabytes()
chunks = read_file(backend.open(backend.stat_file(path)), "day", ReadRequest([], columns))
print(sum(len(chunk.table) for chunk in chunks), get_peak_megabytes() - initial_peak)
"""
requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="Requires /proc/self/status.")


def measure_read(path, columns):
    """Read and delete the file. Return the row count and the subprocess's peak memory in MB."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, path, *columns]
    process = subprocess.run(command, capture_output=True, check=True)
    path.unlink()
    return map(int, process.stdout.split())


@pytest.mark.integration
@requires_procfs
@pytest.mark.parametrize("write", [pq.write_table, write_arrow, write_stream])
def test_large_row_group_or_batch_is_streamed(tmp_path, write):
    ids = pa.array(np.arange(3_000_000)).cast(pa.string())
    table = pa.table({"id": pc.utf8_lpad(ids, 64, "x")})
    options = {"row_group_size": len(table)} if write is pq.write_table else {}
    write(table, str(tmp_path / "day"), **options)
    row_count, peak_megabytes = measure_read(tmp_path / "day", ["id"])
    assert row_count == len(table)
    assert peak_megabytes < 0.6 * (table.nbytes >> 20)


def build_ipc_writer(open_writer, compression):
    def write_table(table, path):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with open_writer(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=1000)

    return write_table


@pytest.mark.parametrize(
    "write",
    [
        build_ipc_writer(pa.ipc.new_file, None),
        build_ipc_writer(pa.ipc.new_file, "lz4"),
        build_ipc_writer(pa.ipc.new_stream, None),
        build_ipc_writer(pa.ipc.new_stream, "zstd"),
        lambda table, path: pl.from_arrow(table).write_ipc(path, compression="zstd"),
    ],
)
def test_memory_mapped_arrow_batches_give_same_rows(data_directory, monkeypatch, write):
    monkeypatch.setattr("swift_airflow.sources.formats.columnar._LARGE_BATCH_BYTES", 100)
    monkeypatch.setattr("swift_airflow.sources.files.SMALL_FILE_BYTES", 100)
    rows = [(index, f"c{index % 7}", None if index % 3 else f"n{index}") for index in range(2500)]
    numbers, cities, notes = zip(*rows, strict=True)
    city = pa.array(cities).dictionary_encode()
    table = pa.table({"unused": numbers, "note": notes, "id": numbers, "city": city})
    write(table, str(data_directory.local_path / "day"))
    assert read_rows(data_directory / "day", "id", "city", "note") == rows


@pytest.mark.integration
@requires_procfs
def test_large_compressed_batch_is_decompressed_per_column(tmp_path):
    numbers = np.random.default_rng(0).integers(0, 1000, 1_500_000)
    table = pa.table({f"x{index}": numbers for index in range(24)})
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(tmp_path / "day", table.schema, options=options) as writer:
        writer.write_table(table)
    row_count, peak_megabytes = measure_read(tmp_path / "day", table.column_names)
    assert row_count == len(table)
    assert peak_megabytes < 0.6 * (table.nbytes >> 20)
