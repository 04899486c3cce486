"""Test that PartitionSensor succeeds only when a partition is complete."""

import asyncio
import json
import os
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferred

from swift_airflow import InputError, StorageError
from swift_airflow.operators import BadInput, PartitionSensor
from swift_airflow.operators.triggers import PartitionTrigger
from tests.support import raises_code

TODAY = datetime.now(UTC).date().isoformat()
HOUR = 3600


def poke_sensor(path, context=None, **arguments):
    sensor = PartitionSensor(task_id="wait", data_path=str(path), aws_conn_id=None, **arguments)
    return sensor.poke(context or {})


def write_files(directory, ages):
    """Write files. `ages` maps each name to the seconds since its modification."""
    for name, age in ages.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("" if path.name == "_SUCCESS" else "x\n1\n")
        os.utime(path, (time.time() - age,) * 2)


@pytest.mark.parametrize(
    ("ages", "options", "is_complete"),
    [
        ({}, {}, False),
        ({"a.csv": 0}, {}, False),
        ({"a.csv": HOUR, "b.csv": 0}, {}, False),
        ({"a.csv": HOUR}, {}, True),
        ({"a.csv": HOUR}, {"require_success": True}, False),
        ({"a.csv": 1, "_SUCCESS": 0}, {"require_success": True}, True),
        ({"_SUCCESS": 0}, {}, True),
        ({"a.csv": 1, "../_SUCCESS": 0}, {}, True),
        ({"a.csv": 0, "../_SUCCESS": HOUR}, {}, False),
        ({"a.csv": HOUR, "b.csv.part": HOUR}, {}, False),
        ({"a.csv": HOUR, "_temporary/0/b.csv": HOUR}, {}, False),
        ({"h=1/a.csv": 1, "h=1/_SUCCESS": 0, "h=2/a.csv": 0}, {}, False),
    ],
)
def test_files_are_complete_after_marker_or_quiet_time(tmp_path, ages, options, is_complete):
    write_files(tmp_path / f"dt={TODAY}", ages)
    assert poke_sensor(tmp_path / f"dt={TODAY}", **options) is is_complete


def test_table_partition_is_complete_after_commit(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for day, is_complete in (("2020-01-01", False), (TODAY, True)):
        rows = pa.table({"x": [1], "dt": [day]})
        deltalake.write_deltalake(tmp_path, rows, mode="append", partition_by=["dt"])
        write_files(tmp_path / f"dt={TODAY}", {"uncommitted.parquet": HOUR})
        assert poke_sensor(tmp_path / f"dt={TODAY}") is is_complete


def test_overdue_partition_fails_unless_writer_is_active(tmp_path):
    directory = tmp_path / "dt=2020-01-01"
    with raises_code("partition_overdue", BadInput, mentions=["2020-01-01", "give_up_after"]):
        poke_sensor(directory)
    assert poke_sensor(directory, give_up_after=None) is False
    write_files(directory, {"a.csv": 0})
    assert poke_sensor(directory) is False


def test_scheduled_run_counts_from_its_due_time(tmp_path):
    def make_context(run_type, days_ago):
        due = datetime.now(UTC) - timedelta(days_ago)
        return {"dag_run": SimpleNamespace(run_type=run_type, run_after=due)}

    directory = tmp_path / f"dt={datetime.now(UTC).date() - timedelta(5)}"
    assert poke_sensor(directory, make_context("scheduled", 0)) is False
    for context in (
        make_context("scheduled", 2),
        make_context("manual", 0),
        make_context("backfill", 0),
    ):
        with raises_code("partition_overdue", BadInput):
            poke_sensor(directory, context)


def test_invalid_day_is_bad_input(tmp_path):
    task = Mock()
    with raises_code("invalid_day", BadInput, mentions=["YYYY-MM-DD", "monday"]):
        poke_sensor(tmp_path, {"ti": task}, day="monday")
    assert task.xcom_push.call_args.kwargs["value"]["code"] == "invalid_day"


def test_storage_error_is_pushed_to_xcom(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "swift_airflow.sources.listing.get_arrival_status", Mock(side_effect=StorageError("No."))
    )
    task = Mock()
    with pytest.raises(StorageError):
        poke_sensor(tmp_path, {"ti": task})
    task.xcom_push.assert_called_once_with(
        key="swift_error", value={"error": "No.", "code": "storage_failure"}
    )


def test_date_in_parent_directory_is_not_the_day(tmp_path):
    assert poke_sensor(tmp_path / "model_20200115" / "latest") is False


def test_missing_future_period_fails_immediately(tmp_path):
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    assert poke_sensor(tmp_path / f"dt={tomorrow}") is False
    with raises_code("period_in_future", BadInput, mentions=["2072-01-01"]):
        poke_sensor(tmp_path / "dt=2072-01-01")


def test_overdue_time_counts_from_end_of_period(tmp_path):
    start = datetime.now(UTC) - timedelta(hours=3)
    with raises_code("partition_overdue", BadInput):
        poke_sensor(tmp_path / f"{start:dt=%F/hour=%H}", give_up_after=timedelta(hours=1))
    assert (
        poke_sensor(tmp_path / f"dt={(start - timedelta(3)).date()}", frequency="weekly") is False
    )


def defer_sensor(path, **arguments):
    """Return a deferred sensor, and its trigger after a round trip through JSON."""
    sensor = PartitionSensor(
        task_id="wait", data_path=str(path), deferrable=True, poke_interval=0.01, **arguments
    )
    with pytest.raises(TaskDeferred) as caught:
        sensor.execute({})
    assert caught.value.timeout == timedelta(hours=12)
    class_path, trigger_arguments = caught.value.trigger.serialize()
    assert class_path == "swift_airflow.operators.triggers.PartitionTrigger"
    return sensor, PartitionTrigger(**json.loads(json.dumps(trigger_arguments)))


def run_trigger(trigger, while_waiting=lambda: None):
    async def get_event():
        event = asyncio.ensure_future(anext(trigger.run()))
        await asyncio.sleep(0.1)
        assert not event.done()
        while_waiting()
        return (await asyncio.wait_for(event, 10)).payload

    return asyncio.run(get_event())


def test_trigger_fires_when_partition_is_complete(tmp_path):
    sensor, trigger = defer_sensor(tmp_path / f"dt={TODAY}")
    event = run_trigger(trigger, lambda: write_files(tmp_path / f"dt={TODAY}", {"_SUCCESS": 0}))
    assert sensor.execute_complete({}, event) is None
    assert sensor.execute({}) is None  # A complete partition needs no trigger.


@pytest.mark.parametrize(
    ("error", "expected_class"),
    [(StorageError("No."), StorageError), (InputError("No."), BadInput)],
)
def test_trigger_error_is_raised_by_task(tmp_path, monkeypatch, error, expected_class):
    sensor, trigger = defer_sensor(tmp_path / f"dt={TODAY}")
    target = "swift_airflow.sources.listing.get_arrival_status"
    event = run_trigger(trigger, lambda: monkeypatch.setattr(target, Mock(side_effect=error)))
    with raises_code(error.code, expected_class):
        sensor.execute_complete({}, event)


def test_deferrable_sensor_respects_soft_fail(tmp_path):
    arguments = {"data_path": f"{tmp_path}/dt=2020-01-01", "deferrable": True, "soft_fail": True}
    with pytest.raises(AirflowSkipException):
        PartitionSensor(task_id="wait", **arguments).execute({})


def test_deferrable_defaults_to_airflow_option(monkeypatch):
    assert not PartitionSensor(task_id="wait", data_path="data").deferrable
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "true")
    assert PartitionSensor(task_id="wait", data_path="data").deferrable
