"""Find columns that stopped updating."""

from collections.abc import Sequence

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.invariants import STALE, Violations, build_violation, precedes
from swift_airflow.core.drift.statistics import ColumnLayout, PeriodStatistics
from swift_airflow.core.drift.window import BaselineWindow


def check_entity_updates(window: BaselineWindow, period: PeriodStatistics) -> Violations:
    """Find columns in which the entities kept their values, although some always changed.

    :param window: Consecutive periods.
    """
    periods = [entry.statistics for entry in window.entries]
    if period.entities is None or not precedes(window.entries[-1], period):
        return
    rates, entity_counts = _compute_update_rates(window.layout, periods[-1], period)
    lowest_rates = np.full(len(rates), np.nan)
    observed_counts = np.zeros(len(rates), int)
    # Each column needs its own latest valid periods, however long it has been stale.
    is_pending = rates < policy.MAX_STALE_UPDATE_RATIO
    for index in range(len(periods) - 1, 0, -1):
        is_used = is_pending & window.is_valid[index]
        if is_used.any():
            earlier_rates, _ = _compute_update_rates(window.layout, *periods[index - 1 : index + 1])
            lowest_rates[is_used] = np.fmin(lowest_rates, earlier_rates)[is_used]
            observed_counts += is_used & ~np.isnan(earlier_rates)
            is_pending &= (lowest_rates != 0) & (observed_counts < policy.RECENT_PERIODS)
    is_stale = observed_counts >= policy.MIN_INVARIANT_PERIODS
    is_stale &= lowest_rates * entity_counts * policy.MAX_STALE_UPDATE_RATIO >= 1
    is_stale &= rates < lowest_rates * policy.MAX_STALE_UPDATE_RATIO
    for column in np.flatnonzero(is_stale).tolist():
        yield column, build_violation(STALE, 0, 1)


def _compute_update_rates(
    layout: ColumnLayout, earlier: PeriodStatistics, later: PeriodStatistics
) -> tuple[np.ndarray, int]:
    """Return each column's fraction of changed entities, or NaN; and the shared entity count."""
    rates = np.full(len(later.names), np.nan)
    if earlier.entities is None or later.entities is None:
        return layout.align(rates, later.layout), 0
    feature_count = later.entities.value_hashes.shape[1]
    columns = later.layout.find_columns(earlier.layout)[:feature_count]
    changes = later.entities.find_changes(earlier.entities, columns)
    # Each model has its own codes for the categories.
    is_comparable = (columns >= 0) & ~later.is_categorical[:feature_count]
    if len(changes) * policy.MAX_STALE_UPDATE_RATIO >= 1:
        rates[:feature_count] = np.where(is_comparable, changes.mean(axis=0), np.nan)
    return layout.align(rates, later.layout), len(changes)


def check_repeated_values(window: BaselineWindow, period: PeriodStatistics) -> Violations:
    """Find columns that have the values of an earlier period, although they always changed."""
    is_baseline = window.is_valid
    fields = [field.NULL_FRACTION, field.MINIMUM, field.MAXIMUM, field.MEAN, field.STD]
    values = np.append(window.summaries, period.summaries[:1], axis=0)[..., fields]
    is_equal = (values[:-1] == values[-1]).all(axis=-1)
    is_equal &= np.array([precedes(entry, period) for entry in window.entries])[:, None]
    is_candidate = is_equal.any(axis=0) & (values[-1, :, 1] < values[-1, :, 2])
    is_candidate &= is_baseline.sum(axis=0) >= policy.MIN_INVARIANT_PERIODS
    for column in np.flatnonzero(is_candidate[: -window.output_count]).tolist():
        means = values[:-1][is_baseline[:, column], column, 3]
        is_continuous = period.summaries[0, column, field.MODE_FRACTION] < 0.5
        if is_continuous and len(np.unique(means)) == len(means):
            yield column, build_violation(STALE, 0, 1)


def check_constant_runs(
    window: BaselineWindow, summary: np.ndarray, columns: Sequence[int]
) -> Violations:
    """Find per-period constants that have kept one value for far longer than they ever did.

    :param window: Consecutive periods.
    """
    for column in columns:
        is_known = ~np.isnan(window.summaries[:, column, field.MINIMUM])
        is_known &= [entry.is_period for entry in window.entries]
        values = window.summaries[is_known, column, field.MINIMUM]
        changes = np.flatnonzero(np.diff(np.append(values, summary[column, field.MINIMUM]))) + 1
        valid_values = values[window.is_valid[is_known, column]]
        is_usual_value = 2 * np.sum(valid_values == summary[column, field.MINIMUM]) > len(
            valid_values
        )
        if len(changes) < policy.MIN_INVARIANT_PERIODS or is_usual_value:
            continue
        # An earlier run that failed must not excuse the same length again.
        is_valid_run = window.is_valid[is_known, column][changes - 1]
        longest_run = np.diff(changes, prepend=0)[is_valid_run].max(initial=1)
        if len(values) + 1 - changes[-1] > 2 * longest_run + 1:
            yield column, build_violation(STALE, 0, 1)
