"""Alert if a run has no verdict by its deadline."""

import logging
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from airflow.sdk import AsyncCallback, DeadlineAlert, DeadlineReference
from asgiref.sync import sync_to_async

from swift_airflow.operators.channels import send_message
from swift_airflow.operators.links import get_base_url
from swift_airflow.parsing.recipients import Recipients, list_recipients
from swift_airflow.results.notifications import Line, Message
from swift_airflow.storage.hashing import compute_digest

log = logging.getLogger(__name__)


def build_deadline_alert(
    interval: timedelta, to: Recipients | None = None, **smtp_arguments: Any
) -> DeadlineAlert:
    """Create a DAG's `deadline`, for a run that has not finished `interval` after its creation.

    The alert is sent from the triggerer, so it does not need a worker.

    :param interval: The time that a run may take, including the wait for its partition.
    :param to: The recipients, as for `AlertNotifier`. With None, it is only logged.
    :param smtp_arguments: Passed to Airflow's `SmtpNotifier`. They must be JSON values.
    """
    arguments = {"to": list_recipients("to", to), **smtp_arguments}
    callback = AsyncCallback(report_missed_deadline, kwargs=arguments)
    return DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, interval, callback)


async def report_missed_deadline(
    context: dict[str, Any], to: list[str], **smtp_arguments: Any
) -> None:
    """Log and send a missed deadline. Airflow stores this function's name in serialized DAGs."""
    run = context["dag_run"]
    # Airflow keeps the deadline of a failed run, whose task has already sent its own alert. A
    # backfill creates all its runs at once, so they are expected to wait.
    if run["state"] in ("success", "failed") or run["run_type"] == "backfill":
        return
    dag_id, run_id = run["dag_id"], run["dag_run_id"]
    subject = f"No verdict: {dag_id} missed its deadline"
    text = (
        f"The run {run_id} of {dag_id} is still {run['state']} at its deadline, so its period has "
        "no verdict. Check that its partition has arrived, and that the workers are running."
    )
    log.error("%s. %s", subject, text)
    url = f"{get_base_url()}/dags/{dag_id}/runs/{quote(run_id, safe='')}"
    links = {"The run and its tasks": url} if urlsplit(url).netloc else {}
    message = Message(subject, [Line(text)], compute_digest(url.encode()), links)
    await sync_to_async(_send, thread_sensitive=False)(to, message, smtp_arguments)


def _send(recipients: list[str], message: Message, smtp_arguments: dict[str, Any]) -> None:
    from swift_airflow.workflows.alerting.delivery import deliver_message

    send = partial(send_message, context={}, smtp_arguments=smtp_arguments)
    deliver_message(recipients, message, send)
