"""A search among sorted bucket edges that is several times as fast as `np.searchsorted`.

A formula maps a value to a grid cell, and a binary search covers only the edges in that cell. Cells
are narrow at the median edge and widen away from it, so that a long tail leaves few edges per cell.
"""

import numpy as np

from swift_airflow.core.kernels import as_read_only, inline_kernel, kernel

_BLOCK_ROWS = 1024
_CELLS_PER_EDGE = 24
_MAX_MAGNITUDE = 1e290  # Multiplying by the cell count must not overflow.


class EdgeSearch:
    """Maps a value to the number of `edges` at or below it, and NaN to `len(edges) + 1`.

    :param edges: In ascending order.
    """

    def __init__(self, edges: np.ndarray) -> None:
        count = len(edges)
        quartiles = edges[[count // 4, count // 2, 3 * count // 4]] if count else np.zeros(3)
        lower, median, upper = (
            quartiles.astype(float).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).tolist()
        )
        width = max(upper - lower, 1 / _MAX_MAGNITUDE)
        center_cell = _CELLS_PER_EDGE * count // 2
        self._grid = (median, width, width * center_cell, float(center_cell))
        with np.errstate(over="ignore"):
            edge_cells = _compute_cell(edges.astype(float), *self._grid).astype(int)
        cell_sizes = np.bincount(edge_cells, minlength=2 * center_cell + 1)
        self._first_step = max((1 << int(cell_sizes.max()).bit_length()) >> 1, 1)
        self._cell_starts = np.zeros(len(cell_sizes) + 1, np.int32)
        np.cumsum(cell_sizes, out=self._cell_starts[1:])
        self._cell_starts[-1] = count + 1  # The last cell is reserved for NaN.
        # No value is >= the NaN padding, so infinity stops at the last real edge.
        self._edges = np.concatenate([edges, np.full(2 * self._first_step + 1, np.nan)])

    def find_buckets(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write each value's bucket index to `out`, an int32 array."""
        cells = np.empty(_BLOCK_ROWS, np.int32)
        values = as_read_only(values)
        _search_edges(
            values, self._grid, self._cell_starts, self._first_step, self._edges, cells, out
        )


@inline_kernel
def _compute_cell(
    value: np.ndarray, median: float, width: float, scale: float, center_cell: float
) -> np.ndarray:
    """Map a scalar or an array to [0, 2 * center_cell], monotonically even after rounding.

    The formula has no product, which a kernel would fuse with a sum and so round unlike NumPy.
    """
    deviation = value - median + 0.0  # Adding 0.0 converts -0.0 to 0.0.
    cell_offset = np.maximum(center_cell - scale / (np.abs(deviation) + width), 0.0)
    return center_cell + np.copysign(cell_offset, deviation)


@kernel
def _search_edges(
    values: np.ndarray,
    grid: tuple[float, float, float, float],
    cell_starts: np.ndarray,
    first_step: int,
    edges: np.ndarray,
    cells: np.ndarray,
    out: np.ndarray,
) -> None:
    """Run a branchless binary search, one step at a time over each block of rows."""
    median, width, scale, center_cell = grid
    nan_cell = float(len(cell_starts) - 1)
    for start in range(0, len(values), _BLOCK_ROWS):
        block = values[start : start + _BLOCK_ROWS]
        buckets = out[start : start + _BLOCK_ROWS]
        for row in range(len(block)):
            cell = _compute_cell(block[row], median, width, scale, center_cell)
            cells[row] = np.int32(nan_cell if np.isnan(block[row]) else cell)
        step = np.int32(first_step)
        pivots = edges[step - 1 :]
        for row in range(len(block)):
            bucket = cell_starts[np.uint32(cells[row])]
            buckets[row] = bucket + step * (block[row] >= pivots[np.uint32(bucket)])
        while step > 1:
            step = np.int32(step >> 1)
            pivots = edges[step - 1 :]
            for row in range(len(block)):
                buckets[row] += step * (block[row] >= pivots[np.uint32(buckets[row])])
