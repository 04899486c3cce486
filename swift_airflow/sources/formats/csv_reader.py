"""Read CSV and TSV files, skipping title lines, empty rows and footer rows of totals."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import build_string_array, factorize_column, from_numpy, to_mask
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import (
    AMBIGUOUS_DECIMAL_MARK,
    infer_decimal_mark,
    parse_numbers,
    to_floats,
)
from swift_airflow.sources.base import FileChunk, ReadRequest
from swift_airflow.sources.formats.csv_layout import (
    SAMPLE_LINE_COUNT,
    CsvLayout,
    detect_layout,
    is_numeric_cell,
    is_text_cell,
)
from swift_airflow.sources.formats.csv_parser import CsvParser
from swift_airflow.sources.formats.text import count_byte, decode_cells

_FOOTER_LABEL = re.compile(
    rb"\W*((grand|sub|overall)\W?)?(total(s|e|es|t)?|totaal|sum(me|ma|a)?|gesamt(summe|ergebnis)?"
    rb"|ergebnis|average|mean)( general| g\S+ral| result| of [\w ]+)?\W*(\d+( rows)?\W*)?",
    re.IGNORECASE,
)
_MAX_FOOTER_ROWS = 3
_MIN_SUMMED_ROWS = 10  # With fewer, the last row can equal their sum by chance.
_MIN_LAST_TABLE_ROWS = 20  # Footer detection compares the last row with the others of its table.
_MAX_HEAD_BLOCKS = 4
# Row counts that are tried in order. The small sample decides most files.
_TOTALS_SAMPLE_SIZES = (50, 1000)
_DECIMAL_MARK_SAMPLE_SIZES = (100, 1000)
# Above both limits, rows with only separators could be data rows whose values are all missing.
_MAX_EMPTY_ROW_COUNT = 20
_MAX_EMPTY_ROW_FRACTION = 0.05

_TOTALS_NOTE = "A row of totals at its end was skipped."
_ENCODING_NOTE = "It is not UTF-8, and was read as Windows-1252."


class _EmptyRowFilter:
    """Drops and counts the rows that contain only separators, which spreadsheets write."""

    def __init__(self) -> None:
        self.dropped_count = 0
        self._trailing_count = 0  # Dropped after the last non-empty row.

    def drop_rows(self, table: pa.Table) -> pa.Table:
        if table.num_columns == 1 or not len(table):
            return table
        has_content = np.zeros(len(table), bool)
        for column in table.columns:
            has_content |= to_mask(pc.binary_length(column).cast(pa.bool_()))
            if has_content.all():
                self._trailing_count = 0
                return table
        indices = np.flatnonzero(has_content)
        self.dropped_count += len(table) - len(indices)
        if len(indices):
            self._trailing_count = len(table) - 1 - int(indices[-1])
        else:
            self._trailing_count += len(table)
        return table.take(from_numpy(indices))

    def validate_count(self, row_count: int) -> None:
        interior_count = self.dropped_count - self._trailing_count
        if interior_count > max(_MAX_EMPTY_ROW_COUNT, _MAX_EMPTY_ROW_FRACTION * row_count):
            raise InputError(
                f"{interior_count:,} rows are empty in every column. If they are data, write "
                "their missing values as NA; otherwise remove them",
                code="too_many_empty_rows",
            )


def read_csv(
    blocks: Iterator[bytes], reopen_blocks: Callable[[], Iterator[bytes]], request: ReadRequest
) -> Iterator[FileChunk]:
    """Yield the rows as string columns. A header without rows gives one empty chunk.

    :param blocks: The file, in blocks of whole lines.
    :param reopen_blocks: Returns a new iterator over the same blocks.
    """
    head = _read_head(blocks)
    if not head or head.isspace():
        return
    layout = detect_layout(head, request)
    names = layout.column_names
    matches = match_names(request.columns, names)
    numeric = [names.index(matches[name]) for name in request.numeric_columns if name in matches]

    def reread_numeric_columns() -> Iterator[pa.Table]:
        reopened = reopen_blocks()
        for table in _parse_tables(_read_head(reopened), reopened, layout):
            yield table.select(numeric)

    empty_rows = _EmptyRowFilter()
    tables = map(empty_rows.drop_rows, _parse_tables(head, blocks, layout))
    row_count = 0
    decimal_mark = None
    for table, is_last in _flag_last_table(tables):
        if decimal_mark in (None, AMBIGUOUS_DECIMAL_MARK):
            decimal_mark = _detect_decimal_mark(table.select(numeric), layout.separator)
        footer_count = _count_labeled_footers(table) if is_last else 0
        if is_last and numeric and not footer_count:
            footer_count = int(
                _ends_with_totals(table.select(numeric), decimal_mark, reread_numeric_columns)
            )
        table = table[: len(table) - footer_count].rename_columns(names)
        table, notes = _decode_columns(table, matches, request.all_columns)
        if footer_count:
            notes += (_TOTALS_NOTE,)
        skipped = empty_rows.dropped_count if is_last else 0
        yield FileChunk(
            table, names, row_count, decimal_mark, skipped_row_count=skipped, notes=notes
        )
        row_count += len(table)
    empty_rows.validate_count(row_count)


def _read_head(blocks: Iterator[bytes]) -> bytes:
    """Read the first block, and further blocks if it has too few lines to detect the layout."""
    head = b""
    for block in itertools.islice(blocks, _MAX_HEAD_BLOCKS):
        head += block
        if count_byte(head, b"\n") >= SAMPLE_LINE_COUNT:
            break
    return head


def _parse_tables(head: bytes, blocks: Iterator[bytes], layout: CsvLayout) -> Iterator[pa.Table]:
    parser = CsvParser(layout, first_line_number=head.count(b"\n", 0, layout.data_offset) + 1)
    return parser.parse_blocks(itertools.chain([head[layout.data_offset :]], blocks))


def _flag_last_table(tables: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Yield (table, is_last), moving rows so that the last table is never only a footer."""
    previous = next(tables)
    for table in tables:
        if len(table) < _MIN_LAST_TABLE_ROWS:
            split_index = max(len(previous) - _MIN_LAST_TABLE_ROWS, 0)
            table = pa.concat_tables([previous[split_index:], table])
            previous = previous[:split_index]
        if len(previous):
            yield previous, False
        previous = table
    yield previous, True


def _count_labeled_footers(table: pa.Table) -> int:
    """Count the last rows that start with a label such as "Total", which no other row has."""
    last_index = len(table) - 1
    count = 0
    while count < min(_MAX_FOOTER_ROWS, last_index) and _is_footer(table, last_index - count):
        count += 1
    return count


def _is_footer(table: pa.Table, row_index: int) -> bool:
    cells = [column[row_index].as_py() for column in table.columns]
    label_index = next((index for index, cell in enumerate(cells) if is_text_cell(cell)), None)
    if label_index is None or not _FOOTER_LABEL.fullmatch(cells[label_index][:100]):
        return False
    column = table.column(label_index)
    if pc.sum(pc.equal(column, column[row_index])).as_py() > 1:
        return False
    # "Average" can be a rare category. A label is the first value, or is in a numeric column.
    return not any(cells[:label_index]) or is_numeric_cell(column[0].as_py())


def _ends_with_totals(
    table: pa.Table, decimal_mark: str | None, reread_file: Callable[[], Iterator[pa.Table]]
) -> bool:
    """Return whether the last row contains the column sums of all other rows.

    :param table: The numeric columns of the file's last rows.
    :param reread_file: Yields those columns for the whole file. It is called only if a value in
        the last row is over twice the maximum of the preceding rows.
    """
    if len(table) <= _MIN_SUMMED_ROWS:
        return False
    try:
        for sample_size in _TOTALS_SAMPLE_SIZES:
            sample = _parse_matrix(table[-sample_size:], decimal_mark)
            last_row = sample[:, -1]
            is_outlier = np.abs(last_row) > 2 * np.abs(sample[:, :-1]).max(axis=1)
            if not is_outlier.any():
                return False
        sums = sum(_parse_matrix(chunk, decimal_mark).sum(axis=1) for chunk in reread_file())
    except InputError, pa.ArrowInvalid:
        return False  # The error is raised again, with its location, when the column is parsed.
    # A spreadsheet sums the values before it rounds them.
    is_sum = np.isclose(last_row, sums - last_row, rtol=1e-3, atol=0.01) & (last_row != 0)
    return bool((is_sum & is_outlier).any() and 2 * is_sum.sum() > np.count_nonzero(last_row))


def _parse_matrix(table: pa.Table, decimal_mark: str | None) -> np.ndarray:
    """Parse the cells to shape (columns, rows), with 0 for missing and infinite values."""
    values = to_floats(parse_numbers(_concatenate_columns(table), decimal_mark))
    return np.nan_to_num(values.reshape(table.num_columns, len(table)), posinf=0, neginf=0)


def _concatenate_columns(table: pa.Table) -> pa.BinaryArray:
    """Return all cells in column-major order, so that one Arrow call can process them."""
    chunks = [chunk for column in table.columns for chunk in column.chunks]
    return pa.concat_arrays([pa.nulls(0, pa.binary()), *chunks])


def _detect_decimal_mark(numeric_table: pa.Table, separator: bytes) -> str | None:
    for sample_size in _DECIMAL_MARK_SAMPLE_SIZES:
        if mark := infer_decimal_mark(_concatenate_columns(numeric_table[:sample_size])):
            return mark
    return AMBIGUOUS_DECIMAL_MARK if separator == b";" else None


def _decode_columns(
    table: pa.Table, matches: dict[str, str], all_columns: bool
) -> tuple[pa.Table, tuple[str, ...]]:
    """Return the requested columns as strings, and notes. Other columns may have any encoding.

    :param matches: The file's column name for each requested name.
    """
    requested_names = {file_name: name for name, file_name in matches.items()}
    columns = []
    names = []
    notes: tuple[str, ...] = ()
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_requested = name in requested_names
        if matches and not is_requested and not all_columns:
            continue
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.string())
        if is_requested and column.type != pa.string():
            values, value_indices = factorize_column(column)
            decoded = decode_cells(values.to_pylist(), f"column {name!r}")
            column = build_string_array(decoded).take(from_numpy(value_indices))
            notes = (_ENCODING_NOTE,)
        # A padded name implies padded values, unless the model was trained with the padding.
        if is_requested and name not in (name.strip(), requested_names[name]):
            column = pc.utf8_trim_whitespace(column)
        columns.append(column)
        names.append(name)
    return pa.Table.from_arrays(columns, names), notes
