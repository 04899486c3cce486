"""Serving logs as they arrive: vectors of probabilities, epoch numbers and concatenated JSON."""

import gzip
import json
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from unittest import mock
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.timestamps import to_epoch_seconds, to_wall_clock_seconds
from swift_airflow.parsing.vectors import expand_vectors
from swift_airflow.sources.formats import text
from swift_airflow.sources.frames import FrameSource
from swift_airflow.sources.periods import PeriodEncoder, PeriodScheme
from swift_airflow.sources.stream import RowStream
from tests.sources.readers import read_columns
from tests.support import make_customers, raises_code

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NEW_YORK = "America/New_York"
PROBABILITIES = [[0.25, 0.75], None, [0.0, 1.0]]


@given(st.datetimes(datetime(1980, 1, 1), datetime(2037, 1, 1), timezones=st.just(UTC)))
def test_all_forms_of_an_instant_give_the_same_seconds(instant):
    microseconds = (instant - EPOCH) // timedelta(microseconds=1)
    local_time = instant.astimezone(ZoneInfo(NEW_YORK))
    wall_clock = local_time.replace(tzinfo=UTC).timestamp()
    for column in (
        pa.array([instant, None]),
        pa.array([instant, None], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([microseconds, None]),
        pa.array([microseconds * 1000, None]),
        pa.array([microseconds / 1e3, None]),
        pa.array([microseconds / 1e6, np.nan]),
        pa.array([str(microseconds), ""]),
        pa.array([local_time.isoformat(), "null"]),
        pa.array([f"{instant:%Y-%m-%d %H:%M:%S.%f}999 UTC", None]).dictionary_encode(),
    ):
        for convert, expected in (
            (to_epoch_seconds, instant.timestamp()),
            (to_wall_clock_seconds, wall_clock),
        ):
            seconds = convert(column, NEW_YORK)
            np.testing.assert_allclose(seconds, [expected, np.nan], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "value", [date(2027, 7, 1), datetime(2027, 7, 1), "2027-07-01", "2027-07-01T00:00", 20270701]
)
def test_time_without_offset_is_in_the_time_zone(value):
    expected = datetime(2027, 7, 1, 4, tzinfo=UTC).timestamp()
    assert to_epoch_seconds(pa.array([value]), NEW_YORK) == [expected]


def test_last_nanosecond_stays_in_its_second():
    assert to_epoch_seconds(pa.array([1_800_000_000 * 10**9 - 1])) < 1_800_000_000


def test_text_that_is_no_time_raises_unless_lenient():
    column = pa.array(["2027-01-01", "0000-00-00"])
    with raises_code("invalid_cell", InputError) as caught:
        to_epoch_seconds(column)
    assert caught.value.index == 1
    assert np.isnan(to_epoch_seconds(column, strict=False)).tolist() == [False, True]


@pytest.mark.parametrize("scale", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("convert", [int, float, str])
def test_epoch_numbers_are_grouped_into_periods(scale, convert):
    start = int(datetime(2027, 1, 2, 4, 59, 59, tzinfo=UTC).timestamp())
    column = pa.array([convert((start + offset) * scale) for offset in (0, 1, 3601)])
    for scheme, expected in (
        (PeriodScheme(), ["2027-01-02"]),
        (PeriodScheme("daily", NEW_YORK), ["2027-01-01", "2027-01-02"]),
        (PeriodScheme("hourly"), ["2027-01-02T04", "2027-01-02T05", "2027-01-02T06"]),
    ):
        encoder = PeriodEncoder(scheme)
        encoder.encode(column)
        assert encoder.periods == expected


@pytest.mark.parametrize("label", [7, 202701, 20270102, 2027010214, 202701021400])
def test_other_numbers_stay_labels(label):
    encoder = PeriodEncoder()
    encoder.encode(pa.array([label]))
    assert encoder.periods == [str(label)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(PROBABILITIES),
        pa.array([[1.0, 1.0], *PROBABILITIES], pa.large_list(pa.float32()))[1:],
        pa.array(PROBABILITIES, pa.list_(pa.float64(), 2)),
        pa.chunked_array([PROBABILITIES[:2], PROBABILITIES[2:]]),
        pa.array([values and {"type": 1, "values": values} for values in PROBABILITIES]),
        pa.array(
            [
                {"type": 1, "size": None, "indices": None, "values": [0.25, 0.75]},
                None,
                {"type": 0, "size": 2, "indices": [1], "values": [1.0]},
            ]
        ),
        pa.array(["[0.25, 0.75]", "", "[0. 1.]"]),
    ],
)
def test_vectors_expand_to_one_column_per_class(column):
    matrix = np.column_stack(expand_vectors(column))
    np.testing.assert_array_equal(matrix, [[0.25, 0.75], [np.nan, np.nan], [0, 1]])


@pytest.mark.parametrize("values", [[0.5], ["0.5"], [None], [{"score": 0.5}]])
def test_scalars_are_not_vectors(values):
    assert expand_vectors(pa.array(values)) is None


@pytest.mark.parametrize(
    "values",
    [
        [[0.5, 0.5], [1.0]],
        [{"size": 2, "indices": [2], "values": [1.0]}],
        [{"size": 2, "indices": [0, 1], "values": [1.0]}],
        [{"size": 10**9, "indices": [0], "values": [1.0]}],
    ],
)
def test_invalid_vectors_raise(values):
    with raises_code("invalid_vector", InputError):
        expand_vectors(pa.array(values))


@given(
    st.lists(
        st.tuples(st.text('}{ "\\é', max_size=6), st.sampled_from(["", " ", "\n"])), min_size=1
    ),
    st.integers(8, 60),
)
def test_concatenated_json_objects_are_rows(records, block_bytes):
    content = "".join(
        json.dumps({"id": index, "meta": {"note": note}}) + separator
        for index, (note, separator) in enumerate(records)
    )
    with mock.patch.object(text, "_BLOCK_BYTES", block_bytes):
        columns = read_columns(content, ["id"], ["note"])
    assert columns == {"id": list(range(len(records))), "note": [note for note, _ in records]}


def test_concatenated_json_can_exceed_the_line_limit():
    record = json.dumps({"id": 1, "padding": "x" * 900}).encode()
    count = text.MAX_ROW_BYTES // len(record) + 1000
    assert read_columns(gzip.compress(record * count, 1), ["id"]) == {"id": [1] * count}


def test_truncated_concatenated_json_raises():
    with raises_code("invalid_json_line", InputError):
        read_columns('{"id": 1}{"id": 2}{"id": 3', ["id"])


@pytest.mark.parametrize("separator", [" ", "\u00a0", "\u202f", "'"])
@pytest.mark.parametrize(
    ("cell", "expected"), [("46_787,51", 46787.51), ("-1_046_787.5", -1046787.5), ("46_787", 46787)]
)
def test_grouped_digits_between_semicolons_are_numbers(separator, cell, expected):
    content = f"id;income\n1;{cell.replace('_', separator)}\n2;12\n"
    assert read_columns(content, ["id", "income"])["income"] == [expected, 12]


def test_ids_have_the_same_keys_in_any_type(fitted):
    reference = fitted.monitor.reference_
    auxiliary = replace(reference.auxiliary_columns, id="account")
    keys = []
    for ids in ([7, None, 8], ["7", None, "8"]):
        source = FrameSource(make_customers(3)[0].assign(account=ids))
        (rows,) = RowStream(source, reference.model, auxiliary_columns=auxiliary)
        keys.append(rows.id_keys.tolist())
    assert keys[0] == keys[1]
    assert [key == 0 for key in keys[0]] == [False, True, False]
