"""The files, tasks and actions of one person, team or area."""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from fleet.checks.stages import StageRow, list_stage_files, list_stages
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File
from fleet.code.frames import files as file_frames
from fleet.code.frames.calls import ApiRow, build_api_rows, list_apis, list_calls, summarize_calls
from fleet.code.frames.files import AreaRow, DependentRow, FileRow, OwnerRow, list_files, list_ownership
from fleet.code.frames.history import TransitionRow, list_transitions
from fleet.code.frames.indirect_uses import get_primary_owners, list_unresolved_lines
from fleet.code.owners.contributors import parse_contact_name
from fleet.config.code import DecisionKind, find_equivalent
from fleet.context import MigrationContext
from fleet.errors import FleetError
from fleet.python_source.uses import UseKind
from fleet.status.actions import list_actions, list_actions_for_files
from fleet.status.actions.kinds import ActionRow
from fleet.status.changes import ChangeRow, list_changes
from fleet.status.deletions import DanglingRow, list_dangling_references
from fleet.utils.cache import memoize, memoized_property
from fleet.utils.formatting import format_count, format_suggestion
from fleet.utils.reasons import list_or_empty
from fleet.utils.rows import group_by

DECISION_LABELS = {
    DecisionKind.PORT: "port it",
    DecisionKind.DELETE: "delete it",
    DecisionKind.ASKED: "asked whether to port or delete",
    DecisionKind.UNRELATED: "unrelated, though it has a use",
}


class AssigneeKind(StrEnum):
    PERSON = "person"
    TEAM = "team"
    AREA = "area"
    API = "api"


class Assignee(NamedTuple):
    kind: AssigneeKind
    name: str


def find_assignee(context: MigrationContext, name_argument: str) -> Assignee:
    """Raise FleetError if `name_argument` is unknown. An assignee with no remaining files is valid."""
    normalized_name = name_argument.strip()
    if normalized_name.startswith("api:"):
        api = normalized_name.removeprefix("api:")
        apis = [row.api for row in list_or_empty(list_apis, context.codebase)]
        if api not in apis:
            raise FleetError(f"No API `{api}` has had a call site since the start. {format_suggestion(api, apis)}")
        return Assignee(AssigneeKind.API, api)
    index = _index_assignees(context)
    matches = (candidate for key, candidate in index.items() if key.casefold() == normalized_name.casefold())
    if assignee := index.get(normalized_name) or next(matches, None):
        return assignee
    suggestion = format_suggestion(normalized_name, (assignee.name for assignee in index.values()))
    raise FleetError(f"No person, CODEOWNERS team or area is called `{name_argument}`. {suggestion}")


@memoize
def _index_assignees(context: MigrationContext) -> dict[str, Assignee]:
    """Index the assignees by every accepted name. On a collision, the one more likely to have work wins."""
    codebase, config = context.codebase, context.config
    create_person = partial(Assignee, AssigneeKind.PERSON)
    repositories = list_or_empty(lambda codebase: codebase.repositories, codebase)
    teams = [Assignee(AssigneeKind.TEAM, team) for code in repositories for team in code.codeowners.list_all_owners()]
    areas = [Assignee(AssigneeKind.AREA, area) for code in repositories for area in _list_area_names(code)]
    owners = [row.owner for row in list_or_empty(list_ownership, codebase) if row.rank == 1]
    aliases = codebase.get_identity_resolver().aliases if repositories else {}
    others = [*config.list_named_owners(), *sorted(aliases)]

    assignees = [*map(create_person, owners), *teams, *areas, *map(create_person, others)]
    index = [(assignee.name, assignee) for assignee in assignees]
    index += [(alias, create_person(person)) for person in aliases for alias in sorted(aliases[person])]
    index += [(team.name.removeprefix("@"), team) for team in teams]
    # A bot owns no files, but may be assigned an action for its commits.
    for code in repositories:
        authors = {parse_contact_name(commit.author) for commit in code.repository.timeline.commits}
        index += [(name, create_person(name)) for name in sorted(authors)]
    index += [(f"{assignee.kind}:{assignee.name}", assignee) for assignee in assignees]
    return {name: entries[0][1] for name, entries in group_by(index, lambda entry: entry[0]).items()}


def _list_area_names(code: RepositoryAnalysis) -> list[str]:
    """List the areas with remaining files first, and include areas whose last file was deleted."""
    transitions = list_or_empty(lambda code: code.transition_history.transitions, code)
    paths = [*code.uses.by_path, *(transition.path for transition in transitions), *code.repository.tree]
    return list(dict.fromkeys([*map(code.classifier.get_area, paths), *code.config.areas]))


class RequiredEdit(NamedTuple):
    name: str
    lines: list[int]
    equivalent: str | None
    """An empty string if there is no replacement, and None if none is configured."""
    is_import: bool = False


class Task(NamedTuple):
    row: FileRow
    edits: list[RequiredEdit]
    """One edit per API, most used first, then the uses that are not call sites."""
    stages: list[str]
    """The ids of the stages that the file blocks."""


def _list_edits(codebase: Codebase, row: FileRow) -> Iterator[RequiredEdit]:
    code, equivalents = codebase.by_repo[row.repo], codebase.config.code.equivalents
    calls = code.calls.by_path.get(row.path, [])
    for api in row.apis:
        lines = sorted({call.line for call in calls if call.api == api})
        yield RequiredEdit(api, lines, find_equivalent(equivalents, api))
    call_lines = {call.line for call in calls}
    others = [use for use in code.uses.by_path[row.path] if use.line not in call_lines or use.kind is UseKind.IMPORT]
    for (name, is_import), uses in group_by(others, lambda use: (use.name, use.kind is UseKind.IMPORT)).items():
        yield RequiredEdit(name, sorted({use.line for use in uses}), find_equivalent(equivalents, name), is_import)


class AssigneeView:
    """One assignee's rows. A list is empty if the unfiltered list is unknown, so callers must check that first."""

    def __init__(self, context: MigrationContext, assignee: Assignee) -> None:
        self._context, self._codebase, self.assignee = context, context.codebase, assignee
        self._is_person = assignee.kind is AssigneeKind.PERSON

    @property
    def name(self) -> str:
        """The shortest name that `find_assignee` resolves to the assignee."""
        kind, name = self.assignee
        return name if _index_assignees(self._context).get(name) == self.assignee else f"{kind}:{name}"

    def contains_file(self, file: File) -> bool:
        """A team or area matches any path. A person matches only the files for which they are the top-ranked owner."""
        if self._is_person:
            return file in self._owned_files
        if self.assignee.kind is AssigneeKind.API:
            return self.assignee.name in summarize_calls(self._codebase, [file]).apis
        if self.assignee.kind is AssigneeKind.AREA:
            return self._codebase.get_area(file) == self.assignee.name
        codeowners = self._codebase.by_repo[file.repo].codeowners.get_owners(file.path) or ""
        return self.assignee.name.casefold() in codeowners.casefold().split()

    @memoized_property
    def files(self) -> list[FileRow]:
        remaining = list_or_empty(list_files, self._codebase)
        if self._is_person:
            return [row for row in remaining if row.owner == self.assignee.name]
        return [row for row in remaining if self.contains_file(row.file)]

    def list_tasks(self) -> list[Task]:
        stage_files = list_or_empty(list_stage_files, self._context)
        by_file = group_by((entry for entry in stage_files if entry.remaining), lambda entry: entry.file)
        stages = {file: [entry.stage for entry in entries if entry.stage] for file, entries in by_file.items()}
        return [Task(row, list(_list_edits(self._codebase, row)), stages.get(row.file, [])) for row in self.files]

    def list_owners(self) -> list[OwnerRow]:
        return file_frames.aggregate_owners(self._codebase, {row.file: row.owner for row in self.files})

    def list_areas(self) -> list[AreaRow]:
        return file_frames.aggregate_areas(self._codebase, self.files)

    def list_apis(self) -> list[ApiRow]:
        """Ownership history is not tracked, so `before` and `at_start` are None."""
        calls = [call for call in list_or_empty(list_calls, self._codebase) if self.contains_file(call.file)]
        return build_api_rows(self._codebase, calls)

    def list_dependents(self) -> list[DependentRow]:
        """List every file that transitively imports one of `files`, even if another remaining file is nearer."""
        return file_frames.build_dependent_rows(self._codebase, [row.file for row in self.files]) if self.files else []

    def list_changes(self) -> list[ChangeRow]:
        return [row for row in list_or_empty(list_changes, self._context) if self._is_in_scope(row.author, row.file)]

    def list_transitions(self) -> list[TransitionRow]:
        transitions = list_or_empty(list_transitions, self._codebase)
        return [row for row in transitions if self._is_in_scope(row.author, row.file)]

    def list_dangling_references(self) -> list[DanglingRow]:
        dangling = list_or_empty(list_dangling_references, self._codebase)
        return [row for row in dangling if self._is_in_scope(row.deleted_by, row.location.file)]

    def list_stages(self) -> list[StageRow]:
        """List the stages that the assignee owns or that one of their files blocks."""
        stage_files = list_or_empty(list_stage_files, self._context)
        blocked_ids = {row.stage for row in stage_files if row.remaining and self.contains_file(row.file)}
        stages = list_or_empty(list_stages, self._context)
        return [row for row in stages if row.id in blocked_ids or self._is_assignee(row.owner)]

    def list_actions(self) -> list[ActionRow]:
        if self._is_person:
            return [action for action in list_actions(self._context) if self._is_assignee(action.owner)]
        return list_actions_for_files(
            self._context, self.contains_file, lambda action: self._is_in_scope(action.owner, action.file)
        )

    def _is_in_scope(self, person: str | None, file: File | None) -> bool:
        return self._is_assignee(person) or (file is not None and self.contains_file(file))

    def _is_assignee(self, name: str | None) -> bool:
        """A team matches too, because a stage's owner may be a CODEOWNERS team name."""
        return name == self.assignee.name and self.assignee.kind in (AssigneeKind.PERSON, AssigneeKind.TEAM)

    @memoized_property
    def _owned_files(self) -> set[File]:
        owners = _find_unresolved_mention_owners(self._codebase)
        return {row.file for row in self.files} | {file for file, owner in owners.items() if self._is_assignee(owner)}

    def format_summary(self) -> str:
        kind, name = self.assignee
        label = name if self._is_person else f"The {kind} {name}"
        if files := self.files:
            port_count = sum(self._codebase.must_port(row.file) for row in files)
            calls = format_count(sum(row.calls for row in files), "call site")
            order = " They are in the order of work." if len(files) > 1 else ""
            return f"{label} has {format_count(len(files), 'file')} left ({port_count:,} to port), with {calls}.{order}"
        cleared = [transition for transition in self.list_transitions() if transition.is_completion]
        if not cleared:
            return f"{label} has no file left."
        total = format_count(len({transition.file for transition in cleared}), "file")
        return f"{label} has no file left, and has cleared {total}, most recently on {cleared[-1].date:%Y-%m-%d}."


@memoize
def _find_unresolved_mention_owners(codebase: Codebase) -> dict[File, str]:
    return get_primary_owners(codebase, {mention.file for mention in list_or_empty(list_unresolved_lines, codebase)})
