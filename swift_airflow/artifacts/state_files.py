"""Encode, read and atomically update the files of a monitor's state.

A file is a length, a zstd-compressed JSON document of that length, and the packed records that it
describes. So a reader of summaries requests only the start of the file.
"""

import random
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from swift_airflow.artifacts.arrays import extract_arrays, restore_arrays
from swift_airflow.artifacts.documents import decode_document, encode_document
from swift_airflow.exceptions import ArtifactError, StorageError
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest

_HEADER_LENGTH = struct.Struct("<I")
_FIRST_READ_BYTES = 1 << 16
_UPDATE_TIMEOUT_SECONDS = 300
_MAX_BACKOFF_SECONDS = 5


@dataclass(frozen=True)
class StateFile[Header]:
    """A decoded file. `version` is the one to pass to `compare_and_swap`."""

    header: Header
    packed_records: list[bytes]
    version: str


def pack_record(record: object) -> bytes:
    return msgspec.msgpack.encode(extract_arrays(record))


def unpack_record(record_type: type, packed_record: bytes) -> Any:
    """Invert `pack_record`."""
    return restore_arrays(record_type, *msgspec.msgpack.decode(packed_record))


def write_state_file(
    filesystem: FileSystem,
    path: str,
    header: object,
    packed_records: list[bytes],
    expected_version: str | None,
) -> bool:
    """Write the file if it still has `expected_version`, and return whether it had."""
    body = msgspec.msgpack.encode(packed_records)
    fields = {"header": header, "records_checksum": compute_digest(body)}
    document = encode_document("state", fields).content
    compressed = pa.compress(document, "zstd", asbytes=True)
    content = b"".join([_HEADER_LENGTH.pack(len(compressed)), compressed, body])
    return filesystem.get_backend(path).compare_and_swap(path, content, expected_version)


def read_state_file[Header](
    filesystem: FileSystem, path: str, header_type: type[Header]
) -> StateFile[Header] | None:
    """Read a whole file, or return None if it does not exist."""
    versioned = filesystem.get_backend(path).read_versioned(path)
    if versioned is None:
        return None
    content, version = versioned
    header, checksum = _decode_header(content, path, header_type)
    body = content[_get_header_end(content) :]
    if compute_digest(body) != checksum:
        raise _build_corruption_error(path)
    return StateFile(header, msgspec.msgpack.decode(body), version)


def read_state_header[Header](
    filesystem: FileSystem, path: str, header_type: type[Header]
) -> Header | None:
    """Read a file without its records, or return None if it does not exist."""
    byte_count = _FIRST_READ_BYTES
    while (content := filesystem.get_backend(path).read(path, slice(byte_count))) is not None:
        if len(content) < byte_count or _get_header_end(content) <= byte_count:
            return _decode_header(content, path, header_type)[0]
        byte_count = _get_header_end(content)
    return None


def iter_update_attempts(path: str) -> Iterator[int]:
    """Yield the attempt numbers of a compare-and-swap loop, with a backoff between them."""
    deadline = time.monotonic() + _UPDATE_TIMEOUT_SECONDS
    attempt = 0
    while time.monotonic() < deadline or attempt < 3:
        yield attempt
        time.sleep(random.random() * min(0.02 * 2 ** min(attempt, 10), _MAX_BACKOFF_SECONDS))
        attempt += 1
    raise StorageError(f"Another run keeps writing to {path}.", code="concurrent_write")


def _get_header_end(content: bytes) -> int:
    return _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(content)[0]


def _decode_header[Header](
    content: bytes, path: str, header_type: type[Header]
) -> tuple[Header, str]:
    """Return the header, and the checksum of the records."""
    try:
        compressed = content[_HEADER_LENGTH.size : _get_header_end(content)]
        stream = pa.CompressedInputStream(pa.BufferReader(compressed), "zstd")
        fields = decode_document(stream.read(), path).fields
        return msgspec.convert(fields["header"], header_type), fields["records_checksum"]
    except (struct.error, OSError, ValueError, KeyError) as error:
        if isinstance(error, ArtifactError) and error.code == "newer_format_version":
            raise
        raise _build_corruption_error(path) from error


def _build_corruption_error(path: str) -> ArtifactError:
    return ArtifactError(
        f"{path} is corrupt. Restore it, or delete it. Without state.bin, the next run rebuilds "
        "the state from the stored results, and can lose the recorded actions.",
        code="corrupt_artifact",
    )
