"""Convert references, batches and drift records of format 2, whose keys are already renamed.

Format 2 sampled no values. So its periods have the statistics that counts give, but neither
quantiles nor covariances, and the checks that need those start with the first new periods.
"""

from dataclasses import dataclass, fields
from datetime import date, datetime, time
from typing import Any

import numpy as np

from swift_airflow.artifacts.arrays import Fields, pack_value, restore_arrays, unpack_value
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.baseline import DriftBaseline, ExcludedPeriod
from swift_airflow.core.drift.batch import Batch, SampledRows, SampledSegmentRows
from swift_airflow.core.drift.bins import BIN_COUNT, Binning
from swift_airflow.core.drift.calendar import CalendarRule
from swift_airflow.core.drift.dependence import MAX_COLUMNS
from swift_airflow.core.drift.outputs import PREDICTION, OutputDistribution
from swift_airflow.core.drift.quantization import Quantizer, get_slots
from swift_airflow.core.drift.statistics import PROFILE_SIZE, PeriodStatistics
from swift_airflow.core.drift.summarizer import BatchSummarizer, summarize_bin_counts
from swift_airflow.core.drift.window import FailureFlags
from swift_airflow.core.history import AcceptedChanges, PeriodRecord
from swift_airflow.core.loss.baseline import LossBaseline
from swift_airflow.core.reference import Reference, compute_fingerprint
from swift_airflow.core.rows import AuxiliaryColumns, Segment
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.stats.row_sketch import RowSketch
from swift_airflow.core.trees.model import Model


@dataclass
class _Sample:
    positions: np.ndarray
    margins: np.ndarray
    logged: np.ndarray


@dataclass
class _Batch:
    counts: Counts
    segments: list[Segment]
    segment_counts: Counts
    sample: _Sample
    identity: RowSketch | None
    unseen_categories: dict[int, list[str]]


@dataclass
class _StoredBatch:
    batch: _Batch


@dataclass
class _Statistics:
    date: date | None
    counts: Counts  # By bin. The columns are the used features, then the outputs.
    segments: list[Segment]
    pooled_segments: list[Segment]
    fingerprint: str | None
    duplicate_fraction: float | None
    partition_count: int


@dataclass
class _Failures:
    failed_columns: np.ndarray  # (groups, columns)
    failed_checks: list[str]


@dataclass
class _Record:
    label: str | None
    statistics: _Statistics
    statistics_hash: str
    accepted: AcceptedChanges
    failures: _Failures


@dataclass
class _Binning:
    bucket_bins: np.ndarray
    ranges: np.ndarray
    decimal_scales: np.ndarray


@dataclass
class _Associations:
    members: np.ndarray
    patterns: np.ndarray


@dataclass
class _Baseline:
    binning: _Binning
    counts: Counts
    outputs: OutputDistribution
    associations: _Associations
    calendars: list[CalendarRule]
    scales: np.ndarray
    margin_std: float
    pooled: _Statistics
    periods: dict[str, _Statistics]
    period_row_counts: np.ndarray
    score_thresholds: np.ndarray
    in_sample_bias: np.ndarray
    excluded_periods: list[ExcludedPeriod]


@dataclass
class _Reference:
    name: str
    model: Model
    shap_std: np.ndarray
    mean_abs_shap: np.ndarray
    drift: _Baseline
    background: np.ndarray
    loss: LossBaseline | None
    settings: EvaluationSettings
    seed: int
    notes: list[str]
    auxiliary_columns: AuxiliaryColumns


def migrate_format_2_batch(document: Fields) -> Batch:
    """Convert the fields of batch.json."""
    old = unpack_value(_StoredBatch, document).batch
    no_rows = np.empty(0, np.int64)
    no_codes = np.empty((len(old.sample.positions), 0), np.int32)
    return _copy_fields(
        Batch,
        old,
        sample=_copy_fields(SampledRows, old.sample, codes=no_codes, values=no_codes),
        segment_sample=SampledSegmentRows(no_rows, no_rows, no_codes[:0], no_codes[:0]),
        unseen_categories={},  # The examples have no row counts, so they may be rare.
        source_columns={},
        shared_values=None,
        entities=None,
        logged_summary=np.empty((3, 0)),
    )


def migrate_format_2_record(result: Fields) -> Fields:
    """Convert the record of a drift result. Its outputs are dropped, as it names no model."""
    old = unpack_value(_Record, result["record"])
    names = [feature["name"] for feature in result["features"] if feature["used"]]
    summaries = summarize_bin_counts(old.statistics.counts)[:, : len(names)]
    # The record has no column types. A categorical column then matches none of a later period.
    statistics = _convert_statistics(old.statistics, names, np.zeros(len(names), bool), summaries)
    column_names = [*names, *[PREDICTION] * (old.failures.failed_columns.shape[1] - len(names))]
    overall, *by_segment = (
        sorted({column_names[column] for column in np.flatnonzero(mask)})
        for mask in old.failures.failed_columns
    )
    segments = zip(statistics.segments, by_segment, strict=True)
    failures = FailureFlags(
        columns=overall,
        segments={segment.name: features for segment, features in segments if features},
        checks=old.failures.failed_checks,
        is_short=result["status"] == "insufficient_data",
    )
    # Without a `history_hash` the record is stale, so a replay applies its acceptance.
    record = PeriodRecord(old.label, statistics, old.statistics_hash, old.accepted, failures, "")
    return pack_value(record)


def migrate_format_2_reference(document: Fields, arrays: bytes) -> Reference:
    """Convert the content of manifest.json and arrays.bin."""
    old = restore_arrays(_Reference, document, arrays)
    counts = old.drift.counts
    binning = extend_binning(old.model, old.mean_abs_shap, **vars(old.drift.binning))
    summarizer = BatchSummarizer(old.model, binning)
    periods = {
        label: _convert_reference_period(period, summarizer, counts)
        for label, period in old.drift.periods.items()
    }
    pooled = _convert_reference_period(old.drift.pooled, summarizer, counts)
    drift = _copy_fields(DriftBaseline, old.drift, binning=binning, pooled=pooled, periods=periods)
    # An equal fingerprint keeps the reference's history of losses.
    fingerprint = compute_fingerprint(old.model, drift, *vars(old.drift.associations).values())
    return _copy_fields(
        Reference, old, drift=drift, fingerprint=fingerprint, frequency=None, timezone=None
    )


def extend_binning(
    model: Model,
    mean_abs_shap: np.ndarray,
    bucket_bins: np.ndarray,
    ranges: np.ndarray,
    decimal_scales: np.ndarray,
) -> Binning:
    """Add the parameters of sampling, which the model alone can give."""
    quantizer = Quantizer.fit(model.columns.used_bucket_sets, np.zeros(len(ranges)))
    most_important = np.argsort(-mean_abs_shap, kind="stable")[:MAX_COLUMNS]
    return Binning(bucket_bins, ranges, decimal_scales, quantizer, most_important.tolist())


def _convert_reference_period(
    old: _Statistics, summarizer: BatchSummarizer, pooled: Counts
) -> PeriodStatistics:
    layout = summarizer.layout
    summaries = summarize_bin_counts(old.counts)
    feature_count = len(summarizer.binning.ranges)
    summarizer.complete_summaries(summaries[:, :feature_count])
    summaries[1:, feature_count:] = np.nan  # The outputs were not counted by segment.
    summaries[:, feature_count:, [field.UNSEEN_FRACTION, field.DECIMAL_FRACTION]] = np.nan
    statistics = _convert_statistics(old, list(layout.names), layout.is_categorical, summaries)
    by_bin = old.counts.bucket_counts.reshape(len(old.counts), -1, BIN_COUNT)
    columns = summarizer.model.columns
    bins = columns.split_by_feature(summarizer.binning.bucket_bins)
    weights = columns.split_by_feature(pooled.bucket_counts[0] + 1e-9)
    for feature, hashes in summarizer.category_hashes.items():
        # Categories that share a bin share its rows as in the whole reference.
        category_bins, category_weights = bins[feature][:-2], weights[feature][:-2]
        fractions = category_weights / np.bincount(category_bins, category_weights)[category_bins]
        slots = get_slots(hashes[: len(fractions)]).ravel()
        for profile, counts in zip(statistics.profiles, by_bin[:, feature], strict=True):
            by_slot = np.bincount(
                slots, np.tile(counts[category_bins] * fractions, 2), PROFILE_SIZE
            )
            profile[feature] = by_slot / (counts[:-1].sum() or np.nan)
    return statistics


def _convert_statistics(
    old: _Statistics, names: list[str], is_categorical: np.ndarray, summaries: np.ndarray
) -> PeriodStatistics:
    return _copy_fields(
        PeriodStatistics,
        old,
        start=datetime.combine(old.date, time()) if old.date else None,
        frequency="daily" if old.date else None,
        names=names,
        is_categorical=is_categorical,
        row_counts=old.counts.row_counts,
        entities=None,
        summaries=summaries,
        profiles=np.full((*summaries.shape[:2], PROFILE_SIZE), np.nan, np.float32),
        covariance=None,
    )


def _copy_fields(new_type: Any, old: object, **changes: object) -> Any:
    """Build a dataclass from `changes`, and from the attributes of `old` for its other fields."""
    names = {item.name for item in fields(new_type)} - changes.keys()
    return new_type(**{name: getattr(old, name) for name in names}, **changes)
