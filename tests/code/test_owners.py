"""Owner ranking from commit history, config and CODEOWNERS."""

import random
from datetime import UTC, datetime

import pytest

from tests.support.commands import map_columns
from tests.support.repos import Repo, generate_source
from tests.support.rows import get_rows

SOURCE = "import ray\n" + generate_source("a")


def list_owners(repo, path="a.py", **keywords):
    return list(repo.load_migration(**keywords).ownership.query("path == @path")["owner"])


def commit_random_change(repo, rng, number):
    paths = sorted(path.name for path in repo.path.glob("*.py"))
    path, author = rng.choice(paths), f"dev-{rng.randrange(12)}"
    text = (repo.path / path).read_text()
    options = [{path: text + f"x{number} = 1\n"}] * 4 + [{path: None, f"moved{number}.py": text}]
    repo.commit(
        rng.choice(options), f"Change {number}", author=author, on=str(repo.day.replace(year=repo.day.year + 1))
    )


def test_top_three_owners_are_ranked_by_recent_work(repo):
    repo.commit({"a.py": SOURCE}, author="founder", on="2023-01-01")
    for number, name in enumerate(["early", "middle", "recent"]):
        last = repo.commit(
            {"a.py": SOURCE + generate_source(name)}, f"Add {name}", author=name, on=f"2026-0{number + 1}-01"
        )
    first = repo.load_migration().ownership.iloc[0]
    assert list_owners(repo) == ["recent", "middle", "early"]
    assert (first["rank"], first["source"], first["commit"]) == (1, "history", last)
    evidence = get_rows(repo.load_migration(), "ownership")[0].evidence
    assert (evidence.sha, evidence.subject) == (last, "Add recent")
    assert evidence.authored == datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("message", "text", "other_file_count"),
    [
        ("Run the formatter", SOURCE + "x = 1\n", 0),
        ("Tidy", "# Copyright 2026\n" + SOURCE.replace(" = ", "="), 0),
        ("Rename an argument everywhere", SOURCE + "x = 1\n", 40),
        ("Remove Ray from the launcher", SOURCE + "x = 1\n", 0),
        ("Simplify", SOURCE.replace("value_a_1 = 1\n", ""), -1),
    ],
)
def test_bulk_and_cleanup_commits_do_not_change_owner(repo, message, text, other_file_count):
    repo.commit({"a.py": SOURCE + "ray.init()\n" * (other_file_count < 0)}, on="2025-06-01")
    repo.commit(
        {"a.py": text} | {f"m{n}.py": "" for n in range(other_file_count)}, message, author="sweeper", on="2026-03-01"
    )
    assert list_owners(repo) == ["writer"]


def test_blame_ignored_revisions_are_excluded(repo):
    repo.commit({"a.py": SOURCE}, on="2025-06-01")
    bulk_commit = repo.commit({"a.py": SOURCE + "x = 1\n"}, author="sweeper", on="2026-03-01")
    repo.commit({".git-blame-ignore-revs": f"# why\n{bulk_commit}\n"}, author="sweeper")
    assert list_owners(repo) == ["writer"]


def test_bots_are_excluded_and_coauthors_are_included(repo):
    trailers = "Co-Authored-By: Claude <noreply@anthropic.com>\nco-authored-by: helper <helper@example.invalid>"
    repo.commit({"a.py": SOURCE}, f"Add\n\n{trailers}")
    for bot in ("tidy[bot]", "night-agent"):
        repo.commit({"a.py": SOURCE + generate_source(bot[:4])}, author=bot)
    assert list_owners(repo, code='targets="ray", bots="*-agent"') == ["writer", "helper"]


def test_agent_suffix_and_github_handle_resolve_to_person(repo):
    repo.commit({"a.py": SOURCE}, author="Ada Byron")
    contacts = [
        "Ada Byron (Agent) <7+ada-agent@users.noreply.github.com>",
        "Ada Byron <12+adab@users.noreply.github.com>",
        "adab <adab@users.noreply.github.com>",
        "adab <ada@laptop.invalid>",
        "Nightshift Scout <scout@example.invalid>",
    ]
    message = "Extend\n\n" + "".join(f"Co-authored-by: {contact}\n" for contact in contacts)
    repo.commit({"a.py": SOURCE + generate_source("b")}, message, author="Ada Byron")
    assert list_owners(repo) == ["Ada Byron"]


def test_active_contributor_outranks_authors_inactive_for_a_year(repo):
    repo.commit({"a.py": SOURCE, "b.py": "import ray\n" + generate_source("b")}, on="2019-01-01")
    repo.commit({"a.py": SOURCE + "x = 1\n"}, "Run the formatter", author="formatter", on="2025-09-01")
    repo.commit({"other.txt": ""}, author="maintainer", on="2026-03-01")
    assert (list_owners(repo), list_owners(repo, "b.py")) == (["formatter", "writer"], ["maintainer", "writer"])


def test_ownership_follows_rename_without_crediting_its_author(repo):
    repo.commit({"old.py": SOURCE})
    repo.commit({"old.py": None, "a.py": SOURCE}, author="mover")
    repo.commit({"old.py": "import ray\n"}, author="newcomer")
    assert (list_owners(repo), list_owners(repo, "old.py")) == (["writer"], ["newcomer"])


@pytest.mark.parametrize("is_moved_first", [True, False])
def test_subtree_merge_preserves_owners(repo, tmp_path, is_moved_first):
    other = Repo(tmp_path / "other")
    other.commit({"a.py": "import ray\n" + generate_source("theirs")}, author="upstream")
    repo.commit({"a.py": SOURCE})
    if is_moved_first:
        other.commit({"a.py": None, "lib/a.py": "import ray\n" + generate_source("theirs")}, author="mover")
    repo.run_git("fetch", "-q", other.path, "main")
    repo.run_git(
        "merge", "--allow-unrelated-histories", "--no-commit", *["-sours"] * (not is_moved_first), "FETCH_HEAD"
    )
    if not is_moved_first:
        repo.run_git("read-tree", "--prefix=lib/", "-u", "FETCH_HEAD")
    repo.commit({}, author="merger")
    assert (list_owners(repo), list_owners(repo, "lib/a.py")) == (["writer"], ["upstream"])


def test_configured_owner_overrides_history_and_codeowners_is_separate(repo):
    rules = "* @all\ndocs/* @a # note\n/free/\n!x.py @never\nsub/ @b @c\n"
    paths = ["docs/x.py", "docs/s/y.py", "free/z.py", "deep/sub/w.py"]
    repo.commit(dict.fromkeys(paths, SOURCE) | {".github/CODEOWNERS": rules, "CODEOWNERS": "* @shadowed\n"})
    migration = repo.load_migration(code='targets="ray", owners={"docs team"="docs/**"}')
    assert map_columns(migration.files.fillna(""), "path", "codeowners") == dict(
        zip(paths, ["@a", "@all", "", "@b @c"], strict=True)
    )
    assert map_columns(migration.owners, "owner", "files") == {"docs team": 2, "writer": 2}


def test_rewrite_counts_for_ownership_and_import_replacement_does_not(repo):
    repo.commit({"a.py": SOURCE + "import fray.v1\n"}, on="2024-01-01")
    repo.commit(
        {"a.py": SOURCE + generate_source("b", 80) + "import fray.v1\n"},
        "Rewrite; fix formatting",
        author="rewriter",
        on="2026-01-01",
    )
    repo.commit(
        {"a.py": SOURCE + generate_source("b", 80) + "from fray.v2 import client\n"},
        "Use Iris",
        author="lead",
        on="2026-03-01",
    )
    assert list_owners(repo, code='targets=["ray", "fray.v1"]') == ["rewriter", "writer"]


@pytest.mark.parametrize(
    ("rule", "owner"),
    [
        ("docs/* @new", "@new"),
        ("/docs/my\\ notes.py @new # not @this", "@new"),
        ("./docs/ @new", "@new"),
        ("notes.py @new", "@all"),
        ("[d]ocs/ @new", "@all"),
        ("[docs @new", "@all"),
        ("docs/ nobody", "@all"),
    ],
)
def test_codeowners_rules_follow_github_semantics(repo, rule, owner):
    repo.commit({"docs/my notes.py": SOURCE, "CODEOWNERS": f"* @all\n{rule}\n"})
    assert list(repo.load_migration().files["codeowners"]) == [owner]


@pytest.mark.parametrize(
    ("codeowners_path", "rules", "owners"),
    [
        (".github/CODEOWNERS", "/app/\\[id\\]/ @d", {"app/[id]/a.py": "@d"}),
        (".gitlab/CODEOWNERS", "train/ @ml", {"train/a.py": "@ml", "lib/train/a.py": "@ml"}),
        ("CODEOWNERS", "[Models] @ml\ntrain/\napp/ @web", {"train/a.py": "@ml", "app/a.py": "@web"}),
        ("CODEOWNERS", "* @all\n^[Two words][2] @ml\nt/x/", {"l/t/x/a.py": "@all @ml", "a.py": "@all"}),
        ("CODEOWNERS", "[A] @a\n*.py\n!/free.py\n/free.py @b", {"a.py": "@a", "free.py": ""}),
        ("CODEOWNERS", "[A]\n*.py @a\n[B]\n*.py @b\n[a]\n*.py @c", {"a.py": "@c @b"}),
    ],
)
def test_codeowners_supports_escapes_and_gitlab_sections(repo, codeowners_path, rules, owners):
    repo.commit(dict.fromkeys(owners, SOURCE) | {codeowners_path: rules})
    assert map_columns(repo.load_migration().files.fillna(""), "path", "codeowners") == owners


def test_author_ranks_above_more_active_coauthor(repo):
    repo.commit({"a.py": SOURCE}, "Add\n\nCo-authored-by: busy <busy@example.invalid>", on="2025-06-01")
    for number in range(6):
        repo.commit({"other.txt": str(number)}, author="busy", on="2026-03-01")
    assert list_owners(repo) == ["writer", "busy"]


@pytest.mark.parametrize(("comment_prefix", "quotes"), [("# ", ""), ("", '"""\n')])
def test_shared_license_header_does_not_transfer_ownership(repo, comment_prefix, quotes):
    licence = quotes + "".join(f"{comment_prefix}Licensed under clause {number}.\n" for number in range(30)) + quotes
    repo.commit({"gone.py": licence + generate_source("gone", 2)}, author="other")
    repo.commit({"gone.py": None, "a.py": licence + "import ray\n"}, author="newcomer")
    assert list_owners(repo) == ["newcomer"]


def test_non_python_ownership_ignores_renames_bulk_edits_and_headers(repo):
    go = "".join(f"var value{number} = {number}\n" for number in range(12)) + "legacy.Dial()\n"
    repo.commit({"old.go": go, "run.sh": "ray job submit -- python a.py\n"}, on="2025-06-01")
    go += "var more = 1\n"
    repo.commit({"old.go": None, "a.go": go}, "Rename for lint", author="mover")
    repo.commit({"a.go": f"/*\n * Ours\n */\n{go}"}, "Tidy", author="tidier")
    repo.commit({"a.go": go + "var x = 2\n"} | {f"{n}.go": "" for n in range(40)}, author="sweeper", on="2026-03-01")
    migration = repo.load_migration(
        code="""targets = "ray", patterns = [{ name = "dials", regex = 'legacy\\.Dial' }]"""
    )
    assert list(zip(migration.ownership["path"], migration.ownership["owner"], strict=True)) == [
        ("a.go", "writer"),
        ("run.sh", "writer"),
    ]


def test_removing_pattern_matches_does_not_confer_ownership(repo):
    repo.commit({"a.ts": "oldClient.get();\n" * 3}, on="2025-06-01")
    repo.commit({"a.ts": "oldClient.get();\n" + "newClient.get();\n" * 2}, author="lead", on="2026-03-01")
    assert list_owners(repo, "a.ts", code="""patterns = [{ name = "old", regex = 'oldClient' }]""") == ["writer"]


@pytest.mark.parametrize("seed", range(2))
def test_incremental_ownership_matches_uncached_ownership(repo, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    repo.commit({"a.py": SOURCE, "late.py": generate_source("late")}, on="1975-01-01")
    for number in range(0, 48, 3):
        fork = repo.run_git("rev-parse", f"HEAD~{rng.randrange(2) if number else 0}")
        repo.run_git("checkout", "-qB", "side", fork)
        commit_random_change(repo, rng, number)
        commit_random_change(repo, rng, number + 1)
        repo.run_git("checkout", "-q", "main")
        repo.commit({f"note{number}.txt": ""})
        repo.run_git("merge", "-q", "--no-ff", *["-sours"] * bool(repo.run_git("diff", fork, "--", "*.py")), "side")
        if number == 24:
            repo.commit({path.name: path.read_text() + "import ray\n" for path in repo.path.glob("*.py")})
        if number == 36:
            repo.run_git("reset", "-q", "--hard", "HEAD~4")
        if number % 12:
            continue
        monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "warm"))
        warm = repo.load_migration(rev="main").ownership
        monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / f"cold{number}"))
        assert warm.equals(repo.load_migration(rev="main").ownership)
        assert set(warm["source"]) == {"history"}


def test_ownership_history_stops_at_edit_limit(repo, tmp_path, monkeypatch):
    for number in range(26):
        repo.commit({"a.py": SOURCE + f"x = {number}\n"}, author=f"dev-{number % 9}", on=f"{2000 + number}-01-01")
        if number == 22:
            assert (
                get_rows(repo.load_migration(), "ownership")[0].evidence.since
                == datetime(2003, 1, 1, 12, tzinfo=UTC).timestamp()
            )
    warm = repo.load_migration().ownership
    assert list(warm["owner"]) == ["dev-7", "dev-6", "dev-5"]
    evidence = get_rows(repo.load_migration(), "ownership")[0].evidence
    assert (evidence.commit_count, evidence.since) == (3, datetime(2006, 1, 1, 12, tzinfo=UTC).timestamp())
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cold"))
    assert warm.equals(repo.load_migration().ownership)
