"""The rows with the highest loss are read on demand, and no loss output holds an id."""

from pathlib import Path

import numpy as np
import pytest

from swift_airflow import SWIFTMonitor
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from swift_airflow.workflows.worst_rows import read_worst_rows
from tests.support import make_customers, raises_code

X, Y = make_customers(500, 1)
IDS = np.array([f"customer{row}" for row in X.index])


def score_files(reference_path, root, labels):
    output = OutputConfig(root / "loss" / "dt=2027-01-01", root / "loss")
    return score_loss(Workspace(), reference_path, root / "data", labels, None, output, {})


def test_worst_rows_match_model_library_and_are_not_stored(fitted, tmp_path):
    rows = X.assign(id=IDS, income=X.income.to_numpy()[::-1], loss="own column")
    (tmp_path / "data").mkdir()
    rows[:200].to_parquet(tmp_path / "data" / "first.parquet")
    rows[200:].to_csv(tmp_path / "data" / "second.csv", index=False)
    rows[["id"]].assign(y=Y).to_csv(tmp_path / "labels.csv")
    labels = LabelConfig("y", tmp_path / "labels.csv", "id")
    result = score_files(fitted.reference_path, tmp_path, labels)
    assert result.status == "degraded"
    for path in filter(Path.is_file, (tmp_path / "loss").rglob("*")):
        assert b"customer" not in path.read_bytes()

    reference = fitted.monitor.reference_
    table = read_worst_rows(Workspace(), reference, result, limit=8)
    likelihoods = fitted.model.predict_proba(rows[X.columns])[X.index, Y]
    worst = likelihoods.argsort(kind="stable")[:8]
    assert table["id"].to_pylist() == IDS[worst].tolist()
    assert table["row"].to_pylist() == (np.where(worst < 200, worst, worst - 200) + 1).tolist()
    assert (
        table["file"].to_pylist() == np.where(worst < 200, "first.parquet", "second.csv").tolist()
    )
    assert table["loss"].to_pylist() == pytest.approx(-np.log(likelihoods[worst]), rel=1e-4)
    assert list(map(float, table["income"].to_pylist())) == rows.income[worst].tolist()
    assert read_worst_rows(Workspace(), reference, result, ["loss"]).column_names.count("loss") == 2


def test_worst_rows_of_segment_failure_are_in_that_segment(fitted, tmp_path):
    reference_rows, labels = make_customers(16_000, 2)
    monitor = SWIFTMonitor(fitted.model, segment_by="region", background_size=50)
    reference_rows["region"] = reference_rows.index % 40 == 0
    monitor.fit(reference_rows, labels, reference_rows.index // 2000)
    rows, labels = make_customers(4000, 3)
    rows = rows.assign(region=rows.index % 40 == 0, y=labels)
    rows["income"] = rows.income.mask(rows.region, (100 - rows.income).round(2))
    (tmp_path / "data").mkdir()
    rows.to_parquet(tmp_path / "data" / "a.parquet")
    result = score_files(monitor.save(tmp_path / "reference"), tmp_path, LabelConfig("y"))
    assert (result.status, result.degraded_features) == ("degraded", [])
    table = read_worst_rows(Workspace(), monitor.reference_, result, ["region"])
    assert table["region"].to_pylist() == [True] * 20


def test_find_worst_rows_keeps_index_and_skips_unlabelled_rows(fitted):
    order = fitted.model.predict_proba(X)[X.index, Y].argsort(kind="stable")
    frame = fitted.monitor.find_worst_rows(X.set_axis(IDS), Y.mask(Y.index == order[0]), 3)
    assert frame.index.tolist() == IDS[order[1:4]].tolist()
    assert frame.label.tolist() == Y[order[1:4]].tolist()
    with raises_code("invalid_argument", mentions=["limit"]):
        fitted.monitor.find_worst_rows(X, Y, 0)
    with raises_code("too_few_labels"):
        fitted.monitor.find_worst_rows(X, Y * np.nan)
