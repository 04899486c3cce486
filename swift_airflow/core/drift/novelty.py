"""Measure how unlikely a period's quantiles are among those of the periods before it.

A column of codes or counts takes few values. Another unit or an offset moves it between them,
although its mean and its spread may stay within their usual variation.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from swift_airflow.core.drift.policy import RECENT_PERIODS
from swift_airflow.core.drift.quantization import NULL_CODE, Quantizer
from swift_airflow.core.drift.statistics import PROFILE_SIZE, PeriodStatistics
from swift_airflow.core.drift.summarizer import BatchSummarizer
from swift_airflow.core.kernels import kernel
from swift_airflow.core.stats.thresholds import MIN_PERIODS

_MIN_LIKELIHOOD = 0.002  # That of a value which no earlier quantile had.
_TABLE_SIZE = 2**14  # Above the range of a number's codes, so that no two share an index.


class NoveltyEstimator:
    """Computes the novelty of the most important numeric features, which `columns` lists."""

    def __init__(self, summarizer: BatchSummarizer) -> None:
        layout, binning = summarizer.layout, summarizer.binning
        features = np.array(binning.dependence_features, int)
        self.columns = features[~layout.is_categorical[features]]
        self._layout = layout
        self._quantizer = Quantizer(
            binning.quantizer.centres[self.columns], binning.quantizer.scales[self.columns]
        )
        self._codes: WeakKeyDictionary[PeriodStatistics, np.ndarray] = WeakKeyDictionary()

    def compute_novelties(
        self, periods: Sequence[PeriodStatistics], is_baseline: np.ndarray
    ) -> np.ndarray:
        """Return each period's mean negative log-likelihood, or NaN, (periods, `columns`).

        :param periods: With the evaluated one last.
        :param is_baseline: (periods - 1, all columns)
        """
        codes = np.array([self._encode_profiles(period) for period in periods])
        is_included = codes[..., 0] >= 0
        is_included[:-1] &= is_baseline[:, self.columns]
        novelties = np.full(is_included.shape, np.nan)
        counts = np.zeros(_TABLE_SIZE, np.int32)
        for column in np.flatnonzero(is_included[-1]).tolist():
            indices = np.flatnonzero(is_included[:, column])
            _scan_periods(codes, indices, column, counts, novelties)
        return novelties

    def _encode_profiles(self, period: PeriodStatistics) -> np.ndarray:
        """Return each quantile's index in the table of counts, or -1, (`columns`, profile)."""
        if period not in self._codes:
            profiles = self._layout.align(period.profiles[0], period.layout)[self.columns]
            codes = self._quantizer.encode(profiles.T).T
            indices = np.where(codes == NULL_CODE, -1, codes + _TABLE_SIZE // 2)
            self._codes[period] = np.ascontiguousarray(indices, np.int16)
        return self._codes[period]


@kernel
def _scan_periods(
    codes: np.ndarray, periods: np.ndarray, column: int, counts: np.ndarray, out: np.ndarray
) -> None:
    """Write each period's novelty against the `RECENT_PERIODS` before it. `counts` ends as 0."""
    for index, period in enumerate(periods):
        if index >= MIN_PERIODS:
            weight = 1 / (min(index, RECENT_PERIODS) * PROFILE_SIZE)
            likelihood = 1.0
            for code in codes[period, column]:
                # The adjacent codes count too, since another reference's grid rounds differently.
                count = counts[code - 1] + counts[code] + counts[code + 1]
                likelihood *= count * weight + _MIN_LIKELIHOOD
            out[period, column] = -np.log(likelihood) / (2 * PROFILE_SIZE)
        for code in codes[period, column]:
            counts[code] += 1
        if index >= RECENT_PERIODS:
            for code in codes[periods[index - RECENT_PERIODS], column]:
                counts[code] -= 1
    counts[:] = 0
