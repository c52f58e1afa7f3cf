"""The base commit and the change set that `fleet check` compares."""

import subprocess

import pytest

from fleet.api import load_settings
from fleet.checks.gate import run_gate
from fleet.config.options import Options
from fleet.errors import FleetError
from tests.support.commands import FLEET_EXECUTABLE, run_fleet
from tests.support.gate import evaluate_gate
from tests.support.repos import generate_source

RAY = "import ray\n"
A = RAY + generate_source("a")


def list_new_uses(repo, **options):
    return [new_use.path for new_use in evaluate_gate(repo, **options).new_uses]


@pytest.fixture
def feature_branch(repo):
    repo.commit(
        {"old.py": RAY + generate_source("old"), "clean.py": generate_source("clean"), ".gitignore": "build/\n"}
    )
    repo.commit({"README.md": ""})
    repo.run_git("checkout", "-qb", "work")
    repo.write_config(code='targets=["ray", "six"], exclude="vendor/"')
    return repo


@pytest.mark.parametrize("untracked_files", [{}, {"build.log": "written by CI"}])
def test_push_to_main_is_compared_with_parent_commit(repo, untracked_files):
    parent = repo.commit({"a.py": ""})
    repo.commit({"a.py": RAY})
    clone = repo.clone("ci")
    for name, text in untracked_files.items():
        (clone / name).write_text(text)
    process = run_fleet("check", "--target", "ray", "--base", "origin/main", cwd=clone, status=1)
    assert process.stdout.startswith("a.py:1")
    assert f"parent ({parent[:8]})" in process.stderr


def test_clone_of_feature_branch_is_compared_with_main(repo):
    repo.commit({"a.py": ""})
    repo.run_git("checkout", "-qb", "feature")
    repo.commit({"a.py": RAY})
    repo.commit({"b.py": ""})
    process = run_fleet("check", "--target", "ray", cwd=repo.clone("ci"), status=1)
    assert "merge base with origin/main" in process.stderr


def test_single_commit_clone_has_no_base(repo):
    repo.commit({"a.py": ""})
    repo.commit({"a.py": RAY})
    process = run_fleet("check", "--target", "ray", cwd=repo.clone("ci", "--depth=1"), status=2)
    assert "nothing to compare" in process.stderr


def test_staged_mode_reads_index_without_modifying_repository(repo):
    repo.write_files({"a.py": generate_source("a"), "scratch.py": RAY})
    repo.run_git("add", "a.py")
    assert evaluate_gate(repo, staged=True).is_passing
    repo.run_git("commit", "-qm", "First")
    repo.write_files({"a.py": A})
    repo.run_git("add", "a.py")
    repo.write_files({"a.py": generate_source("a")})
    files = {path: path.read_bytes() for path in repo.path.rglob("*") if path.is_file()}
    assert list_new_uses(repo, staged=True) == ["a.py"]
    assert list_new_uses(repo) == ["scratch.py"]
    assert {path: path.read_bytes() for path in repo.path.rglob("*") if path.is_file()} == files


@pytest.mark.parametrize("arguments", [["-a"], ["a.py"]])
def test_pre_commit_hook_checks_committed_content(repo, arguments):
    repo.commit({"a.py": generate_source("a")})
    hook = repo.path / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\nexec '{FLEET_EXECUTABLE}' check --staged --target ray\n")
    hook.chmod(0o755)
    repo.write_files({"a.py": A})
    with pytest.raises(subprocess.CalledProcessError) as raised:
        repo.run_git("commit", "-m", "Relapse", *arguments)
    assert "a.py:1: now imports `ray`" in raised.value.stderr
    repo.write_files({"a.py": generate_source("b"), "scratch.py": RAY})
    repo.run_git("commit", "-m", "Harmless", *arguments)
    assert repo.run_git("log", "-1", "--format=%s") == "Harmless"


def test_use_removed_on_main_after_branch_point_is_not_new(feature_branch):
    feature_branch.run_git("checkout", "-q", "main")
    feature_branch.commit({"old.py": ""})
    feature_branch.run_git("checkout", "-q", "work")
    assert "No new uses" in run_fleet("check", "--base", "main").stderr
    assert "no commit `nope`" in run_fleet("check", "--base", "nope", status=2).stderr


def test_new_use_outside_sparse_checkout_fails(feature_branch):
    feature_branch.commit({"far/a.py": RAY})
    feature_branch.run_git("sparse-checkout", "set", "near")
    assert run_fleet("check", status=1).stdout.startswith("far/a.py:1")


def test_use_merged_from_main_is_not_new(feature_branch):
    feature_branch.commit({"mine.py": ""})
    feature_branch.run_git("checkout", "-q", "main")
    feature_branch.commit({"theirs.py": RAY})
    feature_branch.run_git("checkout", "-q", "work")
    feature_branch.run_git("merge", "--no-commit", "main")
    assert run_fleet("check").stdout == ""


def test_shallow_clone_with_untracked_file_has_no_base(repo):
    repo.commit({"a.py": ""})
    repo.commit({"a.py": RAY})
    clone = repo.clone("shallow", "--depth=1")
    (clone / "build.log").write_text("written by the job")
    with pytest.raises(FleetError, match="nothing to compare"):
        run_gate(load_settings(Options(repo=clone, targets="ray")))


def test_empty_index_falls_back_to_branch_diff(repo):
    repo.commit({"a.py": RAY})
    repo.run_git("checkout", "-qb", "work")
    repo.commit({"b.py": RAY})
    repo.commit({"README.md": ""})
    assert [new_use.path for new_use in evaluate_gate(repo, staged=True).new_uses] == ["b.py"]


def test_checkout_is_matched_to_configured_repository_by_name(repo, tmp_path, monkeypatch):
    repo.commit({"a.py": RAY})
    config = tmp_path / "fleet.toml"
    config.write_text("code = { targets = 'ray', repos = [{ path = 'far/api' }, { path = 'far/repo' }] }")
    monkeypatch.chdir(repo.path)
    assert run_gate(load_settings(Options(config=config))).repo == "repo"
