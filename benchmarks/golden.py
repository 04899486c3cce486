"""Compare the verdicts on the real data sets with recorded ones, to check a refactoring.

    python -m benchmarks.golden [--directory PANEL] [--write] [SET ...]

The verdicts depend on the trained models, and so on XGBoost's version, which each file names.
"""

import argparse
import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

from benchmarks.forward import SEGMENT_COLUMNS
from benchmarks.panel import (
    FAULT_KINDS,
    FILE_SETS,
    UNIT_FACTORS,
    Panel,
    inject_fault,
    load_panel,
)
from swift_airflow import DriftResult, LossResult, SWIFTMonitor

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
_MAX_DIFF_LINES = 40


def format_drift_result(result: DriftResult) -> str:
    """Format the status, the failed features and segments, and the largest threshold ratio."""
    segments = [f"{segment.column}={segment.value}" for segment in result.drifted_segments]
    ratio = max((feature.ratio for feature in result.features), default=0.0)
    return " ".join([result.status, f"{ratio:.3g}", *result.drifted_features, *segments])


def format_loss_result(result: LossResult) -> str:
    """Format the status, the loss, and the degraded features and metrics."""
    loss = "-" if result.loss is None else f"{result.loss:.4g}"
    return " ".join([result.status, loss, *result.degraded_features, *result.degraded_metrics])


def replay_verdicts(panel: Panel) -> Iterator[str]:
    """Yield a line for each clean period, and for each fault kind in some of the periods."""
    segment_by = [SEGMENT_COLUMNS[panel.name]] if panel.name in SEGMENT_COLUMNS else None
    monitor = SWIFTMonitor(panel.model, segment_by=segment_by)
    monitor.fit(panel.reference[panel.features], panel.reference.y, panel.reference.period)
    drift_history: list[DriftResult] = []
    loss_history: list[LossResult] = []

    def evaluate_period(index: int, rows: pd.DataFrame) -> tuple[DriftResult, LossResult]:
        day = panel.periods[index][0]
        features = rows[panel.features]
        drift = monitor.test(features, day=day, history=drift_history[:index])
        loss = monitor.test_loss(features, rows.y, day=day, history=loss_history[:index])
        return drift, loss

    for index, (day, rows) in enumerate(panel.periods):
        drift, loss = evaluate_period(index, rows)
        drift_history.append(drift)
        loss_history.append(loss)
        yield f"{day} | clean | {format_drift_result(drift)} | {format_loss_result(loss)}"

    numeric_columns = panel.reference[panel.features].select_dtypes("number").columns.tolist()
    rng = np.random.default_rng(0)
    for index in panel.injection_indices:
        day, rows = panel.periods[index]
        for kind in FAULT_KINDS:
            column = str(rng.choice(numeric_columns if kind in UNIT_FACTORS else panel.features))
            drift, loss = evaluate_period(index, inject_fault(rows, column, kind))
            verdicts = f"{format_drift_result(drift)} | {format_loss_result(loss)}"
            yield f"{day} | {column}: {kind} | {verdicts}"


def main() -> None:
    """Print the differences from the golden files, and exit with 1 if there are any."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="the data sets to replay; by default, all recorded")
    parser.add_argument("--directory", help="the directory of the sets that are read from files")
    parser.add_argument("--write", action="store_true", help="record the verdicts")
    options = parser.parse_args()
    recorded = [path.stem for path in sorted(GOLDEN_DIRECTORY.glob("*.txt"))]
    available = [name for name in recorded if options.directory or name not in FILE_SETS]
    has_differences = False
    for name in options.sets or available:
        header = f"# XGBoost {xgboost.__version__}: period | fault | drift verdict | loss verdict"
        lines = [header, *replay_verdicts(load_panel(name, options.directory))]
        path = GOLDEN_DIRECTORY / f"{name}.txt"
        if options.write:
            path.write_text("\n".join(lines) + "\n")
        expected = path.read_text().splitlines()
        differences = list(difflib.unified_diff(expected, lines, n=0, lineterm=""))
        print(f"{name}: {len(lines) - 1} periods, {'different' if differences else 'unchanged'}")
        for line in differences[:_MAX_DIFF_LINES]:
            print(line)
        has_differences |= bool(differences)
    sys.exit(has_differences)


if __name__ == "__main__":
    main()
