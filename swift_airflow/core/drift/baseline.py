"""The reference's statistics and thresholds for drift detection."""

from dataclasses import dataclass

import numpy as np

from swift_airflow.core.drift.bins import Binning
from swift_airflow.core.drift.calendar import CalendarRule
from swift_airflow.core.drift.outputs import OutputDistribution
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.stats.counts import Counts


@dataclass(frozen=True)
class ExcludedPeriod:
    """A reference period that is excluded, with the features or checks that fail in it."""

    label: str
    features: list[str]


@dataclass(frozen=True, eq=False)
class DriftBaseline:
    """Columns are the used features, then the model's outputs."""

    binning: Binning
    counts: Counts  # The whole reference as one group, by bucket.
    outputs: OutputDistribution
    calendars: list[CalendarRule]
    scales: np.ndarray  # (columns,): the unit of minimum and fixed score thresholds
    margin_std: float
    pooled: PeriodStatistics
    periods: dict[str, PeriodStatistics]  # Oldest first. Empty if fewer than `MIN_PERIODS`.
    period_row_counts: np.ndarray  # Of the periods that the thresholds were learned from.
    score_thresholds: np.ndarray  # (2 Wasserstein orders, columns): a higher score is "moved"
    in_sample_bias: np.ndarray  # (2, columns): the score of held-out rows without any drift
    excluded_periods: list[ExcludedPeriod]

    @property
    def feature_count(self) -> int:
        return len(self.binning.ranges)

    @property
    def median_row_count(self) -> float:
        """Of one period; infinity if there are no periods."""
        return float(np.median(self.period_row_counts)) if len(self.period_row_counts) else np.inf
