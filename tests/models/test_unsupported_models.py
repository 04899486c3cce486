"""Models that require a surrogate, and models that cannot be monitored at all."""

import catboost
import lightgbm as lgb
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn.linear_model import LogisticRegression

from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.registry import read_model
from tests.models.flight_data import CATBOOST_OPTIONS
from tests.support import make_normal_frame, raises_code

X = make_normal_frame(600, 4)
y = (X.x0 + X.x2 > 0).astype(int)


@pytest.mark.parametrize(
    ("build_model", "mention"),
    [
        (lambda: LogisticRegression().fit(X, y), "LogisticRegression"),
        (lambda: xgb.XGBClassifier(booster="gblinear").fit(X, y), "gbtree"),
        (
            lambda: lgb.LGBMClassifier(linear_tree=True, verbose=-1, n_jobs=1).fit(X, y),
            "linear_tree=False",
        ),
        (
            lambda: ensemble.GradientBoostingClassifier(
                n_estimators=2, init=LogisticRegression()
            ).fit(X, y),
            "init=None",
        ),
        (
            lambda: catboost.CatBoostClassifier(2, cat_features=["x1"], **CATBOOST_OPTIONS).fit(
                X.assign(x1=y.astype(str)), y
            ),
            "categorical",
        ),
    ],
)
def test_model_without_exact_forest_allows_surrogate(build_model, mention):
    with raises_code("unsupported_model", UnsupportedModelError, mentions=[mention]):
        read_model(build_model())


@pytest.mark.parametrize(
    ("build_model", "code"),
    [
        (lambda: xgb.XGBRegressor(n_estimators=2).fit(X, X[["x0", "x1"]]), "multi_target_model"),
        (lambda: ensemble.RandomForestRegressor(2).fit(X, X[["x0", "x1"]]), "multi_target_model"),
        (
            lambda: catboost.CatBoostRegressor(
                2, loss_function="MultiRMSE", **CATBOOST_OPTIONS
            ).fit(X, X),
            "multi_target_model",
        ),
        (
            lambda: catboost.CatBoostClassifier(
                2, loss_function="MultiLogloss", **CATBOOST_OPTIONS
            ).fit(X, (X > 0).astype(int)),
            "multi_target_model",
        ),
        (xgb.XGBClassifier, "untrained_model"),
        (xgb.Booster, "untrained_model"),
        (lgb.LGBMClassifier, "untrained_model"),
        (catboost.CatBoostClassifier, "untrained_model"),
        (ensemble.RandomForestClassifier, "untrained_model"),
        (dict, "not_a_model"),
    ],
)
def test_invalid_model_does_not_allow_surrogate(build_model, code):
    with raises_code(code, ModelError) as caught:
        read_model(build_model())
    assert not isinstance(caught.value, UnsupportedModelError)
