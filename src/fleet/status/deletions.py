"""Rows for deletable files, blocking references and dangling references."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, filterfalse, islice, starmap
from operator import attrgetter
from typing import Annotated

from fleet.checks.stages import list_stages
from fleet.clusters.verdict import list_files_in_use
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, FileMixin
from fleet.code.frames.history import require_complete_history
from fleet.code.frames.impact import SEVERITY_HELP, search_repositories
from fleet.code.frames.verdict import list_skipped_submodules
from fleet.code.references import deletions
from fleet.code.references.dangling import CrossRepositoryAnalyzer
from fleet.code.references.deletions import EntryPoint, EntryPointKind, OutOfScope, ReferencedBy
from fleet.code.references.kinds import Reference, ReferenceKind
from fleet.code.sharing import shared
from fleet.code.uses import Role
from fleet.config.code import DecisionKind
from fleet.context import MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import is_changelog
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Reason, Severity
from fleet.utils.rows import Joined, Row, group_by


class DecidedToPort(Reason):
    message = "the decision is to port it"


class StageBlocked(Reason):
    """`stage` and `waiting_for` are titles."""

    stage: str
    waiting_for: tuple[str, ...]
    parked: str | None

    def __str__(self) -> str:
        if self.parked:
            return f"the stage “{self.stage}” is parked: {self.parked}"
        return f"the stage “{self.stage}” waits for {format_list(f'“{title}”' for title in self.waiting_for)}"


class Unreferenced(Reason):
    paths: tuple[str, ...]
    message = "no remaining file refers to {paths:2}"


class DecisionRequired(Reason):
    paths: tuple[str, ...]

    def __str__(self) -> str:
        paths, pronoun = format_list(self.paths, 2), "it" if len(self.paths) == 1 else "them"
        finding = f"nothing refers to {paths}, but a person or a framework may run {pronoun}"
        return f"{finding}. Port or delete? Record the answer in [[code.decisions]]"


class DeletionBlocked(Reason):
    path: str
    blocker: Reason
    message = "the decision is to delete {path}, but {blocker}"


class DanglingReferenceRemains(Reason):
    path: str
    line: int
    kind: ReferenceKind
    commit: str
    moved_to: str | None
    other_count: int

    def __str__(self) -> str:
        verb = self.kind if self.kind in (ReferenceKind.IMPORTS, ReferenceKind.RUNS) else ReferenceKind.NAMES
        fate = f"moved to {self.moved_to}" if self.moved_to else "deleted"
        text = f"{self.path}:{self.line} still {verb} it, {fate} in {self.commit[:8]}"
        return f"{text} ({format_count(self.other_count, 'more reference')})" if self.other_count else text


class DecisionMatchesNothing(Reason):
    choice: DecisionKind
    repo: str | None

    def __str__(self) -> str:
        scope = f" in a repository named {self.repo}" if self.repo else ""
        fix = "Correct it, or remove it if it has been carried out"
        return f"the `{self.choice}` decision matches no file{scope}. {fix}"


class UnrelatedButUsed(Reason):
    path: str
    line: int
    name: str
    other_count: int

    def __str__(self) -> str:
        others = f", along with {format_count(self.other_count, 'more file')}" if self.other_count else ""
        use = f"{self.path}:{self.line} uses {self.name}, so the file still counts{others}"
        fix = "Port it, narrow the decision, or put the file in code.exclude"
        return f"the decision says `unrelated`, but {use}. {fix}"


class DeletionRow(Row, FileMixin):
    """A remaining file, or one that the plan deletes, and what blocks its deletion."""

    path: Annotated[str, "The file."]
    safe: Annotated[bool | None, "Null outside the plan, and while a file that may refer to it is unreadable."]
    held_by: Annotated[tuple[Reason, ...], "What it is blocked by.", Joined("; ")]
    goes_with: Annotated[tuple[str, ...], "What must be deleted with it.", Joined("; ")]
    stage: Annotated[str | None, "The stage that deletes it."]
    repo: Annotated[str, "The repository."]
    edit_with: Annotated[tuple[str, ...], "Docs, baselines and lint settings to edit in the same change.", Joined("; ")]

    @property
    def is_undecided(self) -> bool:
        """Whether the file is unreferenced and the plan does not say whether to delete it."""
        return OutOfScope() in self.held_by


class ReferenceRow(Row):
    """A line that imports, runs, names or documents a file in `deletions`."""

    refers_to: Annotated[str, "The file in `deletions`."]
    path: Annotated[str, "The file that names it."]
    line: Annotated[int, "Its line."]
    how: Annotated[ReferenceKind, "`may need` is an unresolved reference."]
    text: Annotated[str, "The line's text."]
    repo: Annotated[str, "The repository that the line is in."]
    refers_to_repo: Annotated[str, "The repository of the file that it names."]
    severity: Annotated[Severity, SEVERITY_HELP]


class DanglingRow(Row, FileMixin):
    """A broken reference to something that the migration deleted or moved, in descending severity."""

    path: Annotated[str, "The file that names it."]
    line: Annotated[int, "Its line."]
    refers_to: Annotated[str, "A file, a directory, or `make TARGET`."]
    deleted_in: Annotated[str, "The commit that deleted or moved that."]
    deleted_by: Annotated[str, "Its author."]
    how: Annotated[ReferenceKind, "How the line names it."]
    text: Annotated[str, "The line's text."]
    repo: Annotated[str, "The repository."]
    moved_to: Annotated[str | None, "Its current path, if it was moved."]
    refers_to_repo: Annotated[str, "The repository that had it."]
    severity: Annotated[Severity, SEVERITY_HELP]
    needs_fix: bool
    """False in a changelog, and for a line that is commented out."""


@memoize
def list_deletions(context: MigrationContext) -> list[DeletionRow]:
    return [row for code in context.codebase.repositories for row in _build_deletion_rows(context, code)]


def list_references(context: MigrationContext) -> list[ReferenceRow]:
    searches = search_deletion_candidates(context.codebase).values()
    groups = (sorted(found, key=attrgetter("refers_to")) for found, _ in searches)
    return [ReferenceRow(**reference.to_columns()) for reference in chain.from_iterable(groups)]


@memoize
@shared
def list_dangling_references(codebase: Codebase) -> list[DanglingRow]:
    analyzers = codebase.cross_repository_analyzers
    rows = codebase.collect_items(lambda code: _build_dangling_rows(codebase, code, analyzers.get(code.name)))
    if not rows:
        require_complete_history(codebase)
    severities, kinds = list(Severity), list(ReferenceKind)
    return sorted(rows, key=lambda row: (severities.index(row.severity), kinds.index(row.how), row.path, row.line))


@memoize
@shared
def search_deletion_candidates(codebase: Codebase) -> dict[str, tuple[list[Reference], dict[tuple[str, str], str]]]:
    return {code.name: search_repositories(codebase, code, code.deletions.index) for code in codebase.repositories}


def _build_deletion_rows(context: MigrationContext, code: RepositoryAnalysis) -> Iterator[DeletionRow]:
    """Planned files that only refer to each other are safe as a group. Files in other repositories remain."""
    codebase, paths = context.codebase, code.deletions.candidates
    found, errors = search_deletion_candidates(codebase)[code.name]
    references = defaultdict(list, group_by(found, attrgetter("refers_to")))
    keep_reasons = {path: reason for path in paths if (reason := _find_keep_reason(context, code, path))}
    keep_reasons |= {file.path: reason for file, reason in list_files_in_use(context).items() if file.repo == code.name}
    deletable = {path for path in paths if _is_planned_for_deletion(code, path)} - keep_reasons.keys()

    def is_deleted(reference: Reference) -> bool:
        return reference.repo == code.name and reference.path in deletable

    def list_blockers(path: str) -> list[Reason]:
        dependents = filterfalse(deletable.__contains__, deletions.list_implicit_dependents(code.repository, path))
        reasons = (
            ReferencedBy(entry.path, entry.line, entry.kind, None if entry.repo == code.name else entry.repo)
            for entry in references[path]
            if entry.severity is not Severity.INFO and not is_deleted(entry)
        )
        return [*reasons, *map(deletions.RequiredByDescendant, islice(dependents, 1))]

    while blocked := set(filter(list_blockers, deletable)):
        deletable -= blocked
    # An unreadable file, repository or submodule could import any file.
    gaps: list[Reason] = [*codebase.omitted_repositories, *list_skipped_submodules(codebase)]
    gaps += [deletions.MayBeReferencedByUnreadable(tuple(sorted(path for _, path in errors)))] if errors else []
    for path in sorted(paths):
        reasons = [*list_blockers(path), *filter(None, [keep_reasons.get(path)])]
        safe = False if reasons else (path in deletable and not gaps) or None
        if safe is None:
            kind = code.deletions.entry_points.get(path)
            reasons = gaps if path in deletable else [OutOfScope(), *([EntryPoint(kind)] if kind else [])]
        stale = (entry.path for entry in references[path] if entry.severity is Severity.INFO and not is_deleted(entry))
        group = (entry.path for entry in references[path] if entry.severity is not Severity.INFO and is_deleted(entry))
        yield DeletionRow(
            repo=code.name,
            path=path,
            safe=safe,
            held_by=tuple(reasons),
            goes_with=tuple(dict.fromkeys(group)),
            stage=next(iter(code.list_deleting_stages(path)), None),
            edit_with=tuple(sorted(set(filterfalse(is_changelog, stale)))),
        )


def _is_planned_for_deletion(code: RepositoryAnalysis, path: str) -> bool:
    choice = code.decisions.get_choice(path)
    # An `asked` or `unrelated` decision takes precedence over a pattern in `code.support`.
    is_support = choice is None and code.classifier.get_role(path) is Role.SUPPORT
    if choice is DecisionKind.DELETE or code.list_deleting_stages(path):
        return True
    # A file that a tool discovers by name can be in use without any reference.
    return is_support and code.deletions.entry_points.get(path) is not EntryPointKind.FOUND_BY_NAME


def _find_keep_reason(context: MigrationContext, code: RepositoryAnalysis, path: str) -> Reason | None:
    """Return why `path` must be kept: a `port` decision, a framework, or parked or blocked stages."""
    if code.decisions.get_choice(path) is DecisionKind.PORT:
        return DecidedToPort()
    ids = code.list_deleting_stages(path)
    # A stage's pattern is no evidence that the framework has stopped loading the file. Only a decision is.
    is_discovered = code.deletions.entry_points.get(path) is EntryPointKind.FOUND_BY_NAME
    if ids and is_discovered and code.decisions.get_choice(path) is not DecisionKind.DELETE:
        return EntryPoint(EntryPointKind.FOUND_BY_NAME)
    stages = [stage for stage in list_stages(context) if stage.id in ids] if ids else []
    if stages and all(stage.is_blocked for stage in stages):
        needed = tuple(stage.title for stage in list_stages(context) if stage.id in stages[0].waiting_for)
        return StageBlocked(stages[0].title, needed, stages[0].parked)
    return None


def _build_dangling_rows(
    codebase: Codebase, code: RepositoryAnalysis, cross_analyzer: CrossRepositoryAnalyzer | None
) -> Iterator[DanglingRow]:
    analyzer, scan_commit = code.dangling_references, code.repository.scan_commit
    candidates = scan_commit(analyzer.analysis).by_path | analyzer.symlinks
    groups = list(starmap(analyzer.resolve_references, candidates.items()))
    if cross_analyzer:
        groups += starmap(cross_analyzer.resolve_references, scan_commit(cross_analyzer.analysis).by_path.items())
    for reference in chain.from_iterable(groups):
        origin = codebase.by_repo[reference.refers_to_repo or code.name]
        deletion = origin.dangling_references.get_deletion_record(reference)
        yield DanglingRow(
            **reference._replace(repo=code.name, refers_to_repo=origin.name).to_columns(),
            deleted_in=origin.repository.timeline.commits[deletion.commit_index].sha,
            deleted_by=origin.attributions.get_attribution(deletion.commit_index).author,
            moved_to=deletion.moved_to,
            needs_fix=not (reference.is_commented_out or is_changelog(reference.path)),
        )
