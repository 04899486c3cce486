"""Download the files of a remote Delta Lake log that its latest version requires.

deltalake's own S3 client would not follow the connection's settings for roles, encryption keys,
proxies, certificate authorities and retries.
"""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import FileChangedError, InputError
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.paths import get_basename

_LOG_FILE = re.compile(r"\d{20}\.(?:json|checkpoint\.[^/]*(?:parquet|json))")
_SINGLE_PART_CHECKPOINT = re.compile(
    r"\d{20}\.checkpoint\.(?:[0-9a-f-]{36}\.(?:parquet|json)|parquet)"
)


def download_log(filesystem: FileSystem, prefix: str, local_root: str) -> None:
    """Copy the log at `prefix` to `_delta_log` under `local_root`."""
    names = _list_since_checkpoint(filesystem, prefix) or _list_log_files(filesystem, prefix)
    local_log = Path(local_root, "_delta_log")
    (local_log / "_sidecars").mkdir(parents=True)
    _download_files(filesystem, prefix, local_log, names)
    sidecars = [path for name in names for path in _list_sidecars(local_log / name, prefix)]
    _download_files(filesystem, prefix, local_log, sidecars)


def replace_user_defined_types(local_root: str) -> None:
    """Add a commit to a copy of a log, in which Spark ML's vectors have their underlying type.

    deltalake rejects a schema that has a user-defined type, even in a column that is not read.
    """
    local_log = Path(local_root, "_delta_log")
    files = sorted(file for file in local_log.iterdir() if _LOG_FILE.fullmatch(file.name))
    actions = (action for file in reversed(files) for action in _read_actions(file, "metaData"))
    metadata = next(actions)

    def replace_type(value: dict[str, Any]) -> object:
        return value["sqlType"] if value.get("type") == "udt" else value

    schema = json.loads(metadata["schemaString"], object_hook=replace_type)
    commit = {"metaData": metadata | {"schemaString": json.dumps(schema)}}
    version = int(files[-1].name.partition(".")[0]) + 1
    (local_log / f"{version:020d}.json").write_text(json.dumps(commit))


def _read_actions(file: Path, action_type: str) -> list[dict[str, Any]]:
    """Read the actions of one type from a commit or a checkpoint."""
    if file.suffix == ".json":
        rows = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    else:
        table = pq.ParquetFile(file).read([action_type])
        rows = table.drop_null().to_pylist(maps_as_pydicts="lossy") if table.num_columns else []
    return [row[action_type] for row in rows if row.get(action_type)]


def _list_since_checkpoint(filesystem: FileSystem, log_prefix: str) -> list[str]:
    """List the last checkpoint and later commits; [] if _last_checkpoint is missing or invalid."""
    pointer = filesystem.get_backend(log_prefix).read(f"{log_prefix}_last_checkpoint")
    try:
        version = int(json.loads(pointer or b"")["version"])
    except ValueError, KeyError, TypeError:
        return []
    # A log can be long, so it is listed in blocks of 100 versions from the checkpoint's block on.
    names: list[str] = []
    for block in itertools.count(version // 100):
        names += _list_log_files(filesystem, log_prefix, f"{block:018d}")
        if not any(name.startswith(f"{block:018d}99.") for name in names):
            break
    first_name = f"{version:020d}"
    if not any(name.startswith(f"{first_name}.checkpoint") for name in names):
        return []
    return [name for name in names if name >= first_name]


def _list_log_files(filesystem: FileSystem, log_prefix: str, name_prefix: str = "") -> list[str]:
    files = filesystem.get_backend(log_prefix).list_files(log_prefix + name_prefix)
    names = (file.path.removeprefix(log_prefix) for file in files)
    return [name for name in names if _LOG_FILE.fullmatch(name)]


def _list_sidecars(file: Path, log_prefix: str) -> list[str]:
    """List the sidecar files that a V2 checkpoint references; [] for any other log file."""
    if not _SINGLE_PART_CHECKPOINT.fullmatch(file.name):
        return []
    try:
        sidecars = _read_actions(file, "sidecar")
    except (ValueError, pa.ArrowException) as error:
        message = f"{log_prefix}{file.name} is corrupt."
        raise InputError(message, code="invalid_table_log") from error
    return [f"_sidecars/{get_basename(action['path'])}" for action in sidecars if action["path"]]


def _download_files(filesystem: FileSystem, prefix: str, directory: Path, names: list[str]) -> None:
    def download_file(name: str) -> None:
        content = filesystem.get_backend(prefix).read(prefix + name)
        if content is None:
            raise FileChangedError(f"{prefix}{name} was deleted while the log was being read.")
        (directory / name).write_bytes(content)

    list(thread_imap(download_file, names, MAX_CONCURRENT_REQUESTS))
