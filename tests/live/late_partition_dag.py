"""A monitor whose sensor waits in the triggerer, past a short deadline."""

from datetime import timedelta

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_dag

ROOT = "{{ var.value.swift_root }}"

config = MonitorConfig(
    name="late",
    model_path=ROOT + "/models/credit.json",
    data_path=ROOT + "/late/dt={period}",
    output_path=ROOT + "/monitor",
    alert_email="late@example.com",
)
build_monitor_dag(
    config,
    schedule=None,
    deadline=timedelta(seconds=5),
    task_arguments={"wait": {"deferrable": True, "poke_interval": 1}},
)
