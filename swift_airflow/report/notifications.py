"""Build the messages that open, update and close an incident, and render them as email."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import jinja2

from swift_airflow.report.formatting import (
    add_ltr_marks,
    format_count,
    format_list,
    format_names,
    sanitize_name,
)
from swift_airflow.results.notifications import Failure, Line, Message

_MAX_DETAILED_MODELS = 50  # The others are only named.
_MAX_DESCRIBED_CAUSES = 5
_RESOLUTION_PHRASES = {
    "recovered": "A later period passed",
    "repaired": "Repaired and run again",
    "accepted": "Accepted as the new baseline",
    "dismissed": "Dismissed",
    "reevaluated": "Passed after a change to earlier periods",
    "expired": "No longer evaluated",
}


def build_failure_message(
    failures: Sequence[tuple[Failure, list[str]]],
    awaited_models: Sequence[str],
    incident_key: str,
    is_update: bool,
) -> Message:
    """Build one message for failures that have causes in common.

    :param failures: Each failure, with the causes that this message is about.
    :param awaited_models: The group's models that have no verdict for this period yet.
    :param is_update: Whether an earlier message reported these causes for this period.
    """
    ranked = _sort_by_harm(failures)
    worst = ranked[0][0]
    models = list(dict.fromkeys(failure.model for failure, _ in ranked))
    subject, lines = worst.headline, []
    cause_counts = Counter(cause for _, causes in ranked for cause in causes)
    if len(models) > 1:
        cause_names = format_names([cause for cause, _ in cause_counts.most_common()])
        subject = f"{worst.title}: {cause_names} in {len(models):,} models"
        if worst.period:
            is_new = any(failure.since == failure.period for failure, _ in ranked)
            since = min(failure.since for failure, _ in ranked)
            subject += f" on {worst.period} ({'new' if is_new else f'ongoing since {since}'})"
    if len(ranked) > 1:
        for cause, _ in cause_counts.most_common(_MAX_DESCRIBED_CAUSES):
            findings = (failure.findings.get(cause) for failure, _ in ranked)
            if finding := next(filter(None, findings), None):
                lines.append(Line(add_ltr_marks(f"{cause}: {finding}")))
        lines.append(Line("These fail, worst first:"))
        for failure, causes in ranked[:_MAX_DETAILED_MODELS]:
            notes = [format_names(causes)] if len(cause_counts) > 1 else []
            if (failure.title, failure.period) != (worst.title, worst.period):
                notes.append(f"{failure.title.lower()}, {failure.period}")
            name = f"{failure.model} ({'; '.join(notes)})" if notes else failure.model
            text = add_ltr_marks(f"  {name}: {failure.summary}")
            lines.append(Line(text, failure.report_url or failure.log_url))
        if others := ranked[_MAX_DETAILED_MODELS:]:
            lines.append(Line(f"  Then {_join_names(failure.model for failure, _ in others)}."))
    awaited_lines = []
    if awaited_models:
        text = (
            f"These models read the same data and have no verdict yet: "
            f"{_join_names(awaited_models)}. One update will list those that fail in the same way."
        )
        awaited_lines.append(Line(text))
    details = [Line(text) for text in worst.lines]
    if lines:
        lines += [
            *awaited_lines,
            Line(f"The worst one's alert follows. {worst.headline}"),
            *details,
        ]
    else:
        lines = details + awaited_lines
    links = {"Open the report": worst.report_url, "The task and its log": worst.log_url}
    return Message(
        subject=f"Update: {subject}" if is_update else subject,
        lines=lines,
        incident_key=incident_key,
        links={title: url for title, url in links.items() if url},
    )


def build_resolution_message(
    causes: Sequence[str], start: str, resolutions: Mapping[str, str], incident_key: str
) -> Message:
    """Build the message that an incident is over.

    :param start: The label of its first period, or an empty string.
    :param resolutions: How it ended, by model name.
    """
    models = list(resolutions)
    scope = format_count(len(models), "model") if len(models) > 1 else format_list(models)
    beginning = f" that began on {start}" if start else ""
    lines = [Line(f"The incident{beginning} is over.")]
    for resolution, phrase in _RESOLUTION_PHRASES.items():
        if names := [model for model in models if resolutions[model] == resolution]:
            lines.append(Line(f"  {phrase}: {_join_names(names)}."))
    subject = f"Resolved: {format_names(causes)} in {scope}"
    return Message(subject, lines, incident_key, is_resolution=True)


def render_email(message: Message) -> str:
    """Render the HTML body of an email."""
    return _load_email_template().render(message=message)


def _sort_by_harm(
    failures: Sequence[tuple[Failure, list[str]]],
) -> list[tuple[Failure, list[str]]]:
    """Sort drift first. Changed decisions count only if every drift failure has an estimate."""
    drifted = [failure for failure, _ in failures if failure.title == "Drift"]
    has_decisions = all(failure.changed_decisions is not None for failure in drifted)

    def get_key(item: tuple[Failure, list[str]]) -> tuple[bool, float, float, str]:
        failure = item[0]
        decisions = (failure.changed_decisions or 0.0) if has_decisions else 0.0
        return failure.title != "Drift", -decisions, -failure.relative_change, failure.model

    return sorted(failures, key=get_key)


def _join_names(names: Iterable[str]) -> str:
    return add_ltr_marks(", ".join(map(sanitize_name, names)))


@cache
def _load_email_template() -> jinja2.Template:
    # Not the reports' environment, whose import loads the numerical libraries.
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("email.html")
