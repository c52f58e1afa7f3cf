"""All snapshots up to the reported time, indexed by project and asset type."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache

from fleet.cloud import authority
from fleet.cloud.assets import INSTANCE
from fleet.cloud.authority import NO_PROJECT, SnapshotReplay, SummaryByZone, drop_superseded, find_excluded_projects
from fleet.cloud.machines import KINDS_BY_SHARE_METRIC, MACHINE_ASSET_TYPES, TYPE_NOUNS, Machine, MachineCount
from fleet.cloud.sources.saved import SavedListing
from fleet.cloud.summaries import SnapshotSummarizer, SnapshotSummary, load_summaries
from fleet.config.cloud import CloudConfig, ShareOf
from fleet.config.values import Location
from fleet.utils.cache import memoized_property
from fleet.utils.formatting import format_list
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import group_by


class NoSnapshot(Reason):
    report_time: datetime | None  # The report time, if later snapshots exist.
    short_message = "no snapshot shows what still runs"
    instruction = "Take a snapshot of the cloud with `fleet snapshot`"

    def __str__(self) -> str:
        when = f" on or before {self.report_time:%Y-%m-%d}" if self.report_time else ""
        fix = "Run `fleet snapshot --scope projects/ID --backfill`, or give a saved listing with --inventory."
        return f"There is no cloud snapshot{when}. {fix}"


class UndatedListing(Reason):
    name: str
    message = "{name} does not say when it was read, and may have been filtered"


class IncompleteSnapshot(Reason):
    project: str

    def __str__(self) -> str:
        snapshot = f"the latest snapshot{format_project_suffix(self.project)}"
        return f"{snapshot} was stored without --complete, so it may omit machines"


class StaleSnapshot(Reason):
    project: str
    age: timedelta
    asset_type: str | None  # None if all machine asset types are stale.

    def __str__(self) -> str:
        of_type = f" that lists {TYPE_NOUNS[self.asset_type]}" if self.asset_type else ""
        days = self.age / timedelta(days=1)
        return f"the latest snapshot{format_project_suffix(self.project)}{of_type} is stale: {days:.1f} days old"


class OnlyZonesListed(Reason):
    project: str
    zones: tuple[str, ...]

    def __str__(self) -> str:
        return f"the latest listings of {self.project or 'the project'} cover only {format_list(self.zones)}"


class GpuDataMissing(Reason):
    machine_count: int
    message = "{machine_count:VM} may have GPUs that the latest listing omits: take a live snapshot, or list as JSON"


class InUseOutsideScopes(Reason):
    project: str
    scheduler: str
    message = "{scheduler} has machines in {project}: add projects/{project} to cloud.scopes"


class TypeNotCovered(Reason):
    asset_type: str
    message = "No snapshot covers {asset_type}. Take one that does."
    is_sentence = True


class ScopeNotCovered(Reason):
    scope: str
    message = "no complete snapshot covers {scope}"


class MayBeFiltered(Reason):
    message = (
        "Every node listed has one scheduler's label, so the listing may have been filtered and gives no share. "
        "List all nodes, or store it with `fleet snapshot --from FILE --complete`."
    )


class Inventory:
    def __init__(self, cloud: CloudConfig, data_dir: Location, files: Sequence[Location], now: datetime) -> None:
        self.cloud, self.now = cloud, now
        self.max_snapshot_age = timedelta(days=cloud.stale_after)
        self.undated_listing: SnapshotSummary | None = None
        """The `--inventory` listing, if it has no read time. It is treated as read at `now`."""
        summaries = load_summaries(data_dir, cloud)
        self._explicit_listing: SnapshotSummary | None = None
        if files:
            listing = SavedListing(files)
            snapshot = listing.build_snapshot(listing.read_time or now)
            [contents] = SnapshotSummarizer(cloud).summarize_snapshots([snapshot])
            self._explicit_listing = SnapshotSummary(files[0].name, *contents, load_snapshot=lambda: snapshot)
            self.undated_listing = None if listing.read_time else self._explicit_listing
            summaries.append(self._explicit_listing)
        self._has_later_snapshots = any(summary.coverage.time > now for summary in summaries)
        # Data directories are merged by copying, so one snapshot can appear twice.
        by_name = {summary.name: summary for summary in summaries if summary.coverage.time <= now}.values()
        # At equal times, the complete snapshot sorts last and so takes precedence.
        self._all_files = sorted(by_name, key=lambda file: (file.coverage.time, file.coverage.complete, file.name))
        self.projects = authority.ProjectResolver(self._all_files, cloud.scopes)
        self._all_files = drop_superseded(self._all_files, self.projects.resolve_name)
        self.configured_scopes = set(map(self.projects.resolve_scope, cloud.scopes))
        self.excluded_projects = find_excluded_projects(self._all_files, self.projects, self.configured_scopes)
        """The stored projects that are outside `cloud.scopes`."""
        in_scope = list(filter(None, map(self._filter_to_scopes, self._all_files)))
        self.summaries = [file for file in in_scope if not file.coverage.series]
        self.series = [file for file in in_scope if file.coverage.series]
        """The files of intraday samples, which only `Samples` opens."""
        self.get_replay = cache(self._build_replay)
        self._get_counts_by_project = cache(self._group_counts_by_project)

    def _build_replay(self, asset_type: str) -> SnapshotReplay:
        return authority.replay_snapshots(self.summaries, asset_type, self.projects, self.configured_scopes)

    def require_replay(self, asset_type: str) -> SnapshotReplay:
        """Return the replay of `asset_type`, or raise if no snapshot covers that type."""
        if (replay := self.get_replay(asset_type)).authorities:
            return replay
        if self.summaries:
            raise MissingDataError(TypeNotCovered(asset_type))
        raise MissingDataError(NoSnapshot(self.now if self._has_later_snapshots else None))

    def count_projects(self) -> int:
        return len({self.projects.resolve_name(row.project) for file in self.summaries for row in file.listed_projects})

    def _group_counts_by_project(self, summary: SnapshotSummary) -> dict[str, list[MachineCount]]:
        return group_by(summary.machine_counts, lambda count: self.projects.resolve_name(count.machine.project))

    def select_machines(self, sources: Mapping[str, SummaryByZone], asset_type: str) -> Iterator[MachineCount]:
        """Yield the machine counts of `asset_type`, using the snapshot in `sources` for each project and zone."""
        for project, by_zone in sources.items():
            for summary in dict.fromkeys(by_zone.values()):
                for count in self._get_counts_by_project(summary).get(project, []):
                    source = by_zone.get(count.machine.zone) or by_zone.get(None)
                    if source is summary and count.machine.kind.asset_type == asset_type:
                        yield count

    @memoized_property
    def listed_projects(self) -> set[str]:
        """The projects whose machines were listed. Folders and `NO_PROJECT` are included only if there is no other."""
        covered = set[str]().union(*(replay.latest_by_project for replay in map(self.get_replay, MACHINE_ASSET_TYPES)))
        return {project for project in covered if project != NO_PROJECT and "/" not in project} or covered

    def list_uncovered_scopes(self, asset_type: str) -> list[str]:
        """List the entries of `cloud.scopes` that no complete snapshot of `asset_type` covers."""
        covered = {project for _, projects in self.get_replay(asset_type).complete_authorities for project in projects}
        return sorted(name if "/" in name else f"projects/{name}" for name in self.configured_scopes - covered)

    @memoized_property
    def observed_machines(self) -> set[Machine]:
        return {machine for summary in self.summaries for machine, _ in summary.machine_counts if machine.is_tracked}

    @memoized_property
    def share_of(self) -> ShareOf:
        kinds = {machine.kind for machine in self.observed_machines}
        metrics = (metric for metric, counted in KINDS_BY_SHARE_METRIC.items() if kinds.intersection(counted))
        return self.cloud.share_of or next(metrics, ShareOf.ALL)

    @memoized_property
    def share_asset_types(self) -> list[str]:
        """The asset types that share is computed from: those with counted machines, or else the first candidate."""
        possible = list(dict.fromkeys(kind.asset_type for kind in KINDS_BY_SHARE_METRIC[self.share_of]))
        counted = (machine for machine in self.observed_machines if machine.is_included_in_share(self.share_of))
        seen = {machine.kind.asset_type for machine in counted}
        covered = [asset_type for asset_type in possible if self.get_replay(asset_type).authorities]
        return [asset_type for asset_type in covered if asset_type in seen] or (covered or possible)[:1]

    def is_stale(self, summary: SnapshotSummary) -> bool:
        return self.now - summary.coverage.time > self.max_snapshot_age

    @memoized_property
    def uncertainties(self) -> list[Reason]:
        """The reasons why the latest snapshots may be incomplete or out of date."""
        uncertainties: list[Reason] = []
        for asset_type in self.share_asset_types:
            for project, by_zone in sorted(self.require_replay(asset_type).latest_by_zone.items()):
                uncertainties += self._list_project_uncertainties(project, by_zone, asset_type)
        if all(isinstance(reason, OnlyZonesListed) for reason in uncertainties):
            for asset_type in self.share_asset_types:
                uncertainties += map(ScopeNotCovered, self.list_uncovered_scopes(asset_type))
        if uncounted := self._count_possible_gpu_vms():
            uncertainties.append(GpuDataMissing(uncounted))
        return list(dict.fromkeys(uncertainties))

    def find_latest_snapshot(self, project: str, asset_type: str, zone: str | None) -> SnapshotSummary | None:
        """Return the latest snapshot covering `project`, `asset_type` and `zone`. A `zone` of None means all zones."""
        by_zone = self.get_replay(asset_type).latest_by_zone.get(project, {})
        return by_zone.get(zone) or by_zone.get(None)

    def has_untruncated_coverage(self, file: SnapshotSummary, project: str, asset_type: str, zone: str | None) -> bool:
        """Return whether `file` covers `asset_type` in `zone` with no truncated record in `project`."""
        rows = (row for row in file.coverage.truncated if row.type == asset_type and zone in (None, row.location))
        is_truncated = any(self.projects.resolve_name(row.project) == project for row in rows)
        return file.coverage.covers_zone(asset_type, zone) and not is_truncated

    def has_current_coverage(self, project: str, asset_type: str, zone: str | None) -> bool:
        latest = self.find_latest_snapshot(project, asset_type, zone)
        if latest is None or any(self.list_snapshot_uncertainties(latest, project, asset_type)):
            return False
        return self.has_untruncated_coverage(latest, project, asset_type, zone)

    def list_snapshot_uncertainties(self, summary: SnapshotSummary, project: str, asset_type: str) -> Iterator[Reason]:
        if summary is self.undated_listing:
            yield UndatedListing(summary.name)
        elif not summary.coverage.complete:
            yield IncompleteSnapshot(project)
        if self.is_stale(summary):
            latest = (self.get_replay(other).latest_by_project.get(project) for other in MACHINE_ASSET_TYPES)
            is_all_stale = all(self.is_stale(snapshot) for snapshot in latest if snapshot)
            yield StaleSnapshot(project, self.now - summary.coverage.time, None if is_all_stale else asset_type)

    @memoized_property
    def excluded_project_warnings(self) -> list[Reason]:
        """Warnings for excluded projects that run old-system machines. Exclusion must only suppress staleness."""
        recent = (file for file in self._all_files if not self.is_stale(file))
        running = (machine for file in recent for machine, _ in file.machine_counts if machine.is_running)
        old_machines = (machine for machine in running if machine.attribution.scheduler == self.cloud.old.name)
        projects = {self.projects.resolve_name(machine.project) for machine in old_machines} & self.excluded_projects
        return [InUseOutsideScopes(project, self.cloud.old.name) for project in sorted(projects)]

    def _count_possible_gpu_vms(self) -> int:
        """Count the ready VMs that may belong to the old scheduler and that share would count if they have GPUs."""
        if self.share_of is ShareOf.TPU:
            return 0
        total = 0
        for machine, count in self.select_machines(self.get_replay(INSTANCE).latest_by_zone, INSTANCE):
            may_be_old = machine.is_unclassified or machine.attribution.scheduler == self.cloud.old.name
            is_excluded = machine.is_ready and not machine.is_included_in_share(self.share_of)
            total += count if may_be_old and is_excluded and machine.may_have_gpus else 0
        return total

    def _list_project_uncertainties(self, project: str, by_zone: SummaryByZone, asset_type: str) -> Iterator[Reason]:
        zonal = {zone: summary for zone, summary in by_zone.items() if zone}
        project_wide = by_zone.get(None)
        only_zones_are_current = zonal and (project_wide is None or self.is_stale(project_wide))
        for summary in dict.fromkeys(zonal.values() if only_zones_are_current else by_zone.values()):
            yield from self.list_snapshot_uncertainties(summary, project, asset_type)
        if only_zones_are_current:
            yield OnlyZonesListed(project, tuple(sorted(zonal)))

    def _filter_to_scopes(self, file: SnapshotSummary) -> SnapshotSummary | None:
        # An `--inventory` listing is never filtered by scope.
        if not self.excluded_projects or file is self._explicit_listing:
            return file
        return authority.exclude_projects(file, self.excluded_projects, self.projects, self.configured_scopes)


def format_project_suffix(project: str) -> str:
    return f" of {project}" if project else ""
