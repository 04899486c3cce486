"""Compute the status of every score task from its recent results and its schedule."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise
from operator import attrgetter

from airflow.sdk import conf

from swift_airflow.parsing.names import natural_sort_key
from swift_airflow.parsing.periods import (
    compute_median_spacing,
    get_label_day,
    get_label_sort_key,
    is_hour_label,
    parse_label,
)
from swift_airflow.plugin import database
from swift_airflow.plugin.database import DagRecord, ScoreTask, TaskRecord, XComRecord
from swift_airflow.plugin.exceptions import PageError
from swift_airflow.plugin.xcom import AlertSummary, is_backend_reference, read_summary_xcom

RECENT_DAY_COUNT = 14
# By descending severity. An overdue result can hide any failure, so it follows the known failures.
DISPLAY_STATUSES = (
    "drift",
    "degraded",
    "insufficient_data",
    "overdue",
    "running",
    "silenced",
    "moved",
    "accepted",
    "dismissed",
    "ok",
    "new",
    "removed",
)
_RESULT_STATUSES = ("drift", "degraded", "insufficient_data", "ok")
_RECENT_RUN_COUNT = 2 * RECENT_DAY_COUNT  # Leaves a margin for manual reruns of earlier days.
_RECENT_HOURLY_RUN_COUNT = 24 * (RECENT_DAY_COUNT + 1)
_MAX_BACKEND_READS = 2  # Per monitor. With an XCom backend, every summary costs a request.
_MAX_SCHEDULER_DELAY = timedelta(minutes=15)  # A healthy scheduler starts a run much sooner.
_MIN_PERIODS_TO_INFER_INTERVAL = 5
_REASON_BY_FINAL_STATE = {
    "failed": "failed before it had a verdict",
    "upstream_failed": "did not start, as a task before it failed",
    "skipped": "was skipped",
    "success": "was marked as a success without running",
}


@dataclass(frozen=True)
class MonitorResult:
    """A period's result.

    :param xcom: The XCom that holds `summary`. None if it is from the stored history.
    :param state: "silenced", "accepted" or "dismissed", if the stored history says so.
    """

    summary: AlertSummary
    xcom: XComRecord | None
    state: str | None = None

    @property
    def label(self) -> str:
        return self.summary.period or self.summary.day or self.due_time.date().isoformat()

    @property
    def due_time(self) -> datetime:
        assert self.xcom is not None
        return self.xcom.run_after

    @property
    def start_labels(self) -> dict[str, str | None]:
        """The first period of each failing feature, if they differ."""
        labels = {finding.name: finding.since for finding in self.summary.features if finding.since}
        return dict(labels) if len(set(labels.values())) > 1 else {}

    @property
    def display_status(self) -> str:
        status = self.state or self.summary.status
        return "moved" if status == "ok" and self.summary.moved_features else status

    @property
    def severity_rank(self) -> int:
        return DISPLAY_STATUSES.index(self.display_status)


@dataclass(frozen=True)
class MissingResult:
    """The reason why a monitor lacks a result that is due."""

    reason: str
    task: TaskRecord | None = None  # The task instance whose report page has the details.


@dataclass(frozen=True)
class Monitor:
    """A score task, or one map index of a mapped score task.

    :param is_rerunning: Whether a cleared task instance of its latest runs has yet to finish.
    :param stored_model: The name of the model in its stored history, if that was read.
    :param incident_start: The first period of its latest result's incident, if the history has one.
    """

    dag: DagRecord
    task_id: str
    map_index: int
    results: list[MonitorResult]  # One per recent period, oldest first.
    missing_result: MissingResult | None = None
    is_rerunning: bool = False
    stored_model: str | None = None
    incident_start: str | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        return self.dag.dag_id, self.task_id, self.map_index

    @property
    def task(self) -> ScoreTask:
        return self.dag.tasks.get(self.task_id, ScoreTask())

    @property
    def is_loss(self) -> bool:
        return self.latest_result.summary.is_loss if self.latest_result else self.task.is_loss

    @property
    def latest_result(self) -> MonitorResult | None:
        return self.results[-1] if self.results else None

    @property
    def worst_daily_results(self) -> list[MonitorResult]:
        """One result for each recent day: for hours, the latest of the most severe."""
        days = groupby(self.results, lambda result: get_label_day(result.label))
        return [
            min(reversed(list(results)), key=attrgetter("severity_rank")) for _, results in days
        ]

    @property
    def recent_failures(self) -> list[MonitorResult]:
        """The failures among the latest 24 hourly results, which a passing hour would hide."""
        return [
            result
            for result in self.results[-24:]
            if is_hour_label(result.label) and result.summary.status != "ok" and not result.state
        ]

    @property
    def model(self) -> str:
        """The model's name, or the DAG ID before the first result."""
        latest = self.latest_result
        return latest.summary.model if latest else self.stored_model or self.dag.dag_id

    @property
    def display_status(self) -> str:
        """One of `DISPLAY_STATUSES`."""
        if self.dag.is_stale and not self.dag.has_import_errors:
            return "removed"
        latest = self.latest_result
        status = latest.display_status if latest else "new"
        # Clearing a task deletes its XCom, so a failure that still has one is not being run again.
        if self.is_rerunning and not (latest and latest.xcom and latest.summary.status != "ok"):
            status = "running"
        return min(status, "overdue", key=DISPLAY_STATUSES.index) if self.missing_result else status

    @property
    def sort_key(self) -> tuple[int, int, int]:
        """Sorts by severity, then by the counts of failed features and of failed hours."""
        feature_count = self.latest_result.summary.feature_count if self.latest_result else 0
        return (
            DISPLAY_STATUSES.index(self.display_status),
            -feature_count,
            -len(self.recent_failures),
        )


def load_monitors(dags: Collection[DagRecord]) -> list[Monitor]:
    """Load the monitors of `dags` from Airflow's database."""
    now = datetime.now(UTC)
    late_after = timedelta(hours=conf.getfloat("swift_airflow", "late_after_hours", fallback=6.0))
    latest_tasks = defaultdict(list)
    for task in database.list_latest_score_tasks(dags):
        latest_tasks[task.dag_id, task.task_id].append(task)
    monitors = []
    for dag in dags:
        dag_xcoms = database.list_recent_summaries(dag, _RECENT_RUN_COUNT)
        if any(map(_is_hourly, dag_xcoms)):
            dag_xcoms = database.list_recent_summaries(dag, _RECENT_HOURLY_RUN_COUNT)
        for task_id in dag.score_task_ids:
            xcoms = [xcom for xcom in dag_xcoms if xcom.task_id == task_id]
            tasks = latest_tasks[dag.dag_id, task_id]
            monitors += build_task_monitors(dag, task_id, xcoms, tasks, now, late_after)
    return monitors


def sort_monitors(monitors: Collection[Monitor]) -> list[Monitor]:
    """Sort by descending severity."""
    return sorted(
        monitors,
        key=lambda monitor: (monitor.sort_key, natural_sort_key(monitor.model), monitor.dag.dag_id),
    )


def build_task_monitors(
    dag: DagRecord,
    task_id: str,
    xcoms: list[XComRecord],
    tasks: list[TaskRecord],
    now: datetime,
    late_after: timedelta,
) -> list[Monitor]:
    """Build a task's monitor. A mapped task has one per map index of its latest expansion.

    :param xcoms: The task's recent summary XComs.
    :param tasks: Its task instances in the DAG's latest run of every run type.
    :param late_after: The time that a run can take to produce a result.
    """
    rerun_indexes = {
        task.map_index
        for task in tasks
        if task.clear_count and task.state not in (*_REASON_BY_FINAL_STATE, "removed")
    }
    skips_without_labels = dag.tasks.get(task_id, ScoreTask()).skips_without_labels
    if dag.next_run_after:  # A manual run can be for any day, so only scheduled runs are due.
        tasks = [task for task in tasks if task.run_type == "scheduled"]
    latest_due_time = max((task.run_after for task in tasks), default=None)
    latest_tasks = {task.map_index: task for task in tasks if task.run_after == latest_due_time}

    monitors = []
    for map_index in _list_map_indexes([*xcoms, *tasks]):
        try:
            results = _read_results([xcom for xcom in xcoms if xcom.map_index == map_index])
        except PageError as error:
            monitors.append(Monitor(dag, task_id, map_index, [], MissingResult(str(error))))
            continue
        # A mapped task has the map index -1 until it is expanded.
        latest_task = latest_tasks.get(map_index) or latest_tasks.get(-1)
        pending_task = None if latest_task and _has_result(latest_task, results) else latest_task
        recent_results = select_recent_results(results)
        if skips_without_labels and pending_task and pending_task.state == "skipped":
            # No verdict is owed, however old the last one is. Overdue labels fail the task.
            missing_result = _find_missing_result(dag, [], None, now, late_after)
        else:
            missing_result = _find_missing_result(
                dag, recent_results, pending_task, now, late_after
            )
        is_rerunning = not rerun_indexes.isdisjoint({map_index, -1})
        monitors.append(
            Monitor(dag, task_id, map_index, recent_results, missing_result, is_rerunning)
        )
    return monitors


def _is_hourly(xcom: XComRecord) -> bool:
    """Return whether an inline summary is of an hour. One in a backend would cost a request."""
    summary = None if is_backend_reference(xcom.value) else read_summary_xcom(xcom.value)
    return summary is not None and is_hour_label(summary.period)


def _list_map_indexes(records: list[XComRecord | TaskRecord]) -> list[int]:
    """List the map indexes of the latest run that expanded the task, or [-1] if none did."""
    mapped = [record for record in records if record.map_index >= 0]
    due_time = max((record.run_after for record in mapped), default=None)
    return sorted({record.map_index for record in mapped if record.run_after == due_time}) or [-1]


def _read_results(xcoms: list[XComRecord]) -> list[MonitorResult]:
    """Decode the valid summaries, in the order in which they were pushed."""
    backend_xcoms = [xcom for xcom in xcoms if is_backend_reference(xcom.value)]
    backend_xcoms.sort(key=lambda xcom: xcom.run_after)
    skipped_run_ids = {xcom.run_id for xcom in backend_xcoms[:-_MAX_BACKEND_READS]}
    results = []
    for xcom in sorted(xcoms, key=lambda xcom: xcom.timestamp):
        summary = None if xcom.run_id in skipped_run_ids else read_summary_xcom(xcom.value)
        if summary and summary.status in _RESULT_STATUSES:
            results.append(MonitorResult(summary, xcom))
    return results


def select_recent_results(results: list[MonitorResult]) -> list[MonitorResult]:
    """Select the last result of every recent period, so that a rerun replaces earlier results."""
    by_label = {result.label: result for result in results}
    results = [by_label[label] for label in sorted(by_label, key=get_label_sort_key)]
    # When a mapped list of models changes, a map index can be reassigned to another model.
    same_model = [result for result in results if result.summary.model == results[-1].summary.model]
    days = list(dict.fromkeys(get_label_day(result.label) for result in same_model))
    recent_days = set(days[-RECENT_DAY_COUNT:])
    return [result for result in same_model if get_label_day(result.label) in recent_days]


def _has_result(task: TaskRecord, results: list[MonitorResult]) -> bool:
    """Return whether the task's run has a result, or a later run has one for a new period."""
    if any(result.xcom and result.xcom.run_id == task.run_id for result in results):
        return True
    earlier_keys, later_keys = [], []
    for result in results:
        if result.due_time < task.run_after:
            earlier_keys.append(get_label_sort_key(result.label))
        else:
            later_keys.append(get_label_sort_key(result.label))
    return bool(later_keys) and (not earlier_keys or max(later_keys) > max(earlier_keys))


def _find_missing_result(
    dag: DagRecord,
    results: list[MonitorResult],
    pending_task: TaskRecord | None,
    now: datetime,
    late_after: timedelta,
) -> MissingResult | None:
    if dag.is_stale and dag.has_import_errors:
        return MissingResult("Its DAG's file cannot be imported.")
    if dag.is_stale:
        return None
    if dag.next_run_after and dag.next_run_after < now and dag.is_paused:
        return MissingResult("Its DAG is paused.")
    if pending_task and (missing_result := _check_pending_task(pending_task, now, late_after)):
        return missing_result
    if not dag.next_run_after:
        return _check_result_interval(results, now, late_after)
    if dag.next_run_after + _MAX_SCHEDULER_DELAY < now:
        due_time = _format_time(dag.next_run_after)
        return MissingResult(f"The run that was due {due_time} has not started.")
    return None


def _check_pending_task(
    task: TaskRecord, now: datetime, late_after: timedelta
) -> MissingResult | None:
    due_time = _format_time(task.run_after)
    if task.state in _REASON_BY_FINAL_STATE:
        return MissingResult(f"The task due {due_time} {_REASON_BY_FINAL_STATE[task.state]}.", task)
    if max(task.run_after, task.queued_at or task.run_after) + late_after < now:
        return MissingResult(f"The run that was due {due_time} still has no verdict.", task)
    return None


def _check_result_interval(
    results: list[MonitorResult], now: datetime, late_after: timedelta
) -> MissingResult | None:
    """Infer when an unscheduled DAG's next result is due from the intervals between its periods."""
    timestamps = [period.timestamp for result in results if (period := parse_label(result.label))]
    spacing = compute_median_spacing(timestamps)
    if spacing is None or len(timestamps) < _MIN_PERIODS_TO_INFER_INTERVAL:
        return None
    longest = timedelta(seconds=max(later - earlier for earlier, later in pairwise(timestamps)))
    # The maximum allows for nights and weekends. The cap keeps an outage from masking this one.
    max_interval = min(longest, 3 * max(spacing, timedelta(days=1)))
    last_run_time = results[-1].due_time
    if last_run_time + max_interval + late_after < now:
        return MissingResult(
            f"It has had no new period since its run {_format_time(last_run_time)}."
        )
    return None


def _format_time(timestamp: datetime) -> str:
    return f"on {timestamp.astimezone(UTC):%Y-%m-%d at %H:%M} UTC"
