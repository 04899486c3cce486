"""Compare two models' metrics on the same rows, with an interval for each difference."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from swift_airflow.core.loss.statistics import LOSS_METRIC, METRIC_RULES
from swift_airflow.core.stats.metrics import MetricAccumulator, TaskType
from swift_airflow.core.stats.thresholds import MIN_PERIODS

_MAX_BLOCK_COUNT = 20  # With more, the t quantile would shrink by under 7%.

Winner = Literal["champion", "challenger"]


@dataclass(frozen=True)
class MetricDifference:
    """One metric of both models.

    :param name: The metric's name.
    :param champion: The champion's value.
    :param challenger: The challenger's value.
    :param difference: `challenger - champion`.
    :param lower: The lower bound of its confidence interval.
    :param upper: The upper bound.
    :param winner: The better model, if the interval excludes 0 and the metric has a direction.
    """

    name: str
    champion: float
    challenger: float
    difference: float
    lower: float
    upper: float
    winner: Winner | None


@dataclass(frozen=True, eq=False)
class ServedRows:
    """One model's output for the rows."""

    scores: np.ndarray  # (rows, outputs)
    losses: np.ndarray
    decision_threshold: float | None


@dataclass(frozen=True, eq=False)
class PairedRows:
    """The rows that have a label and both models' predictions.

    :param period_ranks: Each row's period, numbered in order of time.
    """

    task: TaskType
    labels: np.ndarray
    period_ranks: np.ndarray
    champion: ServedRows
    challenger: ServedRows

    def compare_metrics(self, indices: np.ndarray, alpha: float) -> list[MetricDifference]:
        """Compare the metrics of the rows `indices`, with a delete-a-block jackknife."""
        from scipy.special import stdtrit  # It is slow to import, and no daily task needs it.

        champion, challenger = self._compute_metrics(indices)
        names = [name for name in champion if name in challenger]
        blocks = self._assign_blocks(indices)
        count = int(blocks.max()) + 1
        replicates = np.empty((count, len(names)))
        for block in range(count):
            first, second = self._compute_metrics(indices[blocks != block])
            replicates[block] = [
                second.get(name, np.nan) - first.get(name, np.nan) for name in names
            ]
        radii = stdtrit(count - 1, 1 - alpha / 2) * np.sqrt((count - 1) * replicates.var(axis=0))
        return [
            _build_difference(name, champion[name], challenger[name], radius)
            for name, radius in zip(names, radii.tolist(), strict=True)
            if np.isfinite(radius)  # Not so for AUC, if one block has all the positives.
        ]

    def _assign_blocks(self, indices: np.ndarray) -> np.ndarray:
        """Group consecutive periods, so that their differences count. With few, group at random."""
        periods, ranks = np.unique(self.period_ranks[indices], return_inverse=True)
        if len(periods) >= MIN_PERIODS:
            return ranks * min(len(periods), _MAX_BLOCK_COUNT) // len(periods)
        return np.random.default_rng(0).permutation(len(indices)) % _MAX_BLOCK_COUNT

    def _compute_metrics(self, indices: np.ndarray) -> list[dict[str, float]]:
        return [
            {LOSS_METRIC: float(rows.losses[indices].mean())}
            | MetricAccumulator(self.task, rows.decision_threshold)
            .add(rows.scores[indices], self.labels[indices])
            .compute_metrics()
            for rows in (self.champion, self.challenger)
        ]


def _build_difference(
    name: str, champion: float, challenger: float, radius: float
) -> MetricDifference:
    difference = challenger - champion
    direction = METRIC_RULES[name].worse_direction
    winner: Winner | None = None
    # Two files of one model can differ by rounding, which has almost no variance.
    if abs(difference) > max(radius, 1e-6 * abs(champion)) and direction != "either":
        winner = "champion" if (difference > 0) == (direction == "higher") else "challenger"
    return MetricDifference(
        name, champion, challenger, difference, difference - radius, difference + radius, winner
    )
