"""Update an alert group atomically, and deliver its messages at least once."""

import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from swift_airflow.artifacts.state_files import iter_update_attempts
from swift_airflow.exceptions import DeliveryError
from swift_airflow.parsing.recipients import parse_recipient
from swift_airflow.results.notifications import Line, Message
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.alerting.group import AlertGroup, Delivery, MonitorRun, Outcome

# Sends one message to several email addresses, or to one recipient of another channel.
type Sender = Callable[[list[str], Message], None]

_LEASE_SECONDS = 120  # After this time, another task repeats the delivery of a killed one.

log = logging.getLogger(__name__)


class MemoryGroupStore:
    """A group that lasts for one call, for a notifier that has no storage."""

    def __init__(self) -> None:
        self._group = AlertGroup()

    def update[T](self, change: Callable[[AlertGroup], T]) -> T:
        """Apply `change` to the group, and return its result."""
        return change(self._group)


@dataclass(frozen=True)
class FileGroupStore:
    """A group in one JSON file, which its tasks update by compare-and-swap."""

    filesystem: FileSystem
    path: str

    def update[T](self, change: Callable[[AlertGroup], T]) -> T:
        """Apply `change` to the latest state, and return its result. It can be called again."""
        backend = self.filesystem.get_backend(self.path)
        for _ in iter_update_attempts(self.path):
            content, version = backend.read_versioned(self.path) or (b"{}", None)
            try:
                group = msgspec.json.decode(content, type=AlertGroup)
            except msgspec.DecodeError as error:
                # The tasks that wait for a held failure then record it again.
                log.warning("Replacing the corrupt file %s: %s", self.path, error)
                group = AlertGroup()
            result = change(group)
            updated = msgspec.json.encode(group)
            if updated == content or backend.compare_and_swap(self.path, updated, version):
                break
        return result


def report_outcome(
    store: FileGroupStore | MemoryGroupStore,
    run: MonitorRun,
    outcome: Outcome,
    hold_seconds: float,
    send: Sender,
) -> bool:
    """Record an outcome, and send every message that is ready for the run's recipients.

    :param hold_seconds: For how long the failure can wait for other monitors.
    :return: Whether nothing is pending. If something is, the caller must call this again.
    :raises DeliveryError: If a channel failed. Its messages stay in the outbox.
    """

    def record(group: AlertGroup) -> None:
        group.record_outcome(run, outcome, time.time(), hold_seconds)

    return not _drain_outbox(store, run.all_recipients, record, send).is_pending(run)


def deliver_message(recipients: list[str], message: Message, send: Sender) -> None:
    """Send one message without a group. One channel's failure does not stop the others."""

    def queue(group: AlertGroup) -> None:
        for recipient in recipients:
            group.queue(recipient, message, time.time())

    _drain_outbox(MemoryGroupStore(), recipients, queue, send)


def _drain_outbox(
    store: FileGroupStore | MemoryGroupStore,
    recipients: list[str],
    first_change: Callable[[AlertGroup], None],
    send: Sender,
) -> AlertGroup:
    """Apply `first_change`, send the recipients' messages, and return the final state."""
    holder = uuid.uuid4().hex
    failed: list[Delivery] = []
    changes = [first_change]  # Each update also leases the next message.

    def change_and_lease(group: AlertGroup) -> tuple[list[Delivery], AlertGroup]:
        for change in changes:
            change(group)
        now = time.time()
        group.flush(now)
        candidates = _list_candidates(group.outbox, recipients, failed)
        return _lease_next(group, candidates, holder, now), group

    while True:
        deliveries, group = store.update(change_and_lease)
        if not deliveries:
            break
        try:
            send([delivery.recipient for delivery in deliveries], deliveries[0].message)
        except Exception:  # Each provider has its own exception classes.
            log.exception("Cannot send an alert to %s.", deliveries[0].recipient)
            failed += deliveries
        changes[:] = [partial(_release, deliveries, is_sent=deliveries[0] not in failed)]
    if failed:
        names = ", ".join(dict.fromkeys(delivery.recipient for delivery in failed))
        raise DeliveryError(f"Cannot send an alert to {names}. This task's log has the cause.")
    return group


def _list_candidates(
    outbox: list[Delivery], recipients: list[str], failed: list[Delivery]
) -> list[Delivery]:
    """List the messages to try. After a failure, only that recipient's newest message is tried.

    So a refused message blocks no later one, and a server that is down costs two timeouts.
    """
    failed_ids = {delivery.id for delivery in failed}
    failed_recipients = {delivery.recipient for delivery in failed}
    newest = {delivery.recipient: delivery for delivery in outbox}
    return [
        delivery
        for delivery in outbox
        if delivery.recipient in recipients
        and delivery.id not in failed_ids
        and (delivery.recipient not in failed_recipients or delivery is newest[delivery.recipient])
    ]


def _lease_next(
    group: AlertGroup, candidates: list[Delivery], holder: str, now: float
) -> list[Delivery]:
    """Lease one message: for one recipient, or for all the email addresses that it goes to."""
    available = [
        delivery
        for delivery in candidates
        if (delivery.lease_holder == holder or delivery.lease_end_time <= now)
        and not _would_overtake(delivery, group.outbox)
    ]
    deliveries = available[:1]
    if deliveries and _is_email(deliveries[0]):
        message = deliveries[0].message
        deliveries = [item for item in available if _is_email(item) and item.message == message]
    for delivery in deliveries:
        delivery.lease_holder, delivery.lease_end_time = holder, now + _LEASE_SECONDS
    return deliveries


def _would_overtake(delivery: Delivery, outbox: list[Delivery]) -> bool:
    """Return whether sending it would reorder an incident's alerts and its resolution."""
    return any(
        earlier.recipient == delivery.recipient
        and earlier.message.incident_key == delivery.message.incident_key
        and earlier.message.is_resolution != delivery.message.is_resolution
        for earlier in outbox[: outbox.index(delivery)]
    )


def _release(deliveries: list[Delivery], group: AlertGroup, is_sent: bool) -> None:
    """Remove sent messages. After a failure, copy the recipients' messages to their fallbacks."""
    ids = {delivery.id for delivery in deliveries}
    if is_sent:
        group.outbox = [delivery for delivery in group.outbox if delivery.id not in ids]
        return
    recipients = {delivery.recipient for delivery in deliveries}
    for delivery in [item for item in group.outbox if item.recipient in recipients]:
        if delivery.id in ids:
            delivery.lease_holder, delivery.lease_end_time = "", 0.0
        note = Line(f"This is for {delivery.recipient}, to whom it could not be sent.")
        message = replace(delivery.message, lines=[note, *delivery.message.lines])
        for fallback in delivery.fallbacks:
            group.queue(fallback, message, delivery.created_time)
        delivery.fallbacks = []


def _is_email(delivery: Delivery) -> bool:
    return parse_recipient(delivery.recipient)[0] == "email"
