"""Find pairs of numeric columns that have each other's distribution."""

import numpy as np

from swift_airflow.core.drift import policy


def find_swapped_pairs(current: np.ndarray, usual: np.ndarray) -> list[tuple[int, int]]:
    """List the pairs of row indices, given each column's quantiles, (columns, profile)."""
    distances = np.abs(current[:, None] - usual).mean(axis=-1)
    is_nearer = distances < policy.MAX_SWAP_DISTANCE_RATIO * np.diag(distances)[:, None]
    return [(first, second) for first, second in np.argwhere(np.triu(is_nearer & is_nearer.T))]
