"""The layout, computed colors and links of the pages, in Chromium."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from swift_airflow import SWIFTMonitor
from swift_airflow.cli.commands import app
from swift_airflow.report import figures
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_normal_frame, score_files, train_classifier, write_partition

pytestmark = pytest.mark.integration

LONG_NAMES = [
    f"customer_transactions_rolling_{n}_days_merchant_category_amount_sum" for n in (7, 30)
]
JAPANESE = "顧客の過去十二か月間における平均月間取引金額の合計と標準偏差"
ARABIC = "دخل_العميل"
FIND_CLIPPED_LABELS = """[...document.querySelectorAll('svg svg > text')].filter(text =>
    text.getComputedTextLength() > text.parentNode.width.baseVal.value).map(t => t.textContent)"""
# Returns the x coordinate of node text in the alert's first finding.
GET_TEXT_OFFSETS = """texts => texts.map(text => {
    const finding = document.querySelector('header li')
    const walker = document.createTreeWalker(finding, NodeFilter.SHOW_TEXT)
    while (!walker.nextNode().data.includes(text));
    const range = new Range(), index = walker.currentNode.data.indexOf(text)
    range.setStart(walker.currentNode, index)
    range.setEnd(walker.currentNode, index + text.length)
    return range.getBoundingClientRect().left
})"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def pages():
    X = make_normal_frame(1500, 4).set_axis([*LONG_NAMES, JAPANESE, ARABIC], axis=1)
    X["city"] = pd.Categorical(np.resize(["القاهرة", "الرياض"], len(X)))
    y = (X.iloc[:, :4].sum(axis=1) + 2 * (X.city == "الرياض") > 1).astype(int)
    monitor = SWIFTMonitor(train_classifier(X, y), name=JAPANESE, background_size=20).fit(X, y)
    broken = X.assign(**dict.fromkeys([*LONG_NAMES, JAPANESE, ARABIC], 9e10))
    drift = monitor.test(broken, day="2027-01-02", history=[monitor.test(X, day="2027-01-01")])
    loss = monitor.test_loss(broken, y, day="2027-01-02")
    return {
        "drift": drift.to_html(),
        "loss": loss.to_html(),
        "model": figures.model_page([drift, loss]),
        "backtest": monitor.backtest(broken, np.arange(len(X)) // 500).to_html(),
        "arabic": monitor.test(X.assign(city=X.city.mask(X.index % 8 > 0, "الرياض"))).to_html(),
    }


@pytest.mark.parametrize("page_name", ["drift", "loss", "model", "backtest"])
def test_page_fits_phone_supports_dark_mode_and_makes_no_requests(browser, pages, page_name):
    page = browser.new_page(viewport={"width": 375, "height": 700}, color_scheme="dark")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_content(pages[page_name])
    assert requests == []
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate(FIND_CLIPPED_LABELS) == []
    page.set_viewport_size({"width": 1100, "height": 700})
    assert page.evaluate(FIND_CLIPPED_LABELS) == []
    assert "<bdi>" not in page.inner_text("body")

    def get_brightness(selector, style):
        color = page.eval_on_selector(selector, f"node => getComputedStyle(node).{style}")
        return np.mean([int(part) for part in color[4:-1].split(",")])

    assert get_brightness("body", "backgroundColor") < 50
    assert get_brightness("svg text", "fill") > 130
    page.emulate_media(media="print")
    assert get_brightness("body", "backgroundColor") == 255
    assert get_brightness("svg text", "fill") < 130
    count_breakable_sections = """[...document.querySelectorAll('section')].filter(section =>
        section.querySelector(':scope > svg, .lane')
        && getComputedStyle(section).breakInside != 'avoid').length"""
    assert page.evaluate(count_breakable_sections) == 0
    are_details_printed = """[...document.querySelectorAll('details > :not(summary)')].every(
        node => node.checkVisibility())"""
    assert page.evaluate(are_details_printed)


def test_rtl_name_precedes_its_values(browser, pages):
    page = browser.new_page()
    page.set_content(pages["arabic"])
    offsets = page.evaluate(GET_TEXT_OFFSETS, ["share of", "ال", "50%", "→"])
    assert offsets == sorted(offsets)


def test_page_command_links_each_day_to_its_reports(browser, fitted, tmp_path):
    for day, changes in {1: {}, 2: {"income": 0}}.items():
        data = write_partition(tmp_path, day, **changes)
        score_files(fitted.reference_path, data, tmp_path / "drift" / data.name, tmp_path / "drift")
        output = OutputConfig(tmp_path / "loss" / data.name, tmp_path / "loss")
        score_loss(Workspace(), fitted.reference_path, data, LabelConfig("y"), None, output, {})
    histories = ["--history", tmp_path / "drift", "--history", tmp_path / "loss"]

    def run_page_command(*flags):
        return CliRunner().invoke(app, ["page", *map(str, [*histories, *flags])])

    assert run_page_command("--out", tmp_path / "site").output == f"{tmp_path}/site/index.html\n"
    assert run_page_command("--out", tmp_path / "site").exit_code == 0
    (tmp_path / "site").rename(tmp_path / "moved")
    page = browser.new_page()
    titles = []
    for column in range(4):
        page.goto((tmp_path / "moved" / "index.html").as_uri())
        page.locator(".columns a").nth(column).click()
        page.wait_for_url("**/days/*")
        titles.append(page.title())
    assert titles == [
        "OK: churn on 2027-01-01",
        "Drift: churn on 2027-01-02 (new)",
        "OK: churn on 2027-01-01",
        "Loss degraded: churn on 2027-01-02 (new)",
    ]
    error = run_page_command("--out", "a", "--model", "x").exception
    assert error.code == "artifact_not_found"
    assert "'x'" in str(error)
    (tmp_path / "index.html").write_text("Not a report.")
    assert run_page_command("--out", tmp_path).exception.code == "foreign_file"
