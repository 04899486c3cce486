"""Generate a click option for each setting, and format the `--help` output."""

from collections.abc import Callable
from functools import wraps

import click

from swift_airflow.parsing.settings import FlagValue, Setting, SettingsClass, list_settings

type CommandCallback = Callable[..., None]

_METAVARS = {"list": "NAME", "pairs": "NAME=VALUE", "value": "VALUE", "json": "JSON"}


class SettingOption(click.Option):
    """An option that corresponds to a setting."""


class _Command(click.Command):
    """A command whose help lists its settings separately from its other options."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], "Settings": []}
        for parameter in self.get_params(context):
            title = "Settings" if isinstance(parameter, SettingOption) else "Options"
            if row := parameter.get_help_record(context):
                sections[title].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class CommandGroup(click.Group):
    """A group whose help lists the commands in definition order, without truncation."""

    command_class = _Command

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, command.help or "") for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


def add_setting_options(
    settings_class: SettingsClass,
) -> Callable[[CommandCallback], CommandCallback]:
    """Add an option for each setting to a command, which receives their values as `settings`."""
    settings = list_settings(settings_class)

    def decorate(command: CommandCallback) -> CommandCallback:
        @wraps(command)
        def run_command(**arguments: FlagValue) -> None:
            overrides = {
                setting.name: setting.from_flag(arguments.pop(setting.name)) for setting in settings
            }
            command(settings=overrides, **arguments)

        decorated: CommandCallback = run_command
        for setting in reversed(settings):  # Decorators apply from the last to the first.
            decorated = _build_option(setting)(decorated)
        return decorated

    return decorate


def _build_option(setting: Setting) -> Callable[[CommandCallback], CommandCallback]:
    """Build an option whose value is None, or an empty tuple, if it is not given."""
    help_text = setting.description
    if setting.flag_style == "switch":
        flags = f"{setting.flag}/{setting.to_flags(False)[0]}"
        return click.option(flags, setting.name, cls=SettingOption, default=None, help=help_text)
    is_repeatable = setting.flag_style in ("list", "pairs")
    if is_repeatable:
        help_text += " Repeatable."
    elif setting.default is not None:
        help_text += f" Default: {setting.default}."
    return click.option(
        setting.flag,
        setting.name,
        cls=SettingOption,
        multiple=is_repeatable,
        metavar=_METAVARS[setting.flag_style],
        help=help_text,
    )
