"""Split CSV records into cells, and detect a file's separator, header and row width.

This parser is slow. It handles only the first lines of a file and the rows that Arrow rejects.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from statistics import mode

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import normalize_name
from swift_airflow.parsing.numbers import NULL_LITERALS
from swift_airflow.sources.base import ReadRequest
from swift_airflow.sources.formats.text import decode_cells

SAMPLE_LINE_COUNT = 100  # The layout is detected from this many lines.
_MAX_HEADER_LINE = 50
_HEADER_SAMPLE_BYTES = 1 << 18  # This prefix of a line decides whether it is the header.
_MIN_ROW_NAME_COUNT = 3  # In fewer rows, an extra cell is more likely an error than a row name.
_SEPARATORS = (b",", b";", b"\t", b"|", b"\x01", b" ")

_NUMBER = re.compile(rb"[-+]?(\d[\d.,]*+|[.,]\d++)([eE][-+]?\d+)?")
_LINE_END = re.compile(rb"\r*\n")
_CONTROL_CHARACTER = re.compile(rb"[\0\2-\x08\x0e-\x19\x1c-\x1e]")


@dataclass(frozen=True)
class CsvRecord:
    cells: list[bytes]
    end_offset: int  # The offset after the record's line ending.


@dataclass(frozen=True)
class CsvLayout:
    separator: bytes
    column_names: list[str]
    data_offset: int  # The offset of the first row.
    has_row_names: bool = False  # Each row starts with a cell that the header does not name.
    has_trailing_separator: bool = False

    @property
    def cell_count(self) -> int:
        """The number of cells in a row, including unnamed ones."""
        return len(self.column_names) + self.has_row_names + self.has_trailing_separator


@dataclass(frozen=True)
class _Dialect:
    cell: re.Pattern[bytes]  # Group 1 is the quoted part, and group 2 the unquoted part.
    escape: re.Pattern[bytes]  # Group 1 is the escaped character.
    escapes_unquoted_cells: bool = False


@dataclass(frozen=True)
class _HeaderCandidate:
    separator: bytes
    offset: int
    match_count: int  # The number of requested columns that the line names.
    cell_count: int  # The most common cell count of the sample; 0 if the line does not fit it.


def detect_layout(head: bytes, request: ReadRequest) -> CsvLayout:
    """Detect the layout whose header names the most requested columns.

    :param head: The first lines of the file.
    """
    lines = head.split(b"\n", SAMPLE_LINE_COUNT)[:-1]
    if not any(line.strip() for line in lines[:_MAX_HEADER_LINE]):
        raise InputError(
            f"the header must be within the first {_MAX_HEADER_LINE} lines, but they are blank",
            code="header_not_found",
        )
    requested = {normalize_name(name) for name in request.columns}
    candidate = _find_header(lines[:_MAX_HEADER_LINE], requested)
    separator = candidate.separator
    header = next(iter_record_parses(head, candidate.offset, separator))
    if not candidate.match_count and _CONTROL_CHARACTER.search(b"".join(header.cells)):
        raise InputError(
            "the file is not Parquet, Arrow, ORC, or text in UTF-8, UTF-16 or Windows-1252. "
            "Save it in one of these formats",
            code="unsupported_format",
        )
    data_lines = lines[head.count(b"\n", 0, header.end_offset) :]
    rows = [_parse_sample_line(line, separator, len(header.cells)) for line in data_lines]
    rows = [row for row in rows if b"".join(row).strip()]
    # A few matches do not prove a header, because a category can equal a column name.
    if 2 * candidate.match_count <= len(requested) and _is_data_row(header.cells, rows):
        return _build_headerless_layout(separator, [header.cells, *rows], request)
    return _build_header_layout(head, candidate, header, rows)


def iter_record_parses(block: bytes, offset: int, separator: bytes) -> Iterator[CsvRecord]:
    """Yield the record at `offset` as parsed by each dialect that accepts it, strictest first.

    :param block: Whole lines. At least one dialect accepts any line.
    """
    for dialect in _compile_dialects(separator):
        if record := _parse_record(block, offset, separator, dialect):
            yield record


def iter_line_parses(line: bytes, separator: bytes) -> Iterator[list[bytes]]:
    """Yield the cells of one line, without its line feed, in each dialect that accepts it."""
    if b'"' not in line and b"\\" not in line:
        return iter([line.rstrip(b"\r").split(separator)])
    return (record.cells for record in iter_record_parses(line + b"\n", 0, separator))


def is_numeric_cell(cell: bytes) -> bool:
    """Return whether the cell is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_text_cell(cell: bytes) -> bool:
    """Return whether the cell is neither a number nor a null literal."""
    literal = cell[:20].strip().lower().decode("latin-1")
    return not is_numeric_cell(cell) and literal not in NULL_LITERALS


def _parse_record(
    block: bytes, offset: int, separator: bytes, dialect: _Dialect
) -> CsvRecord | None:
    cells = []
    while match := dialect.cell.match(block, offset):
        quoted = dialect.escape.sub(rb"\1", match[1]) if match[1] else b""
        unquoted = match[2] or b""
        if dialect.escapes_unquoted_cells:
            unquoted = dialect.escape.sub(rb"\1", unquoted)
        cells.append(quoted + unquoted)
        if line_end := _LINE_END.match(block, match.end()):
            return CsvRecord(cells, line_end.end())
        if not block.startswith(separator, match.end()):
            break
        offset = match.end() + 1
    return None


@cache
def _compile_dialects(separator: bytes) -> list[_Dialect]:
    def compile_pattern(template: bytes) -> re.Pattern[bytes]:
        # A carriage return is cell content unless it is part of the line ending.
        template = template.replace(b"UNQUOTED", rb"(?:[^SEP\r\n]++|\r++(?!\n))*+")
        return re.compile(template.replace(b"SEP", b"\\x%02x" % ord(separator)), re.DOTALL)

    doubled_quote = compile_pattern(rb'"(")')
    return [
        # RFC 4180.
        _Dialect(compile_pattern(rb'"((?:[^"]++|"")*+)"|(?!")(UNQUOTED)'), doubled_quote),
        # Backslash escapes, as Spark, Hive and Redshift write them.
        _Dialect(
            compile_pattern(rb'"((?:[^"\\]++|\\.)*+)"|(?!")((?:[^SEP\\\r\n]++|\\.)*+)'),
            compile_pattern(rb'\\(["\\SEP\r\n])'),
            escapes_unquoted_cells=True,
        ),
        # A quote is literal unless it is closed at the end of a cell on the same line.
        _Dialect(compile_pattern(rb'"((?:[^"\n]++|"")*+)"(?=[SEP\r\n])|(UNQUOTED)'), doubled_quote),
        # Spaces before the opening quote; text after the closing one, as Arrow and pandas allow.
        _Dialect(compile_pattern(rb'(?: *"((?:[^"\n]++|"")*+)")?(UNQUOTED)'), doubled_quote),
    ]


def _find_header(lines: list[bytes], requested: set[str]) -> _HeaderCandidate:
    """Return the best header candidate over all separators."""
    candidates: list[_HeaderCandidate] = []
    for separator in _SEPARATORS:
        if candidates and not any(separator in line for line in lines):
            continue
        candidate = _find_header_candidate(lines, separator, requested)
        if candidate.match_count == len(requested) > 0 and candidate.cell_count > 1:
            return candidate
        # R separates cells with spaces, but any sentence also contains them.
        if separator != b" " or 2 * candidate.match_count > max(len(requested), 2):
            candidates.append(candidate)
    return max(candidates, key=lambda candidate: (candidate.match_count, candidate.cell_count))


def _find_header_candidate(
    lines: list[bytes], separator: bytes, requested: set[str]
) -> _HeaderCandidate:
    """Return the line with the most requested names; on a tie, the first with a row's width."""
    unquoted_lines = (re.sub(rb'"[^"]*+"', b"", line) for line in reversed(lines) if line.strip())
    row_width = mode(line.count(separator) + 1 for line in unquoted_lines)
    best = _HeaderCandidate(separator, 0, -1, 0)
    offset = 0
    for line in lines:
        cells = next(iter_line_parses(line[:_HEADER_SAMPLE_BYTES], separator))
        names = [_normalize_header_cell(cell) for cell in cells if cell.strip()]
        match_count = len(requested.intersection(names))
        # A header can have one cell more or fewer than the rows.
        has_row_width = abs(len(cells) - row_width) <= (1 if len(cells) > 1 else 0)
        cell_count = row_width if has_row_width and 2 * len(names) >= row_width else 0
        if (match_count, cell_count) > (best.match_count, best.cell_count):
            best = _HeaderCandidate(separator, offset, match_count, cell_count)
        if cell_count and match_count == len(requested) > 0:
            break
        offset += len(line) + 1
    return best


def _normalize_header_cell(cell: bytes) -> str:
    """Normalize the cell as a name. This never fails, because the line may not be the header."""
    try:
        return normalize_name(cell[:1000].decode())
    except UnicodeDecodeError:
        return normalize_name(cell[:1000].decode("cp1252", "replace"))


def _parse_sample_line(line: bytes, separator: bytes, cell_count: int) -> list[bytes]:
    """Return the first parse that has `cell_count` cells, or else the first parse."""
    matching = (cells for cells in iter_line_parses(line, separator) if len(cells) == cell_count)
    return next(matching, None) or next(iter_line_parses(line, separator))


def _is_data_row(first_row: list[bytes], rows: list[list[bytes]]) -> bool:
    """Return whether `first_row` resembles the rows below it, and so is not a header."""
    names = [cell.strip() for cell in first_row if cell.strip()]
    if names == [b"%d" % index for index in range(len(names))]:
        return False  # pandas numbers unnamed columns.
    columns = zip(*(row for row in rows if len(row) == len(first_row)), strict=True)
    has_repeated_text = False
    for cell, column in zip(first_row, columns, strict=False):
        if is_text_cell(cell):
            if any(map(is_numeric_cell, column)) and not any(map(is_text_cell, column)):
                return False
            has_repeated_text |= cell in column
    return has_repeated_text or any(map(is_numeric_cell, first_row))


def _build_headerless_layout(
    separator: bytes, rows: list[list[bytes]], request: ReadRequest
) -> CsvLayout:
    names = request.headerless_names or (request.columns if request.all_columns else [])
    cell_count = len(rows[0])
    is_trailing = cell_count == len(names) + 1 and not any(row[-1].strip() for row in rows)
    if names and (cell_count == len(names) or is_trailing):
        # A file without a header has no title either, so no leading line may be skipped.
        return CsvLayout(separator, names, data_offset=0, has_trailing_separator=is_trailing)
    if request.headerless_names:
        raise InputError(
            f"the file has no header, and its rows have {cell_count:,} cells, but features names "
            f"{len(names):,} columns. Write it with a header, or with only those columns",
            code="header_not_found",
        )
    missing = f", and so no column {request.columns[0]!r}" if request.columns else ""
    raise InputError(
        f"the file has no header{missing}: its first row contains values. Write it with a header, "
        "or fit with features=[...] (--feature) to name all of its columns in order",
        code="header_not_found",
    )


def _build_header_layout(
    head: bytes, candidate: _HeaderCandidate, header: CsvRecord, rows: list[list[bytes]]
) -> CsvLayout:
    """Build the layout, explaining a difference of one cell between the header and the rows."""
    names = decode_cells(header.cells, "the header")
    layout = CsvLayout(candidate.separator, names, header.end_offset)
    row_width = mode(map(len, rows)) if rows else len(names)
    if row_width == len(names) - 1 and not names[-1].strip():
        return replace(layout, column_names=names[:-1])
    if row_width != len(names) + 1:
        return layout
    rows = [row for row in rows if len(row) == row_width]
    is_last_cell_empty = 2 * sum(not row[-1].strip() for row in rows) > len(rows)
    is_unique = len({row[0] for row in rows}) == len(rows)
    is_numbered = is_unique and all(row[0].isdigit() for row in rows)
    # R quotes the header and the row names, including numeric ones, but no other number.
    first_line = head[header.end_offset : head.find(b"\n", header.end_offset)]
    is_quoted = head.startswith(b'"', candidate.offset) and first_line.startswith(b'"')
    has_bare_number = any(map(is_numeric_cell, first_line.split(layout.separator)))
    if is_quoted and ((is_numbered and has_bare_number) or (is_unique and not is_last_cell_empty)):
        return replace(layout, has_row_names=True)
    if is_last_cell_empty:
        return replace(layout, has_trailing_separator=True)
    # The numbers can also be values of the first column, under a header that lacks its last name.
    is_id_column = normalize_name(names[0]).endswith(("id", "key", "number"))
    has_row_names = is_numbered and len(rows) >= _MIN_ROW_NAME_COUNT and not is_id_column
    return replace(layout, has_row_names=has_row_names)
