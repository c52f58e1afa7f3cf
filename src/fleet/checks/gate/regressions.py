"""Checks that pass at the base and fail after the change."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from fleet.checks import rules
from fleet.checks.evaluation import CheckState, evaluate_rule
from fleet.checks.gate.change_set import ChangeSet
from fleet.checks.gate.new_uses import WaiverIndex
from fleet.checks.rules import ReferencedFromRepository, ReferencesDeletedPath, Violation, create_rule
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.libraries import create_declaration_analysis
from fleet.code.mentions import LOCK_FILE_KINDS
from fleet.code.references.dangling import CrossRepositoryAnalyzer, DeletedMakeTargets
from fleet.code.references.finder import ReferenceCandidate
from fleet.code.references.kinds import Reference, parse_makefile
from fleet.code.references.resolver import ReferenceResolver
from fleet.code.uses import Role
from fleet.config.stages import Check, DependencyGone, FileCheck, NothingDangling, Stage, Unused
from fleet.git.analysis import Analysis, Findings
from fleet.git.client import SYMLINK, Change
from fleet.git.text import decode_text
from fleet.python_source.sources import resolve_module
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import FileKind, classify_path
from fleet.utils.paths import collect_parent_directories, compile_scope_filter
from fleet.utils.reasons import MissingDataError, Reason, Severity

_ALPHANUMERIC_WORD = re.compile(rb"[A-Za-z\d]+")

type _Violations = dict[str, list[Violation]]


class CheckRegression(NamedTuple):
    stage: Stage
    check: Check
    path: str
    line: int | None
    reason: Reason


def find_check_regressions(
    change_set: ChangeSet, stage: Stage, check: FileCheck, waivers: WaiverIndex
) -> Iterator[CheckRegression]:
    if isinstance(check, NothingDangling):
        before, after = _compare_dangling_references(change_set, check)
    elif check.applies_to_repository(change_set.member.name) and _can_violate_check(change_set, check):
        if _fails_at_base(change_set, check, waivers):
            return
        state = _evaluate_file_check(change_set, check)
        before, after = state.parent_violations, state.list_violations()
    else:
        return
    before, after = _remove_waived_violations(before, waivers), _remove_waived_violations(after, waivers)
    if _has_certain_violation(before):
        return
    for path, violations in after.items():
        # Report an uncertain violation only if the base had none, since an existing one may have moved.
        for violation in violations:
            if violation.is_certain or not before:
                yield CheckRegression(stage, check, path, violation.line, violation.reason)


def _has_certain_violation(by_path: _Violations) -> bool:
    return any(violation.is_certain for violations in by_path.values() for violation in violations)


def _fails_at_base(change_set: ChangeSet, check: FileCheck, waivers: WaiverIndex) -> bool:
    """Whether a file that matches the check's patterns already fails it, which needs no history."""
    rule, repository = create_rule(change_set.before, check), change_set.before.repository
    with suppress(MissingDataError):
        analysis = rule.analysis.restrict_paths(filter(compile_scope_filter(check.path_patterns), repository.tree))
        findings = repository.scan_commit(analysis).by_path
        violations = {path: rule.list_violations(path, found) for path, found in findings.items()}
        return _has_certain_violation(_remove_waived_violations(violations, waivers))
    return False


def _compare_dangling_references(change_set: ChangeSet, check: NothingDangling) -> tuple[_Violations, _Violations]:
    """Return the violations before and after the change. Both are empty if the check cannot regress."""
    is_covered = check.applies_to_repository(change_set.member.name)
    if not ((is_covered or change_set.other_repositories) and _can_add_dangling_reference(change_set)):
        return {}, {}
    state = _evaluate_file_check(change_set, check)
    # `CheckState` treats every symlink as present from the first commit.
    before = state.parent_violations
    before = {path: found for path, found in before.items() if path not in _list_new_symlinks(change_set)}
    before, after = (before, state.list_violations()) if is_covered else ({}, {})
    # The check is not enforced until a commit before this change has deleted something.
    last_index = len(state.rule.code.repository.timeline.commits) - 1
    has_deletions = any(commit_index != last_index for commit_index in state.first_seen.values())
    # A partial clone may lack the history that records deletions.
    with suppress(MissingDataError):
        if others := change_set.other_repositories:
            if (new_violations := _find_cross_repository_violations(change_set, check)) is None:
                return {}, {}
            after |= {path: [*after.get(path, ()), *found] for path, found in new_violations.items()}
            has_deletions = has_deletions or any(code.dangling_references.deletion_indices for code in others)
    return (before, after) if has_deletions else ({}, {})


def _find_cross_repository_violations(change_set: ChangeSet, check: NothingDangling) -> _Violations | None:
    """Return new violations by local path (referring or deleted), or None if the base already had a violation."""
    current = change_set.with_history
    repositories = [current, *change_set.other_repositories]
    analyzers = {code.name: code.dangling_references for code in repositories}
    last_index = len(current.repository.timeline.commits) - 1
    changed = {change.path for change in change_set.changes}
    existing: list[Reference] = []
    new: _Violations = {}
    for code in repositories:
        analyzer = CrossRepositoryAnalyzer(code.name, code.repository, analyzers)
        list_references = partial(_list_covered_references, analyzer, code.name, check)
        for reference in list_references(code.repository.scan_commit(analyzer.analysis)):
            path, line, refers_to = reference.path, reference.line, reference.refers_to
            if code is current and path in changed:
                new.setdefault(path, []).append(Violation(ReferencesDeletedPath(refers_to), line))
            elif (reference.refers_to_repo, reference.deletion_index) == (current.name, last_index):
                new.setdefault(refers_to, []).append(Violation(ReferencedFromRepository(code.name, path, line)))
            else:
                existing.append(reference)
        if code is current:
            existing += list_references(change_set.scan_old_versions(analyzer.analysis))
    return None if existing else new


def _list_covered_references(
    analyzer: CrossRepositoryAnalyzer, repo: str, check: NothingDangling, findings: Findings[ReferenceCandidate]
) -> Iterator[Reference]:
    matches = compile_scope_filter(check.path_patterns)
    for path, candidates in findings.by_path.items():
        if matches(path):
            for reference in analyzer.resolve_references(path, candidates):
                is_covered = check.applies_to_repository(repo) or check.applies_to_repository(reference.refers_to_repo)
                if is_covered and reference.severity is not Severity.INFO:
                    yield reference


def _evaluate_file_check(change_set: ChangeSet, check: FileCheck) -> CheckState:
    """Evaluate `check`, with full history only if it depends on earlier moves, fixes or deletions."""
    if check.path_patterns or isinstance(check, Unused | NothingDangling):
        # A partial clone lacks old blobs. In that case only the moves in `change_set` are followed.
        with suppress(MissingDataError):
            code = change_set.with_history
            return evaluate_rule(create_rule(code, check, len(code.repository.timeline.commits) - 2))
    return evaluate_rule(create_rule(change_set.after, check))


def _remove_waived_violations(by_path: _Violations, waivers: WaiverIndex) -> _Violations:
    kept = {path: [item for item in by_path[path] if not waivers.find_waivers(path, item.subject)] for path in by_path}
    return {path: violations for path, violations in kept.items() if violations}


def _can_violate_check(change_set: ChangeSet, check: FileCheck) -> bool:
    """Whether any changed file has a new violation. `under` is ignored, because files may have moved out of it."""
    rule = create_rule(change_set.after, check)
    if any(rule.is_forbidden_path(path) for path, old, _ in change_set.changes if not old):
        return True
    if not rule.tracks_fixed_files:
        return False
    # Finding the lock files that are installed reads the whole tree, and matters only if one has changed.
    has_changed_lock = any(classify_path(path) in LOCK_FILE_KINDS for path, _, _ in change_set.changes)
    skips_locks = isinstance(check, DependencyGone) and not has_changed_lock
    analysis = create_declaration_analysis(check.search_terms) if skips_locks else rule.analysis
    if _has_new_findings(change_set, analysis, rule.list_violations):
        return True
    uncertain = rule.uncertain_analysis if isinstance(rule, rules.UnusedRule) else None
    return uncertain is not None and _has_new_findings(change_set, uncertain, rules.list_mention_violations)


def _has_new_findings[Found](
    change_set: ChangeSet, analysis: Analysis[Found], list_violations: Callable[[str, list[Found]], list[Violation]]
) -> bool:
    def collect_keys(findings: Findings[Found]) -> set[tuple[str, object]]:
        keys: set[tuple[str, object]] = {(path, None) for path in findings.read_errors}
        for path, found in findings.by_path.items():
            keys.update((path, (item.subject, item.is_certain)) for item in list_violations(path, found))
        return keys

    after = collect_keys(change_set.scan_new_versions(analysis))
    return bool(after) and not after <= collect_keys(change_set.scan_old_versions(analysis))


def _can_add_dangling_reference(change_set: ChangeSet) -> bool:
    """A prefilter that reads only the changed files, since listing the migration's deletions reads all of history."""
    if _list_new_symlinks(change_set) or any(_may_delete_subject(change_set, change) for change in change_set.changes):
        return True
    words: set[bytes] = set()
    for _, old, new in change_set.changes:
        added = set(change_set.read_blob(new).splitlines()).difference(change_set.read_blob(old).splitlines())
        words.update(_ALPHANUMERIC_WORD.findall(b"\n".join(added)))
    if not words:
        return False
    if any(_list_deleted_paths(code, words) for code in change_set.other_repositories):
        return True
    subjects = _list_deleted_paths(change_set.with_history, words)
    if b"make" in words:
        with suppress(MissingDataError):
            repository = change_set.with_history.repository
            subjects.update(DeletedMakeTargets(repository, range(len(repository.timeline.commits))).list_subjects())
    if not subjects:
        return False
    resolver = ReferenceResolver(subjects, change_set.after.repository, include_ambiguous=False)

    def list_missing_files(path: str, candidate: ReferenceCandidate) -> list[str]:
        files = [] if candidate.severity is Severity.INFO else resolver.resolve_candidate(path, candidate)
        if not candidate.is_module_name:
            return files if subjects.issuperset(files) else []
        # A module that became a package, or moved to another source root, is still importable.
        modules = {resolve_module(file, resolver.roots).name for file in files if file not in subjects}
        return [file for file in files if resolve_module(file, resolver.roots).name not in modules]

    def collect_references(findings: Findings[ReferenceCandidate]) -> set[tuple[str, str]]:
        candidates = ((path, candidate) for path, found in findings.by_path.items() for candidate in found)
        return {(path, file) for path, candidate in candidates for file in list_missing_files(path, candidate)}

    analysis = resolver.create_analysis("new-references")
    after = collect_references(change_set.scan_new_versions(analysis))
    return bool(after) and not after <= collect_references(change_set.scan_old_versions(analysis))


def _may_delete_subject(change_set: ChangeSet, change: Change) -> bool:
    """Whether `change` deletes a make target, or a file that had a use, was support or is in the plan."""
    path, old, new = change
    if classify_path(path) is FileKind.MAKE:
        before, after = (dict(parse_makefile(decode_text(change_set.read_blob(blob)))) for blob in (old, new))
        if before.keys() - after.keys():
            return True
    if new:
        return False
    code = change_set.before
    if path in change_set.base_targets or code.classifier.get_role(path) is Role.SUPPORT:
        return True
    return bool(code.list_deleting_stages(path) or change_set.with_history.decisions.get_decision(path))


def _list_deleted_paths(code: RepositoryAnalysis, words: set[bytes]) -> set[str]:
    """Return the deleted files and directories whose stem has only `words`."""
    deleted = {path for diff in code.repository.timeline.diffs for path, _, new in diff if not new}
    deleted -= code.repository.tree.keys()
    deleted |= collect_parent_directories(deleted) - collect_parent_directories(code.repository.tree)
    stems = {path: PurePosixPath(path.removesuffix("/__init__.py")).stem.encode() for path in deleted}
    return {path for path, stem in stems.items() if words.issuperset(_ALPHANUMERIC_WORD.findall(stem))}


@memoize
def _list_new_symlinks(change_set: ChangeSet) -> set[str]:
    """Return the symlinks that `change_set` adds or retargets."""
    git, comparison = change_set.after.git, change_set.comparison
    after = git.list_files(comparison.temporary_commit, (SYMLINK,))
    before = git.list_files(comparison.base.sha, (SYMLINK,)) if after else {}
    return {path for path, blob in after.items() if before.get(path) != blob}
