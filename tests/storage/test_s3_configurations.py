"""Every backend operation works with regions, policies, proxies, TLS and special endpoints."""

import base64
import io
import json
import uuid

import pytest

from swift_airflow import InputError, StorageError
from swift_airflow.operators.connection import build_filesystem
from swift_airflow.storage.filesystem import FileSystem
from tests.storage.faulty_s3 import (
    MockResponse,
    build_error_response,
    create_certificate,
    faulty_s3,
    parse_query,
    redirect_aws_hosts,
    run_connect_proxy,
)
from tests.support import make_customers, raises_code, run_cli, score_files, summarize_result

FRAME = make_customers(500, 1)[0]
CONTENT = bytes(range(256)) * 4
KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/chosen"


@pytest.fixture(autouse=True)
def clear_proxy_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy", "requests_ca_bundle"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def connect(monkeypatch):
    """A function that builds the FileSystem of an Airflow connection with the given extras."""

    def build_with_extras(timeout=None, **extra):
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "aws", "extra": extra}))
        return build_filesystem("lake", timeout)

    return build_with_extras


def exercise_backend(filesystem, directory, content=CONTENT):
    backend = filesystem.get_backend(directory)
    path = f"{directory}/part"
    backend.write_atomic(path, io.BytesIO(content))
    assert backend.create_if_absent(f"{directory}/owner", b"first")
    assert not backend.create_if_absent(f"{directory}/owner", b"second")
    backend.delete(f"{directory}/owner")
    assert backend.read(f"{directory}/owner") is None
    entry = backend.stat_file(path)
    assert list(backend.list_files(directory)) == [entry]
    assert backend.read(path, slice(-3, None)) == content[-3:]
    with backend.open(entry) as file:
        assert file.read_at(5, 7) == content[7:12]
        file.seek(0)
        assert file.read() == content


def test_region_redirect_works_without_listing(bucket, s3_endpoint, monkeypatch):
    path = bucket.put_object("planned", CONTENT)
    planned = FileSystem().get_backend(path).stat_file(path)

    def require_region(request):
        region = {"x-amz-bucket-region": "eu-west-1"}
        if "/eu-west-1/s3/" not in request.headers["Authorization"]:
            return build_error_response("PermanentRedirect", 301, region)
        if request.command == "HEAD":  # A role that may list only some prefixes.
            return build_error_response("AccessDenied", 403, region)

    with faulty_s3(s3_endpoint, require_region) as endpoint:
        hosts = redirect_aws_hosts(monkeypatch, endpoint)
        assert FileSystem().get_backend(path).open(planned).read() == CONTENT  # As a shard does.
        exercise_backend(FileSystem(), bucket / "directory")
    assert f"{bucket.name}.s3.eu-west-1.amazonaws.com" in hosts


def enforce_strict_policy(request):
    """Require a KMS key and an ACL on uploads and only there, and RequestPayer everywhere."""
    required = {
        "x-amz-server-side-encryption": "aws:kms",
        "x-amz-server-side-encryption-aws-kms-key-id": KMS_KEY,
        "x-amz-acl": "bucket-owner-full-control",
    }
    starts_upload = request.command in ("PUT", "POST") and "uploadId" not in parse_query(request)
    for name, value in required.items():
        if request.headers[name] != (value if starts_upload else None):
            return "AccessDenied"
    if request.headers["x-amz-request-payer"] != "requester":
        return "AccessDenied"


STRICT_ARGS = {"SSEKMSKeyId": KMS_KEY, "ACL": "bucket-owner-full-control"}


@pytest.mark.parametrize(
    ("settings", "content"),
    [
        ({"extra_args": STRICT_ARGS | {"RequestPayer": "requester"}}, CONTENT * 9000),
        (STRICT_ARGS | {"requester_pays": True}, CONTENT),
    ],
    ids=["multipart", "without extra_args"],
)
def test_connection_extra_args_satisfy_strict_policy(
    bucket, s3_endpoint, connect, settings, content
):
    with faulty_s3(s3_endpoint, enforce_strict_policy) as endpoint:
        with raises_code("storage_failure", StorageError, ["AccessDenied"]):
            exercise_backend(connect(endpoint_url=endpoint), bucket / "directory")
        filesystem = connect(endpoint_url=endpoint, service_config={"s3": settings})
        exercise_backend(filesystem, bucket / "directory", content)


def test_environment_extra_args_satisfy_strict_policy(fitted, bucket, s3_endpoint, monkeypatch):
    data = bucket.put_object("data/a.parquet", FRAME.to_parquet())
    extra_args = STRICT_ARGS | {"RequestPayer": "requester"}
    with faulty_s3(s3_endpoint, enforce_strict_policy) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("SWIFT_AIRFLOW_S3_EXTRA_ARGS", json.dumps(extra_args))
        reference = fitted.monitor.save(bucket / "reference")
        result = run_cli(
            "transform", "--reference", reference, "--data", data, "--out", bucket / "batch"
        )
    assert result.exit_code == 0, result.stderr
    assert "batch/batch.json" in bucket.list_keys("batch")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('{"SSEKMSKeyID": "hunter"}', "SSEKMSKeyId"),
        ("SSECustomerKey=hunter", "SWIFT_AIRFLOW_S3_EXTRA_ARGS"),
        ('{"ACL": ["hunter"]}', "extra_args"),
    ],
)
def test_invalid_extra_args_are_rejected_without_quoting_values(bucket, monkeypatch, text, name):
    monkeypatch.setenv("SWIFT_AIRFLOW_S3_EXTRA_ARGS", text)
    with raises_code("invalid_s3_extra_args", InputError, [name]) as caught:
        exercise_backend(FileSystem(), bucket / "directory")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("configured_by", ["environment", "connection"])
def test_proxy_and_private_ca(bucket, s3_endpoint, connect, monkeypatch, tmp_path, configured_by):
    certificate = create_certificate(tmp_path)
    requests = []
    with (
        faulty_s3(s3_endpoint, requests.append, certificate) as endpoint,
        run_connect_proxy(endpoint) as (address, tunnels),
    ):
        with raises_code("storage_failure", StorageError, ["CERTIFICATE_VERIFY_FAILED"]):
            exercise_backend(connect(timeout=5, endpoint_url=endpoint), bucket / "directory")
        if configured_by == "environment":
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            monkeypatch.setenv("HTTPS_PROXY", address)
            monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
            filesystem = FileSystem()
        else:
            config = {"proxies": {"https": address}}
            filesystem = connect(endpoint_url=endpoint, verify=certificate, config_kwargs=config)
        exercise_backend(filesystem, bucket / "directory")
    assert len(tunnels) == len(requests)


def test_proxy_password_is_sent_only_to_proxy(bucket, s3_endpoint, connect, tmp_path):
    certificate = create_certificate(tmp_path)
    with faulty_s3(s3_endpoint, lambda request: None, certificate) as endpoint:
        with run_connect_proxy(endpoint) as (address, tunnels):
            config = {"proxies": {"https": f"http://user:hunter@{address}"}}
            filesystem = connect(5, endpoint_url=endpoint, verify=certificate, config_kwargs=config)
            exercise_backend(filesystem, bucket / "directory")
        with raises_code("storage_failure", StorageError, ["proxy"]) as caught:
            exercise_backend(filesystem, bucket / "directory")
    assert base64.b64encode(b"user:hunter").decode() in tunnels[0].headers["Proxy-Authorization"]
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("fault", ["InternalError", "cut"])
def test_connection_max_attempts_applies_to_range_reads(bucket, s3_endpoint, connect, fault):
    path = bucket.put_object("part", CONTENT)
    entry = FileSystem().get_backend(path).stat_file(path)
    requests = []
    with faulty_s3(s3_endpoint, lambda request: requests.append(request) or fault) as endpoint:
        config = {"retries": {"mode": "standard", "total_max_attempts": 2}}
        backend = connect(endpoint_url=endpoint, config_kwargs=config).get_backend(path)
        with pytest.raises(StorageError):
            backend.open(entry).read()
    assert len(requests) == 2


def test_timeout_fails_after_one_attempt(bucket, s3_endpoint, connect):
    requests = []
    with faulty_s3(s3_endpoint, lambda request: requests.append(request) or "hang") as endpoint:
        backend = connect(timeout=0.5, endpoint_url=endpoint).get_backend(bucket / "a")
        with raises_code("storage_failure", StorageError, ["Read timeout"]):
            backend.read(bucket / "a")
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("option", "host"),
    [
        ("use_fips_endpoint", "s3-fips.us-east-1.amazonaws.com"),
        ("use_dualstack_endpoint", "s3.dualstack.us-east-1.amazonaws.com"),
    ],
)
def test_special_endpoints(bucket, s3_endpoint, connect, monkeypatch, option, host):
    hosts = redirect_aws_hosts(monkeypatch, s3_endpoint)
    exercise_backend(connect(config_kwargs={option: True}), bucket / "directory")
    assert hosts == {f"{bucket.name}.{host}"}


@pytest.mark.parametrize("configured_by", ["environment", "connection"])
def test_unsigned_requests_to_public_bucket(
    bucket, s3_endpoint, connect, monkeypatch, configured_by
):
    signatures = set()

    def require_unsigned(request):
        signatures.add(request.headers["Authorization"])
        if request.headers["Authorization"]:
            return "AccessDenied"
        request.headers["Authorization"] = "as the owner"

    with faulty_s3(s3_endpoint, require_unsigned) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        if configured_by == "environment":
            monkeypatch.setenv("SWIFT_AIRFLOW_S3_UNSIGNED", "true")
            filesystem = FileSystem()
        else:
            filesystem = connect(config_kwargs={"signature_version": "unsigned"})
        exercise_backend(filesystem, bucket / "directory")
    assert signatures == {None}


def test_key_with_double_slash(fitted, bucket):
    bucket.put_object("data//day/a.parquet", FRAME.to_parquet())
    expected = summarize_result(fitted.monitor.test(FRAME))
    assert summarize_result(score_files(fitted.reference_path, bucket / "data")) == expected
    for path in ("data//day", "data/*", "data/**/*.parquet"):
        assert summarize_result(score_files(fitted.reference_path, bucket / path)) == expected


def emulate_s3_express(request):
    query = parse_query(request)
    if "session" in query:
        keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
        token = "<SessionToken>c</SessionToken><Expiration>2200-01-01T00:00:00Z</Expiration>"
        result = f"<Credentials>{keys}{token}</Credentials>"
        return MockResponse(200, f"<CreateSessionResult>{result}</CreateSessionResult>")
    if not request.headers["x-amz-s3session-token"]:
        return "AccessDenied"
    if not (query.get("prefix") or "/").endswith("/"):
        return build_error_response("InvalidRequest")


def test_s3_express(fitted, bucket, s3_endpoint, monkeypatch):
    bucket.name = f"{uuid.uuid4().hex}--use1-az4--x-s3"
    base_name = bucket.name.removesuffix("--use1-az4--x-s3")
    bucket.client.create_bucket(Bucket=base_name)
    for key in ("dt=1/a.parquet", "dt=1/deep/b.parquet", "dt=10/a.parquet", "other.parquet"):
        bucket.client.put_object(Bucket=base_name, Key=f"data/{key}", Body=FRAME.to_parquet())

    def inject_fault(request):
        request.path = request.path.replace(bucket.name, base_name)
        return emulate_s3_express(request)

    with faulty_s3(s3_endpoint, inject_fault) as endpoint:
        redirect_aws_hosts(monkeypatch, endpoint)
        exercise_backend(FileSystem(), bucket / "directory")
        assert score_files(fitted.reference_path, bucket / "data/dt=1", bucket / "out").rows == 1000
        assert score_files(fitted.reference_path, bucket / "data/dt=1*").rows == 1500
        assert score_files(fitted.reference_path, bucket / "data/other.parquet").rows == 500
