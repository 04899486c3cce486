"""Infer the objective of the predictions that a surrogate learns, and invert its link."""

from typing import Any

import numpy as np
import pandas as pd

from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.objective import Loss, Objective
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.output_transforms import compute_logits
from swift_airflow.models.readers.exceptions import MULTI_TARGET_MESSAGE
from swift_airflow.models.readers.trees import to_category
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import Vocabulary

_OBJECTIVE_NAME = "surrogate"
_MIN_PROBABILITY = 1e-6
_SUM_TOLERANCE = 0.05  # Logged probabilities are rounded.


def infer_objective(
    served: Any, predictions: np.ndarray, labels: pd.Series | None, offsets: np.ndarray | None
) -> Objective:
    """Infer the link, loss and classes from the estimator, or else from its predictions.

    :param served: The served object, or None.
    :param predictions: (rows, outputs)
    :param offsets: The rows' offsets, if the predictions include them.
    """
    output_count = predictions.shape[1]
    model_classes = np.asarray(getattr(served, "classes_", [])).tolist()
    classes = [to_category(label) for label in model_classes] or None
    if hasattr(served, "predict_proba") and _are_probabilities(predictions):
        return _build_classifier_objective(output_count, classes)
    if hasattr(served, "decision_function"):
        loss: Loss | None = "hinge" if classes and output_count == 1 else None
        return Objective(_OBJECTIVE_NAME, loss=loss, classes=classes)
    if _are_probabilities(predictions) and not hasattr(served, "score"):
        if labels is None:
            return _build_classifier_objective(output_count, None)
        if output_count > 1 or labels.nunique() <= 2:
            return _build_classifier_objective(output_count, _infer_classes(predictions, labels))
    if output_count > 1:
        raise ModelError(MULTI_TARGET_MESSAGE, code="multi_target_model")
    if offsets is not None and _has_log_link(predictions[:, 0], offsets):
        return Objective(_OBJECTIVE_NAME, "exp", "tweedie_deviance", parameter=1.0)
    return Objective(_OBJECTIVE_NAME, "identity", "squared_error")


def compute_margins(objective: Objective, predictions: np.ndarray) -> np.ndarray:
    """Invert the link of an objective from `infer_objective`. Both arrays are (rows, outputs)."""
    if objective.link == "identity":
        return predictions
    if objective.link == "exp":
        return np.log(predictions)
    # Votes and rounded scores reach 0 and 1. They are clipped just beyond the nearest that do not.
    distances = np.minimum(predictions, 1 - predictions)
    epsilon = max(distances[distances > 0].min(initial=0.02) / 2, _MIN_PROBABILITY)
    probabilities = predictions.clip(epsilon, 1 - epsilon)
    if objective.link == "logistic":
        return compute_logits(probabilities)
    return np.log(probabilities) - np.log(probabilities).mean(axis=1, keepdims=True)


def _build_classifier_objective(output_count: int, classes: list[Category] | None) -> Objective:
    return Objective(
        _OBJECTIVE_NAME, "softmax" if output_count > 1 else "logistic", "log_loss", classes=classes
    )


def _are_probabilities(predictions: np.ndarray) -> bool:
    is_in_range = ((predictions >= 0) & (predictions <= 1)).all()
    sums_to_one = (np.abs(predictions.sum(axis=1) - 1) < _SUM_TOLERANCE).all()
    return bool(is_in_range and (predictions.shape[1] == 1 or sums_to_one))


def _has_log_link(predictions: np.ndarray, offsets: np.ndarray) -> bool:
    """Return whether the offsets explain more variance of log(predictions) than of predictions."""
    if not (predictions > 0).all():
        return False
    logarithms = np.log(predictions)
    log_residual = np.var(logarithms - offsets) * np.var(predictions)
    return bool(log_residual < np.var(predictions - offsets) * np.var(logarithms))


def _infer_classes(predictions: np.ndarray, labels: pd.Series) -> list[Category] | None:
    """Assign each probability to the label in whose rows it is highest. None for 0, 1, ..."""
    from scipy.optimize import linear_sum_assignment

    if predictions.shape[1] == 1:
        predictions = np.hstack([1 - predictions, predictions])
    class_count = predictions.shape[1]
    _, unknown_labels = Vocabulary(list(range(class_count))).encode(to_arrow(labels))
    if not unknown_labels:
        return None
    means = pd.DataFrame(predictions).groupby(np.asarray(labels, object), sort=False).mean()
    if len(means) != class_count:
        raise InputError(
            f"The predictions are probabilities of {class_count} classes, but the reference's "
            f"labels have {len(means)}. Pass labels of every class, or number them from 0.",
            code="class_count_mismatch",
        )
    _, label_indices = linear_sum_assignment(means.to_numpy().T, maximize=True)
    return [to_category(label) for label in means.index[label_indices]]
