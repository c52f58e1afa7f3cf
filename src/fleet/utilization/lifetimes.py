"""Observed machines: their lifetimes, their preemptions and their operations in the audit log."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.coverage import MAX_PRECISE_INTERVAL_MINUTES, get_coverage
from fleet.cloud.events import MACHINE_KEY_STRIDE, Outcome, get_display_names
from fleet.cloud.machines import Machine, MachineKind, Provisioning
from fleet.cloud.snapshots import SECONDS_PER_DAY, from_unix_time, to_unix_time
from fleet.cloud.sources.log_entries import Operation
from fleet.cloud.summaries import TimestampArray
from fleet.config.file import get_day_start
from fleet.utilization import coverage as columns
from fleet.utilization.coverage import require_recent_utilization, sort_by_name
from fleet.utilization.history import is_worker
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_list
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Columns, Row, group_by

_AcceleratorColumn = Annotated[str | None, "Its type and size; null for a plain VM, or an unknown size."]

type _Runs = list[tuple[Machine, pd.DataFrame]]
"""Each machine as last observed, with the `hours`, `gap_minutes` and `is_preempted` of its runs. NaN is untimed."""


@memoize
def _list_recent_runs(cloud: InventoryAnalysis) -> _Runs:
    require_recent_utilization(cloud)
    samples, since = cloud.samples, get_day_start(cloud.samples.first_recent_day)
    observations = samples.list_observations(since).filter_by_machine(is_worker)
    is_running = observations.build_mask(lambda machine: machine.is_running)
    rows = observations.to_frame().assign(is_running=is_running)[is_running | observations.build_mask(_is_preempted)]
    runs: _Runs = []
    if cloud.lifetimes:
        # The log times a run exactly, so it replaces the observations of the machines whose start and end it has.
        machines, logged = cloud.lifetimes
        logged = logged[~logged["is_estimate"] & logged["has_end"] & (logged["start"] >= to_unix_time(since))]
        rows = rows[~rows["name"].isin(logged["name"])]
        runs += _group_runs(logged.assign(hours=(logged["end"] - logged["start"]) / 3600, gap_minutes=1), machines)
    scopes, rows["scope"] = samples.index_scopes(observations.machines, rows["code"])
    # Most scopes have the same sample times, so they are processed together.
    indices_by_times = group_by(rows["scope"].unique(), lambda index: samples.list_sample_times(scopes[index], since))
    for times, indices in indices_by_times.items():
        if times:
            measured = _measure_sampled_runs(rows[rows["scope"].isin(indices)], np.array(times))
            runs += _group_runs(measured, observations.machines)
    return runs


def _group_runs(runs: pd.DataFrame, machines: Sequence[Machine]) -> _Runs:
    pairs = ((machines[part["code"].iloc[0]], part) for _, part in runs.groupby("code"))
    return [(machine, part) for machine, part in pairs if is_worker(machine)]


def _measure_sampled_runs(rows: pd.DataFrame, times: TimestampArray) -> pd.DataFrame:
    """Merge the observations with no sample between them. A run includes half of the sampling gap at each end."""
    rows = rows.assign(machine_id=rows.groupby(["scope", "name"], sort=False).ngroup())
    rows = rows.sort_values(["machine_id", "is_running", "first_time"])
    offsets = (rows["machine_id"] * 2 + rows["is_running"]) * MACHINE_KEY_STRIDE
    stops = (offsets + np.searchsorted(times, rows["last_time"], "right")).cummax().shift(fill_value=-1)
    rows["span_id"] = (offsets + np.searchsorted(times, rows["first_time"]) > stops).cumsum()
    aggregates = dict.fromkeys(("machine_id", "is_running", "code", "last_time"), "last") | {"first_time": "min"}
    spans = rows.sort_values("last_time").groupby("span_id").agg(aggregates).sort_values(["machine_id", "first_time"])
    # A machine that is already preempted in the first sample may have been preempted months earlier.
    spans = spans[spans["is_running"] | (spans["first_time"] > times[0])]
    is_running, by_machine = spans["is_running"], spans.groupby("machine_id")["is_running"]
    gap_before = spans["first_time"] - np.append(np.nan, times)[np.searchsorted(times, spans["first_time"])]
    gap_after = np.append(times, np.nan)[np.searchsorted(times, spans["last_time"], "right")] - spans["last_time"]
    runs = spans.assign(
        hours=(spans["last_time"] - spans["first_time"] + (gap_before + gap_after) / 2) / 3600,
        gap_minutes=np.ceil(np.maximum(gap_before, gap_after) / 60),
        is_preempted=~is_running | ~by_machine.shift(-1, fill_value=True),
    )
    # A machine that no sample saw running counts as one run.
    return pd.DataFrame(runs[is_running | (~by_machine.transform("any") & ~spans["machine_id"].duplicated())])


def _is_preempted(machine: Machine) -> bool:
    """Treat a TERMINATED spot VM as preempted: the state is the same whether Google or the owner stopped it."""
    is_spot = machine.provisioning is Provisioning.PREEMPTIBLE
    return machine.state == "PREEMPTED" or (is_spot and machine.state == "TERMINATED")


class LifetimeRow(Row):
    """A scheduler and an accelerator: how long its machines ran, for those that began and ended in four weeks."""

    scheduler: columns.SchedulerColumn
    accelerator: _AcceleratorColumn
    machines: Annotated[int, "How many were timed. Times from daily snapshots count only if there is no other."]
    median_hours: Annotated[float | None, "Half ran for no longer."]
    p90_hours: Annotated[float | None, "Nine in ten ran for no longer."]
    longest_hours: Annotated[float | None, "The longest that was timed."]
    untimed: Annotated[int, "How many were left out, mostly for running at the first sample or the last."]
    step_minutes: Annotated[int | None, "The longest step beside the start or the end of one that was timed."]
    estimate: columns.EstimateColumn


class PreemptionRow(Row):
    """A zone and an accelerator: its preemptions in the last four weeks, most first."""

    zone: Annotated[str, "Where the machines were."]
    accelerator: _AcceleratorColumn
    machines: Annotated[int, "How many ran, or were found preempted."]
    preempted: Annotated[int, "A lower bound: without the audit log, samples miss a machine that is soon deleted."]
    node_hours: Annotated[float, "The hours that they were ready, added up."]
    per_100_hours: Annotated[float | None, "Preemptions for every 100 of those hours."]
    step_minutes: columns.SampleIntervalColumn
    hours_covered: columns.HoursCoveredColumn
    estimate: columns.EstimateColumn


def list_lifetimes(cloud: InventoryAnalysis) -> list[LifetimeRow]:
    running = [(machine, runs) for machine, runs in _list_recent_runs(cloud) if machine.is_running]
    groups = group_by(running, lambda pair: (pair[0].attribution.scheduler, pair[0].accelerator))
    rows = [_build_lifetime_row(*key, pd.concat(runs for _, runs in groups[key])) for key in sort_by_name(groups)]
    return sorted(rows, key=lambda row: -row.machines)


def list_preemptions(cloud: InventoryAnalysis) -> list[PreemptionRow]:
    utilization = require_recent_utilization(cloud)
    minutes: Counter[tuple[str, str | None]] = Counter()
    for day in utilization.recent_days:
        for group, ready in utilization.daily_totals[day].ready_minutes.items():
            minutes[group.zone, group.accelerator] += ready
    groups = group_by(_list_recent_runs(cloud), lambda pair: (pair[0].zone, pair[0].accelerator))
    rows = []
    for zone, accelerator in sort_by_name(groups):
        parts, hours = groups[zone, accelerator], minutes[zone, accelerator] / 60
        preempted = sum(int(runs["is_preempted"].sum()) for _, runs in parts)
        scopes = {cloud.samples.get_scope(machine) for machine, _ in parts}
        if coverage := utilization.compute_coverage(utilization.recent_days, scopes):
            counts = {"machines": sum(len(runs) for _, runs in parts), "preempted": preempted, "node_hours": hours}
            values: dict[str, Any] = counts | coverage.to_columns()
            rate = 100 * preempted / hours if hours else None
            rows.append(PreemptionRow(zone=zone, accelerator=accelerator, per_100_hours=rate, **values))
    return sorted(rows, key=lambda row: -row.preempted)


def _build_lifetime_row(scheduler: str, accelerator: str | None, runs: pd.DataFrame) -> LifetimeRow:
    intervals = runs["gap_minutes"].to_numpy(float)
    # Daily samples give every lifetime as at least one day, which would distort the high-frequency measurements.
    is_fine = intervals <= MAX_PRECISE_INTERVAL_MINUTES
    is_timed = is_fine if is_fine.any() else ~np.isnan(intervals)
    durations = runs["hours"].to_numpy()[is_timed]
    median, p90, longest = np.quantile(durations, [0.5, 0.9, 1]).tolist() if len(durations) else (None, None, None)
    interval_minutes = int(intervals[is_timed].max()) if len(durations) else None
    return LifetimeRow(
        scheduler=scheduler,
        accelerator=accelerator,
        machines=len(durations),
        median_hours=median,
        p90_hours=p90,
        longest_hours=longest,
        untimed=len(intervals) - len(durations),
        step_minutes=interval_minutes,
        estimate=interval_minutes is not None and interval_minutes > MAX_PRECISE_INTERVAL_MINUTES,
    )


class MachineRow(Row):
    """A machine that was seen since the start, as it was last seen. Those that were seen first come first."""

    name: Annotated[str, "The last part of the resource's name."]
    kind: Annotated[MachineKind, "What it is."]
    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    pool: columns.PoolColumn
    zone: Annotated[str, "Where it is."]
    accelerator: Annotated[str | None, "Its type and size, such as `v4-8` or `h100-8`."]
    chips: Annotated[int | None, "Null where its size is unknown."]
    first_seen: Annotated[datetime, "The first sample that has it in any state, or its start in the audit log."]
    last_seen: Annotated[datetime, "The last sample that has it, or the end of its last run in the audit log."]
    state: Annotated[str | None, "Such as `READY` or `PREEMPTED`. Null if only the audit log has the machine."]
    provisioning: Annotated[Provisioning | None, "How it is paid for; null where its record does not say."]
    generation: Annotated[str | None, "Such as `v4` or `h100`."]
    project: Annotated[str, "By id where that is known, and otherwise by number."]
    step_minutes: Annotated[int | None, "The longer sampling interval of those two days; null with no sample."]
    estimate: Annotated[bool, "The audit log lacks its start or its end; with no log, samples are over an hour apart."]


def list_machines(cloud: InventoryAnalysis) -> Columns[MachineRow]:
    """Return the `machines` frame as columns, since a large fleet has about 500,000 rows per year."""
    samples = cloud.samples if cloud.lifetimes else cloud.require_samples()
    since = get_day_start(cloud.settings.config.started or date.min)
    observations = samples.list_observations(since).filter_by_machine(lambda machine: machine.is_tracked)
    machines, rows = list(observations.machines), observations.to_frame().assign(is_observed=True, is_estimate=np.nan)
    if cloud.lifetimes:
        logged = cloud.lifetimes.rows.rename(columns={"start": "first_time", "end": "last_time"})
        logged = logged[logged["is_logged"] & (logged["last_time"] >= to_unix_time(since))]
        logged = logged.assign(code=logged["code"] + len(machines), is_observed=False).astype({"is_estimate": float})
        machines, rows = [*machines, *cloud.lifetimes.machines], pd.concat([rows, logged], join="inner")
    scopes, rows["scope"] = samples.index_scopes(machines, rows["code"])
    # Only the inventory has states, so its last observation takes precedence over the log's rows.
    by_machine = rows.sort_values(["is_observed", "last_time"]).groupby(["scope", "name"], sort=False, as_index=False)
    bounds = by_machine.agg({"code": "last", "first_time": "min", "last_time": "max", "is_estimate": "max"})
    table = pa.table(bounds).sort_by([(column, "ascending") for column in ("first_time", "scope", "name")])
    scope_indices = table["scope"].to_numpy()

    def find_intervals(times: TimestampArray) -> pa.Array:
        """Return the sampling interval of each row's scope, on the day of its timestamp in `times`."""
        pairs, inverse = np.unique(times // SECONDS_PER_DAY * len(scopes) + scope_indices, return_inverse=True)
        minutes = []
        for day, index in (divmod(pair, len(scopes)) for pair in pairs.tolist()):
            row = get_coverage(cloud).get_sample_coverage(from_unix_time(day * SECONDS_PER_DAY).date(), scopes[index])
            minutes.append(row.interval_minutes if row else None)
        return pa.array(minutes, pa.int64()).take(inverse)

    first, last = table["first_time"].to_numpy(), table["last_time"].to_numpy()
    intervals = pc.max_element_wise(find_intervals(first), find_intervals(last))
    is_coarse = pc.greater(intervals, MAX_PRECISE_INTERVAL_MINUTES).fill_null(True)
    arrays = {
        "name": table["name"].cast(pa.string()).combine_chunks(),
        "first_seen": pa.array(first, columns.TIMESTAMP_TYPE),
        "last_seen": pa.array(last, columns.TIMESTAMP_TYPE),
        "project": pa.array([scope.project for scope in scopes]).take(scope_indices),
        "step_minutes": intervals,
        "estimate": pc.coalesce(table["is_estimate"].cast(pa.bool_()).combine_chunks(), is_coarse),
    }
    return Columns(columns.build_machine_columns(machines, table["code"].to_numpy()) | arrays)


class NoAuditLog(Reason):
    projects: tuple[str, ...] = ()

    def __str__(self) -> str:
        of_projects = f" of {format_list(self.projects)}" if self.projects else ""
        return f"No audit log{of_projects} is stored. Run `fleet snapshot --backfill`, with roles/logging.viewer."


class EventRow(Row):
    """An operation in the audit log, oldest first."""

    time: Annotated[datetime, "When it was requested."]
    name: Annotated[str, "The name of the TPU node, queued resource or VM."]
    operation: Annotated[Operation, "What was requested. `preempt` is any termination by Google."]
    outcome: Annotated[Outcome, "`unknown` if the operation's last entry is not stored."]
    scheduler: columns.SchedulerColumn
    cluster: columns.ClusterColumn
    zone: Annotated[str, "The machine's zone."]
    principal: Annotated[str | None, "The user or service account that requested it."]
    error: Annotated[str | None, "Why it failed, such as `stockout`, `quota` or `permission denied`."]
    kind: Annotated[MachineKind, "The kind of machine."]
    accelerator: Annotated[str | None, "Null if neither the request nor a snapshot gives it."]
    project: Annotated[str, "By id where that is known, and otherwise by number."]


def list_events(cloud: InventoryAnalysis) -> Columns[EventRow]:
    log = cloud.audit_log
    if not log.windows:
        raise MissingDataError(NoAuditLog(tuple(sorted(log.errors))))
    rows = log.select_operations(lambda _: True)
    arrays = {name: pa.array(rows[name], pa.string()) for name in ("operation", "outcome", "principal", "error")}
    arrays["time"] = pa.array(rows["time"].to_numpy(), columns.TIMESTAMP_TYPE)
    arrays["name"] = pa.array(get_display_names(rows), pa.string())
    return Columns(arrays | columns.build_machine_columns(log.tables.machines, rows["code"].to_numpy()))


def find_log_gaps(cloud: InventoryAnalysis) -> list[Reason]:
    unread = cloud.inventory.listed_projects - cloud.audit_log.windows.keys()
    return [NoAuditLog(tuple(sorted(unread)))] if unread else []
