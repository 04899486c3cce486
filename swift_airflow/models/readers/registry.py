"""Dispatch a model to the `read_trees` function of its library's reader."""

from collections.abc import Callable
from typing import Any

from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers import catboost, lightgbm, sklearn, xgboost
from swift_airflow.models.readers.exceptions import UNTRAINED_MESSAGE, UnsupportedModelError
from swift_airflow.models.readers.trees import TreeModel, validate_trees

_READERS: dict[str, Callable[[Any], TreeModel]] = {
    "catboost": catboost.read_trees,
    "lightgbm": lightgbm.read_trees,
    "sklearn": sklearn.read_trees,
    "xgboost": xgboost.read_trees,
}


def get_library_name(model: object) -> str | None:
    """Return the first package in the model's method resolution order that has a reader."""
    packages = [cls.__module__.partition(".")[0] for cls in type(model).__mro__]
    return next((package for package in packages if package in _READERS), None)


def read_model(model: Any) -> TreeModel:
    """Read and validate the trees of an unwrapped estimator or booster.

    :raises UnsupportedModelError: If the model can predict, but has no exact forest.
    :raises ModelError: If it is untrained or corrupt, or has multiple targets.
    """
    library = get_library_name(model)
    if library is None and (hasattr(model, "predict") or hasattr(model, "predict_proba")):
        raise UnsupportedModelError(f"{type(model).__name__} is not a supported tree model.")
    if library is None:
        raise ModelError(
            f"{type(model).__name__} is not a supported tree model, and has no predict method. "
            "Pass a trained model, or the path of its file.",
            code="not_a_model",
        )
    try:
        tree_model = _READERS[library](model)
    except ValueError as error:
        # Each library defines its own NotFittedError.
        if type(error).__name__.endswith("NotFittedError"):
            raise ModelError(UNTRAINED_MESSAGE, code="untrained_model") from error
        raise
    validate_trees(tree_model)
    point_output = tree_model.point_output
    return tree_model if point_output is None else tree_model.select_output(point_output)


def find_point_output(model: Any) -> int | None:
    """Return the index of the mean or median, if the model predicts a target's distribution."""
    finders = {"catboost": catboost.find_point_output, "xgboost": xgboost.find_point_output}
    finder = finders.get(get_library_name(model) or "")
    return finder(model) if finder else None
