"""Chart colors agree with the status, and numbers and names are legible."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_airflow import SWIFTMonitor
from swift_airflow.artifacts.documents import decode_document
from swift_airflow.artifacts.results import decode_result
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.report.charts import render_timeline_chart
from swift_airflow.report.colors import BAND, DEEP_RED, RED, YELLOW
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.results.base import Origin
from swift_airflow.results.formatting import format_number, get_display_width, truncate_name
from swift_airflow.results.history import History
from swift_airflow.results.summary import ResultSummary
from swift_airflow.sources.frames import FrameSource
from swift_airflow.workflows.evaluate_drift import evaluate_drift
from swift_airflow.workflows.transform import count_batch
from tests.report.conftest import make_orders
from tests.support import train_classifier

DAY, LABELS = make_orders(1000, 1)


def render_body(result):
    return result.to_html().partition("<body>")[2]


def has_red(result):
    return bool(re.search(f'{RED}|{DEEP_RED}|class="[^"]*\\bdanger\\b', render_body(result)))


def find_elements(figure, tag):
    return list(ElementTree.fromstring(figure.svg).iterfind(f".//{{*}}{tag}"))


def list_red_bars(result):
    """List the red bars' names, and assert that exactly those exceed the threshold line."""
    chart = result.render_chart()
    threshold_x = float(find_elements(chart, "line")[0].get("x1")[:-1])
    bars = find_elements(chart, "rect")[1::2]
    names = [element.find("{*}text/{*}title").text for element in find_elements(chart, "svg")]
    for bar in bars:
        assert (float(bar.get("width")[:-1]) > threshold_x) == (bar.get("fill") == RED)
    return [name for name, bar in zip(names, bars, strict=True) if bar.get("fill") == RED]


def test_passed_day_has_no_red_with_sorted_rows(shop):
    order = np.argsort(DAY.price.to_numpy())
    loss = shop.monitor.test_loss(DAY.iloc[order], LABELS.iloc[order])
    repaired = shop.evaluate(
        DAY, history=[shop.evaluate(make_orders(1000, 2)[0].assign(age=0), "2027-01-03")]
    )
    assert "earlier alert" in render_body(repaired)
    for result in (repaired, loss):
        assert result.status == "ok"
        assert not has_red(result)
        assert "What to do" not in render_body(result)
    assert re.search(
        r"Expected\s*<dd>AUC 0\.\d+ \(0\.\d+ to 0\.\d+\)", render_body(shop.evaluate(DAY))
    )


def test_every_failure_is_a_red_bar_above_the_threshold(shop):
    assert list_red_bars(shop.evaluate(DAY.assign(age=DAY.age.mask(DAY.index % 4 == 0)))) == ["age"]
    assert list_red_bars(shop.evaluate(DAY[:200])) == ["row count"]
    in_north = DAY.assign(age=DAY.age.mask(DAY.region == "north"))
    assert list_red_bars(shop.evaluate(in_north))[0] == "age in region = north"


def test_prediction_only_failure_has_bar_and_impact(shop):
    monitor = SWIFTMonitor.load(shop.reference_path).set_params(limits={"prediction": 0.01})
    monitor.set_params(sensitivity=0.3)
    result = monitor.test(DAY.assign(age=DAY.age + 4, change=DAY.change + 0.3))
    assert (result.status, result.drifted_features) == ("drift", [])
    assert result.reason_code == "prediction_drift"
    assert result.prediction.cause_code == "distribution_shift"
    assert list_red_bars(result) == ["prediction"]
    assert result.alert()["answers"]["How badly"].startswith("Mean prediction: ")


def test_moved_feature_is_yellow_and_has_start_day_but_no_accept_hint(shop):
    results = []
    for day in range(1, 21):
        X = make_orders(1000, day)[0]
        results.append(
            shop.evaluate(X.assign(change=X.change + day / 60), f"2027-01-{day:02}", results)
        )
    result = results[-1]
    assert (result.status, result.moved_features) == ("ok", ["change"])
    assert result.reason_code == "moved_only"
    assert not has_red(result)
    assert YELLOW in result.render_chart().svg
    assert re.search(r"Moved, which fails nothing: change \(since \d+ January\)", result.summary())
    assert "accept" not in result.summary()


def test_ignored_feature_above_threshold_is_named_but_not_red(shop):
    monitor = SWIFTMonitor.load(shop.reference_path).set_params(ignore=["age"])
    result = monitor.test(DAY.assign(age=DAY.age * 12), history=[])
    assert result.reason_code == "ignored_only"
    assert result.reason.endswith(": age.")
    assert "ignored · " in result.render_chart(top=1).svg
    assert not has_red(result)


def test_timeline_draws_failed_days_outside_the_band():
    values = {"ok": 0.99, "drift": 0.8, "insufficient_data": 400}
    summaries = [
        ResultSummary(status, status, 9, value, 1, [], "") for status, value in values.items()
    ]
    chart = render_timeline_chart(summaries, is_loss=False)
    (band,) = [element for element in find_elements(chart, "rect") if element.get("fill") == BAND]
    inside = [
        float(dot.get("cy")) >= float(band.get("y")) for dot in find_elements(chart, "circle")
    ]
    assert inside == [True, False, False]
    assert {"limit", "10×", "100×"} <= {element.text for element in find_elements(chart, "text")}
    assert BAND not in render_timeline_chart(summaries, is_loss=True).svg


def test_page_shows_provenance_and_glossary(shop):
    reference = shop.monitor.reference_
    batch = count_batch(reference, FrameSource(DAY, None, None, reference.model.columns.names))
    origin = Origin(data_paths=["a", "b"])
    result = evaluate_drift(DriftDetector(reference, reference.settings), batch, origin, History())
    page = render_body(replace(result, model_version="7", fidelity=0.93))
    for text in ("2 partitions were pooled", "Model version 7", "accounts for 93%"):
        assert text in page
    origin = replace(origin, empty_paths=["b"])
    result = evaluate_drift(DriftDetector(reference, reference.settings), batch, origin, History())
    assert (result.status, result.reason_code) == ("insufficient_data", "empty_partition")
    assert "What to do: Check that the job that writes this partition" in result.summary()
    assert {"Margin", "SHAP level", "p"} <= set(re.findall("<dt>([^<]*)<dd>", page))


def test_backtest_links_to_details_of_failed_periods(shop):
    periods = pd.date_range("2027-01-01", periods=123).repeat(100)
    X, y = make_orders(len(periods), 3)
    broken = ["price", "age", "change", "tax", "total"]
    X.loc[periods == "2027-02-10", broken] = np.nan
    result = (
        SWIFTMonitor.load(shop.reference_path).set_params(ignore=["row_count"]).backtest(X, periods)
    )
    page = render_body(result)
    (anchor,) = set(re.findall('href="#([^"]*)" title="2027-02-10', page))
    details = page.partition(f'id="{anchor}"')[2].partition('class="list-item"')[0]
    assert all(f"<b>{name}</b>: null 0% → 100%" in details for name in broken)
    assert re.search("× the limit.*of decisions changed.*<svg", details, re.S)
    assert len(set(re.findall(r">(\d+ [A-Z][a-z]{2})</text>", page))) >= 5
    assert result.days[40].reason.endswith("; and 2 more")


def test_multiclass_profile_names_its_class():
    X = DAY[["price", "age"]]
    monitor = SWIFTMonitor(
        train_classifier(X, 2 * (X.price > 60) + (X.price <= 60) * (X.age > 50))
    ).fit(X)
    assert "SHAP level: 2" in monitor.plot_buckets("price").svg
    assert "SHAP level: 2" in render_body(monitor.test(X.assign(price=0.0)))


@pytest.mark.parametrize(("directory", "result_type"), [("", DriftResult), ("loss", LossResult)])
def test_format_1_result_renders(directory, result_type):
    path = (
        Path(__file__).parents[1] / "artifacts/format_1" / directory / "dt=2027-01-01/result.json"
    )
    result = decode_result(decode_document(path.read_bytes(), str(path)).fields, result_type)
    assert has_red(result) == (result.status != "ok")
    if result_type is DriftResult:
        assert set(list_red_bars(result)) - {"prediction"} == set(result.drifted_features)


def test_format_number_names_large_magnitudes():
    values = [140_389_621_645, 2.96e10, -1_500_000, 999_999.9, 60_559.2, 6.839e-5]
    expected = [
        "140.4 billion",
        "29.6 billion",
        "-1.5 million",
        "1 million",
        "60,559",
        "0.00006839",
    ]
    assert [format_number(value) for value in values] == expected


@given(st.sets(st.tuples(st.integers(1, 99), st.sampled_from(["sum", "max"])), min_size=2))
def test_truncate_name_keeps_similar_names_distinct(parts):
    names = [
        f"customer_transactions_rolling_{day_count}_days_merchant_category_{aggregate}_of_groceries_amount_eur"
        for day_count, aggregate in parts
    ]
    labels = [truncate_name(name, 32, names) for name in names]
    assert len(set(labels)) == len(names)
    assert max(map(get_display_width, labels)) <= 32
