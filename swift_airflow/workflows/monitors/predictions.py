"""Replace the predictions that an earlier model logged with those of the present model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from swift_airflow.core.rows import AuxiliaryColumns
from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.model import Model
from swift_airflow.models.reference_sampling import SampledSource
from swift_airflow.sources.base import RawChunk, ReadRequest, Source
from swift_airflow.sources.stream import RowStream


@dataclass(frozen=True)
class RescoredSource:
    """A source whose prediction columns hold what an exact `model` would have logged."""

    source: Source
    model: Model
    settings: FitSettings

    @property
    def notes(self) -> list[str]:
        return self.source.notes

    def read_head(self, names: list[str]) -> pa.Table:
        return self.source.read_head(names)

    def iter_chunks(self, request: ReadRequest) -> Iterator[RawChunk]:
        """Yield the chunks. A request for the predictions must include the model's features."""
        names = self.settings.prediction_columns
        for chunk in self.source.iter_chunks(request):
            table = chunk.table
            if names[0] in table.column_names:
                predictions = self._predict(chunk)
                is_vector = predictions.shape[1] > len(names)
                columns = [predictions.tolist()] if is_vector else predictions.T
                for name, values in zip(names, columns, strict=True):
                    table = table.set_column(table.column_names.index(name), name, pa.array(values))
            yield replace(chunk, table=table)

    def _predict(self, chunk: RawChunk) -> np.ndarray:
        """Return (rows, prediction columns)."""
        model = self.model
        columns = AuxiliaryColumns(offset=self.settings.offset_column)
        (rows,) = RowStream(SampledSource([chunk], chunk.table), model, auxiliary_columns=columns)
        predictions = model.objective.predict(rows.compute_margins(model, rows.find_buckets(model)))
        logs_both_classes = len(self.settings.prediction_columns) > model.output_count
        return np.hstack([1 - predictions, predictions]) if logs_both_classes else predictions
