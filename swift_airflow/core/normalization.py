"""Mean SHAP values by bucket from the user's own SHAP values, and the transform that they define.

This module is public API, so unlike the rest of the core it accepts data frames and trained models.
No other module of the package imports it.
"""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from swift_airflow.core.bucket_shap import BucketShapAccumulator
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.transform import replace_mean_shap, sample_synthetic_shap
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.treeshap import TreeShap
from swift_airflow.exceptions import InputError
from swift_airflow.models.conversion import convert_model
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import assign_buckets, build_example_values, encode_feature
from swift_airflow.parsing.names import format_name_suggestion


def compute_bucket_shap(
    bucket_sets: dict[str, BucketSet],
    X_ref: Any,
    shap_values: ArrayLike,
    model: object = None,
    n_synthetic: int = 10,
    random_state: int = 42,
) -> dict[str, BucketSet]:
    """Return copies of the bucket sets, with each bucket's mean SHAP value in `mean_shap`.

    :param bucket_sets: Bucket sets by feature name, such as a fitted monitor's `bucket_sets_`.
    :param X_ref: The reference rows: a pandas or Polars frame, or an Arrow table.
    :param shap_values: (rows, columns) or (rows, columns, classes), in the column order of `X_ref`.
    :param model: The trained model, used to estimate empty buckets. Without it, they get 0.
    :param n_synthetic: The number of synthetic rows from which an empty bucket is estimated.
    :param random_state: The seed for sampling those rows.
    """
    columns = list(X_ref.column_names if isinstance(X_ref, pa.Table) else X_ref.columns)
    table = pa.table({str(name): to_arrow(X_ref[name]) for name in columns})
    values = _select_shap_values(shap_values, table, list(bucket_sets))
    offsets = np.cumsum([0, *map(len, bucket_sets.values())])
    buckets = np.stack([assign_buckets(bucket_sets[name], table[name]) for name in bucket_sets])
    accumulator = BucketShapAccumulator(offsets, len(values))
    accumulator.count_rows(buckets)
    accumulator.add(buckets, values, is_sampled=np.ones(len(table), bool))
    statistics = accumulator.compute_statistics()
    fill_values = np.zeros((offsets[-1], len(values)))
    if model is not None:
        fill_values = _compute_fill_values(model, bucket_sets, table, n_synthetic, random_state)
    elif empty_count := np.count_nonzero(statistics.row_counts == 0):
        warnings.warn(
            f"{empty_count} empty buckets get a mean SHAP of 0.0. Pass model to estimate them.",
            stacklevel=2,
        )
    mean_shap = np.split(statistics.compute_mean_shap(fill_values), offsets[1:-1])
    fitted_sets = map(replace_mean_shap, bucket_sets.values(), mean_shap, strict=True)
    return dict(zip(bucket_sets, fitted_sets, strict=True))


def transform_feature(values: ArrayLike, bucket_set: BucketSet) -> np.ndarray:
    """Map each value to its bucket's mean SHAP: float64 (rows,), or (rows, classes) if multiclass.

    :param values: One feature's raw values, (rows,). None and NaN are missing.
    :param bucket_set: That feature's buckets, with `mean_shap` set.
    """
    if bucket_set.mean_shap is None:
        raise InputError(
            f"bucket_set {bucket_set.name!r} has no mean_shap. Call compute_bucket_shap first.",
            code="not_fitted",
        )
    return np.asarray(bucket_set.mean_shap, np.float64)[assign_buckets(bucket_set, values)]


def _select_shap_values(shap_values: ArrayLike, table: pa.Table, names: list[str]) -> np.ndarray:
    """Validate `shap_values`, and return those of `names`, (outputs, features, rows)."""
    for name in names:
        if name not in table.column_names:
            suggestion = format_name_suggestion(name, table.column_names)
            raise InputError(f"X_ref has no column {name!r}.{suggestion}", code="column_not_found")
    values = np.asarray(getattr(shap_values, "values", shap_values), np.float64)
    if values.shape[:2] not in (table.shape, (len(table), len(names))) or not len(table):
        raise InputError(
            f"shap_values must match the shape of X_ref, {table.shape}, and have at least one row; "
            f"got {values.shape}.",
            code="invalid_shap_values",
        )
    if not np.isfinite(values).all():
        raise InputError(
            "shap_values must be finite; got NaN or infinity.", code="invalid_shap_values"
        )
    if values.shape[1] == table.num_columns:
        values = values[:, [table.column_names.index(name) for name in names]]
    return np.atleast_3d(values).transpose(2, 1, 0)


def _compute_fill_values(
    estimator: object,
    bucket_sets: dict[str, BucketSet],
    table: pa.Table,
    n_synthetic: int,
    seed: int,
) -> np.ndarray:
    """Compute the synthetic mean SHAP of each bucket in `bucket_sets`, (all buckets, outputs)."""
    model = convert_model(estimator, table)
    model_sets = {bucket_set.name: bucket_set for bucket_set in model.columns.used_bucket_sets}
    unknown = bucket_sets.keys() - model.columns.names
    missing = model_sets.keys() - table.column_names
    if unknown or missing:
        raise InputError(
            "model must have every feature of bucket_sets, and X_ref every feature that model "
            f"uses; missing: {sorted(unknown | missing)}.",
            code="column_not_found" if missing else "unknown_feature",
        )
    encoded = [encode_feature(model_sets[name], table[name])[0] for name in model_sets]
    rows = RowChunk(encoded, np.arange(len(table)))
    synthetic_shap = sample_synthetic_shap(model, TreeShap(model.forest), rows, n_synthetic, seed)
    by_name = dict(zip(model_sets, synthetic_shap, strict=True))
    return np.concatenate(
        [
            by_name[name][assign_buckets(model_sets[name], build_example_values(bucket_set))]
            if name in model_sets
            else np.zeros((len(bucket_set), model.output_count))
            for name, bucket_set in bucket_sets.items()
        ]
    )
