"""The loss verdict on the UCI Adult census data (Becker and Kohavi, CC BY 4.0).

Run `python -m benchmarks.census adult.data`.
"""

import sys
from collections import defaultdict

import numpy as np
import pandas as pd
import xgboost

from swift_airflow import SWIFTMonitor

COLUMNS = [
    "age", "workclass", "weight", "education", "education_years", "marital_status", "occupation",
    "relationship", "race", "sex", "capital_gain", "capital_loss", "hours", "country", "income",
]  # fmt: skip
REFERENCE_COUNT = 20
BATCH_COUNT = 15  # For each reference.
SHUFFLED_BATCH_COUNT = 3  # The batches that are also tested with one column shuffled.
BATCH_ROW_COUNT = 2000


def main(path: str) -> None:
    X = pd.read_csv(path, names=COLUMNS, skipinitialspace=True, na_values="?")
    y = (X.pop("income") == ">50K").astype(int)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    rng = np.random.default_rng(0)
    training_indices, held_out_indices = np.split(rng.permutation(len(X)), [12_000])
    model = xgboost.XGBClassifier(max_depth=4, learning_rate=0.1, enable_categorical=True)
    model.fit(X.iloc[training_indices], y.iloc[training_indices])

    clean_outcomes = []
    shuffled_outcomes = defaultdict(list)
    for _ in range(REFERENCE_COUNT):
        reference_indices, monitored_indices = np.split(rng.permutation(held_out_indices), [8000])
        monitor = SWIFTMonitor(model).fit(X.iloc[reference_indices], y.iloc[reference_indices])
        top_features = sorted(monitor.importances_, key=monitor.importances_.__getitem__)[-4:]
        for batch_index in range(BATCH_COUNT):
            indices = rng.choice(monitored_indices, BATCH_ROW_COUNT, replace=False)
            result = monitor.test_loss(X.iloc[indices], y.iloc[indices])
            scan = result.scan
            assert scan is not None
            clean_outcomes.append([result.status != "ok", bool(scan.changes), bool(scan.start)])
            if batch_index >= SHUFFLED_BATCH_COUNT:
                continue
            for name in top_features:
                shuffled = X.iloc[indices].assign(**{name: X[name].array[rng.permutation(indices)]})
                result = monitor.test_loss(shuffled, y.iloc[indices])
                is_ranked_first = result.features[0].name == name
                is_named_first = result.degraded_features[:1] == [name]
                is_degraded = result.status == "degraded"
                shuffled_outcomes[name].append([is_ranked_first, is_named_first, is_degraded])

    degraded_rate, change_rate, rise_rate = np.mean(clean_outcomes, axis=0)
    print(
        f"{len(clean_outcomes)} clean splits: {degraded_rate:.1%} degraded; "
        f"scan {change_rate:.1%} any change, {rise_rate:.1%} a rise"
    )
    for name, outcomes in shuffled_outcomes.items():
        ranked_rate, named_rate, degraded_rate = np.mean(outcomes, axis=0)
        print(
            f"{name} shuffled, {len(outcomes)} runs: {ranked_rate:.0%} ranked first, "
            f"{named_rate:.0%} named first, {degraded_rate:.0%} degraded"
        )


if __name__ == "__main__":
    main(sys.argv[1])
