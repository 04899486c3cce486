"""Grouping a period column into hours, days, weeks and months."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from swift_airflow.core.periods import Period
from swift_airflow.sources.periods import PeriodEncoder, PeriodScanner, PeriodScheme
from tests.support import raises_code

COLUMN_BUILDERS = {
    "timestamps": pa.array,
    "seconds": lambda times: pa.array(times.as_unit("s")),
    "dictionary": lambda times: pa.array(times).dictionary_encode(),
    "chunks": lambda times: pa.chunked_array([pa.array(times[:7]), pa.array(times[7:])]),
    "text": lambda times: pa.array([str(time) for time in times]),
}


def encode_labels(column, scheme):
    encoder = PeriodEncoder(scheme)
    indices = encoder.encode(column)
    return np.array(encoder.periods)[indices].tolist()


def scan_column(column, frequency=None, timezone=None):
    scanner = PeriodScanner(timezone)
    scanner.add(column)
    return scanner.build_scheme(frequency)


@pytest.mark.parametrize("column_type", COLUMN_BUILDERS)
@pytest.mark.parametrize("frequency", ["hourly", "daily", "weekly", "monthly"])
@pytest.mark.parametrize("timezone", ["America/New_York", "Asia/Kathmandu", "Australia/Lord_Howe"])
@pytest.mark.parametrize("is_aware", [False, True])
def test_timestamps_are_floored_in_the_timezone(column_type, frequency, timezone, is_aware):
    clock_changes = ["1969-12-31", "2027-03-13", "2027-04-03", "2027-10-02", "2027-11-06"]
    offsets = pd.to_timedelta(np.arange(100) * 1723, "s")
    times = pd.DatetimeIndex(np.concatenate([pd.Timestamp(day) + offsets for day in clock_changes]))
    times = times.tz_localize("UTC").tz_convert("Europe/Berlin") if is_aware else times
    column = COLUMN_BUILDERS[column_type](times)
    scheme = PeriodScheme(frequency, timezone)
    if frequency in ("weekly", "monthly"):
        scheme = scan_column(column, frequency, timezone)
    expected = [Period.containing(time, frequency, timezone).label for time in times]
    assert encode_labels(column, scheme) == expected


@pytest.mark.parametrize("column_type", ["timestamps", "text"])
def test_without_timezone_days_are_local_and_hours_are_utc(column_type):
    column = COLUMN_BUILDERS[column_type](pd.DatetimeIndex(["2027-01-02 23:30"], tz="US/Eastern"))
    assert encode_labels(column, PeriodScheme("daily")) == ["2027-01-02"]
    assert encode_labels(column, PeriodScheme("hourly")) == ["2027-01-03T04"]


def test_mixed_text_forms_are_floored():
    column = pa.array(["2027-01-02T14", "2027-01-02 13:59:59 UTC", "1/13/2027 2:30:05 PM"])
    hours = encode_labels(column, PeriodScheme("hourly", "Europe/Berlin"))
    assert hours == ["2027-01-02T14", "2027-01-02T14", "2027-01-13T14"]


def test_ambiguous_timestamps_are_refused_as_hours():
    with raises_code("ambiguous_date_order"):
        encode_labels(pa.array(["01/02/2027 14:30"]), PeriodScheme("hourly"))


@pytest.mark.parametrize("frequency", ["hourly", "daily"])
def test_null_timestamp_is_refused(frequency):
    with raises_code("missing_period"):
        encode_labels(pa.array([1, None], pa.timestamp("s")), PeriodScheme(frequency))


@pytest.mark.parametrize("column_type", ["timestamps", "text"])
@pytest.mark.parametrize(
    ("spacing", "count", "expected"),
    [("h", 72, "hourly"), ("61s", 12_000, "daily"), ("7D", 9, "weekly"), ("MS", 9, "monthly")],
)
def test_frequency_is_inferred_from_a_column(column_type, spacing, count, expected):
    column = COLUMN_BUILDERS[column_type](pd.date_range("2027-01-01", periods=count, freq=spacing))
    assert scan_column(column).frequency == expected


def test_week_with_one_date_keeps_it_and_days_are_merged():
    wednesdays = pa.array(["2027-01-06", "2027-01-13"])
    assert encode_labels(wednesdays, scan_column(wednesdays, "weekly")) == wednesdays.to_pylist()
    days = pa.array(["01/06/2027", "01/07/2027", "01/13/2027"])
    assert encode_labels(days, scan_column(days, "weekly")) == ["2027-01-04"] * 2 + ["2027-01-11"]
