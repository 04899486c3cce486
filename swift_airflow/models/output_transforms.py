"""Fold calibrators and target transformers into a model's link function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from swift_airflow.core.trees.forest import Forest
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.objective import Link, Objective, PiecewiseLinearLink
from swift_airflow.models.prediction import suppress_warnings
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.registry import get_library_name
from swift_airflow.models.wrappers import UnwrappedEstimator

type ArrayFunction = Callable[[np.ndarray], np.ndarray]  # (points,) to (points,)
type Knots = tuple[np.ndarray, np.ndarray]  # Inputs and outputs.

_INITIAL_KNOT_COUNT = 1025
_MAX_KNOT_COUNT = 500_000
_MAX_REFINEMENTS = 30
_RELATIVE_TOLERANCE = 2e-7
_ABSOLUTE_TOLERANCE = 1e-9
_LOGISTIC = Objective("logistic", "logistic")


def apply_output_transforms(model: Model, unwrapped: UnwrappedEstimator) -> Model:
    """Return the model whose predictions are those of the outermost wrapper."""
    if len(unwrapped.calibrators) > 1:
        raise UnsupportedModelError("It is calibrated twice.")
    # Only XGBoost returns its probabilities as float32.
    is_float32 = get_library_name(unwrapped.estimator) == "xgboost"
    epsilon = float(np.finfo(np.float32 if is_float32 else np.float64).eps)
    with suppress_warnings():
        for calibrator in unwrapped.calibrators:
            model = _apply_calibrator(model, calibrator, epsilon)
        for transformer in unwrapped.target_transformers:
            model = _apply_inverse_transform(model, transformer)
    return model


def compute_logits(probabilities: np.ndarray | float) -> np.ndarray:
    return np.log(probabilities / (1 - probabilities))


def _apply_inverse_transform(model: Model, transformer: Any) -> Model:
    objective = model.objective

    def predict(margins: np.ndarray) -> np.ndarray:
        return np.ravel(transformer.inverse_transform(objective.predict(margins)[:, None]))

    # An increasing function preserves medians and quantiles, but not the meaning of a deviance.
    keeps_loss = objective.loss in ("absolute_error", "pinball", None)
    loss = objective.loss if keeps_loss else "squared_error"
    return _fit_link(model, predict, replace(objective, loss=loss))


def _apply_calibrator(model: Model, calibrated: Any, epsilon: float) -> Model:
    """Return the model with the predictions of a fitted calibrator.

    scikit-learn calibrates `predict_proba`, or `decision_function` if there is no `predict_proba`.
    The sigmoid and temperature methods first clip probabilities to [epsilon, 1 - epsilon] and
    convert them to logits.
    """
    inner = model.objective
    objective = replace(inner, loss="log_loss")
    calibrators = calibrated.calibrators
    takes_margins = not hasattr(calibrated.estimator, "predict_proba")
    if takes_margins:
        inner = Objective(inner.name)
    # The logit magnifies a probability's rounding error near 1. Where that matters, the model gets
    # a curve of the probability, from which `Model.compute_tolerance` bounds the error.
    margin_range = _compute_margin_range(model.forest)
    logit_error = epsilon * np.exp(inner.scale * np.abs(margin_range).max())
    has_exact_logits = inner.link == "logistic" and logit_error < _RELATIVE_TOLERANCE

    if calibrated.method == "isotonic":
        knots = [(isotonic.X_thresholds_, isotonic.y_thresholds_) for isotonic in calibrators]
    elif calibrated.method == "temperature" and model.output_count > 1:
        beta = float(calibrators[0].beta_)
        if takes_margins or _is_clipping_negligible(model, beta, epsilon):
            return _replace_objective(model, replace(objective, scale=inner.scale * beta))
        # softmax(beta * log(p)) is p ** beta, normalized. The factor keeps the sum at least 1.
        count = model.output_count
        knots = [_compute_probability_knots(lambda p: (count * p) ** beta, epsilon)] * count
    else:
        functions = [calibrator.predict for calibrator in calibrators]
        if calibrated.method == "temperature":
            # A margin m becomes the logits (-m, m), and a probability (-logit / 2, logit / 2).
            slope = float(calibrators[0].beta_) * (2 if takes_margins else 1)
            functions = [lambda logits: _LOGISTIC.predict(slope * logits)]
        if (takes_margins or has_exact_logits) and model.output_count == 1:
            return _fit_link(model, lambda margins: functions[0](inner.scale * margins), objective)
        knots = [
            _refine_knots(function, np.linspace(*margin_range, _INITIAL_KNOT_COUNT))
            if takes_margins
            else _compute_probability_knots(_compose_with_logit(function), epsilon)
            for function in functions
        ]
    curve = PiecewiseLinearLink(
        inner.link,
        [inputs.astype(np.float64) for inputs, _ in knots],
        [outputs.astype(np.float64) for _, outputs in knots],
    )
    objective = replace(objective, link="curve", scale=inner.scale, curve=curve)
    return _replace_objective(model, objective)


def _is_clipping_negligible(model: Model, beta: float, epsilon: float) -> bool:
    """Return whether temperature scaling of clipped probabilities equals scaling the margins."""
    if model.objective.link != "softmax":
        return False
    forest = model.forest
    tree_starts = forest.roots[:-1]
    minimum = np.minimum.reduceat(forest.leaf_values.min(axis=1, initial=0), tree_starts).sum()
    maximum = np.maximum.reduceat(forest.leaf_values.max(axis=1, initial=0), tree_starts).sum()
    margin_span = model.objective.scale * (np.ptp(forest.intercept) + maximum - minimum)
    # The largest probability is at least 1 / output_count.
    clipped_ratio = epsilon * model.output_count
    return bool(np.exp(-margin_span) > clipped_ratio or clipped_ratio**beta < _ABSOLUTE_TOLERANCE)


def _compose_with_logit(function: ArrayFunction) -> ArrayFunction:
    return lambda probabilities: function(compute_logits(probabilities))


def _compute_probability_knots(function: ArrayFunction, epsilon: float) -> Knots:
    """Compute knots on [epsilon, 1 - epsilon], spaced by logit since the ends are steepest."""
    bound = -compute_logits(epsilon)
    interior = _LOGISTIC.predict(np.linspace(-bound, bound, _INITIAL_KNOT_COUNT))
    inputs = np.clip(np.append(interior, [0, 1]), epsilon, 1 - epsilon)
    return _refine_knots(function, np.unique(inputs))


def _fit_link(model: Model, predict: ArrayFunction, objective: Objective) -> Model:
    """Express `predict` of a single margin as a standard link if one fits, and else as a curve."""
    forest = model.forest
    grid = np.linspace(*_compute_margin_range(forest), _INITIAL_KNOT_COUNT)
    margins, predictions = _refine_knots(predict, grid)
    inverse_links: dict[Link, ArrayFunction] = {
        "identity": np.asarray,
        "exp": np.log,
        "expm1": np.log1p,
        "logistic": compute_logits,
    }
    # A link loses precision at its ends, so the line is fitted through two central points.
    central = np.array([2, 3]) * (len(margins) - 1) // 5
    for link, inverse in inverse_links.items():
        candidate = replace(objective, link=link, scale=1.0, curve=None)
        linearized = inverse(predictions[central])
        slope = np.diff(linearized)[0] / np.diff(margins[central])[0]
        shift = linearized[0] - slope * margins[central[0]]
        if _is_close(candidate.predict(slope * margins + shift), predictions).all():
            intercept = slope * forest.intercept + shift
            forest = replace(forest, leaf_values=slope * forest.leaf_values, intercept=intercept)
            return _replace_objective(replace(model, forest=forest), candidate)
    curve = PiecewiseLinearLink("identity", [margins], [predictions])
    return _replace_objective(model, replace(objective, link="curve", scale=1.0, curve=curve))


def _refine_knots(function: ArrayFunction, inputs: np.ndarray) -> Knots:
    """Bisect intervals until linear interpolation equals `function` within the tolerances."""
    outputs = function(inputs)
    # The forest's extreme margins may lie outside the function's domain.
    inputs = inputs[np.isfinite(outputs)]
    outputs = outputs[np.isfinite(outputs)]
    for _ in range(_MAX_REFINEMENTS):
        if not 1 < len(inputs) <= _MAX_KNOT_COUNT:
            break
        midpoints = (inputs[:-1] + inputs[1:]) / 2
        exact = function(midpoints)
        # Adjacent floats have no midpoint.
        has_midpoint = (inputs[:-1] < midpoints) & (midpoints < inputs[1:])
        fractions = (midpoints - inputs[:-1]) / np.diff(inputs)
        interpolated = outputs[:-1] + fractions * np.diff(outputs)
        inaccurate = np.flatnonzero(has_midpoint & ~_is_close(interpolated, exact))
        if not len(inaccurate):
            break
        inputs = np.insert(inputs, inaccurate + 1, midpoints[inaccurate])
        outputs = np.insert(outputs, inaccurate + 1, exact[inaccurate])
    monotonic = np.maximum.accumulate(outputs)
    if len(inputs) < 2 or not _is_close(monotonic, outputs).all():
        raise UnsupportedModelError("Its wrapper is not an increasing function of the margin.")
    return inputs, monotonic


def _is_close(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.isclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)


def _compute_margin_range(forest: Forest) -> tuple[float, float]:
    """Compute a lower and an upper bound on the forest's margins."""
    minimum = np.minimum.reduceat(forest.leaf_values.min(axis=1), forest.roots[:-1]).sum()
    maximum = np.maximum.reduceat(forest.leaf_values.max(axis=1), forest.roots[:-1]).sum()
    lower = float(forest.intercept.min() + minimum)
    return lower, max(float(forest.intercept.max() + maximum), lower + 1e-3)


def _replace_objective(model: Model, objective: Objective) -> Model:
    return replace(model, forest=replace(model.forest, objective=objective))
