"""Mergeable counts by group, such as a period or a segment."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

BELOW_RANGE, ABOVE_RANGE, INFINITE = range(3)


@dataclass(frozen=True, eq=False)
class Counts:
    """The first axis of each array is the group. The columns' buckets are concatenated."""

    row_counts: np.ndarray  # (groups,)
    bucket_counts: np.ndarray  # (groups, all buckets)
    out_of_range_counts: np.ndarray  # (groups, columns, 3): BELOW_RANGE, ABOVE_RANGE and INFINITE
    minimum: np.ndarray  # (groups, columns); infinite where all values are null
    maximum: np.ndarray
    sums: np.ndarray  # Of the finite values.
    excess_decimal_counts: np.ndarray  # Values with more decimals than expected. NaN in format 1.

    @classmethod
    def zeros(cls, group_count: int, column_count: int, bucket_count: int) -> Self:
        shape = (group_count, column_count)
        return cls(
            row_counts=np.zeros(group_count, np.int64),
            bucket_counts=np.zeros((group_count, bucket_count), np.int64),
            out_of_range_counts=np.zeros((*shape, 3), np.int64),
            minimum=np.full(shape, np.inf),
            maximum=np.full(shape, -np.inf),
            sums=np.zeros(shape),
            excess_decimal_counts=np.zeros(shape),
        )

    @classmethod
    def concatenate_groups(cls, parts: Sequence[Counts]) -> Self:
        by_field = zip(*(part._list_arrays() for part in parts), strict=True)
        return cls(*(np.concatenate(arrays) for arrays in by_field))

    def __len__(self) -> int:
        return len(self.row_counts)

    def select_groups(self, groups: np.ndarray | list[int] | slice) -> Counts:
        return Counts(*(array[groups] for array in self._list_arrays()))

    def merge_groups(self) -> Counts:
        """Merge all groups into one."""
        return Counts(
            row_counts=self.row_counts.sum(axis=0, keepdims=True),
            bucket_counts=self.bucket_counts.sum(axis=0, keepdims=True),
            out_of_range_counts=self.out_of_range_counts.sum(axis=0, keepdims=True),
            minimum=self.minimum.min(axis=0, keepdims=True, initial=np.inf),
            maximum=self.maximum.max(axis=0, keepdims=True, initial=-np.inf),
            sums=self.sums.sum(axis=0, keepdims=True),
            excess_decimal_counts=self.excess_decimal_counts.sum(axis=0, keepdims=True),
        )

    def _list_arrays(self) -> list[np.ndarray]:
        return [getattr(self, name) for name in _FIELD_NAMES]


_FIELD_NAMES = [field.name for field in fields(Counts)]
