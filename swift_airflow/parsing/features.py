"""Encode raw feature and label values as numbers, category codes and bucket indices."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.drift.quantization import HASH_COUNT, hash_category
from swift_airflow.core.trees.buckets import BucketSet, Category
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    factorize_column,
    from_numpy,
    is_text_type,
    to_arrow,
)
from swift_airflow.parsing.numbers import BOOLEAN_LITERALS, NULL_LITERALS, to_floats
from swift_airflow.parsing.time_parts import extract_time_part

# Indexing many categories takes longer than encoding a small partition, so it is cached.
_VOCABULARY_CACHE: WeakKeyDictionary[BucketSet, Vocabulary] = WeakKeyDictionary()


class Vocabulary:
    """Maps values of any Arrow type to the codes of known names.

    :param names: The categories or classes, in code order.
    :param hashes_unknown: Whether an unknown value's code has its hash as a fractional part, so
        that it has the same statistics as under a later model that knows it.
    """

    def __init__(self, names: Sequence[Category], hashes_unknown: bool = False) -> None:
        self.names = names
        self._hashes_unknown = hashes_unknown
        self._code_by_name: dict[object, int] = {name: code for code, name in enumerate(names)}
        self._has_string_names = any(isinstance(name, str) for name in names)

    @cached_property
    def _name_array(self) -> pa.Array:
        return build_string_array(map(str, self.names))

    def encode(self, column: ArrowColumn) -> tuple[np.ndarray, dict[str, int]]:
        """Return float codes of shape (rows,), and the row count of each unknown value.

        An unknown value has the code `len(names)`, and null has NaN.
        """
        values, value_indices = factorize_column(column)
        codes = np.full(len(values) + 1, np.nan)
        if is_text_type(values.type):
            values = values.cast(pa.string())
            codes[:-1] = to_floats(pc.index_in(values, self._name_array))
        # A dictionary can contain values that occur in no row.
        row_counts = np.bincount(value_indices, minlength=len(codes))
        unmatched = np.flatnonzero((np.isnan(codes) & (row_counts > 0))[:-1])
        unmatched_values = values.take(from_numpy(unmatched)).to_pylist()
        unknown_counts: Counter[str] = Counter()
        for index, value in zip(unmatched, unmatched_values, strict=True):
            codes[index] = self._encode_inexact_value(value)
            if codes[index] == len(self.names):
                unknown_counts[str(value)] += int(row_counts[index])
                codes[index] += hash_category(value) / HASH_COUNT if self._hashes_unknown else 0
        return codes[value_indices], dict(unknown_counts)

    def _encode_inexact_value(self, value: object) -> float:
        """Return the code of a value that is not a string equal to a name."""
        unknown_code = len(self.names)
        literal = str(value).strip().lower()
        if literal in NULL_LITERALS:
            return np.nan
        if self._has_string_names and isinstance(value, str):
            # The model also treats a string that differs from every name as an unseen category.
            name = value.capitalize() if literal in ("true", "false") else value
            return self._code_by_name.get(name, unknown_code)
        digits = str(BOOLEAN_LITERALS.get(literal, literal))
        keys: Sequence[object]
        try:
            number = int(digits) if digits.lstrip("-").isdecimal() else float(digits)
            keys = [str(value), f"{number:.17g}"] if self._has_string_names else [number]
        except ValueError, OverflowError:
            keys = [str(value)]
        codes = (self._code_by_name[key] for key in keys if key in self._code_by_name)
        return next(codes, unknown_code)


def encode_feature(buckets: BucketSet, column: ArrowColumn) -> tuple[np.ndarray, dict[str, int]]:
    """Return float64 values or category codes, (rows,), with NaN for null; and unseen values."""
    if buckets.time_part:
        return extract_time_part(buckets.time_part, column), {}
    if buckets.categories is None:
        return buckets.mask_sentinel(to_floats(column)), {}
    if buckets not in _VOCABULARY_CACHE:
        _VOCABULARY_CACHE[buckets] = Vocabulary(buckets.categories, hashes_unknown=True)
    return _VOCABULARY_CACHE[buckets].encode(column)


def assign_buckets(buckets: BucketSet, values: object) -> np.ndarray:
    """Return the bucket index of each raw value in a 1-D sequence, with shape (rows,)."""
    encoded, _ = encode_feature(buckets, to_arrow(values))
    return buckets.find_buckets(encoded)


def build_example_values(buckets: BucketSet) -> list[object]:
    """Return one raw value for each bucket."""
    if buckets.categories is not None:
        return [*buckets.categories, "\0unseen", None]
    below_first_edge = np.nextafter(buckets.edges[0], -np.inf) if len(buckets.edges) else 0.0
    return [below_first_edge, *buckets.edges.tolist(), np.nan]
