"""Replay past periods against a reference, evaluating drift and optionally loss."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from swift_airflow.artifacts.references import load_reference
from swift_airflow.artifacts.results import write_result
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.core.loss.accumulator import LossAccumulator
from swift_airflow.core.loss.detector import LossDetector
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import find_partition_period, resolve_periods, validate_frequency
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.backtest import BacktestResult
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.builder import TRAINING_DATA_NOTE
from swift_airflow.report.messages import build_reference_notes
from swift_airflow.report.result import DailyResult
from swift_airflow.results.backtest import AlertDetails, compute_totals
from swift_airflow.results.base import Origin
from swift_airflow.results.history import History
from swift_airflow.results.summary import ResultSummary, truncate_summaries
from swift_airflow.sources.files import FileSource
from swift_airflow.sources.periods import PeriodScheme
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import format_rerun_command, resolve_settings
from swift_airflow.workflows.evaluate_drift import evaluate_drift
from swift_airflow.workflows.evaluate_loss import (
    LabelledBatch,
    build_loss_accumulator,
    build_loss_detector,
    evaluate_loss,
)
from swift_airflow.workflows.labels import LabelConfig, build_labelled_stream, with_default_label
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.periods import get_frequency
from swift_airflow.workflows.workspace import Workspace, build_row_stream

_MAX_SAMPLE_BYTES = 400_000_000  # Over all periods. Above it, each period's sample shrinks.
_ROW_OVERHEAD_BYTES = 64
_MIN_SAMPLE_ROWS = 500
_MAX_HISTORY_SUMMARIES = 128


def run_backtest(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    period_column: str | None,
    output: OutputConfig,
    overrides: SettingOverrides,
    labels: LabelConfig | None = None,
) -> BacktestResult:
    """Backtest the periods of a data path, and write the result."""
    data_path = normalize_path(data_path)
    output.validate_no_overlap([data_path])
    stored = load_reference(workspace.filesystem, normalize_path(reference_path))
    reference = stored.reference
    settings = resolve_settings(reference, overrides)
    files = workspace.open_files(data_path, reference.timezone)
    if labels:
        stream = build_labelled_stream(workspace, reference, files, period_column, labels, settings)
    else:
        column = files.resolve_period_column(period_column, reference.frequency)
        stream = build_row_stream(reference, files, column)
    single_label = None if stream.period_column else find_single_label(reference, files, data_path)
    if stream.period_column is None and not single_label:
        raise InputError(
            f"The paths under {data_path} hold no dates. Pass --period-column.",
            code="periods_not_found",
        )
    flags = [("data", data_path), ("period-column", period_column)]
    flags += labels.command_flags if labels else []
    command = format_rerun_command("backtest", stored, flags, settings)
    # A partition whose files hold no rows would have alerted too.
    expected_periods = set(files.period_by_path.values())
    result = backtest_stream(
        reference, stream, settings, bool(labels), single_label or "", expected_periods
    )
    result = replace(result, reference_id=stored.id, command=command)
    if output.output_directory is None:
        return result
    directory = output.output_directory
    return write_result(workspace.filesystem, result, BacktestResult.to_html, directory)


def backtest_stream(
    reference: Reference,
    stream: RowStream,
    settings: EvaluationSettings,
    has_labels: bool,
    default_period: str = "",
    expected_periods: Iterable[str] = (),
) -> BacktestResult:
    """Evaluate the periods in order, each with the earlier ones as its history.

    :param default_period: The label of rows that have no period.
    :param expected_periods: Periods to evaluate even if they have no rows.
    """
    loss_detector = build_loss_detector(reference, settings) if has_labels else None
    stream = with_default_label(stream, settings)
    batches, losses, origins = count_periods(
        reference, stream, settings, has_labels, default_period, expected_periods
    )
    result = _backtest_drift(reference, batches, origins, settings)
    result = replace(result, notes=result.notes + stream.notes)
    if loss_detector is None or not losses:
        return result
    labelled = {label: LabelledBatch(loss, batches[label]) for label, loss in losses.items()}
    return _add_loss_backtest(result, reference, loss_detector, labelled, origins)


def count_periods(
    reference: Reference,
    stream: RowStream,
    settings: EvaluationSettings,
    has_labels: bool,
    default_period: str = "",
    expected_periods: Iterable[str] = (),
) -> tuple[dict[str, Batch], dict[str, LossAccumulator], dict[str, Origin]]:
    """Return each period's batch, loss and origin, by its label. The origins are chronological."""
    stream = stream.with_period_scheme(get_frequency(reference), reference.timezone)
    scheme = stream.period_scheme
    batches, losses = _count_rows(reference, stream, settings, has_labels, default_period)
    for label in set(map(scheme.get_label, expected_periods)) - set(batches):
        batches[label] = reference.create_accumulator().build_batch()
    if not batches:
        raise InputError("The data has no rows to replay.", code="no_rows")
    return batches, losses, _build_origins(batches, scheme)


def replay_drift(
    detector: DriftDetector, batches: dict[str, Batch], origins: dict[str, Origin]
) -> Iterator[tuple[str, History, DriftResult]]:
    """Yield each period's label in the data, the history before it, and its result."""
    history = History(summaries=[])
    for label, origin in origins.items():
        result = evaluate_drift(detector, batches[label], origin, history, skip_details_if_ok=True)
        yield label, history, result
        history = _append_result(history, result)


def _count_rows(
    reference: Reference,
    stream: RowStream,
    settings: EvaluationSettings,
    has_labels: bool,
    default_period: str,
) -> tuple[dict[str, Batch], dict[str, LossAccumulator]]:
    """Count each period's batch and, with labels, its loss, in one pass."""
    accumulator = reference.create_accumulator()
    losses: dict[str, LossAccumulator] = {}
    row_bytes = 4 * len(reference.model.columns.used_indices) + _ROW_OVERHEAD_BYTES
    for chunk in stream:
        bucket_indices = accumulator.add(chunk)
        if not has_labels:
            continue
        groups = chunk.periods.iter_groups() if chunk.periods else [(default_period, slice(None))]
        for label, indices in groups:
            if label not in losses:
                losses[label] = build_loss_accumulator(reference, settings)
            period_chunk = replace(chunk.take(indices), periods=None)
            losses[label].add(period_chunk, bucket_indices[:, indices])
        sample_size = max(_MAX_SAMPLE_BYTES // row_bytes // max(len(losses), 1), _MIN_SAMPLE_ROWS)
        for loss in losses.values():
            loss.limit_sample_size(sample_size)
    if stream.period_column is None:
        return {default_period: accumulator.build_batch()}, losses
    batches = accumulator.build_batches()
    return {label: batch for label, batch in batches.items() if batch.row_count}, losses


def _build_origins(labels: Iterable[str], scheme: PeriodScheme) -> dict[str, Origin]:
    """Build each period's origin, by its label in the data, in chronological order."""
    origins = {}
    for label, period in resolve_periods(labels, scheme.frequency, scheme.timezone).items():
        validate_frequency(period, scheme.frequency, f"The period {label}")
        origins[label] = Origin(
            period=period.label if period else label,
            frequency=scheme.frequency,
            timezone=scheme.timezone,
        )
    return origins


def _append_result(history: History, result: DailyResult) -> History:
    """Return the next period's history. Its length is bounded, so a backtest takes linear time."""
    history = history.with_result(result)
    summaries = truncate_summaries(history.summaries or [], _MAX_HISTORY_SUMMARIES)
    return History(summaries, history.entries, seeds=history.seeds)


def _backtest_drift(
    reference: Reference,
    batches: dict[str, Batch],
    origins: dict[str, Origin],
    settings: EvaluationSettings,
) -> BacktestResult:
    summaries = []
    details = {}
    for _, _, result in replay_drift(DriftDetector(reference, settings), batches, origins):
        summaries.append(result.to_summary())
        if result.status != "ok":
            details[summaries[-1].label] = AlertDetails.from_result(result, result.profiles)
    return BacktestResult(
        **compute_totals(summaries),
        model=reference.name,
        model_version=reference.model.version,
        fidelity=reference.model.fidelity,
        drift_details=details,
        notes=build_reference_notes(reference),
    )


def _add_loss_backtest(
    backtest: BacktestResult,
    reference: Reference,
    detector: LossDetector,
    periods: dict[str, LabelledBatch],
    origins: dict[str, Origin],
) -> BacktestResult:
    """Add the loss verdicts. A period whose labels have not arrived does not count as an alert."""
    history = History(summaries=[])
    loss_days = []
    details = {}
    for label in filter(periods.__contains__, origins):
        result = evaluate_loss(
            reference, detector, periods[label], origins[label], history, skip_details_if_ok=True
        )
        history = _append_result(history, result)
        loss_days.append(result.to_summary())
        if result.status == "degraded":
            details[loss_days[-1].label] = AlertDetails.from_result(result)
    degraded = {summary.label: summary for summary in loss_days if summary.status == "degraded"}
    days = [_merge_summaries(summary, degraded.get(summary.label)) for summary in backtest.days]
    return replace(
        backtest,
        **compute_totals(days),
        drift_days=backtest.days,
        loss_days=loss_days,
        loss_details=details,
        notes=backtest.notes + ([TRAINING_DATA_NOTE] if detector.baseline.is_training_data else []),
    )


def _merge_summaries(drift: ResultSummary, degraded: ResultSummary | None) -> ResultSummary:
    """Merge a period's two verdicts. The status "degraded" takes precedence."""
    if degraded is None:
        return drift
    return replace(
        drift,
        status=degraded.status,
        reason=f"{degraded.reason} {drift.reason}".rstrip(),
        drifted_features=list(dict.fromkeys(degraded.drifted_features + drift.drifted_features)),
        drifted_segments=list(dict.fromkeys(degraded.drifted_segments + drift.drifted_segments)),
    )


def find_single_label(reference: Reference, files: FileSource, data_path: str) -> str | None:
    """Return the label of the data path's period, or else of the one period of all its files."""
    frequency = get_frequency(reference)
    for paths in ([data_path], [file_slice.entry.path for file_slice in files.slices]):
        periods = {find_partition_period(path, frequency, reference.timezone) for path in paths}
        if len(periods) == 1 and (period := periods.pop()):
            validate_frequency(period, frequency, paths[0])
            return period.label
    return None
