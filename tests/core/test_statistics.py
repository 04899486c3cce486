"""Distances, tests and corrections, compared with SciPy and brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swift_airflow.core.drift.quantization import (
    SLOT_COUNT,
    estimate_category_fractions,
    get_slots,
    hash_category,
)
from swift_airflow.core.stats.distance import WassersteinDistance
from swift_airflow.core.stats.sampling import BottomKSample
from swift_airflow.core.stats.significance import (
    compute_bootstrap_threshold,
    compute_p_values,
    find_significant,
)

BUCKETS = st.lists(
    st.tuples(st.floats(-5, 5), st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=8
).filter(lambda rows: sum(row[1] for row in rows) and sum(row[2] for row in rows))


def compute_p_value(mean_shap, first, second, order=1, max_permutations=1000, seed=0):
    distance = WassersteinDistance(np.asarray(mean_shap, float)[:, None], order)
    return compute_p_values(
        [distance], [np.array(first)], [np.array(second)], max_permutations, seed
    )[0]


@given(BUCKETS)
def test_distances_match_expanded_samples(buckets):
    mean_shap, first, second = map(np.array, zip(*buckets, strict=True))
    one, other = np.repeat(mean_shap, first), np.repeat(mean_shap, second)
    w1, w2 = (
        WassersteinDistance(mean_shap[:, None], order).compute_distance(first, second)
        for order in (1, 2)
    )
    assert w1 == pytest.approx(stats.wasserstein_distance(one, other), abs=1e-12)
    differences = np.sort(np.repeat(one, len(other))) - np.sort(np.repeat(other, len(one)))
    assert w2 == pytest.approx(np.sqrt(np.mean(differences**2)), abs=1e-12)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("row_count", [300, 10**6, 3 * 10**9])
@pytest.mark.slow
def test_p_values_are_uniform_without_drift(order, row_count):
    rng = np.random.default_rng(row_count)
    probabilities, mean_shap = rng.dirichlet(np.ones(25)), rng.normal(size=25)
    actual = np.array(
        [
            compute_p_value(
                mean_shap,
                rng.multinomial(row_count, probabilities),
                rng.multinomial(row_count // 3, probabilities),
                order,
            )
            for _ in range(500)
        ]
    )
    for alpha in (0.02, 0.05, 0.2, 0.5, 0.8):
        assert stats.binomtest(int((actual <= alpha).sum()), len(actual), alpha).pvalue > 0.001


def test_features_that_share_draws_keep_uniform_p_values():
    rng, probabilities = np.random.default_rng(0), np.full(30, 1 / 30)
    distances = [WassersteinDistance(np.arange(30.0)[:, None], 1)] * 600
    samples = [list(rng.multinomial(size, probabilities, 600)) for size in (2000, 500)]
    assert stats.kstest(compute_p_values(distances, *samples, 1000, 0), "uniform").pvalue > 0.001


def test_p_value_matches_exhaustive_enumeration():
    mean_shap, first, second = [0.0, 1.0, 3.0], [6, 2, 0], [1, 2, 3]
    pooled = np.repeat(mean_shap * 2, first + second)
    observed = stats.wasserstein_distance(pooled[:8], pooled[8:])
    scores = [
        stats.wasserstein_distance(pooled[list(subset)], np.delete(pooled, subset))
        for subset in itertools.combinations(range(14), 8)
    ]
    exact = np.mean(np.array(scores) >= observed - 1e-12)
    estimates = [
        compute_p_value(mean_shap, first, second, max_permutations=5000, seed=seed)
        for seed in range(60)
    ]
    assert np.median(estimates) == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("order", [1, 2])
def test_random_splits_stay_below_the_permutation_bound(order):
    rng = np.random.default_rng(1)
    pooled = np.array([1, 2, 4000, 900, 30, 1])
    distance = WassersteinDistance(rng.normal(size=(6, 1)), order)
    subsets = rng.multivariate_hypergeometric(pooled, 200, 100_000)
    bound = distance.compute_permutation_bound(pooled, 200, 1e-6)
    assert distance.compute_distance(subsets, pooled - subsets).max() < bound


@pytest.mark.parametrize(("order", "expected"), [(1, 3 * 0.1), (2, 3 * 0.1**0.5)])
def test_sampling_noise_shifts_the_cdf_by_its_standard_error(order, expected):
    # Two standard errors move a mass of 2 * sqrt(0.25 / 100) = 0.1 over a distance of 3.
    distance = WassersteinDistance(np.array([[4.0], [1.0]]), order)
    assert distance.compute_sampling_noise(np.array([7, 7]), 100, 2) == pytest.approx(expected)


def test_identical_constant_samples_have_p_value_one():
    assert compute_p_value([1, 2], [50, 0], [9, 0]) == 1


@given(st.lists(st.floats(0, 0.2), min_size=1, max_size=20))
def test_corrections_agree_with_scipy(p_values):
    p_values, alpha = np.array(p_values), 0.0501
    expected = stats.false_discovery_control(p_values) <= alpha
    np.testing.assert_array_equal(find_significant(p_values, alpha, "benjamini-hochberg"), expected)
    assert not (find_significant(p_values, alpha, "bonferroni") & ~expected).any()


def test_bootstrap_threshold_matches_resampling_rows():
    rng, mean_shap, counts = (
        np.random.default_rng(0),
        np.arange(5.0),
        np.array([50, 20, 10, 40, 80]),
    )
    rows = np.repeat(mean_shap, counts)
    scores = [stats.wasserstein_distance(rows, rng.choice(rows, 100)) for _ in range(3000)]
    actual = compute_bootstrap_threshold(
        WassersteinDistance(mean_shap[:, None], 1), counts, 100, 0.05, 5000, 0
    )
    assert actual == pytest.approx(np.quantile(scores, 0.95), rel=0.06)


@given(st.lists(st.integers(0, 3000), max_size=6))
def test_bottom_k_sample_is_independent_of_chunking(split_indices):
    def draw_sample(chunks):
        sample = BottomKSample(100, 7)
        for chunk in chunks:
            sample.add(chunk[sample.find_candidates(chunk)])
        return sample.get_columns()[0]

    positions = np.arange(3000)
    expected = draw_sample([positions])
    np.testing.assert_array_equal(
        draw_sample(np.split(positions, sorted(split_indices))[::-1]), expected
    )
    assert stats.kstest(expected / 3000, "uniform").pvalue > 0.01


def test_category_fractions_are_recovered_from_slots_despite_collisions():
    hashes = np.array([hash_category(f"category {number}") for number in range(16)])
    expected = np.random.default_rng(0).dirichlet(np.ones(16))
    slots = get_slots(hashes)
    assert len(set(slots[0])) < 16
    slot_fractions = np.bincount(slots.ravel(), np.tile(expected, 2), 2 * SLOT_COUNT)
    estimated = estimate_category_fractions(slot_fractions, hashes, np.ones(16))
    np.testing.assert_allclose(estimated, expected, atol=0.005)
