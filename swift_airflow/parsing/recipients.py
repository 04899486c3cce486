"""Parse a recipient: an email address, slack:<connection ID> or pagerduty:<connection ID>."""

from collections.abc import Sequence

from swift_airflow.exceptions import InputError

type Recipients = str | Sequence[str]


def parse_recipient(recipient: str) -> tuple[str, str]:
    """Return the channel ("email", "slack" or "pagerduty") and the address or connection ID."""
    channel, _, connection_id = recipient.partition(":")
    if channel in ("slack", "pagerduty") and connection_id:
        return channel, connection_id
    return "email", recipient


def list_recipients(argument: str, value: Recipients | None) -> list[str]:
    """Validate one recipient or several, and list them without duplicates."""
    recipients = [value] if isinstance(value, str) else list(value or [])
    for recipient in recipients:
        if not isinstance(recipient, str) or not _is_valid(recipient):
            raise InputError(
                f"{argument} must hold email addresses, slack:<connection ID> or "
                f"pagerduty:<connection ID>; got {recipient!r:.100}.",
                code="invalid_recipient",
            )
    return list(dict.fromkeys(recipients))


def _is_valid(recipient: str) -> bool:
    is_template = "{{" in recipient
    return is_template or "@" in recipient[1:] or parse_recipient(recipient)[0] != "email"
