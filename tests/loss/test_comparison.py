"""Champion and challenger on the same rows, against scikit-learn, SciPy and simulation."""

import json
from types import SimpleNamespace

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from click.testing import CliRunner
from scipy import stats
from sklearn import metrics

from swift_airflow import SWIFTMonitor
from swift_airflow.cli import app
from swift_airflow.core.loss.paired import PairedRows, ServedRows
from swift_airflow.operators import CompareModelsOperator
from swift_airflow.workflows import compare
from tests.support import make_customers, make_normal_frame, raises_code, train_classifier

X, Y = make_customers(6000, 5)
DAYS = pd.date_range("2026-01-01", periods=6).repeat(1000)[::-1]


@pytest.fixture(scope="module")
def weak_model():
    """It is of another library, and has only two of the features."""
    rows, labels = make_customers(3000, 6)
    model = lgb.LGBMClassifier(n_estimators=20, num_leaves=4, verbose=-1, n_jobs=1)
    return model.fit(rows[["age", "income"]], labels)


def test_differences_match_libraries_overall_by_period_and_by_segment(fitted, weak_model):
    challenger = SWIFTMonitor(weak_model, segment_by="member")
    result = fitted.monitor.compare(challenger, X, Y.mask(X.index < 10), DAYS)
    assert (result.winner, result.status, result.overall.rows) == ("champion", "degraded", 5990)
    scores = (
        fitted.model.predict_proba(X)[:, 1],
        weak_model.predict_proba(X[["age", "income"]])[:, 1],
    )
    assert [group.name for group in result.periods] == [f"2026-01-0{day}" for day in range(1, 7)]
    members = next(group for group in result.segments if group.name == "member = True")
    groups = [
        (result.overall, True),
        (result.periods[1], DAYS == "2026-01-02"),
        (members, X.member),
    ]
    functions = {
        "loss": metrics.log_loss,
        "auc": metrics.roc_auc_score,
        "average_precision": metrics.average_precision_score,
    }
    for group, mask in groups:
        mask = mask & (X.index >= 10)
        for name, function in functions.items():
            champion, other = (function(Y[mask], values[mask]) for values in scores)
            assert group.get_metric(name).difference == pytest.approx(other - champion, abs=1e-4)
    assert len(result.worse_segments) == 2
    assert set(result.to_frame().scope) == {"all", "period", "segment"}
    assert "member = True" in result.to_html()


def test_interval_of_the_loss_over_periods_is_the_paired_t_interval():
    losses = np.random.default_rng(0).gamma(2, size=(2, 12, 50))
    served = [ServedRows(np.zeros((600, 1)), values.ravel(), None) for values in losses]
    rows = PairedRows("regression", np.zeros(600), np.arange(600) // 50, *served)
    loss = rows.compare_metrics(np.arange(600), 0.05)[0]
    expected = stats.ttest_rel(*losses.mean(axis=2)[::-1]).confidence_interval()
    assert (loss.lower, loss.upper) == pytest.approx(tuple(expected))


@pytest.mark.slow
def test_equally_good_models_have_a_winner_as_often_as_alpha_says():
    rng = np.random.default_rng(0)
    winners = []
    for _ in range(200):
        signal = rng.normal(size=400)
        labels = 1.0 * (signal + rng.logistic(size=400) > 0)
        scores = 1 / (1 + np.exp(-signal - rng.normal(0, 0.5, (2, 400))))
        served = [
            ServedRows(item[:, None], -np.log(np.abs(1 - labels - item)), None) for item in scores
        ]
        differences = PairedRows("binary", labels, np.zeros(400), *served).compare_metrics(
            np.arange(400), 0.1
        )
        winners.append([item.winner is not None for item in differences[:4]])
    assert np.mean(winners, axis=0) == pytest.approx(0.1, abs=0.06)


def test_same_model_and_model_trained_on_the_rows_do_not_win(fitted):
    assert fitted.monitor.compare(SWIFTMonitor.load(fitted.reference_path), X, Y).winner is None
    memorizing = train_classifier(X[:2000], Y[:2000], max_depth=6)
    result = fitted.monitor.compare(memorizing, X[:2000], Y[:2000])
    assert (result.overall.metrics[0].winner, result.winner) == ("challenger", None)


def test_logged_challenger_is_sampled_and_must_agree_in_auc(fitted, monkeypatch):
    monkeypatch.setattr(compare, "MAX_COMPARED_VALUES", 3000)
    scores = pd.Series(fitted.model.predict_proba(X)[:, 1])
    shadow = SWIFTMonitor(prediction_column="shadow")
    result = fitted.monitor.compare(
        shadow, X.assign(shadow=((scores + Y) / 2).mask(X.index < 600)), Y
    )
    assert (result.winner, len(result.notes)) == ("challenger", 2)
    assert result.overall.rows == pytest.approx(2700, abs=60)
    rare_labels = Y.where(X.index % 8 == 0, 0)
    assert (
        fitted.monitor.compare(shadow, X.assign(shadow=rare_labels.mean()), rare_labels).winner
        is None
    )


def test_challenger_of_another_objective_is_measured_by_the_champions_loss(fitted):
    rows = make_normal_frame(3000, 2)
    y = 2 * rows.x0 + np.random.default_rng(1).normal(size=3000)
    champion, challenger = (
        xgb.XGBRegressor(n_estimators=count, max_depth=2, objective=objective, n_jobs=1).fit(
            rows[:2000], y[:2000]
        )
        for count, objective in ((2, "reg:squarederror"), (20, "reg:absoluteerror"))
    )
    result = SWIFTMonitor(champion).fit(rows[:2000]).compare(challenger, rows[2000:], y[2000:])
    expected = metrics.mean_squared_error(y[2000:], challenger.predict(rows[2000:]))
    assert (result.winner, result.overall.metrics[0].challenger) == (
        "challenger",
        pytest.approx(expected),
    )
    regressor = xgb.XGBRegressor(n_estimators=2, n_jobs=1).fit(X[["age"]], X.income)
    with raises_code("incomparable_models"):
        fitted.monitor.compare(regressor, X, Y)
    with raises_code("too_few_labels"):
        fitted.monitor.compare(fitted.model, X, Y.where(X.index < 5))


def test_operator_and_command_join_labels_and_write_the_page(fitted, weak_model, tmp_path):
    weak_model.booster_.save_model(tmp_path / "weak.txt")
    X.assign(id=X.index, day=DAYS).to_parquet(tmp_path / "rows.parquet")
    pd.DataFrame({"id": X.index, "y": Y})[::-1].to_csv(tmp_path / "labels.csv")
    paths = {"model": "weak.txt", "data": "rows.parquet", "labels": "labels.csv"}
    paths = {name: str(tmp_path / path) for name, path in paths.items()}
    paths["reference"] = fitted.reference_path
    columns = {"label": "y", "id": "id", "period": "day"}
    pushed = {}
    task_instance = SimpleNamespace(xcom_push=lambda key, value: pushed.update({key: value}))
    CompareModelsOperator(
        task_id="compare",
        output_path=str(tmp_path / "out"),
        **{f"{name}_path": path for name, path in paths.items()},
        **{f"{name}_column": column for name, column in columns.items()},
    ).execute({"ti": task_instance})
    assert pushed == {"winner": "champion"}
    assert "2026-01-06" in (tmp_path / "out" / "report.html").read_text()
    flags = [f"--{name}={path}" for name, path in paths.items()]
    flags += [f"--{name}-column={column}" for name, column in columns.items()]
    printed = CliRunner().invoke(app, ["compare", *flags, "--json"])
    stored = json.loads((tmp_path / "out" / "result.json").read_text())
    assert (printed.exit_code, json.loads(printed.stdout)["overall"]) == (3, stored["overall"])
