"""The old system's clusters, with the idle periods, candidate machines and shutdown commands of each."""

from bisect import bisect
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from shlex import join
from typing import NamedTuple

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import INSTANCE
from fleet.cloud.coverage import IdlePeriod, get_coverage
from fleet.cloud.events import LAUNCH_OPERATIONS, Event, Outcome
from fleet.cloud.inventory import GpuDataMissing, Inventory, OnlyZonesListed
from fleet.cloud.machines import MACHINE_ASSET_TYPES, Machine, MachineKind
from fleet.cloud.samples import CurrentMachine, SampleScope
from fleet.cloud.snapshots import from_unix_time
from fleet.cloud.summaries import Observation
from fleet.clusters.capacity import build_capacity_history, require_capacity_history
from fleet.clusters.parsers import GCP, Cluster, Dialect
from fleet.code.codebase import File
from fleet.config.cloud import ShutdownConfirmation
from fleet.context import MigrationContext
from fleet.utils.cache import memoize, memoized_property
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import group_by

type _MachineKey = tuple[SampleScope, str]  # A machine's scope and name, which identify it.


class CandidateMachine(NamedTuple):
    name: str
    project: str
    machine: Machine
    last_ran: datetime
    is_current: bool = False  # Whether it is running in the latest snapshot that covers it.
    is_stale: bool = False
    """Whether it ran before the idle period, and nothing shows that it had stopped when the period began."""
    has_failed: bool = False  # Whether `last_ran` is the time of a failed create or start.


class MachineActivity:
    def __init__(self, cloud: InventoryAnalysis, accelerator_head_clusters: Set[str]) -> None:
        """`accelerator_head_clusters` names the clusters whose head nodes are configured with accelerators."""
        self._cloud, self._coverage, self._old = cloud, get_coverage(cloud), cloud.config.old.name
        self._accelerator_head_clusters, self._get_scope = accelerator_head_clusters, cache(cloud.samples.get_scope)
        # The last earlier file bounds the lifetime of every machine before it.
        file_times = (file.coverage.time for file in cloud.samples.files if file.coverage.complete)
        earlier_times = [time for time in file_times if time <= self._coverage.earliest_relevant_time]
        self._since = max(earlier_times, default=from_unix_time(0))
        observations = cloud.samples.list_observations(self._since)
        events = cloud.audit_log.list_events(self._since, self._is_logged_candidate)
        records = group_by([*observations.filter_by_machine(self._is_candidate), *events], self._get_key)
        past = {key: found for key, group in records.items() if (found := self._evaluate_records(key, group))}
        self.candidates = list((past | self._find_current_candidates()).values())
        self.heads = self._find_head_nodes(observations.filter_by_machine(lambda machine: machine.is_head))
        """The old scheduler's existing head nodes, running or stopped, with the time of their last observation."""

    def _get_key(self, item: Observation | CurrentMachine | Event) -> _MachineKey:
        return self._get_scope(item.machine), item.name

    def _evaluate_records(self, key: _MachineKey, records: list[Observation | Event]) -> CandidateMachine | None:
        """Return the machine's last activity, if it is in the idle period or may extend into it."""
        scope, name = key
        period = self._coverage.get_idle_period(scope)
        sample_times = self._coverage.list_sample_times(scope, self._since)
        records.sort(key=lambda item: item.time if isinstance(item, Event) else from_unix_time(item.first_time))
        runs, is_running = _list_runs(records, sample_times[0] if sample_times else None, period.start)
        if not runs:
            return None
        time, machine, has_failed = max(runs, key=lambda run: run[0])
        if time >= period.start:
            return CandidateMachine(name, scope.project, machine, time, has_failed=has_failed)
        # A preempted node can disappear with no log entry, so only a later sample bounds its lifetime.
        may_have_run = is_running and not period.gap and machine.kind is not MachineKind.HEAD
        if may_have_run and bisect(sample_times, time) == bisect(sample_times, period.start):
            return CandidateMachine(name, scope.project, machine, time, is_stale=True)
        return None

    def _find_current_candidates(self) -> dict[_MachineKey, CandidateMachine]:
        candidates = {}
        for item in self._cloud.current_machines:
            machine, time = item.machine, item.observed_at
            if machine.is_running and self._is_candidate(machine):
                scope, name = self._get_key(item)
                is_recent = time >= self._coverage.get_idle_period(scope).start
                candidates[scope, name] = CandidateMachine(name, item.project, machine, time, is_recent, not is_recent)
        return candidates

    def _find_head_nodes(self, observations: Iterable[Observation]) -> list[CandidateMachine]:
        """Return the old scheduler's head nodes in the latest snapshots or the latest samples."""
        current = (item for item in self._cloud.current_machines if item.machine.is_head)
        heads = {self._get_key(item): (item.machine, item.observed_at) for item in current}
        for item in observations:
            time = from_unix_time(item.last_time)
            if time in self._coverage.get_idle_period(self._get_scope(item.machine)).sample_times[-1:]:
                heads.setdefault(self._get_key(item), (item.machine, time))
        found = (CandidateMachine(name, scope.project, *state) for (scope, name), state in heads.items())
        return [head for head in found if head.machine.attribution.scheduler == self._old]

    def _is_candidate(self, machine: Machine) -> bool:
        if machine.kind is MachineKind.HEAD:
            is_old = machine.attribution.scheduler == self._old
            return is_old and machine.may_have_gpus and machine.attribution.cluster in self._accelerator_head_clusters
        if machine.attribution.scheduler == self._old or machine.attribution.is_disputed:
            return True
        # Every project has VMs without accelerators that are unrelated to any scheduler.
        return machine.is_unclassified and (machine.kind.has_accelerator or machine.may_have_gpus)

    def _is_logged_candidate(self, machine: Machine) -> bool:
        """Most log entries omit the machine type, so that omission does not make an unattributed VM a candidate."""
        return machine.attribution.scheduler == self._old or (machine.is_tracked and self._is_candidate(machine))


def _list_runs(
    records: list[Observation | Event], first_sample_time: datetime | None, start: datetime
) -> tuple[list[tuple[datetime, Machine, bool]], bool]:
    """Return each activity of one machine as `(time, machine, has_failed)`, and whether it runs after `records`."""
    runs = []
    is_running: bool | None = None
    for item in records:
        if isinstance(item, Observation):
            first_time = from_unix_time(item.first_time)
            if item.machine.is_running:
                runs.append((from_unix_time(item.last_time), item.machine, False))
            # A machine that is first observed as stopped, preempted or deleting has run since the previous sample.
            elif is_running is None and first_sample_time and first_time > max(first_sample_time, start):
                runs.append((first_time, item.machine, False))
            # A machine that is stopped in every sample may have run between two samples.
            if item.transition_time:
                runs.append((from_unix_time(min(item.transition_time, item.last_time)), item.machine, False))
            is_running = item.machine.is_running
        elif item.operation in LAUNCH_OPERATIONS:
            runs.append((item.time, item.machine, item.outcome is Outcome.FAILED))
            is_running = bool(is_running) or item.outcome is not Outcome.FAILED
        elif item.outcome is not Outcome.FAILED:
            # Deleting a head, or a node that had already stopped, is teardown and not use.
            if is_running is not False and item.machine.kind is not MachineKind.HEAD:
                runs.append((item.time, item.machine, False))
            is_running = False
    return runs, bool(is_running)


class NoClusterFileForScheduler(Reason):
    scheduler: str
    message = "the repository has no cluster file of {scheduler}: check cloud.old.files"


@dataclass(frozen=True, eq=False)
class MachineGroup:
    """Clusters with the same zones and projects share one group of unassigned machines, so it is evaluated once."""

    candidates: list[CandidateMachine] = field(default_factory=list)
    scheduler: str = ""  # The old scheduler's name, for the reasons of unassigned machines.

    @memoized_property
    def running_count(self) -> int:
        """Read this only after `candidates` is complete."""
        return sum(candidate.is_current for candidate in self.candidates)


@dataclass
class OldCluster:
    name: str
    files: list[File] = field(default_factory=list)  # Its cluster files: existing files first, then deleted files.
    configured: list[Cluster] = field(default_factory=list)  # The current definition in each existing file.
    versions: list[Cluster] = field(default_factory=list)
    """The definitions in effect during the idle period, and the last definition in each deleted file."""
    unreadable_files: list[File] = field(default_factory=list)
    shutdown_confirmation: ShutdownConfirmation | None = None

    zones: set[str] = field(default_factory=set)
    observed_projects: set[str] = field(default_factory=set)
    """The projects in which any snapshot contains one of its machines."""
    heads: list[CandidateMachine] = field(default_factory=list)
    has_had_workers: bool = False  # Whether any version of its files since the start date allowed a worker.
    has_had_head: bool = False
    attributed: MachineGroup = field(default_factory=MachineGroup)
    unassigned: MachineGroup = field(default_factory=MachineGroup)
    """Machines in its zones that are attributed to no cluster."""

    idle_periods: list[IdlePeriod] = field(default_factory=list)
    """One period for each sample scope in which it can start a machine."""
    inventory_uncertainties: list[Reason] = field(default_factory=list)
    """The inventory-wide uncertainties that apply to this cluster."""
    unlisted_types: set[str] = field(default_factory=set)
    """The machine asset types with no recent listing in its projects and zones."""

    @property
    def has_running_head(self) -> bool:
        return any(head.machine.is_running for head in self.heads)

    @property
    def other_providers(self) -> list[str | None]:
        return list(dict.fromkeys(version.provider for version in self.versions if version.provider != GCP))

    @property
    def may_be_on_gcp(self) -> bool:
        return not self.versions or any(version.provider in (GCP, None) for version in self.versions)

    @property
    def is_listed(self) -> bool:
        """Whether recent snapshots cover all of its sample scopes."""
        are_recent = all(period.sample_times for period in self.idle_periods)
        return are_recent and not self.other_providers and not self.inventory_uncertainties


class OldClusterIndex:
    def __init__(self, context: MigrationContext) -> None:
        self._context, self._cloud = context, context.config.cloud
        self._old = self._cloud.old.name
        self.by_name: dict[str, OldCluster] = {}
        self.unassigned = MachineGroup([], self._old)
        self.inventory_uncertainties: list[Reason] = []
        """The reasons that the latest snapshots may be incomplete or stale."""
        self.idle_periods: list[IdlePeriod] = []
        """One period for each project in scope and each machine asset type that the old system uses."""
        self._required_types: set[str] = set()
        self.no_files_reason: Reason | None = None  # The reason that no cluster has a file, or None.
        past = (item for item in self._cloud.switched_off if item.on <= context.now.date())
        confirmations = sorted(past, key=lambda item: item.on)
        self.shutdown_confirmations = {name: item for item in confirmations for name in item.cluster}
        """The latest shutdown confirmation for each cluster name or template path."""
        try:
            self._add_configured_clusters()
        except MissingDataError as error:
            self.no_files_reason = error.reason
        for name, confirmation in self.shutdown_confirmations.items():
            if "/" not in name and not name.endswith((".yaml", ".yml")):
                self._get_or_create_cluster(name).shutdown_confirmation = confirmation
        try:
            self._add_observed_machines(context.cloud.inventory)
        except MissingDataError as error:
            self.inventory_uncertainties = [error.reason]
            for cluster in self.by_name.values():
                cluster.inventory_uncertainties = self.inventory_uncertainties if cluster.may_be_on_gcp else []

    def _get_or_create_cluster(self, name: str) -> OldCluster:
        return self.by_name.get(name) or self.by_name.setdefault(name, OldCluster(name))

    def _add_configured_clusters(self) -> None:
        capacity = require_capacity_history(self._context)
        # The idle period ends at the last sample, which may be up to `stale_after` days before the report.
        lookback = timedelta(days=self._cloud.quiet_days + self._cloud.stale_after)
        for scheduler, _, version in capacity.list_versions_since(self._context.now - lookback):
            if scheduler == self._old:
                cluster = self._get_or_create_cluster(version.name)
                cluster.versions.append(version)
                cluster.zones.update(version.zones)
        for version in (version for state in capacity.states for version in state.list_clusters(self._old)):
            if version.has_workers and version.name in self.by_name:
                self.by_name[version.name].has_had_workers = True
        unread = set(capacity.latest.list_unreadable_files(self._old))
        for scheduler, file, version in capacity.latest.clusters:
            if scheduler == self._old:
                self.by_name[version.name].configured.append(version)
                self.by_name[version.name].unreadable_files += unread & {file}
        for scheduler, file, version in [*capacity.latest.clusters, *capacity.last_versions.values()]:
            if scheduler == self._old and file not in (files := self.by_name[version.name].files):
                files.append(file)
        for (scheduler, name), increase_time in capacity.last_increase_times.items():
            confirmation = self.shutdown_confirmations.get(name)
            if scheduler == self._old and confirmation and confirmation.on < increase_time.date():
                del self.shutdown_confirmations[name]
        if not self.by_name and not unread:
            self.no_files_reason = NoClusterFileForScheduler(self._old)

    def _add_observed_machines(self, inventory: Inventory) -> None:
        # These two reasons are zone-specific; the idle periods and candidate machines account for them.
        zonal = OnlyZonesListed | GpuDataMissing
        self.inventory_uncertainties = [reason for reason in inventory.uncertainties if not isinstance(reason, zonal)]
        versions = (version for cluster in self.by_name.values() for version in cluster.versions)
        accelerator_head_clusters = {version.name for version in versions if version.head_kind.has_accelerator}
        activity = MachineActivity(self._context.cloud, accelerator_head_clusters)
        for head in activity.heads:
            if head.machine.attribution.cluster:
                cluster = self._get_or_create_cluster(head.machine.attribution.cluster)
                cluster.zones.add(head.machine.zone)
                cluster.heads.append(head)
                cluster.observed_projects.add(head.project)
                confirmation = cluster.shutdown_confirmation
                if confirmation and head.machine.is_running and head.last_ran.date() >= confirmation.on:
                    cluster.shutdown_confirmation = None
                    del self.shutdown_confirmations[cluster.name]
        self._assign_machines(activity.candidates, inventory)
        for machine in inventory.observed_machines:
            owner = self.by_name.get(machine.attribution.cluster or "")
            if owner and machine.attribution.scheduler == self._old:
                owner.observed_projects.add(inventory.projects.resolve_name(machine.project))
                owner.has_had_head |= machine.is_head
        for cluster in self.by_name.values():
            if cluster.may_be_on_gcp:
                self._add_idle_periods(cluster, inventory)
        asset_types = sorted(self._required_types.union(inventory.share_asset_types))
        self.idle_periods = get_coverage(self._context.cloud).list_idle_periods(asset_types)

    def _assign_machines(self, candidates: list[CandidateMachine], inventory: Inventory) -> None:
        # A rule that names a cluster without a file may contain a misspelling of an existing cluster.
        with_files = {name for name, cluster in self.by_name.items() if cluster.files}
        unconfirmed = {rule.cluster for rule in self._cloud.known} - with_files
        for candidate in candidates:
            attribution = candidate.machine.attribution
            name = attribution.cluster if attribution.scheduler == self._old else None
            if name:
                cluster = self._get_or_create_cluster(name)
                cluster.zones.add(candidate.machine.zone)
                cluster.observed_projects.add(candidate.project)
                cluster.attributed.candidates.append(candidate)
            if not name or name in unconfirmed:
                self.unassigned.candidates.append(candidate)
        by_project = group_by(self.unassigned.candidates, lambda candidate: candidate.project)

        @cache
        def find_unassigned(zones: frozenset[str], projects: frozenset[str] | None) -> MachineGroup:
            """An empty `zones` matches every zone, and None for `projects` matches every project."""
            groups = [self.unassigned.candidates] if projects is None else [by_project[key] for key in sorted(projects)]
            nearby = [item for group in groups for item in group if not zones or item.machine.zone in zones]
            return MachineGroup(nearby, self._old)

        for cluster in (cluster for cluster in self.by_name.values() if cluster.may_be_on_gcp):
            configured = _list_configured_projects(cluster, inventory)
            aliases = (inventory.projects.select_possible_aliases(project, by_project.keys()) for project in configured)
            projects = frozenset[str]().union(*aliases) if configured else None
            cluster.unassigned = find_unassigned(frozenset(cluster.zones), projects)
            if cluster.name in unconfirmed:
                own = {candidate.name for candidate in cluster.attributed.candidates}
                nearby = cluster.unassigned.candidates
                cluster.unassigned = MachineGroup([item for item in nearby if item.name not in own], self._old)

    def _add_idle_periods(self, cluster: OldCluster, inventory: Inventory) -> None:
        coverage = get_coverage(self._context.cloud)
        configured_projects = _list_configured_projects(cluster, inventory)
        if not configured_projects:
            cluster.inventory_uncertainties = self.inventory_uncertainties
        projects = sorted(configured_projects or cluster.observed_projects or coverage.projects)
        zones: Sequence[str | None] = sorted(cluster.zones) or (None,)
        kinds = {kind for version in cluster.versions for kind in version.worker_kinds}
        default_types = {INSTANCE} if cluster.versions else inventory.share_asset_types
        required_types = {kind.asset_type for kind in kinds} or default_types
        if not cluster.shutdown_confirmation:
            self._required_types.update(required_types)
        for asset_type in MACHINE_ASSET_TYPES:
            scopes = (SampleScope(project, asset_type, zone) for project in projects for zone in zones)
            periods = list(map(coverage.get_idle_period, scopes))
            if asset_type in required_types:
                cluster.idle_periods += periods
            if not all(period.sample_times for period in periods):
                cluster.unlisted_types.add(asset_type)


@memoize
def get_old_clusters(context: MigrationContext) -> OldClusterIndex:
    return OldClusterIndex(context)


def _list_configured_projects(cluster: OldCluster, inventory: Inventory) -> set[str]:
    return {inventory.projects.resolve_name(version.project) for version in cluster.versions if version.project}


def list_job_check_commands(cluster: OldCluster, context: MigrationContext) -> list[str]:
    """Return the commands that list the head's jobs, which neither the inventory nor the audit log shows."""
    if not cluster.files:
        return [f"# Check manually that no job runs on the head of {cluster.name!a}, which has no cluster file."]
    commands = ["# Continue only if there is no head, or it lists no running or pending job."]
    if not cluster.configured and (deletion := build_capacity_history(context).last_edits.get(cluster.files[0])):
        source = f"--source={deletion.sha}^"
        commands.append(join(["git", "--literal-pathspecs", "restore", source, "--", cluster.files[0].path]))
    return [*commands, _format_commands(cluster)[0]]


def list_shutdown_commands(cluster: OldCluster, context: MigrationContext) -> list[str]:
    """Return the commands as text to review. They are never run."""
    return [*list_job_check_commands(cluster, context), _format_commands(cluster)[1]] if cluster.files else []


def _format_commands(cluster: OldCluster) -> tuple[str, str]:
    """Return the command that lists jobs, and the one that shuts down. `./` stops a path from being an option."""
    path = f"./{cluster.files[0].path}"
    if cluster.versions[0].dialect is Dialect.IRIS:
        return join(["iris", "--config", path, "job", "list"]), join(["iris", "--config", path, "cluster", "stop"])
    return join(["ray", "exec", path, "ray job list"]), join(["ray", "down", path])
