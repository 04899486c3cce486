"""A fitted reference: the model, its mean SHAP values, and the drift and loss baselines."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from swift_airflow.core.drift.baseline import DriftBaseline
from swift_airflow.core.drift.batch_accumulator import BatchAccumulator
from swift_airflow.core.drift.effects import EffectEstimator
from swift_airflow.core.drift.summarizer import BatchSummarizer
from swift_airflow.core.loss.baseline import LossBaseline
from swift_airflow.core.periods import Frequency
from swift_airflow.core.rows import AuxiliaryColumns
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.trees.model import Model


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    model: Model  # Its bucket sets hold the mean SHAP values.
    shap_std: np.ndarray  # (all buckets, outputs)
    mean_abs_shap: np.ndarray  # (used features,)
    drift: DriftBaseline
    fingerprint: str  # Equal for references with comparable results, whether saved or not.
    background: np.ndarray  # (used features, rows): bucket indices, for loss attributions
    loss: LossBaseline | None
    settings: EvaluationSettings  # The defaults of each evaluation.
    seed: int
    notes: list[str]
    auxiliary_columns: AuxiliaryColumns = field(default_factory=AuxiliaryColumns)
    frequency: Frequency | None = None  # None if its periods are not times.
    timezone: str | None = None

    @property
    def row_count(self) -> int:
        return int(self.drift.counts.row_counts[0])

    @property
    def importances(self) -> np.ndarray:
        total = self.mean_abs_shap.sum()
        return self.mean_abs_shap / total if total > 0 else self.mean_abs_shap

    @cached_property
    def summarizer(self) -> BatchSummarizer:
        return BatchSummarizer(self.model, self.drift.binning)

    @cached_property
    def effects(self) -> EffectEstimator:
        return EffectEstimator(self.summarizer, self.drift, self.mean_abs_shap)

    def create_accumulator(self) -> BatchAccumulator:
        logged_count = self.model.output_count if self.auxiliary_columns.predictions else 0
        return BatchAccumulator(
            self.model,
            self.drift.binning,
            logged_count,
            self.seed,
            known_segments=self.auxiliary_columns.segments,
            samples_values=True,
        )

    def build_distances(self, order: int) -> list[WassersteinDistance]:
        """Build a distance for each used feature, and then for each output."""
        return [
            WassersteinDistance(bucket_set.mean_shap_by_output, order)
            for bucket_set in self.model.columns.used_bucket_sets + self.drift.outputs.bucket_sets
        ]


def compute_fingerprint(model: Model, drift: DriftBaseline, *other_arrays: np.ndarray) -> str:
    """Hash the model, and the reference's counts."""
    arrays = [
        drift.counts.bucket_counts,
        model.forest.leaf_values,
        drift.binning.bucket_bins,
        drift.binning.ranges,
        *other_arrays,
    ]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays))
    for bucket_set in model.columns.used_bucket_sets + drift.outputs.bucket_sets:
        digest.update(bucket_set.name.encode() + bucket_set.edges.tobytes())
    return digest.hexdigest()[:16]
