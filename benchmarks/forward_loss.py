"""Replay the loss verdict forward in time, on clean periods and on injected faults.

    python -m benchmarks.forward_loss [--directory PANEL] [--held-out] [--ablate] [SET ...]

benchmarks/panel.py describes the sets and the gross faults, and benchmarks/subtle.py the subtle
incidents. A fault is caught if its period is degraded, and first if its column then leads
`degraded_features`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.forward import compute_mean
from benchmarks.panel import Panel, inject_fault, load_panel
from benchmarks.set_options import build_parser, select_sets
from benchmarks.subtle import PanelInjector
from swift_airflow import LossResult, SWIFTMonitor
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.incidents import SUBTLE_INCIDENTS
from swift_airflow.core.loss import policy
from swift_airflow.core.loss.window import LossFailureFlags, LossRecord
from swift_airflow.workflows.evaluate_loss import build_loss_detector

MIN_LOSS_INCREASE = 0.1
_HEADERS = ("clean degraded", "no verdict", "gross caught", "first", "subtle caught", "first")
# For each constant that these sets exercise, a value that removes its mechanism or loosens it.
_ABLATIONS = {
    "FEATURE_THRESHOLD": 3.0,
    "BROKEN_FEATURE_THRESHOLD": policy.FEATURE_THRESHOLD,
    "METRIC_THRESHOLD": policy.FEATURE_THRESHOLD,
    "AUC_THRESHOLD": policy.METRIC_THRESHOLD,
    "MAX_COMMON_CORRELATION": 0.0,
    "MIN_DAMAGE": 0.0,
    "NEW_DRIFT_MULTIPLIER": 0.0,
    "MIN_POOLED_POSITIVES": 0,
    "TREND_PERIODS": 1,
    "TREND_DAMAGE_MULTIPLIER": 1.0,
    "TREND_METRIC_MULTIPLIER": 1.0,
    "MIN_AUTOCORRELATION": 0.0,
    "MIN_ONGOING_FRACTION": -1e9,
    "MIN_DAMAGE_FRACTION": 0.0,
    "MIN_RELATIVE_LOSS": 0.0,
    "SUSPECT_FRACTION": 1.0,
    "MIN_NET_FRACTION": -1e9,
}


@dataclass(frozen=True)
class FaultyPeriod:
    period_index: int
    columns: list[str]  # Those that the fault changed.
    record: LossRecord | None


class LossReplay:
    """The results of one set's clean periods and of its faults, from `SWIFTMonitor.test_loss`."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        reference = panel.reference
        self._monitor = SWIFTMonitor(panel.model)
        self._monitor.fit(reference[panel.features], reference.y, reference.period)
        self._clean_results: list[LossResult] = []
        for index, (_, rows) in enumerate(panel.periods):
            self._clean_results.append(self._test_period(index, rows))
        gross = [
            self._test_fault(
                index,
                [fault.column],
                inject_fault(panel.periods[index][1], fault.column, fault.kind),
            )
            for fault in panel.list_harmful_faults(MIN_LOSS_INCREASE)
            for index in panel.injection_indices
        ]
        injector = PanelInjector(panel)
        subtle = [
            self._test_fault(item.period_index, item.changed_columns, item.rows)
            for item in injector.iter_injections(injector.list_harmful_pairs(SUBTLE_INCIDENTS))
        ]
        self._fault_groups = gross, subtle

    def measure_rates(self) -> list[float]:
        """Return the fractions of `_HEADERS`."""
        flags = [_get_flags(result.record) for result in self._clean_results]
        return self._compute_rates(flags, lambda fault: _get_flags(fault.record))

    def measure_rates_again(self) -> list[float]:
        """Evaluate the stored statistics with the present `policy`, and all earlier periods."""
        reference = self._monitor.reference_
        detector = build_loss_detector(reference, reference.settings)
        records: list[LossRecord | None] = []

        def evaluate_record(record: LossRecord | None, index: int) -> LossFailureFlags:
            if record is None:
                return _get_flags(None)
            earlier = list(filter(None, records[:index]))
            return detector.detect_degradation(record.statistics, AcceptedChanges(), earlier).flags

        for index, result in enumerate(self._clean_results):
            failures = evaluate_record(result.record, index)
            records.append(result.record and replace(result.record, failures=failures))
        return self._compute_rates(
            list(map(_get_flags, records)),
            lambda fault: evaluate_record(fault.record, fault.period_index),
        )

    def _compute_rates(
        self,
        clean: list[LossFailureFlags],
        evaluate_fault: Callable[[FaultyPeriod], LossFailureFlags],
    ) -> list[float]:
        rates = [
            compute_mean([flags.status == status for flags in clean])
            for status in ("degraded", "insufficient_data")
        ]
        for faults in self._fault_groups:
            is_first = [
                bool(flags.columns) and flags.columns[0] in fault.columns
                for fault in faults
                if (flags := evaluate_fault(fault)).status == "degraded"
            ]
            rates += [len(is_first) / len(faults) if faults else np.nan, compute_mean(is_first)]
        return rates

    def _test_period(self, index: int, rows: pd.DataFrame) -> LossResult:
        day, history = self._panel.periods[index][0], self._clean_results[:index]
        return self._monitor.test_loss(rows[self._panel.features], rows.y, day=day, history=history)

    def _test_fault(self, index: int, columns: list[str], rows: pd.DataFrame) -> FaultyPeriod:
        return FaultyPeriod(index, columns, self._test_period(index, rows).record)


def measure_all_sets(panel_directory: str | None) -> None:
    """Print tables for the sets in `panel_directory`, if any, and for the held-out sets."""
    if panel_directory:
        main(["--directory", panel_directory])
    main(["--held-out"])


def main(arguments: list[str] | None = None) -> None:
    """Print a row of percentages as each set finishes, and then their mean."""
    parser = build_parser(__doc__)
    parser.add_argument("--ablate", action="store_true", help="also change each constant in turn")
    options = parser.parse_args(arguments)
    print(f"{'':<34}" + "".join(f"{header:>16}" for header in _HEADERS))
    replays = []
    for name in select_sets(options):
        replays.append(LossReplay(load_panel(name, options.directory)))
        _print_means(name, [replays[-1].measure_rates()])
    _print_means("mean", [replay.measure_rates() for replay in replays])
    if options.ablate:
        _print_means("no change", [replay.measure_rates_again() for replay in replays])
    for name, value in _ABLATIONS.items() if options.ablate else ():
        with mock.patch.object(policy, name, value):
            _print_means(f"{name}={value:g}", [replay.measure_rates_again() for replay in replays])


def _get_flags(record: LossRecord | None) -> LossFailureFlags:
    return record.failures if record else LossFailureFlags(skip_reason="few labels")


def _print_means(name: str, rates: list[list[float]]) -> None:
    cells = "".join(f"{100 * rate:>16.1f}" for rate in pd.DataFrame(rates).mean())
    print(f"{name:<34}{cells}", flush=True)


if __name__ == "__main__":
    main()
