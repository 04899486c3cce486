"""The base classes of the public results, which add rendering to the result data classes."""

import shlex
from abc import abstractmethod
from html import escape
from typing import ClassVar

from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.report.actions import format_action_line
from swift_airflow.report.charts import render_timeline_chart
from swift_airflow.report.formatting import STATUS_TITLES, sanitize_name, sanitize_text
from swift_airflow.report.messages import (
    ActionHint,
    Diagnosis,
    build_action_hints,
    format_alert_message,
    format_start_days,
)
from swift_airflow.report.pages import render_page
from swift_airflow.report.svg import Figure
from swift_airflow.results.actions import ActionKind
from swift_airflow.results.alert import MAX_ALERT_FAILURES, Alert, AlertExtraFields, Finding
from swift_airflow.results.base import DailyResultData, ResultData
from swift_airflow.results.summary import get_spacing

_MAX_ALERT_FINDINGS = 5
_MAX_ANSWER_LENGTH = 900
_NO_HISTORY_HINT = ActionHint(
    "There is no history (history_path), so the start of this change is unknown, and a season or "
    "any other slow change fails too. If the change is real, set history_path or fit a newer "
    "reference."
)
_NOT_WRITTEN_HINT = ActionHint(
    "To dismiss, silence or accept this failure, first score the period with --out."
)


class Result(ResultData):
    """A result that renders itself as text, charts and HTML."""

    @abstractmethod
    def to_html(self) -> str:
        """Render the report as one page that needs no network."""

    @abstractmethod
    def summary(self) -> str:
        """Format the result in a few lines, as in its alert."""

    @abstractmethod
    def render_timeline_chart(self) -> Figure: ...

    @abstractmethod
    def _format_terminal_lines(self) -> list[str]: ...

    @abstractmethod
    def _render_notebook_chart(self) -> Figure | None: ...

    def __repr__(self) -> str:
        return "\n".join([*self._format_terminal_lines(), *self._format_notes()])

    def _repr_html_(self) -> str:
        # Not `to_html()`, whose styles would leak into the notebook.
        text = "\n".join([self.summary(), *self._format_notes()])
        chart = self._render_notebook_chart()
        chart_html = chart._repr_html_() if chart else ""
        return f'<pre style="white-space:pre-wrap">{escape(text)}</pre>{chart_html}'

    def _format_notes(self) -> list[str]:
        return [f"Note: {sanitize_text(note)}" for note in self.notes]


class DailyResult(Result, DailyResultData):
    """The result of one period, which also builds its alert."""

    template_name: ClassVar[str]

    def alert(
        self,
        report_url: str | None = None,
        has_accept_param: bool = False,
        has_action_form: bool = False,
    ) -> Alert:
        """Build the alert as a dictionary.

        :param report_url: The report's URL in Airflow, if it has one.
        :param has_accept_param: Whether to offer the DAG's `accept` param beside the command.
        :param has_action_form: Whether to offer the DAG's trigger form instead, for every action.
        """
        state, since = self._get_alert_state()
        headline = f"{STATUS_TITLES[self.status]}: {self.model}"
        if self.period:
            headline += f" on {self.period}"
        if state:
            headline += f" (ongoing since {since})" if state == "ongoing" else " (new)"
        findings = self.build_findings()
        hints = self._build_action_hints(has_accept_param and not has_action_form)
        commands = {kind: hint.command or None for kind, hint in hints.items()}
        silenced_names = set(self.silenced_names)
        failures = [name for name in self.to_summary().failure_names if name not in silenced_names]
        alert: Alert = {
            "kind": "loss" if self.is_loss else "drift",
            "status": self.status,
            "headline": sanitize_text(headline),
            "reason": sanitize_text(self.reason),
            "reason_code": self.reason_code,
            "message": "",
            "model": self.model,
            "model_version": self.model_version,
            "day": self.day,
            "period": self.period,
            "state": state,
            "since": since,
            "rows": self.rows,
            "features": findings[:_MAX_ALERT_FINDINGS],
            "feature_count": len(findings),
            "answers": self._build_answers(),
            "failures": list(map(sanitize_name, failures[:MAX_ALERT_FAILURES])),
            "silenced": list(map(sanitize_name, self.silenced_names[:MAX_ALERT_FAILURES])),
            "silenced_until": self.silence.until if self.silence else None,
            "is_dismissed": self.dismissal is not None,
            "resolution": self.ended_incident.resolution if self.ended_incident else None,
            "is_latest": self.is_latest,
            "replaced_status": self.replaced_status,
            "dismiss_command": commands.get("dismiss"),
            "silence_command": commands.get("silence"),
            "accept_command": commands.get("accept"),
            "history_path": self.history_path,
            "report_path": self.report_path,
            "report_url": report_url if self.report_path else None,
            **self._get_alert_extra_fields(),
        }
        detail_lines = self._format_detail_lines()
        if has_action_form and commands.get("dismiss"):
            detail_lines.insert(
                0, f"Or trigger the DAG with the period {self.period} and an action."
            )
        if action := self.dismissal or self.silence:
            detail_lines.insert(0, format_action_line(action))
        alert["message"] = format_alert_message(alert, hints.values(), detail_lines)
        return alert

    def summary(self) -> str:
        return self.alert()["message"]

    def to_html(self) -> str:
        hints = list(self._build_action_hints(has_accept_param=False).values())
        return render_page(self.template_name, result=self, alert=self.alert(), action_hints=hints)

    def render_timeline_chart(self) -> Figure:
        summaries = [*(self.history or []), self.to_summary()]
        return render_timeline_chart(summaries, self.is_loss, is_resolved=self.status == "ok")

    @property
    def rows_command(self) -> str | None:
        """The command that reads the affected rows from the data. None if it was not written."""
        if self.status == "ok" or not (self.report_path and self.data_paths):
            return None
        directory = self.report_path.rpartition("/")[0]
        return shlex.join(["swift-airflow", "rows", "--result", directory])

    @abstractmethod
    def build_findings(self) -> list[Finding]:
        """Build a finding for each failing feature, worst first."""

    @abstractmethod
    def _build_diagnosis(self) -> Diagnosis:
        """Build the diagnosis. It is called only if the status is not "ok"."""

    @abstractmethod
    def _get_alert_extra_fields(self) -> AlertExtraFields: ...

    @abstractmethod
    def _format_detail_lines(self) -> list[str]:
        """Format the lines of the message that follow the diagnosis."""

    def _get_alert_state(self) -> tuple[str | None, str | None]:
        """Return the state and its first period: "new" if any failure is new, or else "ongoing"."""
        if self.history is None or not self.start_days:
            return None, None
        if self.period in self.start_days.values():
            return "new", self.period
        return "ongoing", min(map(str, self.start_days.values()), key=get_label_sort_key)

    def _build_answers(self) -> dict[str, str]:
        if self.status == "ok":
            return {}
        diagnosis = self._build_diagnosis()
        since = ""
        if self.history is not None:
            # Without a frequency, a date can be the label of a week or a month.
            labels = [summary.label for summary in [*self.history, self.to_summary()]]
            is_longer = not self.frequency and get_spacing(labels, None).days >= 7
            unit = "period" if is_longer else self.unit
            since = format_start_days(self.start_days, self.period, unit)
        answers = {
            "Where": diagnosis.location,
            "How badly": diagnosis.impact,
            "Since when": since,
            "What to do": diagnosis.advice,
        }
        return {
            question: sanitize_text(answer, _MAX_ANSWER_LENGTH)
            for question, answer in answers.items()
            if answer
        }

    def _build_action_hints(self, has_accept_param: bool) -> dict[ActionKind, ActionHint]:
        """Build the instructions for each action that applies to the failure."""
        if self.status == "ok" or self.dismissal:
            return {}
        changes = self._build_diagnosis().acceptance
        if self.history is None:
            return {"accept": _NO_HISTORY_HINT} if changes else {}
        if self.history_path and not self.report_path:
            return {"accept": _NOT_WRITTEN_HINT}
        return build_action_hints(
            changes, self.model, self.period, self.history_path, has_accept_param, self.unit
        )
