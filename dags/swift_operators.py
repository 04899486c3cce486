"""Fit, transform and score with the three operators, which pass their paths through XCom."""

from airflow.sdk import DAG, Param

from swift_airflow.operators import (
    FitReferenceOperator,
    ScoreDriftOperator,
    TransformBatchOperator,
    build_action_params,
    email_alert,
    partition_day,
)

ROOT = "{{ var.value.swift_root }}"
DAY = "dt={{ partition_day(dag_run, params) }}"

with DAG(
    "swift_operators",
    schedule=None,
    params={
        "day": Param(None, type=["null", "string"], format="date"),
        "accept": Param(None, type=["null", "array"]),
        **build_action_params(),
    },
    user_defined_macros={"partition_day": partition_day},
    default_args={"retries": 2, "on_failure_callback": email_alert("ml-oncall@example.com")},
    doc_md=__doc__,
):
    # This is a no-op unless the model or its reference data has changed.
    fit = FitReferenceOperator(
        task_id="fit",
        model_path=f"{ROOT}/models/credit.json",
        data_path=f"{ROOT}/reference_data",  # Its dt=... directories are the periods.
        output_path=f"{ROOT}/monitor/operators/reference",
    )
    transform = TransformBatchOperator(
        task_id="transform",
        reference_path=fit.output,
        data_path=f"{ROOT}/data/{DAY}",
        output_path=f"{ROOT}/monitor/operators/batches/{DAY}",
    )
    ScoreDriftOperator(
        task_id="score",
        reference_path=fit.output,
        batch_path=transform.output,
        output_path=f"{ROOT}/monitor/operators/drift/{DAY}",
        history_path=f"{ROOT}/monitor/operators/drift",
        accept="{{ params.accept or '' }}",
    )
