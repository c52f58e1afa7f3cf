"""A user's copies of the notebooks, under `fleet lab` and `fleet report`."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import fleet
from fleet.cli.lab import launch_jupyterlab
from fleet.config.options import Options
from tests.support.commands import ROOT, build_notebook, run_fleet

EDITIONS = {"explore_code": (3, "889b62c9"), "explore_fleet": (3, "8102d9cb"), "weekly_status": (3, "08c36821")}


def read_shipped_notebook(name):
    return json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())


@pytest.fixture
def start_lab(monkeypatch):
    """Runs `open_lab` with `os.execve` stubbed, and returns the environment that JupyterLab would get."""

    def start_without_exec(options):
        kernel_environment = {}
        monkeypatch.setattr(
            os, "execve", lambda program, arguments, environment: kernel_environment.update(environment)
        )
        launch_jupyterlab(options, Path("notebooks").absolute(), [])
        return kernel_environment

    return start_without_exec


@pytest.mark.parametrize("name", EDITIONS)
def test_changed_notebook_requires_new_edition(name):
    notebook = read_shipped_notebook(name)
    code = "".join("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    actual = notebook["metadata"]["fleet_edition"], hashlib.sha256(code.encode()).hexdigest()[:8]
    assert actual == EDITIONS[name], "if this edition has been released, raise `fleet_edition`; then update EDITIONS"


def test_lab_copies_no_cloud_notebook_for_code_only_migration(start_lab, repo):
    repo.commit({"a.py": "import six"})
    start_lab(Options(repo=str(repo.path), targets=["six"]))
    assert {path.stem for path in Path("notebooks").iterdir()} == {"explore_code", "weekly_status"}


def test_lab_reports_outdated_copies_but_not_edited_ones(start_lab, capsys):
    start_lab(Options(demo=True))
    assert capsys.readouterr().err == ""
    edited, older = read_shipped_notebook("explore_code"), read_shipped_notebook("explore_fleet")
    edited["cells"] = edited["cells"][:3]
    del older["metadata"]["fleet_edition"]
    for name, notebook in {"explore_code": edited, "explore_fleet": older}.items():
        Path(f"notebooks/{name}.ipynb").write_text(json.dumps(notebook))
    start_lab(Options(demo=True))
    [message] = capsys.readouterr().err.splitlines()
    assert "explore_fleet.ipynb is from an older fleet" in message
    assert json.loads(Path("notebooks/explore_fleet.ipynb").read_bytes()) == older


def test_lab_resolves_paths_relative_to_command_or_notebook(start_lab, repo, monkeypatch):
    repo.commit({"a.py": "import ray"})
    repo.write_config()
    monkeypatch.setenv("FLEET_OPTIONS", start_lab(Options())["FLEET_OPTIONS"])
    monkeypatch.chdir("notebooks")
    for options in ({}, {"config": "fleet.toml"}, {"config": "../fleet.toml"}, {"repo": ["repo"], "targets": "ray"}):
        assert list(fleet.load(**options).files["path"]) == ["a.py"]


def test_report_runs_named_copy_and_uses_its_date():
    Path("notebooks").mkdir()
    cells = "import fleet", "fleet.load(as_of='2026-04-01')", "print('mine', fleet.load(as_of='2026-04-07').now.day)"
    Path("notebooks/explore_fleet.ipynb").write_text(build_notebook(*cells))
    run_fleet("report", "--demo", "--notebook", "explore_fleet.ipynb")
    assert "mine 7" in Path("reports/explore_fleet-2026-04-07.html").read_text("utf-8")


def test_report_uses_saved_date_and_parses_period_parameter():
    notebook = read_shipped_notebook("explore_code")
    parameters = notebook["cells"][1]
    parameters["source"] = "".join(parameters["source"]).replace("as_of = None", "as_of = '2026-04-08'")
    Path("mine.ipynb").write_text(json.dumps(notebook))
    run_fleet("report", "--notebook", "mine", "--parameter", "period=14", "--parameter", "demo=True")
    assert "Files that came or went after 2026-03-25" in Path("reports/mine-2026-04-08.html").read_text("utf-8")
