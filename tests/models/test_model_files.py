"""Model files of current and older library releases, and SageMaker loading."""

import gzip
import json
import pickle
import re

import catboost
import joblib
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb

from swift_airflow import SWIFTMonitor
from swift_airflow.exceptions import ModelError
from swift_airflow.models.files import loading
from swift_airflow.models.locator import find_model
from swift_airflow.models.readers.registry import read_model
from swift_airflow.storage.filesystem import FileSystem
from tests.models.saved_models import (
    CATBOOST_OPTIONS,
    X,
    build_saved_models,
    build_tar_archive,
    load_estimator,
    save_to_bytes,
    y,
)
from tests.support import compute_margins, raises_code


def load_bytes(content, allow_pickle=False):
    return load_estimator(content, "path/to/model", allow_pickle)


@pytest.mark.integration
@pytest.mark.parametrize("name", build_saved_models())
def test_file_reproduces_predictions(name, tmp_path):
    content, model, frame = build_saved_models()[name]
    path = tmp_path / "no_extension"
    path.write_bytes(content)
    monitor = SWIFTMonitor(path, allow_pickle=name == "pickle").fit(frame)
    predictions = monitor.reference_.model.objective.predict(compute_margins(monitor, frame))
    np.testing.assert_allclose(predictions[:, -1], model.predict_proba(frame)[:, -1], atol=1e-5)


def test_xgboost_file_restores_wrapper_or_booster():
    noisy_labels = (y + (np.arange(len(y)) % 3 == 0)) % 2
    wrapper = xgb.XGBClassifier(n_estimators=40, early_stopping_rounds=10)
    wrapper.fit(
        X[:200], noisy_labels[:200], eval_set=[(X[200:], noisy_labels[200:])], verbose=False
    )
    assert wrapper.best_iteration + 1 < wrapper.get_booster().num_boosted_rounds()
    loaded = load_bytes(save_to_bytes(wrapper.save_model, "m.ubj"))
    np.testing.assert_array_equal(loaded.predict_proba(X), wrapper.predict_proba(X))
    assert read_model(loaded).is_sentinel_unknown
    assert type(load_bytes(save_to_bytes(wrapper.get_booster().save_model, "m.ubj"))) is xgb.Booster


def test_xgboost_1_file_restores_missing():
    document = json.loads(build_saved_models()["xgboost json"][0])
    settings = {"_estimator_type": "classifier", "missing": -999}
    document["learner"]["attributes"]["scikit_learn"] = json.dumps(settings)
    assert load_bytes(json.dumps(document).encode()).missing == -999


def test_catboost_poisson_file_applies_link():
    model = catboost.CatBoostRegressor(3, loss_function="Poisson", **CATBOOST_OPTIONS).fit(X, y + 3)
    np.testing.assert_allclose(
        load_bytes(save_to_bytes(model.save_model)).predict(X), model.predict(X)
    )


def test_xgboost_json_with_infinity_is_read():
    content, model, _ = build_saved_models()["xgboost json"]
    document = json.loads(content)
    document["learner"]["gradient_booster"]["model"]["trees"][0]["loss_changes"][0] = np.inf
    np.testing.assert_array_equal(
        read_model(load_bytes(json.dumps(document).encode())).concatenate_field("values"),
        read_model(model).concatenate_field("values"),
    )


def test_truncated_category_names_of_xgboost_3_1_are_discarded():
    document = json.loads(build_saved_models()["xgboost json, categories"][0])
    encodings = document["learner"]["gradient_booster"]["model"]["cats"]["enc"]
    encodings[3] = {
        "offsets": list(range(7)),
        "values": np.frombuffer("aébcd".encode(), np.int8).tolist(),
    }
    document["version"] = [3, 1, 2]
    assert read_model(load_bytes(json.dumps(document).encode())).category_names == {3: []}


@pytest.mark.parametrize(
    ("name", "original", "alias", "expected"),
    [
        ("xgboost json", b"binary:logistic", b"reg:linear", "reg:squarederror"),
        ("lightgbm", b"objective=binary sigmoid:1", b"objective=xentropy", "cross_entropy"),
    ],
)
def test_former_objective_names_are_read(name, original, alias, expected):
    content = build_saved_models()[name][0].replace(original, alias)
    assert read_model(load_bytes(content)).objective.name == expected


def format_as_lightgbm_2(model):
    trees = model.booster_.model_to_string().partition("end of trees")[0]
    trees = re.sub(r"(tree_sizes|is_linear|leaf_weight|internal_weight)=.*\n", "", trees)
    return re.sub(r"version=v\d", "version=v2", trees) + "\nfeature importances:\nx0=1\n"


@pytest.mark.parametrize(
    "rewrite",
    [
        format_as_lightgbm_2,
        lambda model: format_as_lightgbm_2(model) + "\npandas_categorical:null\n",
        lambda model: format_as_lightgbm_2(model).replace("version=v2\n", ""),
        lambda model: model.booster_.model_to_string().partition("\npandas_categorical")[0],
        lambda model: model.booster_.model_to_string().replace("\n", "\r\n"),
    ],
    ids=["release 2", "release 2, from Python", "no version", "command line", "Windows"],
)
def test_lightgbm_text_variants(rewrite, tmp_path):
    model = build_saved_models()["lightgbm"][1]
    (tmp_path / "model.txt").write_bytes(rewrite(model).encode())
    margins = compute_margins(SWIFTMonitor(tmp_path / "model.txt").fit(X), X)
    np.testing.assert_allclose(margins[:, 0], model.predict(X, raw_score=True))


def test_lightgbm_file_without_quantile_has_no_loss():
    model = lgb.LGBMRegressor(n_estimators=2, objective="quantile", verbose=-1).fit(X, X.x0)
    assert read_model(load_bytes(format_as_lightgbm_2(model).encode())).objective.loss is None


def test_sagemaker_archive(tmp_path):
    content, model, _ = build_saved_models()["xgboost ubjson"]
    members = {"code/inference.py": b"x = 1", "./xgboost-model": content, "notes.json": b"{}"}
    (tmp_path / "churn.tar.gz").write_bytes(build_tar_archive(members))
    source = find_model(FileSystem(), tmp_path / "churn.tar.gz", False)
    assert source.name == "churn"
    for loaded in (
        source.load().estimator,
        load_bytes(build_tar_archive(members, "w")),
        load_bytes(gzip.compress(content)),
    ):
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("members", "code", "names"),
    [
        ({"notes.txt": b"x is not a model"}, "unsupported_model_format", []),
        (
            {"a.json": b'{"learner"', "scaler.pkl": pickle.dumps(1)},
            "ambiguous_model_archive",
            ["a.json", "scaler.pkl"],
        ),
        ({"xgboost-model": pickle.dumps(1)}, "pickle_not_allowed", ["allow_pickle=True"]),
        ({"xgboost-model": bytes(136) + b"\6\0\0\0\0\0\0\0gbtree"}, "legacy_xgboost_format", []),
    ],
)
def test_archive_without_exactly_one_model_is_rejected(members, code, names):
    with raises_code(code, ModelError, ["path/to/model", *names]):
        load_bytes(build_tar_archive(members))


def test_archive_size_limits(monkeypatch):
    monkeypatch.setattr(loading, "MAX_ARCHIVE_MEMBERS", 2)
    with raises_code("model_too_large", ModelError, ["2 files"]):
        load_bytes(build_tar_archive(dict.fromkeys("abc", b"")))
    monkeypatch.setattr(loading, "MAX_UNPACKED_BYTES", 1000)
    with raises_code("model_too_large", ModelError, ["1,000 bytes"]):
        load_bytes(gzip.compress(bytes(2000)))


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("compress", [0, "zlib", "gzip", "bz2", "xz", "lzma"])
def test_pickle_is_rejected_without_execution(compress, tmp_path):
    path = tmp_path / "model.json"
    joblib.dump(FileCreator(tmp_path / "executed"), path, compress=compress)
    with raises_code("pickle_not_allowed", ModelError, ["skops.io.dump", "allow_pickle=True"]):
        SWIFTMonitor(path).fit(X)
    assert not (tmp_path / "executed").exists()


@pytest.mark.integration
def test_pickle_of_class_in_callers_main_module_loads(monkeypatch):
    wrapper_class = type("ScriptModel", (xgb.XGBClassifier,), {"__module__": "__main__"})
    monkeypatch.setattr("__main__.ScriptModel", wrapper_class, raising=False)
    content = pickle.dumps(wrapper_class(n_estimators=2).fit(X, y))
    assert type(load_bytes(content, allow_pickle=True)) is wrapper_class


@pytest.mark.integration
def test_pickle_import_error_names_class():
    with raises_code("pickle_import_failed", ModelError, ["Cleaner"]):
        load_estimator(b"\x80\x02c__main__\nCleaner\n)\x81.", "model.pkl", allow_pickle=True)
