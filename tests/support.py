"""Small data sets and models that many tests share."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost as xgb

from swift_airflow import SwiftError
from swift_airflow.core.settings import FitSettings
from swift_airflow.models.conversion import convert_model
from swift_airflow.parsing.features import assign_buckets
from swift_airflow.workflows.evaluate_drift import score_partition
from swift_airflow.workflows.fit import run_fit
from swift_airflow.workflows.in_memory import stream_frame
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace

CITIES = ["007", "Bern", "NA", "Oslo"]


@contextmanager
def raises_code(code, error_class=SwiftError, mentions=()):
    """Expect an error with this code, whose message holds each name or value in `mentions`."""
    with pytest.raises(error_class) as caught:
        yield caught
    assert caught.value.code == code, f"{caught.value.code}: {caught.value}"
    for value in mentions:
        assert str(value) in str(caught.value)


def make_customers(row_count, seed=0):
    """Return features and labels. The model does not use "flat", which is constant."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "income": rng.normal(50, 10, row_count).round(2),
            "age": rng.integers(18, 80, row_count),
            "debt": np.where(
                rng.random(row_count) < 0.1, np.nan, rng.gamma(2, 2, row_count).round(2)
            ),
            "city": pd.Categorical(rng.choice(CITIES, row_count), CITIES),
            "member": rng.random(row_count) < 0.4,
            "flat": 1.0,
        }
    )
    margin = (
        (X.income - 50) / 7
        + (X.age - 50) / 25
        - X.debt.fillna(9) / 4
        + 1.5 * (X.city == "007")
        + X.member
    )
    return X, (margin + rng.logistic(size=row_count) > 0).astype(int)


def write_partition(root_directory, day, row_count=500, **changes):
    X, y = make_customers(row_count, day)
    directory = root_directory / "data" / f"dt=2027-01-{day:02}"
    directory.mkdir(parents=True, exist_ok=True)
    X.assign(y=y, id=X.index, **changes).to_parquet(directory / "a.parquet")
    return directory


def train_classifier(X, y, **parameters):
    settings = {"n_estimators": 30, "max_depth": 3, "enable_categorical": True, "n_jobs": 1}
    return xgb.XGBClassifier(**settings | parameters).fit(X, y)


def make_normal_frame(row_count, column_count, seed=0):
    values = np.random.default_rng(seed).normal(size=(row_count, column_count))
    return pd.DataFrame(values, columns=[f"x{index}" for index in range(column_count)])


def read_and_bucketize(model, X):
    """Return the converted model, and the rows' bucket indices."""
    table = pa.Table.from_pandas(X, preserve_index=False)
    converted = convert_model(model, table)
    return converted, compute_bucket_indices(converted, X)


def compute_bucket_indices(model, X):
    return np.array(
        [assign_buckets(buckets, X[buckets.name]) for buckets in model.columns.used_bucket_sets]
    )


def compute_margins(monitor, X):
    """Compute the margins as a fitted monitor does, from its own reading of X."""
    model = monitor.reference_.model
    stream = stream_frame(monitor.reference_, X)
    return np.concatenate(
        [model.forest.compute_margins(chunk.find_buckets(model)) for chunk in stream]
    )


def fit_from_files(
    model_path, data_path, output_path, period_column=None, label_column=None, **settings
):
    paths = model_path, data_path, output_path
    return run_fit(Workspace(), *paths, period_column, label_column, FitSettings(**settings)).path


def score_files(reference_path, data_path, output_path=None, history_path=None, **changes):
    return score_partition(
        Workspace(), reference_path, data_path, OutputConfig(output_path, history_path), changes
    )


def summarize_result(result):
    """Return the fields that must not depend on how the rows were stored."""
    columns = [*result.features, result.prediction]
    return (
        result.status,
        result.rows,
        [(column.name, column.score, column.p_value) for column in columns],
    )


def get_features_by_name(result):
    return {feature.name: feature for feature in result.features}


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "swift_airflow", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return CliResult(process.returncode, process.stdout, process.stderr)
