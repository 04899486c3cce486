"""Conversions between Arrow columns, NumPy arrays and Python sequences.

`pa.array`, `pa.scalar` and `Array.to_numpy` import pandas, which takes about 0.2 s: longer than
scoring a small partition. Every function here except `to_arrow` avoids them.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import InputError

type ArrowColumn = pa.Array | pa.ChunkedArray

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# Types that some compute functions reject, each with a lossless replacement.
_COMPUTE_TYPES = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.float16(): pa.float32(),
}


def to_arrow(values: Any) -> ArrowColumn:
    """Convert a 1-D sequence to Arrow. Mixed objects, intervals and periods become strings."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if getattr(values, "ndim", 1) != 1:
        raise InputError(
            f"A column must be one-dimensional; got shape {values.shape}.",
            code="unsupported_column_type",
        )
    dtype = getattr(values, "dtype", None)
    dtype_kind = dtype.kind if isinstance(dtype, np.dtype) else ""
    if dtype_kind == "M" and isinstance(values, np.ndarray):
        values = values.astype("datetime64[us]")  # Arrow lacks some of NumPy's units.
    with suppress(pa.ArrowException, TypeError, OverflowError):
        # NaN is converted to null, except in a float column, where keeping it saves a pass.
        column = pa.array(values, from_pandas=dtype_kind != "f")
        if "extension<pandas" not in str(column.type):
            return column
    if hasattr(dtype, "categories"):
        # Iterating over the rows would convert interval bounds to floats if any row is missing.
        categorical = getattr(values, "array", values)
        codes = pa.array(categorical.codes, mask=categorical.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, list(map(str, categorical.categories)))
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def build_string_array(strings: Iterable[str]) -> pa.StringArray:
    """Build a string array without nulls."""
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    content = pa.py_buffer(b"".join(encoded))
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), content)


def build_typed_array(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Build a small array by casting the `str()` of each value to `data_type`.

    :param values: Strings, numbers, booleans or None; for a list type, sequences of those.
    """
    if pa.types.is_list(data_type):
        offsets = from_numpy(np.cumsum([0, *map(len, values)], dtype=np.int32))
        items = build_typed_array([item for row in values for item in row], data_type.value_type)
        return pa.ListArray.from_arrays(offsets, items, data_type)
    is_null = from_numpy(np.array([value is None for value in values], np.uint8)).cast(pa.bool_())
    return mask_values(build_string_array(map(str, values)), is_null).cast(data_type)


def mask_values(column: ArrowColumn, is_null: ArrowColumn) -> ArrowColumn:
    """Replace the values where `is_null` is true with null."""
    return pc.if_else(is_null, pa.nulls(1, column.type)[0], column)


def from_numpy(values: np.ndarray) -> pa.Array:
    """Convert integers or floats of shape (rows,), without a copy if they are contiguous."""
    if not len(values):  # `from_dlpack` rejects an empty array.
        return pa.nulls(0, pa.from_numpy_dtype(values.dtype))
    return pa.Array.from_dlpack(np.ascontiguousarray(values))


def to_numpy(values: pa.Array, fill_value: float) -> np.ndarray:
    """Convert integers or floats to shape (rows,), without a copy unless there are nulls.

    :param fill_value: The replacement for null. It must be representable in the array's type.
    """
    if values.null_count:
        values = pc.coalesce(values, from_numpy(np.array([fill_value])).cast(values.type)[0])
    return np.from_dlpack(values)


def to_mask(flags: ArrowColumn) -> np.ndarray:
    """Convert booleans to a NumPy mask of shape (rows,). Null becomes False."""
    return to_numpy(combine_chunks(flags).cast(pa.uint8()), fill_value=0).view(bool)


def filter_table(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """Select rows by a mask of shape (rows,). Arrow cannot filter view types, so they are cast."""
    fields = [field.with_type(_remove_views(field.type)) for field in table.schema]
    if fields != list(table.schema):
        table = table.cast(pa.schema(fields))
    return table.filter(from_numpy(mask.view(np.uint8)).cast(pa.bool_()))


def _remove_views(data_type: pa.DataType) -> pa.DataType:
    if "_view" not in str(data_type):
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_remove_views(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(_remove_views(data_type.key_type), _remove_views(data_type.item_type))
    if hasattr(data_type, "value_field"):
        return pa.large_list(_remove_views(data_type.value_type))
    return _COMPUTE_TYPES.get(data_type, data_type)


def combine_chunks(column: ArrowColumn) -> pa.Array:
    """Return the column as one array. Unlike Arrow's method, this never copies a single chunk."""
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def is_text_type(data_type: pa.DataType) -> bool:
    """Return whether a decoded type (see `decode_column`) holds strings or bytes."""
    return data_type in _STRING_TYPES + _BINARY_TYPES or pa.types.is_fixed_size_binary(data_type)


def is_numeric_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def decode_column(column: ArrowColumn) -> ArrowColumn:
    """Convert dictionary, run-end encoded, view, float16 and extension types to basic types."""
    data_type = column.type
    is_extension = isinstance(data_type, pa.BaseExtensionType)
    is_dictionary = pa.types.is_dictionary(data_type)
    if not (is_extension or is_dictionary or pa.types.is_run_end_encoded(data_type)):
        return column.cast(_COMPUTE_TYPES[data_type]) if data_type in _COMPUTE_TYPES else column
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([decode_column(chunk) for chunk in column.chunks] or [pa.nulls(0)])
    if is_extension:
        return decode_column(column.storage)
    if is_dictionary:
        return decode_column(column.dictionary).take(column.indices)
    # `pc.run_end_decode` has no kernel for view or dictionary values.
    row_indices = np.arange(column.offset, column.offset + len(column))
    run_indices = np.searchsorted(to_numpy(column.run_ends, 0), row_indices, side="right")
    return decode_column(column.values).take(from_numpy(run_indices))


def factorize_column(column: ArrowColumn) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values and each row's index into them. Null's index is `len(values)`."""
    if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1:
        column = column.chunk(0)
    if not isinstance(column, pa.DictionaryArray):
        column = combine_chunks(decode_column(column))
        if pa.types.is_nested(column.type):
            raise InputError(
                f"the type must be a scalar type; got {format_column_type(column)}",
                code="unsupported_column_type",
            )
        column = pc.dictionary_encode(column)
    values = decode_column(column.dictionary)
    return values, to_numpy(column.indices.cast(pa.int64()), fill_value=len(values))


def format_column_type(column: ArrowColumn) -> str:
    """Format the column's type for a message, omitting field names because they can be data."""
    return str(column.type).partition("<")[0]
