"""Read a pipeline exactly, by folding its steps into its trees."""

from functools import partial

import numpy as np
import pandas as pd

from swift_airflow.core.rows import RowChunk
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import ModelError
from swift_airflow.models.output_transforms import apply_output_transforms
from swift_airflow.models.pipelines.folding import fold_pipeline
from swift_airflow.models.pipelines.precision import infer_input_dtypes
from swift_airflow.models.pipelines.probing import PipelineSteps
from swift_airflow.models.prediction import (
    PredictFunction,
    compute_predictions,
)
from swift_airflow.models.raw_frames import RawSample, inject_fault, list_fault_values
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.trees import TreeModel
from swift_airflow.models.reference_sampling import (
    SAMPLE_ROW_COUNT,
    ReferenceData,
    build_strided_slice,
)
from swift_airflow.models.validation.feature_order import validate_feature_order
from swift_airflow.models.validation.offsets import prepare_for_offsets
from swift_airflow.models.validation.predictions import (
    ValidatedModel,
    find_prediction_mismatch,
    validate_known_categories,
)
from swift_airflow.models.vocabularies import StepVocabulary
from swift_airflow.models.wrappers import UnwrappedEstimator
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import encode_feature

_FAULT_ROW_COUNT = 50


def read_pipeline(
    unwrapped: UnwrappedEstimator, trees: TreeModel, data: ReferenceData
) -> ValidatedModel:
    """Build one forest over the raw columns, and compare predictions on the reference.

    :raises UnsupportedModelError: If no such forest equals the pipeline.
    """
    raw = RawSample.from_reference(unwrapped, unwrapped.steps, data, SAMPLE_ROW_COUNT)
    try:
        # A column that no tree splits on need not be in the reference, even if a step requires it.
        raw, convert = raw.fill_missing_columns().adapt_to(unwrapped.served, data.settings.timezone)
        frame = raw.frame
        predict = partial(compute_predictions, unwrapped.served, convert)
        expected = predict(frame)
    except ModelError as error:
        if raw.missing_columns:  # Zeros were rejected. `fit_surrogate` reports the columns.
            raise UnsupportedModelError("The reference lacks some of its columns.") from error
        raise
    vocabularies = {name: raw.vocabularies.get(name, []) for name in raw.feature_names}
    steps = PipelineSteps.from_transform(
        lambda rows: unwrapped.transform(convert(rows)), trees, frame
    )
    dtypes, precision_notes = infer_input_dtypes(frame, predict, steps, raw, data)
    if dtypes:
        frame = frame.astype(dtypes)
        expected = predict(frame)
    model, folding_notes = fold_pipeline(steps, frame, vocabularies, data.settings)
    raw.require_columns([buckets.column_name for buckets in model.columns.used_bucket_sets])
    model = apply_output_transforms(model, unwrapped)
    sample = data.parse_rows(raw.source, model)
    validate_known_categories(model, sample)
    if mismatch := find_prediction_mismatch(model, sample, expected, unwrapped.estimator):
        raise UnsupportedModelError(
            f"Its steps are not element-wise: the folded model differs {mismatch}."
        )
    _validate_fault_handling(model, predict, frame, vocabularies, unwrapped.estimator)
    model = prepare_for_offsets(model, unwrapped, trees, data.settings)
    if raw.is_order_unverified:
        validate_feature_order(model, sample, raw.source)
    return ValidatedModel(model, sample, precision_notes + folding_notes)


def _validate_fault_handling(
    model: Model,
    predict: PredictFunction,
    frame: pd.DataFrame,
    vocabularies: dict[str, list[StepVocabulary]],
    estimator: object,
) -> None:
    """Compare predictions on faulty rows: KNNImputer, for one, mixes columns only for a null."""
    rows = frame.iloc[build_strided_slice(len(frame), _FAULT_ROW_COUNT)].reset_index(drop=True)
    bucket_sets = model.columns.used_bucket_sets

    def encode_column(bucket_set: BucketSet, frame: pd.DataFrame) -> np.ndarray:
        return encode_feature(bucket_set, to_arrow(frame[bucket_set.column_name]))[0]

    encoded = [encode_column(bucket_set, rows) for bucket_set in bucket_sets]
    for name in dict.fromkeys(bucket_set.column_name for bucket_set in bucket_sets):
        for fault in list_fault_values(frame[name], vocabularies[name]):
            faulty = rows.assign(
                **{name: inject_fault(rows, name, np.ones(len(rows), bool), fault)}
            )
            try:
                expected = predict(faulty)
            except ModelError:  # There is no prediction to compare with.
                continue
            values = [
                encode_column(bucket_set, faulty) if bucket_set.column_name == name else original
                for bucket_set, original in zip(bucket_sets, encoded, strict=True)
            ]
            chunk = RowChunk(values, np.arange(len(rows)))
            if find_prediction_mismatch(model, chunk, expected, estimator):
                raise UnsupportedModelError(
                    f"Its steps' output for a null or unseen value of {name!r} varies by row."
                )
