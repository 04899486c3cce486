"""Read XGBoost boosters and their scikit-learn wrappers, through the JSON format."""

import json
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.objective import Link, Loss, Objective
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import (
    MULTI_TARGET_MESSAGE,
    UNTRAINED_MESSAGE,
    UnsupportedModelError,
    build_unknown_objective_error,
    require_valid,
)
from swift_airflow.models.readers.trees import (
    MAX_CATEGORIES,
    Tree,
    TreeModel,
    compute_float32_edges,
    compute_missing_range,
)

_OBJECTIVES: dict[str, tuple[Link, Loss | None]] = {
    "binary:logistic": ("logistic", "log_loss"),
    "binary:logitraw": ("logistic", "log_loss"),
    "binary:hinge": ("identity", "hinge"),
    "reg:logistic": ("logistic", "log_loss"),
    "multi:softprob": ("softmax", "log_loss"),
    "multi:softmax": ("softmax", "log_loss"),
    "reg:squarederror": ("identity", "squared_error"),
    "reg:normal": ("identity", "squared_error"),
    "reg:squaredlogerror": ("identity", "absolute_error"),
    "reg:squaredlog1perror": ("expm1", "absolute_error"),
    "reg:absoluteerror": ("identity", "absolute_error"),
    "reg:pseudohubererror": ("identity", "absolute_error"),
    "reg:expectileerror": ("identity", "absolute_error"),
    "reg:quantileerror": ("identity", "pinball"),
    "count:poisson": ("exp", "tweedie_deviance"),
    "reg:gamma": ("exp", "tweedie_deviance"),
    "reg:tweedie": ("exp", "tweedie_deviance"),
    "survival:cox": ("exp", None),
    "survival:aft": ("exp", None),
    "rank:pairwise": ("identity", None),
    "rank:ndcg": ("identity", None),
    "rank:map": ("identity", None),
}
# For these, XGBoost estimates the initial margin at which the gradients sum to 0.
_MEAN_OBJECTIVES = (
    "binary:logistic", "count:poisson", "reg:gamma", "reg:logistic", "reg:squarederror",
    "reg:tweedie",
)  # fmt: skip
_STEP_TOLERANCE = 1e-4
_DEFAULT_ETA = 0.3
_DEFAULT_MAX_DEPTH = 6

type JsonObject = dict[str, Any]


def read_trees(model: Any) -> TreeModel:
    """Read the trees that `predict` uses, from a Booster or a wrapper such as XGBClassifier."""
    is_wrapper = hasattr(model, "get_booster")
    booster = model.get_booster() if is_wrapper else model
    learner = _export_learner(booster)
    tree_model = _parse_learner(learner)
    has_custom_objective = is_wrapper and callable(model.objective)
    if not has_custom_objective:
        tree_model.initial_step = _get_initial_step(learner)
    if tree_model.initial_step and _is_trained_on_all_rows(model, booster, tree_model):
        tree_model.trained_with_offsets = True
    if not is_wrapper:
        return tree_model

    # A wrapper predicts with the best iteration; a Booster uses all of them.
    if "best_iteration" in learner["attributes"]:
        round_count = int(learner["attributes"]["best_iteration"]) + 1
        round_starts = learner["gradient_booster"]["model"]["iteration_indptr"]
        del tree_model.trees[round_starts[min(round_count, len(round_starts) - 1)] :]
    if missing_range := compute_missing_range(model.missing):
        tree_model.missing_ranges = dict.fromkeys(range(tree_model.feature_count), missing_range)
        tree_model.is_sentinel_unknown = False
    if hasattr(model, "classes_"):
        tree_model.objective.classes = np.asarray(model.classes_).tolist()
    elif has_custom_objective:  # The booster then names an unused default objective.
        tree_model.objective = Objective("custom")
    return tree_model


def find_point_output(model: Any) -> int | None:
    """Return the index of the mean or median, if the model predicts a target's distribution."""
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    return _find_point_output(json.loads(booster.save_config())["learner"]["objective"])


def _find_point_output(objective: JsonObject) -> int | None:
    if objective["name"] == "reg:normal":
        return 0
    levels = _parse_levels(objective)
    return int(np.abs(levels - 0.5).argmin()) if len(levels) > 1 else None


def _parse_levels(objective: JsonObject) -> np.ndarray:
    """Return the quantile or expectile of each output, or nothing for another objective."""
    for kind in ("quantile", "expectile"):
        if parameters := objective.get(f"{kind}_loss_param"):
            return np.array(parameters[f"{kind}_alpha"].strip("[]()").split(","), float)
    return np.empty(0)


def _get_initial_step(learner: JsonObject) -> float:
    """Return the weight of the first root, if it would be 0 without offsets and subsampling."""
    parameters = learner["learner_model_param"]
    trees = learner["gradient_booster"]["model"]["trees"]
    # Releases before 2.0 start from 0.5.
    base_score = float(parameters["base_score"].strip("[]").partition(",")[0])
    is_estimated = parameters["boost_from_average"] == "1" and base_score != 0.5
    if not (trees and is_estimated and learner["objective"]["name"] in _MEAN_OBJECTIVES):
        return 0.0
    weights = np.array(trees[0]["base_weights"], float)
    tolerance = _STEP_TOLERANCE * max(np.abs(weights).max(initial=0), abs(base_score) / 100)
    return float(weights[0]) if len(weights) > 1 and abs(weights[0]) > tolerance else 0.0


def _is_trained_on_all_rows(model: Any, booster: Any, tree_model: TreeModel) -> bool:
    """Return whether `subsample` is known to have been 1."""
    if tree_model.objective.name == "reg:squarederror":  # Its cover is the rows' total weight.
        covers = [tree.cover[0] for tree in tree_model.trees]
        return len(covers) > 2 and len(set(covers)) == 1
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]
    parameters = config.get("tree_train_param", {})
    if float(parameters.get("subsample", 0)) != 1:
        return False
    # A file stores no training parameters, so a model that is loaded from one has the defaults.
    shape = float(parameters["eta"]), int(parameters["max_depth"])
    has_defaults = np.allclose(shape, (_DEFAULT_ETA, _DEFAULT_MAX_DEPTH))
    return not has_defaults or getattr(model, "n_estimators", None) is not None


def _export_learner(booster: Any) -> JsonObject:
    import xgboost

    try:
        content = booster.save_raw("json")
    except xgboost.core.XGBoostError as error:
        require_valid(booster.num_boosted_rounds() == 0, "XGBoost cannot serialize it")
        raise ModelError(UNTRAINED_MESSAGE, code="untrained_model") from error
    try:
        return msgspec.json.decode(content)["learner"]
    except msgspec.DecodeError:
        return json.loads(content)["learner"]  # Slower, but accepts XGBoost's NaN and Infinity.


def _parse_learner(learner: JsonObject) -> TreeModel:
    parameters = learner["learner_model_param"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise UnsupportedModelError("A gblinear model has no trees. Train with booster='gbtree'.")
    if len(_parse_levels(learner["objective"])) > 1:
        raise UnsupportedModelError(
            "XGBoost keeps several quantiles or expectiles in order, so each depends on the others."
        )
    point_output = _find_point_output(learner["objective"])
    if int(parameters["num_target"]) > 1 and point_output is None:
        raise ModelError(MULTI_TARGET_MESSAGE, code="multi_target_model")
    objective = _parse_objective(learner["objective"])
    ensemble = learner["gradient_booster"]["model"]
    weights = np.asarray(ensemble.get("weight_drop") or [1] * len(ensemble["trees"]), np.float32)
    records = zip(ensemble["trees"], ensemble["tree_info"], weights.tolist(), strict=True)
    trees = [_parse_tree(tree, output, weight) for tree, output, weight in records]
    _convert_thresholds_to_edges(trees)
    _validate_offsets(ensemble)

    feature_types = learner["feature_types"]
    categorical = [index for index, name in enumerate(feature_types) if name == "c"]
    encodings = ensemble["cats"]["enc"]
    names = {index: _parse_category_names(encodings[index]) for index in categorical if encodings}
    return TreeModel(
        trees=trees,
        base_margins=_parse_base_margins(parameters, objective),
        objective=objective,
        feature_count=int(parameters["num_feature"]),
        feature_names=learner["feature_names"] or None,
        category_names=names,
        category_codes=_collect_category_codes(trees, categorical),
        category_sets_go_left=False,
        is_sentinel_unknown=True,  # Not even a wrapper records whether its input was sparse.
        sparse_as_missing=True,
        threshold_rule="value",
        offset_replaces_base=True,
        trained_with_offsets=None,
        point_output=point_output,
    )


def _parse_tree(tree: JsonObject, output: int, weight: float) -> Tree:
    """Parse one tree. Its `edge` array still holds XGBoost's thresholds."""
    left = np.array(tree["left_children"], np.int64)
    right = np.array(tree["right_children"], np.int64)
    _validate_links(tree, left, right)
    conditions = np.array(tree["split_conditions"], np.float32).astype(np.float64)
    values = conditions  # This array holds a split's threshold, and a leaf's value.
    output_count = int(tree["tree_param"]["size_leaf_vector"])
    if output_count > 1:  # With multi_output_tree, a leaf's `right` indexes `leaf_weights`.
        leaf_values = np.array(tree["leaf_weights"], np.float32).reshape(-1, output_count)
        values = leaf_values[np.where(left < 0, right, 0)].astype(np.float64)
    return Tree(
        left=left,
        right=right,
        feature=np.array(tree["split_indices"], np.int64),
        edge=conditions,
        missing_left=np.array(tree["default_left"], bool),
        cover=np.array(tree["sum_hessian"], np.float32),
        values=values * weight,
        first_output=output,
        category_sets=_parse_category_sets(tree),
    )


def _validate_links(tree: JsonObject, left: np.ndarray, right: np.ndarray) -> None:
    """Validate the node arrays that XGBoost follows unchecked, and `validate_trees` cannot see."""
    parents = np.array(tree["parents"][1:], np.int64)
    require_valid(((parents >= 0) & (parents < len(left))).all(), "a parent index is out of range")
    # XGBoost predicts with left + 1 as the right child.
    require_valid(((left == -1) | (right == left + 1)).all(), "a split's children are not adjacent")
    has_categories = np.flatnonzero(tree["split_type"]).tolist() == tree["categories_nodes"]
    require_valid(has_categories and all(tree["categories_sizes"]), "a split has no categories")


def _validate_offsets(ensemble: JsonObject) -> None:
    """Validate the offsets of rounds and categories, which XGBoost also follows unchecked."""
    are_rounds_valid = _is_partition(ensemble["iteration_indptr"], len(ensemble["trees"]))
    require_valid(are_rounds_valid, "iteration_indptr is invalid")
    categories = ensemble["cats"]
    if not categories["enc"]:
        return
    counts = []
    for encoding in categories["enc"]:
        if offsets := encoding.get("offsets"):
            are_names_valid = _is_partition(offsets, len(encoding["utf8_bytes"]))
            require_valid(are_names_valid, "the offsets of category names are invalid")
        counts.append(len(offsets) - 1 if offsets else len(encoding.get("values", [])))
    segments = [0, *accumulate(counts)]
    require_valid(categories["feature_segments"] == segments, "feature_segments is invalid")
    for start, stop in pairwise(segments):
        is_permutation = sorted(categories["sorted_idx"][start:stop]) == list(range(stop - start))
        require_valid(is_permutation, "sorted_idx is invalid")


def _is_partition(offsets: list[int], length: int) -> bool:
    """Return whether `offsets` divides range(length) into consecutive segments."""
    return offsets[0] == 0 and offsets[-1] == length and offsets == sorted(offsets)


def _convert_thresholds_to_edges(trees: list[Tree]) -> None:
    """Convert all trees in one vectorized call, which is many times faster than one per tree."""
    thresholds = np.concatenate([np.empty(0), *(tree.edge for tree in trees)])
    edges = compute_float32_edges(thresholds, inclusive=False)
    start = 0
    for tree in trees:
        stop = start + len(tree.edge)
        tree.edge = edges[start:stop]
        start = stop


def _parse_category_sets(tree: JsonObject) -> dict[int, np.ndarray]:
    codes = np.array(tree["categories"], np.int64)
    segments = zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    )
    return {node: codes[start : start + size] for node, start, size in segments}


def _collect_category_codes(trees: list[Tree], categorical: list[int]) -> dict[int, list[int]]:
    """Return each categorical feature's codes, from 0 to the largest in any split."""
    max_codes = dict.fromkeys(categorical, 0)
    for tree in trees:
        for node, codes in tree.category_sets.items():
            feature = int(tree.feature[node])
            max_codes[feature] = max(max_codes.get(feature, 0), int(codes.max(initial=0)))
    if max(max_codes.values(), default=0) >= MAX_CATEGORIES:
        raise ModelError(
            f"A feature's category count exceeds the maximum of {MAX_CATEGORIES:,}.",
            code="too_many_categories",
        )
    return {feature: list(range(code + 1)) for feature, code in max_codes.items()}


def _parse_category_names(encoding: JsonObject) -> list[Category]:
    if "offsets" not in encoding:
        return encoding["values"]
    content = np.array(encoding["utf8_bytes"], np.int64).astype(np.uint8).tobytes()
    try:
        return [content[start:stop].decode() for start, stop in pairwise(encoding["offsets"])]
    except UnicodeDecodeError:
        return []  # Files of XGBoost 3.1 and 3.2 have offsets in characters, and truncated names.


def _parse_objective(config: JsonObject) -> Objective:
    name = config["name"]
    if name not in _OBJECTIVES:
        raise build_unknown_objective_error(name)
    link, loss = _OBJECTIVES[name]
    parameter = {"count:poisson": 1.0, "reg:gamma": 2.0}.get(name, 0.0)
    if name == "reg:tweedie":
        parameter = float(config["tweedie_regression_param"]["tweedie_variance_power"])
    elif name == "reg:quantileerror":
        parameter = float(_parse_levels(config)[0])
    return Objective(name, link, loss, parameter=parameter)


def _parse_base_margins(parameters: dict[str, str], objective: Objective) -> np.ndarray:
    """Return the initial margin of each output, by inverting the link of `base_score`."""
    scores = parameters["base_score"].strip("[]").split(",")
    margins = np.array(scores, np.float32).astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):  # `validate_trees` checks the result.
        if objective.link == "exp":
            margins = np.log(margins)
        elif objective.link == "expm1":
            margins = np.log1p(margins)
        elif objective.link == "logistic" and objective.name != "binary:logitraw":
            margins = np.log(margins / (1 - margins))
    return np.broadcast_to(
        margins, max(int(parameters["num_class"]), int(parameters["num_target"]))
    )
