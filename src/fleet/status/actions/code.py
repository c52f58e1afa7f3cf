"""Actions derived from files, decisions and stages."""

from collections.abc import Callable, Iterator
from copy import replace
from datetime import date

from fleet.checks import rules
from fleet.checks.code_checks import FileViolations
from fleet.checks.stages import StageRow, StageStatus, evaluate_stages, list_stages
from fleet.code.codebase import Codebase, File, SourceLocation
from fleet.code.discovery import Discovery, list_suspected_wrappers
from fleet.code.frames import indirect_uses
from fleet.code.frames.cleanup import CleanupGroup, CleanupKind, MentionRow, list_cleanup_groups, list_declarations
from fleet.code.frames.files import FileRow, list_files
from fleet.code.frames.indirect_uses import JobsNamedAsTests, UnresolvedMentionsRemain
from fleet.code.frames.verdict import get_code_status
from fleet.code.references.deletions import ReferencedBy
from fleet.code.uses import Role
from fleet.config.code import Decision, DecisionKind
from fleet.context import MigrationContext
from fleet.status import deletions
from fleet.status.actions.kinds import ActionKind, ActionRow, create_action
from fleet.status.changes import ChangeKind, ChangeRow, list_changes
from fleet.status.deletions import DanglingReferenceRemains, DecisionRequired, DeletionBlocked, list_deletions
from fleet.status.gaps import GapKind, list_gaps
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import is_in_test_directory
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Answer, Reason, Severity, list_or_empty
from fleet.utils.rows import group_by

type FileFilter = Callable[[File], bool]

_ADVICE: dict[type[Reason], str] = {
    rules.HasUnresolvedMention: ". Remove it, or record the decision `unrelated` for the file",
    rules.PossibleDeclaration: ". Remove it, or record the decision `unrelated` for the file",
    rules.MovedNotDeleted: ". Delete it, or set follow_moves = false",
    rules.MovedToExcludedPath: ". Delete it, or remove it from code.exclude",
}


class UseIntroduced(Reason):
    targets: tuple[str, ...]
    commit: str

    def __str__(self) -> str:
        return f"{self.commit[:8]} added {format_list(f'`{target}`' for target in self.targets)}"


class NextFileToPort(Reason):
    path: str
    dependent_count: int
    has_others: bool

    def __str__(self) -> str:
        text = f"Start with {self.path}" if self.has_others else self.path
        return f"{text}, imported by {format_count(self.dependent_count, 'file')}" if self.dependent_count else text


class PortBlocked(Reason):
    path: str
    stage_title: str
    message = "{path} is in the stage “{stage_title}”, which cannot start yet"


class PartialPort(Reason):
    """Explains why an action has fewer files than its owner has to port."""

    next_step: Reason
    paths_to_delete: tuple[str, ...]
    short_message = "{next_step}. {paths_to_delete:other file} will be deleted instead"
    message = short_message + ": {paths_to_delete:2}"


class StageSummary(Reason):
    title: str
    evidence: Reason | None

    def __str__(self) -> str:
        advice = _ADVICE.get(type(self.evidence.violation), "") if isinstance(self.evidence, FileViolations) else ""
        return f"{self.title}: {self.evidence}{advice}" if self.evidence else self.title

    def format_short(self) -> str:
        return self.evidence.format_short() if self.evidence else self.title


class Overdue(Reason):
    due: date
    summary: StageSummary
    message = "Due on {due}. {summary}"


class FinishedOutOfOrder(Reason):
    title: str
    needs: tuple[str, ...]
    message = "{title} finished before {needs}, which it needs"


class WrappersSuspected(Reason):
    wrappers: tuple[Discovery, ...]

    def __str__(self) -> str:
        entries = (f"`{entry.name}`: {entry.evidence.rstrip('.')}" for entry in self.wrappers)
        evidence = format_list(entries, separator="; ")
        return f"{evidence}. Run `fleet init` with the same options to add them to a config"

    def format_short(self) -> str:
        return format_list(f"`{entry.name}` ({format_count(len(entry.users), 'file')})" for entry in self.wrappers)


class PackageDeclared(Reason):
    path: str
    line: int
    text: str
    is_used: bool

    def __str__(self) -> str:
        return f"{self.path}:{self.line} “{self.text}”{', once the last file is ported' if self.is_used else ''}"


@memoize
def _list_stage_files(context: MigrationContext) -> list[tuple[StageRow, set[File]]]:
    return [(row, evaluate_stages(context)[row.id].remaining_files) for row in list_or_empty(list_stages, context)]


@memoize
def _find_stages_to_start(context: MigrationContext) -> set[str]:
    """Return the ids of the ready stages that need an action of their own.

    A stage needs none if other actions name all its files, or if a remaining file outside it needs one that it deletes.
    """
    remaining = {row.file for row in list_or_empty(list_files, context.codebase)}
    candidates = list_or_empty(list_deletions, context)
    stage_ids = set()
    for stage, files in _list_stage_files(context):
        deleted = [row for row in candidates if row.stage == stage.id]
        references = ((row, entry) for row in deleted for entry in row.held_by if isinstance(entry, ReferencedBy))
        dependents = {File(entry.repo or row.repo, entry.path) for row, entry in references}
        ported = {file for file in files & remaining if context.codebase.get_role(file) is not Role.SUPPORT}
        ported -= {row.file for row in deleted}
        is_repeat = files and not stage.owner and files <= ported | {row.file for row in deleted if row.safe}
        if stage.status is StageStatus.READY and not is_repeat and dependents & remaining <= files:
            stage_ids.add(stage.id)
    return stage_ids


@memoize
def _find_files_to_delete(context: MigrationContext) -> set[File]:
    """Return the files whose deletion is already an action, so that no other action asks to edit them."""
    stage_ids = _find_stages_to_start(context)
    return {row.file for row in list_or_empty(list_deletions, context) if row.safe or row.stage in stage_ids}


@memoize
def _find_new_uses(context: MigrationContext) -> dict[FileRow, ChangeRow]:
    """Map each remaining file outside support that gained its use in this period to that change."""
    # A repository's first commit is its baseline.
    baselines = {code.repository.timeline.commits[0].sha for code in context.codebase.repositories}
    changes = [row for row in list_or_empty(list_changes, context) if row.commit not in baselines]
    additions = {(row.repo, row.subject): row for row in reversed(changes) if row.kind is ChangeKind.ADDED}
    files = (row for row in list_files(context.codebase) if row.role is not Role.SUPPORT)
    return {row: additions[row.file] for row in files if row.file in additions}


def _list_wrapper_actions(context: MigrationContext) -> Iterator[ActionRow]:
    if wrappers := tuple(list_suspected_wrappers(context.codebase)):
        subject = format_list(entry.name for entry in wrappers)
        yield create_action(ActionKind.WRAPPERS, subject, WrappersSuspected(wrappers), None, wrappers[0].location)


def _list_new_use_actions(context: MigrationContext) -> Iterator[ActionRow]:
    changes = _find_new_uses(context)
    for commit, files in group_by(changes, lambda file: changes[file].commit or "").items():
        reason = UseIntroduced(tuple(dict.fromkeys(target for file in files for target in file.targets)), commit)
        subject = format_list((file.path for file in files), 2)
        yield create_action(ActionKind.NEW_USE, subject, reason, changes[files[0]].author, files[0].location)


def _list_port_actions(context: MigrationContext, is_included: FileFilter) -> Iterator[ActionRow]:
    """Yield one action per owner. Tests that do not block the verdict are listed once nothing else is left to port."""
    rows = [row for row in list_files(context.codebase) if row.role is not Role.SUPPORT]
    blocking = [row for row in rows if context.codebase.must_port(row.file)]
    rows = [row for row in blocking or rows if is_included(row.file)]
    to_delete = _find_files_to_delete(context) | {row.file for row in rows if row.decision is DecisionKind.DELETE}
    # A file belongs to its narrowest stage, since a plan often has a stage that covers every file.
    stages = sorted(_list_stage_files(context), key=lambda entry: (-len(entry[1]), not entry[0].is_blocked))
    narrowest = {file: stage for stage, files in stages for file in files}
    blocked = {file: stage.title for file, stage in narrowest.items() if stage.is_blocked}
    to_port = sorted((row for row in rows if row.file not in to_delete), key=lambda row: row.file in blocked)
    new_uses, severity = _find_new_uses(context), Severity.BLOCKER if blocking else Severity.INFO
    for owner, files in group_by(to_port, lambda row: row.owner).items():
        if all(file in new_uses and new_uses[file].author == owner for file in files):
            continue
        first, subject = files[0], format_count(len(files), "file")
        next_file = NextFileToPort(first.path, first.holds_up, has_others=len(files) > 1)
        reason: Reason = PortBlocked(first.path, blocked[first.file]) if first.file in blocked else next_file
        if paths := tuple(row.path for row in rows if row.owner == owner and row.file in to_delete):
            subject, reason = f"{len(files):,} of {len(files) + len(paths):,} files", PartialPort(reason, paths)
        yield create_action(ActionKind.PORT, subject, reason, owner, first.location, severity=severity)


def _list_deletion_actions(context: MigrationContext, is_included: FileFilter) -> Iterator[ActionRow]:
    candidates = {row.file: row for row in list_deletions(context) if not row.safe and is_included(row.file)}
    remaining = [row for row in list_files(context.codebase) if row.file in candidates]
    # Nothing names a test, because the runner discovers it. A file that just gained a use is not abandoned.
    programs = (row for row in remaining if row.role is not Role.TEST and not is_in_test_directory(row.path))
    unreferenced = (row for row in programs if candidates[row.file].is_undecided and not row.decision)
    undecided = (row for row in unreferenced if row not in _find_new_uses(context))
    for owner, files in group_by(undecided, lambda row: row.owner).items():
        subject, question = format_count(len(files), "file"), DecisionRequired(tuple(file.path for file in files))
        yield create_action(ActionKind.PORT_OR_DELETE, subject, question, owner, files[0].location)

    # A file with a `delete` decision has no `PORT` action, so report the reference that blocks its deletion.
    blocked = (row for row in remaining if row.decision is DecisionKind.DELETE)
    for owner, files in group_by(blocked, lambda row: row.owner).items():
        blocker = DeletionBlocked(files[0].path, candidates[files[0].file].held_by[0])
        subject = format_count(len(files), "file")
        yield create_action(ActionKind.DELETE, subject, blocker, owner, SourceLocation(files[0].file))


def _list_safe_deletion_actions(context: MigrationContext) -> Iterator[ActionRow]:
    if safe := [row for row in list_deletions(context) if row.safe]:
        subject, paths = format_count(len(safe), "file"), tuple(row.path for row in safe)
        blocking = (row for row in safe if context.codebase.get_uses(row.file) and context.codebase.must_port(row.file))
        severity = Severity.BLOCKER if any(blocking) else Severity.INFO
        yield create_action(ActionKind.SAFE_TO_DELETE, subject, deletions.Unreferenced(paths), severity=severity)


def _list_broken_reference_actions(context: MigrationContext) -> Iterator[ActionRow]:
    """Yield one action per deleting commit, and one for all the docs and settings."""
    broken = [row for row in deletions.list_dangling_references(context.codebase) if row.needs_fix]
    if CleanupKind.DOCS in _index_cleanup_rows(context.codebase):
        broken = [row for row in broken if row.severity is not Severity.INFO]
    broken.sort(key=lambda row: list(Severity).index(row.severity))
    for commit, rows in group_by(broken, lambda row: None if row.severity is Severity.INFO else row.deleted_in).items():
        first, kind = rows[0], ActionKind.BROKEN_REFERENCE if commit else ActionKind.STALE_DOCS
        subject = format_list((row.refers_to for row in rows), 1)
        path, line = first.path, first.line
        reason = DanglingReferenceRemains(path, line, first.how, first.deleted_in, first.moved_to, len(rows) - 1)
        yield create_action(kind, subject, reason, first.deleted_by, first.location, severity=first.severity)


def _list_decision_actions(context: MigrationContext) -> Iterator[ActionRow]:
    for code in context.codebase.repositories:
        used = [path for path in sorted(code.uses.by_path) if code.decisions.is_marked_unrelated(path)]
        for decision, (path, *others) in group_by(used, code.decisions.get_decision).items():
            use = code.uses.by_path[path][0]
            reason = deletions.UnrelatedButUsed(path, use.line, use.name, other_count=len(others))
            location = SourceLocation(File(code.name, path), use.line)
            yield create_action(ActionKind.STALE_DECISION, path, reason, decision.owner if decision else None, location)
    for decision in context.config.code.decisions:
        if patterns := _list_unmatched_patterns(decision, context.codebase):
            mismatch = deletions.DecisionMatchesNothing(decision.decision, decision.repo)
            yield create_action(ActionKind.STALE_DECISION, format_list(patterns, 2), mismatch, decision.owner)


def _list_unmatched_patterns(decision: Decision, codebase: Codebase) -> tuple[str, ...]:
    """Test each pattern separately, so that a misspelled one is not masked by the others."""
    may_match_omitted = any(decision.repo in (None, omitted.name) for omitted in codebase.omitted_repositories)
    if may_match_omitted or not decision.is_effective_on(codebase.settings.as_of):
        return ()
    resolvers = [code.decisions for code in codebase.repositories if decision in code.config.decisions]
    globs = [glob for glob in decision.paths if not glob.startswith("!")] or decision.paths
    return tuple(glob for glob in globs if not any(each.has_matching_file(decision, glob) for each in resolvers))


def _list_indirect_use_actions(context: MigrationContext, is_included: FileFilter) -> Iterator[ActionRow]:
    """Yield one action per file that others depend on, and one per unresolved line that files share."""
    codebase, system = context.codebase, context.settings.old_system_name

    def is_retained(file: File) -> bool:
        return is_included(file) and file not in _find_files_to_delete(context)

    dependencies = indirect_uses.list_transitive_dependencies(codebase)
    found = [entry for entry in dependencies if is_retained(entry.location.file)]
    for group in group_by(found, lambda entry: entry.dependency).values():
        reason = indirect_uses.WorkloadDependsOnSupport(tuple(group), system)
        severity = Severity.BLOCKER if group[0].is_certain else Severity.WARNING
        subject = format_list(entry.location.file.path for entry in group)
        yield create_action(ActionKind.REACHES_SUPPORT, subject, reason, None, group[0].location, severity=severity)

    reported = {entry.location for entry in found}
    lines = [line for line in indirect_uses.list_unresolved_lines(codebase) if (line.file, line.line) not in reported]
    first_texts = {line.file: line.text for line in reversed(lines)}
    retained = (line for line in lines if is_retained(line.file))
    for shared in group_by(retained, lambda line: first_texts[line.file]).values():
        subject, location = format_list((line.file.path for line in shared), 1), SourceLocation(*shared[0][:2])
        unresolved = UnresolvedMentionsRemain(tuple(shared), system)
        yield create_action(ActionKind.LOOSE_END, subject, unresolved, None, location)
    for library in indirect_uses.list_library_uncertainties(codebase):
        if use := next((entry for entry in library.locations if is_included(entry.file)), None):
            yield create_action(ActionKind.LOOSE_END, use.file.path, library, None, use)
    if programs := tuple(filter(is_retained, indirect_uses.list_unreferenced_test_programs(codebase))):
        subject, location = format_list((file.path for file in programs), 1), SourceLocation(programs[0])
        yield create_action(ActionKind.LOOSE_END, subject, JobsNamedAsTests(programs, system), None, location)


@memoize
def _index_cleanup_rows(codebase: Codebase) -> dict[CleanupKind, tuple[MentionRow, ...]]:
    """Empty until the code is finished. If docs still mention a target, their broken references join that group."""
    status = get_code_status(codebase)
    groups = list_cleanup_groups(codebase) if status.done or status.evaluation.answer is Answer.YES else ()
    rows_by_kind = {group.kind: group.rows for group in groups}
    if docs := rows_by_kind.get(CleanupKind.DOCS):
        broken = (row for row in list_or_empty(deletions.list_dangling_references, codebase) if row.needs_fix)
        stale = (
            replace(docs[0], repo=row.repo, path=row.path, line=row.line, term=row.refers_to, text=row.text)
            for row in broken
            if row.severity is Severity.INFO
        )
        rows_by_kind[CleanupKind.DOCS] = tuple({row.location: row for row in (*docs, *stale)}.values())
    return rows_by_kind


def _list_cleanup_actions(context: MigrationContext) -> Iterator[ActionRow]:
    """With no cloud side, each file that declares a target has its own action, even before the code is finished."""
    declarations = [] if context.settings.has_cloud else list_declarations(context.codebase)
    is_used = bool(get_code_status(context.codebase).evaluation.blockers)
    for first, *_ in group_by(declarations, lambda row: row.file).values():
        reason = PackageDeclared(first.path, first.line, first.text, is_used)
        yield create_action(ActionKind.DECLARATION, first.path, reason, None, first.location)
    for kind, rows in _index_cleanup_rows(context.codebase).items():
        if (group := CleanupGroup(kind, tuple(row for row in rows if row not in declarations))).rows:
            yield create_action(ActionKind.CLEAN_UP, kind.label, group, None, group.location)


def _list_stage_actions(context: MigrationContext) -> Iterator[ActionRow]:
    # A missing data source is reported once as a gap, not for every stage that needs it.
    has_sources = all(gap.kind is not GapKind.MISSING for gap in list_gaps(context))
    for stage in list_stages(context):
        reason: Reason = StageSummary(stage.title, stage.evidence)
        if stage.status is StageStatus.REGRESSED:
            kind = ActionKind.REGRESSED
        elif stage.overdue and stage.due:
            kind, reason = ActionKind.OVERDUE, Overdue(stage.due.date(), StageSummary(stage.title, stage.evidence))
        elif stage.id in _find_stages_to_start(context):
            kind = ActionKind.STAGE_READY
        elif stage.status is StageStatus.UNKNOWN and (has_sources or stage.location):
            kind = ActionKind.UNKNOWN_CHECK
        elif _is_out_of_order(stage, context):
            kind, reason = ActionKind.OUT_OF_ORDER, FinishedOutOfOrder(stage.title, stage.finished_before)
        else:
            continue
        owner = stage.regressed_by or stage.owner
        yield replace(create_action(kind, stage.id, reason, owner, stage.location), stage_title=stage.title)


def _is_out_of_order(stage: StageRow, context: MigrationContext) -> bool:
    """Whether `stage` finished before a prerequisite, either in this period or with that prerequisite still open."""
    if not (stage.finished_before and stage.done_at):
        return False
    prerequisites = [other for other in list_stages(context) if other.id in stage.finished_before]
    return stage.done_at > context.period_start or any(other.status is not StageStatus.DONE for other in prerequisites)


CODE_ACTION_BUILDERS = (
    _list_wrapper_actions,
    _list_stage_actions,
    _list_new_use_actions,
    _list_safe_deletion_actions,
    _list_broken_reference_actions,
    _list_cleanup_actions,
    _list_decision_actions,
)
FILE_ACTION_BUILDERS = (_list_port_actions, _list_deletion_actions, _list_indirect_use_actions)
"""These group several files in one action, so they take a filter to build the actions of a subset."""
