"""Models from a real MLflow server on loopback, and from MLflow model directories."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from swift_airflow import InputError, StorageError, SWIFTMonitor
from swift_airflow.exceptions import ModelError
from swift_airflow.models.locator import find_model
from swift_airflow.operators import (
    DriftDetected,
    FitReferenceOperator,
    ScoreDriftOperator,
    TransformBatchOperator,
)
from swift_airflow.storage.filesystem import FileSystem
from tests.models.saved_models import X, build_saved_models, save_to_bytes
from tests.support import compute_margins, make_customers, raises_code, train_classifier

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("mlflow")]  # They share a server.

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
SAVE_OPTIONS = {"pip_requirements": []}  # MLflow would infer them in a subprocess.
MODEL = build_saved_models()["xgboost json"][1]


@pytest.fixture(scope="module")
def mlflow():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_TELEMETRY.items():
            patch.setenv(name, value)
        yield pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def server(mlflow, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    log = directory / "server.log"
    command = f"mlflow server --host 127.0.0.1 --port {port} --workers 1".split()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "--backend-store-uri", "sqlite:///store.db"],
            cwd=directory,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while not is_healthy(address):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield SimpleNamespace(address=address, log=log)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(address):
    try:
        return urllib.request.urlopen(f"{address}/health", timeout=5).status == 200
    except OSError:
        return False


@pytest.fixture
def client(mlflow, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    return mlflow.MlflowClient()


def register_model(mlflow, name, model):
    with mlflow.start_run():
        return mlflow.xgboost.log_model(
            model, name="model", registered_model_name=name, **SAVE_OPTIONS
        )


def locate_model(location, allow_pickle=False):
    return find_model(FileSystem(), location, allow_pickle)


def test_uri_forms(mlflow, client):
    other_model = train_classifier(X, X.x1 > 0)
    first = register_model(mlflow, "churn risk", MODEL)
    register_model(mlflow, "churn risk", other_model)
    client.set_registered_model_alias("churn risk", "champion", "1")
    client.transition_model_version_stage("churn risk", "1", "Production")
    client.log_dict(first.run_id, {}, "notes/empty.json")
    client.log_text(
        first.run_id, save_to_bytes(other_model.save_model, "m.json").decode(), "booster.json"
    )
    for uri, name, version, model in (
        ("models:/churn risk/1", "churn risk", "1", MODEL),
        ("models:/churn risk/2/", "churn risk", "2", other_model),
        ("models:/churn risk@champion", "churn risk", "1", MODEL),
        ("models:/churn risk/latest", "churn risk", "2", other_model),
        ("models:/churn risk/Production", "churn risk", "1", MODEL),
        (f"models:/{first.model_id}", "model", first.model_id, MODEL),
        (f"runs:/{first.run_id}/model", "model", first.run_id, MODEL),
        (f"runs:/{first.run_id}/booster.json", "booster", first.run_id, other_model),
    ):
        source = locate_model(uri)
        assert (source.name, source.version) == (name, version)
        np.testing.assert_array_equal(
            source.load().estimator.predict_proba(X), model.predict_proba(X)
        )
    for uri in (
        "models:/unknown/1",
        "models:/unknown@champion",
        "models:/unknown/latest",
        "models:/churn risk/3",
        "models:/churn risk@challenger",
        "models:/churn risk/Staging",
        "models:/churn risk/v1",
        "models:/m-0123",
        "runs:/0123/model",
        f"runs:/{first.run_id}/missing",
        f"runs:/{first.run_id}/notes",
    ):
        with raises_code("model_not_found", InputError, [uri]):
            locate_model(uri)
    for uri in ("models:/churn risk", f"runs:/{first.run_id}"):
        with raises_code("invalid_model_uri", InputError, [uri]):
            locate_model(uri)


def test_operators_follow_alias(mlflow, client, server, tmp_path):
    task = SimpleNamespace(dag_id="dag", task_id="task", run_id="run", map_index=-1)
    task.xcom_push = lambda key, value: None

    def run_operator(operator_class, **arguments):
        return operator_class(task_id="task", **arguments).execute({"ti": task})

    def fit_reference():
        paths = {"data_path": tmp_path / "reference.parquet", "output_path": tmp_path / "reference"}
        return run_operator(
            FitReferenceOperator, model_path="models:/late@champion", allow_pickle=True, **paths
        )

    def get_alert(reference, day):
        shared = {"reference_path": reference}
        paths = {"data_path": tmp_path / "day.parquet", "output_path": tmp_path / f"batch/{day}"}
        batch = run_operator(TransformBatchOperator, **paths, **shared)
        with pytest.raises(DriftDetected) as caught:
            run_operator(ScoreDriftOperator, batch_path=batch, output_path=tmp_path / day, **shared)
        return caught.value.alert

    def count_downloads():
        return server.log.read_text().count("GET /api/2.0/mlflow-artifacts/")

    frame, labels = make_customers(2000)
    frame.to_parquet(tmp_path / "reference.parquet")
    make_customers(500, 1)[0].assign(income=None).to_parquet(tmp_path / "day.parquet")
    steps = make_column_transformer(
        (SimpleImputer(), ["income", "age", "debt"]), (OneHotEncoder(), ["city", "member"])
    )
    pipeline = make_pipeline(steps, XGBClassifier(n_estimators=20, max_depth=3)).fit(frame, labels)
    with mlflow.start_run():
        mlflow.sklearn.log_model(
            pipeline,
            name="model",
            registered_model_name="late",
            serialization_format="cloudpickle",
            **SAVE_OPTIONS,
        )
    register_model(mlflow, "late", train_classifier(frame[:1500], labels[:1500]))
    client.set_registered_model_alias("late", "champion", "1")
    initial_count = count_downloads()
    first = fit_reference()
    alert = get_alert(first, "dt=2027-01-01")
    assert (alert["model"], alert["model_version"]) == ("late", "1")
    assert [feature["name"] for feature in alert["features"]] == ["income"]

    download_count = count_downloads()
    assert download_count > initial_count
    assert fit_reference() == first
    assert count_downloads() == download_count

    client.set_registered_model_alias("late", "champion", "2")
    second = fit_reference()
    assert second != first
    assert get_alert(second, "dt=2027-01-02")["model_version"] == "2"


def test_alias_reassignment_does_not_change_located_model(mlflow, client):
    register_model(mlflow, "moving", MODEL)
    register_model(mlflow, "moving", train_classifier(X, X.x1 > 0))
    client.set_registered_model_alias("moving", "champion", "1")
    source = locate_model("models:/moving@champion")
    client.set_registered_model_alias("moving", "champion", "2")
    np.testing.assert_array_equal(source.load().estimator.predict_proba(X), MODEL.predict_proba(X))


def test_failed_download_is_storage_error(mlflow, client, monkeypatch):
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

    def raise_connection_error(*arguments):
        raise ConnectionError("The connection was reset.")

    logged = register_model(mlflow, "flaky", MODEL)
    client.log_text(logged.run_id, "{}", "booster.json")
    monkeypatch.setattr(HttpArtifactRepository, "_download_file", raise_connection_error)
    run = f"runs:/{logged.run_id}"
    for uri in ("models:/flaky/1", f"{run}/model", f"{run}/booster.json"):
        with raises_code("storage_failure", StorageError, [uri]):
            locate_model(uri).load()


@pytest.mark.parametrize("uri", ["models:/churn@champion", "runs:/0123/model"])
def test_unreachable_server_is_storage_error_without_password(mlflow, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://me:very-secret@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        with raises_code("storage_failure", StorageError, [uri]) as caught:
            locate_model(uri)
    assert "very-secret" not in str(caught.value)


def test_missing_tracking_uri_is_input_error(mlflow, monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    with raises_code("mlflow_not_configured", InputError, ["MLFLOW_TRACKING_URI"]):
        locate_model("models:/churn/1")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flavor", "model_name"),
    [
        ("xgboost", "xgboost json"),
        ("lightgbm", "lightgbm"),
        ("catboost", "catboost cbm"),
        ("sklearn", "skops forest"),
    ],
)
def test_directory_of_each_flavor(mlflow, flavor, model_name, tmp_path):
    model = build_saved_models()[model_name][1]
    pickle_options = {"serialization_format": "cloudpickle"} if flavor == "sklearn" else {}
    saved = getattr(model, "booster_", model)
    getattr(mlflow, flavor).save_model(
        saved, tmp_path / "churn.v2", **SAVE_OPTIONS, **pickle_options
    )
    if pickle_options:
        parameters = ["serialization_format='skops'", "allow_pickle=True"]
        with raises_code("pickle_not_allowed", ModelError, parameters):
            SWIFTMonitor(tmp_path / "churn.v2").fit(X)
    monitor = SWIFTMonitor(tmp_path / "churn.v2", allow_pickle=bool(pickle_options)).fit(X)
    predictions = monitor.reference_.model.objective.predict(compute_margins(monitor, X))
    np.testing.assert_allclose(predictions[:, 0], model.predict_proba(X)[:, 1], atol=1e-5)
    assert locate_model(tmp_path / "churn.v2" / "MLmodel").name == "churn.v2"


def test_s3_directory_fingerprint_changes_with_model(mlflow, bucket, tmp_path):
    fingerprints = set()
    for model in (MODEL, train_classifier(X, X.x1 > 0)):
        mlflow.xgboost.save_model(model, tmp_path / "model", **SAVE_OPTIONS)
        for file in (tmp_path / "model").iterdir():
            bucket.put_object(f"churn/{file.name}", file.read_bytes())
        shutil.rmtree(tmp_path / "model")
        source = locate_model(bucket / "churn")
        np.testing.assert_array_equal(
            source.load().estimator.predict_proba(X), model.predict_proba(X)
        )
        fingerprints.add(source.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("metadata", "code", "name"),
    [
        (
            "flavors: {python_function: {python_model: model.pkl}}",
            "unsupported_model_format",
            "prediction_column",
        ),
        ("flavors: {xgboost: {data: model.ubj}}", "model_not_found", "model.ubj"),
        ("flavors: {xgboost: {data: ../model.ubj}}", "corrupt_model", "MLmodel"),
        ("flavors: {xgboost: {data: [1]}}", "corrupt_model", "MLmodel"),
        ("flavors: {", "corrupt_model", "MLmodel"),
    ],
)
def test_invalid_directory_is_rejected(metadata, code, name, tmp_path):
    Path(tmp_path, "MLmodel").write_text(metadata)
    with raises_code(code, ModelError, [name]):
        locate_model(tmp_path)
