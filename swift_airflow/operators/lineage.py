"""Describe a task's inputs and outputs as datasets. Requires the OpenLineage provider."""

from airflow.providers.common.compat.openlineage.facet import Dataset
from airflow.providers.openlineage.extractors import OperatorLineage

from swift_airflow.storage.paths import is_catalog_path, normalize_path


def build_lineage(inputs: list[str], outputs: list[str]) -> OperatorLineage:
    """Build the lineage from lists of paths or MLflow model URIs."""
    return OperatorLineage(list(map(_build_dataset, inputs)), list(map(_build_dataset, outputs)))


def _build_dataset(location: str) -> Dataset:
    if str(location).startswith(("models:/", "runs:/")):
        return Dataset("mlflow", location)
    path = normalize_path(location)
    if is_catalog_path(path):
        catalog, table = path.split("/")[2:4]
        return Dataset(f"iceberg://{catalog}", table)
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return Dataset(f"s3://{bucket}", key or "/") if bucket else Dataset("file", path)
