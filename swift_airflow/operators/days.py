"""Compute a DAG run's partition day from its timetable. See docs/reference/days.md."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import wraps
from typing import Any, Self

import jinja2
import pendulum
from airflow.sdk import DAG, get_current_context
from airflow.sdk.types import DagRunProtocol

from swift_airflow.operators.exceptions import BadInput

_ONE_DAY = timedelta(days=1)
_DST_OFFSET = timedelta(hours=1)
TRIGGERED_RUN_TYPES = ("manual", "asset_triggered", "operator_triggered", "asset_materialization")


@dataclass(frozen=True)
class Schedule:
    """The attributes of a timetable that determine a run's day.

    :param timezone: The timetable's time zone if it has one, else the DAG's.
    :param is_fixed_interval: Whether runs are a fixed duration apart, regardless of DST.
    :param is_cron_partitioned: Whether the timetable generates partition keys from `cron`.
    :param run_offset: The number of cron ticks from a run's due time to its partition's time.
    """

    timezone: tzinfo
    is_fixed_interval: bool = False
    is_cron_partitioned: bool = False
    cron: str | None = None
    run_offset: int = 0

    @classmethod
    def from_dag(cls, dag: DAG) -> Self:
        # AssetOrTimeSchedule wraps one timetable. MultipleCronTriggerTimetable wraps several,
        # which have the same time zone.
        timetable = _get_timetable_attribute(dag.timetable, "timetable") or dag.timetable
        timetable = (_get_timetable_attribute(timetable, "timetables") or [timetable])[0]
        return cls(
            _parse_timezone(_get_timetable_attribute(timetable, "timezone") or dag.timezone),
            is_fixed_interval=_get_timetable_attribute(timetable, "delta") is not None,
            is_cron_partitioned=_get_timetable_attribute(timetable, "key_format") is not None,
            cron=_get_timetable_attribute(timetable, "expression"),
            run_offset=_get_timetable_attribute(timetable, "run_offset") or 0,
        )

    def compute_due_time(self, partition_time: datetime) -> datetime:
        """Compute the time at which the scheduler runs the partition of `partition_time`."""
        if not self.run_offset:
            return partition_time
        from croniter import croniter

        ticks = croniter(self.cron, partition_time.astimezone(self.timezone).replace(tzinfo=None))
        advance = ticks.get_next if self.run_offset < 0 else ticks.get_prev
        for _ in range(abs(self.run_offset)):
            due_time: datetime = advance(datetime)
        return due_time.replace(tzinfo=self.timezone)


def pass_template_dag[**Params](macro: Callable[Params, str]) -> Callable[Params, str]:
    """Default the `dag` argument of `macro` to the template's DAG when Jinja calls it."""

    @jinja2.pass_context
    @wraps(macro)
    def call_macro(*args: Any, **kwargs: Any) -> str:
        if args and isinstance(args[0], jinja2.runtime.Context):
            kwargs.setdefault("dag", args[0].get("dag"))
            args = args[1:]
        return macro(*args, **kwargs)

    return call_macro


@pass_template_dag
def partition_day(
    dag_run: DagRunProtocol,
    params: Mapping[str, object] | None = None,
    lag_days: int = 0,
    *,
    days_before: int = 0,
    timezone: str | tzinfo | None = None,
    dag: DAG | None = None,
) -> str:
    """Return the day that a DAG run processes, as YYYY-MM-DD. Works as a macro and in Python.

    :param dag_run: A scheduled, manual, asset-triggered or backfill run.
    :param params: The run's params. A `day` param overrides the run's day.
    :param lag_days: Days to subtract from the run's day, but not from the `day` param.
    :param days_before: Days to subtract from either.
    :param timezone: The time zone of the data's days. Defaults to the DAG's.
    :param dag: The run's DAG. Defaults to that of the template or of the running task.
    """
    if params and params.get("day"):
        day = parse_day(params["day"])
    else:
        schedule = resolve_schedule(dag_run, dag, timezone)
        day = _compute_run_day(dag_run, schedule) - timedelta(days=lag_days)
    return (day - timedelta(days=days_before)).isoformat()


def parse_day(value: object) -> date:
    """Parse an ISO 8601 date, or raise `BadInput`."""
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        message = f"day must be a date in the format YYYY-MM-DD; got {value!r:.40}."
        raise BadInput(message, code="invalid_day") from None


def _parse_timezone(value: str | tzinfo) -> tzinfo:
    try:
        return pendulum.timezone(value) if isinstance(value, str) else value
    except ValueError:
        message = f"timezone must be an IANA name, such as 'Europe/London'; got {value!r:.40}."
        raise BadInput(message, code="invalid_timezone") from None


def _get_timetable_attribute(timetable: object, name: str) -> Any:
    # A DAG file can use the SDK's timetables, whose attributes are public, or the scheduler's,
    # which have the same attributes with a leading underscore and no accessors.
    return getattr(timetable, name, None) or getattr(timetable, f"_{name}", None)


def _get_current_dag() -> DAG | None:
    with suppress(RuntimeError):  # No task is running.
        return get_current_context().get("dag")
    return None


def resolve_schedule(
    run: DagRunProtocol, dag: DAG | None, data_timezone: str | tzinfo | None
) -> Schedule:
    """Return the schedule of `dag`, or of the running task's DAG, in the data's time zone."""
    dag = dag or _get_current_dag()
    schedule = Schedule.from_dag(dag) if dag else Schedule(_infer_timezone(run))
    if data_timezone is None:
        return schedule
    return replace(schedule, timezone=_parse_timezone(data_timezone))


def _compute_run_day(run: DagRunProtocol, schedule: Schedule) -> date:
    if run.partition_key:
        return _compute_partition_key_day(run, schedule)
    zone = schedule.timezone
    if schedule.is_fixed_interval and run.run_type not in TRIGGERED_RUN_TYPES:
        # Runs that are 24 hours apart can cross local midnight at a DST transition.
        zone = _get_standard_timezone(zone, run.run_after.year)
    last_complete_day = _to_local_date(run.run_after, zone) - _ONE_DAY
    if run.logical_date:
        return min(last_complete_day, _to_local_date(run.logical_date, zone))
    return last_complete_day


def _compute_partition_key_day(run: DagRunProtocol, schedule: Schedule) -> date:
    partition_time = getattr(run, "partition_date", None)
    if partition_time and schedule.is_cron_partitioned:
        key_day = _to_local_date(partition_time, schedule.timezone)
    else:
        # An asset's key is in its producer's time zone, which can differ from this DAG's.
        try:
            key_day = parse_day(str(run.partition_key)[:10])
        except BadInput:
            if not partition_time:
                raise
            key_day = _to_local_date(partition_time, schedule.timezone)
    if run.run_type in TRIGGERED_RUN_TYPES:
        return key_day  # The user or the producer has declared this partition complete.

    due_time = run.run_after
    if partition_time and run.run_type == "backfill":
        # A backfill's `run_after` ignores `run_offset`.
        due_time = schedule.compute_due_time(partition_time)
    return min(key_day, _to_local_date(due_time, schedule.timezone) - _ONE_DAY)


def _infer_timezone(run: DagRunProtocol) -> tzinfo:
    """Infer the offset at which a scheduled one-day data interval ends at midnight, else UTC."""
    if run.run_type in TRIGGERED_RUN_TYPES:
        return UTC
    start, end = run.data_interval_start, run.data_interval_end
    if not start or not end or abs(end - start - _ONE_DAY) > _DST_OFFSET:
        return UTC
    end = end.astimezone(UTC)
    offset = -timedelta(hours=end.hour, minutes=end.minute) % _ONE_DAY
    if offset > _ONE_DAY / 2:
        return UTC  # At a negative UTC offset, local midnight has the same date in UTC.
    return timezone(offset + _DST_OFFSET)  # The interval can start during DST.


def _get_standard_timezone(zone: tzinfo, year: int) -> tzinfo:
    """Return the fixed UTC offset that `zone` has outside DST, in either hemisphere."""
    offsets = [datetime(year, month, 1, tzinfo=zone).utcoffset() or timedelta() for month in (1, 7)]
    return timezone(min(offsets))


def _to_local_date(timestamp: datetime, zone: tzinfo) -> date:
    local_time = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(zone)
    return date(local_time.year, local_time.month, local_time.day)  # Never a pendulum.Date.
