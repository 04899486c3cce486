"""The buckets of each feature, and the input columns of a model."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from swift_airflow.core.trees.edge_search import EdgeSearch

Category = str | int | float | bool
# From coarse to fine. The last is the time itself, in seconds.
TimePartName = Literal[
    "hour", "weekday", "month", "day", "year", "minute", "week", "hour_of_week", "day_of_year",
    "minute_of_day", "epoch",
]  # fmt: skip


@dataclass(frozen=True)
class TimePart:
    """A number that is derived from a column of timestamps."""

    column: str
    part: TimePartName
    timezone: str | None = None  # Times with a zone are converted to it. None is UTC.
    text_format: str | None = None  # For `strptime`, if the reference's text is not ISO 8601.


@dataclass(eq=False)
class BucketSet:
    """One feature's buckets. The last bucket holds missing values.

    A number's bucket index is the count of `edges` at or below it. A categorical feature has one
    bucket for each of `categories`, then one for unseen categories. Numbers within `missing_range`
    are treated as missing. `mean_shap` is (buckets,), or (buckets, classes) for a multiclass model.
    """

    name: str
    edges: np.ndarray
    categories: list[Category] | None = None
    missing_range: tuple[float, float] | None = None
    mean_shap: np.ndarray | None = None
    time_part: TimePart | None = None  # None if the feature is a raw column.

    def __len__(self) -> int:
        return len(self.edges if self.categories is None else self.categories) + 2

    @property
    def column_name(self) -> str:
        """The raw column that the feature is read from."""
        return self.time_part.column if self.time_part else self.name

    @property
    def is_numeric_column(self) -> bool:
        """Whether its raw column is parsed as numbers, and not as categories or timestamps."""
        return self.categories is None and self.time_part is None

    @property
    def missing_bucket(self) -> int:
        return len(self) - 1

    @property
    def mean_shap_by_output(self) -> np.ndarray:
        """`mean_shap` with the shape (buckets, outputs)."""
        assert self.mean_shap is not None
        return self.mean_shap.reshape(len(self), -1)

    def mask_sentinel(self, values: np.ndarray) -> np.ndarray:
        """Replace the values within `missing_range` with NaN."""
        if self.missing_range is None:
            return values
        lower, upper = self.missing_range
        return np.where((values >= lower) & (values <= upper), np.nan, values)

    def find_buckets(self, encoded: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the bucket indices of numbers or category codes, in which NaN is missing."""
        out = np.empty(len(encoded), np.int32) if out is None else out
        if self.categories is None:
            self._edge_search.find_buckets(encoded, out)
        else:
            out[:] = np.fmin(encoded, self.missing_bucket)
        return out

    def count_by_bucket(self, encoded: np.ndarray) -> np.ndarray:
        return np.bincount(self.find_buckets(encoded), minlength=len(self))

    @cached_property
    def _edge_search(self) -> EdgeSearch:
        from swift_airflow.core.trees.edge_search import EdgeSearch  # Loads numba, which is slow.

        return EdgeSearch(self.edges)


@dataclass(eq=False)
class Columns:
    """A model's raw input columns, in the model's order.

    The feature axis of an array, as in `bucket_indices`, covers only the used columns.
    """

    bucket_sets: list[BucketSet]
    used_indices: list[int]  # The columns that can change a prediction. The others are never read.

    @property
    def names(self) -> list[str]:
        return [bucket_set.name for bucket_set in self.bucket_sets]

    @cached_property
    def used_bucket_sets(self) -> list[BucketSet]:
        return [self.bucket_sets[index] for index in self.used_indices]

    @property
    def used_names(self) -> list[str]:
        return [bucket_set.name for bucket_set in self.used_bucket_sets]

    @cached_property
    def bucket_offsets(self) -> np.ndarray:
        """The index of each used feature's first bucket among all buckets, then the total count."""
        return np.cumsum([0, *map(len, self.used_bucket_sets)])

    def split_by_feature(self, per_bucket: np.ndarray) -> list[np.ndarray]:
        """Split an array (all buckets, ...) into one view per used feature."""
        return [per_bucket[start:stop] for start, stop in pairwise(self.bucket_offsets.tolist())]
