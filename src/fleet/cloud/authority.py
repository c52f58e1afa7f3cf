"""Project identities, and the projects, zones and times for which each snapshot is authoritative."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.cloud.assets import NODE, filter_by_asset_type, list_assets
from fleet.cloud.machines import MatchedBy
from fleet.cloud.snapshots import READ_TIME_COLUMNS, Snapshot, UnixTime, from_unix_time
from fleet.cloud.summaries import SnapshotSummary
from fleet.utils.cache import memoized_property
from fleet.utils.rows import group_by

NO_PROJECT = ""  # The placeholder for a listing or resource that names no project.

type SummaryByZone = dict[str | None, SnapshotSummary]
"""The latest snapshot per zone of one project. The key None applies to all other zones."""


class ProjectResolver:
    """Maps project numbers to IDs using only stored records. A project's canonical name is its ID, if known."""

    def __init__(self, summaries: Sequence[SnapshotSummary], configured_scopes: Iterable[str]) -> None:
        # Most snapshots list the same projects, so keep only the latest of each duplicate.
        distinct = list({(summary.coverage.scopes, summary.listed_projects): summary for summary in summaries}.values())
        scopes = [scope for summary in distinct for scope in summary.coverage.scopes]
        self._scope_projects = set(list_scope_projects([*configured_scopes, *scopes]))
        self._id_by_number: dict[str, str] = {}
        self._paired_names: set[str] = set()

        for row in (row for summary in distinct for row in summary.listed_projects):
            # A record's name can have the project ID, while its ancestors have the number.
            if row.project and not row.project.isdigit():
                for number in filter(str.isdigit, list_scope_projects(row.ancestor_scopes)):
                    self._add_pair(number, row.project)
        for summary in distinct:
            # The scope of a single-project listing is the project in its rows.
            if len(summary.coverage.scopes) == 1 and (names := list_scope_projects(summary.coverage.scopes)):
                self._pair_if_unambiguous({*names, *(row.project for row in summary.listed_projects)})
        self._pair_by_shared_node({row.project: summary for summary in distinct for row in summary.listed_projects})

    def resolve_name(self, project: str) -> str:
        return self._id_by_number.get(project, project)

    def resolve_scope(self, scope: str) -> str:
        """Return the canonical name of a project scope. Folder and organization scopes are returned unchanged."""
        return self.resolve_name(scope.removeprefix("projects/"))

    def may_be_same_project(self, first: str, other: str) -> bool:
        """Return whether the names are equal, include `NO_PROJECT`, or are an unpaired number and an unpaired ID."""
        if first == other or NO_PROJECT in (first, other):
            return True
        return first.isdigit() != other.isdigit() and self._paired_names.isdisjoint((first, other))

    def select_possible_aliases(self, project: str, others: Set[str]) -> set[str]:
        candidates = {project, NO_PROJECT} & others if project in self._paired_names else others
        return {other for other in candidates if self.may_be_same_project(project, other)}

    def _add_pair(self, number: str, project_id: str) -> None:
        self._id_by_number[number] = project_id
        self._paired_names.update((number, project_id))

    def _pair_by_shared_node(self, sources: dict[str, SnapshotSummary]) -> None:
        """Pair projects that list the same node: the TPU API uses the project ID, and Asset Inventory the number."""
        unpaired = sources.keys() - self._paired_names - {NO_PROJECT}
        if len(set(map(str.isdigit, unpaired))) < 2:
            return
        files = dict.fromkeys(sources[name] for name in sorted(unpaired))
        listed = {file: list_assets(filter_by_asset_type(file.load_snapshot().assets, [NODE])) for file in files}
        nodes = [node for file in files for node in listed[file] if sources[node.project] is file]
        for same_name_nodes in group_by(nodes, lambda node: (node.location, node.short_name)).values():
            # Two rows of one snapshot are two nodes, because duplicates were merged when it was stored.
            if len({sources[node.project] for node in same_name_nodes}) > 1:
                self._pair_if_unambiguous({node.project for node in same_name_nodes})

    def _pair_if_unambiguous(self, names: set[str]) -> None:
        """Pair the only two unpaired `names`, unless both were given as scopes, which implies distinct projects."""
        unpaired = names - self._paired_names - {NO_PROJECT}
        if len(unpaired) == 2 and not unpaired <= self._scope_projects:
            numbers = set(filter(str.isdigit, unpaired))
            for number, project_id in product(numbers, unpaired - numbers):
                self._add_pair(number, project_id)


def list_scope_projects(scopes: Iterable[str]) -> list[str]:
    return [scope.removeprefix("projects/") for scope in scopes if scope.startswith("projects/")]


def find_excluded_projects(files: list[SnapshotSummary], projects: ProjectResolver, configured: Set[str]) -> set[str]:
    """Return the projects known to be outside `configured`. Return none until a project inside it has been listed."""
    folders = {name for name in configured if "/" in name}
    inside, with_ancestors, with_rows, named = set[str](), set[str](), set[str](), set[str]()
    for scopes, listed in {(file.coverage.scopes, file.listed_projects) for file in files}:
        scope_names = {projects.resolve_scope(scope) for scope in scopes}
        inside |= scope_names & configured
        named.update(map(projects.resolve_name, list_scope_projects(scopes)))
        has_only_configured_scopes = bool(scopes) and scope_names <= configured
        for row in listed:
            project = projects.resolve_name(row.project)
            with_rows.add(project)
            if project in configured or has_only_configured_scopes or folders.intersection(row.ancestor_scopes):
                inside.add(project)
            if row.ancestor_scopes:
                with_ancestors.add(project)
    if not inside:
        return set()
    may_be_in_a_folder = with_rows - with_ancestors if folders else set()
    others = (with_rows | named) - inside - may_be_in_a_folder - {NO_PROJECT}
    names = configured - folders
    return {other for other in others if not any(projects.may_be_same_project(other, name) for name in names)}


def exclude_projects(
    file: SnapshotSummary, outside: Set[str], projects: ProjectResolver, configured: Set[str]
) -> SnapshotSummary | None:
    """Return `file` without the projects in `outside`, or None if it covers nothing else."""
    file_projects = {*(row.project for row in file.listed_projects), *list_scope_projects(file.coverage.scopes)}
    excluded = {project for project in file_projects if projects.resolve_name(project) in outside}
    if not excluded:
        return file
    if excluded == file_projects and configured.isdisjoint(file.coverage.scopes):
        return None

    def open_filtered_snapshot() -> Snapshot:
        return Snapshot(coverage, file.load_snapshot().assets.filter(~pc.field("project").isin(pa.array(excluded))))

    scopes = tuple(scope for scope in file.coverage.scopes if scope.removeprefix("projects/") not in excluded)
    truncated = tuple(truncation for truncation in file.coverage.truncated if truncation.project not in excluded)
    coverage = replace(file.coverage, scopes=scopes, truncated=truncated)
    return replace(
        file,
        coverage=coverage,
        listed_projects=tuple(row for row in file.listed_projects if row.project not in excluded),
        machine_counts=tuple(count for count in file.machine_counts if count.machine.project not in excluded),
        teardown_resources=tuple(resource for resource in file.teardown_resources if resource.project not in excluded),
        load_snapshot=open_filtered_snapshot,
    )


class SnapshotAuthority(NamedTuple):
    """The projects for which a snapshot is authoritative. If it is complete, unlisted resources there are absent."""

    summary: SnapshotSummary
    projects: frozenset[str]
    """Includes configured folders and organizations, so they too can be reported as missing or stale."""


@dataclass(frozen=True)
class SnapshotReplay:
    asset_type: str
    authorities: tuple[SnapshotAuthority, ...]  # One entry per snapshot that covers `asset_type`, oldest first.

    @memoized_property
    def latest_by_project(self) -> Mapping[str, SnapshotSummary]:
        return {project: summary for summary, projects in self.authorities for project in sorted(projects)}

    @memoized_property
    def latest_by_zone(self) -> Mapping[str, SummaryByZone]:
        latest: dict[str, SummaryByZone] = {}
        for authority in self.authorities:
            self.apply_authority(latest, authority)
        return latest

    def apply_authority(self, latest: dict[str, SummaryByZone], authority: SnapshotAuthority) -> None:
        """Update `latest` with `authority`. A zonal listing replaces earlier snapshots only in its zones."""
        summary = authority.summary
        zones = summary.coverage.get_zones(self.asset_type)
        for project in sorted(authority.projects):
            if zones:
                latest.setdefault(project, {}).update(dict.fromkeys(sorted(zones), summary))
            else:
                latest[project] = {None: summary}

    @memoized_property
    def complete_authorities(self) -> tuple[SnapshotAuthority, ...]:
        """The entries for complete snapshots, which alone can prove that a resource is absent."""
        return tuple(authority for authority in self.authorities if authority.summary.coverage.complete)


def replay_snapshots(
    summaries: Iterable[SnapshotSummary], asset_type: str, projects: ProjectResolver, configured: Set[str]
) -> SnapshotReplay:
    """`summaries` must be sorted oldest first. `configured` has the canonical names of `cloud.scopes`."""
    # Each project's latest scopes and ancestors are tracked, because an emptied project has no rows to identify it.
    latest_scopes: dict[str, set[str]] = {}
    ancestors: dict[str, list[str]] = {}
    authorities = []
    for summary in (summary for summary in summaries if asset_type in summary.coverage.types):
        scopes, is_complete = set(summary.coverage.scopes), summary.coverage.complete
        # In a complete snapshot, a row of any asset type proves that its project is covered.
        rows = [row for row in summary.listed_projects if is_complete or row.type == asset_type]
        # Update ancestors first, so that a moved project is evaluated under its current parent.
        ancestors |= {projects.resolve_name(row.project): row.ancestor_scopes for row in rows if row.ancestors}
        covered = {projects.resolve_name(row.project) for row in rows}
        if is_complete or not rows:
            covered.update(map(projects.resolve_name, list_scope_projects(scopes)))
        if is_complete:
            # Adds configured folders and organizations, whose canonical names equal their scopes.
            covered |= scopes & configured
            for project, previous in latest_scopes.items():
                if not scopes.isdisjoint(ancestors.get(project, ())) or (previous and previous <= scopes):
                    covered.add(project)
            # An empty listing without scopes is unambiguous only if exactly one project is known.
            if not scopes and not rows and len(known := latest_scopes.keys() - {NO_PROJECT}) == 1:
                covered |= known
        # A listing that names no project is assumed to have the same project as the next listing.
        if not covered or NO_PROJECT in latest_scopes:
            covered.add(NO_PROJECT)
        latest_scopes |= dict.fromkeys(covered, scopes)
        authorities.append(SnapshotAuthority(summary, frozenset(covered)))
    return SnapshotReplay(asset_type, tuple(authorities))


@lru_cache(64)
def may_be_label_filtered(summary: SnapshotSummary, asset_type: str) -> bool:
    """Return whether `summary` may be filtered by one scheduler's label, and so omit machines of `asset_type`."""
    if summary.coverage.complete:
        return False
    attributions = [machine.attribution for machine in summary.list_machines(asset_type)]
    schedulers = {attribution.scheduler for attribution in attributions}
    return len(schedulers) <= 1 and all(attribution.matched_by is MatchedBy.LABEL for attribution in attributions)


def drop_superseded(files: Sequence[SnapshotSummary], resolve_name: Callable[[str], str]) -> list[SnapshotSummary]:
    """Return `files` without the samples that a later revision repeats, oldest first and then by precedence."""
    revised_times: defaultdict[tuple[str, str, str | None], set[UnixTime]] = defaultdict(set)
    kept = []
    for file in sorted(files, key=lambda file: -file.coverage.revision):
        coverage, times = file.coverage, file.coverage.sample_times
        # Incomplete listings of one time complement each other, so they are all kept.
        if coverage.complete and (revised_times or coverage.revision):
            names = [scope.removeprefix("projects/") for scope in coverage.scopes]
            projects = set(map(resolve_name, names or (row.project for row in file.listed_projects))) or {""}
            zones = [(name, zone) for name in coverage.types for zone in coverage.get_zones(name) or (None,)]
            keys = [(project, *pair) for project in projects for pair in zones]
            unrevised = (set(times) - revised_times[key] - revised_times[*key[:2], None] for key in keys)
            times = tuple(sorted(set[UnixTime]().union(*unrevised))) if keys else times
            for key in keys if coverage.revision else ():
                revised_times[key].update(times)
        if times:
            kept.append(file if times == coverage.sample_times else _select_samples(file, times))
    return sorted(kept, key=lambda file: (file.coverage.time, file.coverage.complete, file.coverage.revision))


def _select_samples(series: SnapshotSummary, times: tuple[UnixTime, ...]) -> SnapshotSummary:
    coverage = replace(series.coverage, time=from_unix_time(times[-1]), series=times)

    def load_snapshot() -> Snapshot:
        rows = series.load_snapshot().assets
        first = np.searchsorted(times, rows["first_read"], side="left")
        last = np.searchsorted(times, rows["last_read"], side="right") - 1
        clipped = rows.drop_columns(READ_TIME_COLUMNS)
        for column, indices in zip(READ_TIME_COLUMNS, (first, last), strict=True):
            clipped = clipped.append_column(column, pa.array(np.take(times, indices, mode="clip")))
        return Snapshot(coverage, clipped.filter(first <= last))

    cache_key = f"{series.cache_key} {hash(times)}"
    return replace(series, coverage=coverage, load_snapshot=load_snapshot, cache_key=cache_key)
