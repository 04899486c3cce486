"""Compare a batch with the reference by bucket: Wasserstein scores and their permutation test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swift_airflow.core.drift.baseline import DriftBaseline
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.outputs import compute_mean_prediction, count_output_buckets
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.stats.significance import (
    compute_p_values,
    compute_permutation_count,
    find_significant,
)
from swift_airflow.core.trees.model import Model


@dataclass(frozen=True, eq=False)
class Histograms:
    """One side of a comparison: the reference or a batch."""

    counts: Counts
    features: list[np.ndarray]  # Bucket counts, by used feature.
    outputs: list[np.ndarray]
    mean_prediction: np.ndarray

    @cached_property
    def row_count(self) -> int:
        return int(self.counts.row_counts[0])

    @property
    def columns(self) -> list[np.ndarray]:
        return self.features + self.outputs


@dataclass(frozen=True, eq=False)
class Comparison:
    """Arrays are lazy, and indexed by column: the used features, then the outputs."""

    reference: Histograms
    current: Histograms
    distances: list[WassersteinDistance]
    is_monitored: np.ndarray  # The columns that the multiple-testing correction counts.
    settings: EvaluationSettings

    @cached_property
    def scores(self) -> np.ndarray:
        columns = zip(self.distances, self.reference.columns, self.current.columns, strict=True)
        return np.array([distance.compute_distance(old, new) for distance, old, new in columns])

    @cached_property
    def p_values(self) -> np.ndarray:
        settings = self.settings
        permutation_count = compute_permutation_count(
            settings.n_permutations, len(self.distances), settings.alpha
        )
        feature_count = len(self.reference.features)
        # The outputs cover only a sample of the rows, so they are permuted separately.
        parts = [
            (self.distances[:feature_count], self.reference.features, self.current.features),
            (self.distances[feature_count:], self.reference.outputs, self.current.outputs),
        ]
        seed = settings.random_state
        return np.concatenate([compute_p_values(*part, permutation_count, seed) for part in parts])

    @cached_property
    def is_significant(self) -> np.ndarray:
        is_significant = np.zeros(len(self.is_monitored), bool)
        is_significant[self.is_monitored] = find_significant(
            self.p_values[self.is_monitored], self.settings.alpha, self.settings.correction
        )
        return is_significant


def build_histograms(
    model: Model, baseline: DriftBaseline, batch: Batch | None = None
) -> Histograms:
    """Build the histograms of `batch`, or of the reference if it is None."""
    outputs = baseline.outputs
    if batch is None:
        features = model.columns.split_by_feature(baseline.counts.bucket_counts[0])
        return Histograms(baseline.counts, features, outputs.counts, outputs.mean_prediction)
    return Histograms(
        counts=batch.counts,
        features=model.columns.split_by_feature(batch.counts.bucket_counts[0]),
        outputs=count_output_buckets(outputs.bucket_sets, batch.sample),
        mean_prediction=compute_mean_prediction(batch.sample, model.objective),
    )
