"""Test that the gauges are tagged, and agree with the status."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from airflow.sdk.observability import stats

from swift_airflow.operators.metrics import emit_gauges
from tests.support import make_customers

ROWS, LABELS = make_customers(500, 1)


@pytest.fixture
def gauges(monkeypatch):
    """The last value by name and tags, as a backend keeps it."""
    values = {}

    def set_gauge(name, value, tags=None):
        assert np.isfinite(value)
        values[name, *(tags or {}).items()] = value

    monkeypatch.setattr(stats, "gauge", set_gauge)
    return values


def select(gauges, name, kind):
    """Return a tagged gauge's values by its last tag."""
    prefix = (f"swift.{name}", ("model", "churn"), ("kind", kind))
    return {key[-1][1]: value for key, value in gauges.items() if key[:3] == prefix}


@pytest.mark.parametrize(
    ("rows", "failing_name"),
    [
        (ROWS.assign(income=None), "income"),
        (ROWS.assign(age=ROWS.age * 12), "age"),
        (pd.concat([ROWS, ROWS]), "repeated_rows"),
        (ROWS[:60], "row_count"),
    ],
)
def test_gauges_give_the_status_and_what_fails(fitted, gauges, rows, failing_name):
    for frame, is_faulty in ((rows, True), (ROWS, False)):
        result = fitted.monitor.test(frame, day="2027-01-02", history=[])
        emit_gauges(result)
        statuses = select(gauges, "status", "drift")
        assert [status for status, value in statuses.items() if value] == [result.status]
        failing = [name for name, ratio in select(gauges, "ratio", "drift").items() if ratio > 1]
        assert (result.status != "ok", bool(failing)) == (is_faulty, is_faulty)
        assert (failing_name in failing) == is_faulty


def test_loss_gauges_have_their_own_status(fitted, gauges):
    emit_gauges(fitted.monitor.test(ROWS))
    emit_gauges(fitted.monitor.test_loss(ROWS.assign(income=ROWS.income.to_numpy()[::-1]), LABELS))
    assert (
        select(gauges, "status", "drift")["ok"] == select(gauges, "status", "loss")["degraded"] == 1
    )
    assert select(gauges, "ratio", "loss")["income"] > 1
    assert gauges["swift.churn.drift_status.ok",] == 1
    assert gauges["swift.churn.loss.mean",] == select(gauges, "loss", "loss")["mean"]


def test_rerun_of_an_earlier_period_sends_nothing(fitted, gauges):
    emit_gauges(replace(fitted.monitor.test(ROWS), is_latest=False))
    assert not gauges


def test_names_hold_no_tags_without_legacy_names(fitted, gauges, monkeypatch):
    monkeypatch.setenv("AIRFLOW__METRICS__LEGACY_NAMES_ON", "false")
    emit_gauges(fitted.monitor.test(ROWS))
    assert gauges and not any("churn" in key[0] for key in gauges)
