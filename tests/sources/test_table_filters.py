"""Select a period of a Delta Lake or Iceberg table by a column that does not partition it."""

from datetime import UTC, date, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties, write_deltalake
from hypothesis import example, given, settings
from hypothesis import strategies as st

from swift_airflow.artifacts.references import load_reference
from swift_airflow.exceptions import DataNotFoundError, InputError
from swift_airflow.sources.base import ReadRequest
from swift_airflow.sources.files import split_by_row_group
from swift_airflow.sources.listing import get_arrival_status
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.monitors.fit import fit_monitor
from swift_airflow.workflows.transform import plan_shards, transform_shard
from swift_airflow.workflows.workspace import Workspace
from tests.operators.monitor_runs import make_config, make_rows, read_result, run_monitor
from tests.sources.directories import open_file_source, read_ids, read_rows
from tests.sources.test_iceberg import create_table
from tests.sources.test_snapshots import score_plan
from tests.support import make_customers, raises_code, summarize_result

NEW_YORK = "America/New_York"
# Twelve days of half hours, across a month's end and the end of daylight saving time.
INSTANTS = [datetime(2027, 10, 29, tzinfo=UTC) + timedelta(minutes=30 * i) for i in range(576)]
TIME_COLUMNS = {
    "aware": lambda time: time,
    "seconds": lambda time: int(time.timestamp()),
    "millis": lambda time: time.timestamp() * 1000,
    "text": lambda time: time.astimezone(ZoneInfo("Asia/Tokyo")).isoformat(),
    "naive": lambda time: time.replace(tzinfo=None),
    "day": lambda time: time.date(),
    "day_text": lambda time: str(time.date()),
    "day_number": lambda time: int(f"{time:%Y%m%d}"),
}
INSTANT_COLUMNS = ("aware", "seconds", "millis", "text")


def write_delta_files(root, tables, group_size):
    properties = WriterProperties(max_row_group_size=group_size)
    for table in tables:
        write_deltalake(root, table, mode="append", writer_properties=properties)


def write_iceberg_files(root, tables, group_size):
    properties = {"write.parquet.row-group-limit": str(group_size)}
    table = create_table(root, tables[0], keys=(), properties=properties)
    for rows in tables[1:]:
        table.append(rows)


@pytest.fixture(scope="module", params=[write_delta_files, write_iceberg_files])
def write_files(request):
    return request.param


@pytest.fixture(scope="module")
def events(write_files, tmp_path_factory):
    """Three files of four days, in row groups of 12 hours. The row with id -1 has only nulls."""
    rows = [
        {"id": index, "region": "eu" if index % 3 else "us"}
        | {name: convert(time) for name, convert in TIME_COLUMNS.items()}
        for index, time in enumerate(INSTANTS)
    ]
    table = pa.Table.from_pylist([*rows, {"id": -1}])
    root = tmp_path_factory.mktemp("events")
    write_files(root, [table[:192], table[192:384], table[384:]], 24)
    return root


def select_ids(path, timezone=None):
    try:
        return read_ids(Workspace().open_files(str(path), timezone).slices)
    except DataNotFoundError:
        return []


@settings(max_examples=50)
@example("aware", "%Y-%m-%d", INSTANTS[460], NEW_YORK)  # A day of 25 hours.
@example("text", "%Y-%m-%d", INSTANTS[200], NEW_YORK)
@given(
    st.sampled_from(list(TIME_COLUMNS)),
    st.sampled_from(["%Y-%m-%d", "%Y-%m-%dT%H", "%G-W%V", "%Y-%m", "%Y-%m-*"]),
    st.sampled_from(INSTANTS),
    st.sampled_from([None, NEW_YORK, "Asia/Kolkata"]),
)
def test_period_selects_the_same_rows_as_brute_force(events, name, time_format, instant, timezone):
    if ("%H" in time_format and name.startswith("day")) or ("*" in time_format and name == "text"):
        time_format = "%Y-%m-%d"
    zone = ZoneInfo(timezone) if timezone and name in INSTANT_COLUMNS else UTC
    pattern = instant.astimezone(zone).strftime(time_format)
    local_times = [time.astimezone(zone) for time in INSTANTS]
    expected = [
        index
        for index, time in enumerate(local_times)
        if time.strftime(time_format) == pattern and not (time.fold and "%H" in time_format)
    ]
    assert select_ids(events / f"{name}={pattern}", timezone) == expected


def test_other_path_forms_select_rows(events):
    assert select_ids(events / "aware=2027-11-07T01b", NEW_YORK) == [444, 445]
    assert select_ids(events / "DAY=20271029/region=us") == list(range(0, 48, 3))
    assert select_ids(events / "day_number=20271029/region=e*/id=04") == [4]
    assert select_ids(events / "day=null") == [-1]
    assert len(select_ids(events / "day=2027")) == len(INSTANTS)


@pytest.mark.parametrize("name", sorted(TIME_COLUMNS.keys() - {"text", "millis"}))
def test_day_reads_only_its_file_and_row_groups(events, name):
    source = open_file_source(events / f"{name}=2027-11-03")
    (file_slice,) = source.slices
    row_groups = split_by_row_group(FileSystem(), file_slice)
    assert [(group.first_row, group.stop_row) for group in row_groups] == [(48, 72), (72, 96)]


@pytest.mark.parametrize("part", ["day=2027-11-03T14", "aware=2027-11-03T14:30", "day=today"])
def test_value_that_is_no_period_raises(events, part):
    with raises_code("invalid_table_filter", InputError, mentions=["2027-W01"]):
        read_ids(events / part)


def test_unknown_column_raises_with_a_suggestion(events):
    with raises_code("unknown_partition_key", InputError, mentions=["'region'"]):
        read_ids(events / "regoin=eu")


def test_several_days_use_their_column_as_the_period(events):
    for part, expected in {
        "aware=2027-11-*": "aware",
        "day=*": "day",
        "day_text=2027-11": "day_text",
        "day=2027-11-03": None,
        "region=e*": None,
    }.items():
        assert open_file_source(events / part).resolve_period_column(None) == expected, part


def test_local_day_across_utc_partitions_is_one_period(tmp_path):
    times = [datetime(2027, 1, day, hour, tzinfo=UTC) for day, hour in ((2, 4), (2, 5), (3, 4))]
    rows = {"id": [1, 2, 3], "at": times, "dt": [time.date() for time in times]}
    write_deltalake(tmp_path, pa.table(rows), partition_by=["dt"])
    source = Workspace().open_files(f"{tmp_path}/at=2027-01-02", NEW_YORK)
    assert read_ids(source.slices) == [2, 3]
    assert source.resolve_period_column(None, "daily") == "at"


def test_text_times_in_other_notations_are_selected(tmp_path):
    clocks = ["T10:00Z[UTC]", "T10:00+01:00[Europe/Paris]", "t10:00:00z", " 9:00", " 10:00:00,123"]
    times = [f"2027-01-02{clock}" for clock in clocks] + ["2027-02-29", "2027-01-01 24:00:00"]
    write_deltalake(tmp_path, pa.table({"id": range(7), "at": times}))
    assert read_ids(tmp_path / "at=2027-01-02") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("partition_by", [None, ["at"]])
@pytest.mark.parametrize(
    ("value", "period", "problem"),
    [
        ("2027-01-02 10:00 PM", "2027-01-02", "ISO 8601"),
        ("2027-01-02", "2027-01-02T00", "without an hour"),
        (20270102, "2027-01-02T00", "without an hour"),
    ],
)
def test_value_whose_period_is_unknown_raises(tmp_path, partition_by, value, period, problem):
    write_deltalake(tmp_path, pa.table({"id": [1], "at": [value]}), partition_by=partition_by)
    with raises_code("invalid_table_filter", InputError, mentions=[problem]):
        read_ids(tmp_path / f"at={period}")


def test_day_inside_a_files_statistics_has_not_arrived_without_rows(write_files, tmp_path):
    days = [date(2027, 1, 1), date(2027, 1, 3)]
    write_files(tmp_path, [pa.table({"id": [1, 3], "day": days})], 10)
    for day, has_arrived in (("2027-01-01", True), ("2027-01-02", False)):
        status = get_arrival_status(FileSystem(), f"{tmp_path}/day={day}", 0, False)
        assert (status.incomplete_reason is None) == has_arrived
    first, last = (open_file_source(tmp_path / f"day={day}") for day in days)
    assert first.fingerprint != last.fingerprint


def test_int96_timestamps_are_instants(tmp_path):
    times = [datetime(2027, 1, 2, 3, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    table = pa.table({"id": [1, 2], "at": times})
    write_deltalake(tmp_path, table)
    (file,) = tmp_path.glob("*.parquet")
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False)
    assert select_ids(tmp_path / "at=2027-01-01", NEW_YORK) == [1]
    assert read_rows(tmp_path, "id", "at") == [(1, times[0]), (2, times[1])]


def test_struct_is_read_by_its_fields_or_whole(write_files, tmp_path):
    rows = [
        {"id": index, "request": {"day": date(2027, 1, index), "age": 30 + index}}
        | {"probability": {"type": 1, "values": [0.25, 0.75]}}
        for index in (1, 2)
    ]
    write_files(tmp_path, [pa.Table.from_pylist(rows)], 10)
    path = tmp_path / "request.day=2027-01-02"
    assert read_rows(path, "id", "age", "probability") == [(2, 32, rows[1]["probability"])]
    source = open_file_source(path)
    names = source.read_head(["probability"]).column_names
    assert names == ["id", "request.day", "request.age", "probability"]
    assert next(source.iter_chunks(ReadRequest(["age"]))).source_paths == {
        "age": ("request", "age")
    }


def test_shards_of_a_day_equal_its_rows(fitted, write_files, tmp_path):
    rows = make_customers(1500, 3)[0].astype({"city": str})
    days = [date(2027, 1, 1 + index // 550) for index in rows.index]
    write_files(tmp_path / "t", [pa.table(rows.assign(day=days))], 100)
    data_path = tmp_path / "t/day=2027-01-02"
    shards = plan_shards(Workspace(), fitted.reference_path, data_path, tmp_path / "plan", 3)
    assert len(shards) > 1
    for shard in shards:
        transform_shard(Workspace(), shard)
    expected = summarize_result(fitted.monitor.test(rows[550:1100]))
    assert score_plan(fitted, tmp_path / "plan") == expected


@pytest.mark.slow
def test_monitor_selects_its_periods_from_one_file(fitted, tmp_path):
    config = make_config(
        tmp_path,
        fitted.model_path,
        data_path=f"{tmp_path}/events/at={{period:%Y-%m-%d}}",
        labels_path=f"{tmp_path}/labels/at={{period:%Y-%m-%d}}",
        label_column="y",
        id_column="id",
        timezone=NEW_YORK,
    )
    periods = [config.parse_period("2027-01-01").shift(offset) for offset in range(9)]
    frames = []
    for period, row_count in zip(periods, count(300)):
        X, y = make_rows(period, row_count)  # The ids recur on each day, with other labels.
        times = pd.date_range(period.start, period.end, row_count + 1)[:-1].tz_convert("UTC")
        frames.append(X.astype({"city": str}).assign(y=y, at=times.as_unit("us")))
    rows = pd.concat(frames, ignore_index=True)
    write_deltalake(tmp_path / "events", pa.table(rows.drop(columns="y")))
    write_deltalake(tmp_path / "labels", pa.table(rows[["id", "y", "at"]]))

    run = run_monitor(config, periods[-1])
    assert not run.errors
    assert read_result(config, "drift", periods[-1])["rows"] == 308
    assert read_result(config, "loss", periods[-1])["labelled_rows"] == 308
    stored = fit_monitor(Workspace(), config, periods[-1])
    reference = load_reference(FileSystem(), stored.path).reference
    assert list(reference.drift.periods) == [period.label for period in periods[:-1]]
