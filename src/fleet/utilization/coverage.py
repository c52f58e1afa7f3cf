"""Preconditions and coverage columns for the utilization frames, and the last day's share."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Annotated

import numpy as np
import pyarrow as pa

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import IndexArray
from fleet.cloud.coverage import MAX_PRECISE_INTERVAL_MINUTES, MINUTES_PER_DAY, get_coverage
from fleet.cloud.machines import KINDS_BY_SHARE_METRIC, Machine, get_generation
from fleet.cloud.samples import RECENT_DAYS, SampleScope
from fleet.utilization.history import IDLE_CURVE, PoolKey, UtilizationHistory, get_utilization
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_list
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import group_by

TIMESTAMP_TYPE = pa.timestamp("s", "UTC")

SchedulerColumn = Annotated[str, "The old scheduler, the new one, or `Unattributed`."]
ClusterColumn = Annotated[str | None, "The cluster, where a label, a name or the config gives one."]
PoolColumn = Annotated[str | None, "The pool, where a label or the config gives one."]
SampleIntervalColumn = Annotated[int, "The longest interval between the samples; 1 for the audit log."]
EstimateColumn = Annotated[bool, "The samples are over an hour apart, or the audit log lacks a start or an end."]
HoursCoveredColumn = Annotated[float, "The hours that samples or the audit log cover. The rest are unknown, not zero."]


class NoCompleteSample(Reason):
    within_days: int | None = None

    def __str__(self) -> str:
        when = f" in the last {self.within_days} days" if self.within_days else ""
        fix = "Run `fleet snapshot --backfill`, or store an unfiltered listing with --complete."
        return f"There is no complete sample of the machines{when}, so their use is unknown. {fix}"


class AssetTypeTruncated(Reason):
    asset_type: str
    locations: tuple[str, ...]
    last_time: datetime

    def __str__(self) -> str:
        where = f"{self.asset_type} in {format_list(self.locations)}, last on {self.last_time:%Y-%m-%d}"
        consequence = "Their labels, states or sizes may be missing, so those samples prove nothing there."
        return f"Google truncated records of {where}. {consequence}"


def require_utilization(cloud: InventoryAnalysis) -> UtilizationHistory:
    utilization = get_utilization(cloud)
    if not utilization.days:
        cloud.require_samples()
        raise MissingDataError(NoCompleteSample())
    return utilization


def require_recent_utilization(cloud: InventoryAnalysis) -> UtilizationHistory:
    utilization = require_utilization(cloud)
    if not utilization.recent_days:
        raise MissingDataError(NoCompleteSample(RECENT_DAYS))
    return utilization


@memoize
def get_pool_scopes(cloud: InventoryAnalysis) -> dict[PoolKey, set[SampleScope]]:
    """Return the sample scopes in which each pool has been observed."""
    by_pool = group_by(require_utilization(cloud).groups, lambda group: group.pool_key)
    return {pool: {group.sample_scope for group in by_pool[pool]} for pool in sort_by_name(by_pool)}


def find_truncated_types(cloud: InventoryAnalysis) -> list[Reason]:
    """Return a reason for each asset type truncated in the recent samples or the latest snapshot."""
    inventory = cloud.inventory
    files = [file for file in cloud.samples.files if (inventory.now - file.coverage.time).days < RECENT_DAYS]
    files += inventory.summaries[-1:]
    truncations = [(truncation, file.coverage.time) for file in files for truncation in file.coverage.truncated]
    reasons: list[Reason] = []
    for asset_type, entries in group_by(truncations, lambda pair: pair[0].type).items():
        locations = {f"{inventory.projects.resolve_name(row.project)} {row.location}" for row, _ in entries}
        reasons.append(AssetTypeTruncated(asset_type, tuple(sorted(locations)), max(time for _, time in entries)))
    return reasons


def sort_by_name[Key: tuple[str | None, ...]](keys: Iterable[Key]) -> list[Key]:
    """Sort tuples of names, with None first."""
    return sorted(keys, key=lambda names: [name or "" for name in names])


def build_machine_columns(machines: Sequence[Machine], codes: IndexArray) -> dict[str, pa.Array]:
    """Return the attributes of the `machines` at `codes`, by column name."""
    fields = ("kind", "project", "zone", "accelerator", "chips", "state", "provisioning")
    values = {field: [getattr(machine, field) for machine in machines] for field in fields}
    values |= {field: [getattr(machine.attribution, field) for machine in machines] for field in PoolKey._fields}
    values["generation"] = list(map(get_generation, values["accelerator"]))
    return {field: pa.array(column).take(codes) for field, column in values.items()}


def compute_last_day_share(cloud: InventoryAnalysis, *, in_chips: bool) -> float | None:
    """Return the old scheduler's share over each scope's last 24 covered hours. None if only snapshots cover them."""
    inventory, utilization, table = cloud.inventory, get_utilization(cloud), get_coverage(cloud)
    first_day = (cloud.now - inventory.max_snapshot_age - timedelta(days=1)).date()
    counts = utilization.get_minute_counts([day for day in utilization.recent_days if day >= first_day])
    kinds, old, total, is_precise = KINDS_BY_SHARE_METRIC[inventory.share_of], 0.0, 0.0, False
    for group in {group: None for curves in counts.values() for group in curves if group.kind in kinds}:
        rows = {day: row for day in counts if (row := table.get_day_coverage(day, group.sample_scope))}
        # A daily snapshot may fall between jobs, so it counts only where the scope has nothing more precise.
        precise = {day: row for day, row in rows.items() if row.interval_minutes <= MAX_PRECISE_INTERVAL_MINUTES}
        is_precise |= bool(precise)
        curves = [counts[day].get(group, IDLE_CURVE)[row.mask] for day, row in (precise or rows).items()]
        size = np.concatenate(curves)[-MINUTES_PER_DAY:].mean() * ((group.chips or 0) if in_chips else 1)
        total += size
        old += size if group.scheduler == cloud.config.old.name else 0
    return float(old / total) if is_precise and total else None
