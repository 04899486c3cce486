"""Helpers that read bytes as a data file, without a model or a directory listing."""

import pyarrow as pa

from swift_airflow.parsing.arrays import decode_column
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import parse_numbers
from swift_airflow.sources.base import (
    ReadRequest,
    build_missing_columns_error,
    translate_read_errors,
)
from swift_airflow.sources.formats.detection import read_file


def read_file_chunks(content, numeric_columns, text_columns=(), **options):
    content = content.encode() if isinstance(content, str) else content
    request = ReadRequest(list(numeric_columns), list(text_columns), **options)
    with translate_read_errors("day"):
        return list(read_file(pa.BufferReader(content), "day", request))


def read_columns(content, numeric_columns, text_columns=(), **options):
    """Return each requested column as a list, with the numeric columns parsed."""
    columns = {name: [] for name in [*numeric_columns, *text_columns]}
    for chunk in read_file_chunks(content, numeric_columns, text_columns, **options):
        table = chunk.table
        with translate_read_errors("day"):
            matches = match_names(columns, chunk.column_names)
            for name, values in columns.items():
                if name not in matches and not chunk.is_sparse:
                    raise build_missing_columns_error("day", [name], chunk.column_names)
                column = table[matches[name]] if name in matches else pa.nulls(len(table))
                if name in numeric_columns:
                    column = parse_numbers(column, chunk.decimal_mark)
                values += decode_column(column).to_pylist()
    return columns


def format_error_chain(error):
    """Return all text that a log could show: the error and its causes, even suppressed ones."""
    lines = []
    while error:
        lines += [str(error), repr(error), *getattr(error, "__notes__", [])]
        error = error.__cause__ or error.__context__
    return "\n".join(lines)
