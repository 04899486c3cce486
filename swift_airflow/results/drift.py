"""The data types of a drift result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pyarrow as pa

from swift_airflow.core.diagnosis.selection import RowSelector
from swift_airflow.core.drift.evaluation import DriftRecord
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.impact import Impact
from swift_airflow.core.loss.evaluation import SegmentLoss
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.core.trees.buckets import Category
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.formatting import (
    format_percent,
    format_rounded,
    get_check_title,
    truncate_name,
)
from swift_airflow.results.summary import ResultSummary, select_top_ratios

_COLUMN_TYPES = {
    "score": pa.float64(),
    "p_value": pa.float64(),
    "significant": pa.bool_(),
    "limit": pa.float64(),
    "drifted": pa.bool_(),
    "moved": pa.bool_(),
    "ratio": pa.float64(),
    "cause": pa.string(),
    "importance": pa.float64(),
    "shift": pa.float64(),
    "null_share": pa.float64(),
    "unseen_share": pa.float64(),
    "out_of_range_share": pa.float64(),
}
_MIN_CHANGED_DECISION_FRACTION = 0.001
_MAX_SUMMARY_CAUSES = 3
_MAX_NAME_WIDTH = 48

type DriftState = Literal["fails", "moved", "ignored", "ordinary"]


@dataclass
class Profile:
    """A column's histogram. Each list has one entry for each range or category."""

    name: str
    ordered: int  # The number of leading entries that are numeric ranges.
    labels: list[str]
    reference: list[float]  # Row fractions, as is `current`.
    current: list[float] | None
    level: list[float]  # The mean of the SHAP values.
    spread: list[float]  # Their standard deviation.
    level_class: str | None = None  # For a multiclass model, the class of the SHAP values.


@dataclass(frozen=True)
class RowCountRange:
    """The stored form of the row count check. The fields are in the order of `RowCountResult`."""

    usual: float
    low: float
    high: float
    minimum: float  # A lower row count fails the day.
    flagged: bool  # Whether the row count is outside [low, high].
    failed: bool
    ratio: float = 0.0  # The deviation as a multiple of its threshold.


@dataclass(frozen=True, kw_only=True)
class ColumnDrift:
    """The drift of a feature or of the predictions.

    :param name: The column's name.
    :param score: The distance from the reference, in units of the margin.
    :param p_value: The uncorrected p-value of `score`.
    :param significant: Whether the corrected p-value is below `alpha`.
    :param limit: The score above which the column is far from the reference.
    :param drifted: Whether the column fails the day.
    :param moved: Whether it is far from the reference, but matches the baseline periods.
    :param ignored: Whether `ignore` names it.
    :param ratio: The highest ratio of one of its checks to that check's threshold.
    :param since: The first of the consecutive days on which it has drifted, or moved.
    :param cause_code: A stable identifier of what changed, such as "unit_change".
    """

    name: str
    score: float = 0.0
    p_value: float = 1.0
    significant: bool = False
    limit: float = 0.0
    drifted: bool = False
    moved: bool = False
    ignored: bool = False
    ratio: float = 0.0
    since: str | None = None
    cause_code: str | None = None

    @property
    def state(self) -> DriftState:
        if self.drifted:
            return "fails"
        if self.ignored:
            return "ignored"
        return "moved" if self.moved else "ordinary"


@dataclass(frozen=True, kw_only=True)
class FeatureDrift(ColumnDrift):
    """The drift of one feature.

    :param used: Whether the model splits on it.
    :param importance: Its fraction of the total mean absolute SHAP value.
    :param shift: The change in its mean SHAP value, whose sign is its effect on the margin.
    :param cause: What changed, in English and in raw units.
    :param mostly_in: The category in which its faulty rows concentrate, such as "city = Bern".
    :param null_share: The fraction of rows in which it is null.
    :param unseen_share: The fraction with a category that the model does not know.
    :param out_of_range_share: The fraction outside the baseline range.
    :param infinite_share: The fraction in which it is infinite.
    :param checks: Its checks that exceed their thresholds.
    """

    used: bool = True
    importance: float = 0.0
    shift: float = 0.0
    cause: str = ""
    mostly_in: str | None = None
    null_share: float = 0.0
    unseen_share: float = 0.0
    out_of_range_share: float = 0.0
    infinite_share: float = 0.0
    checks: list[CheckResult] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PredictionDrift(ColumnDrift):
    """The drift of the predictions; for a multiclass model, of the class with the highest ratio.

    :param reference_mean: The reference's mean prediction.
    :param mean: The day's mean prediction.
    :param sampled_rows: The number of rows whose predictions were compared.
    :param profile: The histogram of the predictions.
    :param in_margins: Whether the histogram's ranges are margins, not predictions.
    """

    reference_mean: float
    mean: float
    sampled_rows: int
    profile: Profile
    in_margins: bool = False


@dataclass(frozen=True, kw_only=True)
class SegmentDrift:
    """A value of a `segment_by` column in whose rows features broke.

    :param column: The column's name.
    :param value: The value. None for the null rows, and for the pool.
    :param is_pool: Whether this is the pool of all values with too few rows to evaluate separately.
    :param rows: The row count.
    :param drifted_features: The features that broke, worst first.
    :param causes: What changed, by feature name.
    :param cause_codes: The stable identifier of each cause, by feature name.
    :param ratios: The highest ratio of a check to its threshold, by feature name.
    :param since: The first of the consecutive days on which the segment has failed.
    """

    column: str
    value: Category | None
    is_pool: bool = False
    rows: int
    drifted_features: list[str]
    causes: dict[str, str]
    cause_codes: dict[str, str] = field(default_factory=dict)
    ratios: dict[str, float]
    since: str | None = None

    @property
    def name(self) -> str:
        return format_segment_name(self)


@dataclass(frozen=True, kw_only=True)
class DriftResultData(DailyResultData):
    """The drift result of one day. Its status is "ok", "drift" or "insufficient_data".

    :param drifted_features: The features that fail over all rows, worst first.
    :param moved_features: The features that are far from the reference, but did not break.
    :param drifted_segments: The failing segments, worst first.
    :param new_segments: The names of the segments that earlier periods lacked.
    :param vanished_segments: The names of the segments that this day lacks.
    :param partition: The partition-level checks that exceed their thresholds.
    :param copy_of: The earlier day that had identical rows, if there is one.
    :param judged_segments: The number of segments that were evaluated.
    :param impact: The estimated effect of the broken features on the predictions.
    :param affected_fraction: The estimated fraction of the rows that a failure affects, or None.
    :param affected_rows_sql: A predicate for a WHERE clause that selects them. None if none fits.
    :param affected_locations: Where they concentrate, such as "region = north" or a file.
    :param row_selectors: Each failure's own `fraction` and `sql`, and how to find its rows.
    :param batch_checksum: With `row_selectors`, a hash that shows whether the data changed since.
    :param ordinary_periods: The number of baseline periods that the day was compared with.
    :param swift_max: The maximum of the features' scores.
    :param swift_mean: Their mean.
    :param swift_weighted: Their mean, weighted by importance.
    :param reference_rows: The reference's row count.
    :param reference_periods: The reference's period count.
    :param features: Every feature, in the model's order.
    :param prediction: The drift of the predictions. None if there were too few rows to evaluate.
    :param row_count: The `usual` row count for such a day, and its range from `low` to `high`.
    :param profiles: The histograms and SHAP statistics of the worst features, for the charts.
    """

    kind = "drift-result"
    record_type = DriftRecord

    drifted_features: list[str]
    moved_features: list[str] = field(default_factory=list)
    drifted_segments: list[SegmentDrift] = field(default_factory=list)
    new_segments: list[str] = field(default_factory=list)
    vanished_segments: list[str] = field(default_factory=list)
    partition: list[CheckResult] = field(default_factory=list)
    copy_of: str | None = None
    judged_segments: int = 0
    impact: Impact | None = None
    affected_fraction: float | None = None
    affected_rows_sql: str | None = None
    affected_locations: list[str] = field(default_factory=list)
    row_selectors: list[RowSelector] = field(default_factory=list)
    batch_checksum: str | None = None
    ordinary_periods: int = 0
    swift_max: float
    swift_mean: float
    swift_weighted: float
    reference_rows: int
    reference_periods: int
    features: list[FeatureDrift]
    prediction: PredictionDrift | None
    row_count: RowCountRange | None
    profiles: list[Profile]

    @property
    def ranked_features(self) -> list[FeatureDrift]:
        """The features, worst first."""
        return sorted(self.features, key=get_severity_key)

    @property
    def segment_features(self) -> list[str]:
        return list_segment_features(self.drifted_segments)

    @property
    def passing_moved_features(self) -> list[str]:
        """The features that moved, and fail neither over all rows nor in a segment."""
        failing = {*self.drifted_features, *self.segment_features}
        return [name for name in self.moved_features if name not in failing]

    @property
    def _evaluated_features(self) -> list[FeatureDrift]:
        return self.ranked_features if self.prediction else []

    @property
    def _failed_partition_checks(self) -> list[CheckResult]:
        return [check for check in self.partition if check.failed]

    @property
    def _is_prediction_only_failure(self) -> bool:
        others = self.drifted_features or self.drifted_segments or self._failed_partition_checks
        return bool(self.prediction and self.prediction.drifted and not others)

    def to_table(self) -> pa.Table:
        return self._build_feature_table(self.ranked_features, _COLUMN_TYPES)

    def get_gauges(self) -> dict[str, dict[str, float]]:
        features = self._evaluated_features
        ratios = self._compute_feature_ratios()
        ratios |= {check.kind: check.ratio for check in self._failed_partition_checks}
        if self.prediction and not self.prediction.ignored:
            ratios[PREDICTION] = self.prediction.ratio
        return {
            "ratio": ratios,
            "score": {feature.name: feature.score for feature in features},
            "limit": {feature.name: feature.limit for feature in features},
        }

    def _build_summary(self) -> ResultSummary:
        summary = super()._build_summary()
        check_titles = [get_check_title(check.kind) for check in self._failed_partition_checks]
        top_causes = "" if check_titles or self.status == "ok" else self._format_top_causes()
        return replace(
            summary,
            value=self._compute_max_ratio(),
            limit=1.0,
            drifted_features=self.drifted_features,
            reason=top_causes or summary.reason,
            moved_features=self.moved_features,
            drifted_segments=[segment.name for segment in self.drifted_segments],
            segment_features=self.segment_features,
            failed_checks=[PREDICTION] if self._is_prediction_only_failure else check_titles,
            heat=select_top_ratios(self._compute_feature_ratios()),
            harm=self._format_impact(),
        )

    def _list_causes(self) -> list[tuple[str, str, str | None]]:
        """List (feature name, cause, cause code) for each failure, worst first.

        A feature that broke in a segment has only the segment's cause, which is more specific.
        """
        features = {feature.name: feature for feature in self.features}
        segment_features = set(self.segment_features)
        causes = [
            (name, features[name].cause, features[name].cause_code)
            for name in self.drifted_features
            if name not in segment_features
        ]
        for segment in self.drifted_segments:
            for name, cause in segment.causes.items():
                causes.append((name, f"in {segment.name}: {cause}", segment.cause_codes.get(name)))
        return causes

    def _format_top_causes(self) -> str:
        causes = self._list_causes()
        names = [name for name, _, _ in causes]
        parts = [
            f"{truncate_name(name, _MAX_NAME_WIDTH, names)}: {cause}"
            for name, cause, _ in causes[:_MAX_SUMMARY_CAUSES]
        ]
        if len(causes) > _MAX_SUMMARY_CAUSES:
            parts.append(f"and {len(causes) - _MAX_SUMMARY_CAUSES:,} more")
        return "; ".join(parts)

    def _format_impact(self) -> str:
        if self.impact is None:
            return ""
        error = f"{format_rounded(self.impact.prediction_change)} on average"
        fraction = self.impact.changed_decisions
        if fraction is None:
            ratio = self.impact.prediction_change / max(self.impact.prediction_size, 1e-300)
            size = f"{format_percent(ratio)} of" if ratio < 2 else f"{format_rounded(ratio)} times"
            return f"Predictions are off by an estimated {error}, or {size} a typical one."
        if fraction < _MIN_CHANGED_DECISION_FRACTION or fraction * self.rows < 1:
            return f"Hardly any decisions changed. Predictions are off by an estimated {error}."
        count = f"about {format_rounded(round(fraction * self.rows))} of {self.rows:,}"
        decisions = f"An estimated {format_percent(fraction)} of decisions changed ({count})."
        return f"{decisions} Predictions are off by about {error}."

    def _compute_max_ratio(self) -> float | None:
        if self.prediction is None:
            return None
        columns: list[ColumnDrift] = [*self.features, self.prediction]
        ratios = [column.ratio for column in columns if not column.ignored]
        ratios += [max(segment.ratios.values()) for segment in self.drifted_segments]
        ratios += [check.ratio for check in self._failed_partition_checks]
        return max(ratios, default=0.0)

    def _compute_feature_ratios(self) -> dict[str, float]:
        """Compute each feature's highest ratio, over all rows and the failing segments."""
        ratios = {
            feature.name: feature.ratio
            for feature in self._evaluated_features
            if feature.used and not feature.ignored
        }
        for segment in self.drifted_segments:
            for name, ratio in segment.ratios.items():
                ratios[name] = max(ratio, ratios.get(name, 0))
        return ratios


def get_severity_key(column: ColumnDrift) -> tuple[bool, bool, bool, float]:
    """Return a sort key: drifted first, then moved, with ignored last; ties by descending ratio."""
    return not column.drifted, column.ignored, not column.moved, -column.ratio


def list_segment_features(segments: Sequence[SegmentDrift]) -> list[str]:
    """List the distinct features that broke in any of the segments."""
    return list(dict.fromkeys(name for segment in segments for name in segment.drifted_features))


def format_segment_name(segment: Segment | SegmentDrift | SegmentLoss) -> str:
    """Format as in "region = north"."""
    return Segment(segment.column, segment.value, segment.is_pool).name
