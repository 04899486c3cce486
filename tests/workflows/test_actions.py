"""Dismissals, silences and incidents, with a toy detector and then with the real ones."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from swift_airflow.core import history
from swift_airflow.results.action_requests import ActionRequest, parse_until
from swift_airflow.results.actions import Fault
from swift_airflow.results.history import History
from swift_airflow.storage.local import LocalBackend
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.model_page import RESULT_TYPES
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import raises_code, score_files, write_partition
from tests.workflows.actions import list_history_actions, take_action
from tests.workflows.toy_monitor import ToyFailures, ToyMonitor, ToyResult, get_day, get_hour

FAULT = 50
NOW = datetime(2027, 7, 1, 12, tzinfo=UTC)


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    monkeypatch.setitem(RESULT_TYPES, ToyResult.kind, ToyResult)
    monkeypatch.setattr(history, "DEFAULT_RETENTION", history.Retention(4, 2))
    return ToyMonitor(tmp_path)


def run_days(monitor, values, start=0):
    return [monitor.run(get_day(index), value) for index, value in enumerate(values, start)]


def list_incidents(monitor):
    incidents = [item.to_incident() for item in monitor.read_log().incidents]
    return [(item.start[-2:], item.last_period[-2:], item.resolution) for item in incidents]


def test_incident_is_ended_once_by_the_next_passing_period(monitor):
    results = run_days(monitor, [0, FAULT, FAULT, 0, 0])
    assert [item.incident and item.incident.start for item in results] == [
        None,
        get_day(1),
        get_day(1),
        None,
        None,
    ]
    assert [bool(item.ended_incident) for item in results] == [False, False, False, True, False]
    ended = results[3].ended_incident
    assert (ended.last_period, ended.features, ended.resolution) == (
        get_day(2),
        ("x",),
        "recovered",
    )
    rerun = monitor.run(get_day(3), 0)
    assert (rerun.ended_incident, rerun.is_latest, rerun.replaced_status) == (None, False, "ok")


def test_rerun_of_period_that_ended_an_incident_writes_the_same_result(monitor):
    results = run_days(monitor, [FAULT, 0, 0])
    assert monitor.run(get_day(1), 0).report_path == results[1].report_path


def test_repair_keeps_incident_its_start_and_its_reports(monitor):
    _, first, _ = run_days(monitor, [0, FAULT, FAULT])
    assert monitor.run(get_day(1), 1).ended_incident is None
    assert monitor.run(get_day(3), FAULT).incident.start == get_day(1)
    assert monitor.run(get_day(3), 1).ended_incident.resolution == "repaired"
    assert monitor.run(get_day(4), 0).ended_incident is None
    assert list_incidents(monitor) == [("02", "04", "repaired")]
    runs = monitor.read_log().find_period(get_day(1)).log.runs
    assert [run.status for run in runs] == ["drift", "ok"]
    assert runs[0].report_path == first.report_path


def test_many_reruns_keep_first_failed_run(monitor):
    first = monitor.run(get_day(0), FAULT)
    for value in range(25):
        monitor.run(get_day(0), FAULT + 1 + value)
    runs = monitor.read_log().periods[0].log.runs
    assert (len(runs), runs[0].report_path) == (20, first.report_path)


def test_failure_after_resolution_is_a_new_incident(monitor):
    run_days(monitor, [0, FAULT])
    monitor.run(get_day(1), 0)
    assert monitor.run(get_day(2), FAULT).incident.start == get_day(2)
    assert list_incidents(monitor) == [("02", "02", "repaired"), ("03", "03", None)]


def test_incident_keeps_its_start_beyond_the_window(monitor):
    results = run_days(monitor, [FAULT] * 12 + [0])
    assert {result.incident.start for result in results[:-1]} == {get_day(0)}
    assert results[-1].ended_incident.start == get_day(0)


def test_reverse_backfill_gives_one_incident(monitor):
    for index in reversed(range(6)):
        monitor.run(get_day(index), FAULT if 1 <= index <= 4 else 0)
    assert list_incidents(monitor) == [("02", "05", "recovered")]


def test_history_in_memory_has_incidents(monitor):
    state, results = History([]), []
    for index, value in enumerate([0, FAULT, FAULT, 0]):
        results.append(state.annotate_result(monitor.evaluate(get_day(index), value, state)))
        state = state.with_result(results[-1])
    assert results[2].incident.start == results[3].ended_incident.start == get_day(1)


def test_dismissal_closes_incident_and_teaches_nothing(monitor):
    run_days(monitor, [0, FAULT, FAULT])
    monitor.take_action("dismiss", "grace", reason="A holiday.")
    assert list_incidents(monitor) == [("02", "03", "dismissed")]
    rerun = monitor.run(get_day(1), FAULT)
    assert (rerun.status, rerun.dismissal.user, rerun.dismissal.reason) == (
        "drift",
        "grace",
        "A holiday.",
    )
    outage = monitor.run(get_day(3), FAULT)
    assert (outage.status, outage.dismissal, outage.incident.start) == ("drift", None, get_day(3))
    assert outage.start_days == {"x": get_day(3)}
    assert len(monitor.list_actions()) == 1


def test_dismissal_is_for_rows_that_were_seen(monitor):
    monitor.run(get_day(0), FAULT)
    monitor.take_action("dismiss")
    assert monitor.run(get_day(0), FAULT + 1).dismissal is None
    assert list_incidents(monitor) == [("01", "01", None)]


def test_undo_of_dismissal_reopens_all_its_periods_and_stays_on_record(monitor):
    run_days(monitor, [FAULT] * 8)
    monitor.take_action("dismiss")
    monitor.run(get_day(8), FAULT)
    monitor.take_action("dismiss", "grace", period=get_day(1), is_undo=True, reason="It lasts.")
    assert list_incidents(monitor) == [("01", "09", None)]
    assert not any(summary.is_dismissed for summary in monitor.read_log().summaries)
    (action,) = monitor.list_actions()
    assert (action.user, action.undo.user, action.undo.reason) == ("ada", "grace", "It lasts.")


def test_dismissal_is_refused_if_period_is_rewritten_concurrently(monitor, monkeypatch):
    monitor.run(get_day(0), 10)
    compare_and_swap = LocalBackend.compare_and_swap

    def rewrite_first(*arguments):
        monkeypatch.setattr(LocalBackend, "compare_and_swap", compare_and_swap)
        monitor.run(get_day(0), FAULT)
        return compare_and_swap(*arguments)

    monkeypatch.setattr(LocalBackend, "compare_and_swap", rewrite_first)
    with raises_code("result_changed"):
        monitor.take_action("dismiss")


def test_acceptance_ends_incident_before_the_next_run(monitor):
    run_days(monitor, [0, FAULT, FAULT])
    monitor.accept(get_day(1), ["x"])
    assert list_incidents(monitor) == [("02", "03", "accepted")]
    assert monitor.read_log().stale_label == get_day(1)
    assert monitor.run(get_day(3), FAULT).ended_incident.resolution == "accepted"
    assert list_incidents(monitor) == [("02", "03", "accepted")]
    assert monitor.read_log().stale_label is None


def test_silence_ends_at_its_time_or_with_its_undo(monitor):
    monitor.run(get_day(0), FAULT)
    monitor.take_action("silence", until="1h", time=datetime.now(UTC) - timedelta(hours=2))
    assert monitor.run(get_day(1), FAULT).silence is None
    monitor.take_action("silence", until="1h")
    (longer,) = monitor.take_action("silence", until="2h")
    silenced = monitor.run(get_day(2), FAULT)
    assert (silenced.status, silenced.silence, silenced.silenced_names) == ("drift", longer, ["x"])
    assert len(monitor.take_action("silence", is_undo=True)) == 2
    assert monitor.run(get_day(3), FAULT).silence is None
    assert len(monitor.list_actions()) == 3


@pytest.mark.parametrize("features", [(), ("all",)])
def test_silence_during_an_incident_covers_no_new_failure(monitor, features):
    monitor.run(get_day(0), FAULT)
    monitor.take_action("silence", until="1d", features=features)
    assert monitor.run(get_day(1), FAULT).silence is not None
    assert monitor.run(get_day(2), None).silence is None


@pytest.mark.parametrize("value", [0, FAULT])
def test_silence_of_all_without_an_open_incident_covers_any_failure(monitor, value):
    if monitor.run(get_day(0), value).incident:
        monitor.take_action("dismiss")
    monitor.take_action("silence", until="1d", features=("all",))
    assert all(result.silence for result in run_days(monitor, [FAULT, None], start=1))


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (Fault("nulls", 2.9, 0.29), True),
        (Fault("nulls", 0.1, None), True),
        (Fault("nulls", 3.1, 0.1), False),
        (Fault("nulls", 1.0, 0.31), False),
        (Fault("unit_change", 1.0, 0.1), False),
    ],
)
def test_fault_includes_one_of_its_cause_that_is_not_far_worse(later, expected):
    assert Fault("nulls", 1.0, 0.1).includes(later) == expected


def test_concurrent_actions_and_runs_lose_nothing(monitor):
    monitor.run(get_day(0), FAULT)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(monitor.take_action, "dismiss", period=get_day(0))]
        futures += [
            pool.submit(monitor.take_action, "silence", user, until="1d", features=("x",))
            for user in "abc"
        ]
        futures += [pool.submit(monitor.run, get_day(index), 0) for index in range(1, 8)]
    for future in futures:
        future.result()
    assert (len(monitor.list_actions()), len(monitor.read_statuses())) == (4, 8)


@pytest.mark.parametrize("kind", ["accept", "dismiss", "silence"])
def test_cleared_dag_run_repeats_neither_action_nor_undo(monitor, kind):
    def run_with(request):
        result = monitor.run(get_day(0), FAULT, action=request)
        return bool(result.accepted or result.dismissal or result.silence)

    monitor.run(get_day(0), FAULT)
    request = ActionRequest(kind, "ada", until="1d")
    assert run_with(request)
    undo = ActionRequest(kind, "ada", is_undo=True)
    assert not run_with(undo)
    assert not run_with(request)
    assert run_with(ActionRequest(kind, "ada", until="1d"))
    assert run_with(undo)


def test_dag_run_whose_action_does_not_apply_is_evaluated(monitor):
    assert monitor.run(get_day(0), 0, action=ActionRequest("dismiss", "ada")).status == "ok"
    monitor.run(get_day(1), FAULT)
    other_model = ActionRequest("dismiss", "ada", model="other")
    assert monitor.run(get_day(1), FAULT, action=other_model).dismissal is None
    misspelled = ActionRequest("silence", "ada", features=("xx",), until="1d")
    (note,) = monitor.open_writer(get_day(1), action=misspelled).history.notes
    assert "'xx'" in note
    assert monitor.list_actions() == []


@pytest.mark.parametrize(
    ("code", "kind", "fields"),
    [
        ("failure_not_found", "dismiss", {}),
        ("failure_not_found", "silence", {"until": "1d"}),
        ("artifact_not_found", "dismiss", {"period": get_day(9)}),
        ("action_not_found", "silence", {"is_undo": True}),
        ("unknown_feature", "silence", {"until": "1d", "features": ("z",)}),
        ("invalid_argument", "accept", {}),
        ("invalid_argument", "dismiss", {"reason": "a" * 501}),
        *[
            ("invalid_argument", "silence", {"until": until, "features": ("x",)})
            for until in (None, "soon", "0h", "2020-01-01", "53w", "999999w", "2027-07-03 9 Mars")
        ],
    ],
)
def test_invalid_request_is_refused_and_records_nothing(monitor, code, kind, fields):
    monitor.run(get_day(0), 0)
    with raises_code(code):
        monitor.take_action(kind, **fields)
    assert monitor.list_actions() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90m", "2027-07-01T13:30"),
        (" 2W\n", "2027-07-15T12:00"),
        ("3 days", "2027-07-04T12:00"),
        ("2027-07-03 09:00 UTC", "2027-07-03T09:00"),
        ("2027-07-03 09:00 Europe/Paris", "2027-07-03T07:00"),
        ("2027-07-03", "2027-07-03T04:00"),
        ("2027-07-03T09:00+02:00", "2027-07-03T07:00"),
    ],
)
def test_until_is_a_duration_or_a_time_in_the_monitors_zone(text, expected):
    assert parse_until(text, NOW, "America/New_York") == f"{expected}:00+00:00"


def test_until_that_is_past_is_refused_as_such():
    with raises_code("invalid_argument", mentions=["2027-07-01 04:00 UTC", "is past"]):
        parse_until("2027-07-01", NOW, "America/New_York")


def test_dismissal_of_an_hour_covers_no_later_hour(monitor):
    for index in range(2):
        monitor.run(get_hour(index), FAULT)
    with raises_code("ambiguous_period"):
        monitor.take_action("dismiss", period=get_day(0))
    monitor.take_action("dismiss", period=get_hour(0))
    results = [monitor.run(get_hour(index), FAULT) for index in range(2)]
    assert [bool(result.dismissal) for result in results] == [True, False]


def test_ignored_column_that_always_fails_does_not_displace_passed_periods(monitor):
    records = [
        history.PeriodRecord(
            get_day(index), None, "", history.AcceptedChanges(), ToyFailures(names), "", ("y",)
        )
        for index, names in enumerate([["y"]] * 3 + [["x", "y"]] * 9)
    ]
    assert history.select_window_indices(records) == [1, 2, 8, 9, 10, 11]
    assert history.select_window_indices([replace(item, ignored_names=()) for item in records]) == [
        8,
        9,
        10,
        11,
    ]


def test_drift_and_loss_can_be_silenced_dismissed_and_repaired(score_day, tmp_path):
    fault = {"income": lambda frame: frame["income"] + 25}
    failed = score_day(1, **fault)
    take_action(tmp_path / "history", "silence", until="1d")
    silenced = score_day(2, **fault)
    assert (silenced.status, silenced.silence.features) == (failed.status, ("income",))
    take_action(tmp_path / "history", "dismiss")
    assert score_day(2, **fault).incident.resolution == "dismissed"
    repaired = score_day(2)
    assert (repaired.ended_incident.start, repaired.ended_incident.resolution) == (
        "2027-01-01",
        "repaired",
    )
    assert [action.kind for action in list_history_actions(tmp_path / "history")] == [
        "silence",
        "dismiss",
    ]


def test_feature_that_only_the_loss_blames_is_not_silenced_for_drift(fitted, tmp_path):
    def score_drift(day, **changes):
        data_path = write_partition(tmp_path, day, **changes)
        return score_files(fitted.reference_path, data_path, tmp_path / "drift", history_path)

    history_path = tmp_path / "history"
    score_drift(1, age=0)
    data_path = write_partition(tmp_path, 1, 1000, income=lambda frame: frame["income"] + 25)
    output = OutputConfig(tmp_path / "loss", history_path)
    score_loss(Workspace(), fitted.reference_path, data_path, LabelConfig("y"), None, output, {})
    drift, loss = take_action(history_path, "silence", until="1d")
    assert drift.features == ("age",) and {"age", "income"} <= set(loss.features)
    assert score_drift(2, income=0).silence is None


def test_new_fault_is_not_silenced(fitted, tmp_path):
    def score(day, **changes):
        data_path = write_partition(tmp_path, day, **changes)
        return score_files(fitted.reference_path, data_path, tmp_path / "out", tmp_path / "history")

    score(1, income=0)
    take_action(tmp_path / "history", "silence", until="1d")
    result = score(2, income=0, age=0)
    assert (result.silence, result.silenced_names) == (None, ["income"])


def shift_income(offset):
    return {"income": lambda frame: frame["income"] + offset}


def set_null_income(fraction):
    return {"income": lambda frame: frame["income"].mask(frame.index < fraction * len(frame))}


@pytest.mark.parametrize(
    ("features", "fault", "new_faults"),
    [
        ((), shift_income(6), [set_null_income(1), set_null_income(0.3), shift_income(40)]),
        (("income",), set_null_income(0.2), [set_null_income(1), shift_income(6)]),
    ],
)
def test_silence_covers_only_the_fault_that_was_open(fitted, tmp_path, features, fault, new_faults):
    def score(day, row_count, changes):
        data_path = write_partition(tmp_path, day, row_count, **changes)
        return score_files(fitted.reference_path, data_path, tmp_path / "out", tmp_path / "history")

    score(1, 2000, fault)
    take_action(tmp_path / "history", "silence", features=features, until="1d")
    for day, new_fault in enumerate(new_faults, 2):
        result = score(day, 2000, new_fault)
        assert (result.status, result.silence, result.silenced_names) == ("drift", None, [])
        assert "The silence of income does not apply" in result.notes[0]
    assert score(5, 3000, fault).silence is not None


def test_silence_ahead_of_a_fault_covers_any_fault_of_its_feature(score_day, tmp_path):
    score_day(1)
    take_action(tmp_path / "history", "silence", features=["income"], until="1d")
    assert score_day(2, **shift_income(25)).silence is not None


def test_dismissal_covers_neither_rewritten_rows_nor_a_later_period(score_day, tmp_path):
    score_day(1, **shift_income(25))
    take_action(tmp_path / "history", "dismiss")
    assert score_day(1, **shift_income(25)).dismissal is not None
    for day, offset in [(1, 26), (2, 25)]:
        result = score_day(day, **shift_income(offset))
        assert (result.to_summary().failed, result.dismissal) == (True, None)


def test_dismissal_of_loss_outlasts_late_labels_but_not_rewritten_labels(fitted, tmp_path):
    def score(label_count, is_inverted=False):
        def get_labels(frame):
            return (1 - frame["y"] if is_inverted else frame["y"]).where(frame.index < label_count)

        data_path = write_partition(tmp_path, 1, 1000, **shift_income(25))
        frame = pd.read_parquet(data_path / "a.parquet")
        frame.assign(y=get_labels).to_parquet(data_path / "a.parquet")
        output = OutputConfig(tmp_path / "loss", tmp_path / "history")
        labels = LabelConfig("y")
        return score_loss(Workspace(), fitted.reference_path, data_path, labels, None, output, {})

    score(900)
    take_action(tmp_path / "history", "dismiss")
    assert score(1000).dismissal is not None
    inverted = score(1000, is_inverted=True)
    assert (inverted.status, inverted.dismissal) == ("degraded", None)


def test_dismissal_of_drift_does_not_cover_missing_labels(fitted, tmp_path):
    history_path = tmp_path / "history"
    data_path = write_partition(tmp_path, 1, income=0)
    score_files(fitted.reference_path, data_path, tmp_path / "drift", history_path)
    labels = LabelConfig("y", str(tmp_path / "labels"), "id")
    output = OutputConfig(tmp_path / "loss", history_path)
    score_loss(Workspace(), fitted.reference_path, data_path, labels, None, output, {})
    (action,) = take_action(history_path, "dismiss", "2027-01-01")
    assert action.features == ("income",)
