"""The public result of a comparison of two models, and its rendering."""

from swift_airflow.core.loss.paired import MetricDifference
from swift_airflow.core.loss.statistics import LOSS_METRIC
from swift_airflow.exceptions import InputError
from swift_airflow.report import colors
from swift_airflow.report.formatting import format_compact, format_names, sanitize_text
from swift_airflow.report.pages import render_page
from swift_airflow.report.result import Result
from swift_airflow.report.svg import (
    PLOT_LEFT,
    PLOT_RIGHT,
    Canvas,
    Figure,
    build_linear_scale,
    draw_time_axis,
)
from swift_airflow.results.comparison import ComparisonResultData, GroupComparison
from swift_airflow.results.formatting import format_number, format_rounded, get_metric_title

_WINNER_COLORS = {"challenger": colors.GREEN, "champion": colors.RED, None: colors.MUTED}
_LEGEND = {
    "challenger better": colors.GREEN,
    "champion better": colors.RED,
    "unclear": colors.MUTED,
}
_CHART_TOP = 28
_CHART_BOTTOM = 156


class ComparisonResult(Result, ComparisonResultData):
    """Two models on the same rows. `ComparisonResultData` documents the fields."""

    def to_html(self) -> str:
        return render_page("comparison.html", result=self, format_interval=format_interval)

    def summary(self) -> str:
        lines = [self.reason]
        if self.worse_segments:
            lines.append(f"The challenger is worse for {format_names(self.worse_segments)}.")
        if self.report_path:
            lines.append(f"Report: {self.report_path}")
        return "\n".join(sanitize_text(line, len(line)) for line in lines)

    def render_timeline_chart(self, metric: str = LOSS_METRIC) -> Figure:
        """Render each period's difference in `metric`, with its interval."""
        points = [
            (group.name, item) for group in self.periods if (item := group.get_metric(metric))
        ]
        if not points:
            raise InputError(f"No period has the metric {metric!r:.40}.", code="no_chart_data")
        canvas = Canvas(f"Challenger minus champion in {get_metric_title(metric)}, by period")
        canvas.draw_legend(_LEGEND.items())
        minimum = min(0, *(item.lower for _, item in points))
        maximum = max(0, *(item.upper for _, item in points))
        x_scale = build_linear_scale(-0.5, len(points) - 0.5, PLOT_LEFT, PLOT_RIGHT)
        y_scale = build_linear_scale(minimum, maximum, _CHART_BOTTOM, _CHART_TOP)
        for tick in sorted({minimum, 0, maximum}):
            y = y_scale(tick)
            if tick == 0 or abs(y - y_scale(0)) > 12:  # Otherwise the labels would overlap.
                color = colors.GRID if tick else colors.FOREGROUND
                canvas.draw_line((PLOT_LEFT, y), (PLOT_RIGHT, y), color, dashed=bool(tick))
                canvas.draw_text(
                    PLOT_LEFT - 1.5, y + 4, format_compact(float(f"{tick:.2g}")), "end", size=10
                )
        radius = 3 if len(points) <= 60 else 1.2
        for index, (label, item) in enumerate(points):
            x, color = x_scale(index), _WINNER_COLORS[item.winner]
            canvas.draw_line((x, y_scale(item.lower)), (x, y_scale(item.upper)), color, radius / 2)
            tooltip = f"{label}: {format_interval(item)}"
            canvas.draw_circle(x, y_scale(item.difference), color, radius, tooltip)
        draw_time_axis(canvas, [label for label, _ in points], _CHART_BOTTOM + 20)
        return canvas.to_figure(_CHART_BOTTOM + 26)

    def _format_terminal_lines(self) -> list[str]:
        lines = [
            self.summary(),
            "",
            f"{'metric':<18} {'champion':>10} {'challenger':>10}  difference",
        ]
        for item in self.overall.metrics:
            values = f"{item.champion:>10.4g} {item.challenger:>10.4g}"
            verdict = f"  {item.winner} better" if item.winner else ""
            lines.append(
                f"{get_metric_title(item.name):<18} {values}  {format_interval(item)}{verdict}"
            )
        return lines

    def _render_notebook_chart(self) -> Figure | None:
        return self.render_timeline_chart() if self.periods else None


def select_winner(
    overall: GroupComparison, loss_name: str, is_memorized: bool
) -> tuple[str | None, str]:
    """Select the model with the lower loss, unless other evidence contradicts it. Give the reason.

    :param is_memorized: Whether training on these rows can explain that model's lead.
    """
    loss, auc = overall.metrics[0], overall.get_metric("auc")
    text = (
        f"On {overall.rows:,} rows, the challenger's {loss_name} is "
        f"{format_number(loss.challenger)} and the champion's {format_number(loss.champion)}"
    )
    if loss.winner is None:
        return None, f"Neither model is clearly better. {text}, which chance could explain."
    if is_memorized:
        cause = f"the {loss.winner} seems to have been trained on them. Use held-out rows"
        return None, f"These rows cannot show which model is better. {text}, but {cause}."
    if auc and auc.winner not in (None, loss.winner):
        return (
            None,
            f"Neither model is clearly better. {text}, but the {auc.winner} has the higher AUC.",
        )
    return loss.winner, f"The {loss.winner} is better. {text}."


def format_interval(item: MetricDifference) -> str:
    """Format as in "-0.012 (-0.02 to -0.004)"."""
    difference, lower, upper = (
        f"{'+' if value > 0 else ''}{format_rounded(value)}"
        for value in (item.difference, item.lower, item.upper)
    )
    return f"{difference} ({lower} to {upper})"
