"""Mean SHAP values estimated from a sample of a large reference, compared with exact values."""

import lightgbm as lgb
import numpy as np
import pytest

from swift_airflow import SWIFTMonitor
from swift_airflow.core import fitting
from swift_airflow.core.bucket_shap import BucketShapEstimator
from swift_airflow.core.stats.sampling import BernoulliSample, BottomKSample
from swift_airflow.core.trees.synthetic_shap import compute_synthetic_shap
from swift_airflow.core.trees.treeshap import TreeShap
from tests.support import make_normal_frame, read_and_bucketize

ROW_COUNT = 200_000
SAMPLE_SIZE = 20_000
# Sorted, so that a bucket's first rows are not representative. x0 has a few missing values.
X = make_normal_frame(ROW_COUNT, 3).sort_values("x1", ignore_index=True)
X.loc[::5000, "x0"] = np.nan
MODEL = lgb.LGBMRegressor(n_estimators=10, num_leaves=16, max_bin=15, verbose=-1)
MODEL.fit(X[::10], (X.x0.fillna(3) * (2 + X.x1) + X.x2)[::10])


@pytest.fixture
def explained_counts(monkeypatch):
    """The row count of each call to TreeShap.compute_shap."""
    counts = []
    compute_shap = TreeShap.compute_shap

    def count_and_compute_shap(self, buckets):
        counts.append(buckets.shape[1])
        return compute_shap(self, buckets)

    monkeypatch.setattr(TreeShap, "compute_shap", count_and_compute_shap)
    return counts


def test_large_reference_counts_all_rows_and_explains_a_sample(monkeypatch, explained_counts):
    exact = SWIFTMonitor(MODEL).fit(X)
    assert sum(explained_counts) == ROW_COUNT
    explained_counts.clear()
    monkeypatch.setattr(fitting, "MAX_EXPLAINED_ROWS", SAMPLE_SIZE)
    sampled = SWIFTMonitor(MODEL).fit(X)
    assert 0.9 * SAMPLE_SIZE < sum(explained_counts) < 2 * SAMPLE_SIZE

    counts = exact.reference_.drift.counts.bucket_counts[0]
    np.testing.assert_array_equal(sampled.reference_.drift.counts.bucket_counts[0], counts)
    expected, actual = (
        np.concatenate([bucket_set.mean_shap for bucket_set in monitor.bucket_sets_.values()])
        for monitor in (exact, sampled)
    )
    standard_errors = exact.reference_.shap_std[:, 0] / np.sqrt(
        counts * SAMPLE_SIZE / ROW_COUNT + 1
    )
    assert (np.abs(actual - expected) <= 4 * standard_errors + 1e-12).all()
    missing_bucket_shap = [monitor.bucket_sets_["x0"].mean_shap[-1] for monitor in (exact, sampled)]
    assert missing_bucket_shap[1] == pytest.approx(missing_bucket_shap[0], abs=1e-12)
    np.testing.assert_allclose(
        sampled.reference_.mean_abs_shap, exact.reference_.mean_abs_shap, 0.02
    )
    np.testing.assert_allclose(sampled.reference_.shap_std, exact.reference_.shap_std, 0.2, 1e-6)


def test_outermost_buckets_of_top_features_have_larger_heads(monkeypatch):
    rows = X[(X.x0.abs() < 1.2) | (X.index % 30 == 0)]  # About 500 rows remain in each tail.
    exact = SWIFTMonitor(MODEL).fit(rows).bucket_sets_["x0"].mean_shap
    monkeypatch.setattr(fitting, "MAX_EXPLAINED_ROWS", SAMPLE_SIZE)
    sampled = SWIFTMonitor(MODEL).fit(rows).bucket_sets_["x0"].mean_shap
    np.testing.assert_allclose(sampled[[0, -2]], exact[[0, -2]], atol=1e-12)
    assert not np.allclose(sampled, exact, atol=1e-6)


def test_mean_shap_is_independent_of_chunking():
    model, buckets = read_and_bucketize(MODEL, X[::10])
    positions = np.arange(buckets.shape[1])
    bottom_k = BottomKSample(500, seed=3)
    bottom_k.add(positions)
    sample = BernoulliSample(2000, bottom_k.get_columns()[0], seed=3)
    explainer = TreeShap(model.forest)
    means = []
    for chunk_count in (1, 7):
        estimator = BucketShapEstimator(
            explainer, compute_synthetic_shap(explainer, model.columns, buckets[:, :5]), sample
        )
        for rows in np.array_split(positions, chunk_count):
            estimator.add(np.ascontiguousarray(buckets[:, rows]), rows)
        means.append(estimator.compute_statistics().means)
    np.testing.assert_array_equal(*means)
