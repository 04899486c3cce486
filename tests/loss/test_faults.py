"""Faults in inputs, in labels and in the world, from rows to the text of the alert."""

import re
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.metrics import log_loss, roc_auc_score

from swift_airflow import SWIFTMonitor
from tests.support import get_features_by_name, make_customers, make_normal_frame, train_classifier

DAY, LABELS = make_customers(2000, 1)


def get_day(index):
    return (date(2026, 1, 1) + timedelta(index)).isoformat()


def shuffle_column(X, name, seed=0):
    return X.assign(**{name: np.random.default_rng(seed).permutation(X[name].to_numpy())})


def fit_days(model, make_rows, indices, **settings):
    """Fit on `make_rows(index)` for each index, whose period is that day."""
    X, y = (
        pd.concat(parts, ignore_index=True) for parts in zip(*map(make_rows, indices), strict=True)
    )
    periods = np.repeat([get_day(index) for index in indices], len(X) // len(indices))
    return SWIFTMonitor(model, background_size=30, **settings).fit(X, y, periods)


def replay_days(monitor, make_rows, indices, history=None):
    history = [] if history is None else history
    for index in indices:
        history.append(monitor.test_loss(*make_rows(index), day=get_day(index), history=history))
    return history[-len(indices) :]


def make_frauds(seed, row_count=3000, noise=0.0):
    """About 1.3% of the rows are positive. `noise` weakens the features and keeps that rate."""
    X = make_normal_frame(row_count, 3, seed)
    rng = np.random.default_rng(seed + 10_000)
    signal = 1.5 * X.x0 + 0.7 * X.x1 + 0.4 * X.x2
    margin = np.sqrt(1 - noise) * signal + np.sqrt(noise) * 1.7 * rng.normal(size=row_count)
    return X, (margin - 5.6 + rng.logistic(size=row_count) > 0).astype(int)


@pytest.fixture(scope="module")
def fraud_model():
    return train_classifier(*make_frauds(9000, 40_000), n_estimators=25)


def test_drift_limit_does_not_bind_the_loss(fitted):
    monitor = SWIFTMonitor.load(fitted.reference_path).set_params(limits={"income": 0.5})
    shuffled = shuffle_column(DAY, "income")
    assert monitor.test_loss(shuffled, LABELS).degraded_features == ["income"]
    assert (
        monitor.set_params(loss_limits={"income": 0.5}).test_loss(shuffled, LABELS).status == "ok"
    )


@pytest.mark.parametrize(
    ("labels", "reason_code"),
    [
        (1 - LABELS, "inverted_labels"),
        (LABELS[::-1].to_numpy(), "unrelated_labels"),
        (LABELS.mask(LABELS.index % 2 == 0, LABELS[::-1].to_numpy()), "unrelated_labels"),
    ],
)
def test_broken_labels_are_not_blamed_on_features(fitted, labels, reason_code):
    result = fitted.monitor.test_loss(DAY, labels)
    assert (result.status, result.degraded_features) == ("degraded", [])
    assert (result.diagnosis, result.reason_code) == ("labels", reason_code)
    assert "label" in result.alert()["answers"]["What to do"]


def test_inverted_labels_are_diagnosed_beside_unrelated_drift(fitted):
    result = fitted.monitor.test_loss(DAY.assign(age=DAY.age + 12), 1 - LABELS)
    assert result.reason_code == "inverted_labels"


def test_regression_labels_in_another_unit_are_diagnosed():
    def make_rows(seed):
        X = make_normal_frame(300, 3, seed)
        return X, 20 + 2 * X.x0 + X.x1 + np.random.default_rng(seed + 99).normal(size=300)

    model = xgb.XGBRegressor(n_estimators=15, max_depth=3, n_jobs=1).fit(*make_rows(999))
    monitor = fit_days(model, make_rows, range(20))
    X, y = make_rows(30)
    assert [monitor.test_loss(X, y * factor).reason_code for factor in (1, 100, 0.01)] == [
        "within_limits",
        "rescaled_labels",
        "rescaled_labels",
    ]
    assert monitor.test_loss(X.assign(x0=X.x0 * 100), y).diagnosis == "input"


@pytest.mark.parametrize("income", [np.nan, DAY.income[::-1].to_numpy()], ids=["null", "shuffled"])
def test_broken_input_is_diagnosed_and_its_harm_is_true(fitted, income):
    rows = DAY.assign(income=income)
    result = fitted.monitor.test_loss(rows, LABELS)
    assert (result.diagnosis, result.degraded_features) == ("input", ["income"])
    losses = [log_loss(LABELS, fitted.model.predict_proba(X)[:, 1]) for X in (rows, DAY)]
    total = sum(feature.damage for feature in result.features) / result.usual_loss
    assert total == pytest.approx(losses[0] / losses[1] - 1, rel=0.05, abs=0.05)
    assert f"{total:.0%}" in result.alert()["answers"]["How badly"]
    own = re.search(r"[\d.]+%", result.build_findings()[0]["cause"])[0]
    damage = get_features_by_name(result)["income"].damage
    assert float(own[:-1]) == pytest.approx(100 * damage / result.usual_loss, rel=0.05)
    assert f"+{own}" in result.to_html()
    ratios = result.get_gauges()["ratio"]
    assert {name for name, ratio in ratios.items() if ratio > 1} == {
        "income",
        *result.degraded_metrics,
    }


@pytest.mark.slow
def test_slow_change_in_the_world_is_not_called_a_broken_input(fitted):
    def make_rows(index):
        X, y = make_customers(500, index)
        return X.assign(income=X.income.mask(X.index < 20 * index, X.income[::-1].to_numpy())), y

    results = replay_days(fitted.monitor, make_rows, range(1, 22))
    assert {result.diagnosis for result in results[-6:]} == {"concept"}
    assert "input" not in {result.diagnosis for result in results}


@pytest.mark.slow
def test_lasting_shift_in_rare_event_model_fails_each_day(fraud_model):
    def make_shifted(index):
        return make_frauds(index, noise=0.79)

    for make_rows, expected in ((make_frauds, 0.87), (make_shifted, 0.7)):
        X, y = map(pd.concat, zip(*map(make_rows, range(10)), strict=True))
        assert roc_auc_score(y, fraud_model.predict_proba(X)[:, 1]) == pytest.approx(
            expected, abs=0.025
        )
    monitor = fit_days(fraud_model, make_frauds, range(28))
    history = []
    clean = replay_days(monitor, make_frauds, range(28, 35), history)
    shifted = replay_days(monitor, make_shifted, range(35, 49), history)
    repaired = replay_days(monitor, make_frauds, range(49, 52), history)
    assert [result.status for result in shifted] == ["degraded"] * 14
    assert {result.status for result in clean + repaired} == {"ok"}
    assert repaired[-1].get_check("auc").limit < 1.2 * clean[-1].get_check("auc").limit


def test_multiclass_names_the_shuffled_column_and_not_its_partner():
    def make_rows(seed, row_count=1000):
        X = make_normal_frame(row_count, 3, seed)
        margins = 2.5 * np.column_stack([X.x0 + X.x1, X.x0 - X.x1, X.x2 / 3 - X.x0])
        noise = np.random.default_rng(seed + 99).gumbel(size=margins.shape)
        return X, pd.Series((margins + noise).argmax(axis=1))

    monitor = fit_days(
        train_classifier(*make_rows(999, 5000), n_estimators=15), make_rows, range(14)
    )
    X, y = make_rows(20)
    for name in ("x0", "x1"):
        assert monitor.test_loss(shuffle_column(X, name), y).degraded_features == [name]
    assert monitor.test_loss(X, (y + 1) % 3).diagnosis == "labels"


@pytest.mark.slow
def test_new_fault_is_first_and_new_while_older_one_is_open(fitted):
    def make_rows(index):
        X, y = make_customers(1500, index)
        return X.assign(income=X.income + 30, **{"age": 80} if index == 5 else {}), y

    *_, old, both = replay_days(fitted.monitor, make_rows, range(1, 6))
    assert (old.degraded_features, old.alert()["state"]) == (["income"], "ongoing")
    assert (both.degraded_features, both.alert()["state"]) == (["age", "income"], "new")
    assert [feature.new for feature in both.list_degraded_features()] == [True, False]
    assert "age (new)" in both.reason


def test_fault_in_one_segment_is_located_even_if_it_fails_all_rows(fitted):
    def make_rows(seed):
        X, y = make_customers(1200, seed)
        return X.assign(region=np.where(X.index % 3, "south", "north")), y

    monitor = fit_days(fitted.model, make_rows, range(10), segment_by="region")
    X, y = make_rows(20)
    result = monitor.test_loss(
        X.assign(income=X.income.mask(X.region == "north", 100 - X.income)), y
    )
    assert result.degraded_features == ["income"]
    assert result.alert()["answers"]["Where"] == "In region = north."


def test_segment_that_is_too_small_for_the_folds_has_the_reference_level(fitted):
    X, y = make_customers(8000, 2)
    monitor = SWIFTMonitor(fitted.model, segment_by="rare", background_size=30)
    monitor.fit(X.assign(rare=X.index % 25 == 0), y)
    X, y = make_customers(6000, 3)
    X["rare"] = X.index % 25 == 0
    assert monitor.test_loss(X, y).status == "ok"
    result = monitor.test_loss(X.assign(income=X.income.mask(X.rare, 100 - X.income)), y)
    assert [segment.value for segment in result.degraded_segments] == [True]


def test_day_with_easier_labels_passes_or_is_explained(fitted):
    is_easy = (fitted.model.predict(DAY) == LABELS) | (DAY.index % 2 == 0)
    result = fitted.monitor.test_loss(DAY[is_easy], LABELS[is_easy])
    assert result.loss < result.usual_loss
    assert result.status == "ok"


def test_few_rows_that_all_have_labels_are_not_told_to_wait(fitted):
    result = fitted.monitor.test_loss(DAY[:12], LABELS[:12])
    assert (result.status, result.lacks_rows) == ("insufficient_data", True)
    assert "label" not in result.summary()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_fault_stays_open_through_retrains_on_broken_days_until_it_is_accepted():
    def make_rows(index):
        X, y = make_customers(1500, index)
        return (shuffle_column(X, "income") if index >= 14 else X), y

    history = []
    for start in (14, 21, 28, 35):
        training = map(pd.concat, zip(*map(make_rows, range(start - 14, start - 7)), strict=True))
        model = train_classifier(*training, n_estimators=15)
        monitor = fit_days(model, make_rows, range(start - 7, start))
        if start == 35:
            history.append(
                monitor.test_loss(*make_rows(34), day=get_day(34), history=history, accept=True)
            )
        replay_days(monitor, make_rows, range(start, start + 7), history)
    assert [result.degraded_features for result in history[:21]] == [["income"]] * 21
    assert history[20].alert()["since"] == get_day(14)
    assert {result.status for result in history[21:]} == {"ok"}


@pytest.mark.slow
def test_quiet_hours_are_pooled_and_a_busy_hour_names_its_fault(fitted):
    hours = pd.date_range("2026-01-01", periods=24 * 6, freq="h")
    row_counts = np.where(hours.hour < 6, 4, 200)
    X, y = make_customers(row_counts.sum(), 5)
    periods = hours.repeat(row_counts)
    is_reference = periods < "2026-01-06"
    monitor = SWIFTMonitor(fitted.model, background_size=30, frequency="hourly")
    monitor.fit(X[is_reference], y[is_reference], periods[is_reference])
    history = []
    for hour in hours[-24:-12]:
        rows = X[periods == hour].assign(**{"income": 20.0} if hour.hour == 10 else {})
        history.append(monitor.test_loss(rows, y[periods == hour], period=hour, history=history))
    assert [result.status for result in history] == ["ok"] * 10 + ["degraded", "ok"]
    assert (history[4].pooled_periods, history[10].degraded_features) == (5, ["income"])
