"""`fleet snapshot`: option validation and progress messages."""

import re
from collections.abc import Iterable
from datetime import timedelta
from math import ceil
from typing import NamedTuple

from fleet.api import load_settings
from fleet.cli.terminal import print_stderr
from fleet.cloud import capture
from fleet.cloud.assets import FIRST_QUEUED_RESOURCE_TIME, QUEUED_RESOURCE, parse_timestamp
from fleet.cloud.capture import CaptureResult, LogResult
from fleet.cloud.snapshots import Interval
from fleet.cloud.sources.bigquery_queries import parse_table_name
from fleet.cloud.sources.saved import ALL_ZONES
from fleet.config.file import get_day_start
from fleet.config.options import Options, parse_location_option, parse_option
from fleet.config.values import parse_asset_type, parse_scope
from fleet.errors import FleetError
from fleet.utils.formatting import format_bytes, format_count, format_list


def format_capture_result(stored: CaptureResult | LogResult) -> str:
    verb = "Stored" if stored.is_new else "Already had"
    if isinstance(stored, LogResult):
        projects, since, until, error = stored.coverage
        entries = format_count(stored.entry_count, "audit log entry", "audit log entries")
        window = f"from {since:%F %H:%M} to {until:%F %H:%M} UTC"
        return error or f"{verb} {entries} of {format_list(projects)}, {window}."
    if not (coverage := stored.snapshot.coverage).series:
        return f"{verb} {_format_snapshot_summary(stored)}"
    summary = f"{format_count(len(coverage.series), 'sample')} of {coverage.scopes[0]} on {coverage.time:%Y-%m-%d}."
    if stored.remaining_samples:
        minutes = format_count(ceil(stored.remaining_time / timedelta(minutes=1)), "minute")
        summary += f" {format_count(stored.remaining_samples, 'sample')} and about {minutes} left."
    return f"{verb} {summary}"


def _format_snapshot_summary(stored: CaptureResult) -> str:
    coverage, resources = stored.snapshot.coverage, format_count(stored.snapshot.assets.num_rows, "resource")
    sentences = [f"{resources} read at {coverage.time:%Y-%m-%d %H:%M} UTC."]
    if stored.truncated_file:
        sentences.append(f"{stored.truncated_file} may be cut off in its last field, so this proves nothing absent.")
        sentences.append("If it is whole, end it with a newline and store it again.")
    elif not coverage.complete:
        sentences.append("Without --complete, this proves nothing absent.")
    if zones := sorted({listed.zone for listed in coverage.zones}):
        sentences.append(f"It covers only {format_list(zones)}. Name any other zone that was listed with --zone.")
    if coverage.truncated:
        sentences.append("Google truncated some records, so their machines' labels and states may be missing.")
    if coverage.time < FIRST_QUEUED_RESOURCE_TIME and coverage.types and QUEUED_RESOURCE not in coverage.types:
        sentences.append(f"Queued resources are not covered: exports before {FIRST_QUEUED_RESOURCE_TIME:%F} omit them.")
    return " ".join(sentences)


class SnapshotOptions(NamedTuple):
    """The unparsed options that are specific to `fleet snapshot`."""

    scopes: list[str]
    files: list[str]
    table: str | None
    at: str | None
    covers: list[str]
    zones: list[str]
    backfill: bool
    complete: bool
    audit_logs: list[str]


def capture_snapshots(options: Options, request: SnapshotOptions) -> Iterable[CaptureResult | LogResult]:
    if options.demo or options.inventory or options.as_of:
        fix = "To store a saved listing, use --from and --at."
        raise FleetError(f"--demo, --inventory and --as-of store nothing. {fix}")
    config = load_settings(options, needs_source=False).config
    scopes = [parse_option("--scope", parse_scope, scope) for scope in request.scopes]
    if not (request.files or request.table or request.audit_logs):
        if request.at or request.covers or request.zones or request.complete:
            raise FleetError("--at, --covers, --zone and --complete describe saved files: give those with --from.")
        return capture.capture_live(config, scopes, backfill=request.backfill)
    if request.backfill:
        raise FleetError("--backfill reads from Google, so it cannot go with --from, --bigquery or --audit-log.")
    types = [parse_option("--covers", parse_asset_type, name) for name in _split_comma_separated(request.covers)]
    try:
        time = parse_timestamp(request.at)
    except ValueError:
        raise FleetError(f"--at: `{request.at}` is not a time such as 2026-04-10T09:00Z.") from None
    if request.audit_logs:
        if request.files or request.table or request.zones or request.covers:
            raise FleetError("--audit-log cannot go with --from, --bigquery, --zone or --covers.")
        if not (options.since and config.started and time):
            raise FleetError("A saved audit log does not record its window. Give it with --since DATE and --at TIME.")
        capture.validate_read_time(time)
        logs = [parse_location_option("--audit-log", file) for file in request.audit_logs]
        return [capture.import_saved_log(config, logs, Interval(get_day_start(config.started), time), scopes)]
    if not request.table:
        files = [parse_location_option("--from", file) for file in request.files]
        zones = [parse_option("--zone", _parse_zone, name) for name in _split_comma_separated(request.zones)]
        complete = request.complete
        return [capture.import_saved_listing(config, files, time, scopes, types, complete=complete, zones=zones)]
    if request.files or request.zones:
        raise FleetError("--bigquery reads a table, so it cannot go with --from or --zone.")
    table = parse_option("--bigquery", parse_table_name, request.table)
    since = config.started if options.since else None
    import_options = capture.ExportImportOptions(table, scopes, types, request.complete, time, since)
    importer = capture.ExportImporter(config, import_options)
    text = f"{format_count(importer.export_count, 'new export')}: BigQuery will bill about "
    text += f"{format_bytes(importer.billed_bytes)} in all."
    if importer.loading_count:
        text += f" {format_count(importer.loading_count, 'export')} of the last hour may be loading, and will wait."
    print_stderr(text)
    return importer.import_exports()


def _split_comma_separated(options: list[str]) -> list[str]:
    return [name.strip() for value in options for name in value.split(",")]


def _parse_zone(text: str) -> str:
    if text != ALL_ZONES and not re.fullmatch(r"[a-z]+(-[a-z0-9]+){2,}", text):
        raise ValueError(f"`{text}` is not a zone such as us-central2-b")
    return text
