"""Run DAGs in this process, as `airflow dags test` does, and print each run's tasks as JSON."""

import json
import os
import sys
from datetime import datetime
from typing import Any, cast
from unittest.mock import patch

from airflow.dag_processing.dagbag import DagBag
from airflow.sdk import DAG, conf


def main(runs: list[dict[str, Any]]) -> None:
    """Execute `runs`. Each has a `dag_id`, and optionally `conf`, `logical_date`, `env` and `omit`.

    `omit` is a pattern of task IDs, which are marked as successful without running.
    """
    outcomes = []
    for run in runs:
        logical_date = run.get("logical_date") and datetime.fromisoformat(run["logical_date"])
        # A run writes its conf into the DAG's params, so each run loads the file again.
        path = f"{conf.get('core', 'dags_folder')}/{run['dag_id']}.py"
        dag = cast(DAG, DagBag(path).dags[run["dag_id"]])
        with patch.dict(os.environ, run.get("env", {})):
            dag_run = dag.test(
                run_conf=run.get("conf"),
                logical_date=logical_date,
                mark_success_pattern=run.get("omit"),
            )
        tasks = {
            f"{task.task_id}[{task.map_index}]".removesuffix("[-1]"): [task.state, task.try_number]
            for task in dag_run.get_task_instances()
        }
        outcomes.append({"run_id": dag_run.run_id, "state": dag_run.state, "tasks": tasks})
    print("\n" + json.dumps(outcomes))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
