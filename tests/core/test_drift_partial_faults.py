"""Faults that keep a column within its usual range, each seen by one statistic only."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from swift_airflow import SWIFTMonitor
from swift_airflow.core.drift.neighbours import compute_neighbour_agreements
from swift_airflow.core.drift.quantization import NULL_CODE
from tests.core.synthetic_data import get_date
from tests.support import get_features_by_name

FEATURES = ["hour", "temperature", "humidity", "agent", "nights", "guests", "pressure", "month"]
AGENTS = [9, 40, 95, 150, 240, 310]
REFERENCE_DAYS = range(40)
TODAY = 40


def make_bookings(index, row_count=250):
    """The weather follows the hour in another way each day, and the agents' mix varies."""
    rng = np.random.default_rng(index)
    hours = rng.integers(0, 24, row_count)
    return pd.DataFrame(
        {
            "hour": hours,
            "temperature": rng.permutation(np.linspace(5, 25, 24))[hours],
            "humidity": rng.permutation(np.linspace(40, 90, 24))[hours],
            "agent": rng.choice(AGENTS, row_count, p=rng.dirichlet(np.full(len(AGENTS), 1.5))),
            "nights": rng.normal(10 + rng.normal(0, 0.45), 2, row_count),
            "guests": rng.normal(11.7 + rng.normal(0, 0.45), 2, row_count),
            "pressure": rng.normal(1000 + rng.normal(0, 10), 0.3, row_count),
            "month": get_date(index).month,
            "day": get_date(index).isoformat(),
        }
    )


def fit_monitor(features):
    training = pd.concat(make_bookings(index, 40) for index in range(100, 465, 3))
    inputs = training[features]
    target = ((inputs - inputs.mean()) / inputs.std()).sum(axis=1)
    model = lgb.LGBMRegressor(n_estimators=40, verbose=-1, n_jobs=1).fit(inputs, target)
    reference = pd.concat(map(make_bookings, REFERENCE_DAYS))
    return SWIFTMonitor(model).fit(reference, periods=reference.day)


@pytest.fixture(scope="module")
def monitor():
    return fit_monitor(FEATURES)


def evaluate_day(monitor, **columns):
    return monitor.test(make_bookings(TODAY).assign(**columns), day=get_date(TODAY), history=[])


def list_failed_checks(result, name):
    return [check.kind for check in get_features_by_name(result)[name].checks if check.failed]


def test_clean_day_passes(monitor):
    assert evaluate_day(monitor).status == "ok"


def test_wrong_join_fails_although_the_dependence_differs_each_day(monitor):
    shuffled = np.random.default_rng(0).permutation(make_bookings(TODAY).temperature)
    result = evaluate_day(monitor, temperature=shuffled)
    assert result.drifted_features == ["temperature"]
    assert list_failed_checks(result, "temperature") == ["join"]


def test_model_without_the_partner_does_not_fail_the_other_column(monitor):
    history = [evaluate_day(monitor)]
    retrained = fit_monitor([name for name in FEATURES if name not in ("hour", "humidity")])
    result = retrained.test(make_bookings(TODAY + 1), day=get_date(TODAY + 1), history=history)
    assert result.status == "ok"


def test_codes_that_move_between_their_usual_values_fail(monitor):
    result = evaluate_day(monitor, agent=lambda rows: rows.agent + 15)
    assert result.drifted_features == ["agent"]
    assert list_failed_checks(result, "agent") == ["shape"]


def test_swap_of_similar_columns_names_both_although_neither_fails_alone(monitor):
    nights, guests = np.random.default_rng(0).normal([10, 11.7], 2, (250, 2)).T
    assert evaluate_day(monitor, nights=guests, guests=guests[::-1]).status == "ok"
    assert evaluate_day(monitor, nights=nights[::-1], guests=nights).status == "ok"
    result = evaluate_day(monitor, nights=guests, guests=nights)
    assert sorted(result.drifted_features) == ["guests", "nights"]


def test_offset_fails_in_a_column_that_varies_mostly_between_periods(monitor):
    result = evaluate_day(monitor, pressure=lambda rows: rows.pressure + 150)
    assert result.drifted_features == ["pressure"]


def test_noise_around_the_right_date_fails(monitor):
    result = evaluate_day(monitor, month=lambda rows: rows.month + rows.index % 3 - 1)
    assert list_failed_checks(result, "month") == ["calendar"]


def test_neighbour_agreements_match_brute_force():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, [4, 30, 1000], (60, 3)).astype(np.int32)
    codes[:, 1] += 10 * codes[:, 0]
    codes[::7, 2] = NULL_CODE
    is_null = codes.T == NULL_CODE
    ranks = rankdata(codes.T, axis=1) / len(codes)
    similarities = (1 - np.abs(ranks[:, :, None] - ranks[:, None]) / 0.35).clip(0)
    similarities[0] = codes[:, :1] == codes[:, 0]
    similarities *= is_null[:, :, None] == is_null[:, None]
    is_other = ~np.eye(len(codes), dtype=bool)
    expected = []
    for own in similarities:
        totals = np.where(is_other, similarities.sum(axis=0) - own, -1)
        is_nearest = np.isclose(totals, totals.max(axis=1, keepdims=True))
        chance = own[is_other].mean()
        kappa = (own.mean(axis=1, where=is_nearest).mean() - chance) / (1 - chance)
        expected.append(np.arctanh(0.97 * kappa))
    actual = compute_neighbour_agreements(codes, np.array([True, False, False]))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
