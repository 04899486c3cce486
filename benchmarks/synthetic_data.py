"""The synthetic data and the standard model of the speed benchmarks."""

from functools import cache

import numpy as np
import pandas as pd
import xgboost


def make_data(
    row_count: int, feature_count: int = 30, seed: int = 0
) -> tuple[pd.DataFrame, pd.Series]:
    """Generate normal features of decreasing importance, and a noisy target with an interaction."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({f"x{index}": rng.normal(size=row_count) for index in range(feature_count)})
    signal = X.to_numpy() @ (1 / np.sqrt(1 + np.arange(feature_count))) + X.x0 * X.x1
    return X, signal + rng.logistic(size=row_count)


@cache
def train_standard_model() -> xgboost.XGBClassifier:
    """Train 200 trees of depth 6 on 30 features."""
    X, target = make_data(50_000, seed=100)
    model = xgboost.XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1)
    return model.fit(X, target > 0)
