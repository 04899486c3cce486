"""The public loss result and its rendering."""

from dataclasses import replace

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.loss.evaluation import FeatureLoss
from swift_airflow.exceptions import InputError
from swift_airflow.report import charts
from swift_airflow.report.formatting import sanitize_name, sanitize_text
from swift_airflow.report.loss.messages import (
    describe_cause,
    format_advice,
    format_location,
)
from swift_airflow.report.loss.obstacles import build_obstacle_diagnosis
from swift_airflow.report.messages import (
    Diagnosis,
    TerminalRow,
    format_terminal_table,
    suggest_acceptance,
)
from swift_airflow.report.result import DailyResult
from swift_airflow.report.svg import Figure
from swift_airflow.results.alert import AlertExtraFields, Finding
from swift_airflow.results.drift import format_segment_name
from swift_airflow.results.formatting import format_percent, get_metric_title
from swift_airflow.results.loss import LossResultData


class LossResult(DailyResult, LossResultData):
    """The loss result of one day. `LossResultData` documents the fields."""

    template_name = "loss.html"

    @property
    def onset(self) -> str | None:
        """The day, period or row at which a failing day's loss began to rise."""
        scan = self.preferred_scan
        if (
            self.status == "ok"
            or scan is None
            or scan.start is None
            or scan.start.at == self.period
        ):
            return None
        return sanitize_text(scan.start.at)

    @property
    def label_maturity(self) -> str:
        """The age of immature labels, in English."""
        maturity = self.settings.label_maturity_days
        return f"the labels of day {self.label_age_days} of the {maturity} that they take to mature"

    @property
    def rows_command(self) -> str | None:
        return super().rows_command if self.status == "degraded" and self.label_column else None

    def render_chart(self, top: int = 10) -> Figure:
        """Render the loss that the `top` features added since the reference."""
        features = self._require_features()
        return charts.render_added_loss_chart(
            features, self.label_mix or 0.0, self.reference_loss, top
        )

    def render_damage_chart(self, top: int = 10) -> Figure:
        """Render the `damage` of the `top` features, as fractions of the usual loss."""
        features = [replace(item, added_loss=item.damage) for item in self._require_features()]
        usual_loss = self.usual_loss or self.reference_loss
        return charts.render_added_loss_chart(features, self.label_mix_damage, usual_loss, top)

    def render_parts_chart(self, top: int = 6) -> Figure:
        """Render the negative and positive loss attributions of the `top` features."""
        return charts.render_loss_parts_chart(self._require_features(), top)

    def render_series_chart(self, feature: str | None = None) -> Figure:
        """Render the loss attribution of `feature` over time; by default, of the worst feature."""
        scan = self.preferred_scan
        if scan is None:
            raise InputError(
                f"The result has too few labelled rows ({self.labelled_rows:,}) for a loss series.",
                code="no_chart_data",
            )
        degraded_names = [name for name in self.degraded_features if name in scan.series]
        return charts.render_loss_series_chart(scan, feature or [*degraded_names, *scan.series][0])

    def build_findings(self) -> list[Finding]:
        if self.status != "degraded":
            return []
        features = {feature.name: feature for feature in self.features}
        findings = [
            self._build_finding(name, features[name], self.usual_loss)
            for name in self.degraded_features
        ]
        for segment in self.degraded_segments:
            for feature in segment.features:
                name = f"{feature.name} in {format_segment_name(segment)}"
                findings.append(self._build_finding(name, feature, segment.usual_loss))
        return findings

    def _build_finding(
        self, name: str, feature: FeatureLoss, baseline_loss: float | None
    ) -> Finding:
        cause = describe_cause(
            feature, self.loss_name, baseline_loss or self.reference_loss, self.unit
        )
        return Finding(
            name=sanitize_name(name),
            score=feature.damage,
            limit=feature.limit,
            cause=cause.text,
            cause_code=cause.code,
            since=self.start_days.get(feature.name),
        )

    def _build_diagnosis(self) -> Diagnosis:
        if self.status != "degraded":
            return build_obstacle_diagnosis(self)
        summary = self.to_summary()
        acceptance = AcceptedChanges(everything=True)
        if summary.broken_features and not self.degraded_metrics:
            acceptance = suggest_acceptance(summary.broken_features)
        return Diagnosis(
            location=format_location(self.degraded_segments, self.degraded_features),
            impact=summary.harm,
            advice=format_advice(self),
            acceptance=acceptance,
        )

    def _get_alert_extra_fields(self) -> AlertExtraFields:
        return {
            "diagnosis": self.diagnosis,
            "rows_command": self.rows_command,
            "loss": self.loss,
            "reference_loss": self.reference_loss,
            "labelled_share": self.labelled_share,
            "started": self.onset,
        }

    def _format_detail_lines(self) -> list[str]:
        if self.status == "insufficient_data":
            return []
        phrases = [f"{format_percent(self.labelled_share)} of {self.rows:,} rows have a label"]
        if self.label_age_days is not None:
            phrases = [f"{self.rows:,} rows, with {self.label_maturity}"]
        baseline = self.baseline_metrics
        phrases += [
            f"{get_metric_title(name)} {baseline[name]:.3g} -> {value:.3g}"
            for name, value in self.metrics.items()
            if name in baseline
        ]
        onset = f" It began at {self.onset}." if self.onset else ""
        return [f"{'; '.join(phrases)}.{onset}"]

    def _format_terminal_lines(self) -> list[str]:
        rows = []
        for feature in self.features:
            note = "degraded" if feature.degraded else ""
            rows.append(
                TerminalRow(feature.name, feature.damage, feature.limit, feature.p_value, note)
            )
        return [self.summary(), *format_terminal_table(rows, "damage", "limit")]

    def _render_notebook_chart(self) -> Figure | None:
        return self.render_damage_chart() if self.features else None

    def _require_features(self) -> list[FeatureLoss]:
        if not self.features:
            raise InputError(
                f"The result has no loss attributions to plot; its status is {self.status!r}.",
                code="no_chart_data",
            )
        return self.features
