"""Read the rows with the highest loss from the user's data. No result stores them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from swift_airflow.core.loss.accumulator import LabelledRows, LossAccumulator
from swift_airflow.core.loss.decomposition import compute_row_attributions
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import ROW_INDEX_BITS, RowChunk, Segment
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import parse_period
from swift_airflow.report.drift.locations import get_file_names
from swift_airflow.report.profiles import format_bucket_label
from swift_airflow.results.formatting import format_rounded
from swift_airflow.results.loss import LossResultData
from swift_airflow.sources.stream import RowStream
from swift_airflow.workflows.evaluate_loss import (
    validate_model_has_loss,
)
from swift_airflow.workflows.labels import LabelConfig, build_labelled_stream, compute_label_cutoff
from swift_airflow.workflows.transform import get_file_paths
from swift_airflow.workflows.workspace import Workspace

MAX_ROW_COUNT = 10_000  # Each row is explained against the whole background.
_MAX_NAMED_FEATURES = 3


def read_worst_rows(
    workspace: Workspace,
    reference: Reference,
    result: LossResultData,
    columns: Sequence[str] = (),
    limit: int = 20,
    data_path: str | None = None,
) -> pa.Table:
    """Read a result's rows with the highest loss: those of its segments, if only segments fail.

    :param columns: The data's columns to include. By default, the degraded features.
    :param data_path: Replaces the result's own, if the data has moved.
    """
    if not (result.label_column and result.data_paths):
        raise InputError(
            "The result does not name its data and labels. Evaluate the period's loss again.",
            code="invalid_argument",
        )
    labels = LabelConfig(result.label_column, result.labels_path, result.id_column)
    files = workspace.open_files(data_path or result.data_paths[0], reference.timezone)
    period = parse_period(result.period, result.frequency, result.timezone)
    cutoff = compute_label_cutoff(period, result.label_age_days)
    stream = build_labelled_stream(
        workspace, reference, files, None, labels, result.settings, cutoff
    )
    names = [result.id_column, *(columns or result.to_summary().broken_features)]
    stream = replace(stream, extra_columns=list(dict.fromkeys(filter(None, names))))
    segments = []
    if result.is_segment_only:
        segments = [Segment(item.column, item.value) for item in result.degraded_segments]
        # A result does not list the values in a pool, so all rows are candidates.
        segments = [] if any(item.is_pool for item in result.degraded_segments) else segments
    table = rank_rows(reference, stream, limit, segments)
    file_names = get_file_names(get_file_paths(files))
    names = [file_names[index] for index in table.column(0).to_pylist()]
    return table.set_column(0, "file", pa.array(names, pa.string()))


def rank_rows(
    reference: Reference, stream: RowStream, limit: int, segments: Collection[Segment] = ()
) -> pa.Table:
    """Select the `limit` labelled rows with the highest loss, with the stream's `extra_columns`.

    :param segments: If given, only their rows are candidates.
    """
    if not isinstance(limit, int) or not 1 <= limit <= MAX_ROW_COUNT:
        message = f"limit must be an integer in [1, {MAX_ROW_COUNT}]; got {limit!r:.40}."
        raise InputError(message, code="invalid_argument")
    validate_model_has_loss(reference)
    model = reference.model
    background_size = reference.background.shape[1]
    accumulator = LossAccumulator(model, background_size, reference.seed, worst_row_count=limit)
    values_by_position: dict[int, dict[str, object]] = {}
    for chunk, raw_chunk in stream.iter_with_raw_chunks():
        selected = chunk.take(_find_segment_rows(chunk, segments)) if segments else chunk
        accumulator.add(replace(selected, periods=None, segments=[]), selected.find_buckets(model))
        if stream.extra_columns and accumulator.worst_rows:
            indices = np.flatnonzero(np.isin(chunk.positions, accumulator.worst_rows.positions))
            table = raw_chunk.table.select(stream.extra_columns).take(indices)
            values_by_position |= zip(chunk.positions[indices], table.to_pylist(), strict=True)
    rows = accumulator.worst_rows
    if rows is None:
        raise InputError("No row has a label, so no row has a loss.", code="too_few_labels")
    file_indices, row_indices = np.divmod(rows.positions, 1 << ROW_INDEX_BITS)
    columns = [("file", pa.array(file_indices)), ("row", pa.array(row_indices + 1))]
    for name in stream.extra_columns:
        values = [values_by_position[position][name] for position in rows.positions]
        columns.append((name, _build_column(values)))
    columns += _describe_losses(accumulator, rows, reference.background).items()
    # A column of the data can have the name of a computed one, so no dict is used.
    return pa.table([values for _, values in columns], [name for name, _ in columns])


def _build_column(values: list[object]) -> pa.Array:
    """Build an array. Files of different formats can give a column both numbers and text."""
    if any(isinstance(value, str) for value in values):
        values = [None if value is None else str(value) for value in values]
    return pa.array(values)


def _find_segment_rows(chunk: RowChunk, segments: Collection[Segment]) -> np.ndarray:
    is_selected = np.zeros(len(chunk), bool)
    for grouping in chunk.segments:
        is_selected |= np.array([key in segments for key in grouping.keys])[grouping.indices]
    return np.flatnonzero(is_selected)


def _describe_losses(
    accumulator: LossAccumulator, rows: LabelledRows, background: np.ndarray
) -> dict[str, pa.Array]:
    """For a multiclass model, the prediction is the probability of the true class."""
    bucket_sets = accumulator.model.columns.used_bucket_sets
    attributions, _ = compute_row_attributions(accumulator, rows, background, exact=True)
    descriptions = []
    for losses, bucket_indices in zip(attributions, rows.bucket_indices, strict=True):
        phrases = [
            f"{bucket_sets[index].name} "
            f"{format_bucket_label(bucket_sets[index], bucket_indices[index])} "
            f"(+{format_rounded(losses[index])})"
            for index in np.argsort(-losses, kind="stable")[:_MAX_NAMED_FEATURES]
            if losses[index] > 0
        ]
        descriptions.append("; ".join(phrases))
    classes = accumulator.model.objective.classes
    outputs = rows.labels.astype(int) if accumulator.task == "multiclass" else 0
    return {
        "label": pa.array([classes[int(item)] for item in rows.labels] if classes else rows.labels),
        "prediction": pa.array(rows.scores[np.arange(len(rows)), outputs]),
        "loss": pa.array(rows.losses),
        "raised_by": pa.array(descriptions),
    }
