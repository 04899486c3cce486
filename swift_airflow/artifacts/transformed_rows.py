"""Write rows.parquet: each value's mean SHAP value, after the passthrough columns."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from swift_airflow.artifacts.documents import format_checksum
from swift_airflow.core.transform import transform_buckets
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.parsing.arrays import ArrowColumn, decode_column, from_numpy, is_text_type
from swift_airflow.sources.base import RawChunk, ReadRequest, Source
from swift_airflow.sources.stream import parse_column


class RowWriter:
    """A Parquet writer of transformed rows.

    :param passthrough_schema: The result of `infer_passthrough_schema`.
    """

    def __init__(self, file: IO[bytes], model: Model, passthrough_schema: pa.Schema) -> None:
        self._model = model
        self._passthrough_schema = passthrough_schema
        names = list_output_names(model)
        if duplicates := set(names) & set(passthrough_schema.names):
            raise InputError(
                f"keep_columns must not name a transformed column; got {sorted(duplicates)}.",
                code="invalid_argument",
            )
        self._schema = pa.schema([*passthrough_schema, *((name, pa.float64()) for name in names)])
        self._writer = pq.ParquetWriter(
            file, self._schema, write_statistics=passthrough_schema.names
        )

    def write(self, bucket_indices: np.ndarray, chunk: RawChunk) -> None:
        """Append rows, given their buckets, (used features, rows), and their raw values."""
        columns = self._model.columns
        row_count = bucket_indices.shape[1]
        mean_shap = np.zeros((len(columns.names), self._model.output_count, row_count))
        targets = [mean_shap[index] for index in columns.used_indices]
        transform_buckets(columns.used_bucket_sets, bucket_indices, targets)
        arrays = [
            parse_column(chunk, field.name, partial(_cast_column, field.type))
            for field in self._passthrough_schema
        ]
        arrays += map(from_numpy, mean_shap.reshape(-1, row_count))
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema))

    def write_checksum(self, checksum: str) -> None:
        """Store the checksum of the batch's document in the file's metadata."""
        self._writer.add_key_value_metadata({"stamp": format_checksum(checksum)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()


def list_output_names(model: Model) -> list[str]:
    """List the names of the transformed columns: `feature[class]` for a multiclass model."""
    if model.output_count == 1:
        return model.columns.names
    return [f"{name}[{label}]" for name in model.columns.names for label in model.class_labels]


@contextmanager
def open_temporary_rows_file() -> Iterator[IO[bytes]]:
    """Open a temporary file for the rows, and convert its I/O errors to StorageError."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write rows.parquet to the temporary directory: {error.strerror or error}. "
            "Free some space there, or set TMPDIR to a larger disk.",
            code="temporary_file_failure",
        ) from error


def infer_passthrough_schema(
    source: Source, names: list[str], headerless_names: list[str]
) -> pa.Schema:
    """Infer, for each named column, one type that can hold its values from all the files."""
    request = ReadRequest([], names, headerless_names=headerless_names)
    chunks = source.iter_chunks(request) if names else ()
    return infer_common_schema((chunk.table for chunk in chunks), names)


def infer_common_schema(tables: Iterable[pa.Table], names: list[str]) -> pa.Schema:
    """Infer, for each named column, one type that can hold its values from all the tables."""
    types_by_name: dict[str, set[pa.DataType]] = {name: set() for name in names}
    for table in tables:
        for name in names:
            types_by_name[name].add(_infer_passthrough_type(table[name]))
    fields = []
    for name, types in types_by_name.items():
        schemas = [pa.schema([(name, data_type)]) for data_type in types or [pa.null()]]
        try:
            fields.append(pa.unify_schemas(schemas, promote_options="permissive").field(0))
        except pa.ArrowException:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _infer_passthrough_type(column: ArrowColumn) -> pa.DataType:
    """Return string for text. Bytes that are not text, such as a UUID's, keep their type."""
    if isinstance(column.type, pa.BaseExtensionType):
        return column.type
    column = decode_column(column)
    if is_text_type(column.type) and not pa.types.is_fixed_size_binary(column.type):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.string()).type
    return column.type


def _cast_column(
    data_type: pa.DataType, column: ArrowColumn, decimal_mark: str | None
) -> ArrowColumn:
    return column if column.type == data_type else decode_column(column).cast(data_type)
