"""Benchmark `m.machines` on 400 days of audit log entries, and a report's memory on five-minute snapshots."""

from datetime import timedelta
from itertools import batched
from random import Random

import pandas as pd

from benchmarks.timing import (
    FLEET_COMMAND,
    clear_cache,
    measure_min_time,
    measure_peak_megabytes,
    print_limit_check,
    print_speedup,
)
from benchmarks.usage import POOLS, START, get_last_day, load_migration, make_node
from fleet.cloud.assets import build_asset_table
from fleet.cloud.events import LogCoverage, store_log
from fleet.cloud.machines import MACHINE_ASSET_TYPES
from fleet.cloud.snapshots import Coverage, Snapshot, store_snapshot
from fleet.cloud.sources.log_entries import convert_entry
from fleet.cloud.store import open_store

DAYS, NODES_PER_DAY, BASELINE_BATCH_SIZE = 400, 625, 100_000


def compare_events(temp_directory):
    directory = temp_directory / "events"
    names = write_log(directory)
    # Normalizing in batches keeps the baseline's memory down, and is no slower than one call.
    records = (record for day in range(DAYS) for record in generate_records(day))
    batches = batched(records, BASELINE_BATCH_SIZE, strict=False)
    baseline = sum(measure_min_time(lambda batch=batch: len(pd.json_normalize(batch)), 1)[0] for batch in batches)
    cold, machines = measure_min_time(lambda: load_migration(directory, DAYS).machines, 2, clear_cache)
    warm, _ = measure_min_time(lambda: load_migration(directory, DAYS).machines)
    assert set(machines["name"]) == names
    assert not machines["estimate"].any()
    print_speedup(f"`m.machines` from {DAYS * NODES_PER_DAY * 4:,} audit log entries, cold", cold, baseline, 2)
    print_limit_check("The same, warm", warm * 1000, 1000, "ms")


def write_log(directory):
    """Store one file for each day, as daily backfills do. Return the node names."""
    store, names = open_store(directory), set()
    for day in range(DAYS):
        entries = list(map(convert_entry, generate_records(day)))
        names.update(entry.name for entry in entries)
        store_log(store, LogCoverage(("lab",), START + timedelta(days=day), START + timedelta(days=day + 1)), entries)
    return names


def generate_records(day):
    """Yield the first and last entries of each node's create and delete."""
    rng = Random(day)
    for index in range(NODES_PER_DAY):
        created = START + timedelta(days=day, minutes=rng.randrange(720))
        deleted = created + timedelta(minutes=rng.randrange(10, 700))
        node = make_node(index % POOLS, day * NODES_PER_DAY + index, created)
        request = {"node": {"accelerator_type": node.accelerator, "labels": dict(node.labels)}}
        for method, time in (("CreateNode", created), ("DeleteNode", deleted)):
            for flag, delay in (("first", 0), ("last", 90)):
                payload = {
                    "serviceName": "tpu.googleapis.com",
                    "methodName": f"google.cloud.tpu.v2alpha1.Tpu.{method}",
                    "resourceName": node.name.removeprefix("//tpu.googleapis.com/"),
                    "authenticationInfo": {"principalEmail": "autoscaler@lab.iam.gserviceaccount.com"},
                }
                yield {
                    "insertId": f"{rng.getrandbits(48):x}",
                    "logName": "projects/lab/logs/cloudaudit.googleapis.com%2Factivity",
                    "timestamp": (time + timedelta(seconds=delay)).isoformat(),
                    "severity": "NOTICE",
                    "resource": {"type": "audited_resource", "labels": {"project_id": "lab"}},
                    "operation": {"id": f"{method}-{day}-{index}", "producer": "tpu.googleapis.com", flag: True},
                    "protoPayload": payload | ({"request": request} if time is created and not delay else {}),
                }


def measure_frequent_snapshots(temp_directory, days=30):
    directory = temp_directory / "snapshots"
    write_snapshots(directory, days)
    clear_cache()
    command = "report", "--data-dir", directory, "--as-of", get_last_day(days)
    label = f"A report on {days} days of five-minute snapshots of 400 nodes, cold"
    print_limit_check(label, measure_peak_megabytes(*FLEET_COMMAND, *command), 600, "MB")


def write_snapshots(directory, days, node_count=400):
    """Store a snapshot every five minutes, with two nodes replaced in each, and an audit log of the same days."""
    store, rng = open_store(directory), Random(days)
    nodes = [make_node(slot % POOLS, slot, START) for slot in range(node_count)]
    for step in range(days * 288):
        time = START + timedelta(minutes=5 * step)
        for slot in rng.sample(range(node_count), 2):
            nodes[slot] = make_node(slot % POOLS, rng.getrandbits(32), time)
        coverage = Coverage(time, ("projects/lab",), MACHINE_ASSET_TYPES, complete=True)
        store_snapshot(Snapshot(coverage, build_asset_table(nodes)), store)
    store_log(store, LogCoverage(("lab",), START, START + timedelta(days=days)), [])
