"""Test that the command line addresses a monitor by its directory."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from swift_airflow.cli.commands import app
from tests.operators.monitor_runs import (
    make_config,
    read_result,
    run_monitor,
    write_data,
    write_periods,
)
from tests.support import raises_code


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def monitor(fitted, tmp_path):
    """A config and three periods. The DAG has run for the first, and the second has a fault."""
    config = make_config(tmp_path, fitted.model_path, with_labels=True, limits={"age": 3})
    periods = write_periods(config, "2026-01-01", 17, with_labels=True)[-3:]
    write_data(config, periods[1], income=None)
    run_monitor(config, periods[0])
    return config, periods


def test_score_accept_and_page(monitor):
    config, periods = monitor
    target = ["--monitor", config.directory, "--period", periods[1].label]
    assert run_command("score", *target).exit_code == 3
    result = read_result(config, "drift", periods[1])
    assert [item["day"] for item in result["history"]][-1] == periods[0].label
    assert {item["name"]: item["limit"] for item in result["features"]}["age"] == 3

    assert run_command("score", *target, "--ignore", "income").exit_code == 0
    assert read_result(config, "drift", periods[1]) == result

    assert run_command("accept", *target, "--feature", "income").exit_code == 0
    assert run_command("score", *target).exit_code == 0
    assert "income" in run_command("accept", "--monitor", config.directory, "--list").stdout
    assert run_command("accept", *target, "--undo").exit_code == 0
    assert run_command("score", *target).exit_code == 3
    page_path = Path(run_command("page", "--monitor", config.directory).stdout.strip())
    assert page_path == Path(config.directory, "page/index.html")
    assert periods[1].label in page_path.read_text()


def test_loss_backtest_and_fit(monitor):
    config, periods = monitor
    target = ["--monitor", config.directory, "--day", periods[2].label]
    assert run_command("loss", *target).exit_code == 0
    assert read_result(config, "loss", periods[2])["labelled_rows"] == 300
    run_command("score", *target)
    backtest = json.loads(run_command("backtest", "--monitor", config.directory, "--json").stdout)
    assert [day["status"] == "ok" for day in backtest["days"]] == [True, False, True]
    assert len(backtest["loss_days"]) == 3
    reference_id = read_result(config, "drift", periods[0])["reference_id"]
    assert run_command("fit", *target).stdout.strip().endswith(reference_id)


def test_copy_of_monitor_is_independent(monitor, tmp_path):
    config, periods = monitor
    copy = shutil.copytree(config.directory, tmp_path / "copy" / config.name)
    assert run_command("score", "--monitor", copy, "--period", periods[2].label).exit_code == 0
    assert read_result(config, "drift", periods[2]) is None


def test_invalid_arguments(monitor):
    config, _ = monitor
    target = ["--monitor", config.directory]
    for code, mentioned, arguments in [
        ("artifact_not_found", "monitor.json", ["score", "--monitor", config.output_path]),
        ("artifact_not_found", "fit --monitor", ["score", *target, "--period", "2025-01-01"]),
        ("invalid_period", "monday", ["score", *target, "--period", "monday"]),
        ("invalid_argument", "--reference", ["score", "--data", "data"]),
        ("invalid_argument", "--model", ["fit", *target, "--model", "other.json"]),
        ("invalid_argument", "--history", ["accept", "--period", "2026-01-01"]),
    ]:
        with raises_code(code, mentions=[mentioned]):
            run_command(*arguments)
