"""Select the earlier periods that a period's loss is compared with, and align their statistics."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress
from typing import NamedTuple

import numpy as np

from swift_airflow.core.drift.deviations import select_recent
from swift_airflow.core.drift.policy import RECENT_PERIODS
from swift_airflow.core.drift.window import FailureFlags
from swift_airflow.core.history import AcceptedChanges, PeriodRecord
from swift_airflow.core.loss.statistics import METRIC_RULES, LossStatistics
from swift_airflow.core.stats.thresholds import MIN_PERIODS

IMMATURE = "immature"  # The only skip reason that leaves a period in the baseline.


@dataclass(frozen=True)
class LossFailureFlags(FailureFlags):
    """What failed in a period. `checks` are metrics, and `ignore` is already applied.

    :param skip_reason: Why the period was not evaluated.
    :param pooled_count: The number of periods, ending with this one, that failed together.
    :param starts_regime: Whether a failure was accepted, which makes this period the new level.
    :param is_gradual: Whether the failure began as a trend, not in one period.
    :param label_fault: The kind of fault, if the labels and not the features cause the failure.
    """

    skip_reason: str | None = None
    pooled_count: int = 1
    starts_regime: bool = False
    is_gradual: bool = False
    label_fault: str | None = None

    def __bool__(self) -> bool:
        return self.status != "ok"

    @property
    def is_valid(self) -> bool:
        """Whether the period is part of later baselines."""
        return not self or self.skip_reason == IMMATURE

    def exclude_accepted(self, accepted: AcceptedChanges) -> LossFailureFlags:
        """Apply an acceptance without the statistics."""
        failures = self.exclude(accepted.features)
        if accepted.everything or (self.columns and not failures.columns):
            return LossFailureFlags(starts_regime=True)
        return failures

    @property
    def status(self) -> str:
        if self.skip_reason:
            return "insufficient_data"
        return "degraded" if self.columns or self.segments or self.checks else "ok"


LossRecord = PeriodRecord[LossStatistics, LossFailureFlags]


class LossEntry(NamedTuple):
    """An earlier period."""

    statistics: LossStatistics
    failures: LossFailureFlags = LossFailureFlags()
    is_monitored: bool = False  # False for a period of a reference.


def merge_entries(
    records: Sequence[LossRecord], periods: Sequence[LossStatistics]
) -> list[LossEntry]:
    """Merge monitored periods with references' periods, so that no refit makes a fault normal.

    A reference's period inherits the failures of the same monitored period, or else of those
    around it. One without a date inherits those that were open when its model went live.

    :return: The entries, oldest first.
    """
    monitored = [LossEntry(record.statistics, record.failures, True) for record in records]
    evaluated = [entry for entry in monitored if not entry.failures.skip_reason]
    starts = [entry.statistics.start or datetime.min for entry in evaluated]
    is_dated = all(entry.statistics.start for entry in monitored)
    keys = {(item.statistics.label, item.statistics.reference_fingerprint) for item in monitored}
    undated = []
    dated = []
    open_failures: dict[str, LossFailureFlags] = {}
    for period in periods:
        fingerprint = period.reference_fingerprint
        if period.start and is_dated:
            index = bisect_right(starts, period.start)
            count = 1 if index and starts[index - 1] == period.start else 2
            neighbours = evaluated[index - 1 : index - 1 + count] if index else []
            if (period.label, fingerprint) not in keys:
                dated.append(LossEntry(period, _inherit_failures(neighbours)))
            continue
        if fingerprint not in open_failures:
            fingerprints = [entry.statistics.reference_fingerprint for entry in evaluated]
            index = [*fingerprints, fingerprint].index(fingerprint)
            open_failures[fingerprint] = _inherit_failures(evaluated[:index][-1:])
        undated.append(LossEntry(period, open_failures[fingerprint]))
    entries = [*monitored, *dated]
    return undated + (sorted(entries, key=_get_start) if dated else entries)


def _get_start(entry: LossEntry) -> datetime:
    return entry.statistics.start or datetime.min


def _inherit_failures(neighbours: Sequence[LossEntry]) -> LossFailureFlags:
    flags = max((entry.failures for entry in neighbours), key=bool, default=LossFailureFlags())
    return replace(flags, starts_regime=False) if flags.starts_regime else flags


class LossWindow:
    """The entries and the `current` period, which is last on the first axis of each array.

    Arrays are (periods + 1, groups, used features + metrics), in the layout of `current`.

    :ivar values: NaN where a period lacks the value, or has one that is not comparable.
    :ivar is_baseline: Whether a value is valid, and of a model that the forecast uses.
    :ivar runs: Equal for consecutive periods of one model, with no acceptance between them.
    :ivar is_carried: (groups, columns): whether an earlier model gives the level, because the
        current one has too few valid periods.
    """

    def __init__(self, entries: Sequence[LossEntry], current: LossStatistics) -> None:
        self.current = current
        entries = [entry for entry in entries if entry.statistics.is_same_task(current)]
        self._select_label_ages(entries)
        self.periods = [*(entry.statistics for entry in self.entries), current]
        self.values, self.sizes = current.align_periods(self.periods)
        fingerprints = np.array([period.reference_fingerprint for period in self.periods])
        self.is_current_model = fingerprints == current.reference_fingerprint
        starts_regime = [entry.failures.starts_regime for entry in self.entries]
        self._regimes = np.cumsum([*starts_regime, False])
        self._select_baseline(fingerprints)
        self.monitored_indices = [
            index
            for index, entry in enumerate(self.entries)
            if entry.is_monitored and not entry.failures.skip_reason
        ]

    @property
    def previous_failures(self) -> LossFailureFlags:
        """The failures of the latest evaluated period."""
        indices = self.monitored_indices
        return self.entries[indices[-1]].failures if indices else LossFailureFlags()

    def list_poolable_indices(self) -> list[int]:
        """List the monitored periods of the current model and regime, and then `current`."""
        last = len(self.entries)
        is_poolable = self.is_current_model & (self._regimes == self._regimes[-1])
        return [index for index in [*self.monitored_indices, last] if is_poolable[index]]

    def list_recent_periods(self) -> list[LossStatistics]:
        """List the latest valid periods, since the last acceptance."""
        is_recent = self.is_valid[:-1, 0].any(axis=1) & (self._regimes[:-1] == self._regimes[-1])
        count = RECENT_PERIODS * self.current.periods_per_day
        return [self.periods[index] for index in np.flatnonzero(is_recent)[-count:]]

    def build_mask(self, failures: LossFailureFlags) -> np.ndarray:
        """Mask the failed values, (groups, columns)."""
        current = self.current
        mask = np.zeros(current.values.shape, bool)
        mask[0] = current.build_mask(failures.columns, failures.checks)
        for group, segment in enumerate(current.segments, 1):
            if segment.name in failures.segments:
                names = failures.segments[segment.name]
                mask[group] = current.build_mask(names, [] if names else METRIC_RULES)
        return mask

    def _select_label_ages(self, entries: Sequence[LossEntry]) -> None:
        """Use each period as it was with labels of the current age, if it has such a version."""
        self.entries = []
        is_like_age = []
        for entry in entries:
            version = entry.statistics.find_version(self.current.label_age)
            self.entries.append(entry._replace(statistics=version) if version else entry)
            is_like_age.append(version is not None)
        valid_count = sum(entry.failures.is_valid for entry in compress(entries, is_like_age))
        self.has_like_ages = valid_count >= MIN_PERIODS or all(is_like_age)
        self._is_like_age = np.array([*is_like_age, True])

    def _find_valid_values(self) -> np.ndarray:
        """A faulty feature changes every attribution, so a failure excludes its whole group."""
        current = self.current
        is_valid = np.ones(self.values.shape, bool)
        monitored = []
        for index, entry in enumerate(self.entries):
            failures = entry.failures
            if entry.is_monitored and not failures.skip_reason:
                monitored.append(index)
            if failures.is_special or failures.skip_reason not in (None, IMMATURE):
                is_valid[index] = False
            elif failures.status == "degraded":
                failed = self.build_mask(failures)
                is_affected = failed.any(axis=1) | bool(failures.columns or failures.checks)
                # An accepted feature needs its new level while another one still fails.
                is_accepted = current.build_mask(failures.regimes, []) & ~failed
                indices = monitored[-failures.pooled_count :] if entry.is_monitored else [index]
                is_valid[indices] &= ~is_affected[:, None] | is_accepted
        if self.has_like_ages:
            is_valid &= self._is_like_age[:, None, None]
        is_valid[-1] = False
        return is_valid

    def _select_baseline(self, fingerprints: np.ndarray) -> None:
        """Use the current model's periods, and earlier models' only while those are few."""
        self.is_valid = self._find_valid_values()
        is_valid = self.is_valid & ~np.isnan(self.values)
        is_own = self.is_current_model[:, None, None]
        regimes = self._regimes[:, None, None]
        in_last_regime = regimes == np.where(is_valid, regimes, 0).max(axis=0)
        own_counts = (is_valid & is_own & in_last_regime).sum(axis=0)
        has_others = (is_valid & ~is_own & in_last_regime).any(axis=0)
        self.is_carried = (own_counts < MIN_PERIODS) & has_others
        labels = np.array([(period.start and period.label) or "" for period in self.periods])
        is_repeated = np.isin(labels, labels[self.is_current_model]) & (labels != "")
        is_other = is_valid & ~is_own & (self.is_carried | ~is_repeated[:, None, None])
        other_counts = RECENT_PERIODS * self.current.periods_per_day - own_counts
        self.is_baseline = (is_valid & is_own) | select_recent(is_other, other_counts)
        _, models = np.unique(fingerprints, return_inverse=True)
        period_runs = self._regimes * len(models) + models
        runs = np.broadcast_to(period_runs[:, None, None], is_valid.shape)
        # The level is that of the latest run of the model that gives it.
        gives_level = self.is_baseline & in_last_regime & (is_own != self.is_carried)
        latest = len(runs) - 1 - gives_level[::-1].argmax(axis=0)
        level_runs = np.take_along_axis(runs, latest[None], axis=0)
        self.runs = np.where(is_own & in_last_regime, level_runs, runs)
        self.runs[-1] = level_runs[0]
