"""Run an Airflow instance with the example DAGs and the settings in airflow.env."""

import email
import json
import os
import re
import secrets
import subprocess
import sys
from email.message import EmailMessage
from email.policy import default as default_policy
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

import boto3
import psutil

from stack.servers import DOCKER_DIRECTORY, HOST, Servers, find_free_port, wait_until
from swift_airflow.demo.dataset import DemoDay

BUCKET = "swift-demo"


class AirflowInstance:
    """An Airflow home directory, its environment, and clients for its REST API and S3 server."""

    def __init__(
        self, servers: Servers, s3_endpoint: str, port: int | None = None, **env_overrides: str
    ) -> None:
        self.servers = servers
        self.port = port or find_free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.password = secrets.token_urlsafe(9)
        self.s3_settings = {
            "endpoint_url": s3_endpoint,
            "region_name": "us-east-1",
            "aws_access_key_id": "demo",
            "aws_secret_access_key": "demo-secret",
        }
        self.s3 = boto3.client("s3", **self.s3_settings)
        substitutions = {
            "AIRFLOW_URL": self.url,
            "EXECUTION_URL": self.url,
            "AIRFLOW_SECRET": secrets.token_hex(32),
            "S3_ENDPOINT": s3_endpoint,
            "SMTP_ADDRESS": servers.start_smtp(),
        }
        env_file = re.sub(
            r"\$\{(\w+):-.*?\}",
            lambda match: substitutions[match[1]],
            (DOCKER_DIRECTORY / "airflow.env").read_text(),
        )
        home = servers.directory / "airflow"
        home.mkdir(exist_ok=True)
        self.log_port = find_free_port()
        passwords_path = home / "passwords.json"
        passwords_path.write_text(json.dumps({"admin": self.password}))
        # The demo must not inherit the user's Airflow and AWS settings.
        inherited_names = [name for name in os.environ if not name.startswith(("AIRFLOW", "AWS_"))]
        assignments = [line for line in env_file.splitlines() if not line.startswith("#")]
        self.env = {
            **{name: os.environ[name] for name in inherited_names},
            **dict(line.split("=", 1) for line in assignments),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(DOCKER_DIRECTORY.parent), str(DOCKER_DIRECTORY)]),
            "AWS_ENDPOINT_URL": s3_endpoint,  # Clients without the connection stay local too.
            "AIRFLOW_HOME": str(home),
            # On a busy machine, a writer can hold SQLite's lock for over the default 5 seconds.
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db?timeout=300",
            "AIRFLOW__CORE__DAGS_FOLDER": str(DOCKER_DIRECTORY.parent / "dags"),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords_path),
            "AIRFLOW__API__HOST": HOST,
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__WORKERS": "1",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "stack.servers.get_hostname",
            "AIRFLOW__LOGGING__WORKER_LOG_SERVER_PORT": str(self.log_port),
            # Minimize DAG parsing, which competes with the tasks on a two-core machine.
            "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "120",
            **env_overrides,
        }

    def run_python(self, *arguments: str, **env_overrides: str) -> str:
        """Run Python in this instance's environment, and return its stdout."""
        command = [sys.executable, *arguments]
        process = subprocess.run(
            command, env=self.env | env_overrides, capture_output=True, text=True
        )
        with (self.servers.directory / "commands.log").open("a") as log_file:
            log_file.write(process.stdout + process.stderr)
        if process.returncode:
            output = process.stdout[-3000:] + process.stderr[-3000:]
            raise RuntimeError(f"{arguments} failed:\n{output}")
        return process.stdout

    def create_database(self) -> None:
        """Create the metadata database, and serialize the DAGs, which backfills require."""
        self.run_python("-m", "airflow", "db", "migrate")
        self.run_python("-m", "airflow", "dags", "reserialize")

    def set_up(self, *extra_seed_steps: str) -> list[DemoDay]:
        """Create the database, seed the bucket, and return the monitored days."""
        self.create_database()
        return [DemoDay(**day) for day in self._run_module("stack.seed", "data", *extra_seed_steps)]

    def run_dags(self, runs: list[dict[str, Any]], **env_overrides: str) -> list[dict[str, Any]]:
        """Run DAGs without a scheduler. `stack.run_dags` defines the argument and the result."""
        return self._run_module("stack.run_dags", json.dumps(runs), **env_overrides)

    def start_service(self, name: str, *arguments: str, port: int | None = None) -> psutil.Popen:
        command = [sys.executable, "-m", "airflow", *arguments]
        return self.servers.start(name, command, port, env=self.env)

    def start_services(self) -> None:
        # The scheduler's built-in log server would listen on every interface.
        app = ["--factory", "airflow.utils.serve_logs.log_server:create_app"]
        command = [sys.executable, "-m", "uvicorn", *app, "--host", HOST, "--port", self.log_port]
        self.servers.start("log-server", command, env=self.env)
        self.start_service("api-server", "api-server", port=self.port)
        self.start_service("dag-processor", "dag-processor")
        self.start_service("triggerer", "triggerer", "--skip-serve-logs")
        self.start_service("scheduler", "scheduler", "--skip-serve-logs")

    def get_token(self) -> str:
        credentials = {"username": "admin", "password": self.password}
        return self._send_request("POST", "/auth/token", credentials, {})["access_token"]

    def call_api(self, method: str, path: str, body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {self.get_token()}"}
        return self._send_request(method, f"/api/v2{path}", body, headers)

    def trigger_dag(self, dag_id: str, **conf: object) -> str:
        """Unpause a DAG once it is registered, trigger a run, and return the run's API path."""
        wait_until(lambda: self.call_api("PATCH", f"/dags/{dag_id}", {"is_paused": False}), dag_id)
        run = self.call_api("POST", f"/dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf})
        return f"/dags/{dag_id}/dagRuns/{run['dag_run_id']}"

    def list_runs(self, dag_id: str) -> list[dict[str, Any]]:
        return self.call_api("GET", f"/dags/{dag_id}/dagRuns?order_by=run_after")["dag_runs"]

    def find_scheduled_run(self, dag_id: str) -> str | None:
        """Return the API path of the latest scheduled run, or None if there is none yet."""
        runs = [run for run in self.list_runs(dag_id) if run["run_type"] == "scheduled"]
        return f"/dags/{dag_id}/dagRuns/{quote(runs[-1]['dag_run_id'])}" if runs else None

    def get_final_state(self, run_path: str) -> str | None:
        state = self.call_api("GET", run_path)["state"]
        return state if state in ("success", "failed") else None

    def read_result(self, directory: str, bucket: str = BUCKET) -> dict[str, Any]:
        response = self.s3.get_object(Bucket=bucket, Key=f"monitor/{directory}/result.json")
        return json.load(response["Body"])

    def read_emails(self) -> list[EmailMessage]:
        paths = sorted((self.servers.directory / "mail" / "new").iterdir(), key=os.path.getmtime)
        return [
            email.message_from_bytes(path.read_bytes(), policy=default_policy) for path in paths
        ]

    def _run_module(
        self, module: str, *arguments: str, **env_overrides: str
    ) -> list[dict[str, Any]]:
        """Run a module, and parse the JSON list that it prints among Airflow's log lines."""
        lines = self.run_python("-m", module, *arguments, **env_overrides).splitlines()
        return json.loads(next(line for line in reversed(lines) if line.startswith('[{"')))

    def _send_request(self, method: str, path: str, body: object, headers: dict[str, str]) -> Any:
        content = None if body is None else json.dumps(body).encode()
        headers = headers | {"Content-Type": "application/json"}
        request = Request(self.url + path, content, headers, method=method)
        with urlopen(request, timeout=60) as response:
            return json.load(response)
