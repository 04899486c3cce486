"""Loss attributions for deep trees, by a depth-first traversal for each row.

The traversal visits only the nodes that a combination of the row's and a background row's features
can reach. Such a background row is active at the node. Memory is O(depth * background rows).
"""

import numpy as np

from swift_airflow.core.kernels import kernel
from swift_airflow.core.trees.forest import DEPTH, FEATURE, LEAF, RIGHT, goes_left
from swift_airflow.core.trees.node_paths import PARENT, PREVIOUS_EDGE

# The fields of an active background row: its index in the background, its index in the parent's
# active list, the number of features that it fails, and whether the incoming edge added a failure.
_ROW, _PARENT_INDEX, _FAILURES, _IS_NEW_FAILURE = range(4)


@kernel
def attribute_by_traversal(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    leaf_values: np.ndarray,
    roots: np.ndarray,
    links: np.ndarray,
    first_output: np.ndarray,
    trees: np.ndarray,
    max_depth: int,
    weights: np.ndarray,
    buckets: np.ndarray,
    background: np.ndarray,
    slopes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the attributions of `trees` to `out`, (rows, used features).

    :param slopes: (rows, outputs, background rows).
    """
    depth_count = max_depth + 1
    background_size = background.shape[1]
    active = np.zeros((depth_count, background_size + 1, 4), np.uint32)
    active_counts = np.empty(depth_count, np.int64)
    # Whether a row has failed a feature, stored at the depth of that feature's latest edge.
    background_failed = np.zeros((depth_count, background_size), np.bool_)
    row_failed = np.zeros(depth_count, np.bool_)
    row_failure_counts = np.zeros(depth_count, np.int64)
    # Subtree sums of the terms for features that a background row fails, and that the row fails.
    positive_terms = np.zeros((depth_count, background_size + 1))
    negative_terms = np.zeros(depth_count)
    for other in range(background_size):
        active[0, other, _ROW] = other
    active_counts[0] = background_size
    for tree in trees:
        root = roots[tree]
        output = np.uint32(first_output[tree])
        if nodes[root, FEATURE] == LEAF:
            continue
        for row in range(buckets.shape[1]):
            node = root + 1
            while node != root:
                depth = np.uint32(nodes[node, DEPTH])
                parent = np.uint32(links[node, PARENT])
                parent_depth = np.uint32(depth - 1)
                feature = np.uint32(nodes[parent, FEATURE])
                is_left = node == parent + 1
                previous = links[node, PREVIOUS_EDGE]
                previous_depth = np.uint32(nodes[previous, DEPTH] if previous >= 0 else 0)
                row_fails = row_failed[previous_depth] or (
                    goes_left(nodes, bitsets, parent, buckets[feature, row]) != is_left
                )
                row_failed[depth] = row_fails
                is_new = row_fails and not row_failed[previous_depth]
                row_failure_counts[depth] = row_failure_counts[parent_depth] + is_new
                count = np.uint64(0)
                for index in range(active_counts[parent_depth]):
                    other = active[parent_depth, index, _ROW]
                    had_failed = background_failed[previous_depth, other]
                    other_is_left = goes_left(nodes, bitsets, parent, background[feature, other])
                    other_fails = had_failed | (other_is_left != is_left)
                    is_new = other_fails & ~had_failed
                    background_failed[depth, other] = other_fails
                    active[depth, count, _ROW] = other
                    active[depth, count, _PARENT_INDEX] = index
                    active[depth, count, _IS_NEW_FAILURE] = is_new
                    active[depth, count, _FAILURES] = (
                        active[parent_depth, index, _FAILURES] + is_new
                    )
                    positive_terms[depth, count] = 0.0
                    count += np.uint64(not (other_fails & row_fails))
                active_counts[depth] = count
                negative_terms[depth] = 0.0
                if nodes[node, FEATURE] == LEAF:
                    row_failures = np.uint32(row_failure_counts[depth])
                    negative_term = 0.0
                    for index in range(active_counts[depth]):
                        other_failures = active[depth, index, _FAILURES]
                        other = active[depth, index, _ROW]
                        value = leaf_values[node, 0] * slopes[row, output, other]
                        for offset in range(1, leaf_values.shape[1]):
                            value += leaf_values[node, offset] * slopes[row, output + offset, other]
                        positive_terms[depth, index] = value * weights[other_failures, row_failures]
                        negative_term += value * weights[row_failures, other_failures]
                    negative_terms[depth] = negative_term
                elif count:
                    node += 1
                    continue
                # Backtrack. A feature gets its attribution at the edge where it was first failed.
                while node != root:
                    depth = np.uint32(nodes[node, DEPTH])
                    parent = np.uint32(links[node, PARENT])
                    parent_depth = np.uint32(depth - 1)
                    attribution = 0.0
                    for index in range(active_counts[depth]):
                        term = positive_terms[depth, index]
                        attribution += term * active[depth, index, _IS_NEW_FAILURE]
                        positive_terms[parent_depth, active[depth, index, _PARENT_INDEX]] += term
                    negative_terms[parent_depth] += negative_terms[depth]
                    new_failures = row_failure_counts[depth] - row_failure_counts[parent_depth]
                    attribution -= negative_terms[depth] * new_failures
                    out[row, nodes[parent, FEATURE]] += attribution
                    if node == parent + 1:
                        node = np.int64(nodes[parent, RIGHT])
                        break
                    node = np.int64(parent)
