"""Tasks, changes and dangling references filtered by assignee or area."""

import pytest

from fleet.errors import FleetError
from tests.support.stages import build_stage_toml

RAY = "import ray\n"


def test_task_deduplicates_lines(repo):
    core = RAY + "ray.get(1)\nmock.patch('ray.put')\nray.wait(mock.patch('ray.kill'))\n"
    repo.commit({"core.py": core})
    [task] = repo.load_migration().get_assignee_view("writer").list_tasks()
    assert {edit.name: edit.lines for edit in task.edits} == {
        "ray.get": [2],
        "ray.wait": [4],
        "ray": [1],
        "ray.put": [3],
    }


def test_api_assignee_selects_its_callers_and_rejects_unknown_api(repo):
    repo.commit({"a.py": RAY + "ray.get(1)\n", "b.py": RAY + "ray.put(1)\n"})
    migration = repo.load_migration()
    assert [row.path for row in migration.get_assignee_view("api:ray.get").files] == ["a.py"]
    with pytest.raises(FleetError, match=r"`ray\.gte`.*ray\.get"):
        migration.get_assignee_view("api:ray.gte")


def test_area_lists_dangling_references_regardless_of_author(repo):
    repo.commit({"old/up.py": RAY, "ops/run.sh": "python old/up.py"})
    repo.commit({"old/up.py": None}, author="remover")
    assert [row.path for row in repo.load_migration().get_assignee_view("ops").list_dangling_references()] == [
        "ops/run.sh"
    ]


def test_assignee_changes_include_files_owned_by_others(repo):
    repo.commit({"a.py": RAY, "b.py": RAY})
    repo.commit({"a.py": ""}, author="porter")
    assert [(row.kind, row.subject) for row in repo.load_migration().get_assignee_view("porter").list_changes()] == [
        ("ported", "a.py")
    ]


def test_task_lists_only_stages_blocked_by_its_file(repo):
    repo.commit({"a.py": RAY + "import ray.serve\n"})
    repo.commit({"a.py": RAY})
    migration = repo.load_migration(
        build_stage_toml("serve", "unused='ray.serve'") + build_stage_toml("all", "unused='ray'")
    )
    assert [task.stages for task in migration.get_assignee_view("writer").list_tasks()] == [["all"]]
