"""Checks follow moved files, so a move alone does not complete a stage."""

import random

import pytest

from fleet.checks.code_checks import FileViolations
from fleet.checks.rules import MovedNotDeleted, MovedToExcludedPath, UsesTarget
from tests.support.repos import generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
A, B = RAY + generate_source("a"), RAY + generate_source("b")
REQUIREMENTS = "ray==2.0\n" + "".join(f"package{number}\n" for number in range(9))


def get_stage_result(repo, *checks, **options):
    [row] = get_rows(repo.load_migration(build_stage_toml("s", *checks), **options), "stages")
    return row.status, row.evidence


def test_check_follows_renamed_directory_and_covers_new_files(repo):
    check = "unused='ray', under='src/train/**'"
    repo.commit({"src/train/a.py": A, "src/train/clean.py": generate_source("clean"), "src/other.py": B})
    repo.run_git("mv", "src/train", "src/training")
    repo.commit({})
    assert get_stage_result(repo, check) == ("ready", FileViolations("src/training/a.py", 1, UsesTarget("ray"), 0))
    ported = repo.commit({"src/training/a.py": generate_source("a")})
    [done] = repo.load_migration(build_stage_toml("s", check)).stages.itertuples()
    assert (done.status, done.done_in) == ("done", ported)
    repo.run_git("mv", "src/training", "fit")
    repo.commit({})
    repo.commit({"fit/new.py": RAY})
    assert get_stage_result(repo, check) == ("regressed", FileViolations("fit/new.py", 1, UsesTarget("ray"), 0))


def test_move_into_existing_directory_does_not_extend_check_scope(repo):
    repo.commit({"train/a.py": A, "lib/b.py": B})
    repo.commit({"train/a.py": None, "lib/a.py": generate_source("a")})
    repo.commit({"lib/c.py": RAY})
    assert get_stage_result(repo, "unused='ray', under='train/'")[0] == "done"


@pytest.mark.parametrize(
    ("check", "before", "after", "location"),
    [
        ("text_gone='ray', under='a.md'", {"a.md": A}, {"a.md": None, "docs/b.md": A + "More.\n"}, "docs/b.md:1"),
        (
            "dependency_gone='ray', under='/requirements.txt'",
            {"requirements.txt": REQUIREMENTS},
            {"requirements.txt": None, "requirements/base.txt": REQUIREMENTS + "more\n"},
            "requirements/base.txt:1",
        ),
        ("unused='ray', under='a.py'", {"a.py": A}, {"a.py": "from b import *\n", "b.py": A}, "b.py:1"),
        (
            "unused='ray', under='a.py'",
            {"a.py": A, "b.py": generate_source("b")},
            {"a.py": None, "b.py": generate_source("b") + A},
            "b.py:13",
        ),
        (
            "unused='ray', under='a.py'",
            {"a.py": A + generate_source("b", 40)},
            {"a.py": generate_source("b", 40), "helper.py": A},
            "helper.py:1",
        ),
        ("unused='ray', under='!tests/**'", {"a.py": A}, {"a.py": None, "tests/a.py": A}, "tests/a.py:1"),
        ("paths_gone='old/**'", {"old/a.py": A}, {"old/a.py": None, "legacy/a.py": A}, "legacy/a.py:1"),
        (
            "paths_gone='ray_up.sh'",
            {"ray_up.sh": generate_source("a")},
            {"ray_up.sh": None, "up.sh": generate_source("a")},
            "up.sh",
        ),
        (
            "paths_gone='a/cron/**'",
            {"a/cron/x": generate_source("a")},
            {"a/cron/x": None, "b/cron/x": generate_source("a")},
            "b/cron/x",
        ),
    ],
)
def test_check_fails_after_move_and_passes_after_deletion(repo, check, before, after, location):
    repo.commit(before)
    repo.commit(after)
    status, evidence = get_stage_result(repo, check)
    path, _, line = location.partition(":")
    assert status in ("ready", "in_progress")
    assert (evidence.path, evidence.line) == (path, int(line) if line else None)
    repo.commit({path: None})
    assert get_stage_result(repo, check)[0] == "done"


@pytest.mark.parametrize("check", ["unused='ray', under='old/'", "paths_gone='old/'"])
def test_check_follows_move_that_leaves_a_shim(repo, check):
    repo.commit({"old/a.py": A})
    repo.commit({"new/a.py": A, "old/a.py": "from new.a import *\n"})
    repo.commit({"old/a.py": None})
    _, evidence = get_stage_result(repo, check)
    assert (evidence.path, evidence.line) == ("new/a.py", 1)


def test_renamed_copy_of_deleted_file_is_not_a_move(repo):
    repo.commit({"old/a.py": A, "new/a.py": A})
    repo.commit({"old/a.py": None})
    repo.commit({"new/a.py": None, "newer/a.py": A})
    assert get_stage_result(repo, "paths_gone='old/**'")[0] == "done"


@pytest.mark.parametrize(("name", "status"), [("design.md", "done"), ("launch.sh", "unknown")])
def test_only_a_document_completes_text_gone_by_moving_to_excluded_directory(repo, name, status):
    text = generate_source("a") + "ray_run\n"
    repo.commit({f"lib/{name}": text})
    repo.commit({f"lib/{name}": None, f"attic/{name}": text})
    assert get_stage_result(repo, "text_gone='ray_run'", code='targets="ray", exclude="attic/"')[0] == status


@pytest.mark.parametrize("check", ["unused='ray'", "unused='ray', under='lib/'", "paths_gone='lib/a.py'"])
def test_move_to_excluded_directory_makes_check_unknown(repo, check):
    code = 'targets="ray", exclude="attic/"'
    repo.commit({"lib/a.py": A})
    repo.commit({"lib/a.py": None, "attic/b.py": A})
    repo.commit({"attic/b.py": None, "attic/c.py": A})
    status, evidence = get_stage_result(repo, check, code=code)
    assert status == "unknown"
    assert (evidence.path, evidence.violation) == ("attic/c.py", MovedToExcludedPath("lib/a.py"))
    repo.commit({"attic/c.py": None})
    assert get_stage_result(repo, check, code=code)[0] == "done"


def test_rename_to_unscanned_extension_makes_check_unknown(repo):
    repo.commit({"a.py": A})
    repo.commit({"a.py": None, "a.py.bak": A})
    assert get_stage_result(repo, "unused='ray'")[0] == "unknown"


def test_package_rename_completes_stage_only_for_replacement_package(repo):
    files = {f"fray/{version}/{name}.py": generate_source(version + name) for version in ("v1", "v2") for name in "ab"}
    repo.commit(files | {"job.py": "import fray.v1.a, fray.v2.a\n"})
    repo.run_git("mv", "fray/v1", "fray/legacy")
    repo.run_git("mv", "fray/v2/a.py", "fray/v2/b.py", "fray")
    repo.commit({"job.py": "import fray.legacy.a, fray.a\n"})
    stages = [
        build_stage_toml("old paths", "paths_gone='fray/v1/**'"),
        build_stage_toml("old name", "unused='fray.v1'"),
        build_stage_toml("rename", "paths_gone='fray/v2/**'", "unused='fray.v2'"),
        build_stage_toml("meant", "paths_gone='fray/v1/**', follow_moves=false"),
    ]
    stage_rows = get_rows(repo.load_migration("".join(stages), code='targets="fray.v1"'), "stages")
    assert [row.status == "done" for row in stage_rows] == [False, False, True, True]
    evidence = stage_rows[0].evidence
    assert (evidence.path, evidence.violation) == ("fray/legacy/a.py", MovedNotDeleted("fray/v1/a.py"))


@pytest.mark.parametrize("seed", range(4))
def test_random_renames_never_complete_stage(repo, seed):
    rng = random.Random(seed)
    files = {
        "src/train/deep/a.py": A,
        "src/train/clean.py": generate_source("clean"),
        "src/serve/b.py": B,
        "ops/up.sh": generate_source("up") + "ray up cluster.yaml\n",
        "misc/guide.sh": generate_source("guide") + "Use ray_run.\n",
        "deps/requirements.txt": REQUIREMENTS,
    }
    checks = [
        "unused='ray', under='src/train/**'",
        "unused='ray', under='src/serve/b.py'",
        "unused='ray', under='/ops/'",
        "paths_gone='src/serve/**'",
        "paths_gone='ops/up.sh'",
        "text_gone='ray_run', under='misc/guide.sh'",
        "dependency_gone='ray', under='deps/*.txt'",
    ]
    repo.commit(files)
    for number in range(10):
        parts = rng.choice(sorted(files)).split("/")
        depth = rng.randint(1, len(parts))
        old = "/".join(parts[:depth])
        suffix = "".join(parts[-1].partition(".")[1:]) if depth == len(parts) else ""
        new = rng.choice(["", "attic/", f"nest{number}/"]) + f"name{number}{suffix}"
        moved = {path: new + path.removeprefix(old) for path in files if f"{path}/".startswith(f"{old}/")}
        edit = rng.choice(["", f"edit_{number}\n"])
        added_files = {moved[path]: files.pop(path) + edit for path in moved}
        files |= added_files
        repo.commit(dict.fromkeys(moved) | added_files)
    config = "".join(build_stage_toml(str(number), check) for number, check in enumerate(checks))
    migration = repo.load_migration(config, code='targets="ray", exclude="attic/"', period=30)
    assert set(migration.stages["status"]) <= {"ready", "unknown"}
    assert "stage_done" not in set(migration.changes["kind"])


def test_check_ignores_code_moved_from_file_without_uses(repo):
    unresolved_line = "ray = get_ray()\n"
    repo.commit({"jobs/a.py": RAY + generate_source("a")})
    repo.commit({"jobs/a.py": unresolved_line + generate_source("a")})
    repo.commit({"jobs/a.py": "\n" + unresolved_line, "tools/b.py": RAY + generate_source("a")})
    repo.commit({"jobs/a.py": ""})
    assert list(repo.load_migration(build_stage_toml("jobs", "unused='ray', under='jobs/'")).stages["status"]) == [
        "done"
    ]


def test_move_with_forwarding_shim_fails_paths_gone(repo):
    repo.commit({"ops/ray_up.py": generate_source("up")})
    repo.commit({"ops/ray_up.py": "from tools.up import *\n", "tools/up.py": generate_source("up")})
    repo.commit({"ops/ray_up.py": None})
    [check] = repo.load_migration(build_stage_toml("drop", "paths_gone='ops/ray_up.py'")).checks.itertuples()
    assert (check.passed, check.path) == (False, "tools/up.py")


def test_moved_then_ported_script_completes_stage(repo):
    script = generate_source("run") + "ray job submit -- python job.py\n"
    repo.commit({"run.sh": script})
    repo.commit({"run.sh": None, "ops/run.sh": script})
    repo.commit({"ops/run.sh": generate_source("run")})
    assert list(repo.load_migration(build_stage_toml("port", "unused='ray'")).stages["status"]) == ["done"]


def test_check_follows_file_rename_and_is_unknown_for_excluded_files(repo):
    repo.commit({"lib/a.py": RAY + generate_source("a"), "old/b.py": RAY})
    repo.commit({"lib/a.py": None, "lib/b.py": RAY + generate_source("a")})
    config = build_stage_toml("a", "unused='ray', under='lib/a.py'") + build_stage_toml(
        "b", "unused='ray', under='old/'"
    )
    renamed, excluded = get_rows(repo.load_migration(config, code='targets="ray", exclude="old/"'), "stages")
    assert (renamed.evidence, excluded.status) == (FileViolations("lib/b.py", 1, UsesTarget("ray"), 0), "unknown")
