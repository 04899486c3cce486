"""Check whether a partition is complete, in a sensor or in the triggerer."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from swift_airflow.exceptions import InputError, StorageError, SwiftError
from swift_airflow.operators.connection import build_filesystem


@dataclass(frozen=True)
class PartitionCheck:
    """The condition that `PartitionSensor` waits for. Its fields are JSON values.

    :param path: The normalized data path.
    :param label: The label of the partition's period, if it has one.
    :param overdue_time: The Unix time from which a partition without a writer is an error.
    """

    path: str
    label: str | None
    overdue_time: float | None
    quiet_seconds: float
    require_success: bool
    aws_conn_id: str | None
    timezone: str | None = None

    def get_incomplete_reason(self) -> str | None:
        """Return why the partition is not complete, or None if it is. Raise if it is overdue."""
        from swift_airflow.sources.listing import get_arrival_status

        filesystem = build_filesystem(self.aws_conn_id)
        status = get_arrival_status(
            filesystem, self.path, self.quiet_seconds, self.require_success, self.timezone
        )
        is_overdue = self.overdue_time is not None and time.time() > self.overdue_time
        if status.incomplete_reason and is_overdue and not status.is_writer_active:
            raise InputError(
                f"The partition for {self.label} is missing or incomplete, and overdue by more "
                f"than give_up_after. {status.incomplete_reason}",
                code="partition_overdue",
            )
        return status.incomplete_reason


class PartitionTrigger(BaseTrigger):
    """Fires when a partition is complete, or when its check raises an error.

    :param check: The fields of a `PartitionCheck`.
    :param poke_interval: The seconds between checks.
    :param silent_fail: Whether to keep waiting after a storage error.
    """

    def __init__(
        self, check: dict[str, Any], poke_interval: float, silent_fail: bool = False
    ) -> None:
        super().__init__()
        self.check = PartitionCheck(**check)
        self.poke_interval = poke_interval
        self.silent_fail = silent_fail

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {
            "check": asdict(self.check),
            "poke_interval": self.poke_interval,
            "silent_fail": self.silent_fail,
        }
        return f"{type(self).__module__}.{type(self).__qualname__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # The listing blocks, so it runs in a thread. Unlike `asyncio.to_thread`, asgiref lets that
        # thread's request for the connection use the triggerer's event loop.
        run_check = sync_to_async(self.check.get_incomplete_reason, thread_sensitive=False)
        logged_reason = None
        while True:
            try:
                reason = await run_check()
            except SwiftError as error:
                is_retryable = isinstance(error, StorageError)
                if not (is_retryable and self.silent_fail):
                    details = {"error": str(error), "code": error.code, "retry": is_retryable}
                    yield TriggerEvent({"status": "error", **details})
                    return
                reason = str(error)
            if reason is None:
                yield TriggerEvent({"status": "success"})
                return
            if reason != logged_reason:
                self.log.info("Waiting. %s", reason)
                logged_reason = reason
            await asyncio.sleep(self.poke_interval)
