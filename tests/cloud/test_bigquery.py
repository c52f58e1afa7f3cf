import json
import random
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

import fleet
from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE
from fleet.cloud.capture import ExportImporter, ExportImportOptions, capture_live, import_saved_listing
from fleet.cloud.inventory import ScopeNotCovered
from fleet.cloud.sources.bigquery_queries import parse_table_name
from tests.support.bigquery import TABLE
from tests.support.cloud import (
    FIREWALL,
    IRIS_LABELS,
    ZONE,
    build_asset,
    build_firewall,
    build_instance,
    build_node,
    build_ray_labels,
    save_listing,
)
from tests.support.commands import run_fleet
from tests.support.verdicts import list_gap_reasons

TWO_NODES = [build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)]
SECOND_PROJECT = {"project": "second", "number": "222"}
LEFTOVERS_CONFIG = f'cloud.leftovers = [{{ group = "rules", type = "{FIREWALL}", names = "ray-*" }}]\n'


def build_timestamp(day, hour=12):
    return datetime(2026, 4, day, hour, tzinfo=UTC)


def import_exports(data_dir="data/snapshots", **options):
    config = fleet.load(data_dir=data_dir).settings.config
    return list(ExportImporter(config, ExportImportOptions(parse_table_name(TABLE), **options)).import_exports())


def load_migration(day=3):
    return fleet.load(data_dir="data/snapshots", as_of=build_timestamp(day).date())


def list_billed_jobs(bigquery_server):
    return [job for job in bigquery_server.queries if not job.get("dryRun")]


def generate_assets(rng):
    labels = [build_ray_labels(), build_ray_labels('it\'s \\ "odd" é'), IRIS_LABELS, None]
    nodes = [build_node(f"n{n}", rng.choice(labels), rng.choice(["READY", "PREEMPTED"])) for n in range(8)]
    node_spec = {"acceleratorType": "v4-32", "labels": build_ray_labels(), "metadata": {"startup-script": "a-secret"}}
    request = {"state": {"state": "WAITING_FOR_RESOURCES"}, "spot": {}}
    request["tpu"] = {"nodeSpec": [{"nodeId": f"worker-{n}", "node": node_spec} for n in range(2)]}
    gpus = build_instance("gpus", build_ray_labels(), "n1-standard-8")
    gpus["resource"]["data"] |= {"guestAccelerators": [{"acceleratorType": "x/nvidia-t4", "acceleratorCount": 2}]}
    gpus["resource"]["data"] |= {"scheduling": {"provisioningModel": "SPOT"}}
    queued = build_asset(QUEUED_RESOURCE, f"locations/{ZONE}/queuedResources/q", request)
    return [
        *nodes,
        build_node("by-number", IRIS_LABELS, project="111"),
        gpus,
        build_instance("vm"),
        queued,
        build_firewall("ray-1"),
    ]


@pytest.mark.parametrize("seed", range(2))
def test_live_saved_and_bigquery_sources_give_equal_frames(seed, asset_server, bigquery_server):
    Path("fleet.toml").write_text(LEFTOVERS_CONFIG + "cloud.scopes = 'lab'")
    asset_server.assets["projects/lab"] = assets = generate_assets(random.Random(seed))
    [live] = capture_live(fleet.load(data_dir="live").settings.config)
    time = live.snapshot.coverage.time
    import_saved_listing(
        fleet.load(data_dir="saved").settings.config, [save_listing(assets)], time, ["projects/lab"], complete=True
    )
    disk = build_asset("compute.googleapis.com/Disk", f"zones/{ZONE}/disks/d", {"sizeGb": 1})
    bigquery_server.append_export(
        [*assets, disk, build_node("far", build_ray_labels(), **SECOND_PROJECT)],
        time,
        requested=time - timedelta(hours=2),
    )
    [stored] = import_exports("table", complete=True)
    # Only exports set `truncated`.
    asset_rows = [
        result.snapshot.assets.drop_columns("truncated").sort_by("name").to_pylist() for result in (stored, live)
    ]
    assert asset_rows[0] == asset_rows[1]
    for name in ("nodes", "share", "leftovers", "clusters", "verdict", "machines", "usage"):
        for other in ("saved", "table"):
            pd.testing.assert_frame_equal(
                fleet.load(data_dir=other).frame(name), fleet.load(data_dir="live").frame(name)
            )
    sent = json.dumps(bigquery_server.sent, default=str)
    assert not any(text in sent for text in ("a-secret", "10.9.8.7", "/disks/", "/nodes/far"))


@pytest.mark.parametrize("partitioned_by", ["readTime", "requestTime", None])
def test_each_export_is_stored_once_and_scans_only_its_partition(bigquery_server, partitioned_by):
    bigquery_server.partitioned_by = partitioned_by
    bigquery_server.append_export(TWO_NODES, build_timestamp(1, 6))
    bigquery_server.append_export(TWO_NODES * 2, build_timestamp(1, 18), requested=build_timestamp(2, 1))
    stderr = run_fleet("snapshot", "--bigquery", TABLE, "--complete").stderr
    assert stderr.startswith("2 new exports: BigQuery will bill about ")
    assert bigquery_server.queries[0]["dryRun"]
    bigquery_server.append_export(TWO_NODES[1:], build_timestamp(3))
    bigquery_server.queries.clear()
    assert [stored.snapshot.coverage.time for stored in import_exports(complete=True)] == [build_timestamp(3)]
    _, assets = (job["query"] for job in list_billed_jobs(bigquery_server))
    assert f"{partitioned_by or 'readTime'} BETWEEN @earliest AND @latest" in assets["query"]
    assert assets["maximumBytesBilled"] == str(100 << 30)
    assert list(load_migration().share.query("scheduler == 'Ray'")["nodes"]) == [1, 1, 0]
    assert import_exports(complete=True) == []


def test_absence_requires_complete_export_covering_the_type(bigquery_server):
    Path("fleet.toml").write_text(LEFTOVERS_CONFIG)
    bigquery_server.append_export([*TWO_NODES, build_firewall("ray-1")], build_timestamp(1))
    bigquery_server.append_export(TWO_NODES, build_timestamp(2))
    for options, is_present in (({"covers": [FIREWALL]}, True), ({"complete": True}, True)):
        import_exports(**options)
        assert list(load_migration().leftovers["present"]) == [is_present]
    import_exports(complete=True, covers=[FIREWALL])
    assert list(load_migration().leftovers["present"]) == [False]


def test_empty_scope_is_uncovered_and_not_queried_again(bigquery_server):
    Path("fleet.toml").write_text("cloud.scopes = ['lab', 'prod']")
    bigquery_server.append_export([build_node("far", **SECOND_PROJECT)], build_timestamp(2))
    bigquery_server.append_export(TWO_NODES, build_timestamp(3))
    options = {"complete": True, "covers": [NODE, INSTANCE, QUEUED_RESOURCE]}
    assert [stored.snapshot.coverage.scopes for stored in import_exports(**options)] == [("projects/lab",), ()]
    assert ScopeNotCovered("projects/prod") in list_gap_reasons(load_migration(), "snapshot")
    assert import_exports(**options) == []
    with pytest.raises(fleet.FleetError, match="holds nothing in projects/misspelt"):
        import_exports("other", scopes=["projects/misspelt"], **options)
    assert not Path("other").exists()


def test_folder_scope_selects_descendant_projects(bigquery_server):
    outside = build_node("outside", project="third") | {"ancestors": ["projects/333", "folders/10"]}
    bigquery_server.append_export([*TWO_NODES, build_node("c", **SECOND_PROJECT), outside], build_timestamp(3))
    import_exports(scopes=["folders/9"])
    assert list(load_migration().nodes["name"]) == ["a", "b", "c"]


def test_table_without_timestamps_requires_at_option(bigquery_server):
    bigquery_server.append_export(TWO_NODES, build_timestamp(1))
    bigquery_server.partitioned_by = None
    for name in ("readTime", "requestTime", "asset_exceptions", "update_time"):
        bigquery_server.database.execute(f"ALTER TABLE assets DROP {name}")
    with pytest.raises(fleet.FleetError, match="Give the time with --at"):
        import_exports()
    assert [
        stored.snapshot.assets.num_rows
        for stored in import_exports(read_time=build_timestamp(3), scopes=["projects/lab"])
    ] == [2]
    assert import_exports(read_time=build_timestamp(3), scopes=["projects/lab"]) == []


def test_dry_run_enforces_configurable_billing_limit(bigquery_server):
    for day in (1, 2):
        bigquery_server.append_export([build_node(f"n{number}") for number in range(40)], build_timestamp(day))
    Path("fleet.toml").write_text("cloud.bigquery_limit_gib = 0.06")
    with pytest.raises(
        fleet.FleetError, match=r"would bill about 90 MiB, above the limit of 61 MiB.*bigquery_limit_gib"
    ):
        import_exports()
    assert (len(list_billed_jobs(bigquery_server)), Path("data").exists()) == (1, False)
    bigquery_server.page_size = 100
    assert len(run_fleet("snapshot", "--bigquery", TABLE, "--since", "2026-04-02").stdout.splitlines()) == 1
    Path("fleet.toml").write_text("cloud.bigquery_limit_gib = 1")
    assert len(import_exports()) == 1


def test_recent_export_is_deferred_and_truncation_is_recorded(bigquery_server):
    bigquery_server.append_export(
        [TWO_NODES[0] | {"assetExceptions": [{"exceptionType": "TRUNCATION"}]}], build_timestamp(3)
    )
    bigquery_server.append_export(TWO_NODES, datetime.now(UTC))
    [stored] = import_exports()
    assert stored.snapshot.coverage.truncated == ((NODE, "lab", ZONE),)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((403, "accessDenied", "Access Denied"), "roles/bigquery.dataViewer on audit.inventory.assets.*jobUser"),
        ((403, "quotaExceeded", "Quota exceeded"), "failed on audit.inventory.assets: Quota exceeded"),
        ((503, "backendError", "Later"), "stayed unavailable"),
        ("drop", "could not be reached"),
    ],
)
def test_failure_on_later_page_reports_cause_and_discards_export(bigquery_server, fault, message):
    bigquery_server.append_export(TWO_NODES, build_timestamp(1))
    bigquery_server.append_export([build_node(f"n{number}") for number in range(7)], build_timestamp(2))
    bigquery_server.fault = lambda path: fault if "pageToken=6" in path else None
    with pytest.raises(fleet.FleetError, match=message):
        import_exports(complete=True)
    assert len(list(Path("data/snapshots").iterdir())) == 1
    faults = [(503, "backendError", "Later")]
    bigquery_server.fault = lambda path: faults.pop() if faults and "pageToken" in path else None
    assert [stored.snapshot.assets.num_rows for stored in import_exports(complete=True)] == [7]


def test_unsupported_table_schema_is_rejected_with_export_instructions(bigquery_server):
    for columns, message in (("name VARCHAR, assetType VARCHAR", "one asset type"), ("name VARCHAR", "is no export")):
        bigquery_server.database.execute(f"CREATE OR REPLACE TABLE assets ({columns})")
        with pytest.raises(fleet.FleetError, match=f"{message}.*without --per-asset-type"):
            import_exports()
    assert (
        "has no table audit.inventory.other"
        in run_fleet("snapshot", "--bigquery", "audit.inventory.other", status=2).stderr
    )
    assert bigquery_server.queries == []


@pytest.mark.parametrize("text", ["a.b", "a.b.c`; DROP TABLE x; --", "a.b.c d", "a.b.*", "a.b.c\n`", "a.b.c$20260401"])
def test_invalid_table_name_is_rejected(text):
    with pytest.raises(ValueError, match="is not a table"):
        parse_table_name(text)


def test_table_name_accepts_console_formats():
    assert {str(parse_table_name(text)) for text in ("`my-lab.a.b-c`", " my-lab:a.b-c ")} == {"my-lab.a.b-c"}
    assert parse_table_name("example.com:lab.a.b").project == "example.com:lab"


def test_missing_bigquery_extra_gives_install_command(bigquery_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fleet.cloud.sources.bigquery_client", None)
    with pytest.raises(fleet.FleetError, match=r'pip install "\.\[bigquery\]"'):
        import_exports()
