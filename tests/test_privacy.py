"""Plant marked values in every kind of column, and find none of them in any output."""

import base64
import json
import logging
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from swift_airflow import SwiftError, SWIFTMonitor
from swift_airflow.cli import app
from swift_airflow.core.drift.quantization import Quantizer
from swift_airflow.core.drift.redaction import find_shared_values, round_values
from swift_airflow.parsing.redaction import redact_cell
from tests.support import make_customers, train_classifier

MARKER = "zqmarked"
# Impossible, merely extreme, and ordinary values. No other number starts with their five digits.
NUMBERS = (4_111_987_654_321.0, -87_654_321.0, 131.37591, 51.234789, 7_654_329.0)
FEATURES = ["income", "age", "debt", "city"]
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def make_marked_rows(seed, model, numbers):
    """Mark the ids, a category, a segment, two numbers and the logged predictions."""
    X, y = make_customers(400, seed)
    rows = X[FEATURES].assign(y=y, p=model.predict_proba(X[FEATURES])[:, 1].astype(float))
    rows = rows.astype({"city": object}).assign(shop=np.where(X.member, "north", "south"))
    rows["id"] = [f"{MARKER}-{seed}-{index}@example.com" for index in rows.index]
    rows.loc[:4, "city"] = f"{MARKER}city"
    rows.loc[5:9, "shop"] = f"{MARKER}shop{seed}"
    rows.loc[10, "shop"] = f"{MARKER}alone{seed}"
    rows.loc[10 : 9 + len(numbers), "income"] = numbers
    return rows


def iter_stored_values(value):
    """Yield the bytes of a document's compressed arrays, wherever they are nested."""
    if isinstance(value, dict):
        if isinstance(value.get("arrays"), str):
            yield decompress(pa.py_buffer(base64.b64decode(value["arrays"])))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from iter_stored_values(item)


def decompress(content):
    return pa.CompressedInputStream(pa.BufferReader(content), "zstd").read()


def read_contents(path):
    """Return a file's text, and its decompressed binary parts."""
    content = path.read_bytes()
    if path.suffix == ".parquet":
        return str(pq.read_table(path).to_pylist()), []
    if content.startswith(ZSTD_MAGIC):
        return "", [decompress(content)]
    if path.suffix == ".json":
        text = re.sub(r'"arrays": ?"[^"]*"', "", content.decode())
        return text, list(iter_stored_values(json.loads(content)))
    return content.decode(errors="replace"), [content] * (path.suffix != ".html")


def find_leaks(text, buffers=()):
    leaks = (
        [MARKER]
        if MARKER in text.lower() or any(MARKER.encode() in item for item in buffers)
        else []
    )
    words = re.findall(
        r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", text)
    )
    arrays = [np.array(words, float)]
    for item in buffers:
        arrays += [
            np.frombuffer(item, dtype, len(item) // size) for dtype, size in (("f8", 8), ("f4", 4))
        ]
    with np.errstate(all="ignore"):
        values = np.concatenate(arrays)
        # A sum or a mean can show the leading digits of an outlier.
        tolerances = [1e-4 if abs(number) > 1e6 else 2e-7 for number in NUMBERS]
        pairs = zip(NUMBERS, tolerances, strict=True)
        return leaks + [
            number for number, tolerance in pairs if (np.abs(values / number - 1) < tolerance).any()
        ]


@pytest.fixture(scope="module")
def model():
    X, y = make_customers(3000, 50)
    return train_classifier(X[FEATURES], y, n_estimators=15)


def test_leak_finder_sees_text_and_packed_numbers():
    assert find_leaks("mean 4,111,987,654,321") == [NUMBERS[0]]
    assert find_leaks("", [np.float32([0, NUMBERS[3]]).tobytes()]) == [NUMBERS[3]]
    assert find_leaks("such as 'ZQmarked1'") == [MARKER]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no model")
@pytest.mark.parametrize("has_model", [True, False], ids=["model", "surrogate"])
def test_no_output_has_a_marked_value(model, has_model, tmp_path, caplog):
    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        texts.append(result.output)

    caplog.set_level(logging.DEBUG, "swift_airflow")
    texts = []
    out = tmp_path / "out"
    periods = [
        make_marked_rows(seed, model, NUMBERS[2:4] if seed == 3 else [50.0]) for seed in range(16)
    ]
    reference = pd.concat(periods).assign(
        city=lambda rows: rows.city.mask(rows.city.str.startswith(MARKER), rows.id)
    )
    monitor = SWIFTMonitor(
        model if has_model else None,
        features=FEATURES,
        prediction_column="p",
        segment_by="shop",
        id_column="id",
        background_size=20,
    )
    days = np.repeat(pd.date_range("2026-12-16", periods=16), 400)
    target = ["--reference", monitor.fit(reference, reference.y, days).save(out / "reference")]
    for day in (1, 2, 3):
        rows = make_marked_rows(100 + day, model, NUMBERS[:4] if day == 2 else NUMBERS[2:4])
        if day == 2:
            rows = rows.assign(city=rows.id, debt=np.where(rows.index == 3, NUMBERS[4], np.nan))
            rows.loc[20, "p"] = NUMBERS[0]
        partition = f"dt=2027-01-0{day}"
        data = tmp_path / "data" / partition
        data.mkdir(parents=True)
        rows.to_parquet(data / "a.parquet")
        run_command("transform", *target, "--data", data, "--out", out / "batches" / partition)
        output = ["--out", out / "drift" / partition, "--history", out / "drift"]
        run_command("score", *target, "--batch", out / "batches" / partition, *output)
        output = ["--out", out / "loss" / partition, "--history", out / "loss"]
        run_command(
            "loss", *target, "--data", data, "--label-column", "y", "--id-column", "id", *output
        )
        result = monitor.test(rows)
        texts += [repr(result), str(result.alert()), str(result.to_dict()), result.to_html()]
    assert "unseen categories" in texts[8]
    run_command(
        "backtest", *target, "--data", data.parent, "--label-column", "y", "--out", out / "backtest"
    )
    run_command(
        "page", "--history", out / "drift", "--history", out / "loss", "--out", out / "page"
    )

    leaks = {
        str(path.relative_to(out)): find_leaks(*read_contents(path))
        for path in out.rglob("*")
        if path.is_file()
    }
    assert len(leaks) > 30
    leaks |= {text[:200]: find_leaks(text) for text in [*texts, caplog.text]}
    assert not {name: found for name, found in leaks.items() if found}


@pytest.mark.parametrize("column", ["income", "y"])
@pytest.mark.parametrize("value", [MARKER, f"{MARKER}@example.com", "7654329x"])
def test_errors_have_no_marked_value(fitted, column, value):
    X, y = make_customers(400)
    rows = X.assign(y=y).astype({column: str})
    rows.loc[7, column] = value
    monitor = SWIFTMonitor.load(fitted.reference_path)
    with pytest.raises(SwiftError) as caught:
        monitor.test_loss(rows, rows.y)
    assert not find_leaks(str(caught.value))


def test_shared_values_and_placeholders_are_shown(fitted):
    X, _ = make_customers(500, 1)
    rows = X.assign(city=X.city.astype(str).mask(X.index < 200, "Paris"))
    assert "'Paris'" in SWIFTMonitor.load(fitted.reference_path).test(rows).summary()
    assert redact_cell("#DIV/0!") == "'#DIV/0!'"


@pytest.mark.parametrize("seed", range(5))
def test_shared_values_match_a_count_of_each_value(seed):
    rng = np.random.default_rng(seed)
    # 20 of 4,000 rows must have a value, unless it is a sentinel.
    repeats = np.repeat(rng.normal(size=10), rng.integers(18, 23, 10))
    values = np.concatenate([repeats, [np.nan, np.inf] * 50, [-999], rng.normal(size=4000)])[:4000]
    expected = [value for value in set(repeats) if np.sum(values == value) >= 20]
    assert sorted(find_shared_values(rng.permutation(values))) == sorted([-999, *expected])


def test_rounding_keeps_order_and_short_numbers():
    quantizer = Quantizer(np.array([40.0]), np.array([10.0]))
    short = np.array([[0, 1, -1, 0.5, 18, 100, 250, -1000]]).T
    values = np.random.default_rng(0).standard_cauchy((2000, 1)) * 100
    for direction in (-1, 1):
        assert np.array_equal(round_values(short, quantizer, direction), short)
        errors = direction * (round_values(values, quantizer, direction) - values) / np.abs(values)
        assert -1e-4 < errors.min() < errors.max() < 1 / 30
