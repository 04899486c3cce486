"""Run a pipeline's fitted steps on candidate values to get the trees' inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from swift_airflow.concurrency import split_range
from swift_airflow.core.trees.buckets import BucketSet
from swift_airflow.core.trees.model import Model
from swift_airflow.exceptions import ModelError
from swift_airflow.models.feature_binding import resolve_category_names
from swift_airflow.models.prediction import PREDICTION_CHUNK_ROWS, suppress_warnings
from swift_airflow.models.raw_frames import to_categorical
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.forest_builder import build_model
from swift_airflow.models.readers.trees import ThresholdRule, TreeModel
from swift_airflow.parsing.arrays import to_arrow
from swift_airflow.parsing.features import encode_feature

type Transform = Callable[[pd.DataFrame], Any]  # Returns an array, a frame or a sparse matrix.

_MAX_PROBE_CELLS = 100_000_000  # Candidate values times tree inputs.
_MAX_FAILURES_PER_COLUMN = 500


@dataclass(frozen=True)
class PipelineSteps:
    """A pipeline's transformers, and the trees that follow them."""

    transform: Transform
    inner_model: Model  # The trees over the steps' output columns, called their inputs.
    sparse_fill_value: float  # How the trees read a sparse matrix's implicit entries.
    uses_float64: bool  # False if the trees first round their inputs to float32.
    threshold_rule: ThresholdRule

    @classmethod
    def from_transform(cls, transform: Transform, trees: TreeModel, frame: pd.DataFrame) -> Self:
        """Run the steps once on raw rows, since the output dtypes identify categorical inputs."""
        with suppress_warnings():
            output = transform(frame.iloc[:PREDICTION_CHUNK_ROWS])
        categorical = {}
        if isinstance(output, pd.DataFrame):
            for index, (_, column) in enumerate(output.items()):
                if isinstance(column.dtype, pd.CategoricalDtype):
                    categorical[index] = to_arrow(column)
        names = trees.feature_names or [str(index) for index in range(trees.feature_count)]
        try:
            trees = resolve_category_names(trees, names, categorical, {})
        except ModelError as error:  # `categories` names raw columns, so it cannot settle this.
            raise UnsupportedModelError(
                "Its trees do not store their categories' names."
            ) from error
        inner_model = build_model(trees, names)
        fill_value = np.nan if trees.sparse_as_missing else 0.0
        return cls(transform, inner_model, fill_value, trees.uses_float64, trees.threshold_rule)

    def compute_inputs(self, frame: pd.DataFrame) -> np.ndarray:
        """Compute numbers and category codes, (rows, used inputs), for one chunk of raw rows."""
        with suppress_warnings():
            output = self._select_used_inputs(self.transform(frame))
        inputs = np.empty(output.shape, order="F")
        for index, bucket_set in enumerate(self.inner_model.columns.used_bucket_sets):
            column = output[:, index] if isinstance(output, np.ndarray) else output.iloc[:, index]
            if bucket_set.categories is None and column.dtype.kind == "f":
                inputs[:, index] = bucket_set.mask_sentinel(np.asarray(column, np.float64))
            else:
                inputs[:, index] = encode_feature(bucket_set, to_arrow(column))[0]
            if bucket_set.categories is not None:  # To the trees, all unseen categories are equal.
                inputs[:, index] = inputs[:, index].clip(max=len(bucket_set.categories))
        return inputs

    def _select_used_inputs(self, output: Any) -> np.ndarray | pd.DataFrame:
        indices = self.inner_model.columns.used_indices
        if isinstance(output, pd.DataFrame):
            return output.iloc[:, indices]
        if not hasattr(output, "tocsc"):
            return np.asarray(output)[:, indices]
        sparse = output.tocsc()[:, indices].tocoo()
        dense = np.full(sparse.shape, self.sparse_fill_value)
        dense[sparse.row, sparse.col] = sparse.data
        return dense


@dataclass(frozen=True)
class ProbeResult:
    """The trees' inputs for each candidate value of a raw column."""

    inputs: np.ndarray  # (values, used inputs): numbers or category codes.
    is_accepted: np.ndarray  # (values,). Where the steps raise an error, the inputs are NaN.

    def take(self, indices: np.ndarray | slice) -> ProbeResult:
        return ProbeResult(self.inputs[indices], self.is_accepted[indices])


@dataclass(frozen=True)
class FoldedColumn:
    """A raw column's buckets, mapped to the buckets of the tree inputs that derive from it."""

    bucket_set: BucketSet
    input_indices: np.ndarray  # Indices among the trees' used inputs.
    bucket_map: np.ndarray  # (raw buckets, derived inputs): the input's bucket.
    note: str | None = None  # States the values for which the fold is exact, if not all.

    @classmethod
    def create_unused(cls, name: str) -> Self:
        return cls(BucketSet(name, np.empty(0)), np.empty(0, int), np.empty((2, 0), int))


class Prober:
    """Runs the steps on copies of one reference row, with some columns replaced."""

    def __init__(self, steps: PipelineSteps, frame: pd.DataFrame) -> None:
        self.input_bucket_sets = steps.inner_model.columns.used_bucket_sets
        self._steps = steps
        self._row = frame.iloc[[int(frame.notna().sum(axis=1).argmax())]]
        self._remaining_failures = _MAX_FAILURES_PER_COLUMN * frame.shape[1]
        self._baseline_inputs = self._run_steps({}, 1)[0]

    def probe_column(self, name: str, values: pd.Series) -> ProbeResult:
        return self.probe_columns({name: values})[name]

    def probe_columns(self, candidates: dict[str, pd.Series]) -> dict[str, ProbeResult]:
        """Probe several columns at once. Each result is valid only for its column's inputs.

        :param candidates: At least one value for each raw column.
        """
        row_count = max(map(len, candidates.values()))
        if row_count * len(self.input_bucket_sets) > _MAX_PROBE_CELLS:
            raise UnsupportedModelError("Its steps distinguish too many values.")
        try:
            inputs = self._run_steps(candidates, row_count)
        except MemoryError:
            raise
        except Exception:  # Any error in user code means that it rejects a value.
            return self._isolate_rejected_values(candidates)
        return {
            name: ProbeResult(inputs[: len(values)], np.ones(len(values), bool))
            for name, values in candidates.items()
        }

    def find_changed_inputs(self, *results: ProbeResult) -> np.ndarray:
        """Return the indices of the inputs that any accepted value changes."""
        inputs = np.concatenate([result.inputs[result.is_accepted] for result in results])
        return np.flatnonzero(~is_close(inputs, self._baseline_inputs).all(axis=0))

    def compute_bucket_indices(self, result: ProbeResult, input_indices: np.ndarray) -> np.ndarray:
        """Compute the trees' bucket indices, (values, len(input_indices))."""
        columns = [
            self.input_bucket_sets[index].find_buckets(result.inputs[:, index])
            for index in input_indices
        ]
        return np.column_stack(columns)

    def count_buckets(self, input_indices: np.ndarray) -> int:
        return sum(len(self.input_bucket_sets[index]) for index in input_indices)

    def _isolate_rejected_values(self, candidates: dict[str, pd.Series]) -> dict[str, ProbeResult]:
        """Retry a failed probe in halves: first of its columns, and then of its values."""
        self._remaining_failures -= 1
        if self._remaining_failures < 0:
            raise UnsupportedModelError("Its steps raise errors on too many values.")
        items = list(candidates.items())
        if len(items) > 1:
            half = len(items) // 2
            return self.probe_columns(dict(items[:half])) | self.probe_columns(dict(items[half:]))
        name, values = items[0]
        if len(values) == 1:
            inputs = np.full((1, len(self.input_bucket_sets)), np.nan)
            return {name: ProbeResult(inputs, np.zeros(1, bool))}
        half = len(values) // 2
        first = self.probe_column(name, values.iloc[:half])
        second = self.probe_column(name, values.iloc[half:])
        return {name: concatenate_results(first, second)}

    def _run_steps(self, candidates: dict[str, pd.Series], row_count: int) -> np.ndarray:
        chunks = []
        for start, stop in split_range(row_count, PREDICTION_CHUNK_ROWS):
            rows = self._row.iloc[np.zeros(stop - start, int)].reset_index(drop=True)
            for name, values in candidates.items():
                column = values.iloc[np.arange(start, stop) % len(values)].reset_index(drop=True)
                if isinstance(rows[name].dtype, pd.CategoricalDtype):
                    column = to_categorical(column, rows[name].dtype)
                rows[name] = column
            chunks.append(self._steps.compute_inputs(rows))
        return np.concatenate(chunks).reshape(row_count, len(self.input_bucket_sets))


def is_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare inputs element-wise, allowing for rounding error."""
    return np.isclose(first, second, rtol=1e-12, atol=0, equal_nan=True)


def concatenate_results(*results: ProbeResult) -> ProbeResult:
    return ProbeResult(
        np.concatenate([result.inputs for result in results]),
        np.concatenate([result.is_accepted for result in results]),
    )
