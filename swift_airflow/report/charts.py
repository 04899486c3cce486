"""Render the score, profile, timeline and loss charts as SVG."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from swift_airflow.core.loss.changepoints import ChangePointScan
from swift_airflow.core.loss.evaluation import FeatureLoss
from swift_airflow.exceptions import InputError
from swift_airflow.report import colors
from swift_airflow.report.colors import BLUE, FOREGROUND, GRAY, GREEN, GRID, RED, YELLOW
from swift_airflow.report.formatting import (
    STATUS_TITLES,
    format_compact,
    format_ratio,
    sanitize_text,
)
from swift_airflow.report.svg import (
    PLOT_LEFT,
    PLOT_RIGHT,
    Canvas,
    Figure,
    Scale,
    build_linear_scale,
    build_ratio_scale,
    draw_time_axis,
    get_ratio_ticks,
)
from swift_airflow.results.drift import DriftState, Profile
from swift_airflow.results.formatting import (
    format_number,
    format_percent,
    format_rounded,
    truncate_name,
)
from swift_airflow.results.summary import ResultSummary, fill_gaps

_BAR_COLORS = {"fails": RED, "moved": YELLOW, "ignored": GRAY, "ordinary": BLUE}
_TEXT_COLORS = {
    "fails": RED,
    "moved": colors.AMBER,
    "ignored": colors.MUTED,
    "ordinary": FOREGROUND,
}
_TIMELINE_LEGEND = {
    "ordinary": colors.STATUS_COLORS["ok"],
    "moved": YELLOW,
    "alert": RED,
    "earlier alert": FOREGROUND,
    "too little data": colors.STATUS_COLORS["insufficient_data"],
    "missing": colors.STATUS_COLORS["missing"],
}
_TIMELINE_TOP = 28
_TIMELINE_BOTTOM = 160
_MIN_FAILED_RATIO = 1.1


class ScoreBar(NamedTuple):
    """A bar for a feature, a feature in a segment, the predictions or a partition check."""

    name: str
    ratio: float  # The highest ratio of a check to its threshold.
    state: DriftState


def render_score_chart(
    bars: list[ScoreBar],
    top: int = 10,
    other_bars: Sequence[ScoreBar] = (),
    legend_labels: tuple[str, str] = ("first", "second"),
) -> Figure:
    """Render the first `top` bars; with `other_bars`, the longest of both lists, in pairs."""
    canvas = Canvas("Features against their limits")
    other_ratios = {bar.name: bar.ratio for bar in other_bars}
    if other_bars:
        bars = sorted(bars, key=lambda bar: -max(bar.ratio, other_ratios.get(bar.name, 0)))
        canvas.draw_legend(zip(legend_labels, (BLUE, GRAY), strict=False))
    names = [bar.name for bar in bars]
    bars = bars[:top]
    max_ratio = max([3, *(max(bar.ratio, other_ratios.get(bar.name, 0)) for bar in bars)])
    x_scale = build_ratio_scale(max_ratio, 0, 100)
    y = 36 if other_bars else 14
    for bar in bars:
        prefix = "" if bar.state == "ordinary" else f"{bar.state} · "
        canvas.draw_label(70 if prefix else 86, y, bar.name, _TEXT_COLORS[bar.state], 13, names)
        canvas.draw_text(
            100, y, prefix + format_ratio(bar.ratio), "end", _TEXT_COLORS[bar.state], 12
        )
        series = [(bar.ratio, BLUE if other_bars else _BAR_COLORS[bar.state])]
        if bar.name in other_ratios:
            series.append((other_ratios[bar.name], GRAY))
        for ratio, color in series:
            canvas.draw_bar(0, 100, y + 6, 7, colors.TRACK)
            canvas.draw_bar(0, x_scale(ratio), y + 6, 7, color, format_ratio(ratio))
            canvas.draw_line((x_scale(1), y + 4), (x_scale(1), y + 15), FOREGROUND, 1.5)
            y += 9
        y += 24
    for ratio, label in get_ratio_ticks(max_ratio).items():
        x = x_scale(ratio)
        canvas.draw_text(x, y - 4, label, "start" if x < 4 else "end" if x > 96 else "middle")
    return canvas.to_figure(y)


def render_profile_chart(
    profile: Profile,
    legend_labels: tuple[str, str] = ("reference", "today"),
    show_shap: bool = True,
) -> Figure:
    """Render the row fraction of each range or category, beside its SHAP mean and deviation."""
    canvas = Canvas(f"Rows by value of {profile.name}")
    series = {GRAY: profile.reference} | ({BLUE: profile.current} if profile.current else {})
    canvas.draw_legend(zip(legend_labels, series, strict=False))
    x_scale = build_linear_scale(0, max(map(max, series.values())), 44, 64 if show_shap else 88)
    offsets = (1, 11) if profile.current else (6,)
    row_tops = [22 + 26 * index for index in range(len(profile.labels))]
    for index, y in enumerate(row_tops):
        canvas.draw_label(43, y + 14, profile.labels[index], size=10, other_names=profile.labels)
        for offset, (color, fractions) in zip(offsets, series.items(), strict=True):
            x = x_scale(fractions[index])
            canvas.draw_bar(44, x, y + offset, 9, color)
            canvas.draw_text(x + 1, y + offset + 8, format_percent(fractions[index]), size=9)
    height = 24 + 26 * len(row_tops)
    if not show_shap:
        return canvas.to_figure(height)
    _draw_shap_panel(canvas, profile, row_tops, height)
    return canvas.to_figure(height + 15)


def render_timeline_chart(
    summaries: list[ResultSummary], is_loss: bool, is_resolved: bool = False
) -> Figure:
    """Render each period's mean loss if `is_loss`, or else its highest ratio to a threshold.

    :param is_resolved: Whether the latest period passed. Earlier alerts are then not drawn in red.
    """
    summaries = fill_gaps(summaries)
    canvas = Canvas("Timeline of recent periods")
    values = [summary.value if is_loss else _clamp_ratio(summary) for summary in summaries]
    draw_y_axis = _draw_loss_axis if is_loss else _draw_ratio_axis
    y_scale = draw_y_axis(canvas, [value for value in values if value is not None])
    x_scale = build_linear_scale(-0.5, len(summaries) - 0.5, PLOT_LEFT, PLOT_RIGHT)
    points = [
        (x_scale(index), None if value is None else y_scale(value))
        for index, value in enumerate(values)
    ]
    for (x, y), (next_x, next_y) in pairwise(points):
        if y is not None and next_y is not None:
            canvas.draw_line((x, y), (next_x, next_y), GRAY)
    radius = 3.5 if len(summaries) <= 46 else 2.2 if len(summaries) <= 400 else 1.2
    point_colors = [_get_point_color(summary, is_resolved) for summary in summaries]
    marks = zip(summaries, points, point_colors, strict=True)
    # Failures are drawn last, so that no other point hides them.
    for summary, (x, y), color in sorted(marks, key=lambda mark: mark[0].failed):
        tooltip = f"{summary.label}: {STATUS_TITLES[summary.status]}. {summary.reason}"
        if y is None:
            canvas.draw_bar(x - 0.35, x + 0.35, _TIMELINE_BOTTOM - 12, 12, color, tooltip)
        else:
            canvas.draw_circle(x, y, color, radius + (color == RED), tooltip)
    draw_time_axis(canvas, [summary.label for summary in summaries], _TIMELINE_BOTTOM + 16)
    canvas.draw_legend(entry for entry in _TIMELINE_LEGEND.items() if entry[1] in point_colors)
    return canvas.to_figure(_TIMELINE_BOTTOM + 22)


def render_added_loss_chart(
    features: list[FeatureLoss], label_mix: float, reference_loss: float, top: int
) -> Figure:
    """Render the loss that each feature and the label distribution added since the reference."""
    canvas = Canvas("Added loss by feature")
    ranked = sorted(features, key=lambda feature: (not feature.degraded, -abs(feature.added_loss)))
    bars = [(item.name, item.added_loss, RED if item.degraded else BLUE) for item in ranked[:top]]
    bars = sorted([*bars, ("(mix of labels)", label_mix, GRAY)], key=lambda bar: -bar[1])
    x_scale = build_linear_scale(min(bars[-1][1], 0), max(bars[0][1], 0), 0.3, 99.7)
    names = [feature.name for feature in features]
    for index, (name, added_loss, color) in enumerate(bars):
        y = 14 + 33 * index
        text_color = RED if color == RED else FOREGROUND
        percent = format_rounded(round(100 * abs(added_loss) / max(reference_loss, 1e-12), 1))
        canvas.draw_label(80, y, name, text_color, 13, names)
        canvas.draw_text(
            100, y, f"{'−' if added_loss < 0 else '+'}{percent}%", "end", text_color, 12
        )
        canvas.draw_bar(0, 100, y + 6, 7, colors.TRACK)
        canvas.draw_bar(x_scale(0), x_scale(added_loss), y + 6, 7, color, format_number(added_loss))
        canvas.draw_line((x_scale(0), y + 4), (x_scale(0), y + 15), FOREGROUND)
    return canvas.to_figure(33 * len(bars))


def render_loss_parts_chart(features: list[FeatureLoss], top: int) -> Figure:
    """Render each feature's negative and positive loss attributions, beside the reference's."""
    canvas = Canvas("Loss-lowering and loss-raising parts by feature")
    canvas.draw_legend([("lowers", GREEN), ("raises", BLUE), ("reference", GRAY)])
    names = [feature.name for feature in features]
    features = sorted(features, key=lambda feature: not feature.degraded)[:top]
    minimum = min(min(feature.lowering, feature.reference_lowering) for feature in features)
    maximum = max(max(feature.raising, feature.reference_raising) for feature in features)
    x_scale = build_linear_scale(minimum, maximum, 0, 100)
    for index, feature in enumerate(features):
        y = 34 + 41 * index
        text = f"{format_compact(feature.lowering)} / +{format_compact(feature.raising)}"
        reference_extent = x_scale(feature.reference_lowering), x_scale(feature.reference_raising)
        canvas.draw_label(62, y, feature.name, RED if feature.degraded else FOREGROUND, 13, names)
        canvas.draw_text(100, y, text, "end")
        canvas.draw_bar(*reference_extent, y + 6, 5, GRAY)
        canvas.draw_bar(x_scale(feature.lowering), x_scale(0), y + 13, 8, GREEN)
        canvas.draw_bar(x_scale(0), x_scale(feature.raising), y + 13, 8, BLUE)
        canvas.draw_line((x_scale(0), y + 4), (x_scale(0), y + 23), FOREGROUND)
    return canvas.to_figure(22 + 41 * len(features))


def render_loss_series_chart(scan: ChangePointScan, name: str) -> Figure:
    """Render a feature's loss attribution over time, with its change point."""
    if name not in scan.series:
        raise InputError(
            f"feature must be one of the stored series {list(scan.series)}; got {name!r}.",
            code="no_chart_data",
        )
    series = scan.series[name]
    canvas = Canvas(f"Loss of {name} over time")
    canvas.draw_label(100, 14, name, size=13, other_names=list(scan.series))
    x_scale = build_linear_scale(-0.5, len(series) - 0.5, PLOT_LEFT, PLOT_RIGHT)
    y_scale = build_linear_scale(min(series), max(series), 156, 44)
    for tick in {min(series), max(series)}:
        _draw_gridline(canvas, y_scale(tick), format_compact(tick), dashed=False)
    points = [(x_scale(index), y_scale(value)) for index, value in enumerate(series)]
    canvas.draw_polyline(points, BLUE)
    if change := next((change for change in scan.changes if change.name == name), None):
        x = x_scale(change.index - 0.5)
        y_before, y_after = y_scale(change.before), y_scale(change.after)
        canvas.draw_line((x, 38), (x, 160), RED, dashed=True)
        canvas.draw_line((PLOT_LEFT, y_before), (x, y_before), FOREGROUND, 2)
        canvas.draw_line((x, y_after), (PLOT_RIGHT, y_after), RED, 2)
        anchor = "end" if x > 55 else "start"
        canvas.draw_text(x, 33, f"rose at {sanitize_text(change.at, 24)}", anchor, RED)
    draw_time_axis(canvas, scan.labels, 176)
    return canvas.to_figure(182)


def _draw_shap_panel(canvas: Canvas, profile: Profile, row_tops: list[int], height: int) -> None:
    statistics = list(zip(profile.level, profile.spread, strict=True))
    extent = max(abs(mean) + std for mean, std in statistics)
    x_scale = build_linear_scale(-extent, extent, 75, 99)
    if profile.level_class:
        canvas.draw_text(100, 11, f"SHAP level: {truncate_name(profile.level_class, 12)}", "end")
    else:
        canvas.draw_text(87, 11, "SHAP level", "middle")
    canvas.draw_line((87, 18), (87, height))
    points = [(x_scale(mean), y + 10) for mean, y in zip(profile.level, row_tops, strict=True)]
    canvas.draw_polyline(points[: profile.ordered], FOREGROUND)
    for (mean, std), (x, y) in zip(statistics, points, strict=True):
        canvas.draw_line((x_scale(mean - std), y), (x_scale(mean + std), y), GRAY, 2)
        canvas.draw_circle(x, y, FOREGROUND, tooltip=f"{mean:+.3g} ± {std:.2g}")
    canvas.draw_text(75, height + 11, f"−{format_compact(extent)}", size=10)
    canvas.draw_text(99, height + 11, f"+{format_compact(extent)}", "end", size=10)


def _get_point_color(summary: ResultSummary, is_resolved: bool) -> str:
    if summary.moved_features and not summary.failed:
        return YELLOW
    color = colors.STATUS_COLORS[summary.status]
    return FOREGROUND if is_resolved and color == RED else color


def _clamp_ratio(summary: ResultSummary) -> float | None:
    """Clamp the ratio to the status's side of 1, which a format 1 result does not guarantee."""
    if summary.value is None:
        return None
    return max(summary.value, _MIN_FAILED_RATIO) if summary.failed else min(summary.value, 1)


def _draw_ratio_axis(canvas: Canvas, ratios: list[float]) -> Scale:
    max_ratio = max([3, *ratios])
    y_scale = build_ratio_scale(max_ratio, _TIMELINE_BOTTOM, _TIMELINE_TOP)
    canvas.draw_bar(PLOT_LEFT, PLOT_RIGHT, y_scale(1), _TIMELINE_BOTTOM - y_scale(1), colors.BAND)
    for ratio, label in get_ratio_ticks(max_ratio).items():
        _draw_gridline(canvas, y_scale(ratio), label, GREEN if ratio == 1 else GRID)
    return y_scale


def _draw_loss_axis(canvas: Canvas, losses: list[float]) -> Scale:
    """Draw it without a band, because a day with a normal mean loss can still fail."""
    minimum = min(losses, default=0)
    maximum = max(losses, default=0)
    y_scale = build_linear_scale(minimum, maximum, _TIMELINE_BOTTOM - 14, _TIMELINE_TOP)
    for tick in {minimum, (minimum + maximum) / 2, maximum} if losses else ():
        _draw_gridline(canvas, y_scale(tick), format_compact(tick))
    return y_scale


def _draw_gridline(
    canvas: Canvas, y: float, label: str, color: str = GRID, dashed: bool = True
) -> None:
    canvas.draw_line((PLOT_LEFT, y), (PLOT_RIGHT, y), color, dashed=dashed)
    canvas.draw_text(PLOT_LEFT - 1.5, y + 4, label, "end", size=10)
