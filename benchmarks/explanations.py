"""The accuracy of an alert's impact estimate and of its suggested cause, on injected faults.

    python -m benchmarks.explanations DIRECTORY [SET ...]

benchmarks/panel.py describes the sets.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.panel import FAULT_KINDS, FILE_SETS, UNIT_FACTORS, Panel, inject_fault, load_panel
from swift_airflow import SWIFTMonitor

TOP_FEATURE_COUNT = 6
MIN_CHANGED_FRACTION = 0.01  # Of decisions. Below this, the true value rests on a few rows.
FAULT_KINDS_BY_CAUSE_CODE = {"unit_change": list(UNIT_FACTORS), "default_value": ["default"]}


def explain_faults(panel: Panel) -> Iterator[dict[str, object]]:
    """Inject faults into the most important features, and yield a record for each detected one.

    "predictions" and "decisions" are the ratios of the estimated change to the true change.
    """
    reference = panel.reference
    threshold = float(reference.y.mean()) if panel.is_binary else None
    monitor = SWIFTMonitor(panel.model, decision_threshold=threshold)
    monitor.fit(reference[panel.features], periods=reference.period)
    ranked_features = sorted(panel.features, key=lambda name: -monitor.importances_[name])
    for rank, column in enumerate(ranked_features[:TOP_FEATURE_COUNT]):
        for offset, kind in enumerate(FAULT_KINDS):
            day, rows = panel.periods[(rank + offset) % 5]
            is_categorical = rows[column].dtype == "category"
            if is_categorical and kind in UNIT_FACTORS:
                continue
            faulty_rows = inject_fault(rows, column, kind)
            result = monitor.test(faulty_rows[panel.features], day=day, history=[])
            if column not in result.drifted_features:
                continue
            impact = result.impact
            assert impact is not None
            clean_predictions = panel.predict(rows)
            faulty_predictions = panel.predict(faulty_rows)
            prediction_change = np.abs(clean_predictions - faulty_predictions).mean()
            decision_ratio = np.nan
            if threshold and impact.changed_decisions is not None:
                is_changed = (clean_predictions >= threshold) != (faulty_predictions >= threshold)
                if is_changed.mean() >= MIN_CHANGED_FRACTION:
                    decision_ratio = impact.changed_decisions / is_changed.mean()
            feature = next(feature for feature in result.features if feature.name == column)
            yield {
                "kind": kind,
                "is_categorical": is_categorical,
                "cause_code": feature.cause_code,
                "predictions": impact.prediction_change / prediction_change,
                "decisions": decision_ratio,
            }


def main(directory: str, *names: str) -> None:
    panels = [load_panel(name, directory) for name in names or FILE_SETS]
    faults = pd.DataFrame([record for panel in panels for record in explain_faults(panel)])
    for quantity in ("predictions", "decisions"):
        ratios = faults[quantity].dropna()
        print(
            f"{quantity}: {len(ratios)} faults; estimate / truth has the median "
            f"{ratios.median():.2f}, and is within a factor of 2 in "
            f"{ratios.between(0.5, 2).mean():.0%}"
        )
    numeric_faults = faults[~faults.is_categorical]
    for cause_code, kinds in FAULT_KINDS_BY_CAUSE_CODE.items():
        is_reported = numeric_faults.cause_code == cause_code
        is_true = numeric_faults.kind.isin(kinds)
        print(
            f"{cause_code}: reported for {is_reported[is_true].sum()} of {is_true.sum()} such "
            f"faults, and for {is_reported[~is_true].sum()} of {(~is_true).sum()} others"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
