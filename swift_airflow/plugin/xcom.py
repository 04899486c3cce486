"""Decode the operators' XComs from raw database values. Users can write XComs: validate them."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from swift_airflow.plugin.database import read_backend_value
from swift_airflow.plugin.exceptions import PageError

_BACKEND_ERROR_MESSAGE = (
    "The task's summary is in an XCom backend, and could not be read from there. The API server "
    "needs the workers' [core] xcom_backend, its settings, and permission to read its storage."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FindingSummary:
    name: str
    since: str | None = None


@dataclass(frozen=True)
class AlertSummary:
    """The keys of a score task's alert that the pages use."""

    report_path: str | None
    status: str = ""
    model: str = ""
    day: str | None = None
    period: str | None = None
    reason: str = ""
    since: str | None = None
    feature_count: int = 0
    moved_features: list[str] = field(default_factory=list)
    moved_since: str | None = None
    features: list[FindingSummary] = field(default_factory=list)
    is_latest: bool = True
    reference_loss: float | None | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_loss(self) -> bool:
        return self.reference_loss is not msgspec.UNSET


def is_backend_reference(raw_value: object) -> bool:
    """Return whether `raw_value` is a reference to a value in a custom XCom backend."""
    value = _decode_json(raw_value)
    is_inline = isinstance(value, dict) and ("report_path" in value or "error" in value)
    return value is not None and not is_inline


def read_summary_xcom(raw_value: object) -> AlertSummary | None:
    """Decode a summary XCom. Return None if it is missing or is not a valid alert."""
    try:
        return msgspec.convert(_resolve_value(raw_value), AlertSummary)
    except msgspec.ValidationError:
        return None


def read_error_xcom(raw_value: object) -> str | None:
    """Return the message in an error XCom, or None if it is missing or unreadable."""
    with suppress(PageError):
        value = _resolve_value(raw_value)
        if isinstance(value, dict) and "error" in value:
            return str(value["error"])
    return None


def _decode_json(raw_value: object) -> object:
    if isinstance(raw_value, str):
        with suppress(ValueError):  # `XComModel.set` stores a JSON string by default.
            return json.loads(raw_value)
    return raw_value


def _resolve_value(raw_value: object) -> object:
    value = _decode_json(raw_value)
    if not is_backend_reference(raw_value):
        return value
    # With these keys, Airflow would instantiate the class that the untrusted value names.
    if not re.search("__classname__|__type", json.dumps(value)):
        try:
            if isinstance(backend_value := read_backend_value(value), dict):
                return backend_value
        except Exception:  # A custom backend can raise any exception.
            log.exception("The XCom backend could not read a task's summary.")
    raise PageError(502, _BACKEND_ERROR_MESSAGE)
