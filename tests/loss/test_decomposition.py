"""The decomposition of the loss by feature, and the change point scan."""

import lightgbm as lgb
import numpy as np
import pytest
from scipy import stats
from sklearn import ensemble, metrics

from swift_airflow import SWIFTMonitor
from swift_airflow.core.loss.changepoints import find_change_points
from tests.models.test_libraries import train_model
from tests.support import make_customers, make_normal_frame, raises_code, train_classifier

DAY, LABELS = make_customers(2000, 1)


def shuffle_column(frame, column, start=0):
    values = frame[column].to_numpy().copy()
    np.random.default_rng(0).shuffle(values[start:])
    return frame.assign(**{column: values})


def test_loss_change_decomposes_exactly_and_identifies_shuffled_column(fitted):
    frame = shuffle_column(DAY, "income")
    result, probabilities = (
        fitted.monitor.test_loss(frame, LABELS),
        fitted.model.predict_proba(frame),
    )
    assert (result.status, result.degraded_features[0]) == ("degraded", "income")
    assert result.loss == pytest.approx(metrics.log_loss(LABELS, probabilities), abs=1e-6)
    assert result.metrics["auc"] == pytest.approx(
        metrics.roc_auc_score(LABELS, probabilities[:, 1]), abs=1e-5
    )
    total = result.label_mix + sum(feature.added_loss for feature in result.features)
    assert total == pytest.approx(result.loss - result.reference_loss, abs=1e-5)
    worst = result.features[0]
    assert worst.raising + worst.lowering == pytest.approx(worst.mean)
    old, new = (
        fitted.monitor.explain_loss(*item).values[:, 1]
        for item in (make_customers(10_000, 101), (frame, LABELS))
    )
    age = next(feature for feature in result.features if feature.name == "age")
    assert age.p_value == pytest.approx(stats.ttest_ind(old, new, equal_var=False).pvalue, rel=1e-3)


@pytest.mark.slow
def test_deep_forest_identifies_column_from_background_subsamples():
    X = make_normal_frame(6000, 5)
    y = (2 * X.x0 + X.x1 > make_normal_frame(6000, 1, 5).x0).astype(int)
    model = ensemble.RandomForestClassifier(100, min_samples_leaf=3, random_state=0)
    model.fit(X[:2000], y[:2000])
    monitor = SWIFTMonitor(model).fit(X[2000:4000], y[2000:4000])
    assert monitor.test_loss(X[4000:], y[4000:]).status == "ok"
    result = monitor.test_loss(shuffle_column(X[4000:], "x1"), y[4000:])
    assert result.degraded_features[0] == "x1"
    total = result.label_mix + sum(feature.added_loss for feature in result.features)
    assert total == pytest.approx(result.loss - result.reference_loss)


@pytest.mark.slow
def test_valid_days_are_not_degraded(fitted):
    results = [fitted.monitor.test_loss(*make_customers(500, seed)) for seed in range(40)]
    assert sum(result.status != "ok" for result in results) <= 2


def test_scan_finds_change_point(fitted):
    frame = shuffle_column(DAY, "income", start=1200)
    changes = fitted.monitor.test_loss(frame, LABELS).scan.changes
    assert abs(next(change.index for change in changes if change.name == "income") - 60) <= 4
    days = [f"1/{1 + row // 100}/2027" for row in range(2000)]
    assert (
        fitted.monitor.test_loss(frame[::-1], LABELS[::-1], days[::-1]).scan.start.at == "1/13/2027"
    )


@pytest.mark.parametrize("alpha", [0.05, 0.2])
@pytest.mark.slow
def test_scan_false_positive_rate_is_alpha(alpha):
    rng, names = np.random.default_rng(0), list("abcde")
    series = [rng.exponential(size=(30, 5)) ** 2 for _ in range(1000)]
    alert_count = sum(
        bool(find_change_points(names, [""] * 30, item, alpha, seed))
        for seed, item in enumerate(series)
    )
    assert stats.binomtest(alert_count, 1000, alpha).pvalue > 0.01


def test_label_encoding_does_not_affect_loss():
    names = LABELS.map({0: "no", 1: "yes"})
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(DAY, names)
    monitor = SWIFTMonitor(model, background_size=50).fit(DAY, names)
    encodings = (names, LABELS, LABELS.astype(bool), LABELS.astype(float), names.astype("category"))
    assert len({monitor.test_loss(DAY, labels).loss for labels in encodings}) == 1
    with raises_code("invalid_label", mentions=["'left'"]):
        monitor.test_loss(DAY, names.replace("yes", "left"))


def test_few_labels_are_insufficient_and_single_class_loss_is_finite(fitted):
    half = fitted.monitor.test_loss(DAY, LABELS.where(DAY.index % 2 == 0))
    assert (half.status, half.labelled_share) == ("ok", 0.5)
    assert fitted.monitor.test_loss(DAY, LABELS.where(DAY.index < 40)).status == "insufficient_data"
    assert np.isfinite(fitted.monitor.test_loss(DAY, LABELS * 0).loss)
    with raises_code("reference_has_no_labels"):
        SWIFTMonitor(fitted.model).fit(DAY).test_loss(DAY, LABELS)


def test_background_is_stratified_by_label():
    X = make_normal_frame(5000, 1)
    y = (X.x0 > 1.5).astype(int)
    reference = SWIFTMonitor(train_classifier(X, y), background_size=200).fit(X, y).reference_
    positive_count = (reference.model.forest.compute_margins(reference.background) > 0).sum()
    assert abs(positive_count - 200 * y.mean()) < 2


@pytest.mark.parametrize(
    ("name", "compute_expected_loss"),
    [
        ("xgb multiclass", lambda m, X, y: metrics.log_loss(y, m.predict_proba(X))),
        ("xgb poisson", lambda m, X, y: metrics.mean_poisson_deviance(y, m.predict(X))),
        ("xgb gamma", lambda m, X, y: metrics.mean_gamma_deviance(y, m.predict(X))),
        ("lgb tweedie", lambda m, X, y: metrics.mean_tweedie_deviance(y, m.predict(X), power=1.5)),
        ("lgb quantile", lambda m, X, y: metrics.mean_pinball_loss(y, m.predict(X), alpha=0.8)),
    ],
)
def test_other_objectives_decompose_their_loss(name, compute_expected_loss):
    model, X = train_model(name)
    y = np.arange(len(X)) % 3 + ("multi" not in name)
    result = SWIFTMonitor(model, background_size=20).fit(X, y).test_loss(X[:200], y[:200])
    assert result.loss == pytest.approx(compute_expected_loss(model, X[:200], y[:200]), rel=1e-5)
    total = result.label_mix + sum(feature.added_loss for feature in result.features)
    assert total == pytest.approx(result.loss - result.reference_loss)
