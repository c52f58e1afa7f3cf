import subprocess
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from grpc import StatusCode

import fleet
from fleet.cli.snapshot import format_capture_result
from fleet.cloud import capture
from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import NODE
from fleet.cloud.capture import capture_live
from fleet.cloud.samples import SampleScope
from fleet.cloud.snapshots import from_unix_time
from fleet.cloud.sources import live
from fleet.cloud.sources.live import AssetInventoryClient, get_latest_read_time
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_config, build_ray_labels
from tests.support.commands import FLEET_EXECUTABLE, map_columns, run_fleet

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

HOUR = timedelta(hours=1)
BACKFILL = ("snapshot", "--backfill")


def patch_latest_read_time(monkeypatch, read_time):
    for module in (capture, live):
        monkeypatch.setattr(module, "get_latest_read_time", lambda: read_time)


@pytest.fixture(autouse=True)
def _serve_afternoon_job(asset_server, monkeypatch):
    """Freezes the clock, so that no sampling interval starts during a test."""
    write_config()
    asset_server.page_size = 100
    asset_server.assets["projects/lab"] = lambda time: [
        build_node("b", IRIS_LABELS),
        *([build_node("a", build_ray_labels())] if 15 <= time.hour < 23 else []),
    ]
    now = get_latest_read_time()
    patch_latest_read_time(monkeypatch, now)


def write_config(scopes="'lab'", extra_config=""):
    Path("fleet.toml").write_text(f"{extra_config}\n[cloud]\nscopes = [{scopes}]\nread_every = 60\nquiet_days = 3")


def run_backfill():
    return list(capture_live(fleet.load().settings.config, backfill=True))


def list_hourly_sample_times(project="lab"):
    """Excludes the daily snapshots, which are not on the hour."""
    now = datetime.now(UTC)
    times = InventoryAnalysis(fleet.load().settings, now).samples.list_sample_times(
        SampleScope(project, NODE, None), now - timedelta(days=9)
    )
    return list(filter(is_on_the_hour, map(from_unix_time, times)))


def is_on_the_hour(time):
    return not time.minute and not time.second


def count_sample_intervals():
    return Counter(later - earlier for earlier, later in pairwise(list_hourly_sample_times()))


def list_hourly_requests(asset_server):
    return [request for request in asset_server.requests if is_on_the_hour(request.read_time)]


def test_backfill_stores_daily_snapshots_then_samples_newest_first(asset_server):
    stored = run_backfill()
    days = [result for result in stored if not result.snapshot.coverage.series]
    assert stored[: len(days)] == days
    assert len({result.snapshot.coverage.time.date() for result in days}) == len(days) >= 35
    assert asset_server.requests[0].read_time > datetime.now(UTC) - timedelta(days=35)
    requested_times = [request.read_time for request in asset_server.requests[len(days) :]]
    assert requested_times == list_hourly_sample_times()[::-1]
    assert requested_times[-1] <= get_latest_read_time() - timedelta(days=3)
    assert set(count_sample_intervals()) == {HOUR}
    assert "minute left" in format_capture_result(stored[len(days)])

    full_day = stored[len(days) + 1].snapshot
    assert (len(full_day.coverage.series), full_day.assets.num_rows) == (24, 2)
    migration = fleet.load()
    assert migration.share["time"].nunique() == len(days)
    assert migration.usage.query("scheduler == 'Ray'")["chip_hours"].iloc[-2] == 32


def test_backfill_repeats_last_day_of_samples_and_later_read_wins(asset_server):
    run_backfill()
    cutoff = get_latest_read_time() - timedelta(days=1)
    asset_server.requests.clear()
    asset_server.assets["projects/lab"] = [build_node("late", build_ray_labels())]
    run_backfill()
    assert min(request.read_time for request in asset_server.requests) > cutoff
    # The latest read time trails the clock, so just after the hour the last day has 23 samples.
    provisional = {time for time in list_hourly_sample_times() if time > datetime.now(UTC) - timedelta(days=1)}
    assert len(provisional) in (23, 24)
    assert provisional <= {request.read_time for request in list_hourly_requests(asset_server)}
    assert set(count_sample_intervals()) == {HOUR}
    samples = InventoryAnalysis(fleet.load().settings, datetime.now(UTC)).samples
    assert {row.name for row in samples.list_observations(cutoff)} == {"late"}
    assert list(fleet.load().nodes["name"]) == ["late"]
    assert list(fleet.load().share.query("scheduler == 'Ray'")["node_share"])[-3:] == [0, 1, 1]


def test_backfill_resumes_after_failed_daily_snapshot(asset_server):
    asset_server.fault = lambda request: (StatusCode.INTERNAL, "down") if len(asset_server.requests) == 11 else None
    with pytest.raises(fleet.FleetError, match="down"):
        run_backfill()
    assert len(list(Path("data/snapshots").iterdir())) == 10
    run_backfill()
    assert len({request.read_time for request in asset_server.requests}) == len(asset_server.requests) - 1


def test_sample_failing_on_later_page_is_a_gap_until_next_run(asset_server):
    yesterday = get_latest_read_time().replace(hour=16, minute=0, second=0) - timedelta(days=1)
    failing = {yesterday + HOUR * hours for hours in range(4)}
    asset_server.page_size = 1
    asset_server.fault = lambda request: (
        (StatusCode.INTERNAL, "down") if request.read_time in failing and request.page_token else None
    )
    with pytest.raises(fleet.FleetError, match=r"4 of 7\d samples could not be read.*down"):
        run_backfill()
    assert count_sample_intervals()[5 * HOUR] == 1
    day = fleet.load().usage.query("scheduler == 'Ray'").iloc[-2]
    assert (day["chip_hours"], day["hours_covered"], day["complete"]) == (16, 20, False)

    asset_server.fault = lambda request: None
    asset_server.requests.clear()
    run_backfill()
    requested_times = {request.read_time for request in asset_server.requests}
    assert failing <= requested_times
    assert min(requested_times - failing) > get_latest_read_time() - timedelta(days=1)
    assert set(count_sample_intervals()) == {HOUR}


def test_denied_scope_is_requested_once_and_others_are_sampled(asset_server):
    write_config("'lab', 'locked'")
    is_denied = lambda request: request.parent == "projects/locked" and is_on_the_hour(request.read_time)  # noqa: E731
    asset_server.fault = lambda request: (StatusCode.PERMISSION_DENIED, "no") if is_denied(request) else None
    with pytest.raises(fleet.FleetError, match="Permission denied on projects/locked"):
        run_backfill()
    assert len(list(filter(is_denied, asset_server.requests))) == 1
    assert (set(count_sample_intervals()), list_hourly_sample_times("locked")) == ({HOUR}, [])


def test_keyboard_interrupt_keeps_completed_samples(asset_server, monkeypatch):
    list_at = AssetInventoryClient.list_assets_at

    def interrupt(*arguments):
        if len(list_hourly_requests(asset_server)) == 30:
            raise KeyboardInterrupt
        return list_at(*arguments)

    monkeypatch.setattr(AssetInventoryClient, "list_assets_at", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_backfill()
    assert len(list_hourly_sample_times()) == 30


def test_sigkill_loses_at_most_the_current_day(asset_server):
    process = subprocess.Popen([FLEET_EXECUTABLE, *BACKFILL], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    asset_server.fault = lambda request: process.kill() if len(list_hourly_requests(asset_server)) == 60 else None
    assert process.wait() < 0
    stored_times = list_hourly_sample_times()
    assert len(stored_times) >= 60 - 24
    asset_server.fault = lambda request: None
    asset_server.requests.clear()
    run_fleet(*BACKFILL)
    final_times = {time for time in stored_times if time < get_latest_read_time() - timedelta(days=1)}
    assert final_times.isdisjoint(request.read_time for request in asset_server.requests)
    assert set(count_sample_intervals()) == {HOUR}


def test_concurrent_backfills_neither_lose_nor_duplicate_samples():
    processes = [subprocess.Popen([FLEET_EXECUTABLE, *BACKFILL], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert set(count_sample_intervals()) == {HOUR}
    assert fleet.load().usage["peak_nodes"].max() == 1


@pytest.mark.parametrize("scope", ["projects/lab", "folders/9"])
def test_backfill_distinguishes_idle_cluster_from_periodic_job(asset_server, repo, scope):
    repo.commit({"alpha.yaml": build_ray_config(), "quiet.yaml": build_ray_config("quiet", zone="us-east5-a")})
    write_config(f"'{scope}'", f"code = {{repo = '{repo.path}', targets = 'ray'}}")
    asset_server.assets["folders/9"] = asset_server.assets["projects/lab"]
    run_fleet(*BACKFILL)
    answers = map_columns(fleet.load().verdict, "subject", "answer")
    assert (answers["alpha"], answers["quiet"]) == ("no", "yes")


def test_entire_folder_is_sampled(asset_server):
    write_config("'folders/9'")
    asset_server.assets["folders/9"] = [build_node("b", IRIS_LABELS)]
    run_backfill()
    assert set(count_sample_intervals()) == {HOUR}


def test_capture_without_backfill_stores_one_snapshot():
    [stored] = capture_live(fleet.load().settings.config)
    assert stored.path.is_file()
