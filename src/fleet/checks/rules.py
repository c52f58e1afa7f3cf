"""Violations, and the rule that finds them for each kind of file check."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.history import scan_target_history
from fleet.code.libraries import create_declaration_analysis, list_installed_locks
from fleet.code.mentions import LOCK_FILE_KINDS, Mention, UnresolvedMention, create_mention_analysis, list_mention_terms
from fleet.code.references.finder import ReferenceCandidate
from fleet.code.references.kinds import Reference
from fleet.code.uses import FileUseFinder, create_use_analysis, find_previously_used_names
from fleet.config.stages import ANY_DELETION, DependencyGone, FileCheck, NothingDangling, PathsGone, TextGone, Unused
from fleet.git.analysis import NO_CHANGE, Analysis, Findings
from fleet.git.source_roots import get_source_layout, list_roots_by_commit
from fleet.git.text import TermMatcher
from fleet.git.timeline import FindingHistory
from fleet.python_source.imports import is_within_module
from fleet.python_source.sources import is_python_path, resolve_module
from fleet.python_source.uses import Use
from fleet.utils.cache import memoized_property
from fleet.utils.file_kinds import FileKind
from fleet.utils.paths import compile_path_filter, compile_scope_filter
from fleet.utils.reasons import Reason, Severity

_INSTALLATION_OR_VARIABLE = re.compile(r"install|pip|conda|--with|^(?:ARG|ENV|-) |^[\w-]+[:=]|\w[\[=~]=|\[")
_PROSE_KINDS = (FileKind.COMMENT, FileKind.DOCS)


class Violation(NamedTuple):
    reason: Reason
    line: int | None = None
    subject: str | None = None
    """The entry of the check's `subjects` that is violated."""
    is_certain: bool = True
    """If false, the result of the check is unknown instead of failed."""


class FileExists(Reason):
    message = "still exists"


class UsesTarget(Reason):
    name: str
    message = "uses {name}"


class ContainsText(Reason):
    text: str
    message = "contains “{text}”"


class ReferencesDeletedPath(Reason):
    subject: str
    message = "refers to {subject}, which was deleted"


class ReferencedFromRepository(Reason):
    """A reference from another repository."""

    repo: str
    path: str
    line: int
    message = "is still referenced by {path}:{line} in {repo}"


class HasUnresolvedMention(Reason):
    text: str
    message = "has an unresolved reference, “{text}”"


class PossibleDeclaration(Reason):
    text: str
    message = "may declare the package, in “{text}”"


class MovedNotDeleted(Reason):
    origin: str
    message = "was moved from {origin}, not deleted"


class MovedToExcludedPath(Reason):
    origin: str
    message = "was moved from {origin}, and is no longer scanned"


class FileUnreadable(Reason):
    cause: str
    message = "could not be read: {cause}"


class FileRule[Found](ABC):
    """The base class for evaluating a file check. Each default method is overridden by at least one subclass."""

    tracks_fixed_files = True
    """Whether a file that moved outside the check's patterns remains in scope after its violations are fixed."""

    def __init__(self, code: RepositoryAnalysis, check: FileCheck, start_index: int = 0) -> None:
        """`start_index` is the first commit at which the violations are needed."""
        self.code, self.check, self.start_index = code, check, start_index

    @property
    @abstractmethod
    def analysis(self) -> Analysis[Found]:
        """The analysis to run at the reported commit."""

    @abstractmethod
    def list_violations(self, path: str, findings: list[Found]) -> list[Violation]:
        """Return the violations among the `findings` in `path`."""

    def scan_history(self, paths: set[str]) -> FindingHistory[Violation]:
        """Return the violations at every commit, for at least `paths`."""
        history = self.code.repository.scan_history(self.analysis.restrict_paths(paths))
        return history.map_findings(self.list_violations)

    def locate_violations(self, paths: set[str]) -> dict[str, list[Violation]]:
        """Return the violations in `paths` at the reported commit, if `scan_history` omits their line numbers."""
        return {}

    def scan_uncertain_history(self, paths: set[str]) -> FindingHistory[Violation] | None:
        """Return the history of uncertain violations, for files that have previously failed the check."""
        return None

    def get_first_seen_indices(self) -> dict[str, int]:
        """Return the first commit index of each subject whose existence no violation records."""
        return {}

    def list_symlinks(self) -> set[str]:
        """Return the symlinks that can violate the check. The timeline contains only regular files."""
        return set()

    def select_known_subjects(self, subjects: list[str]) -> set[str]:
        """Return those of `subjects`, all unseen since the start date, that are known not to be misspelled."""
        return set()

    def can_scan_path(self, path: str) -> bool:
        return self.code.repository.is_path_selected(self.analysis, path)

    def is_moved_out_of_scope(self, old: str, new: str) -> bool:
        return not self.can_scan_path(new)

    def is_forbidden_path(self, path: str) -> bool:
        return False

    def requires_deletion(self, old: str, new: str) -> bool:
        """Whether a failing file that moved from `old` to `new` keeps failing until it is deleted."""
        return False


class PathsGoneRule(FileRule[Mention]):
    """A rename satisfies this check only if the file has no use or mention of the old system."""

    tracks_fixed_files = False

    @memoized_property
    def analysis(self) -> Analysis[Mention]:
        """Finds the first use or mention of the old system in a file."""
        code = self.code.config
        finder, mentions = FileUseFinder.from_config(code), create_mention_analysis(list_mention_terms(code))

        def find_first_mention(path: str, data: bytes) -> list[Mention]:
            uses = finder.find_uses(path, data) if finder.accepts_path(path) else []
            in_text = [mention for mention in mentions.find(path, data) if mention.kind not in _PROSE_KINDS]
            return [*(Mention(use.line, FileKind.PYTHON, use.target, use.name) for use in uses), *in_text][:1]

        key = finder, mentions.cache_key
        return replace(mentions, namespace="traces", cache_key=key, find=find_first_mention, terms=())

    def list_violations(self, path: str, findings: list[Mention]) -> list[Violation]:
        return [Violation(ContainsText(mention.text), mention.line) for mention in findings]

    def scan_history(self, paths: set[str]) -> FindingHistory[Violation]:
        return super().scan_history({path for path in paths if not self.is_forbidden_path(path)})

    def can_scan_path(self, path: str) -> bool:
        return True

    def is_moved_out_of_scope(self, old: str, new: str) -> bool:
        return self.code.repository.is_excluded(new)

    def is_forbidden_path(self, path: str) -> bool:
        return compile_path_filter(self.check.path_patterns)(path)

    def requires_deletion(self, old: str, new: str) -> bool:
        has_target_name = any(TermMatcher(list_mention_terms(self.code.config)).find_terms(old))
        return has_target_name or _is_old_system_move(self.code, old, new) or self._matches_last_component(new)

    def _matches_last_component(self, path: str) -> bool:
        """Match the last specific component of each pattern, so renaming a parent directory has no effect."""
        names = []
        for pattern in self.check.path_patterns:
            parts = [part for part in pattern.split("/") if part.partition(".")[0].strip("*") or part.startswith(".")]
            if parts and not pattern.startswith("!"):
                names.append(f"**/{parts[-1]}")
        return compile_path_filter(names)(path)


class UnusedRule(FileRule[Use]):
    @memoized_property
    def analysis(self) -> Analysis[Use]:
        return create_use_analysis(self._finder)

    def list_violations(self, path: str, findings: list[Use]) -> list[Violation]:
        banned = [use for use in findings if use.target in self.check.search_terms]
        return [Violation(UsesTarget(use.name), use.line, use.target) for use in banned]

    def scan_history(self, paths: set[str]) -> FindingHistory[Violation]:
        """Ignore `paths`, because a use in any file shows that a subject is spelled correctly."""
        return self._violation_history

    def locate_violations(self, paths: set[str]) -> dict[str, list[Violation]]:
        if set(self.check.search_terms) <= set(self.code.config.search_names):
            uses = self.code.uses.by_path
        else:
            uses = self.code.repository.scan_commit(self.analysis.restrict_paths(paths)).by_path
        return {path: self.list_violations(path, uses.get(path, [])) for path in paths}

    def scan_uncertain_history(self, paths: set[str]) -> FindingHistory[Violation]:
        history = self.code.mention_scanner.scan_history(self.check.search_terms, paths)
        return history.map_findings(list_mention_violations)

    @property
    def uncertain_analysis(self) -> Analysis[UnresolvedMention]:
        roots = self._finder.python.roots
        return self.code.mention_scanner.create_analysis(self.check.search_terms, roots)

    def select_known_subjects(self, subjects: list[str]) -> set[str]:
        optional = {pattern.name for pattern in self.code.config.patterns if pattern.optional}.intersection(subjects)
        return optional | find_previously_used_names(self.code.repository, set(subjects) - optional)

    def is_moved_out_of_scope(self, old: str, new: str) -> bool:
        return not self.can_scan_path(new) or (is_python_path(old) and not is_python_path(new))

    def requires_deletion(self, old: str, new: str) -> bool:
        """Renaming the old system's own package does not satisfy the check."""
        return _is_old_system_move(self.code, old, new) and _is_in_modules(self.code, old, self.check.search_terms)

    @memoized_property
    def _finder(self) -> FileUseFinder:
        roots = get_source_layout(self.code.repository).get_roots_for(self.check.search_terms)
        return FileUseFinder.from_config(self.code.config, self.check.search_terms, roots)

    @memoized_property
    def _violation_history(self) -> FindingHistory[Violation]:
        code, names = self.code, self.check.search_terms
        banned = {name: Violation(UsesTarget(name), None, name) for name in names}
        is_configured = set(names) <= set(code.config.search_names)
        history = code.history.target_history if is_configured else scan_target_history(code.repository, names)
        return history.map_findings(lambda _, used: [banned[name] for name in used if name in banned])


class TextGoneRule(FileRule[Mention]):
    @memoized_property
    def analysis(self) -> Analysis[Mention]:
        return create_mention_analysis(self.check.search_terms)

    def list_violations(self, path: str, findings: list[Mention]) -> list[Violation]:
        counted = [mention for mention in findings if mention.kind not in LOCK_FILE_KINDS]
        return [Violation(ContainsText(mention.text), mention.line, mention.term) for mention in counted]


class DependencyGoneRule(FileRule[Mention]):
    @memoized_property
    def analysis(self) -> Analysis[Mention]:
        return create_declaration_analysis(self.check.search_terms, list_installed_locks(self.code.repository))

    def list_violations(self, path: str, findings: list[Mention]) -> list[Violation]:
        violations = []
        for mention in findings:
            line, kind, package, text = mention
            if kind is FileKind.DEPENDENCY:
                violations.append(Violation(ContainsText(text), line, package))
            elif _may_be_requirement(mention) and not self.code.decisions.is_marked_unrelated(path):
                violations.append(Violation(PossibleDeclaration(text), line, package, is_certain=False))
        return violations


class NothingDanglingRule(FileRule[ReferenceCandidate]):
    @property
    def analysis(self) -> Analysis[ReferenceCandidate]:
        return self.code.dangling_references.analysis

    def list_violations(self, path: str, findings: list[ReferenceCandidate]) -> list[Violation]:
        return [violation for _, violation in self._list_indexed_violations(path, findings)]

    def scan_history(self, paths: set[str]) -> FindingHistory[Violation]:
        """A violation starts either when the referring file is edited or when its subject is deleted."""
        candidates = self.code.repository.scan_history(self.analysis.restrict_paths(paths), self.start_index)
        indexed: dict[str, list[tuple[int, Violation]]] = {}
        paths_by_deletion: defaultdict[int, set[str]] = defaultdict(set)
        is_in_scope = compile_scope_filter(self.check.path_patterns)
        symlinks = {path: found for path, found in self.code.dangling_references.symlinks.items() if is_in_scope(path)}
        updates = []
        for index, update in enumerate(candidates.updates):
            # Symlinks have no history, so they are treated as present from the first commit.
            for path, findings in (update.by_path if index else symlinks | update.by_path).items():
                indexed[path] = self._list_indexed_violations(path, findings)
                for deletion_index, _ in indexed[path]:
                    paths_by_deletion[deletion_index].add(path)
            changed = paths_by_deletion.pop(index, set()).union(update.by_path)
            current = {path: [violation for start, violation in indexed[path] if start <= index] for path in changed}
            updates.append(Findings(current, update.read_errors) if current or update.read_errors else NO_CHANGE)
        return FindingHistory(updates)

    def get_first_seen_indices(self) -> dict[str, int]:
        commit_indices = self.code.dangling_references.deletion_indices.values()
        return {ANY_DELETION: min(commit_indices)} if commit_indices else {}

    def list_symlinks(self) -> set[str]:
        return set(self.code.dangling_references.symlinks)

    def _list_indexed_violations(self, path: str, candidates: list[ReferenceCandidate]) -> list[tuple[int, Violation]]:
        references = self.code.dangling_references.resolve_references(path, candidates)
        return [(ref.deletion_index, violation) for ref in references if (violation := build_reference_violation(ref))]


def _may_be_requirement(mention: Mention) -> bool:
    """False for a description such as `"name: some words"`, and for an image or CI line that installs nothing."""
    if mention.kind in (FileKind.IMAGE, FileKind.CI):
        return bool(_INSTALLATION_OR_VARIABLE.search(mention.text))
    return not re.match(rf"""["']{re.escape(mention.term)}: \w+ \w""", mention.text)


def list_mention_violations(_path: str, mentions: list[UnresolvedMention]) -> list[Violation]:
    return [Violation(HasUnresolvedMention(item.text), item.line, item.target, is_certain=False) for item in mentions]


def build_reference_violation(reference: Reference) -> Violation | None:
    """A blocker fails the check, a warning makes it unknown, and an `info` reference has no effect."""
    if reference.severity is Severity.INFO:
        return None
    is_certain = reference.severity is Severity.BLOCKER
    return Violation(ReferencesDeletedPath(reference.refers_to), reference.line, is_certain=is_certain)


_RULE_CLASSES: dict[type[FileCheck], type[FileRule[Any]]] = {
    PathsGone: PathsGoneRule,
    Unused: UnusedRule,
    TextGone: TextGoneRule,
    DependencyGone: DependencyGoneRule,
    NothingDangling: NothingDanglingRule,
}


def create_rule(code: RepositoryAnalysis, check: FileCheck, start_index: int = 0) -> FileRule[Any]:
    return _RULE_CLASSES[type(check)](code, check, start_index)


def _is_old_system_move(code: RepositoryAnalysis, old: str, new: str) -> bool:
    """Whether a move is from a target package or out of `code.support`, which may also match new-system files."""
    is_support = compile_path_filter(code.config.support)
    return _is_in_modules(code, old, code.config.targets) or (is_support(old) and not is_support(new))


def _is_in_modules(code: RepositoryAnalysis, path: str, names: tuple[str, ...]) -> bool:
    """Whether `path` is within `names` under any commit's source roots, since deleting a package can remove a root."""
    modules = {resolve_module(path, roots).name for roots in set(list_roots_by_commit(code.repository, names))}
    return any(is_within_module(module, name) for module in modules for name in names)
