"""Test MonitorConfig's validation, and the structure of the DAGs that are built from it."""

import asyncio
import inspect
import json
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from importlib import import_module
from importlib.resources import files

import jsonschema
import pytest
from airflow.sdk import DAG, BaseOperator, Param
from airflow.serialization.serialized_objects import DagSerialization

from swift_airflow import MonitorConfig, operators
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.operators import (
    build_action_params,
    build_monitor_dag,
    build_monitor_task_group,
    deadlines,
)
from swift_airflow.provider import get_provider_info
from tests.operators.monitor_runs import build_context
from tests.support import raises_code

REQUIRED = {
    "name": "churn",
    "model_path": "models:/churn@champion",
    "data_path": "s3://ml/features/dt={period:%Y-%m-%d}",
    "output_path": "s3://ml/monitor",
}
LABELS = {"labels_path": "s3://ml/labels/{period}", "label_column": "y", "id_column": "id"}


def make_config(**arguments):
    return MonitorConfig(**REQUIRED | arguments)


@pytest.mark.parametrize(
    ("arguments", "code", "mentioned"),
    [
        ({"name": "a/b"}, "invalid_config", "name"),
        ({"name": None}, "invalid_config", "name"),
        ({"model_path": None}, "invalid_config", "prediction_column"),
        ({"output_path": ""}, "invalid_config", "output_path"),
        ({"output_path": "gs://ml/monitor"}, "invalid_path", "output_path"),
        ({"output_path": "s3://ml/{period}"}, "invalid_path_template", "output_path"),
        ({"data_path": "s3://ml/dt={{ ds }}"}, "invalid_path_template", "data_path"),
        ({"data_path": "s3://ml/dt={day}"}, "invalid_path_template", "{day}"),
        ({"data_path": "s3://ml/{period:%m-%d}"}, "invalid_path_template", "each day"),
        ({"data_path": "s3://ml/{period:%Y-%M-%d}"}, "invalid_path_template", "each day"),
        ({"data_path": "s3://ml/{period:%F/%H}"}, "invalid_path_template", "one hour"),
        ({"frequency": "hourly"}, "invalid_path_template", "each hour"),
        ({"frequency": "yearly"}, "invalid_setting", "frequency"),
        ({"frequency": None}, "invalid_config", "frequency"),
        ({"timezone": "Mars/Olympus"}, "invalid_setting", "timezone"),
        ({"alpha": 2}, "invalid_setting", "alpha"),
        ({"labels_due_days": -1}, "invalid_setting", "labels_due_days"),
        ({"alert_email": 3}, "invalid_config", "alert_email"),
        ({"alert_channels": "teams:ml"}, "invalid_recipient", "alert_channels"),
        ({"alert_email": "a@b.c", "column_owners": {"age": "ada"}}, "invalid_recipient", "ada"),
        ({"column_owners": {"age": "a@b.c"}}, "invalid_config", "alert_email"),
        (LABELS | {"id_column": None}, "invalid_config", "id_column"),
        (LABELS | {"label_column": None}, "invalid_config", "label_column"),
        ({"period_column": "dt"}, "invalid_config", "reference_data_path"),
    ],
)
def test_invalid_config_is_refused_on_construction(arguments, code, mentioned):
    with raises_code(code, mentions=[mentioned]):
        make_config(**arguments)


def test_every_setting_is_a_field_with_its_default():
    config = make_config()
    names = {field.name for field in [*fields(FitSettings), *fields(EvaluationSettings)]}
    assert names <= set(inspect.signature(MonitorConfig).parameters)
    assert config.fit_settings == FitSettings(name="churn", frequency="daily")
    assert config.evaluation_settings == EvaluationSettings()


@pytest.mark.parametrize(
    ("frequency", "template", "timezone", "run_time", "label", "path"),
    [
        ("daily", "dt={period:%Y%m%d}", None, "2027-01-06T00:00", "2027-01-05", "dt=20270105"),
        ("daily", "{period}", "Asia/Tokyo", "2027-01-05T15:00", "2027-01-05", "2027-01-05"),
        ("weekly", "{period:%G-W%V}", None, "2027-01-11T00:00", "2027-01-04", "2027-W01"),
        ("monthly", "m={period:%Y-%m}", None, "2027-01-01T00:00", "2026-12-01", "m=2026-12"),
        (
            "hourly",
            "{period:%F/%H}",
            "Asia/Kolkata",
            "2027-01-05T18:30",
            "2027-01-05T23",
            "2027-01-05/23",
        ),
        # The clocks go back at 01:00 UTC. Only a path with the offset tells the two hours apart.
        (
            "hourly",
            "{period:%F/%H}",
            "Europe/London",
            "2026-10-25T02:00",
            "2026-10-25T01",
            "2026-10-25/01",
        ),
        (
            "hourly",
            "{period:%F/%H%z}",
            "Europe/London",
            "2026-10-25T02:00",
            "2026-10-25T01b",
            "2026-10-25/01+0000",
        ),
    ],
)
def test_paths_render_to_latest_complete_period(
    frequency, template, timezone, run_time, label, path
):
    config = make_config(
        frequency=frequency, timezone=timezone, data_path="{{ params.root }}/" + template
    )
    dag = build_monitor_dag(config)
    run_after = datetime.fromisoformat(run_time).replace(tzinfo=UTC)
    wait = dag.get_task("wait")
    wait.render_template_fields(build_context(dag, run_after, root="/data"))
    assert (wait.period, wait.data_path) == (label, f"/data/{path}")


def test_dag_has_tasks_params_settings_and_serializes():
    config = make_config(**LABELS, sensitivity=2, segment_by="city", alert_email="a@example.com")
    dag = build_monitor_dag(config, task_arguments={"wait": {"require_success": True}})
    assert (dag.dag_id, dag.fileloc, set(dag.params)) == (
        "swift_churn", __file__, {"period", "day", "accept", *build_action_params()},
    )  # fmt: skip
    assert {task.task_id: task.upstream_task_ids for task in dag.tasks} == {
        "wait": set(),
        "fit": {"wait"},
        "transform": {"fit"},
        "score": {"fit", "transform"},
        "emit_drift": {"score"},
        "loss": {"fit"},
        "emit_loss": {"loss"},
        "notify_drift": {"score"},
        "notify_loss": {"loss"},
    }
    score = dag.get_task("score")
    assert (score.sensitivity, score.history_path) == (2, "s3://ml/monitor/churn/drift")
    assert dag.get_task("fit").segment_by == ["city"]
    assert dag.get_task("wait").require_success
    assert all(task.retries for task in dag.tasks)
    assert all(task.on_failure_callback for task in dag.tasks if "notify" not in task.task_id)
    assert [asset.name for asset in dag.get_task("emit_loss").outlets] == ["swift.churn.loss"]
    # A serialization that differs between parses would create a DAG version each time.
    first, second = (DagSerialization.to_dict(build_monitor_dag(config))["dag"] for _ in range(2))
    assert json.dumps(first["tasks"], default=str) == json.dumps(second["tasks"], default=str)
    assert "loss" not in build_monitor_dag(make_config()).task_ids


def test_deadline_can_be_changed_or_removed():
    (alert,) = build_monitor_dag(make_config(), deadline=timedelta(minutes=5)).deadline
    assert alert.interval == timedelta(minutes=5)
    assert not build_monitor_dag(make_config(), deadline=None).deadline


@pytest.mark.parametrize(
    ("state", "run_type", "email_count"),
    [("running", "scheduled", 1), ("failed", "scheduled", 0), ("queued", "backfill", 0)],
)
def test_deadline_alerts_only_for_unfinished_current_run(monkeypatch, state, run_type, email_count):
    emails = []
    monkeypatch.setattr(deadlines, "send_message", lambda *arguments, **_: emails.append(arguments))
    (alert,) = build_monitor_dag(make_config(alert_email="a@example.com")).deadline
    run = {"dag_id": "swift_churn", "dag_run_id": "1", "state": state, "run_type": run_type}
    asyncio.run(deadlines.report_missed_deadline({"dag_run": run}, **alert.callback.kwargs))
    assert [email[0] for email in emails] == [["a@example.com"]] * email_count


def test_tasks_after_group_depend_only_on_drift_verdict():
    default_args = {"on_failure_callback": print}
    with DAG("gate", params={"day": Param("2027-01-01")}, default_args=default_args) as dag:
        before, after = BaseOperator(task_id="before"), BaseOperator(task_id="after")
        before >> build_monitor_task_group(make_config(**LABELS, alert_email="a@b.c")) >> after
        build_monitor_task_group(make_config(name="other"))
    assert before.downstream_task_ids == {"churn.wait"}
    assert after.upstream_task_ids == {"churn.score"}
    assert dag.params["day"] == "2027-01-01"
    assert dag.get_task("churn.emit_drift").score_task_id == "churn.score"
    callbacks = dag.get_task("churn.score").on_failure_callback
    assert (len(callbacks), callbacks[0]) == (2, print)


def test_unknown_task_id_is_refused():
    with raises_code("invalid_argument", mentions=["sensor"]):
        build_monitor_dag(make_config(), task_arguments={"sensor": {}})


def test_provider_info_is_valid_and_lists_every_task_class():
    info = get_provider_info()
    schema = json.loads(files("airflow").joinpath("provider_info.schema.json").read_text())
    jsonschema.validate(info, schema)
    assert set(info) - {"versions"} <= set(schema["properties"])
    listed_modules = {
        module
        for kind in ("operators", "sensors", "triggers")
        for module in info[kind][0]["python-modules"]
    }
    for module in listed_modules:
        import_module(module)
    classes = [getattr(operators, name) for name in operators.__all__]
    classes += map(type, build_monitor_dag(make_config(**LABELS)).tasks)
    task_classes = [
        item for item in classes if inspect.isclass(item) and issubclass(item, BaseOperator)
    ]
    assert {item.__module__ for item in task_classes} <= listed_modules
    for path in [info["plugins"][0]["plugin-class"], *info["extra-links"]]:
        module, _, name = path.rpartition(".")
        assert hasattr(import_module(module), name)
