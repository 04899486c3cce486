"""Resolve a batch's period at its reference's frequency and in its time zone."""

from collections.abc import Sequence
from dataclasses import replace

from swift_airflow.core.periods import MEAN_DURATIONS, Frequency
from swift_airflow.core.reference import Reference
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import (
    find_partition_period,
    infer_frequency,
    is_shorter,
    normalize_label,
    parse_period,
    validate_frequency,
)
from swift_airflow.results.base import DailyResultData, Origin
from swift_airflow.results.history import History
from swift_airflow.workflows.output import OutputConfig


def get_frequency(reference: Reference) -> Frequency | None:
    """Return the reference's frequency. Formats 1 and 2 store none, so their labels give it."""
    return reference.frequency or infer_frequency(reference.drift.periods)


def resolve_argument_label(reference: Reference, period: object, day: object = None) -> str | None:
    """Return the label of the `period` or `day` argument, which must have the right frequency."""
    if period is not None and day is not None:
        raise InputError(
            f"Pass period or day, not both; got {period!r:.60} and {day!r:.60}.",
            code="invalid_argument",
        )
    value = day if period is None else period
    frequency = get_frequency(reference)
    parsed = parse_period(value, frequency, reference.timezone)
    validate_frequency(parsed, frequency, f"The period {value!s:.60}")
    return normalize_label(value, frequency, reference.timezone)


def resolve_batch_label(
    reference: Reference, output: OutputConfig, data_paths: Sequence[str]
) -> str | None:
    """Return the label of a batch of files, which must have the reference's frequency.

    Shorter partitions may be pooled. An explicit period overrides a longer one in a path, whose
    directory can hold the files of several periods.
    """
    frequency = get_frequency(reference)
    periods = {
        find_partition_period(path, frequency, reference.timezone): path for path in data_paths
    }
    for period, path in periods.items():
        if period and frequency:
            is_exempt = (
                len(periods) > 1 if is_shorter(period.frequency, frequency) else output.period
            )
            if not is_exempt:
                validate_frequency(period, frequency, path)
    resolve_argument_label(reference, output.period)
    label = output.resolve_period(data_paths, frequency, reference.timezone)
    return resolve_argument_label(reference, label)


def count_pooled_periods(reference: Reference, data_paths: Sequence[str]) -> int:
    """Count the reference periods whose rows the partitions hold: 1 for the 24 hours of a day."""
    frequency = get_frequency(reference)
    if frequency and len(data_paths) > 1:
        periods = {find_partition_period(path, None, reference.timezone) for path in data_paths}
        times = [period for period in periods if period]
        stated_frequencies = {period.frequency for period in times} - {"daily"}
        own = next(iter(stated_frequencies), infer_frequency([period.label for period in times]))
        if own and is_shorter(own, frequency):
            return max(round(len(times) * MEAN_DURATIONS[own] / MEAN_DURATIONS[frequency]), 1)
    return max(len(data_paths), 1)


def build_origin(reference: Reference, label: str | None) -> Origin:
    """Build the origin of the period `label`, at the reference's frequency."""
    return Origin(period=label, frequency=get_frequency(reference), timezone=reference.timezone)


def build_period_flag(origin: Origin) -> tuple[str, str | None]:
    """Return the command-line flag that selects a period, and its value."""
    return "day" if origin.period == origin.day else "period", origin.period


def finalize_result[Result: DailyResultData](
    result: Result, origin: Origin, history: History
) -> Result:
    """Set the result's period, and what the evaluation's replay of `history` can have changed."""
    return replace(
        result,
        period=origin.period,
        frequency=origin.frequency,
        timezone=origin.timezone,
        history=history.recent_summaries,
        accepted=result.record.accepted if result.record else result.accepted,
    )
