"""Test the notifier and a monitor's alert tasks, through the real providers and mock servers."""

import asyncio
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
from airflow.sdk import BaseNotifier

from swift_airflow.operators import AlertNotifier, DriftDetected, email_alert
from swift_airflow.operators.monitor_alerts import get_table_path
from tests.operators.mock_channels import serve_channels
from tests.operators.monitor_runs import (
    FakeRun,
    MonitorRunner,
    make_config,
    make_rows,
    run_monitor,
    write_data,
    write_file,
    write_periods,
)
from tests.support import make_customers
from tests.workflows.actions import take_action

pytestmark = pytest.mark.integration

ON_CALL = "ml@example.com"


@pytest.fixture
def inbox(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://127.0.0.1:1")
    with serve_channels(monkeypatch, tmp_path) as inbox:
        yield inbox


@pytest.fixture
def config(fitted, tmp_path):
    return make_config(tmp_path, fitted.model_path, alert_email=ON_CALL)


@pytest.fixture
def period(config):
    """The latest period, in which income is null."""
    period = write_periods(config, "2027-01-01", 15)[-1]
    write_data(config, period, income=None)
    return period


@pytest.fixture(scope="module")
def alert(fitted):
    return fitted.monitor.test(make_customers(500, 1)[0].assign(income=None)).alert()


def start_monitors(config, period, names=("a", "b")):
    runners = [MonitorRunner(replace(config, name=name), period) for name in names]
    for runner in runners:
        runner.run_task("wait")
    return runners


def get_body(message):
    return unescape(message.get_body().get_content())


def test_one_cause_reaches_each_channel_once_and_is_resolved(inbox, config, period):
    channels = ["slack:slack", "pagerduty:pagerduty"]
    config = replace(config, alert_email=[ON_CALL, "b@example.com"], alert_channels=channels)
    first, second = start_monitors(config, period)
    first.run_remaining_tasks()
    assert (first.poke_notify_task(), inbox.emails) == (False, [])
    alert = second.run_remaining_tasks().errors["score"].alert
    assert first.poke_notify_task() and second.poke_notify_task()

    (message,), (post,), (event,) = inbox.emails, inbox.slack, inbox.pagerduty
    subject = f"Drift: income in 2 models on {period.label} (new)"
    assert message["Subject"] == post["text"] == event["payload"]["summary"] == subject
    assert message["To"] == f"{ON_CALL}, b@example.com"
    body = get_body(message)
    assert alert["report_url"] in body
    assert body.index(alert["features"][0]["cause"]) < body.index("worst first")
    assert f"WHERE {alert['affected_rows_sql']}</pre>" in body
    assert alert["features"][0]["cause"] in event["payload"]["custom_details"]["alert"]
    assert "swift-airflow dismiss" in post["blocks"][0]["text"]["text"]

    write_data(config, period)
    for name in "ab":
        assert len(inbox.emails) == 1
        run_monitor(replace(config, name=name), period)
    assert inbox.emails[1]["Subject"] == inbox.slack[1]["text"] == "Resolved: income in 2 models"
    assert inbox.emails[1]["References"] == message["References"]
    events = [(item["event_action"], item["dedup_key"]) for item in inbox.pagerduty]
    assert events == [("trigger", event["dedup_key"]), ("resolve", event["dedup_key"])]


def test_silenced_column_pages_nobody_and_a_new_fault_pages_its_owner(inbox, config, period):
    config = replace(config, column_owners={"income": "pay@example.com", "age": "crm@example.com"})
    run_monitor(config, period)
    take_action(config.get_history_path("drift"), "silence", until="3d")
    run_monitor(config, period)
    write_data(config, period, income=None, age=0)
    run_monitor(config, period)
    assert [message["To"] for message in inbox.emails] == ["pay@example.com", "crm@example.com"]


def test_action_on_one_model_does_not_page_again_for_another(inbox, config, period):
    run_monitor(config, period)
    run = run_monitor(config, period, swift_model="other", swift_action="silence", swift_until="3d")
    assert (run.states["score"], len(inbox.emails)) == ("failed", 1)


def test_dropped_column_is_one_message(inbox, config, period):
    write_file(config.data_path, period, make_rows(period)[0].drop(columns="income"))
    for runner in start_monitors(config, period):
        runner.run_remaining_tasks()
    assert inbox.list_subjects() == [
        f"Failed: column_not_found in 2 models on {period.label} (new)"
    ]
    assert "income" in get_body(inbox.emails[0])


def test_notify_task_covers_a_killed_callback_and_an_smtp_outage(inbox, config, period):
    runner = MonitorRunner(config, period)
    runner.run_remaining_tasks(has_failure_callback=False)
    inbox.is_smtp_down = True
    with pytest.raises(Exception, match=ON_CALL) as caught:
        runner.poke_notify_task()
    assert caught.value.code == "delivery_failure"
    inbox.is_smtp_down = False
    assert runner.poke_notify_task() and runner.poke_notify_task()
    assert inbox.list_subjects() == [f"Drift: churn on {period.label} (new)"]


def test_failure_is_not_held_if_its_notify_task_will_not_run(inbox, config, period):
    cleared, _ = start_monitors(config, period)
    cleared.run.states["notify_drift"] = "skipped"
    cleared.run_remaining_tasks()
    assert len(inbox.emails) == 1


def test_failure_is_sent_once_without_the_group_if_its_storage_fails(inbox, config, period):
    Path(config.output_path).mkdir()
    Path(config.output_path, "_alerts").touch()
    runner = MonitorRunner(config, period)
    runner.run_remaining_tasks()
    assert runner.poke_notify_task()
    assert inbox.list_subjects() == [f"Drift: churn on {period.label} (new)"]


def test_invalid_param_is_reported(inbox, config, period):
    runner = MonitorRunner(config, period, day="tomorrow")
    runner.run_remaining_tasks()
    assert runner.poke_notify_task()
    (message,) = inbox.emails
    assert "tomorrow" in get_body(message)


def test_shared_notifier_keeps_user_text_as_text(inbox, alert):
    text = "{{ 6 * 7 }} <!channel> <b>"
    notifier = AlertNotifier(["{{ ti.task_id }}@example.com", "slack:slack"], cc="cc@example.com")
    assert isinstance(notifier, BaseNotifier)
    hostile = alert | {"headline": text, "message": f"{text}\n{text}\n" + f"{'x' * 999}\n" * 50}
    notifier({"ti": FakeRun(task_id="first"), "exception": DriftDetected("", hostile)})
    notifier({"ti": FakeRun(task_id="killed")})
    first, killed = inbox.emails
    assert (first["To"], killed["To"]) == ("first@example.com", "killed@example.com")
    assert (first["Subject"], killed["Subject"]) == (text, "Failed: dag.killed")
    assert (first["Cc"], "<b>" in first.get_body().get_content()) == ("cc@example.com", False)
    post = inbox.slack[0]
    assert "<" not in post["text"]
    texts = [block["text"] for block in post["blocks"]]
    assert [item["type"] for item in texts if text in item["text"]] == ["plain_text"]
    assert max(len(item["text"]) for item in texts) <= 3000


def test_broken_channel_does_not_stop_the_others(inbox, alert):
    context = {"ti": FakeRun(), "exception": DriftDetected("", alert)}

    async def notify():
        await AlertNotifier(["slack:unknown", ON_CALL], context=context)

    with pytest.raises(Exception, match="slack:unknown"):
        asyncio.run(notify())
    assert inbox.list_subjects() == [alert["headline"]]


def test_plain_operators_resolve_an_incident_with_a_group_path(inbox, alert, tmp_path):
    notifier = email_alert(ON_CALL, alert_group_path=f"{tmp_path}/{{{{ ti.dag_id }}}}")
    notifier({"ti": FakeRun(), "exception": DriftDetected("", alert)})
    passed = FakeRun(state="success")
    passed.xcom_push("summary", alert | {"status": "ok", "failures": []})
    notifier({"ti": passed})
    assert inbox.list_subjects() == [alert["headline"], "Resolved: income in churn"]


@pytest.mark.parametrize(
    "suffix",
    ["dt={period}", "dt={period:%F}/web*", "region=eu/dt={period}", "{period:%Y}/{period:%m-%d}"],
)
def test_partitions_of_a_table_share_a_group(suffix):
    assert get_table_path(f"s3://lake/features/{suffix}") == "s3://lake/features"
