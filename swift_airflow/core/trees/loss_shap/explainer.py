"""Interventional SHAP values of the loss: margin attributions scaled by the loss slope.

For a row x and a background row r, a leaf contributes only if x or r satisfies the splits on each
feature of its path. If r fails a of those features and x fails b, each of the a features gains
(a-1)! b! / (a+b)! of the leaf's value, and each of the b features loses a! (b-1)! / (a+b)! of it.
These margin attributions are multiplied by the slope of the loss between the margins of x and r,
and averaged over the background.
"""

import math
from dataclasses import dataclass

import numpy as np

from swift_airflow.concurrency import split_range, thread_imap, thread_map
from swift_airflow.core.trees.forest import DEPTH, Forest
from swift_airflow.core.trees.loss_shap.lookup_tables import MAX_PATH_WIDTH, attribute_by_lookup
from swift_airflow.core.trees.loss_shap.slopes import (
    SlopeBasis,
    compute_class_slopes,
    compute_loss_slopes,
)
from swift_airflow.core.trees.loss_shap.traversal import attribute_by_traversal
from swift_airflow.core.trees.node_paths import NodePaths
from swift_airflow.core.trees.objective import compute_row_losses, is_logistic, is_quadratic
from swift_airflow.exceptions import InputError, SwiftError

_MAX_LOOKUP_NODES = 2048  # In a larger tree a row reaches few leaves, so traversal is cheaper.
_MIN_LOOKUP_ROWS = 4  # Building the tables costs about as much as traversing for two rows.
_LOOKUP_BLOCK_ROWS = 16_384
_TREE_GROUP_COUNT = 8  # Fixed, so that the sums do not depend on the thread count.
_TRAVERSAL_BLOCK_PAIRS = 8192  # (row, background row) pairs in one thread's task.
_TRAVERSAL_BUDGET_NANOSECONDS = 3e5  # Per row, in `estimate_attributions`.
_MIN_FOLD_SIZE = 10  # Background rows.
_ADDITIVITY_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class LossAttribution:
    """For each row, base_values + values.sum(axis=1) equals losses."""

    values: np.ndarray  # (rows, used features)
    base_values: np.ndarray  # (rows,): the background's mean loss with the row's label and offset
    losses: np.ndarray  # (rows,)


@dataclass(frozen=True, eq=False)
class _Inputs:
    buckets: np.ndarray  # (used features, rows)
    labels: np.ndarray
    offsets: np.ndarray
    margins: np.ndarray  # (rows, outputs), including the offsets
    background: np.ndarray  # (used features, background rows)
    background_margins: np.ndarray  # (background rows, outputs)


class LossExplainer:
    """Attributes a forest's loss to its features.

    :param has_offsets: Whether the explained rows have offsets.
    :raises InputError: If the objective has no per-row loss.
    """

    def __init__(self, forest: Forest, has_offsets: bool = False) -> None:
        objective = forest.objective
        if objective.loss is None:
            raise InputError(
                f"The objective {objective.name} has no per-row loss. Monitor its drift only.",
                code="objective_has_no_loss",
            )
        paths = NodePaths.from_forest(forest)
        self._forest = forest
        self._links = paths.links
        self._weights = _compute_shapley_weights(int(paths.max_widths.max()))
        self._max_depth = int(forest.nodes[:, DEPTH].max())
        self._node_counts = np.diff(forest.roots)
        # A SlopeBasis needs a slope that is smooth in both margins, and that a label only shifts.
        is_smooth = is_logistic(objective) or is_quadratic(objective)
        self._has_basis = is_smooth and forest.output_count == 1 and not has_offsets
        is_small = (self._node_counts <= _MAX_LOOKUP_NODES) & (paths.max_widths <= MAX_PATH_WIDTH)
        self._uses_lookup = is_small & self._has_basis  # (trees,)
        # Per (row, background row) pair. It is sublinear because a traversal reaches few nodes.
        traversed_counts = self._node_counts[~self._uses_lookup]
        self._traversal_nanoseconds = float((20 * traversed_counts**0.55).sum())

    def compute_attributions(
        self,
        bucket_indices: np.ndarray,
        labels: np.ndarray,
        background: np.ndarray,
        offsets: np.ndarray | None = None,
    ) -> LossAttribution:
        """Compute exact attributions against all background rows.

        :param bucket_indices: (used features, rows).
        :param background: Bucket indices, (used features, background rows).
        :param offsets: (rows,). A row's offset also applies to the background, so it has no
            attribution.
        """
        forest = self._forest
        row_count = len(labels)
        if offsets is None:
            offsets = np.zeros(row_count)
        inputs = _Inputs(
            buckets=bucket_indices,
            labels=labels,
            offsets=offsets,
            margins=forest.compute_margins(bucket_indices) + offsets[:, None],
            background=np.ascontiguousarray(background),
            background_margins=forest.compute_margins(background),
        )
        uses_lookup = self._uses_lookup & (row_count >= _MIN_LOOKUP_ROWS)
        values = np.zeros((row_count, len(bucket_indices)))
        if uses_lookup.any():
            # Rows with similar margins need the same few basis columns.
            order = np.argsort(inputs.margins[:, 0], kind="stable")
            for rows in np.array_split(order, math.ceil(row_count / _LOOKUP_BLOCK_ROWS)):
                values[rows] = self._compute_by_lookup(inputs, rows, np.flatnonzero(uses_lookup))
        block_rows = _TRAVERSAL_BLOCK_PAIRS // background.shape[1]
        blocks = [slice(*bounds) for bounds in split_range(row_count, block_rows)]
        if not uses_lookup.all():
            trees = np.flatnonzero(~uses_lookup)
            thread_map(
                lambda rows: self._add_by_traversal(inputs, rows, trees, values[rows]), blocks
            )

        base_values = self._compute_base_values(inputs, blocks)
        losses = compute_row_losses(forest.objective, inputs.margins, labels)
        errors = np.abs(base_values + values.sum(axis=1) - losses)
        if not (errors <= _ADDITIVITY_TOLERANCE * (1 + base_values + losses)).all():
            raise SwiftError(
                f"The attributions differ from the loss by {errors.max():.3g}. Report this bug.",
                code="additivity_check_failed",
            )
        return LossAttribution(values, base_values, losses)

    def estimate_attributions(
        self,
        bucket_indices: np.ndarray,
        labels: np.ndarray,
        background: np.ndarray,
        offsets: np.ndarray | None = None,
    ) -> LossAttribution:
        """Compute an unbiased estimate of `compute_attributions` at a bounded cost per row.

        The cost of traversal is linear in the background size, so the background is split into
        folds that are assigned to the rows round-robin. Each row still sums to its loss.
        """
        fold_count = self._count_folds(background.shape[1])
        values = np.empty(bucket_indices.T.shape)
        base_values, losses = np.empty((2, len(labels)))
        for fold in range(min(fold_count, len(labels))):
            rows = slice(fold, None, fold_count)
            fold_offsets = None if offsets is None else offsets[rows]
            attribution = self.compute_attributions(
                bucket_indices[:, rows], labels[rows], background[:, rows], fold_offsets
            )
            values[rows] = attribution.values
            base_values[rows] = attribution.base_values
            losses[rows] = attribution.losses
        return LossAttribution(values, base_values, losses)

    def estimate_row_nanoseconds(self, background_size: int) -> float:
        """Estimate the CPU time that `estimate_attributions` takes per row."""
        traversal = self._traversal_nanoseconds * background_size
        lookup = 4 * self._node_counts[self._uses_lookup].sum()
        return float(lookup + traversal / self._count_folds(background_size))

    def _count_folds(self, background_size: int) -> int:
        required = self._traversal_nanoseconds * background_size / _TRAVERSAL_BUDGET_NANOSECONDS
        return max(min(math.ceil(required), background_size // _MIN_FOLD_SIZE), 1)

    def _compute_by_lookup(
        self, inputs: _Inputs, rows: np.ndarray, trees: np.ndarray
    ) -> np.ndarray:
        forest = self._forest
        background_margins = inputs.background_margins[:, 0]
        basis = SlopeBasis.from_margins(
            forest.objective, inputs.margins[rows, 0], inputs.labels[rows], background_margins
        )
        buckets = np.ascontiguousarray(inputs.buckets[:, rows])
        weights = self._weights / len(background_margins)

        def sum_trees(tree_group: np.ndarray) -> np.ndarray:
            values = np.zeros(buckets.T.shape)
            attribute_by_lookup(
                forest.nodes, forest.left_bitsets, forest.leaf_values, forest.roots, self._links,
                tree_group, self._max_depth, weights, buckets, inputs.background,
                basis.columns, basis.starts, basis.coefficients, values,
            )  # fmt: skip
            return values

        return np.asarray(sum(thread_imap(sum_trees, np.array_split(trees, _TREE_GROUP_COUNT))))

    def _add_by_traversal(
        self, inputs: _Inputs, rows: slice, trees: np.ndarray, out: np.ndarray
    ) -> None:
        forest = self._forest
        margins = inputs.margins[rows, None]
        others = inputs.background_margins + inputs.offsets[rows, None, None]
        labels = inputs.labels[rows, None]
        if forest.output_count == 1:
            slopes = compute_loss_slopes(forest.objective, margins, others, labels[..., None])
        else:
            slopes = compute_class_slopes(forest.objective, margins, others, labels)
        attribute_by_traversal(
            forest.nodes, forest.left_bitsets, forest.leaf_values, forest.roots, self._links,
            forest.first_output, trees, self._max_depth,
            self._weights / len(inputs.background_margins),
            np.ascontiguousarray(inputs.buckets[:, rows]), inputs.background,
            np.ascontiguousarray(slopes.transpose(0, 2, 1)), out,
        )  # fmt: skip

    def _compute_base_values(self, inputs: _Inputs, blocks: list[slice]) -> np.ndarray:
        objective = self._forest.objective
        labels = inputs.labels
        if self._has_basis and is_quadratic(objective):
            predictions = objective.predict(inputs.background_margins)
            return (labels - predictions.mean()) ** 2 + predictions.var()
        if self._has_basis:
            loss_0 = compute_row_losses(objective, inputs.background_margins, np.zeros(1)).mean()
            loss_1 = compute_row_losses(objective, inputs.background_margins, np.ones(1)).mean()
            return loss_0 + labels * (loss_1 - loss_0)
        base_values = np.empty(len(labels))
        for rows in blocks:
            margins = inputs.background_margins + inputs.offsets[rows, None, None]
            losses = compute_row_losses(objective, margins, labels[rows, None])
            base_values[rows] = losses.mean(axis=1)
        return base_values


def _compute_shapley_weights(max_width: int) -> np.ndarray:
    """Compute weights[a, b] = (a-1)! b! / (a+b)!, which is 0 where a is 0."""
    weights = np.zeros((max_width + 2, max_width + 2))
    for a in range(1, max_width + 1):
        weights[a] = [1 / (a * math.comb(a + b, a)) for b in range(max_width + 2)]
    return weights
