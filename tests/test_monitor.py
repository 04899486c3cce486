"""SWIFTMonitor: input types, scikit-learn conventions, persistence and errors."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import wasserstein_distance
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from swift_airflow import InputError, SWIFTMonitor
from tests.support import (
    CITIES,
    make_customers,
    make_normal_frame,
    raises_code,
    summarize_result,
    train_classifier,
)

ROWS, LABELS = make_customers(500, 1)


def test_result_is_independent_of_frame_type(fitted):
    table = pa.Table.from_pandas(ROWS)
    frames = [
        table,
        table.to_batches()[0],
        pl.from_arrow(table),
        ROWS.to_numpy(),
        ROWS.convert_dtypes(),
        ROWS.rename(columns=str.upper),
        ROWS.set_axis(ROWS.index[::-1] / 2),
        ROWS.astype(str),
    ]
    expected = summarize_result(fitted.monitor.test(ROWS))
    for frame in frames:
        assert summarize_result(fitted.monitor.test(frame)) == expected


def test_fit_accepts_polars_frame_with_categories(fitted):
    table = pa.Table.from_pandas(ROWS)
    monitor = SWIFTMonitor(fitted.model, categories={"city": CITIES})
    monitor.fit(pl.from_arrow(table), pl.Series(LABELS))
    result = monitor.test_loss(table, list(LABELS))
    assert result.loss == pytest.approx(monitor.reference_.loss.loss)


def test_integer_column_names_are_matched_by_name():
    X = make_normal_frame(500, 3).set_axis([2, 0, 1], axis=1)
    monitor = SWIFTMonitor(train_classifier(X, X[2] > X[1])).fit(X)
    assert monitor.test(X[[0, 1, 2]]).swift_max == monitor.test(X.to_numpy()).swift_max == 0


def test_periods_accept_period_interval_and_integer_types(fitted):
    times = pd.Series(pd.date_range("2026-01-05", periods=500, freq="2h"))
    for periods in (times.dt.to_period("W"), pd.cut(ROWS.index, 6), times.dt.isocalendar().week):
        monitor = SWIFTMonitor(fitted.model).fit(ROWS, periods=periods)
        assert monitor.test(ROWS).reference_periods == 6


def test_ambiguous_date_order_does_not_prevent_loss_verdict(fitted):
    periods = [f"{index % 3 + 1:02}/{index % 4 + 1:02}/2026" for index in range(500)]
    assert fitted.monitor.test_loss(ROWS, LABELS, periods).status == "ok"


def test_transform_keeps_index_and_feature_names(fitted):
    frame = ROWS.set_axis([f"row {index}" for index in ROWS.index])
    transformed = fitted.monitor.transform(frame.assign(id=1))
    assert transformed.index.equals(frame.index)
    assert list(transformed) == list(ROWS)
    assert fitted.monitor.transform(ROWS[:0]).shape == (0, 6)


def test_multiclass_score_is_mean_over_classes(tmp_path):
    X = make_normal_frame(1500, 3)
    shifted = X + 0.5
    monitor = SWIFTMonitor(train_classifier(X, pd.qcut(X.x0 + X.x1, 3, labels=False))).fit(X)
    reference_shap = monitor.transform(X)["x0"]
    shifted_shap = monitor.transform(shifted)["x0"]
    distances = [wasserstein_distance(reference_shap[c], shifted_shap[c]) for c in range(3)]
    loaded = SWIFTMonitor.load(monitor.save(tmp_path))
    assert loaded.score(shifted)["x0"] == pytest.approx(np.mean(distances))
    assert list(monitor.get_feature_names_out()[:4]) == ["x0[0]", "x0[1]", "x0[2]", "x1[0]"]
    assert len(monitor.get_feature_names_out()) == monitor.transform(X).shape[1]
    assert "prediction of class " in monitor.test(shifted).to_html()


def test_monitor_follows_scikit_learn_conventions(fitted):
    with pytest.raises(NotFittedError):
        SWIFTMonitor(fitted.model).test(ROWS)
    monitor = clone(fitted.monitor).set_params(order=2)
    assert monitor.get_params()["order"] == 2
    assert monitor.fit_transform(ROWS).equals(monitor.transform(ROWS))
    unpickled = pickle.loads(pickle.dumps(monitor))
    assert summarize_result(unpickled.test(ROWS)) == summarize_result(monitor.test(ROWS))


def test_loaded_monitor_gives_identical_results(fitted):
    original = fitted.monitor
    loaded = SWIFTMonitor.load(fitted.reference_path)
    assert loaded.test(ROWS).to_dict() == original.test(ROWS).to_dict()
    assert loaded.test_loss(ROWS, LABELS).to_dict() == original.test_loss(ROWS, LABELS).to_dict()


def test_reference_is_independent_of_thread_count(fitted, tmp_path, monkeypatch):
    X, y = make_customers(30_000)
    paths = set()
    for thread_count in ("1", "3"):
        monkeypatch.setenv("SWIFT_AIRFLOW_THREADS", thread_count)
        paths.add(SWIFTMonitor(fitted.model, background_size=50).fit(X, y).save(tmp_path))
    assert len(paths) == 1


def test_bootstrap_threshold_falls_with_square_root_of_row_count(fitted):
    small_sample_threshold = fitted.monitor.bootstrap_thresholds(100)["income"]
    large_sample_threshold = fitted.monitor.bootstrap_thresholds(10_000)["income"]
    assert small_sample_threshold / large_sample_threshold == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize(
    ("X", "code", "mentions"),
    [
        (ROWS.rename(columns={"income": "incomes"}), "column_not_found", ["'income'", "'incomes'"]),
        (ROWS.assign(income="unknown"), "invalid_cell", ["'income'", "'unknown'"]),
        (ROWS.assign(age=pd.Timestamp(0)), "unsupported_column_type", ["'age'", "timestamp"]),
        (pd.concat([ROWS, ROWS.age], axis=1), "ambiguous_column", ["age"]),
        (ROWS.to_numpy()[:, :3], "column_count_mismatch", [3, 6]),
        ("data.csv", "unsupported_data_type", ["pandas"]),
        (None, "unsupported_data_type", ["pandas"]),
    ],
)
def test_invalid_data_raises(fitted, X, code, mentions):
    with raises_code(code, InputError, mentions):
        fitted.monitor.test(X)


@pytest.mark.parametrize(
    ("y", "code", "mentions"),
    [(LABELS[:9], "length_mismatch", [9, 500]), (LABELS + 1, "invalid_label", ["'2'"])],
)
def test_invalid_labels_raise(fitted, y, code, mentions):
    with raises_code(code, InputError, mentions):
        fitted.monitor.test_loss(ROWS, y)


@pytest.mark.parametrize(
    ("X", "periods", "code"),
    [(ROWS, [None] * 500, "missing_period"), (ROWS[:0], None, "too_few_rows")],
)
def test_invalid_reference_data_raises(fitted, X, periods, code):
    with raises_code(code, InputError):
        clone(fitted.monitor).fit(X, periods=periods)


def test_id_column_identifies_the_worst_rows(fitted):
    X, y = make_customers(300)
    monitor = SWIFTMonitor.load(fitted.reference_path).set_params(id_column="account")
    rows = monitor.find_worst_rows(X.assign(account=X.index + 500), y)
    assert rows.account.tolist() == (rows.index + 500).tolist()
