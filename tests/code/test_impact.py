"""The impact of deleting a set of files, with no config or target."""

import csv
import json
import random
import subprocess
import sys

import pytest

import fleet
from fleet.errors import FleetError
from tests.support.repos import Repo
from tests.support.rows import get_rows

MODULE_PATH = "src/app/cluster/ray.py"
PACKAGE_FILES = {MODULE_PATH: "", "src/app/__init__.py": "", "src/app/cluster/gcp.py": ""}


def list_rows(repo, paths, columns="path severity", **options):
    frame = fleet.load(**{"repo": repo.path} | options).find_impact(paths)
    return [tuple(row) for row in frame[columns.split()].values]


def run_command(directory, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fleet", "impact", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


def test_each_reference_has_the_severity_of_its_evidence(repo):
    references = {
        "a.py": ("from app.cluster import ray", "blocker"),
        "b.py": ("patch('app.cluster.ray.Client.submit')", "blocker"),
        "run.sh": (f"python {MODULE_PATH}", "blocker"),
        "load.py": ("import_module(f'app.cluster.{name}')", "warning"),
        "jobs.yaml": ("module: app.cluster.ray", "warning"),
        "README.md": (f"See `{MODULE_PATH}`.", "info"),
        ".flake8": (f"[flake8]\nper-file-ignores = {MODULE_PATH}: F401", "info"),
        ".pyrefly-baseline.json": (f'{{"path": "{MODULE_PATH}"}}', "info"),
        "pyproject.toml": (f'[tool.ruff]\nexclude = ["{MODULE_PATH}"]', "info"),
    }
    unrelated = {
        "c.py": "import ray\nray.init(cluster='ray')",
        "Makefile": "all:\n\tray up --location=x cluster\n\tpython $(JOB)",
        "routes.py": "ROUTE = '/cluster/{name}'",
        "CHANGELOG.md": MODULE_PATH,
    }
    repo.commit(PACKAGE_FILES | unrelated | {path: text for path, (text, _) in references.items()})
    assert dict(list_rows(repo, MODULE_PATH)) == {path: severity for path, (_, severity) in references.items()}


def test_blockers_are_the_remaining_importers_of_any_set(repo):
    rng, names = random.Random(23), [f"module{index}" for index in range(20)]
    templates = ["import app.{}", "from app import {}", "from app.{} import x", "from . import {}", "from .{} import x"]
    imports = {name: rng.sample(names, 2) for name in names}
    sources = {name: "\n".join(rng.choice(templates).format(other) for other in imports[name]) for name in names}
    repo.commit({f"src/app/{name}.py": source for name, source in sources.items()} | {"src/app/__init__.py": ""})
    for _ in range(5):
        deleted = set(rng.sample(names, 4))
        importers = {name for name in names if name not in deleted and deleted.intersection(imports[name])}
        rows = list_rows(repo, [f"src/app/{name}.py" for name in deleted])
        assert set(rows) == {(f"src/app/{name}.py", "blocker") for name in importers}


def test_directory_is_deleted_as_one_set_at_any_revision(repo):
    first = repo.commit({"old/a.py": "import old.b", "old/b.py": "", "job.py": "import old.a", "a.md": "See old/."})
    repo.commit({"job.py": "", "old/a.py": None, "old/b.py": None})
    assert list_rows(repo, "old/", rev=first) == [("job.py", "blocker"), ("a.md", "info")]


@pytest.mark.parametrize("path", ["shop/migrations/0001_initial.py", "shop/__init__.py", "shop/conftest.py"])
def test_implicitly_loaded_file_is_a_warning(repo, path):
    repo.commit({path: "", "shop/views.py": "", "main.py": "import shop.views"})
    assert list_rows(repo, path) == [(path, "warning")]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("main.py", "import shop.views"),
        ("main.py", "patch('shop.views.render')"),
        ("run.sh", "python -m shop.views"),
        ("setup.cfg", "[options.entry_points]\nconsole_scripts = shop = shop.views:main"),
    ],
)
def test_name_of_a_submodule_does_not_need_the_package_init(repo, path, text):
    repo.commit({"shop/__init__.py": "", "shop/views.py": "", path: text})
    assert list_rows(repo, "shop/__init__.py") == [("shop/__init__.py", "warning")]
    assert list_rows(repo, "shop/views.py") == [(path, "blocker")]


def test_stub_does_not_hide_the_imported_package(repo):
    repo.commit({"app/__init__.py": "x = 1", "app/__init__.pyi": "x: int", "main.py": "from app import x"})
    assert list_rows(repo, "app/__init__.py") == [("main.py", "blocker")]
    assert list_rows(repo, "app/__init__.pyi") == []


def test_unreadable_file_is_a_warning(repo):
    repo.commit({"a.py": "", "b.ipynb": "version https://git-lfs.github.com/spec/v1\n"})
    assert list_rows(repo, "a.py") == [("b.ipynb", "warning")]


def test_importer_in_other_repository_is_a_blocker(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.commit(PACKAGE_FILES | {"utils.py": ""})
    other.commit({"job.py": "import utils\nimport app.cluster.ray", "utils.py": ""})
    paths, both = [MODULE_PATH, "repo:utils.py"], [repo.path, other.path]
    frame = fleet.load(repo=both).find_impact(paths)
    assert frame[["repo", "path", "line", "severity"]].values.tolist() == [["other", "job.py", 2, "blocker"]]
    with pytest.raises(FleetError, match="other:utils"):
        fleet.load(repo=both).find_impact("utils.py")


@pytest.mark.parametrize("path", ["cluster/ray.py", "src/app/clustr/ray.py"])
def test_unknown_path_is_refused_with_a_suggestion(repo, path):
    repo.commit(PACKAGE_FILES)
    with pytest.raises(FleetError, match=MODULE_PATH):
        list_rows(repo, path)


def test_command_runs_in_a_subdirectory_without_pandas(repo):
    repo.commit(PACKAGE_FILES | {"a.py": "import app.cluster.ray"})
    directory = repo.path / "src/app"
    as_json, as_csv = (run_command(directory, "cluster/ray.py", "--format", name) for name in ("json", "csv"))
    assert (as_json.returncode, run_command(directory, "cluster/gcp.py").returncode) == (1, 0)
    [row] = json.loads(as_json.stdout)
    assert list(row)[:6] == ["path", "line", "refers_to", "severity", "text", "repo"]
    assert list(csv.DictReader(as_csv.stdout.splitlines())) == [row | {"line": "1"}]
    imported = {line.rpartition("|")[2].strip() for line in as_csv.stderr.splitlines()}
    assert imported.isdisjoint({"pandas", "numpy", "pyarrow"})


def test_docs_do_not_block_a_planned_deletion_and_are_listed_to_edit(repo):
    repo.commit({"ops/ray_run.py": "import ray", "a.md": "Use ray_run.", "b.py": "run=None", "NEWS.md": "ray_run"})
    [row] = get_rows(repo.load_migration(code='targets = "ray", support = "ops/**"'), "deletions")
    assert (row.safe, row.held_by, row.edit_with) == (True, (), ("a.md",))
