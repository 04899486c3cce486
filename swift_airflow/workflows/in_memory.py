"""The computations on data in memory behind SWIFTMonitor, which documents their arguments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.drift.comparison import build_histograms
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.core.stats.significance import compute_bootstrap_threshold
from swift_airflow.core.transform import transform_buckets
from swift_airflow.core.trees.loss_shap.explainer import LossExplainer
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.names import format_name_suggestion
from swift_airflow.report.charts import render_profile_chart
from swift_airflow.report.profiles import build_profile
from swift_airflow.report.svg import Figure
from swift_airflow.sources.base import LABEL_COLUMN, PERIOD_COLUMN
from swift_airflow.sources.frames import FrameSource
from swift_airflow.sources.stream import RowStream
from swift_airflow.workflows.workspace import build_row_stream, count_batch

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa
    import shap
    from numpy.typing import ArrayLike

type TableLike = pd.DataFrame | pl.DataFrame | pa.Table | np.ndarray


def get_period_and_label_columns(
    y: ArrayLike | None, periods: ArrayLike | None
) -> tuple[str | None, str | None]:
    """Return a FrameSource's names for these columns, with None for one that is not given."""
    return None if periods is None else PERIOD_COLUMN, None if y is None else LABEL_COLUMN


def stream_frame(
    reference: Reference, X: TableLike, y: ArrayLike | None = None, periods: ArrayLike | None = None
) -> RowStream:
    """Stream the rows as the reference's model reads them."""
    source = FrameSource(X, y, periods, reference.model.columns.names)
    return build_row_stream(reference, source, *get_period_and_label_columns(y, periods))


def count_frame(reference: Reference, X: TableLike) -> Batch:
    """Count the rows into a batch."""
    return count_batch(reference, FrameSource(X, None, None, reference.model.columns.names))


def count_optional_frame(reference: Reference, X: TableLike | None) -> Batch | None:
    """Count the rows, or return None, which means the reference's own rows."""
    return None if X is None else count_frame(reference, X)


def map_to_features(reference: Reference, values: Sequence[float]) -> dict[str, float]:
    """Map each used feature to its value, and each unused feature to 0."""
    columns = reference.model.columns
    return dict.fromkeys(columns.names, 0.0) | dict(zip(columns.used_names, values, strict=False))


def transform_frame(reference: Reference, X: TableLike) -> pd.DataFrame:
    """Replace each value by its bucket's mean SHAP value."""
    model = reference.model
    stream = stream_frame(reference, X)
    mean_shap = np.zeros((len(model.columns.names), model.output_count, len(X)))
    for chunk in stream:
        row_range = slice(chunk.positions[0], chunk.positions[-1] + 1)
        targets = [mean_shap[index, :, row_range] for index in model.columns.used_indices]
        transform_buckets(model.columns.used_bucket_sets, chunk.find_buckets(model), targets)
    columns = pd.Index(model.columns.names)
    if model.output_count > 1:
        columns = pd.MultiIndex.from_product([columns, model.class_labels])
    index = X.index if isinstance(X, pd.DataFrame) else None
    return pd.DataFrame(mean_shap.reshape(len(columns), len(X)).T, index, columns, copy=False)


def compute_scores(
    reference: Reference, X: TableLike, X_compare: TableLike | None, settings: EvaluationSettings
) -> dict[str, float]:
    """Compute each feature's Wasserstein distance between mean SHAP values."""
    batch = count_frame(reference, X)
    comparison_batch = count_optional_frame(reference, X_compare)
    if not batch.row_count or (comparison_batch and not comparison_batch.row_count):
        raise InputError("The data has no rows, so it has no score.", code="no_rows")
    comparison = DriftDetector(reference, settings).compare_batch(batch, comparison_batch)
    return map_to_features(reference, comparison.scores.tolist())


def compute_bootstrap_thresholds(
    reference: Reference, row_count: int, draw_count: int, settings: EvaluationSettings
) -> dict[str, float]:
    """Compute the 1 - alpha quantile of each feature's score over samples of the reference."""
    if row_count < 1 or draw_count < 1:
        raise InputError(
            f"rows and n_bootstrap must be at least 1; got {row_count} and {draw_count}.",
            code="invalid_argument",
        )
    distances = reference.build_distances(settings.order)
    thresholds = [
        compute_bootstrap_threshold(
            distance, counts, row_count, settings.alpha, draw_count, settings.random_state
        )
        for distance, counts in zip(distances, _count_buckets(reference, None), strict=False)
    ]
    return map_to_features(reference, thresholds)


def explain_loss(
    reference: Reference, X: TableLike, y: ArrayLike, background: TableLike | None
) -> shap.Explanation:
    """Attribute each row's loss to the features."""
    import shap

    model = reference.model
    names = model.columns.names
    bucket_indices, labels, offsets = _read_arrays(reference, X, y)
    if len(labels) < len(X) or np.isnan(labels).any():
        raise InputError("explain_loss requires a label for every row.", code="invalid_argument")
    background_indices = reference.background
    if background is not None:
        background_indices, _, _ = _read_arrays(reference, background)
    explainer = LossExplainer(model.forest, has_offsets=bool(offsets.any()))
    explained = explainer.compute_attributions(bucket_indices, labels, background_indices, offsets)
    values = np.zeros((len(labels), len(names)))
    values[:, model.columns.used_indices] = explained.values
    data = FrameSource(X, None, None, names).to_matrix(names)
    for index, buckets in enumerate(model.columns.used_bucket_sets):
        if buckets.time_part:  # No column of X has its values.
            chunks = [chunk.values[index] for chunk in stream_frame(reference, X)]
            data[:, model.columns.used_indices[index]] = np.concatenate(chunks)
    return shap.Explanation(values, explained.base_values, data, feature_names=names)


def plot_buckets(
    reference: Reference, feature: str, X: TableLike | None, X_compare: TableLike | None
) -> Figure:
    """Plot the fraction of rows and the mean SHAP value in each range of a feature."""
    columns = reference.model.columns
    if feature not in columns.used_names:
        suggestion = format_name_suggestion(feature, columns.used_names)
        raise InputError(
            f"The model does not split on {feature!r}.{suggestion}", code="unknown_feature"
        )
    index = columns.used_names.index(feature)
    profile = build_profile(
        columns.used_bucket_sets[index],
        _count_buckets(reference, X_compare)[index],
        None if X is None else _count_buckets(reference, X)[index],
        columns.split_by_feature(reference.shap_std)[index],
        classes=reference.model.class_labels,
    )
    return render_profile_chart(profile, ("reference" if X_compare is None else "X_compare", "X"))


def _count_buckets(reference: Reference, X: TableLike | None) -> list[np.ndarray]:
    """Return each used feature's bucket counts in X, or in the reference if X is None."""
    batch = count_optional_frame(reference, X)
    return build_histograms(reference.model, reference.drift, batch).features


def _read_arrays(
    reference: Reference, X: TableLike, y: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bucket indices, (used features, rows), the labels and the offsets."""
    bucket_indices = []
    labels = []
    offsets = []
    for chunk in stream_frame(reference, X, y):
        bucket_indices.append(chunk.find_buckets(reference.model))
        labels.append(np.empty(0) if chunk.labels is None else chunk.labels)
        offsets.append(np.zeros(len(chunk)) if chunk.offsets is None else chunk.offsets)
    if not bucket_indices:
        raise InputError("The data has no rows.", code="no_rows")
    return np.concatenate(bucket_indices, axis=1), np.concatenate(labels), np.concatenate(offsets)
