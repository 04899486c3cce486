"""A DAG with a mapped subclass of a score operator, which the examples do not cover."""

from airflow.sdk import DAG

from swift_airflow.operators import ScoreDriftOperator

MONITOR = "{{ var.value.swift_root }}/monitor"


class CustomScoreOperator(ScoreDriftOperator):
    pass


with DAG("secret_project", schedule=None, params={"day": ""}):
    CustomScoreOperator.partial(
        task_id="score",
        reference_path=f"{MONITOR}/credit/reference",
        batch_path=MONITOR + "/credit/batches/dt={{ params.day }}",
        output_path=MONITOR + "/secret/{{ ti.map_index }}/dt={{ params.day }}",
    ).expand(sensitivity=[0.5])
