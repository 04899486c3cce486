"""Verdicts with a stored history do not depend on the order of runs, or on sharding."""

import numpy as np
import pytest

from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import plan_shards, transform_shard
from swift_airflow.workflows.workspace import Workspace
from tests.core.synthetic_data import fit_monitor, get_date, make_orders, replay_days
from tests.support import run_cli, score_files

DAY_INDICES = range(28, 36)
FIRST_FAULTY_INDEX = 30


def inject_fault(index, rows):
    """Convert the weights to grams, from FIRST_FAULTY_INDEX on."""
    return rows.assign(weight=rows.weight * 1000) if index >= FIRST_FAULTY_INDEX else rows


@pytest.fixture(scope="module")
def monitor():
    return fit_monitor(segment_by=["region"])


@pytest.fixture(scope="module")
def root(monitor, tmp_path_factory):
    """A directory with the reference, and a partition of three files for each day."""
    root = tmp_path_factory.mktemp("orders")
    monitor.save(root / "reference")
    for index in DAY_INDICES:
        directory = root / "data" / f"dt={get_date(index)}"
        directory.mkdir(parents=True)
        rows = inject_fault(index, make_orders(index))
        for file_index, file_rows in rows.groupby(np.arange(len(rows)) * 3 // len(rows)):
            file_rows.to_parquet(directory / f"{file_index}.parquet")
    return root


def score_day(root, history_path, index):
    name = f"dt={get_date(index)}"
    return score_files(root / "reference", root / "data" / name, history_path / name, history_path)


def summarize_verdict(result):
    ratios = [round(feature.ratio, 6) for feature in result.features]
    return result.status, result.drifted_features, result.moved_features, ratios


def test_stored_history_matches_in_memory_history_in_any_run_order(monitor, root, tmp_path):
    expected = dict(zip(DAY_INDICES, replay_days(monitor, DAY_INDICES, inject_fault), strict=True))
    for index in np.random.default_rng(0).permutation(DAY_INDICES[:-1]).tolist():
        score_day(root, tmp_path, index)
    for index in (DAY_INDICES[-1], DAY_INDICES[3]):
        result = score_day(root, tmp_path, index)
        assert summarize_verdict(result) == summarize_verdict(expected[index])


def test_sharded_verdict_and_statistics_equal_unsharded(root, tmp_path):
    reference_path = root / "reference"
    data_path = root / "data" / f"dt={get_date(28)}"
    shard_paths = plan_shards(Workspace(), reference_path, data_path, tmp_path, 3)
    assert len(shard_paths) == 3
    for path in shard_paths:
        transform_shard(Workspace(), path, write_rows=False)
    sharded = score_batches(Workspace(), reference_path, [tmp_path], OutputConfig(), {})
    unsharded = score_files(reference_path, data_path)
    assert summarize_verdict(sharded) == summarize_verdict(unsharded)
    actual = sharded.record.statistics
    expected = unsharded.record.statistics
    assert actual.fingerprint == expected.fingerprint
    np.testing.assert_allclose(actual.summaries, expected.summaries, rtol=1e-9)
    np.testing.assert_array_equal(actual.profiles, expected.profiles)
    triangles = actual.covariance.upper_triangle, expected.covariance.upper_triangle
    np.testing.assert_array_equal(*triangles)


@pytest.mark.integration
def test_accept_command_persists_across_reruns(root, tmp_path):
    statuses = [score_day(root, tmp_path, index).status for index in DAY_INDICES[:5]]
    assert statuses == ["ok"] * 2 + ["drift"] * 3
    day = get_date(FIRST_FAULTY_INDEX)
    process = run_cli("accept", "--history", tmp_path, "--day", day, "--feature", "weight")
    assert process.exit_code == 0, process.stderr
    result = score_day(root, tmp_path, 33)
    assert (result.status, result.moved_features) == ("ok", ["weight"])
    assert result.history[2].accepted.features == ("weight",)
    assert score_day(root, tmp_path, FIRST_FAULTY_INDEX).status == "ok"
    assert score_day(root, tmp_path, 33).status == "ok"
