"""Fit the baseline of losses and metrics to the reference's labelled rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from swift_airflow.core.loss.accumulator import LossAccumulator
from swift_airflow.core.loss.decomposition import (
    ExplainedSample,
    LabelMoments,
    LossDecomposition,
    decompose_loss,
)
from swift_airflow.core.loss.label_coverage import compute_score_keys, detect_label_selection_bias
from swift_airflow.core.loss.statistics import (
    LOSS_METRIC,
    METRIC_RULES,
    LossStatistics,
    ReferenceLabelMoments,
    compute_group_statistics,
    count_classes,
    iter_segment_rows,
    summarize_labels,
)
from swift_airflow.core.loss.training_data import is_training_sample
from swift_airflow.core.periods import Period
from swift_airflow.core.rows import Grouping
from swift_airflow.core.stats.metrics import (
    BinnedOutcomes,
    MetricAccumulator,
    MetricEstimates,
    estimate_metrics,
)
from swift_airflow.core.stats.thresholds import MIN_PERIODS
from swift_airflow.exceptions import InputError

MAX_BASELINE_PERIODS = 56  # Eight weeks of days are enough to estimate their variation.
_MAX_BASELINE_HOURS = 14 * 24

_ROWS_PER_FOLD = 100
_MIN_FOLDS = 10
_SCORE_QUANTILE_COUNT = 200


@dataclass(frozen=True, eq=False)
class LossBaseline:
    """In a reference of format 1, the fields that it did not store are None or empty."""

    loss: float
    metrics: dict[str, float]  # At `decision_threshold`.
    decision_threshold: float | None
    decomposition: LossDecomposition | None
    periods: list[LossStatistics]  # Oldest first.
    has_periods: bool  # If False, `periods` are random folds, which show sampling noise only.
    label_moments: ReferenceLabelMoments | None
    outcomes: BinnedOutcomes | None  # With the same periods.
    score_quantiles: np.ndarray  # Evenly spaced, of the labelled rows' `compute_score_keys`.
    is_training_data: bool
    pooled: LossStatistics | None = None  # Of all its rows, for segments that its periods lack.

    def with_decision_threshold(self, threshold: float | None) -> LossBaseline:
        """Return the baseline with its metrics recomputed for another `decision_threshold`."""
        outcomes = self.outcomes
        if threshold == self.decision_threshold or outcomes is None or outcomes.task != "binary":
            return self
        stale = {name for name, rule in METRIC_RULES.items() if rule.uses_decision_threshold}
        periods = []
        by_period = zip(self.periods, outcomes.row_counts, outcomes.sums, strict=True)
        for period, row_counts, sums in by_period:
            metrics = outcomes.compute_decision_metrics(row_counts, sums, threshold)
            values = period.values.copy()
            for column, name in enumerate(METRIC_RULES, period.feature_count):
                if name in stale:
                    values[0, column] = metrics.get(name, np.nan)
            periods.append(replace(period, values=values, decision_threshold=threshold))
        metrics = {name: value for name, value in self.metrics.items() if name not in stale}
        metrics |= outcomes.compute_decision_metrics(
            outcomes.row_counts.sum(axis=0), outcomes.sums.sum(axis=0), threshold
        )
        return replace(self, metrics=metrics, decision_threshold=threshold, periods=periods)

    def with_label_ages(self, ages: Mapping[str | None, int]) -> LossBaseline:
        """Mark the periods whose labels were immature at the fit, by `ages` in days by label."""
        periods = [replace(period, label_age=ages.get(period.label)) for period in self.periods]
        # Estimates from incomplete outcomes would be too low.
        return replace(self, periods=periods, outcomes=None) if ages else self

    def estimate_metrics(
        self, scores: np.ndarray, row_count: int, threshold: float | None
    ) -> MetricEstimates:
        """Estimate metrics without labels. Training data would be optimistic, so it gives none."""
        scores = scores[np.isfinite(scores).all(axis=1)]
        if self.outcomes is None or self.is_training_data or not len(scores):
            return MetricEstimates({}, {})
        return estimate_metrics(self.outcomes, scores, row_count, threshold)

    def compute_statistics(
        self, accumulator: LossAccumulator, explained: ExplainedSample
    ) -> LossStatistics:
        """Compute a new period's statistics, reweighted to the reference's label mix."""
        sample_size = explained.uniform_row_count
        loss = accumulator.total_loss / accumulator.labelled_row_count
        metrics = accumulator.metric_accumulator.compute_monitored_values() | {LOSS_METRIC: loss}
        segments, values, sizes = compute_group_statistics(
            accumulator, explained, np.arange(len(explained.rows)), metrics, self.label_moments
        )
        # Add what the uniform sample missed, such as a few rows with a very large loss.
        means = explained.decomposition.mean_attributions
        values[0, : len(means)] += means - explained.attributions[:sample_size].mean(axis=0)
        sizes[0, 1] = accumulator.labelled_row_count
        class_counts = accumulator.class_counts
        if accumulator.task == "regression":
            class_counts = count_classes(accumulator, explained.rows.labels[:sample_size])
        has_bias = detect_label_selection_bias(
            *accumulator.get_score_sample(), self.score_quantiles
        )
        return LossStatistics(
            row_count=accumulator.row_count,
            labelled_row_count=accumulator.labelled_row_count,
            class_counts=class_counts,
            segments=segments,
            values=values,
            effective_sizes=sizes,
            decision_threshold=accumulator.decision_threshold,
            has_label_selection_bias=has_bias,
            label_summary=summarize_labels(
                explained.rows.labels[:sample_size], explained.rows.scores[:sample_size]
            ),
        )


def sample_background(
    accumulator: LossAccumulator, bucket_indices: np.ndarray, max_rows: int
) -> np.ndarray:
    """Draw a sample of the reference, (used features, rows), stratified by label.

    :param bucket_indices: The rows to draw from if there are no labels, (used features, rows).
    """
    labels = np.zeros(bucket_indices.shape[1])
    if accumulator.labelled_row_count:
        sample = accumulator.get_sample()
        bucket_indices = sample.bucket_indices.T
        labels = sample.labels
    order = np.lexsort((np.random.default_rng(accumulator.seed).random(len(labels)), labels))
    size = min(max_rows, len(labels))
    return bucket_indices[:, order[((np.arange(size) + 0.5) * len(labels) / size).astype(int)]]


def fit_loss_baseline(
    accumulator: LossAccumulator,
    background: np.ndarray,
    period_by_label: Mapping[str, Period | None],
    min_rows: int,
) -> LossBaseline | None:
    """Fit the baseline. Return None if the reference has no labels or no served predictions.

    :param background: From `sample_background`.
    :param period_by_label: Oldest first.
    :param min_rows: The minimum number of labelled rows, overall and in a period.
    """
    if not accumulator.has_label_column:
        return None
    if accumulator.labelled_row_count < min_rows:
        raise InputError(
            f"The reference must have at least min_rows={min_rows} labelled rows; got "
            f"{accumulator.labelled_row_count}. Add labels, or fit without them.",
            code="too_few_labels",
        )
    is_partial = accumulator.labelled_row_count < accumulator.row_count
    if is_partial and np.count_nonzero(accumulator.class_counts) == 1:
        raise InputError(
            "The reference's labels are all of one class. If a row without a label is negative, "
            "set label_maturity_days, or fill in those labels.",
            code="too_few_labels",
        )
    explained = decompose_loss(accumulator, background)
    sample = explained.get_uniform_sample().rows
    covariates = explained.label_covariates
    segments = dict(iter_segment_rows(accumulator, explained, np.arange(len(explained.rows))))
    moments = ReferenceLabelMoments(
        overall=LabelMoments.from_covariates(covariates[: len(sample)]),
        segments=list(segments),
        by_segment=[LabelMoments.from_covariates(covariates[rows]) for rows in segments.values()],
    )
    periods = _split_into_periods(accumulator, explained, period_by_label, min_rows)
    has_periods = len(periods) >= MIN_PERIODS
    if not has_periods:
        periods = _split_into_folds(accumulator, explained)
    uniform_indices = [indices[indices < len(sample)] for indices, _ in periods.values()]
    threshold = accumulator.decision_threshold
    quantiles = np.linspace(0, 1, _SCORE_QUANTILE_COUNT)
    return LossBaseline(
        loss=accumulator.total_loss / accumulator.labelled_row_count,
        metrics=accumulator.metric_accumulator.compute_metrics(),
        decision_threshold=threshold,
        decomposition=explained.decomposition,
        periods=[
            _summarize_period(accumulator, explained, moments, *item).with_period(
                label, period_by_label.get(label)
            )
            for label, item in periods.items()
        ],
        has_periods=has_periods,
        label_moments=moments,
        outcomes=BinnedOutcomes.from_scores(
            accumulator.task, sample.scores, sample.labels, uniform_indices, threshold
        ),
        score_quantiles=np.quantile(compute_score_keys(sample.scores), quantiles, method="lower"),
        is_training_data=is_training_sample(accumulator.model, sample),
        pooled=_summarize_period(
            accumulator, explained, moments, np.arange(len(explained.rows)), accumulator.row_count
        ),
    )


def _split_into_periods(
    accumulator: LossAccumulator,
    explained: ExplainedSample,
    period_by_label: Mapping[str, Period | None],
    min_rows: int,
) -> dict[str, tuple[np.ndarray, int]]:
    """Return (explained row indices, total row count) of the latest periods with enough rows."""
    keys = accumulator.period_keys
    if not keys:
        return {}
    indices = dict(Grouping(keys, explained.rows.period_indices).iter_groups())
    row_counts = dict(zip(keys, accumulator.period_row_counts.tolist(), strict=True))
    periods = [
        (label, (indices[label], row_counts[label]))
        for label in period_by_label
        if label in indices and (indices[label] < explained.uniform_row_count).sum() >= min_rows
    ]
    is_hourly = any(item and item.frequency == "hourly" for item in period_by_label.values())
    return dict(periods[-(_MAX_BASELINE_HOURS if is_hourly else MAX_BASELINE_PERIODS) :])


def _split_into_folds(
    accumulator: LossAccumulator, explained: ExplainedSample
) -> dict[str, tuple[np.ndarray, int]]:
    size = explained.uniform_row_count
    count = min(max(size // _ROWS_PER_FOLD, _MIN_FOLDS), MAX_BASELINE_PERIODS, size)
    shuffled = np.random.default_rng(accumulator.seed).permutation(size)
    indices = np.append(shuffled, np.arange(size, len(explained.rows)))
    return {
        f"fold {fold}": (indices[fold::count], accumulator.row_count // count)
        for fold in range(count)
    }


def _summarize_period(
    accumulator: LossAccumulator,
    explained: ExplainedSample,
    moments: ReferenceLabelMoments,
    indices: np.ndarray,
    row_count: int,
) -> LossStatistics:
    rows = explained.rows.take(indices[indices < explained.uniform_row_count])
    metric_accumulator = MetricAccumulator(accumulator.task, accumulator.decision_threshold)
    metric_accumulator.add(rows.scores, rows.labels)
    metrics = metric_accumulator.compute_monitored_values() | {LOSS_METRIC: rows.losses.mean()}
    segments, values, sizes = compute_group_statistics(
        accumulator, explained, indices, metrics, moments
    )
    return LossStatistics(
        row_count=row_count,
        labelled_row_count=row_count * accumulator.labelled_row_count // accumulator.row_count,
        class_counts=count_classes(accumulator, rows.labels),
        segments=segments,
        values=values,
        effective_sizes=sizes,
        decision_threshold=accumulator.decision_threshold,
        label_summary=summarize_labels(rows.labels, rows.scores),
    )
