"""Estimate the effect of a fault on the predictions.

The correct values are unknown, so they are imputed in a sample of the batch, with the smallest
change that restores each faulty feature's baseline distribution. The forest predicts both versions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.bins import BIN_COUNT, Binning
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import Segment
from swift_airflow.core.trees.buckets import Columns

_SAMPLE_SIZE = 4000
_MIN_INTACT_FRACTION = 0.2  # To impute from the batch's intact rows instead of the baseline.
_MIN_OVERWRITE_FRACTION = 0.7  # Of the surplus, in one bin: values were overwritten, not shifted.


@dataclass(frozen=True, eq=False)
class Fault:
    """One faulty feature, in all rows or in a segment."""

    feature: int  # An index into the used features.
    baseline_fractions: np.ndarray  # (bins,), of those rows in the baseline periods
    current_fractions: np.ndarray
    fill_bin: int | None = None  # The bin of a null or a default that replaced some values.
    is_wrong_join: bool = False
    segment: Segment | None = None
    row_fraction: float = 1.0  # The segment's.


@dataclass(frozen=True)
class Impact:
    """The estimated effect of the drifted features on the predictions, as means over all rows.

    :param prediction_change: The absolute change. For multiclass, the probability that moved.
    :param prediction_size: The absolute prediction without the fault.
    :param changed_decisions: The fraction of rows that crossed `decision_threshold` or changed
        class. None if there are no decisions.
    """

    prediction_change: float
    prediction_size: float
    changed_decisions: float | None


def estimate_impact(
    reference: Reference, batch: Batch, faults: Sequence[Fault], decision_threshold: float | None
) -> Impact:
    """Estimate the joint effect of the faults."""
    rng = np.random.default_rng(reference.seed)
    columns = reference.model.columns
    bucket_bins = columns.split_by_feature(reference.drift.binning.bucket_bins)
    reference_counts = columns.split_by_feature(reference.drift.counts.bucket_counts[0])
    batch_counts = columns.split_by_feature(batch.counts.bucket_counts[0])

    # A small batch's rows are repeated, each time with different imputed values.
    rows = np.resize(rng.permutation(len(batch.sample.margins)), _SAMPLE_SIZE)
    if batch.sample.codes.size:
        observed = _find_buckets(columns, reference.drift.binning, batch.sample.codes[rows])
    else:  # Formats 1 and 2 sampled no values.
        draws = [_invert_cdf(counts, rng.random(_SAMPLE_SIZE)) for counts in batch_counts]
        observed = np.array(draws, np.int32)

    faulty = observed.copy()
    repaired = observed.copy()
    masks: dict[Segment | None, np.ndarray] = {}
    for fault in faults:
        index = fault.feature
        mask = masks.setdefault(fault.segment, rng.random(_SAMPLE_SIZE) < fault.row_fraction)
        bins = bucket_bins[index][observed[index, mask]]
        if fault.segment:
            # The sample does not record segments, so random rows represent this one.
            bins = _invert_cdf(fault.current_fractions, rng.random(len(bins)))
            faulty[index, mask] = _sample_buckets(
                bins, bucket_bins[index], batch_counts[index], rng
            )
        is_numeric = columns.used_bucket_sets[index].categories is None
        imputed_bins = _impute_bins(bins, fault, is_numeric, rng)
        imputed = _sample_buckets(imputed_bins, bucket_bins[index], reference_counts[index], rng)
        repaired[index, mask] = np.where(imputed_bins == bins, faulty[index, mask], imputed)

    forest = reference.model.forest
    # The sample is quantized, and has no offsets. The true margins correct for both.
    correction = batch.sample.margins[rows] - forest.compute_margins(observed)
    served = forest.objective.predict(forest.compute_margins(faulty) + correction)
    expected = forest.objective.predict(forest.compute_margins(repaired) + correction)
    change = float(np.abs(served - expected).sum(axis=1).mean())
    size = float(np.abs(expected).mean())
    if served.shape[1] > 1:
        changed = served.argmax(axis=1) != expected.argmax(axis=1)
        return Impact(change / 2, size, float(changed.mean()))
    if decision_threshold is None or not forest.objective.is_classifier:
        return Impact(change, size, None)
    changed = (served >= decision_threshold) != (expected >= decision_threshold)
    return Impact(change, size, float(changed.mean()))


def _find_buckets(columns: Columns, binning: Binning, codes: np.ndarray) -> np.ndarray:
    """Return the buckets of a quantized sample, (used features, rows). Few are off by one."""
    values = binning.quantizer.decode(codes).T
    rounded = np.rint(values * binning.decimal_scales[:, None]) / binning.decimal_scales[:, None]
    # Rounding restores a discrete value, which may lie exactly on an edge.
    is_near = np.abs(rounded - values) < binning.quantizer.scales[:, None] / 32
    pairs = zip(columns.used_bucket_sets, np.where(is_near, rounded, values), strict=True)
    return np.array([buckets.find_buckets(np.ascontiguousarray(row)) for buckets, row in pairs])


def _impute_bins(
    bins: np.ndarray, fault: Fault, is_numeric: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return plausible bins for the rows without the fault."""
    current = fault.current_fractions
    baseline = fault.baseline_fractions
    uniform = rng.random(len(bins))
    if fault.is_wrong_join:
        return _invert_cdf(current, uniform)
    surplus = np.maximum(current - baseline, 0)
    if not surplus.any():
        return bins
    is_surplus = uniform * current[bins] < surplus[bins]
    if fault.fill_bin is not None:
        is_intact = np.arange(BIN_COUNT) != fault.fill_bin
        is_surplus &= ~is_intact[bins]
        # The intact rows reflect this period's conditions better than the baseline does.
        has_enough = current[is_intact].sum() >= _MIN_INTACT_FRACTION
        target = (current if has_enough else baseline) * is_intact
    elif is_numeric and surplus.max() < _MIN_OVERWRITE_FRACTION * surplus.sum():
        return _invert_cdf(baseline, np.cumsum(current)[bins] - uniform * current[bins])
    else:
        target = np.maximum(baseline - current, 0)
    return np.where(is_surplus, _invert_cdf(target, rng.random(len(bins))), bins)


def _sample_buckets(
    bins: np.ndarray, bucket_bins: np.ndarray, counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw one bucket of each of `bins`, with probability proportional to `counts`."""
    order = np.argsort(bucket_bins, kind="stable")
    weights = counts[order] + 1e-3  # A bin may be empty in `counts`.
    totals = np.bincount(bucket_bins[order], weights, BIN_COUNT)
    cumulative = np.cumsum(totals)[bins] - rng.uniform(0.001, 0.999, len(bins)) * totals[bins]
    return order[_invert_cdf(weights, cumulative / weights.sum())]


def _invert_cdf(weights: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the index into `weights` at each of `quantiles`."""
    cumulative = np.cumsum(weights)
    indices = np.searchsorted(cumulative, quantiles * cumulative[-1], side="right")
    return np.minimum(indices, len(weights) - 1)
