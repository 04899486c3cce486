"""Run the docs' examples, and check their links, API page and code tables."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from swift_airflow.cli.commands import app
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.demo.runner import run_demo
from swift_airflow.parsing.settings import list_settings
from swift_airflow.results.codes import CauseCode, ReasonCode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/start/tutorial.md"


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def join_code_blocks(page, language):
    return "\n".join(find_code_blocks(page, language))


def find_pages_with_code(language):
    return [page for page in PAGES if page != TUTORIAL and join_code_blocks(page, language)]


def run_shell_examples(page, directory):
    """Return the commands' output, and the exit status of each one that fails."""
    script = "trap 'echo exit status $?' ERR\n" + join_code_blocks(page, "sh")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONWARNINGS": ""}
    env["AIRFLOW__CORE__MAX_TASK_RETRY_DELAY"] = "1"  # A task that crashes must not wait minutes.
    process = subprocess.run(
        ["bash", "-c", script], cwd=directory, env=env, capture_output=True, text=True
    )
    exit_statuses = [
        int(status) for status in re.findall(r"^exit status (\d+)", process.stdout, re.M)
    ]
    return process.stdout + process.stderr, exit_statuses


def format_anchor(title):
    return re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))


def list_documented_codes(heading):
    """List the first column of the tables under a second-level heading of errors.md."""
    text = (ROOT / "docs/reference/errors.md").read_text()
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|.*\. \|$", section, re.M)


def find_error_codes(tree):
    """Yield the literals that are passed as `code=`, directly or by a variable, or are defaults."""
    for scope in ast.walk(tree):
        if isinstance(scope, ast.ClassDef):
            yield from find_code_assignments(scope.body)
        elif isinstance(scope, ast.keyword) and scope.arg == "code":
            yield from find_string_values(scope.value)
        elif isinstance(scope, ast.FunctionDef) and any(map(is_code_forwarded, ast.walk(scope))):
            yield from find_code_assignments(ast.walk(scope))


def is_code_forwarded(node):
    return isinstance(node, ast.keyword) and ast.unparse(node) == "code=code"


def find_code_assignments(nodes):
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "code":
            yield from find_string_values(node.value)


def find_string_values(expression):
    match expression:
        case ast.Constant(value=str(value)):
            yield value
        case ast.IfExp(body=body, orelse=alternative):
            yield from find_string_values(body)
            yield from find_string_values(alternative)


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    list(run_demo(str(directory / "swift-demo")))
    return directory


@pytest.mark.integration
@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", find_pages_with_code("python"), ids=lambda page: page.name)
def test_python_examples_run(page, demo_directory):
    (demo_directory / "example.py").write_text(join_code_blocks(page, "python"))
    process = subprocess.run(
        [sys.executable, "example.py"], cwd=demo_directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.integration
@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", find_pages_with_code("sh"), ids=lambda page: page.name)
def test_shell_examples_run(page, demo_directory):
    output, exit_statuses = run_shell_examples(page, demo_directory)
    assert "Traceback" not in output
    if page.name == "command-line.md":
        assert exit_statuses == [3], output  # The backtest replays the broken days.
        assert "3 of 28 periods" in output
    assert set(exit_statuses) <= {3}, output


@pytest.mark.integration
def test_tutorial_output_matches_page(tmp_path):
    for code in find_code_blocks(TUTORIAL, "python"):
        file = tmp_path / code.splitlines()[0].removeprefix("# ")
        file.parent.mkdir(exist_ok=True)
        file.write_text(code)
    output, exit_statuses = run_shell_examples(TUTORIAL, tmp_path)
    # The backtest, the cold day, the broken day's DAG run, the silenced day and the merger.
    assert exit_statuses == [3, 3, 1, 3, 3], output[-5000:]
    assert not re.search(r"swift_airflow/.*Warning", output)
    _installation, *expected_outputs = find_code_blocks(TUTORIAL, "text")
    _installation, readme_alert = find_code_blocks(ROOT / "README.md", "text")
    assert readme_alert in expected_outputs
    for line in "".join(expected_outputs).splitlines():
        if not line.startswith("How badly"):  # Its figures differ between releases of XGBoost.
            assert line.removesuffix("...") in output


def test_api_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert script["PAGE_PATH"].read_text() == script["render_page"](), "Run `make docs`."


def test_error_codes_match_source():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "swift_airflow").rglob("*.py")]
    source_codes = {code for tree in trees for code in find_error_codes(tree)}
    documented_codes = list_documented_codes("Error codes")
    assert set(documented_codes) == source_codes
    assert len(documented_codes) == len(source_codes), "A code is listed twice."


@pytest.mark.parametrize(
    ("heading", "code_type"), [("Cause codes", CauseCode), ("Reason codes", ReasonCode)]
)
def test_result_codes_match_source(heading, code_type):
    assert sorted(list_documented_codes(heading)) == sorted(get_args(code_type.__value__))


def test_every_setting_command_and_page_is_listed():
    settings = (ROOT / "docs/reference/settings.md").read_text()
    for setting in list_settings(FitSettings) + list_settings(EvaluationSettings):
        assert f"| `{setting.name}` |" in settings
    commands = (ROOT / "docs/reference/command-line.md").read_text()
    for command in app.commands:
        assert re.search(rf"^\| \[?`{command}`", commands, re.M)
    index = ROOT / "docs/README.md"
    for page in set(index.parent.rglob("*.md")) - {index}:
        assert f"({page.relative_to(index.parent)})" in index.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_json_are_valid(page):
    json.loads(join_code_blocks(page, "json") or "{}")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in map(format_anchor, titles), f"{file}#{anchor}"
