"""Days in order: abrupt changes fail, seasonal drift passes, and no fault enters the baseline."""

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
from tests.support import get_features_by_name, make_normal_frame

TODAY = 100  # A Wednesday.


@pytest.fixture(scope="module")
def monitor():
    return fit_monitor()


@pytest.fixture(scope="module")
def history(monitor):
    return replay_days(monitor, range(28, TODAY))


@pytest.fixture(scope="module")
def evaluate_day(monitor, history):
    def evaluate_day(rows, index=TODAY, **settings):
        configured = SWIFTMonitor(**settings)._set_reference(monitor.reference_)
        return configured.test(rows, day=get_date(index), history=history)

    return evaluate_day


def replay_from_today(monitor, history, days, inject_fault):
    return replay_days(monitor, range(TODAY, TODAY + days), inject_fault, history)


def test_seasonal_drift_is_moved_and_passes(history):
    assert {result.status for result in history} == {"ok"}
    assert history[0].moved_features == []
    assert history[-1].moved_features == ["warmth"]
    warmth = get_features_by_name(history[-1])["warmth"]
    assert warmth.score > warmth.limit
    assert warmth.ratio < 1
    streak = [result.day for result in history if result.day >= warmth.since]
    assert all("warmth" in result.moved_features for result in history[-len(streak) :])
    assert "warmth" not in history[-len(streak) - 1].moved_features


def test_fail_on_moved_fails_gradual_drift(monitor, evaluate_day):
    assert evaluate_day(make_orders(TODAY), fail_on_moved=True).drifted_features == ["warmth"]
    assert monitor.test(make_orders(TODAY), day=get_date(TODAY)).drifted_features == ["warmth"]


def test_same_drift_in_one_step_fails(monitor, history):
    shifted_rows = make_orders(28).assign(warmth=make_orders(TODAY + 40, 800).warmth)
    result = monitor.test(shifted_rows, day=get_date(28), history=[])
    assert (result.drifted_features, result.moved_features) == (["warmth"], [])


def test_persistent_fault_fails_every_day_until_repaired(monitor, history):
    broken = replay_from_today(
        monitor, history, 30, lambda _, rows: rows.assign(weight=rows.weight * 1.3)
    )
    assert all(result.drifted_features == ["weight"] for result in broken)
    assert get_features_by_name(broken[-1])["weight"].since == get_date(TODAY).isoformat()
    assert replay_days(monitor, [TODAY + 30], history=history + broken)[0].status == "ok"


def test_one_mild_day_does_not_end_a_fault(monitor, history, evaluate_day):
    def make_shifted_day(index, shift):
        rows = make_orders(index)
        return rows.assign(weight=rows.weight + shift)

    def find_shift_for_ratio(index, ratio):
        sizes = np.arange(0, 4, 0.1)
        return next(
            shift
            for shift in sizes
            if get_features_by_name(evaluate_day(make_shifted_day(index, shift), index))[
                "weight"
            ].ratio
            > ratio
        )

    sizes = {
        TODAY: find_shift_for_ratio(TODAY, 1),
        TODAY + 1: find_shift_for_ratio(TODAY + 1, 0.85),
    }
    assert evaluate_day(make_shifted_day(TODAY + 1, sizes[TODAY + 1]), TODAY + 1).status == "ok"
    results = replay_from_today(
        monitor, history, 2, lambda index, _: make_shifted_day(index, sizes[index])
    )
    assert [result.drifted_features for result in results] == [["weight"]] * 2


def test_fault_that_grows_over_ten_days_is_detected(monitor, history):
    # The change over any one or two days is well below the threshold.
    results = replay_from_today(
        monitor,
        history,
        10,
        lambda index, rows: rows.assign(weight=rows.weight + 0.2 * (index - TODAY)),
    )
    assert results[1].status == "ok"
    assert results[-1].drifted_features == ["weight"]


@pytest.mark.slow
def test_gradual_increase_in_nulls_fails(monitor):
    def inject_fault(index, rows):
        return replace_fraction(rows, np.sin((index - 28) / 130) ** 2, warmth=np.nan)

    results = replay_days(monitor, range(28, 90), inject_fault)
    assert results[10].status == "ok"
    assert results[-1].drifted_features == ["warmth"]


@pytest.mark.filterwarnings("ignore:Left out")
def test_rare_event_passes_after_two_occurrences_but_not_one():
    def add_storm(rows):
        return rows.assign(
            weight=rows.weight + np.random.default_rng(len(rows)).gamma(1, 8, len(rows))
        )

    for storm_days, status in (((3, 17), "ok"), ((3,), "drift")):
        monitor = fit_monitor(
            lambda index, rows, storm_days=storm_days: (
                add_storm(rows) if index in storm_days else rows
            )
        )
        assert len(storm_days) == 1 or monitor.reference_.drift.excluded_periods == []
        assert (
            monitor.test(add_storm(make_orders(29)), day=get_date(29), history=[]).status == status
        )


@pytest.mark.parametrize("values", [np.nan, 0.0, 2000.0])
def test_faulty_reference_periods_are_excluded_and_reported(monitor, values):
    with pytest.warns(UserWarning, match="weight.*2026-01-15.*2026-01-16.*2026-01-17"):
        screened = fit_monitor(
            lambda index, rows: rows.assign(weight=values) if index in (10, 11, 12) else rows
        )
    result = screened.test(make_orders(28).assign(weight=values), day=get_date(28), history=[])
    assert result.drifted_features == ["weight"]
    assert result.reference_periods == 25
    clean = fit_monitor(lambda index, rows: rows[:0] if index in (10, 11, 12) else rows)
    assert screened.importances_ == pytest.approx(clean.importances_)


def test_acceptance_resets_baseline_of_that_feature_only(monitor, history):
    def convert_to_grams(_, rows):
        return rows.assign(weight=rows.weight * 1000)

    both = convert_to_grams(0, make_orders(TODAY)).assign(amount=np.nan)
    accepted = monitor.test(both, day=get_date(TODAY), history=history, accept=["weight"])
    assert accepted.drifted_features == ["amount"]
    earlier = [*history, accepted]
    after = replay_days(monitor, range(TODAY + 1, TODAY + 15), convert_to_grams, earlier)
    assert {result.status for result in after} == {"ok"}
    assert "weight" in after[-1].moved_features
    # The level shift must not widen the thresholds.
    half_unconverted = replace_fraction(
        convert_to_grams(0, make_orders(TODAY + 15)), 0.5, weight=20.0
    )
    result = monitor.test(half_unconverted, day=get_date(TODAY + 15), history=earlier + after)
    assert result.drifted_features == ["weight"]


@pytest.mark.parametrize(("column", "value"), [("week", 1600), ("week", 3), ("weekday", 0)])
def test_calendar_feature_is_checked_against_date(evaluate_day, column, value):
    result = evaluate_day(make_orders(TODAY).assign(**{column: value}))
    assert result.drifted_features == [column]
    assert get_features_by_name(result)[column].cause_code == "calendar_mismatch"


@pytest.mark.parametrize(
    "compute_feature",
    [
        lambda day: day.month,
        lambda day: day.strftime("%B"),
        lambda day: day.timetuple().tm_yday,
        lambda day: day.isoweekday() % 7,
        lambda day: day.toordinal() * 86400.0,
    ],
)
@pytest.mark.slow
def test_calendar_features_are_inferred(compute_feature):
    def make_day(index, row_count=200):
        frame = make_orders(index, row_count)
        return frame[["amount", "day"]].assign(when=compute_feature(get_date(index)))

    training = pd.concat([make_day(index, 30) for index in range(365)], ignore_index=True)
    if not pd.api.types.is_numeric_dtype(training.when):
        training["when"] = training.when.astype("category")
    target = np.log(training.amount) + pd.factorize(training.when)[0] % 3
    trained = lgb.LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1)
    trained.fit(training[["amount", "when"]], target)
    reference = pd.concat([make_day(index) for index in range(20)])
    later = pd.concat([make_day(index) for index in range(20, 90)])
    monitor = SWIFTMonitor(trained).fit(reference, periods=reference.day)
    assert monitor.backtest(later, later.day).alerts == 0


def test_wrong_join_reports_its_column_but_not_partners(evaluate_day):
    rows = make_orders(TODAY)
    result = evaluate_day(rows.assign(items=rows["items"].to_numpy()[::-1]))
    assert result.drifted_features == ["items"]
    feature = get_features_by_name(result)["items"]
    assert feature.cause_code == "wrong_join"
    assert feature.cause.index("amount") < feature.cause.index("weight")
    # Its distribution is unchanged.
    assert feature.score == get_features_by_name(evaluate_day(rows))["items"].score


def test_null_column_is_not_a_wrong_join_of_its_partners(evaluate_day):
    assert evaluate_day(make_orders(TODAY).assign(amount=np.nan)).drifted_features == ["amount"]


def test_copy_of_earlier_day_fails_in_any_row_order(evaluate_day):
    result = evaluate_day(make_orders(TODAY - 7).assign(week=make_orders(TODAY - 7).week)[::-1])
    assert (result.status, result.copy_of) == ("drift", get_date(TODAY - 7).isoformat())
    assert evaluate_day(make_orders(TODAY - 7), ignore=["copy"]).status == "ok"


def test_reference_day_is_a_copy_only_on_a_later_date(monitor):
    assert monitor.test(make_orders(3), day=get_date(3), history=[]).status == "ok"
    assert monitor.test(make_orders(21), day=get_date(28), history=[]).copy_of == "2026-01-26"


def test_duplicate_rows_fail(evaluate_day):
    rows = make_orders(TODAY)
    result = evaluate_day(pd.concat([rows, rows[:200]]))
    (check,) = result.partition
    assert (result.status, check.kind) == ("drift", "repeated_rows")
    assert check.value == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("index", "row_count", "status"),
    [
        (TODAY, 400, "insufficient_data"),
        (TODAY + 3, 400, "ok"),
        (TODAY + 3, 800, "drift"),
        (TODAY, 950, "ok"),
    ],
)
def test_row_count_is_compared_by_weekday(evaluate_day, index, row_count, status):
    assert evaluate_day(make_orders(index, row_count), index).status == status


def test_sampled_reference_does_not_set_row_count_baseline(monitor):
    def make_full_day(index, rows):
        return make_orders(index, 5 * len(rows))

    # The first day is a Saturday, and the weekdays after it are twice as large again.
    results = replay_days(monitor, range(33, 43), make_full_day)
    assert {result.status for result in results} == {"ok"}
    assert replay_days(monitor, [43], history=results)[0].status == "insufficient_data"


def test_acceptance_resets_row_count_baseline(monitor, history):
    accepted = monitor.test(
        make_orders(TODAY, 200), day=get_date(TODAY), history=history, accept=True
    )
    assert accepted.status == "ok"
    days = range(TODAY + 1, TODAY + 6)
    results = replay_days(monitor, days, lambda _, rows: rows[::4], [*history, accepted])
    assert {result.status for result in results} == {"ok"}


def test_fault_in_one_category_is_located_without_segment_by(evaluate_day):
    rows = make_orders(TODAY)
    result = evaluate_day(rows.assign(weight=rows.weight.mask(rows.region == "south")))
    weight = get_features_by_name(result)["weight"]
    assert weight.mostly_in.startswith("region = south")
    assert "region = south" in weight.cause
    result = evaluate_day(replace_fraction(rows, 0.25, weight=np.nan))
    assert get_features_by_name(result)["weight"].mostly_in is None


def test_logged_predictions_are_compared_with_model():
    def log_predictions(_, rows):
        return (
            rows.assign(served=train_model().predict(rows[FEATURES]).round(3))
            if len(rows)
            else rows
        )

    monitor = fit_monitor(log_predictions, prediction_column="served")
    rows = log_predictions(0, make_orders(28))
    assert monitor.test(rows, day=get_date(28), history=[]).status == "ok"
    stale = replace_fraction(rows, 0.1, served=rows.served + 0.05)
    result = monitor.test(stale, day=get_date(28), history=[])
    assert (result.status, result.drifted_features) == ("drift", [])
    assert result.reason_code == "serving_mismatch"
    assert result.prediction.mean == pytest.approx(stale.served.mean())


def test_backtest_matches_live_results(monitor):
    def inject_fault(index, rows):
        return rows.assign(amount=np.nan) if index in (33, 34) else rows

    live = replay_days(monitor, range(28, 70), inject_fault)
    rows = pd.concat([inject_fault(index, make_orders(index)) for index in range(28, 70)])
    replayed = monitor.backtest(
        rows.sample(frac=1, random_state=0), rows.day.sample(frac=1, random_state=0)
    )
    for day, result in zip(replayed.days, live, strict=True):
        assert (day.day, day.status) == (result.day, result.status)
        assert (day.drifted_features, day.moved_features) == (
            result.drifted_features,
            result.moved_features,
        )
    assert replayed.alerts == 2


@pytest.mark.parametrize("decimals", [0, 2])
def test_excess_decimals_fail(decimals):
    def round_weights(index, rows):
        swing = np.random.default_rng(index).normal(0, 2)
        return rows.assign(weight=(rows.weight + swing).round(decimals).astype("float32"))

    monitor = fit_monitor(round_weights)
    rows = round_weights(30, make_orders(30))
    result = monitor.test(rows.assign(weight=rows.weight * 1.0701), day=get_date(30), history=[])
    assert "decimals" in [
        check.kind for check in get_features_by_name(result)["weight"].checks if check.failed
    ]
    assert monitor.test(rows.astype({"weight": float}), day=get_date(30), history=[]).status == "ok"


def test_harmless_rounding_passes(evaluate_day):
    rows = make_orders(TODAY)
    assert evaluate_day(rows.assign(amount=rows.amount.round())).status == "ok"


def test_slightly_out_of_range_values_pass():
    def add_oscillation(index, rows):
        return rows.assign(warmth=rows.warmth + 6 * np.sin(index))

    monitor = fit_monitor(add_oscillation)
    upper_bound = monitor.reference_.drift.binning.ranges[FEATURES.index("warmth"), 1]
    rows = make_orders(28)
    for excess, drifted in ((3, []), (3000, ["warmth"])):
        out_of_range = replace_fraction(rows, 0.01, warmth=upper_bound + excess)
        assert monitor.test(out_of_range, day=get_date(28), history=[]).drifted_features == drifted


def test_noise_is_not_moved_with_fixed_thresholds():
    monitor = SWIFTMonitor(train_model()).fit(make_orders(2, 5000))
    results = [monitor.test(make_orders(2, 30, seed), history=[]) for seed in range(1, 6)]
    assert any(feature.score > feature.limit for result in results for feature in result.features)
    assert [result.moved_features for result in results] == [[]] * 5


def test_location_shift_fails_shift_check(evaluate_day):
    rows = make_orders(TODAY)
    feature = get_features_by_name(evaluate_day(rows.assign(weight=rows.weight + 4)))["weight"]
    assert "shift" in [check.kind for check in feature.checks if check.failed]


def test_nulls_fail_small_day_without_significant_score():
    def make_small_day(index, _=None):
        return make_orders(index, 40)

    monitor = fit_monitor(make_small_day, alpha=0.001)
    days = [replace_fraction(make_small_day(index), 0.3, warmth=np.nan) for index in range(28, 34)]
    features = [get_features_by_name(monitor.test(rows, history=[]))["warmth"] for rows in days]
    assert any(feature.drifted and not feature.significant for feature in features)


def test_accepted_level_shift_does_not_widen_thresholds(monitor, history):
    def make_weight_shift(shift):
        return lambda _, rows: rows.assign(weight=rows.weight + shift)

    first = make_weight_shift(-5)(0, make_orders(TODAY))
    earlier = [*history, monitor.test(first, day=get_date(TODAY), history=history, accept="weight")]
    earlier += replay_days(monitor, range(TODAY + 1, TODAY + 20), make_weight_shift(-5), earlier)
    assert earlier[-1].status == "ok"
    assert replay_days(monitor, [TODAY + 20], make_weight_shift(-8), earlier)[
        0
    ].drifted_features == ["weight"]


def test_column_that_lost_only_its_closest_partner_passes():
    def correlate_weight(index, rows):
        noise = np.random.default_rng(index).normal(0, 0.2, len(rows))
        return rows.assign(weight=2 * rows["items"] + noise)

    rows = correlate_weight(28, make_orders(28))
    joined = rows.assign(items=rows["items"].to_numpy()[::-1])
    assert fit_monitor(correlate_weight).test(
        joined, day=get_date(28), history=[]
    ).drifted_features == ["items"]


def test_fault_without_effect_on_predictions_passes():
    X = make_normal_frame(12_000, 2)
    trained = lgb.LGBMRegressor(n_estimators=60, learning_rate=0.5, verbose=-1, n_jobs=1)
    trained.fit(X, (X.x0 > 0) + 0.002 * (X.x1 > 0))
    monitor = SWIFTMonitor(trained).fit(X, periods=X.index // 1000)
    result = monitor.test(make_normal_frame(1000, 2, 1).eval("x1 = x1 + 2"), history=[])
    weak = get_features_by_name(result)["x1"]
    assert weak.significant and weak.checks
    assert result.status == "ok"
