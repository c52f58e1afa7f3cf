import random
import re
import statistics
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest

import fleet
from fleet import charts
from fleet.cloud.assets import QUEUED_RESOURCE
from fleet.cloud.machines import MACHINE_ASSET_TYPES, Machine, MachineEncoder
from fleet.cloud.snapshots import StateInterval, build_series
from fleet.cloud.sources.records import convert_record
from fleet.cloud.summaries import extract_observations
from fleet.config.cloud import CloudConfig
from fleet.utilization.coverage import NoCompleteSample
from fleet.utilization.usage import NoHighFrequencySamples
from fleet.utils.reasons import MissingDataError
from tests.support.cloud import (
    IRIS_LABELS,
    build_instance,
    build_node,
    build_ray_config,
    build_ray_labels,
    store_listing,
)
from tests.support.commands import map_columns
from tests.support.lifetimes import Lifetime, build_april_time, list_sample_times, store_lifetime_samples
from tests.support.rows import get_rows

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

KEYS = ["day", "scheduler", "cluster", "pool"]


def load_migration(day, **options):
    return fleet.load(data_dir="data/snapshots", as_of=f"2026-04-{day:02}", **options)


def build_afternoon_lifetimes(days, size="v4-8", count=1):
    return [
        Lifetime(
            build_node(f"job-{day}-{number}", build_ray_labels(), size=size),
            build_april_time(day, 15),
            build_april_time(day, 23),
        )
        for day in days
        for number in range(count)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_usage_matches_groupby_over_all_samples(seed):
    rng = random.Random(seed)
    interval = rng.choice([5, 10, 30])
    grid = list_sample_times(interval, build_april_time(1), build_april_time(4))
    gap_index = rng.randrange(len(grid))
    times = [time for time in [*grid[:gap_index], *grid[gap_index + 15 :]] if rng.random() > 0.05]
    pools = [("Ray", "alpha", "small"), ("Ray", "alpha", "big"), ("Ray", "beta", "small")]
    lifetimes, rows = {"lab": [], "second": []}, []
    for number in range(40):
        pool, chips, project = rng.choice(pools), rng.choice([4, 16]), rng.choice(list(lifetimes))
        location = {"zone": rng.choice(["us-a1-a", "us-b1-b"]), "project": project, "number": str(len(project))}
        start = build_april_time(1, minute=rng.randrange(-300, 4300))
        ready = start + timedelta(minutes=rng.randrange(20))
        end = ready + timedelta(minutes=rng.randrange(1500))
        states = [("CREATING", start, ready), ("READY", ready, end), ("PREEMPTED", end, end + timedelta(hours=1))]
        for state, *span in states:
            lifetimes[project].append(
                Lifetime(
                    build_node(f"n{number}", build_ray_labels(*pool[1:]), state, f"v6e-{chips}", **location), *span
                )
            )
        rows += [(build_april_time(time.day), *pool, time, chips) for time in times if ready <= time < end]
    for project, project_lifetimes in lifetimes.items():
        # Simulates two concurrent backfills whose samples partly overlap.
        runs = {time: rng.choice(["first", "second", "both"]) for time in times}
        store_lifetime_samples(
            project_lifetimes, [time for time in times if runs[time] != "first"], f"projects/{project}"
        )
        store_lifetime_samples(
            project_lifetimes, [time for time in times if runs[time] != "second"], f"projects/{project}"
        )
    samples = pd.DataFrame(rows, columns=[*KEYS, "time", "chips"])

    for _ in ("cold", "warm"):
        usage = load_migration(3).usage
        used = usage[usage["peak_nodes"] > 0].set_index(KEYS)
        assert used["chip_hours"].to_dict() == pytest.approx(
            (samples.groupby(KEYS)["chips"].sum() * interval / 60).to_dict()
        )
        assert used["peak_nodes"].to_dict() == samples.groupby([*KEYS, "time"]).size().groupby(KEYS).max().to_dict()
        assert set(usage["step_minutes"]) == {interval}
        for row in usage.itertuples():
            assert row.hours_covered == pytest.approx(sum(time.day == row.day.day for time in times) * interval / 60)
    assert load_migration(3).chip_hours["chip_hours"].sum() == pytest.approx(usage["chip_hours"].sum())


@pytest.mark.parametrize("seed", range(5))
def test_batch_attribution_matches_per_row_attribution(seed):
    rng = random.Random(seed)
    rules = [
        {"names": "ci-*", "except_names": "*-7", "unrelated": "CI"},
        {"names": ["*-manual-*", "a b+(é)-*"], "cluster": "big"},
        {"labels": "team=x*", "zones": "us-*", "unrelated": "X"},
    ]
    cloud = CloudConfig.model_validate({"known": rules, "new": {"names": "iris-{cluster}-*-x"}})
    stems = ["ci", "ray-a-worker", "ray-b-worker", "ray-a-head", "ray-worker-manual", "iris-controller", "iris-p", "z"]
    labels = [
        {},
        IRIS_LABELS,
        IRIS_LABELS | {"iris-main-manual": "true"},
        build_ray_labels(),
        build_ray_labels(pool="big"),
        {"team": "x1"},
        {"team": "y"},
    ]
    others = {
        "project": ["lab", "second"],
        "location": ["us-a1-a", "eu-a1-a"],
        "state": ["READY", None],
        "gpu": [None, "nvidia-l4"],
        "gpu_count": [None, 2],
        "provisioning": [None, "SPOT"],
        "requested_slices": [None, 2],
        "truncated": [None, True],
    }

    def generate_name():
        return f"{rng.choice([*stems, 'a b+(é)'])}-{rng.randrange(9)}{rng.choice(['', '-tpu', '-x'])}"

    def generate_asset(number):
        own_labels = rng.choice(labels) | {"iris-main-slice-id": str(number)}
        asset = convert_record(rng.choice([build_instance, build_node])(generate_name(), own_labels))
        if rng.random() < 0.2:
            asset = asset._replace(type=QUEUED_RESOURCE, requested_name=generate_name())
        field = rng.choice(list(others))
        return asset._replace(**{field: rng.choice(others[field])})

    assets = list(map(generate_asset, range(1500)))
    series = [
        build_series("projects/lab", MACHINE_ASSET_TYPES, [0], [StateInterval(asset, 0, 0) for asset in part])
        for part in (assets[:700], [], assets[700:])
    ]
    attributed = [
        (row.name, row.machine) for part in extract_observations(series, MachineEncoder(cloud)) for row in part
    ]
    assert Counter(attributed) == Counter((asset.short_name, Machine.from_asset(asset, cloud)) for asset in assets)


def test_usage_distinguishes_unsampled_idle_and_estimated_days():
    store_listing("2026-04-01", [build_node("a", build_ray_labels())])
    store_lifetime_samples(
        build_afternoon_lifetimes([3, 5]), list_sample_times(5, build_april_time(3), build_april_time(5, 16))
    )
    usage = load_migration(5).usage
    assert usage["day"].dt.day.tolist() == [1, 3, 4, 5]
    assert usage[["chip_hours", "step_minutes", "hours_covered", "estimate", "complete"]].values.tolist() == [
        [96, 1440, 24, True, True],
        [32, 5, 24, False, True],
        [0, 5, 24, False, True],
        [4, 5, 16, False, False],
    ]
    assert len(load_migration(5).share["time"].unique()) == 1


def test_truncated_snapshot_covers_no_hours_in_its_zone():
    node = build_node("a", build_ray_labels())
    store_listing("2026-04-01", [node])
    store_listing("2026-04-02", [node, build_node("b") | {"assetExceptions": [{"exceptionType": "TRUNCATION"}]}])
    assert load_migration(2).usage["day"].dt.day.tolist() == [1]


def test_new_samples_invalidate_cached_day():
    store_lifetime_samples(
        build_afternoon_lifetimes([3]), list_sample_times(5, build_april_time(3), build_april_time(3, 16))
    )
    assert load_migration(5).usage["chip_hours"].tolist() == [4]
    store_lifetime_samples(
        build_afternoon_lifetimes([3]), list_sample_times(5, build_april_time(3, 16), build_april_time(4))
    )
    assert load_migration(5).usage["chip_hours"].tolist() == [32]


def test_usage_is_unknown_without_complete_sample():
    store_listing("2026-04-01", [build_node("a", build_ray_labels())], complete=False)
    with pytest.raises(MissingDataError, check=lambda error: isinstance(error.reason, NoCompleteSample)):
        get_rows(load_migration(1), "usage")
    assert load_migration(1).machines[["name", "estimate"]].values.tolist() == [["a", True]]
    store_listing("2026-04-02", [build_node("a", build_ray_labels())])
    with pytest.raises(MissingDataError, check=lambda error: isinstance(error.reason, NoHighFrequencySamples)):
        get_rows(load_migration(2), "week_hours")


def test_usage_counts_gpus_excludes_cpu_head_and_tracks_unknown_sizes():
    gpus = build_instance("gpu", build_ray_labels(pool="gpus"), "a3-highgpu-8g")
    store_listing(
        "2026-04-01",
        [
            gpus,
            build_instance("ray-alpha-head-1"),
            build_instance("web"),
            build_node("a", build_ray_labels(), size=None),
        ],
    )
    migration = load_migration(1)
    usage = migration.usage.fillna({"chip_hours": -1})
    assert usage[["pool", "chip_hours", "other_chip_hours", "unsized_hours"]].values.tolist() == [
        ["gpus", -1, 192, 0],
        ["tpu_worker", -1, 0, 24],
    ]
    assert map_columns(migration.machines, "name", "kind") == {
        "gpu": "gpu_vm",
        "ray-alpha-head-1": "head",
        "a": "tpu_slice",
    }
    assert "machine-hours" in charts.chip_hours_over_time(migration.chip_hours, CloudConfig()).layout.title.text


def test_manual_slice_counts_as_usage_but_not_toward_suggested_maximum():
    store_listing(
        "2026-04-01", [build_node("a", IRIS_LABELS), build_node("b", IRIS_LABELS | {"iris-main-manual": "true"})]
    )
    assert (load_migration(1).usage["peak_nodes"].tolist(), load_migration(1).pool_use["suggested_cap"].tolist()) == (
        [2],
        [1],
    )


def test_machine_is_one_row_across_days_and_states():
    lifetimes = [
        Lifetime(build_node("a", build_ray_labels()), build_april_time(1, 22), build_april_time(2, 3)),
        Lifetime(build_node("a", build_ray_labels(), "PREEMPTED"), build_april_time(2, 3), build_april_time(2, 4)),
    ]
    store_lifetime_samples(lifetimes, list_sample_times(5, build_april_time(1), build_april_time(3)))
    [row] = load_migration(2).machines.itertuples()
    assert (row.first_seen, row.last_seen, row.state, row.chips) == (
        build_april_time(1, 22),
        build_april_time(2, 3, 55),
        "PREEMPTED",
        4,
    )


def test_lifetimes_and_preemptions_exclude_unobserved_transitions():
    lifetimes = [
        Lifetime(build_node("forever", build_ray_labels()), build_april_time(1), build_april_time(9)),
        Lifetime(build_node("long-dead", build_ray_labels(), "PREEMPTED"), build_april_time(1), build_april_time(9)),
        Lifetime(build_node("reused", build_ray_labels()), build_april_time(1, 23), build_april_time(2, 1)),
        Lifetime(build_node("reused", build_ray_labels()), build_april_time(2, 5), build_april_time(2, 9)),
        Lifetime(build_node("lost", build_ray_labels()), build_april_time(2, 2), build_april_time(2, 8)),
        Lifetime(build_node("lost", build_ray_labels(), "PREEMPTED"), build_april_time(2, 8), build_april_time(9)),
    ]
    store_lifetime_samples(lifetimes, list_sample_times(5, build_april_time(1), build_april_time(4)))
    migration = load_migration(3)
    assert migration.lifetimes[["machines", "median_hours", "longest_hours", "untimed"]].values.tolist() == [
        [3, 4, 6, 1]
    ]
    assert migration.preemptions[["machines", "preempted", "node_hours"]].values.tolist() == [[4, 1, 84]]


@pytest.mark.parametrize("seed", range(6))
def test_lifetimes_match_naive_scan_of_samples(seed):
    rng = random.Random(seed)
    times = list_sample_times(60, build_april_time(1), build_april_time(4))
    lifetimes, hours, run_count, preempted = [], [], 0, 0
    for name in "abcdefgh":
        states = [state for state in rng.choices(["READY", "PREEMPTED", None], k=72) for _ in range(seed + 1)][:72]
        observations = [(time, state) for time, state in zip(times, states, strict=True) if state]
        lifetimes += [
            Lifetime(build_node(name, build_ray_labels(), state), time, time + timedelta(hours=1))
            for time, state in observations
        ]
        letters = "".join(state[0] if state else "-" for state in states)
        hours += map(len, re.findall(r"(?<=[^R])R+(?=[^R])", letters))
        is_first_observed_preempted = "R" not in letters and "-P" in letters
        run_count += len(re.findall("R+", letters)) + is_first_observed_preempted
        preempted += len(re.findall("R-*P", letters)) + is_first_observed_preempted
    # Samples 30 to 49 are stored twice.
    store_lifetime_samples(lifetimes, times[:50])
    store_lifetime_samples(lifetimes, times[30:])
    migration = load_migration(3)
    timed = migration.lifetimes[["machines", "median_hours", "longest_hours"]]
    assert timed.values.tolist() == [[len(hours), statistics.median(hours), max(hours)]]
    assert migration.preemptions[["machines", "preempted"]].values.tolist() == [[run_count, preempted]]


def test_week_hours_distinguish_idle_from_unsampled():
    store_lifetime_samples(
        build_afternoon_lifetimes([6], count=2), list_sample_times(5, build_april_time(6), build_april_time(7, 12))
    )
    migration = load_migration(7)
    hours = migration.week_hours.set_index(["weekday", "hour"])["mean_nodes"]
    assert hours["Monday"].tolist() == [0] * 15 + [2] * 8 + [0]
    assert hours.notna().sum() == 36
    title = charts.week_hours(migration.week_hours, CloudConfig()).layout.title.text
    assert title == "Ray ran in 8 of the 36 sampled hours of the week; most on Monday at 15:00"


@pytest.fixture
def limited_migration(repo):
    """One permanent node and three more each afternoon. From 2026-04-05 the minimum is 0 and the maximum is 2."""
    others = {"aws.yaml": build_ray_config("far").replace("type: gcp", "type: aws")}
    others["idle.yaml"] = build_ray_config("idle").replace("type: gcp", "type: gcp, project_id: lab")
    repo.commit({"alpha.yaml": build_ray_config(min_workers=1, max_workers=10)} | others, on="2026-03-20")
    repo.commit({"alpha.yaml": build_ray_config(min_workers=0, max_workers=2)}, on="2026-04-05")
    warm = Lifetime(build_node("warm", build_ray_labels()), build_april_time(1), build_april_time(5))
    lifetimes = [warm, *build_afternoon_lifetimes(range(1, 5), count=3), *build_afternoon_lifetimes([6, 7], count=2)]
    store_lifetime_samples(lifetimes, list_sample_times(5, build_april_time(1), build_april_time(9)))
    Path("fleet.toml").write_text('started = 2026-03-25\n[code]\ntargets = "ray"')
    return load_migration(8, repo=repo.path)


def test_pool_usage_is_compared_with_limits_in_effect(limited_migration):
    pools = limited_migration.pool_use.set_index("cluster")
    columns = ["peak", "typical", "floor", "cap", "hours_at_cap", "hours_at_floor", "suggested_cap", "hours_covered"]
    assert pools.loc["alpha", columns].tolist() == [4, 1, 0, 2, 16, 64, 4, 192]
    assert pools.loc["idle", ["peak", "suggested_cap"]].tolist() == [0, 0]
    assert pools.loc["far", ["peak", "suggested_cap"]].isna().all()


def test_limit_change_is_measured_on_adjacent_days(limited_migration):
    [change] = limited_migration.limit_changes.itertuples()
    assert (change.floor_before, change.floor_after, change.cap_before, change.cap_after) == (1, 0, 10, 2)
    assert (change.mean_before, change.peak_before, change.hours_before) == (2, 4, 96)
    assert (change.mean_after, change.peak_after, change.hours_after) == (pytest.approx(32 / 72), 2, 72)


def test_unobservable_cluster_has_no_covered_hours(limited_migration):
    activity = limited_migration.activity.set_index("cluster")
    assert activity.loc["alpha", "last_ran"] == build_april_time(7, 22, 55)
    assert activity["hours_covered"].to_dict() == {"alpha": 48, "far": 0, "idle": 192}


def test_charts_state_result_and_sampling_interval(limited_migration):
    migration, cloud = limited_migration, CloudConfig()
    charts_by_title = {
        "Ray used 100% of chip-hours in the week to 2026-04-07, and Iris used 0%": charts.chip_hours_over_time(
            migration.chip_hours, cloud
        ),
        "Ray used most chip-hours in v4, since 2026-04-01": charts.chip_hours_by(
            migration.chip_hours, cloud, "generation"
        ),
        "Ray used 1 of 3 pools in four weeks; 1 reached the maximum": charts.pool_use(migration.pool_use, cloud),
        "1 of Ray's 3 clusters ran a worker in the last 7 days": charts.last_activity(migration.activity, cloud),
        "Ray v4-8 machines have a median lifetime of 8.0 hours": charts.lifetimes(migration.lifetimes, cloud),
        "Ray's pools that changed on 2026-04-05 went from 2.0 machines to 0.4": charts.limit_changes(
            migration.limit_changes, cloud
        ),
    }
    assert [chart.layout.title.text for chart in charts_by_title.values()] == list(charts_by_title)
    assert all("samples 5 minutes apart" in chart.layout.xaxis.title.text for chart in charts_by_title.values())
    assert charts.preemptions(migration.preemptions).layout.title.text.startswith("No sample")
    with pytest.raises(fleet.FleetError, match="Did you mean `zone`"):
        charts.chip_hours_by(migration.chip_hours, cloud, "zones")


def test_chart_of_unknown_frame_shows_reason():
    store_listing("2026-04-01", [build_node("a", build_ray_labels())], complete=False)
    migration = load_migration(1)
    frames = {"chip_hours_over_time": "chip_hours", "chip_hours_by": "chip_hours", "last_activity": "activity"}
    frames |= {name: name for name in ("pool_use", "limit_changes", "lifetimes", "week_hours")}
    for chart, frame in frames.items():
        assert "no complete sample" in getattr(charts, chart)(migration.frame(frame), CloudConfig()).layout.title.text
