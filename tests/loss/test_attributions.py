"""Loss attributions, compared with shap and brute force."""

import itertools
import math
from functools import partial

import lightgbm as lgb
import matplotlib.pyplot as plt
import numpy as np
import pytest
import shap
import xgboost as xgb
from scipy import special, stats
from sklearn import ensemble, metrics

from swift_airflow import SWIFTMonitor
from swift_airflow.core.trees.loss_shap.explainer import LossExplainer
from tests.support import (
    compute_bucket_indices,
    make_customers,
    make_normal_frame,
    train_classifier,
)

FEATURES, LABELS = make_customers(2000, 1)


@pytest.mark.parametrize("row_count", [20, 300], ids=["traversal", "lookup"])
@pytest.mark.parametrize("task", ["classifier", "regression"])
def test_values_match_shap(row_count, task):
    X = make_normal_frame(3000, 6).astype(np.float32)
    target = 3 * X.x0 + 2 * X.x1 * X.x2 + make_normal_frame(3000, 1, 1).x0
    y = (target > 0).astype(int) if task == "classifier" else target / 5
    model_class = xgb.XGBClassifier if task == "classifier" else xgb.XGBRegressor
    model, background = model_class(n_estimators=40, max_depth=5).fit(X, y), X[-60:]
    actual = SWIFTMonitor(model).fit(X).explain_loss(X[:row_count], y[:row_count], background)
    explainer = shap.TreeExplainer(
        model, background, model_output="log_loss", feature_perturbation="interventional"
    )
    np.testing.assert_allclose(
        actual.values, explainer.shap_values(X[:row_count], y[:row_count]), atol=1e-4
    )


def compute_brute_force_shap(predict_margins, compute_loss, row, background):
    """Compute exact Shapley values against each background row, scaled by the loss slope."""
    feature_count = row.shape[1]
    masks = list(itertools.product([False, True], repeat=feature_count))
    total = np.zeros(feature_count)
    for _, background_row in background.iterrows():
        mixed = background.iloc[[0] * len(masks)].reset_index(drop=True)
        for index, name in enumerate(row):
            mixed[name] = [
                row[name].iloc[0] if mask[index] else background_row[name] for mask in masks
            ]
        margins_by_subset = dict(zip(masks, predict_margins(mixed.astype(row.dtypes)), strict=True))
        first, second = float(margins_by_subset[masks[-1]]), float(margins_by_subset[masks[0]])
        upper, lower = (
            (first, second) if abs(first - second) > 1e-9 else (first + 1e-6, first - 1e-6)
        )
        slope = (compute_loss(upper) - compute_loss(lower)) / (upper - lower)
        for mask, index in itertools.product(masks, range(feature_count)):
            if not mask[index]:
                gain = (
                    margins_by_subset[(*mask[:index], True, *mask[index + 1 :])]
                    - margins_by_subset[mask]
                )
                total[index] += (
                    slope * gain / (feature_count * math.comb(feature_count - 1, sum(mask)))
                )
    return total / len(background)


@pytest.mark.parametrize(
    "model_type", ["categories", "sigmoid", "lightgbm forest", "dart", "random forest"]
)
def test_values_equal_brute_force_where_shap_is_wrong(model_type):
    X, y = FEATURES[["income", "debt", "city"]], LABELS
    if model_type == "random forest":
        X = X.assign(city=X.city.cat.codes)
        model = ensemble.RandomForestClassifier(
            4, max_depth=4, min_samples_leaf=60, random_state=0
        ).fit(X, y)
        predict_margins, to_probability = lambda rows: model.predict_proba(rows)[:, 1], float
    elif model_type in ("categories", "dart"):
        model = train_classifier(
            X,
            y,
            n_estimators=5,
            **{"booster": "dart", "rate_drop": 0.5} if model_type == "dart" else {},
        )
        predict_margins, to_probability = (
            lambda rows: model.predict(rows, output_margin=True),
            stats.logistic.cdf,
        )
    else:
        forest = {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}
        options = {"sigmoid": 2} if model_type == "sigmoid" else forest
        model = lgb.LGBMClassifier(n_estimators=4, num_leaves=6, verbose=-1, **options).fit(X, y)

        def predict_margins(rows):
            return stats.logistic.ppf(model.predict_proba(rows)[:, 1])

        to_probability = stats.logistic.cdf
    actual = SWIFTMonitor(model).fit(X).explain_loss(X[:100], y[:100], X[-5:])
    for row in range(4):

        def compute_loss(margin, label=y[row]):
            return -np.log(to_probability(margin) if label else 1 - to_probability(margin))

        expected = compute_brute_force_shap(predict_margins, compute_loss, X[row : row + 1], X[-5:])
        np.testing.assert_allclose(actual.values[row], expected, atol=1e-4)
    expected_losses = -np.log(model.predict_proba(X[:100])[np.arange(100), y[:100]])
    np.testing.assert_allclose(
        actual.base_values + actual.values.sum(axis=1), expected_losses, atol=1e-4
    )


def test_deep_forest_with_unanimous_votes_is_additive():
    X = make_normal_frame(3000, 8)
    y = (X.sum(axis=1) > make_normal_frame(3000, 1, 5).x0).astype(int)
    model = ensemble.RandomForestClassifier(5, random_state=0).fit(X[:2000], y[:2000])
    actual = SWIFTMonitor(model).fit(X[:200]).explain_loss(X[2000:], y[2000:])
    total = actual.base_values + actual.values.sum(axis=1)
    assert total.mean() == pytest.approx(metrics.log_loss(y[2000:], model.predict_proba(X[2000:])))


@pytest.mark.filterwarnings("ignore")
def test_shap_plots_accept_the_explanation(fitted):
    actual = fitted.monitor.explain_loss(FEATURES[:100], LABELS[:100])
    assert len(set(actual.base_values)) == 2
    assert shap.plots.force(actual[0]).html()
    for plot, explanation in (
        (shap.plots.waterfall, actual[0]),
        (shap.plots.bar, actual),
        (shap.plots.beeswarm, actual),
    ):
        plot(explanation, show=False)
        labels = [label.get_text() for axes in plt.gcf().axes for label in axes.get_yticklabels()]
        assert any("income" in label for label in labels)
        plt.close("all")


SMALL_FRAME = make_normal_frame(600, 3).astype(np.float32)
SIGNAL = SMALL_FRAME.x0 + SMALL_FRAME.x1 * SMALL_FRAME.x2
AMOUNTS = np.exp(SIGNAL / 2) * np.random.default_rng(0).gamma(4, 0.25, 600)


def make_deviance_loss(power):
    return lambda y, margin: metrics.mean_tweedie_deviance([y], [np.exp(margin)], power=power)


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"objective": "poisson"}, make_deviance_loss(1)),
        ({"objective": "gamma"}, make_deviance_loss(2)),
        ({"objective": "tweedie", "tweedie_variance_power": 1.3}, make_deviance_loss(1.3)),
        (
            {"objective": "quantile", "alpha": 0.8},
            lambda y, margin: metrics.mean_pinball_loss([y], [margin], alpha=0.8),
        ),
        ({"objective": "l1"}, lambda y, margin: abs(y - margin)),
        ({"objective": "l2"}, lambda y, margin: (y - margin) ** 2),
    ],
    ids=["poisson", "gamma", "tweedie", "quantile", "absolute", "squared"],
)
def test_each_regression_loss_equals_brute_force(options, loss, has_offsets):
    model = lgb.LGBMRegressor(n_estimators=4, num_leaves=6, learning_rate=0.5, verbose=-1)
    model.set_params(**options).fit(SMALL_FRAME, AMOUNTS)
    converted = SWIFTMonitor(model).fit(SMALL_FRAME).reference_.model
    offsets = np.linspace(-1, 1, 70) if has_offsets else np.zeros(70)
    background = SMALL_FRAME.iloc[[0, -1, -2]]  # Row 0 tests tied margins.
    actual = LossExplainer(converted.forest, has_offsets).compute_attributions(
        compute_bucket_indices(converted, SMALL_FRAME[:70]),
        AMOUNTS[:70].to_numpy(),
        compute_bucket_indices(converted, background),
        offsets,
    )
    for row in range(3):
        expected = compute_brute_force_shap(
            lambda rows: model.predict(rows, raw_score=True),
            lambda margin, row=row: loss(AMOUNTS[row], margin + offsets[row]),
            SMALL_FRAME[row : row + 1],
            background,
        )
        np.testing.assert_allclose(actual.values[row], expected, atol=1e-5)


def compute_permutation_shap(predict_margins, row, background_row):
    """Compute Shapley values (features, outputs) as the mean gain over all permutations."""
    permutations = list(itertools.permutations(range(len(row))))
    mixed_rows = [
        np.where(np.isin(range(len(row)), order[:size]), row, background_row)
        for order in permutations
        for size in range(len(row) + 1)
    ]
    margins_by_subset = predict_margins(np.array(mixed_rows)).reshape(
        len(permutations), len(row) + 1, -1
    )
    gains = np.diff(margins_by_subset, axis=1)
    return np.mean(
        [gain[np.argsort(order)] for gain, order in zip(gains, permutations, strict=True)], 0
    )


@pytest.mark.parametrize("model_type", ["softmax", "one-vs-rest", "votes"])
def test_multiclass_equals_brute_force(model_type):
    X, y = SMALL_FRAME.to_numpy(), np.digitize(SIGNAL, [-0.5, 0.5])
    if model_type == "votes":
        model = ensemble.RandomForestClassifier(3, min_samples_leaf=80, random_state=0).fit(X, y)
        predict_margins = model.predict_proba
    else:
        objective = "multiclass" if model_type == "softmax" else "multiclassova"
        model = lgb.LGBMClassifier(n_estimators=3, num_leaves=5, objective=objective, verbose=-1)
        predict_margins = partial(model.fit(X, y).predict, raw_score=True)
    actual = SWIFTMonitor(model).fit(X).explain_loss(X[:4], y[:4], X[-3:])
    for row in range(4):
        expected = np.zeros(3)
        for background_row in X[-3:]:
            pair = np.array([X[row], background_row])
            # The perturbation turns the 0 / 0 of tied margins into the derivative.
            margins = predict_margins(pair) + np.array([[1e-7, 2e-7, 4e-7], [0, 0, 0]])
            links = {"softmax": np.exp, "one-vs-rest": special.expit, "votes": np.array}
            scores = links[model_type](margins)
            first, second = scores / scores.sum(axis=1, keepdims=True)
            weights = (first - second) / np.log(first / second)
            weights = 0 if model_type == "votes" else weights / weights.sum()
            chain = np.log(scores[0] / scores[1]) / (margins[0] - margins[1])
            expected += (
                compute_permutation_shap(predict_margins, *pair)
                @ ((weights - np.eye(3)[y[row]]) * chain)
                / 3
            )
        np.testing.assert_allclose(actual.values[row], expected, atol=1e-5)
    probabilities = model.predict_proba(X[:4])
    expected_losses = -np.log(probabilities[range(4), y[:4]] / probabilities.sum(axis=1))
    np.testing.assert_allclose(
        actual.base_values + actual.values.sum(axis=1), expected_losses, atol=1e-6
    )
