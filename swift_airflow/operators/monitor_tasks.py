"""Provide the fit and loss operators of a `MonitorConfig`, which read its deployments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from swift_airflow.config import PATH_FIELDS, MonitorConfig
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.operators.fit import FitReferenceOperator
from swift_airflow.operators.periods import get_requested_periods
from swift_airflow.operators.score import ScoreLossOperator

if TYPE_CHECKING:
    from swift_airflow.artifacts.references import StoredReference
    from swift_airflow.workflows.workspace import Workspace


class FitMonitorOperator(FitReferenceOperator):
    """Stores a monitor's config, and returns the path of the reference for `period`.

    It fits only if the model or a fit setting has changed.
    """

    template_fields: Sequence[str] = (
        "period",
        "config_paths",
        *FitReferenceOperator.template_fields,
    )

    def __init__(self, *, config: MonitorConfig, period: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.config_paths = _get_paths(config)
        self.period = period

    def fit_reference(self, workspace: Workspace) -> StoredReference:
        from swift_airflow.workflows.monitors.fit import fit_monitor

        config = replace(self.config, **self.config_paths)
        return fit_monitor(workspace, config, config.parse_period(self.period))


class MonitorLossOperator(ScoreLossOperator):
    """Evaluates the loss of `period`, and of the earlier periods whose labels have since changed.

    It reports the latest new failure, or else the latest verdict. Without either, it is skipped.
    """

    template_fields: Sequence[str] = ("config_paths", *ScoreLossOperator.template_fields)

    def __init__(self, *, config: MonitorConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.config_paths = _get_paths(config)

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.workflows.monitors.loss import update_losses

        config = replace(self.config, **self.config_paths)
        updates = update_losses(
            workspace,
            config,
            config.parse_period(self.period),
            self.build_output_config(context),
            self.get_setting_overrides(EvaluationSettings),
            include_earlier=not get_requested_periods(context.get("params")),
        )
        for update in updates:
            self.log.info("The loss of %s is %s.", update.result.period, update.result.status)
        failures = [update for update in updates if update.is_new_failure]
        verdicts = [update for update in updates if update.result.status != "insufficient_data"]
        if not failures and not verdicts:
            raise AirflowSkipException("No period has enough new labels for a verdict.")
        # A silenced or dismissed failure must not hide one that pages.
        failures.sort(key=lambda update: not (update.result.silence or update.result.dismissal))
        update = (failures or verdicts)[-1]
        self.output_path = update.output_path
        is_allowed = update.result.status == "degraded" and not self.fail_on_degradation
        allowed_status = update.result.status if is_allowed or not failures else None
        return self.push_result_and_raise(context, update.result, allowed_status)


def _get_paths(config: MonitorConfig) -> dict[str, Any]:
    """Return the paths as a dict, whose Jinja expressions Airflow renders."""
    return {name: getattr(config, name) for name in PATH_FIELDS}
