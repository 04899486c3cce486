"""Replay weekly retrains, and hourly periods, on real data.

    python -m benchmarks.lifecycle DIRECTORY [retrains] [hours]

Settings are the defaults, and no change is accepted.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.forward import compute_mean
from benchmarks.panel import Fault, Panel, inject_fault, load_panel
from swift_airflow import DriftResult, SWIFTMonitor

DAILY_SETS = ("flights", "hotels", "electricity", "births")
RETRAIN_COUNT = 8
FAULT_COUNT = 3  # For each set.
HOURLY_DAY_COUNT = 42
BUSY_HOUR_ROWS = 50

_DAY = pd.Timedelta(days=1)
_TRAINING_SPAN = 90 * _DAY
_REFERENCE_SPAN = 28 * _DAY
_FAULT_DELAY = 3 * _DAY
_DEAD_FEATURE_COUNT = 4
_INJECTION_STRIDE = 11  # Busy hours. It is prime, so that every hour of the day is tried.


def build_weeks(panel: Panel, fault: Fault | None) -> list[Panel]:
    """Split the served rows, which have the fault from the fourth day, for each week's retrain."""
    first_day = panel.monitored.period.min()
    served = pd.concat([panel.train, panel.reference, panel.monitored])
    served = served[served.period < first_day + 7 * (RETRAIN_COUNT + 1) * _DAY]
    if fault:
        served = pd.concat(
            inject_fault(rows, fault.column, fault.kind)
            if day >= first_day + _FAULT_DELAY
            else rows
            for day, rows in served.groupby("period")
        )
    weeks = []
    for start in pd.date_range(first_day, periods=RETRAIN_COUNT + 1, freq="7D"):
        reference_start = start - _REFERENCE_SPAN
        rows = served[served.period.between(reference_start - _TRAINING_SPAN, start + 6 * _DAY)]
        conditions = [rows.period < reference_start, rows.period < start]
        roles = np.select(conditions, ["train", "reference"], "monitored")
        weeks.append(Panel(panel.name, rows.assign(role=roles)))
    return weeks


def replay_retrains(panel: Panel, fault: Fault | None) -> list[DriftResult]:
    """Return the results of the days with the fault; or of all days, without one."""
    history: list[DriftResult] = []
    for week in build_weeks(panel, fault):
        monitor = SWIFTMonitor(week.model)
        monitor.fit(week.reference[week.features], periods=week.reference.period)
        for day, day_rows in week.periods:
            history.append(monitor.test(day_rows[week.features], period=day, history=history))
    if fault is None:
        return history
    # A change of unit leaves a day unchanged on which the column is 0.
    start = panel.monitored.period.min() + _FAULT_DELAY
    faulty_days = {
        day
        for day, rows in panel.periods
        if pd.Timestamp(day) >= start
        and not inject_fault(rows, fault.column, fault.kind).equals(rows)
    }
    return [result for result in history if result.period in faulty_days]


def measure_retrains(panel_directory: str | None) -> None:
    """Print the clean days that fail, and the days of an open fault on which it is named."""
    for name in DAILY_SETS if panel_directory else ():
        panel = load_panel(name, panel_directory)
        failure_rate = compute_mean([day.status != "ok" for day in replay_retrains(panel, None)])
        # A fault opens only if it harms the model that is being served when it starts.
        first_week = build_weeks(panel, None)[0]
        harmful = {(fault.column, fault.kind) for fault in first_week.list_harmful_faults()}
        faults = [
            item for item in panel.list_harmful_faults() if (item.column, item.kind) in harmful
        ]
        named_rates = {}
        for index in np.random.default_rng(0).permutation(len(faults))[:FAULT_COUNT]:
            fault = faults[index]
            is_named = [
                fault.column in day.drifted_features for day in replay_retrains(panel, fault)
            ]
            named_rates[f"{fault.column}, {fault.kind}"] = round(100 * compute_mean(is_named), 1)
        print(f"{name}: {failure_rate:.1%} of clean days fail; named, %: {named_rates}", flush=True)


def measure_hours(panel_directory: str | None) -> None:
    """Print the clean hours of the flights that fail, and how often a dead column is named."""
    if panel_directory is None:
        return
    panel = load_panel("flights", panel_directory)
    monitor = SWIFTMonitor(panel.model)
    monitor.fit(panel.reference[panel.features], periods=_get_hours(panel.reference))
    importances = monitor.importances_
    features = sorted(importances, key=lambda name: -importances[name])[:_DEAD_FEATURE_COUNT]
    end = panel.monitored.period.min() + HOURLY_DAY_COUNT * _DAY
    monitored = panel.monitored[panel.monitored.period < end]
    history: list[DriftResult] = []
    is_named: dict[tuple[str, str], list[bool]] = {}
    busy_count = 0
    for hour, rows in monitored[panel.features].groupby(_get_hours(monitored)):
        busy_count += len(rows) >= BUSY_HOUR_ROWS
        if len(rows) >= BUSY_HOUR_ROWS and busy_count % _INJECTION_STRIDE == 0:
            for feature, kind in product(features, ("null", "default")):
                result = monitor.test(
                    inject_fault(rows, feature, kind), period=hour, history=history
                )
                is_named.setdefault((feature, kind), []).append(feature in result.drifted_features)
        history.append(monitor.test(rows, period=hour, history=history))
    failure_rate = compute_mean([result.status != "ok" for result in history])
    print(f"{failure_rate:.1%} of {len(history)} clean hours fail")
    for (feature, kind), outcomes in is_named.items():
        print(f"{feature}, {kind}: named in {compute_mean(outcomes):.0%} of {len(outcomes)} hours")


def main() -> None:
    sections = {"retrains": measure_retrains, "hours": measure_hours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="the directory of the sets in benchmarks/panel.py")
    parser.add_argument("sections", nargs="*", choices=list(sections))
    options = parser.parse_args()
    for name in options.sections or sections:
        sections[name](options.directory)


def _get_hours(flights: pd.DataFrame) -> pd.Series:
    return flights.period + pd.to_timedelta(flights.sched_dep_time // 100, unit="h")


if __name__ == "__main__":
    main()
