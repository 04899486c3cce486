import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import boto3
import numpy as np
import pytest
from hypothesis import settings
from stack.servers import Servers

from swift_airflow import SWIFTMonitor
from swift_airflow.models.files import loading
from tests.support import make_customers, train_classifier

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Before any client exists: nothing may reach the user's own Airflow, or AWS.
for name in [name for name in os.environ if name.startswith(("AWS_", "AIRFLOW"))]:
    del os.environ[name]
os.environ |= {
    "AIRFLOW_HOME": tempfile.mkdtemp(prefix="swift-tests-"),
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "MPLBACKEND": "agg",
}


def pytest_unconfigure():
    shutil.rmtree(os.environ["AIRFLOW_HOME"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_endpoint" in item.fixturenames:
            item.add_marker(pytest.mark.integration)
        # One worker runs a whole file, so that its fixtures are built once.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem + "_" + item.path.parent.name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keep a test without the `integration` marker, and its fixtures, in one process."""
    if item.get_closest_marker("integration"):
        return (yield)
    start_process = subprocess.Popen.__init__

    def start_unless_python(process, args, *positional, **keywords):
        # Libraries run small system tools, such as lscpu. All of our servers are Python programs.
        if str(args[0]).startswith(sys.prefix):
            pytest.fail(f"{item.name} starts {args}, so it needs the integration marker.")
        start_process(process, args, *positional, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        patch.setattr(loading, "validate_in_subprocess", lambda *arguments: None)
        return (yield)


@dataclass
class FittedMonitor:
    model: object
    monitor: SWIFTMonitor
    model_path: Path
    reference_path: str


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """The customers' model, with a labelled reference of 20 periods of 500 rows."""
    directory = tmp_path_factory.mktemp("fitted")
    model = train_classifier(*make_customers(4000, 100))
    model.save_model(directory / "churn.json")
    monitor = SWIFTMonitor(model, name="churn", background_size=100)
    monitor.fit(*make_customers(10_000, 101), periods=np.arange(10_000) // 500)
    return FittedMonitor(
        model, monitor, directory / "churn.json", monitor.save(directory / "reference")
    )


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("s3")) as servers:
        yield servers.start_moto()


@dataclass
class S3Bucket:
    client: object
    name: str

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put_object(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return self / key

    def get_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self, prefix=""):
        objects = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return [item["Key"] for item in objects]


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    client = boto3.Session().client("s3")
    name = uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    return S3Bucket(client, name)
