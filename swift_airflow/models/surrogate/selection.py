"""Choose the columns that a surrogate learns from: not ids, and not the model's own outputs."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from swift_airflow.concurrency import get_thread_count
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.models.raw_frames import is_numeric_column

_MAX_ROW_COUNT = 9000
_ABLATION_OPTIONS = {"max_depth": 5, "eta": 0.25, "min_child_weight": 3}
_ABLATION_TREE_COUNT = 50
_MIN_GAIN = 0.005  # Of the margins' variance.
_RELATIVE_NOISE = 0.2  # An ablation's error varies by this much with irrelevant features.
_MAX_TOLERANCE = 0.02

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|index|number|no)(_*)$|^unnamed)|[a-z]I[dD]$")
_METADATA_NAME = re.compile(r"(?i)^(y|y_true|label|target|actual|ground_truth)$|latency|^model_")
_MIN_NAMED_ID_FRACTION = 0.05  # Distinct values per row. A store's id recurs more often.
_MIN_ID_FRACTION = 0.95
_MIN_HASH_MAGNITUDE = 1e9

_OUTPUT_NAME = re.compile(r"(?i)pred|prob|logit|decision|y_?hat|output")
_MAX_RANK_DISPLACEMENT = 0.02  # About 1 for independent columns.
_MAX_TIE_VARIANCE = 0.1
_MAX_LEVEL_COUNT = 20
_MAX_UNEXPLAINED_FRACTION = 0.25


@dataclass(frozen=True)
class Dataset:
    """Encoded rows. Small ablation models on them show what each feature adds."""

    bucket_sets: list[BucketSet]
    features: np.ndarray  # (rows, bucket sets)
    margins: np.ndarray  # (rows, outputs)

    def compute_residuals(self, excluded: set[str]) -> tuple[np.ndarray, np.ndarray]:
        """Train without some features. Returns held-out row indices, and standardized errors."""
        import xgboost

        order = np.random.default_rng(0).permutation(len(self.margins))[:_MAX_ROW_COUNT]
        holdout, training = np.split(order, [len(order) // 3])
        targets = self.standardized_margins
        columns = [
            index for index, buckets in enumerate(self.bucket_sets) if buckets.name not in excluded
        ]
        if not columns:
            return holdout, targets[holdout]
        matrix = xgboost.DMatrix(
            self.features[np.ix_(order, columns)],
            targets[order],
            feature_types=list_feature_types([self.bucket_sets[index] for index in columns]),
            enable_categorical=True,
        )
        options = _ABLATION_OPTIONS | {"nthread": get_thread_count()}
        training_matrix = matrix.slice(np.arange(len(training)) + len(holdout))
        booster = xgboost.train(options, training_matrix, _ABLATION_TREE_COUNT)
        predictions = booster.predict(matrix).reshape(len(order), -1)[: len(holdout)]
        return holdout, targets[holdout] - predictions

    def compute_error(self, excluded: set[str]) -> float:
        """Compute the held-out error without some features, as a fraction of the variance."""
        return float((self.compute_residuals(excluded)[1] ** 2).mean())

    @property
    def standardized_margins(self) -> np.ndarray:
        centred = self.margins - self.margins.mean(axis=0)
        return centred / centred.std()


def list_feature_types(bucket_sets: list[BucketSet]) -> list[str]:
    return ["q" if bucket_set.categories is None else "c" for bucket_set in bucket_sets]


def find_redundant_features(data: Dataset, candidates: list[str], excluded: set[str]) -> list[str]:
    """Return the candidates that the predictions do not need, trying them in the order given."""
    if not candidates:
        return []
    error = data.compute_error(excluded)
    tolerance = min(_MIN_GAIN + _RELATIVE_NOISE * error, _MAX_TOLERANCE)
    if data.compute_error(excluded | set(candidates)) < error + tolerance:
        return candidates
    redundant: list[str] = []
    for name in candidates:
        reduced_error = data.compute_error(excluded | {*redundant, name})
        if reduced_error < error + tolerance:
            redundant.append(name)
        # Later candidates are compared with the best model so far.
        error = min(error, reduced_error)
    return redundant


def is_metadata_like(column: pd.Series) -> bool:
    """Return whether a log's column may be an id, a label or other metadata, and not an input."""
    values = column.dropna()
    distinct_fraction = values.nunique() / max(len(values), 1)
    if _METADATA_NAME.search(str(column.name)):
        return True
    if _ID_NAME.search(str(column.name)):
        return bool(distinct_fraction > _MIN_NAMED_ID_FRACTION)
    if not is_numeric_column(values) or not len(values) or (values % 1).any():
        return False
    is_counter = values.is_monotonic_increasing or values.is_monotonic_decreasing
    is_hash = values.abs().median() > _MIN_HASH_MAGNITUDE
    # A shuffled counter has almost no repeats in a range that independent draws would repeat in.
    is_dense = distinct_fraction == 1 and np.ptp(values.astype(float)) < len(values) ** 2 / 20
    return bool(distinct_fraction > _MIN_ID_FRACTION and (is_counter or is_hash or is_dense))


def find_output_features(data: Dataset, predictions: np.ndarray) -> list[str]:
    """Return the features that are computed from the predictions, such as the predicted class.

    A dominant input is also a function of the prediction, but the other inputs do not predict it.
    """
    keys = list(predictions.T)
    if predictions.shape[1] > 1:
        keys += [predictions.max(axis=1), predictions.argmax(axis=1)]
    candidates = {
        bucket_set.name: values
        for bucket_set, values in zip(data.bucket_sets, data.features.T, strict=True)
        if not bucket_set.time_part
        and any(_is_function_of(key, values, bucket_set) for key in keys)
    }
    if not candidates:
        return []
    holdout, residuals = data.compute_residuals(set(candidates))
    margins = data.standardized_margins[holdout]
    return [
        name
        for name, values in candidates.items()
        if _OUTPUT_NAME.search(name)
        or _compute_group_variance(values[holdout], residuals)
        <= _MAX_UNEXPLAINED_FRACTION * _compute_group_variance(values[holdout], margins)
    ]


def _is_function_of(key: np.ndarray, values: np.ndarray, bucket_set: BucketSet) -> bool:
    """Return whether the values are monotonic in `key`, or each belongs to one range of it."""
    rows = pd.DataFrame({"key": key, "value": values})[:_MAX_ROW_COUNT].dropna()
    counts = rows.value.value_counts()
    if len(counts) < 2:
        return False
    if bucket_set.categories is not None or len(counts) <= _MAX_LEVEL_COUNT:
        rows["value"] = rows.groupby("value").key.transform("median")
        if rows.value.nunique() < len(counts):
            return False
    elif rows.key.rank().cov(rows.value.rank()) < 0:
        rows["value"] = -rows.value
    # Ranks allow for values that rounding has put slightly out of order.
    ordered = rows.sort_values(["key", "value"]).value.rank().to_numpy()
    displacement = np.abs(ordered - np.sort(ordered)).mean()
    is_ordered = displacement <= _MAX_RANK_DISPLACEMENT * np.abs(ordered - ordered.mean()).mean()
    # Sorting orders any column within equal predictions, so those must have similar values, or
    # else lie at the rounded thresholds between levels.
    by_key = rows.value.rank().groupby(rows.key)
    is_similar = by_key.transform("var").fillna(0).mean() <= _MAX_TIE_VARIANCE * ordered.var()
    is_thresholded = (by_key.nunique() > 1).sum() < len(counts) < by_key.ngroups / _MAX_LEVEL_COUNT
    return bool(is_ordered and (is_similar or is_thresholded))


def _compute_group_variance(values: np.ndarray, targets: np.ndarray) -> float:
    """Compute the variance of the targets' means, over the levels or quantiles of `values`."""
    groups = pd.Series(values)
    if groups.nunique() > _MAX_LEVEL_COUNT:
        groups = pd.qcut(groups, _MAX_LEVEL_COUNT, labels=False, duplicates="drop")
    means = pd.DataFrame(targets).groupby(groups, dropna=False).transform("mean")
    return float(means.var(ddof=0).sum())
