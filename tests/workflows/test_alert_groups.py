"""Test the grouping of alerts, with failing channels, killed senders and concurrent tasks."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_airflow.exceptions import DeliveryError
from swift_airflow.results.notifications import Failure
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.alerting import delivery
from swift_airflow.workflows.alerting.delivery import FileGroupStore, report_outcome
from swift_airflow.workflows.alerting.group import MonitorRun, Outcome

ON_CALL, OWNER = "ml@example.com", "pagerduty:data"
HOLD_SECONDS = 600


@dataclass
class MemoryBackend:
    """One file. With `loses_responses`, each write succeeds but is first reported as failed."""

    content: bytes = b"{}"
    loses_responses: bool = False
    write_count: int = 0

    def get_backend(self, path):
        return self

    def read_versioned(self, path):
        return self.content, self.content

    def compare_and_swap(self, path, content, version):
        self.content = content
        self.write_count += 1
        return not (self.loses_responses and self.write_count % 2)


@dataclass
class Group:
    """Monitors on one table, with a clock and an inbox."""

    store: FileGroupStore
    now: float = 0.0
    owners: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)  # What sending raises, by recipient.
    inbox: list = field(default_factory=list)
    ids: itertools.count = field(default_factory=itertools.count)

    def build_run(self, model, day):
        return MonitorRun(
            key=model,
            model=model,
            period=f"2027-01-{day:02}",
            is_periodic=True,
            recipients=[ON_CALL],
            owners=self.owners,
            period_seconds=86400,
        )

    def start(self, *models, day=1):
        for model in models:
            run = self.build_run(model, day)
            self.store.update(lambda group, run=run: group.record_start(run, self.now))

    def build_outcome(self, run, causes, harm=0.0):
        failure = Failure(
            id=str(next(self.ids)),
            model=run.model,
            title="Drift",
            period=run.period,
            since=run.period,
            headline=f"Drift: {run.model} on {run.period}",
            summary="",
            lines=list(causes),
            relative_change=harm,
        )
        return Outcome(
            failure=failure if causes else None,
            causes=list(causes),
            has_column_causes=True,
            verdict_period=run.period,
        )

    def finish(self, model, *causes, day=1, harm=0.0, **changes):
        """Report a verdict, and return the poke of its notify task."""
        run = self.build_run(model, day)
        outcome = replace(self.build_outcome(run, causes, harm), **changes)
        with suppress(DeliveryError, KeyboardInterrupt):
            report_outcome(self.store, run, outcome, HOLD_SECONDS, self.send)
        return lambda: report_outcome(self.store, run, outcome, HOLD_SECONDS, self.send)

    def send(self, recipients, message):
        (recipient,) = recipients
        if recipient in self.errors:
            raise self.errors[recipient]
        text = "\n".join([message.subject, *(line.text for line in message.lines)])
        self.inbox.append(SimpleNamespace(to=recipient, text=text, **vars(message)))

    def list_subjects(self):
        return [message.subject for message in self.inbox]


def create_group(monkeypatch, store):
    group = Group(store)
    monkeypatch.setattr(delivery, "time", SimpleNamespace(time=lambda: group.now))
    return group


@pytest.fixture
def group(monkeypatch):
    return create_group(monkeypatch, FileGroupStore(MemoryBackend(), "group.json"))


def test_concurrent_failures_send_one_message_worst_first(monkeypatch, tmp_path):
    group = create_group(monkeypatch, FileGroupStore(FileSystem(), f"{tmp_path}/group.json"))
    harms = {f"m{index:02}": index * 7 % 40 for index in range(40)}
    group.start(*harms)
    with ThreadPoolExecutor(8) as pool:
        pokes = list(pool.map(lambda name: group.finish(name, "income", harm=harms[name]), harms))
    assert all(poke() for poke in pokes)
    (message,) = group.inbox
    assert message.subject == "Drift: income in 40 models on 2027-01-01 (new)"
    assert re.findall(r"^  (m\d\d):", message.text, re.M) == sorted(harms, key=harms.get)[::-1]


def test_unrelated_columns_and_owners_get_separate_messages(group):
    group.owners = {"income": [OWNER]}
    group.start("a", "b", "c")
    group.finish("a", "income", "age")
    group.finish("b", "income")
    group.finish("c", "debt")
    assert sorted((message.to, message.subject) for message in group.inbox) == [
        (ON_CALL, "Drift: a on 2027-01-01"),
        (ON_CALL, "Drift: c on 2027-01-01"),
        (OWNER, "Drift: income in 2 models on 2027-01-01 (new)"),
    ]


def test_stuck_monitor_delays_an_alert_only_until_the_timeout(group):
    group.start("a", "stuck")
    poke = group.finish("a", "income")
    group.now += HOLD_SECONDS - 1
    assert (poke(), group.inbox) == (False, [])
    group.now += 1
    assert poke()
    assert "no verdict yet: stuck." in group.inbox[0].text


@pytest.mark.parametrize("is_last_model_paused", [False, True])
def test_staggered_monitors_send_one_alert_and_one_update(group, is_last_model_paused):
    for model in "abcd":
        group.finish(model, day=1)
    for model in "abc":
        assert group.finish(model, "income", day=2)()
    assert len(group.inbox) == 1
    assert "no verdict yet: b, c, d." in group.inbox[0].text
    if is_last_model_paused:
        group.finish("a", day=3)
    else:
        group.finish("d", day=2)
    assert group.list_subjects()[1:] == ["Update: Drift: income in 2 models on 2027-01-02 (new)"]


def test_model_or_column_that_no_message_named_is_sent_at_once(group):
    group.finish("b", day=1)
    group.finish("a", "income", day=2)
    group.finish("unknown", "income", day=2)
    group.finish("b", "income", "age", day=2)
    first, update, new_fault = group.inbox
    assert first.incident_key == update.incident_key != new_fault.incident_key


def test_incident_ends_when_its_last_model_passes(group):
    group.start("a", "b", day=2)
    group.finish("a", "income", day=2)
    group.finish("b", "income", day=2)
    group.finish("a", day=2)
    group.finish("b", day=1)  # An earlier period.
    group.finish("b", day=3, open_causes=["income"])  # Silenced.
    group.finish("b", day=4, verdict_period=None)  # Too few rows.
    assert len(group.inbox) == 1
    group.finish("b", day=5)
    group.finish("b", day=6)
    alert, resolution = group.inbox
    assert (resolution.is_resolution, resolution.incident_key) == (True, alert.incident_key)
    assert "Repaired and run again: a." in resolution.text
    assert "A later period passed: b." in resolution.text


@pytest.mark.parametrize(("error_day", "is_resolved"), [(3, False), (30, True)])
def test_error_ends_with_a_later_pass_or_any_pass_if_its_period_is_future(
    group, error_day, is_resolved
):
    group.now = datetime(2027, 1, 5, tzinfo=UTC).timestamp()
    group.finish("a", "data_not_found", day=error_day, is_error=True)
    group.finish("a", day=2)
    assert group.inbox[-1].is_resolution == is_resolved


def test_deleted_monitor_does_not_keep_an_incident_open(group):
    group.start("a", "deleted")
    group.finish("a", "income")
    group.finish("deleted", "income")
    for day in range(2, 11):
        group.now += 86400
        group.finish("a", day=day)
    assert "No longer evaluated: deleted." in group.inbox[1].text


def test_unreachable_owner_falls_back_and_is_retried_in_order(group):
    group.owners, group.errors = {"income": [OWNER]}, {OWNER: OSError()}
    poke = group.finish("a", "income")
    with pytest.raises(DeliveryError, match=OWNER):
        poke()
    group.finish("a", day=2)
    assert [message.to for message in group.inbox] == [ON_CALL]
    group.errors = {}
    assert poke()
    assert [message.is_resolution for message in group.inbox[1:]] == [False, True]


def test_refused_message_blocks_no_later_one_and_an_outage_costs_two_attempts(group):
    send, attempts = group.send, []

    def refuse_first_day(recipients, message):
        attempts.append(message)
        if "01-01" in message.subject:
            raise OSError
        send(recipients, message)

    group.send, group.errors = refuse_first_day, {ON_CALL: OSError()}
    for day in range(1, 5):
        attempts.clear()
        group.finish("a", "income", day=day)
    assert len(attempts) == 2
    group.errors = {}
    group.finish("a", "income", day=5)
    assert sorted(subject[-1] for subject in group.list_subjects()) == list("2345")


def test_corrupt_state_is_replaced_and_the_waiting_task_reports_again(group):
    group.start("a", "b")
    poke = group.finish("a", "income")
    group.store.filesystem.content = b'{"held": 3'
    assert poke()
    assert group.list_subjects() == ["Drift: a on 2027-01-01"]


STEPS = st.tuples(
    st.sampled_from(["start", "finish", "finish", "refuse", "kill", "recover", "sleep"]),
    st.sampled_from(["m0", "m1", "m2"]),
    st.integers(1, 3),
    st.lists(st.sampled_from(["income", "age", "debt"]), max_size=2, unique=True),
)


@settings(max_examples=150)
@given(st.lists(STEPS, max_size=25), st.booleans())
def test_every_failure_is_delivered_and_every_incident_is_resolved(steps, loses_responses):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delivery, "iter_update_attempts", lambda path: itertools.count())
        group = create_group(patch, FileGroupStore(MemoryBackend(b"{}", loses_responses), "g"))
        group.owners = {"income": [OWNER]}
        pokes, expected = [], []
        for action, model, day, causes in steps:
            if action == "start":
                group.start(model, day=day)
            elif action == "finish":
                poke = group.finish(model, *causes, day=day)
                pokes += [poke] if causes else []
                expected += [(model, day, cause) for cause in causes]
            elif action == "sleep":
                group.now += 100 * day
            else:
                error = {"refuse": OSError(), "kill": KeyboardInterrupt()}.get(action)
                group.errors = {(ON_CALL, OWNER)[day % 2]: error} if error else {}
        group.errors = {}
        group.now += HOLD_SECONDS
        assert all([poke() for poke in pokes])

        def is_reported(model, day, cause):
            return any(
                message.to == (OWNER if cause == "income" else ON_CALL)
                and all(text in message.text for text in (model, f"2027-01-0{day}", cause))
                for message in group.inbox
            )

        assert all(is_reported(*item) for item in expected)
        for model in ("m0", "m1", "m2"):
            group.finish(model, day=4)
    last_messages = {
        (message.to, message.incident_key): message
        for message in group.inbox
        if "could not be sent" not in message.text
    }
    assert all(message.is_resolution for message in last_messages.values())
