import pytest

from swift_airflow.models.surrogate import fitting


@pytest.fixture
def small_surrogates(monkeypatch):
    """Train a sixth of the trees on a quarter of the rows, for speed."""
    parameters = fitting.BoostingParameters(tree_count=50, max_depth=5, learning_rate=0.25)
    monkeypatch.setattr(fitting, "_BOOSTING_PARAMETERS", [parameters])
    monkeypatch.setattr(fitting, "_TARGET_ROW_COUNT", 5000)
