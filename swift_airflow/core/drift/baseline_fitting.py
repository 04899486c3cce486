"""Fit a `DriftBaseline` to the reference's periods."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from swift_airflow.concurrency import split_range, thread_map
from swift_airflow.core.drift import policy
from swift_airflow.core.drift.baseline import DriftBaseline, ExcludedPeriod
from swift_airflow.core.drift.batch import Batch, pool_batches
from swift_airflow.core.drift.bins import Binning
from swift_airflow.core.drift.calendar import infer_calendar_rules
from swift_airflow.core.drift.in_sample_bias import estimate_in_sample_bias
from swift_airflow.core.drift.outputs import (
    OutputDistribution,
    count_output_buckets,
    fit_output_distribution,
)
from swift_airflow.core.drift.summarizer import BatchSummarizer
from swift_airflow.core.periods import Period
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.stats.thresholds import (
    DEFAULT_THRESHOLD_FRACTION,
    MIN_PERIODS,
    MIN_THRESHOLD_FRACTION,
    compute_threshold,
)
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model

_MAX_PERIODS = 400  # The latest are kept. A year of days covers every season.
# scale = min(margin std, this * largest mean |SHAP|). In a wide model, no single feature comes
# near the margin's standard deviation.
_MAX_SCALE_MULTIPLIER = 5
# A comparison with pooled rows has no nearest period, so it needs a wider threshold.
_POOLED_QUANTILE = 0.95
_POOLED_MULTIPLIER = 1.6
_MAX_CHUNK_CELLS = 500_000  # Periods * buckets in memory at once.


@dataclass(frozen=True, eq=False)
class PeriodBatch:
    label: str
    period: Period | None
    batch: Batch


def fit_drift_baseline(
    model: Model,
    binning: Binning,
    periods: Sequence[PeriodBatch],
    excluded_periods: Sequence[ExcludedPeriod],
    mean_abs_shap: np.ndarray,
    bucket_indices: np.ndarray,
    min_rows: int,
    seed: int,
) -> DriftBaseline:
    """Fit the baseline to the reference's batches.

    :param model: With `mean_shap` set in its bucket sets.
    :param periods: Oldest first. A reference without periods is a single one.
    :param excluded_periods: The faulty ones among `periods`. Only their statistics are kept.
    :param mean_abs_shap: (used features,)
    :param bucket_indices: Of a sample of the rows, (used features, rows).
    :param min_rows: A smaller period counts towards the pooled rows only.
    """
    excluded_labels = {period.label for period in excluded_periods}
    pooled = pool_batches(
        [period.batch for period in periods if period.label not in excluded_labels]
    )
    large = [period for period in periods if period.batch.row_count >= min_rows]
    is_hourly = any(item.period and item.period.frequency == "hourly" for item in periods)
    max_count = 24 * 2 * policy.RECENT_PERIODS if is_hourly else _MAX_PERIODS
    # A small period is retained for its row count.
    retained = periods[-max_count:] if len(large) >= MIN_PERIODS else []
    valid = [
        item
        for item in retained
        if item.batch.row_count >= min_rows and item.label not in excluded_labels
    ]
    batches = [period.batch for period in valid]
    outputs = fit_output_distribution(pooled.sample, model.objective)
    summarizer = BatchSummarizer(model, binning)
    margin_std = float(pooled.sample.margins.std(axis=0).mean())
    baseline = build_pooled_baseline(summarizer, outputs, pooled, mean_abs_shap, margin_std)
    in_sample_bias = estimate_in_sample_bias(model, baseline, bucket_indices, seed)
    baseline = replace(baseline, in_sample_bias=in_sample_bias)
    if not batches:
        return baseline
    statistics = {
        item.label: summarizer.compute_statistics(item.batch, item.period) for item in retained
    }
    is_numeric = [buckets.categories is None for buckets in model.columns.used_bucket_sets]
    scores = _compute_leave_one_out_scores(model, baseline, batches)
    return replace(
        baseline,
        calendars=infer_calendar_rules([statistics[item.label] for item in valid], is_numeric),
        periods=statistics,
        period_row_counts=np.array([batch.row_count for batch in batches]),
        score_thresholds=compute_score_thresholds(scores, baseline.scales),
        excluded_periods=list(excluded_periods),
    )


def build_pooled_baseline(
    summarizer: BatchSummarizer,
    outputs: OutputDistribution,
    pooled: Batch,
    mean_abs_shap: np.ndarray,
    margin_std: float,
) -> DriftBaseline:
    """Build a baseline without periods, whose thresholds are fixed."""
    feature_scale = min(margin_std, _MAX_SCALE_MULTIPLIER * float(mean_abs_shap.max(initial=0)))
    scales = np.repeat([feature_scale, outputs.std], [len(mean_abs_shap), len(outputs.counts)])
    return DriftBaseline(
        binning=summarizer.binning,
        counts=pooled.counts,
        outputs=outputs,
        calendars=[],
        scales=scales,
        margin_std=margin_std,
        pooled=summarizer.compute_statistics(pooled, None),
        periods={},
        period_row_counts=np.empty(0, np.int64),
        score_thresholds=np.tile(DEFAULT_THRESHOLD_FRACTION * scales, (2, 1)),
        in_sample_bias=np.zeros((2, len(scales))),
        excluded_periods=[],
    )


def compute_score_thresholds(scores: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Compute (2, columns) from the leave-one-out `scores`, (periods, 2, columns)."""
    minimum = MIN_THRESHOLD_FRACTION * scales
    mask = np.ones(scores.shape, bool)
    return compute_threshold(scores, mask, minimum, _POOLED_MULTIPLIER, _POOLED_QUANTILE)


def _compute_leave_one_out_scores(
    model: Model, baseline: DriftBaseline, batches: list[Batch]
) -> np.ndarray:
    """Score each batch against all the others: (periods, 2 Wasserstein orders, columns)."""
    output_sets = baseline.outputs.bucket_sets
    feature_counts = np.concatenate([batch.counts.bucket_counts for batch in batches])
    output_counts = [count_output_buckets(output_sets, batch.sample) for batch in batches]
    by_column = [counts.T for counts in model.columns.split_by_feature(feature_counts.T)]
    by_column += [np.array(counts) for counts in zip(*output_counts, strict=True)]
    columns = zip(model.columns.used_bucket_sets + output_sets, by_column, strict=True)
    return np.stack(thread_map(lambda column: _score_column(*column), columns), axis=-1)


def _score_column(buckets: BucketSet, counts: np.ndarray) -> np.ndarray:
    """Compute leave-one-out scores, (periods, 2), from `counts`, (periods, buckets)."""
    total = counts.sum(axis=0)
    nonempty = np.flatnonzero(total)
    scores = np.empty((len(counts), 2))
    for order in (1, 2):
        distance = WassersteinDistance(buckets.mean_shap_by_output[nonempty], order)
        for start, stop in split_range(len(counts), _MAX_CHUNK_CELLS // len(total)):
            chunk = counts[start:stop, nonempty]
            others = total[nonempty] - chunk
            scores[start:stop, order - 1] = distance.compute_distance(others, chunk)
    return scores
