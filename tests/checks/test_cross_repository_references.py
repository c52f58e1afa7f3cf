"""The `nothing_dangling` check on references between repositories."""

from pathlib import Path

import pytest

import fleet
from tests.support.repos import Repo, generate_source

ADAPTER_SOURCE = "import ray\n" + generate_source("glue")


@pytest.fixture
def repositories(tmp_path):
    lib, jobs = Repo(tmp_path / "lib"), Repo(tmp_path / "jobs")
    lib.commit(
        {"src/kit/__init__.py": "", "src/kit/glue.py": ADAPTER_SOURCE, "utils.py": "import ray"}, on="2026-02-01"
    )
    local_files = {"tools/utils.py": "", "tools/run.py": "import utils\nimport kit", "notes.txt": "See utils.yaml."}
    jobs.commit({"job.py": "import os\nfrom kit import glue\n", **local_files}, on="2026-02-02")
    return lib, jobs


def load_migration(option="", day="2026-03-20"):
    Path("fleet.toml").write_text(f"""
        started = 2026-03-01
        cloud.enabled = false
        code = {{ targets = "ray", repos = [{{ path = "lib" }}, {{ path = "jobs" }}] }}
        stages = [{{ id = "s", title = "S", checks = [{{ nothing_dangling = true {option} }}] }}]
    """)
    return fleet.load(as_of=day)


@pytest.mark.parametrize("option", ["", ', repo = "lib"', ', repo = "jobs"'])
def test_import_of_module_deleted_in_other_repository_fails_until_fixed(repositories, option):
    lib, jobs = repositories
    deletion = lib.commit({"src/kit/glue.py": None, "utils.py": None}, author="remover", on="2026-03-05")
    fixing_commit = jobs.commit({"job.py": "import os\n"}, on="2026-03-10")
    migration = load_migration(option, "2026-03-06")
    columns = ["repo", "path", "line", "refers_to_repo", "refers_to", "deleted_in", "deleted_by"]
    assert migration.dangling[columns].values.tolist() == [
        ["jobs", "job.py", 2, "lib", "src/kit/glue.py", deletion, "remover"]
    ]
    assert migration.checks[["passed", "repo", "path", "line"]].values.tolist() == [[False, "jobs", "job.py", 2]]
    migration = load_migration(option)
    assert migration.dangling.empty
    assert migration.stages[["status", "done_in"]].values.tolist() == [["done", fixing_commit]]


def test_regression_is_attributed_to_deleting_commit(repositories):
    lib, jobs = repositories
    lib.commit({"utils.py": None}, on="2026-03-03")
    jobs.commit({"other.py": ""}, author="bystander", on="2026-03-04")
    lib.commit({"src/kit/glue.py": None}, author="remover", on="2026-03-05")
    assert load_migration().stages[["status", "regressed_by"]].values.tolist() == [["regressed", "remover"]]


def test_module_moved_to_importing_repository_is_not_dangling(repositories):
    lib, jobs = repositories
    jobs.commit({"src/kit/glue.py": ADAPTER_SOURCE}, on="2026-03-04")
    lib.commit({"src/kit/glue.py": None}, on="2026-03-05")
    assert load_migration().dangling.empty
    assert list(load_migration().stages["status"]) == ["done"]


def test_missing_repository_makes_dangling_check_unknown(repositories):
    lib, jobs = repositories
    lib.commit({"src/kit/glue.py": None}, on="2026-03-05")
    jobs.path.rename("elsewhere")
    assert list(load_migration(', repo = "lib"').stages["status"]) == ["unknown"]


@pytest.mark.parametrize(
    ("path", "text", "is_dangling"),
    [
        ("a.sh", "bash $KIT/ops/up.sh", True),
        ("a.sh", "bash ../lib/ops/up.sh", True),
        ("a.md", "Keep yours in ops/up.sh.", False),
        ("a.sh", "bash up.sh", False),
        ("tools/ops/up.sh", "bash ops/up.sh", False),
    ],
)
def test_path_is_dangling_only_if_it_resolves_to_other_repository(repositories, path, text, is_dangling):
    lib, jobs = repositories
    lib.commit({"ops/up.sh": "ray up c.yaml"}, on="2026-03-02")
    jobs.commit({path: text}, on="2026-03-03")
    lib.commit({"ops/up.sh": None}, on="2026-03-05")
    migration = load_migration()
    assert (
        migration.dangling[["path", "refers_to_repo", "refers_to"]].values.tolist()
        == [[path, "lib", "ops/up.sh"]] * is_dangling
    )
    assert list(migration.checks["passed"]) == [not is_dangling]
