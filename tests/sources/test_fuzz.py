"""For any bytes, names or values, the parsers return a result or raise InputError.

Set FUZZ_ROUNDS=50000 for a long run.
"""

import csv
import gzip
import io
import json
import os
import random
from contextlib import suppress

import pyarrow as pa
import pytest

from swift_airflow.exceptions import IncompleteWriteError, InputError
from swift_airflow.parsing.dates import sort_period_labels
from swift_airflow.parsing.features import Vocabulary
from swift_airflow.parsing.numbers import parse_numbers
from swift_airflow.parsing.periods import find_partition_period, normalize_label
from swift_airflow.sources.base import RawChunk
from swift_airflow.sources.encoders import SegmentEncoder
from swift_airflow.sources.ids import compute_id_keys
from swift_airflow.sources.periods import PeriodEncoder
from swift_airflow.sources.stream import parse_column
from tests.sources.directories import DataDirectory, build_csv, read_ids
from tests.sources.readers import format_error_chain, read_columns

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", 300)))
SECRET = "Jane.Doe@example.com"
TOKENS = [
    *'",;\t|\\\n\r \0{}[]:.-+e019é€', '""', '\\"', "\r\n", "\ufeff", "null", "NaN", "true", "Total",
    "x", "city", "1e999", "1e+05", "9" * 30, "\\ud800", '{"x":', "[" * 40, "²", "٣", "1,234",
]  # fmt: skip
NAME_TOKENS = [
    "a", "_", ".", "/", "=", "[", "*", "%", " ", "é", "dt=", "2027-01-31", "20271301", "part-1",
    ".csv", ".tmp", "_temporary/", "_SUCCESS", "_committed_1", "_started_1", "manifest", ".crc",
    "metadata/", "v1.metadata.json", "_delta_log/", "00000000000000000000.json", "-tid-1-",
]  # fmt: skip


def generate_text(rng, tokens=TOKENS, max_token_count=4):
    return "".join(rng.choices(tokens, k=rng.randint(1, max_token_count)))


def generate_rows(rng):
    row_count = rng.choice([1, 3, 30])
    return [{"x": row / 4, "city": "Bern", "mail": SECRET} for row in range(row_count)]


def generate_csv(rng):
    file = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    rows = generate_rows(rng)
    writer = csv.DictWriter(file, rows[0], delimiter=rng.choice(",;\t|"), quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def generate_json_lines(rng):
    rows = generate_rows(rng)
    rows = rng.choice([rows, [{"features": row} for row in rows]])
    edge_cases = [None, True, 2**70, "1", "\ud800", [], [1], {}, {"x": 1}, {"x": {"city": []}}]
    if rng.random() < 0.5:
        rng.choice(rows)[rng.choice(["x", "X", "city", "features", "\ud800"])] = rng.choice(
            edge_cases
        )
    return "".join(json.dumps(row) + "\n" for row in rows)


def mutate_text(rng, text):
    for _ in range(rng.randint(0, 4)):
        offset = rng.randrange(len(text))
        text = text[:offset] + generate_text(rng) + text[offset + rng.choice([0, 0, 1, 5, 9999]) :]
    content = text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), errors="replace")
    content = gzip.compress(content, mtime=0) if rng.random() < 0.1 else content
    return content[: rng.randrange(len(content))] if rng.random() < 0.1 else content


@pytest.mark.parametrize("build_text", [generate_csv, generate_json_lines])
def test_fuzz_text_files(build_text):
    for seed in SEEDS:
        rng = random.Random(seed)
        content = mutate_text(rng, build_text(rng))
        options = rng.choice([{}, {}, {"all_columns": True}, {"headerless_names": ["x", "city"]}])
        print(seed, options, content)
        try:
            columns = read_columns(content, ["x"], ["city"], **options)
        except InputError as error:
            assert SECRET not in format_error_chain(error)
        else:
            assert len(columns["x"]) == len(columns["city"])


@pytest.mark.parametrize(
    "parser",
    [
        parse_numbers,
        compute_id_keys,
        lambda column, _: Vocabulary([0, 1]).encode(column),
        lambda column, _: Vocabulary(["1", "x"]).encode(column),
        lambda column, _: PeriodEncoder().encode(column),
        lambda column, _: SegmentEncoder("x", [1, 9]).encode(column),
    ],
    ids=["numbers", "ids", "classes", "categories", "periods", "segments"],
)
def test_fuzz_cell_parsers(parser):
    for seed in SEEDS:
        rng = random.Random(seed)
        cells = [
            rng.choice([None, "1", generate_text(rng), generate_text(rng)])
            for _ in range(rng.randint(1, 3))
        ]
        table = pa.table({"x": pa.array(cells, pa.string())})
        chunk = RawChunk(table, list(range(len(cells))), "day", rng.choice([None, ".", ",", "?"]))
        print(seed, cells)
        try:
            parse_column(chunk, "x", parser)
        except InputError as error:
            assert str(error).startswith("day, column 'x': ")
            assert "Failed to" not in str(error)  # Arrow's message contains the cell.


def test_fuzz_date_parsers():
    tokens = [*"0123/-._ T:", "2027", "13", "Jan", "year=", "dt=", "²", "٣"]
    for seed in SEEDS:
        rng = random.Random(seed)
        labels = {generate_text(rng, tokens, 8) for _ in range(2)}
        print(seed, labels)
        for label in labels:
            assert isinstance(normalize_label(label), str)
            period = find_partition_period(f"/{label}")
            assert period is None or normalize_label(period.label) == period.label
        with suppress(InputError):
            assert set(sort_period_labels(labels)) == labels


def test_fuzz_directory_listing(tmp_path):
    for seed in SEEDS[: len(SEEDS) // 3]:
        rng = random.Random(seed)
        data_directory = DataDirectory(tmp_path / str(seed))
        data_directory.write_files({"data.csv": build_csv(0)})
        for index in range(1, 4):
            name = generate_text(rng, NAME_TOKENS).replace("..", "a").strip("/")
            print(seed, name)
            with suppress(OSError):  # The name may be an existing directory.
                data_directory.write_files(
                    {name: rng.choice([build_csv(index), build_csv(index), "", generate_text(rng)])}
                )
        with suppress(InputError, IncompleteWriteError):
            ids = read_ids(data_directory.local_path)
            assert 0 in ids
            assert len(ids) == len(set(ids))
