"""Evaluate the loss of each recent period whose labels arrived, changed, aged or became overdue."""

import logging
from dataclasses import dataclass, replace

from swift_airflow.artifacts.references import load_reference
from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import Period
from swift_airflow.exceptions import IncompleteWriteError, InputError
from swift_airflow.parsing.path_templates import fill_path
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.loss.result import LossResult
from swift_airflow.workflows.actions import take_run_action
from swift_airflow.workflows.evaluate_loss import score_loss
from swift_airflow.workflows.labels import LabelConfig, compute_label_age
from swift_airflow.workflows.monitors.partitions import find_files, find_partitions
from swift_airflow.workflows.monitors.state import LabelState, MonitorStore
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace

_HOURS_PER_DAY = 24
_ERROR_STATUS = "error"
_IMMATURE_STATUS = "immature"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossUpdate:
    """A new loss result.

    :param is_new_failure: Whether it is degraded or overdue, and no earlier run reported that.
    """

    result: LossResult
    output_path: str
    is_new_failure: bool


def update_losses(
    workspace: Workspace,
    config: MonitorConfig,
    run_period: Period,
    output: OutputConfig,
    overrides: SettingOverrides,
    include_earlier: bool = True,
) -> list[LossUpdate]:
    """Evaluate `run_period`, and the earlier periods that need it, in order of time.

    Ages count from `run_period`, not from the present, so a backfill behaves as the schedule did.

    :param output: Its acceptance applies only to `run_period`. Its paths are replaced.
    :raises InputError: For one period's invalid labels, after the other periods are evaluated.
    """
    store = MonitorStore.from_config(workspace.filesystem, config)
    config = store.config
    if output.action and output.action.kind == "silence":
        # It must reach the loss, and its undo too, even if no period has new labels.
        take_run_action(store.filesystem, store.list_locations(), output.action, run_period.label)
    deployment_labels = store.list_deployment_labels()
    if not deployment_labels:
        return []
    periods = list_recent_periods(config, run_period) if include_earlier else [run_period]
    # Earlier periods were never monitored, and can be part of the reference.
    first_period = config.parse_period(deployment_labels[0])
    periods = [period for period in periods if period >= first_period]
    label_files = find_partitions(workspace, config.labels_path or config.data_path, periods)
    updates = []
    states = {}
    errors = []
    for period in periods:
        labels_hash = label_files[period].fingerprint if period in label_files else None
        is_due = _is_due(config, period, run_period)
        previous = store.read_label_state(period)
        # A retry or a rerun must report again what its first attempt found.
        is_rerun = previous is not None and run_period.label in (previous.run_period, period.label)
        if not _needs_evaluation(config, period, run_period, previous, labels_hash, is_rerun):
            continue
        period_output = replace(
            output if period == run_period else OutputConfig(),
            output_path=fill_path(config.get_output_template("loss"), period),
            history_path=config.get_history_path("loss"),
            period=period.label,
        )
        state = LabelState(labels_hash, _ERROR_STATUS, is_due, run_period.label)
        try:
            result = _score_period(workspace, store, period, run_period, period_output, overrides)
        except InputError as error:
            log.error("The loss of %s could not be evaluated. %s", period.label, error)
            errors.append((period, state, error))
            continue
        if result:
            states[period] = state = replace(
                state, status=_IMMATURE_STATUS if result.obstacle == "immature" else result.status
            )
            failure = _get_failure(state)
            was_reported = previous and not is_rerun and _get_failure(previous) == failure
            is_new_failure = bool(failure) and not was_reported
            updates.append(LossUpdate(result, str(period_output.output_path), is_new_failure))

    # A task reports either a verdict or an error. An unreported error recurs in the next run.
    reports_error = errors and not any(update.is_new_failure for update in updates)
    if reports_error:
        states |= {period: state for period, state, _ in errors}
    for period, state in states.items():
        store.save_label_state(period, state)
    if reports_error:
        raise errors[-1][2]
    return updates


def _score_period(
    workspace: Workspace,
    store: MonitorStore,
    period: Period,
    run_period: Period,
    output: OutputConfig,
    overrides: SettingOverrides,
) -> LossResult | None:
    """Evaluate one period with its deployment's reference, or return None if it must wait."""
    config = store.config
    assert config.label_column is not None
    data_path = fill_path(config.data_path, period)
    if not find_files(workspace, data_path, config.timezone):
        return None  # The sensor of that period's run reports missing data.
    reference_path = store.resolve_reference_path(period)
    is_due = _is_due(config, period, run_period)
    if not is_due and load_reference(store.filesystem, reference_path).reference.loss is None:
        log.warning("The reference of %s has no labels yet.", period.label)
        return None
    labels_path = config.labels_path and fill_path(config.labels_path, period)
    labels = LabelConfig(config.label_column, labels_path, config.id_column)
    try:
        age = compute_label_age(period, run_period)
        return score_loss(
            workspace, reference_path, data_path, labels, None, output, overrides, age
        )
    except IncompleteWriteError as error:
        log.warning("The labels of %s are not complete. %s", period.label, error)
        return None


def list_recent_periods(config: MonitorConfig, run_period: Period) -> list[Period]:
    """List the periods from the latest whose labels are due and mature to `run_period`.

    Hours that are more than a day old are listed once a day, which bounds an hourly run's requests.
    """
    periods = [run_period]
    max_age = max(config.labels_due_days, config.label_maturity_days or 0)
    while compute_label_age(periods[-1], run_period) < max_age:
        is_sampled = config.frequency == "hourly" and len(periods) > _HOURS_PER_DAY
        periods.append(periods[-1].shift(-_HOURS_PER_DAY if is_sampled else -1))
    return periods[::-1]


def _is_due(config: MonitorConfig, period: Period, run_period: Period) -> bool:
    return compute_label_age(period, run_period) >= config.labels_due_days


def _needs_evaluation(
    config: MonitorConfig,
    period: Period,
    run_period: Period,
    previous: LabelState | None,
    labels_hash: str | None,
    is_rerun: bool,
) -> bool:
    is_due = _is_due(config, period, run_period)
    if previous is None:
        return labels_hash is not None or is_due
    has_verdict = previous.status in ("ok", "degraded", _IMMATURE_STATUS)
    if labels_hash is None and (has_verdict or not is_due):
        return False  # Labels that expired must not replace a verdict.
    if is_rerun or (is_due and not previous.is_due and not has_verdict):
        return True
    maturity = config.label_maturity_days or 0
    age = compute_label_age(period, run_period)
    previous_age = compute_label_age(period, config.parse_period(previous.run_period))
    if previous_age >= maturity or labels_hash is None or previous.status == _ERROR_STATUS:
        return labels_hash != previous.labels_hash
    # All periods are evaluated at the same ages, 1, 2, 4 and so on, to be compared at those.
    is_checkpoint = age >= maturity or age.bit_length() > previous_age.bit_length()
    return is_checkpoint or (not has_verdict and labels_hash != previous.labels_hash)


def _get_failure(state: LabelState) -> str | None:
    """Return the status if it is a failure. Too few labels are one only when they are due."""
    is_pending = state.status == "insufficient_data" and not state.is_due
    return None if state.status in ("ok", _IMMATURE_STATUS) or is_pending else state.status
