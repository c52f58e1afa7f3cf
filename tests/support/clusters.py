"""Synthetic cluster files."""

from tests.support.cloud import ZONE

_SPEC_KEYS = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}


def build_kuberay_manifest(name="kube", group="", spec="", kind="RayCluster"):
    body = f"{{workerGroupSpecs: [{{groupName: workers, {group}}}], {spec}}}"
    if kind in _SPEC_KEYS:
        body = f"{{{_SPEC_KEYS[kind]}: {body}}}"
    return f"apiVersion: ray.io/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {body}\n"


def build_launcher_config(
    name="alpha", provider="type: gcp, project_id: lab", machine="acceleratorType: v4-8", min_workers=0, max_workers=8
):
    return f"""
cluster_name: {name}
max_workers: 100
provider: {{{provider}, availability_zone: {ZONE}}}
head_node_type: head
available_node_types:
  head: {{node_config: {{machineType: n2-standard-8}}}}
  workers: {{min_workers: {min_workers}, max_workers: {max_workers}, node_config: {{{machine}}}}}
"""
