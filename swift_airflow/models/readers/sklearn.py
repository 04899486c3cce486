"""Read scikit-learn's decision trees, forests and gradient boosting models."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.objective import Link, Loss, Objective
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import (
    MULTI_TARGET_MESSAGE,
    UnsupportedModelError,
    build_unknown_objective_error,
)
from swift_airflow.models.readers.trees import (
    Tree,
    TreeModel,
    compute_float32_edges,
    decode_bitset,
    to_category,
)

# Keyed by class name: a fitted boosting model has a loss object, even if `loss` is a string.
_LINKS: dict[str, Link] = {
    "IdentityLink": "identity",
    "LogLink": "exp",
    "LogitLink": "logistic",
    "HalfLogitLink": "logistic",
    "MultinomialLogit": "softmax",
}
_LOSSES: dict[str, Loss] = {
    "HalfSquaredError": "squared_error",
    "AbsoluteError": "absolute_error",
    "HuberLoss": "absolute_error",
    "PinballLoss": "pinball",
    "HalfPoissonLoss": "tweedie_deviance",
    "HalfGammaLoss": "tweedie_deviance",
    "HalfTweedieLoss": "tweedie_deviance",
    "HalfBinomialLoss": "log_loss",
    "HalfMultinomialLoss": "log_loss",
    "ExponentialLoss": "log_loss",
}
# Values of a node's `split_kind`.
_SPLIT_BY_SET = 1
_SPLIT_BY_HASH = 2


def read_trees(model: Any) -> TreeModel:
    from sklearn import ensemble, tree
    from sklearn.utils.validation import check_is_fitted

    readers: dict[Callable[[Any], TreeModel], tuple[type, ...]] = {
        _read_forest: (
            tree.DecisionTreeClassifier, tree.DecisionTreeRegressor,
            ensemble.RandomForestClassifier, ensemble.RandomForestRegressor,
            ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor,
        ),
        _read_boosting: (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor),
        _read_histogram_boosting: (
            ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor,
        ),
    }  # fmt: skip
    for reader, classes in readers.items():
        if isinstance(model, classes):
            check_is_fitted(model)
            return reader(model)
    raise UnsupportedModelError(f"{type(model).__name__} is not a supported tree model.")


def _read_forest(model: Any) -> TreeModel:
    if model.n_outputs_ > 1:
        raise ModelError(MULTI_TARGET_MESSAGE, code="multi_target_model")
    estimators = getattr(model, "estimators_", [model])
    classes = _get_classes(model)
    outputs = slice(1, 2) if classes and len(classes) == 2 else slice(None)
    categories = _get_categories(model, "categorical")
    trees = []
    for estimator in estimators:
        values = estimator.tree_.value[:, 0, :]
        if classes:
            values = values / values.sum(axis=1, keepdims=True).clip(1e-300)
        tree = _convert_tree(estimator.tree_, values[:, outputs] / len(estimators))
        if categories:
            tree.category_sets = _get_category_sets(estimator.tree_, categories)
        trees.append(tree)

    base_margins = np.zeros(trees[0].values.shape[1])
    return _build_tree_model(model, trees, base_margins, _get_forest_objective(model), categories)


def _read_boosting(model: Any) -> TreeModel:
    if model.init not in (None, "zero") and not type(model.init).__name__.startswith("Dummy"):
        raise UnsupportedModelError(
            "The model's init is another estimator. Train it with init=None."
        )
    trees = [
        _convert_tree(estimator.tree_, estimator.tree_.value[:, 0, 0] * model.learning_rate, output)
        for stage in model.estimators_
        for output, estimator in enumerate(stage)
    ]
    base_margins = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return _build_tree_model(model, trees, base_margins, _get_boosting_objective(model), {})


def _read_histogram_boosting(model: Any) -> TreeModel:
    categories = _get_categories(model, "encoder")
    # The model moves categorical columns to the front.
    numeric_features = [index for index in range(model.n_features_in_) if index not in categories]
    feature_order = np.array([*categories, *numeric_features])
    trees = [
        _convert_predictor(predictor, feature_order, output)
        for stage in model._predictors
        for output, predictor in enumerate(stage)
    ]
    base_margins = model._baseline_prediction.ravel()
    objective = _get_boosting_objective(model)
    tree_model = _build_tree_model(model, trees, base_margins, objective, categories)
    return replace(tree_model, uses_float64=True)


def _get_categories(model: Any, encoder_name: str) -> dict[int, list[Hashable]]:
    """Return each categorical feature's non-null categories, in the encoder's order."""
    import pandas as pd

    if getattr(model, "is_categorical_", None) is None:
        return {}
    encoder = model._preprocessor.named_transformers_[encoder_name]
    features = np.flatnonzero(model.is_categorical_).tolist()
    return {
        feature: values[~pd.isna(values)].tolist()
        for feature, values in zip(features, encoder.categories_, strict=True)
    }


def _convert_tree(tree: Any, values: np.ndarray, output: int = 0) -> Tree:
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        edge=compute_float32_edges(tree.threshold, inclusive=True),
        missing_left=tree.missing_go_to_left,
        cover=tree.weighted_n_node_samples,
        values=values,
        first_output=output,
    )


def _get_category_sets(tree: Any, categories: dict[int, list[Hashable]]) -> dict[int, np.ndarray]:
    """Return the codes that go left at each categorical split."""
    nodes = tree.__getstate__()["nodes"]
    bitsets = np.ascontiguousarray(nodes["left_cat_bitset"])
    category_sets = {}
    for node in np.flatnonzero(nodes["split_kind"] == _SPLIT_BY_SET).tolist():
        category_sets[node] = decode_bitset(bitsets[node])
    for node in np.flatnonzero(nodes["split_kind"] == _SPLIT_BY_HASH).tolist():
        codes = np.arange(len(categories[nodes["feature"][node]]), dtype=np.uint32)
        seed = bitsets[node][0]
        category_sets[node] = np.flatnonzero(_hash_lowbias32(codes ^ seed) & 1)
    return category_sets


def _hash_lowbias32(words: np.ndarray) -> np.ndarray:
    """Apply Chris Wellons's integer hash, with which an extra tree partitions categories."""
    words = (words ^ (words >> 16)) * np.uint32(0x7FEB352D)
    words = (words ^ (words >> 15)) * np.uint32(0x846CA68B)
    return words ^ (words >> 16)


def _convert_predictor(predictor: Any, feature_order: np.ndarray, output: int) -> Tree:
    nodes = predictor.nodes
    return Tree(
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        right=nodes["right"].astype(np.int64),
        feature=feature_order[nodes["feature_idx"]],
        edge=np.nextafter(nodes["num_threshold"], np.inf),
        missing_left=nodes["missing_go_to_left"],
        cover=nodes["count"],
        values=nodes["value"],
        first_output=output,
        category_sets={
            node: decode_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in np.flatnonzero(nodes["is_categorical"]).tolist()
        },
    )


def _get_classes(model: Any) -> list[Category] | None:
    if not hasattr(model, "classes_"):
        return None
    return [to_category(value) for value in model.classes_.tolist()]


def _get_forest_objective(model: Any) -> Objective:
    classes = _get_classes(model)
    if classes:
        return Objective("probability", "probability", "log_loss", classes=classes)
    if model.criterion == "absolute_error":
        return Objective("absolute_error", "identity", "absolute_error")
    if model.criterion == "poisson":
        return Objective("poisson", "identity", "tweedie_deviance", parameter=1.0)
    return Objective("squared_error", "identity", "squared_error")


def _get_boosting_objective(model: Any) -> Objective:
    loss = model._loss
    loss_class_name = type(loss).__name__
    link_class_name = type(loss.link).__name__
    name = model.loss if isinstance(model.loss, str) else loss_class_name
    if link_class_name not in _LINKS:
        raise build_unknown_objective_error(name)
    parameter = {"HalfPoissonLoss": 1.0, "HalfGammaLoss": 2.0}.get(loss_class_name, 0.0)
    if loss_class_name == "PinballLoss":
        parameter = float(loss.closs.quantile)
    elif loss_class_name == "HalfTweedieLoss":
        parameter = float(loss.closs.power)
    return Objective(
        name,
        _LINKS[link_class_name],
        _LOSSES.get(loss_class_name),
        scale=2.0 if link_class_name == "HalfLogitLink" else 1.0,
        parameter=parameter,
        classes=_get_classes(model),
    )


def _build_tree_model(
    model: Any,
    trees: list[Tree],
    base_margins: np.ndarray,
    objective: Objective,
    categories: dict[int, list[Hashable]],
) -> TreeModel:
    names = getattr(model, "feature_names_in_", None)
    return TreeModel(
        trees=trees,
        base_margins=base_margins,
        objective=objective,
        feature_count=model.n_features_in_,
        feature_names=None if names is None else list(names),
        category_names={
            feature: [to_category(value) for value in values]
            for feature, values in categories.items()
        },
        category_objects=categories,
    )
