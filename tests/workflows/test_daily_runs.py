"""Workflows over several days: history, pooling, backtests and delayed labels."""

import json

import duckdb
import pandas as pd
import pytest

from swift_airflow import InputError
from swift_airflow.workflows.backtest import run_backtest
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace
from tests.support import (
    make_customers,
    raises_code,
    score_files,
    summarize_result,
    write_partition,
)


def score_files_loss(reference_path, data_path, labels, output_path=None, history_path=None):
    output = OutputConfig(output_path, history_path)
    return score_loss(Workspace(), reference_path, data_path, labels, None, output, {})


@pytest.mark.parametrize("history_name", ["out", "history"])
def test_history_distinguishes_new_from_ongoing_drift(fitted, tmp_path, history_name):
    history_path = tmp_path / history_name

    def score_day(day, **changes):
        data_path = write_partition(tmp_path, day, **changes)
        output_path = tmp_path / "out" / data_path.name
        return score_files(fitted.reference_path, data_path, output_path, history_path)

    results = [
        score_day(1),
        score_day(2, income=0),
        score_day(4, income=0),
        score_day(5, age=18),
        score_day(2, income=0),
    ]
    assert [result.alert()["headline"] for result in results] == [
        "OK: churn on 2027-01-01",
        "Drift: churn on 2027-01-02 (new)",
        "Drift: churn on 2027-01-04 (ongoing since 2027-01-02)",
        "Drift: churn on 2027-01-05 (new)",
        "Drift: churn on 2027-01-02 (new)",
    ]
    assert "2027-01-03: No result" in results[3].to_html()
    query = f"SELECT feature FROM '{history_path}/*/scores.parquet' WHERE drifted ORDER BY data_day"
    assert duckdb.sql(query).fetchall() == [("income",), ("income",), ("age",)]


def test_corrupt_history_entry_does_not_prevent_verdict(fitted, tmp_path):
    history_path = tmp_path / "out"
    (history_path / "dt=2027-01-01").mkdir(parents=True)
    (history_path / "dt=2027-01-01" / "result.json").write_text("{")
    data_path = write_partition(tmp_path, 2, income=0)
    output_path = history_path / data_path.name
    result = score_files(fitted.reference_path, data_path, output_path, history_path)
    assert result.status == "drift"


def test_pooled_batches_equal_concatenated_rows(fitted, tmp_path):
    data_paths = [write_partition(tmp_path, day) for day in (1, 2, 3)]
    batch_paths = [
        transform_partition(Workspace(), fitted.reference_path, path, tmp_path / path.name)
        for path in data_paths
    ]
    pooled = score_batches(Workspace(), fitted.reference_path, batch_paths, OutputConfig(), {})
    expected = score_files(fitted.reference_path, tmp_path / "data")
    assert summarize_result(pooled) == summarize_result(expected)
    assert pooled.day == "2027-01-03"


def test_backtest_reports_status_and_reason_of_each_period(fitted, tmp_path):
    data_paths = [
        write_partition(tmp_path, 1),
        write_partition(tmp_path, 2, debt=None),
        write_partition(tmp_path, 3, row_count=0),
    ]
    output = OutputConfig(tmp_path / "out")
    by_path = run_backtest(Workspace(), fitted.reference_path, tmp_path / "data", None, output, {})
    assert [summary.status for summary in by_path.days] == ["ok", "drift", "insufficient_data"]
    assert by_path.days[1].reason == "debt: null 10% -> 100%"
    assert "2 of 3 periods" in (tmp_path / "out" / "report.html").read_text()

    rows = pd.concat(
        pd.read_parquet(path / "a.parquet").assign(date=path.name.removeprefix("dt="))
        for path in data_paths
    )
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "all.csv")
    by_column = run_backtest(
        Workspace(), fitted.reference_path, tmp_path / "all.csv", "date", OutputConfig(), {}
    )
    assert by_column.days == by_path.days[:2]


def test_labels_are_joined_by_id_and_rerun_replaces_result(fitted, tmp_path):
    data_path = write_partition(tmp_path, 1)
    labels = pd.read_parquet(data_path / "a.parquet")[["id", "y"]].sample(frac=1, random_state=0)
    labels_path = tmp_path / "labels.csv"
    output_path = tmp_path / "out"

    def score_with_labels(frame):
        frame.to_csv(labels_path)
        config = LabelConfig("y", labels_path, "id")
        return score_files_loss(fitted.reference_path, data_path, config, output_path)

    assert score_with_labels(labels[:10]).status == "insufficient_data"
    joined = score_with_labels(pd.concat([labels, labels[:5]]).astype({"id": float, "y": bool}))
    expected = score_files_loss(fitted.reference_path, data_path, LabelConfig("y"))
    assert joined.features == expected.features
    assert json.loads((output_path / "result.json").read_text())["status"] == "ok"
    conflicting = labels[labels.id == 77].assign(y=lambda frame: 1 - frame.y)
    with raises_code("conflicting_labels", InputError, mentions=["row", "label_time_column"]):
        score_with_labels(pd.concat([labels, conflicting]))


@pytest.mark.slow
def test_loss_change_point_is_found_in_history(fitted, tmp_path):
    history_path = tmp_path / "out"
    for day in range(1, 15):
        changes = {"income": make_customers(500, 99)[0].income} if day >= 10 else {}
        data_path = write_partition(tmp_path, day, **changes)
        output_path = history_path / data_path.name
        result = score_files_loss(
            fitted.reference_path, data_path, LabelConfig("y"), output_path, history_path
        )
    assert "It began at 2027-01-10" in result.alert()["message"]
    assert "rose at 2027-01-10" in result.to_html()
