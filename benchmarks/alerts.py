"""The false alert rate and the fault detection rate, with default settings and no history.

This module also runs in the peers' environment, so it imports each monitoring library lazily.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import flights, setups
from benchmarks.nannyml_drift import NannyMLDetector
from benchmarks.setups import Setup

# Maps a day's rows to whether the day alerts, and the names of the drifted features.
type Detector = Callable[[pd.DataFrame], tuple[bool, list[str]]]

# The defaults were tuned on other days and seeds of these setups. After tuning on one of them,
# change its arguments.
HELD_OUT_SETUPS: dict[str, Callable[[], Setup]] = {
    "heavy-tailed, 4 weeks of reference": partial(setups.build_heavy_tailed, reference_start=150),
    "days of about 100 rows": partial(setups.build_small_days, rotation=2),
    "20 weekly periods": partial(setups.build_weekly, seed=2),
    "10 periods": partial(setups.build_few_periods, rotation=1, first_index=9),
    "regression": partial(setups.build_regression, rotation=1),
    "million-row days": partial(setups.build_payments, seed=2),
}


def fit_swift_airflow(setup: Setup) -> Detector:
    from swift_airflow import SWIFTMonitor

    monitor = SWIFTMonitor(setup.model).fit(setup.reference, periods=setup.periods)

    def detect_drift(rows: pd.DataFrame) -> tuple[bool, list[str]]:
        result = monitor.test(rows)
        return result.status != "ok", result.drifted_features

    return detect_drift


def fit_swift_monitoring(setup: Setup) -> Detector:
    import swift

    monitor = swift.SWIFTMonitor(setup.model.get_booster(), max_samples=3000).fit(setup.reference)

    def detect_drift(rows: pd.DataFrame) -> tuple[bool, list[str]]:
        drifted_features = list(monitor.test(rows).drifted_features)
        return bool(drifted_features), drifted_features

    return detect_drift


def measure_rates(
    name: str,
    setup: Setup,
    fit_detector: Callable[[Setup], Detector],
    day_step: int = 1,
    fault_step: int = 1,
) -> tuple[float, float]:
    """Print and return the fractions of clean days that alert, and of faults that are named.

    :param fault_step: Faults are injected into every such day, of those that `day_step` selects.
    """
    detect_drift = fit_detector(setup)
    days = setup.days[::day_step]
    alert_rate = float(np.mean([detect_drift(rows)[0] for rows in days]))
    rate_by_fault = {}
    for fault_name, (column, transform) in setup.faults.items():
        faulty_days = (
            rows.assign(**{column: transform(rows[column])}) for rows in days[::fault_step]
        )
        is_named = [column in detect_drift(rows)[1] for rows in faulty_days]
        rate_by_fault[fault_name] = np.mean(is_named)
    detection_rate = float(np.mean(list(rate_by_fault.values())))
    worst_fault = min(rate_by_fault, key=rate_by_fault.__getitem__)
    print(
        _format_rates(name, len(days), alert_rate, detection_rate),
        f" (lowest: {worst_fault}, {rate_by_fault[worst_fault]:.0%})",
        flush=True,
    )
    return alert_rate, detection_rate


def measure_nannyml_rates(setup: Setup) -> None:
    """Print NannyML's rates. A call has a high fixed cost, so each one gets all the days."""
    detector = NannyMLDetector(setup.reference, setup.periods)
    has_alert = [bool(columns) for columns in detector.find_drifted_columns(setup.days)]
    is_named = []
    for column, transform in setup.faults.values():
        days = [rows.assign(**{column: transform(rows[column])}) for rows in setup.days]
        is_named += [bool(columns) for columns in detector.find_drifted_columns(days, [column])]
    alert_rate = float(np.mean(has_alert))
    print(_format_rates("NannyML", len(setup.days), alert_rate, float(np.mean(is_named))))


def measure_loss_alert_rate() -> None:
    """Print the fraction of clean days of flights that fail the loss verdict."""
    from swift_airflow import SWIFTMonitor

    training, reference, monitored = setups.split_by_day_of_year(flights.load_flights())
    model = flights.build_classifier().fit(training[flights.FEATURES], training.late)
    monitor = SWIFTMonitor(model).fit(reference, reference.late, reference.date)
    statuses = [monitor.test_loss(rows, rows.late).status for _, rows in monitored.groupby("date")]
    alert_rate = np.mean([status != "ok" for status in statuses])
    print(f"{'flights backtest, loss':<36} {len(statuses):>4} days  {alert_rate:6.1%} degraded")


def measure_all_setups() -> bool:
    """Print the rates of every setup, and return whether they meet their targets."""
    alert_rate, detection_rate = measure_rates(
        "flights backtest", setups.build_flights_backtest(), fit_swift_airflow
    )
    held_out_rates = [
        measure_rates(name, build_setup(), fit_swift_airflow)
        for name, build_setup in HELD_OUT_SETUPS.items()
    ]
    mean_alert_rate, mean_detection_rate = np.mean(held_out_rates, axis=0).tolist()
    print(f"{'held-out mean':<47} {mean_alert_rate:6.1%} alert  {mean_detection_rate:6.1%} named")
    measure_loss_alert_rate()
    return (
        alert_rate <= 0.07
        and detection_rate >= 0.95
        and mean_alert_rate <= 0.1
        and mean_detection_rate >= 0.9
    )


def measure_peers() -> None:
    """Print the rates of swift-monitoring, and of NannyML if PEERS_PYTHON is set."""
    # A full test takes swift-monitoring 30 s, so it gets a subsample and every 25th day.
    setup = setups.build_flights_backtest()
    measure_rates("swift-monitoring", setup, fit_swift_monitoring, day_step=25)
    if python := os.environ.get("PEERS_PYTHON"):
        subprocess.run([python, "-W", "ignore", "-m", "benchmarks.alerts", "nannyml"], check=True)


def _format_rates(name: str, day_count: int, alert_rate: float, detection_rate: float) -> str:
    return f"{name:<36} {day_count:>4} days  {alert_rate:6.1%} alert  {detection_rate:6.1%} named"


if __name__ == "__main__":
    if sys.argv[1:] == ["nannyml"]:
        measure_nannyml_rates(setups.build_flights_backtest())
    else:
        sys.exit(not measure_all_setups())
