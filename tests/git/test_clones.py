"""Shallow, partial, bare, corrupt and invalid repositories."""

import json
import os
import shutil
from pathlib import Path

import pytest

import fleet
from fleet.code.owners.ranking import RenamesNotInClone
from fleet.git.repository import VersionNotInClone
from fleet.git.timeline import ShallowClone
from tests.support.commands import map_columns, run_fleet, run_fleet_subprocess, show_frame
from tests.support.repos import generate_source
from tests.support.rows import get_rows

RAY = "import ray\n"


def test_cache_stays_valid_when_clone_depth_changes(repo):
    for number in range(4):
        repo.commit({f"{number}.py": RAY})
    clone, day = repo.clone("clone"), repo.day
    for fetch, files in [("--prune", [1, 2, 3, 4]), ("--depth=2", [3, 4]), ("--unshallow", [1, 2, 3, 4])]:
        repo.run_git("-C", clone, "fetch", "-q", fetch)
        assert list(fleet.load(repo=clone, targets="ray", as_of=day).frame("history")["files"]) == files


def test_bare_clone_and_worktree_give_same_files_without_modification(repo, tmp_path):
    repo.write_files({"a.py": RAY})
    (repo.path / "link.py").symlink_to("import ray")
    head = repo.commit({})
    repo.run_git("update-index", "--add", "--cacheinfo", f"160000,{head},module.py")
    repo.run_git("commit", "-qm", "Add a submodule")
    repo.run_git("worktree", "add", "-q", "--detach", tmp_path / "a linked tree")
    repo.write_files({"uncommitted.py": RAY, ".mailmap": "other <writer@example.invalid>\n"})
    index = (repo.path / ".git/index").read_bytes()
    for path in (repo.path, repo.clone("bare", "--bare"), tmp_path / "a linked tree"):
        assert map_columns(fleet.load(repo=path, targets="ray").files, "path", "owner") == {"a.py": "writer"}
    assert (repo.path / ".git/index").read_bytes() == index


@pytest.mark.parametrize(
    ("option", "ownership_reason", "gap_reason", "fix"),
    [
        ("--depth=1", ShallowClone, ShallowClone, "--unshallow"),
        ("--filter=blob:none", RenamesNotInClone, VersionNotInClone, "--filter"),
    ],
)
def test_shallow_or_partial_clone_lists_files_and_reports_missing_history(
    repo, option, ownership_reason, gap_reason, fix
):
    repo.commit({"a.py": RAY + generate_source("first")})
    repo.commit({"a.py": RAY, "b.py": RAY}, author="latecomer")
    migration = fleet.load(repo=repo.clone("cut", option), targets="ray", as_of=repo.day)
    assert map_columns(migration.files, "path", "owner") == {"a.py": "(unknown)", "b.py": "(unknown)"}
    assert type(get_rows(migration, "ownership")[0].evidence) is ownership_reason
    with pytest.warns(fleet.UnknownWarning, match=fix):
        assert migration.history["added"].sum() == 0
    assert gap_reason in {type(row.reason) for row in get_rows(migration, "gaps")}


def test_missing_binary_blobs_do_not_affect_results(repo):
    first = repo.commit({"a.py": RAY + generate_source("a"), "weights.bin": os.urandom(999)})
    repo.commit(
        {"a.py": None, "b.py": RAY + generate_source("a") + "x = 1\n", "weights.bin": None, "w2.bin": os.urandom(999)}
    )
    for name in (f"{first}:weights.bin", "HEAD:w2.bin"):
        blob = repo.run_git("rev-parse", name)
        (repo.path / ".git/objects" / blob[:2] / blob[2:]).unlink()
    migration = repo.load_migration()
    assert list(migration.history["removed"]) == [0, 0]
    assert get_rows(migration, "ownership")[0].evidence.commit_count == 2
    assert migration.unread.empty


def test_git_failure_raises_instead_of_returning_partial_history(repo):
    commits = [repo.commit({f"m{number}.py": RAY}) for number in range(4)]
    (repo.path / ".git/objects" / commits[1][:2] / commits[1][2:]).unlink()
    with pytest.raises(fleet.FleetError, match="git failed"):
        repo.load_migration().frame("history")


def test_user_git_config_and_environment_do_not_affect_results(repo, tmp_path):
    repo.commit({"café x.py": RAY + generate_source("a")}, author="écrivain")
    repo.commit({"café x.py": None, "thé.py": RAY + generate_source("a")})
    repo.write_config()
    Path("gitconfig").write_text(
        "[color]\nui=always\n[log]\nshowSignature=true\nfollow=true\nshowRoot=false\n[core]\nquotePath=true\nabbrev=5\n"
        "[diff]\nrenames=copies\nrenameLimit=1\nnoprefix=true\n[format]\npretty=oneline\n[i18n]\nlogOutputEncoding=latin1\n"
    )
    unusual_environment = {
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
        "GIT_DIR": "/nowhere",
        "TZ": "Asia/Tokyo",
        "LC_ALL": "C",
    }
    for frame in ("history", "ownership"):
        process = run_fleet_subprocess(
            "show", frame, "--format", "json", FLEET_CACHE_DIR=str(tmp_path / "cold"), **unusual_environment
        )
        assert json.loads(process.stdout) == show_frame(frame)
    assert show_frame("files")[0]["owner"] == "écrivain"


def test_invalid_repository_error_names_cause(repo, tmp_path):
    def get_error_output(*arguments, **variables):
        return run_fleet("show", "files", "--target", "ray", *arguments, status=2, **variables).stderr

    assert "has no commits" in get_error_output("--repo", repo.path)
    repo.commit({"pkg/a.py": RAY})
    assert "begins with a dash" in get_error_output("--repo", repo.path, "--rev=--output=x")
    assert "has no commit `nope`" in get_error_output("--repo", repo.path, "--rev", "nope")
    assert "Give the repository's root" in get_error_output("--repo", repo.path / "pkg")
    assert "no repository at" in get_error_output("--repo", "missing")
    assert "git is not on PATH" in get_error_output("--repo", repo.path, PATH=str(tmp_path))
    shutil.rmtree(repo.path / ".git")
    assert "not a git repository" in get_error_output("--repo", repo.path, GIT_CEILING_DIRECTORIES=str(tmp_path))


def test_shallow_clone_makes_change_frames_unknown(repo):
    repo.commit({"old.py": RAY, "run.sh": "python old.py"})
    repo.commit({"old.py": None})
    migration = repo.load_migration(repo=repo.clone("cut", "--depth=1"))
    assert all("shallow" in migration.why_unknown(name) for name in ("changes", "dangling", "movements"))
