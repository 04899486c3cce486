"""Loss attributions for shallow trees, at a cost that is nearly independent of the background size.

A leaf's contribution depends only on a row's pattern: the set of path features whose splits the row
fails. The background is summed by pattern, the observed pairs of patterns are tabulated, and each
row looks up its pattern. The loss slope depends on both the row and the background row, so it is
first factored into a short sum of products (see `SlopeBasis`).
"""

import numpy as np

from swift_airflow.core.kernels import kernel
from swift_airflow.core.trees.forest import DEPTH, FEATURE, LEAF, RIGHT, route_rows
from swift_airflow.core.trees.node_paths import FEATURE_SLOT, PARENT, PATH_WIDTH

MAX_PATH_WIDTH = 18
STENCIL_SIZE = 6

_BITMASK, _BIT_COUNT = range(2)  # The first axis of an array of patterns.


@kernel
def attribute_by_lookup(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    leaf_values: np.ndarray,
    roots: np.ndarray,
    links: np.ndarray,
    trees: np.ndarray,
    max_depth: int,
    weights: np.ndarray,
    buckets: np.ndarray,
    background: np.ndarray,
    basis: np.ndarray,
    starts: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the attributions of `trees` to `out`, (rows, used features).

    `basis`, `starts` and `coefficients` are the arrays of a `SlopeBasis`.
    """
    # (depths, rows): each row's key at the current node of that depth. Bit 0 is its branch at the
    # node, and bit `slot + 1` is set if it failed that slot at an ancestor.
    row_keys = np.empty((max_depth + 1, buckets.shape[1]), np.int32)
    background_keys = np.empty((max_depth + 1, background.shape[1]), np.int32)
    group_by_key = np.full(2 << min(max_depth, MAX_PATH_WIDTH), -1, np.int32)
    row_groups = np.empty_like(row_keys[0])
    background_groups = np.empty_like(background_keys[0])
    features = np.empty(MAX_PATH_WIDTH + 1, np.uint32)
    for tree in trees:
        for node in range(roots[tree], roots[tree + 1]):
            if nodes[node, FEATURE] == LEAF:
                continue
            _compute_keys(nodes, bitsets, links, node, buckets, row_keys)
            _compute_keys(nodes, bitsets, links, node, background, background_keys)
            left = node + 1
            right = np.int64(nodes[node, RIGHT])
            depth = nodes[node, DEPTH]
            if nodes[left, FEATURE] != LEAF and nodes[right, FEATURE] != LEAF:
                continue
            edge = left
            while links[edge, PARENT] >= 0:
                features[links[edge, FEATURE_SLOT]] = nodes[links[edge, PARENT], FEATURE]
                edge = links[edge, PARENT]
            unique_rows = _factorize_keys(row_keys[depth], group_by_key, row_groups)
            unique_others = _factorize_keys(background_keys[depth], group_by_key, background_groups)
            sums = np.zeros((len(unique_others), basis.shape[1]))
            for other in range(len(basis)):
                _add_scaled(sums[background_groups[other]], basis[other], 1.0)
            # Sibling leaves have the same path features, so they share one table and one lookup.
            table = np.zeros((len(unique_rows), links[left, PATH_WIDTH], basis.shape[1]))
            for leaf in (left, right):
                if nodes[leaf, FEATURE] == LEAF:
                    slot = links[leaf, FEATURE_SLOT]
                    patterns = _compute_patterns(unique_rows, slot, leaf == left)
                    others = _compute_patterns(unique_others, slot, leaf == left)
                    _tabulate_leaf(patterns, others, sums, weights, leaf_values[leaf, 0], table)
            _add_from_table(table, row_groups, features, starts, coefficients, out)


@kernel
def _compute_keys(
    nodes: np.ndarray,
    bitsets: np.ndarray,
    links: np.ndarray,
    node: int,
    buckets: np.ndarray,
    keys_by_depth: np.ndarray,
) -> None:
    """Compute each row's key at a split from its key at the parent."""
    keys = keys_by_depth[nodes[node, DEPTH]]
    route_rows(nodes, bitsets, node, buckets[nodes[node, FEATURE]], keys)
    if links[node, PARENT] >= 0:
        parent_keys = keys_by_depth[nodes[node, DEPTH] - 1]
        bit = np.int32(2 << links[node, FEATURE_SLOT])
        is_left = np.int32(node == links[node, PARENT] + 1)
        for row in range(len(keys)):
            keys[row] |= (parent_keys[row] & ~1) | (bit if parent_keys[row] & 1 != is_left else 0)


@kernel
def _factorize_keys(keys: np.ndarray, group_by_key: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the unique keys, and write each row's index among them to `groups`.

    `group_by_key` is a buffer that holds -1 before and after the call.
    """
    unique_keys = np.empty(len(keys), np.int32)
    count = 0
    for row in range(len(keys)):
        key = np.uint32(keys[row])
        if group_by_key[key] < 0:
            group_by_key[key] = count
            unique_keys[count] = key
            count += 1
        groups[row] = group_by_key[key]
    for unique_key in unique_keys[:count]:
        group_by_key[unique_key] = -1
    return unique_keys[:count]


@kernel
def _compute_patterns(keys: np.ndarray, slot: int, is_left: bool) -> np.ndarray:
    """Compute the slots that each key fails at one child of its node, (2, keys)."""
    patterns = np.zeros((2, len(keys)), np.int32)
    for index in range(len(keys)):
        bits = (keys[index] >> 1) | ((keys[index] & 1 != is_left) << slot)
        patterns[_BITMASK, index] = bits
        while bits:
            patterns[_BIT_COUNT, index] += 1
            bits &= bits - 1
    return patterns


@kernel
def _tabulate_leaf(
    row_patterns: np.ndarray,
    background_patterns: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
    leaf_value: float,
    table: np.ndarray,
) -> None:
    """Add one leaf's contributions to `table`, (row patterns, slots, basis columns)."""
    negative_term = np.empty(sums.shape[1])
    for row in range(row_patterns.shape[1]):
        for column in range(len(negative_term)):
            negative_term[column] = 0.0
        row_failures = row_patterns[_BIT_COUNT, row]
        for other in range(background_patterns.shape[1]):
            if row_patterns[_BITMASK, row] & background_patterns[_BITMASK, other]:
                continue
            other_failures = background_patterns[_BIT_COUNT, other]
            _add_scaled(negative_term, sums[other], weights[row_failures, other_failures])
            for slot in range(table.shape[1]):
                if background_patterns[_BITMASK, other] >> slot & 1:
                    scale = leaf_value * weights[other_failures, row_failures]
                    _add_scaled(table[row, slot], sums[other], scale)
        for slot in range(table.shape[1]):
            if row_patterns[_BITMASK, row] >> slot & 1:
                _add_scaled(table[row, slot], negative_term, -leaf_value)


@kernel
def _add_scaled(target: np.ndarray, source: np.ndarray, scale: float) -> None:
    for index in range(len(target)):
        target[index] += scale * source[index]


@kernel
def _add_from_table(
    table: np.ndarray,
    groups: np.ndarray,
    features: np.ndarray,
    starts: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each row's linear combination of its pattern's basis columns to the path's features."""
    last = np.uint64(table.shape[2] - 1)
    for row in range(len(groups)):
        group = np.uint32(groups[row])
        start = starts[row]
        # Local variables and two partial sums let the CPU pipeline the products.
        c0, c1, c2 = coefficients[row, 0], coefficients[row, 1], coefficients[row, 2]
        c3, c4, c5 = coefficients[row, 3], coefficients[row, 4], coefficients[row, 5]
        constant = coefficients[row, 6]
        for slot in range(table.shape[1]):
            terms = table[group, slot, start : start + STENCIL_SIZE]
            out[row, features[slot]] += (c0 * terms[0] + c1 * terms[1] + c2 * terms[2]) + (
                c3 * terms[3] + c4 * terms[4] + c5 * terms[5] + constant * table[group, slot, last]
            )
