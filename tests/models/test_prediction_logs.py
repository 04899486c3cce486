"""A prediction log without `features`, whose ids, times and outputs are not inputs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from swift_airflow import SWIFTMonitor

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(surrogate|left out)"),
    pytest.mark.usefixtures("small_surrogates"),
]

INPUTS = ["income", "tenure"]


def make_log(row_count=3000, first_id=0, income_scale=1):
    rng = np.random.default_rng(first_id)
    income = rng.lognormal(10, 0.5, row_count).round() * income_scale
    log = pd.DataFrame({"income": income, "tenure": rng.normal(size=row_count)})
    probability = expit(2 * np.log(income).clip(8, 12) - 20 + log.tenure)
    ids = np.arange(first_id, first_id + row_count)
    return log.assign(score=probability, id=ids, approved=(probability > 0.6).astype(int))


def fit_log(log, prediction_column="score", **settings):
    monitor = SWIFTMonitor(None, prediction_column=prediction_column, **settings).fit(log)
    return monitor.reference_.model.columns.used_names, " ".join(monitor.reference_.notes)


def test_alert_names_only_the_input():
    monitor = SWIFTMonitor(None, prediction_column="score")
    monitor.fit(make_log(7000), periods=np.arange(7000) // 500)
    assert monitor.test(make_log(500, 7000)).status == "ok"
    assert monitor.test(make_log(500, 7000, income_scale=100)).drifted_features == ["income"]


@pytest.mark.parametrize("decimals", [2, 15])
def test_ids_times_and_outputs_are_left_out_with_a_note(decimals):
    log = make_log()
    rng = np.random.default_rng(1)
    log = log.assign(
        row=rng.permutation(len(log)) + 50_000,
        request=rng.integers(2**62, size=len(log)),
        customerId=rng.integers(900, size=len(log)),
        served_at=pd.Timestamp("2027-01-01") + pd.to_timedelta(log.id * 700, unit="s"),
        received=1_800_000_000_000 + log.id // 3 * 700_000,
        label=(rng.random(len(log)) < log.score).astype(int),
        latency_ms=rng.exponential(size=len(log)),
        p0=1 - log.score,
        points=(600 - 40 * np.log(log.score / (1 - log.score))).round(),
        band=pd.cut(log.score, [0, 0.2, 0.7, 1], labels=["low", "medium", "high"]).astype(str),
        review=log.score > 0.97,
        score=log.score.round(decimals),
    )
    used_names, notes = fit_log(log)
    assert used_names == INPUTS
    assert all(repr(name) in notes for name in log if name not in (*INPUTS, "score"))


def test_predicted_class_and_confidence_are_left_out():
    inputs = make_log()[INPUTS]
    margins = np.column_stack([np.log(inputs.income) - 10, inputs.tenure, np.zeros(len(inputs))])
    probabilities = softmax(margins, axis=1)
    log = inputs.assign(
        probabilities=probabilities.tolist(),
        winner=np.array(["b", "c", "a"])[probabilities.argmax(axis=1)],
        confidence=probabilities.max(axis=1),
    )
    assert fit_log(log, "probabilities")[0] == INPUTS


@pytest.mark.parametrize("flag_fraction", [0.02, 0.5])
def test_inputs_that_resemble_outputs_or_ids_are_kept(flag_fraction):
    log = make_log()[INPUTS].assign(account_id=np.arange(3000))
    log["blocked"] = np.random.default_rng(1).random(len(log)) < flag_fraction
    log["score"] = 20 * log.blocked + log.tenure + log.account_id / 400
    assert {"tenure", "account_id", "blocked"} <= set(fit_log(log)[0])


def test_only_input_is_kept():
    log = make_log()
    assert fit_log(log[["tenure", "id"]].assign(score=expit(log.tenure)))[0] == ["tenure"]


def test_features_overrides_the_selection_and_a_constant_input_is_checked():
    features = [*INPUTS, "approved", "discount"]
    monitor = SWIFTMonitor(None, prediction_column="score", features=features)
    monitor.fit(make_log(7000).assign(discount=0.0), periods=np.arange(7000) // 500)
    assert monitor.reference_.model.columns.used_names == features
    day = make_log(500, 7000)
    assert monitor.test(day.assign(discount=0.0)).status == "ok"
    assert monitor.test(day.assign(discount=-999.0)).drifted_features == ["discount"]


def test_rare_categories_are_not_stored():
    log = make_log().assign(channel=np.resize(["web", "store"], 3000))
    log.loc[:8, "channel"] = "private@example.com"
    monitor = SWIFTMonitor(None, prediction_column="score").fit(log)
    assert monitor.bucket_sets_["channel"].categories == ["store", "web"]
