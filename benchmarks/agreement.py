"""Imports and call sites against whole-file `ast`, in every Python file at several commits of real repositories.

python -m benchmarks.agreement PATH...
"""

import sys
from collections import Counter
from pathlib import Path

from fleet.code.history import CallFinder
from fleet.code.uses import FileUseFinder
from fleet.git.client import Git
from fleet.python_source.sources import resolve_module
from fleet.python_source.uses import UseFinder
from tests.support.call_oracle import find_calls_with_ast
from tests.support.oracle import find_imports_with_ast

# Common modules are included with the migration targets, so that nearly every file has a match.
TARGETS = (
    "ray",
    "eventlet",
    "six",
    "os",
    "typing",
    "os.path",
    "torch",
    "jax",
    "nova.utils",
    "verl.utils",
    "levanter.data",
)
COMMITS = 6


def compare_repository(path):
    git = Git(path)
    commits = list(git.iter_commits("--first-parent", "HEAD"))
    commits_sample = commits[:: max(1, len(commits) // COMMITS)][:COMMITS]
    return compare_imports(path, git, commits_sample) + compare_calls(path, git, commits_sample)


def compare_calls(path, git, commits_sample):
    finder = CallFinder(FileUseFinder(UseFinder(TARGETS)))
    trees = {commit.sha: git.list_files(commit.sha) for commit in commits_sample}
    paths = {blob: name for tree in trees.values() for name, blob in tree.items() if name.endswith(".py")}
    by_blob, call_count, mismatches = {}, 0, 0
    for blob, data in git.read_blobs(paths):
        name = paths[blob]
        by_blob[blob] = calls = finder.find_calls(name, data)
        try:
            expected = Counter(find_calls_with_ast(data, resolve_module(name).package, TARGETS))
        except SyntaxError:
            continue
        actual = Counter((call.line, call.api, call.kind) for call in calls if call.kind != "command")
        call_count += expected.total()
        if actual != expected:
            mismatches += 1
            print(f"  {name} at blob {blob}: extra {sorted(actual - expected)}, missed {sorted(expected - actual)}")
    for sha, tree in trees.items():
        totals = Counter(call.target for blob in tree.values() for call in by_blob.get(blob, ()))
        print(f"  at {sha[:8]}:", ", ".join(f"{totals[target]:,} of {target}" for target in TARGETS[:3]))
    print(f"{path}: {call_count:,} call sites; {mismatches} file versions differ")
    return mismatches


def compare_imports(path, git, commits_sample):
    finder = UseFinder(TARGETS)
    paths = {blob: name for c in commits_sample for name, blob in git.list_files(c.sha).items() if name.endswith(".py")}
    files = imports = unparsed = mismatches = 0
    for blob, data in git.read_blobs(paths):
        name = paths[blob]
        uses = finder.find_uses(name, data)
        try:
            expected = find_imports_with_ast(data, resolve_module(name).package, TARGETS)
        except SyntaxError:
            unparsed += 1
            continue
        actual = {(use.line, use.target, use.context) for use in uses if use.kind == "import"}
        files, imports = files + 1, imports + len(expected)
        if actual != expected or finder.find_targets(name, data) != sorted({use.target for use in uses}):
            mismatches += 1
            print(f"  {name} at blob {blob}: {sorted(actual ^ expected)}")
    print(f"{path}: {files:,} file versions, {imports:,} imports, {mismatches} differ; ast could not parse {unparsed}")
    return mismatches


if __name__ == "__main__":
    sys.exit(bool(sum(compare_repository(Path(path)) for path in sys.argv[1:])))
