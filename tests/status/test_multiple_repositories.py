"""Frames and verdicts aggregated over multiple repositories."""

import random
from pathlib import Path

import pytest

import fleet
from fleet.code.codebase import NotCloned
from fleet.code.frames.verdict import WorkloadRemains
from fleet.git.timeline import InRepository, RepositoryExcluded, StaleClone
from tests.support.commands import map_columns, run_fleet, show_frame
from tests.support.repos import Repo
from tests.support.rows import get_rows

RAY = "import ray\n"
CONFIG = """
started = 2026-03-01
cloud.enabled = false
[code]
targets = ["ray", "six"]
repos = [{ path = "api", support = "old/" }, { path = "jobs", name = "batch" }]
"""


@pytest.fixture
def repositories(tmp_path):
    api, jobs = Repo(tmp_path / "api"), Repo(tmp_path / "jobs")
    api.commit({"a.py": RAY, "old/b.py": RAY}, on="2026-02-01")
    jobs.commit({"a.py": "import six", "old/b.py": RAY}, on="2026-02-20")
    Path("fleet.toml").write_text(CONFIG)
    return api, jobs


def load_migration(day="2026-03-10"):
    return fleet.load(as_of=day)


def test_files_use_per_repository_config(repositories):
    migration = load_migration()
    assert sorted(migration.files[["repo", "path", "role"]].values.tolist()) == [
        ["api", "a.py", "workload"],
        ["api", "old/b.py", "support"],
        ["batch", "a.py", "workload"],
        ["batch", "old/b.py", "workload"],
    ]
    assert migration.owners[["owner", "files", "repo"]].values.tolist() == [["writer", 4, "api, batch"]]
    assert get_rows(migration, "verdict")[0].reasons.reasons == (WorkloadRemains(3),)


def test_verdict_requires_all_repositories_to_be_migrated(repositories):
    api, jobs = repositories
    api.commit({"a.py": ""}, on="2026-03-04")
    jobs.commit({"a.py": "", "old/b.py": ""}, on="2026-03-06")
    assert [load_migration(day).verdict["answer"][0] for day in ("2026-03-05", "2026-03-06")] == ["no", "yes"]
    assert load_migration().history[["repo", "files"]].values.tolist() == [["batch", 4], ["api", 3], ["batch", 1]]


@pytest.mark.parametrize("seed", range(3))
def test_daily_total_equals_sum_of_repositories(repositories, seed):
    rng = random.Random(seed)
    for day in range(2, 12):
        edit = {f"m{rng.randrange(3)}.py": rng.choice([RAY, ""])}
        rng.choice(repositories).commit(edit, on=f"2026-03-{day:02}")
    for row in load_migration("2026-03-12").history[1:].itertuples():
        separate_files = [fleet.load(repo=repo.path, as_of=row.date.date()).files for repo in repositories]
        assert row.files == sum(map(len, separate_files))


def test_missing_repository_is_reported_as_gap(repositories):
    api, jobs = repositories
    api.commit({"a.py": "import six"}, on="2026-03-03")
    api.commit({"a.py": ""})
    jobs.path.rename("elsewhere")
    migration = load_migration()
    assert migration.verdict["answer"][0] == "unknown"
    [gap] = [row.reason for row in get_rows(migration, "gaps") if row.kind == "left_out"]
    assert (type(gap), gap.name, type(gap.reason), gap.reason.key) == (
        RepositoryExcluded,
        "batch",
        NotCloned,
        "code.repos[2].path",
    )
    assert gap in get_rows(migration, "verdict")[0].reasons.reasons
    assert map_columns(migration.figures, "figure", "text")["files"] == "≥ 0"
    assert migration.deletions["safe"].isna().all()
    with pytest.warns(fleet.UnknownWarning, match="batch"):
        assert len(migration.files) == 1


def test_stale_clone_creates_fetch_action(repositories):
    api, jobs = repositories
    api.commit({}, on="2026-07-01")
    jobs.commit({}, on="2026-03-05")
    migration = load_migration("2026-06-01")
    assert map_columns(migration.inputs, "repo", "stale") == {"api": False, "batch": True}
    assert [row.evidence for row in get_rows(migration, "actions") if row.kind == "evidence"] == [
        InRepository("batch", StaleClone(88))
    ]


def test_repeated_repo_option_is_used_by_show_and_init(repositories, tmp_path):
    Path("fleet.toml").unlink()
    fork = Repo(tmp_path / "fork/api")
    fork.commit({"c.py": RAY})
    options = "--repo", "api", "--repo", "./api/", "--repo", fork.path, "--target", "ray"
    names = [f"{tmp_path.name}/api", f"{tmp_path.name}/api", "fork/api"]
    assert sorted(row["repo"] for row in show_frame("files", *options)) == sorted(names)
    run_fleet("init", *options)
    assert sorted(load_migration().files["repo"]) == sorted(names)


def test_links_use_remote_of_each_repository(repositories):
    for repo in repositories:
        repo.run_git("remote", "add", "origin", f"git@github.com:org/{repo.path.name}.git")
    migration = load_migration()
    for name, project in (("api", "api"), ("batch", "jobs")):
        table = fleet.views.table(migration, migration.files[migration.files["repo"] == name], "Files", "path").body
        assert table.count(f"https://github.com/org/{project}/blob/") == 2


@pytest.mark.parametrize(
    ("repos", "message"),
    [
        ('{ path = "api" }, { path = "jobs", name = "api" }', "`code.repos[2].name` repeats `api`"),
        ('{ path = "api" }, { path = "./api", name = "again" }', "`code.repos[2].path` repeats"),
        ('{ path = "api" }, { path = "api/old" }', "`code.repos[2].path`: "),
        ('{ path = "none" }, { path = "neither" }', "`code.repos[1].path`: There is no repository"),
    ],
)
def test_invalid_repository_entry_error_names_config_key(repositories, repos, message):
    Path("fleet.toml").write_text(f'code = {{ targets = "ray", repos = [{repos}] }}')
    with pytest.raises(fleet.FleetError) as raised:
        load_migration()
    assert message in str(raised.value)
