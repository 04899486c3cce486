"""A feature's distribution in its baseline periods, and in the evaluated one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from swift_airflow.core.diagnosis.distributions import NumericBaseline
from swift_airflow.core.diagnosis.selection import Condition, match_conditions
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.bins import BIN_COUNT, NULL_BIN, UNSEEN_BIN, VALUE_BIN_COUNT
from swift_airflow.core.drift.invariants import build_violation
from swift_airflow.core.drift.quantization import estimate_category_fractions
from swift_airflow.core.reference import Reference
from swift_airflow.core.stats.counts import INFINITE, Counts
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.core.trees.buckets import BucketSet


@dataclass(frozen=True, eq=False)
class Distribution:
    """A feature's histogram, and the statistics of its non-null values."""

    fractions: np.ndarray  # (bins,)
    minimum: float
    maximum: float
    mean: float

    @classmethod
    def from_counts(cls, counts: Counts, feature_index: int) -> Self:
        """Build it from the bin counts of a single group."""
        by_bin = counts.bucket_counts[0].reshape(-1, BIN_COUNT)[feature_index]
        infinite_count = counts.out_of_range_counts[0, feature_index, INFINITE]
        finite_count = by_bin.sum() - by_bin[NULL_BIN] - infinite_count
        return cls(
            fractions=by_bin / max(by_bin.sum(), 1),
            minimum=float(counts.minimum[0, feature_index]),
            maximum=float(counts.maximum[0, feature_index]),
            mean=float(counts.sums[0, feature_index] / max(finite_count, 1)),
        )

    @classmethod
    def from_statistics(
        cls, reference: Reference, feature_index: int, summaries: np.ndarray, profiles: np.ndarray
    ) -> Self:
        """Estimate it from the stored statistics of periods, (periods, fields or profile)."""
        columns = reference.model.columns
        buckets = columns.used_bucket_sets[feature_index]
        counts = columns.split_by_feature(reference.drift.counts.bucket_counts[0])[feature_index]
        weights = counts[:-1] + 1e-3
        profiles = profiles[~np.isnan(profiles[:, 0])].astype(float)
        null_fraction = float(summaries[:, field.NULL_FRACTION].mean())
        if buckets.categories is not None:
            unseen_fraction = float(summaries[:, field.UNSEEN_FRACTION].mean())
            if len(profiles):
                hashes = reference.summarizer.category_hashes[feature_index][: len(weights) - 1]
                weights[:-1] = estimate_category_fractions(
                    profiles.mean(axis=0), hashes, weights[:-1]
                )
            weights[:-1] *= (1 - null_fraction - unseen_fraction) / max(weights[:-1].sum(), 1e-300)
            weights[-1] = unseen_fraction
        elif len(profiles):
            weights = buckets.count_by_bucket(profiles.ravel())[:-1].astype(float)
        weights *= (1 - null_fraction) / max(weights.sum(), 1e-300)
        bins = columns.split_by_feature(reference.drift.binning.bucket_bins)[feature_index]
        means = summaries[np.isfinite(summaries[:, field.MEAN]), field.MEAN]
        return cls(
            fractions=np.bincount(bins, np.append(weights, null_fraction), BIN_COUNT),
            minimum=float(np.fmin.reduce(summaries[:, field.MINIMUM], initial=np.inf)),
            maximum=float(np.fmax.reduce(summaries[:, field.MAXIMUM], initial=-np.inf)),
            mean=float(means.mean()) if len(means) else 0.0,
        )

    @property
    def cdf(self) -> np.ndarray:
        """(VALUE_BIN_COUNT,): the cumulative fractions among the rows that have a known value."""
        fractions = self.fractions[:VALUE_BIN_COUNT]
        return np.cumsum(fractions / max(fractions.sum(), 1e-300))


@dataclass(frozen=True, eq=False)
class FeatureChange:
    """A feature's baseline and current distributions."""

    reference: Reference
    feature_index: int  # Among the used features.
    baseline: Distribution
    current: Distribution
    out_of_range_fractions: np.ndarray  # (3,): indexed by BELOW_RANGE, ABOVE_RANGE and INFINITE.
    row_count: int
    unseen_counts: dict[str, int]  # Of the unseen categories that many rows have.
    values: np.ndarray  # The redacted sample: numbers or category codes, with NaN for null.
    shared_values: list[float]  # Those that are exact.
    baseline_profiles: np.ndarray  # (periods, profile)

    @cached_property
    def finite_values(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    @cached_property
    def numeric_baseline(self) -> NumericBaseline | None:
        """None unless both sides have numbers to compare."""
        profiles = self.baseline_profiles[~np.isnan(self.baseline_profiles[:, 0])].astype(float)
        if self.buckets.categories is not None or not len(profiles) or not len(self.finite_values):
            return None
        quantizer = self.reference.drift.binning.quantizer.select_columns([self.feature_index])
        return NumericBaseline(profiles, self.baseline.minimum, self.baseline.maximum, quantizer)

    @property
    def is_within_baseline_range(self) -> bool:
        return (
            self.baseline.minimum <= self.current.minimum
            and self.current.maximum <= self.baseline.maximum
        )

    @property
    def buckets(self) -> BucketSet:
        return self.reference.model.columns.used_bucket_sets[self.feature_index]

    @property
    def fraction_deltas(self) -> np.ndarray:
        """(bins,): the current fractions minus the baseline fractions."""
        return self.current.fractions - self.baseline.fractions

    @property
    def total_variation(self) -> float:
        return float(np.abs(self.fraction_deltas).sum() / 2)

    @cached_property
    def bucket_to_bin(self) -> np.ndarray:
        bucket_bins = self.reference.drift.binning.bucket_bins
        return self.reference.model.columns.split_by_feature(bucket_bins)[self.feature_index]

    @cached_property
    def bin_edges(self) -> np.ndarray:
        """For a numeric feature, the lower edge of each bin but the first."""
        return self.buckets.edges[np.flatnonzero(np.diff(self.bucket_to_bin[:-1]))]

    def compute_matching_fractions(self, conditions: Sequence[Condition]) -> tuple[float, float]:
        """Return the fraction of the rows that meet `conditions`, now and in the baseline."""
        categories = self.buckets.categories
        is_match = match_conditions(conditions, self.values, categories)
        current = float(is_match.sum() / max(len(self.values), 1))
        first = conditions[0]
        if first.kind in ("null", "unseen"):
            bin_index = NULL_BIN if first.kind == "null" else UNSEEN_BIN
            return current, float(self.baseline.fractions[bin_index])
        if categories is not None:
            bin_index = self.bucket_to_bin[[*categories, None].index(first.values[0])]
            return current, float(self.baseline.fractions[bin_index])
        if (baseline := self.numeric_baseline) is None:
            return current, current
        if first.lower is not None and first.lower == first.upper and not first.is_negated:
            return current, float(baseline.compute_masses(first.lower).mean())
        return current, float(match_conditions(conditions, baseline.values).mean())

    def list_far_extremes(self) -> list[CheckResult]:
        """List the extremes that are outside the baseline range by more than its width."""
        baseline, current = self.baseline, self.current
        width = baseline.maximum - baseline.minimum
        pairs = [(baseline.minimum, current.minimum, -1), (baseline.maximum, current.maximum, 1)]
        return [
            build_violation("extreme", bound, extreme)
            for bound, extreme, sign in pairs
            if 0 < width < sign * (extreme - bound) < np.inf
        ]

    def is_significant(self, bin_index: int) -> bool:
        """Return whether a bin's fraction changed by more than three standard errors."""
        fraction = self.baseline.fractions[bin_index]
        variance = max(fraction * (1 - fraction), 0) / max(self.row_count, 1)
        return bool(abs(self.fraction_deltas[bin_index]) > 3 * np.sqrt(variance))

    def find_bin(self, value: float) -> int:
        return int(np.searchsorted(self.bin_edges, value, side="right"))
