"""Fit a reference from a model and its reference data."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import msgspec

from swift_airflow.artifacts.documents import validate_no_overlap, validate_overwrite
from swift_airflow.artifacts.references import (
    LATEST_FILENAME,
    StoredReference,
    find_cached_reference,
    load_reference,
    save_reference,
)
from swift_airflow.core.drift.rule import DriftRule
from swift_airflow.core.drift.screening import find_invalid_periods
from swift_airflow.core.fitting import find_included_rows, fit_reference
from swift_airflow.core.periods import UNIT_NAMES, Frequency, Period
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import AuxiliaryColumns
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import InputError
from swift_airflow.models.conversion import convert_and_validate_model
from swift_airflow.models.files.loading import LoadedModel
from swift_airflow.models.locator import ModelSource, find_model
from swift_airflow.models.reference_sampling import ReferenceData, sample_rows
from swift_airflow.models.validation.predictions import ValidatedModel
from swift_airflow.sources.base import Source
from swift_airflow.sources.periods import resolve_periods_or_none
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.version import __version__
from swift_airflow.workflows.arguments import apply_model_threshold
from swift_airflow.workflows.labels import with_default_label
from swift_airflow.workflows.periods import get_frequency
from swift_airflow.workflows.workspace import Workspace

_DAILY_FREQUENCY_NOTE = (
    "The data has hours, but they were grouped by day, as in the previous reference. Set frequency "
    "to 'daily' or 'hourly'."
)

log = logging.getLogger(__name__)


def run_fit(
    workspace: Workspace,
    model_path: PathLike | None,
    data_path: PathLike,
    output_path: PathLike,
    period_column: str | None,
    label_column: str | None,
    settings: FitSettings,
) -> StoredReference:
    """Fit and store a reference, unless the latest one was fitted from the same inputs."""
    data_path = normalize_path(data_path)
    output_path = normalize_path(output_path)
    filesystem = workspace.filesystem
    validate_no_overlap(output_path, data_path)
    validate_overwrite(filesystem, output_path, [LATEST_FILENAME])
    model_source = resolve_model_source(filesystem, model_path, settings)
    files = workspace.open_files(data_path, settings.timezone)
    inputs = [model_source.name, model_source.fingerprint, files.fingerprint]
    arguments = [period_column, label_column, settings]
    fingerprint = compute_digest(msgspec.json.encode([__version__, inputs, arguments]))
    if stored := find_cached_reference(filesystem, output_path, fingerprint):
        log.info("The reference %s is up to date.", stored.id)
        return stored
    period_column = files.resolve_period_column(period_column, settings.frequency)
    reference = fit_from_source(
        model_source,
        files,
        period_column,
        label_column,
        settings,
        EvaluationSettings(),
        lambda: _read_latest_frequency(filesystem, output_path),
    )
    return save_reference(filesystem, output_path, reference, fingerprint)


def resolve_model_source(
    filesystem: FileSystem, model: object, settings: FitSettings
) -> ModelSource:
    """Locate a model: a path, an object in memory, or None if only predictions are logged."""
    if isinstance(model, str | os.PathLike):
        return find_model(filesystem, model, settings.allow_pickle)
    return ModelSource(name="model", version=None, fingerprint="", load=lambda: LoadedModel(model))


def convert_model_source(
    model_source: ModelSource,
    source: Source,
    period_column: str | None,
    label_column: str | None,
    settings: FitSettings,
) -> ValidatedModel:
    """Load a model, convert it to a forest, and validate that on the rows of `source`."""
    with model_source.open_model() as loaded:
        data = ReferenceData(source, period_column, label_column, settings, loaded.signature)
        converted = convert_and_validate_model(loaded.estimator, data)
    return replace(converted, model=replace(converted.model, version=model_source.version))


def fit_from_source(
    model_source: ModelSource,
    source: Source,
    period_column: str | None,
    label_column: str | None,
    settings: FitSettings,
    evaluation_settings: EvaluationSettings,
    get_previous_frequency: Callable[[], Frequency | None] = lambda: None,
) -> Reference:
    """Convert the model, and fit a reference on the rows of `source`.

    :param get_previous_frequency: Returns the frequency of the reference that this one replaces. A
        daily monitor stays daily if its data shows hours, because its batches are still days.
    """
    settings = replace(settings, name=settings.name or model_source.name)
    converted = convert_model_source(model_source, source, period_column, label_column, settings)
    model = converted.model
    evaluation_settings = apply_model_threshold(evaluation_settings, model)
    auxiliary_columns = AuxiliaryColumns(
        predictions=settings.prediction_columns,
        offset=settings.offset_column,
        segments={name: [] for name in settings.segment_by},
        headerless_names=settings.features or [],
    )
    if model.objective.loss is None:
        label_column = None
    stream = RowStream(source, model, period_column, label_column, auxiliary_columns)
    if settings.id_column and _has_column(stream, settings.id_column):  # A training file may not.
        stream = replace(
            stream, auxiliary_columns=replace(auxiliary_columns, id=settings.id_column)
        )
    stream = with_default_label(stream, evaluation_settings)
    stream = stream.with_period_scheme(settings.frequency, settings.timezone)
    notes = []
    is_inferred_hourly = stream.period_scheme.frequency == "hourly" and not settings.frequency
    if is_inferred_hourly and get_previous_frequency() == "daily":
        stream = stream.with_period_scheme("daily", settings.timezone)
        notes.append(_DAILY_FREQUENCY_NOTE)
    settings = replace(settings, frequency=stream.period_scheme.frequency)
    resolver = partial(_resolve_reference_periods, settings)
    reference = fit_reference(
        model, converted.sample, stream, resolver, settings, evaluation_settings
    )
    reference = _exclude_invalid_periods(reference, model, stream, settings)
    segments = {name: _list_segment_values(reference, name) for name in settings.segment_by}
    return replace(
        reference,
        notes=converted.notes + notes + [f"In the reference: {note}" for note in source.notes],
        auxiliary_columns=replace(auxiliary_columns, segments=segments, id=settings.id_column),
        frequency=settings.frequency,
        timezone=settings.timezone,
    )


def _has_column(stream: RowStream, name: str) -> bool:
    """Return whether the first chunk has any value in a column."""
    try:
        _, chunk = next(replace(stream, extra_columns=[name]).iter_with_raw_chunks())
    except InputError as error:
        if error.code != "column_not_found":
            raise
        return False
    return bool(chunk.table[name].null_count < len(chunk.table))


def _read_latest_frequency(filesystem: FileSystem, output_path: str) -> Frequency | None:
    try:
        return get_frequency(load_reference(filesystem, output_path).reference)
    except InputError:  # There is no valid reference yet.
        return None


def _resolve_reference_periods(
    settings: FitSettings, labels: Iterable[str]
) -> dict[str, Period | None]:
    periods = resolve_periods_or_none(labels, settings.frequency, settings.timezone)
    for label, period in periods.items():
        if period and settings.frequency not in (None, period.frequency):
            raise InputError(
                f"frequency is {settings.frequency!r}, but the reference's period {label} is one "
                f"{UNIT_NAMES[period.frequency]}. Pass timestamps as period_column or periods, or "
                f"use frequency={period.frequency!r}.",
                code="frequency_mismatch",
            )
    return periods


def _exclude_invalid_periods(
    reference: Reference, model: Model, stream: RowStream, settings: FitSettings
) -> Reference:
    """Fit again without the periods that have faults, which would otherwise count as baseline."""
    excluded = find_invalid_periods(DriftRule(reference.effects, reference.settings))
    if not excluded:
        return reference
    valid_chunks = (chunk.take(find_included_rows(chunk, excluded)) for chunk in stream)
    sample = sample_rows(valid_chunks, settings.random_state)
    resolver = partial(_resolve_reference_periods, settings)
    return fit_reference(model, sample, stream, resolver, settings, reference.settings, excluded)


def _list_segment_values(reference: Reference, column: str) -> list[str | int | float | bool]:
    pooled = reference.drift.pooled
    return [
        segment.value
        for segment in [*pooled.segments, *pooled.pooled_segments]
        if segment.column == column and segment.value is not None
    ]
