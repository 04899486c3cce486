"""Build the features, segments, prediction and impact of a `DriftResult`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.evaluation import (
    DriftEvaluation,
    SegmentEvaluation,
)
from swift_airflow.core.drift.outputs import PREDICTION, get_predictions
from swift_airflow.core.impact import Impact, estimate_impact
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.counts import INFINITE
from swift_airflow.core.stats.metrics import MetricEstimates, to_scores
from swift_airflow.core.trees.buckets import Columns
from swift_airflow.report.drift.affected import AffectedRowsBuilder
from swift_airflow.report.drift.explainer import FailureExplainer
from swift_airflow.report.profiles import build_profile
from swift_airflow.results.drift import (
    ColumnDrift,
    FeatureDrift,
    PredictionDrift,
    Profile,
    SegmentDrift,
    format_segment_name,
)
from swift_airflow.results.history import History
from swift_airflow.results.summary import find_start_days

_MIN_PROFILES = 4
_MAX_PROFILES = 12


@dataclass(frozen=True, eq=False)
class FieldBuilder:
    """Builds the fields of a result. An `index` is a position among the used features."""

    reference: Reference
    settings: EvaluationSettings
    evaluation: DriftEvaluation
    batch: Batch
    period: str | None
    history: History
    is_brief: bool
    file_paths: Mapping[int, str] | None

    @cached_property
    def explainer(self) -> FailureExplainer:
        has_history = bool(self.history.summaries)
        return FailureExplainer(self.reference, self.evaluation, self.batch, has_history)

    @cached_property
    def affected(self) -> AffectedRowsBuilder:
        return AffectedRowsBuilder(self.explainer, self.file_paths)

    def build_feature(self, index: int) -> FeatureDrift:
        """Build a feature, with a cause if it drifted, moved or exceeds a check's threshold."""
        baseline, current = self.evaluation.comparison.reference, self.evaluation.comparison.current
        buckets = self._columns.used_bucket_sets[index]
        current_fractions = current.features[index] / current.row_count
        baseline_fractions = baseline.features[index] / baseline.row_count
        shifts = (current_fractions - baseline_fractions) @ buckets.mean_shap_by_output
        summary = self.evaluation.record.statistics.summaries[0, index]
        out_of_range_count = current.counts.out_of_range_counts[0, index, :INFINITE].sum()
        feature = FeatureDrift(
            **vars(self._build_column(index, buckets.name)),
            importance=float(self._importances[index]),
            shift=float(shifts[np.abs(shifts).argmax()]),
            null_share=float(summary[field.NULL_FRACTION]),
            unseen_share=float(summary[field.UNSEEN_FRACTION]),
            out_of_range_share=float(out_of_range_count / current.row_count),
            infinite_share=float(summary[field.INFINITE_FRACTION]),
            checks=[] if self.is_brief else self.explainer.list_exceeded_checks(index),
        )
        needs_cause = feature.drifted or feature.moved or feature.checks
        return self.add_cause(index, feature) if needs_cause and not self.is_brief else feature

    def add_cause(self, index: int, feature: FeatureDrift) -> FeatureDrift:
        if feature.cause or not (feature.score or feature.checks):
            return feature
        code, cause = self.explainer.explain_feature(index).cause
        location = self.affected.locate_feature(index) if feature.drifted else None
        if location:
            cause += f"; mostly where {location}"
        return replace(feature, cause=cause, cause_code=code, mostly_in=location)

    def select_profiled_features(self, ranked_indices: list[int]) -> list[int]:
        """Select the failing features, and then the next worst up to `_MIN_PROFILES`."""
        failing = {index for segment in self.evaluation.segments for index in segment.drifted}
        failing |= {index for index in ranked_indices if self.evaluation.drifted[index]}
        count = min(max(len(failing), _MIN_PROFILES), _MAX_PROFILES)
        return sorted(ranked_indices, key=lambda index: index not in failing)[:count]

    def build_profile(self, index: int) -> Profile:
        comparison = self.evaluation.comparison
        return build_profile(
            self._columns.used_bucket_sets[index],
            comparison.reference.features[index],
            comparison.current.features[index],
            self._columns.split_by_feature(self.reference.shap_std)[index],
            classes=self.reference.model.class_labels,
        )

    def build_segment(self, evaluation: SegmentEvaluation) -> SegmentDrift:
        checks = evaluation.checks
        assert checks.segment is not None
        indices = {self._columns.used_names[index]: index for index in evaluation.drifted}
        causes = {
            name: self.explainer.explain_feature(index, checks).cause
            for name, index in indices.items()
        }
        segment_name = format_segment_name(checks.segment)
        start_days = find_start_days(
            self.history.summaries, self.period, [segment_name], lambda day: day.drifted_segments
        )
        return SegmentDrift(
            **asdict(checks.segment),
            rows=int(checks.period.row_counts[checks.group]),
            drifted_features=list(indices),
            causes={name: cause.text for name, cause in causes.items()},
            cause_codes={name: cause.code for name, cause in causes.items()},
            ratios={name: float(checks.ratios[index]) for name, index in indices.items()},
            since=start_days[segment_name],
        )

    def build_prediction(self) -> PredictionDrift:
        """Build the prediction drift; for a multiclass model, of the class with the top ratio."""
        model = self.reference.model
        outputs = self.reference.drift.outputs
        feature_count = self.reference.drift.feature_count
        output_index = int(self.evaluation.ratios[feature_count:].argmax())
        column = self._build_column(feature_count + output_index, PREDICTION)
        if column.drifted or column.moved:
            column = replace(column, cause_code="distribution_shift")
        buckets = outputs.bucket_sets[output_index]
        edges = buckets.edges
        if model.output_count > 1:
            column = replace(column, name=f"prediction of class {model.class_labels[output_index]}")
        elif not outputs.are_logged:
            edges = model.objective.predict(edges[:, None])[:, 0]
        baseline, current = self.evaluation.comparison.reference, self.evaluation.comparison.current
        counts = baseline.outputs[output_index], current.outputs[output_index]
        empty = Profile(PREDICTION, 0, [], [], None, [], [])
        return PredictionDrift(
            **vars(column),
            reference_mean=float(baseline.mean_prediction[output_index]),
            mean=float(current.mean_prediction[output_index]),
            in_margins=model.output_count > 1 and not outputs.are_logged,
            sampled_rows=int(counts[1].sum()),
            profile=empty if self.is_brief else build_profile(buckets, *counts, edge_values=edges),
        )

    def estimate_impact(self) -> Impact | None:
        """Estimate the effect of the failing features on the predictions, if any feature fails."""
        faults = [failure.to_fault() for failure in self.explainer.failures]
        if not faults or not len(self.batch.sample.margins):
            return None
        return estimate_impact(self.reference, self.batch, faults, self.settings.decision_threshold)

    def estimate_metrics(self) -> MetricEstimates:
        """Estimate the metrics from the predictions, unless a broken feature invalidates those."""
        if self.reference.loss is None or self._is_drifted.any() or self.evaluation.segments:
            return MetricEstimates({}, {})
        objective = self.reference.model.objective
        scores = to_scores(objective, get_predictions(self.batch.sample, objective))
        return self.reference.loss.estimate_metrics(
            scores, self.batch.row_count, self.settings.decision_threshold
        )

    @property
    def _columns(self) -> Columns:
        return self.reference.model.columns

    @property
    def _is_drifted(self) -> np.ndarray:
        """(used features,)"""
        return self.evaluation.drifted[: self.reference.drift.feature_count]

    @cached_property
    def _importances(self) -> np.ndarray:
        return self.reference.importances

    @cached_property
    def _start_days(self) -> dict[str, str | None]:
        """The first day of each feature that drifted or moved."""
        names = np.array(self._columns.used_names, object)
        moved_names = names[self.evaluation.moved[: len(names)]]
        summaries = self.history.summaries
        moved = find_start_days(summaries, self.period, moved_names, lambda day: day.moved_features)
        return moved | find_start_days(summaries, self.period, names[self._is_drifted])

    def _build_column(self, column_index: int, name: str) -> ColumnDrift:
        comparison = self.evaluation.comparison
        drifted = bool(self.evaluation.drifted[column_index])
        moved = bool(self.evaluation.moved[column_index])
        return ColumnDrift(
            name=name,
            score=float(comparison.scores[column_index]),
            p_value=1.0 if self.is_brief else float(comparison.p_values[column_index]),
            significant=not self.is_brief and bool(comparison.is_significant[column_index]),
            limit=float(self.evaluation.score_thresholds[column_index]),
            drifted=drifted,
            moved=moved,
            ignored=name in self.settings.ignore,
            ratio=float(self.evaluation.ratios[column_index]),
            since=self._start_days.get(name) if drifted or moved else None,
        )
