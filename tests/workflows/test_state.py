"""The state store, with a toy detector: windows, replays, acceptances, seeds and concurrency."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from swift_airflow.artifacts.history import read_summaries
from swift_airflow.artifacts.series import get_output_pattern, get_partition
from swift_airflow.core import history
from swift_airflow.core.history import AcceptedChanges, Retention
from swift_airflow.results.history import History, build_history
from swift_airflow.storage.local import LocalBackend
from swift_airflow.workflows.model_page import RESULT_TYPES
from tests.support import raises_code
from tests.workflows.toy_monitor import EVERYTHING, ToyMonitor, ToyResult, get_day, get_hour

FAULT = 50


@pytest.fixture(autouse=True)
def register_toy_result(monkeypatch):
    monkeypatch.setitem(RESULT_TYPES, ToyResult.kind, ToyResult)


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "DEFAULT_RETENTION", Retention(4, 2))
    return ToyMonitor(tmp_path)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.integration)])
def root(request, tmp_path):
    return tmp_path if request.param == "local" else request.getfixturevalue("bucket") / "monitor"


def run_days(monitor, values, start=0):
    return [monitor.run(get_day(index), value) for index, value in enumerate(values, start)]


def run_in_memory(monitor, values, get_label=get_day):
    state = History([])
    results = []
    for index, value in enumerate(values):
        results.append(monitor.evaluate(get_label(index), value, state))
        state = state.with_result(results[-1])
    return results, state


def delete_all_but_state(root):
    for path in root.rglob("*"):
        if path.is_file() and path.name != "state.bin":
            path.unlink()


@pytest.mark.parametrize(
    ("get_label", "recent_count", "passed_count"), [(get_day, 128, 64), (get_hour, 1344, 672)]
)
def test_window_keeps_recent_and_passed_periods(get_label, recent_count, passed_count):
    records = [
        history.PeriodRecord(get_label(index), None, "", AcceptedChanges(), index >= 700, "")
        for index in range(2500)
    ]
    for index in (0, 800):
        records[index] = replace(records[index], failures=True, accepted=EVERYTHING)
    expected = [*range(700 - passed_count, 700), 800, *range(2500 - recent_count, 2500)]
    assert history.select_window_indices(records) == expected


def test_long_fault_keeps_its_baseline_and_start_after_files_expire(monitor):
    run_days(monitor, [1, 1, 1] + [FAULT] * 12)
    delete_all_but_state(monitor.root)
    result = monitor.run(get_day(15), FAULT)
    assert [item.value for item in monitor.window] == [1, 1] + [FAULT] * 4
    assert result.start_days == {"x": get_day(3)}


@pytest.mark.parametrize("is_archive_expired", [False, True])
def test_rerun_of_old_period_does_not_fail_gradual_drift(monitor, is_archive_expired):
    run_days(monitor, [index // 2 for index in range(20)])
    if is_archive_expired:
        delete_all_but_state(monitor.root)
    monitor.run(get_day(1), 1)
    monitor.run(get_day(19), 10)
    monitor.run(get_day(20), 10)
    assert set(monitor.read_statuses().values()) == {"ok"}


def test_truncated_window_does_not_fail_period_that_passed(monitor):
    run_days(monitor, [0, 0, 0, 0, 2, 2, 2, 4, 4])
    delete_all_but_state(monitor.root)
    monitor.run(get_day(5), 1)
    monitor.run(get_day(6), -1)
    assert monitor.read_statuses()[get_day(7)] == "ok"


def test_replay_is_done_once_and_stops_when_change_leaves_window(monitor):
    run_days(monitor, [0] * 14)
    monitor.run(get_day(1), 1)
    assert monitor.replayed_labels == [get_day(index) for index in range(2, 7)]
    monitor.replayed_labels.clear()
    run_days(monitor, [0, 0], start=14)
    monitor.run(get_day(15), 1)
    assert monitor.replayed_labels == []


def test_replay_of_list_of_results_is_done_once(monitor):
    results, _ = run_in_memory(monitor, [0] * 4)
    results.append(monitor.run_in_memory(get_day(1), 1, results))
    for index in (4, 5):
        results.append(monitor.run_in_memory(get_day(index), 0, results))
    assert monitor.replayed_labels == [get_day(2), get_day(3)]


def test_tail_of_list_of_results_is_not_replayed(monitor):
    results, _ = run_in_memory(monitor, [index // 2 for index in range(20)])
    assert monitor.run_in_memory(get_day(20), 10, results[-3:]).status == "ok"
    assert monitor.replayed_labels == []


def test_backtest_history_is_bounded(monitor):
    results, state = run_in_memory(monitor, [0] * 5 + [FAULT] * 60)
    assert len(state.entries) <= 12
    assert results[-1].status == "drift"
    assert monitor.replayed_labels == []


def test_reverse_backfill_shows_in_order_verdicts_without_another_run(monitor):
    for index in reversed(range(10)):
        monitor.run(get_day(index), FAULT if index == 5 else index // 2)
    failed = [label for label, status in monitor.read_statuses().items() if status != "ok"]
    assert failed == [get_day(5)]


def test_revised_summary_applies_ignore(monitor):
    monitor.run(get_day(1), -2)
    replace(monitor, ignore=["x"]).run(get_day(2), -2)
    monitor.run(get_day(0), 2)
    _, revised, ignored = read_summaries(monitor.filesystem, monitor.location)
    assert (revised.status, revised.drifted_features, ignored.status) == ("drift", ["x"], "ok")


def test_next_period_reads_the_same_files_at_any_history_length(monitor, monkeypatch):
    def measure_run(index):
        sizes = []
        read = LocalBackend.read

        def record_read(self, *arguments):
            content = read(self, *arguments)
            sizes.append(len(content or b""))
            return content

        with monkeypatch.context() as patch:
            patch.setattr(LocalBackend, "read", record_read)
            patch.setattr(LocalBackend, "list_files", None)
            monitor.run(get_day(index, 10), 0)
        return len(sizes), sum(sizes)

    for index in range(9):
        monitor.run(get_day(index, 10), 0)
    (request_count, byte_count), *_, last = [measure_run(index) for index in range(9, 40)]
    assert last[0] == request_count
    assert last[1] < 1.1 * byte_count


def test_acceptance_is_for_rows_that_were_seen(monitor):
    monitor.run(get_day(0), 10)
    monitor.accept(get_day(0))
    shutil.rmtree(monitor.root / "history" / f"dt={get_day(0)}")
    rewritten = monitor.run(get_day(0), FAULT)
    assert (rewritten.status, bool(rewritten.accepted)) == ("drift", False)
    assert [(item.label, item.value) for item in monitor.window] == [(get_day(0), 10)]
    assert [result.status for result in run_days(monitor, [FAULT, 10], start=1)] == ["drift", "ok"]
    restored = monitor.run(get_day(0), 10)
    assert (restored.status, restored.accepted) == ("ok", EVERYTHING)


def test_acceptance_keeps_user_and_time_until_revoked(monitor):
    run_days(monitor, [10] * 8)
    monitor.accept(get_day(0), ["x"], "grace")
    assert monitor.run(get_day(8), 10).status == "ok"
    (action,) = monitor.list_actions()
    assert (action.period, action.user, bool(action.timestamp)) == (get_day(0), "grace", True)
    (undone,) = monitor.revoke(get_day(0))
    assert monitor.list_actions() == [undone] == [replace(action, undo=undone.undo)]
    assert undone.undo.user == "ada"
    assert monitor.run(get_day(9), 10).status == "drift"
    with raises_code("action_not_found"):
        monitor.revoke(get_day(0))


def test_acceptance_is_for_one_hour(monitor):
    monitor.run(get_hour(0), 10)
    monitor.run(get_hour(1), FAULT)
    with raises_code("ambiguous_period", mentions=[get_hour(0)]):
        monitor.accept(get_day(0))
    monitor.accept(get_hour(0))
    assert monitor.run(get_hour(25), FAULT).status == "drift"
    assert list(monitor.read_statuses().values()) == ["ok", "drift", "drift"]


def test_acceptance_is_refused_if_period_is_rewritten_concurrently(monitor, monkeypatch):
    monitor.run(get_day(0), 10)
    compare_and_swap = LocalBackend.compare_and_swap

    def rewrite_first(*arguments):
        monkeypatch.setattr(LocalBackend, "compare_and_swap", compare_and_swap)
        monitor.run(get_day(0), FAULT)
        return compare_and_swap(*arguments)

    monkeypatch.setattr(LocalBackend, "compare_and_swap", rewrite_first)
    with raises_code("result_changed"):
        monitor.accept(get_day(0))


def test_compare_and_swap_requires_expected_version(root):
    path = f"{root}/file"
    backend = ToyMonitor(root).filesystem.get_backend(path)
    assert backend.read_versioned(path) is None
    assert backend.compare_and_swap(path, b"a", None)
    assert not backend.compare_and_swap(path, b"b", None)
    _, version = backend.read_versioned(path)
    assert backend.compare_and_swap(path, b"c", version)
    assert not backend.compare_and_swap(path, b"d", version)
    assert backend.read(path) == b"c"
    backend.delete(path)
    assert not backend.compare_and_swap(path, b"e", version)


def test_runs_that_read_one_state_lose_nothing(monitor, root):
    monitor = ToyMonitor(root)
    writers = [monitor.open_writer(get_day(index)) for index in range(7)]
    for index, writer in reversed(list(enumerate(writers))):
        result = monitor.evaluate(get_day(index), index // 2, writer.history)
        writer.write(result, monitor.compute_failures)
    assert monitor.read_statuses() == {get_day(index): "ok" for index in range(7)}


def test_concurrent_runs_and_acceptances_lose_nothing(monitor):
    monitor.run(get_day(0), 0)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(monitor.accept, get_day(0), names) for names in (["x"], ["y"], [])]
        futures += [pool.submit(monitor.run, get_day(index), 0) for index in range(1, 12)]
    for future in futures:
        future.result()
    assert len(monitor.read_statuses()) == 12
    assert len(monitor.list_actions()) == 3


def test_seeds_are_merged_by_label_bounded_and_written_when_they_change(monitor):
    first, second = (
        [result.record for result in run_in_memory(monitor, [value] * count)[0]]
        for value, count in ((0, 3), (1, 5))
    )
    results = [replace(monitor, seeds=first).run(get_day(10), 0)]
    seeds_path = next(monitor.root.rglob("seeds.bin"))
    inode = seeds_path.stat().st_ino
    replace(monitor, seeds=first).run(get_day(11), 0)
    assert seeds_path.stat().st_ino == inode
    results.append(replace(monitor, seeds=second).run(get_day(12), 0))
    in_memory = History([]).with_result(results[0]).with_result(results[1])
    listed = build_history(results, ToyResult, get_day(13), AcceptedChanges())
    for seeds in (monitor.open_writer(get_day(13)).history.seeds, in_memory.seeds, listed.seeds):
        assert [seed.statistics.value for seed in seeds] == [0, 0, 1, 1]
    inode = seeds_path.stat().st_ino
    monitor.run(get_day(20), 0)
    assert seeds_path.stat().st_ino != inode


def test_other_monitor_with_same_name_is_refused_but_rerun_and_refit_are_not(monitor):
    first = replace(monitor, output_name="first")
    first.run(get_day(0), FAULT)
    with raises_code("history_in_use"):
        replace(monitor, output_name="second", reference_id="other").run(get_day(0), 0)
    assert monitor.read_statuses() == {get_day(0): "drift"}
    assert '"drift"' in next(monitor.root.glob("history/dt=*/result.json")).read_text()
    replace(first, reference_id="refit").run(get_day(0), FAULT)
    replace(first, reference_id="refit", output_name="moved").run(get_day(0), 0)
    assert monitor.read_statuses() == {get_day(0): "ok"}


@pytest.mark.parametrize(
    ("directory", "partition"),
    [
        ("dt=2027-01-02", ""),
        ("dt=2027-01-02/hour=03", ""),
        ("2027/01/02/03", ""),
        ("month=2027-01", ""),
        ("day=17", ""),
        ("dt=2027-01-02/run=4f2a", ""),
        ("dt=2027-01-02/1798848000", ""),
        ("scheduled__2027-01-02T00:00:00+00:00", ""),
        ("drift-result.churn/dt=2027-01-02", ""),
        ("region=eu/dt=2027-01-02", "region=eu"),
        ("dt=2027-01-02/store=12/hour=03", "store=12"),
        ("v2/eu_2027-01-02", "v2/eu_"),
    ],
)
def test_partition_is_path_without_period_and_run(directory, partition):
    root = "s3://bucket/model_20260115"
    assert get_partition(root, f"{root}/{directory}") == partition
    assert get_output_pattern(root, f"{root}/{directory}") == "."


def test_corrupt_state_is_an_error_and_is_rebuilt_once_deleted(monitor):
    run_days(monitor, [0] * 7 + [FAULT])
    state_path = next(monitor.root.rglob("state.bin"))
    content = state_path.read_bytes()
    for corrupt in (b"", content[:30], content[:-1], content[:20] + b"?" + content[21:]):
        state_path.write_bytes(corrupt)
        with raises_code("corrupt_artifact", mentions=[state_path]):
            monitor.run(get_day(8), 0)
    state_path.unlink()
    shutil.rmtree(monitor.root / "history" / f"dt={get_day(0)}")
    monitor.run(get_day(8), 0)
    assert list(monitor.read_statuses().values()) == ["ok"] * 7 + ["drift", "ok"]
