"""Detect a data file's format from its magic bytes, and dispatch to the reader of that format."""

import itertools
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from swift_airflow.exceptions import InputError
from swift_airflow.sources.base import FileChunk, ReadRequest
from swift_airflow.sources.formats.columnar import (
    read_arrow,
    read_orc,
    read_parquet,
)
from swift_airflow.sources.formats.csv_reader import read_csv
from swift_airflow.sources.formats.jsonlines import read_json_lines
from swift_airflow.sources.formats.text import iter_line_blocks
from swift_airflow.storage.paths import is_remote

_MAGIC_BYTES = 10
_MARKUP_SAMPLE_BYTES = 200
_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"\x78\x9c": "gzip",  # Hadoop's .deflate, which Arrow's gzip codec also reads.
    rb"BZh\d(1AY&SY|\x17rE8P)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22M\x18": "lz4",
}
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"Obj\x01": "Avro",
    b"\xfd7zXZ": "compressed with xz",
}
# These require a binary byte, because a CSV header such as PAR1,PAR2 or ORCID has the same prefix.
_PARQUET = re.compile(rb"PAR1[^ -~\t\r\n]")
_ORC = re.compile(rb"ORC.{0,6}[\0-\x08]", re.DOTALL)
_MARKUP = re.compile(rb"\s*<(\?xml|!|html|head>|body|[\w:]+>\s*<|[\w:]+\s+[\w:]+=)", re.IGNORECASE)
_JSON_ARRAY = re.compile(rb"\s*\[\s*[\[\]{]")
# Leading comments are matched so that the JSON Lines reader reports the invalid line.
_JSON_OBJECT = re.compile(rb"\s*(?:(?:#|//|```)[^\n]*\n\s*){0,50}\{\s*[\"}]")


def read_file(file: pa.NativeFile, path: str, request: ReadRequest) -> Iterator[FileChunk]:
    """Yield the file's rows in order. Only Parquet seeks to the request's row range."""
    magic = _read_prefix(file, _MAGIC_BYTES)
    if _PARQUET.match(magic) or _is_corrupt_parquet(file, path):
        return read_parquet(file, request, is_remote=is_remote(path))
    if magic.startswith(b"ARROW1\0"):
        return read_arrow(file, request, is_stream=False)
    if magic.startswith(b"\xff\xff\xff\xff"):
        return read_arrow(file, request, is_stream=True)
    if magic.startswith(b"ORC") and (_ORC.match(magic) or _has_orc_postscript(file)):
        return read_orc(file, request)
    for prefix, description in _UNSUPPORTED_FORMATS.items():
        if magic.startswith(prefix):
            raise InputError(
                f"the file is {description}. Save it as Parquet, or as CSV in UTF-8",
                code="unsupported_format",
            )
    codec = next((name for pattern, name in _CODECS.items() if re.match(pattern, magic)), None)
    return _read_text(file, codec, request)


def read_parquet_footer(file: pa.NativeFile) -> pq.FileMetaData | None:
    """Return the metadata of a Parquet file, and None for any other format."""
    return pq.read_metadata(file) if _PARQUET.match(_read_prefix(file, _MAGIC_BYTES)) else None


def _read_prefix(file: pa.NativeFile, size: int) -> bytes:
    return bytes(file.read_at(min(size, file.size()), 0))


def _is_corrupt_parquet(file: pa.NativeFile, path: str) -> bool:
    """Return whether a file without Parquet's magic has its extension, and is no error page."""
    return path.endswith(".parquet") and not _MARKUP.match(_read_prefix(file, _MARKUP_SAMPLE_BYTES))


def _has_orc_postscript(file: pa.NativeFile) -> bool:
    return bool(file.size() > 8 and file.read_at(4, file.size() - 5) == b"\x03ORC")


def _read_text(file: pa.NativeFile, codec: str | None, request: ReadRequest) -> Iterator[FileChunk]:
    def open_blocks() -> Iterator[bytes]:
        stream = file.get_stream(0, file.size())
        return iter_line_blocks(pa.CompressedInputStream(stream, codec) if codec else stream)

    blocks = open_blocks()
    first_block = next(blocks, b"")
    blocks = itertools.chain([first_block], blocks)
    if _MARKUP.match(first_block):
        raise InputError(
            "the file is XML or HTML, not data. It may be the error page of a failed download",
            code="unsupported_format",
        )
    if _JSON_ARRAY.match(first_block):
        raise InputError(
            "the file is one JSON array. Save it as JSON Lines, with one object on each line",
            code="unsupported_format",
        )
    if _JSON_OBJECT.match(first_block):
        return read_json_lines(blocks, request)
    return read_csv(blocks, open_blocks, request)
