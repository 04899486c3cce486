"""Replay the drift verdict forward in time, with the earlier periods as each period's history.

    python -m benchmarks.forward [--directory PANEL] [--held-out] [--quick] [--nannyml] [SET ...]

The reference precedes the monitored periods, settings are the defaults, and no change is accepted.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from benchmarks.nannyml_drift import NannyMLDetector
from benchmarks.panel import (
    MIN_PERIOD_ROWS,
    Fault,
    Panel,
    inject_fault,
    load_panel,
)
from benchmarks.set_options import build_parser, run_on_all_sets, select_sets

if TYPE_CHECKING:  # This module also runs in the peers' environment, which lacks the package.
    from swift_airflow import DriftResult, SWIFTMonitor

PERSISTENT_PERIOD_COUNT = 20
GRADUAL_PERIOD_COUNT = 10
OUTAGE_PERIOD_COUNT = 3
MIN_SEGMENT_ROWS = 50
SEGMENT_COLUMNS = {
    "flights": "origin",
    "hotels": "hotel",
    "houses": "floors",
    "covid": "gender",
    "force": "sex",
    "baseball": "lg",
    "pizza": "type",
    "stops": "gender",
    "birds": "sky",
    "rodents": "sex",
}
_QUICK_FAULT_COUNT = 6


class Replay:
    """A monitor, and its results on all of a panel's clean periods in time order."""

    def __init__(self, panel: Panel, segment_by: list[str] | None = None) -> None:
        self.panel = panel
        self.monitor = self._fit_monitor(panel.reference, segment_by)
        self.clean_results: list[DriftResult] = []
        for index, (_, rows) in enumerate(panel.periods):
            self.clean_results.append(self.test_period(index, rows, self.clean_results))

    def compute_clean_failure_rate(self) -> float:
        """Compute the fraction of clean periods whose status is not "ok"."""
        return compute_mean([result.status != "ok" for result in self.clean_results])

    def compute_detection_rate(self, fault: Fault) -> float:
        """Compute how often the column is named, when the fault is in a single period."""
        indices = self.panel.injection_indices
        results = [next(self._replay_fault(fault, index, [1.0])) for index in indices]
        return compute_mean([fault.column in result.drifted_features for result in results])

    def compute_persistent_failure_rate(self, fault: Fault) -> float:
        """Compute the fraction of periods that fail, when the fault is in consecutive periods."""
        results = self._replay_centered_fault(fault, [1.0] * PERSISTENT_PERIOD_COUNT)
        return compute_mean([result.status != "ok" for result in results])

    def detects_gradual_fault(self, fault: Fault) -> bool:
        """Return whether the column is named while the fault grows linearly to all rows."""
        fractions = [(step + 1) / GRADUAL_PERIOD_COUNT for step in range(GRADUAL_PERIOD_COUNT)]
        results = self._replay_centered_fault(fault, fractions)
        return any(fault.column in result.drifted_features for result in results)

    def detects_fault_after_outage(self, fault: Fault) -> bool:
        """Return whether the column is named, when some reference periods also have the fault."""
        periods = [rows for _, rows in self.panel.reference.groupby("period")]
        start = len(periods) // 2
        for index in range(start, start + OUTAGE_PERIOD_COUNT):
            periods[index] = inject_fault(periods[index], fault.column, fault.kind)
        monitor = self._fit_monitor(pd.concat(periods))
        day, rows = self.panel.periods[0]
        faulty_rows = inject_fault(rows, fault.column, fault.kind)
        result = monitor.test(faulty_rows[self.panel.features], day=day, history=[])
        return fault.column in result.drifted_features

    def compute_segment_detection_rate(self, segment_column: str, faults: list[Fault]) -> float:
        """Compute how often a fault in one segment is named, together with that segment."""
        is_named = []
        for injection_number, index in enumerate(self.panel.injection_indices):
            rows = self.panel.periods[index][1]
            row_counts = rows[segment_column].value_counts()
            max_row_count = len(rows) - MIN_PERIOD_ROWS
            values = row_counts.index[row_counts.between(MIN_SEGMENT_ROWS, max_row_count)]
            if values.empty:
                continue
            value = values[injection_number % len(values)]
            in_segment = rows[segment_column] == value
            for fault in faults:
                if fault.column == segment_column:
                    continue
                faulty_segment = inject_fault(rows[in_segment], fault.column, fault.kind)
                faulty_rows = pd.concat([rows[~in_segment], faulty_segment])
                result = self.test_period(index, faulty_rows, self.clean_results[:index])
                is_named.append(_has_segment_drift(result, value, fault.column))
        return compute_mean(is_named)

    def _fit_monitor(
        self, reference: pd.DataFrame, segment_by: list[str] | None = None
    ) -> SWIFTMonitor:
        from swift_airflow import SWIFTMonitor

        monitor = SWIFTMonitor(self.panel.model, segment_by=segment_by)
        return monitor.fit(reference[self.panel.features], periods=reference.period)

    def test_period(
        self, index: int, rows: pd.DataFrame, history: list[DriftResult]
    ) -> DriftResult:
        day = self.panel.periods[index][0]
        return self.monitor.test(rows[self.panel.features], day=day, history=history)

    def _replay_fault(
        self, fault: Fault, start: int, fractions: list[float]
    ) -> Iterator[DriftResult]:
        """Yield the results of consecutive periods, each with the fault in a fraction of rows."""
        history = self.clean_results[:start]
        for index, fraction in enumerate(fractions, start):
            rows = inject_fault(self.panel.periods[index][1], fault.column, fault.kind, fraction)
            history.append(self.test_period(index, rows, history))
            yield history[-1]

    def _replay_centered_fault(self, fault: Fault, fractions: list[float]) -> Iterator[DriftResult]:
        start = (len(self.panel.periods) - len(fractions)) // 2
        return self._replay_fault(fault, start, fractions)


def compute_mean(values: Sequence[float]) -> float:
    """Compute the mean, or return NaN if there are no values."""
    return float(np.mean(values)) if values else np.nan


def select_faults(panel: Panel, quick: bool) -> list[Fault]:
    """Return a panel's harmful faults, or a random sample of them if `quick` is set."""
    faults = panel.list_harmful_faults()
    if not quick:
        return faults
    indices = np.random.default_rng(0).permutation(len(faults))[:_QUICK_FAULT_COUNT]
    return [faults[index] for index in indices]


def measure_swift_airflow(panel: Panel, faults: list[Fault]) -> dict[str, float]:
    """Return each rate as a fraction, by the header of its table column."""
    replay = Replay(panel)
    detection_rates = {fault: replay.compute_detection_rate(fault) for fault in faults}
    rates = _summarize_rates(replay.compute_clean_failure_rate(), detection_rates)
    # A shuffle does not change a column's distribution, so only its own rate counts it.
    value_faults = [fault for fault in faults if fault.kind != "shuffled"]
    rates["persistent"] = compute_mean(
        [replay.compute_persistent_failure_rate(fault) for fault in value_faults]
    )
    rates["gradual"] = compute_mean([replay.detects_gradual_fault(fault) for fault in value_faults])
    # Each of these needs a fit, so only every fourth fault is used.
    rates["after outage"] = compute_mean(
        [replay.detects_fault_after_outage(fault) for fault in value_faults[::4]]
    )
    if column := SEGMENT_COLUMNS.get(panel.name):
        segmented = Replay(panel, segment_by=[column])
        rates["in segment"] = segmented.compute_segment_detection_rate(column, value_faults)
        rates["more fail"] = segmented.compute_clean_failure_rate() - rates["clean fail"]
    return rates


def measure_nannyml(panel: Panel, faults: list[Fault]) -> dict[str, float]:
    """Return NannyML's rates. It has no history, so it evaluates each period independently."""
    detector = NannyMLDetector(panel.reference[panel.features], panel.reference.period)

    def compute_alert_rate(periods: list[pd.DataFrame], columns: list[str] | None = None) -> float:
        drifted_columns = detector.find_drifted_columns(periods, columns)
        return compute_mean([bool(names) for names in drifted_columns])

    clean_periods = [rows for _, rows in panel.periods]
    clean_failure_rate = compute_alert_rate(clean_periods)
    detection_rates = {}
    for fault in faults:
        faulty_periods = [
            inject_fault(clean_periods[index], fault.column, fault.kind)
            for index in panel.injection_indices
        ]
        detection_rates[fault] = compute_alert_rate(faulty_periods, [fault.column])
    return _summarize_rates(clean_failure_rate, detection_rates)


def measure_all_sets(panel_directory: str | None) -> None:
    run_on_all_sets(main, panel_directory)


def measure_peer(panel_directory: str | None) -> None:
    """Print NannyML's table for the sets in `panel_directory`, using the peers' environment."""
    python = os.environ.get("PEERS_PYTHON")
    if not (panel_directory and python):
        print("This section requires --directory and PEERS_PYTHON.")
        return
    command = [python, "-W", "ignore", "-m", "benchmarks.forward", "--nannyml"]
    subprocess.run([*command, "--directory", panel_directory], check=True)


def main(arguments: list[str] | None = None) -> None:
    """Print a table of percentages, with a row for each set and a row for their mean."""
    parser = build_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="inject only a sample of the faults")
    parser.add_argument("--nannyml", action="store_true", help="measure NannyML instead")
    options = parser.parse_args(arguments)
    measure_rates = measure_nannyml if options.nannyml else measure_swift_airflow
    rates_by_set = {}
    for name in select_sets(options):
        panel = load_panel(name, options.directory)
        rates_by_set[name] = measure_rates(panel, select_faults(panel, options.quick))
    table = pd.DataFrame.from_dict(rates_by_set, orient="index")
    table.loc["mean"] = table.mean()
    print((100 * table).round(1).to_string(na_rep="-"))


def _summarize_rates(
    clean_failure_rate: float, detection_rates: dict[Fault, float]
) -> dict[str, float]:
    shuffle_rates = [rate for fault, rate in detection_rates.items() if fault.kind == "shuffled"]
    return {
        "clean fail": clean_failure_rate,
        "named": compute_mean(list(detection_rates.values())),
        "shuffles": compute_mean(shuffle_rates),
    }


def _has_segment_drift(result: DriftResult, segment_value: object, feature: str) -> bool:
    value_names = {str(segment_value), str(segment_value).removesuffix(".0")}
    return any(
        str(segment.value) in value_names and feature in segment.drifted_features
        for segment in result.drifted_segments
    )


if __name__ == "__main__":
    main()
