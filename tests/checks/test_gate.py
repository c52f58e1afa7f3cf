"""New uses, waivers and target validation in `fleet check`."""

import pytest

from fleet.checks.gate import run_gate
from fleet.errors import FleetError
from fleet.git.client import MAX_FILE_BYTES
from tests.support.commands import run_fleet
from tests.support.gate import evaluate_gate
from tests.support.repos import generate_source
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
A = RAY + generate_source("a")
JOB_SOURCE, TEST_SOURCE, UNRESOLVED_SOURCE = (
    f"import ray\n{generate_source(1)}",
    f"import ray\n{generate_source(2)}",
    f"ray = get_ray()\n{generate_source(3)}",
)


@pytest.fixture
def feature_branch(repo):
    repo.commit(
        {"old.py": RAY + generate_source("old"), "clean.py": generate_source("clean"), ".gitignore": "build/\n"}
    )
    repo.commit({"README.md": ""})
    repo.run_git("checkout", "-qb", "work")
    repo.write_config(code='targets=["ray", "six"], exclude="vendor/"')
    return repo


def list_new_uses(repo, **options):
    return [new_use.path for new_use in evaluate_gate(repo, **options).new_uses]


def test_new_use_fails_even_if_another_is_removed(feature_branch):
    feature_branch.commit({"old.py": generate_source("old"), "clean.py": generate_source("clean") + RAY})
    feature_branch.write_files({"new file.py": "\n" + RAY, "build/a.py": RAY, "vendor/a.py": RAY})
    index = (feature_branch.path / ".git/index").read_bytes()
    lines = run_fleet("check", status=1).stdout.splitlines()
    assert [line.partition(": ")[0] for line in lines] == ["clean.py:13", "new file.py:2"]
    assert (feature_branch.path / ".git/index").read_bytes() == index


def test_second_target_in_remaining_file_fails(feature_branch):
    feature_branch.write_files({"old.py": RAY + "import ray.util\nimport six\n"})
    assert run_fleet("check", status=1).stdout == "old.py:3: now imports `six`\n"


@pytest.mark.parametrize("is_committed", [True, False])
def test_move_passes_and_copy_fails(feature_branch, is_committed):
    change = feature_branch.commit if is_committed else feature_branch.write_files
    change({"old.py": None, "pkg/moved.py": RAY + generate_source("old") + "x = 1\n"})
    assert run_fleet("check").stdout == ""
    change({"old.py": RAY + generate_source("old")})
    assert run_fleet("check", status=1).stdout.startswith("pkg/moved.py:1")


def test_github_annotations_are_escaped(feature_branch):
    feature_branch.write_files({"a,b%.py": RAY})
    stdout = run_fleet("check", status=1, GITHUB_ACTIONS="true").stdout
    assert "::error file=a%2Cb%25.py,line=1::now imports `ray`" in stdout


def test_waiver_requires_reason_and_unused_waiver_is_reported(feature_branch):
    feature_branch.write_files({"bench/a.py": RAY})
    feature_branch.write_config(code='targets="ray", waivers=[{paths="bench/"}]')
    assert "reason` is missing" in run_fleet("check", status=2).stderr
    feature_branch.write_config(
        code='targets="ray", waivers=[{paths="bench/", reason="r1"}, {paths="clean.py", reason="r2"}]'
    )
    stderr = run_fleet("check").stderr
    assert "clean.py (r2) matches nothing" in stderr
    assert "r1" not in stderr


def test_unreadable_changed_file_fails(feature_branch):
    feature_branch.write_files({"clean.py": RAY.encode("utf-16")})
    assert "cannot be checked" in run_fleet("check", status=1).stdout


def test_shared_license_header_does_not_make_new_file_a_move(repo):
    header = "".join(f"# Line {number} of the licence.\n" for number in range(13))
    repo.commit({"old.py": header + RAY + generate_source("old", 3)})
    repo.write_files({"old.py": None, "new.py": header + RAY + generate_source("new", 3)})
    assert run_fleet("check", "--config", repo.write_config(), status=1).stdout.startswith("new.py:14")


def test_waiver_applies_only_to_its_targets(feature_branch):
    feature_branch.write_files({"bench/a.py": RAY + "import six\n"})
    feature_branch.write_config(
        code='targets=["ray", "six"], waivers=[{paths="bench/", targets="ray", reason="compares"}]'
    )
    assert run_fleet("check", status=1).stdout == "bench/a.py:2: now imports `six`\n"


def test_waiver_is_unused_if_paths_use_only_other_targets(feature_branch):
    feature_branch.write_config(
        code='targets=["ray", "six"], waivers=[{paths="old.py", targets="six", reason="compares"}]'
    )
    assert "old.py (compares) matches nothing" in run_fleet("check").stderr


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({"a.py": "from new import *\n", "new.py": A}, []),
        ({"a.py": None, "clean.py": generate_source("clean") + A}, []),
        ({"a.py": None, "b.py": RAY + generate_source("b") + generate_source("a")}, ["moved"]),
        (
            {
                "a.py": None,
                "a/x.py": RAY + generate_source("a", 4),
                "a/y.py": generate_source("a").removeprefix(generate_source("a", 4)),
            },
            [],
        ),
        ({"up.sh": None, "ops/start.sh": generate_source("up") + "ray start --head\necho done\n"}, []),
    ],
    ids=["shim", "merged", "merged into a remaining file", "split", "script"],
)
def test_code_move_passes_and_is_not_reported_as_new_use(repo, change, kinds):
    files = {
        "a.py": A,
        "b.py": RAY + generate_source("b"),
        "clean.py": generate_source("clean"),
        "up.sh": generate_source("up") + "ray start --head\n",
    }
    repo.commit(files, on="2026-03-01")
    repo.write_files(change)
    assert evaluate_gate(repo, build_stage_toml("s", "unused='ray'")).is_passing
    repo.commit({})
    assert list(repo.load_migration(since="2026-03-01").movements["kind"]) == kinds


def build_function(name, call="ray.get"):
    return f"def {name}(x):\n    return {call}(x)\n"


FIRST, SECOND, THIRD = build_function("first"), build_function("second", "ray.put"), build_function("third", "ray.wait")


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        ({"a.py": RAY + FIRST + SECOND + THIRD + "ray.get(1)\nray.init()\n"}, [(8, "ray.get"), (9, "ray.init")]),
        ({"a.py": RAY + "ray.get(1)\n" + FIRST + SECOND + THIRD}, [(2, "ray.get")]),
        ({"a.py": RAY + SECOND + THIRD, "b.py": RAY + generate_source("b") + FIRST}, []),
        ({"a.py": RAY + FIRST, "new.py": RAY + SECOND + THIRD}, []),
        ({"a.py": RAY + FIRST, "new.py": RAY + "ray.init()\n"}, [(2, "ray.init")]),
        ({"a.py": RAY + FIRST + SECOND + "ray.init()\n"}, []),
        ({"new.py": RAY + FIRST}, [(3, "ray.get")]),
        ({"ops/new.py": RAY + FIRST}, []),
        ({"waived.py": RAY + FIRST + SECOND}, []),
        ({"waived.py": "", "a.py": RAY + FIRST + SECOND + THIRD + "ray.init()\n"}, [(8, "ray.init")]),
    ],
    ids=["more", "same API", "move", "split", "new API", "swap", "copy", "support", "waived", "no credit for waived"],
)
def test_call_sites_cannot_rise(repo, change, calls):
    repo.commit({"a.py": RAY + FIRST + SECOND + THIRD, "b.py": generate_source("b"), "waived.py": RAY + FIRST})
    repo.write_files(change)
    code = 'targets="ray", support="ops/", waivers=[{paths="waived.py", reason="r"}]'
    outcome = evaluate_gate(repo, code=code, base="HEAD")
    assert [(call.line, call.api) for _, call in outcome.new_calls] == calls
    assert outcome.is_passing is not bool(calls)


def test_new_caller_of_function_that_returns_target_fails(repo):
    repo.commit({"utils.py": "def get_backend():\n    import ray\n    return ray\n", "a.py": "import utils\n"})
    repo.write_files({"a.py": "import utils\nutils.get_backend().get(1)\n"})
    assert [(path, call.line) for path, call in evaluate_gate(repo).new_calls] == [("a.py", 2)]


def test_new_call_site_is_printed_with_its_equivalent(repo):
    repo.commit({"a.py": RAY})
    repo.write_files({"a.py": RAY + FIRST})
    repo.write_config(code='targets="ray", equivalents={"ray.get"="iris.wait"}')
    assert run_fleet("check", status=1).stdout == "a.py:3: new call site of `ray.get`; use `iris.wait` instead\n"


@pytest.mark.parametrize(
    ("text", "lines"), [("_target_: ray.tune.Trainable\n", []), ("backend: ray\n_target_: ray.tune.Tuner\n", [1])]
)
def test_warning_fails_only_if_added(repo, text, lines):
    repo.commit({"a.py": RAY, "job.yaml": "_target_: ray.tune.Tuner\n"})
    repo.write_files({"job.yaml": text})
    assert [mention.line for mention in evaluate_gate(repo).unresolved_mentions.get("job.yaml", [])] == lines


def test_use_duplicated_by_move_is_new(repo):
    repo.commit({"a.py": A})
    repo.write_files({"a.py": RAY + "from new import *\n", "new.py": A})
    assert list_new_uses(repo) == ["new.py"]


def test_every_use_kind_is_detected(repo):
    repo.commit({"lib/acme/__init__.py": "", "lib/acme/legacy.py": ""})
    new = {
        "Makefile": "go:\n\tray job submit -- python a.py\n",
        "a.go": "f.remote(1)\n",
        "fast.pyx": RAY,
        "lib/acme/b.py": "from .legacy import run\n",
    }
    repo.write_files(new)
    code = "targets=['ray', 'acme.legacy'], patterns=[{name='actors', regex='\\.remote\\('}]"
    assert list_new_uses(repo, code=code) == list(new)


@pytest.mark.parametrize(
    ("target", "line", "suggestion"),
    [
        ("Ray", "import ray", "ray"),
        ("rya", "import os, ray as r", "ray"),
        ("evenlet", "from eventlet import wsgi", "eventlet"),
        ("PyYAML", "import yaml", "yaml"),
        ("fray.V1", "from fray import v1", "fray.v1"),
    ],
)
@pytest.mark.parametrize("is_new", [True, False])
def test_misspelled_target_is_rejected_with_suggestion(repo, target, line, suggestion, is_new):
    repo.commit({"old.py": "" if is_new else line})
    repo.write_files({"new.py": line if is_new else "x = 1"})
    with pytest.raises(FleetError, match=f"Did you mean `{suggestion}`"):
        evaluate_gate(repo, code=f'targets="{target}"')


@pytest.mark.parametrize(
    ("target", "current_import"), [("Queue", "queue"), ("six", "sip"), ("ray", "fray"), ("boto", "boto3")]
)
def test_completed_migration_passes(repo, target, current_import):
    repo.commit({"a.py": f"import {target}\n" if target == "Queue" else ""})
    repo.commit({"a.py": f"import {current_import}\n"})
    outcome = evaluate_gate(repo, code=f'targets="{target}"')
    assert (outcome.is_passing, outcome.unimported_targets) == (True, [target])


def test_git_clean_filters_are_not_executed(repo):
    repo.commit({"a.py": "", ".gitattributes": "*.py filter=mark\n"})
    repo.run_git("config", "filter.mark.clean", "touch ran; cat")
    repo.write_files({"a.py": RAY})
    assert list_new_uses(repo) == ["a.py"]
    assert not (repo.path / "ran").exists()


def test_target_removed_before_start_date_is_not_misspelling(repo):
    repo.commit({"a.py": "import eventlet"}, on="2026-01-01")
    repo.commit({"a.py": "import eventlets"})
    repo.commit({"b.py": ""}, on="2026-03-05")
    outcome = evaluate_gate(repo, "started = 2026-03-01", code='targets="eventlet"')
    assert (outcome.is_passing, outcome.unimported_targets) == (True, ["eventlet"])


@pytest.mark.parametrize(("path", "unread"), [("huge.py", ["huge.py"]), ("vendor/huge.py", [])])
def test_oversized_file_fails_unless_excluded(repo, path, unread):
    repo.commit({"a.py": RAY, "vendor/b.py": ""})
    with (repo.path / path).open("wb") as stream:
        stream.truncate(MAX_FILE_BYTES + 1)
    assert list(evaluate_gate(repo, code='targets="ray", exclude="vendor/"', base="HEAD").unreadable) == unread


@pytest.mark.parametrize(("content", "passes"), [("import ray\n", False), (b"PK\3\4\0\0 ray", True)])
def test_pth_file_is_scanned_unless_binary(repo, content, passes):
    repo.commit({"job.py": "import ray\n"})
    repo.write_files({"hooks.pth": content})
    assert evaluate_gate(repo, base="HEAD").is_passing is passes


def test_new_submodule_fails_unless_excluded(repo, monkeypatch):
    repo.commit({"job.py": JOB_SOURCE})
    (repo.path / "libs/jobs").mkdir(parents=True)
    repo.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},libs/jobs")
    repo.commit({"a.txt": ""})
    monkeypatch.chdir(repo.path)
    assert list(run_gate(repo.load_migration().settings).unreadable) == ["libs/jobs"]
    assert run_gate(repo.load_migration(code='targets = "ray", exclude = "libs/jobs"').settings).is_passing
    repo.commit({"b.txt": ""})
    assert run_gate(repo.load_migration().settings).is_passing
