"""An SVG canvas, scales and axes. x is a percentage of the width, and y is in pixels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from math import ceil, log10
from pathlib import Path

from swift_airflow.parsing.dates import parse_iso_date
from swift_airflow.parsing.periods import get_label_day, is_hour_label
from swift_airflow.report.colors import FOREGROUND, GRAY, GRID, MUTED
from swift_airflow.report.formatting import (
    MONTH_NAMES,
    add_ltr_marks,
    format_compact,
    format_hour,
    sanitize_text,
)
from swift_airflow.results.formatting import truncate_name

PLOT_LEFT = 13.0
PLOT_RIGHT = 97.0

_CHART_WIDTHS = (335, 485)  # In pixels, on a phone and on a desktop.
_CHARACTER_WIDTH = 0.65  # As a fraction of the font size, in the widest common font.
_MAX_DATE_TICKS = 6  # The number that fits on a phone.
_MAX_TEXT_TICKS = 3
_HOUR_TICK_STEPS = (1, 2, 3, 6, 12, 24)
_EDGE_MARGIN = 6  # A tick label within this distance of an edge cannot be centered.

type Scale = Callable[[float], float]
type Point = tuple[float, float]


@dataclass(frozen=True, repr=False)
class Figure:
    """An SVG chart, which a notebook displays.

    :param svg: The SVG markup.
    """

    svg: str

    def save(self, path: str | Path) -> None:
        """Write the chart to an SVG file.

        :param path: A local path.
        """
        Path(path).write_text(self.svg, encoding="utf-8")

    def __html__(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return f'<div style="max-width:680px;padding:8px;background:#fff">{self.svg}</div>'


class Canvas:
    """Collects the elements of one figure. `description` is its accessible name."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._elements: list[str] = []

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        anchor: str = "start",
        color: str = MUTED,
        size: int = 11,
    ) -> None:
        style = {"text_anchor": anchor, "fill": color, "font_size": size}
        self._add_element("text", _escape_text(text), x=_format_x(x), y=y, **style)

    def draw_label(
        self,
        width: float,
        y: float,
        text: str,
        color: str = FOREGROUND,
        size: int = 12,
        other_names: Sequence[str] = (),
    ) -> None:
        """Draw a name, truncated to `width` but distinct from `other_names`, with a tooltip."""
        narrow, wide = (
            truncate_name(text, int(width * pixels / 100 / (size * _CHARACTER_WIDTH)), other_names)
            for pixels in _CHART_WIDTHS
        )
        content = _escape_text(narrow)
        if wide != narrow:  # A page's media query displays one of the two.
            content = _format_element("tspan", content, class_="phone-only")
            content += _format_element(
                "tspan", _escape_text(wide), display="none", class_="desktop-only"
            )
        content = _format_tooltip(text) + content
        label = _format_element("text", content, y=14, fill=color, font_size=size)
        self._add_element("svg", label, y=y - 14, width=_format_x(width), height=19)

    def draw_bar(
        self, start: float, end: float, y: float, height: float, color: str, tooltip: str = ""
    ) -> None:
        extent = {"x": _format_x(min(start, end)), "width": _format_x(abs(end - start))}
        self._add_element(
            "rect", _format_tooltip(tooltip), fill=color, **extent, y=y, height=height
        )

    def draw_line(
        self, start: Point, end: Point, color: str = GRID, width: float = 1, dashed: bool = False
    ) -> None:
        ends = {"x1": _format_x(start[0]), "y1": start[1], "x2": _format_x(end[0]), "y2": end[1]}
        dashes = {"stroke_dasharray": "4 3"} if dashed else {}
        self._add_element("line", "", stroke=color, stroke_width=width, **ends, **dashes)

    def draw_polyline(self, points: Iterable[Point], color: str) -> None:
        # A polyline takes no percentages, so a nested viewBox stretches x from 0 to 100.
        path = " ".join(f"{x:.2f},{y:.1f}" for x, y in points)
        style = {"fill": "none", "stroke": color, "stroke_width": 1.5}
        line = _format_element(
            "polyline", "", points=path, vector_effect="non-scaling-stroke", **style
        )
        viewport = {"viewBox": "0 0 100 1", "preserveAspectRatio": "none", "overflow": "visible"}
        self._add_element("svg", line, height=1, **viewport)

    def draw_circle(
        self, x: float, y: float, color: str, radius: float = 3, tooltip: str = ""
    ) -> None:
        content = _format_tooltip(tooltip)
        self._add_element("circle", content, cx=_format_x(x), cy=y, r=radius, fill=color)

    def draw_legend(self, entries: Iterable[tuple[str, str]]) -> None:
        """Draw (label, color) pairs on the first line."""
        content = ""
        for label, color in entries:
            content += _format_element("tspan", "■ ", fill=color, dx=10 if content else 0)
            content += _format_element("tspan", _escape_text(label))
        self._add_element("text", content, y=11, fill=MUTED, font_size=11)

    def to_figure(self, height: float) -> Figure:
        svg = _format_element(
            "svg",
            "".join(self._elements),
            xmlns="http://www.w3.org/2000/svg",
            width="100%",
            height=height,
            role="img",
            aria_label=self._description,
            font_family="system-ui,sans-serif",
        )
        return Figure(svg)

    def _add_element(self, tag: str, content: str, **attributes: object) -> None:
        self._elements.append(_format_element(tag, content, **attributes))


def draw_time_axis(
    canvas: Canvas, labels: list[str], y: float, left: float = PLOT_LEFT, right: float = PLOT_RIGHT
) -> None:
    """Draw an axis with one equal column for each label, and evenly spaced ticks."""
    canvas.draw_line((left, y - 15), (right, y - 15), GRAY)
    x_scale = build_linear_scale(-0.5, len(labels) - 0.5, left, right)
    for index, text in _select_time_ticks(labels).items():
        x = x_scale(index)
        canvas.draw_line((x, y - 15), (x, y - 11), GRAY)
        anchor = "start" if x < _EDGE_MARGIN else "end" if x > 100 - _EDGE_MARGIN else "middle"
        canvas.draw_text(x, y, text, anchor, size=10)


def build_linear_scale(low: float, high: float, start: float, end: float) -> Scale:
    """Build a scale that maps `low` to `start` and `high` to `end`."""
    if high > low:
        return lambda value: start + (end - start) * ((value - low) / (high - low))
    return lambda value: (start + end) / 2


def build_ratio_scale(max_ratio: float, start: float, end: float) -> Scale:
    """Build a scale that is linear up to 1 and logarithmic above, so 1 is visible beside 1,000."""
    linear_scale = build_linear_scale(0, 1 + log10(max_ratio), start, end)
    return lambda ratio: linear_scale(ratio if ratio <= 1 else 1 + log10(ratio))


def get_ratio_ticks(max_ratio: float) -> dict[float, str]:
    """Return the tick labels of a ratio scale, by ratio."""
    ratios = [3, 10] if max_ratio < 30 else [10, 100, 1000] if max_ratio < 1e4 else [1000, 1e6]
    ticks = {ratio: f"{format_compact(ratio)}×" for ratio in ratios if ratio <= max_ratio}
    return {0: "0", 1: "limit"} | ticks


def _select_time_ticks(labels: list[str]) -> dict[int, str]:
    """Select tick labels by index, counting back from the last."""
    dates = [day for label in labels if (day := parse_iso_date(get_label_day(label)))]
    are_dates = len(dates) == len(labels)
    max_count = _MAX_DATE_TICKS if are_dates else _MAX_TEXT_TICKS
    step = ceil(len(labels) / (max_count - 0.5)) if len(labels) > max_count else 1
    indices = range(len(labels) - 1, -1, -step)
    if not are_dates:
        return {index: truncate_name(labels[index], 16, labels[::step]) for index in indices}
    months = [MONTH_NAMES[day.month - 1][:3] for day in dates]
    if dates and (dates[-1] - dates[0]).days > 300:
        return {index: f"{months[index]} {dates[index].year}" for index in indices}
    days = [f"{day.day} {month}" for day, month in zip(dates, months, strict=True)]
    if labels and step <= _HOUR_TICK_STEPS[-1] and all(map(is_hour_label, labels)):
        hour_step = next(size for size in _HOUR_TICK_STEPS if size >= step)
        if ticks := _select_hour_ticks(labels, days, hour_step):
            return ticks
    return {index: days[index] for index in indices}


def _select_hour_ticks(labels: list[str], days: list[str], step: int) -> dict[int, str]:
    """Select the hours that are multiples of `step`. The first tick of each day shows the date."""
    ticks: dict[int, str] = {}
    previous = -step
    for index, label in enumerate(labels):
        if int(label[11:13]) % step == 0 and index - previous >= max(step - 1, 1):
            hour = format_hour(label)
            is_same_day = bool(ticks) and days[index] == days[previous]
            date_text = days[index] if hour == "00:00" else f"{days[index]} {hour[:2]}h"
            ticks[index] = hour if is_same_day else date_text
            previous = index
    return ticks


def _format_element(tag: str, content: str, **attributes: object) -> str:
    """Format an element around escaped `content`. "font_size" is written as "font-size"."""
    markup = ""
    for name, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else _escape_text(str(value))
        markup += f' {name.rstrip("_").replace("_", "-")}="{text}"'
    return f"<{tag}{markup}>{content}</{tag}>"


def _format_tooltip(text: str) -> str:
    return _format_element("title", _escape_text(sanitize_text(text))) if text else ""


def _escape_text(text: str) -> str:
    return escape(add_ltr_marks(sanitize_text(text, len(text))))


def _format_x(x: float) -> str:
    return f"{x:.2f}%"
