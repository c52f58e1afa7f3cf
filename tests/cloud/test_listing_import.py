from datetime import UTC, datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fleet
from fleet.cloud.assets import NODE, QUEUED_RESOURCE
from fleet.cloud.capture import import_saved_listing
from fleet.config.file import Config
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, save_listing, store_listing

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")


def list_machine_names():
    return sorted(fleet.load(data_dir="data/snapshots", as_of="2026-04-02").machines["name"])


def test_later_listing_of_same_time_wins():
    for name in ("a", "b", "c", "a", "d"):
        store_listing("2026-04-02", [build_node(name, build_ray_labels())])
        assert list_machine_names() == [name]


def test_repeated_correction_is_stored_once():
    paths = [store_listing("2026-04-02", [build_node(name, IRIS_LABELS)]) for name in ("a", "b", "b")]
    assert paths[0] != paths[1] == paths[2]


def test_listing_of_another_project_supersedes_nothing():
    store_listing("2026-04-02", [build_node("a", build_ray_labels())])
    store_listing("2026-04-02", [build_node("b", IRIS_LABELS, project="other", number="222")])
    assert list_machine_names() == ["a", "b"]


@pytest.mark.parametrize(("month", "expected"), [(9, (NODE,)), (10, (NODE, QUEUED_RESOURCE))])
def test_export_covers_queued_resources_only_since_inventory_lists_them(month, expected):
    listing, time = save_listing([build_node("a")]), datetime(2026, month, 1, tzinfo=UTC)
    stored = import_saved_listing(Config(), [listing], time, covers=[QUEUED_RESOURCE], complete=True)
    assert stored.snapshot.coverage.types == expected


@pytest.mark.parametrize(
    ("collection", "expected"), [("disks", "Disk"), ("addresses", "Address"), ("resourcePolicies", "ResourcePolicy")]
)
def test_inferred_asset_type_is_singular_of_collection(collection, expected):
    link = f"https://www.googleapis.com/compute/v1/projects/lab/regions/us-east1/{collection}/ray"
    listing, time = save_listing([{"name": "ray", "selfLink": link}]), datetime(2026, 4, 2, tzinfo=UTC)
    stored = import_saved_listing(Config(), [listing], time)
    assert stored.snapshot.coverage.types == (f"compute.googleapis.com/{expected}",)


def test_value_of_secret_label_is_not_stored():
    labels = {"wandb-api-key": "0123abcd0123abcd", "iris-auth-managed": "true", "team": "vision"}
    path = store_listing("2026-04-02", [build_node("a", labels)])
    assert dict(pq.read_table(Path(path))["labels"][0].as_py()) == labels | {"wandb-api-key": "***"}
