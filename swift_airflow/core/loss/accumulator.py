"""Accumulate losses and metrics over a stream of rows, with samples of bounded size."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import numpy as np

from swift_airflow.core.rows import RowChunk, Segment
from swift_airflow.core.stats.metrics import MetricAccumulator, get_task_type, to_scores
from swift_airflow.core.stats.sampling import BottomKSample
from swift_airflow.core.trees.loss_shap.explainer import LossExplainer
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.objective import compute_prediction_losses, compute_row_losses

# The explained sample is as large as the time budget and the cell count allow, within the bounds.
DAILY_TIME_BUDGET_NS = 1e9
_FIT_TIME_BUDGET_NS = 10e9
_MAX_SAMPLE_CELLS = 10_000_000
_SAMPLE_SIZE_BOUNDS = (2_000, 100_000)
_WORST_ROW_COUNT = 200  # Always kept: a few rows can have most of the loss, and be unsampled.
_SCORE_SAMPLE_SIZE = 10_000

_get_explainer = lru_cache(maxsize=1)(LossExplainer)  # The periods of a backtest share one.


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The first axis of each array is the row."""

    positions: np.ndarray
    bucket_indices: np.ndarray  # (rows, used features)
    labels: np.ndarray
    scores: np.ndarray  # (rows, outputs), as served
    losses: np.ndarray  # Of the served predictions.
    offsets: np.ndarray
    period_indices: np.ndarray
    segment_indices: np.ndarray  # (rows, `segment_by` columns): indices into each one's segments

    def __len__(self) -> int:
        return len(self.positions)

    def __add__(self, other: LabelledRows) -> LabelledRows:
        return LabelledRows(*map(np.concatenate, zip(self.columns, other.columns, strict=True)))

    @property
    def columns(self) -> list[np.ndarray]:
        """The arrays, in field order."""
        return [getattr(self, field.name) for field in fields(self)]

    def take(self, indices_or_mask: np.ndarray) -> LabelledRows:
        return LabelledRows(*(column[indices_or_mask] for column in self.columns))


class LossAccumulator:
    """Accumulates one period, or the whole reference.

    :param model: Its forest computes the predictions, unless the rows have logged ones.
    :param background_size: The number of rows that losses will be explained against.
    :param decision_threshold: The score from which a binary model flags a row.
    :param time_budget_ns: The approximate time for explaining the sample.
    :param worst_row_count: The number of rows with the highest loss to keep.
    """

    def __init__(
        self,
        model: Model,
        background_size: int,
        seed: int,
        decision_threshold: float | None = None,
        time_budget_ns: float = _FIT_TIME_BUDGET_NS,
        worst_row_count: int = _WORST_ROW_COUNT,
    ) -> None:
        self.model = model
        self.seed = seed
        self.decision_threshold = decision_threshold
        self.task = get_task_type(model.objective, model.output_count)
        self.row_count = 0
        self.labelled_row_count = 0
        self.total_loss = 0.0
        self.has_label_column = False
        self.metric_accumulator = MetricAccumulator(self.task, decision_threshold)
        self.class_counts = np.zeros(max(model.output_count, 2), np.int64)
        self.period_keys: list[str] = []
        self.period_row_counts = np.zeros(0, np.int64)
        self.segment_keys: list[list[Segment]] = []
        self.worst_rows: LabelledRows | None = None  # In descending order of loss.
        self._worst_row_count = worst_row_count
        self._has_offsets = False
        self._background_size = background_size
        self._time_budget_ns = time_budget_ns
        self._score_sample = BottomKSample(_SCORE_SAMPLE_SIZE, seed)
        self._segment_samples: dict[int, BottomKSample] = {}  # By `segment_by` column.

    @property
    def explainer(self) -> LossExplainer:
        return _get_explainer(self.model.forest, self._has_offsets)

    def add(
        self, rows: RowChunk, bucket_indices: np.ndarray, margins: np.ndarray | None = None
    ) -> None:
        """Add a chunk of rows.

        :param bucket_indices: (used features, rows)
        :param margins: Including the offsets, if the caller has already computed them.
        """
        self.row_count += len(rows)
        labels = rows.labels
        # A surrogate's predictions were never served, so their loss is meaningless.
        if labels is None or (rows.logged_predictions is None and not self.model.is_exact):
            return
        self.has_label_column = True
        self._has_offsets = rows.offsets is not None
        self.segment_keys = [list(grouping.keys) for grouping in rows.segments]
        period_indices = self._count_periods(rows)
        scores, losses = compute_scores_and_losses(self.model, rows, bucket_indices, margins)
        was_served = ~np.isnan(scores).any(axis=1)
        has_label = was_served & ~np.isnan(labels)
        sampled = self._score_sample.find_candidates(rows.positions)
        sampled = sampled[was_served[sampled]]
        self._score_sample.add(rows.positions[sampled], scores[sampled], has_label[sampled])

        labelled = np.flatnonzero(has_label)
        if not len(labelled):
            return
        self.labelled_row_count += len(labelled)
        self.total_loss += float(losses[labelled].sum())
        self.metric_accumulator.add(scores[labelled], labels[labelled])
        if self.task != "regression":
            classes = np.rint(labels[labelled]).astype(int)
            self.class_counts += np.bincount(classes, minlength=len(self.class_counts))

        def take_rows(indices: np.ndarray) -> LabelledRows:
            segments = np.array([grouping.indices[indices] for grouping in rows.segments], np.int64)
            return LabelledRows(
                positions=rows.positions[indices],
                bucket_indices=bucket_indices.T[indices],
                labels=labels[indices],
                scores=scores[indices],
                losses=losses[indices],
                offsets=np.zeros(len(indices)) if rows.offsets is None else rows.offsets[indices],
                period_indices=period_indices[indices],
                segment_indices=segments.reshape(len(segments), len(indices)).T,
            )

        self._add_to_samples(rows, labelled, take_rows)
        worst = take_rows(labelled[_find_worst_rows(losses[labelled], self._worst_row_count)])
        if self.worst_rows is not None:
            worst = self.worst_rows + worst
        self.worst_rows = worst.take(_find_worst_rows(worst.losses, self._worst_row_count))

    def limit_sample_size(self, max_rows: int) -> None:
        """Shrink the sample, for when many accumulators are in memory."""
        self._sample.size = min(self._sample.size, max_rows)

    def get_sample(self) -> LabelledRows:
        """Return a uniform sample of the labelled rows, in source order. Requires at least one."""
        return LabelledRows(*self._sample.get_columns())

    def oversample_segments(self, sample: LabelledRows) -> LabelledRows:
        """Append more rows of the small segments to `sample`.

        An appended row counts for one `segment_by` column, and has segment index -1 in the others.
        """
        rows = sample
        for column, segment_sample in self._segment_samples.items():
            extra = LabelledRows(*segment_sample.get_columns())
            extra = extra.take(~np.isin(extra.positions, sample.positions))
            is_column = np.arange(extra.segment_indices.shape[1]) == column
            rows += replace(extra, segment_indices=np.where(is_column, extra.segment_indices, -1))
        return rows

    def get_score_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of a uniform sample of all rows, and whether each has a label."""
        _, scores, has_label = self._score_sample.get_columns()
        return scores, has_label

    @cached_property
    def _sample(self) -> BottomKSample:
        size_by_memory = _MAX_SAMPLE_CELLS / max(len(self.model.columns.used_indices), 1)
        row_time_ns = self.explainer.estimate_row_nanoseconds(self._background_size)
        size_by_time = self._time_budget_ns / row_time_ns
        size = int(np.clip(min(size_by_memory, size_by_time), *_SAMPLE_SIZE_BOUNDS))
        return BottomKSample(max(size, self._background_size), self.seed)

    def _add_to_samples(
        self, rows: RowChunk, labelled: np.ndarray, take_rows: Callable[[np.ndarray], LabelledRows]
    ) -> None:
        positions = rows.positions[labelled]
        size = self._sample.size
        self._sample.add(*take_rows(labelled[self._sample.find_candidates(positions)]).columns)
        for column, grouping in enumerate(rows.segments):
            sample = self._segment_samples.setdefault(column, BottomKSample(size, self.seed))
            sample.size = max(size // len(grouping.keys) // len(rows.segments), 1)
            indices = labelled[sample.find_candidates(positions, grouping.indices[labelled])]
            sample.add(*take_rows(indices).columns, groups=grouping.indices[indices])

    def _count_periods(self, rows: RowChunk) -> np.ndarray:
        """Update `period_row_counts`, and return each row's period index."""
        if rows.periods is None:
            return np.zeros(len(rows), np.int64)
        self.period_keys = list(rows.periods.keys)
        counts = np.bincount(rows.periods.indices, minlength=len(self.period_keys))
        counts[: len(self.period_row_counts)] += self.period_row_counts
        self.period_row_counts = counts
        return rows.periods.indices


def compute_scores_and_losses(
    model: Model, rows: RowChunk, bucket_indices: np.ndarray, margins: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the served scores, (rows, outputs), and their losses. Both are NaN where unknown."""
    objective = model.objective
    assert rows.labels is not None
    with np.errstate(invalid="ignore"):  # A missing label is NaN.
        if rows.logged_predictions is not None:
            predictions = rows.logged_predictions.astype(float)
            predictions[~np.isfinite(predictions)] = np.nan
            losses = compute_prediction_losses(objective, predictions, rows.labels)
        else:
            margins = rows.compute_margins(model, bucket_indices) if margins is None else margins
            predictions = objective.predict(margins)
            losses = compute_row_losses(objective, margins, rows.labels)
    is_known = ~np.isnan(rows.labels) & ~np.isnan(predictions).any(axis=1)
    return to_scores(objective, predictions), np.where(is_known, losses, np.nan)


def _find_worst_rows(losses: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the largest losses, in descending order. Ties keep the row order."""
    rank = max(len(losses) - count, 0)
    candidates = np.flatnonzero(losses >= np.partition(losses, rank)[rank])
    return candidates[np.argsort(-losses[candidates], kind="stable")[:count]]
