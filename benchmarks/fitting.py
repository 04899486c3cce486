"""The duration of SWIFTMonitor.fit, including the conversion and validation of the model."""

from unittest import mock

import swift
import xgboost

from benchmarks.synthetic_data import make_data, train_standard_model
from benchmarks.timing import measure_seconds, print_ratio, print_result, print_speedup
from swift_airflow import SWIFTMonitor
from swift_airflow.core import fitting


def measure_standard_fit() -> None:
    booster = train_standard_model().get_booster()
    X = make_data(20_000)[0].astype("float32")
    seconds = measure_seconds(lambda: SWIFTMonitor(booster).fit(X), repeats=5)
    peer_seconds = measure_seconds(lambda: swift.SWIFTMonitor(booster).fit(X), repeats=2)
    label = "fit, 20,000 fresh rows, against swift-monitoring"
    print_speedup(label, seconds, peer_seconds, target=20)


def measure_wide_fit() -> None:
    model = xgboost.XGBRegressor(colsample_bytree=0.05, n_estimators=200)
    booster = model.fit(*make_data(10_000, 1000)).get_booster()
    X = make_data(10_000, 1000, seed=1)[0]
    seconds = measure_seconds(lambda: SWIFTMonitor(model).fit(X), repeats=5)
    peer_seconds = measure_seconds(
        lambda: booster.predict(xgboost.DMatrix(X), pred_contribs=True), repeats=2
    )
    label = "fit, 1,000 features, against XGBoost's SHAP values"
    print_speedup(label, seconds, peer_seconds, target=4)


def measure_scaling() -> None:
    """Measure how durations grow with ten times the rows, and with ten times the periods."""
    large = make_data(10_000_000)[0]
    small = large[: len(large) // 10]
    monitor = SWIFTMonitor(train_standard_model())
    small_seconds = measure_seconds(lambda: monitor.fit(small), repeats=1)
    large_seconds = measure_seconds(lambda: monitor.fit(large), repeats=1)
    print_ratio("fit, 10 million rows against 1 million", large_seconds, small_seconds, target=3)
    with mock.patch.object(fitting, "MAX_EXPLAINED_ROWS", 2 * len(large)):
        exact_monitor = SWIFTMonitor(train_standard_model()).fit(large)
    _print_sampling_errors(monitor, exact_monitor)

    large_seconds = measure_seconds(lambda: monitor.test(large), repeats=2)
    small_seconds = measure_seconds(lambda: monitor.test(small), repeats=2)
    print_ratio("test, 10 million rows against 1 million", large_seconds, small_seconds, target=11)

    X = large[:200_000]
    large_seconds = measure_seconds(lambda: monitor.fit(X, periods=X.index % 1000), repeats=1)
    small_seconds = measure_seconds(lambda: monitor.fit(X, periods=X.index % 100), repeats=1)
    print_ratio("fit, 1,000 periods against 100", large_seconds, small_seconds, target=11)


def _print_sampling_errors(sampled_monitor: SWIFTMonitor, exact_monitor: SWIFTMonitor) -> None:
    """Print the largest error of any feature's score, as a fraction of its threshold."""
    X = make_data(20_000, seed=1)[0]
    frames = {
        "no drift": X,
        "all shifted by 0.2 sd": X + 0.2,
        "all shifted by 1 sd": X + 1,
        "all scaled by 3": X * 3,
        "all constant at 0": X * 0,
    }
    for name, frame in frames.items():
        scores = sampled_monitor.score(frame)
        error = max(
            abs(scores[feature.name] - feature.score) / feature.limit
            for feature in exact_monitor.test(frame).features
        )
        print_result(f"  score error, {name}", f"{error:.2%} of the limit", error <= 0.01, "1%")
