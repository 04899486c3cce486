"""Listing of data paths: every row is read exactly once, or an error gives the cause."""

import json
import os
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_airflow.exceptions import (
    DataNotFoundError,
    FileChangedError,
    IncompleteWriteError,
    InputError,
    StorageError,
)
from swift_airflow.sources.auxiliary_files import SKIP_REASON_ABANDONED
from swift_airflow.sources.base import ReadRequest
from swift_airflow.storage.paths import get_remaining_glob_parts, matches_glob
from tests.sources.directories import build_csv, open_file_source, read_ids, read_rows
from tests.storage.faulty_s3 import faulty_s3
from tests.support import make_customers, raises_code, score_files, summarize_result

UUID = "1b2de352-ce26-4707-a36e-00b980bf2b18"


def build_parquet(*ids):
    return pd.DataFrame({"id": ids}).to_parquet()


def get_notes(path):
    return " ".join(open_file_source(path).notes)


def test_data_file_is_read_regardless_of_name(fitted, data_directory):
    day = make_customers(500, 1)[0]
    data_directory.write_files(
        {
            "day/orders.csv": day[:200].to_csv(index=False),
            "day/shipping_manifest.csv": day[200:400].to_csv(index=False),
            "day/manifest.json": day[400:450].to_json(orient="records", lines=True),
            "day/manifest": day[450:].to_parquet(),
        }
    )
    result = score_files(fitted.reference_path, data_directory / "day")
    assert summarize_result(result) == summarize_result(fitted.monitor.test(day))
    assert "Skipped" not in str(result.notes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("manifest", '{\n "entries": [\n {"url":"s3://b/u/a.csv", "meta": {"x": 1}}]}'),
        ("q1-manifest.csv", "s3://b/u/a.csv\n"),
        ("MANIFEST", "a.csv\n"),
        ("manifest.json", '{"fileLocations": [{"URIs": ["s3://b/u/a.csv"]}]}'),
        ("a.csv.metadata", "\n\x1b2027"),
        (".a.csv.crc", "crc"),
        ("_orders.csv", build_csv(9)),
        ("_old/orders.csv", build_csv(9)),
        ("~$a.csv", "owner"),
    ],
)
def test_nonempty_skipped_file_is_reported(local_directory, name, content):
    local_directory.write_files(
        {"day/a.csv": build_csv(1), f"day/{name}": content, "day/_SUCCESS": ""}
    )
    assert read_ids(local_directory / "day") == [1]
    assert os.path.basename(name) in get_notes(local_directory / "day")
    assert "_SUCCESS" not in get_notes(local_directory / "day")


def test_symlink_to_listed_file_is_not_read_twice(local_directory):
    local_directory.write_files(
        {"all/dt=1/a.csv": build_csv(1), "all/dt=2/a.csv": build_csv(2), "b.csv": build_csv(3)}
    )
    (local_directory.local_path / "all/current").symlink_to("dt=2")
    (local_directory.local_path / "all/a.csv").symlink_to("dt=1/a.csv")
    (local_directory.local_path / "all/b.csv").symlink_to("../b.csv")
    assert read_ids(local_directory / "all") == [1, 2, 3]
    assert ": a.csv, current/a.csv." in get_notes(local_directory / "all")
    assert read_ids(local_directory / "all/current") == [2]


def test_missing_manifest_part_is_an_incomplete_write(data_directory):
    entries = [{"url": f"s3://b/u/{name}"} for name in ("a.csv", "b.csv")]
    data_directory.write_files(
        {"day/a.csv": build_csv(1), "day/manifest": json.dumps({"entries": entries})}
    )
    with raises_code("incomplete_write", IncompleteWriteError, mentions=["day/manifest", "b.csv"]):
        read_ids(data_directory / "day")
    data_directory.write_files({"day/b.csv": build_csv(2)})
    assert read_ids(data_directory / "day") == [1, 2]


@pytest.mark.parametrize(
    "name",
    [
        "b.csv._COPYING_",
        "b.csv.tmp",
        "b.tmp",
        ".b.csv.tmp",
        "b.csv.tmp-4f2a",
        "b.csv.part",
        "b.csv.filepart",
        "b.csv.inprogress",
        "b.csv.crdownload",
        "b.csv.0a1b2c3d.partial",
        "b.csv.6eF5b5da",
        "b.csv_.gstmp",
        ".b.csv.Gh3kZq",
        ".b.csv.abcdef",
        f".b.csv.inprogress.{UUID}",
        f".azDownload-{UUID}-b.csv",
        ".~tmp~/b.csv",
    ],
)
def test_temporary_copy_is_an_incomplete_write_and_is_never_read(local_directory, name):
    local_directory.write_files({"day/a.csv": build_csv(1), f"day/{name}": build_csv(2)})
    for path in ("day", "d*"):
        with raises_code("incomplete_write", IncompleteWriteError, mentions=[name]):
            read_ids(local_directory / path)
    local_directory.write_files({"day/b.csv": build_csv(2, 3)})
    assert read_ids(local_directory / "day") == [1, 2, 3]
    assert os.path.basename(name) in get_notes(local_directory / "day")


@pytest.mark.parametrize("name", ["a.csv~", "a.csv.bak", "tmp_a.csv"])
def test_backup_is_read_only_without_its_original(local_directory, name):
    local_directory.write_files({f"day/{name}": build_csv(1)})
    assert read_ids(local_directory / "day") == [1]
    local_directory.write_files({"day/a.csv": build_csv(2)})
    assert read_ids(local_directory / "day") == [2]


def test_names_that_resemble_temporary_copies_are_read(local_directory):
    names = ["a.part.csv", "temp.csv", "a.csv.20270101", "part", "kind=a.download/a.csv"]
    local_directory.write_files(
        {f"day/{name}": build_csv(index) for index, name in enumerate(names)}
    )
    local_directory.write_files({"day/.index.sqlite": "x"})
    assert read_ids(local_directory / "day") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "writer_files",
    [
        {"t/dt=1/_temporary/0/_temporary/attempt_1_m_000001_0/part-1.csv": build_csv(2)},
        {"t/_temporary/0/task_1_m_000001/dt=1/part-1.csv": build_csv(2)},
        {"t/dt=1/.spark-staging-7/part-1.csv": build_csv(2)},
        {"t/dt=1/__magic_job-1/tasks/part-1.csv.pending": "{}"},
        {"t/dt=1/_started_77": ""},
        {"t/dt=1/part-1.csv._COPYING_": build_csv(2)},
        {"t/dt=1/part-1.csv.part": build_csv(2), "t/dt=1/part-1.csv": ""},
    ],
    ids=lambda writer_files: next(iter(writer_files)),
)
def test_active_writer_is_an_incomplete_write(data_directory, writer_files):
    data_directory.write_files(
        {"t/dt=1/part-0.csv": build_csv(1), "t/dt=2/part-0.csv": build_csv(5)}, age_seconds=60
    )
    # The markers of an earlier job.
    data_directory.write_files({"t/dt=1/_SUCCESS": "", "t/_SUCCESS": ""}, age_seconds=60)
    _ = data_directory / "t"  # Upload these first, so that they are older in S3 too.
    data_directory.write_files(writer_files)
    for path in ("t/dt=1", "t/dt=1/*.csv", "t/dt=1/part-*.csv", "t/dt=[1]", "t"):
        with raises_code("incomplete_write", StorageError):
            read_ids(data_directory / path)
    assert read_ids(data_directory / "t/dt=2") == read_ids(data_directory / "t/dt=[2]") == [5]


def test_empty_parquet_staging_directory_and_temporary_file_are_incomplete_writes(local_directory):
    local_directory.write_files(
        {
            "a/0.parquet": build_parquet(1),
            "a/1.parquet": "",
            "b/0.csv": build_csv(1),
            "c.csv.tmp": "i",
        }
    )
    (local_directory.local_path / "b/_temporary/0").mkdir(parents=True)
    for path in ("a", "a/1.parquet", "b", "c.csv"):
        with pytest.raises(IncompleteWriteError):
            read_ids(local_directory / path)


def test_staging_files_older_than_a_finished_job_are_skipped(local_directory):
    local_directory.write_files(
        {"a/_temporary/0/part-1.csv": build_csv(9), "b/.hive-staging_1/000000_0": build_csv(9)},
        age_seconds=60,
    )
    local_directory.write_files(
        {"a/part-0.csv": build_csv(1), "a/_SUCCESS": "", "b/000000_0": build_csv(1)}
    )
    assert read_ids(local_directory / "a") == read_ids(local_directory / "b") == [1]
    assert f"{SKIP_REASON_ABANDONED}: part-1.csv" in get_notes(local_directory / "a")


def test_only_committed_databricks_files_are_read(local_directory):
    def get_part_name(job, attempt=0):
        return f"part-00000-tid-{job}-{UUID}-{attempt}-c000.csv"

    def build_commit(job, removed):
        return json.dumps({"added": [get_part_name(job)], "removed": removed})

    local_directory.write_files(
        {
            "d/_started_1": "",
            "d/_committed_1": build_commit(1, []),
            f"d/{get_part_name(1)}": build_csv(1),
        },
        90,
    )
    local_directory.write_files({"d/_started_2": "", f"d/{get_part_name(2)}": build_csv(2)}, 60)
    with raises_code("incomplete_write", IncompleteWriteError, mentions=["_committed_2"]):
        read_ids(local_directory / "d")
    local_directory.write_files(
        {
            "d/_started_3": "",
            f"d/{get_part_name(3)}": build_csv(3),
            f"d/{get_part_name(3, 1)}": build_csv(3),
        },
        30,
    )
    local_directory.write_files({"d/_committed_3": build_commit(3, [get_part_name(1)])})
    assert read_ids(local_directory / "d") == [3]


@pytest.mark.parametrize(
    "content",
    [
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
        "<Error><Code>SlowDown</Code></Error>",
        "Access Denied\n",
        '{"message": "Forbidden"}',
        "other,columns\n",
        pd.DataFrame({"other": [1]}).to_parquet(),
    ],
    ids=lambda content: str(content[:12]),
)
def test_part_without_requested_columns_raises(local_directory, content):
    local_directory.write_files({"day/a.csv": build_csv(1), "day/b.csv": content})
    with pytest.raises(InputError, match="b.csv"):
        read_rows(local_directory / "day", "id", "x")


def test_omitted_json_key_is_null_unless_all_parts_omit_it(local_directory):
    local_directory.write_files({"day/a.json": '{"id": 1}', "day/b.json": '{"id": 2, "x": "b"}'})
    assert read_rows(local_directory / "day", "id", "x") == [(1, None), (2, "b")]
    chunks = open_file_source(local_directory / "day").iter_chunks(ReadRequest([], ["x"]))
    assert sum(len(chunk.table) for chunk in chunks) == 2
    with raises_code("column_not_found", InputError, mentions=["a.json", "'y'"]):
        read_rows(local_directory / "day", "id", "y")


def test_s3_directory_marker_does_not_hide_files(bucket):
    for key in ("x/dt=1", "x/dt=1/", "x/dt=1/h=1", "x/dt=2", "y.parquet"):
        bucket.put_object(key, b"")
    bucket.put_object("x/dt=1/h=1/a.csv", build_csv(1).encode())
    bucket.put_object("y.parquet/a.csv", build_csv(2).encode())
    assert read_ids(bucket / "x/dt=1") == read_ids(bucket / "x") == [1]
    assert read_ids(bucket / "y.parquet") == read_ids(bucket / "y.*") == [2]
    with pytest.raises(DataNotFoundError):
        read_ids(bucket / "x/dt=2")
    bucket.put_object("x/dt=1", b"content")
    assert ": dt=1." in get_notes(bucket / "x/dt=1")


@pytest.mark.parametrize("path", ["absent", "t/dt=2", "t/dt=2*", "t/dt=1/b.csv"])
def test_unmatched_path_raises_data_not_found(data_directory, path):
    data_directory.write_files({"t/dt=1/a.csv": build_csv(1)})
    with raises_code("data_not_found", DataNotFoundError, mentions=[path]):
        read_ids(data_directory / path)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_file_changed_after_listing_raises(data_directory, change):
    data_directory.write_files(
        {"day/a.csv": build_csv(1), "day/b.csv": build_csv(2)}, age_seconds=5
    )
    slices = open_file_source(data_directory / "day").slices
    data_directory.write_files({"day/b.csv": build_csv(3)})
    if change == "removed":
        (data_directory.local_path / "day/b.csv").unlink()
    path = data_directory / "day"
    with pytest.raises(FileChangedError, match="b.csv"):
        read_ids(slices)
    assert read_ids(path) == ([1, 3] if change == "replaced" else [1])


def test_file_overwritten_during_read_yields_no_new_rows(data_directory, monkeypatch):
    # Otherwise the whole old version is downloaded from S3 before the first chunk is yielded.
    monkeypatch.setattr("swift_airflow.storage.range_reader._ROW_GROUP_BATCH_BYTES", 1)

    def build_content(value):
        frame = pd.DataFrame({"id": np.full(1_200_000, value)})
        return frame.to_parquet(row_group_size=100_000, compression=None, use_dictionary=False)

    data_directory.write_files({"a.parquet": build_content(1.0)}, age_seconds=5)
    chunks = open_file_source(data_directory / "a.parquet").iter_chunks(ReadRequest(["id"]))
    seen = set(next(chunks).table["id"].unique().to_pylist())
    with (data_directory.local_path / "a.parquet").open("r+b") as file:
        file.write(build_content(2.0))
    path = data_directory / "a.parquet"
    with pytest.raises(FileChangedError):
        for chunk in chunks:
            seen.update(chunk.table["id"].unique().to_pylist())
    assert seen == {1.0}
    new_chunk = next(open_file_source(path).iter_chunks(ReadRequest(["id"])))
    assert new_chunk.table["id"][0].as_py() == 2.0


@pytest.mark.parametrize("is_permanent", [False, True])
def test_failed_s3_read_resumes_only_after_progress(bucket, s3_endpoint, monkeypatch, is_permanent):
    monkeypatch.setattr("swift_airflow.storage.range_reader._ROW_GROUP_BATCH_BYTES", 1)
    ids = np.arange(1_200_000, dtype=float)
    frame = pd.DataFrame({"id": ids})
    content = frame.to_parquet(row_group_size=100_000, compression=None, use_dictionary=False)
    path = bucket.put_object("a.parquet", content)
    denied_ranges = []

    def deny_middle_range(request):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        is_middle = match and int(match[1]) <= len(content) // 2 <= int(match[2])
        if is_middle and (is_permanent or not denied_ranges):
            denied_ranges.append(match[0])
            return "AccessDenied"

    with faulty_s3(s3_endpoint, deny_middle_range) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        chunks = open_file_source(path).iter_chunks(ReadRequest(["id"]))
        if is_permanent:
            with pytest.raises(StorageError, match="AccessDenied"):
                list(chunks)
        else:
            assert np.array_equal(np.concatenate([chunk.table["id"] for chunk in chunks]), ids)
    assert len(denied_ranges) == (2 if is_permanent else 1)


def test_fingerprint_depends_only_on_data_files(local_directory):
    local_directory.write_files({"day/a.csv": build_csv(1)}, age_seconds=5)
    before = open_file_source(local_directory / "day").fingerprint
    local_directory.write_files({"day/_SUCCESS": "{}", "day/a.csv.tmp": build_csv(1)})
    assert open_file_source(local_directory / "day").fingerprint == before
    local_directory.write_files({"day/a.csv": build_csv(2)})
    assert open_file_source(local_directory / "day").fingerprint != before


@pytest.mark.parametrize(
    ("table_format", "name"),
    [
        ("Hudi", ".hoodie_partition_metadata"),
        ("Hudi", f"{UUID}-0_1-2-3_20270101000000.parquet"),
        ("Hive ACID", "delta_0000001_0000001_0000/bucket_00000"),
        ("Paimon", f"bucket-0/data-{UUID}-0.parquet"),
    ],
)
def test_unsupported_table_format_is_named_in_error(data_directory, table_format, name):
    data_directory.write_files({f"t/2027/01/{name}": build_parquet(1)})
    for path in ("t", "t/2027/01"):
        with raises_code("unsupported_table_format", InputError, mentions=[table_format]):
            read_ids(data_directory / path)


def test_directory_needs_five_listings_and_no_permission_on_parents(
    bucket, s3_endpoint, monkeypatch
):
    bucket.put_object("a/b/c/d/dt=1/a.parquet", build_parquet(1))
    bucket.put_object("a/b/c/d/metadata/model.metadata.json", b"{}")
    listings = []

    def deny_parent_listings(request):
        if "list-type" in request.path:
            listings.append(request.path)
            return None if "dt%3D1/" in request.path.replace("%2F", "/") else "AccessDenied"

    assert read_ids(bucket / "a/b/c/d/dt=1") == [1]
    with faulty_s3(s3_endpoint, deny_parent_listings) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert read_ids(bucket / "a/b/c/d/dt=1") == [1]
        assert len(listings) == 5
        # A table may have replaced a file with such a name, which only its log would show.
        bucket.put_object(f"a/b/c/d/dt=1/part-00000-{UUID}-c000.snappy.parquet", build_parquet(2))
        with raises_code("table_log_access_denied", StorageError, mentions=["d/_delta_log/"]):
            read_ids(bucket / "a/b/c/d/dt=1")
        bucket.put_object("a/b/c/d/dt=1/_SUCCESS", b"")
        assert read_ids(bucket / "a/b/c/d/dt=1") == [1, 2]


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=4),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
)
def test_glob_matching_agrees_with_brute_force(pattern, path):
    def matches_parts(parts, names):
        if not parts:
            return True
        if parts[0] == "**":
            return any(matches_parts(parts[1:], names[skip:]) for skip in range(len(names) + 1))
        return bool(names) and parts[0] in ("*", names[0]) and matches_parts(parts[1:], names[1:])

    assert matches_glob("/".join(pattern), "/".join(path)) == matches_parts(pattern, path)
    assert get_remaining_glob_parts("/".join([*path, *pattern, "c"]), "/".join(path))[-1] == "c"
