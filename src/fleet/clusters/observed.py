"""Rows for nodes, shares, leftovers and pools, and the gaps in them."""

from collections import Counter
from collections.abc import Iterator
from copy import replace
from datetime import datetime
from typing import Annotated

from fleet.cloud.analysis import InventoryAnalysis, LeftoverRow, ShareRow, TeardownStatus, list_nodes, list_shares
from fleet.cloud.inventory import MayBeFiltered
from fleet.cloud.machines import KIND_NOUNS, SHARE_NODE_LABELS, Machine, MachineKind
from fleet.clusters.capacity import ConfiguredCluster, NameListReason, build_capacity_history, require_capacity_history
from fleet.clusters.old_clusters import get_old_clusters, list_job_check_commands
from fleet.clusters.parsers import GCP, Dialect, Pool
from fleet.clusters.verdict import evaluate_cloud, evaluate_clusters
from fleet.code.codebase import File
from fleet.config.cloud import ShareOf
from fleet.context import MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Answer, MissingDataError, Reason, list_or_empty
from fleet.utils.rows import Row, group_by

_NOT_IDLE_COMMENT = "# Not yet: a cluster that may need this is not confirmed idle."
_NO_POOL = ""


class ProjectsExcluded(NameListReason):
    message = "Snapshots of {names} are excluded, because cloud.scopes does not include them."


class FilesSkipped(Reason):
    paths: tuple[str, ...]
    are_templates: bool

    def __str__(self) -> str:
        if self.are_templates:
            return f"Skipped {format_count(len(self.paths), 'template')} of cluster files: {format_list(self.paths)}."
        skipped = f"Skipped {format_count(len(self.paths), 'cluster file')} among the docs, examples or tests"
        return f"{skipped}: {format_list(self.paths)}. To count one, name it in cloud.old.files or cloud.new.files."


class UnknownChipCount(Reason):
    machines: int
    message = "Chip counts exclude {machines:ready machine} whose size is unknown."


class ExcludedFromShare(Reason):
    kind: MachineKind
    machines: int
    share_of: ShareOf

    def __str__(self) -> str:
        running, label = format_count(self.machines, KIND_NOUNS[self.kind]), SHARE_NODE_LABELS[self.share_of]
        return f"The share counts only {label}, so it excludes {running}. Set cloud.share_of to change that."


class NoTeardownGroups(Reason):
    message = "The config lists no cloud resources to delete. Add [[cloud.leftovers]] groups, as `fleet init` shows."


def list_old_shares(cloud: InventoryAnalysis) -> list[ShareRow]:
    return [row for row in list_shares(cloud) if row.scheduler == cloud.config.old.name]


def compare_shares(cloud: InventoryAnalysis) -> tuple[ShareRow | None, ShareRow]:
    """Return the share at the start of the review period, or None if it is not comparable, and the share now."""
    now = _find_share_at(cloud, cloud.now) or _get_last_share(cloud)
    before = _find_share_at(cloud, cloud.period_start)
    # A partial listing with fewer zones would make the machines in the other zones appear deleted.
    is_comparable = before is not None and before is not now and (now.complete or now.zones >= before.zones)
    return before if is_comparable else None, now


def list_teardown_resources(context: MigrationContext) -> list[LeftoverRow]:
    rows = [row for teardown in require_teardown_statuses(context.cloud) for row in teardown.rows]
    clusters, evaluations = get_old_clusters(context).by_name.values(), evaluate_clusters(context)
    owners = {(head.project, head.machine.zone, head.name): cluster for cluster in clusters for head in cluster.heads}
    for index, row in enumerate(rows):
        if row.teardown:
            owner = owners.get((row.project, row.location, row.name))
            # Any cluster may need a resource that is not a head.
            verdict = evaluations[owner.name] if owner else evaluate_cloud(context)
            warnings = [] if verdict.evaluation.answer is Answer.YES else [_NOT_IDLE_COMMENT]
            commands = list_job_check_commands(owner, context) if owner and owner.has_running_head else []
            rows[index] = replace(row, teardown="\n".join([*warnings, *commands, row.teardown]))
    return rows


def require_teardown_statuses(cloud: InventoryAnalysis) -> list[TeardownStatus]:
    teardowns = list(cloud.teardown_statuses.values())
    if not teardowns:
        raise MissingDataError(NoTeardownGroups())
    if not any(teardown.counts for teardown in teardowns):
        cloud.inventory.require_replay(teardowns[0].group.type)
    return teardowns


def _get_last_share(cloud: InventoryAnalysis) -> ShareRow:
    """Return the last share even if stale. Raise if `nodes` has a later listing, which could contradict it."""
    last = list_old_shares(cloud)[-1]
    if any(node.seen is None or node.seen > last.time for node in list_nodes(cloud)):
        raise MissingDataError(MayBeFiltered())
    return last


def _find_share_at(cloud: InventoryAnalysis, time: datetime) -> ShareRow | None:
    oldest = time - cloud.inventory.max_snapshot_age
    fresh = [row for row in list_old_shares(cloud) if oldest <= row.time <= time]
    return max(fresh, key=lambda row: (row.complete, row.time), default=None)


def find_skipped_files(context: MigrationContext) -> list[Reason]:
    skipped = list_or_empty(lambda context: build_capacity_history(context).latest.skipped, context)
    groups = group_by(skipped, lambda skip: skip.template is not None).items()
    return [FilesSkipped(tuple(dict.fromkeys(skip.file.path for skip in group)), key) for key, group in groups]


def find_out_of_scope_projects(cloud: InventoryAnalysis) -> list[Reason]:
    excluded_projects = cloud.inventory.excluded_projects
    return [ProjectsExcluded(tuple(sorted(excluded_projects)))] if excluded_projects else []


def find_unknown_chip_counts(cloud: InventoryAnalysis) -> list[Reason]:
    unsized = [node for node in list_nodes(cloud) if node.chips is None and node.ready]
    return [UnknownChipCount(len(unsized))] if unsized else []


def find_share_exclusions(cloud: InventoryAnalysis) -> list[Reason]:
    share_of, machines = cloud.share_of, (current.machine for current in cloud.current_machines)
    relevant = (machine for machine in machines if machine.is_ready and machine.kind.has_accelerator)
    excluded = (item for item in relevant if not (item.attribution.unrelated or item.is_included_in_share(share_of)))
    kinds = Counter(machine.kind for machine in excluded)
    return [ExcludedFromShare(kind, count, share_of) for kind, count in sorted(kinds.items())]


class PoolRow(Row):
    """A pool in one zone, from a cluster file or `cloud.known`, beside its ready machines."""

    scheduler: Annotated[str, "The old scheduler or the new one."]
    cluster: Annotated[str, "Its cluster."]
    pool: Annotated[str, "Its name."]
    zone: Annotated[str | None, "Its zone; for Ray, the cluster's first."]
    accelerator: Annotated[str | None, "Its type and size."]
    floor: Annotated[int, "Its minimum nodes."]
    cap: Annotated[int | None, "Its maximum nodes; null is no limit."]
    observed: Annotated[int | None, "Its ready machines; null where the snapshots cannot show that there are none."]
    over_cap: Annotated[bool | None, "More are running than its maximum, not counting manually created ones."]
    uncapped_twin: Annotated[bool, "It has no maximum, while a pool of the same accelerator has one."]
    path: Annotated[str, "Its cluster file."]
    kind: Annotated[MachineKind, "What kind of machine it starts."]
    by_hand: Annotated[int | None, "How many of its ready machines were created manually."]
    repo: Annotated[str, "Its file's repository."]
    quota_pool: Annotated[str | None, "Iris's quota pool. Its sizes in one zone share the same chips."]
    file: File


class _ReadyMachineIndex:
    def __init__(self, cloud: InventoryAnalysis) -> None:
        self._cloud = cloud
        present = list_or_empty(lambda cloud: cloud.current_machines, cloud)
        workers = (current.machine for current in present if current.machine.is_ready and not current.machine.is_head)
        self._ready = group_by(workers, _get_pool_label)

    def list_ready_machines(self, configured: ConfiguredCluster, pool: Pool) -> list[Machine] | None:
        """Return the ready machines of `pool`, or None if none are listed and their absence cannot be confirmed."""
        if configured.cluster.provider not in (GCP, None):
            return None
        if ready := self._list_labelled_machines(configured, pool, pool.pool.removesuffix(f"-{pool.zone}")):
            return ready
        unassigned = self._list_labelled_machines(configured, pool, _NO_POOL)
        return [] if not unassigned and self._has_recent_listing(configured, pool) else None

    def list_manual_pools(self, configured: ConfiguredCluster) -> list[Pool]:
        """Return the pools that have ready machines and that only `cloud.known` defines."""
        names = {rule.pool for rule in self._cloud.config.known} - {pool.pool for pool in configured.cluster.pools}
        pools = []
        for name in sorted(filter(None, names)):
            if machines := self._ready.get((configured.scheduler, configured.cluster.name, name)):
                sizes = {machine.accelerator for machine in machines}
                accelerator = sizes.pop() if len(sizes) == 1 else None
                pools.append(Pool(name, machines[0].zone, accelerator, 0, None, machines[0].kind))
        return pools

    def _list_labelled_machines(self, configured: ConfiguredCluster, pool: Pool, name: str) -> list[Machine]:
        named = self._ready.get((configured.scheduler, configured.cluster.name, name), [])
        zones = _list_pool_zones(configured, pool)
        return [machine for machine in named if machine.zone in zones or not zones]

    def _has_recent_listing(self, configured: ConfiguredCluster, pool: Pool) -> bool:
        inventory, project = self._cloud.inventory, configured.cluster.project
        projects = [inventory.projects.resolve_name(project)] if project else inventory.listed_projects
        zones = _list_pool_zones(configured, pool) or (None,)
        asset_type = pool.kind.asset_type
        are_listed = [inventory.has_current_coverage(name, asset_type, zone) for name in projects for zone in zones]
        is_scope_covered = bool(project) or not inventory.list_uncovered_scopes(asset_type)
        return bool(are_listed) and all(are_listed) and is_scope_covered


def _get_pool_label(machine: Machine) -> tuple[str, str | None, str]:
    # Iris labels a machine with the pool name followed by the zone.
    pool = (machine.attribution.pool or _NO_POOL).removesuffix(f"-{machine.zone}")
    return machine.attribution.scheduler, machine.attribution.cluster, pool


def _list_pool_zones(configured: ConfiguredCluster, pool: Pool) -> list[str]:
    """Return the zones of `pool`. A Ray pool spans all zones of its cluster."""
    if configured.cluster.dialect is Dialect.RAY:
        return configured.cluster.zones
    return [pool.zone] if pool.zone else []


@memoize
def list_pools(context: MigrationContext) -> list[PoolRow]:
    clusters = require_capacity_history(context).latest.clusters
    running, old = _ReadyMachineIndex(context.cloud), context.config.cloud.old.name
    return [row for configured in clusters for row in _build_pool_rows(configured, running, old)]


def _build_pool_rows(configured: ConfiguredCluster, running: _ReadyMachineIndex, old: str) -> Iterator[PoolRow]:
    cluster = configured.cluster
    capped = {pool.accelerator for pool in cluster.pools if pool.accelerator and pool.max_nodes != cluster.max_workers}
    manual_pools = running.list_manual_pools(configured)
    for pool in [*cluster.pools, *manual_pools]:
        ready = running.list_ready_machines(configured, pool)
        by_hand = sum(machine.attribution.is_manual or pool in manual_pools for machine in ready or ())
        is_over = pool.max_nodes is not None and len(ready or ()) - by_hand > pool.max_nodes
        is_uncapped_twin = pool.max_nodes == cluster.max_workers and pool.accelerator in capped
        yield PoolRow(
            scheduler=configured.scheduler,
            cluster=cluster.name,
            pool=pool.pool,
            zone=pool.zone,
            accelerator=pool.accelerator,
            floor=pool.min_nodes,
            cap=pool.max_nodes,
            observed=None if ready is None else len(ready),
            over_cap=None if ready is None else is_over,
            uncapped_twin=configured.scheduler == old and is_uncapped_twin,
            path=configured.file.path,
            kind=pool.kind,
            by_hand=None if ready is None else by_hand,
            repo=configured.file.repo,
            quota_pool=pool.quota_pool,
            file=configured.file,
        )
