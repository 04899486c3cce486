"""Seed the demo's bucket through the Airflow connection, and print the monitored days as JSON.

The arguments are the steps to run:
  data     write the model and its data
  hours    write the last week's hourly partitions
  history  fit and evaluate every day in this process, to simulate weeks of runs
  examples give the other daily examples a history, without which the season fails them
  runs     queue the last week on the scheduler, to create its DAG runs, logs and emails
"""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import asdict, replace
from typing import Any

from swift_airflow import MonitorConfig
from swift_airflow.config import PATH_FIELDS, parse_containing_period
from swift_airflow.core.settings import FitSettings
from swift_airflow.demo.dataset import (
    DemoDay,
    list_monitored_days,
    write_dataset,
    write_hourly_dataset,
)
from swift_airflow.operators.connection import build_filesystem
from swift_airflow.parsing.path_templates import fill_path
from swift_airflow.workflows.evaluate_drift import score_batches, score_partition
from swift_airflow.workflows.fit import run_fit
from swift_airflow.workflows.monitors.fit import fit_monitor
from swift_airflow.workflows.monitors.loss import update_losses
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace

CREDIT_DAG = "swift_credit"
_QUEUED_DAY_COUNT = 7
_ROOT = "{{ var.value.swift_root }}"


def create_bucket(root: str) -> None:
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    hook = S3Hook()
    bucket = root.removeprefix("s3://").partition("/")[0]
    if not hook.check_for_bucket(bucket):
        hook.create_bucket(bucket)


def run_airflow(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "airflow", *arguments], check=True)


def queue_last_week(days: list[DemoDay]) -> None:
    # The last day is yesterday, for which the timetable creates a run.
    dates = ["--from-date", days[-_QUEUED_DAY_COUNT].name, "--to-date", days[-2].name]
    run_airflow("backfill", "create", "--dag-id", CREDIT_DAG, "--max-active-runs", "1", *dates)
    run_conf = json.dumps({"day": days[-2].name})
    run_airflow("dags", "trigger", "swift_many_models", "--conf", run_conf)


def load_example(dag_id: str, name: str) -> Any:
    """Return a variable of an example DAG's file."""
    from airflow.sdk import conf

    return runpy.run_path(f"{conf.get('core', 'dags_folder')}/{dag_id}.py")[name]


def render_root(config: MonitorConfig, root: str) -> MonitorConfig:
    """Replace the examples' Jinja expression with `root`."""
    paths = {name: path for name in PATH_FIELDS if (path := getattr(config, name))}
    return replace(config, **{name: path.replace(_ROOT, root) for name, path in paths.items()})


def seed_example_histories(workspace: Workspace, root: str, days: list[DemoDay]) -> None:
    """Score every day for the daily examples other than the credit DAG."""

    def score_days(reference_path: str, data_template: str, history_path: str) -> None:
        for day in days:
            data_path = fill_path(data_template, parse_containing_period(day.name, "daily", None))
            output = OutputConfig(f"{history_path}/dt={day.name}", history_path)
            score_partition(workspace, reference_path, data_path, output, {})

    examples = [*load_example("swift_many_models", "configs"), load_example("swift_gate", "gate")]
    for config in (render_root(example, root) for example in examples):
        reference = fit_monitor(workspace, config, config.parse_period(days[0].name))
        # The gate's staged rows are the served ones.
        data_template = config.data_path.replace("/staging/", "/data/")
        score_days(reference.path, data_template, config.get_history_path("drift"))
    paths = ("models/credit.json", "reference_data", "monitor/operators/reference")
    model_path, data_path, output_path = (f"{root}/{path}" for path in paths)
    reference = run_fit(workspace, model_path, data_path, output_path, None, None, FitSettings())
    for name in ("operators", "sharded"):
        score_days(reference.path, f"{root}/data/dt={{period}}", f"{root}/monitor/{name}/drift")


def evaluate_days(workspace: Workspace, config: MonitorConfig, days: list[DemoDay]) -> None:
    """Do what the monitor's DAG does on each of these days."""
    periods = [config.parse_period(day.name) for day in days]
    reference_path = fit_monitor(workspace, config, periods[0]).path
    for period in periods:
        data_path = fill_path(config.data_path, period)
        batch_path = fill_path(config.get_output_template("batches"), period)
        transform_partition(workspace, reference_path, data_path, batch_path, config.write_rows)
        output_path = fill_path(config.get_output_template("drift"), period)
        output = OutputConfig(output_path, config.get_history_path("drift"))
        score_batches(workspace, reference_path, [batch_path], output, {})
        update_losses(workspace, config, period, OutputConfig(), {}, include_earlier=False)


def main(steps: list[str]) -> None:
    root = os.environ["AIRFLOW_VAR_SWIFT_ROOT"]
    days = list_monitored_days()
    workspace = Workspace(build_filesystem("aws_default"))
    if "data" in steps:
        create_bucket(root)
        days = write_dataset(workspace.filesystem, root, serves_reference=True)
    if "hours" in steps:
        write_hourly_dataset(workspace.filesystem, root)
    if "history" in steps:
        evaluate_days(workspace, render_root(load_example(CREDIT_DAG, "credit"), root), days)
    if "examples" in steps:
        seed_example_histories(workspace, root, days)
    if "runs" in steps:
        queue_last_week(days)
    print(json.dumps([asdict(day) for day in days]))


if __name__ == "__main__":
    main(sys.argv[1:])
