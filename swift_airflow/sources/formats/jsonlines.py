"""Read JSON Lines files, in which keys may be omitted and value types may vary by line.

Only the requested keys become columns. Arrow parses each block with the schema inferred so far. A
block that does not fit is parsed line by line, and updates that schema.
"""

import difflib
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import normalize_name
from swift_airflow.sources.base import FileChunk, ReadRequest, build_missing_columns_error
from swift_airflow.sources.formats.text import BYTES_PER_THREAD, find_line_offsets, to_binary_array
from swift_airflow.sources.structs import (
    MAX_STRUCT_DEPTH,
    FieldPath,
    extract_field,
    filter_nested_fields,
    find_fields,
)

type JsonObject = dict[str, object]

_SAMPLE_ROW_COUNT = 100
_MAX_BRACKET_COUNT = 1000  # Per line that Arrow parses. Deeper nesting could overflow its stack.
_MAX_STRUCT_FIELDS = 100
_MAX_PATTERN_KEYS = 50  # RE2 limits the size of a pattern.
_MIN_TYPO_SIMILARITY = 0.85  # The difflib ratio from which a key is a misspelling of a missing one.
_ARROW_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({str}): pa.string(),
}


@dataclass(frozen=True)
class _FileKeys:
    absent: frozenset[str]  # The requested columns that no row of the file has.
    names: frozenset[str]  # All columns of the file.


class OmittedKeyTracker:
    """Records the columns of each file in one pass, to tell null columns from missing ones."""

    def __init__(self, requested: list[str]) -> None:
        self._requested = requested
        self._first_paths: dict[_FileKeys, str] = {}  # Only the files of this shard.
        self._all_keys: set[_FileKeys] = set()

    def add(self, path: str, absent: set[str], names: set[str], in_shard: bool = True) -> None:
        """Record a file that has rows.

        :param absent: The requested columns that none of its rows has.
        :param names: All of its columns.
        :param in_shard: False for a file of another shard, which is evidence but is not validated.
        """
        keys = _FileKeys(frozenset(absent), frozenset(names))
        self._all_keys.add(keys)
        if in_shard:
            self._first_paths.setdefault(keys, path)

    def find_error(self) -> InputError | None:
        """Return the error for the first file with an absent column that cannot be read as null."""
        for keys, path in sorted(self._first_paths.items(), key=lambda item: item[1]):
            absent = [name for name in self._requested if name in keys.absent]
            if missing := [name for name in absent if not self._is_null_column(name, keys)]:
                return build_missing_columns_error(path, missing, sorted(keys.names))
        return None

    def _is_null_column(self, name: str, keys: _FileKeys) -> bool:
        names_in_other_files = [other.names for other in self._all_keys if name not in other.absent]
        if not names_in_other_files:
            return False
        unknown_names = keys.names.difference(*names_in_other_files, self._requested)
        candidates = map(normalize_name, unknown_names)
        if difflib.get_close_matches(normalize_name(name), candidates, 1, _MIN_TYPO_SIMILARITY):
            return False
        # An unrelated file, such as a server's error response, has few of the data's keys.
        has_requested_column = len(keys.absent) < len(self._requested)
        return has_requested_column or 2 * len(unknown_names) <= len(keys.names)


class _JsonParser:
    """Parses one file, and tracks the path and the value types of each requested key."""

    def __init__(self, request: ReadRequest) -> None:
        self._request = request
        self._paths: dict[str, FieldPath] = {}
        self._value_types: dict[str, frozenset[type]] = {}
        self._leaf_keys = {_normalize_leaf_key(name) for name in request.columns}

    @property
    def field_paths(self) -> dict[str, FieldPath]:
        """The path of each requested key that has occurred so far."""
        return dict(self._paths)

    def infer_schema(self, objects: Sequence[JsonObject]) -> dict[str, FieldPath]:
        """Update the paths and types. Return the paths of the requested keys in `objects`."""
        candidates = dict.fromkeys(path for row in objects for path in self._iter_candidates(row))
        top_level_paths = [path for path in candidates if len(path) == 1]
        self._validate_unique_keys(key for (key,) in top_level_paths)
        # Once a key is resolved, a nested field of the same name does not replace it.
        unresolved = [name for name in self._request.columns if name not in self._paths]
        self._paths |= find_fields(self._request.columns, top_level_paths)
        self._paths = find_fields(unresolved, candidates) | self._paths
        paths = {name: path for name, path in self._paths.items() if path in candidates}
        for name, path in paths.items():
            self._value_types[name] = _collect_types(_get_value(row, path) for row in objects)
        return paths

    def convert_objects(self, objects: Sequence[JsonObject]) -> pa.Table:
        """Build a table of the requested keys that occur in `objects`."""
        paths = self.infer_schema(objects)
        if self._request.all_columns:
            keys = dict.fromkeys(key for row in objects for key in row)
            nested_fields = filter_nested_fields(paths)
            structs = {path[0] for path in nested_fields.values()}
            paths = {key: (key,) for key in keys if key not in structs} | nested_fields
        requested_paths = set(self._paths.values())
        columns = {
            name: _build_column([_get_value(row, path) for row in objects], path in requested_paths)
            for name, path in paths.items()
        }
        return _build_table(columns, len(objects))

    def parse_with_arrow(self, block: bytes, line_offsets: np.ndarray) -> pa.Table | None:
        """Parse the requested keys. Return None if the block does not fit the inferred schema."""
        object_count = _count_objects(block, line_offsets)
        if not object_count:
            return None
        paths = {name: self._paths.get(name, (name,)) for name in self._request.columns}
        fields = _build_fields({path: self._get_arrow_type(name) for name, path in paths.items()})
        schema = pa.schema(fields)
        parse_options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        block_size = max(BYTES_PER_THREAD, 2 * int(np.diff(line_offsets).max()))
        read_options = pyarrow.json.ReadOptions(block_size=block_size)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(block), read_options, parse_options)
            table.validate(full=True)
        except pa.ArrowException:
            return None
        if len(table) != object_count:
            return None
        # A null can result from a key with another spelling, or from a key inside a new struct.
        columns = {}
        key_patterns = []
        for name, path in paths.items():
            if name not in self._paths:
                leaf_pattern = _build_key_pattern(_normalize_leaf_key(name))
                key_patterns.append(rf'(?:[^"]*\.)? *{leaf_pattern} *')  # With any dotted prefix.
                continue
            columns[name] = extract_field(table[path[0]], path)
            if columns[name].null_count:
                key_patterns.append(_build_variant_pattern(path[-1]))
        return None if _contains_key(block, key_patterns) else _build_table(columns, len(table))

    def _get_arrow_type(self, name: str) -> pa.DataType:
        request = self._request
        is_numeric = name in request.numeric_columns and name not in request.text_columns
        default_type = pa.float64() if is_numeric else pa.string()
        return _ARROW_TYPES.get(self._value_types.get(name, frozenset()), default_type)

    def _iter_candidates(self, row: JsonObject, parent: FieldPath = ()) -> Iterator[FieldPath]:
        """Yield the paths whose last key could match a requested name."""
        for key, value in row.items():
            if _normalize_leaf_key(key) in self._leaf_keys:
                yield (*parent, key)
            if isinstance(value, dict) and len(parent) + 1 < MAX_STRUCT_DEPTH:
                yield from self._iter_candidates(value, (*parent, key))

    def _validate_unique_keys(self, keys: Iterable[str]) -> None:
        """Reject two spellings of one requested key, unless both are requested."""
        requested = {normalize_name(name) for name in self._request.columns}
        first_keys: dict[str, str] = {}
        for key in keys:
            if normalize_name(key) in requested:
                first_key = first_keys.setdefault(normalize_name(key), key)
                if first_key != key and not {first_key, key} <= set(self._request.columns):
                    raise InputError(
                        f"the rows have both {first_key!r} and {key!r}. Use one spelling",
                        code="ambiguous_column",
                    )


def read_json_lines(blocks: Iterator[bytes], request: ReadRequest) -> Iterator[FileChunk]:
    """Yield the rows of blocks of whole lines. A chunk omits the keys that none of its rows has."""
    parser = _JsonParser(request)
    row_count = 0
    line_number = 1
    first_row_keys = None
    for block in blocks:
        if first_row_keys is None:
            sample = list(itertools.islice(_iter_objects(block, line_number), _SAMPLE_ROW_COUNT))
            parser.infer_schema(sample)
            first_row_keys = list(sample[0]) if sample else []
        line_offsets = find_line_offsets(block)
        table = None if request.all_columns else parser.parse_with_arrow(block, line_offsets)
        batches = itertools.batched(
            _iter_objects(block, line_number), request.chunk_size, strict=False
        )
        for chunk in [table] if table else map(parser.convert_objects, batches):
            # The first row's keys let a missing-column error suggest the nearest name.
            known = {normalize_name(name) for name in [*chunk.column_names, *request.columns]}
            other_keys = [key for key in first_row_keys if normalize_name(key) not in known]
            names = chunk.column_names + other_keys
            yield FileChunk(chunk, names, row_count, is_sparse=True, field_paths=parser.field_paths)
            row_count += len(chunk)
        line_number += len(line_offsets) - 1


@lru_cache(maxsize=4096)
def _normalize_leaf_key(name: str) -> str:
    return normalize_name(name.rpartition(".")[2])


def _contains_key(block: bytes, key_patterns: list[str]) -> bool:
    text = to_binary_array(block).view(pa.string())
    return any(
        pc.match_substring_regex(text, f'"(?:{"|".join(patterns)})"\\s*:')[0].as_py()
        for patterns in itertools.batched(key_patterns, _MAX_PATTERN_KEYS, strict=False)
    )


def _build_key_pattern(key: str) -> str:
    """Build an RE2 pattern for `key` in any letter case, with spaces or underscores."""
    characters = ("[ _]" if character in " _" else _escape_text(character) for character in key)
    return f"(?i:{''.join(characters)})"


def _build_variant_pattern(key: str) -> str:
    """Build an RE2 pattern for `key` in any letter case and spacing, except `key` itself."""
    alternatives = [f" +{_build_key_pattern(key)} *", f"{_build_key_pattern(key)} +"]
    for index, character in enumerate(key):
        variant = {"_": " ", " ": "_"}.get(character, character.swapcase())
        if variant != character:
            prefix, suffix = _build_key_pattern(key[:index]), _build_key_pattern(key[index + 1 :])
            alternatives.append(prefix + _escape_text(variant) + suffix)
    return "|".join(alternatives)


def _escape_text(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _count_objects(block: bytes, line_offsets: np.ndarray) -> int:
    """Count the lines that start an object; 0 if a line is too deep or is another value."""
    starts, lengths = line_offsets[:-1], np.diff(line_offsets)
    first_bytes = np.frombuffer(block, np.uint8)[starts]
    is_object = first_bytes == ord("{")
    is_blank = (lengths <= 2) & (first_bytes <= ord(" "))
    if not (is_object | is_blank).all():
        return 0
    for index in np.flatnonzero(lengths > _MAX_BRACKET_COUNT):
        line = block[line_offsets[index] : line_offsets[index + 1]]
        if line.count(b"[") + line.count(b"{") > _MAX_BRACKET_COUNT:
            return 0
    return int(is_object.sum())


def _build_fields(types: dict[FieldPath, pa.DataType]) -> list[pa.Field]:
    """Build the fields, nested in structs, that have the given type at each path."""
    fields = []
    for key in dict.fromkeys(path[0] for path in types):
        children = {path[1:]: data_type for path, data_type in types.items() if path[0] == key}
        data_type = children[()] if () in children else pa.struct(_build_fields(children))
        fields.append(pa.field(key, data_type))
    return fields


def _iter_objects(block: bytes, first_line_number: int) -> Iterator[JsonObject]:
    for line_number, line in enumerate(io.BytesIO(block), first_line_number):
        if line.isspace():
            continue
        value = None
        # The parser's exception is not chained, because it contains the line.
        with suppress(ValueError, RecursionError):
            value = json.loads(line.decode(errors="surrogateescape"))
        if not isinstance(value, dict):
            raise InputError(
                f"line {line_number:,} is not one JSON object", code="invalid_json_line"
            )
        yield value


def _get_value(value: object, path: FieldPath) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _collect_types(values: Iterable[object]) -> frozenset[type]:
    return frozenset(map(type, values)) - {type(None)}


def _build_column(values: list[object], is_requested: bool) -> pa.Array:
    """Build an array of the values' type. Mixed types become strings, which is lossless."""
    types = _collect_types(values)
    if not types or (types & {dict, list} and not is_requested):
        return pa.nulls(len(values))
    # A map that is read as a struct would have one field for every key of every row.
    keys = {key for value in values if isinstance(value, dict) for key in value}
    if (len(types) == 1 or types == {int, float}) and len(keys) <= _MAX_STRUCT_FIELDS:
        with suppress(OverflowError, pa.ArrowException):
            return pa.array(values)
    strings = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    return pa.array(strings, pa.string())


def _build_table(columns: dict[str, pa.Array], row_count: int) -> pa.Table:
    """Build a table that has `row_count` rows even if it has no columns."""
    return pa.table(columns) if columns else pa.table({"": pa.nulls(row_count)}).select([])
