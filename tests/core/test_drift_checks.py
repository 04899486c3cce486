"""Each part of the drift rule, on a batch that only that part evaluates correctly."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from swift_airflow import SWIFTMonitor
from tests.support import get_features_by_name

ROW_COUNT = 1000
PLANS = ["basic", "plus", "pro"]


def make_day(seed, row_count=ROW_COUNT):
    """On one day in five, a storm delays a third of the rows, which dominates the variance."""
    rng = np.random.default_rng(seed)
    is_delayed = rng.random(row_count) < (0.35 if seed % 5 == 0 else 0.01)
    pro_fraction = 0.45 if seed % 5 == 1 else 0.2
    plans = rng.choice(PLANS, row_count, p=[0.7 - pro_fraction, 0.3, pro_fraction])
    return pd.DataFrame(
        {
            "delay": rng.normal(10, 3, row_count) + 100 * is_delayed,
            "plan": pd.Categorical(plans, PLANS),
            "age": rng.normal(40, 8, row_count),
        }
    )


@pytest.fixture(scope="module")
def monitor():
    training = pd.concat([make_day(seed) for seed in range(10)])
    target = training.delay + 20 * (training.plan == "pro") + training.age / 2
    model = lgb.LGBMRegressor(n_estimators=60, verbose=-1, n_jobs=1).fit(training, target)
    reference = pd.concat([make_day(seed) for seed in range(100, 130)], ignore_index=True)
    return SWIFTMonitor(model).fit(reference, periods=reference.index // ROW_COUNT)


DAY = make_day(202)


def test_extreme_days_that_occur_in_reference_pass(monitor):
    assert {monitor.test(make_day(seed)).status for seed in range(200, 215)} == {"ok"}


@pytest.mark.parametrize(
    ("column", "values", "check"),
    [
        ("delay", DAY.delay.where(DAY.index % 4 > 0), "null"),
        ("delay", DAY.delay.where(DAY.index % 20 == 0, 10.0), "shape"),
        ("delay", DAY.delay.where(DAY.index % 5 > 1, 9999.0), "range"),
        ("plan", DAY.plan.astype(str).replace("pro", "PRO"), "unseen"),
    ],
)
def test_fault_below_score_threshold_fails_another_check(monitor, column, values, check):
    result = monitor.test(DAY.assign(**{column: values}))
    feature = get_features_by_name(result)[column]
    assert feature.score < feature.limit
    assert result.drifted_features == [column]
    assert check in [item.kind for item in feature.checks if item.failed]


def test_constant_column_fails_stuck_check(monitor):
    feature = get_features_by_name(monitor.test(DAY.assign(age=40.0)))["age"]
    assert "stuck" in [item.kind for item in feature.checks if item.failed]


def test_significant_but_negligible_shift_passes(monitor):
    day = make_day(203, row_count=1800)
    result = monitor.test(day.assign(age=day.age + 0.9))
    assert get_features_by_name(result)["age"].significant
    assert result.status == "ok"


def test_small_batch_gets_wider_threshold(monitor):
    default = get_features_by_name(monitor.test(DAY))["age"].limit
    assert get_features_by_name(monitor.test(DAY[:40]))["age"].limit > 1.5 * default


def test_sensitivity_divides_thresholds(monitor, tmp_path):
    sensitive = SWIFTMonitor.load(monitor.save(tmp_path)).set_params(sensitivity=4)
    for default, divided in zip(
        monitor.test(DAY).features, sensitive.test(DAY).features, strict=True
    ):
        assert divided.limit == pytest.approx(default.limit / 4)


def test_truncated_partition_gives_insufficient_data(monitor):
    assert monitor.test(DAY[:150]).status == "insufficient_data"
    assert monitor.test(DAY[:800]).status == "ok"
