"""Define the error that the plugin renders as an error page."""

from botocore import exceptions

from swift_airflow.exceptions import StorageError
from swift_airflow.storage.s3_client import get_error_code

S3_TIMEOUT_SECONDS = 5  # A request blocks a user and one of the API server's threads.


class PageError(Exception):
    """Ends a request with an error page that shows `message`, under the HTTP `status_code`."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


def convert_storage_error(error: StorageError) -> PageError:
    """Describe a storage error without the host names and IAM roles that its message can hold."""
    cause = error.__cause__
    if isinstance(cause, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
        return PageError(504, f"S3 did not answer within {S3_TIMEOUT_SECONDS} seconds. Try again.")
    if isinstance(cause, exceptions.ClientError):
        detail = f"S3 answered {get_error_code(cause)}."
        if cause.response["ResponseMetadata"].get("HTTPStatusCode", 0) >= 500:
            detail += " Try again."
        else:
            detail += " [swift_airflow] report_conn_id needs s3:GetObject and s3:ListBucket."
    elif isinstance(cause, exceptions.SSLError):
        detail = "S3's certificate is not trusted. Check [swift_airflow] report_conn_id."
    elif isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError):
        detail = "The API server cannot reach S3."
    elif isinstance(cause, OSError):
        detail = f"The API server's disk says: {cause.strerror}."
    else:
        detail = "Check [swift_airflow] report_conn_id."
    return PageError(502, f"The report could not be read. {detail}")
