"""Drift results without a history: no false alerts, and the correct cause for each fault."""

import json

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks import alerts, setups
from swift_airflow import SWIFTMonitor
from tests.support import (
    get_features_by_name,
    make_customers,
    make_normal_frame,
    raises_code,
    train_classifier,
)

DAY = make_customers(500, 1)[0]


@pytest.mark.slow
def test_flights_backtest_has_few_false_alerts_and_identifies_faults():
    false_alert_rate, identification_rate = alerts.measure_rates(
        "flights",
        setups.build_flights_backtest(),
        alerts.fit_swift_airflow,
        day_step=2,
        fault_step=3,
    )
    assert false_alert_rate <= 0.07
    assert identification_rate >= 0.95


@pytest.mark.parametrize(
    ("column", "values", "cause_code", "mention"),
    [
        ("income", np.nan, "nulls", "0% -> 100%"),
        ("income", DAY.income.where(DAY.index % 2 == 0), "nulls", "0% -> 50%"),
        ("income", 50.0, "constant_value", "50"),
        ("income", DAY.income * 100, "unit_change", "100"),
        ("income", DAY.income + 6, "mean_shift", "49"),
        ("income", DAY.income.where(DAY.index % 2 == 0, np.inf), "infinite_values", "50%"),
        ("city", DAY.city.replace("Bern", "007"), "distribution_shift", "'007'"),
        ("debt", DAY.debt.fillna(0), "default_value", "0"),
    ],
)
def test_fault_is_reported_with_its_cause(fitted, column, values, cause_code, mention):
    result = fitted.monitor.test(DAY.assign(**{column: values}))
    assert (result.status, result.drifted_features) == ("drift", [column])
    feature = get_features_by_name(result)[column]
    assert feature.cause_code == cause_code
    assert mention in feature.cause
    assert get_features_by_name(result)["age"].score > 0
    json.dumps(result.to_dict(), allow_nan=False)


def test_infinity_is_counted_in_outermost_bucket_and_reported(fitted):
    frame = DAY.assign(income=np.r_[np.inf, 1e9, -np.inf, -1e9, DAY.income[4:]])
    mean_shap = fitted.monitor.transform(frame).income
    assert (mean_shap[0], mean_shap[2]) == (mean_shap[1], mean_shap[3])
    result = fitted.monitor.test(frame)
    assert get_features_by_name(result)["income"].infinite_share == 2 / 500
    assert "income" in result.notes[0]


def test_unused_features_and_harmless_changes_pass(fitted):
    clean = fitted.monitor.test(DAY).to_dict()
    for frame in (DAY.assign(flat="text"), DAY.drop(columns="flat"), DAY.assign(extra=None)):
        assert fitted.monitor.test(frame).to_dict() == clean
    X = make_normal_frame(6000, 2)
    monitor = SWIFTMonitor(train_classifier(X, X.x0 > 0, max_depth=1)).fit(
        X, periods=X.index // 500
    )
    stretched = monitor.test(X.assign(x0=X.x0.where(X.x0 < 0.5, X.x0 * 1000)))
    assert stretched.status == "ok"
    checks = {check.kind: check.failed for check in stretched.features[0].checks}
    assert "range" in checks
    assert not any(checks.values())


def test_identical_constant_columns_score_zero(fitted):
    constant = DAY.assign(income=50.0)
    result = SWIFTMonitor(fitted.model).fit(constant).test(constant)
    income = get_features_by_name(result)["income"]
    assert (income.score, income.p_value) == (0, 1)
    assert len(result.notes) == 1
    assert result.limits_from == "fixed"
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize("row_count", [0, 3, 60])
def test_too_few_rows_give_insufficient_data(fitted, row_count):
    assert fitted.monitor.test(DAY[:row_count]).status == "insufficient_data"


@pytest.mark.slow
def test_learned_thresholds_cover_period_variation_and_small_batches(fitted):
    def make_day(index, row_count):
        frame = make_customers(row_count, index)[0]
        return frame.assign(income=frame.income + np.random.default_rng(index).normal(0, 1.5))

    reference = pd.concat([make_day(index, 3000) for index in range(30)], ignore_index=True)
    timestamps = pd.Timestamp("2026-01-01") + pd.to_timedelta(reference.index * 28.8, unit="s")
    learned = SWIFTMonitor(fitted.model).fit(reference, periods=timestamps)
    fixed = SWIFTMonitor(fitted.model).fit(reference)
    assert learned.test(DAY).reference_periods == 30

    def count_alerts(monitor, row_count):
        return sum(
            bool(monitor.test(make_day(index, row_count)).drifted_features)
            for index in range(50, 90)
        )

    assert count_alerts(fixed, 3000) > 15
    assert count_alerts(learned, 3000) <= 2
    assert count_alerts(learned, 50) <= 2


def test_settings_change_the_status(fitted):
    def evaluate_frame(frame, **settings):
        return SWIFTMonitor.load(fitted.reference_path).set_params(**settings).test(frame)

    moved, broken = DAY.assign(income=DAY.income + 6), DAY.assign(income=DAY.income * 100)
    assert evaluate_frame(moved, sensitivity=0.1).status == "ok"
    assert evaluate_frame(broken, ignore=["income"]).status == "ok"
    assert evaluate_frame(moved, limits={"income": 100}).status == "ok"
    assert evaluate_frame(broken.assign(age=18), ignore=["income"]).drifted_features == ["age"]
    with raises_code("unknown_feature", mentions=["'income'"]):
        evaluate_frame(DAY, ignore=["incme"])
    with raises_code("invalid_setting", mentions=["alpha"]):
        evaluate_frame(DAY, alpha=2)


@pytest.mark.slow
def test_single_drifted_feature_among_400_is_detected():
    X = make_normal_frame(4000, 400)
    model = lgb.LGBMRegressor(
        n_estimators=300, num_leaves=8, learning_rate=0.3, verbose=-1, max_bin=31
    )
    monitor = SWIFTMonitor(model.fit(X, X.sum(axis=1))).fit(X)
    feature = sorted(monitor.importances_, key=monitor.importances_.get)[250]
    batch = make_normal_frame(2000, 400, 1)
    assert monitor.test(batch).status == "ok"
    for shift in (1, 5):
        shifted = batch.assign(**{feature: batch[feature] + shift})
        assert monitor.test(shifted).drifted_features == [feature]


def test_shuffled_column_is_reported_with_its_only_partner():
    def make_correlated_frame(row_count, seed):
        frame = make_normal_frame(row_count, 2, seed)
        return frame.assign(x1=frame.x0 + 0.4 * frame.x1)

    X, day = make_correlated_frame(20_000, 0), make_correlated_frame(2000, 1)
    model = lgb.LGBMRegressor(verbose=-1).fit(X, X.x0 + X.x1)
    monitor = SWIFTMonitor(model).fit(X, periods=X.index // 2000)
    assert monitor.test(day).status == "ok"
    result = monitor.test(day.assign(x1=day.x1.to_numpy()[::-1]))
    assert (result.status, set(result.drifted_features)) == ("drift", {"x0", "x1"})
    assert result.prediction.drifted


@pytest.mark.parametrize("model", [xgb.XGBRegressor(), ExtraTreesRegressor(10, random_state=0)])
@pytest.mark.slow
def test_training_rows_of_overfitted_model_work_as_reference(model):
    X = make_normal_frame(2000, 8)
    y = X.x0 + X.x1 * X.x2 + make_normal_frame(2000, 1, 9).x0
    monitor = SWIFTMonitor(model.fit(X, y)).fit(X)
    batches = [make_normal_frame(3000, 8, seed) for seed in (1, 2, 3)]
    assert [monitor.test(batch).status for batch in batches] == ["ok"] * 3
    assert monitor.test(batches[0].eval("x0 = x0 + 0.4")).drifted_features == ["x0"]


def test_two_samples_can_be_compared(fitted):
    shifted, other = (make_customers(500, seed)[0].eval("income = income + 10") for seed in (2, 3))
    assert fitted.monitor.test(shifted, other).status == "ok"
    result = fitted.monitor.test(shifted, DAY)
    assert result.drifted_features == ["income"]
    assert get_features_by_name(result)["income"].shift > 0
    scores, weights = fitted.monitor.score(shifted, DAY), fitted.monitor.importances_
    assert result.swift_max == max(scores.values())
    assert result.swift_mean == pytest.approx(np.mean(list(scores.values())))
    assert result.swift_weighted == pytest.approx(
        sum(scores[name] * weights[name] for name in scores)
    )
