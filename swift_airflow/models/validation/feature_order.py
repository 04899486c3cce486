"""Detect reference columns that are in another order than an unnamed model's features."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product

import numpy as np

from swift_airflow.core.rows import RowChunk
from swift_airflow.core.trees.forest import FEATURE
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.feature_binding import FEATURES_ADVICE
from swift_airflow.models.reference_sampling import SampledSource, build_strided_slice
from swift_airflow.models.validation.cover import (
    MAX_TREE_COUNT,
    compute_cover_error,
    count_nodes,
    find_feature_splits,
)
from swift_airflow.models.validation.predictions import (
    MIN_LABEL_COUNT,
    MIN_Z_SCORE,
    compute_calibrated_losses,
    compute_labelled_losses,
    is_loss_lower,
)

_ROW_COUNT = 1000
_MAX_SWAP_COUNT = 100  # Each one routes the rows again.
_MIN_COVER_ERROR = 0.1
_MAX_ERROR_RATIO = 1 / 3
_MIN_GAIN = 0.15  # Drift alone can make a correlated column slightly better.


def validate_feature_order(model: Model, sample: RowChunk, source: SampledSource) -> None:
    """Reject the assumed order if exchanging two columns fits the splits or the labels better.

    :param source: The rows of `sample`, including the columns that no tree splits on.
    """
    subset = build_strided_slice(len(sample), _ROW_COUNT)
    columns = {}
    for bucket_set in model.columns.bucket_sets:
        if bucket_set.is_numeric_column and bucket_set.name in source.column_names:
            with suppress(InputError):  # An unused column can hold anything.
                columns[bucket_set.name] = source.read_floats(bucket_set.name)[subset]
    search = _SwapSearch(model, sample.take(subset), columns)
    if evidence := search.compare_cover() or search.compare_losses():
        raise ModelError(
            "The model stores no feature names, and the reference's columns appear to be in "
            f"another order than in training: {evidence}. {FEATURES_ADVICE}",
            code="features_required",
        )


class _SwapSearch:
    """Tries features with the values of other numeric columns."""

    def __init__(self, model: Model, rows: RowChunk, columns: dict[str, np.ndarray]) -> None:
        self._model = model
        self._rows = rows
        self._columns = columns
        self._buckets = rows.find_buckets(model)
        used_names = model.columns.used_names
        self._features = {name: index for index, name in enumerate(used_names) if name in columns}
        self._splits = {
            name: find_feature_splits(model.forest, index) for name, index in self._features.items()
        }
        self._visits = self._count_visits(self._buckets)
        self._errors = {}  # Of the features whose splits do not divide the rows as in training.
        for name, nodes in self._splits.items():
            error, noise = compute_cover_error(model.forest, self._visits, nodes)
            if error > _MIN_COVER_ERROR + MIN_Z_SCORE * noise / 2:
                self._errors[name] = error
        self._losses = compute_calibrated_losses(model, rows, self._buckets)

    def compare_cover(self) -> str | None:
        """Describe an exchange after which a feature's splits divide the rows as in training."""
        forest = self._model.forest
        all_splits = np.flatnonzero(
            forest.nodes[: count_nodes(forest, MAX_TREE_COUNT), FEATURE] >= 0
        )
        total_error, _ = compute_cover_error(forest, self._visits, all_splits)
        weights = {
            name: error * self._visits[self._splits[name]].sum()
            for name, error in self._errors.items()
        }
        for name, other, buckets in self._iter_swaps(weights):
            visits = self._count_visits(buckets)
            error, noise = compute_cover_error(forest, visits, self._splits[name])
            max_error = _MAX_ERROR_RATIO * self._errors[name]
            if other not in self._errors:  # Drift in one column looks similar, so it must fit well.
                max_error = min(max_error, _MIN_COVER_ERROR + noise)
            if (
                0 < error < max_error
                and compute_cover_error(forest, visits, all_splits)[0] < total_error
                and not self._worsens_cover(other, visits)
                and self._is_supported_by_labels(other, buckets)
            ):
                return f"the splits at the position of {name!r} fit the values of {other!r}"
        return None

    def compare_losses(self) -> str | None:
        """Describe an exchange that clearly lowers the loss."""
        if self._rows.labels is None:
            return None
        forest = self._model.forest
        covers = np.bincount(forest.nodes[:, FEATURE] + 1, forest.cover)[1:]  # A leaf's is -1.
        weights = {name: covers[index] for name, index in self._features.items()}
        for name, other, buckets in self._iter_swaps(weights):
            margins = self._rows.compute_margins(self._model, buckets)
            losses = compute_labelled_losses(self._model, self._rows, margins)
            if not is_loss_lower(losses, self._losses, _MIN_GAIN):
                continue
            visits = self._count_visits(buckets)
            if not (self._worsens_cover(name, visits) or self._worsens_cover(other, visits)):
                return (
                    f"with {name!r} and {other!r} exchanged, the loss falls from "
                    f"{self._losses.mean():.3g} to {losses.mean():.3g}"
                )
        return None

    def _count_visits(self, buckets: np.ndarray) -> np.ndarray:
        return self._model.forest.count_node_visits(buckets, MAX_TREE_COUNT)

    def _worsens_cover(self, name: str, visits: np.ndarray) -> bool:
        """Return whether a feature's splits fit its own column, but not the exchanged one."""
        if name not in self._splits or name in self._errors:
            return False
        previous_error, _ = compute_cover_error(
            self._model.forest, self._visits, self._splits[name]
        )
        error, noise = compute_cover_error(self._model.forest, visits, self._splits[name])
        return error > max(previous_error, _MIN_COVER_ERROR) + noise

    def _is_supported_by_labels(self, other: str, buckets: np.ndarray) -> bool:
        """Return whether an exchange with `other` lowers the loss, or there are too few labels."""
        if len(self._losses) < MIN_LABEL_COUNT:
            return True
        losses = compute_calibrated_losses(self._model, self._rows, buckets)
        if other in self._errors:  # The splits of both features already show the exchange.
            return bool(losses.sum() < self._losses.sum())
        return is_loss_lower(losses, self._losses)

    def _iter_swaps(self, weights: dict[str, float]) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield a feature, a column and the resulting bucket indices, by descending weight."""
        names = sorted(weights, key=weights.__getitem__, reverse=True)
        others = dict.fromkeys([*names, *self._columns])
        for first, second in islice(product(names, others), _MAX_SWAP_COUNT):
            buckets = self._buckets.copy()
            for name, other in ((first, second), (second, first)):
                if (index := self._features.get(name)) is not None:
                    bucket_set = self._model.columns.used_bucket_sets[index]
                    values = bucket_set.mask_sentinel(self._columns[other])
                    buckets[index] = bucket_set.find_buckets(values)
            yield first, second, buckets
