"""Reruns, backfills, refits, actions and expiry in any order agree with an in-order replay."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from swift_airflow.artifacts import state
from swift_airflow.core import history
from swift_airflow.workflows.model_page import RESULT_TYPES
from tests.support import raises_code
from tests.workflows.toy_monitor import (
    EVERYTHING,
    NOTHING,
    ToyMonitor,
    ToyResult,
    get_day,
    replay_in_order,
    select_expected_window,
)

RETENTION = history.Retention(4, 2)
DAYS_PER_PERIOD = 10  # So an archive page holds three periods.
VALUES = st.integers(-1, 6)
OPTIONAL_VALUES = st.sampled_from([*range(-1, 7), None])
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def use_small_window(monkeypatch):
    monkeypatch.setattr(history, "DEFAULT_RETENTION", RETENTION)
    monkeypatch.setattr(state, "MAX_LATER_REPLAYS", 3)
    monkeypatch.setitem(RESULT_TYPES, ToyResult.kind, ToyResult)


def get_label(index):
    return get_day(index, DAYS_PER_PERIOD)


class ExpectedHistory:
    """Each period's latest value, and its accepted values in the order of their latest runs."""

    def __init__(self):
        self.values = {}
        self.accepted_values = {}

    def add_run(self, index, value, is_accepted=False):
        self.values[index] = value
        accepted = self.accepted_values.setdefault(index, [])
        if value in accepted:
            accepted.remove(value)
            is_accepted = True
        if is_accepted and value is not None:
            accepted.append(value)

    def replay(self, last_index):
        periods = []
        for index in sorted(other for other in self.values if other <= last_index):
            accepted = self.accepted_values[index]
            periods += [(get_label(index), value, True) for value in accepted]
            if self.values[index] not in [*accepted, None]:
                periods.append((get_label(index), self.values[index], False))
        return replay_in_order(periods, RETENTION)

    def get_statuses(self, last_index):
        failed = {item.label: item.failed for item in self.replay(last_index)}
        return {
            get_label(index): ("drift" if failed[get_label(index)] else "ok")
            if value is not None
            else "insufficient_data"
            for index, value in self.values.items()
            if index <= last_index
        }

    def validate_result(self, index, monitor, result):
        """Compare a run's window, status and summaries with those of an in-order replay."""
        statuses = self.get_statuses(index)
        assert result.status == statuses[get_label(index)]
        if result.record:
            *earlier, own = self.replay(index)
            assert monitor.window == select_expected_window(earlier, RETENTION)
            assert bool(result.record.accepted) == own.is_accepted
            shown = {summary.label: summary.status for summary in result.history}
            assert shown.items() <= statuses.items()


class MonitorStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.monitor = ToyMonitor(self.root)
        self.expected = ExpectedHistory()
        self.first_revisable_index = 0  # The windows of earlier periods have expired.
        self.silenced_names = []  # Of each active silence.
        self.dismissed_values = {}  # By index.
        self.failed_report_paths = {}  # Of every run that failed, by index.

    def teardown(self):
        shutil.rmtree(self.root)

    @property
    def next_index(self):
        return max(self.expected.values, default=3) + 1

    def list_evaluated_indices(self):
        return [
            index
            for index, value in self.expected.values.items()
            if value is not None and index >= self.first_revisable_index
        ]

    def list_accepted_indices(self):
        return [
            index
            for index, values in self.expected.accepted_values.items()
            if values and index >= self.first_revisable_index
        ]

    def draw_index(self, data):
        return data.draw(st.integers(self.first_revisable_index, self.next_index + 1))

    def run_period(self, index, value, is_accepted=False):
        result = self.monitor.run(get_label(index), value, EVERYTHING if is_accepted else NOTHING)
        self.expected.add_run(index, value, is_accepted)
        self.expected.validate_result(index, self.monitor, result)
        self.record_run(index, result)
        is_dismissed = result.status != "ok" and value in self.dismissed_values.get(index, ())
        is_silenced = {"all", *result.to_summary().failure_names}.intersection(self.silenced_names)
        assert bool(result.dismissal) == is_dismissed
        assert bool(result.silence) == bool(
            result.status != "ok" and is_silenced and not is_dismissed
        )
        assert bool(result.incident) == (result.status != "ok")

    def record_run(self, index, result):
        if result.status != "ok":
            self.failed_report_paths.setdefault(index, set()).add(result.report_path)

    def list_failed_indices(self):
        statuses = self.monitor.read_statuses()
        indices = [index for index in self.expected.values if index >= self.first_revisable_index]
        return [index for index in indices if statuses[get_label(index)] != "ok"]

    @invariant()
    def validate_no_failed_run_is_hidden(self):
        log = self.monitor.read_log()
        for index, paths in self.failed_report_paths.items():
            if index >= self.first_revisable_index:
                incident = log.find_incident(get_label(index))
                runs = [run for period in incident.periods for run in period.log.runs]
                assert paths <= {run.report_path for run in runs}
        active = [action.features for action in log.silences if not action.undo]
        assert active == [() if name == "all" else (name,) for name in self.silenced_names]

    @initialize(values=st.lists(VALUES, min_size=6, max_size=14))
    def run_first_periods(self, values):
        for value in values:
            self.run_period(self.next_index, value)

    @rule(data=st.data(), value=OPTIONAL_VALUES, is_accepted=st.sampled_from([False, False, True]))
    def rerun_or_backfill_period(self, data, value, is_accepted):
        self.run_period(self.draw_index(data), value, is_accepted)

    @rule(value=VALUES)
    def run_next_period(self, value):
        self.run_period(self.next_index, value)
        expected = self.expected.get_statuses(self.next_index)
        shown = self.monitor.read_statuses()
        assert shown.items() <= expected.items()
        assert self.first_revisable_index or len(shown) == len(expected)

    @rule(data=st.data(), values=st.lists(VALUES, min_size=2, max_size=3))
    def run_periods_concurrently(self, data, values):
        runs = []
        for value in values:
            index = self.draw_index(data)
            writer = self.monitor.open_writer(get_label(index))
            result = self.monitor.evaluate(get_label(index), value, writer.history)
            runs.append((index, value, writer, result))
        if data.draw(st.booleans()):  # Each of the runs has read the state without it.
            self.silence_feature("y")
        for index, value, writer, result in runs:
            self.record_run(index, writer.write(result, self.monitor.compute_failures))
            self.expected.add_run(index, value)

    @rule()
    def refit_reference(self):
        self.monitor.reference_id += "'"

    @precondition(list_evaluated_indices)
    @rule(data=st.data())
    def accept_period(self, data):
        index = data.draw(st.sampled_from(self.list_evaluated_indices()))
        self.monitor.accept(get_label(index))
        self.expected.add_run(index, self.expected.values[index], is_accepted=True)

    @precondition(list_accepted_indices)
    @rule(data=st.data())
    def revoke_acceptances(self, data):
        index = data.draw(st.sampled_from(self.list_accepted_indices()))
        self.monitor.revoke(get_label(index))
        self.expected.accepted_values[index] = []

    @rule(name=st.sampled_from(["x", "y", "all"]))
    def silence_feature(self, name):
        (action,) = self.monitor.take_action("silence", features=(name,), until="1d")
        if name == "all" and action.features:  # It is limited to the failure that is open.
            (name,) = action.features
        self.silenced_names.append(name)

    @precondition(lambda self: self.silenced_names)
    @rule()
    def undo_silences(self):
        undone = self.monitor.take_action("silence", is_undo=True)
        assert len(undone) == len(self.silenced_names)
        self.silenced_names.clear()

    @precondition(list_failed_indices)
    @rule(data=st.data(), is_undone=st.sampled_from([False, False, True]))
    def dismiss_incident(self, data, is_undone):
        failed_indices = self.list_failed_indices()
        index = data.draw(st.sampled_from(failed_indices))
        label = get_label(index)
        periods = self.monitor.read_log().find_incident(label).periods
        labels = {period.label for period in periods if period.label <= label}
        covered = [other for other in failed_indices if get_label(other) in labels]
        self.monitor.take_action("dismiss", period=label)
        log = self.monitor.read_log()
        assert {log.find_period(get_label(other)).resolution for other in covered} == {"dismissed"}
        if is_undone and not any(other in self.dismissed_values for other in covered):
            self.monitor.take_action("dismiss", period=get_label(covered[0]), is_undo=True)
            with raises_code("action_not_found"):
                self.monitor.take_action("dismiss", period=label, is_undo=True)
        else:
            for other in covered:
                self.dismissed_values.setdefault(other, set()).add(self.expected.values[other])
        self.run_period(index, self.expected.values[index])

    @rule()
    def expire_results(self):
        for directory in self.root.glob("history/dt=*"):
            shutil.rmtree(directory)

    @precondition(lambda self: len(self.expected.values) > 14)
    @rule(value=VALUES)
    def expire_all_but_latest_write(self, value):
        self.run_next_period(value)
        self.expire_results()
        for page in self.root.rglob("archive/*.bin"):
            page.unlink()
        self.first_revisable_index = self.next_index


@pytest.mark.slow
def test_stored_state_agrees_with_in_order_replay():
    options = settings(SEEDED, max_examples=12, stateful_step_count=30)
    run_state_machine_as_test(MonitorStateMachine, settings=options)


@settings(SEEDED, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 16), VALUES, st.sampled_from([False] * 5 + [True])),
        min_size=15,
        max_size=40,
    )
)
def test_list_of_results_agrees_with_in_order_replay(runs):
    monitor = ToyMonitor("unused")
    expected = ExpectedHistory()
    results = []
    for index, value, is_accepted in runs:
        accepted = EVERYTHING if is_accepted else NOTHING
        results.append(monitor.run_in_memory(get_label(index), value, results, accepted))
        expected.add_run(index, value, is_accepted)
        expected.validate_result(index, monitor, results[-1])
