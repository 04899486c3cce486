"""Read CatBoost models with numeric features."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from swift_airflow.core.trees.objective import Link, Loss, Objective
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import (
    MULTI_TARGET_MESSAGE,
    UNTRAINED_MESSAGE,
    UnsupportedModelError,
    build_unknown_objective_error,
)
from swift_airflow.models.readers.trees import Tree, TreeModel, compute_float32_edges

RANKING_OBJECTIVES = (
    "GroupQuantile", "LambdaMart", "PairLogit", "PairLogitPairwise", "QueryCrossEntropy",
    "QueryRMSE", "QuerySoftMax", "StochasticFilter", "StochasticRank", "YetiRank",
    "YetiRankPairwise",
)  # fmt: skip
_OBJECTIVES: dict[str, tuple[Link, Loss | None]] = {
    "Logloss": ("logistic", "log_loss"),
    "CrossEntropy": ("logistic", "log_loss"),
    "Focal": ("logistic", "log_loss"),
    "MultiClass": ("softmax", "log_loss"),
    "MultiClassOneVsAll": ("logistic", "log_loss"),
    "RMSE": ("identity", "squared_error"),
    "RMSEWithUncertainty": ("identity", "squared_error"),
    "MAE": ("identity", "absolute_error"),
    "MAPE": ("identity", "absolute_error"),
    "RMSPE": ("identity", "absolute_error"),
    "Huber": ("identity", "absolute_error"),
    "LogCosh": ("identity", "absolute_error"),
    "Lq": ("identity", "absolute_error"),
    "Expectile": ("identity", "absolute_error"),
    "Quantile": ("identity", "pinball"),
    "MultiQuantile": ("identity", "pinball"),
    "Poisson": ("exp", "tweedie_deviance"),
    "Tweedie": ("exp", "tweedie_deviance"),
    # CatBoost predicts the margin for these, although it is a logarithm.
    "LogLinQuantile": ("identity", None),
    "Cox": ("identity", None),
    "SurvivalAft": ("identity", None),
    **dict.fromkeys(RANKING_OBJECTIVES, ("identity", None)),
}
_MULTICLASS_OBJECTIVES = ("MultiClass", "MultiClassOneVsAll", "custom")
_LOSS_TOLERANCE = 0.002  # CatBoost approximates the logarithm in training.

type JsonObject = dict[str, Any]


@dataclass
class _NodeArrays:
    """An oblivious or non-symmetric tree, indexed by node. A parent precedes its children."""

    left: np.ndarray  # The right child is left + 1.
    feature: np.ndarray
    border: np.ndarray
    cover: np.ndarray
    values: np.ndarray  # (nodes, outputs)


def read_trees(model: Any) -> TreeModel:
    """Read a CatBoost, CatBoostClassifier, CatBoostRegressor or CatBoostRanker."""
    if not model.is_fitted():
        raise ModelError(UNTRAINED_MESSAGE, code="untrained_model")
    if (
        model.get_cat_feature_indices()
        or model.get_text_feature_indices()
        or model.get_embedding_feature_indices()
    ):
        raise UnsupportedModelError(
            "CatBoost converts categorical, text and embedding features to statistics of several "
            "columns, so they have no buckets. Encode them as numbers before training."
        )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(str(path), format="json")
        document = msgspec.json.decode(path.read_bytes())
    features = document["features_info"]["float_features"]
    missing_left = np.array([feature["nan_value_treatment"] != "AsTrue" for feature in features])
    node_arrays = [
        *(_parse_oblivious_tree(tree) for tree in document.get("oblivious_trees", [])),
        *(_parse_nested_tree(tree) for tree in document.get("trees", [])),
    ]
    if not node_arrays:
        raise ModelError(UNTRAINED_MESSAGE, code="untrained_model")
    output_count = node_arrays[0].values.shape[1]
    scale, bias = document["scale_and_bias"]
    names = [str(name) for name in model.feature_names_]
    has_default_names = names == [str(index) for index in range(len(names))]
    return TreeModel(
        trees=[_build_tree(nodes, missing_left, scale) for nodes in node_arrays],
        base_margins=np.broadcast_to(bias or 0.0, output_count),
        objective=_parse_objective(document["model_info"], model, output_count),
        feature_count=len(features),
        feature_names=None if has_default_names else names,
        threshold_rule="float32_midpoint",
        point_output=find_point_output(model),
        trained_with_offsets=_detect_baseline(model, node_arrays[0]),
    )


def _detect_baseline(model: Any, first_tree: _NodeArrays) -> bool | None:
    """Return whether the model was trained with a baseline, or None if it does not show that."""
    parameters = _read_metadata(model, "params")
    options = parameters.get("boosting_options", {})
    if options.get("boost_from_average"):
        return False  # CatBoost rejects that option with a baseline.
    history = _read_metadata(model, "training").get("metrics", {}).get("learn_metrics_history", [])
    # Training that continues another model uses that as a baseline, and keeps its trees.
    if len(history) < model.tree_count_:
        return None
    name = parameters.get("loss_function", {}).get("type")
    if name == "RMSE":
        return None if "boost_from_average" in parameters["flat_params"] else True
    if name != "Logloss" or name not in history[0] or options.get("model_shrink_rate"):
        return None
    # Without a baseline, a row's loss starts at log(2), and it falls by at most |value| / 2.
    is_leaf = first_tree.left < 0
    steps = np.abs(first_tree.values[is_leaf, 0])
    max_gain = np.average(steps, weights=first_tree.cover[is_leaf]) / 2
    gain = np.log(2) - history[0][name]
    return None if -_LOSS_TOLERANCE <= gain <= max_gain + _LOSS_TOLERANCE else True


def find_point_output(model: Any) -> int | None:
    """Return the index of the mean or median, if the model predicts a target's distribution."""
    loss_function = _read_metadata(model, "params").get("loss_function", {})
    if loss_function.get("type") == "MultiQuantile":
        return int(np.abs(_parse_quantiles(loss_function) - 0.5).argmin())
    return 0 if loss_function.get("type") == "RMSEWithUncertainty" else None


def _read_metadata(model: Any, key: str) -> JsonObject:
    """Parse an entry of the metadata, which is optional and which users can overwrite."""
    try:
        return msgspec.json.decode(model.get_metadata().get(key, "{}"), type=dict)
    except msgspec.DecodeError:
        return {}


def _parse_quantiles(loss_function: JsonObject) -> np.ndarray:
    return np.array(loss_function.get("params", {}).get("alpha", "0.5").split(","), float)


def _parse_oblivious_tree(tree: JsonObject) -> _NodeArrays:
    splits = (tree["splits"] or [])[::-1]  # The last split gives the top bit of a leaf's index.
    leaf_count = 2 ** len(splits)
    leaf_values = np.reshape(tree["leaf_values"], (leaf_count, -1))
    level_sizes = 2 ** np.arange(len(splits) + 1)
    covers = [np.array(tree["leaf_weights"], float)]
    for _ in splits:
        covers.append(covers[-1][::2] + covers[-1][1::2])
    return _NodeArrays(
        left=np.concatenate([np.arange(1, 2 * leaf_count - 1, 2), np.full(leaf_count, -1)]),
        feature=np.repeat([*(split["float_feature_index"] for split in splits), 0], level_sizes),
        border=np.repeat([*(split["border"] for split in splits), 0.0], level_sizes),
        cover=np.concatenate(covers[::-1]),
        values=np.concatenate([np.zeros_like(leaf_values[1:]), leaf_values]),
    )


def _parse_nested_tree(root: JsonObject) -> _NodeArrays:
    queue = [root]
    left = []
    for node in queue:
        if "split" in node:
            left.append(len(queue))
            queue += [node["left"], node["right"]]
        else:
            left.append(-1)
    cover = [node.get("weight", 0.0) for node in queue]
    for index in reversed(range(len(queue))):
        if left[index] >= 0:
            cover[index] = cover[left[index]] + cover[left[index] + 1]
    leaf_split = {"float_feature_index": 0, "border": 0.0}
    splits = [node.get("split", leaf_split) for node in queue]
    split_value = np.zeros_like(queue[-1]["value"]).tolist()
    values = np.array([node.get("value", split_value) for node in queue], float)
    return _NodeArrays(
        left=np.array(left),
        feature=np.array([split["float_feature_index"] for split in splits]),
        border=np.array([split["border"] for split in splits], float),
        cover=np.array(cover, float),
        values=values.reshape(len(queue), -1),
    )


def _build_tree(nodes: _NodeArrays, missing_left: np.ndarray, scale: float) -> Tree:
    borders = nodes.border.astype(np.float32).astype(np.float64)
    edges = compute_float32_edges(borders, inclusive=True)
    # The minimum float32 marks a split between missing and non-missing values.
    edges[borders <= np.finfo(np.float32).min] = -np.inf
    return Tree(
        left=nodes.left,
        right=np.where(nodes.left < 0, -1, nodes.left + 1),
        feature=nodes.feature,
        edge=edges,
        missing_left=missing_left[nodes.feature],
        cover=nodes.cover,
        values=nodes.values * scale,
    )


def _parse_objective(model_info: JsonObject, model: Any, output_count: int) -> Objective:
    import catboost

    loss_function = model_info.get("params", {}).get("loss_function", {})
    name = loss_function.get("type", "custom")
    if name.startswith("PythonUserDefined"):
        name = "custom"
    classes = np.asarray(model.classes_).tolist() or None
    point_output = find_point_output(model)
    is_multiclass = classes and name in _MULTICLASS_OBJECTIVES
    if output_count > 1 and not is_multiclass and point_output is None:
        raise ModelError(MULTI_TARGET_MESSAGE, code="multi_target_model")
    if name == "custom" and classes:  # predict_proba applies this link for any objective.
        link: Link = "softmax" if output_count > 1 else "logistic"
        return Objective(name, link, "log_loss", classes=classes)
    if name == "custom":
        return Objective(name)
    if name not in _OBJECTIVES:
        raise build_unknown_objective_error(name)
    link, loss = _OBJECTIVES[name]
    if link == "exp" and isinstance(model, catboost.CatBoostRanker):  # It predicts the margin.
        return Objective(name)
    if link == "exp":
        parameter = loss_function.get("params", {}).get("variance_power", 1)
    else:
        parameter = _parse_quantiles(loss_function)[point_output or 0]
    return Objective(name, link, loss, parameter=float(parameter), classes=classes)
