"""Encode segment and label columns as numeric arrays."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from swift_airflow.core.rows import Grouping, Segment
from swift_airflow.core.trees.buckets import Category
from swift_airflow.core.trees.objective import Objective
from swift_airflow.exceptions import CellParseError, InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    factorize_column,
    from_numpy,
    is_text_type,
)
from swift_airflow.parsing.features import Vocabulary
from swift_airflow.parsing.numbers import BOOLEAN_LITERALS, parse_numbers, to_floats
from swift_airflow.parsing.redaction import redact_cell

MAX_SEGMENT_VALUES = 1000

_MAX_SEGMENT_VALUE_LENGTH = 200
# Class names that mean 0 or 1 for any target. "bad" and "good" do not: either can be positive.
_FLAG_BY_CLASS_NAME = BOOLEAN_LITERALS | {"negative": 0, "neg": 0, "positive": 1, "pos": 1}
_NEGATION_PATTERN = re.compile(r"(?:not|non|no)[\s_-]*(.+)")
_MIN_ROWS_PER_COMMON_VALUE = 3


class SegmentEncoder:
    """Assign indices to the values of a `segment_by` column in order of first appearance.

    :param reference_values: The column's values in the reference. Other files may store them as
        another type.
    """

    def __init__(self, column_name: str, reference_values: list[Category]) -> None:
        self._column_name = column_name
        self._reference_values = reference_values
        self._vocabulary = Vocabulary(reference_values)
        self._indices: dict[Category | None, int] = {}

    def encode(self, column: ArrowColumn) -> Grouping[Segment]:
        """Return the segment of each row."""
        values, value_indices = factorize_column(column)
        # A dictionary array can hold values that no row references. Null has index len(values).
        used_indices = np.flatnonzero(np.bincount(value_indices, minlength=len(values) + 1))
        _validate_segment_count(len(used_indices))
        used_values = values.take(from_numpy(used_indices[used_indices < len(values)]))
        categories = [*self._convert_values(used_values), None]
        segment_indices = np.zeros(len(values) + 1, np.int64)
        for index, category in zip(used_indices, categories, strict=False):
            segment_indices[index] = self._indices.setdefault(category, len(self._indices))
        _validate_segment_count(len(self._indices))
        segments = [Segment(self._column_name, category) for category in self._indices]
        return Grouping(segments, segment_indices[value_indices])

    def _convert_values(self, values: pa.Array) -> list[Category | None]:
        if is_text_type(values.type):
            values = values.cast(pa.string())
        codes, _ = self._vocabulary.encode(values)
        categories: list[Category | None] = []
        for code, value in zip(codes, values.to_pylist(), strict=True):
            if code < len(self._reference_values):
                categories.append(self._reference_values[int(code)])
            elif np.isnan(code) and value != "NA":  # "NA" is also North America, and Namibia.
                categories.append(None)
            elif isinstance(value, int | float):
                categories.append(value if np.isfinite(value) else str(value))
            else:
                categories.append(str(value)[:_MAX_SEGMENT_VALUE_LENGTH])
        return categories


def encode_labels(
    objective: Objective, output_count: int, column: ArrowColumn, decimal_mark: str | None = None
) -> np.ndarray:
    """Return the labels as floats, (rows,), with NaN for a missing label."""
    classes = objective.classes or (list(range(output_count)) if output_count > 1 else None)
    if classes is None:
        return _parse_numeric_labels(objective, column, decimal_mark)
    labels, unknown_values = Vocabulary(classes).encode(column)
    if not unknown_values:
        return labels
    if len(classes) == 2 and all(isinstance(name, str) for name in classes):
        flags, non_flag_values = Vocabulary([0, 1]).encode(column)
        if not non_flag_values:
            return flags if _find_positive_class(classes) == 1 else 1 - flags
    unknown_indices = np.flatnonzero(labels == len(classes))
    index = int(unknown_indices[0])
    _, (value,) = Vocabulary(classes).encode(column[index : index + 1])
    is_common = len(unknown_indices) >= _MIN_ROWS_PER_COMMON_VALUE * len(unknown_values)
    quoted_value = redact_cell(value, is_common=is_common)
    message = f"a label must be one of the model's classes {classes[:10]}; got {quoted_value}"
    raise CellParseError(message, index, code="invalid_label")


def _validate_segment_count(count: int) -> None:
    if count > MAX_SEGMENT_VALUES:
        message = f"it has more than {MAX_SEGMENT_VALUES:,} values, the maximum for segment_by"
        raise InputError(message, code="too_many_segments")


def _parse_numeric_labels(
    objective: Objective, column: ArrowColumn, decimal_mark: str | None
) -> np.ndarray:
    labels = to_floats(parse_numbers(column, decimal_mark))
    is_invalid = np.isinf(labels)
    constraint = "a finite number"
    if objective.is_classifier:
        is_invalid |= (labels < 0) | (labels > 1)
        constraint = "0 or 1"
    elif objective.loss == "tweedie_deviance":
        is_invalid |= labels < 0
        constraint = "0 or more"
    if is_invalid.any():
        index = int(is_invalid.argmax())
        message = f"a label must be {constraint}; got {labels[index]:.3g}"
        raise CellParseError(message, index, code="invalid_label")
    return labels


def _find_positive_class(classes: Sequence[Category]) -> int:
    """Infer from the two class names the index of the class that 1, true and yes denote."""
    names = [str(name).strip().lower() for name in classes]
    flags = [(_FLAG_BY_CLASS_NAME | {"0": 0, "1": 1}).get(name) for name in names]
    if set(flags) == {0, 1}:
        return flags.index(1)
    for index, name in enumerate(names):
        negation = _NEGATION_PATTERN.fullmatch(names[1 - index])
        if negation and negation[1] == name:
            return index
    raise InputError(
        f"the labels are 0/1 or boolean, but neither of the model's classes {classes[0]!r} and "
        f"{classes[1]!r} is clearly the positive one. Use the class names as labels",
        code="ambiguous_positive_class",
    )
