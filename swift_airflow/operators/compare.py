"""Provide the operator that compares a challenger model with the champion."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk import Context, XComArg

from swift_airflow.core.settings import FitSettings
from swift_airflow.operators.fit import FitReferenceOperator
from swift_airflow.parsing.settings import validate_settings

if TYPE_CHECKING:
    from swift_airflow.workflows.workspace import Workspace


class CompareModelsOperator(FitReferenceOperator):
    """Compares two models on the same labelled rows, writes the result, and returns its path.

    The task succeeds whichever is better, and pushes the XCom "winner": "challenger", "champion" or
    "neither". It takes the parameters of `FitReferenceOperator`: `model_path` and the fit settings
    describe the challenger, `data_path` holds rows that neither model was trained on, and
    `output_path` is the directory for the result and its report.

    :param reference_path: The champion's reference, or the directory that its fit wrote to.
    :param label_column: The column of the labels.
    :param labels_path: Separate label files, joined on `id_column`.
    """

    template_fields: Sequence[str] = (
        "reference_path",
        "labels_path",
        *FitReferenceOperator.template_fields,
    )
    input_fields = ("reference_path", "labels_path", *FitReferenceOperator.input_fields)

    def __init__(
        self,
        *,
        reference_path: str | XComArg,
        label_column: str,
        labels_path: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(label_column=label_column, **kwargs)
        self.reference_path = cast(str, reference_path)  # Airflow resolves an XComArg.
        self.labels_path = labels_path

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.storage.paths import normalize_path
        from swift_airflow.workflows.compare import Challenger, run_comparison
        from swift_airflow.workflows.labels import LabelConfig

        settings = validate_settings(FitSettings(), self.get_setting_overrides(FitSettings))
        result = run_comparison(
            workspace,
            self.reference_path,
            Challenger(self.model_path, settings),
            self.data_path,
            LabelConfig(str(self.label_column), self.labels_path, self.id_column),
            self.period_column,
            self.output_path,
        )
        self.log.info("%r", result)
        if task_instance := context.get("ti"):
            task_instance.xcom_push(key="winner", value=result.winner or "neither")
        return normalize_path(self.output_path)
