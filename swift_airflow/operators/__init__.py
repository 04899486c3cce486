"""Airflow operators, a sensor, macros, callbacks, and the builders of a monitor's DAG.

Airflow parses DAG files continuously, so this package imports numerical libraries only in
functions that run in a task.
"""

from swift_airflow.operators.action_params import build_action_params
from swift_airflow.operators.assets import EmitResultOperator, build_result_asset
from swift_airflow.operators.compare import CompareModelsOperator
from swift_airflow.operators.days import partition_day
from swift_airflow.operators.deadlines import build_deadline_alert
from swift_airflow.operators.exceptions import (
    BadInput,
    DriftDetected,
    InsufficientData,
    LossDegraded,
    VerdictFailure,
)
from swift_airflow.operators.fit import FitReferenceOperator
from swift_airflow.operators.monitor_dag import build_monitor_dag, build_monitor_task_group
from swift_airflow.operators.notifications import AlertNotifier, email_alert
from swift_airflow.operators.periods import partition_period
from swift_airflow.operators.score import ScoreDriftOperator, ScoreLossOperator
from swift_airflow.operators.sensor import PartitionSensor
from swift_airflow.operators.transform import (
    PlanShardsOperator,
    TransformBatchOperator,
    TransformShardOperator,
    sharded_drift_group,
)

__all__ = [
    "AlertNotifier",
    "BadInput",
    "CompareModelsOperator",
    "DriftDetected",
    "EmitResultOperator",
    "FitReferenceOperator",
    "InsufficientData",
    "LossDegraded",
    "PartitionSensor",
    "PlanShardsOperator",
    "ScoreDriftOperator",
    "ScoreLossOperator",
    "TransformBatchOperator",
    "TransformShardOperator",
    "VerdictFailure",
    "build_action_params",
    "build_deadline_alert",
    "build_monitor_dag",
    "build_monitor_task_group",
    "build_result_asset",
    "email_alert",
    "partition_day",
    "partition_period",
    "sharded_drift_group",
]
