"""The duration and memory of the command line and the operators, as processes on local files."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.timing import (
    ProcessUsage,
    build_python_command,
    measure_process,
    print_process_ratio,
    print_process_speedup,
    print_ratio,
    print_result,
)
from benchmarks.workloads import CLI_COMMAND, FEATURES, Workloads, format_day

READ_COLUMNS = [*FEATURES, "score"]  # A baseline reads only the columns that `score` needs.
_HISTORY_DAY_COUNT = 90
_PARTITION_NAME = f"dt={format_day(_HISTORY_DAY_COUNT)}"  # The day after the history.

_DECODE_PATHS = """
import pyarrow.parquet as pq
for path in paths:
    for batch in pq.ParquetFile(path).iter_batches(columns=sys.argv[2:]): pass
"""
_DECODE_DIRECTORY_SCRIPT = "import glob, sys; paths = glob.glob(sys.argv[1] + '/*')" + _DECODE_PATHS
_DECODE_DELTA_SCRIPT = (
    "import deltalake, sys; paths = deltalake.DeltaTable(sys.argv[1]).file_uris()" + _DECODE_PATHS
)
_DECODE_CSV_SCRIPT = "import sys, pyarrow.csv as csv; csv.read_csv(sys.argv[1])"
_COPY_SCRIPT = """
import sys, pyarrow.parquet as pq
pq.write_table(pq.ParquetFile(sys.argv[1]).read(columns=sys.argv[3:]), sys.argv[2])
"""
_EVIDENTLY_SCRIPT = """
import sys, pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset
frames = [pd.read_parquet(path, columns=sys.argv[4:]) for path in sys.argv[1:3]]
Report([DataDriftPreset()]).run(*frames).save_html(sys.argv[3])
"""
_DAILY_OPERATORS_SCRIPT = """
import contextlib, sys
from swift_airflow.operators import DriftDetected, ScoreDriftOperator, TransformBatchOperator
reference, data, batch, history, output = sys.argv[1:]
common = {"task_id": "task", "reference_path": reference}
transform = TransformBatchOperator(data_path=data, output_path=batch, write_rows=False, **common)
batch = transform.execute({})
score = ScoreDriftOperator(batch_path=batch, output_path=output, history_path=history, **common)
with contextlib.suppress(DriftDetected):
    score.execute({})
"""
_FIT_OPERATOR_SCRIPT = """
import sys
from swift_airflow.operators import FitReferenceOperator
paths = dict(zip(["model_path", "data_path", "output_path"], sys.argv[1:]))
FitReferenceOperator(task_id="fit", period_column="day", label_column="label", **paths).execute({})
"""
_IMPORT_OPERATORS_SCRIPT = """
import time
from airflow.sdk import DAG, BaseOperator
start = time.perf_counter()
import swift_airflow.operators
print(time.perf_counter() - start)
"""
_DEEP_FOREST_SCRIPT = """
from sklearn.ensemble import RandomForestRegressor
from benchmarks.synthetic_data import make_data
from swift_airflow import SWIFTMonitor
model = RandomForestRegressor(20, max_depth=25, max_features=0.3, n_jobs=-1)
X, y = make_data(1000, seed=1)
SWIFTMonitor(model.fit(*make_data(50_000))).fit(X).explain_loss(X[:100], y[:100])
"""


def measure_score(
    workloads: Workloads,
    data_path: Path | str,
    segmented: bool = False,
    repeats: int = 3,
    env: Mapping[str, str] | None = None,
) -> ProcessUsage:
    """Run `score` for the day after 90 days of history, including its report.

    The earlier days are small, so a large day fails the row count check and also builds an alert.
    """
    history_path = workloads.directory / "history"
    command = [*CLI_COMMAND, "score", "--reference", workloads.ensure_reference(segmented)]
    command += ["--data", data_path, "--history", history_path]
    command += ["--out", history_path / _PARTITION_NAME]
    return measure_process(command, repeats, lambda: _reset_history(workloads, segmented), env)


def measure_large_day(workloads: Workloads) -> None:
    data_path = workloads.ensure_large_day()
    usage = measure_score(workloads, data_path)
    command = build_python_command(_DECODE_DIRECTORY_SCRIPT, data_path, *READ_COLUMNS)
    label = "score, 10 million rows, against decoding"
    print_process_ratio(label, usage, measure_process(command), target=2)
    megabytes = usage.peak_megabytes
    print_result("its memory", f"{megabytes:.0f} MB", megabytes < 1000, "1 GB")
    one_file_usage = measure_score(workloads, data_path / "0.parquet", repeats=1)
    label = "its memory, against 1 million rows"
    print_ratio(label, megabytes, one_file_usage.peak_megabytes, target=1.3, unit="MB")

    def reset_outputs() -> None:
        _reset_history(workloads)
        workloads.clear_directory("batch")

    history_path = workloads.directory / "history"
    command = build_python_command(
        _DAILY_OPERATORS_SCRIPT,
        workloads.ensure_reference(),
        data_path,
        workloads.directory / "batch",
        history_path,
        history_path / _PARTITION_NAME,
    )
    usage = measure_process(command, setup=reset_outputs, env=workloads.airflow_environment)
    print_result("the same through both operators, with Airflow's import", str(usage))


def measure_segments(workloads: Workloads) -> None:
    data_path = workloads.ensure_large_day()
    usage = measure_score(workloads, data_path, segmented=True)
    command = build_python_command(_DECODE_DIRECTORY_SCRIPT, data_path, *READ_COLUMNS, "region")
    label = "score, 10 million rows in 20 segments, against decoding"
    print_process_ratio(label, usage, measure_process(command), target=2.5)


def measure_delta(workloads: Workloads) -> None:
    import deltalake
    from deltalake.schema import PrimitiveType

    def write_table(path: Path) -> None:
        shutil.copytree(workloads.ensure_large_day(), path / _PARTITION_NAME, copy_function=os.link)
        schema = deltalake.Schema([deltalake.Field("dt", PrimitiveType("string"))])
        deltalake.convert_to_deltalake(path, partition_by=schema, partition_strategy="hive")

    table_path = workloads.ensure_path("delta", write_table)
    usage = measure_score(workloads, table_path / _PARTITION_NAME)
    command = build_python_command(_DECODE_DELTA_SCRIPT, table_path, *READ_COLUMNS)
    label = "score, 10 million rows of a Delta table, against reading"
    print_process_ratio(label, usage, measure_process(command), target=2.5)


def measure_formats(workloads: Workloads) -> None:
    """Measure reading CSV, and writing the transformed rows as Parquet."""
    parquet_path = workloads.ensure_large_day() / "0.parquet"
    csv_path = workloads.ensure_path(
        "million.csv",
        lambda path: pyarrow.csv.write_csv(pq.read_table(parquet_path, columns=READ_COLUMNS), path),
    )
    usage = measure_score(workloads, csv_path)
    baseline = measure_process(build_python_command(_DECODE_CSV_SCRIPT, csv_path))
    print_process_ratio("score, 1 million rows of CSV, against decoding", usage, baseline, target=3)

    command = [*CLI_COMMAND, "transform", "--reference", workloads.ensure_reference()]
    command += ["--data", parquet_path, "--out", workloads.directory / "rows"]
    usage = measure_process(command, setup=lambda: workloads.clear_directory("rows"))
    copy_path = workloads.directory / "copy.parquet"
    command = build_python_command(_COPY_SCRIPT, parquet_path, copy_path, *READ_COLUMNS)
    label = "transform, 1 million rows written, against a copy"
    print_process_ratio(label, usage, measure_process(command), target=3)


def measure_small_day(workloads: Workloads) -> None:
    data_path = workloads.ensure_small_day(_HISTORY_DAY_COUNT)
    usage = measure_score(workloads, data_path)
    if python := os.environ.get("PEERS_PYTHON"):
        report_path = workloads.directory / "evidently.html"
        paths = [data_path, workloads.ensure_reference_rows(), report_path]
        command = [python, "-W", "ignore", "-c", _EVIDENTLY_SCRIPT, *paths, *READ_COLUMNS]
        peer_usage = measure_process(command, repeats=2, env=os.environ | {"DO_NOT_TRACK": "1"})
        label = "1,000 rows with a report, against Evidently"
        print_process_speedup(label, usage, peer_usage, target=2)

    env = os.environ | {"NUMBA_CACHE_DIR": str(workloads.clear_directory("kernels"))}
    extra_seconds = measure_score(workloads, data_path, repeats=1, env=env).seconds - usage.seconds
    text = f"{extra_seconds:.2f} s more than {usage.seconds:.2f} s"
    print_result("the same with no compiled cache", text, extra_seconds <= 3, "3 s")

    seconds = min(_measure_operator_import(workloads) for _ in range(3))
    print_result("importing the operators", f"{seconds * 1000:.0f} ms", seconds < 0.05, "50 ms")


def measure_fit(workloads: Workloads) -> None:
    model_path = workloads.ensure_model()
    data_path = workloads.ensure_reference_rows()
    output_path = workloads.directory / "fitted"

    def clear_output() -> None:
        workloads.clear_directory(output_path.name)

    command = [*CLI_COMMAND, "fit", "--model", model_path, "--data", data_path]
    command += ["--out", output_path, "--period-column", "day", "--label-column", "label"]
    usage = measure_process(command, repeats=2, setup=clear_output)
    print_result("the fit command, 60,000 rows with days and labels", str(usage))

    command = build_python_command(_FIT_OPERATOR_SCRIPT, model_path, data_path, output_path)
    env = workloads.airflow_environment
    usage = measure_process(command, repeats=2, setup=clear_output, env=env)
    print_result("the same through the operator, with Airflow's import", str(usage))


def measure_deep_forest_memory() -> None:
    megabytes = measure_process(build_python_command(_DEEP_FOREST_SCRIPT), repeats=1).peak_megabytes
    label = "that forest, with 1,000 background rows"
    print_result(label, f"{megabytes:.0f} MB", megabytes < 2000, "2 GB")


def _reset_history(workloads: Workloads, segmented: bool = False) -> None:
    source = workloads.ensure_history(_HISTORY_DAY_COUNT, segmented)
    shutil.copytree(source, workloads.clear_directory("history"))


def _measure_operator_import(workloads: Workloads) -> float:
    """Return the seconds that importing the operators adds to importing Airflow."""
    command = [sys.executable, "-c", _IMPORT_OPERATORS_SCRIPT]
    return float(subprocess.check_output(command, env=workloads.airflow_environment).split()[-1])
