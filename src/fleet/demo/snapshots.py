"""Generation of the demo's synthetic snapshots, five-minute samples and audit log."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from random import Random
from typing import NamedTuple

from fleet.cloud import snapshots
from fleet.cloud.assets import INSTANCE, NODE, Asset, build_asset_table
from fleet.cloud.events import LogCoverage, store_log
from fleet.cloud.machines import MACHINE_ASSET_TYPES
from fleet.cloud.snapshots import SECONDS_PER_DAY, Coverage, Snapshot, StateInterval, from_unix_time, to_unix_time
from fleet.cloud.sources.log_entries import LogEntry, Operation
from fleet.cloud.sources.records import convert_record
from fleet.cloud.store import open_store
from fleet.config.file import get_day_start
from fleet.demo.story import Scenario, describe_ray_pool
from fleet.utils.cache import compute_hash

_SAMPLE_INTERVAL_SECONDS = 300
_SAMPLES_PER_HOUR = 12
_SATURDAY = 5
# The fraction of a pool's nodes that are short-lived. Their count is limited to keep the demo build fast.
_SHORT_LIVED_FRACTION = 0.5
_MAX_SHORT_LIVED_NODES = 5
_PREEMPTION_PROBABILITY_BY_ZONE = {"europe-west4-b": 0.4, "us-east5-b": 0.25}
_DEFAULT_PREEMPTION_PROBABILITY = 0.08

_FIREWALL_TYPE = "compute.googleapis.com/Firewall"
_SECRET_TYPE = "secretmanager.googleapis.com/Secret"
_IMAGE_TYPE = "artifactregistry.googleapis.com/DockerImage"
_DEMO_ASSET_TYPES = tuple(sorted({*MACHINE_ASSET_TYPES, _FIREWALL_TYPE, _SECRET_TYPE, _IMAGE_TYPE}))


class DaySimulation:
    def __init__(self, snapshot_time: datetime, random: Random) -> None:
        self.date = snapshot_time.date()
        midnight = to_unix_time(get_day_start(self.date))
        self.sample_times = range(midnight, midnight + SECONDS_PER_DAY, _SAMPLE_INTERVAL_SECONDS)
        self._snapshot_index = self.sample_times.index(to_unix_time(snapshot_time))
        self._random = random

    def build_full_day_interval(self, asset: Asset) -> StateInterval:
        return StateInterval(asset, self.sample_times[0], self.sample_times[-1])

    def simulate_autoscaling(self, nodes: Sequence[Asset], prefix: str, suffix: str) -> Iterator[StateInterval]:
        """Yield intervals for `nodes`, replacing some with nodes that run for a few hours around the snapshot time."""
        persistent_count = len(nodes) - min(round(len(nodes) * _SHORT_LIVED_FRACTION), _MAX_SHORT_LIVED_NODES)
        yield from map(self.build_full_day_interval, nodes[:persistent_count])
        times, max_sample_count = self.sample_times, (2 if self.date.weekday() >= _SATURDAY else 8) * _SAMPLES_PER_HOUR
        for node in nodes[persistent_count:]:
            name = f"{node.name.rpartition('/')[0]}/{prefix}-{self._random.getrandbits(32):08x}{suffix}"
            first_index = self._snapshot_index - self._random.randrange(max_sample_count // 2)
            last_index = self._snapshot_index + self._random.randrange(max_sample_count)
            yield StateInterval(node._replace(name=name), times[first_index], times[last_index])
            probability = _PREEMPTION_PROBABILITY_BY_ZONE.get(node.location, _DEFAULT_PREEMPTION_PROBABILITY)
            if self._random.random() < probability:
                preempted = node._replace(name=name, state="PREEMPTED")
                yield StateInterval(preempted, times[last_index + 1], times[last_index + 3])


class _SimulatedPool(NamedTuple):
    name_prefix: str
    zone: str
    accelerator: str
    labels: dict[str, str]
    counts: list[int]
    state: str = "READY"
    name_suffix: str = ""
    is_autoscaled: bool = True  # Whether an autoscaler starts and stops the pool's nodes.


def write_snapshots(story: Scenario, directory: Path) -> None:
    cloud, fleet = story.cloud, _SimulatedFleet(story)
    store, scope = open_store(directory), f"projects/{cloud.project}"
    lifetimes: dict[str, StateInterval] = {}
    preempted_names: set[str] = set()
    for offset in range((cloud.last_day - cloud.first_day).days + 1):
        today = cloud.first_day + timedelta(days=offset)
        snapshot_time = datetime.combine(today, time(cloud.hour), UTC)
        day = DaySimulation(snapshot_time, Random(offset))
        intervals, now = list(fleet.simulate_day(day)), to_unix_time(snapshot_time)
        for interval in intervals:
            if interval.asset.state in ("READY", "RUNNING"):
                lifetimes.setdefault(interval.asset.name, replace(interval)).last_time = interval.last_time
            elif interval.asset.state == "PREEMPTED":
                preempted_names.add(interval.asset.name)
        if today in cloud.missed_days:
            continue
        present = [interval.asset for interval in intervals if interval.first_time <= now <= interval.last_time]
        coverage = Coverage(snapshot_time, (scope,), _DEMO_ASSET_TYPES, complete=True)
        snapshots.store_snapshot(Snapshot(coverage, build_asset_table(present)), store)
        if today >= cloud.first_day_of_reads:
            machines = [interval for interval in intervals if interval.asset.type in MACHINE_ASSET_TYPES]
            series = snapshots.build_series(scope, MACHINE_ASSET_TYPES, day.sample_times, machines)
            snapshots.store_snapshot(series, store)
    since, until = get_day_start(cloud.first_day), get_day_start(cloud.last_day + timedelta(days=1))
    entries = _simulate_log(lifetimes.values(), preempted_names, since, until)
    store_log(store, LogCoverage((cloud.project,), since, until), entries)


def _simulate_log(
    lifetimes: Iterable[StateInterval], preempted_names: set[str], since: datetime, until: datetime
) -> Iterator[LogEntry]:
    """Yield the create and the end of each of `lifetimes`. Some creates follow stockouts."""
    random = Random(0)
    for lifetime in lifetimes:
        asset, start = lifetime.asset, from_unix_time(lifetime.first_time)
        end = from_unix_time(lifetime.last_time + _SAMPLE_INTERVAL_SECONDS)
        account = "ray-autoscaler" if asset.short_name.startswith("ray-") else "iris-controller"
        entry = LogEntry(start, asset.type, asset.project, asset.location, asset.short_name, Operation.CREATE)
        entry = entry._replace(principal=f"{account}@example.iam.gserviceaccount.com")
        create = entry._replace(labels=asset.labels, accelerator=asset.accelerator, machine_type=asset.machine_type)
        if start > since:
            yield create
            # Zones with more preemptions have more stockouts too.
            probability = _PREEMPTION_PROBABILITY_BY_ZONE.get(asset.location, _DEFAULT_PREEMPTION_PROBABILITY)
            if random.random() < 2 * probability:
                yield create._replace(time=start - timedelta(minutes=2), error="stockout")
        if end < until:
            operation = Operation.PREEMPT if asset.name in preempted_names else Operation.DELETE
            yield entry._replace(time=end, operation=operation)


class _SimulatedFleet:
    """The long-lived assets of the scenario, each built once from a record in the `gcloud asset list` format."""

    def __init__(self, story: Scenario) -> None:
        self._cloud, self._clusters = story.cloud, story.clusters
        self._pools = [(pool, list(self._list_nodes(pool))) for pool in self._list_pools()]
        self._temporary_assets = list(map(self._build_head_node, self._cloud.heads))
        for number in range(self._cloud.firewall_rules):
            path = f"global/firewalls/tpu-pod-ray-{compute_hash(number)[:8]}"
            self._temporary_assets.append(self._build_asset(_FIREWALL_TYPE, path, {"direction": "INGRESS"}))
        secrets = (self._build_asset(_SECRET_TYPE, f"secrets/{name}", {"name": name}) for name in self._cloud.secrets)
        heads = map(self._build_head_node, self._cloud.lasting_heads)
        self._permanent_assets = [*heads, *secrets]
        for region, digests in self._cloud.digests.items():
            for image in (f"marin_cluster@sha256:{compute_hash(region, number) * 4}" for number in range(digests)):
                path = f"locations/{region}/repositories/marin/dockerImages/{image}"
                self._permanent_assets.append(self._build_asset(_IMAGE_TYPE, path, {"name": image}))

    def simulate_day(self, day: DaySimulation) -> Iterator[StateInterval]:
        # Interpolate each pool's `counts` linearly between the two scenario dates nearest to `day`.
        days = self._cloud.days
        index = max(1, bisect_left(days, day.date))
        fraction = (day.date - days[index - 1]) / (days[index] - days[index - 1])
        for pool, nodes in self._pools:
            before, after = pool.counts[index - 1], pool.counts[index]
            present = nodes[: round(before + (after - before) * fraction)]
            if pool.is_autoscaled and pool.state == "READY":
                yield from day.simulate_autoscaling(present, pool.name_prefix, pool.name_suffix)
            else:
                yield from map(day.build_full_day_interval, present)
        yield from map(day.build_full_day_interval, self._permanent_assets)
        if day.date < self._cloud.teardown:
            yield from map(day.build_full_day_interval, self._temporary_assets)

    def _list_pools(self) -> Iterator[_SimulatedPool]:
        for ray in self._cloud.ray:
            cluster, name = self._clusters[ray.cluster], f"marin-{ray.cluster}"
            pool_name, accelerator = describe_ray_pool(cluster, ray.pool)
            labels = {"ray-cluster-name": name, "ray-node-type": "worker", "ray-user-node-type": pool_name}
            yield _SimulatedPool(f"ray-{name}-worker", cluster.zone, accelerator, labels, ray.counts, ray.state, "-tpu")
        for iris in self._cloud.iris:
            group = f"{iris.pool}-{iris.zone}"
            labels = {"iris-marin-managed": "true", "iris-marin-scale-group": group}
            yield _SimulatedPool(f"marin-{group}-20260301-0000", iris.zone, iris.accelerator, labels, iris.counts)
        for name, zone, accelerator, labels, counts in self._cloud.other:
            yield _SimulatedPool(name, zone, accelerator, labels, counts, is_autoscaled=False)

    def _list_nodes(self, pool: _SimulatedPool) -> Iterator[Asset]:
        data: dict[str, object] = {"state": pool.state, "acceleratorType": pool.accelerator, "labels": pool.labels}
        data["schedulingConfig"] = {"preemptible": pool.is_autoscaled, "reserved": not pool.is_autoscaled}
        for number in range(max(pool.counts)):
            tag = compute_hash(pool.labels, pool.accelerator, pool.state, number)[:8]
            path = f"locations/{pool.zone}/nodes/{pool.name_prefix}-{tag}{pool.name_suffix}"
            yield self._build_asset(NODE, path, data)

    def _build_head_node(self, cluster: str) -> Asset:
        name = f"ray-marin-{cluster}-head-{compute_hash(cluster)[:8]}-compute"
        labels = {"ray-cluster-name": f"marin-{cluster}", "ray-node-type": "head"}
        data = {"status": "RUNNING", "machineType": "n2-standard-8", "labels": labels}
        return self._build_asset(INSTANCE, f"zones/{self._clusters[cluster].zone}/instances/{name}", data)

    def _build_asset(self, asset_type: str, path: str, data: Mapping[str, object]) -> Asset:
        name = f"//{asset_type.partition('/')[0]}/projects/{self._cloud.project}/{path}"
        ancestors = [f"projects/{self._cloud.project_number}"]
        record = {"name": name, "assetType": asset_type, "ancestors": ancestors, "resource": {"data": data}}
        return convert_record(record)
