"""A fixed-size sketch of a partition's rows, which detects copied partitions and duplicate rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from swift_airflow.core.kernels import as_read_only, kernel
from swift_airflow.core.stats.sampling import (
    NO_CUTOFF,
    argsort_by_group_and_key,
    extend_cutoffs,
    mix_bits,
    select_smallest_by_group,
)

_SKETCH_SIZE = 4096  # Estimates the duplicate fraction to about one percentage point.


@dataclass(frozen=True, eq=False)
class RowSketch:
    """A bottom-k sketch of row hashes. It is independent of the row order, and merges exactly."""

    fingerprint: int  # The sum of all row hashes, modulo 2**64.
    hashes: np.ndarray  # The smallest distinct hashes: a uniform sample of the distinct rows.
    row_counts: np.ndarray  # The number of rows with each of those hashes.

    @property
    def duplicate_fraction(self) -> float:
        """The fraction of rows that equal an earlier row."""
        if not len(self.row_counts):
            return 0.0
        return 1 - len(self.row_counts) / int(self.row_counts.sum())

    @classmethod
    def merge_sketches(cls, sketches: Sequence[RowSketch]) -> Self:
        hashes = np.concatenate([sketch.hashes for sketch in sketches])
        row_counts = np.concatenate([sketch.row_counts for sketch in sketches])
        distinct, inverse = np.unique(hashes, return_inverse=True)
        merged_counts = np.bincount(inverse, row_counts, len(distinct))
        return cls(
            fingerprint=sum(sketch.fingerprint for sketch in sketches) % 2**64,
            hashes=distinct[:_SKETCH_SIZE],
            row_counts=merged_counts[:_SKETCH_SIZE].astype(np.int64),
        )


class RowSketchAccumulator:
    """Accumulates one `RowSketch` per group."""

    def __init__(self) -> None:
        self._fingerprints = np.zeros(1, np.uint64)
        self._cutoffs = np.array([NO_CUTOFF])
        self._groups = np.empty(0, np.int64)
        self._hashes = np.empty(0, np.uint64)
        self._row_counts = np.empty(0, np.int64)
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []  # (groups, hashes)

    def add(self, row_count: int, columns: Sequence[np.ndarray], groups: np.ndarray | None) -> None:
        """Add a chunk of rows.

        :param columns: The float64 values that identify a row, each (rows,).
        :param groups: (rows,): each row's group index. If None, all rows are in group 0.
        """
        hashes = np.zeros(row_count, np.uint64)
        for values in map(as_read_only, columns):
            _update_hashes(values, values.view(np.uint64), hashes)
        mix_bits(hashes)
        if groups is None:
            self._fingerprints[:1] += hashes.sum()
            candidates = hashes[hashes <= self._cutoffs[0]]
            self._pending.append((np.zeros(len(candidates), np.int64), candidates))
        else:
            self._reserve_groups(groups)
            np.add.at(self._fingerprints, groups, hashes)
            is_candidate = hashes <= self._cutoffs[groups]
            self._pending.append((groups[is_candidate], hashes[is_candidate]))
        if sum(len(pending) for _, pending in self._pending) > len(self._hashes):
            self._merge_pending()

    def build_sketches(self, group_count: int) -> list[RowSketch]:
        """Build the sketches of the first `group_count` groups."""
        self._reserve_groups(np.array([group_count - 1]))
        self._merge_pending()
        bounds = pairwise(np.searchsorted(self._groups, np.arange(group_count + 1)))
        return [
            RowSketch(int(fingerprint), self._hashes[start:stop], self._row_counts[start:stop])
            for fingerprint, (start, stop) in zip(self._fingerprints, bounds, strict=False)
        ]

    def _reserve_groups(self, groups: np.ndarray) -> None:
        self._cutoffs = extend_cutoffs(self._cutoffs, groups)
        added_count = len(self._cutoffs) - len(self._fingerprints)
        self._fingerprints = np.append(self._fingerprints, np.zeros(added_count, np.uint64))

    def _merge_pending(self) -> None:
        groups = np.concatenate([self._groups, *(groups for groups, _ in self._pending)])
        hashes = np.concatenate([self._hashes, *(hashes for _, hashes in self._pending)])
        row_counts = np.append(self._row_counts, np.ones(len(hashes) - len(self._hashes), np.int64))
        self._pending = []
        if not len(hashes):
            return
        order = argsort_by_group_and_key(groups, hashes)
        groups = groups[order]
        hashes = hashes[order]
        is_new = (groups[1:] != groups[:-1]) | (hashes[1:] != hashes[:-1])
        starts = np.flatnonzero(np.concatenate([[True], is_new]))
        kept = select_smallest_by_group(groups[starts], hashes[starts], _SKETCH_SIZE, self._cutoffs)
        self._groups = groups[starts][kept]
        self._hashes = hashes[starts][kept]
        self._row_counts = np.add.reduceat(row_counts[order], starts)[kept]


@kernel
def _update_hashes(values: np.ndarray, bits: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(values)):
        # NaN has many bit patterns, and zero has two.
        canonical = bits[row] if abs(values[row]) > 0 else np.uint64(values[row] != 0)
        mixed = (hashes[row] ^ canonical) * np.uint64(0x9E3779B97F4A7C15)
        hashes[row] = mixed ^ (mixed >> np.uint64(32))
