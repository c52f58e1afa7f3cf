"""The code verdict is `yes` only without uses, unresolved mentions and unreadable files."""

import random
import string

import pytest

import fleet
from fleet.code.frames.indirect_uses import UnresolvedMentionsRemain
from fleet.code.frames.verdict import SubmodulesSkipped
from tests.code.samples import EXECUTABLE_PATH_TEMPLATES, TARGET_MENTIONS
from tests.support.answers import CODE_ONLY_CONFIG, filter_actions, get_system_answer, select_columns
from tests.support.commands import ROOT, build_notebook
from tests.support.repos import Repo, generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

NIGHTLY_WORKFLOW = "on: schedule\njobs:\n  train:\n    steps:\n      - run: ray job submit -- python train.py\n"
SUPPORT = 'targets = "ray", support = "plumbing/**"'
MAIN_GUARD = 'if __name__ == "__main__":\n    main()\n'
OPS_SUPPORT = 'targets = "ray", support = "ops/**"'
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123\n"


@pytest.fixture
def migrated_repo(repo):
    repo.commit({"job.py": "import ray\n"})
    repo.commit({"job.py": ""})
    return repo


def test_verdict_is_yes_for_completed_migration(migrated_repo):
    migrated_repo.commit({"README.md": "We left `ray job submit` behind.", "requirements.txt": "ray==2.9\n"})
    assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG)) == "yes"


def test_workflow_command_is_use_with_owner_and_history(migrated_repo):
    migrated_repo.commit({".github/workflows/nightly.yml": NIGHTLY_WORKFLOW}, author="night-owl")
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG)
    assert get_system_answer(migration) == "no"
    assert select_columns(migration.uses, "line", "kind", "name") == [(5, "command", "ray job")]
    assert select_columns(migration.files, "path", "owner", "role") == [
        (".github/workflows/nightly.yml", "night-owl", "workload")
    ]
    assert list(migration.history["files"]) == [1, 0, 1]


@pytest.mark.parametrize("text", ["cdef int n\nimport ray\n", "from ray._raylet cimport ObjectRef\n", "cimport ray\n"])
def test_cython_import_is_use(migrated_repo, text):
    migrated_repo.commit({"fast.pyx": text})
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG)
    assert (get_system_answer(migration), select_columns(migration.uses, "path", "kind")) == (
        "no",
        [("fast.pyx", "import")],
    )


def test_transitive_support_import_is_assigned_to_job_owner(migrated_repo):
    migrated_repo.commit({"plumbing/launch.py": "import ray\n", "plumbing/names.py": ""})
    migrated_repo.commit(
        {"jobs/nightly.py": "import os\nimport plumbing.launch\n", "jobs/b.py": "import plumbing.names"}, author="dev-n"
    )
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG, SUPPORT)
    assert get_system_answer(migration) == "no"
    assert select_columns(filter_actions(migration, "reaches_support"), "owner", "path", "line") == [
        ("dev-n", "jobs/nightly.py", 2)
    ]
    migrated_repo.commit({"jobs/nightly.py": "import new_api\n", "new_api/__init__.py": "import plumbing.launch\n"})
    assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG, SUPPORT)) == "no"
    assert (
        get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG, f'{SUPPORT}, replacements = "new_api"'))
        == "yes"
    )


@pytest.mark.parametrize(
    ("helper", "text", "expected"),
    [("tests/helpers.py", "import ray", "no"), ("plumbing/helpers.py", "ray = load('ray')", "unknown")],
)
def test_job_inherits_uses_of_imported_modules(migrated_repo, helper, text, expected):
    migrated_repo.commit({helper: text})
    assert migrated_repo.load_migration(code=SUPPORT).verdict["code_answer"][0] == "yes"
    migrated_repo.commit({"job.py": f"import {helper.removesuffix('.py').replace('/', '.')}"})
    assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG, SUPPORT)) == expected


def test_transitive_imports_cross_repositories(tmp_path):
    library, jobs = Repo(tmp_path / "library"), Repo(tmp_path / "jobs")
    library.commit(
        {"python/plumbing/__init__.py": "", "python/plumbing/launch.py": "import ray", "utils.py": "import ray"}
    )
    library.commit({"utils.py": "", "tests/__init__.py": "import ray"})
    jobs.commit({"nightly.py": "from plumbing import launch", "tests/__init__.py": "", "other.py": "import tests"})
    config = tmp_path / "fleet.toml"
    repos = '[{ path = "library", support = "python/**" }, { path = "jobs" }]'
    config.write_text(f'code = {{ targets = "ray", repos = {repos} }}\n{CODE_ONLY_CONFIG}')
    migration = fleet.load(config, as_of=library.day)
    assert select_columns(migration.dependents, "repo", "path", "reaches") == [
        ("jobs", "nightly.py", "python/plumbing/launch.py")
    ]
    assert select_columns(migration.files, "path", "holds_up") == [
        ("python/plumbing/launch.py", 1),
        ("tests/__init__.py", 0),
    ]
    assert get_system_answer(migration) == "no"


@pytest.mark.parametrize(
    ("files", "role"),
    [
        ({"experiments/test_time_scaling.py": f"import ray\ndef main(): ...\n{MAIN_GUARD}"}, "workload"),
        ({"experiments/load_test.py": "import ray\nray.init()\n"}, "workload"),
        ({"experiments/test_time.py": f"import ray\ndef test_it(): ...\n{MAIN_GUARD}"}, "test"),
        ({"tests/test_time.py": f"import ray\n{MAIN_GUARD}"}, "test"),
        ({"ray/train_job.py": "import ray\n"}, "workload"),
        ({"jobs/ray/train.py": "import ray\n", "jobs/ray/__init__.py": ""}, "workload"),
        ({"ray/__init__.py": ""}, "support"),
        ({"python/ray/__init__.py": ""}, "support"),
    ],
)
def test_role_depends_on_content_and_path(migrated_repo, files, role):
    migrated_repo.commit(files)
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG)
    assert select_columns(migration.files, "path", "role") == [(next(iter(files)), role)]
    assert migration.history[role].iloc[-1] == 1
    assert get_system_answer(migration) == ("yes" if role == "support" else "no")


def test_file_with_unresolved_mention_is_not_reported_as_ported(repo):
    stage_config = '[[stages]]\nid = "s"\ntitle = "S"\nchecks = [{ unused = "eventlet" }]\n'
    code = 'targets = "eventlet"'
    repo.commit(
        {"host.py": f"import eventlet\n{generate_source(1)}eventlet.spawn(f)\n", "b.py": "import eventlet"},
        author="dev-h",
    )
    repo.commit(
        {"host.py": f"eventlet = utils.get_eventlet()\n{generate_source(1)}eventlet.spawn(f)\n", "b.py": ""},
        author="dev-h",
    )
    migration = repo.load_migration(stage_config, code)
    assert get_system_answer(migration) == "unknown"
    assert select_columns(migration.residue, "line", "loose") == [(1, True), (14, True)]
    assert select_columns(migration.movements, "path", "kind")[2:] == [("b.py", "ported"), ("host.py", "unsettled")]
    assert select_columns(migration.history, "files", "added", "removed") == [(2, 2, 0), (0, 0, 2)]
    assert migration.stages["status"][0] != "done"
    [action] = [row for row in get_rows(migration, "actions") if row.kind == "loose_end"]
    assert (action.owner, action.line, type(action.evidence)) == ("dev-h", 1, UnresolvedMentionsRemain)
    assert action.evidence.lines[0].text == "eventlet = utils.get_eventlet()"

    decided = repo.load_migration(
        stage_config, f'{code}, decisions = [{{ paths = "host.py", decision = "unrelated" }}]'
    )
    assert (get_system_answer(decided), list(decided.movements["kind"])[2:]) == ("yes", ["ported", "ported"])

    resolving_commit = repo.commit({"host.py": generate_source(1)})
    migration = repo.load_migration(stage_config, code)
    assert get_system_answer(migration) == "yes"
    assert select_columns(migration.changes.query("subject == 'host.py'"), "kind", "commit")[-1] == (
        "ported",
        resolving_commit,
    )
    assert migration.history["removed"].sum() == 2


def test_unresolved_mentions_in_tests_and_support_do_not_block_verdict(migrated_repo):
    migrated_repo.commit({"tests/conf.yaml": "RAY_ADDRESS: auto", "plumbing/env.yaml": "RAY_ADDRESS: auto"})
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG, SUPPORT)
    assert (get_system_answer(migration), list(migration.residue["loose"])) == ("yes", [False, False])


def test_target_removed_before_history_window_is_not_misspelling(repo):
    repo.commit({"a.py": ""}, on="2020-01-01")
    repo.commit({"a.py": "import six"})
    repo.commit({"a.py": "# No more six."})
    repo.commit({"b.py": ""}, on="2026-01-01")
    assert get_system_answer(repo.load_migration(code='targets = "six"')) == "yes"
    assert get_system_answer(repo.load_migration(code='targets = "sxi"')) == "unknown"


def test_own_config_and_outputs_are_not_scanned(migrated_repo):
    stage_config = '[[stages]]\nid = "s"\ntitle = "S"\nchecks = [{ text_gone = "ray" }]\n'
    explorer = build_notebook('targets = "ray"', "from fleet import charts, notebook", "m = notebook.load(globals())")
    migrated_repo.commit(
        {
            "ops/migration.toml": f'[code]\ntargets = ["ray"]\n{stage_config}',
            "explore.ipynb": explorer,
            "out/index.html": next((ROOT / "src").rglob("base.html")).read_text() + "Moving off Ray",
            "out/weekly-2026-03-01.json": '{"title": "ray", "period_days": 7, "synthetic": false}',
            "out/weekly-2026-03-01.md": "## Moving off Ray: 2026-03-01\n",
            "listing.json": '[{"name": "ray-head", "assetType": "compute.googleapis.com/Instance"}]',
        }
    )
    migration = migrated_repo.load_migration(CODE_ONLY_CONFIG + stage_config)
    assert (get_system_answer(migration), len(migration.residue), migration.stages["status"][0]) == ("yes", 0, "done")
    migrated_repo.commit({"mine.ipynb": build_notebook("import fleet\nimport ray", "m = fleet.load()")})
    assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG)) == "no"


@pytest.mark.parametrize("seed", range(3))
def test_mention_in_any_executable_file_prevents_yes_verdict(migrated_repo, seed):
    rng = random.Random(seed)
    for _ in range(12):
        random_names = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(2)]
        path, mention = rng.choice(EXECUTABLE_PATH_TEMPLATES).format(*random_names), rng.choice(TARGET_MENTIONS)
        text = f"{generate_source(seed, rng.randrange(3))}{mention}\n"
        migrated_repo.commit({path: build_notebook(text) if path.endswith(".ipynb") else text})
        assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG)) != "yes", (path, mention)
        migrated_repo.write_files({path: None})
    migrated_repo.commit({})
    assert get_system_answer(migrated_repo.load_migration(CODE_ONLY_CONFIG)) == "yes"


def test_submodule_makes_results_unknown_until_excluded(repo):
    repo.commit({"app/job.py": "import ray\n", "ops/old.py": "import ray\n"})
    (repo.path / "libs/jobs").mkdir(parents=True)
    repo.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},libs/jobs")
    repo.commit({"app/job.py": ""})
    text = CODE_ONLY_CONFIG + build_stage_toml(
        "s", 'unused = "ray", under = "!ops/**"', 'unused = "ray", under = "app/**"'
    )
    migration = repo.load_migration(text, OPS_SUPPORT)
    assert get_system_answer(migration) == "unknown"
    assert SubmodulesSkipped(("libs/jobs",)) in get_rows(migration, "verdict")[0].reasons.reasons
    assert (list(migration.checks["passed"].isna()), list(migration.deletions["safe"].isna())) == (
        [True, False],
        [True],
    )
    migration = repo.load_migration(text, f'{OPS_SUPPORT}, exclude = "libs/jobs"')
    assert (get_system_answer(migration), migration.stages["status"][0], list(migration.deletions["safe"])) == (
        "yes",
        "done",
        [True],
    )


def test_lfs_pointer_for_script_or_config_is_unreadable(repo):
    repo.commit({"job.py": "import ray\n", "a.yaml": "backend: ray\n"})
    repo.commit({"job.py": "", "a.yaml": LFS_POINTER})
    migration = repo.load_migration(CODE_ONLY_CONFIG + build_stage_toml("s", 'text_gone = "ray"'))
    assert get_system_answer(migration) == "unknown"
    assert migration.stages["status"][0] != "done"
    repo.commit({"a.yaml": None, "weights.json": LFS_POINTER})
    assert get_system_answer(repo.load_migration(CODE_ONLY_CONFIG)) == "yes"


@pytest.mark.parametrize(("extra_keys", "expected"), [("", "unknown"), (', replacements = "torchax"', "yes")])
def test_configured_replacement_may_share_target_prefix(repo, extra_keys, expected):
    repo.commit({"job.py": "import torch\n"})
    repo.commit({"job.py": "import torchax\n"})
    assert get_system_answer(repo.load_migration(CODE_ONLY_CONFIG, f'targets = "torch"{extra_keys}')) == expected


def get_completion(migration):
    answer, commit = migration.verdict.loc[0, ["code_answer", "code_done_in"]]
    return answer, commit if isinstance(commit, str) else None


def test_test_blocks_verdict_only_without_cloud_side(repo):
    repo.commit({"job.py": "import ray\n", "tests/test_a.py": "import ray\ndef test_a(): ...\n"})
    commit = repo.commit({"job.py": ""})
    assert get_completion(repo.load_migration(CODE_ONLY_CONFIG)) == ("no", None)
    assert get_completion(repo.load_migration()) == ("yes", commit)


def test_completion_survives_warning_but_not_new_use(repo):
    repo.commit({"job.py": "import ray\n"})
    first_commit = repo.commit({"job.py": ""}, message="Port the job (#12)", on="2026-04-01")
    repo.commit({"conf.yaml": "backend: ray\n"})
    migration = repo.load_migration()
    [row, *_] = get_rows(migration, "verdict")
    assert (get_completion(migration), row.code_done_pr) == (("unknown", first_commit), 12)
    assert row.code_done_at.date().isoformat() == "2026-04-01"
    repo.commit({"new.py": "import ray\n"})
    assert get_completion(repo.load_migration()) == ("no", None)
    last_commit = repo.commit({"new.py": None, "conf.yaml": None})
    assert get_completion(repo.load_migration()) == ("yes", last_commit)


def test_completion_is_commit_that_removes_last_import_of_support(repo):
    repo.commit({"job.py": "import ray\n", "ops/launch.py": "import ray\n"})
    repo.commit({"job.py": "import ops.launch\n"})
    repo.commit({"other.py": ""})
    commit = repo.commit({"job.py": ""})
    repo.commit({"other.py": None})
    assert get_completion(repo.load_migration(code=OPS_SUPPORT)) == ("yes", commit)


def test_completion_before_history_window_has_no_commit(repo):
    repo.commit({"a.py": "import six"}, on="2020-01-01")
    repo.commit({"a.py": ""})
    repo.commit({"b.py": ""}, on="2026-01-01")
    assert get_completion(repo.load_migration(code='targets = "six"')) == ("yes", None)
