"""Delayed labels in separate files: the workflow, the operator, the backtest and format 1."""

import os
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pandas as pd
import pytest
from airflow.sdk.exceptions import AirflowSkipException

from swift_airflow import LossResult, SWIFTMonitor
from swift_airflow.artifacts.documents import decode_document
from swift_airflow.artifacts.migrations.format_1_results import migrate_format_1_result
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.operators import InsufficientData, ScoreLossOperator
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import (
    make_customers,
    raises_code,
    run_cli,
    score_files,
    train_classifier,
    write_partition,
)
from tests.workflows.actions import take_action

FORMAT_1 = Path(__file__).parents[1] / "artifacts" / "format_1"
WRONG_INCOME = make_customers(500, 99)[0].income


def score_loss_files(reference, data, labels=None, **output_options):
    labels = labels or LabelConfig("y")
    return score_loss(
        Workspace(), reference, data, labels, None, OutputConfig(**output_options), {}
    )


def build_history_paths(root, data):
    return {"output_path": root / "loss" / data.name, "history_path": root / "loss"}


@pytest.fixture(scope="module")
def refitted():
    model = train_classifier(*make_customers(2000, 7), n_estimators=5)
    return SWIFTMonitor(model, name="churn", background_size=20).fit(*make_customers(1000, 8))


@pytest.mark.parametrize(
    "first_task", [score_files, lambda *paths: score_loss_files(*paths[:2], output_path=paths[2])]
)
def test_late_labels_use_reference_that_first_scored_the_day(
    fitted, refitted, tmp_path, first_task
):
    root = tmp_path / "reference"
    old = fitted.monitor.save(root)
    data = write_partition(tmp_path, 1)
    first_task(root, data, tmp_path / "first")
    new = refitted.save(root)
    score_files(root, data, tmp_path / "again")
    result = score_loss_files(root, data)
    assert old.endswith(result.reference_id)
    assert result.reference_id in result.notes[0]
    assert new.endswith(score_loss_files(new, data).reference_id)
    assert new.endswith(score_loss_files(root, write_partition(tmp_path, 2)).reference_id)


def test_fit_times_determine_active_reference_of_unscored_day(fitted, refitted, tmp_path):
    root = tmp_path / "reference"
    old, new = fitted.monitor.save(root), refitted.save(root)
    for path, day in ((old, 2), (new, 4)):
        os.utime(f"{path}/manifest.json", (0, datetime(2027, 1, day, 12, tzinfo=UTC).timestamp()))
    reference_ids = [
        score_loss_files(root, write_partition(tmp_path, day)).reference_id for day in (1, 3, 5)
    ]
    assert reference_ids == [Path(path).name for path in (new, old, new)]


def test_missing_labels_skip_task_until_due(fitted, tmp_path):
    data = write_partition(tmp_path, 1)
    result = score_loss_files(
        fitted.reference_path, data, LabelConfig("y", tmp_path / "labels", "id")
    )
    assert (result.status, result.obstacle) == ("insufficient_data", "no labels")
    assert result.reason_code == "no_labels"

    def run_operator(**arguments):
        ScoreLossOperator(
            task_id="loss",
            reference_path=fitted.reference_path,
            data_path=data,
            labels_path=tmp_path / "labels.csv",
            label_column="y",
            id_column="id",
            output_path=tmp_path / "out",
            day=datetime.now(UTC).date().isoformat(),
            **arguments,
        ).execute({})

    with pytest.raises(AirflowSkipException, match="labels.csv"):
        run_operator()
    with pytest.raises(InsufficientData):
        run_operator(labels_due_days=0)
    pd.read_parquet(data)[["id", "y"]][:10].to_csv(tmp_path / "labels.csv")
    with pytest.raises(InsufficientData):
        run_operator()
    with pytest.raises(InsufficientData):
        run_operator(fail_on_degradation=False)
    with pytest.raises(AirflowSkipException, match="10 of 500"):
        run_operator(fail_on_insufficient_data=False)


def test_non_unique_ids_are_rejected(fitted, tmp_path):
    data = write_partition(tmp_path, 1)
    pd.read_parquet(data).assign(id=7).to_parquet(data / "a.parquet")
    pd.DataFrame({"id": [7], "y": [0]}).to_csv(tmp_path / "labels.csv")
    with raises_code("non_unique_ids"):
        score_loss_files(
            fitted.reference_path, data, LabelConfig("y", tmp_path / "labels.csv", "id")
        )


def test_acceptance_persists_and_run_order_is_irrelevant(fitted, tmp_path):
    days = [write_partition(tmp_path, day, income=WRONG_INCOME) for day in (1, 2, 3)]

    def score_day(day, **options):
        return score_loss_files(
            fitted.reference_path, days[day], **build_history_paths(tmp_path, days[day]), **options
        )

    assert score_day(1).status == score_day(0).status == "degraded"
    assert score_day(0, accepted=AcceptedChanges(features=("income",))).status == "ok"
    before_rerun = score_day(2)
    assert before_rerun.status == score_day(1).status == "ok"
    assert score_day(2).features == before_rerun.features


@pytest.mark.parametrize(
    ("kind", "expected"), [("accept", "ok"), ("dismiss", "degraded"), ("silence", "degraded")]
)
def test_open_fault_and_actions_outlive_refit_on_broken_days(fitted, tmp_path, kind, expected):
    root = tmp_path / "reference"
    fitted.monitor.save(root)
    days = [write_partition(tmp_path, day, income=WRONG_INCOME) for day in range(1, 9)]

    def score_day(reference, data):
        return score_loss_files(reference, data, **build_history_paths(tmp_path, data))

    assert {score_day(root, data).status for data in days[:6]} == {"degraded"}
    rows = pd.concat(pd.read_parquet(data).assign(day=data.name[3:]) for data in days[:6])
    model = train_classifier(
        rows.drop(columns=["y", "id", "day"])[:1000], rows.y[:1000], n_estimators=8
    )
    refit = (
        SWIFTMonitor(model, name="churn", background_size=20).fit(rows, rows.y, rows.day).save(root)
    )
    result = score_day(refit, days[6])
    assert (result.degraded_features, result.alert()["since"]) == (["income"], "2027-01-01")
    until = {"until": "3d"} if kind == "silence" else {"period": "2027-01-04"}
    take_action(tmp_path / "loss", kind, **until)
    result = score_day(refit, days[7])
    assert (result.status, result.silence is not None) == (expected, kind == "silence")


def test_format_2_history_continues_with_its_reference(tmp_path):
    directory = FORMAT_1.with_name("format_2")
    data = write_partition(tmp_path, 2, row_count=300)
    result = score_loss_files(directory / "reference", data, history_path=directory / "loss")
    assert (result.status, result.history_scan.labels) == ("ok", ["2027-01-01", "2027-01-02"])
    assert all(values[0] != 0 for values in result.history_scan.series.values())


@pytest.mark.integration
def test_backtest_with_labels_matches_live_results(fitted, tmp_path):
    days = [
        write_partition(tmp_path, day, **{"income": WRONG_INCOME} if day == 3 else {})
        for day in (1, 2, 3)
    ]
    live = [
        score_loss_files(fitted.reference_path, data, **build_history_paths(tmp_path, data))
        for data in days
    ]
    rows = pd.concat(pd.read_parquet(data).assign(day=data.name[3:]) for data in days)
    result = fitted.monitor.backtest(rows, rows.day, rows.y.mask(rows.day == "2027-01-02"))
    assert [day.status for day in result.days] == ["ok", "ok", "degraded"]
    assert [day.status for day in result.loss_days] == ["ok", "insufficient_data", "degraded"]
    assert result.loss_days[2].value == pytest.approx(live[2].loss)
    assert (result.alerts, result.days[2].drifted_features[0]) == (1, "income")

    for index, data in enumerate(days):
        frame = pd.read_parquet(data).assign(id=lambda rows, index=index: rows.id + 1000 * index)
        frame.drop(columns="y").to_parquet(data / "a.parquet")
        frame[["id", "y"]].to_csv(tmp_path / f"labels-{index}.csv")
    flags = ["--label-column", "y", "--labels", tmp_path / "labels-*.csv", "--id-column", "id"]
    cli_result = run_cli(
        "backtest",
        "--reference",
        fitted.reference_path,
        "--data",
        tmp_path / "data",
        *flags,
        "--json",
    )
    assert [day["reason"] for day in cli_result.json["loss_days"]] == ["", "", live[2].reason]


def test_format_1_reference_and_history_are_usable(tmp_path):
    reference = FORMAT_1 / "reference"
    clean = score_loss_files(
        reference, write_partition(tmp_path, 2, row_count=200), history_path=FORMAT_1 / "loss"
    )
    assert (clean.status, [day.status for day in clean.history]) == ("ok", ["degraded"])
    assert clean.reference_metrics == {"auc": pytest.approx(0.84187817)}
    broken = score_loss_files(reference, write_partition(tmp_path, 3, income=WRONG_INCOME))
    assert (broken.status, broken.degraded_features) == ("degraded", ["income"])
    total = broken.label_mix + sum(feature.added_loss for feature in broken.features)
    assert total == pytest.approx(broken.loss - broken.reference_loss, abs=1e-5)


def test_format_1_result_is_migrated():
    content = (FORMAT_1 / "loss" / "dt=2027-01-01" / "result.json").read_bytes()
    stored = msgspec.json.decode(content)
    result = msgspec.convert(decode_document(content, "result.json").fields, LossResult)
    assert result.build_findings()[0]["score"] == stored["features"][0]["added_loss"]
    assert "income" in result.to_html()
    fields = decode_document(content, "result.json").fields | {"status": "ok"}
    passed = msgspec.convert(migrate_format_1_result("loss-result", fields), LossResult)
    assert passed.to_summary().drifted_features == []
