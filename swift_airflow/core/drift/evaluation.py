"""The outcome of a drift evaluation. Columns are the used features, then the model's outputs."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as fields
from swift_airflow.core.drift.comparison import Comparison
from swift_airflow.core.drift.deviations import STATISTICS, select_recent
from swift_airflow.core.drift.partition_checks import RowCountResult
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.drift.window import ROW_COUNT, BaselineWindow, FailureFlags
from swift_airflow.core.history import PeriodRecord
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.thresholds import CheckResult

DriftRecord = PeriodRecord[PeriodStatistics, FailureFlags]

# The checks whose usual and current values a reader can interpret, as fractions of the rows.
_FRACTION_FIELDS = {
    "null": fields.NULL_FRACTION,
    "unseen": fields.UNSEEN_FRACTION,
    "decimals": fields.DECIMAL_FRACTION,
}


@dataclass(eq=False)
class GroupChecks:
    """The checks of all rows or of one segment. Each array has the columns on its first axis."""

    segment: Segment | None
    group: int
    period: PeriodStatistics
    window: BaselineWindow
    is_baseline: np.ndarray  # (periods, columns)
    regimes: np.ndarray  # The label of the accepted change that each column was compared with.
    scores: np.ndarray  # (columns, statistics), absolute and weighted
    thresholds: np.ndarray
    ratios: np.ndarray  # Above 1, the column fails.
    is_constant: np.ndarray  # Whether the column has one value in each period, by design.
    violations: dict[int, list[CheckResult]] = field(default_factory=dict)
    partners: dict[int, list[int]] = field(default_factory=dict)  # For each wrong join.

    @property
    def failed(self) -> np.ndarray:
        return self.ratios > 1

    def select_baseline(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's summaries and profiles in its recent baseline periods."""
        is_recent = select_recent(self.is_baseline[:, column])
        return self.window.summaries[is_recent, column], self.window.profiles[is_recent, column]

    def list_exceeded_checks(self, column: int, failed: bool) -> list[CheckResult]:
        """List a column's violations, and the checks that put it above its threshold."""
        results = {result.kind: result for result in self.violations.get(column, [])}
        scores = self.scores[column]
        order = np.argsort(-scores, kind="stable")
        threshold = float(self.thresholds[column])
        if np.linalg.norm(scores[order[: policy.COMBINED_STATISTIC_COUNT]]) > threshold:
            # At least one score exceeds this if their root sum of squares exceeds the threshold.
            limit = threshold / policy.COMBINED_STATISTIC_COUNT**0.5
            for index in order[scores[order] > limit]:
                kind = STATISTICS[index].kind
                score = float(scores[index])
                usual, value = self._get_fractions(column, kind) or (0.0, score)
                results.setdefault(kind, CheckResult(kind, usual, value, limit, failed, score))
        return [replace(result, failed=failed) for result in results.values()]

    def _get_fractions(self, column: int, kind: str) -> tuple[float, float] | None:
        if kind not in _FRACTION_FIELDS:
            return None
        summaries, _ = self.select_baseline(column)
        current = self.period.summaries[self.group, column, _FRACTION_FIELDS[kind]]
        return float(np.nan_to_num(summaries[:, _FRACTION_FIELDS[kind]]).mean()), float(current)


@dataclass(frozen=True, eq=False)
class PeriodChecks:
    """All checks of a period, before `ignore` and the distance from the reference are applied."""

    overall: GroupChecks
    segments: list[GroupChecks]
    row_count_result: RowCountResult | None
    partition_results: list[CheckResult]  # Those that exceed their thresholds.
    copy_of: str | None
    failures: FailureFlags


@dataclass(frozen=True, eq=False)
class SegmentEvaluation:
    checks: GroupChecks
    drifted: list[int]  # Used feature indices, worst first.


@dataclass(frozen=True, eq=False)
class QuietHour:
    """The evaluation of an hour that has too few rows, as it usually does."""

    record: DriftRecord
    seeds: list[DriftRecord]
    pooled: PeriodStatistics  # Of this hour and the quiet hours directly before it.
    changed_features: list[str]  # Those that exceed their thresholds in the pool.


@dataclass(frozen=True, eq=False)
class DriftEvaluation:
    """The evaluation of a batch that has at least `min_rows` rows."""

    record: DriftRecord
    seeds: list[DriftRecord]  # The reference periods that the monitor's state must keep.
    checks: PeriodChecks
    comparison: Comparison  # With the reference.
    score_thresholds: np.ndarray  # (columns,): a higher score is far from the reference
    drifted: np.ndarray  # (columns,): fails the period
    moved: np.ndarray  # (columns,): far from the reference, but like the baseline periods
    ratios: np.ndarray  # (columns,): the deciding measure / its threshold
    segments: list[SegmentEvaluation]  # The failing ones, worst first.
    new_segments: list[Segment]
    missing_segments: list[Segment]
    partition_results: list[CheckResult]  # Those that exceed their thresholds.
    # By feature: the reference's periods on which it failed under an earlier model.
    failed_reference_periods: dict[str, list[str]]

    @cached_property
    def status(self) -> str:
        feature_count = len(self.comparison.current.features)
        if self.drifted[:feature_count].any() or self.segments:
            return "drift"
        failed = [result for result in self.partition_results if result.failed]
        if any(result.kind == ROW_COUNT and result.value < result.usual for result in failed):
            return "insufficient_data"
        return "drift" if failed or self.drifted.any() else "ok"
