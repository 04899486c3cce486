"""Compute one period's loss statistics: mean attributions and metrics, for each segment."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, NamedTuple, Self

import numpy as np

from swift_airflow.core.loss import policy
from swift_airflow.core.loss.accumulator import LossAccumulator
from swift_airflow.core.loss.decomposition import ExplainedSample, LabelMoments
from swift_airflow.core.periods import Frequency, Period
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.metrics import TaskType

LOSS_METRIC = "loss"
MINORITY_FRACTION = "minority_fraction"  # The fraction of rows outside the most frequent class.

_MIN_SUMMARY_ROWS = 10  # The mean and spread of fewer labels could reveal one of them.
MAX_SEGMENTS = 100  # For each column. The largest are kept.


@dataclass(frozen=True)
class MetricRule:
    """How one metric is evaluated. Its minimum threshold is `min_change * unit`.

    :param min_change_unit: A metric, for its baseline value; `MINORITY_FRACTION`; or None, for 1.
    :param depends_on_label_mix: Whether it changes when the labels of one class are delayed.
    """

    worse_direction: Literal["higher", "lower", "either"]
    min_change: float
    min_change_unit: str | None = None
    depends_on_label_mix: bool = True
    uses_decision_threshold: bool = False


# `LossStatistics.values` is stored in this order, so append new metrics at the end.
METRIC_RULES = {
    LOSS_METRIC: MetricRule("higher", 0.1, LOSS_METRIC),
    "auc": MetricRule("lower", 0.02, depends_on_label_mix=False),
    "average_precision": MetricRule("lower", 0.1, "average_precision"),
    "calibration_error": MetricRule("higher", 0.25, MINORITY_FRACTION),
    "accuracy": MetricRule("lower", 0.02, uses_decision_threshold=True),
    "precision": MetricRule("lower", 0.1, "precision", uses_decision_threshold=True),
    "recall": MetricRule(
        "lower", 0.1, "recall", depends_on_label_mix=False, uses_decision_threshold=True
    ),
    "flag_rate": MetricRule("either", 0.25, "flag_rate", uses_decision_threshold=True),
    "rmse": MetricRule("higher", 0.1, "rmse", depends_on_label_mix=False),
    "mae": MetricRule("higher", 0.1, "mae", depends_on_label_mix=False),
    # For a binary model, the minimum is that of `calibration_error`.
    "bias": MetricRule("either", 0.25, "rmse"),
}


_USES_THRESHOLD = np.array([rule.uses_decision_threshold for rule in METRIC_RULES.values()])
DEPENDS_ON_LABEL_MIX = np.array([rule.depends_on_label_mix for rule in METRIC_RULES.values()])
_DIRECTIONS = np.array([rule.worse_direction for rule in METRIC_RULES.values()])


class LabelSummary(NamedTuple):
    """The distribution of a period's labels."""

    mean: float
    std: float
    correlation: float  # With the predictions. For multiclass, over all classes.


@dataclass(frozen=True, eq=False)
class LossStatistics:
    """One period's statistics. Its groups are all rows, then each of `segments`."""

    row_count: int
    labelled_row_count: int
    class_counts: np.ndarray  # For a regression: the rows with the minimum label, and the others.
    segments: list[Segment]
    # (groups, used features + metrics); NaN where undefined. A feature's value is its mean
    # attribution, reweighted to the reference's label mix.
    values: np.ndarray
    # (groups, 2): the effective sample size of the values that do not depend on the label mix,
    # and the row count of the others.
    effective_sizes: np.ndarray
    decision_threshold: float | None = None  # The one that the metrics were computed with.
    has_label_selection_bias: bool = False  # Whether having a label depends on the prediction.
    drift_ratios: list[float] = field(default_factory=list)  # Above 1, a used feature drifted.
    feature_names: list[str] = field(default_factory=list)  # Empty in formats 1 and 2.
    reference_fingerprint: str = ""  # Equal if the model, background and label mix are.
    label: str | None = None
    start: datetime | None = None  # Naive, in the monitor's time zone.
    frequency: Frequency | None = None
    label_summary: LabelSummary | None = None
    is_fold: bool = False  # Whether it is a random part of a reference without periods.
    label_age: int | None = None  # In days since the period's end. None once labels are mature.
    earlier_versions: list[LossStatistics] = field(default_factory=list)  # At lower label ages.

    @property
    def feature_count(self) -> int:
        return self.values.shape[1] - len(METRIC_RULES)

    @property
    def labelled_fraction(self) -> float:
        return self.labelled_row_count / max(self.row_count, 1)

    @property
    def is_regression(self) -> bool:
        return not np.isnan(self.values[0, self.get_column("rmse")])

    @property
    def periods_per_day(self) -> int:
        """The factor by which a window of hours is longer than any other."""
        return 24 if self.frequency == "hourly" else 1

    @property
    def phase(self) -> int:
        """The weekday or the month, from 0."""
        if self.start is None or self.frequency == "weekly":
            return 0
        return self.start.month - 1 if self.frequency == "monthly" else self.start.weekday()

    def get_column(self, metric: str) -> int:
        return self.feature_count + list(METRIC_RULES).index(metric)

    def build_mask(self, features: Collection[str], metrics: Collection[str]) -> np.ndarray:
        """Mask the columns of the named features and metrics."""
        mask = [name in features for name in self.feature_names]
        return np.array(mask + [name in metrics for name in METRIC_RULES])

    def get_worse_signs(self, changes: np.ndarray) -> np.ndarray:
        """Return the factors, 1 or -1, that make `changes` of `values` positive if worse."""
        directions = np.append(["higher"] * self.feature_count, _DIRECTIONS)
        return np.where((directions == "lower") | ((directions == "either") & (changes < 0)), -1, 1)

    def is_same_task(self, other: LossStatistics) -> bool:
        """Return whether the two can be of models that predict the same labels."""
        return len(self.class_counts) == len(other.class_counts)

    def with_period(self, label: str | None, period: Period | None) -> Self:
        if period is None:
            return replace(self, label=label)
        start = period.start.replace(tzinfo=None)
        return replace(self, label=period.label, start=start, frequency=period.frequency)

    def with_earlier_versions(self, previous: LossStatistics | None) -> Self:
        """Keep the versions of this period's `previous` statistics that have younger labels."""
        if previous is None or previous.reference_fingerprint != self.reference_fingerprint:
            return self
        versions: list[LossStatistics] = []
        for version in [*previous.earlier_versions, replace(previous, earlier_versions=[])]:
            age = version.label_age
            is_younger = age is not None and (self.label_age is None or age < self.label_age)
            if is_younger and not (versions and _is_like_age(versions[-1].label_age, age)):
                versions.append(version)
        return replace(self, earlier_versions=versions)

    def find_version(self, label_age: int | None) -> LossStatistics | None:
        """Return these statistics as they were with labels of about `label_age`."""
        versions = [self, *self.earlier_versions]
        return next((item for item in versions if _is_like_age(item.label_age, label_age)), None)

    def align_periods(self, periods: Sequence[LossStatistics]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and sample sizes of `periods`, (periods, *self.values.shape).

        A value is NaN if its period lacks the segment or the feature, or has another threshold.
        """
        values = np.full((len(periods), *self.values.shape), np.nan)
        sizes = np.ones((*values.shape[:2], 2))
        groups = {segment: group for group, segment in enumerate([None, *self.segments])}
        for index, period in enumerate(periods):
            period_values = self._align_columns(period)
            if period.segments == self.segments:
                values[index], sizes[index] = period_values, period.effective_sizes
                continue
            for source, segment in enumerate([None, *period.segments]):
                if segment in groups:
                    values[index, groups[segment]] = period_values[source]
                    sizes[index, groups[segment]] = period.effective_sizes[source]
        return values, sizes[
            ..., np.append(np.zeros(self.feature_count, int), DEPENDS_ON_LABEL_MIX)
        ]

    def _align_columns(self, period: LossStatistics) -> np.ndarray:
        values = period.values
        if period.feature_names != self.feature_names:
            columns = {name: column for column, name in enumerate(period.feature_names)}
            if period.reference_fingerprint == self.reference_fingerprint:
                columns = {name: column for column, name in enumerate(self.feature_names)}
            padded = np.column_stack([values, np.full(len(values), np.nan)])
            features = padded[:, [columns.get(name, -1) for name in self.feature_names]]
            values = np.hstack([features, values[:, period.feature_count :]])
        if period.decision_threshold != self.decision_threshold:
            values = values.copy()
            values[:, self.feature_count :][:, _USES_THRESHOLD] = np.nan
        return values


def _is_like_age(age: int | None, other: int | None) -> bool:
    if age is None or other is None:
        return age == other
    return abs(age - other) <= policy.AGE_TOLERANCE * max(age, other)


@dataclass(frozen=True, eq=False)
class ReferenceLabelMoments:
    """The reference's label mix, overall and by segment."""

    overall: LabelMoments
    segments: list[Segment]
    by_segment: list[LabelMoments]

    def get_moments(self, segment: Segment | None) -> LabelMoments:
        """Return the segment's moments, or the overall ones for None or an unknown segment."""
        if segment is None or segment not in self.segments:
            return self.overall
        return self.by_segment[self.segments.index(segment)]


def iter_segment_rows(
    accumulator: LossAccumulator, explained: ExplainedSample, indices: np.ndarray
) -> Iterator[tuple[Segment, np.ndarray]]:
    """Split `indices` into `explained.rows` by segment, and yield those with enough rows."""
    columns = explained.rows.segment_indices[indices].T
    for segments, column in zip(accumulator.segment_keys, columns, strict=True):
        counts = np.bincount(column[column >= 0])
        largest = np.argsort(-counts, kind="stable")[:MAX_SEGMENTS]
        separate = largest[counts[largest] >= policy.MIN_SEGMENT_ROWS]
        for index in separate:
            yield segments[index], indices[column == index]
        pooled = indices[(column >= 0) & ~np.isin(column, separate)]
        if len(separate) and len(pooled) >= policy.MIN_SEGMENT_ROWS:
            yield Segment(segments[0].column, None, is_pool=True), pooled


def compute_group_statistics(
    accumulator: LossAccumulator,
    explained: ExplainedSample,
    indices: np.ndarray,
    overall_metrics: Mapping[str, float],
    moments: ReferenceLabelMoments | None,
) -> tuple[list[Segment], np.ndarray, np.ndarray]:
    """Compute the `segments`, `values` and `effective_sizes` of `LossStatistics`.

    :param indices: The period's rows in `explained.rows`.
    :param moments: The label mix to reweight the attributions to; None for equal weights.
    """
    segments = dict(iter_segment_rows(accumulator, explained, indices))
    groups = [(None, indices[indices < explained.uniform_row_count]), *segments.items()]
    values = []
    sizes = []
    for segment, rows in groups:
        means, size = compute_weighted_attributions(
            explained.attributions[rows],
            explained.label_covariates[rows],
            moments.get_moments(segment) if moments else None,
            accumulator.task,
        )
        metrics = {LOSS_METRIC: explained.rows.losses[rows].mean()} if segment else overall_metrics
        values.append(np.append(means, [metrics.get(name, np.nan) for name in METRIC_RULES]))
        sizes.append([size, len(rows)])
    return list(segments), np.array(values), np.array(sizes)


def compute_weighted_attributions(
    attributions: np.ndarray, covariates: np.ndarray, moments: LabelMoments | None, task: TaskType
) -> tuple[np.ndarray, float]:
    """Average `attributions` at the label mix `moments`. Return their effective sample size too."""
    if moments is None:
        return attributions.mean(axis=0), len(attributions)
    weights = moments.compute_weights(covariates)
    variances = np.ones(len(weights))
    if task != "regression" and moments.variances.any():
        if not np.ptp(covariates, axis=0).any():  # No weights give one class the mix of several.
            return np.full(attributions.shape[1], np.nan), 1
        # A rare class has the largest attributions, so its row count decides the noise.
        variances = ((covariates - moments.means) ** 2).sum(axis=1) / moments.variances.sum()
    return weights @ attributions, 1 / (weights**2 @ variances)


def summarize_labels(labels: np.ndarray, scores: np.ndarray) -> LabelSummary | None:
    """Summarize `labels`, (rows,), beside their `scores`, (rows, outputs)."""
    if len(labels) < _MIN_SUMMARY_ROWS:
        return None
    targets = labels[:, None]
    if scores.shape[1] > 1:
        targets = targets == np.arange(scores.shape[1])
    targets, scores = targets - targets.mean(axis=0), scores - scores.mean(axis=0)
    norm = np.linalg.norm(targets) * np.linalg.norm(scores)
    correlation = (targets * scores).sum() / norm if norm else 0
    return LabelSummary(float(labels.mean()), float(labels.std()), float(correlation))


def count_classes(accumulator: LossAccumulator, labels: np.ndarray) -> np.ndarray:
    """Compute `LossStatistics.class_counts` for `labels`."""
    if accumulator.task == "regression":
        return np.bincount(labels > labels.min(), minlength=2)
    return np.bincount(np.rint(labels).astype(int), minlength=len(accumulator.class_counts))
