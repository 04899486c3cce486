"""The demo on local files: fit once, then score each day for drift and for loss."""

from collections.abc import Iterator
from pathlib import Path

from swift_airflow.core.settings import FitSettings
from swift_airflow.demo.dataset import (
    ID_COLUMN,
    LABEL_COLUMN,
    SEASONAL_DRIFT_DESCRIPTION,
    SEGMENT_COLUMN,
    DemoDay,
    write_dataset,
)
from swift_airflow.exceptions import InputError
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.storage.paths import is_remote, normalize_path
from swift_airflow.workflows.evaluate_drift import score_batches
from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
from swift_airflow.workflows.fit import run_fit
from swift_airflow.workflows.model_page import write_model_page
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace

TABLE_HEADER = (
    f"All month, {SEASONAL_DRIFT_DESCRIPTION}.\n\n"
    f"{'day':<12}{'drift':<8}{'loss':<10}what really happened"
)


def run_demo(output_directory: str) -> Iterator[str]:
    """Run the demo in a local directory, and yield the lines to print."""
    root = _choose_empty_directory(normalize_path(output_directory))
    workspace = Workspace()
    yield "Training a credit model and fitting its reference. The first run also compiles kernels."
    days = write_dataset(workspace.filesystem, root)
    reference_path = fit_demo_reference(workspace, root)
    yield f"\n{TABLE_HEADER}"
    alerts = []
    for day in days:
        drift = score_day_drift(workspace, root, reference_path, day)
        loss = score_day_loss(workspace, root, reference_path, day)
        alerts += [result.summary() for result in (drift, loss) if result.status != "ok"]
        yield format_day_line(day, drift.status, drift.moved_features, loss.status)
    yield from (f"\n{message}" for message in alerts)
    history_paths = [f"{root}/monitor/drift", f"{root}/monitor/loss"]
    page_path = write_model_page(workspace.filesystem, history_paths, f"{root}/monitor/page")
    yield f"\nOpen {page_path} to see all the days."
    yield f"The artifacts are in {root}/monitor."


def format_day_line(day: DemoDay, drift: str, moved_features: list[str], loss: str) -> str:
    """Format one day's statuses and its injected fault. Gradual drift is shown as "moved"."""
    if drift == "ok" and moved_features:
        drift = "moved"
    return f"{day.name:<12}{drift:<8}{loss:<10}{day.fault or 'an ordinary day'}"


def fit_demo_reference(workspace: Workspace, root: str) -> str:
    """Fit the reference, and return its path."""
    stored = run_fit(
        workspace,
        model_path=f"{root}/models/credit.json",
        data_path=f"{root}/reference_data",
        output_path=f"{root}/monitor/reference",
        period_column=None,
        label_column=LABEL_COLUMN,
        settings=FitSettings(segment_by=[SEGMENT_COLUMN]),
    )
    return stored.path


def score_day_drift(workspace: Workspace, root: str, reference: str, day: DemoDay) -> DriftResult:
    """Transform and score one day."""
    partition = f"dt={day.name}"
    batch_path = f"{root}/monitor/batches/{partition}"
    transform_partition(workspace, reference, f"{root}/data/{partition}", batch_path)
    output = OutputConfig(f"{root}/monitor/drift/{partition}", f"{root}/monitor/drift")
    return score_batches(workspace, reference, [batch_path], output, {})


def score_day_loss(workspace: Workspace, root: str, reference: str, day: DemoDay) -> LossResult:
    """Score one day's loss."""
    partition = f"dt={day.name}"
    labels = LabelConfig(LABEL_COLUMN, f"{root}/labels/{partition}", ID_COLUMN)
    output = OutputConfig(f"{root}/monitor/loss/{partition}", f"{root}/monitor/loss")
    return score_loss(workspace, reference, f"{root}/data/{partition}", labels, None, output, {})


def _choose_empty_directory(directory: str) -> str:
    """Return `directory` if it is empty, or else a numbered one, so that no file is replaced."""
    if is_remote(directory):
        raise InputError(
            f"--out must be a local directory for the demo; got {directory}.",
            code="invalid_argument",
        )
    path = directory
    number = 1
    while Path(path).is_file() or any(Path(path).glob("*")):
        number += 1
        path = f"{directory}/run-{number}" if Path(directory).is_dir() else f"{directory}-{number}"
    return path
