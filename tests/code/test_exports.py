"""Callers of a re-export, or of a function that returns the target, are remaining files."""

import random

import pytest

from fleet.code.imports import find_imported_exports
from fleet.code.uses import FileUseFinder
from fleet.config.code import CodeConfig
from fleet.git.client import Git
from fleet.git.repository import Repository
from fleet.git.timeline import find_commit

GETTER = "def load():\n    if off():\n        return None\n    import six\n    return six\n"
CALLER = "from app import compat\ncompat.load().moves.range(1)\n"
CODE = 'targets = "six"'


def list_calls(migration, path):
    return list(migration.calls.query("path == @path")["api"])


@pytest.mark.parametrize(
    ("modules", "caller", "apis"),
    [
        ({"app/compat.py": GETTER}, CALLER, ["six.moves.range"]),
        ({"app/compat.py": GETTER}, "from app.compat import load\nlib = load()\nlib.b('a')", ["six.b"]),
        ({"app/compat.py": "def load():\n    return import_module('six')"}, CALLER, ["six.moves.range"]),
        ({"app/compat.py": "import six\nlib = six\n"}, "from app.compat import lib\nlib.b('a')", ["six.b"]),
        ({"app/compat.py": "from six import b\nb('a')"}, "from app.compat import b\nb('a')", ["six.b"]),
        (
            {"app/compat.py": "import six\ntext = six.text_type"},
            "import app.compat\napp.compat.text()",
            ["six.text_type"],
        ),
        (
            {"app/compat.py": "from six import b", "app/__init__.py": "from .compat import b"},
            "import app\napp.b()",
            ["six.b"],
        ),
        (
            {"app/compat.py": GETTER, "app/__init__.py": "from .compat import load"},
            "import app\napp.load().b()",
            ["six.b"],
        ),
        ({"lib/compat.py": "from six import b"}, "from lib.compat import b\nb('a')", ["six.b"]),
        ({"jobs/compat.py": "from six import b"}, "from compat import b\nb('a')", ["six.b"]),
    ],
)
def test_caller_is_remaining_file_with_call_sites(repo, modules, caller, apis):
    repo.commit({"app/__init__.py": ""} | modules)
    repo.commit({"jobs/run.py": caller}, author="caller")
    migration = repo.load_migration(code=CODE)
    row = migration.files.set_index("path").loc["jobs/run.py"]
    assert (row["owner"], row["calls"], list_calls(migration, "jobs/run.py")) == ("caller", len(apis), apis)
    assert set(migration.uses.query("path == 'jobs/run.py'")["kind"]) == {"forwarded"}
    assert list(migration.history["files"]) == [len(modules), len(modules) + 1]
    assert migration.owners["calls"].sum() == migration.areas["calls"].sum() == migration.call_history["calls"].iloc[-1]

    git, code = Git(repo.path), CodeConfig(targets=["six"])
    exports = find_imported_exports(Repository(git, code, find_commit(git, None)), ["jobs/run.py"])
    assert FileUseFinder.from_config(code, exports=exports).find_targets("jobs/run.py", caller.encode()) == ["six"]


@pytest.mark.parametrize(
    "definition",
    ["def get_six():\n    return 6\n", "import six\ndef get_six():\n    return six.get_unbound_function()\n"],
)
def test_function_that_does_not_return_target_is_not_use(repo, definition):
    repo.commit({"old.py": "import six\n", "utils.py": definition})
    repo.commit({"old.py": "import utils\nsix = utils.get_six()\nsix.real\n"})
    migration = repo.load_migration(code=CODE)
    assert "old.py" not in set(migration.files["path"])
    assert not migration.residue["loose"].any()


def test_caller_is_ported_when_definition_changes(repo):
    repo.commit({"app/compat.py": GETTER, "job.py": CALLER})
    commit = repo.commit({"app/compat.py": "def load():\n    import seven\n    return seven\n"})
    migration = repo.load_migration(code=CODE)
    assert list(migration.history["files"]) == [2, 0]
    assert migration.verdict.loc[0, ["answer", "code_done_in"]].tolist() == ["yes", commit]


@pytest.mark.parametrize("seed", range(3))
def test_history_equals_scan_of_each_commit(repo, seed):
    rng = random.Random(seed)
    callers = [CALLER, "import six\nsix.b('a')\n", "from app.compat import b\nb('a')\n", ""]
    versions = {"app/compat.py": [GETTER, "from six import b\n", ""], "a.py": callers, "b.py": callers}
    commits = [repo.commit({path: rng.choice(texts) for path, texts in versions.items()}) for _ in range(6)]
    migration = repo.load_migration(code=CODE)
    scans = {commit: repo.load_migration(code=CODE, rev=commit) for commit in commits}
    assert list(migration.history["files"]) == [scan.uses["path"].nunique() for scan in scans.values()]
    assert list(migration.call_history["calls"]) == [len(scans[sha].calls) for sha in migration.call_history["commit"]]
