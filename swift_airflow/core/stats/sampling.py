"""Bounded samples that do not depend on how the rows are split into chunks or shards.

A sample consists of the rows with the smallest hashed positions. It is uniform, and the samples of
shards merge into exactly the sample of all rows.
"""

from itertools import pairwise

import numpy as np

NO_CUTOFF = np.uint64(2**64 - 1)

# (multiplier, shift)
_MIXING_STEPS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))
_COMPACTION_RATIO = 1.5  # A sample is compacted when it buffers this multiple of its size.


class BottomKSample:
    """A uniform sample of at most `size` rows per group.

    :param size: It may be reduced between calls to `add`.
    :param seed: Only samples with the same seed can be merged.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self._chunks: list[list[np.ndarray]] = []  # Each is [groups, positions, *columns].
        self._buffered_count = 0
        self._cutoffs = np.array([NO_CUTOFF])

    def find_candidates(
        self, positions: np.ndarray, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the indices of the rows that can still enter the sample."""
        keys = _hash_positions(positions, self.seed)
        if groups is None:
            indices = np.flatnonzero(keys <= self._cutoffs[0])
            groups = np.zeros(len(indices), np.int64)
        else:
            self._cutoffs = extend_cutoffs(self._cutoffs, groups)
            indices = np.flatnonzero(keys <= self._cutoffs[groups])
            groups = groups[indices]
        return indices[select_smallest_by_group(groups, keys[indices], self.size, self._cutoffs)]

    def add(
        self, positions: np.ndarray, *columns: np.ndarray, groups: np.ndarray | None = None
    ) -> None:
        """Add candidate rows. The first axis of each column is the row."""
        if groups is None:
            groups = np.zeros(len(positions), np.int64)
        self._cutoffs = extend_cutoffs(self._cutoffs, groups)
        self._chunks.append([groups, positions, *columns])
        self._buffered_count += len(positions)
        if self._buffered_count >= _COMPACTION_RATIO * self.size * len(self._cutoffs):
            self._compact_chunks()

    def get_columns(self) -> list[np.ndarray]:
        """Return the sampled positions and columns, sorted by group and then by position."""
        return self._compact_chunks()[1:]

    def split_by_group(self, group_count: int) -> list[list[np.ndarray]]:
        """Return the result of `get_columns` for each of the first `group_count` groups."""
        groups, *columns = self._compact_chunks()
        starts = np.searchsorted(groups, np.arange(group_count + 1))
        return [[column[start:stop] for column in columns] for start, stop in pairwise(starts)]

    def _compact_chunks(self) -> list[np.ndarray]:
        # Concatenating an empty chunk would still copy the others.
        chunks = [chunk for chunk in self._chunks if len(chunk[0])] or self._chunks[:1]
        merged = chunks[0]
        if len(chunks) > 1:
            merged = [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]
        groups, positions = merged[:2]
        keys = _hash_positions(positions, self.seed)
        kept = select_smallest_by_group(groups, keys, self.size, self._cutoffs)
        kept = kept[np.lexsort((positions[kept], groups[kept]))]
        if not np.array_equal(kept, np.arange(len(groups))):
            merged = [column[kept] for column in merged]
        self._chunks = [merged]
        self._buffered_count = len(kept)
        return merged


class BernoulliSample:
    """A membership test that selects about `size` rows, or all rows if there are fewer.

    The largest key of a bottom-k sample estimates its sampling rate, and so the total row count.

    :param positions: The positions in a `BottomKSample` of the same rows.
    :param seed: The seed of that sample.
    """

    def __init__(self, size: int, positions: np.ndarray, seed: int) -> None:
        self.size = size
        self._seed = seed
        self._cutoff = float(_hash_positions(positions, seed).max()) * size / len(positions)

    def is_sampled(self, positions: np.ndarray) -> np.ndarray:
        return _hash_positions(positions, self._seed) <= self._cutoff


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer in place. It is a bijection, so distinct values never tie."""
    for multiplier, shift in _MIXING_STEPS:
        values *= np.uint64(multiplier)
        values ^= values >> np.uint64(shift)
    return values


def argsort_by_group(groups: np.ndarray) -> np.ndarray:
    """Return the indices of a stable sort by group."""
    # NumPy sorts narrow integers in linear time.
    return np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")


def argsort_by_group_and_key(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the indices that sort by group, and by key within each group."""
    order = np.argsort(keys)
    return order[argsort_by_group(groups[order])] if groups.any() else order


def select_smallest_by_group(
    groups: np.ndarray, keys: np.ndarray, size: int, cutoffs: np.ndarray
) -> np.ndarray:
    """Return the indices of each group's `size` smallest keys, in ascending order.

    :param cutoffs: (groups,). Updated in place: a full group's becomes its largest selected key.
    """
    if len(cutoffs) == 1:
        if len(keys) <= size:
            return np.arange(len(keys))
        selected = np.argpartition(keys, size - 1)[:size]
        cutoffs[0] = keys[selected[-1]]
        return np.sort(selected)
    if np.bincount(groups).max(initial=0) <= size:
        return np.arange(len(keys))
    order = argsort_by_group_and_key(groups, keys)
    sorted_groups = groups[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
    largest = order[ranks == size - 1]
    cutoffs[groups[largest]] = keys[largest]
    return np.sort(order[ranks < size])


def extend_cutoffs(cutoffs: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `cutoffs` with NO_CUTOFF appended for each new group in `groups`."""
    added_count = max(int(groups.max(initial=0)) + 1 - len(cutoffs), 0)
    return np.append(cutoffs, np.full(added_count, NO_CUTOFF))


def _hash_positions(positions: np.ndarray, seed: int) -> np.ndarray:
    return mix_bits(positions.astype(np.uint64) + np.uint64(seed + 1))
