"""Apply and detect offsets (`base_margin`, `init_score`, `baseline`), which no model stores."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from swift_airflow.core.rows import RowChunk
from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.output_transforms import compute_logits
from swift_airflow.models.raw_frames import is_numeric_data
from swift_airflow.models.readers.trees import TreeModel
from swift_airflow.models.reference_sampling import (
    SAMPLE_ROW_COUNT,
    ReferenceData,
    build_strided_slice,
)
from swift_airflow.models.validation.predictions import (
    MIN_LABEL_COUNT,
    compute_labelled_losses,
    is_loss_lower,
    is_mean_significant,
)
from swift_airflow.models.wrappers import UnwrappedEstimator
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import parse_numbers, to_floats
from swift_airflow.sources.stream import RowStream

_LOCATION_LOSSES = ("tweedie_deviance", "squared_error", "absolute_error")
# Ratios between the mean label and the mean prediction of a count or an amount.
_NOTE_RATIO = 1.25
_ERROR_RATIO = 1.6
# A smaller initial step may come from row subsampling. For an identity link, in label deviations.
_MIN_INITIAL_STEP = 0.05
_MAX_CANDIDATE_COUNT = 100
_MIN_GAIN = 0.01
_NO_OFFSET_ADVICE = (
    "If serving adds none, pass served_without_offset=True (--served-without-offset)."
)
_OFFSET_NAMES = "base_margin, init_score or a baseline"


def supports_offsets(model: Model, unwrapped: UnwrappedEstimator) -> bool:
    return model.output_count == 1 and not (unwrapped.calibrators or unwrapped.target_transformers)


def prepare_for_offsets(
    model: Model, unwrapped: UnwrappedEstimator, trees: TreeModel, settings: FitSettings
) -> Model:
    """Return the exact model such that a row's offset is added to its margin."""
    if settings.offset_column is None:
        return model
    if not supports_offsets(model, unwrapped):
        raise InputError(
            "offset_column requires a model with one output, and without a calibrator or a "
            "transformed target. Omit the model and offset_column, and pass prediction_column.",
            code="offset_not_supported",
        )
    if not trees.offset_replaces_base:
        return model
    return replace(model, forest=replace(model.forest, intercept=np.zeros(1)))


def validate_no_offsets(
    model: Model, sample: RowChunk, trees: TreeModel, data: ReferenceData
) -> list[str]:
    """Reject a model that evidently needs an offset that it was not given. Returns any notes.

    Offsets change the loss but not the drift, so an unlabelled reference is accepted.
    """
    if sample.labels is None or sample.offsets is not None:
        return []
    is_unknown = trees.trained_with_offsets is None
    if trees.trained_with_offsets is not False and (
        name := _find_offset_column(model, trees, data)
    ):
        raise ModelError(
            f"The model fits the labels far better with {name} as its offset, so it appears to "
            f"have been trained with {_OFFSET_NAMES}. Pass a column of those values as "
            f"offset_column. {_NO_OFFSET_ADVICE}",
            code="offset_column_required",
        )
    notes = _validate_mean_prediction(model, sample)
    if trees.trained_with_offsets or (is_unknown and _has_repeated_step(model, sample, trees)):
        raise ModelError(
            f"The model's first tree shows that it was trained with {_OFFSET_NAMES}. Store that in "
            f"a column and pass offset_column. {_NO_OFFSET_ADVICE}",
            code="offset_column_required",
        )
    return notes


def _has_repeated_step(model: Model, sample: RowChunk, trees: TreeModel) -> bool:
    """Return whether the first tree shifted all margins, and the reference needs that undone.

    From the mean label's margin there is no shift to learn. Offsets replace that margin.
    """
    assert sample.labels is not None
    step = trees.initial_step
    if model.objective.link == "identity":
        unit = float(np.nanstd(sample.labels))
    else:
        unit = 1.0
        step = float(np.clip(step, -1, 1))  # A Newton step overshoots far from the optimum.
    if not abs(step) > _MIN_INITIAL_STEP * unit:
        return False
    margins = sample.compute_margins(model, sample.find_buckets(model))
    losses = compute_labelled_losses(model, sample, margins - step / 2)
    return is_loss_lower(losses, compute_labelled_losses(model, sample, margins))


def _find_offset_column(model: Model, trees: TreeModel, data: ReferenceData) -> str | None:
    """Name a column of the reference, or its link, that completes the margin with a weight of 1."""
    head = data.read_head([])
    used_names = [bucket_set.column_name for bucket_set in model.columns.used_bucket_sets]
    features = match_names(used_names, head.column_names).values()
    names = [name for name in head.column_names if name not in features]
    names = [name for name in names if is_numeric_data(head[name])][:_MAX_CANDIDATE_COUNT]
    if not names:
        return None
    stream = RowStream(data.source, model, None, data.label_column, extra_columns=names)
    try:
        rows, raw = next(stream.iter_with_raw_chunks())
    except InputError:  # Only some files have such a column, so it is no offset.
        return None
    subset = build_strided_slice(len(rows), SAMPLE_ROW_COUNT // 2)
    rows = rows.take(subset)
    margins = rows.compute_margins(model, rows.find_buckets(model))
    base = model.forest.intercept if trees.offset_replaces_base else 0
    for name in names:
        with suppress(InputError), np.errstate(all="ignore"):
            values = to_floats(parse_numbers(raw.table[name], raw.decimal_mark))[subset, None]
            candidates = {repr(name): values}
            if model.objective.link == "exp":
                candidates[f"the logarithm of {name!r}"] = np.log(values)
            elif model.objective.link == "logistic":
                candidates[f"the logit of {name!r}"] = compute_logits(values)
            for description, offsets in candidates.items():
                if np.isfinite(offsets).all() and _is_offset(model, rows, margins, offsets - base):
                    return description
    return None


def _is_offset(model: Model, rows: RowChunk, margins: np.ndarray, shifts: np.ndarray) -> bool:
    """Return whether the loss is lowest near `margins + shifts`, both (rows, 1)."""
    compute_losses = partial(compute_labelled_losses, model, rows)
    losses = compute_losses(margins + shifts)
    if not np.ptp(shifts) or not is_loss_lower(losses, compute_losses(margins), _MIN_GAIN):
        return False
    # The last one excludes a column that predicts the label without the trees, as a copy does.
    alternatives = [margins + shifts / 2, margins + 1.5 * shifts, margins.mean() + shifts]
    return all(losses.mean() < compute_losses(other).mean() for other in alternatives)


def _validate_mean_prediction(model: Model, sample: RowChunk) -> list[str]:
    """Reject a model whose bias suggests an omitted offset. Returns a note for a smaller bias."""
    objective = model.objective
    if sample.labels is None or objective.loss not in _LOCATION_LOSSES:
        return []
    has_label = ~np.isnan(sample.labels)
    labels = sample.labels[has_label]
    if len(labels) < MIN_LABEL_COUNT:
        return []
    margins = model.forest.compute_margins(sample.take(has_label).find_buckets(model))
    predictions = objective.predict(margins)[:, 0]
    residuals = labels - predictions
    if not is_mean_significant(residuals):
        return []
    if objective.loss != "tweedie_deviance" and objective.link == "identity":
        bias = abs(residuals.mean())
        # Even a median is within one standard deviation of the mean.
        is_error = bias > max(labels.std(), residuals.std())
        needs_note = bias > residuals.std()
    elif objective.loss == "tweedie_deviance" and objective.link == "exp" and labels.mean() > 0:
        ratio = max(labels.mean() / predictions.mean(), predictions.mean() / labels.mean())
        is_error = ratio > _ERROR_RATIO
        needs_note = ratio > _NOTE_RATIO
    else:
        return []
    message = (
        f"On the reference, the mean prediction is {predictions.mean():.3g} and the mean label is "
        f"{labels.mean():.3g}. If the model was trained with {_OFFSET_NAMES}, such as the "
        "logarithm of an exposure, store that in a column and pass offset_column."
    )
    if is_error:
        raise ModelError(f"{message} {_NO_OFFSET_ADVICE}", code="prediction_bias")
    return [message] if needs_note else []
