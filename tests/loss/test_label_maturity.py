"""Labels as businesses have them: positives only, revised, immature, overdue and expired."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from airflow.sdk.exceptions import AirflowSkipException
from sklearn.metrics import log_loss

from swift_airflow import SWIFTMonitor
from swift_airflow.operators import InsufficientData, ScoreLossOperator
from swift_airflow.workflows.evaluate_loss import score_loss
from swift_airflow.workflows.labels import LabelConfig
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_customers, raises_code, train_classifier, write_partition

X, Y = make_customers(500, 1)
POSITIVES = pd.DataFrame({"id": X.index[Y == 1], "y": 1})


@pytest.fixture
def score_labels(fitted, tmp_path):
    """Return a function that evaluates one day with the given label files."""
    data = write_partition(tmp_path, 1)

    def score_files(*frames, age=60, output_name="dt=2027-01-01", **settings):
        shutil.rmtree(tmp_path / "labels", ignore_errors=True)
        for index, frame in enumerate(frames):
            (tmp_path / "labels").mkdir(exist_ok=True)
            frame.to_csv(tmp_path / "labels" / f"{index}.csv", index=False)
        labels = LabelConfig("y", tmp_path / "labels", "id")
        output = OutputConfig(output_name and tmp_path / "loss" / output_name, tmp_path / "loss")
        return score_loss(
            Workspace(), fitted.reference_path, data, labels, None, output, settings, age
        )

    return score_files


def compute_log_loss(fitted, labels):
    return pytest.approx(
        log_loss(labels, fitted.model.predict_proba(X)[:, 1], labels=[0, 1]), rel=1e-5
    )


def test_file_of_positives_needs_and_suggests_a_maturity(fitted, score_labels):
    for frame in (POSITIVES, POSITIVES[:10]):
        assert "label_maturity_days" in score_labels(frame).reason
    for settings in ({"label_maturity_days": 60}, {"default_label": "0"}):
        result = score_labels(POSITIVES, **settings)
        assert (result.status, result.labelled_rows, result.label_age_days) == ("ok", 500, None)
        assert result.loss == compute_log_loss(fitted, Y)
    with raises_code("invalid_setting", mentions=["default_label"]):
        score_labels(POSITIVES, default_label=7)


@pytest.mark.parametrize("frame", [POSITIVES[:0], POSITIVES.assign(id=POSITIVES.id + 1000)])
def test_file_without_any_of_the_expected_positives_is_not_ok(score_labels, frame):
    result = score_labels(frame, label_maturity_days=30)
    assert (result.obstacle, result.overdue_since) == ("one kind", "2027-01-01")


def test_fit_understands_positives_only(fitted):
    X, y = make_customers(2000, 2)
    monitor = SWIFTMonitor(fitted.model, background_size=20)
    with raises_code("too_few_labels", mentions=["label_maturity_days"]):
        monitor.fit(X, y.where(y == 1))
    loss = monitor.set_params(label_maturity_days=30).fit(X, y.where(y == 1)).reference_.loss.loss
    assert loss == pytest.approx(monitor.fit(X, y).reference_.loss.loss)


def test_latest_revision_counts(fitted, score_labels):
    first = pd.DataFrame({"id": X.index, "y": Y.mask(X.index < 50, 1 - Y), "time": "2027-01-02"})
    revised = pd.DataFrame({"id": X.index, "y": Y, "time": "2027-01-09 08:00:00"})[:50]
    with raises_code("conflicting_labels", mentions=["label_time_column"]):
        score_labels(first, revised)
    assert score_labels(first, revised, label_maturity_days=30).loss == compute_log_loss(fitted, Y)
    result = score_labels(revised, first, label_time_column="time")
    assert result.loss == compute_log_loss(fitted, Y)
    assert any("50" in note for note in result.notes)
    settings = {"label_time_column": "time", "label_maturity_days": 30, "output_name": None}
    assert score_labels(revised, first, age=7, **settings).loss == compute_log_loss(fitted, first.y)
    assert score_labels(revised, first, age=8, **settings).loss == compute_log_loss(fitted, Y)
    for time in ("soon", None):
        with raises_code("invalid_label_time"):
            score_labels(
                first.assign(time=first.time.mask(X.index == 3, time)), label_time_column="time"
            )


def test_immature_labels_filled_with_zero_are_not_ok(fitted):
    X, y = make_customers(2000, 3)
    filled = y.mask(X.index % 3 > 0, 0)
    result = fitted.monitor.test_loss(X, filled)
    assert (result.status, result.diagnosis) == ("degraded", "labels")
    assert "label_maturity_days" in result.summary()
    monitor = SWIFTMonitor.load(fitted.reference_path).set_params(label_maturity_days=30)
    result = monitor.test_loss(X, filled, label_age_days=2)
    assert (result.obstacle, result.awaits_labels, result.label_age_days) == ("immature", True, 2)


@pytest.mark.slow
def test_period_is_compared_with_earlier_ones_at_the_same_maturity(fitted):
    monitor = SWIFTMonitor.load(fitted.reference_path).set_params(label_maturity_days=30)
    history = []

    def evaluate_day(day, age, **changes):
        X, y = make_customers(1000, day)
        labels = y.where((y == 1) & (X.index % 30 < max(age, 12)))
        arguments = {"day": f"2026-01-{day:02}", "history": history, "label_age_days": age}
        history.append(monitor.test_loss(X.assign(**changes), labels, **arguments))
        return history[-1]

    early = []
    for day in range(1, 11):
        early.append(evaluate_day(day, 2))
        if day > 2:
            assert evaluate_day(day - 2, 30).status == "ok"
    assert [result.status for result in early] == ["insufficient_data"] * 5 + ["ok"] * 5
    assert early[-1].usual_loss == pytest.approx(early[-1].loss, rel=0.15)
    assert early[-1].usual_loss > 1.3 * early[-1].reference_loss
    assert evaluate_day(11, 2, income=90.0).degraded_features == ["income"]


@pytest.mark.slow
def test_rare_event_model_gets_verdict_on_first_immature_day():
    def make_rows(row_count, seed):
        X, _ = make_customers(row_count, seed)
        noise = np.random.default_rng(seed).logistic(size=row_count)
        return X, ((X.income - 50) / 5 + (X.age - 50) / 25 + noise > 5.5).astype(int)

    model = train_classifier(*make_rows(20_000, 1), n_estimators=20)
    monitor = SWIFTMonitor(model, background_size=30, label_maturity_days=60)
    monitor.fit(*make_rows(40_000, 2), np.arange(40_000) // 2000)
    X, y = make_rows(4000, 3)
    labels = y.where((y == 1) & (X.index % 3 == 0))
    result = monitor.test_loss(X, labels, label_age_days=3)
    assert (result.status, result.has_pending_labels) == ("ok", True)
    broken = X.assign(income=X.income[::-1].to_numpy())
    assert monitor.test_loss(broken, labels, label_age_days=3).degraded_features == ["income"]


def test_rerun_after_labels_expired_keeps_the_verdict(score_labels, tmp_path):
    inverted = pd.DataFrame({"id": X.index, "y": 1 - Y})
    assert score_labels(inverted).status == "degraded"
    assert score_labels().status == score_labels(inverted[:10]).status == "degraded"
    path = tmp_path / "loss" / "dt=2027-01-01" / "result.json"
    assert json.loads(path.read_text())["status"] == "degraded"
    path.unlink()
    with raises_code("labels_expired"):
        score_labels()
    assert score_labels(inverted.assign(y=Y)).status == "ok"


@pytest.mark.parametrize("has_history", [True, False])
def test_wrong_labels_path_fails_a_task_that_looks_only_before_labels_are_due(
    fitted, tmp_path, monkeypatch, has_history
):
    monkeypatch.setattr("swift_airflow.workflows.evaluate_loss.compute_label_age", lambda _: 3)
    outcomes = []
    for day in range(1, 6):
        data = write_partition(tmp_path, day, row_count=40)
        operator = ScoreLossOperator(
            task_id="loss",
            reference_path=fitted.reference_path,
            data_path=data,
            label_column="y",
            id_column="id",
            labels_path=tmp_path / "misspelled" / data.name,
            output_path=tmp_path / "loss" / data.name,
            history_path=tmp_path / "loss" if has_history else None,
            labels_due_days=6,
        )
        with pytest.raises((AirflowSkipException, InsufficientData)) as caught:
            operator.execute({})
        outcomes.append(caught.type)
    assert outcomes == [AirflowSkipException] * 3 + [InsufficientData] * 2


def test_day_without_data_is_bad_input(fitted, tmp_path):
    labels = LabelConfig("y", tmp_path / "labels", "id")
    output = OutputConfig(period=(datetime.now(UTC) - timedelta(1)).date().isoformat())
    X[:0].assign(id=0).to_parquet(tmp_path / "empty.parquet")
    for name, code in (("absent", "data_not_found"), ("empty.parquet", "no_rows")):
        with raises_code(code):
            score_loss(
                Workspace(), fitted.reference_path, tmp_path / name, labels, None, output, {}
            )
