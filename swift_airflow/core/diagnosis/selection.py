"""Describe the affected rows by conditions, which a result stores in place of the rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from swift_airflow.core.drift.quantization import HASH_COUNT, hash_category
from swift_airflow.core.rows import AuxiliaryColumns, RowChunk
from swift_airflow.core.trees.buckets import Category, Columns

# How the rows that meet a selector's conditions are ordered, if only some of them are affected.
type Ranking = Literal["dependence", "duplicates", "serving"]

_MAX_FINITE = 1e308


@dataclass(frozen=True)
class Condition:
    """A test of one column. A null passes only the kind "null", or a segment's None.

    :param kind: "null"; "range", from `lower` to `upper` inclusive, where None is no bound;
        "categories" or "segments", one of `values`; or "unseen", a category that the model does
        not know, which must be one of `values` if there are any.
    :param is_negated: Whether the value must be outside the range, or none of the segments.
    """

    column: str
    kind: Literal["null", "range", "categories", "unseen", "segments"]
    lower: float | None = None
    upper: float | None = None
    values: list[Category | None] = field(default_factory=list)
    is_negated: bool = False

    @classmethod
    def select_infinite(cls, column: str) -> Self:
        return cls(column, "range", -_MAX_FINITE, _MAX_FINITE, is_negated=True)

    def match_values(
        self, values: np.ndarray, categories: list[Category] | None = None
    ) -> np.ndarray:
        """Evaluate the condition on numbers, or on codes of `categories`."""
        if self.kind == "null":
            return np.isnan(values)
        if categories is not None:
            return self._match_codes(values, categories)
        lower = -np.inf if self.lower is None else self.lower
        upper = np.inf if self.upper is None else self.upper
        if self.is_negated:
            return (values < lower) | (values > upper)
        return (values >= lower) & (values <= upper)

    def _match_codes(self, values: np.ndarray, categories: list[Category]) -> np.ndarray:
        hashes = np.rint((values - len(categories)) * HASH_COUNT)
        if not self.values:
            return hashes >= 0
        # After a refit, the model can know an unseen category, or no longer know another.
        names = {str(name) for name in self.values}
        codes = [code for code, name in enumerate(categories) if str(name) in names]
        unseen = [hash_category(name) for name in names - set(map(str, categories))]
        return np.isin(values, codes) | np.isin(hashes, unseen)

    def match_rows(
        self, rows: RowChunk, columns: Columns, auxiliary_columns: AuxiliaryColumns
    ) -> np.ndarray:
        """Evaluate the condition on a feature, a segment column or a logged prediction."""
        if self.kind == "segments":
            grouping = rows.segments[list(auxiliary_columns.segments).index(self.column)]
            is_listed = np.array([segment.value in self.values for segment in grouping.keys])
            return (is_listed != self.is_negated)[grouping.indices]
        if self.column in columns.used_names:
            index = columns.used_names.index(self.column)
            return self.match_values(rows.values[index], columns.used_bucket_sets[index].categories)
        assert rows.logged_predictions is not None
        # Of a binary model's two logged probabilities, only the last is read.
        names = auxiliary_columns.predictions
        index = names.index(self.column) - len(names)
        return self.match_values(rows.logged_predictions[:, index])


def match_conditions(
    conditions: Iterable[Condition], values: np.ndarray, categories: list[Category] | None = None
) -> np.ndarray:
    """Return which of a column's `values` meet all `conditions`."""
    is_match = np.ones(len(values), bool)
    for condition in conditions:
        is_match &= condition.match_values(values, categories)
    return is_match


@dataclass(frozen=True)
class RowSelector:
    """The rows that one failure affects.

    :param name: The feature or the check that failed.
    :param conditions: A row must meet all of them.
    :param fraction: The estimated fraction of the period's rows.
    :param ranking: None if every row that meets the conditions is selected.
    :param sql: The conditions as a predicate. None with a `ranking`, or if SQL cannot state them.
    """

    name: str
    conditions: list[Condition]
    fraction: float
    ranking: Ranking | None = None
    sql: str | None = None
