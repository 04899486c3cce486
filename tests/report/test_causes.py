"""The causes and estimated impact of injected faults."""

import lightgbm as lgb
import numpy as np
import pytest

from swift_airflow import SWIFTMonitor
from tests.report.conftest import make_orders
from tests.support import get_features_by_name, make_normal_frame

DAY, _ = make_orders(1000, 1)
IS_AFFECTED = DAY.index % 10 < 3
CHANNEL = DAY.channel.astype(str)
SHUFFLED_PRICE = np.random.default_rng(0).permutation(DAY.price)


@pytest.mark.parametrize(
    ("column", "values", "code", "detail"),
    [
        ("price", DAY.price / 1000, "unit_change", "1,000 times smaller"),
        ("age", DAY.age * 12, "unit_change", " 12 times larger"),
        ("age", DAY.age * 1.609, "unit_change", " 1.6 times larger"),
        ("change", DAY.change * 100, "unit_change", " 100 times larger"),
        ("age", DAY.age.mask(IS_AFFECTED, DAY.age / 1000), "unit_change", "30% of rows are 1,000 "),
        ("age", DAY.age.mask(IS_AFFECTED, 43.21), "default_value", "43.21 in about 30%"),
        ("age", DAY.age.clip(upper=55.5), "capped_values", "capped at 55.5"),
        ("age", DAY.age.clip(lower=40), "capped_values", "floored at 40"),
        ("age", 0.0, "default_value", " 0 (the mean was 49"),
        ("age", DAY.age.mask(IS_AFFECTED, -999), "default_value", "-999 in about 30%"),
        ("change", DAY.change.mask(DAY.index % 10 < 7, 0), "default_value", " 0 in about 7"),
        (
            "channel",
            CHANNEL.replace("web", "WEB"),
            "respelled_categories",
            "upper-cased: 'WEB' for 'web'",
        ),
        ("channel", CHANNEL + " ", "respelled_categories", "spaces: 'app ' for 'app'"),
        ("channel", CHANNEL.str.title(), "respelled_categories", "differently: 'App' for 'app'"),
        ("price", SHUFFLED_PRICE, "wrong_join", "with t"),
        # These resemble the faults above, and must not be classified as them.
        ("age", DAY.age + 40, "mean_shift", "mean 49"),
        ("age", DAY.age / 10 + 80, "mean_shift", "mean 49"),
        ("age", 37.0, "constant_value", "37"),
        ("channel", CHANNEL.replace("shop", "kiosk"), "unseen_categories", "0% -> 2"),
        ("age", DAY.age.mask(IS_AFFECTED), "nulls", "0% -> 30%"),
        ("age", DAY.age.mask(IS_AFFECTED, np.inf), "infinite_values", "30%"),
    ],
)
def test_cause_matches_injected_fault(shop, column, values, code, detail):
    result = shop.evaluate(DAY.assign(**{column: values}))
    feature = get_features_by_name(result)[column]
    assert feature.cause_code == code
    assert detail in feature.cause
    assert f"\n  {column}: {feature.cause}" in result.summary()
    codes = {finding["name"]: finding["cause_code"] for finding in result.alert()["features"]}
    assert codes[column] == code


def test_cause_names_the_category_with_the_largest_effect(shop):
    channel = DAY.channel.mask((DAY.channel == "phone") & (DAY.index % 5 > 0), "web")
    feature = get_features_by_name(shop.evaluate(DAY.assign(channel=channel)))["channel"]
    assert feature.cause_code == "distribution_shift"
    assert "'phone' 26% -> 5%" in feature.cause


@pytest.mark.parametrize(
    "changes",
    [
        {"price": DAY.price / 1000},
        {"age": DAY.age * 1.609},
        {"change": DAY.change.mask(IS_AFFECTED)},
        {"age": DAY.age.mask(IS_AFFECTED, -999)},
        {"channel": CHANNEL.replace("phone", "web").astype(DAY.channel.dtype)},
        {"price": SHUFFLED_PRICE},
        {"change": DAY.change.mask(DAY.region == "north", 9)},
        {"age": 0.0, "change": 5.0},
    ],
)
def test_estimated_impact_matches_model_predictions(shop, changes):
    broken = DAY.assign(**changes)
    expected, served = shop.predict(DAY), shop.predict(broken)
    alert = shop.evaluate(broken).alert()
    changed = np.mean((expected >= 0.5) != (served >= 0.5))
    assert alert["changed_decisions"] == pytest.approx(changed, rel=0.3)
    assert alert["prediction_change"] == pytest.approx(np.abs(expected - served).mean(), rel=0.3)
    assert alert["answers"]["How badly"].startswith("An estimated ")


@pytest.mark.slow
def test_regression_impact_is_in_target_units_for_unsampled_feature():
    X = make_normal_frame(3000, 70)
    weights = np.linspace(3000, 1000, 70)
    model = lgb.LGBMRegressor(n_estimators=150, num_leaves=8, colsample_bytree=0.1, verbose=-1)
    model.fit(X, X @ weights)
    monitor = SWIFTMonitor(model).fit(X)
    weakest = min((value, name) for name, value in monitor.importances_.items() if value)[1]
    for name in ("x0", weakest):
        broken = X.assign(**{name: 9.0})
        impact = monitor.set_params(limits={name: 0}).test(broken).impact
        expected = np.abs(model.predict(X) - model.predict(broken)).mean()
        assert impact.prediction_change == pytest.approx(expected, rel=0.15)
        assert impact.changed_decisions is None
