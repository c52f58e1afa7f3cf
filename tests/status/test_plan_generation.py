"""The stages that `fleet init` generates."""

import random
from pathlib import Path

import pytest

import fleet
from fleet.cli.starter import write_initial_config
from fleet.config.options import Options
from fleet.utils.paths import build_covering_patterns, compile_path_filter
from tests.code.samples import CALLS, PROJECT, SCRIPT
from tests.support.commands import run_fleet
from tests.support.repos import Repo

SPECIAL_CHARACTER_PATHS = [
    "[id].py",
    "*.py",
    "**.py",
    "a?.py",
    "!a.py",
    "#a.py",
    " a.py",
    'a"b.py',
    "a\\b.py",
    "é\x7f$x.py",
    "a.py",
]


def generate_plan(*repos):
    write_initial_config(Options(repo=[repo.path for repo in repos], targets="ray"))
    return fleet.load("fleet.toml", as_of=max(repo.day for repo in repos))


def get_stages_by_file(migration):
    """Map each remaining file to its stage ids, excluding the repository-wide `drop` stage."""
    files = migration.stage_files.query("remaining and stage != 'drop'")
    return files.groupby(["repo", "path"])["stage"].agg(list).to_dict()


def test_init_generates_stages_in_dependency_order(repo):
    repo.commit(PROJECT)
    migration = generate_plan(repo)
    assert migration.stages[["id", "needs", "status", "calls"]].to_numpy().tolist() == [
        ["port-app", "", "ready", 3],
        ["port-app-serve", "", "ready", 1],
        ["port-app-train", "", "ready", 1],
        ["port-ci", "", "ready", 1],
        ["tests", "", "ready", 1],
        ["drop", "port-app, port-app-serve, port-app-train, port-ci, tests", "blocked", 7],
    ]
    assert migration.stages["apis"].iloc[-1].startswith("ray.get, ")
    assert '# "ray.get" = ""' in Path("fleet.toml").read_text()
    assert set(migration.apis["mapping"]) == {"not_filled_in"}
    repo.commit(dict.fromkeys(PROJECT, "# Ported.\n"))
    assert set(migration.at(repo.day).stages["status"]) == {"done"}


def test_swaps_come_first_and_monkey_patching_last(repo):
    sleeper = "import ray\nimport time\ndef run():\n    ray.sleep(1)\n"
    repo.commit(
        {
            "app/compat.py": "def get_ray():\n    import ray\n    return ray\ndef add(): ...\n",
            "app/patching.py": "import ray\nray.monkey_patch()\n",
            "one/job.py": sleeper + "    time.sleep(1)\n",
            "two/job.py": sleeper + "    ray.spawn(run)\n",
            "three/job.py": "from app import compat\ncompat.get_ray().get(1)\n",
        }
    )
    migration = generate_plan(repo)
    assert migration.stages[["id", "needs", "status"]].to_numpy().tolist() == [
        ["swap-sleep", "", "ready"],
        ["port-three", "", "ready"],
        ["port-two", "", "ready"],
        ["delete-get_ray", "port-three", "blocked"],
        ["startup", "swap-sleep, port-three, port-two", "blocked"],
        ["drop", "delete-get_ray, startup", "blocked"],
    ]
    repo.commit({"one/job.py": "", "two/job.py": "import ray\nray.spawn(print)\n"})
    assert migration.at(repo.day).stages["status"].tolist()[:3] == ["done", "ready", "ready"]


def test_calls_through_a_wrapper_are_ported_by_area(repo):
    job = "import time\nimport compat\ndef run():\n    compat.get_ray().sleep(time.sleep(1))\n"
    repo.commit({"compat.py": "def get_ray():\n    import ray\n    return ray\n", "a.py": job, "b.py": job})
    migration = generate_plan(repo)
    assert migration.stages[["id", "status"]].to_numpy().tolist()[0] == ["port-top-level", "ready"]
    repo.commit({"a.py": "", "b.py": ""})
    assert migration.at(repo.day).stages["status"][0] == "done"


def test_generated_stage_ignores_earlier_regressions(repo):
    repo.commit({"a.py": SCRIPT, "b/job.py": "print(1)\n"})
    repo.commit({"b/job.py": SCRIPT})
    migration = generate_plan(repo)
    assert migration.stages.set_index("id")["status"]["port-b"] == "ready"
    assert "stage_regressed" not in set(migration.changes["kind"])
    repo.commit({"b/job.py": "print(2)\n"})
    repo.commit({"b/job.py": SCRIPT})
    assert migration.at(repo.day).stages.set_index("id")["status"]["port-b"] == "regressed"


def test_large_generated_plan_is_bounded_and_covers_each_file_once(repo, tmp_path):
    rng, other = random.Random(0), Repo(tmp_path / "other")
    for repository in (repo, other):
        directories = [f"pkg/part{rng.randrange(30)}" if rng.random() < 0.7 else "tests" for _ in range(135)]
        repository.commit(
            {f"{directory}/m{n}.py": rng.choice([CALLS, SCRIPT]) for n, directory in enumerate(directories)}
        )
    migration = generate_plan(repo, other)
    assert len(get_stages_by_file(migration)) == len(migration.files) == 270
    assert {len(stages) for stages in get_stages_by_file(migration).values()} == {1}
    assert set(migration.stages["status"]) == {"ready", "blocked"}
    assert len(migration.stages) <= 14
    assert len(Path("fleet.toml").read_text().splitlines()) < 250


def test_generated_patterns_escape_special_characters(repo):
    similar_paths = ["i.py", "ab.py", "sub/a.py", "b.py"]
    repo.commit(
        dict.fromkeys(SPECIAL_CHARACTER_PATHS, "import ray\nray.init()\n") | dict.fromkeys(similar_paths, SCRIPT)
    )
    stages = {path: stage for (_, path), [stage] in get_stages_by_file(generate_plan(repo)).items()}
    assert {path for path, stage in stages.items() if stage == "startup"} == set(SPECIAL_CHARACTER_PATHS)
    assert len(stages) == len(SPECIAL_CHARACTER_PATHS + similar_paths)


def test_path_cover_matches_exactly_selected_paths():
    for seed in range(200):
        rng = random.Random(seed)
        directories = ["", "a/", "a/b/", "a/b/c/", "ab/", "[a]/", "a /", "*/"]
        all_paths = {rng.choice(directories) + rng.choice([*SPECIAL_CHARACTER_PATHS, "run "]) for _ in range(25)}
        selected = {path for path in sorted(all_paths) if rng.random() < 0.8}
        assert set(filter(compile_path_filter(build_covering_patterns(selected, all_paths)), all_paths)) == selected


@pytest.mark.parametrize(("commits", "status"), [([], "unknown"), ([CALLS, "print(1)\n"], "done")])
def test_init_generates_default_stage_without_remaining_files(repo, commits, status):
    for text in commits:
        repo.commit({"a.py": text})
    assert generate_plan(repo).frame("stages")[["id", "status"]].to_numpy().tolist() == [["port", status]]


def test_init_stages_prints_plan_without_modifying_config(repo):
    repo.commit({"a/x.go": "ioutil.ReadAll(r)\n", "b/y.go": "ioutil.Discard\n", "old/z.go": "ioutil.Discard\n"})
    code = "patterns = [{ name = 'ioutil', regex = 'ioutil\\.' }], support = 'old/**'"
    before = repo.write_config(code=code).read_text()
    stages = run_fleet("init", "--stages").stdout
    assert Path("fleet.toml").read_text() == before
    assert repo.load_migration(stages, code).stages["id"].tolist() == ["port-a", "port-b", "support", "drop"]
    assert 'title = "Delete the code that only runs ioutil"' in stages
