"""Parsing of synthetic cluster files in each dialect."""

import pytest

import fleet
from fleet.clusters.parsers import ClusterTemplate, Dialect, parse_clusters
from fleet.errors import UnreadableFileError
from fleet.frames import list_records
from tests.support.cloud import build_ray_config
from tests.support.clusters import build_kuberay_manifest
from tests.support.repos import Repo


def list_pools(text):
    [cluster] = parse_clusters(text.encode())
    return [(pool.kind, pool.accelerator, pool.min_nodes, pool.max_nodes) for pool in cluster.pools]


def test_ray_defaults_and_global_maximum_apply_to_all_pool_kinds():
    text = """
cluster_name: c
provider: {type: GCP, availability_zone: z, project_id: Lab}
head_node_type: h
available_node_types:
  h: {node_config: {machineType: a3-highgpu-8g}}
  cpu: {min_workers: 1, node_config: {machineType: n2-standard-2}}
  a: {node_config: {acceleratorConfig: {type: V4, topology: 2x2x1}}}
  b: {min_workers: 1, max_workers: 50, node_config: {acceleratorType: v4-16}}
  t4:
    node_config:
      machineType: n1-standard-8
      guestAccelerators: [{acceleratorType: nvidia-tesla-t4, acceleratorCount: 2}]
  host: {node_config: {machineType: ct6e-standard-4t}}
"""
    assert list_pools(text) == [
        ("vm", None, 1, 2),
        ("tpu_slice", "v4-8", 0, 2),
        ("tpu_slice", "v4-16", 1, 2),
        ("gpu_vm", "t4-2", 0, 2),
        ("tpu_vm", "v6e-4", 0, 2),
    ]
    [cluster] = parse_clusters(text.encode())
    assert (cluster.provider, cluster.project, cluster.zones) == ("gcp", "lab", ["z"])
    assert (cluster.min_nodes, cluster.max_nodes, cluster.head_kind) == (2, 2, "gpu_vm")


@pytest.mark.parametrize(
    ("config_text", "pool"),
    [
        ("provider: {type: gcp, project_id: null}", ("vm", None, 0, 2)),
        ("provider: {type: local, head_ip: a, worker_ips: [b, c, d]}", ("vm", None, 3, 3)),
        ("provider: {type: local, head_ip: a, worker_ips: [b, c, d]}\nmin_workers: 0", ("vm", None, 0, 3)),
        (
            "provider: {type: gcp}\nmin_workers: 1\nworker_nodes: {machineType: a2-highgpu-1g}",
            ("gpu_vm", "a100-1", 1, 2),
        ),
    ],
)
def test_file_without_node_types_has_one_default_pool(config_text, pool):
    assert list_pools(f"cluster_name: c\n{config_text}") == [pool]


@pytest.mark.parametrize(
    "text",
    [
        "scale_groups: {g: {zones: [a, b], accelerator_variant: v5litepod-4, min_slices: 3, max_slices: 5}}",
        "scale_groups: {g: {zones: [a, b], resources: {device_variant: v5litepod-4}, min_slices: 3, max_slices: 5}}",
        "tpu_pools: {p: {family: v5e, zones: [a, b], sizes: {4: {buffer_slices: 3, max_slices: 5}}}}",
        *(
            f"scale_groups: {{g: {{zones: [a, b], accelerator_type: {spelling}, accelerator_variant: V5litepod-4,\n"
            "  min_slices: 3, max_slices: 5}}"
            for spelling in ("TPU", "Tpu", "ACCELERATOR_TYPE_TPU")
        ),
    ],
)
def test_iris_limits_are_per_zone_in_every_config_format(text):
    assert list_pools(text) == [("tpu_slice", "v5litepod-4", 3, 5)] * 2


def test_iris_gpu_and_cpu_groups_are_pools():
    groups = "g: {resources: {device_type: gpu, device_variant: H100, device_count: 8}}, c: {max_slices: 9}"
    assert list_pools(f"scale_groups: {{{groups}}}") == [("gpu_vm", "h100-8", 0, 0), ("vm", None, 0, 9)]


TPU_POD = (
    "template: {spec: {nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice},"
    " containers: [{resources: {limits: {google.com/tpu: '4'}}}]}}"
)
GPU_POD = "template: {spec: {containers: [{resources: {requests: {nvidia.com/gpu: 2}}}]}}"
AUTOSCALES = "enableInTreeAutoscaling: true"


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob", "RayService"])
@pytest.mark.parametrize(
    ("group", "spec", "pool"),
    [
        ("", "", ("vm", None, 0, None)),
        ("minReplicas: 4", "", ("vm", None, 4, None)),
        ("replicas: 3, minReplicas: 1, maxReplicas: 2147483647", "", ("vm", None, 3, None)),
        ("replicas: 3, minReplicas: 1, maxReplicas: 5", AUTOSCALES, ("vm", None, 1, 5)),
        ("replicas: 9, maxReplicas: 5", "", ("vm", None, 5, 5)),
        ("replicas: 2, suspend: true", "", ("vm", None, 0, None)),
        ("replicas: 2", "suspend: true", ("vm", None, 0, None)),
        (f"replicas: 2, maxReplicas: 3, numOfHosts: 2, {GPU_POD}", "", ("gpu_vm", "gpu-2", 4, 6)),
        (f"replicas: 2, maxReplicas: 3, numOfHosts: 2, {TPU_POD}", "", ("tpu_slice", "v5p-16", 2, 3)),
    ],
)
def test_kuberay_group_limits_match_operator_semantics(kind, group, spec, pool):
    assert list_pools("kind: ConfigMap\n---\n" + build_kuberay_manifest(group=group, spec=spec, kind=kind)) == [pool]


@pytest.mark.parametrize(
    "text",
    [
        "apiVersion: ray.io/v1\nkind: RayJob\nmetadata: {name: j}\nspec: {clusterSelector: {ray.io/cluster: c}}",
        "kind: CustomResourceDefinition\nspec: {group: ray.io/v1, names: {kind: RayCluster}}",
        "# apiVersion: ray.io/v1\n# kind: RayCluster\n{",
        "cluster_name: a-database",
    ],
)
def test_unrelated_yaml_yields_no_cluster(text):
    assert parse_clusters(text.encode()) == []


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        (build_ray_config("{{NAME}}"), Dialect.RAY),
        (build_ray_config() + 'idle_timeout_minutes: {{env["N"]}}', Dialect.RAY),
        (build_ray_config(min_workers='{{env["N"]}}'), Dialect.RAY),
        ("{% if big %}\n" + build_ray_config() + "{% endif %}", Dialect.RAY),
        ("{{- if .Values.on }}\n" + build_kuberay_manifest(), Dialect.KUBERAY),
    ],
)
def test_template_is_detected(text, dialect):
    assert parse_clusters(text.encode()) == [ClusterTemplate(dialect, "gcp" if dialect is Dialect.RAY else None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_ray_config().partition("available_node")[0], "`head_node_type` is not among"),
        (build_ray_config(min_workers=-1), "`min_workers` is `-1`"),
        (build_ray_config() + "setup: docker inspect -f '{{json .State}}'\n<<<<<<<", "not valid YAML"),
        (build_kuberay_manifest(group="replicas: few"), "`replicas` is `few`"),
        ("scale_groups: {g: {resources: {device_type: tup}}}", "`tup` is not `tpu`"),
        (build_kuberay_manifest(name=""), "no `metadata.name`"),
    ],
)
def test_malformed_file_reports_cause(text, cause):
    with pytest.raises(UnreadableFileError, match=cause):
        parse_clusters(text.encode())


@pytest.mark.parametrize("text", [build_ray_config(min_workers=2), build_kuberay_manifest(group="replicas: 2")])
@pytest.mark.parametrize(("newline", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16")])
def test_cluster_file_accepts_any_encoding_and_newline(text, newline, encoding):
    assert parse_clusters(text.replace("\n", newline).encode(encoding))[0].min_nodes == 2


def test_capacity_sums_repositories_in_time_order(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.commit({"c.yaml": build_ray_config(min_workers=3)}, on="2026-03-02")
    other.commit({"c.yaml": build_ray_config("beta", min_workers=2)}, on="2026-03-03")
    repo.commit({"c.yaml": build_ray_config(min_workers=1)}, on="2026-03-04")
    migration = fleet.load(repo=[repo.path, other.path], targets="ray", as_of="2026-03-05")
    assert [row["floor"] for row in list_records(migration.capacity)] == [3, 5, 3]
    assert list(migration.clusters["floor"]) == [1, 2]
