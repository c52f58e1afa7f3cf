"""File checks, aggregated over the repositories that they cover."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime
from operator import attrgetter
from typing import NamedTuple

from fleet.checks.evaluation import CheckResult, CheckSample, CheckState, ViolationCounts, evaluate_rule
from fleet.checks.rules import FileUnreadable, Violation, build_reference_violation, create_rule
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, SourceLocation, TimelinePoint, get_timeline_point
from fleet.code.frames.verdict import SubmodulesSkipped
from fleet.code.references.finder import ReferenceCandidate
from fleet.code.sharing import shared
from fleet.config.stages import ANY_DELETION, FileCheck, NothingDangling
from fleet.git.analysis import Findings
from fleet.git.client import SHALLOW_CLONE_MESSAGE
from fleet.git.timeline import InRepository, RepositoryExcluded, ShallowClone
from fleet.utils.formatting import format_count, format_list
from fleet.utils.paths import can_match_in_directory, compile_scope_filter
from fleet.utils.reasons import MissingDataError, Reason

_UNMATCHED_HINT = "Check the spelling, or start earlier. Excluded files, lock files and overrides do not count."
_SORT_KEY = attrgetter("sort_key")

# A violation, and the deletion from which it applies.
type _DatedViolation = tuple[TimelinePoint, Violation]
# A search term or path pattern, and its first match in any repository.
type _FirstMatch = tuple[str, TimelinePoint | None]


class FileViolations(Reason):
    """The first file that violates a check, with its violation and the number of other such files."""

    path: str
    line: int | None
    violation: Reason
    other_count: int

    def __str__(self) -> str:
        location = f"{self.path}:{self.line}" if self.line else self.path
        others = f" (and {format_count(self.other_count, 'more file')})" if self.other_count else ""
        return f"{location} {self.violation}{others}"


class FilesCleared(Reason):
    file_count: int

    def __str__(self) -> str:
        return f"{format_count(self.file_count, 'file')} cleared" if self.file_count else "no matching file"


class RepositoryNotRead(Reason):
    name: str
    message = "The check is about {name}, which is not among the repositories given with --repo."


class NeverMatched(Reason):
    names: tuple[str, ...]
    since: date
    is_shallow: bool

    def __str__(self) -> str:
        names = format_list(f"`{name}`" for name in self.names)
        fix = SHALLOW_CLONE_MESSAGE if self.is_shallow else _UNMATCHED_HINT
        return f"Nothing has matched {names} since {self.since}. {fix}"


class NothingDeletedYet(Reason):
    message = "The migration has not deleted a file yet, so no reference can be broken."


class _CrossState(NamedTuple):
    """The dangling references from one repository to the others."""

    counts: dict[TimelinePoint, ViolationCounts]
    """The counts at each edit or deletion, in any repository."""
    violations: dict[File, Violation]
    ever_failed: set[File]


@shared
def evaluate_file_check(codebase: Codebase, *, check: FileCheck, since: datetime | None) -> CheckResult:
    """Evaluate `check` over time. Before `since`, the result may be unknown."""
    states, skipped = _evaluate_repositories(check, codebase, since)
    matches = _find_first_matches(check, states)
    cross_states: list[_CrossState] = []
    if isinstance(check, NothingDangling) and codebase.has_several_repositories:
        cross_states, unread = _evaluate_cross_states(check, codebase, since)
        skipped += unread
        # References to other repositories can also dangle, so a deletion in any repository counts.
        if matches[0] == (ANY_DELETION, None):
            indices = {code.name: code.dangling_references.deletion_indices.values() for code in codebase.repositories}
            commits = ((code, index) for code in codebase.repositories for index in indices[code.name])
            matches[0] = ANY_DELETION, _find_earliest_moment(commits)
    blocker = next(iter(skipped), None) or _find_inconclusive_reason(check, states, matches)
    start_indices = ((code, _get_start_index(code, since)) for code in codebase.repositories)
    starts = [get_timeline_point(code, index) for code, index in start_indices if index]
    valid_from = max([*starts, *(moment for _, moment in matches if moment)], key=_SORT_KEY, default=None)
    samples = list(_list_samples(states, cross_states, valid_from, can_pass=not blocker))

    # For each file, its first certain violation, or else its first uncertain one.
    findings = [
        (File(state.rule.code.name, path), max(violations, key=attrgetter("is_certain")))
        for state in states
        for path, violations in state.list_violations().items()
    ]
    findings += [finding for state in cross_states for finding in state.violations.items()]
    ever_failed = [File(state.rule.code.name, path) for state in states for path in sorted(state.ever_failed)]
    ever_failed += [file for state in cross_states for file in sorted(state.ever_failed)]
    total = len(ever_failed)
    covered = dict.fromkeys(ever_failed, False) | {file: True for file, _ in findings}
    reported = [(file, violation) for file, violation in findings if violation.is_certain] or findings
    if not reported:
        return CheckResult(blocker or FilesCleared(total), samples, total, files=covered)
    file, violation = reported[0]
    reason: Reason = FileViolations(file.path, violation.line, violation.reason, other_count=len(reported) - 1)
    if codebase.has_several_repositories:
        reason = InRepository(file.repo, reason)
    return CheckResult(reason, samples, total, SourceLocation(file, violation.line), covered)


def _get_start_index(code: RepositoryAnalysis, since: datetime | None) -> int:
    return code.repository.timeline.find_index_before(since) if since else 0


def _evaluate_repositories(
    check: FileCheck, codebase: Codebase, since: datetime | None
) -> tuple[list[CheckState], list[RepositoryExcluded]]:
    """Return the state of `check` in each readable repository, and a reason for each unreadable one."""

    def evaluate_repository(code: RepositoryAnalysis) -> Iterator[CheckState | RepositoryExcluded]:
        try:
            if check.applies_to_repository(code.name):
                yield evaluate_rule(create_rule(code, check, _get_start_index(code, since)))
        except MissingDataError as error:
            yield RepositoryExcluded(code.name, error.reason)

    outcomes = codebase.collect_items(evaluate_repository)
    skipped = [outcome for outcome in outcomes if isinstance(outcome, RepositoryExcluded)]
    skipped += [omitted for omitted in codebase.omitted_repositories if check.applies_to_repository(omitted.name)]
    if states := [outcome for outcome in outcomes if isinstance(outcome, CheckState)]:
        return states, skipped
    if not skipped:
        raise MissingDataError(RepositoryNotRead(str(check.repo)))
    raise MissingDataError(skipped[0] if codebase.has_several_repositories else skipped[0].reason)


def _evaluate_cross_states(
    check: FileCheck, codebase: Codebase, since: datetime | None
) -> tuple[list[_CrossState], list[RepositoryExcluded]]:
    """Evaluate every repository, since any may import from `check.repo` or have deleted a module that it imports."""
    states, skipped = [], list(codebase.omitted_repositories)
    for name in codebase.cross_repository_analyzers:
        code = codebase.by_repo[name]
        if code.repository.is_history_truncated:
            skipped.append(RepositoryExcluded(name, ShallowClone()))
        try:
            states.append(_evaluate_cross_state(check, code, codebase, _get_start_index(code, since)))
        except MissingDataError as error:
            skipped.append(RepositoryExcluded(name, error.reason))
    return states, skipped


def _evaluate_cross_state(check: FileCheck, code: RepositoryAnalysis, codebase: Codebase, start: int) -> _CrossState:
    """Count the dangling imports in `code` where `check` covers either the importing or the deleting repository."""
    analyzer, matches = codebase.cross_repository_analyzers[code.name], compile_scope_filter(check.path_patterns)

    def resolve_violations(path: str, candidates: list[ReferenceCandidate]) -> Iterator[_DatedViolation]:
        for reference in analyzer.resolve_references(path, candidates):
            is_covered = check.applies_to_repository(code.name) or check.applies_to_repository(reference.refers_to_repo)
            if is_covered and (violation := build_reference_violation(reference)):
                deleting_code = codebase.by_repo[reference.refers_to_repo]
                yield get_timeline_point(deleting_code, reference.deletion_index), violation

    analysis = analyzer.analysis.restrict_paths(filter(matches, code.repository.timeline.paths))
    history = code.repository.scan_history(analysis, start)
    updates = history.map_findings(lambda path, found: list(resolve_violations(path, found))).updates
    nonempty = ((index, update) for index, update in enumerate(updates) if update.by_path or update.read_errors)
    edits = {get_timeline_point(code, index): update for index, update in nonempty}
    deletions = {deleted for update in updates for found in update.by_path.values() for deleted, _ in found}

    counts: dict[TimelinePoint, ViolationCounts] = {}
    violations: dict[File, Violation] = {}
    ever_failed: set[File] = set()
    state: Findings[_DatedViolation] = Findings()
    for moment in sorted({*edits, *deletions}, key=_SORT_KEY):
        state.apply_update(edits.get(moment, Findings()))
        violations = {File(code.name, path): found for path, found in _list_active_violations(state, moment)}
        failing = {file for file, violation in violations.items() if violation.is_certain}
        counts[moment] = ViolationCounts(len(failing), len(violations) - len(failing))
        ever_failed.update(failing)
    return _CrossState(counts, violations, ever_failed)


def _list_active_violations(state: Findings[_DatedViolation], now: TimelinePoint) -> Iterator[tuple[str, Violation]]:
    for path, error in state.read_errors.items():
        yield path, Violation(FileUnreadable(error), is_certain=False)
    for path, found in sorted(state.by_path.items()):
        if active := [violation for deleted, violation in found if deleted.sort_key <= now.sort_key]:
            yield path, max(active, key=attrgetter("is_certain"))


def _find_first_matches(check: FileCheck, states: list[CheckState]) -> list[_FirstMatch]:
    indices = {state: dict(state.first_seen) for state in states}
    if unseen := [name for name in check.search_terms if not any(name in state.first_seen for state in states)]:
        for state in states:
            indices[state] |= dict.fromkeys(state.rule.select_known_subjects(unseen), 0)
    found = [(name, [(state.rule.code, indices[state].get(name)) for state in states]) for name in check.search_terms]
    patterns = [pattern for pattern in check.path_patterns if not pattern.startswith("!")]
    found += [(name, [(state.rule.code, state.find_first_match(name)) for state in states]) for name in patterns]
    return [(name, _find_earliest_moment(commits)) for name, commits in found]


def _find_earliest_moment(commits: Iterable[tuple[RepositoryAnalysis, int | None]]) -> TimelinePoint | None:
    moments = [get_timeline_point(code, index) for code, index in commits if index is not None]
    return min(moments, key=_SORT_KEY, default=None)


def _find_inconclusive_reason(check: FileCheck, states: list[CheckState], matches: list[_FirstMatch]) -> Reason | None:
    """Return the reason, if any, why the absence of violations is inconclusive."""
    repositories = [state.rule.code.repository for state in states]
    unseen = tuple(name for name, moment in matches if not moment)
    if isinstance(check, NothingDangling):
        if any(repository.is_history_truncated for repository in repositories):
            return ShallowClone()
        if ANY_DELETION in unseen:
            return NothingDeletedYet()
    submodules = (path for repository in repositories for path in repository.submodules)
    if covered := tuple(path for path in submodules if can_match_in_directory(check.path_patterns, path)):
        return SubmodulesSkipped(covered)
    if not unseen:
        return None
    started = min(repository.started for repository in repositories)
    return NeverMatched(unseen, started, any(repository.git.is_shallow for repository in repositories))


def _list_samples(
    states: list[CheckState], cross_states: list[_CrossState], valid_from: TimelinePoint | None, *, can_pass: bool
) -> Iterator[CheckSample]:
    """Yield failure counts. Zero is unknown until every repository has a count and `valid_from` is reached."""
    series = [state.counts for state in states] + [state.counts for state in cross_states]
    unsampled = {index for index, state in enumerate(states) if not state.rule.code.repository.starts_at_root_commit}
    moments = {moment for counts in series for moment in counts}
    latest: dict[int, ViolationCounts] = {}
    for moment in sorted({*moments, *filter(None, [valid_from])}, key=_SORT_KEY):
        latest |= {index: counts[moment] for index, counts in enumerate(series) if moment in counts}
        unsampled -= latest.keys()
        failing_count = sum(count.failing for count in latest.values())
        uncertain_count = sum(count.uncertain for count in latest.values())
        is_valid = can_pass and not (valid_from and moment.sort_key < valid_from.sort_key)
        is_known = failing_count > 0 or (is_valid and not uncertain_count and not unsampled)
        yield CheckSample(moment, failing_count if is_known else None)
