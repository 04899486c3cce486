"""A batch: the mergeable counts and samples of a period's rows."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from swift_airflow.core.drift.bins import Binning
from swift_airflow.core.drift.quantization import Quantizer
from swift_airflow.core.drift.redaction import (
    compute_min_shared_count,
    find_shared_values,
    redact_values,
    restore_values,
)
from swift_airflow.core.rows import Segment, SourceColumn
from swift_airflow.core.stats.counts import Counts
from swift_airflow.core.stats.entity_sketch import EntitySketch
from swift_airflow.core.stats.row_sketch import RowSketch
from swift_airflow.core.stats.sampling import BottomKSample

SAMPLE_ROW_COUNT = 10_000
MIN_SEGMENT_ROWS = 30  # The smaller segments of a column are merged into its pool.

# A wide model's samples have fewer rows: clip(cells / features, rows / 10, rows).
_SAMPLE_CELLS = 2_000_000
SEGMENT_SAMPLE_FRACTION = 0.1  # Of the sample size, for each segment.
_MAX_UNSEEN_CATEGORIES = 20

type UnseenCounts = dict[int, dict[str, int]]  # By used feature index, the most frequent first.


@dataclass(frozen=True, eq=False)
class SampledRows:
    """A bounded sample, for statistics that counts cannot give. The first axis is the row."""

    positions: np.ndarray
    margins: np.ndarray  # (rows, outputs), from the forest
    logged: np.ndarray  # (rows, outputs): the served predictions; (rows, 0) if not logged
    codes: np.ndarray  # (rows, used features): quantized values; (rows, 0) in formats 1 and 2
    values: np.ndarray  # (rows, used features), for causes; (rows, 0) where none are needed


@dataclass(frozen=True, eq=False)
class SampledSegmentRows:
    """A bounded sample of each segment. The first axis is the row."""

    segments: np.ndarray  # Indices into the batch's segments.
    positions: np.ndarray
    codes: np.ndarray  # (rows, used features)
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Batch:
    """The counts and sample of some rows. Merging the batches of shards is exact."""

    counts: Counts  # One group, by bucket.
    segments: list[Segment]
    segment_counts: Counts  # One group per segment, by bin.
    sample: SampledRows
    segment_sample: SampledSegmentRows
    # (3, outputs): the logged predictions' minimum, maximum and invalid count; (3, 0) if unknown
    logged_summary: np.ndarray
    identity: RowSketch | None  # None in format 1.
    unseen_categories: UnseenCounts
    source_columns: dict[str, SourceColumn] = field(default_factory=dict)
    # By used feature: the sampled values that `redact_batch` kept exact. None while all are raw.
    shared_values: list[list[float]] | None = None
    entities: EntitySketch | None = None  # None without `id_column`.

    @property
    def row_count(self) -> int:
        return int(self.counts.row_counts[0])

    def compute_checksum(self) -> str:
        """Hash the bucket counts and the rows' sketch. The order of the rows does not affect it."""
        digest = hashlib.sha256(self.counts.bucket_counts.astype("<i8").tobytes())
        digest.update(str(self.identity and self.identity.fingerprint).encode())
        return digest.hexdigest()[:16]

    @property
    def shared_categories(self) -> UnseenCounts:
        """The unseen categories that enough of the rows have for them to be stored or shown."""
        min_count = compute_min_shared_count(self.row_count)
        return {
            feature: {name: count for name, count in counts.items() if count >= min_count}
            for feature, counts in self.unseen_categories.items()
        }


def merge_batches(first: Batch, second: Batch, seed: int) -> Batch:
    """Merge two batches, as if their rows had been counted together.

    :param seed: The reference's seed, with which both were sampled.
    """
    pooled = pool_batches([first, second])
    rows = pooled.sample
    sample_size = compute_sample_size(first.counts.sums.shape[1])
    sample = BottomKSample(sample_size, seed)
    sample.add(rows.positions, rows.margins, rows.logged, rows.codes, rows.values)
    by_segment = pooled.segment_sample
    segment_sample = BottomKSample(int(sample_size * SEGMENT_SAMPLE_FRACTION), seed)
    groups = by_segment.segments
    columns = groups, by_segment.codes, by_segment.values
    segment_sample.add(by_segment.positions, *columns, groups=groups)
    positions, groups, codes, values = segment_sample.get_columns()
    return replace(
        pooled,
        sample=SampledRows(*sample.get_columns()),
        segment_sample=SampledSegmentRows(groups, positions, codes, values),
    )


def pool_batches(batches: Sequence[Batch]) -> Batch:
    """Sum the batches' counts, and concatenate their samples without subsampling."""
    segments, segment_counts = pool_by_segment(
        [segment for batch in batches for segment in batch.segments],
        Counts.concatenate_groups([batch.segment_counts for batch in batches]),
    )
    samples = [batch.sample for batch in batches]
    feature_count = min(sample.codes.shape[1] for sample in samples)  # 0 before format 3.
    value_count = min(sample.values.shape[1] for sample in samples)
    shared = [batch.shared_values for batch in batches if batch.shared_values]
    shared_values = [sorted(set().union(*parts)) for parts in zip(*shared, strict=True)]
    segment_samples = [batch.segment_sample for batch in batches]
    index_by_segment = {segment: index for index, segment in enumerate(segments)}
    segment_indices = [
        np.array([index_by_segment[segment] for segment in batch.segments], int)[sample.segments]
        for batch, sample in zip(batches, segment_samples, strict=True)
    ]
    sketches = [batch.identity for batch in batches if batch.identity]
    entities = [batch.entities for batch in batches if batch.entities]
    has_entities = entities and all(batch.entities for batch in batches if batch.row_count)
    return Batch(
        counts=Counts.concatenate_groups([batch.counts for batch in batches]).merge_groups(),
        segments=segments,
        segment_counts=segment_counts,
        sample=SampledRows(
            positions=np.concatenate([sample.positions for sample in samples]),
            margins=np.concatenate([sample.margins for sample in samples]),
            logged=np.concatenate([sample.logged for sample in samples]),
            codes=np.concatenate([sample.codes[:, :feature_count] for sample in samples]),
            values=np.concatenate([sample.values[:, :value_count] for sample in samples]),
        ),
        segment_sample=SampledSegmentRows(
            segments=np.concatenate(segment_indices),
            positions=np.concatenate([sample.positions for sample in segment_samples]),
            codes=np.concatenate([sample.codes[:, :feature_count] for sample in segment_samples]),
            values=np.concatenate([sample.values[:, :value_count] for sample in segment_samples]),
        ),
        logged_summary=merge_logged_summaries([batch.logged_summary for batch in batches]),
        identity=RowSketch.merge_sketches(sketches) if len(sketches) == len(batches) else None,
        unseen_categories=merge_unseen_categories(batch.unseen_categories for batch in batches),
        source_columns=merge_source_columns(batch.source_columns for batch in batches),
        shared_values=shared_values if shared else None,
        entities=EntitySketch.merge_sketches(entities) if has_entities else None,
    )


def redact_batch(batch: Batch, quantizer: Quantizer) -> Batch:
    """Remove the rare values that a batch has in memory. It precedes storing and describing one."""
    batch = replace(batch, unseen_categories=batch.shared_categories)
    sample, by_segment = batch.sample, batch.segment_sample
    if batch.shared_values is not None or not sample.values.size:
        return batch
    # A row can be in the overall sample and in that of each of its segments.
    positions, rows = np.unique(by_segment.positions, return_index=True)
    added_values = by_segment.values[rows[~np.isin(positions, sample.positions)]]
    shared = [
        find_shared_values(np.concatenate(parts))
        for parts in zip(sample.values.T, added_values.T, strict=True)
    ]
    return replace(
        batch,
        sample=replace(sample, values=redact_values(sample.values, shared, quantizer)),
        segment_sample=replace(
            by_segment, values=redact_values(by_segment.values, shared, quantizer)
        ),
        shared_values=shared,
    )


def restore_batch(batch: Batch, binning: Binning) -> Batch:
    """Fill in the sampled `values` of a redacted batch, as precisely as it has them."""

    def restore_sample[Rows: (SampledRows, SampledSegmentRows)](rows: Rows) -> Rows:
        values = restore_values(rows.values, rows.codes, binning.quantizer, binning.decimal_scales)
        return replace(rows, values=values)

    if not batch.sample.values.size:
        return batch
    return replace(
        batch,
        sample=restore_sample(batch.sample),
        segment_sample=restore_sample(batch.segment_sample),
    )


def pool_by_segment(segments: list[Segment], counts: Counts) -> tuple[list[Segment], Counts]:
    """Return the distinct segments in sorted order, with the summed counts of their groups."""
    groups: dict[Segment, list[int]] = {}
    for group, segment in enumerate(segments):
        groups.setdefault(segment, []).append(group)
    distinct = sorted(groups, key=lambda key: (key.column, key.is_pool, str(key.value)))
    if len(distinct) == len(segments):
        return distinct, counts.select_groups([groups[segment][0] for segment in distinct])
    merged = [counts.select_groups(groups[segment]).merge_groups() for segment in distinct]
    return distinct, Counts.concatenate_groups(merged)


def compute_sample_size(feature_count: int) -> int:
    size = _SAMPLE_CELLS // max(feature_count, 1)
    return int(np.clip(size, SAMPLE_ROW_COUNT // 10, SAMPLE_ROW_COUNT))


def merge_logged_summaries(parts: Sequence[np.ndarray]) -> np.ndarray:
    known = np.array([part for part in parts if part.size] or parts[:1])
    return np.array([known[:, 0].min(axis=0), known[:, 1].max(axis=0), known[:, 2].sum(axis=0)])


def merge_unseen_categories(parts: Iterable[Mapping[int, Mapping[str, int]]]) -> UnseenCounts:
    """Sum the row counts, and keep each feature's most frequent categories."""
    totals: dict[int, Counter[str]] = {}
    for part in parts:
        for feature, counts in part.items():
            totals.setdefault(feature, Counter()).update(counts)
    return {
        feature: dict(sorted(counts.items(), key=_get_frequency_key)[:_MAX_UNSEEN_CATEGORIES])
        for feature, counts in sorted(totals.items())
    }


def _get_frequency_key(item: tuple[str, int]) -> tuple[int, str]:
    return -item[1], item[0]


def merge_source_columns(parts: Iterable[Mapping[str, SourceColumn]]) -> dict[str, SourceColumn]:
    merged: dict[str, SourceColumn] = {}
    for part in parts:
        for name, column in part.items():
            if column.is_text or name not in merged:
                merged[name] = column
    return merged
