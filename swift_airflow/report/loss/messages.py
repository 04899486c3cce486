"""Format the reason, causes, location and advice of a loss result."""

from collections.abc import Sequence

from swift_airflow.core.loss.evaluation import FeatureLoss, SegmentLoss
from swift_airflow.core.loss.statistics import LOSS_METRIC
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.report.formatting import format_list, format_names, sanitize_name
from swift_airflow.results.codes import Cause, CauseCode, Reason, ReasonCode
from swift_airflow.results.drift import format_segment_name
from swift_airflow.results.formatting import format_number, format_rounded, get_metric_title
from swift_airflow.results.loss import LossResultData

# By the kind of label fault: its code, what the data shows, and what to do.
_LABEL_FAULTS: dict[str, tuple[ReasonCode, str, str]] = {
    "inverted_labels": (
        "inverted_labels",
        "The labels are now the opposite of the predictions, which no drift explains.",
        "Check the labels' encoding: their classes or their sign look swapped. Do not retrain on "
        "these labels.",
    ),
    "rescaled_labels": (
        "rescaled_labels",
        "The labels have another level or spread, which no drift explains.",
        "Check the labels' unit, and look for impossible labels. Retrain only if they are right.",
    ),
    "unrelated_labels": (
        "unrelated_labels",
        "Every feature lost about the same part of its worth, which no drift explains.",
        "Check the labels, and their join by id: they look like those of other rows. Retrain only "
        "if they are right.",
    ),
    "label_rate": (
        "label_mix",
        "The mix of labels is far from the usual one, which no drift explains.",
        "Check that the labels are complete. If pending ones are filled in as negative, set "
        "label_maturity_days. If they are right, recalibrate or retrain.",
    ),
}
_MAX_QUOTED_METRICS = 2
_NOTABLE_LOSS_CHANGE = 0.1


def describe_result(result: LossResultData, label_fault: str | None) -> Reason:
    """Describe the status of an evaluated period."""
    if result.status == "ok":
        return Reason("accepted" if result.accepted else "within_limits", _describe_pass(result))
    if result.is_segment_only:
        return _describe_segments(result)
    changes = _format_failed_metrics(result)
    if result.diagnosis == "serving":
        cause = "the logged predictions are not those that the model gives these rows"
        return Reason("serving_mismatch", f"{changes}, mostly because {cause}.")
    if label_fault:
        code, evidence, _ = _LABEL_FAULTS[label_fault]
        return Reason(code, f"{changes}. {evidence}")
    if result.degraded_features:
        features = {feature.name: feature for feature in result.features}
        names = _format_culprits([features[name] for name in result.degraded_features])
        return Reason("degraded_features", f"{changes}; {names} did the damage.")
    if _is_mostly_label_mix(result):
        return Reason("label_mix", f"{changes}, mostly because the mix of labels changed.")
    return Reason("degraded_metrics", f"{changes}.")


def describe_cause(
    feature: FeatureLoss, loss_name: str, baseline_loss: float, unit: str = "day"
) -> Cause:
    """Describe a degraded feature's effect on the loss."""
    if feature.damage <= 0:
        return Cause("broken_values", "its values are broken, and the model's metrics got worse")
    code: CauseCode = "added_loss"
    percent = format_rounded(round(100 * feature.damage / max(baseline_loss, 1e-300), 1))
    text = f"it adds {percent}% of the usual {loss_name}"
    if feature.gradual:
        code = "gradual_decay"
        text = f"a slow decay over several {unit}s: {text}"
    if feature.broken:
        code = "broken_values"
        text += ", and its values are unlike the reference's"
    return Cause(code, text)


def format_location(segments: Sequence[SegmentLoss], degraded_names: Sequence[str]) -> str:
    """Describe the rows whose loss rose.

    :param degraded_names: The features that are degraded over all rows.
    """
    if not segments:
        return "Across the labelled rows."
    location = format_list([sanitize_name(format_segment_name(segment)) for segment in segments])
    segment_features = {name for segment in segments for name in segment.degraded_features}
    if names := [name for name in degraded_names if name not in segment_features]:
        return f"Across the labelled rows: {format_names(names)}. Also in {location}."
    return f"In {location}."


def format_advice(result: LossResultData) -> str:
    """Format the steps that fit the result's diagnosis."""
    if result.diagnosis == "serving":
        return "Check which model version is served, and the features that it receives."
    if result.diagnosis == "labels":
        return next(text for code, _, text in _LABEL_FAULTS.values() if code == result.reason_code)
    if result.diagnosis != "input":
        return (
            "No input looks broken, so the outcome now depends on the features in another way. "
            "If the labels are right and complete, retrain on recent data."
        )
    steps = []
    degraded = result.list_degraded_features()
    broken = list(dict.fromkeys(feature.name for feature in degraded if feature.broken))
    if broken:
        steps.append(f"Find what changed upstream of {format_names(broken)}, and repair it.")
    if names := list(dict.fromkeys(item.name for item in degraded if item.name not in broken)):
        steps.append(
            f"Look for a wrong join or a change of meaning in {format_names(names)}. "
            "If there is none, retrain."
        )
    return " ".join(steps)


def _describe_pass(result: LossResultData) -> str:
    """Explain why the loss passes, even if it is far from the usual one or the reference's."""
    loss, usual = result.loss or 0.0, result.usual_loss or result.reference_loss
    source = "usual" if result.usual_loss else "the reference's"
    text = (
        f"The {result.loss_name} is {format_number(loss)}, and {format_number(usual)} is {source}."
    )
    if result.accepted:
        return f"{text} The change was accepted."
    if loss > (1 + _NOTABLE_LOSS_CHANGE) * usual:
        if result.limit is None:
            return f"{text} The two cannot be compared yet, and no feature is past its limit."
        if loss <= result.limit:
            cause = ", mostly with the mix of labels" if _is_mostly_label_mix(result) else ""
            limit = format_number(result.limit)
            return f"{text} Ordinary {result.unit}s vary this much{cause}: the limit is {limit}."
        if result.has_pending_labels:
            return f"{text} Labels are still arriving, so it is not judged."
        if result.pooled_periods > 1:
            return (
                f"{text} Over the last {result.pooled_periods} {result.unit}s it is in its limit."
            )
        return f"{text} The rise is in what ignore or loss_limits allows."
    return f"{text} No feature or metric that counts is past its limit."


def _describe_segments(result: LossResultData) -> Reason:
    worst, *others = result.degraded_segments
    text = f"For {sanitize_name(format_segment_name(worst))}, {_format_pooling(result)}"
    text += _format_loss_change(result.loss_name, worst.usual_loss, worst.loss, worst.features)
    if worst.features:
        text += f"; {_format_culprits(worst.features)} did the damage"
    if others:
        text += f". Other segments that fail: {len(others)}"
    return Reason("degraded_segments", f"{text}.")


def _format_culprits(features: Sequence[FeatureLoss]) -> str:
    """Name the features, and mark the new ones if others were already degraded."""
    new = [feature.name for feature in features if feature.new]
    ongoing = [feature.name for feature in features if not feature.new]
    if new and ongoing:
        return f"{format_names(new)} (new) and {format_names(ongoing)} (ongoing)"
    return format_names(new + ongoing)


def _format_failed_metrics(result: LossResultData) -> str:
    """Format the change in loss and the first failed metrics as the start of a sentence."""
    check = result.get_check(LOSS_METRIC)
    loss = check.value if check else result.loss or 0.0
    usual = result.usual_loss or result.reference_loss
    changes = [
        _format_metric_failure(check, result.settings.metric_limits)
        for check in result.checks
        if check.failed and check.kind != LOSS_METRIC
    ][:_MAX_QUOTED_METRICS]
    if loss > usual or not changes:
        degraded = [feature for feature in result.features if feature.degraded]
        changes.insert(0, _format_loss_change(result.loss_name, usual, loss, degraded))
    text = _format_pooling(result) + format_list(changes)
    return text[0].upper() + text[1:]


def _format_pooling(result: LossResultData) -> str:
    count = result.pooled_periods
    return f"over the last {count} {result.unit}s, " if count > 1 else ""


def _format_loss_change(
    loss_name: str, baseline_loss: float, loss: float, features: Sequence[FeatureLoss]
) -> str:
    baseline, current = format_number(baseline_loss), format_number(loss)
    if loss > baseline_loss > 0:
        return f"the {loss_name} rose from {baseline} to {current}"
    damage = sum(feature.damage for feature in features)
    if 0 < damage < loss:  # Easier labels, or the other features, hide it in the total.
        without = format_number(loss - damage)
        return f"the {loss_name} is {current}, and would be about {without} without the fault"
    return f"the {loss_name} is {current}"


def _format_metric_failure(check: CheckResult, metric_limits: dict[str, float]) -> str:
    title = get_metric_title(check.kind)
    if check.distance <= check.limit and check.kind in metric_limits:
        return f"{title} is {check.value:.3g}, past your limit of {metric_limits[check.kind]:.3g}"
    verb = "rose" if check.value > check.usual else "fell"
    return f"{title} {verb} from {check.usual:.3g} to {check.value:.3g}"


def _is_mostly_label_mix(result: LossResultData) -> bool:
    return result.label_mix_damage > sum(feature.damage for feature in result.features)
