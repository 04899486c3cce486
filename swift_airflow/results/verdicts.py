"""Derive a verdict from a record's failure flags, and revise a summary whose verdict changed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.history import PeriodRecord
from swift_airflow.core.loss.window import LossFailureFlags
from swift_airflow.results.formatting import get_check_title
from swift_airflow.results.summary import ResultSummary

_REVISED_REASON = "Evaluated again, after a change to this period's history."


@dataclass(frozen=True)
class Verdict:
    """What fails in a period, after `ignore` is applied.

    :param columns: The features that fail over all rows.
    :param segments: The failing features, by segment name.
    :param checks: The kinds of the failing partition checks.
    """

    status: str
    columns: list[str] = field(default_factory=list)
    segments: dict[str, list[str]] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)


def build_verdict(record: PeriodRecord[Any, Any], ignored_names: Collection[str]) -> Verdict:
    """Build the verdict of a drift or loss record."""
    failures = record.failures
    if isinstance(failures, LossFailureFlags):
        return Verdict(failures.status, failures.columns, failures.segments)
    failures = failures.exclude(ignored_names)
    features = [name for name in failures.columns if name != PREDICTION]
    # A summary names the predictions only if nothing else fails.
    checks = (
        failures.checks if features or failures.segments else failures.checks or failures.columns
    )
    return Verdict(failures.status, features, failures.segments, checks)


def revise_summary(summary: ResultSummary, verdict: Verdict) -> ResultSummary:
    """Apply a verdict to the summary of a run. Details that contradict it are removed."""
    segment_features = [name for names in verdict.segments.values() for name in names]
    revised = replace(
        summary,
        status=verdict.status,
        drifted_features=_sort_like(verdict.columns, summary.drifted_features),
        drifted_segments=_sort_like(verdict.segments, summary.drifted_segments),
        segment_features=_sort_like(segment_features, summary.segment_features),
        failed_checks=_sort_like(map(get_check_title, verdict.checks), summary.failed_checks),
    )
    if revised == summary:
        return summary
    broken = revised.broken_features
    value, limit = summary.value, summary.limit
    is_consistent = value is None or limit is None or (value > limit) == revised.failed
    is_loss = bool(summary.metrics)  # Its value is a measurement, not a ratio to the threshold.
    return replace(
        revised,
        reason=_REVISED_REASON if revised.failed else "",
        harm="",
        value=value if is_consistent or is_loss else None,
        limit=None if is_loss and not is_consistent else limit,
        moved_features=[name for name in summary.moved_features if name not in broken],
        heat={
            name: ratio for name, ratio in summary.heat.items() if (ratio > 1) == (name in broken)
        },
    )


def _sort_like(names: Iterable[str], former_names: list[str]) -> list[str]:
    """Deduplicate `names`, with those in `former_names` first and in that order."""
    unique = dict.fromkeys(names)
    return list(dict.fromkeys([name for name in former_names if name in unique]) | unique)
