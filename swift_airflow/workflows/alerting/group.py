"""The shared state of the monitors that read one table, and the rules that group their alerts.

A failure is held while other monitors evaluate the same period. It leaves `held` only inside a
message in `outbox`, and a message leaves `outbox` only after its delivery. This module does no I/O.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from swift_airflow.parsing.periods import get_label_sort_key, parse_label
from swift_airflow.report.notifications import build_failure_message, build_resolution_message
from swift_airflow.results.notifications import Failure, Message
from swift_airflow.storage.hashing import compute_digest

RETENTION_SECONDS = 7 * 86400  # Of a silent monitor, and of an undeliverable message.
_MAX_RUN_SECONDS = 86400  # A run that never reported is forgotten after this time.
_MAX_FAILURE_IDS = 100


@dataclass(frozen=True, kw_only=True)
class MonitorRun:
    """The drift or loss evaluation of one monitor in one DAG run.

    :param key: Identifies the monitor in its group.
    :param period: The label of the run's period, or an empty string if it is unknown.
    :param is_periodic: Whether the monitor has a verdict for every period, as for drift.
    :param recipients: The recipients of a cause that has no owner.
    :param owners: The recipients by column name.
    :param period_seconds: The longest regular interval between two of the monitor's runs.
    :param has_action: Whether a user started it to take an action. It evaluates all the DAG's
        monitors again, and must not repeat their alerts.
    """

    key: str
    model: str
    period: str
    is_periodic: bool
    recipients: list[str]
    owners: Mapping[str, list[str]] = field(default_factory=dict)
    period_seconds: float = 31 * 86400
    has_action: bool = False

    @property
    def all_recipients(self) -> list[str]:
        owners = [owner for owners in self.owners.values() for owner in owners]
        return list(dict.fromkeys(self.recipients + owners))


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a task ended.

    :param failure: None if the task did not fail.
    :param causes: The failing columns and checks that are not silenced, or the error's name.
    :param is_error: Whether the task failed without a result.
    :param has_column_causes: Whether the causes are faults in columns, and so go to their owners.
    :param verdict_period: The period that was fully evaluated, if one was.
    :param open_causes: What still fails in that period, whether it pages or not.
    :param resolution: Why the other causes ended, if the result says so.
    """

    failure: Failure | None = None
    causes: list[str] = field(default_factory=list)
    is_error: bool = False
    has_column_causes: bool = False
    verdict_period: str | None = None
    open_causes: list[str] = field(default_factory=list)
    resolution: str | None = None


@dataclass
class Member:
    """A monitor of the group."""

    model: str
    recipients: list[str] = field(default_factory=list)
    is_periodic: bool = False
    expiry_time: float = 0.0
    latest_period: str = ""
    start_times: dict[str, float] = field(default_factory=dict)  # Of its runs, by period.
    failure_ids: list[str] = field(default_factory=list)


@dataclass
class Incident:
    """Causes that began together, as one recipient knows them.

    :param failing: The latest period in which each cause failed, by monitor key and cause.
    :param resolutions: How it ended, by model name.
    :param reported_period: The period of the latest message.
    :param awaited: The monitors that this message named as having no verdict, and that have none.
    """

    key: str
    recipient: str
    causes: list[str]
    start: str
    is_error: bool
    failing: dict[str, dict[str, str]] = field(default_factory=dict)
    resolutions: dict[str, str] = field(default_factory=dict)
    reported_period: str | None = None
    awaited: list[str] = field(default_factory=list)


@dataclass
class HeldFailure:
    """A failure's causes for one recipient, which are in no message yet.

    :param deadline: The time at which it stops waiting for running monitors. None if a message has
        already named its model and causes, so that it can wait for that message's update.
    :param fallbacks: The recipients to use if `recipient` cannot be reached.
    """

    monitor: str
    period: str
    recipient: str
    failure: Failure
    causes: list[str]
    incident_keys: list[str]
    deadline: float | None
    fallbacks: list[str]


@dataclass
class Delivery:
    """A message for one recipient. The task that holds its lease is sending it."""

    id: str
    recipient: str
    message: Message
    created_time: float
    fallbacks: list[str] = field(default_factory=list)
    lease_holder: str = ""
    lease_end_time: float = 0.0


@dataclass
class AlertGroup:
    """The state. Applying any method twice with the same arguments is like applying it once."""

    members: dict[str, Member] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)  # Oldest first.
    held: list[HeldFailure] = field(default_factory=list)
    outbox: list[Delivery] = field(default_factory=list)

    def record_start(self, run: MonitorRun, now: float) -> None:
        """Record that the monitor is evaluating a period, so that others wait for its verdict."""
        if run.key not in self.members or run.period not in self.members[run.key].start_times:
            self._update_member(run, now).start_times[run.period] = now

    def record_outcome(
        self, run: MonitorRun, outcome: Outcome, now: float, hold_seconds: float
    ) -> None:
        """Record the end of a run: hold its failure, and close the causes that no longer fail."""
        failure = outcome.failure
        if failure and run.key in self.members and failure.id in self.members[run.key].failure_ids:
            return
        member = self._update_member(run, now)
        member.start_times.pop(run.period, None)
        if not (outcome.is_error and _is_future(run.period, now)):
            member.latest_period = max(member.latest_period, run.period, key=get_label_sort_key)
        if failure:
            member.failure_ids = [*member.failure_ids, failure.id][-_MAX_FAILURE_IDS:]
            for recipient, causes in _route_causes(run, outcome).items():
                if not (run.has_action and self._is_reported(run, recipient, causes)):
                    self._hold(run, outcome, failure, recipient, causes, now + hold_seconds)
        for incident in self.incidents:
            if not outcome.is_error:
                _close_causes(incident, run, outcome, now)
            if _is_before(incident.reported_period or "", run.period):
                incident.awaited = []  # The others are too late to wait for.
            elif incident.reported_period == run.period and run.key in incident.awaited:
                incident.awaited.remove(run.key)

    def flush(self, now: float) -> None:
        """Queue a message for each set of failures that is ready, and for each ended incident."""
        self._remove_expired(now)
        for component in _find_components(self.held):
            if self._is_ready(component, now):
                self._queue_failures(component, now)
        for incident in list(self.incidents):
            is_held = any(incident in self._list_incidents(held) for held in self.held)
            if incident.failing or is_held:
                continue
            self.incidents.remove(incident)
            if set(incident.resolutions.values()) != {"expired"}:
                message = build_resolution_message(
                    incident.causes, incident.start, incident.resolutions, incident.key
                )
                self.queue(incident.recipient, message, now)

    def queue(
        self, recipient: str, message: Message, now: float, fallbacks: Iterable[str] = ()
    ) -> None:
        """Add a message to the outbox."""
        delivery_id = compute_digest(repr((recipient, message, now)).encode())
        if all(delivery.id != delivery_id for delivery in self.outbox):
            self.outbox.append(Delivery(delivery_id, recipient, message, now, list(fallbacks)))

    def is_pending(self, run: MonitorRun) -> bool:
        """Return whether a task must still come back for this run's failure or its recipients."""
        recipients = run.all_recipients
        return any(delivery.recipient in recipients for delivery in self.outbox) or any(
            (held.monitor, held.period) == (run.key, run.period) and held.deadline is not None
            for held in self.held
        )

    def _update_member(self, run: MonitorRun, now: float) -> Member:
        member = self.members.setdefault(run.key, Member(run.model))
        member.model, member.recipients = run.model, run.all_recipients
        member.is_periodic |= run.is_periodic
        member.expiry_time = now + run.period_seconds + RETENTION_SECONDS
        return member

    def _is_reported(self, run: MonitorRun, recipient: str, causes: list[str]) -> bool:
        return set(causes) <= {
            cause
            for incident in self.incidents
            if incident.recipient == recipient
            for cause, period in incident.failing.get(run.key, {}).items()
            if period == run.period
        }

    def _hold(
        self,
        run: MonitorRun,
        outcome: Outcome,
        failure: Failure,
        recipient: str,
        causes: list[str],
        deadline: float,
    ) -> None:
        incident_by_cause = {
            cause: incident
            for incident in self.incidents
            if incident.recipient == recipient
            for failing in incident.failing.values()
            for cause in failing
        }
        if new_causes := [cause for cause in causes if cause not in incident_by_cause]:
            key = compute_digest(repr((run.key, failure.since, sorted(new_causes))).encode())
            incident = Incident(key, recipient, new_causes, failure.since, outcome.is_error)
            self.incidents.append(incident)
            incident_by_cause |= dict.fromkeys(new_causes, incident)
        for cause in causes:
            failing = incident_by_cause[cause].failing.setdefault(run.key, {})
            failing[cause] = max(failing.get(cause, ""), failure.period, key=get_label_sort_key)
        incidents = [incident_by_cause[cause] for cause in causes]
        is_named = all(
            incident.reported_period == run.period and run.key in incident.awaited
            for incident in incidents
        )
        held = HeldFailure(
            monitor=run.key,
            period=run.period,
            recipient=recipient,
            failure=failure,
            causes=causes,
            incident_keys=sorted({incident.key for incident in incidents}),
            deadline=None if is_named else deadline,
            fallbacks=[] if recipient in run.recipients else run.recipients,
        )
        self.held.append(held)

    def _list_incidents(self, *held_failures: HeldFailure) -> list[Incident]:
        keys = {(held.recipient, key) for held in held_failures for key in held.incident_keys}
        return [item for item in self.incidents if (item.recipient, item.key) in keys]

    def _is_ready(self, component: list[HeldFailure], now: float) -> bool:
        period, recipient = component[0].period, component[0].recipient
        deadlines = [held.deadline for held in component if held.deadline is not None]
        if not deadlines:
            return not any(
                incident.reported_period == period and incident.awaited
                for incident in self._list_incidents(*component)
            )
        return min(deadlines) <= now or not any(
            period in member.start_times and recipient in member.recipients
            for member in self.members.values()
        )

    def _queue_failures(self, component: list[HeldFailure], now: float) -> None:
        period, recipient = component[0].period, component[0].recipient
        incidents = self._list_incidents(*component)
        is_update = all(incident.reported_period == period for incident in incidents)
        is_first_report = any(held.deadline is not None for held in component)
        awaited = [
            key
            for key, member in self.members.items()
            if is_first_report and recipient in member.recipients and _lacks_verdict(member, period)
        ]
        message = build_failure_message(
            [(held.failure, held.causes) for held in component],
            list(dict.fromkeys(self.members[key].model for key in awaited)),
            incidents[-1].key,  # The newest, so that a new fault pages beside an acknowledged one.
            is_update,
        )
        fallbacks = dict.fromkeys(fallback for held in component for fallback in held.fallbacks)
        self.queue(recipient, message, now, fallbacks)
        self.held = [held for held in self.held if held not in component]
        for incident in incidents:
            incident.reported_period, incident.awaited = period, list(awaited)

    def _remove_expired(self, now: float) -> None:
        self.outbox = [item for item in self.outbox if now - item.created_time < RETENTION_SECONDS]
        for key, member in list(self.members.items()):
            member.start_times = {
                period: time
                for period, time in member.start_times.items()
                if now - time < _MAX_RUN_SECONDS
            }
            if now < member.expiry_time:
                continue
            del self.members[key]
            for incident in self.incidents:
                incident.awaited = [other for other in incident.awaited if other != key]
                if incident.failing.pop(key, None):
                    incident.resolutions[member.model] = "expired"


def _route_causes(run: MonitorRun, outcome: Outcome) -> dict[str, list[str]]:
    """Return each recipient's causes."""
    owners = run.owners if outcome.has_column_causes else {}
    causes_by_recipient: dict[str, list[str]] = {}
    for cause in outcome.causes:
        for recipient in owners.get(cause) or run.recipients or run.all_recipients:
            causes_by_recipient.setdefault(recipient, []).append(cause)
    return causes_by_recipient


def _close_causes(incident: Incident, run: MonitorRun, outcome: Outcome, now: float) -> None:
    """Remove the monitor's causes that are absent from their last period or from a later one."""
    period = run.period if incident.is_error else outcome.verdict_period
    failing = incident.failing.get(run.key)
    if period is None or not failing:
        return

    def is_open(cause: str, last_period: str) -> bool:
        if incident.is_error and _is_future(last_period, now):
            return False  # A mistyped period must not keep it open until that period comes.
        return cause in outcome.causes + outcome.open_causes or _is_before(period, last_period)

    remaining = {cause: label for cause, label in failing.items() if is_open(cause, label)}
    incident.failing[run.key] = remaining
    if not remaining:
        del incident.failing[run.key]
        default = "repaired" if period in failing.values() else "recovered"
        incident.resolutions[run.model] = outcome.resolution or default


def _find_components(held_failures: list[HeldFailure]) -> list[list[HeldFailure]]:
    """Group the failures of one recipient and period that are connected by common causes."""
    components: list[tuple[set[tuple[str, str, str]], list[HeldFailure]]] = []
    for held in held_failures:
        keys = {(held.recipient, held.period, cause) for cause in held.causes}
        connected = [component for component in components if component[0] & keys]
        components = [component for component in components if not component[0] & keys]
        members = [member for _, others in connected for member in others]
        components.append((keys.union(*(other for other, _ in connected)), [*members, held]))
    return [members for _, members in components]


def _lacks_verdict(member: Member, period: str) -> bool:
    is_behind = member.is_periodic and _is_before(member.latest_period, period)
    return is_behind or period in member.start_times


def _is_before(label: str, other_label: str) -> bool:
    return get_label_sort_key(label) < get_label_sort_key(other_label)


def _is_future(label: str, now: float) -> bool:
    period = parse_label(label)
    return period is not None and period.timestamp > now
