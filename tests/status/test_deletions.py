"""Deletion safety and the references that block a deletion."""

import gzip
import random

import pandas as pd
import pytest

import fleet
from fleet.clusters.verdict import ClusterRunning
from fleet.code.references.deletions import (
    EntryPoint,
    EntryPointKind,
    MayBeReferencedByUnreadable,
    OutOfScope,
    ReferencedBy,
)
from fleet.code.references.kinds import ReferenceKind
from fleet.status.deletions import StageBlocked
from tests.support.cloud import build_node, build_ray_config, build_ray_labels, store_listing
from tests.support.commands import build_notebook, map_columns
from tests.support.completed_migration import OTHER_ZONE, TODAY, store_sampled_days
from tests.support.repos import Repo
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

MODULE_PATH = "backend/app/net.py"
RAY = "import ray\n"
LIB_SUPPORT = 'targets="ray", support="lib/**"'
CI = ".github/workflows/a.yml"
COPY_ALL_DOCKERFILE = "FROM python\nCOPY . /app\n"


def build_deletion_stage(paths, extra_keys="", name="s"):
    return (
        f'[[stages]]\nid = "{name}"\ntitle = "Delete {name}"\n{extra_keys}\nchecks = [{{ paths_gone = {paths!r} }}]\n'
    )


def evaluate_deletion(repo, others):
    repo.commit({MODULE_PATH: RAY, "backend/app/__init__.py": "", "backend/app/stays.py": ""} | others)
    return next(
        row
        for row in get_rows(repo.load_migration(build_deletion_stage(MODULE_PATH)), "deletions")
        if row.path == MODULE_PATH
    )


def list_blockers(migration):
    return [(row.path, row.safe, row.held_by) for row in get_rows(migration, "deletions")]


def test_framework_discovered_file_has_unknown_safety(repo):
    discovered_paths = ["migrations/env.py", "migrations/versions/1a2b_add.py", "shop/models.py", "shop/admin.py"]
    discovered_paths += ["shop/management/commands/sync.py", "unguarded.py"]
    repo.commit(dict.fromkeys(discovered_paths, "import sqlalchemy\n"), author="author")
    migration = repo.load_migration(code='targets = "sqlalchemy"')
    assert sorted(migration.deletions[migration.deletions["safe"].isna()]["path"]) == sorted(discovered_paths)
    assert "safe_to_delete" not in set(migration.actions["kind"])
    questions = [(row.subject, row.owner) for row in get_rows(migration, "actions") if row.kind == "port_or_delete"]
    assert questions == [("6 files", "author")]


def test_unreferenced_file_in_deletion_stage_is_safe(repo):
    others = {
        "Dockerfile": "RUN apt-get install net-tools  # net",
        "lib/net.py": "",
        "use.py": "from lib import net\nnet.go(self.net, subnet)",
        "README.md": "The net effect.",
        "backend/app/__init__.py": "LOG = get_logger(__name__)",
        "fleet.toml": f'[code]\ntargets = "ray"\n[[code.decisions]]\npaths = "{MODULE_PATH}"\ndecision = "delete"',
        "routes.py": 'ROUTES = ["/app/{id}"]',
        "drivers.py": "import_object(glob(where))\nkind = record['app']",
        "backend/app/log.py": "import logging\nLOG = logging.getLogger(__name__)\nFILES = glob('*.csv')",
    }
    assert evaluate_deletion(repo, others).safe is True
    assert {"safe_to_delete", "port"} & set(repo.load_migration(build_deletion_stage(MODULE_PATH)).actions["kind"]) == {
        "safe_to_delete"
    }


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("conf/model.yaml", "_target_: app.net.Net"),
        ("Dockerfile", "CMD uvicorn app.net:api"),
        ("run.py", "for found in pkgutil.iter_modules(app.__path__): ..."),
        ("run.sh", "for job in backend/app/*; do $job; done"),
        ("conf/model.yaml", "_target_: app.${kind}.Model"),
        ("backend/app/__init__.py", "__all__ = [name[:-3] for name in os.listdir(os.path.dirname(__file__))]"),
        ("backend/app/plugins.py", "def load(name): return import_module(f'.{name}', __package__)"),
        ("backend/app/__init__.py", "__getattr__ = attach(__name__)"),
        ("run.py", "config.scan(app)"),
        ("run.py", "import_module(name, package='app')"),
        ("run.sh", "find backend/app -name '*.py' | xargs -n1 python"),
        ("backend/loader.py", "for file in Path(__file__).parent.rglob('*'): runpy.run_path(file)"),
    ],
)
def test_qualified_name_or_directory_scan_blocks_deletion(repo, path, text):
    row = evaluate_deletion(repo, {path: text})
    assert row.safe is False
    assert (row.held_by[0].path, row.held_by[0].line) == (path, 1)


def test_distinctive_module_name_in_any_executable_file_blocks_deletion(repo):
    rng = random.Random(11)
    suffixes = [".py", ".sh", ".yaml", ".json", ".toml", ".nix", ".bzl", ".js", ".tf", ".service", ".xyz", ""]
    templates = ['run("{}")', 'x = "{}"', '"old.{}"', "['{}', other]", '"{}:main"']
    names = [f"job_{number}" for number in range(60)]
    referencing_files = {
        f"uses/file{number}{rng.choice(suffixes)}": rng.choice(templates).format(name)
        for number, name in enumerate(names[:50])
    }
    repo.commit({f"old/{name}.py": RAY for name in names} | referencing_files)
    deletions = repo.load_migration(build_deletion_stage("old/**")).deletions
    assert set(deletions[deletions["safe"]]["path"]) == {f"old/{name}.py" for name in names[50:]}


def test_blocked_or_parked_stage_blocks_deletion(repo):
    repo.commit(dict.fromkeys(["first.py", "later.py", "resting.py"], RAY))
    stages = (
        build_deletion_stage("first.py", name="a")
        + build_deletion_stage("later.py", 'needs = "a"')
        + build_deletion_stage("resting.py", 'parked = "x"', "p")
    )
    migration = repo.load_migration(stages, code='targets = "ray", support = "*.py"')
    assert [(row.path, row.safe, row.held_by) for row in get_rows(migration, "deletions")] == [
        ("first.py", True, ()),
        ("later.py", False, (StageBlocked("Delete s", ("Delete a",), None),)),
        ("resting.py", False, (StageBlocked("Delete p", (), "x"),)),
    ]


def test_reference_from_other_repository_blocks_deletion(repo, tmp_path):
    other = Repo(tmp_path / "other")
    files = ["acme/imported.py", "acme/named.py", "acme/unwanted.py", "helpers.py"]
    repo.commit(dict.fromkeys(files, RAY) | {"acme/__init__.py": ""})
    other.commit({"a.py": "import helpers\nfrom acme import imported", "helpers.py": "", "b.yaml": "job: acme.named"})
    config = tmp_path / "both.toml"
    config.write_text('[code]\ntargets = "ray"\nsupport = "*.py"\nrepos = [{ path = "repo" }, { path = "other" }]')
    assert {row.path: row.held_by for row in get_rows(fleet.load(config, as_of=repo.day), "deletions")} == {
        "acme/imported.py": (ReferencedBy("a.py", 2, "imports", "other"),),
        "acme/named.py": (ReferencedBy("b.yaml", 1, ReferenceKind.NAMES, "other"),),
        "acme/unwanted.py": (),
        "helpers.py": (),
    }


def test_demo_blocks_deletion_of_files_required_by_running_clusters():
    safe = map_columns(fleet.load(demo=True, as_of="2026-04-10").deletions, "path", "safe")
    assert safe["lib/levanter/infra/launch_on_ray.py"]
    assert {value for path, value in safe.items() if path.startswith("infra/") and path.endswith(".yaml")} == {False}


def test_test_discovery_pattern_does_not_block_deletion(repo):
    settings = '[tool.pytest.ini_options]\npython_files = "test_*.py"\n[tool.x]\nskip = "legacy_*.py"'
    repo.commit({"a/test_old.py": RAY, "a/legacy_job.py": RAY, "b/pyproject.toml": settings})
    assert repo.load_migration(build_deletion_stage("a/**")).deletions["safe"].tolist() == [True, True]


def test_credential_is_absent_from_references_and_cache(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    secret = "made-up-Pw9"
    lines = (
        f"curl https://ci:{secret}@example.invalid/{MODULE_PATH}\nAPI_TOKEN=net.madeupPw9\nrun --password {secret}/net"
    )
    assert evaluate_deletion(repo, {"go.sh": lines}).safe is False
    assert evaluate_deletion(repo, {"go.sh": "API_TOKEN=app.net.madeupPw9"}).safe is False
    files = list(tmp_path.rglob("references*.gz"))
    cached = [gzip.decompress(file.read_bytes()).decode() for file in files]
    assert cached
    assert "Pw9" not in "".join(cached) + repo.load_migration(build_deletion_stage(MODULE_PATH)).references.to_csv()


def test_database_revision_is_not_safe_although_stage_deletes_it(repo):
    repo.commit({"db/16f1fbcab42b_add.py": RAY, "db/ccb0fa1a2252_next.py": "down_revision = '16f1fbcab42b'"})
    [row] = get_rows(repo.load_migration(build_deletion_stage("db/16*")), "deletions")
    assert row.held_by == (EntryPoint(EntryPointKind.FOUND_BY_NAME),)


def test_cluster_config_is_blocked_without_snapshot(repo):
    repo.commit({"infra/a.yaml": build_ray_config(min_workers=4), "job.py": RAY})
    assert not map_columns(repo.load_migration(build_deletion_stage("infra/**")).deletions, "path", "safe")[
        "infra/a.yaml"
    ]


def test_fixture_with_same_cluster_name_does_not_unblock_config(repo):
    repo.commit(
        {
            "infra/a.yaml": build_ray_config(),
            "a_tests/tests/copy.yaml": build_ray_config(),
            "tests/z.yaml": build_ray_config(),
        }
    )
    store_listing(str(repo.day), [build_node("worker", build_ray_labels())])
    [row] = get_rows(repo.load_migration(build_deletion_stage("infra/**")), "deletions")
    assert (row.path, row.safe, row.held_by) == ("infra/a.yaml", False, (ClusterRunning("alpha"),))


def test_cluster_config_is_safe_when_cluster_verdict_is_yes(repo):
    repo.commit({"infra/idle.yaml": build_ray_config("beta", zone=OTHER_ZONE), "job.py": RAY})
    store_sampled_days()
    migration = repo.load_migration(build_deletion_stage("infra/**"), as_of=TODAY)
    assert map_columns(migration.verdict, "subject", "answer")["beta"] == "yes"
    assert map_columns(migration.deletions.dropna(subset="stage"), "path", "safe") == {"infra/idle.yaml": True}


def test_files_referenced_only_by_each_other_are_safe_together(repo):
    main = "if __name__ == '__main__': ...\n"
    repo.commit({"lib/tpu.py": RAY, "lib/launch.py": RAY + "import lib.tpu\n" + main})
    deletions = repo.load_migration(code=LIB_SUPPORT).deletions
    assert map_columns(deletions, "path", "goes_with") == {"lib/launch.py": "", "lib/tpu.py": "lib/launch.py"}
    assert deletions["safe"].all()
    assert {row.path: row.held_by for row in get_rows(repo.load_migration(), "deletions")} == {
        "lib/launch.py": (OutOfScope(), EntryPoint(EntryPointKind.MAIN_GUARD)),
        "lib/tpu.py": (ReferencedBy("lib/launch.py", 2, "imports"),),
    }


def test_entry_point_is_safe_only_if_stage_deletes_it(repo):
    repo.commit({"test_a.py": RAY, "tool": "#!/usr/bin/python\n" + RAY, "n.ipynb": build_notebook(RAY), "up.sh": ""})
    assert not repo.load_migration().deletions["safe"].any()
    staged = repo.load_migration('[[stages]]\nid="s"\ntitle="t"\nchecks=[{paths_gone=["tool", "up.sh"]}]').deletions
    assert map_columns(staged[staged["safe"].fillna(False)], "path", "stage") == {"tool": "s", "up.sh": "s"}


def test_unreadable_file_makes_deletion_safety_unknown(repo):
    repo.commit({"a.py": RAY, "b.ipynb": "version https://git-lfs.github.com/spec/v1\n"})
    migration = repo.load_migration(code='targets="ray", support="a.py"')
    assert list_blockers(migration) == [("a.py", None, (MayBeReferencedByUnreadable(("b.ipynb",)),))]


@pytest.mark.parametrize(
    ("blocked_path", "others"),
    [
        ("src/u.py", {"src/v.py": "from .u import y"}),
        ("src/u.py", {"go.sh": "python -m src.u"}),
        ("libs/core/acme/engine.py", {"libs/app/main.py": "from acme.engine import run"}),
        ("tools/helper.py", {"a.py": "sys.path.insert(0, 'tools')\nimport helper"}),
        ("launch.py", {"docker/Dockerfile": 'CMD ["python", "/app/launch.py"]'}),
        ("launch.py", {"go.sh": 'python "$(dirname "$0")/launch.py"'}),
        ("jobs/a.py", {"go.sh": "for job in jobs/*.py; do python $job; done"}),
        ("infra/marin-a.py", {"b.py": "Path('infra').glob('marin-*.py')"}),
        ("tools/old/a.py", {"Dockerfile": "COPY tools/old /opt/tools"}),
        ("one/train.py", {"two/train.py": "", "go.sh": "cd one && python train.py"}),
        ("p/engine.py", {"p/__init__.py": "LAZY = {'Engine': '.engine'}"}),
        ("p/engine.py", {"p/__init__.py": "__all__ = ['engine']"}),
        ("p/backends/a.py", {"b.py": "import_object('p.backends.%s' % name)"}),
        ("p/plug.py", {"b.py": "from importlib import import_module as im\nim('.plug', 'p')"}),
        ("p/__init__.py", {"p/stays.py": ""}),
    ],
)
def test_dynamic_and_path_references_block_deletion(repo, blocked_path, others):
    repo.commit({blocked_path: RAY} | others)
    assert map_columns(repo.load_migration().deletions, "path", "safe") == {blocked_path: False}


def test_symlink_blocks_deletion_of_its_target(repo):
    (repo.path / "link.py").symlink_to("lib/a.py")
    repo.commit({"lib/a.py": RAY})
    assert list_blockers(repo.load_migration()) == [("lib/a.py", False, (ReferencedBy("link.py", 1, "runs"),))]


def test_auto_discovered_support_file_has_unknown_safety(repo):
    discovered_paths = [
        "db/versions/a1_first.py",
        "db/0002_second.py",
        "shop/admin.py",
        "dags/nightly.py",
        "gunicorn.conf.py",
    ]
    files = dict.fromkeys([*discovered_paths, "unused.py"], "import ray\n") | {
        "db/third.py": "import ray\ndown_revision = None\n"
    }
    repo.commit(files)
    code = 'targets = "ray", support = "*"'
    safe = repo.load_migration(code=code).deletions.set_index("path")["safe"]
    assert safe.dropna().to_dict() == {"unused.py": True}
    decided = repo.load_migration(code=f'{code}, decisions = [{{ paths = "dags/*", decision = "delete" }}]')
    assert decided.deletions.set_index("path")["safe"]["dags/nightly.py"]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("alembic.ini", "script_location = ops"),
        ("ops/BUILD", 'py_library(srcs = glob(["*.py"]))'),
        ("a.py", 'import_module(".".join(["ops", name]))'),
        ("a.py", 'for name in os.listdir("ops"): run(name)'),
        ("a.py", 'for file in (ROOT / "ops").glob("*"): run(file)'),
        ("a.sh", 'cd ops\npython "$1.py"'),
        ("a.sh", "deploy --source=ops"),
        ("a.py", "# Databricks notebook source\n# MAGIC %run ./ops/start_all"),
    ],
)
def test_directory_scan_blocks_deletion_of_its_files(repo, path, text):
    repo.commit({"ops/start_all.py": "import ray\n", "ops/stays.py": "", path: text})
    [safe] = repo.load_migration(build_stage_toml("s", 'paths_gone = "ops/start_all.py"')).deletions["safe"]
    assert not pd.isna(safe)
    assert not safe


@pytest.mark.parametrize(
    ("path", "text", "is_safe"),
    [
        ("Dockerfile", "COPY ops /app", False),
        ("Dockerfile", 'ADD --chown=me ["./ops/", "/app"]', False),
        ("a.sh", "rsync -a ops/ host:jobs", False),
        ("a.sh", "docker run -v ./ops:/app image", False),
        ("a.bat", "python Ops\\Launch.py\r\n", False),
        ("serverless.yml", "handler: ops/launch.main", False),
        ("Dockerfile", "COPY web /ops\nCOPY ops/stays.py /app\nCOPY . /app", True),
        ("a.sh", "echo Launch\n# Launch.py", True),
    ],
)
def test_copy_mount_and_handler_references_block_deletion(repo, path, text, is_safe):
    repo.commit({"ops/launch.py": "import ray\n", "ops/stays.py": "", path: text})
    assert list(repo.load_migration(build_stage_toml("s", 'paths_gone = "ops/launch.py"')).deletions["safe"]) == [
        is_safe
    ]


@pytest.mark.parametrize(
    ("path", "text", "blocked_names"),
    [
        ("Dockerfile", COPY_ALL_DOCKERFILE + "CMD python /app/main.py", ""),
        ("Dockerfile", COPY_ALL_DOCKERFILE + "CMD for f in /app/ops/*.py; do python $f; done", "near"),
        ("Dockerfile", COPY_ALL_DOCKERFILE + "CMD python /app/ops/${JOB}.py", "near"),
        ("Dockerfile", COPY_ALL_DOCKERFILE + "WORKDIR /app/ops/night\nCMD python $JOB.py", "top deep"),
        ("Dockerfile", COPY_ALL_DOCKERFILE + "CMD python /app/$JOB.py", "top"),
        ("Dockerfile", "COPY ops /jobs", "near"),
        ("Dockerfile", 'COPY ops /jobs\nCMD python "$JOB"', "near deep"),
        ("ops/all.sh", 'for f in "$(dirname "$0")"/*.py; do python "$f"; done', "top near"),
        ("ops/Makefile", "run-%:\n\t$(PYTHON) $*.py", "top near"),
        (CI, "- working-directory: ops\n  run: python ${{ inputs.job }}.py", "top near"),
        ("a.sh", 'for f in "$ROOT/x/ops"/*; do go $f; done', "near"),
        ("a.sh", "for f in ops/**/*.py; do python $f; done", "near deep"),
        ("a.sh", "find ops -name '*.py' | xargs -n 1 python", "near deep"),
        ("a.sh", "find . -name '*.py' -exec python {} \\;", "top near deep"),
        ("a.sh", "aws s3 sync ops s3://bucket/dags", "near"),
        ("a.py", "for f in Path('ops').rglob('*.py'): go(f)", "near deep"),
        ("compose.yml", "volumes:\n  - ./ops:/dags", "near"),
        ("a.sh", "find . -name '*.py' | xargs flake8\nmypy ops/**/*.py\n# python $f", ""),
        ("a.sh", "for f in *.py; do python -m py_compile $f; done", ""),
        ("a.sh", 'cd ops\nMAIN=stays.py\npython $MAIN "$@"', ""),
        ("a.sh", "for f in /app/ops/*.sh; do sh $f; done", ""),
        ("CHANGELOG.md", "Added ops/near.py", ""),
    ],
)
def test_directory_reference_blocks_deletion_of_executable_files(repo, path, text, blocked_names):
    files = {"top": "top.py", "near": "ops/near.py", "deep": "ops/night/deep.py"}
    repo.commit(dict.fromkeys(files.values(), "import ray\n") | {"ops/night/stays.py": "", path: text})
    deletions = repo.load_migration(code='targets = "ray", support = "*.py"').deletions
    assert set(deletions.query("not safe")["path"]) == {files[name] for name in blocked_names.split()}
