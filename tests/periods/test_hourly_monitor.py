"""Hours, weeks and months through fitting, scoring, alerts, backtests and pages."""

import re
import shlex
from datetime import date

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from deltalake import write_deltalake

from swift_airflow import SWIFTMonitor
from swift_airflow.cli.commands import app
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.workflows.backtest import run_backtest
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.periods import count_pooled_periods
from swift_airflow.workflows.workspace import Workspace
from tests.support import fit_from_files, make_customers, raises_code, score_files, train_classifier

NEW_YORK = "America/New_York"
ROWS_PER_HOUR = 150


def make_rows(times, row_count=ROWS_PER_HOUR):
    X, y = make_customers(row_count * len(times), seed=len(times))
    return X, y, pd.DatetimeIndex(times).repeat(row_count)


def write_hour(root, time, **changes):
    time = pd.Timestamp(time)
    X, y = make_customers(ROWS_PER_HOUR, seed=int(time.timestamp()))
    directory = root / f"dt={time:%Y-%m-%d}" / f"hour={time:%H}"
    directory.mkdir(parents=True, exist_ok=True)
    X.assign(y=y, **changes).to_parquet(directory / "a.parquet")
    return directory


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def model():
    return train_classifier(*make_customers(3000), n_estimators=10)


@pytest.fixture(scope="module")
def hourly_monitor(model):
    X, y, times = make_rows(pd.date_range("2027-11-04", periods=48, freq="h"))
    return SWIFTMonitor(model, name="churn", timezone=NEW_YORK, background_size=20).fit(X, y, times)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    """A directory with a model, hourly reference data, and its hourly and daily references."""
    root = tmp_path_factory.mktemp("hourly")
    model.save_model(root / "churn.json")
    for day in pd.date_range("2026-12-20", periods=8):
        for hour in (9, 10, 11):
            write_hour(root / "data", day + pd.Timedelta(hours=hour))
    for name, frequency in {"hourly": None, "daily": "daily"}.items():
        paths = root / "churn.json", root / "data", root / name
        fit_from_files(*paths, label_column="y", frequency=frequency, background_size=20)
    return root


def test_frequency_and_timezone_are_stored(hourly_monitor, files, tmp_path):
    loaded = SWIFTMonitor.load(hourly_monitor.save(tmp_path))
    assert (loaded.frequency, loaded.frequency_, loaded.timezone) == ("hourly", "hourly", NEW_YORK)
    assert SWIFTMonitor.load(files / "hourly").frequency_ == "hourly"
    assert SWIFTMonitor.load(files / "daily").frequency_ == "daily"


def test_result_alert_and_table_have_the_hour(hourly_monitor):
    X, y = make_customers(ROWS_PER_HOUR, 1)
    time = pd.Timestamp("2027-11-07 06:20", tz="UTC")
    for result in (
        hourly_monitor.test(X, period=time),
        hourly_monitor.test_loss(X, y, period=time),
    ):
        expected = ("2027-11-07T01b", "2027-11-07")
        assert (result.period, result.day) == expected
        assert (result.alert()["period"], result.alert()["day"]) == expected
        assert tuple(result.to_frame().loc[0, ["data_period", "data_day"]]) == expected
        assert "2027-11-07T01b" in result.alert()["headline"]
        assert "seeds" not in result.to_dict()


def test_failure_continues_across_the_repeated_hour(hourly_monitor):
    results = []
    for seed, label in enumerate(["2027-11-07T01", "2027-11-07T01b", "2027-11-07T02"]):
        X = make_customers(ROWS_PER_HOUR, seed)[0].assign(income=np.nan)
        results.append(hourly_monitor.test(X, period=label, history=results))
    alerts = [result.alert() for result in results]
    assert [alert["state"] for alert in alerts] == ["new", "ongoing", "ongoing"]
    assert alerts[-1]["since"] == alerts[-1]["features"][0]["since"] == "2027-11-07T01"
    assert "7 November, 01:00" in alerts[-1]["answers"]["Since when"]
    assert [summary.period for summary in results[-1].history] == [r.period for r in results[:2]]


def test_quiet_hour_does_not_end_a_failure(model):
    X, _, times = make_rows(pd.date_range("2027-01-04", periods=8 * 24, freq="h"), 60)
    is_kept = (times.hour != 3) | (X.index % 60 < 2)
    monitor = SWIFTMonitor(model).fit(X[is_kept], periods=times[is_kept])
    results = []
    for hour, row_count in {2: 60, 3: 2, 4: 60}.items():
        rows = make_customers(row_count, hour)[0].assign(income=np.nan)
        results.append(monitor.test(rows, period=f"2027-01-12T0{hour}", history=results))
    assert [result.status for result in results] == ["drift", "ok", "drift"]
    assert (results[2].alert()["state"], results[2].alert()["since"]) == (
        "ongoing",
        results[0].period,
    )


@pytest.mark.parametrize("arguments", [{"day": date(2027, 11, 8)}, {"period": "2027-W45"}])
def test_hourly_monitor_refuses_a_longer_period(hourly_monitor, arguments):
    with raises_code("frequency_mismatch", mentions=["hourly"]):
        hourly_monitor.test(make_customers(50)[0], **arguments)


def test_period_and_day_exclude_each_other(hourly_monitor):
    with raises_code("invalid_argument", mentions=["period", "day"]):
        hourly_monitor.test(make_customers(50)[0], period="2027-11-08T01", day="2027-11-08")


def test_batch_of_another_frequency_is_refused(files, tmp_path):
    hour = write_hour(tmp_path / "data", "2027-01-02 14:00")
    for reference, path in {"daily": hour, "hourly": hour.parent}.items():
        with raises_code("frequency_mismatch", mentions=[path, reference, "frequency="]):
            score_files(files / reference, path, tmp_path / "out")
        with raises_code("frequency_mismatch", mentions=[path]):
            labels = LabelConfig("y")
            score_loss(Workspace(), files / reference, path, labels, None, OutputConfig(), {})
    assert not (tmp_path / "out").exists()
    assert score_files(files / "daily", hour.parent).period == "2027-01-02"


def test_hours_are_pooled_for_both_frequencies(files, tmp_path):
    hours = [write_hour(tmp_path / "data", f"2027-01-02 {hour}:00") for hour in (9, 10, 11)]
    for reference, label, count in [("daily", "2027-01-02", 1), ("hourly", "2027-01-02T11", 3)]:
        batches = [tmp_path / reference / hour.name for hour in hours]
        for hour, batch in zip(hours, batches, strict=True):
            arguments = ["--reference", files / reference, "--data", hour, "--out", batch]
            assert run_command("transform", *arguments).exit_code == 0
        result = score_batches(Workspace(), files / reference, batches, OutputConfig(), {})
        assert (result.period, result.rows) == (label, 3 * ROWS_PER_HOUR)
        fitted = SWIFTMonitor.load(files / reference).reference_
        assert count_pooled_periods(fitted, result.data_paths) == count


def test_refit_of_a_daily_monitor_stays_daily(files, tmp_path):
    paths = files / "churn.json", files / "data", tmp_path
    fit_from_files(*paths, frequency="daily")
    assert SWIFTMonitor.load(fit_from_files(*paths)).frequency_ == "daily"
    assert SWIFTMonitor.load(fit_from_files(*paths, frequency="hourly")).frequency_ == "hourly"


def test_days_cannot_be_fitted_as_hours(model):
    X, _, times = make_rows(pd.date_range("2027-01-01", periods=3))
    with raises_code("frequency_mismatch", mentions=["frequency", "2027-01-01"]):
        SWIFTMonitor(model, frequency="hourly").fit(X, periods=times.date)


def test_failed_hours_are_on_the_page_and_can_be_accepted(files, tmp_path):
    history = tmp_path / "history"
    results = []
    for hour, changes in enumerate([{"income": np.nan}, {"income": np.nan}, {}], 9):
        data = write_hour(tmp_path / "data", f"2027-01-02 {hour}:00", **changes)
        output = history / data.relative_to(tmp_path / "data")
        results.append(score_files(files / "hourly", data, output, history))
    assert [summary.period for summary in results[2].history] == ["2027-01-02T09", "2027-01-02T10"]
    assert pq.read_table(output / "scores.parquet")["data_period"][0].as_py() == "2027-01-02T11"
    assert "--period 2027-01-02T11" in results[2].command
    assert run_command("page", "--history", history, "--out", tmp_path / "site").exit_code == 0
    page = (tmp_path / "site" / "index.html").read_text()
    links = dict(re.findall(r'<a href="(days/\w+.html)"[^>]* title="(\S+: \w+)', page))
    assert list(links.values())[:2] == ["2027-01-02T09: Drift", "2027-01-02T10: Drift"]
    assert len(links) == 3
    command = shlex.split(results[1].alert()["accept_command"])
    assert command[command.index("--period") + 1] == "2027-01-02T10"
    assert run_command(*command[1:]).exit_code == 0


def test_backtest_groups_files_at_the_reference_frequency(files):
    def backtest(reference, path):
        return run_backtest(Workspace(), files / reference, path, None, OutputConfig(), {})

    hours = backtest("hourly", files / "data").days
    assert [summary.period for summary in hours[2:4]] == ["2026-12-20T11", "2026-12-21T09"]
    assert [summary.rows for summary in backtest("daily", files / "data").days] == [450] * 8
    with raises_code("frequency_mismatch"):
        backtest("daily", files / "data" / "dt=2026-12-20" / "hour=09")


@pytest.mark.parametrize("layout", ["delta", "csv", "partition_key"])
def test_hours_are_inferred_from_tables_and_columns(files, tmp_path, layout):
    X, _, times = make_rows(pd.date_range("2027-01-01 20:00", periods=8, freq="h"), 40)
    data_path = tmp_path / "data"
    if layout == "delta":
        X = X.assign(dt=times.date, hour=times.hour, city=X.city.astype(str))
        write_deltalake(data_path, X, partition_by=["dt", "hour"])
    elif layout == "csv":
        X.assign(ts=times).to_csv(data_path, index=False)
    else:
        X.assign(ts=times.astype(str)).to_parquet(data_path, partition_cols=["ts"])
    period_column = None if layout == "delta" else "ts"
    reference = fit_from_files(files / "churn.json", data_path, tmp_path / "ref", period_column)
    result = run_backtest(Workspace(), reference, data_path, period_column, OutputConfig(), {})
    assert [summary.period for summary in result.days[3:5]] == ["2027-01-01T23", "2027-01-02T00"]
    if layout == "delta":
        hour = score_files(reference, data_path / "dt=2027-01-02" / "hour=03")
        assert (hour.period, hour.rows) == ("2027-01-02T03", 40)


def test_days_are_merged_and_pooled_into_weeks(model):
    X, _, times = make_rows(pd.date_range("2027-01-04", periods=21), 20)
    monitor = SWIFTMonitor(model, frequency="weekly").fit(X, periods=times.date)
    weeks = monitor.backtest(X, times).to_frame()
    assert weeks.period.tolist() == ["2027-01-04", "2027-01-11", "2027-01-18"]
    paths = [f"/data/dt={day}" for day in times.unique().date]
    assert count_pooled_periods(monitor.reference_, paths[:7]) == 1
    assert count_pooled_periods(monitor.reference_, paths[::7]) == 3


def test_backtest_of_a_25_hour_day(hourly_monitor):
    X, y, times = make_rows(pd.date_range("2027-11-07", periods=25, freq="h", tz=NEW_YORK), 60)
    result = hourly_monitor.backtest(X[::-1], times[::-1], y[::-1])
    labels = result.to_frame().period.tolist()
    assert labels[1:4] == ["2027-11-07T01", "2027-11-07T01b", "2027-11-07T02"]
    assert labels == [summary.period for summary in result.loss_days]
    assert [(summary.day, summary.rows) for summary in result.days] == [("2027-11-07", 60)] * 25
    with raises_code("frequency_mismatch"):
        hourly_monitor.backtest(X, times.date)


@pytest.mark.slow
def test_backtest_evaluates_each_hour_once_with_a_bounded_history(hourly_monitor, monkeypatch):
    monkeypatch.setattr("swift_airflow.workflows.backtest._MAX_HISTORY_SUMMARIES", 4)
    monkeypatch.setattr(DriftDetector, "compute_failures", None)
    X, _, times = make_rows(pd.date_range("2027-11-08", periods=20, freq="h"))
    is_kept = (times.hour % 3 != 1) | (
        X.index % ROWS_PER_HOUR < 2
    )  # Every third hour is too small.
    result = hourly_monitor.backtest(X.assign(income=np.nan)[is_kept], times[is_kept])
    assert result.drift_details["2027-11-08T18"].findings[0]["since"] == "2027-11-08T00"


@pytest.mark.parametrize(("spacing", "frequency"), [("W-WED", "weekly"), ("ME", "monthly")])
def test_week_or_month_keeps_the_date_that_labels_it(model, spacing, frequency):
    X, _, times = make_rows(pd.date_range("2027-01-01", periods=8, freq=spacing))
    monitor = SWIFTMonitor(model).fit(X, periods=times)
    assert monitor.frequency_ == frequency
    result = monitor.test(X[:ROWS_PER_HOUR], day="2028-03-15")
    assert (result.period, result.day) == ("2028-03-15", "2028-03-15")
    assert monitor.backtest(X, times).to_frame().day.tolist() == list(map(str, times.unique().date))
    with raises_code("frequency_mismatch"):
        monitor.test(X, period="2028-03-15T10")


def test_special_periods_are_normalized_and_validated(hourly_monitor, tmp_path):
    monitor = SWIFTMonitor.load(hourly_monitor.save(tmp_path))
    X = make_customers(ROWS_PER_HOUR)[0]
    events = {date(2027, 11, 26): "a", pd.Timestamp("2027-11-29"): "b", "2027-12-01 14:00": "c"}
    settings = monitor.set_params(special_periods=events).test(X).settings
    assert settings.special_periods == {"2027-11-26": "a", "2027-11-29": "b", "2027-12-01T14": "c"}
    with raises_code("invalid_setting", mentions=["special_periods", "black_friday"]):
        monitor.set_params(special_periods={"black_friday": "2027-11-26"}).test(X)
