"""Delta Lake tables written by deltalake, on a local disk and in S3."""

import base64
import json
import shutil
import struct
import sys
import uuid
import zlib
from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap64

from swift_airflow.exceptions import DataNotFoundError, InputError, StorageError
from tests.sources.directories import open_file_source, read_ids, read_rows
from tests.storage.faulty_s3 import faulty_s3
from tests.support import (
    CITIES,
    fit_from_files,
    make_customers,
    raises_code,
    run_cli,
    score_files,
    summarize_result,
)

deltalake = pytest.importorskip("deltalake")


def write_table(root, mode="append", partition_by=("dt",), options=None, **columns):
    table = pa.table(columns)
    deltalake.write_deltalake(
        root, table, mode=mode, partition_by=list(partition_by), **options or {}
    )


def to_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def append_commit(root, *actions):
    """Append a commit to the log directly, for actions that deltalake cannot write."""
    version = deltalake.DeltaTable(root).version() + 1
    (root / f"_delta_log/{version:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def read_actions(root, action_type):
    lines = (root / f"_delta_log/{0:020d}.json").read_text().splitlines()
    return [action[action_type] for action in map(json.loads, lines) if action_type in action]


def test_overwritten_partition_yields_only_live_rows(fitted, bucket, s3_endpoint, tmp_path):
    day = make_customers(500, 1)[0].astype({"city": str})
    s3_options = {"AWS_ENDPOINT_URL": s3_endpoint, "AWS_ALLOW_HTTP": "true"}
    for root, options in ((str(tmp_path / "t"), None), (bucket / "t", s3_options)):
        drifted = pd.concat([day.assign(income=0.0, dt=dt) for dt in ("2027-01-01", "2027-01-02")])
        deltalake.write_deltalake(
            root,
            to_arrow(drifted),
            partition_by=["dt", "city", "member"],
            storage_options=options,
        )
        deltalake.write_deltalake(
            root,
            to_arrow(day.assign(dt="2027-01-01")),
            mode="overwrite",
            predicate="dt = '2027-01-01'",
            storage_options=options,
        )
        result = score_files(fitted.reference_path, f"{root}/dt=2027-01-01")
        assert summarize_result(result) == summarize_result(fitted.monitor.test(day))
        assert result.day == "2027-01-01"
        assert score_files(fitted.reference_path, f"{root}/dt=2027-01-02").status == "drift"


def test_all_path_forms_yield_only_live_rows(data_directory):
    root = data_directory.local_path / "lake/t"
    days = [date(2027, 1, 1), date(2027, 1, 1), date(2027, 1, 10), None]
    write_table(root, partition_by=["dt", "h"], id=[91, 92, 93, 94], dt=days, h=[1, 2, 1, 1])
    (removed_file,) = (root / "dt=2027-01-01/h=1").iterdir()
    write_table(root, "overwrite", ["dt", "h"], id=[1, 2, 3, 4], dt=days, h=[1, 2, 1, 1])
    (live_file,) = set((root / "dt=2027-01-01/h=1").iterdir()) - {removed_file}
    data_directory.write_files(
        {"lake/t/dt=2027-01-01/h=1/uncommitted.parquet": removed_file.read_bytes()}
    )
    data_path = data_directory / "lake"
    for path, expected in {
        "": [1, 2, 3, 4],
        "/t": [1, 2, 3, 4],
        "/t/*": [1, 2, 3, 4],
        "/t/**/*.parquet": [1, 2, 3, 4],
        "/t/dt=2027-01-01/": [1, 2],
        "/t/DT=2027-01-01/h=01": [1],
        "/t/h=1": [1, 3, 4],
        "/t/*/h=2": [2],
        "/t/dt=2027-01-*": [1, 2, 3],
        "/t/*01-10": [3],
        "/t/dt=2027-01-01/*/part-*.parquet": [1, 2],
        "/t/dt=__HIVE_DEFAULT_PARTITION__": [4],
        "/*/dt=2027-01-10": [3],
        "/**/dt=2027-01-10": [3],
        f"/t/dt=2027-01-01/h=1/{live_file.name}": [1],
    }.items():
        assert read_ids(data_path + path) == expected, path
    for path in ("dt=2027-01-1", f"dt=2027-01-01/h=1/{removed_file.name}", "_delta_log"):
        with raises_code("data_not_found", DataNotFoundError, mentions=["Delta Lake"]):
            read_ids(f"{data_path}/t/{path}")
    with raises_code("unknown_partition_key", InputError, mentions=["'day'", "dt, h"]):
        read_ids(f"{data_path}/t/day=2027-01-01")


def test_symlink_into_a_table_is_followed(local_directory):
    write_table(local_directory.local_path / "t", id=[9], dt=["a"])
    write_table(local_directory.local_path / "t", "overwrite", id=[1], dt=["a"])
    (local_directory.local_path / "latest").symlink_to(local_directory.local_path / "t/dt=a")
    assert read_ids(local_directory / "latest") == [1]


def test_partition_values_match_literal_and_percent_encoded_paths(data_directory):
    root = data_directory.local_path / "t"
    cities = ["São Paulo/SP", "50%+x=y", "[a]"]
    times = pa.array([datetime(2027, 1, 1, hour, tzinfo=UTC) for hour in (0, 3, 3)])
    write_table(
        root, partition_by=["city", "at", "ok"], id=[1, 2, 3], city=cities, at=times, ok=[True] * 3
    )
    data_path = data_directory / "t"
    assert read_rows(data_path, "id", "city", "ok") == [
        (row_id, city, True) for row_id, city in enumerate(cities, 1)
    ]
    ids = [read_ids(f"{data_path}/{directory.name}")[0] for directory in root.glob("city=*")]
    assert sorted(ids) == [1, 2, 3]
    assert read_ids(f"{data_path}/city=São Paulo%2FSP") == [1]
    assert read_ids(f"{data_path}/city=50%+x=y/*/ok=True") == [2]
    assert read_ids(f"{data_path}/at=2027-01-01 03%3A00%3A00") == [2, 3]
    assert read_ids(f"{data_path}/at=2027-01-01") == [1, 2, 3]


@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "delete", "compact", "checkpoint"]), st.integers(0, 9)),
        max_size=6,
    )
)
def test_random_history_yields_the_same_rows_as_deltalake(tmp_path_factory, steps):
    root = tmp_path_factory.mktemp("history")
    write_table(root, id=[0, 1, 2, 3], dt=["a", "a", "b", "b"])
    for step, number in steps:
        table = deltalake.DeltaTable(root)
        if step == "add":
            write_table(root, id=[number, number + 1], dt=["a", "b"])
        elif step == "delete":
            table.delete(f"id = {number + 1}")
        elif step == "compact":
            table.optimize.compact()
        else:
            table.create_checkpoint()
    expected = deltalake.DeltaTable(root).to_pandas(engine="datafusion").query("dt == 'a'")
    assert read_ids(root / "dt=a") == sorted(expected["id"])


def test_only_the_log_since_the_last_checkpoint_is_fetched(
    bucket, s3_endpoint, monkeypatch, local_directory
):
    root = local_directory.local_path / "t"
    write_table(root, id=[1], dt=["a"])
    for version in range(1, 99):
        (root / f"_delta_log/{version:020d}.json").write_text('{"commitInfo":{}}')
    deltalake.DeltaTable(root).create_checkpoint()
    for number in (2, 3, 4):  # These commits cross version 100.
        write_table(root, id=[number], dt=["a"])
    for version in range(5, 97):
        (root / f"_delta_log/{version:020d}.json").unlink()
    (root / "_delta_log/_last_checkpoint").write_text('{"version": 98, "size": 3}')
    local_directory.bucket = bucket
    path = local_directory / "t/dt=a"
    requests = []
    with faulty_s3(s3_endpoint, lambda request: requests.append(request.path)) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert read_ids(path) == [1, 2, 3, 4]
    assert not any(f"{1:020d}.json" in request for request in requests)
    with faulty_s3(
        s3_endpoint, lambda request: "AccessDenied" if ".json" in request.path else None
    ) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(StorageError, match="AccessDenied"):
            read_ids(path)


def test_checkpoint_with_sidecars_is_read(data_directory):
    root = data_directory.local_path / "t"
    write_table(root, id=[1, 2], dt=["a", "b"])
    deltalake.DeltaTable(root).create_checkpoint()
    log = root / "_delta_log"
    classic = log / f"{0:020d}.checkpoint.parquet"
    adds = pq.read_table(classic, columns=["add", "remove"])
    (log / "_sidecars").mkdir()
    pq.write_table(adds.filter(adds["add"].is_valid()), log / "_sidecars/one.parquet")
    size = (log / "_sidecars/one.parquet").stat().st_size
    features = {"readerFeatures": ["v2Checkpoint"], "writerFeatures": ["v2Checkpoint"]}
    actions = [
        {"checkpointMetadata": {"version": 0}},
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"metaData": read_actions(root, "metaData")[0]},
        {"sidecar": {"path": "one.parquet", "sizeInBytes": size, "modificationTime": 1}},
    ]
    name = f"{0:020d}.checkpoint.1b2de352-ce26-4707-a36e-00b980bf2b18.json"
    (log / name).write_text("\n".join(map(json.dumps, actions)))
    classic.unlink()
    (log / "_last_checkpoint").write_text('{"version": 0, "size": 4}')
    assert read_ids(data_directory / "t/dt=b") == [2]


def test_added_column_is_null_in_older_files(local_directory):
    write_table(local_directory.local_path / "t", id=[1], dt=["a"])
    write_table(
        local_directory.local_path / "t",
        options={"schema_mode": "merge"},
        id=[2],
        dt=["a"],
        x=["new"],
    )
    assert read_rows(local_directory / "t", "id", "x") == [(1, None), (2, "new")]
    assert open_file_source(local_directory / "t").read_head([]).column_names == ["id", "x"]
    with raises_code("column_not_found", InputError, mentions=["'y'"]):
        read_rows(local_directory / "t", "id", "y")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_are_read_by_current_names(data_directory, mode):
    root = data_directory.local_path / "t"
    options = {"configuration": {"delta.columnMapping.mode": mode}}
    days = ["2027-01-01", "2027-01-02"]
    write_table(root, options=options, id=[1, 2], a=["a", "a"], b=["b", "b"], dt=days)
    assert not list(root.glob("dt=*"))
    assert read_rows(data_directory / "t/dt=2027-01-02", "id", "a", "dt") == [
        (2, "a", "2027-01-02")
    ]
    before = open_file_source(data_directory / "t")
    assert list(before.period_by_path.values()) == days

    (metadata,) = read_actions(root, "metaData")
    schema = json.loads(metadata["schemaString"])
    for field in schema["fields"]:
        field["name"] = {"a": "b", "b": "a", "dt": "day"}.get(field["name"], field["name"])
    append_commit(
        root,
        {"metaData": metadata | {"schemaString": json.dumps(schema), "partitionColumns": ["day"]}},
    )
    assert read_rows(data_directory / "t/day=2027-01-02", "id", "a", "b") == [(2, "b", "a")]
    assert open_file_source(data_directory / "t").fingerprint != before.fingerprint


def encode_bitmap(indices):
    return struct.pack("<I", 1681511377) + BitMap64(indices).serialize()


def frame_bitmap(bitmap):
    return struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))


def add_deletion_vector(root, add, indices, storage_type="u"):
    """Delete rows of the file of the action `add`, and return the path of the vector's file."""
    bitmap = encode_bitmap(indices)
    file_id = uuid.uuid4()
    path = root / f"ab/deletion_vector_{file_id}.bin"
    path.parent.mkdir(exist_ok=True)
    other_frame = frame_bitmap(encode_bitmap([1]))
    path.write_bytes(b"\1" + other_frame + frame_bitmap(bitmap))
    location = {
        "u": "ab" + base64.z85encode(file_id.bytes).decode(),
        "p": path.as_uri(),
        "i": base64.z85encode(bitmap + bytes(-len(bitmap) % 4)).decode(),
    }[storage_type]
    vector = {"storageType": storage_type, "pathOrInlineDv": location}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(indices)}
    vector |= {} if storage_type == "i" else {"offset": 1 + len(other_frame)}
    append_commit(
        root,
        {"remove": {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}},
        {"add": add | {"deletionVector": vector}},
    )
    return path


def write_table_with_vectors(root, row_count=12):
    options = {
        "configuration": {"delta.enableDeletionVectors": "true"},
        "writer_properties": deltalake.WriterProperties(max_row_group_size=3),
    }
    days = ["a"] * (row_count - 2) + ["b"] * 2
    write_table(root, options=options, id=list(range(row_count)), dt=days)
    (add,) = [add for add in read_actions(root, "add") if add["partitionValues"]["dt"] == "a"]
    return add


@pytest.mark.parametrize("storage_type", ["u", "i", "p"])
def test_deletion_vector_yields_the_same_rows_as_deltalake(data_directory, storage_type):
    if storage_type == "p" and data_directory.bucket:
        pytest.skip("The vector's absolute path is local.")
    root = data_directory.local_path / "t"
    add = write_table_with_vectors(root)
    before = open_file_source(data_directory / "t").fingerprint
    add_deletion_vector(root, add, [0, 4, 9], storage_type)
    expected = sorted(pa.table(deltalake.DeltaTable(root).scan())["id"].to_pylist())
    assert read_ids(data_directory / "t") == expected == [1, 2, 3, 5, 6, 7, 8, 10, 11]
    source = open_file_source(data_directory / "t")
    assert source.read_head([])["id"][0].as_py() == 1
    assert source.fingerprint != before


def test_corrupt_deletion_vector_raises(local_directory):
    root = local_directory.local_path / "t"
    path = add_deletion_vector(root, write_table_with_vectors(root), [4])
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with raises_code("corrupt_file", InputError, mentions=["deletion vector"]):
        read_ids(local_directory / "t")


@pytest.mark.parametrize("feature", ["catalogManaged", "notYetInvented"])
def test_unsupported_reader_feature_is_named_in_error(local_directory, feature):
    write_table(local_directory.local_path / "t", id=[1], dt=["a"])
    features = {"readerFeatures": [feature], "writerFeatures": [feature, "inCommitTimestamp"]}
    append_commit(
        local_directory.local_path / "t",
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
    )
    with pytest.raises(InputError, match=f"(?i){feature}") as caught:
        read_ids(local_directory / "t")
    assert caught.value.code == "unsupported_table_feature", caught.value


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_spark_vector_column_is_read(data_directory, has_checkpoint):
    root = data_directory.local_path / "t"
    vector = {"type": 1, "values": [0.25, 0.75]}
    write_table(root, id=[1, 2], probability=[vector] * 2, dt=["a", "b"])
    (metadata,) = read_actions(root, "metaData")
    schema = json.loads(metadata["schemaString"])
    field = schema["fields"][1]
    field["type"] = {"type": "udt", "class": "VectorUDT", "sqlType": field["type"]}
    if has_checkpoint:
        deltalake.DeltaTable(root).create_checkpoint()
        (checkpoint,) = root.glob("_delta_log/*.checkpoint.parquet")
        table = pq.read_table(checkpoint)
        rows = table.to_pylist()
        for row in filter(lambda row: row["metaData"], rows):
            row["metaData"]["schemaString"] = json.dumps(schema)
        pq.write_table(pa.Table.from_pylist(rows, table.schema), checkpoint)
    else:
        append_commit(root, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    log_files = sorted(root.glob("_delta_log/*"))
    assert read_rows(data_directory / "t/dt=b", "id", "probability") == [(2, vector)]
    assert sorted(root.glob("_delta_log/*")) == log_files


def test_corrupt_log_raises_without_quoting_values(data_directory):
    write_table(data_directory.local_path / "t", id=[1], dt=["a"])
    data_directory.write_files(
        {f"t/_delta_log/{1:020d}.json": '{"add": {"path": "x", "size": "Jane Doe"}}'}
    )
    with raises_code("invalid_table_log", InputError, mentions=["Delta Lake"]) as caught:
        read_ids(data_directory / "t/dt=a")
    assert "Jane" not in str(caught.value)


def test_shallow_clone_reads_source_files(local_directory):
    write_table(local_directory.local_path / "a b", id=[1], dt=["a"])
    shutil.copytree(
        local_directory.local_path / "a b/_delta_log",
        local_directory.local_path / "clone/_delta_log",
    )
    first_commit = local_directory.local_path / f"clone/_delta_log/{0:020d}.json"
    first_commit.write_text(
        first_commit.read_text().replace(
            '"path":"', f'"path":"{(local_directory.local_path / "a b").as_uri()}/'
        )
    )
    assert read_ids(local_directory / "clone/dt=a") == [1]


def test_missing_library_error_names_the_extra(local_directory, monkeypatch):
    write_table(local_directory.local_path / "t", id=[1], dt=["a"])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "swift_airflow.sources.lakes.delta", raising=False)
    with raises_code("missing_package", InputError, mentions=["swift-airflow[delta]"]):
        read_ids(local_directory / "t/dt=a")


def test_fingerprint_changes_only_with_live_files(data_directory):
    root = data_directory.local_path / "t"
    write_table(root, id=[9], dt=["a"])
    write_table(root, "overwrite", id=[1], dt=["a"])
    before = open_file_source(data_directory / "t/dt=a").fingerprint
    write_table(root, options={"schema_mode": "merge"}, id=[2], dt=["b"], x=[1])
    table = deltalake.DeltaTable(root)
    table.create_checkpoint()
    assert table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert open_file_source(data_directory / "t/dt=a").fingerprint == before
    write_table(root, id=[3], dt=["a"], x=[1])
    assert open_file_source(data_directory / "t/dt=a").fingerprint != before


@pytest.mark.integration
def test_reference_and_labels_can_be_tables(fitted, tmp_path):
    X, y = make_customers(3000, 5)
    rows = X.astype({"city": str}).assign(
        id=X.index, y=y, dt=[date(2027, 1, 1 + index // 500) for index in X.index]
    )
    labels = rows[["id", "y", "dt"]]
    deltalake.write_deltalake(tmp_path / "data", to_arrow(rows), partition_by=["dt"])
    deltalake.write_deltalake(
        tmp_path / "labels", to_arrow(labels.assign(y=1 - y)), partition_by=["dt"]
    )
    deltalake.write_deltalake(tmp_path / "labels", to_arrow(labels), mode="overwrite")
    reference = fit_from_files(
        fitted.model_path,
        tmp_path / "data",
        tmp_path / "out",
        None,
        "y",
        categories={"city": CITIES},
    )
    assert score_files(reference, tmp_path / "data/dt=2027-01-02").reference_periods == 6
    result = run_cli(
        *("loss", "--reference", reference, "--data", tmp_path / "data/dt=2027-01-02", "--json"),
        *(
            "--labels",
            tmp_path / "labels/dt=2027-01-02",
            "--label-column",
            "y",
            "--id-column",
            "id",
        ),
    ).json
    assert (result["status"], result["rows"]) == ("ok", 500)
