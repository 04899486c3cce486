"""Find change points in the loss and its attributions, across days or within one day."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from swift_airflow.concurrency import split_range
from swift_airflow.core.loss.decomposition import ExplainedSample
from swift_airflow.core.loss.evaluation import LossEvaluation, find_failure_streak_start
from swift_airflow.core.settings import EvaluationSettings

_MIN_SERIES_LENGTH = 8
_TRIM_FRACTION = 0.05  # Of the points, at each end. A split there mostly isolates one outlier.
_MIN_PERMUTATIONS = 999
_MAX_CHUNK_CELLS = 2_000_000  # Of permuted series in memory at once.

_MAX_CHART_SERIES = 5
_MAX_CHART_DAYS = 45
_MAX_BLOCKS = 100
_MIN_BLOCK_ROWS = 3


@dataclass(frozen=True)
class ChangePoint:
    """A level shift in one series."""

    name: str
    index: int  # Of the first point after the change.
    at: str  # That point's label.
    before: float
    after: float
    # Corrected for all splits and series. None if the change comes from the days' results.
    p_value: float | None = None


@dataclass(frozen=True)
class ChangePointScan:
    """Several series over the same points, and their change points."""

    labels: list[str]
    changes: list[ChangePoint]  # Worst first.
    series: dict[str, list[float]]  # Only those to chart.

    @property
    def start(self) -> ChangePoint | None:
        """The change that increased the loss most."""
        return next((change for change in self.changes if change.after > change.before), None)


def find_change_points(
    names: list[str], labels: list[str], series: np.ndarray, alpha: float, seed: int
) -> list[ChangePoint]:
    """Run a CUSUM permutation test on each series. Return the changes, largest increase first.

    :param series: (labels, names)
    :param alpha: The family-wise error rate.
    """
    trim = max(int(len(series) * _TRIM_FRACTION), 1)
    splits = np.arange(trim, len(series) - trim + 1)
    # With ranks, an outlier in one series cannot mask a change in the others.
    ranks = _standardize_ranks(series)
    maxima = _compute_cusum(ranks, splits).max(axis=0)
    null_maxima = _sample_null_maxima(ranks, splits, max(_MIN_PERMUTATIONS, int(10 / alpha)), seed)
    best_splits = splits[_compute_cusum(series - series.mean(axis=0), splits).argmax(axis=0)]

    changes = []
    for column, split in enumerate(best_splits.tolist()):
        extreme_count = np.count_nonzero(null_maxima >= maxima[column] * (1 - 1e-9))
        p_value = float((1 + extreme_count) / (1 + len(null_maxima)))
        if p_value <= alpha:
            changes.append(_build_change(names[column], series[:, column], labels, split, p_value))
    return sorted(changes, key=lambda change: change.before - change.after)


def scan_history(
    evaluation: LossEvaluation, loss_name: str, labels: list[str]
) -> ChangePointScan | None:
    """Build the series of the latest days. A change point is the start of a failure streak.

    :param loss_name: The name of the overall loss's series.
    :param labels: One for each of `evaluation.records`.
    """
    records = evaluation.records
    indices = [index for index, record in enumerate(records) if not record.failures.skip_reason]
    indices = indices[-_MAX_CHART_DAYS:]
    if len(indices) < 2:
        return None
    labels = [labels[index] for index in indices]
    aligned, _ = evaluation.statistics.align_periods(
        [records[index].statistics for index in indices]
    )
    series = {}
    changes = []
    for name, column in _select_series(evaluation, loss_name).items():
        values = aligned[:, 0, column]
        values = np.nan_to_num(values)  # An earlier model may not have used the feature.
        series[name] = values.tolist()
        start = find_failure_streak_start(records, None if name == loss_name else name)
        if evaluation.detection.failed[0, column] and start in indices[1:]:
            changes.append(_build_change(name, values, labels, indices.index(start)))
    return ChangePointScan(labels, changes, series)


def scan_within_day(
    evaluation: LossEvaluation,
    explained: ExplainedSample,
    loss_name: str,
    period_labels: dict[int, str],
    format_position: Callable[[int], str],
    settings: EvaluationSettings,
) -> ChangePointScan | None:
    """Build series over the data's periods if there are enough, else over blocks of rows.

    Only the series that fail the day are tested, because valid data varies within a day too.

    :param loss_name: The name of the overall loss's series.
    :param period_labels: By period index, oldest first.
    :param format_position: Returns the label of a row's position.
    """
    rows = explained.rows
    sampled_periods = set(np.unique(rows.period_indices).tolist())
    periods = [index for index in period_labels if index in sampled_periods]
    is_chronological = True
    if len(periods) >= _MIN_SERIES_LENGTH:
        point_by_period = np.zeros(max(periods) + 1, np.int64)
        point_by_period[periods] = np.arange(len(periods))
        points = point_by_period[rows.period_indices]
        labels = [period_labels[index] for index in periods]
    else:
        block_count = min(_MAX_BLOCKS, len(rows) // _MIN_BLOCK_ROWS)
        points = np.arange(len(rows)) * block_count // len(rows)
        block_starts = rows.positions[np.flatnonzero(np.diff(points, prepend=-1))]
        labels = [format_position(position) for position in block_starts.tolist()]
        if evaluation.detection.flags:
            is_chronological = not _is_sorted_by_feature(rows.bucket_indices)
    if len(labels) < _MIN_SERIES_LENGTH:
        return None
    series = {}
    failed = []
    for name, column in _select_series(evaluation, loss_name).items():
        values = rows.losses if name == loss_name else explained.attributions[:, column]
        series[name] = (np.bincount(points, values) / np.bincount(points)).tolist()
        if evaluation.detection.failed[0, column] and is_chronological:
            failed.append(name)
    changes = []
    if failed:
        tested = np.column_stack([series[name] for name in failed])
        changes = find_change_points(failed, labels, tested, settings.alpha, settings.random_state)
    increases = [change for change in changes if change.after > change.before]
    return ChangePointScan(labels, increases, series)


def _build_change(
    name: str, values: np.ndarray, labels: list[str], index: int, p_value: float | None = None
) -> ChangePoint:
    before = float(values[:index].mean())
    after = float(values[index:].mean())
    return ChangePoint(name, index, labels[index], before, after, p_value)


def _standardize_ranks(series: np.ndarray) -> np.ndarray:
    """Return each series' ranks with mean 0 and variance 1. Ties get their average rank."""
    doubled = np.empty(series.shape, np.int64)
    for column, values in enumerate(series.T):
        ordered = np.sort(values)
        doubled[:, column] = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    return (doubled - len(series)) / np.maximum(doubled.std(axis=0), 1)


def _compute_cusum(centered: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Compute |sum of the first k| * sqrt(n / (k * (n - k))) for each k in `splits`.

    The shapes are (..., n points, series) -> (..., splits, series).
    """
    point_count = centered.shape[-2]
    scale = np.sqrt(point_count / (splits * (point_count - splits)))[:, None]
    return np.abs(np.cumsum(centered, axis=-2)[..., splits - 1, :]) * scale


def _sample_null_maxima(ranks: np.ndarray, splits: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the maximum CUSUM over all series, for each of `count` permutations of the points."""
    rng = np.random.default_rng(seed)
    maxima = np.empty(count)
    for start, stop in split_range(count, _MAX_CHUNK_CELLS // ranks.size):
        orders = rng.permuted(np.tile(np.arange(len(ranks)), (stop - start, 1)), axis=1)
        maxima[start:stop] = _compute_cusum(ranks[orders], splits).max(axis=(1, 2))
    return maxima


def _select_series(evaluation: LossEvaluation, loss_name: str) -> dict[str, int]:
    """Return the names of the series to chart, with their columns in `LossStatistics.values`."""
    columns = {feature.name: index for index, feature in enumerate(evaluation.features)}
    columns[loss_name] = evaluation.statistics.feature_count
    by_damage = sorted(evaluation.features, key=lambda feature: -feature.damage)
    others = [feature.name for feature in by_damage if not feature.degraded]
    names = [*evaluation.detection.flags.columns[: _MAX_CHART_SERIES - 1], loss_name, *others]
    return {name: columns[name] for name in names[:_MAX_CHART_SERIES]}


def _is_sorted_by_feature(bucket_indices: np.ndarray) -> bool:
    """Return whether equal values are contiguous in any column of (rows, used features)."""
    for column in bucket_indices.T:
        distinct_count = int(np.count_nonzero(np.bincount(column)))
        change_count = int(np.count_nonzero(np.diff(column)))
        if distinct_count > 1 and change_count < min(2 * distinct_count, len(column) / 2):
            return True
    return False
