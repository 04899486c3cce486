"""Format the alert message, the terminal table and the text that drift and loss results share."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.reference import Reference
from swift_airflow.core.stats.thresholds import MIN_PERIODS
from swift_airflow.parsing.periods import get_label_sort_key, is_hour_label
from swift_airflow.report.formatting import (
    add_ltr_marks,
    format_day,
    format_list,
    format_names,
    sanitize_text,
)
from swift_airflow.results.actions import ActionKind
from swift_airflow.results.alert import Alert
from swift_airflow.results.formatting import get_display_width, truncate_name

_MAX_ACCEPTED_NAMES = 8
_MAX_REPEATED_ARGUMENT_LENGTH = 100
_MAX_START_DAYS = 4
_MAX_LINE_LENGTH = 2000  # Enough for a path.
_MAX_EXCLUDED_LABELS = 10
_MAX_TABLE_ROWS = 15
_MAX_TABLE_NAME_WIDTH = 40
# The suggested silence, by the unit of the periods. It covers at least the next run.
_SILENCE_DURATIONS = {"hour": "12h", "day": "3d", "week": "2w", "month": "6w"}


@dataclass(frozen=True)
class Diagnosis:
    """The sentences that explain a failed period. An empty one does not apply."""

    location: str
    impact: str
    advice: str
    acceptance: AcceptedChanges = AcceptedChanges()  # What to accept if the change is intended.


TOO_FEW_ROWS_DIAGNOSIS = Diagnosis(
    location="",
    impact="The period is unchecked, as nothing could be measured.",
    advice="Check that the job that writes this partition finished. Then score it again.",
)


@dataclass(frozen=True)
class ActionHint:
    """Instructions for dismissing, silencing or accepting a failure."""

    introduction: str
    command: str = ""
    alternative: str = ""


class TerminalRow(NamedTuple):
    name: str
    value: float
    threshold: float
    p_value: float
    note: str


def suggest_acceptance(names: list[str]) -> AcceptedChanges:
    """Suggest accepting `names`, or everything if they would make the command too long."""
    if len(names) > _MAX_ACCEPTED_NAMES:
        return AcceptedChanges(everything=True)
    return AcceptedChanges(features=tuple(names))


def build_action_hints(
    changes: AcceptedChanges,
    model: str,
    label: str | None,
    history_path: str | None,
    has_accept_param: bool,
    unit: str = "day",
) -> dict[ActionKind, ActionHint]:
    """Build the instructions for a failure that has a history.

    Acceptance comes last, because accepting a one-off hides the next fault of its kind.

    :param changes: What to accept. Empty if the failure cannot be accepted.
    :param history_path: None if the history is a list in Python.
    :param has_accept_param: Whether the result comes from a DAG with an `accept` param.
    :param unit: The noun for the period, such as "hour".
    """
    subject = "all of it" if changes.everything else "it"
    introduction = f"If the change is real and will last, accept {subject} as the new baseline:"
    argument = json.dumps(list(changes.features) or ["all"], ensure_ascii=False)
    if history_path is None or label is None:
        hint = ActionHint(f"{introduction} test this {unit} again with accept={argument}.")
        return {"accept": hint} if changes else {}

    def format_command(kind: ActionKind, *flags: str) -> str:
        return format_action_command(kind, "--history", history_path, "--model", model, *flags)

    period_flags = ["--period" if is_hour_label(label) else "--day", label]
    hints: dict[ActionKind, ActionHint] = {
        "dismiss": ActionHint(
            "If it is a one-off or a false alert, dismiss it. The baseline does not change:",
            format_command("dismiss", *period_flags),
        ),
        "silence": ActionHint(
            "If a repair is under way, silence it. A new fault still pages:",
            format_command("silence", "--until", _SILENCE_DURATIONS[unit]),
        ),
    }
    if not changes:
        return hints
    feature_flags = [word for name in changes.features for word in ("--feature", name)]
    if len(argument) > _MAX_REPEATED_ARGUMENT_LENGTH:
        argument = "those names"
    alternative = f"Or run the DAG for this {unit} with the param accept set to {argument}."
    hints["accept"] = ActionHint(
        introduction,
        format_command("accept", *period_flags, *feature_flags),
        alternative if has_accept_param else "",
    )
    return hints


def format_action_command(kind: ActionKind, *flags: str) -> str:
    """Format a command that has only printable characters, and that a shell reads as `flags`."""
    return " ".join(map(_quote_for_shell, ["swift-airflow", kind, *flags]))


def format_start_days(
    start_labels: Mapping[str, str | None], current_label: str | None, unit: str = "day"
) -> str:
    """Format as in "age: new on this day; income: since 2 January.", latest first."""
    names_by_label: dict[str | None, list[str]] = {}
    for name, label in start_labels.items():
        names_by_label.setdefault(label, []).append(name)
    labels = sorted(
        names_by_label,
        key=lambda label: (label == current_label, get_label_sort_key(label or "")),
        reverse=True,
    )
    phrases = {label: f"since {format_day(str(label), current_label)}" for label in labels}
    phrases[current_label] = f"new {'on' if unit == 'day' else 'in'} this {unit}"
    if len(labels) == 1:
        phrase = phrases[labels[0]]
        return f"{phrase[0].upper()}{phrase[1:]}."
    parts = [
        f"{format_names(names_by_label[label])}: {phrases[label]}"
        for label in labels[:_MAX_START_DAYS]
    ]
    if len(labels) > _MAX_START_DAYS:
        parts.append(f"the others from as early as {format_day(str(labels[-1]), current_label)}")
    return f"{'; '.join(parts)}."


def format_alert_message(alert: Alert, hints: Iterable[ActionHint], detail_lines: list[str]) -> str:
    """Format the alert's `message` from its other keys."""
    lines = [alert["headline"], alert["reason"]]
    lines += [f"  {finding['name']}: {finding['cause']}" for finding in alert["features"]]
    if omitted_count := alert["feature_count"] - len(alert["features"]):
        lines.append(f"  and {omitted_count:,} more")
    # Lines with a query or a command get no direction marks, because users copy them.
    lines = [add_ltr_marks(line) for line in lines]
    for question, answer in alert["answers"].items():
        lines.append(add_ltr_marks(f"{question}: {answer}"))
        if question == "Which rows":
            predicate = alert.get("affected_rows_sql")
            copyable = [predicate and f"WHERE {predicate}", alert.get("rows_command")]
            lines += [f"  {text}" for text in copyable if text]
    for hint in hints:
        lines.append(sanitize_text(hint.introduction, _MAX_LINE_LENGTH))
        if hint.command:
            lines.append(f"  {hint.command}")
        if hint.alternative:
            lines.append(sanitize_text(hint.alternative, _MAX_LINE_LENGTH))
    lines += [add_ltr_marks(sanitize_text(line, _MAX_LINE_LENGTH)) for line in detail_lines]
    if alert["report_path"]:
        lines.append(f"Report: {sanitize_text(alert['report_path'], _MAX_LINE_LENGTH)}")
    if alert["report_url"]:
        lines.append(f"In Airflow: {alert['report_url']}")
    return "\n".join(lines)


def format_terminal_table(
    rows: Sequence[TerminalRow], value_title: str, threshold_title: str
) -> list[str]:
    """Format the first rows as aligned lines, preceded by an empty line."""
    if not rows:
        return []
    all_names = [row.name for row in rows]
    names = [
        add_ltr_marks(sanitize_text(truncate_name(name, _MAX_TABLE_NAME_WIDTH, all_names)))
        for name in all_names[:_MAX_TABLE_ROWS]
    ]
    width = max(map(get_display_width, ["feature", *names]))
    lines = ["", f"{'feature':<{width}}  {value_title:>10}  {threshold_title:>10}  {'p':>7}"]
    for name, row in zip(names, rows, strict=False):
        padding = " " * (width - get_display_width(name))
        numbers = f"{row.value:>10.3g}  {row.threshold:>10.3g}  {row.p_value:>7.2g}"
        lines.append(f"{name}{padding}  {numbers}  {row.note}".rstrip())
    if len(rows) > len(names):
        lines.append(f"and {len(rows) - len(names):,} more")
    return lines


def build_reference_notes(reference: Reference) -> list[str]:
    """Build the fit's notes, and notes on excluded periods and fixed thresholds."""
    notes = reference.notes + build_excluded_period_notes(reference)
    if not len(reference.drift.period_row_counts):
        notes.append(
            f"The limits are fixed, not learned: the reference has fewer than {MIN_PERIODS} "
            "periods of enough rows. Fit with periods to keep ordinary ones quiet."
        )
    return notes


def build_excluded_period_notes(reference: Reference) -> list[str]:
    """Build a note that names the periods that the fit excluded as faulty, if there are any."""
    periods = reference.drift.excluded_periods
    if not periods:
        return []
    features = list(dict.fromkeys(name for period in periods for name in period.features))
    labels = format_list([period.label for period in periods], _MAX_EXCLUDED_LABELS)
    return [f"Left out of the reference, as {format_list(features)} had broken in them: {labels}."]


def _quote_for_shell(word: str) -> str:
    """Quote `word` as one shell argument that has only printable characters."""
    if word.isprintable():
        return shlex.quote(word)
    # Only bash and zsh expand $'...'. Quotes are escaped too, so other shells read inert text.
    return f"$'{''.join(map(_escape_character, word))}'"


def _escape_character(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return "".join(f"\\x{byte:02x}" for byte in character.encode())
