"""S3 faults: errors, dropped connections, conflicts, expired credentials and killed writers."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest

from swift_airflow import InputError, StorageError
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.s3_client import S3Connection
from swift_airflow.workflows.evaluate_drift import score_batches, score_partition
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace
from tests.storage.faulty_s3 import build_error_response, faulty_s3
from tests.support import make_customers, raises_code, run_cli, score_files, summarize_result

FRAME = make_customers(500, 1)[0]
CONFLICT = build_error_response("ConditionalRequestConflict", 409)


@pytest.fixture(scope="module")
def large_file():
    """A frame and its Parquet bytes, which are too large for one request."""
    frame = make_customers(400_000, 2)[0].assign(flat=np.random.default_rng(0).random(400_000))
    frame["income"] += frame["flat"] / 100
    return frame, frame.to_parquet(row_group_size=50_000, compression=None)


def score_batch(fitted, batch):
    return score_batches(Workspace(), fitted.reference_path, [batch], OutputConfig(), {})


def test_listing_paginates_and_excludes_sibling_prefixes(fitted, bucket):
    content = FRAME[:2].to_csv().encode()
    with ThreadPoolExecutor(4) as pool:
        keys = [f"dt=2027-01-1/{index}.csv" for index in range(1010)]
        list(pool.map(bucket.put_object, keys, itertools.repeat(content)))
    for key in ("dt=2027-01-10/a.csv", "dt=2027-01-1/_SUCCESS", "dt=2027-01-1.csv"):
        bucket.put_object(key, content)
    bucket.put_object("dt=2027-01-1/", b"")
    assert score_files(fitted.reference_path, bucket / "dt=2027-01-1").rows == 2020
    assert score_files(fitted.reference_path, bucket / "dt=2027-01-1/10?.csv").rows == 20


@pytest.mark.parametrize("fault", ["InternalError", "SlowDown", "drop", "cut"])
def test_transient_faults_do_not_change_result(
    fitted, bucket, s3_endpoint, monkeypatch, large_file, fault
):
    frame, content = large_file
    data, counter = bucket.put_object("data/a.parquet", content), itertools.count(1)
    with faulty_s3(s3_endpoint, lambda request: None if next(counter) % 5 else fault) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        result = score_batch(
            fitted, transform_partition(Workspace(), fitted.reference_path, data, bucket / "batch")
        )
    assert next(counter) > 15
    assert summarize_result(result) == summarize_result(fitted.monitor.test(frame))


def test_next_file_is_prefetched(fitted, bucket, s3_endpoint, monkeypatch, large_file):
    frame, content = large_file
    for name in "ab":
        bucket.put_object(f"data/{name}.parquet", content)
    second_requested = threading.Event()
    wait_results = []

    def delay_first_file(request):
        if request.path.endswith("b.parquet"):
            second_requested.set()
        elif request.path.endswith("a.parquet") and all(wait_results):
            wait_results.append(second_requested.wait(30))

    with faulty_s3(s3_endpoint, delay_first_file) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert score_files(fitted.reference_path, bucket / "data").rows == 2 * len(frame)
    assert wait_results
    assert all(wait_results)


def test_expired_credentials_are_refreshed_during_read(fitted, bucket, s3_endpoint, large_file):
    frame, content = large_file
    data, read_counter, sessions = bucket.put_object("a.parquet", content), itertools.count(), []

    def inject_fault(request):
        is_expired = "Credential=key0/" in request.headers["Authorization"]
        return "ExpiredToken" if is_expired and next(read_counter) > 8 else None

    with faulty_s3(s3_endpoint, inject_fault) as endpoint:

        def connect():
            session = boto3.Session(f"key{len(sessions)}", "secret", "token")
            sessions.append(session)
            return S3Connection(session.client("s3", endpoint_url=endpoint))

        result = score_partition(
            Workspace(FileSystem(connect)), fitted.reference_path, data, OutputConfig(), {}
        )
    assert len(sessions) == 2
    assert summarize_result(result) == summarize_result(fitted.monitor.test(frame))


@pytest.mark.parametrize("existing", [None, b"other"])
def test_conditional_write_is_retried_after_conflict(bucket, s3_endpoint, monkeypatch, existing):
    if existing:
        bucket.put_object("claim", existing)
    responses = iter([CONFLICT, CONFLICT])
    with faulty_s3(s3_endpoint, lambda request: next(responses, None)) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        path = bucket / "claim"
        assert FileSystem().get_backend(path).create_if_absent(path, b"new") == (not existing)
    assert bucket.get_object("claim") == (existing or b"new")


def test_persistent_conflict_stops_at_max_attempts(bucket, s3_endpoint, monkeypatch):
    requests = []
    with faulty_s3(s3_endpoint, lambda request: requests.append(request) or CONFLICT) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        path = bucket / "claim"
        with raises_code("storage_failure", StorageError, [path, "ConditionalRequestConflict"]):
            FileSystem().get_backend(path).create_if_absent(path, b"new")
    assert len(requests) == 2


@pytest.mark.parametrize("denied", ["list-type", "a.parquet", "batch.json"])
def test_access_denied_raises_storage_error_without_secrets(
    fitted, bucket, s3_endpoint, monkeypatch, denied
):
    bucket.put_object("data/a.parquet", FRAME.to_parquet())
    with faulty_s3(
        s3_endpoint, lambda request: "AccessDenied" if denied in request.path else None
    ) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with raises_code("storage_failure", StorageError, ["AccessDenied"]) as caught:
            transform_partition(
                Workspace(), fitted.reference_path, bucket / "data", bucket / "batch"
            )
    assert "testing-secret" not in str(caught.value)
    assert bucket.list_keys("batch") == []


def test_path_with_credentials_is_rejected_without_quoting_them(fitted):
    with raises_code("invalid_path", InputError) as caught:
        score_files(fitted.reference_path, "s3://key:hunter/2@bucket/data")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("interrupted_file", ["rows.parquet", "batch.json"])
def test_killed_writer_preserves_previous_batch(fitted, bucket, s3_endpoint, interrupted_file):
    old = bucket.put_object("old", FRAME[:300].to_parquet())
    new = bucket.put_object("new", FRAME.to_parquet())
    batch = transform_partition(Workspace(), fitted.reference_path, old, bucket / "batch")
    arguments = ["transform", "--reference", fitted.reference_path, "--data", new, "--out", batch]
    write_started = threading.Event()

    def inject_fault(request):
        if request.command == "PUT" and interrupted_file in request.path:
            write_started.set()
            return "drop"

    with faulty_s3(s3_endpoint, inject_fault) as endpoint:
        environment = os.environ | {"AWS_ENDPOINT_URL": endpoint}
        with subprocess.Popen(
            [sys.executable, "-m", "swift_airflow", *arguments], env=environment
        ) as process:
            assert write_started.wait(120)
            process.kill()
    assert score_batch(fitted, batch).rows == 300
    assert run_cli(*arguments).exit_code == 0
    assert score_batch(fitted, batch).rows == 500
    assert bucket.list_keys("batch") == ["batch/batch.json", "batch/rows.parquet"]
