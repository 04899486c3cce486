"""Explain why a period's loss was not evaluated, and decide whether its labels are overdue."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_airflow.parsing.periods import parse_label
from swift_airflow.report.formatting import format_day
from swift_airflow.report.messages import TOO_FEW_ROWS_DIAGNOSIS, Diagnosis
from swift_airflow.results.codes import ReasonCode
from swift_airflow.results.formatting import format_percent
from swift_airflow.results.loss import LossResultData
from swift_airflow.results.summary import ResultSummary

# The texts are templates for `str.format`.
_REASONS: dict[str, tuple[ReasonCode, str]] = {
    "no labels": ("no_labels", "No labels have arrived."),
    "few labels": (
        "too_few_labels",
        "{label_count:,} of {row_count:,} rows have a label. A verdict needs {min_rows:,} labels "
        "and {min_share} of the rows.",
    ),
    "few rows": ("too_few_rows", "The {unit} has only {row_count:,} rows, too few for a verdict."),
    "one kind": (
        "missing_outcome",
        "The {label_count:,} labels so far lack a kind of outcome that ordinary {unit}s have, so "
        "they cannot speak for the {unit}.",
    ),
    "lopsided": (
        "biased_labels",
        "The {label_count:,} labels so far are mostly of rows with certain predictions, such as "
        "those that were flagged, so they cannot speak for the {unit}.",
    ),
    "immature": (
        "immature_labels",
        "Many labels are still to come, and too few earlier {unit}s were evaluated with labels of "
        "this age to compare with.",
    ),
}
_ONE_CLASS_HINT = (
    " They are all of one class. If a row without a label is negative, set label_maturity_days."
)
_UNCHECKED = "The period's loss is unchecked."


def set_obstacle[T: LossResultData](
    result: T, obstacle: str, class_counts: np.ndarray | None = None, detail: str = ""
) -> T:
    """Return `result` as "insufficient_data", with the reason of `obstacle` and then `detail`."""
    result = replace(result, status="insufficient_data", obstacle=obstacle)
    code, template = _REASONS[obstacle]
    template = _REASONS["few rows"][1] if result.lacks_rows else template
    reason = template.format(
        row_count=result.rows,
        label_count=result.labelled_rows,
        unit=result.unit,
        min_rows=result.settings.min_rows,
        min_share=format_percent(result.settings.min_label_share),
    )
    if class_counts is not None and np.count_nonzero(class_counts) == 1:
        reason += _ONE_CLASS_HINT if len(class_counts) == 2 and result.labelled_share < 1 else ""
    return replace(result, reason=f"{reason} {detail}".rstrip(), reason_code=code)


def mark_overdue[T: LossResultData](
    result: T, summaries: Sequence[ResultSummary], label_age_days: int | None
) -> T:
    """Set `overdue_since` if this period, or the first of those without a verdict, is due.

    A task that looks at each period only once, before it is due, would otherwise never fail.
    """
    if not result.lacks_labels:
        return result
    due_days = result.settings.labels_due_days
    if label_age_days is None or label_age_days >= due_days:
        return replace(result, overdue_since=result.period or "")
    first = current = parse_label(result.period)
    for summary in reversed(summaries):
        if summary.is_evaluated:
            break
        first = parse_label(summary.label) or first
    if not (first and current) or (current.day - first.day).days + label_age_days < due_days:
        return result
    since = format_day(first.label, result.period)
    reason = f"{result.reason} No {result.unit} has had a verdict since {since}."
    return replace(result, overdue_since=first.label, reason=reason)


def build_obstacle_diagnosis(result: LossResultData) -> Diagnosis:
    if result.lacks_rows:
        return TOO_FEW_ROWS_DIAGNOSIS
    if result.obstacle == "immature":
        return Diagnosis("", _UNCHECKED, "Nothing. It is evaluated again as its labels mature.")
    if result.overdue_since:
        return Diagnosis(
            "",
            _UNCHECKED,
            "The labels are overdue. Check labels_path, the job that writes them, and that their "
            "ids match. If they take longer, raise labels_due_days.",
        )
    return Diagnosis(
        "",
        _UNCHECKED,
        "Score it again once more labels have arrived. If they all should have, check the job "
        "that writes them, and that their ids match.",
    )
