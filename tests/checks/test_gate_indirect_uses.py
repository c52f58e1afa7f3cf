"""`fleet check` on re-exports, support imports and unresolved mentions."""

import pytest

from fleet.checks.gate import run_gate
from tests.support.gate import evaluate_gate
from tests.support.repos import generate_source

CODE = 'targets = "ray", support = "ops/**", replacements = "app.new_api"'
PROJECT = {
    "app/__init__.py": "from app.old import get\n",
    "app/old.py": "import ray as r\nfrom ray import get\nput = r.put\ndef own(): ...\n",
    "app/new_api.py": "from ray import wait\n",
    "ops/launch.py": "import ray\n",
    "ops/wrap.py": "import ops.launch\n",
    "ops/clean.py": "",
    "tests/tools.py": "import ray\n",
    "requirements.txt": "modin[ray]\n",
    "running.sh": "python ops/launch.py\n",
}
JOB_SOURCE, TEST_SOURCE, UNRESOLVED_SOURCE = (
    f"import ray\n{generate_source(1)}",
    f"import ray\n{generate_source(2)}",
    f"ray = get_ray()\n{generate_source(3)}",
)


@pytest.mark.parametrize(
    ("change", "extra_keys", "failing"),
    [
        ({"new.yaml": "_target_: ray.tune.Tuner"}, "", ["new.yaml"]),
        ({"new.sh": "python -c 'import ray'"}, "", ["new.sh"]),
        ({"new.yaml": "ray: 1"}, ', decisions = [{ paths = "new.yaml", decision = "unrelated" }]', []),
        ({"new.yaml": "ray: 1"}, ', waivers = [{ paths = "new.yaml", reason = "for now" }]', []),
        ({"tests/new.yaml": "ray: 1", "notes.py": "# ray.init()"}, "", []),
        ({"job.py": "ray = get_ray()\n", "old.yaml": None, "moved.yaml": "backend: ray\n"}, "", []),
    ],
)
def test_new_unresolved_mention_fails(repo, monkeypatch, change, extra_keys, failing):
    repo.commit({"job.py": "import ray\n", "old.yaml": "backend: ray\n"})
    repo.commit(change)
    monkeypatch.chdir(repo.path)
    outcome = run_gate(repo.load_migration(code=f'targets = "ray"{extra_keys}').settings)
    assert (list(outcome.unresolved_mentions), outcome.is_passing) == (failing, not failing)


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        ({"new.py": "from ops import launch"}, [("new.py", "ops.launch")]),
        ({"new.py": "from ops import names", "tests/test_a.py": "import ops.launch"}, []),
        ({"new_api.py": "import ops.launch", "direct.py": "import ops.launch"}, []),
        ({"old.py": None, "moved.py": "import ops.launch\n"}, []),
    ],
)
def test_new_support_import_in_job_fails(repo, monkeypatch, change, failing):
    support = {"ops/launch.py": "import ray\n", "ops/names.py": ""}
    repo.commit(support | {"old.py": "import ops.launch\n", "direct.py": "import ray\n"})
    repo.commit(change)
    monkeypatch.chdir(repo.path)
    outcome = run_gate(
        repo.load_migration(code='targets = "ray", support = "ops/**", replacements = "new_api"').settings
    )
    assert [(path, use.name) for path, use in outcome.new_uses] == failing


@pytest.mark.parametrize(
    ("path", "text", "uses"),
    [
        ("job.py", "from app.old import get", [(1, "app.old.get")]),
        ("job.py", "from app.old import r", [(1, "app.old.r")]),
        ("job.py", "from app.old import own, put as store", [(1, "app.old.put")]),
        ("job.py", "from app import old\nold.own()\nold.get(x)", [(3, "app.old.get")]),
        ("job.py", "from app.old import *\nget(x)", [(2, "app.old.get")]),
        ("job.py", "from app import get", [(1, "app.get")]),
        ("app/job.py", "from .old import get", [(1, "app.old.get")]),
        ("job.py", "import ops.wrap", [(1, "ops.wrap")]),
        ("job.py", "import tests.tools", [(1, "tests.tools")]),
        ("job.py", "import modin.pandas", [(1, "modin.pandas")]),
        ("job.sh", "python ops/launch.py", [(1, "ops/launch.py")]),
        ("Makefile", "up:\n\tpython -m ops.wrap", [(2, "ops/wrap.py")]),
        ("job.py", "from app import old\nfrom app.old import own\nold.own({}.get(1))", []),
        ("job.py", "from app.new_api import wait\nimport ops.clean", []),
        ("tests/test_a.py", "import ops.wrap, modin", []),
        ("job.sh", "python ops/clean.py\n# python ops/launch.py\nruff check --exclude ops/launch.py", []),
        ("README.md", "python ops/launch.py", []),
        ("running.sh", "set -e\npython ops/launch.py\n", []),
    ],
)
def test_new_indirect_use_fails(repo, path, text, uses):
    repo.commit(PROJECT)
    repo.commit({path: text})
    outcome = evaluate_gate(repo, code=CODE)
    assert [(new_use.path, new_use.use.line, new_use.use.name) for new_use in outcome.new_uses] == [
        (path, *use) for use in uses
    ]
    assert outcome.is_passing is not bool(uses)


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({"tests/a.py": None, "app/a.py": TEST_SOURCE}, False),
        ({"app/new.py": "from app.job import ray\nray.init()\n"}, False),
        ({"tests/a.py": None, "tests/unit/a.py": TEST_SOURCE}, True),
        ({"app/job.py": None, "tests/job.py": JOB_SOURCE}, True),
        ({"app/new.py": "from app.job import run\nfrom optics import ray\n"}, True),
        ({"app/job.py": f"ray = get_ray()\n{generate_source(1)}"}, True),
        ({"app/job.py": None, "jobs/ported.py": f"ray = get_ray()\n{generate_source(1)}"}, True),
        ({"app/loose.py": None, "lib/moved.py": f"{UNRESOLVED_SOURCE}extra = 1\n"}, True),
        ({"app/new.py": '"""Once ray.init()."""\n# ray.get\n', "a.sh": "# ray up c.yaml\n"}, True),
        ({"docs/a.md": "Run `ray up c.yaml`.", "docs/a.yaml": "backend: ray", "CHANGELOG": "ray"}, True),
        ({"tests/test_gone.py": 'def test_gone():\n    assert "ray" not in sys.modules\n'}, True),
    ],
)
def test_gate_distinguishes_new_uses_from_refactoring(repo, monkeypatch, change, passes):
    repo.commit({"app/job.py": JOB_SOURCE, "tests/a.py": TEST_SOURCE, "app/loose.py": UNRESOLVED_SOURCE})
    repo.commit(change)
    monkeypatch.chdir(repo.path)
    assert run_gate(repo.load_migration().settings).is_passing is passes
