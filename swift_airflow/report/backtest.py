"""The public backtest result and its rendering."""

from itertools import chain

from swift_airflow.report.charts import render_timeline_chart
from swift_airflow.report.formatting import STATUS_TITLES, sanitize_text
from swift_airflow.report.model_page import ModelView
from swift_airflow.report.pages import render_page
from swift_airflow.report.result import Result
from swift_airflow.report.svg import Figure
from swift_airflow.results.backtest import BacktestResultData
from swift_airflow.results.formatting import format_percent

_MAX_TERMINAL_PERIODS = 400  # With more, only the failing periods are printed.


class BacktestResult(Result, BacktestResultData):
    """The result of each past period. `BacktestResultData` documents the fields."""

    def to_html(self) -> str:
        drift_summaries = self.drift_days or self.days
        anchors: dict[int, str] = {}
        view = ModelView(
            drift_summaries, self.loss_days, self.model, lambda summary: anchors.get(id(summary))
        )
        details = {
            id(summary): self.drift_details.get(summary.label)
            for summary in drift_summaries
            if summary.failed
        }
        details |= {
            id(summary): self.loss_details.get(summary.label)
            for summary in self.loss_days
            if summary.status == "degraded"  # A period without labels is no alert.
        }
        groups = [
            [(summary, details[id(summary)]) for summary in group]
            for group in view.alert_groups
            if id(group[0]) in details
        ]
        for number, (summary, _) in enumerate(chain(*groups), 1):
            anchors[id(summary)] = f"#alert-{number}"
        return render_page(
            "backtest.html", result=self, view=view, groups=groups, failure_count=len(anchors)
        )

    def summary(self) -> str:
        percent = format_percent(self.alert_share)
        return f"{self.alerts:,} of {len(self.days):,} periods ({percent}) would have alerted."

    def render_timeline_chart(self) -> Figure:
        return render_timeline_chart(self.days, is_loss=False)

    def _format_terminal_lines(self) -> list[str]:
        lines = []
        width = 15 if self.days[-1].unit == "hour" else 12
        is_long = len(self.days) > _MAX_TERMINAL_PERIODS
        for summary in [summary for summary in self.days if summary.failed or not is_long]:
            title = STATUS_TITLES[summary.status]
            line = f"{summary.label:<{width}} {title:<16}{summary.rows:>11,}  {summary.reason}"
            lines.append(sanitize_text(line.rstrip()))
        lines += ["", self.summary()]
        if self.report_path:
            lines.append(f"Report: {self.report_path}")
        return lines

    def _render_notebook_chart(self) -> Figure:
        return self.render_timeline_chart()
