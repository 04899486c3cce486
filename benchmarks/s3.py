"""The duration and memory of whole processes on S3, with SeaweedFS on loopback as the server."""

import io
import re
import socket
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
from botocore.client import BaseClient
from stack.servers import HOST, Servers

from benchmarks.processes import READ_COLUMNS, measure_score
from benchmarks.timing import (
    build_python_command,
    measure_process,
    print_process_ratio,
    print_result,
)
from benchmarks.workloads import CLI_COMMAND, Workloads, format_day

_BUCKET = "bench"
_BUCKET_URL = f"s3://{_BUCKET}"
_LATENCY_SECONDS = 0.03
_DAYS_PER_YEAR = 365
_DAYS_PER_MONTH = 30
_REQUEST_LINE_PATTERN = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /")
_DECODE_SCRIPT = """
import os, sys, pyarrow.dataset as ds, pyarrow.fs as fs
s3 = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
for batch in ds.dataset(sys.argv[1], filesystem=s3).to_batches(columns=sys.argv[2:]): pass
"""
_TRANSFORM_SCRIPT = """
import sys
from swift_airflow.operators import TransformBatchOperator
paths = dict(zip(["reference_path", "data_path", "output_path"], sys.argv[1:]))
TransformBatchOperator(task_id="transform", aws_conn_id=None, **paths).execute({})
"""


def measure_large_day(workloads: Workloads) -> None:
    with _run_server(workloads) as (client, endpoint):
        _upload_large_day(client, workloads.ensure_large_day())
        env = _build_environment(workloads, endpoint)
        for file_count in (10, 5000):
            usage = measure_score(workloads, f"{_BUCKET_URL}/{file_count}", repeats=2, env=env)
            command = build_python_command(_DECODE_SCRIPT, f"{_BUCKET}/{file_count}", *READ_COLUMNS)
            baseline = measure_process(command, repeats=2, env=env)
            label = f"score, 10 million rows in {file_count} files, against a bare read"
            print_process_ratio(label, usage, baseline, target=2.5)
        command = build_python_command(
            _TRANSFORM_SCRIPT,
            workloads.ensure_reference(),
            f"{_BUCKET_URL}/10",
            workloads.clear_directory("rows"),
        )
        megabytes = measure_process(command, repeats=1, env=env).peak_megabytes
        label = "the transform operator on the 10 files, writing rows"
        print_result(label, f"{megabytes:.0f} MB", megabytes < 1000, "1 GB")


def measure_history(workloads: Workloads) -> None:
    """Score a small day with a year, a month and no days of history, at 30 ms a request."""
    durations = defaultdict(list)  # These two are keyed by the number of days in the history.
    request_counts = {}
    with (
        _run_server(workloads) as (client, endpoint),
        _run_latency_proxy(endpoint) as (proxy_endpoint, requests),
    ):
        _upload_directory(client, workloads.ensure_reference(), "reference")
        result_directories = sorted(workloads.ensure_history(_DAYS_PER_YEAR).glob("dt=*"))
        for day_count in (_DAYS_PER_YEAR, _DAYS_PER_MONTH):
            for directory in result_directories[-day_count:]:
                _upload_directory(client, directory, f"{day_count}/{directory.name}")
        env = _build_environment(workloads, proxy_endpoint)
        # Each run is for a new day, as in production. The first one builds the history's index.
        for day_index in range(_DAYS_PER_YEAR, _DAYS_PER_YEAR + 4):
            partition = f"dt={format_day(day_index)}"
            data_path = workloads.ensure_small_day(day_index)
            client.upload_file(data_path, _BUCKET, f"data/{partition}/0.parquet")
            for day_count in (_DAYS_PER_YEAR, _DAYS_PER_MONTH, 0):
                command = [*CLI_COMMAND, "score", "--reference", f"{_BUCKET_URL}/reference"]
                command += ["--data", f"{_BUCKET_URL}/data/{partition}"]
                command += ["--out", f"{_BUCKET_URL}/{day_count}/{partition}"]
                if day_count:
                    command += ["--history", f"{_BUCKET_URL}/{day_count}"]
                requests.clear()
                durations[day_count].append(measure_process(command, repeats=1, env=env).seconds)
                request_counts[day_count] = len(requests)

    baseline_seconds = min(durations[0])
    first_seconds, *later_seconds = durations[_DAYS_PER_YEAR]
    extra_seconds = min(later_seconds) - baseline_seconds
    label = "1,000 rows with a year of history, at 30 ms a request"
    text = f"{extra_seconds:.2f} s more than {baseline_seconds:.2f} s with none"
    print_result(label, text, extra_seconds <= 0.5, "0.5 s")
    year_count = request_counts[_DAYS_PER_YEAR]
    month_count = request_counts[_DAYS_PER_MONTH]
    text = f"{year_count}; with a month {month_count}; with none {request_counts[0]}"
    print_result("its requests", text, year_count <= month_count, "no more than with a month")
    print_result("the same on the day that builds the index", f"{first_seconds:.2f} s")


@contextmanager
def _run_server(workloads: Workloads) -> Iterator[tuple[BaseClient, str]]:
    """Start an S3 server with one empty bucket, and yield a client and the endpoint."""
    with Servers(workloads.clear_directory("servers")) as servers:
        endpoint = servers.start_seaweedfs()
        client = boto3.Session("demo", "demo-secret").client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket=_BUCKET)
        yield client, endpoint


def _build_environment(workloads: Workloads, endpoint: str) -> dict[str, str]:
    inherited = workloads.airflow_environment
    return {name: value for name, value in inherited.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "demo",
        "AWS_SECRET_ACCESS_KEY": "demo-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _upload_large_day(client: BaseClient, directory: Path) -> None:
    """Upload the day twice: as its 10 files under 10/, and as 5,000 files under 5000/."""

    def upload_table(key: str, table: pa.Table) -> None:
        file = io.BytesIO()
        pq.write_table(table, file)
        client.put_object(Bucket=_BUCKET, Key=key, Body=file.getvalue())

    with ThreadPoolExecutor(4) as pool:
        for path in directory.iterdir():
            client.upload_file(path, _BUCKET, f"10/{path.name}")
            table = pq.read_table(path)
            keys = [f"5000/{path.stem}-{index}.parquet" for index in range(500)]
            slices = [table.slice(2000 * index, 2000) for index in range(500)]
            list(pool.map(upload_table, keys, slices))


def _upload_directory(client: BaseClient, directory: Path, prefix: str) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            key = f"{prefix}/{path.relative_to(directory)}"
            client.put_object(Bucket=_BUCKET, Key=key, Body=path.read_bytes())


@contextmanager
def _run_latency_proxy(endpoint: str) -> Iterator[tuple[str, list[bytes]]]:
    """Start a proxy that delays each request, and yield its endpoint and its request lines."""
    requests: list[bytes] = []

    def forward_bytes(source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while content := source.recv(1 << 20):
                if _REQUEST_LINE_PATTERN.match(content):
                    requests.append(content.partition(b"\r\n")[0])
                    time.sleep(_LATENCY_SECONDS)
                target.sendall(content)
            target.shutdown(socket.SHUT_WR)

    class ProxyHandler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((HOST, urlsplit(endpoint).port)) as upstream:
                thread = threading.Thread(target=forward_bytes, args=(upstream, self.request))
                thread.start()
                forward_bytes(self.request, upstream)
                thread.join()

    class ProxyServer(socketserver.ThreadingTCPServer):
        request_queue_size = 128  # A connection that overflows the backlog retries after 1 s.

    with ProxyServer((HOST, 0), ProxyHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{HOST}:{server.server_address[1]}", requests
        finally:
            server.shutdown()
