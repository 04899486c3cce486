"""Select the earlier periods that a period, or one of its segments, is compared with."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Self

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.statistics import ColumnLayout, PeriodStatistics
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.thresholds import MIN_PERIODS

ROW_COUNT = "row_count"
POOLED_LABEL = ""  # Of the entry that holds all the rows of a reference without periods.

_SEGMENT_PRESENCE_PERIODS = 7  # A segment is missing only if it was large in each of so many.


@dataclass(frozen=True)
class FailureFlags:
    """What failed in a period, and so is not part of any later baseline. `ignore` is not applied.

    :param columns: The features that failed over all rows, and "prediction" if the outputs did.
    :param segments: The features that failed in each segment, by segment name.
    :param checks: The kinds of the failed partition checks.
    :param regimes: For each feature or check that matched an accepted change, that change's label.
    :param is_short: Whether the row count was too low.
    :param is_special: Whether the period is in `special_periods`.
    """

    columns: list[str] = field(default_factory=list)
    segments: dict[str, list[str]] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)
    regimes: dict[str, str] = field(default_factory=dict)
    is_short: bool = False
    is_special: bool = False

    def __bool__(self) -> bool:
        return bool(self.columns or self.segments or self.checks)

    @property
    def status(self) -> str:
        if set(self.columns) - {PREDICTION} or self.segments:
            return "drift"
        if self.is_short and ROW_COUNT in self.checks:
            return "insufficient_data"
        return "drift" if self else "ok"

    def exclude(self, names: Collection[str]) -> Self:
        """Return these flags without the named features and checks."""

        def select(items: list[str]) -> list[str]:
            return [item for item in items if item not in names]

        segments = {name: select(features) for name, features in self.segments.items()}
        return replace(
            self,
            columns=select(self.columns),
            segments={name: features for name, features in segments.items() if features},
            checks=select(self.checks),
        )


@dataclass(frozen=True, eq=False)
class HistoryEntry:
    """An earlier period.

    :param superseded_by: The columns that a better entry provides, so that this one does not.
    """

    label: str | None
    statistics: PeriodStatistics
    failures: FailureFlags
    is_reference: bool = False
    superseded_by: ColumnLayout | None = None

    @property
    def is_period(self) -> bool:
        """Whether the entry stands for the whole of a period that no other entry does."""
        return self.label != POOLED_LABEL and self.superseded_by is None


@dataclass(frozen=True, eq=False)
class BaselineWindow:
    """One group of rows, such as all rows or a segment, in the earlier periods that have it."""

    layout: ColumnLayout
    output_count: int
    entries: list[HistoryEntry]  # Oldest first.
    groups: list[int]  # The group's index in each entry.

    @cached_property
    def summaries(self) -> np.ndarray:
        """(periods, columns, fields)"""
        return np.array(
            [
                self.layout.align(entry.statistics.summaries[group], entry.statistics.layout)
                for entry, group in zip(self.entries, self.groups, strict=True)
            ]
        )

    @cached_property
    def profiles(self) -> np.ndarray:
        """(periods, columns, profile)"""
        return np.array(
            [
                self.layout.align(entry.statistics.profiles[group], entry.statistics.layout)
                for entry, group in zip(self.entries, self.groups, strict=True)
            ]
        )

    @cached_property
    def row_counts(self) -> np.ndarray:
        pairs = zip(self.entries, self.groups, strict=True)
        return np.array([entry.statistics.row_counts[group] for entry, group in pairs])

    @cached_property
    def is_period(self) -> np.ndarray:
        """(periods,): False for the pooled rows of a reference."""
        return np.array([entry.label != POOLED_LABEL for entry in self.entries])

    @cached_property
    def is_valid(self) -> np.ndarray:
        """(periods, columns): whether the entry has the column, and it did not fail."""
        layout = self.layout
        is_valid = np.ones((len(self.entries), len(layout.names)), bool)
        for mask, entry, group in zip(is_valid, self.entries, self.groups, strict=True):
            flags = entry.failures
            if entry.statistics.layout is not layout:
                mask &= layout.find_columns(entry.statistics.layout) >= 0
            if entry.superseded_by:
                mask &= layout.find_columns(entry.superseded_by) < 0
            if flags.columns:  # A failed feature moves the outputs too.
                mask &= ~layout.build_mask(flags.columns)
                mask[-self.output_count :] = False
            for name, features in flags.segments.items():
                if not group or name == entry.statistics.segments[group - 1].name:
                    mask &= ~layout.build_mask(features)
        has_periods = (is_valid & self.is_period[:, None]).sum(axis=0) >= MIN_PERIODS
        return is_valid & (self.is_period[:, None] | ~has_periods)

    @cached_property
    def regimes(self) -> np.ndarray:
        """(periods, columns): the label of the accepted change that applies, or ""."""
        regimes = np.full(self.is_valid.shape, "", object)
        for row, entry in zip(regimes, self.entries, strict=True):
            for name, label in sorted(entry.failures.regimes.items()):
                if name in self.layout.positions:
                    row[self.layout.positions[name]] = label
                    row[-self.output_count :] += f"{name}={label};"
        return regimes

    def number_runs(self, period: PeriodStatistics) -> np.ndarray:
        """Number the runs of periods without a gap, (periods + 1,), with `period` last."""
        starts = [entry.statistics.start for entry in self.entries] + [period.start]
        days = np.array([start.toordinal() if start else np.nan for start in starts])
        spacings = np.abs(np.diff(days))
        is_known = ~np.isnan(spacings)
        usual_spacing = max(np.median(spacings[is_known][:-1]), 1) if is_known.sum() > 1 else 1
        # Without dates, any time can have passed since the reference.
        ends_reference = np.diff([entry.is_reference for entry in self.entries] + [False])
        is_gap = np.where(is_known, spacings > policy.MAX_GAP * usual_spacing, ends_reference)
        return np.cumsum(np.append(0, is_gap))

    def select_regime(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Select each column's most recent regime (rank 0), or the one before that, and so on.

        :return: Its label, (columns,), and its valid periods, (periods, columns).
        """
        remaining = self.is_valid
        columns = np.arange(remaining.shape[1])
        if not any(entry.failures.regimes for entry in self.entries):
            return np.full(len(columns), "", object), remaining & (rank == 0)
        for index in range(rank + 1):
            labels = self.regimes[len(remaining) - 1 - remaining[::-1].argmax(axis=0), columns]
            if (
                index == 0
            ):  # Another feature's failure can leave the outputs' regime without periods.
                labels[-self.output_count :] = self.regimes[-1, -self.output_count :]
            selected = remaining & (self.regimes == labels)
            remaining = remaining & ~selected
        return labels, selected


def merge_reference_periods(
    history: Sequence[HistoryEntry], seeds: Sequence[HistoryEntry], periods: Sequence[HistoryEntry]
) -> tuple[list[HistoryEntry], list[HistoryEntry]]:
    """Merge the reference's periods with the monitor's own, so that no refit makes a fault normal.

    :param history: The monitored periods, oldest first.
    :param seeds: The periods that earlier references contributed.
    :param periods: Those of the present reference.
    :return: All entries, oldest first; and the reference periods to keep as seeds.
    """
    known = {entry.label: entry for entry in [*seeds, *history]}
    monitored_labels = {entry.label for entry in history}
    admitted = [seed for seed in seeds if seed.label not in monitored_labels]
    supplements = []
    for entry in periods:
        # A period without a date cannot be told from those that failed since the first reference.
        is_ambiguous = entry.statistics.start is None and seeds
        other = known.get(entry.label) or (seeds[-1] if is_ambiguous else None)
        if other is None:
            admitted.append(entry)
        elif other.statistics.layout is not entry.statistics.layout:
            layout = other.statistics.layout
            supplements.append(replace(entry, failures=other.failures, superseded_by=layout))
        elif not other.statistics.is_sampled:
            supplements.append(replace(entry, failures=other.failures))
    starts = [entry.statistics.start for entry in history if entry.statistics.start]
    if len(starts) < len(history) or not all(entry.statistics.start for entry in admitted):
        return [*supplements, *admitted, *history], admitted
    entries = [*supplements, *(_inherit_flags(entry, history, starts) for entry in admitted)]
    undated = [entry for entry in entries if not entry.statistics.start]
    dated = [entry for entry in [*entries, *history] if entry.statistics.start]
    return undated + sorted(
        dated, key=lambda entry: entry.statistics.start or datetime.min
    ), admitted


def order_by_relevance(entries: list[HistoryEntry], period: PeriodStatistics) -> list[HistoryEntry]:
    """Move the reference's periods after `period` to the front, so that the nearest come last."""
    start = period.start or datetime.max
    later = [entry for entry in entries if (entry.statistics.start or start) > start]
    earlier = [entry for entry in entries if (entry.statistics.start or start) <= start]
    return [*reversed(later), *earlier]


def _inherit_flags(
    entry: HistoryEntry, history: Sequence[HistoryEntry], starts: list[datetime]
) -> HistoryEntry:
    """Assume that a fault or an accepted change continued through a period that was not scored."""
    index = bisect_left(starts, entry.statistics.start or datetime.min)
    if index == 0:
        return entry
    neighbours = [neighbour.failures for neighbour in history[index - 1 : index + 1]]
    columns = {name for flags in [entry.failures, *neighbours] for name in flags.columns}
    flags = replace(entry.failures, columns=sorted(columns), regimes=neighbours[0].regimes)
    return replace(entry, failures=flags)


def select_like_periods(
    entries: Sequence[HistoryEntry], period: PeriodStatistics
) -> list[HistoryEntry]:
    """For an hour, select the nearest hours of the day that suffice in each regime."""
    if period.frequency != "hourly" or period.start is None:
        return list(entries)
    hours = [entry.statistics.start or period.start for entry in entries]
    distances = np.abs(
        (np.array([start.hour for start in hours]) - period.start.hour + 12) % 24 - 12
    )
    keys = [(entry.superseded_by, *entry.failures.regimes.items()) for entry in entries]
    is_clean = np.array([not entry.failures.columns for entry in entries])
    is_selected = np.zeros(len(entries), bool)
    for key in set(keys):
        is_member = np.array([other == key for other in keys])
        nearest = np.sort(distances[is_member & is_clean])[: policy.MIN_LIKE_HOURS]
        is_selected |= is_member & (distances <= nearest.max(initial=0))
    return [entry for entry, selected in zip(entries, is_selected, strict=True) if selected]


def build_segment_window(
    overall: BaselineWindow, period: PeriodStatistics, segment: Segment
) -> BaselineWindow:
    """Select a segment's own periods or, while they are few, those of all its column's values.

    So a new version of an app is compared with the other versions.
    """
    entries = [entry for entry in overall.entries if segment in entry.statistics.groups]
    groups = [entry.statistics.groups[segment] for entry in entries]
    is_sufficient = len(entries) >= min(MIN_PERIODS, len(overall.entries))
    if is_sufficient and not (segment.is_pool and _is_pool_unusual(overall, period, segment)):
        return replace(overall, entries=entries, groups=groups)
    peers = [
        (entry, group)
        for entry in overall.entries
        for group, other in enumerate(entry.statistics.segments, 1)
        if other.column == segment.column
    ]
    # A random order keeps the level from following whichever segment comes last.
    order = np.random.default_rng(0).permutation(len(peers))[: policy.WINDOW_PERIODS]
    peers = [peers[index] for index in order]
    return replace(overall, entries=[peer[0] for peer in peers], groups=[peer[1] for peer in peers])


def _is_pool_unusual(window: BaselineWindow, period: PeriodStatistics, pool: Segment) -> bool:
    """Return whether a pool mostly has values that are usually large, as in a slow period."""
    pooled = {segment for segment in period.pooled_segments if segment.column == pool.column}
    large = {segment for entry in window.entries for segment in entry.statistics.segments}
    return len(pooled & large) >= len(pooled - large)


def compute_segment_multiplier(segment_count: int) -> float:
    """Compute the threshold multiplier at which all segments together alert as rarely as one.

    The maximum of n deviations grows as sqrt(log n).
    """
    return float(np.sqrt(1 + 0.75 * np.log1p(segment_count)))


def find_new_segments(period: PeriodStatistics, entries: Sequence[HistoryEntry]) -> list[Segment]:
    """Find the segments that no earlier period has."""
    unseen = [item for item in [*period.segments, *period.pooled_segments] if not item.is_pool]
    for entry in reversed(entries):
        if not unseen:
            break
        present = {*entry.statistics.segments, *entry.statistics.pooled_segments}
        unseen = [segment for segment in unseen if segment not in present]
    return unseen


def find_missing_segments(
    period: PeriodStatistics, entries: Sequence[HistoryEntry]
) -> list[Segment]:
    """Find the segments that have no rows, although they were large in every recent period."""
    present = {*period.segments, *period.pooled_segments}
    recent = entries[-_SEGMENT_PRESENCE_PERIODS:]
    return [
        segment
        for segment in (recent[-1].statistics.segments if recent else [])
        if not segment.is_pool and segment not in present
        if all(segment in entry.statistics.groups for entry in recent)
    ]
