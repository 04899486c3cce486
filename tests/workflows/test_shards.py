"""Sharded transforms give the unsharded result, and inconsistent shards are rejected."""

import shutil

import pandas as pd
import pytest

from swift_airflow.exceptions import ArtifactError
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import plan_shards, transform_shard
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_customers, raises_code, score_files

ROW_COUNT = 62_500


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    """More rows than the prediction sample holds, in one large file and five small ones."""
    directory = tmp_path_factory.mktemp("data")
    make_customers(60_000, 1)[0].to_parquet(directory / "large.parquet", row_group_size=2500)
    for index in range(5):
        make_customers(500, index + 2)[0].to_csv(directory / f"small-{index}.csv")
    return directory


def transform_in_shards(fitted, data_path, output_path, shard_count):
    paths = plan_shards(Workspace(), fitted.reference_path, data_path, output_path, shard_count)
    return [transform_shard(Workspace(), path) for path in paths]


def score_paths(fitted, *batch_paths):
    return score_batches(Workspace(), fitted.reference_path, batch_paths, OutputConfig(), {})


@pytest.mark.parametrize("shard_count", [None, 2, 5])
def test_sharded_result_equals_unsharded_result(fitted, data_path, tmp_path, shard_count):
    shard_paths = transform_in_shards(fitted, data_path, tmp_path, shard_count)
    expected = score_files(fitted.reference_path, data_path)
    for result in (score_paths(fitted, tmp_path), score_paths(fitted, *reversed(shard_paths))):
        assert result.to_dict() | {"command": ""} == expected.to_dict() | {"command": ""}
    row_counts = [len(pd.read_parquet(f"{path}/rows.parquet")) for path in shard_paths]
    assert (len(row_counts), sum(row_counts)) == (shard_count or 1, ROW_COUNT)
    assert max(row_counts) < 1.3 * ROW_COUNT / len(row_counts)


def test_missing_duplicate_or_mismatched_shard_raises(fitted, data_path, tmp_path):
    plan_path = tmp_path / "plan"
    shard_paths = transform_in_shards(fitted, data_path, plan_path, 3)
    other_shard_paths = transform_in_shards(fitted, data_path, tmp_path / "other", 4)
    with raises_code("artifact_not_found", ArtifactError, mentions=["Shard 2"]):
        score_paths(fitted, *shard_paths[:2])
    with raises_code("duplicate_batch", ArtifactError, mentions=[shard_paths[0]]):
        score_paths(fitted, *shard_paths, shard_paths[0])
    with raises_code("shard_mismatch", ArtifactError, mentions=[data_path]):
        score_paths(fitted, *shard_paths[:2], other_shard_paths[2])
    shutil.copy(f"{other_shard_paths[1]}/batch.json", shard_paths[1])
    with raises_code("shard_mismatch", ArtifactError, mentions=[shard_paths[1]]):
        score_paths(fitted, plan_path)
    shutil.rmtree(shard_paths[1])
    with raises_code("artifact_not_found", ArtifactError, mentions=[shard_paths[1]]):
        score_paths(fitted, plan_path)


def test_rerun_with_fewer_shards_removes_stale_rows(fitted, data_path, tmp_path):
    for shard_count in (4, 2):
        transform_in_shards(fitted, data_path, tmp_path, shard_count)
    assert len(list(tmp_path.rglob("rows.parquet"))) == 2
