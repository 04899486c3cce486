"""The public drift result and its rendering."""

from dataclasses import replace

from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import COPY, REPEATED_ROWS, ROW_COUNT
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.report.charts import ScoreBar, render_score_chart
from swift_airflow.report.drift.messages import (
    format_advice,
    format_affected_rows,
    format_location,
    format_partition_impact,
)
from swift_airflow.report.formatting import (
    format_list,
    format_name_since,
    format_ratio,
    sanitize_name,
    sanitize_text,
)
from swift_airflow.report.messages import (
    TOO_FEW_ROWS_DIAGNOSIS,
    Diagnosis,
    TerminalRow,
    format_terminal_table,
    suggest_acceptance,
)
from swift_airflow.report.result import DailyResult
from swift_airflow.report.svg import Figure
from swift_airflow.results.alert import AlertExtraFields, Finding
from swift_airflow.results.drift import ColumnDrift, DriftResultData, FeatureDrift
from swift_airflow.results.formatting import format_number, get_check_title

_MAX_ALERT_NAMES = 20
_MAX_ALERT_SQL_LENGTH = 1000
_MAX_ANSWER_LENGTH = 1500  # Enough for a path.


class DriftResult(DailyResult, DriftResultData):
    """The drift result of one day. `DriftResultData` documents the fields."""

    template_name = "drift.html"

    def render_chart(self, top: int = 10) -> Figure:
        """Render the `top` failures and features as multiples of their thresholds."""
        return render_score_chart(self.build_score_bars(), top)

    def build_score_bars(self) -> list[ScoreBar]:
        """Build bars for the failed partition checks, the failing segments and the features."""
        bars = [
            ScoreBar(get_check_title(check.kind), check.ratio, "fails")
            for check in self._failed_partition_checks
        ]
        for segment in self.drifted_segments:
            for name, ratio in segment.ratios.items():
                bars.append(ScoreBar(f"{name} in {segment.name}", ratio, "fails"))
        segment_features = set(self.segment_features)
        columns: list[ColumnDrift] = [
            feature
            for feature in self.ranked_features
            if feature.used and (feature.drifted or feature.name not in segment_features)
        ]
        if self.prediction and self.prediction.drifted:
            columns.insert(sum(column.drifted for column in columns), self.prediction)
        # An ignored feature that exceeds its threshold must stay among the top bars.
        columns.sort(key=lambda column: not (column.drifted or column.ratio > 1))
        return bars + [ScoreBar(column.name, column.ratio, column.state) for column in columns]

    def build_findings(self) -> list[Finding]:
        features = {feature.name: feature for feature in self.features}
        return [
            Finding(
                name=sanitize_name(name),
                score=features[name].score,
                limit=features[name].limit,
                cause=sanitize_text(cause),
                cause_code=cause_code,
                since=self.start_days.get(name),
            )
            for name, cause, cause_code in self._list_causes()
        ]

    def _build_diagnosis(self) -> Diagnosis:
        if self.prediction is None:
            return TOO_FEW_ROWS_DIAGNOSIS
        checks = self._failed_partition_checks
        if self.status == "insufficient_data" and not checks:
            # One of several pooled partitions is empty, and the others were evaluated.
            return replace(TOO_FEW_ROWS_DIAGNOSIS, impact="")
        drifted = [feature for feature in self.ranked_features if feature.drifted]
        broken_names = [feature.name for feature in drifted if not feature.moved]
        broken_names = list(dict.fromkeys(broken_names + self.segment_features))
        moved_names = [feature.name for feature in drifted if feature.name not in broken_names]
        check_kinds = [check.kind for check in checks]
        mix_names = [feature.name for feature in drifted if feature.cause_code == "missing_rows"]
        upstream_names = [name for name in broken_names if name not in mix_names]
        impacts = [format_partition_impact(check) for check in checks]
        if COPY not in check_kinds:
            impacts.append(self.to_summary().harm)
        acceptable = broken_names + (moved_names if self.history is None else [])
        # Repeated rows also change the row count, so both are accepted together.
        if REPEATED_ROWS in check_kinds:
            acceptable += [ROW_COUNT, REPEATED_ROWS]
        elif ROW_COUNT in check_kinds:
            acceptable.append(ROW_COUNT)
        if self._is_prediction_only_failure:
            impacts.append(self._format_mean_prediction())
            acceptable.append(PREDICTION)
        advice = format_advice(
            upstream_names,
            moved_names,
            check_kinds,
            self.history is not None,
            self.vanished_segments,
        )
        return Diagnosis(
            location=format_location(self),
            impact=" ".join(filter(None, impacts)),
            advice=advice,
            acceptance=AcceptedChanges() if COPY in check_kinds else suggest_acceptance(acceptable),
        )

    @property
    def rows_command(self) -> str | None:
        return super().rows_command if self.row_selectors else None

    def _build_answers(self) -> dict[str, str]:
        answers = super()._build_answers()
        if not answers or not (rows := format_affected_rows(self)):
            return answers
        where = {"Where": answers.pop("Where")} if "Where" in answers else {}
        return where | {"Which rows": sanitize_text(rows, _MAX_ANSWER_LENGTH)} | answers

    def _get_alert_extra_fields(self) -> AlertExtraFields:
        sql = self.affected_rows_sql or ""
        is_sendable = sql.isprintable() and 0 < len(sql) <= _MAX_ALERT_SQL_LENGTH
        impact = self.impact
        prediction = self.prediction
        start_days = [feature.since for feature in self.features if feature.moved and feature.since]
        moved_names = self.moved_features[:_MAX_ALERT_NAMES]
        segments = self.drifted_segments[:_MAX_ALERT_NAMES]
        return {
            "moved_features": [sanitize_name(name) for name in moved_names],
            "moved_since": min(start_days, default=None),
            "segments": [sanitize_name(segment.name) for segment in segments],
            "changed_decisions": self.impact.changed_decisions if self.impact else None,
            "prediction_change": self.impact.prediction_change if self.impact else None,
            "relative_prediction_change": (
                impact.prediction_change / max(impact.prediction_size, 1e-300) if impact else None
            ),
            "affected_fraction": self.affected_fraction,
            "affected_rows_sql": sql if is_sendable else None,
            "data_paths": self.data_paths[:_MAX_ALERT_NAMES],
            "rows_command": self.rows_command,
            "mean_prediction": prediction.mean if prediction else None,
            "reference_mean_prediction": prediction.reference_mean if prediction else None,
        }

    def _format_detail_lines(self) -> list[str]:
        lines = []
        if self.prediction and not self._is_prediction_only_failure:
            lines.append(self._format_mean_prediction())
        moved_names = [
            format_name_since(sanitize_name(feature.name), feature.since, self.period)
            for feature in self.ranked_features
            if feature.name in self.passing_moved_features
        ]
        if moved_names:
            lines.append(f"Moved, which fails nothing: {format_list(moved_names)}.")
        return lines

    def _format_mean_prediction(self) -> str:
        assert self.prediction is not None
        current = f"{format_number(self.prediction.mean)} over {self.rows:,} rows"
        reference = format_number(self.prediction.reference_mean)
        return f"Mean {self.prediction.name}: {current}, and {reference} in the reference."

    def _format_terminal_lines(self) -> list[str]:
        rows = [
            _build_terminal_row(feature) for feature in self._evaluated_features if feature.used
        ]
        return [self.summary(), *format_terminal_table(rows, "score", "moved at")]

    def _render_notebook_chart(self) -> Figure | None:
        return self.render_chart() if self._evaluated_features else None


def _build_terminal_row(feature: FeatureDrift) -> TerminalRow:
    note: str = "" if feature.state == "ordinary" else feature.state
    if feature.drifted:
        note = f"drifted: a check is at {format_ratio(feature.ratio)} its limit"
    return TerminalRow(feature.name, feature.score, feature.limit, feature.p_value, note)
