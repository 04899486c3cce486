"""The slope of the loss between the margin of a row and the margin of a background row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from swift_airflow.core.trees.loss_shap.lookup_tables import STENCIL_SIZE
from swift_airflow.core.trees.objective import (
    EPSILON,
    Objective,
    compute_row_losses,
    compute_single_output_losses,
    is_logistic,
    is_quadratic,
)

_TIE_TOLERANCE = 1e-7  # For closer margins, the derivative replaces the secant slope.
_FINITE_DIFFERENCE_STEP = 1e-5
# The grid is uniform in asinh(logit / _GRID_SCALE): it is densest where the sigmoid is curved.
_GRID_SCALE = 6.0
_GRID_SPACING = 0.07


@dataclass(eq=False)
class SlopeBasis:
    """A factorization of the slope between row x and background row r.

    slope(x, r) = sum(coefficients[x, i] * columns[r, starts[x] + i] for i in range(STENCIL_SIZE))
                  + coefficients[x, -1] * columns[r, -1]
    """

    columns: np.ndarray  # (background rows, grid points + 1); the last column is all ones.
    starts: np.ndarray  # (rows,)
    coefficients: np.ndarray  # (rows, STENCIL_SIZE + 1)

    @classmethod
    def from_margins(
        cls, objective: Objective, margins: np.ndarray, labels: np.ndarray, background: np.ndarray
    ) -> Self:
        """Build the basis for squared error or binary log loss.

        :param margins: (rows,).
        :param background: The background's margins, (background rows,).
        """
        coefficients = np.zeros((len(margins), STENCIL_SIZE + 1))
        if objective.loss == "squared_error":  # The slope is linear in both margins.
            center = background.mean()
            columns = np.ones((len(background), STENCIL_SIZE + 1))
            columns[:, 0] = objective.scale**2 * (background - center)
            coefficients[:, 0] = 1
            coefficients[:, -1] = compute_loss_slopes(objective, margins, center, labels)
            return cls(columns, np.zeros(len(margins), np.int64), coefficients)
        # Log loss: Lagrange interpolation of the slope for label 0. Label 1 subtracts a constant.
        coordinates = np.arcsinh(objective.scale * margins / _GRID_SCALE) / _GRID_SPACING
        starts = np.floor(coordinates).astype(np.int64) - (STENCIL_SIZE // 2 - 1)
        grid = np.arange(starts.min(), starts.max() + STENCIL_SIZE)
        grid_margins = np.sinh(grid * _GRID_SPACING) * _GRID_SCALE / objective.scale
        slopes = compute_loss_slopes(objective, grid_margins, background[:, None], np.zeros(1))
        for point in range(STENCIL_SIZE):
            others = np.delete(np.arange(STENCIL_SIZE), point)
            factors = ((coordinates - starts)[:, None] - others) / (point - others)
            coefficients[:, point] = factors.prod(axis=1)
        coefficients[:, -1] = -objective.scale * labels
        columns = np.column_stack([slopes, np.ones(len(background))])
        return cls(columns, starts - starts.min(), coefficients)


def compute_loss_slopes(
    objective: Objective, first: np.ndarray, second: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Compute the secant slope between two margins of one output. The arguments broadcast."""
    if is_quadratic(objective):
        return objective.scale * (objective.scale * (first + second) - 2 * labels)
    deltas = first - second
    is_tied = np.abs(deltas) < _TIE_TOLERANCE
    first_losses = compute_single_output_losses(objective, first, labels)
    second_losses = compute_single_output_losses(objective, second, labels)
    secant = (first_losses - second_losses) / np.where(is_tied, 1, deltas)
    return np.where(is_tied, _compute_derivative(objective, first, labels), secant)


def compute_class_slopes(
    objective: Objective, first: np.ndarray, second: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Compute a slope per class, so that sum(slopes * (first - second)) is the loss difference.

    The log loss is log(sum of scores) - log(the label's score). The change in the first term is a
    weighted mean of the changes in the log scores, with Sato-Vartia weights.

    :param first: Margins, (rows, 1, classes).
    :param second: Margins, (rows or 1, background rows, classes).
    :param labels: (rows, 1).
    :return: (rows, background rows, classes).
    """
    deltas = first - second
    first_scores = np.maximum(objective.predict(first), EPSILON)
    second_scores = np.maximum(objective.predict(second), EPSILON)
    slopes = -1.0 * (labels[..., None] == np.arange(deltas.shape[-1]))
    if objective.link != "probability":  # Votes always sum to 1, so the first term is constant.
        weights = _compute_log_mean(_normalize_sum(first_scores), _normalize_sum(second_scores))
        slopes = slopes + _normalize_sum(weights)
    if objective.link == "softmax":
        slopes = slopes * objective.scale
    else:
        is_tied = np.abs(deltas) < _TIE_TOLERANCE
        secant = np.log(first_scores / second_scores) / np.where(is_tied, 1, deltas)
        perturbed = np.maximum(objective.predict(first + _FINITE_DIFFERENCE_STEP), EPSILON)
        derivative = np.log(perturbed / first_scores) / _FINITE_DIFFERENCE_STEP
        slopes = slopes * np.where(is_tied, np.where(first_scores > EPSILON, derivative, 0), secant)
    # Clipping leaves a residual, which is distributed in proportion to `deltas`.
    first_losses = compute_row_losses(objective, first, labels)
    second_losses = compute_row_losses(objective, second, labels)
    residual = first_losses - second_losses - (slopes * deltas).sum(axis=-1)
    squared_norm = np.maximum((deltas**2).sum(axis=-1), _TIE_TOLERANCE**2)
    return slopes + deltas * (residual / squared_norm)[..., None]


def _compute_derivative(
    objective: Objective, margins: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    if is_logistic(objective):
        return objective.scale * (objective.predict(margins) - labels)
    step = _FINITE_DIFFERENCE_STEP
    upper = compute_single_output_losses(objective, margins + step, labels)
    lower = compute_single_output_losses(objective, margins - step, labels)
    derivative = (upper - lower) / (2 * step)
    if objective.loss != "log_loss":
        return derivative
    # The loss is clipped at probabilities 0 and 1, so its derivative is 0 there.
    probabilities = objective.predict(margins[..., None])[..., 0]
    return np.where((probabilities > step) & (probabilities < 1 - step), derivative, 0)


def _normalize_sum(values: np.ndarray) -> np.ndarray:
    return values / values.sum(axis=-1, keepdims=True)


def _compute_log_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the logarithmic mean, (first - second) / log(first / second)."""
    log_ratio = np.log(first / second)
    is_tied = np.abs(log_ratio) < _TIE_TOLERANCE
    return np.where(is_tied, first, (first - second) / np.where(is_tied, 1, log_ratio))
