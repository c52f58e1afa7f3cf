import random

import pytest

import fleet
from fleet.cloud.machines import MachineKind, count_chips, format_topology_name
from fleet.clusters.observed import UnknownChipCount
from fleet.clusters.verdict import (
    ClusterFileUnreadable,
    ClusterNotVerifiedIdle,
    ClusterRunning,
    ClustersActive,
    TemplatesUnobservable,
)
from fleet.frames import list_records
from fleet.status.actions.cloud import ClusterOverMaximum
from tests.support.cloud import (
    IRIS_LABELS,
    ZONE,
    build_instance,
    build_node,
    build_ray_config,
    build_ray_labels,
    save_listing,
    store_listing,
)
from tests.support.clusters import build_launcher_config
from tests.support.commands import map_columns
from tests.support.rows import get_rows
from tests.support.verdicts import get_verdicts, list_action_reasons, list_gap_reasons


@pytest.mark.parametrize(
    ("name", "labels", "attribution"),
    [
        ("x", build_ray_labels("eu-west4-a"), ["Ray", "label", "eu-west4-a", "tpu_worker", False]),
        ("ray-eu-west4-a-worker-0a1b2c3d-tpu", None, ["Ray", "name", "eu-west4-a", None, False]),
        ("ray-worker-manual-66nw3n5u", None, ["Ray", "name", None, None, False]),
        ("x", {"iris-marin-dev-managed": "true"}, ["Iris", "label", "marin-dev", None, False]),
        ("x", {"marin-managed": "true", "marin-scale-group": "g"}, ["Iris", "label", "marin", "g", False]),
        ("tpu-ci-1", {"tpu-ci-managed": "true"}, ["Unattributed", None, None, None, False]),
        ("ray-tracing", None, ["Unattributed", None, None, None, False]),
        ("x", build_ray_labels() | IRIS_LABELS, ["Ray", "label", "alpha", "tpu_worker", True]),
        ("ray-worker-manual-1", IRIS_LABELS, ["Iris", "label", "main", f"tpu_v4_8-{ZONE}", True]),
    ],
)
def test_attribution_prefers_labels_over_names(name, labels, attribution):
    [row] = list_records(fleet.load(inventory=save_listing([build_node(name, labels)])).nodes)
    assert [row[key] for key in ("scheduler", "matched_by", "cluster", "pool", "disputed")] == attribution


def test_slice_size_is_cores_or_chips_by_generation():
    sizes = {"v4-2048": 1024, "v5p-8": 4, "v3-8": 4, "v5litepod-16": 16, "v6e-128": 128, "v7x-8": 4, "v9-8": None}
    assert {name: count_chips(name) for name in sizes} == sizes
    assert (format_topology_name("V5P", "2x2x1"), format_topology_name("V5LITE_POD", "4x4")) == (
        "v5p-8",
        "v5litepod-16",
    )


def test_share_counts_ready_slices_and_preserves_unknown_sizes():
    nodes = [
        build_node("a", build_ray_labels(), size="v4-2048"),
        build_node("b", IRIS_LABELS),
        build_node("c", IRIS_LABELS),
        build_node("u", size=None),
    ]
    others = [
        build_node("p", build_ray_labels(), "PREEMPTED"),
        build_node("d", build_ray_labels(), "DELETING"),
        build_instance("gke", machine="g2-standard-4"),
    ]
    migration = fleet.load(inventory=save_listing(nodes + others))
    old, _, unattributed = list_records(migration.share)
    assert (old["nodes"], old["node_share"], old["node_share_max"], old["chip_share"]) == (1, 0.25, 0.5, 1024 / 1032)
    assert (unattributed["chips"], unattributed["chip_share"], old["chip_share_max"]) == (None, None, None)
    assert list_gap_reasons(migration, "unsized") == [UnknownChipCount(1)]
    assert [(gap.kind, gap.machines) for gap in list_gap_reasons(migration, "not_in_share")] == [
        (MachineKind.GPU_VM, 1)
    ]
    assert map_columns(migration.share_by("zone"), "scheduler", "node_share") == {
        "Iris": 0.5,
        "Ray": 0.25,
        "Unattributed": 0.25,
    }


def test_reused_node_name_is_counted_with_each_days_attributes():
    rng = random.Random(7)
    field_choices = (
        [None, build_ray_labels(), build_ray_labels("beta"), IRIS_LABELS],
        ["READY", "READY", "STOPPED"],
        ["v4-8", "v4-64", None],
    )
    days = [[build_node(f"n{number}", *map(rng.choice, field_choices)) for number in range(12)] for _ in range(12)]
    columns = ["scheduler", "nodes", "chips"]
    single_day_rows = [
        row for assets in days for row in list_records(fleet.load(inventory=save_listing(assets)).share[columns])
    ]
    for day, assets in enumerate(days, 1):
        store_listing(f"2026-03-{day:02}", assets)
    assert list_records(fleet.load(data_dir="data/snapshots", as_of="2026-03-12").share[columns]) == single_day_rows


def test_capacity_history_skips_templates_and_is_unknown_for_malformed_file(repo):
    repo.commit(
        {
            "a.yaml": build_ray_config(min_workers=3),
            "t.yaml": build_ray_config("{{NAME}}", min_workers=9),
            "other.yaml": "{",
        }
    )
    repo.commit({"a.yaml": build_ray_config(min_workers=3) + "# a comment"})
    repo.commit({"a.yaml": build_ray_config(min_workers=1)})
    repo.commit({"a.yaml": build_ray_config(min_workers="many")})
    migration = repo.load_migration()
    assert [row["floor"] for row in list_records(migration.capacity)] == [3, 1, None]
    assert "`min_workers` is `many`" in migration.unread["reason"][0]
    assert migration.pools["observed"].isna().all()


def test_pools_are_joined_to_running_nodes_and_mismatches_are_flagged(repo):
    uncapped_pool = "  twin: {node_config: {acceleratorType: v4-8}}"
    group = f"zones: [{ZONE}], accelerator_variant: v4-8, max_slices: 8"
    iris = f"platform: {{label_prefix: main}}\nscale_groups: {{tpu_v4_8: {{{group}}}}}"
    files = {
        "a.yaml": build_ray_config(min_workers=1, max_workers=1, extra_yaml=uncapped_pool),
        "b.yaml": build_ray_config("beta"),
        "iris.yaml": iris,
    }
    repo.commit(files | {"c.yaml": build_ray_config("gamma"), "d.yaml": build_ray_config("delta")})
    stage = '[[stages]]\nid=1\ntitle="t"\nchecks=[{paths_gone=["a.yaml", "d.yaml"]}]'
    repo.commit({"b.yaml": None}, author="remover")
    running = [
        build_node("1", build_ray_labels()),
        build_node("2", build_ray_labels()),
        build_node("3", build_ray_labels("beta")),
        build_node("4", IRIS_LABELS),
    ]
    store_listing(str(repo.day), [*running, build_instance("ray-gamma-head-0a1b2c3d-compute")])
    migration = repo.load_migration(stage)
    assert list(migration.pools["observed"]) == [2, 0, 0, 0, 1]
    flags = map_columns(migration.actions, "kind", "subject")
    assert [flags[kind] for kind in ("over_cap", "uncapped", "floor", "no_cluster_file")] == ["alpha"] * 3 + ["beta"]
    conditions = {"alpha": "running", "beta": "running", "gamma": "head only", "delta": "nothing running"}
    assert map_columns(migration.clusters, "cluster", "condition") == conditions
    blockers = {"a.yaml": (ClusterRunning("alpha"),), "d.yaml": (ClusterNotVerifiedIdle("delta"),)}
    assert {row.path: row.held_by for row in get_rows(migration, "deletions")} == blockers


def test_unlabelled_workers_count_toward_cluster_maximum_but_no_pool(repo):
    repo.commit({"a.yaml": build_ray_config(max_workers=1, zone=f"[us-east5-a, {ZONE}]")})
    store_listing(str(repo.day), [build_node(f"ray-alpha-worker-{number}-tpu") for number in range(3)])
    migration = repo.load_migration()
    assert migration.pools["observed"].isna().all()
    assert list_action_reasons(migration, "over_cap") == [ClusterOverMaximum(running=3, cap=1)]
    assert migration.clusters["zone"][0] == f"{ZONE}, us-east5-a"


def test_pool_limits_sum_across_files_in_utilization_and_capacity(repo):
    repo.commit(
        {
            "a.yaml": build_ray_config(min_workers=1, max_workers=4),
            "b.yaml": build_ray_config(min_workers=2, max_workers=5),
        }
    )
    store_listing(str(repo.day), [build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)])
    migration = repo.load_migration()
    limits = migration.pool_use.query("scheduler == 'Ray'")[["floor", "cap"]].values.tolist()
    assert limits == migration.capacity[["floor", "cap"]].values.tolist() == [[3, 9]]


def test_known_rule_selects_by_accelerator_and_its_pool_has_a_row(repo):
    repo.commit({"a.yaml": build_ray_config()})
    store_listing(str(repo.day), [build_node("ray-worker-manual-1", size="v4-2048"), build_node("ray-worker-manual-2")])
    rule = "[[cloud.known]]\nnames = '*-manual-*'\naccelerators = 'v4-2048'\ncluster = 'alpha'\npool = 'manual'"
    migration = repo.load_migration(rule)
    assert [row.cluster for row in get_rows(migration, "nodes")] == ["alpha", None]
    pool = get_rows(migration, "pools")[-1]
    assert (pool.pool, pool.accelerator, pool.observed, pool.by_hand, pool.cap) == ("manual", "v4-2048", 1, 1, None)


def test_same_edit_to_several_files_is_one_action(repo):
    twin = "  twin: {node_config: {acceleratorType: v4-8}}"
    repo.commit({f"{name}.yaml": build_ray_config(name, extra_yaml=twin) for name in "abcdefgh"})
    [action] = [row for row in get_rows(repo.load_migration(), "actions") if row.kind == "uncapped"]
    assert action.subject == "a, b and 6 more"


def test_cluster_with_a_minimum_is_not_idle_whether_or_not_it_runs(repo):
    repo.commit({f"{name}.yaml": build_ray_config(name, min_workers=1) for name in ("alpha", "beta")})
    assert ClustersActive(("alpha", "beta"), 2) in get_verdicts(repo, day=str(repo.day))["Ray"]
    store_listing(str(repo.day), [build_node("r", build_ray_labels())])
    assert ClustersActive(("alpha", "beta"), 2) in get_verdicts(repo, day=str(repo.day))["Ray"]


@pytest.mark.parametrize("name", ["pools", "clusters"])
def test_unreadable_cluster_file_is_a_caveat_of_its_frames(repo, name):
    repo.commit({"a.yaml": build_ray_config()})
    assert repo.load_migration().list_caveats(name) == []
    repo.commit({"b.yaml": build_ray_config("beta") + "  ]"})
    [caveat] = repo.load_migration().list_caveats(name)
    assert str(ClusterFileUnreadable("b.yaml")) in caveat


@pytest.mark.parametrize(("project", "is_unobservable"), [("lab", False), ("elsewhere", True)])
def test_template_for_the_project_of_a_cluster_file_is_not_an_unseen_cluster(repo, project, is_unobservable):
    template = build_launcher_config("{{NAME}}", f"type: gcp, project_id: {project}")
    repo.commit({"a.yaml": build_launcher_config(), "template.yaml": template})
    assert (TemplatesUnobservable(("template.yaml",)) in get_verdicts(repo)["Ray"]) == is_unobservable


def test_iris_backends_are_read_and_a_quota_pool_counts_once_per_zone(repo):
    group = "      {}: {{zones: [a, b], accelerator_variant: {}, max_slices: {}, quota_pool: shared}}\n"
    backends = "backends:\n  tpu:\n    scale_groups:\n" + group.format("s", "v4-8", 8) + group.format("l", "v4-32", 1)
    pools = "tpu_pools: {p: {family: v6e, zones: [a], sizes: {4: {max_slices: 4}, 16: {max_slices: 1}}}}"
    repo.commit({"backends.yaml": backends, "pools.yaml": pools, "other.yaml": "backends: [scale_groups]"})
    [row] = get_rows(repo.load_migration(), "capacity")
    assert (row.cap, row.cap_chips) == (None, 2 * 32 + 16)


def test_clusters_over_their_maximum_share_one_action(repo):
    repo.commit({f"{name}.yaml": build_ray_config(name, max_workers=0) for name in "ab"})
    store_listing(str(repo.day), [build_node(name, build_ray_labels(name)) for name in "ab"])
    [action] = [row for row in get_rows(repo.load_migration(), "actions") if row.kind == "over_cap"]
    assert (action.subject, len(action.evidence.names)) == ("a, b", 2)
