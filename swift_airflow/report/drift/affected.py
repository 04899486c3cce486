"""Select, count and locate the rows that a period's failures affect, from its batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from swift_airflow.core.diagnosis.ranking import PROBE_FRACTION, DisagreementScorer
from swift_airflow.core.diagnosis.selection import Condition, Ranking, RowSelector, match_conditions
from swift_airflow.core.drift.bins import NULL_BIN, UNSEEN_BIN
from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.partition_checks import COPY, REPEATED_ROWS, SERVING
from swift_airflow.core.drift.redaction import MIN_SHARED_ROWS
from swift_airflow.core.rows import Segment
from swift_airflow.core.stats.counts import ABOVE_RANGE, BELOW_RANGE, INFINITE
from swift_airflow.report.drift.explainer import Failure, FailureExplainer
from swift_airflow.report.drift.locations import (
    Location,
    SampleLocator,
    SampleMasks,
    format_location,
    get_contrast,
    locate_in_files,
)
from swift_airflow.report.drift.sql import PredicateWriter, join_alternatives
from swift_airflow.report.formatting import format_names
from swift_airflow.results.formatting import format_percent

_CHECK_RANKINGS: dict[str, Ranking] = {REPEATED_ROWS: "duplicates", SERVING: "serving"}
_MAX_PARTIAL_FRACTION = 0.8
_MISMATCH_RATIO = 1.1  # The mismatches are estimated from the sample.


@dataclass(frozen=True, eq=False)
class AffectedRowsBuilder:
    """Builds the `affected_*` fields of a result.

    :param file_paths: By the file index of a position. Empty for a frame. None if positions do
        not identify rows, as in a pool of partitions.
    """

    explainer: FailureExplainer
    file_paths: Mapping[int, str] | None

    @cached_property
    def selectors(self) -> list[RowSelector]:
        selectors = [*map(self._select_failure, self._failures), *self._iter_prediction_selectors()]
        selectors += self._iter_check_selectors(sum(item.fraction for item in selectors))
        return [
            item if item.ranking else replace(item, sql=self._format_sql(item.conditions))
            for item in selectors
        ]

    def format_predicate(self) -> str | None:
        """Join the selectors' predicates. Return None unless they select all affected rows."""
        predicates = [selector.sql for selector in self.selectors if selector.sql]
        if "TRUE" in predicates or 0 < len(predicates) == len(self.selectors):
            return join_alternatives(predicates)
        return None

    def estimate_fraction(self) -> float | None:
        """Estimate the fraction of the rows that any selector selects."""
        fractions = [selector.fraction for selector in self.selectors]
        if len(fractions) < 2:
            return max(fractions, default=None)
        batch = self.explainer.batch
        overall = self._list_exact_failures(None)
        union = _compute_mean(self._match_any(overall, batch.sample.values))
        row_fractions = {item.segment: item.row_fraction for item in self._failures if item.segment}
        for segment, row_fraction in row_fractions.items():
            rows = self.explainer.reference.summarizer.select_segment_rows(batch, segment)
            values = batch.segment_sample.values[rows]
            is_added = self._match_any(self._list_exact_failures(segment), values)
            union += row_fraction * _compute_mean(is_added & ~self._match_any(overall, values))
        return min(max(union, *fractions), 1.0)

    def list_locations(self) -> list[str]:
        """Describe where the rows concentrate, other than in the segments that fail."""
        failures = self._locatable_failures
        if not failures:
            return []
        masks = self._match_samples(failures)
        found = [
            *self._locator.iter_value_locations(masks),
            *self._locator.iter_time_locations(masks),
        ]
        locations = sorted(found, key=get_contrast, reverse=True)[:1]
        if self.file_paths is not None:
            positions = self.explainer.batch.sample.positions
            locations += locate_in_files(positions, masks.overall, self.file_paths)
        names = format_names([item.change.buckets.name for item in failures])
        suffix = f", for {names}" if len(failures) < len(self.selectors) else ""
        return [format_location(location) + suffix for location in locations]

    def locate_feature(self, index: int) -> str | None:
        """Describe the segment or category that has most of one feature's affected rows."""
        failures = [item for item in self._locatable_failures if item.change.feature_index == index]
        if not failures or (best := self._locate_values(*failures)) is None:
            return None
        return f"{best.name} ({format_percent(best.concentration.row_fraction)} of the rows)"

    @cached_property
    def _locator(self) -> SampleLocator:
        failing = frozenset(item.change.buckets.name for item in self.explainer.failures)
        return SampleLocator(self.explainer.batch, self.explainer.reference.model.columns, failing)

    def _locate_values(self, failure: Failure) -> Location | None:
        locations = self._locator.iter_value_locations(self._match_samples([failure]))
        return max(locations, key=get_contrast, default=None)

    @cached_property
    def _locatable_failures(self) -> list[Failure]:
        joins = [item for item in self._failures if _is_partial_join(item)]
        return self._list_exact_failures(None) + joins

    @cached_property
    def _failures(self) -> list[Failure]:
        """The failures with a known cause or, if there are none, the others."""
        failures = self.explainer.failures
        specific = [item for item in failures if item.explanation.is_specific or item.segment]
        return specific or failures

    def _list_exact_failures(self, segment: Segment | None) -> list[Failure]:
        return [
            item
            for item in self._failures
            if item.segment == segment and len(item.change.values)
            if segment or item.explanation.ranked_fraction is None
        ]

    def _select_failure(self, failure: Failure) -> RowSelector:
        explanation, name = failure.explanation, failure.change.buckets.name
        conditions = list(_get_conditions(failure))
        if failure.segment is None and explanation.ranked_fraction is not None:
            return self._select_ranked(failure, explanation.ranked_fraction)
        fraction = failure.row_fraction * _estimate_matching_fraction(failure)
        if failure.segment:
            conditions.insert(0, self._select_segment(failure.segment))
        return RowSelector(name, conditions, fraction)

    def _select_ranked(self, failure: Failure, fraction: float) -> RowSelector:
        """Select the segment or category that a wrong join fills, or else rank the rows."""
        name = failure.change.buckets.name
        location = self._locate_values(failure) if _is_partial_join(failure) else None
        if location and location.condition and location.concentration.is_filled_by(fraction):
            return RowSelector(name, [location.condition], location.concentration.row_fraction)
        return RowSelector(name, list(failure.explanation.conditions), fraction, "dependence")

    def _select_segment(self, segment: Segment) -> Condition:
        if not segment.is_pool:
            return Condition(segment.column, "segments", values=[segment.value])
        others = self.explainer.evaluation.record.statistics.segments
        values = [
            item.value for item in others if item.column == segment.column and not item.is_pool
        ]
        return Condition(segment.column, "segments", values=values, is_negated=True)

    def _iter_check_selectors(self, selected_fraction: float) -> Iterator[RowSelector]:
        """Yield the selectors of the partition's failed checks.

        :param selected_fraction: Of the rows, those with wrong features or invalid predictions.
            They explain as many mismatches between the logged predictions and the model's.
        """
        for check in self.explainer.evaluation.partition_results:
            fraction = max(check.value - check.usual, 0.0)
            is_explained = check.kind == SERVING and fraction <= _MISMATCH_RATIO * selected_fraction
            if check.failed and check.kind == COPY:
                yield RowSelector(COPY, [], 1.0)
            elif check.failed and check.kind in _CHECK_RANKINGS and not is_explained:
                yield RowSelector(check.kind, [], fraction, _CHECK_RANKINGS[check.kind])

    def _iter_prediction_selectors(self) -> Iterator[RowSelector]:
        reference, evaluation = self.explainer.reference, self.explainer.evaluation
        names = reference.auxiliary_columns.predictions[-reference.model.output_count :]
        for output, name in enumerate(names):
            column = reference.drift.feature_count + output
            if not evaluation.drifted[column]:
                continue
            logged = self.explainer.raw_batch.sample.logged[:, output]
            for check in evaluation.checks.overall.violations.get(column, []):
                conditions = [Condition(name, "null"), Condition.select_infinite(name)]
                if check.kind == "extreme":
                    bound = float(f"{check.usual + (check.value - check.usual) / 10:.3g}")
                    lower, upper = (None, bound) if check.value > check.usual else (bound, None)
                    conditions = [Condition(name, "range", lower, upper, is_negated=True)]
                for index, condition in enumerate(conditions):
                    fraction = _compute_mean(condition.match_values(logged))
                    if fraction or not index:
                        fraction = fraction or 1 / self.explainer.raw_batch.row_count
                        yield RowSelector(PREDICTION, [condition], fraction)

    def _format_sql(self, conditions: Sequence[Condition]) -> str | None:
        columns = self.explainer.reference.model.columns
        batch = self.explainer.raw_batch
        null_counts = batch.counts.bucket_counts[0, columns.bucket_offsets[1:] - 1]
        complete = [
            name for name, count in zip(columns.used_names, null_counts, strict=True) if not count
        ]
        bucket_sets = {buckets.name: buckets for buckets in columns.used_bucket_sets}
        writer = PredicateWriter(bucket_sets, batch.source_columns, frozenset(complete))
        return writer.format_conditions(conditions)

    def _match_any(self, failures: Sequence[Failure], values: np.ndarray) -> np.ndarray:
        """Match the rows of a sample, (rows, used features), whatever their segments."""
        is_affected = np.zeros(len(values), bool)
        for failure in failures:
            is_affected |= _match_values(failure, values[:, failure.change.feature_index])
        return is_affected

    def _match_samples(self, failures: Sequence[Failure]) -> SampleMasks:
        """Mark the affected rows of both samples. Of a wrong join, mark only the likelier half."""
        batch = self.explainer.batch
        exact = [item for item in failures if item.explanation.ranked_fraction is None]
        masks = [
            self._match_any(exact, rows.values) for rows in (batch.sample, batch.segment_sample)
        ]
        for failure in failures:
            if fraction := failure.explanation.ranked_fraction:
                index = failure.change.feature_index
                scorer = DisagreementScorer(self.explainer.reference, index, batch.sample.codes)
                scores = scorer.score_rows(batch.sample.codes)
                threshold = np.quantile(scores, 1 - fraction * PROBE_FRACTION)
                masks[0] |= scores > threshold
                masks[1] |= scorer.score_rows(batch.segment_sample.codes) > threshold
        return SampleMasks(*masks)


def _is_partial_join(failure: Failure) -> bool:
    explanation = failure.explanation
    is_partial = 0 < (explanation.ranked_fraction or 0) < _MAX_PARTIAL_FRACTION
    return explanation.cause.code == "wrong_join" and is_partial and len(failure.change.values) > 0


def _get_conditions(failure: Failure) -> tuple[Condition, ...]:
    """Return the conditions on the feature. Without exact ones, a whole segment is affected."""
    explanation = failure.explanation
    is_whole_segment = failure.segment and explanation.ranked_fraction is not None
    return () if is_whole_segment else explanation.conditions


def _match_values(failure: Failure, values: np.ndarray) -> np.ndarray:
    return match_conditions(_get_conditions(failure), values, failure.change.buckets.categories)


def _estimate_matching_fraction(failure: Failure) -> float:
    """Take the fraction from the counts of all rows where they have it, or else from the sample."""
    change, explanation = failure.change, failure.explanation
    if explanation.fill_bin in (NULL_BIN, UNSEEN_BIN):
        return float(change.current.fractions[explanation.fill_bin])
    if explanation.cause.code == "infinite_values":
        return float(change.out_of_range_fractions[INFINITE])
    is_match = _match_values(failure, change.values)
    if is_match.sum() >= MIN_SHARED_ROWS or len(change.values) == change.row_count:
        return _compute_mean(is_match)
    if explanation.cause.code != "out_of_range":
        return _compute_mean(is_match) if len(is_match) else 1.0
    counted = change.out_of_range_fractions[[BELOW_RANGE, ABOVE_RANGE]].sum()
    upper_bound = (is_match.sum() + 1) / max(len(is_match), 1)
    return float(max(min(counted, upper_bound), 1 / change.row_count))


def _compute_mean(mask: np.ndarray) -> float:
    return float(mask.sum() / max(len(mask), 1))
