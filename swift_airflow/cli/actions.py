"""The `accept`, `dismiss` and `silence` commands. Importing this module adds them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click
from click import option

from swift_airflow.cli.commands import app
from swift_airflow.cli.monitors import open_monitor, reject_options, require_option
from swift_airflow.exceptions import InputError
from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.results.actions import Action, ActionKind

_MAX_LINE_LENGTH = 2000
_period_option = partial(option, "--period", "--day", "period", metavar="PERIOD")
_feature_option = partial(option, "--feature", "features", metavar="NAME", multiple=True)
_COMMON_OPTIONS = (
    option("--monitor", metavar="PATH", help="<output_path>/<name> of a MonitorConfig."),
    option("--history", metavar="PATH", help="Or the directory that holds the periods' results."),
    option("--model", metavar="NAME", help="Its name, if several share the history."),
    option("--reason", metavar="TEXT", default="", help="Why, for the record."),
    option("--by", metavar="NAME", help="The user to record. By default, your login name."),
    option("--undo", is_flag=True, help="Undo it. It stays on the record."),
    option("--list", "list_all", is_flag=True, help="List the record of this action."),
)


@dataclass(frozen=True)
class _Target:
    """The monitor that a command addresses, by its directory or by its history."""

    monitor: str | None
    history: str | None
    model: str | None

    @property
    def flags(self) -> list[str]:
        pairs = [(f"--{name}", value) for name, value in vars(self).items() if value]
        return [word for pair in pairs for word in pair]

    def take_action(self, request: ActionRequest) -> list[Action]:
        from swift_airflow.storage.filesystem import FileSystem
        from swift_airflow.workflows.action_targets import take_history_action, take_monitor_action

        if self.monitor:
            return take_monitor_action(open_monitor(self.monitor), request)
        history = require_option(self.history, "--history")
        return take_history_action(FileSystem(), history, replace(request, model=self.model))

    def list_actions(self) -> list[Action]:
        from swift_airflow.storage.filesystem import FileSystem
        from swift_airflow.workflows.action_targets import find_model_locations, list_actions

        if self.monitor:
            return list_actions(FileSystem(), open_monitor(self.monitor).list_locations())
        history = require_option(self.history, "--history")
        return list_actions(FileSystem(), find_model_locations(FileSystem(), history, self.model))


def _add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    for add_option in reversed(_COMMON_OPTIONS):
        command = add_option(command)
    return command


@app.command()
@_period_option(help="The first period of the new baseline.")
@_feature_option(help="What changed. Repeatable. By default, everything.")
@_add_common_options
def accept(**options: Any) -> None:
    """Accept a lasting change as the new baseline, so that similar later periods pass."""
    _run_action("accept", **options)


@app.command()
@_period_option(help="The incident's last period to dismiss. By default, the latest.")
@_add_common_options
def dismiss(**options: Any) -> None:
    """Close a one-off or a false alert. The monitor learns nothing from it."""
    _run_action("dismiss", **options)


@app.command()
@option("--until", metavar="TIME", help="Such as 12h, 3d, 2w, 2027-01-15 or 2027-01-15T09:00.")
@_feature_option(help="Repeatable. By default, what fails now. Ahead of a fault: a name, or all.")
@_period_option(help="Silence what fails in this period, instead of the latest.")
@_add_common_options
def silence(**options: Any) -> None:
    """Skip the task, instead of failing it, while a known fault lasts."""
    _run_action("silence", **options)


def _run_action(
    kind: ActionKind,
    monitor: str | None,
    history: str | None,
    model: str | None,
    reason: str,
    by: str | None,
    undo: bool,
    list_all: bool,
    period: str | None,
    features: Sequence[str] = (),
    until: str | None = None,
) -> None:
    if monitor:
        reject_options(history=history, model=model)
    target = _Target(monitor, history, model)
    if list_all:
        if period or features or until or undo:
            message = "--list takes only --monitor, or --history and --model."
            raise InputError(message, code="invalid_argument")
        _print_actions([action for action in target.list_actions() if action.kind == kind])
        return
    user = by or os.environ.get("USER") or "the command line"
    request = ActionRequest(kind, user, reason, period, tuple(features), until, undo)
    actions = target.take_action(request)
    _print_actions(actions)
    if not undo:
        _print_undo_command(target, actions[0])


def _print_undo_command(target: _Target, action: Action) -> None:
    from swift_airflow.report.messages import format_action_command

    flags = target.flags
    if action.kind != "silence":
        flags += ["--period", str(action.period)]
    for name in action.features if action.kind != "dismiss" else ():
        flags += ["--feature", name]
    click.echo(f"To undo it: {format_action_command(action.kind, *flags, '--undo')}")


def _print_actions(actions: Sequence[Action]) -> None:
    from swift_airflow.report.actions import format_action_line
    from swift_airflow.report.formatting import sanitize_text

    for action in actions:
        click.echo(sanitize_text(format_action_line(action), _MAX_LINE_LENGTH))
