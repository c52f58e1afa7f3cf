"""Ground truth from git: which files use a target at a commit, and which files the team cleaned afterwards."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

from benchmarks.replay.cases import Case

TEST_PATH = re.compile(r"(^|/)(tests?/|test_[^/]*\.py$|[^/]*_test\.py$|conftest\.py$)")
# Functions that import the dotted name in their first argument.
IMPORTING_FUNCTIONS = ("__import__", "import_module", "importorskip", "patch", "MockPatch", "MonkeyPatch", "stub_out")
IMPORT_STATEMENT = re.compile(r"^\s*(?:import|from)\s+([\w.]+)", re.MULTILINE)


@cache
def find_using_files(case: Case, rev: str) -> frozenset[str]:
    """Return the Python files at `rev` that import one of `case.targets` or call one of `case.wrappers`."""
    names = "|".join(name.rpartition(".")[2] for name in [*case.targets, *case.wrappers])
    candidates = case.clone.find_matching_lines(rev, rf"\b({names})\b")
    pattern = re.compile(
        rf"^(import|from)\b|['\"]({names})['\".]|^\(?({names})\b\s*(,|\)|as\b|$)|\b({names})\(|[:;]\s*import\b"
    )
    return frozenset(
        path for path, lines in candidates.items() if any(map(pattern.search, lines)) and has_use(case, rev, path)
    )


def has_use(case: Case, rev: str, path: str) -> bool:
    source = case.clone.read_file(rev, path)
    if not path.endswith(".py") and not re.match(r"#!.*python", source):
        return False
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # Python 2 source.
        nodes, imported_names = [], IMPORT_STATEMENT.findall(source)
    else:
        imported_names = list(_list_imported_names(nodes))
    called_names = {_get_function_name(node) for node in nodes if isinstance(node, ast.Call)}
    prefixes = tuple(f"{target}." for target in case.targets)
    return any(f"{name}.".startswith(prefixes) for name in imported_names) or not called_names.isdisjoint(case.wrappers)


def _list_imported_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and _get_function_name(node) in IMPORTING_FUNCTIONS:
            yield from (str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant))


def _get_function_name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


@cache
def find_cleaned_files(case: Case, rev: str, later_rev: str) -> frozenset[str]:
    """Return the files at `rev` from which a line that names a target was removed by `later_rev`.

    A path that is absent at `later_rev` is compared with the new paths of the same base name, so that moving a file
    to another directory does not count as cleaning it.
    """
    later_lines = case.clone.find_matching_lines(later_rev, case.target_pattern)
    new_paths = later_lines.keys() - case.clone.list_files(rev)
    cleaned_files = set()
    for path, lines in case.clone.find_matching_lines(rev, case.target_pattern).items():
        successors = [path]
        if path not in case.clone.list_files(later_rev):
            successors = [
                new_path for new_path in new_paths if PurePosixPath(new_path).name == PurePosixPath(path).name
            ]
        if Counter(lines) - Counter(line for successor in successors for line in later_lines.get(successor, ())):
            cleaned_files.add(path)
    return frozenset(path for path in cleaned_files if not matches_any(path, case.ignored_paths))


def find_labelled_files(case: Case, rev: str) -> frozenset[str]:
    """Return the files that name a target at `rev` and match `case.remaining_paths`."""
    return frozenset(
        path
        for path in case.clone.find_matching_lines(rev, case.target_pattern)
        if matches_any(path, case.remaining_paths) and not matches_any(path, case.ignored_paths)
    )


def is_migration_deletion(case: Case, path: str, commit: str) -> bool:
    """Return whether `commit`, which deleted `path`, finished a stage or removed a use with that file."""
    return commit.startswith(tuple(case.stages.values())) or has_use(case, f"{commit}^", path)


def is_test(case: Case, path: str) -> bool:
    return bool(TEST_PATH.search(path)) or matches_any(f"/{path}", case.tests)


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
