"""Detect whether a reference's rows are the model's training rows.

On training rows, the difference in mean residual between the two sides of a split is a fixed
multiple of the difference in their leaf values. The first splits fit signal, so any rows show that
slope. The last splits mostly fit noise, so only training rows show it there too. A seasonal shift
moves rows between leaves, but cannot reproduce that noise.

If the labels have little noise, the last splits fit signal too. A second test covers that case:
training rows divide between two leaves exactly as the forest's cover records.
"""

import math
from dataclasses import dataclass

import numpy as np

from swift_airflow.core.kernels import kernel
from swift_airflow.core.loss.accumulator import LabelledRows
from swift_airflow.core.trees.forest import FEATURE, LEAF, RIGHT, Forest, goes_left
from swift_airflow.core.trees.model import Model

_MAX_ROWS = 10_000
_FIRST_ROUND_COUNT = 3
_LAST_TREE_COUNT = 100
_FINITE_DIFFERENCE_STEP = 1e-4
# Last slope / first slope. On training rows it is 1, or the subsample fraction of each tree.
_MIN_SLOPE_RATIO = 0.55
_MIN_Z_SCORE = 3
# Leaves * learning rate / training rows. Below this, the model can memorize little.
_MIN_CAPACITY = 0.01
_MAX_OPTIMISM_PER_CAPACITY = 10  # It is 2 for fixed splits, and more as the splits are searched.
_DISPERSION_TOLERANCE = 0.15


@dataclass(frozen=True)
class _RegressionSums:
    """Sums for a regression of residuals on leaf values: slope = products / squares."""

    products: float = 0
    squares: float = 0
    variance: float = 0  # Of `products`.

    def __add__(self, other: _RegressionSums) -> _RegressionSums:
        return _RegressionSums(
            self.products + other.products,
            self.squares + other.squares,
            self.variance + other.variance,
        )


@dataclass(frozen=True)
class _SplitStatistics:
    first: _RegressionSums  # At the roots of the first trees.
    last: _RegressionSums  # At the terminal splits of the last trees.
    training_row_count: float
    dispersion: float  # <= 1 for training rows; 1 + rows / training rows for held-out rows.


def is_training_sample(model: Model, rows: LabelledRows, min_optimism: float = 0.0) -> bool:
    """Return whether the model was fitted to `rows`, closely enough to understate its loss.

    :param min_optimism: The fraction of the loss that the model must be able to memorize.
    """
    if not model.is_exact:
        return False
    forest = model.forest
    rows = rows.take(np.arange(0, len(rows), math.ceil(len(rows) / _MAX_ROWS)))
    trees_per_round = max(forest.output_count // forest.leaf_values.shape[1], 1)
    statistics = _compute_split_statistics(forest, rows, trees_per_round)
    first = statistics.first
    last = statistics.last
    if min(first.products, first.squares, last.squares) <= 0:
        return False
    first_slope = first.products / first.squares  # 1 / learning rate
    slope_ratio = last.products / last.squares / first_slope
    standard_error = last.variance**0.5 / last.squares / first_slope
    slopes_match = slope_ratio > max(_MIN_SLOPE_RATIO, _MIN_Z_SCORE * standard_error)
    leaf_count = np.count_nonzero(forest.nodes[:, FEATURE] == LEAF) / trees_per_round
    capacity = leaf_count / first_slope / statistics.training_row_count
    max_dispersion = 1 + len(rows) / statistics.training_row_count / 2 + _DISPERSION_TOLERANCE
    is_held_out = statistics.dispersion > max_dispersion
    min_capacity = max(_MIN_CAPACITY, min_optimism / _MAX_OPTIMISM_PER_CAPACITY)
    return bool(slopes_match and capacity > min_capacity and not is_held_out)


def _compute_split_statistics(
    forest: Forest, rows: LabelledRows, trees_per_round: int
) -> _SplitStatistics:
    """Replay training on `rows`, with the residuals that each tree was fitted to."""
    bucket_indices = np.ascontiguousarray(rows.bucket_indices.T)
    leaf_width = forest.leaf_values.shape[1]
    targets = rows.labels[:, None]
    if forest.output_count > 1:
        targets = targets == np.arange(forest.output_count)
    is_boosted = _is_boosted(forest, trees_per_round)
    margins = forest.intercept + rows.offsets[:, None]
    first = last = _RegressionSums()
    # XGBoost's cover sums Hessians, where the other libraries count rows.
    cover_counts_rows = bool(np.all(forest.cover % 1 == 0))
    training_row_count = max(float(forest.cover[0]), 1e-9)
    z_squares = []
    for tree in range(forest.tree_count):
        root = forest.roots[tree]
        leaves = _find_leaves(forest.nodes, forest.left_bitsets, root, bucket_indices)
        values = forest.leaf_values[leaves]
        outputs = slice(forest.first_output[tree], forest.first_output[tree] + leaf_width)
        is_first = tree < _FIRST_ROUND_COUNT * trees_per_round
        is_last = tree >= max(forest.tree_count // 2, forest.tree_count - _LAST_TREE_COUNT)
        if is_first or is_last:
            residuals, hessians = _compute_residuals(forest, margins, targets, outputs)
        if tree == 0 and not cover_counts_rows:
            training_row_count /= hessians.mean()
        if is_first:
            is_right = leaves >= forest.nodes[root, RIGHT]
            splits = np.zeros_like(leaves)
            first += _regress_residuals(splits, is_right, values, residuals, hessians)
        if is_last:
            indices, parents = _find_terminal_splits(forest, leaves)
            splits = parents - root
            is_right = leaves[indices] - parents == 2
            last += _regress_residuals(
                splits, is_right, values[indices], residuals[indices], hessians[indices]
            )
            weights = np.ones(len(indices)) if cover_counts_rows else hessians[indices]
            expected = forest.cover[parents + 2] / np.maximum(forest.cover[parents], 1e-300)
            z_squares.append(_compute_squared_z_scores(splits, is_right, expected, weights))
        if is_boosted:
            margins[:, outputs] += values
    dispersion = np.concatenate(z_squares).sum() / max(sum(map(len, z_squares)), 1)
    return _SplitStatistics(first, last, training_row_count, dispersion)


def _is_boosted(forest: Forest, trees_per_round: int) -> bool:
    """Return whether leaf variance shrinks over the rounds, as it does in boosting only."""
    is_leaf = forest.nodes[:, FEATURE] == LEAF
    starts = forest.roots[:-1]
    cover = np.where(is_leaf, forest.cover, 0)[:, None]
    totals = np.maximum(np.add.reduceat(cover, starts), 1e-300)
    means = np.add.reduceat(cover * forest.leaf_values, starts) / totals
    mean_squares = np.add.reduceat(cover * forest.leaf_values**2, starts) / totals
    variances = (mean_squares - means**2).sum(axis=1)
    return bool(variances[-trees_per_round:].sum() < variances[:trees_per_round].sum() / 2)


def _compute_residuals(
    forest: Forest, margins: np.ndarray, targets: np.ndarray, outputs: slice
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's residuals for `outputs`, and its Hessian, d prediction / d margin."""
    predictions = forest.objective.predict(margins)[:, outputs]
    shifted = margins.copy()
    shifted[:, outputs] += _FINITE_DIFFERENCE_STEP
    slopes = (forest.objective.predict(shifted)[:, outputs] - predictions) / _FINITE_DIFFERENCE_STEP
    if predictions.shape[1] > 1 and forest.objective.link == "softmax":
        slopes = predictions * (1 - predictions)
    return targets[:, outputs] - predictions, np.maximum(slopes.mean(axis=1), 1e-12)


def _find_terminal_splits(forest: Forest, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows whose leaf has a leaf as sibling, and their parent nodes."""

    def has_two_leaves(nodes: np.ndarray) -> np.ndarray:
        right = np.minimum(nodes + 2, len(forest.nodes) - 1)
        is_split = (nodes >= 0) & (forest.nodes[nodes, FEATURE] != LEAF)
        left_is_leaf = forest.nodes[nodes, RIGHT] == nodes + 2
        return is_split & left_is_leaf & (forest.nodes[right, FEATURE] == LEAF)

    is_left = has_two_leaves(leaves - 1)
    indices = np.flatnonzero(is_left | has_two_leaves(np.maximum(leaves - 2, -1)))
    return indices, leaves[indices] - np.where(is_left[indices], 1, 2)


def _compute_squared_z_scores(
    splits: np.ndarray, is_right: np.ndarray, expected_fractions: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For each split, test the weight that went right against the fraction in its cover."""
    excess = np.bincount(splits, weights * (is_right - expected_fractions))
    variance = np.bincount(splits, weights**2 * expected_fractions * (1 - expected_fractions))
    return excess[variance > 0] ** 2 / variance[variance > 0]


def _regress_residuals(
    splits: np.ndarray,
    is_right: np.ndarray,
    values: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
) -> _RegressionSums:
    """Regress the residuals on (mean value of the row's side) - (mean value of its split)."""

    def compute_means(groups: np.ndarray, terms: np.ndarray) -> np.ndarray:
        totals = np.bincount(groups, weights)[groups]
        return np.column_stack([np.bincount(groups, term)[groups] / totals for term in terms.T])

    weighted = values * weights[:, None]
    differences = compute_means(2 * splits + is_right, weighted) - compute_means(splits, weighted)
    centered = residuals - compute_means(splits, residuals) * weights[:, None]
    products = (differences * centered).sum(axis=1)
    squares = float(weights @ (differences**2).sum(axis=1))
    return _RegressionSums(float(products.sum()), squares, float((products**2).sum()))


@kernel
def _find_leaves(
    nodes: np.ndarray, left_bitsets: np.ndarray, root: int, bucket_indices: np.ndarray
) -> np.ndarray:
    leaves = np.empty(bucket_indices.shape[1], np.int64)
    for row in range(len(leaves)):
        node = np.int64(root)
        while nodes[node, FEATURE] != LEAF:
            bucket = bucket_indices[nodes[node, FEATURE], row]
            is_left = goes_left(nodes, left_bitsets, node, bucket)
            node = node + 1 if is_left else np.int64(nodes[node, RIGHT])
        leaves[row] = node
    return leaves
