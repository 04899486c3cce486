"""The `rows` command, on stored results and the user's files."""

import shlex

import duckdb
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from deltalake import write_deltalake

from swift_airflow import SWIFTMonitor
from swift_airflow.cli import app
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import plan_shards, transform_shard
from swift_airflow.workflows.workspace import Workspace
from tests.report.conftest import make_orders
from tests.support import make_customers, raises_code, score_files, write_partition


def run_rows(*arguments):
    return CliRunner().invoke(app, ["rows", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def rows():
    """Four files' worth of rows. The third has incomes in thousands."""
    X, _ = make_customers(1000, 3)
    times = pd.Timestamp("2027-01-03") + pd.to_timedelta(X.index, "min")
    income = X.income.mask(X.index // 250 == 2, X.income / 1000)
    return X.assign(income=income, id=X.index, created_at=times, note="=1+1")


@pytest.fixture
def data_path(rows, tmp_path):
    directory = tmp_path / "data" / "dt=2027-01-03"
    directory.mkdir(parents=True)
    for index, part in rows.groupby(rows.index // 250):
        part.to_parquet(directory / f"part-{index}.parquet", index=False)
    return directory


def test_alerts_command_prints_rows_and_their_concentration(fitted, data_path, tmp_path):
    result = score_files(fitted.reference_path, data_path, tmp_path / "out")
    assert str(data_path) in result.alert()["answers"]["Which rows"]
    assert result.affected_locations[0].startswith("the file part-2.parquet (100% ")
    output = run_rows(*shlex.split(result.alert()["rows_command"])[2:], "--column", "id")
    assert output.stdout.split()[:6] == ["file", "row", "id", "part-2.parquet", "1", "500"]
    assert len(output.stdout.splitlines()) == 21
    assert "250 of 1,000 rows are affected" in output.stderr
    assert "created_at from 2027-01-03 08:20:00 to 2027-01-03 12:29:00" in output.stderr


def test_exported_rows_equal_the_predicates(fitted, data_path, tmp_path):
    result = score_files(fitted.reference_path, data_path, tmp_path / "out")
    expected = duckdb.read_parquet(f"{data_path}/*").filter(result.affected_rows_sql).df()
    run_rows("--result", tmp_path / "out", "--out", tmp_path / "rows.parquet")
    exported = pd.read_parquet(tmp_path / "rows.parquet")
    assert exported.id.tolist() == sorted(expected.id) == list(range(500, 750))
    assert exported.note[0] == "=1+1"
    run_rows("--result", tmp_path / "out", "--out", tmp_path / "rows.csv", "--limit", 3)
    assert pd.read_csv(tmp_path / "rows.csv").note.tolist() == ["'=1+1"] * 3


def test_sharded_result_has_the_same_rows_and_rereads_the_data(fitted, data_path, tmp_path):
    for path in plan_shards(Workspace(), fitted.reference_path, data_path, tmp_path / "batch", 3):
        transform_shard(Workspace(), path, write_rows=False)
    batches = [tmp_path / "batch"]
    result = score_batches(Workspace(), fitted.reference_path, batches, OutputConfig(), {})
    expected = score_files(fitted.reference_path, data_path)
    assert result.row_selectors == expected.row_selectors
    assert result.batch_checksum == expected.batch_checksum
    assert result.affected_locations == expected.affected_locations
    # After a repair, the stored batch would still be broken.
    assert result.command == expected.command


def test_repaired_data_is_reported(fitted, data_path, tmp_path):
    score_files(fitted.reference_path, data_path, tmp_path / "out")
    (data_path / "part-2.parquet").unlink()
    output = run_rows("--result", tmp_path / "out" / "result.json")
    assert "0 of 750 rows" in output.stderr
    assert "has changed" in output.stderr


def test_repair_is_reported_if_every_row_is_still_selected(fitted, tmp_path):
    data_path = write_partition(tmp_path, 3, income=lambda X: X.income * 100)
    assert score_files(fitted.reference_path, data_path, tmp_path / "out").affected_fraction == 1
    path = data_path / "a.parquet"
    pd.read_parquet(path)[::-1].to_parquet(path)
    assert "500 of 500 rows are affected" in run_rows("--result", tmp_path / "out").stderr
    write_partition(tmp_path, 3)
    output = run_rows("--result", tmp_path / "out")
    assert "has changed" in output.stderr
    assert "are affected" not in output.stderr


@pytest.mark.parametrize("is_delta", [False, True], ids=["hive", "delta"])
def test_partition_columns_are_exported_and_located(fitted, rows, tmp_path, is_delta):
    rows = rows.astype({"city": str}).assign(shop=np.where(rows.income < 1, "a", "b"))
    if is_delta:
        write_deltalake(tmp_path / "data", rows, partition_by=["shop", "member"])
    else:
        rows.to_parquet(tmp_path / "data", partition_cols=["shop", "member"])
    score_files(fitted.reference_path, tmp_path / "data", tmp_path / "out")
    output = run_rows("--result", tmp_path / "out", "--out", tmp_path / "rows.csv")
    assert "Mostly in shop = a (100% " in output.stderr
    assert run_rows("--result", tmp_path / "out", "--column", "shop").stdout.split()[-1] == "a"
    names = ["id", "shop", "member"]
    exported = pd.read_csv(tmp_path / "rows.csv").sort_values("id")
    assert exported[names].to_numpy().tolist() == rows[names][500:750].to_numpy().tolist()


def test_ranked_rows_keep_their_own_values(shop, tmp_path):
    X, _ = make_orders(1000, 1)
    X = X.assign(id=X.index, price=X.price.mask(X.index % 2 == 0, X.price.to_numpy()[::-1]))
    (tmp_path / "data").mkdir()
    for index, part in X.groupby(X.index // 250):
        part.to_parquet(tmp_path / "data" / f"{index}.parquet", index=False)
    score_files(shop.reference_path, tmp_path / "data", tmp_path / "out")
    run_rows("--result", tmp_path / "out", "--out", tmp_path / "rows.parquet")
    exported = pd.read_parquet(tmp_path / "rows.parquet")
    assert not exported.id.is_monotonic_increasing
    assert exported.id.equals(exported.file.str[0].astype(int) * 250 + exported.row - 1)


def test_missing_columns_are_errors(fitted, rows, data_path, tmp_path):
    rows[500:750].drop(columns="note").to_parquet(data_path / "part-2.parquet", index=False)
    score_files(fitted.reference_path, data_path, tmp_path / "out")
    with raises_code("column_not_found", mentions=["note", "--column"]):
        run_rows("--result", tmp_path / "out", "--out", tmp_path / "rows.csv")
    path = tmp_path / "a.jsonl"
    rows.drop(columns="created_at").to_json(path, orient="records", lines=True)
    with raises_code("column_not_found", mentions=["email"]):
        run_rows("--result", tmp_path / "out", "--data", path, "--column", "email")


def test_reference_supplies_the_id_column_and_must_be_the_results(fitted, rows, tmp_path):
    rows = rows.assign(id=rows.id + 9e12, income=rows.income.astype("float32"))
    rows.loc[500, "income"] = np.float32(0.051)
    rows.to_parquet(tmp_path / "a.parquet")
    monitor = SWIFTMonitor(fitted.model, id_column="id", n_synthetic=2).fit(rows[:500])
    score_files(monitor.save(tmp_path / "reference"), tmp_path / "a.parquet", tmp_path / "out")
    output = run_rows("--result", tmp_path / "out")
    assert output.stdout.splitlines()[1].split() == ["a.parquet", "501", "9000000000500", "0.051"]
    with raises_code("reference_mismatch"):
        run_rows("--result", tmp_path / "out", "--reference", fitted.reference_path)


def test_loss_result_gives_its_worst_rows(fitted, tmp_path):
    data_path = write_partition(tmp_path, 3, income=np.nan)
    output = OutputConfig(tmp_path / "out")
    score_loss(Workspace(), fitted.reference_path, data_path, LabelConfig("y"), None, output, {})
    run_rows("--result", tmp_path / "out", "--column", "id", "--out", tmp_path / "worst.csv")
    rows = pd.read_csv(tmp_path / "worst.csv")
    assert rows.loss.is_monotonic_decreasing
    assert (rows.id == rows.row - 1).sum() == 20


def test_invalid_arguments_are_rejected(fitted, data_path, tmp_path):
    score_files(fitted.reference_path, data_path, tmp_path / "out")
    target = ["--result", tmp_path / "out"]
    for code, arguments in [
        ("invalid_argument", []),
        ("artifact_not_found", ["--result", tmp_path / "other"]),
        ("invalid_argument", [*target, "--period", "2027-01-03"]),
        ("invalid_argument", [*target, "--out", tmp_path / "rows.xlsx"]),
        ("column_not_found", [*target, "--column", "email"]),
        ("output_inside_data", [*target, "--out", data_path / "rows.parquet"]),
    ]:
        with raises_code(code):
            run_rows(*arguments)
