"""Monitor the credit model's drift each day, and its loss as the labels arrive.

To dismiss, silence or accept a failure, trigger this DAG with its `day` and an action.
"""

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_dag

ROOT = "{{ var.value.swift_root }}"

credit = MonitorConfig(
    name="credit",
    model_path=ROOT + "/models/credit.json",
    data_path=ROOT + "/data/dt={period:%Y-%m-%d}",
    output_path=ROOT + "/monitor",
    labels_path=ROOT + "/labels/dt={period:%Y-%m-%d}",
    label_column="defaulted",
    id_column="application_id",
    segment_by=["channel"],  # The overall statistics can hide a fault in one channel.
    alert_email="ml-oncall@example.com",
)
build_monitor_dag(credit, doc_md=__doc__)
