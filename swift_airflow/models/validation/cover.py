"""Compare how reference rows divide at the splits with how the training rows did."""

import numpy as np

from swift_airflow.core.trees.forest import FEATURE, RIGHT, Forest

MAX_TREE_COUNT = 100

_GROUP_COUNT = 8
_WEIGHT_RATIOS = (1 / 10, 1 / 3, 1.5, 2, 3, 5, 10, 30)


def count_nodes(forest: Forest, tree_count: int) -> int:
    return int(forest.roots[min(tree_count, forest.tree_count)])


def find_feature_splits(forest: Forest, feature: int) -> np.ndarray:
    """Return the nodes of the first `MAX_TREE_COUNT` trees that split on a used feature."""
    return np.flatnonzero(forest.nodes[: count_nodes(forest, MAX_TREE_COUNT), FEATURE] == feature)


def list_weighted_visits(forest: Forest, buckets: np.ndarray) -> list[np.ndarray]:
    """Count the rows at each node, (nodes,), under each plausible weighting of a classifier's rows.

    Class weights and hessians make a row's cover depend on its predicted probability.
    """
    if not forest.objective.is_classifier:
        return [forest.count_node_visits(buckets, MAX_TREE_COUNT)]
    probabilities = forest.objective.predict(forest.compute_margins(buckets))[:, -1].clip(0, 1)
    groups = [rows for rows in np.array_split(np.argsort(probabilities), _GROUP_COUNT) if len(rows)]
    visits = np.array(
        [forest.count_node_visits(buckets[:, rows], MAX_TREE_COUNT) for rows in groups]
    )
    means = np.array([probabilities[rows].mean() for rows in groups])
    # The predicted probabilities include the weights, so this is the mean weight of a group's rows.
    weights = [1 / (1 - means + means / ratio) for ratio in (1, *_WEIGHT_RATIOS)]
    return [row_weights / row_weights.mean() @ visits for row_weights in weights]


def compute_cover_error(
    forest: Forest, visits: np.ndarray, splits: np.ndarray
) -> tuple[float, float]:
    """Compute the mean |left fraction - training left fraction|, and its binomial noise.

    :param visits: From `Forest.count_node_visits`.
    """
    left_cover = forest.cover[splits + 1]
    right_cover = forest.cover[forest.nodes[splits, RIGHT]]
    expected = left_cover / np.maximum(left_cover + right_cover, 1e-30)
    row_counts = visits[splits]
    total = max(row_counts.sum(), 1)
    error = np.abs(visits[splits + 1] - row_counts * expected).sum() / total
    noise = np.sqrt(row_counts * expected * (1 - expected)).sum() / total
    return float(error), float(noise)
