"""The synthetic mean SHAP value of every bucket, in one pass over the leaves.

A leaf contributes w (s - z) to a feature. Here s is 1 if the row satisfies the path's splits on
that feature and else 0, z is the fraction of the training cover that satisfies them, and w depends
only on the row's other features. So one pass over a few rows gives the mean SHAP value with the
feature set to any bucket, however many buckets are empty.
"""

import math

import numpy as np

from swift_airflow.concurrency import split_range, thread_imap
from swift_airflow.core.kernels import kernel
from swift_airflow.core.trees.buckets import Columns
from swift_airflow.core.trees.forest import BITSET_OFFSET, FEATURE, LEAF, SPLIT_BUCKET, goes_left
from swift_airflow.core.trees.node_paths import FEATURE_SLOT, PARENT, PATH_WIDTH, PREVIOUS_EDGE
from swift_airflow.core.trees.treeshap import TreeShap

_TREE_GROUP_COUNT = 8  # Fixed, so that the sums do not depend on the thread count.


def compute_synthetic_shap(
    explainer: TreeShap, columns: Columns, bucket_indices: np.ndarray
) -> list[np.ndarray]:
    """Compute each used feature's mean SHAP value with all rows set to each of its buckets.

    :param bucket_indices: A few rows, (used features, rows).
    :return: One array per used feature, (buckets, outputs).
    """
    forest = explainer.forest
    paths = explainer.paths
    buckets = np.ascontiguousarray(bucket_indices)
    shape = (columns.bucket_offsets[-1] + 1, forest.output_count)

    def sum_trees(bounds: tuple[int, int]) -> np.ndarray:
        differences = np.zeros(shape)
        for tree in range(*bounds):
            root, stop = forest.roots[tree : tree + 2]
            point_count = (paths.max_widths[tree] + 1) // 2
            rule = np.s_[point_count, :point_count]
            edge_weights = np.zeros((stop - root, forest.leaf_values.shape[1]))
            _add_edge_weights(
                forest.nodes, forest.left_bitsets, forest.leaf_values, paths.links,
                paths.path_fractions, root, explainer.points[rule], explainer.weights[rule],
                buckets, edge_weights,
            )  # fmt: skip
            _add_bucket_differences(
                forest.nodes, forest.left_bitsets, paths.links, paths.path_fractions, root,
                columns.bucket_offsets, edge_weights, forest.first_output[tree], differences,
            )  # fmt: skip
        return differences

    groups = split_range(forest.tree_count, math.ceil(forest.tree_count / _TREE_GROUP_COUNT))
    differences = sum(thread_imap(sum_trees, groups), np.zeros(shape))
    return columns.split_by_feature(np.cumsum(differences[:-1], axis=0) / buckets.shape[1])


@kernel
def _add_edge_weights(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    leaf_values: np.ndarray,
    links: np.ndarray,
    path_fractions: np.ndarray,
    root: int,
    points: np.ndarray,
    weights: np.ndarray,
    buckets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each leaf's w to its path's last edge on each feature. `out` is (nodes, outputs)."""
    row_count = buckets.shape[1]
    max_width = 2 * len(points) + 1
    is_satisfied = np.empty((len(out), row_count), np.bool_)
    last_edges = np.empty(max_width, np.int64)
    totals = np.empty(max_width)
    factors = np.empty(max_width)
    prefix_products = np.empty(max_width)
    for node in range(root + 1, root + len(out)):
        parent = links[node, PARENT]
        previous = links[node, PREVIOUS_EDGE]
        width = links[node, PATH_WIDTH]
        for row in range(row_count):
            is_left = goes_left(nodes, bitsets, parent, buckets[nodes[parent, FEATURE], row])
            was_satisfied = previous < 0 or is_satisfied[previous - root, row]
            is_satisfied[node - root, row] = was_satisfied and is_left == (node == parent + 1)
        if nodes[node, FEATURE] != LEAF:
            continue
        for slot in range(width):
            last_edges[slot] = 0
            totals[slot] = 0.0
        edge = node
        while edge != root:
            last_edges[links[edge, FEATURE_SLOT]] = max(last_edges[links[edge, FEATURE_SLOT]], edge)
            edge = links[edge, PARENT]
        for row in range(row_count):
            for point in range(len(points)):
                product = weights[point]
                for slot in range(width):
                    fraction = path_fractions[last_edges[slot]]
                    residual = is_satisfied[last_edges[slot] - root, row] - fraction
                    factors[slot] = fraction + residual * points[point]
                    prefix_products[slot] = product
                    product *= factors[slot]
                product = 1.0
                for slot in range(width - 1, -1, -1):
                    totals[slot] += prefix_products[slot] * product
                    product *= factors[slot]
        for slot in range(width):
            for output in range(leaf_values.shape[1]):
                out[last_edges[slot] - root, output] += totals[slot] * leaf_values[node, output]


@kernel
def _add_bucket_differences(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    links: np.ndarray,
    path_fractions: np.ndarray,
    root: int,
    bucket_offsets: np.ndarray,
    edge_weights: np.ndarray,
    first_output: int,
    out: np.ndarray,
) -> None:
    """Add w (s - z) to each bucket. `out` is a difference array over all buckets."""
    for node in range(root + 1, root + len(edge_weights)):
        parent = links[node, PARENT]
        start = bucket_offsets[nodes[parent, FEATURE]]
        stop = bucket_offsets[nodes[parent, FEATURE] + 1]
        weights = edge_weights[node - root]
        _add_to_range(out, first_output, start, stop, weights, -path_fractions[node])
        # The numeric buckets with s = 1 are one range. Categories and the missing bucket are
        # tested individually.
        numeric_count = 0 if nodes[parent, BITSET_OFFSET] >= 0 else stop - start - 1
        lower = 0
        upper = numeric_count
        edge = node
        while edge >= 0:
            if edge == links[edge, PARENT] + 1:
                upper = min(upper, nodes[links[edge, PARENT], SPLIT_BUCKET])
            else:
                lower = max(lower, nodes[links[edge, PARENT], SPLIT_BUCKET])
            edge = links[edge, PREVIOUS_EDGE]
        if lower < upper:
            _add_to_range(out, first_output, start + lower, start + upper, weights, 1.0)
        for bucket in range(numeric_count, stop - start):
            edge = node
            while edge >= 0:
                split = links[edge, PARENT]
                if goes_left(nodes, bitsets, split, bucket) != (edge == split + 1):
                    break
                edge = links[edge, PREVIOUS_EDGE]
            if edge < 0:
                _add_to_range(out, first_output, start + bucket, start + bucket + 1, weights, 1.0)


@kernel
def _add_to_range(
    out: np.ndarray, first_output: int, start: int, stop: int, weights: np.ndarray, scale: float
) -> None:
    for output in range(len(weights)):
        out[start, first_output + output] += scale * weights[output]
        out[stop, first_output + output] -= scale * weights[output]
