"""Pin a reference to each model version. See docs/guides/choosing-a-reference.md."""

import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import msgspec

from swift_airflow.artifacts.documents import validate_no_overlap
from swift_airflow.artifacts.references import StoredReference, load_reference, save_reference
from swift_airflow.config import MonitorConfig
from swift_airflow.core.periods import UNIT_NAMES, Frequency, Period
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.exceptions import ArtifactError, InputError, ModelError
from swift_airflow.models.locator import ModelSource
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.path_templates import fill_path, has_placeholder
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.parsing.settings import get_setting_values
from swift_airflow.sources.base import PERIOD_COLUMN, Source
from swift_airflow.sources.files import FileSource
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.workflows.fit import fit_from_source, resolve_model_source
from swift_airflow.workflows.labels import compute_label_age
from swift_airflow.workflows.monitors.partitions import (
    LabelledSource,
    find_files,
    find_label_files,
    find_partitions,
    merge_partitions,
)
from swift_airflow.workflows.monitors.predictions import RescoredSource
from swift_airflow.workflows.monitors.state import Deployment, MonitorStore
from swift_airflow.workflows.workspace import Workspace

REFERENCE_PERIOD_COUNTS: dict[Frequency, int] = {
    "hourly": 4 * 7 * 24,
    "daily": 8 * 7,
    "weekly": 26,
    "monthly": 24,
}
# The search for earlier periods ends after this many consecutive ones without data.
_MAX_MISSING_PERIOD_COUNT = 7 * 24
_SURROGATE_PREDICTIONS_NOTE = (
    "prediction_column is not used, because another model logged it in the reference's periods. To "
    "monitor it and the loss, set reference_data_path to rows with this model's predictions."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceInput:
    """The rows of a fit, with the names of their period and label columns."""

    source: Source
    period_column: str | None
    label_column: str | None
    data_hash: str


def fit_monitor(workspace: Workspace, config: MonitorConfig, period: Period) -> StoredReference:
    """Store the config, and return the reference for `period`, which is fitted if necessary.

    A model goes live on the first period that the monitor evaluates with it. Its reference applies
    from there to the next deployment. So a backfill before the first deployment gets a reference
    of its own, and a rerun of an earlier period keeps the model that was live then.
    """
    store = MonitorStore.from_config(workspace.filesystem, config)
    config = store.config
    for template in filter(
        None, [config.data_path, config.labels_path, config.reference_data_path]
    ):
        validate_no_overlap(config.directory, fill_path(template, period))
    store.save_config()
    labels = store.list_deployment_labels()
    deployment = store.find_deployment(period, labels)
    stored = None
    if deployment:
        with suppress(ArtifactError):
            stored = load_reference(workspace.filesystem, store.get_reference_path(deployment))
    model = resolve_model_source(workspace.filesystem, config.model_path, config.fit_settings)
    is_same_model = deployment is not None and deployment.model_fingerprint == model.fingerprint
    if stored and not is_same_model and _is_superseded(store, period, labels):
        log.info("%s keeps the reference %s of the model that was live.", period.label, stored.id)
        return stored

    start = config.parse_period(deployment.period) if deployment and is_same_model else period
    settings_hash = _compute_settings_hash(config)
    is_current = is_same_model and deployment and deployment.settings_hash == settings_hash
    data_hash = deployment.data_hash if deployment else None
    is_pinned = stored and is_current and data_hash is None
    data = None if is_pinned else _open_reference_input(workspace, store, start)
    if stored and is_current and (data is None or data.data_hash == data_hash):
        log.info("The reference %s is up to date.", stored.id)
        return stored
    if data is None and start != period:  # The periods before the model went live have expired.
        start = period
        data = _open_reference_input(workspace, store, start)
    if data is None:
        raise InputError(
            f"There is no valid {UNIT_NAMES[config.frequency]} before {start.label} to fit the "
            f"reference on; the previous one would be at "
            f"{fill_path(config.data_path, start.shift(-1))}. Start at a later period, or set "
            "reference_data_path.",
            code="no_reference_periods",
        )

    reference = _fit_reference(model, data, config)
    if not config.reference_data_path or isinstance(data.source, LabelledSource):
        reference = _mark_immature_periods(reference, config, start)
    # A reference before the last deployment must not become the directory's latest.
    is_latest = not labels or start >= config.parse_period(labels[-1])
    root = config.reference_directory + ("" if is_latest else "/earlier")
    stored = save_reference(workspace.filesystem, root, reference)
    awaits_labels = bool(config.label_column) and reference.loss is None
    store.save_deployment(
        Deployment(
            period=start.label,
            model_fingerprint=model.fingerprint,
            model_version=model.version,
            settings_hash=settings_hash,
            data_hash=data.data_hash if config.reference_data_path or awaits_labels else None,
            reference_path=stored.path.removeprefix(f"{config.directory}/"),
        )
    )
    log.info("The reference %s applies from %s on.", stored.id, start.label)
    return stored


def _fit_reference(model: ModelSource, data: ReferenceInput, config: MonitorConfig) -> Reference:
    """Fit. Predictions that the previous model logged are replaced with this model's."""

    def fit_source(source: Source, settings: FitSettings) -> Reference:
        columns = data.period_column, data.label_column
        return fit_from_source(model, source, *columns, settings, label_settings)

    label_settings = EvaluationSettings()
    # A join applies the default label itself, as a period without label files must not get it.
    if not isinstance(data.source, LabelledSource):
        label_settings = replace(label_settings, **_get_label_settings(config))
    settings = config.fit_settings
    try:
        return fit_source(data.source, settings)
    except ModelError as error:
        if error.code != "logged_prediction_mismatch" or config.reference_data_path:
            raise
    reference = fit_source(data.source, replace(settings, prediction_column=None))
    if not reference.model.is_exact:  # A surrogate's predictions differ from any that are logged.
        return replace(reference, notes=[*reference.notes, _SURROGATE_PREDICTIONS_NOTE])
    log.info("The reference's prediction_column is not this model's, so it is computed again.")
    return fit_source(RescoredSource(data.source, reference.model, settings), settings)


def _get_label_settings(config: MonitorConfig) -> dict[str, Any]:
    """Return the evaluation settings that are set, and change the reference's labels."""
    names = ("label_maturity_days", "default_label", "label_time_column")
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def _mark_immature_periods(reference: Reference, config: MonitorConfig, start: Period) -> Reference:
    """Record the age of the labels that were still arriving when the model went live."""
    if reference.loss is None:
        return reference
    ages = {
        period.label: compute_label_age(config.parse_period(period.label), start)
        for period in reference.loss.periods
        if period.start
    }
    ages = {label: age for label, age in ages.items() if age < (config.label_maturity_days or 0)}
    return replace(reference, loss=reference.loss.with_label_ages(ages))


def _is_superseded(store: MonitorStore, period: Period, deployment_labels: list[str]) -> bool:
    """Return whether a period after `period` has a result or a deployment."""
    labels = deployment_labels[-1:] + [item.label for item in store.read_summaries("drift")[-1:]]
    return any(get_label_sort_key(label) > get_label_sort_key(period.label) for label in labels)


def _compute_settings_hash(config: MonitorConfig) -> str:
    """Hash the values that differ from the defaults, so that a new setting causes no refit."""
    defaults = get_setting_values(FitSettings(), FitSettings)
    settings = get_setting_values(config.fit_settings, FitSettings)
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    changed |= _get_label_settings(config)
    paths = [config.reference_data_path or config.data_path, config.labels_path]
    columns = [config.period_column, config.label_column, config.id_column]
    return compute_digest(msgspec.json.encode([changed, paths, columns]))


def _open_reference_input(
    workspace: Workspace, store: MonitorStore, start: Period
) -> ReferenceInput | None:
    """Open the reference data of a model that went live on `start`, or return None."""
    config = store.config
    if config.reference_data_path:
        files = workspace.open_files(config.reference_data_path, config.timezone)
        period_column = files.resolve_period_column(config.period_column, config.frequency)
    elif partitions := _find_valid_partitions(workspace, store, start):
        files = merge_partitions(workspace, partitions)
        period_column = PERIOD_COLUMN
    else:
        return None
    data = ReferenceInput(files, period_column, config.label_column, files.fingerprint)
    if not (config.labels_path and config.label_column and config.id_column):
        return data
    if config.reference_data_path and _has_column(files, config.label_column, config):
        return data
    if has_placeholder(config.labels_path) and not files.period_by_path:
        raise InputError(
            f"reference_data_path has no column {config.label_column!r}, and no periods in its "
            "paths by which to find its labels at labels_path. Add that column to it.",
            code="column_not_found",
        )
    label_files = find_label_files(workspace, config, files)
    if not label_files:
        log.warning("The reference has no labels at %s yet.", config.labels_path)
        return replace(data, label_column=None)
    hashes = [files.fingerprint, *(source.fingerprint for source in label_files.values())]
    return replace(
        data,
        source=LabelledSource(
            files, label_files, config.id_column, config.label_column, config.evaluation_settings
        ),
        data_hash=compute_digest(msgspec.json.encode(hashes)),
    )


def _has_column(files: FileSource, name: str, config: MonitorConfig) -> bool:
    return bool(match_names([name], files.read_head(list(config.features or [])).column_names))


def _find_valid_partitions(
    workspace: Workspace, store: MonitorStore, start: Period
) -> dict[Period, FileSource]:
    """Open the latest partitions before `start` that did not fail in the monitor's history."""
    workspace = workspace.pin_tables()
    config = store.config
    failed_labels = {item.label for item in store.read_summaries("drift") if item.status != "ok"}
    failed_labels |= {
        item.label for item in store.read_summaries("loss") if item.status == "degraded"
    }
    earlier_periods = (start.shift(-offset) for offset in itertools.count(1))
    candidates = (period for period in earlier_periods if period.label not in failed_labels)
    target_count = REFERENCE_PERIOD_COUNTS[config.frequency]
    max_missing_count = min(target_count, _MAX_MISSING_PERIOD_COUNT)
    partitions: dict[Period, FileSource] = {}
    missing_count = 0
    while len(partitions) < target_count and missing_count < max_missing_count:
        batch_size = min(target_count - len(partitions), max_missing_count - missing_count)
        batch = list(itertools.islice(candidates, batch_size))
        partitions |= find_partitions(workspace, config.data_path, batch)
        for period in batch:
            missing_count = 0 if period in partitions else missing_count + 1
    if partitions:
        _validate_whole_period(workspace, config, max(partitions))
    return partitions


def _validate_whole_period(workspace: Workspace, config: MonitorConfig, period: Period) -> None:
    """Raise an error if the partitions are days, of which a week's or a month's path reads one."""
    if config.frequency not in ("weekly", "monthly"):
        return
    second_day = Period.from_day(period.day + timedelta(days=1), "daily", config.timezone)
    path = fill_path(config.data_path, second_day)
    if path != fill_path(config.data_path, period) and find_files(workspace, path, config.timezone):
        raise InputError(
            f"frequency is {config.frequency!r}, but data_path has daily partitions, such as "
            f"{path}. Use frequency='daily', or a data_path that selects the whole period, such "
            "as event_date={period:%G-W%V} or {period:%Y-%m} in a table.",
            code="frequency_mismatch",
        )
