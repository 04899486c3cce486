"""Read the deletion vectors and position deletes of a data file, and match equality deletes."""

import base64
import struct
import zlib
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    build_string_array,
    combine_chunks,
    decode_column,
    to_numpy,
)
from swift_airflow.sources.base import translate_read_errors
from swift_airflow.sources.slices import DeletionVector, TableFileMetadata
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import FileEntry

_PUFFIN_MAGIC = b"PFA1"
_PORTABLE_BITMAP_MAGIC = struct.pack("<I", 1681511377)


def read_deleted_row_indices(filesystem: FileSystem, metadata: TableFileMetadata) -> np.ndarray:
    """Return the sorted indices of the rows that are deleted by position."""
    indices = [np.empty(0, np.int64)]
    if metadata.deletion_vector:
        indices.append(_read_delta_vector(filesystem, metadata.deletion_vector))
    for entry in metadata.delete_files:
        backend = filesystem.get_backend(entry.path)
        with translate_read_errors(entry.path), backend.open(entry) as file:
            is_puffin = file.read_at(len(_PUFFIN_MAGIC), 0) == _PUFFIN_MAGIC
            read_indices = _read_puffin_vectors if is_puffin else _read_position_deletes
            indices += read_indices(file, metadata.manifest_file_path)
    return np.unique(np.concatenate(indices))


class KeySet:
    """The rows of equality delete files. As Iceberg requires, null equals null.

    :param columns: The values of each key column, all of one length.
    """

    def __init__(self, columns: list[ArrowColumn]) -> None:
        columns = list(map(_widen_column, columns))
        self._values = [pc.unique(column) for column in columns]
        # For each column, the sorted codes of the distinct keys up to and including it.
        self._prefix_codes: list[np.ndarray] = []
        ranks = np.zeros(len(columns[0]), np.int64)
        for column, values in zip(columns, self._values, strict=True):
            codes, ranks = np.unique(_combine_codes(ranks, column, values), return_inverse=True)
            self._prefix_codes.append(codes)

    def contains(self, columns: list[ArrowColumn]) -> np.ndarray:
        """Return whether each row is in the set, with shape (rows,)."""
        is_match = np.full(len(columns[0]), len(self._values[0]) > 0)
        ranks = np.zeros(len(is_match), np.int64)
        for column, values, known in zip(columns, self._values, self._prefix_codes, strict=True):
            if not is_match.any():
                break
            codes = _combine_codes(ranks, _widen_column(column).cast(values.type), values)
            ranks = np.minimum(np.searchsorted(known, codes), len(known) - 1)
            is_match &= known[ranks] == codes
        return is_match


def _widen_column(column: ArrowColumn) -> pa.Array:
    """Convert to the widest type that schema evolution can promote the column to."""
    column = combine_chunks(decode_column(column))
    if pa.types.is_decimal(column.type):
        return column.cast(pa.decimal128(38, column.type.scale))
    if pa.types.is_floating(column.type):
        return column.cast(pa.float64())
    return column.cast(pa.int64()) if pa.types.is_integer(column.type) else column


def _combine_codes(ranks: np.ndarray, column: pa.Array, values: pa.Array) -> np.ndarray:
    indices = to_numpy(pc.index_in(column, values), fill_value=len(values))
    return ranks * (len(values) + 1) + indices


def _read_position_deletes(file: pa.NativeFile, data_location: str) -> list[np.ndarray]:
    location = build_string_array([data_location])[0]
    return [
        to_numpy(batch["pos"].filter(pc.equal(batch["file_path"], location)), fill_value=-1)
        for batch in pq.ParquetFile(file).iter_batches(columns=["file_path", "pos"])
    ]


def _read_puffin_vectors(file: pa.NativeFile, data_location: str) -> list[np.ndarray]:
    from pyiceberg.table.deletion_vector import PROPERTY_REFERENCED_DATA_FILE
    from pyiceberg.table.puffin import PuffinFile

    try:
        puffin = PuffinFile(file.read_at(file.size(), 0))
    except ValueError as error:
        raise InputError("it is not a valid Puffin file", code="corrupt_file") from error
    return [
        _decode_bitmap(_verify_frame(puffin.get_blob_payload(blob)))
        for blob in puffin.footer.blobs
        if blob.properties.get(PROPERTY_REFERENCED_DATA_FILE) == data_location
    ]


def _read_delta_vector(filesystem: FileSystem, vector: DeletionVector) -> np.ndarray:
    """Read one file's vector. deltalake can only expand those of the whole table at once."""
    if not vector.path:
        return _decode_bitmap(base64.z85decode(vector.inline_data)[: vector.size])
    frame_size = vector.size + 8
    entry = FileEntry(vector.path, vector.offset + frame_size, "")
    with translate_read_errors(entry.path), filesystem.get_backend(entry.path).open(entry) as file:
        return _decode_bitmap(_verify_frame(file.read_at(frame_size, vector.offset)))


def _verify_frame(frame: bytes) -> bytes:
    """Return the data between its length and its CRC-32. Delta Lake and Iceberg share this form."""
    data = frame[4:-4]
    if frame[:4] + frame[-4:] != struct.pack(">II", len(data), zlib.crc32(data)):
        raise InputError("a deletion vector has a wrong length or checksum", code="corrupt_file")
    return data


def _decode_bitmap(data: bytes) -> np.ndarray:
    from pyroaring import BitMap64

    if data.startswith(_PORTABLE_BITMAP_MAGIC):
        with suppress(ValueError):
            return np.array(BitMap64.deserialize(data[4:]).to_array(), np.int64)
    raise InputError("a deletion vector is not a portable Roaring bitmap", code="corrupt_file")
