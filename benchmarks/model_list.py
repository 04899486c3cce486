"""The time to build the plugin's model list, for 100 models that have each run daily for a year.

Each model has a DAG with a drift task and a loss task. The database is Airflow 3.4's, on SQLite.
Airflow reads its configuration on import, so only a subprocess with its own home imports it.
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

MODEL_COUNT = 100
DAY_COUNT = 365
TASK_IDS = ("drift", "loss")
DAG_SOURCE = f"""
from airflow.sdk import DAG
from swift_airflow.operators import ScoreDriftOperator, ScoreLossOperator

paths = dict(reference_path="r", output_path="o")
for index in range({MODEL_COUNT}):
    with DAG(f"model_{{index}}", schedule="@daily", is_paused_upon_creation=False):
        ScoreDriftOperator(task_id="drift", batch_path="b", **paths)
        ScoreLossOperator(task_id="loss", data_path="d", label_column="y", **paths)
"""


def measure_model_list() -> None:
    """Create a temporary Airflow home with the DAGs, and run this module in it."""
    with tempfile.TemporaryDirectory() as airflow_home:
        Path(airflow_home, "dags").mkdir()
        Path(airflow_home, "dags", "models.py").write_text(DAG_SOURCE)
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        env |= {"AIRFLOW_HOME": airflow_home, "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
        for arguments in (["db", "migrate"], ["dags", "reserialize"]):
            command = [sys.executable, "-m", "airflow", *arguments]
            subprocess.run(command, env=env, check=True, capture_output=True)
        subprocess.run([sys.executable, "-m", "benchmarks.model_list"], env=env, check=True)


def populate_database() -> None:
    """Insert every model's DAG runs, task instances and summary XComs."""
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.xcom import XComModelV2
    from airflow.utils.session import create_session
    from sqlalchemy import insert

    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    dag_runs = []
    task_instances = []
    xcoms = []
    for age_in_days in reversed(range(DAY_COUNT)):
        run_time = midnight - timedelta(age_in_days)
        for index in range(MODEL_COUNT):
            run: dict[str, object] = {
                "dag_id": f"model_{index}",
                "run_id": f"scheduled__{run_time:%F}",
                "state": "success",
            }
            schedule = {"run_type": "scheduled", "run_after": run_time, "logical_date": run_time}
            dag_runs.append(run | schedule)
            summary = {
                "report_path": "s3://ml-data/monitor/report.html",
                "status": "ok" if (age_in_days + index) % 40 else "drift",
                "model": run["dag_id"],
                "day": f"{run_time - timedelta(1):%F}",
                "message": "As long as a real summary. " * 40,
            }
            for task_id in TASK_IDS:
                key = uuid.uuid4()
                task_instances.append(run | {"id": key, "task_id": task_id, "pool": "default_pool"})
                xcom = {"task_instance_id": key, "key": "summary", "timestamp": run_time}
                xcoms.append(xcom | {"value": summary})
    with create_session() as session:
        connection = session.connection()
        connection.execute(insert(DagRun).values(log_template_id=1), dag_runs)
        connection.execute(insert(TaskInstance), task_instances)
        connection.execute(insert(XComModelV2), xcoms)


def measure_page_loads() -> None:
    from swift_airflow.plugin import database, pages
    from swift_airflow.plugin.monitors import RECENT_DAY_COUNT, load_monitors

    for ordinal in ("first", "second", "third"):
        start = time.perf_counter()
        cpu_start = time.process_time()
        monitors = load_monitors(database.list_monitoring_dags())
        page = pages.render_model_list(monitors)
        result_count = sum(len(monitor.results) for monitor in monitors)
        assert result_count == MODEL_COUNT * len(TASK_IDS) * RECENT_DAY_COUNT
        print(
            f"The {ordinal} page load: {time.perf_counter() - start:.2f} s, "
            f"{time.process_time() - cpu_start:.2f} s of CPU, {len(page) / 1000:.0f} kB"
        )


if __name__ == "__main__":
    populate_database()
    measure_page_loads()
