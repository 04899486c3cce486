"""Format the reason, notes, location, impact and advice of a drift result."""

from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.evaluation import DriftEvaluation
from swift_airflow.core.drift.partition_checks import COPY, REPEATED_ROWS, SERVING
from swift_airflow.core.drift.window import ROW_COUNT
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.report.formatting import (
    format_count,
    format_day,
    format_list,
    format_names,
    sanitize_name,
)
from swift_airflow.results.codes import Reason
from swift_airflow.results.drift import (
    DriftResultData,
    FeatureDrift,
    SegmentDrift,
    format_segment_name,
    list_segment_features,
)
from swift_airflow.results.formatting import format_percent, format_rounded

_MAX_UNSEEN_CATEGORY_NOTES = 3
_MAX_NOTED_SEGMENTS = 5
_PARTITION_ADVICE = {
    COPY: "Find why the job that writes this partition gave an earlier period's rows.",
    ROW_COUNT: "Check that the job that writes this partition finished, and wrote only its period.",
    REPEATED_ROWS: "Look for a load that ran twice, or a join on a key that is not unique.",
    SERVING: "Check which model is being served. If it is a new one, fit a reference for it.",
}


def describe_too_few_rows(row_count: int, min_rows: int, empty_paths: list[str]) -> Reason:
    if empty_paths:
        return Reason("empty_partition", f"There are no rows at {format_list(empty_paths)}.")
    return Reason(
        "too_few_rows",
        f"There are {row_count:,} rows, and a verdict needs {min_rows:,}. "
        "If that volume is usual, pool several periods' batches.",
    )


def describe_evaluation(
    evaluation: DriftEvaluation, ranked_features: list[FeatureDrift], segments: list[SegmentDrift]
) -> Reason:
    """Describe the failures, starting with the partition checks, which can explain the others."""
    reasons = [
        _describe_partition_check(check, evaluation)
        for check in evaluation.partition_results
        if check.failed
    ]
    segment_features = list_segment_features(segments)
    drifted = _select_overall_failures(ranked_features, segment_features)
    mix_names = [feature.name for feature in drifted if feature.cause_code == "missing_rows"]
    drifted = [feature for feature in drifted if feature.name not in mix_names]
    if names := [feature.name for feature in drifted if not feature.moved]:
        text = f"{format_names(names)} broke in a way that matters to the model."
        reasons.append(Reason("broken_features", text))
    if names := [feature.name for feature in drifted if feature.moved]:
        text = f"{format_names(names)} moved in a way that matters to the model."
        reasons.append(Reason("moved_features", text))
    if segments:
        segment_names = format_list([segment.name for segment in segments])
        text = f"{format_names(segment_features)} broke in {segment_names}."
        reasons.append(Reason("broken_segments", text))
    if mix_names:
        text = f"The missing rows change the distribution of {format_names(mix_names)}."
        reasons.append(Reason("broken_features", text))
    if reasons:
        return Reason(reasons[0].code, " ".join(reason.text for reason in reasons))
    if evaluation.status == "drift":
        return Reason(
            "prediction_drift",
            "Predictions moved, although no single feature did enough to explain it. "
            "Columns may be joined to the wrong rows, or several may have moved a little.",
        )
    return _describe_passed_day(evaluation, ranked_features)


def build_notes(
    evaluation: DriftEvaluation, used_features: list[FeatureDrift], batch: Batch, is_exact: bool
) -> list[str]:
    """Build notes on anomalies that do not fail the day.

    :param is_exact: False for a surrogate, which knows only the reference's categories.
    """
    notes = [
        _describe_partition_check(check, evaluation).text
        for check in evaluation.partition_results
        if not check.failed
    ]
    if (partition_count := evaluation.record.statistics.partition_count) > 1:
        notes.append(f"The rows of {partition_count} partitions were pooled.")
    for name, labels in evaluation.failed_reference_periods.items():
        notes.append(
            f"{name} failed in {len(labels):,} of the reference's periods, from {labels[0]} on. "
            "They are not part of the baseline. This model was probably trained on them, so "
            "retrain it once they are repaired."
        )
    segments_by_title = {"New": evaluation.new_segments, "Gone": evaluation.missing_segments}
    for title, segments in segments_by_title.items():
        if names := [format_segment_name(segment) for segment in segments]:
            notes.append(f"{title} in this period: {format_list(names, _MAX_NOTED_SEGMENTS)}.")
    qualifier = "the model never saw" if is_exact else "the reference lacks"
    unseen = [
        index
        for index, feature in enumerate(used_features)
        if feature.unseen_share and not feature.drifted
    ]
    for index in unseen[:_MAX_UNSEEN_CATEGORY_NOTES]:
        feature = used_features[index]
        names = list(batch.shared_categories.get(index, ()))
        example = f", such as {names[0]!r:.60}," if names else ""
        notes.append(
            f"{feature.name} has categories that {qualifier}{example} "
            f"in {format_percent(feature.unseen_share)} of the rows."
        )
    infinite = [
        f"{feature.name} ({format_percent(feature.infinite_share)})"
        for feature in used_features
        if feature.infinite_share
    ]
    if infinite:
        notes.append(f"Infinite values went into the outermost bucket: {format_list(infinite)}.")
    return notes


def format_location(result: DriftResultData) -> str:
    """Describe where the affected rows concentrate, and which segments have no rows."""
    features = _select_overall_failures(result.ranked_features, result.segment_features)
    features = [feature for feature in features if feature.cause_code != "missing_rows"]
    sentences = []
    if result.vanished_segments:
        sentences.append(f"There are no rows where {format_names(result.vanished_segments)}.")
    segments = [
        f"{sanitize_name(segment.name)} ({format_percent(segment.rows / result.rows)} of the rows)"
        for segment in result.drifted_segments
    ]
    if segments:
        kinds = {item.kind for selector in result.row_selectors for item in selector.conditions}
        suffix = (
            "" if "segments" in kinds or not kinds else ", and to a lesser degree in other rows"
        )
        sentences.append(f"In {format_list(segments)}{suffix}.")
    locations = result.affected_locations or [item.mostly_in for item in features if item.mostly_in]
    if locations:
        sentences.append(f"Mostly in {'; and in '.join(dict.fromkeys(locations))}.")
    if not sentences:
        is_general = result.judged_segments and features and result.affected_rows_sql
        return f"Across the partition{', not in one segment' if is_general else ''}."
    names = [feature.name for feature in features if not feature.mostly_in]
    if names and not result.affected_locations:
        sentences.append(f"Across the partition: {format_names(names)}.")
    return " ".join(sentences)


def format_affected_rows(result: DriftResultData) -> str:
    """Describe how many rows are affected, and in which data."""
    data = f" in {format_list(result.data_paths, 2)}" if result.data_paths else ""
    if result.affected_fraction is None:
        return f"The data is{data}." if data else ""
    total = format_count(result.rows, "row")
    count = format_rounded(max(round(result.affected_fraction * result.rows), 1))
    text = f"About {format_percent(result.affected_fraction)} ({count} of {total}){data}."
    if result.affected_fraction == 1:
        is_certain = result.affected_rows_sql is not None
        text = f"{'All' if is_certain else 'Up to all'} {total}{data}."
    if result.affected_rows_sql is not None:
        return text
    if any(selector.ranking == "dependence" for selector in result.row_selectors):
        text += " No predicate fits, so they are ranked by how little their columns agree."
    return text if result.data_paths else f"{text} find_affected_rows selects them."


def format_partition_impact(check: CheckResult) -> str:
    """Describe the effect of a failed partition check on the day's predictions."""
    excess = check.value - check.usual
    if check.kind == COPY:
        return "None of these rows is this period's own, so its real predictions are unchecked."
    if check.kind == SERVING:
        return f"{format_percent(check.value)} of the served predictions are not this model's."
    if check.kind == REPEATED_ROWS:
        return f"About {format_percent(excess)} of the rows are surplus repeats."
    return f"Some {format_rounded(abs(excess))} rows {'are missing' if excess < 0 else 'too many'}."


def format_advice(
    broken_names: list[str],
    moved_names: list[str],
    check_kinds: list[str],
    has_history: bool,
    vanished_segments: list[str],
) -> str:
    """Describe the next steps.

    :param broken_names: The features that broke, overall or in a segment.
    :param moved_names: The features that fail only for their distance from the reference.
    :param check_kinds: The kinds of the failed partition checks.
    """
    steps = [_PARTITION_ADVICE[kind] for kind in check_kinds if kind in _PARTITION_ADVICE]
    if vanished_segments:
        steps.append(f"Find why there are no rows where {format_names(vanished_segments)}.")
    if broken_names and COPY not in check_kinds:
        steps.append(f"Find what changed upstream of {format_names(broken_names)}.")
    if not steps and not moved_names:
        steps.append("Check the joins that build the rows, and the features nearest their limits.")
    if steps:
        steps.append("Once it is repaired, run this period again.")
    if moved_names:
        names = format_names(moved_names)
        if has_history:
            steps.append(f"Retrain or fit a newer reference for {names}, which did not break.")
        else:
            steps.append(f"Check whether the change in {names} is a fault or real.")
    return " ".join(steps)


def _select_overall_failures(
    features: list[FeatureDrift], segment_features: list[str]
) -> list[FeatureDrift]:
    """Select the drifted features whose failure is not attributed to a segment."""
    excluded = set(segment_features)
    return [feature for feature in features if feature.drifted and feature.name not in excluded]


def _describe_passed_day(evaluation: DriftEvaluation, features: list[FeatureDrift]) -> Reason:
    if accepted := evaluation.record.accepted:
        subject = "This period" if accepted.everything else format_names(accepted.features)
        text = f"{subject} was accepted as the new normal, and nothing else broke."
        return Reason("accepted", text)
    if names := [feature.name for feature in features if feature.ignored and feature.ratio > 1]:
        text = f"Nothing that is watched broke. Ignored, but past a limit: {format_names(names)}."
        return Reason("ignored_only", text)
    if names := [feature.name for feature in features if feature.moved]:
        text = f"Moved from the reference, but like recent periods: {format_names(names)}."
        return Reason("moved_only", f"Nothing broke. {text}")
    return Reason("within_limits", "No feature moved enough to matter to the model.")


def _describe_partition_check(check: CheckResult, evaluation: DriftEvaluation) -> Reason:
    if check.kind == COPY:
        original_day = format_day(str(evaluation.checks.copy_of), evaluation.record.label)
        return Reason("copied_partition", f"The partition is a copy of {original_day}.")
    if check.kind == REPEATED_ROWS:
        return Reason(
            "repeated_rows",
            f"{format_percent(check.value)} of the rows repeat another, where "
            f"{format_percent(check.usual)} is usual: was a load run twice, or did a join "
            "multiply them?",
        )
    if check.kind == SERVING:
        return Reason(
            "serving_mismatch",
            f"The logged predictions differ from this model's in {format_percent(check.value)} "
            "of the rows: serving runs another model, or other features.",
        )
    text = f"There are {check.value:,.0f} rows where about {check.usual:,.0f} are usual"
    if check.failed and check.value < check.usual:
        text += ", so much of the data may be missing"
    elif check.failed:
        text += ", so the partition may hold more than its own period"
    return Reason("row_count", f"{text}.")
