"""Fold numeric columns: bisect for the raw values at which the trees' buckets change."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.models.pipelines.probing import FoldedColumn, Prober, ProbeResult
from swift_airflow.models.prediction import PREDICTION_CHUNK_ROWS
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.trees import compute_missing_range
from swift_airflow.models.vocabularies import StepVocabulary

_QUANTILE_POINT_COUNT = 256
_FREQUENT_POINT_COUNT = 64
_CYCLE_POINT_COUNT = 3073
_FIXED_POINTS = np.concatenate(
    [
        [-1, -1e-30, 1e-30],  # With 0 and 1, where logarithms and sparse matrices change.
        np.arange(1000),  # Codes that a function may look up, even if the reference lacks them.
        [sign * (10**digits - 1) for sign in (-1, 1) for digits in range(1, 8)],  # As in -999.
    ]
)
# Distances beyond the reference's range. They are not round, to avoid aliasing with a cycle.
_TAIL_DISTANCES = np.geomspace(0.1, 1e30, 36)
_MIN_CYCLE_REVERSALS = 3
_MAX_EDGES_PER_BUCKET = 50  # An oscillating step crosses each threshold many times.
_MAX_BITSET_BUCKETS = 10_000  # Beyond this, one bit per bucket in every split is too large.
_MAX_SUBINTERVALS = 64
_MAGNITUDE_MASK = np.int64(2**63 - 1)


@dataclass
class BisectionState:
    """One column's bisection. Raw values are represented as order-preserving integers."""

    name: str
    build_values: Callable[[np.ndarray], pd.Series]  # From floats to the steps' input.
    input_indices: np.ndarray  # The tree inputs that derive from the column.
    first_buckets: np.ndarray  # (inputs,): their buckets at the minimum value.
    null_buckets: np.ndarray  # (inputs,)
    lower_bounds: np.ndarray  # (open intervals,): the buckets differ between the two bounds.
    upper_bounds: np.ndarray
    lower_buckets: np.ndarray  # (open intervals, inputs)
    upper_buckets: np.ndarray
    exact_range: tuple[float, float] | None = None  # None if it is exact for all numbers.
    edges: list[np.ndarray] = field(default_factory=list)
    edge_buckets: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def from_grid(
        cls,
        name: str,
        build_values: Callable[[np.ndarray], pd.Series],
        input_indices: np.ndarray,
        grid: np.ndarray,
        buckets: np.ndarray,
    ) -> Self:
        """Start from ascending floats, and from their buckets followed by those of null."""
        points = _to_ordered_integers(grid)
        state = cls(
            name=name,
            build_values=build_values,
            input_indices=input_indices,
            first_buckets=buckets[0],
            null_buckets=buckets[-1],
            lower_bounds=points[:-1],
            upper_bounds=points[1:],
            lower_buckets=buckets[:-2],
            upper_buckets=buckets[1:-1],
        )
        state.collect_edges()
        return state

    def compute_cut_points(self, subinterval_count: int) -> np.ndarray:
        """Divide each open interval evenly. Returns (subinterval_count - 1, open intervals)."""
        # Unsigned widths cannot overflow.
        widths = (self.upper_bounds - self.lower_bounds).view(np.uint64)
        strides = np.maximum(widths // np.uint64(subinterval_count), np.uint64(1))
        distances = np.arange(1, subinterval_count, dtype=np.uint64)[:, None] * strides
        return self.lower_bounds + np.minimum(distances, widths).view(np.int64)

    def narrow_intervals(self, prober: Prober, cuts: np.ndarray, result: ProbeResult) -> None:
        """Split the intervals at `cuts`, given the probe result for `cuts.ravel()`."""
        buckets = prober.compute_bucket_indices(result, self.input_indices)
        # A rejected value has no prediction, so it may take the buckets of the lower bound.
        fallback = np.tile(self.lower_buckets, (len(cuts), 1))
        buckets = np.where(result.is_accepted[:, None], buckets, fallback)
        self.lower_bounds = np.concatenate([self.lower_bounds, cuts.ravel()])
        self.upper_bounds = np.concatenate([cuts.ravel(), self.upper_bounds])
        self.lower_buckets = np.concatenate([self.lower_buckets, buckets])
        self.upper_buckets = np.concatenate([buckets, self.upper_buckets])
        self.collect_edges()

    def collect_edges(self) -> None:
        """Drop intervals without a bucket change, and record those between adjacent floats."""
        has_change = (self.lower_buckets != self.upper_buckets).any(axis=1)
        has_change &= self.lower_bounds < self.upper_bounds
        is_edge = has_change & (self.lower_bounds + 1 == self.upper_bounds)
        self.edges.append(self.upper_bounds[is_edge])
        self.edge_buckets.append(self.upper_buckets[is_edge])
        is_open = has_change & ~is_edge
        self.lower_bounds = self.lower_bounds[is_open]
        self.upper_bounds = self.upper_bounds[is_open]
        self.lower_buckets = self.lower_buckets[is_open]
        self.upper_buckets = self.upper_buckets[is_open]

    def to_folded_column(self, missing: float | None) -> FoldedColumn:
        """Build the result, once no interval is open."""
        edges, indices = np.unique(_to_floats(np.concatenate(self.edges)), return_index=True)
        edge_buckets = np.concatenate(self.edge_buckets)[indices]
        bucket_map = np.vstack([self.first_buckets, edge_buckets, self.null_buckets])
        bucket_set = BucketSet(self.name, edges, missing_range=compute_missing_range(missing))
        note = None
        if self.exact_range:
            note = (
                f"The pipeline is read exactly for {self.name!r} from {self.exact_range[0]:g} to "
                f"{self.exact_range[1]:g}. Values outside that range are clipped to it."
            )
        return FoldedColumn(bucket_set, self.input_indices, bucket_map, note)


def start_bisection(
    prober: Prober,
    column: pd.Series,
    vocabularies: list[StepVocabulary],
    dtype: type,
    missing: float | None,
) -> BisectionState | None:
    """Probe a grid of values in a column. Returns None if no tree input derives from it.

    :param dtype: The float type in which the steps compute on the column.
    :param missing: The number that the steps receive for a null, if it is not NaN.
    """
    name = str(column.name)

    def build_values(values: np.ndarray) -> pd.Series:
        return pd.Series(values.astype(dtype))

    def probe_values(values: np.ndarray) -> ProbeResult:
        return prober.probe_column(name, build_values(values))

    finite = column[np.isfinite(column)].astype(float)
    minimum, maximum = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    upper_tail = maximum + _TAIL_DISTANCES
    interior = _list_grid_points(finite, vocabularies)
    grid = np.unique(np.concatenate([interior, minimum - _TAIL_DISTANCES, upper_tail]))
    result = probe_values(grid)
    null_result = probe_values(np.array([np.nan if missing is None else missing]))
    input_indices = prober.find_changed_inputs(result, null_result)
    if not len(input_indices):
        return None

    exact_range = None
    # A cyclic step has infinitely many edges.
    if _is_cyclic(result.inputs[np.isin(grid, upper_tail)][:, input_indices]):
        exact_range = (2 * minimum - maximum, 2 * maximum - minimum)
        uniform = np.linspace(*exact_range, _CYCLE_POINT_COUNT)
        grid = np.union1d(uniform, grid[(grid > uniform[0]) & (grid < uniform[-1])])
        result = probe_values(grid)
    is_usable = result.is_accepted.copy()
    has_nan = np.isnan(result.inputs[:, input_indices]).any(axis=1)
    is_below_domain = is_usable & (grid < minimum) & has_nan
    if is_below_domain.any() and prober.count_buckets(input_indices) > _MAX_BITSET_BUCKETS:
        is_usable &= grid > grid[is_below_domain].max()
        exact_range = (float(grid[is_usable].min(initial=minimum)), np.inf)
    if not is_usable.any():
        raise UnsupportedModelError(f"Its steps reject every number in {name!r}.")

    buckets = prober.compute_bucket_indices(result, input_indices)[is_usable]
    buckets = np.vstack([buckets, prober.compute_bucket_indices(null_result, input_indices)])
    state = BisectionState.from_grid(name, build_values, input_indices, grid[is_usable], buckets)
    state.exact_range = exact_range
    return state


def finish_bisections(prober: Prober, states: list[BisectionState]) -> None:
    """Narrow all columns' intervals to adjacent floats together, in at most 64 rounds.

    :param states: One for each numeric column. No two have a tree input in common.
    """
    while unfinished := [state for state in states if len(state.lower_bounds)]:
        # A call of the steps costs about the same for a few rows as for a full chunk.
        interval_count = max(len(state.lower_bounds) for state in unfinished)
        subinterval_count = min(max(PREDICTION_CHUNK_ROWS // interval_count, 2), _MAX_SUBINTERVALS)
        cuts = {state.name: state.compute_cut_points(subinterval_count) for state in unfinished}
        candidates = {
            state.name: state.build_values(_to_floats(cuts[state.name].ravel()))
            for state in unfinished
        }
        results = prober.probe_columns(candidates)
        for state in unfinished:
            state.narrow_intervals(prober, cuts[state.name], results[state.name])
            max_edge_count = _MAX_EDGES_PER_BUCKET * prober.count_buckets(state.input_indices)
            if len(state.lower_bounds) > max_edge_count:
                raise UnsupportedModelError(f"Its steps oscillate too often in {state.name!r}.")


def _list_grid_points(values: pd.Series, vocabularies: list[StepVocabulary]) -> np.ndarray:
    """List values across the reference's range, and those that a step may special-case."""
    counts = values.value_counts()
    distinct = np.sort(counts.index.to_numpy())
    quantiles = distinct[:: max(len(distinct) // _QUANTILE_POINT_COUNT, 1)]
    frequent = counts.index[:_FREQUENT_POINT_COUNT]
    observed = set(distinct.tolist())
    special = []
    for vocabulary in vocabularies:
        if not vocabulary.is_numeric:
            continue
        numbers = np.array(vocabulary.values, float).tolist()
        if vocabulary.is_sentinel or vocabulary.is_declared:
            special += numbers
        elif not observed.isdisjoint(numbers):
            special += [value for value in numbers if value in observed or value.is_integer()]
    return np.concatenate([quantiles, distinct[-1:], frequent, _FIXED_POINTS, special])


def _is_cyclic(inputs: np.ndarray) -> bool:
    """Return whether any input keeps reversing direction as the raw value grows, like a sine."""
    with np.errstate(invalid="ignore"):
        directions = np.sign(np.diff(inputs, axis=0))
    reversal_counts = (directions[1:] * directions[:-1] < 0).sum(axis=0)
    return bool((reversal_counts >= _MIN_CYCLE_REVERSALS).any())


def _to_ordered_integers(floats: np.ndarray) -> np.ndarray:
    """Map float64 to int64 so that order and adjacency are preserved. It is its own inverse."""
    bits = floats.view(np.int64)
    return bits ^ ((bits >> 63) & _MAGNITUDE_MASK)


def _to_floats(integers: np.ndarray) -> np.ndarray:
    return _to_ordered_integers(integers).view(np.float64)
