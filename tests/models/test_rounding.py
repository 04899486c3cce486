"""The rounding tolerance between logged and computed predictions."""

import numpy as np
import pytest

from swift_airflow.core.trees.model import exceeds_rounding_error

RNG = np.random.default_rng(0)
PREDICTIONS = {
    "probabilities": RNG.beta(1, 3, 2000),
    "rare events": RNG.beta(1, 300, 2000),
    "prices": RNG.lognormal(12, 1, 2000),
    "signed": RNG.normal(0, 30, 2000),
}
ROUNDING_FUNCTIONS = {
    "float32": lambda values: values.astype(np.float32).astype(float),
    "2 decimals": lambda values: values.round(2),
    "4 decimals as float32": lambda values: values.round(4).astype(np.float32).astype(float),
    "4 digits": lambda values: np.array([float(f"{value:.4g}") for value in values]),
}


@pytest.mark.parametrize("rounding", ROUNDING_FUNCTIONS)
@pytest.mark.parametrize("distribution", PREDICTIONS)
def test_rounding_is_tolerated_and_a_different_model_is_detected(distribution, rounding):
    predicted, round_values = PREDICTIONS[distribution], ROUNDING_FUNCTIONS[rounding]
    assert not exceeds_rounding_error(round_values(predicted), predicted).any()
    assert exceeds_rounding_error(round_values(predicted * 1.02 + 0.011), predicted).mean() > 0.8


@pytest.mark.parametrize("round_values", [np.round, np.zeros_like, lambda values: values * 0 + 0.5])
def test_classes_and_constants_are_not_rounded_probabilities(round_values):
    predicted = PREDICTIONS["probabilities"]
    assert exceeds_rounding_error(round_values(predicted), predicted).mean() > 0.8


def test_row_differs_if_any_non_null_output_differs():
    logged = np.array([[0.2, 0.8], [0.2, 0.7], [np.nan, np.nan], [np.inf, 0.8]])
    predicted = np.tile([0.2, 0.8], (4, 1))
    assert exceeds_rounding_error(logged, predicted).tolist() == [False, True, False, True]
