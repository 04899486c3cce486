"""The results that precede a period, read from a monitor's state or from results in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from swift_airflow.core.history import (
    AcceptedChanges,
    PeriodRecord,
    StoredPeriod,
    get_retention,
    select_window_indices,
)
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import get_label_sort_key, is_hour_label, parse_time
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.incidents import LoggedPeriod, RunContext, annotate_result
from swift_airflow.results.period_log import PeriodLog
from swift_airflow.results.summary import ResultSummary, truncate_summaries
from swift_airflow.results.verdicts import Verdict, build_verdict, revise_summary

type Record = PeriodRecord[Any, Any]
type Entry = StoredPeriod[Any, Any]

_MAX_RECENT_SUMMARIES = 45
_MAX_RECENT_HOURLY_SUMMARIES = 72
_CACHE_ATTRIBUTE = "_history_item"


@dataclass(eq=False)
class RevisableSummary:
    """A run's summary, which follows the replays of its period's entry.

    :param verdict: That of the run's own record. None if the run had no record.
    :param ignored_names: The run's `ignore` setting.
    """

    summary: ResultSummary
    verdict: Verdict | None = None
    ignored_names: Sequence[str] = ()
    entry: Entry | None = None
    log: PeriodLog = field(default_factory=PeriodLog)
    _cached: tuple[Record, ResultSummary] | None = field(default=None, init=False)

    def get_summary(self) -> ResultSummary:
        """Return the summary with the current verdict, acceptance and dismissal."""
        summary = self._revise_summary()
        if not self.log.actions:
            return summary
        return replace(summary, is_dismissed=bool(self.log.find_dismissal(summary.failure_names)))

    def _revise_summary(self) -> ResultSummary:
        if self.entry is None:
            return self.summary
        record = self.entry.record
        if self._cached is None or self._cached[0] is not record:
            verdict = build_verdict(record, self.ignored_names)
            summary = self.summary
            if verdict != self.verdict:
                summary = revise_summary(summary, verdict)
            if summary.accepted != self.entry.accepted:
                summary = replace(summary, accepted=self.entry.accepted)
            self._cached = record, summary
        return self._cached[1]


class History:
    """The earlier periods, oldest first.

    :param summaries: For reports. None if there is no history.
    :param entries: For `replay_history`. The last can be snapshots of the current period.
    :param accepted: The changes that this run accepts in the current period.
    :param seeds: The records of the references' periods that were admitted to the baseline.
    :param revisable_summaries: In place of `summaries`, if a replay of `entries` can change them.
    :param run_context: From a monitor's state.
    :param own_record: That of the latest earlier run of the current period.
    """

    def __init__(
        self,
        summaries: list[ResultSummary] | None = None,
        entries: Iterable[Entry] = (),
        accepted: AcceptedChanges = AcceptedChanges(),  # noqa: B008
        notes: Iterable[str] = (),
        seeds: Iterable[Record] = (),
        revisable_summaries: list[RevisableSummary] | None = None,
        run_context: RunContext | None = None,
        own_record: Record | None = None,
    ) -> None:
        self.own_record = own_record
        self._run_context = run_context or RunContext()
        self.entries = list(entries)
        self.accepted = accepted
        self.notes = list(notes)
        self.seeds = list(seeds)
        self._summaries = summaries
        self._revisable_summaries = revisable_summaries

    @property
    def summaries(self) -> list[ResultSummary] | None:
        """The summaries, with the verdicts of the latest replay of `entries`."""
        if self._revisable_summaries is None:
            return self._summaries
        return [item.get_summary() for item in self._revisable_summaries]

    @property
    def recent_summaries(self) -> list[ResultSummary] | None:
        """The summaries that a result stores. The oldest has the start labels of its failures."""
        summaries = self.summaries
        if not summaries:
            return summaries
        is_hourly = is_hour_label(summaries[-1].label)
        count = _MAX_RECENT_HOURLY_SUMMARIES if is_hourly else _MAX_RECENT_SUMMARIES
        return truncate_summaries(summaries, count)

    def annotate_result[Result: DailyResultData](self, result: Result) -> Result:
        """Set the incident and the actions of the result that follows this history."""
        if self._revisable_summaries is not None:
            items: Iterable[RevisableSummary] = reversed(self._revisable_summaries)
        elif self._summaries is not None:
            items = map(RevisableSummary, reversed(self._summaries))
        else:
            return result
        earlier = (LoggedPeriod(item.get_summary(), result.is_loss, item.log) for item in items)
        return annotate_result(result, earlier, self._run_context)

    def with_result(self, result: DailyResultData) -> History:
        """Return the history of the period after `result`, for evaluations in order."""
        entries = self.entries
        if result.record:
            entries = _trim_entries([*entries, StoredPeriod.from_record(result.record)])
        summaries = [*(self.summaries or []), result.to_summary()]
        return History(summaries, entries, seeds=merge_seeds(self.seeds, result.seeds))


def merge_seeds(seeds: list[Record], new_seeds: Sequence[Record]) -> list[Record]:
    """Merge by label, of which the first seed is kept, and apply a history window's retention."""
    by_label = {seed.label or "": seed for seed in reversed([*seeds, *new_seeds])}
    if len(by_label) == len(seeds):
        return seeds
    merged = [by_label[label] for label in sorted(by_label, key=get_label_sort_key)]
    return [merged[index] for index in select_window_indices(merged)]


def build_history(
    results: Sequence[DailyResultData] | None,
    result_type: type[DailyResultData],
    label: str | None,
    accepted: AcceptedChanges,
) -> History:
    """Build the history of the period `label` from results in memory.

    :param results: Oldest first. Of several results for one period the last counts, as after a
        rerun, but an accepted one remains as a snapshot.
    :param result_type: Results of another kind are excluded.
    :param label: This period and later periods are excluded.
    :param accepted: The changes that are accepted in that period.
    """
    if results is None:
        return History(accepted=accepted)
    runs_by_label: dict[str, list[_HistoryItem]] = {}
    seeds_by_key: dict[str, list[Record]] = {}
    for number, result in enumerate(results, 1):
        if not isinstance(result, DailyResultData):
            raise InputError(
                f"history must be a list of results; item {number} is a {type(result).__name__}.",
                code="invalid_argument",
            )
        if result.kind == result_type.kind:
            item = _get_history_item(result)
            runs_by_label.setdefault(result.period or f"#{number}", []).append(item)
            seeds_by_key.setdefault(item.seeds_key, result.seeds)
    own_runs = runs_by_label.pop(label or "", [])
    labels = list(runs_by_label)
    if all(map(parse_time, labels)):
        labels.sort(key=get_label_sort_key)
        if label and parse_time(label):
            own_key = get_label_sort_key(label)
            labels = [other for other in labels if get_label_sort_key(other) < own_key]
    entries = []
    summaries = []
    for other in labels:
        *earlier_runs, latest = runs_by_label[other]
        if earlier_runs:
            entries += _list_snapshots(earlier_runs, latest.revisable.entry)
        if latest.revisable.entry:
            entries.append(latest.revisable.entry)
        summaries.append(latest.get_revisable_summary(other))
    entries += _list_snapshots(own_runs, None)
    seeds = merge_seeds([], [seed for seeds in seeds_by_key.values() for seed in seeds])
    own_records = [run.revisable.entry.record for run in own_runs if run.revisable.entry]
    own_record = own_records[-1] if own_records else None
    return History(None, entries, accepted, (), seeds, summaries, own_record=own_record)


@dataclass(eq=False)
class _HistoryItem:
    """What a result contributes to histories. It is cached on the result, with its replays."""

    revisable: RevisableSummary
    seeds: list[Record]

    @cached_property
    def seeds_key(self) -> str:
        """Equal for the results of one reference, whose seeds are then merged once."""
        return str(hash(tuple(seed.label for seed in self.seeds)))

    def get_revisable_summary(self, label: str) -> RevisableSummary:
        """Return the summary under `label`, which for a result without a period is its number."""
        summary = self.revisable.summary
        if summary.label != label:
            summary = replace(summary, day=label, period=label)
            self.revisable = replace(self.revisable, summary=summary)
        return self.revisable


def _get_history_item(result: DailyResultData) -> _HistoryItem:
    attributes = vars(result)  # A result is frozen, so this writes as `cached_property` does.
    if _CACHE_ATTRIBUTE not in attributes:
        revisable = RevisableSummary(result.to_summary(), None, result.settings.ignore)
        if result.record:
            revisable.verdict = build_verdict(result.record, revisable.ignored_names)
            revisable.entry = StoredPeriod.from_record(result.record)
        attributes[_CACHE_ATTRIBUTE] = _HistoryItem(revisable, result.seeds)
    return attributes[_CACHE_ATTRIBUTE]


def _list_snapshots(runs: list[_HistoryItem], latest: Entry | None) -> list[Entry]:
    """List the accepted entries of one period's `runs` whose rows are not those of `latest`."""
    entries = (run.revisable.entry for run in runs)
    snapshots = {
        entry.record.statistics_hash: entry for entry in entries if entry and entry.accepted
    }
    if latest and latest.accepted:
        snapshots.pop(latest.record.statistics_hash, None)
    return list(snapshots.values())


def _trim_entries(entries: list[Entry]) -> list[Entry]:
    """Drop the entries outside the window, once they outnumber those that it can hold."""
    if len(entries) <= 2 * sum(get_retention(entries[-1].record.label)):
        return entries
    indices = select_window_indices([entry.record for entry in entries])
    return [
        entries[index] if index == previous + 1 else replace(entries[index], follows_gap=True)
        for previous, index in zip([-1, *indices], indices, strict=False)
    ]
