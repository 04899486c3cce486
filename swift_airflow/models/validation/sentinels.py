"""Detect an XGBoost model that was trained on sparse rows, or with a non-default `missing`."""

from dataclasses import dataclass

import numpy as np

from swift_airflow.core.rows import RowChunk
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.forest import MISSING_LEFT, SPLIT_BUCKET, Forest
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.objective import is_quadratic
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.trees import compute_float32_edges
from swift_airflow.models.reference_sampling import build_strided_slice
from swift_airflow.models.validation.cover import (
    MAX_TREE_COUNT,
    compute_cover_error,
    count_nodes,
    find_feature_splits,
    list_weighted_visits,
)
from swift_airflow.models.validation.predictions import (
    MIN_Z_SCORE,
    compute_calibrated_losses,
    is_loss_lower,
    matches_logged_predictions,
)

type SentinelMasks = dict[int, np.ndarray]  # By used feature, the rows that hold a sentinel.

_AMBIGUOUS_SENTINELS = (0, -1)  # Also real values, so their presence alone gives no note.
_CONVENTIONAL_SENTINELS = (-99, -999, -9999, -99999, -999999, 9999, 99999, 999999)
_MIN_ROW_FRACTION = 0.002
_MAX_ISOLATING_FRACTION = 0.02  # A split may isolate training values that the reference lacks.
_MIN_SPLIT_COUNT = 20  # Fewer splits may all send nulls in one direction by chance.
_MIN_GAIN = 0.02
_ROUTED_ROW_COUNT = 2000
_MAX_NOTE_COUNT = 3
_MAX_OUTLIER_COUNT = 10
_MIN_DISTINCT_COUNT = 10
_MIN_GAP_FRACTION = 0.25
# Later trees give little weight to rows that are already predicted confidently, so the first trees
# are also tested separately. A weak feature may appear only in later ones.
_EARLY_TREE_COUNT = 3


@dataclass(frozen=True)
class _CoverFit:
    """The cover errors with a sentinel read as missing and as a value."""

    missing_error: float
    value_error: float
    noise: float

    @property
    def tolerance(self) -> float:
        return MIN_Z_SCORE * self.noise + _MIN_GAIN

    @property
    def is_conclusive(self) -> bool:
        return self.value_error > max(2 * self.missing_error, self.tolerance)

    @property
    def is_close(self) -> bool:
        return self.missing_error < self.tolerance

    @property
    def is_supported(self) -> bool:
        return self.value_error > self.missing_error + self.noise / 2

    @property
    def is_refuted(self) -> bool:
        return self.missing_error > self.value_error + self.noise + _MIN_GAIN


def validate_sentinels(model: Model, sample: RowChunk) -> list[str]:
    """Reject the model if a number evidently meant missing. Returns notes on unproven ones.

    :param model: An XGBoost model, read with only NaN as missing.
    """
    masks_by_sentinel = _find_sentinels(model, sample)
    if not masks_by_sentinel:
        return []
    buckets = sample.find_buckets(model)
    if sample.logged_predictions is not None and matches_logged_predictions(model, sample, buckets):
        return []
    notes = []
    for sentinel, masks in masks_by_sentinel.items():
        if evidence := _find_evidence(model, sample, buckets, sentinel, masks):
            sparse = " or on sparse rows" if sentinel == 0 else ""
            raise ModelError(
                f"The model appears to have been trained with missing={sentinel}{sparse}, which "
                f"XGBoost does not store: with {sentinel} read as missing, {evidence}. Fit with "
                f"missing={sentinel}. If serving does pass {sentinel} as a value, fit with "
                'missing=float("nan") (--missing nan).',
                code="sentinel_required",
            )
        notes += [
            f"{model.columns.used_names[feature]!r} is {sentinel} in {mask.mean():.1%} of the "
            "reference. An XGBoost booster or file does not store its missing setting: if that "
            f"value means missing, fit with missing={sentinel}."
            for feature, mask in masks.items()
            if sentinel in _CONVENTIONAL_SENTINELS and _is_extreme(sentinel, sample.values[feature])
        ]
    return notes[:_MAX_NOTE_COUNT]


def _find_sentinels(model: Model, sample: RowChunk) -> dict[int, SentinelMasks]:
    """Return the row masks of each candidate sentinel that occurs in a numeric feature."""
    numeric = {
        feature: sample.values[feature]
        for feature, bucket_set in enumerate(model.columns.used_bucket_sets)
        if bucket_set.is_numeric_column
    }
    min_count = _MIN_ROW_FRACTION * len(sample)
    # Every candidate is an integer, so one pass excludes most features.
    numeric = {
        feature: values
        for feature, values in numeric.items()
        if np.count_nonzero(values == np.rint(values)) > min_count
    }
    outliers = [value for values in numeric.values() for value in _find_outliers(values, min_count)]
    candidates = (*_AMBIGUOUS_SENTINELS, *_CONVENTIONAL_SENTINELS, *outliers[:_MAX_OUTLIER_COUNT])
    masks_by_sentinel: dict[int, SentinelMasks] = {sentinel: {} for sentinel in candidates}
    for feature, values in numeric.items():
        for sentinel, masks in masks_by_sentinel.items():
            mask = values == sentinel
            if np.count_nonzero(mask) > min_count:
                masks[feature] = mask
    return {sentinel: masks for sentinel, masks in masks_by_sentinel.items() if masks}


def _find_outliers(values: np.ndarray, min_count: float) -> list[int]:
    """Return the recurring extremes that lie far from all other values, as 255 does from ages."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) < _MIN_DISTINCT_COUNT:
        return []
    span = distinct[-2] - distinct[1]
    return [
        int(distinct[end])
        for end, neighbour in ((0, 1), (-1, -2))
        if counts[end] > min_count
        and distinct[end].is_integer()
        and abs(distinct[end] - distinct[neighbour]) > _MIN_GAP_FRACTION * span
    ]


def _find_evidence(
    model: Model, sample: RowChunk, buckets: np.ndarray, sentinel: int, masks: SentinelMasks
) -> str | None:
    """Return a clause that states why the sentinel means missing to the model, if it does."""
    bucket_sets = model.columns.used_bucket_sets
    masked = buckets.copy()
    for feature, mask in masks.items():
        masked[feature, mask] = bucket_sets[feature].missing_bucket
    if sample.logged_predictions is not None:
        is_match = matches_logged_predictions(model, sample, masked)
        return "the logged predictions match the model's" if is_match else None
    if any(_is_threshold(bucket_sets[feature], sentinel) for feature in masks):
        return None
    had_nulls = {feature: _detect_training_nulls(model.forest, feature) for feature in masks}
    if any(
        had_nulls[feature] is False
        and _is_alone_in_bucket(bucket_sets[feature], sample.values[feature], sentinel)
        for feature in masks
    ):
        return None
    splits, isolating_count = _find_affected_splits(model, buckets, masks)
    if isolating_count > _MAX_ISOLATING_FRACTION * len(splits) or not len(splits):
        return None
    subset = build_strided_slice(len(sample), _ROUTED_ROW_COUNT)
    # A ranker weights rows by query, so its node cover is not proportional to row counts.
    is_ranker = model.objective.name.startswith("rank:")
    forest = model.forest
    cover_fits = (
        [] if is_ranker else _compare_cover(forest, masked[:, subset], buckets[:, subset], splits)
    )
    # If neither reading is close to the cover, the reference has drifted, and 0 or -1 may be real.
    is_ambiguous = sentinel in _AMBIGUOUS_SENTINELS
    if any(fit.is_conclusive and (fit.is_close or not is_ambiguous) for fit in cover_fits):
        return "the reference's split fractions match the training cover"
    losses, masked_losses = (
        compute_calibrated_losses(model, sample, indices) for indices in (buckets, masked)
    )
    if is_loss_lower(masked_losses, losses, _MIN_GAIN):
        return f"the loss falls from {losses.mean():.3g} to {masked_losses.mean():.3g}"
    if is_loss_lower(losses, masked_losses) or any(fit.is_refuted for fit in cover_fits):
        return None
    if False in had_nulls.values():
        return None
    trained_with_nulls = [feature for feature in masks if had_nulls[feature]]
    if any(not np.isnan(sample.values[feature]).any() for feature in trained_with_nulls):
        return "the features that had nulls in training also have them in the reference"
    # Only with a constant hessian is the cover precise enough for a small difference to count.
    is_supported = is_quadratic(model.objective) and all(fit.is_supported for fit in cover_fits)
    if trained_with_nulls and is_supported:
        return "the reference's split fractions are closer to the training cover"
    return None


def _detect_training_nulls(forest: Forest, feature: int) -> bool | None:
    """Return whether a feature had nulls in training, or None if its splits do not show that.

    XGBoost sends nulls in one direction at all of a feature's splits, unless training had some.
    """
    nodes = forest.nodes[find_feature_splits(forest, feature)]
    null_goes_left = nodes[:, MISSING_LEFT] >= 0
    if null_goes_left.any() and not null_goes_left.all():
        return True
    # A sparse indicator has one threshold, which separates its nulls from its only value.
    has_several_thresholds = len(set(nodes[:, SPLIT_BUCKET])) > 1
    return False if len(nodes) >= _MIN_SPLIT_COUNT and has_several_thresholds else None


def _is_alone_in_bucket(bucket_set: BucketSet, values: np.ndarray, sentinel: int) -> bool:
    """Return whether no other value can have given the sentinel's bucket its training rows."""
    # Thresholds are training values. If all are integers, a fraction is a fault of the reference.
    if np.allclose(bucket_set.edges, np.rint(bucket_set.edges), rtol=1e-6, atol=1e-6):
        values = values[values == np.rint(values)]
    bucket = bucket_set.find_buckets(np.array([float(sentinel)]))
    is_above_edges = bucket[0] == len(bucket_set.edges)  # Only nulls may have reached that one.
    return not is_above_edges and bucket not in bucket_set.find_buckets(values[values != sentinel])


def _is_threshold(bucket_set: BucketSet, sentinel: int) -> bool:
    """Return whether a split is at the sentinel, which shows that it was a value in training."""
    return bool(
        compute_float32_edges(np.array([float(sentinel)]), inclusive=False) in bucket_set.edges
    )


def _is_extreme(sentinel: int, values: np.ndarray) -> bool:
    return sentinel in (np.fmin.reduce(values), np.fmax.reduce(values))


def _find_affected_splits(
    model: Model, buckets: np.ndarray, masks: SentinelMasks
) -> tuple[np.ndarray, int]:
    """Return the splits that route the sentinel unlike a null, and how many of them isolate it.

    A split that separates the sentinel from all other values was trained on it as a value.
    """
    nodes = model.forest.nodes
    affected = []
    isolating_count = 0
    for feature, mask in masks.items():
        splits = find_feature_splits(model.forest, feature)
        thresholds = nodes[splits, SPLIT_BUCKET]
        bucket = buckets[feature, mask.argmax()]
        goes_left = bucket < thresholds
        is_affected = goes_left != (nodes[splits, MISSING_LEFT] >= 0)
        affected.append(splits[is_affected])
        others = buckets[feature, ~mask]
        others = others[others < model.columns.used_bucket_sets[feature].missing_bucket]
        if len(others):
            is_isolated = np.where(goes_left, others.min() >= thresholds, others.max() < thresholds)
            # A farther split only shows that the reference lacks some of the training values.
            is_isolated &= thresholds == bucket + goes_left
            isolating_count += int((is_affected & is_isolated).sum())
    return np.concatenate(affected), isolating_count


def _compare_cover(
    forest: Forest, masked: np.ndarray, buckets: np.ndarray, splits: np.ndarray
) -> list[_CoverFit]:
    """Compare both readings with the training cover: in the first trees, and in all."""
    masked_visits = list_weighted_visits(forest, masked)
    value_visits = list_weighted_visits(forest, buckets)
    fits = []
    for tree_count in (_EARLY_TREE_COUNT, MAX_TREE_COUNT):
        nodes = splits[splits < count_nodes(forest, tree_count)]
        missing_error, _ = min(
            compute_cover_error(forest, visits, nodes) for visits in masked_visits
        )
        value_fit = min(compute_cover_error(forest, visits, nodes) for visits in value_visits)
        fits.append(_CoverFit(missing_error, *value_fit))
    return fits
