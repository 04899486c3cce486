"""Write a model's page and its incidents' pages to a directory, for readers outside Airflow."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

from swift_airflow.artifacts.documents import validate_overwrite
from swift_airflow.artifacts.history import find_monitors, read_log
from swift_airflow.artifacts.results import build_report_file, read_report
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.formatting import format_list
from swift_airflow.report.incidents import (
    IncidentView,
    PageLinks,
    add_report_bar,
    render_incident_page,
)
from swift_airflow.report.loss.result import LossResult
from swift_airflow.report.model_page import render_monitor_page
from swift_airflow.report.result import DailyResult
from swift_airflow.results.incidents import MonitorLog
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import select_model

INDEX_FILENAME = "index.html"
RESULT_TYPES: dict[str, type[DailyResult]] = {
    DriftResult.kind: DriftResult,
    LossResult.kind: LossResult,
}


def write_model_page(
    filesystem: FileSystem,
    history_paths: Sequence[PathLike],
    output_path: PathLike,
    model: str | None = None,
) -> str:
    """Write the page, each incident's page and a copy of each report, and return the first's path.

    :param history_paths: The directories of the model's drift results, loss results, or both.
    :param model: Required only if several models share a history.
    """
    roots = [normalize_path(path) for path in history_paths]
    directory = normalize_path(output_path)
    locations = [item for root in roots for item in find_monitors(filesystem, root, RESULT_TYPES)]
    model_names = {location.model for location in locations}
    model = select_model(model_names, model, f"under {format_list(roots)}")
    validate_overwrite(filesystem, directory, [INDEX_FILENAME])
    writer = _SiteWriter(filesystem, directory)
    logs = []
    for result_type in (DriftResult, LossResult):
        matching = [
            item for item in locations if item.model == model and item.result_type is result_type
        ]
        if matching:
            log = _read_merged_log(filesystem, matching)
            logs.append((log, writer.write_log(log, matching[0])))
    return writer.write_page(INDEX_FILENAME, render_monitor_page(model, logs))


@dataclass(frozen=True)
class _SiteWriter:
    filesystem: FileSystem
    directory: str

    def write_page(self, name: str, page: str) -> str:
        path = f"{self.directory}/{name}"
        file = build_report_file(page, compute_digest(page.encode()))
        self.filesystem.get_backend(path).write_atomic(path, file)
        return path

    def write_log(self, log: MonitorLog, location: MonitorLocation) -> PageLinks:
        """Write a log's reports and incidents, and return the links to them from the index."""
        labels_by_path = {
            path: period.label
            for period in log.periods
            for path in [period.summary.report_path, *(run.report_path for run in period.log.runs)]
            if path
        }

        def build_links(prefix: str, model_url: str | None) -> PageLinks:
            return PageLinks(
                lambda _, path: (
                    f"{prefix}{_get_report_name(path)}" if path in labels_by_path else None
                ),
                lambda label: (
                    f"{prefix}incidents/{compute_digest(repr((log.is_loss, label)).encode())}.html"
                ),
                model_url,
            )

        links = build_links("../", f"../{INDEX_FILENAME}")
        paths = list(labels_by_path)

        def copy_report(path: str) -> bool:
            if page := self._read_report(path):
                page = add_report_bar(page, log, labels_by_path[path], path, links)
                target = f"{self.directory}/{_get_report_name(path)}"
                self.filesystem.get_backend(target).write_atomic(target, io.BytesIO(page.encode()))
            return bool(page)

        copied = list(thread_imap(copy_report, paths, MAX_CONCURRENT_REQUESTS))
        for path, is_copied in zip(paths, copied, strict=True):
            if not is_copied:
                del labels_by_path[path]
        index_links = build_links("", None)
        for incident in log.incidents:
            view = IncidentView(incident, log, links, location.model, location.root_directory)
            page = render_incident_page(view)
            self.write_page(str(index_links.get_incident_url(incident.start)), page)
        return index_links

    def _read_report(self, path: str) -> str | None:
        """Return None for a missing or foreign report."""
        try:
            content = read_report(self.filesystem, path, path.rpartition("/")[0])
        except InputError:
            return None
        return content.decode(errors="replace") if content else None


def _get_report_name(report_path: str | None) -> str:
    return f"days/{compute_digest(str(report_path).encode())}.html"


def _read_merged_log(filesystem: FileSystem, locations: list[MonitorLocation]) -> MonitorLog:
    """Read one kind of result. If several partitions have a period, a failure counts."""
    roots = list(dict.fromkeys(location.root_directory for location in locations))
    if len(roots) > 1:
        raise InputError(
            f"{format_list(roots)} hold the same kind of result. Pass only one of them.",
            code="invalid_argument",
        )
    logs = [read_log(filesystem, location) for location in locations]
    periods = [period for log in logs for period in log.periods]
    periods.sort(key=lambda period: (period.summary.failed, bool(period.former_failure_names)))
    by_label = {period.label: period for period in periods}
    return replace(
        logs[0], periods=[by_label[key] for key in sorted(by_label, key=get_label_sort_key)]
    )
