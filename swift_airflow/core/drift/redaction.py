"""Round the values that few rows share, so that no stored statistic is a rare raw value.

The grid is decimal, so zero, small integers and round bounds stay exact. Its step is 1/300 to 1/30
of a value's distance from zero, or from the column's centre if that is nearer.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from swift_airflow.core.drift.quantization import HASH_COUNT, Quantizer
from swift_airflow.core.stats.counts import Counts

MIN_SHARED_ROWS = 10  # A value that fewer rows have is rare.
MIN_SHARED_FRACTION = 0.005  # In a large partition, one person can have that many rows.
# Pipelines write these in place of a missing value, so they identify no row.
SENTINELS = (0.0, -1.0, -9.0, -99.0, -999.0, -9999.0, -99999.0, 99.0, 999.0, 9999.0, 99999.0)

_MIN_STEPS_PER_DISTANCE = 30
_STEP_TOLERANCE = 1e-3  # A float32 value is this near to the decimal number that it stands for.
_MAX_SHARED_VALUES = 16  # Of each column, the most frequent first.
_NEAR_ZERO_STEPS = 16  # Of the quantizer. Further out, a code is within 3% of its value.
_MAX_CODED_SCALES = 1e20
_OUTLIER_SCALES = 1000  # From the centre. Such a value dominates the sum of the column.


def compute_rounding_steps(values: np.ndarray, quantizer: Quantizer) -> np.ndarray:
    """Return the grid's step at each of `values`, (..., columns)."""
    with np.errstate(all="ignore"):
        distances = np.fmin(np.abs(values), np.hypot(quantizer.scales, values - quantizer.centres))
        distances = np.nan_to_num(distances).clip(1e-290, 1e290)
        return 10.0 ** np.floor(np.log10(distances / _MIN_STEPS_PER_DISTANCE))


def round_values(values: np.ndarray, quantizer: Quantizer, direction: int = 0) -> np.ndarray:
    """Round the numeric columns of `values`, (..., columns), to the grid.

    :param direction: -1 rounds down, 1 rounds up, and 0 rounds to the nearest.
    """
    rounded = round_to_steps(values, compute_rounding_steps(values, quantizer), direction)
    return np.where(quantizer.scales > 0, rounded, values)


def round_to_steps(
    values: np.ndarray | float, steps: np.ndarray | float, direction: int = 0
) -> np.ndarray:
    """Round to multiples of `steps`, which are powers of ten. See `round_values`."""
    with np.errstate(all="ignore"):
        multiples = np.rint(values / steps + direction * (0.5 - _STEP_TOLERANCE))
        # A negative power of ten is inexact, but its reciprocal is not.
        return np.where(steps < 1, multiples / np.rint(1 / steps), multiples * steps) + 0.0


def redact_counts(counts: Counts, value_counts: np.ndarray, quantizer: Quantizer) -> Counts:
    """Round the extremes outward, and each sum that one extreme dominates.

    :param value_counts: (groups, columns): the number of values that are not null.
    """
    is_shared = (counts.minimum == counts.maximum) & (value_counts >= MIN_SHARED_ROWS)
    extremes = np.where(-counts.minimum > counts.maximum, counts.minimum, counts.maximum)
    steps = compute_rounding_steps(extremes, quantizer)
    is_dominated = np.abs(counts.sums - extremes) < steps
    is_dominated |= np.abs(extremes - quantizer.centres) > _OUTLIER_SCALES * quantizer.scales
    is_dominated &= np.isfinite(extremes) & (quantizer.scales > 0) & ~is_shared
    return replace(
        counts,
        minimum=np.where(is_shared, counts.minimum, round_values(counts.minimum, quantizer, -1)),
        maximum=np.where(is_shared, counts.maximum, round_values(counts.maximum, quantizer, 1)),
        sums=np.where(is_dominated, round_to_steps(counts.sums, steps), counts.sums),
    )


def compute_min_shared_count(row_count: int) -> int:
    """Compute how many of `row_count` rows must have a value for it to be stored or shown."""
    return max(MIN_SHARED_ROWS, math.ceil(MIN_SHARED_FRACTION * row_count))


def find_shared_values(values: np.ndarray) -> list[float]:
    """List the most frequent finite values that are sentinels, or that many rows have."""
    ordered = np.sort(values)
    min_count = compute_min_shared_count(len(values))
    # A run of `min_count` equal values includes an index that is a multiple of `min_count`.
    candidates = np.concatenate([SENTINELS, ordered[::min_count]])
    counts = ordered.searchsorted(candidates, "right") - ordered.searchsorted(candidates, "left")
    is_shared = (counts >= min_count) & np.isfinite(candidates)
    is_shared[: len(SENTINELS)] = counts[: len(SENTINELS)] > 0
    shared = Counter(dict(zip(candidates[is_shared].tolist(), counts[is_shared], strict=True)))
    return [value for value, _ in shared.most_common(_MAX_SHARED_VALUES)]


def redact_values(
    values: np.ndarray, shared_values: list[list[float]], quantizer: Quantizer
) -> np.ndarray:
    """Replace `values`, (rows, columns), by NaN wherever their codes suffice to restore them.

    A column's `shared_values` stay exact. Values that codes resolve poorly are rounded: those near
    zero, which may be in a smaller unit, and those that are clipped.
    """
    is_numeric = quantizer.scales > 0
    is_shared = np.zeros(values.shape, bool)
    for index, shared in enumerate(shared_values):
        if shared and is_numeric[index]:
            column = np.ascontiguousarray(values[:, index])
            is_shared[:, index] = np.equal.outer(shared, column).any(axis=0)
    min_magnitudes = _NEAR_ZERO_STEPS * quantizer.compute_steps(np.zeros(1))
    max_magnitudes = _MAX_CODED_SCALES * quantizer.scales
    is_rounded = (values > -min_magnitudes) & (values < min_magnitudes)
    is_rounded |= (values < -max_magnitudes) | (values > max_magnitudes)
    cells = np.flatnonzero(is_rounded & is_numeric & ~is_shared)
    cell_quantizer = quantizer.select_columns(cells % values.shape[1])
    redacted = np.ascontiguousarray(np.where(is_shared, values, np.nan))
    redacted.put(cells, round_values(values.take(cells), cell_quantizer))
    return redacted


def restore_values(
    redacted: np.ndarray, codes: np.ndarray, quantizer: Quantizer, decimal_scales: np.ndarray
) -> np.ndarray:
    """Fill the gaps of `redact_values` from the sample's `codes`, both (rows, columns)."""
    decoded = quantizer.decode(codes)
    # Rounding to the column's decimals restores a discrete value.
    rounded = np.rint(decoded * decimal_scales) / decimal_scales
    is_near = np.abs(rounded - decoded) < quantizer.compute_steps(decoded) / 2
    hashes = (codes - quantizer.centres).clip(0) / HASH_COUNT
    decoded = np.where(quantizer.scales > 0, np.where(is_near, rounded, decoded), decoded + hashes)
    return np.where(np.isnan(redacted), decoded, redacted)


def redact_predictions(logged: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Round the `logged` values, (..., outputs), that are far from the model's `predictions`."""
    minimum = predictions.min(initial=0)
    maximum = predictions.max(initial=1)
    width = maximum - minimum
    is_outlier = (logged < minimum - width) | (logged > maximum + width)
    return np.where(is_outlier, round_values(logged, Quantizer(np.zeros(1), np.ones(1))), logged)
