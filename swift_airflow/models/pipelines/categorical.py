"""Fold columns that the steps treat as categorical."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.models.pipelines.probing import (
    FoldedColumn,
    Prober,
    ProbeResult,
    concatenate_results,
    is_close,
)
from swift_airflow.models.raw_frames import (
    MIN_CATEGORY_ROW_COUNT,
    UNSEEN_CATEGORY,
    infer_null_value,
    is_numeric_column,
    is_temporal_column,
)
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.trees import to_category
from swift_airflow.models.vocabularies import StepVocabulary, find_best_vocabulary, format_value_key

_UNSEEN_NAMES = [UNSEEN_CATEGORY, "Xj 90210 unheard-of", "k", "0vw@"]
_UNSEEN_NEAR_OFFSET = 0.37
_UNSEEN_FAR_OFFSET = 1e6
# The fraction of a column's rows that an encoder's vocabulary must cover. It is stricter for a
# short vocabulary of numbers, which can hold a column's most frequent values by chance.
_MIN_COVERAGE = 0.3
_MIN_SHORT_NUMERIC_COVERAGE = 0.9
_MAX_SHORT_VOCABULARY_SIZE = 50
_MAX_UNLISTED_VALUES = 200  # More distinct values, in no vocabulary, are likely ids or free text.


def is_categorical_column(
    prober: Prober, column: pd.Series, vocabularies: list[StepVocabulary]
) -> bool:
    """Return whether the steps treat a column as categories, even if those are numbers."""
    if not is_numeric_column(column):
        return True
    if column.isna().all():
        return any(not vocabulary.is_numeric for vocabulary in vocabularies)
    counts = column.value_counts()
    unseen = prober.probe_column(str(column.name), _generate_unseen_values(counts, []))
    if not unseen.is_accepted.any():
        return True
    if not _has_constant_inputs(unseen):
        return False
    long_vocabularies = [
        vocabulary
        for vocabulary in vocabularies
        if len(vocabulary.values) > _MAX_SHORT_VOCABULARY_SIZE
    ]
    return bool(
        find_best_vocabulary(vocabularies, counts, _MIN_SHORT_NUMERIC_COVERAGE)
        or find_best_vocabulary(long_vocabularies, counts, _MIN_COVERAGE)
    )


def fold_categorical_column(
    prober: Prober, column: pd.Series, vocabularies: list[StepVocabulary]
) -> FoldedColumn:
    """Build a bucket for each known category, one for unseen categories, and one for null."""
    name = str(column.name)
    counts = column.value_counts()
    counts = counts[counts > 0]
    best = find_best_vocabulary(vocabularies, counts, 0)
    values, result = _probe_candidates(prober, column, counts, vocabularies, best)
    null = pd.Series([np.nan])
    if not is_numeric_column(column):
        null = pd.Series([infer_null_value(vocabularies, counts)], dtype=object)
    null_result = prober.probe_column(name, null)
    unseen = prober.probe_column(name, _generate_unseen_values(counts, values))
    input_indices = prober.find_changed_inputs(result, unseen, null_result)
    if not len(input_indices):
        return FoldedColumn.create_unused(name)
    if not _has_constant_inputs(unseen) or (best is None and is_temporal_column(column)):
        raise UnsupportedModelError(f"Its steps compute on the text or the dates of {name!r}.")
    advice = f"If a function looks its values up, pass them as categories={{{name!r}: [...]}}."
    if best is None and len(counts) > _MAX_UNLISTED_VALUES:
        raise UnsupportedModelError(
            f"{name!r} has over {_MAX_UNLISTED_VALUES} values, which no step stores. {advice}"
        )

    keys = pd.Index([format_value_key(value) for value in values], dtype=object)
    is_like_unseen = is_close(result.inputs[:, input_indices], unseen.inputs[:1, input_indices])
    is_distinguished = ~is_like_unseen.all(axis=1)
    is_observed = keys.isin([format_value_key(value) for value in counts.index])
    is_known = is_distinguished.copy()
    if covering := find_best_vocabulary(vocabularies, counts, _MIN_COVERAGE):
        is_known |= keys.isin(list(covering.values_by_key))
    elif (is_distinguished & is_observed).any():
        # A function special-cases a few values, and the other frequent ones are not new.
        frequent = counts.index[counts >= MIN_CATEGORY_ROW_COUNT]
        is_known |= keys.isin([format_value_key(value) for value in frequent])
    known_indices = np.flatnonzero(result.is_accepted & is_known)
    categories = [to_category(values[index]) for index in known_indices]
    by_bucket = concatenate_results(result.take(known_indices), unseen.take(slice(1)), null_result)
    bucket_map = prober.compute_bucket_indices(by_bucket, input_indices)

    note = None
    is_stored = keys.isin([key for vocabulary in vocabularies for key in vocabulary.values_by_key])
    is_boolean = all(isinstance(category, bool) for category in categories)
    if (is_distinguished & result.is_accepted & ~is_stored).any() and not is_boolean:
        note = (
            f"No step stores the categories of {name!r}, so the pipeline is read exactly for "
            f"those in the reference, and any other counts as unseen. {advice}"
        )
    return FoldedColumn(BucketSet(name, np.empty(0), categories), input_indices, bucket_map, note)


def _probe_candidates(
    prober: Prober,
    column: pd.Series,
    counts: pd.Series,
    vocabularies: list[StepVocabulary],
    best: StepVocabulary | None,
) -> tuple[list[Hashable], ProbeResult]:
    """Return the values that may be categories, and their probe result."""
    name = str(column.name)
    observed = counts.index.tolist()
    if best is None:
        observed = observed[:_MAX_UNLISTED_VALUES]  # Enough to show whether the column is used.
    # If unseen values are accepted, a value from another column's vocabulary raises no error.
    unseen = prober.probe_column(name, _generate_unseen_values(counts, [])[:1])
    selected = [best] if best else []
    selected += [
        vocabulary for vocabulary in vocabularies if unseen.is_accepted[0] or vocabulary.is_declared
    ]
    values = [value for vocabulary in selected for value in vocabulary.values] + observed
    if _has_numeric_values(counts):
        candidates = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").dropna()
        if column.dtype.kind in "iu":
            candidates = candidates[candidates % 1 == 0].astype(np.int64)
        candidates = candidates.drop_duplicates()
    else:
        value_types = {type(value) for value in observed} or {str}
        distinct = dict.fromkeys(value for value in values if type(value) in value_types)
        dtype = column.dtype if column.dtype.kind in "bmM" else object
        candidates = pd.Series(list(distinct) or [UNSEEN_CATEGORY], dtype=dtype)
    return candidates.tolist(), prober.probe_column(name, candidates)


def _generate_unseen_values(counts: pd.Series, known_values: list[Hashable]) -> pd.Series:
    """Generate values that no step has seen. With `known_values`, add variants of a known one."""
    if _has_numeric_values(counts):
        numbers = np.sort(np.asarray(counts.index, float))
        near = numbers[[0, len(numbers) // 2, -1]] + _UNSEEN_NEAR_OFFSET
        return pd.Series([*near, numbers[0] - _UNSEEN_NEAR_OFFSET, near[-1] + _UNSEEN_FAR_OFFSET])
    variants = []
    if known_values and len(counts) and isinstance(mode := counts.index[0], str):
        # These reveal a step that cleans the text, or parses it as a number.
        variants = [mode.swapcase(), f" {mode} ", f"{mode}~", f"{mode}.37"]
    unknown = [variant for variant in variants if variant not in known_values]
    return pd.Series(_UNSEEN_NAMES + unknown, dtype=object)


def _has_numeric_values(counts: pd.Series) -> bool:
    return len(counts) > 0 and type(to_category(counts.index[0])) in (int, float)


def _has_constant_inputs(result: ProbeResult) -> bool:
    return bool(is_close(result.inputs, result.inputs[0]).all())
