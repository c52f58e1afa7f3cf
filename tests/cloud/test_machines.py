"""Machine classification, and the inclusion of every kind in limits, checks and share."""

import pytest

import fleet
from fleet.cloud.assets import INSTANCE, NODE
from fleet.frames import list_records
from fleet.status.actions.cloud import ClusterOverMaximum
from tests.support.cloud import (
    IRIS_LABELS,
    ZONE,
    build_instance,
    build_node,
    build_ray_config,
    build_ray_labels,
    merge_resource_data,
    save_listing,
    store_listing,
)
from tests.support.clusters import build_launcher_config
from tests.support.commands import map_columns
from tests.support.completed_migration import TODAY
from tests.support.verdicts import list_action_reasons

GPUS = "a3-highgpu-8g"


def build_gpu_instance(machine, gpu, count):
    gpus = [{"acceleratorType": f"zones/{ZONE}/acceleratorTypes/{gpu}", "acceleratorCount": count}]
    return merge_resource_data(build_instance("m", build_ray_labels(), machine), guestAccelerators=gpus)


def get_node_fields(record, *columns):
    [row] = list_records(fleet.load(inventory=save_listing([record])).nodes)
    return tuple(row[name] for name in columns)


def evaluate_check(repo, check):
    config = f"[[stages]]\nid = 1\ntitle = 'T'\nchecks = [{{ {check} }}]"
    return list_records(repo.load_migration(config, as_of=TODAY).checks)[0]["passed"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (build_node("m", size="v5p-64"), ("tpu_slice", "v5p-64", 32, "v5p")),
        (build_instance("m", machine="ct6e-standard-4t-tpu"), ("tpu_vm", "v6e-4", 4, "v6e")),
        (build_instance("m", machine="ct5p-hightpu-4t"), ("tpu_vm", "v5p-8", 4, "v5p")),
        (build_instance("m", machine="tpu7x-standard-4t"), ("tpu_vm", "tpu7x-8", 4, "tpu7x")),
        (build_instance("m", machine="a2-ultragpu-2g"), ("gpu_vm", "a100-80gb-2", 2, "a100-80gb")),
        (build_instance("m", machine="a4x-maxgpu-4g-metal"), ("gpu_vm", "gb300-4", 4, "gb300")),
        (build_instance("m", machine="g2-standard-32"), ("gpu_vm", "l4-1", 1, "l4")),
        (build_instance("m", machine="g2-standard-24"), ("gpu_vm", "l4-2", 2, "l4")),
        (build_instance("m", machine="g2-custom-4-19456"), ("gpu_vm", "l4-1", 1, "l4")),
        (build_instance("m", machine="g4-standard-6"), ("gpu_vm", "rtx-pro-6000-?", None, "rtx-pro-6000")),
        (build_gpu_instance("n1-standard-8", "nvidia-tesla-t4", 2), ("gpu_vm", "t4-2", 2, "t4")),
        (build_gpu_instance(GPUS, "nvidia-h100-80gb", 8), ("gpu_vm", "h100-8", 8, "h100")),
        (build_instance("m", build_ray_labels()), ("vm", None, 0, None)),
    ],
)
def test_machine_kind_accelerator_and_chips_are_derived(record, expected):
    assert get_node_fields(record, "kind", "accelerator", "chips", "generation") == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (merge_resource_data(build_node("m"), schedulingConfig={"preemptible": True}), "preemptible"),
        (merge_resource_data(build_node("m"), schedulingConfig={"reserved": True}), "reserved"),
        (
            merge_resource_data(build_instance("m", build_ray_labels()), scheduling={"provisioningModel": "SPOT"}),
            "preemptible",
        ),
        (
            merge_resource_data(build_instance("m", build_ray_labels()), scheduling={"provisioningModel": "STANDARD"}),
            "on_demand",
        ),
        (build_instance("m", build_ray_labels()), None),
    ],
)
def test_provisioning_model_is_derived(record, expected):
    assert get_node_fields(record, "provisioning") == (expected,)


PLAIN = [
    build_instance("c", build_ray_labels()),
    build_instance("d", IRIS_LABELS),
    build_instance("web"),
    build_instance("ray-alpha-head-1"),
]
WITH_GPUS = [
    *PLAIN,
    build_instance("g", build_ray_labels(), GPUS),
    *(build_instance(f"h{n}", IRIS_LABELS, GPUS) for n in range(3)),
]
WITH_TPUS = [*WITH_GPUS, build_node("t", IRIS_LABELS), build_instance("v", build_ray_labels(), "ct6e-standard-4t")]


@pytest.mark.parametrize(
    ("assets", "config", "unit", "ray_count", "total_count"),
    [
        (PLAIN, "", "machines", 1, 2),
        (WITH_GPUS, "", "GPU VMs", 1, 4),
        (WITH_TPUS, "", "TPU nodes", 1, 2),
        (WITH_TPUS, "cloud.share_of = 'GPU'", "GPU VMs", 1, 4),
        (WITH_TPUS, "cloud.share_of = 'all'", "machines", 3, 8),
    ],
)
def test_share_unit_follows_machine_kinds_present(repo, assets, config, unit, ray_count, total_count):
    repo.commit({"job.py": "import ray"})
    store_listing(TODAY, assets, covers=())
    migration = repo.load_migration(config, as_of=TODAY)
    share = list_records(migration.figures)[0]
    assert (share["label"], share["value"], share["of"]) == (
        f"Ray's share of {unit}",
        ray_count / total_count,
        total_count,
    )
    assert (len(migration.nodes), migration.share_by("zone")["nodes"].sum(), migration.share["complete"].all()) == (
        total_count,
        total_count,
        True,
    )


def test_checks_count_gpu_vms_and_tpu_vms(repo):
    repo.commit({"g.yaml": build_launcher_config(machine=f"machineType: {GPUS}", min_workers=8)})
    store_listing(
        TODAY,
        [
            build_node("i", IRIS_LABELS),
            *(build_instance(f"r{n}", build_ray_labels(), "ct6e-standard-4t") for n in range(10)),
        ],
    )
    checks = ("floor_at_most = 0", "cap_at_most = 0", "share_below = 0.5", "floor_at_most = 8", "share_below = 0.95")
    assert [evaluate_check(repo, check) for check in checks] == [False, False, False, True, True]


def test_share_check_is_unknown_until_configured_machine_types_are_listed(repo):
    repo.commit({"v.yaml": build_launcher_config(machine="machineType: ct6e-standard-4t")})
    store_listing(TODAY, [build_node("i", IRIS_LABELS)], covers=[NODE])
    assert evaluate_check(repo, "share_below = 0.5") is None
    store_listing(TODAY, [build_node("i", IRIS_LABELS)], covers=[NODE, INSTANCE], hour=13)
    assert evaluate_check(repo, "share_below = 0.5") is True


def test_gpu_pool_is_joined_to_running_vms(repo):
    repo.commit({"g.yaml": build_launcher_config(machine=f"machineType: {GPUS}", max_workers=1)})
    store_listing(TODAY, [build_instance(f"r{n}", build_ray_labels(pool="workers"), GPUS) for n in range(2)], covers=())
    [pool] = list_records(repo.load_migration(as_of=TODAY).pools)
    assert (pool["accelerator"], pool["observed"], pool["over_cap"]) == ("h100-8", 2, True)


def test_workers_without_pool_label_exceed_zero_maximum(repo):
    repo.commit({"a.yaml": build_ray_config(max_workers=0)})
    store_listing(TODAY, [build_node(f"r{n}", {"ray-cluster-name": "alpha"}) for n in range(3)])
    assert list_action_reasons(repo.load_migration(as_of=TODAY), "over_cap") == [ClusterOverMaximum(running=3, cap=0)]


def test_manual_slices_are_counted_but_exempt_from_maximum(repo):
    group = f"zones: [{ZONE}], accelerator_type: TPU, accelerator_variant: v4-8, max_slices: 1"
    repo.commit({"iris.yaml": f"platform: {{label_prefix: main}}\nscale_groups: {{tpu_v4_8: {{{group}}}}}"})
    store_listing(TODAY, [build_node("i", IRIS_LABELS), build_node("j", IRIS_LABELS | {"iris-main-manual": "true"})])
    [pool] = list_records(repo.load_migration(as_of=TODAY).pools)
    assert (pool["observed"], pool["by_hand"], pool["over_cap"]) == (2, 1, False)


def test_stale_share_is_unknown_when_filtered_listing_contradicts_it():
    store_listing("2026-03-01", [build_node("i", IRIS_LABELS), build_node("j", IRIS_LABELS)])
    store_listing(TODAY, [build_node(f"r{n}", build_ray_labels()) for n in range(8)], complete=False)
    migration = fleet.load(data_dir="data/snapshots", as_of=TODAY)
    assert migration.nodes["scheduler"].value_counts().to_dict() == {"Ray": 8, "Iris": 2}
    assert map_columns(migration.figures, "figure", "text")["share"] == "unknown"


def test_each_of_3000_projects_is_counted_once():
    """Half are named by number, and half by id."""
    names = [f"team-{number}" if number % 2 else str(1000 + number) for number in range(3000)]
    nodes = [
        build_node(f"n-{name}", IRIS_LABELS, project=name, number=str(1000 + index)) for index, name in enumerate(names)
    ]
    store_listing(TODAY, nodes, scopes=["folders/9"])
    migration = fleet.load(data_dir="data/snapshots", as_of=TODAY)
    assert (migration.nodes["project"].nunique(), migration.share["nodes"].tolist()) == (3000, [0, 3000, 0])
