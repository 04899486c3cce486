"""Unpack, validate and load a model file. Errors name the file's path."""

import gzip
import io
import posixpath
import tarfile
from dataclasses import dataclass, field, replace

from swift_airflow.exceptions import ModelError
from swift_airflow.models.files.formats import (
    LOADERS,
    ModelFormat,
    detect_format,
    is_legacy_xgboost,
    translate_load_error,
)
from swift_airflow.models.files.subprocess_validation import (
    validate_in_subprocess,
    validate_loaded_model,
)
from swift_airflow.models.mlflow import (
    MLMODEL_FILENAME,
    InputSignature,
    ModelFile,
    read_model_directory,
)

MAX_UNPACKED_BYTES = 4 << 30
MAX_ARCHIVE_MEMBERS = 10_000

_TAR_MAGIC = slice(257, 262)
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class LoadedModel:
    estimator: object  # None if there are only logged predictions.
    signature: InputSignature = field(default_factory=InputSignature)


def load_model(model_file: ModelFile, path: str, allow_pickle: bool) -> LoadedModel:
    """Load the library's model object, which predicts as the saved one did.

    :param model_file: Its content determines the format.
    :param path: The file's path or URI, for error messages.
    :param allow_pickle: Whether the user trusts the file to run code.
    """
    try:
        model_file = _unpack_archive(model_file)
        content = model_file.content
        file_format = _validate_format(content, allow_pickle)
        if file_format != "skops":  # The checksums of its zip container detect corruption.
            validate_in_subprocess(content, file_format)
        model = LOADERS[file_format](content)
        validate_loaded_model(model, file_format)  # The subprocess cannot load every pickle.
    except Exception as error:  # Each library has its own errors, and a pickle can raise any.
        cause = translate_load_error(error)
        raise type(cause)(f"Cannot load {path}: {cause}", code=cause.code) from error
    return LoadedModel(model, model_file.signature)


def _unpack_archive(model_file: ModelFile) -> ModelFile:
    """Extract the model from a gzip or tar file, in memory. Return other content unchanged."""
    content = model_file.content
    if content.startswith(b"\x1f\x8b"):
        content = _decompress_gzip(content)
    if detect_format(content) is None and content[_TAR_MAGIC] == b"ustar":
        return _extract_model(content)
    return replace(model_file, content=content)


def _decompress_gzip(content: bytes) -> bytes:
    output = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        while chunk := file.read(_CHUNK_BYTES):
            output.write(chunk)
            if output.tell() > MAX_UNPACKED_BYTES:
                raise ModelError(
                    f"it decompresses to more than the maximum of {MAX_UNPACKED_BYTES:,} bytes.",
                    code="model_too_large",
                )
    return output.getvalue()


def _read_members(content: bytes) -> dict[str, bytes]:
    members = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for member_count, member in enumerate(archive, 1):
            if member_count > MAX_ARCHIVE_MEMBERS:
                raise ModelError(
                    f"the archive has more than the maximum of {MAX_ARCHIVE_MEMBERS:,} files.",
                    code="model_too_large",
                )
            if member.isfile() and not member.issparse():
                member_content = content[member.offset_data : member.offset_data + member.size]
                members[posixpath.normpath(member.name)] = member_content
    return members


def _extract_model(content: bytes) -> ModelFile:
    members = _read_members(content)
    metadata_paths = [path for path in members if posixpath.basename(path) == MLMODEL_FILENAME]
    if metadata_paths:
        prefix = min(metadata_paths, key=len).removesuffix(MLMODEL_FILENAME)
        # A copy in a subdirectory belongs to the same model.
        if all(path.startswith(prefix) for path in metadata_paths):
            model_file = read_model_directory(
                lambda name: members.get(prefix + name), "the archive"
            )
            assert model_file is not None
            return model_file
    models = {
        path: member
        for path, member in members.items()
        if detect_format(member) or is_legacy_xgboost(member)
    }
    if not models:
        raise ModelError(
            "the archive has no model file of a supported format.", code="unsupported_model_format"
        )
    if len(models) > 1:
        # One can be a preprocessor, without which the other would receive the wrong inputs.
        raise ModelError(
            f"the archive has several models or pickles: {', '.join(models)[:150]}. Extract it "
            "and pass the model's path, or save all steps as one Pipeline.",
            code="ambiguous_model_archive",
        )
    return ModelFile(models.popitem()[1])


def _validate_format(content: bytes, allow_pickle: bool) -> ModelFormat:
    """Return the file's format, if it is supported and allowed."""
    file_format = detect_format(content)
    if file_format is None and is_legacy_xgboost(content):
        raise ModelError(
            "it has XGBoost's legacy binary format. Load it with XGBoost 3.0 or earlier, and call "
            "save_model('model.json').",
            code="legacy_xgboost_format",
        )
    if file_format is None:
        raise ModelError(
            "it is not a model file of a supported format, or is truncated. Save the model as "
            "XGBoost JSON or UBJSON, LightGBM text, CatBoost cbm or JSON, or with skops.",
            code="unsupported_model_format",
        )
    if file_format == "pickle" and not allow_pickle:
        raise ModelError(
            "it is a pickle, which runs code when it is loaded. Save the model with "
            "skops.io.dump(model, 'model.skops'), or a booster with save_model; in MLflow, with "
            "serialization_format='skops'. If you trust this file, pass allow_pickle=True "
            "(--allow-pickle).",
            code="pickle_not_allowed",
        )
    return file_format
