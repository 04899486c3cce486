"""The `compare` command. Importing this module adds it to the application."""

from click import option

from swift_airflow.cli.commands import app, open_workspace, print_result_and_exit
from swift_airflow.cli.monitors import merge_settings, open_monitor, require_option
from swift_airflow.cli.options import add_setting_options
from swift_airflow.core.settings import FitSettings
from swift_airflow.parsing.settings import SettingOverrides, validate_settings


@app.command("compare")
@option("--monitor", metavar="PATH", help="<output_path>/<name> of the champion's MonitorConfig.")
@option("--reference", metavar="PATH", help="The champion's reference, or its directory.")
@option("--model", metavar="PATH", help="The challenger, which the settings describe.")
@option("--data", metavar="PATH", required=True, help="Rows that neither model was trained on.")
@option("--label-column", metavar="NAME", help="The column that holds the labels.")
@option("--labels", metavar="PATH", help="Separate label files, joined on --id-column.")
@option("--period-column", metavar="NAME", help="Each row's period. By default, from the paths.")
@option("--out", metavar="PATH", help="The directory for the result and its report.")
@option("--json", "as_json", is_flag=True, help="Print the whole result as JSON and nothing else.")
@add_setting_options(FitSettings)
def print_comparison(
    monitor: str | None,
    reference: str | None,
    model: str | None,
    data: str,
    label_column: str | None,
    labels: str | None,
    period_column: str | None,
    out: str | None,
    as_json: bool,
    settings: SettingOverrides,
) -> None:
    """Compare a challenger with the champion. Exit with 0 only if the challenger is better."""
    from swift_airflow.workflows.compare import Challenger, run_comparison
    from swift_airflow.workflows.labels import LabelConfig

    challenger = Challenger(model, validate_settings(FitSettings(), settings))
    id_column = challenger.settings.id_column
    overrides = None
    if monitor:
        config = open_monitor(monitor).config
        reference = reference or config.reference_directory
        label_column = label_column or config.label_column
        id_column = id_column or config.id_column
        overrides = merge_settings(config, {})
    reference = require_option(reference, "--reference")
    label_config = LabelConfig(require_option(label_column, "--label-column"), labels, id_column)
    with open_workspace() as workspace:
        result = run_comparison(
            workspace, reference, challenger, data, label_config, period_column, out, overrides
        )
    print_result_and_exit(result, as_json)
