"""Test that a monitor evaluates labels whenever they arrive, and alerts once for each failure."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest

from swift_airflow.operators import InsufficientData, LossDegraded
from swift_airflow.workflows.monitors.loss import list_recent_periods
from tests.operators.monitor_runs import (
    make_config,
    make_rows,
    read_result,
    run_monitor,
    write_data,
    write_labels,
    write_periods,
)


@pytest.fixture
def config(fitted, tmp_path):
    return make_config(tmp_path, fitted.model_path, with_labels=True, labels_due_days=3)


@pytest.fixture
def periods(config):
    """Six periods without labels, after 14 with them."""
    write_periods(config, "2026-01-01", 14, with_labels=True)
    return write_periods(config, "2026-01-15", 6)


def run_loss_states(config, periods):
    runs = [run_monitor(config, period) for period in periods]
    assert {run.states["score"] for run in runs} == {"success"}
    return [run.states["loss"] for run in runs]


def test_late_labels_are_evaluated_once_by_next_run(config, periods):
    assert run_loss_states(config, periods[:2]) == ["skipped"] * 2
    write_labels(config, periods[0])
    run = run_monitor(config, periods[2])
    assert run.xcom["loss", "summary"]["period"] == periods[0].label
    assert run.xcom["loss", "return_value"].endswith(f"loss/dt={periods[0].label}")
    assert read_result(config, "loss", periods[0])["labelled_rows"] == 300
    assert read_result(config, "loss", periods[0].shift(-1)) is None  # It is in the reference.
    assert run_loss_states(config, periods[3:4]) == ["skipped"]


def test_overdue_labels_fail_once(config, periods):
    assert run_loss_states(config, periods[:3]) == ["skipped"] * 3
    run = run_monitor(config, periods[3])
    assert isinstance(run.errors["loss"], InsufficientData)
    assert run.errors["loss"].alert["period"] == periods[0].label
    assert run.states["score"] == "success"
    write_labels(config, periods[1])
    assert run_loss_states(config, periods[4:5]) == ["success"]


def test_degradation_fails_one_run_and_its_reruns(config, periods):
    config = replace(config, labels_due_days=10)
    write_data(config, periods[0], income=make_rows(periods[0])[0].income.to_numpy()[::-1])
    run_monitor(config, periods[0])
    write_labels(config, periods[0], lambda labels: labels[:-1])
    for _ in range(2):
        assert isinstance(run_monitor(config, periods[1]).errors["loss"], LossDegraded)
    write_labels(config, periods[0])
    run = run_monitor(config, periods[2])
    assert (run.states["loss"], run.xcom["loss", "summary"]["status"]) == ("success", "degraded")


def test_invalid_labels_fail_one_run_and_block_no_other_period(config, periods):
    run_monitor(config, periods[0])
    write_labels(config, periods[0], lambda labels: labels.assign(y=7))
    write_labels(config, periods[1])
    assert run_monitor(config, periods[1]).errors["loss"].code == "invalid_label"
    assert read_result(config, "loss", periods[1])["status"] == "ok"
    assert run_loss_states(config, periods[2:3]) == ["skipped"]


def test_expired_labels_keep_verdict(config, periods, tmp_path):
    write_labels(config, periods[0])
    run_monitor(config, periods[0])
    shutil.rmtree(tmp_path / "labels")
    assert run_monitor(config, periods[3]).states["loss"] == "skipped"
    assert read_result(config, "loss", periods[0])["status"] == "ok"


def test_earlier_labels_are_evaluated_when_partition_is_missing(config, periods, tmp_path):
    run_monitor(config, periods[0])
    write_labels(config, periods[0])
    shutil.rmtree(tmp_path / "data" / f"dt={periods[1].label}")
    states = run_monitor(config, periods[1]).states
    assert (states["wait"], states["emit_drift"], states["loss"]) == (
        "failed",
        "skipped",
        "success",
    )


def test_day_param_evaluates_only_that_period(config, periods):
    run_monitor(config, periods[0])
    for period in periods[:2]:
        write_labels(config, period)
    run_monitor(config, periods[5], day=periods[1].label)
    assert [bool(read_result(config, "loss", period)) for period in periods[:2]] == [False, True]


def test_wrong_labels_path_fails_when_labels_are_due(config, periods, tmp_path):
    config = replace(config, labels_path=f"{tmp_path}/wrong/{{period}}")
    assert run_loss_states(config, [periods[0], periods[3]]) == ["skipped", "failed"]


@pytest.mark.slow
def test_one_file_of_positives_is_evaluated_as_it_matures(fitted, tmp_path):
    config = make_config(
        tmp_path, fitted.model_path, with_labels=True, label_maturity_days=6, labels_due_days=3
    )
    periods = write_periods(config, "2026-01-01", 22)
    frames = []
    for index, period in enumerate(periods):
        X, y = make_rows(period)
        write_data(config, period, id=X.id + 1000 * index)
        labels = pd.DataFrame({"id": X.id + 1000 * index, "y": y}).query("y == 1")
        delays = pd.to_timedelta((labels.index % 20 == 0) * 5, "D")
        frames.append(labels.assign(time=pd.Timestamp(period.day) + delays))
    pd.concat(frames).to_parquet(tmp_path / "chargebacks.parquet")
    config = replace(
        config, labels_path=str(tmp_path / "chargebacks.parquet"), label_time_column="time"
    )
    ages = []
    for period in periods[14:]:
        assert run_monitor(config, period).states["loss"] in ("success", "skipped")
        ages.append(read_result(config, "loss", periods[14])["label_age_days"])
    assert ages == [0, 1, 2, 2, 4, 4, None, None]
    result = read_result(config, "loss", periods[14])
    assert (result["status"], result["labelled_rows"]) == ("ok", 300)
    assert read_result(config, "loss", periods[-1])["status"] == "ok"


@pytest.mark.parametrize(
    ("frequency", "count"), [("hourly", 38), ("daily", 15), ("weekly", 3), ("monthly", 2)]
)
def test_number_of_checked_periods_is_bounded(tmp_path, frequency, count):
    config = make_config(tmp_path, "model.json", data_path="/data/{period}", frequency=frequency)
    assert len(list_recent_periods(config, config.parse_period("2026-03-02T05:00"))) == count
