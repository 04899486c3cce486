"""Tell a broken input from broken labels, and both from a change in the real relationship."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from swift_airflow.core.loss import policy
from swift_airflow.core.loss.comparison import LossComparison
from swift_airflow.core.loss.statistics import LossStatistics

type LabelFault = Literal["inverted_labels", "rescaled_labels", "unrelated_labels", "label_rate"]


def find_label_fault(
    current: LossStatistics,
    periods: Sequence[LossStatistics],
    comparison: LossComparison,
    has_bias: bool,
) -> LabelFault | None:
    """Return the fault in the labels that fits a degraded period whose inputs did not drift.

    :param periods: The recent baseline periods.
    :param has_bias: Whether the predictions did not follow a change in the labels' rate.
    """
    summaries = [period.label_summary for period in periods if period.label_summary]
    if current.label_summary and summaries:
        mean, std, correlation = current.label_summary
        means, stds, correlations = np.transpose(summaries)
        if correlation < -policy.MIN_INVERTED_CORRELATION * np.median(correlations) < 0:
            return "inverted_labels"
        is_shifted = np.abs(mean - means).min() > np.median(stds)
        if current.is_regression and (is_shifted or _is_far(std, stds.min(), stds.max())):
            return "rescaled_labels"
    if has_bias and _has_rate_change(current, periods):
        return "label_rate"
    if _has_uniform_damage(comparison, current.feature_count):
        return "unrelated_labels"
    return None


def _has_rate_change(current: LossStatistics, periods: Sequence[LossStatistics]) -> bool:
    """Return whether the rarer classes are far more or less frequent than in `periods`."""
    if current.is_regression or not periods:
        return False
    counts = np.sum([period.class_counts for period in periods], axis=0)
    majority = counts.argmax()
    fraction = 1 - current.class_counts[majority] / current.class_counts.sum()
    usual_fraction = 1 - counts[majority] / counts.sum()
    return _is_far(fraction, usual_fraction, usual_fraction)


def _is_far(value: float, minimum: float, maximum: float) -> bool:
    return not minimum / policy.MAX_LABEL_RATIO <= value <= maximum * policy.MAX_LABEL_RATIO


def _has_uniform_damage(comparison: LossComparison, feature_count: int) -> bool:
    """Return whether all features lost one fraction of their loss reduction.

    Labels of other rows do that, and a broken input does not, unless the model has no other.
    """
    reductions = np.maximum(-np.nan_to_num(comparison.forecasts[0, :feature_count]), 0)
    damages = np.nan_to_num(comparison.damages[0, :feature_count])
    if not damages.sum() > 0 or reductions.max() >= policy.MAX_DOMINANT_FRACTION * reductions.sum():
        return False
    residuals = damages - reductions * damages.sum() / reductions.sum()
    return bool(np.abs(residuals).sum() < policy.MAX_UNIFORM_RESIDUAL * damages.sum())
