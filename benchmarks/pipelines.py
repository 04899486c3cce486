"""The CPU time with a folded scikit-learn Pipeline against a bare booster, on the same flights."""

import time
from functools import partial

import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import flights
from benchmarks.timing import measure_seconds, print_ratio, print_result
from swift_airflow import SWIFTMonitor

NUMERIC_FEATURES = ["dep_delay", "sched_dep_time", "distance", "air_time", "day"]
CATEGORICAL_FEATURES = ["carrier", "origin", "dest"]

build_classifier = partial(xgboost.XGBClassifier, n_estimators=200, max_depth=6, learning_rate=0.1)
measure_cpu_seconds = partial(measure_seconds, repeats=1, clock=time.process_time)


def measure_pipeline() -> None:
    rows = flights.read_table("flights.csv.zip").sample(frac=1, random_state=0)
    rows = rows.astype(dict.fromkeys(CATEGORICAL_FEATURES, "category"))
    X = rows[NUMERIC_FEATURES + CATEGORICAL_FEATURES]
    y = rows.arr_delay > 15
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), NUMERIC_FEATURES),
        (OneHotEncoder(handle_unknown="ignore"), CATEGORICAL_FEATURES),
    )
    pipeline = make_pipeline(preprocessor, build_classifier())
    booster = build_classifier(enable_categorical=True)
    pipeline_monitor = SWIFTMonitor(pipeline.fit(X[:50_000], y[:50_000]))
    booster_monitor = SWIFTMonitor(booster.fit(X[:50_000], y[:50_000]))

    reference = X[50_000:100_000]
    booster_monitor.fit(reference[:1000])  # Loads the kernels.
    pipeline_seconds = measure_cpu_seconds(lambda: pipeline_monitor.fit(reference))
    booster_seconds = measure_cpu_seconds(lambda: booster_monitor.fit(reference))
    text = f"{pipeline_seconds:.3g} s, {booster_seconds:.3g} s"
    print_result("fit on 50,000 rows: Pipeline, bare booster", text)

    for row_count in (1000, 20_000, 200_000):
        batch = X[100_000 : 100_000 + row_count]
        pipeline_durations = []
        booster_durations = []
        for _ in range(7):  # Alternating exposes both to the same background load.
            pipeline_durations.append(measure_cpu_seconds(lambda: pipeline_monitor.test(batch)))
            booster_durations.append(measure_cpu_seconds(lambda: booster_monitor.test(batch)))
        label = f"a day of {row_count:,} rows: Pipeline against bare booster"
        print_ratio(label, min(pipeline_durations), min(booster_durations), target=1.1)
