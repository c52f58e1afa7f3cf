"""References to deleted files, modules and make targets."""

import pytest

from fleet.code.references.kinds import ReferenceKind
from fleet.status.deletions import DanglingReferenceRemains
from tests.support.answers import select_columns
from tests.support.commands import map_columns
from tests.support.repos import generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
MODULE_PATH = "backend/app/net.py"


def test_dangling_reference_reports_move_and_changelog_creates_no_action(repo):
    job = RAY + generate_source("job")
    historical_files = {"CHANGELOG.md": "Added old/run_job.py", "off.sh": "# python old/run_job.py"}
    repo.commit({"old/run_job.py": job, "go.sh": "python old/run_job.py", "all.sh": "ls old/"} | historical_files)
    moving_commit = repo.commit({"old/run_job.py": None, "mid/run_job.py": job})
    repo.commit({"mid/run_job.py": None, "new/run_job.py": job})
    migration = repo.load_migration()
    assert map_columns(migration.dangling, "path", "moved_to") == dict.fromkeys(
        [*historical_files, "go.sh"], "new/run_job.py"
    ) | {"all.sh": "new/"}
    reasons = [row.evidence for row in get_rows(migration, "actions") if row.kind in ("broken_reference", "stale_docs")]
    assert reasons == [DanglingReferenceRemains("go.sh", 1, ReferenceKind.RUNS, moving_commit, "new/run_job.py", 1)]
    deleting_commit = repo.commit({"new/run_job.py": None, "all.sh": None})
    assert set(repo.load_migration().dangling["deleted_in"]) == {deleting_commit}
    repo.commit({"go.sh": None, "off.sh": None})
    checked = repo.load_migration('[[stages]]\nid = "s"\ntitle = "t"\nchecks = [{ nothing_dangling = true }]')
    assert list(checked.stages["status"]) == ["done"]


def test_make_invocation_resolves_against_its_own_makefile(repo):
    callers = {
        ".github/workflows/ci.yml": "steps:\n- run: make up\n- run: make up\n  working-directory: docs\n",
        "go.sh": "make -C docs up\ncd docs\nmake up",
        "docs/README.md": "`make up`",
        "docs/Makefile": "up:\n\tserve\nall: up\n",
    }
    repo.commit({"Makefile": "up:\n\tray up\nlint:\n\truff\n"} | callers)
    repo.commit({"Makefile": "lint:\n\truff\n"})
    assert repo.load_migration().dangling[["path", "line", "refers_to"]].values.tolist() == [
        [".github/workflows/ci.yml", 2, "make up"]
    ]


def test_deleted_output_file_is_not_dangling(repo):
    repo.commit({"output.txt": "Started ray", "a.py": RAY, "go.sh": 'output_file="$(pwd)/output.txt"'})
    repo.commit({"output.txt": None})
    assert repo.load_migration().dangling.empty


def test_module_is_dangling_after_source_root_deletion(repo):
    repo.commit({MODULE_PATH: RAY, "backend/app/__init__.py": "", "model.yaml": "_target_: app.net.Net"})
    repo.commit({MODULE_PATH: None, "backend/app/__init__.py": None})
    assert repo.load_migration().dangling[["path", "refers_to", "how"]].values.tolist() == [
        ["model.yaml", MODULE_PATH, "runs"]
    ]


def test_deleted_make_targets_and_directories_are_listed_executable_first(repo):
    makefile = "up:\n\tray up\n\ncluster_docker:\n\tdocker build .\n\nlint:\n\truff\n"
    docs = "Run `make cluster_docker`, or make -j2 up. Then make sure to lint. See scripts/ray/.\n`make lint`\n"
    repo.commit({"Makefile": makefile, "scripts/ray/a.py": RAY, "README.md": docs, "z.sh": "make up", "misc.py": ""})
    repo.commit({"Makefile": makefile.partition("\n\n")[2]})
    repo.commit({"Makefile": "lint:\n\truff\n", "scripts/ray/a.py": None})
    repo.commit({"Makefile": "", "misc.py": None, "notes.md": "misc.py"})
    assert repo.load_migration().dangling[["path", "refers_to"]].values.tolist() == [
        ["z.sh", "make up"],
        ["README.md", "make cluster_docker"],
        ["README.md", "make up"],
        ["README.md", "scripts/ray/"],
    ]


def test_module_name_that_still_resolves_is_not_dangling(repo):
    repo.commit({"p/a.py": RAY, "p/b.py": RAY, "p/c.py": RAY, "p/__init__.py": "", "u.py": "from p import a, b, c"})
    repo.commit(
        {
            "p/a.py": None,
            "p/a/__init__.py": "",
            "p/b.py": None,
            "p/__init__.py": "def b(): ...\nfrom x import abc",
            "p/c.py": None,
        }
    )
    assert list(repo.load_migration().dangling["refers_to"]) == ["p/c.py"]


@pytest.mark.parametrize("deleted", ["p/q/__init__.py", "p/q.py"])
def test_symbol_of_deleted_module_is_dangling_despite_same_named_directory(repo, deleted):
    user = "import p.q\nfrom p.q import stays\nfrom p.q.stays import x\nfrom p.q import launch"
    repo.commit({deleted: RAY + "def launch(): ...", "u.py": user})
    repo.commit({deleted: None, "p/q/stays.py": "x = 1"})
    assert repo.load_migration().dangling[["line", "refers_to"]].values.tolist() == [[4, deleted]]


def test_handler_reference_to_deleted_file_is_dangling(repo):
    handlers = "handler: ops/launch.main\nhandler: web/launch.main\nhandler: ops/launch.sh\n"
    repo.commit({"ops/launch.py": "import ray\n", "ops/stays.py": "", "serverless.yml": handlers})
    repo.commit({"ops/launch.py": None})
    assert select_columns(repo.load_migration().dangling, "line", "refers_to") == [(1, "ops/launch.py")]


@pytest.mark.parametrize(("target", "deleted_path"), [("../ops/launch.py", "ops/launch.py"), ("../ops", "ops/")])
def test_symlink_to_deleted_path_is_dangling(repo, target, deleted_path):
    repo.commit({"ops/launch.py": "import ray\n", "bin/stays": ""})
    (repo.path / "bin/go").symlink_to(target)
    repo.run_git("add", "bin/go")
    repo.commit({"ops/launch.py": None})
    migration = repo.load_migration(build_stage_toml("s", "nothing_dangling = true"))
    assert select_columns(migration.dangling, "path", "refers_to") == [("bin/go", deleted_path)]
    assert select_columns(migration.checks, "passed", "path") == [(False, "bin/go")]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("BUILD", 'deps = ["//ops:launch"]'),
        ("a.bat", "python ops\\launch.py\r\n"),
        ("a.sh", "cd ops && python launch.py"),
        ("a.py", 'run(ROOT / "ops" / "launch.py")'),
        ("a.py", 'run(os.path.join("ops", "launch.py"))'),
        ("a.ini", "auth_backend = ops.launch.Auth"),
    ],
)
def test_build_label_and_joined_paths_are_dangling(repo, path, text):
    repo.commit({"ops/launch.py": "import ray\n", "ops/stays.py": "", "other.sh": "cd web && sh launch.py", path: text})
    repo.commit({"ops/launch.py": None})
    assert select_columns(repo.load_migration().dangling, "path", "refers_to") == [(path, "ops/launch.py")]


def test_only_deletions_of_the_migration_are_dangling(repo):
    files = {"job.py": "import ray\n", "notes/ray.md": "ray", "ops/later.py": "", "ported.py": "import ray\n"}
    directory = {"speed/a.py": "import ray\n", "speed/b.py": "", "speed/c.py": ""}
    repo.commit(files | directory | {"README.md": "\n".join([*files, "speed/"])})
    repo.commit({"ported.py": ""})
    repo.commit({"job.py": None, "notes/ray.md": None} | dict.fromkeys(directory))
    repo.commit({"ported.py": None, "ops/later.py": None})
    assert list(repo.load_migration(code='targets = "ray", support = "ops/**"').dangling["refers_to"]) == ["job.py"]


def test_deleted_init_file_of_remaining_package_is_not_dangling(repo):
    references = {
        ".flake8": "[flake8]\nper-file-ignores = */__init__.py: F401",
        "load.py": 'import_module(f"app.{name}")\nflags(driver="app.missing")\nimport app.virt',
    }
    repo.commit({"app/__init__.py": "import ray\n", "app/virt.py": "", "__init__.py": "import ray\n"} | references)
    repo.commit({"app/__init__.py": None, "__init__.py": None})
    assert repo.load_migration().dangling.empty
