"""List the data files of a path, and determine whether they are completely written."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from swift_airflow.exceptions import (
    DataNotFoundError,
    IncompleteWriteError,
    InputError,
    StorageError,
)
from swift_airflow.parsing.names import natural_sort_key
from swift_airflow.sources import auxiliary_files
from swift_airflow.sources.auxiliary_files import (
    HADOOP_STAGING_DIRECTORY,
    SUCCESS_MARKER,
    ListingScope,
)
from swift_airflow.sources.lakes import discovery
from swift_airflow.sources.lakes.reader import TableReader
from swift_airflow.sources.lakes.selection import LiveFile
from swift_airflow.sources.lakes.snapshots import SnapshotCache
from swift_airflow.sources.slices import FileSlice
from swift_airflow.storage import paths
from swift_airflow.storage.filesystem import FileSystem, is_permission_error
from swift_airflow.storage.paths import FileEntry, get_parent_directory, list_parent_directories

MAX_FILES = 1_000_000

_SKIP_REASON_HIDDEN = 'hidden paths, whose names begin with "_" or "."'
_SKIP_REASON_SYMLINK = "symbolic links to files that were read"
_SKIP_REASON_SHADOWED = "an object with the same name as the directory that was read"
_S3_PAGE_SIZE = 1000

# Lists a table's files that match the components of a data path below its root.
type TableLister = Callable[[discovery.LakeTable, list[str]], list[LiveFile]]


@dataclass
class Listing:
    """The files at a data path."""

    table_files: list[LiveFile] = field(default_factory=list)  # The live files of lake tables.
    # The other data files, in natural sort order. Some may be empty.
    regular_files: list[FileEntry] = field(default_factory=list)
    skip_reasons: dict[FileEntry, str] = field(default_factory=dict)  # The non-data files.

    def to_slices(self) -> list[FileSlice]:
        """Return a slice for each data file, and then for each non-empty skipped file."""
        slices = [FileSlice(entry, index) for index, entry in enumerate(self.regular_files)]
        for file in self.table_files:
            slices.append(FileSlice(file.entry, len(slices), table_metadata=file.metadata))
        for entry in sorted(self.skip_reasons, key=lambda entry: entry.path):
            if entry.size:
                slices.append(FileSlice(entry, len(slices), skip_reason=self.skip_reasons[entry]))
        return slices


@dataclass(frozen=True)
class ArrivalStatus:
    """Whether the data at a path is completely written."""

    incomplete_reason: str | None  # A sentence for the user, or None if the data is complete.
    is_writer_active: bool = False  # A file was modified within `quiet_seconds`.


def list_data_files(
    filesystem: FileSystem,
    path: str,
    timezone: str | None = None,
    snapshots: SnapshotCache | None = None,
) -> Listing:
    """List a normalized path: a file, a directory, a glob, or any of those in a lake table.

    :param timezone: That of a period by which the path selects a table's rows. None is UTC.
    :param snapshots: Pins the versions of tables across calls.
    :raises DataNotFoundError: If the path matches nothing.
    :raises IncompleteWriteError: If the data is still being written.
    """
    list_table = partial(_list_table, filesystem, snapshots or SnapshotCache(filesystem), timezone)
    if table_path := discovery.parse_table_path(path):
        return _list_table_path(list_table, *table_path, path)
    backend = filesystem.get_backend(path)
    # The slash keeps dt=2027-01-1 from matching dt=2027-01-10.
    entries = backend.list_files(f"{path}/")
    first_page = list(itertools.islice(entries, _S3_PAGE_SIZE))
    # A bucket policy may allow only the keys inside a directory.
    file = _stat_if_permitted(filesystem, path) if first_page else backend.stat_file(path)
    glob_prefix = paths.get_glob_prefix(path)
    is_glob = not first_page and not file and glob_prefix != path
    is_partition = "=" in paths.get_basename(path)
    # In S3, an empty object may be a directory marker, even for a directory without files yet.
    is_file = file is not None and not first_page and (file.size > 0 or not is_partition)

    if is_glob:
        directory = get_parent_directory(glob_prefix)
        entries = backend.list_files(glob_prefix)
        first_page = list(itertools.islice(entries, _S3_PAGE_SIZE))
    elif first_page or (is_partition and not is_file):
        directory = path
    else:
        directory = get_parent_directory(path)

    # A complete listing of a directory shows a table's log without another request.
    may_be_root = directory != path or len(first_page) == _S3_PAGE_SIZE
    sample = [*first_page, file] if file else first_page
    for candidate in dict.fromkeys([directory, paths.resolve_symlinks(directory)]):
        if table := discovery.find_enclosing_table(filesystem, candidate, sample, may_be_root):
            relative_path = (candidate + path[len(directory) :])[len(table.root) + 1 :]
            return _list_table_path(list_table, table, relative_path, path)

    if file and is_file:
        discovery.validate_table_format([file])
        auxiliary_files.validate_nonempty_parts([file])
        return Listing(regular_files=[file])
    files = _collect_files(itertools.chain(first_page, entries), path)
    listing = _classify_files(filesystem, list_table, path, directory, files, is_glob)
    if file:
        listing.skip_reasons[file] = _SKIP_REASON_SHADOWED
    return listing


def get_arrival_status(
    filesystem: FileSystem,
    path: str,
    quiet_seconds: float,
    require_success: bool,
    timezone: str | None = None,
) -> ArrivalStatus:
    """Check whether the data is complete: committed, marked as such, or no longer changing.

    :param quiet_seconds: How long files without a success marker must have been unchanged.
    :param require_success: Never consider files without a success marker complete.
    """
    cutoff_time = time.time() - quiet_seconds
    try:
        listing = list_data_files(filesystem, path, timezone)
    except DataNotFoundError as error:
        return ArrivalStatus(str(error))
    except IncompleteWriteError as error:
        return ArrivalStatus(str(error), is_writer_active=error.modified_time > cutoff_time)

    # A writer creates its manifest or success marker last.
    complete_directories = {
        get_parent_directory(file.path)
        for file, reason in listing.skip_reasons.items()
        if reason == auxiliary_files.SKIP_REASON_MANIFEST
        or auxiliary_files.is_success_marker(file.path)
    }
    # A marker without data files is a complete period with no rows, which must get its verdict.
    if not (listing.regular_files or listing.table_files or complete_directories):
        return ArrivalStatus(f"There is no data at {path}.")
    unmarked_files = [
        file
        for file in listing.regular_files
        if complete_directories.isdisjoint(list_parent_directories(file.path))
    ]
    if not unmarked_files or _has_unlisted_marker(filesystem, unmarked_files):
        return ArrivalStatus(None)
    is_active = max(file.modified_time for file in unmarked_files) > cutoff_time
    reason = f"The files at {path} have no {SUCCESS_MARKER} marker"
    if require_success:
        return ArrivalStatus(f"{reason}.", is_active)
    if is_active:
        return ArrivalStatus(f"{reason}, and were modified within quiet_time.", is_active)
    return ArrivalStatus(None)


@contextmanager
def _suppress_permission_errors() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if not is_permission_error(error):
            raise


def _stat_if_permitted(filesystem: FileSystem, path: str) -> FileEntry | None:
    with _suppress_permission_errors():
        return filesystem.get_backend(path).stat_file(path)
    return None


def _collect_files[File: (FileEntry, LiveFile)](files: Iterable[File], path: str) -> list[File]:
    collected = list(itertools.islice(files, MAX_FILES + 1))
    if len(collected) > MAX_FILES:
        message = f"{path} has more than the maximum of {MAX_FILES:,} files."
        raise InputError(message, code="too_many_files")
    return collected


def _list_table(
    filesystem: FileSystem,
    snapshots: SnapshotCache,
    timezone: str | None,
    table: discovery.LakeTable,
    path_parts: list[str],
) -> list[LiveFile]:
    """List the files that can have selected rows, or return [] if none has one."""
    files = _collect_files(snapshots.list_live_files(table, path_parts, timezone), table.root)
    # Statistics can span a period that has no rows, which has then not arrived.
    reader = TableReader(filesystem)
    has_rows = not all(file.metadata.row_filters for file in files) or any(
        reader.has_selected_rows(file.entry, file.metadata) for file in reversed(files)
    )
    return files if has_rows else []


def _list_table_path(
    list_table: TableLister, table: discovery.LakeTable, relative_path: str, path: str
) -> Listing:
    live_files = list_table(table, relative_path.split("/") if relative_path else [])
    if not live_files:
        raise DataNotFoundError(f"There is no data at {path}: {table} has no live rows there.")
    return Listing(table_files=live_files)


def _classify_files(
    filesystem: FileSystem,
    list_table: TableLister,
    path: str,
    directory: str,
    files: list[FileEntry],
    is_glob: bool,
) -> Listing:
    """Divide the `files` listed in `directory` into table files, regular files and skipped ones."""

    def matches_path(file_path: str) -> bool:
        return paths.matches_glob(path, file_path) if is_glob else paths.is_within(file_path, path)

    root = f"{directory}/"
    table_files = []
    tables = discovery.find_tables(files, root)
    for table in sorted(tables, key=lambda table: natural_sort_key(table.root)):
        path_parts = paths.get_remaining_glob_parts(path, table.root) if is_glob else []
        if path_parts is not None:
            table_files += list_table(table, path_parts)
    if tables:
        roots = {table.root for table in tables}
        files = [file for file in files if roots.isdisjoint(list_parent_directories(file.path))]

    matched_files = [file for file in files if matches_path(file.path)]
    discovery.validate_table_format(matched_files)
    writer_files = _list_writer_files(filesystem, path, directory, matched_files)
    scope = ListingScope(root, files + writer_files, matches_path)
    reasons = _find_skip_reasons(filesystem, scope, matched_files, is_glob)
    data_files = [file for file in matched_files if file not in reasons]
    data_files.sort(key=lambda file: (natural_sort_key(file.path[len(root) :]), file.path))
    auxiliary_files.validate_nonempty_parts(data_files)

    is_empty_directory = not tables and filesystem.get_backend(path).is_empty_directory(path)
    if not matched_files and not table_files and not is_empty_directory:
        detail = f": {tables[0]} has no live rows there" if tables else ""
        raise DataNotFoundError(f"There is no data at {path}{detail}.")
    skip_reasons = {file: reasons[file] for file in matched_files if file in reasons}
    return Listing(table_files, data_files, skip_reasons)


def _find_skip_reasons(
    filesystem: FileSystem, scope: ListingScope, files: list[FileEntry], is_glob: bool
) -> dict[FileEntry, str]:
    reasons: dict[FileEntry, str] = {}
    parents = {get_parent_directory(file.path) for file in files}
    directories = parents.union(*map(list_parent_directories, parents))
    for file in files:
        # S3 tools mark a directory with an empty object, with or without a trailing slash.
        is_directory = file.path.endswith("/") or (not file.size and file.path in directories)
        if is_directory or auxiliary_files.is_marker(file.path):
            reasons[file] = auxiliary_files.SKIP_REASON_MARKER
        elif paths.is_hidden(file.path, scope.root):
            reasons[file] = _SKIP_REASON_HIDDEN

    def list_remaining() -> list[FileEntry]:
        return [file for file in files if file not in reasons]

    copies = auxiliary_files.find_redundant_copies(scope)
    reasons |= dict.fromkeys(copies, auxiliary_files.SKIP_REASON_COPY)
    abandoned = auxiliary_files.find_abandoned_staging_files(filesystem, scope, list_remaining())
    abandoned += auxiliary_files.find_uncommitted_files(filesystem, scope, list_remaining())
    reasons |= dict.fromkeys(abandoned, auxiliary_files.SKIP_REASON_ABANDONED)
    reasons |= dict.fromkeys(_find_symlinks(list_remaining(), scope.root), _SKIP_REASON_SYMLINK)
    manifests = auxiliary_files.find_manifests(filesystem, list_remaining(), not is_glob)
    return reasons | dict.fromkeys(manifests, auxiliary_files.SKIP_REASON_MANIFEST)


def _find_symlinks(files: list[FileEntry], root: str) -> list[FileEntry]:
    """Find the symbolic links, such as `latest`, whose target is also in `files`."""
    # A link has its target's size and version, so most files need no system call.
    counts = Counter((file.size, file.version) for file in files)
    candidates = [file for file in files if counts[file.size, file.version] > 1]
    targets = {file: paths.resolve_symlinks(file.path) for file in candidates}
    # The path of `root` may itself contain a link.
    real_root = paths.resolve_symlinks(root).rstrip("/")
    links = [file for file in candidates if targets[file] != real_root + file.path[len(root) - 1 :]]
    real_paths = {targets[file] for file in set(candidates) - set(links)}
    return [link for link in links if targets[link] in real_paths]


def _list_writer_files(
    filesystem: FileSystem, path: str, directory: str, matched_files: list[FileEntry]
) -> list[FileEntry]:
    """List the temporary files and markers of writers that the listing of `path` omits."""
    prefixes = []
    glob_prefix = paths.get_glob_prefix(path)
    has_direct_children = any(
        get_parent_directory(file.path) == directory for file in matched_files
    )
    if directory != path and glob_prefix == path:  # A missing file may have a temporary copy.
        prefixes += [f"{path}.", f"{directory}/.{paths.get_basename(path)}"]
    elif has_direct_children and glob_prefix not in (directory, f"{directory}/"):
        prefixes += [f"{directory}/_", f"{directory}/."]  # A glob such as part-*.csv omits these.
    # A job that writes several partitions stages them all in the dataset's root.
    dataset_root = paths.strip_hive_partitions(directory)
    if dataset_root != directory or "=" in glob_prefix[len(directory) :]:
        prefixes.append(f"{dataset_root}/{HADOOP_STAGING_DIRECTORY}/")

    backend = filesystem.get_backend(path)
    files = []
    for prefix in prefixes:
        with _suppress_permission_errors():
            files += _collect_files(backend.list_files(prefix), prefix)
    # A local listing omits directories, and Hadoop's is empty between two tasks.
    staging_directory = f"{directory}/{HADOOP_STAGING_DIRECTORY}"
    if backend.is_empty_directory(staging_directory):
        files.append(FileEntry(f"{staging_directory}/", 0, ""))
    return files


def _has_unlisted_marker(filesystem: FileSystem, files: list[FileEntry]) -> bool:
    """Return whether a success marker outside the listing is at least as new as all `files`.

    A glob omits the one in their directory, and a multi-partition job writes it above them.
    """
    last_write_time = max(file.modified_time for file in files)
    directories = {get_parent_directory(file.path) for file in files}
    dataset_roots = set(map(paths.strip_hive_partitions, directories))
    for candidates in (directories, dataset_roots):
        if len(candidates) == 1:
            marker = _stat_if_permitted(filesystem, f"{min(candidates)}/{SUCCESS_MARKER}")
            if marker and marker.modified_time >= last_write_time:
                return True
    return False
