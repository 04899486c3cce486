"""Test coverage measurements against `monitor.test` on frames that the tests corrupt."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from swift_airflow import SWIFTMonitor
from swift_airflow.cli.commands import app
from swift_airflow.workflows import coverage
from tests.operators.monitor_runs import make_config, run_monitor, write_periods
from tests.support import make_customers, raises_code, write_partition

PERIOD_ROW_COUNT = 400


def make_days(first_day, day_count, seed, row_count=PERIOD_ROW_COUNT):
    X, _ = make_customers(day_count * row_count, seed)
    days = pd.date_range(first_day, periods=day_count).strftime("%Y-%m-%d")
    return X, np.repeat(days.to_numpy(), row_count)


def fit_monitor(model, prepare=lambda X: X, row_count=PERIOD_ROW_COUNT, **settings):
    X, days = make_days("2027-01-01", 14, 1, row_count)
    return SWIFTMonitor(model, background_size=10, **settings).fit(prepare(X), periods=days)


def measure_quickly(monitor, X, days, **options):
    defaults = {"injection_count": 2, "sensitivities": []}
    return monitor.measure_coverage(X, days, **defaults | options)


def replay_days(monitor, X, days):
    results = []
    for day, rows in X.groupby(days):
        results.append(monitor.test(rows, period=day, history=results))
    return results


def run_coverage_command(*arguments):
    arguments = ["coverage", "--injection-count", "1", "--compare-sensitivity", "2", *arguments]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture(scope="module")
def monitor(fitted):
    return fit_monitor(fitted.model)


@pytest.fixture(scope="module")
def week():
    return make_days("2027-01-15", 8, 2)


@pytest.fixture(scope="module")
def frame(monitor, week):
    return measure_quickly(monitor, *week)


@pytest.mark.parametrize(
    ("feature", "incident", "corrupt_rows"),
    [
        ("income", "all_null", lambda rows: rows.assign(income=np.nan)),
        ("debt", "unit", lambda rows: rows.assign(debt=(rows.debt * 1.609).round(2))),
        ("age", "times_100", lambda rows: rows.assign(age=rows.age * 100)),
        ("member", "default", lambda rows: rows.assign(member=False)),
        ("age", "swapped", lambda rows: rows.assign(age=rows.income, income=rows.age)),
    ],
)
def test_rates_match_corrupted_frames(
    fitted, monitor, week, frame, feature, incident, corrupt_rows
):
    X, days = week
    history = replay_days(monitor, X, days)
    reference_rows, _ = make_days("2027-01-01", 14, 1)
    margin_std = fitted.model.predict(reference_rows, output_margin=True).std()
    changed_features = {feature, "income"} if incident == "swapped" else {feature}
    outcomes = []
    for day in frame.attrs["injected_periods"]:
        rows = X[days == day]
        result = monitor.test(corrupt_rows(rows), period=day, history=history)
        clean, corrupted = (
            fitted.model.predict(part, output_margin=True) for part in (rows, corrupt_rows(rows))
        )
        named = set(result.drifted_features)
        outcomes.append(
            {
                "impact": np.abs(corrupted - clean).mean() / margin_std,
                "detection_rate": bool(named & changed_features),
                "alert_rate": result.status != "ok",
                "wrong_blame_rate": bool(named - changed_features),
            }
        )
    expected = pd.DataFrame(outcomes).mean().to_dict()
    row = frame.set_index(["feature", "incident"]).loc[feature, incident]
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)


def test_blind_spots_come_first(frame):
    assert list(frame.columns[:4]) == ["feature", "incident", "impact", "detection_rate"]
    assert frame.is_blind_spot.equals((frame.impact >= 0.05) & (frame.detection_rate <= 0.5))
    assert frame.is_blind_spot.is_monotonic_decreasing
    # The features are independent, so no check can detect a shuffle.
    assert tuple(frame.iloc[0][["feature", "incident"]]) == ("income", "shuffled")
    blind_spots = frame[frame.is_blind_spot]
    assert (blind_spots.impact * (1 - blind_spots.detection_rate)).is_monotonic_decreasing


def test_only_applicable_incidents_are_listed(frame):
    incidents = frame.groupby("feature").incident.agg(set)
    assert "flat" not in incidents
    assert len(incidents["income"]) == 13
    nulls, joins = {"all_null", "partial_null"}, {"partial_join", "shuffled"}
    assert incidents["city"] == {"imputed", "default", *nulls, *joins}
    assert "capped" not in incidents["member"]  # Its 70th percentile is its maximum.


def test_subset_has_the_same_rows(monitor, week, frame):
    subset = measure_quickly(monitor, *week, features="debt", incidents=["noisy"])
    expected = frame[(frame.feature == "debt") & (frame.incident == "noisy")]
    pd.testing.assert_frame_equal(subset, expected.reset_index(drop=True))


def test_false_alert_rates_match_replays(fitted, monitor, week):
    X, days = week
    X = X.assign(income=X.income.where(days != days[-1]))
    frame = measure_quickly(monitor, X, days, incidents="default", sensitivities=[5])
    expected = {}
    for sensitivity in (1, 5):
        results = replay_days(fit_monitor(fitted.model, sensitivity=sensitivity), X, days)
        expected[sensitivity] = np.mean([result.status != "ok" for result in results])
    assert frame.attrs["false_alert_rates"] == expected
    assert 0 < expected[1] < expected[5]
    assert frame.attrs["injected_periods"] == ["2027-01-17", "2027-01-21"]  # The last day fails.


def test_injection_follows_clean_history(monitor):
    """An income that rises slowly has moved, and fails only without its history."""
    X, days = make_days("2027-01-15", 50, 3)
    X = X.assign(income=(X.income + np.linspace(0, 5, len(X))).round(2))
    assert "income" in monitor.test(X[days == days[-1]], period=days[-1]).drifted_features
    frame = measure_quickly(monitor, X, days, features="age", incidents="all_null")
    assert (frame.detection_rate.item(), frame.wrong_blame_rate.item()) == (1, 0)


def test_ignored_feature_is_a_blind_spot(fitted, week):
    monitor = fit_monitor(fitted.model, ignore="income")
    frame = measure_quickly(monitor, *week, features="income", incidents="all_null")
    assert (frame.detection_rate.item(), frame.is_blind_spot.item()) == (0, True)


def test_logged_predictions_follow_the_incident(fitted, week):
    def add_predictions(X):
        return X.assign(score=fitted.model.predict_proba(X)[:, 1])

    monitor = fit_monitor(fitted.model, add_predictions, prediction_column="score")
    X, days = week
    frame = measure_quickly(monitor, add_predictions(X), days, features="age", incidents="shuffled")
    assert frame.impact.item() > 0.1
    assert frame.alert_rate.item() == 0


def test_large_period_is_sampled(fitted):
    monitor = fit_monitor(fitted.model, row_count=25_000, segment_by="city")
    X, days = make_days("2027-01-15", 2, 2, 25_000)
    incidents = ["shuffled", "partial_null", "offset"]
    with pytest.warns(UserWarning, match="10,000 rows"):
        frame = measure_quickly(monitor, X, days, features="income", incidents=incidents)
    frame = frame.set_index("incident").loc[incidents]
    assert frame.detection_rate.tolist() == frame.alert_rate.tolist() == [0, 1, 1]
    assert not frame.wrong_blame_rate.any()


def test_wide_model_omits_the_least_important_features(monitor, week, monkeypatch):
    monkeypatch.setattr(coverage, "_MAX_DEFAULT_FEATURES", 2)
    with pytest.warns(UserWarning, match="--feature"):
        frame = measure_quickly(monitor, *week, incidents="default")
    ranked = sorted(monitor.importances_, key=monitor.importances_.get, reverse=True)
    assert set(frame.feature) == set(ranked[:2])
    assert frame.attrs["omitted_features"] == ranked[2:5]


def test_reference_periods_are_noted(monitor):
    with pytest.warns(UserWarning, match="includes 3 of"):
        measure_quickly(monitor, *make_days("2027-01-12", 5, 2), incidents="default")


@pytest.mark.parametrize(
    ("options", "code", "mentions"),
    [
        ({"features": ["incom"]}, "unknown_feature", ["incom", "income"]),
        ({"features": "flat"}, "unknown_feature", ["flat"]),
        ({"incidents": "nulls"}, "invalid_argument", ["nulls", "all_null"]),
        ({"injection_count": 0}, "invalid_argument", ["injection_count"]),
        ({"sensitivities": [-1]}, "invalid_setting", ["sensitivity"]),
    ],
)
def test_invalid_options_are_refused(monitor, week, options, code, mentions):
    with raises_code(code, mentions=mentions):
        monitor.measure_coverage(*week, **options)


def test_data_without_a_passing_period_is_refused(monitor, week):
    X, days = week
    with raises_code("no_passing_periods"):
        monitor.measure_coverage(X.assign(income=np.nan), days)


def test_command_prints_the_python_result(fitted, tmp_path):
    directories = [write_partition(tmp_path, day) for day in (1, 2, 3)]
    arguments = ["--reference", fitted.reference_path, "--data", tmp_path / "data"]
    arguments += ["--feature", "income"]
    result = json.loads(run_coverage_command(*arguments, "--json"))
    X = pd.concat(map(pd.read_parquet, directories))
    days = np.repeat(["2027-01-01", "2027-01-02", "2027-01-03"], 500)
    options = {"features": "income", "incidents": ["all_null", "unit"], "injection_count": 1}
    expected = measure_quickly(fitted.monitor, X, days, **options).to_dict("records")
    assert len(expected) == 2
    assert all(row in result["incidents"] for row in expected)
    assert [item["sensitivity"] for item in result["false_alerts"]] == [1, 2]
    text = run_coverage_command(*arguments)
    assert "shuffled" in text
    assert "all_null" not in text
    assert "all_null" in run_coverage_command(*arguments, "--all")
    with raises_code("periods_not_found"):
        X.to_parquet(tmp_path / "undated.parquet")
        run_coverage_command(*arguments, "--data", tmp_path / "undated.parquet")


def test_command_reads_a_monitor(fitted, tmp_path):
    config = make_config(tmp_path, fitted.model_path, ignore=["age"])
    period = write_periods(config, "2026-01-01", 15)[-1]
    run_monitor(config, period)
    output = run_coverage_command("--monitor", config.directory, "--incident", "all_null", "--json")
    result = json.loads(output)
    assert result["injected_periods"] == [period.label]
    rates = {item["feature"]: item["detection_rate"] for item in result["incidents"]}
    assert (rates["income"], rates["age"]) == (1, 0)
