"""Property test: any pipeline of column-wise steps is read exactly."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from swift_airflow import SWIFTMonitor
from tests.models.flight_data import (
    CATEGORICAL_COLUMNS,
    NUMERIC_COLUMNS,
    assert_exact,
    inject_edge_cases,
    load_flights,
)

pytestmark = pytest.mark.filterwarnings("ignore")

IMPUTERS = [
    SimpleImputer(),
    SimpleImputer(strategy="median", add_indicator=True),
    SimpleImputer(strategy="constant", fill_value=-1),
]
NUMERIC_STEPS = [
    preprocessing.StandardScaler(),
    preprocessing.MinMaxScaler(clip=True),
    preprocessing.RobustScaler(),
    preprocessing.MaxAbsScaler(),
    preprocessing.QuantileTransformer(n_quantiles=30, output_distribution="normal"),
    preprocessing.Binarizer(threshold=0.5),
    preprocessing.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
    preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
    preprocessing.FunctionTransformer(np.arcsinh),
    preprocessing.FunctionTransformer(np.negative),
    preprocessing.FunctionTransformer(np.abs),
]
ENCODERS = [
    preprocessing.OneHotEncoder(handle_unknown="ignore"),
    preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first"),
    preprocessing.OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=5),
    preprocessing.OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
    ),
    preprocessing.TargetEncoder(target_type="continuous"),
]
MODELS = [
    xgb.XGBRegressor(n_estimators=8, max_depth=4, n_jobs=1),
    lgb.LGBMRegressor(n_estimators=8, verbose=-1, n_jobs=1, min_child_samples=5),
    ensemble.ExtraTreesRegressor(3, max_depth=6, random_state=0),
    ensemble.GradientBoostingRegressor(n_estimators=8, random_state=0),
]


def column_subsets(names):
    return st.lists(st.sampled_from(names), min_size=1, unique=True)


@st.composite
def pipelines(draw):
    """A column may go through several branches, or through none."""
    branches = []
    for _ in range(draw(st.integers(1, 2))):
        chain = draw(st.lists(st.sampled_from(NUMERIC_STEPS), max_size=2))
        imputer = draw(st.sampled_from(IMPUTERS))
        branches.append(
            (make_pipeline(*map(clone, [imputer, *chain])), draw(column_subsets(NUMERIC_COLUMNS)))
        )
    branches.append(
        (draw(st.sampled_from(ENCODERS)), draw(column_subsets([*CATEGORICAL_COLUMNS, "hour"])))
    )
    sparse_threshold = draw(st.sampled_from([0, 1]))
    transformer = make_column_transformer(*branches, sparse_threshold=sparse_threshold)
    last_steps = [preprocessing.MaxAbsScaler()] if draw(st.booleans()) else []
    return clone(make_pipeline(transformer, *last_steps, draw(st.sampled_from(MODELS))))


@pytest.mark.slow
@settings(max_examples=12)
@given(pipelines())
def test_random_pipeline_is_exact(pipeline):
    X, delay = load_flights("train")
    pipeline.fit(X[:1000], delay[:1000])
    monitor = SWIFTMonitor(pipeline).fit(load_flights("reference")[0][:300])
    assert_exact(monitor, pipeline, inject_edge_cases(load_flights("day")[0]))
