"""Per-file decisions in `[[code.decisions]]`."""

import pytest

from fleet.code.references.deletions import ReferencedBy
from fleet.config.file import read_config
from fleet.errors import FleetError
from fleet.status.deletions import DeletionBlocked, UnrelatedButUsed
from tests.support.answers import filter_actions
from tests.support.commands import map_columns
from tests.support.repos import generate_source
from tests.support.rows import get_rows

RAY = "import ray\n"
LINK = "https://example.invalid/issues/7"


def load_with_decisions(repo, *decisions, extra_keys="", **options):
    tables = ", ".join(f"{{ {decision} }}" for decision in decisions)
    return repo.load_migration(code=f'targets = "ray", {extra_keys} decisions = [{tables}]', **options)


@pytest.mark.parametrize("link", ["javascript:alert(1)", "data:text/html,x", "//example.org", "https://a b", "#12"])
def test_non_http_decision_link_is_rejected(repo, link):
    config = repo.write_config(code=f'decisions = [{{ paths = "a.py", decision = "asked", link = "{link}" }}]')
    with pytest.raises(FleetError, match=r"code.decisions\[1\].link.*not a web address"):
        read_config(config)


def test_decision_sets_link_and_owner_and_resolves_action(repo):
    repo.commit({"a.py": RAY, "b.py": RAY})
    assert [row.subject for row in get_rows(load_with_decisions(repo), "actions") if row.kind == "port_or_delete"] == [
        "2 files"
    ]
    migration = load_with_decisions(repo, f'paths = "a.py", decision = "asked", owner = "asker", link = "{LINK}"')
    assert migration.files[["path", "decision", "link", "owner"]].fillna("").values.tolist() == [
        ["a.py", "asked", LINK, "asker"],
        ["b.py", "", "", "writer"],
    ]
    assert map_columns(migration.owners, "owner", "files") == {"asker": 1, "writer": 1}
    assert filter_actions(migration, "port_or_delete")[["path", "owner"]].values.tolist() == [["b.py", "writer"]]
    assert migration.deletions["safe"].isna().all()


def test_last_matching_decision_takes_precedence(repo):
    repo.commit({"jobs/alpha.py": RAY, "jobs/beta.py": RAY, "jobs/gamma.py": RAY, "go.sh": "python jobs/gamma.py"})
    migration = load_with_decisions(
        repo,
        'paths = "jobs/**", decision = "delete"',
        'paths = "jobs/beta.py", decision = "port"',
        extra_keys='support = "jobs/none.py",',
    )
    assert map_columns(migration.deletions, "path", "safe") == {
        "jobs/alpha.py": True,
        "jobs/beta.py": False,
        "jobs/gamma.py": False,
    }
    action_by_kind = {row.kind: row for row in get_rows(migration, "actions")}
    assert list(filter_actions(migration, "port")["path"]) == ["jobs/beta.py"]
    assert list(filter_actions(migration, "delete")["path"]) == ["jobs/gamma.py"]
    assert action_by_kind["port"].subject == "1 of 3 files"
    assert action_by_kind["delete"].evidence == DeletionBlocked("jobs/gamma.py", ReferencedBy("go.sh", 1, "runs"))
    assert filter_actions(migration, "port_or_delete").empty


@pytest.mark.parametrize("choice", ["port", "asked", "unrelated"])
def test_non_delete_decision_excludes_support_file_from_deletion(repo, choice):
    repo.commit({"glue.py": RAY})
    assert load_with_decisions(repo, extra_keys='support = "glue.py",').deletions["safe"].all()
    migration = load_with_decisions(
        repo, f'paths = "glue.py", decision = "{choice}"', extra_keys='support = "glue.py",'
    )
    assert not migration.deletions["safe"].any()


def test_unrelated_decision_does_not_suppress_use(repo):
    repo.commit({"optics.py": "\n" + RAY})
    migration = load_with_decisions(repo, 'paths = "optics.py", decision = "unrelated"')
    assert list(migration.files["path"]) == ["optics.py"]
    assert list(migration.verdict["answer"]) == ["no"]
    reasons = [row.evidence for row in get_rows(migration, "actions") if row.kind == "stale_decision"]
    assert reasons == [UnrelatedButUsed("optics.py", 2, "ray", 0)]


def test_decision_follows_later_moves_and_is_stale_when_unmatched(repo):
    repo.commit({"old/job.py": RAY + generate_source("job"), "old/early.py": RAY + generate_source("early")})
    repo.commit({"old/early.py": None, "kept/early.py": RAY + generate_source("early")})
    repo.commit({"old/job.py": None, "new/job.py": RAY + generate_source("job")}, on="2026-03-10")
    repo.commit({"new/job.py": None, "new/task.py": RAY + generate_source("job")})
    decision = 'paths = "old/**", decision = "port", on = 2026-03-08'
    migration = load_with_decisions(repo, decision)
    assert map_columns(migration.files.fillna(""), "path", "decision") == {"kept/early.py": "", "new/task.py": "port"}
    assert filter_actions(migration, "stale_decision").empty
    assert load_with_decisions(repo, decision, as_of="2026-03-07").files["decision"].isna().all()
    repo.commit({"new/task.py": None})
    assert list(filter_actions(load_with_decisions(repo, decision), "stale_decision")["subject"]) == ["old/**"]


def test_unmatched_decision_pattern_or_repository_is_stale(repo):
    repo.commit({"a.py": RAY, "b.py": RAY})
    migration = load_with_decisions(
        repo, 'paths = ["a.py", "typo.py"], decision = "port"', 'paths = "b.py", decision = "port", repo = "rpeo"'
    )
    assert list(filter_actions(migration, "stale_decision")["subject"]) == ["typo.py", "b.py"]
    assert map_columns(migration.files.fillna(""), "path", "decision") == {"a.py": "port", "b.py": ""}


def test_negated_pattern_does_not_make_decision_stale(repo):
    repo.commit({"jobs/a.py": RAY, "jobs/b.py": RAY})
    decision = "{ paths = ['jobs/*.py', '!jobs/b.py', 'jbos/c.py'], decision = 'port' }"
    action_frame = repo.load_migration(code=f"targets = 'ray', decisions = [{decision}]").actions
    assert list(action_frame.query("kind == 'stale_decision'")["subject"]) == ["jbos/c.py"]
