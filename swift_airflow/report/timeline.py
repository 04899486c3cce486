"""Build a model's timeline: heat maps and metric plots in lanes that share one time axis."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from statistics import fmean
from typing import NamedTuple

from swift_airflow.report import colors
from swift_airflow.report.formatting import DISPLAYED_METRICS, format_compact, format_count
from swift_airflow.report.svg import Canvas, Figure, build_linear_scale, draw_time_axis
from swift_airflow.results.formatting import get_metric_title, truncate_name
from swift_airflow.results.summary import ResultSummary, build_missing_summary, select_worst

_STRIP_HEIGHT = 16
_PLOT_HEIGHT = 62
_NEAR_RATIO = 0.7
_SEVERE_RATIO = 3
_MIN_FEATURE_LANES = 10
_MAX_FEATURE_LANES = {"Drift": 20, "Loss": 6}
_MAX_METRIC_LANES = 4
_MAX_LABEL_WIDTH = 52

type Column = list[ResultSummary]  # The periods that share one position on the axis.


class CellStyle(NamedTuple):
    """The appearance of one column in a heat map."""

    label: str
    color: str
    height: int = _STRIP_HEIGHT  # Distinguishes the states without color.


_NORMAL = CellStyle("ordinary", colors.TRACK)
_NEAR = CellStyle("near its limit", colors.PALE_BLUE)
_MOVED = CellStyle("moved: fails nothing", colors.YELLOW, 8)
_FAILED = CellStyle("fails", colors.RED)
_SEVERE = CellStyle(f"fails by {_SEVERE_RATIO}× or more", colors.DEEP_RED)
_INSUFFICIENT_DATA = CellStyle("too little data", colors.VIOLET, 8)
_MISSING = CellStyle("no result", colors.GRAY, 2)
# In the legend's order. The styles of features are also in increasing severity.
_CELL_STYLES = (_NORMAL, _NEAR, _MOVED, _FAILED, _SEVERE, _INSUFFICIENT_DATA, _MISSING)
_STATUS_STYLES = {"ok": _NORMAL, "insufficient_data": _INSUFFICIENT_DATA, "missing": _MISSING}


@dataclass(frozen=True)
class Lane:
    label: str
    figure: Figure
    styles: Sequence[CellStyle] = ()  # Of a heat map lane, one for each column.
    feature_name: str = ""  # Not truncated, unlike `label`.


@dataclass(frozen=True)
class LaneGroup:
    """Lanes whose columns link to the reports of `summaries`."""

    summaries: list[ResultSummary]
    lanes: list[Lane]


@dataclass(frozen=True)
class Timeline:
    """Lane groups that each have the worst summary of each column."""

    lane_groups: list[LaneGroup]
    legend: list[CellStyle]
    symbols: list[str]  # Of each column's change events.
    markers: Figure | None
    date_axis: Figure
    has_bands: bool
    has_metrics: bool
    is_merged: bool  # Whether a column has several periods.


def build_timeline(
    columns: dict[str, list[str]],
    drift_summaries: list[ResultSummary],
    loss_summaries: list[ResultSummary],
    symbols_by_label: dict[str, str],
) -> Timeline:
    """Build a timeline.

    :param columns: The labels of each column's periods, by the column's label. A column of several
        periods shows their worst verdicts and their mean metrics.
    """
    drift = _align_summaries(columns, drift_summaries)
    loss = _align_summaries(columns, loss_summaries)
    worst_drift, worst_loss = (list(map(select_worst, aligned)) for aligned in (drift, loss))
    groups = []
    if drift_summaries:
        groups.append(LaneGroup(worst_drift, _build_heat_map("Drift", drift)))
    if loss_summaries:
        groups.append(LaneGroup(worst_loss, _build_heat_map("Loss", loss)))
    if metric_lanes := _build_metric_lanes(drift, loss):
        # Until its labels arrive, a period's metrics are in its drift report.
        summaries = [
            drift_summary if loss_summary.status == "missing" else loss_summary
            for drift_summary, loss_summary in zip(worst_drift, worst_loss, strict=True)
        ]
        groups.append(LaneGroup(summaries, metric_lanes))
    used_styles = {style for group in groups for lane in group.lanes for style in lane.styles}
    symbols = [
        "".join(dict.fromkeys("".join(symbols_by_label.get(label, "") for label in labels)))
        for labels in columns.values()
    ]
    axis = Canvas("Periods")
    draw_time_axis(axis, list(columns), 16, 0, 100)
    return Timeline(
        lane_groups=groups,
        legend=[style for style in _CELL_STYLES if style in used_styles],
        symbols=symbols,
        markers=_render_markers(symbols) if any(symbols) else None,
        date_axis=axis.to_figure(20),
        has_bands=any(summary.expected_bands for summary in chain(*drift, *loss)),
        has_metrics=any(summary.value is not None for summary in chain(*loss)),
        is_merged=any(len(labels) > 1 for labels in columns.values()),
    )


def _align_summaries(columns: dict[str, list[str]], summaries: list[ResultSummary]) -> list[Column]:
    by_label = {summary.label: summary for summary in summaries}
    return [
        [by_label.get(label) or build_missing_summary(label) for label in labels]
        for labels in columns.values()
    ]


def _build_heat_map(title: str, columns: list[Column]) -> list[Lane]:
    """Build a lane for the status, one for each top feature, and one for all other features."""
    styles_by_column = [_merge_feature_styles(column) for column in columns]
    default_styles = [
        _MISSING if all(item.value is None and not item.is_quiet for item in column) else _NORMAL
        for column in columns
    ]
    cells = list(zip(styles_by_column, default_styles, strict=True))
    names = _rank_features(list(chain(*columns)))
    # Features that were always normal only pad the map to `_MIN_FEATURE_LANES`.
    notable_names = {name for styles in styles_by_column for name in styles}
    top_names = [
        name
        for index, name in enumerate(names)
        if name in notable_names or index < _MIN_FEATURE_LANES
    ][: _MAX_FEATURE_LANES[title]]
    other_names = notable_names.difference(top_names)
    if len(other_names) == 1:  # It needs a lane either way.
        top_names.append(other_names.pop())
    status_styles = [_STATUS_STYLES.get(select_worst(column).status, _FAILED) for column in columns]
    lanes = [_build_strip_lane(title, status_styles)]
    for name in top_names:
        row = [styles.pop(name, default) for styles, default in cells]
        lanes.append(_build_strip_lane(truncate_name(name, _MAX_LABEL_WIDTH, names), row, name))
    if other_count := len(other_names):
        row = [
            max(styles.values(), key=_CELL_STYLES.index, default=default)
            for styles, default in cells
        ]
        lanes.append(_build_strip_lane(f"worst of {format_count(other_count, 'other')}", row))
    return lanes


def _merge_feature_styles(column: Column) -> dict[str, CellStyle]:
    """Return each feature's most severe style. "Near its limit" needs most of the periods."""
    items = [item for summary in column for item in _get_feature_styles(summary).items()]
    counts = Counter(name for name, _ in items)
    items.sort(key=lambda item: _CELL_STYLES.index(item[1]))
    return {
        name: style for name, style in items if style != _NEAR or 2 * counts[name] > len(column)
    }


def _get_feature_styles(summary: ResultSummary) -> dict[str, CellStyle]:
    """Return the style of each feature that is not normal in this period."""
    styles = {name: _NEAR for name, ratio in summary.heat.items() if ratio >= _NEAR_RATIO}
    styles |= dict.fromkeys(summary.moved_features, _MOVED)
    for name in summary.broken_features:
        styles[name] = _SEVERE if summary.heat.get(name, 0) >= _SEVERE_RATIO else _FAILED
    return styles


def _rank_features(summaries: list[ResultSummary]) -> list[str]:
    """Rank broken features by recency, then moved ones by count, then others by total ratio."""
    broken = [name for summary in reversed(summaries) for name in summary.broken_features]
    moved_counts = Counter(name for summary in summaries for name in summary.moved_features)
    total_ratios: dict[str, float] = defaultdict(float)
    for summary in summaries:
        for name, ratio in summary.heat.items():
            total_ratios[name] += ratio
    moved = [name for name, _ in moved_counts.most_common()]
    others = sorted(total_ratios, key=lambda name: -total_ratios[name])
    return list(dict.fromkeys(broken + moved + others))


def _build_strip_lane(label: str, styles: list[CellStyle], feature_name: str = "") -> Lane:
    canvas = Canvas(f"{label} over time")
    x_scale = build_linear_scale(0, len(styles), 0, 100)
    start = 0
    # One rectangle for equal consecutive cells keeps a year's page small.
    for style, cells in groupby(styles):
        end = start + len(list(cells))
        y = (_STRIP_HEIGHT - style.height) / 2
        canvas.draw_bar(x_scale(start), x_scale(end), y, style.height, style.color)
        start = end
    return Lane(label, canvas.to_figure(_STRIP_HEIGHT), styles, feature_name)


def _build_metric_lanes(drift: list[Column], loss: list[Column]) -> list[Lane]:
    lanes = []
    worst = list(map(select_worst, loss))
    losses = [_compute_mean(summary.value for summary in column) for column in loss]
    if any(value is not None for value in losses):
        lanes.append(_build_metric_lane("mean loss", worst, losses, []))
    available = {
        name
        for summary in chain(*drift, *loss)
        for name in [*summary.metrics, *summary.expected_bands]
    }
    for name in [name for name in DISPLAYED_METRICS if name in available][:_MAX_METRIC_LANES]:
        values = [_compute_mean(summary.metrics.get(name) for summary in column) for column in loss]
        bands = [
            _compute_mean_band(drift_column, name) or _compute_mean_band(loss_column, name)
            for drift_column, loss_column in zip(drift, loss, strict=True)
        ]
        lanes.append(_build_metric_lane(get_metric_title(name), worst, values, bands))
    return lanes


def _compute_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _compute_mean_band(column: Column, metric: str) -> tuple[float, float] | None:
    bands = [band for summary in column if (band := summary.expected_bands.get(metric))]
    return (fmean(band[0] for band in bands), fmean(band[1] for band in bands)) if bands else None


def _build_metric_lane(
    title: str,
    summaries: list[ResultSummary],
    values: list[float | None],
    bands: list[tuple[float, float] | None],
) -> Lane:
    """Plot each column's realized value as a point over its expected band."""
    canvas = Canvas(f"{title} over time")
    plotted = [value for value in values if value is not None]
    plotted += [bound for band in bands if band for bound in band]
    y_scale = build_linear_scale(min(plotted), max(plotted), _PLOT_HEIGHT - 6, 6)
    x_scale = build_linear_scale(0, len(summaries), 0, 100)
    canvas.draw_bar(0, 100, 0, _PLOT_HEIGHT, colors.TRACK)
    for index, band in enumerate(bands):
        if band:
            bottom, top = map(y_scale, band)
            height = max(bottom - top, 2)
            canvas.draw_bar(x_scale(index), x_scale(index + 1), top, height, colors.PALE_BLUE)
    radius = 2.6 if len(summaries) <= 90 else 1.6
    for index, (summary, value) in enumerate(zip(summaries, values, strict=True)):
        if value is not None:
            color = colors.STATUS_COLORS.get(summary.status, colors.BLUE)
            canvas.draw_circle(x_scale(index + 0.5), y_scale(value), color, radius)
    label = f"{title}, {format_compact(min(plotted))} to {format_compact(max(plotted))}"
    return Lane(label, canvas.to_figure(_PLOT_HEIGHT))


def _render_markers(symbols: list[str]) -> Figure:
    canvas = Canvas("Changes over time")
    x_scale = build_linear_scale(-0.5, len(symbols) - 0.5, 0, 100)
    for index, symbol in enumerate(symbols):
        if symbol:
            x = min(max(x_scale(index), 1), 99)
            canvas.draw_text(x, 13, symbol, "middle", colors.FOREGROUND, 13)
    return canvas.to_figure(_STRIP_HEIGHT)
