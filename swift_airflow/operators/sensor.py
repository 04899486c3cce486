"""Provide the sensor that waits for a partition."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context, conf
from airflow.sdk.exceptions import AirflowSkipException

from swift_airflow.core.periods import Frequency, Period
from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.operators.days import parse_day
from swift_airflow.operators.exceptions import BadInput, report_errors
from swift_airflow.operators.triggers import PartitionCheck, PartitionTrigger
from swift_airflow.parsing.periods import find_partition_period, parse_period
from swift_airflow.storage.paths import normalize_path

# Without its time zone, a period can appear to start up to a day later than it does.
_FUTURE_MARGIN = timedelta(days=1)


class PartitionSensor(BaseSensorOperator):
    """Waits until a partition is complete: files, or a Delta Lake or Iceberg partition.

    It fails immediately if the partition is missing, and its period starts more than a day after
    the sensor would time out.

    :param data_path: The `data_path` of the operator that reads the partition.
    :param period: The partition's period, such as 2027-01-02T14 for an hour. Defaults to the one in
        `data_path`.
    :param day: The same as `period`, for daily data, as YYYY-MM-DD.
    :param frequency: "weekly" or "monthly" makes a date the start of such a period.
    :param timezone: The IANA time zone of the period. Defaults to UTC.
    :param give_up_after: The task fails immediately if no writer is active this long after the
        period's end. A scheduled run counts from its due time, if that is later. With None, only
        `timeout` applies.
    :param quiet_time: Files without `_SUCCESS` are complete once all are unmodified for this long.
    :param require_success: If True, files are complete only with `_SUCCESS` or a manifest.
    :param aws_conn_id: The ID of the AWS connection for S3 paths.
    :param deferrable: Whether to wait in the triggerer. Defaults to Airflow's
        `[operators] default_deferrable`.
    :param mode: Airflow's sensor mode, unless deferrable. The default releases the worker slot
        between pokes.
    :param timeout: Airflow's sensor timeout.
    """

    template_fields: Sequence[str] = ("data_path", "period", "day", "timezone", "aws_conn_id")
    ui_color = "#e3edfb"

    def __init__(
        self,
        *,
        data_path: str,
        period: str | None = None,
        day: str | None = None,
        frequency: Frequency | None = None,
        timezone: str | None = None,
        give_up_after: timedelta | None = timedelta(days=1),
        quiet_time: timedelta = timedelta(minutes=10),
        require_success: bool = False,
        aws_conn_id: str | None = "aws_default",
        deferrable: bool | None = None,
        mode: str = "reschedule",
        timeout: timedelta | float = timedelta(hours=12),
        **kwargs: Any,
    ) -> None:
        super().__init__(mode=mode, timeout=timeout, **kwargs)
        self.data_path = data_path
        self.period = period
        self.day = day
        self.frequency = frequency
        self.timezone = timezone
        self.give_up_after = give_up_after
        self.quiet_time = quiet_time
        self.require_success = require_success
        self.aws_conn_id = aws_conn_id
        if deferrable is None:
            deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        try:
            if self.poke(context):
                return None
        except (BadInput, StorageError) as error:
            is_input_error = isinstance(error, BadInput)
            if is_input_error or not self.silent_fail:
                if self.never_fail or (self.soft_fail and is_input_error):
                    raise AirflowSkipException(str(error)) from error
                raise
        check = self._build_check(self._resolve_period(), context)
        self.defer(
            trigger=PartitionTrigger(asdict(check), self.poke_interval, self.silent_fail),
            method_name="execute_complete",
            timeout=timedelta(seconds=self.timeout),
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> None:
        """Raise the error that the trigger reported, if any."""
        if event["status"] == "success":
            return
        error_class = StorageError if event["retry"] else InputError
        with report_errors(context):
            raise error_class(event["error"], code=event["code"])

    def poke(self, context: Context) -> bool:
        """Return whether the partition is complete."""
        with report_errors(context):
            period = self._resolve_period()
            reason = self._build_check(period, context).get_incomplete_reason()
            if reason is None:
                return True
            latest_start = time.time() + self.timeout + _FUTURE_MARGIN.total_seconds()
            if period and period.timestamp > latest_start:
                raise InputError(
                    f"The period {period.label} is in the future, so its partition cannot arrive "
                    f"within timeout ({timedelta(seconds=self.timeout)}). {reason}",
                    code="period_in_future",
                )
        self.log.info("Waiting. %s", reason)
        return False

    def _resolve_period(self) -> Period | None:
        value = self.period or (self.day and parse_day(self.day))
        if not value:
            path = normalize_path(self.data_path)
            return find_partition_period(path, self.frequency, self.timezone)
        if period := parse_period(value, self.frequency, self.timezone):
            return period
        message = f"period must be a date or an hour, such as 2027-01-02T14; got {value!r:.40}."
        raise InputError(message, code="invalid_period")

    def _build_check(self, period: Period | None, context: Context) -> PartitionCheck:
        overdue_time = None
        if period and self.give_up_after is not None:
            due_time = period.end.timestamp()
            run = context.get("dag_run")
            if run and run.run_type == "scheduled":  # A DAG can lag on purpose, as for late labels.
                due_time = max(due_time, run.run_after.timestamp())
            overdue_time = due_time + self.give_up_after.total_seconds()
        return PartitionCheck(
            path=normalize_path(self.data_path),
            label=period.label if period else None,
            overdue_time=overdue_time,
            quiet_seconds=self.quiet_time.total_seconds(),
            require_success=self.require_success,
            aws_conn_id=self.aws_conn_id,
            timezone=self.timezone,
        )
