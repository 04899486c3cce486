"""Test that the plugin finds reports with any XCom backend, and serves no other file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from swift_airflow import StorageError
from swift_airflow.plugin import reports
from swift_airflow.plugin.exceptions import PageError, convert_storage_error
from swift_airflow.plugin.reports import ReportReader
from swift_airflow.plugin.xcom import read_error_xcom, read_summary_xcom
from tests.storage.faulty_s3 import faulty_s3
from tests.support import score_files, write_partition

ROOT_SETTING = "AIRFLOW__SWIFT_AIRFLOW__REPORT_ROOT"
BACKEND_SCRIPT = """
import json, pathlib, pytest
from airflow.providers.common.io.xcom.backend import XComObjectStorageBackend as Backend
from swift_airflow.plugin.exceptions import PageError
from swift_airflow.plugin.xcom import AlertSummary, read_summary_xcom

reference = Backend.serialize_value({"report_path": "/a"}, dag_id="d", run_id="r", task_id="t")
assert reference.startswith("file://")
assert read_summary_xcom(reference) == AlertSummary("/a")
assert read_summary_xcom(json.dumps(reference)) == AlertSummary("/a")

pathlib.Path(reference.removeprefix("file://")).unlink()
with pytest.raises(PageError, match="xcom_backend"):
    read_summary_xcom(reference)
"""


def get_error_status(function, *arguments):
    with pytest.raises(PageError) as caught:
        function(*arguments)
    return caught.value.status_code


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_SETTING, str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.mark.integration
def test_summary_is_read_from_object_storage_backend(tmp_path):
    backend = "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend"
    environment = os.environ | {
        "AIRFLOW__CORE__XCOM_BACKEND": backend,
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{tmp_path}/xcom",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_COMPRESSION": "gzip",
    }
    command = [sys.executable, "-c", BACKEND_SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_inline_summary_needs_no_backend():
    summary = {"report_path": "/a"}
    assert read_summary_xcom(summary).report_path == "/a"
    assert read_summary_xcom(json.dumps(summary)).report_path == "/a"
    assert read_summary_xcom(None) is read_summary_xcom({"report_path": 7}) is None
    assert read_error_xcom({"error": "No column."}) == "No column."
    with pytest.raises(PageError, match="xcom_backend"):
        read_summary_xcom("file:///xcom/of/a/backend/that/only/workers/have.json")


def test_xcom_never_instantiates_a_class():
    serialized_object = {"__classname__": "builtins.tuple", "__version__": 1, "__data__": [1]}
    assert get_error_status(read_summary_xcom, {"nested": serialized_object}) == 502


def test_unset_report_root_error_names_the_setting():
    with pytest.raises(PageError, match=ROOT_SETTING):
        ReportReader()


def test_only_reports_under_root_are_served(fitted, tmp_path, root):
    data = write_partition(tmp_path, 1)
    inside = score_files(fitted.reference_path, data, root / "day").report_path
    outside = score_files(fitted.reference_path, data, tmp_path / "root-2").report_path
    (root / "link").symlink_to(tmp_path / "root-2")
    (root / "report.html").write_text("foreign file")
    (root / "result.json").write_text("foreign file")
    reader = ReportReader()
    assert reader.read_html(inside) == Path(inside).read_text()
    forbidden_paths = [outside, "../root-2/report.html", "link/report.html", "report.html"]
    for path in [str(root / name) for name in forbidden_paths]:
        assert (
            get_error_status(reader.read_html, path)
            == get_error_status(reader.read_history, path)
            == 403
        )
    assert get_error_status(reader.read_html, str(root / "day/result.json")) == 403
    assert get_error_status(reader.read_html, str(root / "gone/report.html")) == 404


@pytest.mark.parametrize("output", ["history", "elsewhere"])
def test_history_reflects_rerun_and_writes_nothing(fitted, tmp_path, root, output):
    def score_day(day, **changes):
        data = write_partition(tmp_path, day, **changes)
        return score_files(fitted.reference_path, data, root / output / data.name, root / "history")

    first = score_day(1).report_path
    score_day(2, income=0)
    score_day(3)
    repaired = score_day(2)
    files = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    days = ReportReader().read_history(first).log.summaries
    assert [(day.day[-1], day.status) for day in days] == [("1", "ok"), ("2", "ok"), ("3", "ok")]
    assert days[1].report_path == repaired.report_path
    assert files == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


@pytest.mark.parametrize("directory", ["dt=2027-01-01", "loss/dt=2027-01-01"])
def test_history_supports_format_1(monkeypatch, directory):
    root = Path(__file__).parents[1] / "artifacts" / "format_1"
    monkeypatch.setenv(ROOT_SETTING, str(root))
    history = ReportReader().read_history(f"{root}/{directory}/report.html")
    assert history.log.summaries[-1].day == "2027-01-01"


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("hang", 504, "did not answer"),
        ("AccessDenied", 502, "s3:ListBucket"),
        ("SlowDown", 502, "SlowDown. Try again"),
        ("drop", 502, "cannot reach S3"),
    ],
)
def test_s3_fault_maps_to_status_code_and_cause(s3_endpoint, monkeypatch, fault, status, cause):
    monkeypatch.setattr(reports, "S3_TIMEOUT_SECONDS", 1 if fault == "hang" else 30)
    monkeypatch.setenv(ROOT_SETTING, "s3://ml-data")
    with faulty_s3(s3_endpoint, lambda request: fault) as endpoint:
        connection = {"conn_type": "aws", "extra": {"endpoint_url": endpoint}}
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(connection))
        with pytest.raises(StorageError) as caught:
            ReportReader().read_html("s3://ml-data/day/report.html")
    page_error = convert_storage_error(caught.value)
    assert page_error.status_code == status
    assert cause in str(page_error)
