"""File slices: the units that a data path resolves to, and that a shard plan stores."""

import math
from copy import replace
from dataclasses import dataclass, field
from datetime import date, time
from urllib.parse import quote

from swift_airflow.storage.paths import HIVE_NULL, FileEntry

ICEBERG_PATH_ADVICE = (
    "Name the table as iceberg://<catalog>/<namespace>.<table>; or put its current metadata file "
    "in the path, as in <table>/metadata/00042-<uuid>.metadata.json/dt=2027-01-31; or name its "
    "directory, if its writer keeps <table>/metadata/version-hint.text."
)

PartitionValue = str | int | float | bool | None  # Dates and times are ISO 8601 strings.


@dataclass(frozen=True)
class TableColumn:
    """A column of a Delta Lake or Iceberg table, or a field of a struct column."""

    name: str  # In the current schema. A struct's field is "struct.field".
    physical_name: str  # In data files that have no field ids.
    field_id: int | None = None  # Identifies the column under any name, if the table uses ids.
    default: PartitionValue = None  # For files that were written before the column was added.
    # "text", "integer", "long", "double", "date", "timestamp" or "timestamptz"; None for others.
    type: str | None = None
    # Its names in files without field ids. None if the table has no Iceberg name mapping.
    mapped_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class RowFilter:
    """A `column=pattern` component of a data path."""

    column: TableColumn
    pattern: str
    timezone: str | None = None  # Of a period in `pattern`.


@dataclass(frozen=True)
class DeletionVector:
    """The location of a Delta Lake bitmap of deleted rows: in a file, or else in the log."""

    size: int  # In bytes.
    path: str = ""
    offset: int = 0
    inline_data: str = ""  # In Z85.


@dataclass(frozen=True)
class EqualityDelete:
    """An Iceberg file that deletes the rows which equal one of its own in `columns`."""

    file: FileEntry
    columns: tuple[TableColumn, ...]


@dataclass(frozen=True)
class TableFileMetadata:
    """The metadata that a table's log holds for one live file."""

    root: str  # The table's directory, or its iceberg:// path.
    partition: dict[str, PartitionValue] = field(default_factory=dict)  # By field name.
    columns: tuple[TableColumn, ...] = ()  # In a plan, () means those of the previous slice.
    delete_files: tuple[FileEntry, ...] = ()  # Iceberg's position deletes and deletion vectors.
    manifest_file_path: str = ""  # The path by which `delete_files` refer to this file.
    deletion_vector: DeletionVector | None = None
    equality_deletes: tuple[EqualityDelete, ...] = ()
    row_filters: tuple[RowFilter, ...] = ()  # Those that `partition` does not decide.
    period_column: str | None = None  # If the path selects several periods by a column.
    uses_catalog_storage: bool = False  # The catalog provides the S3 credentials or endpoint.


@dataclass(frozen=True)
class FileSlice:
    """A whole file, or a range of a Parquet file's row groups."""

    entry: FileEntry  # The version of the file that must be read.
    file_index: int  # Among all files of the data path.
    first_row: int = 0
    stop_row: int | None = None  # Exclusive; None is the end of the file.
    table_metadata: TableFileMetadata | None = None  # For a Delta Lake or Iceberg file.
    skip_reason: str | None = None  # For a file that is not read, but is reported in the notes.
    # These are set only on the first slice of a shard.
    data_path: str | None = None  # The data path that the shard is a part of.
    is_replanned: bool = False  # Files changed under an earlier plan.

    @property
    def name(self) -> str:
        """The path and any row filters, which distinguish the periods of a table's file."""
        row_filters = self.table_metadata.row_filters if self.table_metadata else ()
        conditions = ", ".join(f"{item.column.name}={item.pattern}" for item in row_filters)
        return f"{self.entry.path} ({conditions})" if conditions else self.entry.path

    @property
    def partition_path(self) -> str:
        """The path to infer the period from. A table's file names only show the write time."""
        if not self.table_metadata:
            return self.entry.path
        directories = format_partition_directories(self.table_metadata.partition)
        # Iceberg names the partition field month(ts) "ts_month".
        months = [f"month={name.partition('=')[2]}" for name in directories if "_month=" in name]
        return "/".join([self.table_metadata.root, *directories, *months, "part.parquet"])


def to_partition_value(value: object) -> PartitionValue:
    """Convert a scalar to a value that a plan can store."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # A plan is JSON, which has no NaN or infinity.
    return value if value is None or isinstance(value, str | int | float) else str(value)


def format_partition_value(value: PartitionValue) -> str:
    """Format a partition value as in a Hive path, without percent-encoding."""
    if value is None:
        return HIVE_NULL
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_partition_directories(partition: dict[str, PartitionValue]) -> list[str]:
    """Format a partition as Hive's key=value directory names."""
    return [
        f"{key}={quote(format_partition_value(value), safe='')}" for key, value in partition.items()
    ]


def deduplicate_table_columns(slices: list[FileSlice]) -> list[FileSlice]:
    """Omit the table columns that repeat those of the previous slice, to keep a plan small."""
    compact_slices = []
    columns: tuple[TableColumn, ...] = ()
    for file_slice in slices:
        if metadata := file_slice.table_metadata:
            if metadata.columns == columns:
                file_slice = replace(file_slice, table_metadata=replace(metadata, columns=()))
            columns = metadata.columns
        compact_slices.append(file_slice)
    return compact_slices


def restore_table_columns(slices: list[FileSlice]) -> list[FileSlice]:
    """Invert `deduplicate_table_columns`."""
    restored_slices = []
    columns: tuple[TableColumn, ...] = ()
    for file_slice in slices:
        if metadata := file_slice.table_metadata:
            columns = metadata.columns or columns
            file_slice = replace(file_slice, table_metadata=replace(metadata, columns=columns))
        restored_slices.append(file_slice)
    return restored_slices
