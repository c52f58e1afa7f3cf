"""The fields and coverage derived from a listing, and its validation."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fleet
from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import ASSET_SCHEMA, INSTANCE, NODE, QUEUED_RESOURCE
from fleet.cloud.capture import import_saved_listing
from fleet.cloud.samples import SampleScope
from fleet.cloud.snapshots import from_unix_time, list_snapshots, open_snapshot
from fleet.cloud.sources.live import AssetInventoryClient
from fleet.cloud.sources.saved import SavedListing
from fleet.cloud.store import open_store
from fleet.config.file import Config
from tests.support.cloud import (
    ZONE,
    build_asset,
    build_instance,
    build_node,
    build_ray_labels,
    merge_resource_data,
    save_listing,
    store_listing,
)
from tests.support.commands import map_columns, run_fleet
from tests.support.lifetimes import build_april_time
from tests.support.verdicts import list_gap_reasons

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

TESTS = Path(__file__).parents[1]
COMPUTE = f"https://www.googleapis.com/compute/v1/projects/lab/zones/{ZONE}"


def build_queued_resource(name, **content):
    node_spec = {"acceleratorType": "v4-32", "labels": build_ray_labels(), "metadata": {"startup-script": "a-secret"}}
    specs = [{"multisliceParams": {"nodeCount": 3, "nodeIdPrefix": "ray-worker-x"}, "node": node_spec}]
    data = {"state": {"state": "WAITING_FOR_RESOURCES"}, "tpu": {"nodeSpec": specs}} | content
    return build_asset(QUEUED_RESOURCE, f"locations/{ZONE}/queuedResources/{name}", data)


EXPECTED_FIELDS = [
    (build_node("a"), {"provisioning": None}),
    (merge_resource_data(build_node("a"), schedulingConfig={}), {"provisioning": "STANDARD"}),
    (merge_resource_data(build_node("a"), schedulingConfig={"preemptible": True}), {"provisioning": "PREEMPTIBLE"}),
    (merge_resource_data(build_node("a"), schedulingConfig={"reserved": True}, queuedResource="x/q"), {"request": "q"}),
    (
        merge_resource_data(build_instance("a"), scheduling={"provisioningModel": "SPOT", "preemptible": True}),
        {"provisioning": "SPOT"},
    ),
    (
        merge_resource_data(
            build_instance("a"), scheduling={}, reservationAffinity={"consumeReservationType": "SPECIFIC_RESERVATION"}
        ),
        {"provisioning": "RESERVED"},
    ),
    (
        merge_resource_data(
            build_instance("a"),
            guestAccelerators=[{"acceleratorType": f"{COMPUTE}/x/nvidia-l4", "acceleratorCount": 2}],
        ),
        {"gpu": "nvidia-l4", "gpu_count": 2},
    ),
    (
        merge_resource_data(build_instance("a"), lastStartTimestamp="2026-04-01T05:00:00-07:00"),
        {"started": build_april_time(1, 12)},
    ),
    (
        build_queued_resource("q", spot={}),
        {"state": "WAITING_FOR_RESOURCES", "provisioning": "SPOT", "accelerator": "v4-32"},
    ),
    (
        build_queued_resource("q"),
        {"requested_slices": 3, "requested_name": "ray-worker-x", "labels": sorted(build_ray_labels().items())},
    ),
]


@pytest.mark.parametrize(("record", "expected_fields"), EXPECTED_FIELDS)
def test_live_and_saved_records_keep_same_fields_and_no_secrets(asset_server, record, expected_fields):
    asset_server.assets["projects/lab"] = [record]
    [live_row] = AssetInventoryClient().fetch_snapshot(["projects/lab"], [record["assetType"]]).assets.to_pylist()
    [saved] = SavedListing([save_listing([record])]).assets.to_pylist()
    assert live_row == saved | {"truncated": None}
    assert {key: saved[key] for key in expected_fields} == expected_fields
    assert "a-secret" not in str(saved)


def test_gcloud_instances_list_is_parsed_as_json_and_csv():
    link, machine = f"{COMPUTE}/instances/w", f"{COMPUTE}/machineTypes/a3-highgpu-8g"
    record = {"name": "w", "selfLink": link, "status": "RUNNING", "machineType": machine, "labels": build_ray_labels()}
    Path("list.csv").write_text(f"name,self_link,status,machine_type,labels\nw,{link},RUNNING,{machine},ray-node-type=")
    for listing in (save_listing([record | {"kind": "compute#instance"}]), "list.csv"):
        machines = fleet.load(inventory=listing).machines[["name", "scheduler", "zone", "chips", "project"]]
        assert machines.values.tolist() == [["w", "Ray", ZONE, 8, "lab"]]
    Path("list.csv").write_text(f"name,self_link,status,labels\nw,{link},RUNNING,\n")
    with pytest.raises(fleet.FleetError, match="no `machineType` column"):
        SavedListing([Path("list.csv")])


def test_csv_needs_no_trailing_newline():
    Path("whole.csv").write_text(f"name,labels,state\n{build_node('a')['name']},ray-cluster-name=alpha,READY")
    stored = import_saved_listing(Config(), [Path("whole.csv")], build_april_time(1), complete=True)
    assert stored.snapshot.assets["state"].to_pylist() == ["READY"]


def test_conflicting_or_future_timestamp_is_rejected():
    dated = save_listing({"readTime": "2026-01-05T09:00:00Z", "assets": [build_node("a")]})
    with pytest.raises(fleet.FleetError, match=r"readTime .* 2026-01-05 09:00 UTC, and --at says 2026-04-01"):
        import_saved_listing(Config(), [dated], build_april_time(1), complete=True)
    with pytest.raises(fleet.FleetError, match="in the future"):
        import_saved_listing(
            Config(), [save_listing([build_node("a")], "undated.json")], datetime.now(UTC) + timedelta(hours=2)
        )
    assert not Path("data").exists()
    nearby_times = [datetime(2026, 1, 5, 9, minute, tzinfo=UTC) for minute in (5, 10)]
    assert [import_saved_listing(Config(), [dated], timestamp).is_new for timestamp in nearby_times] == [True, False]


def list_sample_days(asset_type, zone):
    reads = InventoryAnalysis(fleet.load(data_dir="data").settings, build_april_time(9)).samples
    return [
        from_unix_time(time).day
        for time in reads.list_sample_times(SampleScope("lab", asset_type, zone), build_april_time(1))
    ]


def test_truncated_record_is_a_gap_and_excludes_its_zone_from_coverage():
    store_listing("2026-04-01", [build_node("a", build_ray_labels())])
    truncated_record = build_node("b") | {"assetExceptions": [{"exceptionType": "TRUNCATION"}], "resource": {}}
    store_listing("2026-04-02", [build_node("a", build_ray_labels()), truncated_record])
    [gap] = list_gap_reasons(fleet.load(data_dir="data", as_of="2026-04-02"), "truncated")
    assert (gap.asset_type, gap.locations) == (NODE, (f"lab {ZONE}",))
    assert (list_sample_days(NODE, ZONE), list_sample_days(NODE, None)) == ([1], [1])
    assert list_sample_days(NODE, "us-east5-a") == list_sample_days(INSTANCE, ZONE) == [1, 2]


def test_tpu_api_listing_covers_only_listed_and_declared_zones():
    listing = save_listing([{"name": f"projects/lab/locations/{ZONE}/nodes/a", "state": "READY"}])
    command = ("snapshot", "--from", listing, "--complete", "--at")
    assert f"covers only {ZONE}" in run_fleet(*command, "2026-04-01").stderr
    run_fleet(*command, "2026-04-02", "--zone", "us-east5-a")
    assert "not a zone" in run_fleet(*command, "2026-04-03", "--zone", "us-east5", status=2).stderr
    assert [list_sample_days(NODE, zone) for zone in (ZONE, "us-east5-a", None)] == [[1, 2], [2], []]


def test_complete_listing_rejects_different_zones_per_project():
    locations = [f"projects/lab/locations/{ZONE}", "projects/second/locations/us-east5-a"]
    listing = save_listing([{"name": f"{location}/nodes/a", "state": "READY"} for location in locations])
    with pytest.raises(fleet.FleetError, match="different zones of different projects"):
        import_saved_listing(Config(), [listing], datetime(2026, 4, 1, tzinfo=UTC), complete=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            merge_resource_data(build_instance("a"), guestAccelerators=[{"acceleratorCount": "two"}]),
            "`two` is not a number of GPUs",
        ),
        (merge_resource_data(build_instance("a"), guestAccelerators="nvidia-l4"), "missing or malformed"),
        (
            build_queued_resource("q", tpu={"nodeSpec": [{"multisliceParams": {"nodeCount": -1}}]}),
            "`-1` is not a number",
        ),
        ({"name": "w", "status": "RUNNING"}, "selfLink"),
    ],
)
def test_invalid_record_is_reported_and_nothing_is_stored(record, message):
    with pytest.raises(fleet.FleetError, match=message):
        store_listing("2026-04-01", [build_node("good"), record])
    assert not Path("data").exists()


def test_format_1_snapshot_has_nulls_in_newer_columns():
    directory = open_store(TESTS / "snapshots_v1")
    [entry] = list_snapshots(directory)
    opened, written = open_snapshot(directory, entry.name).assets, pq.read_table(directory.root / entry.name)
    assert opened.select(written.column_names).to_pylist() == written.to_pylist()
    assert {opened[name].null_count for name in ASSET_SCHEMA.names if name not in written.column_names} == {5}


def test_format_1_and_format_2_snapshots_load_together():
    for version in ("snapshots_v1", "snapshots_v2"):
        shutil.copytree(TESTS / version, f"data/snapshots/{version}")
    migration = fleet.load(data_dir="data", as_of="2026-04-02")
    assert migration.share["time"].dt.day.unique().tolist() == [1, 2]
    assert map_columns(migration.machines, "name", "chips").items() >= {"gpu": 2, "job": 4, "q": 48}.items()
    pool = migration.usage.query("pool == 'afternoon'").iloc[-1]
    assert (pool["chip_hours"], pool["step_minutes"], pool["hours_covered"]) == (32, 5, 24)
