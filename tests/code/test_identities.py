"""Merging of git identities into contributors."""

import pytest

import fleet
from tests.support.commands import map_columns
from tests.support.repos import Repo, generate_source

SOURCE = "import ray\n" + generate_source("a")


def commit_with_identity(repo, path, name, email_user, commit_count=1):
    for _ in range(commit_count):
        repo.commit({path: SOURCE + f"day = '{repo.day}'\n"}, author=name, email=f"{email_user}@example.invalid")


def get_aliases(migration):
    return map_columns(migration.aliases, "alias", "owner")


def list_owners(repo, path="a.py", **keywords):
    return list(repo.load_migration(**keywords).ownership.query("path == @path")["owner"])


@pytest.mark.parametrize(
    ("a_commit_count", "b_commit_count", "misattributed_count"), [(9, 3, 1), (1, 1, 1), (1, 5, 1), (5, 1, 1), (9, 6, 3)]
)
def test_misattributed_email_does_not_merge_identities(repo, a_commit_count, b_commit_count, misattributed_count):
    commit_with_identity(repo, "a.py", "dev-a", "a", a_commit_count)
    commit_with_identity(repo, "b.py", "dev-b", "b", b_commit_count)
    commit_with_identity(repo, "b.py", "dev-b", "a", misattributed_count)
    migration = repo.load_migration()
    assert map_columns(migration.files, "path", "owner") == {"a.py": "dev-a", "b.py": "dev-b"}
    assert get_aliases(migration) == {}


def test_shared_machine_email_does_not_merge_identities(repo):
    for name in "ab":
        commit_with_identity(repo, f"{name}.py", f"dev-{name}", name, 2)
        commit_with_identity(repo, f"{name}.py", f"dev-{name}", "shared-box")
    assert map_columns(repo.load_migration().files, "path", "owner") == {"a.py": "dev-a", "b.py": "dev-b"}


def test_aliases_are_listed_under_most_frequent_name(repo):
    repo.write_files({".mailmap": "dev-a <a@example.invalid> <old@example.invalid>\n"})
    commit_with_identity(repo, "a.py", "mapped", "old")
    commit_with_identity(repo, "a.py", "dev-a", "a", 2)
    commit_with_identity(repo, "b.py", "laptop", "a")
    migration = repo.load_migration()
    assert map_columns(migration.owners, "owner", "files") == {"dev-a": 2}
    assert get_aliases(migration) == {"laptop": "dev-a", "mapped": "dev-a"}


def test_identity_is_merged_across_repositories(repo, tmp_path):
    other = Repo(tmp_path / "other")
    commit_with_identity(repo, "a.py", "Dev A", "a", 3)
    commit_with_identity(other, "b.py", "deva", "a")
    migration = fleet.load(repo=[repo.path, other.path], targets="ray", as_of=repo.day)
    assert map_columns(migration.owners, "owner", "files") == {"Dev A": 2}
    assert set(migration.movements["author"]) == {"Dev A"}
    assert get_aliases(migration) == {"deva": "Dev A"}


@pytest.mark.parametrize(
    ("identities", "people"),
    [
        ([("old name", "w@example.invalid"), ("new name", "W@example.invalid")], {"new name"}),
        ([("writer", "home@example.invalid"), ("writer", "work@example.invalid")], {"writer"}),
        ([("writer", "w@example.invalid"), ("root", "w@example.invalid")], {"writer"}),
        ([("one", "ubuntu@ip-1"), ("two", "ubuntu@ip-1")], {"one", "two"}),
        ([("--global", ""), ("other", "")], {"--global", "other"}),
        ([("one", "noreply@github.com"), ("two", "noreply@github.com")], {"one", "two"}),
        ([("alias", "alias@example.invalid"), ("mapped", "m@example.invalid")], {"mapped"}),
    ],
)
def test_identities_are_merged_by_name_email_and_mailmap(repo, identities, people):
    repo.write_files({".mailmap": "mapped <m@example.invalid> <alias@example.invalid>\n"})
    for number, (name, email) in enumerate(identities):
        repo.commit({"a.py": SOURCE + generate_source(number)}, author=name, email=email)
    assert set(list_owners(repo)) == people
