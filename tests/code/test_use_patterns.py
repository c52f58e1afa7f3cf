"""Regular expression uses from `[[code.patterns]]`."""

import re

import pytest

from fleet.errors import FleetError
from tests.support.answers import get_system_answer, select_columns
from tests.support.commands import run_fleet

CLIENT_PATTERN = r"""patterns = [{ name = "old client", regex = 'OldClient\(', paths = "*.ts" }]"""
STAGE = '[[stages]]\nid = "s"\ntitle = "S"\nchecks = [{ unused = "old client" }]\n'


def test_migration_can_be_defined_by_patterns_only(repo):
    repo.commit({"web/a.ts": "let a;\nnew OldClient(1);", "web/a.md": "OldClient("}, author="dev-w")
    migration = repo.load_migration(STAGE, CLIENT_PATTERN)
    assert select_columns(migration.uses, "path", "line", "target", "kind") == [
        ("web/a.ts", 2, "old client", "pattern")
    ]
    assert (get_system_answer(migration), migration.files["owner"][0], migration.stages["status"][0]) == (
        "no",
        "dev-w",
        "ready",
    )
    repo.commit({"web/a.ts": "let a;\nnew Client(1);"})
    migration = repo.load_migration(STAGE, CLIENT_PATTERN)
    assert select_columns(migration.verdict, "subject", "answer") == [("old client", "yes")]
    assert (list(migration.movements["kind"]), migration.stages["status"][0]) == (["added", "ported"], "done")


def test_never_matched_pattern_makes_verdict_unknown(repo):
    repo.commit({"web/a.ts": "new oldClient(1);"})
    assert get_system_answer(repo.load_migration(code=CLIENT_PATTERN)) == "unknown"


@pytest.mark.parametrize(("path", "text", "name"), [("b.ts", "OldClient()", "old client"), ("b.sh", "ray stop", "ray")])
def test_gate_rejects_new_match_unless_waived(repo, path, text, name):
    repo.commit({"a.ts": "OldClient()", "a.py": "import ray"})
    repo.write_files({path: text})
    code = f'targets = "ray", {CLIENT_PATTERN}'
    process = run_fleet("check", "--config", repo.write_config(code=code), status=1)
    assert process.stdout.startswith(f"{path}:1: ")
    assert f"`{name}" in process.stdout
    waiver = f'waivers = [{{ paths = "{path}", targets = "{name}", reason = "For now" }}]'
    run_fleet("check", "--config", repo.write_config(code=f"{code}, {waiver}"))


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("", "patterns = [{ name = 'a', regex = '(' }]", "`code.patterns[1].regex`: `(` is not a regular expression"),
        ("", "patterns = [{ name = 'a', regex = 'x*' }]", "`code.patterns[1].regex`: `x*` matches empty text"),
        ("", "patterns = [{ name = 'a', regex = 'x' }, { name = 'a', regex = 'y' }]", "two patterns are named `a`"),
        (STAGE.replace("old client", "old clients"), CLIENT_PATTERN, "Did you mean `old client`?"),
        ("", "patterns = [{ name = 'a', regex = '(a|aa)+$' }]", "`code.patterns[1].regex`"),
    ],
)
def test_invalid_pattern_error_names_cause(repo, text, code, message):
    repo.commit({"a.ts": "a" * 80 + "!"})
    with pytest.raises(FleetError, match=re.escape(message)):
        repo.load_migration(text, code).frame("uses")


def test_optional_pattern_without_matches_is_no_gap(repo):
    repo.commit({"a.py": "import ray"})
    code = "targets = 'ray', patterns = [{ name = 'actor calls', regex = '[.]remote[(]', optional = true }]"
    assert "unseen_target" not in list(repo.load_migration(code=code).gaps["kind"])
    repo.commit({"a.py": "handle.step.remote(1)"})
    assert select_columns(repo.load_migration(code=code).uses, "target", "kind") == [("actor calls", "pattern")]


def test_library_starter_config_omits_cloud_settings(repo, tmp_path):
    run_fleet("init", "--repo", repo.path, "--target", "six")
    assert not re.search(r"(?i)\bray\b|cloud|snapshot", (tmp_path / "fleet.toml").read_text())
