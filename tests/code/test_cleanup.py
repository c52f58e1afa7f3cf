"""The clean-up list groups the mentions that remain after the code is finished."""

from fleet.api import load_settings
from fleet.code.codebase import Codebase
from fleet.code.frames.cleanup import list_cleanup_groups, list_declarations
from fleet.config.options import Options


def open_codebase(repo, target):
    return Codebase(load_settings(Options(config=repo.write_config(code=f'targets = "{target}"'))))


def test_mentions_are_grouped_by_kind(repo):
    listed = {
        "requirements.txt": "ray==2.9\n",
        "infra/iam.yaml": "- serviceAccount:ray-autoscaler@lab.iam.gserviceaccount.com\n",
        "Dockerfile": "RUN ray --version\n",
        "docs/start.md": "Start Ray.\nThen run `ray job submit`.\n",
        "a.py": "# Runs on Ray.\n",
    }
    omitted = {"CHANGELOG.md": "Removed Ray.", "uv.lock": 'name = "ray"', "conf.yaml": "backend: ray\n"}
    repo.commit(listed | omitted)
    groups = list_cleanup_groups(open_codebase(repo, "ray"))
    assert {group.kind: [file.path for file in group.files] for group in groups} == {
        "declarations": ["requirements.txt"],
        "infrastructure": ["infra/iam.yaml"],
        "ci": ["Dockerfile"],
        "docs": ["docs/start.md", "a.py"],
    }


def test_declaration_names_the_package_exactly(repo):
    repo.commit({"tox.ini": "[testenv]\ndeps =\n  pytest-mock\n  mock==4.0\n"})
    assert [(row.path, row.line) for row in list_declarations(open_codebase(repo, "mock"))] == [("tox.ini", 4)]


def test_library_name_as_english_word_is_not_listed(repo):
    repo.commit({"release.md": "We release every six weeks.", "style.md": "Use `six` for text."})
    [group] = list_cleanup_groups(open_codebase(repo, "six"))
    assert [file.path for file in group.files] == ["style.md"]


def test_fixture_manifest_is_not_declaration(repo):
    fixtures = {
        "tests/fixtures/sample/pyproject.toml": '[project]\ndependencies = ["six"]\n[tool.x]\nextra = "six"',
        "tests/unit/fixtures/sample/setup.py": 'setup(install_requires=["six"])',
        "pkg/testdata/sample.egg-info/requires.txt": "six\n",
    }
    repo.commit(fixtures | {"tests/requirements.txt": "six\n"})
    groups = list_cleanup_groups(open_codebase(repo, "six"))
    assert [file.path for group in groups for file in group.files] == ["tests/requirements.txt"]
