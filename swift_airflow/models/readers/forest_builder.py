"""Convert a reader's trees to a forest that splits on bucket indices."""

import numpy as np

from swift_airflow.core.trees.buckets import BucketSet, Columns
from swift_airflow.core.trees.forest import (
    BITSET_OFFSET,
    DEPTH,
    FEATURE,
    LEAF,
    MISSING_LEFT,
    RIGHT,
    SPLIT_BUCKET,
    Forest,
)
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.trees import MAX_CATEGORIES, TreeModel

MAX_DEPTH = 500
MAX_NODES = 50_000_000


def build_model(model: TreeModel, names: list[str]) -> Model:
    """Build the equivalent forest, with a bucket for each interval or category that splits use.

    :param model: Trees that have passed `validate_trees`.
    :param names: The name of each feature.
    """
    sizes = [len(tree.left) for tree in model.trees]
    if sum(sizes) > MAX_NODES:
        raise ModelError(
            f"The model has {sum(sizes):,} nodes; the maximum is {MAX_NODES:,}.",
            code="model_too_large",
        )
    roots = np.cumsum([0, *sizes[:-1]])
    tree_offsets = np.repeat(roots, sizes)
    left = model.concatenate_field("left")
    is_split = left >= 0
    right = model.concatenate_field("right") + tree_offsets
    order, new_index, depth = _compute_preorder(left + tree_offsets, right, is_split, roots)
    is_split = is_split[order]
    nodes = np.zeros((len(order), 6), np.int32)
    nodes[:, FEATURE] = np.where(is_split, model.concatenate_field("feature")[order], LEAF)
    nodes[:, [MISSING_LEFT, BITSET_OFFSET]] = -1
    nodes[:, RIGHT] = new_index[np.where(is_split, right[order], order)]
    nodes[:, DEPTH] = depth[order]

    category_sets = {
        new_index[root + node]: codes
        for tree, root in zip(model.trees, roots, strict=True)
        for node, codes in tree.category_sets.items()
    }
    columns, left_bitsets = _encode_splits(model, names, nodes, order, category_sets)
    values = model.concatenate_field("values")[order].reshape(len(order), -1)
    forest = Forest(
        nodes=nodes,
        left_bitsets=left_bitsets,
        cover=model.concatenate_field("cover")[order].astype(np.float64),
        leaf_values=values * (~is_split[:, None]).astype(float),
        roots=np.append(new_index[roots], len(order)),
        first_output=np.array([tree.first_output for tree in model.trees], np.int64),
        intercept=np.array(model.base_margins, np.float64),
        objective=model.objective,
    )
    return Model(columns, forest)


def group_splits_by_feature(nodes: np.ndarray, feature_count: int) -> list[np.ndarray]:
    """Return, for each feature, the indices of the rows of `Forest.nodes` that split on it."""
    order = np.argsort(nodes[:, FEATURE], kind="stable")
    starts = np.searchsorted(nodes[order, FEATURE], np.arange(feature_count))
    return np.split(order, starts)[1:]  # The first group is the leaves.


def _encode_splits(
    model: TreeModel,
    names: list[str],
    nodes: np.ndarray,
    order: np.ndarray,
    category_sets: dict[int, np.ndarray],
) -> tuple[Columns, np.ndarray]:
    """Write each split's condition into `nodes`; return the columns and `Forest.left_bitsets`."""
    edges = model.concatenate_field("edge")[order]
    missing_left = model.concatenate_field("missing_left")[order].astype(bool)
    bucket_sets: list[BucketSet] = []
    used_features: list[int] = []
    left_bitsets = bytearray(1)
    for feature, splits in enumerate(group_splits_by_feature(nodes, len(names))):
        split_edges = edges[splits]
        buckets = _build_bucket_set(model, feature, names[feature], split_edges)
        bucket_sets.append(buckets)
        if not len(splits):
            continue
        nodes[splits, FEATURE] = len(used_features)
        used_features.append(feature)
        if buckets.categories is None:
            edge_indices = np.searchsorted(buckets.edges, split_edges)
            nodes[splits, SPLIT_BUCKET] = edge_indices + (split_edges > -np.inf)
            nodes[splits, MISSING_LEFT] = np.where(missing_left[splits], buckets.missing_bucket, -1)
            continue
        codes = _get_library_codes(model, feature)
        is_missing = codes < 0
        for node in splits:
            if node in category_sets:
                goes_left = np.isin(codes, category_sets[node]) == model.category_sets_go_left
            else:  # An ordinal feature, whose codes the library splits numerically.
                goes_left = codes < edges[node]
            goes_left[is_missing] = missing_left[node]
            nodes[node, BITSET_OFFSET] = len(left_bitsets)
            left_bitsets += np.packbits(goes_left, bitorder="little").tobytes()
    return Columns(bucket_sets, used_features), np.array(left_bitsets, np.uint8)


def _get_library_codes(model: TreeModel, feature: int) -> np.ndarray:
    """Return the library's code for each bucket of a categorical feature; -1 means missing."""
    # With integers, `np.isin` uses a lookup table. With floats, it would sort for each split.
    if feature in model.category_names:
        # Serving code casts to the training categories, which makes an unseen category missing.
        return np.array([*range(len(model.category_names[feature])), -1, -1])
    codes = model.category_codes[feature]
    return np.array([*codes, max(codes, default=0) + 1, -1])


def _build_bucket_set(model: TreeModel, feature: int, name: str, edges: np.ndarray) -> BucketSet:
    categories = model.category_names.get(feature, model.category_codes.get(feature))
    if categories is None:
        edges = np.unique(edges[np.isfinite(edges)])
        return BucketSet(name, edges, missing_range=model.missing_ranges.get(feature))
    if len(categories) > MAX_CATEGORIES:
        raise ModelError(
            f"{name!r} has {len(categories):,} categories; the maximum is {MAX_CATEGORIES:,}.",
            code="too_many_categories",
        )
    return BucketSet(name, np.empty(0), list(categories))


def _compute_preorder(
    left: np.ndarray, right: np.ndarray, is_split: np.ndarray, roots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the reachable nodes in preorder, and each node's preorder index and depth."""
    depth = np.full(len(left), -1)
    splits_by_depth: list[np.ndarray] = []
    frontier = roots
    while len(frontier):
        if len(splits_by_depth) > MAX_DEPTH:
            raise ModelError(
                f"A tree's depth exceeds the maximum of {MAX_DEPTH} levels.", code="model_too_large"
            )
        depth[frontier] = len(splits_by_depth)
        splits = frontier[is_split[frontier]]
        splits_by_depth.append(splits)
        frontier = np.concatenate([left[splits], right[splits]])
    subtree_size = np.ones(len(left), np.int64)
    for splits in reversed(splits_by_depth):
        subtree_size[splits] += subtree_size[left[splits]] + subtree_size[right[splits]]
    new_index = np.full(len(left), -1)
    new_index[roots] = np.cumsum(subtree_size[roots]) - subtree_size[roots]
    for splits in splits_by_depth:
        new_index[left[splits]] = new_index[splits] + 1
        new_index[right[splits]] = new_index[splits] + 1 + subtree_size[left[splits]]
    reachable = np.flatnonzero(depth >= 0)
    order = np.empty_like(reachable)
    order[new_index[reachable]] = reachable
    return order, new_index, depth
