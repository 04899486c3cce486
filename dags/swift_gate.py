"""Score a day in a batch, and publish the predictions only if the monitor passes them.

After a failure, repair the data and clear the run, or trigger it with `day` and an action.
"""

import io

from airflow.sdk import DAG, task

from swift_airflow import MonitorConfig
from swift_airflow.operators import build_monitor_task_group

ROOT = "{{ var.value.swift_root }}"
DAY = "dt={{ partition_period(dag_run, params) }}"  # The task group adds this macro to the DAG.

gate = MonitorConfig(
    name="credit_gate",
    model_path=ROOT + "/models/credit.json",
    data_path=ROOT + "/staging/dt={period:%Y-%m-%d}",
    # Without it, the reference would be the earlier days in staging/, and the demo has none.
    reference_data_path=ROOT + "/reference_data",
    output_path=ROOT + "/monitor",
    alert_email="ml-oncall@example.com",
)


@task
def score_batch(model_path: str, data_path: str, staging_path: str) -> None:
    """Write the rows with their predictions. Replace this with your scoring job."""
    import pandas as pd
    import xgboost
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    hook = S3Hook()

    def read_object(bucket: str, key: str) -> bytes:
        return hook.get_key(key, bucket).get()["Body"].read()

    model = xgboost.XGBClassifier(enable_categorical=True)
    model.load_model(bytearray(read_object(*hook.parse_s3_url(model_path))))
    bucket, prefix = hook.parse_s3_url(f"{data_path}/")
    keys = [key for key in hook.list_keys(bucket, prefix) if key.endswith(".parquet")]
    rows = pd.concat(pd.read_parquet(io.BytesIO(read_object(bucket, key))) for key in keys)
    rows["prediction"] = model.predict_proba(rows[model.feature_names_in_])[:, 1]
    hook.load_bytes(rows.to_parquet(index=False), f"{staging_path}/part-0.parquet", replace=True)
    hook.load_bytes(b"", f"{staging_path}/_SUCCESS", replace=True)


@task
def publish_batch(staging_path: str, published_path: str) -> None:
    """Copy the predictions to where their consumers read them."""
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    S3Hook().copy_object(f"{staging_path}/part-0.parquet", f"{published_path}/part-0.parquet")


with DAG("swift_gate", schedule=None, default_args={"retries": 2}, doc_md=__doc__):
    staging_path = f"{ROOT}/staging/{DAY}"
    (
        score_batch(f"{ROOT}/models/credit.json", f"{ROOT}/data/{DAY}", staging_path)
        >> build_monitor_task_group(gate)
        >> publish_batch(staging_path, f"{ROOT}/published/{DAY}")
    )
