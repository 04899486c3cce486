"""Convert the user's estimator to a Model that is validated on the reference."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from swift_airflow.core.rows import RowChunk
from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.feature_binding import (
    bind_features,
    resolve_features,
    validate_signature_order,
)
from swift_airflow.models.output_transforms import apply_output_transforms
from swift_airflow.models.pipelines.reader import read_pipeline
from swift_airflow.models.prediction import InputConverter, build_predict_function
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.forest_builder import build_model
from swift_airflow.models.readers.registry import find_point_output, get_library_name, read_model
from swift_airflow.models.readers.trees import MAX_INPUT_VALUE, TreeModel
from swift_airflow.models.reference_sampling import (
    SAMPLE_ROW_COUNT,
    ReferenceData,
    SampledSource,
    build_strided_slice,
)
from swift_airflow.models.surrogate.fitting import fit_surrogate
from swift_airflow.models.timestamps import bind_epoch_features
from swift_airflow.models.validation.feature_order import validate_feature_order
from swift_airflow.models.validation.offsets import (
    prepare_for_offsets,
    supports_offsets,
    validate_no_offsets,
)
from swift_airflow.models.validation.predictions import (
    ValidatedModel,
    find_prediction_mismatch,
    validate_category_order,
    validate_known_categories,
    validate_logged_predictions,
)
from swift_airflow.models.validation.sentinels import validate_sentinels
from swift_airflow.models.wrappers import (
    UnwrappedEstimator,
    get_decision_threshold,
    unwrap_estimator,
)
from swift_airflow.sources.frames import FrameSource

_COMPARISON_ROW_COUNT = 1000
_POINT_OUTPUT_NOTE = (
    "The model predicts a distribution. Only its central value, the output at index {}, is "
    "monitored."
)


def convert_and_validate_model(estimator: object, data: ReferenceData) -> ValidatedModel:
    """Read an estimator exactly if possible, and otherwise fit a surrogate to it.

    :param estimator: The served object, or None if there are only logged predictions.
    """
    if estimator is None and not data.settings.prediction_columns:
        raise InputError(
            "model is None and prediction_column is not set. Pass a model, or the column of its "
            "logged predictions.",
            code="model_required",
        )
    unwrapped = unwrap_estimator(estimator)
    if estimator is None:
        return fit_surrogate(unwrapped, data, "There is no model, only its logged predictions.")
    try:
        validated = _read_exact_model(unwrapped, data)
    except UnsupportedModelError as error:
        validated = fit_surrogate(unwrapped, data, f"The model cannot be read exactly. {error}")
    threshold = get_decision_threshold(unwrapped, validated.model.objective)
    notes = validated.notes
    if (point_output := find_point_output(unwrapped.estimator)) is not None:
        notes = [*notes, _POINT_OUTPUT_NOTE.format(point_output)]
    model = replace(validated.model, decision_threshold=threshold)
    return replace(validated, model=model, notes=notes)


def convert_model(estimator: object, table: pa.Table) -> Model:
    """Convert an estimator to its exact forest, given a table that has its features."""
    unwrapped = unwrap_estimator(estimator)
    settings = FitSettings()
    data = ReferenceData(FrameSource(table), None, None, settings)
    if unwrapped.estimator is not estimator:
        return _read_exact_model(unwrapped, data).model
    trees = read_model(estimator)
    names = resolve_features(trees.feature_names, trees.feature_count, data).names
    return build_model(bind_features(trees, names, table, settings), names)


def _read_exact_model(unwrapped: UnwrappedEstimator, data: ReferenceData) -> ValidatedModel:
    read = read_pipeline if unwrapped.steps else _read_tree_estimator
    trees = read_model(unwrapped.estimator)
    validated = read(unwrapped, trees, data)
    model = validated.model
    sample = validated.sample
    if sample.logged_predictions is not None:
        margins = sample.compute_margins(model, sample.find_buckets(model))
        is_mismatch = model.find_mismatches(sample.logged_predictions, margins)
        validate_logged_predictions(sample, is_mismatch)
    elif not data.settings.served_without_offset and supports_offsets(model, unwrapped):
        notes = validate_no_offsets(model, sample, trees, data)
        return replace(validated, notes=validated.notes + notes)
    return validated


def _read_tree_estimator(
    unwrapped: UnwrappedEstimator, trees: TreeModel, data: ReferenceData
) -> ValidatedModel:
    """Convert an estimator without pipeline steps, and compare predictions on the reference."""
    settings = data.settings
    validate_signature_order(trees, data)
    features = resolve_features(trees.feature_names, trees.feature_count, data)
    names = features.names
    head = features.head
    if set(data.signature.dtypes) == {"float32"} and not settings.input_dtype:
        settings = replace(settings, input_dtype="float32")
    trees = bind_features(trees, names, head, settings)
    model = apply_output_transforms(build_model(trees, names), unwrapped)
    model, epoch_scales = bind_epoch_features(model, head)
    bucket_sets = model.columns.used_bucket_sets
    numeric = [bucket_set.name for bucket_set in bucket_sets if bucket_set.is_numeric_column]
    unparsed = [bucket_set.name for bucket_set in bucket_sets if not bucket_set.is_numeric_column]
    unused = sorted(set(names) - set(numeric)) if features.is_order_unverified else []
    source = data.sample_source(head, numeric, unparsed + unused, SAMPLE_ROW_COUNT)
    sample = data.parse_rows(source, model)
    validate_known_categories(model, sample)

    subset = build_strided_slice(len(sample), _COMPARISON_ROW_COUNT)
    frame = _build_input_frame(trees, model, source, sample, subset, settings)
    for name, scale in epoch_scales.items():
        frame.iloc[:, names.index(name)] *= scale
    converters = _list_input_converters(unwrapped, trees, settings)
    expected = build_predict_function(unwrapped.served, frame, converters)(frame)
    mismatch = find_prediction_mismatch(model, sample.take(subset), expected, unwrapped.estimator)
    if mismatch:
        raise _build_mismatch_error(unwrapped, mismatch)

    model = prepare_for_offsets(model, unwrapped, trees, settings)
    if features.is_order_unverified:
        validate_feature_order(model, sample, source)
    validate_category_order(model, sample, trees.inferred_order_features)
    notes = validate_sentinels(model, sample) if trees.is_sentinel_unknown else []
    return ValidatedModel(model, sample, notes)


def _list_input_converters(
    unwrapped: UnwrappedEstimator, trees: TreeModel, settings: FitSettings
) -> list[InputConverter]:
    """List the input formats that the estimator may accept, the most likely first."""
    if trees.category_objects:  # scikit-learn encodes the categories itself.
        return [pd.DataFrame.copy, partial(np.array, dtype=object)]
    # A model that stores no category names accepts only their codes.
    if settings.categories or trees.inferred_order_features:
        return [_to_code_array]
    # The libraries validate a frame column by column, which takes longer than predicting.
    if _is_library_class(unwrapped) and not (trees.category_names or trees.category_codes):
        return [pd.DataFrame.to_numpy, pd.DataFrame.copy]
    return [pd.DataFrame.copy, _to_code_array]


def _build_input_frame(
    trees: TreeModel,
    model: Model,
    source: SampledSource,
    sample: RowChunk,
    subset: slice,
    settings: FitSettings,
) -> pd.DataFrame:
    """Build a subset of the sample as serving passes it: raw numbers, and categories by name."""
    rows = sample.take(subset)
    parsed = dict(zip(model.columns.used_indices, rows.values, strict=True))
    columns: dict[int, np.ndarray | pd.Categorical] = {}
    for index, name in enumerate(model.columns.names):
        categories = trees.category_objects.get(index, trees.category_names.get(index))
        if categories is not None:
            codes = parsed.get(index, np.zeros(len(rows)))
            # A cast to the training categories makes any other value null.
            codes = np.where(codes < len(categories), codes, -1).astype(int)
            columns[index] = pd.Categorical.from_codes(codes, pd.Index(categories))
        elif index in parsed:
            # Parsing masks the model's sentinel, and renumbers codes that have no names.
            has_model_sentinel = settings.missing is None and index in trees.missing_ranges
            is_altered = has_model_sentinel or index in trees.category_codes
            is_altered &= model.columns.bucket_sets[index].time_part is None
            values = source.read_floats(name)[subset] if is_altered else parsed[index]
            values = values.clip(-MAX_INPUT_VALUE, MAX_INPUT_VALUE)
            columns[index] = values.astype(settings.input_dtype or np.float64)
        else:  # No tree splits on it, so the reference need not have it.
            columns[index] = np.zeros(len(rows))
    # pandas builds a frame from one array many times faster than from its columns.
    has_categories = any(isinstance(column, pd.Categorical) for column in columns.values())
    frame = pd.DataFrame(columns if has_categories else np.array(list(columns.values())).T)
    return frame.set_axis(trees.feature_names, axis=1) if trees.feature_names else frame


def _to_code_array(frame: pd.DataFrame) -> np.ndarray:
    columns = [
        column.cat.codes.replace(-1, np.nan) if column.dtype == "category" else column
        for _, column in frame.items()
    ]
    return np.column_stack(columns).astype(np.float64)


def _is_library_class(unwrapped: UnwrappedEstimator) -> bool:
    """Return whether the served object is a library's model, and not a wrapper or a subclass."""
    served = unwrapped.served
    package = type(served).__module__.partition(".")[0]
    return served is unwrapped.estimator and package == get_library_name(served)


def _build_mismatch_error(unwrapped: UnwrappedEstimator, mismatch: str) -> ModelError:
    # A wrapper or a subclass may change predictions. In a library class, a mismatch is a bug.
    if not _is_library_class(unwrapped):
        return UnsupportedModelError(f"Its predictions differ from those of its trees {mismatch}.")
    return ModelError(
        f"The converted model's predictions differ from its library's {mismatch}, so it cannot "
        "be monitored exactly. Unless its file is corrupt, report the library's version and the "
        "model's parameters as a bug.",
        code="model_conversion_mismatch",
    )
