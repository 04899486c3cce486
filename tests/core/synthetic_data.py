"""Synthetic daily orders, a model trained on them, and a monitor fitted to the first 28 days."""

from datetime import date, timedelta
from functools import cache

import lightgbm as lgb
import numpy as np
import pandas as pd

from swift_airflow import SWIFTMonitor

FIRST_DAY = date(2026, 1, 5)
REFERENCE_DAYS = range(28)
REGIONS = ["north", "south", "east", "west"]
FEATURES = ["amount", "items", "weight", "warmth", "region", "week", "weekday"]


def get_date(index):
    return FIRST_DAY + timedelta(index)


def make_orders(index, row_count=None, seed=0):
    """Weekends have half the rows, warmth has a trend, and amount, items and weight correlate."""
    rng = np.random.default_rng([seed, index])
    day = get_date(index)
    count = row_count or (400 if day.weekday() > 4 else 800)
    size = rng.normal(size=count)
    return pd.DataFrame(
        {
            "amount": np.exp(3 + 0.5 * size + rng.normal(0, 0.25, count)),
            "items": 10 + 2 * size + rng.normal(size=count),
            "weight": 20 + 3 * size + rng.normal(0, 2, count),
            "warmth": 5 + 0.12 * index + rng.normal(0, 0.7) + rng.normal(0, 4, count),
            "region": pd.Categorical(rng.choice(REGIONS, count, p=[0.5, 0.25, 0.15, 0.1]), REGIONS),
            "week": day.isocalendar().week,
            "weekday": day.weekday(),
            "version": rng.choice(["1.0", "1.1"], count),
            "day": day.isoformat(),
        }
    )


@cache
def train_model():
    rows = pd.concat([make_orders(index, 60, seed=1) for index in range(200)])
    target = 2 * np.log(rows.amount) + rows["items"] / 3 + rows.weight / 5 + rows.warmth / 5
    target += (rows.region == "south") + np.sin(rows.week / 2) + (rows.weekday > 4)
    regressor = lgb.LGBMRegressor(n_estimators=60, num_leaves=15, verbose=-1, n_jobs=1)
    return regressor.fit(rows[FEATURES], target)


def fit_monitor(transform=lambda index, rows: rows, **settings):
    reference = pd.concat([transform(index, make_orders(index)) for index in REFERENCE_DAYS])
    return SWIFTMonitor(train_model(), **settings).fit(reference, periods=reference.day)


def replay_days(monitor, days, transform=lambda index, rows: rows, history=()):
    """Test each day with the earlier results as its history, and return the new results."""
    results = list(history)
    for index in days:
        rows = transform(index, make_orders(index))
        results.append(monitor.test(rows, day=get_date(index), history=results))
    return results[len(history) :]


def replace_fraction(rows, fraction, **values):
    """Set the columns to `values` in the first `fraction` of the rows."""
    mask = np.arange(len(rows)) < fraction * len(rows)
    return rows.assign(**{name: rows[name].mask(mask, value) for name, value in values.items()})
