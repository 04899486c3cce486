"""Render the plugin's HTML: the model list, model histories, notices and breadcrumbs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, partial
from urllib.parse import urlencode

import jinja2

from swift_airflow.operators.links import (
    TaskInstanceLike,
    build_page_path,
    build_report_path,
    get_base_path,
)
from swift_airflow.plugin.monitors import DISPLAY_STATUSES, RECENT_DAY_COUNT, Monitor, MonitorResult
from swift_airflow.report.incidents import STATE_TITLES, PageLinks, insert_after_body_tag
from swift_airflow.report.messages import format_start_days
from swift_airflow.report.pages import get_jinja_environment
from swift_airflow.results.incidents import MonitorLog

_TITLE_BY_STATUS = STATE_TITLES | {
    "overdue": "Has not run",
    "moved": "Moved",
    "running": "Running",
    "new": "No verdict yet",
    "removed": "Removed",
}


@dataclass(frozen=True)
class Breadcrumb:
    """An item of the navigation bar. `targets_top` opens its link outside any iframe."""

    text: str
    href: str | None = None
    targets_top: bool = False


def format_task_name(dag_id: str, task_id: str, map_index: int) -> str:
    return f"{dag_id} · {task_id}" + (f" [{map_index}]" if map_index >= 0 else "")


def build_model_href(dag_id: str, task_id: str, map_index: int) -> str:
    return get_base_path() + build_page_path("model", dag_id, task_id, map_index=map_index)


def build_period_href(monitor: Monitor, label: str, report_path: str | None = None) -> str:
    """Build the URL of one of a period's reports, by default the latest."""
    segments = ("day", monitor.dag.dag_id, monitor.task_id, label)
    href = get_base_path() + build_page_path(*segments, map_index=monitor.map_index)
    if not report_path:
        return href
    return f"{href}{'&' if '?' in href else '?'}{urlencode({'report': get_report_id(report_path)})}"


def build_incident_href(monitor: Monitor, label: str) -> str:
    segments = ("incident", monitor.dag.dag_id, monitor.task_id, label)
    return get_base_path() + build_page_path(*segments, map_index=monitor.map_index)


def build_result_href(monitor: Monitor, result: MonitorResult) -> str:
    return (
        build_report_href(result.xcom) if result.xcom else build_period_href(monitor, result.label)
    )


def build_page_links(monitor: Monitor, log: MonitorLog) -> PageLinks:
    def get_report_url(label: str, report_path: str | None) -> str | None:
        period = log.find_period(label)
        is_latest = period is not None and period.summary.report_path == report_path
        return report_path and build_period_href(monitor, label, None if is_latest else report_path)

    return PageLinks(get_report_url, partial(build_incident_href, monitor))


def get_report_id(report_path: str) -> str:
    """Return the name of a report's directory, which is the checksum of its run."""
    return report_path.rpartition("/")[0].rpartition("/")[2]


def select_main_monitor(monitors: list[Monitor]) -> Monitor:
    """Select the task whose history stands for the model: scheduled, of drift, and the longest."""
    return max(
        monitors,
        key=lambda item: (
            bool(item.results),
            bool(item.dag.next_run_after),
            not item.is_loss,
            len(item.results),
        ),
    )


def build_report_href(task: TaskInstanceLike) -> str:
    return get_base_path() + build_report_path(task)


def render_model_list(monitors: list[Monitor]) -> str:
    """Render `monitors`, which must be sorted by descending severity, grouped by model."""
    monitors_by_model = defaultdict(list)
    for monitor in monitors:
        monitors_by_model[monitor.model].append(monitor)
    counts = Counter(group[0].display_status for group in monitors_by_model.values())
    return _render_template(
        "models.html",
        monitors_by_model=monitors_by_model,
        counts={status: counts[status] for status in DISPLAY_STATUSES if counts[status]},
        recent_day_count=RECENT_DAY_COUNT,
        titles=_TITLE_BY_STATUS,
        format_task_name=format_task_name,
        build_model_href=build_model_href,
        build_report_href=build_report_href,
        build_result_href=build_result_href,
        build_incident_href=build_incident_href,
        select_main_monitor=select_main_monitor,
        format_start_days=format_start_days,
    )


def add_other_monitors(page: str, monitors: list[Monitor]) -> str:
    """Insert links to the model's tasks that its page does not show."""
    markup = _render_template(
        "other_monitors.html",
        monitors=monitors,
        titles=_TITLE_BY_STATUS,
        format_task_name=format_task_name,
        build_model_href=build_model_href,
    )
    return insert_after_body_tag(page, markup) if monitors else page


def render_notice(title: str, errors: list[tuple[str, str]] | None = None, text: str = "") -> str:
    """Render a message page. `errors` holds the task ID and error message of failed tasks."""
    return _render_template("notice.html", title=title, errors=errors or [], text=text)


def add_breadcrumbs(page: str, breadcrumbs: list[Breadcrumb]) -> str:
    """Insert a navigation bar that identifies the page.

    After the browser's Back button, Airflow can show one run's report under another run's header.
    """
    root = Breadcrumb("Models", get_base_path() + build_page_path("models"))
    navigation = _render_template("breadcrumbs.html", breadcrumbs=[root, *breadcrumbs])
    return insert_after_body_tag(page, navigation)


def _render_template(name: str, **context: object) -> str:
    return _get_environment().get_template(name).render(**context)


@cache
def _get_environment() -> jinja2.Environment:
    """Return the reports' Jinja environment, extended with the plugin's templates."""
    loaders = [jinja2.PackageLoader(package) for package in (__package__, "swift_airflow.report")]
    return get_jinja_environment().overlay(loader=jinja2.ChoiceLoader(loaders))
