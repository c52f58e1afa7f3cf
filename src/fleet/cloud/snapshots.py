"""The snapshot format: immutable Parquet files that record their own coverage."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.cloud.assets import ASSET_SCHEMA, Asset, build_table
from fleet.cloud.store import SnapshotStore, StoreEntry
from fleet.errors import FleetError

type UnixTime = int  # A Unix timestamp in seconds. A year has 100,000 samples, so `datetime` objects would be slow.

SECONDS_PER_DAY = 86_400
FORMAT_VERSION = 2
NAME_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
READ_TIME_COLUMNS = ("first_read", "last_read")
SERIES_SCHEMA = pa.schema([*ASSET_SCHEMA, *((column, pa.int64()) for column in READ_TIME_COLUMNS)])
"""Each row is a state interval: the machine was unchanged in all samples from `first_read` to `last_read`."""

_SNAPSHOT_SUFFIX = ".parquet"


class ListedZone(NamedTuple):
    type: str
    zone: str


class Truncation(NamedTuple):
    """An asset type, project and location in which Google truncated at least one record."""

    type: str
    project: str  # The project ID or number, as it appears in the record.
    location: str


@dataclass(frozen=True)
class Coverage:
    """The scopes, asset types and times that a stored file covers. Only `complete` coverage proves absence."""

    time: datetime  # The read time of a snapshot, or the last sample time of a series.
    scopes: tuple[str, ...]
    types: tuple[str, ...]
    complete: bool
    zones: tuple[ListedZone, ...] = ()
    """The asset types that were listed only in specific zones. Other types were listed in all zones."""
    truncated: tuple[Truncation, ...] = ()
    series: tuple[UnixTime, ...] = ()
    """The sorted sample times of a series, all within one UTC day. Empty for a snapshot."""
    sought: tuple[str, ...] = ()
    """The scopes queried in a BigQuery export, recorded to avoid paying twice. They do not imply coverage."""
    revision: float = 0  # The Unix time of the write, for a backfill or a second listing of the same time. Otherwise 0.

    def to_json(self) -> dict[str, Any]:
        header = vars(self) | {"time": self.time.isoformat()}
        # Omitting a zero `revision` keeps the names of the files that earlier versions stored.
        return {key: value for key, value in header.items() if key != "revision" or value}

    @classmethod
    def from_json(cls, header: dict[str, Any]) -> Coverage:
        """Deserialize `header`. Format 1 has only `time`, `scopes`, `types` and `complete`."""
        return cls(
            time=datetime.fromisoformat(header["time"]),
            scopes=tuple(header["scopes"]),
            types=tuple(header["types"]),
            complete=header["complete"],
            zones=tuple(map(ListedZone._make, header.get("zones", ()))),
            truncated=tuple(map(Truncation._make, header.get("truncated", ()))),
            series=tuple(header.get("series", ())),
            sought=tuple(header.get("sought", ())),
            revision=header.get("revision", 0),
        )

    @property
    def sample_times(self) -> tuple[UnixTime, ...]:
        return self.series or (to_unix_time(self.time),)

    def get_zones(self, asset_type: str) -> frozenset[str] | None:
        """Return the zones in which `asset_type` was listed, or None for all zones."""
        return frozenset(listed.zone for listed in self.zones if listed.type == asset_type) or None

    def covers_zone(self, asset_type: str, zone: str | None) -> bool:
        """Return whether `asset_type` was listed in `zone`. A `zone` of None requires all zones."""
        zones = self.get_zones(asset_type)
        return asset_type in self.types and (zones is None or zone in zones)

    def covers_scopes_and_types(self, scopes: Collection[str], types: Collection[str]) -> bool:
        covers_all_zones = all(self.covers_zone(asset_type, None) for asset_type in types)
        return self.complete and set(scopes) <= set(self.scopes) and covers_all_zones


def to_unix_time(time: datetime) -> UnixTime:
    return int(time.timestamp())


def from_unix_time(timestamp: UnixTime) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class Interval(NamedTuple):
    start: datetime
    end: datetime


def merge_intervals(intervals: Iterable[Interval], max_gap: timedelta = timedelta()) -> list[Interval]:
    """Sort `intervals`, and merge those that are at most `max_gap` apart."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        previous = merged.pop() if merged and start - merged[-1].end <= max_gap else Interval(start, end)
        merged.append(Interval(previous.start, max(previous.end, end)))
    return merged


@dataclass(frozen=True)
class Snapshot:
    """All assets at one time, or a series of samples of machines only."""

    coverage: Coverage
    assets: pa.Table


def build_snapshot(coverage: Coverage, assets: pa.Table) -> Snapshot:
    """Build a snapshot, adding the truncated records in `assets` to `coverage`."""
    rows = assets.select(Truncation._fields).filter(assets["truncated"]).to_pylist()
    return Snapshot(replace(coverage, truncated=tuple(sorted({Truncation(**row) for row in rows}))), assets)


class WriteResult(NamedTuple):
    name: str
    is_new: bool


def store_snapshot(snapshot: Snapshot, store: SnapshotStore) -> WriteResult:
    coverage = snapshot.coverage
    prefix = f"{'reads/' if coverage.series else ''}{coverage.time:{NAME_TIME_FORMAT}}"
    return store_table(store, snapshot.assets, coverage.to_json(), prefix, _SNAPSHOT_SUFFIX)


def store_table(store: SnapshotStore, table: pa.Table, fields: dict[str, Any], prefix: str, suffix: str) -> WriteResult:
    """Write `table` and the header `fields` under a content-addressed name, so stores can be merged by copying."""
    header = json.dumps({"version": FORMAT_VERSION, **fields, "rows": table.num_rows})
    # Parquet's page checksums cover the rows, but not the header.
    metadata = {"fleet": header, "fleet_sha256": sha256(header.encode()).hexdigest()}
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd", write_page_checksum=True)
    data = bytes(sink.getvalue())
    name = f"{prefix}-{sha256(data).hexdigest()[:12]}{suffix}"
    return WriteResult(name, store.write_if_absent(name, data))


def list_snapshots(store: SnapshotStore) -> list[StoreEntry]:
    return store.list_entries(_SNAPSHOT_SUFFIX)


def open_snapshot(store: SnapshotStore, name: str, series_columns: Sequence[str] = SERIES_SCHEMA.names) -> Snapshot:
    """Load the snapshot `name`. A series loads only `series_columns`; any other snapshot loads all columns."""
    with open_table(store, name) as (header, file):
        coverage = Coverage.from_json(header)
        schema = pa.schema(map(SERIES_SCHEMA.field, series_columns)) if coverage.series else ASSET_SCHEMA
        assets = file.read(schema.names, use_threads=False)
        if header["version"] == 1:
            assets = pa.concat_tables([schema.empty_table(), assets], promote_options="default")
        if assets.num_rows != header["rows"]:
            raise ValueError("it does not match its checksum")
        return Snapshot(coverage, assets.cast(schema))


@contextmanager
def open_table(store: SnapshotStore, name: str) -> Iterator[tuple[dict[str, Any], pq.ParquetFile]]:
    """Yield the verified header and the Parquet file `name`. Decoding errors in the block become `FleetError`."""
    data, address = store.read_bytes(name), store.root / name
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        metadata = file.schema_arrow.metadata or {}
        header = json.loads(metadata[b"fleet"])
        if header["version"] > FORMAT_VERSION:
            raise FleetError(f"{address} has snapshot format {header['version']}, from a newer fleet. Upgrade fleet.")
        checksum = sha256(metadata[b"fleet"]).hexdigest().encode()
        if checksum != metadata[b"fleet_sha256"] or file.metadata.num_rows != header["rows"]:
            raise ValueError("it does not match its checksum")
        yield header, file
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        reason = "it has no fleet header" if isinstance(error, KeyError) else str(error).partition("\n")[0].rstrip(".")
        hint = "Restore it from a copy, or move it out of the directory."
        raise FleetError(f"{address} is damaged, or is no snapshot: {reason}. {hint}") from error


@dataclass
class StateInterval:
    asset: Asset
    first_time: UnixTime
    last_time: UnixTime


class SeriesBuilder:
    """Builds state intervals from complete samples, which must be added newest first."""

    def __init__(self) -> None:
        self.sample_times: list[UnixTime] = []
        self.intervals: list[StateInterval] = []
        self._open_intervals: dict[str, StateInterval] = {}

    def add_sample(self, time: UnixTime, assets: Iterable[Asset]) -> None:
        """Add one sample. If iterating `assets` raises, nothing is added."""
        by_name = {asset.name: asset for asset in assets}
        self._open_intervals = {name: self._extend_interval(asset, time) for name, asset in by_name.items()}
        # Append the time last, so an interruption cannot record a sample with missing assets.
        self.sample_times.append(time)

    def _extend_interval(self, asset: Asset, time: UnixTime) -> StateInterval:
        interval = self._open_intervals.get(asset.name)
        # `updated` is ignored, because it also changes with unstored fields such as node health.
        if interval and (interval.asset == asset or interval.asset == asset._replace(updated=interval.asset.updated)):
            interval.first_time = time
            return interval
        self.intervals.append(StateInterval(asset, time, time))
        return self.intervals[-1]


def build_series(
    scope: str, types: Iterable[str], sample_times: Collection[UnixTime], intervals: Iterable[StateInterval]
) -> Snapshot:
    """`sample_times` must be non-empty and within one UTC day."""
    sorted_intervals = sorted(intervals, key=lambda interval: (interval.asset.name, interval.first_time))
    rows = [(*interval.asset, interval.first_time, interval.last_time) for interval in sorted_intervals]
    series = tuple(sorted(sample_times))
    coverage = Coverage(from_unix_time(series[-1]), (scope,), tuple(sorted(types)), complete=True, series=series)
    return build_snapshot(coverage, build_table(rows, SERIES_SCHEMA))
