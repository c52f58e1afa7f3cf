"""Stages that span multiple repositories."""

import shutil
from datetime import date

import pytest

import fleet
from fleet.checks.code_checks import RepositoryNotRead
from fleet.git.timeline import RepositoryExcluded
from tests.support.commands import map_columns, run_fleet
from tests.support.repos import Repo, generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
CODE = 'code = { targets = "ray", repos = [{ path = "api" }, { path = "jobs" }] }\n'


@pytest.fixture
def api(tmp_path):
    repository = Repo(tmp_path / "api")
    repository.commit(
        {"a.py": RAY + generate_source("a"), "old/x.sh": "", "requirements.txt": "ray\n"}, on="2026-03-02"
    )
    return repository


@pytest.fixture
def jobs(tmp_path):
    repository = Repo(tmp_path / "jobs")
    repository.commit({"a.py": RAY + generate_source("b"), "b.py": RAY}, on="2026-03-03")
    return repository


@pytest.fixture
def load_stages(tmp_path, api, jobs):
    def load_stages(*stages, **options):
        (tmp_path / "fleet.toml").write_text(CODE + "".join(stages), encoding="utf-8")
        return fleet.load(as_of="2026-03-20", **options)

    return load_stages


def test_check_aggregates_repositories_and_completes_with_last(load_stages, api, jobs):
    global_stage = build_stage_toml("all", "unused='ray'")
    assert load_stages(global_stage).checks.iloc[0][["gone", "total", "repo"]].tolist() == [0, 3, "api"]
    jobs.commit({"a.py": generate_source("b"), "b.py": ""}, on="2026-03-05")
    assert load_stages(global_stage).stages["status"][0] == "in_progress"
    last = api.commit({"a.py": generate_source("a")}, on="2026-03-09")
    assert load_stages(global_stage).stages.iloc[0][["status", "done_in", "repo"]].tolist() == ["done", last, "api"]


def test_stage_and_check_can_be_scoped_to_repository(load_stages, api):
    stages = [
        build_stage_toml("api", "unused='ray'", extra_toml="repo='api'"),
        build_stage_toml("jobs", "unused='ray', repo='jobs'", extra_toml="repo='api'\nneeds='api'"),
    ]
    assert list(load_stages(*stages).stages["status"]) == ["ready", "blocked"]
    api.commit({"a.py": generate_source("a")})
    assert list(load_stages(*stages).stages["status"]) == ["done", "ready"]
    _, row = get_rows(load_stages(*stages, repo=api.path), "stages")
    assert (row.status, row.evidence) == ("unknown", RepositoryNotRead("jobs"))


def test_check_needs_match_in_one_repository_and_access_to_all(load_stages, api, jobs):
    api.commit({"old/x.sh": None, "requirements.txt": ""})
    checks = ["paths_gone='old/'", "dependency_gone='ray'"]
    stages = [build_stage_toml("all", *checks), build_stage_toml("api", *checks, extra_toml="repo='api'")]
    assert list(load_stages(*stages).stages["status"]) == ["done", "done"]
    shutil.rmtree(jobs.path)
    stage_rows = get_rows(load_stages(*stages), "stages")
    assert [row.status for row in stage_rows] == ["unknown", "done"]
    assert (type(stage_rows[0].evidence), stage_rows[0].evidence.name) == (RepositoryExcluded, "jobs")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (build_stage_toml("b", "unused='ray'", extra_toml="repo='job'"), r"stages\[2\]\.repo"),
        (build_stage_toml("b", "unused='ray'", "unused='ray', repo='job'"), r"stages\[2\]\.checks\[2\]\.repo"),
    ],
)
def test_unknown_repository_error_names_config_key(load_stages, text, key):
    with pytest.raises(fleet.FleetError, match=f"`{key}`: `job` is no repository.*Did you mean `jobs`"):
        load_stages(build_stage_toml("a", "unused='ray'", extra_toml="needs='b'"), text)


def test_stage_files_includes_files_without_stage(load_stages, api, jobs):
    jobs.commit({"a.py": None, "c.py": RAY + generate_source("b"), "b.py": ""})
    frame = load_stages(build_stage_toml("s", "unused='ray'", extra_toml="repo='jobs'")).stage_files
    assert frame[["stage", "repo", "path", "remaining"]].fillna({"stage": "-"}).values.tolist() == [
        ["s", "jobs", "b.py", False],
        ["s", "jobs", "c.py", True],
        ["-", "api", "a.py", True],
    ]
    assert list(load_stages().stage_files["path"]) == ["a.py", "c.py"]


def test_overdue_stage_creates_action_until_done(load_stages, api):
    late = build_stage_toml(
        "late", "unused='ray'", extra_toml="repo='api'\ndue=2026-03-19\nlink='https://example.org/1'\nowner='o'"
    )
    today = build_stage_toml("today", "unused='ray'", extra_toml="due=2026-03-20")
    migration = load_stages(late, today)
    assert map_columns(migration.stages, "id", "overdue") == {"late": True, "today": False}
    assert migration.stages["link"][0] == "https://example.org/1"
    [action] = [row for row in get_rows(migration, "actions") if row.kind == "overdue"]
    assert (action.subject, action.owner, action.evidence.due) == ("late", "o", date(2026, 3, 19))
    api.commit({"a.py": generate_source("a")})
    assert "overdue" not in set(load_stages(late).actions["kind"])


def test_gate_checks_repository_of_working_directory(load_stages, tmp_path, api, jobs):
    api.commit({"requirements.txt": ""})
    load_stages(build_stage_toml("s", "dependency_gone='ray'", extra_toml="repo='api'"))
    for checkout in (api, jobs):
        checkout.write_files({"requirements.txt": "ray\n", f"{checkout.path.name}.py": RAY})
    config = ("--config", tmp_path / "fleet.toml")

    def list_locations(directory):
        lines = run_fleet("check", *config, cwd=directory, status=1).stdout.splitlines()
        return [line.partition(": ")[0] for line in lines]

    assert list_locations(api.path / "old") == ["api.py:1", "requirements.txt:1"]
    assert list_locations(jobs.path) == ["jobs.py:1"]
    assert "inside one of api, jobs" in run_fleet("check", status=2).stderr
