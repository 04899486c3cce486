"""Query Airflow's metadata database for score tasks and their XComs.

This is the only module that uses Airflow's ORM models, its DAG serialization format and its XCom
backend resolver. None of them is a public API. The public one, the REST API, would take several
HTTP requests per DAG, from the API server to itself, to build the model list.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.variable import Variable
from airflow.models.xcom import XComModel
from airflow.sdk.execution_time.xcom import resolve_xcom_backend
from airflow.utils.session import create_session
from sqlalchemy import ColumnElement, Select, and_, func, select
from sqlalchemy.orm import Session

from swift_airflow.operators.action_params import ACTION_PARAM
from swift_airflow.operators.links import SUMMARY_XCOM_KEY, ReportLink

try:  # From Airflow 3.4 on, the `map_index` column also numbers the iterations of a loop.
    from airflow.models.task_coordinates import public_map_index_expression as _get_map_index
except ImportError:
    _get_map_index = attrgetter("map_index")  # type: ignore[assignment]

_DAG_BATCH_SIZE = 100


@dataclass(frozen=True)
class ScoreTask:
    """A score task's definition.

    :param history_template: Its `history_path`, not rendered. None if it has none, or is mapped.
    :param skips_without_labels: Whether it is skipped, with no result, if no labels are new.
    """

    history_template: str | None = None
    is_loss: bool = False
    skips_without_labels: bool = False


@dataclass(frozen=True)
class _DagDefinition:
    update_time: datetime
    tasks: dict[str, ScoreTask]
    has_action_params: bool


_definition_cache: dict[str, _DagDefinition] = {}  # By DAG ID.


@dataclass(frozen=True)
class DagRecord:
    """A DAG that has score tasks."""

    dag_id: str
    score_task_ids: list[str]
    is_paused: bool = False
    is_stale: bool = False  # Its file was deleted, or fails to import.
    has_import_errors: bool = False
    next_run_after: datetime | None = None  # None without a time-based schedule.
    tasks: dict[str, ScoreTask] = field(default_factory=dict)
    has_action_params: bool = False


@dataclass(frozen=True)
class TaskRecord:
    """A task instance, with attributes of its DAG run."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    run_type: str
    run_after: datetime
    queued_at: datetime | None  # Of the DAG run. Clearing a task resets it.
    state: str | None
    clear_count: int = 0  # Of the DAG run.


@dataclass(frozen=True)
class XComRecord:
    """The summary XCom of a task instance."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    run_after: datetime
    timestamp: datetime
    value: object


def list_monitoring_dags() -> list[DagRecord]:
    """List the DAGs that have a score task, including those that have never run."""
    _refresh_definition_cache()
    query = select(
        DagModel.dag_id,
        DagModel.is_paused,
        DagModel.is_stale,
        DagModel.has_import_errors,
        DagModel.next_dagrun_create_after,
    )
    with create_session() as session:
        rows = session.execute(query).all()
    return [
        DagRecord(
            dag_id,
            list(definition.tasks),
            is_paused,
            is_stale,
            bool(has_import_errors),
            next_run_after,
            definition.tasks,
            definition.has_action_params,
        )
        for dag_id, is_paused, is_stale, has_import_errors, next_run_after in rows
        if (definition := _definition_cache.get(dag_id)) and definition.tasks
    ]


def list_latest_score_tasks(dags: Collection[DagRecord]) -> list[TaskRecord]:
    """List the score task instances in every DAG's latest run of every run type.

    Backfills are excluded, because they do not show whether current data is monitored.
    """
    recency = func.row_number().over(
        partition_by=(DagRun.dag_id, DagRun.run_type), order_by=DagRun.run_after.desc()
    )
    runs = (
        select(DagRun.dag_id, DagRun.run_id, recency.label("recency"))
        .where(DagRun.dag_id.in_([dag.dag_id for dag in dags]), DagRun.run_type != "backfill")
        .subquery()
    )
    task_ids = sorted({task_id for dag in dags for task_id in dag.score_task_ids})
    query = (
        _select_task_records()
        .join(runs, and_(runs.c.dag_id == DagRun.dag_id, runs.c.run_id == DagRun.run_id))
        .where(runs.c.recency == 1, TaskInstance.task_id.in_(task_ids))
    )
    with create_session() as session:
        return [TaskRecord(*row) for row in session.execute(query)]


def list_run_tasks(dag_id: str, run_id: str) -> list[TaskRecord]:
    """List all task instances of a DAG run."""
    query = _select_task_records().where(DagRun.dag_id == dag_id, DagRun.run_id == run_id)
    with create_session() as session:
        return [TaskRecord(*row) for row in session.execute(query)]


def list_recent_summaries(dag: DagRecord, run_count: int) -> list[XComRecord]:
    """List the summary XComs of a DAG's latest `run_count` runs.

    Manual runs can be for any period, so the latest scheduled runs are added to them. For a task
    that has none in those runs, include its latest summary, regardless of age.
    """
    runs = (
        select(DagRun.run_id, DagRun.run_after)
        .where(DagRun.dag_id == dag.dag_id)
        .order_by(DagRun.run_after.desc())
    )
    with create_session() as session:
        xcoms = _query_summaries(session, dag.dag_id, dag.score_task_ids, runs.limit(run_count))
        scheduled_runs = runs.where(DagRun.run_type == "scheduled").limit(run_count)
        if dag.next_run_after:
            run_ids = {xcom.run_id for xcom in xcoms}
            xcoms += _query_summaries(
                session, dag.dag_id, dag.score_task_ids, scheduled_runs, run_ids
            )
        for task_id in set(dag.score_task_ids) - {xcom.task_id for xcom in xcoms}:
            summary_runs = select(XComModel.run_id).where(
                _build_summary_filter(dag.dag_id, [task_id])
            )
            latest_run = runs.where(DagRun.run_id.in_(summary_runs)).limit(1)
            xcoms += _query_summaries(session, dag.dag_id, [task_id], latest_run)
    return xcoms


def get_xcom_value(task: TaskRecord, key: str) -> object:
    """Return an XCom's raw database value, or None. In a loop, that of the last iteration."""
    query = select(XComModel.value).where(
        XComModel.key == key,
        XComModel.dag_id == task.dag_id,
        XComModel.task_id == task.task_id,
        XComModel.run_id == task.run_id,
        _get_map_index(XComModel) == task.map_index,
    )
    with create_session() as session:
        return session.scalar(query.order_by(XComModel.timestamp.desc()).limit(1))


def read_backend_value(reference: object) -> object:
    """Read the value that the configured XCom backend stores under `reference`."""
    return resolve_xcom_backend().deserialize_value(SimpleNamespace(value=reference))


def is_dag_paused(dag_id: str) -> bool:
    with create_session() as session:
        return bool(session.scalar(select(DagModel.is_paused).where(DagModel.dag_id == dag_id)))


def get_variable(key: str) -> str | None:
    return Variable.get(key, default_var=None)


def get_team_name(dag_id: str) -> str | None:
    return DagModel.get_team_name(dag_id)


def _refresh_definition_cache() -> None:
    """Load only the serialized DAGs that changed, because they are large and rarely change."""
    last_updated = func.max(SerializedDagModel.last_updated)
    query = select(SerializedDagModel.dag_id, last_updated).group_by(SerializedDagModel.dag_id)
    with create_session() as session:
        update_times = {dag_id: update_time for dag_id, update_time in session.execute(query)}
    changed_dag_ids = [
        dag_id
        for dag_id, update_time in update_times.items()
        if dag_id not in _definition_cache or _definition_cache[dag_id].update_time != update_time
    ]
    for dag_ids in batched(changed_dag_ids, _DAG_BATCH_SIZE, strict=False):
        with create_session() as session:
            for row in SerializedDagModel.get_latest_serialized_dags(
                dag_ids=list(dag_ids), session=session
            ):
                _definition_cache[row.dag_id] = _read_definition(row, update_times[row.dag_id])


def _read_definition(serialized_dag: SerializedDagModel, update_time: datetime) -> _DagDefinition:
    # `serialized_dag.dag` would build every task of every DAG, and raises if a DAG's timetable is
    # not registered in this process. Such a DAG cannot be scheduled, so it must stay listed.
    dag = (serialized_dag.data or {})["dag"]
    tasks = {
        task["task_id"]: _read_score_task(task)
        for task in (item["__var"] for item in dag["tasks"])
        if ReportLink.name in task.get("_operator_extra_links", ())
    }
    return _DagDefinition(update_time, tasks, ACTION_PARAM in dict(dag.get("params") or ()))


def _read_score_task(task: dict[str, Any]) -> ScoreTask:
    field_names = task.get("template_fields", ())
    history_template = task.get("history_path")
    return ScoreTask(
        history_template if isinstance(history_template, str) else None,
        is_loss="label_column" in field_names,
        skips_without_labels="config_paths" in field_names,
    )


def _select_task_records() -> Select:
    return (
        select(
            TaskInstance.dag_id,
            TaskInstance.task_id,
            TaskInstance.run_id,
            _get_map_index(TaskInstance),
            DagRun.run_type,
            DagRun.run_after,
            DagRun.queued_at,
            TaskInstance.state,
            DagRun.clear_number,
        )
        .join_from(
            TaskInstance,
            DagRun,
            and_(DagRun.dag_id == TaskInstance.dag_id, DagRun.run_id == TaskInstance.run_id),
        )
        .order_by(TaskInstance.map_index)
    )  # The last iteration of a loop comes last.


def _query_summaries(
    session: Session,
    dag_id: str,
    task_ids: list[str],
    runs: Select,
    excluded_run_ids: Collection[str] = (),
) -> list[XComRecord]:
    """Query the summary XComs in `runs`, a query of `run_id` and `run_after`."""
    due_times = {
        run_id: run_after
        for run_id, run_after in session.execute(runs)
        if run_id not in excluded_run_ids
    }
    if not due_times:
        return []
    query = select(
        XComModel.task_id,
        XComModel.run_id,
        _get_map_index(XComModel),
        XComModel.timestamp,
        XComModel.value,
    ).where(_build_summary_filter(dag_id, task_ids), XComModel.run_id.in_(list(due_times)))
    return [
        XComRecord(dag_id, task_id, run_id, map_index, due_times[run_id], timestamp, value)
        for task_id, run_id, map_index, timestamp, value in session.execute(query)
    ]


def _build_summary_filter(dag_id: str, task_ids: list[str]) -> ColumnElement[bool]:
    return and_(
        XComModel.key == SUMMARY_XCOM_KEY,
        XComModel.dag_id == dag_id,
        XComModel.task_id.in_(task_ids),
    )
