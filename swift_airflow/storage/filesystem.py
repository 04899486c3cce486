"""Select the storage backend of a path: the local disk or S3."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.storage.local import LocalBackend
from swift_airflow.storage.paths import is_catalog_path, is_remote

if TYPE_CHECKING:
    from swift_airflow.storage.s3 import S3Backend
    from swift_airflow.storage.s3_client import S3Connection

# Small requests are bound by network latency, so this does not depend on the CPU count.
MAX_CONCURRENT_REQUESTS = 8


class FileSystem:
    """The local and S3 backends, which have the same methods. `LocalBackend` documents them.

    :param connect: Called on the first use of an S3 path. The default is boto3's credential chain.
    :param get_catalog_properties: Returns the properties of the Iceberg catalog with a given name,
        which override pyiceberg's own configuration.
    """

    def __init__(
        self,
        connect: Callable[[], S3Connection] | None = None,
        get_catalog_properties: Callable[[str], dict[str, Any]] = lambda _: {},
    ) -> None:
        self.connect = connect or _connect_with_defaults
        self.get_catalog_properties = get_catalog_properties
        # By iceberg:// path, with the credentials that the table's catalog provides.
        self.table_filesystems: dict[str, FileSystem] = {}
        self._s3: S3Backend | None = None
        self._lock = threading.Lock()

    def get_backend(self, path: str) -> LocalBackend | S3Backend:
        """Return the backend of a normalized path."""
        if is_catalog_path(path):
            message = f"Only data and labels can be read from a catalog; got {path}."
            raise InputError(message, code="invalid_path")
        if not is_remote(path):
            return LocalBackend()
        with self._lock:
            if self._s3 is None:
                from swift_airflow.storage.s3 import S3Backend  # boto3 is slow to import.

                self._s3 = S3Backend(self.connect)
            return self._s3


def is_permission_error(error: StorageError) -> bool:
    """Return whether an operation failed for lack of permission, not by a transient fault."""
    return isinstance(error.__cause__, PermissionError) or "AccessDenied" in str(error.__cause__)


def _connect_with_defaults() -> S3Connection:
    from swift_airflow.storage.s3_client import create_connection

    return create_connection()
