"""Pool utilization against configured limits, and the effect of each limit change."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Annotated, NamedTuple

import numpy as np

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.coverage import list_minute_times
from fleet.cloud.samples import SampleScope
from fleet.clusters.capacity import ClusterFilesState, require_capacity_history
from fleet.clusters.parsers import GCP, Cluster, Pool, sum_maximums
from fleet.code.codebase import MainlineCommit
from fleet.context import MigrationContext
from fleet.utilization import coverage as columns
from fleet.utilization.coverage import get_pool_scopes, require_recent_utilization, require_utilization, sort_by_name
from fleet.utilization.history import IDLE_CURVE, MinuteCounts, PoolKey, UtilizationHistory, sum_by_pool
from fleet.utils.cache import memoize
from fleet.utils.reasons import MissingDataError
from fleet.utils.rows import Row

_COMPARISON_WINDOW_DAYS = 7


class PoolLimits(NamedTuple):
    floor: int
    cap: int | None


class LimitRevision(NamedTuple):
    time: datetime
    commit: MainlineCommit
    limits: PoolLimits | None  # None if no parsable cluster file defines the pool.


class PoolHistory(NamedTuple):
    revisions: list[LimitRevision]  # The initial limits, followed by each change.
    scopes: set[SampleScope]
    """The sample scopes that would contain the pool's machines. Empty if unknown or outside Google Cloud."""


@memoize
def build_pool_histories(context: MigrationContext) -> dict[PoolKey, PoolHistory]:
    observed = get_pool_scopes(context.cloud)
    histories: dict[PoolKey, PoolHistory] = {}
    for state in require_capacity_history(context).states:
        active_limits: dict[PoolKey, PoolLimits] = {}
        for key, cluster, pool in _list_pools(state, observed):
            # The limits of two files for one cluster are summed, as in the cluster totals.
            floor, cap = active_limits.get(key, (0, 0))
            active_limits[key] = PoolLimits(floor + pool.min_nodes, sum_maximums([cap, pool.max_nodes]))
            if key not in histories:
                histories[key] = PoolHistory([], observed.get(key) or _infer_scopes(context.cloud, key, cluster, pool))
        for key, (revisions, _) in histories.items():
            if not revisions or revisions[-1].limits != active_limits.get(key):
                revisions.append(LimitRevision(state.time, state.commit, active_limits.get(key)))
    return histories


def get_pool_histories_or_empty(context: MigrationContext) -> dict[PoolKey, PoolHistory]:
    try:
        return build_pool_histories(context)
    except MissingDataError:
        return {}


def _list_pools(state: ClusterFilesState, observed: Container[PoolKey]) -> Iterator[tuple[PoolKey, Cluster, Pool]]:
    for entry in state.clusters:
        name_counts = Counter(pool.pool for pool in entry.cluster.pools)
        for pool in entry.cluster.pools:
            key = PoolKey(entry.scheduler, entry.cluster.name, pool.pool)
            # Iris replicates a pool per zone, and labels each replica with the pool name plus a zone suffix.
            zoned_key = key._replace(pool=f"{pool.pool}-{pool.zone}")
            yield zoned_key if name_counts[pool.pool] > 1 or zoned_key in observed else key, entry.cluster, pool


def _infer_scopes(cloud: InventoryAnalysis, key: PoolKey, cluster: Cluster, pool: Pool) -> set[SampleScope]:
    groups = [group for group in require_utilization(cloud).groups if group.cluster_key == key.cluster_key]
    # Workers without a pool label may belong to this pool.
    if cluster.provider != GCP or any(group.pool is None and group.kind is pool.kind for group in groups):
        return set()
    if cluster.project:
        projects = {cloud.inventory.projects.resolve_name(cluster.project)}
    else:
        projects = {group.project for group in groups} or cloud.inventory.listed_projects
    zones: list[str | None] = [*cluster.zones] or [None]
    return {SampleScope(project, pool.kind.asset_type, zone) for project in projects for zone in zones}


class PoolUtilizationRow(Row):
    """A pool that is configured, or ran in the last four weeks: its use in them. Null where no read can show it."""

    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    pool: columns.PoolColumn
    floor: Annotated[int | None, "Its minimum nodes now; null where no cluster file has the pool."]
    cap: Annotated[int | None, "Its maximum nodes now; also null where it has none."]
    peak: Annotated[int | None, "The most machines that were ready at once."] = None
    typical: Annotated[float | None, "The median number of ready machines."] = None
    hours_at_cap: Annotated[float | None, "Hours at or above the maximum then in force, if not zero."] = None
    hours_at_floor: Annotated[float | None, "Hours at the minimum then in force, where that was not zero."] = None
    suggested_cap: Annotated[int | None, "The peak, which suffices as a maximum. Null for an estimated zero."] = None
    step_minutes: Annotated[int | None, "The longest interval between the samples."] = None
    hours_covered: columns.HoursCoveredColumn = 0
    estimate: Annotated[bool | None, "That step is over an hour, so the true peak may be higher."] = None
    cap_at_peak: Annotated[int | None, "The maximum nodes in force when the peak was last reached."] = None


def list_pool_utilization(context: MigrationContext) -> list[PoolUtilizationRow]:
    utilization, histories = require_recent_utilization(context.cloud), get_pool_histories_or_empty(context)
    days = utilization.get_minute_counts(utilization.recent_days).values()
    # Pool size limits do not apply to manually created machines.
    curves = [sum_by_pool({group: curve for group, curve in day.items() if not group.is_manual}) for day in days]
    pools = {pool for by_pool in curves for pool in by_pool}
    pools |= {pool for pool, history in histories.items() if history.revisions[-1].limits}
    ready = {pool: np.concatenate([by_pool.get(pool, IDLE_CURVE) for by_pool in curves]) for pool in pools}
    rows = [_build_pool_row(context, pool, ready[pool]) for pool in sort_by_name(pools)]
    return sorted(rows, key=lambda row: -(row.peak or 0))


def _build_pool_row(context: MigrationContext, pool: PoolKey, ready: MinuteCounts) -> PoolUtilizationRow:
    utilization = require_utilization(context.cloud)
    revisions, scopes = get_pool_histories_or_empty(context).get(pool) or ([], get_pool_scopes(context.cloud)[pool])
    floor, cap = (revisions[-1].limits if revisions else None) or (None, None)
    row = PoolUtilizationRow(**pool._asdict(), floor=floor, cap=cap)
    days = utilization.list_pool_days(utilization.recent_days, pool)
    if not (coverage := utilization.compute_coverage(days, scopes)):
        return row
    masks = [utilization.get_covered_minutes(day, scopes) & (day in days) for day in utilization.recent_days]
    covered = np.concatenate(masks)
    min_sizes, max_sizes = _build_limit_arrays(revisions, utilization.recent_days)
    peak = int(ready.max())
    return replace(
        row,
        peak=peak,
        typical=float(np.median(ready[covered])) if covered.any() else None,
        hours_at_cap=int((covered & (max_sizes > 0) & (ready >= max_sizes)).sum()) / 60 if revisions else None,
        hours_at_floor=int((covered & (min_sizes > 0) & (ready == min_sizes)).sum()) / 60 if revisions else None,
        cap_at_peak=(int(max_sizes[np.flatnonzero(ready == peak)[-1]]) or None) if peak else None,
        suggested_cap=None if coverage.is_estimate and not peak else peak,
        **coverage.to_columns(),
    )


def _build_limit_arrays(revisions: Sequence[LimitRevision], days: Sequence[date]) -> tuple[MinuteCounts, MinuteCounts]:
    """Return the minimum and maximum pool size for each minute of `days`, with 0 for no limit."""
    minutes = np.concatenate(list(map(list_minute_times, days)))
    min_sizes, max_sizes = np.zeros_like(minutes), np.zeros_like(minutes)
    for revision in revisions:
        start_index = np.searchsorted(minutes, revision.time.timestamp() // 60 * 60)
        floor, cap = revision.limits or (0, None)
        min_sizes[start_index:], max_sizes[start_index:] = floor, cap or 0
    return min_sizes, max_sizes


class LimitChangeRow(Row):
    """A commit and a pool whose node limits it changed, newest first, with the pool's use before and after."""

    commit: Annotated[str, "The commit's hash."]
    date: Annotated[datetime, "Its date. That day counts on neither side."]
    scheduler: Annotated[str, "The old scheduler or the new one."]
    cluster: columns.ClusterColumn
    pool: columns.PoolColumn
    floor_before: Annotated[int, "Its minimum nodes until the commit."]
    floor_after: Annotated[int, "Its minimum nodes from the commit on."]
    cap_before: Annotated[int | None, "Its maximum nodes until the commit; null is no limit."]
    cap_after: Annotated[int | None, "Its maximum nodes from the commit on."]
    mean_before: Annotated[float | None, "Mean ready machines in up to 7 days since its last change; null if unread."]
    mean_after: Annotated[float | None, "Likewise, in up to 7 days until its next change."]
    peak_before: Annotated[int | None, "The most that were ready at once in the days before."]
    peak_after: Annotated[int | None, "Likewise, in the days after."]
    hours_before: Annotated[float, "The hours that samples or the audit log cover, before."]
    hours_after: Annotated[float, "Likewise, after."]
    step_minutes: Annotated[int | None, "The longest interval between the samples on either side."]
    estimate: columns.EstimateColumn
    repo: Annotated[str, "The commit's repository."]


class _PeriodUtilization(NamedTuple):
    mean: float | None = None
    peak: int | None = None
    hours: float = 0
    interval_minutes: int = 0
    is_estimate: bool = False


def list_limit_changes(context: MigrationContext) -> list[LimitChangeRow]:
    utilization, histories = require_utilization(context.cloud), build_pool_histories(context)
    rows = [row for pool in sort_by_name(histories) for row in _build_changes(pool, histories[pool], utilization)]
    return sorted(rows, key=lambda row: row.date, reverse=True)


def _measure_period(
    utilization: UtilizationHistory, pool: PoolKey, scopes: set[SampleScope], after: date, before: date
) -> _PeriodUtilization:
    """Measure the utilization of `pool` on the days strictly between `after` and `before`."""
    days = utilization.list_pool_days((day for day in utilization.days if after < day < before), pool)
    if not (coverage := utilization.compute_coverage(days, scopes)):
        return _PeriodUtilization()
    totals = [utilization.daily_totals[day] for day in days]
    minutes = sum(count for day in totals for group, count in day.ready_minutes.items() if group.pool_key == pool)
    mean, peak = minutes / coverage.covered_minutes, max(day.peak_counts.get(pool, 0) for day in totals)
    hours = coverage.covered_minutes / 60
    return _PeriodUtilization(mean, peak, hours, coverage.interval_minutes, coverage.is_estimate)


def _build_changes(pool: PoolKey, history: PoolHistory, utilization: UtilizationHistory) -> Iterator[LimitChangeRow]:
    revisions, window = history.revisions, timedelta(days=_COMPARISON_WINDOW_DAYS + 1)
    next_days = [*(revision.time.date() for revision in revisions[2:]), date.max]
    for earlier, revision, next_day in zip(revisions, revisions[1:], next_days, strict=False):
        if earlier.limits is None or revision.limits is None:
            continue
        day = revision.time.date()
        before = _measure_period(utilization, pool, history.scopes, max(day - window, earlier.time.date()), day)
        after = _measure_period(utilization, pool, history.scopes, day, min(day + window, next_day))
        yield LimitChangeRow(
            commit=revision.commit.sha,
            date=revision.time,
            **pool._asdict(),
            floor_before=earlier.limits.floor,
            floor_after=revision.limits.floor,
            cap_before=earlier.limits.cap,
            cap_after=revision.limits.cap,
            mean_before=before.mean,
            mean_after=after.mean,
            peak_before=before.peak,
            peak_after=after.peak,
            hours_before=before.hours,
            hours_after=after.hours,
            step_minutes=max(before.interval_minutes, after.interval_minutes) or None,
            estimate=before.is_estimate or after.is_estimate,
            repo=revision.commit.repo,
        )
