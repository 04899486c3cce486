"""Estimate the score of held-out rows against the reference in the absence of drift.

A model's predictions are more extreme on its training rows, and the mean SHAP of a bucket with one
reference row is that row's SHAP value. All reference periods have both biases, so comparing them
with each other cannot measure either.
"""

import numpy as np

from swift_airflow.concurrency import split_range, thread_map
from swift_airflow.core.drift.baseline import DriftBaseline
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.trees.model import Model

_CORRELATION = 0.9  # Between a perturbed value and the original.
_OUTPUT_BIAS_MULTIPLIER = 1.5  # Perturbation removes most, but not all, of the memorization.
_ROW_BITS = 12
_MAX_ROWS = 1 << _ROW_BITS
_SORT_KEY_SCALE = 1 << 20  # Integer steps per standard deviation.
_CHUNK_FEATURES = 16  # This many fit in the CPU cache.


def estimate_in_sample_bias(
    model: Model, baseline: DriftBaseline, bucket_indices: np.ndarray, seed: int
) -> np.ndarray:
    """Estimate the bias of each score, (2 Wasserstein orders, used features + outputs).

    :param bucket_indices: Of a sample of the reference, (used features, rows).
    """
    outputs = baseline.outputs
    feature_counts = model.columns.split_by_feature(baseline.counts.bucket_counts[0])
    histograms = {
        feature: (counts, _shift_singletons(counts))
        for feature, counts in enumerate(feature_counts)
        if (counts == 1).any()
    }
    values = [model.forest.compute_margins(rows) for rows in perturb_ranks(bucket_indices, seed)]
    original, perturbed = map(model.objective.predict, values) if outputs.are_logged else values
    for output, buckets in enumerate(outputs.bucket_sets):
        histograms[len(feature_counts) + output] = (
            buckets.count_by_bucket(original[:, output]),
            buckets.count_by_bucket(perturbed[:, output]),
        )
    bucket_sets = model.columns.used_bucket_sets + outputs.bucket_sets
    scores = np.zeros((2, len(bucket_sets)))
    for column, pair in histograms.items():
        for order in (1, 2):
            distance = WassersteinDistance(bucket_sets[column].mean_shap_by_output, order)
            scores[order - 1, column] = distance.compute_distance(*pair)
    scores[:, len(feature_counts) :] *= _OUTPUT_BIAS_MULTIPLIER
    return scores


def perturb_ranks(bucket_indices: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample `bucket_indices`, (features, rows), and add a copy with nearby ranks swapped.

    The noise has the features' correlations, so the copy preserves each feature's counts exactly,
    and the dependence between features approximately.
    """
    rng = np.random.default_rng(seed)
    original = bucket_indices.take(rng.permutation(bucket_indices.shape[1])[:_MAX_ROWS], axis=1)
    normal_scores = np.sort(rng.normal(size=original.shape[1])).astype(np.float32)
    perturbed = np.empty_like(original)

    def perturb_features(span: tuple[int, int]) -> None:
        features = slice(*span)
        values = original[features]
        tiebreaks = np.random.default_rng([seed, span[0]]).integers(_MAX_ROWS, size=values.shape)
        order = _argsort_rows(values.astype(np.int64) * _MAX_ROWS + tiebreaks)
        scores = np.empty(values.shape, np.float32)
        scores.put(order, normal_scores)
        # Another row's scores are noise with the right correlations.
        noisy = _CORRELATION * scores + (1 - _CORRELATION**2) ** 0.5 * np.roll(scores, 1, axis=1)
        noisy_order = _argsort_rows((noisy * _SORT_KEY_SCALE).astype(np.int64))
        perturbed[features].put(noisy_order, values.take(order))

    thread_map(perturb_features, split_range(len(original), _CHUNK_FEATURES))
    return original, perturbed


def _argsort_rows(keys: np.ndarray) -> np.ndarray:
    """Return the flat indices that sort each feature's `keys`, (features, rows).

    Sorting keys with the row index in their low bits is several times faster than `argsort`.
    """
    feature_count, row_count = keys.shape
    packed = np.sort((keys << _ROW_BITS) | np.arange(row_count), axis=1)
    return (packed & (_MAX_ROWS - 1)) + row_count * np.arange(feature_count)[:, None]


def _shift_singletons(counts: np.ndarray) -> np.ndarray:
    """Simulate a held-out sample by moving each bucket's only row to the next bucket.

    By the Good-Turing estimate, as many new rows fall in empty buckets as there are singletons.
    """
    singletons = (counts == 1).astype(counts.dtype)
    singletons[-2:] = 0
    return counts - singletons + np.roll(singletons, 1)
