"""Web URLs derived from git remotes."""

import pytest

import fleet
from fleet.errors import FleetError
from fleet.status.gaps import UnknownForge
from tests.support.rows import get_rows


def load_with_remote(repo, remote, keys=""):
    repo.commit({"a.py": "import ray"})
    repo.run_git("remote", "add", "origin", remote)
    return repo.load_migration(code=f'targets = "ray"{keys}')


@pytest.mark.parametrize(
    ("remote", "project"),
    [
        ("octo@octo.ghe.com:o/r.git", "https://octo.ghe.com/o/r"),
        ("https://octo.ghe.com/o/r", "https://octo.ghe.com/o/r"),
        ("git@work.github.com:o/r.git", "https://github.com/o/r"),
        ("git@github.com_work:o/r.git", "https://github.com/o/r"),
        ("ssh://git@gitlab.example.invalid:2222/g/r.git", "https://gitlab.example.invalid/g/r"),
        ("hub:o/r", "https://github.com/o/r"),
    ],
)
def test_project_url_is_derived_from_recognized_remote(repo, remote, project):
    repo.run_git("config", "url.git@github.com:.insteadOf", "hub:")
    migration = load_with_remote(repo, remote)
    assert migration.find_links().project_url == project
    assert "no_links" not in set(migration.gaps["kind"])


@pytest.mark.parametrize("host", ["my-github", "github_work", "github.personal", "work", "git.example.invalid"])
def test_unrecognized_remote_reports_gap_without_links(repo, host):
    migration = load_with_remote(repo, f"git@{host}:o/r.git")
    assert migration.find_links() is None
    assert [row.reason for row in get_rows(migration, "gaps") if row.kind == "no_links"] == [UnknownForge("repo", host)]


def test_web_url_is_configurable_per_repository(repo):
    migration = load_with_remote(
        repo, "git@work:o/r.git", ', web_url = "https://git.example.invalid/o/r/", forge = "gitlab"'
    )
    assert migration.find_links().get_pull_request_url(1) == "https://git.example.invalid/o/r/-/merge_requests/1"
    repo.write_config().write_text(
        '[code]\ntargets = "ray"\n[[code.repos]]\npath = "repo"\nweb_url = "https://example.invalid/a/b"'
    )
    assert fleet.load(as_of=repo.day).find_links("repo").get_pull_request_url(1) == "https://example.invalid/a/b/pull/1"


def test_web_url_with_credential_is_rejected_without_leaking_it(repo):
    with pytest.raises(FleetError, match="no user or query") as raised:
        load_with_remote(repo, "git@work:o/r.git", ', web_url = "https://ci:swordfish@example.invalid/o/r"')
    assert "swordfish" not in str(raised.value)
