import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from html import unescape
from pathlib import Path

import psutil
import pytest
from markdown_it import MarkdownIt

import fleet
from fleet.frames import serialize_json_rows
from fleet.views.markdown import render_markdown
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, save_listing
from tests.support.commands import FLEET_EXECUTABLE, ROOT, build_notebook, run_fleet, run_fleet_subprocess, wait_until

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def read_page(name="weekly-*.html"):
    [path] = Path("reports").glob(name)
    return unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", "", path.read_text("utf-8")))


def test_all_formats_have_same_figures_and_index_lists_weeks(demo_report):
    shutil.copytree(demo_report.parent, "reports")
    output_paths = run_fleet("report", "--demo", "--as-of", "2026-04-03").stdout.split()
    assert sorted(output_paths) == [f"reports/weekly-2026-04-03.{suffix}" for suffix in ("html", "ipynb", "json", "md")]
    migration, summary = fleet.load(demo=True), json.loads(Path("reports/weekly-2026-04-10.json").read_bytes())
    page, markdown = read_page("weekly-2026-04-10.html"), Path("reports/weekly-2026-04-10.md").read_text("utf-8")
    for name in ("figures", "verdict", "owners", "stages", "changes", "actions"):
        assert summary[name] == serialize_json_rows(migration.frame(name))
    for figure in summary["figures"]:
        assert figure["text"] in page
        # The status gives only the figures that changed.
        assert figure["before"] in (None, figure["value"]) or f" to {figure['text']}" in markdown
        assert figure["text"] in read_page("index.html")
    for text in (page, markdown):
        assert "Synthetic demo" in text[:600]
        assert "Ray cannot be switched off yet" in text
    indexed_dates = re.findall('href="weekly-(.*?).html"', Path("reports/index.html").read_text("utf-8"))
    assert indexed_dates == ["2026-04-10", "2026-04-03"]
    assert Path("reports/weekly-2026-04-10.html").stat().st_size < 6_000_000


def test_owner_report_contains_only_owner_rows():
    run_fleet("report", "--demo", "--owner", "RL-maintainer")
    summary = json.loads(Path("reports/weekly-2026-04-10-rl-maintainer.json").read_bytes())
    assert {row["owner"] for name in ("files", "owners", "actions") for row in summary[name]} == {"rl-maintainer"}
    assert "Did you mean `rl-maintainer`?" in run_fleet("report", "--demo", "--owner", "rl-main", status=2).stderr


def test_repository_only_report_gives_setup_hint_and_imports_nothing_from_repository(repo, tmp_path):
    import_marker_code = f"open({str(tmp_path / 'imported')!r}, 'w')\nimport ray"
    repo.commit(
        {
            "pandas.py": import_marker_code,
            "fleet/__init__.py": import_marker_code,
            "ipykernel_launcher.py": import_marker_code,
        }
    )
    repo.run_git("tag", "0123456")
    repo.commit({"b.py": "import ray"})
    kernel = tmp_path / "jupyter/kernels/python3/kernel.json"
    kernel.parent.mkdir(parents=True)
    kernel.write_text('{"argv": ["false"], "language": "python", "display_name": "Another environment"}')
    arguments = "report", "--target", "ray", "--rev", "0123456", "--out", tmp_path / "reports"
    run_fleet_subprocess(*arguments, cwd=repo.path, JUPYTER_PATH=str(tmp_path / "jupyter"))
    assert "3 files still to port" in read_page()
    assert "Run fleet snapshot --scope" in read_page()
    assert not Path("imported").exists()


def test_inventory_only_report_gives_setup_hint():
    run_fleet(
        "report", "--inventory", save_listing([build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)])
    )
    assert "Ray 50.0% (1)" in read_page()
    assert "Add --repo PATH" in read_page()
    assert json.loads(next(Path("reports").glob("*.json")).read_bytes())["files"] is None


def test_stale_input_is_marked_stale():
    run_fleet("report", "--demo", "--as-of", "2026-05-20")
    assert "16 days old: stale" in read_page()


def test_failed_run_keeps_failed_notebook_and_previous_report():
    listing = save_listing([build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)])
    run_fleet("report", "--inventory", listing)
    previous_reports = {path: path.read_bytes() for path in Path("reports").iterdir()}
    listing.write_text("[{")
    cause, notebook_message = run_fleet_subprocess("report", "--inventory", listing, status=2).stderr.splitlines()
    assert "the JSON is cut off" in cause
    assert "weekly-failed.ipynb" in notebook_message
    assert "cut off" in Path("reports/weekly-failed.ipynb").read_text("utf-8")
    assert {path: path.read_bytes() for path in previous_reports} == previous_reports


@pytest.mark.parametrize("name", ["explore_fleet", "explore_code"])
@pytest.mark.parametrize("source", [["--demo"], ["--data-dir", "none"]])
def test_exploration_notebooks_run_with_and_without_data(name, source):
    run_fleet("report", "--notebook", name, *source)
    page = read_page(f"{name}-*.html")
    assert "What changed between two dates?" in page
    assert ("Synthetic demo" in page) == (source == ["--demo"])


def test_custom_notebook_receives_options_and_rejects_misspelt_parameter():
    Path("my {own}.ipynb").write_text(build_notebook("import fleet\nprint(len(fleet.load().nodes), '<b>')"))
    run_fleet("report", "--demo", "--notebook", "my {own}.ipynb")
    assert "348 <b>" in read_page("my*.html")
    stderr = run_fleet("report", "--demo", "--notebook", "explore_fleet", "--parameter", "zon=a", status=2).stderr
    assert "Did you mean `zone`?" in stderr


@pytest.mark.parametrize(
    ("parameter", "status", "expected"),
    [
        ("as_of 2026-04-07", 0, '"date": "2026-04-07"'),
        ("asof 2026-04-07", 1, "Did you mean `as_of`?"),
        ("rev 0123456", 1, "-r rev"),
    ],
)
def test_weekly_notebook_runs_under_plain_papermill(parameter, status, expected, tmp_path):
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks/weekly_status.ipynb",
        "out.ipynb",
        "-p",
        "demo",
        "True",
    ]
    variables = {"JUPYTER_DATA_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
    result = subprocess.run([*command, "-p", *parameter.split()], env=os.environ | variables, capture_output=True)
    assert result.returncode == status
    assert expected in Path("out.ipynb").read_text("utf-8")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_kernel_terminates_with_command(signal_number):
    Path("slow.ipynb").write_text(build_notebook("import time\nopen('started', 'w')\ntime.sleep(100)"))
    process = subprocess.Popen(
        [FLEET_EXECUTABLE, "report", "--notebook", "slow.ipynb"], stderr=subprocess.PIPE, text=True
    )
    wait_until(Path("started").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert children
    assert process.returncode
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 20)
    assert not list(Path().glob("reports/*.html"))


def test_markdown_fits_github_comment_and_has_no_mentions(repo):
    repo.commit({})
    repo.commit({f"{'deep/' * 40}@team_{n}`.py": "import ray" for n in range(400)}, author="@lead *#12*")
    markdown = render_markdown(repo.load_migration())
    assert len(markdown.encode()) < 65_536
    assert not re.search(r"[@#]\w", re.sub("<code>.*?</code>", "", MarkdownIt().render(markdown)))


def test_wheel_contains_clean_notebooks_and_runs_outside_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert len(NOTEBOOKS) == 3
    for path in NOTEBOOKS:
        assert Path("site/fleet/notebooks", path.name).read_bytes() == path.read_bytes()
        assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])
    run_fleet_subprocess("report", "--demo", PYTHONPATH=str(tmp_path / "site"))
    assert "16.5%" in read_page()


@pytest.mark.parametrize(
    ("remote", "project"),
    [
        ("https://x:se/cr@et@github.com/o/r.git?token=t", "https://github.com/o/r"),
        ("git@github.com-work:o/r.git", "https://github.com/o/r"),
        ("ssh://git@ssh.github.com:443/o/r", "https://github.com/o/r"),
        ("http://gitlab.example.invalid:8080/g/s/r/", "http://gitlab.example.invalid:8080/g/s/r"),
        ("/srv/git/r.git", None),
    ],
)
def test_links_use_only_remote_host_and_project(repo, remote, project):
    repo.commit({})
    repo.run_git("remote", "add", "origin", remote)
    assert getattr(repo.load_migration().find_links(), "project_url", None) == project
