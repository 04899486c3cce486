"""Iceberg tables written by pyiceberg, on a local disk and in S3."""

import gzip
import json
import struct
import sys
import uuid
from datetime import date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_airflow.exceptions import DataNotFoundError, InputError, StorageError
from swift_airflow.workflows.workspace import Workspace
from tests.sources.directories import open_file_source, read_ids, read_rows
from tests.sources.test_delta import encode_bitmap, frame_bitmap
from tests.storage.faulty_s3 import faulty_s3
from tests.support import make_customers, raises_code, score_files, summarize_result

pytest.importorskip("pyiceberg")

from pyiceberg import manifest, transforms
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.typedef import Record
from pyiceberg.types import StringType

DAYS = [date(2027, 1, 1), date(2027, 1, 2)]


class HintingCatalog(SqlCatalog):
    """Writes version-hint.text after each commit, for a reader without access to the catalog."""

    def commit_table(self, table, requirements, updates):
        response = super().commit_table(table, requirements, updates)
        directory, _, name = response.metadata_location.rpartition("/")
        with table.io.new_output(f"{directory}/version-hint.text").create(overwrite=True) as file:
            file.write(name.encode())
        return response


def create_table(location, rows, keys=("dt",), properties=None, catalog=None, **settings):
    """Create the table db.t with identity partitions."""
    catalog = catalog or HintingCatalog("test", uri="sqlite:///:memory:", **settings)
    catalog.create_namespace("db")
    rows = pa.table(rows)
    table = catalog.create_table("db.t", rows.schema, str(location), properties=properties or {})
    if keys:
        with table.update_spec() as spec:
            for key in keys:
                spec.add_identity(key)
    table.append(rows)
    return table


def list_metadata_files(root):
    return sorted((root / "metadata").glob("*.metadata.json"))


def add_file(table, rows, partition, content="DATA", file_format="PARQUET", **fields):
    """Commit a file that pyiceberg cannot write: a delete file, or one in a hidden partition."""
    path = f"{table.location()}/{uuid.uuid4()}.parquet"
    if isinstance(rows, bytes):
        Path(path).write_bytes(rows)
    else:
        pq.write_table(pa.table(rows), path)
    file = manifest.DataFile.from_args(
        content=manifest.DataFileContent[content],
        file_path=path,
        file_format=manifest.FileFormat[file_format],
        partition=Record(*partition),
        record_count=1 if isinstance(rows, bytes) else len(pa.table(rows)),
        file_size_in_bytes=len(table.io.new_input(path)),
        **fields,
    )
    file.spec_id = table.spec().spec_id
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def to_epoch_day(day):
    return (day - date(1970, 1, 1)).days


def test_overwritten_partition_yields_only_live_rows(fitted, bucket, s3_endpoint, tmp_path):
    day = make_customers(500, 1)[0].astype({"city": str})
    for root in (f"file://{tmp_path}/t", bucket / "t"):
        drifted = day.assign(income=0.0, dt=DAYS[0])
        table = create_table(
            root, drifted, **{"s3.endpoint": s3_endpoint, "s3.region": "us-east-1"}
        )
        table.append(pa.table(drifted.assign(dt=DAYS[1])))
        table.overwrite(pa.table(day.assign(dt=DAYS[0])), "dt = '2027-01-01'")
        for path in ("dt=2027-01-01", "data/dt=2027-01-01"):
            result = score_files(fitted.reference_path, f"{root}/{path}")
            assert summarize_result(result) == summarize_result(fitted.monitor.test(day))
        assert score_files(fitted.reference_path, f"{root}/dt=2027-01-02").status == "drift"


@pytest.mark.parametrize("hashed", ["false", "true"])
def test_all_path_forms_yield_only_live_rows(data_directory, hashed):
    rows = {"dt": [DAYS[0], DAYS[0], DAYS[1], None], "city": ["São Paulo/SP", "a+b", "x", "x"]}
    properties = {"write.object-storage.enabled": hashed}
    table = create_table(
        data_directory.local_path / "db/t",
        {"id": [91, 92, 93, 94]} | rows,
        ["dt", "city"],
        properties,
    )
    table.overwrite(pa.table({"id": [1, 2, 3, 4]} | rows))
    data_path = data_directory / "db"
    for path, expected in {
        "": [1, 2, 3, 4],
        "/t": [1, 2, 3, 4],
        "/t/data": [1, 2, 3, 4],
        "/t/data/**/*.parquet": [1, 2, 3, 4],
        "/t/data/dt=2027-01-0?": [1, 2, 3],
        "/t/data/dt=2027-01-01/city=S%C3%A3o+Paulo%2FSP": [1],
        "/t/dt=2027-01-01/city=a%2Bb": [2],
        "/t/city=x": [3, 4],
        "/t/dt=null": [4],
        "/*/data/dt=2027-01-02": [3],
    }.items():
        assert read_ids(data_path + path) == expected, path
    with raises_code("data_not_found", DataNotFoundError, mentions=["Iceberg"]):
        read_ids(f"{data_path}/t/data/dt=2027-01-03")


def test_hidden_partitions_work_as_paths_and_periods(data_directory):
    times = [datetime(2027, 1, 1, 5), datetime(2027, 1, 1, 23)]
    table = create_table(data_directory.local_path / "t", {"id": [1, 2], "ts": times}, keys=())
    table.update_spec().add_field("ts", transforms.DayTransform(), "ts_day").commit()
    for number, day in enumerate(DAYS, 3):
        rows = {"id": [number], "ts": [datetime(2027, 1, day.day)]}
        add_file(table, rows, [to_epoch_day(day)])
    # The first file predates the partition spec, so its rows are filtered.
    assert read_ids(data_directory / "t/data/ts_day=2027-01-01") == [1, 2, 3]
    assert read_ids(data_directory / "t/ts_day=2027-01-02") == [4]
    assert open_file_source(data_directory / "t").resolve_period_column(None) == "ts"
    assert read_ids(data_directory / "t/ts=2027-01-01T23") == [2]
    with raises_code("unknown_partition_key", InputError, mentions=["ts_day"]):
        read_ids(data_directory / "t/dt=2027-01-01")


def test_file_that_predates_the_partition_spec_is_filtered(local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1, 2], "dt": DAYS}, keys=())
    table.update_spec().add_identity("dt").commit()
    table.append(pa.table({"id": [3, 4], "dt": [DAYS[1], date(2027, 1, 3)]}))
    assert read_ids(local_directory / "t") == [1, 2, 3, 4]
    assert read_ids(local_directory / "t/dt=2027-01-03") == [4]
    assert read_ids(local_directory / "t/dt=2027-01-02") == [2, 3]


def test_columns_are_tracked_through_schema_evolution(data_directory):
    table = create_table(
        data_directory.local_path / "t",
        {"id": [1], "a": ["a"], "b": ["b"], "c": ["c"], "dt": DAYS[:1]},
    )
    before = open_file_source(data_directory / "t").fingerprint
    table.update_schema().add_column("new", StringType()).commit()
    assert open_file_source(data_directory / "t").fingerprint == before
    table.update_schema().rename_column("a", "z").delete_column("c").commit()
    table.update_schema().rename_column("b", "a").add_column("c", StringType()).commit()
    assert open_file_source(data_directory / "t").fingerprint != before
    table.append(
        pa.table({"id": [2], "z": ["Z"], "a": ["A"], "dt": DAYS[:1], "new": ["N"], "c": ["C"]})
    )
    rows = read_rows(data_directory / "t/dt=2027-01-01", "id", "z", "a", "c", "new")
    assert rows == [(1, "a", "b", None, None), (2, "Z", "A", "C", "N")]
    names = ("id", "z", "a", "c", "new")
    expected = table.scan(selected_fields=names).to_arrow().sort_by("id").to_pylist()
    assert rows == [tuple(row[name] for name in names) for row in expected]
    with raises_code("column_not_found", InputError, mentions=["'b'"]):
        read_rows(data_directory / "t", "id", "b")


def test_initial_default_fills_added_column_in_older_files(local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1], "dt": DAYS[:1]})
    table.update_schema().add_column("x", StringType()).commit()
    latest_file = list_metadata_files(local_directory.local_path / "t")[-1]
    content = json.loads(latest_file.read_text())
    content["schemas"][-1]["fields"][-1]["initial-default"] = "web"
    latest_file.write_text(json.dumps(content))
    assert read_rows(local_directory / "t", "id", "x") == [(1, "web")]


def test_imported_files_are_read_by_column_name(local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1], "a": ["native"]}, keys=())
    pq.write_table(
        pa.table({"id": [2], "a": ["added"]}), local_directory.local_path / "imported.parquet"
    )
    table.add_files([local_directory / "imported.parquet"])
    table.update_schema().rename_column("a", "b").commit()
    assert read_rows(local_directory / "t", "id", "b") == [(1, "native"), (2, "added")]


def test_position_deletes_are_applied(data_directory):
    rows = {"id": list(range(12)), "dt": [DAYS[0]] * 10 + [DAYS[1]] * 2}
    table = create_table(
        data_directory.local_path / "t", rows, properties={"write.parquet.row-group-limit": "3"}
    )
    (task,) = table.scan("dt = '2027-01-01'").plan_files()
    before = open_file_source(data_directory / "t/dt=2027-01-01").fingerprint
    deletes = {"file_path": [task.file.file_path] * 3 + ["another"], "pos": [0, 4, 9, 1]}
    add_file(table, deletes, [to_epoch_day(DAYS[0])], "POSITION_DELETES")
    expected = sorted(table.scan().to_arrow()["id"].to_pylist())
    assert read_ids(data_directory / "t") == expected == [1, 2, 3, 5, 6, 7, 8, 10, 11]
    assert open_file_source(data_directory / "t").read_head([])["id"][0].as_py() == 1
    assert open_file_source(data_directory / "t/dt=2027-01-01").fingerprint != before


def test_deletion_vector_yields_the_same_rows_as_pyiceberg(data_directory):
    rows = {"id": list(range(6)), "dt": DAYS[:1] * 6}
    table = create_table(data_directory.local_path / "t", rows)
    (task,) = table.scan().plan_files()
    content = b"PFA1"
    blobs = []
    for location, indices in (("another", [1]), (task.file.file_path, [0, 4])):
        frame = frame_bitmap(encode_bitmap(indices))
        blob = {
            "type": "deletion-vector-v1",
            "fields": [],
            "snapshot-id": -1,
            "sequence-number": -1,
        }
        blob |= {"offset": len(content), "length": len(frame)}
        blobs.append(blob | {"properties": {"referenced-data-file": location}})
        content += frame
    footer = json.dumps({"blobs": blobs}).encode()
    content += b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
    add_file(table, content, [to_epoch_day(DAYS[0])], "POSITION_DELETES", "PUFFIN")
    expected = table.scan().to_arrow()["id"].to_pylist()
    assert read_ids(data_directory / "t") == expected == [1, 2, 3, 5]


def add_equality_delete(table, rows, partition=()):
    schema = table.schema().select(*rows)
    field_ids = [field.field_id for field in schema.fields]
    keys = pa.table(rows, schema.as_arrow())
    add_file(table, keys, partition, "EQUALITY_DELETES", equality_ids=field_ids)


KEYS = st.lists(
    st.tuples(st.sampled_from([1, 2, None]), st.sampled_from(["x", "y", None])),
    min_size=1,
    max_size=4,
)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from(["append", "a", "b", "ab"]), KEYS), max_size=4))
def test_equality_deletes_remove_only_earlier_rows(tmp_path_factory, steps):
    root = tmp_path_factory.mktemp("equality")
    live_rows = [{"id": 0, "a": 1, "b": "x"}, {"id": 1, "a": None, "b": "y"}]
    table = create_table(root, pa.Table.from_pylist(live_rows), keys=())
    for index, (step, keys) in enumerate(steps, 1):
        rows = [{"id": 10 * index + offset, "a": a, "b": b} for offset, (a, b) in enumerate(keys)]
        if step == "append":
            table.append(pa.Table.from_pylist(rows, table.schema().as_arrow()))
            live_rows += rows
        else:
            add_equality_delete(table, {name: [row[name] for row in rows] for name in step})
            deleted = [[row[name] for name in step] for row in rows]
            live_rows = [row for row in live_rows if [row[name] for name in step] not in deleted]
    assert read_ids(root) == [row["id"] for row in live_rows]


def test_equality_delete_applies_in_its_partition_even_after_its_column_is_dropped(data_directory):
    rows = {"id": [1, 2, 3], "key": [7, 8, 7], "dt": [DAYS[0], *DAYS]}
    table = create_table(data_directory.local_path / "t", rows)
    before = open_file_source(data_directory / "t").fingerprint
    add_equality_delete(table, {"key": [7]}, [to_epoch_day(DAYS[0])])
    assert open_file_source(data_directory / "t").fingerprint != before
    table.update_schema().delete_column("key").commit()
    assert read_ids(data_directory / "t") == [2, 3]


def test_equality_delete_is_not_skipped_by_the_statistics_of_another_column(tmp_path):
    table = create_table(tmp_path, {"id": [1, 2], "dt": DAYS[:1] * 2}, keys=())
    bounds = {2: struct.pack("<i", to_epoch_day(DAYS[1]))}
    rows = pa.table({"id": [1], "dt": DAYS[1:]}, table.schema().as_arrow())
    fields = {"equality_ids": [1], "lower_bounds": bounds, "upper_bounds": bounds}
    add_file(table, rows, [], "EQUALITY_DELETES", **fields)
    assert read_ids(tmp_path / "dt=2027-01-01") == read_ids(tmp_path) == [2]


def test_too_many_equality_deletes_raise(local_directory, monkeypatch):
    monkeypatch.setattr("swift_airflow.sources.lakes.iceberg.MAX_EQUALITY_DELETE_ROWS", 1)
    table = create_table(local_directory.local_path / "t", {"id": [1, 2, 3]}, keys=())
    add_equality_delete(table, {"id": [1, 2]})
    with raises_code("unsupported_table_feature", InputError, mentions=["equality deletes"]):
        read_ids(local_directory / "t")


def test_avro_file_raises_only_for_its_partition(local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1, 2], "dt": DAYS})
    add_file(table, {"id": [1]}, [to_epoch_day(DAYS[0])], file_format="AVRO")
    with raises_code("unsupported_table_feature", InputError, mentions=["AVRO"]):
        read_ids(local_directory / "t/dt=2027-01-01")
    assert read_ids(local_directory / "t/dt=2027-01-02") == [2]


def test_name_mapping_resolves_files_without_field_ids(local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1], "a": ["native"]}, keys=())
    mapping = [{"field-id": 1, "names": ["id"]}, {"field-id": 2, "names": ["a", "legacy"]}]
    with table.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": json.dumps(mapping)})
    add_file(table, {"id": [2], "legacy": ["imported"]}, [])
    expected = [tuple(row.values()) for row in table.scan().to_arrow().sort_by("id").to_pylist()]
    assert (
        read_rows(local_directory / "t", "id", "a") == expected == [(1, "native"), (2, "imported")]
    )


def test_wrong_file_size_in_manifest_is_ignored(data_directory):
    table = create_table(data_directory.local_path / "t", {"id": list(range(500))}, keys=())
    (task,) = table.scan().plan_files()
    pq.write_table(pq.read_table(task.file.file_path), task.file.file_path, compression="none")
    assert Path(task.file.file_path).stat().st_size != task.file.file_size_in_bytes
    assert read_ids(data_directory / "t") == list(range(500))


def test_partition_fetches_only_its_manifests(bucket, s3_endpoint, monkeypatch, local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1], "dt": DAYS[:1]})
    for day in range(2, 6):
        table.append(pa.table({"id": [day], "dt": [date(2027, 1, day)]}))
    local_directory.bucket = bucket
    path = local_directory / "t/dt=2027-01-03"
    requests = []
    with faulty_s3(s3_endpoint, lambda request: requests.append(request.path)) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert read_ids(path) == [3]
    assert sum(request.endswith("-m0.avro") for request in requests) == 1


def test_periods_of_one_snapshot_share_its_manifests(local_directory):
    root = local_directory.local_path / "t"
    create_table(root, {"id": [1, 2], "dt": DAYS}, keys=())
    workspace = Workspace().pin_tables()
    workspace.open_files(f"{root}/dt=2027-01-01")
    for file in (root / "metadata").glob("*.avro"):
        file.unlink()
    assert read_ids(workspace.open_files(f"{root}/dt=2027-01-02").slices) == [2]


def test_metadata_file_or_hint_decides_the_version(data_directory):
    root = data_directory.local_path / "t"
    table = create_table(root, {"id": [1], "dt": DAYS[:1]})
    for number in (2, 3):
        table.append(pa.table({"id": [number], "dt": DAYS[:1]}))
    *_, first, second, third = list_metadata_files(root)
    assert read_ids(data_directory / f"t/metadata/{first.name}") == [1]
    assert read_ids(data_directory / f"t/metadata/{third.name}/dt=2027-01-01") == [1, 2, 3]
    data_directory.write_files({"t/metadata/version-hint.text": second.name})
    assert read_ids(data_directory / "t") == [1, 2]  # The third commit may have failed.
    for hint in (first.name, "", "7"):
        data_directory.write_files({"t/metadata/version-hint.text": hint})
        with raises_code("ambiguous_table_version", InputError, mentions=["iceberg://"]):
            read_ids(data_directory / "t")


def test_bigquery_export_is_read_despite_its_placeholder(local_directory):
    root = local_directory.local_path / "t"
    create_table(root, {"id": [1], "dt": DAYS[:1]})
    *earlier_files, current = list_metadata_files(root)
    current.rename(root / "metadata/v1767225600.metadata.json")
    for file in earlier_files:
        file.unlink()
    local_directory.write_files(
        {
            "t/metadata/v0.metadata.json": '{"current-snapshot-id": -1}',
            "t/metadata/version-hint.text": "1767225600",
        }
    )
    assert read_ids(local_directory / "t") == [1]


def test_metadata_file_is_read_without_listing(bucket, s3_endpoint, monkeypatch, local_directory):
    table = create_table(local_directory.local_path / "t", {"id": [1, 2], "dt": DAYS})
    local_directory.bucket = bucket
    path = local_directory / f"t/metadata/{Path(table.metadata_location).name}/dt=2027-01-02"

    def deny_listing(request):
        return "AccessDenied" if "list-type" in request.path else None

    with faulty_s3(s3_endpoint, deny_listing) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert read_ids(path) == [2]
        with pytest.raises(StorageError):
            read_ids(bucket / "t")


def test_hadoop_metadata_is_read_despite_stale_version_hint(local_directory):
    root = local_directory.local_path / "t"
    create_table(root, {"id": [1], "dt": DAYS[:1]}).append(pa.table({"id": [2], "dt": DAYS[:1]}))
    for number, file in enumerate(list_metadata_files(root), 7):  # v10 sorts before v9 as text.
        local_directory.write_files(
            {f"t/metadata/v{number}.gz.metadata.json": gzip.compress(file.read_bytes())}
        )
        file.unlink()
    local_directory.write_files({"t/metadata/version-hint.text": "9"})
    assert read_ids(local_directory / "t") == [1, 2]


def test_copied_table_is_read_from_the_copy(local_directory):
    create_table(
        local_directory.local_path / "t",
        {"id": [1], "dt": DAYS[:1]},
        properties={"format-version": "1"},
    )
    (local_directory.local_path / "t").rename(local_directory.local_path / "moved")
    assert read_ids(local_directory / "moved/data/dt=2027-01-01") == [1]


@pytest.mark.parametrize("pattern", ["*.metadata.json", "snap-*.avro", "*-m0.avro"])
def test_corrupt_metadata_raises_input_error(local_directory, pattern):
    create_table(local_directory.local_path / "t", {"id": [1], "dt": DAYS[:1]})
    file = max((local_directory.local_path / "t/metadata").glob(pattern))
    file.write_bytes(file.read_bytes()[:200])
    with raises_code("invalid_table_log", InputError, mentions=["Iceberg"]):
        read_ids(local_directory / "t")


def test_missing_library_error_names_the_extra(local_directory, monkeypatch):
    create_table(local_directory.local_path / "t", {"id": [1], "dt": DAYS[:1]})
    monkeypatch.setitem(sys.modules, "pyiceberg.manifest", None)
    monkeypatch.delitem(sys.modules, "swift_airflow.sources.lakes.iceberg", raising=False)
    with raises_code("missing_package", InputError, mentions=["swift-airflow[iceberg]"]):
        read_ids(local_directory / "t")
