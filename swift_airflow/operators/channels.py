"""Send a message through Airflow's SMTP, Slack or PagerDuty provider."""

from collections.abc import Mapping
from typing import Any

from swift_airflow.parsing.recipients import parse_recipient
from swift_airflow.results.notifications import Message

_SLACK_SECTION_LENGTH = 2900  # Slack refuses a section of over 3,000 characters.
_MAX_SLACK_SECTIONS = 4
_MAX_PAGERDUTY_SUMMARY_LENGTH = 1024
_MAX_PAGERDUTY_DETAILS_LENGTH = 50_000  # An event can have 512 KB.


def send_message(
    recipients: list[str],
    message: Message,
    context: Mapping[str, Any],
    smtp_arguments: Mapping[str, Any],
) -> None:
    """Send a message to several email addresses, or to one recipient of another channel."""
    channel, connection_id = parse_recipient(recipients[0])
    if channel == "slack":
        _send_to_slack(connection_id, message)
    elif channel == "pagerduty":
        _send_to_pagerduty(connection_id, message)
    else:
        _send_email(recipients, message, context, smtp_arguments)


def _send_email(
    addresses: list[str],
    message: Message,
    context: Mapping[str, Any],
    smtp_arguments: Mapping[str, Any],
) -> None:
    from airflow.providers.smtp.notifications.smtp import SmtpNotifier

    from swift_airflow.report.notifications import render_email

    headers = {"References": f"<{message.incident_key}@swift-airflow.invalid>"}
    headers |= smtp_arguments.get("custom_headers") or {}
    # Subject and body are template variables, so that a feature name is never evaluated as Jinja.
    notifier = SmtpNotifier(
        to=", ".join(addresses),
        subject="{{ swift_subject }}",
        html_content="{{ swift_body }}",
        **{**smtp_arguments, "custom_headers": headers},
    )
    notifier({**context, "swift_subject": message.subject, "swift_body": render_email(message)})


def _send_to_slack(connection_id: str, message: Message) -> None:
    from airflow.providers.slack.hooks.slack_webhook import SlackWebhookHook

    # Plain text, so that a category called <!channel> pings no one.
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        for text in _split_sections([message.subject, *(line.text for line in message.lines)])
    ]
    if links := [f"<{_escape_slack(url)}|{title}>" for title, url in message.links.items()]:
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": " · ".join(links)}})
    hook = SlackWebhookHook(slack_webhook_conn_id=connection_id)
    hook.send(text=_escape_slack(message.subject), blocks=blocks, unfurl_links=False)


def _split_sections(lines: list[str]) -> list[str]:
    """Join whole lines into sections, so that no command or predicate is cut."""
    sections = [""]
    for line in lines:
        if len(line) > _SLACK_SECTION_LENGTH:
            is_copyable = line.startswith(("  swift-airflow ", "  WHERE "))
            line = "  (See the report.)" if is_copyable else line[: _SLACK_SECTION_LENGTH - 1] + "…"
        if len(sections[-1]) + len(line) > _SLACK_SECTION_LENGTH:
            if len(sections) == _MAX_SLACK_SECTIONS:
                sections[-1] += "… The report has the rest."
                break
            sections.append("")
        sections[-1] += f"{line}\n"
    return sections


def _escape_slack(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _send_to_pagerduty(connection_id: str, message: Message) -> None:
    from airflow.providers.pagerduty.hooks.pagerduty_events import PagerdutyEventsHook

    details = "\n".join(line.text for line in message.lines)
    PagerdutyEventsHook(pagerduty_events_conn_id=connection_id).send_event(
        summary=message.subject[:_MAX_PAGERDUTY_SUMMARY_LENGTH],
        severity="error",
        source="swift-airflow",
        action="resolve" if message.is_resolution else "trigger",
        dedup_key=f"swift-{message.incident_key}",
        custom_details={"alert": details[:_MAX_PAGERDUTY_DETAILS_LENGTH]},
        links=[{"href": url, "text": title} for title, url in message.links.items()],
    )
