"""Describe the failures of a result, so that an action can tell them from later ones."""

from swift_airflow.results.actions import Fault
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.drift import DriftResultData
from swift_airflow.results.formatting import get_check_title
from swift_airflow.results.loss import LossResultData

# These name no mechanism, so one lasting fault can alternate between them.
_GENERIC_CAUSE_CODES = ("mean_shift", "distribution_shift", "out_of_range", None)


def describe_faults(result: DailyResultData) -> dict[str, Fault]:
    """Describe each of the summary's `failure_names`."""
    names = result.to_summary().failure_names
    faults: dict[str, Fault] = {}
    if names and isinstance(result, DriftResultData):
        faults = _describe_drift_faults(result)
    elif names and isinstance(result, LossResultData):
        faults = _describe_loss_faults(result)
    return {name: faults.get(name, Fault()) for name in names}


def _describe_drift_faults(result: DriftResultData) -> dict[str, Fault]:
    # A check's ratio saturates, and grows with the row count. A score does neither.
    fractions = {selector.name: selector.fraction for selector in result.row_selectors}
    faults = {}
    for column in [*result.features, *filter(None, [result.prediction])]:
        segments = [item for item in result.drifted_segments if column.name in item.causes]
        code = segments[0].cause_codes.get(column.name) if segments else column.cause_code
        faults[column.name] = Fault(
            cause=None if code in _GENERIC_CAUSE_CODES else code,
            size=max(column.score, column.limit),
            fraction=fractions.get(column.name),
        )
    for check in result.partition:
        faults[get_check_title(check.kind)] = Fault(result.status, check.ratio)
    return faults


def _describe_loss_faults(result: LossResultData) -> dict[str, Fault]:
    if result.status != "degraded":
        return {result.status: Fault(result.reason_code)}
    faults = {
        feature.name: Fault(result.diagnosis, max(feature.damage, feature.limit))
        for feature in reversed(result.list_degraded_features())
    }
    added_loss = max(result.loss or 0, result.limit or 0) - (result.usual_loss or 0)
    return faults | {result.status: Fault(result.diagnosis, added_loss)}
