"""Build a monitor's tasks from its config, as a DAG or as a task group."""

import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context, CronDataIntervalTimetable, Param, TaskGroup

from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import UNIT_NAMES, Frequency
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.exceptions import InputError
from swift_airflow.operators.action_params import build_action_params
from swift_airflow.operators.assets import EmitResultOperator, build_result_asset
from swift_airflow.operators.deadlines import build_deadline_alert
from swift_airflow.operators.monitor_alerts import MonitorNotifier, NotifyOperator
from swift_airflow.operators.monitor_tasks import FitMonitorOperator, MonitorLossOperator
from swift_airflow.operators.notifications import AlertNotifier
from swift_airflow.operators.periods import partition_period
from swift_airflow.operators.score import ScoreDriftOperator
from swift_airflow.operators.sensor import PartitionSensor
from swift_airflow.operators.transform import TransformBatchOperator
from swift_airflow.parsing.path_templates import replace_placeholders
from swift_airflow.parsing.settings import get_setting_values

type TaskArguments = Mapping[str, Mapping[str, Any]]

_TASK_IDS = (
    "wait",
    "fit",
    "transform",
    "score",
    "emit_drift",
    "notify_drift",
    "loss",
    "emit_loss",
    "notify_loss",
)
_CRON_EXPRESSIONS: dict[Frequency, str] = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "weekly": "0 0 * * 1",
    "monthly": "0 0 1 * *",
}
_DEFAULT_RETRIES = 2  # Only storage errors are retried.
_NOTIFY_RETRIES = 4
_NOTIFY_RETRY_DELAY = timedelta(minutes=2)
_DEADLINE = timedelta(hours=6)
_HOURLY_DEADLINE = timedelta(hours=2)
_HOURLY_SENSOR_TIMEOUT = timedelta(hours=3)
# Enough that a missing hour does not delay the next ones, which the scheduler would then skip.
_HOURLY_MAX_ACTIVE_RUNS = 4


def build_monitor_dag(
    config: MonitorConfig, *, task_arguments: TaskArguments | None = None, **dag_arguments: Any
) -> DAG:
    """Build a DAG that evaluates each period after its end. Airflow registers it automatically.

    :param config: The monitor.
    :param task_arguments: Further operator arguments by task ID, such as
        ``{"wait": {"require_success": True}}``.
    :param dag_arguments: Passed to `DAG`. `dag_id` defaults to swift_<name>. `deadline` can also be
        a `timedelta` from the run's creation, or None.
    """
    is_hourly = config.frequency == "hourly"
    cron_expression = _CRON_EXPRESSIONS[config.frequency]
    arguments: dict[str, Any] = {
        "dag_id": f"swift_{config.name}",
        "description": f"Monitors {config.name} each {UNIT_NAMES[config.frequency]}.",
        "schedule": CronDataIntervalTimetable(cron_expression, timezone=config.timezone or "UTC"),
        "catchup": False,
        "max_active_runs": _HOURLY_MAX_ACTIVE_RUNS if is_hourly else 1,
        "deadline": _HOURLY_DEADLINE if is_hourly else _DEADLINE,
        "tags": ["swift"],
    } | dag_arguments
    arguments["default_args"] = {
        "retries": _DEFAULT_RETRIES,
        **(arguments.get("default_args") or {}),
    }
    if isinstance(arguments["deadline"], timedelta):
        arguments["deadline"] = build_deadline_alert(arguments["deadline"], config.alert_recipients)
    with DAG(**arguments) as dag:
        _add_tasks(config, dag.task_group, task_arguments or {})
    dag.fileloc = sys._getframe(1).f_code.co_filename  # `DAG` records its direct caller's file.
    return dag


def build_monitor_task_group(
    config: MonitorConfig, *, task_arguments: TaskArguments | None = None, **group_arguments: Any
) -> TaskGroup:
    """Build a monitor's tasks in the current DAG, and add their params and macro to it.

    The group's downstream tasks depend only on the drift verdict, not on labels.

    :param config: The monitor.
    :param task_arguments: Further operator arguments by task ID, such as
        ``{"wait": {"require_success": True}}``.
    :param group_arguments: Passed to `TaskGroup`. `group_id` defaults to the monitor's name.
    """
    arguments: dict[str, Any] = {"group_id": config.name} | group_arguments
    with TaskGroup(**arguments) as group:
        _add_tasks(config, group, task_arguments or {})
    return group


def _add_tasks(config: MonitorConfig, group: TaskGroup, task_arguments: TaskArguments) -> None:
    if unknown_ids := sorted(task_arguments.keys() - set(_TASK_IDS)):
        raise InputError(
            f"The keys of task_arguments must be among {list(_TASK_IDS)}; got {unknown_ids}.",
            code="invalid_argument",
        )
    dag = group.dag
    _add_params(dag)
    dag.user_defined_macros = {
        "partition_period": partition_period,
        **(dag.user_defined_macros or {}),
    }

    def add_task[T: BaseOperator](operator_class: type[T], task_id: str, **arguments: Any) -> T:
        if operator_class not in (EmitResultOperator, NotifyOperator):
            arguments["aws_conn_id"] = config.aws_conn_id
        arguments |= {"dag": dag, "task_group": group, **task_arguments.get(task_id, {})}
        return operator_class(task_id=task_id, **arguments)

    def add_result_tasks(kind: Any, tasks: list[BaseOperator]) -> None:
        """Add the tasks that follow `tasks`, of which the last has the result."""
        outlets = [build_result_asset(config, kind)]
        emit = add_task(
            EmitResultOperator, f"emit_{kind}", score_task_id=tasks[-1].task_id, outlets=outlets
        )
        tasks[-1] >> emit
        if not config.alert_recipients:
            return
        _add_callback(emit, "on_failure_callback", AlertNotifier(config.alert_recipients))
        notifier = MonitorNotifier(config, kind, period, group.child_id(f"notify_{kind}"))
        _attach_notifier(notifier, tasks)
        tasks[-1] >> add_task(
            NotifyOperator,
            f"notify_{kind}",
            notifier=notifier,
            task_ids=[task.task_id for task in tasks],
            retries=_NOTIFY_RETRIES,
            retry_delay=_NOTIFY_RETRY_DELAY,
        )

    def build_score_arguments(kind: str) -> dict[str, Any]:
        return {
            "output_path": _to_jinja(config, config.get_output_template(kind)),
            "history_path": config.get_history_path(kind),
            "period": period,
            "accept": f"{{{{ params.accept if {is_selected} else None }}}}",
            **get_setting_values(config, EvaluationSettings),
        }

    is_selected = f"(params.swift_model or {config.name!r}) == {config.name!r}"
    period = _to_jinja(config, "{period}")
    data_path = _to_jinja(config, config.data_path)
    wait = add_task(
        PartitionSensor,
        "wait",
        data_path=data_path,
        period=period,
        frequency=config.frequency,
        timezone=config.timezone,
        **({"timeout": _HOURLY_SENSOR_TIMEOUT} if config.frequency == "hourly" else {}),
    )
    fit = add_task(
        FitMonitorOperator,
        "fit",
        config=config,
        period=period,
        model_path=config.model_path,
        data_path=config.reference_data_path
        or replace_placeholders(config.data_path, lambda _: "*"),
        output_path=config.reference_directory,
        period_column=config.period_column,
        label_column=config.label_column,
        **get_setting_values(config, FitSettings),
    )
    wait >> fit
    transform = add_task(
        TransformBatchOperator,
        "transform",
        reference_path=fit.output,
        data_path=data_path,
        output_path=_to_jinja(config, config.get_output_template("batches")),
        write_rows=config.write_rows,
        keep_columns=config.keep_columns,
    )
    score = add_task(
        ScoreDriftOperator,
        "score",
        reference_path=fit.output,
        batch_path=transform.output,
        fail_on_drift=config.fail_on_drift,
        **build_score_arguments("drift"),
    )
    add_result_tasks("drift", [wait, fit, transform, score])
    if not config.label_column:
        return
    loss = add_task(
        MonitorLossOperator,
        "loss",
        config=config,
        reference_path=config.reference_directory,
        data_path=data_path,
        label_column=config.label_column,
        labels_path=config.labels_path and _to_jinja(config, config.labels_path),
        id_column=config.id_column,
        fail_on_degradation=config.fail_on_degradation,
        **build_score_arguments("loss"),
    )
    # As a teardown, it evaluates earlier periods even if this one is missing, and the tasks after
    # the group do not depend on it.
    fit >> loss.as_teardown(on_failure_fail_dagrun=True)
    add_result_tasks("loss", [loss])


def _attach_notifier(notifier: MonitorNotifier, tasks: list[BaseOperator]) -> None:
    for task in tasks:
        _add_callback(task, "on_execute_callback", notifier.record_try)
        _add_callback(task, "on_failure_callback", notifier)
    for task in {tasks[0], tasks[-1]}:  # A clear can start at either.
        _add_callback(task, "on_execute_callback", notifier.record_start)
    _add_callback(tasks[-1], "on_success_callback", notifier)
    _add_callback(tasks[-1], "on_skipped_callback", notifier)


def _add_callback(task: BaseOperator, name: str, callback: Callable[[Context], None]) -> None:
    """Add a callback after those of `default_args` and `task_arguments`, whose list is shared."""
    setattr(task, name, [*getattr(task, name), callback])


def _add_params(dag: DAG) -> None:
    """Add the params that the DAG does not define itself."""
    params = {
        "period": Param(
            None,
            type=["null", "string"],
            description="Such as 2027-01-02, or 2027-01-02T14 for an hour. Defaults to the run's.",
        ),
        "day": Param(
            None, type=["null", "string"], format="date", description="The same, for a date."
        ),
        **build_action_params(),
        "accept": Param(
            None,
            type=["null", "array"],
            description="A short form of the action accept: features, one per line, or: all",
        ),
    }
    for name, param in params.items():
        if name not in dag.params:
            dag.params[name] = param


def _to_jinja(config: MonitorConfig, template: str) -> str:
    """Replace each `{period}` placeholder with a call of the macro `partition_period`."""
    arguments = f"dag_run, params, {config.frequency!r}, timezone={config.timezone or 'UTC'!r}"
    distinguishes_repeated_hour = any(key in config.data_path for key in ("{period}", "%z", "%Z"))
    if config.frequency == "hourly" and config.timezone and not distinguishes_repeated_hour:
        arguments += ", merge_repeated_hour=True"

    def format_call(time_format: str | None) -> str:
        suffix = f", time_format={time_format!r}" if time_format else ""
        return f"{{{{ partition_period({arguments}{suffix}) }}}}"

    return replace_placeholders(template, format_call)
