"""EdgeSearch, compared with np.searchsorted."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from swift_airflow.core.trees.edge_search import EdgeSearch

NUMBERS = st.lists(st.floats(allow_nan=False) | st.floats(-3, 3) | st.integers(-5, 5), max_size=60)


def assert_matches_searchsorted(edges, extra_values):
    edges = np.unique(np.array(edges, float))
    with np.errstate(over="ignore"):
        neighbors = [np.nextafter(edges, direction) for direction in (-np.inf, np.inf)]
    values = np.concatenate([edges, *neighbors, extra_values, [np.inf, -np.inf, 0.0, -0.0, np.nan]])
    actual = np.empty(len(values), np.int32)
    EdgeSearch(edges).find_buckets(values, actual)
    expected = np.searchsorted(edges, values, "right")
    expected[-1] = len(edges) + 1
    np.testing.assert_array_equal(actual, expected)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(NUMBERS, NUMBERS)
@example([], [1])
@example([-np.inf, np.inf], [])
def test_search_matches_searchsorted_for_arbitrary_edges(edges, extra_values):
    assert_matches_searchsorted(edges, extra_values)


def test_signed_zeros_map_to_the_same_bucket():
    for upper in np.random.default_rng(0).random(200):
        assert_matches_searchsorted([-1e-9, 0, upper], [])


def test_search_handles_a_long_tail_and_a_sentinel():
    rng = np.random.default_rng(0)
    assert_matches_searchsorted([-999, *rng.lognormal(0, 3, 5000)], rng.lognormal(0, 3, 5000))
