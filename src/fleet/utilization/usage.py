"""Chip-hours by day, each cluster's last activity, and utilization by hour of the week."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import numpy as np

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.machines import KINDS_BY_SHARE_METRIC, get_generation
from fleet.cloud.samples import RECENT_DAYS, SampleScope
from fleet.cloud.snapshots import from_unix_time
from fleet.config.file import get_day_start
from fleet.context import MigrationContext
from fleet.utilization import coverage as columns
from fleet.utilization.coverage import get_pool_scopes, require_recent_utilization, require_utilization, sort_by_name
from fleet.utilization.history import IDLE_CURVE, ClusterKey, PoolKey, UtilizationGroup
from fleet.utilization.limits import get_pool_histories_or_empty
from fleet.utils.cache import memoize
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Row, group_by

_DayColumn = Annotated[datetime, "The start of the UTC day."]
_NodeHoursColumn = Annotated[float, "Ready machines times the hours covered, whatever their size."]
_UnsizedHoursColumn = Annotated[float, "The part of `node_hours` that is of unknown size, and so not in `chip_hours`."]

_HOURS_PER_DAY = 24


class NoHighFrequencySamples(Reason):
    within_days: int
    message = (
        "No day of the last {within_days} was sampled at least hourly, so the hours of use are unknown. "
        "Run `fleet snapshot --backfill`."
    )


class UsageRow(Row):
    """A UTC day, scheduler, cluster and pool: its use of machines of every kind. An uncovered day has no row."""

    day: _DayColumn
    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    pool: columns.PoolColumn
    chip_hours: Annotated[
        float | None,
        "Ready chips times the hours covered, of the kind that share counts, so that TPUs are not added to GPUs. "
        "Null where all that ran is of the other kind, or of unknown size.",
    ]
    peak_nodes: Annotated[int, "The most machines that were ready at once."]
    step_minutes: columns.SampleIntervalColumn
    hours_covered: columns.HoursCoveredColumn
    estimate: columns.EstimateColumn
    node_hours: _NodeHoursColumn
    unsized_hours: _UnsizedHoursColumn
    complete: Annotated[bool, "The whole day is covered, everywhere that the pool has ever been seen."]
    other_chip_hours: Annotated[float | None, "Chip-hours of the kind that share omits, such as GPUs beside TPUs."]


class ChipHoursRow(Row):
    """A UTC day and a pool's machines of one generation in one zone, for the machines that share counts."""

    day: _DayColumn
    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    pool: columns.PoolColumn
    zone: Annotated[str, "Where they were."]
    generation: Annotated[str | None, "Such as `v4` or `h100`."]
    chip_hours: Annotated[float | None, "Ready chips times the hours covered; null where no machine is of known size."]
    node_hours: _NodeHoursColumn
    unsized_hours: _UnsizedHoursColumn
    step_minutes: columns.SampleIntervalColumn
    hours_covered: columns.HoursCoveredColumn
    estimate: columns.EstimateColumn
    complete: Annotated[bool, "The whole day is covered, everywhere that such a machine has ever been seen."]


class _HourTotals(NamedTuple):
    chip_hours: float | None
    node_hours: float
    unsized_hours: float


def list_chip_hours(cloud: InventoryAnalysis) -> list[ChipHoursRow]:
    utilization, kinds = require_utilization(cloud), KINDS_BY_SHARE_METRIC[cloud.inventory.share_of]
    all_scopes = {group.sample_scope for group in utilization.groups if group.kind in kinds}
    rows = []
    for day in utilization.days:
        minutes = utilization.daily_totals[day].ready_minutes
        total_coverage = utilization.compute_coverage([day], all_scopes)
        counted = (group for group in minutes if group.kind in kinds)
        parts = group_by(counted, lambda group: (*group.pool_key, group.zone, get_generation(group.accelerator)))
        for key in sort_by_name(parts):
            coverage = utilization.compute_coverage([day], {group.sample_scope for group in parts[key]})
            if total_coverage and coverage:
                names: dict[str, Any] = dict(zip((*PoolKey._fields, "zone", "generation"), key, strict=True))
                values = names | _sum_hours(parts[key], minutes)._asdict() | coverage.to_columns()
                rows.append(ChipHoursRow(day=get_day_start(day), complete=total_coverage.is_complete, **values))
    return rows


def list_usage(cloud: InventoryAnalysis) -> list[UsageRow]:
    return [row for day in require_utilization(cloud).days for row in _build_usage_rows(cloud, day)]


def _build_usage_rows(cloud: InventoryAnalysis, day: date) -> Iterator[UsageRow]:
    """Yield a row for each pool sampled on `day`, including idle pools."""
    utilization = require_utilization(cloud)
    totals = utilization.daily_totals[day]
    groups = group_by(totals.ready_minutes, lambda group: group.pool_key)
    in_share = KINDS_BY_SHARE_METRIC[cloud.inventory.share_of]
    for pool, scopes in get_pool_scopes(cloud).items():
        days = [day] if pool in groups else utilization.list_pool_days([day], pool)
        if coverage := utilization.compute_coverage(days, scopes):
            active_groups = groups.get(pool, [])
            others = [group for group in active_groups if group.kind.has_accelerator and group.kind not in in_share]
            counted = [group for group in active_groups if group not in others]
            hours = _sum_hours(active_groups, totals.ready_minutes)
            yield UsageRow(
                day=get_day_start(day),
                **pool._asdict(),
                chip_hours=None if others and not counted else _sum_hours(counted, totals.ready_minutes).chip_hours,
                peak_nodes=totals.peak_counts.get(pool, 0),
                **coverage.to_columns(),
                node_hours=hours.node_hours,
                unsized_hours=hours.unsized_hours,
                complete=coverage.is_complete,
                other_chip_hours=_sum_hours(others, totals.ready_minutes).chip_hours,
            )


def _sum_hours(groups: Sequence[UtilizationGroup], minutes: dict[UtilizationGroup, int]) -> _HourTotals:
    node_minutes = sum(minutes[group] for group in groups)
    unsized = sum(minutes[group] for group in groups if group.chips is None)
    chip_minutes = sum(minutes[group] * (group.chips or 0) for group in groups)
    is_all_unsized = 0 < unsized == node_minutes
    return _HourTotals(None if is_all_unsized else chip_minutes / 60, node_minutes / 60, unsized / 60)


class ActivityRow(Row):
    """A cluster that is configured or has run something, latest first. A plain head does not count as running."""

    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    last_ran: Annotated[datetime | None, "When one of its workers last ran; null if none is recorded."]
    days_ago: Annotated[float | None, "How long before the reported time that was."]
    step_minutes: Annotated[int | None, "The longest step from that day on; null where the cluster was not sampled."]
    hours_covered: Annotated[float, "The hours that samples or the audit log cover, from that day on."]
    estimate: Annotated[bool, "That step is over an hour, or there is none, so it may have run since."]


class Weekday(StrEnum):
    MONDAY = "Monday"
    TUESDAY = "Tuesday"
    WEDNESDAY = "Wednesday"
    THURSDAY = "Thursday"
    FRIDAY = "Friday"
    SATURDAY = "Saturday"
    SUNDAY = "Sunday"


class WeekHourRow(Row):
    """An hour of the week, in UTC: the old scheduler's workers in the last four weeks. Estimates are left out."""

    weekday: Annotated[Weekday, "The day."]
    hour: Annotated[int, "From 0 to 23."]
    mean_nodes: Annotated[float | None, "The mean number of ready machines; null where the hour is not covered."]
    peak_nodes: Annotated[int | None, "The most that were ready at once."]
    step_minutes: columns.SampleIntervalColumn
    hours_covered: columns.HoursCoveredColumn


@memoize
def list_activity(context: MigrationContext) -> list[ActivityRow]:
    utilization = require_utilization(context.cloud)
    last_seen: Counter[ClusterKey] = Counter()
    scopes: dict[ClusterKey, set[SampleScope]] = {}
    for totals in utilization.daily_totals.values():
        for group, second in totals.last_running.items():
            last_seen[group.cluster_key] = max(last_seen[group.cluster_key], second)
            scopes.setdefault(group.cluster_key, set()).add(group.sample_scope)
    for pool, history in get_pool_histories_or_empty(context).items():
        scopes.setdefault(pool.cluster_key, set()).update(history.scopes)
    rows = []
    for cluster in sorted(sort_by_name(scopes), key=lambda cluster: -last_seen[cluster]):
        last_ran = from_unix_time(last_seen[cluster]) if last_seen[cluster] else None
        days = [day for day in utilization.days if not last_ran or day >= last_ran.date()]
        coverage = utilization.compute_coverage(days, scopes[cluster])
        days_ago = (context.now - last_ran) / timedelta(days=1) if last_ran else None
        sampling = coverage.to_columns() if coverage else {"step_minutes": None, "hours_covered": 0, "estimate": True}
        rows.append(ActivityRow(**cluster._asdict(), last_ran=last_ran, days_ago=days_ago, **sampling))
    return rows


def list_week_hours(cloud: InventoryAnalysis) -> list[WeekHourRow]:
    utilization, old = require_recent_utilization(cloud), cloud.config.old.name
    # If no machine of the old scheduler was observed, the other machines' sample scopes show that it was idle.
    groups = [group for group in utilization.groups if group.scheduler == old] or utilization.groups
    scopes = {group.sample_scope for group in groups}
    coverages = {day: utilization.compute_coverage([day], scopes) for day in utilization.recent_days}
    fine_days = [day for day, coverage in coverages.items() if coverage and not coverage.is_estimate]
    if not (total_coverage := utilization.compute_coverage(fine_days, scopes)):
        raise MissingDataError(NoHighFrequencySamples(RECENT_DAYS))
    node_minutes, minutes, peaks = np.zeros((3, len(Weekday), _HOURS_PER_DAY), int)
    for day, by_group in utilization.get_minute_counts(fine_days).items():
        curves = (curve for group, curve in by_group.items() if group.scheduler == old)
        covered = utilization.get_covered_minutes(day, scopes)
        ready = np.where(covered, sum(curves, IDLE_CURVE), 0).reshape(_HOURS_PER_DAY, -1)
        weekday = day.weekday()
        node_minutes[weekday] += ready.sum(axis=1)
        minutes[weekday] += covered.reshape(_HOURS_PER_DAY, -1).sum(axis=1)
        peaks[weekday] = np.maximum(peaks[weekday], ready.max(axis=1))
    return [
        WeekHourRow(
            weekday=weekday,
            hour=hour,
            mean_nodes=float(node_minutes[day_index, hour] / sampled_minutes) if sampled_minutes else None,
            peak_nodes=int(peaks[day_index, hour]) if sampled_minutes else None,
            step_minutes=total_coverage.interval_minutes,
            hours_covered=sampled_minutes / 60,
        )
        for day_index, weekday in enumerate(Weekday)
        for hour, sampled_minutes in enumerate(minutes[day_index].tolist())
    ]
