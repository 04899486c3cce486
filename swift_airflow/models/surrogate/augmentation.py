"""Generate synthetic rows, so that a surrogate learns the model beyond the reference."""

from contextlib import suppress

import numpy as np
import pandas as pd

from swift_airflow.exceptions import ModelError
from swift_airflow.models.prediction import PredictFunction
from swift_airflow.models.raw_frames import inject_fault, is_numeric_column, list_fault_values
from swift_airflow.models.vocabularies import StepVocabulary, find_best_vocabulary

_SWAP_FRACTION = 0.3
_FAULT_FRACTION = 0.3  # Of the synthetic rows. Each has a probe value in one column.
_TRIAL_ROW_COUNT = 300
_PROBE_OFFSETS = (-1, -0.1, 0.1, 1)  # From a constant number, in units of max(|constant|, 1).
_MAX_PROBE_CATEGORIES = 10


def find_influential_columns(
    predict: PredictFunction, frame: pd.DataFrame, vocabularies: dict[str, list[StepVocabulary]]
) -> list[str]:
    """Return the columns whose values change a prediction, unlike an id that a pipeline drops."""
    rows = frame.iloc[:_TRIAL_ROW_COUNT].reset_index(drop=True)
    baseline = predict(rows)
    names = []
    for name, column in frame.items():
        # Distinct values are equally likely, so that a rare flag is also tried.
        values = column.drop_duplicates().sample(len(rows), replace=True, random_state=0)
        values = values.reset_index(drop=True)
        if column.nunique() <= 1:
            probes = _list_probe_values(predict, frame, name, vocabularies[name])
            for index, probe in enumerate(probes):
                mask = np.arange(len(rows)) % (len(probes) + 1) == index
                values = inject_fault(rows.assign(**{name: values}), name, mask, probe)
        perturbed = rows.assign(**{name: values})
        if not np.allclose(predict(perturbed), baseline, rtol=1e-9, atol=0, equal_nan=True):
            names.append(name)
    return names


def generate_synthetic_rows(
    predict: PredictFunction,
    frame: pd.DataFrame,
    vocabularies: dict[str, list[StepVocabulary]],
    row_count: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Resample rows, swap values between them, and inject probe values.

    :param vocabularies: Its keys are the columns to vary.
    """
    base_indices = rng.integers(len(frame), size=row_count)
    rows = frame.iloc[base_indices].reset_index(drop=True)
    faulty_columns = rng.integers(int(len(vocabularies) / _FAULT_FRACTION), size=row_count)
    for column_index, name in enumerate(vocabularies):
        donor_indices = rng.integers(len(frame), size=row_count)
        indices = np.where(rng.random(row_count) < _SWAP_FRACTION, donor_indices, base_indices)
        rows[name] = frame[name].iloc[indices].reset_index(drop=True)
        probes = _list_probe_values(predict, frame, name, vocabularies[name])
        probe_indices = rng.integers(max(len(probes), 1), size=row_count)
        for probe_index, probe in enumerate(probes):
            mask = (faulty_columns == column_index) & (probe_indices == probe_index)
            rows[name] = inject_fault(rows, name, mask, probe)
    return rows


def _list_probe_values(
    predict: PredictFunction, frame: pd.DataFrame, name: str, vocabularies: list[StepVocabulary]
) -> list[object]:
    """List the values that the model accepts, among those that the reference may not show.

    They are a null, an unseen category and, for a constant column, other values of its type.
    """
    column = frame[name]
    candidates = list_fault_values(column, vocabularies)
    if column.nunique() <= 1:
        candidates += _list_alternative_values(column, vocabularies)
    trial_rows = frame.iloc[:2].reset_index(drop=True)
    probes = []
    for value in candidates:
        trial_column = inject_fault(trial_rows, name, np.array([True, False]), value)
        with suppress(ModelError):  # The model rejects the value, so there is nothing to learn.
            predict(trial_rows.assign(**{name: trial_column}))
            probes.append(value)
    return probes


def _list_alternative_values(column: pd.Series, vocabularies: list[StepVocabulary]) -> list[object]:
    """List values for a constant column: an encoder's categories, and numbers or booleans."""
    counts = column.value_counts()
    vocabulary = find_best_vocabulary(vocabularies, counts, min_fraction=1)
    if not is_numeric_column(column):
        if pd.api.types.infer_dtype(column) == "boolean":
            return [False, True]
        return list(vocabulary.values[:_MAX_PROBE_CATEGORIES]) if vocabulary else []
    constant = float(counts.index[0]) if len(counts) else 0.0
    numbers = [constant + offset * max(abs(constant), 1) for offset in _PROBE_OFFSETS]
    codes = vocabulary.values if vocabulary and vocabulary.is_numeric else []
    return [*numbers, *codes[:_MAX_PROBE_CATEGORIES]]
