"""Build pandas frames of raw reference rows for an estimator, and inject faults into them."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.feature_binding import resolve_features, validate_category_keys
from swift_airflow.models.prediction import InputConverter, find_input_converter
from swift_airflow.models.reference_sampling import ReferenceData, SampledSource
from swift_airflow.models.timestamps import detect_timestamps, parse_timestamps
from swift_airflow.models.vocabularies import (
    StepVocabulary,
    extract_vocabularies,
    find_best_vocabulary,
    format_value_key,
)
from swift_airflow.models.wrappers import UnwrappedEstimator
from swift_airflow.parsing.arrays import decode_column, is_numeric_type, is_text_type
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import NULL_LITERALS, parse_numbers, to_floats
from swift_airflow.sources.base import build_missing_columns_error
from swift_airflow.sources.stream import parse_column

UNSEEN_CATEGORY = "zq~never seen"
# A rarer value that the model does not know may be personal data, so it is not stored.
MIN_CATEGORY_ROW_COUNT = 10

_LEADING_ZERO_PATTERN = re.compile(r"0\d")  # As in a postal code, which is a category.
_NUMBER_PATTERN = re.compile(r"\d|inf", re.IGNORECASE)
_DATE_PATTERN = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}")
_BOOLEAN_LITERALS = {"true": True, "false": False}
_MAX_EXACT_INTEGER = 2**53
_MIN_VOCABULARY_COVERAGE = 0.5


@dataclass(frozen=True)
class RawSample:
    """A sample of the reference, both as stored and as the estimator receives it."""

    feature_names: list[str]  # The estimator's raw columns.
    source: SampledSource
    frame: pd.DataFrame  # The features that the reference has as scalar columns.
    vocabularies: dict[str, list[StepVocabulary]]  # By column of `frame`.
    declared_categorical: list[str]  # CatBoost's categorical features, even if they are numbers.
    untyped_columns: list[str]  # Numeric columns that are stored as text, as in a CSV file.
    is_order_unverified: bool
    missing_columns: list[str]  # The estimator's columns that the reference lacks.

    @classmethod
    def from_reference(
        cls, unwrapped: UnwrappedEstimator, steps: list[object], data: ReferenceData, max_rows: int
    ) -> Self:
        """Sample the reference, and restore the types of columns that are stored as text.

        :param steps: The fitted objects to extract vocabularies from.
        """
        settings = data.settings
        if settings.categories and not unwrapped.steps:
            raise InputError(
                "categories applies to pipelines, and to tree models that store only category "
                "codes. This model receives the raw values, so omit it.",
                code="categories_not_applicable",
            )
        features = resolve_features(unwrapped.feature_names, unwrapped.feature_count, data)
        names = features.names
        head = features.head
        validate_category_keys(settings, names)
        head_columns = {
            name: head[stored_name]
            for name, stored_name in match_names(names, head.column_names).items()
            if not pa.types.is_nested(head[stored_name].type)
        }
        if not head_columns:
            required = names or ["a feature"]
            raise build_missing_columns_error("The reference", required, head.column_names)
        # A column requested as both numeric and raw stays text, and still reveals a CSV file's
        # decimal mark and totals row.
        untyped = [name for name, column in head_columns.items() if _is_numeric_text(column)]
        source = data.sample_source(head, untyped, list(head_columns), max_rows)
        vocabularies = extract_vocabularies(steps, list(head_columns))
        declared = [names[index] for index in unwrapped.catboost_categorical_indices]
        columns = {}
        for name, head_column in head_columns.items():
            if name in settings.categories:
                values: list[Hashable] = list(settings.categories[name])
                vocabularies[name].append(StepVocabulary(values, is_declared=True))
            column = read_raw_column(source, name, vocabularies[name], name in declared)
            if pa.types.is_dictionary(head_column.type) and head_column.num_chunks:
                categories = head_column.chunk(0).dictionary.drop_null().unique().to_pylist()
                dtype = pd.CategoricalDtype(categories, head_column.type.ordered)
                column = to_categorical(column, dtype)
            columns[name] = column
        frame = pd.DataFrame(columns, index=pd.RangeIndex(len(source)))
        signature = zip(data.signature.names, data.signature.dtypes, strict=False)
        times = [name for name, dtype in signature if dtype == "datetime" and name in frame]
        frame = _parse_timestamp_columns(frame, times, settings.timezone)
        missing = [name for name in names if name not in frame]
        return cls(
            names,
            source,
            frame,
            vocabularies,
            declared,
            untyped,
            features.is_order_unverified,
            missing,
        )

    def fill_missing_columns(self) -> Self:
        return replace(self, frame=self.frame.reindex(columns=self.feature_names, fill_value=0.0))

    def adapt_to(self, estimator: object, timezone: str | None) -> tuple[Self, InputConverter]:
        """Return the sample and the input format that the estimator accepts.

        If it rejects the stored types, times that are text or numbers are converted to timestamps.
        """
        try:
            return self, find_input_converter(estimator, self.frame)
        except ModelError:
            times = [name for name, column in self.frame.items() if detect_timestamps(column)]
            text = [name for name in times if not is_numeric_column(self.frame[name])]
            for names in filter(None, (text, times)):
                frame = _parse_timestamp_columns(self.frame, names, timezone)
                with suppress(ModelError):
                    return replace(self, frame=frame), find_input_converter(estimator, frame)
            raise

    def require_columns(self, names: list[str]) -> None:
        """Raise an InputError unless the reference has all of `names` as scalar columns."""
        if missing := [name for name in names if name in self.missing_columns]:
            available = self.source.first_rows.column_names
            if nested := list(match_names(missing, available)):
                raise InputError(
                    f"The reference's column {nested[0]!r} holds lists or records, but a feature "
                    "must be scalar. Flatten it into separate columns.",
                    code="unsupported_column_type",
                )
            raise build_missing_columns_error("The reference", missing, available)


def read_raw_column(
    source: SampledSource,
    name: str,
    vocabularies: Sequence[StepVocabulary] = (),
    verbatim: bool = False,
) -> pd.Series:
    """Read a column, and infer its training type if it is stored as text.

    :param verbatim: Keep text as it is, even if it looks like a number or a null.
    """
    chunks = [parse_column(chunk, name, _decode_chunk) for chunk in source.raw_chunks]
    if not any(is_text_type(chunk.type) for chunk in chunks):
        return _concatenate_typed_chunks(chunks)
    text = pd.Series(
        [value for chunk in chunks for value in chunk.cast(pa.string()).to_pylist()], dtype=object
    )
    if verbatim:
        return text
    counts = text.value_counts()
    is_null = np.array([value.strip().lower() in NULL_LITERALS for value in counts.index], bool)
    non_null_counts = counts[~is_null]
    distinct = non_null_counts.index
    vocabulary = find_best_vocabulary(vocabularies, non_null_counts, _MIN_VOCABULARY_COVERAGE)
    categories = vocabulary.values_by_key if vocabulary and not vocabulary.is_numeric else {}
    if not categories and {value.lower() for value in distinct} <= set(_BOOLEAN_LITERALS):
        categories = {value: _BOOLEAN_LITERALS[value.lower()] for value in distinct}
    looks_numeric = not categories and all(map(_NUMBER_PATTERN.search, distinct))
    if looks_numeric and (vocabulary or not any(map(_LEADING_ZERO_PATTERN.match, distinct))):
        with suppress(InputError):
            return _read_numeric_column(source, name)
    null = infer_null_value(vocabularies, non_null_counts)
    parsed: dict[str | None, Hashable] = {None: null}
    for value, is_null_literal in zip(counts.index, is_null, strict=True):
        parsed[value] = categories.get(format_value_key(value), null if is_null_literal else value)
    column = pd.Series([parsed[value] for value in text], dtype=object)
    is_boolean = pd.api.types.infer_dtype(column, skipna=False) == "boolean"
    return column.astype(bool) if is_boolean else column


def to_categorical(values: pd.Series, dtype: pd.CategoricalDtype) -> pd.Series:
    """Cast to `dtype`, appending any value that it lacks to its categories."""
    categories = dict.fromkeys([*dtype.categories.tolist(), *values.dropna().unique().tolist()])
    return pd.Series(pd.Categorical(values, list(categories), dtype.ordered))


def infer_null_value(
    vocabularies: Sequence[StepVocabulary], value_counts: pd.Series
) -> float | None:
    """Infer an object column's null, since scikit-learn distinguishes None from NaN."""
    best = find_best_vocabulary(vocabularies, value_counts, _MIN_VOCABULARY_COVERAGE)
    imputes_none = any(
        vocabulary.null_is_none and vocabulary.is_sentinel for vocabulary in vocabularies
    )
    return None if imputes_none or (best and best.null_is_none) else np.nan


def infer_float_dtype(frame: pd.DataFrame, name: str) -> type:
    """Infer the type in which steps compute on a column. Small integers promote to float32."""
    fits_float32 = np.can_cast(frame[name].dtype, np.float32)
    return np.float32 if fits_float32 and (frame.dtypes == np.float32).any() else np.float64


def is_numeric_column(column: pd.Series) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"


def is_numeric_data(column: pa.ChunkedArray) -> bool:
    """Return whether a stored column holds numbers, typed or as text."""
    return (
        is_numeric_type(column.type) or pa.types.is_decimal(column.type) or _is_numeric_text(column)
    )


def is_temporal_column(column: pd.Series) -> bool:
    """Return whether a column holds dates or durations, typed or as text."""
    if column.dtype.kind in "mM":
        return True
    values = column.dropna()[:100]
    return len(values) > 0 and all(_DATE_PATTERN.match(str(value)) for value in values)


def list_fault_values(column: pd.Series, vocabularies: list[StepVocabulary]) -> list[object]:
    """List the column's null value and, for text, an unseen category."""
    if is_numeric_column(column):
        return [np.nan]
    counts = column.value_counts()
    null = infer_null_value(vocabularies, counts)
    is_text = len(counts) and isinstance(counts.index[0], str) and not is_temporal_column(column)
    return [null, UNSEEN_CATEGORY] if is_text else [null]


def inject_fault(frame: pd.DataFrame, name: str, mask: np.ndarray, fault: object) -> pd.Series:
    """Return a column with `fault`, such as a null, in the rows where `mask` is true.

    :param frame: Raw rows, indexed from 0.
    """
    column = frame[name]
    if is_numeric_column(column):
        return column.astype(infer_float_dtype(frame, name)).mask(mask, fault)
    if column.dtype.kind in "mM" and pd.isna(fault):
        return column.mask(mask)
    values = column.to_numpy(object, copy=True)
    values[mask] = fault
    faulty = pd.Series(values, dtype=object)
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return to_categorical(faulty, column.dtype) if is_categorical else faulty


def _parse_timestamp_columns(
    frame: pd.DataFrame, names: list[str], timezone: str | None
) -> pd.DataFrame:
    """Convert those of the columns that hold times, and do not have a datetime type yet."""
    parsed = {
        name: parse_timestamps(frame[name], timestamps, timezone)
        for name in names
        if frame[name].dtype.kind != "M" and (timestamps := detect_timestamps(frame[name]))
    }
    return frame.assign(**parsed)


def _is_numeric_text(column: pa.ChunkedArray) -> bool:
    """Return whether a column is text that parses as numbers with either decimal mark."""
    if not is_text_type(column.type):
        return False
    for decimal_mark in ".,":
        with suppress(InputError):
            parse_numbers(column, decimal_mark)
            return True
    return False


def _decode_chunk(chunk: pa.ChunkedArray, _decimal_mark: object) -> pa.ChunkedArray:
    column = decode_column(chunk)
    return column.cast(pa.string()) if is_text_type(column.type) else column


def _concatenate_typed_chunks(chunks: list[pa.ChunkedArray]) -> pd.Series:
    parts = [
        pd.Series(to_floats(chunk))
        if pa.types.is_decimal(chunk.type) or pa.types.is_null(chunk.type)
        else chunk.to_pandas()
        for chunk in chunks
    ]
    column = pd.concat(parts, ignore_index=True)
    return column.where(column.notna(), np.nan) if column.dtype == object else column


def _read_numeric_column(source: SampledSource, name: str) -> pd.Series:
    """Parse text as pandas would: as integers if all values are whole, and else as floats."""
    values = source.read_floats(name)
    is_integer = (values == np.round(values)) & (np.abs(values) < _MAX_EXACT_INTEGER)
    return pd.Series(values.astype(np.int64) if is_integer.all() else values)
