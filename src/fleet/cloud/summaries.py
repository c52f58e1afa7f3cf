"""Machine observations in columnar form, and cached summaries of each snapshot."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy import pandas as pd

from fleet.cloud.assets import ASSET_SCHEMA, Asset, IndexArray, filter_by_asset_type, join_labels, list_assets
from fleet.cloud.machines import MACHINE_ASSET_TYPES, Machine, MachineCount, MachineEncoder, matches_selector
from fleet.cloud.snapshots import READ_TIME_COLUMNS, Coverage, Snapshot, UnixTime, list_snapshots, open_snapshot
from fleet.cloud.store import open_store
from fleet.config.cloud import CloudConfig
from fleet.config.values import Location
from fleet.utils.cache import DiskCache, compute_hash
from fleet.utils.formatting import track_progress

type TimestampArray = NDArray[np.int64]
type BooleanMask = NDArray[np.bool_]

_INTEGER_FIELDS = ("machine_codes", "first_times", "last_times", "transition_times")
_OBSERVATION_BATCH_SIZE = 50_000
_TEARDOWN_BATCH_SIZE = 10_000
_MAX_CACHED_ROWS = 30_000
# These columns and the labels are the only inputs to `cloud.leftovers` matching.
_SELECTOR_COLUMNS = ("name", "type", "project", "location", "requested_name")


class Observation(NamedTuple):
    """A machine that was unchanged in every sample of one file from `first_time` to `last_time`."""

    name: str
    machine: Machine
    first_time: UnixTime
    last_time: UnixTime
    transition_time: UnixTime  # The latest creation, start or stop time in the machine's record, or 0.


@dataclass(frozen=True)
class Observations:
    machines: Sequence[Machine]  # The machines indexed by code. The list is shared with other files.
    names: pa.Array
    machine_codes: IndexArray
    first_times: TimestampArray
    last_times: TimestampArray
    transition_times: TimestampArray

    @classmethod
    def concatenate_parts(cls, machines: Sequence[Machine], parts: Sequence[Observations]) -> Observations:
        names = pa.chunked_array([part.names for part in parts], pa.string()).combine_chunks()
        columns = ((getattr(part, field) for part in parts) for field in _INTEGER_FIELDS)
        return cls(machines, names, *(np.concatenate([np.empty(0, np.int64), *arrays]) for arrays in columns))

    def __iter__(self) -> Iterator[Observation]:
        machines = [self.machines[code] for code in self.machine_codes.tolist()]
        times = (self.first_times.tolist(), self.last_times.tolist(), self.transition_times.tolist())
        return map(Observation, self.names.to_pylist(), machines, *times, strict=True)

    def take_rows(self, rows: slice | BooleanMask) -> Observations:
        names = self.names[rows] if isinstance(rows, slice) else self.names.filter(rows)
        return Observations(self.machines, names, *(getattr(self, field)[rows] for field in _INTEGER_FIELDS))

    def filter_by_machine(self, predicate: Callable[[Machine], bool]) -> Observations:
        return self.take_rows(self.build_mask(predicate))

    def build_mask(self, predicate: Callable[[Machine], bool]) -> BooleanMask:
        machines, indices = self.index_machines()
        return np.fromiter(map(predicate, machines), bool)[indices]

    def to_frame(self) -> pd.DataFrame:
        times = {"first_time": self.first_times, "last_time": self.last_times}
        return pd.DataFrame({"name": self.names.to_pandas(), "code": self.machine_codes, **times})

    def count_machines(self) -> tuple[MachineCount, ...]:
        counts = Counter(self.machine_codes.tolist())
        return tuple(MachineCount(self.machines[code], count) for code, count in counts.items())

    def index_machines(self) -> tuple[list[Machine], IndexArray]:
        """Return the distinct machines in these rows, and each row's index into them."""
        is_used = np.bincount(self.machine_codes) > 0
        indices = np.cumsum(is_used) - 1
        return [self.machines[code] for code in np.flatnonzero(is_used).tolist()], indices[self.machine_codes]


def batch_snapshots(snapshots: Iterable[Snapshot]) -> Iterator[list[Snapshot]]:
    """Batch small snapshots, because each table operation has a fixed overhead."""
    batch: list[Snapshot] = []
    rows = 0
    for snapshot in snapshots:
        batch.append(snapshot)
        rows += snapshot.assets.num_rows
        if rows >= _OBSERVATION_BATCH_SIZE:
            yield batch
            batch, rows = [], 0
    yield batch


def extract_observations(snapshots: Sequence[Snapshot], encoder: MachineEncoder) -> list[Observations]:
    if not snapshots:
        return []
    tables = [filter_by_asset_type(snapshot.assets, MACHINE_ASSET_TYPES) for snapshot in snapshots]
    rows = pa.concat_tables(table.select(ASSET_SCHEMA.names) for table in tables).combine_chunks()
    names = pc.list_element(pc.split_pattern(rows["name"], "/", max_splits=1, reverse=True), 1).combine_chunks()
    first_times, last_times = np.hstack(list(map(_get_interval_bounds, snapshots, tables, strict=True)))
    microseconds = [rows[column].cast(pa.int64()) for column in ("created", "started", "stopped")]
    transition_times = pc.max_element_wise(*microseconds, 0).to_numpy() // 1_000_000
    codes = encoder.encode_rows(rows, names)
    combined = Observations(encoder.machines, names, codes, first_times, last_times, transition_times)
    offsets = accumulate((table.num_rows for table in tables), initial=0)
    return [combined.take_rows(slice(start, end)) for start, end in pairwise(offsets)]


def _get_interval_bounds(snapshot: Snapshot, rows: pa.Table) -> TimestampArray:
    if snapshot.coverage.series:
        return np.array([rows[column].to_numpy() for column in READ_TIME_COLUMNS])
    return np.full((2, rows.num_rows), snapshot.coverage.sample_times[0])


class ListedProject(NamedTuple):
    """An asset type and project for which a snapshot has at least one row."""

    type: str
    project: str
    ancestors: str  # Comma-separated, as in the snapshot column.

    @property
    def ancestor_scopes(self) -> list[str]:
        return self.ancestors.split(",") if self.ancestors else []


class TeardownResource(NamedTuple):
    group: str
    project: str
    location: str
    name: str
    parent_path: str  # Distinguishes resources with the same name, such as images in different repositories.


@dataclass(frozen=True, eq=False)
class SnapshotSummary:
    name: str
    coverage: Coverage
    listed_projects: tuple[ListedProject, ...]
    machine_counts: tuple[MachineCount, ...]
    teardown_resources: tuple[TeardownResource, ...]
    load_snapshot: Callable[[], Snapshot]
    cache_key: str | None = None
    """Changes whenever the stored file may have changed. None for a listing that is not stored."""

    def list_machines(self, asset_type: str) -> list[Machine]:
        return [machine for machine, _ in self.machine_counts if machine.kind.asset_type == asset_type]


type _Contents = tuple[Coverage, tuple[ListedProject, ...], tuple[MachineCount, ...], tuple[TeardownResource, ...]]


class SnapshotSummarizer:
    def __init__(self, cloud: CloudConfig) -> None:
        self._cloud = cloud
        self._machine_encoder = MachineEncoder(cloud)
        self._match_cache: dict[tuple[str, ...], TeardownResource | None] = {}

    def summarize_snapshots(self, snapshots: Iterable[Snapshot]) -> Iterator[_Contents]:
        """Summarize `snapshots`. A series needs only the `ListedProject` columns. Its machines are counted later."""
        for batch in batch_snapshots(snapshots):
            single_snapshots = [snapshot for snapshot in batch if not snapshot.coverage.series]
            observations = iter(extract_observations(single_snapshots, self._machine_encoder))
            for snapshot in batch:
                rows = snapshot.assets.group_by(ListedProject._fields, use_threads=False).aggregate([]).to_pylist()
                listed = tuple(sorted(ListedProject(**row) for row in rows))
                if snapshot.coverage.series:
                    yield snapshot.coverage, listed, (), ()
                else:
                    candidates = filter_by_asset_type(snapshot.assets, [group.type for group in self._cloud.leftovers])
                    tables = map(pa.table, candidates.to_batches(_TEARDOWN_BATCH_SIZE))
                    resources = tuple(resource for table in tables for resource in self._match_teardown_rows(table))
                    yield snapshot.coverage, listed, next(observations).count_machines(), resources

    def _match_teardown_rows(self, rows: pa.Table) -> list[TeardownResource]:
        """Match `rows` against `cloud.leftovers`, caching results because most rows repeat from day to day."""
        if len(self._match_cache) > _MAX_CACHED_ROWS:
            self._match_cache.clear()
        columns = [*rows.select(_SELECTOR_COLUMNS).columns, join_labels(rows, lambda _: True)]
        keys = list(zip(*(column.to_pylist() for column in columns), strict=True))
        uncached = {key: index for index, key in enumerate(keys) if key not in self._match_cache}
        assets = list_assets(rows.take(pa.array(uncached.values(), pa.int32())))
        self._match_cache.update(zip(uncached, map(self._match_teardown_asset, assets), strict=True))
        return [resource for key in keys if (resource := self._match_cache[key])]

    def _match_teardown_asset(self, asset: Asset) -> TeardownResource | None:
        for group in self._cloud.leftovers:
            if group.type == asset.type and matches_selector(group, asset):
                return TeardownResource(group.group, asset.project, asset.location, asset.short_name, asset.parent_path)
        return None


def load_summaries(data_dir: Location, cloud: CloudConfig) -> list[SnapshotSummary]:
    """Return the summaries of all snapshots and series in `data_dir`, computing those that are not cached."""
    store, summarizer = open_store(data_dir), SnapshotSummarizer(cloud)
    disk_cache = DiskCache("snapshots", data_dir, (cloud.old, cloud.new, cloud.known, cloud.leftovers))

    def intern_value(value: object) -> str:
        """Store each distinct machine and teardown list once, keyed by hash, because most repeat from day to day."""
        key = compute_hash(value)
        disk_cache.setdefault(key, value)
        return key

    entries = list_snapshots(store)
    new = [entry for entry in entries if entry.cache_key not in disk_cache]
    opened = (open_snapshot(store, entry.name, series_columns=ListedProject._fields) for entry in new)
    summarized = zip(new, summarizer.summarize_snapshots(opened), strict=True)
    with disk_cache:
        for entry, (coverage, listed, counts, resources) in track_progress(summarized, "Reading snapshots", len(new)):
            machines = [(intern_value(machine), count) for machine, count in counts]
            disk_cache[entry.cache_key] = coverage.to_json(), listed, machines, intern_value(resources)

    load_machine = cache(lambda key: Machine.from_json(disk_cache[key]))
    load_resources = cache(lambda key: tuple(map(TeardownResource._make, disk_cache[key])))

    def load_summary(name: str, cache_key: str) -> SnapshotSummary:
        coverage, listed, machines, resources_key = disk_cache[cache_key]
        return SnapshotSummary(
            name=PurePosixPath(name).stem,
            coverage=Coverage.from_json(coverage),
            listed_projects=tuple(map(ListedProject._make, listed)),
            machine_counts=tuple(MachineCount(load_machine(key), count) for key, count in machines),
            teardown_resources=load_resources(resources_key),
            load_snapshot=partial(open_snapshot, store, name),
            cache_key=cache_key,
        )

    return [load_summary(*entry) for entry in entries]
