"""Find the rows that a drift result's failures affect, in a frame or in the user's files."""

from typing import TYPE_CHECKING

import numpy as np

from swift_airflow.core.diagnosis.finder import find_affected_rows
from swift_airflow.core.reference import Reference
from swift_airflow.exceptions import InputError
from swift_airflow.results.drift import DriftResultData
from swift_airflow.sources.frames import FrameSource
from swift_airflow.workflows.workspace import build_row_stream

if TYPE_CHECKING:
    from swift_airflow.workflows.in_memory import TableLike


def find_affected_frame_rows(reference: Reference, X: TableLike, result: object) -> np.ndarray:
    """Return a mask of the rows of `X`."""
    if not isinstance(result, DriftResultData):
        raise InputError(
            f"result must be a DriftResult; got {type(result).__name__}. For a loss, use "
            "find_worst_rows.",
            code="invalid_argument",
        )
    _validate_selectors(reference, result)
    source = FrameSource(X, None, None, reference.model.columns.names)
    if not result.row_selectors:
        return np.zeros(source.row_count, bool)
    stream = build_row_stream(reference, source)
    return find_affected_rows(reference, result.row_selectors, stream).is_affected


def _validate_selectors(reference: Reference, result: DriftResultData) -> None:
    """Check that the reference reads each column that the selectors test, with the same type."""
    auxiliary = reference.auxiliary_columns
    features = reference.model.columns.used_names
    bucket_sets = reference.model.columns.used_bucket_sets
    categorical = {buckets.name for buckets in bucket_sets if buckets.categories is not None}
    columns = {*features, *auxiliary.predictions}
    names_by_kind = {
        "null": columns,
        "range": columns - categorical,
        "categories": categorical,
        "unseen": categorical,
        "segments": set(auxiliary.segments),
    }
    for selector in result.row_selectors:
        conditions = selector.conditions
        missing = [
            item.column for item in conditions if item.column not in names_by_kind[item.kind]
        ]
        if selector.ranking == "dependence" and selector.name not in features:
            missing.append(selector.name)
        if missing:
            raise InputError(
                f"result is from another reference: this one does not read {missing[0]!r:.80}, "
                "or reads it as another type.",
                code="reference_mismatch",
            )
