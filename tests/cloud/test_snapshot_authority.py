"""The projects for which a snapshot is authoritative, one rule per case."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.inventory import Inventory
from fleet.cloud.machines import MachineKind
from fleet.config.cloud import CloudConfig
from tests.support.cloud import IRIS_LABELS, build_instance, build_node, build_ray_labels, store_listing

SECOND = {"project": "second", "number": "222"}
BOTH = [build_node("a"), build_node("b", **SECOND)]
WITHOUT_ANCESTORS = [{"name": build_node("a")["name"], "state": "READY"}]


def open_inventory(**cloud):
    return Inventory(CloudConfig(**cloud), Path("data/snapshots").absolute(), (), datetime(2026, 4, 3, tzinfo=UTC))


@pytest.mark.parametrize(
    ("earlier", "earlier_scopes", "assets", "scopes", "complete", "projects"),
    [
        pytest.param(BOTH, [], [build_node("a")], [], True, {"lab"}, id="shown"),
        pytest.param(BOTH, [], [build_instance("vm", **SECOND)], [], True, {"second"}, id="shown by another type"),
        pytest.param(BOTH, [], [build_node("a")], ["projects/222"], True, {"lab", "second"}, id="named"),
        pytest.param(BOTH, [], [], ["folders/9"], True, {"lab", "second"}, id="within"),
        pytest.param(BOTH, [], [], ["folders/10"], True, {""}, id="not within"),
        pytest.param(WITHOUT_ANCESTORS, ["folders/1"], [], ["folders/1"], True, {"lab"}, id="read again"),
        pytest.param(WITHOUT_ANCESTORS, ["folders/1", "folders/2"], [], ["folders/1"], True, {""}, id="read in part"),
        pytest.param([build_node("a")], [], [], [], True, {"lab"}, id="the only project"),
        pytest.param([], [], [build_node("a")], [], True, {"lab", ""}, id="after a listing of no project"),
        pytest.param(BOTH, [], [build_node("a")], ["projects/second"], False, {"lab"}, id="partial: shown"),
        pytest.param(BOTH, [], [build_instance("vm")], ["projects/second"], False, {"second"}, id="partial: named"),
        pytest.param(BOTH, [], [], ["folders/9"], False, {""}, id="partial: never within"),
    ],
)
def test_snapshot_is_authoritative_for_expected_projects(earlier, earlier_scopes, assets, scopes, complete, projects):
    store_listing("2026-04-01", earlier, scopes=earlier_scopes)
    store_listing("2026-04-02", assets, scopes=scopes, complete=complete)
    assert open_inventory().get_replay(NODE).authorities[-1].projects == projects


def test_folder_scope_is_uncovered_until_complete_snapshot():
    store_listing("2026-04-01", BOTH, scopes=["folders/9"], complete=False)
    assert open_inventory(scopes=["folders/9"]).list_uncovered_scopes(NODE) == ["folders/9"]
    store_listing("2026-04-02", BOTH, scopes=["folders/9"])
    assert open_inventory(scopes=["folders/9"]).list_uncovered_scopes(NODE) == []


def test_snapshot_has_no_authority_over_uncovered_type():
    store_listing("2026-04-01", BOTH, covers=[NODE])
    assert open_inventory().get_replay(INSTANCE).authorities == ()


def test_machine_counts_round_trip_through_cache():
    instances = [
        build_instance("gke", machine="ct5p-hightpu-4t"),
        build_instance("ray-alpha-head-1"),
        build_instance("vm", IRIS_LABELS),
    ]
    store_listing("2026-04-01", [build_node("a", build_ray_labels()), build_node("b", build_ray_labels()), *instances])
    [cold], [warm] = open_inventory().summaries, open_inventory().summaries
    assert {
        machine.kind: (machine.attribution.scheduler, machine.chips, number) for machine, number in cold.machine_counts
    } == {
        MachineKind.TPU_SLICE: ("Ray", 4, 2),
        MachineKind.TPU_VM: ("Unattributed", 4, 1),
        MachineKind.HEAD: ("Ray", 0, 1),
        MachineKind.VM: ("Iris", 0, 1),
    }
    # A StrEnum equals its string value, so compare reprs to verify that the enum type is restored.
    assert repr(warm.machine_counts) == repr(cold.machine_counts)
