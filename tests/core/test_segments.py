"""Each value of a `segment_by` column is evaluated separately, in the same pass."""

import numpy as np
import pandas as pd
import pytest

from swift_airflow.core.drift.effects import EffectEstimator
from tests.core.synthetic_data import fit_monitor, get_date, make_orders, replay_days
from tests.support import raises_code

TODAY = 44


@pytest.fixture(scope="module")
def monitor():
    return fit_monitor(segment_by=["region", "version"])


@pytest.fixture(scope="module")
def history(monitor):
    return replay_days(monitor, range(28, TODAY))


@pytest.fixture(scope="module")
def evaluate_day(monitor, history):
    return lambda rows: monitor.test(rows, day=get_date(TODAY), history=history)


def list_drifted_segments(result):
    return [(item.column, item.value, item.drifted_features) for item in result.drifted_segments]


def test_valid_days_pass_in_every_segment(history):
    assert {result.status for result in history} == {"ok"}


def test_fault_undetectable_overall_is_reported_with_its_segment(evaluate_day):
    rows = make_orders(TODAY)
    result = evaluate_day(
        rows.assign(weight=rows.weight.mask(rows.region == "west", rows.weight - 4))
    )
    assert (result.status, result.drifted_features) == ("drift", [])
    assert list_drifted_segments(result) == [("region", "west", ["weight"])]
    assert "region = west" in result.summary()


def test_segment_is_blamed_for_its_score_although_all_effects_are_equal(evaluate_day, monkeypatch):
    monkeypatch.setattr(EffectEstimator, "compute_effect", lambda *arguments: 1.0)
    rows = make_orders(TODAY)
    result = evaluate_day(rows.assign(weight=rows.weight.mask(rows.region == "south")))
    assert ("region", "south", ["weight"]) in list_drifted_segments(result)


def test_fault_in_every_segment_is_reported_overall_only(evaluate_day):
    result = evaluate_day(make_orders(TODAY).assign(weight=np.nan))
    assert (result.drifted_features, list_drifted_segments(result)) == (["weight"], [])


def test_persistent_segment_fault_keeps_failing(monitor, history):
    def inject_fault(_, rows):
        return rows.assign(weight=rows.weight.mask(rows.region == "west", rows.weight - 8))

    for result in replay_days(monitor, range(TODAY, TODAY + 12), inject_fault, history):
        assert result.status == "drift"


def test_new_segment_is_reported_and_compared_with_peers(evaluate_day):
    rows = make_orders(TODAY)
    is_new = rows.index < 45
    rows["version"] = rows.version.mask(is_new, "2.0")
    result = evaluate_day(rows)
    assert (result.status, result.new_segments) == ("ok", ["version = 2.0"])
    assert list_drifted_segments(evaluate_day(rows.assign(amount=rows.amount.mask(is_new)))) == [
        ("version", "2.0", ["amount"])
    ]


def test_missing_segment_is_reported(evaluate_day):
    assert evaluate_day(make_orders(TODAY).assign(version="1.1")).vanished_segments == [
        "version = 1.0"
    ]


def test_small_segments_are_pooled(evaluate_day):
    rows = make_orders(TODAY)
    is_rare = rows.index < 45
    rows["version"] = rows.version.mask(
        is_rare, "0." + (rows.index % 9).astype(str).to_numpy(object)
    )
    (segment,) = evaluate_day(rows.assign(amount=rows.amount.mask(is_rare))).drifted_segments
    assert (segment.is_pool, segment.rows, segment.drifted_features) == (True, 45, ["amount"])


def test_calendar_feature_is_checked_in_each_segment(evaluate_day):
    rows = make_orders(TODAY)
    result = evaluate_day(rows.assign(weekday=rows.weekday.mask(rows.region == "west", 0)))
    assert list_drifted_segments(result) == [("region", "west", ["weekday"])]


@pytest.mark.slow
def test_many_segments_share_one_false_alert_budget():
    def make_shop_orders(index, _):
        rows = make_orders(index, 2400)
        return rows.assign(shop=np.random.default_rng(index).integers(60, size=len(rows)))

    results = replay_days(
        fit_monitor(make_shop_orders, segment_by=["shop"]), range(28, 40), make_shop_orders
    )
    assert {result.status for result in results} == {"ok"}


def test_missing_or_high_cardinality_column_is_rejected(monitor):
    with raises_code("column_not_found", mentions=["version"]):
        monitor.test(make_orders(TODAY).drop(columns="version"))
    high_cardinality = pd.concat([make_orders(TODAY)] * 2).assign(version=range(1600))
    with raises_code("too_many_segments", mentions=["1,000"]):
        monitor.test(high_cardinality)
