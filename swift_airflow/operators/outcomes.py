"""Describe how a task ended, from its alert or its error."""

import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from swift_airflow.operators.links import build_task_path, get_base_url
from swift_airflow.report.formatting import STATUS_TITLES, sanitize_name, sanitize_text
from swift_airflow.results.alert import MAX_ALERT_FAILURES, Alert
from swift_airflow.results.notifications import Failure
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.workflows.alerting.group import Outcome

_MAX_ERROR_LINES = 30
_MAX_ERROR_LINE_LENGTH = 2000
_MAX_SUMMARY_LENGTH = 160


@dataclass(frozen=True)
class TaskAttempt:
    """One try of a task instance. `try_number` is None if the task never started."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int | None
    try_number: int | None


def describe_result(alert: Alert, failed_attempt: TaskAttempt | None) -> Outcome:
    """Describe a task that has a result. `failed_attempt` is None unless the task failed."""
    failures, silenced = alert["failures"], alert["silenced"]
    # Only a complete list of an evaluated period shows which earlier causes have ended.
    is_complete = max(len(failures), len(silenced)) < MAX_ALERT_FAILURES
    is_verdict = alert["is_dismissed"] or (alert["status"] != "insufficient_data" and is_complete)
    period = alert["period"] or ""
    outcome = Outcome(
        verdict_period=period if is_verdict else None,
        open_causes=[] if alert["is_dismissed"] else failures + silenced,
        resolution="dismissed" if alert["is_dismissed"] else alert["resolution"],
    )
    if failed_attempt is None:
        return outcome
    report_url = alert["report_url"]
    lines = alert["message"].splitlines()[1:]
    loss, reference_loss = alert.get("loss"), alert.get("reference_loss")
    loss_change = loss / reference_loss - 1 if loss and reference_loss else 0.0
    harm = alert["answers"].get("How badly") or alert["reason"]
    failure = Failure(
        id=_compute_id(failed_attempt),
        model=sanitize_name(alert["model"]),
        title=STATUS_TITLES[alert["status"]],
        period=period,
        since=alert["since"] or period,
        headline=alert["headline"],
        summary=sanitize_text(re.split(r"(?<=\.) ", harm)[0], _MAX_SUMMARY_LENGTH),
        lines=[line for line in lines if not (report_url and line.endswith(report_url))],
        findings={finding["name"]: finding["cause"] for finding in reversed(alert["features"])},
        report_url=report_url,
        changed_decisions=alert.get("changed_decisions"),
        relative_change=alert.get("relative_prediction_change") or loss_change,
    )
    return replace(
        outcome,
        failure=_add_task_link(failure, failed_attempt),
        causes=failures or [alert["status"]],
        has_column_causes=alert["kind"] == "drift" or alert.get("diagnosis") == "input",
    )


def describe_error(
    attempt: TaskAttempt, model: str, period: str, text: str | None, code: str | None
) -> Outcome:
    """Describe a task that failed without a result. Failures with one `code` have one cause."""
    text = (text or "").strip() or "The task gave no cause: it may have timed out or been killed."
    lines = [sanitize_text(line, _MAX_ERROR_LINE_LENGTH) for line in text.splitlines()]
    failure = Failure(
        id=_compute_id(attempt),
        model=sanitize_name(model),
        title="Failed",
        period=period,
        since=period,
        headline=f"Failed: {attempt.dag_id}.{attempt.task_id}",
        summary=sanitize_text(text, _MAX_SUMMARY_LENGTH),
        lines=lines[:_MAX_ERROR_LINES],
    )
    cause = code or f"the task {attempt.task_id.rpartition('.')[2]}"
    return Outcome(failure=_add_task_link(failure, attempt), causes=[cause], is_error=True)


def _compute_id(attempt: TaskAttempt) -> str:
    return compute_digest(repr(attempt).encode())


def _add_task_link(failure: Failure, attempt: TaskAttempt) -> Failure:
    task = f"The task is {attempt.dag_id}.{attempt.task_id}, run {attempt.run_id}."
    if urlsplit(get_base_url()).netloc:
        log_url = get_base_url() + build_task_path(attempt)
        return replace(failure, lines=[*failure.lines, task], log_url=log_url)
    # A recipient cannot resolve a relative URL.
    note = f"{task} For links in these messages, set [api] base_url on the workers."
    return replace(failure, lines=[*failure.lines, note], report_url=None)
