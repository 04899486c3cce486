"""Evaluate one period's drift from a batch in memory, stored batches or data files."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from swift_airflow.artifacts.batches import load_batches
from swift_airflow.artifacts.references import (
    StoredReference,
    load_reference,
    record_active_reference,
)
from swift_airflow.core.drift.batch import Batch, merge_batches
from swift_airflow.core.drift_detector import DriftDetector, EvaluationContext
from swift_airflow.core.reference import Reference
from swift_airflow.exceptions import ArtifactError, InputError
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.drift.builder import (
    build_drift_result,
    build_too_few_rows_result,
    mark_quiet_hour,
)
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.results.base import Origin
from swift_airflow.results.history import History
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import (
    CommandFlags,
    format_rerun_command,
    resolve_settings,
    validate_feature_names,
)
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.periods import (
    build_origin,
    build_period_flag,
    count_pooled_periods,
    finalize_result,
    resolve_batch_label,
)
from swift_airflow.workflows.transform import get_file_paths
from swift_airflow.workflows.workspace import Workspace, count_batch


def evaluate_drift(
    detector: DriftDetector,
    batch: Batch,
    origin: Origin,
    history: History,
    comparison_batch: Batch | None = None,
    skip_details_if_ok: bool = False,
    file_paths: Mapping[int, str] | None = None,
) -> DriftResult:
    """Evaluate a batch, and build its result.

    :param comparison_batch: Replaces the reference's rows in the comparison.
    :param skip_details_if_ok: Whether a passing result omits p-values, causes and profiles.
    :param file_paths: By the file index of a row's position; empty for a frame. With them, the
        result can name the files or the run of rows that a failure affects.
    """
    reference_row_count = (comparison_batch or detector.reference).row_count
    context = build_evaluation_context(detector.reference, origin, history)
    if min(batch.row_count, reference_row_count) < detector.settings.min_rows:
        result = build_too_few_rows_result(
            detector, batch.row_count, reference_row_count, origin, history
        )
        if not comparison_batch and (quiet := detector.evaluate_quiet_hour(batch, context)):
            result = mark_quiet_hour(result, quiet)
        return finalize_result(result, origin, history)
    evaluation = detector.evaluate(batch, context, comparison_batch)
    skip_details = skip_details_if_ok and evaluation.status == "ok"
    result = build_drift_result(
        evaluation, detector, batch, origin, history, skip_details, file_paths
    )
    return finalize_result(result, origin, history)


def build_evaluation_context(
    reference: Reference, origin: Origin, history: History
) -> EvaluationContext:
    return EvaluationContext(
        label=origin.period,
        period=origin.to_period(),
        partition_count=count_pooled_periods(reference, origin.data_paths),
        history=None if history.summaries is None else history.entries,
        seeds=history.seeds,
        accepted=history.accepted,
    )


def score_batches(
    workspace: Workspace,
    reference_path: PathLike,
    batch_paths: Sequence[PathLike],
    output: OutputConfig,
    overrides: SettingOverrides,
) -> DriftResult:
    """Evaluate a stored batch or shard plan, or the pool of several, and write the result."""
    directories = [normalize_path(path) for path in batch_paths]
    if not directories:
        raise InputError("batch_path must name at least one batch.", code="invalid_argument")
    batches = load_batches(workspace.filesystem, directories)
    first = next(batches)
    # Using the batch's own reference keeps a concurrent refit from failing this run.
    reference_path = normalize_path(reference_path)
    stored = load_reference(workspace.filesystem, reference_path, first.reference_id)
    merged = first.batch
    row_counts: Counter[tuple[str, str]] = Counter()
    notes = []
    file_paths: dict[int, str] = {}
    for part in itertools.chain([first], batches):
        if part.reference_id != stored.id:
            raise ArtifactError(
                f"The batch of {part.data_path} was made with the reference {part.reference_id}, "
                f"not {stored.id}. Transform it again.",
                code="reference_mismatch",
            )
        if part is not first:
            merged = merge_batches(merged, part.batch, stored.reference.seed)
        row_counts[part.partition_key] += part.batch.row_count
        notes += part.notes
        file_paths |= part.file_paths
    origin = Origin(
        data_paths=[path for path, _ in row_counts],
        empty_paths=[path for (path, _), row_count in row_counts.items() if not row_count],
        notes=list(dict.fromkeys(notes)),
    )
    flags = [("batch", directory) for directory in directories]
    if len(row_counts) == 1:  # After a repair, the data is current and its batch is not.
        flags = [("data", first.data_path)]
    # The positions of several partitions coincide.
    paths = file_paths if len(row_counts) == 1 else None
    return _evaluate_and_write(workspace, stored, merged, paths, origin, flags, output, overrides)


def score_partition(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    output: OutputConfig,
    overrides: SettingOverrides,
) -> DriftResult:
    """Count and evaluate a partition without storing its batch, and write the result."""
    data_path = normalize_path(data_path)
    stored = load_reference(workspace.filesystem, normalize_path(reference_path))
    files = workspace.open_files(data_path, stored.reference.timezone)
    batch = count_batch(stored.reference, files)
    origin = Origin(data_paths=[data_path], notes=files.notes)
    flags = [("data", data_path)]
    paths = get_file_paths(files)
    return _evaluate_and_write(workspace, stored, batch, paths, origin, flags, output, overrides)


def _evaluate_and_write(
    workspace: Workspace,
    stored: StoredReference,
    batch: Batch,
    file_paths: Mapping[int, str] | None,
    inputs: Origin,
    input_flags: CommandFlags,
    output: OutputConfig,
    overrides: SettingOverrides,
) -> DriftResult:
    reference = stored.reference
    settings = resolve_settings(reference, overrides)
    validate_feature_names("accept", output.accepted.features, reference.model.columns.names)
    data_paths = inputs.data_paths
    output.validate_no_overlap(data_paths)
    label = resolve_batch_label(reference, output, data_paths)
    origin = build_origin(reference, label)
    if output.output_directory:
        record_active_reference(workspace.filesystem, stored, origin.day)
    writer = output.open_writer(workspace.filesystem, DriftResult, reference.name, label)
    flags = [*input_flags, ("history", output.history_directory), build_period_flag(origin)]
    origin = replace(
        origin,
        data_paths=data_paths,
        empty_paths=inputs.empty_paths,
        reference_id=stored.id,
        history_path=output.history_directory,
        command=format_rerun_command("score", stored, flags, settings),
        notes=inputs.notes + writer.history.notes,
    )
    detector = DriftDetector(reference, settings)
    result = evaluate_drift(detector, batch, origin, writer.history, file_paths=file_paths)
    return writer.write(result, partial(detector.compute_failures, result.seeds))
