"""skops files load if they contain only trusted types, and are rejected if they could run code."""

import os
import subprocess
import sys
from functools import partial

import catboost
import category_encoders
import numpy as np
import pytest
import skops.io
import xgboost as xgb
from sklearn import compose, datasets, feature_selection, metrics, model_selection, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from swift_airflow.exceptions import ModelError
from swift_airflow.models.files.skops_allowlist import is_trusted_type
from tests.models.saved_models import CATBOOST_OPTIONS, X_CATEGORICAL, X, load_estimator, y
from tests.support import raises_code

LINEAR = LogisticRegression()


def train_encoding_pipeline():
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), compose.make_column_selector(dtype_exclude=np.number)),
        (make_pipeline(SimpleImputer(), preprocessing.FunctionTransformer(np.arcsinh)), ["x0"]),
        remainder=preprocessing.StandardScaler(),
    )
    return make_pipeline(columns, MLPClassifier(3, max_iter=3)).fit(X_CATEGORICAL, y)


def train_with_early_stopping():
    callback = xgb.callback.EarlyStopping(2)
    model = xgb.XGBClassifier(n_estimators=5, callbacks=[callback], eval_metric=metrics.log_loss)
    return model.fit(X, y, eval_set=[(X, y)], verbose=False)


MODELS = {
    "catboost": lambda: catboost.CatBoostClassifier(2, **CATBOOST_OPTIONS).fit(X, y),
    "mutual information": lambda: make_pipeline(
        feature_selection.SelectKBest(feature_selection.mutual_info_classif, k=2), LINEAR
    ).fit(X, y),
    "callback": train_with_early_stopping,
    "encoders and a network": train_encoding_pipeline,
    "search": lambda: model_selection.GridSearchCV(
        LINEAR, {"C": [1, 2]}, cv=model_selection.StratifiedKFold(2), scoring="roc_auc"
    ).fit(X, y),
    "threshold": lambda: model_selection.TunedThresholdClassifierCV(LINEAR, cv=2).fit(X, y),
    "calibrator": lambda: CalibratedClassifierCV(LINEAR, cv=2).fit(X, y),
    "stack": lambda: StackingClassifier([("near", KNeighborsClassifier())], cv=2).fit(X, y),
    "target": lambda: compose.TransformedTargetRegressor(
        TweedieRegressor(), func=np.log1p, inverse_func=np.expm1
    ).fit(X, y),
}


@pytest.mark.parametrize("name", MODELS)
def test_common_model_loads(name):
    model = MODELS[name]()
    frame = X_CATEGORICAL if name == "encoders and a network" else X
    loaded = load_estimator(skops.io.dumps(model), "model.skops", False)
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))


def test_third_party_encoders_are_trusted():
    encoder_class = category_encoders.TargetEncoder
    assert is_trusted_type(f"{encoder_class.__module__}.{encoder_class.__name__}")


@pytest.mark.parametrize(
    "function", [eval, os.system, np.load, partial(eval), datasets.load_files, xgb.train]
)
def test_unsafe_function_is_rejected(function):
    model = make_pipeline(preprocessing.FunctionTransformer(function), LINEAR)
    with raises_code("untrusted_skops_type", ModelError, ["model.skops"]):
        load_estimator(skops.io.dumps(model), "model.skops", False)


@pytest.mark.parametrize(
    "name",
    [
        "sklearn.metrics._scorer.partial",
        "sklearn.ensemble._hist_gradient_boosting.gradient_boosting.time",
        "sklearn.utils.parallel.Parallel",
        "sklearn.conftest.pytest",
        "xgboost.callback.TrainingCheckPoint",
        "xgboost.sklearn.XGBModel.load_model",
        "category_encoders.hashing.multiprocessing",
    ],
)
def test_library_membership_does_not_imply_trust(name):
    assert not is_trusted_type(name)


@pytest.mark.integration
def test_loading_inside_airflow_gives_no_import_warnings():
    code = (
        "import sys, airflow.operators, airflow.utils\n"
        "from swift_airflow.models.files.formats import LOADERS\n"
        "LOADERS['skops'](sys.stdin.buffer.read())"
    )
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, input=skops.io.dumps(LINEAR), capture_output=True, check=True)
    assert b"DeprecatedImportWarning" not in process.stdout + process.stderr
