"""Fold a pipeline's steps into its trees, so that splits test the raw columns."""

from dataclasses import replace

import numpy as np
import pandas as pd

from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.buckets import Columns
from swift_airflow.core.trees.forest import (
    BITSET_OFFSET,
    FEATURE,
    MISSING_LEFT,
    SPLIT_BUCKET,
    Forest,
    route_rows,
)
from swift_airflow.core.trees.model import Model
from swift_airflow.models.pipelines.categorical import (
    fold_categorical_column,
    is_categorical_column,
)
from swift_airflow.models.pipelines.numeric import finish_bisections, start_bisection
from swift_airflow.models.pipelines.probing import FoldedColumn, PipelineSteps, Prober
from swift_airflow.models.pipelines.temporal import fold_timestamp_column
from swift_airflow.models.raw_frames import infer_float_dtype, is_numeric_column
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.forest_builder import group_splits_by_feature
from swift_airflow.models.timestamps import detect_timestamps
from swift_airflow.models.vocabularies import StepVocabulary, find_best_vocabulary

_MAX_BITSET_BYTES = 200_000_000
_MIN_COVERAGE = (
    0.9  # A vocabulary with this fraction of a column's dates encodes them as categories.
)


def fold_pipeline(
    steps: PipelineSteps,
    frame: pd.DataFrame,
    vocabularies: dict[str, list[StepVocabulary]],
    settings: FitSettings,
) -> tuple[Model, list[str]]:
    """Return the forest over the raw columns of `frame`, and notes on where it is not exact.

    :raises UnsupportedModelError: If a tree input does not derive from exactly one raw column.
    """
    missing = settings.missing
    prober = Prober(steps, frame)
    # The steps may pass a column through to trees that store its category names.
    tree_vocabularies = [
        StepVocabulary(list(bucket_set.categories))
        for bucket_set in prober.input_bucket_sets
        if bucket_set.categories and isinstance(bucket_set.categories[0], str)
    ]
    folded = {name: [FoldedColumn.create_unused(name)] for name in frame.columns}
    bisections = []
    column_by_input: dict[int, str] = {}
    for name, column in frame.items():
        if parts := _fold_time_parts(prober, column, vocabularies[name], settings.timezone):
            folded[name] = parts
            for part in parts:
                _assign_inputs(column_by_input, part.input_indices, name)
            continue
        if is_categorical_column(prober, column, vocabularies[name]):
            candidates = vocabularies[name] + tree_vocabularies
            folded[name] = [fold_categorical_column(prober, column, candidates)]
            _assign_inputs(column_by_input, folded[name][0].input_indices, name)
            continue
        dtype = infer_float_dtype(frame, name)
        if state := start_bisection(prober, column, vocabularies[name], dtype, missing):
            bisections.append(state)
            _assign_inputs(column_by_input, state.input_indices, name)
    if len(column_by_input) < len(prober.input_bucket_sets):
        raise UnsupportedModelError("Some of its trees' inputs derive from no single raw column.")

    finish_bisections(prober, bisections)
    folded |= {state.name: [state.to_folded_column(missing)] for state in bisections}
    columns = [column for parts in folded.values() for column in parts]
    notes = [column.note for column in columns if column.note]
    return _rewrite_splits(steps.inner_model, columns), notes


def _fold_time_parts(
    prober: Prober, column: pd.Series, vocabularies: list[StepVocabulary], timezone: str | None
) -> list[FoldedColumn]:
    """Return nothing unless the steps compute on the column as timestamps."""
    timestamps = detect_timestamps(column)
    if timestamps is None or find_best_vocabulary(
        vocabularies, column.value_counts(), _MIN_COVERAGE
    ):
        return []
    parts = fold_timestamp_column(prober, timestamps, timezone)
    # Any large number can look like an epoch time, but only a time is used by its parts.
    has_parts = any(
        part.bucket_set.name != column.name and len(part.bucket_set.edges) for part in parts
    )
    return parts if has_parts or not is_numeric_column(column) else []


def _assign_inputs(column_by_input: dict[int, str], input_indices: np.ndarray, name: str) -> None:
    for index in input_indices.tolist():
        if (other := column_by_input.setdefault(index, name)) != name:
            raise UnsupportedModelError(f"Its steps mix the columns {other!r} and {name!r}.")


def _rewrite_splits(inner: Model, columns: list[FoldedColumn]) -> Model:
    """Rewrite each split to test the raw column from which its input derives."""
    inner_nodes = inner.forest.nodes
    splits_by_input = group_splits_by_feature(inner_nodes, len(inner.columns.used_indices))
    nodes = inner_nodes.copy()
    bitsets = bytearray(1)
    used_indices = [index for index, column in enumerate(columns) if len(column.input_indices)]
    for feature, index in enumerate(used_indices):
        column = columns[index]
        # The kernels require one split type, threshold or bitset, for all of a feature's splits.
        is_monotonic = _is_monotonic(inner, column)
        for input_index, buckets in zip(column.input_indices, column.bucket_map.T, strict=True):
            splits = splits_by_input[input_index]
            nodes[splits, FEATURE] = feature
            if is_monotonic:
                thresholds = inner_nodes[splits, SPLIT_BUCKET]
                null_goes_left = buckets[-1] < thresholds
                null_goes_left |= buckets[-1] == inner_nodes[splits, MISSING_LEFT]
                missing_bucket = column.bucket_set.missing_bucket
                nodes[splits, SPLIT_BUCKET] = np.searchsorted(buckets[:-1], thresholds)
                nodes[splits, MISSING_LEFT] = np.where(null_goes_left, missing_bucket, -1)
            else:
                offsets = _append_bitsets(inner.forest, splits, buckets, bitsets)
                nodes[splits, SPLIT_BUCKET] = 0
                nodes[splits, MISSING_LEFT] = -1
                nodes[splits, BITSET_OFFSET] = offsets
    forest = replace(inner.forest, nodes=nodes, left_bitsets=np.array(bitsets, np.uint8))
    return Model(Columns([column.bucket_set for column in columns], used_indices), forest)


def _is_monotonic(inner: Model, column: FoldedColumn) -> bool:
    """Return whether a numeric column maps to non-decreasing, non-missing input buckets."""
    inner_sets = inner.columns.used_bucket_sets
    input_sets = [inner_sets[index] for index in column.input_indices]
    if any(bucket_set.categories is not None for bucket_set in [column.bucket_set, *input_sets]):
        return False
    non_null_map = column.bucket_map[:-1]
    missing_buckets = [bucket_set.missing_bucket for bucket_set in input_sets]
    is_never_missing = (non_null_map < missing_buckets).all()
    return bool(is_never_missing and (np.diff(non_null_map, axis=0) >= 0).all())


def _append_bitsets(
    forest: Forest, splits: np.ndarray, buckets: np.ndarray, bitsets: bytearray
) -> np.ndarray:
    """Append the raw buckets that go left at each distinct split, and return the byte offsets."""
    conditions = forest.nodes[splits][:, [SPLIT_BUCKET, MISSING_LEFT, BITSET_OFFSET]]
    _, distinct, inverse = np.unique(conditions, axis=0, return_index=True, return_inverse=True)
    if len(bitsets) + len(distinct) * len(buckets) / 8 > _MAX_BITSET_BYTES:
        raise UnsupportedModelError("Its steps and trees distinguish too many values.")
    codes = np.ascontiguousarray(buckets, np.int32)
    goes_left = np.empty(len(codes), np.int32)
    offsets = []
    for node in splits[distinct]:
        route_rows(forest.nodes, forest.left_bitsets, node, codes, goes_left)
        offsets.append(len(bitsets))
        bitsets += np.packbits(goes_left, bitorder="little").tobytes()
    return np.array(offsets)[inverse.ravel()]
