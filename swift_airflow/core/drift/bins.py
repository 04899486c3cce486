"""Fit the parameters of counting: bins of each column's buckets, ranges and grids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swift_airflow.concurrency import thread_map
from swift_airflow.core.drift.dependence import MAX_COLUMNS
from swift_airflow.core.drift.quantization import Quantizer
from swift_airflow.core.drift.redaction import round_values
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.stats.count_accumulator import has_excess_decimals
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model

VALUE_BIN_COUNT = 32
UNSEEN_BIN = VALUE_BIN_COUNT  # For categories that the model was not trained on.
NULL_BIN = VALUE_BIN_COUNT + 1
BIN_COUNT = VALUE_BIN_COUNT + 2
FINITE_RANGE = np.nan_to_num([-np.inf, np.inf])  # Contains every finite value.

_DECIMAL_SAMPLE_ROWS = 1000
_DECIMAL_SCALES = 10.0 ** np.arange(7)
_MAX_EXCESS_DECIMAL_FRACTION = 1 / 3  # This fraction of the reference may be faulty.
_MAX_SCALED_VALUE = 1e6  # Above it, float32 cannot resolve a fractional part.
_RANGE_TAIL_FRACTION = 0.001  # Trimmed from each end of the expected range, to drop outliers.
_RANGE_PADDING = 0.25  # Of each end's distance from the median.


@dataclass(frozen=True, eq=False)
class Binning:
    """The parameters of counting. They are fitted to a sample, before the reference is counted."""

    bucket_bins: np.ndarray  # (all buckets,): each bucket's bin
    ranges: np.ndarray  # (used features, 2): the expected range of raw values
    decimal_scales: np.ndarray  # (used features,): the power of ten that makes values integers
    quantizer: Quantizer
    dependence_features: list[int]  # Those that are checked given each other, most important first.


def fit_binning(
    model: Model, sample: RowChunk, bucket_indices: np.ndarray, mean_shap: Sequence[np.ndarray]
) -> Binning:
    """Fit bins, ranges and decimal scales to a sample of the reference.

    :param bucket_indices: The sample's, (used features, rows).
    :param mean_shap: (buckets, outputs) for each used feature. An approximation is sufficient.
    """
    bucket_bins = [np.empty(0, np.uint8)]
    importances = np.empty(len(mean_shap))
    for feature, buckets in enumerate(model.columns.used_bucket_sets):
        fractions = np.bincount(bucket_indices[feature], minlength=len(buckets)) / len(sample)
        bucket_bins.append(assign_bins(buckets, fractions, mean_shap[feature]))
        importances[feature] = fractions @ np.abs(mean_shap[feature]).mean(axis=1)
    columns = zip(sample.values, model.columns.used_bucket_sets, strict=True)
    most_important = np.argsort(-importances, kind="stable")[:MAX_COLUMNS]
    deviations = np.array([_compute_mean_deviation(values) for values in sample.values])
    quantizer = Quantizer.fit(model.columns.used_bucket_sets, deviations)
    lower, upper = np.reshape(thread_map(lambda column: _fit_range(*column), columns), (-1, 2)).T
    ranges = [round_values(lower, quantizer, -1), round_values(upper, quantizer, 1)]
    return Binning(
        bucket_bins=np.concatenate(bucket_bins),
        ranges=np.nan_to_num(np.column_stack(ranges)),
        decimal_scales=np.array([_fit_decimal_scale(values) for values in sample.values]),
        quantizer=quantizer,
        dependence_features=most_important.tolist(),
    )


def assign_bins(buckets: BucketSet, fractions: np.ndarray, mean_shap: np.ndarray) -> np.ndarray:
    """Return each bucket's bin. Numbers keep their order; categories are sorted by mean SHAP.

    :param fractions: (buckets,): the fraction of the rows in each.
    :param mean_shap: (buckets, outputs)
    """
    bins = np.full(len(buckets), NULL_BIN, np.uint8)
    order = np.arange(len(buckets) - 1)
    if buckets.categories is not None:
        bins[-2] = UNSEEN_BIN
        widest_output = np.ptp(mean_shap, axis=0).argmax()
        order = np.argsort(mean_shap[:-2, widest_output], kind="stable")
    if len(order) <= VALUE_BIN_COUNT:
        bins[order] = np.arange(len(order))
        return bins
    # Rows and SHAP variation weigh equally, so that a small but influential tail keeps its bins.
    steps = np.abs(np.diff(mean_shap[order], axis=0)).sum(axis=1)
    shap_cdf = np.append(0, np.cumsum(steps)) / max(steps.sum(), 1e-300)
    fractions = fractions[order]
    row_cdf = (np.cumsum(fractions) - fractions / 2) / max(fractions.sum(), 1e-300)
    slots = np.minimum((shap_cdf + row_cdf) / 2 * VALUE_BIN_COUNT, VALUE_BIN_COUNT - 1).astype(int)
    bins[order] = np.unique(slots, return_inverse=True)[1]
    return bins


def sum_by_bin(values: np.ndarray, bucket_bins: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum `values`, (all buckets,), into (columns, bins).

    :param offsets: Each column's first bucket index, then the total bucket count.
    """
    column_count = len(offsets) - 1
    cells = np.repeat(BIN_COUNT * np.arange(column_count), np.diff(offsets)) + bucket_bins
    return np.bincount(cells, values, column_count * BIN_COUNT).reshape(column_count, BIN_COUNT)


def _compute_mean_deviation(values: np.ndarray) -> float:
    """Compute the mean absolute deviation from the median, without the outer 2% of the values."""
    values = values[:: max(len(values) // _DECIMAL_SAMPLE_ROWS, 1)]
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0
    deviations = np.sort(np.abs(values - np.median(values)))
    return float(deviations[: len(deviations) - len(deviations) // 50].mean())


def _fit_decimal_scale(values: np.ndarray) -> float:
    """Return 10 ** decimals: 1 for integers, 100 for prices. Unrounded values also give 1."""
    values = values[:: max(len(values) // _DECIMAL_SAMPLE_ROWS, 1)]
    values = values[np.isfinite(values) & (values != 0)]  # Zero is an integer at every scale.
    if not len(values):
        return 1.0
    median = np.sort(np.abs(values))[len(values) // 2]
    scale_count = max(np.count_nonzero(_DECIMAL_SCALES * median <= _MAX_SCALED_VALUE), 1)
    scales = _DECIMAL_SCALES[:scale_count]
    excess_count = np.count_nonzero(has_excess_decimals(scales[-1] * values))
    if excess_count > _MAX_EXCESS_DECIMAL_FRACTION * len(values):
        return 1.0
    # Of the scales with the fewest excess decimals, argmin takes the smallest.
    return float(scales[has_excess_decimals(np.outer(scales, values)).sum(axis=1).argmin()])


def _fit_range(values: np.ndarray, buckets: BucketSet) -> np.ndarray:
    ordered = np.sort(values)  # NaN sorts last.
    finite = ordered[ordered.searchsorted(-np.inf, "right") : ordered.searchsorted(np.inf)]
    if buckets.categories is not None or not len(finite):
        return FINITE_RANGE
    tail_count = int(_RANGE_TAIL_FRACTION * len(finite))
    ends = finite[[tail_count, -1 - tail_count]]
    # The model's splits cover seasons that the reference may not.
    splits = buckets.edges[np.abs(buckets.edges) < np.finfo(np.float32).max / 2]
    ends = np.array([splits.min(initial=ends[0]), splits.max(initial=ends[1])])
    # Each end is padded separately, so that one long tail does not widen the other end.
    with np.errstate(over="ignore"):
        return np.nan_to_num(ends + _RANGE_PADDING * (ends - finite[len(finite) // 2]))
