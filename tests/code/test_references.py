"""Reference resolution and transitive dependents."""

import pytest

from fleet.code.references.deletions import ReferencedBy
from tests.support.commands import map_columns
from tests.support.rows import get_rows

RAY = "import ray\n"
LEGACY_PATH = "lib/src/pkg/run/ray_run.py"
LIB_SUPPORT = 'targets="ray", support="lib/**"'
REFERENCE_CASES = [
    ("app.py", "from pkg.run import ray_run", "imports"),
    ("app.py", "import_module('pkg.run.ray_run')", "imports"),
    ("lib/src/pkg/run/other.py", "from .ray_run import main", "imports"),
    ("app.py", "run(['python', '-m', 'pkg.run.ray_run'])", "runs"),
    ("pyproject.toml", "[project.scripts]\ngo = 'pkg.run.ray_run:main'", "runs"),
    (".github/workflows/ci.yml", f"run: python {LEGACY_PATH} --now", "runs"),
    ("Makefile", "go:\n\tpython $(ROOT)/" + LEGACY_PATH, "runs"),
    ("lib/go.sh", "python ./src/pkg/run/ray_run.py", "runs"),
    ("Dockerfile", 'CMD ["python", "pkg/run/ray_run.py"]', "runs"),
    ("app.py", "path = f'pkg/run/ray_{kind}.py'", "runs"),
    ("go.sh", "python $ROOT/" + LEGACY_PATH, "runs"),
    (".github/workflows/ci.yml", 'run: python -c "from pkg.run import ray_run"', "runs"),
    ("releasenotes/a.yaml", "pkg.run.ray_run is deprecated", "documents"),
    ("docs/run.md", "Submit with `ray_run.py`.", "documents"),
    ("docs/run.md", "Submit with ray_run, then wait.", "documents"),
    ("app.py", f'"""Usage: python {LEGACY_PATH}"""', "documents"),
]


def list_blockers(migration):
    return [(row.path, row.safe, row.held_by) for row in get_rows(migration, "deletions")]


def test_dependents_use_shortest_chain_and_stop_at_replacements(repo):
    repo.commit(
        {
            "p/__init__.py": RAY,
            "p/m.py": "",
            "u.py": "from p import m",
            "api/__init__.py": "from .core import thing",
            "api/core.py": RAY,
            "far.py": "import u\nfrom api import thing",
            "new/client.py": RAY,
            "ported.py": "from new.client import current",
            "scripts/a.py": "import sibling",
            "scripts/sibling.py": RAY,
        }
    )
    migration = repo.load_migration(code='targets="ray", replacements="new"')
    assert map_columns(migration.dependents, "path", "chain") == {
        "u.py": "u.py -> p/__init__.py",
        "api/__init__.py": "api/__init__.py -> api/core.py",
        "far.py": "far.py -> api/__init__.py -> api/core.py",
        "scripts/a.py": "scripts/a.py -> scripts/sibling.py",
    }
    assert list(migration.files["holds_up"]) == [2, 2, 1, 0]


@pytest.mark.parametrize(("path", "text", "reference_kind"), REFERENCE_CASES)
def test_reference_blocks_deletion_and_is_dangling_afterwards(repo, path, text, reference_kind):
    repo.commit({LEGACY_PATH: RAY, "lib/src/pkg/run/keep.py": "", path: text})
    line = text.count("\n") + 1
    expected = (True, ()) if reference_kind == "documents" else (False, (ReferencedBy(path, line, reference_kind),))
    assert list_blockers(repo.load_migration(code=LIB_SUPPORT)) == [(LEGACY_PATH, *expected)]
    deleting_commit = repo.commit({LEGACY_PATH: None}, author="remover")
    dangling = repo.load_migration(code=LIB_SUPPORT).dangling.drop(
        columns=["text", "repo", "moved_to", "refers_to_repo", "severity"]
    )
    assert dangling.values.tolist() == [[path, line, LEGACY_PATH, deleting_commit, "remover", reference_kind]]


def test_same_name_in_other_directory_is_not_reference(repo):
    repo.commit({"a/utils.py": RAY, "b/utils.py": "", "b/go.sh": "python utils.py b/utils.py"})
    repo.commit({"c.py": "from b import utils\nutils.go()", "d.py": "def utils(): ...\nutils()", "e.sh": "# utils"})
    assert repo.load_migration(code='targets="ray", support="a/**"').deletions["safe"].tolist() == [True]
    repo.commit({"a/utils.py": None})
    assert repo.load_migration().dangling.empty


def test_path_with_space_is_recognized(repo):
    repo.commit({"my jobs/old job.py": RAY, "go.sh": 'python "my jobs/old job.py"'})
    assert list_blockers(repo.load_migration()) == [("my jobs/old job.py", False, (ReferencedBy("go.sh", 1, "runs"),))]


def test_common_names_globs_permalinks_and_encoded_data_are_not_references(repo):
    prose = (
        "Write a setup.py. https://example.invalid/blob/0a1b2c3/old/setup.py\n"
        + "Qx7LpZ2m" * 5
        + "/ray+"
        + "Vb9KtR4n" * 5
    )
    repo.commit(
        {"old/setup.py": RAY, "old/keep.txt": "", "README.md": prose, "ci.yml": "paths: ['old/**/*.py', '*.py']"}
    )
    assert (len(repo.load_migration().references), len(repo.load_migration().residue)) == (0, 0)
    repo.commit({"old/setup.py": None})
    assert repo.load_migration().dangling.empty


@pytest.mark.parametrize(
    ("path", "text", "reference_kind"),
    [
        ("a.py", 'raise ValueError(\n    "First run python tools/old_job.py"\n)', "names"),
        ("a.py", 'log.warning("see %s", "tools/old_job.py")', "names"),
        ("a.py", 'SKIPPED = [\n    "tools/old_job.py",\n]', "names"),
        ("go.sh", 'echo "try python tools/old_job.py"', "names"),
        ("go.sh", "pytest --ignore=tools/old_job.py", "names"),
        ("go.sh", "pytest --deselect tools/old_job.py", "names"),
        ("go.sh", "python -m mypy --strict tools/old_job.py", "names"),
        ("pyproject.toml", '[tool.mypy]\nfiles = [\n  "tools/old_job.py",\n]', "names"),
        ("pyproject.toml", '[[tool.mypy.overrides]]\nmodule = ["tools.old_job"]', "names"),
        (".github/workflows/a.yml", "paths:\n  - tools/old_job.py", "names"),
        ("a.py", 'run([\n    sys.executable,\n    "tools/old_job.py",\n])', "runs"),
        ("go.sh", "cd x && ./tools/old_job.py", "runs"),
        ("go.sh", "torchrun --nnodes 2 \\\n  tools/old_job.py", "runs"),
        ("Makefile", "go:\n\t$(PYTHON) -u tools/old_job.py", "runs"),
        ("job.yaml", "entrypoint: tools/old_job.py", "runs"),
    ],
)
def test_reference_kind_is_runs_only_for_explicit_execution(repo, path, text, reference_kind):
    repo.commit({"tools/old_job.py": RAY, path: text})
    assert list(repo.load_migration().references["how"]) == [reference_kind]
