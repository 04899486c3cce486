"""The thread count, and the thread pool helpers."""

import os
import subprocess
import sys
import threading
import time

import joblib
import pytest

from swift_airflow import concurrency
from swift_airflow.concurrency import get_thread_count, thread_imap, thread_map
from tests.support import raises_code

TIMEOUT_SECONDS = 30


def test_default_thread_count_is_joblib_cpu_count(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert concurrency._count_available_cores.__wrapped__() == 3


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_invalid_thread_count_raises(monkeypatch, value):
    monkeypatch.setenv("SWIFT_AIRFLOW_THREADS", value)
    with raises_code("invalid_setting", mentions=["SWIFT_AIRFLOW_THREADS", value]):
        get_thread_count()


@pytest.mark.parametrize("thread_count", [1, 4])
def test_nested_thread_maps_share_the_thread_limit(monkeypatch, thread_count):
    monkeypatch.setenv("SWIFT_AIRFLOW_THREADS", str(thread_count))
    running = set()
    running_counts = []

    def run_task(item):
        running.add(threading.get_ident())
        time.sleep(0.002)
        running_counts.append(len(running))
        running.remove(threading.get_ident())
        return item

    results = thread_map(lambda size: thread_map(run_task, range(size)), range(12))
    assert results == [list(range(size)) for size in range(12)]
    assert max(running_counts) <= thread_count


def test_nested_thread_map_uses_idle_threads(monkeypatch):
    monkeypatch.setenv("SWIFT_AIRFLOW_THREADS", "4")
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)
    [arrivals] = thread_map(lambda _: thread_map(lambda _: barrier.wait(), range(4)), [None])
    assert sorted(arrivals) == [0, 1, 2, 3]


def test_thread_map_propagates_an_error(monkeypatch):
    monkeypatch.setenv("SWIFT_AIRFLOW_THREADS", "4")
    with pytest.raises(ZeroDivisionError):
        thread_map(lambda divisor: 1 / divisor, [3, 2, 1, 0, 1])


def test_thread_imap_consumes_items_lazily():
    items = iter(range(100))
    results = thread_imap(str, items, workers=2)
    assert next(results) == "0"
    assert next(items) == 3
    assert list(results) == ["1", "2", *map(str, range(4, 100))]


@pytest.mark.integration
def test_row_and_bucket_types_import_neither_numba_nor_joblib():
    script = (
        "import sys, swift_airflow.core.rows, swift_airflow.core.trees.objective\n"
        "assert not {'numba', 'joblib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
