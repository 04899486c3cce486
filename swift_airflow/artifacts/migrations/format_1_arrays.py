"""Convert references and batches of format 1, whose keys are already renamed.

Such a reference has no counts by period. So its thresholds apply against the pooled reference at
first, and are then learned from the history. It has no labels or metrics by period either, so loss
attributions are compared without adjustment for the label mix.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from swift_airflow.artifacts.arrays import Fields, restore_arrays, unpack_value
from swift_airflow.artifacts.migrations.format_2_arrays import extend_binning
from swift_airflow.core.drift.baseline import DriftBaseline
from swift_airflow.core.drift.baseline_fitting import (
    build_pooled_baseline,
    compute_score_thresholds,
)
from swift_airflow.core.drift.batch import SAMPLE_ROW_COUNT, Batch, SampledRows, SampledSegmentRows
from swift_airflow.core.drift.bins import BIN_COUNT, FINITE_RANGE, Binning, assign_bins
from swift_airflow.core.drift.outputs import OutputDistribution
from swift_airflow.core.drift.summarizer import BatchSummarizer
from swift_airflow.core.loss.baseline import MAX_BASELINE_PERIODS, LossBaseline
from swift_airflow.core.loss.decomposition import LossDecomposition
from swift_airflow.core.loss.statistics import METRIC_RULES, LossStatistics
from swift_airflow.core.reference import Reference, compute_fingerprint
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model

_FOLD_COUNT = 20


@dataclass
class _Counts:
    row_counts: np.ndarray
    bucket_counts: np.ndarray
    out_of_range_counts: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    sums: np.ndarray


@dataclass
class _Batch:
    counts: _Counts
    positions: np.ndarray
    margins: np.ndarray
    unseen_categories: dict[int, list[str]]


@dataclass
class _Periods:
    rows: np.ndarray
    scores: np.ndarray  # (2, periods, columns)


@dataclass
class _Moments:
    count: int
    mean: np.ndarray
    variance: np.ndarray

    def compute_fold_means(self) -> np.ndarray:
        """Return (folds, columns): normal quantiles of the mean of one fold of the rows."""
        z_scores = [NormalDist().inv_cdf((fold + 0.5) / _FOLD_COUNT) for fold in range(_FOLD_COUNT)]
        return self.mean + np.outer(z_scores, np.sqrt(self.variance * _FOLD_COUNT / self.count))


@dataclass
class _Decomposition:
    features: _Moments
    positive_attributions: np.ndarray
    label_mix: float


@dataclass
class _Loss:
    loss: _Moments
    metrics: dict[str, float]
    decomposition: _Decomposition | None
    period_rows: np.ndarray | None
    period_losses: np.ndarray | None
    period_splits: np.ndarray | None


@dataclass
class _Reference:
    name: str
    model: Model
    counts: _Counts
    shap_std: np.ndarray
    mean_abs_shap: np.ndarray
    ranges: np.ndarray
    margin_sd: float
    prediction_sets: list[BucketSet]
    prediction_counts: list[np.ndarray]
    mean_prediction: np.ndarray
    periods: _Periods | None
    allowances: np.ndarray
    background: np.ndarray
    loss: _Loss | None
    settings: EvaluationSettings
    seed: int
    notes: list[str]


def migrate_format_1_batch(fields: Fields) -> Batch:
    """Convert the fields of batch.json. The batch has no segments, sampled values or row sketch."""
    return _convert_batch(unpack_value(_Batch, fields | fields["batch"]))


def migrate_format_1_reference(fields: Fields, arrays: bytes) -> Reference:
    """Convert the content of manifest.json and arrays.bin."""
    model = {"columns": fields["forest"], "forest": fields["forest"]}
    old = restore_arrays(_Reference, fields | {"model": model}, arrays)
    drift = _build_drift_baseline(old)
    return Reference(
        name=old.name,
        model=old.model,
        shap_std=old.shap_std,
        mean_abs_shap=old.mean_abs_shap,
        drift=drift,
        fingerprint=compute_fingerprint(old.model, drift),
        background=old.background,
        loss=_build_loss_baseline(old, old.loss) if old.loss else None,
        settings=old.settings,
        seed=old.seed,
        notes=old.notes,
    )


def _convert_batch(old: _Batch) -> Batch:
    unknown = np.full(old.counts.sums.shape, np.nan)
    counts = Counts(**vars(old.counts), excess_decimal_counts=unknown)
    feature_count = counts.sums.shape[1]
    segment_counts = Counts.zeros(0, feature_count, feature_count * BIN_COUNT)
    no_columns = np.empty((len(old.positions), 0))
    no_codes = no_columns.astype(np.int32)
    sample = SampledRows(old.positions, old.margins, no_columns, no_codes, no_columns)
    no_rows = old.positions[:0]
    segment_sample = SampledSegmentRows(no_rows, no_rows, no_codes[:0], no_columns[:0])
    return Batch(
        counts,
        [],
        segment_counts,
        sample,
        segment_sample,
        np.empty((3, 0)),
        None,
        {},  # The examples have no row counts, so they may be rare.
    )


def _build_drift_baseline(old: _Reference) -> DriftBaseline:
    outputs = OutputDistribution(
        old.prediction_sets, old.prediction_counts, old.margin_sd, old.mean_prediction, False
    )
    summarizer = BatchSummarizer(old.model, _build_binning(old))
    margins = _synthesize_margins(outputs)
    pooled = _convert_batch(_Batch(old.counts, np.arange(len(margins)), margins, {}))
    baseline = build_pooled_baseline(summarizer, outputs, pooled, old.mean_abs_shap, outputs.std)
    baseline = replace(baseline, in_sample_bias=old.allowances)
    if old.periods is None:
        return baseline
    score_thresholds = compute_score_thresholds(old.periods.scores.swapaxes(0, 1), baseline.scales)
    return replace(baseline, period_row_counts=old.periods.rows, score_thresholds=score_thresholds)


def _build_binning(old: _Reference) -> Binning:
    columns = old.model.columns
    fractions = columns.split_by_feature(old.counts.bucket_counts[0] / old.counts.row_counts[0])
    bucket_bins = [np.empty(0, np.uint8)]
    ranges = old.ranges.copy()
    for feature, buckets in enumerate(columns.used_bucket_sets):
        bucket_bins.append(assign_bins(buckets, fractions[feature], buckets.mean_shap_by_output))
        if buckets.categories is not None:
            ranges[feature] = FINITE_RANGE
    return extend_binning(
        old.model, old.mean_abs_shap, np.concatenate(bucket_bins), ranges, np.ones(len(ranges))
    )


def _synthesize_margins(outputs: OutputDistribution) -> np.ndarray:
    """Return (rows, outputs) with the reference's histogram, using each bucket's mean."""
    quantiles = (np.arange(SAMPLE_ROW_COUNT) + 0.5) / SAMPLE_ROW_COUNT
    margins = []
    for buckets, counts in zip(outputs.bucket_sets, outputs.counts, strict=True):
        indices = np.searchsorted(np.cumsum(counts) / counts.sum(), quantiles)
        margins.append(buckets.mean_shap_by_output[indices, 0])
    return np.column_stack(margins)


def _build_loss_baseline(reference: _Reference, old: _Loss) -> LossBaseline:
    if old.period_rows is None or old.period_losses is None:
        row_counts = np.full(_FOLD_COUNT, old.loss.count / _FOLD_COUNT)
        losses = old.loss.compute_fold_means()[:, 0]
        decomposition = old.decomposition
        attributions = decomposition.features.compute_fold_means() if decomposition else None
    else:
        row_counts = old.period_rows
        losses = old.period_losses
        attributions = old.period_splits
    feature_count = len(reference.background)
    values = np.full((len(row_counts), feature_count + len(METRIC_RULES)), np.nan)
    values[:, feature_count] = losses
    if attributions is not None and len(attributions) == len(row_counts):
        values[:, :feature_count] = attributions
    fractions = _estimate_class_fractions(old, reference.mean_prediction)
    periods = [
        LossStatistics(int(size), int(size), fractions * size, [], row[None], np.full((1, 2), size))
        for size, row in zip(row_counts, values, strict=True)
    ]
    return LossBaseline(
        loss=float(old.loss.mean),
        metrics=old.metrics,
        decision_threshold=None,
        decomposition=_convert_decomposition(old),
        periods=periods[-MAX_BASELINE_PERIODS:],
        has_periods=old.period_rows is not None,
        label_moments=None,
        outcomes=None,
        score_quantiles=np.empty(0),
        is_training_data=False,
    )


def _estimate_class_fractions(old: _Loss, mean_prediction: np.ndarray) -> np.ndarray:
    """Use the mean prediction, because format 1 did not count the labels."""
    if "rmse" in old.metrics:
        return np.zeros(2)
    probabilities = mean_prediction.clip(0, 1)
    return probabilities if len(probabilities) > 1 else np.append(1 - probabilities, probabilities)


def _convert_decomposition(old: _Loss) -> LossDecomposition | None:
    if old.decomposition is None:
        return None
    return LossDecomposition(
        row_count=old.decomposition.features.count,
        loss_variance=float(old.loss.variance),
        mean_attributions=old.decomposition.features.mean,
        attribution_variances=old.decomposition.features.variance,
        positive_attributions=old.decomposition.positive_attributions,
        mean_base_value=old.decomposition.label_mix,
        unexplained_loss=0.0,
    )
