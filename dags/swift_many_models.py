"""Monitor many models in one DAG. A broken column sends one email, which lists them."""

from airflow.sdk import DAG

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_task_group

ROOT = "{{ var.value.swift_root }}"
SEGMENTS_BY_CHANNEL = {"online": ["channel"], "branch": []}

configs = [
    MonitorConfig(
        name=f"credit_{channel}",
        model_path=ROOT + "/models/credit.json",
        # The glob selects this model's files in each day's directory.
        data_path=ROOT + "/data/dt={period:%Y-%m-%d}/" + channel + "*",
        reference_data_path=f"{ROOT}/reference_data/*/{channel}*",
        output_path=ROOT + "/monitor",
        segment_by=segments,
        alert_email="ml-oncall@example.com",
        column_owners={"annual_income": "payroll-data@example.com"},
    )
    for channel, segments in SEGMENTS_BY_CHANNEL.items()
]

with DAG("swift_many_models", schedule=None, default_args={"retries": 2}, doc_md=__doc__):
    for config in configs:
        build_monitor_task_group(config)
