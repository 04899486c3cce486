"""The nycflights13 data as raw model inputs, and helpers that compare predictions on it."""

from functools import cache

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.flights import read_table
from tests.support import compute_margins

NUMERIC_COLUMNS = ["dep_delay", "distance", "hour"]
CATEGORICAL_COLUMNS = ["carrier", "origin", "dest"]
CATBOOST_OPTIONS = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


@cache
def _sample_flights():
    flights = read_table("flights.csv.zip")
    rows = flights.dropna(subset="arr_delay").sample(8000, random_state=0).reset_index(drop=True)
    rows = rows.astype(dict.fromkeys([*CATEGORICAL_COLUMNS, "tailnum"], object))
    rng = np.random.default_rng(0)
    for name in ("dep_delay", "carrier"):
        rows[name] = rows[name].mask(rng.random(len(rows)) < 0.03)
    return rows


def load_flights(split, columns=(*NUMERIC_COLUMNS, *CATEGORICAL_COLUMNS)):
    """Return the features and arrival delays of the "train", "reference" or "day" split."""
    span = {"train": slice(3000), "reference": slice(3000, 7000), "day": slice(7000, None)}[split]
    rows = _sample_flights().iloc[span].reset_index(drop=True)
    return rows[list(columns)].copy(), rows.arr_delay


def build_preprocessor(encoder=None, **options):
    """Impute and scale the numeric columns; impute and encode the categorical ones."""
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categorical = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    return ColumnTransformer(
        [("numeric", numeric, NUMERIC_COLUMNS), ("categorical", categorical, CATEGORICAL_COLUMNS)],
        **options,
    )


def inject_edge_cases(X):
    """Return a copy with nulls, unseen categories and numbers far outside the reference."""
    X = X.copy()
    for offset, name in enumerate(X.columns):
        rows = X.index[offset::17]
        if X[name].dtype == object:
            X.loc[rows[::2], name] = "never seen"
        else:
            X[name] = X[name].astype(float)
            X.loc[rows[::2], name] = X[name] * 7.3 + 0.11
        X.loc[rows[1::2], name] = np.nan
    return X


def predict_with_monitor(monitor, X):
    """Compute the predictions of a fitted monitor's forest, (rows, outputs)."""
    return monitor.reference_.model.objective.predict(compute_margins(monitor, X))


def predict_with_estimator(model, X):
    """Compute the estimator's predictions, (rows, outputs)."""
    if not hasattr(model, "predict_proba"):
        return model.predict(X).reshape(-1, 1)
    probabilities = model.predict_proba(X)
    return probabilities[:, 1:] if probabilities.shape[1] == 2 else probabilities


def assert_exact(monitor, model, X):
    assert monitor.reference_.model.is_exact
    expected = predict_with_estimator(model, X)
    tolerance = 1e-5 * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(predict_with_monitor(monitor, X), expected, rtol=0, atol=tolerance)
