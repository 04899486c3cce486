"""Measure how well the other columns predict each column, within a period.

A number enters through piecewise-linear functions of its rank in the period, and a category through
indicators of its slots, so a shift of a whole column changes nothing. A ridge regression is solved
from the baseline periods' covariance matrices. A column that is joined to the wrong rows, or is
noisy, loses its correlation with that prediction.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from swift_airflow.core.drift.neighbours import compute_neighbour_agreements
from swift_airflow.core.drift.quantization import NULL_CODE, SLOT_COUNT
from swift_airflow.core.drift.statistics import ColumnLayout, Covariance, PeriodStatistics

MAX_COLUMNS = 32  # The most important ones. The cost is quadratic in their number.

_MAX_ROWS = 4000
_MAX_TERMS = 128
_RANK_KNOTS = np.array([-1 / 3, 1 / 3])  # On ranks from -1 to 1.
_NULL_FUNCTION = SLOT_COUNT
_FUNCTION_COUNT = SLOT_COUNT + 1
_MIN_INDICATOR_FRACTION = 0.015  # A rarer indicator costs storage, and predicts few rows.
_RIDGE = 0.005  # As a fraction of each term's variance.
_MAX_CORRELATION = 0.999


def compute_covariance(
    codes: np.ndarray, columns: Sequence[int], category_hashes: Mapping[int, np.ndarray]
) -> Covariance | None:
    """Compute the covariance of the basis functions of `columns`, given most important first.

    :param codes: A quantized sample, (rows, used features).
    """
    codes = codes[:: -(-len(codes) // _MAX_ROWS)]
    terms: list[np.ndarray] = []
    keys: list[tuple[int, int]] = []
    for column in columns:
        functions = evaluate_basis(codes[:, column], category_hashes.get(column))
        if len(terms) + len(functions) <= _MAX_TERMS:
            terms += functions.values()
            keys += [(column, function) for function in functions]
    if len(terms) < 2:
        return None
    basis = np.array(terms, np.float32)
    basis -= basis.mean(axis=1, keepdims=True)
    matrix = basis @ basis.T / len(codes)
    term_columns, term_functions = np.array(keys, np.int32).T
    upper_triangle = matrix[_get_triangle_indices(len(terms))].astype(np.float16)
    compared = np.array(columns, np.int32)
    is_categorical = np.isin(compared, list(category_hashes))
    agreements = compute_neighbour_agreements(codes[:, compared], is_categorical)
    return Covariance(term_columns, term_functions, upper_triangle, compared, agreements)


class DependenceModel:
    """A regression of each column on the others, fitted to some periods.

    :param excluded: The columns that are neither predicted nor used to predict.
    """

    def __init__(
        self, layout: ColumnLayout, periods: Sequence[PeriodStatistics], excluded: Sequence[int]
    ) -> None:
        self._layout = layout
        self.is_excluded = np.isin(np.arange(len(layout.names)), excluded)
        self._scores: WeakKeyDictionary[PeriodStatistics, np.ndarray] = WeakKeyDictionary()
        keys = np.unique(np.concatenate([self._get_term_keys(period) for period in periods]))
        self._keys = keys[(keys >= 0) & ~np.isin(keys // _FUNCTION_COUNT, excluded)]
        self._term_columns = self._keys // _FUNCTION_COUNT
        weights = [min(period.row_count, _MAX_ROWS) for period in periods]
        pooled = np.zeros((len(self._keys), len(self._keys)))
        for period, weight in zip(periods, weights, strict=True):
            pooled += weight / sum(weights) * self._expand_matrix(period)
        self._pooled = pooled
        self._targets, self._predictors = _fit_regressions(pooled, self._term_columns, sum(weights))

    def score_period(self, period: PeriodStatistics) -> np.ndarray:
        """Return Fisher's z of each column's correlation with its prediction, or NaN."""
        if period not in self._scores:
            matrix = self._expand_matrix(period)
            projected = matrix @ self._targets
            covariances = self._sum_by_column(self._predictors * projected)
            variances = self._sum_by_column(self._targets * projected)
            variances *= self._sum_by_column(self._predictors * (matrix @ self._predictors))
            correlations = covariances / np.sqrt(np.where(variances > 1e-12, variances, np.nan))
            self._scores[period] = np.arctanh(_MAX_CORRELATION * correlations.clip(-1, 1))
        return self._scores[period]

    def get_rank_correlations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric columns, and their Spearman correlation matrix."""
        is_rank = self._keys % _FUNCTION_COUNT == 0
        is_rank &= ~self._layout.is_categorical[self._term_columns] & (np.diag(self._pooled) > 0)
        matrix = self._pooled[np.ix_(is_rank, is_rank)]
        deviations = np.sqrt(np.diag(matrix))
        return self._term_columns[is_rank], matrix / deviations / deviations[:, None]

    def get_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each term's column and function index, and the terms' covariance matrix."""
        return self._term_columns, self._keys % _FUNCTION_COUNT, self._pooled

    def find_partners(self, column: int) -> list[int]:
        """List the columns that predict `column`, the most strongly correlated first."""
        deviations = np.sqrt(np.diag(self._pooled)) + 1e-9
        is_own = self._term_columns == column
        correlations = self._pooled[is_own] / deviations / deviations[is_own, None]
        strengths = np.where(is_own, 0, np.abs(correlations).max(axis=0, initial=0))
        order = np.argsort(-strengths, kind="stable")
        order = order[strengths[order] > strengths.max(initial=0) / 3]
        return list(dict.fromkeys(self._term_columns[order].tolist()))

    def _sum_by_column(self, products: np.ndarray) -> np.ndarray:
        sums = np.bincount(self._term_columns, products.sum(axis=0), len(self._layout.names))
        return sums.astype(float)

    def _get_term_keys(self, period: PeriodStatistics) -> np.ndarray:
        """Identify the period's terms in this layout. A column that it lacks gives a negative."""
        if period.covariance is None:
            return np.empty(0, int)
        columns = period.layout.find_columns(self._layout)[period.covariance.columns]
        return columns * _FUNCTION_COUNT + period.covariance.functions

    def _expand_matrix(self, period: PeriodStatistics) -> np.ndarray:
        """Return the period's matrix over this model's terms, with 0 for those that it lacks."""
        size = len(self._keys)
        matrix = np.zeros((size + 1, size + 1), np.float32)  # The last term collects the others.
        if period.covariance is not None and size:
            keys = self._get_term_keys(period)
            indices = np.searchsorted(self._keys, keys)
            indices[self._keys[np.minimum(indices, size - 1)] != keys] = size
            rows, columns = (indices[axis] for axis in _get_triangle_indices(len(keys)))
            values = period.covariance.upper_triangle.astype(np.float32)
            matrix[rows, columns] = matrix[columns, rows] = values
        return matrix[:size, :size]


@lru_cache(maxsize=64)  # Consecutive periods share a model, and each hour of the day has its own.
def fit_dependence_model(
    layout: ColumnLayout, periods: tuple[PeriodStatistics, ...], excluded: tuple[int, ...]
) -> DependenceModel:
    return DependenceModel(layout, periods, excluded)


def _fit_regressions(
    covariance: np.ndarray, term_columns: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of each column's canonical variates, and of their predictions.

    Both are (terms, terms), and a column's variates are at the indices of its own terms.
    """
    size = len(covariance)
    penalties = _RIDGE * np.diag(covariance) + 0.05 * size / row_count + 1e-4
    precision = np.linalg.inv(covariance + np.diag(penalties))
    targets = np.zeros((size, size), np.float32)
    predictors = np.zeros((size, size), np.float32)
    for column in np.unique(term_columns):
        own = slice(*np.searchsorted(term_columns, [column, column + 1]))
        # The precision matrix holds the regression of every block of terms on the others.
        coefficients = -precision[:, own] @ np.linalg.inv(precision[own, own])
        coefficients[own] = 0
        variances, axes = np.linalg.eigh(covariance[own, own])
        whitening = axes / np.sqrt(np.abs(variances) + 0.02 * variances.mean() + 1e-9)
        predicted = coefficients @ whitening
        r_squared, rotation = np.linalg.eigh(predicted.T @ covariance @ predicted)
        r_squared = r_squared.clip(1e-9, 0.98)
        # A variate is weighted by its signal-to-noise ratio, if it exceeds what chance explains.
        signal = np.maximum(1 - 2 * size / row_count / r_squared, 0)
        weights = rotation * np.sqrt(signal / (1 - r_squared))
        targets[own, own] = whitening @ weights
        predictors[:, own] = predicted @ weights
    return targets, predictors


def evaluate_basis(codes: np.ndarray, hashes: np.ndarray | None) -> dict[int, np.ndarray]:
    """Evaluate one column's basis functions on its rows, by function index."""
    is_null = codes == NULL_CODE
    values = codes[~is_null]
    if not len(values) or values.min() == values.max():
        return {}
    functions = {}
    if hashes is None:
        offsets = np.where(is_null, 0, codes - values.min())
        counts = np.bincount(offsets[~is_null])
        midranks = (2 * np.cumsum(counts) - counts) / len(values) - 1
        ranks = np.where(is_null, 0, midranks[offsets])
        functions = dict(enumerate([ranks, *np.abs(ranks - _RANK_KNOTS[:, None])]))
    else:
        slots = np.where(is_null, -1, hashes[np.where(is_null, 0, codes)] % SLOT_COUNT)
        fractions = np.bincount(slots[~is_null]) / len(codes)
        for slot in np.flatnonzero(fractions >= _MIN_INDICATOR_FRACTION).tolist():
            functions[slot] = slots == slot
    if 1 - len(values) / len(codes) >= _MIN_INDICATOR_FRACTION:
        functions[_NULL_FUNCTION] = is_null
    return functions


@cache
def _get_triangle_indices(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size)
