import random
from collections import Counter
from datetime import timedelta

import pytest

import fleet
from fleet.cloud.capture import import_saved_listing
from fleet.config.file import Config
from tests.support.audit_logs import RAY_NODE, STOCKOUT, build_job, build_operation, store_records
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, save_listing, store_listing
from tests.support.samples import build_march_time as at
from tests.support.samples import list_sample_times_inclusive, store_samples

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

IRIS_NODE = build_node("b", IRIS_LABELS)


def load_migration():
    return fleet.load(data_dir="data/snapshots", as_of="2026-03-10")


def store_log(records):
    store_records(at(1), at(11), records)


def get_bounds(name=RAY_NODE):
    return tuple(load_migration().machines.set_index("name").loc[name, ["first_seen", "last_seen", "estimate"]])


def sum_chip_hours(scheduler="Ray"):
    hours = load_migration().chip_hours
    return {
        day.day: total
        for day, total in hours[hours["scheduler"] == scheduler].groupby("day")["chip_hours"].sum().items()
    }


@pytest.mark.parametrize("seed", range(6))
def test_chip_hours_equal_sum_of_lifetimes_with_and_without_samples(seed):
    rng, expected, records, jobs = random.Random(seed), Counter(), [], []
    for index in range(30):
        start = at(1) + timedelta(minutes=30 * rng.randrange(1, 380))
        steps = rng.randrange(1, 80)
        name, end = f"ray-alpha-worker-{index}-tpu", start + timedelta(minutes=30 * steps)
        records += build_job(start, end, name)
        # The inventory misses some jobs entirely.
        jobs += [(start, end, build_node(name, build_ray_labels()))] * (index % 3 > 0)
        for step in range(steps):
            expected[(start + timedelta(minutes=30 * step)).day] += 2
    rng.shuffle(records)
    store_records(at(1), at(6), records[:80])
    store_records(at(5), at(11), records[40:])
    times = list_sample_times_inclusive(30, at(7), at(10, 23, 30))
    store_samples(times, lambda time: [IRIS_NODE, *(node for start, end, node in jobs if start <= time < end)])
    assert sum_chip_hours() == sum_chip_hours() == expected  # The second call reads the cache.


def test_share_and_machines_reach_back_before_first_snapshot():
    store_log(build_job(at(2), at(4)))
    store_listing("2026-03-06", [IRIS_NODE])
    share = load_migration().share.query("scheduler == 'Ray'")
    assert list(share["node_share"]) == [0, 0.5, 0.5, 0, 0, 0]
    assert list(share["estimate"]) == list(~share["complete"]) == [True] * 5 + [False]
    assert get_bounds() == (at(2), at(4), False)
    assert sum_chip_hours() == {2: 96, 3: 96}


def test_share_is_not_estimated_while_one_project_has_no_log():
    store_log(build_job(at(2), at(4)))
    store_listing("2026-03-06", [IRIS_NODE, build_node("c", IRIS_LABELS, project="other", number="222")])
    assert not load_migration().share["estimate"].any()


def test_lifetime_without_end_is_bounded_by_next_sample_that_lacks_it():
    store_log(build_job(at(2), None))
    store_listing("2026-03-03", [build_node(RAY_NODE)])
    store_listing("2026-03-04", [])
    assert get_bounds() == (at(2), at(4, 12), True)
    assert sum_chip_hours() == {2: 96, 3: 96, 4: 48}
    assert load_migration().chip_hours["estimate"].all()


def test_delete_after_preemption_and_inventory_lag_do_not_extend_lifetime():
    preemption = build_operation("tpu.nodes.terminate", at(2, 10))
    store_log([*build_job(at(2), at(3)), *preemption])
    store_listing("2026-03-02", [build_node(RAY_NODE)])
    store_listing("2026-03-03", [])
    assert sum_chip_hours() == {2: 40}
    assert list(load_migration().preemptions["preempted"]) == [1]


def test_pool_is_not_reported_idle_while_its_cluster_has_unlabelled_machines():
    store_log([*build_job(at(2), at(3)), *build_job(at(4), at(5), "a", build_ray_labels())])
    usage = load_migration().usage.query("pool == 'tpu_worker'")
    assert dict(zip(usage["day"].dt.day[:3], usage["chip_hours"][:3], strict=True)) == {1: 0, 3: 0, 4: 96}


def test_frequent_snapshots_keep_each_run_of_a_reused_name():
    for minute in range(0, 60, 5):
        nodes = [build_node("a", build_ray_labels())] if minute in (5, 10, 15, 30) else []
        import_saved_listing(
            Config(), [save_listing([IRIS_NODE, *nodes])], at(2, 0, minute), ["projects/lab"], complete=True
        )
    [row] = load_migration().lifetimes.query("scheduler == 'Ray'").itertuples()
    assert (row.machines, row.longest_hours) == (2, 0.25)


def test_failed_create_is_not_a_machine():
    store_log(build_job(at(2), None, status=STOCKOUT))
    assert load_migration().machines.empty


@pytest.mark.parametrize(
    ("earlier_records", "expected_start"),
    [([], at(1)), (build_operation("CreateQueuedResource", at(3), "q", request={"nodeId": RAY_NODE}), at(3))],
    ids=["created before the log", "queued resource"],
)
def test_lifetime_without_start_is_an_estimate(earlier_records, expected_start):
    store_log([*earlier_records, *build_operation("DeleteNode", at(4))])
    assert get_bounds() == (expected_start, at(4), True)


def test_reused_name_takes_labels_only_from_its_own_lifetime():
    store_log(
        [
            *build_job(at(2), at(3), "b"),
            *build_job(at(4), at(5), "b"),
            *build_job(at(6), at(7), "b", build_ray_labels()),
        ]
    )
    store_listing("2026-03-02", [IRIS_NODE])
    assert list(load_migration().events["scheduler"]) == ["Iris"] * 2 + ["Unattributed"] * 2 + ["Ray"] * 2


def test_snapshots_between_samples_do_not_reduce_chip_hours():
    node = build_node("a", build_ray_labels(), size="v5p-8")
    store_samples(list_sample_times_inclusive(5, at(2), at(2, 23, 55)), lambda _: [node])
    store_samples(list_sample_times_inclusive(5, at(2, 0, 1), at(2, 23, 56)), lambda _: [node])
    assert sum_chip_hours() == {2: 96}
