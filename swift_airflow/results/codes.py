"""Stable identifiers for the `cause` of a feature's change and the `reason` of a result.

Stored fields are typed `str | None`, so that a result still opens if it has no code, or a code
that a later release added.
"""

from typing import Literal, NamedTuple

type CauseCode = Literal[
    "nulls",  # The fraction of nulls changed.
    "unseen_categories",  # Rows have categories that the model does not know.
    "respelled_categories",  # Known categories differ in case, spacing or leading zeros.
    "default_value",  # Some or all rows were set to one value, such as 0, -999 or the median.
    "capped_values",  # The values beyond a bound were set to that bound.
    "swapped_columns",  # Two features have each other's distributions.
    "missing_rows",  # Rows or a segment are missing, which changes the mix of the others.
    "constant_value",  # All rows have the same value.
    "infinite_values",  # Rows are infinite.
    "unit_change",  # All or some values are multiplied by one factor.
    "out_of_range",  # Rows are outside the baseline range.
    "mean_shift",  # The mean changed, and no more specific cause applies.
    "distribution_shift",  # Rows moved between categories or ranges.
    "wrong_join",  # The feature lost its correlation with other features.
    "stale_values",  # The feature has the values of an earlier period.
    "calendar_mismatch",  # A feature that is derived from the date does not match the date.
    "broken_values",  # Loss only: the feature is degraded, and its values drifted.
    "gradual_decay",  # Loss only: the feature's added loss rose over several periods.
    "added_loss",  # Loss only: the feature adds loss, although its values did not drift.
]

# If several apply, the code is that of the first sentence of the reason.
type ReasonCode = Literal[
    # Status "ok".
    "within_limits",  # No check exceeds its threshold.
    "accepted",  # A change was accepted on this day, and nothing else fails.
    "ignored_only",  # Only ignored features exceed their thresholds.
    "moved_only",  # Features are far from the reference, but match recent days.
    "quiet_hour",  # The hour has too few rows to evaluate, as it usually does.
    # Status "insufficient_data".
    "empty_partition",  # A data path has no rows.
    "too_few_rows",  # There are too few rows to evaluate.
    "no_labels",  # The labels path has no files yet.
    "too_few_labels",  # The labels do not reach `min_rows` or `min_label_share`.
    "missing_outcome",  # The labels lack an outcome that the baseline periods have.
    "biased_labels",  # The labelled rows are concentrated in a range of predictions.
    "immature_labels",  # Many labels are pending, and no earlier periods have labels of that age.
    # Any failing status.
    "row_count",  # The row count is far from the baseline.
    "repeated_rows",  # More rows than in the baseline duplicate another row.
    "copied_partition",  # The rows equal those of an earlier day.
    "serving_mismatch",  # The logged predictions differ from the model's.
    # Status "drift".
    "broken_features",  # Features changed abruptly.
    "moved_features",  # Features fail only for their distance from the reference.
    "broken_segments",  # Features changed abruptly within segments.
    "prediction_drift",  # Only the predictions drifted.
    # Status "degraded".
    "degraded_features",  # The damage of features exceeds its threshold.
    "degraded_segments",  # Only the loss of segments exceeds its threshold.
    "inverted_labels",  # The labels correlate negatively with the predictions.
    "rescaled_labels",  # A regression's labels have another level or spread.
    "unrelated_labels",  # All features lost the same fraction of their loss reduction.
    "label_mix",  # The label distribution explains most of the rise in loss.
    "degraded_metrics",  # The loss or a metric exceeds its threshold, with no known cause.
]


class Cause(NamedTuple):
    """The cause of a feature's change, as a code and in English."""

    code: CauseCode
    text: str


class Reason(NamedTuple):
    """The reason for a result's status, as a code and in English."""

    code: ReasonCode
    text: str
