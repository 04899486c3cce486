"""Fill a new Airflow database, and check the plugin's queries. test_plugin_database.py runs it."""

import runpy
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.xcom import XComModel
from airflow.sdk import conf
from airflow.utils import db
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from swift_airflow.plugin import database
from swift_airflow.plugin.monitors import load_monitors

START = datetime(2027, 1, 1, tzinfo=UTC)


def find_dag(dag_id):
    return next(dag for dag in database.list_monitoring_dags() if dag.dag_id == dag_id)


def add_hourly_runs(run_type, due_hours, period_hours):
    with create_session() as session:
        dag = SerializedDagModel.get_dag("hourly", session=session)
        for due_hour, period_hour in zip(due_hours, period_hours, strict=True):
            run = dag.create_dagrun(
                run_id=f"{run_type.value}__{due_hour}",
                run_after=START + timedelta(hours=due_hour),
                run_type=run_type,
                triggered_by=DagRunTriggeredByType.TEST,
                state=DagRunState.SUCCESS,
                session=session,
            )
            period = f"{START + timedelta(hours=period_hour):%Y-%m-%dT%H}"
            summary = {"report_path": None, "status": "ok", "model": "churn", "period": period}
            XComModel.set(
                "summary",
                summary,
                dag_id="hourly",
                task_id="score",
                run_id=run.run_id,
                session=session,
            )


def check_looped_task(dag):
    run = dag.test()
    tasks = database.list_run_tasks("looped", run.run_id)
    score_tasks = [task for task in tasks if task.task_id == "body.score"]
    assert [task.map_index for task in score_tasks] == [-1, -1]
    assert all(database.get_xcom_value(task, "summary") for task in score_tasks)
    (monitor,) = load_monitors([find_dag("looped")])
    assert (monitor.model, monitor.display_status) == ("churn", "ok")


def check_hourly_task():
    dag = replace(find_dag("hourly"), next_run_after=START)
    assert dag.has_action_params and not find_dag("looped").has_action_params
    assert dag.tasks["score"].history_template == "{{ var.value.root }}/drift"
    add_hourly_runs(DagRunType.SCHEDULED, range(1, 31), range(30))
    (monitor,) = load_monitors([dag])
    assert len(monitor.results) == 30  # More than the runs that a daily task gets.
    add_hourly_runs(DagRunType.MANUAL, range(40, 43), range(3))
    run_ids = {xcom.run_id for xcom in database.list_recent_summaries(dag, 3)}
    assert {"scheduled__30", "manual__42"} <= run_ids


if __name__ == "__main__":
    db.initdb()
    check_looped_task(runpy.run_path(f"{conf.get('core', 'dags_folder')}/stubs.py")["looped"])
    check_hourly_task()
