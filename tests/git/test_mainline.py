"""First-parent history, merge attribution and commit dates."""

import pytest

import fleet
from fleet.git.timeline import NoCommitBefore
from tests.support.commands import run_fleet
from tests.support.rows import get_rows

RAY = "import ray\n"


def test_merge_is_one_mainline_commit_attributed_to_branch_author(repo):
    repo.commit({"a.py": RAY})
    repo.run_git("checkout", "-qb", "side")
    repo.commit({"a.py": ""}, author="porter")
    repo.commit({"a.py": "\n"}, author="tidy[bot]")
    repo.run_git("checkout", "-q", "main")
    repo.run_git("merge", "--no-ff", "-m", "Merge pull request #7 from side", "side")
    migration = repo.load_migration()
    assert list(migration.history["files"]) == [1, 0]
    assert migration.movements.iloc[-1][["author", "pr"]].tolist() == ["porter", 7]


def test_as_of_selects_last_commit_by_end_of_day(repo):
    first = repo.commit({"a.py": RAY}, on="2026-03-02")
    repo.commit({"a.py": ""}, on="2026-03-20")
    assert list(repo.load_migration(as_of="2026-03-19", since="2026-01-01").history["commit"]) == [first]
    early = repo.load_migration(as_of="2026-03-01")
    with pytest.warns(fleet.UnknownWarning, match="2026-03-01"):
        assert early.files.empty
    assert NoCommitBefore in {type(row.reason) for row in get_rows(early, "gaps")}
    assert "no commit on or before" in run_fleet("show", "files", "--as-of", "2026-03-01", status=2).stderr


def test_skewed_commit_date_does_not_truncate_history(repo):
    for day in ("2026-03-01", "2026-03-05", "2019-01-01", "2026-03-07"):
        repo.commit({f"m{day}.py": RAY}, on=day)
    assert list(repo.load_migration(since="2026-03-01").history["files"]) == [1, 2, 3, 4]


@pytest.mark.parametrize("skewed_date", ["2019-01-01", "2031-01-01"])
def test_skewed_commit_date_does_not_affect_other_commits(repo, skewed_date):
    for number, day in enumerate(["2026-03-01", "2026-03-05", "2026-03-10", skewed_date, "2026-03-20", "2026-03-21"]):
        repo.commit({f"m{number}.py": RAY}, on=day)
    assert [len(repo.load_migration(as_of=f"2026-03-{day}").files) for day in ("04", "09", "20")] == [1, 2, 5]
    history = repo.load_migration(since="2026-03-01").history
    assert history["date"].is_monotonic_increasing
    assert [f"{date:%m-%d}" for date in history["date"][:3]] == ["03-01", "03-05", "03-10"]
