"""Quantize sampled values, so that a stored batch holds no raw value.

A number's code is round(64 * arcsinh((value - centre) / scale)), which covers every float with a
precision of about 1.5%. The centre and the scale only set that precision, so decoded values can be
compared between references. A category's code is its index.
"""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from swift_airflow.core.trees.buckets import BucketSet

NULL_CODE = np.iinfo(np.int32).max  # Sorts last.
# A category is counted in one slot of each of two tables, so two rarely collide in both.
SLOT_COUNT = 24
HASH_COUNT = SLOT_COUNT**2

_CODES_PER_UNIT = 64
_FITTING_ROUNDS = 30
_MAX_MAGNITUDE = 1e30  # A larger standardized value, or an infinite one, is clipped to it.


@dataclass(frozen=True, eq=False)
class Quantizer:
    """The grid of each column. `scales` is 0 for a categorical column."""

    centres: np.ndarray  # (columns,): for a categorical column, its category count
    scales: np.ndarray

    @classmethod
    def fit(cls, bucket_sets: list[BucketSet], deviations: np.ndarray) -> Self:
        """Centre each grid on the model's splits, which a faulty reference cannot displace.

        :param deviations: (columns,): the mean absolute deviation in the reference, or 0.
        """
        centres = np.zeros(len(bucket_sets))
        scales = np.zeros(len(bucket_sets))
        for column, buckets in enumerate(bucket_sets):
            if buckets.categories is not None:
                centres[column] = len(buckets.categories)
                continue
            edges = buckets.edges[np.abs(buckets.edges) < _MAX_MAGNITUDE]
            edges = edges if len(edges) else np.zeros(1)
            centres[column] = edges[len(edges) // 2]
            candidates = (deviations[column], edges[-1] - edges[0])
            scales[column] = min((value for value in candidates if value > 1e-20), default=1.0)
        return cls(centres, scales)

    def select_columns(self, indices: np.ndarray | list[int]) -> Quantizer:
        return Quantizer(self.centres[indices], self.scales[indices])

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Convert (rows, columns) values to int32 codes.

        An unseen category's value is the category count plus its hash / `HASH_COUNT`.
        """
        is_categorical = self.scales == 0
        categories = values[:, is_categorical]
        hashes = (categories - self.centres[is_categorical]).clip(0) * (HASH_COUNT - 1)
        # The operations are in place, because allocating a sample's copies costs more than they do.
        codes = np.subtract(values, self.centres, dtype=float)
        codes /= np.where(is_categorical, 1, self.scales)
        codes.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=codes)
        np.arcsinh(codes, out=codes)
        codes *= _CODES_PER_UNIT
        codes[:, is_categorical] = categories + hashes
        codes[np.isnan(codes)] = NULL_CODE
        return np.rint(codes, out=codes).astype(np.int32)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Convert (rows, columns) codes to values. Every unseen category gets the same value."""
        is_null = codes == NULL_CODE
        is_categorical = self.scales == 0
        units = np.where(is_null | is_categorical, 0, codes) / _CODES_PER_UNIT
        numbers = self.centres + self.scales * np.sinh(units)
        values = np.where(is_categorical, np.minimum(codes, self.centres), numbers)
        return np.where(is_null, np.nan, values)

    def compute_steps(self, values: np.ndarray) -> np.ndarray:
        """Return the distance between two codes at `values`, (columns,)."""
        return np.hypot(self.scales, values - self.centres) / _CODES_PER_UNIT


def hash_category(name: object) -> int:
    """Hash a category's name to [0, `HASH_COUNT`), the same in every model and process."""
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    return zlib.crc32(str(name).encode(errors="replace")) % HASH_COUNT


def get_slots(hashes: np.ndarray) -> np.ndarray:
    """Return the slots of hashes, (2, hashes), as indices into both tables laid end to end."""
    return np.stack([hashes % SLOT_COUNT, SLOT_COUNT + hashes // SLOT_COUNT])


def estimate_category_fractions(
    slot_fractions: np.ndarray, hashes: np.ndarray, initial: np.ndarray
) -> np.ndarray:
    """Scale the positive weights `initial` to match both tables, by proportional fitting."""
    fractions = initial.astype(float)
    for slots in [*get_slots(hashes)] * _FITTING_ROUNDS:
        fractions *= slot_fractions[slots] / np.maximum(
            np.bincount(slots, fractions)[slots], 1e-300
        )
    return fractions
