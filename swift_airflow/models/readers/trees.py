"""The library-neutral tree types that readers return, and their validation.

Neither the libraries nor the numba kernels check bounds, so one invalid node index can cause a
segmentation fault or an infinite loop.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.objective import Objective
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import UNTRAINED_MESSAGE, require_valid

MAX_CATEGORIES = 1_000_000
MAX_FEATURES = 10_000_000
MAX_INPUT_VALUE = float(np.finfo(np.float32).max)  # Most libraries reject larger magnitudes.

# Where a library puts a threshold: at a training value, or midway between two.
type ThresholdRule = Literal["value", "midpoint", "float32_midpoint"]


@dataclass
class Tree:
    """Arrays indexed by node. The root is node 0, and a leaf's `left` is negative."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    edge: np.ndarray  # A float64 value goes left if value < edge.
    missing_left: np.ndarray
    cover: np.ndarray
    values: np.ndarray  # (nodes,) or (nodes, outputs)
    first_output: int = 0
    category_sets: dict[int, np.ndarray] = field(default_factory=dict)  # Codes, by node.


@dataclass
class TreeModel:
    """A model with its library's features and codes. Dictionaries are keyed by feature index."""

    trees: list[Tree]
    base_margins: np.ndarray
    objective: Objective
    feature_count: int
    feature_names: list[str] | None
    category_names: dict[int, list[Category]] = field(default_factory=dict)
    # The codes of categorical features whose names the model does not store.
    category_codes: dict[int, list[int]] = field(default_factory=dict)
    # Lists of names that the model stores without their feature indices.
    unassigned_categories: list[list[Category]] = field(default_factory=list)
    category_sets_go_left: bool = True
    missing_ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    is_sentinel_unknown: bool = False  # Training may have used another value of `missing`.
    sparse_as_missing: bool = False  # Most libraries read a sparse matrix's absent entries as 0.
    uses_float64: bool = False  # Most libraries round their inputs to float32.
    threshold_rule: ThresholdRule = "midpoint"
    binds_by_position: bool = False  # It ignores the names of a frame's columns.
    offset_replaces_base: bool = False
    trained_with_offsets: bool | None = False  # None if the model does not show it.
    # The first tree's Newton step on all its rows, if it starts from the mean label's margin.
    initial_step: float = 0.0
    # The index of the mean or median, if the outputs describe the distribution of one target.
    point_output: int | None = None
    # The categories as the library takes them, which can differ from their names: intervals do.
    category_objects: dict[int, list[Hashable]] = field(default_factory=dict)
    # Features whose category order was inferred from the reference data's column.
    inferred_order_features: tuple[int, ...] = ()

    def concatenate_field(self, attribute: str) -> np.ndarray:
        """Concatenate one array attribute of `Tree` over all trees."""
        return np.concatenate([getattr(tree, attribute) for tree in self.trees])

    def round_inputs(self) -> TreeModel:
        """Return the model that rounds its inputs to float32 before it compares them."""
        trees = [
            replace(tree, edge=compute_float32_edges(tree.edge, inclusive=False))
            for tree in self.trees
        ]
        return replace(self, trees=trees, uses_float64=False)

    def select_output(self, output: int) -> TreeModel:
        """Return the model of one output."""
        trees = []
        for tree in self.trees:
            values = tree.values.reshape(len(tree.left), -1)
            if 0 <= (index := output - tree.first_output) < values.shape[1]:
                trees.append(replace(tree, values=values[:, index], first_output=0))
        return replace(self, trees=trees, base_margins=self.base_margins[[output]])


def compute_float32_edges(thresholds: np.ndarray, inclusive: bool) -> np.ndarray:
    """Compute the smallest float64 that goes right, for a library that rounds inputs to float32.

    :param inclusive: Whether the library goes left on `value <= threshold`, rather than `<`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = thresholds.astype(np.float32)
        goes_left = rounded <= thresholds if inclusive else rounded < thresholds
        first_right = np.where(goes_left, np.nextafter(rounded, np.float32(np.inf)), rounded)
        last_left = np.nextafter(first_right, np.float32(-np.inf))
        midpoint = (first_right.astype(np.float64) + last_left) / 2
        rounds_up = midpoint.astype(np.float32) >= first_right
    return np.where(rounds_up, midpoint, np.nextafter(midpoint, np.inf))


def compute_missing_range(sentinel: float | None) -> tuple[float, float] | None:
    """Compute the closed float64 interval that rounds to the same float32 as `sentinel`.

    :param sentinel: The value that encodes a missing input. None or NaN if there is none.
    """
    if sentinel is None or np.isnan(sentinel):
        return None
    if np.isinf(sentinel):
        return sentinel, sentinel
    rounded = np.array([np.float32(sentinel)], np.float64)
    minimum = compute_float32_edges(rounded, inclusive=False)[0]
    maximum = np.nextafter(compute_float32_edges(rounded, inclusive=True)[0], -np.inf)
    return float(minimum), float(maximum)


def decode_bitset(words: np.ndarray) -> np.ndarray:
    """Return the indices of the set bits in an array of little-endian words."""
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))


def to_category(value: object) -> Category:
    """Convert a value to a serializable category. Other types, such as intervals, become text."""
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, Category) else str(value)


def validate_trees(model: TreeModel) -> None:
    """Raise a ModelError unless every path from a root ends in a leaf with a finite value."""
    if not model.trees:
        raise ModelError(UNTRAINED_MESSAGE, code="untrained_model")
    require_valid(0 < model.feature_count <= MAX_FEATURES, "the feature count is out of range")
    for tree in model.trees:
        node_count = len(tree.left)
        arrays = (tree.right, tree.feature, tree.edge, tree.missing_left, tree.cover, tree.values)
        lengths = {len(array) for array in arrays}
        require_valid(node_count and lengths == {node_count}, "a tree's arrays differ in length")
        max_output = len(model.base_margins) - tree.values.size // node_count
        require_valid(0 <= tree.first_output <= max_output, "an output index is out of range")

    sizes = np.array([len(tree.left) for tree in model.trees])
    left = model.concatenate_field("left")
    is_split = left >= 0
    tree_size = np.repeat(sizes, sizes)[is_split]
    tree_start = np.repeat(np.cumsum(sizes) - sizes, sizes)[is_split]
    children = np.stack([left[is_split], model.concatenate_field("right")[is_split]])
    require_valid(((children > 0) & (children < tree_size)).all(), "a child index is out of range")
    # If the root has no parent and no node has two, no cycle is reachable from the root.
    parent_counts = np.bincount((children + tree_start).ravel())
    require_valid((parent_counts <= 1).all(), "a node has two parents")

    features = model.concatenate_field("feature")[is_split]
    is_in_range = (features >= 0) & (features < model.feature_count)
    require_valid(is_in_range.all(), "a feature index is out of range")
    leaf_values = model.concatenate_field("values")[~is_split]
    for values in (leaf_values, model.concatenate_field("cover"), model.base_margins):
        require_valid(np.isfinite(values).all(), "a leaf value, cover or base margin is not finite")
