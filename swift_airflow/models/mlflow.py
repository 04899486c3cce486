"""Read a model from an MLflow model directory or from an MLflow server."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

import msgspec

from swift_airflow.exceptions import InputError, ModelError, StorageError, SwiftError

MLMODEL_FILENAME = "MLmodel"

_FLAVORS = ("xgboost", "lightgbm", "catboost", "sklearn")
_DTYPES = {"float": "float32", "double": "float64"}
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # MLflow's default takes four minutes; Airflow retries.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")
_MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(@(?P<alias>[^/]+)|/(?P<version>[^/]+))?")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")  # Credentials, and tokens in query strings.


@dataclass(frozen=True)
class PinnedModel:
    """An immutable model version on the server. Its `repr` is hashed into stored fingerprints."""

    name: str
    version: str
    uri: str
    created: int  # Distinguishes it from a deleted model, or one on another server.


@dataclass(frozen=True)
class InputSignature:
    """The input that MLflow enforces before it calls the model. Empty if there is none."""

    names: list[str] = field(default_factory=list)  # In the order in which they are passed.
    dtypes: list[str] = field(default_factory=list)  # One for each column, or one for a tensor.


@dataclass(frozen=True)
class ModelFile:
    """The library's own file, with the signature that MLflow stores beside it."""

    content: bytes
    signature: InputSignature = field(default_factory=InputSignature)


class _InputSpec(msgspec.Struct):
    type: str
    name: str | int | None = None
    tensor_spec: dict[str, object] = msgspec.field(default_factory=dict, name="tensor-spec")


class _Signature(msgspec.Struct):
    inputs: str | None = None  # JSON


class _Flavor(msgspec.Struct):
    data: str | None = None
    pickled_model: str | None = None  # The sklearn flavor's key, also for a skops file.


class _MLmodel(msgspec.Struct):
    flavors: dict[str, dict[str, object]]
    signature: _Signature | None = None


def read_model_directory(read_file: Callable[[str], bytes | None], origin: str) -> ModelFile | None:
    """Return the library's model file, or None if there is no MLmodel file.

    :param read_file: Returns a file's bytes by its relative path, or None if it does not exist.
    :param origin: The directory's path or URI, for error messages.
    """
    metadata = read_file(MLMODEL_FILENAME)
    if metadata is None:
        return None
    try:
        document = msgspec.yaml.decode(metadata, type=_MLmodel)
        flavors = document.flavors
        signature = _parse_signature(document.signature or _Signature())
        supported = [
            msgspec.convert(flavors[name], _Flavor) for name in _FLAVORS if name in flavors
        ]
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise ModelError(
            f"The {MLMODEL_FILENAME} file of {origin} is corrupt.", code="corrupt_model"
        ) from error
    if not supported:
        raise ModelError(
            f"{origin} has only unsupported MLflow flavors: {', '.join(flavors)[:100]}. Log the "
            f"model with one of {', '.join(_FLAVORS)}; or pass no model, and monitor its "
            "predictions with prediction_column.",
            code="unsupported_model_format",
        )
    name = supported[0].data or supported[0].pickled_model or ""
    path = PurePosixPath(name)
    if not name or not name.isprintable() or path.is_absolute() or ".." in path.parts:
        raise ModelError(
            f"The {MLMODEL_FILENAME} file of {origin} must name a file inside its directory.",
            code="corrupt_model",
        )
    content = read_file(name)
    if content is None:
        raise ModelError(
            f"{origin} lacks {name}, which its {MLMODEL_FILENAME} file names.",
            code="model_not_found",
        )
    return ModelFile(content, signature)


def _parse_signature(signature: _Signature) -> InputSignature:
    specs = msgspec.json.decode(signature.inputs or "[]", type=list[_InputSpec])
    dtypes = [
        str(spec.tensor_spec.get("dtype", _DTYPES.get(spec.type, spec.type))) for spec in specs
    ]
    # pandas numbers unnamed columns, and a single tensor is the whole matrix.
    names = [spec.name for spec in specs if isinstance(spec.name, str)]
    is_matrix = len(specs) == 1 and specs[0].type == "tensor"
    return InputSignature(names if len(names) == len(specs) and not is_matrix else [], dtypes)


def resolve_model_uri(uri: str) -> PinnedModel:
    """Resolve a URI to the version that it currently refers to.

    :param uri: `models:/name/3`, `models:/name@alias`, `models:/name/latest`,
        `models:/name/<stage>`, or a logged model's `models:/m-...`.
    """
    match = _MODEL_URI.fullmatch(uri)
    if match is None or (match.lastgroup == "name" and not match["name"].startswith("m-")):
        raise InputError(
            f"A model URI must be models:/<name>/<version> or models:/<name>@<alias>; got {uri}.",
            code="invalid_model_uri",
        )
    name = match["name"]
    with _use_mlflow(uri) as mlflow:
        client = mlflow.MlflowClient()
        if match["alias"]:
            record = client.get_model_version_by_alias(name, match["alias"])
        elif match["version"]:
            record = _get_model_version(client, name, match["version"])
        else:
            record = client.get_logged_model(name)
            return PinnedModel(record.name, name, uri, record.creation_timestamp)
    version = str(record.version)
    return PinnedModel(name, version, f"models:/{name}/{version}", record.creation_timestamp)


def download_model(uri: str) -> ModelFile:
    """Return the model file at the URI of a model, or of a run's artifact."""
    with _use_mlflow(uri) as mlflow, tempfile.TemporaryDirectory() as directory:
        try:
            root = Path(mlflow.artifacts.download_artifacts(artifact_uri=uri, dst_path=directory))
        except mlflow.MlflowException as error:
            # For a run, MLflow reports every failure as a missing path. A listing verifies that.
            if uri.startswith("runs:/") and _is_artifact_listed(mlflow, uri):
                raise StorageError(f"MLflow lists {uri}, but its download failed.") from error
            raise

        def read_file(name: str) -> bytes | None:
            path = root / name
            return path.read_bytes() if path.is_file() else None

        if root.is_file():
            return ModelFile(root.read_bytes())
        model_file = read_model_directory(read_file, uri)
    if model_file is None:
        raise ModelError(f"MLflow has no model at {uri}.", code="model_not_found")
    return model_file


def _is_artifact_listed(mlflow: ModuleType, uri: str) -> bool:
    run_id, _, path = uri.removeprefix("runs:/").partition("/")
    siblings = mlflow.MlflowClient().list_artifacts(run_id, path.rpartition("/")[0] or None)
    return any(item.path == path for item in siblings) or bool(mlflow.artifacts.list_artifacts(uri))


def _get_model_version(client: Any, name: str, version: str) -> Any:
    if version.isdecimal():
        return client.get_model_version(name, version)
    stages = None if version.lower() == "latest" else [version]
    records = client.get_latest_versions(name, stages)
    if not records:
        raise InputError(
            f"MLflow has no model at models:/{name}/{version}.", code="model_not_found"
        )
    return max(records, key=lambda record: int(record.version))


@contextmanager
def _use_mlflow(uri: str) -> Iterator[ModuleType]:
    """Yield the `mlflow` module with `_ENVIRONMENT_DEFAULTS` applied, and translate its errors."""
    added = {name: value for name, value in _ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        import mlflow

        # Without a tracking URI, MLflow would create an empty database in the working directory.
        if not mlflow.is_tracking_uri_set():
            raise InputError(
                f"To read {uri}, set MLFLOW_TRACKING_URI to the MLflow server's URL.",
                code="mlflow_not_configured",
            )
        yield mlflow
    except SwiftError:
        raise
    except ModuleNotFoundError as error:  # MLflow itself, or its client for an artifact store.
        raise InputError(
            f"Reading {uri} needs the package {error.name}. For MLflow, install "
            "swift-airflow[mlflow].",
            code="missing_package",
        ) from error
    except Exception as error:  # MLflow propagates the errors of any artifact store's client.
        reason = _URL_SECRETS.sub("", str(error))[:400]
        if getattr(error, "error_code", None) in _NOT_FOUND_CODES:
            message = f"MLflow has no model at {uri}: {reason}"
            raise InputError(message, code="model_not_found") from None
        raise StorageError(f"Cannot get {uri} from MLflow: {reason}") from None
    finally:
        for name in added:
            os.environ.pop(name, None)
