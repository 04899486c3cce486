"""The runs and the actions that are on record for one period."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.results.actions import Action, ActionKind, Fault
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.faults import describe_faults
from swift_airflow.results.formatting import get_check_title
from swift_airflow.results.loss import LossResultData
from swift_airflow.results.summary import ResultSummary

_MAX_RUNS = 20
_MAX_INACTIVE_ACTIONS = 200


@dataclass(frozen=True)
class Run:
    """One evaluation of a period, with the verdict that it had then.

    :param failure_names: Empty unless it is part of an incident.
    :param statistics_hash: Identifies its rows, and for loss their labels.
    :param timestamp: In ISO format, in UTC. Empty if unknown.
    :param faults: By failure name.
    :param unlabelled_count: For loss, the number of rows that have no label.
    """

    status: str
    reason: str
    failure_names: tuple[str, ...]
    report_path: str | None
    statistics_hash: str
    is_silenced: bool = False
    timestamp: str = field(default="", compare=False)
    faults: dict[str, Fault] = field(default_factory=dict)
    unlabelled_count: int = 0

    @classmethod
    def from_result(cls, result: DailyResultData, timestamp: str = "") -> Self:
        summary = result.to_summary()
        statistics_hash = result.record.statistics_hash if result.record else f"{result.rows} rows"
        unlabelled_count = 0
        if isinstance(result, LossResultData):
            unlabelled_count = result.rows - result.labelled_rows
            # The record's own hash also changes with the age of the labels.
            statistics_hash = f"{result.rows} {unlabelled_count} {result.loss or 0:.9g}"
        return cls(
            status=summary.status,
            reason=summary.reason,
            failure_names=list_incident_failures(summary, result.is_loss),
            report_path=summary.report_path,
            statistics_hash=statistics_hash,
            is_silenced=summary.is_silenced,
            timestamp=timestamp,
            faults=describe_faults(result),
            unlabelled_count=unlabelled_count,
        )


@dataclass(frozen=True)
class PeriodLog:
    """A period's runs and actions, oldest first. No rerun removes a failure from it.

    :param runs: From the first that failed. If none did, only the latest.
    :param actions: Its acceptances and dismissals, including those that were undone.
    :param incident_start: The start of its incident, as of its first failed run.
    """

    runs: tuple[Run, ...] = ()
    actions: tuple[Action, ...] = ()
    incident_start: str | None = None

    @property
    def failed_runs(self) -> list[Run]:
        return [run for run in self.runs if run.failure_names]

    def with_run(self, run: Run, incident_start: str | None) -> Self:
        """Append a run, unless it repeats the latest one."""
        if self.runs[-1:] == (run,):
            return self
        if not self.failed_runs:
            return replace(self, runs=(run,), incident_start=incident_start)
        first, *later = self.runs
        return replace(self, runs=(first, *later[2 - _MAX_RUNS :], run))

    def list_active_actions(self, kind: ActionKind) -> list[Action]:
        return [action for action in self.actions if action.kind == kind and not action.undo]

    def merge_acceptances(self, statistics_hash: str) -> AcceptedChanges:
        """Return the union of the acceptances of the record with `statistics_hash`."""
        accepted = AcceptedChanges()
        for action in self.list_active_actions("accept"):
            if action.statistics_hash == statistics_hash:
                accepted |= AcceptedChanges(not action.features, action.features)
        return accepted

    def get_faults(self, failure_names: Sequence[str]) -> dict[str, Fault]:
        """Return the latest run's faults. One that only a replay has found has no size."""
        faults = self.runs[-1].faults if self.runs else {}
        return {name: faults.get(name, Fault()) for name in failure_names}

    def find_dismissal(self, failure_names: Sequence[str]) -> Action | None:
        """Find a dismissal of the latest run's rows that covers all of `failure_names`."""
        faults = self.get_faults(failure_names)
        for action in self.list_active_actions("dismiss") if faults else ():
            run = self.runs[-1]
            has_same_rows = action.statistics_hash == run.statistics_hash
            has_more_labels = run.unlabelled_count < action.unlabelled_count and self._gained_labels
            is_covered = all(covers_fault(action, *item) for item in faults.items())
            if is_covered and (has_same_rows or has_more_labels):
                return action
        return None

    @property
    def _gained_labels(self) -> bool:
        """Whether the latest run has more labels than each other one, which a rewrite has not."""
        latest = self.runs[-1]
        others = [run for run in self.runs if run.statistics_hash != latest.statistics_hash]
        return all(latest.unlabelled_count < run.unlabelled_count for run in others)


def list_incident_failures(summary: ResultSummary, is_loss: bool) -> tuple[str, ...]:
    """List what fails in a period. Waiting for labels is no incident."""
    return () if is_loss and summary.status != "degraded" else tuple(summary.failure_names)


def covers_name(action: Action, failure_name: str) -> bool:
    """Return whether an action applies to one of a summary's `failure_names`."""
    names = action.features
    return not names or failure_name in names or failure_name in map(get_check_title, names)


def covers_fault(action: Action, failure_name: str, fault: Fault) -> bool:
    """Return whether an action names a failure, and was not taken for another fault in it."""
    known = action.faults.get(failure_name)
    return covers_name(action, failure_name) and (known is None or known.includes(fault))


def find_silence(silences: Iterable[Action], faults: Mapping[str, Fault]) -> Action | None:
    """Find the silence at whose end a failure pages again. None if one of them pages now."""
    now = datetime.now(UTC)
    active = sorted((item for item in silences if item.is_active(now)), key=_get_end, reverse=True)
    longest_silences = []
    for name, fault in faults.items():
        silence = next((item for item in active if covers_fault(item, name, fault)), None)
        if silence is None:
            return None
        longest_silences.append(silence)
    return min(longest_silences, key=_get_end, default=None)


def append_action(actions: Sequence[Action], action: Action) -> tuple[Action, ...]:
    """Append an action, and drop the oldest of those that have ended if there are too many."""
    now = datetime.now(UTC)
    dropped = [item for item in actions if not item.is_active(now)][:-_MAX_INACTIVE_ACTIONS]
    return *(item for item in actions if item not in dropped), action


def _get_end(silence: Action) -> str:
    return silence.until or ""
