"""Mean SHAP values and scores, compared with shap and swift-monitoring."""

from dataclasses import replace

import lightgbm as lgb
import numpy as np
import pytest
import shap
import swift

from swift_airflow import InputError, SWIFTMonitor
from swift_airflow.core.normalization import compute_bucket_shap, transform_feature
from swift_airflow.core.trees.synthetic_shap import compute_synthetic_shap
from swift_airflow.core.trees.treeshap import TreeShap
from swift_airflow.parsing.features import assign_buckets
from tests.support import (
    make_customers,
    make_normal_frame,
    raises_code,
    read_and_bucketize,
    train_classifier,
)

X = make_normal_frame(4000, 4)
y = (X.x0 + X.x1 * X.x2 + make_normal_frame(4000, 1, 9).x0 > 0).astype(int)
MODEL = lgb.LGBMClassifier(n_estimators=15, num_leaves=8, verbose=-1).fit(X, y).booster_


@pytest.mark.parametrize("order", [1, 2])
def test_transform_and_scores_match_swift_monitoring(order):
    batch = make_normal_frame(1000, 4, 1) * 1.2 + 0.2
    actual, expected = (
        monitor_class(MODEL, order).fit(X) for monitor_class in (SWIFTMonitor, swift.SWIFTMonitor)
    )
    np.testing.assert_allclose(actual.transform(batch), expected.transform(batch), atol=1e-4)
    assert actual.score(batch) == pytest.approx(expected.score(batch), abs=1e-4)
    assert actual.score(batch, X[:500]) == pytest.approx(expected.score(batch, X[:500]), abs=1e-4)


def test_transform_returns_the_mean_shap_of_each_bucket():
    monitor, values = SWIFTMonitor(MODEL).fit(X), shap.TreeExplainer(MODEL).shap_values(X)
    buckets = assign_buckets(monitor.bucket_sets_["x1"], X.x1)
    expected = X.assign(value=values[:, 1]).groupby(buckets).value.transform("mean")
    np.testing.assert_allclose(monitor.transform(X).x1, expected, atol=1e-9)
    mean_abs_shap = np.abs(values).mean(axis=0)
    np.testing.assert_allclose(
        list(monitor.importances_.values()), mean_abs_shap / mean_abs_shap.sum()
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_synthetic_shap_is_the_mean_with_the_feature_set_to_each_bucket(classes):
    frame, labels = make_customers(800)
    model = train_classifier(
        frame, (labels + (frame.age > 60)) % classes, max_depth=5, n_estimators=5
    )
    converted, buckets = read_and_bucketize(model, frame[:7])
    explainer = TreeShap(converted.forest)
    for feature, mean_shap in enumerate(
        compute_synthetic_shap(explainer, converted.columns, buckets)
    ):
        forced = np.tile(buckets, len(mean_shap))
        forced[feature] = np.repeat(np.arange(len(mean_shap)), 7)
        values = explainer.compute_shap(forced)[:, feature].reshape(-1, len(mean_shap), 7)
        np.testing.assert_allclose(mean_shap, values.mean(axis=2).T, atol=1e-10)


def test_compute_bucket_shap_matches_fit():
    reference = X[X.x0 < 0]  # Leaves some buckets empty.
    monitor = SWIFTMonitor(MODEL).fit(reference)
    values = shap.TreeExplainer(MODEL).shap_values(reference)
    filled = compute_bucket_shap(monitor.bucket_sets_, reference, values, MODEL)
    for name, bucket_set in filled.items():
        np.testing.assert_allclose(
            bucket_set.mean_shap, monitor.bucket_sets_[name].mean_shap, atol=1e-9
        )
    transformed = transform_feature([3.0, None, -1], filled["x0"])
    assert transformed.dtype == np.float64
    assert transformed[0] > 0 > transformed[2]
    with pytest.warns(UserWarning, match="empty buckets"):
        unfilled = compute_bucket_shap(monitor.bucket_sets_, reference, values)
    assert transform_feature([3.0], unfilled["x0"]) == [0.0]
    with pytest.raises(InputError):
        compute_bucket_shap(monitor.bucket_sets_, reference, values, model=object())


def test_invalid_arguments_raise():
    bucket_sets = SWIFTMonitor(MODEL).fit(X).bucket_sets_
    values = np.zeros(X.shape)
    with raises_code("column_not_found", mentions=["x0"]):
        compute_bucket_shap(bucket_sets, X.drop(columns="x0"), values)
    with raises_code("invalid_shap_values", mentions=[(10, 4), X.shape]):
        compute_bucket_shap(bucket_sets, X, values[:10])
    with raises_code("invalid_shap_values"):
        compute_bucket_shap(bucket_sets, X, values + np.nan)
    with raises_code("unknown_feature", mentions=["extra"]):
        compute_bucket_shap({"extra": bucket_sets["x0"]}, X.assign(extra=0), values[:, :1], MODEL)
    with raises_code("not_fitted", mentions=["x0"]):
        transform_feature([1.0], replace(bucket_sets["x0"], mean_shap=None))
