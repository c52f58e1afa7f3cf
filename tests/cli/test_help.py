"""The CLI's help output."""

import os
import re
import shlex
from pathlib import Path

import pytest
import typer.main

from fleet.cli.commands import app
from fleet.migration import Frame
from tests.support.cloud import build_node, build_ray_labels
from tests.support.commands import run_fleet
from tests.support.repos import Repo


def invoke_cli(*arguments):
    return run_fleet(*arguments).stdout


def test_show_lists_frames_by_topic_and_describes_columns():
    parts = [part.splitlines() for part in invoke_cli("show").split("\n\n")[:-1]]
    topics_by_frame = {line.split()[0]: heading for heading, *lines in parts for line in lines}
    assert topics_by_frame == {name: f"{frame.topic}:" for name, frame in Frame.REGISTRY.items()}
    assert re.search(r"(?m)^workload +Those to port\.$", invoke_cli("show", "owners", "--columns"))


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_example_of_each_command_succeeds(command, asset_server, tmp_path, monkeypatch):
    source = Repo(tmp_path / "marin")
    source.commit({"a.py": "import ray", "scripts/ray/up.sh": "true", "lib/launch.py": "x = 1"})
    monkeypatch.chdir(source.clone("work"))
    if command != "init":
        Path("fleet.toml").write_text('code = { repo = ".", targets = "ray" }\ncloud.read_every = 1440')
    asset_server.assets["projects/my-project"] = [build_node("a", build_ray_labels(), project="my-project")]
    # JupyterLab itself is started in test_lab_in_browser.
    monkeypatch.setattr(os, "execve", lambda *_: None)
    [example] = re.findall(rf"Example: fleet ({command} .*)\n\n", invoke_cli(command, "--help"))
    invoke_cli(*shlex.split(example))
