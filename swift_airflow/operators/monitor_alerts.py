"""Group the alerts of a `MonitorConfig` with those of the other monitors on its table.

Callbacks record each start and end in the group. A callback cannot wait or retry, so a failure is
also followed by a task that ends only when a delivered message names the model.
"""

import copy
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, Context, TriggerRule

from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import MEAN_DURATIONS
from swift_airflow.operators.exceptions import BadInput
from swift_airflow.operators.links import ERROR_XCOM_KEY, SUMMARY_XCOM_KEY
from swift_airflow.operators.notifications import AlertNotifier, pull_xcom
from swift_airflow.parsing.path_templates import replace_placeholders
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import normalize_path

if TYPE_CHECKING:
    from swift_airflow.results.alert import Alert
    from swift_airflow.workflows.alerting.delivery import FileGroupStore
    from swift_airflow.workflows.alerting.group import MonitorRun, Outcome

_TRY_XCOM_KEY = "swift_try_number"
_SENT_XCOM_KEY = "swift_alert_sent"  # Set if a callback sent its failure without the group.
_FINISHED_STATES = ("success", "failed", "skipped", "upstream_failed", "removed")
_DELIVERY_TIMEOUT = timedelta(minutes=30)
# The last directory before the period, and any partition keys between the two.
_PARTITION_SUFFIX = re.compile(r"(/[^/]*=[^/]*)*/[^/]*\0.*")


class MonitorNotifier(AlertNotifier):
    """The callbacks of a monitor's drift tasks, or of its loss task.

    :param period: The template of the run's period.
    :param notify_task_id: The ID of the `NotifyOperator` after these tasks.
    """

    def __init__(self, config: MonitorConfig, kind: str, period: str, notify_task_id: str) -> None:
        super().__init__(
            config.alert_recipients,
            column_owners=config.column_owners,
            alert_group_path=config.alert_group_path or f"{config.output_path}/_alerts",
            aws_conn_id=config.aws_conn_id,
        )
        self.config = config
        self.kind = kind
        self.period = period
        self.notify_task_id = notify_task_id

    def notify(self, context: Context) -> None:
        if context.get("exception"):
            with suppress(Exception):  # A task that failed to render has not recorded its try.
                self.record_try(context)
        super().notify(context)

    def record_try(self, context: Context) -> None:
        """Push the try number, from which `NotifyOperator` derives the ID of a failure."""
        context["ti"].xcom_push(key=_TRY_XCOM_KEY, value=context["ti"].try_number)

    def record_start(self, context: Context) -> None:
        """Make the group's failures wait for this run's verdict."""
        run = self.render_copy(context).build_run(context, None)
        self.open_store(context).update(lambda group: group.record_start(run, time.time()))

    def render_copy(self, context: Context) -> MonitorNotifier:
        """Return a copy whose recipients are rendered."""
        notifier = copy.copy(self)
        notifier.render_template_fields(context)
        return notifier

    def build_run(self, context: Context, alert: Alert | None) -> MonitorRun:
        try:
            period = self.render_value(self.period, context)
        except BadInput:  # An invalid param has failed the task too, which must be reported.
            period = ""
        return replace(
            super().build_run(context, alert),
            key=f"{context['ti'].dag_id}/{self.config.name}/{self.kind}",
            model=self.config.name,
            period=period,
            is_periodic=self.kind == "drift",
            period_seconds=MEAN_DURATIONS[self.config.frequency].total_seconds(),
        )

    def open_store(self, context: Context) -> FileGroupStore:
        store = super().open_store(context)
        name: str = self.config.frequency
        if not self.config.alert_group_path:
            data_path = self.render_value(self.config.data_path, context)
            name += f"-{compute_digest(get_table_path(data_path).encode())}"
        return replace(store, path=store.path.replace("/group.json", f"/{name}.json"))

    def get_hold_seconds(self, context: Context) -> float:
        # After a clear without downstream tasks, no task would come back for a held failure.
        state = _get_task_states(context, [self.notify_task_id]).get(self.notify_task_id)
        return 0 if state in _FINISHED_STATES else self.config.alert_group_seconds

    def send_alone(self, context: Context, run: MonitorRun, outcome: Outcome) -> None:
        super().send_alone(context, run, outcome)
        context["ti"].xcom_push(key=_SENT_XCOM_KEY, value=True)


class NotifyOperator(BaseSensorOperator):
    """Waits until the failure of a monitor's task is in a delivered message.

    It runs only after a failure. As a teardown, it affects neither the run's state nor a gate.

    :param task_ids: The tasks whose failure `notifier` reports.
    """

    ui_color = "#e3edfb"

    def __init__(
        self, *, notifier: MonitorNotifier, task_ids: Sequence[str], **kwargs: Any
    ) -> None:
        defaults: dict[str, Any] = {
            "mode": "reschedule",
            "poke_interval": 4,
            "exponential_backoff": True,
            "max_wait": 60,
            "timeout": _DELIVERY_TIMEOUT.total_seconds() + notifier.config.alert_group_seconds,
        }
        super().__init__(**defaults | kwargs)
        self.notifier = notifier
        self.task_ids = list(task_ids)
        self.as_teardown()
        self.trigger_rule = TriggerRule.ONE_FAILED

    def poke(self, context: Context) -> bool:
        """Record the failure, in case its callback did not, and send what is ready."""
        from swift_airflow.operators.outcomes import TaskAttempt, describe_error, describe_result
        from swift_airflow.workflows.alerting.group import Outcome

        notifier = self.notifier.render_copy(context)
        run = notifier.build_run(context, None)
        states = _get_task_states(context, self.task_ids)
        task_id = next((key for key, state in states.items() if state == "failed"), None)
        if task_id is None:  # A task before the monitor failed, so the others must not wait.
            return notifier.report(context, run, Outcome(is_error=True))
        if pull_xcom(context, task_id, _SENT_XCOM_KEY):
            return True
        task = context["ti"]
        try_number = pull_xcom(context, task_id, _TRY_XCOM_KEY)
        attempt = TaskAttempt(task.dag_id, task_id, task.run_id, task.map_index, try_number)
        alert = pull_xcom(context, task_id, SUMMARY_XCOM_KEY)
        error = pull_xcom(context, task_id, ERROR_XCOM_KEY) or {}
        if alert and alert["failures"] and not error:
            outcome = describe_result(alert, attempt)
        else:
            text, code = error.get("error"), error.get("code")
            outcome = describe_error(attempt, run.model, run.period, text, code)
        return notifier.report(context, run, outcome)


def get_table_path(data_path: str) -> str:
    """Return the path of the table that a template's partitions belong to."""
    marked = replace_placeholders(data_path, lambda _: "\0")
    return normalize_path(_PARTITION_SUFFIX.sub("", f"/{marked}")[1:] or ".")


def _get_task_states(context: Context, task_ids: list[str]) -> dict[str, str | None]:
    """Return the states of the run's tasks that have the context's map index."""
    task = context["ti"]
    response = task.get_task_states(task.dag_id, task_ids=task_ids, run_ids=[task.run_id])
    states = response.get(task.run_id, {})
    return {key: states.get(f"{key}_{task.map_index}", states.get(key)) for key in task_ids}
