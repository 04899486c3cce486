"""A cached kernel is reused only while its file is valid and its dependencies are unchanged."""

import importlib
import shutil
import sys
from pathlib import Path

import numba
import pytest

SOURCES = {
    "__init__": "",
    "constants": "STEP = 1\nOFFSET = 0\n",
    "inner": (
        "from swift_airflow.core.kernels import kernel\n"
        "from cached.constants import STEP\n"
        "@kernel\n"
        "def step(x):\n"
        "    return x + STEP\n"
    ),
    "outer": (
        "from swift_airflow.core.kernels import kernel\n"
        "from cached import constants\n"
        "from cached.inner import step\n"
        "@kernel\n"
        "def run(x):\n"
        "    return 10 * step(x) + constants.OFFSET\n"
    ),
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "cached"
    directory.mkdir()
    for name, text in SOURCES.items():
        (directory / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return directory


def reimport_kernel():
    for name in [name for name in sys.modules if name.partition(".")[0] == "cached"]:
        del sys.modules[name]
    return importlib.import_module("cached.outer").run


def run_and_count_hits():
    run = reimport_kernel()
    return run(2), sum(run.stats.cache_hits.values())


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("inner", "x + STEP", "x - STEP", (10, 0)),
        ("constants", "STEP = 1", "STEP = 2", (40, 0)),
        ("constants", "OFFSET = 0", "OFFSET = 5", (35, 0)),
        ("constants", "OFFSET = 0", "OFFSET = 0\nUNUSED = 1", (30, 1)),
    ],
)
def test_only_a_changed_dependency_invalidates_the_cache(package, module, old, new, expected):
    assert run_and_count_hits() == (30, 0)
    replace_text(package / f"{module}.py", old, new)
    assert run_and_count_hits() == expected
    assert run_and_count_hits() == (expected[0], 1)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:100], lambda data: data[:900] + b"?" * 9 + data[909:]],
)
def test_corrupt_cache_file_is_a_miss_and_is_rewritten(package, corrupt_bytes):
    run_and_count_hits()
    for path in package.rglob("*.nbc"):
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert run_and_count_hits() == (30, 0)
    assert run_and_count_hits() == (30, 1)


def test_unwritable_cache_is_a_miss(package, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert run_and_count_hits() == (30, 0)
    assert not list((package / "__pycache__").iterdir())


def test_deleted_cache_directory_is_a_miss(package):
    run = reimport_kernel()
    shutil.rmtree(package / "__pycache__")
    (package / "__pycache__").write_text("not a directory")
    assert run(2) == 30
