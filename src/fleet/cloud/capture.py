"""Capture of snapshots and audit logs from Google, saved files and BigQuery exports, and backfill of samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from itertools import filterfalse, groupby
from time import monotonic
from typing import Any, NamedTuple

import pyarrow as pa

from fleet.cloud import snapshots
from fleet.cloud.assets import PROJECT, Asset, build_asset_table, build_table, list_exported_types
from fleet.cloud.authority import list_scope_projects
from fleet.cloud.events import ENTRY_SCHEMA, AuditLog, LogCoverage, store_log
from fleet.cloud.inventory import Inventory
from fleet.cloud.machines import MACHINE_ASSET_TYPES
from fleet.cloud.samples import Samples
from fleet.cloud.snapshots import SECONDS_PER_DAY, Coverage, Interval, Snapshot, UnixTime, from_unix_time, to_unix_time
from fleet.cloud.sources.bigquery_queries import Export, Query, TableName, build_assets_query, build_exports_query
from fleet.cloud.sources.live import AssetInventoryClient, ScopeAccessError, get_latest_read_time
from fleet.cloud.sources.log_entries import read_saved_log
from fleet.cloud.sources.records import MALFORMED_RECORD_ERRORS, convert_record
from fleet.cloud.sources.saved import MAX_READ_TIME_SKEW, SavedListing, list_saved_files
from fleet.cloud.store import open_store
from fleet.cloud.summaries import load_summaries
from fleet.config.file import Config, get_day_start
from fleet.config.values import Location
from fleet.errors import FleetError, UnreadableFileError
from fleet.utils.formatting import format_bytes, format_count, format_list, track_progress
from fleet.utils.rows import group_by
lazy from fleet.cloud.sources.audit_log import AuditLogClient, LogReadError, is_log_enabled

_RETENTION_DAYS = 35
_RETENTION_PERIOD = timedelta(days=_RETENTION_DAYS, hours=-1)  # With a one-hour margin.
_MAX_CLOCK_SKEW = timedelta(minutes=5)
# A failing scope is skipped for the rest of the run after this long without a successful response.
_SCOPE_TIMEOUT_SECONDS = 180
# The inventory synchronizes every few hours, so a sample that was read this soon after its time is read again.
_PROVISIONAL_SECONDS = SECONDS_PER_DAY
_LOG_RETENTION_PERIOD = timedelta(days=400)
# Google gives no delivery guarantee, so each read of the log repeats the end of the previous one.
_LOG_OVERLAP = timedelta(hours=1)
_MAX_LOG_FILE_WINDOW = timedelta(days=30)  # An interrupted backfill loses at most one file.

# BigQuery's minimum billed size per query. It also rejects a lower `maximum_bytes_billed`.
_MIN_BILLED_BYTES = 10 << 20
# Snapshots are immutable, so a more recent export, which may still be loading, is deferred to the next run.
_MIN_EXPORT_AGE = timedelta(hours=1)
_MIN_EXPORT_DATE = date(2000, 1, 1)

type SampleBatch = tuple[str, list[UnixTime]]
"""A scope and its missing sample times of one day, newest first. Each batch is stored as one file."""


def _list_final_times(coverage: Coverage, now: datetime) -> list[UnixTime]:
    """List the sample times that need no second read. A file without a revision is assumed to be written `now`."""
    cutoff = (coverage.revision or now.timestamp()) - _PROVISIONAL_SECONDS
    return [time for time in coverage.sample_times if time < cutoff]


def _list_snapshot_times(inventory: Inventory, scopes: Sequence[str], types: Sequence[str]) -> list[datetime | None]:
    """List 23:59 UTC of each missing day, and each day's last snapshot time if it is provisional. None means now."""
    now = inventory.now
    stored = (summary.coverage for summary in inventory.summaries)
    latest = {coverage.time.date(): coverage for coverage in stored if coverage.covers_scopes_and_types(scopes, types)}
    days = (now.date() - timedelta(days=days_back) for days_back in range(1, _RETENTION_DAYS + 1))
    times = [datetime.combine(day, time(23, 59), UTC) for day in days if day not in latest]
    times += [coverage.time for coverage in latest.values() if not _list_final_times(coverage, now)]
    # The oldest times expire first, so they are read first.
    retained: list[datetime | None] = [time for time in sorted(times) if time > now - _RETENTION_PERIOD]
    return retained if now.date() in latest else [*retained, None]


def _list_batches(inventory: Inventory, scopes: Sequence[str], since: datetime, until: datetime) -> list[SampleBatch]:
    """List batches newest first. Times are multiples of the sampling interval, so any run can resume another."""
    interval_seconds = int(inventory.cloud.sample_interval.total_seconds())
    start = to_unix_time(max(since - inventory.cloud.sample_interval, until - _RETENTION_PERIOD))
    sample_times = range(to_unix_time(until) // interval_seconds * interval_seconds, start - 1, -interval_seconds)
    stored: defaultdict[str, set[UnixTime]] = defaultdict(set)
    for coverage in (file.coverage for file in [*inventory.summaries, *inventory.series]):
        if coverage.sample_times[-1] >= start and coverage.covers_scopes_and_types((), MACHINE_ASSET_TYPES):
            for scope in coverage.scopes:
                stored[inventory.projects.resolve_scope(scope)].update(_list_final_times(coverage, until))
    batches = []
    for scope in scopes:
        missing_times = filterfalse(stored[inventory.projects.resolve_scope(scope)].__contains__, sample_times)
        batches += [(scope, times) for times in group_by(missing_times, lambda time: time // SECONDS_PER_DAY).values()]
    return sorted(batches, key=lambda batch: -(batch[1][0] // SECONDS_PER_DAY))


class CaptureResult(NamedTuple):
    path: Location
    is_new: bool
    snapshot: Snapshot
    remaining_samples: int = 0
    remaining_time: timedelta = timedelta()
    truncated_file: Location | None = None


def capture_live(
    config: Config, scopes: Sequence[str] = (), *, backfill: bool = False
) -> Iterator[CaptureResult | LogResult]:
    """Store a snapshot of the current state; or with `backfill`, each missing day, the audit log and the samples."""
    scopes = sorted(set(scopes or config.cloud.scopes))
    if not scopes:
        raise FleetError("There is nothing to read: give --scope projects/ID, cloud.scopes, or --from FILE.")
    types = list_captured_asset_types(config)
    client = AssetInventoryClient(config.cloud.quota_project)
    if not backfill:
        yield save_capture(client.fetch_snapshot(scopes, types), config)
        return
    since = get_latest_read_time() - timedelta(days=config.cloud.quiet_days)
    cloud = config.cloud.model_copy(update={"scopes": tuple(scopes)})
    times = _list_snapshot_times(Inventory(cloud, config.data_dir, (), datetime.now(UTC)), scopes, types)
    for read_time in track_progress(times, "Snapshots", len(times)):
        yield save_capture(_set_revision(client.fetch_snapshot(scopes, types, read_time)), config)
    inventory = Inventory(cloud, config.data_dir, (), datetime.now(UTC))
    if is_log_enabled():
        log_client = AuditLogClient(config.cloud.quota_project)
        windows = AuditLog(inventory, Samples(inventory), config.data_dir).windows
        for project in _list_projects(client, inventory, scopes):
            yield from _capture_log(log_client, config, project, windows.get(project, []), get_latest_read_time())
    yield from _backfill_samples(client, config, _list_batches(inventory, scopes, since, get_latest_read_time()))


def _list_projects(client: AssetInventoryClient, inventory: Inventory, scopes: Sequence[str]) -> list[str]:
    """List the projects in `scopes`, because the log of a folder or an organization omits its projects' entries."""
    projects = {*list_scope_projects(scopes), *inventory.listed_projects}
    for parent in (scope for scope in scopes if not scope.startswith("projects/")):
        assets = client.list_assets_at(parent, [PROJECT], get_latest_read_time())
        projects.update(asset.project for asset in assets if asset.state in (None, "ACTIVE"))
    return sorted({inventory.projects.resolve_name(name) for name in projects if name and "/" not in name})


def import_saved_listing(
    config: Config,
    files: Sequence[Location],
    read_time: datetime | None = None,
    scopes: Sequence[str] = (),
    covers: Sequence[str] = (),
    *,
    complete: bool = False,
    zones: Sequence[str] = (),
) -> CaptureResult:
    listing = SavedListing(files, complete=complete)
    if read_time and listing.read_time and abs(read_time - listing.read_time) > MAX_READ_TIME_SKEW:
        times = f"it was read at {listing.read_time:%Y-%m-%d %H:%M} UTC, and --at says {read_time:%Y-%m-%d %H:%M}"
        raise FleetError(f"{files[0]} says in its readTime that {times}. Leave out --at.")
    # The file's readTime takes precedence; otherwise one listing could be stored under several timestamps.
    if not (read_time := listing.read_time or read_time):
        raise FleetError(f"{files[0]} does not say when it was read. Give the time with --at, as in 2026-04-10T09:00Z.")
    validate_read_time(read_time)
    if not listing.assets.num_rows and not scopes:
        # An empty listing names no project, so `cloud.scopes` applies if it is unambiguous.
        scopes = config.cloud.scopes
        if len(scopes) > 1 or Inventory(config.cloud, config.data_dir, (), read_time).count_projects() > 1:
            raise FleetError(f"{files[0]} lists nothing, and there are several projects. Say which with --scope.")
    snapshot = listing.build_snapshot(read_time, scopes, covers, zones)
    if not snapshot.coverage.types:
        raise FleetError(f"{files[0]} lists nothing. If that is the answer, add --covers TYPE and --complete.")
    result = save_capture(_revise_listing(snapshot, config), config)
    return result._replace(truncated_file=listing.truncated_file)


def _revise_listing(snapshot: Snapshot, config: Config) -> Snapshot:
    """Give `snapshot` a revision above the other listings of the same time, unless it is already in effect."""
    read_time, entries = snapshot.coverage.time, snapshots.list_snapshots(open_store(config.data_dir))
    if not any(read_time.strftime(snapshots.NAME_TIME_FORMAT) in entry.name for entry in entries):
        return snapshot
    files = Inventory(config.cloud, config.data_dir, (), read_time).summaries
    others = [file.load_snapshot() for file in files if file.coverage.time == read_time]
    revisions = (_set_revision(snapshot, other.coverage.revision) for other in others)
    return next(filter(others.__contains__, revisions), _set_revision(snapshot) if others else snapshot)


def _set_revision(snapshot: Snapshot, revision: float | None = None) -> Snapshot:
    revision = datetime.now(UTC).timestamp() if revision is None else revision
    return Snapshot(replace(snapshot.coverage, revision=revision), snapshot.assets)


def list_captured_asset_types(config: Config) -> list[str]:
    return sorted({*MACHINE_ASSET_TYPES, *(group.type for group in config.cloud.leftovers)})


def validate_read_time(read_time: datetime) -> None:
    if read_time > datetime.now(UTC) + _MAX_CLOCK_SKEW:
        raise FleetError(f"{read_time:%Y-%m-%d %H:%M} UTC is in the future. Check --at, which is UTC unless it says.")


def save_capture(snapshot: Snapshot, config: Config) -> CaptureResult:
    result = snapshots.store_snapshot(snapshot, open_store(config.data_dir))
    return CaptureResult(config.data_dir / result.name, result.is_new, snapshot)


def _backfill_samples(
    client: AssetInventoryClient, config: Config, batches: Sequence[SampleBatch]
) -> Iterator[CaptureResult]:
    """Store each batch as soon as it is fetched, so a killed process loses at most one day of samples."""
    total_count, stored_count, attempted_count = sum(len(times) for _, times in batches), 0, 0
    progress = iter(track_progress(range(total_count), "Samples", total_count))
    start_time = response_time = monotonic()
    skipped_scopes, errors = set[str](), list[FleetError]()
    for scope, times in batches:
        builder = snapshots.SeriesBuilder()
        try:
            for sample_time, _ in zip(times, progress, strict=False):
                try:
                    if scope not in skipped_scopes:
                        assets = client.list_assets_at(scope, MACHINE_ASSET_TYPES, from_unix_time(sample_time))
                        builder.add_sample(sample_time, assets)
                        response_time = monotonic()
                except FleetError as error:
                    errors.append(error)
                    if isinstance(error, ScopeAccessError) or monotonic() - response_time > _SCOPE_TIMEOUT_SECONDS:
                        skipped_scopes.add(scope)
        finally:
            # Store the partial batch on KeyboardInterrupt too.
            if builder.sample_times:
                series = snapshots.build_series(scope, MACHINE_ASSET_TYPES, builder.sample_times, builder.intervals)
                result = save_capture(_set_revision(series), config)
        stored_count, attempted_count = stored_count + len(builder.sample_times), attempted_count + len(times)
        if builder.sample_times:
            remaining_count = total_count - attempted_count
            seconds = remaining_count * (monotonic() - start_time) / attempted_count
            yield result._replace(remaining_samples=remaining_count, remaining_time=timedelta(seconds=seconds))
    if errors:
        failed = f"{total_count - stored_count:,} of {format_count(total_count, 'sample')} could not be read"
        raise FleetError(f"{failed}. The rest are stored, and another --backfill tries these again. {errors[0]}")


class LogResult(NamedTuple):
    path: Location
    is_new: bool
    coverage: LogCoverage
    entry_count: int


def _capture_log(
    client: AuditLogClient, config: Config, project: str, stored: Sequence[Interval], until: datetime
) -> Iterator[LogResult]:
    """Store the log of `project` outside the `stored` windows, newest first. A failure is stored, and not raised."""
    idle_start = until - timedelta(days=config.cloud.quiet_days + config.cloud.stale_after + 1)
    since = max(until - _LOG_RETENTION_PERIOD, min(get_day_start(config.started or date.min), idle_start))
    for start, end in _list_missing_windows(stored, since, until):
        entries = track_progress(client.list_entries(project, start, end), "Audit log entries")
        try:
            yield _save_log(config, LogCoverage((project,), start, end), build_table(entries, ENTRY_SCHEMA))
        except LogReadError as error:
            yield _save_log(config, LogCoverage((project,), start, end, str(error)), ENTRY_SCHEMA.empty_table())
            return


def _list_missing_windows(stored: Sequence[Interval], since: datetime, until: datetime) -> Iterator[Interval]:
    for window in [*reversed(stored), Interval(since, since)]:
        start = max(since, window.end - _LOG_OVERLAP)
        while start < until:
            yield Interval(max(start, until - _MAX_LOG_FILE_WINDOW), until)
            until -= _MAX_LOG_FILE_WINDOW
        until = window.start


def import_saved_log(
    config: Config, locations: Iterable[Location], window: Interval, scopes: Sequence[str]
) -> LogResult:
    """Store saved logs. They cover the projects in `scopes`, or else the projects that their entries name."""
    if window.start >= window.end:
        raise FleetError(f"--since ({window.start:%F}) must be earlier than --at ({window.end:%F %H:%M} UTC).")
    files = [file for location in locations for file in list_saved_files(location)]
    entries = (entry for file in files for entry in read_saved_log(file))
    table = build_table(track_progress(entries, "Audit log entries"), ENTRY_SCHEMA)
    logged = table["project"].unique().to_pylist()
    # A file without entries names no project, so `cloud.scopes` applies if it is unambiguous.
    scopes = scopes or (config.cloud.scopes if not logged and len(config.cloud.scopes) == 1 else ())
    named = list_scope_projects(scopes)
    if len(named) < len(scopes) or not (named or logged):
        raise FleetError("An audit log belongs to one project. Name each that was read with --scope projects/ID.")
    if named and (others := sorted(set(logged) - set(named))):
        raise FleetError(f"{files[0]} has entries of {format_list(others)}, which --scope does not name by ID.")
    since = max(window.start, window.end - _LOG_RETENTION_PERIOD)
    return _save_log(config, LogCoverage(tuple(sorted(named or logged)), since, window.end), table)


def _save_log(config: Config, coverage: LogCoverage, entries: pa.Table) -> LogResult:
    result = store_log(open_store(config.data_dir), coverage, entries)
    return LogResult(config.data_dir / result.name, result.is_new, coverage, entries.num_rows)


class ExportImportOptions(NamedTuple):
    """The table to import, and the coverage that the user declares for its exports."""

    table: TableName
    scopes: Sequence[str] = ()
    covers: Sequence[str] = ()
    complete: bool = False
    read_time: datetime | None = None
    since: date | None = None


type _ExportBatch = tuple[list[datetime], Query]
"""The read times and the query of one partition. BigQuery bills the whole partition however many are selected."""


class ExportImporter:
    """The constructor estimates the cost of new exports and raises above the limit. `import_exports` stores them."""

    def __init__(self, config: Config, options: ExportImportOptions) -> None:
        try:
            # Not a lazy import, so that a missing optional dependency is reported on every call.
            from fleet.cloud.sources.bigquery_client import BigQueryClient
        except ImportError as error:
            hint = 'Install it with `pip install ".[bigquery]"` in fleet\'s folder.'
            raise FleetError(f"--bigquery needs google-cloud-bigquery. {hint}") from error
        self._config, self._options = config, options
        self._scopes = sorted(set(options.scopes or config.cloud.scopes))
        self._types = sorted({*list_captured_asset_types(config), *options.covers})
        self._max_bytes = int(config.cloud.bigquery_limit_gib * 2**30)
        self.billed_bytes = 0  # The estimated total of all queries.
        self.loading_count = 0  # The number of exports that are deferred, because they may still be loading.
        stored = (summary.coverage for summary in load_summaries(config.data_dir, config.cloud))
        self._stored_times = {coverage.time for coverage in stored if self._is_already_imported(coverage)}
        self._client = BigQueryClient(options.table, config.cloud.quota_project)
        self._table = self._client.table
        self._table.validate_schema()
        self._batches = self._plan_daily_batches() if self._table.has_read_times else self._plan_single_batch()
        self._enforce_cost_limit([query for _, query in self._batches])
        self.export_count = sum(len(times) for times, _ in self._batches)

    def import_exports(self) -> Iterator[CaptureResult]:
        """Store each export as soon as it is read, oldest first, so an interrupted run can resume."""
        pending_times = {read_time for times, _ in self._batches for read_time in times}
        for times, query in track_progress(self._batches, "Days of exports", len(self._batches)):
            rows = self._client.run_query(query, self._max_bytes)
            for row_time, export_rows in groupby(rows, key=lambda row: row["read_time"]):
                read_time = row_time or times[0]
                yield save_capture(self._build_snapshot(read_time, export_rows), self._config)
                pending_times.discard(read_time)
        if pending_times and len(pending_times) == self.export_count and not self._stored_times:
            if self._scopes:
                hint = "Check the scope. An export of TPU nodes alone names projects only by number, so give the number"
                raise FleetError(f"{self._table.name} holds nothing in {format_list(self._scopes)}. {hint}.")
            hint = "If that is the answer, give --scope and --covers."
            raise FleetError(f"{self._table.name} holds no machines or leftovers. {hint}")
        # These exports had no rows in scope. Storing an empty snapshot avoids paying to query them again.
        for read_time in sorted(pending_times):
            coverage = Coverage(read_time, (), (), self._options.complete, sought=tuple(self._scopes))
            yield save_capture(Snapshot(coverage, build_asset_table([])), self._config)

    def _is_already_imported(self, stored: Coverage) -> bool:
        """Return whether `stored` already covers everything that re-importing its export would."""
        if stored.series or (self._options.complete and not stored.complete):
            return False
        requested_scopes = set(stored.sought or stored.scopes)
        has_scopes = requested_scopes >= set(self._scopes) if self._scopes else not requested_scopes
        declared_types = list_exported_types(self._options.covers, stored.time)
        return has_scopes and (not stored.types or declared_types <= set(stored.types))

    def _plan_daily_batches(self) -> list[_ExportBatch]:
        if self._options.read_time:
            raise FleetError(f"{self._table.name} gives each export's time in `readTime`. Leave out --at.")
        query = build_exports_query(self._table, get_day_start(self._options.since or _MIN_EXPORT_DATE))
        self._enforce_cost_limit([query])
        rows = self._client.run_query(query, self._max_bytes)
        new = [row for row in rows if row["read_time"] not in self._stored_times]
        finished = [row for row in new if row["requested"] < datetime.now(UTC) - _MIN_EXPORT_AGE]
        self.loading_count = len(new) - len(finished)
        exports = [Export(row["read_time"], row["earliest"], row["latest"]) for row in finished]
        days = group_by(exports, lambda export: (export.partition_start.date(), export.partition_end.date())).values()
        return [self._build_batch([export.read_time for export in day], day) for day in days]

    def _plan_single_batch(self) -> list[_ExportBatch]:
        read_time = self._options.read_time
        if not read_time:
            problem = "has no `readTime`, so it holds one export and does not say when that was read"
            hint = "Give the time with --at, or export with --partition-key=read-time."
            raise FleetError(f"{self._table.name} {problem}. {hint}")
        validate_read_time(read_time)
        return [] if read_time in self._stored_times else [self._build_batch([read_time], ())]

    def _build_batch(self, times: list[datetime], exports: Sequence[Export]) -> _ExportBatch:
        return times, build_assets_query(self._table, exports, self._types, self._scopes)

    def _enforce_cost_limit(self, queries: Sequence[Query]) -> None:
        for query in track_progress(queries, "Dry runs", len(queries)):
            self.billed_bytes += max(self._client.estimate_bytes(query), _MIN_BILLED_BYTES)
        if self.billed_bytes > self._max_bytes:
            cost = f"about {format_bytes(self.billed_bytes)}, above the limit of {format_bytes(self._max_bytes)}"
            hint = "Give --since DATE, or raise cloud.bigquery_limit_gib."
            raise FleetError(f"Reading {self._table.name} would bill {cost}, so no asset was read. {hint}")

    def _build_snapshot(self, read_time: datetime, rows: Iterable[Any]) -> Snapshot:
        """Build a snapshot that covers only the scopes with rows, because the export may have excluded the others."""
        exported_scopes: set[str] = set()

        def convert_rows() -> Iterator[Asset]:
            for row in rows:
                if row["scope"]:
                    exported_scopes.add(row["scope"])
                else:
                    yield self._convert_row(row)

        assets = build_asset_table(convert_rows())
        declared_types = list_exported_types(self._options.covers, read_time)
        types = tuple(sorted({*assets["type"].unique().to_pylist(), *declared_types}))
        scopes, sought = tuple(sorted(exported_scopes)), tuple(self._scopes)
        coverage = Coverage(read_time, scopes, types, self._options.complete, sought=sought)
        return snapshots.build_snapshot(coverage, assets)

    def _convert_row(self, row: Any) -> Asset:
        record = {key: row[key] for key in ("name", "asset_type", "ancestors", "update_time")}
        record["resource"] = {"data": row["content"], "location": row["location"]}
        record["asset_exceptions"] = row["truncated"]
        try:
            return convert_record(record)
        except (UnreadableFileError, *MALFORMED_RECORD_ERRORS) as error:
            raise FleetError(f"{self._table.name}: {row['name']}: {error}.") from error
