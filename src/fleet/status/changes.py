"""Changes in the review period, grouped by pull request."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from datetime import UTC, datetime
from enum import StrEnum
from itertools import pairwise
from math import inf
from operator import lt
from typing import Annotated, NamedTuple

from fleet.checks.stages import evaluate_stages
from fleet.cloud.analysis import InventoryAnalysis
from fleet.clusters.capacity import LimitsChanged, require_capacity_history
from fleet.clusters.observed import compare_shares
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, TimelinePoint, get_timeline_point
from fleet.code.frames.calls import CallCountChanged
from fleet.code.frames.history import require_complete_history
from fleet.context import Builder, MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count, format_list, format_percent
from fleet.utils.reasons import MissingDataError, MultipleReasons, Reason, list_or_empty
from fleet.utils.rows import Row, group_by


class ShareChanged(Reason):
    """Each pair is `(before, after)`, or None unless both shares are known and differ."""

    nodes: tuple[float, float] | None
    chips: tuple[float, float] | None

    def __str__(self) -> str:
        pairs = {"nodes": self.nodes, "chips": self.chips}
        changed = [(unit, *map(format_percent, pair)) for unit, pair in pairs.items() if pair]
        return ", ".join(f"{before} → {after} of {unit}" for unit, before, after in changed)


class ChangeKind(StrEnum):
    ADDED = "added"
    PORTED = "ported"
    DELETED = "deleted"
    EXCLUDED = "excluded"
    UNSETTLED = "unsettled"
    MOVED = "moved"
    SPLIT = "split"
    CALLS_REMOVED = "calls_removed"
    CALLS_ADDED = "calls_added"
    STAGE_DONE = "stage_done"
    STAGE_REGRESSED = "stage_regressed"
    CAPACITY = "capacity"
    LEFTOVER_REMOVED = "leftover_removed"
    SHARE = "share"


REGRESSION_KINDS = (ChangeKind.ADDED, ChangeKind.CALLS_ADDED, ChangeKind.STAGE_REGRESSED)


class ChangeRow(Row):
    """Something that happened in the review period."""

    time: Annotated[datetime, "When."]
    kind: Annotated[ChangeKind, "What happened."]
    subject: Annotated[str, "The file, stage, scheduler or resource."]
    detail: Annotated[str | Reason, "The file's role, the stage's title, the resource's group, or what moved."]
    commit: Annotated[str | None, "The commit that did it."] = None
    pr: Annotated[int | None, "Its pull request."] = None
    author: Annotated[str | None, "Its author."] = None
    title: Annotated[str | None, "Its subject line."] = None
    repo: Annotated[str | None, "That commit's repository."] = None
    calls: Annotated[int | None, "For a file, the call sites that it gained; negative if it lost some."] = None
    is_progress: bool = True
    """False for a regression, a change of share, and a change of limits that does not shrink the old scheduler."""
    new_use: str | None = None
    """For a file that gained its first use: the verb and the name, as in "now imports `ray`"."""
    fixed_by: ChangeRow | None = None
    """For a regression: the later change that reversed it."""

    @property
    def file(self) -> File | None:
        """The subject as a `File`, or None if the subject is not a file."""
        return File(self.repo, self.subject) if self.repo and self.calls is not None else None


class _ChangeEvent(NamedTuple):
    moment: TimelinePoint
    kind: ChangeKind
    subject: str
    detail: str | Reason
    calls: int | None = None
    is_progress: bool = True


@memoize
def list_changes(context: MigrationContext) -> list[ChangeRow]:
    changes: list[_ChangeEvent] = []
    missing_reasons = []
    main_sources: tuple[Builder[list[_ChangeEvent]], ...] = (_list_file_changes, _list_share_changes)
    for source in main_sources:
        try:
            changes += context.run_builder(source)
        except MissingDataError as error:
            missing_reasons.append(error.reason)
    for source in (_list_stage_changes, _list_capacity_changes, _list_teardown_changes):
        changes += list_or_empty(context.run_builder, source)
    if len(missing_reasons) == len(main_sources) and not changes:
        raise MissingDataError(MultipleReasons(tuple(missing_reasons)))
    recent = [change for change in changes if change.moment.time > context.period_start]
    if not recent:
        require_complete_history(context.codebase)
    # At equal times, events without a commit sort first.
    recent.sort(key=lambda event: (event.moment.time, event.moment.commit.commit_index if event.moment.commit else -1))
    rows = [_build_change_row(change, context.codebase) for change in recent]
    for index, row in enumerate(rows):
        if row.kind in REGRESSION_KINDS:
            new_use = _format_new_use(row.file, context) if row.kind is ChangeKind.ADDED and row.file else None
            rows[index] = replace(row, new_use=new_use, fixed_by=_find_fix(row, rows[index + 1 :]))
    return rows


def _format_new_use(file: File, context: MigrationContext) -> str:
    if not (uses := context.codebase.get_uses(file)):
        return f"started to use {context.settings.old_system_name}"
    return f"now {uses[0].verb} `{uses[0].target}`"


def _find_fix(regression: ChangeRow, later_changes: list[ChangeRow]) -> ChangeRow | None:
    if regression.kind is ChangeKind.STAGE_REGRESSED:
        finished = (change for change in later_changes if change.kind is ChangeKind.STAGE_DONE)
        return next((change for change in finished if change.subject == regression.subject), None)
    net_calls = regression.calls or 0
    for change in (change for change in later_changes if change.file == regression.file):
        net_calls += change.calls or 0
        is_reverted = regression.kind is ChangeKind.CALLS_ADDED and net_calls <= 0
        if is_reverted or change.kind in (ChangeKind.PORTED, ChangeKind.DELETED):
            return change
    return None


def list_call_changes(codebase: Codebase) -> list[ChangeRow]:
    """List each file's changes of call site count over the whole history, for the commits' pages."""
    since = datetime.min.replace(tzinfo=UTC)
    events = codebase.collect_items(lambda code: _list_repository_changes(code, since))
    return [_build_change_row(event, codebase) for event in events if isinstance(event.detail, CallCountChanged)]


def _build_change_row(change: _ChangeEvent, codebase: Codebase) -> ChangeRow:
    row = ChangeRow(time=change.moment.time, kind=change.kind, subject=change.subject, detail=change.detail)
    row = replace(row, is_progress=change.is_progress and change.kind not in (*REGRESSION_KINDS, ChangeKind.SHARE))
    if commit := change.moment.commit:
        attribution = codebase.get_attribution(commit)
        title = codebase.by_repo[commit.repo].repository.timeline.commits[commit.commit_index].subject
        row = replace(row, commit=commit.sha, pr=attribution.pr, author=attribution.author, title=title)
        row = replace(row, repo=commit.repo, calls=change.calls)
    return row


def _list_file_changes(codebase: Codebase) -> list[_ChangeEvent]:
    return codebase.collect_items(lambda code: _list_repository_changes(code, codebase.period_start))


def _list_repository_changes(code: RepositoryAnalysis, since: datetime) -> Iterator[_ChangeEvent]:
    """Yield each commit's file transitions after `since`, then the call count changes of its other files."""
    history = code.transition_history
    transitions = group_by([*history.transitions, *history.deferred_ports], lambda entry: entry.commit_index)
    for commit_index, time in enumerate(code.repository.timeline.times):
        if time <= since or (commit_index == 0 and not code.repository.starts_at_root_commit):
            continue
        moment, deltas = get_timeline_point(code, commit_index), code.call_history.get_count_changes(commit_index)
        for transition in transitions.get(commit_index, ()):
            calls = deltas.pop(transition.path).delta if transition.path in deltas else 0
            yield _ChangeEvent(moment, ChangeKind(transition.kind), transition.path, transition.role, calls)
        for path, delta in sorted(deltas.items()):
            kind = ChangeKind.CALLS_REMOVED if delta.delta < 0 else ChangeKind.CALLS_ADDED
            yield _ChangeEvent(moment, kind, path, CallCountChanged(delta.before, delta.after), delta.delta)


def _list_stage_changes(context: MigrationContext) -> list[_ChangeEvent]:
    kinds = {True: ChangeKind.STAGE_DONE, False: ChangeKind.STAGE_REGRESSED}
    return [
        _ChangeEvent(transition.moment, kinds[bool(transition.passes)], progress.stage.id, progress.stage.title)
        for progress in evaluate_stages(context).values()
        for transition in progress.transitions
        if transition.moment != progress.states[0].moment  # The first state is the initial value, not a transition.
    ]


def _list_capacity_changes(context: MigrationContext) -> list[_ChangeEvent]:
    capacity, cloud = require_capacity_history(context), context.config.cloud
    changes = []
    for before, after in pairwise(capacity.states):
        for scheduler in (cloud.old.name, cloud.new.name):
            change = LimitsChanged(capacity.get_totals(before, scheduler), capacity.get_totals(after, scheduler))
            if change.before != change.after or before.list_pools(scheduler) != after.list_pools(scheduler):
                limits = ([inf if limit is None else limit for limit in pair] for pair in (change.after, change.before))
                is_progress = scheduler == cloud.old.name and any(map(lt, *limits, strict=True))
                changes.append(_ChangeEvent(after.moment, ChangeKind.CAPACITY, scheduler, change, None, is_progress))
    return changes


def _list_teardown_changes(cloud: InventoryAnalysis) -> list[_ChangeEvent]:
    rows = (row for teardown in cloud.teardown_statuses.values() for row in teardown.rows)
    kind = ChangeKind.LEFTOVER_REMOVED
    return [_ChangeEvent(TimelinePoint(row.gone_at), kind, row.name, row.group) for row in rows if row.gone_at]


def _list_share_changes(cloud: InventoryAnalysis) -> list[_ChangeEvent]:
    before, now = compare_shares(cloud)
    if not before:
        return []
    pairs = (before.node_share, now.node_share), (before.chip_share, now.chip_share)
    nodes, chips = (None if old is None or new is None or old == new else (old, new) for old, new in pairs)
    event = _ChangeEvent(TimelinePoint(now.time), ChangeKind.SHARE, now.scheduler, ShareChanged(nodes, chips))
    return [event] if nodes or chips else []


type ChangeGroup = list[ChangeRow]
"""The changes of one pull request, or of one commit without one. Changes with no commit form one group."""

_MILESTONE_KINDS = (ChangeKind.STAGE_DONE, ChangeKind.STAGE_REGRESSED, ChangeKind.CAPACITY)


def group_progress_changes(changes: Iterable[ChangeRow]) -> list[ChangeGroup]:
    return _group_changes([change for change in changes if change.is_progress])


def group_regressions(changes: Iterable[ChangeRow]) -> list[ChangeGroup]:
    """Group the regressions, with those that are not fixed first."""
    groups = _group_changes([change for change in changes if change.kind in REGRESSION_KINDS])
    return sorted(groups, key=lambda group: get_fix(group) is not None)


def get_fix(group: ChangeGroup) -> ChangeRow | None:
    """Return the change that fixed the last regression of `group`, or None if one is still open."""
    fixes = [change.fixed_by for change in group if change.fixed_by]
    return max(fixes, key=lambda fix: fix.time) if len(fixes) == len(group) else None


def format_change_title(change: ChangeRow) -> str:
    """Format the commit's subject without the number of its pull request, which is displayed separately."""
    return (change.title or "").removesuffix(f" (#{change.pr})").removesuffix(f" (!{change.pr})")


def list_authors(group: ChangeGroup) -> list[str]:
    return list(dict.fromkeys(change.author for change in group if change.author))


def _group_changes(changes: Sequence[ChangeRow]) -> list[ChangeGroup]:
    """Group `changes` by pull request or commit: the largest first, then by finished stages and changed limits."""

    def get_size(group: ChangeGroup) -> int:
        return sum(1 + abs(change.calls or 0) for change in group if change.file)

    def get_priority(group: ChangeGroup) -> tuple[bool, int, int]:
        return group is largest, sum(change.kind in _MILESTONE_KINDS for change in group), get_size(group)

    groups = group_by(changes, lambda change: (change.repo, change.pr or change.commit)).values()
    largest = max(filter(get_size, groups), key=get_size, default=None)
    return sorted(groups, key=get_priority, reverse=True)


FILE_CHANGE_LABELS = {
    ChangeKind.PORTED: "ported",
    ChangeKind.DELETED: "deleted",
    ChangeKind.EXCLUDED: "moved to an excluded path",
    ChangeKind.UNSETTLED: "ported, except for an unresolved reference",
    ChangeKind.MOVED: "merged into another",
    ChangeKind.SPLIT: "split from another",
}
STAGE_VERBS = {ChangeKind.STAGE_DONE: "finished", ChangeKind.STAGE_REGRESSED: "regressed"}


def format_change_summary(changes: Sequence[ChangeRow]) -> str:
    """Summarize `changes`, which share one kind."""
    kind, subjects = changes[0].kind, {change.subject for change in changes}
    files = f"`{changes[0].subject}`" if len(subjects) == 1 else format_count(len(subjects), "file")
    if kind is ChangeKind.ADDED:
        return format_list((f"`{change.subject}` {change.new_use}" for change in changes), 2)
    if kind in FILE_CHANGE_LABELS:
        return f"{files} {FILE_CHANGE_LABELS[kind]}"
    if kind in STAGE_VERBS:
        return f"{STAGE_VERBS[kind]} " + format_list((f"“{change.detail}”" for change in changes), 2)
    if kind in (ChangeKind.CALLS_ADDED, ChangeKind.CALLS_REMOVED):
        calls = format_count(abs(sum(change.calls or 0 for change in changes)), "call site")
        return f"{calls} {'added to' if kind is ChangeKind.CALLS_ADDED else 'removed from'} {files}"
    if kind is ChangeKind.LEFTOVER_REMOVED:
        groups = Counter(str(change.detail) for change in changes)
        return "deleted " + format_list((f"{group} ({size:,})" for group, size in groups.items()), 5)
    separator = "'s configured " if kind is ChangeKind.CAPACITY else ": "
    return format_list(f"{change.subject}{separator}{change.detail}" for change in changes)
