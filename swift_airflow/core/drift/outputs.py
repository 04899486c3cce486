"""The model's outputs, which are monitored like features whose SHAP values are their own values."""

from dataclasses import dataclass, replace

import numpy as np

from swift_airflow.core.drift.batch import SampledRows
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.objective import Objective

PREDICTION = "prediction"  # The column name of the model's outputs.

_OUTPUT_QUANTILE_COUNT = 64


@dataclass(frozen=True, eq=False)
class OutputDistribution:
    """The distribution of the reference's outputs. Each list has one entry per output."""

    bucket_sets: list[BucketSet]
    counts: list[np.ndarray]
    std: float  # Averaged over the outputs.
    mean_prediction: np.ndarray
    are_logged: bool  # True if the outputs are logged predictions, False if they are margins.


def get_monitored_outputs(sample: SampledRows) -> np.ndarray:
    """Return the logged predictions, or the margins if none are logged, (rows, outputs)."""
    return sample.logged if sample.logged.shape[1] else sample.margins


def get_predictions(sample: SampledRows, objective: Objective) -> np.ndarray:
    """Return the served predictions, (rows, outputs), without rows whose log entry is missing."""
    if not sample.logged.shape[1]:
        return objective.predict(sample.margins)
    return sample.logged[np.isfinite(sample.logged).all(axis=1)]


def compute_mean_prediction(sample: SampledRows, objective: Objective) -> np.ndarray:
    """Compute the mean of each output; zeros if there are no rows."""
    predictions = get_predictions(sample, objective)
    return predictions.sum(axis=0) / max(len(predictions), 1)


def count_output_buckets(bucket_sets: list[BucketSet], sample: SampledRows) -> list[np.ndarray]:
    """Count the sample's monitored outputs by bucket, with one array per output."""
    columns = zip(bucket_sets, get_monitored_outputs(sample).T, strict=True)
    return [buckets.count_by_bucket(values) for buckets, values in columns]


def fit_output_distribution(sample: SampledRows, objective: Objective) -> OutputDistribution:
    """Fit quantile buckets to the outputs of a sample of the reference."""
    finite_values = [values[np.isfinite(values)] for values in get_monitored_outputs(sample).T]
    bucket_sets = [_fit_quantile_buckets(values) for values in finite_values]
    return OutputDistribution(
        bucket_sets=bucket_sets,
        counts=count_output_buckets(bucket_sets, sample),
        std=float(np.mean([values.std() for values in finite_values])),
        mean_prediction=compute_mean_prediction(sample, objective),
        are_logged=bool(sample.logged.shape[1]),
    )


def _fit_quantile_buckets(values: np.ndarray) -> BucketSet:
    # The tails get finer buckets, because a heavy tail holds most of the variance.
    tails = 1 / (_OUTPUT_QUANTILE_COUNT * np.array([2, 4, 8]))
    body = np.linspace(0, 1, _OUTPUT_QUANTILE_COUNT + 1)[1:-1]
    edges = np.unique(np.quantile(values, np.concatenate([body, tails, 1 - tails]), method="lower"))
    buckets = BucketSet(PREDICTION, np.nextafter(edges[edges < values.max()], np.inf))
    indices = buckets.find_buckets(values)
    sums = np.bincount(indices, values, len(buckets))
    counts = np.bincount(indices, minlength=len(buckets))
    return replace(buckets, mean_shap=sums / np.maximum(counts, 1))
