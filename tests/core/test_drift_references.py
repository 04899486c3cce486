"""Refits, faulty references, references without dates, and the volumes that references teach."""

from datetime import timedelta

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from swift_airflow import SWIFTMonitor
from tests.core.synthetic_data import (
    FEATURES,
    fit_monitor,
    get_date,
    make_orders,
    replace_fraction,
    replay_days,
    train_model,
)
from tests.support import make_normal_frame

FAULT_START = 31
FAULTS = {
    "default": lambda rows: replace_fraction(rows, 0.3, weight=0.0),
    "unit": lambda rows: rows.assign(weight=rows.weight / 1000),
    "join": lambda rows: rows.assign(weight=rows.weight.to_numpy()[::-1]),
}

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


def replay_with_weekly_retrains(inject_fault, week_count, accept=False):
    """Train and fit each week on the last 14 served days. Return the results from the fault on."""

    def make_served_day(index):
        rows = make_orders(index, 300)
        target = rows.weight / 3 + rows["items"] / 2 + np.log(rows.amount)
        return (inject_fault(rows) if index >= FAULT_START else rows).assign(target=target)

    history = []
    for start in range(28, 28 + 7 * week_count, 7):
        served = pd.concat(map(make_served_day, range(start - 14, start)))
        training = pd.concat([*map(make_served_day, range(14)), served])
        model = lgb.LGBMRegressor(n_estimators=30, num_leaves=15, verbose=-1, n_jobs=1)
        model.fit(training[FEATURES[:3]], training.target)
        monitor = SWIFTMonitor(model).fit(served, periods=served.day)
        for index in range(start, start + 7):
            accepted = accept if index == FAULT_START else False
            rows = make_served_day(index)
            history.append(
                monitor.test(rows, day=get_date(index), history=history, accept=accepted)
            )
    return history[FAULT_START - 28 :]


@pytest.mark.parametrize("fault", FAULTS)
def test_open_fault_fails_although_references_hold_nothing_else(fault):
    results = replay_with_weekly_retrains(FAULTS[fault], week_count=4)
    assert all("weight" in result.drifted_features for result in results)
    assert any("probably trained on them" in note for note in results[-1].notes)


def test_open_fault_fails_although_the_new_model_hardly_uses_its_column():
    def inject_fault(_, rows):
        return rows.assign(weight=np.nan)

    history = replay_days(fit_monitor(), [28], inject_fault)
    rows = pd.concat(map(make_orders, range(28)))
    model = lgb.LGBMRegressor(n_estimators=60, learning_rate=0.5, verbose=-1, n_jobs=1)
    model.fit(rows[["items", "weight"]], (rows["items"] > 10) + 0.001 * (rows.weight > 20))
    monitor = SWIFTMonitor(model).fit(rows, periods=rows.day)
    assert replay_days(monitor, [29], inject_fault)[0].status == "ok"
    assert replay_days(monitor, [29], inject_fault, history)[0].drifted_features == ["weight"]


def test_dead_column_in_a_new_reference_is_not_taken_for_a_date_part():
    """In January, 0 is the month if that counts from 0."""

    def inject_fault(_, rows):
        return rows.assign(weight=0.0)

    reference = pd.concat(map(make_orders, range(10)))
    first = SWIFTMonitor(train_model()).fit(reference, periods=reference.day)
    history = replay_days(first, range(10, 20), inject_fault)
    served = pd.concat(inject_fault(index, make_orders(index)) for index in range(10, 20))
    refitted = SWIFTMonitor(train_model()).fit(served, periods=served.day)
    assert replay_days(refitted, [20], inject_fault, history)[0].drifted_features == ["weight"]


def test_fractions_between_0_and_1_are_not_a_date_part():
    def scale_weight(_, rows):
        return rows.assign(weight=rows.weight / 100)

    calendars = fit_monitor(scale_weight).reference_.drift.calendars
    assert FEATURES.index("weight") not in [rule.feature for rule in calendars]


@pytest.mark.parametrize("fault", ["default", "unit"])
def test_acceptance_survives_retrains(fault):
    results = replay_with_weekly_retrains(FAULTS[fault], week_count=3, accept=["weight"])
    assert {result.status for result in results} == {"ok"}


@pytest.mark.parametrize("inject_fault", [*FAULTS.values(), lambda rows: pd.concat([rows, rows])])
def test_fault_in_last_two_reference_days_is_reported_and_fails(inject_fault):
    with pytest.warns(UserWarning, match="2026-01-31.*2026-02-01"):
        monitor = fit_monitor(lambda index, rows: inject_fault(rows) if index >= 26 else rows)
    (result,) = replay_days(monitor, [28], lambda _, rows: inject_fault(rows))
    assert result.status == "drift"


def test_outage_in_over_a_third_of_the_reference_is_excluded():
    monitor = fit_monitor(lambda index, rows: rows.assign(weight=np.nan) if index >= 17 else rows)
    assert len(monitor.reference_.drift.excluded_periods) == 11
    (result,) = replay_days(monitor, [28], lambda _, rows: rows.assign(weight=np.nan))
    assert result.drifted_features == ["weight"]


def test_reference_without_dates_starts_quietly_and_learns():
    reference = pd.concat(make_orders(index, 100) for index in range(28))
    monitor = SWIFTMonitor(train_model()).fit(reference[FEATURES])
    history = replay_days(monitor, range(28, 45))
    assert {result.status for result in history} == {"ok"}
    (result,) = replay_days(
        monitor, [45], lambda _, rows: rows.eval("weight = weight + 3"), history
    )
    assert result.drifted_features == ["weight"]


def test_duplicates_fail_although_reference_is_a_sample():
    monitor = fit_monitor(lambda _, rows: rows[:100])
    history = replay_days(monitor, range(28, 32), lambda index, _: make_orders(index, 20_000))
    half = make_orders(32, 10_000)
    result = monitor.test(pd.concat([half, half]), day=get_date(32), history=history)
    assert [check.kind for check in result.partition if check.failed] == ["repeated_rows"]


def test_fault_in_a_fifth_of_all_rows_is_not_blamed_on_a_segment():
    def inject_fault(_, rows):
        return rows.assign(weight=rows.weight.mask(rows.index % 5 == 0, rows.weight / 1000))

    for result in replay_days(fit_monitor(segment_by=["region"]), range(28, 36), inject_fault):
        assert (result.drifted_features, result.drifted_segments) == (["weight"], [])


def list_failed_days(get_row_count, reference_day_count, day_count):
    """Backtest days of independent normal columns, which follow the reference's days."""
    frames = [
        make_normal_frame(get_row_count(index) + index % 11, 2, index).assign(day=get_date(index))
        for index in range(reference_day_count + day_count)
    ]
    reference = pd.concat(frames[:reference_day_count])
    monitored = pd.concat(frames[reference_day_count:])
    model = lgb.LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1)
    model.fit(reference[["x0", "x1"]], reference.x0 + reference.x1)
    monitor = SWIFTMonitor(model).fit(reference, periods=reference.day)
    return [
        day.day for day in monitor.backtest(monitored, monitored.day).days if day.status != "ok"
    ]


def test_volume_spike_on_first_day_does_not_become_the_baseline():
    assert list_failed_days(lambda index: 900 if index == 28 else 300, 28, 30) == []


@pytest.mark.slow
def test_low_volume_passes_only_on_a_date_that_had_it_a_year_earlier():
    holiday = get_date(3)
    outage = holiday.replace(year=holiday.year + 1) + timedelta(2)

    def get_row_count(index):
        day = get_date(index)
        return 60 if day == outage or (day.month, day.day) == (holiday.month, holiday.day) else 300

    assert list_failed_days(get_row_count, 365, 8) == [outage.isoformat()]


def test_month_end_volume_passes_after_two_months():
    def get_row_count(index):
        return 100 if get_date(index + 1).day == 1 else 300

    assert list_failed_days(get_row_count, 60, 30) == []


@pytest.mark.parametrize("first_index", [60, 200])
def test_monitoring_can_start_in_any_season_of_the_reference(first_index):
    """The reference ends at the season's minimum, and monitoring starts at its maximum."""

    def make_seasonal_day(index, _=None):
        rows = make_orders(index % 7, 200, seed=index + 1)
        return rows.assign(
            weight=rows.weight + 5 * np.sin(np.pi * (index % 140) / 140), day=get_date(index)
        )

    reference = pd.concat(map(make_seasonal_day, range(0, 140, 2)))
    model = lgb.LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1)
    model.fit(reference[["weight", "items"]], reference.weight + reference["items"])
    monitor = SWIFTMonitor(model).fit(reference, periods=reference.day)
    days = range(first_index + 1, first_index + 12)
    history = replay_days(monitor, days, lambda index, _: make_seasonal_day(index + 1400))
    assert {result.status for result in history} == {"ok"}
    assert monitor.test(make_seasonal_day(210)).status == "ok"


@pytest.mark.parametrize(
    "features",
    [["items", "weight"], ["weight", "warmth", "items"], ["warmth", "items", "weight", "amount"]],
)
def test_periods_of_another_model_are_evaluated_again_by_column_name(features):
    """An acceptance of the first period makes the later ones stale, after the retrain."""

    def inject_faults(index, rows):
        rows = rows.assign(items=rows["items"] * 10)
        return rows.assign(weight=np.nan, amount=np.nan) if index >= 30 else rows

    rows = pd.concat(map(make_orders, range(28)))

    def fit_model(names, weight_coefficient):
        target = (rows["items"] > 10) + weight_coefficient * (rows.weight > 20)
        target += (rows.amount > 20) + (rows.warmth > 7)
        model = lgb.LGBMRegressor(n_estimators=60, learning_rate=0.5, verbose=-1, n_jobs=1)
        return SWIFTMonitor(model.fit(rows[names], target)).fit(rows, periods=rows.day)

    first = fit_model(["amount", "items", "weight"], 1)
    history = replay_days(first, range(28, 32), inject_faults)
    history[0] = first.test(inject_faults(28, make_orders(28)), day=get_date(28), accept=["items"])
    (result,) = replay_days(fit_model(features, 0.001), [32], inject_faults, history)
    assert set(result.drifted_features) == {"weight", "amount"} & set(features)


def test_wrong_date_feature_fails_after_a_refit_on_its_fault():
    def inject_fault(_, rows):
        return rows.assign(weekday=rows.weekday / 60)

    history = replay_days(fit_monitor(), range(28, 42), inject_fault)
    served = pd.concat(inject_fault(index, make_orders(index)) for index in range(28, 42))
    refitted = SWIFTMonitor(train_model()).fit(served, periods=served.day)
    results = replay_days(refitted, range(42, 45), inject_fault, history)
    # Monday is 0, which the fault leaves unchanged.
    assert [result.drifted_features for result in results] == [[], ["weekday"], ["weekday"]]
