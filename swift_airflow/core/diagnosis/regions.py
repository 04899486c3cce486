"""Find the values that a column has in excess of its baseline: one value, or a range."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from swift_airflow.core.diagnosis.distributions import (
    NumericBaseline,
    compute_ks_distance,
    compute_ks_tolerance,
    find_round_number,
)
from swift_airflow.core.drift.redaction import SENTINELS

_MIN_EXCESS_FRACTION = 0.02  # Of a value inside the baseline range.
_MIN_SPIKE_RATIO = 2.5  # To the next largest excess. Rounding or a swap raises many values alike.
_MIN_MISSING_ROWS = 3  # Beyond a cap: the rows that would be there if it were a default value.
_MAX_REMAINDER_DISTANCE = 0.25  # The other rows may be this far from the baseline, as in a season.
_MIN_PRECISION = 0.75  # The fraction of a range's rows that must be in excess.
_MIN_EXPLAINED_FRACTION = 0.6  # Of the distance from the baseline.
_MIN_RANGE_FRACTION = 0.04  # Of the rows, unless they are outside the baseline range.
_MIN_OUTSIDE_FRACTION = 0.8  # Of the rows outside the baseline range, those with one value.
_EDGE_COUNT = 100
_BOUND_SIGNS: dict[Literal["cap", "floor"], int] = {"cap": 1, "floor": -1}


@dataclass(frozen=True)
class PointMass:
    """A value that replaced others: all beyond it for a "cap" or a "floor", and otherwise any."""

    value: float
    kind: Literal["default", "cap", "floor"]
    fraction: float  # Of the values that are not null.
    baseline_fraction: float


@dataclass(frozen=True)
class ExcessRange:
    """Inclusive bounds, where None is no bound. With `is_negated`, the values outside them."""

    lower: float | None
    upper: float | None
    is_negated: bool = False


def detect_point_mass(
    values: np.ndarray, shared_values: Sequence[float], baseline: NumericBaseline
) -> PointMass | None:
    """Find the one value whose excess explains the change of the finite `values`.

    :param shared_values: The exact values. Other ties may be a result of rounding.
    """
    candidates = np.intersect1d(shared_values, values)
    if not len(candidates):
        return None
    fractions = np.array([np.mean(values == value) for value in candidates])
    outside = values[(values < baseline.minimum) | (values > baseline.maximum)]
    masses = np.array([baseline.compute_masses(value) for value in candidates])
    excesses = fractions - masses.mean(axis=1)
    is_outside = np.array(
        [np.sum(outside == value) for value in candidates]
    ) > _MIN_OUTSIDE_FRACTION * len(outside)
    is_outside &= baseline.is_outside(outside)
    index = int((excesses + is_outside).argmax())
    value, fraction = float(candidates[index]), float(fractions[index])
    mass = PointMass(value, "default", fraction, float(masses[index].mean()))
    others = values[values != value]
    error = baseline.compute_errors(candidates[[index]])[0]
    expected = baseline.values[np.abs(baseline.values - value) > error]
    next_largest_excess = np.delete(excesses, index).max(initial=0)
    if is_outside[index]:
        # A sentinel is a default in any season, unless coarse rounding produced it.
        is_sentinel = value in SENTINELS and (
            abs(value) > 1 or excesses[index] > next_largest_excess / 2
        )
        return mass if is_sentinel or _is_similar(others, expected, baseline) else None
    baseline_mass = float(np.quantile(masses[index], 0.9))
    noise = 3 * np.sqrt(max(baseline_mass, 1 / len(values)) * (1 - baseline_mass) / len(values))
    if (
        fraction - baseline_mass < max(_MIN_EXCESS_FRACTION, noise)
        or len(outside) > fraction * len(values) / 2
    ):
        return None
    for kind, sign in _BOUND_SIGNS.items():
        beyond = np.mean(sign * (baseline.values - value) > error)
        is_bound = not (sign * (others - value) > 2 * error).any()
        is_moved_mass = excesses[index] / 6 < beyond < 4 * excesses[index]
        is_bound &= beyond * len(others) >= _MIN_MISSING_ROWS
        # A shift moves the zeros of a sparse column to its new minimum too.
        is_bound &= sign > 0 or baseline.compute_masses(baseline.minimum).mean() < 0.8 * beyond
        truncated = expected[sign * (expected - value) < 0]
        if is_bound and is_moved_mass and _is_similar(others, truncated, baseline):
            return replace(mass, kind=kind)
    is_spike = excesses[index] > _MIN_SPIKE_RATIO * next_largest_excess
    is_main_change = excesses[index] > max(
        baseline.compute_distance(values) / 2, baseline.period_spike
    )
    return mass if is_spike and is_main_change and _is_similar(others, expected, baseline) else None


def find_excess_range(values: np.ndarray, baseline: NumericBaseline) -> ExcessRange | None:
    """Find a range in which most of the finite `values` are in excess, if the rest are intact."""
    ordered = np.sort(values)
    distinct = np.unique(ordered)
    # The candidate boundaries follow quantiles, the widest gaps and the baseline's bounds.
    starts = np.searchsorted(distinct, ordered[:: max(len(ordered) // _EDGE_COUNT, 1)])
    widest = np.argsort(-np.diff(distinct), kind="stable")[:5] + 1
    bounds = [
        distinct.searchsorted(baseline.minimum),
        distinct.searchsorted(baseline.maximum, "right"),
    ]
    starts = np.unique(np.concatenate([starts, widest, bounds]))
    starts = starts[(starts > 0) & (starts < len(distinct))]
    edges = distinct[starts - 1] / 2 + distinct[starts] / 2
    current = np.concatenate([[0], np.searchsorted(ordered, edges) / len(ordered), [1]])
    expected = np.concatenate([[0], baseline.compute_cdf(edges), [1]])
    # A range gains only where `_MIN_PRECISION` of its rows are in excess.
    gains = current - expected / (1 - _MIN_PRECISION)
    inside = np.triu(gains - gains[:, None], 1)
    outside = np.triu(gains[-1] - inside, 1)
    outside[0] = outside[:, -1] = 0
    is_negated = bool(outside.max() > inside.max() + _MIN_EXCESS_FRACTION)
    scores = outside if is_negated else inside
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    if scores[first, last] <= 0:
        return None

    def get_bound(index: int) -> float | None:
        if not 0 < index <= len(starts):
            return None
        return find_round_number(distinct[starts[index - 1] - 1], distinct[starts[index - 1]])

    lower, upper = get_bound(int(first)), get_bound(int(last))
    limits = np.concatenate([[-np.inf], edges, [np.inf]])
    is_excess = ((values > limits[first]) & (values < limits[last])) != is_negated
    remainder = values[~is_excess]
    distance = baseline.compute_distance(values)
    is_main_change = is_excess.mean() > max(_MIN_EXPLAINED_FRACTION * distance, _MIN_RANGE_FRACTION)
    is_main_change |= baseline.is_outside(values[is_excess]) and baseline.matches(values)
    if is_main_change and len(remainder) and baseline.matches(remainder):
        return ExcessRange(lower, upper, is_negated)
    return None


def find_impossible_bound(bound: float, extreme: float, baseline: NumericBaseline) -> float:
    """Find a threshold between the baseline's `bound` and `extreme`, which valid values respect."""
    margin = (baseline.maximum - baseline.minimum) / 2
    limit = bound + margin if extreme > bound else bound - margin
    if extreme < bound and bound >= 0:
        limit = max(limit, bound / 3)
    if limit == bound or not min(bound, extreme) < limit < max(bound, extreme):
        return bound
    is_above = extreme > bound
    outer = min(extreme, limit + margin) if is_above else max(extreme, limit - abs(limit) / 2)
    return find_round_number(*sorted([limit, outer]))


def _is_similar(values: np.ndarray, expected: np.ndarray, baseline: NumericBaseline) -> bool:
    if not len(values) or not len(expected):
        return True
    distance = compute_ks_distance(values, expected, baseline.compute_errors(values))
    tolerance = max(_MAX_REMAINDER_DISTANCE, 1.5 * baseline.period_distance)
    return distance <= tolerance + compute_ks_tolerance(len(values)) / 2
