"""Find the metadata file that a version hint names, and list an Iceberg table's columns."""

import gzip
import re
from collections.abc import Iterator
from itertools import count

from pyiceberg import transforms, types
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.name_mapping import MappedField

from swift_airflow.exceptions import InputError
from swift_airflow.sources.lakes.discovery import LakeTable
from swift_airflow.sources.slices import (
    ICEBERG_PATH_ADVICE,
    PartitionValue,
    TableColumn,
    to_partition_value,
)
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import get_basename

_COLUMN_TYPES = {
    "string": "text",
    "int": "integer",
    "long": "long",
    "double": "double",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "timestamptz",
    "timestamp_ns": "timestamp",
    "timestamptz_ns": "timestamptz",
}
_METADATA_SUFFIXES = (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")
_CATALOG_VERSION = re.compile(r"(\d+)-[0-9a-f-]{36}\.(?:gz\.)?metadata\.json")


def read_metadata(filesystem: FileSystem, path: str) -> TableMetadata:
    """Parse a metadata file, which may be compressed with gzip."""
    content = filesystem.get_backend(path).read(path)
    if content is None:
        raise InputError(f"The metadata file {path} does not exist.", code="invalid_table_log")
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    return TableMetadataUtil.parse_raw(content.decode())


def find_hinted_metadata(filesystem: FileSystem, table: LakeTable) -> str:
    """Return the path of the metadata file that version-hint.text makes current.

    :raises InputError: If there is no hint, or a catalog has committed past it.
    """
    backend = filesystem.get_backend(table.root)

    def find_file(stem: str) -> str | None:
        paths = (f"{table.log_prefix}{stem}{suffix}" for suffix in ("", *_METADATA_SUFFIXES))
        return next(filter(backend.stat_file, paths), None)

    def build_error(reason: str) -> InputError:
        return InputError(
            f"Only the catalog knows which metadata file of {table} is current, because {reason}. "
            f"{ICEBERG_PATH_ADVICE}",
            code="ambiguous_table_version",
        )

    hint = (backend.read(f"{table.log_prefix}version-hint.text") or b"").decode().strip()
    if not hint:
        raise build_error("it has no metadata/version-hint.text")
    path = find_file(f"v{hint}" if hint.isdecimal() else get_basename(hint))
    if hint.isdecimal():
        # Without a catalog, creating the next version's file is the commit. The hint follows.
        for version in count(int(hint) + 1):
            if not (next_path := find_file(f"v{version}")):
                break
            path = next_path
    if not path:
        raise build_error("its version-hint.text names no metadata file")
    # One later file can be a failed commit. A second one shows that the first succeeded.
    later_prefix = f"{table.log_prefix}{_parse_catalog_version(path) + 2:05d}-"
    if any(_parse_catalog_version(file.path) >= 0 for file in backend.list_files(later_prefix)):
        raise build_error("it has commits after the one in version-hint.text")
    return path


def list_columns(metadata: TableMetadata, schema: Schema) -> tuple[TableColumn, ...]:
    """List the columns of one of the table's schemas, with structs flattened."""
    original_names: dict[int, str] = {}
    for other in sorted(metadata.schemas, key=lambda other: other.schema_id):
        for name in other.column_names:
            original_names.setdefault(other.find_field(name).field_id, name)
    mapping = metadata.name_mapping()
    mapped_names = dict(_iter_mapped_names(mapping.root, [""])) if mapping else None

    def iter_columns(struct: types.StructType, prefix: str) -> Iterator[TableColumn]:
        for field in struct.fields:
            name = prefix + field.name
            if isinstance(field.field_type, types.StructType):
                yield from iter_columns(field.field_type, f"{name}.")
                continue
            identity: transforms.Transform = transforms.IdentityTransform()
            yield TableColumn(
                name,
                original_names.get(field.field_id, name),
                field.field_id,
                convert_value(identity, field.field_type, field.initial_default),
                _COLUMN_TYPES.get(str(field.field_type)),
                None if mapped_names is None else mapped_names.get(field.field_id, ()),
            )

    return tuple(iter_columns(schema.as_struct(), ""))


def convert_value(
    transform: transforms.Transform, source_type: types.IcebergType, value: object
) -> PartitionValue:
    """Convert a partition value or a default to its form in a data path."""
    result_type = transform.result_type(source_type)
    is_number = isinstance(result_type, types.IntegerType | types.LongType | types.BooleanType)
    is_time = isinstance(transform, transforms.TimeTransform) or not is_number
    if isinstance(value, int) and is_time:
        return transform.to_human_string(source_type, value)
    return to_partition_value(value)


def _iter_mapped_names(
    fields: list[MappedField], prefixes: list[str]
) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    for field in fields:
        names = tuple(prefix + name for prefix in prefixes for name in field.names)
        yield field.field_id, names
        yield from _iter_mapped_names(field.fields, [f"{name}." for name in names])


def _parse_catalog_version(path: str) -> int:
    """Return the version of a metadata file that a catalog wrote, or -1 for any other file."""
    match = _CATALOG_VERSION.match(get_basename(path))
    return int(match[1]) if match else -1
