"""The command line: its commands, options, exit codes, and imports."""

import json
import os
import pty
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from swift_airflow import __version__
from swift_airflow.cli.commands import app
from swift_airflow.cli.options import add_setting_options
from swift_airflow.core.settings import EvaluationSettings
from tests.support import CITIES, make_customers, run_cli


@pytest.fixture
def score_arguments(fitted, tmp_path):
    """The arguments that score 500 rows without drift."""
    data_path = tmp_path / "data.parquet"
    make_customers(500)[0].to_parquet(data_path)
    return ["score", "--reference", fitted.reference_path, "--data", str(data_path)]


def assert_input_error(process, code):
    assert (process.exit_code, process.stdout) == (2, "")
    (line,) = process.stderr.splitlines()
    assert line.startswith("Error: ")
    assert line.endswith(f" [{code}]")


@pytest.mark.integration
def test_fit_transform_score_loss_and_backtest(fitted, tmp_path):
    X, y = make_customers(3000)
    X.assign(y=y, day=X.index // 500).to_csv(tmp_path / "reference.csv")
    faulty_rows = X[:500].assign(income=X.income[:500].to_numpy()[::-1] + 9, y=y)
    faulty_rows.to_csv(tmp_path / "faulty.csv")

    def run_command(line):
        return run_cli(*shlex.split(line), cwd=tmp_path)

    fit = run_command(
        f"fit --model {fitted.model_path} --data reference.csv --out r"
        f" --period-column day --label-column y --categories '{json.dumps({'city': CITIES})}'"
    )
    assert (fit.exit_code, os.path.dirname(fit.stdout)) == (0, str(tmp_path / "r"))
    assert run_command("transform --reference r --data faulty.csv --out b").exit_code == 0

    drift = run_command("score --reference r --batch b --out s --json --limit age=9 --ignore debt")
    assert (drift.exit_code, drift.json["drifted_features"], drift.stderr) == (3, ["income"], "")
    assert drift.stdout == (tmp_path / "s" / "result.json").read_text()
    rerun = run_cli(*shlex.split(drift.json["command"])[1:], "--json")
    assert rerun.json["features"] == drift.json["features"]
    assert run_command("score --reference r --data reference.csv").exit_code == 0

    loss = run_command("loss --reference r --data faulty.csv --label-column y")
    assert loss.exit_code == 3
    assert "income did the damage" in loss.stdout
    backtest = run_command("backtest --reference r --data reference.csv --period-column day")
    assert backtest.exit_code == 0
    assert "0 of 6 periods" in backtest.stdout


@pytest.mark.integration
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("score", "invalid_argument"),
        ("score --data absent", "data_not_found"),
        ("score --data . --alpha 7", "invalid_setting"),
        ("score --batch .", "artifact_not_found"),
        ("backtest --data .", "periods_not_found"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(fitted, tmp_path, line, code):
    process = run_cli(*line.split(), "--reference", fitted.reference_path, "--json", cwd=tmp_path)
    assert_input_error(process, code)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--fail-on-moved", {"fail_on_moved": True}),
        ("--no-fail-on-moved --min-rows=5", {"fail_on_moved": False, "min_rows": "5"}),
        ("--ignore -a --ignore b", {"ignore": ["-a", "b"]}),
        ("--ignore '' --limit ''", {"ignore": [], "limits": {}}),
    ],
)
def test_only_passed_flags_override_settings(line, expected):
    overrides = {}

    @click.command()
    @add_setting_options(EvaluationSettings)
    def record_overrides(settings):
        overrides.update({name: value for name, value in settings.items() if value is not None})

    assert CliRunner().invoke(record_overrides, line).exit_code == 0
    assert overrides == expected


@pytest.mark.integration
def test_limit_without_name_reports_expected_syntax():
    process = run_cli("score", "--reference", "r", "--data", "d", "--limit", "0.2")
    assert_input_error(process, "invalid_setting")
    assert "--limit" in process.stderr
    assert "NAME=VALUE" in process.stderr


def test_version_flag_prints_version():
    assert CliRunner().invoke(app, "--version").output == f"swift-airflow, version {__version__}\n"


def test_help_is_not_truncated_and_lists_settings_separately():
    overview = " ".join(CliRunner().invoke(app, "--help").output.split())
    assert all(f"{name} {command.help}" in overview for name, command in app.commands.items())
    options, settings = CliRunner().invoke(app, "score -h").output.split("Settings:")
    assert "--reference" in options
    assert "--decision-threshold" in settings


@pytest.mark.integration
def test_demo_fails_injected_faults_and_passes_seasonal_drift(tmp_path):
    output = run_cli("demo", cwd=tmp_path).stdout
    days = [line.split(maxsplit=3)[1:] for line in output.splitlines() if line[:4].isdigit()]
    no_fault = days[0][2]
    clean_statuses = [(drift, loss) for drift, loss, fault in days if fault == no_fault]
    assert set(clean_statuses) == {("ok", "ok"), ("moved", "ok")}
    assert (clean_statuses[0][0], clean_statuses[-1][0]) == ("ok", "moved")
    assert [drift for drift, _, fault in days if fault != no_fault] == ["drift"] * 3
    assert (days[-4][1], days[-1][1]) == ("degraded", "degraded")
    assert "channel = broker" in output
    assert "a wrong join?" in output
    assert "; annual_income did the damage." in output


@pytest.mark.integration
def test_demo_rejects_s3_output_without_writing(bucket):
    bucket.put_object("models/credit.json", b"user content")
    assert_input_error(run_cli("demo", "--out", bucket / ""), "invalid_argument")
    assert bucket.get_object("models/credit.json") == b"user content"


@pytest.mark.integration
def test_progress_is_shown_on_a_terminal(score_arguments):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "swift_airflow", *score_arguments]
    subprocess.run(command, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"500 rows read" in os.read(master_fd, 100_000)


@pytest.mark.integration
def test_score_with_cached_kernels_avoids_slow_imports(score_arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "swift_airflow", *score_arguments]
    command += ["--out", tmp_path / "out"]
    for _ in range(2):  # The first run may compile the kernels.
        process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numba" in modules
    assert not modules & {"pandas", "scipy.linalg", "scipy.stats", "boto3"}
    assert not modules & {"pydantic", "rich"}


@pytest.mark.integration
def test_score_needs_no_model_library_and_no_cache_directory(score_arguments):
    script = (
        "import sys, numba.core.caching\n"
        "numba.core.caching.CacheImpl._locator_classes = []\n"
        "from swift_airflow.cli import app\n"
        f"app({score_arguments!r}, standalone_mode=False)\n"
        "print(sorted({'xgboost', 'lightgbm', 'sklearn', 'shap', 'airflow'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith("OK")
    assert output.endswith("[]\n")


@pytest.mark.integration
def test_score_of_batch_names_unseen_category(fitted, tmp_path):
    make_customers(500, 1)[0].assign(city="Atlantis").to_parquet(tmp_path / "day")
    reference = ("--reference", fitted.reference_path)
    transform = run_cli("transform", *reference, "--data", "day", "--out", "b", cwd=tmp_path)
    assert transform.exit_code == 0
    score = run_cli("score", *reference, "--batch", "b", cwd=tmp_path)
    assert score.exit_code == 3
    assert "Atlantis" in score.stdout
