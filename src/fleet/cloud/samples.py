"""Every sample of the machines, and the machines in the latest samples."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fleet.cloud.assets import IndexArray, group_equal_rows
from fleet.cloud.authority import may_be_label_filtered, replay_snapshots
from fleet.cloud.inventory import Inventory
from fleet.cloud.machines import MACHINE_ASSET_TYPES, Machine, MachineEncoder
from fleet.cloud.snapshots import UnixTime, to_unix_time
from fleet.cloud.summaries import Observations, SnapshotSummary, batch_snapshots, extract_observations
from fleet.utils.formatting import track_progress
from fleet.utils.rows import group_by

RECENT_DAYS = 28


class SampleScope(NamedTuple):
    """A project, asset type and zone. All its machines are covered by the same samples."""

    project: str
    asset_type: str
    zone: str | None  # None means all zones.


class Samples:
    """Sample times come from cached summaries. A file is opened only when its observations are requested."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.files = sorted([*inventory.summaries, *inventory.series], key=lambda file: file.coverage.time)
        self.first_recent_day = inventory.now.date() - timedelta(days=RECENT_DAYS - 1)
        self._machine_encoder = MachineEncoder(inventory.cloud)
        self.get_files_by_project = cache(self._group_files_by_project)
        self._recent_observations: dict[tuple[SnapshotSummary, ...], Observations] = {}
        """Cached because several frames use them. Caching older files would use too much memory."""

    def list_complete_files(self, scope: SampleScope, since: datetime) -> list[SnapshotSummary]:
        """Return the files from `since` onward that list `scope` completely, with no truncated record."""
        files = self.get_files_by_project(scope.asset_type).get(scope.project, [])
        recent = (file for file in files if file.coverage.time >= since)
        return [file for file in recent if self._inventory.has_untruncated_coverage(file, *scope)]

    def list_sample_times(self, scope: SampleScope, since: datetime) -> tuple[UnixTime, ...]:
        times = sorted({time for file in self.list_complete_files(scope, since) for time in file.coverage.sample_times})
        return tuple(times[bisect_left(times, to_unix_time(since)) :])

    def list_observations(self, since: datetime) -> Observations:
        """Return the observations from `since` onward, including those of incomplete samples."""
        files = (file for file in self.files if file.coverage.time >= since)
        groups = list(map(tuple, group_by(files, _get_merge_key).values()))
        merged = track_progress(self._load_merged(groups), "Listing machines", len(groups))
        observations = Observations.concatenate_parts(self._machine_encoder.machines, list(merged))
        return observations.take_rows(observations.last_times >= to_unix_time(since))

    def load_observations(self, files: Sequence[SnapshotSummary]) -> Iterator[Observations]:
        return self._load_merged([(file,) for file in files])

    def _load_merged(self, groups: Sequence[tuple[SnapshotSummary, ...]]) -> Iterator[Observations]:
        cached = self._recent_observations.copy()
        batches = batch_snapshots(file.load_snapshot() for files in groups if files not in cached for file in files)
        opened = chain.from_iterable(extract_observations(batch, self._machine_encoder) for batch in batches)
        for files in groups:
            observations = cached[files] if files in cached else _merge_consecutive([next(opened) for _ in files])
            if files[0].coverage.time.date() >= self.first_recent_day:
                self._recent_observations[files] = observations
            yield observations

    def get_scope(self, machine: Machine) -> SampleScope:
        project = self._inventory.projects.resolve_name(machine.project)
        return SampleScope(project, machine.kind.asset_type, machine.zone)

    def index_scopes(self, machines: Sequence[Machine], codes: ArrayLike) -> tuple[list[SampleScope], IndexArray]:
        """Return the sorted distinct scopes of `machines`, and the index into them of each of `codes`."""
        scopes = list(map(self.get_scope, machines))
        indices = {scope: index for index, scope in enumerate(sorted(set(scopes)))}
        return list(indices), np.array([indices[scope] for scope in scopes], np.intp)[np.asarray(codes, np.intp)]

    def _group_files_by_project(self, asset_type: str) -> dict[str, list[SnapshotSummary]]:
        """Return, per project, the complete files that are authoritative for `asset_type`, oldest first."""
        replay = replay_snapshots(self.files, asset_type, self._inventory.projects, self._inventory.configured_scopes)
        pairs = ((project, summary) for summary, projects in replay.complete_authorities for project in projects)
        return {name: [file for _, file in group] for name, group in group_by(pairs, lambda pair: pair[0]).items()}


def _get_merge_key(file: SnapshotSummary) -> Hashable:
    """Snapshots with equal coverage in one clock hour are merged, because their rows mostly repeat."""
    coverage, hour = file.coverage, file.coverage.time.replace(minute=0, second=0, microsecond=0)
    return file if coverage.series or not coverage.scopes else replace(coverage, time=hour)


def _merge_consecutive(parts: Sequence[Observations]) -> Observations:
    """Merge the equal rows of consecutive snapshots into one observation each."""
    if len(parts) == 1:
        return parts[0]
    rows = Observations.concatenate_parts(parts[0].machines, parts)
    _, ids = group_equal_rows([rows.names, rows.machine_codes, rows.transition_times])
    keys = ids * (len(parts) + 1) + np.repeat(np.arange(len(parts)), [len(part.names) for part in parts])
    order = np.argsort(keys)
    is_start = np.diff(keys[order], prepend=-2) > 1
    first_rows, last_rows = order[is_start], order[np.roll(is_start, -1)]
    rows.last_times[first_rows] = rows.last_times[last_rows]
    return rows.take_rows(np.isin(np.arange(len(keys)), first_rows))


class CurrentMachine(NamedTuple):
    name: str
    project: str
    machine: Machine
    snapshot: SnapshotSummary

    @property
    def observed_at(self) -> datetime:
        return self.snapshot.coverage.time


def list_current_machines(inventory: Inventory, samples: Samples) -> list[CurrentMachine]:
    """List the machines of all kinds and states in the latest snapshots."""
    layers = {asset_type: _list_effective_snapshots(inventory, asset_type) for asset_type in MACHINE_ASSET_TYPES}
    files = list({file: None for by_project in layers.values() for files in by_project.values() for file in files})
    listed: defaultdict[tuple[SnapshotSummary, str, str], list[CurrentMachine]] = defaultdict(list)
    for file, observations in zip(files, samples.load_observations(files), strict=True):
        for name, machine, *_ in observations.filter_by_machine(lambda machine: machine.is_tracked):
            project = inventory.projects.resolve_name(machine.project)
            listed[file, project, machine.kind.asset_type].append(CurrentMachine(name, project, machine, file))
    machines = []
    for asset_type, by_project in layers.items():
        for project, summaries in by_project.items():
            current: list[CurrentMachine] = []
            for summary in summaries:
                current = _merge_listing(current, listed[summary, project, asset_type], summary, asset_type)
            machines += current
    return machines


def _list_effective_snapshots(inventory: Inventory, asset_type: str) -> dict[str, list[SnapshotSummary]]:
    """Return, per project, the latest complete snapshots and the later listings that are not superseded."""
    layers: dict[str, list[SnapshotSummary]] = {}
    for summary, projects in inventory.get_replay(asset_type).authorities:
        for project in sorted(projects):
            kept = [layer for layer in layers.get(project, []) if not _supersedes_snapshot(summary, layer, asset_type)]
            layers[project] = [*kept, summary]
    return layers


def _supersedes_snapshot(newer: SnapshotSummary, older: SnapshotSummary, asset_type: str) -> bool:
    if newer.coverage.complete:
        older_zones = older.coverage.get_zones(asset_type) or (None,)
        return all(newer.coverage.covers_zone(asset_type, zone) for zone in older_zones)
    # An unfiltered multi-zone listing supersedes earlier partial listings, but never a complete one.
    if older.coverage.complete or may_be_label_filtered(newer, asset_type):
        return False
    return len({machine.zone for machine in newer.list_machines(asset_type)}) != 1


def _merge_listing(
    earlier: list[CurrentMachine], listed: list[CurrentMachine], summary: SnapshotSummary, asset_type: str
) -> list[CurrentMachine]:
    """Merge `listed` over `earlier`. A complete listing replaces its zones; a partial one, partitions with rows."""
    is_filtered = may_be_label_filtered(summary, asset_type)

    def get_partition(item: CurrentMachine) -> tuple[str | None, ...]:
        zone, attribution = item.machine.zone, item.machine.attribution
        return (zone, attribution.scheduler, attribution.matched_by, attribution.cluster) if is_filtered else (zone,)

    if summary.coverage.complete:
        kept = [item for item in earlier if not summary.coverage.covers_zone(asset_type, item.machine.zone)]
    else:
        listed_partitions = set(map(get_partition, listed))
        kept = [item for item in earlier if get_partition(item) not in listed_partitions]
    return list({(item.machine.zone, item.name): item for item in [*kept, *listed]}.values())
