"""Plan the read of an Iceberg table with pyiceberg."""

import logging
from collections import defaultdict
from functools import reduce
from typing import Any

from pyiceberg import expressions, transforms
from pyiceberg.expressions import BooleanExpression
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestEntry,
    ManifestFile,
    read_manifest_list,
)
from pyiceberg.partitioning import PartitionField
from pyiceberg.table import FileScanTask, ManifestGroupPlanner
from pyiceberg.table.metadata import TableMetadata

from swift_airflow.exceptions import InputError
from swift_airflow.sources.lakes.discovery import LakeTable, resolve_log_path
from swift_airflow.sources.lakes.filters import Bound
from swift_airflow.sources.lakes.iceberg_io import FILESYSTEM_PROPERTY, ReadOnlyFileIO
from swift_airflow.sources.lakes.iceberg_metadata import (
    convert_value,
    find_hinted_metadata,
    list_columns,
    read_metadata,
)
from swift_airflow.sources.lakes.selection import LiveFile, PartitionKey, Selection
from swift_airflow.sources.slices import EqualityDelete, PartitionValue, TableFileMetadata
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import FileEntry, is_catalog_path, is_remote

MAX_EQUALITY_DELETE_ROWS = 10_000_000  # Their keys are held in memory.
_MAX_CACHED_MANIFEST_BYTES = 32 << 10
_DELETE_FILE_FIELDS = (
    "content",
    "file_path",
    "file_format",
    "partition",
    "record_count",
    "file_size_in_bytes",
    "equality_ids",
)

log = logging.getLogger(__name__)


def load_iceberg_snapshot(filesystem: FileSystem, table: LakeTable) -> IcebergSnapshot:
    """Load the version that a catalog, a metadata file in the path, or a version hint names."""
    if not is_catalog_path(table.root):
        path = table.metadata_path or find_hinted_metadata(filesystem, table)
        return IcebergSnapshot(filesystem, table, read_metadata(filesystem, path), False)
    from swift_airflow.sources.lakes.iceberg_catalog import load_catalog_table

    loaded, table_filesystem = load_catalog_table(filesystem, table.root)
    filesystem.table_filesystems[table.root] = table_filesystem
    uses_catalog_storage = table_filesystem is not filesystem
    return IcebergSnapshot(table_filesystem, table, loaded.metadata, uses_catalog_storage)


class _CachedManifest:
    """A `ManifestFile` that is fetched once if it is small.

    Each commit adds such a manifest, and a reference plans each of its periods from all of them.
    """

    def __init__(self, manifest: ManifestFile) -> None:
        self._manifest = manifest
        self._entries: list[ManifestEntry] | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._manifest, name)

    def fetch_manifest_entry(self, io: FileIO, discard_deleted: bool) -> list[ManifestEntry]:
        if self._entries is not None:
            return self._entries
        entries = self._manifest.fetch_manifest_entry(io, discard_deleted)
        for entry in entries:
            if entry.data_file.content == DataFileContent.EQUALITY_DELETES:
                entry.data_file = _remove_statistics(entry.data_file)
        if self._manifest.manifest_length <= _MAX_CACHED_MANIFEST_BYTES:
            self._entries = entries
        return entries


class IcebergSnapshot:
    """The current snapshot of one metadata file, as a `Snapshot`."""

    def __init__(
        self,
        filesystem: FileSystem,
        table: LakeTable,
        metadata: TableMetadata,
        uses_catalog_storage: bool,
    ) -> None:
        self.table = table
        self._filesystem = filesystem
        self._metadata = metadata
        self._uses_catalog_storage = uses_catalog_storage
        snapshot = metadata.current_snapshot()
        self._location = metadata.location.rstrip("/")
        self._io = ReadOnlyFileIO({FILESYSTEM_PROPERTY: filesystem}, self._resolve_path)
        # Locations are absolute, so those of a copied table point to the original.
        self.directory = table.root
        if not (snapshot and self._has_own_copy(snapshot.manifest_list)):
            self.directory = self._resolve_location(self._location)
        self.columns = list_columns(metadata, metadata.schema())
        self._columns_by_id = {column.field_id: column for column in self.columns}
        # The partition spec can evolve, and each file keeps the one that it was written with.
        self._specs = metadata.specs()
        self._keys = {
            field: key
            for spec in self._specs.values()
            for field in spec.fields
            if (key := self._build_key(field))
        }
        self.keys = list({key.name: key for key in self._keys.values()}.values())
        self._manifests: list[Any] = []
        if snapshot:
            log.info("Reading snapshot %s of %s.", snapshot.snapshot_id, table)
            manifests = read_manifest_list(self._io.new_input(snapshot.manifest_list))
            self._manifests = list(map(_CachedManifest, manifests))

    def plan_files(self, selection: Selection) -> list[LiveFile]:
        sequence_numbers: dict[str, int] = {}
        equality_entries: dict[object, list[ManifestEntry]] = defaultdict(list)

        def record_entry(entry: ManifestEntry) -> bool:
            """Withhold equality deletes, which pyiceberg rejects."""
            file = entry.data_file
            sequence_numbers[file.file_path] = entry.sequence_number or 0
            if file.content == DataFileContent.EQUALITY_DELETES:
                equality_entries[self._get_delete_scope(file)].append(entry)
            return file.content != DataFileContent.EQUALITY_DELETES

        planner = ManifestGroupPlanner(self._metadata, self._io, self._build_predicate(selection))
        files = []
        equality_deletes: dict[DataFile, EqualityDelete] = {}
        for task in planner.plan_files(self._manifests, record_entry):
            entry = self._build_entry(task.file)
            partition = self._get_partition(task.file)
            if not selection.matches_file(entry.path, partition):
                continue
            sequence_number = sequence_numbers[task.file.file_path]
            equality_files = [
                candidate.data_file
                for scope in {self._get_delete_scope(task.file), None}
                for candidate in equality_entries[scope]
                if (candidate.sequence_number or 0) > sequence_number
            ]
            equality_files.sort(key=lambda file: file.file_path)
            self._validate_formats(task, equality_files)
            for file in equality_files:
                if file not in equality_deletes:
                    equality_deletes[file] = self._build_equality_delete(file)
            delete_files = sorted(task.delete_files, key=lambda file: file.file_path)
            metadata = TableFileMetadata(
                self.table.root,
                partition,
                self.columns,
                delete_files=tuple(map(self._build_entry, delete_files)),
                manifest_file_path=task.file.file_path if delete_files else "",
                equality_deletes=tuple(equality_deletes[file] for file in equality_files),
                uses_catalog_storage=self._uses_catalog_storage,
            )
            files.append(LiveFile(entry, metadata, sequence_number))
        if sum(file.record_count for file in equality_deletes) > MAX_EQUALITY_DELETE_ROWS:
            raise self._build_unsupported_error(
                f"more than the maximum of {MAX_EQUALITY_DELETE_ROWS:,} equality deletes"
            )
        return files

    def _resolve_path(self, location: str) -> str:
        if location.startswith(f"{self._location}/"):
            return self.directory + location.removeprefix(self._location)
        return self._resolve_location(location)

    def _resolve_location(self, location: str) -> str:
        # With this root, a table in S3 cannot make a worker read its local files.
        return resolve_log_path(self.table.root if is_remote(self.table.root) else "", location)

    def _has_own_copy(self, manifest_list: str) -> bool:
        """Return whether the table's directory has the snapshot that was written elsewhere."""
        if is_catalog_path(self.table.root) or not manifest_list.startswith(f"{self._location}/"):
            return False
        path = self._resolve_path(manifest_list)
        backend = self._filesystem.get_backend(path)
        return path != manifest_list and backend.read(path, slice(1)) is not None

    def _build_entry(self, file: DataFile) -> FileEntry:
        return FileEntry(self._resolve_path(file.file_path), max(file.file_size_in_bytes, 1), "")

    def _build_key(self, field: PartitionField) -> PartitionKey | None:
        """Return None if the field or its column was dropped, or its transform is unknown."""
        column = self._columns_by_id.get(field.source_id)
        transform = field.transform
        if not column or isinstance(
            transform, transforms.VoidTransform | transforms.UnknownTransform
        ):
            return None
        if isinstance(transform, transforms.IdentityTransform):
            return PartitionKey(column.name, column)  # The field keeps a renamed column's old name.
        is_time = isinstance(transform, transforms.TimeTransform)
        return PartitionKey(field.name, column, "time" if is_time else "other")

    def _build_predicate(self, selection: Selection) -> BooleanExpression:
        conjunction: BooleanExpression = expressions.AlwaysTrue()
        for column, ranges in selection.predicates:
            if str(self._metadata.schema().find_type(column.name)).endswith("_ns"):
                continue  # pyiceberg has no literal for nanoseconds.
            terms = (_build_range_predicate(column.name, *bounds) for bounds in ranges)
            conjunction &= reduce(expressions.Or, terms)
        return conjunction

    def _get_partition(self, file: DataFile) -> dict[str, PartitionValue]:
        schema = self._metadata.schema()
        return {
            self._keys[field].name: convert_value(
                field.transform, schema.find_type(field.source_id), file.partition[index]
            )
            for index, field in enumerate(self._specs[file.spec_id].fields)
            if field in self._keys
        }

    def _get_delete_scope(self, file: DataFile) -> object:
        """Return the key that a delete file shares with its data files; None if it is global."""
        fields = self._specs[file.spec_id].fields
        if all(isinstance(field.transform, transforms.VoidTransform) for field in fields):
            return None
        return file.spec_id, tuple(repr(file.partition[index]) for index in range(len(fields)))

    def _build_equality_delete(self, file: DataFile) -> EqualityDelete:
        columns = self._columns_by_id
        field_ids = file.equality_ids or []
        for schema in self._metadata.schemas:  # A delete still applies after its column is dropped.
            if not columns.keys() >= set(field_ids):
                dropped = {
                    column.field_id: column for column in list_columns(self._metadata, schema)
                }
                columns = dropped | columns
        if not field_ids or not columns.keys() >= set(field_ids):
            raise self._build_unsupported_error("equality deletes on unknown columns")
        key_columns = tuple(columns[field_id] for field_id in field_ids)
        return EqualityDelete(self._build_entry(file), key_columns)

    def _validate_formats(self, task: FileScanTask, equality_files: list[DataFile]) -> None:
        for file in [task.file, *task.delete_files, *equality_files]:
            if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
                raise self._build_unsupported_error(f"files in {file.file_format.name}")

    def _build_unsupported_error(self, feature: str) -> InputError:
        return InputError(
            f"Cannot read {self.table}: it has {feature}. Rewrite the selected rows as Parquet "
            "(rewrite_data_files), or export them.",
            code="unsupported_table_feature",
        )


def _remove_statistics(file: DataFile) -> DataFile:
    """Keep pyiceberg from skipping an equality delete by a column that is not one of its keys."""
    copy = DataFile.from_args(**{name: getattr(file, name) for name in _DELETE_FILE_FIELDS})
    copy.spec_id = file.spec_id
    return copy


def _build_range_predicate(name: str, lower: Bound, upper: Bound | None) -> BooleanExpression:
    predicates: Any = expressions  # Their annotations are pydantic's fields, not the arguments.
    if upper is None:
        return predicates.EqualTo(name, lower)
    return predicates.GreaterThanOrEqual(name, lower) & predicates.LessThan(name, upper)
