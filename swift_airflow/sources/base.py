"""The Source protocol, its request and chunk types, and helpers that all readers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.parsing.arrays import build_string_array, filter_table, from_numpy
from swift_airflow.parsing.names import format_name_suggestion
from swift_airflow.sources.slices import PartitionValue

# The NUL prefix keeps these synthetic columns from colliding with the columns of a file.
PERIOD_COLUMN = "\0period"
LABEL_COLUMN = "\0label"
HEAD_ROW_COUNT = 2048

_CELLS_PER_CHUNK = 4_000_000  # Halving it makes a large partition 20% slower.
# Arrow's messages put file content after a colon or in quotes, so this prefix is safe to show.
_SAFE_MESSAGE_PREFIX = re.compile(r"[A-Za-z0-9 ,.()/_-]{0,200}")


@dataclass(frozen=True)
class ReadRequest:
    """The columns and the row range to read.

    :param text_columns: Columns that are not parsed as numbers: categories, labels and ids.
    :param all_columns: Read every column. The named ones then only help to detect the header.
    :param headerless_names: All columns, in order, of a CSV file without a header. If it is
        empty, such a file is an error.
    :param is_table_file: The file was listed from a table's log.
    :param skipped_row_groups: The indices of Parquet row groups that need not be read.
    """

    numeric_columns: list[str]
    text_columns: list[str] = field(default_factory=list)
    all_columns: bool = False
    first_row: int = 0
    stop_row: int | None = None
    headerless_names: list[str] = field(default_factory=list)
    is_table_file: bool = False
    skipped_row_groups: frozenset[int] = frozenset()

    @property
    def columns(self) -> list[str]:
        """The requested names, without duplicates."""
        return list(dict.fromkeys(self.numeric_columns + self.text_columns))

    @property
    def chunk_size(self) -> int:
        """The number of rows per chunk."""
        if self.all_columns:
            return HEAD_ROW_COUNT
        return min(max(_CELLS_PER_CHUNK // max(len(self.columns), 1), 8192), 131_072)


@dataclass
class FileChunk:
    """Rows of one file, under the file's column names."""

    table: pa.Table
    column_names: list[str]  # All of the file's columns, including those that were not read.
    first_row: int
    decimal_mark: str | None = None  # For `parse_numbers`.
    is_sparse: bool = False  # The format may omit a column where it is null.
    skipped_row_count: int = 0  # Rows that are empty in every column.
    notes: tuple[str, ...] = ()  # Notes for the user on how the file was read.
    field_paths: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Of struct fields.
    row_mask: np.ndarray | None = None  # (rows,): False for a deleted or unselected row of a table.

    def select_rows(self, table: pa.Table | None = None) -> tuple[pa.Table, np.ndarray]:
        """Apply `row_mask` to the chunk or a projection of it, and return the rows' indices too."""
        table = self.table if table is None else table
        if self.row_mask is None or self.row_mask.all():
            return table, np.arange(self.first_row, self.first_row + len(table))
        return filter_table(table, self.row_mask), np.flatnonzero(self.row_mask) + self.first_row


@dataclass
class RawChunk:
    """Rows of one file or frame, under the requested column names."""

    table: pa.Table
    positions: np.ndarray  # (rows,): (file_index << ROW_INDEX_BITS) + the row's index in the file.
    origin: str  # The file or frame, for error messages.
    decimal_mark: str | None = None
    # By requested name: the column's name in the source, and then the fields of a struct.
    source_paths: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Source(Protocol):
    """A provider of rows: files or an in-memory frame."""

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how the rows were read."""

    def read_head(self, names: list[str]) -> pa.Table:
        """Read the first rows with all columns. The feature `names` locate or replace a header."""

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        """Yield the requested columns of all rows, in order."""


def build_missing_columns_error(
    origin: str, missing: list[str], available: list[str]
) -> InputError:
    """Build the error for a file or frame that lacks columns, suggesting a similar name."""
    suffix = f" (and {len(missing) - 1:,} more)" if len(missing) > 1 else ""
    suggestion = format_name_suggestion(missing[0], available)
    message = f"{origin} has no column {missing[0]!r}{suffix}.{suggestion}"
    return InputError(message, code="column_not_found")


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Add `path` to errors, raising StorageError for I/O failures and InputError for content."""
    try:
        yield
    except StorageError:
        raise
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}.", code=error.code) from None
    except (OSError, pa.ArrowException, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise StorageError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
        reason = _redact_error_message(error)
        # The error remains as `__context__`, which some log handlers print despite `from None`.
        error.args = (reason,)
        message = f"{path} is malformed, corrupt or truncated: {reason}."
        raise InputError(message, code="corrupt_file") from None


def build_constant_array(value: PartitionValue, row_count: int, encoded: bool = True) -> pa.Array:
    """Build an array that repeats `value`. With `encoded`, a string is dictionary-encoded."""
    if value is None:
        return pa.nulls(row_count)
    if isinstance(value, str) and encoded:
        indices = from_numpy(np.zeros(row_count, np.int32))
        return pa.DictionaryArray.from_arrays(indices, build_string_array([value]))
    return pa.repeat(value, row_count)


def _redact_error_message(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "its text is not valid Unicode"
    match = _SAFE_MESSAGE_PREFIX.match(str(error).replace("n't", " not"))
    return match[0].strip(" .") if match else ""
