"""Find the group or the interval in which the affected rows concentrate."""

from dataclasses import dataclass

import numpy as np

_MIN_AFFECTED_ROWS = 10
_MIN_AFFECTED_FRACTION = 0.8  # Of the affected rows.
_MAX_ROW_FRACTION = 0.7  # A location with most of the rows would contain most of any fault.
_MIN_CONTRAST = 0.3  # Between those two fractions.
_MIN_SIGMAS = 5  # Many locations are tried.
_MAX_GROUPS = 3
_MAX_SIZE_RATIO = 1.5


@dataclass(frozen=True)
class Concentration:
    """Some groups, or for an ordered key the first and the last of an interval."""

    groups: list[int]
    affected_fraction: float  # Of the affected rows, those in the groups.
    row_fraction: float  # Of all rows.

    @property
    def contrast(self) -> float:
        return self.affected_fraction - self.row_fraction

    def is_filled_by(self, fraction: float) -> bool:
        """Return whether an estimated `fraction` of all rows is about all of the groups' rows."""
        return 1 / _MAX_SIZE_RATIO < self.row_fraction / fraction < _MAX_SIZE_RATIO


def find_concentration(
    row_counts: np.ndarray, affected_counts: np.ndarray, is_ordered: bool = False
) -> Concentration | None:
    """Find a few groups, or consecutive ones if `is_ordered`, that have most affected rows.

    :param row_counts: (groups,)
    :param affected_counts: (groups,)
    """
    total = affected_counts.sum()
    if total < _MIN_AFFECTED_ROWS:
        return None
    affected = affected_counts / total
    rows = row_counts / row_counts.sum()
    gains = affected - rows
    if is_ordered:
        cumulative = np.append(0, np.cumsum(gains))
        stop = int((cumulative - np.minimum.accumulate(cumulative)).argmax())
        groups = np.arange(cumulative[: stop + 1].argmin(), stop)
    else:
        groups = np.argsort(-gains, kind="stable")[:_MAX_GROUPS]
        groups = groups[gains[groups] > gains.max() / 5]
    affected_fraction, row_fraction = float(affected[groups].sum()), float(rows[groups].sum())
    noise = np.sqrt(row_fraction * max(1 - row_fraction, 0) / total)
    if affected_fraction < _MIN_AFFECTED_FRACTION or row_fraction > _MAX_ROW_FRACTION:
        return None
    if affected_fraction - row_fraction < max(_MIN_CONTRAST, _MIN_SIGMAS * noise):
        return None
    members = groups[[0, -1]] if is_ordered else groups
    return Concentration(members.tolist(), affected_fraction, row_fraction)


def find_key_concentration(
    keys: np.ndarray, is_affected: np.ndarray, is_ordered: bool = False
) -> tuple[np.ndarray, Concentration] | None:
    """Group rows by `keys`, (rows,). Return the keys of the concentration, if there is one."""
    distinct, groups = np.unique(keys, return_inverse=True)
    found = find_concentration(np.bincount(groups), np.bincount(groups, is_affected), is_ordered)
    return (distinct[found.groups], found) if found else None
