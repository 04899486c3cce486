"""The plugin's queries, on a real Airflow database in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DAG_SOURCE = """
from airflow.sdk import DAG, task_group
from swift_airflow.operators import ScoreDriftOperator, build_action_params


class StubScoreOperator(ScoreDriftOperator):
    def run_workflow(self, workspace, context):
        summary = {"report_path": None, "status": "ok", "model": "churn", "day": "2027-01-05"}
        context["ti"].xcom_push(key="summary", value=summary)


PATHS = {"reference_path": "r", "batch_path": "b", "output_path": "o"}

with DAG("looped") as looped:

    @task_group
    def body():
        StubScoreOperator(task_id="score", **PATHS)

    body.loop(max_iterations=2)

with DAG("hourly", schedule="@hourly", params=build_action_params()) as hourly:
    StubScoreOperator(task_id="score", history_path="{{ var.value.root }}/drift", **PATHS)
"""


@pytest.mark.integration
def test_queries_find_looped_hourly_and_displaced_results(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "stubs.py").write_text(DAG_SOURCE)
    environment = os.environ | {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    command = [sys.executable, Path(__file__).with_name("check_plugin_database.py")]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
