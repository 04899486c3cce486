"""Infer whether a pipeline is served float32, in which its steps round differently.

A split threshold is often a step's output for a training value. The last bit then decides the side
of the split for every row with that value.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from swift_airflow.core.drift.partition_checks import MAX_MISMATCH_FRACTION
from swift_airflow.core.trees.model import exceeds_rounding_error
from swift_airflow.exceptions import ModelError
from swift_airflow.models.mlflow import InputSignature
from swift_airflow.models.pipelines.probing import PipelineSteps
from swift_airflow.models.prediction import (
    PREDICTION_CHUNK_ROWS,
    PredictFunction,
    suppress_warnings,
)
from swift_airflow.models.raw_frames import RawSample, is_numeric_column
from swift_airflow.models.readers.trees import ThresholdRule, compute_float32_edges
from swift_airflow.models.reference_sampling import ReferenceData, build_strided_slice

_MAX_EXACT_INTEGER = 2**24  # In float32.
_ZERO_THRESHOLD = 1e-30  # LightGBM isolates zero with thresholds smaller than this.
_SHORT_MANTISSA_BITS = 32
_MANTISSA_TOLERANCE = 2.0**-17  # A few float64 ULPs, after a shift by those bits.
_MAX_VALUE_GAP = 16  # A deep node lacks many values, so its midpoints are not of adjacent ones.
_MIN_EXCESS_COUNT = 3
_MIN_Z_SCORE = 1.5  # It is low because the training type explains more thresholds by construction.

type Dtypes = dict[str, str]  # By column name.


@dataclass(frozen=True)
class _Candidate:
    """Reference rows with some columns cast, and their predictions."""

    dtypes: Dtypes
    rows: pd.DataFrame
    predictions: np.ndarray  # (rows, outputs)

    def compute_mismatch_fraction(self, predictions: np.ndarray) -> float:
        return float(exceeds_rounding_error(predictions, self.predictions).mean())


def infer_input_dtypes(
    frame: pd.DataFrame,
    predict: PredictFunction,
    steps: PipelineSteps,
    raw: RawSample,
    data: ReferenceData,
) -> tuple[Dtypes, list[str]]:
    """Return the casts that give the served types, and a note if only training indicates them.

    The evidence, by priority: `input_dtype`, logged predictions, the MLflow signature, and the
    reference's types together with the training type that the thresholds show.

    :raises ModelError: If the choice changes predictions, and nothing determines it.
    """
    subset = build_strided_slice(len(frame), PREDICTION_CHUNK_ROWS // 2)
    rows = frame.iloc[subset].reset_index(drop=True)
    widening = dict.fromkeys(frame.select_dtypes(np.float32), "float64")
    input_dtype = data.settings.input_dtype
    if input_dtype == "float64":
        return widening, []
    narrowed = _build_candidates(rows, predict, _list_float32_casts(frame))
    if input_dtype == "float32" and not narrowed:
        return {}, []
    declared = _get_signature_dtypes(frame, data.signature)
    options = narrowed[::-1]
    if input_dtype is None:
        casts = [declared or {}, widening] if widening else [declared or {}]
        options = _build_candidates(rows, predict, casts) + options

    logged = data.read_logged_predictions(raw.source)
    if logged is not None and logged.shape[1] == options[0].predictions.shape[1]:
        fractions = [option.compute_mismatch_fraction(logged[subset]) for option in options]
        if min(fractions) < max(fractions):
            return options[np.argmin(fractions)].dtypes, []
    default = options[0]
    if declared is not None and input_dtype is None:
        return default.dtypes, []
    alternatives = [
        alternative
        for alternative in narrowed
        if default.compute_mismatch_fraction(alternative.predictions)
    ]
    trained = default
    for alternative in alternatives:
        if _matches_thresholds_better(steps, alternative, trained):
            trained = alternative
    if input_dtype:
        return trained.dtypes, []
    return _resolve_undeclared(steps, default, trained, alternatives, raw)


def _resolve_undeclared(
    steps: PipelineSteps,
    stored: _Candidate,
    trained: _Candidate,
    alternatives: list[_Candidate],
    raw: RawSample,
) -> tuple[Dtypes, list[str]]:
    """Read text in the training type, and typed columns as stored, unless the type is ambiguous."""
    untyped = {*raw.untyped_columns, *raw.missing_columns}
    if trained is stored:
        reason = "The reference is text, and the trees do not show the training type"
        plausible = [
            alternative
            for alternative in alternatives
            if untyped >= set(alternative.dtypes)
            and not _matches_thresholds_better(steps, stored, alternative)
        ]
    else:
        reason = "The pipeline was trained on float32, but the reference has float64 or int64"
        plausible = [trained]
    fractions = [
        stored.compute_mismatch_fraction(alternative.predictions) for alternative in plausible
    ]
    fraction = max(fractions, default=0)
    is_text = untyped >= set(trained.dtypes)
    if fraction <= MAX_MISMATCH_FRACTION:
        return trained.dtypes if is_text else {}, []
    if trained is not stored and is_text:
        return trained.dtypes, [
            "The pipeline was trained on float32, so the reference's text is read as float32. If "
            f"serving passes float64, which changes {fraction:.0%} of the predictions, pass "
            'input_dtype="float64".'
        ]
    raise ModelError(
        f"{reason}. The steps round differently in float32 and float64, which changes "
        f"{fraction:.0%} of the predictions. Pass the type that serving uses: "
        'input_dtype="float32" or "float64" (--input-dtype).',
        code="input_dtype_required",
    )


def _build_candidates(
    rows: pd.DataFrame, predict: PredictFunction, casts: list[Dtypes]
) -> list[_Candidate]:
    """Apply each cast that the pipeline accepts."""
    candidates = []
    for dtypes in casts:
        with suppress(ModelError), suppress_warnings():
            cast_rows = rows.astype(dtypes)
            candidates.append(_Candidate(dtypes, cast_rows, predict(cast_rows)))
    return candidates


def _get_signature_dtypes(frame: pd.DataFrame, signature: InputSignature) -> Dtypes | None:
    """Return the signature's float types, or None if it does not describe these columns."""
    dtypes = signature.dtypes
    if len(dtypes) == 1 and not signature.names:  # A tensor.
        dtypes = dtypes * frame.shape[1]
    names = signature.names or list(frame)
    if len(names) != len(dtypes) or set(names).isdisjoint(frame):
        return None
    return {
        name: dtype
        for name, dtype in zip(names, dtypes, strict=True)
        if dtype in ("float32", "float64") and name in frame and is_numeric_column(frame[name])
    }


def _list_float32_casts(frame: pd.DataFrame) -> list[Dtypes]:
    """List the common casts: of the float columns, and of the integer columns too."""
    floats = [name for name, column in frame.items() if column.dtype == np.float64]
    integers = [
        name
        for name, column in frame.items()
        if column.dtype == np.int64 and column.abs().max() <= _MAX_EXACT_INTEGER
    ]
    casts = [floats, floats + integers] if integers else [floats]
    return [dict.fromkeys(columns, "float32") for columns in casts if columns]


def _matches_thresholds_better(steps: PipelineSteps, first: _Candidate, second: _Candidate) -> bool:
    """Return whether the split thresholds indicate training on `first` rather than `second`."""
    rule = steps.threshold_rule
    find_matches = (
        _find_precision_matches if steps.uses_float64 else partial(_find_threshold_matches, rule)
    )
    thresholds = [bucket_set.edges for bucket_set in steps.inner_model.columns.used_bucket_sets]
    first_matches = find_matches(thresholds, steps.compute_inputs(first.rows))
    second_matches = find_matches(thresholds, steps.compute_inputs(second.rows))
    if steps.uses_float64:
        return len(first_matches) > len(second_matches)
    # A sign test, on the thresholds that only one of the two explains.
    excess_count = len(first_matches) - len(second_matches)
    return excess_count >= max(
        _MIN_EXCESS_COUNT, _MIN_Z_SCORE * len(first_matches ^ second_matches) ** 0.5
    )


def _find_precision_matches(thresholds: list[np.ndarray], inputs: np.ndarray) -> set[object]:
    """Return the inputs whose mantissas are as long as those of their thresholds.

    The midpoint of two float32 values has a short mantissa, even when stored as float64.
    """
    nonzero = [edges[np.abs(edges) > _ZERO_THRESHOLD] for edges in thresholds]
    return {
        index
        for index, edges in enumerate(nonzero)
        if len(edges) and _has_short_mantissas(edges) == _has_short_mantissas(inputs[:, index])
    }


def _has_short_mantissas(values: np.ndarray) -> bool:
    """Return whether most distinct values fit in `_SHORT_MANTISSA_BITS`, within a few ULPs."""
    mantissas, _ = np.frexp(np.unique(values[np.isfinite(values)]))
    shifted = mantissas * 2.0**_SHORT_MANTISSA_BITS
    is_short = np.abs(shifted - np.rint(shifted)) < _MANTISSA_TOLERANCE
    return bool(2 * is_short.sum() > len(is_short))


def _find_threshold_matches(
    rule: ThresholdRule, thresholds: list[np.ndarray], inputs: np.ndarray
) -> set[object]:
    """Return each (input index, edge) that training on these inputs could have given."""
    explained: set[object] = set()
    for index, edges in enumerate(thresholds):
        with np.errstate(over="ignore", invalid="ignore"):
            candidates = np.unique(inputs[:, index].astype(np.float32)).astype(np.float64)
            if rule != "value":
                gaps = range(1, _MAX_VALUE_GAP + 1)
                candidates = (
                    np.concatenate([candidates[gap:] + candidates[:-gap] for gap in gaps]) / 2
                )
            if rule == "float32_midpoint":
                candidates = candidates.astype(np.float32)
        matches = np.intersect1d(
            edges, compute_float32_edges(candidates, inclusive=rule != "value")
        )
        explained.update((index, edge) for edge in matches)
    return explained
