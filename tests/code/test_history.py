"""File counts and transitions per commit."""

import gc
import random

import pytest

from fleet.git.client import MAX_FILE_BYTES
from tests.support.answers import CODE_ONLY_CONFIG, get_system_answer, select_columns
from tests.support.commands import map_columns
from tests.support.repos import generate_source
from tests.support.stages import build_stage_toml

RAY = "import ray\n"


def test_files_have_role_and_area(repo):
    paths = ["pkg/a/x.py", "café x.py", "tests/helper.py", "pkg/x_test.py", "ops/up.py", "vendor/v.py", "qa/smoke.py"]
    repo.commit(dict.fromkeys(paths, RAY))
    migration = repo.load_migration(
        code='targets="ray", support="ops/**", exclude="vendor/", tests="qa/", areas={Core="pkg/**"}'
    )
    assert map_columns(migration.files, "path", "role") == {
        "pkg/a/x.py": "workload",
        "café x.py": "workload",
        "ops/up.py": "support",
        "tests/helper.py": "test",
        "pkg/x_test.py": "test",
        "qa/smoke.py": "test",
    }
    assert map_columns(migration.area_history, "area", "files")["Core"] == 2


def test_transitions_distinguish_port_deletion_and_rename(repo):
    repo.commit({f"{name}.py": RAY + generate_source(name) for name in "abcd"}, on="2026-03-01")
    repo.commit({"a.py": None, "moved/a.py": RAY + generate_source("a")})
    porting_commit = repo.commit({"b.py": generate_source("b"), "e.py": RAY}, "Port b (#10) (#12)", author="porter")
    repo.commit({"c.py": None, "d.py": None, "new/d.py": generate_source("d")})
    migration = repo.load_migration(since="2026-03-01")
    assert migration.history[["files", "added", "removed"]].values.tolist() == [
        [4, 0, 0],
        [4, 0, 0],
        [4, 1, 1],
        [2, 0, 2],
    ]
    assert map_columns(migration.movements, "path", "kind") == {
        "e.py": "added",
        "b.py": "ported",
        "c.py": "deleted",
        "d.py": "ported",
    }
    assert migration.movements.query("path == 'b.py'")[["commit", "pr", "author"]].values.tolist() == [
        [porting_commit, 12, "porter"]
    ]


def test_gc_threshold_is_restored(repo):
    repo.commit({"a.py": RAY})
    before, migration = gc.get_threshold(), repo.load_migration()
    assert (len(migration.files), len(migration.frame("nodes")), gc.get_threshold()) == (1, 0, before)


@pytest.mark.parametrize("seed", range(4))
def test_history_matches_scan_at_every_commit(repo, seed):
    rng, tree = random.Random(seed), {}
    names = ["a.py", "b.py", "t/test_c.py", "ray/d.py", "tool", "e.txt"]
    texts = [RAY, "", "#!/usr/bin/python\n" + RAY, "# import ray\n", '"""\n' + RAY, "def f():\n import ray\n"]
    for _ in range(14):
        edit = {name: rng.choice(texts) + generate_source(name[0]) for name in rng.sample(names, 2)}
        if tree and rng.random() < 0.5:
            removed_path = rng.choice(sorted(tree))
            edit |= {rng.choice(names): tree[removed_path], removed_path: None}
        repo.commit(edit, on=f"2026-03-{rng.randint(1, 28):02}")
        tree = {name: text for name, text in (tree | edit).items() if text is not None}
    history = repo.load_migration(rev="HEAD", since="2026-01-01").history
    assert len(history) == 14
    assert list(history["files"]) == list((history["added"] - history["removed"]).cumsum())
    for row in history.itertuples():
        migration = repo.load_migration(rev=row.commit)
        assert len(migration.files) == row.files == migration.owners["files"].sum()
        assert migration.owners[["workload", "support", "test"]].sum().tolist() == [row.workload, row.support, row.test]


def test_unreadable_file_is_listed_and_does_not_reduce_count(repo):
    repo.commit({"a.py": RAY, "big.py": RAY})
    repo.commit({"a.py": RAY.encode("utf-16"), "big.py": "#" * (MAX_FILE_BYTES + 1), "blob": b"\0\1", "c.py": RAY})
    repo.commit({})
    for since in ("2026-01-01", repo.day):
        migration = repo.load_migration('[[stages]]\nid=1\ntitle="t"\nchecks=[{unused="ray"}]', since=since)
        assert migration.history["files"].iloc[-1] == len(migration.files) == 3
        assert migration.history["removed"].sum() == 0
        assert migration.checks["passed"].tolist() == [False]
    assert "32 MiB" in map_columns(migration.unread, "path", "reason")["big.py"]
    assert list(migration.unread["path"]) == ["a.py", "big.py"]


def test_moving_unreadable_file_is_not_port(repo):
    repo.commit({"a.py": RAY})
    repo.commit({"a.py": RAY.encode("utf-16")})
    repo.commit({"a.py": None, "b.py": RAY.encode("utf-16")})
    assert (list(repo.load_migration().history["files"]), list(repo.load_migration().files["path"])) == (
        [1, 1, 1],
        ["b.py"],
    )


@pytest.mark.parametrize("first_line", ["from compat import ray", "from compat import *", "ray = backend()"])
def test_rebinding_target_name_is_not_port(repo, first_line):
    repo.commit({"job.py": "import ray\nray.get(x)\n", "optics.py": "def hit(ray):\n    return ray.origin\n"})
    repo.commit({"job.py": f"{first_line}\nray.get(x)\n"})
    migration = repo.load_migration(CODE_ONLY_CONFIG + build_stage_toml("s", 'unused = "ray"'))
    assert (get_system_answer(migration), migration.stages["status"][0], migration.movements["kind"].iloc[-1]) == (
        "unknown",
        "unknown",
        "unsettled",
    )
    assert select_columns(migration.residue.query("loose"), "path", "line") == [("job.py", 2)]


def test_file_split_is_not_new_use(repo):
    repo.commit({"a.py": f"import ray\n{generate_source(1)}{generate_source(2)}"}, on="2026-01-01")
    repo.commit(
        {"a.py": None, "b.py": f"import ray\n{generate_source(1)}", "c.py": f"import ray\n{generate_source(2)}"},
        on="2026-03-01",
    )
    migration = repo.load_migration()
    assert (list(migration.movements["kind"]), list(migration.changes["kind"])) == (["added", "split"], ["split"])
    assert select_columns(migration.history, "files", "added", "removed") == [(1, 1, 0), (2, 1, 0)]
