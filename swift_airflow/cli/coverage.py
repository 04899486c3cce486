"""The `coverage` command. Importing this module adds it to the application."""

from collections.abc import Sequence

import click
from click import option

from swift_airflow.cli.commands import app, open_workspace
from swift_airflow.cli.monitors import (
    merge_settings,
    open_monitor,
    reject_options,
    require_option,
    resolve_period,
)
from swift_airflow.cli.options import add_setting_options
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.settings import SettingOverrides


@app.command("coverage")
@option(
    "--monitor",
    metavar="PATH",
    help="<output_path>/<name> of a MonitorConfig, which supplies the other options.",
)
@option("--reference", metavar="PATH", help="A reference, or the directory that fit wrote to.")
@option("--data", metavar="PATH", help="Periods without incidents, which follow the reference.")
@option(
    "--period",
    metavar="PERIOD",
    help="With --monitor, the first period. By default, its first monitored one.",
)
@option("--period-column", metavar="NAME", help="Each row's period. By default, from the paths.")
@option(
    "--feature",
    "features",
    metavar="NAME",
    multiple=True,
    help="A feature to inject into. Repeatable. By default, the 20 most important.",
)
@option(
    "--incident",
    "incidents",
    metavar="NAME",
    multiple=True,
    help="A kind of incident, such as offset or partial_join. Repeatable. By default, all.",
)
@option("--injection-count", type=int, help="The periods that get each incident. Default: 6.")
@option(
    "--compare-sensitivity",
    "sensitivities",
    type=float,
    multiple=True,
    help="A sensitivity whose false alerts are counted. Repeatable. Default: 0.5, 1, 1.5 and 2.",
)
@option("--all", "show_all", is_flag=True, help="List every incident, not only the blind spots.")
@option("--json", "as_json", is_flag=True, help="Print the whole result as JSON and nothing else.")
@add_setting_options(EvaluationSettings)
def print_coverage(
    monitor: str | None,
    reference: str | None,
    data: str | None,
    period: str | None,
    period_column: str | None,
    features: Sequence[str],
    incidents: Sequence[str],
    injection_count: int | None,
    sensitivities: Sequence[float],
    show_all: bool,
    as_json: bool,
    settings: SettingOverrides,
) -> None:
    """Inject incidents into past periods, and report which would be missed."""
    import msgspec

    from swift_airflow.report.coverage import format_coverage
    from swift_airflow.workflows.coverage import CoverageOptions, run_coverage, run_monitor_coverage

    options = CoverageOptions(features, incidents, injection_count, sensitivities or None)
    store = open_monitor(monitor) if monitor else None
    if store:
        settings = merge_settings(store.config, settings)
    elif period:
        raise InputError("--period requires --monitor.", code="invalid_argument")
    with open_workspace() as workspace:
        if store and data is None:
            reject_options(reference=reference, period_column=period_column)
            result = run_monitor_coverage(workspace, store.config, period, settings, options)
        else:
            if store and not reference:
                reference = store.resolve_reference_path(resolve_period(store.config, period))
            paths = require_option(reference, "--reference"), require_option(data, "--data")
            result = run_coverage(workspace, *paths, period_column, settings, options)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(result)))
    else:
        click.echo(format_coverage(result, show_all))
