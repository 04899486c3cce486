"""Detect a model file's format, and pass its bytes to the library that reads it.

A corrupt file can crash these loaders, so other packages must call `loading.load_model`.
"""

import errno
import io
import json
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from swift_airflow.exceptions import ModelError, StorageError, SwiftError
from swift_airflow.models.files.skops_allowlist import is_trusted_type
from swift_airflow.models.readers.catboost import RANKING_OBJECTIVES
from swift_airflow.models.readers.exceptions import require_valid
from swift_airflow.models.readers.lightgbm import ModelText

type ModelFormat = Literal["xgboost", "lightgbm", "catboost", "skops", "pickle"]

_SIGNATURES: dict[ModelFormat, bytes] = {
    "xgboost": rb'\s*\{(\s*"|L\x00{7}\x07|[iU]\x07)(learner|version)',
    "lightgbm": rb"tree\r?\n(version|num_class)=",
    "catboost": rb'CBM1|\s*\{\s*"(features_info|ctr_data)"',
    # An uncompressed pickle, or one in joblib's zlib, bzip2, xz, LZMA or LZ4 container.
    "pickle": rb"\x80[\x02-\x05]|\x78[\x01\x5e\x9c\xda]|BZh\d1AY|\xfd7zXZ|\x5d\x00|\x04\x22M\x18",
}
_TRANSIENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN, errno.EMFILE)
_LIGHTGBM_PARAMETERS = re.compile(r"(\[\w+: .*\]\n|\n)*end of parameters")


def detect_format(content: bytes) -> ModelFormat | None:
    if content.startswith(b"PK") and b"schema.json" in content:
        return "skops"
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, content)), None)


def is_legacy_xgboost(content: bytes) -> bool:
    """Return whether a file has the binary format that was XGBoost's default before 2.1."""
    # In its header, each name follows its length as a 64-bit integer.
    booster_names = (b"\6\0\0\0\0\0\0\0gbtree", b"\4\0\0\0\0\0\0\0dart")
    return any(name in content[:300] for name in booster_names)


def translate_load_error(error: Exception) -> SwiftError:
    """Convert any error of a loader to one whose message can follow "Cannot load <path>: "."""
    if isinstance(error, SwiftError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return ModelError(f"it needs the package {error.name}. Install it.", code="missing_package")
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return StorageError(f"{error.strerror}.")
    if isinstance(error, AttributeError) and re.search("Can't get|module '", str(error)):
        return ModelError(
            f"it refers to code that cannot be imported here ({error}). Define custom classes "
            "and functions in an installed module, not in a script.",
            code="pickle_import_failed",
        )
    reason = str(error).strip().partition("\n")[0][:300]
    return ModelError(
        "it is corrupt, or was saved by an incompatible release of its library "
        f"({type(error).__name__}: {reason}).",
        code="corrupt_model",
    )


def load_xgboost_booster(content: bytes) -> Any:
    import xgboost

    return xgboost.Booster(model_file=bytearray(content))


def _load_xgboost(content: bytes) -> object:
    """Load a wrapper if a wrapper saved the file, because it predicts with the best iteration."""
    import xgboost

    booster = load_xgboost_booster(content)
    wrapper_json = booster.attr("scikit_learn")
    if wrapper_json is None:
        return booster
    attributes = json.loads(wrapper_json)
    wrapper_classes = {
        "classifier": xgboost.XGBClassifier,
        "regressor": xgboost.XGBRegressor,
        "ranker": xgboost.XGBRanker,
    }
    wrapper = wrapper_classes.get(attributes.get("_estimator_type"), xgboost.XGBModel)()
    wrapper.load_model(bytearray(content))
    wrapper.enable_categorical = "c" in (booster.feature_types or [])
    if attributes.get("missing") is not None:  # Files of XGBoost 1 hold the wrapper's parameters.
        wrapper.missing = float(attributes["missing"])
    return wrapper


def _load_lightgbm(content: bytes) -> object:
    """Load a text file. LightGBM ignores missing trees and malformed lines, so check for those."""
    import lightgbm

    text = content.decode().replace("\r\n", "\n")
    saved = ModelText.from_string(text)
    require_valid(_has_complete_footer(saved), "the file is truncated, or its footer is malformed")
    # With tree_sizes, LightGBM parses the trees on threads, where an error aborts the process.
    booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    loaded = ModelText.from_string(booster.model_to_string())
    tree_count = len(saved.header.get("tree_sizes", "").split()) or len(saved.trees)
    require_valid(tree_count == len(saved.trees) == len(loaded.trees), "trees are missing")
    for saved_tree, loaded_tree in zip(saved.trees, loaded.trees, strict=True):
        is_linear = loaded_tree["is_linear"] != "0"
        require_valid(not is_linear or "leaf_const" in saved_tree, "leaf_const is missing")
        for key, values in saved_tree.items():
            require_valid(key in loaded_tree, "a tree has an unknown key")
            # Releases differ in which arrays they write for a tree without splits.
            if loaded_tree["num_leaves"] != "1":
                is_complete = len(values.split()) == len(loaded_tree[key].split())
                require_valid(is_complete, f"a tree's {key} has the wrong length")
    return booster


def _has_complete_footer(text: ModelText) -> bool:
    """Detect truncation, which would silently drop the category names at the end of the file."""
    _, separator, parameters = text.footer.partition("\nparameters:\n")
    if separator:
        return bool(_LIGHTGBM_PARAMETERS.match(parameters))
    is_version_2 = text.header.get("version", "v2") == "v2" and "importances:" in text.footer
    return is_version_2 or "\npandas_categorical:" in text.footer


def _load_catboost(content: bytes) -> object:
    """Load the estimator class for the objective: the base class predicts only margins."""
    import catboost

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        path.write_bytes(content)
        file_format = "cbm" if content.startswith(b"CBM1") else "json"
        model = catboost.CatBoost().load_model(str(path), format=file_format)
        # CatBoost loads truncated JSON as an empty model.
        require_valid(model.tree_count_, "the file is truncated, or is not valid JSON")
        objective = str(model.get_params().get("loss_function")).partition(":")[0]
        if len(model.classes_):
            estimator = catboost.CatBoostClassifier()
        elif objective in RANKING_OBJECTIVES:
            estimator = catboost.CatBoostRanker()
        else:
            estimator = catboost.CatBoostRegressor()
        return estimator.load_model(str(path), format=file_format)


def _load_skops(content: bytes) -> object:
    # The import probes every loaded module, and Airflow's warn about each deprecated name.
    with warnings.catch_warnings(action="ignore"):
        import skops.io

    type_names = skops.io.get_untrusted_types(data=content)
    untrusted = [name for name in type_names if not is_trusted_type(name)]
    if untrusted:
        raise ModelError(
            f"it contains types that could run code: {', '.join(untrusted)[:150]}. If you trust "
            "the model, save it with joblib and pass allow_pickle=True (--allow-pickle).",
            code="untrusted_skops_type",
        )
    return skops.io.loads(content, trusted=type_names)


def _load_pickle(content: bytes) -> object:
    import joblib

    return joblib.load(io.BytesIO(content))


LOADERS: dict[ModelFormat, Callable[[bytes], object]] = {
    "xgboost": _load_xgboost,
    "lightgbm": _load_lightgbm,
    "catboost": _load_catboost,
    "skops": _load_skops,
    "pickle": _load_pickle,
}
