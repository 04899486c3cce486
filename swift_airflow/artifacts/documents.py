"""Encode, read and atomically write versioned, checksummed JSON documents."""

import io
import random
import re
import time
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import msgspec

from swift_airflow.artifacts.arrays import Fields
from swift_airflow.artifacts.migrations import migrate_fields
from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import ArtifactError, InputError, StorageError
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import (
    get_glob_prefix,
    get_parent_directory,
    is_hidden,
    is_within,
    matches_glob,
    resolve_symlinks,
)

FORMAT_VERSION = 3
# Every written file holds its document's checksum, which also marks the file as ours.
CHECKSUM_PATTERN = re.compile(rb"swift-airflow:([0-9a-f]{16})")
CHECKSUM_HEADER_BYTES = 256
_PARQUET_FOOTER_BYTES = 1 << 18
_ZERO_CHECKSUM = b"swift-airflow:" + b"0" * 16
_MAX_WRITE_ATTEMPTS = 8


class Document(NamedTuple):
    """A JSON file. `kind` is its "format" key, and `fields` are in the current format version."""

    kind: str
    fields: Fields
    checksum: str
    content: bytes


def encode_document(kind: str, value: object) -> Document:
    """Encode a dataclass or a dict as a document that holds its own checksum."""
    header = {"format": kind, "format_version": FORMAT_VERSION, "stamp": _ZERO_CHECKSUM.decode()}
    fields = header | msgspec.to_builtins(value)
    unsigned = msgspec.json.format(msgspec.json.encode(fields)) + b"\n"
    checksum = compute_digest(unsigned)
    content = unsigned.replace(_ZERO_CHECKSUM, format_checksum(checksum).encode(), 1)
    return Document(kind, fields, checksum, content)


def decode_document(content: bytes, path: str) -> Document:
    """Verify, decode and migrate a document. `path` is only for error messages."""
    try:
        fields = msgspec.json.decode(content, type=dict)
        kind = fields["format"]
        version = int(fields["format_version"])
        stored_checksum = str(fields["stamp"])
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ArtifactError(
            f"{path} is corrupt, or is not a swift-airflow artifact.", code="corrupt_artifact"
        ) from error
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format version {version}, but this release reads at most version "
            f"{FORMAT_VERSION}. Upgrade swift-airflow.",
            code="newer_format_version",
        )
    checksum = compute_digest(content.replace(stored_checksum.encode(), _ZERO_CHECKSUM, 1))
    if format_checksum(checksum) != stored_checksum:
        raise ArtifactError(
            f"{path} is corrupt: its checksum does not match. Run its task again.",
            code="corrupt_artifact",
        )
    return Document(kind, migrate_fields(kind, version, fields), checksum, content)


def format_checksum(checksum: str) -> str:
    """Format a checksum as it is written into a file."""
    return f"swift-airflow:{checksum}"


def read_document(filesystem: FileSystem, path: str, *expected_kinds: str) -> Document | None:
    """Read a document, or return None if the file does not exist.

    :param expected_kinds: If any is given, a document of another kind is an error.
    """
    content = filesystem.get_backend(path).read(path)
    if content is None:
        return None
    document = decode_document(content, path)
    if expected_kinds and document.kind not in expected_kinds:
        raise ArtifactError(
            f"{path} must hold a {expected_kinds[0]}; it holds a {document.kind}.",
            code="wrong_artifact_kind",
        )
    return document


def read_checksum(filesystem: FileSystem, path: str) -> str | None:
    """Return a file's checksum: None if the file does not exist, and "" if it is not ours."""
    is_parquet = path.endswith(".parquet")
    byte_range = slice(-_PARQUET_FOOTER_BYTES, None) if is_parquet else slice(CHECKSUM_HEADER_BYTES)
    content = filesystem.get_backend(path).read(path, byte_range)
    if content is None:
        return None
    checksums = CHECKSUM_PATTERN.findall(content)
    return checksums[-1].decode() if checksums else ""


def validate_overwrite(filesystem: FileSystem, directory: str, names: Sequence[str]) -> None:
    """Raise an error if any of the named files exists and was not written by this package."""
    for name, checksum in _read_checksums(filesystem, directory, names).items():
        if checksum == "":
            raise InputError(
                f"{directory}/{name} was not written by swift-airflow, or is corrupt, so it will "
                "not be replaced. Move it, or choose another output path.",
                code="foreign_file",
            )


def validate_no_overlap(output_path: str, data_path: str) -> None:
    """Raise an error if a reader of `data_path` would read files under `output_path` as data."""
    output_path = resolve_symlinks(output_path)
    data_path = resolve_symlinks(data_path)
    output_file = f"{output_path}/rows.parquet"
    if is_within(output_path, data_path):
        listed_directory = data_path
    elif matches_glob(data_path, output_file):
        listed_directory = get_parent_directory(get_glob_prefix(data_path))
    else:
        return
    if not is_hidden(output_file, prefix=f"{listed_directory}/"):
        raise InputError(
            f"The output path {output_path} is inside the data path {data_path}. Choose another.",
            code="output_inside_data",
        )


def write_artifact(
    filesystem: FileSystem,
    directory: str,
    name: str,
    document: Document,
    companions: Mapping[str, IO[bytes] | None] = {},
) -> None:
    """Write the companion files, and then the document, which commits them.

    :param companions: The content by file name. None deletes the file, if this package wrote it.
    """
    backend = filesystem.get_backend(directory)
    files = {filename: file for filename, file in companions.items() if file}
    files[name] = io.BytesIO(document.content)
    validate_overwrite(filesystem, directory, list(files))
    for attempt in range(_MAX_WRITE_ATTEMPTS):
        for filename, file in files.items():
            file.seek(0)
            backend.write_atomic(f"{directory}/{filename}", file)
        for filename in companions.keys() - files.keys():
            if read_checksum(filesystem, f"{directory}/{filename}"):
                backend.delete(f"{directory}/{filename}")
        if not companions:
            return
        # A concurrent run may have replaced some of the files. The last writer detects that.
        checksums = _read_checksums(filesystem, directory, [*companions, name])
        is_consistent = set(filter(None, checksums.values())) == {checksums[name]}
        is_superseded = checksums[name] != document.checksum
        if is_consistent and (is_superseded or all(checksums[filename] for filename in files)):
            return
        time.sleep(random.random() * 0.05 * 2**attempt)
    raise StorageError(f"Another run keeps writing to {directory}.", code="concurrent_write")


def _read_checksums(
    filesystem: FileSystem, directory: str, names: Sequence[str]
) -> dict[str, str | None]:
    paths = [f"{directory}/{name}" for name in names]
    checksums = thread_imap(
        lambda path: read_checksum(filesystem, path), paths, MAX_CONCURRENT_REQUESTS
    )
    return dict(zip(names, checksums, strict=True))
