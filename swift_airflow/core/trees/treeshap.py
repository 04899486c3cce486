"""Path-dependent TreeSHAP by quadrature, vectorized over blocks of rows.

Let each feature be known with probability t. A split on a known feature follows the row, and any
other split divides the row's mass by the training cover. A feature's Shapley value is the integral,
over t in [0, 1], of the derivative of the tree's expected output in that feature's probability.

So a split sends the fraction `left_fraction + p_known * residual` of its mass to the left, where
`left_fraction` is the cover's fraction, `residual = goes_left - left_fraction`, and `p_known` is
the probability that the feature is known, given the path so far. The downward pass computes each
node's mass. The upward pass computes its expected output, and adds to its feature's SHAP value.
The cost is linear in the number of nodes.
"""

import math

import numpy as np

from swift_airflow.concurrency import split_range, thread_map
from swift_airflow.core.kernels import inline_kernel, kernel
from swift_airflow.core.trees.forest import DEPTH, FEATURE, LEAF, RIGHT, Forest, route_rows
from swift_airflow.core.trees.node_paths import PARENT, PREVIOUS_EDGE, NodePaths

_BLOCK_ROWS = 512  # Amortizes the cost of visiting a node, and still fits the CPU cache.
_ROW_ALIGNMENT = 64  # Blocks are padded to whole SIMD vectors.
_CACHE_LINE_BYTES = 64
# A row's branch at a split. _OFF_PATH: it left the path at an earlier split on the same feature.
_RIGHT_BRANCH, _LEFT_BRANCH, _OFF_PATH = range(3)


class TreeShap:
    """Computes the SHAP values of one forest, from its training cover."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.paths = NodePaths.from_forest(forest)
        self.points, self.weights = self.paths.compute_quadrature()
        self._depth_count = int(forest.nodes[:, DEPTH].max()) + 1

    def compute_shap(self, bucket_indices: np.ndarray) -> np.ndarray:
        """Compute the SHAP values, (outputs, used features, rows).

        :param bucket_indices: (used features, rows).
        """
        shap_values = np.empty((self.forest.output_count, *bucket_indices.shape))

        def explain_block(bounds: tuple[int, int]) -> None:
            rows = slice(*bounds)
            shap_values[:, :, rows] = self._compute_block_shap(bucket_indices[:, rows])

        # Small inputs are also split among threads, because each row of a deep forest is expensive.
        row_count = bucket_indices.shape[1]
        block_rows = min(_BLOCK_ROWS, _pad_row_count(row_count // 4))
        thread_map(explain_block, split_range(row_count, block_rows))
        return shap_values

    def _compute_block_shap(self, bucket_indices: np.ndarray) -> np.ndarray:
        forest, paths = self.forest, self.paths
        feature_count, row_count = bucket_indices.shape
        padded_count = _pad_row_count(row_count)
        buckets = _allocate_aligned((feature_count, padded_count), np.int32)
        buckets[:, :row_count] = bucket_indices
        branches = _allocate_aligned((self._depth_count, padded_count), np.int32)
        residuals = _allocate_aligned((self._depth_count, padded_count))
        stack = _allocate_aligned((self._depth_count, 2, self.points.shape[1], padded_count))
        shap_values = _allocate_aligned((forest.output_count, feature_count, padded_count))
        _add_shap_values(
            forest.nodes, forest.left_bitsets, forest.leaf_values, forest.roots,
            forest.first_output, paths.links, paths.edge_fractions, paths.path_fractions,
            paths.max_widths, self.points, self.weights, buckets, branches, residuals, stack,
            shap_values,
        )  # fmt: skip
        return shap_values[:, :, :row_count]


def _pad_row_count(row_count: int) -> int:
    return max(math.ceil(row_count / _ROW_ALIGNMENT), 1) * _ROW_ALIGNMENT


def _allocate_aligned(shape: tuple[int, ...], dtype: type[np.number] = np.float64) -> np.ndarray:
    """Allocate zeros at a cache line: a SIMD load or store across two lines takes twice as long."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


@kernel
def _add_shap_values(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    leaf_values: np.ndarray,
    roots: np.ndarray,
    first_output: np.ndarray,
    links: np.ndarray,
    edge_fractions: np.ndarray,
    path_fractions: np.ndarray,
    max_widths: np.ndarray,
    all_points: np.ndarray,
    weights: np.ndarray,
    buckets: np.ndarray,
    branches: np.ndarray,
    residuals: np.ndarray,
    stack: np.ndarray,
    shap_values: np.ndarray,
) -> None:
    """Add each tree's SHAP values to `shap_values`.

    `branches` and `residuals` are (depths, rows). `stack` is (depths, sides, points, rows): it
    holds a node's mass in the downward pass, and its expected output in the upward pass.
    """
    for tree in range(len(roots) - 1):
        point_count = (max_widths[tree] + 1) // 2
        points = all_points[point_count, :point_count]
        for output in range(leaf_values.shape[1]):
            values = leaf_values[:, output]
            out = shap_values[first_output[tree] + output]
            for point in range(point_count):
                stack[0, 0, point] = weights[point_count, point]
            for node in range(roots[tree], roots[tree + 1]):
                if nodes[node, FEATURE] != LEAF:
                    _compute_residuals(
                        nodes, bitsets, links, edge_fractions, node, buckets, branches, residuals
                    )
                    _propagate_down(
                        nodes, values, links, edge_fractions, path_fractions, points, node,
                        residuals, stack, out,
                    )  # fmt: skip
                    continue
                finished = node
                while _get_side(links, finished) == 1:  # A right child finishes its parent.
                    finished = links[finished, PARENT]
                    if not _has_two_leaves(nodes, finished):
                        _propagate_up(
                            nodes, links, edge_fractions, path_fractions, points, finished,
                            residuals, stack, out,
                        )  # fmt: skip


@inline_kernel
def _has_two_leaves(nodes: np.ndarray, node: int) -> bool:
    return (nodes[node + 1, FEATURE] == LEAF) & (nodes[nodes[node, RIGHT], FEATURE] == LEAF)


@inline_kernel
def _get_side(links: np.ndarray, node: int) -> int:
    """Return 1 for a right child, and 0 for a left child or a root."""
    return 1 if 0 <= links[node, PARENT] < node - 1 else 0


@inline_kernel
def _compute_p_known(
    links: np.ndarray, path_fractions: np.ndarray, node: int, t: float
) -> tuple[float, float]:
    """Compute P(the split's feature is known | path) by Bayes' rule, and its derivative in t."""
    previous = links[node + 1, PREVIOUS_EDGE]
    cover_fraction = path_fractions[previous] if previous >= 0 else 1.0
    scale = 1 / (t + (1 - t) * cover_fraction)
    return t * scale, cover_fraction * scale * scale


@inline_kernel
def _compute_residuals(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    links: np.ndarray,
    edge_fractions: np.ndarray,
    node: int,
    buckets: np.ndarray,
    branches: np.ndarray,
    residuals: np.ndarray,
) -> None:
    depth = nodes[node, DEPTH]
    left_fraction = edge_fractions[node + 1]
    route_rows(nodes, bitsets, node, buckets[nodes[node, FEATURE]], branches[depth])
    previous = links[node + 1, PREVIOUS_EDGE]
    if previous < 0:
        for row in range(branches.shape[1]):
            residuals[depth, row] = branches[depth, row] - left_fraction
        return
    previous_depth = nodes[previous, DEPTH] - 1
    path_branch = np.int32(_RIGHT_BRANCH if _get_side(links, previous) else _LEFT_BRANCH)
    for row in range(branches.shape[1]):
        is_on_path = branches[previous_depth, row] == path_branch
        branch = branches[depth, row]
        residuals[depth, row] = branch - left_fraction if is_on_path else 0.0
        branches[depth, row] = branch if is_on_path else _OFF_PATH


@inline_kernel
def _propagate_down(
    nodes: np.ndarray,
    leaf_values: np.ndarray,
    links: np.ndarray,
    edge_fractions: np.ndarray,
    path_fractions: np.ndarray,
    points: np.ndarray,
    node: int,
    residuals: np.ndarray,
    stack: np.ndarray,
    out: np.ndarray,
) -> None:
    """Divide a split's mass between its children. A leaf stores its output instead."""
    depth = nodes[node, DEPTH]
    side = _get_side(links, node)
    feature = nodes[node, FEATURE]
    left = node + 1
    right = nodes[node, RIGHT]
    left_fraction = edge_fractions[left]
    left_value = leaf_values[left]
    right_value = leaf_values[right]
    left_is_leaf = nodes[left, FEATURE] == LEAF
    right_is_leaf = nodes[right, FEATURE] == LEAF
    for point in range(len(points)):
        p_known, slope = _compute_p_known(links, path_fractions, node, points[point])
        if left_is_leaf and right_is_leaf:
            # Half of all splits have two leaves, so both of their passes are fused into one loop.
            delta = left_value - right_value
            for row in range(residuals.shape[1]):
                residual = residuals[depth, row]
                out[feature, row] += stack[depth, side, point, row] * residual * (slope * delta)
                p_left = left_fraction + p_known * residual
                stack[depth, side, point, row] = right_value + delta * p_left
            continue
        for row in range(residuals.shape[1]):
            mass = stack[depth, side, point, row]
            left_mass = mass * (left_fraction + p_known * residuals[depth, row])
            stack[depth + 1, 0, point, row] = left_value if left_is_leaf else left_mass
            stack[depth + 1, 1, point, row] = right_value if right_is_leaf else mass - left_mass


@inline_kernel
def _propagate_up(
    nodes: np.ndarray,
    links: np.ndarray,
    edge_fractions: np.ndarray,
    path_fractions: np.ndarray,
    points: np.ndarray,
    node: int,
    residuals: np.ndarray,
    stack: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add a split's contribution to `out`, and replace its mass with its expected output."""
    depth = nodes[node, DEPTH]
    side = _get_side(links, node)
    feature = nodes[node, FEATURE]
    left_fraction = edge_fractions[node + 1]
    for point in range(len(points)):
        p_known, slope = _compute_p_known(links, path_fractions, node, points[point])
        for row in range(residuals.shape[1]):
            residual = residuals[depth, row]
            right_mean = stack[depth + 1, 1, point, row]
            delta = stack[depth + 1, 0, point, row] - right_mean
            out[feature, row] += stack[depth, side, point, row] * residual * slope * delta
            p_left = left_fraction + p_known * residual
            stack[depth, side, point, row] = right_mean + delta * p_left
