"""Write partitions, and run a monitor's tasks in order without a scheduler."""

import json
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path
from types import SimpleNamespace

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from swift_airflow import MonitorConfig, SwiftError
from swift_airflow.operators import build_monitor_dag
from swift_airflow.parsing.path_templates import fill_path
from tests.support import make_customers

LABEL_ARGUMENTS = {"label_column": "y", "id_column": "id"}


def make_config(root, model_path, with_labels=False, **arguments):
    defaults = {
        "name": "churn",
        "model_path": model_path,
        "data_path": f"{root}/data/dt={{period:%Y-%m-%d}}",
        "output_path": root / "monitor",
        "aws_conn_id": None,
        "background_size": 50,
    }
    if with_labels:
        defaults |= LABEL_ARGUMENTS | {"labels_path": f"{root}/labels/dt={{period:%Y-%m-%d}}"}
    return MonitorConfig(**defaults | arguments)


def make_rows(period, row_count=300):
    """Return a period's features and labels. Every period has the same ids."""
    X, y = make_customers(row_count, int(period.timestamp) // 3600)
    return X.assign(id=X.index), y


def write_file(template, period, frame):
    directory = Path(fill_path(template, period))
    directory.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(directory / "part.parquet", index=False)
    (directory / "_SUCCESS").touch()


def write_data(config, period, row_count=300, **changes):
    write_file(config.data_path, period, make_rows(period, row_count)[0].assign(**changes))


def write_labels(config, period, transform=lambda labels: labels):
    X, y = make_rows(period)
    write_file(config.labels_path, period, transform(X[["id"]].assign(y=y))[::-1])


def write_periods(config, first_label, count, with_labels=False):
    periods = [config.parse_period(first_label).shift(offset) for offset in range(count)]
    for period in periods:
        write_data(config, period)
        if with_labels:
            write_labels(config, period)
    return periods


def read_result(config, kind, period):
    path = Path(fill_path(config.get_output_template(kind), period)) / "result.json"
    return json.loads(path.read_text()) if path.exists() else None


@dataclass
class FakeRun:
    """The task instance of every task in one run."""

    dag_id: str = "dag"
    task: object = None
    task_id: str = ""
    run_id: str = "run"
    map_index: int = -1
    try_number: int = 1
    state: str | None = None
    xcom: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    events: dict = field(default_factory=lambda: defaultdict(SimpleNamespace))

    def xcom_push(self, key, value):
        self.xcom[self.task_id, key] = json.loads(json.dumps(value, allow_nan=False))

    def xcom_pull(self, task_ids, key="return_value", default=None, **_):
        return self.xcom.get((task_ids, key), default)

    def get_task_states(self, dag_id, task_ids, run_ids):
        return {self.run_id: {task_id: self.states.get(task_id) for task_id in task_ids}}


def build_context(dag, run_after, run=None, **params):
    dag_run = SimpleNamespace(
        dag_id=dag.dag_id,
        triggering_user_name="ada",
        run_type="scheduled",
        run_after=run_after.astimezone(UTC),
        logical_date=None,
        partition_key=None,
    )
    params = dict.fromkeys(dag.params) | params
    return {"dag": dag, "dag_run": dag_run, "params": params, "ti": run, "task_instance": run}


class MonitorRunner:
    """Runs a monitor's tasks and their callbacks, as the scheduler does at the end of `period`."""

    def __init__(self, config, period, **params):
        arguments = {"wait": {"timeout": 0, "mode": "poke"}}
        self.dag = build_monitor_dag(config, task_arguments=arguments)
        self.run = FakeRun(self.dag.dag_id, run_id=uuid.uuid4().hex)
        self.context = build_context(self.dag, period.end, self.run, **params)
        self.context["outlet_events"] = self.run.events

    def run_task(self, task_id, has_failure_callback=True):
        run, task = self.run, self.dag.get_task(task_id)
        run.task, run.task_id, run.state = task, task_id, "running"
        context = dict(self.context)
        try:
            task.render_template_fields(context)
            run_callbacks(task.on_execute_callback, context)
            run.xcom_push("return_value", task.execute(context))
            run.state, callbacks = "success", task.on_success_callback
        except AirflowSkipException:
            run.state, callbacks = "skipped", task.on_skipped_callback
        except AirflowFailException as error:
            run.errors[task_id] = context["exception"] = error
            run.state, callbacks = "failed", task.on_failure_callback * has_failure_callback
        run.states[task_id] = run.state
        run_callbacks(callbacks, context)

    def run_remaining_tasks(self, **options):
        """Run each task that has no state, except those that wait for an alert's delivery."""
        states = self.run.states
        for task in self.dag.topological_sort():
            if task.task_id in states or task.task_id.startswith("notify"):
                continue
            if task.is_teardown or all(
                states[item] == "success" for item in task.upstream_task_ids
            ):
                self.run_task(task.task_id, **options)
            else:
                states[task.task_id] = "upstream_failed"
        return self.run

    def poke_notify_task(self, task_id="notify_drift"):
        self.run.task_id = task_id
        return self.dag.get_task(task_id).poke(dict(self.context))


def run_callbacks(callbacks, context):
    for callback in callbacks:
        with suppress(SwiftError):  # Airflow only logs a callback's error.
            callback(context)


def run_monitor(config, period, **params):
    return MonitorRunner(config, period, **params).run_remaining_tasks()
