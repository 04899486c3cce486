"""Timelines, model pages and the plugin's list show the failure of any hour."""

import re
from dataclasses import replace
from datetime import timedelta

import pytest

from swift_airflow.parsing.periods import parse_period
from swift_airflow.plugin.database import DagRecord, XComRecord
from swift_airflow.plugin.monitors import build_task_monitors
from swift_airflow.plugin.pages import render_model_list
from swift_airflow.report.backtest import BacktestResult
from swift_airflow.report.model_page import render_model_page
from swift_airflow.results.backtest import compute_totals
from swift_airflow.results.summary import (
    ResultSummary,
    fill_gaps,
    find_start_days,
    truncate_summaries,
)

NEW_YORK = "America/New_York"
FIRST_HOUR = parse_period("2027-08-20T00", "hourly", NEW_YORK)


def make_summary(label, is_failed=False, frequency="hourly"):
    summary = ResultSummary(label, "ok", 500, 0.2, 1.0, [], "", frequency=frequency)
    if is_failed:
        summary = replace(summary, status="drift", value=2.0, drifted_features=["income"])
    return replace(summary, timezone=NEW_YORK)


def make_hours(count, failed_indices):
    return [make_summary(FIRST_HOUR.shift(i).label, i in failed_indices) for i in range(count)]


def test_page_of_2000_hours_links_each_day_to_its_worst_hour():
    hours = make_hours(2000, {101, 1990})
    page = render_model_page(hours, [], "churn", lambda summary: f"#{summary.period}")
    latest, all_days = re.findall(r'<div class="columns">(.*?)</div>', page, re.S)
    assert (latest.count("<a"), all_days.count("<a")) == (72, 84)
    failed_links = re.findall(r'href="#(\S+)" title="\S+ Drift', all_days)
    assert failed_links == [hours[101].period, hours[1990].period]
    assert f'href="#{hours[1990].period}"' in page.partition("</header>")[0]
    assert len(page) < 400_000


def test_header_omits_a_failure_older_than_24_hours():
    page = render_model_page(make_hours(30, {5}), [], "churn", lambda summary: "#")
    assert 'class="danger"' not in page


def test_backtest_page_collapses_the_continuation_of_each_failure():
    hours = make_hours(200, {*range(10, 100), 150})
    page = BacktestResult(**compute_totals(hours), model="churn").to_html()
    visible = re.sub("<details.*?</details>", "", page, flags=re.S)
    assert re.findall(r"<b>(2027\S+)</b>", visible) == [hours[10].period, hours[150].period]
    assert page.count('id="alert-') == 91


def test_backtest_page_opens_on_all_periods_and_then_on_its_alerts():
    hours = make_hours(400, {5, 100, 110, 120})
    page = BacktestResult(**compute_totals(hours), model="churn").to_html()
    timelines = re.findall(r'<div class="columns">(.*?)</div>', page, re.S)
    assert [(item.count("<a"), item.count("href")) for item in timelines] == [(17, 3), (72, 3)]


@pytest.mark.parametrize(
    ("frequency", "labels", "missing"),
    [
        ("hourly", ["2027-11-07T00", "2027-11-07T02"], ["2027-11-07T01", "2027-11-07T01b"]),
        ("hourly", ["2027-03-14T01", "2027-03-14T03"], []),
        ("daily", ["2027-03-13", "2027-03-15"], ["2027-03-14"]),
        ("weekly", ["2027-01-06", "2027-01-20"], ["2027-01-13"]),
        ("monthly", ["2027-01-31", "2027-03-31"], ["2027-02-28"]),
        (None, ["2027-01-01", "2027-01-15", "2027-02-12"], ["2027-01-29"]),
    ],
)
def test_gaps_are_filled_at_the_frequency(frequency, labels, missing):
    filled = fill_gaps([make_summary(label, frequency=frequency) for label in labels])
    assert [summary.period for summary in filled if summary.status == "missing"] == missing


@pytest.mark.parametrize(("frequency", "start"), [("monthly", "01-01"), ("daily", "03-01")])
def test_gap_that_ends_a_failure_depends_on_the_frequency(frequency, start):
    history = [make_summary("2027-01-01", True, frequency)]
    assert find_start_days(history, "2027-03-01", ["income"]) == {"income": f"2027-{start}"}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_truncation_keeps_the_start_of_an_open_failure(count):
    hours = make_hours(6, {1, 2, 3})
    hours[4:] = [replace(hour, is_quiet=True) for hour in hours[4:]]
    kept = truncate_summaries(hours, count)
    assert len(kept) == count
    assert find_start_days(kept, "2027-08-20T06", ["income"]) == {"income": hours[1].period}


def test_model_list_shows_a_failed_hour_after_passing_hours():
    xcoms = []
    for index, hour in enumerate(make_hours(60, {5, 50})):
        time = FIRST_HOUR.shift(index).end
        alert = {"report_path": "/r", "status": hour.status, "day": hour.day, "period": hour.period}
        xcoms.append(XComRecord("hourly", "score", f"run{index}", -1, time, time, alert))
    dag = DagRecord("hourly", ["score"], next_run_after=None)

    def build_monitor(elapsed_hours):
        now = xcoms[-1].run_after + timedelta(hours=elapsed_hours)
        return build_task_monitors(dag, "score", xcoms, [], now, timedelta(hours=6))[0]

    page = render_model_list([build_monitor(1)])
    bars = re.findall(r'<a class="(\w+)" [^>]* title="(\S+):', page)
    assert bars == [("drift", "2027-08-20T05"), ("ok", "2027-08-21T23"), ("drift", "2027-08-22T02")]
    assert re.search(r'class="danger".*/hourly/score/run50">2027-08-22T02</a>', page)
    assert [build_monitor(hours).display_status for hours in (6, 8)] == ["ok", "overdue"]
