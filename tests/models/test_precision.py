"""Whether a model is served float32, in which a pipeline's steps round differently."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoostRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from swift_airflow.core.settings import FitSettings
from swift_airflow.models.conversion import convert_and_validate_model
from swift_airflow.models.mlflow import InputSignature
from swift_airflow.models.reference_sampling import ReferenceData
from swift_airflow.sources.frames import FrameSource
from tests.models.flight_data import CATBOOST_OPTIONS, NUMERIC_COLUMNS, load_flights
from tests.support import raises_code

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X, DELAY = load_flights("train", NUMERIC_COLUMNS)
REFERENCE = load_flights("reference", NUMERIC_COLUMNS)[0][:1500]
TEXT = REFERENCE.astype(str)  # As a CSV file gives it.
DTYPES = ["float32", "float64"]
ESTIMATORS = {
    "xgboost": lambda: xgb.XGBRegressor(n_estimators=20, max_depth=4, n_jobs=1),
    "lightgbm": lambda: lgb.LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1),
    "forest": lambda: RandomForestRegressor(5, max_depth=12, random_state=0),
    "catboost": lambda: CatBoostRegressor(30, depth=4, **CATBOOST_OPTIONS),
}


def train_pipeline(name, dtype):
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), ESTIMATORS[name]())
    return pipeline.fit(X.astype(dtype), DELAY)


@pytest.fixture(scope="module", params=["xgboost", "lightgbm"])
def float32_pipeline(request):
    """A pipeline trained on float32, whose predictions differ in float64."""
    pipeline = train_pipeline(request.param, "float32")
    differs = pipeline.predict(REFERENCE) != pipeline.predict(REFERENCE.astype("float32"))
    assert differs.mean() > 0.01
    return pipeline


def convert_model(model, rows, signature=None, **settings):
    signature = signature or InputSignature()
    data = ReferenceData(FrameSource(rows), None, None, FitSettings(**settings), signature)
    return convert_and_validate_model(model, data)


def assert_served_as(validated, model, rows, dtype):
    forest = validated.model.forest
    margins = forest.compute_margins(validated.sample.find_buckets(validated.model))
    expected = model.predict(rows.astype(dtype))[validated.sample.positions]
    np.testing.assert_allclose(margins[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_text_is_read_in_the_training_type(name, dtype):
    pipeline = train_pipeline(name, dtype)
    assert_served_as(convert_model(pipeline, TEXT), pipeline, REFERENCE, dtype)


def test_text_requires_input_dtype_if_the_training_type_is_unknown():
    # The trees split at 0.2, and in float32 the step rounds 0.19999 above that.
    training = pd.DataFrame({"x": np.resize([0.1, 0.3], 200)})
    shift = FunctionTransformer(lambda frame: (frame + 1000) - 1000)
    pipeline = make_pipeline(shift, ESTIMATORS["forest"]()).fit(training, training.x)
    rows = pd.DataFrame({"x": np.resize([0.1, 0.19999, 0.3], 300)})
    with raises_code("input_dtype_required", mentions=["33%", "input_dtype="]):
        convert_model(pipeline, rows.astype(str))
    for dtype in DTYPES:
        validated = convert_model(pipeline, rows.astype(str), input_dtype=dtype)
        assert_served_as(validated, pipeline, rows, dtype)


def test_reference_that_is_wider_than_training_requires_input_dtype(float32_pipeline):
    with raises_code("input_dtype_required", mentions=["input_dtype="]):
        convert_model(float32_pipeline, REFERENCE)
    for rows, dtype in ((REFERENCE, "float32"), (REFERENCE.astype("float32"), "float64")):
        validated = convert_model(float32_pipeline, rows, input_dtype=dtype)
        assert_served_as(validated, float32_pipeline, rows, dtype)
        assert validated.notes == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_logged_predictions_or_the_signature_give_the_type(float32_pipeline, dtype):
    logged = REFERENCE.assign(score=float32_pipeline.predict(REFERENCE.astype(dtype)).round(4))
    for validated in (
        convert_model(float32_pipeline, logged, prediction_column="score"),
        convert_model(float32_pipeline, TEXT, InputSignature(NUMERIC_COLUMNS, [dtype] * 3)),
        convert_model(float32_pipeline, REFERENCE, InputSignature([], [dtype])),
    ):
        assert_served_as(validated, float32_pipeline, REFERENCE, dtype)
        assert validated.notes == []


def test_input_dtype_applies_to_trees_that_compare_float64():
    training = pd.DataFrame({"x": np.resize([0.2, 0.4], 200)})
    model = ESTIMATORS["lightgbm"]().fit(training, training.x * 10)
    rows = pd.DataFrame({"x": np.resize([0.2, 0.3, 0.4], 300)})  # In float32, 0.3 rounds up.
    logged = rows.assign(score=model.predict(rows.astype("float32")))
    with raises_code("logged_prediction_mismatch", mentions=["input_dtype"]):
        convert_model(model, logged, prediction_column="score")
    validated = convert_model(model, logged, prediction_column="score", input_dtype="float32")
    assert_served_as(validated, model, rows, "float32")
