"""Metrics against scikit-learn's, and their estimates without labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from swift_airflow import SWIFTMonitor
from swift_airflow.core.stats import metrics
from swift_airflow.core.stats.metrics import BinnedOutcomes, MetricAccumulator, estimate_metrics
from tests.support import make_customers


def compute_metrics(task, scores, labels, threshold=None, chunk_count=3):
    accumulator = MetricAccumulator(task, threshold)
    for part in np.array_split(np.arange(len(labels)), chunk_count):
        accumulator.add(scores.reshape(len(labels), -1)[part], labels[part])
    return accumulator.compute_metrics()


def compute_calibration_error(probabilities, outcomes):
    bins = np.minimum(np.floor(probabilities * 10), 9)
    errors = [(probabilities - outcomes)[bins == index].sum() for index in range(10)]
    return np.abs(errors).sum() / len(probabilities)


@given(st.integers(0, 1000), st.sampled_from([1, 2, 5]), st.sampled_from([0.2, 0.5, 0.7]))
def test_binary_metrics_match_scikit_learn(seed, decimals, threshold):
    rng = np.random.default_rng(seed)
    probabilities = rng.random(200).round(decimals)
    y = 1.0 * (rng.random(200) < probabilities**2)
    flags = probabilities >= threshold
    assert compute_metrics("binary", probabilities, y, threshold) == pytest.approx(
        {
            "auc": sklearn_metrics.roc_auc_score(y, probabilities),
            "average_precision": sklearn_metrics.average_precision_score(y, probabilities),
            "accuracy": sklearn_metrics.accuracy_score(y, flags),
            "precision": sklearn_metrics.precision_score(y, flags),
            "recall": sklearn_metrics.recall_score(y, flags),
            "flag_rate": flags.mean(),
            "calibration_error": compute_calibration_error(probabilities, y),
        }
    )


def test_regression_and_multiclass_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    predicted, y = rng.normal(1, 2, 500), rng.normal(size=500)
    assert compute_metrics("regression", predicted, y) == pytest.approx(
        {
            "rmse": sklearn_metrics.root_mean_squared_error(y, predicted),
            "mae": sklearn_metrics.mean_absolute_error(y, predicted),
            "bias": predicted.mean() - y.mean(),
        }
    )
    probabilities, classes = rng.dirichlet([1, 1, 1], 500), rng.integers(0, 3, 500)
    is_correct = probabilities.argmax(axis=1) == classes
    assert compute_metrics("multiclass", probabilities, classes) == pytest.approx(
        {
            "accuracy": sklearn_metrics.accuracy_score(classes, probabilities.argmax(axis=1)),
            "calibration_error": compute_calibration_error(probabilities.max(axis=1), is_correct),
        }
    )


def test_auc_needs_two_classes_and_recall_needs_a_threshold():
    assert set(compute_metrics("binary", np.full(9, 0.3), np.zeros(9))) == {
        "accuracy",
        "calibration_error",
    }


def test_approximate_ranking_of_many_rows_is_accurate(monkeypatch):
    monkeypatch.setattr(metrics, "_MAX_EXACT_RANK_ROWS", 1000)
    rng = np.random.default_rng(0)
    probabilities = rng.beta(0.5, 3, 20_000)
    y = 1.0 * (rng.random(20_000) < probabilities)
    actual = compute_metrics("binary", probabilities, y, chunk_count=40)
    assert actual["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(y, probabilities), abs=1e-5)
    assert actual == pytest.approx(compute_metrics("binary", probabilities, y, chunk_count=1))


def build_outcomes(task, days):
    scores, labels = (np.concatenate(item) for item in zip(*days, strict=True))
    periods = np.split(np.arange(len(labels)), len(days))
    return BinnedOutcomes.from_scores(task, scores.reshape(len(labels), -1), labels, periods, None)


def make_overconfident_day(rng, mean):
    margins = rng.normal(mean, 1.5, 1000)
    return 1 / (1 + np.exp(-2 * margins)), 1.0 * (margins + rng.logistic(size=1000) > 0)


def make_heteroscedastic_day(rng, mean):
    predictions = np.exp(rng.normal(mean / 4, 0.5, 1000))
    return predictions, predictions * rng.gamma(9, 1 / 9, 1000)


def make_multiclass_day(rng, mean):
    probabilities = rng.dirichlet(np.full(3, np.exp(mean / 2)), 1000)
    return probabilities, (rng.random((1000, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)


@pytest.mark.parametrize(
    ("task", "make_day", "names"),
    [
        (
            "binary",
            make_overconfident_day,
            ["accuracy", "average_precision", "recall", "precision"],
        ),
        ("regression", make_heteroscedastic_day, ["mae", "rmse"]),
        ("multiclass", make_multiclass_day, ["accuracy"]),
    ],
)
def test_expected_metrics_track_realized_metrics_within_bands(task, make_day, names):
    rng = np.random.default_rng(0)
    outcomes = build_outcomes(task, [make_day(rng, rng.normal(-1)) for _ in range(40)])
    days = [make_day(rng, rng.normal(-1)) for _ in range(30)]
    realized = [compute_metrics(task, *item, 0.35) for item in days]
    actual = [estimate_metrics(outcomes, item.reshape(1000, -1), 1000, 0.35) for item, _ in days]
    for name in names:
        values = np.array([item[name] for item in realized])
        errors = values - [item.metrics[name] for item in actual]
        lower, upper = np.array([item.bands[name] for item in actual]).T
        assert np.abs(errors).mean() < np.abs(values - values.mean()).mean() * 0.7
        assert np.mean((lower <= values) & (values <= upper)) > 0.7
        assert np.mean(upper - lower) < 8 * errors.std()


def test_within_period_effect_is_not_extrapolated_between_periods():
    rng = np.random.default_rng(0)

    def make_day(mean):  # Errors grow with the prediction within a day only.
        variation = rng.uniform(1, 3, 500)
        return variation + mean, variation + mean + variation * rng.normal(size=500)

    outcomes = build_outcomes("regression", [make_day(rng.normal(0, 0.4)) for _ in range(50)])
    predictions, labels = make_day(1)
    actual = estimate_metrics(outcomes, predictions[:, None], 500).metrics["mae"]
    assert actual == pytest.approx(np.abs(predictions - labels).mean(), rel=0.1)


def test_drift_result_has_expected_metrics_unless_a_feature_is_broken(fitted):
    X, y = make_customers(500, 3)
    drift, loss = fitted.monitor.test(X), fitted.monitor.test_loss(X, y)
    for name in ("accuracy", "auc"):
        assert drift.expected_metrics[name] == pytest.approx(loss.metrics[name], abs=0.05)
        assert drift.to_summary().expected_bands[name] == pytest.approx(loss.expected_bands[name])
    small = fitted.monitor.test(X[:120]).expected_bands["auc"]
    assert np.ptp(small) > 1.5 * np.ptp(drift.expected_bands["auc"])
    assert fitted.monitor.test(X.assign(income=np.nan)).expected_metrics == {}
    assert fitted.monitor.test_loss(X.assign(income=np.nan), y).expected_metrics == {}
    assert SWIFTMonitor(fitted.model).fit(X).test(X).expected_metrics == {}
