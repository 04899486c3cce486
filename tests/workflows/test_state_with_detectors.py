"""The state store with the drift and loss detectors, and with the histories of earlier formats."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from swift_airflow.artifacts.history import find_monitors, read_summaries
from swift_airflow.artifacts.state import MonitorState
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.model_page import RESULT_TYPES
from swift_airflow.workflows.output import OutputConfig
from tests.support import raises_code, score_files, write_partition
from tests.workflows.actions import list_history_actions, take_action

ARTIFACTS = Path(__file__).parents[1] / "artifacts"


def shift_income(frame):
    return frame["income"] + 25


def read_only_summaries(root):
    (location,) = find_monitors(FileSystem(), str(root), RESULT_TYPES)
    return read_summaries(FileSystem(), location)


def test_acceptance_revises_later_periods_and_holds_on_rerun(score_day, tmp_path):
    assert all(score_day(day, income=shift_income).status != "ok" for day in (1, 2))
    shutil.rmtree(tmp_path / "history" / "dt=2027-01-01")
    take_action(tmp_path / "history", "accept", "2027-01-01")
    rerun = score_day(1, income=shift_income)
    assert (rerun.status, rerun.accepted.everything) == ("ok", True)
    summaries = read_only_summaries(tmp_path / "history")
    assert [(item.status, item.drifted_features) for item in summaries] == [("ok", [])] * 2


def test_reverse_backfill_shows_verdicts_of_in_order_runs(fitted, tmp_path):
    data_paths = [
        write_partition(tmp_path, day, income=lambda frame, day=day: frame["income"] + 0.6 * day)
        for day in range(1, 15)
    ]
    shutil.copy(data_paths[8] / "a.parquet", data_paths[9])
    verdicts = []
    for name, paths in {"forward": data_paths, "reverse": data_paths[::-1]}.items():
        root = tmp_path / name
        results = [
            score_files(fitted.reference_path, path, root / path.name, root) for path in paths
        ]
        verdicts.append([(item.status, item.failure_names) for item in read_only_summaries(root)])
    assert verdicts[0] == verdicts[1]
    assert [result.status for result in results[::-1]] != [status for status, _ in verdicts[0]]


def test_acceptance_does_not_cover_rewritten_partition(fitted, tmp_path):
    def score(day, income):
        data_path = write_partition(tmp_path, day, income=income)
        history_path = tmp_path / "history"
        return score_files(fitted.reference_path, data_path, tmp_path / "out", history_path)

    score(1, shift_income)
    take_action(tmp_path / "history", "accept", "2027-01-01", ["income"])
    assert [score(day, np.nan).status for day in (1, 2, 3)] == ["drift"] * 3
    assert score(4, shift_income).status == "ok"


@pytest.mark.parametrize("name", ["format_1/loss", "format_2/loss", "format_2/drift"])
def test_history_of_earlier_format_is_imported_once(name, tmp_path):
    root = shutil.copytree(ARTIFACTS / name, tmp_path / "history")
    summaries = read_only_summaries(root)
    acceptances = list_history_actions(root)
    assert len(summaries) == len(list(root.glob("dt=*")))
    assert len(acceptances) == len(list(root.rglob("accepted.json")))
    (location,) = find_monitors(FileSystem(), str(root), RESULT_TYPES)
    MonitorState(FileSystem(), location).commit(lambda: None)
    for directory in root.glob("dt=*"):
        shutil.rmtree(directory)
    assert read_only_summaries(root) == summaries
    assert list_history_actions(root) == acceptances


def test_hours_of_format_2_are_imported_as_periods(tmp_path):
    for hour in ("00", "01"):
        target = tmp_path / "dt=2027-01-01" / f"hour={hour}"
        shutil.copytree(ARTIFACTS / "format_2/drift/dt=2027-01-01", target)
    labels = [summary.label for summary in read_only_summaries(tmp_path)]
    assert labels == ["2027-01-01T00", "2027-01-01T01"]


def test_output_path_of_hour_must_name_that_hour():
    data_paths = ["/data/dt=2027-01-01/hour=03"]
    output = OutputConfig("/out/dt=2027-01-01/hour=03")
    assert output.resolve_period(data_paths, "hourly") == "2027-01-01T03"
    assert output.resolve_period(["/data/dt=2027-01-01"], "daily") == "2027-01-01"
    with raises_code("conflicting_days"):
        OutputConfig("/out/dt=2027-01-01").resolve_period(data_paths, "hourly")
