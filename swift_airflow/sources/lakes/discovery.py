"""Find the lake tables at or under a path, and resolve the file paths in their logs."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import InputError, StorageError, SwiftError
from swift_airflow.sources.auxiliary_files import is_success_marker
from swift_airflow.sources.slices import ICEBERG_PATH_ADVICE
from swift_airflow.storage import paths
from swift_airflow.storage.filesystem import (
    MAX_CONCURRENT_REQUESTS,
    FileSystem,
    is_permission_error,
)
from swift_airflow.storage.paths import FileEntry, get_basename, get_parent_directory, is_remote

DELTA = "Delta Lake"
ICEBERG = "Iceberg"
HUDI = "Hudi"

# Beside data files, a name such as schema.metadata.json is not Iceberg's.
_VERSIONED_METADATA_FILE = re.compile(r"v?\d[0-9a-f-]*(?:\.gz)?\.metadata\.json(?:\.gz)?")
_METADATA_PATH = re.compile(
    rf"(.*/(?:{_VERSIONED_METADATA_FILE.pattern}|metadata/[\w.-]+\.metadata\.json))(?:/(.*))?"
)
_PROBE_PAGE_SIZE = 20
_LOG_DIRECTORIES = {DELTA: "_delta_log", ICEBERG: "metadata", HUDI: ".hoodie"}
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ICEBERG_LOG_FILE = re.compile(
    rf"{_VERSIONED_METADATA_FILE.pattern}|snap-\d+-.*\.avro|{_UUID}-m\d+\.avro|version-hint\.text"
)
# Spark names the files of a non-Delta dataset in the same way as Delta's.
_DATA_FILE_NAMES = {
    DELTA: re.compile(rf"(?:part-)?\d+-{_UUID}[-.].*parquet"),
    ICEBERG: re.compile(rf"(?:\d+-\d+|\d{{8}}_\d{{6}}_\d+_\w+)-{_UUID}.*\.(?:parquet|orc|avro)"),
}
_UNSUPPORTED_LAYOUTS = {
    HUDI: re.compile(rf"/(?:\.hoodie_partition_metadata|{_UUID}-\d+_\d+-\d+-\d+_\d+\.parquet$)"),
    "Hive ACID": re.compile(r"/(?:base_\d{7}|(?:delete_)?delta_\d{7}_\d{7})\w*/bucket_"),
    "Paimon": re.compile(rf"/bucket-\d+/data-{_UUID}-\d+\."),
    "DuckLake": re.compile(rf"/ducklake-{_UUID}"),
}
# Delta's random prefixes, and Iceberg's hash prefixes.
_HASH_DIRECTORIES = re.compile(r"/(?:[0-9A-Za-z]{2}|[01]{4}(?:/[01]{4,8}){0,3})$")


@dataclass(frozen=True)
class LakeTable:
    """The format and the location of a table."""

    format: str  # DELTA, ICEBERG or HUDI.
    root: str  # Its directory, or iceberg://<catalog>/<namespace>.<table>.
    metadata_path: str | None = None  # The Iceberg metadata file that the data path names.

    def __str__(self) -> str:
        return f"the {self.format} table {self.root}"

    @property
    def log_prefix(self) -> str:
        """The directory of the log, with a trailing slash."""
        return f"{self.root}/{_LOG_DIRECTORIES[self.format]}/"


def parse_table_path(path: str) -> tuple[LakeTable, str] | None:
    """Return the table that a path names by its catalog or metadata file, and the path's rest.

    This lists nothing, because S3 Tables allows no listing.
    """
    if paths.is_catalog_path(path):
        catalog, identifier, *parts = path.removeprefix(paths.CATALOG_PREFIX).split("/")
        return LakeTable(ICEBERG, f"{paths.CATALOG_PREFIX}{catalog}/{identifier}"), "/".join(parts)
    if match := _METADATA_PATH.fullmatch(path):
        root = get_parent_directory(match[1]).removesuffix("/metadata")
        return LakeTable(ICEBERG, root, match[1]), match[2] or ""
    return None


def find_enclosing_table(
    filesystem: FileSystem, directory: str, sample_files: list[FileEntry], may_be_root: bool
) -> LakeTable | None:
    """Find the nearest table that contains `directory`.

    :param directory: It need not exist, since a table's partitions need not be directories.
    :param sample_files: The first files under it.
    :param may_be_root: Also probe S3 for a log in `directory` itself.
    :raises StorageError: If listing a log is denied and the files are named like a table's.
    """
    if is_remote(directory):
        tables = _list_candidate_tables(directory)
        candidates = [table for table in tables if may_be_root or table.root != directory]
    else:  # Local probes are cheap, so every ancestor is checked.
        roots = [directory, *paths.list_parent_directories(directory)]
        tables = [LakeTable(name, root) for root in roots for name in _LOG_DIRECTORIES]
        candidates = [table for table in tables if os.path.isdir(table.log_prefix)]

    def probe_table(table: LakeTable) -> bool:
        try:
            return _has_log(filesystem, table)
        except StorageError as error:
            if not is_permission_error(error):
                raise
            if _has_table_file_names(table.format, sample_files):
                raise StorageError(
                    f"The files at {directory} are named like those of {table.format} tables, "
                    f"which also retain deleted rows. Allow listing {table.log_prefix}, so that "
                    f"this can be checked. {error}",
                    code="table_log_access_denied",
                ) from error
            return False

    has_log = thread_imap(probe_table, candidates, MAX_CONCURRENT_REQUESTS)
    return next(itertools.compress(candidates, has_log), None)


def find_tables(files: list[FileEntry], prefix: str) -> list[LakeTable]:
    """Find the outermost tables whose logs are in `files`, the listing of `prefix` ("dir/")."""
    tables: dict[str, LakeTable] = {}
    # A table that has the logs of two formats is read in the first format.
    for table_format, log_directory in _LOG_DIRECTORIES.items():
        for file in files:
            index = file.path.find(f"/{log_directory}/", len(prefix) - 1)
            if index < 0 or paths.is_hidden(root := file.path[:index], prefix):
                continue
            name = get_basename(file.path)
            if table_format != ICEBERG or _VERSIONED_METADATA_FILE.fullmatch(name):
                tables.setdefault(root, LakeTable(table_format, root))
    return [
        table
        for table in tables.values()
        if tables.keys().isdisjoint(paths.list_parent_directories(table.root))
    ]


def validate_table_format(files: list[FileEntry]) -> None:
    """Raise InputError if a file's path shows that it belongs to a table whose log is unknown."""
    for file in files:
        if _DATA_FILE_NAMES[ICEBERG].fullmatch(get_basename(file.path)):
            raise InputError(
                f"{file.path} is named like a data file of an Iceberg table, whose directory also "
                f"holds replaced and uncommitted rows. {ICEBERG_PATH_ADVICE}",
                code="table_data_file",
            )
    for table_format, pattern in _UNSUPPORTED_LAYOUTS.items():
        for file in files:
            if pattern.search(file.path):
                raise build_unsupported_table_error(table_format, get_parent_directory(file.path))


def resolve_log_path(root: str, location: str) -> str:
    """Normalize a file location from a table's log: a Hadoop URI, or relative to `root`."""
    location = re.sub(r"^file:/+", "/", location)
    location = re.sub(r"^s3[an]://", "s3://", location)
    if not re.match(r"/|\w+:/", location):
        return f"{root}/{location}" if root else paths.normalize_path(location)
    is_local = location.startswith("/")
    if is_remote(location) or (is_local and not is_remote(root)):
        return paths.normalize_path(location)
    storage = "a local disk" if is_local else location.partition(":")[0][:20]
    message = f"Cannot read the table {root or location}: its log references files on {storage}."
    raise InputError(message, code="unsupported_table_feature")


def build_unsupported_table_error(table_format: str, directory: str) -> InputError:
    return InputError(
        f"{directory} belongs to a {table_format} table, whose files also contain deleted and "
        "replaced rows. Only Delta Lake and Iceberg tables are supported. Export the partition to "
        "Parquet first.",
        code="unsupported_table_format",
    )


@contextmanager
def translate_log_errors(table: LakeTable) -> Iterator[None]:
    """Wrap a library's errors about a log, dropping quoted content: logs contain cell values."""
    try:
        yield
    except SwiftError, MemoryError:
        raise
    except Exception as error:  # pyiceberg has no exception class for a corrupt file.
        if getattr(error, "errno", None):
            raise StorageError(f"A local disk error occurred reading {table}: {error}") from error
        reason = re.split(r"[\n\"{]", str(error).strip(), maxsplit=1)[0][:160]
        message = f"Cannot read the log of {table}: {reason or type(error).__name__}"
        raise InputError(message, code="invalid_table_log") from error


def _list_candidate_tables(directory: str) -> list[LakeTable]:
    """List the tables that writers' standard layouts allow. Hudi is detected by file names."""
    dataset_root = paths.strip_hive_partitions(directory)
    ancestors = [directory, *paths.list_parent_directories(directory)]
    roots = [root for root in ancestors if len(root) >= len(dataset_root)]
    tables = [LakeTable(name, root) for root in roots for name in (DELTA, ICEBERG)]
    unhashed_root = _HASH_DIRECTORIES.sub("", dataset_root)
    if unhashed_root != dataset_root and dataset_root == directory:
        tables.append(LakeTable(DELTA, unhashed_root))
    if get_basename(unhashed_root) in ("data", _LOG_DIRECTORIES[ICEBERG]):
        tables.append(LakeTable(ICEBERG, get_parent_directory(unhashed_root)))
    if get_basename(dataset_root) == _LOG_DIRECTORIES[DELTA]:
        tables.append(LakeTable(DELTA, get_parent_directory(dataset_root)))
    return [table for table in tables if table.root != "s3:/"]


def _has_log(filesystem: FileSystem, table: LakeTable) -> bool:
    if table.format != ICEBERG and not is_remote(table.root):
        return True  # Even an empty log directory shows that the first commit is in progress.
    backend = filesystem.get_backend(table.root)
    files = backend.list_files(table.log_prefix, page_size=_PROBE_PAGE_SIZE)
    if table.format != ICEBERG:
        return next(files, None) is not None
    # "metadata" is a common directory name, so the file names must be Iceberg's too.
    names = (get_basename(file.path) for file in files)
    visible_names = (name for name in names if not name.startswith("."))
    return any(map(_ICEBERG_LOG_FILE.fullmatch, itertools.islice(visible_names, _PROBE_PAGE_SIZE)))


def _has_table_file_names(table_format: str, files: list[FileEntry]) -> bool:
    # A table's writers do not create success markers.
    if any(is_success_marker(file.path) for file in files):
        return False
    return any(_DATA_FILE_NAMES[table_format].fullmatch(get_basename(file.path)) for file in files)
