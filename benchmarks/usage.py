"""Benchmark `m.usage` on a synthetic year of five-minute samples against one pandas groupby over all samples."""

import sys
from datetime import UTC, datetime, timedelta
from random import Random

import numpy as np
import pandas as pd

import fleet
from benchmarks.timing import clear_cache, measure_min_time, measure_peak_megabytes, print_limit_check, print_speedup
from fleet.cloud.assets import NODE, Asset, build_asset_table
from fleet.cloud.machines import MACHINE_ASSET_TYPES
from fleet.cloud.snapshots import (
    SECONDS_PER_DAY,
    Coverage,
    Snapshot,
    StateInterval,
    build_series,
    from_unix_time,
    store_snapshot,
    to_unix_time,
)
from fleet.cloud.store import open_store

MACHINES, POOLS, SAMPLE_INTERVAL_SECONDS = 340, 20, 300
SAMPLES_PER_DAY = SECONDS_PER_DAY // SAMPLE_INTERVAL_SECONDS
START = datetime(2025, 1, 1, tzinfo=UTC)
KEYS = ["day", "scheduler", "cluster", "pool"]


def compare_usage(temp_directory, days=365):
    year, tenth = temp_directory / "year", temp_directory / "tenth"
    lifetimes = write_samples(year, days)
    baseline, expected = time_groupby(lifetimes)
    cold, usage = measure_min_time(lambda: load_migration(year, days).usage, 2, clear_cache)
    warm, _ = measure_min_time(lambda: load_migration(year, days).usage)
    actual = usage.assign(day=(usage["day"] - START).dt.days).set_index(KEYS)["chip_hours"]
    assert actual.round(6).to_dict() == expected.round(6).to_dict()

    print_speedup(f"`m.usage` over {days} days of five-minute reads, cold", cold, baseline, 10)
    print_limit_check("The same, warm", warm * 1000, 1000, "ms")
    clear_cache()
    as_of = f"{get_last_day(days)}"
    program = f"import fleet; fleet.load(data_dir={str(year)!r}, as_of={as_of!r}).usage"
    print_limit_check("Its memory, cold", measure_peak_megabytes(sys.executable, "-c", program), 1000, "MB")
    print_limit_check("Its reads on disk", sum(file.stat().st_size for file in year.rglob("*.parquet")) / 1e6, 50, "MB")

    write_samples(tenth, days // 10)
    small, _ = measure_min_time(lambda: load_migration(tenth, days // 10).usage, setup=clear_cache)
    print_limit_check("Its growth at ten times the reads", cold / small, 12, "times")


def load_migration(directory, days):
    return fleet.load(data_dir=directory, as_of=get_last_day(days))


def get_last_day(days):
    return (START + timedelta(days=days - 1)).date()


def write_samples(directory, days):
    """Store samples of machines that are replaced every 1 to 12 hours. Return (pool, first, end) for each lifetime."""
    rng, origin = Random(days), to_unix_time(START)
    by_day = [[] for _ in range(days)]
    lifetimes = []
    for slot in range(MACHINES):
        first = 0
        while first < days * SAMPLES_PER_DAY:
            end = min(first + rng.randint(12, 144), days * SAMPLES_PER_DAY)
            node = make_node(
                slot % POOLS,
                rng.getrandbits(32),
                from_unix_time(origin + first * SAMPLE_INTERVAL_SECONDS - rng.randrange(SAMPLE_INTERVAL_SECONDS)),
            )
            lifetimes.append((slot % POOLS, first, end))
            for day in range(first // SAMPLES_PER_DAY, (end - 1) // SAMPLES_PER_DAY + 1):
                samples = max(first, day * SAMPLES_PER_DAY), min(end, (day + 1) * SAMPLES_PER_DAY) - 1
                by_day[day].append(
                    StateInterval(node, *(origin + sample * SAMPLE_INTERVAL_SECONDS for sample in samples))
                )
            first = end
    store = open_store(directory)
    for day, intervals in enumerate(by_day):
        samples = range(origin + day * SECONDS_PER_DAY, origin + (day + 1) * SECONDS_PER_DAY, SAMPLE_INTERVAL_SECONDS)
        store_snapshot(build_series("projects/lab", MACHINE_ASSET_TYPES, samples, intervals), store)
        present = build_asset_table(interval.asset for interval in intervals if interval.last_time == samples[-1])
        coverage = Coverage(from_unix_time(samples[-1]), ("projects/lab",), MACHINE_ASSET_TYPES, complete=True)
        store_snapshot(Snapshot(coverage, present), store)
    return lifetimes


def get_pool_key(pool):
    return ("Ray", f"c{pool % 4}", f"pool{pool}") if pool % 2 else ("Iris", "main", f"pool{pool}")


def make_node(pool, tag, created):
    scheduler, cluster, name = get_pool_key(pool)
    if scheduler == "Ray":
        short_name = f"ray-{cluster}-worker-{tag:08x}-tpu"
        labels = [("ray-cluster-name", cluster), ("ray-node-type", "worker"), ("ray-user-node-type", name)]
    else:
        short_name = f"main-{name}-{created:%Y%m%d-%H%M}-{tag:08x}"
        labels = [("iris-main-managed", "true"), ("iris-main-scale-group", name)]
    zone = f"us-central{pool % 3}-a"
    return Asset(
        name=f"//tpu.googleapis.com/projects/lab/locations/{zone}/nodes/{short_name}",
        type=NODE,
        project="lab",
        ancestors="projects/111",
        location=zone,
        state="READY",
        labels=labels,
        accelerator=f"v6e-{count_chips(pool)}",
        machine_type=None,
        created=created,
        updated=created,
    )


def count_chips(pool):
    return 4 << pool % 5


def time_groupby(lifetimes):
    """Time only the groupby, on a pre-attributed categorical table, which is the best case for pandas."""
    pools, starts, ends = np.array(lifetimes, np.int32).T
    lengths = ends - starts
    samples = np.arange(lengths.sum(), dtype=np.int32) - np.repeat(np.cumsum(lengths, dtype=np.int32) - ends, lengths)
    names = pd.DataFrame(map(get_pool_key, range(POOLS)), columns=KEYS[1:], dtype="category")
    names["chips"] = np.array([count_chips(pool) for pool in range(POOLS)], np.int32)
    table = names.take(np.repeat(pools, lengths)).reset_index(drop=True).assign(day=samples // SAMPLES_PER_DAY)
    return measure_min_time(
        lambda: table.groupby(KEYS, observed=True)["chips"].sum() * SAMPLE_INTERVAL_SECONDS / 3600, 2
    )
