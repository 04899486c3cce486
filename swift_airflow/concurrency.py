"""Thread pool helpers and range splitting. Importing this module loads no numerical library."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from threading import Semaphore
from typing import Any

from swift_airflow.exceptions import InputError

# One permit for each thread that the enclosing `thread_map` calls may still start.
_thread_permits: ContextVar[Semaphore | None] = ContextVar("thread_permits", default=None)


def get_thread_count() -> int:
    """Return SWIFT_AIRFLOW_THREADS if it is set, or else the number of available cores."""
    value = os.environ.get("SWIFT_AIRFLOW_THREADS")
    if not value:
        return _count_available_cores()
    if not value.isdecimal() or int(value) < 1:
        raise InputError(
            f"SWIFT_AIRFLOW_THREADS must be a positive integer; got {value!r}.",
            code="invalid_setting",
        )
    return int(value)


def thread_map[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item]
) -> list[Output]:
    """Apply `function` to all `items` on threads, and return the results in order.

    The calling thread also runs tasks, which keeps the overhead of short tasks low. Nested calls
    share the outermost call's limit of `get_thread_count()` running threads.
    """
    tasks = deque(enumerate(items))
    results: list[Any] = [None] * len(tasks)
    thread_count = get_thread_count()
    enclosing_permits = _thread_permits.get()
    permits = enclosing_permits or Semaphore(thread_count - 1)
    workers: list[Future[None]] = []

    def start_workers() -> None:
        while tasks and len(workers) < len(results) - 1 and permits.acquire(blocking=False):
            workers.append(pool.submit(run_tasks, is_worker=True))

    def run_tasks(is_worker: bool) -> None:
        try:
            with _thread_permits.set(permits):
                while task := _pop_task(tasks):
                    if not is_worker:
                        start_workers()  # Before each task, as another thread may have finished.
                    index, item = task
                    results[index] = function(item)
        finally:
            tasks.clear()  # After an error, the other threads stop too.
            if is_worker or enclosing_permits is None:  # A nested caller returns to its own task.
                permits.release()

    with ThreadPoolExecutor(thread_count) as pool:
        run_tasks(is_worker=False)
    for worker in workers:
        worker.result()
    return results


def thread_imap[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], workers: int | None = None
) -> Iterator[Output]:
    """Yield `function(item)` in order, with at most one buffered result per thread.

    :param items: Consumed lazily, on the calling thread.
    :param workers: The number of threads. The default is `get_thread_count()`.
    """
    workers = workers or get_thread_count()
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(function, items, buffersize=workers)


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, producing the next one on another thread. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: next(items, None))
        while (item := future.result()) is not None:
            future = pool.submit(lambda: next(items, None))
            yield item


def split_range(total: int, size: int) -> list[tuple[int, int]]:
    """Split range(total) into (start, stop) pairs of at most max(size, 1) items."""
    size = max(size, 1)
    return [(start, min(start + size, total)) for start in range(0, total, size)]


def split_range_by_thread(total: int) -> list[tuple[int, int]]:
    """Split range(total) into at most one (start, stop) pair per thread."""
    return split_range(total, math.ceil(total / get_thread_count()))


@cache
def _count_available_cores() -> int:
    """Count the cores within the CPU affinity and, unlike `os.process_cpu_count`, cgroup quota."""
    import joblib  # The import takes about 0.1 s, and loads NumPy.

    return joblib.cpu_count()


def _pop_task[Task](tasks: deque[Task]) -> Task | None:
    try:
        return tasks.popleft()
    except IndexError:
        return None
