"""Fixtures that several workflow tests share."""

import pytest

from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace
from tests.support import score_files, write_partition


@pytest.fixture(params=["drift", "loss"])
def score_day(request, fitted, tmp_path):
    def score(day, **changes):
        data_path = write_partition(tmp_path, day, 1000, **changes)
        paths = tmp_path / "history" / data_path.name, tmp_path / "history"
        if request.param == "drift":
            return score_files(fitted.reference_path, data_path, *paths)
        arguments = fitted.reference_path, data_path, LabelConfig("y"), None, OutputConfig(*paths)
        return score_loss(Workspace(), *arguments, {})

    return score
