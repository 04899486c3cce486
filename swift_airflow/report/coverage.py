"""Render a coverage result as terminal text or as a data frame."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from statistics import fmean
from typing import TYPE_CHECKING

from swift_airflow.report.formatting import format_count, sanitize_name, sanitize_text
from swift_airflow.results.coverage import (
    MAX_BLIND_SPOT_DETECTION_RATE,
    MIN_BLIND_SPOT_IMPACT,
    CoverageResult,
    IncidentCoverage,
)
from swift_airflow.results.formatting import format_percent, get_display_width

if TYPE_CHECKING:
    import pandas as pd

_INCIDENT_HEADERS = ("feature", "incident", "impact", "detected", "any alert", "wrong blame")


def build_coverage_frame(result: CoverageResult) -> pd.DataFrame:
    """Build a frame with a row for each feature and incident. Its `attrs` hold the other fields."""
    import pandas as pd

    columns = [field.name for field in fields(IncidentCoverage)]
    frame = pd.DataFrame(list(map(astuple, result.incidents)), columns=columns)
    frame = frame.astype({"swapped_with": "string"})  # Its type must not depend on the rows.
    frame.attrs = {
        "false_alert_rates": {item.sensitivity: item.rate for item in result.false_alerts},
        "sensitivity": result.sensitivity,
        "period_count": result.period_count,
        "injected_periods": result.injected_periods,
        "omitted_features": result.omitted_features,
        "notes": result.notes,
    }
    return frame


def format_coverage(result: CoverageResult, show_all: bool = False) -> str:
    """Format the blind spots, the false-alert rates and a summary.

    :param show_all: Whether to list the incidents that are not blind spots too.
    """
    blind_spots = [item for item in result.incidents if item.is_blind_spot]
    others = [item for item in result.incidents if not item.is_blind_spot]
    max_rate = format_percent(MAX_BLIND_SPOT_DETECTION_RATE)
    criteria = f"impact of {MIN_BLIND_SPOT_IMPACT} or more, detected in at most {max_rate}"
    sections = [[f"Blind spots ({criteria} of the injections)", *_format_incidents(blind_spots)]]
    if show_all:
        sections.append(["Other incidents", *_format_incidents(others)])
    sections += [_format_false_alerts(result), _format_summary(result)]
    if others and not show_all:
        sections[-1].append(
            f"Pass --all to list the {format_count(len(others), 'other incident')}."
        )
    sections[-1] += [f"Note: {sanitize_text(note)}" for note in result.notes]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _format_incidents(incidents: Sequence[IncidentCoverage]) -> list[str]:
    if not incidents:
        return ["  None."]
    rows = [
        [
            sanitize_name(item.feature),
            item.incident
            + (f" with {sanitize_name(item.swapped_with)}" if item.swapped_with else ""),
            f"{item.impact:.3f}",
            *map(format_percent, (item.detection_rate, item.alert_rate, item.wrong_blame_rate)),
        ]
        for item in incidents
    ]
    return _format_table([_INCIDENT_HEADERS, *rows], text_column_count=2)


def _format_false_alerts(result: CoverageResult) -> list[str]:
    rows = [
        [
            f"{item.sensitivity:g}" + " (current)" * (item.sensitivity == result.sensitivity),
            f"{item.alert_count:,}",
            format_percent(item.rate),
        ]
        for item in result.false_alerts
    ]
    title = f"False alerts in {format_count(result.period_count, 'period')} without an injection"
    return [title, *_format_table([("sensitivity", "alerts", "rate"), *rows], text_column_count=1)]


def _format_summary(result: CoverageResult) -> list[str]:
    periods = format_count(len(result.injected_periods), "period")
    incidents = format_count(len(result.incidents), "incident")
    lines = [f"Injected {incidents}, one at a time, into each of {periods}."]
    harmful = [item for item in result.incidents if item.impact >= MIN_BLIND_SPOT_IMPACT]
    if harmful:
        rate = format_percent(fmean(item.detection_rate for item in harmful))
        blind_spot_count = sum(item.is_blind_spot for item in harmful)
        lines.append(
            f"With an impact of {MIN_BLIND_SPOT_IMPACT} or more: {len(harmful):,}. Their detection "
            f"rate: {rate}. Blind spots: {blind_spot_count:,}."
        )
    lines.append("Impact is the mean absolute change of the margin, in its standard deviations.")
    return lines


def _format_table(rows: Sequence[Sequence[str]], text_column_count: int) -> list[str]:
    """Align the first `text_column_count` columns to the left, and the others to the right."""
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        line = ""
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - get_display_width(cell))
            line += "  " + (cell + padding if index < text_column_count else padding + cell)
        lines.append(line)
    return lines
