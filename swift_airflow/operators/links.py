"""XCom keys and URLs that the operators and the plugin have in common."""

from functools import cache
from typing import Protocol
from urllib.parse import quote, urlencode, urlsplit

from airflow.sdk import BaseOperatorLink, conf

URL_PREFIX = "/swift-airflow"
SUMMARY_XCOM_KEY = "summary"  # The alert, which includes the report's path.
ERROR_XCOM_KEY = "swift_error"  # The error of a task that failed without a result.


class TaskInstanceLike(Protocol):
    """The key of a task instance. Several Airflow classes have these attributes."""

    @property
    def dag_id(self) -> str: ...
    @property
    def task_id(self) -> str: ...
    @property
    def run_id(self) -> str: ...
    @property
    def map_index(self) -> int | None: ...


def get_base_url() -> str:
    """Return `[api] base_url` without a trailing slash, or an empty string if it is unset."""
    return (conf.get("api", "base_url", fallback=None) or "").rstrip("/")


@cache  # The model list calls this thousands of times.
def get_base_path() -> str:
    """Return the path of `[api] base_url`, which is empty if Airflow is served at the root."""
    return urlsplit(get_base_url()).path


def build_page_path(*segments: str, map_index: int | None = None) -> str:
    """Build the URL of a plugin page, relative to Airflow's base URL.

    :param segments: The route's name and its path parameters, not yet percent-encoded.
    """
    path = "/".join(quote(segment, safe="") for segment in segments)
    query = f"?{urlencode({'map_index': map_index})}" if _is_mapped(map_index) else ""
    return f"{URL_PREFIX}/{path}{query}"


def build_report_path(task: TaskInstanceLike) -> str:
    """Build the URL of a task instance's report, relative to Airflow's base URL."""
    return build_page_path(
        "report", task.dag_id, task.task_id, task.run_id, map_index=task.map_index
    )


def build_report_url(task: TaskInstanceLike) -> str:
    """Build the URL of a task instance's report. It is absolute if `[api] base_url` is set."""
    return get_base_url() + build_report_path(task)


def build_task_path(task: TaskInstanceLike) -> str:
    """Build the URL of Airflow's log page for a task instance, relative to the base URL."""
    path = f"/dags/{task.dag_id}/runs/{quote(task.run_id, safe='')}/tasks/{task.task_id}"
    return f"{path}/mapped/{task.map_index}" if _is_mapped(task.map_index) else path


def _is_mapped(map_index: int | None) -> bool:
    return isinstance(map_index, int) and map_index >= 0


class ReportLink(BaseOperatorLink):
    """The report button of a score task. The plugin also identifies score tasks by this link.

    Airflow stores the class name in an XCom key and `name` in serialized DAGs, so both are fixed.
    """

    name = "SWIFT report"

    def get_link(self, operator: object, *, ti_key: TaskInstanceLike) -> str:
        return build_report_url(ti_key)
