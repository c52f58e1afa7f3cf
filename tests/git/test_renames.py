"""Rename detection is consistent across history, checks, ownership and the gate."""

import pytest

from fleet.checks.gate import run_gate
from tests.support.repos import generate_source

RAY = "import ray\n"
STAGE = 'stages = [{id = "port", title = "Port", checks = [{unused = "ray", under = "old.py"}]}]'
LICENSE_HEADER = "".join(f"# Line {number} of the licence, which is longer than the code.\n" for number in range(30))
CASES = {
    "identical": (generate_source("a"), generate_source("a"), True),
    "edited": (generate_source("a"), generate_source("a") + "x = 1\n", True),
    "given a licence": (generate_source("a"), LICENSE_HEADER + generate_source("a"), True),
    "over a third of the code kept": (
        LICENSE_HEADER + generate_source("a"),
        LICENSE_HEADER + generate_source("a", 5) + generate_source("b", 7),
        True,
    ),
    "only the licence kept": (LICENSE_HEADER + generate_source("a"), LICENSE_HEADER + generate_source("b"), False),
    "rewritten": (generate_source("a"), generate_source("b"), False),
}


@pytest.mark.parametrize(("old", "new", "is_rename"), CASES.values(), ids=CASES)
def test_history_checks_owners_and_gate_agree_on_rename(repo, old, new, is_rename):
    base = repo.commit({"old.py": RAY + old}, author="founder", on="2026-03-01")
    repo.commit({"old.py": None, "new.py": RAY + new}, author="mover")
    migration = repo.load_migration(STAGE, since="2026-03-01")
    outcome = run_gate(migration.settings, base)
    assert sorted(migration.movements["kind"]) == ([] if is_rename else ["added", "deleted"])
    assert (migration.stages["status"].item() != "done") == is_rename
    assert ("founder" in set(migration.ownership["owner"])) == is_rename
    assert [new_use.path for new_use in outcome.new_uses] == ([] if is_rename else ["new.py"])


def test_move_with_forwarding_symlink_is_rename(repo):
    base = repo.commit({"old.py": RAY + generate_source("a")}, on="2026-03-01")
    repo.write_files({"old.py": None, "new.py": RAY + generate_source("a")})
    (repo.path / "old.py").symlink_to("new.py")
    repo.commit({})
    migration = repo.load_migration(since="2026-03-01")
    assert migration.movements.empty
    assert run_gate(migration.settings, base).new_uses == []


def test_rename_has_single_destination(repo):
    repo.commit({"old.py": RAY + generate_source("a")}, on="2026-03-01")
    repo.commit(
        {
            "old.py": None,
            "a/new.py": LICENSE_HEADER + RAY + generate_source("a"),
            "b/old.py": LICENSE_HEADER + RAY + generate_source("a"),
        }
    )
    assert repo.load_migration(since="2026-03-01").movements[["kind", "path"]].values.tolist() == [
        ["added", "a/new.py"]
    ]


def test_ownership_follows_rename_chain(repo):
    repo.commit({"0.py": RAY + generate_source("a")}, author="founder")
    for number in range(4):
        repo.commit({f"{number}.py": None, f"{number + 1}.py": RAY + generate_source("a")}, author="mover")
    assert list(repo.load_migration().ownership["owner"]) == ["founder"]


def test_file_renamed_and_corrupted_in_one_commit_is_counted(repo):
    repo.commit({"old.py": RAY + generate_source("a")}, on="2026-03-01")
    repo.commit({"old.py": None, "new.py": "import ray,\n" + generate_source("a")})
    migration = repo.load_migration(since="2026-03-01")
    assert list(migration.unread["path"]) == list(migration.files["path"]) == ["new.py"]
    assert list(migration.history["files"]) == [1, 1]
    assert migration.movements.empty


def test_shared_license_header_is_not_rename(repo):
    header = "".join(f"# Line {number} of the licence.\n" for number in range(13))
    repo.commit({"old.py": header + RAY + generate_source("old", 3)}, on="2026-03-01")
    repo.commit({"old.py": None, "new.py": header + RAY + generate_source("new", 3)})
    repo.commit({"new.py": None, "moved.py": header + RAY + generate_source("new", 4)})
    repo.commit({"moved.py": None, "other.py": header + generate_source("other", 3)})
    assert repo.run_git("log", "-M", "--diff-filter=R", "--format=%s").split() == ["Change"] * 3
    for _ in ("cold", "warm"):
        movements = repo.load_migration(since="2026-03-01").movements[["kind", "path"]].values.tolist()
        assert movements == [["added", "new.py"], ["deleted", "old.py"], ["deleted", "moved.py"]]
