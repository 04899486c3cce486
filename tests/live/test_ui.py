"""Test alerts and pages in a running Airflow. The order matters: the last tests end an incident."""

import io
import re
import sys
from html import unescape
from importlib.metadata import version
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect
from stack.instance import BUCKET
from stack.servers import HOST, find_free_port, kill_process_tree, list_process_tree, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("live")]
requires_ui_actions = pytest.mark.skipif(
    tuple(map(int, version("apache-airflow").split(".")[:2])) < (3, 4),
    reason="Plugins cannot add buttons before Airflow 3.4.",
)
DRIFT_DAG = "swift_credit"

# Every FAB CLI command takes many seconds, so one process runs all the steps.
CREATE_RESTRICTED_USER = """
import sys
from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

with get_application_builder() as builder:
    manager = builder.sm
    manager.sync_roles()
    role = manager.add_role("on_call")
    viewer = {item.resource.name: item for item in manager.find_role("Viewer").permissions}
    for name in viewer.keys() - {"DAGs"} | {"Plugins", "DAG:" + sys.argv[1]}:
        manager.add_permission_to_role(role, manager.create_permission("can_read", name))
    assert manager.add_user("reader", "On", "Call", "reader@example.com", role, sys.argv[2])
"""


def log_in(page, live, url, user="admin"):
    """Open `url` while logged out, and submit the login form."""
    page.goto(url)
    page.fill("input[name=username]", user)
    page.fill("input[name=password]", live.password)
    page.click("[type=submit]")
    page.wait_for_url(lambda current_url: "/auth/" not in current_url)


def fetch_page(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with urlopen(Request(url, headers=headers)) as response:
            return response.status, response.read().decode(), response.headers
    except HTTPError as error:
        return error.code, error.read().decode(), error.headers


def build_report_url(live, run, task_id="score"):
    _, _, dag_id, _, run_id = run.split("/")
    return f"{live.url}/swift-airflow/report/{dag_id}/{task_id}/{run_id}"


def build_task_url(live, run):
    return f"{live.url}{run.replace('dagRuns', 'runs')}/tasks/score"


def wait_for_run(live, run):
    return wait_until(lambda: live.get_final_state(run), run, 300)


def list_alert_emails(live):
    subject = f"Drift: credit on {live.days[-1].name}"
    return [email for email in live.read_emails() if email["Subject"].startswith(subject)]


def find_alert_link(live):
    body = list_alert_emails(live)[0].get_body().get_content()
    return unescape(re.search(r'href="([^"]*)"[^>]*>Open the report', body)[1])


@pytest.fixture(scope="module")
def secret_run(live):
    run = live.trigger_dag("secret_project", day=live.days[0].name)
    assert wait_for_run(live, run) == "success"
    return run


def test_email_has_findings_and_links_to_report_via_login(live, page):
    (message,) = wait_until(lambda: list_alert_emails(live), "the email")
    body = message.get_body().get_content()
    alert = live.call_api("GET", f"{live.run}/taskInstances/score/xcomEntries/summary")["value"]
    assert alert["reason"] in unescape(body)
    assert alert["features"][0]["cause"] in unescape(body)
    log_in(page, live, find_alert_link(live))
    expect(page.locator("h1")).to_contain_text("annual_income")
    expect(page.locator("nav").first).to_contain_text(live.call_api("GET", live.run)["dag_run_id"])


@requires_ui_actions
def test_log_opens_at_alert_and_links_to_report(live, page):
    page.add_init_script("localStorage.setItem('theme', 'dark')")  # Airflow's theme only.
    log_in(page, live, build_task_url(live, live.run))
    expect(page.get_by_text("Drift: credit on").last).to_be_in_viewport()
    page.get_by_role("link", name="SWIFT report").first.click()
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("annual_income")
    body = page.frame_locator("iframe").locator("body")
    color = body.evaluate("body => getComputedStyle(body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", color))) < 60


@requires_ui_actions
def test_mapped_subclass_has_report_tab(live, page, secret_run):
    log_in(page, live, f"{build_task_url(live, secret_run)}/mapped/0")
    page.get_by_role("link", name="SWIFT report").first.click()
    expect(page.frame_locator("iframe").locator("nav").first).to_contain_text("score [0]")
    expect(page.frame_locator("iframe").locator("header")).to_contain_text(live.days[0].name)


def test_routes_require_token_and_serve_only_report_root(live):
    links = live.call_api("GET", f"{live.run}/taskInstances/score/links")["extra_links"]
    url = links["SWIFT report"]
    status, page, headers = fetch_page(url, live.get_token())
    assert (status, "annual_income" in page) == (200, True)
    policy = headers["Content-Security-Policy"]
    assert policy.startswith("sandbox") and "default-src 'none'" in policy
    assert "allow-scripts" not in policy
    for path in (
        "models",
        f"model/{DRIFT_DAG}/score",
        f"day/{DRIFT_DAG}/score/{live.days[-1].name}",
        f"incident/{DRIFT_DAG}/score/{live.days[-1].name}",
    ):
        assert fetch_page(f"{live.url}/swift-airflow/{path}")[0] == 401
    assert fetch_page(url)[0] == 401
    live.s3.put_object(Bucket=BUCKET, Key="monitor-2/report.html", Body=page)
    outside = {"key": "summary", "value": {"report_path": f"s3://{BUCKET}/monitor-2/report.html"}}
    live.call_api("POST", f"{live.run}/taskInstances/wait/xcomEntries", outside)
    assert fetch_page(build_report_url(live, live.run, "wait"), live.get_token())[0] == 403


def test_overdue_partition_fails_immediately_and_tab_shows_error(live):
    run = live.trigger_dag(DRIFT_DAG, day="2020-01-01")
    assert (
        "This task has not started." in fetch_page(build_report_url(live, run), live.get_token())[1]
    )
    assert wait_for_run(live, run) == "failed"
    page = fetch_page(build_report_url(live, run), live.get_token())[1]
    assert "a task before it failed" in page
    error = live.call_api("GET", f"{run}/taskInstances/wait/xcomEntries/swift_error")["value"]
    assert error["code"] == "partition_overdue"
    assert "2020-01-01" in error["error"]
    assert error["error"] in unescape(page)


def test_backfill_reproduces_results(live):
    days = [day.name for day in live.days[-3:-1]]
    before = [live.read_result(f"credit/drift/dt={day}") for day in days]
    for day in days:
        live.s3.delete_object(Bucket=BUCKET, Key=f"monitor/credit/drift/dt={day}/result.json")
    dates = ["--from-date", days[0], "--to-date", days[1], "--max-active-runs", "1"]
    live.run_python("-m", "airflow", "backfill", "create", "--dag-id", DRIFT_DAG, *dates)
    runs = [run["dag_run_id"] for run in live.list_runs(DRIFT_DAG) if run["run_type"] == "backfill"]
    assert [wait_for_run(live, f"/dags/{DRIFT_DAG}/dagRuns/{quote(run)}") for run in runs] == [
        "success"
    ] * 2
    after = [live.read_result(f"credit/drift/dt={day}") for day in days]
    for key in ("day", "status", "features", "history"):
        assert [result[key] for result in after] == [result[key] for result in before]


def test_deferred_sensor_misses_deadline_and_then_resumes(live):
    run = live.trigger_dag("swift_late")

    def has_wait_state(state):
        return live.call_api("GET", f"{run}/taskInstances/wait")["state"] == state

    wait_until(lambda: has_wait_state("deferred"), "the deferral")
    message, *_ = wait_until(
        lambda: [email for email in live.read_emails() if email["To"] == "late@example.com"],
        "the deadline's email",
    )
    assert message["Subject"] == "No verdict: swift_late missed its deadline"
    assert f"{live.url}/dags/swift_late/runs/" in message.get_body().get_content()
    live.s3.put_object(Bucket=BUCKET, Key=f"late/dt={live.days[-1].name}/_SUCCESS")
    wait_until(lambda: has_wait_state("success"), "the trigger")


def test_fab_user_under_base_path_sees_only_permitted_dags(live, page, secret_run):
    port = find_free_port()
    base = f"http://{HOST}:{port}/tools/airflow"
    pytest.importorskip("flask_appbuilder")
    fab = {
        "AIRFLOW__CORE__AUTH_MANAGER": (
            "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
        ),
        "AIRFLOW__API__BASE_URL": base,
        "AIRFLOW__API__PORT": str(port),
    }
    live.run_python("-m", "airflow", "fab-db", "migrate", **fab)
    live.run_python("-c", CREATE_RESTRICTED_USER, DRIFT_DAG, live.password, **fab)
    command = [sys.executable, "-m", "airflow", "api-server", "--apps", "core"]
    server = live.servers.start("fab", command, port, env=live.env | fab)
    assert "secret_project" in fetch_page(f"{live.url}/swift-airflow/models", live.get_token())[1]

    log_in(page, live, build_report_url(live, live.run).replace(live.url, base), "reader")
    expect(page.locator("h1")).to_contain_text("annual_income")
    page.get_by_role("link", name="its task and log").click()
    page.get_by_role("link", name="Models").click()
    frame = page.frame_locator("iframe")
    expect(frame.locator("main")).to_contain_text(DRIFT_DAG)
    assert re.findall("secret|swift_late", frame.locator("main").inner_html()) == []
    frame.get_by_role("link", name="credit", exact=True).first.click()
    yesterday = frame.locator(
        f".columns a[href$='/day/{DRIFT_DAG}/score/{live.days[-1].name}']"
    ).first
    expect(yesterday).to_be_attached()
    assert "secret_project" not in frame.locator("main").inner_html()
    yesterday.click()
    expect(frame.locator("h1")).to_contain_text("annual_income")
    frame.get_by_role("link", name="the incident of").click()
    expect(frame.locator("main")).to_contain_text("swift-airflow dismiss")
    expect(frame.locator("main")).not_to_contain_text("Trigger")  # This user may not.
    page.get_by_role("link", name="Models").click()
    expect(frame.locator("h1")).to_have_text("Models")

    for url in (
        build_report_url(live, secret_run).replace(live.url, base),
        f"{base}/swift-airflow/model/secret_project/score",
        f"{base}/swift-airflow/incident/secret_project/score/{live.days[0].name}",
        f"{base}/swift-airflow/day/secret_project/score/{live.days[0].name}",
    ):
        assert page.goto(f"{url}?map_index=0").status == 403
        expect(page.locator("h1")).to_contain_text("You may not read")
    kill_process_tree(server)


def test_servers_use_only_loopback(live):
    connections = [
        connection
        for server in live.servers.list_running_processes()
        for process in list_process_tree(server)
        for connection in list_connections(process)
    ]
    addresses = {address for item in connections for address in (item.laddr, item.raddr) if address}
    assert {address.ip for address in addresses} == {HOST}
    score = live.call_api("GET", f"{live.run}/taskInstances/score")
    assert score["hostname"] == HOST  # The UI fetches a running task's log from this host.
    assert live.log_port in {connection.laddr.port for connection in connections}


def list_connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_silence_from_trigger_form_skips_task_and_pages_nobody(live, page):
    log_in(page, live, find_alert_link(live))
    page.get_by_role("link", name="the incident of").click()
    expect(page.locator("header .badge")).to_have_text("Open")
    incident_url = page.url
    page.get_by_role("link", name=DRIFT_DAG, exact=True).click()
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.get_by_role("combobox", name="Action").click()
    page.get_by_role("option", name="silence", exact=True).click()
    form.locator("[name=element_swift_reason]").fill("Billing sends thousands")
    form.get_by_role("button", name="Trigger", exact=True).click()
    page.wait_for_url(re.compile("/runs/"))
    run = f"/dags/{DRIFT_DAG}/dagRuns/{re.search('/runs/([^/?]+)', page.url)[1]}"
    assert wait_for_run(live, run) == "success"
    assert live.call_api("GET", f"{run}/taskInstances/score")["state"] == "skipped"
    assert len(list_alert_emails(live)) == 1
    page.goto(incident_url)
    expect(page.locator("header .badge")).to_have_text("Silenced")
    expect(page.locator("main")).to_contain_text("by admin: “Billing sends thousands”")


def test_clearing_repaired_day_updates_pages(live, page):
    day = live.days[-1].name
    log_in(page, live, f"{live.url}/plugin/swift-models")
    frame = page.frame_locator("iframe")
    monitor_row = frame.locator(".monitor", has=frame.locator(f"a[href*='/{DRIFT_DAG}/score']"))
    expect(monitor_row).to_contain_text("annual_income")
    expect(monitor_row.locator(".badge")).to_have_text("Silenced")

    for name in ("branch", "online"):
        location = {"Bucket": BUCKET, "Key": f"data/dt={day}/{name}.parquet"}
        rows = pd.read_parquet(io.BytesIO(live.s3.get_object(**location)["Body"].read()))
        repaired = rows.assign(annual_income=rows.annual_income * 1000)
        live.s3.put_object(**location, Body=repaired.to_parquet())
    live.s3.put_object(Bucket=BUCKET, Key=f"data/dt={day}/_SUCCESS")
    live.call_api("POST", f"{live.run}/clear", {"dry_run": False})
    assert wait_for_run(live, live.run) == "success"

    page.reload()
    expect(monitor_row.locator(".badge")).to_have_text(re.compile("OK|Moved"))
    frame.get_by_role("link", name="credit", exact=True).first.click()
    expect(frame.locator(f"a[href*='/day/{DRIFT_DAG}/loss/']").first).to_be_attached()
    frame.locator(f".columns a[href$='/day/{DRIFT_DAG}/score/{day}']").first.click()
    expect(frame.locator("nav").first).to_contain_text(f"the latest result for {day}")
    expect(frame.locator("header")).to_contain_text(day)
    expect(frame.locator("h1")).not_to_contain_text("annual_income")

    page.goto(find_alert_link(live))
    expect(page.locator("h1")).to_contain_text("annual_income")
    expect(page.get_by_label("Since this report")).to_contain_text("Repaired.")
    page.get_by_role("link", name="the incident of").click()
    expect(page.locator("header .badge")).to_have_text("Repaired")
    expect(page.locator("td a")).to_have_text(["Drift", "Drift", "OK"])


@pytest.mark.usefixtures("page")  # Without a browser, the preceding repair is skipped.
def test_gradual_drift_triggers_retraining_after_repair(live):
    def list_trained_runs():
        path = "/dags/swift_retrain/dagRuns/~/taskInstances?task_id=train_candidate&state=success"
        return live.call_api("GET", path)["task_instances"]

    # Neither the backfill nor the failed day caused one.
    assert len(wait_until(list_trained_runs, "retraining", 240)) == 1
    events = live.call_api("GET", "/assets/events?source_task_id=emit_drift&order_by=timestamp")
    results = [event["extra"] for event in events["asset_events"]]
    statuses = [item["status"] for item in results if not item["is_backfill"]]
    assert statuses == ["drift", "drift", "ok"]
    assert (results[-1]["day"], results[-1]["moved_features"]) == (
        live.days[-1].name,
        ["loan_amount"],
    )
