"""Load an Iceberg table from its catalog, with any S3 settings that the catalog provides."""

import re
from typing import Any

from pyiceberg import exceptions
from pyiceberg.catalog import load_catalog
from pyiceberg.io import PY_IO_IMPL
from pyiceberg.table import Table
from pyiceberg.typedef import Properties
from pyiceberg.utils.config import Config

from swift_airflow.exceptions import DataNotFoundError, InputError, StorageError, SwiftError
from swift_airflow.sources.lakes.iceberg_io import FILESYSTEM_PROPERTY, ReadOnlyFileIO
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import CATALOG_PREFIX
from swift_airflow.storage.s3_client import S3Connection, create_connection

# By pyiceberg's name, which follows "s3." or "client.": boto3's name.
_S3_SETTINGS = {
    "access-key-id": "aws_access_key_id",
    "secret-access-key": "aws_secret_access_key",
    "session-token": "aws_session_token",
    "profile-name": "profile_name",
    "region": "region_name",
    "endpoint": "endpoint_url",
}
_SECRET_PROPERTY = re.compile(r"secret|token|password|credential|authorization", re.IGNORECASE)
_AWS_ENDPOINT = re.compile(r"https://s3[\w.-]*\.amazonaws\.com(\.cn)?")
_URL_CREDENTIALS = re.compile(r"(?<=://)\S*@")


def load_catalog_table(filesystem: FileSystem, root: str) -> tuple[Table, FileSystem]:
    """Load the table at iceberg://<catalog>/<namespace>.<table>, and its files' filesystem."""
    table = _load_table(filesystem, root)
    # Whoever can write the table can set its properties, so they must not redirect requests.
    provided = table.io.properties.items()
    own = table.metadata.properties
    properties = {name: value for name, value in provided if own.get(name) != value}
    settings = _get_s3_settings(table.catalog.properties | properties)
    return table, _build_filesystem(filesystem, root, settings)


def _load_table(filesystem: FileSystem, root: str) -> Table:
    name, _, identifier = root.removeprefix(CATALOG_PREFIX).partition("/")
    properties: dict[str, Any] = {"init_catalog_tables": "false"}
    properties |= Config().get_catalog_config(name) or {}
    properties |= filesystem.get_catalog_properties(name)
    if not properties.keys() & {"uri", "type", "py-catalog-impl"}:
        raise InputError(
            f"The Iceberg catalog {name!r} is not configured. Create an Airflow connection with "
            f"that ID, or set catalog.{name}.uri in .pyiceberg.yaml or "
            f"PYICEBERG_CATALOG__{name.upper()}__URI.",
            code="invalid_catalog",
        )
    # SQL and Glue catalogs read the metadata file themselves.
    properties[PY_IO_IMPL] = f"{ReadOnlyFileIO.__module__}.{ReadOnlyFileIO.__name__}"
    properties[FILESYSTEM_PROPERTY] = _build_filesystem(
        filesystem, None, _get_s3_settings(properties)
    )
    try:
        with load_catalog(name, **properties) as catalog:
            return catalog.load_table(identifier)
    except SwiftError, MemoryError:
        raise
    except Exception as error:  # Each catalog's client has exception classes of its own.
        catalog_error = _build_catalog_error(error, root, properties)
    raise catalog_error  # Without the original as its context, which can quote a secret.


def _build_catalog_error(error: Exception, root: str, properties: Properties) -> SwiftError:
    reason = _URL_CREDENTIALS.sub("", str(error).strip().partition("\n")[0])
    for name, value in properties.items():
        if _SECRET_PROPERTY.search(name) and value:
            reason = reason.replace(str(value).rpartition(":")[2], "***")  # After any client ID.
    message = f"Cannot load {root} from its catalog: {type(error).__name__}: {reason:.300}"
    if isinstance(error, exceptions.NoSuchTableError | exceptions.NoSuchNamespaceError):
        return DataNotFoundError(message)
    if isinstance(error, exceptions.NotInstalledError | ImportError):
        return InputError(message, code="missing_package")
    if isinstance(error, ValueError | exceptions.NoSuchPropertyException):
        return InputError(message, code="invalid_catalog")
    return StorageError(message, code="catalog_failure")


def _get_s3_settings(properties: Properties) -> dict[str, str]:
    """Return boto3's arguments, or {} if the properties name neither an identity nor a server."""
    settings = {
        argument: value
        for name, argument in _S3_SETTINGS.items()
        if (value := properties.get(f"s3.{name}") or properties.get(f"client.{name}"))
    }
    return settings if settings.keys() - {"region_name"} else {}


def _build_filesystem(
    filesystem: FileSystem, root: str | None, settings: dict[str, str]
) -> FileSystem:
    """Return a filesystem with `settings`, or the task's own if they add nothing to it.

    :param root: The table to load again for new settings when temporary credentials expire.
    """
    if not settings:
        return filesystem
    is_first_call = True

    def connect() -> S3Connection:
        nonlocal is_first_call
        if root and not is_first_call:
            return load_catalog_table(filesystem, root)[1].connect()
        is_first_call = False
        has_identity = bool(settings.keys() & {"aws_access_key_id", "profile_name"})
        if has_identity and "endpoint_url" in settings:
            return create_connection(**settings)
        connection = filesystem.connect()
        endpoint = connection.client.meta.endpoint_url
        if not has_identity and endpoint == settings.get("endpoint_url", "").rstrip("/"):
            return connection
        # The catalog's credentials for the task's own server must not be sent to AWS.
        defaults = {} if _AWS_ENDPOINT.fullmatch(endpoint) else {"endpoint_url": endpoint}
        return create_connection(**defaults | settings)

    return FileSystem(connect)
