"""Serialize dataclasses that hold NumPy arrays, without pickle."""

import base64
import math
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

type Fields = dict[str, Any]


def extract_arrays(value: object) -> tuple[Fields, bytes]:
    """Split a value into JSON fields and one compressed buffer that holds all its arrays."""
    buffer = bytearray()

    def append_array(array: np.ndarray | np.generic) -> object:
        if isinstance(array, np.generic):
            return array.item()
        location = {"dtype": array.dtype.str, "shape": array.shape, "offset": len(buffer)}
        buffer.extend(array.tobytes())
        buffer.extend(bytes(-array.nbytes % 8))  # Aligns the next array.
        return location

    fields = msgspec.to_builtins(value, enc_hook=append_array, str_keys=True)
    return fields | {"array_bytes": len(buffer)}, pa.compress(buffer, "zstd", asbytes=True)


def restore_arrays[T](value_type: type[T], fields: Fields, compressed: bytes) -> T:
    """Invert `extract_arrays`."""
    buffer = pa.decompress(compressed, fields["array_bytes"], "zstd")

    def read_array(_: type, location: Fields) -> np.ndarray:
        count = math.prod(location["shape"])
        array = np.frombuffer(buffer, location["dtype"], count, location["offset"])
        return array.reshape(location["shape"]).copy()

    return msgspec.convert(fields, value_type, dec_hook=read_array, str_keys=True)


def pack_value(value: object) -> Fields:
    """Convert a value to JSON fields, with its arrays as base64 under the key "arrays"."""
    fields, compressed = extract_arrays(value)
    return fields | {"arrays": base64.b64encode(compressed).decode()}


def unpack_value[T](value_type: type[T], fields: Fields) -> T:
    """Invert `pack_value`."""
    return restore_arrays(value_type, fields, base64.b64decode(fields["arrays"]))
