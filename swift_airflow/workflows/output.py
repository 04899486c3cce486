"""Resolve a result's period, read its history, and write it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from swift_airflow.artifacts.archive import SeedStore
from swift_airflow.artifacts.documents import validate_no_overlap
from swift_airflow.artifacts.history import find_monitors
from swift_airflow.artifacts.period_state import RunMetadata
from swift_airflow.artifacts.results import write_result, write_result_copy
from swift_airflow.artifacts.series import (
    MonitorLocation,
    allocate_result_directory,
    get_output_pattern,
)
from swift_airflow.artifacts.state import MonitorState
from swift_airflow.core.history import AcceptedChanges, FailureEvaluator
from swift_airflow.core.periods import Frequency, Period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import (
    find_batch_period,
    find_partition_period,
    is_shorter,
    normalize_label,
)
from swift_airflow.report.result import DailyResult
from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.results.actions import Action, format_timestamp
from swift_airflow.results.history import History
from swift_airflow.results.period_log import Run
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import PathLike, get_basename, normalize_path
from swift_airflow.workflows.actions import take_run_action


@dataclass(frozen=True)
class OutputConfig:
    """The user's arguments for a result's location, period and acceptance."""

    output_path: PathLike | None = None
    history_path: PathLike | None = None
    period: str | None = None
    run_period: str | None = None  # The period of the DAG run, used if no path holds a date.
    accepted: AcceptedChanges = field(default_factory=AcceptedChanges)
    accepted_by: str = ""
    action: ActionRequest | None = None  # Applied to the history before the evaluation.

    @property
    def output_directory(self) -> str | None:
        return None if self.output_path is None else normalize_path(self.output_path)

    @property
    def history_directory(self) -> str | None:
        return normalize_path(self.history_path) if self.history_path else None

    def validate_no_overlap(self, data_paths: Sequence[str]) -> None:
        """Raise an error if the output or history directory is inside one of `data_paths`."""
        for directory in filter(None, [self.output_directory, self.history_directory]):
            for data_path in data_paths:
                validate_no_overlap(directory, data_path)

    def resolve_period(
        self,
        data_paths: Sequence[str],
        frequency: Frequency | None = None,
        timezone: str | None = None,
    ) -> str | None:
        """Return the label of `period`, or else of the paths' period, or else of `run_period`."""
        if self.period:
            return normalize_label(self.period, frequency, timezone)
        data_period = find_batch_period(data_paths, frequency, timezone)
        output_period = find_partition_period(self.output_directory or "", frequency, timezone)
        if data_period and output_period and not _can_hold(output_period, data_period):
            raise InputError(
                f"The data path is for {data_period.label}, but the output path is for "
                f"{output_period.label}. Use one period in both, or pass period (--period).",
                code="conflicting_days",
            )
        if output_period and frequency and output_period.frequency != frequency:
            is_part = is_shorter(output_period.frequency, frequency)
            start = output_period.start
            output_period = Period.containing(start, frequency, timezone) if is_part else None
        period = data_period or output_period
        return period.label if period else normalize_label(self.run_period, frequency, timezone)

    def open_writer(
        self, filesystem: FileSystem, result_type: type[DailyResult], model: str, label: str | None
    ) -> ResultWriter:
        """Read the history of the period `label`."""
        root = self.history_directory
        if root is None:
            if self.accepted:
                raise InputError("accept requires history_path.", code="invalid_argument")
            return ResultWriter(filesystem, self, History())
        directory = self.output_directory
        copy_directory = None
        if directory:
            location = MonitorLocation.for_output(root, result_type, model, directory)
            allocated = allocate_result_directory(
                filesystem, root, location.series, directory, label
            )
            copy_directory = None if allocated == directory else allocated
            label = label or get_basename(directory)  # Orders a result that has no period.
        else:
            location = _find_only_partition(filesystem, MonitorLocation(root, result_type, model))
        action = self.action
        notes = take_run_action(filesystem, [location], action, label) if action else []
        state = MonitorState(filesystem, location)
        state.notes += notes
        seed_store = SeedStore(filesystem, location.state_directory, result_type.record_type)
        history = state.build_history(label, self.accepted, seed_store.seeds)
        destination = _HistoryDestination(state, seed_store, label or "", copy_directory)
        return ResultWriter(filesystem, self, history, destination)


@dataclass(frozen=True)
class _HistoryDestination:
    state: MonitorState
    seed_store: SeedStore
    label: str
    copy_directory: str | None  # None if the output directory is under the history path.


@dataclass(frozen=True)
class ResultWriter:
    """Holds a period's history, and writes its result to the output directory and the state."""

    filesystem: FileSystem
    config: OutputConfig
    history: History
    destination: _HistoryDestination | None = None

    def write[T: DailyResult](self, result: T, compute_failures: FailureEvaluator[Any, Any]) -> T:
        """Write the result if there is an output path, and return it with its `report_path`.

        :param compute_failures: The detector's, for the periods that this result makes stale.
        """
        result = self.history.annotate_result(result)
        directory = self.config.output_directory
        if directory is None:
            return result
        destination = self.destination
        if destination is None:
            return write_result(self.filesystem, result, type(result).to_html, directory)
        pattern = get_output_pattern(self.config.history_directory, directory)
        destination.state.validate_run(RunMetadata.from_result(result, destination.label, pattern))
        written = write_result(self.filesystem, result, type(result).to_html, directory)
        run = RunMetadata.from_result(written, destination.label, pattern)
        destination.state.commit(
            lambda: self._add_run(destination.state, run, written, compute_failures)
        )
        destination.seed_store.add_seeds(result.seeds, destination.label)
        if destination.copy_directory:
            write_result_copy(self.filesystem, written, destination.copy_directory)
        return written

    def _add_run(
        self,
        state: MonitorState,
        run: RunMetadata,
        result: DailyResult,
        compute_failures: FailureEvaluator[Any, Any],
    ) -> None:
        period = state.set_run(run, result.record)
        timestamp = format_timestamp(datetime.now(UTC))
        incident_start = result.incident.start if result.incident else None
        period.log_run(Run.from_result(result, timestamp), incident_start)
        if result.record is None:
            return
        names = {feature.name for feature in getattr(result, "features", [])}
        state.header.feature_names = sorted(names.union(state.header.feature_names))
        if accepted := self.config.accepted:
            period.add_action(
                Action(
                    kind="accept",
                    user=self.config.accepted_by,
                    timestamp=timestamp,
                    period=period.label,
                    features=() if accepted.everything else accepted.features,
                    statistics_hash=result.record.statistics_hash,
                )
            )
        state.replay_periods(period.label, compute_failures)


def _can_hold(output_period: Period, data_period: Period) -> bool:
    """Return whether a directory that names `output_period` is right for `data_period`."""
    if is_shorter(output_period.frequency, data_period.frequency):
        return data_period.start <= output_period.start < data_period.end
    if output_period.frequency == data_period.frequency or data_period.frequency == "hourly":
        return output_period == data_period
    return True


def _find_only_partition(filesystem: FileSystem, location: MonitorLocation) -> MonitorLocation:
    """Select the monitor for a run without an output path, which would name its partition."""
    if filesystem.get_backend(location.state_path).stat_file(location.state_path):
        return location
    result_types = {location.series.kind: location.result_type}
    monitors = find_monitors(filesystem, location.root_directory, result_types)
    matching = [monitor for monitor in monitors if monitor.model == location.model]
    return matching[0] if len(matching) == 1 else location
