import pytest

from tests.sources.directories import data_directory, local_directory

__all__ = ["data_directory", "local_directory"]


@pytest.fixture(autouse=True)
def forbid_region_lookup(monkeypatch):
    """Without `s3.region`, pyiceberg asks AWS for a bucket's region, whatever the endpoint."""

    def resolve_region(bucket):
        pytest.fail(f"The region of {bucket} would be requested from AWS. Set s3.region.")

    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", resolve_region)
