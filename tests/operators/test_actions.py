"""Test what the actions do to a monitor's tasks, and how the alert offers them."""

import runpy
import shlex
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from swift_airflow.cli.commands import app
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.operators import ScoreDriftOperator
from swift_airflow.workflows.arguments import parse_accept_argument
from tests.operators.monitor_runs import (
    make_config,
    read_result,
    run_monitor,
    write_data,
    write_periods,
)


@pytest.fixture
def incident(fitted, tmp_path):
    """A monitor whose period `first` has failed. The next period has the same fault."""
    config = make_config(tmp_path, fitted.model_path)
    *_, first, second = write_periods(config, "2027-01-01", 22)
    for period in (first, second):
        write_data(config, period, income=None)
    alert = run_monitor(config, first).errors["score"].alert
    return SimpleNamespace(config=config, first=first, second=second, alert=alert)


def run_command(command):
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    assert result.exit_code == 0, result.output


def test_silenced_drift_is_skipped_until_a_new_fault(incident):
    config, period = incident.config, incident.second
    run_command(incident.alert["silence_command"])
    run = run_monitor(config, period)
    assert (run.states["score"], run.errors) == ("skipped", {})
    assert read_result(config, "drift", period)["status"] == "drift"
    (event,) = run.events.values()
    assert event.extra["status"] == "drift"
    assert datetime.fromisoformat(event.extra["silenced_until"]) > datetime.now(UTC)

    write_data(config, period, income=None, age=0)
    alert = run_monitor(config, period).errors["score"].alert
    assert (alert["failures"], alert["silenced"]) == (["age"], ["income"])


def test_dismissal_is_offered_first_and_covers_only_its_period(incident):
    commands = [incident.alert[f"{kind}_command"] for kind in ("dismiss", "silence", "accept")]
    assert sorted(commands, key=incident.alert["message"].index) == commands
    assert f"trigger the DAG with the period {incident.first.label}" in incident.alert["message"]
    run_command(commands[0])
    assert run_monitor(incident.config, incident.first).states["score"] == "success"
    assert run_monitor(incident.config, incident.second).states["score"] == "failed"


def test_form_applies_only_to_the_named_model(incident):
    def run_form(**params):
        period = incident.first
        return run_monitor(incident.config, period, day=period.label, **params).states["score"]

    assert run_form(swift_model="other", accept=["income"]) == "failed"
    assert run_form(swift_model="other", swift_action="dismiss") == "failed"
    assert run_form(swift_model="churn", swift_action="dismiss") == "success"
    assert run_form(swift_action="undo dismiss") == "failed"
    assert run_form(accept=['["income"]', ""]) == "success"


def test_only_a_new_pass_of_the_latest_period_can_start_a_retraining(incident):
    example = runpy.run_path(str(Path(__file__).parents[2] / "dags/swift_retrain.py"))

    def would_retrain(period):
        write_data(incident.config, period)
        (event,) = run_monitor(incident.config, period).events.values()
        event.extra["moved_since"] = "2027-01-01"
        return example["should_retrain"].function({example["DRIFT_RESULTS"]: [event]})

    periods = [incident.second, incident.first, incident.second]
    assert list(map(would_retrain, periods)) == [True, False, False]


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (["income", ""], ("income",)),
        ("income\n", ("income",)),
        ("['income', '']", ("income",)),
        (['["income", "a, b"]'], ("a, b", "income")),
        (str(['["income"]', " "]), ("income",)),
        (['"income"\r'], ("income",)),
        (["[1]", "(net)"], ("(net)", "[1]")),
        (["", ""], ()),
        (None, ()),
    ],
)
def test_accept_field_can_have_blank_lines_and_pasted_lists(value, names):
    assert parse_accept_argument(value) == AcceptedChanges(features=names)
    assert parse_accept_argument(['["all"]', ""]).everything


@pytest.mark.parametrize(("clear_number", "names"), [(0, ("income",)), (1, ())])
def test_cleared_run_does_not_accept_again(clear_number, names):
    paths = {"reference_path": "r", "batch_path": "b", "output_path": "o"}
    operator = ScoreDriftOperator(task_id="score", accept="{{ params.accept }}", **paths)
    operator.render_template_fields({"params": {"accept": ["income"]}})
    context = {"dag_run": SimpleNamespace(clear_number=clear_number)}
    assert operator.build_output_config(context).accepted.features == names
