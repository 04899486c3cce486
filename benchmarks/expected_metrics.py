"""The error of metric estimates without labels, relative to assuming the reference's metric.

    python -m benchmarks.expected_metrics DIRECTORY [SET ...]

PEERS_PYTHON must be the path of a Python that has NannyML.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

from benchmarks.panel import FILE_SETS, Panel, load_panel
from swift_airflow import DriftResult, SWIFTMonitor

_HEADERS = ["ours", "NannyML", "ours, given", "NannyML, same", "given", "in band"]


def add_predictions(panel: Panel, rows: pd.DataFrame) -> pd.DataFrame:
    matrix = xgboost.DMatrix(rows[panel.features], enable_categorical=True)
    return rows.assign(prediction=panel.model.predict(matrix))


def compute_metric(panel: Panel, rows: pd.DataFrame) -> float:
    """Compute the accuracy of a classifier, or the MAE of a regressor."""
    rows = add_predictions(panel, rows)
    if panel.is_binary:
        return ((rows.prediction >= 0.5) == rows.y).mean()
    return (rows.prediction - rows.y).abs().mean()


def estimate_with_nannyml(panel: Panel) -> np.ndarray:
    """Return NannyML's estimate of the metric in each monitored period."""
    rows = pd.concat([panel.reference, *(rows for _, rows in panel.periods)])
    script_path = Path(__file__).with_name("nannyml_estimates.py")
    with tempfile.TemporaryDirectory() as directory:
        rows_path = Path(directory, "rows.parquet")
        output_path = Path(directory, "estimates.json")
        add_predictions(panel, rows).to_parquet(rows_path)
        python = os.environ["PEERS_PYTHON"]
        subprocess.run([python, "-W", "ignore", script_path, rows_path, output_path], check=True)
        return np.array(json.loads(output_path.read_text()))


def compare_estimates(panel: Panel) -> list[float]:
    """Return the values under `_HEADERS`.

    The first two are our relative error and NannyML's over all periods, where the reference's
    metric replaces an estimate that we withhold. The next two are over the periods that have our
    estimate. The last two are the fraction of such periods, and the fraction of them in its band.
    """
    reference = panel.reference
    monitor = SWIFTMonitor(panel.model)
    monitor.fit(reference[panel.features], reference.y, reference.period)
    results: list[DriftResult] = []
    for day, rows in panel.periods:
        results.append(monitor.test(rows[panel.features], day=day, history=results))
    metric = "accuracy" if panel.is_binary else "mae"
    actual = np.array([compute_metric(panel, rows) for _, rows in panel.periods])
    baseline = compute_metric(panel, reference)
    estimates = np.array([result.expected_metrics.get(metric, baseline) for result in results])
    has_estimate = np.array([metric in result.expected_metrics for result in results])
    is_in_band = [
        result.expected_bands[metric][0] <= value <= result.expected_bands[metric][1]
        for result, value in zip(results, actual, strict=True)
        if metric in result.expected_bands
    ]
    # (3, periods): our errors, NannyML's, and the baseline's.
    errors = np.abs([estimates - actual, estimate_with_nannyml(panel) - actual, baseline - actual])
    relative_errors = []
    for selected_errors in (errors, errors[:, has_estimate]):
        relative_errors += list(selected_errors[:2].mean(axis=1) / selected_errors[2].mean())
    return [*relative_errors, has_estimate.mean(), np.mean(is_in_band)]


def print_row(name: str, values: Iterable[float]) -> None:
    print(f"{name:<12}", *(f"{value:>14.3f}" for value in values), flush=True)


def main(directory: str, *names: str) -> None:
    print(f"{'set':<12}", *(f"{header:>14}" for header in _HEADERS))
    table = []
    for name in names or FILE_SETS:
        table.append(compare_estimates(load_panel(name, directory)))
        print_row(name, table[-1])
    print_row("mean", np.mean(table, axis=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
