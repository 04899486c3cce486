"""End-to-end loss results for days that are easy to evaluate incorrectly."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble, linear_model, metrics

from swift_airflow import SWIFTMonitor
from swift_airflow.core.loss import accumulator
from swift_airflow.report.loss.builder import TRAINING_DATA_NOTE
from tests.support import (
    get_features_by_name,
    make_customers,
    make_normal_frame,
    raises_code,
    train_classifier,
)

DAY, LABELS = make_customers(2000, 1)
PERIODS = np.arange(6000) // 300


def shuffle_columns(frame, *columns):
    rng = np.random.default_rng(0)
    return frame.assign(**{name: rng.permutation(frame[name].to_numpy()) for name in columns})


def fit_monitor(model, X, y, periods=PERIODS, **settings):
    return SWIFTMonitor(model, background_size=50, **settings).fit(X, y, periods)


def assert_decomposition_is_exact(result):
    total = result.label_mix + result.unexplained + sum(item.added_loss for item in result.features)
    assert total == pytest.approx(result.loss - result.reference_loss, rel=1e-4, abs=1e-5)


def make_claims(row_count, seed):
    X = make_normal_frame(row_count, 3, seed).assign(exposure=np.linspace(-2, 1, row_count))
    X["exposure"] = np.random.default_rng(seed).permutation(X.exposure)
    return X, pd.Series(np.random.default_rng(seed).poisson(np.exp(X.x0 + X.x1 / 2 + X.exposure)))


@pytest.fixture(scope="module")
def poisson():
    model = lgb.LGBMRegressor(objective="poisson", n_estimators=25, num_leaves=8, verbose=-1)
    return fit_monitor(model.fit(*make_claims(20_000, 1)), *make_claims(6000, 2))


@pytest.mark.parametrize("is_sampled", [False, True])
def test_very_large_loss_in_few_rows_is_degraded(poisson, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr(accumulator, "_SAMPLE_SIZE_BOUNDS", (300, 300))
    X, y = make_claims(2000, 3)
    clean = poisson.test_loss(X, y)
    assert clean.status == "ok"
    assert_decomposition_is_exact(clean)
    y[[7, 900, 1500]] = 10_000
    result = poisson.test_loss(X, y)
    assert result.loss > 150 * result.reference_loss
    assert (result.status, result.degraded_metrics[0]) == ("degraded", "loss")
    assert result.loss_name == "Poisson deviance"
    assert result.loss_name in result.reason
    assert result.loss == pytest.approx(metrics.mean_poisson_deviance(y, poisson.model.predict(X)))
    assert set(poisson.find_worst_rows(X, y, 3).index) == {7, 900, 1500}
    assert (result.explained_rows < 2000) == is_sampled
    assert_decomposition_is_exact(result)


def test_constant_labels_are_insufficient(poisson):
    X, y = make_claims(2000, 3)
    assert poisson.test_loss(X, y * 0 + 1).obstacle == "one kind"


def test_class_weighted_model_is_degraded_although_loss_decreases():
    def make_frauds(row_count, seed):
        X = make_normal_frame(row_count, 3, seed)
        noise = np.random.default_rng(seed).logistic(size=row_count)
        return X, (1.5 * X.x0 + X.x1 / 2 + noise > 4).astype(int)

    model = train_classifier(*make_frauds(20_000, 1), scale_pos_weight=15)
    monitor = fit_monitor(model, *make_frauds(20_000, 2), np.arange(20_000) // 1000)
    X, y = make_frauds(2000, 3)
    assert monitor.test_loss(X, y).status == "ok"
    result = monitor.set_params(decision_threshold=0.7).test_loss(X.assign(x0=-0.5), y)
    assert result.loss < result.reference_loss
    assert result.metrics["recall"] == 0 < result.reference_metrics["recall"]
    assert (result.status, result.degraded_features) == ("degraded", ["x0"])
    assert "AUC" in result.reason


def test_one_degraded_feature_fails_day_with_total_loss_below_threshold(fitted):
    X, y = make_customers(6000, 2)
    rng = np.random.default_rng(0)
    noisy_labels = y.mask((PERIODS % 3 == 0) & (rng.random(6000) < 0.6), 1)
    result = fit_monitor(fitted.model, X, noisy_labels).test_loss(
        shuffle_columns(DAY, "income"), LABELS
    )
    assert result.loss < result.limit
    assert (result.status, result.degraded_features) == ("degraded", ["income"])
    (finding,) = result.build_findings()
    assert finding["cause_code"] == "added_loss"
    assert finding["cause"] in result.summary()


def test_shuffled_column_is_identified_with_half_of_positive_labels_delayed(fitted):
    partial_labels = LABELS.mask((LABELS == 1) & (DAY.index % 2 == 0))
    valid = fitted.monitor.test_loss(DAY, partial_labels)
    assert valid.status == "ok"
    assert len(valid.notes) == len(fitted.monitor.test_loss(DAY, LABELS).notes) + 1
    result = fitted.monitor.test_loss(shuffle_columns(DAY, "age"), partial_labels)
    assert (result.status, result.degraded_features) == ("degraded", ["age"])


def test_damage_is_net_of_label_mix(fitted):
    constant = DAY.assign(income=70.0)
    few_positives = (LABELS == 0) | (DAY.index % 3 == 0)
    full, subset = (
        get_features_by_name(fitted.monitor.test_loss(constant[mask], LABELS[mask]))["income"]
        for mask in (slice(None), few_positives)
    )
    assert subset.added_loss > 1.3 * full.added_loss
    assert subset.damage == pytest.approx(full.damage, rel=0.03)


@pytest.mark.parametrize(
    ("row_count", "labels", "obstacle", "reason_code", "mention"),
    [
        (2000, LABELS.where(LABELS == 0), "one kind", "missing_outcome", "labels"),
        (2000, LABELS.where(DAY.index < 60), "few labels", "too_few_labels", "60 of 2,000"),
        (100, LABELS.where(DAY.index < 25), "few labels", "too_few_labels", "25 of 100"),
        (40, LABELS, "few rows", "too_few_rows", "40 rows"),
    ],
)
def test_unrepresentative_labels_are_insufficient(
    fitted, row_count, labels, obstacle, reason_code, mention
):
    result = fitted.monitor.test_loss(DAY[:row_count], labels[:row_count])
    assert (result.status, result.obstacle) == ("insufficient_data", obstacle)
    assert result.reason_code == reason_code
    assert mention in result.summary()
    assert mention in result.to_html()


def test_labels_of_flagged_rows_only_are_insufficient_unless_reference_matches(fitted):
    def mask_unflagged_labels(X, y):
        return X, y.where(fitted.model.predict_proba(X)[:, 1] > 0.6)

    days = [mask_unflagged_labels(*make_customers(1000, seed)) for seed in range(4)]
    assert {fitted.monitor.test_loss(*day).obstacle for day in days} == {"lopsided"}
    matching = fit_monitor(fitted.model, *mask_unflagged_labels(*make_customers(6000, 9)))
    assert {matching.test_loss(*day).status for day in days} == {"ok"}
    assert fitted.monitor.test_loss(DAY, LABELS.where(DAY.index % 10 == 0)).status == "ok"


@pytest.mark.slow
def test_exactly_the_ten_broken_features_are_reported():
    def make_rows(row_count, seed):
        X = make_normal_frame(row_count, 50, seed)
        noise = np.random.default_rng(seed + 99).logistic(size=row_count)
        return X, (X.iloc[:, :10].sum(axis=1) + X.iloc[:, 10:].sum(axis=1) / 3 + noise > 0) * 1

    model = lgb.LGBMClassifier(n_estimators=150, num_leaves=4, learning_rate=0.5, verbose=-1)
    monitor = fit_monitor(
        model.fit(*make_rows(10_000, 1)), *make_rows(6000, 2), np.arange(6000) // 1000
    )
    X, y = make_rows(3000, 3)
    result = monitor.test_loss(shuffle_columns(X, *X.columns[:10]), y)
    assert set(result.degraded_features) == set(X.columns[:10])


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBClassifier(n_estimators=50, n_jobs=1),
        lgb.LGBMClassifier(n_estimators=60, verbose=-1, n_jobs=1),
        ensemble.RandomForestClassifier(10, min_samples_leaf=5, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.slow
def test_training_rows_are_detected_and_cause_no_false_alerts(model):
    def make_rows(row_count, seed, season=0):
        X = make_normal_frame(row_count, 4, seed) + season
        noise = np.random.default_rng(seed + 99).logistic(size=row_count)
        return X, (2 * X.x0 - X.x1 + noise > 0).astype(int)

    model.fit(*make_rows(3000, 1))
    later = fit_monitor(model, *make_rows(3000, 2, season=1), PERIODS[:3000])
    assert TRAINING_DATA_NOTE not in later.test_loss(*make_rows(300, 3, 1)).notes
    monitor = fit_monitor(model, *make_rows(3000, 1), PERIODS[:3000])
    history = []
    for seed in range(10, 18):
        history.append(monitor.test_loss(*make_rows(300, seed), history=history))
    assert {result.status for result in history} == {"ok"}
    assert history[0].notes[0] == TRAINING_DATA_NOTE
    X, y = make_rows(300, 20)
    assert monitor.test(X).expected_metrics == {}
    for earlier in ([], history):
        assert (
            monitor.test_loss(shuffle_columns(X, "x0"), y, history=earlier).degraded_features[0]
            == "x0"
        )


def test_noise_free_held_out_rows_are_not_training_data():
    X = make_normal_frame(8000, 3)
    y = 3 * X.x0 + X.x1 * X.x2
    model = xgb.XGBRegressor(n_estimators=30, n_jobs=1).fit(X[:4000], y[:4000])
    assert not fit_monitor(model, X[4000:], y[4000:], None).reference_.loss.is_training_data
    assert fit_monitor(model, X[:4000], y[:4000], None).reference_.loss.is_training_data


def test_low_capacity_model_keeps_training_rows_as_baseline():
    X, y = make_customers(6000, 1)
    model = train_classifier(X, y, n_estimators=4, learning_rate=0.1)
    assert not fit_monitor(model, X, y).reference_.loss.is_training_data


def test_damage_includes_worst_rows_outside_sample(poisson, monkeypatch):
    X, y = make_claims(2000, 3)
    y[X.x0.nsmallest(2).index] = 10_000
    full = get_features_by_name(poisson.test_loss(X, y))["x0"]
    monkeypatch.setattr(accumulator, "_SAMPLE_SIZE_BOUNDS", (100, 100))
    sampled = get_features_by_name(poisson.test_loss(X, y))["x0"]
    assert sampled.damage == pytest.approx(full.added_loss, rel=0.3)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_fault_in_small_segment_is_reported_with_segment(fitted, monkeypatch, is_sampled):
    def add_region(X):
        return X.assign(region=np.where(X.index % 40 == 0, "north", "south"))

    X, y = make_customers(20_000, 2)
    periods = np.arange(20_000) // 2500
    monitor = fit_monitor(fitted.model, add_region(X), y, periods, segment_by=["region"])
    if is_sampled:
        monkeypatch.setattr(accumulator, "_SAMPLE_SIZE_BOUNDS", (600, 600))
    X, y = make_customers(6000, 3)
    X = add_region(X)
    assert monitor.test_loss(X, y).status == "ok"
    result = monitor.test_loss(
        X.assign(income=X.income.mask(X.region == "north", 100 - X.income)), y
    )
    (segment,) = result.degraded_segments
    assert (segment.column, segment.value) == ("region", "north")
    assert segment.degraded_features == ["income"]
    assert result.status == "degraded"
    assert "region = north" in result.reason


def test_decision_threshold_set_after_fit_recomputes_reference_metrics(fitted):
    X, y = make_customers(6000, 2)
    monitor = fit_monitor(fitted.model, X, y).set_params(decision_threshold=0.35)
    result = monitor.test_loss(DAY, LABELS)
    flags = fitted.model.predict_proba(X)[:, 1] >= 0.35
    assert result.reference_metrics["recall"] == pytest.approx(metrics.recall_score(y, flags))
    (check,) = [item for item in result.checks if item.kind == "flag_rate"]
    assert check.usual == pytest.approx(flags.mean(), abs=0.03)
    result = monitor.set_params(metric_limits={"recall": 0.99}).test_loss(DAY, LABELS)
    assert result.degraded_metrics == ["recall"]
    assert "0.99" in result.reason
    with raises_code("unknown_metric", mentions=["metric_limits", "'mae'"]):
        monitor.set_params(metric_limits={"mae": 1}).test_loss(DAY, LABELS)


def test_loss_uses_logged_predictions(fitted):
    def log_predictions(X):
        return X.assign(score=fitted.model.predict_proba(X)[:, 1])

    X, y = make_customers(6000, 2)
    monitor = fit_monitor(fitted.model, log_predictions(X), y, prediction_column="score")
    stale = shuffle_columns(log_predictions(DAY), "score")
    result = monitor.test_loss(stale.assign(score=stale.score.mask(DAY.index < 100)), LABELS)
    assert result.loss == pytest.approx(metrics.log_loss(LABELS[100:], stale.score[100:]))
    assert (result.status, result.degraded_features) == ("degraded", [])
    assert result.reason_code == "serving_mismatch"
    assert_decomposition_is_exact(result)


@pytest.mark.filterwarnings("ignore")
def test_surrogate_loss_requires_logged_predictions():
    X = make_normal_frame(5000, 3)
    y = (2 * X.x0 + X.x1 > np.random.default_rng(9).logistic(size=5000)).astype(int)
    model = linear_model.LogisticRegression().fit(X, y)

    def log_predictions(frame):
        return frame.assign(score=model.predict_proba(frame)[:, 1])

    with raises_code("surrogate_needs_predictions", mentions=["prediction_column"]):
        fit_monitor(model, X[:4000], y[:4000], None).test_loss(X[4000:], y[4000:])
    monitor = fit_monitor(
        model, log_predictions(X[:4000]), y[:4000], None, prediction_column="score"
    )
    day = log_predictions(shuffle_columns(X[4000:], "x1"))
    result = monitor.test_loss(day, y[4000:])
    assert result.loss == pytest.approx(metrics.log_loss(y[4000:], day.score))
    assert (result.degraded_features, result.unexplained) == (["x1"], pytest.approx(0, abs=1e-9))
    assert_decomposition_is_exact(result)


def test_loss_includes_offsets():
    X, y = make_claims(6000, 1)
    features = ["x0", "x1", "x2"]
    model = lgb.LGBMRegressor(objective="poisson", n_estimators=20, num_leaves=6, verbose=-1)
    model.fit(X[features], y, init_score=X.exposure)
    monitor = fit_monitor(model, *make_claims(6000, 2), offset_column="exposure")
    X, y = make_claims(1500, 3)
    assert monitor.test_loss(X, y).status == "ok"
    X = shuffle_columns(X, "x0")
    result = monitor.test_loss(X, y)
    served = model.predict(X[features]) * np.exp(X.exposure)
    assert result.loss == pytest.approx(metrics.mean_poisson_deviance(y, served))
    assert (result.degraded_features, result.unexplained) == (["x0"], pytest.approx(0, abs=1e-9))


def test_no_change_point_on_valid_day_or_in_sorted_file(fitted):
    order = DAY.income.argsort()
    assert fitted.monitor.test_loss(DAY.iloc[order], LABELS[order]).scan.changes == []
    order = DAY.age.argsort()
    broken = DAY.assign(income=DAY.income.mask(DAY.age > 50, 100 - DAY.income))
    result = fitted.monitor.test_loss(broken.iloc[order], LABELS[order])
    assert (result.status, result.onset) == ("degraded", None)


def test_four_day_fault_has_onset_and_repair_has_no_change_point(fitted):
    history = []
    for day in range(1, 10):
        X, y = make_customers(500, day)
        X = shuffle_columns(X, "income") if 5 <= day <= 8 else X
        history.append(fitted.monitor.test_loss(X, y, day=f"2027-01-0{day}", history=history))
    assert history[-2].onset == get_features_by_name(history[-2])["income"].since == "2027-01-05"
    assert (history[-1].status, history[-1].preferred_scan.changes) == ("ok", [])
