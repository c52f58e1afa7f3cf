"""The workflow and config in docs/weekly.md, run against a `gh` stub and Google emulators."""

import os
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml

from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels
from tests.support.commands import FLEET_EXECUTABLE, ROOT
from tests.support.repos import Repo
from tests.support.storage import BUCKET

PAGE = (ROOT / "docs/weekly.md").read_text("utf-8")
VARIABLES = {"REPOSITORIES": "org/api org/jobs", "ISSUE": "the-issue", "GITHUB_STEP_SUMMARY": "summary.md"}
GH = """#!/bin/sh
case "$1 $2" in
  "auth setup-git") ;;
  "repo clone") git clone --quiet "$REMOTES/$3" "$4" "$6" ;;
  "issue comment") cp "$5" "$REMOTES/$3" ;;
  *) exit 1 ;;
esac
"""


def get_code_block(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", PAGE)[1]


def run_shell_steps(runner, remotes):
    path = os.pathsep.join([str(remotes), str(Path(FLEET_EXECUTABLE).parent), os.environ["PATH"]])
    environment = os.environ | VARIABLES | {"PATH": path, "REMOTES": str(remotes), "FLEET_CACHE_DIR": f"{runner}/cache"}
    for step in yaml.safe_load(get_code_block("yaml"))["jobs"]["status"]["steps"]:
        if "run" in step and step["name"] != "Install":
            subprocess.run(["bash", "-ec", step["run"]], cwd=runner, env=environment, check=True)
    return (remotes / VARIABLES["ISSUE"]).read_text("utf-8")


def test_workflow_persists_snapshots_and_posts_status_after_remote_advances(asset_server, storage_server, tmp_path):
    remotes, runner = tmp_path / "remotes", tmp_path / "runner"
    api, jobs = Repo(remotes / "org/api"), Repo(remotes / "org/jobs")
    api.commit({"a.py": "import ray"})
    jobs.commit({"b.py": "import ray", "c.py": "import ray"})
    (remotes / "gh").write_text(GH)
    (remotes / "gh").chmod(0o755)
    runner.mkdir()
    (runner / "fleet.toml").write_text(get_code_block("toml").replace("my-bucket", BUCKET) + "read_every = 720\n")
    asset_server.assets["projects/my-project"] = [
        build_node("a", build_ray_labels(), project="my-project"),
        build_node("b", IRIS_LABELS, project="my-project"),
    ]

    first = run_shell_steps(runner, remotes)
    assert "3 files still to port" in first
    assert "50.0%" in first

    jobs.commit({"c.py": ""})
    asset_server.requests.clear()
    second = run_shell_steps(runner, remotes)
    assert "2 files still to port" in second
    assert "50.0%" in second
    # The second run repeats only the provisional reads, which are under a day old.
    assert min(request.read_time for request in asset_server.requests) > datetime.now(UTC) - timedelta(hours=25)
    assert not (runner / "data").exists()
