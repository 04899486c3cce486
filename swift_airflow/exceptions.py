"""The exception classes of this package. docs/reference/errors.md lists their codes."""


class SwiftError(Exception):
    """The base class of this package's errors.

    :param message: The cause, in English. Its wording can change in any release.
    :param code: A stable identifier of the cause, available as `code`. The class has a default.
    """

    code = "error"

    def __init__(self, message: str = "", *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class InputError(SwiftError, ValueError):
    """A model, file or setting is invalid, so a retry cannot succeed."""

    code = "invalid_input"


class CellParseError(InputError):
    """One value of a column cannot be parsed.

    :param index: The index of that value in the column.
    """

    code = "invalid_cell"

    def __init__(self, message: str, index: int = 0, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.index = index


class DataNotFoundError(InputError):
    """A data path matches no file, or no partition of its table."""

    code = "data_not_found"


class ModelError(InputError):
    """The model is invalid, or cannot be monitored with the given arguments."""

    code = "invalid_model"


class ArtifactError(InputError):
    """A stored reference, batch or result is missing, corrupt or of a newer format."""

    code = "invalid_artifact"


class StorageError(SwiftError, OSError):
    """A disk or S3 operation failed, so a retry can succeed."""

    code = "storage_failure"


class IncompleteWriteError(StorageError):
    """A writer has not finished the files of a data path.

    :param modified_time: The modification time of the incomplete file, as a Unix timestamp.
    """

    code = "incomplete_write"

    def __init__(
        self, message: str, modified_time: float = 0.0, *, code: str | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.modified_time = modified_time


class FileChangedError(StorageError):
    """A file was replaced or deleted after it was listed, so its bytes must not be used."""

    code = "file_changed"


class DeliveryError(SwiftError):
    """An email, Slack or PagerDuty server did not take an alert, so a retry can succeed."""

    code = "delivery_failure"
