"""Render an incident's page, and the bar that relates a stored report to its incident."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from swift_airflow.core.drift.partition_checks import COPY, SERVING
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.report.actions import format_action, format_author, format_time
from swift_airflow.report.formatting import STATUS_TITLES, format_count, format_names
from swift_airflow.report.messages import ActionHint, build_action_hints, suggest_acceptance
from swift_airflow.report.pages import render_page
from swift_airflow.results.actions import Action, ActionKind
from swift_airflow.results.formatting import get_check_title
from swift_airflow.results.incidents import IncidentLog, LoggedPeriod, MonitorLog
from swift_airflow.results.period_log import Run, covers_name

# The titles of a result's statuses, and of what can become of a failure.
STATE_TITLES = STATUS_TITLES | {
    "open": "Open",
    "silenced": "Silenced",
    "recovered": "Recovered",
    "repaired": "Repaired",
    "accepted": "Accepted",
    "dismissed": "Dismissed",
    "reevaluated": "Passes now",
}
_UNACCEPTABLE_NAMES = {"insufficient_data", get_check_title(COPY), get_check_title(SERVING)}
_MAX_LISTED_PERIODS = 500


@dataclass(frozen=True)
class PageLinks:
    """Resolves the links of one monitor's pages. None is a link that does not exist.

    :param get_report_url: Takes a period's label and the path of one of its reports.
    :param get_incident_url: Takes the label of an incident's first period.
    """

    get_report_url: Callable[[str, str | None], str | None] = lambda label, path: None
    get_incident_url: Callable[[str], str | None] = lambda label: None
    model_url: str | None = None


@dataclass(frozen=True)
class TriggerForm:
    """Where a user takes an action in Airflow.

    :param url: The DAG's page. None inside Airflow's frame, which cannot navigate there.
    """

    dag_id: str
    url: str | None


class LogEvent(NamedTuple):
    timestamp: str
    text: str
    author: str


@dataclass(frozen=True)
class IncidentView:
    """The context of the templates that show an incident.

    :param history_path: That of its monitor, for the commands. None if it has no stored state.
    """

    incident: IncidentLog
    log: MonitorLog
    links: PageLinks = field(default_factory=PageLinks)
    model: str = ""
    history_path: str | None = None
    trigger_form: TriggerForm | None = None

    @property
    def last_period(self) -> LoggedPeriod:
        return self.incident.periods[-1]

    @property
    def state(self) -> str:
        """Its resolution, "silenced" or "open"."""
        if self.incident.resolution:
            return self.incident.resolution
        return "silenced" if self.log.find_silence(self.last_period) else "open"

    @property
    def state_title(self) -> str:
        return STATE_TITLES[self.state]

    @property
    def url(self) -> str | None:
        return self.links.get_incident_url(self.incident.start)

    @property
    def title(self) -> str:
        names = [name for name in self.incident.failure_names if name not in STATUS_TITLES]
        kind = "Loss degraded" if self.incident.is_loss else "Drift" if names else "Too little data"
        return f"{kind}: {format_names(names)}" if names else kind

    @property
    def first_run(self) -> Run:
        """The first failed run of its first period."""
        period = self.incident.periods[0]
        return next(iter(period.log.failed_runs), _summarize_period(period))

    @property
    def span(self) -> str:
        start, last = self.incident.start, self.last_period
        count = format_count(len(self.incident.periods), last.summary.unit)
        return start if start == last.label else f"{start} to {last.label} · {count}"

    @property
    def ending(self) -> str:
        """How and when it ended, or why it has not."""
        last, recovery = self.last_period, self.incident.recovery
        match self.state:
            case "open":
                return f"It has not: {last.label} still fails."
            case "silenced":
                silence = self.log.find_silence(last)
                assert silence is not None and silence.until
                return f"It has not, but it pages nobody until {format_time(silence.until)}."
            case "recovered":
                assert recovery is not None
                return f"{recovery.label} passed{_format_pass_time(recovery)}."
            case "repaired":
                return f"{last.label} was run again, and passed{_format_pass_time(last)}."
            case "reevaluated":
                return f"{last.label} passes with the present history and settings."
        kind = "dismiss" if self.state == "dismissed" else "accept"
        actions = [item for item in self.actions if item.kind == kind and not item.undo]
        return f"{self.state_title} {format_author(actions[-1])}." if actions else "Accepted."

    @property
    def unrepaired_count(self) -> int:
        """The number of its periods whose stored rows still fail, though it has ended."""
        periods = self.incident.periods if self.incident.resolution else []
        return sum(1 for period in periods if period.failure_names and not period.resolution)

    @property
    def actions(self) -> list[Action]:
        """Its acceptances and dismissals, and the silences that covered any of its failures."""
        recovery = [self.incident.recovery] if self.incident.recovery else []
        periods = [*self.incident.periods, *recovery]
        actions = [
            action
            for period in periods
            for action in period.log.actions
            if action.period == period.label
        ]
        actions += filter(self._is_related_silence, self.log.silences)
        return sorted(actions, key=lambda action: action.timestamp)

    @property
    def events(self) -> list[LogEvent]:
        """What was done, oldest first."""
        events = []
        for action in self.actions:
            text = format_action(action)
            events.append(LogEvent(action.timestamp, text, format_author(action, False)))
            if undo := action.undo:
                events.append(
                    LogEvent(undo.timestamp, f"Undone: {text}", format_author(undo, False))
                )
        repaired = [period for period in self.incident.periods if period.resolution == "repaired"]
        for period in repaired[-_MAX_LISTED_PERIODS:]:
            events.append(LogEvent(_get_pass_timestamp(period), f"Repaired {period.label}", ""))
        return sorted(events)

    @property
    def feature_spans(self) -> list[tuple[str, str]]:
        """The names of the failures, by the periods over which they lasted."""
        spans: dict[str, list[str]] = {}
        for period in self.incident.periods:
            for name in period.former_failure_names:
                spans.setdefault(name, [period.label, ""])[1] = period.label
        return [
            (
                format_names([STATUS_TITLES.get(name, name) for name in names]),
                first if first == last else f"{first} to {last}",
            )
            for (first, last), names in groupby(spans, spans.__getitem__)
        ]

    @property
    def listed_periods(self) -> list[LoggedPeriod]:
        """Its latest periods, and the first one."""
        first, *later = self.incident.periods
        return [first, *later[1 - _MAX_LISTED_PERIODS :]]

    @property
    def action_hints(self) -> dict[ActionKind, ActionHint]:
        """The instructions for each action that can close or silence it, as in its alert."""
        if self.incident.resolution or not self.history_path:
            return {}
        last = self.last_period
        names = [name for name in last.failure_names if name not in STATUS_TITLES]
        changes = suggest_acceptance(names) if names else AcceptedChanges(everything=True)
        if _UNACCEPTABLE_NAMES.intersection(last.failure_names):
            changes = AcceptedChanges()
        return build_action_hints(
            changes, self.model, last.label, self.history_path, False, last.summary.unit
        )

    def list_runs(self, period: LoggedPeriod) -> list[Run]:
        return list(period.log.runs) or [_summarize_period(period)]

    def _is_related_silence(self, silence: Action) -> bool:
        """Return whether it was taken during the incident, or applied to one of its runs."""
        if not any(covers_name(silence, name) for name in self.incident.failure_names):
            return False
        first, last = map(get_label_sort_key, [self.incident.start, self.last_period.label])
        if first <= get_label_sort_key(silence.period or "") <= last:
            return True
        end = silence.undo.timestamp if silence.undo else silence.until or ""
        runs = (run for period in self.incident.periods for run in period.log.runs)
        return any(run.is_silenced and silence.timestamp <= run.timestamp <= end for run in runs)


def render_incident_page(view: IncidentView) -> str:
    """Render the page as HTML."""
    return render_page(
        "incident.html", view=view, state_titles=STATE_TITLES, format_time=format_time
    )


def add_report_bar(
    page: str, log: MonitorLog, label: str, report_path: str, links: PageLinks
) -> str:
    """Insert into a stored report what has happened to its period since.

    :param report_path: Identifies the report among those of the period `label`.
    """
    period = log.find_period(label)
    incident = log.find_incident(label)
    latest_path = period.summary.report_path if period else report_path
    view = IncidentView(incident, log, links) if incident else None
    bar = render_page(
        "report_bar.html",
        view=view,
        state=log.get_state(period) if period and view else None,
        state_titles=STATE_TITLES,
        label=label,
        is_latest_run=latest_path == report_path,
        latest_url=links.get_report_url(label, latest_path),
        model_url=links.model_url,
    )
    return insert_after_body_tag(page, bar)


def insert_after_body_tag(page: str, markup: str) -> str:
    return re.sub("<body[^>]*>", lambda match: match[0] + markup, page, count=1)


def _summarize_period(period: LoggedPeriod) -> Run:
    """Build a run from a period's current verdict, for a period that has no log."""
    summary = period.summary
    return Run(summary.status, summary.reason, period.failure_names, summary.report_path, "")


def _get_pass_timestamp(period: LoggedPeriod) -> str:
    """Return the time of the first run since the period's last failed one."""
    timestamp = ""
    for run in reversed(period.log.runs):
        if run.failure_names:
            break
        timestamp = run.timestamp
    return timestamp


def _format_pass_time(period: LoggedPeriod) -> str:
    timestamp = _get_pass_timestamp(period)
    return f" on {format_time(timestamp)}" if timestamp else ""
