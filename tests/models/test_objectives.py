"""Compare each objective's link with its library's predictions, and check its loss."""

import re

import catboost
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn._loss.loss import HalfTweedieLoss

from swift_airflow import SWIFTMonitor
from swift_airflow.models.readers import catboost as catboost_reader
from swift_airflow.models.readers import lightgbm as lightgbm_reader
from swift_airflow.models.readers import xgboost as xgboost_reader
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.registry import read_model
from tests.models.saved_models import CATBOOST_OPTIONS, Y_MULTICLASS, X, build_saved_models, y
from tests.support import compute_margins, raises_code

Y_POSITIVE = np.exp(X.x0 / 2)
GROUPS = np.arange(len(X)) // 30


def assert_predictions_match(model, expected):
    monitor = SWIFTMonitor(model).fit(X)
    assert getattr(monitor, "fidelity_", 1.0) == 1.0
    predictions = monitor.reference_.model.objective.predict(compute_margins(monitor, X))
    expected = np.reshape(expected, (len(X), -1))
    np.testing.assert_allclose(predictions[:, -1], expected[:, -1], rtol=1e-5, atol=1e-5)


def list_xgboost_objectives():
    """Return XGBoost's objectives, which it lists in its error for an unknown one."""
    with pytest.raises(xgb.core.XGBoostError) as caught:
        xgb.train({"objective": "none"}, xgb.DMatrix(X, y), 1)
    return set(re.findall(r"candidate: (\S+)", str(caught.value)))


@pytest.mark.parametrize("name", sorted(list_xgboost_objectives()))
def test_xgboost(name):
    labels = y if re.search("binary|logistic|multi|rank", name) else Y_POSITIVE
    dataset = xgb.DMatrix(X, labels, label_lower_bound=Y_POSITIVE, label_upper_bound=Y_POSITIVE + 1)
    settings = {"objective": name, "quantile_alpha": 0.3, "expectile_alpha": 0.3, "verbosity": 0}
    booster = xgb.train(settings | {"num_class": 3 * name.startswith("multi")}, dataset, 3)
    # binary:logitraw predicts a margin and multi:softmax a class; compare probabilities.
    oracle = booster.copy()
    if name == "multi:softmax":
        oracle.set_param("objective", "multi:softprob")
    expected = oracle.predict(dataset, output_margin=name == "binary:hinge")
    if name == "reg:normal":
        expected = expected[:, 0]
    assert_predictions_match(
        booster, 1 / (1 + np.exp(-expected)) if "logitraw" in name else expected
    )


@pytest.mark.parametrize(
    "name",
    [
        "regression",
        "l1",
        "huber",
        "fair",
        "poisson",
        "quantile",
        "mape",
        "gamma",
        "tweedie",
        "binary",
        "multiclass",
        "ova",
        "xentropy",
        "xentlambda",
        "lambdarank",
        "rank_xendcg",
    ],
)
@pytest.mark.parametrize("square_root", [False, True])
def test_lightgbm(name, square_root):
    is_multiclass = name in ("multiclass", "ova")
    labels = y if re.search("binary|xent|rank", name) else Y_POSITIVE
    dataset = lgb.Dataset(X, Y_MULTICLASS if is_multiclass else labels, group=np.bincount(GROUPS))
    settings = {"objective": name, "num_class": 3 if is_multiclass else 1, "reg_sqrt": square_root}
    booster = lgb.train(settings | {"verbose": -1}, dataset, 3)
    assert_predictions_match(booster, booster.predict(X))


@pytest.mark.parametrize(
    "name",
    [
        "Logloss",
        "CrossEntropy",
        "Focal:focal_alpha=0.3;focal_gamma=2",
        "MultiClass",
        "MultiClassOneVsAll",
    ],
)
def test_catboost_classifiers(name):
    model = catboost.CatBoostClassifier(3, depth=2, loss_function=name, **CATBOOST_OPTIONS)
    model.fit(X, Y_MULTICLASS if "Multi" in name else y)
    assert_predictions_match(model, model.predict_proba(X))
    assert read_model(model).objective.loss == "log_loss"


@pytest.mark.parametrize(
    "name",
    [
        "RMSE",
        "MAE",
        "MAPE",
        "Quantile",
        "Poisson",
        "Tweedie:variance_power=1.5",
        "Huber:delta=1",
        "Lq:q=3",
        "Cox",
        "Expectile:alpha=0.3",
        "LogCosh",
        "LogLinQuantile",
    ],
)
def test_catboost_regressors(name):
    model = catboost.CatBoostRegressor(3, depth=2, loss_function=name, **CATBOOST_OPTIONS).fit(
        X, Y_POSITIVE
    )
    assert_predictions_match(model, model.predict(X))


@pytest.mark.parametrize("name", ["YetiRank", "PairLogit", "QueryRMSE", "LambdaMart", "Poisson"])
def test_catboost_rankers(name):
    model = catboost.CatBoostRanker(3, depth=2, loss_function=name, **CATBOOST_OPTIONS)
    assert_predictions_match(model.fit(X, y, group_id=GROUPS), model.predict(X))
    assert read_model(model).objective.loss is None


def make_histogram_model(**settings):
    return ensemble.HistGradientBoostingRegressor(max_iter=3, **settings)


def make_boosting_model(**settings):
    return ensemble.GradientBoostingRegressor(n_estimators=3, **settings)


def make_forest(criterion):
    return ensemble.RandomForestRegressor(2, max_depth=3, criterion=criterion)


@pytest.mark.parametrize(
    ("model", "loss", "parameter"),
    [
        (make_histogram_model(loss="gamma"), "tweedie_deviance", 2),
        (make_histogram_model(loss="poisson"), "tweedie_deviance", 1),
        (make_histogram_model(loss=HalfTweedieLoss(power=1.3)), "tweedie_deviance", 1.3),
        (make_histogram_model(loss="quantile", quantile=0.8), "pinball", 0.8),
        (make_histogram_model(loss="absolute_error"), "absolute_error", 0),
        (make_boosting_model(loss="quantile", alpha=0.7), "pinball", 0.7),
        (make_boosting_model(loss="huber"), "absolute_error", 0),
        (make_forest("poisson"), "tweedie_deviance", 1),
        (make_forest("absolute_error"), "absolute_error", 0),
        (make_forest("squared_error"), "squared_error", 0),
    ],
)
def test_scikit_learn(model, loss, parameter):
    assert_predictions_match(model.fit(X, Y_POSITIVE), model.predict(X))
    objective = read_model(model).objective
    assert (objective.loss, objective.parameter) == (loss, parameter)


def compute_poisson_derivatives(labels, margins):
    return np.exp(margins) - labels, np.exp(margins)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBRegressor(n_estimators=3, objective=compute_poisson_derivatives),
        lgb.LGBMRegressor(n_estimators=3, objective=compute_poisson_derivatives, verbose=-1),
    ],
)
def test_custom_objective_predicts_margin_without_loss(model):
    assert_predictions_match(model.fit(X, Y_POSITIVE), model.predict(X))
    objective = read_model(model).objective
    assert (objective.name, objective.loss) == ("custom", None)


@pytest.mark.parametrize(
    ("reader", "model_name", "name"),
    [
        (xgboost_reader, "xgboost json", "binary:logistic"),
        (lightgbm_reader, "lightgbm", "binary"),
        (catboost_reader, "catboost cbm", "Logloss"),
    ],
)
def test_unknown_objective_is_unsupported(reader, model_name, name, monkeypatch):
    monkeypatch.delitem(reader._OBJECTIVES, name)
    with raises_code("unknown_objective", UnsupportedModelError, [name]):
        read_model(build_saved_models()[model_name][1])
