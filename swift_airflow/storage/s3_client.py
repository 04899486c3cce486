"""Configure the boto3 S3 client, send its requests and translate its errors.

botocore retries failed requests. This module adds only what it lacks: a retry after a truncated
response body or a conflicting conditional write, and a new connection after credentials expire.
"""

import json
import os
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import IO, Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from s3transfer.manager import TransferManager
from urllib3.exceptions import HTTPError

from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.parsing.names import format_name_suggestion

EXTRA_ARGS_ENV_VAR = "SWIFT_AIRFLOW_S3_EXTRA_ARGS"
UNSIGNED_ENV_VAR = "SWIFT_AIRFLOW_S3_UNSIGNED"
EXTRA_ARG_NAMES: list[str] = TransferManager.ALLOWED_UPLOAD_ARGS
CONFLICT_CODE = "ConditionalRequestConflict"

_POOL_SIZE = 32  # Exceeds the number of reading threads.
_CONNECT_TIMEOUT_SECONDS = 10
_DEFAULT_MAX_ATTEMPTS = 4
_CONFLICT_BACKOFF_SECONDS = 0.1
# A HEAD response has no body, so there the code of an expired token is the HTTP status.
_EXPIRED_TOKEN_CODES = ("ExpiredToken", "TokenRefreshRequired", "400")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")

type S3Response = dict[str, Any]


@dataclass(frozen=True)
class S3Connection:
    """A boto3 S3 client and its `ExtraArgs`, each sent with every operation that accepts it."""

    client: Any
    extra_args: Mapping[str, object] = field(default_factory=dict)


class S3RequestSender:
    """A thread-safe sender of S3 requests. It raises boto3's errors; see `translate_s3_errors`.

    :param connect: Called immediately, and again whenever the credentials have expired.
    """

    def __init__(self, connect: Callable[[], S3Connection]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._connection = self._open_connection()

    def send(self, method: str, **arguments: object) -> S3Response:
        """Call a client method with `arguments` and the extra arguments that it accepts."""

        def call_method(connection: S3Connection) -> S3Response:
            extra_args = _filter_extra_args(connection, method)
            return getattr(connection.client, method)(**extra_args, **arguments)

        return self._call_with_refresh(call_method)

    def download[T](self, read_body: Callable[[S3Response], T], **arguments: object) -> T:
        """Call `get_object` and `read_body`, and repeat both if the body is truncated."""
        attempt_count = 0
        while True:
            response = self.send("get_object", **arguments)
            attempt_count += 1
            try:
                return read_body(response)
            except BotoCoreError, HTTPError:
                if attempt_count >= self._get_max_attempts():
                    raise

    def upload(self, bucket: str, key: str, content: IO[bytes]) -> None:
        """Upload an object of any size atomically, from the current position of `content`."""
        start = content.tell()
        # With awscrt installed, boto3 can delegate uploads to a second client with other settings.
        config = TransferConfig(preferred_transfer_client="classic")
        # boto3 closes the file that it uploads, but a second attempt needs it open.
        file = SimpleNamespace(
            read=content.read, seek=content.seek, tell=content.tell, close=lambda: None
        )

        def upload_file(connection: S3Connection) -> None:
            content.seek(start)
            extra_args = dict(connection.extra_args)
            connection.client.upload_fileobj(file, bucket, key, extra_args, Config=config)

        self._call_with_refresh(upload_file)

    def _open_connection(self) -> S3Connection:
        connection = self._connect()
        connection.client.meta.events.register("needs-retry.s3.PutObject", self._get_conflict_delay)
        return connection

    def _get_max_attempts(self) -> int:
        retries = self._connection.client.meta.config.retries or {}
        return retries.get("total_max_attempts", _DEFAULT_MAX_ATTEMPTS)

    def _get_conflict_delay(
        self, response: tuple[object, S3Response] | None, attempts: int, **_: object
    ) -> float | None:
        """Return the seconds after which botocore must retry a conflicting conditional write.

        S3 answers 409 while another write to the key is in progress. None declines the retry.
        """
        code = response and response[1].get("Error", {}).get("Code")
        if code != CONFLICT_CODE or attempts >= self._get_max_attempts():
            return None
        return _CONFLICT_BACKOFF_SECONDS * 2**attempts * random.uniform(0.5, 1)

    def _call_with_refresh[T](self, operation: Callable[[S3Connection], T]) -> T:
        connection = self._connection
        try:
            return operation(connection)
        except ClientError as error:
            if get_error_code(error) not in _EXPIRED_TOKEN_CODES:
                raise
        with self._lock:
            if self._connection is connection:  # Otherwise another thread has reconnected.
                self._connection = self._open_connection()
        return operation(self._connection)


def create_connection(endpoint_url: str | None = None, **session_arguments: str) -> S3Connection:
    """Connect with these arguments, then the environment's and the AWS configuration files'."""
    config = build_client_config(Config(), timeout=None)
    session = boto3.Session(**session_arguments)
    client = session.client("s3", config=config, endpoint_url=endpoint_url)
    return S3Connection(client, merge_extra_args({}))


def build_client_config(user_config: Config, timeout: float | None) -> Config:
    """Merge the user's client configuration over this package's defaults.

    :param timeout: If set, the connect and read timeout in seconds, and retries are disabled.
    """
    config = Config(max_pool_connections=_POOL_SIZE, connect_timeout=_CONNECT_TIMEOUT_SECONDS)
    if os.environ.get(UNSIGNED_ENV_VAR, "").lower() in ("1", "true", "yes"):
        config = config.merge(Config(signature_version=UNSIGNED))
    config = config.merge(user_config)
    if timeout is None:
        return config
    retries = {"total_max_attempts": 1}  # botocore still follows a bucket's region redirect.
    return config.merge(Config(connect_timeout=timeout, read_timeout=timeout, retries=retries))


def merge_extra_args(overrides: object) -> dict[str, object]:
    """Validate a connection's extra arguments, and merge them over those of the environment."""
    try:
        defaults = json.loads(os.environ.get(EXTRA_ARGS_ENV_VAR) or "{}")
    except ValueError:
        defaults = None
    extra_args = _validate_extra_args(defaults, EXTRA_ARGS_ENV_VAR)
    extra_args |= _validate_extra_args(overrides, "The connection's extra_args")
    if "SSEKMSKeyId" in extra_args:
        extra_args.setdefault("ServerSideEncryption", "aws:kms")  # S3 requires it with a key.
    return extra_args


def get_error_code(error: ClientError) -> str:
    """Return S3's error code, or the HTTP status if the response had no body."""
    return str(error.response.get("Error", {}).get("Code"))


@contextmanager
def translate_s3_errors(path: str) -> Iterator[None]:
    """Raise boto3's errors as an InputError or StorageError that names `path`."""
    try:
        yield
    except ParamValidationError as error:
        if "Invalid type for parameter" in str(error):
            raise InputError(
                f"A value in extra_args or {EXTRA_ARGS_ENV_VAR} has the wrong type.",
                code="invalid_s3_extra_args",
            ) from None  # boto3's message quotes the value, which can be an encryption key.
        raise InputError(f"{path} is not a valid S3 path.", code="invalid_path") from error
    except (Boto3Error, BotoCoreError, ClientError, HTTPError) as error:
        reason = _URL_CREDENTIALS.sub("", str(error))
        raise StorageError(f"Cannot access {path}: {reason}") from error


def _validate_extra_args(extra_args: object, origin: str) -> dict[str, object]:
    # The messages omit the values, which can be encryption keys.
    if not isinstance(extra_args, dict):
        raise InputError(
            f'{origin} must be a JSON object, such as {{"ACL": "private"}}.',
            code="invalid_s3_extra_args",
        )
    for name in extra_args:
        if name not in EXTRA_ARG_NAMES:
            suggestion = format_name_suggestion(name, EXTRA_ARG_NAMES)
            raise InputError(
                f"{origin} has the key {name!r:.60}, which S3 does not accept.{suggestion}",
                code="invalid_s3_extra_args",
            )
    return dict(extra_args)


def _filter_extra_args(connection: S3Connection, method: str) -> dict[str, object]:
    """Keep the arguments that `method` accepts: S3 rejects a read with an encryption header."""
    if not connection.extra_args:
        return {}
    meta = connection.client.meta
    operation = meta.service_model.operation_model(meta.method_to_api_mapping[method])
    accepted = operation.input_shape.members
    return {name: value for name, value in connection.extra_args.items() if name in accepted}
