"""The data types of a comparison of two models."""

from dataclasses import dataclass, field

import pyarrow as pa

from swift_airflow.core.loss.paired import MetricDifference
from swift_airflow.parsing.arrays import build_typed_array
from swift_airflow.results.base import ResultData, build_columns

_COLUMN_TYPES = dict.fromkeys(
    ["champion", "challenger", "difference", "lower", "upper"], pa.float64()
) | {"winner": pa.string()}


@dataclass(frozen=True)
class GroupComparison:
    """The comparison on all rows, in one period or in one segment.

    :param name: "all", the period's label or the segment's name.
    :param rows: The number of rows that have a label and both predictions.
    :param metrics: The loss, and then each metric.
    """

    name: str
    rows: int
    metrics: list[MetricDifference]

    def get_metric(self, name: str) -> MetricDifference | None:
        """Return one metric's difference, if it is defined for these rows.

        :param name: "loss", or a metric such as "auc".
        """
        return next((metric for metric in self.metrics if metric.name == name), None)


@dataclass(frozen=True, kw_only=True)
class ComparisonResultData(ResultData):
    """Two models on the same rows. `model` is the champion.

    The status is "ok" if the challenger wins, "degraded" if the champion does, and otherwise
    "insufficient_data".

    :param challenger: The challenger's name.
    :param challenger_version: Its version, if it came from MLflow.
    :param winner: "challenger", "champion", or None if these rows do not show which is better.
    :param reason: The reason for `winner`, in English.
    :param loss_name: The name of the champion's loss function, which measures both models.
    :param alpha: The intervals have the confidence 1 - alpha; those of the segments, jointly.
    :param overall: The comparison on all rows.
    :param periods: The comparison in each period with `min_rows` rows, oldest first.
    :param segments: The comparison in each large segment, where the challenger does worst first.
    :param worse_segments: The names of the segments where the challenger's loss is clearly higher.
    """

    kind = "comparison-result"

    challenger: str
    challenger_version: str | None = None
    winner: str | None
    reason: str
    loss_name: str
    alpha: float
    overall: GroupComparison
    periods: list[GroupComparison] = field(default_factory=list)
    segments: list[GroupComparison] = field(default_factory=list)
    worse_segments: list[str] = field(default_factory=list)

    def to_table(self) -> pa.Table:
        groups = {"all": [self.overall], "period": self.periods, "segment": self.segments}
        rows = [
            (scope, group, metric)
            for scope, members in groups.items()
            for group in members
            for metric in group.metrics
        ]
        columns = {
            "scope": build_typed_array([scope for scope, _, _ in rows], pa.string()),
            "group": build_typed_array([group.name for _, group, _ in rows], pa.string()),
            "row_count": build_typed_array([group.rows for _, group, _ in rows], pa.int64()),
            "metric": build_typed_array([metric.name for _, _, metric in rows], pa.string()),
        }
        return pa.table(columns | build_columns([metric for _, _, metric in rows], _COLUMN_TYPES))
