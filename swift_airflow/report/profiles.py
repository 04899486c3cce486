"""Merge a feature's buckets into a few labelled ranges or categories, for display."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.results.drift import Profile
from swift_airflow.results.formatting import format_value

_GROUP_COUNT = 10

type _Group = tuple[str, np.ndarray]  # A label, and its bucket indices.


def format_bucket_label(buckets: BucketSet, bucket_index: int) -> str:
    if buckets.categories is not None:
        return str([*buckets.categories, "unseen", "missing"][bucket_index])
    edges = buckets.edges[max(bucket_index - 1, 0) : bucket_index + 1]
    bounds = [format_value(edge, 4) for edge in edges]
    if bucket_index == buckets.missing_bucket or not bounds:
        return "missing" if bucket_index else "present"
    if len(bounds) == 2:
        return " to ".join(dict.fromkeys(bounds))
    return f"{bounds[0]} and up" if bucket_index else f"under {bounds[0]}"


def build_profile(
    buckets: BucketSet,
    reference_counts: np.ndarray,
    current_counts: np.ndarray | None = None,
    shap_std: np.ndarray | None = None,
    edge_values: np.ndarray | None = None,
    classes: Sequence[object] = (),
) -> Profile:
    """Build a profile from bucket counts, for the output whose mean SHAP values vary most.

    :param shap_std: (buckets, outputs)
    :param edge_values: The values to label the ranges with, in place of `buckets.edges`.
    """
    reference = reference_counts / max(reference_counts.sum(), 1)
    current = reference if current_counts is None else current_counts / max(current_counts.sum(), 1)
    if buckets.categories is None:
        edges = buckets.edges if edge_values is None else edge_values
        groups = _group_ranges(edges, (reference + current)[:-1])
    else:
        groups = _group_categories(buckets.categories, reference, current)
    range_count = len(groups) if buckets.categories is None else 0
    if reference[-1] + current[-1] > 0:
        groups.append(("missing", np.array([buckets.missing_bucket])))

    output_index = int(np.ptp(buckets.mean_shap_by_output, axis=0).argmax())
    mean_shap = buckets.mean_shap_by_output[:, output_index]
    variances = np.zeros(len(mean_shap)) if shap_std is None else shap_std[:, output_index] ** 2
    means = []
    deviations = []
    for _, indices in groups:
        # The small terms weight a group that is empty in the reference.
        weights = reference[indices] + 1e-9 * current[indices] + 1e-18
        means.append(float(np.average(mean_shap[indices], weights=weights)))
        total_variances = variances[indices] + (mean_shap[indices] - means[-1]) ** 2
        deviations.append(float(np.sqrt(np.average(total_variances, weights=weights))))
    current_fractions = [float(current[indices].sum()) for _, indices in groups]
    is_multiclass = buckets.mean_shap_by_output.shape[1] > 1
    return Profile(
        name=buckets.name,
        ordered=range_count,
        labels=[label for label, _ in groups],
        reference=[float(reference[indices].sum()) for _, indices in groups],
        current=None if current_counts is None else current_fractions,
        level=means,
        spread=deviations,
        level_class=str(classes[output_index]) if is_multiclass and classes else None,
    )


def _group_ranges(edges: np.ndarray, weights: np.ndarray) -> list[_Group]:
    """Group numeric buckets at the deciles of `weights`."""
    cumulative = np.cumsum(weights)
    total = cumulative[-1]
    deciles = np.searchsorted(cumulative, total * np.arange(1, _GROUP_COUNT) / _GROUP_COUNT)
    # A heavy bucket is a group by itself, so that a constant value is visible.
    starts = np.union1d(deciles + 1, np.flatnonzero(weights > 2 * total / _GROUP_COUNT))
    starts = starts[(starts > 0) & (starts <= len(edges))]
    starts = starts[np.diff(cumulative[starts - 1], prepend=0) > 0]
    starts = starts[cumulative[starts - 1] < total]
    bounds = [format_value(edge, 4) for edge in edges[starts - 1]]
    for digits in range(5, 18):
        if len(set(bounds)) < len(bounds):
            bounds = [
                f"{edge:{',' if abs(edge) >= 1e4 else ''}.{digits}g}" for edge in edges[starts - 1]
            ]
    labels = ["any value"]
    if bounds:
        inner_labels = [_format_range(lower, upper) for lower, upper in pairwise(bounds)]
        labels = [f"under {bounds[0]}", *inner_labels, f"{bounds[-1]} and up"]
    return list(zip(labels, np.split(np.arange(len(weights)), starts), strict=True))


def _format_range(lower: str, upper: str) -> str:
    """Format as in "1.5 to 2 billion", naming a common magnitude once."""
    _, space, magnitude = upper.partition(" ")
    return f"{lower.removesuffix(space + magnitude)} to {upper}"


def _group_categories(
    categories: Sequence[object], reference: np.ndarray, current: np.ndarray
) -> list[_Group]:
    """Keep the most frequent or most changed categories, and pool the others."""
    priorities = (reference + np.abs(current - reference) * 4)[: len(categories)]
    ranked = np.argsort(-priorities, kind="stable")[: np.count_nonzero(priorities)]
    groups = [(str(categories[index]), np.array([index])) for index in ranked[:_GROUP_COUNT]]
    if len(others := ranked[_GROUP_COUNT:]):
        groups.append((f"{len(others):,} more", others))
    if reference[-2] + current[-2] > 0:
        groups.append(("unseen categories", np.array([len(categories)])))
    return groups
