"""Find the monitor that a path names, and take or list its actions."""

from collections.abc import Sequence
from dataclasses import replace

from swift_airflow.artifacts.history import find_monitors, read_log
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.artifacts.state import MonitorState
from swift_airflow.parsing.periods import normalize_label, parse_time
from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.results.actions import Action
from swift_airflow.results.incidents import merge_actions
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.actions import take_action
from swift_airflow.workflows.arguments import select_model
from swift_airflow.workflows.model_page import RESULT_TYPES
from swift_airflow.workflows.monitors.state import MonitorStore


def take_monitor_action(store: MonitorStore, request: ActionRequest) -> list[Action]:
    """Apply a request to a monitor's drift and loss results."""
    label = store.config.parse_period(request.period).label if request.period else None
    states = [MonitorState(store.filesystem, location) for location in store.list_locations()]
    return take_action(states, replace(request, period=label))


def take_history_action(
    filesystem: FileSystem, history_path: PathLike, request: ActionRequest
) -> list[Action]:
    """Apply a request to the requested model, or to the only one with a result for its period."""
    root = normalize_path(history_path)
    label = _normalize_period(request.period) if request.period else None
    locations = find_monitors(filesystem, root, RESULT_TYPES)
    states = [
        MonitorState(filesystem, item) for item in locations if request.model in (None, item.model)
    ]
    candidates = [state for state in states if label and state.find_period(label)] or states
    model_names = {state.location.model for state in candidates}
    model = select_model(model_names, request.model, f"under {root}")
    states = [state for state in states if state.location.model == model]
    return take_action(states, replace(request, period=label))


def find_model_locations(
    filesystem: FileSystem, history_path: PathLike, model: str | None = None
) -> list[MonitorLocation]:
    """Find the monitors of the requested model, or of the only one."""
    root = normalize_path(history_path)
    locations = find_monitors(filesystem, root, RESULT_TYPES)
    model = select_model({location.model for location in locations}, model, f"under {root}")
    return [location for location in locations if location.model == model]


def list_actions(filesystem: FileSystem, locations: Sequence[MonitorLocation]) -> list[Action]:
    """List the actions of one model, oldest first, including those that have ended."""
    logs = [read_log(filesystem, location, max_page_count=None) for location in locations]
    return merge_actions(logs)


def _normalize_period(period: str) -> str | None:
    # The label of an hour is in the monitor's time zone, so it is not converted.
    parsed = parse_time(period)
    is_hour = parsed is not None and parsed[1] == "hourly"
    return period.strip().replace(" ", "T") if is_hour else normalize_label(period)
