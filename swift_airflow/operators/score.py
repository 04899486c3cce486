"""Provide the operators that evaluate drift and loss."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode

from airflow.sdk import Context, XComArg
from airflow.sdk.exceptions import AirflowSkipException

from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.operators.action_params import ACTION_PARAM, get_action_request
from swift_airflow.operators.base import (
    SwiftOperator,
    list_templated_settings,
    to_list,
)
from swift_airflow.operators.exceptions import (
    DriftDetected,
    InsufficientData,
    LossDegraded,
    VerdictFailure,
)
from swift_airflow.operators.links import SUMMARY_XCOM_KEY, ReportLink, build_report_url
from swift_airflow.operators.metrics import emit_gauges
from swift_airflow.operators.periods import get_fallback_period

if TYPE_CHECKING:
    from swift_airflow.report.loss.result import LossResult
    from swift_airflow.report.result import DailyResult
    from swift_airflow.workflows.output import OutputConfig
    from swift_airflow.workflows.workspace import Workspace

_ACCEPT_PARAM_PATTERN = re.compile(r"params(\.|\[.|\.get\(.)accept\b")
_EXCEPTION_BY_STATUS = {
    "drift": DriftDetected,
    "degraded": LossDegraded,
    "insufficient_data": InsufficientData,
}


class BaseScoreOperator(SwiftOperator):
    """The base class of the score operators.

    The parameters from `order` to `random_state` are the evaluation settings. None selects the
    reference's value.

    :param reference_path: The path that a fit returned, or that fit's `output_path`.
    :param output_path: The directory for this day's result and report.
    :param history_path: The parent directory of every day's `output_path`. The day is also
        compared with the earlier results in it.
    :param period: The data's period, such as 2027-01-02T14 for an hour. Defaults to the one in its
        path, else to the run's.
    :param day: The same as `period`, for daily data.
    :param accept: Feature names, or "all", for which this day becomes the new baseline. Bind it to
        a param, as in ``accept="{{ params.accept }}"``, so that a single rerun can set it.
    """

    template_fields: Sequence[str] = (
        "reference_path",
        "output_path",
        "history_path",
        "period",
        "day",
        "accept",
        "aws_conn_id",
        *list_templated_settings(EvaluationSettings),
    )
    operator_extra_links = (ReportLink(),)

    def __init__(
        self,
        *,
        reference_path: str | XComArg,
        output_path: str,
        history_path: str | None = None,
        period: str | None = None,
        day: str | None = None,
        accept: bool | str | Sequence[str] | None = None,
        order: int | str | None = None,
        n_permutations: int | str | None = None,
        alpha: float | str | None = None,
        correction: str | None = None,
        sensitivity: float | str | None = None,
        limits: Mapping[str, float | str] | str | None = None,
        ignore: Sequence[str] | None = None,
        fail_on_moved: bool | str | None = None,
        special_periods: Mapping[str, str] | str | None = None,
        min_rows: int | str | None = None,
        min_label_share: float | str | None = None,
        decision_threshold: float | str | None = None,
        metric_limits: Mapping[str, float | str] | str | None = None,
        loss_limits: Mapping[str, float | str] | str | None = None,
        labels_due_days: int | str | None = None,
        label_maturity_days: int | str | None = None,
        default_label: str | int | float | bool | None = None,
        label_time_column: str | None = None,
        random_state: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reference_path = cast(str, reference_path)  # Airflow resolves an XComArg.
        self.output_path = output_path
        self.history_path = history_path
        self.period = period
        self.day = day
        self.accept = accept
        self.order = order
        self.n_permutations = n_permutations
        self.alpha = alpha
        self.correction = correction
        self.sensitivity = sensitivity
        self.limits = limits
        self.ignore = ignore
        self.fail_on_moved = fail_on_moved
        self.special_periods = special_periods
        self.min_rows = min_rows
        self.min_label_share = min_label_share
        self.decision_threshold = decision_threshold
        self.metric_limits = metric_limits
        self.loss_limits = loss_limits
        self.labels_due_days = labels_due_days
        self.label_maturity_days = label_maturity_days
        self.default_label = default_label
        self.label_time_column = label_time_column
        self.random_state = random_state
        # Rendering replaces the template, so inspect it now.
        self._has_accept_param = bool(_ACCEPT_PARAM_PATTERN.search(str(accept)))

    def build_output_config(self, context: Context) -> OutputConfig:
        from swift_airflow.workflows.arguments import parse_accept_argument
        from swift_airflow.workflows.output import OutputConfig

        run = context.get("dag_run")
        user_name = getattr(run, "triggering_user_name", None)
        # A cleared run keeps its params, but may read other rows than those that were accepted.
        is_param_spent = self._has_accept_param and bool(getattr(run, "clear_number", 0))
        return OutputConfig(
            output_path=self.output_path,
            history_path=self.history_path,
            period=self.period or self.day,
            run_period=get_fallback_period(context),
            accepted=parse_accept_argument(None if is_param_spent else self.accept),
            accepted_by=user_name or f"{self.dag_id}.{self.task_id}",
            action=get_action_request(context),
        )

    def push_result_and_raise(
        self, context: Context, result: DailyResult, allowed_status: str | None
    ) -> str:
        """Push the alert to XCom and emit metrics. Then return the output path, or end the task.

        A dismissed failure succeeds. A silenced one is skipped, so it pages nobody and its
        downstream tasks do not run.

        :param allowed_status: A status other than "ok" with which the task succeeds.
        """
        from swift_airflow.report.actions import format_action_line
        from swift_airflow.storage.paths import normalize_path

        task_instance = context.get("ti")
        report_url = None
        with suppress(AttributeError):  # Outside a DAG run, there is no report page.
            report_url = build_report_url(task_instance) if task_instance else None
        if report_url and result.report_path:
            # The link must still open this report after a rerun has replaced the task's XCom.
            query = {"report": result.report_path.split("/")[-2], "period": result.period or ""}
            report_url += f"{'&' if '?' in report_url else '?'}{urlencode(query)}"
        has_action_form = ACTION_PARAM in (context.get("params") or {})
        alert = result.alert(report_url, self._has_accept_param, has_action_form)
        output_path = normalize_path(self.output_path)
        if task_instance:
            task_instance.xcom_push(key=SUMMARY_XCOM_KEY, value=alert)
        emit_gauges(result)
        self.log.info("%r", result)
        if result.status in ("ok", allowed_status) or result.dismissal:
            return output_path
        if task_instance:
            task_instance.xcom_push(key="return_value", value=output_path)
        if result.silence:
            raise AirflowSkipException(f"{alert['headline']}. {format_action_line(result.silence)}")
        # The log view opens at the end of the log, where Airflow prints the exception's cause
        # below the traceback. So the cause repeats the message.
        try:
            raise VerdictFailure(alert["message"])
        except VerdictFailure as cause:
            raise _EXCEPTION_BY_STATUS[result.status](alert["message"], alert) from cause


class ScoreDriftOperator(BaseScoreOperator):
    """Evaluates a batch for drift, writes the result, and returns its path.

    The task fails unless the status is "ok". It also takes the evaluation settings, which default
    to the reference's.

    :param batch_path: The path of a batch, or a list of batches to pool.
    :param fail_on_drift: If False, the task succeeds on drift, and the "summary" XCom holds the
        status. Insufficient data still fails it.
    """

    template_fields: Sequence[str] = ("batch_path", *BaseScoreOperator.template_fields)
    input_fields = ("reference_path", "batch_path")

    def __init__(
        self,
        *,
        batch_path: str | XComArg | Sequence[str | XComArg],
        fail_on_drift: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch_path = batch_path
        self.fail_on_drift = fail_on_drift

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.workflows.evaluate_drift import score_batches

        result = score_batches(
            workspace,
            self.reference_path,
            to_list(self.batch_path),
            self.build_output_config(context),
            self.get_setting_overrides(EvaluationSettings),
        )
        allowed_status = None if self.fail_on_drift else "drift"
        return self.push_result_and_raise(context, result, allowed_status)


class ScoreLossOperator(BaseScoreOperator):
    """Evaluates a partition's loss, writes the result, and returns its path.

    The task fails unless the status is "ok". It also takes the evaluation settings, which default
    to the reference's.

    :param data_path: The partition: a file, a directory, a glob or a table partition.
    :param label_column: The column of the labels.
    :param labels_path: Separate label files, joined on `id_column`. By default, the labels are
        read from `data_path`.
    :param id_column: The join key for labels. It also identifies the report's highest-loss rows.
    :param period_column: The column of each row's day, used to find when a change began.
    :param fail_on_degradation: If False, the task succeeds on degradation, and the "summary" XCom
        holds the status. Insufficient data still fails it.
    :param fail_on_insufficient_data: If False, insufficient data skips the task. Use it to
        evaluate a day before all of its labels have arrived.
    """

    template_fields: Sequence[str] = (
        "data_path",
        "label_column",
        "labels_path",
        "id_column",
        "period_column",
        *BaseScoreOperator.template_fields,
    )
    input_fields = ("reference_path", "data_path", "labels_path")

    def __init__(
        self,
        *,
        data_path: str,
        label_column: str,
        labels_path: str | None = None,
        id_column: str | None = None,
        period_column: str | None = None,
        fail_on_degradation: bool = True,
        fail_on_insufficient_data: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data_path = data_path
        self.label_column = label_column
        self.labels_path = labels_path
        self.id_column = id_column
        self.period_column = period_column
        self.fail_on_degradation = fail_on_degradation
        self.fail_on_insufficient_data = fail_on_insufficient_data

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.workflows.evaluate_loss import LabelConfig, score_loss

        result = score_loss(
            workspace,
            self.reference_path,
            self.data_path,
            LabelConfig(self.label_column, self.labels_path, self.id_column),
            self.period_column,
            self.build_output_config(context),
            self.get_setting_overrides(EvaluationSettings),
        )
        if self._should_skip(result):
            self.push_result_and_raise(context, result, allowed_status=result.status)
            raise AirflowSkipException(result.reason)
        allowed_status = None if self.fail_on_degradation else "degraded"
        return self.push_result_and_raise(context, result, allowed_status)

    def _should_skip(self, result: LossResult) -> bool:
        if result.status != "insufficient_data":
            return False
        return result.awaits_labels or not self.fail_on_insufficient_data
