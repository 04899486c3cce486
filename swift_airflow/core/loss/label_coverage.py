"""Check whether the labels that have arrived are representative of a period."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from swift_airflow.core.loss import policy
from swift_airflow.core.loss.statistics import LossStatistics
from swift_airflow.core.stats.thresholds import MIN_PERIODS

SkipReason = Literal["no labels", "few labels", "few rows", "one kind", "lopsided", "immature"]

_MAX_BINS = 10
_MIN_BIN_ROWS = 20


def compute_score_keys(scores: np.ndarray) -> np.ndarray:
    """Map `scores`, (rows, outputs), to keys that sort by predicted class, then by score."""
    return scores.argmax(axis=1) + scores.max(axis=1)


def detect_label_selection_bias(
    scores: np.ndarray, has_label: np.ndarray, reference_quantiles: np.ndarray
) -> bool:
    """Return whether one quantile bin of the scores has far fewer labels than another.

    A bin that the reference's labelled rows lack too does not count, as where only approved loans
    ever get a label.

    :param scores: (rows, outputs), of a uniform sample of all the period's rows.
    :param has_label: (rows,)
    :param reference_quantiles: `LossBaseline.score_quantiles`.
    """
    if has_label.all():
        return False
    keys = compute_score_keys(scores)
    bin_count = int(np.clip(has_label.sum() // _MIN_BIN_ROWS, 2, _MAX_BINS))
    edges = np.unique(np.quantile(keys, np.arange(1, bin_count) / bin_count, method="lower"))
    bins = np.searchsorted(edges, keys)
    row_counts = np.bincount(bins, minlength=len(edges) + 1)
    label_counts = np.bincount(bins, has_label, len(row_counts))
    best = np.argmax(label_counts / (row_counts + _MIN_BIN_ROWS))
    is_deficient = _find_deficient_bins(label_counts, row_counts, best, policy.MIN_COVERAGE_RATIO)
    if len(reference_quantiles):
        weights = np.bincount(edges.searchsorted(reference_quantiles), minlength=len(row_counts))
        # The ratio is doubled, so that noise cannot make the two conditions disagree.
        is_deficient &= _find_deficient_bins(
            label_counts, weights, best, 2 * policy.MIN_COVERAGE_RATIO
        )
        is_deficient &= (
            weights > len(reference_quantiles) / len(row_counts) * policy.MIN_COVERAGE_RATIO
        )
    return bool(is_deficient.any())


def find_skip_reason(
    pooled: Sequence[LossStatistics], periods: Sequence[LossStatistics], has_like_ages: bool
) -> SkipReason | None:
    """Return why a period with enough labels still cannot be evaluated, or None.

    :param pooled: The periods that it is pooled with, and then the period itself.
    :param periods: The baseline periods.
    :param has_like_ages: Whether their labels had the age of the period's.
    """
    if not periods:
        return None
    current = pooled[-1]
    row_counts = [period.row_count for period in periods if not period.is_fold]
    # A low quantile, so that a low-volume day, such as a Sunday, passes. Quiet hours are pooled.
    checks_volume = len(row_counts) >= MIN_PERIODS and current.frequency != "hourly"
    if checks_volume and current.row_count < policy.MIN_ROW_COUNT_RATIO * np.quantile(
        row_counts, 0.1
    ):
        return "few rows"
    fractions = compute_class_fractions(periods)
    pooled = [current] if current.is_regression else pooled
    counts = np.sum([period.class_counts for period in pooled], axis=0)
    expected = fractions.mean(axis=0) * counts.sum()
    is_expected = expected >= policy.MIN_EXPECTED_CLASS_ROWS
    if (
        len(pooled) == 1
        and row_counts
        and current.labelled_fraction >= _compute_median_coverage(periods)
    ):
        # No labels are outstanding, so a class may be absent if it is in some baseline periods.
        is_expected &= np.quantile(fractions, 0.1, axis=0) > 0
    lacks_class = (is_expected & (counts == 0)).any()
    if not has_like_ages and current.label_age is not None:
        # Pending positives that count as negatives change every statistic, unless they are few.
        surplus = _find_surplus(counts, expected)
        if lacks_class or (current.labelled_fraction == 1 and surplus > policy.MAX_CONTAMINATION):
            return "immature"
    if lacks_class:
        return "one kind"
    is_baseline_biased = any(period.has_label_selection_bias for period in periods)
    return "lopsided" if current.has_label_selection_bias and not is_baseline_biased else None


def has_delayed_labels(current: LossStatistics, periods: Sequence[LossStatistics]) -> bool:
    """Return whether pending labels can explain a label mix that differs from `periods`."""
    if not periods:
        return False
    if current.is_regression:
        min_fraction = (1 - policy.DELAYED_FRACTION) * _compute_median_coverage(periods)
        return current.labelled_fraction < min_fraction
    expected = compute_class_fractions(periods).mean(axis=0) * current.labelled_row_count
    deficits = expected - current.class_counts
    if current.label_age is not None:  # Only the rarer class arrives late.
        return bool(deficits[expected.argmin()] > policy.DELAYED_FRACTION * expected.min())
    is_deficient = deficits > policy.DELAYED_FRACTION * expected + 2 * np.sqrt(expected)
    unlabelled_count = current.row_count - current.labelled_row_count
    return bool((is_deficient & (unlabelled_count > deficits / 2)).any())


def _find_surplus(counts: np.ndarray, expected: np.ndarray) -> float:
    """Return the highest fraction of a class's rows that exceeds the expected count."""
    return float(((counts - expected) / np.maximum(counts, 1))[expected.argmax()])


def compute_class_fractions(periods: Sequence[LossStatistics]) -> np.ndarray:
    """Compute each class's fraction of the labels, (periods, classes)."""
    counts = np.array([period.class_counts for period in periods])
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _find_deficient_bins(
    label_counts: np.ndarray, weights: np.ndarray, best: np.intp, min_ratio: float
) -> np.ndarray:
    """Mask the bins whose labels per weight are below `min_ratio` times those of bin `best`.

    The deficit must also pass a one-sided binomial test, as a bin with few labels is noisy.

    :param weights: (bins,): proportional to the expected label counts.
    """
    is_low = label_counts * weights[best] < min_ratio * label_counts[best] * weights
    probabilities = weights / np.maximum(weights + weights[best], 1)
    expected = (label_counts + label_counts[best]) * probabilities
    standard_errors = np.sqrt(expected * (1 - probabilities))
    return is_low & (expected - label_counts > policy.MIN_COVERAGE_Z_SCORE * standard_errors)


def _compute_median_coverage(periods: Sequence[LossStatistics]) -> float:
    return float(np.median([period.labelled_fraction for period in periods]))
