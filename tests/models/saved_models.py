"""Small models, their serialized files, and a function that corrupts those files."""

import io
import pickle
import re
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import catboost
import lightgbm as lgb
import numpy as np
import pandas as pd
import skops.io
import xgboost as xgb
from sklearn import ensemble

from swift_airflow.models.files.loading import load_model
from swift_airflow.models.mlflow import ModelFile
from tests.support import make_normal_frame

X = make_normal_frame(300, 4)
y = (X.x0 + X.x2 > 0).astype(int)
X_CATEGORICAL = X.assign(x3=pd.cut(X.x3, 6, labels=list("abcdef"), ordered=False))
Y_MULTICLASS = y + X_CATEGORICAL.x3.isin(["b", "d"])
CATBOOST_OPTIONS = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


def load_estimator(content, path, allow_pickle):
    return load_model(ModelFile(content), path, allow_pickle).estimator


def save_to_bytes(save, name="model"):
    with tempfile.TemporaryDirectory() as directory:
        save(str(Path(directory, name)))
        return Path(directory, name).read_bytes()


def build_tar_archive(members, mode="w:gz"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@cache
def build_saved_models():
    """Return (file content, model, training features) for each file format."""
    options = {"n_estimators": 3, "max_depth": 2}
    xgboost_model = xgb.XGBClassifier(**options).fit(X, y)
    dart_model = xgb.XGBClassifier(booster="dart", enable_categorical=True, **options)
    dart_model.fit(X_CATEGORICAL, Y_MULTICLASS)
    lightgbm_model = lgb.LGBMClassifier(verbose=-1, **options).fit(X, y)
    categorical_lightgbm_model = lgb.LGBMClassifier(
        verbose=-1, min_data_per_group=5, cat_smooth=1, **options
    )
    categorical_lightgbm_model.fit(X_CATEGORICAL, Y_MULTICLASS)
    catboost_model = catboost.CatBoostClassifier(**options, **CATBOOST_OPTIONS).fit(X, y)
    forest = ensemble.RandomForestClassifier(random_state=0, **options).fit(X, y)
    histogram = ensemble.HistGradientBoostingClassifier(max_iter=3, max_depth=2).fit(X, y)
    json_content = save_to_bytes(xgboost_model.save_model, "m.json")
    return {
        "xgboost json": (json_content, xgboost_model, X),
        "xgboost ubjson": (save_to_bytes(xgboost_model.save_model, "m.ubj"), xgboost_model, X),
        "xgboost json, categories": (
            save_to_bytes(dart_model.save_model, "m.json"),
            dart_model,
            X_CATEGORICAL,
        ),
        "xgboost ubjson, categories": (
            save_to_bytes(dart_model.save_model, "m.ubj"),
            dart_model,
            X_CATEGORICAL,
        ),
        "lightgbm": (save_to_bytes(lightgbm_model.booster_.save_model), lightgbm_model, X),
        "lightgbm, categories": (
            save_to_bytes(categorical_lightgbm_model.booster_.save_model),
            categorical_lightgbm_model,
            X_CATEGORICAL,
        ),
        "skops forest": (skops.io.dumps(forest), forest, X),
        "skops histogram": (skops.io.dumps(histogram), histogram, X),
        "tar": (build_tar_archive({"xgboost-model": json_content}), xgboost_model, X),
        "catboost cbm": (save_to_bytes(catboost_model.save_model), catboost_model, X),
        "catboost json": (
            save_to_bytes(lambda path: catboost_model.save_model(path, format="json")),
            catboost_model,
            X,
        ),
        "pickle": (pickle.dumps(xgboost_model), xgboost_model, X),
    }


def corrupt_bytes(content, seed):
    """Truncate the content; delete, repeat or change some bytes; or replace one number."""
    rng = np.random.default_rng(seed)
    start = int(rng.integers(len(content)))
    stop = start + int(rng.choice([1, 1, 4, 50]))
    numbers = list(re.finditer(rb"-?\d+", content))
    match seed % 6:
        case 0:
            return content[:start]
        case 1:
            return content[:start] + content[stop:]
        case 2:
            return content[:stop] + content[start:]
        case 3:
            return content[:start] + rng.bytes(stop - start) + content[stop:]
        case 4:
            flipped = content[start] ^ (1 << int(rng.integers(8)))
            return content[:start] + bytes([flipped]) + content[start + 1 :]
    number = numbers[rng.integers(len(numbers))]
    replacement = rng.choice([0, 1, 2, -1, -5, 99, 2**31 - 1, 10**12])
    return content[: number.start()] + b"%d" % replacement + content[number.end() :]
