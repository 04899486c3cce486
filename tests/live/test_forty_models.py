"""Run forty monitors on one broken table in Airflow."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

from swift_airflow.models.files import loading
from swift_airflow.workflows.monitors.fit import fit_monitor
from swift_airflow.workflows.workspace import Workspace
from tests.operators.monitor_runs import read_result, write_data, write_periods
from tests.support import make_customers, train_classifier

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("airflow")]


def test_forty_models_on_one_broken_table_send_one_email(airflow, tmp_path, monkeypatch):
    for name in ("dags", "models"):
        (tmp_path / name).mkdir()
    dag_path = shutil.copy(Path(__file__).with_name("forty_models.py"), tmp_path / "dags")
    monkeypatch.setenv("FORTY_MODELS_ROOT", str(tmp_path))
    configs = runpy.run_path(dag_path)["configs"]
    period = write_periods(configs[0], "2027-01-01", 9)[-1]
    write_data(configs[0], period, income=None)
    # In Airflow, each fit would start a process to validate its model.
    monkeypatch.setattr(loading, "validate_in_subprocess", lambda *arguments: None)
    for index, config in enumerate(configs):
        train_classifier(*make_customers(500, index), n_estimators=8).save_model(config.model_path)
        fit_monitor(Workspace(), config, period)

    (run,) = airflow.run_dags(
        [{"dag_id": "forty_models", "conf": {"day": period.label}, "omit": ".*emit_drift"}],
        AIRFLOW__CORE__DAGS_FOLDER=str(tmp_path / "dags"),
        FORTY_MODELS_ROOT=str(tmp_path),
    )
    for config in configs:
        assert run["tasks"][f"{config.name}.score"] == ["failed", 1]
        assert run["tasks"][f"{config.name}.notify_drift"] == ["success", 1]
    (message,) = [
        email for email in airflow.read_emails() if "churn_" in email.get_body().get_content()
    ]
    assert message["Subject"] == f"Drift: income in 40 models on {period.label} (new)"
    assert message["To"] == "payroll@example.com"
    impacts = {config.name: read_result(config, "drift", period)["impact"] for config in configs}
    harms = [
        impacts.pop(name)
        for name in re.findall(r">(churn_\d\d): ", message.get_body().get_content())
    ]
    fractions = [harm["prediction_change"] / harm["prediction_size"] for harm in harms]
    assert (impacts, fractions) == ({}, sorted(fractions, reverse=True))
