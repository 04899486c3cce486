"""Provide the base operator and parse templated arguments."""

import ast
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context

from swift_airflow.operators.connection import build_filesystem
from swift_airflow.operators.exceptions import report_errors
from swift_airflow.parsing.settings import (
    SettingOverrides,
    SettingsClass,
    get_setting_values,
    list_settings,
)

if TYPE_CHECKING:
    from swift_airflow.workflows.workspace import Workspace

_PROGRESS_LOG_INTERVAL_SECONDS = 30


class SwiftOperator(BaseOperator):
    """Runs a workflow. Airflow retries its storage errors, but not its input errors.

    :param aws_conn_id: The ID of the AWS connection for S3 paths.
    """

    ui_color = "#e3edfb"
    # The names of the attributes that hold input and output paths, for OpenLineage.
    input_fields: tuple[str, ...] = ()
    output_field = "output_path"

    def __init__(self, *, aws_conn_id: str | None = "aws_default", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.aws_conn_id = aws_conn_id

    def execute(self, context: Context) -> Any:
        from swift_airflow.workflows.workspace import Workspace

        total_row_count = 0
        last_log_time = time.monotonic()

        def log_progress(row_count: int) -> None:
            nonlocal total_row_count, last_log_time
            total_row_count += row_count
            if time.monotonic() - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
                self.log.info("%s rows read", f"{total_row_count:,}")
                last_log_time = time.monotonic()

        with report_errors(context):
            workspace = Workspace(build_filesystem(self.aws_conn_id), log_progress)
            return self.run_workflow(workspace, context)

    def run_workflow(self, workspace: Workspace, context: Context) -> Any:
        """Run the operator's workflow, and return the task's return value."""
        raise NotImplementedError

    def get_setting_overrides(self, settings_class: SettingsClass) -> SettingOverrides:
        """Return this task's values for `settings_class`, with rendered lists and dicts parsed."""
        overrides = get_setting_values(self, settings_class)
        for setting in list_settings(settings_class):
            if setting.flag_style in ("list", "pairs"):
                overrides[setting.name] = parse_rendered_literal(overrides[setting.name], "[({")
        return overrides

    def get_openlineage_facets_on_start(self) -> Any:
        from swift_airflow.operators.lineage import build_lineage

        inputs = [path for name in self.input_fields for path in to_list(getattr(self, name))]
        return build_lineage(inputs, to_list(getattr(self, self.output_field)))


def list_templated_settings(settings_class: SettingsClass) -> list[str]:
    """List the names of the settings that belong in an operator's `template_fields`."""
    return [setting.name for setting in list_settings(settings_class) if setting.templated]


def to_list(value: Any) -> list[Any]:
    """Convert a single value, a sequence or a rendered list literal to a list."""
    value = parse_rendered_literal(value)
    if not value:
        return []
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def parse_rendered_literal(value: Any, opening_brackets: str = "[(") -> Any:
    """Parse a list, tuple or dict that Jinja rendered as a string. Return other values as is."""
    if isinstance(value, str) and value.startswith(tuple(opening_brackets)):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value
