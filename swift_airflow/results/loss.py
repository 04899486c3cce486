"""The data types of a loss result."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from swift_airflow.core.loss.changepoints import ChangePointScan
from swift_airflow.core.loss.evaluation import FeatureLoss, SegmentLoss
from swift_airflow.core.loss.statistics import LOSS_METRIC
from swift_airflow.core.loss.window import LossRecord
from swift_airflow.core.stats.thresholds import CheckResult, compute_threshold_ratio
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.drift import format_segment_name
from swift_airflow.results.formatting import format_number, format_percent, format_rounded
from swift_airflow.results.summary import ResultSummary

_MIN_FAILED_RATIO = 1.01  # For a failure that no learned threshold decides.
_COLUMN_TYPES = {
    "added_loss": pa.float64(),
    "damage": pa.float64(),
    "p_value": pa.float64(),
    "significant": pa.bool_(),
    "limit": pa.float64(),
    "degraded": pa.bool_(),
    "mean": pa.float64(),
    "raising": pa.float64(),
    "lowering": pa.float64(),
    "reference_mean": pa.float64(),
}


@dataclass(frozen=True, kw_only=True)
class LossResultData(DailyResultData):
    """The loss result of one day. Its status is "ok", "degraded" or "insufficient_data".

    :param degraded_features: The features whose damage fails the day, worst first.
    :param degraded_metrics: The failing metrics.
    :param degraded_segments: The failing segments.
    :param obstacle: Why the day was not evaluated, such as "no labels".
    :param overdue_since: If its labels are overdue, the first of the periods without a verdict.
    :param diagnosis: What a degraded period's evidence points to: "input", "labels", "serving", or
        "concept" for a real change in how the outcome depends on the features.
    :param pooled_periods: The number of periods, ending with this one, that the verdict is for.
    :param label_age_days: The age of the labels, if it is below `label_maturity_days`.
    :param has_pending_labels: Whether the metrics that depend on the label mix were not evaluated.
    :param loss_name: The name of the loss function, such as "log loss".
    :param loss: The day's mean loss.
    :param reference_loss: The reference's mean loss.
    :param usual_loss: The mean loss of the recent baseline periods.
    :param limit: The threshold of `loss`.
    :param p_value: The p-value of the change in loss since the reference.
    :param label_mix: The part of that change that the label distribution explains.
    :param unexplained: The part that comes from logged predictions that differ from the model's.
    :param labelled_rows: The number of rows that have a label.
    :param labelled_share: Their fraction of all rows.
    :param explained_rows: The number of rows whose loss was attributed to features.
    :param metrics: The day's metrics, such as "auc".
    :param reference_metrics: The reference's metrics.
    :param checks: The checks of the loss and of the metrics.
    :param features: Every feature, by descending added loss.
    :param scan: The loss over the day's periods or rows, with its change points.
    :param history_scan: The same over the earlier days and this day.
    :param label_column: The column of the labels. None in Python.
    :param labels_path: The label files, if they are separate from the data.
    :param id_column: The column that identifies the rows.
    :param worst_rows: The rows with the highest loss, as formats 1 and 2 stored them. None in a new
        result, whose rows are read from the data on demand.
    """

    kind = "loss-result"
    is_loss = True
    record_type = LossRecord

    degraded_features: list[str] = field(default_factory=list)
    degraded_metrics: list[str] = field(default_factory=list)
    degraded_segments: list[SegmentLoss] = field(default_factory=list)
    obstacle: str | None = None
    overdue_since: str | None = None
    diagnosis: str | None = None
    pooled_periods: int = 1
    label_age_days: int | None = None
    has_pending_labels: bool = False
    loss_name: str
    loss: float | None = None
    reference_loss: float
    usual_loss: float | None = None
    limit: float | None = None
    p_value: float = 1.0
    label_mix: float | None = None
    unexplained: float = 0.0
    labelled_rows: int
    labelled_share: float
    explained_rows: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    reference_metrics: dict[str, float]
    checks: list[CheckResult] = field(default_factory=list)
    features: list[FeatureLoss] = field(default_factory=list)
    scan: ChangePointScan | None = None
    history_scan: ChangePointScan | None = None
    label_column: str | None = None
    labels_path: str | None = None
    id_column: str | None = None
    worst_rows: list[dict[str, Any]] | None = None

    @property
    def preferred_scan(self) -> ChangePointScan | None:
        """The scan over days, unless only the scan within the day finds an onset."""
        scans = [scan for scan in (self.history_scan, self.scan) if scan]
        # An onset at the current day adds no information.
        scans_with_onset = [scan for scan in scans if scan.start and scan.start.at != self.period]
        return next(iter(scans_with_onset + scans), None)

    @property
    def baseline_metrics(self) -> dict[str, float]:
        """The metrics of the recent baseline periods, or else of the reference."""
        return self.reference_metrics | {check.kind: check.usual for check in self.checks}

    @property
    def awaits_labels(self) -> bool:
        """Whether it has no verdict only because its labels are not due yet."""
        return self.obstacle in ("no labels", "immature") and self.overdue_since is None

    @property
    def lacks_rows(self) -> bool:
        """Whether it has no verdict for too few rows, which more labels would not change."""
        is_complete = self.obstacle == "few labels" and self.labelled_rows == self.rows
        return is_complete or self.obstacle == "few rows"

    @property
    def lacks_labels(self) -> bool:
        """Whether it has no verdict because labels are missing."""
        return self.obstacle not in (None, "immature") and not self.lacks_rows

    @property
    def is_segment_only(self) -> bool:
        """Whether segments fail, and nothing does over all rows."""
        return bool(self.degraded_segments) and not (
            self.degraded_features or self.degraded_metrics
        )

    @property
    def label_mix_damage(self) -> float:
        """The part of the change from `usual_loss` that is not a feature's damage."""
        check = self.get_check(LOSS_METRIC)
        damage = sum(feature.damage for feature in self.features)
        return check.value - check.usual - damage if check else 0.0

    def get_check(self, name: str) -> CheckResult | None:
        """Return the check of the loss or of a metric, if it has one."""
        return next((check for check in self.checks if check.kind == name), None)

    def list_degraded_features(self) -> list[FeatureLoss]:
        """List the degraded features in the order of `degraded_features`, then the segments'."""
        features = {feature.name: feature for feature in self.features}
        in_segments = [item for segment in self.degraded_segments for item in segment.features]
        return [features[name] for name in self.degraded_features] + in_segments

    def to_table(self) -> pa.Table:
        return self._build_feature_table(self.features, _COLUMN_TYPES)

    def get_gauges(self) -> dict[str, dict[str, float]]:
        gauges = {"added_loss": {feature.name: feature.added_loss for feature in self.features}}
        if self.obstacle is None:
            gauges["ratio"] = self._compute_ratios()
        if self.loss is not None:
            gauges["loss"] = {"mean": self.loss}
            gauges["metric"] = self.metrics
        return gauges

    def _compute_ratios(self) -> dict[str, float]:
        """Compute each damage / its limit. It exceeds 1 only for what fails the period."""
        checks = [(check.kind, check.distance, check.limit, check.failed) for check in self.checks]
        for feature in self.features + self.list_degraded_features():
            checks.append((feature.name, feature.damage, feature.limit, feature.degraded))
        for segment in self.degraded_segments:
            if not segment.features:
                checks.append((LOSS_METRIC, segment.loss - segment.usual_loss, segment.limit, True))
        ratios = dict.fromkeys([LOSS_METRIC, *self.metrics], 0.0)
        for name, damage, limit, failed in checks:
            ratio = compute_threshold_ratio(max(damage, 0), limit)
            ratio = max(ratio, _MIN_FAILED_RATIO) if failed else min(ratio, 1)
            ratios[name] = max(ratio, ratios.get(name, 0))
        return {name: ratio for name, ratio in ratios.items() if name not in self.settings.ignore}

    def _build_summary(self) -> ResultSummary:
        segments = self.degraded_segments
        segment_features = [name for segment in segments for name in segment.degraded_features]
        return replace(
            super()._build_summary(),
            value=self.loss,
            limit=self.limit,
            drifted_features=self.degraded_features,
            drifted_segments=[format_segment_name(segment) for segment in segments],
            segment_features=list(dict.fromkeys(segment_features)),
            harm=self._format_impact() if self.status == "degraded" else "",
            metrics=self.metrics,
        )

    def _format_impact(self) -> str:
        """Describe the metrics that are visibly worse than the baseline."""
        if self.is_segment_only:
            return "Only there: over all the labelled rows, nothing is past its limit."
        current = self.metrics | {check.kind: check.value for check in self.checks}
        baseline = self.baseline_metrics
        deltas = {name: current[name] - baseline[name] for name in current if name in baseline}
        phrases = []
        added_errors = round(-deltas.get("accuracy", 0) * self.labelled_rows)
        if added_errors >= max(0.01 * self.labelled_rows, 2):
            phrases.append(
                f"some {format_rounded(added_errors)} more wrong decisions than usual "
                f"({format_percent(1 - current['accuracy'])} against "
                f"{format_percent(1 - baseline['accuracy'])})"
            )
        if deltas.get("recall", 0) < -0.01:
            phrases.append(
                f"{format_percent(current['recall'])} of the positives are found, "
                f"against {format_percent(baseline['recall'])}"
            )
        if deltas.get("mae", 0) > 0.01 * baseline.get("mae", 0):
            phrases.append(
                f"predictions miss by {format_number(current['mae'])} on average, "
                f"against {format_number(baseline['mae'])}"
            )
        if deltas.get("auc", 0) < -0.005:
            phrases.append(f"AUC is {current['auc']:.3g}, against {baseline['auc']:.3g}")
        damage = sum(feature.damage for feature in self.features)
        if self.degraded_features and self.usual_loss and damage > 0.01 * self.usual_loss:
            phrases.append(
                f"at the usual mix of labels, the {self.loss_name} is "
                f"{damage / self.usual_loss:,.0%} higher, with the effects on other features"
            )
        return f"In {self.labelled_rows:,} labelled rows: {'; '.join(phrases)}." if phrases else ""
