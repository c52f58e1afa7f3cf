"""First-parent history: the reported commit, the commits that lead to it, and their times and diffs."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from fleet.errors import FleetError
from fleet.git.analysis import NO_CHANGE, Findings
from fleet.git.client import SHALLOW_CLONE_MESSAGE, Change, Commit, Git, format_commit_pair
from fleet.git.renames import Move, MoveKind, Renames, find_directory_moves, find_moves, find_renames
from fleet.utils.cache import memoized_property
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import group_by

# Enough consecutive commits to distinguish the end of the range from commits with a skewed clock.
_CLOCK_SKEW_LOOKBACK_COMMITS = 100


class StaleClone(Reason):
    days: int
    message = "The clone's last commit is {days:day} old. If the project has moved on since, fetch it."
    short_message = "the code is as it was {days:day} ago"
    instruction = "Fetch the newest commits"


class RepositoryExcluded(Reason):
    name: str
    reason: Reason
    message = "The repository {name} is not counted, so totals may be too low. {reason}"
    is_sentence = True


class InRepository(Reason):
    """Qualifies `reason` with the name of its repository."""

    name: str
    reason: Reason
    message = "{name}: {reason}"

    def format_short(self) -> str:
        return f"in {self.name}, {self.reason.format_short()}" if isinstance(self.reason, StaleClone) else str(self)


class ShallowClone(Reason):
    message = SHALLOW_CLONE_MESSAGE


class NoCommits(Reason):
    repository: Path
    message = "{repository} has no commits on its current branch. Commit something, or give --rev."
    is_sentence = True


class NoCommitBefore(Reason):
    repository: Path
    time: datetime
    is_shallow: bool
    is_sentence = True

    def __str__(self) -> str:
        fix = SHALLOW_CLONE_MESSAGE if self.is_shallow else "Give a later --as-of."
        return f"{self.repository} has no commit on or before {self.time:%Y-%m-%d}. {fix}"


def collect_commits_since(newest_first: Iterable[Commit], time: datetime) -> list[Commit]:
    """Return the commits back to well before `time`, oldest first, with non-decreasing timestamps."""
    commits: list[Commit] = []
    recent_count, limit = 0, time.timestamp()
    for commit in newest_first:
        commits.append(commit)
        if commit.time > limit:
            recent_count = len(commits)
        elif len(commits) - recent_count > _CLOCK_SKEW_LOOKBACK_COMMITS:
            break
    commits.reverse()
    corrected = _correct_clock_skew([commit.time for commit in commits])
    pairs = zip(commits, corrected, strict=True)
    return [commit if commit.time == seconds else commit._replace(time=seconds) for commit, seconds in pairs]


def to_datetime(seconds: int) -> datetime:
    # Git accepts timestamps outside the range of `datetime`.
    return datetime.fromtimestamp(min(max(seconds, 0), 2**33), UTC)


def _correct_clock_skew(times: list[int]) -> list[int]:
    """Keep the longest non-decreasing subsequence of `times`, and clamp each other value between its neighbors."""
    if times == sorted(times):
        return times
    trusted_indices = _find_longest_sorted_subsequence(times)
    corrected = list(times)
    upper_bound = times[trusted_indices[-1]]
    for index in reversed(range(len(times))):
        lower_bound = times[trusted_indices[-1]] if trusted_indices else 0
        upper_bound = corrected[index] = min(max(times[index], lower_bound), upper_bound)
        if trusted_indices and index == trusted_indices[-1]:
            trusted_indices.pop()
    return corrected


def _find_longest_sorted_subsequence(times: list[int]) -> list[int]:
    """Return the indices of the longest non-decreasing subsequence of `times`."""
    # `ends[n]` is the index of the smallest final value of any subsequence of length n + 1.
    ends: list[int] = []
    previous: list[int | None] = []
    for index, time in enumerate(times):
        length = bisect_right(ends, time, key=times.__getitem__)
        previous.append(ends[length - 1] if length else None)
        ends[length : length + 1] = [index]
    indices = [ends[-1]]
    while (earlier := previous[indices[-1]]) is not None:
        indices.append(earlier)
    return indices[::-1]


def find_commit(git: Git, rev: str | None, until: datetime | None = None) -> Commit:
    """Return the last first-parent commit of `rev` at or before `until`."""
    tip = git.resolve_revision(rev) if rev else git.head
    if not tip and rev:
        message = f"{git.path} has no commit `{rev}`."
        raise FleetError(f"{message} {SHALLOW_CLONE_MESSAGE}" if git.is_shallow else message)
    if not tip:
        raise MissingDataError(NoCommits(git.path))
    if not until:
        [commit] = git.iter_commits("-1", tip)
        return commit
    for commit in reversed(list_mainline_commits(git, tip, until)):
        if commit.time <= until.timestamp():
            return commit
    raise MissingDataError(NoCommitBefore(git.path, until, git.is_shallow))


def list_mainline_commits(git: Git, tip: str, since: datetime) -> list[Commit]:
    """Return the first-parent commits from well before `since` to `tip`. Only uncached commits are read from git."""
    # The oldest commits of a shallow clone have no parents until it is deepened, so they are not cached.
    if git.is_shallow:
        with closing(git.iter_commits("--first-parent", tip)) as newest_first:
            return collect_commits_since(newest_first, since)
    with git.open_cache("mainline", git.cache_key) as known, closing(_iter_first_parents(git, tip, known)) as commits:
        return collect_commits_since(commits, since)


def _iter_first_parents(git: Git, sha: str, cache: dict[str, Any]) -> Generator[Commit]:
    while sha:
        if sha in cache:
            commit = deserialize_commit(cache[sha])
            yield commit
        else:
            with closing(git.iter_commits("--first-parent", sha)) as uncached:
                for commit in takewhile(lambda commit: commit.sha not in cache, uncached):
                    cache[commit.sha] = commit
                    yield commit
        sha = commit.parents[0] if commit.parents else ""


def deserialize_commit(fields: Any) -> Commit:
    sha, parents, time, authored, author, coauthors, subject = fields
    return Commit(sha, tuple(parents), time, authored, author, tuple(coauthors), subject)


class Timeline:
    """First-parent commits and their diffs. The diff at index 0 adds every file of the initial commit."""

    def __init__(self, git: Git, head: Commit, start: datetime) -> None:
        self._git = git
        self.start = start
        commits = list_mainline_commits(git, head.sha, start)
        first_after_start = bisect_right(commits, start.timestamp(), key=lambda commit: commit.time)
        self.commits = commits[max(0, first_after_start - 1) :]
        self.starts_at_first_commit = self.commits[0].time > start.timestamp()
        self.find_directory_moves = cache(self._find_directory_moves)

    @memoized_property
    def diffs(self) -> list[list[Change]]:
        pairs = [self._get_commit_pair(index) for index in range(1, len(self.commits))]
        with self._git.open_cache("steps") as cache:
            new = [pair for pair in pairs if pair not in cache]
            cache.update(zip(new, self._git.diff_commits(new), strict=True))
        initial = [Change(path, None, blob) for path, blob in self._git.list_files(self.commits[0].sha).items()]
        return [initial, *(list(map(Change._make, cache[pair])) for pair in pairs)]

    @memoized_property
    def paths(self) -> dict[str, list[tuple[int, Change]]]:
        """Each path's changes with their commit indices, oldest first. Paths are in order of first appearance."""
        entries = ((index, change) for index, changes in enumerate(self.diffs) for change in changes)
        return group_by(entries, lambda entry: entry[1].path)

    @memoized_property
    def additions_and_deletions(self) -> list[list[Change]]:
        return [[change for change in changes if not (change.old and change.new)] for changes in self.diffs]

    @memoized_property
    def times(self) -> list[datetime]:
        return [to_datetime(commit.time) for commit in self.commits]

    def has_file(self, path: str, index: int) -> bool:
        """Whether `path` is a regular file at the commit at `index`."""
        changes = self.paths.get(path, [])
        change_count = bisect_right(changes, index, key=itemgetter(0))
        return bool(change_count and changes[change_count - 1][1].new)

    def find_index_before(self, time: datetime) -> int:
        """Return the index of the last commit before `time`, or 0 if there is none."""
        return max(0, bisect_left(self.times, time) - 1)

    def find_moves(self, sources: Mapping[int, Collection[str]]) -> dict[tuple[int, str], list[Move]]:
        """Return the moves of `sources` by commit index and path. The primary destination is first."""
        pairs = {index: self._get_commit_pair(index) for index, paths in sources.items() if paths}
        diffs = {pair: self.diffs[index] for index, pair in pairs.items()}
        found = find_moves(self._git, diffs, {pair: sources[index] for index, pair in pairs.items()})
        return {(index, path): moves for index, pair in pairs.items() for path, moves in found[pair].items()}

    def find_renames(self, sources: Mapping[int, Collection[str]]) -> dict[tuple[int, str], str]:
        """Return the new path of each of `sources` that was renamed, merged into another file or replaced by a shim."""
        moved = {source: moves[0] for source, moves in self.find_moves(sources).items() if moves}
        return {source: move.destination for source, move in moved.items() if move.kind is not MoveKind.PART}

    def _find_directory_moves(self, index: int) -> Renames:
        """Map the directories that the commit emptied to their newly created destinations. Names end in a slash."""
        removed = (change.path for change in self.diffs[index] if not change.new)
        moves = find_directory_moves(removed, self.list_renames([index])[index])
        emptied = [old for old in moves if not self._has_directory(old, index)]
        return {old: moves[old] for old in emptied if not self._has_directory(moves[old], index - 1)}

    def find_previous_path(self, index: int, path: str) -> str | None:
        """Return the previous path of `path` if the commit at `index` renamed it."""
        return next((old for old, new in self.list_renames([index])[index].items() if new == path), None)

    def list_renames(self, indices: Collection[int]) -> dict[int, Renames]:
        found = find_renames(self._git, {self._get_commit_pair(index): self.diffs[index] for index in indices})
        return {index: found[self._get_commit_pair(index)] for index in indices}

    def _has_directory(self, directory: str, index: int) -> bool:
        return any(self.has_file(path, index) for path in self.paths if path.startswith(directory))

    def _get_commit_pair(self, index: int) -> str:
        return format_commit_pair(self.commits[index].sha, self.commits[index - 1].sha)


@dataclass
class FindingHistory[Found]:
    """The findings at every timeline commit, stored as incremental updates."""

    updates: list[Findings[Found]]

    def map_findings[Other](self, transform: Callable[[str, list[Found]], list[Other]]) -> FindingHistory[Other]:
        """Apply `transform` to each path's findings. An empty result removes the path."""
        non_empty_paths: set[str] = set()
        updates: list[Findings[Any]] = []
        update: Findings[Any]
        for update in self.updates:
            if update is not NO_CHANGE:
                mapped = {path: transform(path, found) if found else [] for path, found in update.by_path.items()}
                mapped = {path: found for path, found in mapped.items() if found or path in non_empty_paths}
                non_empty_paths.difference_update(mapped)
                non_empty_paths.update(path for path, found in mapped.items() if found)
                update = Findings(mapped, update.read_errors) if mapped or update.read_errors else NO_CHANGE
            updates.append(update)
        return FindingHistory(updates)

    def iter_states(self) -> Iterator[tuple[int, Findings[Found]]]:
        """Yield `(commit index, state)` for index 0 and each commit that changes the state, which is mutated."""
        state: Findings[Found] = Findings()
        for index, update in enumerate(self.updates):
            if index == 0 or update.by_path or update.read_errors:
                state.apply_update(update)
                yield index, state
