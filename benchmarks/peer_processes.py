"""The duration of whole processes against the same work by release 0.1.0 and by NannyML."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pandas as pd

from benchmarks.timing import ProcessUsage, measure_process, print_process_speedup, print_result
from benchmarks.workloads import (
    CLI_COMMAND,
    FEATURES,
    REPOSITORY_ROOT,
    Workloads,
    compile_bytecode,
    make_served_days,
    make_served_rows,
)

_FIRST_RELEASE_COMMIT = "f189ff3"
_NANNYML_FIT_SCRIPT = """
import pickle, sys, nannyml, pandas as pd
rows_path, calculator_path, *features = sys.argv[1:]
calculator = nannyml.UnivariateDriftCalculator(
    column_names=features, timestamp_column_name="day", chunk_period="D"
)
calculator.fit(pd.read_parquet(rows_path, columns=[*features, "day"]))
with open(calculator_path, "wb") as file:
    pickle.dump(calculator, file)
"""
_NANNYML_CALCULATE_SCRIPT = """
import pickle, sys, pandas as pd
rows_path, calculator_path, *features = sys.argv[1:]
with open(calculator_path, "rb") as file:
    pickle.load(file).calculate(pd.read_parquet(rows_path, columns=[*features, "day"])).to_df()
"""


def measure_label_join(workloads: Workloads) -> None:
    """Run `loss` on 1 million rows, whose labels are in another file and in another order."""
    data_directory = workloads.ensure_path("join", _write_join_files)
    # `python -m` searches the working directory first, so `cwd` selects the version.
    checkouts = {
        "current": REPOSITORY_ROOT,
        "released": workloads.ensure_path("0.1.0", _export_first_release),
    }
    for version, checkout in checkouts.items():
        command = [*CLI_COMMAND, "fit", "--model", workloads.ensure_model()]
        command += ["--data", workloads.ensure_reference_rows()]
        command += ["--period-column", "day", "--label-column", "label"]
        command += ["--out", workloads.directory / f"loss-{version}"]
        measure_process(command, repeats=1, cwd=checkout)
    for case in ("clean", "faulty"):
        usages = {}
        for version, checkout in checkouts.items():
            command = [*CLI_COMMAND, "loss", "--reference", workloads.directory / f"loss-{version}"]
            command += ["--data", data_directory / f"{case}.parquet"]
            command += ["--labels", data_directory / "labels.parquet"]
            command += ["--label-column", "label", "--id-column", "id"]
            command += ["--out", workloads.clear_directory("loss")]
            usages[version] = measure_process(command, repeats=2, cwd=checkout)
        label = f"loss, 1 million joined rows, {case}, against 0.1.0"
        print_process_speedup(label, usages["current"], usages["released"], target=2.5)


def measure_backtest(workloads: Workloads) -> None:
    """Evaluate 365 days. Neither library's fit is timed."""
    data_path = workloads.ensure_path(
        "year.parquet", lambda path: make_served_days(0, 365, seed=2).to_parquet(path)
    )
    command = [*CLI_COMMAND, "backtest", "--reference", workloads.ensure_reference()]
    command += ["--data", data_path, "--period-column", "day"]
    command += ["--out", workloads.clear_directory("backtest")]
    usage = measure_process(command)
    label = "backtest, 365 days of 1,000 rows"
    python = os.environ.get("PEERS_PYTHON")
    if not python:
        print_result(label, f"{usage.seconds:.3g} s; set PEERS_PYTHON to compare it with NannyML")
        return

    def run_nannyml(script: str, rows_path: Path, calculator_path: Path) -> ProcessUsage:
        command = [python, "-W", "ignore", "-c", script, rows_path, calculator_path, *FEATURES]
        env = os.environ | {"NML_DISABLE_USAGE_LOGGING": "1"}
        return measure_process(command, repeats=1, env=env)

    calculator_path = workloads.ensure_path(
        "nannyml.pickle",
        lambda path: run_nannyml(_NANNYML_FIT_SCRIPT, workloads.ensure_reference_rows(), path),
    )
    peer_usage = run_nannyml(_NANNYML_CALCULATE_SCRIPT, data_path, calculator_path)
    print_process_speedup(f"{label}, against NannyML", usage, peer_usage, target=10)


def _write_join_files(directory: Path) -> None:
    directory.mkdir()
    rows = make_served_rows(1_000_000, seed=3)
    rows["id"] = "order-" + pd.Series(rows.index).astype(str)
    labels = rows[["id", "label"]].sample(frac=1, random_state=0)
    labels.to_parquet(directory / "labels.parquet", index=False)
    features = rows[["id", *FEATURES]]
    features.to_parquet(directory / "clean.parquet")
    features.assign(x0=-rows.x0).to_parquet(directory / "faulty.parquet")


def _export_first_release(directory: Path) -> None:
    command = ["git", "archive", _FIRST_RELEASE_COMMIT, "swift_airflow"]
    content = subprocess.check_output(command, cwd=REPOSITORY_ROOT)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory, filter="data")
    compile_bytecode(directory)
