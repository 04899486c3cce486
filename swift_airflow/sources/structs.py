"""Resolve requested names, such as `income` or `features.income`, to fields of struct columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import ArrowColumn
from swift_airflow.parsing.names import match_names, normalize_name

type FieldPath = tuple[str, ...]  # A column name, followed by the names of nested fields.

MAX_STRUCT_DEPTH = 8  # Deeper fields are not searched.


def iter_field_paths(fields: Iterable[pa.Field], parent: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the path of each field of a schema or struct, recursively."""
    for field in fields:
        path = (*parent, field.name)
        yield path
        if pa.types.is_struct(field.type) and len(path) < MAX_STRUCT_DEPTH:
            yield from iter_field_paths(field.type, path)


def find_fields(requested: list[str], paths: Iterable[FieldPath]) -> dict[str, FieldPath]:
    """Map each requested name to its path, omitting names without a match.

    By priority, a name matches a column, the dotted path of a field, or the name of a field.
    """
    paths = list(paths)
    columns = match_names(requested, [path[0] for path in paths if len(path) == 1])
    by_dotted_path = defaultdict(list)
    by_field_name = defaultdict(list)
    for path in paths:
        if len(path) > 1:
            by_dotted_path[normalize_name(".".join(path))].append(path)
            by_field_name[normalize_name(path[-1])].append(path)
    matches: dict[str, FieldPath] = {}
    for name in requested:
        candidates = by_dotted_path[normalize_name(name)] or by_field_name[normalize_name(name)]
        if name in columns:
            matches[name] = (columns[name],)
        elif len(candidates) > 1:
            # The message omits the struct names: in JSON they can be map keys, which are data.
            raise InputError(
                f"more than one struct has a field {name!r}. Make it a top-level column",
                code="ambiguous_column",
            )
        elif candidates:
            matches[name] = candidates[0]
    return matches


def filter_nested_fields(paths: dict[str, FieldPath]) -> dict[str, FieldPath]:
    """Return the entries whose path is inside a struct."""
    return {name: path for name, path in paths.items() if len(path) > 1}


def flatten_fields(table: pa.Table, fields: dict[str, FieldPath]) -> pa.Table:
    """Replace the struct columns that contain the nested `fields` with one column per field."""
    if not fields:
        return table
    structs = {path[0] for path in fields.values()}
    indices = [index for index, name in enumerate(table.column_names) if name not in structs]
    flattened = table.select(indices)
    for name, path in fields.items():
        flattened = flattened.append_column(name, extract_field(table[path[0]], path))
    return flattened


def extract_field(column: ArrowColumn, path: FieldPath) -> ArrowColumn:
    """Return the values at `path`, whose first name is `column`. A null struct gives null."""
    for name in path[1:]:
        index = column.type.get_field_index(name) if pa.types.is_struct(column.type) else -1
        # A struct that is inferred from Python dictionaries lacks a key that no row has.
        column = pc.struct_field(column, [index]) if index >= 0 else pa.nulls(len(column))
    return column
