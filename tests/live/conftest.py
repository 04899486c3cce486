"""Fixtures for a running Airflow, as `make ui` starts it, and for a browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from stack.instance import AirflowInstance
from stack.servers import DOCKER_DIRECTORY, HOST, Servers
from stack.ui import start_live_instance

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    """An Airflow without a scheduler, with the demo's data. Its tests share one xdist group."""
    with Servers(tmp_path_factory.mktemp("airflow")) as servers:
        instance = AirflowInstance(servers, servers.start_moto())
        instance.days = [day.name for day in instance.set_up()]
        yield instance


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    dags = shutil.copytree(DOCKER_DIRECTORY.parent / "dags", directory / "dags")
    for path in Path(__file__).parent.glob("*_dag.py"):
        shutil.copy(path, dags)
    with Servers(directory) as servers:
        airflow = AirflowInstance(
            servers, servers.start_moto(), AIRFLOW__CORE__DAGS_FOLDER=str(dags)
        )
        airflow.days, airflow.run = start_live_instance(airflow)
        yield airflow


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A logged-out page with a laptop's viewport, which must not request any other host."""
    page = browser.new_page(viewport={"width": 1366, "height": 768}, color_scheme="null")
    page.set_default_timeout(60_000)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    yield page
    page.context.close()
    local_prefixes = (f"http://{HOST}:", "data:", "blob:")
    assert [url for url in requested_urls if not url.startswith(local_prefixes)] == []
