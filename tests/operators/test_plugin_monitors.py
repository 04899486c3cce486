"""Test the model list: latest results, overdue monitors and sort order."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from swift_airflow.plugin import pages
from swift_airflow.plugin.database import DagRecord, ScoreTask, TaskRecord, XComRecord
from swift_airflow.plugin.monitors import build_task_monitors

MIDNIGHT = datetime(2027, 3, 20, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
DAILY = DagRecord("daily", ["score"], next_run_after=MIDNIGHT + DAY)
UNSCHEDULED = replace(DAILY, next_run_after=None)


def make_xcom(days_ago, status="ok", due=None, index=-1, **fields):
    """Make the summary XCom of the run due `days_ago`, or of a rerun of its day at `due`."""
    scheduled_time = MIDNIGHT - days_ago * DAY
    day = f"{scheduled_time - DAY:%F}"
    summary = {"report_path": "/r", "model": "churn", "status": status, "day": day}
    due = due or scheduled_time
    return XComRecord("daily", "score", f"run {due}", index, due, due + HOUR / 6, summary | fields)


def make_task(state, due=MIDNIGHT, run_type="scheduled", index=-1):
    return TaskRecord("daily", "score", f"run {due}", index, run_type, due, due, state)


def build_monitors(xcoms, tasks=(), dag=DAILY, hour=9):
    return build_task_monitors(dag, "score", xcoms, list(tasks), MIDNIGHT + hour * HOUR, 6 * HOUR)


def get_status(*arguments, **options):
    (monitor,) = build_monitors(*arguments, **options)
    return monitor.display_status


def test_rerun_replaces_only_its_day():
    rerun = make_xcom(3, due=MIDNIGHT + 2 * HOUR)
    (monitor,) = build_monitors(
        [make_xcom(3, "drift"), make_xcom(0, "drift"), rerun], [make_task("failed")]
    )
    assert [result.display_status for result in monitor.results] == ["ok", "drift"]
    assert (monitor.display_status, monitor.missing_result) == ("drift", None)


@pytest.mark.parametrize(
    ("state", "hour", "expected"),
    [
        ("failed", 1, "overdue"),
        ("upstream_failed", 1, "overdue"),
        ("skipped", 1, "overdue"),
        ("success", 1, "overdue"),
        (None, 5, "ok"),
        (None, 7, "overdue"),
        ("running", 7, "overdue"),
    ],
)
def test_run_without_result_is_overdue_once_finished_or_late(state, hour, expected):
    assert get_status([make_xcom(1)], [make_task(state)], hour=hour) == expected


def test_loss_task_that_skips_for_lack_of_labels_is_not_overdue():
    tasks = {"score": ScoreTask(is_loss=True, skips_without_labels=True)}
    xcoms = [make_xcom(days_ago) for days_ago in range(5, 12)]
    for dag in (replace(DAILY, tasks=tasks), replace(UNSCHEDULED, tasks=tasks)):
        assert get_status(xcoms, [make_task("skipped")], dag) == "ok"
        assert get_status(xcoms, [make_task("failed")], dag) == "overdue"


def test_clearing_a_run_resets_late_after():
    assert (
        get_status([make_xcom(1)], [replace(make_task(None), queued_at=MIDNIGHT + 8 * HOUR)])
        == "ok"
    )


def test_manual_run_compensates_only_for_the_missed_day():
    later = MIDNIGHT + 2 * HOUR
    assert get_status([make_xcom(1), make_xcom(0, due=later)], [make_task("failed")]) == "ok"
    assert get_status([make_xcom(1), make_xcom(5, due=later)], [make_task("failed")]) == "overdue"
    assert get_status([make_xcom(1), make_xcom(1, due=later)], [make_task("failed")]) == "overdue"
    assert (
        get_status([make_xcom(0)], [make_task("success"), make_task("failed", later, "manual")])
        == "ok"
    )


@pytest.mark.parametrize(
    ("changes", "hour", "expected"),
    [
        ({"next_run_after": MIDNIGHT}, 0.1, "ok"),
        ({"next_run_after": MIDNIGHT}, 1, "overdue"),
        ({"next_run_after": MIDNIGHT, "is_paused": True}, 0.1, "overdue"),
        ({"is_paused": True}, 1, "ok"),
        ({"is_stale": True, "has_import_errors": True}, 1, "overdue"),
        ({"is_stale": True}, 1, "removed"),
    ],
)
def test_status_of_dag_that_does_not_start(changes, hour, expected):
    assert get_status([make_xcom(1)], dag=replace(DAILY, **changes), hour=hour) == expected


def test_monitor_without_runs_is_listed():
    assert get_status([]) == "new"
    assert get_status([], dag=replace(DAILY, next_run_after=MIDNIGHT, is_paused=True)) == "overdue"


def test_unscheduled_dag_is_overdue_after_inferred_interval():
    def get_status_after(days_ago, day_offsets):
        return get_status([make_xcom(days_ago + offset) for offset in day_offsets], dag=UNSCHEDULED)

    daily, weekdays = range(8), [0, 1, 2, 3, 4, 7, 8]
    assert [get_status_after(0, daily), get_status_after(1, daily)] == ["ok", "overdue"]
    assert [get_status_after(2, weekdays), get_status_after(3, weekdays)] == ["ok", "overdue"]
    assert get_status_after(30, range(2)) == "ok"  # Too few days to infer an interval.


def test_failure_status_takes_precedence_over_overdue():
    (monitor,) = build_monitors([make_xcom(1, "drift")], [make_task("failed")])
    assert (monitor.display_status, bool(monitor.missing_result)) == ("drift", True)


def test_mapped_task_has_one_monitor_per_current_map_index():
    earlier = [make_xcom(1, index=index, model=name) for index, name in enumerate("abc")]
    today = [make_xcom(0, index=index, model=name) for index, name in enumerate("ac")]
    monitors = build_monitors(
        earlier + today, [make_task("success", index=0), make_task("success", index=1)]
    )
    assert [(monitor.model, len(monitor.results)) for monitor in monitors] == [("a", 2), ("c", 1)]
    monitors = build_monitors(earlier, [make_task("upstream_failed")])
    assert [monitor.display_status for monitor in monitors] == ["overdue"] * 3


def test_model_list_is_sorted_by_severity_and_escapes_names():
    name = '<script>alert("x")</script>'
    monitors = [
        *build_monitors([make_xcom(0, model="stable")]),
        *build_monitors([make_xcom(0, model="seasonal", moved_features=["age"])]),
        *build_monitors([make_xcom(1, model="absent")], [make_task("failed")]),
        *build_monitors([make_xcom(0, "drift", model="one fault", feature_count=1)]),
        *build_monitors(
            [make_xcom(0, "drift", model=name, reason=name, day=name, feature_count=3)]
        ),
    ]
    page = pages.render_model_list(sorted(monitors, key=lambda monitor: monitor.sort_key))
    positions = [
        page.index(text) for text in ("&lt;script", "one fault", "absent", "seasonal", "stable")
    ]
    assert positions == sorted(positions)
    assert "<script" not in page
    assert "<bdi>نموذج</bdi>" in pages.render_model_list(
        build_monitors([make_xcom(0, model="نموذج")])
    )
