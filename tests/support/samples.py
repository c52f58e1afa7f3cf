"""Synthetic samples between snapshots, written through the real store."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from fleet.cloud.machines import MACHINE_ASSET_TYPES
from fleet.cloud.snapshots import SeriesBuilder, build_series, store_snapshot
from fleet.cloud.sources.records import convert_record
from fleet.cloud.store import open_store
from fleet.utils.rows import group_by


def build_march_time(day, hour=0, minute=0):
    return datetime(2026, 3, day, hour, minute, tzinfo=UTC)


def list_sample_times_inclusive(minutes, first, last):
    interval = timedelta(minutes=minutes)
    return [first + interval * index for index in range((last - first) // interval + 1)]


def store_samples(times, list_records, scope="projects/lab", types=MACHINE_ASSET_TYPES, directory="data/snapshots"):
    """`list_records(time)` returns the records in the sample at `time`."""
    store = open_store(Path(directory).absolute())
    for day_times in group_by(sorted(times, reverse=True), datetime.date).values():
        series = SeriesBuilder()
        records, assets = None, []
        for time in day_times:
            if (current_records := list_records(time)) != records:
                records, assets = current_records, list(map(convert_record, current_records))
            series.add_sample(int(time.timestamp()), assets)
        store_snapshot(build_series(scope, types, series.sample_times, series.intervals), store)
