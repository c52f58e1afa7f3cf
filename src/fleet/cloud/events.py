"""The stored audit log: its files, its windows, its attributed operations, and the lifetimes that they give."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from io import BytesIO
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from fleet.cloud import snapshots
from fleet.cloud.assets import ASSET_SCHEMA, IndexArray, build_table, group_equal_rows
from fleet.cloud.inventory import Inventory
from fleet.cloud.machines import Machine, MachineEncoder
from fleet.cloud.samples import Samples
from fleet.cloud.sources.log_entries import REQUEST_FIELDS, LogEntry, Operation
from fleet.cloud.store import SnapshotStore, StoreEntry, open_store
from fleet.cloud.summaries import Observations
from fleet.config.values import Location
from fleet.utils.cache import DiskCache, memoized_property

_LOG_SUFFIX = ".events"  # Earlier versions read every `*.parquet` file as a snapshot, so the suffix must differ.
_COLUMN_TYPES = {"time": pa.timestamp("us", "UTC"), "operation_id": pa.int64(), "is_last": pa.bool_()}
_COLUMN_TYPES |= {field: ASSET_SCHEMA.field(field).type for field in REQUEST_FIELDS}
ENTRY_SCHEMA = pa.schema({field: _COLUMN_TYPES.get(field, pa.string()) for field in LogEntry._fields})
MACHINE_KEY_STRIDE = 1 << 36  # Larger than any Unix timestamp in seconds.
LAUNCH_OPERATIONS = (Operation.CREATE, Operation.START)
# For this long after a machine's recorded end, the inventory may still list it.
_MAX_INVENTORY_LAG_SECONDS = snapshots.SECONDS_PER_DAY


class LogCoverage(NamedTuple):
    """The projects and the window of one read. If `error` is set, the read failed and covers nothing."""

    projects: tuple[str, ...]
    since: datetime
    until: datetime
    error: str | None = None


class LogFile(NamedTuple):
    entry: StoreEntry
    coverage: LogCoverage
    last_time: datetime  # The later of `coverage.until` and the last entry's time.


def store_log(
    store: SnapshotStore, coverage: LogCoverage, entries: Iterable[LogEntry] | pa.Table
) -> snapshots.WriteResult:
    table = entries if isinstance(entries, pa.Table) else build_table(entries, ENTRY_SCHEMA)
    last_time = max(coverage.until, pc.max(table["time"]).as_py() or coverage.until)
    times = {"since": coverage.since, "until": coverage.until, "last_time": last_time}
    header = coverage._asdict() | {key: time.isoformat() for key, time in times.items()}
    prefix = f"events/{coverage.until:{snapshots.NAME_TIME_FORMAT}}"
    return snapshots.store_table(store, table, header, prefix, _LOG_SUFFIX)


def _list_logs(data_dir: Location) -> list[LogFile]:
    """List the log files in `data_dir`, in the order of their windows' starts."""
    store, headers, files = open_store(data_dir), DiskCache("logs", data_dir), []
    for entry in store.list_entries(_LOG_SUFFIX):
        if entry.cache_key not in headers:
            with snapshots.open_table(store, entry.name) as (header, _):
                headers[entry.cache_key] = header
        header = headers[entry.cache_key]
        since, until, last_time = (datetime.fromisoformat(header[key]) for key in ("since", "until", "last_time"))
        files.append(LogFile(entry, LogCoverage(tuple(header["projects"]), since, until, header["error"]), last_time))
    headers.save_entries()
    return sorted(files, key=lambda file: file.coverage.since)


def _read_entries(store: SnapshotStore, log: LogFile, until: datetime) -> pa.Table:
    with snapshots.open_table(store, log.entry.name) as (_, file):
        entries = file.read(ENTRY_SCHEMA.names, use_threads=False).cast(ENTRY_SCHEMA)
    return entries if log.last_time <= until else entries.filter(pc.field("time") <= until)


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"  # The operation's last entry is not stored.


class Event(NamedTuple):
    time: datetime  # When the operation was requested.
    name: str
    machine: Machine
    operation: Operation
    outcome: Outcome


class LogTables(NamedTuple):
    """In both frames, `code` indexes `machines`, `machine_id` identifies a named resource, and times are in seconds."""

    machines: list[Machine]  # Their projects are resolved, and their states are None.
    operations: pd.DataFrame  # Oldest first.
    observations: pd.DataFrame  # The inventory's observations of running machines.


class AuditLog:
    def __init__(self, inventory: Inventory, samples: Samples, data_dir: Location) -> None:
        self._inventory, self._samples, self._data_dir = inventory, samples, data_dir
        self.files = _list_logs(data_dir)
        reads: defaultdict[str, list[snapshots.Interval]] = defaultdict(list)
        self.errors: dict[str, str] = {}  # Per project, the error of the read that ends last, if that read failed.
        coverages = sorted((file.coverage for file in self.files), key=lambda item: (item.until, not item.error))
        for projects, since, until, error in coverages:
            for project in set(map(inventory.projects.resolve_name, projects)) - inventory.excluded_projects:
                if not error and since < inventory.now:
                    reads[project].append(snapshots.Interval(since, min(until, inventory.now)))
                    self.errors.pop(project, None)
                elif error and until <= inventory.now:
                    self.errors[project] = error
        self.windows = {project: snapshots.merge_intervals(intervals) for project, intervals in reads.items()}
        """Per project, the sorted and disjoint windows in which every operation is stored."""

    def list_events(self, since: datetime, predicate: Callable[[Machine], bool]) -> list[Event]:
        if not self.files:
            return []
        operations, machines = self.select_operations(predicate), self.tables.machines
        rows = operations[operations["end_time"] >= snapshots.to_unix_time(since)]
        fields = rows.assign(name=get_display_names(rows))[["time", "name", "code", "operation", "outcome"]]
        return [
            Event(snapshots.from_unix_time(time), name, machines[code], Operation(operation), Outcome(outcome))
            for time, name, code, operation, outcome in fields.itertuples(index=False)
        ]

    def select_operations(self, predicate: Callable[[Machine], bool]) -> pd.DataFrame:
        machines, operations, _ = self.tables
        excluded = self._inventory.excluded_projects
        is_selected = np.array([machine.project not in excluded and predicate(machine) for machine in machines], bool)
        return operations[is_selected[operations["code"]]]

    @memoized_property
    def tables(self) -> LogTables:
        return LogTables._make(self.load_cached_frames("events", self._build_tables))

    def load_cached_frames(self, namespace: str, build: Callable[[], Sequence[Any]]) -> list[Any]:
        """Return the machine list and the frames from `build`, cached on disk until a stored file changes."""
        last_time = min(self._inventory.now, max((file.last_time for file in self.files), default=self._inventory.now))
        file_keys = [file.entry.cache_key for file in self.files], [file.cache_key for file in self._samples.files]
        if None in file_keys[1]:
            return list(build())
        disk_cache = DiskCache(namespace, self._data_dir, (self._inventory.cloud, file_keys, last_time))
        if not disk_cache:
            machines, *frames = build()
            encoded = [b64encode(frame.to_parquet(compression="zstd")).decode() for frame in frames]
            disk_cache.replace_entries({"machines": machines, "frames": encoded})
            return [machines, *frames]
        frames = [pd.read_parquet(BytesIO(b64decode(text))) for text in disk_cache["frames"]]
        return [list(map(Machine.from_json, disk_cache["machines"])), *frames]

    def _build_tables(self) -> LogTables:
        store, encoder = open_store(self._data_dir), MachineEncoder(self._inventory.cloud)
        parts = (_read_entries(store, file, self._inventory.now) for file in self.files)
        rows = _pair_entries(pa.concat_tables([ENTRY_SCHEMA.empty_table(), *parts]))
        assets = pa.concat_tables([ASSET_SCHEMA.empty_table(), rows], promote_options="default")
        codes = encoder.encode_rows(assets, rows["name"].combine_chunks()) if rows.num_rows else np.empty(0, np.intp)
        fields = ["time", "end_time", "name", "requested_name", "operation", "outcome", "principal", "error"]
        operations = rows.select(fields).to_pandas().assign(code=codes)
        since = min((file.coverage.since for file in self.files), default=self._inventory.now)
        return self._join_inventory(operations, encoder.machines, self._samples.list_observations(since))

    def _join_inventory(self, operations: pd.DataFrame, logged: list[Machine], observations: Observations) -> LogTables:
        """Attribute each operation by the inventory's record of that machine, or else by its create request."""
        combined = [*logged, *observations.machines]
        machines = [item._replace(project=self._samples.get_scope(item).project, state=None) for item in combined]
        seen = observations.to_frame().assign(code=observations.machine_codes + len(logged))
        _, scope_indices = self._samples.index_scopes(combined, np.concatenate([operations["code"], seen["code"]]))
        _, ids = group_equal_rows([scope_indices, pa.array(pd.concat([operations["name"], seen["name"]]), pa.string())])
        operations["machine_id"], seen["machine_id"] = np.split(ids, [len(operations)])
        is_old = np.array([item.attribution.scheduler == self._inventory.cloud.old.name for item in machines], bool)
        is_new = np.array([item.attribution.scheduler == self._inventory.cloud.new.name for item in machines], bool)
        is_new &= np.array([not item.attribution.is_disputed for item in machines], bool)
        logged_codes, codes = _select_machine_codes(operations, seen)
        # The inventory lags, so its record of the new scheduler may be of an earlier machine with the same name.
        operations["code"] = np.where(is_old[logged_codes] & is_new[codes], logged_codes, codes)
        _attribute_failed_creates(operations, seen, machines)
        is_running = observations.build_mask(lambda machine: machine.is_running)
        return LogTables(machines, operations, seen[is_running].drop(columns="name"))


def get_display_names(operations: pd.DataFrame) -> pd.Series[str]:
    """Return each resource name, or the requested name where the entry names no single resource."""
    return operations["name"].mask(operations["name"] == "", operations["requested_name"].fillna(""))


def _pair_entries(entries: pa.Table) -> pa.Table:
    """Return the first entry of each operation, oldest first, with its result. Duplicate entries are merged too."""
    rows = np.arange(entries.num_rows)
    keys = entries.select(["time", "is_last", "error"]).append_column("row", pa.array(rows))
    keys = keys.append_column("id", pc.coalesce(entries["operation_id"], pa.array(-1 - rows)))
    aggregates = [("row", "first"), ("time", "min"), ("time", "max"), ("is_last", "any"), ("error", "max")]
    ordered = keys.sort_by([("time", "ascending"), ("is_last", "ascending")])
    groups = ordered.group_by("id", use_threads=False).aggregate(aggregates).sort_by("time_min")
    finished = pc.if_else(groups["is_last_any"], Outcome.SUCCEEDED, Outcome.UNKNOWN)
    results = {
        "time": pc.divide(groups["time_min"].cast(pa.int64()), 1_000_000),
        "end_time": pc.divide(groups["time_max"].cast(pa.int64()), 1_000_000),
        "error": groups["error_max"],
        "outcome": pc.if_else(groups["error_max"].is_valid(), Outcome.FAILED, finished),
    }
    kept = [name for name in entries.schema.names if name not in results]
    return pa.table({name: entries[name].take(groups["row_first"]) for name in kept} | results)


def _select_machine_codes(operations: pd.DataFrame, seen: pd.DataFrame) -> tuple[IndexArray, IndexArray]:
    """Return each operation's code by its create request, and by the last observation before the next create."""
    ids, is_create = operations["machine_id"], operations["operation"] == Operation.CREATE
    is_failed = operations["outcome"] == Outcome.FAILED
    creates = operations[["time", "code"]].where(is_create & ~is_failed).groupby(ids)
    previous, next_time = creates.ffill(), creates["time"].shift(-1).groupby(ids).bfill()
    codes = operations["code"].where(is_create, previous["code"].fillna(operations["code"])).to_numpy(np.intp)
    if seen.empty:
        return codes, codes
    seen = seen.assign(key=seen["machine_id"] * MACHINE_KEY_STRIDE + seen["first_time"]).sort_values("key")
    limits = ids * MACHINE_KEY_STRIDE + next_time.fillna(MACHINE_KEY_STRIDE).astype(np.int64)
    last = seen.iloc[np.searchsorted(seen["key"], limits) - 1].set_index(operations.index)
    is_same = (last["machine_id"] == ids) & (last["key"] < limits) & (last["last_time"] >= previous["time"].fillna(0))
    return codes, np.where(is_same & ~(is_create & is_failed), last["code"], codes)


def _attribute_failed_creates(operations: pd.DataFrame, seen: pd.DataFrame, machines: list[Machine]) -> None:
    """Attribute unclassified failed creates in place, where all machines of that name and project agree."""
    is_unclassified = np.array([machine.is_unclassified for machine in machines], bool)[operations["code"]]
    is_failed_create = (operations["operation"] == Operation.CREATE) & (operations["outcome"] == Outcome.FAILED)
    failed = operations[is_failed_create & is_unclassified]
    same_name = seen[seen["name"].isin(failed["name"])]
    codes_by_name = {name: set(codes) for name, codes in same_name.groupby("name")["code"]}
    for name, rows in failed[failed["name"].isin(same_name["name"])].groupby("name"):
        for code, labels in rows.groupby("code").groups.items():
            # A create that is retried after a stockout keeps its name, and often changes its zone.
            machine, others = machines[cast(int, code)], (machines[other] for other in codes_by_name[name])
            if len(attributions := {item.attribution for item in others if item.project == machine.project}) == 1:
                operations.loc[labels, "code"] = len(machines)
                machines.append(machine._replace(attribution=attributions.pop()))


class MergedLifetimes(NamedTuple):
    machines: list[Machine]
    rows: pd.DataFrame
    """One row per run: `name`, `code` (an index into `machines`), `start` and `end` in Unix seconds, and the flags
    `is_logged` (the log has its start or end), `has_end`, `is_observed` (in the inventory), `is_preempted`
    and `is_estimate`."""


def merge_lifetimes(log: AuditLog, samples: Samples) -> MergedLifetimes:
    machines, _, observations = log.tables
    operations = log.select_operations(lambda machine: machine.is_tracked)
    is_tracked = np.array([machine.is_tracked for machine in machines], bool)
    runs = _split_into_runs(operations, observations[is_tracked[observations["code"]]])
    scopes, scope_indices = samples.index_scopes(machines, runs["code"])
    bounds = np.full((3, len(runs)), np.nan)
    first, last = runs["time"].to_numpy(), runs[["started", "last_seen", "time"]].max(axis=1).to_numpy()
    for index, rows in group_indices(scope_indices).items():
        scope = scopes[index]
        times = np.array(samples.list_sample_times(scope, snapshots.from_unix_time(0)), float)
        windows = [time.timestamp() for window in log.windows.get(scope.project, ()) for time in window] or [np.nan]
        # Without a recorded start, a machine ran since the log began, unless an earlier sample lacks it.
        bounds[0, rows] = np.where(np.searchsorted(times, first[rows]) > 0, first[rows], windows[0])
        bounds[1, rows] = np.append(times, np.nan)[np.searchsorted(times, last[rows], side="right")]
        bounds[2, rows] = windows[-1]
    earliest, next_sample, log_end = bounds

    start = runs["started"].fillna(pd.Series(np.fmin(np.fmax(earliest, runs["requested"]), first), runs.index))
    # The inventory misses short runs, so a sample shortens a recorded run only if an earlier sample saw it.
    bound = np.fmin(np.where(runs["last_seen"].isna() & runs["ended"].notna(), np.nan, next_sample), runs["next_time"])
    end = np.fmin(runs["ended"], bound)
    is_still_listed = end.isna() & runs["last_seen"].notna()
    columns = {
        "start": start.astype(np.int64),
        "end": np.fmax(start, end.fillna(pd.Series(np.fmax(log_end, last), runs.index))).astype(np.int64),
        "is_logged": runs["started"].notna() | runs["ended"].notna(),
        "has_end": runs["ended"].notna(),
        "is_observed": runs["machine_id"].isin(observations["machine_id"]),
        "is_estimate": runs["started"].isna() | ~((end == runs["ended"]) | is_still_listed),
    }
    return MergedLifetimes(machines, runs[["name", "code", "is_preempted"]].assign(**columns))


def group_indices(keys: IndexArray) -> dict[int, IndexArray]:
    """Return the indices at which each distinct value of `keys` occurs."""
    return cast(dict[int, IndexArray], pd.Series(keys).groupby(keys, sort=False).indices)


def _split_into_runs(operations: pd.DataFrame, observations: pd.DataFrame) -> pd.DataFrame:
    """Split each machine's operations and observation times into runs, before each launch and after each end."""
    effective = operations[(operations["outcome"] != Outcome.FAILED) & (operations["name"] != "")]
    is_launch = effective["operation"].isin(LAUNCH_OPERATIONS)
    changes = effective[["machine_id", "code", "time"]].assign(
        started=effective["end_time"].where(is_launch),
        ended=effective["time"].where(~is_launch),
        preempted=effective["time"].where(effective["operation"] == Operation.PREEMPT),
    )
    seen = observations.melt(["machine_id", "code"], value_name="time").drop(columns="variable")
    points = pd.concat([changes, seen.assign(last_seen=seen["time"])], ignore_index=True)
    points = points.iloc[np.lexsort((points["time"], points["machine_id"]))]
    follows_end = points["ended"].shift().notna()
    run_ids = (points["machine_id"].diff().ne(0) | points["started"].notna() | follows_end).cumsum()
    runs = points.groupby(run_ids, sort=False).agg(dict.fromkeys(points, "first") | {"last_seen": "max"})

    # What follows an end without a launch is a second end, such as a delete after a preemption, or inventory lag.
    previous_end = runs.groupby("machine_id")["ended"].shift()
    is_restarted = runs["started"].notna() | (runs["last_seen"] > previous_end + _MAX_INVENTORY_LAG_SECONDS)
    runs = runs[previous_end.isna() | is_restarted].reset_index(drop=True)
    runs["name"] = runs["machine_id"].map(effective.drop_duplicates("machine_id").set_index("machine_id")["name"])
    runs["next_time"] = runs.groupby("machine_id")["time"].shift(-1)
    runs["is_preempted"] = runs["preempted"].notna()

    # A queued resource creates its node without a CreateNode entry, and a failed create can leave a node to delete.
    unstarted = runs[runs["started"].isna() & runs["name"].notna()].sort_values("time")
    creates = operations[operations["operation"] == Operation.CREATE]
    requested_names = creates["requested_name"].fillna(creates["name"])
    requests = creates[["time"]].assign(name=requested_names, requested=creates["time"])
    requests = requests[requests["name"].isin(unstarted["name"])]
    matches = pd.merge_asof(unstarted[["time", "name"]].astype({"name": "str"}), requests, on="time", by="name")
    return runs.assign(requested=matches["requested"].set_axis(unstarted.index).astype(float))
