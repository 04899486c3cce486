"""Fixtures for a local or S3 data directory, and helpers that read the rows of a data path."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest

from swift_airflow.sources.base import ReadRequest
from swift_airflow.storage.paths import normalize_path
from swift_airflow.workflows.workspace import Workspace


@dataclass
class DataDirectory:
    """Tests write to `local_path`. `self / name` is a data path; for S3 it uploads the files."""

    local_path: Path
    bucket: object = None

    def write_files(self, files, age_seconds=0):
        for name, content in files.items():
            path = self.local_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            modified_time = path.stat().st_mtime - age_seconds
            os.utime(path, (modified_time, modified_time))

    def __truediv__(self, name):
        if not self.bucket:
            return f"{self.local_path}/{name}"
        files = {
            str(path.relative_to(self.local_path)): path
            for path in self.local_path.rglob("*")
            if path.is_file()
        }
        uploaded_keys = set(self.bucket.list_keys())
        for key in uploaded_keys - files.keys():
            self.bucket.client.delete_object(Bucket=self.bucket.name, Key=key)
        for key, path in files.items():
            if key not in uploaded_keys or self.bucket.get_object(key) != path.read_bytes():
                self.bucket.put_object(key, path.read_bytes())
        return self.bucket / name


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.integration)])
def data_directory(request, tmp_path):
    (tmp_path / "lake").mkdir()
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None
    return DataDirectory(tmp_path / "lake", bucket)


@pytest.fixture
def local_directory(tmp_path):
    (tmp_path / "lake").mkdir()
    return DataDirectory(tmp_path / "lake")


def open_file_source(path):
    source = Workspace().open_files(normalize_path(path))
    source.resolve_period_column(None)
    return source


def read_rows(data, *names):
    """Read the named columns of a data path or of slices, as tuples sorted by the first."""
    source = Workspace().open_files(data) if isinstance(data, list) else open_file_source(data)
    rows = []
    for chunk in source.iter_chunks(ReadRequest([names[0]], list(names[1:]))):
        sort_keys = chunk.table[names[0]].cast(pa.float64()).to_pylist()
        rows += zip(sort_keys, *(chunk.table[name].to_pylist() for name in names[1:]), strict=True)
    return sorted(rows, key=lambda row: row[0])


def read_ids(data):
    return [row[0] for row in read_rows(data, "id")]


def build_csv(*ids):
    return "id,x\n" + "".join(f"{row_id},1\n" for row_id in ids)
