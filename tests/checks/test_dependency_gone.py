"""Detection of package declarations by the `dependency_gone` check."""

import pytest

from fleet.checks.rules import PossibleDeclaration
from tests.support.commands import build_notebook
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

WHEEL_URL = "https://example.invalid/wheels/ray-2.9.0-cp311-cp311-manylinux2014_x86_64.whl"
DECLARATIONS = [
    ("pyproject.toml", '[tool.poetry]\nname = "x"\n[tool.poetry.dependencies.ray]\nversion = "^2"', 3),
    ("pyproject.toml", '[tool.poetry.group.dev.dependencies]\nray.version = "^2"', 2),
    ("deps/base.txt", "numpy\nray", 2),
    ("requirements.txt", WHEEL_URL, 1),
    ("requirements.txt", "git+https://example.invalid/ray-project/ray.git@master", 1),
    ("setup.cfg", "[options]\ninstall_requires=ray>=2", 2),
    ("tox.ini", "[testenv]\ndeps =\n  py311: ray", 3),
    ("setup.py", 'setup(keywords="ml", install_requires=["ray"])', 1),
    ("pixi.toml", '[feature.gpu.pypi-dependencies]\nray = "*"', 2),
    ("job.py", '# /// script\n# dependencies = [\n#   "ray[default]",\n# ]\n# ///\n', 3),
    ("Dockerfile", "FROM python\nRUN pip install ray", 2),
    ("Dockerfile", 'RUN pip3 install -U numpy \\\n  "ray[default]>=2" && true', 2),
    (".github/workflows/ci.yml", "run: uv pip install --system ray==2.9", 1),
    ("n.ipynb", build_notebook("%pip install ray"), 10),
]
STAGE = '[[stages]]\nid = "s"\ntitle = "t"\nchecks = [{ dependency_gone = "ray" }]'
AMBIGUOUS_MENTIONS = [
    ("flake.nix", "propagatedBuildInputs = [ python3Packages.ray ];"),
    ("BUILD.bazel", 'deps = ["@pypi//ray"]'),
    ("debian/control", "Depends: python3-ray"),
    ("recipe/meta.yaml", "requirements:\n  run:\n    - ray-default >=2"),
    ("deploy.yml", "- pip:\n    name: ray"),
    ("go.sh", "PACKAGES='numpy ray'\n$PIP $PACKAGES"),
    ("go.sh", "uv run --with ray job.py"),
    ("noxfile.py", 'session.install(\n    "ray",\n)'),
    ("image.py", 'BASE = ["ray[default]==2.9"]'),
    ("requirements.txt", "https://example.invalid/ray-project/ray/archive/master.zip"),
    ("pyproject.toml", '[tool.unheard-of]\nneeds = ["ray"]'),
    ("deps/odd.txt", "{% if gpu %}\nray\n{% endif %}"),
]
NON_DECLARATIONS = {
    "setup.py": 'setup(\n  keywords=["ray"],\n  description="ray",\n)',
    "a/setup.py": 'setup(keywords=[\n  "ml",\n  "ray",\n])',
    "setup.cfg": "[metadata]\nkeywords =\n  ray\ndescription = ray",
    "pyproject.toml": '[project]\nkeywords = ["ray"]\n[tool.uv]\noverride-dependencies = ["ray>=2"]',
    "deps/base.txt": "xarray\nmemray\nray-tracer\nx-ray\n# ray",
    "uv.lock": 'name = "ray"',
    "constraints.txt": "ray==2.9",
    "README.md": "pip install ray",
    "NOTES.txt": "We moved off ray last year.",
    "Dockerfile": "# RUN pip install ray\nCOPY scripts/ray/x.sh .\nENV RAY_ADDRESS=",
    ".github/workflows/ci.yml": "name: Tests without Ray\nrun: conda install -n other numpy",
    "test.sh": 'pytest -m "not ray"',
    "vocab.json": '{"ray":2433,"module":"optics.ray"}',
    "a.py": "ray = cast()\nkind = 'ray'\n",
}


def evaluate_dependency_check(repo, files):
    repo.commit({"requirements-old.txt": "ray"})
    repo.commit({"requirements-old.txt": None} | files)
    [check] = get_rows(repo.load_migration(STAGE), "checks")
    return check


def get_stage_result(repo, *checks, **options):
    [row] = get_rows(repo.load_migration(build_stage_toml("s", *checks), **options), "stages")
    return row.status, row.evidence


@pytest.mark.parametrize(("path", "text", "line"), DECLARATIONS)
def test_declaration_fails_check(repo, path, text, line):
    check = evaluate_dependency_check(repo, {path: text})
    assert (check.passed, check.path, check.line) == (False, path, line)


@pytest.mark.parametrize(("path", "text"), AMBIGUOUS_MENTIONS)
def test_mention_in_unrecognized_syntax_prevents_pass(repo, path, text):
    check = evaluate_dependency_check(repo, {path: text})
    assert check.passed is not True
    assert check.evidence.path == path


def test_metadata_comments_and_lock_files_are_not_declarations(repo):
    check = evaluate_dependency_check(repo, NON_DECLARATIONS)
    assert check.passed is True, check.evidence


def test_possible_declaration_makes_check_unknown_until_marked_unrelated(repo):
    repo.commit({"requirements.txt": "ray\n"})
    repo.commit({"requirements.txt": "", "BUILD.bazel": 'py_library(deps = [requirement("ray")])\n'})
    status, evidence = get_stage_result(repo, "dependency_gone='ray'")
    assert (status, evidence.path, evidence.line, type(evidence.violation)) == (
        "unknown",
        "BUILD.bazel",
        1,
        PossibleDeclaration,
    )
    code = 'targets="ray", decisions=[{paths="BUILD.bazel", decision="unrelated"}]'
    assert get_stage_result(repo, "dependency_gone='ray'", code=code)[0] == "done"


@pytest.mark.parametrize(
    ("lock", "pins", "command", "is_done"),
    [
        ("requirements.lock", "ray==2.9", "pip install -r /app/requirements.lock", False),
        ("constraints.txt", "ray==2.9", "pip install --requirement=constraints.txt", False),
        ("constraints.txt", "ray==2.9", "pip install -c constraints.txt .\n# pip install -r constraints.txt", True),
        ("requirements.lock", "numpy==2.0\n  # via ray", "pip install -r requirements.lock", True),
    ],
)
def test_installed_lock_file_counts_as_declaration(repo, lock, pins, command, is_done):
    repo.commit({"requirements.txt": "ray\n", lock: pins, "Dockerfile": f"RUN {command}"})
    repo.commit({"requirements.txt": ""})
    assert (
        repo.load_migration(build_stage_toml("s", 'dependency_gone = "ray"')).stages["status"][0] == "done"
    ) is is_done


@pytest.mark.parametrize(("path", "text"), [("BUILD", '["@pypi_ray//:pkg"]'), ("a.py", "# MAGIC %pip install ray")])
def test_bazel_label_and_cell_magic_prevent_pass(repo, path, text):
    repo.commit({"requirements.txt": "ray\n", path: text})
    repo.commit({"requirements.txt": ""})
    assert repo.load_migration(build_stage_toml("s", 'dependency_gone = "ray"')).stages["status"][0] != "done"
