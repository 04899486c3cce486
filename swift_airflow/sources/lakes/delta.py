"""Plan the read of a Delta Lake table with deltalake."""

import base64
import itertools
import json
import logging
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from swift_airflow.exceptions import InputError
from swift_airflow.sources.lakes.delta_log import download_log, replace_user_defined_types
from swift_airflow.sources.lakes.discovery import LakeTable, resolve_log_path
from swift_airflow.sources.lakes.selection import LiveFile, PartitionKey, Selection
from swift_airflow.sources.slices import (
    DeletionVector,
    TableColumn,
    TableFileMetadata,
    to_partition_value,
)
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import FileEntry, get_basename, is_remote

# With these features, a file's rows are those of its Parquet data, less its deletion vector.
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantType",
}
_COLUMN_TYPES = {
    "string": "text",
    "integer": "integer",
    "long": "long",
    "double": "double",
    "date": "date",
    "timestamp": "timestamptz",
    "timestamp_ntz": "timestamp",
}
_ENCODED_UUID_LENGTH = 20

log = logging.getLogger(__name__)

type JsonObject = dict[str, Any]


def load_delta_snapshot(filesystem: FileSystem, table: LakeTable) -> DeltaSnapshot | None:
    """Load the latest version, or return None if nothing has been committed."""
    try:
        return DeltaSnapshot(filesystem, table)
    except TableNotFoundError:
        return None
    except DeltaError as error:
        if unknown := re.search(r"Feature '(\w+)' is not supported", str(error)):
            raise _build_feature_error(table, unknown[1]) from error
        if not re.search("catalog-?managed", str(error), re.IGNORECASE):
            raise
        raise InputError(
            f"Cannot read {table}: it has the feature catalogManaged, so only its catalog knows "
            "its latest commits. Read it through the catalog's Iceberg REST endpoint "
            "(iceberg://<catalog>/<namespace>.<table>), or export each period to Parquet.",
            code="unsupported_table_feature",
        ) from error


class DeltaSnapshot:
    """The latest version of a Delta Lake table, as a `Snapshot`."""

    def __init__(self, filesystem: FileSystem, table: LakeTable) -> None:
        self.table = table
        self.directory = table.root
        local_root = self._copy_log(filesystem) if is_remote(table.root) else table.root
        try:
            self._delta = DeltaTable(local_root)
            version = self._delta.version()
        except DeltaError as error:
            if "DataType udt" not in str(error):
                raise
            local_root = local_root if is_remote(table.root) else self._copy_log(filesystem)
            replace_user_defined_types(local_root)
            self._delta = DeltaTable(local_root)
            version = self._delta.version() - 1
        log.info("Reading version %s of %s.", version, table)
        features = self._delta.protocol().reader_features or []
        if unknown := {name.removesuffix("-preview") for name in features} - _SUPPORTED_FEATURES:
            raise _build_feature_error(table, min(unknown))
        metadata = self._delta.metadata()
        mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        schema = json.loads(self._delta.schema().to_json())
        self.columns = tuple(_iter_columns(schema, mapping_mode, None))
        columns = {column.name: column for column in self.columns}
        self.keys = [PartitionKey(name, columns[name]) for name in metadata.partition_columns]
        self._top_level_names = {field["name"] for field in schema["fields"]}
        actions = pa.table(self._delta.get_add_actions(flatten=True))
        statistics = ("min.", "max.", "null_count.")
        names = [name for name in actions.column_names if not name.startswith(statistics)]
        self._actions = actions.select(names)
        locations = actions["path"].to_pylist() if len(actions) else []
        self._file_names = list(map(_decode_file_name, locations))

    def plan_files(self, selection: Selection) -> list[LiveFile]:
        # deltalake returns only the locations. A file that merely shares a name is harmless.
        locations = self._delta.file_uris(file_pruning_predicate=self._build_predicate(selection))
        planned_names = set(map(_decode_file_name, locations))
        indices = [index for index, name in enumerate(self._file_names) if name in planned_names]
        files = []
        for action in self._actions.take(indices).to_pylist() if indices else []:
            path = resolve_log_path(self.table.root, unquote(action["path"]))
            partition = {
                key.name: to_partition_value(action[f"partition.{key.name}"]) for key in self.keys
            }
            if selection.matches_file(path, partition):
                vector = self._build_deletion_vector(action)
                metadata = TableFileMetadata(
                    self.table.root, partition, self.columns, deletion_vector=vector
                )
                entry = FileEntry(path, max(action["size_bytes"], 1), "")
                files.append(LiveFile(entry, metadata, action["modification_time"]))
        return files

    def _copy_log(self, filesystem: FileSystem) -> str:
        """Copy the log to a table root that lasts as long as this object."""
        local_root = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, local_root, ignore_errors=True)
        download_log(filesystem, self.table.log_prefix, local_root)
        return local_root

    def _build_predicate(self, selection: Selection) -> list[list[tuple[str, str, Any]]] | None:
        """Build the selection's predicates in disjunctive normal form."""
        disjunctions = [
            [
                [(column.name, "=", lower)]
                if upper is None
                else [(column.name, ">=", lower), (column.name, "<", upper)]
                for lower, upper in ranges
            ]
            for column, ranges in selection.predicates
            if column.name in self._top_level_names
        ]
        if not disjunctions:
            return None
        return [list(itertools.chain(*terms)) for terms in itertools.product(*disjunctions)]

    def _build_deletion_vector(self, action: JsonObject) -> DeletionVector | None:
        storage_type = action.get("deletion_vector.storageType")
        if storage_type is None:
            return None
        location = action["deletion_vector.pathOrInlineDv"]
        size = action["deletion_vector.sizeInBytes"]
        if storage_type == "i":
            return DeletionVector(size, inline_data=location)
        if storage_type == "u":
            directory = location[:-_ENCODED_UUID_LENGTH]
            file_id = uuid.UUID(bytes=base64.z85decode(location[-_ENCODED_UUID_LENGTH:]))
            location = f"{directory}/deletion_vector_{file_id}.bin".removeprefix("/")
        else:
            location = unquote(location)
        path = resolve_log_path(self.table.root, location)
        return DeletionVector(size, path, action["deletion_vector.offset"] or 1)


def _build_feature_error(table: LakeTable, feature: str) -> InputError:
    message = f"Cannot read {table}: its reader feature {feature} is not supported."
    return InputError(message, code="unsupported_table_feature")


def _decode_file_name(location: str) -> str:
    """Decode fully, because deltalake decodes local paths but not URIs."""
    while (decoded := unquote(location)) != location:
        location = decoded
    return get_basename(location)


def _iter_columns(
    struct: JsonObject, mapping_mode: str, parent: TableColumn | None
) -> Iterator[TableColumn]:
    for field in struct["fields"]:
        name = physical_name = field["name"]
        if mapping_mode != "none":
            physical_name = field["metadata"].get("delta.columnMapping.physicalName", name)
        if parent:
            name = f"{parent.name}.{name}"
            physical_name = f"{parent.physical_name}.{physical_name}"
        field_id = field["metadata"]["delta.columnMapping.id"] if mapping_mode == "id" else None
        field_type = field["type"]
        column = TableColumn(name, physical_name, field_id, type=_COLUMN_TYPES.get(str(field_type)))
        if isinstance(field_type, dict) and field_type["type"] == "struct":
            yield from _iter_columns(field_type, mapping_mode, column)
        else:
            yield column
