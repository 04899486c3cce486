"""Provide the notifier, which sends alerts by email, Slack and PagerDuty."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk import BaseNotifier, Context
from asgiref.sync import sync_to_async

from swift_airflow.exceptions import DeliveryError, SwiftError
from swift_airflow.operators.action_params import ACTION_PARAM
from swift_airflow.operators.channels import send_message
from swift_airflow.operators.connection import build_filesystem
from swift_airflow.operators.exceptions import BadInput, VerdictFailure
from swift_airflow.operators.links import SUMMARY_XCOM_KEY
from swift_airflow.operators.periods import get_fallback_period
from swift_airflow.parsing.recipients import Recipients, list_recipients
from swift_airflow.storage.paths import normalize_path

if TYPE_CHECKING:
    from swift_airflow.results.alert import Alert
    from swift_airflow.workflows.alerting.delivery import FileGroupStore
    from swift_airflow.workflows.alerting.group import MonitorRun, Outcome

_PASSED_STATES = ("success", "skipped")
_CODED_ERRORS = (SwiftError, BadInput)
_STORAGE_TIMEOUT_SECONDS = 8  # Airflow kills a task's callbacks after 20 seconds.


class AlertNotifier(BaseNotifier):
    """Sends a failed task's alert by email, Slack or PagerDuty. Use it as `on_failure_callback`.

    With `alert_group_path`, tasks that share a cause share an incident. Then also use it as
    `on_success_callback` and `on_skipped_callback`, and it says when the incident is over.

    :param to: Email addresses, ``slack:<webhook connection ID>`` and
        ``pagerduty:<events connection ID>``.
    :param column_owners: The recipients by column name, who get its faults instead of `to`.
    :param alert_group_path: A directory that the tasks on one table share.
    :param aws_conn_id: The ID of the AWS connection for that directory.
    :param context: Values that Airflow adds to the task's context, as for any notifier.
    :param smtp_arguments: Passed to Airflow's `SmtpNotifier`.
    """

    template_fields: Sequence[str] = ("to", "column_owners")

    def __init__(
        self,
        to: Recipients,
        *,
        column_owners: Mapping[str, Recipients] | None = None,
        alert_group_path: str | None = None,
        aws_conn_id: str | None = "aws_default",
        context: Context | None = None,
        **smtp_arguments: Any,
    ) -> None:
        super().__init__(context)
        self.to = list_recipients("to", to)
        self.column_owners = {
            column: list_recipients("column_owners", owners)
            for column, owners in (column_owners or {}).items()
        }
        self.alert_group_path = alert_group_path
        self.aws_conn_id = aws_conn_id
        self.smtp_arguments = smtp_arguments

    def __call__(self, *arguments: Any) -> None:
        # Rendering modifies a notifier and its context, which tasks and other callbacks share.
        BaseNotifier.__call__(copy.copy(self), *map(copy.copy, arguments))

    def notify(self, context: Context) -> None:
        """Report the end of the context's task."""
        from swift_airflow.operators.outcomes import TaskAttempt, describe_error, describe_result
        from swift_airflow.workflows.alerting.group import Outcome

        task = context["ti"]
        # A killed task has no exception, and a DAG's callback has only a reason.
        has_passed = getattr(task, "state", None) in _PASSED_STATES
        if has_passed and context.get("reason") in (None, "success"):
            if self.alert_group_path:
                alert = pull_xcom(context, task.task_id, SUMMARY_XCOM_KEY)
                outcome = describe_result(alert, None) if alert else Outcome()
                self.report(context, self.build_run(context, alert), outcome)
            return
        error = context.get("exception")
        alert = cast("Alert", error.alert) if isinstance(error, VerdictFailure) else None
        run = self.build_run(context, alert)
        attempt = TaskAttempt(
            task.dag_id, task.task_id, task.run_id, task.map_index, task.try_number
        )
        if alert:
            outcome = describe_result(alert, attempt)
        else:
            code = error.code if isinstance(error, _CODED_ERRORS) else None
            outcome = describe_error(attempt, run.model, run.period, str(error or ""), code)
        self.report(context, run, outcome)

    async def async_notify(self, context: Context) -> None:
        await sync_to_async(self.notify, thread_sensitive=False)(context)

    def build_run(self, context: Context, alert: Alert | None) -> MonitorRun:
        """Identify the monitor and the period of the context's task."""
        from swift_airflow.report.formatting import sanitize_name
        from swift_airflow.workflows.alerting.group import MonitorRun

        task = context["ti"]
        params = context.get("params") or {}
        name = f"{task.dag_id}.{task.task_id}"
        return MonitorRun(
            key=f"{name}[{task.map_index}]",
            model=sanitize_name(alert["model"]) if alert else name,
            period=(alert and alert["period"]) or get_fallback_period(context) or "",
            is_periodic=bool(alert and alert["kind"] == "drift"),
            has_action=any(params.get(param) for param in (ACTION_PARAM, "accept")),
            recipients=self.to,
            owners={sanitize_name(name): owners for name, owners in self.column_owners.items()},
        )

    def render_value(self, template: str | None, context: Context) -> str:
        """Render a template that is not a template field, because its error must not be fatal."""
        environment = self.get_template_env(dag=context.get("dag"))
        return str(self.render_template(template, context, environment))

    def open_store(self, context: Context) -> FileGroupStore:
        """Open the group's state."""
        from swift_airflow.workflows.alerting.delivery import FileGroupStore

        directory = normalize_path(self.render_value(self.alert_group_path, context))
        filesystem = build_filesystem(self.aws_conn_id, _STORAGE_TIMEOUT_SECONDS)
        return FileGroupStore(filesystem, f"{directory}/group.json")

    def get_hold_seconds(self, context: Context) -> float:
        """Return for how long a failure can wait for others. A callback alone cannot wait."""
        return 0

    def report(self, context: Context, run: MonitorRun, outcome: Outcome) -> bool:
        """Report an outcome to the group, or else directly. Return whether nothing is pending."""
        from swift_airflow.workflows.alerting.delivery import report_outcome

        if self.alert_group_path:
            send = partial(send_message, context=context, smtp_arguments=self.smtp_arguments)
            try:
                hold_seconds = self.get_hold_seconds(context) if outcome.failure else 0
                return report_outcome(self.open_store(context), run, outcome, hold_seconds, send)
            except DeliveryError:
                raise
            except Exception:  # No fault of the grouping may cost an alert.
                self.log.exception("Cannot update the alert group, so a failure is sent alone.")
        self.send_alone(context, run, outcome)
        return True

    def send_alone(self, context: Context, run: MonitorRun, outcome: Outcome) -> None:
        """Send the outcome's failure, if it has one, without the group."""
        from swift_airflow.workflows.alerting.delivery import MemoryGroupStore, report_outcome

        send = partial(send_message, context=context, smtp_arguments=self.smtp_arguments)
        report_outcome(MemoryGroupStore(), run, outcome, 0, send)


def email_alert(to: Recipients, **smtp_arguments: Any) -> AlertNotifier:
    """Create an `on_failure_callback` that emails the alert.

    :param to: The recipient's address, or a list of addresses.
    :param smtp_arguments: Passed to Airflow's `SmtpNotifier`.
    """
    return AlertNotifier(to, **smtp_arguments)


def pull_xcom(context: Context, task_id: str, key: str) -> Any:
    """Return an XCom of the task instance that has the context's map index."""
    task = context["ti"]
    return task.xcom_pull(task_ids=task_id, key=key, map_indexes=task.map_index)
