"""The monitored model, and the comparison of its predictions with logged predictions."""

from dataclasses import dataclass

import numpy as np

from swift_airflow.core.trees.buckets import Category, Columns
from swift_airflow.core.trees.forest import Forest
from swift_airflow.core.trees.objective import Objective

_MARGIN_ERROR = 2e-5  # Relative to the largest margin: XGBoost sums its leaves in float32.
_PROBABILITY_ERROR = 2.4e-7  # Relative: twice the machine epsilon of float32.

_RELATIVE_TOLERANCE = 2.0**-22  # A few float32 ULPs.
_ABSOLUTE_TOLERANCE = 2e-7  # The precision of 1 - p for a float32 probability p.
_ROUNDING_STEPS = 10.0 ** np.arange(-6, 10)
_ALWAYS_ALLOWED_STEP = 0.01
# Of the largest prediction, so that a class label of 0 or 1 does not pass as a rounded probability.
_MAX_STEP_FRACTION = 0.2
_MIN_STEP_MULTIPLE = 100  # Rounding to tens or coarser must keep three significant digits.


@dataclass(eq=False)
class Model:
    """The monitored columns, and the forest that is used to compute their SHAP values."""

    columns: Columns
    forest: Forest
    # A surrogate forest's R² on held-out rows. None if the forest is the served model itself.
    surrogate_fidelity: float | None = None
    version: str | None = None  # The version in a model registry.
    decision_threshold: float | None = None  # The probability cutoff of a threshold classifier.

    @property
    def is_exact(self) -> bool:
        """Whether the forest reproduces the served model's predictions."""
        return self.surrogate_fidelity is None

    @property
    def fidelity(self) -> float:
        return 1.0 if self.surrogate_fidelity is None else self.surrogate_fidelity

    @property
    def objective(self) -> Objective:
        return self.forest.objective

    @property
    def output_count(self) -> int:
        """The number of classes of a multiclass model, or else 1."""
        return self.forest.output_count

    @property
    def class_labels(self) -> list[Category]:
        """The label of each output of a multiclass model."""
        return self.objective.classes or list(range(self.output_count))

    def compute_tolerance(self, margins: np.ndarray) -> np.ndarray:
        """Bound the model library's floating-point error in each prediction, (rows, outputs).

        :param margins: (rows, outputs), including any offsets.
        """
        magnitude = max(np.abs(margins).max(initial=0), np.abs(self.forest.intercept).max())
        predictions = self.objective.predict(margins)
        tolerance = np.zeros_like(predictions)
        for error in np.eye(self.output_count) * _MARGIN_ERROR * magnitude:
            upper = self.objective.predict(margins + error)
            lower = self.objective.predict(margins - error)
            tolerance += np.maximum(np.abs(upper - predictions), np.abs(lower - predictions))
        curve = self.objective.curve
        if curve is not None and curve.link in ("logistic", "softmax"):
            # A calibrator amplifies the rounding error of a probability near 1.
            scaled = self.objective.scale * margins
            for error in np.eye(self.output_count) * _PROBABILITY_ERROR:
                upper = curve.apply(scaled, 1 + error)
                lower = curve.apply(scaled, 1 - error)
                tolerance += np.maximum(np.abs(upper - predictions), np.abs(lower - predictions))
        return tolerance

    def find_mismatches(self, logged: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return whether each row's logged prediction differs from this model's, (rows,).

        :param logged: (rows, outputs); NaN where none was logged.
        :param margins: (rows, outputs), including any offsets.
        """
        predictions = self.objective.predict(margins)
        return exceeds_rounding_error(logged, predictions, self.compute_tolerance(margins))


def exceeds_rounding_error(
    logged: np.ndarray, predicted: np.ndarray, tolerance: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return whether each row's logged and predicted values differ by more than rounding, (rows,).

    A logged value may be rounded to few decimals or significant digits, stored as float32, or both.

    :param logged: (rows, outputs) or (rows,). NaN never counts as a difference.
    :param tolerance: The absolute error of `predicted`.
    """
    magnitudes = np.abs(predicted)
    excess = np.abs(logged - predicted) - tolerance - _RELATIVE_TOLERANCE * magnitudes
    excess -= _ABSOLUTE_TOLERANCE
    differs = excess > 0
    max_step = max(_ALWAYS_ALLOWED_STEP, _MAX_STEP_FRACTION * magnitudes.max(initial=0))
    differs[differs] = excess[differs] > _infer_rounding_steps(logged[differs], max_step) / 2
    return differs if differs.ndim == 1 else differs.any(axis=1)


def _infer_rounding_steps(values: np.ndarray, max_step: float) -> np.ndarray:
    """Return the largest power of ten up to `max_step` that divides each value, or else 0."""
    steps = np.zeros(len(values))
    magnitudes = np.abs(values)
    for step in _ROUNDING_STEPS[max_step >= _ROUNDING_STEPS]:
        with np.errstate(invalid="ignore"):  # Infinity has a NaN remainder, so it is no multiple.
            remainders = np.abs(values - step * np.round(values / step))
        is_multiple = remainders <= _RELATIVE_TOLERANCE * magnitudes
        keeps_digits = (step <= 1) | (magnitudes >= _MIN_STEP_MULTIPLE * step)
        steps[is_multiple & keeps_digits] = step
    return steps
