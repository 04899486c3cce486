"""Assigns mean SHAP values to buckets, and maps bucket indices to those values."""

from dataclasses import replace

import numpy as np

from swift_airflow.concurrency import thread_map
from swift_airflow.core.kernels import as_read_only, kernel
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.synthetic_shap import compute_synthetic_shap
from swift_airflow.core.trees.treeshap import TreeShap


def sample_synthetic_shap(
    model: Model, explainer: TreeShap, rows: RowChunk, n_synthetic: int, seed: int
) -> list[np.ndarray]:
    """Estimate each used feature's mean SHAP for empty buckets, from `n_synthetic` random rows."""
    indices = np.random.default_rng(seed).integers(len(rows), size=n_synthetic)
    return compute_synthetic_shap(explainer, model.columns, rows.take(indices).find_buckets(model))


def replace_mean_shap(bucket_set: BucketSet, mean_shap: np.ndarray) -> BucketSet:
    """Return a copy of `bucket_set` with `mean_shap`, (buckets, outputs)."""
    return replace(bucket_set, mean_shap=mean_shap[:, 0] if mean_shap.shape[1] == 1 else mean_shap)


def transform_buckets(
    bucket_sets: list[BucketSet], bucket_indices: np.ndarray, out: list[np.ndarray]
) -> None:
    """Write each feature's mean SHAP values to its array in `out`, (outputs, rows)."""

    def transform_feature(feature: int) -> None:
        by_output = bucket_sets[feature].mean_shap_by_output.T
        for mean_shap, target in zip(by_output, out[feature], strict=True):
            _gather_values(as_read_only(mean_shap), bucket_indices[feature], target)

    thread_map(transform_feature, range(len(bucket_sets)))


@kernel
def _gather_values(values: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(indices)):
        out[row] = values[np.uint32(indices[row])]
