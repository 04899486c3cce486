"""Score each statistic of each column by its deviation from a forecast, given earlier periods.

score = (value - forecast) / scale, where the forecast is a moving level plus an optional weekday or
month effect, and the scale is the size of that forecast's errors on the baseline periods.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.forecast import score_forecast_errors
from swift_airflow.core.drift.statistics import compute_arcsine_sqrt


class Statistic(NamedTuple):
    """One statistic of a column.

    :param kind: The check that reports it.
    :param noise: Its standard error in a sample of one row.
    :param min_scale: The least variation that is assumed between periods.
    :param weight: Below 1 for a statistic whose errors have heavy tails on real data.
    :param is_quantile: Whether it can lie within a point mass, which it then leaves in one jump.
    :param size_slope: About how much it changes with the logarithm of the row count.
    """

    kind: str
    noise: float
    min_scale: float = 0.02
    weight: float = 1.0
    is_quantile: bool = False
    size_slope: float = 0.0


# By summary field. Locations are arcsinh((value - centre) / std), and fractions arcsin(sqrt(p)).
_LOCATIONS = {
    field.TRIMMED_MEAN: Statistic("shift", 0.7, weight=policy.WEAK_WEIGHT),
    field.LOWER_TAIL: Statistic("shift", 1.2, is_quantile=True),
    field.MIDDLE: Statistic("shift", 0.9, weight=policy.WEAK_WEIGHT, is_quantile=True),
    field.UPPER_TAIL: Statistic("shift", 1.2, is_quantile=True),
    field.MEAN: Statistic("shift", 0.9, weight=policy.WEAK_WEIGHT),
    field.MINIMUM: Statistic("range", 2.0, 0.15, size_slope=0.12),
    field.MAXIMUM: Statistic("range", 2.0, 0.15, size_slope=0.12),
}
_FRACTIONS = {
    field.MODE_FRACTION: Statistic("shape", 0.5),
    field.MAXIMUM_FRACTION: Statistic("shape", 0.5, weight=policy.WEAK_WEIGHT),
    field.NULL_FRACTION: Statistic("null", 0.5, 0.04),
    field.UNSEEN_FRACTION: Statistic("unseen", 0.5, 0.04),
    field.DECIMAL_FRACTION: Statistic("decimals", 0.5, 0.08),
}
STATISTICS = [
    *_LOCATIONS.values(),
    Statistic("stuck", 0.7, weight=policy.WEAK_WEIGHT),  # log(std)
    *_FRACTIONS.values(),
    Statistic(
        "shape", 0.5, weight=policy.WEAK_WEIGHT
    ),  # The highest score among the slots of one table,
    Statistic("shape", 0.5, weight=policy.WEAK_WEIGHT),  # and of the other.
    Statistic("shape", 0.7),  # The novelty of the quantiles.
    Statistic(
        "join", 1.0, 0.03, weight=policy.JOIN_WEIGHTS[0]
    ),  # The correlation with a regression on the others.
    Statistic(
        "join", 1.0, 0.03, weight=policy.JOIN_WEIGHTS[1]
    ),  # The agreement with the nearest rows.
    Statistic("conditional", 0.7, weight=policy.WEAK_WEIGHT),
]
_INDICES = range(len(STATISTICS))
TRIMMED_MEAN, _, _, _, MEAN, MINIMUM, MAXIMUM = _INDICES[:7]
SPREAD, MODE, CAP, NULLS, UNSEEN, DECIMALS = _INDICES[7:13]
SLOTS, _, NOVELTY, DEPENDENCE, AGREEMENT, CONDITIONAL = _INDICES[13:]
JOINS = [DEPENDENCE, AGREEMENT]  # They leave the column's own distribution unchanged.
SHIFTS = slice(SPREAD + 1)  # The locations and the spread, which a season moves.
# These are computed from all rows, and the others from a sample.
EXHAUSTIVE = [MINIMUM, MAXIMUM, NULLS]
WEIGHTS = np.array([statistic.weight for statistic in STATISTICS])

_NOISES = np.array([statistic.noise for statistic in STATISTICS])
_MIN_SCALES = np.array([statistic.min_scale for statistic in STATISTICS])
_IS_QUANTILE = np.array([statistic.is_quantile for statistic in STATISTICS])
_SIZE_SLOPES = np.array([statistic.size_slope for statistic in STATISTICS])
_MIN_POINT_MASS = 0.1  # Quantization alone can make a smaller one.
_MIN_RELATIVE_STD = 0.05  # Keeps the logarithm of a constant column's spread finite.


@dataclass(frozen=True, eq=False)
class Series:
    """The earlier periods and the evaluated one, which is last on the first axis of each array."""

    is_baseline: np.ndarray  # (periods, columns), without the evaluated period
    phases: np.ndarray  # (periods + 1,): the weekday or the month, from 0
    runs: np.ndarray  # (periods + 1,): equal for periods without a gap between them
    sample_sizes: np.ndarray  # (periods + 1, columns)

    def score(
        self,
        values: np.ndarray,
        statistics: slice | list[int],
        columns: np.ndarray | slice,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Score the last of `values`, (periods + 1, selected columns, selected statistics).

        :return: The signed scores, (columns, statistics); and the standardized forecast errors of
            the first statistic, (periods + 1, columns).
        """
        is_baseline = np.ascontiguousarray(self.is_baseline[:, columns])
        sizes = np.fmax(self.sample_sizes[:, columns], 1)
        weights = select_recent(is_baseline) + 1e-9
        usual_variances = (weights / sizes[:-1]).sum(axis=0) / weights.sum(axis=0)
        noises = _NOISES[statistics]
        min_scales = np.maximum(np.sqrt(usual_variances)[:, None] * noises, _MIN_SCALES[statistics])
        # A smaller sample than usual has noise that the baseline's errors do not include.
        excess_variances = np.maximum(1 / sizes[-1] - usual_variances, 0)[:, None] * noises**2
        log_ratios = np.log(sizes[-1] * usual_variances)
        excess_variances += (log_ratios[:, None] * _SIZE_SLOPES[statistics]) ** 2
        # Categories turn over slowly, which cannot be told from an onset.
        onset_periods = (
            0 if SLOTS in np.arange(len(STATISTICS))[statistics] else policy.ONSET_PERIODS
        )
        scores = np.zeros(values.shape[1:])
        errors = np.zeros(values.shape[:2])
        score_forecast_errors(
            np.ascontiguousarray(values.transpose(1, 2, 0), float),
            is_baseline,
            self.phases,
            self.runs,
            min_scales,
            excess_variances,
            (policy.PRIOR_SCALE * noises) ** 2,
            np.where(_IS_QUANTILE[statistics], policy.MAX_JUMP_SCORE, np.inf),
            onset_periods,
            scores,
            errors,
        )
        return scores, errors


def select_recent(is_baseline: np.ndarray, count: int = policy.RECENT_PERIODS) -> np.ndarray:
    """Keep each column's last `count` periods in a (periods, columns) mask."""
    return is_baseline & (np.cumsum(is_baseline[::-1], axis=0)[::-1] <= count)


def compute_masked_mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Average each column of (periods, columns) over its known values in `mask`, or give NaN."""
    mask = mask & np.isfinite(values)
    return np.where(mask, values, 0).sum(axis=0) / np.where(
        mask.any(axis=0), mask.sum(axis=0), np.nan
    )


def transform_summaries(summaries: np.ndarray, is_baseline: np.ndarray) -> np.ndarray:
    """Convert (periods + 1, columns, fields) to the statistics before `SLOTS`, on stable scales."""
    is_recent = select_recent(is_baseline)
    earlier = summaries[:-1]
    centres = compute_masked_mean(earlier[..., field.MIDDLE], is_recent)
    centres = np.where(
        np.isnan(centres), compute_masked_mean(earlier[..., field.MEAN], is_recent), centres
    )
    with np.errstate(invalid="ignore", over="ignore"):
        # The range gives a unit to a column that is mostly constant, or has no quantiles.
        widths = compute_masked_mean(
            earlier[..., field.MAXIMUM] - earlier[..., field.MINIMUM], is_recent
        )
        deviations = compute_masked_mean(earlier[..., field.STD], is_recent)
        units = np.where(np.isnan(deviations), widths / 6, np.fmax(deviations, widths / 100))
        units = np.where(units > 0, units, np.abs(centres) / 100 + 1e-3)
        # A column can vary far more between periods than within one, as air pressure does.
        variations = compute_masked_mean(np.abs(earlier[..., field.MIDDLE] - centres), is_recent)
        locations = summaries[..., list(_LOCATIONS)] - centres[:, None]
        locations /= np.fmax(units, 2 * variations)[:, None]
    spreads = np.log(summaries[..., [field.STD]] / units[:, None] + _MIN_RELATIVE_STD)
    fractions = summaries[..., list(_FRACTIONS)]
    fractions[..., 0] = np.maximum(fractions[..., 0], _MIN_POINT_MASS)
    decimal_scales = summaries[..., field.DECIMAL_SCALE]
    fractions[decimal_scales != decimal_scales[-1], -1] = np.nan
    locations = np.arcsinh(locations.clip(-1e30, 1e30))
    return np.concatenate([locations, spreads, compute_arcsine_sqrt(fractions)], axis=-1)


def score_given_others(
    errors: np.ndarray, correlations: np.ndarray, size_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Score each column's shift given the shifts of the others.

    :param errors: Standardized forecast errors of the means, (periods + 1, columns).
    :param correlations: Between the columns within a period. They stabilize the covariance between
        periods, which has few observations.
    :param size_ratio: The period's row count / the usual one. A smaller sample has more noise.
    :return: The conditional scores, and the fraction of each shift that the others do not explain.
    """
    earlier = errors[:-1]
    period_count, column_count = earlier.shape
    deviations = np.sqrt((earlier**2).mean(axis=0)) + 0.1
    prior = (0.9 * correlations + 0.1 * np.eye(column_count)) * deviations * deviations[:, None]
    precision = np.linalg.inv(earlier.T @ earlier + policy.CORRELATION_PRIOR_PERIODS * prior)
    residuals = errors @ precision / np.diag(precision)
    correction = 1 + (policy.SMALL_SAMPLE_CORRECTION + column_count / 2) / period_count
    sizes = np.sort(np.abs(residuals[:-1]), axis=0)
    scales = np.maximum(
        np.sqrt((sizes**2).mean(axis=0)) * correction, sizes[-2] / policy.RECURRING_SCORE
    )
    unexplained = np.abs(residuals[-1]) / np.maximum(np.abs(errors[-1]), 1e-9)
    # A small shift has nothing to explain, and its ratio is noise.
    unexplained = np.where(np.abs(errors[-1]) > 2, unexplained.clip(0, 1), 1)
    return residuals[-1] / np.hypot(scales, max(1 - size_ratio, 0.15)), unexplained


def combine_scores(scores: np.ndarray) -> np.ndarray:
    """Return the root sum of squares of each column's largest scores, (columns, statistics)."""
    largest = np.sort(scores, axis=1)[:, -policy.COMBINED_STATISTIC_COUNT :]
    return np.sqrt((largest**2).sum(axis=1))
