"""Build a `LossResult` from a loss evaluation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from swift_airflow.core.loss import policy
from swift_airflow.core.loss.accumulator import LossAccumulator
from swift_airflow.core.loss.changepoints import scan_history, scan_within_day
from swift_airflow.core.loss.decomposition import ExplainedSample
from swift_airflow.core.loss.detector import LossDetector
from swift_airflow.core.loss.evaluation import (
    FeatureLoss,
    LossEvaluation,
    compute_two_sided_p_value,
)
from swift_airflow.core.loss.statistics import LOSS_METRIC
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import ROW_INDEX_BITS
from swift_airflow.core.stats.metrics import MetricEstimates
from swift_airflow.core.stats.thresholds import MIN_PERIODS
from swift_airflow.core.trees.objective import get_loss_name
from swift_airflow.report.loss.messages import describe_result
from swift_airflow.report.loss.obstacles import set_obstacle
from swift_airflow.report.loss.result import LossResult
from swift_airflow.results.base import Origin
from swift_airflow.results.history import History
from swift_airflow.sources.periods import resolve_periods_or_none

TRAINING_DATA_NOTE = (
    "The reference looks like the model's training data, on which its loss is lower than on any "
    f"fresh day. So {MIN_PERIODS} days of history take its place, and until then a day fails "
    "only if a feature has lost most of its worth. Fit it on held-out rows."
)

_OVERALL_LOSS_LABEL = "overall loss"


def build_too_few_labels_result(
    reference: Reference,
    detector: LossDetector,
    accumulator: LossAccumulator,
    origin: Origin,
    history: History,
) -> LossResult:
    """Build the result of a day that cannot be evaluated. Every other result extends it."""
    settings = detector.settings
    label_count = accumulator.labelled_row_count
    result = LossResult(
        status="insufficient_data",
        reason="",
        model=reference.name,
        model_version=reference.model.version,
        fidelity=reference.model.fidelity,
        reference_id=origin.reference_id,
        command=origin.command,
        notes=reference.notes + origin.notes,
        period=origin.period,
        frequency=origin.frequency,
        timezone=origin.timezone,
        rows=accumulator.row_count,
        data_paths=origin.data_paths,
        limits_from="periods" if detector.baseline.has_periods else "fixed",
        settings=settings,
        history_path=origin.history_path,
        history=history.recent_summaries,
        loss_name=get_loss_name(reference.model.objective),
        reference_loss=detector.baseline.loss,
        labelled_rows=label_count,
        labelled_share=label_count / max(accumulator.row_count, 1),
        reference_metrics=detector.baseline.metrics,
    )
    return set_obstacle(result, "few labels", accumulator.class_counts)


def build_loss_result(
    base: LossResult,
    evaluation: LossEvaluation,
    detector: LossDetector,
    sample: ExplainedSample,
    accumulator: LossAccumulator,
) -> LossResult:
    """Build the result of an evaluated day.

    :param base: The result of `build_too_few_labels_result`.
    """
    record = evaluation.records[-1]
    flags = record.failures
    loss = accumulator.total_loss / accumulator.labelled_row_count
    base = replace(base, loss=loss, record=record, seeds=evaluation.seeds)
    if flags.skip_reason:
        return set_obstacle(base, flags.skip_reason, accumulator.class_counts)
    loss_check = next((check for check in evaluation.checks if check.kind == LOSS_METRIC), None)
    current, baseline = sample.decomposition, detector.baseline.decomposition
    variance = current.loss_variance / base.labelled_rows
    variance += baseline.loss_variance / baseline.row_count if baseline else 0
    result = replace(
        base,
        status=flags.status,
        obstacle=None,
        notes=base.notes + _build_notes(evaluation, detector, current.row_count),
        accepted=record.accepted,
        limits_from="periods" if evaluation.detection.has_periods else "fixed",
        degraded_features=flags.columns,
        degraded_metrics=flags.checks,
        degraded_segments=evaluation.segments,
        pooled_periods=int(evaluation.detection.comparison.period_counts.min()),
        has_pending_labels=evaluation.detection.has_delayed_labels,
        usual_loss=loss_check.usual if loss_check else None,
        limit=loss_check.usual + loss_check.limit if loss_check else None,
        p_value=compute_two_sided_p_value(loss - base.reference_loss, variance**0.5),
        label_mix=current.mean_base_value - baseline.mean_base_value if baseline else None,
        unexplained=current.unexplained_loss - baseline.unexplained_loss if baseline else 0.0,
        explained_rows=current.row_count,
        metrics=accumulator.metric_accumulator.compute_metrics(),
        checks=evaluation.checks,
        features=sorted(evaluation.features, key=lambda feature: -feature.added_loss),
    )
    result = replace(result, diagnosis=_select_diagnosis(result, flags.label_fault))
    code, reason = describe_result(result, flags.label_fault)
    return replace(result, reason=reason, reason_code=code)


def add_report_details(
    result: LossResult,
    evaluation: LossEvaluation,
    reference: Reference,
    accumulator: LossAccumulator,
    sample: ExplainedSample,
    file_names: Mapping[int, str],
) -> LossResult:
    """Add what only a report needs: unused features, expected metrics and scans."""
    if result.obstacle:
        return result
    expected = MetricEstimates({}, {})
    if reference.loss and not evaluation.detection.is_broken.any():
        expected = reference.loss.estimate_metrics(
            accumulator.get_score_sample()[0], accumulator.row_count, accumulator.decision_threshold
        )
    days = [record.label or f"#{number}" for number, record in enumerate(evaluation.records, 1)]
    used_names = {feature.name for feature in result.features}
    unused = [
        FeatureLoss(name=name) for name in reference.model.columns.names if name not in used_names
    ]
    return replace(
        result,
        features=sorted(result.features + unused, key=lambda feature: -feature.added_loss),
        expected_metrics=expected.metrics,
        expected_bands=expected.bands,
        scan=scan_within_day(
            evaluation,
            sample.get_uniform_sample(),
            _OVERALL_LOSS_LABEL,
            _sort_periods(accumulator.period_keys),
            partial(_format_position, file_names),
            result.settings,
        ),
        history_scan=scan_history(evaluation, _OVERALL_LOSS_LABEL, days),
    )


def _select_diagnosis(result: LossResult, label_fault: str | None) -> str | None:
    if result.status != "degraded":
        return None
    features = result.list_degraded_features()
    # A feature that decayed slowly drifts with the world, so that is no evidence of a fault.
    if any(feature.broken and not feature.gradual for feature in features):
        return "input"
    if result.unexplained > abs((result.loss or 0) - result.reference_loss) / 2:
        return "serving"
    if label_fault:
        return "labels"
    is_suspect = any(
        not feature.gradual and feature.damage > policy.MIN_SUSPECT_LOSS * abs(feature.usual_mean)
        for feature in features
    )
    return "input" if is_suspect else "concept"


def _format_position(file_names: Mapping[int, str], position: int) -> str:
    """Format as in "row 1,340", after the file name if there are several files."""
    file_index, row_index = divmod(position, 1 << ROW_INDEX_BITS)
    prefix = f"{file_names[file_index]}, " if len(file_names) > 1 else ""
    return f"{prefix}row {row_index + 1:,}"


def _sort_periods(labels: list[str]) -> dict[int, str]:
    """Return the labels by their original index, in chronological order."""
    indices = {label: index for index, label in enumerate(labels)}
    return {indices[label]: label for label in resolve_periods_or_none(labels, None, None)}


def _build_notes(evaluation: LossEvaluation, detector: LossDetector, sample_size: int) -> list[str]:
    notes = []
    if detector.baseline.is_training_data:
        notes.append(TRAINING_DATA_NOTE)
    if not evaluation.detection.has_periods:
        notes.append(
            "The limits allow for chance, but not for how days differ: the reference has too few "
            "periods, and the history too few days."
        )
    if evaluation.detection.has_delayed_labels:
        notes.append(
            "Some labels seem to be late. The loss and the metrics that follow the mix of "
            "labels are shown, but not judged."
        )
    if evaluation.detection.flags and evaluation.detection.window.is_carried[0].any():
        notes.append(
            "The usual values are those of the previous model, because this model's reference has "
            "too few periods that are held out and did not fail. If it was trained on periods "
            "that failed, train it again without them."
        )
    if sample_size < evaluation.statistics.labelled_row_count:
        notes.append(f"The split comes from a sample of {sample_size:,} labelled rows.")
    return notes
