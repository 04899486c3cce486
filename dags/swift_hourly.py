"""Monitor hourly partitions. An hour is compared with the like hours of earlier days."""

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_dag

ROOT = "{{ var.value.swift_root }}"

credit_hourly = MonitorConfig(
    name="credit_hourly",
    model_path=ROOT + "/models/credit.json",
    data_path=ROOT + "/hourly/dt={period:%Y-%m-%d}/hour={period:%H}",
    output_path=ROOT + "/monitor",
    frequency="hourly",
    timezone="UTC",
    alert_email="ml-oncall@example.com",
)
build_monitor_dag(
    credit_hourly,
    dag_id="swift_hourly",
    task_arguments={"wait": {"deferrable": True}},  # Waits in the triggerer, without a worker.
    is_paused_upon_creation=True,
    doc_md=__doc__,
)
