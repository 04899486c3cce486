"""Fit and test times on extreme model shapes.

The peer only computes the SHAP values, which every implementation of the fit needs.
"""

from collections.abc import Callable

import lightgbm
import numpy as np
import pandas as pd
import shap
import xgboost
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestRegressor

from benchmarks.synthetic_data import make_data
from benchmarks.timing import measure_seconds, print_result, print_speedup
from swift_airflow import SWIFTMonitor

type ModelAndData = tuple[BaseEstimator, pd.DataFrame]

REFERENCE_ROW_COUNT = 10_000
TRAINERS: dict[str, Callable[[], ModelAndData]] = {
    "3,000 trees": lambda: _train_model(
        xgboost.XGBRegressor(n_estimators=3000, learning_rate=0.01), 10_000
    ),
    "LightGBM, 255 leaves": lambda: _train_model(
        lightgbm.LGBMRegressor(num_leaves=255, verbose=-1), 50_000
    ),
    "forest of depth 25": lambda: _train_model(
        RandomForestRegressor(20, max_depth=25, max_features=0.3, n_jobs=-1), 30_000
    ),
    "10 classes": lambda: _train_model(
        xgboost.XGBClassifier(n_estimators=50), 10_000, class_count=10
    ),
    "10,000 categories": lambda: _train_categorical_model(category_count=10_000),
    "50,000 thresholds on a feature": lambda: _train_model(
        RandomForestRegressor(10, max_depth=22, n_jobs=-1), 50_000, feature_count=2
    ),
}


def measure_model_shapes() -> None:
    for name, train_model in TRAINERS.items():
        model, X = train_model()
        reference = X[:REFERENCE_ROW_COUNT]
        batch = X.sample(5000, random_state=0)
        monitor = SWIFTMonitor(model)
        seconds = measure_seconds(lambda: monitor.fit(reference), repeats=2)
        print_speedup(f"fit, {name}", seconds, _estimate_peer_seconds(model, reference), target=1)
        seconds = measure_seconds(lambda: monitor.test(batch), repeats=2)
        max_bucket_count = max(map(len, monitor.bucket_sets_.values()))
        print_result(f"test, {name}", f"{seconds:.3g} s; up to {max_bucket_count:,} buckets")


def _train_model(
    model: BaseEstimator, row_count: int, feature_count: int = 30, class_count: int | None = None
) -> ModelAndData:
    X, y = make_data(row_count, feature_count)
    return model.fit(X, y if class_count is None else pd.qcut(y, class_count, labels=False)), X


def _train_categorical_model(category_count: int) -> ModelAndData:
    X, y = make_data(100_000, 5)
    codes = np.random.default_rng(0).integers(0, category_count, len(X))
    X["shop"] = pd.Categorical.from_codes(codes, [f"shop {code}" for code in range(category_count)])
    return xgboost.XGBRegressor(n_estimators=100, enable_categorical=True).fit(X, y + codes % 3), X


def _estimate_peer_seconds(model: BaseEstimator, X: pd.DataFrame) -> float:
    """Extrapolate from a sample of the rows, as both peers are linear in the row count."""
    if isinstance(model, xgboost.XGBModel):
        sample = X[:2000]
        matrix = xgboost.DMatrix(sample, enable_categorical=True)
        booster = model.get_booster()
        seconds = measure_seconds(lambda: booster.predict(matrix, pred_contribs=True), repeats=1)
    else:
        sample = X[:100]
        explainer = shap.TreeExplainer(model)
        seconds = measure_seconds(
            lambda: explainer.shap_values(sample, check_additivity=False), repeats=1
        )
    return seconds * len(X) / len(sample)
