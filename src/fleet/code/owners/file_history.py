"""Each file's edits, followed through renames and merges."""

import posixpath
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

from fleet.code.owners.contributors import CommitGraph, CommitRange
from fleet.git.client import Change, Commit, format_commit_pair
from fleet.git.renames import find_renames, find_subtree_renames
from fleet.git.timeline import deserialize_commit
from fleet.python_source.sources import is_python_path
from fleet.utils.formatting import track_progress
from fleet.utils.rows import group_by

type _TrackedFiles = set[tuple[str, _FileHistory]]
"""Each file with its path at some commit. Two branches may give one file two paths."""

_BULK_EDIT_THRESHOLD = 30
_COMMIT_BATCH_SIZE = 1000
# An edit beyond all three limits has under 1/4000 of the newest edit's weight, and many newer edits outrank it.
_EDIT_LIMIT = 20
_AUTHOR_LIMIT = 8
_SECONDS_LIMIT = 4 * 365 * 86_400


class FileEdit(NamedTuple):
    commit: Commit
    path: str
    old: str | None
    new: str
    changed_file_count: int
    """The number of changed files in the commit that are Python or have this file's suffix, whichever is larger."""

    @property
    def is_bulk_edit(self) -> bool:
        """Whether the edit is part of a bulk change. Creating a file never is."""
        return bool(self.old) and self.changed_file_count > _BULK_EDIT_THRESHOLD


@dataclass(eq=False)
class _FileHistory:
    current_path: str | None
    """Its path at the current commit. None once its creation or the edit limit is reached."""
    edits: list[FileEdit] = field(default_factory=list)

    def apply_edit_limit(self) -> None:
        if has_reached_limits(self.edits):
            count = bisect_left(range(len(self.edits)), True, key=lambda end: has_reached_limits(self.edits[:end]))
            self.edits, self.current_path = self.edits[:count], None


def read_file_histories(graph: CommitGraph, paths: Collection[str]) -> dict[str, list[FileEdit]]:
    with graph.open_checkpoint("edits") as (state, new_range):
        # Update every cached path too: a report makes several requests, and a dropped path needs a full walk.
        cached_paths = state.keys() & graph.git.list_files(graph.head)
        histories = {path: _FileHistory(path) for path in sorted(cached_paths.union(paths))}
        _extend_histories(graph, new_range, histories.values())
        for history in histories.values():
            if history.current_path in state:
                older_edits, history.current_path = state[history.current_path], None
                history.edits += [FileEdit(deserialize_commit(commit), *others) for commit, *others in older_edits]
                history.apply_edit_limit()
        if new_range.base and any(history.current_path for history in histories.values()):
            _extend_histories(graph, graph.get_range(new_range.base), histories.values())
        shas = {edit.commit.sha for history in histories.values() for edit in history.edits if not edit.commit.subject}
        commits = graph.git.iter_commits("--no-walk", "--stdin", stdin_lines=shas) if shas else ()
        by_sha = {commit.sha: commit for commit in commits}
        state.clear()
        for path, history in histories.items():
            state[path] = [edit._replace(commit=by_sha.get(edit.commit.sha, edit.commit)) for edit in history.edits]
    return {path: state[path] for path in paths}


def _extend_histories(graph: CommitGraph, commit_range: CommitRange, histories: Iterable[_FileHistory]) -> None:
    """Walk the mainline, newest first. A merged branch is examined only if the merge changed a tracked file."""
    by_path = group_by((history for history in histories if history.current_path), lambda history: history.current_path)
    batches = list(batched(commit_range.branches, _COMMIT_BATCH_SIZE, strict=False))
    for branches in track_progress(batches, "Reading history"):
        if not by_path:
            return
        diffs = list(graph.read_diffs(_format_first_parent_pair(commits[0]) for commits in branches).values())
        prefetched: set[str | None] = set()
        for index, changes in enumerate(diffs):
            if not (changed := {change.path for change in changes if change.path in by_path}):
                continue
            if changed - prefetched:
                prefetched = set(by_path)
                remaining = zip(branches[index:], diffs[index:], strict=True)
                changing = (commits for commits, diff in remaining if any(path in prefetched for path, _, _ in diff))
                _prefetch_renames(graph, [commit for commits in changing for commit in commits], prefetched)
            tracked = {(path, history) for path in changed for history in by_path.pop(path)}
            tracked_at_forks = _record_branch_edits(graph, branches[index], tracked)
            displaced = find_subtree_renames(changes) if len(branches[index][0].parents) > 1 else {}
            created = {path for path, old, _ in changes if not old or path in displaced}
            removed = {path for path, _, new in changes if not new or path in displaced}
            for path, history in tracked:
                if path in created:
                    old_paths = (old for old in removed - {path} if (old, history) in tracked_at_forks)
                    history.current_path = min(old_paths, default=None)
                history.apply_edit_limit()
                if history.current_path:
                    by_path.setdefault(history.current_path, []).append(history)


def _prefetch_renames(graph: CommitGraph, commits: list[Commit], paths: set[str | None]) -> None:
    """Cache the diffs of `commits`, and their renames to `paths`: git's startup exceeds its time per diff."""
    diffs = _read_parent_diffs(graph, [commit for commit in commits if commit.parents])
    adding = {pair for pair, changes in diffs.items() for path, old, _ in changes if path in paths and not old}
    find_renames(graph.git, {pair: diffs[pair] for pair in sorted(adding)})


def _format_first_parent_pair(commit: Commit) -> str:
    return " ".join([commit.sha, *commit.parents[:1]])


def _read_parent_diffs(graph: CommitGraph, commits: Sequence[Commit]) -> dict[str, list[Change]]:
    """Return the diffs by "COMMIT PARENT". A merge has them only if it adds a path, as `git subtree add` does."""
    merges = [commit for commit in commits if len(commit.parents) > 1]
    combined = graph.read_diffs(commit.sha for commit in merges)
    renaming = (commit for commit in merges if any(not change.old for change in combined[commit.sha]))
    pairs = [format_commit_pair(commit.sha, parent) for commit in renaming for parent in commit.parents]
    pairs += [_format_first_parent_pair(commit) for commit in commits if len(commit.parents) < 2]
    return graph.read_diffs(pairs)


def _record_branch_edits(graph: CommitGraph, commits: list[Commit], tracked: _TrackedFiles) -> _TrackedFiles:
    """Append the edits of `commits` to the `tracked` files, and return those files' paths at the fork points.

    Paths propagate along each parent edge, so that two histories that used the same path stay distinct.
    """
    tracked_at = defaultdict(set, {commits[0].sha: tracked})
    diffs = _read_parent_diffs(graph, commits)
    for commit in commits:
        tracked, is_merge = tracked_at.pop(commit.sha), len(commit.parents) > 1
        if not commit.parents:
            _record_edits(commit, diffs[commit.sha], {}, tracked)
        for parent in commit.parents:
            changes = diffs.get(pair := format_commit_pair(commit.sha, parent), [])
            displaced = find_subtree_renames(changes) if is_merge else {}
            ended = {path for path, old, new in changes if not (old and new) or path in displaced}
            added = {path for path, old, _ in changes if not old} & {path for path, _ in tracked}
            renames = find_renames(graph.git, {pair: changes})[pair] if added else {}
            old_paths = {new: old for old, new in (renames | displaced).items()}
            if not is_merge:
                _record_edits(commit, changes, old_paths, tracked)
            tracked_at[parent] |= {(path, history) for path, history in tracked if path not in ended}
            tracked_at[parent] |= {(old_paths[path], history) for path, history in tracked if path in old_paths}
    return set().union(*tracked_at.values())


def _record_edits(commit: Commit, changes: list[Change], old_paths: dict[str, str], tracked: _TrackedFiles) -> None:
    """A rename with unchanged content is no edit."""
    before = {path: old for path, old, _ in changes if old}
    after = {path: new for path, _, new in changes if new}
    # Counting each side separately counts a renamed file once.
    sizes = Counter(map(_get_file_type, before)) | Counter(map(_get_file_type, after))
    for path, history in tracked:
        if path in after and (old := before.get(path) or before.get(old_paths.get(path, ""))) != after[path]:
            file_count = max(sizes[".py"], sizes[_get_file_type(path)])
            history.edits.append(FileEdit(commit, path, old, after[path], file_count))


def _get_file_type(path: str) -> str:
    return ".py" if is_python_path(path) else posixpath.splitext(path)[1]


def has_reached_limits(edits: list[FileEdit]) -> bool:
    commits = [edit.commit for edit in edits if not edit.is_bulk_edit]
    times, authors = [commit.author_time for commit in commits], {commit.author for commit in commits}
    return len(commits) >= _EDIT_LIMIT and len(authors) >= _AUTHOR_LIMIT and max(times) - min(times) >= _SECONDS_LIMIT
