"""Workload tiers, porting order and dependents."""

import pytest

import fleet
from tests.code.samples import CALLS, PROJECT
from tests.support.commands import show_frame


def get_tiers(migration):
    return migration.files.dropna(subset="tier").set_index("path")["tier"].to_dict()


def test_workload_file_gets_first_matching_tier(repo):
    repo.commit(PROJECT)
    assert get_tiers(repo.load_migration()) == {
        "app/forgotten.py": "orphan",
        "app/types.py": "swap",
        "app/core.py": "shared",
        "app/__init__.py": "leaf",
        "app/train/run.py": "leaf",
        "app/serve/tested.py": "leaf",
        "ci/nightly.sh": "leaf",
    }
    migration = repo.load_migration(code='targets = "ray", equivalents = { "ray.get" = "new.get", "ray.put" = "" }')
    assert {path for path, tier in get_tiers(migration).items() if tier == "swap"} == {
        "app/types.py",
        "app/core.py",
        "app/train/run.py",
    }


@pytest.mark.parametrize("text", ["import ray.tune\n", CALLS + "mock.patch('ray.put')\n"])
def test_swap_tier_requires_equivalent_for_use_without_call_site(repo, text):
    repo.commit({"job.py": text + "if __name__ == '__main__': ...\n"})
    assert get_tiers(repo.load_migration(code='targets = "ray", equivalents = { "ray.get" = "new.get" }')) == {
        "job.py": "leaf"
    }


@pytest.mark.parametrize(("importer_count", "tier"), [(9, "leaf"), (10, "shared")])
def test_shared_tier_starts_at_dependent_threshold(repo, importer_count, tier):
    repo.commit({"core.py": CALLS} | {f"user{number}.py": "import core" for number in range(importer_count)})
    assert get_tiers(repo.load_migration()) == {"core.py": tier}


def test_package_ranks_first_only_with_module_level_import(repo):
    repo.commit(PROJECT)
    assert repo.load_migration().files["path"][0] == "app/core.py"
    repo.commit({"app/__init__.py": "import ray\n"})
    assert repo.load_migration().files["path"][0] == "app/__init__.py"


def test_dependents_of_lists_all_transitive_dependents(repo):
    repo.commit(PROJECT)
    migration = repo.load_migration()
    assert "app/core.py" not in set(migration.dependents["reaches"])
    assert migration.dependents_of("./app/core.py")["chain"].tolist() == [
        "app/train/run.py -> app/core.py",
        "app/plain.py -> app/train/run.py -> app/core.py",
    ]
    assert migration.dependents_of("app/serve/")["path"].tolist() == ["tests/test_serve.py"]
    assert migration.dependents_of("app/forgotten.py").empty
    with pytest.raises(fleet.FleetError, match="Did you mean `app/core"):
        migration.dependents_of("app/cor.py")
    with pytest.raises(fleet.FleetError, match="not Python"):
        migration.dependents_of("ci/nightly.sh")
    output_rows = show_frame("dependents", "--of", "app/core.py")
    assert [row["path"] for row in output_rows] == ["app/train/run.py", "app/plain.py"]
