"""Fold a timestamp column: find the part of the time, such as the hour, behind each tree input."""

from dataclasses import replace
from datetime import date
from typing import get_args

import numpy as np

from swift_airflow.core.trees.buckets import TimePartName
from swift_airflow.models.pipelines.numeric import BisectionState, finish_bisections
from swift_airflow.models.pipelines.probing import FoldedColumn, Prober
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.timestamps import TimestampColumn
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.time_parts import compute_time_part, parse_formatted_times
from swift_airflow.parsing.timestamps import to_wall_clock_seconds

_SECONDS_PER_DAY = 86_400
_MARGIN_DAYS = 15 * 365  # Before and after the reference, for leap years and later periods.
# Arrow applies no daylight saving time after 2037, so later probes would contradict the steps.
_DAY_RANGE = [(date(year, 1, 1) - date(1970, 1, 1)).days for year in (1900, 2038)]
_MINUTES_PER_DAY = 1440
_MAX_REVERSALS = 1  # As in the indicator of a range. With more, the input recurs.


def fold_timestamp_column(
    prober: Prober, column: TimestampColumn, timezone: str | None
) -> list[FoldedColumn]:
    """Return a feature for each part of the time that the trees use.

    :param timezone: The `timezone` setting, to which the steps may convert.
    :raises UnsupportedModelError: If a tree input is a function of no single part.
    """
    seconds = _list_probe_times(column)
    values = column.build_values(seconds)
    result = prober.probe_column(column.name, values)
    null_result = prober.probe_column(column.name, column.build_values(np.array([np.nan])))
    input_indices = prober.find_changed_inputs(result, null_result)
    if not len(input_indices) or not result.is_accepted.any():
        return []
    buckets = prober.compute_bucket_indices(result, input_indices)[result.is_accepted]
    null_buckets = prober.compute_bucket_indices(null_result, input_indices)[0]
    accepted = parse_formatted_times(to_arrow(values[result.is_accepted]), column.text_format)

    folded: list[FoldedColumn] = []
    remaining = np.arange(len(input_indices))
    for zone in column.list_timezones(timezone):
        clock = to_wall_clock_seconds(accepted, zone)
        for part in get_args(TimePartName)[:-1]:
            bucket_set = column.build_bucket_set(part, zone)
            if any(other.bucket_set.name == bucket_set.name for other in folded):
                continue
            part_values = compute_time_part(part, clock)
            is_explained = _is_function_of(part_values, buckets[:, remaining])
            if len(inputs := remaining[is_explained]):
                edges, bucket_map = _tabulate_buckets(part_values, buckets[:, inputs])
                bucket_map = np.vstack([bucket_map, null_buckets[inputs]])
                bucket_set = replace(bucket_set, edges=edges)
                folded.append(FoldedColumn(bucket_set, input_indices[inputs], bucket_map))
            remaining = remaining[~is_explained]
    if not len(remaining):
        return folded

    if any(_count_reversals(buckets[:, index]) > _MAX_REVERSALS for index in remaining):
        raise UnsupportedModelError(
            f"Its steps compute a value from {column.name!r} that depends on several parts of the "
            "time, such as a holiday. If they convert it to a time zone, pass that as timezone."
        )
    state = BisectionState.from_grid(
        column.name,
        column.build_values,
        input_indices[remaining],
        seconds[result.is_accepted],
        np.vstack([buckets[:, remaining], null_buckets[remaining]]),
    )
    finish_bisections(prober, [state])
    elapsed = state.to_folded_column(None)
    epoch_set = replace(column.build_bucket_set("epoch", None), edges=elapsed.bucket_set.edges)
    return [*folded, replace(elapsed, bucket_set=epoch_set)]


def _list_probe_times(column: TimestampColumn) -> np.ndarray:
    """List one time in each day of a range around the reference, in seconds."""
    bounds = np.array([np.nanmin(column.seconds), np.nanmax(column.seconds)]) // _SECONDS_PER_DAY
    bounds = bounds.clip(*_DAY_RANGE) + np.array([-_MARGIN_DAYS, _MARGIN_DAYS])
    days = np.arange(*bounds.clip(*_DAY_RANGE))
    rng = np.random.default_rng(0)
    minutes = rng.permutation(len(days)) % _MINUTES_PER_DAY  # Each one occurs several times.
    return days * _SECONDS_PER_DAY + 60 * minutes + rng.integers(60, size=len(days))


def _count_reversals(buckets: np.ndarray) -> int:
    directions = np.sign(np.diff(buckets))
    return int(np.count_nonzero(np.diff(directions[directions != 0])))


def _is_function_of(values: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return whether equal `values` always have equal `buckets`, (rows, inputs), by input."""
    _, first_indices, groups = np.unique(values, return_index=True, return_inverse=True)
    return (buckets == buckets[first_indices][groups]).all(axis=0)


def _tabulate_buckets(values: np.ndarray, buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values at which a bucket changes, and each interval's buckets."""
    distinct, first_indices = np.unique(values, return_index=True)
    table = buckets[first_indices]
    is_start = np.append(True, np.diff(table, axis=0).any(axis=1))
    return distinct[is_start][1:], table[is_start]
