"""Parse blocks of CSV so that each row is read exactly once, or an error is raised.

Arrow parses every block, but an unmatched quote makes it merge the following lines into one cell,
and its errors quote the row. So its result is validated, and an invalid block is repaired row by
row. DuckDB's sniffer is not an alternative: it also loses the rows between two unmatched quotes,
reads totals rows as data, and fails on an escape sequence that first occurs late in the file.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.arrays import to_mask
from swift_airflow.sources.formats.csv_layout import (
    CsvLayout,
    CsvRecord,
    is_numeric_cell,
    is_text_cell,
    iter_line_parses,
    iter_record_parses,
)
from swift_airflow.sources.formats.text import (
    BYTES_PER_THREAD,
    MAX_ROW_BYTES,
    count_byte,
    find_line_offsets,
    to_binary_array,
)

_MAX_BOUNDARY_SEARCH_LINES = 200
_MAX_PATTERN_CELLS = 2000  # RE2 limits the size of a pattern.
_BACKSLASH_PLACEHOLDER = b"\0\xff\0"


class CsvParser:
    """Parses the rows of one file, starting at line `first_line_number`."""

    def __init__(self, layout: CsvLayout, first_line_number: int) -> None:
        self._layout = layout
        self._line_number = first_line_number
        self._row_number = 1
        self._field_names = [str(index) for index in range(layout.cell_count)]
        # Patterns for RFC 4180. Arrow matches them with RE2, which never backtracks.
        separator = f"\\x{ord(layout.separator):02x}"
        cell = f'(?:"(?:[^"]|"")*"|[^"{separator}\\r\\n][^{separator}\\r\\n]*|)'
        last_cell = "" if layout.has_trailing_separator else cell
        self._block_pattern = f"^(?:{cell}[{separator}\\r\\n])*$"
        self._line_pattern = f"^{(cell + separator) * (layout.cell_count - 1)}{last_cell}\\r*\\n$"

    def parse_blocks(self, blocks: Iterator[bytes]) -> Iterator[pa.Table]:
        """Yield the named columns of each block of whole lines, as binary columns."""
        first_index = int(self._layout.has_row_names)
        named_indices = range(first_index, first_index + len(self._layout.column_names))
        remainder = b""
        for block, next_block in itertools.pairwise(itertools.chain(blocks, [None])):
            table, remainder = self._parse_block(remainder + (block or b""), next_block is None)
            yield table.select(named_indices)

    def _parse_block(self, block: bytes, is_last: bool) -> tuple[pa.Table, bytes]:
        """Return the block's rows, and its last lines if they end inside a quoted cell."""
        end = len(block) if is_last else _find_last_record_end(block)
        line_count = count_byte(block, b"\n") - block.count(b"\n", end)
        table = self._parse_if_valid(block[:end], line_count)
        if table is None:
            repaired, end = self._repair_block(block, is_last)
            line_count = block.count(b"\n", 0, end)
            table = self._parse_with_arrow(repaired)
        if table is None:
            raise InputError(
                f"the rows from line {self._line_number:,} on are not valid CSV",
                code="corrupt_file",
            )
        self._line_number += line_count
        self._row_number += len(table)
        return table, block[end:]

    def _parse_if_valid(self, block: bytes, line_count: int) -> pa.Table | None:
        """Parse the block with Arrow. Return None if the result could be wrong."""
        if b"\\" in block and b'\\"' in block and not self._is_standard_csv(block):
            # Spark's escapes. Arrow's `escape_char` option would also convert \N to N.
            block = block.replace(b"\\\\", _BACKSLASH_PLACEHOLDER).replace(b'\\"', b'""')
            block = block.replace(_BACKSLASH_PLACEHOLDER, b"\\")
            if not self._is_standard_csv(block):
                return None
        table = self._parse_with_arrow(block)
        if table is None or not len(table):
            return table
        last_column = table.columns[-1]
        if self._layout.has_trailing_separator and pc.max(pc.binary_length(last_column)).as_py():
            return None
        if b'"' not in block or (len(table) == line_count and b"\n" not in last_column[-1].as_py()):
            return table
        return table if self._is_standard_csv(block) and not self._may_merge_rows(table) else None

    def _is_standard_csv(self, block: bytes) -> bool:
        is_match = pc.match_substring_regex(to_binary_array(block), self._block_pattern)
        return bool(is_match[0].as_py())

    def _may_merge_rows(self, table: pa.Table) -> bool:
        """Return whether a cell contains a line break and as many separators as a row."""
        for column in table.columns:
            multiline_cells = column.filter(pc.match_substring_regex(column, "\n"))
            max_count = pc.max(pc.count_substring(multiline_cells, self._layout.separator)).as_py()
            if max_count is not None and max_count >= self._layout.cell_count - 1:
                return True
        return False

    def _parse_with_arrow(self, block: bytes) -> pa.Table | None:
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._layout.separator.decode(), newlines_in_values=b'"' in block
        )
        # Binary columns preserve a category such as "007", and leave numbers to `parse_numbers`.
        column_types = dict.fromkeys(self._field_names, pa.binary())
        convert_options = pyarrow.csv.ConvertOptions(column_types=column_types)
        # Without the line feed, Arrow would strip a leading BOM, and reject an empty block.
        content = b"\n" + block
        # A row that exceeds `BYTES_PER_THREAD` parses only if Arrow does not split the content.
        for block_size in sorted({min(BYTES_PER_THREAD, len(content)), len(content)}):
            read_options = pyarrow.csv.ReadOptions(
                column_names=self._field_names,
                block_size=block_size,
                use_threads=block_size < len(content),
            )
            with suppress(pa.ArrowInvalid):
                source = pa.BufferReader(content)
                return pyarrow.csv.read_csv(source, read_options, parse_options, convert_options)
        return None

    def _repair_block(self, block: bytes, is_last: bool) -> tuple[bytes, int]:
        """Rewrite the block as RFC 4180. Also return the number of bytes consumed."""
        parts = []
        consumed = 0
        for offset in self._find_nonstandard_lines(block):
            if offset < consumed:
                continue
            parts.append(block[consumed:offset])
            if not is_last and self._may_continue_in_next_block(block, offset):
                return b"".join(parts), offset
            try:
                record = self._parse_record(block, offset)
            except InputError as error:
                row_number = self._row_number + len(self._parse_with_arrow(b"".join(parts)) or ())
                line_number = self._line_number + block.count(b"\n", 0, offset)
                raise InputError(
                    f"row {row_number:,} (line {line_number:,}) {error}", code=error.code
                ) from None
            quoted_cells = (b'"' + cell.replace(b'"', b'""') + b'"' for cell in record.cells)
            parts.append(self._layout.separator.join(quoted_cells) + b"\n")
            consumed = record.end_offset
        return b"".join([*parts, block[consumed:]]), len(block)

    def _find_nonstandard_lines(self, block: bytes) -> list[int]:
        """Return the offsets of the lines that may not be exactly one RFC 4180 row."""
        offsets = find_line_offsets(block)
        if self._layout.cell_count > _MAX_PATTERN_CELLS:
            return offsets[:-1].tolist()
        is_standard = pc.match_substring_regex(to_binary_array(block, offsets), self._line_pattern)
        return offsets[:-1][~to_mask(is_standard)].tolist()

    def _may_continue_in_next_block(self, block: bytes, offset: int) -> bool:
        """Return whether the record at `offset` has a quoted cell that the next block may close."""
        if len(block) - offset > MAX_ROW_BYTES:
            return False
        record = next(iter_record_parses(block, offset, self._layout.separator))
        has_later_quote = block.find(b'"', record.end_offset) >= 0
        if len(record.cells) == self._layout.cell_count and has_later_quote:
            return False
        closed = block[offset:] + b'"\n'
        parses = iter_record_parses(closed, 0, self._layout.separator)
        return any(parse.end_offset == len(closed) for parse in parses)

    def _parse_record(self, block: bytes, offset: int) -> CsvRecord:
        """Parse the record at `offset`. A blank line has no cells.

        :raises InputError: With a message to which the caller prepends the row number.
        """
        layout = self._layout
        line_end = block.index(b"\n", offset) + 1
        if not block[offset:line_end].strip(b" \t\r\n" + layout.separator):
            is_row = block.count(layout.separator, offset, line_end) >= layout.cell_count - 1 > 0
            return CsvRecord([b""] * layout.cell_count if is_row else [], line_end)
        for record in iter_record_parses(block, offset, layout.separator):
            if cells := self._conform_row(record.cells):
                is_multiline = record.end_offset > line_end
                content = block[offset : record.end_offset]
                if is_multiline and (first_row := self._split_merged_rows(cells, content)):
                    return CsvRecord(first_row, line_end)
                return CsvRecord(cells, record.end_offset)
        expected_count = layout.cell_count - layout.has_trailing_separator
        cell_count = len(next(iter_record_parses(block, offset, layout.separator)).cells)
        raise InputError(
            f"has a cell count of {cell_count:,}; expected {expected_count:,}. Check it for an "
            "unmatched quote, an extra separator, truncation or text that is not data",
            code="cell_count_mismatch",
        )

    def _conform_row(self, cells: list[bytes]) -> list[bytes] | None:
        """Return the cells of a complete row, with any omitted trailing separator; else None."""
        layout = self._layout
        # If the last cell were empty, the row could also be one cell short.
        if layout.has_trailing_separator and len(cells) == layout.cell_count - 1 and cells[-1]:
            return [*cells, b""]
        has_extra_value = layout.has_trailing_separator and cells[-1].strip()
        return cells if len(cells) == layout.cell_count and not has_extra_value else None

    def _split_merged_rows(self, cells: list[bytes], content: bytes) -> list[bytes] | None:
        """Return the first row, if two unmatched quotes have merged several into one record.

        A line is a plausible row if under half of the record's numeric columns contain text there,
        and a confirmed row if over half of them contain numbers.

        :param cells: The cells of the multiline record.
        :param content: Its bytes.
        """
        lines = [line for line in content.split(b"\n") if line.strip()]
        numeric_indices = [index for index, cell in enumerate(cells) if is_numeric_cell(cell)]
        plausible_rows = []
        confirmed_count = 0
        for line in lines:
            parses = iter_line_parses(line, self._layout.separator)
            if row := next(filter(None, map(self._conform_row, parses)), None):
                values = [row[index] for index in numeric_indices]
                if 2 * sum(map(is_text_cell, values)) < max(len(values), 1):
                    plausible_rows.append(row)
                    confirmed_count += 2 * sum(map(is_numeric_cell, values)) > len(values)
        majority_threshold = max(len(lines) / 2, 1)
        if len(plausible_rows) == len(lines) and confirmed_count > majority_threshold:
            return plausible_rows[0]
        if len(plausible_rows) > majority_threshold:
            raise InputError(
                "opens a quote that a later line closes, and the lines in between look like rows. "
                "Remove the unmatched quote, or save the file as Parquet",
                code="ambiguous_quotes",
            )
        return None


def _find_last_record_end(block: bytes) -> int:
    """Return the last line end that follows an even number of quotes, or else `len(block)`."""
    quote_count = count_byte(block, b'"') if b'"' in block else 0
    end = len(block)
    for _ in range(_MAX_BOUNDARY_SEARCH_LINES):
        if quote_count % 2 == 0:
            return end or len(block)
        start = block.rfind(b"\n", 0, end - 1) + 1
        quote_count -= block.count(b'"', start, end)
        end = start
    return len(block)
