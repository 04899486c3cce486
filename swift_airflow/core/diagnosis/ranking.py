"""Score each row by how little one of its values agrees with its other columns."""

from collections.abc import Sequence

import numpy as np

from swift_airflow.core.drift.dependence import DependenceModel, evaluate_basis
from swift_airflow.core.drift.statistics import PeriodStatistics
from swift_airflow.core.reference import Reference

PROBE_FRACTION = 0.5  # Of the affected rows. So many top-ranked rows are precise enough to locate.

_RIDGE = 0.003  # As a fraction of each term's variance.
_MAX_PERIODS = 56


class DisagreementScorer:
    """Compares a row's likelihood given its other columns with that of a random value.

    :param feature: An index into the used features.
    :param sample_codes: (rows, used features): a quantized sample of the period, for its ranks.
    """

    def __init__(self, reference: Reference, feature: int, sample_codes: np.ndarray) -> None:
        baseline = reference.drift
        excluded = {period.label for period in baseline.excluded_periods}
        periods = [item for label, item in baseline.periods.items() if label not in excluded]
        periods = [item for item in periods if item.covariance] or [baseline.pooled]
        model = DependenceModel(reference.summarizer.layout, periods[-_MAX_PERIODS:], ())
        self._columns, functions, covariance = model.get_terms()
        self._tables = {}
        for column in np.unique(self._columns).tolist():
            codes = sample_codes[:, column]
            basis = evaluate_basis(codes, reference.summarizer.category_hashes.get(column))
            zeros = np.zeros(len(codes))
            terms = np.array([basis.get(key, zeros) for key in functions[self._columns == column]])
            distinct, rows = np.unique(codes, return_index=True)
            self._tables[column] = distinct, (terms.T - terms.mean(axis=1))[rows]
        covariance = covariance + np.diag(_RIDGE * np.diag(covariance) + 1e-4)
        self._is_own = self._columns == feature
        own = np.ix_(self._is_own, self._is_own)
        precision = np.linalg.inv(covariance)
        self._residual_precision = precision[own]
        self._residual_weights = precision[:, self._is_own] @ np.linalg.inv(precision[own])
        self._marginal_precision = np.linalg.inv(covariance[own])

    def score_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return twice the log-likelihood ratio, up to a constant. Higher is more suspicious."""
        terms = np.zeros((len(codes), len(self._columns)))
        for column, (distinct, table) in self._tables.items():
            rows = np.searchsorted(distinct, codes[:, column]).clip(max=len(distinct) - 1)
            terms[:, self._columns == column] = table[rows]
        residuals = terms @ self._residual_weights
        own = terms[:, self._is_own]
        conditional = (residuals @ self._residual_precision * residuals).sum(axis=1)
        return conditional - (own @ self._marginal_precision * own).sum(axis=1)


def estimate_unrelated_fraction(
    period: PeriodStatistics, baseline_periods: Sequence[PeriodStatistics], feature: int
) -> float:
    """Estimate the fraction of rows whose value is independent of their other columns.

    Such rows reduce the column's correlation with its prediction in proportion to their number.
    """
    periods = [item for item in baseline_periods if item.covariance][-_MAX_PERIODS:]
    if not periods or period.covariance is None:
        return 0.0
    model = DependenceModel(period.layout, periods, ())
    *baseline_scores, current = np.tanh(
        [model.score_period(item)[feature] for item in [*periods, period]]
    )
    expected = float(np.median(np.nan_to_num(baseline_scores)))
    return float(np.clip(1 - current / expected, 0, 1)) if expected > 0.1 and current < 1 else 0.0
