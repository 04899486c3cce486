"""Stream in-memory data (pandas, Polars, Arrow, NumPy) through the same interface as files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from swift_airflow.concurrency import split_range
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import ArrowColumn, decode_column, is_numeric_type, to_arrow
from swift_airflow.parsing.numbers import to_floats
from swift_airflow.sources.base import (
    HEAD_ROW_COUNT,
    LABEL_COLUMN,
    PERIOD_COLUMN,
    RawChunk,
    ReadRequest,
    build_missing_columns_error,
)
from swift_airflow.sources.structs import (
    FieldPath,
    extract_field,
    filter_nested_fields,
    find_fields,
    flatten_fields,
    iter_field_paths,
)

_ORIGIN = "The data"


class FrameSource:
    """A source of in-memory rows.

    :param data: A pandas or Polars frame, an Arrow table or an array, (rows, columns).
    :param labels: (rows,), exposed as LABEL_COLUMN.
    :param periods: (rows,), exposed as PERIOD_COLUMN.
    :param names: Positional names for unnamed columns; by default, those passed to `read_head`.
    """

    def __init__(
        self, data: Any, labels: Any = None, periods: Any = None, names: list[str] | None = None
    ) -> None:
        self.notes: list[str] = []
        column_names, self._columns, self.row_count = _split_columns(data)
        index_names = [str(index) for index in range(len(self._columns))]
        self._is_unnamed = column_names in (None, index_names)
        self._names = column_names or [f"f{index}" for index in index_names]
        # XGBoost joins the levels of a MultiIndex with spaces; CatBoost uses str(tuple).
        self._tuple_names = [str(name) for name in data.columns] if _has_multiindex(data) else []
        self._assign_names(names or [])
        self._extra_columns = {}
        if labels is not None:
            self._extra_columns[LABEL_COLUMN] = self._convert_vector("y", labels)
        if periods is not None:
            self._extra_columns[PERIOD_COLUMN] = self._convert_vector("periods", periods)

    def read_head(self, names: list[str]) -> pa.Table:
        """Return the first rows with all columns. `names` are the model's features."""
        self._assign_names(names)
        columns = [to_arrow(column[:HEAD_ROW_COUNT]) for column in self._columns]
        table = pa.Table.from_arrays(columns, self._names)
        return flatten_fields(table, filter_nested_fields(self._find_fields(names)))

    def to_matrix(self, names: list[str]) -> np.ndarray:
        """Return the raw values, (rows, names), as floats or objects. A missing column is NaN."""
        fields = self._find_fields(names)
        columns = []
        for name in names:
            column = pa.nulls(self.row_count)
            if name in fields:
                column = decode_column(self._read_fields({name: fields[name]}, slice(None))[name])
            is_float = is_numeric_type(column.type) or column.type in (pa.null(), pa.bool_())
            columns.append(to_floats(column) if is_float else np.array(column.to_pylist(), object))
        return np.column_stack(columns)

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        """Yield the requested columns of all rows, in order."""
        fields = self._find_fields(request.columns)
        missing = [name for name in request.columns if name not in fields]
        if self.row_count and missing:
            raise build_missing_columns_error(_ORIGIN, missing, self._names)
        for start, stop in split_range(self.row_count, request.chunk_size):
            table = pa.table(self._read_fields(fields, slice(start, stop)))
            yield RawChunk(table, np.arange(start, stop), _ORIGIN, source_paths=fields)

    def _convert_vector(self, parameter: str, values: Any) -> ArrowColumn:
        if getattr(values, "shape", ())[1:] == (1,):
            values = np.asarray(values)[:, 0]
        column = to_arrow(values)
        if len(values) != self.row_count:
            message = f"{parameter} has {len(values):,} values for {self.row_count:,} rows."
            raise InputError(message, code="length_mismatch")
        return column

    def _find_fields(self, names: list[str]) -> dict[str, FieldPath]:
        paths: list[FieldPath] = [(name,) for name in [*self._names, *self._extra_columns]]
        fields = find_fields(names, paths)
        if all(name in fields for name in names):
            return fields
        for name, column in zip(self._names, self._columns, strict=True):
            data_type = to_arrow(column[:HEAD_ROW_COUNT]).type
            if pa.types.is_struct(data_type):
                paths += iter_field_paths(data_type, (name,))
        return find_fields(names, paths)

    def _read_fields(self, fields: dict[str, FieldPath], rows: slice) -> dict[str, ArrowColumn]:
        columns = dict(zip(self._names, self._columns, strict=True)) | self._extra_columns
        root_names = {path[0] for path in fields.values()}
        arrays = {name: to_arrow(columns[name][rows]) for name in root_names}
        return {name: extract_field(arrays[path[0]], path) for name, path in fields.items()}

    def _assign_names(self, names: list[str]) -> None:
        # pandas numbers unnamed columns, and a model may use those numbers as feature names.
        if set(names) <= set(self._names):
            return
        if set(names) & set(self._tuple_names):
            self._names = self._tuple_names
        if not self._is_unnamed:
            return
        if len(names) != len(self._columns):
            raise InputError(
                f"The data has {len(self._columns)} columns without names, but the model has "
                f"{len(names)} features. Pass a frame with column names.",
                code="column_count_mismatch",
            )
        self._names = names


def _has_multiindex(data: Any) -> bool:
    return bool(getattr(getattr(data, "columns", None), "nlevels", 1) > 1)


def _split_columns(data: Any) -> tuple[list[str] | None, list[Any], int]:
    """Return the column names, if any, the columns as positionally sliceable, and the row count."""
    if hasattr(data, "iloc") and data.ndim == 2:
        columns = [_make_sliceable(series) for _, series in data.items()]
        if _has_multiindex(data):
            return [" ".join(map(str, levels)) for levels in data.columns], columns, len(data)
        return [str(name) for name in data.columns], columns, len(data)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        table = pa.table(data)
        return table.column_names, table.columns, len(table)
    if hasattr(data, "toarray"):
        raise InputError(
            "Sparse matrices are not supported: libraries disagree on whether an implicit entry "
            "is zero or missing. Pass a dense array, with NaN for missing values.",
            code="unsupported_data_type",
        )
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    array = np.asarray(data, dtype=None if hasattr(data, "dtype") else object)
    if array.dtype.names:
        return list(array.dtype.names), [array[name] for name in array.dtype.names], len(array)
    if array.ndim != 2:
        raise InputError(
            "Expected a pandas or Polars frame, an Arrow table or a 2-D array; "
            f"got {type(data).__name__} with the shape {array.shape}.",
            code="unsupported_data_type",
        )
    return None, list(array.T), len(array)


def _make_sliceable(series: Any) -> Any:
    # NumPy-backed columns are converted one chunk at a time, while the rows are in the CPU cache.
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return series.to_numpy()
    return series.iloc
