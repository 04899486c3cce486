"""Test the operators without a scheduler, using a fake task instance."""

import inspect
import json
import runpy
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import pandas as pd
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.observability import stats

from benchmarks import flights
from swift_airflow import StorageError
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.operators import (
    BadInput,
    DriftDetected,
    FitReferenceOperator,
    InsufficientData,
    LossDegraded,
    PlanShardsOperator,
    ScoreDriftOperator,
    ScoreLossOperator,
    TransformBatchOperator,
)
from swift_airflow.operators.score import BaseScoreOperator
from tests.support import make_customers, raises_code, score_files

ROWS, LABELS = make_customers(500, 1)


class FakeTaskInstance:
    dag_id, task_id, run_id, map_index = "dag", "score", "manual__2027-01-02T00:00:00+00:00", -1

    def __init__(self):
        self.xcom = {}

    def xcom_push(self, key, value):
        self.xcom[key] = json.loads(json.dumps(value, allow_nan=False))

    def run(self, operator_class, **arguments):
        return operator_class(task_id="task", **arguments).execute({"ti": self})


@pytest.fixture
def connection(s3_endpoint, bucket, monkeypatch):
    """Configure the S3 endpoint only in the Airflow connection."""
    extra = {"endpoint_url": s3_endpoint, "region_name": "us-east-1"}
    settings = {"conn_type": "aws", "login": "key", "password": "very-secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps(settings))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    return {"aws_conn_id": "lake"}


def transform_batch(fitted, tmp_path, frame, name="batch"):
    frame.to_parquet(tmp_path / f"{name}.parquet")
    paths = {"data_path": tmp_path / f"{name}.parquet", "output_path": tmp_path / name}
    return FakeTaskInstance().run(
        TransformBatchOperator, reference_path=fitted.reference_path, **paths
    )


def test_month_of_flights_on_s3(bucket, connection, caplog):
    data, features = flights.load_flights(), flights.FEATURES
    training = data[data.day_of_year % 3 == 0]
    model = flights.build_classifier().fit(training[features], training.late)
    model_path = bucket.put_object("late.json", bytes(model.get_booster().save_raw("json")))
    in_june = data.month == 6
    for directory, rows in (
        ("reference", (data.day_of_year % 3 == 1) & ~in_june),
        ("data", in_june),
    ):
        for day, frame in data[rows].groupby("date"):
            if day == pd.Timestamp("2013-06-15"):
                frame = frame.assign(distance=frame.distance * 1.609)
            bucket.put_object(f"{directory}/dt={day:%F}/part.parquet", frame[features].to_parquet())
    reference = FakeTaskInstance().run(
        FitReferenceOperator,
        model_path=model_path,
        data_path=bucket / "reference",
        output_path=bucket / "out/reference",
        **connection,
    )
    alerts = {}
    for day in range(1, 31):
        partition = f"dt=2013-06-{day:02}"
        common = {"reference_path": reference, **connection}
        paths = {
            "data_path": bucket / f"data/{partition}",
            "output_path": bucket / f"out/batch/{partition}",
        }
        batch = FakeTaskInstance().run(TransformBatchOperator, **paths, **common)
        try:
            FakeTaskInstance().run(
                ScoreDriftOperator,
                batch_path=batch,
                output_path=bucket / f"out/{partition}",
                **common,
            )
        except DriftDetected as error:
            alerts[day] = [feature["name"] for feature in error.alert["features"]]
    assert alerts.pop(15) == ["distance"]
    assert len(alerts) <= 3
    assert "very-secret" not in caplog.text
    assert not any(b"very-secret" in bucket.get_object(key) for key in bucket.list_keys("out"))


def test_retraining_example_excludes_failed_days(fitted, tmp_path, bucket):
    history = bucket / "monitor/credit/drift"
    faulty_rows = ROWS.assign(income=None)
    # The first day is repaired and run again.
    for index, (day, frame) in enumerate([(1, faulty_rows), (2, faulty_rows), (1, ROWS)]):
        frame.to_parquet(tmp_path / f"{index}.parquet")
        score_files(
            fitted.reference_path,
            tmp_path / f"{index}.parquet",
            f"{history}/dt=2027-01-0{day}",
            history,
        )
    for day in (1, 2):
        bucket.put_object(f"labels/dt=2027-01-0{day}/part-0.parquet", b"")
    example = runpy.run_path(str(Path(__file__).parents[2] / "dags/swift_retrain.py"))
    assert example["list_valid_days"].function(f"s3://{bucket.name}") == ["2027-01-01"]


@pytest.mark.parametrize(
    ("accept", "is_suggested"),
    [
        (None, False),
        ("{{ params.accept }}", True),
        ("{{ params['accept'] or '' }}", True),
        ("{{ params.accepted }}", False),
    ],
)
def test_alert_suggests_accept_param_only_if_task_reads_it(fitted, tmp_path, accept, is_suggested):
    operator = ScoreDriftOperator(
        task_id="score",
        reference_path=fitted.reference_path,
        batch_path=transform_batch(fitted, tmp_path, ROWS.assign(income=None)),
        output_path=str(tmp_path / "drift/dt=2027-01-01"),
        history_path=str(tmp_path / "drift"),
        accept=accept,
    )
    operator.render_template_fields({"params": {"accept": None, "accepted": None}})
    with pytest.raises(DriftDetected, match="swift-airflow accept") as caught:
        operator.execute({"ti": FakeTaskInstance()})
    assert ('["income"]' in str(caught.value)) is is_suggested


@pytest.mark.parametrize(
    ("frame", "exception_class"),
    [(ROWS.assign(income=None), DriftDetected), (ROWS[:3], InsufficientData)],
)
def test_result_is_written_and_pushed_before_task_fails(fitted, tmp_path, frame, exception_class):
    task = FakeTaskInstance()
    arguments = {
        "reference_path": fitted.reference_path,
        "batch_path": transform_batch(fitted, tmp_path, frame),
        "output_path": str(tmp_path / "dt=2027-01-01"),
    }
    with pytest.raises(exception_class) as caught:
        task.run(ScoreDriftOperator, **arguments)
    assert isinstance(caught.value, AirflowFailException)
    assert task.xcom == {"summary": caught.value.alert, "return_value": arguments["output_path"]}
    assert (tmp_path / "dt=2027-01-01" / "result.json").exists()
    lines = str(caught.value).splitlines()
    assert lines[0].endswith("churn on 2027-01-01")
    assert str(caught.value) == task.xcom["summary"]["message"]
    assert task.xcom["summary"]["report_path"] in str(caught.value)
    if exception_class is DriftDetected:
        (feature,) = caught.value.alert["features"]
        assert lines[2] == f"  income: {feature['cause']}"
        assert "0% -> 100%" in feature["cause"]
        assert FakeTaskInstance().run(ScoreDriftOperator, fail_on_drift=False, **arguments)
    else:
        with pytest.raises(InsufficientData):
            FakeTaskInstance().run(ScoreDriftOperator, fail_on_drift=False, **arguments)


def test_empty_batch_in_pool_fails_task(fitted, tmp_path):
    batches = [
        transform_batch(fitted, tmp_path, ROWS, "full"),
        transform_batch(fitted, tmp_path, ROWS[:0], "none"),
    ]
    paths = {"reference_path": fitted.reference_path, "output_path": tmp_path / "out"}
    with pytest.raises(InsufficientData, match="none.parquet"):
        FakeTaskInstance().run(ScoreDriftOperator, batch_path=batches, fail_on_drift=False, **paths)


@pytest.mark.parametrize(
    ("operator_class", "settings_class", "last_parameter_before"),
    [
        (FitReferenceOperator, FitSettings, "label_column"),
        (BaseScoreOperator, EvaluationSettings, "accept"),
    ],
)
def test_signature_matches_settings_class(operator_class, settings_class, last_parameter_before):
    parameters = inspect.signature(operator_class.__init__).parameters
    names = list(parameters)
    setting_names = names[names.index(last_parameter_before) + 1 : names.index("kwargs")]
    assert setting_names == [field.name for field in fields(settings_class)]
    for field in fields(settings_class):
        # An evaluation setting defaults to None, which selects the reference's value.
        has_default = settings_class is FitSettings and field.default is not MISSING
        assert parameters[field.name].default == (field.default if has_default else None)


@pytest.mark.parametrize(
    ("operator_class", "settings_class", "required_names"),
    [
        (FitReferenceOperator, FitSettings, ["data_path"]),
        (ScoreDriftOperator, EvaluationSettings, ["reference_path", "batch_path"]),
        (ScoreLossOperator, EvaluationSettings, ["reference_path", "data_path", "label_column"]),
    ],
)
def test_every_setting_is_stored_and_rendered(operator_class, settings_class, required_names):
    names = [field.name for field in fields(settings_class)]
    templates = {name: f"{{{{ '{name}' }}}}" for name in [*names, *required_names]}
    operator = operator_class(task_id="task", output_path="o", **templates)
    operator.render_template_fields({})
    untemplated = ("categories", "served_without_offset", "allow_pickle")
    expected = {name: templates[name] if name in untemplated else name for name in names}
    assert operator.get_setting_overrides(settings_class) == expected


def test_invalid_shard_count_is_pushed_to_xcom_with_its_code():
    task = FakeTaskInstance()
    paths = {"reference_path": "r", "data_path": "d", "output_path": "o"}
    with raises_code("invalid_argument", BadInput, mentions=["shards", "many"]) as caught:
        task.run(PlanShardsOperator, shards="many", **paths)
    assert task.xcom == {"swift_error": {"error": str(caught.value), "code": "invalid_argument"}}


def test_settings_support_default_args_and_partial():
    paths = {"reference_path": "r", "output_path": "o"}
    with DAG("settings", default_args={"sensitivity": 2, "segment_by": ["city"]}):
        task = ScoreDriftOperator(task_id="one", batch_path="b", owner="ml", **paths)
        fit = FitReferenceOperator(task_id="fit", model_path="m", data_path="d", output_path="o")
        mapped = ScoreDriftOperator.partial(task_id="many", alpha=0.01, **paths)
        assert mapped.expand(batch_path=["a", "b"]).partial_kwargs["alpha"] == 0.01
    assert (task.sensitivity, task.alpha, fit.segment_by) == (2, None, ["city"])
    assert task.owner == "ml"


def test_rendered_lists_and_numbers_are_parsed(fitted, tmp_path, monkeypatch):
    gauges, task = {}, FakeTaskInstance()
    monkeypatch.setattr(stats, "gauge", lambda name, value, tags=None: gauges.update({name: value}))
    batches = [transform_batch(fitted, tmp_path, ROWS.assign(income=None), name) for name in "ab"]
    settings = {"sensitivity": "0.5", "ignore": "['income']", "limits": "{'age': 3}"}
    task.run(
        ScoreDriftOperator,
        reference_path=fitted.reference_path,
        batch_path=str(batches),
        output_path=tmp_path / "out",
        **settings,
    )
    assert (task.xcom["summary"]["status"], task.xcom["summary"]["rows"]) == ("ok", 1000)
    assert gauges["swift.churn.limit.age"] == 3
    assert gauges["swift.churn.score.income"] > 0.5


def test_loss_operator_fails_on_degradation(fitted, tmp_path):
    ROWS.assign(income=ROWS.income.to_numpy()[::-1], y=LABELS).to_parquet(tmp_path / "a")
    paths = {
        "reference_path": fitted.reference_path,
        "data_path": tmp_path / "a",
        "output_path": tmp_path / "out",
    }
    with pytest.raises(LossDegraded) as caught:
        FakeTaskInstance().run(ScoreLossOperator, label_column="y", **paths)
    assert [feature["name"] for feature in caught.value.alert["features"]] == ["income"]
    assert FakeTaskInstance().run(
        ScoreLossOperator, label_column="y", fail_on_degradation=False, **paths
    )


def test_only_storage_errors_are_retryable(fitted, tmp_path, connection):
    with raises_code("column_not_found", BadInput, mentions=["income"]):
        transform_batch(fitted, tmp_path, ROWS.drop(columns="income"))
    paths = {"data_path": "s3://no-such-bucket/data", "output_path": tmp_path}
    with pytest.raises(StorageError) as caught:
        FakeTaskInstance().run(
            TransformBatchOperator, reference_path=fitted.reference_path, **paths, **connection
        )
    assert not isinstance(caught.value, AirflowFailException)


@pytest.mark.slow
def test_xcom_stays_small_with_100_000_files(fitted, tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(100_000):
        with open(f"{tmp_path}/data/{index}.csv", "wb", buffering=0) as file:
            file.truncate(100)
    paths = {"data_path": tmp_path / "data", "output_path": tmp_path / "out"}
    shards = FakeTaskInstance().run(
        PlanShardsOperator, reference_path=fitted.reference_path, shards="16", **paths
    )
    assert len(shards) == 16
    assert len(json.dumps(shards)) < 4000


def test_lineage_lists_inputs_and_outputs():
    operator = ScoreDriftOperator(
        task_id="score",
        reference_path="/r",
        batch_path=["s3://b/1", "s3://b/2"],
        output_path="s3://b/out/",
    )
    lineage = operator.get_openlineage_facets_on_start()
    assert [(dataset.namespace, dataset.name) for dataset in lineage.inputs + lineage.outputs] == [
        ("file", "/r"), ("s3://b", "1"), ("s3://b", "2"), ("s3://b", "out"),
    ]  # fmt: skip


@pytest.mark.integration
def test_importing_operators_loads_no_numerical_library():
    code = (
        "import sys, airflow.sdk; airflow.sdk.BaseOperator; before = set(sys.modules)\n"
        "import swift_airflow.operators, swift_airflow.plugin\n"
        "from swift_airflow import MonitorConfig\n"
        "config = MonitorConfig(name='a', model_path='m', data_path='{period}', output_path='o')\n"
        "swift_airflow.operators.build_monitor_dag(config)\n"
        "numerical = {'numpy', 'pandas', 'pyarrow', 'numba', 'xgboost', 'shap', 'boto3'}\n"
        "sys.exit(', '.join(numerical & (set(sys.modules) - before)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
