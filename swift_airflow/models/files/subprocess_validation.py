"""Load, validate and run a model file in a subprocess, before the calling process loads it.

The libraries trust every count and index in a file, so a corrupt one can cause a segmentation
fault, an infinite loop or unbounded allocation. The subprocess runs this module as a script.
"""

import importlib
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from swift_airflow.exceptions import ModelError, StorageError
from swift_airflow.models.files.formats import (
    LOADERS,
    ModelFormat,
    load_xgboost_booster,
    translate_load_error,
)
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.registry import get_library_name, read_model

# Far above what a valid model needs. CPU time, unlike elapsed time, is independent of system load.
_BASE_CPU_SECONDS = 30
_BYTES_PER_CPU_SECOND = 200_000
_TIMEOUT_PER_CPU_SECOND = 20  # A deadlock consumes no CPU time.
_BASE_MEMORY_BYTES = 4 << 30
_MEMORY_PER_FILE_BYTE = 100
_MODEL_FILENAME = "model"
_ERROR_FILENAME = "error.json"


def validate_in_subprocess(content: bytes, file_format: ModelFormat) -> None:
    """Raise a ModelError if the model is corrupt, or crashes or hangs its library."""
    cpu_seconds = _BASE_CPU_SECONDS + len(content) // _BYTES_PER_CPU_SECOND
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, _MODEL_FILENAME).write_bytes(content)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "TMPDIR": directory,  # A process that crashes cannot delete its temporary files.
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, file_format, directory, str(cpu_seconds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
        ) as process:
            try:
                _import_libraries(content, file_format)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(cpu_seconds * _TIMEOUT_PER_CPU_SECOND)
            finally:
                process.kill()
        if process.returncode < 0:
            raise ModelError(
                "it is corrupt, or was saved by an incompatible release of its library. In a "
                "validation subprocess, the library crashed, or ran out of time or memory.",
                code="corrupt_model",
            )
        if process.returncode:
            raise StorageError(f"the validation subprocess had exit status {process.returncode}.")
        with suppress(FileNotFoundError):
            error = json.loads(Path(directory, _ERROR_FILENAME).read_text())
            raise ModelError(error["message"], code=error["code"])


def validate_loaded_model(model: object, file_format: ModelFormat) -> None:
    """Validate the trees of a loaded model, unless it is of an unsupported type."""
    if file_format in ("skops", "pickle"):
        # The other formats hold no wrappers, and their subprocess need not import this.
        from swift_airflow.models.wrappers import unwrap_estimator

        model = unwrap_estimator(model).estimator
    with suppress(UnsupportedModelError):
        read_model(model)


def _import_libraries(content: bytes, file_format: ModelFormat) -> None:
    """Import what loading needs while the subprocess runs, because imports dominate both."""
    modules: list[str] = [file_format]
    if file_format == "xgboost" and b"scikit_learn" in content:
        modules = ["xgboost.sklearn"]
    elif file_format == "pickle":
        libraries = ("catboost", "lightgbm", "sklearn", "xgboost")
        modules = [library for library in libraries if library.encode() in content]
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)


def _run_validation(file_format: ModelFormat, directory: Path, cpu_seconds: int) -> None:
    """Validate the model file under resource limits, and write any ModelError to a file."""
    content = (directory / _MODEL_FILENAME).read_bytes()
    for resource_id, maximum in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_DATA, _BASE_MEMORY_BYTES + len(content) * _MEMORY_PER_FILE_BYTE),
    ):
        with suppress(ValueError):  # A stricter limit is already set.
            resource.setrlimit(resource_id, (maximum, maximum))
    # Importing scikit-learn takes a second, and only pickles need it here.
    load = load_xgboost_booster if file_format == "xgboost" else LOADERS[file_format]
    if file_format == "lightgbm":
        sys.modules["sklearn"] = cast(Any, None)  # LightGBM imports it if it can.

    # A valid pickle can fail to load only here: it may refer to the caller's __main__.
    is_error_conclusive = file_format != "pickle"
    try:
        model = load(content)
        is_error_conclusive = True
        validate_loaded_model(model, file_format)
        is_error_conclusive = False  # A valid model can reject the synthetic input.
        _exercise_model(model)
    except Exception as error:
        if isinstance(error, MemoryError) or "bad_alloc" in str(error):
            os.abort()
        translated = translate_load_error(error)
        # The caller must not load this file: an invalid memory access does not always crash.
        if is_error_conclusive and isinstance(translated, ModelError):
            report = {"message": str(translated), "code": translated.code}
            (directory / _ERROR_FILENAME).write_text(json.dumps(report))


def _exercise_model(model: Any) -> None:
    """Serialize the model and predict with it, so that the library dereferences its indices."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        pickle.dumps(model)
    while hasattr(model, "steps"):
        model = model.steps[-1][1]
    library = get_library_name(model)
    if library == "catboost":
        feature_count = len(model.feature_names_)
    elif hasattr(model, "n_features_in_"):
        feature_count = model.n_features_in_
    else:
        feature_count = model.num_features() if library == "xgboost" else model.num_feature()
    # Small integers are valid both as numbers and as category codes.
    X = np.random.default_rng(0).integers(-2, 5, (64, feature_count), np.int8)
    if hasattr(model, "inplace_predict"):
        model.predict(sys.modules["xgboost"].DMatrix(X), validate_features=False)
    else:
        model.predict(X)


if __name__ == "__main__":
    _run_validation(cast(ModelFormat, sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    os._exit(0)  # Skip the interpreter's slow shutdown.
