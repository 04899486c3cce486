"""Format the actions on a monitor's record."""

from datetime import UTC, datetime

from swift_airflow.report.formatting import format_list
from swift_airflow.results.actions import Action, Undo

_MAX_LISTED_FEATURES = 8


def format_time(timestamp: str) -> str:
    """Format an ISO timestamp as in "2027-01-08 14:05 UTC"."""
    return f"{datetime.fromisoformat(timestamp).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_action(action: Action) -> str:
    """Format what was done, as in "Silenced income until 2027-01-08 14:05 UTC"."""
    names = format_list(action.features or ["everything"], _MAX_LISTED_FEATURES)
    if action.until:
        return f"Silenced {names} until {format_time(action.until)}"
    if action.kind == "dismiss":
        return f"Dismissed {names} up to {action.period}"
    return f"Accepted {names} as the new normal from {action.period}"


def format_author(entry: Action | Undo, includes_time: bool = True) -> str:
    """Format who, when and why. An acceptance of format 1 has none of them."""
    user = f"by {entry.user}" if entry.user else "by an unknown user"
    time = f" on {format_time(entry.timestamp)}" if entry.timestamp and includes_time else ""
    return f"{user}{time}: “{entry.reason}”" if entry.reason else f"{user}{time}"


def format_action_line(action: Action) -> str:
    """Format an action with its author, and its undo if it has one."""
    line = f"{format_action(action)}, {format_author(action)}."
    return f"{line} Undone {format_author(action.undo)}." if action.undo else line
