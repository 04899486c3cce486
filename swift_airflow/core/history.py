"""The history of earlier periods that an evaluation depends on.

A period's record has two parts. Its statistics depend on its rows only. Its failures also depend on
the periods before it, so a backfill, repair or acceptance of one of those makes them stale. A hash
chain detects that, and stale failures are recomputed from the statistics. So results do not depend
on the order in which the periods were run.
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec


class Retention(NamedTuple):
    """The size of a history window, in periods."""

    recent_count: int  # The latest periods.
    passed_count: int  # The latest periods without a failure, which a long fault does not displace.


DEFAULT_RETENTION = Retention(128, 64)  # In days, a season and a few weeks.
HOURLY_RETENTION = Retention(56 * 24, 28 * 24)
ROOT_HASH = ""  # The predecessor of a history's first period.

_HOUR_LABEL = re.compile(r"\d{4}-\d\d-\d\dT\d\d")


@dataclass(frozen=True)
class AcceptedChanges:
    """The changes that a user accepted as the new baseline in one period. Empty by default."""

    everything: bool = False
    features: tuple[str, ...] = ()

    def includes(self, name: str) -> bool:
        return self.everything or name in self.features

    def __bool__(self) -> bool:
        return self.everything or bool(self.features)

    def __or__(self, other: AcceptedChanges) -> AcceptedChanges:
        features = tuple(sorted({*self.features, *other.features}))
        return AcceptedChanges(self.everything or other.everything, features)


@dataclass(frozen=True, eq=False)
class PeriodRecord[Statistics, Failures]:
    """The data of one period that later evaluations read."""

    label: str | None
    statistics: Statistics
    statistics_hash: str  # Of `label` and `statistics`.
    accepted: AcceptedChanges
    failures: Failures  # True if the period had a failure.
    history_hash: str  # Of the statistics and acceptances of this period and all earlier ones.
    ignored_names: tuple[str, ...] = ()  # Whose failures `failures.exclude` removes.

    @cached_property
    def has_failure(self) -> bool:
        """Whether anything failed but an ignored column, which can fail in every period."""
        failures: Any = self.failures
        return bool(failures.exclude(self.ignored_names) if self.ignored_names else failures)


@dataclass(eq=False)
class StoredPeriod[Statistics, Failures]:
    """An entry of a history. `replay_history` updates it in place, so that work is done once.

    :param accepted: The current acceptance, which can be newer than the record's.
    :param follows_gap: Whether the periods directly before it are missing from the list. None if
        that is unknown, which for the first entry means that they can be.
    :param previous_hash: The `history_hash` of the predecessor after which `record` was verified.
    """

    record: PeriodRecord[Statistics, Failures]
    accepted: AcceptedChanges
    follows_gap: bool | None = None
    previous_hash: str | None = None

    @classmethod
    def from_record(cls, record: PeriodRecord[Statistics, Failures]) -> Self:
        return cls(record, record.accepted)

    def is_successor_of(self, history_hash: str) -> bool:
        """Return whether the record's failures are valid after a record with `history_hash`."""
        if self.previous_hash == history_hash:
            return True
        record = self.record
        return record.history_hash == _extend_hash_chain(history_hash, record, record.accepted)


@dataclass(frozen=True, eq=False)
class HistoryWindow[Statistics, Failures]:
    """The records that bear on the next period, oldest first, as if evaluated in that order."""

    records: list[PeriodRecord[Statistics, Failures]]
    history_hash: str
    accepted: AcceptedChanges  # By an earlier acceptance of the next period's own statistics.

    def build_record(
        self,
        label: str | None,
        statistics: Statistics,
        accepted: AcceptedChanges,
        failures: Failures,
        ignored_names: Sequence[str] = (),
    ) -> PeriodRecord[Statistics, Failures]:
        """Build the record of the period that follows this window."""
        statistics_hash = _compute_hash([label, statistics])
        record = PeriodRecord(label, statistics, statistics_hash, accepted, failures, "")
        history_hash = _extend_hash_chain(self.history_hash, record, accepted)
        return replace(record, history_hash=history_hash, ignored_names=tuple(ignored_names))


type FailureEvaluator[Statistics, Failures] = Callable[
    [PeriodRecord[Statistics, Failures], Sequence[PeriodRecord[Statistics, Failures]]], Failures
]


def get_retention(label: str | None) -> Retention:
    """Return the size of the window that ends with the period `label`."""
    return HOURLY_RETENTION if _HOUR_LABEL.match(label or "") else DEFAULT_RETENTION


def select_window_indices(records: Sequence[PeriodRecord[Any, Any]]) -> list[int]:
    """Select the records that bear on the period after `records`, which are oldest first."""
    window = _SlidingWindow[Any, Any]()
    for record in records:
        window.append(record)
    return window.select_indices()


def replay_history[Statistics, Failures](
    entries: Sequence[StoredPeriod[Statistics, Failures]],
    compute_failures: FailureEvaluator[Statistics, Failures],
    current: tuple[str | None, Statistics] | None = None,
) -> HistoryWindow[Statistics, Failures]:
    """Refresh the stale entries, and select the records that the next period is compared with.

    :param entries: Oldest first.
    :param compute_failures: Called with a stale record, which has its current acceptance and its
        former failures, and with that record's own window.
    :param current: The next period's label and statistics. If a snapshot of exactly these is among
        the entries, it is skipped, and its acceptance is the window's `accepted`.
    """
    current_hash = _compute_hash(current) if current and current[0] else None
    accepted = AcceptedChanges()
    replay = _Replay(compute_failures)
    follows_gap = False
    for entry in entries:
        follows_gap = follows_gap or bool(entry.follows_gap)
        if entry.record.statistics_hash == current_hash:
            accepted |= entry.accepted
        else:
            replay.append(entry, follows_gap)
            follows_gap = False
    records = replay.window.select_records()
    return HistoryWindow(records, replay.history_hash, accepted)


class _SlidingWindow[Statistics, Failures]:
    """Selects the window after each appended record, in time proportional to the window."""

    def __init__(self) -> None:
        self.records: list[PeriodRecord[Statistics, Failures]] = []
        self._passed_indices: list[int] = []
        self._accepted_indices: list[int] = []

    def append(self, record: PeriodRecord[Statistics, Failures]) -> None:
        if not record.has_failure:
            self._passed_indices.append(len(self.records))
        elif record.accepted:
            self._accepted_indices.append(len(self.records))
        self.records.append(record)

    def select_indices(self) -> list[int]:
        if not self.records:
            return []
        retention = get_retention(self.records[-1].label)
        recent = range(len(self.records))[-retention.recent_count :]
        passed = self._passed_indices[-retention.passed_count :]
        oldest = min([recent[0], *passed[:1]])
        accepted = self._accepted_indices[bisect_left(self._accepted_indices, oldest) :]
        return sorted({*recent, *passed, *accepted})

    def select_records(self) -> list[PeriodRecord[Statistics, Failures]]:
        return [self.records[index] for index in self.select_indices()]

    def starts_after(self, index: int) -> bool:
        """Return whether the window is full without the records up to `index`."""
        retention = get_retention(self.records[-1].label)
        passed = self._passed_indices[-retention.passed_count :]
        is_full = len(passed) == retention.passed_count
        return is_full and min(passed[0], len(self.records) - retention.recent_count) > index


class _Replay[Statistics, Failures]:
    """Verifies the entries of one hash chain in order, and re-evaluates the stale ones."""

    def __init__(self, compute_failures: FailureEvaluator[Statistics, Failures]) -> None:
        self.window = _SlidingWindow[Statistics, Failures]()
        self.history_hash = ROOT_HASH
        self._compute_failures = compute_failures
        self._former_hash = ROOT_HASH  # The latest record's hash before this replay.
        self._change_index = -1  # Of the latest record that is new, or whose failures changed.
        self._gap_index: int | None = None  # Of the latest record that follows a gap.

    def append(self, entry: StoredPeriod[Statistics, Failures], follows_gap: bool) -> None:
        index = len(self.window.records)
        record = entry.record
        if not index and entry.follows_gap is None and not entry.is_successor_of(ROOT_HASH):
            follows_gap = True
        is_newly_accepted = entry.accepted != record.accepted
        if follows_gap:
            # Its predecessor is unknown, so the chain starts again from its own hash.
            self._gap_index = index
            if is_newly_accepted:
                self._refresh_entry(entry, record.history_hash)
        else:
            if is_newly_accepted or not entry.is_successor_of(self.history_hash):
                if not entry.is_successor_of(self._former_hash):
                    self._change_index = index
                # Once the last change has left the window, the failures are valid as they are.
                if is_newly_accepted or not (
                    index and self.window.starts_after(self._change_index)
                ):
                    self._refresh_entry(entry, self.history_hash)
            entry.previous_hash = self.history_hash
        self._former_hash = record.history_hash
        self.history_hash = entry.record.history_hash
        self.window.append(entry.record)

    def _refresh_entry(self, entry: StoredPeriod[Statistics, Failures], previous_hash: str) -> None:
        index = len(self.window.records)
        former = entry.record
        history_hash = _extend_hash_chain(previous_hash, former, entry.accepted)
        record = replace(former, accepted=entry.accepted, history_hash=history_hash)
        recent_count = get_retention(former.label).recent_count
        is_truncated = self._gap_index is not None and index - self._gap_index < recent_count
        # A window that lacks periods is no evidence against a period that passed with all of them.
        if former.has_failure or former.accepted != entry.accepted or not is_truncated:
            failures = self._compute_failures(record, self.window.select_records())
            record = replace(record, failures=failures)
        outcomes = [_compute_hash([item.accepted, item.failures]) for item in (former, record)]
        if outcomes[0] != outcomes[1]:
            self._change_index = index
        entry.record = record


def _extend_hash_chain(
    history_hash: str, record: PeriodRecord[Any, Any], accepted: AcceptedChanges
) -> str:
    return _compute_hash([history_hash, record.statistics_hash, accepted])


def _compute_hash(value: object) -> str:
    content = msgspec.msgpack.encode(value, enc_hook=lambda array: array.tobytes())
    return hashlib.sha256(content).hexdigest()[:16]
