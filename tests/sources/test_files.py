"""Each real-world variant of a file gives the clean file's result, or an error with a code."""

import bz2
import gzip
import json
import zlib
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from swift_airflow import InputError
from swift_airflow.parsing.dates import find_time_in_path, sort_period_labels
from tests.support import (
    CITIES,
    fit_from_files,
    make_customers,
    raises_code,
    score_files,
    summarize_result,
)

FRAME = make_customers(500, 1)[0]
CSV = FRAME.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
JSON_LINES = FRAME.to_json(orient="records", lines=True)
FIT_OPTIONS = {"categories": {"city": CITIES}}  # A CSV file does not store the category order.


def build_sparse_json_lines():
    """Build JSON Lines without null keys, as Spark writes them, and with one number as a string."""
    rows = [
        {key: value for key, value in json.loads(line).items() if value is not None}
        for line in JSON_LINES.splitlines()
    ]
    rows[7]["age"] = str(rows[7]["age"])
    return "\n".join(map(json.dumps, rows))


def build_arrow_file(open_writer):
    sink, table = pa.BufferOutputStream(), pa.Table.from_pandas(FRAME)
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table, 150)
    return sink.getvalue().to_pybytes()


def build_orc_file():
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pandas(FRAME.astype({"city": str}))
    pyarrow.orc.write_table(table, sink, batch_size=100, stripe_size=1000)
    return sink.getvalue().to_pybytes()


def nest_features(frame):
    nested = frame[["income", "debt", "city"]]
    return frame.drop(columns=nested.columns).assign(features=nested.to_dict("records"))


FILE_VARIANTS = {
    "parquet": FRAME.to_parquet(row_group_size=100),
    "decimals": FRAME.assign(
        income=[Decimal(f"{value:.2f}") for value in FRAME.income]
    ).to_parquet(),
    "nullable": FRAME.convert_dtypes().to_parquet(),
    "numbers as text": FRAME.astype(str).to_parquet(),
    "arrow file": build_arrow_file(pa.ipc.new_file),
    "arrow stream": build_arrow_file(pa.ipc.new_stream),
    "orc": build_orc_file(),
    "struct": nest_features(FRAME).to_parquet(),
    "struct in json lines": nest_features(FRAME).to_json(orient="records", lines=True),
    "csv": CSV,
    "utf-16": CSV.encode("utf-16"),
    "utf-16 without a bom": CSV.encode("utf-16-be"),
    "excel's unicode text": FRAME.to_csv(index=False, sep="\t", lineterminator="\r\n").encode(
        "utf-16"
    ),
    "windows-1252": FRAME.assign(größe="café").to_csv(index=False).encode("cp1252"),
    "cr line endings": CSV.replace("\n", "\r"),
    "y and n": CSV.replace("True", "Y").replace("False", "N"),
    "trailing separators": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "a separator after the header": f"{HEADER},\n{BODY}",
    "r's write.table": FRAME.rename(index=lambda row: str(row + 1)).to_csv(
        index_label=False, sep=" ", quoting=2, na_rep="NA"
    ),
    "row names": FRAME.to_csv(index_label=False),
    "athena": FRAME.to_csv(index=False, quoting=1).replace('""', ""),
    "header with parquet magic": FRAME.rename_axis("PAR1").to_csv(),
    "header with orc magic": FRAME.rename_axis("ORCID").to_csv(),
    "with an index": FRAME.to_csv(),
    "tsv": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|", na_rep="\\N"),
    "all quoted": FRAME.to_csv(index=False, quoting=1, na_rep="NULL"),
    "german excel": "\ufeff"
    + FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
    "excel's hint and errors": "sep=,\n"
    + FRAME.to_csv(index=False, na_rep="#N/A").replace("True", "TRUE"),
    "title": f"Customers, January\n\n{CSV}",
    "empty rows": f",,,,,\n{HEADER}\n\n  \n,,,,,\n{BODY}" + ",,,,,\n" * 100,
    "padded": CSV.replace(",", ", "),
    "upper case": f"{HEADER.upper()}\n{BODY}",
    "deflate": zlib.compress(CSV.encode()),
    "gzip": gzip.compress(CSV.encode()),
    "bz2": bz2.compress(CSV.encode()),
    "zstd": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "json lines": JSON_LINES,
    "sparse json lines": gzip.compress(build_sparse_json_lines().encode()),
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(scope="module")
def clean_summary(fitted):
    return summarize_result(fitted.monitor.test(FRAME))


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_clean_result(fitted, clean_summary, tmp_path, variant):
    path = write_file(tmp_path / "no_extension", FILE_VARIANTS[variant])
    assert summarize_result(score_files(fitted.reference_path, path)) == clean_summary


def test_partition_files_can_differ_in_format_and_schema(fitted, tmp_path):
    frame = FRAME.assign(debt=FRAME.debt.where(FRAME.index >= 100))
    directory = tmp_path / "dt=2027-01-1"
    write_file(directory / "a.parquet", frame[:100].assign(debt=None).to_parquet())
    write_file(
        directory / "b.parquet", frame[100:200].iloc[:, ::-1].astype({"age": float}).to_parquet()
    )
    write_file(directory / "c.csv", frame[200:].to_csv(index=False))
    write_file(directory / "d.csv", HEADER)
    write_file(directory / "e.parquet", frame[:0].to_parquet())
    for marker in ("_SUCCESS", ".a.parquet.crc", "c.csv.metadata"):
        write_file(directory / marker, "not data")
    write_file(directory / "done", "")
    write_file(tmp_path / "dt=2027-01-10" / "a.parquet", FRAME.to_parquet())
    expected = summarize_result(fitted.monitor.test(frame))
    for path in (
        directory,
        f"{directory}/",
        tmp_path / "dt=*-1",
        tmp_path / "**" / "dt=2027-01-1" / "*.*",
    ):
        assert summarize_result(score_files(fitted.reference_path, path)) == expected


def test_partition_key_feature_is_read_from_path(fitted, clean_summary, tmp_path):
    pq.write_to_dataset(pa.Table.from_pandas(FRAME), tmp_path, partition_cols=["city", "member"])
    assert summarize_result(score_files(fitted.reference_path, tmp_path)) == clean_summary


def test_digit_grouping_requires_unambiguous_decimal_mark(fitted, tmp_path):
    frame = FRAME.assign(age=FRAME.age * 1000)
    grouped = frame.assign(age=frame.age.map("{:,}".format))
    path = write_file(tmp_path / "a.csv", grouped.to_csv())
    expected = summarize_result(fitted.monitor.test(frame))
    assert summarize_result(score_files(fitted.reference_path, path)) == expected
    write_file(path, grouped.assign(income=1, debt=1).to_csv())
    with raises_code("invalid_cell", mentions=["'age'", ",999'"]):
        score_files(fitted.reference_path, path)


# Each case is (content, error code, *values that the message must contain).
INVALID_FILES = {
    "truncated parquet": (FILE_VARIANTS["parquet"][:-100], "corrupt_file"),
    "zeroed parquet": (
        FILE_VARIANTS["parquet"][:4] + bytes(3000) + FILE_VARIANTS["parquet"][3004:],
        "corrupt_file",
    ),
    "truncated gzip": (FILE_VARIANTS["gzip"][:-200], "corrupt_file"),
    "truncated arrow": (FILE_VARIANTS["arrow file"][:-50], "corrupt_file"),
    "truncated orc": (FILE_VARIANTS["orc"][:-50], "corrupt_file"),
    "truncated csv": (CSV[:-15], "cell_count_mismatch", "row 500", " 6"),
    "truncated json lines": (JSON_LINES[:-15], "invalid_json_line", "line 500"),
    "number with a unit": (CSV + "12 k,30,1,Bern,True,1\n", "invalid_cell", "'income'", "'99 x'"),
    "repeated header": (CSV + HEADER, "invalid_cell", "column 'income'", "(row 501)"),
    "misspelled column": (
        CSV.replace("income", "incomes"),
        "column_not_found",
        "'income'",
        "'incomes'",
    ),
    "misspelled key": (
        JSON_LINES.replace("income", "incomes"),
        "column_not_found",
        "'income'",
        "'incomes'",
    ),
    "no header": (BODY, "header_not_found", "'income'"),
    "duplicate column": (CSV.replace("flat", "age"), "ambiguous_column", "'age'"),
    "two letter cases": (
        CSV.replace("income", "Income").replace("flat", "INCOME"),
        "ambiguous_column",
    ),
    "empty rows": (HEADER + "\n" + ",,,,,\n" * 300 + BODY, "too_many_empty_rows", 300),
    "ambiguous point": ("income;age;debt;city;member\n1.234;5;1;Bern;1", "ambiguous_decimal_mark"),
    "windows-1251": (CSV.replace("Bern", "Москва").encode("cp1251"), "invalid_encoding", "'city'"),
    "only nul bytes": (bytes(5000), "corrupt_file", "NUL"),
    "few nul bytes": (bytes(40), "corrupt_file", "NUL"),
    "zeroed csv": (CSV[:5000].encode() + bytes(4096) + CSV[9096:].encode(), "corrupt_file", "NUL"),
    "xml": (
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
        "unsupported_format",
        "XML",
    ),
    "html": (
        "\n<!DOCTYPE html>\n<html><body>502, income</body></html>",
        "unsupported_format",
        "HTML",
    ),
    "excel": (b"PK\x03\x04" + bytes(50), "unsupported_format", "Excel"),
    "binary": (bytes(range(255, 0, -3)) * 40, "unsupported_format", "UTF-8"),
    "json array": (FRAME.to_json(orient="records"), "unsupported_format", "JSON Lines"),
    "deep json": (
        JSON_LINES.replace('"flat":1.0', '"x":' + "[" * 100_000, 1),
        "invalid_json_line",
        "line 1 ",
    ),
    "list column": (
        FRAME.assign(city=[[1]] * 500).to_parquet(),
        "unsupported_column_type",
        "'city'",
        "list",
    ),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_error_has_path_and_code(fitted, tmp_path, case):
    content, code, *mentions = INVALID_FILES[case]
    write_file(tmp_path / "a.csv", CSV)
    write_file(tmp_path / "b.bad", content)
    write_file(tmp_path / "c.csv", CSV)
    with raises_code(code, InputError, mentions=["b.bad", *mentions]):
        score_files(fitted.reference_path, tmp_path)


def test_no_rows_is_insufficient_data_and_no_files_is_error(fitted, tmp_path):
    write_file(tmp_path / "empty" / "_SUCCESS", "")
    assert score_files(fitted.reference_path, tmp_path / "empty").status == "insufficient_data"
    with raises_code("data_not_found", InputError):
        score_files(fitted.reference_path, tmp_path / "absent")


@pytest.mark.parametrize(
    "layout",
    [
        "dt=2026-03-{:02}/p",
        "2026/03/{:02}/p",
        "year=2026/month=3/day={}/p",
        "x_202603{:02}",
        "week={}/p",
    ],
)
def test_periods_are_inferred_from_paths(fitted, tmp_path, layout):
    for day in range(1, 7):
        write_file(tmp_path / "data" / f"{layout.format(day)}.csv", CSV)
    reference = fit_from_files(
        fitted.model_path, tmp_path / "data", tmp_path / "out", **FIT_OPTIONS
    )
    assert score_files(reference, write_file(tmp_path / "day.csv", CSV)).reference_periods == 6


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %H:%M", "%d.%m.%Y"])
def test_text_timestamps_are_truncated_to_days(fitted, tmp_path, time_format):
    times = pd.date_range("2026-03-28", periods=500, freq="20min").strftime(time_format)
    path = write_file(tmp_path / "r.csv", FRAME.assign(At=times).to_csv())
    reference = fit_from_files(fitted.model_path, path, tmp_path / "out", "at", **FIT_OPTIONS)
    assert score_files(reference, path).reference_periods == 7


def test_period_labels_are_sorted_unless_ambiguous():
    labels = sort_period_labels(["13/1/2027", "2/2/2027", "31/12/2026"])
    assert list(labels) == ["31/12/2026", "13/1/2027", "2/2/2027"]
    with raises_code("ambiguous_date_order", InputError):
        sort_period_labels(["1/2/2027", "2/1/2027"])


def test_partition_date_takes_precedence_over_file_name():
    assert find_time_in_path("s3://b/dt=2027-01-02/20270103_041500_x") == "2027-01-02"


def test_non_numeric_cell_error_has_row_number(fitted, tmp_path):
    frame = FRAME.astype({"income": str})
    frame.to_csv(tmp_path / "a.csv")
    frame.loc[321, "income"] = "about 50"
    frame.to_csv(tmp_path / "b.csv")
    with raises_code("invalid_cell", InputError, ["b.csv", "'income'", "'xxxxx 99'", "row 322"]):
        score_files(fitted.reference_path, tmp_path)
