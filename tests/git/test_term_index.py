"""The term index rules out only the file versions that have no findings."""

import random
from dataclasses import replace

import pytest

from fleet.code.libraries import create_declaration_analysis
from fleet.code.mentions import create_mention_analysis
from fleet.code.uses import FileUseFinder, create_use_analysis
from fleet.config.code import CodeConfig
from fleet.git.client import Git
from fleet.git.repository import Repository
from fleet.git.timeline import find_commit

CODE = CodeConfig(targets=["ray", "pkg.old_api"], words=["use_ray="])
PATHS = ["a.py", "b.py", "ray/core.py", "pkg/old_api.py", "pkg/c.py", "run.sh", "requirements.txt", "a.ipynb", "a.md"]
CONTENTS = [
    "import ray\n",
    "import array\n",
    "from . import old_api\n",
    "start(use_ray=True)\n",
    "ray job submit --no-wait\n",
    "Ray[default]>=2\n",
    'text = "x\\nray_run"  # café\n',
    "useRay_run = XRAY_RUN\n",
    "version https://git-lfs.github.com/spec/v1\n",
    "\0\0",
    '{"cells": [',
    "value = 1\n",
]


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))


def open_repository(repo, terms):
    git = Git(repo.path, terms=terms)
    return Repository(git, CODE, find_commit(git, None))


@pytest.mark.parametrize("seed", range(3))
def test_index_changes_no_history(repo, seed):
    generator = random.Random(seed)
    repo.commit({"a.py": "import ray\nray_run()\n", "requirements.txt": "ray\n"})
    for _ in range(8):
        repo.commit({path: generator.choice(CONTENTS) for path in generator.sample(PATHS, 6)})
    indexed, unindexed = open_repository(repo, ["ray", "api", "ray_run"]), open_repository(repo, [])
    uses = create_use_analysis(FileUseFinder.from_config(CODE))
    for analysis in (uses, create_declaration_analysis(["ray"]), create_mention_analysis(["ray_run"])):
        assert set(analysis.terms) <= set(indexed.git.indexed_terms)
        expected = unindexed.scan_history(replace(analysis, namespace="unindexed"))
        assert any(update.by_path for update in expected.updates)
        assert indexed.scan_history(analysis) == expected


def test_second_analysis_does_not_read_a_blob_without_its_terms(repo):
    commit = repo.commit({"a.py": "import array\n", "b.py": "import ray\nray_run()\n"})
    assert list(open_repository(repo, ["ray", "ray_run"]).scan_commit(create_mention_analysis(["ray"])).by_path) == [
        "b.py"
    ]
    blob = repo.run_git("rev-parse", f"{commit}:a.py")
    (repo.path / ".git/objects" / blob[:2] / blob[2:]).unlink()
    findings = open_repository(repo, ["ray", "ray_run"]).scan_commit(create_mention_analysis(["ray_run"]))
    assert (list(findings.by_path), findings.read_errors) == (["b.py"], {})
