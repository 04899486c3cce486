"""Take and list actions on a stored history."""

from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.action_targets import (
    find_model_locations,
    list_actions,
    take_history_action,
)


def take_action(history_path, kind, period=None, features=(), **fields):
    request = ActionRequest(kind, "ada", period=period, features=tuple(features), **fields)
    return take_history_action(FileSystem(), history_path, request)


def list_history_actions(history_path):
    return list_actions(FileSystem(), find_model_locations(FileSystem(), history_path))
