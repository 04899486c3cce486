"""Render a model's page: its drift and loss results on one timeline."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from swift_airflow.parsing.periods import get_label_day, get_label_sort_key
from swift_airflow.report.actions import format_action_line
from swift_airflow.report.formatting import format_list, format_name_since
from swift_airflow.report.incidents import STATE_TITLES, IncidentView, PageLinks
from swift_airflow.report.messages import format_start_days
from swift_airflow.report.pages import render_page
from swift_airflow.report.timeline import Timeline, build_timeline
from swift_airflow.results.incidents import MonitorLog, merge_actions
from swift_airflow.results.summary import (
    ResultSummary,
    fill_gaps,
    find_start_days,
)

_NEW_MODEL_SYMBOL = "◆"
_ACTION_SYMBOLS = {"accept": "✓", "dismiss": "×", "silence": "‖"}
_REPAIR_SYMBOL = "↻"
# With more, a column is too narrow to click, so the latest periods get a second timeline.
_MAX_CLICKABLE_COLUMNS = 130
_LATEST_PERIOD_COUNT = 60
_LATEST_HOUR_COUNT = 72
_STATES_BY_SEVERITY = (
    "drift",
    "degraded",
    "missing",
    "insufficient_data",
    "silenced",
    "accepted",
    "dismissed",
    "ok",
)

# Not a `type` statement, so that the API reference shows the signature.
LinkResolver = Callable[[ResultSummary], str | None]


class ChangeEvent(NamedTuple):
    """A model upgrade, a refit, a repair or an action."""

    label: str
    symbol: str
    text: str


@dataclass(frozen=True)
class ModelView:
    """The context of the model and backtest templates. Summaries are oldest first.

    :param logs: The log of each kind of summary, with its links. A backtest has none.
    """

    drift_summaries: list[ResultSummary]
    loss_summaries: list[ResultSummary]
    model: str
    link_resolver: LinkResolver
    logs: Sequence[tuple[MonitorLog, PageLinks]] = ()

    @property
    def summaries_by_title(self) -> dict[str, list[ResultSummary]]:
        """The non-empty lists of summaries."""
        by_title = {"Drift": self.drift_summaries, "Loss": self.loss_summaries}
        return {title: summaries for title, summaries in by_title.items() if summaries}

    @property
    def latest_states(self) -> dict[str, str]:
        """The state of each kind's latest period, by title. A repaired one is "ok"."""
        states = {
            "Loss" if log.is_loss else "Drift": log.get_state(log.periods[-1])
            for log, _ in self.logs
            if log.periods
        }
        return {
            title: state if state in _STATES_BY_SEVERITY else "ok"
            for title, state in states.items()
        }

    @property
    def status(self) -> str:
        """The worse of the latest drift state and the latest loss state."""
        return min(self.latest_states.values(), default="missing", key=_STATES_BY_SEVERITY.index)

    @cached_property
    def incidents(self) -> list[IncidentView]:
        """The open incidents first, and otherwise the latest first."""
        views = [
            IncidentView(incident, log, links)
            for log, links in self.logs
            for incident in log.incidents
        ]
        views.sort(key=lambda view: -self._label_indices[view.incident.start])
        return sorted(views, key=lambda view: view.incident.resolution is not None)

    @property
    def stale_label(self) -> str | None:
        """The first period whose verdict the next run revises, after an acceptance or its undo."""
        labels = [log.stale_label for log, _ in self.logs if log.stale_label]
        return min(labels, key=get_label_sort_key, default=None)

    @property
    def active_silences(self) -> list[str]:
        """A line for each, because one that outlasts its incident would hide the next."""
        now = datetime.now(UTC)
        actions = merge_actions(log for log, _ in self.logs)
        return [format_action_line(item) for item in actions if item.until and item.is_active(now)]

    def find_latest_incident(self, title: str) -> IncidentView | None:
        """Find the incident of the latest "Drift" or "Loss" period."""
        latest = self.summaries_by_title[title][-1]
        return next((view for view in self.incidents if view.last_period.summary is latest), None)

    @property
    def unit(self) -> str:
        """The noun for the latest result's period, such as "hour"."""
        summaries = self.drift_summaries or self.loss_summaries
        return summaries[-1].unit if summaries else "day"

    @property
    def timezone(self) -> str | None:
        """The time zone of the labels, if they are hours."""
        summaries = self.drift_summaries or self.loss_summaries
        return summaries[-1].timezone or "UTC" if self.unit == "hour" else None

    @cached_property
    def labels(self) -> list[str]:
        """The labels of all periods, including the missing ones between them."""
        by_label = {
            summary.label: summary for summary in self.drift_summaries + self.loss_summaries
        }
        labels = list(by_label)
        if len(labels) > len(self.drift_summaries) > 0:
            labels.sort(key=get_label_sort_key)
        return [summary.label for summary in fill_gaps([by_label[label] for label in labels])]

    @cached_property
    def change_events(self) -> list[ChangeEvent]:
        """Oldest first. An event that both kinds of result record is listed once."""
        # Loss results are delayed, so drift results date a deployment more accurately.
        events = _find_model_changes(self.drift_summaries or self.loss_summaries)
        actions = merge_actions(log for log, _ in self.logs)
        for action in actions:
            if action.period in self._label_indices:
                symbol = "" if action.undo else _ACTION_SYMBOLS[action.kind]
                events.append(ChangeEvent(action.period, symbol, format_action_line(action)))
        logged_labels = {action.period for action in actions if action.kind == "accept"}
        for summary in self.drift_summaries + self.loss_summaries:
            if (accepted := summary.accepted) and summary.label not in logged_labels:
                names = "everything" if accepted.everything else format_list(accepted.features)
                text = f"Accepted as the new normal: {names}"
                events.append(ChangeEvent(summary.label, _ACTION_SYMBOLS["accept"], text))
        for view in self.incidents:
            repaired = [
                item.label for item in view.incident.periods if item.resolution == "repaired"
            ]
            if repaired:
                text = f"Repaired {format_list(repaired)}, after “{view.title}”"
                events.append(ChangeEvent(repaired[0], _REPAIR_SYMBOL, text))
        return sorted(dict.fromkeys(events), key=lambda event: self._label_indices[event.label])

    @property
    def timelines(self) -> dict[str, Timeline]:
        """The timelines by heading."""
        labels = self.labels
        columns = {label: [label] for label in labels}
        axes = {"Timeline": columns} if labels else {}
        if len(labels) > _MAX_CLICKABLE_COLUMNS:
            count = _LATEST_HOUR_COUNT if self.unit == "hour" else _LATEST_PERIOD_COUNT
            by_day = {str(day): list(hours) for day, hours in groupby(labels, get_label_day)}
            overview = {"All days" if self.unit == "hour" else "All periods": by_day}
            if self.logs:
                heading, start = f"The latest {count} {self.unit}s", len(labels) - count
            else:
                heading, start = self._find_busiest_range(count)
            detail = {heading: dict(list(columns.items())[start : start + count])}
            # A monitor's reader asks about the present, and a backtest's about all its alerts.
            axes = detail | overview if self.logs else overview | detail
        symbols: dict[str, str] = defaultdict(str)
        for event in self.change_events:
            symbols[event.label] += event.symbol
        return {
            heading: build_timeline(axis, self.drift_summaries, self.loss_summaries, symbols)
            for heading, axis in axes.items()
        }

    @cached_property
    def alert_groups(self) -> list[list[ResultSummary]]:
        """The groups of consecutive drift or loss alerts, ordered by their first period."""
        groups = _group_alerts(self.drift_summaries) + _group_alerts(self.loss_summaries)
        return sorted(groups, key=lambda group: self._label_indices[group[0].label])

    @cached_property
    def moved_features_text(self) -> str:
        """The latest period's moved features, each with its start."""
        if not self.drift_summaries or not self.drift_summaries[-1].moved_features:
            return ""
        *earlier, latest = self.drift_summaries
        names = latest.moved_features
        since = find_start_days(earlier, latest.label, names, attrgetter("moved_features"))
        return format_list([format_name_since(name, since[name], latest.label) for name in names])

    def format_failure_start(self, summaries: list[ResultSummary]) -> str:
        """Format the starts of the latest period's failures as a sentence."""
        *earlier, latest = summaries
        start_days = find_start_days(earlier, latest.label, latest.failure_names)
        return format_start_days(start_days, latest.label, latest.unit)

    def list_recent_failures(self, summaries: list[ResultSummary]) -> list[ResultSummary]:
        """List the failures of the 24 hours up to the latest result, which that result can hide."""
        if self.unit != "hour":
            return []
        first_index = self._label_indices[summaries[-1].label] - 23
        return [
            summary
            for summary in summaries[-24:]
            if summary.failed and self._label_indices[summary.label] >= first_index
        ]

    def get_report_url(self, summary: ResultSummary) -> str | None:
        return None if summary.status == "missing" else self.link_resolver(summary)

    def _find_busiest_range(self, count: int) -> tuple[str, int]:
        """Return a heading and the start of the latest `count` periods with the most new alerts."""
        indices = [self._label_indices[group[0].label] for group in self.alert_groups]
        last_start = len(self.labels) - count
        if not indices:
            return f"The latest {count} {self.unit}s", last_start
        start = max(
            reversed(indices),
            key=lambda start: bisect_left(indices, start + count) - bisect_left(indices, start),
        )
        return f"The {count} {self.unit}s with the most alerts", min(start, last_start)

    @cached_property
    def _label_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}


def render_model_page(
    drift_summaries: list[ResultSummary],
    loss_summaries: list[ResultSummary],
    model: str,
    link: LinkResolver,
) -> str:
    """Render the page as HTML. Both lists are oldest first, and either may be empty.

    :param link: Returns the URL of a period's report, or None. It receives the lists' own objects.
    """
    logs = [
        (MonitorLog.from_summaries(summaries, is_loss), PageLinks())
        for summaries, is_loss in ((drift_summaries, False), (loss_summaries, True))
    ]
    view = ModelView(drift_summaries, loss_summaries, model, link, logs)
    return render_page("model.html", view=view, state_titles=STATE_TITLES)


def render_monitor_page(model: str, logs: Sequence[tuple[MonitorLog, PageLinks]]) -> str:
    """Render the page from a model's drift log, its loss log, or both."""
    summaries = {log.is_loss: log.summaries for log, _ in logs}
    urls = {
        id(summary): links.get_report_url(summary.label, summary.report_path)
        for log, links in logs
        for summary in log.summaries
    }
    drift, loss = summaries.get(False, []), summaries.get(True, [])
    view = ModelView(drift, loss, model, lambda summary: urls.get(id(summary)), logs)
    return render_page("model.html", view=view, state_titles=STATE_TITLES)


def _find_model_changes(summaries: list[ResultSummary]) -> list[ChangeEvent]:
    events = []
    for previous, current in pairwise(summaries):
        if current.model_version and current.model_version != previous.model_version:
            suffix = f", after {previous.model_version}" if previous.model_version else ""
            text = f"Model version {current.model_version}{suffix}"
            events.append(ChangeEvent(current.label, _NEW_MODEL_SYMBOL, text))
        elif current.reference_id and previous.reference_id not in (None, current.reference_id):
            text = f"New reference {current.reference_id}"
            events.append(ChangeEvent(current.label, _NEW_MODEL_SYMBOL, text))
    return events


def _group_alerts(summaries: list[ResultSummary]) -> list[list[ResultSummary]]:
    """Group consecutive failed periods. A failure that the previous one lacks starts a group."""
    groups: list[list[ResultSummary]] = []
    previous_names: set[str] = set()
    for summary in summaries:
        if summary.is_quiet:
            continue
        names = set(summary.failure_names)
        if names - previous_names:
            groups.append([summary])
        elif names:
            groups[-1].append(summary)
        previous_names = names
    return groups
