"""Sentinels, early stopping, and models that never split."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from swift_airflow import SWIFTMonitor
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers import xgboost as xgboost_reader
from tests.support import (
    compute_margins,
    make_customers,
    make_normal_frame,
    raises_code,
    score_files,
    train_classifier,
)

X = make_normal_frame(600, 4)
y = (X.x0 + X.x2 > 0).astype(int)


def test_sentinel_comes_from_estimator_or_parameter(tmp_path):
    frame = X.assign(x0=X.x0.where(X.x0 < 1, -999))
    model = train_classifier(frame, y, missing=-999)
    model.save_model(tmp_path / "model.json")
    expected = model.predict(frame, output_margin=True)
    for monitor in (SWIFTMonitor(model), SWIFTMonitor(tmp_path / "model.json", missing=-999)):
        np.testing.assert_allclose(
            compute_margins(monitor.fit(frame), frame)[:, 0], expected, atol=1e-5
        )
    with raises_code("sentinel_required", ModelError, ["missing=-999"]):
        SWIFTMonitor(tmp_path / "model.json").fit(frame)


def test_early_stopping_uses_the_trees_that_predict_uses(tmp_path):
    noisy_labels = (y + (np.arange(len(y)) % 3 == 0)) % 2
    eval_set = [(X[400:], noisy_labels[400:])]
    wrapper = xgb.XGBClassifier(n_estimators=60, early_stopping_rounds=20)
    wrapper.fit(X[:400], noisy_labels[:400], eval_set=eval_set, verbose=False)
    booster = wrapper.get_booster()
    assert wrapper.best_iteration + 1 < booster.num_boosted_rounds()
    wrapper.save_model(tmp_path / "model.ubj")
    lightgbm_model = lgb.LGBMClassifier(verbose=-1, early_stopping_round=20)
    lightgbm_model.fit(X[:400], noisy_labels[:400], eval_set=eval_set)
    for model, expected in (
        (wrapper, wrapper.predict(X, output_margin=True)),
        (tmp_path / "model.ubj", wrapper.predict(X, output_margin=True)),
        (booster, booster.predict(xgb.DMatrix(X), output_margin=True)),
        (lightgbm_model, lightgbm_model.predict(X, raw_score=True)),
    ):
        np.testing.assert_allclose(
            compute_margins(SWIFTMonitor(model).fit(X), X)[:, 0], expected, atol=1e-5
        )


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBClassifier(n_estimators=2, gamma=1e9),
        lgb.LGBMClassifier(min_child_samples=999, verbose=-1),
    ],
)
def test_model_without_splits(model, tmp_path):
    monitor = SWIFTMonitor(model.fit(X, y)).fit(X, y, periods=np.arange(len(X)) % 6)
    result = SWIFTMonitor.load(monitor.save(tmp_path / "reference")).test(X + 5)
    assert (result.status, result.swift_max) == ("ok", 0)
    assert "OK" in result.to_html()
    assert not monitor.transform(X).to_numpy().any()
    assert monitor.test_loss(X, y).status == "ok"
    X.to_csv(tmp_path / "data.csv")
    X.to_parquet(tmp_path / "data.parquet")
    for name in ("data.csv", "data.parquet"):
        assert score_files(tmp_path / "reference", tmp_path / name).rows == 600


@pytest.mark.parametrize(
    "steps",
    [
        [],
        ["passthrough", FunctionTransformer()],
        [SelectKBest(k=2)],
        [
            ColumnTransformer(
                [("a", "passthrough", ["x2"]), ("b", "drop", ["x1"])], remainder="passthrough"
            )
        ],
    ],
)
def test_pipelines_that_pass_columns_through(steps):
    pipeline = make_pipeline(*steps, ensemble.RandomForestClassifier(5, random_state=0)).fit(X, y)
    monitor = SWIFTMonitor(pipeline).fit(X)
    np.testing.assert_allclose(compute_margins(monitor, X)[:, 0], pipeline.predict_proba(X)[:, 1])
    assert monitor.test(X.assign(x2=X.x2 + 1)).drifted_features == ["x2"]


def test_empty_xgboost_booster_is_untrained():
    with raises_code("untrained_model", ModelError):
        xgboost_reader.read_trees(xgb.Booster())


def test_fit_fails_if_margins_differ_from_library(monkeypatch):
    monkeypatch.setattr(
        xgboost_reader, "compute_float32_edges", lambda edges, inclusive: edges + 0.5
    )
    frame, labels = make_customers(500)
    with raises_code("model_conversion_mismatch", ModelError):
        SWIFTMonitor(train_classifier(frame, labels)).fit(frame)
