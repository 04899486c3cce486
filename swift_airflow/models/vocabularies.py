"""Collect lists of values, such as `categories_`, from the attributes of fitted steps.

No step class is special-cased, so that third-party and user steps work too. The values are only
candidates: probing the step shows what each one does. Code is not inspected, so values that only a
function holds come from the reference or from the `categories` setting.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import numpy as np
import pandas as pd

from swift_airflow.models.readers.trees import MAX_CATEGORIES

_MAX_DEPTH = 16
_SCALAR_TYPES = (str, int, float, np.generic, pd.Interval, type(None), type(pd.NA))


@dataclass(frozen=True)
class StepVocabulary:
    """One list of values in a fitted step, such as an encoder's categories for a column."""

    values: list[Hashable]  # Without nulls.
    columns: frozenset[str] = frozenset()  # The raw columns that the step was fitted on.
    null_is_none: bool = False  # The step's null is None, and not NaN.
    is_sentinel: bool = False  # It is the value that an imputer replaces.
    is_declared: bool = False  # It comes from the `categories` setting.

    @cached_property
    def values_by_key(self) -> dict[str, Hashable]:
        return {format_value_key(value): value for value in self.values}

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)


def format_value_key(value: object) -> str:
    """Format a value as text that is equal for 3, 3.0 and "3"."""
    return str(value).removesuffix(".0")


def find_best_vocabulary(
    vocabularies: Iterable[StepVocabulary], value_counts: pd.Series, min_fraction: float
) -> StepVocabulary | None:
    """Return the vocabulary with the highest Jaccard similarity to a column's values.

    :param min_fraction: The fraction of the column's rows that a vocabulary must cover.
    """
    keys = pd.Index([format_value_key(value) for value in value_counts.index], dtype=object)
    best = None
    best_similarity = 0.0
    for vocabulary in vocabularies:
        is_covered = keys.isin(list(vocabulary.values_by_key))
        union_size = len(keys) + len(vocabulary.values) - is_covered.sum()
        similarity = is_covered.sum() / max(union_size, 1)
        covers_enough = value_counts[is_covered].sum() >= min_fraction * value_counts.sum()
        if similarity > best_similarity and covers_enough:
            best = vocabulary
            best_similarity = similarity
    return best


def extract_vocabularies(steps: list[object], names: list[str]) -> dict[str, list[StepVocabulary]]:
    """Return, for each raw column, the vocabularies of the steps that may have received it."""
    by_column: dict[str, list[StepVocabulary]] = {name: [] for name in names}
    for vocabulary in _iter_vocabularies(steps, frozenset(names), {}, 0):
        for name in vocabulary.columns:
            by_column[name].append(vocabulary)
        for name, values in _parse_dummy_names(vocabulary).items():
            by_column[name].append(StepVocabulary(values))
    return by_column


def _parse_dummy_names(vocabulary: StepVocabulary) -> dict[str, list[Hashable]]:
    """Parse categories from names such as "city_Oslo", the only record that `get_dummies` keeps."""
    categories: dict[str, list[Hashable]] = defaultdict(list)
    for value in vocabulary.values:
        if isinstance(value, str) and value not in vocabulary.columns:
            for separator in re.finditer("_", value):
                if (name := value[: separator.start()]) in vocabulary.columns:
                    categories[name].append(value[separator.end() :])
    return categories


def _iter_vocabularies(
    node: object, columns: frozenset[str], visited: dict[int, object], depth: int
) -> Iterator[StepVocabulary]:
    if isinstance(node, (*_SCALAR_TYPES, type, ModuleType)) or id(node) in visited:
        return
    visited[id(node)] = node  # The reference prevents reuse of its id.
    if depth > _MAX_DEPTH:
        return
    if isinstance(node, pd.Series | pd.DataFrame):
        node = node.index
    if isinstance(node, pd.CategoricalDtype):
        node = node.categories
    if isinstance(node, np.ndarray | pd.Index):
        is_vector = node.ndim == 1 and node.dtype.kind in "biufUO"
        node = node.tolist() if is_vector and len(node) <= MAX_CATEGORIES else []
    if isinstance(node, dict | list | tuple | set | frozenset):
        mixed = _build_vocabulary(node, columns)
        # A column's categories are either all numbers or none.
        numbers = [value for value in mixed.values if type(value) in (int, float)]
        others = [value for value in mixed.values if type(value) not in (int, float)]
        yield from (replace(mixed, values=values) for values in (numbers, others) if values)
        children = list(node.values() if isinstance(node, dict) else node)
    else:
        columns = columns.intersection(getattr(node, "feature_names_in_", ())) or columns
        attributes = getattr(node, "__dict__", {})
        if "missing_values" in attributes:  # scikit-learn's name for an imputer's sentinel.
            sentinel = _build_vocabulary([attributes["missing_values"]], columns)
            yield replace(sentinel, is_sentinel=True)
        children = list(attributes.values())
    for child in children:
        yield from _iter_vocabularies(child, columns, visited, depth + 1)


def _build_vocabulary(items: Iterable[object], columns: frozenset[str]) -> StepVocabulary:
    scalars = [
        item.item() if isinstance(item, np.generic) else item
        for item in items
        if isinstance(item, _SCALAR_TYPES)
    ]
    values: list[Hashable] = [value for value in scalars if not pd.isna(value)]
    nulls = [value for value in scalars if pd.isna(value)]
    return StepVocabulary(values, columns, bool(nulls) and all(null is None for null in nulls))
