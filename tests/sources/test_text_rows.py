"""Each row of a text file is read exactly once, or an error locates it without quoting it."""

import csv
import io
import json
import random

import pytest

from swift_airflow import InputError
from swift_airflow.parsing.names import format_name_suggestion
from swift_airflow.sources.formats import csv_reader, text
from tests.sources.readers import format_error_chain, read_columns, read_file_chunks
from tests.support import raises_code

ROW_COUNT = 300
SECRET = "jane.doe@example.com"
X_VALUES = [float(index) for index in range(ROW_COUNT)]


@pytest.fixture(params=[4 << 20, 2500], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", request.param)


def build_csv(notes, column_order=("x", "note", "city"), default_note="plain"):
    """Build a CSV file. `notes` maps row indices to cells, which are written without quoting."""
    lines = [",".join(column_order)]
    for index in range(ROW_COUNT):
        cells = {"x": str(index), "note": notes.get(index, default_note), "city": "Bern"}
        lines.append(",".join(cells[name] for name in column_order))
    return "\n".join(lines) + "\n"


def build_json_lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(
    "column_order", [("x", "note", "city"), ("x", "city", "note"), ("note", "x", "city")]
)
@pytest.mark.parametrize("default_note", ["plain", '"a, b"'])
@pytest.mark.parametrize(
    "notes",
    [
        {150: '"5 inch'},
        {0: '"5 inch'},
        {ROW_COUNT - 1: '"5 inch'},
        {1: '"a', 2: 'b"'},
        {100: '"a', 250: 'b"'},
        {100: '"a', 250: '"b'},
        {7: '"'},
    ],
    ids=str,
)
def test_unmatched_quote_loses_no_row(column_order, default_note, notes):
    columns = read_columns(build_csv(notes, column_order, default_note), ["x"], ["city", "note"])
    assert columns["x"] == X_VALUES
    assert set(columns["city"]) == {"Bern"}
    assert {index: columns["note"][index] for index in notes} == notes


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('"two\nlines"', "two\nlines"),
        ('"Dear all,\nwell, yes, no\n\nBye, now"', "Dear all,\nwell, yes, no\n\nBye, now"),
        ('"say ""hi"", now"', 'say "hi", now'),
        (r'"say \"hi\", now"', 'say "hi", now'),
        (r'"say \"hi\""', 'say "hi"'),
        (r'"5\" \\ 6"', '5" \\ 6'),
        ('"C:\\dir\\"', "C:\\dir\\"),
        (r"a\,b", "a,b"),
        (r"\N", r"\N"),
        ('5" pipe', '5" pipe'),
    ],
)
@pytest.mark.parametrize("indices", [[2], [280], range(ROW_COUNT)], ids=["early", "late", "all"])
def test_quoted_cells_are_unescaped(cell, expected, indices):
    columns = read_columns(build_csv(dict.fromkeys(indices, cell)), ["x"], ["note"])
    assert columns["x"] == X_VALUES
    assert columns["note"] == [expected if i in indices else "plain" for i in range(ROW_COUNT)]


def test_spark_escapes_preserve_null_literal():
    assert read_columns('x,note\n\\N,"a \\"b\\", c"\n2,d\n', ["x"])["x"] == [None, 2]


@pytest.mark.parametrize("size", [140_000, 5_000_000])
@pytest.mark.parametrize("unit", ["word ", "some words\n" * 1000], ids=["one line", "multiline"])
def test_large_cell_in_first_rows_is_read(size, unit):
    cell = '"' + unit * (size // len(unit)) + '"'
    assert read_columns(build_csv({1: cell}), ["x"])["x"] == X_VALUES


def test_line_over_size_limit_is_rejected():
    with raises_code("line_too_long", InputError, mentions=["16 MB"]):
        read_columns(build_csv({1: "w" * (17 << 20)}), ["x"])


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("index", [0, 1, 200, ROW_COUNT - 1])
@pytest.mark.parametrize("note", [f"{SECRET},more", f'"{SECRET}",'])
def test_extra_cell_error_has_row_number_but_no_content(index, note):
    location = f"row {index + 1} (line {index + 2})"
    with raises_code("cell_count_mismatch", InputError, mentions=[location]) as caught:
        read_columns(build_csv({index: note}), ["x"])
    assert "jane" not in format_error_chain(caught.value)


@pytest.mark.parametrize(
    ("content", "row_number"),
    [
        ("a,b\n1,2\n3,4\n5,6,\n7,8\n", 3),
        ("a,b\n1,2,\n3,4,\n5,6,7\n7,8,\n", 3),
        ("id,b\n1,2,9\n2,4,9\n3,6,9\n", 1),
    ],
)
def test_extra_cell_is_not_trailing_separator_or_row_name(content, row_number):
    with raises_code("cell_count_mismatch", InputError, mentions=[f"row {row_number} "]):
        read_columns(content, ["b"])


def test_last_row_can_omit_trailing_separator():
    assert read_columns("a,b\n1,2,\n3,4,\n5,6", ["b"]) == {"b": [2, 4, 6]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"a","b"\n"1",5,\n"2",6,\n', {"a": [5, 6], "b": [None, None]}),
        ('"a"\t"b"\n"Fiat"\t5\t7\n"Audi"\t6\t8\n', {"a": [5, 6], "b": [7, 8]}),
        ('"a","b"\n"1","5",\n"2","6",\n', {"a": [1, 2], "b": [5, 6]}),
    ],
)
def test_r_row_names_are_distinguished_from_first_column(content, expected):
    assert read_columns(content, ["a", "b"]) == expected


@pytest.mark.parametrize(
    "content",
    [
        build_csv({}).replace("\n7,", f"\n{SECRET},"),
        build_csv({}).replace("\n7,", "\nJane Doe,"),
        build_csv({}, default_note=SECRET).partition("\n")[2],
        f"{SECRET},Bern\nsam,Oslo\n",
        f'{{"x": 1}}\n{{"x": 2, "mail": "{SECRET}"\n',
        f'{{"x": 1}}\n["{SECRET}"]\n',
        f'{{"x": {{"{SECRET}": 1}}}}\n',
        f'{{"a": {{"{SECRET}": {{"x": 1}}, "b": {{"x": 2}}}}}}\n',
        build_csv({}, default_note=SECRET).encode("utf-16")[:-1],
        f"<Error><Key>{SECRET}</Key></Error>",
    ],
    ids=range(10),
)
def test_errors_do_not_contain_row_content(content):
    with pytest.raises(InputError) as caught:
        read_columns(content, ["x"])
    assert "jane" not in format_error_chain(caught.value).replace("\\x00", "").lower()


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(
    "footer",
    [
        ",Total,\n",
        "44850,,\n",
        "Total,,\n",
        ",Grand total:,\nAverage,,\n,,\n",
        "44850,plain,Bern\n",
    ],
)
def test_totals_row_is_skipped_with_note(footer):
    content = build_csv({}) + footer
    assert read_columns(content, ["x"])["x"] == X_VALUES
    assert read_file_chunks(content, ["x"])[-1].notes == (csv_reader._TOTALS_NOTE,)


@pytest.mark.parametrize("last_row", ["99999,plain,Bern\n", "7,Average,Bern\n"])
def test_outlier_in_last_row_is_data(last_row):
    assert len(read_columns(build_csv({}) + last_row, ["x"])["x"]) == ROW_COUNT + 1


@pytest.mark.parametrize("separator", [",", "|", "\x01", "\t"])
def test_headerless_file_requires_all_column_names(separator):
    content = build_csv({}, default_note="a").partition("\n")[2].replace(",", separator)
    with raises_code("header_not_found", InputError):
        read_columns(content, ["x"], ["city"])
    columns = read_columns(content, ["x"], ["city"], headerless_names=["x", "note", "city"])
    assert columns == {"x": X_VALUES, "city": ["Bern"] * ROW_COUNT}
    with raises_code("header_not_found", InputError, mentions=["3 cells"]):
        read_columns(content, ["x"], headerless_names=["x", "city"])


def test_blank_lines_above_header_are_skipped_up_to_limit():
    assert read_columns("\n" * 49 + "id,x\n1,2\n", ["x"]) == {"x": [2.0]}
    with raises_code("header_not_found", InputError, mentions=[50]):
        read_columns("\n" * 50 + "id,x\n1,2\n", ["x"])


def test_header_takes_precedence_over_headerless_names():
    columns = read_columns(build_csv({}), ["x"], headerless_names=["city", "note", "x"])
    assert columns["x"] == X_VALUES


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("word", ["São Paulo", "Århus", "€", "20°–30°"])
def test_first_non_ascii_character_can_occur_late(encoding, word):
    content = build_csv({290: word}).encode(encoding)
    assert read_columns(content, ["x"], ["note"])["note"][290] == word


def test_corrupt_utf8_is_not_decoded_as_windows_1252():
    content = build_csv({1: "Zürich", 2: "?"}).encode().replace(b"?", b"\xe9")
    assert read_columns(content, ["x"])["x"] == X_VALUES
    with raises_code("invalid_encoding", InputError, mentions=["'note'"]):
        read_columns(content, ["x"], ["note"])


def test_point_in_semicolon_csv_is_ambiguous_only_in_numeric_columns():
    assert read_columns("id;x\n1.234;5\n", ["x"], ["id"]) == {"x": [5], "id": ["1.234"]}
    with raises_code("ambiguous_decimal_mark", InputError, mentions=["9.999"]):
        read_columns("id;x\n1;6.543\n", ["x"])
    assert read_columns("id;x\n1;6.543\n2;9200,50\n", ["x"])["x"] == [6543, 9200.5]


@pytest.mark.usefixtures("block_size")
def test_only_requested_json_keys_become_columns():
    rows = [{"x": i, "clicks": {f"page{i}": 1}, f"key{i}": 1} for i in range(ROW_COUNT)]
    rows[200]["x"] = "200"
    chunks = read_file_chunks(build_json_lines(rows), ["x"])
    assert {name for chunk in chunks for name in chunk.table.column_names} == {"x"}
    assert read_columns(build_json_lines(rows), ["x"])["x"] == X_VALUES


@pytest.mark.usefixtures("block_size")
def test_json_key_can_first_occur_late():
    rows = [{"x": index} for index in range(ROW_COUNT)]
    rows[250] |= {"Debt": 1.5, "inner": {"age": 3}}
    columns = read_columns(build_json_lines(rows), ["debt", "age"])
    assert columns["debt"] == [1.5 if index == 250 else None for index in range(ROW_COUNT)]
    assert columns["age"] == [3 if index == 250 else None for index in range(ROW_COUNT)]


def test_second_spelling_of_json_key_is_not_read_as_null():
    rows = [{"X" if index == 250 else "x": index} for index in range(ROW_COUNT)]
    with raises_code("ambiguous_column", InputError, mentions=["'x'", "'X'"]):
        read_columns(build_json_lines(rows), ["x"])


def test_json_lines_after_comment_are_not_read_as_csv():
    with raises_code("invalid_json_line", InputError, mentions=["line 1 "]):
        read_columns('# export\n{"x": 1}\n{"x": 2}\n', ["x"])


def test_only_similar_names_are_suggested():
    assert format_name_suggestion("credit_score", ["annual_income", "credit_limit"]) == ""
    suggestion = format_name_suggestion("credit_score", ["annual_income", "credit_scor"])
    assert "'credit_scor'" in suggestion
    assert "'annual_income'" in format_name_suggestion("income", ["annual_income", "age"])


def generate_cell(rng):
    tokens = ["a", "b c", ",", ";", '"', "\n", "\\", "é", "1", " "]
    return "".join(rng.choices(tokens, k=rng.randrange(5)))


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("seed", range(60))
def test_csv_module_output_round_trips(seed):
    rng = random.Random(seed)
    row_count = rng.randrange(1, 400)
    rows = [[generate_cell(rng), index, generate_cell(rng)] for index in range(row_count)]
    file = io.StringIO()
    writer = csv.writer(
        file,
        delimiter=rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    writer.writerows([["a", "x", "b"], *rows])
    try:
        columns = read_columns(file.getvalue(), ["x"], ["a", "b"])
    except InputError as error:
        # With only three columns, a multiline cell can resemble rows between unmatched quotes.
        assert error.code == "ambiguous_quotes"
        return
    assert list(map(list, zip(columns["a"], columns["x"], columns["b"], strict=True))) == rows


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("seed", range(150))
def test_malformed_unused_column_gives_all_rows_or_error(seed):
    rng = random.Random(seed)
    tokens = ['"', '"', '""', '\\"', ",", "\\N", "\r", "\0", " ", "jane", "\n"]
    notes = {
        rng.randrange(ROW_COUNT): "".join(rng.choices(tokens, k=rng.randint(1, 3)))
        for _ in range(3)
    }
    column_order = rng.sample(["x", "note", "city"], 3)
    content = build_csv(notes, column_order, rng.choice(["jane", '"jane, doe"', '"jane\ndoe"']))
    try:
        assert read_columns(content, ["x"])["x"] == X_VALUES
    except InputError as error:
        assert "jane" not in format_error_chain(error)
