"""Build a `DriftResult` from a drift evaluation."""

from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.evaluation import (
    DriftEvaluation,
    QuietHour,
)
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.report.drift import messages
from swift_airflow.report.drift.fields import FieldBuilder
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.formatting import format_list
from swift_airflow.report.messages import build_reference_notes
from swift_airflow.results.base import Origin
from swift_airflow.results.drift import (
    FeatureDrift,
    RowCountRange,
    format_segment_name,
    get_severity_key,
)
from swift_airflow.results.history import History


def build_too_few_rows_result(
    detector: DriftDetector,
    row_count: int,
    reference_row_count: int,
    origin: Origin,
    history: History,
) -> DriftResult:
    """Build the result of a day that cannot be evaluated. Every other result extends it."""
    reference = detector.reference
    columns = reference.model.columns
    used_names = set(columns.used_names)
    period_count = len(reference.drift.period_row_counts)
    reason = messages.describe_too_few_rows(
        min(row_count, reference_row_count), detector.settings.min_rows, origin.empty_paths
    )
    return DriftResult(
        status="insufficient_data",
        reason=reason.text,
        reason_code=reason.code,
        model=reference.name,
        model_version=reference.model.version,
        fidelity=reference.model.fidelity,
        day=origin.day,
        reference_id=origin.reference_id,
        data_paths=origin.data_paths,
        history_path=origin.history_path,
        command=origin.command,
        history=history.recent_summaries,
        accepted=history.accepted,
        drifted_features=[],
        swift_max=0.0,
        swift_mean=0.0,
        swift_weighted=0.0,
        rows=row_count,
        reference_rows=reference_row_count,
        limits_from="periods" if period_count else "fixed",
        reference_periods=period_count,
        features=[FeatureDrift(name=name, used=name in used_names) for name in columns.names],
        prediction=None,
        row_count=None,
        profiles=[],
        settings=detector.settings,
        notes=build_reference_notes(reference) + origin.notes,
    )


def build_drift_result(
    evaluation: DriftEvaluation,
    detector: DriftDetector,
    batch: Batch,
    origin: Origin,
    history: History,
    is_brief: bool,
    file_paths: Mapping[int, str] | None = None,
) -> DriftResult:
    """Build the result of an evaluated day.

    :param is_brief: Whether to omit p-values, checks, causes and profiles, which a summary lacks.
    :param file_paths: By the file index of a row's position. None if positions identify no rows.
    """
    reference = detector.reference
    base = build_too_few_rows_result(
        detector, batch.row_count, evaluation.comparison.reference.row_count, origin, history
    )
    builder = FieldBuilder(
        reference,
        detector.settings,
        evaluation,
        batch,
        origin.period,
        history,
        is_brief,
        file_paths,
    )
    used = [builder.build_feature(index) for index in range(reference.drift.feature_count)]
    order = sorted(range(len(used)), key=lambda index: get_severity_key(used[index]))
    profiled_indices = [] if is_brief else builder.select_profiled_features(order)
    for index in profiled_indices:
        used[index] = builder.add_cause(index, used[index])
    ranked = [used[index] for index in order]
    used_by_name = {feature.name: feature for feature in used}
    features = [used_by_name.get(feature.name, feature) for feature in base.features]
    scores = [feature.score for feature in features]
    segments = [builder.build_segment(segment) for segment in evaluation.segments]
    expected = builder.estimate_metrics()
    notes = messages.build_notes(evaluation, used, batch, reference.model.is_exact)
    row_count_result = evaluation.checks.row_count_result
    result = replace(
        base,
        drifted_features=[feature.name for feature in ranked if feature.drifted],
        moved_features=[feature.name for feature in ranked if feature.moved],
        drifted_segments=segments,
        new_segments=[format_segment_name(segment) for segment in evaluation.new_segments],
        vanished_segments=[format_segment_name(segment) for segment in evaluation.missing_segments],
        partition=evaluation.partition_results,
        copy_of=evaluation.checks.copy_of,
        ordinary_periods=int(evaluation.checks.overall.is_baseline.all(axis=1).sum()),
        expected_metrics=expected.metrics,
        expected_bands=expected.bands,
        swift_max=max(scores),
        swift_mean=float(np.mean(scores)),
        swift_weighted=float(sum(feature.score * feature.importance for feature in used)),
        features=features,
        prediction=builder.build_prediction(),
        impact=builder.estimate_impact(),
        affected_fraction=builder.affected.estimate_fraction(),
        affected_rows_sql=builder.affected.format_predicate(),
        affected_locations=builder.affected.list_locations(),
        row_selectors=builder.affected.selectors,
        batch_checksum=batch.compute_checksum() if builder.affected.selectors else None,
        judged_segments=len(evaluation.checks.segments),
        row_count=RowCountRange(*astuple(row_count_result)) if row_count_result else None,
        profiles=[builder.build_profile(index) for index in profiled_indices],
        notes=build_reference_notes(reference) + notes + origin.notes,
    )
    if origin.empty_paths:  # An incomplete pool keeps "insufficient_data", and has no record.
        return result
    code, reason = messages.describe_evaluation(evaluation, ranked, segments)
    return replace(
        result,
        status=evaluation.status,
        reason=reason,
        reason_code=code,
        record=evaluation.record,
        seeds=evaluation.seeds,
    )


def mark_quiet_hour(result: DriftResult, quiet: QuietHour) -> DriftResult:
    """Pass a result with too few rows, because its hour usually has that few."""
    notes = list(result.notes)
    if quiet.changed_features:
        pool = f"{quiet.pooled.partition_count} quiet hours ({quiet.pooled.row_count:,} rows)"
        notes.append(f"In the last {pool}, {format_list(quiet.changed_features)} changed.")
    return replace(
        result,
        status="ok",
        reason="This hour is usually quiet, so its rows are pooled and fail nothing.",
        reason_code="quiet_hour",
        notes=notes,
        record=quiet.record,
        seeds=quiet.seeds,
    )
