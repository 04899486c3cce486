"""Accept, dismiss and silence failures, or undo that, without evaluating any period again."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile

from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.artifacts.state import MonitorState
from swift_airflow.core.drift.partition_checks import PARTITION_CHECKS
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import get_label_day, get_label_sort_key
from swift_airflow.results.action_requests import ALL_FEATURES, ActionRequest, parse_until
from swift_airflow.results.actions import Action
from swift_airflow.results.formatting import get_check_title
from swift_airflow.results.incidents import LoggedPeriod, group_incidents
from swift_airflow.results.period_log import append_action, covers_name
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.arguments import validate_feature_names

_MAX_INCIDENT_PERIODS = 2000  # A dismissal leaves the earlier periods of a longer incident alone.
_CHECKS_BY_TITLE = {get_check_title(kind): kind for kind in PARTITION_CHECKS}
_FAILED_STATUSES = ("drift", "degraded", "insufficient_data")  # They name a failure of no feature.
_NOUNS = {"accept": "acceptance", "dismiss": "dismissal", "silence": "silence"}
_NOT_APPLICABLE_CODES = (
    "artifact_not_found",
    "result_has_no_statistics",
    "failure_not_found",
    "action_not_found",
)

log = logging.getLogger(__name__)


def take_action(states: Sequence[MonitorState], request: ActionRequest) -> list[Action]:
    """Apply a request to the drift and loss states of one model. This is their last use.

    :return: The actions that it recorded or undid, without duplicates.
    """
    if not any(state.periods for state in states):
        raise _build_no_result_error(states, None)
    request = replace(request, features=_resolve_features(states, request))
    ignores_period = request.kind == "silence" and (request.features or request.is_undo)
    if request.period and not ignores_period:
        _validate_period(states, request.period)
    if request.is_undo:
        actions = [action for state in states for action in _undo_actions(state, request)]
        if not actions:
            scope = f" of {request.period}" if request.period and request.kind != "silence" else ""
            raise InputError(
                f"There is no {_NOUNS[request.kind]}{scope} to undo.", code="action_not_found"
            )
    else:
        record = {"accept": _accept, "dismiss": _dismiss, "silence": _silence}[request.kind]
        actions = record(states, request)
    return list(dict.fromkeys(actions))


def take_run_action(
    filesystem: FileSystem,
    locations: Sequence[MonitorLocation],
    request: ActionRequest,
    label: str | None,
) -> list[str]:
    """Apply a DAG run's request before the evaluation of `label`, and return notes for its result.

    Every score task of the run gets the request, so one that it does not apply to must not fail.
    """
    if request.model not in (None, locations[0].model):
        return []
    if not request.period and request.kind != "silence" and locations[0].result_type.is_loss:
        # A loss task can evaluate many periods, whose incident the user need not have seen.
        log.warning("The action %s applies to a loss result only if period is set.", request.kind)
        return []
    request = replace(
        request, period=label if request.period or request.kind != "silence" else None
    )
    try:
        take_action([MonitorState(filesystem, location) for location in locations], request)
    except InputError as error:
        if error.code == "unknown_feature":
            return [f"The action {request.kind} was not taken: {error}"]
        if error.code not in _NOT_APPLICABLE_CODES:
            raise
        log.warning("The action %s does not apply to this task. %s", request.kind, error)
    return []


def _resolve_features(states: Sequence[MonitorState], request: ActionRequest) -> tuple[str, ...]:
    """Validate the names, and replace the title of a check, which alerts show, with its kind."""
    known = sorted({name for state in states for name in state.header.feature_names})
    names = [
        name if name in known else _CHECKS_BY_TITLE.get(name, name) for name in request.features
    ]
    validate_feature_names("--feature", set(names) - {ALL_FEATURES, *_FAILED_STATUSES}, known)
    # Accepting a failure of no feature means accepting the whole period.
    is_whole_period = request.kind == "accept" and set(names) & set(_FAILED_STATUSES) - set(known)
    return (ALL_FEATURES,) if is_whole_period else tuple(names)


def _validate_period(states: Sequence[MonitorState], label: str) -> None:
    if any(state.find_period(label) for state in states):
        return
    for state in states:
        state.find_period(f"{label}T00")  # Loads that day's hours, if they are archived.
        if hours := sorted(other for other in state.periods if get_label_day(other) == label):
            failed = [hour for hour in hours if state.periods[hour].metadata.summary.failed]
            raise InputError(
                f"{label} is a day, but the results are hourly. Pass one hour as period "
                f"(--period), such as {(failed or hours)[0]}.",
                code="ambiguous_period",
            )
    raise _build_no_result_error(states, label)


def _accept(states: Sequence[MonitorState], request: ActionRequest) -> list[Action]:
    label = request.period
    if not label:
        raise InputError("accept requires period (--period).", code="invalid_argument")
    actions = []
    for state in states:
        if (period := state.find_period(label)) and period.latest_entry:
            statistics_hash = period.latest_entry.record.statistics_hash
            actions.append(replace(request.to_action(), statistics_hash=statistics_hash))
            _add_period_actions(state, request, {label: actions[-1]})
    if not actions:
        raise InputError(
            f"The result of {label} has no statistics: it had too few rows, or is of format 1. "
            "Score that period again, or accept a later one.",
            code="result_has_no_statistics",
        )
    return actions


def _dismiss(states: Sequence[MonitorState], request: ActionRequest) -> list[Action]:
    """Dismiss the failures of an incident, up to the requested period or else the latest one."""
    failures = _find_failures(states, request.period)
    if not failures:
        raise _build_no_failure_error(request.period)
    label = max((period.label for period in failures.values()), key=get_label_sort_key)
    actions = []
    for state in [state for state, period in failures.items() if period.label == label]:
        recent = islice(state.iter_periods_back(label), _MAX_INCIDENT_PERIODS)
        periods = list(
            takewhile(lambda item: item.former_failure_names or not item.has_verdict, recent)
        )
        # A period that lacks labels is in no incident.
        members = (
            group_incidents(periods[::-1])[-1].periods if periods[0].failure_names else periods[:1]
        )
        by_label = {
            period.label: replace(
                request.to_action(),
                period=label,
                features=tuple(period.summary.failure_names),
                statistics_hash=period.log.runs[-1].statistics_hash,
                faults=period.faults,
                unlabelled_count=period.log.runs[-1].unlabelled_count
                if period.failure_names
                else 0,
            )
            for period in members
            if period.summary.failed
        }
        _add_period_actions(state, request, by_label)
        actions.append(by_label[label])
    return actions


def _silence(states: Sequence[MonitorState], request: ActionRequest) -> list[Action]:
    """Silence the faults that are open. A named feature that has none is silenced for any fault."""
    failures = _find_failures(states, request.period)
    if request.features and not failures:
        # A DAG run's period has no result before its first evaluation.
        failures = _find_failures(states, None)
    if not request.features and not failures:
        raise _build_no_failure_error(request.period)
    if request.features:
        failures = {
            state: item for state, item in failures.items() if not item.summary.is_dismissed
        }
    latest = [period for state in states for period in islice(state.iter_periods_back(None), 1)]
    requested = replace(
        request.to_action(),
        period=max((period.label for period in latest), key=get_label_sort_key),
        until=parse_until(request.until, request.time, latest[0].summary.timezone),
    )

    def add_silence(action: Action, state: MonitorState) -> None:
        if not any(map(request.is_source_of, state.header.silences)):
            state.header.silences = append_action(state.header.silences, action)

    actions = []
    for state in states:
        names = requested.features or _list_open_names(state, failures)
        if failures and not names:
            continue
        faults = failures[state].faults if state in failures else {}
        action = replace(requested, features=names)
        covered = {name: fault for name, fault in faults.items() if covers_name(action, name)}
        actions.append(replace(action, faults=covered))
        _commit(state, partial(add_silence, actions[-1]))
    return actions


def _list_open_names(
    state: MonitorState, failures: dict[MonitorState, LoggedPeriod]
) -> tuple[str, ...]:
    """List what fails in a state, and for a loss state also in the drift."""
    # A broken feature raises the loss too, but a feature that the loss blames can be intact.
    related = [
        period
        for other, period in failures.items()
        if other is state or (state.location.result_type.is_loss and not period.is_loss)
    ]
    return tuple(sorted({name for period in related for name in period.summary.failure_names}))


def _find_failures(
    states: Sequence[MonitorState], label: str | None
) -> dict[MonitorState, LoggedPeriod]:
    """Find each state's period `label`, or else its latest with a verdict, if that fails.

    A period that lacks labels counts only if nothing else fails, as its labels can be overdue.
    """
    failures = {}
    for state in states:
        periods = islice(state.iter_periods_back(label), _MAX_INCIDENT_PERIODS)
        period = next((item for item in periods if label or item.has_verdict), None)
        if period and period.summary.failed:
            failures[state] = period
    return {state: item for state, item in failures.items() if item.failure_names} or failures


def _add_period_actions(
    state: MonitorState, request: ActionRequest, action_by_label: dict[str, Action]
) -> None:
    """Record an action for the rows that each period has now, and for no others."""

    def list_row_hashes() -> list[object]:
        periods = filter(None, map(state.find_period, action_by_label))
        return [period.metadata.log.runs[-1].statistics_hash for period in periods]

    expected_hashes = list_row_hashes()

    def add_actions(state: MonitorState) -> None:
        if list_row_hashes() != expected_hashes:
            raise InputError(
                f"{max(action_by_label)} was scored again with other rows meanwhile. Read its new "
                f"report before you {request.kind} it.",
                code="result_changed",
            )
        for label, action in action_by_label.items():
            period = state.periods[label]
            if any(map(request.is_source_of, period.metadata.log.actions)):
                continue
            if request.kind == "accept" and period.latest_entry:
                # More labels can have arrived, which changes the record of a loss result.
                action = replace(action, statistics_hash=period.latest_entry.record.statistics_hash)
                state.mark_dirty(label)
            period.add_action(action)

    _commit(state, add_actions)


def _undo_actions(state: MonitorState, request: ActionRequest) -> list[Action]:
    if not request.period and request.kind != "silence":
        raise InputError(
            f"Undoing {request.kind} requires period (--period).", code="invalid_argument"
        )
    undone: list[Action] = []

    def mark_undone(actions: Sequence[Action], targets: Sequence[Action]) -> tuple[Action, ...]:
        keys = {(target.kind, target.user, target.timestamp) for target in targets}
        return tuple(
            replace(item, undo=item.undo or request.to_undo())
            if (item.kind, item.user, item.timestamp) in keys
            else item
            for item in actions
        )

    def undo_silences(state: MonitorState) -> None:
        undone[:] = _select_undo_targets(state.header.silences, request)
        state.header.silences = mark_undone(state.header.silences, undone)

    def undo_period_actions(state: MonitorState) -> None:
        own = state.find_period(request.period or "")
        undone[:] = _select_undo_targets(own.metadata.log.actions if own else (), request)
        for action in undone:
            # A dismissal is on record in each failed period of its incident.
            count = _MAX_INCIDENT_PERIODS if action.kind == "dismiss" else 1
            for period in islice(state.iter_periods_back(action.period), count):
                state.periods[period.label].set_actions(mark_undone(period.log.actions, [action]))
                if (
                    period.has_verdict
                    and not period.former_failure_names
                    and not period.log.actions
                ):
                    break
            if action.kind == "accept":
                state.mark_dirty(action.period or "")

    if state.periods or state.header.silences:
        _commit(state, undo_silences if request.kind == "silence" else undo_period_actions)
    return [replace(action, undo=request.to_undo()) for action in undone]


def _select_undo_targets(actions: Sequence[Action], request: ActionRequest) -> list[Action]:
    """Select the active actions that are older than the request, and cover one of its features."""
    names = request.to_action().features
    return [
        action
        for action in actions
        if action.kind == request.kind and action.is_active(request.time)
        if action.timestamp <= request.timestamp
        if not names
        or any(covers_name(action, name) for name in [*names, *map(get_check_title, names)])
    ]


def _commit(state: MonitorState, modify: Callable[[MonitorState], None]) -> None:
    state.commit(lambda: modify(state))


def _build_no_failure_error(label: str | None) -> InputError:
    return InputError(
        f"Nothing fails in {label or 'the latest period'}. Pass a failed period (--period), or for "
        "a silence the features (--feature).",
        code="failure_not_found",
    )


def _build_no_result_error(states: Sequence[MonitorState], label: str | None) -> InputError:
    scope = f" for {label}" if label else ""
    root = states[0].location.root_directory
    return InputError(f"There is no result{scope} under {root}.", code="artifact_not_found")
