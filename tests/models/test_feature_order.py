"""The column order of a model that stores no feature names: MLflow's signature, or evidence."""

import os
from itertools import permutations

import catboost
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from swift_airflow import SWIFTMonitor
from swift_airflow.models.locator import find_model
from swift_airflow.storage.filesystem import FileSystem
from tests.models.flight_data import (
    CATBOOST_OPTIONS,
    NUMERIC_COLUMNS,
    load_flights,
    predict_with_monitor,
)
from tests.models.saved_models import build_tar_archive
from tests.support import make_normal_frame, raises_code

pytestmark = pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")

X = make_normal_frame(1000, 3)  # Equal distributions, so only the signature or labels tell.
TARGET = X.x0 * 3 + X.x1
REVERSED = X.iloc[:, ::-1]
MODELS = {
    "xgboost": lambda: xgb.XGBRegressor(n_estimators=10, max_depth=3, n_jobs=1),
    "lightgbm": lambda: lgb.LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1),
    "catboost": lambda: catboost.CatBoostRegressor(10, depth=3, **CATBOOST_OPTIONS),
    "sklearn": lambda: make_pipeline(
        SimpleImputer(), RandomForestRegressor(3, max_depth=5, random_state=0)
    ),
}


@pytest.fixture(scope="module")
def mlflow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield pytest.importorskip("mlflow")


def save_with_signature(mlflow, flavor, model, example, path):
    options = {"signature": mlflow.models.infer_signature(example), "pip_requirements": []}
    if flavor == "sklearn":
        options["serialization_format"] = "cloudpickle"
    model = model.booster_ if flavor == "lightgbm" else model
    getattr(mlflow, flavor).save_model(model, os.fspath(path), **options)
    return path


def assert_served_predictions(mlflow, monitor, path, rows):
    served = mlflow.pyfunc.load_model(os.fspath(path)).predict(rows)
    np.testing.assert_allclose(predict_with_monitor(monitor, rows)[:, 0], served, atol=1e-5)


@pytest.mark.parametrize("flavor", MODELS)
def test_signature_gives_the_order(mlflow, flavor, tmp_path):
    model = MODELS[flavor]().fit(X.to_numpy(), TARGET)
    path = save_with_signature(mlflow, flavor, model, X, tmp_path / "model")
    rows = REVERSED.assign(other=1.0)
    monitor = SWIFTMonitor(path, allow_pickle=True).fit(rows)
    assert_served_predictions(mlflow, monitor, path, rows)
    assert monitor.test(rows.assign(x0=0.0)).drifted_features == ["x0"]


def test_signature_applies_in_an_archive_and_to_placeholder_names(mlflow, tmp_path):
    model = MODELS["lightgbm"]().fit(X.set_axis(["f0", "f1", "f2"], axis=1), TARGET)
    path = save_with_signature(mlflow, "lightgbm", model, X, tmp_path / "model")
    members = {f"./{file.name}": file.read_bytes() for file in path.iterdir()}
    (tmp_path / "model.tar.gz").write_bytes(build_tar_archive(members))
    monitor = SWIFTMonitor(tmp_path / "model.tar.gz").fit(REVERSED)
    assert_served_predictions(mlflow, monitor, path, REVERSED)


def test_signature_is_part_of_the_fingerprint_and_may_lack_names(mlflow, tmp_path):
    model = MODELS["xgboost"]().fit(X.to_numpy(), TARGET)
    examples = [X, REVERSED, X.to_numpy(), X.set_axis(range(3), axis=1), {"rows": X.to_numpy()}]
    paths = [
        save_with_signature(mlflow, "xgboost", model, example, tmp_path / str(index))
        for index, example in enumerate(examples)
    ]
    assert len({find_model(FileSystem(), path, False).fingerprint for path in paths[:3]}) == 3
    for path in paths[2:]:
        assert list(SWIFTMonitor(path).fit(X).feature_names_in_) == list(X)


def test_signature_of_other_columns_requires_features(mlflow, tmp_path):
    model = MODELS["xgboost"]().fit(X.to_numpy(), TARGET)
    path = save_with_signature(mlflow, "xgboost", model, X.assign(y=TARGET), tmp_path / "model")
    with raises_code("feature_count_mismatch", mentions=["signature", "features="]):
        SWIFTMonitor(path).fit(REVERSED)
    monitor = SWIFTMonitor(path, features=list(X)).fit(REVERSED)
    np.testing.assert_allclose(predict_with_monitor(monitor, X)[:, 0], model.predict(X), atol=1e-5)


def test_signature_that_reorders_named_lightgbm_features_is_rejected(mlflow, tmp_path):
    model = MODELS["lightgbm"]().fit(X, TARGET)
    path = save_with_signature(mlflow, "lightgbm", model, REVERSED, tmp_path / "model")
    with raises_code("features_required", mentions=["signature", "features="]):
        SWIFTMonitor(path).fit(X)
    monitor = SWIFTMonitor(path, features=list(REVERSED)).fit(X)
    assert_served_predictions(mlflow, monitor, path, X)


@pytest.mark.parametrize("library", MODELS)
def test_splits_reveal_another_order(library):
    rows, delays = load_flights("train", NUMERIC_COLUMNS)
    model = MODELS[library]().fit(rows.to_numpy(), delays)
    reference = load_flights("reference", NUMERIC_COLUMNS)[0][:1000]
    SWIFTMonitor(model).fit(reference)
    for order in permutations(NUMERIC_COLUMNS):
        if order[0] == "distance":
            with raises_code("features_required", mentions=["splits", "features="]):
                SWIFTMonitor(model).fit(reference[list(order)])
    monitor = SWIFTMonitor(model, features=NUMERIC_COLUMNS).fit(reference.iloc[:, ::-1])
    expected = model.predict(reference.to_numpy())
    np.testing.assert_allclose(predict_with_monitor(monitor, reference)[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("library", ["xgboost", "sklearn"])
def test_labels_reveal_another_order(library):
    model = MODELS[library]().fit(X.to_numpy(), TARGET)
    SWIFTMonitor(model).fit(X, TARGET)
    with raises_code("features_required", mentions=["loss", "features="]):
        SWIFTMonitor(model).fit(REVERSED, TARGET)
    SWIFTMonitor(model, features=list(X)).fit(REVERSED, TARGET)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("change", [np.abs, np.zeros_like])
def test_one_drifted_or_broken_column_is_not_another_order(change, has_labels):
    rows = X.assign(x1=X.x0 + X.x1 / 3)
    model = MODELS["lightgbm"]().fit(rows.to_numpy(), TARGET + X.x2)
    reference = rows.assign(x0=change(rows.x0))
    monitor = SWIFTMonitor(model).fit(reference, TARGET + X.x2 if has_labels else None)
    assert monitor.fidelity_ == 1


def test_class_weights_are_not_another_order():
    rows = X.assign(x2=X.x2 - 10)  # In the position of x0, this lowers every margin.
    labels = X.x0 + X.x2 / 2 + np.random.default_rng(0).logistic(size=len(X)) > 2
    model = xgb.XGBClassifier(n_estimators=10, max_depth=3, scale_pos_weight=20, n_jobs=1)
    model.fit(rows.to_numpy(), labels)
    assert SWIFTMonitor(model).fit(rows, labels).fidelity_ == 1
