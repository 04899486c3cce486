"""Generate the JSON Schema of the stored classes. A test compares it with format_3.schema.json.

`python -m swift_airflow.artifacts.schema` prints it.
"""

from typing import Any

import msgspec
import numpy as np

from swift_airflow.artifacts.batches import ShardPlan, StoredBatch
from swift_airflow.artifacts.results import Acceptance
from swift_airflow.artifacts.state import StateHeader
from swift_airflow.core.reference import Reference
from swift_airflow.results.backtest import BacktestResultData
from swift_airflow.results.comparison import ComparisonResultData
from swift_airflow.results.drift import DriftResultData
from swift_airflow.results.loss import LossResultData

# Each document's `format`, and its type. A result's record is packed under the key "record".
STORED_TYPES = {
    "reference": Reference,
    "batch": StoredBatch,
    "plan": ShardPlan,
    "acceptance": Acceptance,
    "state": StateHeader,  # Under the key "header". An archive page has a list of its periods.
    DriftResultData.kind: DriftResultData,
    "drift-record": DriftResultData.record_type,
    LossResultData.kind: LossResultData,
    "loss-record": LossResultData.record_type,
    ComparisonResultData.kind: ComparisonResultData,
    BacktestResultData.kind: BacktestResultData,
}
_ARRAY_SCHEMA = {"type": "object", "required": ["dtype", "shape", "offset"]}


def generate_schema() -> dict[str, Any]:
    """Return a JSON Schema for each kind of document, and their shared definitions."""
    schemas, definitions = msgspec.json.schema_components(
        STORED_TYPES.values(), schema_hook=_get_array_schema
    )
    # Neither a docstring nor a default is part of the format, as every field is written.
    for definition in definitions.values():
        for field in definition.get("properties", {}).values():
            field.pop("default", None)
        definition.pop("description", None)
        definition.pop("title", None)
    return {"formats": dict(zip(STORED_TYPES, schemas, strict=True)), "$defs": definitions}


def _get_array_schema(value_type: type) -> dict[str, Any]:
    if value_type is not np.ndarray:
        raise NotImplementedError(value_type)
    return _ARRAY_SCHEMA


if __name__ == "__main__":
    print(msgspec.json.format(msgspec.json.encode(generate_schema()), indent=1).decode())
