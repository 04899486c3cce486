"""Replay past periods with injected incidents, to measure which ones a monitor detects."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from swift_airflow.artifacts.references import load_reference
from swift_airflow.config import MonitorConfig
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift_detector import DriftDetector, EvaluationContext
from swift_airflow.core.incidents import INCIDENTS, ColumnSummary, summarize_columns
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import format_name_suggestion
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.formatting import format_count, format_names
from swift_airflow.results.base import Origin
from swift_airflow.results.coverage import (
    CoverageResult,
    FalseAlertRate,
    IncidentCoverage,
    get_priority_key,
    is_blind_spot,
)
from swift_airflow.sources.base import PERIOD_COLUMN
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import resolve_settings
from swift_airflow.workflows.backtest import count_periods, find_single_label, replay_drift
from swift_airflow.workflows.evaluate_drift import build_evaluation_context
from swift_airflow.workflows.injection import PeriodInjector, read_rows
from swift_airflow.workflows.monitors.backtest import open_monitor_periods
from swift_airflow.workflows.periods import get_frequency
from swift_airflow.workflows.workspace import Workspace, build_row_stream

_DEFAULT_INJECTION_COUNT = 6
_DEFAULT_SENSITIVITIES = (0.5, 1.0, 1.5, 2.0)
_MAX_DEFAULT_FEATURES = 20  # The time is proportional to it, and to the model's width.
_SUMMARY_PERIOD_FRACTION = 0.25  # The first periods, which give the incidents' parameters.
_MAX_SUMMARY_CELLS = 2_000_000


@dataclass(frozen=True)
class CoverageOptions:
    """The scope of a measurement, which `SWIFTMonitor.measure_coverage` documents."""

    features: str | Iterable[str] | None = None
    incidents: str | Iterable[str] | None = None
    injection_count: int | None = None
    sensitivities: float | Iterable[float] | None = None


@dataclass(frozen=True, eq=False)
class _Replay:
    """The outcome of the periods without an injection, at one sensitivity."""

    false_alerts: FalseAlertRate
    # Of the periods that pass and have `min_rows` rows, by their labels in the data.
    passing_contexts: dict[str, EvaluationContext]


def run_coverage(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    period_column: str | None,
    overrides: SettingOverrides,
    options: CoverageOptions,
) -> CoverageResult:
    """Measure coverage on the periods of a data path."""
    data_path = normalize_path(data_path)
    reference = load_reference(workspace.filesystem, normalize_path(reference_path)).reference
    settings = resolve_settings(reference, overrides)
    files = workspace.open_files(data_path, reference.timezone)
    column = files.resolve_period_column(period_column, reference.frequency)
    single_label = None if column else find_single_label(reference, files, data_path)
    if not (column or single_label):
        raise InputError(
            f"The paths under {data_path} hold no dates. Pass --period-column.",
            code="periods_not_found",
        )
    stream = build_row_stream(reference, files, column)
    expected_periods = files.period_by_path.values()
    return measure_coverage(
        reference, stream, settings, options, single_label or "", expected_periods
    )


def run_monitor_coverage(
    workspace: Workspace,
    config: MonitorConfig,
    first_label: str | None,
    overrides: SettingOverrides,
    options: CoverageOptions,
) -> CoverageResult:
    """Measure coverage on the periods that `backtest_monitor` replays."""
    stored, files = open_monitor_periods(workspace, config, first_label)
    reference = stored.reference
    stream = build_row_stream(reference, files, PERIOD_COLUMN)
    settings = resolve_settings(reference, overrides)
    return measure_coverage(reference, stream, settings, options, "", files.period_by_path.values())


def measure_coverage(
    reference: Reference,
    stream: RowStream,
    settings: EvaluationSettings,
    options: CoverageOptions,
    default_period: str = "",
    expected_periods: Iterable[str] = (),
) -> CoverageResult:
    """Inject each incident into evenly spaced passing periods, each after its clean history.

    :param default_period: The label of rows that have no period.
    :param expected_periods: Periods to evaluate even if they have no rows.
    """
    feature_indices, omitted_features = _select_features(reference, options.features)
    incidents = _select_incidents(options.incidents)
    injection_count = _validate_injection_count(options.injection_count)
    other_settings = _build_other_settings(reference, settings, options.sensitivities)
    batches, _, origins = count_periods(
        reference, stream, settings, False, default_period, expected_periods
    )
    detector = DriftDetector(reference, settings)
    replay = _replay_periods(detector, batches, origins)
    labels = _select_injected_periods(list(replay.passing_contexts), injection_count, settings)
    *period_rows, summary_rows = read_rows(
        stream.with_period_scheme(get_frequency(reference), reference.timezone),
        [
            *(batches[label].sample.positions for label in labels),
            _select_summary_positions([batches[label] for label in replay.passing_contexts]),
        ],
    )
    bucket_sets = reference.model.columns.used_bucket_sets
    is_categorical = [buckets.categories is not None for buckets in bucket_sets]
    summaries = summarize_columns(summary_rows.values, is_categorical)
    periods = [
        (PeriodInjector(reference, batches[label], rows), replay.passing_contexts[label])
        for label, rows in zip(labels, period_rows, strict=True)
    ]
    measurements = [
        _measure_incident(detector, periods, index, incident, summaries[index])
        for index in feature_indices
        for incident in filter(summaries[index].supports_incident, incidents)
    ]
    false_alerts = [replay.false_alerts] + [
        _replay_periods(DriftDetector(reference, other), batches, origins).false_alerts
        for other in other_settings
    ]
    notes = _build_notes([batches[label] for label in labels], injection_count, omitted_features)
    return CoverageResult(
        model=reference.name,
        sensitivity=settings.sensitivity,
        period_count=len(origins),
        injected_periods=[origins[label].period or label for label in labels],
        incidents=sorted(filter(None, measurements), key=get_priority_key),
        false_alerts=sorted(false_alerts, key=lambda item: item.sensitivity),
        omitted_features=omitted_features,
        notes=notes + _build_overlap_notes(reference, origins) + list(dict.fromkeys(stream.notes)),
    )


def _replay_periods(
    detector: DriftDetector, batches: dict[str, Batch], origins: dict[str, Origin]
) -> _Replay:
    alert_count = 0
    contexts = {}
    for label, history, result in replay_drift(detector, batches, origins):
        if result.status != "ok":
            alert_count += 1
        elif batches[label].row_count >= detector.settings.min_rows:
            contexts[label] = build_evaluation_context(detector.reference, origins[label], history)
    sensitivity = detector.settings.sensitivity
    return _Replay(FalseAlertRate(sensitivity, alert_count, alert_count / len(origins)), contexts)


def _measure_incident(
    detector: DriftDetector,
    periods: Sequence[tuple[PeriodInjector, EvaluationContext]],
    index: int,
    incident: str,
    summary: ColumnSummary,
) -> IncidentCoverage | None:
    """Inject one incident into each period. Return None if it changes no value in any."""
    reference = detector.reference
    names = reference.model.columns.used_names
    swap_index = summary.swap_index if incident == "swapped" else None
    changed_indices = {index, swap_index}
    outcomes = []
    for number, (injector, context) in enumerate(periods):
        # An injection has its own seed, so it does not depend on the other features and incidents.
        rng = np.random.default_rng([reference.seed, number, index, INCIDENTS.index(incident)])
        batch = injector.build_batch(index, incident, summary, rng)
        if batch is None:
            continue
        evaluation = detector.evaluate(batch, context)
        named_indices = set(np.flatnonzero(evaluation.drifted[: len(names)]).tolist())
        named_indices.update(*(segment.drifted for segment in evaluation.segments))
        is_detected = bool(named_indices & changed_indices)
        is_wrong_blame = bool(named_indices - changed_indices)
        is_failed = evaluation.status != "ok"
        outcomes.append([injector.compute_impact(batch), is_detected, is_failed, is_wrong_blame])
    if not outcomes:
        return None
    impact, detection_rate, alert_rate, wrong_blame_rate = np.mean(outcomes, axis=0).tolist()
    return IncidentCoverage(
        feature=names[index],
        incident=incident,
        impact=impact,
        detection_rate=detection_rate,
        alert_rate=alert_rate,
        wrong_blame_rate=wrong_blame_rate,
        is_blind_spot=is_blind_spot(impact, detection_rate),
        injection_count=len(outcomes),
        swapped_with=None if swap_index is None else names[swap_index],
    )


def _select_injected_periods(
    labels: list[str], injection_count: int, settings: EvaluationSettings
) -> list[str]:
    """Select the last of each of `injection_count` equal spans of the passing periods."""
    if not labels:
        raise InputError(
            f"No period with at least min_rows={settings.min_rows} rows passes without an "
            "injection, so no detection can be measured. Run a backtest to see the causes.",
            code="no_passing_periods",
        )
    count = min(injection_count, len(labels))
    return [labels[number * len(labels) // count - 1] for number in range(1, count + 1)]


def _select_summary_positions(batches: list[Batch]) -> np.ndarray:
    """Select rows of the first periods, evenly spaced, with at most `_MAX_SUMMARY_CELLS`."""
    first_batches = batches[: max(int(len(batches) * _SUMMARY_PERIOD_FRACTION), 1)]
    positions = np.concatenate([batch.sample.positions for batch in first_batches])
    max_count = max(_MAX_SUMMARY_CELLS // max(batches[0].sample.codes.shape[1], 1), 1)
    return positions[:: math.ceil(len(positions) / max_count)]


def _select_features(
    reference: Reference, requested: str | Iterable[str] | None
) -> tuple[list[int], list[str]]:
    """Return the indices of the used features to inject into, and the names of omitted ones."""
    columns = reference.model.columns
    names = columns.used_names
    if not (requested_names := _to_list(requested)):
        order = np.argsort(-reference.importances, kind="stable").tolist()
        omitted_names = [names[index] for index in order[_MAX_DEFAULT_FEATURES:]]
        return order[:_MAX_DEFAULT_FEATURES], omitted_names
    for name in requested_names:
        if name not in names:
            problem = "is not a feature." + format_name_suggestion(str(name), names)
            if name in columns.names:
                problem = "the model does not use, so no incident in it changes a prediction."
            raise InputError(f"features names {name!r}, which {problem}", code="unknown_feature")
    return list(map(names.index, requested_names)), []


def _select_incidents(requested: str | Iterable[str] | None) -> list[str]:
    incidents = _to_list(requested) or list(INCIDENTS)
    for incident in incidents:
        if incident not in INCIDENTS:
            message = f"incidents must be among {', '.join(INCIDENTS)}; got {incident!r:.60}."
            raise InputError(message, code="invalid_argument")
    return incidents


def _validate_injection_count(count: object) -> int:
    if count is None:
        return _DEFAULT_INJECTION_COUNT
    if not isinstance(count, Integral) or int(count) < 1:
        message = f"injection_count must be an integer of at least 1; got {count!r:.60}."
        raise InputError(message, code="invalid_argument")
    return int(count)


def _build_other_settings(
    reference: Reference, settings: EvaluationSettings, requested: float | Iterable[float] | None
) -> list[EvaluationSettings]:
    """Build the settings of each requested sensitivity, except the current one."""
    values = _DEFAULT_SENSITIVITIES if requested is None else _to_list(requested)
    validated = {
        resolve_settings(reference, {"sensitivity": value}).sensitivity for value in values
    }
    return [replace(settings, sensitivity=value) for value in validated - {settings.sensitivity}]


def _to_list(values: object) -> list[Any]:
    """Convert None, one value or several to a list without duplicates."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return list(dict.fromkeys(values))


def _build_notes(
    injected_batches: list[Batch], injection_count: int, omitted_features: list[str]
) -> list[str]:
    notes = []
    if omitted_features:
        notes.append(
            f"Only the {_MAX_DEFAULT_FEATURES} most important features were measured. To measure "
            f"others, pass their names as features (--feature): {format_names(omitted_features)}."
        )
    if len(injected_batches) < injection_count:
        periods = format_count(len(injected_batches), "passing period")
        notes.append(f"The rates are coarse, because the data has only {periods}.")
    sizes = [(len(batch.sample.positions), batch.row_count) for batch in injected_batches]
    if sample_sizes := [size for size, row_count in sizes if size < row_count]:
        notes.append(
            f"Incidents were injected into samples of {min(sample_sizes):,} rows of the larger "
            "periods. The checks of segments and duplicate rows saw those periods unchanged."
        )
    return notes


def _build_overlap_notes(reference: Reference, origins: dict[str, Origin]) -> list[str]:
    """Note the periods that are in the reference, if labels are times and so identify periods."""
    count = sum(origin.period in reference.drift.periods for origin in origins.values())
    if not count or get_frequency(reference) is None:
        return []
    return [
        f"The reference includes {count:,} of these periods, so the rates are not those of new "
        "data. Use periods that follow the reference."
    ]
