"""Define a surrogate's features from the raw columns, and encode rows for it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.buckets import BucketSet, TimePartName
from swift_airflow.exceptions import ModelError
from swift_airflow.models.raw_frames import (
    MIN_CATEGORY_ROW_COUNT,
    RawSample,
    is_numeric_column,
    is_temporal_column,
)
from swift_airflow.models.readers.trees import MAX_INPUT_VALUE, compute_missing_range, to_category
from swift_airflow.models.surrogate.selection import (
    Dataset,
    find_output_features,
    find_redundant_features,
    is_metadata_like,
)
from swift_airflow.models.timestamps import detect_timestamps
from swift_airflow.models.vocabularies import format_value_key
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import encode_feature

_MAX_CATEGORY_COUNT = 1000  # The most frequent. The others count as unseen.
_MIN_RECURRING_FRACTION = 0.5  # Of a categorical column's rows.
# In a short reference an earlier one can replace a later one, so they are dropped in this order.
_TIME_PARTS: tuple[TimePartName, ...] = ("epoch", "day", "month", "weekday", "hour")
_MAX_LISTED_COUNT = 10


@dataclass(frozen=True)
class Examples:
    frame: pd.DataFrame  # Raw rows.
    margins: np.ndarray  # (rows, outputs)


@dataclass(frozen=True)
class SurrogateFeatures:
    bucket_sets: list[BucketSet]  # Without edges.
    notes: list[str]  # On the columns that are left out.


def infer_features(
    frame: pd.DataFrame,
    examples: list[Examples],
    logged: np.ndarray | None,
    raw: RawSample,
    settings: FitSettings,
) -> SurrogateFeatures:
    """Return the features of the columns of `frame` that can be monitored.

    :param logged: The examples' predictions, (rows, outputs), if the columns are all those of a
        prediction log. Those need not be inputs.
    """
    is_log = logged is not None
    by_column = {name: _list_bucket_sets(column, raw, settings) for name, column in frame.items()}
    bucket_sets = [bucket_set for sets in by_column.values() for bucket_set in sets]
    outputs: list[str] = []
    if bucket_sets:
        data = encode_examples(bucket_sets, examples)
        candidates = []
        for name, sets in by_column.items():
            is_raw = bool(sets) and not sets[0].time_part
            if is_log and is_raw and (len(sets) > 1 or is_metadata_like(frame[name])):
                candidates.append(name)
            candidates += [bucket_set.name for bucket_set in sets if bucket_set.time_part]
        outputs = [] if logged is None else find_output_features(data, logged)
        excluded = {*outputs, *find_redundant_features(data, candidates, set(outputs))}
        bucket_sets = [bucket_set for bucket_set in bucket_sets if bucket_set.name not in excluded]

    monitored = {bucket_set.column_name for bucket_set in bucket_sets}
    others = [name for name in by_column if name not in monitored and name not in outputs]
    notes = []
    if others:
        notes.append(
            f"The columns {others[:_MAX_LISTED_COUNT]} are left out, as they hold ids, free text, "
            "or times and metadata that do not explain the predictions."
        )
    if outputs:
        notes.append(
            f"The columns {outputs[:_MAX_LISTED_COUNT]} are left out, as they are computed from "
            "the prediction."
        )
    if notes and is_log:
        notes[-1] += " To choose the columns, pass features."
    if not bucket_sets:
        raise ModelError(
            "The predictions depend on no numeric, categorical or timestamp column, so there is "
            f"nothing to monitor. {' '.join(notes)}",
            code="no_monitorable_features",
        )
    return SurrogateFeatures(bucket_sets, notes)


def encode_examples(bucket_sets: list[BucketSet], examples: list[Examples]) -> Dataset:
    features = np.vstack([_encode_columns(bucket_sets, part.frame) for part in examples])
    return Dataset(bucket_sets, features, np.vstack([part.margins for part in examples]))


def _encode_columns(bucket_sets: list[BucketSet], frame: pd.DataFrame) -> np.ndarray:
    """Encode numbers and category codes, (rows, features), as scoring will."""
    columns = []
    for bucket_set in bucket_sets:
        values, _ = encode_feature(bucket_set, to_arrow(frame[bucket_set.column_name]))
        # An unseen category's code has its hash as a fractional part, which XGBoost rejects.
        columns.append(values if bucket_set.categories is None else np.floor(values))
    return np.column_stack(columns).clip(-MAX_INPUT_VALUE, MAX_INPUT_VALUE)


def _list_bucket_sets(column: pd.Series, raw: RawSample, settings: FitSettings) -> list[BucketSet]:
    """List a column's candidate features. A column whose values do not recur has none."""
    name = str(column.name)
    parts = []
    if timestamps := detect_timestamps(column):
        timezone = timestamps.timezone or (settings.timezone if timestamps.is_instant else None)
        parts = [timestamps.build_bucket_set(part, timezone) for part in _TIME_PARTS]
    if is_numeric_column(column) and name not in raw.declared_categorical:
        missing_range = compute_missing_range(settings.missing)
        return [BucketSet(name, np.empty(0), missing_range=missing_range), *parts[1:]]
    if parts and not is_numeric_column(column):
        return parts
    counts = column.value_counts()
    frequent = counts[counts > 0].iloc[:_MAX_CATEGORY_COUNT]
    recurring_count = frequent[frequent > 1].sum()
    if is_temporal_column(column) or recurring_count < _MIN_RECURRING_FRACTION * counts.sum():
        return []
    known = {key for vocabulary in raw.vocabularies[name] for key in vocabulary.values_by_key}
    categories = [
        to_category(value)
        for value, count in frequent.items()
        if count >= MIN_CATEGORY_ROW_COUNT or format_value_key(value) in known
    ]
    if len(frequent) and not categories:
        return []
    return [BucketSet(name, np.empty(0), sorted(categories, key=str))]
