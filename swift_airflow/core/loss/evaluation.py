"""Evaluate one period's loss, and collect the outcome by feature, metric and segment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from swift_airflow.core.history import AcceptedChanges, StoredPeriod, replay_history
from swift_airflow.core.loss.decomposition import LossDecomposition
from swift_airflow.core.loss.detector import LossDetector
from swift_airflow.core.loss.rule import LossDetection
from swift_airflow.core.loss.statistics import LOSS_METRIC, METRIC_RULES, LossStatistics
from swift_airflow.core.loss.window import LossFailureFlags, LossRecord
from swift_airflow.core.stats.significance import find_significant
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.core.trees.buckets import Category


@dataclass(frozen=True, kw_only=True)
class FeatureLoss:
    """The loss attributed to one feature.

    :param name: The feature's name.
    :param added_loss: `mean - reference_mean`. With `label_mix` and `unexplained`, these sum to
        the change in loss.
    :param damage: The increase over the baseline periods, net of the label mix. It decides
        `degraded`.
    :param limit: The threshold on `damage`.
    :param degraded: Whether the feature fails the day.
    :param gradual: Whether its failure began as a trend over several periods, not in one.
    :param broken: Whether its values fail the drift checks.
    :param new: Whether it is degraded, and was not in the previous period.
    :param since: The first of the consecutive days on which it is degraded.
    :param p_value: The uncorrected p-value of `added_loss`. It does not affect the status.
    :param significant: Whether `p_value` is below `alpha` after the correction.
    :param mean: The mean attribution.
    :param usual_mean: The forecast of `mean`, at the reference's label mix.
    :param raising: The part of `mean` that comes from positive attributions.
    :param lowering: The part of `mean` that comes from negative attributions.
    :param reference_mean: The reference's `mean`.
    :param reference_raising: The reference's `raising`.
    :param reference_lowering: The reference's `lowering`.
    """

    name: str
    added_loss: float = 0.0
    damage: float = 0.0
    limit: float = 0.0
    degraded: bool = False
    gradual: bool = False
    broken: bool = False
    new: bool = False
    since: str | None = None
    p_value: float = 1.0
    significant: bool = False
    mean: float = 0.0
    usual_mean: float = 0.0
    raising: float = 0.0
    lowering: float = 0.0
    reference_mean: float = 0.0
    reference_raising: float = 0.0
    reference_lowering: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SegmentLoss:
    """A segment whose loss fails the day.

    :param column: The `segment_by` column.
    :param value: The column's value. None for the rows where it is null, and for the pool.
    :param is_pool: Whether it pools all values with too few rows to evaluate separately.
    :param loss: The segment's mean loss.
    :param usual_loss: Its mean loss in the baseline periods.
    :param limit: The threshold on `loss - usual_loss`.
    :param degraded_features: The features whose `damage` in the segment exceeds their `limit`.
    :param features: The same features, with their `damage` and `limit`.
    """

    column: str
    value: Category | None
    is_pool: bool = False
    loss: float
    usual_loss: float
    limit: float = 0.0
    degraded_features: list[str]
    features: list[FeatureLoss]


@dataclass(frozen=True, eq=False)
class LossEvaluation:
    """The outcome for a period that has enough labels."""

    detection: LossDetection
    records: list[LossRecord]  # The history window, then this period.
    seeds: list[LossRecord]  # The reference's periods that the monitor's state must keep.
    checks: list[CheckResult]  # The loss, and each metric that has a threshold.
    features: list[FeatureLoss]  # The used features, in the model's order.
    segments: list[SegmentLoss]

    @property
    def statistics(self) -> LossStatistics:
        return self.records[-1].statistics


def build_loss_evaluation(
    detector: LossDetector,
    statistics: LossStatistics,
    decomposition: LossDecomposition,
    accepted: AcceptedChanges,
    entries: Sequence[StoredPeriod[LossStatistics, LossFailureFlags]],
    seeds: Sequence[LossRecord],
) -> LossEvaluation:
    """Evaluate a period's `statistics`, given the `entries` and `seeds` of its history."""
    label = statistics.label
    compute_failures = partial(detector.compute_failures, seeds)
    window = replay_history(entries, compute_failures, current=(label, statistics))
    accepted |= window.accepted
    detection = detector.detect_degradation(statistics, accepted, window.records, seeds)
    records = [*window.records, window.build_record(label, statistics, accepted, detection.flags)]
    return LossEvaluation(
        detection=detection,
        records=records,
        seeds=detector.select_seeds(window.records, seeds),
        checks=_build_metric_checks(detector, statistics, detection),
        features=_build_features(detector, decomposition, detection, records),
        segments=_build_segments(statistics, detection),
    )


def compute_two_sided_p_value(change: float, standard_error: float) -> float:
    """Compute the p-value of a z-test."""
    return math.erfc(abs(change) / max(standard_error, 1e-12) / math.sqrt(2))


def find_failure_streak_start(records: Sequence[LossRecord], name: str | None) -> int:
    """Return the index at which a feature's consecutive failures start; for None, any failure's."""
    start = len(records) - 1
    for index in reversed(range(start)):
        flags = records[index].failures
        if flags.skip_reason:
            continue
        if not (flags if name is None else name in flags.columns):
            break
        start = index
    return start


def _build_features(
    detector: LossDetector,
    current: LossDecomposition,
    detection: LossDetection,
    records: list[LossRecord],
) -> list[FeatureLoss]:
    reference = detector.baseline.decomposition or current  # Format 1 lacks it for some objectives.
    changes = current.mean_attributions - reference.mean_attributions
    standard_errors = np.sqrt(
        current.attribution_variances / current.row_count
        + reference.attribution_variances / reference.row_count
    )
    p_values = np.array(list(map(compute_two_sided_p_value, changes, standard_errors, strict=True)))
    settings = detector.settings
    is_significant = find_significant(p_values, settings.alpha, settings.correction)
    negative = current.mean_attributions - current.positive_attributions
    reference_negative = reference.mean_attributions - reference.positive_attributions
    return [
        replace(
            _build_feature(detection, 0, index),
            added_loss=float(changes[index]),
            since=_find_start_label(records, name) if detection.failed[0, index] else None,
            p_value=float(p_values[index]),
            significant=bool(is_significant[index]),
            mean=float(current.mean_attributions[index]),
            raising=float(current.positive_attributions[index]),
            lowering=float(negative[index]),
            reference_mean=float(reference.mean_attributions[index]),
            reference_raising=float(reference.positive_attributions[index]),
            reference_lowering=float(reference_negative[index]),
        )
        for index, name in enumerate(detector.feature_names)
    ]


def _build_feature(detection: LossDetection, group: int, index: int) -> FeatureLoss:
    comparison = detection.comparison
    failed = bool(detection.failed[group, index])
    return FeatureLoss(
        name=detection.window.current.feature_names[index],
        damage=_to_finite(comparison.damages[group, index]),
        limit=_to_finite(comparison.thresholds[group, index]),
        usual_mean=_to_finite(comparison.forecasts[group, index]),
        degraded=failed,
        gradual=failed and detection.flags.is_gradual,
        broken=bool(detection.is_broken[index]),
        new=bool(detection.is_new[group, index]),
    )


def _find_start_label(records: Sequence[LossRecord], name: str) -> str | None:
    return records[find_failure_streak_start(records, name)].label


def _build_metric_checks(
    detector: LossDetector, statistics: LossStatistics, detection: LossDetection
) -> list[CheckResult]:
    comparison = detection.comparison
    checks = []
    for column, name in enumerate(METRIC_RULES, statistics.feature_count):
        failed = bool(detection.failed[0, column])
        distance = float(comparison.damages[0, column])
        threshold = float(comparison.thresholds[0, column])
        value = float(comparison.values[0, column])
        if math.isfinite(distance + threshold):
            expected = float(comparison.forecasts[0, column])
            checks.append(CheckResult(name, expected, value, threshold, failed, distance))
        elif failed:  # On `metric_limits`, or on a fault in the labels.
            expected = (detector.baseline.metrics | {LOSS_METRIC: detector.baseline.loss}).get(
                name, value
            )
            checks.append(CheckResult(name, expected, value, 0, True))
    return checks


def _build_segments(statistics: LossStatistics, detection: LossDetection) -> list[SegmentLoss]:
    comparison = detection.comparison
    loss_column = statistics.get_column(LOSS_METRIC)
    segments = []
    for group, segment in enumerate(statistics.segments, 1):
        names = detection.flags.segments.get(segment.name)
        if names is None:
            continue
        indices = map(statistics.feature_names.index, names)
        segments.append(
            SegmentLoss(
                column=segment.column,
                value=segment.value,
                is_pool=segment.is_pool,
                loss=float(comparison.values[group, loss_column]),
                usual_loss=_to_finite(comparison.forecasts[group, loss_column]),
                limit=_to_finite(comparison.thresholds[group, loss_column]),
                degraded_features=names,
                features=[_build_feature(detection, group, index) for index in indices],
            )
        )
    return sorted(segments, key=lambda segment: segment.usual_loss - segment.loss)


def _to_finite(value: float) -> float:
    return float(value) if np.isfinite(value) else 0.0
