"""Detection of renames, merges, splits and directory moves."""

from datetime import UTC, datetime

import pytest

from fleet.git.client import Git
from fleet.git.timeline import Timeline, find_commit
from tests.support.repos import generate_source

RAY = "import ray\n"
A, B, C = generate_source("a"), generate_source("b"), generate_source("c")
COMMENT_LICENSE = "".join(f"// Line {number} of the licence, which is longer than the code.\n" for number in range(30))
DOCSTRING_LICENSE = '"""Copyright.\n' + COMMENT_LICENSE.replace("// ", "") + '"""\n'
INDENTED = "class Holder:\n" + "".join(f"    {line}\n" for line in A.splitlines())
CASES = {
    "edited text": ({"a.md": A}, {"a.md": None, "docs/b.md": generate_source("a", 13)}, {"a.md": ["docs/b.md rename"]}),
    "a script": ({"run": A}, {"run": None, "bin/go": A + "x\n"}, {"run": ["bin/go rename"]}),
    "namesake": (
        {"x/a.py": A},
        {"x/a.py": None, "y/a.py": generate_source("a", 5) + generate_source("b", 7)},
        {"x/a.py": ["y/a.py rename"]},
    ),
    "another's licence": ({"a.go": COMMENT_LICENSE + A}, {"a.go": None, "b.go": COMMENT_LICENSE + B}, {}),
    "a licence in a docstring": ({"a.py": DOCSTRING_LICENSE + A}, {"a.py": None, "b.py": DOCSTRING_LICENSE + B}, {}),
    "a shim": ({"a.py": RAY + A}, {"a.py": "from b import *\n", "b.py": RAY + A}, {"a.py": ["b.py whole"]}),
    "a tiny shim": ({"a.py": RAY}, {"a.py": "from b import *\n", "b.py": RAY}, {"a.py": ["b.py whole"]}),
    "a merge": ({"a.py": RAY + A, "b.py": B}, {"a.py": None, "b.py": RAY + B + INDENTED}, {"a.py": ["b.py whole"]}),
    "two into a new one": (
        {"a.py": A, "b.py": B},
        {"a.py": None, "b.py": None, "c.py": A + B + generate_source("c", 30)},
        {"a.py": ["c.py whole"], "b.py": ["c.py whole"]},
    ),
    "a split": (
        {"a.py": A + B + C},
        {"a.py": None, "a/x.py": A, "a/y.py": B, "a/z.py": C},
        {"a.py": ["a/x.py part", "a/y.py part", "a/z.py part"]},
    ),
    "a copy": ({"a.py": A}, {"a.py": A + "x = 1\n", "b.py": A}, {}),
    "two copies": ({"a.py": A}, {"a.py": "", "b.py": A, "c.py": A}, {"a.py": ["b.py whole"]}),
    "one line in common": ({"a.py": RAY + "ray.init()\n"}, {"a.py": "", "b.py": RAY + "ray.init()\n"}, {}),
    "an import in common": ({"a.py": RAY, "b.py": B}, {"a.py": None, "b.py": RAY + B}, {}),
    "rewritten with its folder": (
        {"x/a.py": A, "x/b.py": B, "x/c.py": C},
        {"x/a.py": None, "x/b.py": None, "x/c.py": None, "y/a.py": A, "y/b.py": B, "y/c.py": generate_source("d")},
        {"x/a.py": ["y/a.py rename"], "x/b.py": ["y/b.py rename"], "x/c.py": ["y/c.py rename"]},
    ),
}


def build_timeline(repo):
    git = Git(repo.path)
    return Timeline(git, find_commit(git, None), datetime(2026, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(("before", "after", "expected"), CASES.values(), ids=CASES)
def test_move_destination_and_kind_are_detected(repo, before, after, expected):
    repo.commit(before)
    repo.commit(after)
    for _cold_then_warm in range(2):
        found = build_timeline(repo).find_moves({1: list(before)})
        moves = {
            path: [f"{move.destination} {move.kind}" for move in moves] for (_, path), moves in found.items() if moves
        }
        assert moves == expected


def test_directory_move_requires_new_destination(repo):
    repo.commit({"src/train/a.py": A, "src/train/deep/b.py": B, "src/other/c.py": C, "src/keep.py": ""})
    repo.run_git("mv", "src/train", "src/training")
    repo.run_git("mv", "src/other/c.py", "src/c.py")
    repo.commit({})
    moved = {"src/train/": "src/training/", "src/train/deep/": "src/training/deep/"}
    assert build_timeline(repo).find_directory_moves(1) == moved


def test_grafted_history_invalidates_cache(repo):
    old = repo.commit({"a.py": RAY + A, "b.py": RAY + B}, author="founder")
    repo.run_git("checkout", "-q", "--orphan", "new")
    orphan_commit = repo.commit({"b.py": B}, author="importer")

    def get_counts_and_owners():
        migration = repo.load_migration()
        return list(migration.history["files"]), list(migration.files["owner"])

    assert get_counts_and_owners() == ([1], ["importer"])
    repo.run_git("replace", "--graft", orphan_commit, old)
    assert get_counts_and_owners() == ([2, 1], ["founder"])
    repo.run_git("replace", "--delete", orphan_commit)
    assert get_counts_and_owners() == ([1], ["importer"])
