"""A monitor's state: its periods' records, summaries and logs, and its silences.

state.bin holds the history window, so the next period reads and replaces that one file. Every
change is committed by a compare-and-swap on it. Periods that left the window are in the archive,
which is read only to evaluate an earlier period with its own window.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from swift_airflow.artifacts.archive import Archive, PageMetadata, get_page_name
from swift_airflow.artifacts.period_state import (
    PackedPeriod,
    PeriodMetadata,
    PeriodState,
    RunMetadata,
    join_records,
    split_records,
)
from swift_airflow.artifacts.result_import import import_results
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.artifacts.state_files import (
    iter_update_attempts,
    read_state_file,
    write_state_file,
)
from swift_airflow.concurrency import thread_imap
from swift_airflow.core.history import (
    ROOT_HASH,
    AcceptedChanges,
    FailureEvaluator,
    get_retention,
    replay_history,
    select_window_indices,
)
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.results.actions import Action
from swift_airflow.results.history import Entry, History, Record
from swift_airflow.results.incidents import LoggedPeriod, RunContext
from swift_airflow.results.period_log import PeriodLog
from swift_airflow.results.summary import truncate_summaries
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem

# A run replays at most this many later periods. The rest are left to the next run after them.
MAX_LATER_REPLAYS = 256


@dataclass
class StateHeader:
    """The header of state.bin.

    :param monitor: Its kind, model and partition.
    :param revision: The number of commits.
    :param dirty_labels: The periods from which on records can be stale.
    :param silences: Including those that have ended.
    """

    monitor: tuple[str, str, str]
    revision: int = 0
    feature_names: list[str] = field(default_factory=list)
    dirty_labels: list[str] = field(default_factory=list)
    pages: dict[str, PageMetadata] = field(default_factory=dict)
    periods: list[PeriodMetadata] = field(default_factory=list)
    silences: tuple[Action, ...] = ()


class MonitorState:
    """The state as it was read, with the archived periods that were needed since.

    If it has no file, the results under the history path are imported. `commit` is its last use.
    """

    def __init__(self, filesystem: FileSystem, location: MonitorLocation) -> None:
        self.location = location
        self.notes: list[str] = []
        self._filesystem = filesystem
        self._archive = Archive(filesystem, location.state_directory)
        self._read_state()

    def find_period(self, label: str) -> PeriodState | None:
        """Return a period, which is read from the archive if it has left the window."""
        name = get_page_name(label)
        if label not in self.periods and name in self.header.pages:
            self._load_pages([name])
        return self.periods.get(label)

    def build_history(
        self, label: str | None, accepted: AcceptedChanges, seeds: list[Record]
    ) -> History:
        """Build the history of the period `label`, or of the one after all periods if None."""
        self._load_windows(label)
        earlier = self._list_periods_before(label)
        own = self.periods.get(label or "")
        entries = _list_entries([*earlier, own] if own else earlier)
        if own and own.latest_entry and not own.latest_entry.accepted:
            entries.pop()
        summaries = [
            period.get_revisable_summary(includes_began=not index)
            for index, period in enumerate(_select_contiguous_tail(earlier))
        ]
        later = self._list_periods_before(None)[len(earlier) + bool(own) :]
        context = RunContext(
            log=own.metadata.log if own else PeriodLog(),
            silences=self.header.silences,
            is_latest=not any(self._to_logged_period(period).has_verdict for period in later),
        )
        own_record = own.latest_entry.record if own and own.latest_entry else None
        return History(None, entries, accepted, self.notes, seeds, summaries, context, own_record)

    def iter_periods_back(self, label: str | None) -> Iterator[LoggedPeriod]:
        """Yield the period `label`, or the latest if None, and then each earlier one."""
        label = label or max(self.periods, key=get_label_sort_key, default=None)
        while label and (period := self.find_period(label)):
            yield self._to_logged_period(period)
            label = period.metadata.previous_label

    def validate_run(self, run: RunMetadata) -> None:
        """Raise an error if `run` would replace another monitor's result."""
        period = self.find_period(run.summary.label)
        if period and run.is_of_other_monitor(period.metadata.run):
            raise InputError(
                f"{self.location.root_directory} has a result of {self.location.model!r} for "
                f"{period.label} with another output path, and another reference or data path. "
                "Give each model its own name or history_path (--history). To run that period "
                "again, use its first output path.",
                code="history_in_use",
            )

    def set_run(self, run: RunMetadata, record: Record | None) -> PeriodState:
        """Add a period, or replace its latest run."""
        label = run.summary.label
        self._load_windows(label)
        self._load_later_periods(label)
        self.validate_run(run)
        is_appended = len(self._list_periods_before(label)) == len(self.periods)
        if label not in self.periods:
            self._insert_period(PeriodMetadata(run))
        self.periods[label].set_run(run, record)
        if record or not is_appended:
            self.mark_dirty(label)
        return self.periods[label]

    def mark_dirty(self, label: str) -> None:
        """Have the next run verify the records from this period on."""
        self.header.dirty_labels = sorted({*self.header.dirty_labels, label})

    def replay_periods(self, label: str, compute_failures: FailureEvaluator[Any, Any]) -> None:
        """Refresh the stale records up to `MAX_LATER_REPLAYS` periods after `label`."""

        def compute_new_failures(record: Record, earlier: Sequence[Record]) -> object:
            if record.history_hash in self._known_failures:
                return self._known_failures[record.history_hash]
            return compute_failures(record, earlier)

        labels = self._list_labels()
        replayed = labels[: labels.index(label) + 1 + MAX_LATER_REPLAYS]
        entries = _list_entries([self.periods[other] for other in replayed])
        last_entry = entries[-1]
        former_record = last_entry.record
        replay_history(entries, compute_new_failures)
        if last_entry.record is not former_record or last_entry in self.periods[label].entries:
            self.mark_dirty(replayed[-1])  # Its successor, if it has one, was not verified.
        end_key = get_label_sort_key(replayed[-1])
        self.header.dirty_labels = [
            other
            for other in self.header.dirty_labels
            if len(replayed) < len(labels) and get_label_sort_key(other) >= end_key
        ]

    def commit(self, modify: Callable[[], None]) -> None:
        """Call `modify` and write the state. After a concurrent commit, read it and do so again."""
        self._known_failures: dict[str, object] = {}  # By history hash.
        for attempt in iter_update_attempts(self.location.state_path):
            if attempt:
                for entry in _list_entries(list(self.periods.values())):
                    self._known_failures[entry.record.history_hash] = entry.record.failures
                self._read_state()
            modify()
            if self._write_state():
                return

    def _to_logged_period(self, period: PeriodState) -> LoggedPeriod:
        summary = period.get_revisable_summary().get_summary()
        return LoggedPeriod(summary, self.location.result_type.is_loss, period.metadata.log)

    def _read_state(self) -> None:
        self.periods: dict[str, PeriodState] = {}
        self._loaded_page_names: set[str] = set()
        file = read_state_file(self._filesystem, self.location.state_path, StateHeader)
        self._version = file.version if file else None
        self._stored_header = file.header if file else None
        self.header = replace(file.header) if file else StateHeader(self.location.key)
        if file:
            self._add_periods(split_records(file.header.periods, file.packed_records))
        else:
            self._import_periods()
        self._unarchived_labels = set(self.periods)

    def _import_periods(self) -> None:
        """Read the results, and any archive that has outlived its state.bin."""
        self._load_pages(self._archive.list_page_names())
        imported = import_results(self._filesystem, self.location)
        self._add_periods(imported.periods.values())
        self.notes = imported.notes
        periods = self._list_periods_before(None)
        for previous, period in pairwise([None, *periods]):
            assert period is not None
            if previous and period.metadata.previous_label is None:
                period.metadata = replace(period.metadata, previous_label=previous.label)
        for entry in [entry for period in periods for entry in period.entries][:1]:
            # The periods that it was evaluated with may have expired.
            entry.previous_hash = entry.previous_hash or ROOT_HASH
        self.header.feature_names = sorted(imported.feature_names)
        self.header.dirty_labels = [period.label for period in periods[:1]]
        self.header.revision = max((period.metadata.revision for period in periods), default=0)

    def _add_periods(self, periods: Iterable[PackedPeriod]) -> None:
        record_type = self.location.result_type.record_type
        for metadata, packed_records in periods:
            if metadata.label not in self.periods:
                self.periods[metadata.label] = PeriodState(metadata, packed_records, record_type)

    def _insert_period(self, metadata: PeriodMetadata) -> None:
        labels = self._list_labels()
        key = get_label_sort_key(metadata.label)
        index = bisect_left(labels, key, key=get_label_sort_key)
        previous_label = labels[index - 1] if index else None
        if index < len(labels):
            successor = self.periods[labels[index]]
            linked_label = successor.metadata.previous_label
            if linked_label is None or get_label_sort_key(linked_label) < key:
                previous_label = linked_label
                successor.metadata = replace(successor.metadata, previous_label=metadata.label)
        self._add_periods([(replace(metadata, previous_label=previous_label), [])])

    def _list_labels(self) -> list[str]:
        return sorted(self.periods, key=get_label_sort_key)

    def _list_periods_before(self, label: str | None) -> list[PeriodState]:
        labels = self._list_labels()
        if label is not None:
            labels = labels[
                : bisect_left(labels, get_label_sort_key(label), key=get_label_sort_key)
            ]
        return [self.periods[other] for other in labels]

    def _load_pages(self, names: Iterable[str]) -> None:
        names = sorted(set(names) - self._loaded_page_names)
        for periods in thread_imap(self._archive.read_page, names, MAX_CONCURRENT_REQUESTS):
            self._add_periods(periods)
        self._loaded_page_names.update(names)

    def _list_unloaded_pages(self) -> list[tuple[str, PageMetadata]]:
        """List the pages that have not been read, oldest first."""
        pages = [
            item for item in self.header.pages.items() if item[0] not in self._loaded_page_names
        ]
        return sorted(pages, key=lambda item: get_label_sort_key(item[1].first_label))

    def _load_windows(self, label: str | None) -> None:
        """Load the window of `label`, and of each earlier period that can be stale."""
        labels = self._list_labels()
        starts = [*self.header.dirty_labels, *([label] if label else [])]
        start = min(starts, key=get_label_sort_key, default=None)
        if start is None or len(self._list_periods_before(start)) == len(labels):
            return
        start_key = get_label_sort_key(start)
        end_key = get_label_sort_key(label or labels[-1])
        self._load_pages(
            name
            for name, page in self._list_unloaded_pages()
            if get_label_sort_key(page.first_label) <= end_key
            if get_label_sort_key(page.last_label) >= start_key
        )
        batch_size = 1
        while names := self._find_window_pages(start):
            self._load_pages(names[-batch_size:])
            batch_size = min(2 * batch_size, MAX_CONCURRENT_REQUESTS)

    def _find_window_pages(self, label: str) -> list[str]:
        """Find the unloaded pages that can hold a record of the window of `label`, oldest first."""
        retention = get_retention(label)
        keys = []
        passed_keys = []
        for period in self._list_periods_before(label):
            for entry in period.entries:
                keys.append(get_label_sort_key(period.label))
                if not entry.record.has_failure:
                    passed_keys.append(keys[-1])
        # The empty key precedes all others.
        recent_start = [(), *keys][-retention.recent_count :][0]
        passed_start = [(), *passed_keys][-retention.passed_count :][0]
        return [
            name
            for name, page in self._list_unloaded_pages()
            if get_label_sort_key(page.first_label) < get_label_sort_key(label)
            if get_label_sort_key(page.last_label)
            >= (min(recent_start, passed_start) if page.has_baseline else recent_start)
        ]

    def _load_later_periods(self, label: str) -> None:
        """Load the `MAX_LATER_REPLAYS` periods after `label`, and one more."""
        key = get_label_sort_key(label)
        for name, page in self._list_unloaded_pages():
            if get_label_sort_key(page.last_label) > key:
                keys = list(map(get_label_sort_key, self._list_labels()))
                page_index = bisect_left(keys, get_label_sort_key(page.first_label))
                if page_index - bisect_right(keys, key) > MAX_LATER_REPLAYS:
                    return
                self._load_pages([name])

    def _write_state(self) -> bool:
        """Archive the periods outside the window, and return whether state.bin is up to date."""
        periods = self._list_periods_before(None)
        window_labels = _select_window_labels(periods)
        _record_failure_starts(periods, window_labels)
        revision = self.header.revision + 1
        retained: list[PackedPeriod] = []
        evicted: dict[str, list[PackedPeriod]] = {}
        for period in periods:
            metadata, packed_records = period.encode(revision)
            # A change is archived only once it is committed, or if it comes from an import.
            is_uncommitted = metadata.revision == revision and self._version is not None
            if period.label in window_labels or is_uncommitted:
                retained.append((metadata, packed_records))
            elif period.label in self._unarchived_labels or self._version is None:
                if metadata.revision == revision:
                    metadata = replace(metadata, revision=revision - 1)
                evicted.setdefault(get_page_name(period.label), []).append(
                    (metadata, packed_records)
                )
        pages = thread_imap(self._archive_periods, evicted.items(), MAX_CONCURRENT_REQUESTS)
        self.header.pages = self.header.pages | dict(zip(evicted, pages, strict=True))
        self.header.periods, packed_records = join_records(retained)
        if self.header == self._stored_header:
            return True
        self.header.revision = revision
        path = self.location.state_path
        return write_state_file(self._filesystem, path, self.header, packed_records, self._version)

    def _archive_periods(self, page: tuple[str, list[PackedPeriod]]) -> PageMetadata:
        name, periods = page
        labels = self._archive.add_periods(name, periods)
        entries = [entry for item, _ in periods for entry in self.periods[item.label].entries]
        has_baseline = any(entry.accepted or not entry.record.has_failure for entry in entries)
        former = self.header.pages.get(name)
        return PageMetadata(
            labels[0], labels[-1], has_baseline or bool(former and former.has_baseline)
        )


def _follows_gap(previous: PeriodState | None, period: PeriodState) -> bool:
    """Return whether periods between these two are not loaded, or have expired."""
    linked_label = period.metadata.previous_label
    if linked_label is None or previous is None:
        return linked_label is not None
    return get_label_sort_key(previous.label) < get_label_sort_key(linked_label)


def _list_entries(periods: list[PeriodState]) -> list[Entry]:
    """List the periods' entries, and set their `follows_gap`."""
    entries = []
    follows_gap = False
    for previous, period in zip([None, *periods], periods, strict=False):
        follows_gap = follows_gap or _follows_gap(previous, period)
        for entry in period.entries:
            entry.follows_gap, follows_gap = follows_gap, False
            entries.append(entry)
    return entries


def _select_contiguous_tail(periods: list[PeriodState]) -> list[PeriodState]:
    gaps = (index for index, pair in enumerate(pairwise(periods), 1) if _follows_gap(*pair))
    return periods[max(gaps, default=0) :]


def _select_window_labels(periods: list[PeriodState]) -> set[str]:
    """Select the latest periods, and those with a record in the next period's window."""
    if not periods:
        return set()
    labels = [period.label for period in periods for _ in period.entries]
    records = [entry.record for period in periods for entry in period.entries]
    latest = periods[-get_retention(periods[-1].label).recent_count :]
    return {labels[index] for index in select_window_indices(records)} | {
        period.label for period in latest
    }


def _record_failure_starts(periods: list[PeriodState], window_labels: set[str]) -> None:
    """Store when the failures of the oldest summary that the next period reads began."""
    tail = _select_contiguous_tail(periods)
    evicted = [index for index, period in enumerate(tail) if period.label not in window_labels]
    if evicted:
        summaries = [
            period.get_revisable_summary(includes_began=not index).get_summary()
            for index, period in enumerate(tail[: evicted[-1] + 2])
        ]
        oldest = truncate_summaries(summaries, 1)[0]
        period = tail[evicted[-1] + 1]
        period.metadata = replace(period.metadata, began=oldest.began)
