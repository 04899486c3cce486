"""A fixed-size sketch of a period's entities, which shows whose values changed since another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from swift_airflow.core.stats.sampling import mix_bits

_SKETCH_SIZE = 256  # Two periods that share a tenth of their entities then share about 25 here.


@dataclass(frozen=True, eq=False)
class EntitySketch:
    """A bottom-k sketch of hashed ids. It is independent of the row order, and merges exactly."""

    id_hashes: np.ndarray  # (entities,) uint32: the smallest distinct ones, in ascending order
    # (entities, columns) uint8: the smallest hash among the entity's values, salted with its id
    value_hashes: np.ndarray

    @classmethod
    def from_rows(cls, id_keys: np.ndarray, columns: Sequence[np.ndarray]) -> Self:
        """Sketch some rows.

        :param id_keys: (rows,) uint64, with 0 for a row without an id.
        """
        salts = mix_bits(id_keys.copy())
        id_hashes = (salts >> np.uint64(32)).astype(np.uint32)
        smallest = np.unique(id_hashes[id_keys != 0])[:_SKETCH_SIZE]
        rows = np.flatnonzero((id_hashes <= smallest.max(initial=0)) & (id_keys != 0))
        # A column may be stored with either precision. NaN has many bit patterns, and zero has two.
        values = np.array([column[rows] for column in columns]).T.clip(-1e38, 1e38)
        values = np.nan_to_num(values.astype(np.float32) + 0, nan=np.inf)
        value_hashes = mix_bits(values.view(np.uint32) + salts[rows, None]).astype(np.uint8)
        return cls._reduce_rows(id_hashes[rows], value_hashes)

    @classmethod
    def merge_sketches(cls, sketches: Sequence[EntitySketch]) -> Self:
        return cls._reduce_rows(
            np.concatenate([sketch.id_hashes for sketch in sketches]),
            np.concatenate([sketch.value_hashes for sketch in sketches]),
        )

    def find_changes(self, other: EntitySketch, columns: np.ndarray) -> np.ndarray:
        """Return whether each value differs in `other`, (shared entities, columns).

        :param columns: Each column's index in `other`.
        """
        _, rows, other_rows = np.intersect1d(
            self.id_hashes, other.id_hashes, assume_unique=True, return_indices=True
        )
        return self.value_hashes[rows] != other.value_hashes[np.ix_(other_rows, columns)]

    @classmethod
    def _reduce_rows(cls, id_hashes: np.ndarray, value_hashes: np.ndarray) -> Self:
        distinct, entities = np.unique(id_hashes, return_inverse=True)
        minima = np.full((len(distinct), value_hashes.shape[1]), 255, np.uint8)
        np.minimum.at(minima, entities, value_hashes)
        return cls(distinct[:_SKETCH_SIZE], minima[:_SKETCH_SIZE])
