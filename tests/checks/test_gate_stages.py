"""`fleet check` rejects regressions of passing stage checks."""

import pytest

from fleet.api import load_settings
from fleet.checks.gate import run_gate
from fleet.checks.rules import ReferencedFromRepository
from fleet.config.options import Options
from tests.support.cloud import build_ray_config
from tests.support.commands import run_fleet
from tests.support.gate import evaluate_gate
from tests.support.repos import Repo, generate_source
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
A = RAY + generate_source("a")


@pytest.fixture
def library_and_jobs(tmp_path):
    lib, jobs = Repo(tmp_path / "lib"), Repo(tmp_path / "jobs")
    modules = {f"kit/{name}.py": f"import ray\n{generate_source(name)}" for name in ("gone", "glue", "unused")}
    lib.commit({"kit/__init__.py": "", **modules})
    lib.commit({"kit/gone.py": None})
    jobs.commit({"job.py": "import os\nfrom kit import glue\n"})
    code = 'code = { targets = "ray", repos = [{ path = "lib" }, { path = "jobs" }] }\n'
    (tmp_path / "fleet.toml").write_text(code + build_stage_toml("s", "nothing_dangling=true"))
    return lib, jobs


def run_gate_in(repo, monkeypatch):
    monkeypatch.chdir(repo.path)
    return run_gate(load_settings(Options(config=repo.path.parent / "fleet.toml")))


@pytest.mark.parametrize(
    ("check", "before", "finished", "regressing_files"),
    [
        ("unused='ray.serve'", {"a.py": "import ray.serve"}, {"a.py": RAY}, {"a.py": RAY + "import ray.serve"}),
        ("dependency_gone='ray'", {"requirements.txt": "ray"}, {"requirements.txt": ""}, {"requirements.txt": "ray"}),
        ("dependency_gone='ray'", {"requirements.txt": "ray"}, {"requirements.txt": ""}, {"BUILD": 'deps = ["ray"]'}),
        ("text_gone='ray up', under='docs/'", {"docs/a.md": "ray up"}, {"docs/a.md": ""}, {"docs/b.md": "ray up"}),
        ("paths_gone='ops/'", {"ops/a": "1"}, {"ops/a": None}, {"ops/b": "2"}),
        ("nothing_dangling=true", {"up.py": A}, {"up.py": None}, {"run.sh": "python up.py"}),
        ("unused='ray'", {"a.py": A}, {"a.py": generate_source("a")}, {"a.py": "ray = get_ray()\nray.init()\n"}),
        (
            "floor_at_most=0",
            {"c.yaml": build_ray_config(min_workers=1)},
            {"c.yaml": build_ray_config()},
            {"c.yaml": build_ray_config(min_workers=2)},
        ),
    ],
)
def test_check_is_enforced_only_after_it_passes(repo, check, before, finished, regressing_files):
    config = build_stage_toml("held", check)
    repo.commit(before)
    repo.commit(finished)
    repo.write_files({"other.txt": "harmless"})
    assert evaluate_gate(repo, config, base="HEAD").is_passing
    repo.write_files(regressing_files)
    regressions = evaluate_gate(repo, config, base="HEAD").regressions
    assert {(regression.stage.id, regression.path) for regression in regressions} == {
        ("held", path) for path in regressing_files
    }
    repo.run_git("checkout", "-qf", "HEAD~")
    repo.write_files(regressing_files)
    assert evaluate_gate(repo, config, base="HEAD").regressions == []


def test_regression_names_stage_and_can_be_waived(repo):
    repo.commit({"a.py": "import eventlet.wsgi\n"})
    repo.commit({"a.py": "import eventlet\n"})
    repo.write_files({"a.py": "import eventlet\nimport eventlet.wsgi\n"})
    config = build_stage_toml("wsgi", "unused='eventlet.wsgi'")
    repo.write_config(config, 'targets="eventlet"')
    assert (
        run_fleet("check", status=1).stdout
        == "a.py:2: uses eventlet.wsgi, so unused regresses in the stage “T” (wsgi)\n"
    )
    assert evaluate_gate(
        repo, config, 'targets="eventlet", waivers=[{paths="a.py", targets="eventlet", reason="r"}]'
    ).is_passing


def test_unused_check_is_enforced_in_renamed_directory(repo):
    config = build_stage_toml("s", "unused='ray.serve', under='train/'")
    repo.commit({"train/a.py": A + "import ray.serve\n", "b.py": RAY})
    repo.commit({"train/a.py": None, "fit/a.py": A})
    repo.write_files({"fit/a.py": A + "import ray.serve\n", "b.py": "import ray.serve\n"})
    assert [regression.path for regression in evaluate_gate(repo, config).regressions] == ["fit/a.py"]


def test_check_is_enforced_in_partial_clone(repo):
    repo.commit({"a.py": "import ray.serve\n"})
    repo.commit({"a.py": RAY})
    clone = repo.clone("ci", "--filter=blob:none")
    (clone / "a.py").write_text(RAY + "import ray.serve\n")
    settings = load_settings(Options(config=repo.write_config(build_stage_toml("s", "unused='ray.serve'")), repo=clone))
    assert [regression.path for regression in run_gate(settings).regressions] == ["a.py"]


@pytest.mark.parametrize(("link_is_new", "target"), [(False, "second.py"), (True, "first.py")])
def test_new_dangling_symlink_regresses_check(repo, link_is_new, target):
    repo.commit({"first.py": f"import ray\n{generate_source(1)}", "second.py": f"import ray\n{generate_source(2)}"})
    repo.commit({"first.py": None})
    (repo.path / "go").symlink_to(target)
    if not link_is_new:
        repo.commit({})
        assert evaluate_gate(repo, build_stage_toml("s", "nothing_dangling=true")).is_passing
    repo.commit({} if link_is_new else {"second.py": None})
    assert [
        regression.path
        for regression in evaluate_gate(repo, build_stage_toml("s", "nothing_dangling=true")).regressions
    ] == ["go"]


def test_deleting_module_imported_by_other_repository_regresses_check(library_and_jobs, monkeypatch):
    lib, jobs = library_and_jobs
    lib.commit({"kit/unused.py": None})
    assert run_gate_in(lib, monkeypatch).is_passing
    lib.commit({"kit/glue.py": None})
    [regression] = run_gate_in(lib, monkeypatch).regressions
    assert (regression.path, regression.reason) == ("kit/glue.py", ReferencedFromRepository("jobs", "job.py", 2))
    jobs.path.rename(jobs.path.with_name("elsewhere"))
    outcome = run_gate_in(lib, monkeypatch)
    assert (outcome.is_passing, outcome.unreadable_repos) == (True, ["jobs"])


def test_import_of_module_deleted_elsewhere_regresses_only_passing_check(library_and_jobs, monkeypatch):
    _, jobs = library_and_jobs
    jobs.commit({"new.py": "import kit.gone\n"})
    assert [(regression.path, regression.line) for regression in run_gate_in(jobs, monkeypatch).regressions] == [
        ("new.py", 1)
    ]
    jobs.commit({"newer.py": "import kit.gone\n"})
    assert run_gate_in(jobs, monkeypatch).is_passing


def test_raised_minimum_is_attributed_to_cluster_config(repo):
    repo.commit({"c.yaml": build_ray_config()})
    repo.commit({"a.py": "", "c.yaml": build_ray_config(min_workers=2)})
    assert [
        regression.path for regression in evaluate_gate(repo, build_stage_toml("held", "floor_at_most=0")).regressions
    ] == ["c.yaml"]


def test_text_check_is_enforced_in_renamed_directory(repo):
    repo.commit({"docs/a.md": generate_source("a") + "ray up", "job.py": RAY})
    repo.commit({"docs/a.md": generate_source("a")})
    repo.commit({"docs/a.md": None, "manual/a.md": generate_source("a")})
    repo.commit({"manual/a.md": generate_source("a") + "ray up"})
    regressions = evaluate_gate(repo, build_stage_toml("held", "text_gone='ray up', under='docs/'")).regressions
    assert [regression.path for regression in regressions] == ["manual/a.md"]
