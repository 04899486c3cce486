"""Evaluate a partition that is too large for one task, in shards on several workers."""

from airflow.sdk import DAG, Param

from swift_airflow.operators import (
    FitReferenceOperator,
    build_action_params,
    email_alert,
    partition_day,
    sharded_drift_group,
)

ROOT = "{{ var.value.swift_root }}"
DAY = "dt={{ partition_day(dag_run, params) }}"

with DAG(
    "swift_sharded",
    schedule=None,
    params={
        "day": Param(None, type=["null", "string"], format="date"),
        "shards": Param(8, type="integer", minimum=1),
        **build_action_params(),
    },
    user_defined_macros={"partition_day": partition_day},
    default_args={"retries": 2, "on_failure_callback": email_alert("ml-oncall@example.com")},
    doc_md=__doc__,
):
    fit = FitReferenceOperator(
        task_id="fit",
        model_path=f"{ROOT}/models/credit.json",
        data_path=f"{ROOT}/reference_data",
        output_path=f"{ROOT}/monitor/operators/reference",  # Shared with swift_operators.
    )
    sharded_drift_group(
        "drift",
        reference_path=fit.output,
        data_path=f"{ROOT}/data/{DAY}",
        batch_path=f"{ROOT}/monitor/sharded/batches/{DAY}",
        output_path=f"{ROOT}/monitor/sharded/drift/{DAY}",
        history_path=f"{ROOT}/monitor/sharded/drift",
        shards="{{ params.shards }}",
    )
