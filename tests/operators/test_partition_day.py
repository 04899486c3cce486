"""Test that a year of runs from Airflow's timetables covers every day exactly once."""

from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pendulum
import pytest
from airflow import sdk
from airflow.sdk import DAG
from airflow.sdk.execution_time.context import set_current_context
from airflow.timetables import trigger
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.base import TimeRestriction
from airflow.timetables.interval import CronDataIntervalTimetable, DeltaDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable

from swift_airflow.operators import BadInput, partition_day, partition_period
from swift_airflow.operators.periods import get_fallback_period
from swift_airflow.parsing.periods import parse_period
from tests.support import raises_code

# Santiago and Beirut have DST transitions at midnight. Auckland's UTC offset exceeds 12 hours.
ZONES = ["UTC", "Europe/London", "America/Los_Angeles", "Asia/Kolkata", "Pacific/Auckland"]
ZONES += ["America/Santiago", "Asia/Beirut"]
YEAR = [date(2026, 4, 20) + timedelta(days=n) for n in range(365)]


def make_dag(schedule=None, zone="UTC"):
    start = pendulum.datetime(2026, 1, 1, tz=zone)
    macros = {"partition_day": partition_day}
    return DAG("days", schedule=schedule, start_date=start, user_defined_macros=macros)


def parse_utc(text):
    return text and datetime.fromisoformat(text).replace(tzinfo=UTC)


def make_run(due, logical=None, run_type="manual", partition_key=None, partition_date=None):
    return SimpleNamespace(
        run_type=run_type,
        run_after=parse_utc(due),
        logical_date=parse_utc(logical),
        data_interval_start=None,
        data_interval_end=None,
        partition_key=partition_key,
        partition_date=partition_date,
    )


def convert_run_info(info, run_type="scheduled"):
    """Build the DAG run that a task receives, whose times are in UTC."""

    def to_utc(time):
        return time and datetime.fromtimestamp(time.timestamp(), UTC)

    return SimpleNamespace(
        run_type=run_type,
        run_after=to_utc(info.run_after),
        logical_date=to_utc(info.logical_date),
        data_interval_start=to_utc(info.data_interval and info.data_interval.start),
        data_interval_end=to_utc(info.data_interval and info.data_interval.end),
        partition_key=info.partition_key,
        partition_date=to_utc(info.partition_date),
    )


def generate_runs(timetable, zone, first=YEAR[0]):
    earliest = pendulum.datetime(first.year, first.month, first.day, tz=zone)
    restriction = TimeRestriction(earliest, None, catchup=True)
    info = None
    for _ in YEAR:
        info = timetable.next_dagrun_info_v2(last_dagrun_info=info, restriction=restriction)
        yield convert_run_info(info)


def render_days(dag, runs, call="partition_day(dag_run, params)", **params):
    template = dag.get_template_env().from_string("{{ " + call + " }}")
    return [template.render(dag=dag, dag_run=run, params=params) for run in runs]


def list_days(shift=0):
    return [(day + timedelta(days=shift)).isoformat() for day in YEAR]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("cron", ["0 0 * * *", "30 1 * * *", "0 18 * * *"])
def test_data_interval_run_gets_its_start_day(cron, zone):
    timetable = CronDataIntervalTimetable(cron, timezone=zone)
    assert render_days(make_dag(timetable), generate_runs(timetable, zone)) == list_days()


@pytest.mark.parametrize("zone", ZONES)
def test_daily_run_gets_previous_day(zone):
    runs = generate_runs(CronTriggerTimetable("@daily", timezone=zone), zone)
    assert render_days(make_dag("@daily", zone), runs) == list_days(-1)


@pytest.mark.parametrize("zone", ZONES)
def test_fixed_interval_runs_get_each_complete_day_once(zone):
    runs = list(generate_runs(DeltaDataIntervalTimetable(timedelta(days=1)), zone))
    days = render_days(make_dag(timedelta(days=1), zone), runs)
    assert days in (list_days(), list_days(-1))
    for run, day in zip(runs, days, strict=True):
        assert day < run.run_after.astimezone(ZoneInfo(zone)).date().isoformat()


@pytest.mark.parametrize("zone", ["Europe/London", "America/Los_Angeles", "Pacific/Auckland"])
@pytest.mark.parametrize(
    ("options", "shift"),
    [
        ({}, -1),
        ({"key_format": "%d/%m/%Y"}, -1),
        ({"key_format": "%Y-%d-%m", "run_offset": -1}, -1),
        ({"key_format": "%Y%m%d", "run_offset": -3}, -3),
    ],
)
def test_partition_timetable_run_gets_a_complete_day(zone, options, shift):
    timetable = trigger.CronPartitionTimetable("0 0 * * *", timezone=zone, **options)
    dag = make_dag(sdk.CronPartitionTimetable("0 0 * * *", timezone=zone, **options))
    runs = list(generate_runs(timetable, zone))
    assert render_days(dag, runs) == render_days(make_dag(timetable), runs) == list_days(shift)

    earliest, latest = (pendulum.instance(runs[i].partition_date).in_tz(zone) for i in (0, -1))
    infos = timetable.iter_partition_dagrun_infos(earliest=earliest, latest=latest)
    backfill_runs = [convert_run_info(info, "backfill") for info in infos]
    assert render_days(dag, backfill_runs) == list_days(shift)


def test_timezone_is_read_from_composite_timetables():
    zone = "Asia/Tokyo"
    timetable = CronTriggerTimetable("0 0 * * *", timezone=zone)
    runs = list(generate_runs(timetable, zone))
    asset_or_time = AssetOrTimeSchedule(timetable=timetable, assets=[sdk.Asset("scores")])
    multiple_cron = trigger.MultipleCronTriggerTimetable(
        "0 0 * * 1-5", "0 0 * * 0,6", timezone=zone
    )
    assert (
        render_days(make_dag(asset_or_time), runs)
        == render_days(make_dag(multiple_cron), runs)
        == list_days(-1)
    )


@pytest.mark.parametrize(
    ("run", "day"),
    [
        (make_run("2027-01-02T14:00"), "2027-01-01"),  # From the command line, at 23:00.
        (make_run("2027-01-02T16:00", run_type="asset_triggered"), "2027-01-02"),  # At 01:00.
        (make_run("2027-01-02T16:00", "2027-01-02T16:00"), "2027-01-02"),  # The UI's form.
        (make_run("2027-01-02T16:00", "2026-12-19T15:00"), "2026-12-20"),
        (make_run("2026-05-05T15:00", "2026-05-04T15:00", "backfill"), "2026-05-05"),
        (make_run("2027-01-02", partition_key="2026-11-11T00:00:00"), "2026-11-11"),
        (make_run("2027-01-02", None, "asset_triggered", partition_key="2027-01-02"), "2027-01-02"),
        (
            make_run(
                "2027-01-02", partition_key="eu|5", partition_date=parse_utc("2026-11-04T15:00")
            ),
            "2026-11-05",
        ),
    ],
)
def test_unscheduled_runs_use_dag_timezone(run, day):
    dag = make_dag(zone="Asia/Tokyo")
    assert render_days(dag, [run]) == [day]
    assert partition_day(run, timezone="Asia/Tokyo") == day
    assert get_fallback_period({"dag_run": run, "dag": dag}) == day
    with set_current_context({"dag": dag}):  # As in a @task.
        assert partition_day(run) == day


@pytest.mark.parametrize("zone", ["UTC", "Europe/London", "America/Los_Angeles", "Asia/Tokyo"])
def test_timezone_is_inferred_from_data_interval_without_dag(zone):
    runs = generate_runs(CronDataIntervalTimetable("0 0 * * *", timezone=zone), zone)
    assert [partition_day(run) for run in runs] == list_days()


@pytest.mark.parametrize(
    ("call", "without_param", "with_param"),
    [
        ("partition_day(dag_run)", "2027-01-09", "2027-01-09"),
        ("partition_day(dag_run, params)", "2027-01-09", "2026-06-10"),
        ("partition_day(dag_run, params, lag_days=3)", "2027-01-06", "2026-06-10"),
        ("partition_day(dag_run, params, 3)", "2027-01-06", "2026-06-10"),
        (
            "partition_day(dag_run=dag_run, params=params, days_before=3)",
            "2027-01-06",
            "2026-06-07",
        ),
    ],
)
def test_day_param_with_lag_days_and_days_before(call, without_param, with_param):
    runs = [make_run("2027-01-10")]
    assert render_days(make_dag(), runs, call, day=None) == [without_param]
    assert render_days(make_dag(), runs, call, day="2026-06-10") == [with_param]


def test_invalid_day_raises_and_has_no_fallback():
    run = make_run("2027-01-10", partition_key="europe")
    with raises_code("invalid_day", BadInput, mentions=["YYYY-MM-DD", "europe"]):
        partition_day(run)
    with raises_code("invalid_day", BadInput, mentions=["10/01/2027"]):
        partition_day(run, {"day": "10/01/2027"})
    with raises_code("invalid_timezone", BadInput, mentions=["Europe/Londres"]):
        partition_day(run, timezone="Europe/Londres")
    assert get_fallback_period({"dag_run": run}) is None
    assert get_fallback_period({}) is None
    assert get_fallback_period({"dag_run": run, "params": {"day": "2026-06-10"}}) == "2026-06-10"


@pytest.mark.parametrize(
    ("frequency", "key"),
    [("daily", "2027-01-05"), ("hourly", "2027-01-05T20"), ("monthly", "2027-01-01")],
)
def test_asset_materialization_run_uses_its_key(frequency, key):
    run = make_run("2027-01-05T20:30", run_type="asset_materialization", partition_key=key)
    assert partition_period(run, frequency=frequency) == key
    assert partition_day(run) == key[:10]


@pytest.mark.parametrize("timetable_class", [CronDataIntervalTimetable, CronTriggerTimetable])
@pytest.mark.parametrize("zone", ["Europe/London", "Asia/Kolkata", "America/Santiago"])
@pytest.mark.parametrize(
    ("frequency", "cron", "first"),
    [
        ("hourly", "0 * * * *", date(2026, 10, 24)),
        ("hourly", "10 * * * *", date(2026, 3, 28)),
        ("weekly", "0 0 * * 1", date(2026, 1, 1)),
        ("monthly", "0 0 1 * *", date(2026, 1, 1)),
    ],
)
def test_runs_cover_consecutive_complete_periods(timetable_class, zone, frequency, cron, first):
    timetable = timetable_class(cron, timezone=zone)
    dag = make_dag(timetable)
    restriction = TimeRestriction(pendulum.datetime(*first.timetuple()[:3]), None, catchup=True)
    info, periods = None, []
    for _ in range(60):
        interval = info and info.data_interval
        info = timetable.next_dagrun_info(
            last_automated_data_interval=interval, restriction=restriction
        )
        label = partition_period(convert_run_info(info), frequency=frequency, dag=dag)
        periods.append(parse_period(label, frequency, zone))
        assert periods[-1].end.timestamp() <= info.run_after.timestamp()
    assert periods == [periods[0].shift(offset) for offset in range(60)]


def test_period_param_must_identify_one_period():
    run = make_run("2027-01-05T20:30")
    assert partition_period(run, {"period": "2026-06-10T03"}, "hourly") == "2026-06-10T03"
    assert partition_period(run, {"day": "2026-06-10"}, "weekly") == "2026-06-08"
    for params, frequency, code in [
        ({"day": "2026-06-10"}, "hourly", "invalid_period"),
        ({"period": "2026-06"}, "daily", "invalid_period"),
        ({"period": "monday"}, "daily", "invalid_period"),
        ({"period": "2026-06-10", "day": "2026-06-11"}, "daily", "conflicting_days"),
    ]:
        with raises_code(code, BadInput):
            partition_period(run, params, frequency)
