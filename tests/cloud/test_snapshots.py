import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fleet
from fleet.cloud.inventory import NoSnapshot
from fleet.cloud.snapshots import open_snapshot, store_snapshot
from fleet.cloud.store import open_store
from fleet.utils.reasons import MissingDataError
from tests.support.cloud import (
    FIREWALL,
    IRIS_LABELS,
    build_asset,
    build_firewall,
    build_instance,
    build_node,
    build_ray_labels,
    save_listing,
    store_listing,
)
from tests.support.commands import FLEET_EXECUTABLE, map_columns, run_fleet
from tests.support.rows import get_rows

TWO_NODES = [build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)]
LEFTOVERS = f'[[cloud.leftovers]]\ngroup = "rules"\ntype = "{FIREWALL}"\nnames = "ray-*"\n'


def load_migration(config="", day="2026-04-03"):
    Path("fleet.toml").write_text(config)
    return fleet.load(as_of=day)


def read_snapshot(path):
    return open_snapshot(open_store(path.parent), path.name)


def test_version_1_snapshot_loads():
    directory = Path(__file__).parents[1] / "snapshots_v1"
    [path] = directory.glob("*.parquet")
    snapshot = read_snapshot(path)
    assert (snapshot.coverage.scopes, snapshot.coverage.complete, snapshot.assets.num_rows) == (
        ("projects/lab",),
        True,
        5,
    )
    migration = fleet.load(data_dir=directory, as_of="2026-04-01")
    assert migration.nodes[["name", "scheduler", "chips"]].values.tolist() == [
        ["u", "Unattributed", 16],
        ["a", "Ray", 4],
        ["b", "Iris", 4],
    ]
    assert migration.share["time"][0].isoformat() == "2026-04-01T12:00:00+00:00"


def test_snapshot_omits_metadata_and_addresses_and_uses_current_rules():
    content = str(pq.read_table(store_listing("2026-04-03", [build_node("dev-1"), build_instance("vm")])).to_pylist())
    assert "a-secret" not in content
    assert "10.9.8.7" not in content
    assert list(load_migration().nodes["scheduler"]) == ["Unattributed"]
    assert list(load_migration("cloud.new.names = 'dev-*'").share["nodes"]) == [0, 1, 0]


def test_stores_merge_by_copying_and_concurrent_writes_are_idempotent(tmp_path):
    snapshot = read_snapshot(store_listing("2026-04-01", TWO_NODES))
    other = open_store(tmp_path / "other")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: store_snapshot(snapshot, other).name, range(8)))) == 1
    store_listing("2026-04-02", TWO_NODES)
    shutil.copytree("other", "data/snapshots/from elsewhere")
    Path("data/snapshots/.killed.parquet.1234.tmp").write_bytes(b"PAR1")
    assert len(load_migration().share) == 6


def test_store_writes_once_and_entry_identity_tracks_content(tmp_path):
    directory = open_store(tmp_path / "store")
    assert directory.list_entries(".parquet") == []
    assert directory.write_if_absent("deep/a.parquet", b"one")
    [entry] = directory.list_entries(".parquet")
    assert (entry.name, directory.read_bytes(entry.name)) == ("deep/a.parquet", b"one")
    assert not directory.write_if_absent(entry.name, b"one")
    assert directory.list_entries(".parquet") == [entry]
    (directory.root / entry.name).write_bytes(b"damaged")
    assert directory.list_entries(".parquet")[0].cache_key != entry.cache_key


def test_full_disk_reports_error_and_preserves_snapshots():
    earlier = store_listing("2026-04-01", TWO_NODES)
    result = subprocess.run(
        [FLEET_EXECUTABLE, "snapshot", "--from", save_listing(TWO_NODES), "--at", "2026-04-02"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        # RLIMIT_FSIZE would truncate .pyc files, which would break later runs.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr[:19]) == (2, "fleet: Cannot write")
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.parametrize("byte_limit", [1, 500, 2000])
def test_kill_during_write_preserves_snapshots_and_next_run_succeeds(byte_limit):
    earlier = store_listing("2026-04-01", TWO_NODES)
    arguments = ["snapshot", "--from", save_listing(TWO_NODES), "--at", "2026-04-02"]
    # The default action of SIGXFSZ terminates the process inside write(), without cleanup.
    program = (
        "import resource, runpy, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({byte_limit}, {byte_limit})); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); runpy.run_module('fleet')"
    )
    assert subprocess.run([sys.executable, "-Bc", program, *arguments]).returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in earlier.parent.iterdir() if path != earlier] == [byte_limit]
    assert list(load_migration().share["time"].dt.day.unique()) == [1]
    run_fleet(*arguments)
    assert list(load_migration().share["time"].dt.day.unique()) == [1, 2]


def test_corrupt_snapshot_raises_or_loads_unchanged():
    path = store_listing("2026-04-03", TWO_NODES)
    data, original = path.read_bytes(), read_snapshot(path)
    assert len(load_migration().nodes) == 2
    path.write_bytes(data[:-20])
    with pytest.raises(fleet.FleetError, match=f"{path.name} is damaged"):
        load_migration().frame("share")
    for offset in range(0, len(data), 3):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        try:
            assert read_snapshot(path) == original
        except fleet.FleetError as error:
            assert path.name in str(error)


def test_deletion_requires_complete_snapshot_of_type_and_project():
    second_project = {"project": "second", "number": "222"}
    store_listing(
        "2026-03-30",
        [
            build_firewall("ray-1"),
            build_firewall("ray-2"),
            build_firewall("other"),
            build_firewall("ray-3", **second_project),
        ],
    )
    store_listing("2026-03-31", [build_firewall("ray-1")], complete=False)
    store_listing("2026-04-01", TWO_NODES)
    assert load_migration(LEFTOVERS).leftovers["present"].all()
    store_listing("2026-04-02", [build_firewall("ray-1")])
    assert map_columns(load_migration(LEFTOVERS).leftovers, "name", "present") == {
        "ray-1": True,
        "ray-2": False,
        "ray-3": True,
    }
    store_listing("2026-04-03", [], covers=[FIREWALL], scopes=["folders/9"])
    assert [f"{time:%d}" for time in load_migration(LEFTOVERS).leftovers["gone_at"]] == ["03", "02", "03"]


def test_filtered_listing_does_not_remove_other_nodes():
    store_listing("2026-04-01", [*TWO_NODES, build_node("far", build_ray_labels(), zone="us-east5-a")])
    store_listing("2026-04-02", [build_node("a", build_ray_labels())], complete=False)
    assert (len(load_migration().share), len(load_migration().nodes)) == (3, 3)
    store_listing("2026-04-03", [build_node("a", build_ray_labels()), build_node("c", IRIS_LABELS)], complete=False)
    assert list(load_migration().nodes["name"]) == ["a", "c", "far"]
    assert list(load_migration().share["complete"]) == [True] * 3 + [False] * 3


def test_filtered_listing_alone_gives_no_share():
    migration = fleet.load(inventory=save_listing([build_node("a", build_ray_labels())]))
    assert "may have been filtered" in migration.why_unknown("share")
    assert map_columns(migration.figures, "figure", "text")["share"] == "unknown"


def test_latest_snapshot_is_tracked_per_project_id_or_number():
    store_listing("2026-04-01", [build_node("a", build_ray_labels()), build_node("gone", build_ray_labels())])
    store_listing("2026-04-02", [build_node("x", IRIS_LABELS, project="second", number="222")])
    store_listing("2026-04-03", [build_node("a", build_ray_labels(), project="111")])
    assert map_columns(load_migration().nodes, "name", "project") == {"a": "lab", "x": "second"}
    assert list(load_migration().share["nodes"][-3:]) == [1, 1, 0]


def test_snapshots_after_as_of_are_ignored():
    store_listing("2026-04-04", TWO_NODES, hour=0)
    with pytest.raises(MissingDataError) as raised:
        get_rows(load_migration(), "nodes")
    assert isinstance(raised.value.reason, NoSnapshot)
    assert raised.value.reason.report_time.date().isoformat() == "2026-04-03"


def test_empty_listing_requires_scope_with_multiple_projects():
    store_listing("2026-04-01", [build_firewall("ray-1"), build_firewall("ray-2", project="second", number="222")])
    with pytest.raises(fleet.FleetError, match="--scope"):
        store_listing("2026-04-02", [], covers=[FIREWALL])


def test_project_moved_between_folders_keeps_its_nodes():
    store_listing("2026-04-02", TWO_NODES, scopes=["folders/9"])
    store_listing(
        "2026-04-03",
        [record | {"ancestors": ["projects/111", "folders/10"]} for record in TWO_NODES],
        scopes=["folders/10"],
    )
    store_listing("2026-04-03", [], scopes=["folders/9"], hour=13)
    assert list(load_migration().share["nodes"][-3:]) == [1, 1, 0]


def test_common_node_associates_project_id_with_number():
    store_listing(
        "2026-04-02",
        [build_node("a", build_ray_labels(), project="111"), build_node("x", IRIS_LABELS, project="222", number="222")],
    )
    store_listing("2026-04-03", [{"name": build_node("a")["name"], "state": "READY", "labels": build_ray_labels()}])
    assert sorted(load_migration().nodes["name"]) == ["a", "x"]


def test_partial_listing_produces_no_changes():
    original = [
        build_node("a", build_ray_labels(), zone="us-east5-a"),
        build_node("b", IRIS_LABELS),
        build_node("c", IRIS_LABELS, zone="us-west4-a"),
    ]
    store_listing("2026-03-27", original)
    store_listing("2026-04-03", [*original[1:], build_node("u")], complete=False)
    migration = load_migration()
    assert (len(migration.nodes), len(migration.changes)) == (4, 0)
    assert "may be partial" in migration.figures["detail"][0]


def test_figures_are_incomplete_until_all_scopes_are_covered():
    store_listing("2026-04-03", [*TWO_NODES, build_firewall("ray-1")])
    migration = load_migration("cloud.scopes = ['lab', 'second']\n" + LEFTOVERS)
    assert not migration.share["complete"].any()
    assert map_columns(migration.figures, "figure", "text")["leftovers"] == "≥ 1"


def test_same_digest_in_two_registries_is_two_resources():
    kind = "artifactregistry.googleapis.com/DockerImage"
    images = [
        build_asset(kind, f"locations/us/repositories/{name}/dockerImages/a%2Fb@sha256:0", {"x": 1}) for name in "pq"
    ]
    store_listing("2026-04-01", images)
    store_listing("2026-04-02", images[:1])
    leftovers = load_migration(f'[[cloud.leftovers]]\ngroup = "images"\ntype = "{kind}"\nnames = "a/b"').leftovers
    assert list(leftovers["present"]) == [True, False]
