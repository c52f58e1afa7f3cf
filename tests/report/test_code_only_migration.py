"""A migration without cloud configuration or data reports only on code."""

import json
import re
from pathlib import Path

import pytest

from fleet.frames import format_csv
from fleet.migration import Frame
from tests.support.cloud import IRIS_LABELS, build_node, save_listing, store_listing
from tests.support.commands import run_fleet
from tests.support.pages import read_report_files

CLOUD_TERMS = re.compile(r".{0,60}(?:\bray\b|\biris\b|\btpus?\b|snapshot|switch\w* (?:it )?off).{0,60}", re.IGNORECASE)


@pytest.fixture
def completed_repo(repo):
    repo.commit({"app/a.py": "import six\n", "requirements.txt": "six\n"})
    repo.commit({"app/a.py": "", "requirements.txt": ""}, "Drop six")
    return repo


def test_code_only_outputs_contain_no_cloud_terms(completed_repo):
    result = run_fleet("init", "--repo", completed_repo.path, "--target", "six")
    outputs = {"init": result.stdout + result.stderr, "fleet.toml": Path("fleet.toml").read_text("utf-8")}
    result = run_fleet("report", "--as-of", completed_repo.day)
    outputs |= {"report": result.stdout + result.stderr} | read_report_files(Path("reports"))
    migration = completed_repo.load_migration(code='targets = "six"')
    outputs |= {
        name: format_csv(migration.frame(name)).partition("\n")[2] + " ".join(migration.list_caveats(name))
        for name in Frame.REGISTRY
    }
    outputs["card"] = migration._repr_html_()
    assert {name: matches for name, text in outputs.items() if (matches := CLOUD_TERMS.findall(text))} == {}
    [verdict] = json.loads(outputs[f"weekly-{completed_repo.day}.json"])["verdict"]
    assert (verdict["subject"], verdict["answer"]) == ("six", "yes")
    for suffix in ("md", "html"):
        assert "The code is clear of six" in outputs[f"weekly-{completed_repo.day}.{suffix}"]


@pytest.mark.parametrize(
    ("config", "targets", "has_cloud"),
    [
        ("", "six", False),
        ("", "ray.tune", False),
        ("", "ray", True),
        ("cloud.enabled = false", "ray", False),
        ("cloud.enabled = true", "six", True),
        ('cloud.scopes = "lab"', "six", True),
        ('cloud = { scopes = "lab", enabled = false }', "six", False),
        ('stages = [{ id = "a", title = "A", checks = [{ floor_at_most = 0 }] }]', "six", True),
    ],
)
def test_config_determines_has_cloud(completed_repo, config, targets, has_cloud):
    assert completed_repo.load_migration(config, targets=targets).settings.has_cloud is has_cloud


def test_inventory_or_snapshot_enables_cloud(completed_repo):
    assert completed_repo.load_migration(
        targets="six", inventory=save_listing([build_node("a", IRIS_LABELS)])
    ).settings.has_cloud
    store_listing("2026-03-01", [build_node("a", IRIS_LABELS)])
    assert completed_repo.load_migration(targets="six").settings.has_cloud
