"""Locate a model: a file, an MLflow model directory, or a URI on an MLflow server."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from swift_airflow.exceptions import InputError
from swift_airflow.models.files.loading import LoadedModel, load_model
from swift_airflow.models.mlflow import (
    MLMODEL_FILENAME,
    ModelFile,
    download_model,
    read_model_directory,
    resolve_model_uri,
)
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import PathLike, normalize_path


@dataclass(frozen=True)
class ModelSource:
    """A located model. It is loaded lazily, because an up-to-date reference does not need it."""

    name: str
    version: str | None
    fingerprint: str  # Changes with the model.
    load: Callable[[], LoadedModel]
    origin: str | None = None  # The path or URI; None for an in-memory model.

    @contextmanager
    def open_model(self) -> Iterator[LoadedModel]:
        """Load the model, and add `origin` to input errors: corruption can surface during a fit."""
        model = self.load()
        try:
            yield model
        except InputError as error:
            if self.origin:
                error.args = (f"{error} (The model is {self.origin}.)",)
            raise


def find_model(filesystem: FileSystem, location: PathLike, allow_pickle: bool) -> ModelSource:
    """Locate a model without loading it.

    :param location: A model file, an MLflow model directory, or a `models:/` or `runs:/` URI.
    :param allow_pickle: Whether the user trusts the model file to run code.
    """
    uri = os.fspath(location) if isinstance(location, os.PathLike) else location
    if isinstance(uri, str) and uri.startswith("models:/"):
        return _find_registered_model(uri.rstrip("/"), allow_pickle)
    if isinstance(uri, str) and uri.startswith("runs:/"):
        return _find_run_artifact(uri.rstrip("/"), allow_pickle)
    return _find_model_file(filesystem, normalize_path(location), allow_pickle)


def _find_model_file(filesystem: FileSystem, path: str, allow_pickle: bool) -> ModelSource:
    path = path.removesuffix(f"/{MLMODEL_FILENAME}")
    backend = filesystem.get_backend(path)
    content = backend.read(path)
    if content:  # In S3, an empty object can be a directory marker.
        name = PurePosixPath(path).stem.removesuffix(".tar")
        return _build_source(name, None, ModelFile(content), path, allow_pickle)

    model_file = read_model_directory(lambda name: backend.read(f"{path}/{name}"), path)
    if model_file is not None:
        return _build_source(PurePosixPath(path).name, None, model_file, path, allow_pickle)
    if content is not None:
        raise InputError(f"The model file {path} is empty.", code="corrupt_model")
    raise InputError(
        f"There is no model file or MLflow model directory at {path}.", code="model_not_found"
    )


def _find_registered_model(uri: str, allow_pickle: bool) -> ModelSource:
    """Identify the model by its immutable version, with one request and no download."""
    pinned = resolve_model_uri(uri)

    def load_version() -> LoadedModel:
        # Download by version, because an alias can be reassigned in the meantime.
        return load_model(download_model(pinned.uri), pinned.uri, allow_pickle)

    fingerprint = compute_digest(repr(pinned).encode())
    return ModelSource(pinned.name, pinned.version, fingerprint, load_version, pinned.uri)


def _find_run_artifact(uri: str, allow_pickle: bool) -> ModelSource:
    """Identify the model by its content, because a run's artifacts can be overwritten."""
    run_id, _, artifact_path = uri.removeprefix("runs:/").partition("/")
    if not run_id or not artifact_path:
        raise InputError(
            f"A run's model URI must be runs:/<run id>/<model name>; got {uri}.",
            code="invalid_model_uri",
        )
    name = PurePosixPath(artifact_path).stem
    return _build_source(name, run_id, download_model(uri), uri, allow_pickle)


def _build_source(
    name: str, version: str | None, model_file: ModelFile, origin: str, allow_pickle: bool
) -> ModelSource:
    fingerprint = compute_digest(model_file.content) + (version or "")
    if model_file.signature.dtypes:
        fingerprint += compute_digest(repr(model_file.signature).encode())
    load = partial(load_model, model_file, origin, allow_pickle)
    return ModelSource(name, version, fingerprint, load, origin)
