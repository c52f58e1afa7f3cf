"""Compare `find_impact` at the parent of a deleting commit with what the commit, or a later fix, had to edit.

`python -m benchmarks.replay.deletions CLONES_DIRECTORY` runs it. The importers come from `ast`, not from fleet.
"""

import argparse
import ast
import re
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import fleet
from benchmarks.replay.clone import Clone
from benchmarks.replay.scores import Ratio, Score, print_scores, sum_by_metric

MARIN_COMMITS = (
    *("ca544432ba", "b5fdd12b41", "ff9b2a9afb", "1ac4e244e4", "b985908934"),
    *("8cb31a660e", "003de39c63", "03e0b6e498", "5c227920e3", "7a56e016d7"),
)
# Each clone contributes its last first-parent commits up to this revision that delete a module other than a test.
SAMPLED_CLONES = {
    "beets": "07f39c5204",  # github.com/beetbox/beets
    "kombu": "9ee8595b83",  # github.com/celery/kombu
    "mopidy": "b08755670f",  # github.com/mopidy/mopidy
    "pre-commit": "a9bba55a3f",  # github.com/pre-commit/pre-commit
    "nova": "00a030403f",  # github.com/openstack/nova
}
COMMITS_PER_CLONE = 8
_TEST_PATH = re.compile(r"(^|/)(tests?|t)/|(^|/)test_|_test\.py$")


def list_changed_paths(clone: Clone, commit: str, statuses: str) -> set[str]:
    """Return the paths that `commit` changed with one of git's `statuses`. A rename deletes its old path."""
    output = clone.run_git(
        "diff", "-z", "--no-renames", "--name-only", f"--diff-filter={statuses}", f"{commit}^", commit
    )
    return set(output.split("\0")[:-1])


def sample_commits(clone: Clone, rev: str, count: int) -> list[str]:
    options = ("--first-parent", "--no-renames", "--diff-filter=D", "--name-only", "--format=%x00%h", "-200")
    records = (record.split() for record in clone.run_git("log", *options, rev, "--", "*.py").split("\0")[1:])
    return [commit for commit, *paths in records if not all(map(_TEST_PATH.search, paths))][:count]


def get_module_name(path: str) -> str:
    return path.rpartition("src/")[2].removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def list_imports(path: str, source: str) -> Iterator[str]:
    package = get_module_name(str(PurePosixPath(path).with_name("module.py"))).split(".")[:-1]
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def find_importers(clone: Clone, rev: str, deleted: set[str]) -> set[str]:
    """Return the remaining files whose import statement names a module that no longer exists without `deleted`."""
    remaining = {path for path in clone.list_files(rev) - deleted if path.endswith(".py")}
    existing = tuple(f"{get_module_name(path)}." for path in remaining)
    modules = (f"{get_module_name(path)}." for path in deleted if path.endswith(".py"))
    gone = tuple(module for module in modules if not any(name.startswith(module) for name in existing))
    if not gone:
        return set()
    pattern = rf"\b({'|'.join({re.escape(module.split('.')[-2]) for module in gone})})\b"
    return {
        path
        for path in remaining.intersection(clone.find_matching_lines(rev, pattern))
        if any(f"{name}.".startswith(gone) for name in list_imports(path, clone.read_file(rev, path)))
    }


def score_commit(clone: Clone, commit: str, final_commit: str) -> tuple[Score, int] | None:
    """Return the score and the warning count. Precision is over the files with a blocker, recall over the importers."""
    parent, deleted = f"{commit}^", list_changed_paths(clone, commit, "D")
    # A module that the commit turns into a package of the same name, or the reverse, is not deleted.
    added = {get_module_name(path) for path in list_changed_paths(clone, commit, "A") if path.endswith(".py")}
    deleted = {path for path in deleted - _list_links(clone, parent) if get_module_name(path) not in added}
    if not deleted:
        return None
    rows = fleet.load(repo=clone.path, rev=parent).find_impact([clone.path / path for path in deleted])
    blockers, unresolved = (rows[rows["severity"] == severity] for severity in ("blocker", "warning"))
    edited, importers = list_changed_paths(clone, commit, "M"), find_importers(clone, parent, deleted)
    files, unedited = set(blockers["path"]), {}
    for row in blockers[~blockers["path"].isin(edited)].itertuples():
        # A later fix counts if the file still exists, and the line does not.
        later_text = clone.read_file(final_commit, row.path)
        if not later_text or clone.read_line(parent, row.path, row.line) in later_text:
            unedited[row.path] = f"not edited: {row.path}:{row.line} `{row.text}`"
    score = Score(
        "deletion blockers",
        f"{commit} (files {len(deleted)}, warnings {len(unresolved)})",
        precision=Ratio(len(files) - len(unedited), len(files)),
        recall=Ratio(len(importers & files), len(importers)),
        disagreements=[*unedited.values(), *(f"missing: {path}" for path in sorted(importers - files))],
        details=[f"warning: {row.path}:{row.line} `{row.text}` ({row.refers_to})" for row in unresolved.itertuples()],
    )
    return score, len(unresolved)


def _list_links(clone: Clone, rev: str) -> set[str]:
    entries = clone.run_git("ls-tree", "-r", "-z", rev).split("\0")[:-1]
    return {entry.partition("\t")[2] for entry in entries if not entry.startswith("100")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay.deletions", description=__doc__)
    parser.add_argument("clones_directory", type=Path, help="contains full clones, each named as in its URL")
    parser.add_argument("names", nargs="*", choices=["marin", *SAMPLED_CLONES], help="by default, every clone")
    parser.add_argument("--skip", type=int, default=0, help="skip this many commits of each sample, to take a new one")
    parser.add_argument("--verbose", action="store_true", help="also list the warnings")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", SyntaxWarning)
    results = []
    for name in arguments.names or ["marin", *SAMPLED_CLONES]:
        clone, rev = Clone(arguments.clones_directory.resolve() / name), SAMPLED_CLONES.get(name, "c013dbf5a0")
        sample = (
            sample_commits(clone, rev, arguments.skip + COMMITS_PER_CLONE)[arguments.skip :]
            if name in SAMPLED_CLONES
            else MARIN_COMMITS
        )
        scored = [result for commit in sample if (result := score_commit(clone, commit, rev))]
        print_scores(name, [score for score, _ in scored], verbose=arguments.verbose)
        results += scored
    print_scores("Total", sum_by_metric(score for score, _ in results))
    print(f"Median warnings over {len(results)} commits: {statistics.median(count for _, count in results)}")


if __name__ == "__main__":
    main()
