"""The result data classes and their codes."""

import ast
from pathlib import Path

import msgspec
import pytest

from swift_airflow import results
from swift_airflow.report import figures
from swift_airflow.results.drift import DriftResultData
from swift_airflow.results.loss import LossResultData
from tests.report.conftest import make_orders
from tests.support import raises_code

DAY, LABELS = make_orders(1000, 1)
BROKEN_SEGMENT = DAY.assign(age=DAY.age.mask(DAY.region == "north"))


def remove_codes(value):
    if isinstance(value, dict):
        return {key: remove_codes(item) for key, item in value.items() if "_code" not in key}
    return [remove_codes(item) for item in value] if isinstance(value, list) else value


def test_results_package_does_not_import_report():
    for path in Path(results.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("swift_airflow.report"), path


def test_data_class_decodes_with_or_without_codes(shop):
    drift = shop.evaluate(BROKEN_SEGMENT)
    loss = shop.monitor.test_loss(DAY.assign(price=0.0), LABELS)
    for result, data_type in [(drift, DriftResultData), (loss, LossResultData)]:
        decoded = msgspec.convert(result.to_dict(), data_type)
        assert decoded.to_dict() == result.to_dict()
        assert decoded.to_table() == result.to_table()
        without_codes = msgspec.convert(remove_codes(result.to_dict()), data_type)
        assert without_codes.reason_code is None
        assert decoded.to_summary() == without_codes.to_summary() == result.to_summary()


def test_row_count_keeps_its_stored_keys(shop):
    row_count = shop.evaluate(DAY[:200]).to_dict()["row_count"]
    assert 200 < row_count["minimum"] <= row_count["low"] < row_count["usual"] < row_count["high"]
    assert row_count["flagged"] is row_count["failed"] is True
    assert row_count["ratio"] > 1


@pytest.mark.parametrize(
    ("X", "code"),
    [
        (DAY, "within_limits"),
        (DAY[:3], "too_few_rows"),
        (DAY.assign(age=0.0), "broken_features"),
        (BROKEN_SEGMENT, "broken_segments"),
    ],
)
def test_drift_reason_code_is_in_result_and_alert(shop, X, code):
    result = shop.evaluate(X)
    assert result.reason_code == result.alert()["reason_code"] == code


def test_segment_cause_code_is_in_result_and_alert(shop):
    result = shop.evaluate(BROKEN_SEGMENT)
    assert result.drifted_segments[0].cause_codes == {"age": "nulls"}
    assert result.alert()["features"][0]["cause_code"] == "nulls"


def test_loss_codes(shop):
    assert shop.monitor.test_loss(DAY, LABELS).reason_code == "within_limits"
    assert shop.monitor.test_loss(DAY[:3], LABELS[:3]).reason_code == "too_few_labels"
    alert = shop.monitor.test_loss(DAY.assign(price=0.0), LABELS).alert()
    assert alert["reason_code"] == "degraded_features"
    assert alert["features"][0]["cause_code"] == "broken_values"


def test_history_of_other_objects_is_rejected(shop):
    with raises_code("invalid_argument", mentions=["history", "str"]):
        shop.evaluate(DAY, history=["2027-01-03"])


def test_loss_chart_without_data_is_rejected(shop):
    unevaluated = shop.monitor.test_loss(DAY[:3], LABELS[:3])
    for plot in (figures.plot_loss, figures.plot_loss_parts, figures.plot_loss_monitoring):
        with raises_code("no_chart_data"):
            plot(unevaluated)
    with raises_code("no_chart_data", mentions=["height"]):
        figures.plot_loss_monitoring(shop.monitor.test_loss(DAY, LABELS), "height")
