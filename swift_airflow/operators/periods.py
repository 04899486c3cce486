"""Compute the period that a DAG run processes. See docs/reference/days.md."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo

from airflow.sdk import DAG, Context
from airflow.sdk.types import DagRunProtocol

from swift_airflow.config import parse_containing_period
from swift_airflow.core.periods import UNIT_NAMES, Frequency, Period
from swift_airflow.exceptions import InputError
from swift_airflow.operators.days import (
    TRIGGERED_RUN_TYPES,
    Schedule,
    partition_day,
    pass_template_dag,
    resolve_schedule,
)
from swift_airflow.operators.exceptions import BadInput
from swift_airflow.parsing.path_templates import format_period


@pass_template_dag
def partition_period(
    dag_run: DagRunProtocol,
    params: Mapping[str, object] | None = None,
    frequency: Frequency = "daily",
    *,
    time_format: str | None = None,
    timezone: str | tzinfo | None = None,
    merge_repeated_hour: bool = False,
    dag: DAG | None = None,
) -> str:
    """Return the label of the period that a DAG run processes. Works as a macro and in Python.

    :param dag_run: A scheduled, manual, asset-triggered or backfill run.
    :param params: The run's params. A `period` or `day` param overrides the run's period.
    :param frequency: "hourly", "daily", "weekly" (from Monday) or "monthly".
    :param time_format: A `strftime` format for the period's start, to return instead of its label.
    :param timezone: The time zone of the data's periods. Defaults to the DAG's.
    :param merge_repeated_hour: Whether an hour that a clock change repeats gives its first
        occurrence both times, because the two share a partition.
    :param dag: The run's DAG. Defaults to that of the template or of the running task.
    """
    if frequency not in UNIT_NAMES:
        message = f"frequency must be one of {list(UNIT_NAMES)}; got {frequency!r:.40}."
        raise BadInput(message, code="invalid_setting")
    schedule = resolve_schedule(dag_run, dag, timezone)
    zone = schedule.timezone
    try:
        if requested := get_requested_periods(params):
            period, *others = (parse_containing_period(item, frequency, zone) for item in requested)
            if others and others != [period]:
                message = f"The params period and day must agree; got {requested}."
                raise InputError(message, code="conflicting_days")
        elif frequency == "daily":
            day = partition_day(dag_run, timezone=timezone, dag=dag)
            period = parse_containing_period(day, frequency, zone)
        else:
            period = _compute_run_period(dag_run, schedule, frequency)
    except InputError as error:
        raise BadInput(str(error), code=error.code) from None
    if merge_repeated_hour and period.start.fold:
        period = period.shift(-1)
    return format_period(period, time_format)


def get_requested_periods(params: Mapping[str, object] | None) -> list[object]:
    """Return the values of those of the params `period` and `day` that are set."""
    return [value for name in ("period", "day") if params and (value := params.get(name))]


def get_fallback_period(context: Context) -> str | None:
    """Return the period for a task whose paths contain no date, or None if its run has none."""
    params = context.get("params") or {}
    if params.get("period"):
        return str(params["period"])
    # The task can run outside a DAG run, or with a partition key that is not a date.
    with suppress(KeyError, AttributeError, BadInput):
        return partition_day(context["dag_run"], params, dag=context.get("dag"))
    return None


def _compute_run_period(run: DagRunProtocol, schedule: Schedule, frequency: Frequency) -> Period:
    def floor_time(instant: datetime) -> Period:
        aware_instant = instant.replace(tzinfo=instant.tzinfo or UTC)
        return Period.containing(aware_instant, frequency, schedule.timezone)

    due_time = run.run_after
    if not run.partition_key:
        period = floor_time(run.logical_date or due_time)
        return min(period, floor_time(due_time).shift(-1))
    if run.partition_date and schedule.is_cron_partitioned:
        period = floor_time(run.partition_date)
    else:
        try:
            period = parse_containing_period(run.partition_key, frequency, schedule.timezone)
        except InputError:
            if not run.partition_date:
                raise
            period = floor_time(run.partition_date)
    if run.run_type in TRIGGERED_RUN_TYPES:
        return period  # The user or the producer has declared this partition complete.
    if run.partition_date and run.run_type == "backfill":
        due_time = schedule.compute_due_time(run.partition_date)
    return min(period, floor_time(due_time).shift(-1))
