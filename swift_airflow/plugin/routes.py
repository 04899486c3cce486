"""Define the plugin's HTTP routes and error handlers."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse, RedirectResponse

from swift_airflow.artifacts.results import REPORT_FILENAME, RUNS_DIRECTORY
from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.operators.links import (
    ERROR_XCOM_KEY,
    SUMMARY_XCOM_KEY,
    build_task_path,
    get_base_path,
)
from swift_airflow.plugin import database, pages
from swift_airflow.plugin.auth import UserAccess, UserAccessDep, build_login_url
from swift_airflow.plugin.database import TaskRecord
from swift_airflow.plugin.exceptions import PageError, convert_storage_error
from swift_airflow.plugin.monitors import Monitor, load_monitors, sort_monitors
from swift_airflow.plugin.pages import Breadcrumb
from swift_airflow.plugin.reports import MonitorHistory, ReportReader, find_paired_history
from swift_airflow.plugin.stored_results import add_stored_results
from swift_airflow.plugin.xcom import read_error_xcom, read_summary_xcom
from swift_airflow.report.incidents import (
    IncidentView,
    TriggerForm,
    add_report_bar,
    render_incident_page,
)
from swift_airflow.report.model_page import render_monitor_page

_TITLE_BY_STATE = {
    None: "This task has not started.",
    "scheduled": "This task is scheduled.",
    "queued": "This task is queued.",
    "running": "This task is running.",
    "up_for_retry": "This task failed, and will be tried again.",
    "failed": "This task failed before it had a verdict.",
    "upstream_failed": "This task did not start, as a task before it failed.",
    "skipped": "This task was skipped.",
    "success": "This task has no report.",
}
_FINAL_STATES = ("failed", "upstream_failed", "skipped", "success", "removed")
_ERROR_STATES = ("failed", "up_for_retry")
_MAX_ERROR_COUNT = 5
_REPORT_ID = re.compile(r"[0-9a-f]{16}")
_SECURITY_HEADERS = {
    # The iframe is same-origin, so a page must not run scripts or load resources. Without
    # allow-same-origin, the browser would follow the page's links without the session cookie.
    "Content-Security-Policy": (
        "sandbox allow-same-origin; default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}

log = logging.getLogger(__name__)
app = FastAPI(openapi_url=None)


def _parse_map_index(map_index: str = "") -> int:
    # For an unmapped task, the UI leaves the {MAP_INDEX} placeholder in the URL.
    return int(map_index) if map_index.isdecimal() and len(map_index) < 9 else -1


MapIndexDep = Annotated[int, Depends(_parse_map_index)]


@app.get("/models")
def get_model_list(access: UserAccessDep) -> Response:
    page = pages.render_model_list(
        sort_monitors(add_stored_results(_load_readable_monitors(access)))
    )
    return HTMLResponse(page, headers=_SECURITY_HEADERS)


@app.get("/model/{dag_id}/{task_id}")
def get_model_history(
    access: UserAccessDep, dag_id: str, task_id: str, map_index: MapIndexDep
) -> Response:
    monitor = _load_monitor(access, dag_id, task_id, map_index)
    report_reader = ReportReader()
    history = report_reader.read_monitor_history(monitor)
    # A task whose runs were deleted has its model's name only in its stored history.
    related = add_stored_results(
        [
            other
            for other in _load_readable_monitors(access)
            if other.model == history.model or (other.dag.dag_id == dag_id and not other.results)
        ]
    )
    shown = [(monitor, history)]
    if paired := find_paired_history(monitor, history, related, report_reader):
        shown.append(paired)
    logs = [(item.log, pages.build_page_links(task, item.log)) for task, item in shown]
    shown_keys = {task.key for task, _ in shown}
    others = [
        item for item in related if item.model == history.model and item.key not in shown_keys
    ]
    page = pages.add_other_monitors(render_monitor_page(history.model, logs), sort_monitors(others))
    breadcrumbs = [Breadcrumb(pages.format_task_name(dag_id, task_id, map_index))]
    if monitor.missing_result:  # Otherwise the last results would appear to be current.
        breadcrumbs.append(Breadcrumb(f"It has not run. {monitor.missing_result.reason}"))
    return _build_response(page, breadcrumbs)


@app.get("/incident/{dag_id}/{task_id}/{period:path}")
def get_incident(
    access: UserAccessDep, dag_id: str, task_id: str, period: str, map_index: MapIndexDep
) -> Response:
    """Serve the incident that any of its periods identifies."""
    monitor = _load_monitor(access, dag_id, task_id, map_index)
    history = ReportReader().read_monitor_history(monitor)
    incident = history.log.find_incident(period)
    if incident is None:
        raise PageError(404, "The history has no incident in that period.")
    form = None
    if monitor.dag.has_action_params and access.can_trigger_dag(dag_id):
        form = TriggerForm(
            dag_id, None if access.is_in_iframe else f"{get_base_path()}/dags/{dag_id}"
        )
    history_path = history.location.root_directory if history.location else None
    links = pages.build_page_links(monitor, history.log)
    view = IncidentView(incident, history.log, links, history.model, history_path, form)
    breadcrumbs = [
        _build_model_breadcrumb(dag_id, task_id, map_index),
        Breadcrumb(f"the incident of {incident.start}"),
    ]
    return _build_response(render_incident_page(view), breadcrumbs)


@app.get("/day/{dag_id}/{task_id}/{day:path}")
def get_day_report(
    access: UserAccessDep,
    dag_id: str,
    task_id: str,
    day: str,
    map_index: MapIndexDep,
    report: str = "",
) -> Response:
    """Serve one of a period's reports from the history, even if Airflow has no run for it.

    :param report: Identifies the report. By default, it is the latest.
    """
    monitor = _load_monitor(access, dag_id, task_id, map_index)
    report_reader = ReportReader()
    history = report_reader.read_monitor_history(monitor)
    path = _find_report_path(history, day, report)
    if path is None:
        raise PageError(404, "The history has no such report for that period.")
    breadcrumbs = [
        _build_model_breadcrumb(dag_id, task_id, map_index),
        Breadcrumb(f"{'a' if report else 'the latest'} result for {day}"),
    ]
    page = _add_bar(report_reader.read_html(path), monitor, history, day, path)
    return _build_response(page, breadcrumbs)


@app.get("/report/{dag_id}/{task_id}/{run_id:path}")
def get_task_report(
    access: UserAccessDep,
    dag_id: str,
    task_id: str,
    run_id: str,
    map_index: MapIndexDep,
    report: str = "",
    period: str = "",
) -> Response:
    """Serve a task instance's report.

    :param report: With `period`, identifies the report of an alert, which outlives its run.
    """
    access.require_dag_access(dag_id)
    run_tasks = database.list_run_tasks(dag_id, run_id)
    task = {(task.task_id, task.map_index): task for task in run_tasks}.get((task_id, map_index))
    monitor = _find_monitor(dag_id, task_id, map_index)
    status_code, page = 200, None
    if report and monitor:
        with suppress(PageError, InputError):  # The task's own page names the cause.
            report_reader = ReportReader()
            history = report_reader.read_monitor_history(monitor)
            if path := _find_report_path(history, period, report):
                page = _add_bar(report_reader.read_html(path), monitor, history, period, path)
    if page is None and task is None:
        raise PageError(404, "Airflow has no such task in such a run. It may have been deleted.")
    if page is None and task:
        status_code, page = _render_task_page(task, run_tasks, monitor)
    breadcrumbs = [_build_model_breadcrumb(dag_id, task_id, map_index), Breadcrumb(f"run {run_id}")]
    if task and not access.is_in_iframe:
        log_href = get_base_path() + build_task_path(task)
        breadcrumbs.append(Breadcrumb("its task and log", log_href, targets_top=True))
    return _build_response(page or "", breadcrumbs, status_code)


@app.exception_handler(PageError)
def _handle_page_error(request: Request, error: PageError) -> Response:
    return _build_response(pages.render_notice(str(error)), [], error.status_code)


@app.exception_handler(InputError)
def _handle_corrupt_file(request: Request, error: InputError) -> Response:
    return _handle_page_error(request, PageError(500, str(error)))


@app.exception_handler(StorageError)
def _handle_storage_error(request: Request, error: StorageError) -> Response:
    log.warning("A report could not be read. %s", error)
    return _handle_page_error(request, convert_storage_error(error))


@app.exception_handler(HTTPException)
async def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    """Redirect a browser to the login page if its token is missing, expired or invalid."""
    if error.status_code in (401, 403) and "text/html" in request.headers.get("Accept", ""):
        return RedirectResponse(build_login_url(request))
    return await http_exception_handler(request, error)


def _build_response(page: str, breadcrumbs: list[Breadcrumb], status_code: int = 200) -> Response:
    return HTMLResponse(pages.add_breadcrumbs(page, breadcrumbs), status_code, _SECURITY_HEADERS)


def _build_model_breadcrumb(dag_id: str, task_id: str, map_index: int) -> Breadcrumb:
    href = pages.build_model_href(dag_id, task_id, map_index)
    return Breadcrumb(pages.format_task_name(dag_id, task_id, map_index), href)


def _load_readable_monitors(access: UserAccess) -> list[Monitor]:
    dags = [dag for dag in database.list_monitoring_dags() if access.can_read_dag(dag.dag_id)]
    return load_monitors(dags)


def _load_monitor(access: UserAccess, dag_id: str, task_id: str, map_index: int) -> Monitor:
    access.require_dag_access(dag_id)
    if monitor := _find_monitor(dag_id, task_id, map_index):
        return monitor
    raise PageError(404, "That DAG has no such score task.")


def _find_monitor(dag_id: str, task_id: str, map_index: int) -> Monitor | None:
    for dag in database.list_monitoring_dags():
        if dag.dag_id == dag_id and task_id in dag.score_task_ids:
            for monitor in load_monitors([replace(dag, score_task_ids=[task_id])]):
                if monitor.map_index == map_index:
                    return monitor
    return None


def _find_report_path(history: MonitorHistory, label: str, report_id: str) -> str | None:
    """Find a period's latest report, or that of the run `report_id`."""
    period = history.log.find_period(label)
    if period is None or not report_id:
        return period.summary.report_path if period else None
    paths = [period.summary.report_path, *(run.report_path for run in period.log.runs)]
    for path in filter(None, paths):
        if pages.get_report_id(path) == report_id:
            return path
    # The log omits some runs, whose reports are beside the latest one.
    directory, separator, _ = (paths[0] or "").rpartition(f"/{RUNS_DIRECTORY}/")
    is_valid = separator and _REPORT_ID.fullmatch(report_id)
    return f"{directory}{separator}{report_id}/{REPORT_FILENAME}" if is_valid else None


def _add_bar(page: str, monitor: Monitor, history: MonitorHistory, label: str, path: str) -> str:
    return add_report_bar(
        page, history.log, label, path, pages.build_page_links(monitor, history.log)
    )


def _render_task_page(
    task: TaskRecord, run_tasks: list[TaskRecord], monitor: Monitor | None
) -> tuple[int, str]:
    """Return the HTTP status code, and the task's report or a notice of why it has none."""
    if task.state in _FINAL_STATES:  # In Airflow 3.3, a cleared task keeps its XComs until it runs.
        summary = read_summary_xcom(database.get_xcom_value(task, SUMMARY_XCOM_KEY))
        if summary and summary.report_path:
            report_reader = ReportReader()
            page = report_reader.read_html(summary.report_path)
            if monitor and (label := summary.period or summary.day):
                with suppress(PageError, InputError):  # A corrupt history must not hide a report.
                    history = report_reader.read_history(summary.report_path)
                    page = _add_bar(page, monitor, history, label, summary.report_path)
            return 200, page
        if summary:
            return 404, pages.render_notice("The report could not be drawn.", text=summary.reason)
        text = ""
    elif database.is_dag_paused(task.dag_id):
        text = "Its DAG is paused. Unpause it for the task to run."
    else:
        text = "Its report will be here when it ends: reload then."
    title = _TITLE_BY_STATE.get(task.state, f"This task's state is {task.state}.")
    errors = _list_task_errors([task] if task.state in _ERROR_STATES else run_tasks)
    return 404, pages.render_notice(title, errors, text)


def _list_task_errors(tasks: list[TaskRecord]) -> list[tuple[str, str]]:
    errors = []
    for task in tasks:
        # A failed task with a summary failed on its verdict, which explains no missing report.
        if task.state in _ERROR_STATES and database.get_xcom_value(task, SUMMARY_XCOM_KEY) is None:
            message = read_error_xcom(database.get_xcom_value(task, ERROR_XCOM_KEY))
            errors.append((task.task_id, message or "Its log has the error."))
        if len(errors) == _MAX_ERROR_COUNT:
            break
    return errors
