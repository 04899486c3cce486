"""Inject data incidents into columns, to measure which of them a monitor detects.

A column is a float array in which NaN is null. A categorical column holds its categories' codes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

SUBTLE_INCIDENTS = (
    "unit",
    "offset",
    "imputed",
    "capped",
    "noisy",
    "outliers",
    "partial_join",
    "swapped",
)
GROSS_INCIDENTS = ("all_null", "partial_null", "default", "times_100", "shuffled")
INCIDENTS = SUBTLE_INCIDENTS + GROSS_INCIDENTS

_CATEGORICAL_INCIDENTS = frozenset(
    ("imputed", "partial_join", "all_null", "partial_null", "default", "shuffled")
)
_KILOMETERS_PER_MILE = 1.609
_CAP_QUANTILE = 0.7
_SWAP_QUANTILES = (0.1, 0.5, 0.9)
_MAX_DECIMALS = 6
_ROUNDING_TOLERANCE_EPSILONS = 2  # The relative error of a stored decimal number.


@dataclass(frozen=True)
class ColumnSummary:
    """The statistics of a clean column from which incidents take their parameters."""

    is_categorical: bool
    median: float = np.nan  # For a categorical column, the most frequent code.
    std: float = 0.0
    cap: float = np.inf
    decimals: int | None = None  # None if the values are not rounded.
    dtype: type[np.floating] = np.float64  # The narrowest type that holds the values exactly.
    swap_index: int | None = None  # The numeric column with the nearest quantiles, if any.

    def supports_incident(self, incident: str) -> bool:
        """Return whether `incident` applies to a column of this type."""
        if incident == "swapped":
            return self.swap_index is not None
        return not self.is_categorical or incident in _CATEGORICAL_INCIDENTS

    def round_values(self, values: np.ndarray) -> np.ndarray:
        """Round as the clean column's source does, so that no extra digit reveals an incident."""
        rounded = values if self.decimals is None else values.round(self.decimals)
        return rounded.astype(self.dtype)


type Corruption = Callable[[np.ndarray, ColumnSummary, np.random.Generator], np.ndarray]


@np.errstate(over="ignore", invalid="ignore")
def summarize_columns(
    columns: Sequence[np.ndarray], is_categorical: Sequence[bool]
) -> list[ColumnSummary]:
    """Summarize clean columns. Null and infinite values are skipped."""
    summaries = []
    quantiles_by_index = {}
    for index, column in enumerate(columns):
        values = column[np.isfinite(column)].astype(float)
        if not len(values):
            summaries.append(ColumnSummary(is_categorical[index]))
        elif is_categorical[index]:
            codes, counts = np.unique(values, return_counts=True)
            summaries.append(ColumnSummary(True, float(codes[counts.argmax()])))
        else:
            median, cap, *quantiles = np.quantile(values, [0.5, _CAP_QUANTILE, *_SWAP_QUANTILES])
            dtype = np.float32 if (values.astype(np.float32) == values).all() else np.float64
            decimals = _count_decimals(values, dtype)
            summaries.append(ColumnSummary(False, median, values.std(), cap, decimals, dtype))
            quantiles_by_index[index] = quantiles
    if len(quantiles_by_index) > 1:
        indices = list(quantiles_by_index)
        all_quantiles = np.array(list(quantiles_by_index.values()))
        for position, index in enumerate(indices):
            distances = np.abs(all_quantiles - all_quantiles[position]).sum(axis=1)
            distances[position] = np.inf
            summaries[index] = replace(summaries[index], swap_index=indices[distances.argmin()])
    return summaries


def inject_incident(
    columns: Sequence[np.ndarray],
    index: int,
    incident: str,
    summary: ColumnSummary,
    rng: np.random.Generator,
) -> dict[int, np.ndarray]:
    """Return the columns that an incident in `columns[index]` replaces, by index.

    :param columns: One period's clean columns, which are not modified.
    :param incident: One of `INCIDENTS` that `summary` supports.
    :param summary: The summary of `columns[index]`.
    """
    if incident == "swapped" and summary.swap_index is not None:
        return {index: columns[summary.swap_index], summary.swap_index: columns[index]}
    return {index: corrupt_column(columns[index], _CORRUPTIONS[incident], summary, rng)}


def corrupt_column(
    column: np.ndarray, corruption: Corruption, summary: ColumnSummary, rng: np.random.Generator
) -> np.ndarray:
    """Apply `corruption`, and round the values that it changes. The dtype is kept."""
    values = column.astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        corrupted = corruption(values, summary, rng)
        rounded = np.where(corrupted == values, values, summary.round_values(corrupted))
        return rounded.astype(column.dtype)


def replace_fraction(
    values: np.ndarray, replacement: np.ndarray | float, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Replace each value with probability `fraction`."""
    return np.where(rng.random(len(values)) < fraction, replacement, values)


def _count_decimals(values: np.ndarray, dtype: type[np.floating]) -> int | None:
    tolerances = _ROUNDING_TOLERANCE_EPSILONS * np.finfo(dtype).eps * np.abs(values)
    for decimals in range(_MAX_DECIMALS + 1):
        if (np.abs(values - values.round(decimals)) <= tolerances).all():
            return decimals
    return None


_CORRUPTIONS: dict[str, Corruption] = {
    "unit": lambda values, _, __: values * _KILOMETERS_PER_MILE,
    "offset": lambda values, summary, _: values + summary.std / 2,
    "imputed": lambda values, summary, rng: replace_fraction(values, summary.median, 0.5, rng),
    "capped": lambda values, summary, _: np.minimum(values, summary.cap),
    "noisy": lambda values, summary, rng: values + rng.normal(0, summary.std, len(values)),
    "outliers": lambda values, _, rng: replace_fraction(values, values * 100, 0.1, rng),
    "partial_join": lambda values, _, rng: replace_fraction(
        values, rng.permutation(values), 0.5, rng
    ),
    "all_null": lambda values, _, __: np.full_like(values, np.nan),
    "partial_null": lambda values, _, rng: replace_fraction(values, np.nan, 0.3, rng),
    "default": lambda values, _, __: np.zeros_like(values),  # Code 0 is the first category.
    "times_100": lambda values, _, __: values * 100,
    "shuffled": lambda values, _, rng: rng.permutation(values),
}
