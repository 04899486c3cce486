"""Find dates and times in labels and paths, as ISO 8601 text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from urllib.parse import unquote

from swift_airflow.core.periods import Frequency
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import natural_sort_key

_DATE_FORMATS = (
    "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%Y",
    "%d-%m-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
)  # fmt: skip
_YEAR = r"((?:19|20)\d\d)"
_HOUR = r"(?P<hour>[01]\d|2[0-3])(?P<suffix>b?)"
_PATH_DATE = re.compile(
    rf"(?<![\da-fA-F])(?:year=)?{_YEAR}(?:[-/_](?:month=)?(\d\d?)[-/_](?:day=)?(\d\d?)(?!\d)"
    r"|(\d\d)(\d\d)(?![\da-fA-F])|(?<==\d{4})(\d\d)(\d\d)(?=(?:[01]\d|2[0-3])b?(?:/|$)))"
)
# These four patterns match the text that follows a date.
_TIME = re.compile(
    rf"[T ]{_HOUR}[-:]?(?P<minute>[0-5]\d)(?:[-:]?[0-5]\d(?:\.\d+)?)?"
    r"(?P<offset>Z|[+-](?:0\d|1[0-4]):?[0-5]\d)?(?!\d)"
)
_HOUR_KEY = re.compile(
    r"/(?:\w+_)?(?:hour|hr|hh)=(?P<hour>[01]?\d|2[0-3])(?P<suffix>b?)(?=[/.]|$)", re.IGNORECASE
)
_ISO_HOUR = re.compile(rf"T{_HOUR}(?![\da-f])")
_BARE_HOUR = re.compile(rf"(?P<separator>[-/_ ]?){_HOUR}(?=(?P<end>[/.]|$))")
_HOUR_DIRECTORY = re.compile(rf"{_YEAR}/\d\d/\d\d/\d\d$")
_PATH_WEEK = re.compile(
    rf"(?<![\da-fA-F])(?:year=)?{_YEAR}(?:[-_]?W|/week=W?|(?<=week=\d{{4}})[-_]?)(\d\d?)(?![\da-f])"
)
_PATH_MONTH = re.compile(
    rf"(?<![\da-fA-F])(?P<key>(?:year|month|period|date|dt|ds)=)?{_YEAR}"
    r"(?:/month=(\d\d?)|[-/_]?(\d\d))(?=[/.]|$)(?!.*/(?:week|day|date|dt|ds)=[^*])"
)
_LABEL_LENGTHS: dict[Frequency | None, int] = {
    "hourly": len("YYYY-MM-DDTHH"),
    "daily": len("YYYY-MM-DD"),
}
_DATE_KEY = re.compile(r"(dt|ds|date|hour|day|week|month|year)=", re.IGNORECASE)
# A partition's date can be followed by keys, wildcards, numbered directories and a file name.
_PARTITION_DIRECTORY = re.compile(r"[=*?\[]|^[\d_-]+(?:[TW][\d:.+Z-]+)?b?$")
_PARTITION_FILE = re.compile(r"[=*?\[.\d]")
_PERIOD_KEY = re.compile(
    r"/((?:year=\d{4}/)?(?:week|month|period|day|date|dt|ds)=[^/]+)(?=/)", re.IGNORECASE
)


def parse_iso_date(label: str | None) -> date | None:
    """Parse a YYYY-MM-DD label. Return None for any other label."""
    if label is not None and len(label) == len("YYYY-MM-DD") and "W" not in label:
        with suppress(ValueError):
            return date.fromisoformat(label)
    return None


def parse_unambiguous_date(label: str) -> date | None:
    """Parse a date in any common format. Return None if formats disagree, as for 01/02/2027."""
    parses = _parse_with_all_formats([label])
    return parses.pop()[0] if len(parses) == 1 else None


def sort_period_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to its day, in chronological order.

    If the labels have exactly one parse as dates, the days are YYYY-MM-DD. Otherwise the days are
    the labels themselves. Labels that are not dates are in natural sort order.
    """
    labels = sorted(labels, key=natural_sort_key)
    parses = _parse_with_all_formats(labels)
    orders = {tuple(sorted(range(len(labels)), key=dates.__getitem__)) for dates in parses}
    if len(orders) > 1:
        raise InputError(
            f"Period labels such as {labels[0]!r} could be day first or month first. "
            "Use YYYY-MM-DD.",
            code="ambiguous_date_order",
        )
    order = orders.pop() if orders else range(len(labels))
    days = [day.isoformat() for day in parses.pop()] if len(parses) == 1 else labels
    return {labels[index]: days[index] for index in order}


def find_partition_time(path: str, frequency: Frequency | None = None) -> str | None:
    """Return the time of the partition at `path`, in the form of `find_time_in_path`.

    The time must be at the end of the path, or the value of a key such as `dt=`. A date in an
    ancestor directory, as in model_20260115/latest, does not identify the partition.
    """
    *directories, name = path.split("/")
    tail = [name]
    if _PARTITION_FILE.search(name):
        while directories and _PARTITION_DIRECTORY.search(directories[-1]):
            tail.insert(0, directories.pop())
    date_keys = [directory for directory in directories if _DATE_KEY.match(directory)]
    hour_keys = [part for part in tail if _HOUR_KEY.match(f"/{part}")]
    return find_time_in_path("/".join(tail), frequency) or find_time_in_path(
        "/".join([*date_keys, *hour_keys, ""]), frequency
    )


def find_time_in_path(path: str, frequency: Frequency | None = None) -> str | None:
    """Return the last time in `path`: a date, an hour, a timestamp, a week or a month.

    Examples are 2027-01-31, 2027-01-31T14, 2027-01-31T14:30Z, 2027-W04 and 2027-01.

    :param frequency: Forms that can be a part number or a version count only at their own
        frequency: 2027-01-31/14 if it is "hourly", and 2027-01 without a key if it is "monthly".
    """
    path = unquote(path)
    directory, _, name = path.rpartition("/")
    # A partition directory takes precedence, because file names often contain the write time.
    is_partitioned = "=" in directory and "=" not in name
    is_partitioned |= _HOUR_DIRECTORY.search(directory) is not None
    texts = [directory, path] if is_partitioned else [path]
    dates = [time for text in texts if (time := _find_date(text, frequency))]
    if not dates:
        return _find_week_or_month(texts[0], frequency) or _find_week_or_month(path, frequency)
    return dates[-1] if frequency == "hourly" and dates[-1].startswith(dates[0]) else dates[0]


def mask_path_dates(path: str, frequency: Frequency | None = None) -> str:
    """Replace each date, hour, week and month with `*`, so that the paths of a series are equal."""
    for match in reversed(list(_PATH_DATE.finditer(path))):
        time = _match_time(match, frequency)
        if time:
            path = f"{path[: time.start()]}*{path[time.end() :]}"
        path = f"{path[: match.start()]}*{path[match.end() :]}"
    return _PATH_MONTH.sub("*", _PATH_WEEK.sub("*", path))


def infer_path_periods(paths: list[str], frequency: Frequency | None = None) -> list[str] | None:
    """Return each file's time or other label, or None unless all have one and the labels differ.

    The sources, by priority: a time in the directory, a key such as `week=`, a time in the name.
    """
    directories = [path.rpartition("/")[0] + "/" for path in paths]
    directory_times = {name: find_time_in_path(name, frequency) for name in set(directories)}
    sources = [
        (directory_times[name] for name in directories),
        ((_PERIOD_KEY.findall(name) or [None])[-1] for name in directories),
        (find_time_in_path(path, frequency) for path in paths),
    ]
    # Directories that are longer than a period, such as months of daily files, do not label it.
    min_length = _LABEL_LENGTHS.get(frequency, 0)
    if any(len(time) < min_length for time in directory_times.values() if time):
        sources.insert(0, sources.pop())
    for labels in map(list, sources):
        if None not in labels and len(set(labels)) > 1:
            return [str(label) for label in labels]
    return None


def _find_date(text: str, frequency: Frequency | None) -> str | None:
    """Return the last date in `text`, with its hour or time of day if it has one."""
    for match in reversed(list(_PATH_DATE.finditer(text))):
        with suppress(ValueError):
            day = date(*(int(group) for group in match.groups() if group)).isoformat()
            time = _match_time(match, frequency)
            if time is None:
                return day
            if time.re is _TIME:
                return f"{day}T{time['hour']}:{time['minute']}{time['offset'] or ''}"
            return f"{day}T{int(time['hour']):02}{time['suffix']}"
    return None


def _match_time(date_match: re.Match[str], frequency: Frequency | None) -> re.Match[str] | None:
    """Match the hour or the time of day that belongs to a date in a path."""
    text, end = date_match.string, date_match.end()
    time = _HOUR_KEY.search(text, end) or _TIME.match(text, end) or _ISO_HOUR.match(text, end)
    if time or not (time := _BARE_HOUR.match(text, end)):
        return time
    if time["separator"] == "/":  # 2027/01/31/14
        is_hour = "/" in date_match[0] and "=" not in date_match[0]
    else:  # dt=2027-01-31-14
        is_hour = text[: date_match.start()].endswith("=")
    return time if frequency == "hourly" or (is_hour and time["end"] != ".") else None


def _find_week_or_month(text: str, frequency: Frequency | None) -> str | None:
    for year, week in reversed(_PATH_WEEK.findall(text)):
        with suppress(ValueError):
            return f"{date.fromisocalendar(int(year), int(week), 1):%G-W%V}"
    for key, year, keyed_month, month in reversed(_PATH_MONTH.findall(text)):
        if key or frequency == "monthly":
            with suppress(ValueError):
                return f"{date(int(year), int(keyed_month or month), 1):%Y-%m}"
    return None


def _parse_with_all_formats(labels: list[str]) -> set[tuple[date, ...]]:
    """Return the labels' dates under each format that parses all of them."""
    if all(map(parse_iso_date, labels)):
        return {tuple(map(date.fromisoformat, labels))}
    parses = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            parses.add(tuple(date.strptime(label, date_format) for label in labels))
    return parses
