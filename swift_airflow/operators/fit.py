"""Provide the operator that fits a reference."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from swift_airflow.core.settings import FitSettings
from swift_airflow.operators.base import SwiftOperator, list_templated_settings
from swift_airflow.parsing.settings import validate_settings

if TYPE_CHECKING:
    from swift_airflow.artifacts.references import StoredReference
    from swift_airflow.workflows.workspace import Workspace


class FitReferenceOperator(SwiftOperator):
    """Fits a reference, and returns its path. Skips the fit if its inputs are unchanged.

    The parameters from `name` to `allow_pickle` are the fit settings.

    :param model_path: The model's file or directory, or an MLflow URI. Omit it to monitor a model
        by its `prediction_column` only.
    :param data_path: The reference data: a file, a directory, a glob or a table.
    :param output_path: The directory for references.
    :param period_column: The column of each row's period. Defaults to the dates in the file paths.
    :param label_column: The column of the labels, which `ScoreLossOperator` requires.
    """

    template_fields: Sequence[str] = (
        "model_path",
        "data_path",
        "output_path",
        "period_column",
        "label_column",
        "aws_conn_id",
        *list_templated_settings(FitSettings),
    )
    input_fields: tuple[str, ...] = ("model_path", "data_path")

    def __init__(
        self,
        *,
        model_path: str | None = None,
        data_path: str,
        output_path: str,
        period_column: str | None = None,
        label_column: str | None = None,
        name: str | None = None,
        features: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[str | int | float | bool]] | None = None,
        missing: float | str | None = None,
        prediction_column: str | Sequence[str] | None = None,
        offset_column: str | None = None,
        served_without_offset: bool = FitSettings.served_without_offset,
        input_dtype: str | None = None,
        id_column: str | None = None,
        segment_by: Sequence[str] | None = None,
        frequency: str | None = None,
        timezone: str | None = None,
        n_synthetic: int | str = FitSettings.n_synthetic,
        background_size: int | str = FitSettings.background_size,
        random_state: int | str = FitSettings.random_state,
        allow_pickle: bool = FitSettings.allow_pickle,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_path = model_path
        self.data_path = data_path
        self.output_path = output_path
        self.period_column = period_column
        self.label_column = label_column
        self.name = name
        self.features = features
        self.categories = categories
        self.missing = missing
        self.prediction_column = prediction_column
        self.offset_column = offset_column
        self.served_without_offset = served_without_offset
        self.input_dtype = input_dtype
        self.id_column = id_column
        self.segment_by = segment_by
        self.frequency = frequency
        self.timezone = timezone
        self.n_synthetic = n_synthetic
        self.background_size = background_size
        self.random_state = random_state
        self.allow_pickle = allow_pickle

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.report.messages import build_reference_notes

        stored_reference = self.fit_reference(workspace)
        for note in build_reference_notes(stored_reference.reference):
            self.log.warning("%s", note)
        return stored_reference.path

    def fit_reference(self, workspace: Workspace) -> StoredReference:
        """Fit and store the reference, or load it if it is up to date."""
        from swift_airflow.workflows.fit import run_fit

        return run_fit(
            workspace,
            self.model_path,
            self.data_path,
            self.output_path,
            self.period_column,
            self.label_column,
            validate_settings(FitSettings(), self.get_setting_overrides(FitSettings)),
        )
