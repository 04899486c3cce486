"""The chunk of rows that every stage receives. Importing this module does not load numba."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from swift_airflow.concurrency import thread_map
from swift_airflow.core.stats.sampling import argsort_by_group
from swift_airflow.core.trees.buckets import Category

if TYPE_CHECKING:
    from swift_airflow.core.trees.model import Model

ROW_INDEX_BITS = 40  # position = (file index << ROW_INDEX_BITS) + row index in the file
_MIN_THREADED_ROWS = 20_000  # Below this, a thread per column costs more than it saves.


@dataclass(frozen=True)
class Segment:
    """The rows in which `column` equals `value`."""

    column: str
    value: Category | None  # None selects the rows where the column is null.
    is_pool: bool = False  # Whether it combines all values with too few rows of their own.

    @property
    def name(self) -> str:
        """Such as "region = north"."""
        if self.is_pool:
            return f"the rare values of {self.column}"
        value = self.value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return f"{self.column} = {'null' if value is None else value}"


@dataclass(frozen=True)
class AuxiliaryColumns:
    """The columns that every partition has in addition to its features."""

    predictions: list[str] = field(default_factory=list)  # The logged prediction of each output.
    offset: str | None = None
    # Each column of `segment_by`, with its values in the reference.
    segments: dict[str, list[Category]] = field(default_factory=dict)
    # All column names of a file without a header. Empty unless the user listed them.
    headerless_names: list[str] = field(default_factory=list)
    id: str | None = None


@dataclass(frozen=True)
class SourceColumn:
    """How the source stores a column, which a SQL predicate on that source must reflect."""

    path: tuple[str, ...]  # Its name in the source, and then the fields of a struct.
    is_text: bool = False  # Whether its numbers, or some of its nulls, are parsed from text.
    has_decimal_comma: bool = False


@dataclass(frozen=True, eq=False)
class Grouping[Key]:
    """Each row's group. Later chunks of a stream may append keys, but never renumber them."""

    keys: Sequence[Key]
    indices: np.ndarray  # (rows,): indices into `keys`

    def take(self, rows: np.ndarray | slice) -> Grouping[Key]:
        return Grouping(self.keys, self.indices[rows])

    def iter_groups(self) -> Iterator[tuple[Key, np.ndarray]]:
        """Yield the key and the row indices of each non-empty group."""
        order = argsort_by_group(self.indices)
        starts = np.flatnonzero(np.diff(self.indices[order])) + 1
        for rows in np.split(order, starts):
            if len(rows):
                yield self.keys[self.indices[rows[0]]], rows


@dataclass(frozen=True, eq=False)
class RowChunk:
    """A chunk of encoded rows. The first axis of each array is the row."""

    values: Sequence[np.ndarray]  # For each used feature: numbers or category codes, NaN for null.
    positions: np.ndarray  # Unique and in source order, however the source is chunked or sharded.
    periods: Grouping[str] | None = None
    labels: np.ndarray | None = None  # NaN where the label has not arrived.
    segments: list[Grouping[Segment]] = field(default_factory=list)  # One per segment column.
    logged_predictions: np.ndarray | None = None  # (rows, outputs); NaN where none was logged.
    offsets: np.ndarray | None = None  # Added to the margin.
    id_keys: np.ndarray | None = None  # uint64; 0 for a row without an id.
    # By used feature index: the row count of each category that the model does not know.
    unseen_categories: dict[int, dict[str, int]] = field(default_factory=dict)
    # By requested name. A column that is stored under that name, and not as text, is omitted.
    source_columns: dict[str, SourceColumn] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def use_threads(self) -> bool:
        """Whether there are enough rows to process the features in parallel."""
        return len(self) >= _MIN_THREADED_ROWS

    def take(self, rows: np.ndarray | slice) -> RowChunk:
        """Select rows. The result has no `unseen_categories` or `source_columns`."""
        logged = self.logged_predictions
        return RowChunk(
            values=[column[rows] for column in self.values],
            positions=self.positions[rows],
            periods=None if self.periods is None else self.periods.take(rows),
            labels=None if self.labels is None else self.labels[rows],
            segments=[grouping.take(rows) for grouping in self.segments],
            logged_predictions=None if logged is None else logged[rows],
            offsets=None if self.offsets is None else self.offsets[rows],
            id_keys=None if self.id_keys is None else self.id_keys[rows],
        )

    def compute_margins(self, model: Model, bucket_indices: np.ndarray) -> np.ndarray:
        """Compute the forest's margins plus the rows' offsets, (rows, outputs)."""
        margins = model.forest.compute_margins(bucket_indices)
        return margins if self.offsets is None else margins + self.offsets[:, None]

    def find_buckets(self, model: Model) -> np.ndarray:
        """Return the bucket indices, (used features, rows)."""
        bucket_sets = model.columns.used_bucket_sets
        bucket_indices = np.empty((len(bucket_sets), len(self)), np.int32)

        def search_feature(feature: int) -> None:
            bucket_sets[feature].find_buckets(self.values[feature], bucket_indices[feature])

        list((thread_map if self.use_threads else map)(search_feature, range(len(bucket_sets))))
        return bucket_indices
