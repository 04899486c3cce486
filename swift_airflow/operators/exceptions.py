"""Define non-retryable task failures, and report errors to XCom."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.operators.links import ERROR_XCOM_KEY
from swift_airflow.results.alert import Alert


class BadInput(AirflowFailException):
    """A model, file or setting is invalid. `code` identifies the cause."""

    def __init__(self, message: str = "", *, code: str = InputError.code) -> None:
        super().__init__(message)
        self.code = code


class VerdictFailure(AirflowFailException):
    """The result's status is not "ok". `alert` holds the alert as a dict."""

    def __init__(self, message: str, alert: Alert | None = None) -> None:
        super().__init__(message)
        self.alert: Alert | dict[str, str] = alert or {}


class DriftDetected(VerdictFailure):
    """The data has drifted in a way that affects the model."""


class LossDegraded(VerdictFailure):
    """A feature's loss attribution, a metric or a segment's loss exceeds its threshold."""


class InsufficientData(VerdictFailure):
    """There are too few rows or labels for a verdict."""


@contextmanager
def report_errors(context: Context) -> Iterator[None]:
    """Push input and storage errors to XCom, where the report tab reads them, and raise them.

    An `InputError` becomes `BadInput`, which Airflow does not retry.
    """
    try:
        yield
    except (InputError, BadInput, StorageError) as error:
        if task_instance := context.get("ti"):
            value = {"error": str(error), "code": error.code}
            task_instance.xcom_push(key=ERROR_XCOM_KEY, value=value)
        if isinstance(error, InputError):
            raise BadInput(str(error), code=error.code) from None
        raise
