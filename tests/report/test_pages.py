import json
import re
from xml.etree import ElementTree

import lightgbm as lgb
import pandas as pd
import pytest

from swift_airflow import SWIFTMonitor
from swift_airflow.report import figures
from swift_airflow.report import result as result_module
from tests.support import make_customers, make_normal_frame, score_files, train_classifier

DAY, LABELS = make_customers(500, 1)
UNSAFE_NAME = '<script>alert(1)</script>"&{{7*7}}\n\x1b[2J'


def test_page_sections_are_ordered_and_self_contained(fitted, tmp_path):
    DAY.assign(income=None).to_csv(tmp_path / "2027-01-02.csv")
    result = score_files(
        fitted.reference_path, tmp_path / "2027-01-02.csv", tmp_path / "out", sensitivity=2
    )
    page = (tmp_path / "out" / "report.html").read_text().partition("<body>")[2]
    parts = ["churn", "2027-01-02", "500 rows", "income broke", "null 0% → 100%", "Where"]
    parts += ["How badly", "What to do", "Against the limits"]
    parts += ["Recent days", "SHAP level", "Predictions<", "Data checks", "--sensitivity 2.0"]
    offsets = [page.index(part) for part in parts]
    assert offsets == sorted(offsets)
    assert result.reference_id in page
    assert not re.search(r"<script|src=|href=|url\(", page)


def test_untrusted_names_are_escaped():
    X = DAY.rename(columns={"income": "a&b\"{{7*7}}'"})
    X["city"] = X.city.cat.rename_categories({"007": UNSAFE_NAME})
    monitor = SWIFTMonitor(train_classifier(X, LABELS), name=UNSAFE_NAME, background_size=20).fit(
        X, LABELS
    )
    broken = X.assign(city=UNSAFE_NAME)
    drift, loss = monitor.test(broken), monitor.test_loss(broken, 1 - LABELS)
    for result in (drift, loss):
        for page in (result.to_html(), result._repr_html_()):
            assert "<script" not in page
            assert "&lt;script&gt;" in page
        assert "\x1b" not in repr(result)
        assert "\n" not in result.alert()["headline"]
    charts = [
        monitor.plot_buckets("city"),
        monitor.plot_buckets("city", broken, X),
        figures.plot_scores(drift, monitor.test(X)),
        figures.plot_timeline([drift, monitor.test(X), monitor.test(X[:3])]),
        figures.plot_loss(loss),
        figures.plot_loss_parts(loss),
        figures.plot_loss_monitoring(loss),
    ]
    texts = ["".join(ElementTree.fromstring(figure.svg).itertext()) for figure in charts]
    assert "<script>alert(1)</script>" in texts[0]
    assert "a&b\"{{7*7}}'" in texts[2]


@pytest.mark.slow
def test_page_and_alert_stay_small_with_1000_drifted_features():
    X = make_normal_frame(1000, 1000)
    model = lgb.LGBMRegressor(
        n_estimators=150, verbose=-1, max_bin=7, colsample_bytree=0.05, min_child_samples=3
    )
    result = SWIFTMonitor(model.fit(X, X.sum(axis=1)), sensitivity=100).fit(X).test(X + 3)
    assert len(result.drifted_features) > 300
    assert len(result.to_html().encode()) < 1_000_000
    assert len(json.dumps(result.alert())) < 4000


def test_rendering_error_does_not_prevent_writing_the_result(fitted, tmp_path, monkeypatch):
    DAY.assign(income=0).to_csv(tmp_path / "a.csv")
    score_files(fitted.reference_path, tmp_path / "a.csv", tmp_path / "out")
    monkeypatch.setattr(result_module, "render_page", lambda *_, **__: 1 / 0)
    result = score_files(fitted.reference_path, tmp_path / "a.csv", tmp_path / "out")
    assert (result.status, result.report_path) == ("drift", None)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "_runs",
        "result.json",
        "scores.parquet",
    ]


@pytest.mark.parametrize("row_count", [0, 500])
def test_result_renders_as_text_frame_and_html(fitted, row_count):
    for result in (
        fitted.monitor.test(DAY[:row_count]),
        fitted.monitor.test_loss(DAY[:row_count], LABELS[:row_count]),
    ):
        assert isinstance(result.to_frame(), pd.DataFrame)
        assert ("income" in str(result)) == (row_count > 0)
        assert result.reason[:40] in result.to_html()
