"""Evaluate one period's loss from its labelled rows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial

from swift_airflow.artifacts.documents import read_document
from swift_airflow.artifacts.references import load_active_reference, record_active_reference
from swift_airflow.artifacts.results import RESULT_FILENAME, decode_result
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift_detector import DriftDetector, EvaluationContext
from swift_airflow.core.loss.accumulator import DAILY_TIME_BUDGET_NS, LossAccumulator
from swift_airflow.core.loss.decomposition import decompose_loss
from swift_airflow.core.loss.detector import LossDetector
from swift_airflow.core.loss.evaluation import build_loss_evaluation
from swift_airflow.core.loss.statistics import LOSS_METRIC
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.metrics import get_task_type, list_metric_names
from swift_airflow.exceptions import ArtifactError, DataNotFoundError, InputError
from swift_airflow.parsing.periods import find_partition_period, parse_period
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.drift.locations import get_file_names
from swift_airflow.report.loss.builder import (
    add_report_details,
    build_loss_result,
    build_too_few_labels_result,
)
from swift_airflow.report.loss.obstacles import mark_overdue, set_obstacle
from swift_airflow.report.loss.result import LossResult
from swift_airflow.results.base import Origin
from swift_airflow.results.history import History, merge_seeds
from swift_airflow.results.summary import ResultSummary
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import (
    format_rerun_command,
    resolve_settings,
    validate_feature_names,
)
from swift_airflow.workflows.labels import (
    LabelConfig,
    build_labelled_stream,
    compute_label_age,
    compute_label_cutoff,
    get_immature_age,
    with_default_label,
)
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.periods import (
    build_origin,
    build_period_flag,
    finalize_result,
    resolve_batch_label,
)
from swift_airflow.workflows.transform import get_file_paths
from swift_airflow.workflows.workspace import Workspace


@dataclass(frozen=True, eq=False)
class LabelledBatch:
    """The loss sums and the drift counts of one period's rows."""

    loss_accumulator: LossAccumulator
    batch: Batch


def score_loss(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    labels: LabelConfig,
    period_column: str | None,
    output: OutputConfig,
    overrides: SettingOverrides,
    label_age_days: int | None = None,
) -> LossResult:
    """Evaluate a partition's loss with the reference that was active on its day, and write it.

    :param label_age_days: The days since the period's last day. By default, up to today.
    """
    data_path = normalize_path(data_path)
    output.validate_no_overlap([data_path, *filter(None, [labels.path])])
    day = _find_day(output, data_path)
    stored, notes = load_active_reference(workspace.filesystem, normalize_path(reference_path), day)
    reference = stored.reference
    origin = build_origin(reference, resolve_batch_label(reference, output, [data_path]))
    settings = resolve_settings(reference, overrides)
    detector = build_loss_detector(reference, settings)
    validate_feature_names("accept", output.accepted.features, reference.model.columns.names)
    writer = output.open_writer(workspace.filesystem, LossResult, reference.name, origin.period)
    files = workspace.open_files(data_path, reference.timezone)
    flags = [
        ("data", data_path),
        *labels.command_flags,
        ("period-column", period_column),
        ("history", output.history_directory),
        build_period_flag(origin),
    ]
    origin = replace(
        origin,
        reference_id=stored.id,
        data_paths=[data_path],
        history_path=output.history_directory,
        command=format_rerun_command("loss", stored, flags, settings),
        notes=notes + writer.history.notes,
    )
    history = writer.history
    period = origin.to_period()
    if label_age_days is None and period:
        label_age_days = compute_label_age(period)
    if origin.frequency != "hourly" and not files.read_head(reference.model.columns.names).num_rows:
        raise InputError(f"{data_path} has no rows, so it has no loss.", code="no_rows")
    cutoff = compute_label_cutoff(period, get_immature_age(label_age_days, settings))
    try:
        stream = build_labelled_stream(
            workspace, reference, files, period_column, labels, settings, cutoff
        )
        labelled = count_labelled_batch(reference, stream, settings)
    except DataNotFoundError as error:
        empty = build_loss_accumulator(reference, settings)
        result = build_too_few_labels_result(reference, detector, empty, origin, history)
        result = set_obstacle(result, "no labels", detail=str(error))
    else:
        origin = replace(origin, notes=stream.notes + origin.notes)
        file_names = get_file_names(get_file_paths(files))
        result = evaluate_loss(
            reference,
            detector,
            labelled,
            origin,
            history,
            file_names,
            label_age_days=label_age_days,
        )
    if kept := _find_kept_result(workspace, output, history, result):
        return history.annotate_result(kept)
    summaries = history.summaries
    if summaries is None and result.obstacle and period:
        earlier = period.day - timedelta(settings.labels_due_days - (label_age_days or 0))
        summaries = _read_sibling_summaries(workspace, output, period.day, earlier)
    result = mark_overdue(result, summaries or [], label_age_days)
    result = replace(
        result, label_column=labels.column, labels_path=labels.path, id_column=labels.id_column
    )
    if output.output_directory:
        record_active_reference(workspace.filesystem, stored, origin.day)
    seeds = merge_seeds(history.seeds, result.seeds)
    return writer.write(result, partial(detector.compute_failures, seeds))


def evaluate_loss(
    reference: Reference,
    detector: LossDetector,
    labelled: LabelledBatch,
    origin: Origin,
    history: History,
    file_names: dict[int, str] | None = None,
    skip_details_if_ok: bool = False,
    label_age_days: int | None = None,
) -> LossResult:
    """Evaluate one period's loss, and build its result.

    :param file_names: The name of each data file, by file index.
    :param skip_details_if_ok: Whether a passing result omits its series.
    :param label_age_days: The days since the period's last day. By default, up to today.
    """
    settings = detector.settings
    accumulator = labelled.loss_accumulator
    result = build_too_few_labels_result(reference, detector, accumulator, origin, history)
    period = origin.to_period()
    if label_age_days is None and period:
        label_age_days = compute_label_age(period)
    result = replace(result, label_age_days=get_immature_age(label_age_days, settings))
    is_hourly = origin.frequency == "hourly"
    if is_hourly and not accumulator.row_count:  # The drift verdict checks the volume.
        reason = "The hour has no rows."
        return replace(result, status="ok", obstacle=None, reason=reason, reason_code="quiet_hour")
    min_label_count = 1 if is_hourly else settings.min_rows  # A quiet hour is pooled.
    if result.labelled_rows < min_label_count or result.labelled_share < settings.min_label_share:
        return result
    explained = decompose_loss(accumulator, reference.background)
    statistics = replace(
        detector.mark_statistics(detector.baseline.compute_statistics(accumulator, explained)),
        drift_ratios=_compute_drift_ratios(reference, labelled.batch, settings, origin),
        label_age=result.label_age_days,
    ).with_period(origin.period, period)
    if history.own_record:
        statistics = statistics.with_earlier_versions(history.own_record.statistics)
    evaluation = build_loss_evaluation(
        detector,
        statistics,
        explained.decomposition,
        history.accepted,
        history.entries,
        history.seeds,
    )
    result = build_loss_result(result, evaluation, detector, explained, accumulator)
    result = finalize_result(result, origin, history)
    if skip_details_if_ok and result.status == "ok":
        return result
    return add_report_details(
        result, evaluation, reference, accumulator, explained, file_names or {}
    )


def validate_model_has_loss(reference: Reference) -> None:
    """Raise an error unless the served predictions and their loss can be computed."""
    model = reference.model
    if model.objective.loss is None:
        raise InputError(
            f"The objective {model.objective.name} has no per-row loss. Monitor its drift only.",
            code="objective_has_no_loss",
        )
    if not model.is_exact and not reference.auxiliary_columns.predictions:
        raise InputError(
            "The reference holds a surrogate, whose predictions differ from the served ones. To "
            "monitor the loss, log the predictions and fit again with prediction_column.",
            code="surrogate_needs_predictions",
        )


def build_loss_detector(reference: Reference, settings: EvaluationSettings) -> LossDetector:
    """Build the detector, or raise an error if the reference or the settings do not support it."""
    validate_model_has_loss(reference)
    model = reference.model
    if reference.loss is None:
        raise InputError(
            "The reference has no labels. Fit it again with label_column, or y.",
            code="reference_has_no_labels",
        )
    task_type = get_task_type(model.objective, model.output_count)
    metrics = [LOSS_METRIC, *list_metric_names(task_type, settings.decision_threshold is not None)]
    for name in settings.metric_limits:
        if name not in metrics:
            hint = " It requires decision_threshold." if name in ("precision", "recall") else ""
            raise InputError(
                f"The keys of metric_limits must be among {metrics}; got {name!r:.60}.{hint}",
                code="unknown_metric",
            )
    baseline = reference.loss.with_decision_threshold(settings.decision_threshold)
    # Attributions have one level only for the same model, background and labels.
    fingerprint = f"{reference.fingerprint}-{baseline.loss:.12g}-{reference.background.sum()}"
    return LossDetector(baseline, model.columns.used_names, fingerprint, settings)


def build_loss_accumulator(reference: Reference, settings: EvaluationSettings) -> LossAccumulator:
    """Create an accumulator for one period's loss."""
    background_size = reference.background.shape[1]
    threshold = settings.decision_threshold
    return LossAccumulator(
        reference.model, background_size, reference.seed, threshold, DAILY_TIME_BUDGET_NS
    )


def count_labelled_batch(
    reference: Reference, stream: RowStream, settings: EvaluationSettings
) -> LabelledBatch:
    """Accumulate the loss and the drift counts in one pass."""
    batch_accumulator = reference.create_accumulator()
    loss_accumulator = build_loss_accumulator(reference, settings)
    for chunk in with_default_label(stream, settings):
        bucket_indices = batch_accumulator.add(replace(chunk, periods=None, segments=[]))
        loss_accumulator.add(chunk, bucket_indices)
    return LabelledBatch(loss_accumulator, batch_accumulator.build_batch())


def _compute_drift_ratios(
    reference: Reference, batch: Batch, settings: EvaluationSettings, origin: Origin
) -> list[float]:
    """Compute each used feature's drift against the reference's periods. Above 1, it fails."""
    if batch.row_count < settings.min_rows:
        return []
    context = EvaluationContext(label=origin.period, period=origin.to_period(), history=[])
    ratios = DriftDetector(reference, settings).evaluate(batch, context).ratios
    return list(map(float, ratios[: reference.drift.feature_count]))


def _find_kept_result(
    workspace: Workspace, output: OutputConfig, history: History, result: LossResult
) -> LossResult | None:
    """Return the stored verdict that `result` must not replace, because labels have expired."""
    if not (result.lacks_labels and output.output_directory):
        return None
    stored = _read_stored_result(workspace, output.output_directory)
    if stored and (stored.model, stored.period) == (result.model, result.period):
        has_verdict = result.period is not None and stored.status != "insufficient_data"
        note = f"This is the stored verdict, which had more labels. Now: {result.reason}"
        return replace(stored, notes=[*stored.notes, note]) if has_verdict else None
    if history.own_record and not history.own_record.failures.skip_reason:
        raise InputError(
            f"{result.period} keeps the loss verdict that it has in the history. {result.reason}",
            code="labels_expired",
        )
    return None


def _read_sibling_summaries(
    workspace: Workspace, output: OutputConfig, day: date, other_day: date
) -> list[ResultSummary]:
    """Without a history, read the result whose output path has `other_day` in place of `day`."""
    directory = output.output_directory or ""
    for pattern in ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d"):
        if f"{day:{pattern}}" in directory:
            other_directory = directory.replace(f"{day:{pattern}}", f"{other_day:{pattern}}")
            stored = _read_stored_result(workspace, other_directory)
            return [stored.to_summary()] if stored else []
    return []


def _read_stored_result(workspace: Workspace, directory: str) -> LossResult | None:
    with suppress(ArtifactError):
        path = f"{directory}/{RESULT_FILENAME}"
        if document := read_document(workspace.filesystem, path, LossResult.kind):
            return decode_result(document.fields, LossResult)
    return None


def _find_day(output: OutputConfig, data_path: str) -> str | None:
    """Find the date that selects the reference, before its frequency and time zone are known."""
    periods = [
        parse_period(output.period),
        *map(find_partition_period, [data_path, output.output_directory or ""]),
        parse_period(output.run_period),
    ]
    return next((period.day.isoformat() for period in periods if period), None)
