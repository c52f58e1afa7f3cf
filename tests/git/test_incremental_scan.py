"""Cached scans read only new blobs and return the same results."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet.code.owners.contributors import CommitGraph
from fleet.code.owners.file_history import read_file_histories
from fleet.config.code import CodeConfig
from fleet.git.client import Git
from fleet.git.repository import Repository
from fleet.git.timeline import find_commit
from tests.support.repos import generate_source

RAY = "import ray\n"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def open_commit_graph(repo):
    git = Git(repo.path)
    return CommitGraph(Repository(git, CodeConfig(targets=["ray"]), find_commit(git, None)))


def test_cached_file_history_reads_only_new_commits(repo):
    repo.commit({"a.py": "a = 1", "b.py": "b = 1"}, "First")
    for path in ("a.py", "b.py"):
        read_file_histories(open_commit_graph(repo), [path])
    repo.commit({"b.py": "b = 2"}, "Second")
    ancestry, range_starts = open_commit_graph(repo), []
    read = ancestry.get_range
    ancestry.get_range = lambda tip, after=None: range_starts.append(after) or read(tip, after)
    histories = read_file_histories(ancestry, ["a.py"]) | read_file_histories(ancestry, ["b.py"])
    assert {path: [edit.commit.subject for edit in edits] for path, edits in histories.items()} == {
        "a.py": ["First"],
        "b.py": ["Second", "First"],
    }
    assert None not in range_starts


def test_concurrent_corrupt_or_unwritable_cache_does_not_change_results(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    repo.commit({"a.py": RAY, "b.py": "import six\n"})
    repo.commit({"c.py": RAY})
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(
                pool.map(lambda migration: list(migration.history["files"]), [repo.load_migration() for _ in range(4)])
            )
            == [[1, 2]] * 4
        )
    assert list(repo.load_migration(targets="six").history["files"]) == [1, 1]
    for corrupt in (lambda data: data[:-9], lambda data: data[:30] + b"x" + data[31:], lambda data: b""):
        for path in (tmp_path / "cache").rglob("*.gz"):
            path.write_bytes(corrupt(path.read_bytes()))
        assert list(repo.load_migration().history["files"]) == [1, 2]
    repo.run_git("reset", "-q", "--hard", "HEAD~")
    repo.commit({"a.py": None})
    assert list(repo.load_migration().history["files"]) == [1, 0]
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "fleet.toml" / "cannot be a folder"))
    assert list(repo.load_migration().history["files"]) == [1, 0]


def test_cached_history_reads_only_new_commits(repo):
    first = repo.commit({"a.py": RAY + generate_source("old")})
    repo.commit({"a.py": RAY})
    assert len(repo.load_migration().history) == 2
    blob = repo.run_git("rev-parse", f"{first}:a.py")
    (repo.path / ".git/objects" / blob[:2] / blob[2:]).unlink()
    repo.commit({"b.py": RAY})
    assert repo.load_migration().history[["files", "unread"]].values.tolist() == [[1, 0], [1, 0], [2, 0]]


PLAN = """
[[stages]]
id = "port"
title = "Port"
checks = [{ unused = "ray", under = "jobs/**" }, { text_gone = "TERM", under = "docs/**" }]

[[stages]]
id = "delete"
title = "Delete"
checks = [{ paths_gone = "tools/**" }, { nothing_dangling = true }]
"""


def test_cache_changes_no_frame_after_new_commits_force_push_or_config_edit(repo, tmp_path, monkeypatch):
    def assert_warm_equals_cold(label, term="launch", code='targets = "ray", support = "tools/**"'):
        """Return whether each check passes."""
        results = []
        for directory in ("cache", label):
            monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / directory))
            m = repo.load_migration(PLAN.replace("TERM", term), code)
            results.append({name: m.frame(name).to_csv() for name in ("history", "stages", "checks", "dangling")})
        assert results[0] == results[1]
        return list(m.frame("checks")["passed"])

    sources = {
        path: RAY + generate_source(index) for index, path in enumerate(["jobs/a.py", "tools/x.py", "tools/y.py"])
    }
    repo.commit(sources | {"docs/a.md": "launch and submit", "run.sh": "python tools/y.py"})
    repo.commit({"tools/x.py": None})
    assert assert_warm_equals_cold("first") == [False, False, False, True]
    repo.commit({"jobs/a.py": None, "moved/a.py": sources["jobs/a.py"], "tools/y.py": None, "docs/a.md": "submit"})
    assert assert_warm_equals_cold("next-week") == [False, True, True, False]
    repo.run_git("reset", "-q", "--hard", "HEAD~")
    repo.commit({"jobs/a.py": generate_source(0), "docs/a.md": "submit"})
    assert assert_warm_equals_cold("force-push") == [True, True, False, True]
    assert assert_warm_equals_cold("check-edit", term="submit") == [True, False, False, True]
    excluding = 'targets = "ray", support = "tools/**", exclude = "docs/**"'
    assert assert_warm_equals_cold("exclusion", term="submit", code=excluding)[1] is not False


def test_report_on_earlier_commit_keeps_the_owner_checkpoint(repo):
    first = repo.commit({"a.py": RAY}, author="dev-a")
    second = repo.commit({"a.py": RAY + generate_source(1)}, author="dev-b")
    for rev in (second, first):
        assert len(repo.load_migration(rev=rev).owners) == 1
    repo.commit({"b.py": RAY})
    with open_commit_graph(repo).open_checkpoint("edits") as (state, new_range):
        assert (list(state), new_range.base) == (["a.py"], second)
