"""Compare a Model's predictions with the estimator's and with the logged ones."""

from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import minimize

from swift_airflow.core.drift.partition_checks import MAX_MISMATCH_FRACTION
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.objective import compute_row_losses
from swift_airflow.exceptions import InputError, ModelError

MIN_LABEL_COUNT = 50  # For any test on the labels.
MIN_Z_SCORE = 4

_RELATIVE_TOLERANCE = 1e-6  # A wrapper may perform several operations in float32.
_ABSOLUTE_TOLERANCE = 2e-7
# The step of the numerical gradient is in standard deviations of the margins.
_CALIBRATION_OPTIONS = {"maxiter": 10, "eps": 1e-3}


@dataclass(frozen=True)
class ValidatedModel:
    """A model whose predictions on the reference match the served estimator's."""

    model: Model
    sample: RowChunk  # A uniform sample of the reference.
    notes: list[str] = field(default_factory=list)


def find_prediction_mismatch(
    model: Model, rows: RowChunk, expected: np.ndarray, estimator: object
) -> str | None:
    """Describe how the model's predictions differ from `expected`, if they do.

    :param expected: The served object's predictions, (rows, outputs). Neither side adds offsets.
    :param estimator: The library's model, inside any wrappers.
    """
    margins = model.forest.compute_margins(rows.find_buckets(model))
    actual = model.objective.predict(margins)
    tolerance = model.compute_tolerance(margins)
    # A few objectives define a probability, but predict something else.
    name = None if model.objective.curve else model.objective.name
    # XGBClassifier.predict_proba applies the sigmoid that Booster.predict omits.
    returns_margins = name == "binary:logitraw" and not hasattr(estimator, "predict_proba")
    if name == "binary:hinge":
        actual = (margins > 0).astype(float)
        tolerance = (np.abs(margins) <= tolerance).astype(float)
    elif name == "multi:softmax" and expected.shape[1] == 1:
        expected = np.take_along_axis(actual, expected.astype(int), axis=1)
        actual = actual.max(axis=1, keepdims=True)
        tolerance = tolerance.sum(axis=1, keepdims=True)
    elif returns_margins or type(estimator).__name__ == "CatBoost":
        expected = model.objective.predict(expected)
    if expected.shape != actual.shape:
        return f"in the number of outputs, {actual.shape[1]} against {expected.shape[1]}"
    errors = np.abs(actual - expected)
    tolerance = tolerance + _RELATIVE_TOLERANCE * np.abs(expected) + _ABSOLUTE_TOLERANCE
    is_mismatch = ~(errors <= tolerance).all(axis=1)
    if not is_mismatch.any():
        return None
    return f"in {is_mismatch.mean():.1%} of the rows, by up to {errors.max():.3g}"


def validate_known_categories(model: Model, sample: RowChunk) -> None:
    """Reject a reference in which a categorical feature has only unseen values."""
    for bucket_set, codes in zip(model.columns.used_bucket_sets, sample.values, strict=True):
        categories = bucket_set.categories
        if categories and not (codes < len(categories)).any() and not np.isnan(codes).all():
            raise InputError(
                f"No value of {bucket_set.name!r} in the reference is one of the model's "
                f"categories, which begin {categories[:3]}. Pass the values used in training.",
                code="no_known_categories",
            )


def validate_category_order(model: Model, sample: RowChunk, inferred: tuple[int, ...]) -> None:
    """Require `categories` unless logged predictions confirm the reference's category order.

    :param inferred: The column indices whose category names came from the reference's dtype.
    """
    columns = model.columns
    names = [
        bucket_set.name
        for index, bucket_set in zip(columns.used_indices, columns.used_bucket_sets, strict=True)
        # Categories that equal their codes are unambiguous.
        if index in inferred
        and bucket_set.categories != list(range(len(bucket_set.categories or [])))
    ]
    if not names:
        return
    if sample.logged_predictions is None:
        reason = "without prediction_column the reference's order cannot be verified"
    elif not matches_logged_predictions(model, sample, sample.find_buckets(model)):
        reason = "the reference's order does not reproduce the logged predictions"
    else:
        return
    raise ModelError(
        f"The model stores the categories of {names} only as codes, and {reason}. Pass "
        "categories={feature: [names in training order]}, which for a pandas column is "
        "list(X_train[feature].cat.categories).",
        code="categories_required",
    )


def matches_logged_predictions(model: Model, sample: RowChunk, buckets: np.ndarray) -> bool:
    """Return whether these bucket indices of the sample reproduce its logged predictions."""
    assert sample.logged_predictions is not None
    margins = sample.compute_margins(model, buckets)
    is_mismatch = model.find_mismatches(sample.logged_predictions, margins)
    return _compute_mismatch_fraction(sample, is_mismatch) <= MAX_MISMATCH_FRACTION


def validate_logged_predictions(sample: RowChunk, is_mismatch: np.ndarray) -> None:
    """Reject a reference in which too many logged predictions differ from the model's."""
    fraction = _compute_mismatch_fraction(sample, is_mismatch)
    if fraction > MAX_MISMATCH_FRACTION:
        offset = "an offset" if sample.offsets is None else "another offset"
        raise ModelError(
            f"prediction_column differs from the model's prediction in {fraction:.1%} of the "
            "reference's rows. Serving used another model or other features, or the column is "
            "not the predicted value or the last class's probability. A model that is served with "
            f"{offset}, a number for missing values, float32 inputs, or unnamed columns in another "
            "order requires offset_column, missing, input_dtype or features.",
            code="logged_prediction_mismatch",
        )


def compute_labelled_losses(model: Model, sample: RowChunk, margins: np.ndarray) -> np.ndarray:
    """Compute the loss of each labelled row, given all rows' margins, (rows, outputs)."""
    if sample.labels is None:
        return np.empty(0)
    has_label = ~np.isnan(sample.labels)
    return compute_row_losses(model.objective, margins[has_label], sample.labels[has_label])


def compute_calibrated_losses(model: Model, sample: RowChunk, buckets: np.ndarray) -> np.ndarray:
    """Compute the labelled rows' losses after the best constant shift of the margins.

    Class weights and resampling bias every margin, and misreading a column can undo that by chance.
    """
    margins = sample.compute_margins(model, buckets)
    losses = compute_labelled_losses(model, sample, margins)
    if not losses.sum() > 0:
        return losses
    unit = margins.std()

    def compute_loss_ratio(shifts: np.ndarray) -> float:
        return compute_labelled_losses(model, sample, margins + unit * shifts).sum() / losses.sum()

    with np.errstate(all="ignore"):
        shifts = minimize(
            compute_loss_ratio, np.zeros(margins.shape[1]), options=_CALIBRATION_OPTIONS
        ).x
    return compute_labelled_losses(model, sample, margins + unit * shifts)


def is_loss_lower(losses: np.ndarray, baseline: np.ndarray, min_gain: float = 0.0) -> bool:
    """Return whether the rows' losses are significantly lower, by the fraction `min_gain`."""
    if len(losses) < MIN_LABEL_COUNT:
        return False
    gains = baseline - losses
    return bool(gains.mean() > min_gain * baseline.mean()) and is_mean_significant(gains)


def is_mean_significant(values: np.ndarray) -> bool:
    """Return whether the mean is over `MIN_Z_SCORE` standard errors from zero."""
    return bool(abs(values.mean()) > MIN_Z_SCORE * values.std() / np.sqrt(len(values)))


def _compute_mismatch_fraction(sample: RowChunk, is_mismatch: np.ndarray) -> float:
    assert sample.logged_predictions is not None
    logged_count = np.count_nonzero(~np.isnan(sample.logged_predictions).any(axis=1))
    if not logged_count:
        raise InputError(
            "prediction_column is null in every row of the reference.",
            code="no_logged_predictions",
        )
    return float(is_mismatch.sum() / logged_count)
