"""Call the user's estimator on raw rows."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from swift_airflow.concurrency import split_range
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.registry import find_point_output, get_library_name
from swift_airflow.models.wrappers import unwrap_estimator

# From raw rows to the input format that an estimator accepts.
type InputConverter = Callable[[pd.DataFrame], pd.DataFrame | np.ndarray]
# From raw rows to predictions, (rows, outputs).
type PredictFunction = Callable[[pd.DataFrame], np.ndarray]

PREDICTION_CHUNK_ROWS = 2000  # A dense one-hot encoding of a chunk must fit in memory.
_TRIAL_ROW_COUNT = 200
_QUOTED_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|\[[^\]'"]*\]""")


def build_predict_function(
    estimator: Any, frame: pd.DataFrame, converters: Sequence[InputConverter] = ()
) -> PredictFunction:
    """Bind `compute_predictions` to the first converter whose output the estimator accepts."""
    converter = find_input_converter(estimator, frame, converters)
    return partial(compute_predictions, estimator, converter)


def compute_predictions(estimator: Any, convert: InputConverter, frame: pd.DataFrame) -> np.ndarray:
    """Compute probabilities or values, (rows, outputs). Two classes give one output.

    So does a predicted distribution: its mean or median.

    :raises ModelError: If the estimator raises an exception.
    """
    try:
        with suppress_warnings():
            chunks = [
                _call_estimator(estimator, convert(frame.iloc[start:stop].reset_index(drop=True)))
                for start, stop in split_range(len(frame), PREDICTION_CHUNK_ROWS)
            ]
            predictions = np.concatenate(chunks).astype(np.float64).reshape(len(frame), -1)
    except MemoryError:
        raise
    except Exception as error:  # User code can raise anything.
        raise ModelError(
            f"The model cannot predict on the reference: {_redact_error(error, frame)}",
            code="prediction_failed",
        ) from None
    if predictions.shape[1] == 1:
        return predictions
    point_output = find_point_output(unwrap_estimator(estimator).estimator)
    return predictions if point_output is None else predictions[:, [point_output]]


def find_input_converter(
    estimator: Any, frame: pd.DataFrame, converters: Sequence[InputConverter] = ()
) -> InputConverter:
    """Return the first converter whose output the estimator accepts.

    :param converters: By default the common formats, as a data file does not record the served one.
    """
    defaults = (pd.DataFrame.copy, _decode_categoricals, _encode_text_columns, _to_array)
    errors = []
    for converter in converters or defaults:
        try:
            compute_predictions(estimator, converter, frame.iloc[:_TRIAL_ROW_COUNT])
        except ModelError as error:
            errors.append(error)
        else:
            return converter
    raise errors[0]


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress an estimator's warnings, which concern rows that the user never passed to it."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def _call_estimator(estimator: Any, rows: pd.DataFrame | np.ndarray) -> np.ndarray:
    if get_library_name(estimator) == "xgboost" and hasattr(estimator, "inplace_predict"):
        import xgboost

        feature_types = estimator.feature_types if isinstance(rows, np.ndarray) else None
        matrix = xgboost.DMatrix(rows, feature_types=feature_types, enable_categorical=True)
        return estimator.predict(matrix, validate_features=False)
    if hasattr(estimator, "predict_proba"):
        probabilities = np.asarray(estimator.predict_proba(rows))
        return probabilities[:, 1] if probabilities.shape[1:] == (2,) else probabilities
    if hasattr(estimator, "decision_function"):
        return np.asarray(estimator.decision_function(rows))
    predictions = np.asarray(estimator.predict(rows))
    if isinstance(predictions.flat[0], str):
        raise TypeError("predict must return probabilities or numbers; got class names")
    return predictions


def _decode_categoricals(frame: pd.DataFrame) -> pd.DataFrame:
    categorical = frame.select_dtypes("category")
    return frame.assign(**{name: np.asarray(frame[name]) for name in categorical})


def _encode_text_columns(frame: pd.DataFrame) -> pd.DataFrame:
    names = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_string_dtype(dtype)]
    return frame.astype(dict.fromkeys(names, "category"))


def _to_array(frame: pd.DataFrame) -> np.ndarray:
    return frame.to_numpy(copy=True)


def _redact_error(error: Exception, frame: pd.DataFrame) -> str:
    """Format an error's first lines, with any quoted text but column names removed."""

    def redact_match(match: re.Match[str]) -> str:
        return match[0] if match[0][1:-1] in frame.columns else "..."

    text = " ".join(str(error).strip().splitlines()[:3])
    return f"{type(error).__name__}: {_QUOTED_PATTERN.sub(redact_match, text)[:300]}"
