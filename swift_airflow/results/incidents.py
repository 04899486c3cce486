"""Group a monitor's periods into incidents.

An incident is derived from the periods' logs whenever it is read. So it needs no state of its own,
which a backfill or a concurrent run could contradict.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.results.actions import Action, Fault, Incident, Resolution
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.period_log import (
    PeriodLog,
    Run,
    covers_name,
    find_silence,
    list_incident_failures,
)
from swift_airflow.results.summary import ResultSummary

_MAX_CHANGED_FAULT_NOTES = 3


@dataclass(frozen=True)
class LoggedPeriod:
    """A period's current verdict, and its log.

    :param pending_acceptances: Those of this and earlier periods that no run has applied yet.
    """

    summary: ResultSummary
    is_loss: bool
    log: PeriodLog = field(default_factory=PeriodLog)
    pending_acceptances: tuple[Action, ...] = ()

    @property
    def label(self) -> str:
        return self.summary.label

    @property
    def failure_names(self) -> tuple[str, ...]:
        """What fails now."""
        return list_incident_failures(self.summary, self.is_loss)

    @property
    def faults(self) -> dict[str, Fault]:
        return self.log.get_faults(self.summary.failure_names)

    @property
    def former_failure_names(self) -> tuple[str, ...]:
        """What fails now, or else what failed in the latest run that did."""
        failed_runs = self.log.failed_runs
        return self.failure_names or (failed_runs[-1].failure_names if failed_runs else ())

    @property
    def has_verdict(self) -> bool:
        """Whether it can start or end an incident, as a quiet or unlabelled period cannot."""
        return bool(self.former_failure_names) or self.summary.is_evaluated

    @property
    def resolution(self) -> Resolution | None:
        """Why its failure needs no more attention. None if it does, or if it never failed."""
        if self.summary.is_dismissed:
            return "dismissed"
        if self.failure_names:
            return "accepted" if all(map(self._is_accepted, self.failure_names)) else None
        if not self.log.failed_runs or self.summary.failed:
            return None
        if self.summary.accepted:
            return "accepted"
        failed_run, latest_run = self.log.failed_runs[-1], self.log.runs[-1]
        has_same_rows = failed_run.statistics_hash == latest_run.statistics_hash
        return "reevaluated" if failed_run is latest_run or has_same_rows else "repaired"

    def _is_accepted(self, name: str) -> bool:
        is_acceptable = name != "insufficient_data"  # Such a period has no statistics.
        return is_acceptable and any(covers_name(item, name) for item in self.pending_acceptances)


@dataclass(frozen=True)
class IncidentLog:
    """An incident's periods, oldest first, and the period after them, if that has passed."""

    periods: list[LoggedPeriod]
    recovery: LoggedPeriod | None = None

    @property
    def is_loss(self) -> bool:
        return self.periods[0].is_loss

    @property
    def start(self) -> str:
        return self.periods[0].label

    @cached_property
    def resolution(self) -> Resolution | None:
        resolution = self.periods[-1].resolution
        if resolution in (None, "reevaluated") and self._is_accepted_in_full:
            return "accepted"
        return resolution or ("recovered" if self.recovery else None)

    @property
    def failure_names(self) -> list[str]:
        """Everything that failed, in the order in which it began to."""
        names = (name for period in self.periods for name in period.former_failure_names)
        return list(dict.fromkeys(names))

    def to_incident(self) -> Incident:
        last = self.periods[-1]
        return Incident(self.start, last.label, last.former_failure_names, self.resolution)

    @property
    def _is_accepted_in_full(self) -> bool:
        has_acceptance = any(period.resolution == "accepted" for period in self.periods)
        passes_now = not self.periods[-1].failure_names
        return has_acceptance and (
            passes_now or bool(self.recovery and self.recovery.summary.accepted)
        )


@dataclass(frozen=True)
class MonitorLog:
    """All that is on record for one kind of a model's results.

    :param periods: Oldest first.
    :param stale_label: The first period that the next run evaluates again, after an action.
    """

    periods: list[LoggedPeriod]
    is_loss: bool
    silences: Sequence[Action] = ()
    stale_label: str | None = None

    @classmethod
    def from_summaries(cls, summaries: Iterable[ResultSummary], is_loss: bool) -> MonitorLog:
        return cls([LoggedPeriod(summary, is_loss) for summary in summaries], is_loss)

    @cached_property
    def summaries(self) -> list[ResultSummary]:
        return [period.summary for period in self.periods]

    @cached_property
    def incidents(self) -> list[IncidentLog]:
        return group_incidents(self.periods)

    @property
    def actions(self) -> list[Action]:
        """Every action. A dismissal is listed once for all its periods."""
        actions = [
            action
            for period in self.periods
            for action in period.log.actions
            if action.period == period.label
        ]
        return [*actions, *self.silences]

    def find_period(self, label: str) -> LoggedPeriod | None:
        return self._periods_by_label.get(label)

    def find_incident(self, label: str) -> IncidentLog | None:
        """Find the incident that has the period `label`."""
        return self._incidents_by_label.get(label)

    def find_silence(self, period: LoggedPeriod) -> Action | None:
        """Find the silence under which the period's failures would not page now."""
        return find_silence(self.silences, period.faults)

    def get_state(self, period: LoggedPeriod) -> str:
        """Return a period's resolution, "silenced", or else its status."""
        if period.resolution:
            return period.resolution
        is_last = period is self.periods[-1]
        incident = self.find_incident(period.label)
        is_open = is_last or (incident is not None and not incident.resolution)
        return "silenced" if is_open and self.find_silence(period) else period.summary.status

    @cached_property
    def _periods_by_label(self) -> dict[str, LoggedPeriod]:
        return {period.label: period for period in self.periods}

    @cached_property
    def _incidents_by_label(self) -> dict[str, IncidentLog]:
        return {period.label: item for item in self.incidents for period in item.periods}


@dataclass(frozen=True)
class RunContext:
    """What a monitor's state knows of the period under evaluation.

    :param is_latest: Whether no later period has a verdict.
    """

    log: PeriodLog = field(default_factory=PeriodLog)
    silences: Sequence[Action] = ()
    is_latest: bool = True


def merge_actions(logs: Iterable[MonitorLog]) -> list[Action]:
    """List the actions of a model's logs, oldest first. One that several hold is listed once."""
    actions = (action for log in logs for action in log.actions)
    return sorted(dict.fromkeys(actions), key=lambda action: action.timestamp)


def group_incidents(periods: Iterable[LoggedPeriod]) -> list[IncidentLog]:
    """Group consecutive periods that fail, or in which a run failed, oldest first."""
    incidents: list[IncidentLog] = []
    members: list[LoggedPeriod] = []
    for period in periods:
        if period.former_failure_names:
            if members and _starts_incident(period, IncidentLog(members)):
                incidents.append(IncidentLog(members))
                members = []
            members.append(period)
        elif members and period.has_verdict:
            incidents.append(IncidentLog(members, period))
            members = []
    return [*incidents, IncidentLog(members)] if members else incidents


def annotate_result[Result: DailyResultData](
    result: Result, earlier: Iterable[LoggedPeriod], context: RunContext
) -> Result:
    """Set the fields of a result that describe its incident and the actions that cover it.

    :param earlier: The periods before it, latest first. Only the last incident's are read.
    """
    summary = result.to_summary()
    log = context.log.with_run(Run.from_result(result), result.period)
    dismissal = log.find_dismissal(summary.failure_names)
    own = LoggedPeriod(replace(summary, is_dismissed=bool(dismissal)), result.is_loss, log)
    periods, truncated_start = _select_failed_tail(earlier)
    incident = None
    if own.has_verdict and result.period and (incidents := group_incidents([*periods, own])):
        incident = incidents[-1].to_incident()
        if truncated_start and len(incidents) == 1:
            incident = replace(incident, start=truncated_start)
    # If a rerun has repaired the previous period, that rerun has reported the end.
    is_first_pass = log.failed_runs or (periods and _is_latest_run_failed(periods[-1]))
    has_ended = not summary.failed and context.is_latest and is_first_pass
    silenced_names = [
        name for name, fault in own.faults.items() if find_silence(context.silences, {name: fault})
    ]
    paging_names = [name for name in own.faults if name not in silenced_names and not dismissal]
    notes = _build_changed_fault_notes(paging_names, context.silences)
    return replace(
        result,
        notes=list(dict.fromkeys(notes + result.notes)),
        incident=incident if own.failure_names else None,
        ended_incident=incident if has_ended else None,
        silence=None if dismissal else find_silence(context.silences, own.faults),
        silenced_names=silenced_names,
        dismissal=dismissal,
        is_latest=context.is_latest,
        replaced_status=context.log.runs[-1].status if context.log.runs else None,
    )


def _build_changed_fault_notes(names: Sequence[str], silences: Sequence[Action]) -> list[str]:
    """Explain why any of `names` pages although an active silence names it."""
    now = datetime.now(UTC)
    known_names = {name for item in silences if item.is_active(now) for name in item.faults}
    return [
        f"The silence of {name} does not apply: this fault has another cause, or is far worse."
        for name in names
        if name in known_names
    ][:_MAX_CHANGED_FAULT_NOTES]


def _starts_incident(period: LoggedPeriod, previous: IncidentLog) -> bool:
    """Return whether `previous` was resolved when `period` first failed, and still is."""
    return period.log.incident_start == period.label and previous.resolution is not None


def _select_failed_tail(earlier: Iterable[LoggedPeriod]) -> tuple[list[LoggedPeriod], str | None]:
    """Select the periods since the last that never failed, oldest first.

    :return: Also their first incident's recorded start, if `earlier` has no such period.
    """
    periods: list[LoggedPeriod] = []
    for period in earlier:
        if period.former_failure_names:
            periods.append(period)
        elif period.has_verdict:
            return periods[::-1], None
    starts = filter(None, (period.log.incident_start for period in periods))
    labels = [*starts, *(period.label for period in periods[-1:])]
    return periods[::-1], min(labels, key=get_label_sort_key, default=None)


def _is_latest_run_failed(period: LoggedPeriod) -> bool:
    runs = period.log.runs
    return bool(runs[-1].failure_names if runs else period.failure_names)
