"""The plugin's pages over real stored results, with Airflow's database replaced by lists."""

import re
import shutil
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from swift_airflow.plugin import auth, database, routes
from swift_airflow.plugin.database import DagRecord, ScoreTask, TaskRecord, XComRecord
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.model_page import write_model_page
from tests.support import score_files, write_partition
from tests.workflows.actions import take_action

MARKUP = '<img src="x">'


@dataclass
class FakeAirflow:
    """One DAG with one score task, whose runs are named by their days."""

    root: Path
    reference_path: str
    dags: list[DagRecord]
    xcoms: dict[str, XComRecord] = field(default_factory=dict)
    tasks: dict[str, TaskRecord] = field(default_factory=dict)
    can_trigger: bool = True

    @property
    def history_path(self):
        return self.root / "history"

    def run_day(self, day, dag_id="daily", history_name="history", **changes):
        """Run a day as a task does, and return the path of its alert's link."""
        data_path = write_partition(self.root, day, 1000, **changes)
        history_path = self.root / history_name
        result = score_files(
            self.reference_path, data_path, history_path / data_path.name, history_path
        )
        now = datetime.now(UTC)
        run_id = f"{dag_id}{day}"
        alert = result.alert() | {"is_latest": result.is_latest}
        self.xcoms[run_id] = XComRecord(dag_id, "score", run_id, -1, now, now, alert)
        state = "success" if result.status == "ok" else "failed"
        self.tasks[run_id] = TaskRecord(dag_id, "score", run_id, -1, "scheduled", now, now, state)
        report_id = Path(result.report_path).parent.name
        return f"/report/{dag_id}/score/{run_id}?report={report_id}&period={result.period}"

    def delete_run(self, run_id):
        del self.xcoms[run_id], self.tasks[run_id]

    def get_page(self, path, status_code=200):
        response = TestClient(routes.app).get(path.removeprefix("/swift-airflow"))
        assert response.status_code == status_code
        return response.text.partition("<body>")[2]

    def get_badges(self):
        return re.findall(r'<div><span class="badge (\w+)"', self.get_page("/models"))


@pytest.fixture
def airflow(fitted, tmp_path, monkeypatch):
    tasks = {"score": ScoreTask("{{ var.value.root }}/history")}
    next_run = datetime.now(UTC) + timedelta(days=1)
    dag = DagRecord(
        "daily", ["score"], next_run_after=next_run, tasks=tasks, has_action_params=True
    )
    fake = FakeAirflow(tmp_path, fitted.reference_path, [dag])
    functions = {
        "list_monitoring_dags": lambda: fake.dags,
        "list_latest_score_tasks": lambda dags: list(fake.tasks.values()),
        "list_run_tasks": lambda dag_id, run_id: (
            [fake.tasks[run_id]] if run_id in fake.tasks else []
        ),
        "list_recent_summaries": lambda dag, count: [
            item for item in fake.xcoms.values() if item.dag_id == dag.dag_id
        ],
        "get_xcom_value": lambda task, key: fake.xcoms[task.run_id].value,
        "get_variable": {"root": str(tmp_path)}.get,
    }
    for name, function in functions.items():
        monkeypatch.setattr(database, name, function)
    access = SimpleNamespace(
        is_in_iframe=False,
        can_read_dag=lambda dag_id: True,
        can_trigger_dag=lambda dag_id: fake.can_trigger,
        require_dag_access=lambda dag_id: None,
    )
    monkeypatch.setitem(routes.app.dependency_overrides, auth._get_user_access, lambda: access)
    monkeypatch.setenv("AIRFLOW__SWIFT_AIRFLOW__REPORT_ROOT", str(tmp_path))
    return fake


def find_link(page, text):
    return unescape(re.search(f'href="([^"]*)"[^>]*>{text}', page)[1])


def get_header(page):
    return re.search("<header.*?</header>", page, re.S)[0]


def test_alert_link_opens_its_report_after_repair_and_deletion(airflow):
    airflow.run_day(1)
    link = airflow.run_day(2, income=0)
    assert "which is open" in airflow.get_page(link)
    airflow.run_day(2)
    assert "Repaired." in airflow.get_page(link.partition("?")[0])
    airflow.delete_run("daily2")
    page = airflow.get_page(link)
    assert "Repaired." in page and 'class="drift"' in get_header(page)
    assert 'class="ok"' in get_header(airflow.get_page(find_link(page, "the latest report")))
    incident = airflow.get_page(find_link(page, "the incident of"))
    assert 'class="repaired"' in get_header(incident)
    assert 'class="drift"' in get_header(airflow.get_page(find_link(incident, "Drift")))
    for report_id in ("0" * 16, "../../..", "x"):
        airflow.get_page(f"/day/daily/score/2027-01-02?report={report_id}", 404)
    airflow.get_page("/incident/daily/score/2027-01-01", 404)


@pytest.mark.parametrize(
    ("kind", "state"), [("accept", "accepted"), ("dismiss", "dismissed"), ("silence", "silenced")]
)
def test_pages_show_action_with_who_and_why_until_it_is_undone(airflow, kind, state):
    airflow.run_day(1, income=0)
    airflow.run_day(2, income=0)
    period = "2027-01-01" if kind == "accept" else "2027-01-02"
    take_action(airflow.history_path, kind, period, until="1d", reason=MARKUP)
    assert airflow.get_badges() == [state]
    for path in ("/model/daily/score", "/incident/daily/score/2027-01-02"):
        page = airflow.get_page(path)
        assert f'<header class="{state}"' in page
        assert "by ada" in page and MARKUP in unescape(page) and MARKUP not in page
    take_action(airflow.history_path, kind, period, is_undo=True)
    assert airflow.get_badges() == ["drift"]
    assert "Undone" in airflow.get_page("/incident/daily/score/2027-01-02")


def test_model_page_shows_silence_that_outlasts_its_incident(airflow):
    airflow.run_day(1, income=0)
    take_action(airflow.history_path, "silence", until="1d")
    airflow.run_day(2)
    header = get_header(airflow.get_page("/model/daily/score"))
    assert 'class="ok"' in header and "Silenced income" in header


def test_form_is_offered_only_to_users_who_may_trigger_the_dag(airflow):
    airflow.run_day(1, income=0)
    path = find_link(airflow.get_page("/models"), "The incident")
    assert find_link(airflow.get_page(path), "daily<") == "/dags/daily"
    airflow.can_trigger = False
    page = airflow.get_page(path)
    assert "/dags/daily" not in page and "swift-airflow dismiss --history" in page


def test_deleted_runs_hide_no_stored_result(airflow):
    airflow.run_day(1)
    airflow.run_day(2, income=0)
    airflow.delete_run("daily2")
    yesterday = datetime.now(UTC) - timedelta(hours=25)
    airflow.xcoms["daily1"] = replace(airflow.xcoms["daily1"], run_after=yesterday)
    assert airflow.get_badges() == ["drift"]
    airflow.delete_run("daily1")
    assert airflow.get_badges() == ["drift"]
    assert "income" in get_header(airflow.get_page(find_link(airflow.get_page("/models"), "churn")))


def test_runs_of_old_days_do_not_displace_the_latest_period(airflow):
    airflow.run_day(5, income=0)
    airflow.run_day(1)
    airflow.delete_run("daily5")
    assert airflow.get_badges() == ["drift"]


def test_cleared_failure_is_running(airflow):
    airflow.run_day(1)
    airflow.run_day(2, income=0)
    del airflow.xcoms["daily2"]
    airflow.tasks["daily2"] = replace(airflow.tasks["daily2"], state=None, clear_count=1)
    assert airflow.get_badges() == ["running"]
    assert "income" in airflow.get_page("/models")


def test_model_name_leads_to_scheduled_task_which_links_to_the_others(airflow):
    airflow.dags.append(DagRecord("gate", ["score"]))
    airflow.run_day(1)
    airflow.run_day(2, "gate", "gate-history", income=0)
    path = find_link(airflow.get_page("/models"), "churn")
    assert path == "/swift-airflow/model/daily/score"
    assert find_link(airflow.get_page(path), "gate") == "/swift-airflow/model/gate/score"


def test_list_dates_each_feature(airflow):
    airflow.run_day(1, income=0)
    airflow.run_day(2, income=0, age=0)
    assert "age: new in this period; income: since 1 January" in airflow.get_page("/models")


def test_list_stands_without_readable_history(airflow):
    airflow.run_day(1, income=0)
    next(airflow.root.rglob("state.bin")).write_bytes(b"corrupt")
    assert airflow.get_badges() == ["drift"]
    assert "income" in airflow.get_page("/report/daily/score/daily1")
    assert "corrupt" in airflow.get_page("/model/daily/score", 500)


def test_static_pages_link_to_each_other(airflow):
    airflow.run_day(1, income=0)
    airflow.run_day(1)
    airflow.run_day(2)
    airflow.run_day(3)
    shutil.rmtree(airflow.history_path / "dt=2027-01-03")
    index = Path(write_model_page(FileSystem(), [airflow.history_path], airflow.root / "site"))
    pages = set(index.parent.rglob("*.html"))
    assert len(pages) == 5
    targets = set()
    for path in pages:
        links = {
            (path.parent / href).resolve()
            for href in re.findall('href="([^"#]+)"', path.read_text())
        }
        assert path == index or index in links
        targets |= links
    assert targets == pages
