"""Measure the duration of calls and processes, and print each result against its target."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# A small intermediate parent keeps this process's memory out of the child's peak RSS.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
exit_code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)
sys.exit(exit_code not in (0, 3))  # 3 is a verdict other than "ok".
"""


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.peak_megabytes:.0f} MB"


def measure_seconds(
    function: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the minimum duration of `repeats` calls."""
    durations = []
    for _ in range(repeats):
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations)


def measure_process(
    command: Sequence[object],
    repeats: int = 3,
    setup: Callable[[], object] = lambda: None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> ProcessUsage:
    """Return the minimum durations and the maximum memory of `repeats` runs of a command.

    :param setup: Is called before each run, and is not timed.
    """
    wrapped_command = [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, command)]
    runs = []
    for _ in range(repeats):
        setup()
        output = subprocess.check_output(wrapped_command, env=env, cwd=cwd)
        runs.append([float(value) for value in output.split()])
    seconds, cpu_seconds, megabytes = zip(*runs, strict=True)
    return ProcessUsage(min(seconds), min(cpu_seconds), max(megabytes))


def build_python_command(script: str, *arguments: object) -> list[object]:
    return [sys.executable, "-c", script, *arguments]


def print_result(label: str, text: str, is_met: bool | None = None, target: str = "") -> None:
    """Print a result, and whether it meets its target, if it has one."""
    outcome = "" if is_met is None else f"  [{target}: {'met' if is_met else 'MISSED'}]"
    print(f"{label:<58} {text}{outcome}", flush=True)


def print_speedup(label: str, seconds: float, peer_seconds: float, target: float) -> None:
    """Print peer_seconds / seconds, which should be at least `target`."""
    speedup = peer_seconds / seconds
    text = f"{seconds:.3g} s against {peer_seconds:.3g} s: {speedup:.1f}x faster"
    print_result(label, text, speedup >= target, f"{target}x")


def print_ratio(label: str, value: float, baseline: float, target: float, unit: str = "s") -> None:
    """Print value / baseline, which should be at most `target`."""
    ratio = value / baseline
    text = f"{value:.3g} {unit} against {baseline:.3g} {unit}: {ratio:.2f}x"
    print_result(label, text, ratio <= target, f"at most {target}x")


def print_process_speedup(
    label: str, usage: ProcessUsage, peer_usage: ProcessUsage, target: float
) -> None:
    print_speedup(label, usage.seconds, peer_usage.seconds, target)
    _print_resources(usage, peer_usage)


def print_process_ratio(
    label: str, usage: ProcessUsage, baseline: ProcessUsage, target: float
) -> None:
    print_ratio(label, usage.seconds, baseline.seconds, target)
    _print_resources(usage, baseline)


def _print_resources(usage: ProcessUsage, other_usage: ProcessUsage) -> None:
    cpu_times = f"{usage.cpu_seconds:.3g} s against {other_usage.cpu_seconds:.3g} s"
    print_result("  CPU time and memory", f"{cpu_times}; {usage.peak_megabytes:.0f} MB")
