"""CLI commands. Each imports its workflow lazily, so that `--help` stays fast."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click import option

from swift_airflow.cli.monitors import (
    ScoreArguments,
    merge_settings,
    open_monitor,
    reject_options,
    require_option,
    resolve_period,
)
from swift_airflow.cli.options import CommandGroup, add_setting_options
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.settings import SettingOverrides, validate_settings
from swift_airflow.version import __version__

if TYPE_CHECKING:
    from swift_airflow.report.result import Result
    from swift_airflow.workflows.workspace import Workspace

_ALERT_EXIT_STATUS = 3

_path_option = partial(option, metavar="PATH")
_name_option = partial(option, metavar="NAME")

_DATA_HELP = "A file, a directory, a glob, or a Delta Lake or Iceberg table or partition."
_REFERENCE_HELP = "A reference, or the directory that fit wrote to."
_monitor_option = _path_option(
    "--monitor", help="<output_path>/<name> of a MonitorConfig, which supplies the other options."
)
_reference_option = _path_option("--reference", help=_REFERENCE_HELP)
_data_option = _path_option("--data", help=_DATA_HELP)
_out_option = _path_option("--out", help="Write result.json, scores.parquet and report.html here.")
_history_option = _path_option("--history", help="The directory that holds earlier days' results.")
_period_option = partial(option, "--period", "--day", "period", metavar="PERIOD")
_data_period_option = _period_option(
    help="Such as 2027-01-02 or 2027-01-02T14. By default, the one in the data's path, or the "
    "monitor's latest complete one."
)
_period_column_option = _name_option(
    "--period-column", help="Each row's day. By default, from the paths."
)
_labels_option = _path_option("--labels", help="The labels' own files, if they have any.")
_id_column_option = _name_option(
    "--id-column", help="The column that joins the labels to the rows."
)
_model_name_option = _name_option("--model", help="Its name, if several share the history.")
_json_option = option("--json", "as_json", is_flag=True, help="Print result.json and nothing else.")


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Create a workspace, with a progress display if stderr is a terminal."""
    from swift_airflow.workflows.workspace import Workspace

    if not sys.stderr.isatty():
        yield Workspace()
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.completed:,.0f} rows read", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=None)
        yield Workspace(progress_callback=partial(display.advance, task))


def print_result_and_exit(result: Result, as_json: bool) -> NoReturn:
    """Print the result, and exit with the status of its verdict."""
    from swift_airflow.artifacts.results import encode_result

    click.echo(encode_result(result).content.rstrip() if as_json else repr(result))
    raise click.exceptions.Exit(0 if result.status == "ok" else _ALERT_EXIT_STATUS)


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="swift-airflow")
def app() -> None:
    """Watch models for drift and loss. Paths are local or s3://."""


@app.command()
@_monitor_option
@_period_option(help="With --monitor, the period that the reference is for.")
@_path_option("--model", help="The model's file, directory or MLflow URI.")
@_data_option
@_path_option("--out", help="The directory for references.")
@_period_column_option
@_name_option("--label-column", help="The labels, to monitor loss.")
@add_setting_options(FitSettings)
def fit(
    monitor: str | None,
    period: str | None,
    model: str | None,
    data: str | None,
    out: str | None,
    period_column: str | None,
    label_column: str | None,
    settings: SettingOverrides,
) -> None:
    """Fit a reference, and print its path."""
    from swift_airflow.report.messages import build_reference_notes
    from swift_airflow.workflows.fit import run_fit
    from swift_airflow.workflows.monitors.fit import fit_monitor

    fit_settings = validate_settings(FitSettings(), settings)
    with open_workspace() as workspace:
        if monitor:
            reject_options(model=model, data=data, out=out, **settings)
            reject_options(period_column=period_column, label_column=label_column)
            config = open_monitor(monitor).config
            stored = fit_monitor(workspace, config, resolve_period(config, period))
        elif period:
            raise InputError("--period requires --monitor.", code="invalid_argument")
        else:
            paths = require_option(data, "--data"), require_option(out, "--out")
            stored = run_fit(workspace, model, *paths, period_column, label_column, fit_settings)
    for note in build_reference_notes(stored.reference):
        click.echo(f"Note: {note}", err=True)
    click.echo(stored.path)


@app.command()
@_path_option("--reference", required=True, help=_REFERENCE_HELP)
@_path_option("--data", required=True, help=_DATA_HELP)
@_path_option("--out", required=True, help="The directory for this batch.")
@option("--rows/--no-rows", default=True, help="Also write the transformed rows. Default: --rows.")
@_name_option(
    "--keep-column", "keep_columns", multiple=True, help="A column to copy beside them. Repeatable."
)
def transform(reference: str, data: str, out: str, rows: bool, keep_columns: Sequence[str]) -> None:
    """Count a partition into a batch, and print its path."""
    from swift_airflow.workflows.transform import transform_partition

    with open_workspace() as workspace:
        path = transform_partition(workspace, reference, data, out, rows, keep_columns)
    click.echo(path)


@app.command()
@_monitor_option
@_reference_option
@_data_option
@_path_option("--batch", "batches", multiple=True, help="A batch. Repeat it to pool several.")
@_out_option
@_history_option
@_data_period_option
@_json_option
@add_setting_options(EvaluationSettings)
def score(monitor: str | None, as_json: bool, **options: Any) -> None:
    """Evaluate whether the data has drifted in a way that matters to the model."""
    from swift_airflow.workflows.evaluate_drift import score_batches, score_partition
    from swift_airflow.workflows.output import OutputConfig

    arguments = ScoreArguments(**options).with_monitor(monitor, "drift")
    reference = require_option(arguments.reference, "--reference")
    data, batches, settings = arguments.data, arguments.batches, arguments.settings
    output = OutputConfig(arguments.out, arguments.history, arguments.period)
    with open_workspace() as workspace:
        if data is not None and not batches:
            result = score_partition(workspace, reference, data, output, settings)
        elif batches and data is None:
            result = score_batches(workspace, reference, batches, output, settings)
        else:
            raise InputError("Pass either --data or --batch.", code="invalid_argument")
    print_result_and_exit(result, as_json)


@app.command()
@_monitor_option
@_reference_option
@_data_option
@_name_option("--label-column", help="The column that holds the labels.")
@_labels_option
@_id_column_option
@_period_column_option
@_out_option
@_history_option
@_data_period_option
@_json_option
@add_setting_options(EvaluationSettings)
def loss(monitor: str | None, period_column: str | None, as_json: bool, **options: Any) -> None:
    """Evaluate whether the loss has risen, and which feature caused it."""
    from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss
    from swift_airflow.workflows.output import OutputConfig

    arguments = ScoreArguments(**options).with_monitor(monitor, "loss")
    reference = require_option(arguments.reference, "--reference")
    data = require_option(arguments.data, "--data")
    label_column = require_option(arguments.label_column, "--label-column")
    labels = LabelConfig(label_column, arguments.labels, arguments.id_column)
    output = OutputConfig(arguments.out, arguments.history, arguments.period)
    with open_workspace() as workspace:
        result = score_loss(
            workspace, reference, data, labels, period_column, output, arguments.settings
        )
    print_result_and_exit(result, as_json)


@app.command()
@_monitor_option
@_reference_option
@_data_option
@_period_option(help="With --monitor, the first period. By default, its first monitored one.")
@_period_column_option
@_name_option("--label-column", help="The labels, to replay loss too.")
@_labels_option
@_id_column_option
@_out_option
@_json_option
@add_setting_options(EvaluationSettings)
def backtest(
    monitor: str | None,
    reference: str | None,
    data: str | None,
    period: str | None,
    period_column: str | None,
    label_column: str | None,
    labels: str | None,
    id_column: str | None,
    out: str | None,
    as_json: bool,
    settings: SettingOverrides,
) -> None:
    """Replay past days, and report which would have alerted and why."""
    from swift_airflow.workflows.backtest import run_backtest
    from swift_airflow.workflows.evaluate_loss import LabelConfig
    from swift_airflow.workflows.monitors.backtest import backtest_monitor
    from swift_airflow.workflows.output import OutputConfig

    if monitor:
        store = open_monitor(monitor)
        settings = merge_settings(store.config, settings)
        if data is None:
            reject_options(reference=reference, period_column=period_column, labels=labels)
            reject_options(label_column=label_column, id_column=id_column)
            with open_workspace() as workspace:
                result = backtest_monitor(workspace, store.config, period, out, settings)
            print_result_and_exit(result, as_json)
        reference = reference or store.resolve_reference_path(resolve_period(store.config, period))
    elif period:
        raise InputError("--period requires --monitor.", code="invalid_argument")
    paths = require_option(reference, "--reference"), require_option(data, "--data")
    if label_column is None and (labels or id_column):
        raise InputError(
            "--labels and --id-column require --label-column.", code="invalid_argument"
        )
    label_config = LabelConfig(label_column, labels, id_column) if label_column else None
    with open_workspace() as workspace:
        result = run_backtest(
            workspace, *paths, period_column, OutputConfig(out), settings, label_config
        )
    print_result_and_exit(result, as_json)


@app.command()
@_monitor_option
@_path_option(
    "--history",
    "histories",
    multiple=True,
    help="The directory that holds the days' results. Repeat it to add the loss.",
)
@_path_option(
    "--out", help="The directory for index.html and the reports. By default, the monitor's page/."
)
@_model_name_option
def page(monitor: str | None, histories: Sequence[str], out: str | None, model: str | None) -> None:
    """Write the page of all a model's days, and print its path."""
    from swift_airflow.storage.filesystem import FileSystem
    from swift_airflow.workflows.model_page import write_model_page

    if monitor:
        reject_options(history=histories, model=model)
        config = open_monitor(monitor).config
        histories = [config.get_history_path(kind) for kind in ("drift", "loss")]
        out = out or f"{config.directory}/page"
    paths = require_option(histories, "--history"), require_option(out, "--out")
    click.echo(write_model_page(FileSystem(), *paths, model))


@app.command()
@_path_option(
    "--out", default="swift-demo", show_default=True, help="A local directory for its files."
)
def demo(out: str) -> None:
    """Monitor a synthetic credit model over clean and faulty days."""
    from swift_airflow.demo.runner import run_demo

    for line in run_demo(out):
        click.echo(line)
