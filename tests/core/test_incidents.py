"""Test each kind of incident against its definition."""

import numpy as np
import pytest

from swift_airflow.core.incidents import INCIDENTS, inject_incident, summarize_columns

ROW_COUNT = 4000
PRICE, COST, COUNT, CITY = range(4)


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    columns = [
        rng.normal(100, 10, ROW_COUNT).round(2),
        rng.normal(90, 10, ROW_COUNT),
        rng.integers(0, 10, ROW_COUNT).astype(float),
        rng.choice([0.0, 1.0, 2.0], ROW_COUNT, p=[0.3, 0.3, 0.4]),
    ]
    for column in columns:
        column.flags.writeable = False
    return columns


def inject(columns, index, incident):
    summary = summarize_columns(columns, [False, False, False, True])[index]
    return inject_incident(columns, index, incident, summary, np.random.default_rng(1))


@pytest.mark.parametrize(
    ("incident", "compute_expected", "fraction"),
    [
        ("unit", lambda price: price * 1.609, 1),
        ("offset", lambda price: price + price.std() / 2, 1),
        ("imputed", np.median, 0.5),
        ("capped", lambda price: np.percentile(price, 70), 0.3),
        ("outliers", lambda price: price * 100, 0.1),
        ("all_null", lambda _: np.nan, 1),
        ("partial_null", lambda _: np.nan, 0.3),
        ("default", lambda _: 0, 1),
        ("times_100", lambda price: price * 100, 1),
    ],
)
def test_changed_values(columns, incident, compute_expected, fraction):
    price = columns[PRICE]
    corrupted = inject(columns, PRICE, incident)[PRICE]
    is_changed = corrupted != price
    assert is_changed.mean() == pytest.approx(fraction, abs=0.025)
    expected = np.where(is_changed, compute_expected(price), price)
    np.testing.assert_allclose(corrupted, expected, atol=0.0051)


def test_noise_has_one_standard_deviation(columns):
    noise = inject(columns, COST, "noisy")[COST] - columns[COST]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 10), abs=0.5)
    assert (noise + columns[COST] != (noise + columns[COST]).round(6)).any()


@pytest.mark.parametrize(("incident", "fraction"), [("partial_join", 0.5), ("shuffled", 1)])
def test_joins_use_other_rows(columns, incident, fraction):
    corrupted = inject(columns, COST, incident)[COST]
    assert np.isin(corrupted, columns[COST]).all()
    assert (corrupted != columns[COST]).mean() == pytest.approx(fraction, abs=0.025)


def test_swap_uses_the_nearest_numeric_column(columns):
    swapped = inject(columns, PRICE, "swapped")
    assert swapped[PRICE] is columns[COST]
    assert swapped[COST] is columns[PRICE]
    assert set(inject(columns, COUNT, "swapped")) == {COUNT, COST}


@pytest.mark.parametrize("incident", ["unit", "offset", "noisy"])
@pytest.mark.parametrize(("index", "decimals"), [(PRICE, 2), (COUNT, 0)])
def test_values_keep_their_decimals(columns, incident, index, decimals):
    corrupted = inject(columns, index, incident)[index]
    np.testing.assert_array_equal(corrupted, corrupted.round(decimals))
    assert (corrupted != corrupted.round(decimals - 1)).any()


def test_single_precision_values_are_kept(columns):
    price = columns[PRICE].astype(np.float32).astype(float)
    assert np.isin(inject([price], 0, "shuffled")[0], price).all()
    offset = inject([price], 0, "offset")[0]
    np.testing.assert_array_equal(offset, offset.round(2).astype(np.float32))


def test_category_is_imputed_with_the_mode(columns):
    corrupted = inject(columns, CITY, "imputed")[CITY]
    assert set(corrupted[corrupted != columns[CITY]]) == {2}


@pytest.mark.parametrize("values", [[np.nan] * 3, [1, np.inf, np.nan], [1e308, -1e308, 0]])
def test_extreme_column_raises_no_warning(values):
    columns = [np.array(values, float)]
    with np.errstate(all="raise", under="ignore"):
        (summary,) = summarize_columns(columns, [False])
        assert not summary.supports_incident("swapped")
        for incident in filter(summary.supports_incident, INCIDENTS):
            inject_incident(columns, 0, incident, summary, np.random.default_rng(0))
