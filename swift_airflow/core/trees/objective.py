"""Link functions that convert margins to predictions, and per-row loss functions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from swift_airflow.core.trees.buckets import Category

EPSILON = float(np.finfo(np.float64).eps)  # scikit-learn's log_loss clips at the same value.
_DEVIANCE_NAMES = {1.0: "Poisson deviance", 2.0: "gamma deviance"}

Link = Literal[
    "identity", "logistic", "probability", "softmax", "exp", "expm1", "softplus", "square", "curve"
]
Loss = Literal[
    "log_loss", "squared_error", "absolute_error", "pinball", "tweedie_deviance", "hinge"
]


@dataclass(eq=False)
class PiecewiseLinearLink:
    """A calibrator or an inverse target transformation, applied to a model's predictions.

    Each output has a non-decreasing piecewise linear function that is constant beyond its knots.
    Multiple outputs are class probabilities, so they are then normalized to sum to 1.
    """

    link: Link  # Converts a scaled margin to the function's input.
    inputs: list[np.ndarray]  # For each output, (knots,), in ascending order.
    outputs: list[np.ndarray]  # For each output, (knots,).

    def apply(self, scaled: np.ndarray, input_factors: np.ndarray | float = 1.0) -> np.ndarray:
        """Convert scaled margins to predictions of the same shape.

        :param input_factors: (outputs,): multiplies each input, to simulate rounding error.
        """
        uncalibrated = _apply_link(self.link, scaled) * input_factors
        if len(self.inputs) == 1:
            return np.interp(uncalibrated, self.inputs[0], self.outputs[0])
        by_output = zip(np.moveaxis(uncalibrated, -1, 0), self.inputs, self.outputs, strict=True)
        scores = np.stack([np.interp(*arguments) for arguments in by_output], axis=-1)
        scores[scores.sum(axis=-1) == 0] = 1
        return scores / scores.sum(axis=-1, keepdims=True)


@dataclass
class Objective:
    """prediction = link(scale * margin). Ranking and survival objectives have no per-row loss."""

    name: str
    link: Link = "identity"
    loss: Loss | None = None
    scale: float = 1.0
    parameter: float = 0.0  # The quantile, or the Tweedie power.
    classes: list[Category] | None = None
    curve: PiecewiseLinearLink | None = None  # Set if and only if `link` is "curve".

    @property
    def is_classifier(self) -> bool:
        return self.loss in ("log_loss", "hinge")

    def predict(self, margins: np.ndarray) -> np.ndarray:
        """Convert margins (rows, outputs), or of any shape for one output, to predictions."""
        scaled = self.scale * margins
        return _apply_link(self.link, scaled) if self.curve is None else self.curve.apply(scaled)


def is_logistic(objective: Objective) -> bool:
    return objective.loss == "log_loss" and objective.link == "logistic"


def is_quadratic(objective: Objective) -> bool:
    return objective.loss == "squared_error" and objective.link == "identity"


def get_loss_name(objective: Objective) -> str:
    """Return the display name of the loss."""
    if objective.loss == "tweedie_deviance":
        return _DEVIANCE_NAMES.get(objective.parameter, "Tweedie deviance")
    if objective.loss in ("hinge", "pinball"):
        return f"{objective.loss} loss"
    return str(objective.loss).replace("_", " ")


def compute_row_losses(objective: Objective, margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute each row's loss from margins (..., outputs).

    :param labels: Class indices or numbers. They broadcast against the other axes of `margins`.
    """
    if margins.shape[-1] == 1:
        return compute_single_output_losses(objective, margins[..., 0], labels)
    return compute_prediction_losses(objective, objective.predict(margins), labels)


def compute_single_output_losses(
    objective: Objective, margins: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Compute the losses from margins without an output axis. The arguments broadcast."""
    if is_logistic(objective):
        return np.logaddexp(0, objective.scale * margins) - labels * objective.scale * margins
    return compute_prediction_losses(objective, objective.predict(margins[..., None]), labels)


def compute_prediction_losses(
    objective: Objective, predictions: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Compute each row's loss from predictions (..., outputs)."""
    if predictions.shape[-1] > 1:
        is_label = labels[..., None] == np.arange(predictions.shape[-1])
        label_scores = (predictions * is_label).sum(axis=-1)
        totals = np.maximum(predictions.sum(axis=-1), EPSILON)
        return -np.log(np.maximum(label_scores / totals, EPSILON))
    predicted = predictions[..., 0]
    match objective.loss:
        case "log_loss":
            clipped = np.clip(predicted, EPSILON, 1 - EPSILON)
            return -labels * np.log(clipped) - (1 - labels) * np.log1p(-clipped)
        case "hinge":
            return np.maximum(0, 1 - (2 * labels - 1) * predicted)
        case "absolute_error":
            return np.abs(labels - predicted)
        case "pinball":
            error = labels - predicted
            return np.maximum(objective.parameter * error, (objective.parameter - 1) * error)
        case "tweedie_deviance":
            return _compute_deviance(labels, np.maximum(predicted, EPSILON), objective.parameter)
    return (labels - predicted) ** 2


def _apply_link(link: Link, scaled: np.ndarray) -> np.ndarray:
    match link:
        case "logistic":
            return np.exp(-np.logaddexp(0, -scaled))
        case "softmax":
            return np.exp(scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True))
        case "exp":
            return np.exp(scaled)
        case "expm1":
            return np.expm1(scaled)
        case "softplus":
            return np.logaddexp(0, scaled)
        case "square":
            return scaled * np.abs(scaled)
        case "probability":  # A sum of votes has rounding error at 0 and 1, which a log amplifies.
            return np.round(scaled, 13)
    return scaled


def _compute_deviance(labels: np.ndarray, means: np.ndarray, power: float) -> np.ndarray:
    """Compute the Tweedie unit deviance."""
    log_ratio = np.log(np.maximum(labels, EPSILON) / means)
    if power == 1:
        return 2 * (labels * log_ratio - labels + means)
    if power == 2:
        return 2 * (labels / means - log_ratio - 1)
    return 2 * (
        labels ** (2 - power) / ((1 - power) * (2 - power))
        - labels * means ** (1 - power) / (1 - power)
        + means ** (2 - power) / (2 - power)
    )
