"""Start servers on the loopback interface, and stop only the processes started here."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

DOCKER_DIRECTORY = Path(__file__).resolve().parents[1]
HOST = "127.0.0.1"


class Servers:
    """A context manager that kills its servers on exit. Each logs to `directory`/<name>.log."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._processes: list[psutil.Popen] = []

    def __enter__(self) -> Self:
        with suppress(ValueError):  # Only the main thread can handle signals.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # SystemExit runs `__exit__`.
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.list_running_processes()):
            kill_process_tree(process)

    def list_running_processes(self) -> list[psutil.Popen]:
        return [process for process in self._processes if process.poll() is None]

    def start(
        self, name: str, command: Sequence[object], port: int | None = None, **popen_options: Any
    ) -> psutil.Popen:
        """Start a server. If `port` is set, wait until the server accepts connections on it."""
        log_path = self.directory / f"{name}.log"
        with log_path.open("wb") as log_file:
            process = psutil.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )
        self._processes.append(process)

        def is_listening(port: int) -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{name} exited:\n{log_path.read_text()[-3000:]}")
            with socket.create_connection((HOST, port), timeout=1):
                return True

        if port:
            wait_until(lambda: is_listening(port), name)
        return process

    def start_moto(self) -> str:
        """Start a pure-Python S3 server, and return its endpoint URL."""
        port = find_free_port()
        self.start("s3", [sys.executable, "-m", "moto.server", "-H", HOST, "-p", port], port)
        return f"http://{HOST}:{port}"

    def start_smtp(self) -> str:
        """Start an SMTP server that writes to the Maildir `directory`/mail. Return host:port."""
        port = find_free_port()
        handler = ["-c", "aiosmtpd.handlers.Mailbox", self.directory / "mail"]
        command = [sys.executable, "-m", "aiosmtpd", "-n", "-l", f"{HOST}:{port}", *handler]
        self.start("mail", command, port)
        return f"{HOST}:{port}"

    def start_seaweedfs(self) -> str:
        """Start SeaweedFS, and return its S3 endpoint URL."""
        data_directory = self.directory / "s3"
        data_directory.mkdir(exist_ok=True)
        ports = {
            f"{component}.port{suffix}": find_free_port()
            for component in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        command = [
            _find_executable("weed", "conda-forge's seaweedfs"),
            "server",
            "-s3",
            f"-dir={data_directory}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            "-master.telemetry=false",
            f"-s3.config={DOCKER_DIRECTORY / 's3.json'}",
            "-s3.port.iceberg=0",
            "-volume.max=100",
            "-master.volumeSizeLimitMB=1000",
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]
        self.start("s3", command, ports["s3.port"], cwd=data_directory)
        return f"http://{HOST}:{ports['s3.port']}"

    def start_redis(self) -> str:
        """Start Redis, and return its URL."""
        port = find_free_port()
        executable = _find_executable("redis-server", "Debian's redis-server")
        self.start("redis", [executable, "--bind", HOST, "--port", port, "--save", ""], port)
        return f"redis://{HOST}:{port}/0"

    def start_postgres(self) -> str:
        """Start PostgreSQL, and return its URL without the scheme."""
        bin_directories = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
        initdb = _find_executable("initdb", "Debian's postgresql", bin_directories)
        port = find_free_port()
        data_directory = self.directory / "postgres"
        data_directory.mkdir()
        options: dict[str, Any] = {"cwd": data_directory}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(data_directory, "postgres")
            options["user"] = "postgres"
        command = [initdb, "-D", str(data_directory), "-U", "airflow", "-A", "trust", "-E", "UTF8"]
        subprocess.run(command, check=True, capture_output=True, **options)
        arguments = ["-D", data_directory, "-h", HOST, "-p", port, "-k", ""]
        self.start("postgres", [Path(initdb).with_name("postgres"), *arguments], port, **options)
        return f"airflow@{HOST}:{port}/postgres"


def get_hostname() -> str:
    """Airflow's `hostname_callable`. The UI fetches a running task's log from this host."""
    return HOST


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until[T](condition: Callable[[], T | None], description: str, timeout: float = 120) -> T:
    """Poll `condition`, ignoring `OSError`, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.2)
    raise TimeoutError(f"Timed out after {timeout} s waiting for {description}.")


def list_process_tree(process: psutil.Process) -> list[psutil.Process]:
    """List a process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill_process_tree(root_process: psutil.Process) -> None:
    for process in list_process_tree(root_process):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root_process.wait()


def _find_executable(name: str, package: str, extra_search_path: str = "") -> str:
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + extra_search_path)
    if path is None:
        sys.exit(f"{name} is not on PATH. Install {package}.")
    return path
