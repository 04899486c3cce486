"""Run the example DAGs in Airflow against S3 and SMTP servers, without a scheduler."""

from datetime import date, timedelta
from unittest.mock import Mock

import pytest
import sqlalchemy
from stack.instance import BUCKET
from stack.seed import seed_example_histories
from stack.ui import queue_more_runs

from swift_airflow.demo.dataset import (
    generate_applications,
    list_monitored_days,
    write_hourly_dataset,
)
from swift_airflow.models.files import loading
from swift_airflow.workflows.workspace import Workspace
from tests.live.delta_tables import (
    check_delta_scores,
    check_delta_shards_and_labels,
    create_delta_runs,
)
from tests.live.iceberg_table import check_iceberg_runs, create_iceberg_runs

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("airflow")]

HOURLY_BUCKET = "swift-hourly"  # A listing in moto takes time in proportion to its bucket's size.
SEASON_DAY_INDEX = 13  # A clean day that is far enough into the season to fail without a history.


@pytest.fixture(scope="module")
def runs(airflow):
    """Each run's task states by name. One process makes them all, because its start is slow."""
    days = airflow.days
    hours = airflow.hours = seed_more_data(airflow)
    airflow.today = write_day_after_unit_change(airflow)
    iceberg_clean, iceberg_faulty = create_iceberg_runs(airflow)
    requests = {
        "clean": {"dag_id": "swift_credit", "logical_date": f"{days[0]}T00:00:00+00:00"},
        "wrong_join": make_run("swift_credit", day=days[-4]),
        "yesterday": make_run("swift_credit"),
        "accept": make_run("swift_credit", day=days[-1], accept=['["all"]', ""]),
        "operators": make_run("swift_operators", day=days[SEASON_DAY_INDEX]),
        "sharded": make_run("swift_sharded", day=days[SEASON_DAY_INDEX], shards=2),
        "many": make_run("swift_many_models", day=days[SEASON_DAY_INDEX]),
        "open_gate": make_run("swift_gate", day=days[SEASON_DAY_INDEX]),
        "closed_gate": make_run("swift_gate", day=days[-1]),
        "silenced_gate": make_run(
            "swift_gate", day=days[-1], swift_action="silence", swift_until="3d"
        ),
        "clean_hour": make_hourly_run(hours[-2]),
        "faulty_hour": make_hourly_run(hours[-1]),
        "future": make_hourly_run("2099-01-01T00"),
        "iceberg_clean": iceberg_clean,
        "iceberg_faulty": iceberg_faulty,
        **create_delta_runs(airflow),
        # Last, because it replaces the model of all the examples.
        "retrain": make_run("swift_retrain"),
        "retrained": make_run("swift_credit", day=airflow.today),
    }
    return dict(zip(requests, airflow.run_dags(list(requests.values())), strict=True))


def seed_more_data(airflow):
    """Write the examples' histories and the hourly data, and return the hours' labels."""
    airflow.s3.create_bucket(Bucket=HOURLY_BUCKET)
    model = {"Bucket": BUCKET, "Key": "models/credit.json"}
    airflow.s3.copy_object(Bucket=HOURLY_BUCKET, Key=model["Key"], CopySource=model)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL", "AIRFLOW__CORE__DAGS_FOLDER"):
            patch.setenv(name, airflow.env[name])
        patch.setattr(loading, "validate_in_subprocess", lambda *arguments: None)
        workspace = Workspace()
        days = list_monitored_days()[:SEASON_DAY_INDEX]
        seed_example_histories(workspace, f"s3://{BUCKET}", days)
        hours = write_hourly_dataset(workspace.filesystem, f"s3://{HOURLY_BUCKET}")
    return [hour.label for hour in hours]


def make_hourly_run(period):
    env = {"AIRFLOW_VAR_SWIFT_ROOT": f"s3://{HOURLY_BUCKET}"}
    return make_run("swift_hourly", period=period) | {"env": env}


def write_day_after_unit_change(airflow):
    """Write today's partition, which repeats yesterday's unit change, and return its label."""
    today = date.fromisoformat(airflow.days[-1]) + timedelta(1)
    rows = generate_applications(70, log_loan_growth=0.22).drop(columns="defaulted")
    content = rows.assign(annual_income=rows.annual_income / 1000).to_parquet()
    airflow.s3.put_object(Bucket=BUCKET, Key=f"data/dt={today}/part-0.parquet", Body=content)
    airflow.s3.put_object(Bucket=BUCKET, Key=f"data/dt={today}/_SUCCESS")
    return str(today)


def make_run(dag_id, **conf):
    return {"dag_id": dag_id, "conf": conf}


def get_states(run):
    """Return the states, except those of the notify tasks that a passing run skips."""
    return {
        task_id: state
        for task_id, (state, _) in run["tasks"].items()
        if not ("notify" in task_id and state == "skipped")
    }


def list_keys(airflow, prefix):
    listing = airflow.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)
    return [item["Key"].removeprefix(prefix) for item in listing.get("Contents", [])]


def test_database_waits_for_its_lock(airflow):
    engine = sqlalchemy.create_engine(airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM dag").scalar()
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() >= 60_000


def test_failure_to_queue_runs_leaves_the_servers_up(capsys):
    queue_more_runs(Mock(run_python=Mock(side_effect=RuntimeError("database is locked"))))
    assert "database is locked" in capsys.readouterr().out


def test_provider_is_registered(airflow):
    providers = airflow.run_python("-m", "airflow", "providers", "list", "-o", "plain")
    assert "swift-airflow" in providers


def test_normal_day_succeeds_and_drift_fails_once_with_email(airflow, runs):
    assert set(get_states(runs["clean"]).values()) == {"success"}
    assert airflow.read_result(f"credit/drift/dt={airflow.days[0]}")["status"] == "ok"
    assert runs["yesterday"]["tasks"]["score"] == ["failed", 1]
    assert get_states(runs["yesterday"])["emit_drift"] == "success"
    assert get_states(runs["yesterday"])["notify_drift"] == "success"
    assert runs["yesterday"]["state"] == "failed"
    subject = f"Drift: credit on {airflow.days[-1]} (new)"
    (message,) = [email for email in airflow.read_emails() if email["Subject"] == subject]
    assert "annual_income: " in message.get_body().get_content()
    assert f'href="{airflow.url}/swift-airflow/report/' in message.get_body().get_content()


def test_rerun_with_accept_param_succeeds(airflow, runs):
    assert runs["accept"]["tasks"]["score"] == ["success", 1]
    assert airflow.read_result(f"credit/drift/dt={airflow.days[-1]}")["accepted"]["everything"]
    subjects = [email["Subject"] for email in airflow.read_emails()]
    assert any(subject.startswith("Resolved: annual_income") for subject in subjects)


def test_loss_names_wrong_join(airflow, runs):
    assert runs["wrong_join"]["tasks"]["loss"] == ["failed", 1]
    result = airflow.read_result(f"credit/loss/dt={airflow.days[-4]}")
    assert result["degraded_features"][0] == "credit_score"


def test_operator_sharded_and_many_model_examples(runs):
    for name, task_count in (("operators", 3), ("sharded", 5), ("many", 10)):
        assert list(get_states(runs[name]).values()) == ["success"] * task_count


def test_gate_publishes_only_passing_day(airflow, runs):
    assert (runs["open_gate"]["state"], runs["closed_gate"]["state"]) == ("success", "failed")
    assert list_keys(airflow, "published/") == [
        f"dt={airflow.days[SEASON_DAY_INDEX]}/part-0.parquet"
    ]


def test_silence_keeps_gate_shut_and_pages_nobody(airflow, runs):
    states = get_states(runs["silenced_gate"])
    assert (states["credit_gate.score"], states["publish_batch"]) == ("skipped", "skipped")
    assert airflow.read_result(f"credit_gate/drift/dt={airflow.days[-1]}")["status"] == "drift"
    assert sum("credit_gate" in email["Subject"] for email in airflow.read_emails()) == 1


def test_period_far_in_the_future_is_refused_at_once(airflow, runs):
    assert runs["future"]["tasks"]["wait"] == ["failed", 1]
    assert (
        sum("2099-01-01" in email.get_body().get_content() for email in airflow.read_emails()) == 1
    )


def test_hourly_monitor_names_fault(airflow, runs):
    assert (runs["clean_hour"]["state"], runs["faulty_hour"]["state"]) == ("success", "failed")
    result = airflow.read_result(f"credit_hourly/drift/dt={airflow.hours[-1]}", HOURLY_BUCKET)
    assert (result["period"], result["drifted_features"]) == (airflow.hours[-1], ["annual_income"])


def test_iceberg_table_is_read_through_its_catalog(airflow, runs):
    check_iceberg_runs(airflow, runs["iceberg_clean"], runs["iceberg_faulty"])


def test_each_day_is_scored_on_current_delta_version(airflow, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", airflow.s3_settings["endpoint_url"])
    check_delta_scores(airflow, runs, tmp_path)


def test_shards_and_labels_are_read_from_delta_tables(airflow, runs):
    check_delta_shards_and_labels(airflow)


def test_retrained_model_is_monitored_with_same_history(airflow, runs):
    """A new day repeats yesterday's accepted unit change, and must pass under the new model."""
    today, retrain, monitor = airflow.today, runs["retrain"], runs["retrained"]
    assert set(get_states(retrain).values()) == {"success"}
    assert any(key.endswith("comparison/report.html") for key in list_keys(airflow, "candidates/"))
    assert list_keys(airflow, "monitor/credit/deployments/") == [
        f"{airflow.days[0]}.json",
        f"{today}.json",
    ]
    before, after = (
        airflow.read_result(f"credit/drift/dt={day}") for day in (airflow.days[-1], today)
    )
    assert after["reference_id"] != before["reference_id"]
    assert airflow.days[-1] in [summary["day"] for summary in after["history"]]
    assert get_states(monitor)["score"] == "success"
