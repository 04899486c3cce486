"""Validate user arguments against a reference, and format them as a command line."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from swift_airflow.artifacts.references import StoredReference
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import PARTITION_CHECKS
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.loss.statistics import METRIC_RULES
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import format_name_suggestion
from swift_airflow.parsing.periods import parse_period
from swift_airflow.parsing.settings import (
    SettingOverrides,
    list_settings,
    split_names,
    validate_settings,
)
from swift_airflow.report.formatting import format_list

_MIDNIGHT = re.compile(r"[T ]00:00:00$")
_NON_FEATURE_NAMES = (PREDICTION, *PARTITION_CHECKS)

# Flag names without hyphens, with their values. A flag whose value is None is omitted.
type CommandFlags = Sequence[tuple[str, str | None]]


def resolve_settings(reference: Reference, overrides: SettingOverrides) -> EvaluationSettings:
    """Apply `overrides` to the reference's settings, and validate the feature names in them."""
    settings = validate_settings(reference.settings, overrides)
    feature_names = reference.model.columns.names
    validate_feature_names("limits", settings.limits, feature_names)
    validate_feature_names("loss_limits", settings.loss_limits, feature_names)
    validate_feature_names("ignore", set(settings.ignore) - set(METRIC_RULES), feature_names)
    special_periods = {
        _normalize_special_period(key, reference): name
        for key, name in settings.special_periods.items()
    }
    settings = replace(settings, special_periods=special_periods)
    return apply_model_threshold(settings, reference.model)


def apply_model_threshold(settings: EvaluationSettings, model: Model) -> EvaluationSettings:
    """Use the model's own decision threshold, unless the settings have one."""
    if settings.decision_threshold is not None:
        return settings
    return replace(settings, decision_threshold=model.decision_threshold)


def parse_accept_argument(value: object) -> AcceptedChanges:
    """Parse `accept`: True or "all", a feature's name, a list of names, or None.

    A rendered template gives any of the scalars as a string.
    """
    names = split_names(value)
    if names in (["None"], ["False"], ["false"], []):
        return AcceptedChanges()
    if names in (["all"], ["True"], ["true"]):
        return AcceptedChanges(everything=True)
    return AcceptedChanges(features=tuple(sorted(set(names))))


def validate_feature_names(argument: str, names: Iterable[str], feature_names: list[str]) -> None:
    """Raise an error for an unknown name, because a misspelled one would have no effect."""
    for name in sorted(names):
        if name not in feature_names and name not in _NON_FEATURE_NAMES:
            suggestion = format_name_suggestion(name, feature_names)
            raise InputError(
                f"{argument} names {name!r}, which is not a feature.{suggestion}",
                code="unknown_feature",
            )


def select_model(model_names: set[str], requested: str | None, location: str) -> str:
    """Return the requested model, or the only one, among those that have results at `location`."""
    candidates = sorted(name for name in model_names if requested in (None, name))
    if not candidates:
        qualifier = f" of {requested!r}" if requested else ""
        raise InputError(f"There is no result{qualifier} {location}.", code="artifact_not_found")
    if len(candidates) > 1:
        raise InputError(
            f"The models {format_list(candidates)} share this history. Select one with --model.",
            code="ambiguous_model",
        )
    return candidates[0]


def _normalize_special_period(key: str, reference: Reference) -> str:
    """Return the label or the date that a key of `special_periods` names."""
    frequency, timezone = reference.frequency, reference.timezone
    period = parse_period(key, frequency, timezone)
    if frequency and (period is None or period.frequency not in (frequency, "daily")):
        raise InputError(
            f"The keys of special_periods must be dates or labels of {frequency} periods; got "
            f"{key!r:.60}.",
            code="invalid_setting",
        )
    if period and _MIDNIGHT.search(key):  # pandas represents a date as its midnight.
        return period.day.isoformat()
    return period.label if period else key


def format_rerun_command(
    command: str, stored: StoredReference, flags: CommandFlags, settings: EvaluationSettings
) -> str:
    """Format a command line, with a flag for each setting that differs from the reference's."""
    arguments = ["swift-airflow", command, "--reference", stored.path]
    for name, text in flags:
        if text is not None:
            arguments += [f"--{name}", text]
    for setting in list_settings(EvaluationSettings):
        value = getattr(settings, setting.name)
        if value != getattr(stored.reference.settings, setting.name):
            arguments += setting.to_flags(value)
    return shlex.join(arguments)
