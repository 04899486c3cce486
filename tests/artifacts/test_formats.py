"""Stored classes match the schema, and the files of every earlier format version still load."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

from swift_airflow import DriftResult, LossResult, SWIFTMonitor
from swift_airflow.artifacts.arrays import extract_arrays
from swift_airflow.artifacts.batches import get_shard_path, load_plan
from swift_airflow.artifacts.documents import FORMAT_VERSION, decode_document
from swift_airflow.artifacts.migrations.arrays import (
    decode_reference,
    migrate_batch,
    migrate_record,
)
from swift_airflow.artifacts.results import decode_result
from swift_airflow.artifacts.schema import generate_schema
from swift_airflow.artifacts.series import SeriesKey, allocate_result_directory
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_customers

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_1_MULTICLASS = Path(__file__).with_name("format_1_multiclass")
FORMAT_2 = Path(__file__).with_name("format_2")
# The serialization adds these keys to the fields of a stored class.
ENVELOPE_KEYS = {"format", "format_version", "stamp", "arrays", "array_bytes", "arrays_checksum"}
KEYS_BY_KIND_WITHOUT_SCHEMA = {
    "latest": {"id", "inputs"},
    "live": {"id"},
    "claim": {"kind", "model"},
}


@pytest.fixture(scope="module")
def strict_schema():
    """The current format's schema, changed to reject unknown keys in every class."""
    schema = generate_schema()
    for definition in schema["$defs"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    return schema


def read_fields(path):
    return decode_document(path.read_bytes(), str(path)).fields


def remove_envelope(fields):
    return {key: value for key, value in fields.items() if key not in ENVELOPE_KEYS}


def validate_fields(schema, kind, fields):
    kind_schema = schema["formats"][kind] | {"$defs": schema["$defs"]}
    jsonschema.validate(json.loads(json.dumps(remove_envelope(fields))), kind_schema)


def score_stored_batch(directory, batch_name, history_path, day):
    output = OutputConfig(history_path=history_path, period=day)
    return score_batches(Workspace(), directory / "reference", [directory / batch_name], output, {})


def test_stored_classes_match_schema_file():
    """If this fails, read "Changing what is stored" in docs/development.md."""
    path = files("swift_airflow.artifacts") / f"format_{FORMAT_VERSION}.schema.json"
    assert json.loads(json.dumps(generate_schema())) == json.loads(path.read_text())


@pytest.mark.parametrize(
    "path", sorted(FORMAT_2.rglob("*.json")), ids=lambda path: str(path.relative_to(FORMAT_2))
)
def test_migrated_format_2_file_matches_schema_without_unknown_keys(strict_schema, path):
    """Decoding ignores unknown keys, so a missed rename would silently give a field its default."""
    fields = read_fields(path)
    assert fields["format_version"] == 2
    kind = fields["format"]
    if kind in KEYS_BY_KIND_WITHOUT_SCHEMA:
        assert remove_envelope(fields).keys() == KEYS_BY_KIND_WITHOUT_SCHEMA[kind]
    elif kind == "acceptances":
        (acceptance,) = fields["acceptances"]
        validate_fields(strict_schema, "acceptance", acceptance)
    elif kind.endswith("-result"):
        validate_fields(strict_schema, kind.replace("-result", "-record"), migrate_record(fields))
        del fields["record"]
        validate_fields(strict_schema, kind, fields)
    elif kind == "batch":
        validate_fields(strict_schema, kind, migrate_batch(fields))
    elif kind == "reference":
        reference = decode_reference(fields, path.with_name("arrays.bin").read_bytes())
        migrated, _ = extract_arrays(reference)
        # These are decoded directly from the renamed keys.
        unconverted = {key: fields[key] for key in ("model", "loss", "auxiliary_columns")}
        validate_fields(strict_schema, kind, migrated | unconverted)
    else:
        validate_fields(strict_schema, kind, fields)


def test_format_2_reference_batch_and_history_load():
    result = score_stored_batch(FORMAT_2, "batch", FORMAT_2 / "drift", "2027-01-03")
    assert [summary.status for summary in result.history] == ["ok", "ok"]
    assert result.history[1].accepted.features == ("income",)
    assert result.copy_of == "2027-01-02"
    assert result.drifted_features == []
    stored = decode_result(read_fields(FORMAT_2 / "loss/dt=2027-01-01/result.json"), LossResult)
    monitor = SWIFTMonitor.load(FORMAT_2 / "reference")
    assert monitor.test_loss(*make_customers(300, 1)).loss == stored.loss


def test_format_2_reference_keeps_the_fingerprint_of_its_loss_history():
    record = read_fields(FORMAT_2 / "drift/dt=2027-01-01/result.json")["record"]
    reference = SWIFTMonitor.load(FORMAT_2 / "reference").reference_
    assert reference.fingerprint == record["reference_fingerprint"]


def test_format_2_reference_detects_faults_without_a_refit():
    monitor = SWIFTMonitor.load(FORMAT_2 / "reference")
    history = []
    for day in range(3, 15):
        rows = make_customers(300, 50 + day)[0]
        if day == 3:
            for name, values in (("income", rows.income + 10), ("city", rows.city.iloc[0])):
                result = monitor.test(rows.assign(**{name: values}), day="2027-01-03", history=[])
                assert result.drifted_features == [name]
        history.append(monitor.test(rows, day=f"2027-01-{day:02}", history=history))
    assert {result.status for result in history} == {"ok"}


def test_format_2_shard_plan_of_delta_table_loads():
    plan, shard = load_plan(FileSystem(), get_shard_path(str(FORMAT_2 / "plan"), 1))
    assert (shard.index, shard.count) == (1, 2)
    assert plan.reference_path == "/data/reference/56c24e4c67f3992b"
    assert plan.data_path == "/data/table/dt=2027-01-01"
    for index, (file_slice,) in enumerate(plan.shards):
        assert (file_slice.file_index, file_slice.stop_row) == (index, 100)
        assert file_slice.data_path == plan.data_path
        assert file_slice.entry.path.startswith(f"{plan.data_path}/part-")
        metadata = file_slice.table_metadata
        assert (metadata.root, metadata.partition) == ("/data/table", {"dt": "2027-01-01"})
        physical_names = [column.physical_name for column in metadata.columns]
        assert physical_names == ["income", "age", "debt", "city", "member", "flat", "dt"]


@pytest.mark.parametrize(
    ("series", "expected_directory"),
    [
        (SeriesKey("drift-result", "churn"), "dt=2027-01-01"),
        (SeriesKey("drift-result", "other"), "drift-result.other/dt=2027-01-01"),
        (SeriesKey("loss-result", "churn"), "loss-result.churn/dt=2027-01-01"),
    ],
)
def test_format_2_claim_reserves_directory_for_its_series(tmp_path, series, expected_directory):
    root = shutil.copytree(FORMAT_2 / "history", tmp_path / "history")
    directory = allocate_result_directory(
        FileSystem(), str(root), series, str(tmp_path / "out"), "2027-01-01"
    )
    assert directory == str(root / expected_directory)


def test_format_1_reference_batch_and_history_load():
    result = score_stored_batch(FORMAT_1, "batch", FORMAT_1, "2027-01-02")
    assert (result.drifted_features, result.rows) == (["income"], 200)
    assert [summary.status for summary in result.history] == ["drift"]
    stored = decode_result(read_fields(FORMAT_1 / "loss/dt=2027-01-01/result.json"), LossResult)
    assert stored.degraded_features[0] == "income"
    monitor = SWIFTMonitor.load(FORMAT_1 / "reference")
    assert monitor.test_loss(*make_customers(200, 1)).status == "ok"


def test_format_1_shards_reproduce_stored_scores():
    history_path = FORMAT_1_MULTICLASS / "drift"
    result = score_stored_batch(FORMAT_1_MULTICLASS, "sharded", history_path, "2027-01-03")
    stored = decode_result(read_fields(history_path / "dt=2027-01-02/result.json"), DriftResult)
    assert (result.status, result.drifted_features) == (stored.status, stored.drifted_features)
    for actual, expected in zip(result.features, stored.features, strict=True):
        assert (actual.score, actual.limit) == pytest.approx((expected.score, expected.limit))
    assert result.alert()["since"] == "2027-01-02"
    loss_fields = read_fields(FORMAT_1_MULTICLASS / "loss/dt=2027-01-01/result.json")
    assert decode_result(loss_fields, LossResult).rows == 120


def test_format_1_reference_learns_baseline_from_history():
    monitor = SWIFTMonitor.load(FORMAT_1 / "reference")
    history = []
    for day in range(1, 21):
        rows = make_customers(200, day)[0]
        rows["income"] += 0.3 * day
        history.append(monitor.test(rows, day=f"2027-01-{day:02}", history=history))
    assert {result.status for result in history} == {"ok"}
    assert history[-1].moved_features == ["income"]
    faulty_rows = make_customers(200, 21)[0].assign(age=18)
    assert "age" in monitor.test(faulty_rows, day="2027-01-21", history=history).drifted_features


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2])
def test_stored_loss_result_keeps_its_worst_rows(directory):
    path = directory / "loss/dt=2027-01-01/result.json"
    result = decode_result(read_fields(path), LossResult)
    assert result.worst_rows
    assert result.to_dict()["worst_rows"] == json.loads(path.read_text())["worst_rows"]
