import fcntl
import os
import shutil

import pytest
lazy from playwright.sync_api import sync_playwright

from tests.support.commands import run_fleet_subprocess
from tests.support.repos import Repo
lazy from tests.support.bigquery import BigQueryServer
lazy from tests.support.browser import BrowserTab
lazy from tests.support.cloud import AssetServer
lazy from tests.support.completed_migration import commit_ported_project
lazy from tests.support.storage import StorageServer


def pytest_collection_modifyitems(items):
    """Runs the browser tests first. xdist steals from the end of a queue, so one worker keeps their shared fixtures."""
    items.sort(key=lambda item: not item.path.name.endswith("_in_browser.py"))


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all xdist workers of one run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        # Workers share the cache, and with it the generated demo.
        patch.setenv("FLEET_CACHE_DIR", str(shared_directory / "fleet-cache"))
        for name in ("FLEET_OPTIONS", "FLEET_ASSET_EMULATOR_HOST", "GITHUB_ACTIONS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def demo_report(shared_directory):
    """The path of the demo's HTML report, rendered once per run by a real kernel. Copy its directory to modify it."""
    path = shared_directory / "demo-reports/weekly-2026-04-10.html"
    with (shared_directory / "demo-reports.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not path.exists():
            run_fleet_subprocess("report", "--demo", "--out", path.parent, cwd=shared_directory)
    return path


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "repo")


@pytest.fixture
def ported_repo(repo):
    return commit_ported_project(repo)


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def tab(browser):
    return BrowserTab(browser, permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def asset_server(monkeypatch):
    emulator = AssetServer()
    monkeypatch.setenv("FLEET_ASSET_EMULATOR_HOST", emulator.host)
    yield emulator
    emulator.stop()


@pytest.fixture
def storage_server(monkeypatch):
    emulator = StorageServer()
    monkeypatch.setenv("FLEET_STORAGE_EMULATOR_HOST", emulator.host)
    yield emulator
    emulator.stop()


@pytest.fixture
def bigquery_server(monkeypatch):
    emulator = BigQueryServer()
    monkeypatch.setenv("FLEET_BIGQUERY_EMULATOR_HOST", emulator.host)
    yield emulator
    emulator.stop()
