"""Iceberg tables that are read through SQL, REST and Glue catalogs on this machine."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.locations import LocationProvider

from swift_airflow.exceptions import DataNotFoundError, InputError, StorageError
from swift_airflow.operators.connection import build_filesystem
from swift_airflow.sources.base import ReadRequest
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import normalize_path
from swift_airflow.storage.s3_client import create_connection
from swift_airflow.workflows.workspace import Workspace
from tests.sources.directories import open_file_source, read_ids
from tests.sources.readers import format_error_chain
from tests.sources.test_iceberg import DAYS, create_table
from tests.storage.faulty_s3 import faulty_s3
from tests.support import raises_code

TABLE = "iceberg://lake/db.t"
ROWS = {"id": [1, 2], "dt": DAYS}
CLOSED_ENDPOINT = "http://127.0.0.1:1"


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/catalog.db"
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", uri)
    with SqlCatalog("lake", uri=uri) as catalog:
        yield catalog


def get_s3_properties(endpoint, key="testing"):
    keys = {"s3.access-key-id": key, "s3.secret-access-key": "testing-secret"}
    return keys | {"s3.endpoint": endpoint, "s3.region": "us-east-1"}


def read_through_airflow(path):
    source = Workspace(build_filesystem("aws_default")).open_files(path)
    return [
        i
        for chunk in source.iter_chunks(ReadRequest(["id"]))
        for i in chunk.table["id"].to_pylist()
    ]


@contextmanager
def serve_rest_catalog(table, get_config=dict):
    """Serve one table to the bearer of the token that the client ada:s3cr3t can obtain."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_json(self, status, value):
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            if "client_secret=s3cr3t" in form:
                self.send_json(200, {"access_token": "test-token", "token_type": "bearer"})
            else:
                self.send_json(401, {"error": "invalid_client", "error_description": form})

        def do_GET(self):
            if self.headers["Authorization"] != "Bearer test-token":
                self.send_json(401, {"error": {"message": "Denied", "type": "Auth", "code": 401}})
            elif self.path.startswith("/v1/config"):
                self.send_json(200, {"defaults": {}, "overrides": {}})
            elif self.path.startswith("/v1/namespaces/db/tables/t"):
                metadata = json.loads(table.metadata.model_dump_json())
                location = {"metadata-location": table.metadata_location}
                self.send_json(200, location | {"metadata": metadata, "config": get_config()})
            else:
                self.send_json(404, {"error": {"message": "None", "type": "Missing", "code": 404}})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "directory"), [("write.data.path", "custom"), ("write.metadata.path", "t/data")]
)
def test_custom_location_is_read_only_through_the_metadata(catalog, tmp_path, name, directory):
    properties = {name: f"file://{tmp_path}/custom"}
    table = create_table(tmp_path / "t", ROWS | {"id": [8, 9]}, ["dt"], properties, catalog)
    table.overwrite(pa.table(ROWS))
    assert read_ids(f"{TABLE}/dt=2027-01-02") == [2]
    assert read_ids(f"{table.metadata_location}/dt=2027-01-02") == [2]
    partition = tmp_path / directory / "dt=2027-01-02"
    for path in (partition, partition / "*.parquet", next(partition.iterdir())):
        with raises_code("table_data_file", InputError, mentions=["iceberg://"]):
            read_ids(path)


def test_data_file_is_recognized_by_its_footer(tmp_path):
    with pq.ParquetWriter(
        tmp_path / "a.parquet", pa.table(ROWS).schema, store_schema=False
    ) as file:
        file.write_table(pa.table(ROWS))
        file.add_key_value_metadata({"iceberg.schema": "{}"})
    with raises_code("table_data_file", InputError, mentions=["iceberg://"]):
        read_ids(tmp_path)
    exported = pa.table(ROWS).replace_schema_metadata({"iceberg.schema": "{}"})
    pq.write_table(exported, tmp_path / "a.parquet")
    assert read_ids(tmp_path) == [1, 2]


def test_failed_commit_is_not_read(catalog, tmp_path):
    table = create_table(tmp_path / "t", ROWS, catalog=catalog)
    write_metadata = SqlCatalog._write_metadata

    def write_and_fail(*arguments, **options):
        write_metadata(*arguments, **options)
        raise ConnectionError

    failing_commit = mock.patch.object(SqlCatalog, "_write_metadata", staticmethod(write_and_fail))
    with failing_commit, pytest.raises(ConnectionError):
        table.overwrite(pa.table(ROWS | {"id": [8, 9]}))
    assert read_ids(TABLE) == [1, 2]
    ways = ["iceberg://", ".metadata.json", "version-hint.text"]
    with raises_code("ambiguous_table_version", InputError, mentions=ways):
        read_ids(tmp_path / "t/dt=2027-01-01")


def test_nessie_layout_is_read(catalog, tmp_path):
    def get_location(provider, new_version=0):
        return provider.new_metadata_location(f"00000-{uuid.uuid4()}.metadata.json")

    with mock.patch.object(LocationProvider, "new_table_metadata_file_location", get_location):
        table = create_table(tmp_path / "t", ROWS, catalog=catalog)
        table.append(pa.table(ROWS | {"id": [3, 4]}))
    assert read_ids(f"{TABLE}/dt=2027-01-01") == [1, 3]
    assert set(open_file_source(TABLE).period_by_path.values()) == set(map(str, DAYS))


def test_pinned_workspace_reads_one_snapshot(catalog, tmp_path):
    table = create_table(tmp_path / "t", ROWS, catalog=catalog)
    workspace = Workspace().pin_tables()
    workspace.open_files(f"{TABLE}/dt=2027-01-01")
    table.overwrite(pa.table(ROWS | {"id": [8, 9]}))
    assert read_ids(workspace.open_files(f"{TABLE}/dt=2027-01-02").slices) == [2]
    assert read_ids(f"{TABLE}/dt=2027-01-02") == [9]


def test_invalid_catalog_paths_raise(catalog, monkeypatch):
    with raises_code("data_not_found", DataNotFoundError, mentions=["db.t"]):
        read_ids(TABLE)
    with raises_code("invalid_catalog", InputError, mentions=["PYICEBERG_CATALOG__OTHER__URI"]):
        read_ids("iceberg://other/db.t")
    for path in ("iceberg://lake", "iceberg://lake/t/dt=1", "iceberg://ada:s3cr3t@lake/db.t"):
        with raises_code("invalid_path", InputError) as caught:
            normalize_path(path)
        assert "s3cr3t" not in str(caught.value)
    with raises_code("invalid_path", InputError):
        FileSystem().get_backend(TABLE)
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", "unknown://ada:s3cr3t@127.0.0.1:1/db")
    with raises_code("invalid_catalog", InputError) as caught:
        read_ids(TABLE)
    assert "s3cr3t" not in format_error_chain(caught.value)


def test_rest_catalog_provides_credentials_to_every_shard(bucket, s3_endpoint, monkeypatch):
    table = create_table(bucket / "t", ROWS, **get_s3_properties(s3_endpoint))
    monkeypatch.setenv("AWS_ENDPOINT_URL", CLOSED_ENDPOINT)
    valid_keys = ["first"]

    def check_key(request):
        is_valid = f"Credential={valid_keys[-1]}/" in request.headers["Authorization"]
        return None if is_valid else "ExpiredToken"

    with (
        faulty_s3(s3_endpoint, check_key) as endpoint,
        serve_rest_catalog(table, lambda: get_s3_properties(endpoint, valid_keys[-1])) as uri,
    ):
        monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", uri)
        monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__TOKEN", "test-token")
        source = open_file_source(f"{TABLE}/dt=2027-01-02")
        assert "testing-secret" not in repr(source.slices)
        assert read_ids(source.slices) == [2]
        valid_keys.append("second")
        assert source.read_head([])["id"].to_pylist() == [2]


@pytest.mark.integration
def test_airflow_connection_logs_in_to_rest_catalog(tmp_path, monkeypatch):
    def set_connection(password):
        fields = {"conn_type": "iceberg", "host": uri, "login": "ada", "password": password}
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps(fields))

    with serve_rest_catalog(create_table(tmp_path / "t", ROWS)) as uri:
        set_connection("s3cr3t")
        assert read_through_airflow(f"{TABLE}/dt=2027-01-02") == [2]
        with raises_code("data_not_found", DataNotFoundError):
            read_through_airflow("iceberg://lake/db.other")
        set_connection("mistyped")
        with raises_code("catalog_failure", StorageError) as caught:
            read_through_airflow(TABLE)
        assert "mistyped" not in format_error_chain(caught.value)


def test_aws_connection_is_a_glue_catalog(bucket, s3_endpoint, monkeypatch):
    client = boto3.client("glue", endpoint_url=s3_endpoint)
    catalog = GlueCatalog("lake", client, **get_s3_properties(s3_endpoint))
    table = create_table(bucket / "t", ROWS, catalog=catalog)
    with table.transaction() as transaction:  # A table must not redirect the reader's requests.
        transaction.set_properties({"client.endpoint": CLOSED_ENDPOINT})
    monkeypatch.setenv("AWS_ENDPOINT_URL", CLOSED_ENDPOINT)
    extra = {"region_name": "us-east-1", "endpoint_url": s3_endpoint}
    fields = {"conn_type": "aws", "login": "testing", "password": "testing", "extra": extra}
    for name in ("LAKE", "AWS_DEFAULT"):
        monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(fields))
    assert read_through_airflow(f"{TABLE}/dt=2027-01-01") == [1]


def test_catalog_credentials_without_an_endpoint_use_the_tasks(bucket, s3_endpoint, monkeypatch):
    table = create_table(bucket / "t", ROWS, **get_s3_properties(s3_endpoint))
    monkeypatch.setenv("AWS_ENDPOINT_URL", CLOSED_ENDPOINT)
    credentials = {"s3.access-key-id": "vended", "s3.secret-access-key": "testing-secret"}
    with serve_rest_catalog(table, lambda: credentials) as uri:
        filesystem = FileSystem(
            lambda: create_connection(s3_endpoint), lambda _: {"uri": uri, "token": "test-token"}
        )
        assert Workspace(filesystem).open_files(TABLE).read_head([]).num_rows == 1
