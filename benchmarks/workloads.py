"""The input files of the process benchmarks. Each is generated when a section first needs it."""

import compileall
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.synthetic_data import make_data, train_standard_model
from swift_airflow import SWIFTMonitor
from swift_airflow.workflows.evaluate_drift import score_partition
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace

CLI_COMMAND: list[object] = [sys.executable, "-m", "swift_airflow"]
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
FEATURES = [f"x{index}" for index in range(30)]
SMALL_DAY_ROW_COUNT = 1000
REFERENCE_DAY_COUNT = 60
_REGIONS = pd.Index([f"region {index}" for index in range(20)])
_FIRST_DAY = date(2025, 1, 1)


class Workloads:
    """Generates files on demand. Each `ensure_` method returns the path of its files.

    :param directory: Holds the files. Those from an earlier run are reused.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @property
    def airflow_environment(self) -> dict[str, str]:
        """The current environment, with an AIRFLOW_HOME that is not the user's."""
        return os.environ | {"AIRFLOW_HOME": str(self.directory / "airflow")}

    def clear_directory(self, name: str) -> Path:
        """Delete the subdirectory `name`, if it exists, and return its path."""
        with suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(self.directory / name)
        return self.directory / name

    def ensure_path(self, name: str, write: Callable[[Path], object]) -> Path:
        """Call `write` with the path of `name`, unless an earlier call completed."""
        marker_path = self.directory / f"{name}.done"
        if not marker_path.exists():
            write(self.clear_directory(name))
            marker_path.touch()
        return self.directory / name

    def ensure_model(self) -> Path:
        return self.ensure_path("model.json", lambda path: train_standard_model().save_model(path))

    def ensure_reference_rows(self) -> Path:
        def write_rows(path: Path) -> None:
            make_served_days(-REFERENCE_DAY_COUNT, REFERENCE_DAY_COUNT, seed=0).to_parquet(path)

        return self.ensure_path("reference.parquet", write_rows)

    def ensure_reference(self, segmented: bool = False) -> Path:
        """Fit with periods, labels and logged predictions, which enables every check."""

        def fit_reference(path: Path) -> None:
            rows = pd.read_parquet(self.ensure_reference_rows())
            monitor = SWIFTMonitor(
                train_standard_model(),
                prediction_column="score",
                segment_by=["region"] if segmented else [],
            )
            monitor.fit(rows, rows.label, rows.day).save(path)

        return self.ensure_path(f"reference-{segmented}", fit_reference)

    def ensure_large_day(self) -> Path:
        """Write 10 files of 1 million rows each."""

        def write_files(directory: Path) -> None:
            directory.mkdir()
            for index in range(10):
                rows = make_served_rows(1_000_000, seed=10 + index)
                rows.drop(columns="label").to_parquet(directory / f"{index}.parquet")

        return self.ensure_path("large", write_files)

    def ensure_small_day(self, day_index: int) -> Path:
        def write_rows(path: Path) -> None:
            rows = make_served_rows(SMALL_DAY_ROW_COUNT, seed=1000 + day_index)
            rows.drop(columns="label").to_parquet(path)

        return self.ensure_path(f"small-{day_index}.parquet", write_rows)

    def ensure_history(self, day_count: int, segmented: bool = False) -> Path:
        """Score `day_count` small days, each with the earlier ones as its history."""

        def score_days(history_path: Path) -> None:
            workspace = Workspace()
            reference_path = self.ensure_reference(segmented)
            for index in range(day_count):
                day = format_day(index)
                output = OutputConfig(history_path / f"dt={day}", history_path, day)
                score_partition(workspace, reference_path, self.ensure_small_day(index), output, {})

        return self.ensure_path(f"history-{day_count}-{segmented}", score_days)


def compile_bytecode(checkout_directory: Path) -> None:
    """Compile the package, as an installer would, so that no timed process compiles it."""
    compileall.compile_dir(checkout_directory / "swift_airflow", quiet=1)


def format_day(day_index: int) -> str:
    """Return a day's ISO date. Monitored days start at 0, and reference days are negative."""
    return (_FIRST_DAY + timedelta(day_index)).isoformat()


def make_served_rows(row_count: int, seed: int) -> pd.DataFrame:
    """Generate the features, a region, the logged prediction ("score") and the label."""
    X, target = make_data(row_count, seed=seed)
    region_indices = np.random.default_rng([seed, 1]).integers(len(_REGIONS), size=row_count)
    return X.assign(
        region=_REGIONS[region_indices],
        score=train_standard_model().predict_proba(X)[:, 1],
        label=(target > 0).astype(int),
    )


def make_served_days(first_index: int, day_count: int, seed: int) -> pd.DataFrame:
    """Generate consecutive small days as one frame, with a `day` column."""
    dates = [format_day(index) for index in range(first_index, first_index + day_count)]
    days = np.repeat(dates, SMALL_DAY_ROW_COUNT)
    return make_served_rows(len(days), seed).assign(day=days)
