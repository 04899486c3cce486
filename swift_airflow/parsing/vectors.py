"""Split a column of vectors, such as each row's class probabilities, into scalar columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import CellParseError, InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    combine_chunks,
    decode_column,
    from_numpy,
    is_text_type,
    mask_values,
    to_numpy,
)
from swift_airflow.parsing.numbers import NULL_LITERALS, to_floats

MAX_VECTOR_LENGTH = 10_000

_SPARK_FIELDS = {"type", "size", "indices", "values"}


def expand_vectors(column: ArrowColumn) -> list[pa.Array] | None:
    """Return one float64 column for each element, or None if the values are not vectors.

    A vector is a list, a dense or sparse Spark ML vector, or text such as "[0.2, 0.8]". A null or
    empty vector gives NaN.
    """
    column = combine_chunks(decode_column(column))
    if is_text_type(column.type):
        column = _split_text(column.cast(pa.string()))
    if pa.types.is_struct(column.type):
        names = {field.name for field in column.type}
        matrix = _convert_spark_vectors(column) if {"values"} <= names <= _SPARK_FIELDS else None
    else:
        matrix = _convert_lists(column) if hasattr(column.type, "value_field") else None
    return None if matrix is None else [from_numpy(values) for values in matrix.T]


def _split_text(texts: pa.Array) -> pa.Array:
    """Split lists as JSON, Python and NumPy print them. Return other text unchanged."""
    is_list = pc.match_substring_regex(texts, r"^\s*\[")
    if not pc.any(is_list).as_py():
        return texts
    is_null = pc.is_in(pc.utf8_lower(texts), build_string_array([*NULL_LITERALS, "[]"]))
    items = pc.utf8_trim(mask_values(texts, is_null), "[] \t\r\n")
    return pc.split_pattern_regex(items, r"\s*,\s*|\s+")


def _convert_lists(lists: pa.Array) -> np.ndarray:
    lengths = _get_lengths(lists)
    matrix = _create_matrix(lengths)
    matrix[lengths > 0] = _flatten_numbers(lists).reshape(-1, matrix.shape[1])
    return matrix


def _convert_spark_vectors(vectors: pa.Array) -> np.ndarray:
    fields = dict(zip(vectors.type.names, vectors.flatten(), strict=True))
    lengths = _get_lengths(fields["values"])
    # Only a sparse vector has a size and indices. JSON omits the fields that are null.
    sizes = to_floats(fields.get("size", pa.nulls(len(vectors))))
    is_sparse = ~np.isnan(sizes)
    matrix = _create_matrix(np.where(is_sparse, sizes, lengths).astype(np.int64))
    row_indices = np.repeat(np.arange(len(vectors)), lengths)
    column_indices = np.arange(len(row_indices)) - (np.cumsum(lengths) - lengths)[row_indices]
    if is_sparse.any():
        indices = fields.get("indices", pa.nulls(len(vectors)))
        sparse_indices = _flatten_numbers(indices)
        is_in_range = (sparse_indices >= 0) & (sparse_indices < matrix.shape[1])
        if not is_in_range.all() or (_get_lengths(indices) != lengths * is_sparse).any():
            raise InputError("a sparse vector has invalid indices", code="invalid_vector")
        column_indices[is_sparse[row_indices]] = sparse_indices
    matrix[row_indices, column_indices] = _flatten_numbers(fields["values"])
    return matrix


def _create_matrix(lengths: np.ndarray) -> np.ndarray:
    """Return shape (rows, length): zeros, and NaN in the rows that have no vector."""
    length = int(lengths[(lengths > 0).argmax()]) if lengths.any() else 1
    is_invalid = (lengths > 0) & ((lengths != length) | (lengths > MAX_VECTOR_LENGTH))
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise CellParseError(
            f"all vectors must have the same length, of at most {MAX_VECTOR_LENGTH:,}; got "
            f"{length:,} and {lengths[index]:,}",
            index,
            code="invalid_vector",
        )
    return np.where(lengths > 0, 0.0, np.nan)[:, None].repeat(length, axis=1)


def _get_lengths(lists: pa.Array) -> np.ndarray:
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), np.int64)
    return to_numpy(pc.list_value_length(lists).cast(pa.int64()), fill_value=0)


def _flatten_numbers(lists: pa.Array) -> np.ndarray:
    if pa.types.is_null(lists.type):
        return np.empty(0)
    try:
        return to_floats(pc.list_flatten(lists))
    except CellParseError as error:  # Its index is that of an element.
        row_index = pc.list_parent_indices(lists)[error.index].as_py()
        raise CellParseError(str(error), row_index) from None
