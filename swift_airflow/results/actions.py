"""What users did about failures, and the incident that a result belongs to.

DAG files import this module, so it must stay cheap to import.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

type ActionKind = Literal["accept", "dismiss", "silence"]
type Resolution = Literal["recovered", "repaired", "accepted", "dismissed", "reevaluated"]

_WORSE_FACTOR = 3


@dataclass(frozen=True)
class Fault:
    """How one feature or check fails.

    :param cause: A code. None if no specific cause is known.
    :param size: Its effect, comparable only with that of the same feature or check.
    :param fraction: The estimated fraction of the rows that it affects, if that is known.
    """

    cause: str | None = None
    size: float = 0.0
    fraction: float | None = None

    def includes(self, later: Fault) -> bool:
        """Return whether `later` has the same cause, and is not far worse."""
        has_spread = self.fraction and (later.fraction or 0) > _WORSE_FACTOR * self.fraction
        has_grown = later.size > _WORSE_FACTOR * self.size
        return later.cause == self.cause and not has_spread and not has_grown


@dataclass(frozen=True)
class Undo:
    """Who undid an action, when and why."""

    user: str
    timestamp: str
    reason: str = ""


@dataclass(frozen=True)
class Action:
    """An acceptance, a dismissal or a silence.

    :param kind: "accept", "dismiss" or "silence".
    :param user: Who took it.
    :param timestamp: When, in ISO format and in UTC.
    :param reason: Why.
    :param period: The period that was accepted or dismissed. For a silence, the latest one then.
    :param features: The features and checks that it covers. Empty for all.
    :param until: The end of a silence, in ISO format and in UTC.
    :param statistics_hash: Identifies the rows that were accepted or dismissed.
    :param undo: Set once it has been undone.
    :param faults: Those of `features` that were failing. It covers any fault in the others.
    :param unlabelled_count: For a dismissal of loss, the number of rows that had no label yet.
    """

    kind: ActionKind
    user: str
    timestamp: str
    reason: str = ""
    period: str | None = None
    features: tuple[str, ...] = ()
    until: str | None = None
    # Fields that are not compared differ between one action's copies for drift and for loss.
    statistics_hash: str = field(default="", compare=False)
    undo: Undo | None = None
    faults: dict[str, Fault] = field(default_factory=dict, compare=False)
    unlabelled_count: int = field(default=0, compare=False)

    def is_active(self, now: datetime) -> bool:
        """Return whether it has neither been undone nor expired."""
        return not self.undo and (not self.until or now < datetime.fromisoformat(self.until))


@dataclass(frozen=True)
class Incident:
    """Consecutive periods of one monitor in which a run failed. A repair does not remove them.

    :param start: The first period, which identifies it among the monitor's drift or loss incidents.
    :param last_period: The latest period in which a run failed.
    :param features: The features and checks that failed in that period.
    :param resolution: None while it is open. Otherwise "recovered" (a later period passed),
        "repaired" (a rerun passed), "accepted", "dismissed", or "reevaluated" (it passes after a
        change to the earlier periods).
    """

    start: str
    last_period: str
    features: tuple[str, ...] = ()
    resolution: Resolution | None = None


def format_timestamp(time: datetime) -> str:
    """Format a time so that timestamps sort as text."""
    return time.astimezone(UTC).isoformat(timespec="microseconds")
