"""The statistics that are stored for a period.

They are in raw units, and keyed by column name, so they do not depend on the model or on the
reference, and outlive both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache

import numpy as np

from swift_airflow.core.drift.quantization import SLOT_COUNT
from swift_airflow.core.periods import Frequency
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.entity_sketch import EntitySketch

# A numeric column's profile is this many quantiles. A categorical one's is its slots' fractions.
PROFILE_SIZE = 2 * SLOT_COUNT

# The fields of a column's summary. NaN means unknown, or not defined for the column.
FIELD_COUNT = 16
(
    # From all rows.
    NULL_FRACTION,
    INFINITE_FRACTION,
    UNSEEN_FRACTION,  # Of the categories that the period's model did not know.
    DECIMAL_FRACTION,  # Of the values that are not integers once multiplied by DECIMAL_SCALE.
    DECIMAL_SCALE,
    MINIMUM,  # For a categorical column, MINIMUM and MAXIMUM are hashes.
    MAXIMUM,
    MEAN,
    # From the sample.
    TRIMMED_MEAN,
    LOWER_TAIL,  # The mean of the quantiles from 2% to 10%,
    MIDDLE,  # from 38% to 62%,
    UPPER_TAIL,  # and from 85% to 98%.
    STD,
    MODE_FRACTION,
    MAXIMUM_FRACTION,  # Of the values that equal the maximum.
    SAMPLE_SIZE,  # The number of sampled values that are not null.
) = range(FIELD_COUNT)


@dataclass(frozen=True, eq=False)
class Covariance:
    """How some columns vary together within one period."""

    columns: np.ndarray  # (terms,): each one's index into the period's names
    functions: np.ndarray  # (terms,): which basis function of that column it is
    upper_triangle: np.ndarray  # Of the terms' covariance matrix, in float16.
    neighbour_columns: np.ndarray  # Those in which each row's nearest rows were found.
    agreements: np.ndarray  # For each of them, with its values in those rows.


@dataclass(frozen=True, eq=False)
class PeriodStatistics:
    """The statistics of one period's rows. The groups are all rows, and then the segments."""

    start: datetime | None  # In the monitor's time zone, without an offset.
    frequency: Frequency | None
    names: list[str]
    is_categorical: np.ndarray  # (columns,)
    row_counts: np.ndarray  # (groups,)
    summaries: np.ndarray  # (groups, columns, FIELD_COUNT)
    profiles: np.ndarray  # (groups, columns, PROFILE_SIZE), float32
    segments: list[Segment]
    pooled_segments: list[Segment]  # Present, but counted in their column's pool.
    covariance: Covariance | None
    fingerprint: str | None  # Equal for periods with the same rows.
    duplicate_fraction: float | None
    partition_count: int  # The number of partitions whose rows were pooled.
    entities: EntitySketch | None = None  # Of the used features. None without `id_column`.

    @cached_property
    def row_count(self) -> int:
        return int(self.row_counts[0])

    @property
    def is_sampled(self) -> bool:
        """False for a period of format 2, which has only the statistics of all rows."""
        return not np.isnan(self.summaries[0, 0, SAMPLE_SIZE])

    @cached_property
    def groups(self) -> dict[Segment | None, int]:
        """Each segment's group index. The key of all rows is None."""
        return {segment: group for group, segment in enumerate([None, *self.segments])}

    @cached_property
    def layout(self) -> ColumnLayout:
        return get_layout(tuple(self.names), tuple(self.is_categorical.tolist()))

    @cached_property
    def agreements(self) -> tuple[list[str], np.ndarray]:
        """The sorted names of `covariance.neighbour_columns`, and each one's agreement."""
        if self.covariance is None:
            return [], np.empty(0)
        names = [self.names[column] for column in self.covariance.neighbour_columns.tolist()]
        return sorted(names), self.covariance.agreements[np.argsort(names)]


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """A list of columns, to which the statistics of any other list can be aligned."""

    names: tuple[str, ...]
    is_categorical: np.ndarray
    _indices: dict[ColumnLayout, np.ndarray] = field(default_factory=dict)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names)}

    def find_columns(self, other: ColumnLayout) -> np.ndarray:
        """Return each column's index in `other`, or -1 if it has none of that name and type."""
        if other not in self._indices:
            indices = np.array([other.positions.get(name, -1) for name in self.names])
            indices[other.is_categorical[indices] != self.is_categorical] = -1
            self._indices[other] = indices
        return self._indices[other]

    def align(self, values: np.ndarray, other: ColumnLayout) -> np.ndarray:
        """Reorder (columns of `other`, ...) to these columns, with NaN for those that it lacks."""
        if other is self:
            return values
        indices = self.find_columns(other)
        aligned = values[indices]
        aligned[indices < 0] = np.nan
        return aligned

    def build_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return a (columns,) mask of those among `names`."""
        mask = np.zeros(len(self.names), bool)
        mask[[self.positions[name] for name in names if name in self.positions]] = True
        return mask


@lru_cache(maxsize=256)  # Equal layouts are then identical, and need no alignment.
def get_layout(names: tuple[str, ...], is_categorical: tuple[bool, ...]) -> ColumnLayout:
    return ColumnLayout(names, np.array(is_categorical, bool))


def compute_arcsine_sqrt(fractions: np.ndarray | float) -> np.ndarray:
    """Transform fractions so that their standard error is 1 / (2 * sqrt(rows)) at any value."""
    return np.arcsin(np.sqrt(np.clip(fractions, 0, 1)))
