"""Read LightGBM boosters and their scikit-learn wrappers, through the text format."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from swift_airflow.core.trees.objective import Link, Loss, Objective
from swift_airflow.models.readers.exceptions import (
    UnsupportedModelError,
    build_unknown_objective_error,
)
from swift_airflow.models.readers.trees import Tree, TreeModel, decode_bitset

_ZERO = float(np.float32(1e-35))  # LightGBM treats magnitudes up to this as zero.
# Bits 0 and 1 of decision_type are flags. Bits 2 and 3 encode which value is missing.
_CATEGORICAL_FLAG = 1
_DEFAULT_LEFT_FLAG = 2
_MISSING_NONE = 0
_MISSING_ZERO = 1

_OBJECTIVES: dict[str, tuple[Link, Loss | None]] = {
    "binary": ("logistic", "log_loss"),
    "cross_entropy": ("logistic", "log_loss"),
    "cross_entropy_lambda": ("softplus", None),
    "multiclass": ("softmax", "log_loss"),
    "multiclassova": ("logistic", "log_loss"),
    "regression": ("identity", "squared_error"),
    "regression_l1": ("identity", "absolute_error"),
    "huber": ("identity", "absolute_error"),
    "fair": ("identity", "absolute_error"),
    "mape": ("identity", "absolute_error"),
    "quantile": ("identity", "pinball"),
    "poisson": ("exp", "tweedie_deviance"),
    "gamma": ("exp", "tweedie_deviance"),
    "tweedie": ("exp", "tweedie_deviance"),
    "lambdarank": ("identity", None),
    "rank_xendcg": ("identity", None),
    "custom": ("identity", None),  # LightGBM predicts the raw margin.
}
_FOOTER_START = re.compile(r"\n(end of trees|feature[ _]importances:|pandas_categorical:)")
_CATEGORIES_KEY = "\npandas_categorical:"
_BOOST_FROM_AVERAGE = ("binary", "regression", "huber", "poisson", "gamma", "tweedie")
_LOSS_PARAMETERS = {"quantile": "alpha", "tweedie": "tweedie_variance_power"}

type Fields = dict[str, str]  # The key=value lines of the header, or of one tree.


@dataclass(frozen=True)
class ModelText:
    """The sections of LightGBM's text format."""

    header: Fields
    trees: list[Fields]
    footer: str  # Importances, parameters and category names. Older files omit some of them.

    @classmethod
    def from_string(cls, text: str) -> Self:
        last_tree_start = max(text.rfind("\nTree="), 0)
        match = _FOOTER_START.search(text, last_tree_start)
        footer_start = match.start() if match else len(text)
        header, *trees = map(_parse_fields, text[:footer_start].split("\nTree="))
        return cls(header, trees, text[footer_start:])


def read_trees(model: Any) -> TreeModel:
    """Read the trees that `predict` uses, from a Booster or a wrapper such as LGBMClassifier."""
    booster = model.booster_ if hasattr(model, "fit") else model
    text = ModelText.from_string(booster.model_to_string())  # It ends at the best iteration.
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", text.footer, re.MULTILINE))
    objective = _parse_objective(text.header.get("objective", "custom"), parameters)
    if hasattr(model, "classes_") and objective.name != "custom":
        objective.classes = model.classes_.tolist()

    output_count = int(text.header["num_tree_per_iteration"])
    trees = []
    zero_as_missing_features: set[int] = set()
    for index, fields in enumerate(text.trees):
        decision_types = _parse_array(fields, "decision_type", int)
        tree = _parse_tree(fields, decision_types, index % output_count)
        trees.append(tree)
        features = tree.feature[: len(decision_types)]
        zero_as_missing_features.update(features[decision_types >> 2 == _MISSING_ZERO].tolist())
    if "average_output" in text.header:  # With boosting=rf, the link averages the summed margin.
        objective.scale /= max(len(trees) // output_count, 1)

    names = text.header["feature_names"].split(" ")
    has_default_names = names == [f"Column_{index}" for index in range(len(names))]
    return TreeModel(
        trees=trees,
        base_margins=np.zeros(output_count),
        objective=objective,
        feature_count=len(names),
        feature_names=None if has_default_names else names,
        category_codes=_collect_category_codes(text.header, parameters, trees),
        unassigned_categories=json.loads(text.footer.partition(_CATEGORIES_KEY)[2] or "null") or [],
        missing_ranges=dict.fromkeys(zero_as_missing_features, (-_ZERO, _ZERO)),
        uses_float64=True,
        binds_by_position=True,
        trained_with_offsets=_detect_init_score(text, objective, parameters),
    )


def _parse_array(fields: Fields, key: str, dtype: type = float) -> np.ndarray:
    """Parse the numbers of one line. An absent line gives an empty array."""
    return np.array(fields.get(key, "").split(), dtype)


def _parse_fields(block: str) -> Fields:
    lines = (line.partition("=") for line in block.split("\n"))
    return {key: value for key, _, value in lines}


def _detect_init_score(text: ModelText, objective: Objective, parameters: Fields) -> bool | None:
    """Return whether the model was trained with `init_score`, or None if it does not show that.

    LightGBM adds the mean label's margin to the first tree, and sets that tree's shrinkage to 1.
    It does neither if there is an `init_score`, or if that margin is exactly 0.
    """
    defaults = {"boosting": "gbdt", "boost_from_average": "1", "scale_pos_weight": "1"}
    if objective.name not in _BOOST_FROM_AVERAGE or not defaults.items() <= parameters.items():
        return None
    if not text.trees or any(fields.get("shrinkage", "1") == "1" for fields in text.trees):
        return False
    first_tree = text.trees[0]
    if not _parse_array(first_tree, "internal_value")[:1].any():  # The mean gradient at 0 was 0.
        return None
    if objective.link != "logistic":
        return True
    # Balanced classes also start from margin 0, where every row's hessian is scale**2 / 4.
    hessian_sum = _parse_array(first_tree, "internal_weight")[:1]
    row_count = _parse_array(first_tree, "internal_count")[:1]
    return None if np.allclose(hessian_sum / row_count, objective.scale**2 / 4, rtol=0.02) else True


def _collect_category_codes(
    header: Fields, parameters: Fields, trees: list[Tree]
) -> dict[int, list[int]]:
    """Return each categorical feature's codes that occurred in training."""
    codes: dict[int, set[int]] = {}
    for feature, info in enumerate(header["feature_infos"].split(" ")):
        if info != "none" and not info.startswith("["):  # A numeric feature has [min:max].
            codes[feature] = {int(code) for code in info.split(":")} - {-1}
    declared = parameters.get("categorical_feature", "")
    if not declared.startswith("name:"):
        for index in re.findall(r"\d+", declared):
            codes.setdefault(int(index), set())
    for tree in trees:
        for node, left_codes in tree.category_sets.items():
            codes.setdefault(int(tree.feature[node]), set()).update(left_codes.tolist())
    return {feature: sorted(values) for feature, values in codes.items()}


def _parse_tree(fields: Fields, decision_types: np.ndarray, output: int) -> Tree:
    """Parse one tree, and number its splits before its leaves."""
    if fields["is_linear"] != "0":
        raise UnsupportedModelError(
            "A linear tree's output varies within a bucket. Train with linear_tree=False."
        )
    leaf_values = _parse_array(fields, "leaf_value")
    leaf_count = len(leaf_values)
    thresholds = _parse_array(fields, "threshold")
    edges = _compute_edges(thresholds)
    # If a feature had no missing values in training, they follow the branch of zero.
    default_left = decision_types & _DEFAULT_LEFT_FLAG > 0
    missing_left = np.where(decision_types >> 2 == _MISSING_NONE, edges > 0, default_left)
    categorical_splits = np.flatnonzero(decision_types & _CATEGORICAL_FLAG)
    missing_left[categorical_splits] = False

    def pad_leaves(split_values: np.ndarray, fill_value: int = 0) -> np.ndarray:
        return np.concatenate([split_values, np.full(leaf_count, fill_value, split_values.dtype)])

    def parse_children(key: str) -> np.ndarray:
        child = _parse_array(fields, key, int)  # Leaf n is encoded as ~n.
        return pad_leaves(np.where(child < 0, leaf_count - 1 + ~child, child), -1)

    leaf_covers = _parse_array(fields, "leaf_count") if leaf_count > 1 else np.ones(1)
    return Tree(
        left=parse_children("left_child"),
        right=parse_children("right_child"),
        feature=pad_leaves(_parse_array(fields, "split_feature", int)),
        edge=pad_leaves(edges),
        missing_left=pad_leaves(missing_left),
        cover=np.concatenate([_parse_array(fields, "internal_count"), leaf_covers]),
        values=np.concatenate([np.zeros(len(decision_types)), leaf_values]),
        first_output=output,
        category_sets=_parse_category_sets(fields, categorical_splits, thresholds),
    )


def _compute_edges(thresholds: np.ndarray) -> np.ndarray:
    edges = np.nextafter(thresholds, np.inf)
    near_zero = (thresholds >= -_ZERO) & (thresholds < _ZERO)
    edges[near_zero] = np.where(thresholds[near_zero] < 0, -_ZERO, np.nextafter(_ZERO, 1))
    edges[thresholds >= 1e300] = np.inf  # A split between missing and non-missing values.
    return edges


def _parse_category_sets(
    fields: Fields, nodes: np.ndarray, thresholds: np.ndarray
) -> dict[int, np.ndarray]:
    """Return the codes that go left. A categorical split's threshold is its bitset's index."""
    if not len(nodes):
        return {}
    bounds = _parse_array(fields, "cat_boundaries", int)
    words = _parse_array(fields, "cat_threshold", np.uint32).astype("<u4")
    sets = {}
    for node in nodes.tolist():
        index = int(thresholds[node])
        sets[node] = decode_bitset(words[bounds[index] : bounds[index + 1]])
    return sets


def _parse_objective(line: str, parameters: Fields) -> Objective:
    name, *tokens = line.split(" ")
    if name not in _OBJECTIVES:
        raise build_unknown_objective_error(name)
    link, loss = _OBJECTIVES[name]
    options = _parse_fields("\n".join(tokens).replace(":", "="))
    if "sqrt" in options and link == "identity":
        link = "square"
    parameter = {"poisson": 1.0, "gamma": 2.0}.get(name, 0.0)
    if name in _LOSS_PARAMETERS:
        value = parameters.get(_LOSS_PARAMETERS[name])
        if value is None:  # Older files do not store the quantile or the Tweedie power.
            loss = None
        else:
            parameter = float(value)
    return Objective(name, link, loss, scale=float(options.get("sigmoid", 1)), parameter=parameter)
