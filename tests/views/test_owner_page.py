"""The report page filtered to one person, team or area."""

from pathlib import Path

import pytest

import fleet
from fleet import views
from fleet.views.cards import render_cards
from fleet.views.tabs import build_action_frame
from tests.support.stages import build_stage_toml

RAY = "import ray\n"


@pytest.fixture
def migration(repo):
    repo.commit({"CODEOWNERS": "/core/ @org/core\n", "core/a.py": RAY, "core/b.py": RAY}, author="first")
    repo.commit({"tools/c.py": RAY}, author="second")
    return repo.load_migration("cloud.enabled = false")


@pytest.mark.parametrize(
    ("owner", "subjects"), [("second", {"tools/c.py"}), ("tools", {"tools/c.py"}), ("@org/core", {"2 files"})]
)
def test_owner_actions_keep_their_subjects(migration, owner, subjects):
    assert {subject.text for subject in build_action_frame(migration, owner)["subject"]} == subjects


@pytest.mark.parametrize(("owner", "files"), [("second", 1), ("@org/core", 2), ("core", 2)])
def test_owner_card_counts_owner_files(migration, owner, files):
    assert f"{files} to port · the whole team has 3" in render_cards(migration, owner).body


def test_owner_card_is_omitted_without_repository():
    Path("fleet.toml").write_text(build_stage_toml("a", "sign_off = 'Agreed'", extra_toml="owner = 'lead'"))
    assert "Files left for lead" not in render_cards(fleet.load(), "lead").body


def test_zero_files_message_is_qualified_when_files_are_unreadable(repo):
    repo.commit({"a.py": RAY}, author="first")
    repo.commit({"b.ipynb": '{"cells": import ray'}, author="second")
    assert (
        "No file is left, for second, as far as the inputs show."
        in next(views.code(repo.load_migration(), "second")).body
    )


def test_area_gets_support_dependency_actions_only_for_its_files(repo):
    repo.commit({"glue.py": RAY, "one/job.py": "import glue", "two/job.py": "import glue"})
    migration = repo.load_migration(code='targets = "ray", support = "glue.py"')
    for area in ("one", "two"):
        actions = views.narrow(migration, "actions", area).query("kind == 'reaches_support'")
        assert list(actions["path"]) == [f"{area}/job.py"]
