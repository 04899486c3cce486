"""Parse numbers from text with decimal commas, digit grouping, and null or boolean literals."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import CellParseError, InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    decode_column,
    format_column_type,
    is_numeric_type,
    is_text_type,
    mask_values,
    to_mask,
    to_numpy,
)
from swift_airflow.parsing.redaction import mask_text, redact_cell

NULL_LITERALS = frozenset(
    {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "\\n"}
)
BOOLEAN_LITERALS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
# The decimal mark of a semicolon-separated file in which no number determines it. Spreadsheets
# use semicolons in locales where the comma is the decimal mark and the point groups digits.
AMBIGUOUS_DECIMAL_MARK = "?"

_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_GROUPING_CHARACTERS = " '\u2019\u00a0\u202f"  # These separate thousands with either mark.
# Numbers that are valid only with decimal mark {0} and thousands separator {1}, unlike 1,234.
# {2} is any separator that the mark allows.
_UNAMBIGUOUS_NUMBER = (
    r"^\s*[-+]?(\d*{0}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}}){0}\d+|\d+({2}\d{{3}})+{0}\d+"
    r"|\d+({1}\d{{3}}){{2,}})(e[-+]?\d+)?\s*$"
)
_AMBIGUOUS_NUMBER = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"
_FLOAT_LITERAL = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"
_COMMON_NULL_LITERALS = ("", "NA", "NULL", "null", "\\N", "#N/A")


def parse_numbers(column: ArrowColumn, decimal_mark: str | None = None) -> ArrowColumn:
    """Convert a numeric, decimal, boolean or text column to integers or floats.

    :param decimal_mark: "." or ",", which also allows digit grouping; `AMBIGUOUS_DECIMAL_MARK`;
        or None for a decimal point without grouping.
    """
    column = decode_column(column)
    if is_numeric_type(column.type):
        return column
    if is_text_type(column.type):
        return _parse_text(column.cast(pa.string()), decimal_mark)
    if pa.types.is_decimal(column.type):
        # Arrow's direct cast is not correctly rounded, so a value could cross a split threshold.
        return column.cast(pa.string()).cast(pa.float64())
    if column.type in (pa.bool_(), pa.null()):
        return column.cast(pa.float64(), safe=False)
    raise InputError(
        f"the type must be numeric, boolean or text; got {format_column_type(column)}",
        code="unsupported_column_type",
    )


def to_floats(column: ArrowColumn) -> np.ndarray:
    """Apply `parse_numbers`, and return float64 of shape (rows,) with NaN for null."""
    column = parse_numbers(column)
    if column.null_count:
        column = column.cast(pa.float64(), safe=False)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    arrays = [to_numpy(chunk, fill_value=np.nan) for chunk in chunks if len(chunk)]
    if len(arrays) == 1:
        return np.asarray(arrays[0], dtype=np.float64)
    return np.concatenate([np.empty(0), *arrays], dtype=np.float64)


def infer_decimal_mark(cells: ArrowColumn) -> str | None:
    """Return the decimal mark of the majority of the unambiguous numbers, or None without any."""
    counts = {}
    for mark, separator in _THOUSANDS_SEPARATORS.items():
        separators = f"[{separator}{_GROUPING_CHARACTERS}]"
        pattern = _UNAMBIGUOUS_NUMBER.format(f"[{mark}]", f"[{separator}]", separators)
        is_match = pc.match_substring_regex(cells, pattern, ignore_case=True)
        counts[mark] = pc.sum(is_match, min_count=0).as_py()
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _parse_text(text: ArrowColumn, decimal_mark: str | None) -> ArrowColumn:
    if decimal_mark == AMBIGUOUS_DECIMAL_MARK:
        decimal_mark = _resolve_decimal_mark(text)
    if decimal_mark != ",":
        # A failing cast is slow, so the common null literals are replaced first.
        with suppress(pa.ArrowInvalid):
            return _mask_null_literals(text, _COMMON_NULL_LITERALS).cast(pa.float64())
    normalized = _normalize_numbers(text, decimal_mark)
    with suppress(pa.ArrowInvalid):
        return normalized.cast(pa.float64())
    is_invalid = to_mask(pc.invert(pc.match_substring_regex(normalized, _FLOAT_LITERAL)))
    index = int(is_invalid.argmax())
    value = redact_cell(text[index].as_py() or "")
    raise CellParseError(f"values must be numbers; got {value}", index)


def _resolve_decimal_mark(text: ArrowColumn) -> str | None:
    """Infer the column's decimal mark. If that fails, no value may depend on it."""
    if mark := infer_decimal_mark(text):
        return mark
    ambiguous = text.filter(pc.match_substring_regex(text, _AMBIGUOUS_NUMBER))
    if len(ambiguous):
        example = mask_text(ambiguous[0].as_py().strip())
        raise InputError(
            f"the point in {example} could be a decimal mark or a thousands "
            "separator. Save the file without digit grouping, or with commas between the columns",
            code="ambiguous_decimal_mark",
        )
    # Without a point or a comma, the mark does not matter, and this one allows 46 787.
    return None if pc.any(pc.match_substring_regex(text, "[.,]")).as_py() else "."


def _normalize_numbers(text: ArrowColumn, decimal_mark: str | None) -> ArrowColumn:
    """Remove what Arrow's cast rejects: padding, literals, digit grouping and decimal commas."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    text = _mask_null_literals(text, NULL_LITERALS)
    boolean_indices = pc.index_in(text, build_string_array(BOOLEAN_LITERALS))
    boolean_digits = build_string_array(map(str, BOOLEAN_LITERALS.values()))
    text = pc.coalesce(boolean_digits.take(boolean_indices), text)
    if decimal_mark:
        separator = f"[{_THOUSANDS_SEPARATORS[decimal_mark]}{_GROUPING_CHARACTERS}]"
        grouped_number = rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal_mark}]\d*)?$"
        ungrouped = pc.replace_substring_regex(text, separator, "")
        text = pc.if_else(pc.match_substring_regex(text, grouped_number), ungrouped, text)
    if decimal_mark == ",":
        # A remaining point is not a thousands separator, and must not parse as a decimal mark.
        text = pc.replace_substring(text, ".", "?")
        text = pc.replace_substring(text, ",", ".")
    return text


def _mask_null_literals(text: ArrowColumn, literals: Iterable[str]) -> ArrowColumn:
    is_null = pc.is_in(text, build_string_array(literals))
    return mask_values(text, is_null) if pc.any(is_null).as_py() else text
