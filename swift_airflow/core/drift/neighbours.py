"""Measure how well each column agrees between rows that are nearest in the other columns.

Unlike a regression on earlier periods, this sees a dependence of any form, and one that changes
from period to period, such as the hour's weather or the rows of one group booking.
"""

import numpy as np

from swift_airflow.core.drift.quantization import NULL_CODE
from swift_airflow.core.kernels import inline_kernel, kernel

MAX_ROWS = 256  # The cost is quadratic in the rows.

_RANK_WIDTH = 0.35  # Two numbers have no similarity if their ranks differ by this fraction.
_MIN_DIFFERING_ROWS = 20  # With fewer, the column is almost constant, and a few rows decide.
_MAX_AGREEMENT = 0.97


def compute_neighbour_agreements(codes: np.ndarray, is_categorical: np.ndarray) -> np.ndarray:
    """Return Fisher's z of each column's agreement beyond chance (Cohen's kappa), or NaN.

    :param codes: A quantized sample, (rows, columns).
    """
    indices = np.linspace(0, len(codes) - 1, min(len(codes), MAX_ROWS)).astype(int)
    codes = np.ascontiguousarray(codes[indices].T)
    # Integer positions make ties between neighbours exact, and so independent of the row order.
    width = round(2 * len(indices) * _RANK_WIDTH)
    positions = np.empty(codes.shape, np.int32)
    _compute_doubled_ranks(codes, positions)
    positions[is_categorical] *= width
    positions[codes == NULL_CODE] = -width
    sums = np.zeros((2, len(codes)))
    buffer = np.empty((len(codes) + 1, len(indices)), np.int32)
    _sum_similarities(positions, np.int32(width), buffer[1:], buffer[0], sums)
    nearest, chance = sums / (width * len(indices))
    is_varying = (1 - chance) * len(indices) >= _MIN_DIFFERING_ROWS
    kappas = (nearest - chance) / np.where(is_varying, 1 - chance, np.nan)
    return np.arctanh(_MAX_AGREEMENT * kappas.clip(-1, 1)).astype(np.float32)


@kernel
def _compute_doubled_ranks(codes: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(codes)):
        values = codes[column]
        for row in range(len(values)):
            rank = np.int32(0)
            for other in range(len(values)):
                step = (values[other] < values[row]) + (values[other] <= values[row])
                rank = np.int32(rank + step)
            out[column, row] = rank


@kernel
def _sum_similarities(
    positions: np.ndarray,
    width: np.int32,
    similarities: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """Sum each column's similarity to a row's nearest rows in `out[0]`, and to all in `out[1]`."""
    column_count, row_count = positions.shape
    for row in range(row_count):
        totals[:] = 0
        for column in range(column_count):
            values = positions[column]
            own = similarities[column]
            for other in range(row_count):
                own[other] = max(np.int32(width - abs(np.int32(values[other] - values[row]))), 0)
                totals[other] += own[other]
        totals[row] = -1  # A row is not its own neighbour.
        for column in range(column_count):
            nearest, total = _average_nearest(similarities[column], totals)
            out[0, column] += nearest
            out[1, column] += (total - width) / (row_count - 1)


@inline_kernel
def _average_nearest(own: np.ndarray, totals: np.ndarray) -> tuple[float, int]:
    """Return the mean of `own` where the other columns' similarity is highest, and its sum."""
    highest = total = nearest_total = nearest_count = np.int32(0)
    for row in range(len(own)):
        highest = max(highest, np.int32(totals[row] - own[row]))
        total = np.int32(total + own[row])
    for row in range(len(own)):
        is_nearest = np.int32(totals[row] - own[row]) == highest
        nearest_total = np.int32(nearest_total + own[row] * is_nearest)
        nearest_count = np.int32(nearest_count + is_nearest)
    return float(nearest_total / nearest_count), int(total)
