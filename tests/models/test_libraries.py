"""Compare every supported model type with its library's predictions and SHAP values."""

import catboost
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import shap
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, tree
from sklearn.base import is_classifier

from swift_airflow import SWIFTMonitor
from swift_airflow.core.trees.treeshap import TreeShap
from swift_airflow.parsing.features import build_example_values
from tests.support import (
    compute_bucket_indices,
    compute_margins,
    make_normal_frame,
    read_and_bucketize,
)


def make_xgboost_factory(model_class=xgb.XGBRegressor, **parameters):
    return lambda: model_class(**{"n_estimators": 6, "max_depth": 4, "n_jobs": 1} | parameters)


def make_lightgbm_factory(model_class=lgb.LGBMRegressor, **parameters):
    return lambda: model_class(
        n_estimators=6, min_child_samples=3, verbose=-1, n_jobs=1, **parameters
    )


def make_catboost_factory(model_class=catboost.CatBoostRegressor, **parameters):
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return lambda: model_class(iterations=6, depth=4, **options, **parameters)


def make_sklearn_factory(model_class, **parameters):
    count_parameter = "max_iter" if "Hist" in model_class.__name__ else "n_estimators"
    return lambda: model_class(**{count_parameter: 5}, random_state=0, **parameters)


MODELS = {
    "xgb binary": ("binary", make_xgboost_factory(xgb.XGBClassifier)),
    "xgb base_score": ("binary", make_xgboost_factory(xgb.XGBClassifier, base_score=0.37)),
    "xgb logitraw": (
        "binary",
        make_xgboost_factory(xgb.XGBClassifier, objective="binary:logitraw"),
    ),
    "xgb hinge": ("binary", make_xgboost_factory(xgb.XGBClassifier, objective="binary:hinge")),
    "xgb dart": ("binary", make_xgboost_factory(xgb.XGBClassifier, booster="dart", rate_drop=0.5)),
    "xgb forest": ("binary", make_xgboost_factory(xgb.XGBRFClassifier)),
    "xgb multiclass": ("multiclass", make_xgboost_factory(xgb.XGBClassifier)),
    "xgb softmax": (
        "multiclass",
        make_xgboost_factory(xgb.XGBClassifier, objective="multi:softmax"),
    ),
    "xgb regression": ("regression", make_xgboost_factory()),
    "xgb pruned": ("regression", make_xgboost_factory(tree_method="exact", gamma=3)),
    "xgb poisson": ("regression", make_xgboost_factory(objective="count:poisson")),
    "xgb gamma": ("regression", make_xgboost_factory(objective="reg:gamma")),
    "xgb tweedie": ("regression", make_xgboost_factory(objective="reg:tweedie")),
    "xgb cox": ("regression", make_xgboost_factory(objective="survival:cox")),
    "xgb l1": ("regression", make_xgboost_factory(objective="reg:absoluteerror")),
    "xgb quantile": (
        "regression",
        make_xgboost_factory(objective="reg:quantileerror", quantile_alpha=0.8),
    ),
    "xgb ranking": ("ranking", make_xgboost_factory(xgb.XGBRanker)),
    "lgb binary": ("binary", make_lightgbm_factory(lgb.LGBMClassifier)),
    "lgb sigmoid": ("binary", make_lightgbm_factory(lgb.LGBMClassifier, sigmoid=2)),
    "lgb dart": (
        "binary",
        make_lightgbm_factory(lgb.LGBMClassifier, boosting_type="dart", drop_rate=0.5),
    ),
    "lgb forest": (
        "binary",
        make_lightgbm_factory(
            lgb.LGBMClassifier, boosting_type="rf", subsample=0.7, subsample_freq=1
        ),
    ),
    "lgb multiclass": ("multiclass", make_lightgbm_factory(lgb.LGBMClassifier)),
    "lgb one-vs-all": (
        "multiclass",
        make_lightgbm_factory(lgb.LGBMClassifier, objective="multiclassova"),
    ),
    "lgb regression": ("regression", make_lightgbm_factory()),
    "lgb zero as missing": ("regression", make_lightgbm_factory(zero_as_missing=True)),
    "lgb no missing": ("regression", make_lightgbm_factory(use_missing=False)),
    "lgb sqrt": ("regression", make_lightgbm_factory(reg_sqrt=True)),
    "lgb tweedie": ("regression", make_lightgbm_factory(objective="tweedie")),
    "lgb quantile": ("regression", make_lightgbm_factory(objective="quantile", alpha=0.8)),
    "lgb ranking": ("ranking", make_lightgbm_factory(lgb.LGBMRanker)),
    "cat binary": ("binary", make_catboost_factory(catboost.CatBoostClassifier)),
    "cat multiclass": ("multiclass", make_catboost_factory(catboost.CatBoostClassifier)),
    "cat regression": ("regression", make_catboost_factory()),
    "cat missing last": ("regression", make_catboost_factory(nan_mode="Max")),
    "cat depthwise": ("regression", make_catboost_factory(grow_policy="Depthwise")),
    "cat lossguide": (
        "multiclass",
        make_catboost_factory(catboost.CatBoostClassifier, grow_policy="Lossguide"),
    ),
    "tree": ("binary", lambda: tree.DecisionTreeClassifier(random_state=0)),
    "tree regression": ("regression", lambda: tree.DecisionTreeRegressor(random_state=0)),
    "random forest": ("binary", make_sklearn_factory(ensemble.RandomForestClassifier)),
    "random forest multiclass": (
        "multiclass",
        make_sklearn_factory(ensemble.RandomForestClassifier),
    ),
    "random forest regression": (
        "regression",
        make_sklearn_factory(ensemble.RandomForestRegressor),
    ),
    "extra trees": ("binary", make_sklearn_factory(ensemble.ExtraTreesClassifier)),
    "boosting": ("binary", make_sklearn_factory(ensemble.GradientBoostingClassifier)),
    "boosting exponential": (
        "binary",
        make_sklearn_factory(ensemble.GradientBoostingClassifier, loss="exponential"),
    ),
    "boosting multiclass": (
        "multiclass",
        make_sklearn_factory(ensemble.GradientBoostingClassifier),
    ),
    "boosting regression": ("regression", make_sklearn_factory(ensemble.GradientBoostingRegressor)),
    "histogram": ("binary", make_sklearn_factory(ensemble.HistGradientBoostingClassifier)),
    "histogram multiclass": (
        "multiclass",
        make_sklearn_factory(ensemble.HistGradientBoostingClassifier),
    ),
    "histogram poisson": (
        "regression",
        make_sklearn_factory(ensemble.HistGradientBoostingRegressor, loss="poisson"),
    ),
}
EDGE_CASE_VALUES = [
    0.0,
    -0.0,
    0.1,
    0.2,
    0.3,
    0.7,
    1e-36,
    -1e-36,
    1e-35,
    2.0**24,
    2.0**24 + 1,
    -3e30,
    np.nan,
]


def train_model(name, seed=0):
    """Return a fitted model, and its data with ties, tenths, large integers and missing values."""
    task, factory = MODELS[name]
    rng, X = np.random.default_rng(seed), make_normal_frame(300, 4, seed)
    X["x1"] = rng.integers(-3, 10, len(X)) / 10
    X["x2"] = 2.0**24 + rng.integers(0, 9, len(X))
    signal = X.x0 + 2 * X.x1 + (X.x2 - 2**24) / 4 + X.x3 * X.x0
    if not name.startswith(("boosting", "extra")):
        X.loc[rng.random(len(X)) < 0.2 + 0.2 * (signal > 1), "x3"] = np.nan
    classes = pd.qcut(signal, 3, labels=False)
    y = {"binary": (signal > 1).astype(int), "regression": np.exp(signal / 3)}.get(task, classes)
    groups = {"group": [100] * 3} if task == "ranking" else {}
    return factory().fit(X, y, **groups), X


def predict_with_library(model, X):
    if is_classifier(model) or isinstance(model, catboost.CatBoostClassifier):
        probabilities = model.predict_proba(X)
        return probabilities[:, 1:] if probabilities.shape[1] == 2 else probabilities
    return model.predict(X)[:, None]


def compute_library_margins(model, X):
    if isinstance(model, xgb.XGBModel):
        return model.predict(X, output_margin=True)
    if isinstance(model, lgb.LGBMModel):
        return model.predict(X, raw_score=True)
    if isinstance(model, catboost.CatBoost):
        return model.predict(X, prediction_type="RawFormulaVal")
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    return (
        np.log(model.predict(X))
        if getattr(model, "loss", "") == "poisson"
        else predict_with_library(model, X)
    )


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), extra=st.lists(st.floats(-1e6, 1e6), max_size=5))
def test_margins_match_library_on_edge_cases(name, seed, extra):
    model, X = train_model(name, seed)
    monitor, rng = SWIFTMonitor(model).fit(X), np.random.default_rng(seed)
    probes = {}
    for feature, buckets in monitor.bucket_sets_.items():
        edges = buckets.edges
        candidates = [
            edges,
            np.nextafter(edges, -np.inf),
            edges.astype(np.float32),
            EDGE_CASE_VALUES,
            extra,
        ]
        values = np.concatenate(candidates)
        accepts_nan = not name.startswith(("boosting", "extra"))
        probes[feature] = rng.choice(values if accepts_nan else values[~np.isnan(values)], 1500)
    probes = pd.DataFrame(probes)
    expected = compute_library_margins(model, probes).reshape(len(probes), -1)
    np.testing.assert_allclose(compute_margins(monitor, probes), expected, atol=1e-5)


@pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in ("xgb hinge", "xgb logitraw")]
)
def test_predictions_match_library(name):
    model, X = train_model(name)
    converted, codes = read_and_bucketize(model, X)
    actual = converted.objective.predict(converted.forest.compute_margins(codes))
    np.testing.assert_allclose(actual, predict_with_library(model, X), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "xgb binary", "xgb multiclass", "xgb regression", "xgb pruned", "lgb binary",
        "lgb multiclass", "lgb zero as missing", "cat binary", "cat regression", "extra trees",
        "boosting", "histogram",
    ],
)  # fmt: skip
def test_shap_values_match_shap_package(name):
    model, X = train_model(name)
    converted, codes = read_and_bucketize(model, X)
    expected = np.atleast_3d(shap.TreeExplainer(model).shap_values(X))
    expected = expected[:, converted.columns.used_indices, -converted.output_count :]
    np.testing.assert_allclose(
        TreeShap(converted.forest).compute_shap(codes).transpose(2, 1, 0), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["xgb regression", "lgb regression", "random forest regression"])
def test_rows_in_the_same_buckets_reach_the_same_leaves(name):
    model, X = train_model(name)
    converted, codes = read_and_bucketize(model, X)
    examples = X.copy()
    for buckets, indices in zip(converted.columns.used_bucket_sets, codes, strict=True):
        examples[buckets.name] = np.array(build_example_values(buckets))[indices]
    np.testing.assert_array_equal(compute_bucket_indices(converted, examples), codes)
    find_leaves = getattr(model, "apply", None) or (
        lambda rows: model.predict(rows, pred_leaf=True)
    )
    np.testing.assert_array_equal(find_leaves(examples), find_leaves(X))
