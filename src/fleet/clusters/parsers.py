"""The cluster model, and parsers for the cluster files of Ray's launcher, KubeRay and Iris."""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from fleet.cloud import machines
from fleet.cloud.machines import MachineKind
from fleet.errors import UnreadableFileError
from fleet.git.analysis import Analysis
from fleet.utils.paths import PathPredicate
from fleet.utils.redaction import redact_parser_error, redact_text
from fleet.utils.rows import group_by
from fleet.utils.yaml_limits import load_yaml_documents

type YamlMapping = dict[str, Any]

GCP = "gcp"

_KUBERAY_SPEC_PATHS = {
    "RayCluster": ("spec",),
    "RayJob": ("spec", "rayClusterSpec"),
    "RayService": ("spec", "rayClusterConfig"),
    "RayCronJob": ("spec", "jobTemplate", "rayClusterSpec"),
}
_UNLIMITED_REPLICAS = 2**31 - 1

_RAY_DEFAULT_MAX_WORKERS = 2
_RAY_DEFAULT_HEAD_TYPE = "ray_head_default"
_RAY_DEFAULT_WORKER_TYPE = "ray_worker_small"

_IRIS_KEYS = {"scale_groups", "tpu_pools"}
_CLUSTER_FILE_KEYWORDS = [word.encode() for word in ("cluster_name", "available_node_types", "ray.io/", *_IRIS_KEYS)]
# Matches at the start of a line, or directly after a byte-order mark.
_TOP_LEVEL_KEY = re.compile(rb"""(?<![^\r\n\xbf\xfe\xff])["']?(\w+)["']?[ \t]*:""")
_JSON_OBJECT_START = re.compile(rb"""[\s\xef\xbb\xbf\xfe\xff]*\{\s*["']""")
_QUOTED_KEY = re.compile(rb"""["'](\w+)["']\s*:""")
_KUBERAY_KIND = re.compile(rb"""\bkind["']?\s*:\s*["']?(%s)\b""" % "|".join(_KUBERAY_SPEC_PATHS).encode())
# KubeRay's custom resource definitions name the same kinds under another apiVersion, and are several megabytes.
_KUBERAY_API = re.compile(rb"""apiVersion["']?\s*:\s*["']?ray\.io/""")
_YAML_COMMENT = re.compile(rb"(?<![^\r\n])[ \t]*#[^\r\n]*")
# Matches a template statement on its own line, or an expression as a value. Other braces may be shell syntax.
_TEMPLATE_SYNTAX = re.compile(rb"""(?<![^\r\n])[ \t]*\{[%{]|\w: +["']?[\w./-]*\{\{""")

_PROVIDER_BLOCK = re.compile(rb"(?m)^provider:(.*(?:\n(?!\w).*)*)")
_PROVIDER_LITERAL = re.compile(r"""(?m)\b(type|project_id): +["']?([\w.:-]+)["']?(?= *(?:[,}#\r]|$))""")


def _get_mapping(parent: YamlMapping, *keys: str) -> YamlMapping:
    """Return the nested mapping at `keys`, or an empty one if a key is missing."""
    for key in keys:
        parent = parent.get(key) or {}
        if not isinstance(parent, dict):
            raise UnreadableFileError(f"`{key}` is not a mapping")
    return parent


def _get_lowercase(mapping: YamlMapping, key: str) -> str | None:
    return str(mapping.get(key) or "").strip().lower() or None


def _parse_zones(value: object) -> list[str]:
    items = value if isinstance(value, list) else str(value or "").split(",")
    return [zone for item in items if (zone := str(item).strip().lower())]


def get_count(mapping: YamlMapping, key: str, default: int) -> int:
    if (value := mapping.get(key)) is None:
        return default
    if not re.fullmatch(r"[0-9]{1,10}", str(value).strip()):
        raise UnreadableFileError(f"`{key}` is `{redact_text(str(value)):.40}`, not a whole number")
    return int(value)


class Dialect(StrEnum):
    RAY = "ray"
    KUBERAY = "kuberay"
    IRIS = "iris"

    @property
    def scheduler(self) -> str:
        """The lowercase name of the scheduler that uses this format."""
        return Dialect.RAY if self is Dialect.KUBERAY else self


class Pool(NamedTuple):
    pool: str
    zone: str | None
    accelerator: str | None
    min_nodes: int
    max_nodes: int | None
    kind: MachineKind
    quota_pool: str | None = None  # Pools with the same `quota_pool` and zone are alternative sizes of the same chips.


class Cluster(NamedTuple):
    name: str
    dialect: Dialect
    provider: str | None  # The lowercase provider type, such as `gcp`, `aws` or `local`.
    project: str | None
    zones: list[str]
    max_workers: int | None  # The maximum node count across all pools.
    pools: list[Pool]  # The worker pools of all machine kinds.
    head_kind: MachineKind = MachineKind.HEAD

    @property
    def worker_kinds(self) -> set[MachineKind]:
        """The machine kinds that can run jobs in this cluster."""
        return {self.head_kind, *(pool.kind for pool in self.pools)} - {MachineKind.HEAD}

    @property
    def has_workers(self) -> bool:
        """False for a head-only cluster. Pools whose maximum was set to zero to drain the cluster still count."""
        return bool(self.pools) and self.max_workers != 0

    @property
    def min_nodes(self) -> int:
        return sum(pool.min_nodes for pool in self.pools)

    @property
    def max_nodes(self) -> int | None:
        maximums = (sum_maximums(pool.max_nodes for pool in self.pools), self.max_workers)
        return min((maximum for maximum in maximums if maximum is not None), default=None)

    @property
    def has_shared_quota(self) -> bool:
        quotas = [(pool.quota_pool, pool.zone) for pool in self.pools if pool.quota_pool]
        return len(set(quotas)) < len(quotas)

    @property
    def max_chips(self) -> int | None:
        """The maximum TPU chip count, with each quota pool counted once per zone. None if unknown, or not Iris."""
        pools = [pool for pool in self.pools if pool.kind is MachineKind.TPU_SLICE]
        chips = {pool: (pool.max_nodes or 0) * (machines.count_chips(pool.accelerator) or 0) for pool in pools}
        if self.dialect is not Dialect.IRIS or any(pool.max_nodes and not chips[pool] for pool in pools):
            return None
        quota_pools = group_by(pools, lambda pool: (pool.quota_pool or pool.pool, pool.zone))
        return sum(max(chips[pool] for pool in sizes) for sizes in quota_pools.values())


class ClusterTemplate(NamedTuple):
    """A cluster file with unrendered template syntax. `provider` and `project` are set only if they are literals."""

    dialect: Dialect
    provider: str | None = None
    project: str | None = None


def sum_maximums(maximums: Iterable[int | None]) -> int | None:
    """Sum `maximums`, where None means unlimited."""
    values = list(maximums)
    return None if None in values else sum(filter(None, values))


def _parse_iris_cluster(document: YamlMapping) -> Cluster:
    sections = [document, *_get_mapping(document, "backends").values()]
    pools = [pool for section in sections for pool in _parse_iris_pools(section)]
    platform = next(filter(None, (_get_mapping(section, "platform") for section in sections)), {})
    name = str(platform.get("label_prefix") or "iris")
    provider = next((key for key in ("coreweave", "manual", "local") if key in platform), GCP)
    project = _get_lowercase(_get_mapping(platform, GCP), "project_id")
    zones = sorted({pool.zone for pool in pools if pool.zone})
    return Cluster(name, Dialect.IRIS, provider, project, zones, max_workers=None, pools=pools)


def _parse_iris_pools(document: YamlMapping) -> Iterator[Pool]:
    for name, group in _get_mapping(document, "scale_groups").items():
        zones = group.get("zones") or _get_mapping(group, "slice_template", GCP).get("zone")
        yield from _parse_iris_pool(str(name), group, zones, *_parse_iris_hardware(group))
    for name, pool in _get_mapping(document, "tpu_pools").items():
        for size, limits in pool["sizes"].items():
            hardware = MachineKind.TPU_SLICE, machines.format_accelerator_name(pool["family"], size)
            group = limits | {"quota_pool": name}
            yield from _parse_iris_pool(f"tpu_{name}_{size}", group, pool.get("zones"), *hardware)


def _parse_iris_pool(name: str, limits: YamlMapping, zones: object, kind: MachineKind, model: str | None) -> list[Pool]:
    """Return one pool per zone, because Iris applies minimums and maximums per zone."""
    min_nodes = get_count(limits, "min_slices", default=get_count(limits, "buffer_slices", default=0))
    max_nodes = get_count(limits, "max_slices", default=0)
    quota_pool = _get_lowercase(limits, "quota_pool")
    return [Pool(name, zone, model, min_nodes, max_nodes, kind, quota_pool) for zone in _parse_zones(zones) or (None,)]


def _parse_iris_hardware(group: YamlMapping) -> tuple[MachineKind, str | None]:
    resources = _get_mapping(group, "resources")
    variant = _get_lowercase(resources, "device_variant") or _get_lowercase(group, "accelerator_variant")
    device = _get_lowercase(resources, "device_type") or _get_lowercase(group, "accelerator_type")
    device = device or ("tpu" if variant else "cpu")
    # The protobuf enum name is ACCELERATOR_TYPE_TPU.
    if device.endswith("tpu"):
        return MachineKind.TPU_SLICE, variant
    if device.endswith("gpu"):
        gpu_count = get_count(resources, "device_count", default=0)
        return MachineKind.GPU_VM, machines.format_gpu_name(variant or "gpu", gpu_count)
    if device.endswith("cpu"):
        return MachineKind.VM, None
    raise UnreadableFileError(f"the device type `{redact_text(device):.40}` is not `tpu`, `gpu` or `cpu`")


def _parse_kuberay_manifest(document: YamlMapping) -> Iterator[Cluster]:
    """Yield nothing for other object kinds, or for a job that targets an existing cluster with `clusterSelector`."""
    kind = str(document.get("kind"))
    if kind.endswith("List"):
        for item in document.get("items") or ():
            yield from _parse_kuberay_manifest(item)
    elif (keys := _KUBERAY_SPEC_PATHS.get(kind)) and not _get_mapping(document, *keys[:-1]).get("clusterSelector"):
        yield _parse_kuberay_cluster(document, _get_mapping(document, *keys))


def _parse_kuberay_cluster(document: YamlMapping, spec: YamlMapping) -> Cluster:
    metadata = _get_mapping(document, "metadata")
    if not (name := metadata.get("name") or metadata.get("generateName")):
        raise UnreadableFileError("it has no `metadata.name`")
    is_suspended = any(mapping.get("suspend") is True for mapping in (_get_mapping(document, "spec"), spec))
    autoscales = spec.get("enableInTreeAutoscaling") is True
    groups = spec.get("workerGroupSpecs") or ()
    pools = [_parse_kuberay_worker_group(group, autoscales=autoscales, is_suspended=is_suspended) for group in groups]
    return Cluster(str(name), Dialect.KUBERAY, Dialect.KUBERAY.value, None, [], None, pools)


def _parse_kuberay_worker_group(group: YamlMapping, *, autoscales: bool, is_suspended: bool) -> Pool:
    min_replicas = get_count(group, "minReplicas", default=0)
    max_replicas = get_count(group, "maxReplicas", default=_UNLIMITED_REPLICAS)
    replicas = min(max(get_count(group, "replicas", default=0), min_replicas), max_replicas)
    is_suspended = is_suspended or group.get("suspend") is True
    idle_replicas = 0 if is_suspended else min_replicas if autoscales else replicas
    hosts = get_count(group, "numOfHosts", default=1)
    kind, accelerator = _parse_kuberay_hardware(_get_mapping(group, "template", "spec"), hosts)
    machines_per_replica = 1 if kind is MachineKind.TPU_SLICE else hosts
    max_nodes = None if max_replicas >= _UNLIMITED_REPLICAS else max_replicas * machines_per_replica
    name = str(group.get("groupName") or "workers")
    return Pool(name, None, accelerator, idle_replicas * machines_per_replica, max_nodes, kind)


def _parse_kuberay_hardware(pod: YamlMapping, hosts: int) -> tuple[MachineKind, str | None]:
    selector = _get_mapping(pod, "nodeSelector")
    if chips := _sum_resource_requests(pod, "google.com/tpu"):
        # GKE accelerator names look like `tpu-v6e-slice` and `tpu-v5-lite-podslice`.
        model = _get_lowercase(selector, "cloud.google.com/gke-tpu-accelerator") or "tpu"
        family = re.sub(r"^tpu-|-(podslice|slice|device)$", "", model).replace("v5-lite", "v5e")
        return MachineKind.TPU_SLICE, machines.format_tpu_name(family, chips * hosts)
    if gpus := _sum_resource_requests(pod, "nvidia.com/gpu"):
        model = _get_lowercase(selector, "cloud.google.com/gke-accelerator") or "gpu"
        return MachineKind.GPU_VM, machines.format_gpu_name(model, gpus)
    return MachineKind.VM, None


def _sum_resource_requests(pod: YamlMapping, resource: str) -> int:
    resources = (_get_mapping(container, "resources") for container in pod.get("containers") or ())
    requests = (_get_mapping(item, "requests") | _get_mapping(item, "limits") for item in resources)
    return sum(get_count(request, resource, default=0) for request in requests)


def _parse_ray_cluster(document: YamlMapping) -> Cluster:
    if not (name := str(document.get("cluster_name") or "").strip()):
        raise UnreadableFileError("it has no `cluster_name`")
    provider = _get_mapping(document, "provider")
    zones = _parse_zones(provider.get("availability_zone"))
    # With the on-premises provider, Ray defaults to one worker per address in `worker_ips`.
    ip_count = len(provider.get("worker_ips") or ())
    default_limit = ip_count if "worker_ips" in provider else _RAY_DEFAULT_MAX_WORKERS
    limit = get_count(document, "max_workers", default=default_limit)
    node_types = _get_mapping(document, "available_node_types") or _build_node_types(document, min(ip_count, limit))
    head_type = document.get("head_node_type")
    if head_type and head_type not in node_types:
        raise UnreadableFileError("its `head_node_type` is not among its `available_node_types`")

    head, pools = MachineKind.HEAD, []
    for key in node_types:
        node_type = _get_mapping(node_types, key)
        kind, accelerator = _parse_ray_hardware(_get_mapping(node_type, "node_config"))
        is_head = key == (head_type or _RAY_DEFAULT_HEAD_TYPE)
        min_nodes = get_count(node_type, "min_workers", default=0)
        max_nodes = get_count(node_type, "max_workers", default=0 if is_head else limit)
        if is_head and kind.has_accelerator:
            head = kind
        if min_nodes or max_nodes or not is_head:
            zone = zones[0] if zones else None
            pools.append(Pool(str(key), zone, accelerator, min_nodes, min(max_nodes, limit), kind))
    project = _get_lowercase(provider, "project_id")
    return Cluster(name, Dialect.RAY, _get_lowercase(provider, "type"), project, zones, limit, pools, head)


def _build_node_types(document: YamlMapping, default_min_nodes: int) -> YamlMapping:
    """Build a head type and a worker type from top-level keys, as in on-premises and Ray 1 files."""
    min_nodes = get_count(document, "min_workers", default=default_min_nodes)
    return {
        _RAY_DEFAULT_HEAD_TYPE: {"node_config": document.get("head_node")},
        _RAY_DEFAULT_WORKER_TYPE: {"node_config": document.get("worker_nodes"), "min_workers": min_nodes},
    }


def _parse_ray_hardware(node_config: YamlMapping) -> tuple[MachineKind, str | None]:
    """Return the machine kind and accelerator. Ray starts a VM whenever `node_config` has a `machineType`."""
    slice_type = _get_lowercase(node_config, "acceleratorType")
    tpu_config = _get_mapping(node_config, "acceleratorConfig")
    if "machineType" not in node_config and (slice_type or tpu_config):
        name = slice_type or machines.format_topology_name(tpu_config["type"], tpu_config["topology"])
        return MachineKind.TPU_SLICE, name
    attached: YamlMapping = next(iter(node_config.get("guestAccelerators") or ()), {})
    count = get_count(attached, "acceleratorCount", default=1)
    machine_type = _get_lowercase(node_config, "machineType")
    accelerator = machines.find_accelerator(machine_type, _get_lowercase(attached, "acceleratorType"), count)
    return MachineKind.from_accelerator(accelerator, is_head=False), accelerator.name if accelerator else None


def parse_clusters(data: bytes) -> list[Cluster | ClusterTemplate]:
    """Parse the clusters in `data`. Return an empty list if it is not a cluster file."""
    # Removing NUL bytes turns ASCII-range UTF-16 into ASCII.
    ascii_data = data.replace(b"\0", b"")
    if (dialect := _detect_dialect(ascii_data)) is None:
        return []
    try:
        clusters = list(_parse_documents(data))
    except UnreadableFileError:
        if _TEMPLATE_SYNTAX.search(_YAML_COMMENT.sub(b"", ascii_data)):
            return [_parse_template(dialect, ascii_data)]
        raise
    return [_parse_template(cluster.dialect, ascii_data) if "{{" in cluster.name else cluster for cluster in clusters]


def create_cluster_analysis(matches: PathPredicate) -> Analysis[Cluster | ClusterTemplate]:
    return Analysis("clusters", None, matches, lambda _, data: parse_clusters(data), _deserialize, lambda _: False)


def _deserialize(row: list[Any]) -> Cluster | ClusterTemplate:
    if len(row) == len(ClusterTemplate._fields):
        return ClusterTemplate(Dialect(row[0]), *row[1:])
    name, dialect, provider, project, zones, limit, pools, head = row
    pools = [pool._replace(kind=MachineKind(pool.kind)) for pool in map(Pool._make, pools)]
    return Cluster(name, Dialect(dialect), provider, project, zones, limit, pools, MachineKind(head))


def _parse_template(dialect: Dialect, ascii_data: bytes) -> ClusterTemplate:
    """Extract the provider type and project by regex, because a template may not be valid YAML."""
    block = _PROVIDER_BLOCK.search(_YAML_COMMENT.sub(b"", ascii_data))
    values = dict(_PROVIDER_LITERAL.findall(block[1].decode(errors="replace").lower())[::-1]) if block else {}
    return ClusterTemplate(dialect, values.get("type"), values.get("project_id"))


def _detect_dialect(ascii_data: bytes) -> Dialect | None:
    """Detect the dialect without parsing, so unrelated YAML is cheap and its syntax errors are not reported."""
    if not any(keyword in ascii_data for keyword in _CLUSTER_FILE_KEYWORDS):
        return None
    if _KUBERAY_API.search(ascii_data) and _KUBERAY_KIND.search(_YAML_COMMENT.sub(b"", ascii_data)):
        return Dialect.KUBERAY
    # JSON indentation does not identify top-level keys, so accept any key here. Parsing verifies the dialect.
    keys = _QUOTED_KEY if _JSON_OBJECT_START.match(ascii_data) else _TOP_LEVEL_KEY
    names = {key.decode() for key in keys.findall(ascii_data)}
    has_nested_groups = "backends" in names and b"scale_groups" in ascii_data
    return _get_dialect_from_keys(names | _IRIS_KEYS if has_nested_groups else names)


def _get_dialect_from_keys(keys: set[str]) -> Dialect | None:
    if "available_node_types" in keys or {"cluster_name", "provider"} <= keys:
        return Dialect.RAY
    return Dialect.IRIS if keys & _IRIS_KEYS else None


def _parse_documents(data: bytes) -> Iterator[Cluster]:
    try:
        for document in [document for document in load_yaml_documents(data) if isinstance(document, dict)]:
            backends = document.get("backends")
            sections = backends.values() if isinstance(backends, dict) else ()
            nested = [section for section in sections if isinstance(section, dict)]
            if dialect := _get_dialect_from_keys(set(document).union(*nested)):
                yield _parse_ray_cluster(document) if dialect is Dialect.RAY else _parse_iris_cluster(document)
            else:
                yield from _parse_kuberay_manifest(document)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreadableFileError(f"not shaped like a cluster file ({redact_parser_error(error):.100})") from error
