"""The weekly notebook and the controls, in a real JupyterLab."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.commands import FLEET_EXECUTABLE, build_notebook, wait_until

IS_NOTEBOOK_READY = """(name) => {
    const widget = window.jupyterapp?.shell.currentWidget;
    return widget?.context?.path === name && widget.sessionContext.isReady;
}"""

# Loading another date blocks until the test creates the file `resume`.
BLOCKING_EXPLORER = """
import os, time, fleet
m = fleet.load()
load_date = m.at
def load_date_when_resumed(day):
    while not os.path.exists("resume"):
        time.sleep(0.05)
    return load_date(day)
m.at = load_date_when_resumed
m.explore()
"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Contains an edited copy of a shipped notebook, and a user's own notebook."""
    directory = tmp_path_factory.mktemp("lab")
    (directory / "notebooks").mkdir()
    (directory / "notebooks/explore_code.ipynb").write_text("edited")
    notebook = json.loads(build_notebook("import fleet\nfleet.load().explore()"))
    notebook["metadata"]["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
    (directory / "notebooks/mine.ipynb").write_text(json.dumps(notebook))
    blocking = json.loads(build_notebook(BLOCKING_EXPLORER)) | {"metadata": notebook["metadata"]}
    (directory / "notebooks/blocking.ipynb").write_text(json.dumps(blocking))
    return directory


@pytest.fixture(scope="module")
def lab_page(browser, working_directory):
    """The page of `fleet lab --demo`, which must accept `--ip`, require its token, and open the weekly notebook."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    directories = {f"JUPYTER_{kind}_DIR": str(working_directory / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    arguments = [*offline, "--LabApp.extension_manager=readonly", "--no-browser", "--allow-root", f"--port={port}"]
    variables = os.environ | directories | {"JUPYTER_TOKEN": "token", "IPYTHONDIR": str(working_directory)}
    lab = subprocess.Popen(
        [FLEET_EXECUTABLE, "lab", "--demo", "--", "--ip", "127.0.0.1", *arguments, "--expose-app-in-browser"],
        env=variables,
        cwd=working_directory,
    )
    try:
        wait_until(lambda: list(working_directory.glob("RUNTIME/jpserver-*.html")))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        assert page.request.get(f"http://127.0.0.1:{port}/api/contents").status == 403
        page.goto(f"http://127.0.0.1:{port}/?token=token")
        page.wait_for_function(IS_NOTEBOOK_READY, arg="weekly_status.ipynb", timeout=90_000, polling=100)
        yield page
    finally:
        lab.terminate()
        lab.wait(60)


@contextmanager
def run_notebook(page, name, viewport_height):
    """Opens the notebook `name` and starts all its cells. JupyterLab renders only the cells within the viewport."""
    page.evaluate("path => void jupyterapp.commands.execute('docmanager:open', {path})", name)
    try:
        page.wait_for_function(IS_NOTEBOOK_READY, arg=name, timeout=90_000, polling=100)
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]:visible", timeout=90_000)
        page.set_viewport_size({"width": 1280, "height": viewport_height})
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page
    finally:
        page.evaluate("jupyterapp.shell.currentWidget.dispose()")


def test_jupyterlab_requires_token_preserves_edits_and_renders_charts(lab_page, working_directory):
    with run_notebook(lab_page, "weekly_status.ipynb", viewport_height=20_000) as page:
        files = page.locator(".table", has_text="Remaining files, in order of work")
        files.get_by_role("searchbox").fill("harness-maintainer", timeout=90_000)
        expect(files.locator("tbody tr")).to_have_count(2)
        assert page.locator(".answer").last.inner_text().startswith("Ray cannot be switched off yet: ")
        assert page.locator(".card .picture:visible").count() == 4  # Three on the Review, and share on Fleet.
        page.wait_for_selector(".js-plotly-plot .treemaplayer .slice")
        buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
        assert buttons
        assert not [title for title in buttons if re.search("(?i)cloud|share", title)]
        inner_links = page.locator(".fleet a[href^='#']").evaluate_all("all => all.map(link => link.hash)")
        assert inner_links == ["#People", "#Stages"]
        page.set_viewport_size({"width": 1280, "height": 800})
        page.locator(".to-do h3 a").click()
        expect(page.locator(".jp-Notebook h2", has_text="People")).to_be_in_viewport()
    assert (working_directory / "notebooks/explore_code.ipynb").read_text() == "edited"


def test_widgets_rerender_charts_and_tables(lab_page):
    with run_notebook(lab_page, "mine.ipynb", viewport_height=4_000) as page:
        page.get_by_label("Owner", exact=True).select_option("harness-maintainer", timeout=90_000)
        files = page.locator(".table", has_text="Files left for harness-maintainer")
        files.get_by_role("button", name="CSV").wait_for(timeout=90_000)
        assert files.locator("tbody tr").count() == 2
        page.get_by_role("button", name="Fleet", exact=True).click()
        page.locator(".jp-Notebook .gtitle", has_text="Ray has 16.5% of TPU nodes").wait_for(timeout=90_000)
        assert page.get_by_label("Owner", exact=True).count() == 0
        page.get_by_label("Date", exact=True).fill("2026-04-24")
        page.locator(".masthead", has_text="2026-04-24").wait_for(timeout=90_000)
        page.locator(".jp-Notebook .gtitle", has_text="1 node still on Ray").wait_for(timeout=90_000)


def test_owner_chosen_while_a_date_loads_is_kept(lab_page, working_directory):
    with run_notebook(lab_page, "blocking.ipynb", viewport_height=4_000) as page:
        page.get_by_label("Date", exact=True).fill("2026-04-01", timeout=90_000)
        page.get_by_text("Loading…", exact=True).wait_for(timeout=90_000)
        page.get_by_label("Owner", exact=True).select_option("rl-maintainer")
        (working_directory / "notebooks/resume").touch()
        page.locator(".table", has_text="Files left for rl-maintainer").wait_for(timeout=90_000)
        expect(page.locator(".masthead")).to_contain_text("2026-04-01")
        expect(page.get_by_label("Owner", exact=True)).to_have_value("rl-maintainer")
