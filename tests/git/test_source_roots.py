"""Source root detection and module naming at each commit."""

import random

import pytest

from tests.support.answers import get_system_answer, select_columns
from tests.support.commands import run_fleet
from tests.support.repos import generate_source

LEGACY = 'targets = "acme.legacy"'
STAGE = '[[stages]]\nid = "s"\ntitle = "S"\nchecks = [{ unused = "acme.legacy", under = "b.py" }]\n'


@pytest.mark.parametrize(
    ("root", "markers"),
    [
        ("python", {"python/acme/__init__.py": ""}),
        ("services/api", {"services/api/acme/__init__.py": ""}),
        ("backend", {}),
        ("odd", {"odd/pyproject.toml": "[project]\nname = 'acme'"}),
        ("odd", {"pyproject.toml": '[tool.setuptools.packages.find]\nwhere = ["odd"]'}),
        ("odd", {"setup.py": 'setup(package_dir={"": "odd"})'}),
        ("odd", {"setup.cfg": "[options]\npackage_dir =\n    =odd"}),
    ],
)
def test_uses_dependents_and_references_share_module_names(repo, root, markers):
    legacy, user = f"{root}/acme/legacy.py", f"{root}/acme/b.py"
    repo.commit(markers | {legacy: "", user: "from .legacy import run", "tools/job.py": "import acme.b"})
    migration = repo.load_migration(STAGE, LEGACY)
    assert select_columns(migration.files, "path", "role") == [(user, "workload"), (legacy, "support")]
    assert select_columns(migration.dependents, "path", "reaches") == [("tools/job.py", user)]
    assert (user, "tools/job.py") in select_columns(migration.references, "refers_to", "path")
    assert (get_system_answer(migration), migration.stages["status"][0]) == ("no", "ready")


def test_gate_detects_source_root(repo):
    repo.commit({"python/acme/__init__.py": "", "python/acme/legacy.py": ""})
    repo.write_files({"python/acme/b.py": "from .legacy import run"})
    process = run_fleet("check", "--config", repo.write_config(code=LEGACY), status=1)
    assert "python/acme/b.py:1: now imports `acme.legacy" in process.stdout


def test_target_may_be_qualified_from_repository_root(repo):
    repo.commit({"backend/legacy/__init__.py": "", "backend/app/__init__.py": "from ..legacy import run"})
    migration = repo.load_migration(code='targets = "backend.legacy"')
    assert select_columns(migration.files, "path", "role") == [
        ("backend/app/__init__.py", "workload"),
        ("backend/legacy/__init__.py", "support"),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_history_matches_scan_across_layout_changes(repo, seed):
    rng = random.Random(seed)
    texts = {
        "odd/acme/__init__.py": [""],
        "odd/__init__.py": [""],
        "odd/pyproject.toml": [""],
        "odd/acme/legacy.py": [generate_source(1)],
        "odd/acme/b.py": ["from .legacy import run", ""],
        "ray/__init__.py": [""],
        "ray/job.py": ["import ray", generate_source(2)],
        "test_x.py": ["import ray\nray.init()", "import ray\ndef test(): ..."],
        "run.sh": ["ray stop", "true"],
    }
    code = 'targets = ["acme.legacy", "ray"]'
    repo.commit({path: versions[0] for path, versions in texts.items()})
    for _ in range(10):
        paths = rng.sample(sorted(texts), 3)
        repo.commit(
            {
                path: None if (repo.path / path).exists() and rng.random() < 0.7 else rng.choice(texts[path])
                for path in paths
            }
        )
    history = repo.load_migration(code=code).history
    assert list((history["added"] - history["removed"]).cumsum()) == list(history["files"])
    for row in history.itertuples():
        roles = list(repo.load_migration(code=code, rev=row.commit).files["role"])
        assert (row.workload, row.support, row.test) == tuple(map(roles.count, ("workload", "support", "test")))
