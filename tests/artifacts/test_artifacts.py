"""Artifacts are atomic, versioned and reproducible, and never replace a user's file."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from swift_airflow import InputError, SWIFTMonitor
from swift_airflow.artifacts.arrays import restore_arrays
from swift_airflow.artifacts.documents import FORMAT_VERSION, read_checksum
from swift_airflow.exceptions import ArtifactError
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows import fit
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace
from tests.support import (
    fit_from_files,
    make_customers,
    raises_code,
    score_files,
    summarize_result,
)

ROWS = make_customers(500, 1)[0]


@pytest.fixture
def data_path(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    ROWS.assign(id=ROWS.index).to_parquet(directory / "a.parquet")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def score_batch(reference_path, batch_path, output_path=None):
    return score_batches(Workspace(), reference_path, [batch_path], OutputConfig(output_path), {})


def test_fit_is_cached_until_inputs_change(fitted, data_path, tmp_path, monkeypatch):
    run_fit = partial(fit_from_files, fitted.model_path, data_path, tmp_path / "out")
    first_path = run_fit()
    with monkeypatch.context() as patch:
        patch.setattr(fit, "fit_from_source", None)
        assert run_fit() == first_path
    (data_path / "a.parquet").touch()
    assert run_fit() == first_path
    assert run_fit(n_synthetic=3) != first_path
    ROWS.to_csv(data_path / "b.csv")
    assert SWIFTMonitor.load(run_fit()).reference_.row_count == 1000


def test_batch_keeps_its_reference_after_refit(fitted, data_path, tmp_path):
    root = tmp_path / "out"
    old_path = fit_from_files(fitted.model_path, data_path, root)
    batch_path = transform_partition(Workspace(), root, data_path, tmp_path / "batch")
    new_path = fit_from_files(fitted.model_path, data_path, root, random_state=1)
    assert score_batch(root, batch_path).reference_id == Path(old_path).name
    assert score_files(root, data_path).reference_id == Path(new_path).name
    with raises_code("reference_mismatch", ArtifactError, mentions=[Path(old_path).name]):
        score_batch(new_path, batch_path)


def test_rerun_writes_identical_bytes_and_removes_stale_files(fitted, data_path, tmp_path):
    output_directory = tmp_path / "out"

    def transform_and_score(**options):
        batch_path = transform_partition(
            Workspace(), fitted.reference_path, data_path, output_directory / "batch", **options
        )
        score_batch(fitted.reference_path, batch_path, output_directory / "result")
        return read_files(output_directory)

    assert transform_and_score(keep_columns=["id"]) == transform_and_score(keep_columns=["id"])
    pd.testing.assert_frame_equal(
        pd.read_parquet(output_directory / "batch" / "rows.parquet").set_index("id"),
        fitted.monitor.transform(ROWS),
        check_names=False,
        check_index_type=False,
    )
    filenames = {path.name for path in transform_and_score(write_rows=False)}
    assert filenames == {"batch.json", "report.html", "result.json", "scores.parquet"}


def test_keep_columns_unifies_types_across_files(fitted, data_path, tmp_path):
    ROWS.assign(id=None).to_parquet(data_path / "0.parquet")
    ROWS.assign(id=0.5).to_parquet(data_path / "b.parquet")
    batch_path = transform_partition(
        Workspace(), fitted.reference_path, data_path, tmp_path / "batch", keep_columns=["id"]
    )
    ids = pd.read_parquet(f"{batch_path}/rows.parquet").id
    np.testing.assert_array_equal(ids, np.r_[[np.nan] * 500, ROWS.index, [0.5] * 500])


def test_reference_stores_no_raw_rows(fitted, tmp_path):
    X, y = make_customers(3000)
    X["income"] += np.random.default_rng(0).random(len(X))
    path = Path(SWIFTMonitor(fitted.model).fit(X, y).save(tmp_path))
    manifest = json.loads((path / "manifest.json").read_text())
    whole_buffer = {"dtype": "<f8", "shape": [manifest["array_bytes"] // 8], "offset": 0}
    floats = restore_arrays(np.ndarray, manifest | whole_buffer, (path / "arrays.bin").read_bytes())
    assert not np.isin(X.income, floats).any()


@pytest.mark.parametrize("filename", ["latest.json", "manifest.json", "arrays.bin", "batch.json"])
@pytest.mark.parametrize("corruption", ["truncate", "flip_bit", "delete"])
def test_corrupt_or_missing_artifact_raises(fitted, data_path, tmp_path, filename, corruption):
    root = shutil.copytree(Path(fitted.reference_path).parent, tmp_path / "reference")
    batch_path = transform_partition(Workspace(), root, data_path, tmp_path / "batch")
    path = next(tmp_path.rglob(filename))
    content = bytearray(path.read_bytes())
    if corruption == "truncate":
        path.write_bytes(content[: len(content) // 2])
    elif corruption == "flip_bit":
        content[len(content) * 2 // 3] ^= 1
        path.write_bytes(content)
    else:
        path.unlink()
    # A manifest without its arrays is a corrupt reference, not a missing one.
    is_missing = corruption == "delete" and filename != "arrays.bin"
    expected_code = "artifact_not_found" if is_missing else "corrupt_artifact"
    with raises_code(expected_code, ArtifactError, mentions=[path.parent]):
        score_batch(root, batch_path)


def test_newer_format_version_raises(fitted, data_path, tmp_path):
    path = shutil.copytree(fitted.reference_path, tmp_path / "reference") / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"format_version": FORMAT_VERSION + 1}))
    with raises_code("newer_format_version", ArtifactError, mentions=[path]):
        score_files(path.parent, data_path)


def test_user_files_are_never_replaced_or_deleted(fitted, data_path, tmp_path):
    user_directory = tmp_path / "user"
    (user_directory / "shards" / "0001").mkdir(parents=True)
    for name in ("rows.parquet", "report.html", "latest.json", "shards/0001/rows.parquet"):
        (user_directory / name).write_text("user content")
    original_files = read_files(tmp_path)
    transform = partial(transform_partition, Workspace(), fitted.reference_path)
    score = partial(score_files, fitted.reference_path)
    for workflow in (transform, score, partial(fit_from_files, fitted.model_path)):
        with raises_code("output_inside_data", InputError):
            workflow(data_path, data_path)
        with raises_code("foreign_file", InputError, mentions=[user_directory]):
            workflow(data_path, user_directory)
    with raises_code("output_inside_data", InputError):
        transform(data_path / "*", data_path / "out")
    assert read_files(tmp_path) == original_files
    transform(data_path, user_directory, write_rows=False)
    assert original_files.items() < read_files(tmp_path).items()


def test_failed_rerun_keeps_previous_batch(fitted, data_path, tmp_path):
    batch_path = transform_partition(
        Workspace(), fitted.reference_path, data_path, tmp_path / "batch"
    )
    original_files = read_files(batch_path)
    (data_path / "b.parquet").write_text("not Parquet")
    with pytest.raises(InputError):
        transform_partition(Workspace(), fitted.reference_path, data_path, batch_path)
    assert read_files(batch_path) == original_files


@pytest.mark.parametrize("backend", ["local", pytest.param("s3", marks=pytest.mark.integration)])
def test_concurrent_transforms_leave_files_of_one_run(fitted, tmp_path, request, backend):
    root = request.getfixturevalue("bucket") if backend == "s3" else tmp_path
    batch_path = str(root / "batch")
    data_paths = [tmp_path / "300.parquet", tmp_path / "400.parquet"]
    for path in data_paths:
        ROWS[: int(path.stem)].to_parquet(path)

    def transform_file(path):
        return transform_partition(Workspace(), fitted.reference_path, path, batch_path)

    for _ in range(5):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(transform_file, data_paths))
        rows_checksum = read_checksum(FileSystem(), f"{batch_path}/rows.parquet")
        assert rows_checksum == read_checksum(FileSystem(), f"{batch_path}/batch.json")
        result = score_batch(fitted.reference_path, batch_path)
        expected = fitted.monitor.test(ROWS[: result.rows])
        assert summarize_result(result) == summarize_result(expected)
