"""Monitoring setups, each with a model, a reference, clean days, and faults to inject.

This module also runs in the peers' environment, which has no LightGBM.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import flights
from benchmarks.flights import ColumnFault, load_flights

_DELAY_FEATURES = ["dep_delay", *flights.FEATURES[:8]]
_DELAY_FAULTS: dict[str, ColumnFault] = {
    "delay null": ("dep_delay", lambda minutes: minutes * np.nan),
    "delay 0": ("dep_delay", lambda minutes: minutes * 0),
    "delay in seconds": ("dep_delay", lambda minutes: minutes * 60),
    "delay in hours": ("dep_delay", lambda minutes: minutes / 60),
    "distance in metres": ("distance", lambda miles: miles * 1609),
    "distance in km": flights.FAULTS["distance in km"],
    "departure time as hours": flights.FAULTS["departure time as hours"],
    "carrier stuck": flights.FAULTS["carrier stuck"],
    "seats null": flights.FAULTS["seats null"],
    "arrival time 0": flights.FAULTS["arrival time 0"],
}
_PAYMENT_FAULTS: dict[str, ColumnFault] = {
    "amount in cents": ("amount", lambda amount: amount * 100),
    "amount null": ("amount", lambda amount: amount * np.nan),
    "hour in another time zone": ("hour", lambda hour: (hour + 8) % 24),
    "account age in years": ("account_days", lambda age: age / 365),
    "distance in metres": ("distance_km", lambda km: km * 1000),
    "attempts stuck": ("attempts", lambda attempts: attempts * 0),
    "merchant stuck": ("merchant", lambda merchant: merchant * 0 + 3),
}


@dataclass
class Setup:
    model: Any  # A fitted XGBoost or LightGBM estimator.
    reference: pd.DataFrame
    periods: pd.Series  # The period of each reference row.
    days: list[pd.DataFrame]  # The monitored periods, without faults.
    faults: dict[str, ColumnFault]


def split_by_day_of_year(frame: pd.DataFrame, rotation: int = 0) -> list[pd.DataFrame]:
    """Split into training, reference and monitored rows, by (day of year + rotation) % 3."""
    return [frame[(frame.day_of_year + rotation) % 3 == remainder] for remainder in range(3)]


def build_flights_backtest(rotation: int = 0) -> Setup:
    """Use every third day of the year for each of training, reference and monitoring."""
    return _build_flights_setup(split_by_day_of_year(load_flights(), rotation))


def build_heavy_tailed(reference_start: int = 60) -> Setup:
    """Add the departure delay, a heavy-tailed feature that dominates the model.

    Training has 8 weeks, the reference 4, and monitoring 12.

    :param reference_start: The reference's first day of the year.
    """
    frame = load_flights()
    offsets = frame.day_of_year - reference_start
    day_ranges = [(-56, 0), (0, 28), (28, 112)]
    splits = [frame[offsets.between(start, stop, inclusive="left")] for start, stop in day_ranges]
    return _build_flights_setup(splits, _DELAY_FEATURES, _DELAY_FAULTS)


def build_small_days(rotation: int = 0) -> Setup:
    """Subsample the reference and the monitored days to about 100 rows a day."""
    training, *other_splits = split_by_day_of_year(load_flights(), rotation)
    samples = [split.sample(frac=0.11, random_state=rotation) for split in other_splits]
    return _build_flights_setup([training, *samples])


def build_few_periods(rotation: int = 0, first_index: int = 5) -> Setup:
    """Reduce the reference to 10 days: every 12th of its days, from `first_index` on."""
    training, reference, monitored = split_by_day_of_year(load_flights(), rotation)
    dates = reference.date.unique()[first_index::12][:10]
    return _build_flights_setup([training, reference[reference.date.isin(dates)], monitored])


def build_weekly(seed: int = 0) -> Setup:
    """Draw random weeks of the year: 16 for training, 20 for the reference, and 16 to monitor."""
    frame = load_flights()
    frame = frame.assign(week=(frame.day_of_year - 1) // 7)
    week_splits = np.split(np.random.default_rng(seed).permutation(52), [16, 36])
    splits = [frame[frame.week.isin(weeks)] for weeks in week_splits]
    return _build_flights_setup(splits, period_column="week")


def build_regression(rotation: int = 0) -> Setup:
    """Predict the arrival delay in minutes with LightGBM."""
    import lightgbm

    model = lightgbm.LGBMRegressor(min_child_samples=200, verbose=-1, random_state=0)
    splits = split_by_day_of_year(load_flights(), rotation)
    return _build_flights_setup(splits, model=model, label_column="arr_delay")


def build_payments(
    row_count: int = 1_000_000, reference_day_count: int = 14, day_count: int = 20, seed: int = 0
) -> Setup:
    """Generate card payments, with `row_count` rows a day, and train a fraud model on them."""
    import lightgbm

    training = pd.concat([_make_payments(index, 5000, seed) for index in range(1000, 1014)])
    risk = (
        0.5 * np.log(training.amount)
        + 0.6 * np.cos(training.hour / 24 * 2 * np.pi)
        - training.account_days / 900
        + 0.4 * np.log1p(training.distance_km)
        + 0.5 * training.attempts
        + 0.6 * (training.merchant % 4 == 0)
    )
    is_fraud = risk + np.random.default_rng(seed).logistic(size=len(risk)) > 4
    model = lightgbm.LGBMClassifier(n_estimators=50, num_leaves=15, verbose=-1)
    model.fit(training, is_fraud)
    reference = pd.concat(
        [_make_payments(index, row_count, seed) for index in range(reference_day_count)],
        ignore_index=True,
    )
    periods = pd.Series(np.repeat(np.arange(reference_day_count), row_count))
    day_indices = range(reference_day_count, reference_day_count + day_count)
    days = [_make_payments(index, row_count, seed) for index in day_indices]
    return Setup(model, reference, periods, days, _PAYMENT_FAULTS)


def _build_flights_setup(
    splits: Sequence[pd.DataFrame],
    features: list[str] = flights.FEATURES,
    faults: dict[str, ColumnFault] = flights.FAULTS,
    model: Any = None,
    label_column: str = "late",
    period_column: str = "date",
) -> Setup:
    training, reference, monitored = splits
    model = (model or flights.build_classifier()).fit(training[features], training[label_column])
    days = [rows[features] for _, rows in monitored.groupby(period_column)]
    return Setup(model, reference[features], reference[period_column], days, faults)


def _make_payments(day_index: int, row_count: int, seed: int) -> pd.DataFrame:
    """Generate one day, with a weekend effect, random daily effects and a heavy-tailed amount."""
    rng = np.random.default_rng([seed, day_index])
    effects = rng.standard_t(5, 5)
    is_weekend = day_index % 7 > 4
    return pd.DataFrame(
        {
            "amount": np.exp(rng.normal(3 + 0.06 * effects[0] + 0.2 * is_weekend, 1.3, row_count)),
            "hour": (rng.normal(14 + is_weekend + 0.2 * effects[1], 4, row_count) % 24).round(),
            "account_days": rng.gamma(1.5, 400 * np.exp(0.03 * effects[2]), row_count).round(),
            "distance_km": rng.pareto(2, row_count) * 8 * np.exp(0.05 * effects[3]),
            "attempts": rng.poisson(0.4 * np.exp(0.05 * effects[4]), row_count),
            "merchant": rng.integers(0, 12, row_count),
        }
    )
