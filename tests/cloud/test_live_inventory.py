import time
from pathlib import Path

import pytest
from grpc import StatusCode

import fleet
from fleet.cloud.assets import NODE
from fleet.cloud.sources import live
from fleet.cloud.sources.live import ASSET_EMULATOR_VARIABLE, AssetInventoryClient
from tests.support.cloud import IRIS_LABELS, build_instance, build_node, build_ray_labels
from tests.support.commands import run_fleet, show_frame

ASSETS = [
    build_node("a", build_ray_labels()),
    build_node("b", IRIS_LABELS),
    build_node("c", IRIS_LABELS, "PREEMPTED"),
    build_instance("vm"),
]


def list_stored_snapshots():
    return sorted(Path("data/snapshots").glob("*.parquet"))


def test_pages_and_scopes_share_read_time_and_resources_are_deduplicated(asset_server):
    asset_server.assets = {
        "projects/lab": ASSETS,
        "folders/9": [*ASSETS, build_node("a", project="second", number="222")],
    }
    run_fleet("snapshot", "--scope", "lab", "--scope", "folders/9")
    assert len(asset_server.requests) == 5
    assert len({(request.read_time, request.content_type.name) for request in asset_server.requests}) == 1
    assert asset_server.requests[0].content_type.name == "RESOURCE"
    assert [row["nodes"] for row in show_frame("share", "--data-dir", "data")] == [1, 1, 1]


@pytest.mark.parametrize("code", [StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED])
def test_transient_error_is_retried_and_persistent_error_raises(asset_server, code, monkeypatch):
    asset_server.assets["projects/lab"] = ASSETS
    asset_server.fault = lambda request: (code, "later") if len(asset_server.requests) == 2 else None
    assert AssetInventoryClient().fetch_snapshot(["projects/lab"], [NODE]).assets.num_rows == 3
    asset_server.fault = lambda request: (code, "later") if request.page_token else None
    monkeypatch.setattr(live, "_RETRY_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(fleet.FleetError, match="did not finish listing projects/lab"):
        AssetInventoryClient().fetch_snapshot(["projects/lab"], [NODE])


@pytest.mark.parametrize(
    ("code", "server_message", "expected_advice"),
    [
        (StatusCode.PERMISSION_DENIED, "The caller does not have permission", "roles/cloudasset.viewer"),
        (StatusCode.PERMISSION_DENIED, "Cloud Asset API has not been used in project 1 or it is disabled", "enable"),
        (StatusCode.PERMISSION_DENIED, "The API requires a quota project, which is not set", "set-quota-project"),
        (StatusCode.UNAUTHENTICATED, "expired", "application-default login"),
        (StatusCode.INVALID_ARGUMENT, "Invalid parent", "Check the scope"),
    ],
)
def test_api_rejection_prints_one_line_and_stores_nothing(asset_server, code, server_message, expected_advice):
    asset_server.assets["projects/lab"] = ASSETS
    asset_server.fault = lambda request: (code, server_message) if request.page_token else None
    [line] = run_fleet("snapshot", "--scope", "lab", status=2).stderr.splitlines()
    assert expected_advice in line
    assert not list_stored_snapshots()


def test_missing_credentials_are_reported():
    # The credentials file does not exist, so the client fails before it opens a connection.
    assert "No Google credentials" in run_fleet("snapshot", "--scope", "lab", status=2).stderr


def test_rate_limit_applies_except_to_emulator(asset_server, monkeypatch):
    asset_server.assets["projects/lab"], asset_server.page_size = [build_node(f"n{number}") for number in range(92)], 1
    waits = []
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(len(asset_server.requests)))
    AssetInventoryClient().fetch_snapshot(["projects/lab"], [NODE])
    assert waits == []

    client = live.create_client(live.AssetServiceClient, ASSET_EMULATOR_VARIABLE, None)
    monkeypatch.setattr(live, "create_client", lambda *_: client)
    monkeypatch.delenv(ASSET_EMULATOR_VARIABLE)
    asset_server.requests.clear()
    AssetInventoryClient().fetch_snapshot(["projects/lab"], [NODE])
    assert waits == [90, 91]


def test_page_timeout_matches_client_default(asset_server):
    AssetInventoryClient().fetch_snapshot(["projects/lab"], [NODE])
    assert asset_server.seconds_allowed[0] > 35
