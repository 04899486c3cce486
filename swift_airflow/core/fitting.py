"""Fits a reference from a sample of its rows and one pass over all of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from swift_airflow.core.bucket_shap import MAX_EXPLAINED_ROWS, BucketShapEstimator
from swift_airflow.core.drift.baseline import ExcludedPeriod
from swift_airflow.core.drift.baseline_fitting import PeriodBatch, fit_drift_baseline
from swift_airflow.core.drift.batch_accumulator import BatchAccumulator
from swift_airflow.core.drift.bins import fit_binning
from swift_airflow.core.loss.accumulator import LossAccumulator
from swift_airflow.core.loss.baseline import fit_loss_baseline, sample_background
from swift_airflow.core.periods import Period
from swift_airflow.core.reference import Reference, compute_fingerprint
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.core.stats.sampling import BernoulliSample
from swift_airflow.core.transform import replace_mean_shap, sample_synthetic_shap
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.treeshap import TreeShap

_PREDICTION_SAMPLE_SIZE = 100_000  # The reference's predictions come from a sample of this size.

# Takes period labels. Returns them in chronological order, each with its date if it has one.
type PeriodResolver = Callable[[Iterable[str]], dict[str, Period | None]]


def fit_reference(
    model: Model,
    sample: RowChunk,
    chunks: Iterable[RowChunk],
    resolve_periods: PeriodResolver,
    settings: FitSettings,
    evaluation_settings: EvaluationSettings,
    excluded_periods: Sequence[ExcludedPeriod] = (),
) -> Reference:
    """Fit each bucket's mean SHAP value, and the drift and loss baselines.

    :param sample: A uniform sample of the rows in `chunks`, without those of `excluded_periods`.
    :param evaluation_settings: Stored as the reference's defaults.
    :param excluded_periods: Periods with broken features. They contribute only to the baseline
        variation of their other features.
    """
    seed = settings.random_state
    min_rows = evaluation_settings.min_rows
    explainer = TreeShap(model.forest)
    synthetic_shap = sample_synthetic_shap(model, explainer, sample, settings.n_synthetic, seed)
    sample_buckets = sample.find_buckets(model)
    binning = fit_binning(model, sample, sample_buckets, synthetic_shap)
    logged_count = model.output_count if settings.prediction_columns else 0
    accumulator = BatchAccumulator(model, binning, logged_count, seed, _PREDICTION_SAMPLE_SIZE)
    shap_sample = BernoulliSample(MAX_EXPLAINED_ROWS, sample.positions, seed)
    shap_estimator = BucketShapEstimator(explainer, synthetic_shap, shap_sample)
    losses = LossAccumulator(
        model, settings.background_size, seed, evaluation_settings.decision_threshold
    )
    for chunk in chunks:
        buckets = accumulator.add(chunk)
        if excluded_periods:
            included = find_included_rows(chunk, excluded_periods)
            chunk = chunk.take(included)
            buckets = buckets[:, included]
        if chunk.labels is not None:
            losses.add(chunk, buckets, chunk.compute_margins(model, buckets))
        shap_estimator.add(buckets, chunk.positions)

    statistics = shap_estimator.compute_statistics()
    fill_values = np.concatenate([np.empty((0, model.output_count)), *synthetic_shap])
    model = _assign_mean_shap(model, statistics.compute_mean_shap(fill_values))
    batches = accumulator.build_batches()
    period_by_label = resolve_periods(
        [label for label, batch in batches.items() if batch.row_count]
    )
    periods = [
        PeriodBatch(label, period, batches[label]) for label, period in period_by_label.items()
    ]
    mean_abs_shap = statistics.compute_mean_abs_shap()
    background = sample_background(losses, sample_buckets, settings.background_size)
    drift = fit_drift_baseline(
        model, binning, periods, excluded_periods, mean_abs_shap, sample_buckets, min_rows, seed
    )
    return Reference(
        name=settings.name or "model",
        model=model,
        shap_std=statistics.compute_shap_std(),
        mean_abs_shap=mean_abs_shap,
        drift=drift,
        fingerprint=compute_fingerprint(model, drift),
        background=background,
        loss=fit_loss_baseline(losses, background, period_by_label, min_rows),
        settings=evaluation_settings,
        seed=seed,
        notes=[],
    )


def find_included_rows(chunk: RowChunk, excluded_periods: Sequence[ExcludedPeriod]) -> np.ndarray:
    """Return the indices of the rows outside `excluded_periods`."""
    assert chunk.periods is not None
    excluded_labels = {period.label for period in excluded_periods}
    is_included = np.array([label not in excluded_labels for label in chunk.periods.keys])
    return np.flatnonzero(is_included[chunk.periods.indices])


def _assign_mean_shap(model: Model, mean_shap: np.ndarray) -> Model:
    """Return a copy of `model` with `mean_shap` (all buckets, outputs). Unused columns get 0."""
    columns = model.columns
    by_index = dict(zip(columns.used_indices, columns.split_by_feature(mean_shap), strict=True))
    bucket_sets = []
    for index, bucket_set in enumerate(columns.bucket_sets):
        zeros = np.zeros((len(bucket_set), model.output_count))
        bucket_sets.append(replace_mean_shap(bucket_set, by_index.get(index, zeros)))
    return replace(model, columns=replace(columns, bucket_sets=bucket_sets))
