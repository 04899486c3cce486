"""Format the numbers and names in the plain text that results and their summaries store."""

from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix
from unicodedata import east_asian_width

LEFT_TO_RIGHT_MARK = "\u200e"

# A check kind that is not listed is its own title.
_CHECK_TITLES = {
    "row_count": "row count",
    "repeated_rows": "repeated rows",
    "copy": "copy of an earlier day",
    "serving": "logged predictions",
    "score": "effect on the model",
    "null": "nulls",
    "unseen": "unseen categories",
    "range": "out of range",
    "stuck": "spread of the values",
    "decimals": "number of decimals",
    "shift": "values slid",
    "shape": "values gathered",
    "join": "agrees with other features",
    "conditional": "moved against the features that it follows",
    "extreme": "impossible values:",
    "stale": "not updated",
    "calendar": "does not fit the date:",
}
_METRIC_ACRONYMS = ("auc", "mae", "rmse")
_MAGNITUDE_NAMES = {1e6: "million", 1e9: "billion", 1e12: "trillion"}


def get_check_title(kind: str) -> str:
    return _CHECK_TITLES.get(kind, kind)


def get_metric_title(name: str) -> str:
    return name.upper() if name in _METRIC_ACRONYMS else name.replace("_", " ")


def format_number(value: float) -> str:
    """Format with four significant digits, naming magnitudes from 1e6: "29.6 billion"."""
    rounded = float(f"{value:.4g}")
    magnitude = abs(rounded)
    for unit, name in _MAGNITUDE_NAMES.items():
        if unit <= magnitude < 1000 * unit:
            return f"{rounded / unit:.4g} {name}"
    if 1000 <= magnitude < 1e6:
        return f"{value:,.0f}"
    if 1e-7 <= magnitude < 1e-4:
        return f"{rounded:.10f}".rstrip("0")
    return f"{value:.4g}" if magnitude > 1e-30 else "0"


def format_value(value: float, digits: int = 7) -> str:
    """Format a value of a feature. Four digits, which can be a year, get no separator."""
    if 1000 <= abs(value) < 1e6:
        return f"{value:{'' if abs(value) < 1e4 else ','}.{max(digits, len(f'{abs(value):.0f}'))}g}"
    return f"{value:.{digits}g}" if 1e-4 <= abs(value) < 1000 else format_number(value)


def format_rounded(value: float, digits: int = 2) -> str:
    """Format with at most `digits` significant digits."""
    return format_number(float(f"{value:.{digits}g}"))


def format_percent(fraction: float) -> str:
    """Format as a percentage. Only exactly 0 and 1 give "0%" and "100%"."""
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.01 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def get_display_width(text: str) -> int:
    """Return the width in terminal columns, of which a CJK character takes two."""
    return sum(
        1 + (east_asian_width(character) in "WF")
        for character in text
        if character != LEFT_TO_RIGHT_MARK
    )


def truncate_name(name: str, max_width: int, other_names: Sequence[str] = ()) -> str:
    """Shorten `name` to `max_width` columns, keeping the parts that differ from `other_names`."""
    elided = _elide_middle(name, max_width)
    if elided == name:
        return name
    collisions = [
        other
        for other in other_names
        if other != name and _elide_middle(other, max_width) == elided
    ]
    if not collisions:
        return elided
    differences = sorted({len(commonprefix([name, other])) for other in collisions})
    prefix = _take_prefix(name, max_width // 4)
    # Start a few characters before the first and the last difference, for context.
    starts = sorted(
        {max(index - max_width // 8, len(prefix)) for index in (differences[0], differences[-1])}
    )
    remaining_width = max_width - get_display_width(prefix) - 1
    if get_display_width(name[starts[0] : differences[-1] + 1]) < remaining_width - 1:
        starts = starts[:1]
    part_width = (remaining_width - len(starts)) // len(starts)
    parts = [_take_prefix(name[start:], part_width) for start in starts]
    is_end_cut = starts[-1] + len(parts[-1]) < len(name)
    return "…".join([prefix, *parts]) + "…" * is_end_cut


def _elide_middle(name: str, max_width: int) -> str:
    if get_display_width(name) <= max_width:
        return name
    suffix = _take_prefix(name[::-1], (max_width - 1) // 2)[::-1]
    return f"{_take_prefix(name, max_width // 2)}…{suffix}"


def _take_prefix(text: str, max_width: int) -> str:
    widths = accumulate(map(get_display_width, text[:max_width]))
    return text[: sum(width <= max_width for width in widths)]
