"""A check's result, and the evaluation of one file check over a repository's history."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fleet.checks.rules import FileExists, FileRule, FileUnreadable, MovedNotDeleted, MovedToExcludedPath, Violation
from fleet.code.codebase import File, SourceLocation, TimelinePoint, get_timeline_point
from fleet.git.analysis import NO_CHANGE, Findings
from fleet.git.client import Change
from fleet.git.renames import Move, MoveKind, Renames
from fleet.git.timeline import FindingHistory
from fleet.utils.file_kinds import FileKind, classify_path
from fleet.utils.paths import compile_path_filter, compile_scope_filter, list_parent_directories
from fleet.utils.reasons import Reason


class CheckSample(NamedTuple):
    moment: TimelinePoint
    remaining_count: int | None
    """The number of remaining items, or None if unknown."""


@dataclass(frozen=True)
class CheckResult:
    evidence: Reason
    samples: list[CheckSample] = field(default_factory=list)
    total: int | None = None
    location: SourceLocation | None = None
    files: dict[File, bool] = field(default_factory=dict)
    """For each file that has ever violated the check, whether it still does."""

    @property
    def remaining_count(self) -> int | None:
        return self.samples[-1].remaining_count if self.samples else None

    @property
    def passed(self) -> bool | None:
        return None if self.remaining_count is None else self.remaining_count == 0

    @property
    def removed_count(self) -> int | None:
        return None if self.remaining_count is None or self.total is None else self.total - self.remaining_count

    @property
    def fraction_done(self) -> float:
        if self.passed:
            return 1
        return (self.removed_count or 0) / self.total if self.total else 0


class CheckScope:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.matches = compile_scope_filter(patterns)
        self.added_paths: set[str] = set()
        """Every path outside the patterns that was ever added."""
        self.tracked_paths: set[str] = set()
        self.previous_directories: Renames = {}

    def contains_path(self, path: str) -> bool:
        return path in self.tracked_paths or self.matches(path)

    def add_path(self, path: str) -> None:
        if not self.matches(path):
            self.tracked_paths.add(path)
            self.added_paths.add(path)

    def add_path_if_moved(self, path: str) -> None:
        """Add `path` if it would have matched the patterns before its directory was renamed."""
        is_in_renamed_directory = path.startswith(tuple(self.previous_directories))
        if is_in_renamed_directory and any(map(self.matches, self._list_previous_paths(path))):
            self.add_path(path)

    def _list_previous_paths(self, path: str) -> set[str]:
        names = set()
        # Revert each rename at most once, because a directory can be moved below one of its previous paths.
        pending: list[tuple[str, frozenset[str]]] = [(path, frozenset())]
        while pending:
            name, reverted = pending.pop()
            for directory in (self.previous_directories.keys() & list_parent_directories(name)) - reverted:
                previous_path = self.previous_directories[directory] + name.removeprefix(directory)
                if previous_path not in names:
                    names.add(previous_path)
                    pending.append((previous_path, reverted | {directory}))
        return names


class ViolationCounts(NamedTuple):
    failing: int
    uncertain: int


class CheckState:
    """The per-file state of one check, updated incrementally for each commit. Built by `evaluate_rule`."""

    def __init__(self, rule: FileRule[Any], matching_paths: set[str]) -> None:
        self.rule, self._matching_paths = rule, matching_paths
        self.scope = CheckScope(rule.check.path_patterns)
        self.counts: dict[TimelinePoint, ViolationCounts] = {}
        """The counts at the first commit and at each commit that changed them."""
        self.first_seen = rule.get_first_seen_indices()
        """The commit index at which each subject of the check first existed."""
        self.ever_failed: set[str] = set()
        """The latest path of each file that has ever failed."""
        self.historical_failed_paths: set[str] = set()
        """All current and previous paths of those files."""
        self.parent_violations: dict[str, list[Violation]] = {}
        """The violations by path at the parent of the reported commit."""
        self._timeline = rule.code.repository.timeline
        self._violations: dict[str, list[Violation]] = {}
        self._failing: set[str] = set()
        self._index = 0
        self._symlinks = rule.list_symlinks()
        self._findings: Findings[Violation] = Findings()
        self._uncertain_findings: Findings[Violation] = Findings()
        self._move_violations: dict[str, Violation] = {}
        """The violations caused by a move, regardless of file content."""
        self._origins: dict[str, str] = {}

    def replay_history(self, history: FindingHistory[Violation], uncertain: FindingHistory[Violation] | None) -> None:
        """Apply the commits that change a file in scope or a finding. No other commit can change the counts."""
        indices_in_scope = self._list_commit_indices(self._matching_paths)
        if self.rule.check.follow_moves:
            # One git process finds the renames of all commits much faster than one process for each.
            deleted = self._matching_paths - self.rule.code.repository.tree.keys()
            self._timeline.list_renames({self._timeline.paths[path][-1][0] for path in deleted})
        for index, update in enumerate(history.updates):
            if index == len(history.updates) - 1:
                self.parent_violations = dict(self._violations)
            uncertain_update = uncertain.updates[index] if uncertain else NO_CHANGE
            has_findings = index == 0 or update is not NO_CHANGE or uncertain_update is not NO_CHANGE
            changes = self._timeline.additions_and_deletions[index]
            if not (has_findings or (changes and (index in indices_in_scope or self.scope.previous_directories))):
                continue
            self._index = index
            self._uncertain_findings.by_path |= uncertain_update.by_path
            self._findings.by_path |= update.by_path
            self._findings.read_errors |= update.read_errors
            subjects = {item.subject for found in update.by_path.values() for item in found if item.subject}
            self.first_seen |= dict.fromkeys(subjects - self.first_seen.keys(), index)
            changed_paths = {*update.by_path, *update.read_errors, *uncertain_update.by_path}
            changed_paths.update(change.path for change in changes)
            if index and self.rule.check.follow_moves:
                destinations = self._follow_moves(index, changes, changed_paths)
                indices_in_scope |= self._list_commit_indices(destinations)
                changed_paths |= destinations
            self._update_counts(filter(self.scope.contains_path, changed_paths))

    def list_violations(self) -> dict[str, list[Violation]]:
        """Return the violations by path at the reported commit, with line numbers."""
        located = self.rule.locate_violations(self._failing) if self._failing else {}
        return {path: located.get(path) or self._violations[path] for path in sorted(self._violations)}

    def find_first_match(self, pattern: str) -> int | None:
        """Return the first commit index at which `pattern` matched a file that the rule can scan."""
        matches, changes = compile_path_filter([pattern]), self._timeline.paths
        return next((changes[path][0][0] for path in changes if matches(path) and self.rule.can_scan_path(path)), None)

    def _list_commit_indices(self, paths: Iterable[str]) -> set[int]:
        return {index for path in paths for index, _ in self._timeline.paths[path]}

    def _is_present(self, path: str) -> bool:
        return path in self._symlinks or self._timeline.has_file(path, self._index)

    def _follow_moves(self, index: int, changes: list[Change], changed_paths: set[str]) -> set[str]:
        """Extend the scope along the moves in one commit, and return their destinations."""
        deleted = [path for path, old, _ in changes if old and self.scope.contains_path(path)]
        move_sources = self._list_move_sources(index, changes, changed_paths)
        found_moves = self._timeline.find_moves({index: move_sources}) if move_sources else {}
        moves = {path: found for (_, path), found in found_moves.items()}
        renames = self._timeline.list_renames([index])[index] if deleted else {}
        for path in deleted:
            if path in renames:
                moves.setdefault(path, [Move(renames[path], MoveKind.RENAME)])
        for path, found in moves.items():
            for move in found:
                self._apply_move(path, move)
        for path in deleted:
            self._move_violations.pop(path, None)
        if self.rule.tracks_fixed_files and self.rule.check.path_patterns:
            directory_moves = self._timeline.find_directory_moves(index) if deleted else {}
            self.scope.previous_directories |= {new: old for old, new in directory_moves.items()}
            for change in changes:
                self.scope.add_path_if_moved(change.path)
        return {move.destination for found in moves.values() for move in found}

    def _list_move_sources(self, index: int, changes: list[Change], changed_paths: Iterable[str]) -> list[str]:
        """Return the files whose violations may have moved to another file instead of being fixed."""
        move_sources = []
        for path in filter(self._violations.__contains__, changed_paths):
            violations = self._evaluate_path(path)
            if not violations or (path in self._failing and not any(item.is_certain for item in violations)):
                move_sources.append(path)
        if any(change.new for change in changes):
            # A file reduced to a shim still fails, and the shim may be deleted in a later commit.
            edited = (path for path, old, new in self._timeline.diffs[index] if old and new)
            move_sources += [path for path in edited if path in self._violations and self.rule.is_forbidden_path(path)]
        return sorted(move_sources)

    def _apply_move(self, path: str, move: Move) -> None:
        self.scope.add_path(move.destination)
        origin = self._origins.get(path, path)
        self._origins.setdefault(move.destination, origin)
        if path in self.ever_failed:
            self.ever_failed.add(move.destination)
            self.historical_failed_paths.add(move.destination)
            if move.kind is not MoveKind.PART:
                self.ever_failed.discard(path)
        if violation := self._get_move_violation(path, move, origin):
            self._move_violations[move.destination] = violation

    def _get_move_violation(self, path: str, move: Move, origin: str) -> Violation | None:
        if path not in self._violations:
            return None
        # An `__init__.py` is often empty, so it can appear to be renamed to any other that the commit adds.
        if posixpath.basename(path) == "__init__.py" and not self._findings.by_path.get(path):
            return None
        is_same_file = move.kind is MoveKind.RENAME or (move.kind is MoveKind.WHOLE and self._is_present(path))
        previous = self._move_violations.get(path)
        requires_deletion = (previous and previous.is_certain) or self.rule.requires_deletion(path, move.destination)
        if is_same_file and requires_deletion:
            return Violation(MovedNotDeleted(origin))
        # An archived document cannot execute. A `.txt` file may list requirements.
        is_document = classify_path(origin) is FileKind.DOCS and not origin.endswith(".txt")
        if not is_document and self.rule.is_moved_out_of_scope(origin, move.destination):
            return Violation(MovedToExcludedPath(origin), is_certain=False)
        return None

    def _update_counts(self, paths: Iterable[str]) -> None:
        for path in paths:
            if violations := self._evaluate_path(path):
                self._violations[path] = violations
            else:
                self._violations.pop(path, None)
                if not self.rule.tracks_fixed_files and self._is_present(path):
                    self.scope.tracked_paths.discard(path)
            if any(violation.is_certain for violation in violations):
                self._failing.add(path)
                self.ever_failed.add(path)
                self.historical_failed_paths.add(path)
            else:
                self._failing.discard(path)
        counts = ViolationCounts(len(self._failing), len(self._violations) - len(self._failing))
        if counts != next(reversed(self.counts.values()), None):
            self.counts[get_timeline_point(self.rule.code, self._index)] = counts

    def _evaluate_path(self, path: str) -> list[Violation]:
        if not self.scope.contains_path(path):
            return []
        if self.rule.is_forbidden_path(path):
            return [Violation(FileExists())] if self._is_present(path) else []
        violations = list(self._findings.by_path.get(path, ()))
        if path in self._move_violations:
            violations.append(self._move_violations[path])
        if error := self._findings.read_errors.get(path):
            violations.append(Violation(FileUnreadable(error), is_certain=False))
        if path in self.ever_failed:
            violations += self._uncertain_findings.by_path.get(path, ())
        return violations if violations and self._is_present(path) else []


def evaluate_rule(rule: FileRule[Any]) -> CheckState:
    """Iterate to a fixed point: only files in scope are scanned, and the scope depends on their content."""
    matching = set(filter(compile_scope_filter(rule.check.path_patterns), rule.code.repository.timeline.paths))
    followed, failed = set[str](), set[str]()
    history, uncertain = rule.scan_history(matching), None
    while True:
        state, replayed = CheckState(rule, matching), (history, uncertain)
        state.replay_history(history, uncertain)
        if not state.scope.added_paths <= followed:
            followed |= state.scope.added_paths
            history = rule.scan_history(matching | followed)
        if not state.historical_failed_paths <= failed:
            failed |= state.historical_failed_paths
            uncertain = rule.scan_uncertain_history(failed)
            uncertain = uncertain if uncertain and any(update.by_path for update in uncertain.updates) else None
        if (history, uncertain) == replayed:
            return state
