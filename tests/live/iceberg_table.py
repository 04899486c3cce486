"""The catalog and the table of the example DAG swift_iceberg, and the check of its runs."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from stack.instance import BUCKET

from swift_airflow.demo.dataset import LABEL_COLUMN, generate_applications

DAYS = pd.date_range("2025-02-10", periods=30, tz="America/New_York")
CLEAN_DAY, FAULTY_DAY = (f"{day:%Y-%m-%d}" for day in DAYS[-2:])


def generate_day(index):
    rows = generate_applications(index, 1000).drop(columns=LABEL_COLUMN)
    minutes = np.linspace(0, 23 * 60 - 1, len(rows)).round()  # One of the days has 23 hours.
    applied_at = (DAYS[index] + pd.to_timedelta(minutes, "min")).tz_convert("UTC").as_unit("us")
    return rows.assign(applied_at=applied_at).astype({"purpose": str, "channel": str})


def create_iceberg_runs(airflow):
    """Write an unpartitioned table to the instance's bucket, and return two runs for `run_dags`."""
    uri = f"sqlite:///{airflow.servers.directory}/catalog.db"
    settings = airflow.s3_settings
    properties = {
        "warehouse": f"s3://{BUCKET}/warehouse",
        "s3.endpoint": settings["endpoint_url"],
        "s3.region": settings["region_name"],
        "s3.access-key-id": settings["aws_access_key_id"],
        "s3.secret-access-key": settings["aws_secret_access_key"],
    }
    days = list(map(generate_day, range(len(DAYS))))
    days[-1]["annual_income"] /= 1000
    rows = pa.Table.from_pandas(pd.concat(days), preserve_index=False)
    with SqlCatalog("lake", uri=uri, **properties) as catalog:
        catalog.create_namespace("credit")
        catalog.create_table("credit.applications", rows.schema).append(rows)
    # The connection has no S3 settings, so the files are read through aws_default.
    env = {"AIRFLOW_CONN_LAKE": json.dumps({"conn_type": "generic", "host": uri})}
    return [
        {"dag_id": "swift_iceberg", "conf": {"day": day}, "env": env}
        for day in (CLEAN_DAY, FAULTY_DAY)
    ]


def check_iceberg_runs(airflow, clean_run, faulty_run):
    assert (clean_run["state"], faulty_run["state"]) == ("success", "failed")
    clean = airflow.read_result(f"credit_iceberg/drift/dt={CLEAN_DAY}")
    faulty = airflow.read_result(f"credit_iceberg/drift/dt={FAULTY_DAY}")
    assert (clean["status"], clean["rows"]) == ("ok", len(generate_day(len(DAYS) - 2)))
    assert (faulty["status"], faulty["rows"]) == ("drift", len(generate_day(len(DAYS) - 1)))
    assert faulty["drifted_features"] == ["annual_income"]
