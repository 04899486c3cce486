"""The common representation of all models: trees that split on bucket indices."""

from dataclasses import dataclass

import numpy as np

from swift_airflow.concurrency import split_range, thread_map
from swift_airflow.core.kernels import inline_kernel, kernel
from swift_airflow.core.trees.objective import Objective

# The columns of Forest.nodes. A bucket goes left if it is below SPLIT_BUCKET or equals MISSING_LEFT
# (the missing bucket, or -1). A categorical split has one bit per bucket instead, which starts at
# byte BITSET_OFFSET of Forest.left_bitsets.
FEATURE, SPLIT_BUCKET, MISSING_LEFT, BITSET_OFFSET, RIGHT, DEPTH = range(6)
LEAF = -1

_BLOCK_ROWS = 1024
# Up to this tree size, evaluating every node on all rows is faster than following each row's path.
_MAX_SCANNED_NODES = 300


@dataclass(eq=False)
class Forest:
    """A tree ensemble in flat arrays.

    Nodes are in preorder, so a left child follows its parent. A leaf's RIGHT is its own index.
    FEATURE indexes the used features, the first axis of `bucket_indices` (used features, rows).
    """

    nodes: np.ndarray  # (nodes, 6)
    left_bitsets: np.ndarray  # Packed bits.
    cover: np.ndarray  # (nodes,): the training weight
    leaf_values: np.ndarray  # (nodes, outputs of one tree)
    roots: np.ndarray  # (trees + 1,)
    first_output: np.ndarray  # (trees,)
    intercept: np.ndarray  # (outputs,)
    objective: Objective

    @property
    def tree_count(self) -> int:
        return len(self.roots) - 1

    @property
    def output_count(self) -> int:
        return len(self.intercept)

    def compute_margins(self, bucket_indices: np.ndarray) -> np.ndarray:
        """Compute the raw margins, (rows, outputs)."""
        margins = np.tile(self.intercept, (bucket_indices.shape[1], 1))

        def predict_block(bounds: tuple[int, int]) -> None:
            rows = slice(*bounds)
            row_nodes = np.empty(len(margins[rows]), np.int32)
            _add_leaf_values(
                self.nodes, self.left_bitsets, self.leaf_values, self.roots, self.first_output,
                np.ascontiguousarray(bucket_indices[:, rows]), row_nodes, margins[rows],
            )  # fmt: skip

        thread_map(predict_block, split_range(len(margins), _BLOCK_ROWS))
        return margins

    def count_node_visits(self, bucket_indices: np.ndarray, tree_count: int) -> np.ndarray:
        """Count the rows that reach each node of the first `tree_count` trees, (nodes,)."""
        counts = np.zeros(len(self.nodes), np.int64)
        roots = np.ascontiguousarray(self.roots[:-1][:tree_count])
        buckets = np.ascontiguousarray(bucket_indices)
        _count_visits(self.nodes, self.left_bitsets, roots, buckets, counts)
        return counts


@inline_kernel
def goes_left(nodes: np.ndarray, bitsets: np.ndarray, node: int, bucket: int) -> bool:
    offset = nodes[node, BITSET_OFFSET]
    if offset >= 0:
        return (bitsets[offset + (bucket >> 3)] >> (bucket & 7)) & 1 == 1
    return (bucket < nodes[node, SPLIT_BUCKET]) | (bucket == nodes[node, MISSING_LEFT])


@inline_kernel
def route_rows(
    nodes: np.ndarray, bitsets: np.ndarray, node: int, buckets: np.ndarray, out: np.ndarray
) -> None:
    """Write `goes_left` of each row to `out`, in loops that vectorize."""
    if nodes[node, BITSET_OFFSET] >= 0:
        for row in range(len(buckets)):
            out[row] = goes_left(nodes, bitsets, node, buckets[row])
    else:
        split_bucket, missing_left = nodes[node, SPLIT_BUCKET], nodes[node, MISSING_LEFT]
        for row in range(len(buckets)):
            out[row] = (buckets[row] < split_bucket) | (buckets[row] == missing_left)


@inline_kernel
def _apply_split(
    nodes: np.ndarray, bitsets: np.ndarray, node: int, buckets: np.ndarray, row_nodes: np.ndarray
) -> None:
    """Move the rows that are at `node` to its children."""
    feature = nodes[node, FEATURE]
    parent = np.int32(node)
    left = np.int32(node + 1)
    right = nodes[node, RIGHT]
    if nodes[node, BITSET_OFFSET] >= 0:
        for row in range(len(row_nodes)):
            if row_nodes[row] == parent:
                is_left = goes_left(nodes, bitsets, node, buckets[feature, row])
                row_nodes[row] = left if is_left else right
        return
    split_bucket = nodes[node, SPLIT_BUCKET]
    missing_left = nodes[node, MISSING_LEFT]
    for row in range(len(row_nodes)):
        bucket = buckets[feature, row]
        child = left if (bucket < split_bucket) | (bucket == missing_left) else right
        row_nodes[row] = child if row_nodes[row] == parent else row_nodes[row]


@kernel
def _add_leaf_values(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    leaf_values: np.ndarray,
    roots: np.ndarray,
    first_output: np.ndarray,
    buckets: np.ndarray,
    row_nodes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each tree's output to `out`. `row_nodes` is a buffer for each row's current node."""
    for tree in range(len(roots) - 1):
        for row in range(len(row_nodes)):
            row_nodes[row] = roots[tree]
        if roots[tree + 1] - roots[tree] <= _MAX_SCANNED_NODES:
            for node in range(roots[tree], roots[tree + 1]):
                if nodes[node, FEATURE] != LEAF:
                    _apply_split(nodes, bitsets, node, buckets, row_nodes)
        else:
            has_moved = True
            while has_moved:  # All rows descend one depth at a time, so their memory loads overlap.
                has_moved = False
                for row in range(len(row_nodes)):
                    current = np.uint32(row_nodes[row])
                    bucket = buckets[np.uint32(max(nodes[current, FEATURE], 0)), row]
                    right = nodes[current, RIGHT]
                    is_left = goes_left(nodes, bitsets, current, bucket)
                    row_nodes[row] = right + is_left * (current + 1 - right)
                    has_moved |= row_nodes[row] != current
        for output in range(leaf_values.shape[1]):
            for row in range(len(row_nodes)):
                leaf = np.uint32(row_nodes[row])
                out[row, first_output[tree] + output] += leaf_values[leaf, output]


@kernel
def _count_visits(
    nodes: np.ndarray, bitsets: np.ndarray, roots: np.ndarray, buckets: np.ndarray, out: np.ndarray
) -> None:
    for root in roots:
        for row in range(buckets.shape[1]):
            node = root
            out[node] += 1
            while nodes[node, FEATURE] != LEAF:
                is_left = goes_left(nodes, bitsets, node, buckets[nodes[node, FEATURE], row])
                node = node + 1 if is_left else nodes[node, RIGHT]
                out[node] += 1
