"""Results from the snapshots at the reported time: nodes, shares, and the old system's resources."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, NamedTuple

from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE
from fleet.cloud.authority import SummaryByZone, may_be_label_filtered
from fleet.cloud.events import AuditLog, MergedLifetimes, merge_lifetimes
from fleet.cloud.inventory import Inventory, MayBeFiltered
from fleet.cloud.machines import MACHINE_ASSET_TYPES, MachineCount, MachineKind, MatchedBy, Provisioning, get_generation
from fleet.cloud.samples import CurrentMachine, Samples, list_current_machines
from fleet.cloud.summaries import SnapshotSummary, TeardownResource
from fleet.config.cloud import UNATTRIBUTED, ShareOf, TeardownGroupConfig
from fleet.config.file import Settings
from fleet.utils.cache import memoize, memoized_property
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Row, group_by

type _ShareSources = dict[str, dict[str, SummaryByZone]]  # One data point's snapshots, by asset type and project.
_IMAGE = "artifactregistry.googleapis.com/DockerImage"
_GCLOUD_GROUPS = {
    NODE: "compute tpus tpu-vm",
    QUEUED_RESOURCE: "compute tpus queued-resources",
    INSTANCE: "compute instances",
    "compute.googleapis.com/Disk": "compute disks",
    "compute.googleapis.com/Firewall": "compute firewall-rules",
    "secretmanager.googleapis.com/Secret": "secrets",
    _IMAGE: "artifacts docker images",
}


class NodeRow(Row):
    """A machine in the latest snapshot, of the kinds that share counts, largest first."""

    name: Annotated[str, "The last part of the resource's name."]
    zone: Annotated[str, "Where it is."]
    state: Annotated[str | None, "Google's word, such as `READY`, `RUNNING` or `PREEMPTED`."]
    scheduler: Annotated[str, "The old scheduler, the new one, or `Unattributed`."]
    matched_by: Annotated[MatchedBy | None, "How it is claimed; null where nothing claims it."]
    cluster: Annotated[str | None, "Its cluster, where a label, its name or the config gives one."]
    pool: Annotated[str | None, "Its pool, where a label or the config gives one."]
    accelerator: Annotated[str | None, "Its type and size, such as `v4-8` or `h100-8`."]
    chips: Annotated[int | None, "Null where its size is unknown."]
    generation: Annotated[str | None, "Such as `v4` or `h100`."]
    project: Annotated[str, "By id where that is known, and otherwise by number."]
    disputed: Annotated[bool, "Both schedulers claim it."]
    unrelated: Annotated[str | None, "What `cloud.known` says that an unattributed machine is."]
    seen: Annotated[datetime | None, "Its snapshot's time; null for a listing with no date."]
    kind: Annotated[MachineKind, "What kind of machine."]
    provisioning: Annotated[Provisioning | None, "How it is paid for; null where its record does not say."]
    ready: Annotated[bool, "It is a `READY` node or a `RUNNING` instance, and so is in the share."]


def _build_node_row(current: CurrentMachine, inventory: Inventory) -> NodeRow:
    machine, attribution = current.machine, current.machine.attribution
    return NodeRow(
        name=current.name,
        zone=machine.zone,
        state=machine.state,
        scheduler=attribution.scheduler,
        matched_by=attribution.matched_by,
        cluster=attribution.cluster,
        pool=attribution.pool,
        accelerator=machine.accelerator,
        chips=machine.chips,
        generation=get_generation(machine.accelerator),
        project=current.project,
        disputed=attribution.is_disputed,
        unrelated=attribution.unrelated,
        seen=None if current.snapshot is inventory.undated_listing else current.observed_at,
        kind=machine.kind,
        provisioning=machine.provisioning,
        ready=machine.is_ready,
    )


class ShareRow(Row):
    """A snapshot and a scheduler: its ready machines, and its share of them from 0 to 1."""

    time: Annotated[datetime, "When the snapshot was read, or the time of the estimate."]
    scheduler: Annotated[str, "The old scheduler, the new one, or `Unattributed`."]
    nodes: Annotated[int, "Its ready machines, of the kinds that `share_of` names."]
    chips: Annotated[int | None, "Their chips; null where none is of known size."]
    node_share: Annotated[float | None, "Its part of all such machines."]
    chip_share: Annotated[float | None, "Its part of all known chips."]
    node_share_max: Annotated[float | None, "With the unexplained unattributed machines added."]
    chip_share_max: Annotated[float | None, "Likewise; null while any machine is of unknown size."]
    by_label: Annotated[int, "How many of its machines a label claims."]
    unsized: Annotated[int, "How many are of unknown size."]
    complete: Annotated[bool, "Every project was listed in full, and lately."]
    share_of: Annotated[ShareOf, "Which machines are counted: TPU slices and TPU VMs, GPU VMs, or every kind."]
    estimate: Annotated[bool, "The row precedes the first snapshot, and is computed from the audit log."] = False
    is_old: Annotated[bool, "Whether `scheduler` is the old one."] = False
    snapshot: str
    zones: frozenset[str]


class _ShareTotals(NamedTuple):
    nodes: int
    chips: int
    unsized: int
    by_label: int


def _measure_shares(inventory: Inventory) -> list[ShareRow]:
    replays = [inventory.require_replay(asset_type) for asset_type in inventory.share_asset_types]
    pairs = ((replay, authority) for replay in replays for authority in replay.authorities)
    usable = [(replay, entry) for replay, entry in pairs if not may_be_label_filtered(entry.summary, replay.asset_type)]
    if not usable:
        raise MissingDataError(MayBeFiltered())
    latest: _ShareSources = {asset_type: {} for asset_type in inventory.share_asset_types}
    rows: list[ShareRow] = []
    by_time = group_by(usable, lambda pair: pair[1].summary.coverage.time)
    for time in sorted(by_time):
        for replay, authority in by_time[time]:
            replay.apply_authority(latest[replay.asset_type], authority)
        listed = [count for name in latest for count in inventory.select_machines(latest[name], name)]
        is_complete = all(_is_complete(inventory, latest[name], name, time) for name in latest)
        rows += _build_share_rows(inventory, listed, time, authority.summary.name, is_complete=is_complete)
    return rows


def _estimate_shares(
    inventory: Inventory, log: AuditLog, lifetimes: MergedLifetimes, until: datetime
) -> list[ShareRow]:
    """Return the shares at the time of day of `until`, on each earlier day that every project's log covers."""
    machines = [machine._replace(state="READY") for machine in lifetimes.machines]
    codes, starts, ends = (lifetimes.rows[column].to_numpy() for column in ("code", "start", "end"))
    windows = [log.windows.get(project, []) for project in inventory.listed_projects | log.windows.keys()]
    rows: list[ShareRow] = []
    for days_back in range((until - min(items[0].start for items in windows if items)).days, 0, -1):
        time = until - timedelta(days=days_back)
        if all(any(window.start <= time <= window.end for window in items) for items in windows):
            running = Counter(codes[(starts <= time.timestamp()) & (time.timestamp() < ends)].tolist())
            counts = [MachineCount(machines[code], count) for code, count in running.items()]
            estimates = _build_share_rows(inventory, counts, time, "", is_complete=False)
            rows += (replace(row, estimate=True) for row in estimates)
    return rows


def _build_share_rows(
    inventory: Inventory, listed: Sequence[MachineCount], time: datetime, snapshot: str, *, is_complete: bool
) -> Iterator[ShareRow]:
    counted = [count for count in listed if count.machine.is_included_in_share(inventory.share_of)]
    ready = [count for count in counted if count.machine.is_ready]
    zones = frozenset(count.machine.zone for count in counted)
    total = _sum_counts(ready)
    unexplained = _sum_counts([count for count in ready if count.machine.is_unclassified])
    for scheduler in inventory.cloud.scheduler_names:
        own = _sum_counts([count for count in ready if count.machine.attribution.scheduler == scheduler])
        possible = _sum_counts([]) if scheduler == UNATTRIBUTED else unexplained
        has_chips = not own.nodes or own.unsized < own.nodes
        yield ShareRow(
            time=time,
            scheduler=scheduler,
            nodes=own.nodes,
            chips=own.chips if has_chips else None,
            node_share=own.nodes / total.nodes if total.nodes else None,
            chip_share=own.chips / total.chips if total.chips and has_chips else None,
            node_share_max=(own.nodes + possible.nodes) / total.nodes if total.nodes else None,
            chip_share_max=(own.chips + possible.chips) / total.chips if total.chips and not total.unsized else None,
            by_label=own.by_label,
            unsized=own.unsized,
            complete=is_complete,
            share_of=inventory.share_of,
            is_old=scheduler == inventory.cloud.old.name,
            snapshot=snapshot,
            zones=zones,
        )


def _is_complete(inventory: Inventory, latest: dict[str, SummaryByZone], asset_type: str, time: datetime) -> bool:
    coverages = [summary.coverage for summary in {source for by_zone in latest.values() for source in by_zone.values()}]
    are_current = all(entry.complete and time - entry.time <= inventory.max_snapshot_age for entry in coverages)
    is_truncated = any(truncation.type == asset_type for coverage in coverages for truncation in coverage.truncated)
    has_every_zone = bool(latest) and all(None in by_zone for by_zone in latest.values())
    return are_current and has_every_zone and not is_truncated and inventory.configured_scopes <= latest.keys()


def _sum_counts(counts: Sequence[MachineCount]) -> _ShareTotals:
    nodes = sum(count for _, count in counts)
    chips = sum((machine.chips or 0) * count for machine, count in counts)
    unsized = sum(count for machine, count in counts if machine.chips is None)
    by_label = sum(count for machine, count in counts if machine.attribution.matched_by is MatchedBy.LABEL)
    return _ShareTotals(nodes, chips, unsized, by_label)


class LeftoverRow(Row):
    """A cloud resource of the old system, present or deleted."""

    group: Annotated[str, "Its group in `cloud.leftovers`."]
    name: Annotated[str, "The last part of the resource's name."]
    location: Annotated[str, "A zone, a region or `global`."]
    present: Annotated[bool, "False once a complete snapshot of its project has lacked it."]
    gone_at: Annotated[datetime | None, "That snapshot's time."]
    region: Annotated[str, "Its location, without the zone's letter."]
    project: Annotated[str, "By id where that is known, and otherwise by number."]
    apart: Annotated[bool, "Its group is excluded from the headline."]
    teardown: Annotated[str | None, "The commands that delete it, in order, to review; null once it is deleted."]


class TeardownCount(NamedTuple):
    snapshot: SnapshotSummary
    present_count: int
    total_count: int


class TeardownStatus(NamedTuple):
    """One group's resources. Only a complete snapshot of a resource's project can prove that it was deleted."""

    group: TeardownGroupConfig
    rows: list[LeftoverRow]
    counts: list[TeardownCount]

    def get_count_at(self, time: datetime) -> TeardownCount | None:
        return next((count for count in reversed(self.counts) if count.snapshot.coverage.time <= time), None)


def _build_teardown_status(inventory: Inventory, group: TeardownGroupConfig) -> TeardownStatus:
    deleted_at: dict[TeardownResource, datetime] = {}
    present: set[TeardownResource] = set()
    originals: dict[TeardownResource, TeardownResource] = {}
    counts = []
    for summary, projects in inventory.get_replay(group.type).authorities:
        listed = set()
        for resource in (item for item in summary.teardown_resources if item.group == group.group):
            resolved = resource._replace(project=inventory.projects.resolve_name(resource.project))
            # Sources differ in the case of collection names, but gcloud needs the original.
            listed.add(key := resolved._replace(parent_path=resource.parent_path.lower()))
            originals[key] = resolved
        for item in present - listed if summary.coverage.complete else ():
            is_covered = inventory.has_untruncated_coverage(summary, item.project, group.type, item.location)
            if is_covered and item.project in projects:
                deleted_at[item] = summary.coverage.time
                present.remove(item)
        present |= listed
        counts.append(TeardownCount(summary, len(present), len(present.union(deleted_at))))
    rows = [
        LeftoverRow(
            group=group.group,
            name=item.name,
            location=item.location,
            present=item in present,
            gone_at=None if item in present else deleted_at[item],
            region=re.sub(r"(?<=\d)-[a-z]$", "", item.location),
            project=item.project,
            apart=group.apart,
            teardown=_format_delete_command(group.type, originals[item]) if item in present else None,
        )
        for item in sorted(present.union(deleted_at))
    ]
    return TeardownStatus(group, rows, counts)


def _format_delete_command(asset_type: str, resource: TeardownResource) -> str:
    """Return the command that deletes `resource`. A full resource name cannot be parsed as an option."""
    if asset_type not in _GCLOUD_GROUPS or not resource.project:
        return f"# Delete {resource.name!a} manually."
    command = ["gcloud", *_GCLOUD_GROUPS[asset_type].split(), "delete"]
    if asset_type != _IMAGE:
        return shlex.join([*command, f"projects/{resource.project}/{resource.parent_path}/{resource.name}"])
    repository = resource.parent_path.partition("/repositories/")[2].partition("/")[0]
    image = f"{resource.location}-docker.pkg.dev/{resource.project}/{repository}/{resource.name}"
    return shlex.join([*command, image, "--delete-tags"])


class CloudDisabled(Reason):
    message = "This migration is about code alone. To add a cloud side, set cloud.enabled = true."


class InventoryAnalysis:
    def __init__(self, settings: Settings, now: datetime) -> None:
        self.config = settings.config.cloud
        self.is_enabled = settings.has_cloud
        self.settings, self.now = settings, now
        self.period_start = now - timedelta(days=settings.period)

    def require_enabled(self) -> None:
        if not self.is_enabled:
            raise MissingDataError(CloudDisabled())

    @memoized_property
    def inventory(self) -> Inventory:
        self.require_enabled()
        return Inventory(self.config, self.settings.config.data_dir, self.settings.inventories, self.now)

    @memoized_property
    def samples(self) -> Samples:
        return Samples(self.inventory)

    @memoized_property
    def audit_log(self) -> AuditLog:
        return AuditLog(self.inventory, self.samples, self.settings.config.data_dir)

    @memoized_property
    def lifetimes(self) -> MergedLifetimes | None:
        """The lifetimes since the audit log's start, or None if no log is stored."""
        log, build = self.audit_log, partial(merge_lifetimes, self.audit_log, self.samples)
        return MergedLifetimes._make(log.load_cached_frames("lifetimes", build)) if log.windows else None

    def require_samples(self) -> Samples:
        """Return `samples`, or raise if no stored file covers a machine asset type."""
        if all(set(MACHINE_ASSET_TYPES).isdisjoint(file.coverage.types) for file in self.samples.files):
            self.inventory.require_replay(NODE)
        return self.samples

    @property
    def share_of(self) -> ShareOf:
        """The machine kinds that share counts. Headings need it even when cloud analysis is disabled."""
        return self.inventory.share_of if self.is_enabled else ShareOf.ALL

    @memoized_property
    def current_machines(self) -> list[CurrentMachine]:
        return list_current_machines(self.inventory, self.samples)

    @memoized_property
    def teardown_statuses(self) -> dict[str, TeardownStatus]:
        return {group.group: _build_teardown_status(self.inventory, group) for group in self.config.leftovers}


@memoize
def list_nodes(cloud: InventoryAnalysis) -> list[NodeRow]:
    for asset_type in cloud.inventory.share_asset_types:
        cloud.inventory.require_replay(asset_type)
    counted = (item for item in cloud.current_machines if item.machine.is_included_in_share(cloud.share_of))
    nodes = (_build_node_row(item, cloud.inventory) for item in counted)
    return sorted(nodes, key=lambda node: (-(node.chips or 0), node.name, node.zone))


@memoize
def list_shares(cloud: InventoryAnalysis) -> list[ShareRow]:
    measured = _measure_shares(cloud.inventory)
    if not cloud.lifetimes:
        return measured
    return [*_estimate_shares(cloud.inventory, cloud.audit_log, cloud.lifetimes, measured[0].time), *measured]
