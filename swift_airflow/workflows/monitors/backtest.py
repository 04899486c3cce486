"""Replay a monitor's own periods, without changing its results."""

from dataclasses import replace
from datetime import UTC, datetime

from swift_airflow.artifacts.references import StoredReference, load_reference
from swift_airflow.artifacts.results import write_result
from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import Period
from swift_airflow.exceptions import DataNotFoundError
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.backtest import BacktestResult
from swift_airflow.sources.base import PERIOD_COLUMN, Source
from swift_airflow.sources.files import FileSource
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import resolve_settings
from swift_airflow.workflows.backtest import backtest_stream
from swift_airflow.workflows.monitors.partitions import (
    LabelledSource,
    find_label_files,
    find_partitions,
    merge_partitions,
)
from swift_airflow.workflows.monitors.state import MonitorStore
from swift_airflow.workflows.workspace import Workspace, build_row_stream


def backtest_monitor(
    workspace: Workspace,
    config: MonitorConfig,
    first_label: str | None,
    output_path: PathLike | None,
    overrides: SettingOverrides,
) -> BacktestResult:
    """Replay the periods from `first_label` to the latest result, with the first one's reference.

    :param first_label: Defaults to the first deployment's period.
    """
    stored, files = open_monitor_periods(workspace, config, first_label)
    source: Source = files
    label_column = config.label_column if stored.reference.loss else None
    if label_column and config.labels_path and config.id_column:
        label_files = find_label_files(workspace, config, files)
        source = LabelledSource(
            files, label_files, config.id_column, label_column, config.evaluation_settings
        )
    result = backtest_stream(
        stored.reference,
        build_row_stream(stored.reference, source, PERIOD_COLUMN, label_column),
        resolve_settings(stored.reference, overrides),
        has_labels=bool(label_column),
        expected_periods=files.period_by_path.values(),
    )
    result = replace(result, reference_id=stored.id)
    if output_path is None:
        return result
    directory = normalize_path(output_path)
    return write_result(workspace.filesystem, result, BacktestResult.to_html, directory)


def open_monitor_periods(
    workspace: Workspace, config: MonitorConfig, first_label: str | None
) -> tuple[StoredReference, FileSource]:
    """Return the reference of `first_label`, and the files from it to the latest result."""
    store = MonitorStore.from_config(workspace.filesystem, config)
    last = Period.containing(datetime.now(UTC), config.frequency, config.timezone).shift(-1)
    first = config.parse_period(first_label or next(iter(store.list_deployment_labels()), last))
    if summaries := store.read_summaries("drift"):
        last = config.parse_period(summaries[-1].label)
    periods = [first]
    while periods[-1] < last:
        periods.append(periods[-1].shift(1))
    stored = load_reference(workspace.filesystem, store.resolve_reference_path(first))
    partitions = find_partitions(workspace, config.data_path, periods)
    if not partitions:
        raise DataNotFoundError(f"There is no data at {config.data_path} from {first.label} on.")
    return stored, merge_partitions(workspace, partitions)
