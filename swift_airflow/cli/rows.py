"""The `rows` command. Importing this module adds it to the application."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from click import option

from swift_airflow.cli.commands import app, open_workspace
from swift_airflow.cli.monitors import open_monitor, reject_options, require_option, resolve_period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.path_templates import fill_path

if TYPE_CHECKING:
    import pyarrow as pa

    from swift_airflow.core.reference import Reference
    from swift_airflow.report.drift.result import DriftResult
    from swift_airflow.workflows.row_export import AffectedTable

_DEFAULT_LIMIT = 20
_MAX_CELL_WIDTH = 120
_MAX_LINE_LENGTH = 2000
_MAX_PRINTED_FEATURES = 8


@app.command("rows")
@option("--result", "result_path", metavar="PATH", help="The directory of a drift or loss result.")
@option("--monitor", metavar="PATH", help="<output_path>/<name> of a MonitorConfig.")
@option(
    "--period",
    "--day",
    "period",
    metavar="PERIOD",
    help="With --monitor, the period. By default, its latest complete one.",
)
@option("--loss", "is_loss", is_flag=True, help="With --monitor, take the period's loss result.")
@option(
    "--column",
    "columns",
    metavar="NAME",
    multiple=True,
    help="Any column of the data. Repeatable. By default, the failing features; all with --out.",
)
@option(
    "--limit",
    type=click.IntRange(1),
    help=f"The number of rows. Default: {_DEFAULT_LIMIT}; for drift with --out, all.",
)
@option("--out", metavar="PATH", help="Write the rows to this .parquet or .csv file.")
@option("--data", metavar="PATH", help="The result's data, if it has moved.")
@option("--reference", "reference_path", metavar="PATH", help="Its reference, if that has moved.")
def print_rows(
    result_path: str | None,
    monitor: str | None,
    period: str | None,
    is_loss: bool,
    columns: Sequence[str],
    limit: int | None,
    out: str | None,
    data: str | None,
    reference_path: str | None,
) -> None:
    """Read the rows that a failure affects, or a loss result's worst rows, from your data."""
    from swift_airflow.report.drift.result import DriftResult
    from swift_airflow.workflows import row_export
    from swift_airflow.workflows.worst_rows import read_worst_rows

    if monitor:
        reject_options(result=result_path)
        config = open_monitor(monitor).config
        template = config.get_output_template("loss" if is_loss else "drift")
        result_path = fill_path(template, resolve_period(config, period))
    elif period or is_loss:
        raise InputError("--period and --loss require --monitor.", code="invalid_argument")
    with open_workspace() as workspace:
        filesystem = workspace.filesystem
        result = row_export.load_result(filesystem, require_option(result_path, "--result"))
        out = out and row_export.validate_output_path(out, [data] if data else result.data_paths)
        reference = row_export.load_result_reference(filesystem, result, reference_path)
        if isinstance(result, DriftResult):
            names = columns or (None if out else _list_default_columns(reference, result))
            limit = limit or (None if out else _DEFAULT_LIMIT)
            affected = row_export.read_affected_rows(
                workspace, reference, result, names, limit, data
            )
            table, lines = affected.table, _describe_rows(result, affected)
        else:
            limit = limit or _DEFAULT_LIMIT
            table = read_worst_rows(workspace, reference, result, columns, limit, data)
            lines = [f"The {len(table):,} rows with the highest loss."]
        if out:
            row_export.write_table(filesystem, table, out)
    _print_lines(lines)
    click.echo(out or _format_table(table))


def _list_default_columns(reference: Reference, result: DriftResult) -> list[str]:
    features = reference.model.columns.used_names
    failing = [selector.name for selector in result.row_selectors if selector.name in features]
    tested = [item.column for selector in result.row_selectors for item in selector.conditions]
    names = list(dict.fromkeys([*failing, *tested])) or features
    bucket_sets = reference.model.columns.used_bucket_sets
    raw_names = {buckets.name: buckets.column_name for buckets in bucket_sets}
    names = [raw_names.get(name, name) for name in names[:_MAX_PRINTED_FEATURES]]
    id_column = reference.auxiliary_columns.id
    return [id_column, *names] if id_column else names


def _describe_rows(result: DriftResult, affected: AffectedTable) -> list[str]:
    from swift_airflow.results.formatting import format_percent

    if not result.row_selectors:
        return [f"The result selects no rows. {result.reason}"]
    percent = format_percent(affected.affected_count / max(affected.row_count, 1))
    counts = f"{affected.affected_count:,} of {affected.row_count:,} rows"
    lines = [f"{counts} are affected ({percent})."]
    if affected.has_changed or not affected.affected_count:
        lines = [
            f"The data has changed since this result, which had {result.rows:,} rows.",
            f"{counts} are selected now ({percent}), and may be intact. Run the period again.",
        ]
    if result.affected_rows_sql:
        lines.append(f"WHERE {result.affected_rows_sql}")
    elif any(selector.ranking == "dependence" for selector in result.row_selectors):
        lines.append("No predicate fits. The rows whose columns agree least come first.")
    return lines + [f"Mostly in {location}." for location in affected.locations]


def _print_lines(lines: Sequence[str]) -> None:
    """Print to stderr, so that stdout has only the rows or their path."""
    from swift_airflow.report.formatting import sanitize_text

    for line in lines:
        # A predicate that is cut off would select other rows.
        max_length = len(line) if line.startswith("WHERE ") else _MAX_LINE_LENGTH
        click.echo(sanitize_text(line, max_length), err=True)


def _format_table(table: pa.Table) -> str:
    import pyarrow as pa

    from swift_airflow.report.formatting import sanitize_text
    from swift_airflow.results.formatting import get_display_width, truncate_name

    def format_cell(value: object) -> str:
        if isinstance(value, float):  # An integer can be an id, which needs all of its digits.
            value = f"{value:.20g}" if value.is_integer() else f"{value:.10g}"
        return truncate_name(
            sanitize_text("null" if value is None else str(value)), _MAX_CELL_WIDTH
        )

    aligned = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.to_pylist()
        if pa.types.is_float32(column.type):  # Converting it to a double adds digits.
            values = column.cast(pa.string()).cast(pa.float64()).to_pylist()
        cells = [format_cell(value) for value in [name, *values]]
        width = max(map(get_display_width, cells))
        aligned.append([cell + " " * (width - get_display_width(cell)) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))
