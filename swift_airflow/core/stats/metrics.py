"""Streaming performance metrics, and their estimation from predictions before labels arrive."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np

from swift_airflow.core.stats.thresholds import compute_threshold
from swift_airflow.core.trees.objective import Objective

DEFAULT_DECISION_THRESHOLD = 0.5  # Used for `accuracy` when no threshold is set.
_CALIBRATION_BIN_COUNT = 10
# With more rows, scores that agree in their first 14 significant bits are ranked as ties.
_MAX_EXACT_RANK_ROWS = 4_000_000
_TRUNCATED_BITS = 10
_HISTOGRAM_SIZE = 1 << (31 - _TRUNCATED_BITS)

_ROWS_PER_BIN = 100
_MAX_BIN_COUNT = 100
_SMOOTHING_BANDWIDTH = 0.01  # As a fraction of the rows.
_MIN_LOG_WEIGHT = -600  # Keeps every weight positive, and avoids underflow, which is slow.
# The Gaussian prior on the slope of a metric's realized change against its estimated change.
_SLOPE_PRIOR_MEAN = 1.0
_SLOPE_PRIOR_STD = 0.3
_MAX_SLOPE = 1.5  # Above 1: in a difficult period, rows with the same prediction have more error.
_UNBOUNDED_METRICS = ("rmse", "mae", "bias")

TaskType = Literal["binary", "multiclass", "regression"]


class MetricAccumulator:
    """Accumulates performance metrics. The result does not depend on how the rows are chunked.

    :param threshold: The score at or above which a binary model flags a row.
    """

    def __init__(self, task: TaskType, threshold: float | None = None) -> None:
        self._task = task
        self._threshold = threshold
        self._row_count = 0
        self._error_sums = np.zeros(3)  # Absolute, squared and signed.
        self._correct_count = 0
        self._calibration_sums = np.zeros(_CALIBRATION_BIN_COUNT)  # Of probability - outcome.
        self._confusion = np.zeros((2, 2))  # [is_flagged, is_positive]
        self._rank_keys: list[np.ndarray] = []  # score_bits << 1 | is_positive
        self._rank_histogram: np.ndarray | None = None  # Counts by truncated key.

    def add(self, scores: np.ndarray, labels: np.ndarray) -> Self:
        """Add a chunk of rows.

        :param scores: (rows, outputs), from `to_scores`.
        :param labels: (rows,): numbers or class indices.
        """
        self._row_count += len(labels)
        if self._task == "regression":
            self._error_sums += _compute_error_terms(scores[:, 0], labels).sum(axis=1)
        elif self._task == "multiclass":
            is_correct = scores.argmax(axis=1) == labels
            self._correct_count += int(is_correct.sum())
            self._add_calibration(scores.max(axis=1), is_correct)
        else:
            is_positive = labels > 0.5
            is_flagged = scores[:, 0] >= _resolve_threshold(self._threshold)
            self._confusion += np.bincount(2 * is_flagged + is_positive, minlength=4).reshape(2, 2)
            self._add_calibration(scores[:, 0], labels)
            self._add_ranks(scores[:, 0], is_positive)
        return self

    def compute_metrics(self) -> dict[str, float]:
        """Compute the metrics that are defined for these rows. AUC, for one, needs both classes."""
        if not self._row_count:
            return {}
        if self._task == "regression":
            return _compute_error_metrics(self._error_sums / self._row_count)
        calibration_error = np.abs(self._calibration_sums).sum() / self._row_count
        calibration = {"calibration_error": float(calibration_error)}
        if self._task == "multiclass":
            return {"accuracy": self._correct_count / self._row_count} | calibration
        decisions = compute_decision_metrics(self._confusion, self._threshold is not None)
        return _compute_ranking_metrics(*self._count_by_score()) | decisions | calibration

    def compute_monitored_values(self) -> dict[str, float]:
        """Compute the metrics, and a binary model's bias: mean prediction - positive fraction."""
        metrics = self.compute_metrics()
        if self._task == "binary" and self._row_count:
            metrics["bias"] = float(self._calibration_sums.sum() / self._row_count)
        return metrics

    def _add_calibration(self, probabilities: np.ndarray, outcomes: np.ndarray) -> None:
        bin_count = _CALIBRATION_BIN_COUNT
        bins = np.minimum((probabilities * bin_count).astype(int), bin_count - 1)
        self._calibration_sums += np.bincount(bins, probabilities - outcomes, bin_count)

    def _add_ranks(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        # Non-negative floats sort in the order of their bit patterns.
        self._rank_keys.append(np.abs(scores).astype(np.float32).view(np.uint32) << 1 | is_positive)
        if self._row_count <= _MAX_EXACT_RANK_ROWS:
            return
        if self._rank_histogram is None:
            self._rank_histogram = np.zeros(_HISTOGRAM_SIZE, np.int64)
        while self._rank_keys:
            keys = self._rank_keys.pop()
            np.add.at(self._rank_histogram, keys >> (_TRUNCATED_BITS + 1) << 1 | keys & 1, 1)

    def _count_by_score(self) -> tuple[np.ndarray, np.ndarray]:
        """Count the negatives and the positives at each score, in ascending order."""
        if self._rank_histogram is not None:
            return self._rank_histogram[::2], self._rank_histogram[1::2]
        keys = np.sort(np.concatenate(self._rank_keys))
        starts = np.flatnonzero(np.diff(keys >> 1, prepend=np.uint32(1 << 31)))
        positives = np.add.reduceat(keys & 1, starts, dtype=np.int64)
        return np.diff(starts, append=len(keys)) - positives, positives


@dataclass(frozen=True, eq=False)
class BinnedOutcomes:
    """The outcomes of the reference's labelled rows, by period and by prediction bin."""

    task: TaskType
    edges: np.ndarray  # (bins - 1,). A multiclass model is binned by its maximum probability.
    row_counts: np.ndarray  # (periods, bins)
    sums: np.ndarray  # (periods, bins, terms): of positives, correct predictions or error terms

    @classmethod
    def from_scores(
        cls,
        task: TaskType,
        scores: np.ndarray,
        labels: np.ndarray,
        periods: list[np.ndarray],
        threshold: float | None,
    ) -> Self:
        """Bin the reference's rows.

        :param scores: (rows, outputs), from `to_scores`.
        :param periods: The row indices of each period.
        :param threshold: The decision threshold of the fit, which becomes a bin edge.
        """
        max_scores = scores.max(axis=1)
        quantile_count = int(np.clip(len(labels) // _ROWS_PER_BIN, 2, _MAX_BIN_COUNT))
        edges = np.quantile(max_scores, np.arange(1, quantile_count) / quantile_count)
        if task == "binary":
            # Each multiple of 0.01 is an edge, so that a threshold chosen later is exact.
            thresholds = [*np.arange(1, 100) / 100, threshold or DEFAULT_DECISION_THRESHOLD]
            edges = np.concatenate([edges, thresholds])
            terms = np.array([labels > 0.5])
        elif task == "multiclass":
            terms = np.array([scores.argmax(axis=1) == labels])
        else:
            terms = _compute_error_terms(max_scores, labels)
        edges = np.unique(edges)
        bins = np.searchsorted(edges, max_scores, "right")
        size = len(edges) + 1
        row_counts = [np.bincount(bins[rows], minlength=size) for rows in periods]
        sums = [[np.bincount(bins[rows], term[rows], size) for term in terms] for rows in periods]
        return cls(task, edges, np.array(row_counts), np.array(sums).transpose(0, 2, 1))

    @property
    def bin_bounds(self) -> np.ndarray:
        """The bounds of a binary model's bins, (bins + 1,)."""
        return np.concatenate([[0], self.edges, [1]])

    def compute_metrics(
        self, row_counts: np.ndarray, sums: np.ndarray, threshold: float | None
    ) -> dict[str, float]:
        """Compute the metrics from `row_counts` (bins,) and outcome `sums` (bins, terms)."""
        if self.task == "regression":
            return _compute_error_metrics(sums.sum(axis=0) / row_counts.sum())
        if self.task == "multiclass":
            return {"accuracy": float(sums.sum() / row_counts.sum())}
        ranking = _compute_ranking_metrics(row_counts - sums[:, 0], sums[:, 0])
        return ranking | self.compute_decision_metrics(row_counts, sums, threshold)

    def compute_decision_metrics(
        self, row_counts: np.ndarray, sums: np.ndarray, threshold: float | None
    ) -> dict[str, float]:
        """Compute the metrics that depend on a binary model's threshold."""
        above = self.bin_bounds[1:] - _resolve_threshold(threshold)
        widths = np.diff(self.bin_bounds)
        flagged = np.where(widths > 0, above / np.maximum(widths, 1e-300), above >= 0).clip(0, 1)
        by_label = np.column_stack([row_counts - sums[:, 0], sums[:, 0]])
        confusion = np.array([1 - flagged, flagged]) @ by_label
        return compute_decision_metrics(confusion, threshold is not None)


@dataclass(frozen=True)
class MetricEstimates:
    """Each metric's estimate, and an interval from the errors on the reference's periods."""

    metrics: dict[str, float]
    bands: dict[str, tuple[float, float]]


@dataclass(frozen=True, eq=False)
class _CrossValidation:
    """The leave-one-period-out performance of the estimates on the reference."""

    baseline: dict[str, float]  # The metrics of the whole reference.
    rates: np.ndarray  # (bins, terms)
    slopes: np.ndarray  # (metrics,)
    errors: np.ndarray  # (periods, metrics)
    is_defined: np.ndarray  # (periods, metrics)


def get_task_type(objective: Objective, output_count: int) -> TaskType:
    if output_count > 1:
        return "multiclass"
    return "binary" if objective.is_classifier else "regression"


def list_metric_names(task: TaskType, has_threshold: bool) -> list[str]:
    """List the metrics that are defined when every class occurs."""
    scores = np.eye(2) if task == "multiclass" else np.array([[0.0], [1.0]])
    accumulator = MetricAccumulator(task, DEFAULT_DECISION_THRESHOLD if has_threshold else None)
    return list(accumulator.add(scores, np.arange(2)).compute_metrics())


def to_scores(objective: Objective, predictions: np.ndarray) -> np.ndarray:
    """Map a classifier's predictions (rows, outputs) to [0, 1]. Others are unchanged."""
    if objective.loss == "hinge":
        return 0.5 + np.arctan(predictions) / np.pi
    return predictions.clip(0, 1) if objective.is_classifier else predictions


def compute_decision_metrics(confusion: np.ndarray, has_threshold: bool) -> dict[str, float]:
    """Compute accuracy and, if the user set a threshold, precision, recall and the flag rate.

    :param confusion: (2, 2): row counts by [is_flagged, is_positive].
    """
    true_positives = confusion[1, 1]
    ratios = {"accuracy": (confusion[0, 0] + true_positives, confusion.sum())}
    if has_threshold:
        ratios["precision"] = (true_positives, confusion[1].sum())
        ratios["recall"] = (true_positives, confusion[:, 1].sum())
        ratios["flag_rate"] = (confusion[1].sum(), confusion.sum())
    return {name: float(count / total) for name, (count, total) in ratios.items() if total > 0}


def estimate_metrics(
    outcomes: BinnedOutcomes, scores: np.ndarray, row_count: int, threshold: float | None = None
) -> MetricEstimates:
    """Estimate a period's metrics, assuming that each bin has the reference's outcome rates.

    estimate = baseline + slope * (the change that `scores` imply), where the slope is fitted on the
    reference's periods.

    :param scores: (sampled rows, outputs), from `to_scores`.
    :param row_count: The size of the whole period. A small period gets wider bands.
    :param threshold: The score at or above which a binary model flags a row.
    """
    validation = _cross_validate_estimates(outcomes, threshold)
    baseline = validation.baseline
    bins = np.searchsorted(outcomes.edges, scores.max(axis=1), "right")
    counts = np.bincount(bins, minlength=len(validation.rates))
    implied = outcomes.compute_metrics(counts, counts[:, None] * validation.rates, threshold)
    changes = validation.slopes * _subtract_metrics(implied, baseline)
    period_sizes = outcomes.row_counts.sum(axis=1)
    scale = np.sqrt(period_sizes / min(row_count, np.median(period_sizes)))[:, None]
    radii = compute_threshold(validation.errors * scale, validation.is_defined, minimum=0)

    metrics = {}
    bands = {}
    for name, change, radius in zip(baseline, changes.tolist(), radii.tolist(), strict=True):
        if np.isfinite(change + radius):
            minimum = -np.inf if name == "bias" else 0.0
            maximum = np.inf if name in _UNBOUNDED_METRICS else 1.0
            value = min(max(baseline[name] + change, minimum), maximum)
            metrics[name] = value
            bands[name] = (max(value - radius, minimum), min(value + radius, maximum))
    return MetricEstimates(metrics, bands)


def _resolve_threshold(threshold: float | None) -> float:
    return DEFAULT_DECISION_THRESHOLD if threshold is None else threshold


def _compute_error_terms(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute each row's absolute, squared and signed error, (3, rows)."""
    errors = predictions - labels
    return np.array([np.abs(errors), errors**2, errors])


def _compute_error_metrics(mean_terms: np.ndarray) -> dict[str, float]:
    absolute, squared, signed = map(float, mean_terms)
    return {"rmse": squared**0.5, "mae": absolute, "bias": signed}


def _compute_ranking_metrics(negatives: np.ndarray, positives: np.ndarray) -> dict[str, float]:
    """Compute AUC and average precision from each class's row counts by ascending score."""
    negative_count = float(negatives.sum())
    positive_count = float(positives.sum())
    if not negative_count or not positive_count:
        return {}
    negatives_below = np.cumsum(negatives) - negatives / 2
    true_positives = np.cumsum(positives[::-1])[::-1]
    flagged = true_positives + np.cumsum(negatives[::-1])[::-1]
    precisions = true_positives / np.where(flagged > 0, flagged, 1)
    return {
        "auc": float((positives * negatives_below).sum() / positive_count / negative_count),
        "average_precision": float((positives * precisions).sum() / positive_count),
    }


@lru_cache(maxsize=4)  # Every period of a backtest needs the same result.
def _cross_validate_estimates(
    outcomes: BinnedOutcomes, threshold: float | None
) -> _CrossValidation:
    total_counts = outcomes.row_counts.sum(axis=0)
    total_sums = outcomes.sums.sum(axis=0)
    baseline = outcomes.compute_metrics(total_counts, total_sums, threshold)

    def compute_changes(counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return _subtract_metrics(outcomes.compute_metrics(counts, sums, threshold), baseline)

    realized, estimated = np.empty((2, len(outcomes.sums), len(baseline)))
    for period, (counts, sums) in enumerate(zip(outcomes.row_counts, outcomes.sums, strict=True)):
        # The rates exclude the period itself, as they do for a new period.
        rates = _compute_outcome_rates(outcomes, total_counts - counts, total_sums - sums)
        realized[period] = compute_changes(counts, sums)
        estimated[period] = compute_changes(counts, counts[:, None] * rates)
    is_defined = np.isfinite(realized + estimated)
    realized = np.where(is_defined, realized, 0)
    estimated = np.where(is_defined, estimated, 0)
    slopes = _fit_slopes(estimated, realized)
    errors = np.abs(realized - slopes * estimated)
    rates = _compute_outcome_rates(outcomes, total_counts, total_sums)
    return _CrossValidation(baseline, rates, slopes, errors, is_defined)


def _subtract_metrics(metrics: dict[str, float], baseline: dict[str, float]) -> np.ndarray:
    return np.array([metrics.get(name, np.nan) - baseline[name] for name in baseline])


def _compute_outcome_rates(
    outcomes: BinnedOutcomes, row_counts: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Compute the mean outcome per row, with Gaussian smoothing over rank, (bins, terms)."""
    ranks = (np.cumsum(row_counts) - row_counts / 2) / row_counts.sum()
    distances = (ranks[:, None] - ranks) / _SMOOTHING_BANDWIDTH
    weights = np.exp(np.maximum(-(distances**2) / 2, _MIN_LOG_WEIGHT))
    if outcomes.task != "binary":
        return weights @ sums / (weights @ row_counts)[:, None]
    # Smoothing the rate itself, not its residual, would flatten a sparse tail of high scores.
    midpoints = (outcomes.bin_bounds[:-1] + outcomes.bin_bounds[1:]) / 2
    residuals = weights @ (sums[:, 0] - row_counts * midpoints) / (weights @ row_counts)
    return (midpoints + residuals).clip(0, 1)[:, None]


def _fit_slopes(estimated: np.ndarray, realized: np.ndarray) -> np.ndarray:
    """Regress each metric's realized changes on its estimated changes, shrunk to the prior."""
    prior_weight = ((realized - estimated) ** 2).mean(axis=0) / _SLOPE_PRIOR_STD**2 + 1e-300
    cross_product = (estimated * realized).sum(axis=0) + prior_weight * _SLOPE_PRIOR_MEAN
    return (cross_product / ((estimated**2).sum(axis=0) + prior_weight)).clip(0, _MAX_SLOPE)
