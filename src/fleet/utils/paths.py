"""Path prefixes, gitignore-style path patterns and `*` name wildcards."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from itertools import accumulate, takewhile
from posixpath import commonpath
from unicodedata import normalize

from pathspec import GitIgnoreSpec

from fleet.utils.rows import group_by

type PathPredicate = Callable[[str], bool]

_MIN_FILES_PER_DIRECTORY_PATTERN = 3
# Escaped with brackets, because the config strips whitespace and rejects a single backslash as a Windows path.
_GLOB_METACHARACTER = re.compile(r"[*?[\\]|\s\Z")
# Surrogate escapes of non-UTF-8 bytes, which TOML cannot represent.
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")


def list_parent_directories(path: str) -> list[str]:
    """Return the ancestor directories of `path`: `a/` and `a/b/` for `a/b/c`."""
    return list(accumulate(f"{name}/" for name in path.split("/")[:-1]))


def collect_parent_directories(paths: Iterable[str]) -> set[str]:
    innermost = {path[: path.rfind("/") + 1] for path in paths}
    return {directory for path in innermost for directory in list_parent_directories(path)}


@lru_cache(maxsize=1 << 16)
def list_prefixes(name: str, separator: str = ".") -> tuple[str, ...]:
    """Return the prefixes of `name`: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return tuple(accumulate(name.split(separator), lambda prefix, part: prefix + separator + part))


def compile_path_filter(patterns: Iterable[str]) -> PathPredicate:
    """Compile gitignore-style `patterns` to a predicate. Patterns and paths are compared in Unicode NFC."""
    return _compile_patterns(tuple(patterns))


@lru_cache(maxsize=1024)
def _compile_patterns(patterns: tuple[str, ...]) -> PathPredicate:
    spec = GitIgnoreSpec.from_lines(normalize("NFC", re.sub(r"^(!?)\./", r"\1/", pattern)) for pattern in patterns)
    # One regex is ten times as fast as `match_file`. Its alternatives cannot share a group name.
    included = "|".join(pattern.regex.pattern for pattern in spec.patterns if pattern.include and pattern.regex)
    prefilter = re.compile(re.sub(r"\(\?P<\w+>", "(?:", included) or "(?!)")
    has_negation = any(pattern.include is False for pattern in spec.patterns)

    def matches_path(path: str) -> bool:
        normalized = normalize("NFC", path)
        return bool(prefilter.search(normalized)) and (not has_negation or spec.match_file(normalized))

    return cache(matches_path)


def compile_scope_filter(patterns: Iterable[str]) -> PathPredicate:
    """Like `compile_path_filter`, but include every path if `patterns` is empty or starts with a negation."""
    if not (pattern_list := list(patterns)):
        return match_any_path
    return compile_path_filter(["*", *pattern_list] if pattern_list[0].startswith("!") else pattern_list)


def can_match_in_directory(patterns: Iterable[str], directory: str) -> bool:
    """Return whether `compile_scope_filter(patterns)` could match a file in `directory`, without listing it."""
    pattern_list = list(patterns)
    if compile_scope_filter(pattern_list)(f"{directory}/*"):
        return True
    is_negated = compile_path_filter(pattern[1:] for pattern in pattern_list if pattern.startswith("!"))
    included = (pattern for pattern in pattern_list if not pattern.startswith("!"))
    return any(_can_match_prefix(pattern, directory) for pattern in included) and not is_negated(f"{directory}/*")


def _can_match_prefix(pattern: str, directory: str) -> bool:
    if "/" not in pattern.rstrip("/"):
        return True
    parts = takewhile(lambda part: part != "**", pattern.removeprefix("./").strip("/").split("/"))
    return all(map(fnmatchcase, directory.split("/"), parts, strict=False))


def match_any_path(_path: str) -> bool:
    return True


@cache
def compile_wildcard(pattern: str, *, ignore_case: bool = False) -> re.Pattern[str]:
    """In `pattern`, `*` matches any text, `?` one character, and `{cluster}` captures the cluster name."""
    escaped = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".").replace(r"\{cluster\}", "(?P<cluster>.+)", 1)
    return re.compile(escaped, re.IGNORECASE if ignore_case else 0)


def match_name(patterns: Iterable[str], name: str, *, ignore_case: bool = False) -> re.Match[str] | None:
    matches = (compile_wildcard(pattern, ignore_case=ignore_case).fullmatch(name) for pattern in patterns)
    return next(filter(None, matches), None)


def build_covering_patterns(paths: Collection[str], all_paths: Iterable[str]) -> list[str]:
    """Return patterns that match `paths` and nothing else in `all_paths`, using directory patterns where possible."""
    mixed = collect_parent_directories(set(all_paths).difference(paths))

    def find_outermost_unmixed_directory(path: str) -> str:
        return next((directory for directory in list_parent_directories(path) if directory not in mixed), path)

    patterns = []
    for group in group_by(sorted(paths), find_outermost_unmixed_directory).values():
        if len(group) >= _MIN_FILES_PER_DIRECTORY_PATTERN:
            patterns.append(f"{escape_path(commonpath(group))}/**")
        else:
            patterns += map(escape_path, group)
    return patterns


def escape_path(path: str) -> str:
    """Return a pattern, anchored at the repository root, that matches only `path`."""
    escaped = _GLOB_METACHARACTER.sub(lambda match: r"\[" if match[0] == "[" else f"[{match[0]}]", path)
    return "/" + _SURROGATE_ESCAPE.sub("?", escaped)
