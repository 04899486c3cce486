"""Identify non-data files: markers, manifests, temporary copies and uncommitted output."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote

import msgspec

from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import IncompleteWriteError
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.paths import FileEntry, get_basename, get_parent_directory, is_hidden

# Each completes the note "Skipped in <directory>, as ...".
SKIP_REASON_MARKER = "checksum or marker files"
SKIP_REASON_MANIFEST = "manifests"
SKIP_REASON_COPY = "temporary or backup copies of other files"
SKIP_REASON_ABANDONED = "output of a failed or superseded job"
SUCCESS_MARKER = "_SUCCESS"
HADOOP_STAGING_DIRECTORY = "_temporary"

_MARKER_NAME = re.compile(
    r"""
    .*\.(crc|metadata|md5|sha1|sha256|checksum) | .*_\$folder\$
    | _SUCCESS | _metadata | _common_metadata | _(started|committed)_\w+
    | \.DS_Store | Thumbs\.db | desktop\.ini | ~\$.*
    """,
    re.VERBOSE,
)
_MAX_MANIFEST_BYTES = 1 << 20  # The rest of a larger file is not inspected.
_URL = re.compile(r"[a-z][a-z0-9]*://[^\s,;|\"]+")
# Keys of the manifests of Redshift, QuickSight, S3 Inventory, AWS's cost reports and DynamoDB.
_JSON_MANIFEST = re.compile(
    r"""
    "entries" \s*:\s* \[ \s* (\] | \{ [^{}]* "url" \s*:)
    | "(fileLocations|reportKeys|dataFiles)" \s*:\s* \[
    | "(fileSchema|dataFileS3Key|manifestFilesS3Key)" \s*:
    """,
    re.VERBOSE,
)
_REDSHIFT_URL = re.compile(r'"url"\s*:\s*"([^"]+)"')

_DATA_SUFFIX = r"\.(?:csv|tsv|txt|jsonl?|ndjson|parquet|pq|orc|arrow|feather|gz|bz2|zst|lz4)"
_DATA_SUFFIXES = re.compile(rf"(?:{_DATA_SUFFIX})+$")
_TEMPORARY_SUFFIX = (
    r"\.(?:_copying_|te?mp|part|partial|filepart|in[-_]?progress|incomplete|uploading|pending"
    r"|crdownload|opdownload|download)"
)
# In each pattern, the group is the file's final name.
_TEMPORARY_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.+)\.[0-9a-f]{8}\.partial",  # rclone
        r"(.+)_\.gstmp",  # gsutil
        r"\.azDownload-[0-9a-f-]{36}-(.+)",  # AzCopy
        r"\.(distcp)\.tmp\..+",
        r"\.?(.+)\.inprogress\.[0-9a-f-]+",  # Flink
        rf"[._]?(.+?){_TEMPORARY_SUFFIX}",
        rf"\.?(.+{_DATA_SUFFIX})\.te?mp[-._]?\w+",
        rf"(.+{_DATA_SUFFIX})\.(?!\d{{8}})[0-9a-f]{{8}}",  # The AWS CLI; 8 digits are a date.
        rf"\.(?!_)(.+{_DATA_SUFFIX})\.[0-9a-z]{{6}}",  # rsync
    )
]
# What a copy tool adds to a directory's path: rsync's subdirectory, or a suffix.
_TEMPORARY_DIRECTORY = re.compile(
    r"(?:/\.~tmp~|/\.rsync-partial|\.(?:tmp|_COPYING_|inprogress))(?=/)"
)
# These are backups only if the original file exists too.
_BACKUP_NAME = re.compile(r"(.+)(?:~|\.bak|\.orig|\.old)|tmp_(.+)")
_STAGING_DIRECTORY = re.compile(
    r"/(_temporary|__magic[^/]*|\.(?:spark|hive)-staging[^/]*|\.temp-beam[^/]*|_tmp\.[^/]*)/"
)
# A complete file of these formats has a header, so it is never empty.
_NONEMPTY_SUFFIX = re.compile(r"\.(?:parquet|parq|pq|arrow|feather|gz|bz2|zst|lz4)$", re.IGNORECASE)
_DATABRICKS_MARKER = re.compile(r"_(started|committed)_(\w+)")
_DATABRICKS_JOB_ID = re.compile(r"-tid-(\d+)-")

type _JobKey = tuple[str, str]  # The output directory and the job id.


@dataclass(frozen=True)
class ListingScope:
    """The files outside lake tables that were listed for a data path."""

    root: str  # The listed directory, with a trailing slash.
    files: list[FileEntry]  # Includes files that the data path does not match.
    matches_path: Callable[[str], bool]  # Whether the data path matches a file's path.


@dataclass
class _DatabricksCommit:
    """The content of a _committed_<job id> file."""

    added: list[str]
    removed: list[str] = field(default_factory=list)


def is_marker(path: str) -> bool:
    """Return whether the name is that of a checksum, lock or marker file."""
    return bool(_MARKER_NAME.fullmatch(get_basename(path)))


def is_success_marker(path: str) -> bool:
    """Return whether the name is that of a marker that a job writes after all of its data."""
    return get_basename(path).startswith((SUCCESS_MARKER, "_committed_"))


def validate_nonempty_parts(files: list[FileEntry]) -> None:
    """Raise IncompleteWriteError for an empty file of a format that always has a header."""
    for file in files:
        if not file.size and _NONEMPTY_SUFFIX.search(file.path):
            raise _build_incomplete_write_error(file, "is empty")


def find_manifests(
    filesystem: FileSystem, files: list[FileEntry], require_all_parts: bool
) -> list[FileEntry]:
    """Find the files in which a data warehouse lists the parts that it wrote.

    The name only selects candidates, since `shipping_manifest.csv` is data.

    :param require_all_parts: `files` are whole directories, so raise IncompleteWriteError if they
        include only some of a manifest's parts.
    """
    candidates = [
        file for file in files if file.size and "manifest" in get_basename(file.path).lower()
    ]
    names = {get_basename(file.path) for file in files} if candidates else set()
    manifests = []
    for file in candidates:
        head = filesystem.get_backend(file.path).read(file.path, slice(_MAX_MANIFEST_BYTES)) or b""
        if file.size > _MAX_MANIFEST_BYTES:
            head = head.rpartition(b"\n")[0] or head
        urls = _parse_manifest(head.decode(errors="replace"), names)
        if urls is None:
            continue
        if require_all_parts:
            _validate_manifest_parts(file, urls, names)
        manifests.append(file)
    return manifests


def find_redundant_copies(scope: ListingScope) -> list[FileEntry]:
    """Find the temporary and backup copies of files that exist in full.

    :raises IncompleteWriteError: For a temporary copy whose final file does not exist.
    """
    # A browser reserves the final name with an empty file while it downloads.
    complete_paths = {file.path for file in scope.files if file.size}
    # "day.tmp" is renamed to "day.csv".
    complete_stems = {_DATA_SUFFIXES.sub("", path) for path in complete_paths}
    copies = []
    for file in scope.files:
        if is_marker(file.path) or file.path.endswith("/") or not file.path.startswith(scope.root):
            continue
        final_path = _infer_final_path(file.path, scope.root)
        if final_path == file.path:
            directory, _, name = file.path.rpartition("/")
            match = _BACKUP_NAME.fullmatch(name)
            if match and f"{directory}/{match[1] or match[2]}" in complete_paths:
                copies.append(file)
        elif final_path in complete_paths or final_path in complete_stems:
            copies.append(file)
        elif is_hidden(final_path, scope.root):
            continue
        elif scope.matches_path(final_path) or scope.matches_path(file.path):
            raise _build_incomplete_write_error(file, "is an incomplete copy")
    return copies


def find_abandoned_staging_files(
    filesystem: FileSystem, scope: ListingScope, data_files: list[FileEntry]
) -> list[FileEntry]:
    """Find the files that a job left in its staging directory before a later job finished.

    :raises IncompleteWriteError: If no job has finished since they were written.
    """
    last_write_times: dict[str, float] = defaultdict(float)
    for file in data_files:
        directory = get_parent_directory(file.path)
        last_write_times[directory] = max(last_write_times[directory], file.modified_time)
    staged_files: dict[tuple[str, str, str], list[FileEntry]] = defaultdict(list)
    for file in scope.files:
        start = len(scope.root) - 1 if file.path.startswith(scope.root) else 0
        match = _STAGING_DIRECTORY.search(file.path, start)
        if not match:
            continue
        # Hadoop always removes its staging directory. Other writers often leave an empty one.
        if match[1] != HADOOP_STAGING_DIRECTORY and (not file.size or is_marker(file.path)):
            continue
        output_directory = file.path[: match.start()]
        *subdirectories, name = file.path[match.end() :].split("/")
        destination = "/".join([output_directory, *(key for key in subdirectories if "=" in key)])
        if is_hidden(destination, scope.root):
            continue
        if destination in last_write_times or scope.matches_path(f"{destination}/{name}"):
            staged_files[match[1], output_directory, destination].append(file)
    for (staging_name, output_directory, destination), files in staged_files.items():
        markers = [
            filesystem.get_backend(directory).stat_file(f"{directory}/{SUCCESS_MARKER}")
            for directory in {output_directory, destination}
        ]
        finish_times = [marker.modified_time for marker in markers if marker]
        # Hadoop's tasks commit one by one. Other writers commit all at once, when they finish.
        if staging_name != HADOOP_STAGING_DIRECTORY:
            finish_times.append(last_write_times.get(destination, 0.0))
        newest_file = max(files, key=lambda file: file.modified_time)
        if max(finish_times, default=0.0) <= newest_file.modified_time:
            raise _build_incomplete_write_error(newest_file, "belongs to an unfinished job")
    return [file for files in staged_files.values() for file in files]


def find_uncommitted_files(
    filesystem: FileSystem, scope: ListingScope, data_files: list[FileEntry]
) -> list[FileEntry]:
    """Find the data files that Databricks' markers show to be removed or never committed.

    :raises IncompleteWriteError: If the latest job in a directory has started but not committed.
    """
    started, committed = _find_databricks_markers(scope, data_files)

    def read_commit(marker: FileEntry) -> _DatabricksCommit | None:
        content = filesystem.get_backend(marker.path).read(marker.path)
        try:
            return msgspec.json.decode(content or b"", type=_DatabricksCommit)
        except msgspec.DecodeError:
            return None

    added_names: dict[_JobKey, set[str]] = {job: set() for job in started if job not in committed}
    removed_paths: set[str] = set()
    commits = thread_imap(read_commit, committed.values(), MAX_CONCURRENT_REQUESTS)
    for (directory, job_id), commit in zip(committed, commits, strict=True):
        if commit:
            added_names[directory, job_id] = set(commit.added)
            removed_paths.update(f"{directory}/{name}" for name in commit.removed)

    def is_uncommitted(file: FileEntry) -> bool:
        directory, _, name = file.path.rpartition("/")
        match = _DATABRICKS_JOB_ID.search(name)
        job_names = added_names.get((directory, match[1])) if match else None
        return file.path in removed_paths or (job_names is not None and name not in job_names)

    return list(filter(is_uncommitted, data_files)) if added_names else []


def _find_databricks_markers(
    scope: ListingScope, data_files: list[FileEntry]
) -> tuple[dict[_JobKey, FileEntry], dict[_JobKey, FileEntry]]:
    """Return the _started_ and the _committed_ markers, after checking that no job is running."""
    data_directories = {get_parent_directory(file.path) for file in data_files}
    started: dict[_JobKey, FileEntry] = {}
    committed: dict[_JobKey, FileEntry] = {}
    commit_times: dict[str, float] = defaultdict(float)
    for file in scope.files:
        directory, _, name = file.path.rpartition("/")
        match = _DATABRICKS_MARKER.fullmatch(name)
        if not match or is_hidden(directory, scope.root):
            continue
        if directory not in data_directories and not scope.matches_path(file.path):
            continue
        state, job_id = match.groups()
        (started if state == "started" else committed)[directory, job_id] = file
        if state == "committed" and not job_id.startswith("vacuum"):
            commit_times[directory] = max(commit_times[directory], file.modified_time)
    for (directory, job_id), marker in started.items():
        if (directory, job_id) not in committed and commit_times[directory] <= marker.modified_time:
            raise _build_incomplete_write_error(marker, f"has no matching _committed_{job_id}")
    return started, committed


def _parse_manifest(text: str, file_names: set[str]) -> list[str] | None:
    """Return the URLs that a manifest lists, or None if `text` is not a manifest."""
    if text.lstrip().startswith("{"):
        return _REDSHIFT_URL.findall(text) if _JSON_MANIFEST.search(text) else None
    # Athena and Hive write one URL per line, with no header.
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if all(_URL.fullmatch(line) or get_basename(line) in file_names for line in lines):
        return lines
    return None


def _validate_manifest_parts(manifest: FileEntry, urls: list[str], file_names: set[str]) -> None:
    missing_urls = [
        url for url in urls if not file_names & {get_basename(url), unquote(get_basename(url))}
    ]
    # A manifest may also list files that belong in other directories.
    directories = {get_parent_directory(url) for url in set(urls) - set(missing_urls)}
    for url in missing_urls:
        if get_parent_directory(url) in directories:
            message = f"{manifest.path} lists {get_basename(url)}, which does not exist yet."
            raise IncompleteWriteError(message, manifest.modified_time)


def _infer_final_path(path: str, root: str) -> str:
    """Return the path that a temporary copy will be renamed to, or `path` for any other file."""
    directory, _, name = _TEMPORARY_DIRECTORY.sub("", path[len(root) - 1 :]).rpartition("/")
    for pattern in _TEMPORARY_NAMES:
        if match := pattern.fullmatch(name):
            name = match[1]
            break
    return f"{root[:-1]}{directory}/{name}"


def _build_incomplete_write_error(file: FileEntry, reason: str) -> IncompleteWriteError:
    return IncompleteWriteError(
        f"The data is still being written: {file.path} {reason}. If its writer has failed, "
        "write the data again and delete this file.",
        file.modified_time,
    )
