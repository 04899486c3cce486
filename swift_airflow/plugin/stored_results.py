"""Complete the model list from the stored histories, where Airflow's XComs can be out of date."""

import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec

from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import StorageError, SwiftError
from swift_airflow.parsing.periods import get_label_day, get_label_sort_key, is_hour_label
from swift_airflow.plugin.exceptions import PageError
from swift_airflow.plugin.monitors import (
    DISPLAY_STATUSES,
    Monitor,
    MonitorResult,
    select_recent_results,
)
from swift_airflow.plugin.reports import MonitorHistory, ReportReader
from swift_airflow.plugin.xcom import AlertSummary, FindingSummary
from swift_airflow.results.incidents import LoggedPeriod
from swift_airflow.results.summary import find_start_days
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS

_PASSED_REASON = "Nothing broke."

log = logging.getLogger(__name__)


def add_stored_results(monitors: list[Monitor]) -> list[Monitor]:
    """Read the history of each monitor that may need it. If that fails, its XComs stand."""
    try:
        report_reader = ReportReader()
    except PageError:
        return monitors
    storage_errors: list[StorageError] = []

    def complete_monitor(monitor: Monitor) -> Monitor:
        # After one storage error, the list does not wait for a timeout for each other monitor.
        if _needs_history(monitor) and not storage_errors:
            try:
                history = report_reader.read_monitor_history(monitor, includes_archive=False)
                return merge_history(monitor, history)
            except StorageError as error:
                storage_errors.append(error)
                log.warning("A history could not be read. %s", error)
            except PageError, SwiftError:
                pass  # The monitor's own page names the cause.
        return monitor

    return list(thread_imap(complete_monitor, monitors, MAX_CONCURRENT_REQUESTS))


def merge_history(monitor: Monitor, history: MonitorHistory) -> Monitor:
    """Replace a monitor's results with the stored ones, which reruns and actions have revised."""
    if history.location is None:
        return monitor
    by_label = {result.label: result for result in monitor.results}
    periods = [item for item in history.log.periods if item.has_verdict or not item.is_loss]
    for period in periods:
        state = history.log.get_state(period)
        is_action = state in DISPLAY_STATUSES and state != period.summary.status
        result = by_label.get(period.label)
        stored = period.summary.report_path, period.summary.status
        if result is None or (result.summary.report_path, result.summary.status) != stored:
            result = MonitorResult(_build_summary(history, period, period is periods[-1]), None)
        by_label[period.label] = replace(
            result, state=state if is_action and period.summary.failed else None
        )
    results = [by_label[label] for label in sorted(by_label, key=get_label_sort_key)]
    incident = history.log.find_incident(results[-1].label) if results else None
    return replace(
        monitor,
        results=select_recent_results(results),
        stored_model=history.model,
        incident_start=incident.start if incident else None,
    )


def _needs_history(monitor: Monitor) -> bool:
    """Return whether an action can apply, or a run can have been cleared, deleted or displaced."""
    latest = monitor.latest_result
    if latest is None or monitor.is_rerunning or monitor.missing_result:
        return True
    has_failure = any(result.summary.status != "ok" for result in monitor.results)
    interval = timedelta(hours=1 if is_hour_label(latest.label) else 24)
    can_have_later_run = (
        not monitor.dag.next_run_after or latest.due_time + interval < datetime.now(UTC)
    )
    return has_failure or can_have_later_run or not latest.summary.is_latest


def _build_summary(history: MonitorHistory, period: LoggedPeriod, is_latest: bool) -> AlertSummary:
    summary = period.summary
    earlier = history.log.summaries[: history.log.periods.index(period)] if is_latest else None
    start_labels = find_start_days(earlier, summary.label, summary.failure_names)
    return AlertSummary(
        report_path=summary.report_path,
        status=summary.status,
        model=history.model,
        day=get_label_day(summary.label),
        period=summary.label,
        reason=summary.reason or _PASSED_REASON,
        since=min(filter(None, start_labels.values()), key=get_label_sort_key, default=None),
        feature_count=len(summary.broken_features),
        moved_features=summary.moved_features,
        features=[FindingSummary(name, since) for name, since in start_labels.items()],
        reference_loss=None if period.is_loss else msgspec.UNSET,
    )
