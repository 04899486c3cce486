"""Labels are joined to the correct rows, for any format of ids and label values."""

import itertools
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from swift_airflow import InputError
from swift_airflow.core.trees.objective import Objective
from swift_airflow.exceptions import DataNotFoundError
from swift_airflow.parsing.numbers import parse_numbers, to_floats
from swift_airflow.sources.encoders import encode_labels
from swift_airflow.sources.frames import FrameSource
from swift_airflow.sources.label_join import LabelHashTable
from swift_airflow.workflows.workspace import Workspace
from tests.support import raises_code

NUMBERS = [0, 7, 999, 1234, 100_000, 7_654_321]
UUIDS = [uuid.UUID(int=number * 0x123456789ABCDEF0123456789) for number in NUMBERS]
NUMBER_FORMATS = {
    "int64": NUMBERS,
    "uint32": pa.array(NUMBERS, pa.uint32()),
    "float64": [float(number) for number in NUMBERS],
    "float32": pa.array(NUMBERS, pa.float32()),
    "decimal": pa.array(map(Decimal, NUMBERS), pa.decimal128(38, 3)),
    "text": [f" {number}" for number in NUMBERS],
    "padded": [f"{number:010}" for number in NUMBERS],
    "two decimals": [f"{number:.2f}" for number in NUMBERS],
    "grouped": [f"{number:,}" for number in NUMBERS],
    "r": [str(number).replace("100000", "1e+05") for number in NUMBERS],
    "dictionary": pa.array(map(str, NUMBERS)).dictionary_encode(),
}
UUID_FORMATS = {
    "uuid": pa.array([value.bytes for value in UUIDS], pa.uuid()),
    "fixed": pa.array([value.bytes for value in UUIDS], pa.binary(16)),
    "binary": [value.bytes for value in UUIDS],
    "text": list(map(str, UUIDS)),
    "windows": [f"{{{value}}}".upper() for value in UUIDS],
    "hex": [value.hex for value in UUIDS],
}


def parse_floats(column, decimal_mark):
    return to_floats(parse_numbers(column, decimal_mark))


def build_hash_table(ids):
    """Build a hash table in which the label of each id is its index."""
    source = FrameSource(pa.table({"id": ids, "y": np.arange(len(ids))}))
    return LabelHashTable(source, "id", "y", parse_floats)


def join_labels(label_ids, row_ids):
    labels = build_hash_table(label_ids)
    joined = labels(pa.table({"id": row_ids})["id"], None)
    labels.validate_join()
    return np.nan_to_num(joined, nan=-1).tolist()


@pytest.mark.parametrize("formats", [NUMBER_FORMATS, UUID_FORMATS], ids=["numbers", "uuids"])
def test_all_id_formats_join_with_each_other(formats):
    for label_format, row_format in itertools.product(formats, repeat=2):
        labels = join_labels(formats[label_format], formats[row_format][::-1])
        assert labels == [5, 4, 3, 2, 1, 0], (label_format, row_format)


@pytest.mark.parametrize("format_id", [int, str, "user-{}".format, "{}.5".format, "{:030}7".format])
def test_join_agrees_with_dict_lookup(format_id):
    rng = np.random.default_rng(0)
    pool = np.r_[np.arange(-500, 500), 2**63 - 1 - np.arange(500), np.arange(1, 500) << 32]
    label_ids = [format_id(int(value)) for value in rng.permutation(pool)[:1200]]
    row_ids = [format_id(int(value)) for value in rng.choice(pool, 2000)] + [None]
    indices = {label_id: index for index, label_id in enumerate(label_ids)}
    assert join_labels(label_ids, row_ids) == [indices.get(row_id, -1) for row_id in row_ids]


def test_ids_that_differ_in_leading_zeros_are_distinct():
    assert join_labels(["7", "007", "8"], ["007", "7", "07", "08"]) == [1, 0, -1, -1]
    with raises_code("ambiguous_id", InputError, mentions=["format"]):
        join_labels([7], ["7", "007"])


@pytest.mark.parametrize(
    "ids",
    [[2.0**53 + 2], pa.array([2.0**24 + 2], pa.float32()), ["1.23457E+15"], ["9007199254740994.0"]],
)
def test_inexact_float_ids_raise(ids):
    for arguments in ((ids, [1]), ([1], ids)):
        with raises_code("id_precision_lost", InputError):
            join_labels(*arguments)


def test_empty_join_error_masks_an_id_of_each_side():
    with raises_code("id_format_mismatch", InputError, mentions=["'99'", "'X-99'"]) as caught:
        join_labels(["C-17", "C-18"], [17, 18])
    assert not isinstance(caught.value, DataNotFoundError)
    with raises_code("data_not_found", DataNotFoundError, mentions=["'X-999'", "'X-99'"]):
        join_labels(["C-17", "C-18"], ["C-170"])


def test_non_unique_ids_raise():
    ids = list(range(1000))
    for row_ids in ([5] * 1000, [0] * 300 + ids[:700], ids[:50] * 20):
        with raises_code("non_unique_ids", InputError):
            join_labels(ids, row_ids)
    assert join_labels(ids, ids[:300] * 3) == ids[:300] * 3


def test_decimal_mark_is_inferred_for_label_files(tmp_path):
    def load_labels(content):
        (tmp_path / "labels.csv").write_text(content)
        return LabelHashTable(
            Workspace().open_files(str(tmp_path / "labels.csv")), "id", "y", parse_floats
        )

    labels = load_labels("id;y\n999;6.543\n1.000;9200,50\n1.001;1\n")
    assert labels(pa.array([1000, 999, 1001]), None).tolist() == [9200.5, 6543, 1]
    with raises_code("ambiguous_decimal_mark", InputError, mentions=["9.999"]):
        load_labels("id;y\n1;6.543\n2;7\n")


def encode_binary_labels(classes, labels):
    objective = Objective("binary", "logistic", "log_loss", classes=classes)
    return encode_labels(objective, 1, pa.array(labels)).tolist()


@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["N", "Y"], ["no", "Yes"], [0.0, 1.0]])
@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, [0, 1]),
        ([0, 1], [0, 1]),
        ([False, True], [0, 1]),
        (["No", "Yes"], [0, 1]),
        (["negative", "positive"], [0, 1]),
        (["fraud", "not fraud"], [1, 0]),
        (["Yes", "no"], [1, 0]),
    ],
)
def test_boolean_labels_map_to_unambiguous_class_names(classes, expected, labels):
    assert encode_binary_labels(classes, labels) == expected


@pytest.mark.parametrize("classes", [["default", "paid"], ["bad", "good"], ["F", "M"]])
def test_boolean_labels_raise_for_ambiguous_class_names(classes):
    with raises_code("ambiguous_positive_class", InputError, mentions=map(repr, classes)):
        encode_binary_labels(classes, [0, 1])
    assert encode_binary_labels(classes, classes[::-1]) == [1, 0]
