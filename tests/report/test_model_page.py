import re
from dataclasses import replace
from datetime import date, timedelta

import msgspec

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.report.colors import DEEP_RED, PALE_BLUE, RED, YELLOW
from swift_airflow.report.model_page import render_model_page
from swift_airflow.results.summary import ResultSummary, select_top_ratios


def make_ok_summaries(count, **fields):
    labels = [str(date(2027, 1, 1) + timedelta(index)) for index in range(count)]
    fields = {"heat": {"income": 0.2, "age": 0.1}} | fields
    return [ResultSummary(label, "ok", 500, 0.2, 1.0, [], "", **fields) for label in labels]


def mark_drifted(day, *names):
    heat = select_top_ratios(day.heat | dict.fromkeys(names, 2.0))
    return replace(day, status="drift", drifted_features=list(names), heat=heat, reason="It broke.")


def render_body(drift, loss=(), link=lambda day: None):
    return render_model_page(drift, list(loss), "churn", link).partition("<body>")[2]


def find_rectangles(page, label):
    """Return the lane's rectangles as (color, start, end), in percent."""
    (lane,) = re.findall(f">{label}</span>(<svg.*?</svg>)", page)
    matches = re.findall(r'fill="(#\w+)" x="([\d.]+)%" width="([\d.]+)%"', lane)
    return [(fill, round(float(x)), round(float(x) + float(width))) for fill, x, width in matches]


def test_heat_map_marks_broken_and_moved_features_by_day():
    days = make_ok_summaries(10)
    days[2] = mark_drifted(days[2], "income")
    days[6:] = [replace(day, moved_features=["age"]) for day in days[6:]]
    page = render_body(days)
    assert [shape for shape in find_rectangles(page, "income") if shape[0] == RED] == [
        (RED, 20, 30)
    ]
    assert [shape for shape in find_rectangles(page, "Drift") if shape[0] == RED] == [(RED, 20, 30)]
    assert find_rectangles(page, "age")[1:] == [(YELLOW, 60, 100)]
    assert "age (since 7 January)" in page


def test_passed_days_have_no_red():
    page = render_body(
        make_ok_summaries(10, moved_features=["age"], heat=select_top_ratios({"income": 0.999}))
    )
    assert PALE_BLUE in page
    assert RED not in page
    assert DEEP_RED not in page


def test_each_day_links_to_its_drift_and_loss_reports():
    drift = make_ok_summaries(5, report_path="drift")
    loss = make_ok_summaries(3, report_path="loss", metrics={"auc": 0.8})
    del drift[3]
    page = render_body(drift, loss, lambda day: f"/{day.report_path}/{day.day}")
    columns = re.findall('<div class="columns">(.*?)</div>', page, re.S)
    links = [re.findall(r'<a(?: href="/(\w+)/2027-01-0(\d)")?', markup) for markup in columns]
    assert ["".join(kind[:1] + day or "-" for kind, day in group) for group in links] == [
        "d1d2d3-d5",
        "l1l2l3--",
        "l1l2l3-d5",
    ]


def test_timeline_shows_change_events_and_metrics():
    drift = make_ok_summaries(4, model_version="3", expected_bands={"auc": (0.7, 0.9)})
    drift[2:] = [replace(day, model_version="4") for day in drift[2:]]
    drift[1] = replace(drift[1], accepted=AcceptedChanges(features=("income",)))
    page = render_body(drift, make_ok_summaries(2, metrics={"auc": 0.6}))
    assert "Model version 4, after 3" in page
    assert "Accepted as the new normal: income" in page
    assert [shape[0] for shape in find_rectangles(page, "AUC, 0.6 to 0.9")].count(PALE_BLUE) == 4
    assert re.search("AUC, 0.6 to 0.9.*?</svg>", page)[0].count("<circle") == 2


def test_year_of_wide_model_stays_small_and_shows_all_failures():
    names = [f"feature_{index}" for index in range(2000)]
    days = make_ok_summaries(365, heat=select_top_ratios(dict.fromkeys(names, 0.8)))
    assert len(msgspec.json.encode(days[0])) < 800
    days[100] = mark_drifted(days[100], *names)
    page = render_body(days, link=lambda day: f"/day/{day.day}")
    assert len(page) < 400_000
    assert "The latest 60 days" in page
    assert RED in [shape[0] for shape in find_rectangles(page, "worst of 1,980 others")]


def test_page_renders_format_1_summaries_and_empty_history():
    fields = {"day": "a", "status": "drift", "rows": 5, "value": 2, "limit": 1, "reason": "Why."}
    summary = msgspec.convert(fields | {"drifted_features": ["income"]}, ResultSummary)
    assert find_rectangles(render_body([summary]), "income") == [(RED, 0, 100)]
    assert "There are none yet" in render_body([])
