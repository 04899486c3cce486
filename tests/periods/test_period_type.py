"""Period arithmetic across clock changes, and parsing from labels, timestamps and paths."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from swift_airflow.core.periods import Period
from swift_airflow.core.settings import FitSettings
from swift_airflow.parsing.dates import infer_path_periods, mask_path_dates
from swift_airflow.parsing.periods import (
    find_batch_period,
    find_partition_period,
    get_label_sort_key,
    infer_frequency,
    normalize_label,
    parse_period,
)
from tests.support import raises_code

NEW_YORK = "America/New_York"


def list_hours(day, timezone):
    whole_day = parse_period(day, "daily", timezone)
    hours = [Period.containing(whole_day.start, "hourly", timezone)]
    while hours[-1].shift(1).day == whole_day.day:
        hours.append(hours[-1].shift(1))
    return hours


@pytest.mark.parametrize(
    ("timezone", "day", "hour_count", "elapsed_hours"),
    [
        (NEW_YORK, "2027-03-14", 23, 23),
        (NEW_YORK, "2027-11-07", 25, 25),
        ("Europe/Berlin", "2027-10-31", 25, 25),
        ("Asia/Kolkata", "2027-01-02", 24, 24),
        ("America/Havana", "2027-03-14", 23, 23),  # Midnight is skipped.
        ("America/Havana", "2027-11-07", 25, 25),  # Midnight is repeated.
        ("Australia/Lord_Howe", "2027-04-04", 24, 24.5),
        ("Australia/Lord_Howe", "2027-10-03", 24, 23.5),
    ],
)
def test_hours_partition_a_day_with_a_clock_change(timezone, day, hour_count, elapsed_hours):
    hours = list_hours(day, timezone)
    labels = [hour.label for hour in hours]
    assert len(set(hours)) == len(set(labels)) == hour_count
    assert sorted(reversed(hours)) == hours
    assert labels == sorted(labels) == sorted(reversed(labels), key=get_label_sort_key)
    assert [parse_period(label, "hourly", timezone) for label in labels] == hours
    assert all(later.shift(-1) == earlier for earlier, later in pairwise(hours))
    elapsed = timedelta(hours=elapsed_hours)
    assert sum((hour.duration for hour in hours), timedelta()) == elapsed
    assert parse_period(day, "daily", timezone).duration == elapsed


@pytest.mark.parametrize("label", ["2027-03-14T02", "2027-11-07T05b"])
def test_hour_that_does_not_exist_is_refused(label):
    with raises_code("nonexistent_hour", mentions=[label, NEW_YORK]):
        parse_period(label, "hourly", NEW_YORK)


@pytest.mark.parametrize(
    ("value", "frequency", "timezone", "expected"),
    [
        ("2027-01-02T14", None, None, "2027-01-02T14"),
        ("2027-01-02 14", "hourly", None, "2027-01-02T14"),
        ("2027-11-07T01-04:00", "hourly", NEW_YORK, "2027-11-07T01"),
        ("2027-11-07T01-05:00", "hourly", NEW_YORK, "2027-11-07T01b"),
        ("2027-11-07T01b", None, None, "2027-11-07T01b"),
        (datetime(2027, 11, 7, 6, 30, tzinfo=UTC), "hourly", NEW_YORK, "2027-11-07T01b"),
        (datetime(2027, 11, 7, 1, 30), "hourly", NEW_YORK, "2027-11-07T01"),
        (datetime(2027, 3, 14, 2, 30), "hourly", NEW_YORK, "2027-03-14T03"),
        (pd.Timestamp("2027-01-02 23:30", tz=NEW_YORK), "hourly", None, "2027-01-03T04"),
        (pd.Timestamp("2027-01-02 23:30", tz=NEW_YORK), "daily", None, "2027-01-02"),
        (pd.Timestamp("2027-01-02 23:30", tz=NEW_YORK), "daily", "UTC", "2027-01-03"),
        (np.datetime64("2027-01-02T14:59:59.999999999"), "hourly", None, "2027-01-02T14"),
        ("1/13/2027 2:30 PM", "hourly", None, "2027-01-13T14"),
        ("2027-01-02 14:30:00 UTC", "hourly", "Asia/Kolkata", "2027-01-02T20"),
        ("2027-W01", None, None, "2027-01-04"),
        ("2027-02", None, None, "2027-02-01"),
        (date(2027, 1, 6), "weekly", None, "2027-01-06"),
        (pd.Timestamp("2027-01-31"), "monthly", NEW_YORK, "2027-01-31"),
        ("2027-01-06T14:30", "weekly", None, "2027-01-04"),
        ("2027-01-06T14:30", "monthly", None, "2027-01-01"),
        ("day=17", "daily", None, "day=17"),
        (17, None, None, "17"),
        ("2027-01-02T25", "hourly", None, "2027-01-02T25"),
        ("9999-12-31", "daily", NEW_YORK, "9999-12-31"),
    ],
)
def test_value_is_normalized_to_its_label(value, frequency, timezone, expected):
    assert normalize_label(value, frequency, timezone) == expected


@pytest.mark.parametrize(
    ("path", "label", "frequency"),
    [
        ("dt=2027-01-02/hour=14", "2027-01-02T14", "hourly"),
        ("dt=2027-01-02/region=eu/hr=4/part-0.parquet", "2027-01-02T04", "hourly"),
        ("2027/01/02/14", "2027-01-02T14", "hourly"),
        ("2027/01/02/14/stream-1-2027-01-02-14-05-07-ab.gz", "2027-01-02T14", "hourly"),
        ("dt=2027-01-02T14", "2027-01-02T14", "hourly"),
        ("dt=2027-11-07T01b/part.parquet", "2027-11-07T01b", "hourly"),
        ("dt=2027-01-02-14", "2027-01-02T14", "hourly"),
        ("dt=2027010214", "2027-01-02T14", "hourly"),
        ("year=2027/month=1/day=2/hour=14", "2027-01-02T14", "hourly"),
        ("year=2027/month=1/day=2", "2027-01-02", "daily"),
        ("2027/01/02", "2027-01-02", "daily"),
        ("dt=2027-01-02/hour=*", "2027-01-02", "daily"),
        ("dt=2027-01-02/01", "2027-01-02", "daily"),
        ("dt=2027-01-02/written-2027-01-03T01.parquet", "2027-01-02", "daily"),
        ("events_2027-01-02_01.csv", "2027-01-02", "daily"),
        ("scheduled__2027-01-02T06:00:00+00:00", "2027-01-02", "daily"),
        ("month=2027-01/2027-01-31.parquet", "2027-01-31", "daily"),
        ("week=2027-W01", "2027-01-04", "weekly"),
        ("year=2027/week=2", "2027-01-11", "weekly"),
        ("month=2027-01", "2027-01-01", "monthly"),
        ("year=2027/month=2/part-0.parquet", "2027-02-01", "monthly"),
    ],
)
def test_path_states_its_period(path, label, frequency):
    period = find_partition_period(f"s3://bucket/features/{path}")
    assert (period.label, period.frequency) == (label, frequency)


@pytest.mark.parametrize(
    ("path", "frequency", "label"),
    [
        ("2027-01-02/14", "hourly", "2027-01-02T14"),
        ("dt=2027-01-02/events-2027-01-02T14.csv", "hourly", "2027-01-02T14"),
        ("ts=2027-01-02 14%3A00%3A00", "hourly", "2027-01-02T14"),
        ("sales_2027-02.csv", "monthly", "2027-02-01"),
        ("dt=2027-01-06", "weekly", "2027-01-06"),
        ("ts=2027-01-31T06:00:00", "monthly", "2027-01-31"),
    ],
)
def test_frequency_disambiguates_a_path(path, frequency, label):
    period = find_partition_period(f"/data/{path}", frequency)
    assert (period.label, period.frequency) == (label, frequency)


@pytest.mark.parametrize("path", ["day=17", "hour=14", "2027-01/a.csv", "month=2027-01/a=1/day=2"])
def test_path_without_a_complete_time_has_no_period(path):
    assert find_partition_period(f"/data/{path}") is None


def test_hours_of_one_series_have_one_masked_path():
    paths = ["dt=2027-01-02/region=eu/hour=3", "dt=2027-01-03/region=eu/hour=14"]
    assert len(set(map(mask_path_dates, paths))) == 1
    assert mask_path_dates(paths[0]) != mask_path_dates(paths[0].replace("eu", "us"))


def test_daily_frequency_reads_file_names_below_months():
    paths = ["/data/month=2027-01/2027-01-31.csv", "/data/month=2027-02/2027-02-01.csv"]
    assert infer_path_periods(paths) == ["2027-01", "2027-02"]
    assert infer_path_periods(paths, "daily") == ["2027-01-31", "2027-02-01"]


def test_pooled_hours_have_the_period_of_their_monitor():
    paths = [f"/data/dt=2027-01-02/hour={hour}" for hour in (9, 10)]
    assert find_batch_period(paths, "hourly").label == "2027-01-02T10"
    assert find_batch_period(paths, "daily").label == "2027-01-02"


def test_month_end_shifts_to_month_end():
    january = parse_period("2027-01-31", "monthly")
    assert [january.shift(count).label for count in (-2, 1)] == ["2026-11-30", "2027-02-28"]
    assert january.shift(1).shift(1).label == "2027-03-31"


@pytest.mark.parametrize(
    ("pandas_frequency", "expected"),
    [
        ("h", "hourly"),
        ("bh", "hourly"),
        ("6h", "daily"),
        ("97min", "daily"),
        ("D", "daily"),
        ("B", "daily"),
        ("W-WED", "weekly"),
        ("ME", "monthly"),
        ("14D", None),
    ],
)
def test_frequency_is_inferred_from_spacing(pandas_frequency, expected):
    times = pd.date_range("2027-01-04 09:00", periods=40, freq=pandas_frequency)
    assert infer_frequency(list(map(str, times))) == expected


def test_labels_that_are_not_times_have_natural_order_and_no_frequency():
    assert sorted(["day=10", "day=9"], key=get_label_sort_key) == ["day=9", "day=10"]
    assert infer_frequency(["day=9", "2027-01-02"]) is None


@pytest.mark.parametrize("timezone", ["Mars/Olympus", "", "../etc", "Europe"])
def test_unknown_timezone_is_refused(timezone):
    with raises_code("invalid_setting", mentions=["timezone"]):
        FitSettings(timezone=timezone)
