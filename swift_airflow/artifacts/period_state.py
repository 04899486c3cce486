"""What a monitor's state keeps of one period: its latest run, records and log."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from swift_airflow.artifacts.state_files import pack_record, unpack_record
from swift_airflow.core.history import AcceptedChanges, StoredPeriod
from swift_airflow.results.actions import Action
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.history import Entry, Record, RevisableSummary
from swift_airflow.results.period_log import PeriodLog, Run, append_action
from swift_airflow.results.summary import ResultSummary
from swift_airflow.results.verdicts import Verdict, build_verdict
from swift_airflow.storage.hashing import compute_digest


@dataclass(frozen=True)
class RunMetadata:
    """A period's latest run, as it was evaluated then.

    :param verdict: None if the run has no record.
    :param output_pattern: Its output directory without dates and run ids. Empty if unknown.
    :param input_digest: Of its reference's id and its data paths.
    """

    summary: ResultSummary
    verdict: Verdict | None
    ignored_names: list[str]
    output_pattern: str
    input_digest: str

    @classmethod
    def from_result(cls, result: DailyResultData, label: str, output_pattern: str) -> Self:
        ignored_names = list(result.settings.ignore)
        return cls(
            summary=replace(result.to_summary(), day=label, period=label),
            verdict=build_verdict(result.record, ignored_names) if result.record else None,
            ignored_names=ignored_names,
            output_pattern=output_pattern,
            input_digest=compute_digest(repr([result.reference_id, result.data_paths]).encode()),
        )

    def is_of_other_monitor(self, other: RunMetadata) -> bool:
        """Compare two runs of one period. A rerun keeps its inputs, and a refit its output path."""
        has_other_output = other.output_pattern not in ("", self.output_pattern)
        return has_other_output and other.input_digest != self.input_digest


@dataclass(frozen=True)
class PeriodMetadata:
    """A period in a state file's header.

    :param revision: That of the state which last changed it. Of two copies, the higher is valid.
    :param previous_label: The period before it, by which a reader detects missing periods.
    :param previous_hashes: The `previous_hash` of each of its records.
    :param revised_summary: The summary after replays and actions, if they changed it.
    :param began: The first period of each failure, once the periods before it are archived.
    :param has_pending_acceptance: Whether no replay has applied the last change of its acceptances.
    """

    run: RunMetadata
    revision: int = 0
    previous_label: str | None = None
    previous_hashes: list[str | None] = field(default_factory=list)
    log: PeriodLog = field(default_factory=PeriodLog)
    revised_summary: ResultSummary | None = None
    began: dict[str, str] = field(default_factory=dict)
    has_pending_acceptance: bool = False

    @property
    def label(self) -> str:
        return self.run.summary.label

    @property
    def summary(self) -> ResultSummary:
        return self.revised_summary or self.run.summary


class PeriodState:
    """A period in memory. Its entries are its accepted snapshots, then its latest run's record."""

    def __init__(
        self, metadata: PeriodMetadata, packed_records: list[bytes], record_type: type
    ) -> None:
        self.metadata = metadata
        self.label = metadata.label
        self.entries: list[Entry] = []
        self._stored = metadata, packed_records
        self._packed_by_record: dict[Record, bytes] = {}
        for packed, previous_hash in zip(packed_records, metadata.previous_hashes, strict=True):
            record = unpack_record(record_type, packed)
            self._packed_by_record[record] = packed
            self.entries.append(StoredPeriod(record, AcceptedChanges(), False, previous_hash))
        self._apply_acceptances()

    @property
    def latest_entry(self) -> Entry | None:
        """The entry of the latest run, if that has a record."""
        return self.entries[-1] if self.metadata.run.verdict else None

    def get_revisable_summary(self, includes_began: bool = False) -> RevisableSummary:
        run = self.metadata.run
        summary = replace(run.summary, began=self.metadata.began) if includes_began else run.summary
        return RevisableSummary(
            summary, run.verdict, run.ignored_names, self.latest_entry, self.metadata.log
        )

    def set_run(self, run: RunMetadata, record: Record | None) -> None:
        """Replace the latest run. An accepted record of other rows remains as a snapshot."""
        self.metadata = replace(self.metadata, run=run)
        entries = {entry.record.statistics_hash: entry for entry in self.entries}
        same_entry = entries.pop(record.statistics_hash, None) if record else None
        self.entries = [entry for entry in entries.values() if entry.accepted]
        if record:
            is_verified = same_entry and same_entry.record.history_hash == record.history_hash
            previous_hash = same_entry.previous_hash if same_entry and is_verified else None
            self.entries.append(StoredPeriod(record, record.accepted, False, previous_hash))
        self._apply_acceptances()

    def log_run(self, run: Run, incident_start: str | None) -> None:
        self.metadata = replace(self.metadata, log=self.metadata.log.with_run(run, incident_start))

    def add_action(self, action: Action) -> None:
        """Record an acceptance or a dismissal, unless an active one has the same effect."""
        log = self.metadata.log
        scope = action.features, action.statistics_hash, action.period
        active = log.list_active_actions(action.kind)
        if all((other.features, other.statistics_hash, other.period) != scope for other in active):
            self.set_actions(append_action(log.actions, action))

    def set_actions(self, actions: Iterable[Action]) -> None:
        """Replace the actions, and drop the snapshots that are no longer accepted."""
        log = replace(self.metadata.log, actions=tuple(actions))
        self.metadata = replace(self.metadata, log=log)
        self._apply_acceptances()
        latest = self.latest_entry
        self.entries = [entry for entry in self.entries if entry.accepted or entry is latest]

    def encode(self, revision: int) -> tuple[PeriodMetadata, list[bytes]]:
        """Return the metadata and the packed records, with `revision` if either has changed."""
        if self._is_untouched():
            return self._stored
        summary = self.get_revisable_summary().get_summary()
        metadata = replace(
            self.metadata,
            previous_hashes=[entry.previous_hash for entry in self.entries],
            revised_summary=None if summary == self.metadata.run.summary else summary,
            has_pending_acceptance=any(
                item.accepted != item.record.accepted for item in self.entries
            ),
        )
        packed_records = [
            self._packed_by_record.get(entry.record) or pack_record(entry.record)
            for entry in self.entries
        ]
        if (metadata, packed_records) == self._stored:
            return self._stored
        return replace(metadata, revision=revision), packed_records

    def _is_untouched(self) -> bool:
        """Return whether it is as it was read, as nearly all of a window's periods are."""
        return self.metadata is self._stored[0] and all(
            entry.record in self._packed_by_record
            and entry.previous_hash == previous_hash
            and entry.accepted == entry.record.accepted
            for entry, previous_hash in zip(
                self.entries, self.metadata.previous_hashes, strict=True
            )
        )

    def _apply_acceptances(self) -> None:
        for entry in self.entries:
            entry.accepted = self.metadata.log.merge_acceptances(entry.record.statistics_hash)


type PackedPeriod = tuple[PeriodMetadata, list[bytes]]


def split_records(periods: list[PeriodMetadata], packed_records: list[bytes]) -> list[PackedPeriod]:
    """Pair each period of a state file with its own records."""
    remaining = iter(packed_records)
    return [(period, [next(remaining) for _ in period.previous_hashes]) for period in periods]


def join_records(periods: list[PackedPeriod]) -> tuple[list[PeriodMetadata], list[bytes]]:
    """Invert `split_records`."""
    packed_records = [packed for _, records in periods for packed in records]
    return [metadata for metadata, _ in periods], packed_records
