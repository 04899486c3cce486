"""The `accept`, `dismiss` and `silence` commands."""

import shlex

import pytest
from click.testing import CliRunner

from swift_airflow.cli import app
from tests.support import raises_code, score_files, write_partition


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def score_fault(fitted, tmp_path):
    data_path = write_partition(tmp_path, 1, 1000, income=0)
    root = tmp_path / "a history"
    return lambda: score_files(fitted.reference_path, data_path, root / data_path.name, root)


@pytest.mark.parametrize("kind", ["accept", "dismiss", "silence"])
def test_command_of_alert_is_recorded_and_printed_command_undoes_it(score_fault, kind):
    def is_covered():
        result = score_fault()
        return bool(
            {"accept": result.accepted, "dismiss": result.dismissal, "silence": result.silence}[
                kind
            ]
        )

    result = score_fault()
    (command,) = [
        line for line in result.summary().splitlines() if f"swift-airflow {kind} " in line
    ]
    output = run_command(*shlex.split(command)[1:], "--by", "grace", "--reason", "Two\nlines")
    assert is_covered()
    run_command(*shlex.split(output.partition("To undo it: swift-airflow")[2]), "--by", "ada")
    assert not is_covered()
    (line,) = run_command(kind, "--history", result.history_path, "--list").splitlines()
    assert all(text in line for text in ("income", "by grace on 2", "Two lines", "Undone by ada"))


def test_list_takes_no_other_option(score_fault):
    with raises_code("invalid_argument", mentions=["--list"]):
        run_command("silence", "--history", score_fault().history_path, "--list", "--undo")


def test_reason_that_is_not_utf_8_is_recorded(score_fault):
    flags = "--history", score_fault().history_path
    run_command("dismiss", *flags, "--reason", "caf\udce9")
    assert "caf?" in run_command("dismiss", *flags, "--list")


def test_undo_command_keeps_the_spaces_of_a_path(fitted, tmp_path):
    root = tmp_path / "two  spaces"
    score_files(fitted.reference_path, write_partition(tmp_path, 1, income=0), root / "out", root)
    assert str(root) in shlex.split(run_command("dismiss", "--history", root).splitlines()[-1])
