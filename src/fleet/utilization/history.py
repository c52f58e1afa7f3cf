"""Ready machines per minute and group, over the minutes in the coverage table, cached by day."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fleet.cloud import coverage
from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.coverage import MINUTES_PER_DAY, CoverageSource, get_coverage, list_minute_times
from fleet.cloud.events import group_indices
from fleet.cloud.machines import Machine, MachineKind
from fleet.cloud.samples import SampleScope
from fleet.cloud.snapshots import SECONDS_PER_DAY, UnixTime, to_unix_time
from fleet.cloud.summaries import BooleanMask, Observations, SnapshotSummary
from fleet.config.file import get_day_start
from fleet.utils.cache import DiskCache, compute_hash, memoize, memoized_property
from fleet.utils.formatting import track_progress
from fleet.utils.rows import group_by

IDLE_CURVE = np.zeros(MINUTES_PER_DAY, np.int64)

type MinuteCounts = NDArray[np.int64]  # One integer per minute of a day.


class ClusterKey(NamedTuple):
    scheduler: str
    cluster: str | None


class PoolKey(NamedTuple):
    scheduler: str
    cluster: str | None
    pool: str | None

    @property
    def cluster_key(self) -> ClusterKey:
        return ClusterKey(self.scheduler, self.cluster)


class UtilizationGroup(NamedTuple):
    scheduler: str
    cluster: str | None
    pool: str | None
    project: str
    zone: str
    kind: MachineKind
    accelerator: str | None
    chips: int | None
    is_manual: bool  # True if the machines were created manually, so pool maximums do not apply.

    @property
    def sample_scope(self) -> SampleScope:
        return SampleScope(self.project, self.kind.asset_type, self.zone)

    @property
    def pool_key(self) -> PoolKey:
        return PoolKey(self.scheduler, self.cluster, self.pool)

    @property
    def cluster_key(self) -> ClusterKey:
        return ClusterKey(self.scheduler, self.cluster)


class DailyTotals(NamedTuple):
    ready_minutes: dict[UtilizationGroup, int]
    peak_counts: dict[PoolKey, int]  # The maximum number of simultaneously ready machines per pool.
    last_running: dict[UtilizationGroup, UnixTime]

    @classmethod
    def from_json(cls, row: list[Any]) -> DailyTotals:
        ready_minutes, peaks, last_running = row
        return cls(
            {_deserialize_group(*group): minutes for group, minutes in ready_minutes},
            {PoolKey._make(pool): peak for pool, peak in peaks},
            {_deserialize_group(*group): timestamp for group, timestamp in last_running},
        )


def is_worker(machine: Machine) -> bool:
    """Return whether `machine` can run jobs, which excludes CPU-only heads and pending requests."""
    return machine.is_tracked and machine.kind not in (MachineKind.HEAD, MachineKind.REQUEST)


@lru_cache(1 << 14)
def _deserialize_group(*values: Any) -> UtilizationGroup:
    """Deserialize a group. Cached, because most days have the same groups."""
    stored = UtilizationGroup._make(values)
    return stored._replace(kind=MachineKind(stored.kind))


def _count_machines(
    file: SnapshotSummary, observations: Observations | None
) -> Iterable[tuple[Machine, NDArray[np.int64], UnixTime]]:
    """Return each machine, its count per sample and its last sample time. Only a series needs `observations`."""
    if observations is None:
        [sample_time] = file.coverage.sample_times
        return [(machine, np.array([count]), sample_time) for machine, count in file.machine_counts]
    # Count with a difference array: +1 at each observation's first sample, and -1 after its last.
    machines, indices = observations.index_machines()
    sample_times = np.array(file.coverage.series)
    changes = np.zeros((len(machines), len(sample_times) + 1), np.int64)
    np.add.at(changes, (indices, np.searchsorted(sample_times, observations.first_times, side="left")), 1)
    np.add.at(changes, (indices, np.searchsorted(sample_times, observations.last_times, side="right")), -1)
    last_seen = np.zeros(len(machines), np.int64)
    np.maximum.at(last_seen, indices, observations.last_times)
    return zip(machines, changes.cumsum(axis=1)[:, :-1], last_seen.tolist(), strict=True)


class SampleCoverage(NamedTuple):
    interval_minutes: int  # The longest sampling interval, in minutes.
    covered_minutes: int  # The covered minutes of the least-covered scope, summed over the days.
    is_complete: bool  # True if every minute is covered in every scope.
    is_estimate: bool

    def to_columns(self) -> dict[str, Any]:
        hours = self.covered_minutes / 60
        return {"step_minutes": self.interval_minutes, "hours_covered": hours, "estimate": self.is_estimate}


type _DailyCounts = tuple[dict[UtilizationGroup, MinuteCounts], dict[UtilizationGroup, UnixTime]]
"""Per group, the ready machine count per minute, and the last time that a machine was running."""


class UtilizationHistory:
    """Daily utilization. Totals are cached on disk; per-minute counts are kept only for recent days."""

    def __init__(self, cloud: InventoryAnalysis) -> None:
        self._cloud, self._samples, self._table = cloud, cloud.samples, get_coverage(cloud)
        self._authorities: defaultdict[date, list[tuple[str, str, str]]] = defaultdict(list)
        """Per day, the asset type, project and name of each complete file."""
        for asset_type in (NODE, INSTANCE):
            for project, files in self._samples.get_files_by_project(asset_type).items():
                for file in files:
                    self._authorities[file.coverage.time.date()].append((asset_type, project, file.name))
        windows = (window for windows in cloud.audit_log.windows.values() for window in windows)
        spans = (range(start.toordinal(), (end - timedelta(seconds=1)).toordinal() + 1) for start, end in windows)
        self.days = sorted({*self._authorities, *(date.fromordinal(day) for span in spans for day in span)})
        """The days with a complete sample or an audit log."""
        self.recent_days = [day for day in self.days if day >= self._samples.first_recent_day]
        files_by_day = group_by(self._samples.files, lambda file: file.coverage.time.date())
        self._files = {day: files_by_day.get(day, []) for day in sorted({*self.days, *files_by_day})}
        self._recent_counts: dict[date, _DailyCounts] = {}
        self._get_estimated_scopes = cache(self._find_estimated_scopes)
        self._get_unlabelled_clusters = cache(self._find_unlabelled_clusters)
        self._get_group = cache(self._find_group)

    @memoized_property
    def daily_totals(self) -> dict[date, DailyTotals]:
        """The totals of each day with any sample, oldest first."""
        config = self._cloud.config
        disk_cache = DiskCache("use", self._cloud.settings.config.data_dir, (config.old, config.new, config.known))
        keys = {day: key for day in self._files if (key := self._find_cache_key(day))}
        totals = {day: DailyTotals.from_json(disk_cache[key]) for day, key in keys.items() if key in disk_cache}
        new_days = [day for day in self._files if day not in totals]
        counts = track_progress(self._iter_daily_counts(new_days), "Counting use", len(new_days))
        with disk_cache:
            for day, (curves, last_running) in counts:
                ready_minutes = {group: int(curve.sum()) for group, curve in curves.items()}
                peak_counts = {pool: int(curve.max()) for pool, curve in sum_by_pool(curves).items()}
                totals[day] = DailyTotals(ready_minutes, peak_counts, last_running)
                if day in keys:
                    disk_cache[keys[day]] = [list(values.items()) for values in totals[day]]
        return dict(sorted(totals.items()))

    @memoized_property
    def groups(self) -> list[UtilizationGroup]:
        """The groups that have ever had a ready machine."""
        return list({group: None for totals in self.daily_totals.values() for group in totals.ready_minutes})

    def compute_coverage(self, days: Iterable[date], scopes: Collection[SampleScope]) -> SampleCoverage | None:
        """Return the coverage of `scopes` over `days`, or None if no minute is covered."""
        interval_minutes = minutes = 0
        is_complete, is_estimate = True, False
        for day in days:
            covered = {scope: row for scope in scopes if (row := self._table.get_day_coverage(day, scope))}
            min_minutes = min((row.covered_minutes for row in covered.values()), default=0)
            interval_minutes = max([interval_minutes, *(row.interval_minutes for row in covered.values())])
            minutes += min_minutes
            is_complete &= len(covered) == len(scopes) and min_minutes == MINUTES_PER_DAY
            is_estimate |= not self._get_estimated_scopes(day).isdisjoint(scopes)
        is_estimate |= interval_minutes > coverage.MAX_PRECISE_INTERVAL_MINUTES
        return SampleCoverage(interval_minutes, minutes, is_complete, is_estimate) if minutes else None

    def list_pool_days(self, days: Iterable[date], pool: PoolKey) -> list[date]:
        """Return the `days` on which `pool` is known: a machine that only the log has may be in any pool."""
        clusters = {pool.cluster_key, ClusterKey(pool.scheduler, None)}
        return [day for day in days if not pool.pool or clusters.isdisjoint(self._get_unlabelled_clusters(day))]

    def get_covered_minutes(self, day: date, scopes: Iterable[SampleScope]) -> BooleanMask:
        """Return a mask of the minutes covered in all `scopes` that have coverage on `day`."""
        masks = [row.mask for scope in scopes if (row := self._table.get_day_coverage(day, scope))]
        return np.logical_and.reduce(masks) if masks else np.zeros(MINUTES_PER_DAY, bool)

    def get_minute_counts(self, days: Sequence[date]) -> dict[date, dict[UtilizationGroup, MinuteCounts]]:
        """Return the ready machine count per group and minute for `days`, which should be recent."""
        uncounted = [day for day in days if day not in self._recent_counts]
        counts = self._recent_counts | dict(self._iter_daily_counts(uncounted))
        return {day: counts[day][0] for day in days}

    def _is_logged(self, day: date, group: UtilizationGroup) -> bool:
        row = self._table.get_day_coverage(day, group.sample_scope)
        return row is not None and row.source is CoverageSource.AUDIT_LOG

    def _find_unlabelled_clusters(self, day: date) -> set[ClusterKey]:
        groups = self.daily_totals[day].ready_minutes
        return {group.cluster_key for group in groups if not group.pool and self._is_logged(day, group)}

    def _find_estimated_scopes(self, day: date) -> set[SampleScope]:
        estimated = (group for group, (*_, is_estimate) in self._select_lifetimes(day) if is_estimate.any())
        return {group.sample_scope for group in estimated if self._is_logged(day, group)}

    def _find_cache_key(self, day: date) -> str | None:
        """Return None if `day` is not over or includes an unstored listing, since neither can be cached."""
        files, keys = self._files[day], [file.cache_key for file in self._files[day]]
        if self._cloud.now.timestamp() <= list_minute_times(day)[-1] or None in keys:
            return None
        # A later snapshot can change a project's canonical name, or the projects for which a file is authoritative.
        resolve_name = self._cloud.inventory.projects.resolve_name
        names = sorted({resolve_name(row.project) for file in files for row in file.listed_projects})
        logged = [(group, curve.sum(), last_time) for group, curve, last_time in self._count_lifetimes(day)]
        return compute_hash(day, keys, sorted(self._authorities[day]), names, logged, self._cloud.config.max_sample_gap)

    def _iter_daily_counts(self, days: Sequence[date]) -> Iterator[tuple[date, _DailyCounts]]:
        series = {day: [file for file in self._files[day] if file.coverage.series] for day in days}
        observations = self._samples.load_observations([file for files in series.values() for file in files])
        for day, files in series.items():
            count = self._compute_daily_counts(day, {file: next(observations) for file in files})
            if day >= self._samples.first_recent_day:
                self._recent_counts[day] = count
            yield day, count

    def _compute_daily_counts(self, day: date, series: dict[SnapshotSummary, Observations]) -> _DailyCounts:
        sample_count = sum(len(file.coverage.sample_times) for file in self._files[day])
        sampled: dict[UtilizationGroup, MinuteCounts] = {}
        curves: dict[UtilizationGroup, MinuteCounts] = {}
        last_running: dict[UtilizationGroup, UnixTime] = {}
        for file in self._files[day]:
            for machine, counts, last_seen in _count_machines(file, series.get(file)):
                if group := self._get_group(machine):
                    last_running[group] = max(last_running.get(group, 0), last_seen)
                    row = self._table.get_day_coverage(day, group.sample_scope)
                    if machine.is_ready and row and (offset := row.file_offsets.get(file)) is not None:
                        totals = sampled.setdefault(group, np.zeros(sample_count, np.int64))
                        totals[offset : offset + len(counts)] += counts
        for group, totals in sampled.items():
            row = cast(coverage.DayCoverage, self._table.get_day_coverage(day, group.sample_scope))
            curves[group] = totals[row.sample_indices] * row.mask
        for group, curve, last_time in self._count_lifetimes(day):
            curves[group] = curves.get(group, 0) + curve
            last_running[group] = max(last_running.get(group, 0), last_time)
        return {group: curve for group, curve in curves.items() if curve.any()}, last_running

    def _count_lifetimes(self, day: date) -> Iterator[tuple[UtilizationGroup, MinuteCounts, UnixTime]]:
        """Yield the counts and last running time of the lifetimes that the samples of `day` do not already count."""
        minutes = list_minute_times(day)
        for group, (starts, ends, is_observed, _) in self._select_lifetimes(day):
            is_counted = (is_observed == 0) | self._is_logged(day, group)
            if is_counted.any() and (row := self._table.get_day_coverage(day, group.sample_scope)):
                starts, ends = np.sort(starts[is_counted]), np.sort(ends[is_counted])
                counts = np.searchsorted(starts, minutes, "right") - np.searchsorted(ends, minutes, "right")
                yield group, counts * row.mask, int(min(ends[-1], minutes[-1]))

    def _select_lifetimes(self, day: date) -> Iterator[tuple[UtilizationGroup, NDArray[np.int64]]]:
        """Yield each group with the rows `start`, `end`, `is_observed` and `is_estimate` of its lifetimes on `day`."""
        if self._cloud.lifetimes:
            (machines, rows), midnight = self._cloud.lifetimes, to_unix_time(get_day_start(day))
            rows = rows[(rows["start"].to_numpy() < midnight + SECONDS_PER_DAY) & (rows["end"].to_numpy() >= midnight)]
            columns = rows[["start", "end", "is_observed", "is_estimate"]].to_numpy(np.int64).T
            for code, indices in group_indices(rows["code"].to_numpy()).items():
                if group := self._get_group(machines[code]):
                    yield group, columns[:, indices]

    def _find_group(self, machine: Machine) -> UtilizationGroup | None:
        """Return the group of `machine`, or None if it is not a running worker."""
        if not is_worker(machine) or not machine.is_running:
            return None
        attribution, project = machine.attribution, self._samples.get_scope(machine).project
        location = attribution.scheduler, attribution.cluster, attribution.pool, project, machine.zone
        return UtilizationGroup(*location, machine.kind, machine.accelerator, machine.chips, attribution.is_manual)


@memoize
def get_utilization(cloud: InventoryAnalysis) -> UtilizationHistory:
    return UtilizationHistory(cloud)


def sum_by_pool(curves: dict[UtilizationGroup, MinuteCounts]) -> dict[PoolKey, MinuteCounts]:
    by_pool: dict[PoolKey, MinuteCounts] = {}
    for group, curve in curves.items():
        by_pool[group.pool_key] = by_pool.get(group.pool_key, 0) + curve
    return by_pool
