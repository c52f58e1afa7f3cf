"""The inputs of a report, their age, and the gaps in them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from enum import StrEnum
from typing import Annotated

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.coverage import find_coverage_gaps
from fleet.clusters import observed
from fleet.clusters.capacity import require_capacity_history
from fleet.clusters.verdict import ClusterFileUnreadable
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File
from fleet.code.frames.verdict import SubmodulesSkipped, list_unused_targets
from fleet.context import Builder, MigrationContext
from fleet.git.links import find_remote_host
from fleet.git.timeline import InRepository, ShallowClone, StaleClone, to_datetime
from fleet.utilization.coverage import find_truncated_types
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count
from fleet.utils.reasons import MissingDataError, Reason, list_or_empty
from fleet.utils.rows import Row

_DAY = timedelta(days=1)

type GapFinder = Builder[Sequence[Reason]]


class GroupNotCovered(Reason):
    group: str
    asset_type: str
    message = "No snapshot covers {asset_type}, so `{group}` is unknown."


class GroupNotListedInScopes(Reason):
    group: str
    scopes: tuple[str, ...]
    message = "No complete snapshot has listed `{group}` in {scopes}."


class GroupLastListed(Reason):
    group: str
    time: datetime
    message = "`{group}` was last listed on {time:%Y-%m-%d}."


class IncompleteScan(Reason):
    """Some files are unreadable. `path` and `cause` describe the first one."""

    files: int
    path: str
    cause: str
    message = "{files:file} could not be read, so uses may be missed. {path}: {cause}"


class LateStart(Reason):
    started: date
    message = "History starts on {started}, so the period's earlier changes to code are not listed."


class UnknownForge(Reason):
    repo: str
    host: str
    message = "Nothing in {repo} is linked, because {host} has no known web address. Set `web_url` in the config."


class InputSource(StrEnum):
    REPOSITORY = "repository"
    SNAPSHOT = "snapshot"


class InputRow(Row):
    """An input of the report, and its age."""

    source: Annotated[InputSource, "Which of the two it is."]
    name: Annotated[str, "The commit's hash, or the snapshot's name."]
    time: Annotated[datetime | None, "Null for a listing with no date."] = None
    age_days: Annotated[float | None, "Its age at the reported time."] = None
    stale: Annotated[bool | None, "It is older than `code.stale_after` or `cloud.stale_after`."] = None
    repo: Annotated[str | None, "The commit's repository."] = None


def list_inputs(context: MigrationContext) -> list[InputRow]:
    repositories = list_or_empty(lambda codebase: codebase.repositories, context.codebase)
    commits = [_build_commit_input(code, context.now) for code in repositories]
    return [*commits, *list_or_empty(_list_snapshot_inputs, context.cloud)]


def _build_commit_input(code: RepositoryAnalysis, now: datetime) -> InputRow:
    sha, time = code.repository.head.sha, to_datetime(code.repository.head.time)
    age = max(0, (now - time) / _DAY)
    # A commit after the reported one shows that the project was inactive, not that the clone is stale.
    is_stale = age > code.config.stale_after and code.is_at_branch_tip
    return InputRow(source=InputSource.REPOSITORY, name=sha, time=time, age_days=age, stale=is_stale, repo=code.name)


def _list_snapshot_inputs(cloud: InventoryAnalysis) -> list[InputRow]:
    inventory = cloud.inventory
    replays = map(inventory.get_replay, inventory.share_asset_types)
    latest = [summary for replay in replays for summary in replay.latest_by_project.values()]
    rows = []
    for name, summary in {summary.name: summary for summary in latest or inventory.summaries[-1:]}.items():
        if summary is inventory.undated_listing:
            rows.append(InputRow(source=InputSource.SNAPSHOT, name=name))
        else:
            time, is_stale = summary.coverage.time, inventory.is_stale(summary)
            age = (cloud.now - time) / _DAY
            rows.append(InputRow(source=InputSource.SNAPSHOT, name=name, time=time, age_days=age, stale=is_stale))
    return rows


class UnreadRow(Row):
    """A file that could not be read."""

    path: Annotated[str, "The file."]
    reason: Annotated[str, "Why not."]
    repo: Annotated[str, "The repository."]


class GapSource(StrEnum):
    REPOSITORY = "repository"
    CLOUD = "cloud"


class GapKind(StrEnum):
    MISSING = "missing"
    LEFT_OUT = "left_out"
    SHALLOW = "shallow"
    OLD_CLONE = "old_clone"
    UNREAD = "unread"
    SUBMODULES = "submodules"
    LATE_START = "late_start"
    UNSEEN_TARGET = "unseen_target"
    NO_LINKS = "no_links"
    SNAPSHOT = "snapshot"
    UNSIZED = "unsized"
    NOT_IN_SHARE = "not_in_share"
    SKIPPED = "skipped"
    OUTSIDE_SCOPES = "outside_scopes"
    UNCOVERED = "uncovered"
    TRUNCATED = "truncated"
    COVERAGE = "coverage"


EVIDENCE_GAP_KINDS = (GapKind.LEFT_OUT, GapKind.SHALLOW, GapKind.OLD_CLONE, GapKind.UNREAD, GapKind.UNSEEN_TARGET)


class GapRow(Row):
    """Something that the inputs cannot show."""

    source: Annotated[GapSource, "The input that has the gap."]
    kind: Annotated[GapKind, "What kind of gap."]
    reason: Annotated[Reason, "What is missing and, where there is one, the fix."]


def list_unreadable_files(context: MigrationContext) -> list[UnreadRow]:
    unread = {
        File(code.name, path): cause
        for code in context.codebase.repositories
        for path, cause in (code.mentions.read_errors | code.calls.read_errors | code.uses.read_errors).items()
    }
    with suppress(MissingDataError):
        unread |= {entry.file: entry.cause for entry in require_capacity_history(context).latest.unreadable}
    return [UnreadRow(repo=file.repo, path=file.path, reason=cause) for file, cause in sorted(unread.items())]


@memoize
def list_gaps(context: MigrationContext) -> list[GapRow]:
    gaps = []
    for source in GapSource if context.cloud.is_enabled else [GapSource.REPOSITORY]:
        finders = _CLOUD_GAP_FINDERS if source is GapSource.CLOUD else _REPOSITORY_GAP_FINDERS
        try:
            for kind, find_gaps in finders.items():
                gaps += [GapRow(source=source, kind=kind, reason=reason) for reason in context.run_builder(find_gaps)]
        except MissingDataError as error:
            gaps.append(GapRow(source=source, kind=GapKind.MISSING, reason=error.reason))
    return gaps


def find_omitted_repositories(codebase: Codebase) -> Sequence[Reason]:
    """Raises if no repository is readable, in which case each frame reports the reason itself."""
    return codebase.omitted_repositories if codebase.repositories else []


def find_shallow_clones(codebase: Codebase) -> list[Reason]:
    return [_qualify_reason(code, ShallowClone(), codebase) for code in codebase.repositories if code.git.is_shallow]


def find_use_scan_gaps(codebase: Codebase) -> list[Reason]:
    return _summarize_read_errors([pair for code in codebase.repositories for pair in code.uses.read_errors.items()])


def find_call_scan_gaps(codebase: Codebase) -> list[Reason]:
    return _summarize_read_errors(codebase.collect_items(lambda code: code.calls.read_errors.items()))


def find_mention_scan_gaps(codebase: Codebase) -> list[Reason]:
    return _summarize_read_errors(codebase.collect_items(lambda code: code.mentions.read_errors.items()))


def find_cluster_file_gaps(context: MigrationContext) -> list[Reason]:
    paths = {entry.file.path for entry in require_capacity_history(context).latest.unreadable}
    return list(map(ClusterFileUnreadable, sorted(paths)))


def find_late_start(codebase: Codebase) -> list[Reason]:
    partial = [code for code in codebase.repositories if not code.repository.timeline.starts_at_first_commit]
    late = [code for code in partial if code.repository.timeline.times[0] > codebase.period_start]
    return [_qualify_reason(code, LateStart(code.repository.started), codebase) for code in late]


def find_snapshot_uncertainties(cloud: InventoryAnalysis) -> list[Reason]:
    return cloud.inventory.uncertainties


def _qualify_reason(code: RepositoryAnalysis, reason: Reason, codebase: Codebase) -> Reason:
    return InRepository(code.name, reason) if codebase.has_several_repositories else reason


def _find_stale_clones(codebase: Codebase) -> list[Reason]:
    stale = {code: row for code in codebase.repositories if (row := _build_commit_input(code, codebase.now)).stale}
    return [_qualify_reason(code, StaleClone(int(row.age_days or 0)), codebase) for code, row in stale.items()]


def _find_unreadable_file_gaps(context: MigrationContext) -> list[Reason]:
    return _summarize_read_errors([(row.path, row.reason) for row in list_unreadable_files(context)])


def _summarize_read_errors(causes_by_path: list[tuple[str, str]]) -> list[Reason]:
    return [IncompleteScan(len(causes_by_path), *min(causes_by_path))] if causes_by_path else []


def _find_unknown_forges(codebase: Codebase) -> list[Reason]:
    unlinked = [code for code in codebase.repositories if not code.links]
    return [UnknownForge(code.name, host) for code in unlinked if (host := find_remote_host(code.repository))]


def _find_skipped_submodules(codebase: Codebase) -> list[Reason]:
    with_submodules = [code for code in codebase.repositories if code.repository.submodules]
    return [_qualify_reason(code, SubmodulesSkipped(code.repository.submodules), codebase) for code in with_submodules]


def _find_uncovered_groups(cloud: InventoryAnalysis) -> list[Reason]:
    gaps: list[Reason] = []
    for name, teardown in cloud.teardown_statuses.items():
        if not teardown.counts:
            gaps.append(GroupNotCovered(name, teardown.group.type))
        elif scopes := cloud.inventory.list_uncovered_scopes(teardown.group.type):
            gaps.append(GroupNotListedInScopes(name, tuple(scopes)))
        elif cloud.inventory.is_stale(last := teardown.counts[-1].snapshot):
            gaps.append(GroupLastListed(name, last.coverage.time))
    return gaps


_REPOSITORY_GAP_FINDERS: dict[GapKind, GapFinder] = {
    GapKind.LEFT_OUT: find_omitted_repositories,
    GapKind.SHALLOW: find_shallow_clones,
    GapKind.OLD_CLONE: _find_stale_clones,
    GapKind.UNREAD: _find_unreadable_file_gaps,
    GapKind.SUBMODULES: _find_skipped_submodules,
    GapKind.LATE_START: find_late_start,
    GapKind.UNSEEN_TARGET: list_unused_targets,
    GapKind.NO_LINKS: _find_unknown_forges,
}
_CLOUD_GAP_FINDERS: dict[GapKind, GapFinder] = {
    GapKind.SKIPPED: observed.find_skipped_files,
    GapKind.OUTSIDE_SCOPES: observed.find_out_of_scope_projects,
    GapKind.TRUNCATED: find_truncated_types,
    GapKind.SNAPSHOT: find_snapshot_uncertainties,
    GapKind.COVERAGE: find_coverage_gaps,
    GapKind.UNSIZED: observed.find_unknown_chip_counts,
    GapKind.NOT_IN_SHARE: observed.find_share_exclusions,
    GapKind.UNCOVERED: _find_uncovered_groups,
}


def format_input_age(row: InputRow) -> str:
    if row.time is None or row.age_days is None:
        return f"Inventory {row.name}, undated"
    name = f"Commit {row.name[:8]} of {row.repo}," if row.source is InputSource.REPOSITORY else "Snapshot of"
    age = format_count(int(row.age_days), "day") if row.age_days >= 1 else "under a day"
    text = f"{name} {row.time:%Y-%m-%d %H:%M} UTC, {age} old"
    return f"{text}: stale" if row.stale else text
