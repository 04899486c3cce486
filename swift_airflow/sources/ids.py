"""Convert id columns to 64-bit join keys that do not depend on the ids' type or formatting."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.core.kernels import kernel
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    combine_chunks,
    decode_column,
    format_column_type,
    from_numpy,
    is_text_type,
    to_mask,
    to_numpy,
)

# A format code distinguishes ids with the same numeric value: it counts their leading zeros.
MISSING_ID = 255
_DIGIT_GROUPING_FLAG = 128  # Added to the format code of 1,234 and 1.234.
_MAX_LEADING_ZEROS = 100
_MAX_DIGITS = 20  # Of the largest 64-bit integer.
_UUID_BYTES = 16
_UUID_DIGITS = 32
_EXACT_INTEGER_BOUNDS = {pa.float32(): 2**24, pa.float64(): 2**53}
# Excel rounds values >= 1e11 to six digits. R gives smaller ones an exponent only if it is exact.
_MIN_ROUNDED_VALUE = 1e11
_EXPONENT_PATTERN = r"^-?\d([.,]\d+)?[eE]\+\d+$"
_DIGIT_GROUPS_PATTERN = r"^-?[1-9]\d{0,2}([.,]\d{3})+$"
_ZERO_FRACTION_PATTERN = r"^(-?\d+)[.,]0+$"
_INEXACT_FLOAT_PATTERN = r"^-?(9\d{15}|[1-9]\d{16,})\.0$"
# ASCII codes, for the kernel.
_ZERO, _NINE, _LOWER_A, _LOWER_F = b"09af"
_DASH, _OPEN_BRACE, _CLOSE_BRACE = b"-{}"
_PLUS, _COMMA, _POINT = b"+,."
_LOWERCASE_BIT = 32


@dataclass(frozen=True)
class IdKeys:
    """The join key and the format code of each id."""

    keys: np.ndarray  # (rows,) uint64
    format_codes: np.ndarray  # (rows,) uint8; MISSING_ID for a null or empty id.


def compute_id_keys(ids: ArrowColumn, decimal_mark: str | None = None) -> IdKeys:
    """Compute the keys: the value of an integer id (7, 7.0 or "007"), or a hash of any other id."""
    ids = combine_chunks(decode_column(ids))
    if pa.types.is_nested(ids.type):
        raise _build_type_error(ids)
    if pa.types.is_floating(ids.type):
        ids = _convert_float_ids(ids)
    if pa.types.is_decimal(ids.type):
        ids = pc.replace_substring_regex(ids.cast(pa.string()), _ZERO_FRACTION_PATTERN, r"\1")
    if pa.types.is_integer(ids.type):
        keys = to_numpy(ids, fill_value=0).astype(np.uint64)
        id_keys = IdKeys(keys, np.zeros(len(ids), np.uint8))
    else:
        id_keys = _compute_text_keys(format_ids(ids), decimal_mark)
    if ids.null_count:
        id_keys.format_codes[to_mask(ids.is_null())] = MISSING_ID
    return id_keys


def format_ids(ids: ArrowColumn) -> pa.StringArray:
    """Format ids as trimmed strings. Binary ids, such as UUIDs, become hexadecimal digits."""
    ids = combine_chunks(decode_column(ids))
    if ids.type != pa.binary(_UUID_BYTES):
        with suppress(pa.ArrowInvalid):
            return pc.utf8_trim_whitespace(ids.cast(pa.string()))
    if not is_text_type(ids.type):
        raise _build_type_error(ids)
    offsets, content = _copy_buffers(ids.cast(pa.binary()))
    digits = content.tobytes().hex().encode()
    text = pa.StringArray.from_buffers(len(ids), pa.py_buffer(2 * offsets), pa.py_buffer(digits))
    return pc.if_else(ids.is_valid(), text, pa.nulls(len(ids), pa.string()))


def _build_type_error(ids: pa.Array) -> InputError:
    return InputError(
        f"ids must be numbers, strings or bytes; got the type {format_column_type(ids)}",
        code="unsupported_column_type",
    )


def _build_precision_error(example: str) -> InputError:
    return InputError(
        f"ids such as {example} were stored as floats, which cannot represent all of their "
        "digits. Store them as integers or strings",
        code="id_precision_lost",
    )


def _convert_float_ids(ids: pa.Array) -> pa.Array:
    """Replace NaN by null, and cast to int64 if all values are integral."""
    values = to_numpy(ids, fill_value=np.nan)
    inexact_values = values[np.abs(values) >= _EXACT_INTEGER_BOUNDS[ids.type]]
    if len(inexact_values):
        raise _build_precision_error(f"{inexact_values[0]:.17g}")
    ids = pc.if_else(pc.is_nan(ids), pa.nulls(len(ids), ids.type), ids)
    with suppress(pa.ArrowInvalid):
        return ids.cast(pa.int64())
    return ids


def _compute_text_keys(text: pa.StringArray, decimal_mark: str | None) -> IdKeys:
    keys, format_codes, is_formatted_number = _hash_strings(*_copy_buffers(text))
    indices = np.flatnonzero(is_formatted_number)
    if len(indices):
        digits, is_grouped = _normalize_integers(text.take(from_numpy(indices)), decimal_mark)
        keys[indices], format_codes[indices], _ = _hash_strings(*_copy_buffers(digits))
        format_codes[indices[is_grouped]] += _DIGIT_GROUPING_FLAG
    return IdKeys(keys, format_codes)


def _normalize_integers(text: pa.Array, decimal_mark: str | None) -> tuple[pa.Array, np.ndarray]:
    """Rewrite 7.0, 1e+05 and 1,234 as digits only, and flag the values that had digit groups."""
    inexact_text = text.filter(pc.match_substring_regex(text, _INEXACT_FLOAT_PATTERN))
    if len(inexact_text):
        raise _build_precision_error(inexact_text[0].as_py())
    has_exponent = pc.match_substring_regex(text, _EXPONENT_PATTERN)
    exponent_text = text.filter(has_exponent)
    values = pc.replace_substring(exponent_text, ",", ".").cast(pa.float64())
    is_rounded = np.abs(to_numpy(values, fill_value=0)) >= _MIN_ROUNDED_VALUE
    if is_rounded.any():
        raise _build_precision_error(exponent_text[int(is_rounded.argmax())].as_py())
    text = pc.replace_with_mask(text, has_exponent, values.cast(pa.int64()).cast(pa.string()))
    is_grouped = pc.match_substring_regex(text, _DIGIT_GROUPS_PATTERN)
    # 7.000 is 7, unless the file's decimal mark is a comma.
    zero_fraction = r"^-?\d+,0+$" if decimal_mark == "," else r"^-?\d+\.0+$"
    is_grouped = pc.and_not(is_grouped, pc.match_substring_regex(text, zero_fraction))
    ungrouped = pc.replace_substring_regex(text, "[.,]", "")
    integer_part = pc.replace_substring_regex(text, _ZERO_FRACTION_PATTERN, r"\1")
    return pc.if_else(is_grouped, ungrouped, integer_part), to_mask(is_grouped)


def _copy_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets, (rows + 1,), and the bytes. Copies give the kernel a single signature."""
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[text.offset : text.offset + len(text) + 1]
    content = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0], content.copy()


@kernel
def _hash_strings(
    offsets: np.ndarray, content: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the keys, the format codes, and a mask of numbers with a point, comma or exponent."""
    row_count = len(offsets) - 1
    keys = np.zeros(row_count, np.uint64)
    format_codes = np.zeros(row_count, np.uint8)
    is_formatted_number = np.zeros(row_count, np.bool_)
    for row in range(row_count):
        start = offsets[row]
        stop = offsets[row + 1]
        if start == stop:
            format_codes[row] = MISSING_ID
            continue
        digit_count = 0
        hex_letter_count = 0
        separator_count = 0  # Dashes, and the braces of a Windows GUID.
        punctuation_count = 0
        number = np.uint64(0)
        for index in range(start, stop):
            byte = content[index]
            if _ZERO <= byte <= _NINE:
                digit_count += 1
                number = number * np.uint64(10) + np.uint64(byte - _ZERO)
            elif _LOWER_A <= (byte | _LOWERCASE_BIT) <= _LOWER_F:
                hex_letter_count += 1
            elif byte in (_DASH, _OPEN_BRACE, _CLOSE_BRACE):
                separator_count += 1
            elif byte in (_PLUS, _COMMA, _POINT):
                punctuation_count += 1
        length = stop - start
        sign_length = int(content[start] == _DASH)
        is_uuid = digit_count + hex_letter_count == _UUID_DIGITS == length - separator_count
        if digit_count and digit_count + sign_length == length and not is_uuid:
            start += sign_length
            zeros_stop = min(stop - 1, start + _MAX_LEADING_ZEROS)
            while start < zeros_stop and content[start] == _ZERO:
                start += 1
                format_codes[row] += 1
            if stop - start <= _MAX_DIGITS:
                keys[row] = np.uint64(0) - number if sign_length else number
                continue
        number_length = sign_length + digit_count + punctuation_count + min(hex_letter_count, 1)
        is_formatted_number[row] = punctuation_count > 0 and number_length == length
        key = np.uint64(1) << np.uint64(32)
        for index in range(start, stop):
            byte = content[index]
            if is_uuid and byte in (_DASH, _OPEN_BRACE, _CLOSE_BRACE):
                continue
            normalized_byte = byte | _LOWERCASE_BIT if is_uuid else byte
            key = (key ^ np.uint64(normalized_byte)) * np.uint64(0x9E3779B97F4A7C15)
            key ^= key >> np.uint64(29)
        keys[row] = key
    return keys, format_codes, is_formatted_number
