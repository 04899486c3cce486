"""Fit an XGBoost surrogate to a model's predictions, and measure its fidelity."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from swift_airflow.concurrency import get_thread_count
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.buckets import BucketSet, Columns
from swift_airflow.core.trees.model import Model, exceeds_rounding_error
from swift_airflow.core.trees.objective import Objective
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.prediction import PredictFunction, compute_predictions
from swift_airflow.models.raw_frames import (
    RawSample,
    read_raw_column,
)
from swift_airflow.models.readers.forest_builder import build_model
from swift_airflow.models.readers.xgboost import read_trees
from swift_airflow.models.reference_sampling import SAMPLE_ROW_COUNT, ReferenceData
from swift_airflow.models.surrogate.augmentation import (
    find_influential_columns,
    generate_synthetic_rows,
)
from swift_airflow.models.surrogate.features import Examples, encode_examples, infer_features
from swift_airflow.models.surrogate.objectives import compute_margins, infer_objective
from swift_airflow.models.surrogate.selection import Dataset, list_feature_types
from swift_airflow.models.validation.predictions import ValidatedModel, validate_logged_predictions
from swift_airflow.models.wrappers import UnwrappedEstimator

_MIN_FIDELITY = 0.8
_TARGET_FIDELITY = 0.95
_MIN_ROW_COUNT = 100
_MAX_ROW_COUNT = 50_000
_MIN_GROWTH_FACTOR = 2  # A reference that cannot grow by this much gains little from more rows.
_HOLDOUT_FRACTION = 0.2
_TARGET_ROW_COUNT = 20_000  # Synthetic rows fill a smaller reference up to this count...
_SYNTHETIC_RATIO_RANGE = (0.25, 8)  # ...within these multiples of its row count.
_SERVING_TOLERANCE = 1e-5  # Relative: a neural network's sums depend on the batch.


@dataclass(frozen=True)
class BoostingParameters:
    tree_count: int
    max_depth: int
    learning_rate: float


# The second suits a smooth model of many columns. It is tried if the first misses the target.
_BOOSTING_PARAMETERS = (
    BoostingParameters(tree_count=300, max_depth=6, learning_rate=0.1),
    BoostingParameters(tree_count=900, max_depth=3, learning_rate=0.15),
)


def fit_surrogate(
    unwrapped: UnwrappedEstimator, data: ReferenceData, reason: str
) -> ValidatedModel:
    """Fit a forest over the raw columns to the served object, or to logged predictions if None.

    :param reason: Why there is no exact forest, as a sentence.
    :raises ModelError: If the fidelity is too low.
    """
    settings = data.settings
    raw = RawSample.from_reference(unwrapped, [unwrapped.served], data, _MAX_ROW_COUNT)
    if settings.input_dtype:
        numeric = set(raw.frame.select_dtypes("number", "timedelta")) - {*raw.declared_categorical}
        raw = replace(raw, frame=raw.frame.astype(dict.fromkeys(numeric, settings.input_dtype)))
    offsets = raw.source.read_floats(settings.offset_column) if settings.offset_column else None
    raw, predict = _resolve_predict_function(unwrapped.served, raw, settings)
    predictions = predict(raw.frame) if predict else data.read_logged_predictions(raw.source)
    assert predictions is not None
    is_finite = np.isfinite(predictions).all(axis=1)
    if offsets is not None:
        is_finite &= np.isfinite(offsets)
        offsets = offsets[is_finite]
    frame = raw.frame[is_finite]
    targets = predictions[is_finite]
    _validate_targets(targets)
    label_column = data.label_column
    labels = read_raw_column(raw.source, label_column)[is_finite] if label_column else None
    objective = infer_objective(unwrapped.served, targets, labels, offsets)

    margins = compute_margins(objective, targets)
    if offsets is not None:
        margins = margins - offsets[:, None]
    rng = np.random.default_rng(settings.random_state)
    is_holdout = rng.permutation(len(frame)) < _HOLDOUT_FRACTION * len(frame)
    names = list(frame.columns)
    examples = [Examples(frame[~is_holdout], margins[~is_holdout])]
    if predict:
        names = find_influential_columns(predict, frame, raw.vocabularies)
        examples += _generate_examples(predict, examples[0], raw, names, objective, rng)
    is_log = not (predict or settings.features or unwrapped.feature_names)
    logged = targets[~is_holdout] if is_log else None
    features = infer_features(frame[names], examples, logged, raw, settings)
    bucket_sets = features.bucket_sets
    training = encode_examples(bucket_sets, examples)
    holdout = encode_examples(bucket_sets, [Examples(frame[is_holdout], margins[is_holdout])])
    model = _select_forest(bucket_sets, training, holdout, objective, settings.random_state)
    if model.fidelity < _MIN_FIDELITY:
        raise _build_fidelity_error(
            model.fidelity, reason, features.notes, bool(predict), len(frame)
        )

    # Without a model to probe, a listed input that is constant here may still matter.
    is_listed = not predict and not is_log
    constant = [
        bucket_set.name
        for bucket_set in bucket_sets
        if is_listed and frame[bucket_set.column_name].nunique() == 1
    ]
    model = _add_unused_columns(model, raw.feature_names, constant)
    sample = data.parse_rows(raw.source, model)
    if predict and sample.logged_predictions is not None:
        tolerance = _SERVING_TOLERANCE * np.abs(targets).max()
        is_mismatch = exceeds_rounding_error(sample.logged_predictions, predictions, tolerance)
        validate_logged_predictions(sample, is_mismatch)
    fidelity_note = (
        f"{reason} Buckets and SHAP values come from a surrogate, which explains "
        f"{model.fidelity:.1%} of the variance of the predictions on held-out rows "
        f"(R² {model.fidelity:.3f})."
    )
    indices = np.sort(rng.permutation(len(sample))[:SAMPLE_ROW_COUNT])
    return ValidatedModel(model, sample.take(indices), [fidelity_note, *features.notes])


def _resolve_predict_function(
    served: object, raw: RawSample, settings: FitSettings
) -> tuple[RawSample, PredictFunction | None]:
    """Return the rows as the served object takes them, and its predict function if it is usable."""
    if settings.offset_column and not settings.prediction_columns:
        raise InputError(
            "offset_column requires prediction_column for a model that cannot be read exactly, "
            "since it is unknown how that model applies an offset.",
            code="prediction_column_required",
        )
    if served is None or settings.offset_column:
        raw.require_columns(raw.feature_names)
        return raw, None
    try:
        raw, convert = raw.adapt_to(served, settings.timezone)
    except ModelError:
        raw.require_columns(raw.feature_names)
        raise
    return raw, partial(compute_predictions, served, convert)


def _validate_targets(predictions: np.ndarray) -> None:
    if len(predictions) < _MIN_ROW_COUNT:
        raise InputError(
            f"The model requires a surrogate, so the reference must have at least {_MIN_ROW_COUNT} "
            f"rows with a prediction; got {len(predictions)}.",
            code="too_few_rows",
        )
    if not np.ptp(predictions, axis=0).any():
        raise InputError(
            "Every row of the reference has the same prediction, so no surrogate can be fitted.",
            code="constant_predictions",
        )


def _generate_examples(
    predict: PredictFunction,
    real: Examples,
    raw: RawSample,
    names: list[str],
    objective: Objective,
    rng: np.random.Generator,
) -> list[Examples]:
    """Vary the columns `names` in synthetic rows, which show how the model treats a null."""
    if not names:
        return []
    min_count, max_count = (int(ratio * len(real.frame)) for ratio in _SYNTHETIC_RATIO_RANGE)
    row_count = min(max(_TARGET_ROW_COUNT - len(real.frame), min_count), max_count)
    vocabularies = {name: raw.vocabularies[name] for name in names}
    synthetic = generate_synthetic_rows(predict, real.frame, vocabularies, row_count, rng)
    try:
        predictions = predict(synthetic)
    except ModelError:  # The model may reject an impossible combination of values.
        return []
    is_finite = np.isfinite(predictions).all(axis=1)
    # Unclipped, a few rows far outside the reference's range would outweigh all the others.
    minimum = real.margins.min(axis=0)
    maximum = real.margins.max(axis=0)
    margins = compute_margins(objective, predictions[is_finite])
    return [
        Examples(synthetic[is_finite], margins.clip(2 * minimum - maximum, 2 * maximum - minimum))
    ]


def _select_forest(
    bucket_sets: list[BucketSet],
    training: Dataset,
    holdout: Dataset,
    objective: Objective,
    seed: int,
) -> Model:
    """Return the first forest that reaches the target fidelity, or else the best one."""
    variance = max(holdout.margins.var(axis=0).sum(), np.finfo(float).tiny)
    models = []
    for parameters in _BOOSTING_PARAMETERS:
        model = _train_forest(bucket_sets, training, objective, parameters, seed)
        values = list(holdout.features.T[model.columns.used_indices])
        rows = RowChunk(values, np.arange(len(holdout.features)))
        errors = model.forest.compute_margins(rows.find_buckets(model)) - holdout.margins
        fidelity = 1 - (errors**2).mean(axis=0).sum() / variance
        models.append(replace(model, surrogate_fidelity=float(fidelity)))
        if fidelity >= _TARGET_FIDELITY:
            break
    return max(models, key=lambda model: model.fidelity)


def _train_forest(
    bucket_sets: list[BucketSet],
    dataset: Dataset,
    objective: Objective,
    parameters: BoostingParameters,
    seed: int,
) -> Model:
    import xgboost

    feature_types = list_feature_types(bucket_sets)
    options = {
        "max_depth": parameters.max_depth,
        "eta": parameters.learning_rate,
        "min_child_weight": 3,
        "base_score": 0,
        "seed": seed,
        "nthread": get_thread_count(),
    }
    # XGBoost's minimum gain is absolute, and it computes in float32, so targets are standardized.
    means = dataset.margins.mean(axis=0)
    scale = float(dataset.margins.std(axis=0).max())
    matrix = xgboost.DMatrix(dataset.features, feature_types=feature_types, enable_categorical=True)
    trees = []
    for output, targets in enumerate(((dataset.margins - means) / scale).T):
        matrix.set_label(targets)
        tree_model = read_trees(xgboost.train(options, matrix, parameters.tree_count))
        for tree in tree_model.trees:
            trees.append(replace(tree, values=tree.values * scale, first_output=output))
    # The extra name keeps unseen categories at the code that they were trained with.
    category_names = {
        index: [*bucket_set.categories, ""]
        for index, bucket_set in enumerate(bucket_sets)
        if bucket_set.categories is not None
    }
    tree_model = replace(
        tree_model,
        trees=trees,
        base_margins=means,
        objective=objective,
        category_names=category_names,
    )
    model = build_model(tree_model, [bucket_set.name for bucket_set in bucket_sets])
    with_edges = [
        replace(bucket_set, edges=trained.edges)
        for bucket_set, trained in zip(bucket_sets, model.columns.bucket_sets, strict=True)
    ]
    return replace(model, columns=replace(model.columns, bucket_sets=with_edges))


def _build_fidelity_error(
    fidelity: float, reason: str, notes: list[str], has_model: bool, row_count: int
) -> ModelError:
    if has_model:
        advice = (
            "Pass the model without the steps that prevent an exact reading, and data with the "
            "columns that those steps compute."
        )
    else:
        advice = (
            "Check that features lists every input, and that the predictions are aligned with "
            "their rows and come from one model."
        )
    # More rows cannot replace a column that is left out, or be used beyond the maximum.
    if not notes and row_count < _MAX_ROW_COUNT / _MIN_GROWTH_FACTOR:
        advice += f" Or pass a larger reference: up to {_MAX_ROW_COUNT:,} rows are used."
    return ModelError(
        f"{reason} The surrogate's fidelity (R² on held-out rows) must be at least "
        f"{_MIN_FIDELITY}; got {max(fidelity, -1):.2f}. {' '.join([*notes, advice])}",
        code="low_surrogate_fidelity",
    )


def _add_unused_columns(model: Model, names: list[str], watched_names: list[str]) -> Model:
    """Extend the model to the raw columns `names`, of which it was trained on a subset.

    :param watched_names: Features that are read and checked, although no tree splits on them.
    """
    by_column = defaultdict(list)
    for bucket_set in model.columns.bucket_sets:
        by_column[bucket_set.column_name].append(bucket_set)
    bucket_sets = [
        bucket_set
        for name in names
        for bucket_set in by_column[name] or [BucketSet(name, np.empty(0))]
    ]
    indices = {bucket_set.name: index for index, bucket_set in enumerate(bucket_sets)}
    used_names = dict.fromkeys(model.columns.used_names + watched_names)
    return replace(model, columns=Columns(bucket_sets, [indices[name] for name in used_names]))
