"""A history keeps the results of every series, each under the correct day."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from swift_airflow import InputError, SWIFTMonitor
from swift_airflow.parsing.dates import find_partition_time
from swift_airflow.workflows.backtest import run_backtest
from swift_airflow.workflows.evaluate_drift import score_partition
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_customers, raises_code, run_cli, score_files, write_partition
from tests.workflows.actions import take_action


@pytest.fixture(scope="module")
def other_reference_path(fitted, tmp_path_factory):
    """The reference of a model with another name."""
    monitor = SWIFTMonitor(fitted.model, name="other").fit(make_customers(3000, 5)[0])
    return monitor.save(tmp_path_factory.mktemp("other"))


def score_files_loss(reference_path, data_path, output_path, history_path):
    output = OutputConfig(output_path, history_path)
    return score_loss(Workspace(), reference_path, data_path, LabelConfig("y"), None, output, {})


@pytest.mark.parametrize("thread_count", [1, 3])
def test_result_kinds_and_models_can_share_history(
    fitted, other_reference_path, tmp_path, thread_count
):
    history_path = tmp_path / "history"
    tasks = {
        "loss": (score_files_loss, fitted.reference_path),
        "drift": (score_files, fitted.reference_path),
        "other": (score_files, other_reference_path),
    }
    for day in (1, 2, 3):
        data_path = write_partition(tmp_path, day)
        with ThreadPoolExecutor(thread_count) as pool:
            futures = [
                pool.submit(score, path, data_path, tmp_path / name / data_path.name, history_path)
                for name, (score, path) in tasks.items()
            ]
        results = [future.result() for future in futures]
    for result in results:
        assert [summary.day for summary in result.history] == ["2027-01-01", "2027-01-02"]
    assert len(list(history_path.rglob("scores.parquet"))) == 9


def test_output_relocates_copy_but_conflicts_with_other_output(fitted, tmp_path):
    reference_path = fitted.reference_path
    history_path = tmp_path / "history"
    for day in (1, 2):
        data_path = write_partition(tmp_path, day)
        entry_path = history_path / data_path.name
        loss_path = tmp_path / "loss" / data_path.name
        loss = score_files_loss(reference_path, data_path, loss_path, history_path)
        drift = score_files(reference_path, data_path, entry_path, history_path)
    assert len(loss.history) == len(drift.history) == 1
    with raises_code("output_path_in_use", InputError, mentions=[entry_path, "drift", "'churn'"]):
        score_files_loss(reference_path, data_path, entry_path, history_path)
    assert json.loads((entry_path / "result.json").read_text())["status"] == "ok"


def test_relocated_copy_keeps_its_acceptance(fitted, other_reference_path, tmp_path):
    history_path = tmp_path / "history"

    def score_day(day, reference_path, output_root):
        data_path = write_partition(tmp_path, day)
        return score_files(reference_path, data_path, output_root / data_path.name, history_path)

    score_day(1, other_reference_path, tmp_path / "other")
    take_action(history_path, "accept", "2027-01-01")
    score_day(1, fitted.reference_path, history_path)
    (relocated,) = score_day(2, other_reference_path, tmp_path / "other").history
    (replacement,) = score_day(2, fitted.reference_path, history_path).history
    assert relocated.accepted
    assert not replacement.accepted


def test_rerun_keeps_report_of_earlier_run(fitted, tmp_path):
    output_path = tmp_path / "out"
    failed = score_files(fitted.reference_path, write_partition(tmp_path, 1, income=0), output_path)
    rerun = score_files(fitted.reference_path, write_partition(tmp_path, 1), output_path)
    assert "<title>Drift:" in Path(failed.report_path).read_text()
    assert "<title>OK:" in Path(rerun.report_path).read_text()
    assert (output_path / "report.html").read_text() == Path(rerun.report_path).read_text()
    stored = json.loads(Path(failed.report_path).with_name("result.json").read_text())
    assert stored["drifted_features"] == ["income"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("s3://b/dt=2027-01-31", "2027-01-31"),
        ("s3://b/dt=2027-01-31/region=eu/part-20270201.parquet", "2027-01-31"),
        ("s3://b/dt=2027-01-31/features", "2027-01-31"),
        ("s3://b/year=2027/month=1/day=31/features", "2027-01-31"),
        ("/model_20260115/2027/01/31/*.csv", "2027-01-31"),
        ("/model_20260115/events_20270131.csv", "2027-01-31"),
        ("/model_20260115/latest", None),
        ("/model_20260115/latest.parquet", None),
        ("/models/2026-01-15/latest", None),
        ("/trained=2026-01-15/latest", None),
    ],
)
def test_find_partition_time_ignores_unrelated_dates(path, expected):
    assert find_partition_time(path) == expected


def test_date_in_parent_directory_does_not_override_run_day(fitted, tmp_path):
    data_path = tmp_path / "model_20260115" / "latest"
    data_path.mkdir(parents=True)
    for seed, day in enumerate(["2027-01-01", "2027-01-02"]):
        make_customers(500, seed)[0].to_parquet(data_path / "a.parquet")
        output = OutputConfig(tmp_path / "out", tmp_path / "history", run_period=day)
        result = score_partition(Workspace(), fitted.reference_path, data_path, output, {})
    assert result.day == "2027-01-02"
    assert [summary.day for summary in result.history] == ["2027-01-01"]


def test_conflicting_path_dates_raise_unless_day_is_passed(fitted, tmp_path):
    data_path = write_partition(tmp_path, 1)
    output_path = tmp_path / "dt=2027-01-04"
    with raises_code("conflicting_days", InputError, mentions=["2027-01-01", "2027-01-04"]):
        score_files(fitted.reference_path, data_path, output_path)
    output = OutputConfig(output_path, period="2027-01-01")
    result = score_partition(Workspace(), fitted.reference_path, data_path, output, {})
    assert result.day == "2027-01-01"


def test_state_follows_reruns_and_outlives_deleted_results(fitted, tmp_path):
    history_path = tmp_path / "out"

    def score_day(day, **changes):
        data_path = write_partition(tmp_path, day, **changes)
        output_path = history_path / data_path.name
        return score_files(fitted.reference_path, data_path, output_path, history_path)

    score_day(1)
    score_day(2, income=0)
    assert [summary.status for summary in score_day(3).history] == ["ok", "drift"]
    score_day(2)
    (history_path / "dt=2027-01-01" / "result.json").unlink()
    assert [summary.status for summary in score_day(3).history] == ["ok", "ok"]


@pytest.mark.integration
def test_setting_overrides_apply_to_verdict_and_its_command(fitted, tmp_path):
    monitor = SWIFTMonitor.load(fitted.reference_path).set_params(ignore=["income"])
    reference_path = monitor.save(tmp_path / "reference")
    data_path = write_partition(tmp_path, 1, income=0)
    assert score_files(reference_path, data_path).status == "ok"
    with_limit = score_files(reference_path, data_path, limits={"prediction": 0.1})
    assert with_limit.prediction.limit == 0.1
    without_ignore = score_files(reference_path, data_path, ignore=[])
    rerun = run_cli(*shlex.split(without_ignore.command)[1:], "--json")
    assert rerun.json["drifted_features"] == without_ignore.drifted_features == ["income"]


@pytest.mark.parametrize("path", ["data", "data/dt=2027-01-01"])
def test_backtest_accepts_single_day(fitted, tmp_path, path):
    write_partition(tmp_path, 1)
    result = run_backtest(
        Workspace(), fitted.reference_path, tmp_path / path, None, OutputConfig(), {}
    )
    assert [(summary.day, summary.status) for summary in result.days] == [("2027-01-01", "ok")]
