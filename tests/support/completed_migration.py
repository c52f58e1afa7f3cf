"""A completed synthetic migration, to which each test adds one blocker."""

from pathlib import Path

from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.events import LogCoverage, store_log
from fleet.cloud.store import open_store
from tests.support.cloud import IRIS_LABELS, build_instance, build_node, build_ray_config, store_listing
from tests.support.samples import build_march_time, list_sample_times_inclusive, store_samples

TODAY = "2026-03-20"
DAILY_SAMPLING_CONFIG = "cloud.read_every = 1440\n"
OTHER_ZONE = "us-east5-a"
IDLE_WINDOW_MESSAGE = (
    "minimum nodes are zero, and the audit log and the inventory show none of its machines from 03-13 to 03-20 12:00 "
    "UTC (no snapshot lists queued resources)"
)


def commit_ported_project(repo):
    """Commits the clusters `alpha` and `beta`, with a minimum size of 0, and one file that is ported on 2026-03-03."""
    clusters = {"a.yaml": build_ray_config(), "b.yaml": build_ray_config("beta", zone=OTHER_ZONE)}
    repo.commit(clusters | {"job.py": "import ray", "test_job.py": "import ray\ndef test_job(): ..."})
    repo.commit({"job.py": ""})
    return repo


def store_audit_log(entries=(), since=10, until=20, projects=("lab",), **failure):
    """Stores the audit log from noon on March `since` to noon on March `until`."""
    coverage = LogCoverage(projects, build_march_time(since, 12), build_march_time(until, 12), **failure)
    store_log(open_store(Path("data/snapshots").absolute()), coverage, entries)


def store_sampled_days(days=range(10, 21), extra=None, between=lambda time: (), **keywords):
    """A snapshot at noon on each day of March, with one Iris node, alpha's head, and that day's `extra` machines.

    Consecutive complete snapshots are joined by an empty audit log, and by samples at 5-minute intervals, which also
    contain `between(time)`.
    """
    persistent_machines = [build_node("i", IRIS_LABELS), build_instance("ray-alpha-head-1-compute")]
    for day in days:
        store_listing(f"2026-03-{day}", [*persistent_machines, *(extra or {}).get(day, ())], **keywords)
    if keywords.get("complete", True):
        daily_sample_times = [
            list_sample_times_inclusive(5, build_march_time(day - 1, 12), build_march_time(day, 12))[1:-1]
            for day in days
            if day - 1 in days
        ]
        for day in (day for day in days if day - 1 in days):
            store_audit_log(since=day - 1, until=day)
        types = keywords.get("covers", (NODE, INSTANCE))
        store_samples(
            [time for times in daily_sample_times for time in times],
            lambda time: [*persistent_machines, *between(time)],
            types=types,
        )


def store_daily_snapshots(assets=(), on_day=lambda day: (), **keywords):
    """Stores one snapshot per day of the idle period, which is sufficient with the `DAILY` config."""
    for day in range(13, 21):
        store_listing(f"2026-03-{day}", [build_node("i", IRIS_LABELS), *assets, *on_day(day)], **keywords)
