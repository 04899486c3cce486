"""Format lists, dates, ratios and untrusted text for display."""

import re
import zlib
from collections.abc import Sequence

from markupsafe import Markup, escape

from swift_airflow.core.periods import REPEATED_HOUR_SUFFIX
from swift_airflow.parsing.dates import parse_iso_date
from swift_airflow.parsing.periods import get_label_day, is_hour_label
from swift_airflow.results.formatting import LEFT_TO_RIGHT_MARK, format_rounded, truncate_name

STATUS_TITLES = {
    "ok": "OK",
    "drift": "Drift",
    "degraded": "Loss degraded",
    "insufficient_data": "Too little data",
    "missing": "No result",
}
# `calendar.month_name` depends on the locale, and the surrounding text is English.
MONTH_NAMES = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September",
    "October", "November", "December",
)  # fmt: skip
DISPLAYED_METRICS = ("auc", "accuracy", "precision", "recall", "rmse", "mae")  # By priority.

_MAX_LISTED_NAMES = 3
_MAX_LISTED_NAME_WIDTH = 48
_MAX_NAME_LENGTH = 120
_MAGNITUDE_SUFFIXES = {" million": "M", " billion": "B", " trillion": "T"}
# Control characters and bidirectional overrides, with which a name could forge lines.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_RTL_LETTERS = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # Hebrew, Arabic and adjacent blocks.
_RTL_PATTERN = re.compile(f"[{_RTL_LETTERS}]+(?:[ _-]+[{_RTL_LETTERS}]+)*")


def sanitize_text(text: str, max_length: int = 400) -> str:
    """Replace unprintable characters with spaces, and truncate to `max_length` characters."""
    text = _UNPRINTABLE_PATTERN.sub(" ", text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def sanitize_name(name: str) -> str:
    """Sanitize the name of a feature or segment. A hash keeps shortened names distinct."""
    if len(name) > _MAX_NAME_LENGTH:
        suffix = f" #{zlib.crc32(name.encode(errors='replace')) % 0x10000:04x}"
        name = truncate_name(name, _MAX_NAME_LENGTH - len(suffix)) + suffix
    return sanitize_text(name, _MAX_NAME_LENGTH)


def add_ltr_marks(text: str) -> str:
    """Mark the end of right-to-left text, so that it is not reordered with following numbers."""
    return _RTL_PATTERN.sub(rf"\g<0>{LEFT_TO_RIGHT_MARK}", text)


def format_html(text: str, max_length: int = 600) -> Markup:
    """Sanitize and escape untrusted text for an HTML element's content.

    Right-to-left text is isolated with `<bdi>`, as an invisible mark would be copied with a name.
    """
    escaped = escape(sanitize_text(text, max_length).replace(" -> ", " → "))
    return Markup(_RTL_PATTERN.sub(r"<bdi>\g<0></bdi>", str(escaped)))


def format_list(names: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Format as in "a, b, c and 4 more"."""
    items = list(names[:max_count])
    if len(names) > max_count:
        items.append(f"{len(names) - max_count} more")
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"


def format_names(names: Sequence[str]) -> str:
    """Format feature or segment names as a list, sanitizing and truncating each."""
    listed_names = [
        sanitize_text(truncate_name(name, _MAX_LISTED_NAME_WIDTH, names))
        for name in names[:_MAX_LISTED_NAMES]
    ]
    return format_list([*listed_names, *names[_MAX_LISTED_NAMES:]])


def format_count(count: int, noun: str) -> str:
    """Format as in "1 day" or "1,200 days"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_day(label: str, current_day: str | None = None) -> str:
    """Format a period's label as in "3 January" or "3 January, 14:00".

    The year is included unless the label `current_day` has the same year.
    """
    day = parse_iso_date(get_label_day(label))
    if day is None:
        return sanitize_text(label, 40)
    year = "" if current_day and current_day[:4] == label[:4] else f" {day.year}"
    hour = f", {format_hour(label)}" if is_hour_label(label) else ""
    if hour and label.endswith(REPEATED_HOUR_SUFFIX):
        hour += " (repeated)"
    return f"{day.day} {MONTH_NAMES[day.month - 1]}{year}{hour}"


def format_hour(label: str) -> str:
    """Format the time of an hour's label as in "14:00"."""
    return f"{label[11:13]}:00"


def format_name_since(name: str, since: str | None, current_day: str | None) -> str:
    """Format as in "age (since 3 January)", or return `name` if `since` is None."""
    return f"{name} (since {format_day(since, current_day)})" if since else name


def format_ratio(ratio: float) -> str:
    """Format as in "3.2×". A ratio near 1 gets a second decimal, to show its side of 1."""
    if ratio >= 10 or ratio == 0:
        return f"{format_rounded(ratio)}×"
    return f"{ratio:.2f}×" if 0.95 <= ratio < 1.05 else f"{ratio:.1f}×"


def format_compact(value: float) -> str:
    """Format a number for an axis, as in "29.6B"."""
    if 1e4 <= abs(value) < 999_500:
        return f"{format_rounded(value / 1000, 3)}k"
    text = format_rounded(value, 3)
    for name, suffix in _MAGNITUDE_SUFFIXES.items():
        text = text.replace(name, suffix)
    return text
