"""Split a text file into blocks of whole lines, and decode its cells."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from swift_airflow.exceptions import InputError

MAX_ROW_BYTES = 16 << 20
BYTES_PER_THREAD = 1 << 20  # The block size of Arrow's multithreaded parsers.
_BLOCK_BYTES = 4 << 20
_UNWRITTEN_REGION = bytes(256)  # More NUL bytes than the padding of any cell.
# The threshold on charset-normalizer's mess ratio. Symbols and accents are below it; Cyrillic,
# Greek or Chinese decoded as Windows-1252 are above it.
_MAX_MESS_RATIO = 0.5
_JSON_START = re.compile(rb'\s*\{\s*["}]')
_OBJECT_BOUNDARY = re.compile(rb"\}[ \t]*\{")


def iter_line_blocks(stream: pa.NativeFile) -> Iterator[bytes]:
    """Yield blocks of a few megabytes, each of which ends with a line feed.

    JSON objects that follow each other on one line, as Firehose writes them, each get a line.
    """
    partial_line = b""
    has_cr_line_endings = None
    is_json = False
    for chunk in _iter_ascii_compatible_chunks(stream):
        if b"\0" in chunk and (_UNWRITTEN_REGION in chunk or not chunk.strip(b"\0")):
            raise InputError(
                "the file contains NUL bytes instead of data, as after a crash of its writer",
                code="corrupt_file",
            )
        if has_cr_line_endings is None:  # Excel for Mac writes them.
            has_cr_line_endings = count_byte(chunk, b"\r") > 4 * count_byte(chunk, b"\n")
            is_json = bool(_JSON_START.match(chunk))
        if has_cr_line_endings:
            chunk = chunk.replace(b"\r", b"\n")
        if is_json:
            chunk = _separate_json_objects(partial_line + chunk)
            partial_line = b""
        end = chunk.rfind(b"\n") + 1
        if len(partial_line) + (chunk.find(b"\n") if end else len(chunk)) > MAX_ROW_BYTES:
            raise InputError(
                f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MB", code="line_too_long"
            )
        if end:
            yield partial_line + memoryview(chunk)[:end]
            partial_line = b""
        partial_line += chunk[end:]
    if last_line := partial_line.rstrip(b"\x1a"):  # DOS programs end a file with Ctrl-Z.
        yield last_line + b"\n"


def decode_cells(cells: list[bytes], description: str) -> list[str]:
    """Decode cells that are all UTF-8 or all Windows-1252.

    :param description: The subject of the error message, such as "the header".
    """
    with suppress(UnicodeDecodeError):
        return [cell.decode() for cell in cells]
    import charset_normalizer

    non_ascii = [cell for cell in cells if not cell.isascii()]
    # The library scores prose, and rejects a bare list of symbols such as £ and €.
    sample = b"".join(cell + b", cell " for cell in non_ascii)
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=["cp1252"], threshold=_MAX_MESS_RATIO
    )
    # One valid UTF-8 cell shows that the others are corrupt. Windows-1252 would garble it.
    if not matches or any(cell.decode(errors="ignore").encode() == cell for cell in non_ascii):
        raise InputError(
            f"{description} is neither UTF-8 nor Windows-1252. Save the file as UTF-8",
            code="invalid_encoding",
        )
    return [cell.decode("cp1252") for cell in cells]


def count_byte(block: bytes, byte: bytes) -> int:
    """Count the occurrences of one byte, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))


def find_line_offsets(block: bytes) -> np.ndarray:
    """Return the offset of each line and then the end of the last, with shape (lines + 1,)."""
    line_feeds = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    return np.concatenate([[0], line_feeds + 1])


def to_binary_array(block: bytes, offsets: np.ndarray | None = None) -> pa.BinaryArray:
    """View the block as an array, without a copy, for Arrow's regular expression functions.

    :param offsets: The boundaries of the values, (values + 1,). By default there is one value.
    """
    boundaries = np.array([0, len(block)] if offsets is None else offsets, np.int32)
    buffers = [None, pa.py_buffer(boundaries), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.binary(), len(boundaries) - 1, buffers)


def _separate_json_objects(text: bytes) -> bytes:
    """Put a line feed between adjacent objects. `text` must start outside of a string."""
    starts = np.fromiter((match.end() - 1 for match in _OBJECT_BOUNDARY.finditer(text)), np.int64)
    if not len(starts):
        return text
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    quotes = np.flatnonzero(np.frombuffer(unescaped, np.uint8) == ord('"'))
    is_in_string = np.searchsorted(quotes, starts) % 2 == 1
    return np.insert(np.frombuffer(text, np.uint8), starts[~is_in_string], ord("\n")).tobytes()


def _iter_ascii_compatible_chunks(stream: pa.NativeFile) -> Iterator[bytes]:
    """Yield the stream without a byte order mark, transcoding UTF-16 and UTF-32 to UTF-8."""
    first_chunk = stream.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    chunks = itertools.chain([first_chunk], iter(lambda: stream.read(_BLOCK_BYTES), b""))
    encoding = json.detect_encoding(first_chunk)  # Valid for any text that starts with ASCII.
    return chunks if encoding == "utf-8" else map(str.encode, codecs.iterdecode(chunks, encoding))
