"""Read reports and monitor histories from under `[swift_airflow] report_root`."""

import re
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from airflow.sdk import conf

from swift_airflow.artifacts.documents import read_document
from swift_airflow.artifacts.history import find_state_locations, read_log
from swift_airflow.artifacts.results import (
    REPORT_FILENAME,
    RESULT_FILENAME,
    RUNS_DIRECTORY,
    decode_result,
    read_report,
)
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.exceptions import InputError
from swift_airflow.operators.connection import build_filesystem
from swift_airflow.plugin import database
from swift_airflow.plugin.database import ScoreTask
from swift_airflow.plugin.exceptions import S3_TIMEOUT_SECONDS, PageError
from swift_airflow.plugin.monitors import Monitor
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.report.result import DailyResult
from swift_airflow.results.incidents import MonitorLog
from swift_airflow.storage.paths import is_under_root, normalize_path

_ROOT_UNSET_MESSAGE = (
    "To show reports here, set [swift_airflow] report_root, or "
    "AIRFLOW__SWIFT_AIRFLOW__REPORT_ROOT, on the API server to the folder or s3:// prefix that "
    "holds the score tasks' output paths."
)
_FORBIDDEN_MESSAGE = "This is not one of the reports under [swift_airflow] report_root."
_NOT_FOUND_MESSAGE = "The report is no longer there."
_VARIABLE_EXPRESSION = re.compile(r"\{\{\s*var\.value\.(\w+)\s*\}\}")
_RESULT_TYPES: dict[str, type[DailyResult]] = {
    DriftResult.kind: DriftResult,
    LossResult.kind: LossResult,
}


@dataclass(frozen=True)
class MonitorHistory:
    """A monitor's log. Without a `location`, it has only the periods that one result holds."""

    model: str
    log: MonitorLog
    location: MonitorLocation | None = None


class ReportReader:
    """Reads storage for one request. Paths are untrusted, because users can write XComs."""

    def __init__(self) -> None:
        root = conf.get("swift_airflow", "report_root", fallback=None)
        if not root:
            raise PageError(503, _ROOT_UNSET_MESSAGE)
        conn_id = conf.get("swift_airflow", "report_conn_id", fallback="aws_default")
        self._root = root
        self._filesystem = build_filesystem(conn_id, S3_TIMEOUT_SECONDS)

    def read_html(self, report_path: str) -> str:
        try:
            content = read_report(self._filesystem, report_path, self._root)
        except InputError:
            raise PageError(403, _FORBIDDEN_MESSAGE) from None
        if not content:
            raise PageError(404, _NOT_FOUND_MESSAGE)
        return content.decode(errors="replace")

    def read_history(self, report_path: str, includes_archive: bool = True) -> MonitorHistory:
        """Read the history that a report belongs to."""
        report_directory = report_path.removesuffix(f"/{REPORT_FILENAME}")
        result = self._read_result(f"{report_directory}/{RESULT_FILENAME}")
        history_path = result.history_path
        if not history_path or not is_under_root(history_path, self._root):
            summaries = [*(result.history or []), result.to_summary()]
            return MonitorHistory(
                result.model, MonitorLog.from_summaries(summaries, result.is_loss)
            )
        output_path = report_directory.partition(f"/{RUNS_DIRECTORY}/")[0]
        location = MonitorLocation.for_output(history_path, type(result), result.model, output_path)
        return self._read_location(location, includes_archive)

    def read_monitor_history(
        self, monitor: Monitor, includes_archive: bool = True
    ) -> MonitorHistory:
        """Read a monitor's history, including the periods that Airflow has no run for."""
        paths = [result.summary.report_path for result in monitor.results]
        error = None
        if report_path := next(filter(None, reversed(paths)), None):
            try:
                return self.read_history(report_path, includes_archive)
            except PageError as caught:  # The state outlives the result's files.
                error = caught
        if location := self._find_task_location(monitor.task):
            return self._read_location(location, includes_archive)
        missing_result = monitor.missing_result
        raise error or PageError(
            404, missing_result.reason if missing_result else "It has no result yet."
        )

    def _read_location(self, location: MonitorLocation, includes_archive: bool) -> MonitorHistory:
        if includes_archive:
            log = read_log(self._filesystem, location)
        else:
            log = read_log(self._filesystem, location, max_page_count=0)
        return MonitorHistory(location.model, log, location)

    def _find_task_location(self, task: ScoreTask) -> MonitorLocation | None:
        """Find the only monitor in a task's `history_path`.

        The API server must run no template of a DAG, so only variables are substituted.
        """
        path = _VARIABLE_EXPRESSION.sub(
            lambda match: database.get_variable(match[1]) or match[0], task.history_template or ""
        )
        if not path or "{" in path or not is_under_root(path, self._root):
            return None
        result_type = LossResult if task.is_loss else DriftResult
        locations = find_state_locations(
            self._filesystem, normalize_path(path), {result_type.kind: result_type}
        )
        return locations[0] if len(locations) == 1 else None

    def _read_result(self, path: str) -> DailyResult:
        if is_under_root(path, self._root):
            with suppress(InputError, KeyError, msgspec.ValidationError):  # It is not a result.
                document = read_document(self._filesystem, normalize_path(path))
                if document is None:
                    raise PageError(404, _NOT_FOUND_MESSAGE)
                return decode_result(document.fields, _RESULT_TYPES[document.kind])
        raise PageError(403, _FORBIDDEN_MESSAGE)


def find_paired_history(
    monitor: Monitor, history: MonitorHistory, monitors: list[Monitor], report_reader: ReportReader
) -> tuple[Monitor, MonitorHistory] | None:
    """Find the same model's loss history for a drift history, or the reverse.

    :param monitors: The monitors that the user can read.
    """
    candidates = [
        other
        for other in monitors
        if other.model == history.model and other.is_loss != history.log.is_loss
    ]
    # Prefer a task of the same DAG, then one of a scheduled DAG.
    dag_id = monitor.dag.dag_id
    candidates.sort(key=lambda other: (other.dag.dag_id != dag_id, not other.dag.next_run_after))
    reference_ids = {summary.reference_id for summary in history.log.summaries}
    for other in candidates:
        with suppress(PageError):
            other_history = report_reader.read_monitor_history(other)
            # Unrelated models can have the same name, but not the same reference.
            if reference_ids & {summary.reference_id for summary in other_history.log.summaries}:
                return other, other_history
    return None
