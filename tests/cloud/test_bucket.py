import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import fleet
from fleet.cloud.capture import capture_live
from fleet.cloud.inventory import NoSnapshot
from fleet.cloud.snapshots import list_snapshots
from fleet.cloud.store import open_store
from fleet.config.values import BucketAddress
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, save_listing, store_listing
from tests.support.commands import run_fleet
from tests.support.storage import BUCKET
from tests.support.verdicts import list_gap_reasons

BUCKET_URL = f"gs://{BUCKET}/team/fleet"
ROOT = BucketAddress(BUCKET, "team/fleet")
TWO_NODES = [build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)]


@pytest.fixture(autouse=True)
def _isolate_cache(storage_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))


def upload_snapshots(*paths):
    for path in paths:
        open_store(ROOT).write_if_absent(path.name, path.read_bytes())


def load_migration(url=BUCKET_URL):
    return fleet.load(data_dir=url, as_of="2026-04-03")


def list_downloads(storage_server):
    return [path for _, path in storage_server.requests if "alt=media" in path]


def test_snapshot_is_written_to_configured_bucket_and_read_by_report():
    Path("fleet.toml").write_text(f'data_dir = "{BUCKET_URL}/"')
    arguments = "snapshot", "--from", save_listing(TWO_NODES), "--at", "2026-04-03"
    first, second = run_fleet(*arguments), run_fleet(*arguments)
    assert first.stdout.startswith(f"{BUCKET_URL}/20260403T000000Z-")
    assert (first.stderr[:6], second.stderr[:11]) == ("Stored", "Already had")
    run_fleet("report", "--as-of", "2026-04-03", "--data-dir", BUCKET_URL)
    assert [row["nodes"] for row in json.loads(Path("reports/weekly-2026-04-03.json").read_bytes())["share"]] == [
        1,
        1,
        0,
    ]
    assert not list(Path().glob("gs*"))


def test_live_snapshot_is_stored_in_bucket(asset_server):
    asset_server.assets["projects/lab"] = TWO_NODES
    [stored] = capture_live(fleet.load(data_dir=BUCKET_URL).settings.config, ["projects/lab"])
    assert str(stored.path).startswith(f"{BUCKET_URL}/")
    assert list(fleet.load(data_dir=BUCKET_URL).nodes["name"]) == ["a", "b"]


def test_directory_and_bucket_stores_merge_by_copying():
    v1_path = shutil.copy(
        next((Path(__file__).parents[1] / "snapshots_v1").glob("*.parquet")),
        store_listing("2026-04-02", TWO_NODES).parent,
    )
    store_listing("2026-04-03", TWO_NODES[:1])
    upload_snapshots(*Path(v1_path).parent.iterdir())
    for name in ("share", "nodes", "inputs"):
        pd.testing.assert_frame_equal(load_migration().frame(name), load_migration("data/snapshots").frame(name))
    assert len(load_migration().share) == 9


def test_warm_run_downloads_only_new_objects(storage_server):
    upload_snapshots(store_listing("2026-04-01", TWO_NODES), store_listing("2026-04-02", TWO_NODES))
    load_migration().frame("verdict")
    upload_snapshots(new := store_listing("2026-04-03", TWO_NODES))
    for expected in ([new.name], []):
        storage_server.requests.clear()
        migration = load_migration()
        assert (len(migration.share), len(migration.nodes), len(migration.verdict)) == (9, 2, 2)
        assert [path.partition("?")[0].rpartition("%2F")[2] for path in list_downloads(storage_server)] == expected
        assert len(storage_server.requests) == 2 + len(expected)  # One listing for snapshots, and one for logs.


def test_corrupt_cached_object_is_downloaded_again(tmp_path):
    upload_snapshots(store_listing("2026-04-03", TWO_NODES))
    nodes = load_migration().nodes
    [copy] = tmp_path.glob("cache/bucket-*/*")
    for corrupt_data in (b"", copy.read_bytes()[:-9]):
        copy.write_bytes(corrupt_data)
        pd.testing.assert_frame_equal(load_migration().nodes, nodes)


def test_concurrent_writers_never_overwrite_objects():
    paths = [store_listing(f"2026-04-0{day}", TWO_NODES) for day in (1, 2, 3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(upload_snapshots, paths * 2))
    assert len(load_migration().share) == 9
    with pytest.raises(fleet.FleetError, match="never replaced"):
        open_store(ROOT).write_if_absent(paths[0].name, b"other")
    assert open_store(ROOT).read_bytes(paths[0].name) == paths[0].read_bytes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(403, "Grant roles/storage.objectCreator"), ("drop", "the connection failed"), (503, "the connection failed")],
)
def test_failed_upload_leaves_no_object(storage_server, fault, message):
    path = store_listing("2026-04-03", TWO_NODES)
    storage_server.fault = lambda method, _: fault if method == "PUT" else None
    with pytest.raises(fleet.FleetError, match=f"Cannot write {BUCKET_URL}/.*{message}"):
        upload_snapshots(path)
    assert list_snapshots(open_store(ROOT)) == []


@pytest.mark.parametrize("failing", ["prefix=", "alt=media"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (403, "permission denied"),
        (401, "credentials"),
        (404, "not found"),
        ("drop", "connection"),
        ("cut", "connection"),
    ],
)
def test_unreadable_bucket_raises_error_naming_required_role(storage_server, failing, fault, cause):
    upload_snapshots(store_listing("2026-04-03", TWO_NODES))
    storage_server.fault = lambda _, path: fault if failing in path else None
    with pytest.raises(fleet.FleetError, match=f"{cause}.*roles/storage.objectViewer"):
        load_migration().frame("nodes")


def test_missing_bucket_raises_and_empty_prefix_has_no_snapshot():
    with pytest.raises(fleet.FleetError, match="the bucket absent exists"):
        load_migration("gs://absent/fleet").frame("share")
    for empty in (BUCKET_URL, f"gs://{BUCKET}"):
        assert load_migration(empty).why_unknown("share")
        assert list_gap_reasons(load_migration(empty), "missing")[-1] == NoSnapshot(None)


def test_export_shards_are_read_from_bucket(storage_server):
    shards = open_store(BucketAddress(BUCKET, "export"))
    for number, record in enumerate(TWO_NODES):
        shards.write_if_absent(f"tpu.googleapis.com/Node/{number}", json.dumps(record).encode() + b"\n")
    open_store(BucketAddress(BUCKET, "export-old")).write_if_absent("0", json.dumps(build_node("stale")).encode())
    run_fleet("snapshot", "--from", f"gs://{BUCKET}/export", "--at", "2026-04-03", "--complete")
    assert list(load_migration("data/snapshots").nodes["name"]) == ["a", "b"]
    assert len(fleet.load(inventory=f"gs://{BUCKET}/export/tpu.googleapis.com/Node/1", data_dir="none").nodes) == 1


def test_shard_truncated_at_line_boundary_stores_nothing(storage_server):
    lines = [json.dumps(build_node(name, IRIS_LABELS)) + "\n" for name in "ab"]
    open_store(BucketAddress(BUCKET, "export")).write_if_absent("0", "".join(lines).encode())
    storage_server.fault = lambda _, path: (
        ("cut" if len(list_downloads(storage_server)) < 2 else "drop") if "alt=media" in path else None
    )
    result = run_fleet("snapshot", "--from", f"gs://{BUCKET}/export", "--at", "2026-04-03", "--complete", status=2)
    assert "the connection failed" in result.stderr
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/x", "s3:// addresses are not supported"),
        ("gs://", "no valid bucket name"),
        ("gs://Upper/x", "no valid bucket name"),
        ("gs://bucket/x/*", "wildcards"),
    ],
)
def test_invalid_url_is_rejected_in_option_and_config(url, message):
    for data_dir in (url, Path(url)):
        with pytest.raises(fleet.FleetError, match=f"--data-dir: .*{message}"):
            fleet.load(data_dir=data_dir)
    Path("fleet.toml").write_text(f'data_dir = "{url}"')
    with pytest.raises(fleet.FleetError, match=f"`data_dir`: .*{message}"):
        fleet.load()


def test_empty_bucket_needs_no_permission_on_its_metadata(storage_server):
    storage_server.fault = lambda _, path: 403 if path.partition("?")[0].endswith(f"/b/{BUCKET}") else None
    assert list_snapshots(open_store(BucketAddress(BUCKET, ""))) == []
