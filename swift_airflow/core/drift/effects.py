"""Measure how much a change between two distributions of a column matters to the present model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swift_airflow.core.drift.baseline import DriftBaseline
from swift_airflow.core.drift.quantization import get_slots
from swift_airflow.core.drift.statistics import NULL_FRACTION, PROFILE_SIZE
from swift_airflow.core.drift.summarizer import BatchSummarizer


@dataclass(frozen=True, eq=False)
class EffectEstimator:
    """Computes SWIFT scores from stored statistics, as fractions of the margin's spread."""

    summarizer: BatchSummarizer
    baseline: DriftBaseline
    mean_abs_shap: np.ndarray  # (used features,)

    @cached_property
    def importances(self) -> np.ndarray:
        """(columns,): the mean absolute SHAP value, which a column with random values loses."""
        scales = np.maximum(self.baseline.scales, 1e-300)
        return np.append(self.mean_abs_shap, scales[len(self.mean_abs_shap) :]) / scales

    def compute_effect(self, column: int, summaries: np.ndarray, profiles: np.ndarray) -> float:
        """Compute the score of the last period against the others, or infinity if it is unknown.

        :param summaries: (periods + 1, fields)
        :param profiles: (periods + 1, profile)
        """
        null_fractions = summaries[:, NULL_FRACTION]
        null_change = abs(null_fractions[-1] - null_fractions[:-1].mean())
        is_known = ~np.isnan(profiles[:, 0])
        scale = max(self.baseline.scales[column], 1e-300)
        # A null may have an average SHAP value, and still cost its row all that the value told.
        effect = null_change * (self.importances[column] + self._get_null_shap(column) / scale)
        if null_fractions[-1] == 1 or (null_fractions[:-1] == 1).all():
            return float(effect)
        if not is_known[-1] or not is_known[:-1].any():
            return np.inf
        earlier = profiles[:-1][is_known[:-1]]
        if column in self.summarizer.category_hashes:
            changes = np.abs(profiles[-1] - earlier.mean(axis=0)) * self._compute_slot_shap(column)
            distance = changes.reshape(2, -1).sum(axis=1).max()
        else:
            # The median keeps the values of a discrete column, where the mean would fall between.
            quantiles = np.array([np.sort(earlier, axis=0)[len(earlier) // 2], profiles[-1]], float)
            before, after = (np.sort(self._transform(column, row), axis=0) for row in quantiles)
            distance = np.abs(after - before).mean()
        return float(effect + (1 - null_fractions[-1]) * distance / scale)

    def _transform(self, column: int, values: np.ndarray) -> np.ndarray:
        """Replace values by their mean SHAP values, (values, outputs)."""
        if column >= len(self.mean_abs_shap):
            return values[:, None]
        buckets = self.summarizer.model.columns.used_bucket_sets[column]
        return buckets.mean_shap_by_output[buckets.find_buckets(values)]

    def _get_null_shap(self, column: int) -> float:
        if column >= len(self.mean_abs_shap):
            return 0.0
        buckets = self.summarizer.model.columns.used_bucket_sets[column]
        return float(np.abs(buckets.mean_shap_by_output[-1]).mean())

    def _compute_slot_shap(self, column: int) -> np.ndarray:
        """Compute the mean absolute SHAP value of the categories in each slot."""
        columns = self.summarizer.model.columns
        sizes = np.abs(columns.used_bucket_sets[column].mean_shap_by_output).mean(axis=1)
        counts = columns.split_by_feature(self.baseline.counts.bucket_counts[0])[column][:-2] + 1
        slots = get_slots(self.summarizer.category_hashes[column][: len(counts)]).ravel()
        totals = np.bincount(slots, np.tile(counts * sizes[:-2], 2), PROFILE_SIZE)
        weights = np.bincount(slots, np.tile(counts, 2), PROFILE_SIZE)
        return np.where(weights > 0, totals / np.maximum(weights, 1), sizes[-2])
