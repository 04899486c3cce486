"""The rank perturbation that estimates a model's in-sample bias."""

import numpy as np
import pytest

from swift_airflow.core.drift.in_sample_bias import perturb_ranks


def test_perturb_ranks_preserves_counts_and_correlations():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 3000))
    values[39] = 0.8 * values[0] + 0.6 * values[39]
    bucket_indices = np.searchsorted(np.linspace(-3, 3, 200), values).astype(np.int32)
    bucket_indices[1:3] = values[1:3] > 1  # Ties must be broken independently in each feature.
    original, perturbed = perturb_ranks(bucket_indices, seed=1)
    np.testing.assert_array_equal(np.sort(perturbed), np.sort(bucket_indices))
    assert np.corrcoef(original[39], perturbed[39])[0, 1] == pytest.approx(0.9, abs=0.02)
    np.testing.assert_allclose(np.corrcoef(perturbed), np.corrcoef(original), atol=0.08)
