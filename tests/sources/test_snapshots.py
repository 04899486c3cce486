"""Shards read a single version of a partition, regardless of concurrent writes."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from swift_airflow.exceptions import FileChangedError
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import plan_shards, transform_shard
from swift_airflow.workflows.workspace import Workspace
from tests.support import make_customers, score_files, summarize_result

OLD_ROWS = make_customers(900, 1)[0].astype({"city": str})
NEW_ROWS = make_customers(600, 2)[0].astype({"city": str})
DAY = "2027-01-01"


def split_in_three(frame):
    rows = pa.Table.from_pandas(frame.assign(dt=DAY), preserve_index=False)
    size = len(rows) // 3
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def write_delta_table(root):
    """Write OLD_ROWS in three commits, and return a function that overwrites it with NEW_ROWS."""
    deltalake = pytest.importorskip("deltalake")
    for rows in split_in_three(OLD_ROWS):
        deltalake.write_deltalake(root, rows, mode="append", partition_by=["dt"])
    return lambda: deltalake.write_deltalake(
        root, pa.concat_tables(split_in_three(NEW_ROWS)), mode="overwrite"
    )


def write_iceberg_table(root):
    from tests.sources.test_iceberg import create_table

    first, *others = split_in_three(OLD_ROWS)
    table = create_table(f"file://{root}", first)
    for rows in others:
        table.append(rows)
    return lambda: table.overwrite(pa.concat_tables(split_in_three(NEW_ROWS)))


def score_plan(fitted, plan):
    return summarize_result(
        score_batches(Workspace(), fitted.reference_path, [plan], OutputConfig(), {})
    )


@pytest.mark.parametrize("write_data", [write_delta_table, write_iceberg_table])
def test_shards_read_the_planned_snapshot(fitted, data_directory, tmp_path, write_data):
    overwrite = write_data(data_directory.local_path / "t")
    plan = tmp_path / "plan"
    shards = plan_shards(
        Workspace(), fitted.reference_path, data_directory / f"t/dt={DAY}", plan, 3
    )
    assert len(shards) == 3
    transform_shard(Workspace(), shards[0])
    overwrite()
    assert score_files(fitted.reference_path, data_directory / f"t/dt={DAY}").rows == len(NEW_ROWS)
    for shard in shards[1:]:
        transform_shard(Workspace(), shard)
    assert score_plan(fitted, plan) == summarize_result(fitted.monitor.test(OLD_ROWS))


def write_vacuumed_table(root):
    overwrite = write_delta_table(root)

    def replace_files():
        old_files = list(root.glob("dt=*/*.parquet"))
        overwrite()
        for file in old_files:
            file.unlink()

    return replace_files


def write_parquet_files(root):
    def write_frame(frame):
        shutil.rmtree(root, ignore_errors=True)
        (root / f"dt={DAY}").mkdir(parents=True)
        for index, rows in enumerate(split_in_three(frame)):
            pq.write_table(rows, root / f"dt={DAY}" / f"part-{index}.parquet")

    write_frame(OLD_ROWS)
    return lambda: write_frame(NEW_ROWS)


@pytest.mark.parametrize("write_data", [write_vacuumed_table, write_parquet_files])
def test_retry_reads_only_new_files_after_planned_files_are_deleted(
    fitted, data_directory, tmp_path, write_data
):
    replace_files = write_data(data_directory.local_path / "t")
    plan = tmp_path / "plan"
    shards = plan_shards(
        Workspace(), fitted.reference_path, data_directory / f"t/dt={DAY}", plan, 3
    )
    transform_shard(Workspace(), shards[0])
    replace_files()
    assert score_files(fitted.reference_path, data_directory / f"t/dt={DAY}").rows == len(NEW_ROWS)
    with pytest.raises(FileChangedError):
        transform_shard(Workspace(), shards[1])
    # A scheduler retries the task that failed, but not the one that succeeded.
    for shard in shards[1:]:
        transform_shard(Workspace(), shard)
    assert score_plan(fitted, plan) == summarize_result(fitted.monitor.test(NEW_ROWS))


def test_key_omitted_by_a_shard_is_null_if_another_shard_has_it(fitted, tmp_path):
    (tmp_path / "day").mkdir()
    OLD_ROWS[:450].to_json(tmp_path / "day/a.jsonl", orient="records", lines=True)
    OLD_ROWS[450:].drop(columns="debt").to_json(
        tmp_path / "day/b.jsonl", orient="records", lines=True
    )
    shards = plan_shards(Workspace(), fitted.reference_path, tmp_path / "day", tmp_path / "plan", 2)
    assert len(shards) == 2
    for shard in shards:
        transform_shard(Workspace(), shard)
    expected = OLD_ROWS.assign(debt=OLD_ROWS.debt.where(OLD_ROWS.index < 450))
    assert score_plan(fitted, tmp_path / "plan") == summarize_result(fitted.monitor.test(expected))
