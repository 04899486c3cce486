"""The location, start day and advice of an alert, in its message and on its page."""

import re
import shlex
import subprocess
from dataclasses import replace
from datetime import date, timedelta
from html import unescape

import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_airflow import SWIFTMonitor
from swift_airflow.cli.commands import app
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.loss.evaluation import SegmentLoss
from swift_airflow.report.loss.messages import format_location
from swift_airflow.report.messages import build_action_hints
from swift_airflow.results.history import History
from swift_airflow.results.summary import ResultSummary, find_start_days
from tests.report.conftest import make_orders
from tests.support import score_files

DAY, LABELS = make_orders(1000, 1)


def get_header_text(result):
    header = result.to_html().partition("<header")[2].partition("</header>")[0]
    return unescape(re.sub("<[^>]*>", "", header)).replace("→", "->")


def make_summaries(labels, *features, status="drift"):
    return [ResultSummary(label, status, 9, 2.0, 1.0, list(features), "") for label in labels]


def make_dates(start, count, step=1):
    return [str(date.fromisoformat(start) + timedelta(step * index)) for index in range(count)]


def test_page_and_message_have_the_same_answers(shop):
    broken = DAY.assign(age=DAY.age.mask(DAY.region == "north"))
    drift = shop.evaluate(broken)
    loss = shop.monitor.test_loss(DAY.assign(price=0.0), LABELS, day="2027-01-04", history=[])
    for result in (drift, loss):
        alert = result.alert()
        questions = [question for question in alert["answers"] if question != "Which rows"]
        assert questions == ["Where", "How badly", "Since when", "What to do"]
        for text in [alert["features"][0]["cause"], *alert["answers"].values()]:
            assert text in alert["message"]
            assert text in get_header_text(result)
        assert not re.search("margin|SHAP|score|share of the loss", alert["message"])
    fraction = (DAY.region == "north").mean()
    assert drift.alert()["answers"]["Where"] == f"In region = north ({fraction:.0%} of the rows)."
    is_error = (shop.predict(DAY.assign(price=0.0)) >= 0.5) != LABELS
    assert f"more wrong decisions than usual ({is_error.mean():.0%} against" in loss.summary()


def test_overall_fault_is_not_attributed_to_segments(shop):
    def add_store_column(X):
        return X.assign(store=X.index % 5, age=X.age.mask(X.index % 5 == 0))

    X = add_store_column(make_orders(6000, 7)[0])
    monitor = SWIFTMonitor(shop.model, segment_by=["store"]).fit(X, periods=X.index // 500)
    day = add_store_column(DAY[:500])
    alert = monitor.test(day.assign(age=day.age * 12), history=[]).alert()
    assert alert["answers"]["Where"] == "Across the partition, not in one segment."


def test_segment_failure_takes_precedence_over_moved_advice(shop):
    result = shop.evaluate(DAY.assign(age=DAY.age.mask(DAY.region == "north")))
    features = [
        replace(feature, drifted=True, moved=True) if feature.name == "age" else feature
        for feature in result.features
    ]
    advice = replace(result, features=features).alert()["answers"]["What to do"]
    assert (
        advice == "Find what changed upstream of age. Once it is repaired, run this period again."
    )


def test_loss_location_separates_segment_and_overall_features():
    north = SegmentLoss(
        column="region", value="north", loss=2, usual_loss=1, degraded_features=["age"], features=[]
    )
    assert format_location([north], ["age"]) == "In region = north."
    assert (
        format_location([north], ["tax"])
        == "Across the labelled rows: tax. Also in region = north."
    )


def test_new_failure_makes_ongoing_alert_new(shop):
    previous = shop.evaluate(make_orders(1000, 2)[0].assign(age=0.0), "2027-01-03")
    alert = shop.evaluate(DAY.assign(age=0.0, change=5.0), history=[previous]).alert()
    assert alert["answers"]["Since when"] == "change: new on this day; age: since 3 January."
    assert alert["state"] == "new"
    since = {finding["name"]: finding["since"] for finding in alert["features"]}
    assert since == {"age": "2027-01-03", "change": "2027-01-04"}


def test_weekly_labels_without_a_frequency_are_not_called_days(shop):
    history = make_summaries(make_dates("2026-12-14", 3, step=7), status="ok")
    result = replace(shop.evaluate(DAY.assign(age=0.0)), history=history)
    assert result.alert()["answers"]["Since when"] == "New in this period."


def test_alert_without_history_says_that_a_season_fails(shop):
    assert "a season" in shop.monitor.test(DAY.assign(age=0.0)).summary()


def test_start_day_precedes_truncated_history(shop):
    history = History(make_summaries(make_dates("2026-10-01", 95), "age"))
    result = replace(shop.evaluate(DAY.assign(age=0.0)), history=history.recent_summaries)
    assert len(result.history) == 45
    assert result.alert()["headline"].endswith("(ongoing since 2026-10-01)")
    assert "Since when: Since 1 October 2026." in result.summary()


@pytest.mark.parametrize(
    ("history", "since"),
    [
        (make_summaries(make_dates("2026-06-01", 5), "a"), "2027-01-04"),
        (make_summaries(["2026-06-01"], "a"), "2027-01-04"),
        (
            make_summaries(make_dates("2026-06-01", 5) + make_dates("2027-01-02", 2), "a"),
            "2027-01-02",
        ),
        (make_summaries(["2026-12-30", "2026-12-31"], "a"), "2026-12-30"),
        (make_summaries(["2026-10-04", "2026-11-04", "2026-12-04"], "a"), "2026-10-04"),
        (
            make_summaries(["2027-01-02"], "a") + make_summaries(["2027-01-03"], status="ok"),
            "2027-01-04",
        ),
        (
            make_summaries(["2027-01-02"], "a")
            + make_summaries(["2027-01-03"], status="insufficient_data"),
            "2027-01-02",
        ),
    ],
)
def test_start_day_spans_short_gaps_only(history, since):
    assert find_start_days(history, "2027-01-04", ["a"]) == {"a": since}


def test_partition_reason_comes_first_and_copy_is_not_acceptable(shop):
    truncated = shop.evaluate(DAY[:140].assign(age=0.0))
    assert (truncated.reason_code, truncated.drifted_features) == ("row_count", ["age"])
    assert truncated.reason.index("140") < truncated.reason.index("age")
    copy = shop.evaluate(DAY, history=[shop.evaluate(DAY, "2027-01-03")])
    assert copy.reason_code == "copied_partition"
    assert "3 January" in copy.reason
    assert "accept" not in copy.summary()


@pytest.mark.parametrize(
    "transform",
    [
        lambda X: X.assign(age=X.age * 12),
        lambda X: X.assign(age=X.age.mask(X.region == "north")),
        lambda X: X[:200],
        lambda X: pd.concat([X, X]),
    ],
)
def test_accept_command_makes_next_day_pass(shop, tmp_path, transform):
    def score_day(day, transform):
        transform(make_orders(1000, day)[0]).to_parquet(tmp_path / f"2027-01-0{day}.parquet")
        history = tmp_path / "it's history"
        data = tmp_path / f"2027-01-0{day}.parquet"
        return score_files(shop.reference_path, data, history / f"dt=2027-01-0{day}", history)

    assert score_day(1, lambda X: X).alert()["accept_command"] is None
    failed = score_day(2, transform)
    command = failed.alert()["accept_command"]
    assert f"\n  {command}\n" in failed.summary()
    assert command in get_header_text(failed)
    assert CliRunner().invoke(app, shlex.split(command)[1:]).exit_code == 0
    assert score_day(3, transform).status == "ok"


@settings(max_examples=40)
@given(st.text("a '\"$`\\;&|*!#\n\t\x1bé顧ع\u202e", min_size=1))
@pytest.mark.integration
def test_accept_command_quotes_any_feature_name(name):
    hints = build_action_hints(AcceptedChanges(features=(name,)), "m", "2027-01-04", "h", False)
    command = hints["accept"].command
    assert command.isprintable()
    echo = command.replace("swift-airflow", "printf '%s\\0'", 1)
    words = subprocess.run(["bash", "-c", echo], capture_output=True).stdout.decode().split("\0")
    assert words[-3:] == ["--feature", name, ""]
