"""Actions, ordered by urgency, with one row for each cause."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import replace
from functools import partial

from fleet.code.codebase import File
from fleet.code.frames.indirect_uses import get_primary_owners
from fleet.code.owners.ranking import NO_OWNER
from fleet.context import MigrationContext
from fleet.status.actions.cloud import CLOUD_ACTION_BUILDERS
from fleet.status.actions.code import CODE_ACTION_BUILDERS, FILE_ACTION_BUILDERS, FileFilter
from fleet.status.actions.kinds import ActionKind, ActionRow, create_action
from fleet.status.gaps import EVIDENCE_GAP_KINDS, GapKind, GapSource, list_gaps
from fleet.utils.cache import memoize
from fleet.utils.reasons import MissingDataError, Severity, list_or_empty

_ACTIONABLE_GAP_KINDS = (*EVIDENCE_GAP_KINDS, GapKind.SNAPSHOT)
_NEXT_ACTION_COUNT = 3


@memoize
def list_actions(context: MigrationContext) -> list[ActionRow]:
    return list_actions_for_files(context, lambda _: True, lambda _: True)


def list_actions_for_files(
    context: MigrationContext, is_included: FileFilter, is_selected: Callable[[ActionRow], bool]
) -> list[ActionRow]:
    """Build the per-file actions of the files that pass `is_included`, and add the others that pass `is_selected`."""
    builders = (partial(build, is_included=is_included) for build in FILE_ACTION_BUILDERS)
    actions = _run_builders(context, builders)
    actions += filter(is_selected, _list_shared_actions(context))
    actions.sort(key=lambda row: (list(Severity).index(row.severity), list(ActionKind).index(row.kind)))
    # The status shows only the first few actions, and new uses or cluster settings must not displace all the porting.
    port = next((row for row in actions if row.kind is ActionKind.PORT), None)
    if port and port.severity is Severity.BLOCKER and (index := actions.index(port)) >= _NEXT_ACTION_COUNT:
        actions.insert(_NEXT_ACTION_COUNT - 1, actions.pop(index))
    return actions


@memoize
def _list_shared_actions(context: MigrationContext) -> list[ActionRow]:
    actions = _run_builders(context, (*CODE_ACTION_BUILDERS, *CLOUD_ACTION_BUILDERS))
    for gap in list_gaps(context):
        lacks_snapshot = (gap.source, gap.kind) == (GapSource.CLOUD, GapKind.MISSING)
        if gap.kind in _ACTIONABLE_GAP_KINDS or (lacks_snapshot and context.settings.has_cloud):
            actions.append(create_action(ActionKind.EVIDENCE, gap.source, gap.reason))
    return actions


def _run_builders(
    context: MigrationContext, builders: Iterable[Callable[[MigrationContext], Iterable[ActionRow]]]
) -> list[ActionRow]:
    actions: list[ActionRow] = []
    for build_actions in builders:
        with suppress(MissingDataError):
            # `list` discards the partial output of a builder that raises.
            actions += list(build_actions(context))
    return _assign_owners(context, actions)


def _assign_owners(context: MigrationContext, actions: list[ActionRow]) -> list[ActionRow]:
    """Give each action that has no owner, or whose owner is a bot or inactive, to the owner of its file."""
    people = set(context.config.list_named_owners())
    for code in list_or_empty(lambda codebase: codebase.repositories, context.codebase):
        people |= code.authors.select_active_people(code.repository.head.time)
    files = [action.file for action in actions if action.owner not in people and action.file]
    found = get_primary_owners(context.codebase, files).items()
    owners: dict[File | None, str] = {file: name for file, name in found if name != NO_OWNER}
    return [row if row.owner in people else replace(row, owner=owners.get(row.file)) for row in actions]
