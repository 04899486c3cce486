"""Hours that usually have too few rows for a verdict. They are pooled, and fail nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.drift.window import HistoryEntry

_MAX_POOLED_HOURS = 24


def is_usually_quiet(
    period: PeriodStatistics, history: Sequence[HistoryEntry], min_rows: int
) -> bool:
    """Return whether this hour of the day can have fewer than `min_rows` rows without a fault."""
    assert period.start is not None
    is_weekend = period.start.weekday() >= 5
    row_counts_by_day: dict[object, int] = {}
    for entry in history:
        start = entry.statistics.start
        if start and entry.is_period and (start.weekday() >= 5) == is_weekend:
            # A day that has other hours but not this one counts as 0.
            row_counts_by_day.setdefault(start.date(), 0)
            if start.hour == period.start.hour:
                row_counts_by_day[start.date()] = entry.statistics.row_count
    # A peak hour that failed for lack of rows has no entry either, so the first days decide too.
    row_counts_by_day.pop(period.start.date(), None)
    row_counts = list(row_counts_by_day.values())
    if not row_counts:
        return True
    samples = (row_counts, row_counts[: len(row_counts) // 2 + 1])
    return all(
        np.quantile(sample, policy.BUSY_HOUR_QUANTILE) < policy.BUSY_HOUR_MULTIPLIER * min_rows
        for sample in samples
    )


def pool_quiet_hours(
    period: PeriodStatistics, history: Sequence[HistoryEntry], min_rows: int
) -> PeriodStatistics:
    """Pool an hour with the quiet hours directly before it, in the fields that add up exactly."""
    latest = (
        entry.statistics for entry in reversed(history[-_MAX_POOLED_HOURS:]) if entry.is_period
    )
    periods = [period, *takewhile(lambda earlier: earlier.row_count < min_rows, latest)]
    row_counts = np.array([item.row_count for item in periods])
    summaries = np.array([period.layout.align(item.summaries[0], item.layout) for item in periods])
    pooled = np.full_like(period.summaries[:1], np.nan)
    pooled[0, :, field.MINIMUM] = np.fmin.reduce(summaries[..., field.MINIMUM])
    pooled[0, :, field.MAXIMUM] = np.fmax.reduce(summaries[..., field.MAXIMUM])
    for index in (field.NULL_FRACTION, field.INFINITE_FRACTION, field.UNSEEN_FRACTION):
        totals = row_counts @ np.nan_to_num(summaries[..., index])
        pooled[0, :, index] = totals / max(row_counts.sum(), 1)
    return replace(
        period,
        row_counts=row_counts.sum(keepdims=True),
        summaries=pooled,
        profiles=np.full_like(period.profiles[:1], np.nan),
        segments=[],
        covariance=None,
        fingerprint=None,
        duplicate_fraction=None,
        partition_count=len(periods),
    )
