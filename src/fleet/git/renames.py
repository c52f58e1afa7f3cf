"""Detection of renamed files, and of code that moves between files in one commit."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from enum import StrEnum, auto
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple

from fleet.git.analysis import create_deserializer
from fleet.git.client import Change, Git
from fleet.utils.file_kinds import get_suffix, is_text_path
from fleet.utils.paths import list_parent_directories
from fleet.utils.rows import group_by

type LineCounts = Counter[bytes]
type Renames = dict[str, str]
"""The new path of each renamed file, by its old path."""
type Moves = dict[str, list[Move]]
"""The destinations of each file's code, by original path. The primary destination is first."""

# Starts with a literal instead of `^`, which enables the regex engine's prefix search.
_COMMENT_LINE = re.compile(rb"\n(?:#|//|/\*| \*(?:[ /]|(?=\n))|-- |<!--).*")
_LEADING_DOCSTRING = re.compile(rb'\s*r?("""|\'\'\')(?s:.*?)\1')
_LICENCE = re.compile(rb"(?i)copyright|licen[cs]e")
_IMPORT_LINE = re.compile(rb"import [\w.]|from [\w.]+ import\b")
_NAME_TOKEN = re.compile(rb"[\w-]+")
# Well below git's 50% threshold, so git is overridden only where comments caused most of the similarity.
_MIN_SIMILARITY = 1 / 3
# Below this size, a shim can be as long as the module that it replaces.
_SMALL_FILE_BYTES = 4000


def read_stripped_code(git: Git, blobs: Iterable[str]) -> dict[str, bytes]:
    return {blob: _strip_comments(data) for blob, data in git.read_blobs(blobs) if isinstance(data, bytes)}


def _strip_comments(data: bytes) -> bytes:
    """Remove comment lines and a licence docstring: a shared header would make any two short files similar."""
    code = _COMMENT_LINE.sub(b"", b"\n" + data.replace(b"\r\n", b"\n"))
    docstring = _LEADING_DOCSTRING.match(code)
    return (code[docstring.end() :] if docstring and _LICENCE.search(docstring[0]) else code).strip()


def count_lines(code: bytes) -> LineCounts:
    """Count the non-blank lines of `code`. Indentation is ignored, because moved code is often reindented."""
    return Counter(filter(None, map(bytes.strip, code.split(b"\n"))))


def remove_import_lines(lines: LineCounts) -> LineCounts:
    """Remove import lines: unrelated files share them, and the destination of a move may already have them."""
    return Counter({line: count for line, count in lines.items() if not _IMPORT_LINE.match(line)})


def sum_line_bytes(lines: LineCounts) -> int:
    return sum(len(line) * count for line, count in lines.items())


def compute_similarity(first_code: bytes, second_code: bytes) -> float:
    """Return the size of the common lines as a fraction of the larger file."""
    if first_code == second_code:
        return 1
    first, second = count_lines(first_code), count_lines(second_code)
    return sum_line_bytes(first & second) / max(sum_line_bytes(first), sum_line_bytes(second))


class _Candidates(NamedTuple):
    """The blobs of the files that one diff removed and added, by path."""

    removed: dict[str, str]
    added: dict[str, str]

    def select_text_files(self) -> _Candidates:
        removed = {path: blob for path, blob in self.removed.items() if is_text_path(path)}
        added = {path: blob for path, blob in self.added.items() if is_text_path(path)}
        return _Candidates(removed, added)

    def exclude_renames(self, renames: Renames) -> _Candidates:
        destinations = set(renames.values())
        removed = {path: blob for path, blob in self.removed.items() if path not in renames}
        added = {path: blob for path, blob in self.added.items() if path not in destinations}
        return _Candidates(removed, added)


def find_renames(git: Git, diffs: Mapping[str, list[Change]]) -> dict[str, Renames]:
    """Return the renames for each "COMMIT PARENT" key of `diffs`."""
    cache = git.open_cache("renames")
    uncached: dict[str, _Candidates] = {}
    for pair, changes in diffs.items():
        if pair not in cache:
            removed = {path: old for path, old, new in changes if old and not new}
            added = {path: new for path, old, new in changes if new and not old}
            if removed and added:
                uncached[pair] = _Candidates(removed, added)
    if not uncached:
        return {pair: cache.get(pair, {}) for pair in diffs}
    texts = {pair: sides.select_text_files() for pair, sides in uncached.items()}
    texts = {pair: sides for pair, sides in texts.items() if sides.removed and sides.added}

    files = {file for removed, added in texts.values() for file in (*removed.items(), *added.items())}
    missing_blobs = git.find_missing_blobs({blob for _, blob in files}) if files else set()
    proposals = dict(zip(texts, git.detect_renames(list(texts), _list_pathspecs(files, missing_blobs)), strict=True))
    code = read_stripped_code(git, (blob for _, blob in sorted(files)))
    found = {pair: _match_renames(sides, proposals.get(pair, {}), code) for pair, sides in uncached.items()}
    # Do not cache if blobs are missing: a later fetch may change the result.
    if not missing_blobs:
        cache.update(found)
        cache.save_entries()
    return {pair: found.get(pair) or cache.get(pair, {}) for pair in diffs}


def find_directory_moves(removed: Iterable[str], renames: Renames) -> Renames:
    """Map each directory to the one that received most of its `removed` files. Both names end in a slash."""
    removed_counts = Counter(directory for path in removed for directory in list_parent_directories(path))
    rename_counts = Counter(pair for old, new in renames.items() for pair in _list_directory_pairs(old, new))
    return {old: new for (old, new), files in rename_counts.items() if 2 * files > removed_counts[old]}


def find_subtree_renames(changes: list[Change]) -> Renames:
    """Return the files that a merge moved unchanged into a subdirectory while replacing their original path."""
    replaced = {path: old for path, old, new in changes if old and new}
    paths = ((path, new, parent) for path, old, new in changes if not old for parent in list_parent_directories(path))
    return {origin: path for path, new, parent in paths if replaced.get(origin := path.removeprefix(parent)) == new}


def _match_renames(candidates: _Candidates, proposed: Renames, code: Mapping[str, bytes]) -> Renames:
    """Apply the rename rules in order. `code` has the comment-stripped content of each readable blob."""
    removed, added = candidates

    def is_similar(old: str, new: str, *, if_unreadable: bool) -> bool:
        if removed[old] not in code or added[new] not in code:
            return if_unreadable
        return compute_similarity(code[removed[old]], code[added[new]]) >= _MIN_SIMILARITY

    # Git also pairs symlinks, which are not candidates.
    files = {old: new for old, new in proposed.items() if old in removed and new in added}
    renames = {old: new for old, new in files.items() if is_similar(old, new, if_unreadable=True)}
    renames |= _match_by_key(candidates.exclude_renames(renames), lambda blob: blob)
    renames |= _match_by_key(candidates.exclude_renames(renames).select_text_files(), code.get)
    same_basename = _match_by_basename(candidates.exclude_renames(renames))
    renames |= {old: new for old, new in same_basename.items() if is_similar(old, new, if_unreadable=False)}
    # Files without code, such as most `__init__.py`, are all identical, so they do not indicate a directory move.
    non_empty = [path for path, blob in removed.items() if code.get(blob) != b""]
    directories = find_directory_moves(non_empty, {path: renames[path] for path in non_empty if path in renames})
    return renames | _match_by_directory(candidates.exclude_renames(renames), directories)


def _match_by_key(candidates: _Candidates, key: Callable[[str], Hashable]) -> Renames:
    """Pair the files whose blobs have the same non-empty `key`, preferring equal basenames."""
    added_paths = group_by(sorted(candidates.added), lambda path: key(candidates.added[path]))
    renames = {}
    for old, blob in sorted(candidates.removed.items()):
        if key(blob) and (equal_paths := added_paths.get(key(blob))):
            same_basename = (path for path in equal_paths if posixpath.basename(path) == posixpath.basename(old))
            renames[old] = next(same_basename, equal_paths[0])
            equal_paths.remove(renames[old])
    return renames


def _match_by_basename(candidates: _Candidates) -> Renames:
    added_paths = {posixpath.basename(path): path for path in sorted(candidates.added)}
    removed_paths = {posixpath.basename(path): path for path in sorted(candidates.removed)}
    return {old: added_paths[name] for name, old in removed_paths.items() if name in added_paths}


def _match_by_directory(candidates: _Candidates, directories: Renames) -> Renames:
    origins = {}
    for old in sorted(candidates.removed):
        parents = [parent for parent in list_parent_directories(old) if parent in directories]
        destinations = (directories[parent] + old.removeprefix(parent) for parent in parents)
        if new := next((path for path in destinations if path in candidates.added), None):
            origins[new] = old
    return {old: new for new, old in origins.items()}


def _list_directory_pairs(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Yield the parent directories of `old` and `new`, then their ancestors while the child names are equal."""
    old_parents, new_parents = list_parent_directories(old), list_parent_directories(new)
    for old_directory, new_directory in zip(reversed(old_parents), reversed(new_parents), strict=False):
        if old_directory == new_directory:
            return
        yield old_directory, new_directory
        if old_directory.split("/")[-2] != new_directory.split("/")[-2]:
            return


def _list_pathspecs(files: set[tuple[str, str]], missing_blobs: set[str]) -> list[str]:
    """Return pathspecs that limit git to the suffixes of `files` and exclude `missing_blobs`, on which it fails."""
    pathspecs = {f":(exclude,literal){path}" for path, blob in files if blob in missing_blobs}
    for path, _ in files:
        suffix = get_suffix(path)
        is_plain = suffix[1:].isalnum() and path.endswith(suffix)
        pathspecs.add(f"*{suffix}" if is_plain else f":(literal){path}")
    return sorted(pathspecs)


class MoveKind(StrEnum):
    RENAME = auto()
    WHOLE = auto()
    PART = auto()


class Move(NamedTuple):
    destination: str
    kind: MoveKind


def find_moves(git: Git, diffs: Mapping[str, list[Change]], sources: Mapping[str, Collection[str]]) -> dict[str, Moves]:
    """Return the moves of the paths in `sources`, for each "COMMIT PARENT" key of `diffs`."""
    renames = find_renames(git, diffs)
    cache = git.open_cache("moves")
    uncached = {pair: [path for path in sources[pair] if pair + path not in cache] for pair in diffs}
    code: dict[str, bytes] = {}
    finders = {pair: _MoveFinder(diffs[pair], renames[pair], paths, code) for pair, paths in uncached.items() if paths}
    # Most diffs contain no move, which can be determined without reading the other modified files.
    code |= read_stripped_code(git, (blob for finder in finders.values() for blob in finder.list_initial_blobs()))
    code |= read_stripped_code(git, (blob for finder in finders.values() for blob in finder.list_modified_blobs()))
    for pair, finder in finders.items():
        cache.update({pair + path: moves for path, moves in finder.find_moves().items()})
    if finders and not git.is_partial:
        cache.save_entries()
    deserialize = create_deserializer(Move)
    return {pair: {path: list(map(deserialize, cache[pair + path])) for path in sources[pair]} for pair in diffs}


class _MoveFinder:
    """Finds the moves of `sources` in one diff. The caller reads the blobs that it lists into `code`."""

    def __init__(self, changes: list[Change], renames: Renames, sources: list[str], code: Mapping[str, bytes]) -> None:
        self._renames, self._sources, self._code = renames, sources, code
        text_changes = [change for change in changes if is_text_path(change.path)]
        # Both are keyed by the path after the diff, or by the last path of a deleted file.
        self._before = {renames.get(path, path): old for path, old, _ in text_changes if old}
        self._after = {path: new for path, _, new in text_changes if new}
        self._added = [path for path in self._after if path not in self._before]
        self._modified = [path for path, blob in self._after.items() if self._before.get(path, blob) != blob]
        paths = {source: renames.get(source, source) for source in sources}
        self._candidates = {source: path for source, path in paths.items() if self._is_candidate(path)}
        self._count_lines = cache(lambda blob: count_lines(code.get(blob, b"")))

    def list_initial_blobs(self) -> list[str]:
        return self._list_blobs([*self._candidates.values(), *self._added]) if self._candidates else []

    def list_modified_blobs(self) -> list[str]:
        return self._list_blobs(self._modified) if any(map(self._may_move_whole, self._candidates.values())) else []

    def find_moves(self) -> Moves:
        renames = self._renames
        moves = {path: [Move(renames[path], MoveKind.RENAME)] if path in renames else [] for path in self._sources}
        for source, path in self._candidates.items():
            if self._added or self._may_move_whole(path):
                moves[source] += self._find_destinations(path)
        self._count_lines.cache_clear()
        return moves

    def _is_candidate(self, path: str) -> bool:
        has_changed = path in self._before and self._before[path] != self._after.get(path)
        return has_changed and bool(self._added or any(other != path for other in self._modified))

    def _list_blobs(self, paths: list[str]) -> list[str]:
        return [side[path] for path in paths for side in (self._before, self._after) if path in side]

    def _may_move_whole(self, path: str) -> bool:
        """Size prefilter: false for a large file that retains at least three quarters of its length."""
        before, after = (len(self._code.get(side.get(path, ""), b"")) for side in (self._before, self._after))
        return before < _SMALL_FILE_BYTES or after < before * 3 / 4

    def _find_destinations(self, path: str) -> Iterator[Move]:
        all_lines = self._count_lines(self._before[path])
        non_import_lines = remove_import_lines(all_lines)
        original = non_import_lines or all_lines
        lost = original - self._count_lines(self._after.get(path))
        others = self._added + self._modified if self._may_move_whole(path) else self._added
        gained = {other: self._find_gained_lines(lost, other) for other in others if other != path}
        for destination in sorted(gained, key=lambda other: (-sum_line_bytes(gained[other]), other)):
            moved = gained[destination] & lost
            # A one-line match such as `ray.init()` is a coincidence, unless `path` was deleted or is now a shim.
            is_significant = non_import_lines and (len(moved) > 1 or path not in self._after)
            is_move = moved and (is_significant or self._is_shim(path, destination))
            if is_move and (kind := self._classify_move(original, moved, destination)):
                yield Move(destination, kind)
                # Each line is assigned to one destination, so a second copy is not a move.
                lost -= moved

    def _find_gained_lines(self, lost: LineCounts, path: str) -> LineCounts:
        """Return the subset of the `lost` lines that was added to `path`."""
        before, after = self._count_lines(self._before.get(path)), self._count_lines(self._after[path])
        return +Counter({line: min(lost[line], after[line] - before[line]) for line in lost.keys() & after.keys()})

    def _is_shim(self, path: str, destination: str) -> bool:
        """Whether the remaining code of `path` contains the module name of `destination`."""
        file = PurePosixPath(destination)
        name = file.parent.name if file.stem == "__init__" else file.stem
        return name.encode(errors="replace") in _NAME_TOKEN.findall(self._code.get(self._after.get(path, ""), b""))

    def _classify_move(self, original: LineCounts, moved: LineCounts, destination: str) -> MoveKind | None:
        if 2 * sum_line_bytes(moved) >= sum_line_bytes(original):
            return MoveKind.WHOLE
        destination_size = sum_line_bytes(remove_import_lines(self._count_lines(self._after[destination])))
        is_majority = 2 * sum_line_bytes(moved) >= destination_size
        return MoveKind.PART if destination not in self._before and is_majority else None
