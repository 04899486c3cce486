"""Searches, calibrators and other wrappers of one model, whose predictions must be reproduced."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import calibration, ensemble, model_selection, preprocessing
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.utils.metaestimators import available_if

from swift_airflow import SWIFTMonitor
from swift_airflow.core.trees.objective import compute_row_losses
from swift_airflow.workflows.arguments import resolve_settings
from tests.models.flight_data import (
    NUMERIC_COLUMNS,
    assert_exact,
    build_preprocessor,
    inject_edge_cases,
    load_flights,
    predict_with_monitor,
)
from tests.support import compute_margins, make_normal_frame, raises_code

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X, DELAY = load_flights("train", NUMERIC_COLUMNS)
LATE = (DELAY > 15).astype(int)
REFERENCE = load_flights("reference", NUMERIC_COLUMNS)[0]
DAY, DAY_DELAY = load_flights("day", NUMERIC_COLUMNS)


class MarginClassifier(ensemble.HistGradientBoostingClassifier):
    """Has `decision_function`, but no `predict_proba`."""

    predict_proba = available_if(lambda _: False)(lambda self, X: None)


CLASSIFIERS = {
    "probabilities": lambda: xgb.XGBClassifier(n_estimators=10, max_depth=3, n_jobs=1),
    "margins": lambda: ensemble.HistGradientBoostingClassifier(max_iter=10),
    "only margins": lambda: MarginClassifier(max_iter=10),
    "votes": lambda: ensemble.RandomForestClassifier(5, max_depth=5, random_state=0),
}
METHODS = ["sigmoid", "isotonic", "temperature"]


def compute_mean_loss(monitor, labels):
    objective = monitor.reference_.model.objective
    return compute_row_losses(
        objective, compute_margins(monitor, DAY), np.asarray(labels, float)
    ).mean()


def fit_and_reload(model, tmp_path):
    """Save and load the monitor, so that it has only the stored state."""
    return SWIFTMonitor.load(SWIFTMonitor(model).fit(REFERENCE).save(tmp_path / "reference"))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_calibrated_classifier_is_exact(name, method, class_count, tmp_path):
    boundaries = [15, -10][: class_count - 1][::-1]
    model = calibration.CalibratedClassifierCV(
        CLASSIFIERS[name](), method=method, cv=2, ensemble=False
    ).fit(X, np.digitize(DELAY, boundaries))
    monitor = fit_and_reload(model, tmp_path)
    assert_exact(monitor, model, inject_edge_cases(DAY))
    labels = np.digitize(DAY_DELAY, boundaries)
    expected = log_loss(labels, model.predict_proba(DAY).astype(float))
    assert compute_mean_loss(monitor, labels) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "classifier",
    [
        xgb.XGBClassifier(n_estimators=60, learning_rate=1, min_child_weight=0, n_jobs=1),
        lgb.LGBMClassifier(n_estimators=100, learning_rate=0.6, verbose=-1, n_jobs=1),
        ensemble.RandomForestClassifier(7, random_state=0),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_frozen_classifier_with_saturated_probabilities_is_exact(classifier, method, class_count):
    rows = make_normal_frame(3000, 3)
    signal = 3 * rows.x0 + np.random.default_rng(1).logistic(size=len(rows))
    labels = np.digitize(signal, [-1, 2][: class_count - 1])
    frozen = FrozenEstimator(clone(classifier).fit(rows[:1000], labels[:1000]))
    model = calibration.CalibratedClassifierCV(frozen, method=method, cv=2)
    model.fit(rows[1000:2000], labels[1000:2000])
    monitor = SWIFTMonitor(model).fit(rows[2000:])
    parsed = monitor.reference_.model
    assert parsed.is_exact
    margins = compute_margins(monitor, rows)
    expected = model.predict_proba(rows)[:, -parsed.output_count :]
    assert not parsed.find_mismatches(expected, margins).any()
    assert np.median(np.abs(parsed.objective.predict(margins) - expected)) < 1e-5


@pytest.mark.parametrize(
    ("options", "link"),
    [
        ({"func": np.log1p, "inverse_func": np.expm1}, "expm1"),
        ({"func": np.log10, "inverse_func": lambda power: 10**power}, "exp"),
        ({"transformer": preprocessing.StandardScaler()}, "identity"),
        ({"transformer": preprocessing.PowerTransformer("box-cox")}, "curve"),
        ({"transformer": preprocessing.QuantileTransformer(n_quantiles=100)}, "curve"),
    ],
)
def test_transformed_target_is_exact(options, link, tmp_path):
    trees = lgb.LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1)
    model = TransformedTargetRegressor(trees, **options).fit(X, DELAY + 100)
    monitor = fit_and_reload(model, tmp_path)
    assert monitor.reference_.model.objective.link == link
    assert_exact(monitor, model, inject_edge_cases(DAY))
    expected = mean_squared_error(DAY_DELAY + 100, model.predict(DAY))
    assert compute_mean_loss(monitor, DAY_DELAY + 100) == pytest.approx(expected, rel=1e-5)
    assert monitor.test(DAY.assign(dep_delay=DAY.dep_delay * 60)).drifted_features == ["dep_delay"]


@pytest.mark.slow
def test_nested_wrappers_around_pipeline_search_are_exact():
    raw, reference, day = (load_flights(split)[0] for split in ("train", "reference", "day"))
    pipeline = make_pipeline(build_preprocessor(), CLASSIFIERS["probabilities"]())
    search = model_selection.GridSearchCV(pipeline, {"xgbclassifier__max_depth": [1, 3]}, cv=2)
    search.fit(raw[:2000], LATE[:2000])
    calibrated = calibration.CalibratedClassifierCV(FrozenEstimator(search), cv=2)
    model = model_selection.FixedThresholdClassifier(calibrated, threshold=0.3)
    model.fit(raw[2000:], LATE[2000:])
    monitor = SWIFTMonitor(model).fit(reference, load_flights("reference")[1] > 15)
    assert_exact(monitor, model, inject_edge_cases(day))
    all_null = day.assign(dep_delay=np.nan)
    assert monitor.test(all_null).drifted_features == ["dep_delay"]
    assert monitor.test_loss(all_null, DAY_DELAY > 15).degraded_features[:1] == ["dep_delay"]


def test_rfe_is_exact():
    model = RFE(CLASSIFIERS["probabilities"](), n_features_to_select=2).fit(X.fillna(0), LATE)
    assert_exact(SWIFTMonitor(model).fit(REFERENCE.fillna(0)), model, DAY.fillna(0))


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("TunedThresholdClassifierCV", {"cv": 2, "thresholds": 20}),
        ("FixedThresholdClassifier", {"threshold": 0.9, "pos_label": 0}),
        ("FixedThresholdClassifier", {"threshold": -1.5, "response_method": "decision_function"}),
    ],
)
def test_threshold_classifier_sets_default_decision_threshold(class_name, options, tmp_path):
    model = getattr(model_selection, class_name)(CLASSIFIERS["margins"](), **options).fit(X, LATE)
    monitor = fit_and_reload(model, tmp_path)
    assert_exact(monitor, model, DAY)
    threshold = resolve_settings(monitor.reference_, {}).decision_threshold
    flagged = predict_with_monitor(monitor, DAY)[:, 0] >= threshold
    np.testing.assert_array_equal(flagged, model.predict(DAY))
    overridden = resolve_settings(monitor.reference_, {"decision_threshold": 0.7})
    assert overridden.decision_threshold == 0.7


def test_untrained_wrapper_is_rejected():
    with raises_code("untrained_model"):
        SWIFTMonitor(model_selection.GridSearchCV(CLASSIFIERS["votes"](), {})).fit(REFERENCE)
