"""What held in every baseline period must hold, even if only a few rows break it."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from swift_airflow import SWIFTMonitor
from tests.core.synthetic_data import get_date, replace_fraction
from tests.support import get_features_by_name

STORES = [f"store {number}" for number in range(200)]
FEATURES = ["store", "sales", "fill_rate", "price", "is_holiday"]
TODAY = 28


def make_inventory(index):
    """Each store has one row a day. The fill rate is a percentage, and varies widely by day."""
    rng = np.random.default_rng(index)
    level = rng.uniform(50, 100)
    return pd.DataFrame(
        {
            "store": pd.Categorical(STORES),
            "sales": rng.lognormal(8, 0.3, len(STORES)).round(),
            "fill_rate": rng.normal(level, 8, len(STORES)).clip(0, 100).round(),
            "price": rng.normal(50, 5, len(STORES)).round(2),
            "is_holiday": float(index % 23 == 7),
            "day": get_date(index),
        }
    )


@pytest.fixture(scope="module")
def model():
    rows = pd.concat(map(make_inventory, range(1000, 1050)))
    target = rows.sales / 1000 + rows.fill_rate / 15 + rows.price / 5 + 3 * rows.is_holiday
    target += rows.store.cat.codes % 3
    regressor = lgb.LGBMRegressor(n_estimators=40, learning_rate=0.2, verbose=-1, n_jobs=1)
    return regressor.fit(rows[FEATURES], target)


@pytest.fixture(scope="module")
def make_served_day(model):
    def make_served_day(index):
        rows = make_inventory(index)
        return rows.assign(served=model.predict(rows[FEATURES]))

    return make_served_day


@pytest.fixture(scope="module")
def monitor(model):
    reference = pd.concat(map(make_inventory, range(TODAY)))
    return SWIFTMonitor(model).fit(reference, periods=reference.day)


def replay_frames(monitor, frames):
    history = []
    for index, rows in enumerate(frames, TODAY):
        history.append(monitor.test(rows, day=get_date(index), history=history))
    return history


def list_failed_kinds(result, name):
    return [check.kind for check in get_features_by_name(result)[name].checks if check.failed]


def test_clean_days_and_holidays_pass(monitor):
    results = replay_frames(monitor, map(make_inventory, range(TODAY, TODAY + 10)))
    assert make_inventory(30).is_holiday.all()
    assert {result.status for result in results} == {"ok"}


@pytest.mark.parametrize(
    ("value", "kind"), [(3.0, "extreme"), (-1.0, "extreme"), (1e9, "extreme"), (np.nan, "null")]
)
def test_few_impossible_values_fail(monitor, value, kind):
    (result,) = replay_frames(monitor, [replace_fraction(make_inventory(TODAY), 0.03, sales=value)])
    assert result.drifted_features == ["sales"]
    assert kind in list_failed_kinds(result, "sales")


def test_small_gap_that_came_and_went_passes_the_next_time(monitor):
    frames = [make_inventory(TODAY + offset) for offset in range(4)]
    for offset in (0, 1, 3):
        frames[offset] = replace_fraction(frames[offset], 0.025, price=np.nan)
    statuses = [result.status for result in replay_frames(monitor, frames)]
    assert statuses == ["drift", "drift", "ok", "ok"]


@pytest.mark.parametrize("transform", [lambda values: values + 35, lambda values: 0 * values])
def test_values_outside_a_bounded_range_fail(monitor, transform):
    rows = make_inventory(TODAY)
    values = transform(rows.fill_rate - rows.fill_rate.mean().round() + 80)
    (result,) = replay_frames(monitor, [rows.assign(fill_rate=values)])
    assert "extreme" in list_failed_kinds(result, "fill_rate")


@pytest.mark.parametrize("value", [np.nan, 1e9])
def test_few_invalid_predictions_fail(model, make_served_day, value):
    reference = pd.concat(map(make_served_day, range(TODAY)))
    monitor = SWIFTMonitor(model, prediction_column="served").fit(reference, periods=reference.day)
    frames = [make_served_day(TODAY), replace_fraction(make_served_day(29), 0.005, served=value)]
    clean, invalid = replay_frames(monitor, frames)
    assert (clean.status, invalid.status) == ("ok", "drift")
    assert invalid.prediction.drifted


def test_absent_members_of_a_fixed_set_fail(monitor):
    (result,) = replay_frames(monitor, [make_inventory(TODAY)[:160]])
    assert result.status == "insufficient_data"


def test_frozen_feature_is_stale_until_it_changes(monitor):
    frames = [make_inventory(TODAY + offset) for offset in range(5)]
    frames[1:4] = [rows.assign(sales=frames[0].sales) for rows in frames[1:4]]
    results = replay_frames(monitor, frames)
    assert [result.drifted_features for result in results] == [[], *[["sales"]] * 3, []]
    assert get_features_by_name(results[1])["sales"].cause_code == "stale_values"


def test_limit_does_not_disable_null_check(model):
    reference = pd.concat(map(make_inventory, range(TODAY)))
    monitor = SWIFTMonitor(model, limits={"price": 100}).fit(reference, periods=reference.day)
    rows = make_inventory(TODAY)
    assert monitor.test(rows.assign(price=rows.price + 8)).status == "ok"
    assert monitor.test(rows.assign(price=np.nan)).drifted_features == ["price"]


def test_special_period_loosens_distributions_but_not_nulls(model):
    reference = pd.concat(map(make_inventory, range(TODAY)))
    rows = make_inventory(TODAY)
    sale = rows.assign(price=rows.price - 3)
    monitor = SWIFTMonitor(model).fit(reference, periods=reference.day)
    assert replay_frames(monitor, [sale])[0].drifted_features == ["price"]
    monitor.set_params(special_periods={get_date(TODAY).isoformat(): "sale"})
    assert replay_frames(monitor, [sale])[0].status == "ok"
    broken = replace_fraction(sale, 0.1, sales=np.nan)
    assert replay_frames(monitor, [broken])[0].drifted_features == ["sales"]


def make_active_stores(index, frozen_index=None):
    """Half of the stores are active on a day. Their prices change each week, on one day."""
    rows = make_inventory(index).assign(price=make_inventory(index // 7).price, store_id=STORES)
    if frozen_index is not None:
        rows["sales"] = make_inventory(frozen_index).sales
    return rows.sample(frac=0.5, random_state=index)


@pytest.mark.parametrize("reference_has_ids", [True, False])
def test_feature_that_no_entity_updates_is_stale(model, reference_has_ids):
    reference = pd.concat(map(make_active_stores, range(TODAY)))
    reference = reference if reference_has_ids else reference.drop(columns="store_id")
    monitor = SWIFTMonitor(model, id_column="store_id").fit(reference, periods=reference.day)
    start = TODAY + (2 if reference_has_ids else 16)
    frames = [make_active_stores(index) for index in range(TODAY, start)]
    frames += [make_active_stores(index, start - 1) for index in range(start, start + 3)]
    results = replay_frames(monitor, [*frames, make_active_stores(start + 3)])
    expected = [[]] * (start - TODAY) + [["sales"]] * 3 + [[]]
    assert [result.drifted_features for result in results] == expected
    assert get_features_by_name(results[-2])["sales"].cause_code == "stale_values"
