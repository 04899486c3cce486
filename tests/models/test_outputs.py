"""Models whose served output is not their plain link: thresholds, margins and distributions."""

import catboost
import numpy as np
import pytest
import xgboost as xgb
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, mean_pinball_loss, mean_squared_error, r2_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from swift_airflow import SWIFTMonitor
from tests.models.flight_data import CATBOOST_OPTIONS, assert_exact, predict_with_monitor
from tests.support import make_normal_frame

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(surrogate|predicts a distribution|logitraw)"),
    pytest.mark.usefixtures("small_surrogates"),
]

X = make_normal_frame(1000, 3)
TARGET = X.x0 + np.exp(X.x1 / 2) * np.random.default_rng(1).normal(size=len(X))
LABELS = (TARGET > 0).astype(int)


def get_threshold(model, rows=X, **settings):
    return SWIFTMonitor(model, **settings).fit(rows).reference_.settings.decision_threshold


def train_catboost(rows=X, **options):
    model = catboost.CatBoostClassifier(10, depth=2, **CATBOOST_OPTIONS, **options)
    model.fit(rows, LABELS).set_probability_threshold(0.7)
    return model


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_catboost_file_keeps_its_threshold(file_format, tmp_path):
    train_catboost().save_model(tmp_path / "model", format=file_format)
    loaded = catboost.CatBoostClassifier().load_model(tmp_path / "model", format=file_format)
    threshold = get_threshold(tmp_path / "model") or 0.5
    np.testing.assert_array_equal(loaded.predict(X), loaded.predict_proba(X)[:, 1] > threshold)


def test_catboost_threshold_applies_unless_it_is_overridden():
    model = train_catboost()
    assert get_threshold(model) == 0.7
    assert get_threshold(model, decision_threshold=0.2) == 0.2
    assert get_threshold(FixedThresholdClassifier(FrozenEstimator(model), threshold=0.3)) == 0.3
    assert get_threshold(CalibratedClassifierCV(FrozenEstimator(model)).fit(X, LABELS)) is None
    categorical = X.assign(x2=np.where(X.x2 > 0, "a", "b"))
    assert get_threshold(train_catboost(categorical, cat_features=["x2"]), categorical) == 0.7
    model.set_probability_threshold(None)
    assert get_threshold(model) is None


@pytest.mark.parametrize("kind", ["wrapper", "booster", "file", "calibrated pipeline"])
def test_logitraw_gives_probabilities(kind, tmp_path):
    wrapper = xgb.XGBClassifier(objective="binary:logitraw", n_estimators=10, max_depth=2, n_jobs=1)
    if kind == "calibrated pipeline":
        pipeline = make_pipeline(StandardScaler(), wrapper).fit(X, LABELS)
        model = CalibratedClassifierCV(FrozenEstimator(pipeline)).fit(X, LABELS)
        assert_exact(SWIFTMonitor(model).fit(X), model, X)
        return
    wrapper.fit(X, LABELS).save_model(tmp_path / "model.json")
    models = {"wrapper": wrapper, "booster": wrapper.get_booster(), "file": tmp_path / "model.json"}
    expected = log_loss(LABELS, expit(wrapper.predict(X, output_margin=True)))
    loss = SWIFTMonitor(models[kind]).fit(X, LABELS).test_loss(X, LABELS).loss
    assert loss == pytest.approx(expected, rel=1e-5)


def test_calibrator_of_a_frozen_weighted_pipeline_is_exact():
    classifier = xgb.XGBClassifier(n_estimators=30, max_depth=3, scale_pos_weight=10, n_jobs=1)
    pipeline = make_pipeline(StandardScaler(), classifier).fit(X, LABELS)
    model = CalibratedClassifierCV(FrozenEstimator(pipeline)).fit(X, LABELS)
    assert_exact(SWIFTMonitor(model).fit(X), model, X * 1.5)


def build_xgboost(objective, **options):
    return xgb.XGBRegressor(objective=objective, n_estimators=15, max_depth=3, n_jobs=1, **options)


def build_catboost(loss_function):
    return catboost.CatBoostRegressor(15, depth=3, loss_function=loss_function, **CATBOOST_OPTIONS)


@pytest.mark.parametrize(
    ("model", "output", "metric"),
    [
        (build_xgboost("reg:normal"), 0, mean_squared_error),
        (build_xgboost("reg:normal", multi_strategy="multi_output_tree"), 0, mean_squared_error),
        (make_pipeline(StandardScaler(), build_xgboost("reg:normal")), 0, mean_squared_error),
        (build_catboost("RMSEWithUncertainty"), 0, mean_squared_error),
        (build_catboost("MultiQuantile:alpha=0.1,0.5,0.9"), 1, mean_pinball_loss),
    ],
)
def test_centre_of_a_distribution_is_exact(model, output, metric):
    expected = model.fit(X, TARGET).predict(X)[:, output]
    logged = X.assign(score=expected)
    monitor = SWIFTMonitor(model, prediction_column="score").fit(logged, TARGET)
    assert monitor.fidelity_ == 1
    assert [f"index {output}" in note for note in monitor.reference_.notes] == [True]
    np.testing.assert_allclose(predict_with_monitor(monitor, logged)[:, 0], expected, atol=1e-5)
    loss = monitor.test_loss(logged, TARGET).loss
    assert loss == pytest.approx(metric(TARGET, expected), rel=1e-5)


@pytest.mark.parametrize("kind", ["quantile", "expectile"])
def test_ordered_levels_get_a_surrogate_of_the_middle_one(kind, tmp_path):
    model = build_xgboost(f"reg:{kind}error", **{f"{kind}_alpha": [0.1, 0.5, 0.9]}).fit(X, TARGET)
    model.save_model(tmp_path / "model.json")
    monitor = SWIFTMonitor(tmp_path / "model.json").fit(X)
    assert r2_score(model.predict(X)[:, 1], predict_with_monitor(monitor, X)) > 0.95


@pytest.mark.parametrize(("layout", "class_count"), [("list", 3), ("spark", 2)])
@pytest.mark.parametrize("has_model", [True, False])
def test_probabilities_may_be_vectors(layout, has_model, class_count):
    labels = np.digitize(TARGET, [0, 1][: class_count - 1])
    model = make_pipeline(StandardScaler(), xgb.XGBClassifier(n_estimators=5, max_depth=2))
    probabilities = model.fit(X, labels).predict_proba(X)
    vectors = probabilities.tolist()
    if layout == "spark":
        vectors = [{"type": 1, "values": vector} for vector in vectors]
    logged = X.assign(probability=vectors)
    monitor = SWIFTMonitor(model if has_model else None, prediction_column="probability")
    loss = monitor.fit(logged, labels).test_loss(logged, labels).loss
    assert loss == pytest.approx(log_loss(labels, probabilities), rel=1e-5)
