"""Take an action from Airflow's trigger form, which only users who may edit the DAG can submit."""

from typing import Any, cast

from airflow.sdk import Context, Param

from swift_airflow.exceptions import InputError
from swift_airflow.parsing.settings import split_names
from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.results.actions import ActionKind

ACTION_PARAM = "swift_action"
_KINDS = ("accept", "dismiss", "silence")
_ACTIONS = [*_KINDS, *(f"undo {kind}" for kind in _KINDS)]


def build_action_params() -> dict[str, Param]:
    """Build the DAG params with which a manual run accepts, dismisses or silences a failure.

    The run's score tasks record the action, and then evaluate the period again. The DAG also needs
    a `period` or `day` param.
    """

    def build_param(title: str, description: str, value_type: str, **schema: Any) -> Param:
        return Param(None, description, type=["null", value_type], title=title, **schema)

    return {
        ACTION_PARAM: build_param(
            "Action",
            "accept: the change is the new baseline. dismiss: a one-off or a false alert. "
            "silence: a known fault.",
            "string",
            enum=[None, *_ACTIONS],
            values_display={"null": "none"},
        ),
        "swift_reason": build_param("Reason", "Recorded with your name.", "string", maxLength=500),
        "swift_until": Param(
            "1d",
            "For a silence. Such as 12h, 3d, 2w or 2027-01-15T09:00.",
            type=["null", "string"],
            title="Silence until",
            pattern=r"^\s*(\d+ ?[mhdwMHDW][a-zA-Z]*|\d{4}-\d\d-\d\d.*)\s*$",
        ),
        "swift_features": build_param(
            "Features", "To accept or silence, one per line. Defaults to those that fail.", "array"
        ),
        "swift_model": build_param("Model", "Defaults to all the DAG's models.", "string"),
    }


def get_action_request(context: Context) -> ActionRequest | None:
    """Return the action that the run's params request, if any."""
    params = context.get("params") or {}
    if not (action := params.get(ACTION_PARAM)):
        return None
    if action not in _ACTIONS:
        message = f"{ACTION_PARAM} must be one of {_ACTIONS}; got {action!r:.60}."
        raise InputError(message, code="invalid_argument")
    run = context["dag_run"]
    return ActionRequest(
        kind=cast(ActionKind, action.removeprefix("undo ")),
        user=run.triggering_user_name or run.dag_id,
        reason=params.get("swift_reason") or "",
        period=params.get("period") or params.get("day"),
        features=tuple(split_names(params.get("swift_features") or [])),
        until=params.get("swift_until"),
        is_undo=action.startswith("undo "),
        model=params.get("swift_model"),
        time=run.run_after,  # It survives retries and clearing, which therefore repeat nothing.
    )
