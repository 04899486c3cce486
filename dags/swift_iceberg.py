"""Monitor an Iceberg table through its catalog, which the Airflow connection `lake` describes.

A day is selected by a timestamp column, so the table need not be partitioned by day.
"""

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_dag

ROOT = "{{ var.value.swift_root }}"

credit_iceberg = MonitorConfig(
    name="credit_iceberg",
    model_path=ROOT + "/models/credit.json",
    data_path="iceberg://lake/credit.applications/applied_at={period:%Y-%m-%d}",
    output_path=ROOT + "/monitor",
    timezone="America/New_York",  # A day is from midnight to midnight in this zone.
    alert_email="ml-oncall@example.com",
)
build_monitor_dag(
    credit_iceberg, dag_id="swift_iceberg", is_paused_upon_creation=True, doc_md=__doc__
)
