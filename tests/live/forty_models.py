"""Forty models that read one table. A test copies this file to a DAG directory of its own."""

import os

from airflow.sdk import DAG

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_task_group

ROOT = os.environ["FORTY_MODELS_ROOT"]

configs = [
    MonitorConfig(
        name=f"churn_{index:02}",
        model_path=f"{ROOT}/models/{index}.json",
        data_path=ROOT + "/data/dt={period}",
        output_path=f"{ROOT}/monitor",
        alert_email="churn-oncall@example.com",
        column_owners={"income": "payroll@example.com"},
    )
    for index in range(40)
]
with DAG("forty_models"):
    for config in configs:
        build_monitor_task_group(config)
