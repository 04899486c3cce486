"""Validate and fill paths with `{period:%Y-%m-%d}` placeholders. Jinja expressions are kept."""

import re
from collections.abc import Callable
from datetime import date

from swift_airflow.core.periods import UNIT_NAMES, Frequency, Period
from swift_airflow.exceptions import InputError

_PLACEHOLDER = re.compile(r"(?<!\{)\{(?P<name>\w+)(?::(?P<format>[^{}]*))?\}")
# A template that omits a field of the date or the hour gives two of these the same path.
_SAMPLE_OFFSETS = (0, 1, 7, 12, 24, 31, 52, 313, 365, 744, 8760)
_SAMPLE_DAY = date(2001, 1, 1)  # A Monday.
_EXAMPLES: dict[Frequency, str] = {
    "hourly": "dt={period:%Y-%m-%d}/hour={period:%H}",
    "daily": "dt={period:%Y-%m-%d}",
    "weekly": "week={period:%Y-%m-%d}",
    "monthly": "month={period:%Y-%m}",
}


def has_placeholder(template: str) -> bool:
    return bool(_PLACEHOLDER.search(template))


def replace_placeholders(template: str, render: Callable[[str | None], str]) -> str:
    """Replace each placeholder with `render` of its format, which is None for `{period}`."""
    return _PLACEHOLDER.sub(lambda match: render(match["format"]), template)


def format_period(period: Period, time_format: str | None) -> str:
    """Format the period's start with `strftime`, or return its label if there is no format."""
    return period.start.strftime(time_format) if time_format else period.label


def fill_path(template: str, period: Period) -> str:
    """Return the path of one period."""
    return replace_placeholders(template, lambda time_format: format_period(period, time_format))


def validate_template(argument: str, template: str, frequency: Frequency) -> None:
    """Raise an error unless the template gives each period its own path, of the whole period."""
    matches = list(_PLACEHOLDER.finditer(template))
    formats = "".join(match["format"] or "" for match in matches)
    first = Period.from_day(_SAMPLE_DAY, frequency)
    paths = {fill_path(template, first.shift(offset)) for offset in _SAMPLE_OFFSETS}
    if unknown := [match[0] for match in matches if match["name"] != "period"]:
        problem = f"has the unknown placeholder {unknown[0]}"
    elif len(paths) < len(_SAMPLE_OFFSETS):
        problem = f"must give each {UNIT_NAMES[frequency]} its own path"
    elif frequency != "hourly" and re.search("%-?H", formats) and "%M" not in formats:
        problem = f"selects one hour, but frequency is {frequency!r}"
    else:
        return
    raise InputError(
        f"{argument} {problem}. Use a template such as .../{_EXAMPLES[frequency]}.",
        code="invalid_path_template",
    )
