"""Verdicts for libraries that depend on the target."""

import pytest

from fleet.code.codebase import File, SourceLocation
from fleet.code.frames.indirect_uses import LibraryMayRunTarget
from fleet.status.actions.kinds import format_instruction
from tests.support.answers import CODE_ONLY_CONFIG, filter_actions, get_system_answer, select_columns
from tests.support.commands import build_notebook
from tests.support.rows import get_rows

JOB_FILES = {"job.py": "import os\nimport modin.pandas as pd\n"}
UV_LOCK = """version = 1
[[package]]
name = "shop"
source = { editable = "." }
dependencies = [{ name = "ray" }, { name = "modin" }]
[[package]]
name = "modin"
%s
"""
PIXI_LOCK = "packages:\n- pypi: https://example.invalid/m.whl\n  name: modin\n  requires_dist:\n  - pandas\n  - %s\n"


def commit_finished_migration(repo, files, target="ray"):
    repo.commit({"old.py": f"import {target}\n"})
    repo.commit({"old.py": ""} | files)


@pytest.mark.parametrize(
    ("path", "text", "line"),
    [
        ("requirements.txt", "numpy\nmodin[ray]>=0.30", 2),
        ("pyproject.toml", '[project]\ndependencies = ["Modin[dask, ray]"]', 2),
        ("pyproject.toml", '[tool.poetry.dependencies]\nmodin = { version = "*", extras = ["ray"] }', 2),
        ("pyproject.toml", '[tool.poetry.dependencies.modin]\nversion = "*"\nextras = [\n"ray",\n]', 1),
        ("Dockerfile", 'RUN pip install "modin[ray]"', 1),
        ("environment.yml", "dependencies:\n  - modin-ray=0.30", 2),
        ("requirements.txt", "modin==0.30\n    # via -r requirements.in\nray==2.9\n    # via modin", 4),
        ("requirements.lock", "ray==2.9 \\\n    --hash=sha256:1\n    # via\n    #   -r a.in\n    #   modin", 5),
        ("requirements.txt", "ray==2.9  # via engine, other\nengine==1  # via modin", 2),
        ("uv.lock", UV_LOCK % 'dependencies = [{ name = "ray", extra = ["default"] }]', 7),
        ("uv.lock", UV_LOCK % '[package.optional-dependencies]\nall = [{ name = "ray" }]', 7),
        ("poetry.lock", '[[package]]\nname = "modin"\n[package.dependencies]\nray = ">=2"', 2),
        ("pdm.lock", '[[package]]\nname = "modin"\ndependencies = ["ray[default]>=2"]', 2),
        ("pixi.lock", PIXI_LOCK % "ray>=2", 2),
        ("conda-lock.yml", "package:\n- name: modin\n  dependencies:\n    ray-default: '>=2'\n", 2),
    ],
)
def test_library_requiring_target_makes_verdict_unknown(repo, path, text, line):
    commit_finished_migration(repo, JOB_FILES | {path: text})
    migration = repo.load_migration(CODE_ONLY_CONFIG)
    assert get_system_answer(migration) == "unknown"
    [reason] = get_rows(migration, "verdict")[0].reasons.reasons
    module, requirement, manifest_path = reason.library
    assert (type(reason), module, requirement.target) == (LibraryMayRunTarget, "modin", "ray")
    assert (manifest_path, requirement.line) == (path, line)
    assert reason.locations == (SourceLocation(File("repo", "job.py"), 2),)
    assert select_columns(filter_actions(migration, "loose_end"), "path", "line", "owner") == [("job.py", 2, "writer")]
    [action] = [row for row in get_rows(migration, "actions") if row.evidence == reason]
    assert format_instruction(action, "Ray") == "Check whether the library modin runs Ray"


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "modin[dask]\nray\n# modin[ray]"} | JOB_FILES,
        {"requirements.txt": "modin[ray]", "README.md": "import modin", "tests/test_a.py": "import modin"},
        {"requirements.txt": "ray==2.9\n    # via modin (pyproject.toml)\nmodin==1\n    # via ray"} | JOB_FILES,
        {"requirements.txt": "shop[ray]", "src/shop/__init__.py": "", "job.py": "import shop"},
        {"uv.lock": UV_LOCK % "", "job.py": "import shop, modin"},
        {"poetry.lock": '[[package]]\nname = "modin"\n[package.extras]\nray = ["ray (>=2)", "modin[ray]"]'} | JOB_FILES,
        {"pixi.lock": PIXI_LOCK % "ray>=2 ; extra == 'ray'"} | JOB_FILES,
        {"pyproject.toml": '[project.optional-dependencies]\nray = ["ray", "modin"]'} | JOB_FILES,
        {"notes.txt": "[[package]]\nray was here"},
        {"geo/ray.py": "", "job.py": "from geo import ray"},
    ],
)
def test_verdict_is_yes_unless_used_library_requires_target(repo, files):
    commit_finished_migration(repo, files)
    assert get_system_answer(repo.load_migration(CODE_ONLY_CONFIG)) == "yes"


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "ray==2.9\n    # via vllm", "serve.sh": "vllm serve model"},
        {"requirements.txt": "apache-airflow[ray]", "job.py": "from airflow import DAG"},
        {"requirements.txt": "modin[ray]", "ops/frames.py": "import modin", "job.py": "import ops.frames"},
        {"job.py": "from horovod import ray"},
        {"job.py": "import rayflow"},
        {"job.py": "# /// script\n# dependencies = ['modin[ray]']\n# ///\nimport modin"},
        {"a.ipynb": build_notebook("%pip install modin[ray]", "import modin")},
        {"pyproject.toml": '[project.optional-dependencies]\nray = [\n  "modin>=1",\n]'} | JOB_FILES,
        {"requirements.txt": "modin[ray]", "job.yaml": "_target_: modin.pandas.read_csv"},
        {"requirements.txt": "modin[ray]", "patches/modin/__init__.py": ""} | JOB_FILES,
        {"uv.lock": '[[package]]\n<<<<<<< ours\nname = "ray"'},
    ],
)
def test_indirect_library_use_makes_verdict_unknown(repo, files):
    commit_finished_migration(repo, files)
    assert get_system_answer(repo.load_migration(CODE_ONLY_CONFIG, 'targets = "ray", support = "ops/**"')) == "unknown"


@pytest.mark.parametrize(
    "extra_keys", ['replacements = "modin"', 'decisions = [{ paths = "job.py", decision = "unrelated" }]']
)
def test_replacement_or_decision_resolves_library_dependency(repo, extra_keys):
    commit_finished_migration(repo, JOB_FILES | {"requirements.txt": "modin[ray]"})
    assert get_system_answer(repo.load_migration(CODE_ONLY_CONFIG, f'targets = "ray", {extra_keys}')) == "yes"


def test_transitive_dependency_does_not_block_code_only_migration(repo):
    commit_finished_migration(
        repo, {"requirements.txt": "six==1.16\n    # via python-dateutil", "job.py": "import dateutil"}, "six"
    )
    assert get_system_answer(repo.load_migration(code='targets = "six"')) == "yes"
